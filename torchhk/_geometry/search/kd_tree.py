"""Spatial orderings in tensor code: a k-d tree for neighbour search on a GPU, and the Z-order curve.

Every tree node is split at its median, so all nodes of one depth have the same size and a query needs no branches. It
keeps a beam of the nearest boxes while it descends, four binary levels at a time.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks, stable_argsort

LEAF_SIZE = 32  # the maximum number of points in a leaf
BRANCHING_FACTOR = 16  # the number of children of a node
TIE_TOLERANCE = 1e-12  # relative: distances this close differ only by rounding
MAX_TIED_POINTS = 32  # points beyond the k-th that may tie with it


class KdTree(NamedTuple):
    """A balanced k-d tree. `levels` starts at the root."""

    levels: list[Tensor]  # [nodes, 2, D, BRANCHING_FACTOR] the centres and half-widths of the children
    leaves: Tensor  # [L, D, LEAF_SIZE] points, padded with infinity
    members: Tensor  # [L, LEAF_SIZE] their indices


def build_kd_tree(points: Tensor) -> KdTree:
    """Build the tree of `points` [n, D]."""
    count, ambient_dim = points.shape
    depth = max(5, math.ceil(math.log2(count / LEAF_SIZE)))
    order = torch.arange(-(-count // 2**depth) * 2**depth, device=points.device)  # repeats fill the leaves evenly
    for level in range(depth):
        parts = gather_rows(points, order % count).view(2**level, -1, ambient_dim)
        split_axis = (parts.amax(1) - parts.amin(1)).argmax(1)
        split_coordinates = parts.take_along_dim(split_axis[:, None, None], 2).squeeze(2)
        order = order.view(2**level, -1).gather(1, split_coordinates.argsort(stable=True)).flatten()
    order = order.view(2**depth, -1)
    leaves = gather_rows(points, order % count)
    low, high = leaves.aminmax(dim=1)
    levels: list[Tensor] = []
    while len(low) > BRANCHING_FACTOR:
        low = low.view(-1, BRANCHING_FACTOR, ambient_dim)
        high = high.view(-1, BRANCHING_FACTOR, ambient_dim)
        levels.insert(0, torch.stack([high + low, high - low], 1).mT.contiguous() / 2)
        low = low.amin(1)
        high = high.amax(1)
    padding = 0, LEAF_SIZE - order.shape[1]
    leaves = leaves.masked_fill((order >= count)[:, :, None], math.inf)
    leaves = torch.nn.functional.pad(leaves.mT, padding, value=math.inf)
    return KdTree(levels, leaves.contiguous(), torch.nn.functional.pad(order % count, padding))


def _descend(tree: KdTree, queries: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the leaves [Q, beam] of a beam search, and the squared distances [Q, beam · LEAF_SIZE] to their points.

    The third result is a lower bound [Q] on the squared distance to every other point.
    """
    queries, bound = queries[:, None, :, None], torch.full_like(queries[:, 0], math.inf)
    nodes = torch.arange(tree.levels[0].shape[0], device=queries.device).expand(queries.shape[0], -1)
    for level in tree.levels:
        centres, half_widths = gather_rows(level, nodes).unbind(2)
        box_distances = ((centres - queries).abs() - half_widths).clamp(min=0).square().sum(2).flatten(1)
        nearest, slots = box_distances.topk(min(beam, box_distances.shape[1]), largest=False, sorted=False)
        if beam < box_distances.shape[1]:
            bound = torch.minimum(bound, nearest.amax(1))
        nodes = nodes.gather(1, slots // BRANCHING_FACTOR) * BRANCHING_FACTOR + slots % BRANCHING_FACTOR
    return nodes, (gather_rows(tree.leaves, nodes) - queries).square().sum(2).flatten(1), bound


def _get_point_indices(tree: KdTree, leaves: Tensor, slots: Tensor) -> Tensor:
    return tree.members[leaves.gather(1, slots // LEAF_SIZE), slots % LEAF_SIZE]


def query_exact(tree: KdTree, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the exact distances and indices [Q, k].

    A query that may have missed a point is repeated with a wider beam.
    """
    squared_distances = queries.new_empty(len(queries), k)
    indices = tree.members.new_empty(len(queries), k)
    pending = enumerate_rows(queries)
    beam = 5 + k // 4
    while len(pending):
        unresolved = torch.empty_like(pending, dtype=torch.bool)
        for block in iterate_blocks(len(pending), max(beam, 8) * LEAF_SIZE * queries.shape[1], queries.device):
            rows = pending[block]
            leaves, candidates, bound = _descend(tree, gather_rows(queries, rows), beam)
            candidates, slots = candidates.topk(k, largest=False)
            squared_distances[rows] = candidates
            indices[rows] = _get_point_indices(tree, leaves, slots)
            unresolved[block] = candidates[:, -1] > bound
        pending = pending[find_nonzero(unresolved)]
        beam = 3 * beam
    return squared_distances.sqrt(), indices


def query_with_stable_ties(tree: KdTree, count: int, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Apply `query_exact` to a tree of `count` points, breaking ties by index.

    The neighbours in a lattice must not depend on where the tree splits it.
    """
    distances, indices = query_exact(tree, queries, min(k + 1, count))
    tied = find_nonzero((distances.diff() < TIE_TOLERANCE * distances[:, 1:]).any(1))
    distances = distances[:, :k].contiguous()
    indices = indices[:, :k].contiguous()
    if len(tied):
        tied_distances, tied_indices = query_exact(tree, gather_rows(queries, tied), min(k + MAX_TIED_POINTS, count))
        distance_ranks = (tied_distances.diff(prepend=tied_distances[:, :1]) > TIE_TOLERANCE * tied_distances).cumsum(1)
        order = (distance_ranks * count + tied_indices).argsort()[:, :k]
        distances[tied] = tied_distances[:, :k]
        indices[tied] = tied_indices.gather(1, order)
    return distances, indices


def query_approximate(tree: KdTree, queries: Tensor) -> Tensor:
    """Return the nearest point [Q] in the four nearest leaves, like an inverted file, without host synchronisation."""
    leaves, squared_distances, _ = _descend(tree, queries, 4)
    return _get_point_indices(tree, leaves, squared_distances.argmin(1, keepdim=True)).squeeze(1)


def compute_z_order(points: Tensor) -> Tensor:
    """Return the permutation that sorts `points` [n, ≤ 3] along the Z-order curve.

    Points that are close in space are mostly close in this order.
    """
    sample = points[:: 1 + len(points) // 2000].sort(0)[0]
    low = sample[len(sample) // 100]
    high = sample[-1 - len(sample) // 100]
    extent = (high - low).max().clamp(min=1e-30)
    # Ten bits, with a margin beyond the percentiles.
    cells = ((points - low) * (900 / extent) + 60).clamp(0, 1023).long()
    for shift, mask in ((16, 0x30000FF), (8, 0x300F00F), (4, 0x30C30C3), (2, 0x9249249)):
        cells = (cells | cells << shift) & mask
    return stable_argsort((cells << enumerate_rows(cells.T)).sum(1))
