"""Restriction of a curve's neighbour lists to their own turn, where the curve passes close to itself.

On one arc, the chord between two samples is parallel to the mean of their tangents. A neighbour is on another turn if
the two tangents are parallel and the chord is not. From the nearest such neighbour on, only those on the arc are kept.
At a corner or a junction the tangents differ, so nothing is cut.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..._util.tensors import find_nonzero, gather_rows, map_blocks
from ..segments import Segments
from .neighbourhoods import move_padding_last

MIN_ALIGNED_COSINE = 0.98  # of two tangents, or two successive chords, that count as parallel
MAX_ARC_SINE = 0.1  # between a chord and the mean of its tangents. It is 0 on a circle, and grows with torsion.
MIN_SMOOTH_FRACTION = 0.8  # of the points must be in line with their two nearest. With noise, chords are no tangents.
TURN_SEARCH_FACTOR = 12  # this many times k neighbours are searched for k on one turn


def compute_chord_tangents(points: Tensor, shapes: Segments, neighbours: Tensor) -> Tensor:
    """Return the directions [n, D] to the nearest of the `neighbours` [n, k], or zeros at junctions and with noise."""
    directions = normalize(gather_rows(points, neighbours[:, 1:3]) - points[:, None], dim=2)
    is_straight = directions.prod(1).sum(1).abs() > MIN_ALIGNED_COSINE
    is_smooth = shapes.mean(is_straight) > MIN_SMOOTH_FRACTION
    tangents = directions[:, 0] * (is_straight & shapes.broadcast(is_smooth))[:, None]
    # A point beside a gap may have one of its two nearest on another turn, so it takes the tangent of the nearest.
    return torch.where(is_straight[:, None], tangents, gather_rows(tangents, neighbours[:, 1]))


def _drop_other_turns(points: Tensor, tangents: Tensor, neighbours: Tensor) -> Tensor:
    """Replace the `neighbours` [M, k] that lie on another turn by padding, given the `tangents` [n, D]."""

    def restrict_block(block: Tensor) -> Tensor:
        tangent, other = gather_rows(tangents, block[:, :1]), gather_rows(tangents, block)
        cosines = (tangent * other).sum(2)
        mean_tangents = normalize(tangent + other * cosines.sign()[:, :, None], dim=2)
        chords = gather_rows(points, block) - gather_rows(points, block[:, :1])
        squared_lengths = chords.square().sum(2)
        squared_offsets = squared_lengths - (chords * mean_tangents).sum(2).square()
        # Slight noise tilts a short chord, but moves no neighbour sideways by the distance of the nearest.
        is_off_arc = squared_offsets > (MAX_ARC_SINE**2 * squared_lengths).maximum(squared_lengths[:, 1:2])
        is_across = 2 * squared_offsets > squared_lengths
        has_reached_turn = (is_off_arc & is_across & (cosines.abs() > MIN_ALIGNED_COSINE)).cummax(1)[0]
        return move_padding_last(torch.where(is_off_arc & has_reached_turn, block[:, :1], block))

    return map_blocks(restrict_block, neighbours, width=neighbours.shape[1] * points.shape[1])


def restrict_to_turn(
    points: Tensor, tangents: Tensor, nearest: Tensor, query: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Return the lists `nearest` [M, k] without the points of other turns, given the `tangents` [n, D].

    A list that loses entries is refilled by `query(rows, count)`, or a gap in it would pass for an end of the curve.
    """
    k = nearest.shape[1]
    neighbours = _drop_other_turns(points, tangents, nearest)
    if len(shortened := find_nonzero((neighbours != nearest).any(1))):
        neighbours[shortened] = map_blocks(
            lambda rows: _drop_other_turns(points, tangents, query(rows, TURN_SEARCH_FACTOR * k))[:, :k],
            nearest[shortened, 0],
            width=TURN_SEARCH_FACTOR * k * points.shape[1],
        )
    return neighbours
