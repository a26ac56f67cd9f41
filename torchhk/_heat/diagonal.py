"""The diagonal K_t(x, x) without truncation error: by eigenpairs, by diffusion from each source, or by probing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import scipy
import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation, RootDiscretisation
from .._discretisation.flow import HeatFlow
from .._discretisation.symmetric_operator import EIGENVALUE_TOLERANCE, SymmetricOperator
from .._geometry.sources import Sources
from .._linalg.eigenpairs import rank_within_groups
from .._util.progress import track_subtask
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks
from .asymptotics import get_dispersion
from .probing import (
    MAX_DIFFUSION_ELEMENTS,
    compute_coloured_diagonal,
    compute_shared_diagonal,
    probe_deflated_diagonal,
    probe_diagonal,
)
from .request import CallContext, DiagonalBuffer, Estimate, Method, Request, Task, format_count, iterate_tasks
from .resolution import AUTOMATIC_PAIRS

# Accuracy. The tail is the part of the diagonal that lies beyond the last eigenpair.
TAIL_FRACTION = 5e-4  # the largest fraction of the diagonal in the tail
FINE_TAIL_FRACTION = 1e-6  # used where it is cheap: a shape's gradient is a small difference, which a tail disturbs
DIRECT_TOLERANCE = 1e-7  # of the diffusion from each source, in the operator norm

# Cost.
MAX_FINE_TAIL_ELEMENTS = 2e7  # up to this total size of the eigenvectors, FINE_TAIL_FRACTION is cheap
MAX_FULL_SPECTRUM_NODES = 1000  # up to this node count, the full spectrum costs no more than a part of it
MAX_DIRECT_DENSITY = 0.1  # if more of a graph's matrix is non-zero, its full spectrum is cheaper than diffusions
MAX_DIRECT_SOURCES = 128  # up to this source count, one diffusion from each is cheaper than probing or eigenpairs
MAX_DIRECT_NODES = 3000  # up to this node count, one diffusion from each node is cheaper than probing
MAX_PAIRS = 400  # more eigenpairs cost more than probing
INITIAL_PAIR_COUNT = 32  # the size of the first solve if Weyl's law cannot predict the spectrum
PAIR_COUNT_MULTIPLE = 16  # pair counts are rounded up to a multiple of this, so that similar times share a solve


# The number of eigenpairs that a time needs


def compute_weyl_exponent(dim: float, tail: float) -> float:
    """Return the λ · t beyond which eigenpairs hold the fraction `tail` of the diagonal: Q(d/2, λt) = `tail`."""
    return float(scipy.special.gammainccinv(dim / 2, tail))


def estimate_weyl_pair_count(total: Tensor | float, dim: float, times: Tensor, exponent: float | None = None) -> Tensor:
    """Return the pair count that each time needs, with a margin, if `total` · λ^(d/2) eigenvalues lie below λ.

    The pairs must reach λ = `exponent` / t. The default is the exponent of TAIL_FRACTION.
    """
    exponent = exponent or compute_weyl_exponent(dim, TAIL_FRACTION)
    return 1.2 * total * (exponent / times) ** (dim / 2) + 8


def _compute_tail_exponent(operator: SymmetricOperator, tail: float) -> float:
    """Return the (λ - λ_min) · t beyond which eigenpairs hold at most the fraction `tail` of the diagonal.

    Without Weyl's law, the tail at a node is at most exp(-λt) / mass, and the diagonal about 1 / volume or more.
    """
    hints = operator.matrix.hints
    if hints.is_reliable:
        return compute_weyl_exponent(hints.dimension, tail)
    mass = operator.equation.mass
    return math.log(float(mass.sum() / mass.min()) / tail)


def estimate_pair_count(operator: SymmetricOperator, times: Tensor) -> Tensor:
    """Return [T] `estimate_weyl_pair_count` for the spectrum estimate of `operator`."""
    hints = operator.matrix.hints
    exponent = _compute_tail_exponent(operator, TAIL_FRACTION)
    return estimate_weyl_pair_count(hints.total_density, hints.dimension, times, exponent)


def _measure_weyl_power(values: Tensor) -> float:
    """Return the power of λ with which the count of the ascending eigenvalues `values` grows over their upper half.

    It is very large within a highly repeated eigenvalue, whose end no further solve is then likely to reach.
    """
    middle, last = values[[len(values) // 2, -1]].clamp(min=1e-300).tolist()
    return math.log(2) / max(math.log(last / middle), EIGENVALUE_TOLERANCE)


def compute_sufficient_pairs(operator: SymmetricOperator, times: Tensor, needs_gradient: bool) -> tuple[int, Tensor]:
    """Compute eigenpairs for the [T] `times` that need at most MAX_PAIRS. Return their count, and those times' mask.

    After each solve, the count that the other times need is extrapolated from the last eigenvalue by Weyl's law. Cached
    pairs suffice if they reach TAIL_FRACTION. With `needs_gradient` they must be as many as a first solve computes.
    """
    if operator.size <= MAX_FULL_SPECTRUM_NODES or operator.rank == 0:
        return operator.rank, torch.ones_like(times, dtype=torch.bool)
    max_pairs = min(MAX_PAIRS, operator.rank)
    hints = operator.matrix.hints
    weyl_power = hints.dimension / 2
    exponent = _compute_tail_exponent(operator, TAIL_FRACTION)
    fine_exponent_ratio = _compute_tail_exponent(operator, FINE_TAIL_FRACTION) / exponent

    max_fine_count = min(MAX_FINE_TAIL_ELEMENTS / operator.size, max_pairs)
    power = weyl_power

    def choose_pair_count(required_counts: Tensor, power: float) -> int:
        """Return the largest of `required_counts`, raised towards FINE_TAIL_FRACTION as far as that is cheap."""
        required_count = float(required_counts.max())
        fine_count = min(fine_exponent_ratio ** min(power, weyl_power) * required_count, max_fine_count)
        rounded_count = PAIR_COUNT_MULTIPLE * math.ceil(max(required_count, fine_count) / PAIR_COUNT_MULTIPLE)
        return min(operator.rank, rounded_count)

    required_counts = estimate_pair_count(operator, times)
    is_converged = torch.zeros_like(times, dtype=torch.bool)
    pair_count = operator.cached_pair_count
    if not pair_count and not hints.is_reliable:
        pair_count = min(INITIAL_PAIR_COUNT, operator.rank)
    if needs_gradient and hints.is_reliable:
        feasible_counts = required_counts[required_counts <= max_pairs]
        if len(feasible_counts):
            pair_count = max(pair_count, choose_pair_count(feasible_counts, power))

    while True:
        if pair_count:
            values = operator.compute_eigenpairs(pair_count, smooth=True)[0]
            min_eigenvalue = 0 if operator.null_space.nullity else float(values[0])
            spectral_range = max(float(values[-1]) - min_eigenvalue, 1e-300)
            is_converged = (exponent <= spectral_range * times) | (pair_count == operator.rank)
            # A thin shape has the slower growth of a lower dimension, and a graph may have any faster one.
            power = max(_measure_weyl_power(values), 1 / 2)
            power = min(weyl_power, power) if hints.is_reliable else max(weyl_power, power)
            required_counts = 1.15 * pair_count * (exponent / (spectral_range * times)) ** power + 8
        feasible_counts = required_counts[~is_converged & (required_counts <= max_pairs)]
        if len(feasible_counts) == 0:
            return pair_count, is_converged
        is_retry = pair_count and hints.is_reliable and not needs_gradient  # which has cost enough already
        pair_count = choose_pair_count(feasible_counts, 0 if is_retry else power)


# Methods


def compute_direct_diagonal(flow: HeatFlow, sources: Sources, times: Tensor) -> Tensor:
    """Return [T, S] K_t(x, x) = ∫ K_{t/2}(x, z)² dz, by one diffusion from each source.

    Sources on different components share a diffusion instead, if that at least halves the number.
    """
    if len(sources) > MAX_DIRECT_SOURCES and sources.explicit_positions is None:
        components = gather_rows(flow.equation.graph.components, sources.nodes[:, 0])
        ranks = rank_within_groups(enumerate_rows(components), components, len(flow.mass))
        if 2 * ranks.max() < len(sources):
            return compute_shared_diagonal(flow, sources, times, ranks, flow.tolerance)
    mass = flow.mass
    blocks = []
    for rows in iterate_blocks(len(sources), len(mass) * len(times), mass.device, MAX_DIFFUSION_ELEMENTS):
        with track_subtask((rows.stop - rows.start) / len(sources)):
            half_time_rows = flow.diffuse(sources[rows].build_diracs(mass), times / 2, DIRECT_TOLERANCE)
        blocks.append(mass @ half_time_rows.square())
        del half_time_rows  # frees the block before the next diffusion
    return torch.cat(blocks, 1)


class DiagonalMethod(Method, ABC):
    """A deterministic method for the diagonal of a discrete Laplacian. That of a coarse level is corrected."""

    @abstractmethod
    def compute_values(self, task: Task, times: Tensor) -> Tensor:
        """Return the [T, S] diagonal at the sources of `task`, for its `times`."""

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        values = self.compute_values(task, context.request.times[task.time_indices])
        is_whole = values.shape == output.fields.shape[1:]  # which a plain copy writes several times faster
        index = (0,) if is_whole else (0, task.time_indices[:, None], task.source_indices)
        task.write_result(output.fields, index, values, 0)


class DirectDiagonal(DiagonalMethod):
    """The diagonal by one diffusion from each source."""

    def describe(self, task: Task, request: Request) -> str:
        return "one diffusion by the Laplacian from each source"

    def compute_values(self, task: Task, times: Tensor) -> Tensor:
        discretisation = task.discretisation
        sources = task.level_sources
        values = compute_direct_diagonal(discretisation.flow, sources, times)
        if discretisation.level is None:
            return values
        return values / get_dispersion(discretisation).select_sources(sources).compute_factor(times).T


class ColouredDiagonal(DiagonalMethod):
    """The diagonal by diffusions that distant sources share."""

    def describe(self, task: Task, request: Request) -> str:
        return "diffusions by the Laplacian that distant sources share"

    def compute_values(self, task: Task, times: Tensor) -> Tensor:
        return compute_coloured_diagonal(task.discretisation.flow, task.sources, times)


class AllNodesDiagonal(DiagonalMethod):
    """A method that computes the diagonal at all nodes, and interpolates it from a coarse level."""

    @abstractmethod
    def compute_at_nodes(self, discretisation: Discretisation, times: Tensor) -> Tensor:
        """Return the [n, T] diagonal at the nodes of `discretisation`."""

    def compute_values(self, task: Task, times: Tensor) -> Tensor:
        discretisation = task.discretisation
        values = self.compute_at_nodes(discretisation, times)
        if discretisation.level:
            values = discretisation.level.prolong(values / get_dispersion(discretisation).compute_factor(times))
        return gather_rows(values, task.sources.nearest).T


@dataclass(frozen=True, eq=False)
class SpectralSum(AllNodesDiagonal):
    """The diagonal Σ exp(-λt) φ² over the null space and `pair_count` further eigenpairs."""

    pair_count: int

    def describe(self, task: Task, request: Request) -> str:
        return f"{format_count(self.pair_count, 'eigenpair')} of the Laplacian, and its null space"

    def compute_at_nodes(self, discretisation: Discretisation, times: Tensor) -> Tensor:
        flow = discretisation.flow
        flow.compute_eigenpairs(self.pair_count, smooth=True)
        is_complete = self.pair_count == flow.operator.rank
        cutoff = None if is_complete else flow.compute_eigenvalues(self.pair_count)[-1]
        return flow.compute_spectral_diagonal(self.pair_count, times, cutoff)


class StochasticProbing(AllNodesDiagonal):
    """The diagonal by diffusions that distant patches share."""

    def describe(self, task: Task, request: Request) -> str:
        return "diffusions by the Laplacian that distant patches share"

    def compute_at_nodes(self, discretisation: Discretisation, times: Tensor) -> Tensor:
        return probe_diagonal(discretisation.problem, discretisation.flow, times)


@dataclass(frozen=True, eq=False)
class DeflatedProbing(DiagonalMethod):
    """The diagonal of a graph, by `pair_count` eigenpairs and random probes for the rest of the spectrum."""

    pair_count: int

    def describe(self, task: Task, request: Request) -> str:
        return f"{format_count(self.pair_count, 'eigenpair')}, and diffusions of random probes or from each source"

    def compute_values(self, task: Task, times: Tensor) -> Tensor:
        flow = task.discretisation.flow
        diagonal, is_accurate = probe_deflated_diagonal(flow, times, self.pair_count, len(task.sources))
        values = gather_rows(diagonal, task.sources.nearest).T
        if len(direct_indices := find_nonzero(~is_accurate)):
            direct_values = compute_direct_diagonal(flow, task.sources, times[direct_indices])
            values = values.index_copy(0, direct_indices, direct_values)
        return values


def prefers_direct_diagonal(task: Task) -> bool:
    """Return whether the sources of `task` lie between the nodes, or are too few to pay for eigenpairs or probes."""
    has_few_sources = len(task.sources) <= MAX_DIRECT_SOURCES
    is_large = task.discretisation.operator.size > MAX_FULL_SPECTRUM_NODES
    return task.sources.explicit_positions is not None or (has_few_sources and is_large)


def assign_diagonal_methods(task: Task, times: Tensor) -> Iterator[Task]:
    """Yield tasks with the cheapest accurate method for each of the [T] `times` of `task`."""
    problem = task.discretisation.problem
    operator = task.discretisation.operator
    if prefers_direct_diagonal(task):
        yield replace(task, method=DirectDiagonal(), reason="the sources are few, or lie between the samples")
        return

    requires_grad = problem.equation.requires_grad
    pair_count, is_spectral = compute_sufficient_pairs(operator, times, requires_grad)
    is_dense = len(operator.matrix.values) > MAX_DIRECT_DENSITY * operator.size**2
    if is_dense and not (is_spectral.all() or problem.has_geometry):
        pair_count, is_spectral = operator.rank, torch.ones_like(is_spectral)
    if is_spectral.any():
        reason = f"those hold all but {TAIL_FRACTION:g} of the diagonal"
        yield replace(task.select_times(is_spectral), method=SpectralSum(pair_count), reason=reason)
    if not is_spectral.all():
        method: Method = DeflatedProbing(min(operator.rank, max(pair_count, AUTOMATIC_PAIRS)))
        if problem.has_geometry:
            method = StochasticProbing() if operator.size > MAX_DIRECT_NODES else DirectDiagonal()
        reason = f"these times would need more than {MAX_PAIRS} eigenpairs"
        yield replace(task.select_times(~is_spectral), method=method, reason=reason)


def compute_diagonal(root: RootDiscretisation, request: Request, generator: torch.Generator) -> Estimate:
    """Return the [T, S] diagonal. The standard error and `walked` are empty unless the request is stochastic."""
    context = CallContext(root, request, generator)
    output = DiagonalBuffer(request)
    has_stochastic_task = False
    for task, fraction in iterate_tasks(root, request):
        with track_subtask(fraction):
            task.method.prepare(context).run_diagonal(task, context, output)
        has_stochastic_task |= task.method.is_stochastic
    fields = output.fields
    if has_stochastic_task:
        fields = request.planner.postprocess(fields, request.times, root.settings)
    return Estimate(fields[0], fields[1] if output.has_errors else output.walked, output.walked)
