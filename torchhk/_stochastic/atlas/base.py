"""The interface between the simulator and a set of charts, and the step lengths that all atlases share.

An atlas has M charts, each of which owns one cell. A walker is a chart index and d coordinates u in that chart. The
length of a step is its standard deviation along one axis, sqrt(2 · time step).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._geometry.mesh.triangulation import grade_sizes
from ..._geometry.problem import Problem
from ..._geometry.sources import Sources
from ..._util.compiler import count_operations
from ..._util.tensors import enumerate_rows, gather_rows
from ...settings import Settings, WalkSettings
from ..rng import hash_int32
from ..state import Scheme, State
from ..stratification import CellOrdering

# A walk that is observed only at its steps is absorbed as if the boundary were this many step lengths farther away
# (Siegmund's correction), so absorbing facets are shifted inwards by as much.
BOUNDARY_SHIFT = 0.5826
FLAT_STEP_LENGTH = 1.5  # in sample spacings, where a surface is flat
SHARP_STEP_LENGTH = 0.3  # in sample spacings, where the angle defect is one radian or more
MAX_STEP_LENGTH_SLOPE = 0.25  # the change of the step length per unit of distance
GRADING_ITERATIONS = 3  # each propagates that limit along further edges
STEPS_PER_RELOCATION = 100  # T_δ / h_s on the paper's sphere
ON_BOUNDARY_TOLERANCE = 1e-3  # in cell widths: positions are stored rounded, so a source this close is on the boundary

# A step function, and its arguments before the state and the seeds.
StepFunction = tuple[Callable[..., State], tuple[Any, ...]]


def get_relocation_time(problem: Problem, settings: WalkSettings) -> float | None:
    """Return the time between relocations, the paper's T_δ, or None if charts change with every step."""
    if settings.jump is not None:
        return settings.jump / problem.domain.samples.scale**2
    return 2 * problem.mean_spacing**2 if settings.lookup == "faiss" else None


def compute_surface_step_lengths(angle_defects: Tensor) -> Tensor:
    """Return [M] step lengths in sample spacings, proportional to 1 / sqrt of the [M] absolute `angle_defects`."""
    return (SHARP_STEP_LENGTH * angle_defects.rsqrt()).clamp(SHARP_STEP_LENGTH, FLAT_STEP_LENGTH)


def _copy_axes(vectors: Tensor) -> list[Tensor]:
    """Return the columns of [W, d] `vectors` as d contiguous tensors."""
    return [axis.clone(memory_format=torch.contiguous_format) for axis in vectors.T]


class Atlas(ABC):
    """Charts whose cells tile a domain."""

    time_step: Tensor  # [M] the duration of a step in each cell
    volume: Tensor  # [M] of each cell
    nodes: Tensor  # [M] one node in each cell
    interpolation_time: (
        float  # interpolation at the nodes spreads walkers as much as this diffusion time, in squared spacings
    )

    supports_stratification = False  # whether the step transports `State.bridge_endpoint` isometrically
    stops_at_facets = False  # whether a step ends at a facet, and stores `State.remaining_increment`

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem = problem
        self.domain = problem.domain
        self.settings = settings.walk
        self.show_progress = settings.progress
        self.dim = self.domain.dim  # the number of a walker's coordinates
        self.relocation_time = get_relocation_time(problem, settings.walk)
        self.fixed_step: float | None = None  # the time step, if it is the same in all cells
        if settings.walk.step:
            self.fixed_step = settings.walk.step / self.domain.samples.scale**2
        elif self.relocation_time is not None:
            self.fixed_step = settings.walk.step_scale * self.relocation_time / STEPS_PER_RELOCATION

    # Coordinates

    @abstractmethod
    def locate_sources(self, sources: Sources, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [S, W] charts and [S, W, d] coordinates of walkers at `sources`, given [S, W] `uniforms`."""

    @abstractmethod
    def sample_cells(self, chart: Tensor, uniforms: Tensor) -> Tensor:
        """Return [B, d] coordinates that are spread over the cells of the [B] `chart`, given [B, d] `uniforms`."""

    @abstractmethod
    def compute_positions(self, chart: Tensor, u: Tensor) -> Tensor:
        """Return the [B, D] ambient positions of the [B, d] coordinates `u`."""

    @abstractmethod
    def compute_interpolation_weights(self, chart: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [B, c] nodes that interpolate at each walker, and their weights."""

    @abstractmethod
    def project_to_boundary(self, chart: Tensor, u: Tensor) -> Tensor:
        """Return the [B, d] coordinates of the nearest point on the boundary facet of each cell that has one."""

    def project_to_tangent_spaces(self, chart: Tensor, u: Tensor, vectors: Tensor) -> Tensor:
        """Project [B, D] `vectors` to the walkers' tangent spaces. Without tangent spaces they are unchanged."""
        return vectors

    def is_on_dirichlet_boundary(self, sources: Sources) -> Tensor:
        """Return a bool mask [S] of the sources that lie on an absorbing boundary."""
        if not self.problem.absorbs and self.problem.dirichlet_mask is None:
            return torch.zeros_like(sources.nearest, dtype=torch.bool)
        return (self.problem.equation.dirichlet_mask[sources.nodes] | (sources.weights < ON_BOUNDARY_TOLERANCE)).all(1)

    def get_component_labels(self) -> Tensor:
        """Return the [M] connected component of each cell."""
        return gather_rows(self.problem.graph.components, self.nodes)

    @cached_property
    def potential(self) -> Tensor | None:
        """[M] the potential V in each cell, in float32."""
        return None if self.problem.potential is None else gather_rows(self.problem.potential, self.nodes).float()

    @property
    def cell_ordering(self) -> CellOrdering:
        """The order of the cells. Only an atlas that `supports_stratification` has one."""
        raise NotImplementedError

    # Steps

    @property
    def scheme(self) -> Scheme:
        """The scheme of a step on curved charts without a drift."""
        return Scheme(use_runge_kutta=self.settings.integrator == "srk", has_transitions=self.relocation_time is None)

    @abstractmethod
    def get_step_function(self, scheme: Scheme) -> StepFunction:
        """Return the function that takes a step, and its arguments before the state and the seeds."""

    def create_state(self, chart: Tensor, u: Tensor, remaining_time: Tensor) -> State:
        """Return new walkers in the [W] `chart`, at the [W, d] coordinates `u`, with the [W] `remaining_time`."""
        zeros = torch.zeros_like(u)
        chart = chart.to(torch.int32, copy=True)
        return State(
            chart,
            remaining_time.clone(),
            keys=hash_int32(enumerate_rows(chart).int()),
            u=_copy_axes(u),
            bridge_endpoint=_copy_axes(zeros) if self.supports_stratification else [],
            remaining_increment=_copy_axes(zeros) if self.stops_at_facets else [],
            potential_integral=[] if self.problem.potential is None else _copy_axes(u.new_zeros(len(u), 2)),
            elapsed_time=[],
            drift=[],
        )

    def complete_transitions(self, state: State) -> State:
        """Move walkers that have stopped outside their cells to the charts that contain them."""
        return state

    def _grade_step_lengths(self, step_lengths: Tensor, edges: Tensor, edge_lengths: Tensor) -> Tensor:
        """Limit the slope of `step_lengths` along the [2, E] `edges`, and apply the settings for the step."""
        if self.fixed_step is not None:
            return torch.full_like(step_lengths, (2 * self.fixed_step) ** 0.5)
        graded_lengths = grade_sizes(step_lengths, edges, MAX_STEP_LENGTH_SLOPE * edge_lengths, GRADING_ITERATIONS)
        return graded_lengths * self.settings.step_scale**0.5

    # Cost

    @cached_property
    def step_operation_count(self) -> int:
        """The number of tensor operations in one eager step, to which its time is proportional."""
        zeros = self.time_step.new_zeros(self.scheme.count_seeds(self.dim))
        state = self.create_state(zeros, zeros[:, None].expand(-1, self.dim), zeros.double())
        step, tables = self.get_step_function(self.scheme)
        return count_operations(step, *tables, state, state.keys)

    @cached_property
    def cell_step_rates(self) -> Tensor:
        """[M] steps per unit time in each cell."""
        return self.time_step.double().reciprocal()

    @cached_property
    def mean_step_rate(self) -> float:
        """Steps per unit time, averaged over the domain."""
        return float(self.volume @ self.cell_step_rates / self.volume.sum())

    @cached_property
    def min_time_step(self) -> float:
        return float(self.time_step.min())

    # Relocation, which only an atlas with a `relocation_time` implements

    def build_relocator(self, state: State, compiled: bool) -> Callable[[State, bool], State]:
        """Return a function that relocates walkers with the layout of `state`.

        It moves all walkers if its second argument is true, and otherwise those beyond the reach of their charts.
        """
        raise NotImplementedError

    @property
    def relocation_synchronises(self) -> bool:
        """Whether a relocation reads device values on the host."""
        raise NotImplementedError

    @property
    def steps_within_reach(self) -> float:
        """The number of steps that a walker typically takes before it is beyond the reach of its chart."""
        raise NotImplementedError
