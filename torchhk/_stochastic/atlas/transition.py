"""The step that may overshoot a cell, and the base class of the atlases that use it.

A step is integrated in one chart, regardless of the facets of its cell. Before the next step, a walker that has left
its cell makes a transition: it is mapped affinely into the neighbour's frame, and projected onto that chart.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..._geometry.cloud.chart_metric import dot, evaluate_heights
from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows
from ..drift import add_drift_term, compute_velocity, limit_time_step, project_to_chart_tangents
from ..rng import sample_normals
from ..sde import (
    compute_brownian_increment,
    compute_iterated_integrals,
    count_runge_kutta_normals,
    integrate_euler,
    integrate_runge_kutta,
    project_onto_chart,
    reflect_into_ball,
    select_vector,
)
from ..state import (
    Scheme,
    State,
    accumulate_potential,
    find_maximum,
    group_columns,
    read_columns,
    read_heights,
    subtract_step_time,
)
from .base import Atlas, StepFunction

CATCH_UP_STEP_FRACTION = 1 / 16  # of the time step, for a walker far outside its cell while its chart catches up
MAX_PROJECTION_RADIUS = 3  # in units of a chart's reach: only a diverging projection gets this far
BOUNDARY_STEP_DIVISOR = 12  # of the step length at an absorbing boundary, whose crossings are seen only at the steps
INSIDE_TOLERANCE = 1e-4  # in square roots of the mean time step: a walker this far outside its cell counts as inside


class TransitionTables(NamedTuple):
    """The lookup tables of `step_overshooting`, for M cells with K facets each, in charts with d + n coordinates.

    Facet k of a cell is the plane normal · u = offset. Crossing it leads to the cell `targets[k]`, whose frame is
    reached by the affine map `maps[k]`. A reflecting facet leads back to its own cell, and an absorbing one to -1.
    """

    time_step: Tensor  # [M, 2] the time step, and the overshoot up to which a walker takes a full step
    reach: Tensor  # [M] the distance from its origin up to which a chart is valid
    heights: Tensor  # [M, n · terms]
    facets: Tensor  # [M, K · (d + 1)] unit normals and offsets, in float32 or as packed pairs of bfloat16
    maps: Tensor  # [M · K, (d + n) · (d + n + 1)]
    targets: Tensor  # [M · K] int32
    potential: Tensor | None  # [M]
    axes: Tensor | None = None  # [M, d + n, D] of the frames, if there is a drift


def apply_transition(tables: TransitionTables, state: State) -> tuple[State, Tensor]:
    """Move each live walker that has left its cell across the facet that it is farthest beyond.

    The bridge endpoint is rotated with the frame, which preserves its length only between flat charts.

    Returns:
        The walkers, and their [W] distances beyond that facet, which are not positive inside the cell.
    """
    u = state.u
    dim = len(u)
    planes = group_columns(read_columns(tables.facets, state.chart), dim + 1)
    facet_index, overshoot = find_maximum([dot(plane, u) - plane[-1] for plane in planes])
    is_outside = (overshoot > 1e-30) & (state.remaining_time.float() > -torch.inf)
    facet_row = state.chart * len(planes) + facet_index
    target = torch.where(is_outside, gather_rows(tables.targets, facet_row), state.chart)
    is_absorbed = target < 0

    point = u + evaluate_heights(read_heights(tables.heights, state.chart, dim), u)
    affine_map = group_columns(read_columns(tables.maps, facet_row), len(point) + 1)
    chart = torch.where(is_absorbed, state.chart, target)
    crosses = is_outside & ~is_absorbed
    heights = read_heights(tables.heights, chart, dim)
    mapped_u = project_onto_chart(heights, [dot(row, point) + row[-1] for row in affine_map], 1)
    if heights:
        mapped_u = reflect_into_ball(mapped_u, MAX_PROJECTION_RADIUS * gather_rows(tables.reach, chart))
    u = select_vector(crosses, mapped_u, u)

    endpoint = state.bridge_endpoint
    if endpoint:
        endpoint = select_vector(crosses, [dot(row, endpoint) for row in affine_map], endpoint)
    remaining_time = subtract_step_time(state.remaining_time, torch.zeros_like(overshoot), is_absorbed)
    return state._replace(chart=chart, remaining_time=remaining_time, u=u, bridge_endpoint=endpoint), overshoot


def is_out_of_reach(reach: Tensor, state: State) -> Tensor:
    """Return a bool mask [W] of the walkers that are farther from their chart's origin than its [M] `reach`."""
    return dot(state.u, state.u) > gather_rows(reach, state.chart).square()


def step_overshooting(scheme: Scheme, tables: TransitionTables, state: State, seeds: Tensor) -> State:
    """Change chart where needed, then advance each walker by its chart's time step or by its remaining time.

    If charts change only by relocation, a walker beyond the reach of its chart does not move until it is relocated.
    """
    has_arrived: Tensor | bool = True
    if scheme.has_transitions:
        state, overshoot = apply_transition(tables, state)
        h, max_overshoot = read_columns(tables.time_step, state.chart)
        has_arrived = overshoot <= max_overshoot
        h = torch.where(overshoot <= max_overshoot, h, h * CATCH_UP_STEP_FRACTION)
    else:
        h = read_columns(tables.time_step, state.chart)[0].masked_fill(is_out_of_reach(tables.reach, state), 0)

    chart, u = state.chart, state.u
    dim = len(u)
    heights = read_heights(tables.heights, chart, dim) if scheme.is_curved else []
    velocity = [] if tables.axes is None else compute_velocity(tables.axes, heights, chart, u, state.drift[0])
    available_time = state.remaining_time.float().clamp(min=0)
    h = torch.minimum(limit_time_step(h, velocity) if velocity else h, available_time)

    use_runge_kutta = scheme.use_runge_kutta and len(heights) > 0  # on a flat chart, the Euler step is exact
    normals = sample_normals(state.keys, seeds, count_runge_kutta_normals(dim) if use_runge_kutta else dim)
    increment, endpoint = compute_brownian_increment(normals[:dim], h, available_time, state.bridge_endpoint)
    increment = add_drift_term(increment, h, velocity)
    if use_runge_kutta:
        u = integrate_runge_kutta(heights, u, h, increment, compute_iterated_integrals(h, increment, normals[dim:]))
    else:
        u = integrate_euler(heights, u, h, increment)
    return state._replace(
        u=u,
        bridge_endpoint=endpoint,
        potential_integral=accumulate_potential(state.potential_integral, tables.potential, chart, h, has_arrived),
        remaining_time=state.remaining_time - h,
        elapsed_time=[time + h for time in state.elapsed_time],
    )


class TransitionAtlas(Atlas):
    """An atlas whose walkers may overshoot their cells, and change chart after each step."""

    tables: TransitionTables
    max_final_transitions: int  # that move a walker which has stopped into the cell that contains it

    @property
    @abstractmethod
    def axes(self) -> Tensor:
        """[M, d + n, D] the frames of the charts, in float32."""

    def get_step_function(self, scheme: Scheme) -> StepFunction:
        tables = self.tables._replace(axes=self.axes) if scheme.has_drift else self.tables
        return step_overshooting, (scheme, tables)

    def project_to_tangent_spaces(self, chart: Tensor, u: Tensor, vectors: Tensor) -> Tensor:
        heights = read_heights(self.tables.heights, chart, self.dim)
        return project_to_chart_tangents(gather_rows(self.axes, chart), heights, list(u.T), vectors)

    def complete_transitions(self, state: State) -> State:
        batch = state  # the walkers that may still be outside their cells
        batch_indices = enumerate_rows(state.chart)
        for _ in range(self.max_final_transitions):
            batch, overshoot = apply_transition(self.tables, batch)
            state = batch if len(batch_indices) == len(state.chart) else state.index_copy_(batch_indices, batch)
            outside = find_nonzero(
                (overshoot > INSIDE_TOLERANCE / math.sqrt(self.mean_step_rate)) & (batch.remaining_time > -math.inf)
            )
            if len(outside) == 0:
                break
            batch_indices = batch_indices[outside]
            batch = batch.select(outside)
        return state

    def _grade_from_boundary(
        self, step_lengths: Tensor, edges: Tensor, edge_lengths: Tensor, on_boundary: Tensor
    ) -> Tensor:
        """Shorten `step_lengths` at an absorbing boundary, and limit their slope along the [2, E] `edges`."""
        is_absorbing = on_boundary & self.problem.absorbs
        step_lengths = torch.where(is_absorbing, step_lengths / BOUNDARY_STEP_DIVISOR, step_lengths)
        return self._grade_step_lengths(step_lengths, edges, edge_lengths)

    def _build_time_step_table(self, step_lengths: Tensor, near_boundary: Tensor) -> Tensor:
        """Return the [M, 2] `TransitionTables.time_step`: length² / 2, and an allowed overshoot of length / 2.

        Near an absorbing boundary no overshoot is allowed. With a fixed step and no such boundary, any is.
        """
        max_overshoot = step_lengths * ~(near_boundary & self.problem.absorbs) / 2
        if self.fixed_step is not None and not self.problem.absorbs:
            max_overshoot = torch.full_like(max_overshoot, torch.inf)
        return torch.stack([step_lengths.square() / 2, max_overshoot], 1).float()
