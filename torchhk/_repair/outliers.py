"""The outliers of a point cloud. A point's radius is the distance to its farthest listed neighbour."""

import torch
from torch import Tensor

from .._geometry.cloud.local_pca import compute_principal_components
from .._geometry.cloud.sparse_clusters import (
    MAX_LINK_DISTANCE,
    REMOTE_RATIO,
    SPARSE_RADIUS,
    classify_sparse_clusters,
    compute_elevation_cosines,
    estimate_median_radius,
)
from .._geometry.search.neighbours import NeighbourSearch
from .._util.tensors import find_nonzero, gather_rows, iterate_blocks

FAR_DISTANCE = 1.5  # relative to the neighbour's radius. A neighbour this far belongs to a much denser patch.
# Relative to the neighbours' radii. Random samples of a surface leave this much empty with the probability exp(-9).
MAX_EMPTY_RADIUS = 0.75
BACKGROUND_RADIUS = 3  # relative to the median radius. A point with a larger radius may be background noise.
MAX_STEEP_COSINE = 0.6  # of a point's elevation over a patch, below which it does not belong to the patch
# Of principal variance d + 1 to the mean of the first d. Above it a neighbourhood is neither a patch nor a thin limb.
MIN_BACKGROUND_VARIANCE_RATIO = 0.25


def find_outliers(search: NeighbourSearch, distances: Tensor, neighbours: Tensor, dim: int) -> Tensor:
    """Return a mask [n] of the outliers, given the k-nearest `distances` and `neighbours` [n, k].

    They are the outlier clusters, and the points that are isolated, remote, above a patch and clear of it, or part
    of background noise.
    """
    clusters = classify_sparse_clusters(search, distances, neighbours, dim)
    points = search.points
    neighbour_count = neighbours.shape[1]
    radii = distances[:, -1].float()
    relative_distances = distances[:, 1:].float() / gather_rows(radii, neighbours[:, 1:])
    is_isolated = (relative_distances > MAX_LINK_DISTANCE).all(1)
    is_outlier = (is_isolated & ~clusters.is_manifold) | clusters.is_outlier

    median_radii = estimate_median_radius(radii, search.shapes)
    is_detached = (relative_distances > MAX_EMPTY_RADIUS).all(1)
    candidates = find_nonzero(((radii > SPARSE_RADIUS * median_radii) | is_detached) & ~clusters.is_manifold)
    is_outlier[candidates] |= _has_majority(relative_distances[candidates] > REMOTE_RATIO)
    has_normal_direction = dim < min(neighbour_count - 1, points.shape[1])
    candidate_count = len(candidates) if has_normal_direction else 0
    for block in iterate_blocks(candidate_count, neighbour_count * points.shape[1], points.device):
        rows = candidates[block]
        is_far = relative_distances[rows] > FAR_DISTANCE
        is_high = _has_majority(is_far)
        # The nearest neighbour of a high point may be an outlier too, so its patch is that of the densest one.
        densest = gather_rows(radii, neighbours[rows, 1:]).argmin(1)
        patch_points = neighbours[rows, 1 + torch.where(is_high, densest, is_far.byte().argmax(1))]
        patch_variances, patch_axes = _compute_principal_axes(gather_rows(points, neighbours[patch_points]), dim + 1)
        tangents = patch_axes[:, :dim]
        # A thicker patch is noisy, and a point clear of it is in the tail of that noise.
        is_thin = patch_variances[:, dim] < MIN_BACKGROUND_VARIANCE_RATIO * patch_variances[:, :dim].mean(1)
        is_steep = compute_elevation_cosines(tangents, points[rows] - points[patch_points]) < MAX_STEEP_COSINE
        is_above_patch = is_steep & is_thin & (is_high | is_detached[rows])

        variances = _compute_principal_axes(gather_rows(points, neighbours[rows]), dim + 1)[0]
        is_isotropic = variances[:, dim] > MIN_BACKGROUND_VARIANCE_RATIO * variances[:, :dim].mean(1)
        is_background = (radii[rows] > BACKGROUND_RADIUS * median_radii[rows]) & is_isotropic
        is_outlier[rows] |= is_above_patch | is_background
    return is_outlier


def _has_majority(mask: Tensor) -> Tensor:
    """Return a mask [M] of the rows of `mask` [M, k] that are true in more than half of their entries."""
    return 2 * mask.sum(1) > mask.shape[1]


def _compute_principal_axes(positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the leading principal variances [M, count] and axes [M, count, D] of `positions` [M, k, D]."""
    return compute_principal_components((positions - positions.mean(1, keepdim=True)).mT, count)
