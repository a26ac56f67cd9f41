"""Jumps along the edges of a graph: the continuous-time Markov chain (CTMC) of the discrete heat equation.

The rate of a jump is the edge's conductance over the node's mass, so detailed balance holds by construction. Jumps are
sampled by thinning: a node proposes one of its edges at a constant rate, and the proposal is accepted or rejected.
`JumpAtlas` moves walkers only by jumps. `GluedAtlas` adds jumps where cells have no chart or facets do not match.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..._geometry.cloud.cells import DIRICHLET_DISTANCE
from ..._geometry.cloud.domain import Cloud
from ..._geometry.graph import Equation
from ..._geometry.problem import Problem
from ..._geometry.sources import Sources
from ..._linalg.sparse import build_coo
from ..._util.tensors import (
    enumerate_rows,
    find_nonzero,
    gather_rows,
    map_blocks,
    scatter_min,
    scatter_sum,
    stable_argsort,
)
from ...settings import Settings
from ..drift import compute_jump_rate_factor
from ..rng import sample_exponential, sample_uniform
from ..state import Scheme, State, subtract_step_time
from .base import Atlas, StepFunction

ENTRIES_PER_EDGE = 3  # for an edge of its node's mean conductance; more entries mean fewer rejections


def _decode_target(target: Tensor) -> Tensor:
    """Return the node of each entry of `JumpTable.target`."""
    return torch.where(target < 0, ~target, target)


class JumpTable(NamedTuple):
    """The proposals of n nodes. An edge has entries in proportion to its conductance, rounded up.

    A proposal is a uniform draw of one of the node's entries. An edge of conductance w with c entries is therefore
    taken at the rate c / entry_count · rate = w / mass.
    """

    first_entry: Tensor  # [n] int32
    entry_count: Tensor  # [n] float32
    time_step: Tensor  # [n] the mean time between proposals
    target: Tensor  # [entries] int32; ~node for a jump that is absorbed at that node
    rate: Tensor  # [entries] the acceptance probability, which undoes the rounding, over the time step
    positions: Tensor | None = None  # [n, D] of the nodes, if there is a drift
    max_jump_length: Tensor | None = None  # [n] if there is a drift

    @classmethod
    def from_equation(cls, equation: Equation, is_chartless: Tensor) -> "JumpTable":
        """Tabulate the edges of the equation's graph, and the absorbing boundary of the nodes in `is_chartless` [n]."""
        graph = equation.graph
        node_count = len(graph.mass)
        weights = graph.weights.clamp(min=0)
        adjacency = build_coo(torch.cat([graph.edges, graph.edges.flip(0)], 1), weights.repeat(2), node_count)
        tail, head = adjacency.indices()
        weights = adjacency.values()

        # An absorbing loop carries the Robin conductance, and gives an isolated node an entry.
        robin = equation.robin * is_chartless
        loop_nodes = find_nonzero((robin > 0) | (tail.bincount(minlength=node_count) == 0))
        head = torch.where(gather_rows(equation.dirichlet_mask, head), ~head, head)
        tail = torch.cat([tail, loop_nodes])
        head = torch.cat([head, ~loop_nodes])
        weights = torch.cat([weights, robin[loop_nodes]])

        entry_weight = (scatter_sum(tail, weights, node_count) / (ENTRIES_PER_EDGE * tail.bincount())).clamp(min=1e-30)
        exact_entries = weights / gather_rows(entry_weight, tail)
        edge_entries = exact_entries.ceil().clamp(min=1).long()
        order = stable_argsort(tail)
        entry_edge = order.repeat_interleave(gather_rows(edge_entries, order))
        entry_count = scatter_sum(tail, edge_entries, node_count)
        time_step = graph.mass / (entry_count * entry_weight)
        rate = exact_entries / (edge_entries * gather_rows(time_step, tail))
        return cls(
            first_entry=(entry_count.cumsum(0) - entry_count).int(),
            entry_count=entry_count.float(),
            time_step=time_step.float(),
            target=gather_rows(head.int(), entry_edge),
            rate=gather_rows(rate.float(), entry_edge),
        )

    def attach_positions(self, positions: Tensor) -> "JumpTable":
        """Return the table with the fields that a drift needs, given the [n, D] `positions` of the nodes."""

        def measure_edges(tail: Tensor, head: Tensor) -> Tensor:
            return (gather_rows(positions, tail) - gather_rows(positions, head)).norm(dim=1)

        tail = enumerate_rows(self.first_entry).repeat_interleave(self.entry_count.long())
        lengths = map_blocks(measure_edges, tail, _decode_target(self.target), width=positions.shape[1])
        max_lengths = -scatter_min(tail, -lengths, lengths.new_zeros(len(positions)))
        return self._replace(positions=positions.float(), max_jump_length=max_lengths.float())


def compute_proposal_interval(jumps: JumpTable, state: State) -> Tensor:
    """Return the [W] mean times between proposals, divided by the largest factor that a drift applies to a rate."""
    time_step = gather_rows(jumps.time_step, state.chart)
    if jumps.max_jump_length is None:
        return time_step
    max_jump_length = gather_rows(jumps.max_jump_length, state.chart)
    return time_step / (1 + max_jump_length * state.drift[0].square().sum(1).sqrt())


def propose_jump(jumps: JumpTable, state: State, duration: Tensor, seeds: Tensor) -> State:
    """Draw one entry of each walker's node, and jump along its edge with the probability rate · `duration` [W]."""
    node = state.chart
    entry_offset = (sample_uniform(state.keys, seeds[-2]) * gather_rows(jumps.entry_count, node)).int()
    entry = gather_rows(jumps.first_entry, node) + entry_offset
    probability = gather_rows(jumps.rate, entry) * duration
    target = gather_rows(jumps.target, entry)
    if jumps.positions is not None:
        edge_vector = gather_rows(jumps.positions, _decode_target(target)) - gather_rows(jumps.positions, node)
        probability = probability * compute_jump_rate_factor((edge_vector * state.drift[0]).sum(1))
    is_accepted = sample_uniform(state.keys, seeds[-1]) < probability
    target = torch.where(is_accepted, target, node)
    is_absorbed = target < 0
    return state._replace(
        chart=torch.where(is_absorbed, ~target, target),
        remaining_time=subtract_step_time(state.remaining_time, torch.zeros_like(duration), is_absorbed),
        u=[x.masked_fill(is_accepted, 0) for x in state.u],
    )


def step_ctmc(scheme: Scheme, jumps: JumpTable, potential: Tensor | None, state: State, seeds: Tensor) -> State:
    """Wait for an exponentially distributed time, and then propose a jump. The chain is exact at any time."""
    interval = compute_proposal_interval(jumps, state)
    available_time = state.remaining_time.float().clamp(min=0)
    holding_time = interval * sample_exponential(state.keys, seeds[0])
    h = torch.minimum(holding_time, available_time)
    if potential is not None:  # the walker is at one node for the whole time, so none of it is deferred
        integral, deferred_time = state.potential_integral
        state = state._replace(potential_integral=[integral + gather_rows(potential, state.chart) * h, deferred_time])
    state = state._replace(
        remaining_time=state.remaining_time - h, elapsed_time=[time + h for time in state.elapsed_time]
    )
    return propose_jump(jumps, state, interval * (holding_time < available_time), seeds)


class JumpAtlas(Atlas):
    """An atlas whose cells are single nodes. The only coordinate is 0 at the node, and 1 on its boundary facet."""

    interpolation_time = 0.0

    def __init__(self, problem: Problem, settings: Settings) -> None:
        equation = problem.equation
        if not equation.is_markov or (equation.robin < 0).any():
            raise ValueError(
                "walkers cannot jump on this operator, since it has positive entries off the diagonal or negative row "
                "sums: use method='laplacian'"
            )
        walk_settings = replace(settings.walk, lookup="graph", jump=None, step=None)
        super().__init__(problem, replace(settings, walk=walk_settings))
        self.dim = 1
        self.nodes = enumerate_rows(equation.mass)
        self.volume = equation.mass
        self.jumps = JumpTable.from_equation(equation, torch.ones_like(equation.dirichlet_mask))
        self.time_step = self.jumps.time_step

    @cached_property
    def _drift_jumps(self) -> JumpTable:
        return self.jumps.attach_positions(self.domain.points.detach())

    @property
    def _has_boundary_facets(self) -> bool:
        """Whether walkers are absorbed at facets next to the samples, and not at the samples themselves."""
        return self.problem.absorbs and isinstance(self.domain, Cloud)

    def get_step_function(self, scheme: Scheme) -> StepFunction:
        return step_ctmc, (scheme, self._drift_jumps if scheme.has_drift else self.jumps, self.potential)

    def locate_sources(self, sources: Sources, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Start each walker at one of its source's nodes, with the interpolation weights as probabilities."""
        columns = torch.searchsorted(sources.weights.cumsum(1), uniforms.double(), right=True)
        nodes = sources.nodes.gather(1, columns.clamp(max=sources.nodes.shape[1] - 1))
        return nodes, uniforms.new_zeros(*uniforms.shape, 1)

    def sample_cells(self, chart: Tensor, uniforms: Tensor) -> Tensor:
        return torch.zeros_like(uniforms)

    def compute_interpolation_weights(self, chart: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return chart.long()[:, None], torch.ones_like(u, dtype=torch.float64)

    def project_to_boundary(self, chart: Tensor, u: Tensor) -> Tensor:
        return torch.ones_like(u)

    def compute_positions(self, chart: Tensor, u: Tensor) -> Tensor:
        points = gather_rows(self.domain.points, chart)
        if not self._has_boundary_facets:
            return points
        cells = self.domain.cells
        tangents = self.domain.charts.get_frames(chart)[:, : self.domain.dim]
        offsets = gather_rows(cells.outward, chart) * gather_rows(cells.clearance, chart)[:, None] * u
        return points + (offsets[:, :, None] * tangents).sum(1)

    def is_on_dirichlet_boundary(self, sources: Sources) -> Tensor:
        on_dirichlet_nodes = super().is_on_dirichlet_boundary(sources)
        if not self._has_boundary_facets or sources.explicit_positions is None:
            return on_dirichlet_nodes
        nodes = sources.nodes.flatten()
        facet_points = self.compute_positions(nodes, torch.ones_like(nodes)[:, None]).unflatten(0, sources.nodes.shape)
        distances = (facet_points - sources.explicit_positions[:, None]).norm(dim=2) / self.problem.spacing[
            sources.nodes
        ]
        on_facet = (distances < DIRICHLET_DISTANCE) & (self.problem.boundary.robin[sources.nodes] > 0)
        return on_dirichlet_nodes | on_facet.any(1)
