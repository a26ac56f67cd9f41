"""Greedy colouring of points, such that points within a given distance have different colours.

A greedy sweep needs few colours, but is sequential. The points are therefore partitioned into the L leaves of a k-d
tree, of s points each. Each round selects an independent set of leaves, and sweeps all of them in parallel.
"""

import math

import torch
from torch import Tensor

from .._multilevel.aggregation import SHORT_EDGE_LENGTH, select_seeds
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks

MAX_LEAF_SIZE = 128  # larger leaves need more sequential steps, and smaller ones more rounds
DISTANCE_TOLERANCE = 1e-7  # the rounding error of a distance from inner products, relative to the largest norm
CONFLICT_BLOCK_ELEMENTS = 2**17  # the number of point pairs that are compared at once, which fits in the CPU cache


def compute_distance_colouring(points: Tensor, radii: Tensor) -> Tensor:
    """Return [n] colours, counted from 0, for [n, D] float64 `points`.

    Two points have different colours if their distance is at most the larger of their [n] `radii`.
    """
    points = points - points.mean(0)
    leaves, is_valid = _partition_into_leaves(points)
    leaf_radii = gather_rows(radii + DISTANCE_TOLERANCE * points.norm(dim=1).max(), leaves)
    leaf_points = gather_rows(points, leaves)
    edges = _find_adjacent_leaves(leaf_points, leaf_radii)

    colours = torch.zeros_like(leaves)  # counted from 1, so that 0 marks padding and points without a colour
    is_coloured = torch.zeros_like(is_valid[:, 0])
    while not is_coloured.all():
        pending_edges = edges[:, find_nonzero(~gather_rows(is_coloured, edges).any(0))]
        # With this length on every edge, the seeds are an independent set: only adjacent leaves exclude each other.
        lengths = leaf_points.new_full(pending_edges.shape[1:], SHORT_EDGE_LENGTH)
        is_active = select_seeds(pending_edges, lengths, len(leaves)) & ~is_coloured
        active = find_nonzero(is_active)

        leads_to_coloured = gather_rows(is_active, edges[0]) & gather_rows(is_coloured, edges[1])
        constraint_edges = edges[:, find_nonzero(leads_to_coloured)]
        active_indices = is_active.cumsum(0) - 1
        forbidden = _mark_forbidden_colours(
            leaf_points, leaf_radii, colours, constraint_edges, active_indices, len(active)
        )
        is_active_point = gather_rows(is_valid, active)
        conflicts = _find_conflicts(leaf_points, leaf_radii, active, active) & is_active_point[:, None]
        colours[active] = _colour_greedily(conflicts, forbidden) * is_active_point
        is_coloured |= is_active
    return leaves.new_zeros(len(points)).index_add_(0, leaves.flatten(), colours.flatten()) - 1


def _partition_into_leaves(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [L, s] point indices in the leaves of a k-d tree, and the mask of the entries that are not padding.

    Each leaf is sorted along its longest axis. Padding repeats a point.
    """
    point_count = len(points)
    depth = max(0, math.ceil(math.log2(point_count / MAX_LEAF_SIZE)))
    padded_count = math.ceil(point_count / 2**depth) * 2**depth
    order = torch.arange(padded_count, device=points.device)
    padded_points = gather_rows(points, order * point_count // padded_count)
    for level in range(depth + 1):
        order = order.view(2**level, -1)
        cells = gather_rows(padded_points, order)
        longest_axes = (cells.amax(1) - cells.amin(1)).argmax(1)
        coordinates = cells.take_along_dim(longest_axes[:, None, None], 2)[:, :, 0]
        order = order.gather(1, coordinates.argsort(stable=True))
    leaves = order * point_count // padded_count
    return leaves, leaves != (order - 1) * point_count // padded_count


def _find_adjacent_leaves(points: Tensor, radii: Tensor) -> Tensor:
    """Return the [2, E] pairs of leaves, in both orders, whose bounding spheres are near enough for a conflict.

    `points` is [L, s, D], and `radii` is [L, s].
    """
    centres = (points.amin(1) + points.amax(1)) / 2
    bounding_radii = (points - centres[:, None]).norm(dim=2).amax(1)
    max_radii = radii.amax(1)
    blocks = []
    for rows in iterate_blocks(len(points), len(points), points.device):
        gaps = torch.cdist(centres[rows], centres) - bounding_radii[rows, None] - bounding_radii
        tails, heads = (gaps <= torch.maximum(max_radii[rows, None], max_radii)).nonzero().T
        blocks.append(torch.stack([tails + rows.start, heads]))
    edges = torch.cat(blocks, 1)
    edges = edges[:, find_nonzero(edges[0] < edges[1])]
    return torch.cat([edges, edges.flip(0)], 1)


def _find_conflicts(points: Tensor, radii: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return the [P, s, s] mask of the conflicting points between the [P] leaves `first` and `second`."""
    distances = torch.cdist(gather_rows(points, first), gather_rows(points, second))
    return distances <= torch.maximum(gather_rows(radii, first)[:, :, None], gather_rows(radii, second)[:, None])


def _mark_forbidden_colours(
    points: Tensor, radii: Tensor, colours: Tensor, edges: Tensor, active_indices: Tensor, active_count: int
) -> Tensor:
    """Return a uint8 table [active_count, s, C] that is 1 for each colour that a point of an active leaf may not have.

    C leaves room for s new colours. The [2, E] `edges` lead from active leaves to coloured ones, and the [L]
    `active_indices` give each active leaf's row in the table.
    """
    leaf_size = colours.shape[1]
    colour_count = int(colours.max()) + leaf_size + 1
    forbidden = colours.new_zeros(active_count, leaf_size, colour_count, dtype=torch.uint8)
    forbidden[:, :, 0] = 1
    row_offsets = (enumerate_rows(forbidden.flatten(0, 1)) * colour_count).view(active_count, leaf_size, 1)
    elements_per_edge = leaf_size * max(leaf_size, points.shape[2])
    for block in iterate_blocks(edges.shape[1], elements_per_edge, points.device, CONFLICT_BLOCK_ELEMENTS):
        active, coloured = edges[:, block]
        conflicting_colours = _find_conflicts(points, radii, active, coloured) * gather_rows(colours, coloured)[:, None]
        flat_indices = conflicting_colours.add_(gather_rows(row_offsets, gather_rows(active_indices, active)))
        forbidden.view(-1).index_fill_(0, flat_indices.flatten(), 1)
    return forbidden


def _colour_greedily(conflicts: Tensor, forbidden: Tensor) -> Tensor:
    """Return the [P, s] smallest available colours, given the [P, s, s] `conflicts` within each of P leaves.

    The points are coloured in descending order of their number of `forbidden` colours.
    """
    order = forbidden.sum(2, dtype=torch.int32).argsort(dim=1, descending=True, stable=True)
    rows = order + order.shape[1] * enumerate_rows(order)[:, None]
    conflicts = gather_rows(conflicts.flatten(0, 1), rows).gather(2, order[:, None].expand_as(conflicts))
    forbidden = gather_rows(forbidden.flatten(0, 1), rows)
    colours = torch.zeros_like(order)
    for colour, has_conflict, is_forbidden in zip(colours.unbind(1), conflicts.unbind(1), forbidden.unbind(1)):
        is_forbidden.scatter_(1, has_conflict * colours, 1)
        colour.copy_(is_forbidden.argmin(1))
    return torch.empty_like(colours).scatter_(1, order, colours)
