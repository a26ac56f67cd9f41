"""Detection of noise that hides a cloud's manifold from the nearest neighbours, and removal by moving least squares.

Detail and noise both make a neighbourhood rough, but only noise is still rough to a quadric at the finest scale, and
gives way to a smooth manifold at a wider one. Noisy points are projected onto blended quadratic charts.
These are fitted to the smallest neighbourhoods that resolve the manifold, since wider ones merge folds and shrink thin
parts. Where the noise is stronger, wider charts follow, as far as no finer fit predicts the points better.

The fit size is one decision for each shape. Every local decision is a weight that is continuous in the points, so that
neither rounding nor the order of the rows can change the result.
"""

import torch
from torch import Tensor

from .._geometry.cloud.charts import compute_monomials, compute_taper, fit_charts
from .._geometry.cloud.local_pca import compute_principal_components
from .._geometry.search.neighbours import NeighbourSearch
from .._geometry.segments import Segments
from .._linalg.dense_eigh import eigvalsh
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, make_identity, map_blocks
from .moving_least_squares import fit_centred_charts, project_onto_charts

# Detection. The statistics of a fit are defined in `FitQuality`.
NOISY_ROUGHNESS = 0.12  # residual / radius of the k nearest, for noise of a quarter of the spacing. More adds area.
MIN_NOISY_FRACTION = 1 / 3  # of the points. Tips and junctions of thin parts pass for noise too, but are rarer.
# A wider fit is better if its held-out roughness is below this multiple of that roughness. It is 2.9 at the k nearest.
MAX_ROUGHNESS_RATIO = 1.9
GAUSSIAN_SPREADS = 0.3, 1.4  # Uniform noise is just above the first, and a crease among noise above the second.

# Fits
SIZE_GROWTH = 2**0.5  # the ratio of the successive sizes that are tried
RESOLVED_ROUGHNESS = 0.44  # A smoother neighbourhood extends beyond the noise. A ball that noise fills has 0.58.
NOISE_THICKNESS_RANGE = 1.4  # Up to this multiple of the smoothest charts' thickness, a residual is all noise.
WIDENING_FACTOR = 3  # in points, for each wider fit
MAX_THICKNESS_RATIO = 0.8  # of a wider fit to the one before. Noise on a surface gives 1 / sqrt(3).
TRANSITION_WIDTH = 0.15  # A local decision is gradual within this fraction of its threshold.
MIN_NEIGHBOURHOODS_PER_SHAPE = 8  # A neighbourhood must be a small part of the shape.

# Cost
NEGLIGIBLE_THICKNESS = 0.3  # A thinner fit leaves under 1% of added area, so no wider one is tried.
MAX_WIDENING_COUNT = 2
MAX_SIZE_FACTOR = 192  # the largest neighbourhood, in multiples of k


def detect_noise(search: NeighbourSearch, neighbour_count: int, dim: int) -> Tensor:
    """Return a mask [B] of the shapes in which many probes are noisy.

    A probe is noisy if neither a chart nor a quadric fits its `neighbour_count` nearest points, and if the first
    wider neighbourhood that a chart fits better is a single sheet.
    """
    points = search.points
    shapes = search.shapes
    probes = search.probes.valid_rows
    probe_shapes = shapes.group_rows(probes)

    def is_frequent(probe_mask: Tensor) -> Tensor:
        return probe_shapes.mean(probe_mask) >= MIN_NOISY_FRACTION

    max_sizes = _compute_max_sizes(shapes, neighbour_count)
    size = WIDENING_FACTOR * neighbour_count
    roughness = fit_charts(points, probes, search.query_rows(probes, neighbour_count)[1], dim, shapes=shapes).roughness
    may_be_noisy = is_frequent(roughness > NOISY_ROUGHNESS) & (size <= max_sizes)
    if not may_be_noisy.any():
        return may_be_noisy

    quadric_neighbours = search.query_rows(probes, 5 * neighbour_count // 4)[1]  # A quadric has more terms.
    roughness = roughness.minimum(_measure_quadric_roughness(gather_rows(points, quadric_neighbours), dim))
    is_pending = roughness > NOISY_ROUGHNESS
    is_noisy = torch.zeros_like(is_pending)
    while True:
        is_undecided = is_frequent(is_noisy | is_pending) & ~is_frequent(is_noisy) & (size <= max_sizes)
        active = find_nonzero(is_pending & probe_shapes.broadcast(is_undecided))
        if len(active) == 0:
            return is_frequent(is_noisy)
        rows = probes[active]
        quality = fit_centred_charts(points, search, points[rows], size, dim, shapes.get_owners(rows))[2]
        fits_better = quality.roughness < MAX_ROUGHNESS_RATIO * roughness[active]
        is_noisy[active] = fits_better & (quality.spread > GAUSSIAN_SPREADS[0])
        is_pending[active] = ~fits_better
        size *= 2


def _compute_max_sizes(shapes: Segments, neighbour_count: int) -> Tensor:
    """Return the size [B] of the largest neighbourhood that may be fitted in each of the `shapes`."""
    return (shapes.sizes // MIN_NEIGHBOURHOODS_PER_SHAPE).clamp(max=MAX_SIZE_FACTOR * neighbour_count)


def _measure_quadric_roughness(positions: Tensor, dim: int) -> Tensor:
    """Return the held-out distance [M] of `positions` [M, k, D] from their best quadric, divided by their radius.

    The quadric f(x) = 0 lies in the d + 1 principal axes, and minimises Σ f² / Σ |∇f|² (Taubin, 1991). Unlike a chart,
    it fits a thin tube, a crease and two sheets.
    """
    count = positions.shape[1]
    centred = (positions - positions.mean(1, keepdim=True)).mT
    centred = centred / centred.norm(dim=(1, 2), keepdim=True) * count**0.5
    x = compute_principal_components(centred, dim + 1)[1] @ centred
    terms = compute_monomials(x)[:, 1:]
    terms = terms - terms.mean(2, keepdim=True)

    # Central differences are exact for quadratics.
    steps = make_identity(dim + 1, x)[:, None, :, None] / 2
    gradients = (compute_monomials(x + steps) - compute_monomials(x - steps))[:, :, 1:]
    metric = (gradients @ gradients.mT).sum(0) + 1e-9 * make_identity(terms.shape[1], x)
    whitened = torch.linalg.inv_ex(torch.linalg.cholesky_ex(metric)[0])[0] @ terms
    held_out_factor = count / (count - terms.shape[1] - 1)
    in_span = eigvalsh(whitened @ whitened.mT)[:, 0] * held_out_factor**2
    out_of_span = 1 - x.square().sum((1, 2)) / count
    return (in_span + out_of_span).clamp(min=0).sqrt()


def denoise_points(points: Tensor, search: NeighbourSearch, neighbours: Tensor, dim: int) -> Tensor:
    """Return `points` [n, D] with the rough ones projected onto the manifold, differentiably.

    `search` is over the points, and gave their `neighbours` [n, k]. If no neighbourhood size resolves the manifold,
    the tensor `points` itself is returned.
    """
    neighbour_count = neighbours.shape[1]
    distances = map_blocks(
        lambda block: (gather_rows(points, block[:, 1:]) - gather_rows(points, block[:, :1])).norm(dim=2),
        neighbours,
        width=neighbour_count * points.shape[1],
    )
    roughness = fit_charts(points, enumerate_rows(points), neighbours, dim, taper=True).roughness
    taper = compute_taper(distances.square())
    regional_roughness = (gather_rows(roughness, neighbours[:, 1:]) * taper).sum(1) / taper.sum(1)
    noise_weights = _compute_step(regional_roughness, NOISY_ROUGHNESS)
    rows = find_nonzero(noise_weights > 0)

    max_size = int(_compute_max_sizes(search.shapes, neighbour_count))
    probes = search.probes.valid_rows
    size = _choose_fit_size(search, probes[noise_weights[probes] > 0.5], neighbour_count, max_size, dim)
    if size is None:
        return points

    # Noise makes this ratio a random number, which is independent of the pose and the order of the points.
    priorities = distances[:, 0] / distances[:, 1]
    projections = _project_with_widening(points, search, rows, priorities, size, max_size, dim)
    return points.index_copy(0, rows, points[rows].lerp(projections, noise_weights[rows, None]))


def _choose_fit_size(
    search: NeighbourSearch, rows: Tensor, neighbour_count: int, max_size: int, dim: int
) -> int | None:
    """Return the smallest neighbourhood size that extends beyond the noise at the points `rows`, if any does."""
    size = 3 * neighbour_count // 2
    while size <= max_size and len(rows):
        roughness = fit_centred_charts(search.points, search, search.points[rows], size, dim)[2].roughness
        if _average_lowest_quarter(roughness) < RESOLVED_ROUGHNESS:
            return size
        size = round(SIZE_GROWTH * size)
    return None


def _project_with_widening(
    points: Tensor, search: NeighbourSearch, rows: Tensor, priorities: Tensor, size: int, max_size: int, dim: int
) -> Tensor:
    """Return the projections [M, D] of the points `rows` [M] onto charts of `size` points, or onto wider ones.

    A wider fit replaces the one before to the extent that its residuals are noise: it is thinner, they are about
    Gaussian, and no narrower fit explains them. The more noise the fit before has left, the more bias is tolerated.
    """
    projections, quality = project_onto_charts(points, search, rows, priorities, size, dim)
    thickness = quality.thickness
    if dim > 1:  # The rest of a larger residual is a thin limb or a crease, which the move would flatten.
        noise_thickness = NOISE_THICKNESS_RANGE * _average_lowest_quarter(thickness)
        noise_fractions = (noise_thickness / thickness).square().clamp(max=1)
        projections = points[rows].lerp(projections, noise_fractions[:, None])

    pending = enumerate_rows(rows)
    weights = torch.ones_like(thickness)
    min_spread, max_spread = GAUSSIAN_SPREADS
    for _ in range(MAX_WIDENING_COUNT):
        weights = weights * _compute_step(thickness, NEGLIGIBLE_THICKNESS)
        remaining = find_nonzero(weights > 0)
        if size >= max_size or len(remaining) == 0:
            break
        pending, weights, thickness = pending[remaining], weights[remaining], thickness[remaining]
        size = min(WIDENING_FACTOR * size, max_size)
        wide_projections, quality = project_onto_charts(points, search, rows[pending], priorities, size, dim)

        is_thinner = 1 - _compute_step(quality.thickness / thickness, MAX_THICKNESS_RATIO)
        is_gaussian = _compute_step(quality.spread, min_spread) - _compute_step(quality.spread, max_spread)
        is_unbiased = (2 - 2 * quality.bias / thickness.square()).clamp(0, 1)
        weights = weights * is_thinner * is_gaussian * is_unbiased
        blended = projections[pending].lerp(wide_projections, weights[:, None])
        projections = projections.index_copy(0, pending, blended)
        thickness = quality.thickness
    return projections


def _average_lowest_quarter(values: Tensor) -> Tensor:
    """Return the mean of the lowest quarter of `values` [M]. Those of other charts also contain folds and creases."""
    return values.sort()[0][: 1 + len(values) // 4].mean()


def _compute_step(values: Tensor, threshold: float) -> Tensor:
    """Return weights that rise linearly from 0 to 1 where `values` pass `threshold`."""
    return (0.5 + (values / threshold - 1) / (2 * TRANSITION_WIDTH)).clamp(0, 1)
