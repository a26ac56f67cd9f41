"""The step on the glued charts of a surface, which traces a Brownian increment from cell to cell, one facet at a time.

Two cells need not agree about the length of their common facet. A walker is mapped to the same fraction along it, and
its direction is refracted by Snell's law, with the two lengths as refractive indices. That map preserves phase volume,
so the uniform measure is stationary however poor the fit. Only walkers at grazing incidence are totally reflected,
which hardly slows the diffusion.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._geometry.cloud.chart_metric import ChartMetric, Vector, add_scaled, dot
from ..drift import add_drift_term, compute_velocity, limit_time_step
from ..rng import sample_normals
from ..sde import compute_brownian_increment, integrate_segment, select_vector
from ..state import (
    Scheme,
    State,
    accumulate_potential,
    find_maximum,
    group_columns,
    read_columns,
    subtract_step_time,
    unpack_fixed_point,
)
from .jump import JumpTable, compute_proposal_interval, propose_jump

# Of one cell. Dropping a facet distorts the cell behind it, and one random cell in 20,000 has more than this.
MAX_FACETS = 12
MAX_LENGTH_RATIO = 8  # between the two lengths of a glued facet
MIN_FACET_DISTANCE = 1e-3  # over the facet's distance from the centroid, so that every segment makes progress


class FacetTables(NamedTuple):
    """The lookup tables of `step_glued` for M cells.

    The coordinates of a cell have their origin at its centroid, and a norm of at most 1. A facet is the line
    pole · u = 1.

    A row of `cells` holds the poles of the facets, the time step, the coordinate units per unit of length, and the
    height coefficients. A row of `facets` holds the fields of a `Facet`, and in its last word the cell behind the
    facet: the same cell if it reflects, and -1 if it absorbs.
    """

    cells: Tensor  # [M, MAX_FACETS + 1 + 3 n] packed pairs of bfloat16
    facets: Tensor  # [M · MAX_FACETS, 7] packed pairs of fixed-point numbers
    jumps: JumpTable | None  # for the conductance that the facets do not carry
    potential: Tensor | None  # [M]
    axes: Tensor | None = None  # [M, 2 + n, D] of the frames, if there is a drift


class Facet(NamedTuple):
    """One facet for each walker, in its own cell and in the next. Directions are in orthonormal frames."""

    direction: Vector  # counterclockwise
    midpoint_offset: Tensor  # direction · u at the midpoint
    half_extent: Tensor  # the change of direction · u from the midpoint to the end
    next_direction: Vector  # towards the same end
    next_midpoint: Vector
    next_half_edge: Vector  # from the midpoint to that end
    length_ratio: Tensor  # the length in this cell over that in the next; negative if it runs clockwise there

    @classmethod
    def from_table(cls, table: Tensor, rows: Tensor) -> "Facet":
        """Read the [W] `rows` of `FacetTables.facets`."""
        row = read_columns(table, rows, unpack_fixed_point)
        return cls(row[:2], row[2], row[3], row[4:6], row[6:8], row[8:10], row[10] * MAX_LENGTH_RATIO)


def _rotate_left(direction: Vector) -> Vector:
    """Rotate by 90°, which turns the counterclockwise direction of a facet into its inward normal."""
    return [-direction[1], direction[0]]


def _find_first_facet(poles: list[Vector], u: Vector, displacement: Vector) -> tuple[Tensor, Tensor]:
    """Return the first facet on the segment from `u` to `u + displacement`, and the fraction of the segment before it.

    That fraction is the minimum of (1 - pole · u) / (pole · displacement) over the facets ahead, and at most 1.
    """
    inverse_fractions = [dot(pole, displacement) / (1 - dot(pole, u)).clamp(min=MIN_FACET_DISTANCE) for pole in poles]
    facet_index, inverse_fraction = find_maximum(inverse_fractions)
    return facet_index, inverse_fraction.clamp(min=1).reciprocal()


def _refract(
    facet: Facet, u: Vector, increment: Vector, bridge_endpoint: Vector
) -> tuple[Tensor, Vector, Vector, Vector]:
    """Transmit or reflect walkers at a facet of lengths a and b, by a · sin(incidence) = b · sin(refraction).

    Returns:
        Whether each walker is transmitted, and its new `u`, `increment` and `bridge_endpoint`. The endpoint is only
        unfolded, not refracted.
    """
    tangential = dot(increment, facet.direction)
    squared_length = dot(increment, increment)
    refracted_tangential = tangential * facet.length_ratio.abs()
    is_transmitted = refracted_tangential.square() < squared_length
    tangential = torch.where(is_transmitted, refracted_tangential, tangential)
    perpendicular = (squared_length - tangential.square()).clamp(min=0).sqrt()
    tangent = select_vector(is_transmitted, facet.next_direction, facet.direction)
    normal = _rotate_left(select_vector(is_transmitted & (facet.length_ratio < 0), [-x for x in tangent], tangent))

    def compose_vector(tangential: Tensor, perpendicular: Tensor) -> Vector:
        return [tangential * t + perpendicular * n for t, n in zip(tangent, normal)]

    fraction = ((dot(u, facet.direction) - facet.midpoint_offset) / facet.half_extent).clamp(-1, 1)
    next_u = select_vector(is_transmitted, add_scaled(facet.next_midpoint, fraction, facet.next_half_edge), u)
    next_increment = compose_vector(tangential, perpendicular)
    next_endpoint = compose_vector(
        dot(bridge_endpoint, facet.direction), -dot(bridge_endpoint, _rotate_left(facet.direction))
    )
    return is_transmitted, next_u, next_increment, next_endpoint


def step_glued(scheme: Scheme, tables: FacetTables, state: State, seeds: Tensor) -> State:
    """Draw an increment for each walker that has none remaining, and integrate it as far as the first facet."""
    chart, u = state.chart, state.u
    row = read_columns(tables.cells, chart)
    poles = group_columns(row[: 2 * MAX_FACETS], 2)
    time_step, coordinate_scale = row[2 * MAX_FACETS : 2 * MAX_FACETS + 2]
    heights = group_columns(row[2 * MAX_FACETS + 2 :], 6) if scheme.is_curved else []
    velocity = [] if tables.axes is None else compute_velocity(tables.axes, heights, chart, u, state.drift[0])
    if velocity:
        time_step = limit_time_step(time_step, velocity)
        if tables.jumps is not None:
            time_step = time_step.minimum(compute_proposal_interval(tables.jumps, state))

    # Draw the increments. A walker that still has one takes h = 0, and so adds nothing to it.
    starts_increment = dot(state.remaining_increment, state.remaining_increment) == 0
    available_time = state.remaining_time.float().clamp(min=0)
    h = torch.where(starts_increment, torch.minimum(time_step, available_time), 0)
    increment, endpoint = compute_brownian_increment(
        sample_normals(state.keys, seeds, 2), h, available_time, state.bridge_endpoint
    )
    increment = add_scaled(state.remaining_increment, 1, add_drift_term(increment, h, velocity))
    potential_integral = accumulate_potential(state.potential_integral, tables.potential, chart, h, starts_increment)

    # Integrate up to the first facet.
    metric = ChartMetric(heights, u)
    scaled_increment = [x * coordinate_scale for x in increment]
    displacement = [math.sqrt(2) * x for x in metric.apply_root(scaled_increment)]
    facet_index, fraction = _find_first_facet(poles, u, displacement)
    displacement = [x * fraction for x in displacement]
    increment = [x * (1 - fraction) for x in increment]
    u = integrate_segment(scheme.use_runge_kutta, metric, [x * fraction for x in scaled_increment], displacement)

    # Cross that facet, or reflect from it.
    hits_facet = fraction < 1
    facet_row = chart * MAX_FACETS + facet_index
    is_transmitted, next_u, increment, next_endpoint = _refract(
        Facet.from_table(tables.facets, facet_row), u, increment, endpoint
    )
    target = torch.where(hits_facet & is_transmitted, tables.facets[facet_row.clamp(min=0), -1], chart)
    is_absorbed = target < 0
    state = state._replace(
        chart=torch.where(is_absorbed, chart, target),
        remaining_time=subtract_step_time(state.remaining_time, h, is_absorbed),
        u=select_vector(hits_facet, next_u, u),
        bridge_endpoint=select_vector(hits_facet, next_endpoint, endpoint),
        remaining_increment=[x.masked_fill(is_absorbed, 0) for x in increment],
        potential_integral=potential_integral,
        elapsed_time=[time + h for time in state.elapsed_time],
    )
    if tables.jumps is None:
        return state
    # One jump is proposed for each increment, when that is complete.
    completed_time = torch.where(starts_increment, h, time_step * (state.remaining_time > 0)) * ~hits_facet
    return propose_jump(tables.jumps, state, completed_time, seeds)
