"""The point cloud repair pipeline: merge near-duplicates, drop outliers and remove noise.

`repair_cloud` changes one cloud. `detect_cloud_damage` applies the tests of all its steps to a union of clouds.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .._geometry.cloud.charts import fit_charts
from .._geometry.cloud.domain import Cloud, check_point_count, get_neighbour_count
from .._geometry.cloud.sparse_clusters import estimate_median_radius
from .._geometry.samples import Samples
from .._geometry.search.neighbours import (
    NeighbourSearch,
    NeighbourTable,
    find_close_representatives,
    find_linked_representatives,
)
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows
from .denoising import denoise_points, detect_noise
from .outliers import find_outliers

# Accuracy
DUPLICATE_DISTANCE = 1e-4  # relative to the distance of the farthest neighbour. A nearer point is a duplicate.
MIN_GAP_RATIO = 8  # A jump by this factor between successive neighbour distances bounds a cluster of duplicates.
MIN_CURVE_GAP_RATIO = 100  # Random samples of a curve leave wider gaps.
MIN_SCATTER_ROUGHNESS = 0.17  # The points of a rougher chart fill more than d dimensions.
MAX_FLAT_VARIANCE_FRACTION = 1e-12  # With less variance outside d directions, a cloud lies in a d-dimensional plane.
MAX_OUTLIER_FRACTION = 0.3  # of the points. If more look like outliers, they are the shape itself and are kept.

# Cost
MAX_DUPLICATE_COUNT = 128  # duplicates of one point that are searched for at once
MAX_PRUNING_ROUNDS = 6  # Outliers that are each other's neighbours are removed layer by layer.
DUPLICATE_PROBE_COUNT = 32  # points per shape that decide whether most points have many duplicates


def detect_cloud_damage(table: NeighbourTable, dim: int, count: int | None) -> Tensor:
    """Return a mask [B] of the clouds that `repair_cloud` may change, given the `table` of their distinct nodes."""
    search = table.search
    duplicated_nodes = find_nonzero(_find_near_duplicates(table.distances, dim)[:, 1:].any(1))
    clustered_nodes = _link_isolated_duplicate_clusters(table, dim)[0]
    is_damaged = search.shapes.mark_owners(torch.cat([duplicated_nodes, clustered_nodes]))
    is_damaged |= _probe_duplicate_clusters(search, dim, table.neighbours.shape[1])[0]
    is_damaged |= _detect_outliers(table, dim)[0]
    if count is None:
        is_damaged |= detect_noise(search, table.neighbours.shape[1], dim)
    return is_damaged


def prune_cloud(
    samples: Samples, search: NeighbourSearch, dim: int, count: int | None, inlier_mask: Tensor | None = None
) -> tuple[Samples, NeighbourTable]:
    """Merge the near-duplicates and drop the outliers of the distinct `samples`, which `search` indexes.

    The points in `inlier_mask` [N] are known to lie on the manifold.
    """
    check_point_count(len(samples.nodes), dim)
    samples, table = _merge_widespread_duplicates(samples, search, dim, get_neighbour_count(dim, count))
    samples, table = _merge_isolated_duplicate_clusters(samples, table, dim)
    return _prune_points(samples, table, dim, inlier_mask)


def repair_cloud(
    samples: Samples, normals: Tensor | None, dim: int, count: int | None, search: NeighbourSearch | None = None
) -> Cloud:
    """Repair `samples`, and return their cloud, with its `known_neighbours`.

    `normals` [N, D] belong to the input points. Noise is removed only if the neighbour `count` is None, the default.
    If the samples are known to be distinct, `search` may index them.
    """
    if search is None:
        samples = samples.merge_duplicates()
        search = NeighbourSearch(samples.nodes)
    samples, table = prune_cloud(samples, search, dim, count)
    if count is None and detect_noise(table.search, table.neighbours.shape[1], dim):
        nodes = denoise_points(samples.nodes, table.search, table.neighbours, dim)
        if nodes is not samples.nodes:
            table = NeighbourTable.from_search(NeighbourSearch(nodes), table.neighbours.shape[1])
            samples, table = _prune_points(replace(samples, nodes=nodes), table, dim)
    return Cloud(samples, normals, dim, count, table)


def _probe_duplicate_clusters(search: NeighbourSearch, dim: int, neighbour_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask [B] of the clouds in which near-duplicates would fill most lists of `neighbour_count` points.

    Also return the neighbours [M, k] of the M sampled points, and the number [M] of near-duplicates of each.
    """
    probes = search.sample_probes(DUPLICATE_PROBE_COUNT)
    distances, neighbours = search.query_rows(probes.valid_rows, MAX_DUPLICATE_COUNT)
    cluster_sizes = _find_near_duplicates(distances, dim).sum(1)
    filled_fractions = probes.mean(probes.scatter_valid(cluster_sizes >= neighbour_count))
    return filled_fractions > 0.5, neighbours[:, :neighbour_count], cluster_sizes


def _merge_widespread_duplicates(
    samples: Samples, search: NeighbourSearch, dim: int, neighbour_count: int
) -> tuple[Samples, NeighbourTable]:
    """Merge near-duplicates if they would fill most neighbour lists, unless each cluster is a small manifold."""
    is_clustered, neighbours, cluster_sizes = _probe_duplicate_clusters(search, dim, neighbour_count)
    if is_clustered and not _are_clusters_manifolds(search.points, neighbours, int(cluster_sizes.median()), dim):
        distances, neighbours = search.query_all_points(MAX_DUPLICATE_COUNT)
        samples = samples.merge(find_close_representatives(neighbours, _find_near_duplicates(distances, dim)))
        search = NeighbourSearch(samples.nodes)
    return samples, NeighbourTable.from_search(search, neighbour_count)


def _merge_isolated_duplicate_clusters(
    samples: Samples, table: NeighbourTable, dim: int
) -> tuple[Samples, NeighbourTable]:
    """Merge the near-duplicates of the few points that have enough of them to fill a neighbour list."""
    links = _link_isolated_duplicate_clusters(table, dim)
    if links.numel() == 0:
        return samples, table
    merged = samples.merge(find_linked_representatives(links, len(samples.nodes)))
    return merged, NeighbourTable.from_search(NeighbourSearch(merged.nodes), table.neighbours.shape[1])


def _link_isolated_duplicate_clusters(table: NeighbourTable, dim: int) -> Tensor:
    """Return links [2, E] from the central points of each cluster that fills a list to their near-duplicates."""
    search = table.search
    neighbour_count = table.neighbours.shape[1]
    radii = table.distances[:, -1]
    dense_points = find_nonzero(MIN_GAP_RATIO * radii < estimate_median_radius(radii, search.shapes))
    is_densest = radii[dense_points] <= gather_rows(radii, table.neighbours[dense_points]).amin(1)
    # The gap around a cluster is widest as seen from its middle, which is near its densest point.
    centres = table.neighbours[dense_points[is_densest]].unique()
    if len(centres) == 0:
        return centres.new_empty(2, 0)

    distances, neighbours = search.query_rows(centres, MAX_DUPLICATE_COUNT)
    charts = fit_charts(search.points, centres, neighbours[:, :neighbour_count], dim, shapes=search.shapes)
    is_scatter = charts.roughness[:, None] > MIN_SCATTER_ROUGHNESS
    is_coincident = distances <= DUPLICATE_DISTANCE * distances[:, -1:]
    is_linked = _find_near_duplicates(distances, dim) & (is_scatter | is_coincident) & (neighbours != centres[:, None])
    rows, columns = is_linked.nonzero().T
    return torch.stack([centres[rows], neighbours[rows, columns]])


def _are_clusters_manifolds(points: Tensor, neighbours: Tensor, cluster_size: int, dim: int) -> bool:
    """Return whether the clusters that `neighbours` [M, k] sample are small manifolds, not scattered duplicates.

    Scatter fills all directions that the cloud spans. If it spans only d, the interpretation with more points per
    manifold is chosen.
    """
    if fit_charts(points, neighbours[:, 0], neighbours, dim).roughness.median() > MIN_SCATTER_ROUGHNESS:
        return False
    probed_points = gather_rows(points, neighbours.flatten())
    variances = torch.linalg.svdvals(probed_points - probed_points.mean(0)).square()
    return cluster_size**2 > len(points) or bool(variances[dim:].sum() > MAX_FLAT_VARIANCE_FRACTION * variances.sum())


def _detect_outliers(table: NeighbourTable, dim: int) -> tuple[Tensor, Tensor]:
    """Return a mask [B] of the clouds that have outliers to drop, and a mask [n] of the outliers."""
    is_outlier = find_outliers(*table, dim)
    fractions = table.search.shapes.mean(is_outlier)
    return (fractions > 0) & (fractions <= MAX_OUTLIER_FRACTION), is_outlier


def _prune_points(
    samples: Samples, table: NeighbourTable, dim: int, inlier_mask: Tensor | None = None
) -> tuple[Samples, NeighbourTable]:
    """Merge near-duplicates and drop the outliers outside `inlier_mask` [N], until none remain."""
    neighbour_count = table.neighbours.shape[1]
    for _ in range(MAX_PRUNING_ROUNDS):
        _, distances, neighbours = table
        is_duplicate = _find_near_duplicates(distances, dim)
        if is_duplicate[:, 1:].any():
            representatives = find_close_representatives(neighbours, is_duplicate)
            is_changed = gather_rows(representatives.bincount(minlength=len(representatives)), representatives) > 1
            keep_mask = representatives == enumerate_rows(representatives)
            pruned = samples.merge(representatives)
        else:
            has_outliers, is_changed = _detect_outliers(table, dim)
            if inlier_mask is not None:
                is_changed[samples.index[inlier_mask]] = False
            if not (has_outliers and is_changed.any()):
                break
            keep_mask = ~is_changed
            pruned = samples.select(keep_mask)
        if len(pruned.nodes) < neighbour_count and len(samples.nodes) >= 2 * neighbour_count:
            break  # The apparent duplicates are widely separated parts of the shape.

        # Only the rows that listed a changed point are searched again.
        samples = pruned
        stale_rows = find_nonzero(gather_rows(is_changed, neighbours).any(1)[keep_mask])
        column_count = min(neighbour_count, len(samples.nodes))
        distances = distances[keep_mask][:, :column_count]
        neighbours = gather_rows(keep_mask.cumsum(0) - 1, neighbours[keep_mask])[:, :column_count]
        search = NeighbourSearch(samples.nodes)
        distances[stale_rows], neighbours[stale_rows] = search.query_rows(stale_rows, column_count)
        table = NeighbourTable(search, distances, neighbours)
    return samples, table


def _find_near_duplicates(distances: Tensor, dim: int) -> Tensor:
    """Return a mask [M, k] of the near-duplicates among neighbours with ascending `distances` [M, k].

    They are very close, or belong to a cluster of four or more points that a wide gap separates from the rest.
    """
    gap_ratio = MIN_GAP_RATIO if dim > 1 else MIN_CURVE_GAP_RATIO
    is_gap = distances[:, 4:] > gap_ratio * distances[:, 3:-1]
    is_duplicate = distances <= DUPLICATE_DISTANCE * distances[:, -1:]
    rows = find_nonzero(is_gap.any(1))
    if len(rows):
        last_columns = 3 + is_gap[rows].byte().argmax(1, keepdim=True)
        is_duplicate[rows] |= enumerate_rows(distances.T) <= last_columns
    return is_duplicate
