"""Neighbour lists that reach across scan lines, where the nearest neighbours of a surface's sample lie on one line.

Each row of a neighbour list starts with its own point, and is padded with it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.tensors import enumerate_rows, gather_rows, iterate_blocks
from ..segments import Segments

MIN_SCAN_LINE_NEIGHBOURS = 12  # shorter lists are not tested for scan lines
RETAINED_NEIGHBOURS = 5  # a list that reaches across scan lines keeps this many of its nearest entries
MIN_ALONG_LINE_COSINE = 0.77  # of the angle between a neighbour on a scan line and the line, which may be an arc
MAX_ACROSS_LINE_COSINE = 0.57  # the same for a neighbour off the line
MIN_ON_LINE_FRACTION = 0.15  # of the neighbours off a point's line must lie on lines themselves


def _compute_offsets(points: Tensor, neighbours: Tensor) -> Tensor:
    return gather_rows(points, neighbours) - gather_rows(points, neighbours[:, :1])


def move_padding_last(neighbours: Tensor) -> Tensor:
    """Move the padding in each row of `neighbours` [M, k] to the end, keeping the order of the other entries."""
    others = neighbours[:, 1:]
    order = (others == neighbours[:, :1]).byte().argsort(stable=True)
    return torch.cat([neighbours[:, :1], others.gather(1, order)], 1)


def _compute_directions(points: Tensor, neighbours: Tensor) -> Tensor:
    return torch.nn.functional.normalize(_compute_offsets(points, neighbours).float(), dim=2)


class CrossLineNeighbours(NamedTuple):
    """The neighbour lists of the M points that lie on scan lines."""

    rows: Tensor  # [M]
    neighbours: Tensor  # [M, k]
    is_curve: Tensor  # [B] whether all points of the shape lie on lines that have no other line beside them


def find_cross_line_neighbours(
    points: Tensor, shapes: Segments, search: Callable[[Tensor, int], Tensor], neighbours: Tensor, dim: int
) -> CrossLineNeighbours:
    """Return the points whose `neighbours` lie on one scan line, and new lists that reach the lines on both sides.

    `search(rows, k)` returns the lists of the k nearest points. Only a surface (`dim` 2) has scan lines.
    """
    k = neighbours.shape[1]
    if dim != 2 or k < MIN_SCAN_LINE_NEIGHBOURS:
        return CrossLineNeighbours(neighbours[:0, 0], neighbours[:0], torch.zeros_like(shapes.sizes, dtype=torch.bool))
    axis_rank = k // 3  # the neighbour that defines the line's direction
    last_rank = 5 * k // 8  # the last neighbour that must lie on the line
    count_per_side = (k - RETAINED_NEIGHBOURS) // 2
    pending = _find_collinear_points(points, neighbours, axis_rank, last_rank)
    is_on_line = torch.zeros_like(neighbours[:, 0], dtype=torch.bool).index_fill_(0, pending, True)
    new_lists = [neighbours[:0]]
    for size, one_side_suffices in ((4 * k, False), (16 * k, True)):
        remaining = [pending[:0]]
        for block in iterate_blocks(len(pending), size * points.shape[1], neighbours.device):
            rows = pending[block]
            candidates = search(rows, size)
            ranks = enumerate_rows(candidates.T)
            directions = _compute_directions(points, candidates)
            is_off_line = (directions * directions[:, axis_rank, None]).sum(2).abs() < MAX_ACROSS_LINE_COSINE
            is_off_line &= ranks > last_rank
            is_off_line &= ranks < shapes.gather(shapes.sizes, rows)[:, None]  # a small shape's list ends in padding
            # Only other lines count, so an isolated wire is not joined to the ground, and a randomly collinear row is
            # unchanged.
            on_other_lines = (is_off_line & gather_rows(is_on_line, candidates)).sum(1, keepdim=True)
            is_off_line &= on_other_lines > MIN_ON_LINE_FRACTION * is_off_line.sum(1, keepdim=True)

            # The nearest point off the line defines which side is ahead.
            forward = directions.take_along_dim(is_off_line.byte().argmax(1)[:, None, None], 1)
            cosines = (directions * forward).sum(2)
            ahead = is_off_line & (cosines > 0.5)
            behind = is_off_line & (cosines < -0.5)
            nearest_ahead = ahead & (ahead.cumsum(1) <= count_per_side)
            nearest_behind = behind & (behind.cumsum(1) <= count_per_side)
            selected = nearest_ahead | nearest_behind | (ranks < RETAINED_NEIGHBOURS)
            is_done = ahead.any(1) & (behind.any(1) | one_side_suffices)
            new_lists.append(move_padding_last(torch.where(selected, candidates, candidates[:, :1]))[is_done, :k])
            remaining.append(rows[~is_done])
        pending = torch.cat(remaining)
    cross_line_lists = torch.cat(new_lists)
    return CrossLineNeighbours(cross_line_lists[:, 0], cross_line_lists, shapes.count_rows(pending) == shapes.sizes)


def _find_collinear_points(points: Tensor, neighbours: Tensor, axis_rank: int, last_rank: int) -> Tensor:
    """Return the points whose `neighbours` up to `last_rank` lie along the direction to the one at `axis_rank`."""
    candidates = enumerate_rows(neighbours)
    quick_ranks = [last_rank, last_rank - 1]  # these two rule out most points
    for ranks in (quick_ranks, list(range(axis_rank - 2, last_rank))):
        collinear = [candidates[:0]]
        for block in iterate_blocks(len(candidates), neighbours.shape[1] * points.shape[1], neighbours.device):
            rows = candidates[block]
            directions = _compute_directions(points, gather_rows(neighbours, rows)[:, [0, axis_rank, *ranks]])
            cosines = (directions[:, 2:] * directions[:, 1:2]).sum(2).abs()
            collinear.append(rows[(cosines > MIN_ALONG_LINE_COSINE).all(1)])
        candidates = torch.cat(collinear)
    return candidates
