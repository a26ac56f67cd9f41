"""Quadratic charts between which walkers are projected: the paper's method, and the default for d ≠ 2.

By default a walker changes chart after each step, across the facets of the Voronoi cells. With a relocation time it
stays on one chart for that time, and is then relocated: to the chart of the nearest of all points if `lookup="faiss"`,
and across a few facets if `lookup="graph"`. A walker that passes the reach of its chart is relocated early.
"""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._geometry.cloud.charts import CLOSE_FIT_ROUGHNESS
from ..._geometry.problem import Problem
from ..._geometry.search.kd_tree import KdTree, query_approximate
from ..._geometry.search.neighbours import NeighbourSearch
from ..._util.compiler import compile_function
from ..._util.memory import check_memory
from ..._util.tensors import find_nonzero, gather_rows, is_host_device, iterate_blocks
from ...settings import Settings
from ..sde import reflect_into_ball, select_vector
from ..state import State, pack_pairs
from .base import BOUNDARY_SHIFT
from .quadratic import ChartFrames, QuadraticAtlas
from .transition import TransitionAtlas, TransitionTables, apply_transition, is_out_of_reach

STEP_TURNING_ANGLE = 0.2  # a step's length times |II|, the norm of its chart's second fundamental form
MAX_STEP_LENGTH = 0.8  # in sample spacings
MIN_STEP_LENGTH = 0.4  # in sample spacings; it is reduced for d > 2
MAX_SLOPE_CHANGE = 1.5  # times sqrt(d): the limit on the change of a chart's slope over its radius
RELOCATED_REACH_FRACTION = 0.9  # a relocation along the graph ends within this part of the reach, so steps resume
MAX_RELOCATION_TRANSITIONS = 6  # the facets that a relocation along the graph may cross

# Lengths in chart radii
HALF_WEIGHT_RESIDUAL = 0.015  # at this residual, a chart used between relocations gets half the slope and |II| limits
MIN_REACH = 1.5  # a chart is valid this far, or until its residual, growing like distance³, reaches `CLOSE_FIT`
TRANSITION_REACH = 4  # if charts change after every step, only a diverged walker gets this far
RELOCATION_MARGIN = 1.0  # a relocation ends this close to the new chart's sample, even beyond the shape's boundary
MAX_RECORDED_DISTANCE = 1.5  # a walker farther from the nearest point is relocated before it is recorded


def relocate(
    frames: ChartFrames, margin: Tensor, lookup: KdTree | Callable[[Tensor], Tensor], state: State, mask: Tensor
) -> State:
    """Move the walkers in the [W] `mask` to the chart of the point that `lookup` finds nearest to each position.

    A walker that is farther from that point than the chart's [M] `margin` has left the shape, and is reflected back.
    """
    positions = frames.compute_positions(state.chart, state.u)
    nearest = query_approximate(lookup, positions) if isinstance(lookup, KdTree) else lookup(positions)
    chart = frames.point_chart.index_select(0, nearest).to(torch.int32)
    u = reflect_into_ball(frames.project_positions(chart, positions, len(state.u)), margin[chart])
    return state._replace(chart=torch.where(mask, chart, state.chart), u=select_vector(mask, u, state.u))


class ProjectedAtlas(QuadraticAtlas, TransitionAtlas):
    """An atlas of quadratic charts of any dimension, whose transitions are projections."""

    max_final_transitions = 6

    def __init__(self, problem: Problem, settings: Settings) -> None:
        super().__init__(problem, settings)
        uses_graph = settings.walk.lookup == "graph"
        radius = self.charts.radius
        if self.relocation_time:
            max_reach = MIN_REACH if uses_graph else None  # a few transitions must be enough to relocate
            reach = radius * (CLOSE_FIT_ROUGHNESS / self.charts.roughness).pow(1 / 3).clamp(MIN_REACH, max_reach)
            fit_weight = self.charts.compute_fit_weight(HALF_WEIGHT_RESIDUAL)
        else:
            reach = TRANSITION_REACH * radius
            fit_weight = torch.ones_like(radius)
        self.charts = self.charts.clamp_derivatives(
            radius, slope=fit_weight, turn=MAX_SLOPE_CHANGE * self.dim**0.5 * fit_weight
        )
        self.margin = RELOCATION_MARGIN * radius.float()
        if uses_graph:
            self.volume = self.cells.volume
            self.tables = self._build_tables_with_facets(reach)
        elif problem.absorbs:
            raise ValueError("lookup='faiss' knows no boundary: use lookup='graph' with boundary='absorb'")
        else:
            self.volume = self.point_chart.bincount().double()
            self.tables = self._build_tables_without_facets(reach)
        self.time_step = self.tables.time_step[:, 0]

    # Tables

    def _build_tables_without_facets(self, reach: Tensor) -> TransitionTables:
        heights = self.frames.heights
        empty = heights.new_empty(len(heights), 0)
        step_lengths = (reach / 2).clamp(max=(2 * (self.fixed_step or 0)) ** 0.5)
        time_step = self._build_time_step_table(step_lengths, torch.zeros_like(step_lengths, dtype=torch.bool))
        return TransitionTables(time_step, reach.float(), heights, empty, empty, self.nodes.int(), self.potential)

    def _build_tables_with_facets(self, reach: Tensor) -> TransitionTables:
        """Tabulate the largest facets of each Voronoi cell. A boundary facet is the first of its cell."""
        cells = self.cells
        heights = self.frames.heights
        facet_count = max(2, 8 * (self.dim - 1))
        table_bytes = 5 * len(heights) * facet_count * (self.charts.frames.shape[1] + 1) ** 2
        check_memory("the charts", table_bytes, heights.device, "use fewer points")
        on_boundary = cells.robin > 0
        boundary_cells = find_nonzero(on_boundary)
        site_distances = cells.sites.norm(dim=1)
        step_lengths = self._compute_step_lengths(reach, site_distances, on_boundary)

        facet_indices, is_used = cells.select_largest_facets(facet_count)
        boundary_shift = BOUNDARY_SHIFT * step_lengths[boundary_cells] * self.problem.absorbs
        boundary_offsets = cells.clearance[boundary_cells] - boundary_shift
        boundary_planes = torch.cat([cells.outward[boundary_cells], boundary_offsets[:, None]], 1).float()
        bisectors = torch.cat([cells.sites / site_distances[:, None], site_distances[:, None] / 2], 1)
        facets = gather_rows(torch.cat([boundary_planes, bisectors]), facet_indices)
        facets[:, :, -1].masked_fill_(~is_used, 1e30)
        targets = gather_rows(torch.cat([boundary_cells, cells.edges[1]]), facet_indices)

        maps = self._compute_transition_maps(targets, boundary_cells, boundary_planes)
        if self.problem.absorbs:
            targets[boundary_cells, 0] = -1
        near_boundary = gather_rows(on_boundary, targets.clamp(min=0)).any(1) | on_boundary
        return TransitionTables(
            self._build_time_step_table(step_lengths, near_boundary),
            reach.float(),
            heights,
            # A facet only decides when to change chart. The change itself is exact, so three digits are enough.
            pack_pairs(facets.flatten(1).bfloat16()),
            maps.view(len(heights) * facet_count, -1),
            targets.flatten().int(),
            self.potential,
        )

    def _compute_step_lengths(self, reach: Tensor, site_distances: Tensor, on_boundary: Tensor) -> Tensor:
        """Return [M] step lengths that follow the curvature, within limits set by the spacing and the `reach`."""
        spacing = self.spacing
        min_lengths = MIN_STEP_LENGTH * spacing * min(1, 2 / self.dim) ** 2
        step_lengths = (STEP_TURNING_ANGLE / self.charts.second_form_norm).clamp(min_lengths, MAX_STEP_LENGTH * spacing)
        step_lengths = self._grade_from_boundary(step_lengths, self.cells.edges, site_distances.double(), on_boundary)
        return torch.minimum(step_lengths, reach / (2 * self.dim) ** 0.5)

    def _compute_transition_maps(self, targets: Tensor, boundary_cells: Tensor, boundary_planes: Tensor) -> Tensor:
        """Return the [M, K, d + n, d + n + 1] affine maps from each frame to those of its [M, K] `targets`.

        From the frame F at the origin o to F' at o', the map is x -> F' Fᵀ x + F' (o - o'). At a boundary facet
        n · u = c, given as one of the [B, d + 1] `boundary_planes`, it is the reflection u -> u - 2 (n · u - c) n.
        """
        frames, origins = self.charts.frames, self.charts.origin
        cell_count, facet_count = targets.shape
        dim = self.dim
        size = frames.shape[1]  # d + n
        maps = self.frames.heights.new_empty(cell_count, facet_count, size, size + 1)
        for rows in iterate_blocks(cell_count, facet_count * frames[0].numel(), frames.device):
            target_frames = gather_rows(frames, targets[rows])
            offsets = origins[rows, None] - gather_rows(origins, targets[rows])
            maps[rows, :, :, :size] = (target_frames.flatten(1, 2) @ frames[rows].mT).view(-1, facet_count, size, size)
            maps[rows, :, :, size] = (target_frames * offsets[:, :, None]).sum(3)
        normals = boundary_planes[:, :dim]
        maps[boundary_cells, 0, :dim, :dim] -= 2 * normals[:, :, None] * normals[:, None, :]
        maps[boundary_cells, 0, :dim, size] = 2 * normals * boundary_planes[:, dim:]
        return maps

    @cached_property
    def axes(self) -> Tensor:
        return self.charts.frames.float()

    # Relocation

    @cached_property
    def steps_within_reach(self) -> float:
        """The median of reach² / (2d · time step), the mean number of steps to exit a ball from its centre."""
        return float((self.tables.reach.square() / self.time_step).median()) / (2 * self.dim)

    @property
    def relocation_synchronises(self) -> bool:
        """Only the tensor k-d tree avoids that. A search in many coordinates checks its rounding on the host."""
        return self.settings.lookup == "faiss" and not isinstance(self.domain.search.tree, KdTree)

    def complete_transitions(self, state: State) -> State:
        """Make the pending transitions, if charts change by those, and relocate the walkers far from the shape."""
        if self.relocation_time:
            safe_distance = self.margin / 2  # a height that is followed far can leave the shape sooner
        else:
            state = super().complete_transitions(state)
            safe_distance = MAX_RECORDED_DISTANCE * self.margin
        indices = find_nonzero(is_out_of_reach(safe_distance, state) & (state.remaining_time > -torch.inf))
        if len(indices) == 0:
            return state
        candidates = state.select(indices)
        distances, neighbours = self.domain.search(self.frames.compute_positions(candidates.chart, candidates.u), 1)
        nearest = neighbours[:, 0]
        is_far = distances[:, 0] > MAX_RECORDED_DISTANCE * self.charts.radius[self.point_chart[nearest]]
        if not is_far.any():
            return state
        return state.index_copy_(indices, relocate(self.frames, self.margin, lambda _: nearest, candidates, is_far))

    def build_relocator(self, state: State, compiled: bool) -> Callable[[State, bool], State]:
        relocate_batch: Callable[[State, Tensor], State]
        relocate_subset: Callable[[State, Tensor], State]
        if self.settings.lookup == "faiss":
            relocate_batch = self._bind_search(self._batch_search, state, compiled)
            # For a few walkers, the k-d tree is much faster than FAISS.
            relocate_subset = self._bind_search(self.domain.search, state, compiled)
        else:
            relocate_batch = relocate_subset = self._relocate_along_graph

        def relocate_walkers(state: State, relocate_all: bool) -> State:
            mask = is_out_of_reach(self.tables.reach, state) | relocate_all
            if relocate_all or not is_host_device(mask.device):  # selecting a subset would synchronise with the device
                return relocate_batch(state, mask)
            indices = find_nonzero(mask)
            if len(indices) == 0:
                return state
            return state.clone().index_copy_(indices, relocate_subset(state.select(indices), mask[indices]))

        return relocate_walkers

    @cached_property
    def _batch_search(self) -> NeighbourSearch:
        """The search for the relocation of all walkers: FAISS on a CPU, and the domain's own search elsewhere."""
        points = self.domain.points
        return NeighbourSearch(points, faiss=True) if is_host_device(points.device) else self.domain.search

    def _bind_search(self, search: NeighbourSearch, state: State, compiled: bool) -> Callable[[State, Tensor], State]:
        """Return `relocate` as a function of the state and the mask. Only a tensor k-d tree can be compiled."""
        if not isinstance(search.tree, KdTree):
            return partial(relocate, self.frames, self.margin, lambda positions: search(positions, 1)[1][:, 0])
        tables = self.frames, self.margin, search.tree
        if compiled:
            return compile_function(relocate, tables, (state, state.chart > 0), self.show_progress)
        return partial(relocate, *tables)

    def _relocate_along_graph(self, state: State, mask: Tensor) -> State:
        """Move the walkers in the [W] `mask` across facets, towards the cells that contain them."""
        moved = state
        for _ in range(MAX_RELOCATION_TRANSITIONS):
            moved = apply_transition(self.tables, moved)[0]
        u = reflect_into_ball(moved.u, RELOCATED_REACH_FRACTION * self.tables.reach[moved.chart])
        return state._replace(
            chart=torch.where(mask, moved.chart, state.chart),
            remaining_time=torch.where(mask, moved.remaining_time, state.remaining_time),
            u=select_vector(mask, u, state.u),
        )
