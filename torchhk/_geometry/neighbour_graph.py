"""The connected, weighted graph of a data set, from the distances between its rows.

1. Replicates count as one row, so that they do not fill each other's neighbour lists.
2. Each row i lists its k nearest rows j, and its bandwidth σ_i is their RMS distance. A listed pair has the affinity
   exp(-4 r² / (σ_i² + σ_j²)), which counts twice if each lists the other (after Zelnik-Manor and Perona, 2004).
3. The affinity is divided by (q_i q_j)^α, for the total affinities q (Coifman and Lafon, 2006).
4. A row has no edge to a row of a far smaller bandwidth. An outlier lists rows from all over the data, and would be a
   shortcut between them.
5. Links cross the remaining gaps, and conduct as a curve would that filled them.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._linalg.sparse import label_components
from .._util.tensors import (
    compute_median,
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    iterate_blocks,
    scatter_min,
    scatter_sum,
    stable_argsort,
)
from .graph import Graph
from .graph_links import MAX_BANDWIDTH_RATIO, find_links
from .metrics import Metric, NeighbourLists
from .search.neighbours import PROBE_COUNT

KERNEL_SHARPNESS = 4  # a neighbour at the bandwidth has the affinity e^-2
MIN_SEPARATION = 1e-12  # relative to the bandwidth, for rows that a projection has made equal
# An evenly sampled curve of length r has this conductance, in units of the degree times σ / r, for the σ at its end.
LINK_CONDUCTANCE = 0.3
MIN_LINK_CONDUCTANCE = 1e-3  # in degrees. Weaker edges would leave the order beside a gap to rounding errors.

REPLICATE_SIGNIFICANCE = 0.1  # the probability that random sampling of a curve isolates a row's nearest rows as well
MIN_REDUNDANT_FRACTION = (
    1 / 4
)  # of the rows. Fewer replicates leave most of each list, and chance explains half as many.
MAX_GROUP_SIZE_RATIO = 2  # to the number of distinct rows. A larger group is the data, and the others are its outliers.


@dataclass(frozen=True, eq=False)
class NeighbourGraph:
    """The graph on n distinct rows."""

    lists: NeighbourLists  # [n, k]
    squared_bandwidths: Tensor  # [n] σ²
    densities: Tensor  # [n] q^α
    is_edge: Tensor  # [n, k] whether a listed pair is an edge
    list_weights: Tensor  # [n, k], zero where it is not
    links: Tensor  # [2, B]
    link_weights: Tensor  # [B]

    @classmethod
    def from_lists(cls, metric: Metric, lists: NeighbourLists, alpha: float) -> "NeighbourGraph":
        """Build the graph from the neighbour `lists` of all rows of `metric`, differentiably in their distances."""
        squared_bandwidths = _compute_squared_bandwidths(lists)
        affinities = _compute_affinities(lists, squared_bandwidths)
        max_squared_bandwidths = MAX_BANDWIDTH_RATIO**2 * gather_rows(squared_bandwidths, lists.indices)
        is_edge = (squared_bandwidths[:, None] <= max_squared_bandwidths) & (affinities > 0)
        # An outlier adds to its own density, and not to those of the rows that it lists.
        total_affinities = _sum_over_lists(lists, affinities * is_edge) + (affinities * ~is_edge).sum(1)
        densities = total_affinities.clamp(min=1e-100) ** alpha
        weights = affinities / (densities[:, None] * gather_rows(densities, lists.indices))

        is_conducting = is_edge & (affinities > MIN_LINK_CONDUCTANCE)
        links, multiplicities = find_links(metric, lists, squared_bandwidths, _select_edges(lists, is_conducting))
        squared_lengths = metric.compute_squared_distances(links[0], links[1, :, None])[:, 0]
        link_bandwidths = gather_rows(squared_bandwidths, links).amax(0)
        conductances = LINK_CONDUCTANCE * (link_bandwidths / (link_bandwidths + squared_lengths)).sqrt()
        typical_degree = compute_median(_sum_over_lists(lists, weights), 0) if links.numel() else 0
        link_weights = typical_degree * (conductances + MIN_LINK_CONDUCTANCE) / multiplicities
        return cls(lists, squared_bandwidths, densities, is_edge, weights * is_edge, links, link_weights)

    @cached_property
    def edges(self) -> Tensor:
        """The listed edges, followed by the links, [2, E]."""
        return torch.cat([_select_edges(self.lists, self.is_edge), self.links], 1)

    @cached_property
    def list_degrees(self) -> Tensor:
        """The sum of `list_weights` at each row, [n]. It is 1 for a row that has only links, and so can divide."""
        degrees = _sum_over_lists(self.lists, self.list_weights)
        return degrees.where(degrees > 0, 1)

    @cached_property
    def is_inlier(self) -> Tensor:
        """A mask [n] of the rows that have an edge to most of the rows that they list."""
        return 2 * self.is_edge.sum(1) > self.lists.squared_distances.isfinite().sum(1)

    def count_clusters(self) -> int:
        """Return the number of sets of more rows than a list is long that only links connect."""
        if not self.links.numel():
            return 1
        sizes = label_components(_select_edges(self.lists, self.is_edge), len(self.is_edge)).bincount()
        return int((sizes > self.is_edge.shape[1]).sum())

    def compute_mean_squares(self, squared_lengths: Tensor) -> Tensor:
        """Return the mean square [n] of a step along the listed edges from each row, given `squared_lengths` [n, k]."""
        weighted_squares = self.list_weights * squared_lengths.where(self.is_edge, 0)
        return _sum_over_lists(self.lists, weighted_squares) / self.list_degrees

    def assemble_laplacian(self, mean_squares: Tensor, dim: int) -> Graph:
        """Return Δ = (P - I) / τ for the transition matrix P. The mass is its stationary distribution.

        The squared step is the geometric mean of the inliers' `mean_squares` [n]. With τ = squared step / 2d, heat
        spreads as in `dim` flat dimensions where the rows have their typical spacing.
        """
        step_time = mean_squares[self.is_inlier].log().mean().exp() / (2 * dim)
        weights = torch.cat([self.list_weights[self.is_edge], self.link_weights])
        degrees = Graph(self.edges, weights, self.densities).degree
        total_degree = degrees.sum()
        return Graph(self.edges, weights / (total_degree * step_time), degrees / total_degree)

    def compute_interpolation_weights(self, lists: NeighbourLists) -> Tensor:
        """Return differentiable weights [M, k] that sum to one, for M queries with the neighbour `lists`.

        They are transition probabilities divided by the squared distance, so a query at a row gets that row.
        """
        min_squares = MIN_SEPARATION**2 * gather_rows(self.squared_bandwidths, lists.indices)
        inverse_squares = 1 / (lists.squared_distances + min_squares)
        transitions = _compute_affinities(lists, self.squared_bandwidths) / gather_rows(self.densities, lists.indices)
        weights = transitions * inverse_squares
        return weights / weights.sum(1, keepdim=True)


def _compute_squared_bandwidths(lists: NeighbourLists) -> Tensor:
    """Return the mean [M] of the squared distances in each list."""
    is_listed = lists.squared_distances.isfinite()
    return (lists.squared_distances.where(is_listed, 0).sum(1) / is_listed.sum(1).clamp(min=1)).clamp(min=1e-100)


def _compute_affinities(lists: NeighbourLists, squared_bandwidths: Tensor) -> Tensor:
    """Return the affinities [M, k] of M queries to the rows in their `lists`, which have `squared_bandwidths` [n]."""
    bandwidth_sums = _compute_squared_bandwidths(lists)[:, None] + gather_rows(squared_bandwidths, lists.indices)
    return (-KERNEL_SHARPNESS * lists.squared_distances / bandwidth_sums).exp()


def _sum_over_lists(lists: NeighbourLists, values: Tensor) -> Tensor:
    """Sum the `values` [n, k] of the listed pairs at both rows of each pair, and return [n]."""
    return values.sum(1) + scatter_sum(lists.indices.flatten(), values.flatten(), len(values))


def _select_edges(lists: NeighbourLists, mask: Tensor) -> Tensor:
    """Return the listed pairs [2, E] in `mask` [n, k]."""
    entries = find_nonzero(mask.flatten())
    return torch.stack([entries // mask.shape[1], gather_rows(lists.indices.flatten(), entries)])


# Replicates


def find_replicates(metric: Metric, lists: NeighbourLists) -> Tensor | None:
    """Return the first row [n] of each row's group of replicates, or None if they take up little of the `lists`.

    Replicates are an isolated group whose squared distances from its first row sum to less than the squared spacing of
    the distinct rows. In a cluster, each row alone adds more than that.
    """
    row_count, k = lists.indices.shape
    groups = _find_isolated_groups(lists)
    sizes = groups.bincount()
    if not _fills_lists(sizes[sizes <= MAX_GROUP_SIZE_RATIO * (row_count - sizes)], row_count, k):
        return None
    all_rows = enumerate_rows(groups)
    first_members = gather_rows(find_first_members(groups, len(sizes)), groups)
    squared_offsets = metric.compute_squared_distances(all_rows, first_members[:, None])[:, 0].detach()
    scatters = scatter_sum(groups, squared_offsets, len(sizes))
    squared_spreads = scatters / (sizes - 1).clamp(min=1)
    is_outside = gather_rows(groups, lists.indices) != groups[:, None]
    squared_exits = lists.squared_distances.detach().where(is_outside, torch.inf).amin(1)
    is_isolated = squared_spreads < scatter_min(groups, squared_exits, torch.full_like(scatters, torch.inf))

    # The candidates are the tightest groups, as long as enough distinct rows remain for a graph.
    order = stable_argsort(squared_spreads)
    merged_sizes = gather_rows(sizes.where(is_isolated, 1), order)
    distinct_counts = row_count - (merged_sizes - 1).cumsum(0)
    leaves_enough = (distinct_counts > k) & (merged_sizes.cummax(0)[0] <= MAX_GROUP_SIZE_RATIO * distinct_counts)
    is_candidate = is_isolated & torch.empty_like(leaves_enough).index_copy_(0, order, leaves_enough)
    distinct_rows = find_nonzero(~gather_rows(is_candidate, groups) | (first_members == all_rows))

    is_replicated = is_candidate & (scatters < _measure_spacing(metric, distinct_rows) ** 2)
    if not _fills_lists(sizes[is_replicated], row_count, k):
        return None
    return first_members.where(gather_rows(is_replicated, groups), all_rows)


def _measure_spacing(metric: Metric, rows: Tensor) -> Tensor:
    """Return the median distance from one of `rows` [M] to the nearest other one, on a sample."""
    probes = rows[:: 1 + len(rows) // PROBE_COUNT]
    blocks = iterate_blocks(len(probes), len(rows), metric.device)
    nearest = [metric.compute_distance_block(probes[block], rows).topk(2, largest=False)[0] for block in blocks]
    return compute_median(torch.cat(nearest)[:, 1], 0)


def _fills_lists(sizes: Tensor, row_count: int, k: int) -> bool:
    """Return whether groups of `sizes` [G] fill a list of length `k`, or a large part of the average list."""
    return bool((sizes > k).any() | ((sizes - 1).sum() >= MIN_REDUNDANT_FRACTION * row_count))


def _find_isolated_groups(lists: NeighbourLists) -> Tensor:
    """Return the connected components [n] of the listed pairs that lie within the radii of both their rows.

    A row's radius is at the first significant jump in its distances. On a curve, d_m / d_m+1 is below x with the
    probability x^m, and in more dimensions with less. A list without a jump may lie within a larger group.
    """
    distances = lists.squared_distances.detach().sqrt()
    max_radii = MAX_BANDWIDTH_RATIO * _compute_squared_bandwidths(lists).detach().sqrt()
    next_distances = torch.cat([distances[:, 1:], max_radii[:, None]], 1)
    max_ratios = REPLICATE_SIGNIFICANCE ** (1 / (1 + enumerate_rows(distances.T)).double())
    is_jump = distances < max_ratios * next_distances
    radii = next_distances.where(is_jump, max_radii[:, None]).amin(1)
    is_inside = distances < radii[:, None].minimum(gather_rows(radii, lists.indices))
    return label_components(_select_edges(lists, is_inside), len(distances))
