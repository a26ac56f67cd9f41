"""Variance reduction by array-RQMC (L'Ecuyer, Lécot and Tuffin, 2008).

At intervals, the walkers of a replicate are sorted along a space-filling curve and grouped into antithetic pairs. The
pairs take consecutive points of a randomly shifted lattice as the sums of their next increments. The shift is redrawn
each time, so each single walker is still exactly a Brownian motion. Replicates are independent of each other, so their
variance gives a valid standard error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.search.kd_tree import compute_z_order
from .._util.tensors import draw_fixed_random, enumerate_rows, gather_rows, stable_argsort

# The generators of the lattice, which are badly approximable by fractions.
RADIUS_GENERATOR = math.sqrt(2) - 1
ANGLE_GENERATOR = (math.sqrt(5) - 1) / 2
MAX_SORTS = 16  # in one walk; more did not reduce the variance on real scans
WALKERS_PER_SORT = 20  # a small replicate has no close pairs, so it is sorted less often
MIN_STEPS_PER_SORT = 2  # so that walkers have moved before they are sorted again


class CellOrdering(NamedTuple):
    """The order and the approximate frames of the M cells of a surface."""

    rank: Tensor  # [M] the index of each cell along a Z-order curve
    axes: Tensor  # [M, 2, ≤ 3] its tangent frame

    @classmethod
    def from_frames(cls, centres: Tensor, axes: Tensor) -> "CellOrdering":
        """Order cells with [M, D] `centres` and [M, 2, D] `axes`, after a random projection to R³ if D > 3."""
        if centres.shape[1] > 3:
            projection = draw_fixed_random(centres.shape[1], 3, device=centres.device, normal=True)
            centres = centres @ projection
            axes = axes @ projection.to(axes)
        return cls(stable_argsort(compute_z_order(centres)), axes.float())


class Replicates(NamedTuple):
    """A partition of W walkers into independent replicates."""

    labels: Tensor  # [W] the replicate of each walker, numbered from 0
    reference_chart: Tensor  # [W] a chart that is the same for all walkers of a replicate
    size: int  # walkers per replicate

    def count_sorts(self, duration: float, total_duration: float, step_rate: float) -> int:
        """Return how often to sort during `duration`, in a walk of `total_duration` at `step_rate` steps per time."""
        max_sorts = min(MAX_SORTS, self.size / WALKERS_PER_SORT) * duration / total_duration
        return max(1, round(min(max_sorts, duration * step_rate / MIN_STEPS_PER_SORT)))

    def draw_normals(self, ordering: CellOrdering, chart: Tensor, alive: Tensor, generator: torch.Generator) -> Tensor:
        """Return [W, 2] stratified standard normal vectors, in the frames of the walkers' charts.

        With a replicate's shifts s and the lattice generators (α, β), pair p has the radius
        sqrt(-2 ln(1 - frac(s₀ + p α))), and the angle 2π (s₁ + p β / 2) in the frame of the reference chart. The second
        walker of the pair adds π to that angle.
        """
        order = stable_argsort((2 * self.labels + alive) * len(ordering.rank) + gather_rows(ordering.rank, chart))
        rank = torch.empty_like(order).index_copy_(0, order, enumerate_rows(order))
        shifts = torch.rand(2, len(chart), generator=generator, device=chart.device, dtype=torch.float64)
        pair_index = (rank >> 1).double()
        index_in_pair = rank & 1
        radius_quantile = (gather_rows(shifts[0], self.labels) + pair_index * RADIUS_GENERATOR).frac_()
        turns = (
            (gather_rows(shifts[1], self.labels) + (pair_index * ANGLE_GENERATOR + index_in_pair) / 2).frac_().float()
        )
        radius = (1 - radius_quantile).float().log_().mul_(-2).sqrt_()

        # Find the rotation or reflection that best maps the reference frame to each walker's frame.
        walker_axes = gather_rows(ordering.axes, chart).permute(1, 2, 0)
        reference_axes = gather_rows(ordering.axes, self.reference_chart).permute(1, 2, 0)
        (a, b), (c, d) = (walker_axes.contiguous()[:, None] * reference_axes.contiguous()).sum(2)
        orientation = torch.where(a * d < b * c, -1, 1)
        angle = torch.atan2(c - orientation * b, a + orientation * d) + orientation * (2 * math.pi) * turns
        return torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
