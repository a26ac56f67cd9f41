"""Blocks of the heat kernel between two sets of points or positions, without its whole rows.

With X the shifted inverse mapped to [-1, 1], K_t = Σ_k c_k(t) · μ_k for the moments μ_k = targetsᵀ T_k(X) sources. Only
the coefficients depend on the time, so each further time costs one small product.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.flow import HeatFlow
from .._geometry.sources import Sources
from .._linalg.dense_eigh import eigh
from .._linalg.expm import build_inverse_series
from .._linalg.time_stepping import MIN_STEP_SURVIVAL
from .._util.progress import track_subtask
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks
from .adaptive_refinement import SUPPORT_RADIUS, is_cached_refinement, transfer_task
from .kernel import MAX_BLOCK_ELEMENTS, compute_kernel_rows
from .request import Estimate, Request, Task, iterate_tasks

TIME_RATIO_PER_SHIFT = 64  # the ratio of the ends of an interval of times that share one shift
FITTED_TIME_COUNT = 5  # the log-spaced times of an interval at which its series must meet the tolerance
QUADRATURE_NODE_COUNT = 512  # of the Gauss-Chebyshev rule that gives the coefficients
MAX_MOMENT_BLOCK_ELEMENTS = 2**20  # of a block whose moments are cached, since there are about fifty of them
MAX_RECURRENCE_ELEMENTS = 2**22  # of the vectors that pass through the Chebyshev recurrence at once
GRAM_TOLERANCE = 1e-4  # of each of the two errors of a Gram block, relative to its diagonal
MAX_GRAM_ELEMENTS = 2**26  # of the rows that a Gram block holds at once
MAX_GRAM_SIZE_RATIO = 3  # of its two sets. Beyond that, a diffusion from the smaller one alone is cheaper
DENSITY_FLOOR = 1e-20  # keeps the tails of float32 rows from becoming subnormal numbers, which are slow
MAX_CACHED_MOMENTS = 4  # sets of moments: a training block and a test block, on two meshes


class _IntervalMoments(NamedTuple):
    """The moments of one series, which serves an interval of times."""

    shift: float
    block: Tensor  # [terms, S, A]
    survival: Tensor | None  # [terms, S] those of the heat that remains from each source, if any is lost


class ChebyshevMoments:
    """The moments of a flow without gradient between two sets, cached for each interval of times that was requested."""

    def __init__(self, flow: HeatFlow, sources: Sources, targets: Sources) -> None:
        self.flow = flow
        self.sources = sources
        self.targets = targets
        self._moments_by_interval: dict[int, _IntervalMoments] = {}

    def matches(self, flow: HeatFlow, sources: Sources, targets: Sources) -> bool:
        """Return whether these are the moments of the same operator between the same two sets."""
        has_same_sets = all(
            torch.equal(cached.nodes, requested.nodes) and torch.equal(cached.weights, requested.weights)
            for cached, requested in ((self.sources, sources), (self.targets, targets))
        )
        return has_same_sets and flow.operator is self.flow.operator

    def evaluate_block(self, times: Tensor) -> Tensor | None:
        """Return the [T, S, A] block, differentiable in the [T] `times`, or None if too little heat survives for it.

        It is positive semidefinite if the two sets are the same. The point cos θ of X's spectrum belongs to the
        eigenvalue shift · tan²(θ / 2), so the coefficients are the cosine transform of exp(-t · shift · tan²(θ / 2)).
        """
        node_indices = torch.arange(QUADRATURE_NODE_COUNT, dtype=times.dtype, device=times.device)
        angles = math.pi * (node_indices + 0.5) / QUADRATURE_NODE_COUNT
        blocks = []
        for time in self.flow.clamp_to_steady_state(times):
            interval = math.floor(math.log(time.item(), TIME_RATIO_PER_SHIFT))
            if interval not in self._moments_by_interval:
                self._moments_by_interval[interval] = self._compute_moments(interval)
            shift, moments, survival = self._moments_by_interval[interval]
            orders = enumerate_rows(moments)
            transform = (angles[:, None] * orders).cos() * (2 - (orders == 0).to(angles)) / QUADRATURE_NODE_COUNT
            # Adding the tolerance keeps the truncated series non-negative.
            decay = (-time * shift * (angles / 2).tan().square()).exp() + self.flow.tolerance
            coefficients = decay @ transform
            if survival is not None and (coefficients @ survival < MIN_STEP_SURVIVAL * survival[0]).any():
                return None
            blocks.append(torch.tensordot(coefficients, moments, 1))
        return torch.stack(blocks)

    def _compute_moments(self, interval: int) -> _IntervalMoments:
        """Return the moments for the times from TIME_RATIO_PER_SHIFT^interval on.

        The kernel is symmetric, so the recurrence starts from the smaller set and is read at the larger one.
        """
        flow = self.flow
        operator = flow.operator
        smaller, larger = sorted([self.sources, self.targets], key=len)
        fitted_times = float(TIME_RATIO_PER_SHIFT) ** np.linspace(interval, interval + 1, FITTED_TIME_COUNT)
        series = build_inverse_series(operator.resolvent, fitted_times, flow.tolerance / 10)

        # A Dirichlet node reads row 0 with a weight of zero.
        rows = gather_rows(operator.extend_by_zero(enumerate_rows(operator.free_nodes)), larger.nodes)
        scales = gather_rows(operator.extend_by_zero(1 / flow.sqrt_mass), larger.nodes)
        weights = (scales * larger.weights)[:, :, None]
        moments = flow.sqrt_mass.new_empty(series.term_count, len(larger), len(smaller))
        for chunk in iterate_blocks(len(smaller), operator.size, moments.device, MAX_RECURRENCE_ELEMENTS):
            diracs = gather_rows(smaller[chunk].build_diracs(flow.mass), operator.free_nodes) * flow.sqrt_mass[:, None]
            for moment, term in zip(moments, series.iterate_terms(diracs)):
                moment[:, chunk] = (gather_rows(term, rows) * weights).sum(1)
        moments = (moments.mT if smaller is self.sources else moments).contiguous()

        survival = None
        if flow.loses_heat:
            terms = (term[:, 0] / flow.sqrt_mass for term in series.iterate_terms(flow.sqrt_mass[:, None]))
            survival = torch.stack([self.sources.interpolate(operator.extend_by_zero(term)) for term in terms])
        return _IntervalMoments(series.shift or 0, moments, survival)


def compute_block(root: RootDiscretisation, request: Request, at: Tensor, generator: torch.Generator) -> Estimate:
    """Return the [T, S, A] block in float64 and in the user's units, for [A] indices or [A, D] positions `at`."""
    is_square = request.sources.ndim == at.ndim and torch.equal(request.sources, at)
    samples = root.problem.domain.samples
    if at.ndim == 2 and request.sources.ndim == 1:  # heat that stays around a vertex still reaches a position there
        request = replace(
            request, sources=samples.centre + samples.scale * root.locate_sources(request.sources).positions
        )
    targets = root.locate_sources(at)
    if request.planner.is_stochastic:
        estimate = _compute_block_from_rows(root, request, targets, generator)
        is_semidefinite = False
    else:
        values = request.times.new_zeros(len(request.times), len(request.sources), len(at))
        is_semidefinite = True  # as long as one flow gives all sources of a time
        for task, fraction in iterate_tasks(root, request):
            times = request.times[task.time_indices]
            with track_subtask(fraction):
                if task.method.supports_blocks:
                    block = _compute_task_block(root, task, times, targets, request.allows_gram_blocks)
                    corrected = task.method.correct_block(task, times, targets, block)
                    block = (block if corrected is None else corrected) / root.units.volume
                    is_semidefinite &= corrected is None and len(task.source_indices) == len(request.sources)
                else:
                    subrequest = replace(request, sources=request.sources[task.source_indices], times=times)
                    block = _compute_block_from_rows(root, subrequest, targets, generator).value
                    is_semidefinite = False
            task.write_result(values, (task.time_indices[:, None], task.source_indices), block, axis=0)
        estimate = Estimate(values, values.new_empty(0), torch.zeros_like(values[:, :, 0]))
    if not is_square:
        return estimate
    values = (estimate.value + estimate.value.mT) / 2
    return Estimate(values if is_semidefinite else _project_semidefinite(values), estimate.stderr, estimate.walked)


def _locate_targets(task: Task, targets: Sources) -> Sources:
    """Return `targets`, which lie on the given shape, as weights on the nodes of `task.discretisation`."""
    return transfer_task(replace(task, sources=targets), task.discretisation).level_sources


def _compute_task_block(
    root: RootDiscretisation, task: Task, times: Tensor, targets: Sources, allows_gram: bool
) -> Tensor:
    """Return the [T, S, A] block of `task`. A partial refinement covers only the support of the sources' heat."""
    discretisation = task.discretisation
    compute = _compute_gram_block if allows_gram else _compute_block_by_diffusion
    if discretisation.refinement is None or is_cached_refinement(root, discretisation):
        if allows_gram:
            return compute(task, times, _locate_targets(task, targets))
        return _compute_cached_block(root, task, times, _locate_targets(task, targets))
    radius = SUPPORT_RADIUS["heat_kernel"] * math.sqrt(times.detach().max())
    min_distances = task.sources.domain.points.new_full((len(targets),), torch.inf)
    for rows in iterate_blocks(len(task.sources), len(targets), min_distances.device):
        positions = task.sources.positions[rows]
        distances = torch.cdist(positions, targets.positions, compute_mode="donot_use_mm_for_euclid_dist")
        min_distances = min_distances.minimum(distances.detach().amin(0))
    result = times.new_zeros(len(times), len(task.sources), len(targets))
    if len(columns := find_nonzero(min_distances < radius)):
        nearby_targets = _locate_targets(task, targets[columns])
        result[:, :, columns] = compute(task, times, nearby_targets)
    return result


def _compute_cached_block(root: RootDiscretisation, task: Task, times: Tensor, targets: Sources) -> Tensor:
    """Return the [T, S, A] block, from moments if `times` require a gradient or the same two sets were seen before."""
    flow = task.discretisation.flow
    sources = task.level_sources
    if flow.equation.requires_grad or len(sources) * len(targets) > MAX_MOMENT_BLOCK_ELEMENTS:
        return _compute_block_by_diffusion(task, times, targets)
    cache: list[ChebyshevMoments] = root.get_cached("moments", list)  # least recently used first
    cached = next((moments for moments in cache if moments.matches(flow, sources, targets)), None)
    moments = cached or ChebyshevMoments(flow, sources, targets)
    others = [other for other in cache if other is not cached]
    cache[:] = [*others[1 - MAX_CACHED_MOMENTS :], moments]
    block = moments.evaluate_block(times) if cached or times.requires_grad else None
    return _compute_block_by_diffusion(task, times, targets) if block is None else block


def _compute_gram_block(task: Task, times: Tensor, targets: Sources) -> Tensor:
    """Return the [T, S, A] block as ∫ K_{t/2}(x, z) K_{t/2}(z, y) dz, if the sets are small and of similar size.

    An error ε of the half step changes an entry by at most 2ε K_{t/2}(x, x) + ε² / mass. So ε can be large, and
    single precision suffices, unless a gradient or a decay magnifies the rounding.
    """
    flow = task.discretisation.flow
    sources = task.level_sources
    is_square = torch.equal(sources.nodes, targets.nodes) and torch.equal(sources.weights, targets.weights)
    sets = [sources] if is_square else [sources, targets]
    sizes = sorted(map(len, sets))
    if sizes[-1] > MAX_GRAM_SIZE_RATIO * sizes[0] or len(times) * len(flow.mass) * sum(sizes) > MAX_GRAM_ELEMENTS:
        return _compute_block_by_diffusion(task, times, targets)
    uses_float32 = not (flow.loses_heat or flow.equation.requires_grad or times.requires_grad)
    hints = flow.operator.matrix.hints  # By Weyl's law, the diagonal is about the sum over this many modes.
    mode_count = hints.total_density * float(times.detach().max()) ** (-hints.dimension / 2) if hints.is_reliable else 1
    mass_fraction = float((flow.mass.min() / flow.mass.sum()).detach())
    tolerance = min(GRAM_TOLERANCE, math.sqrt(GRAM_TOLERANCE * mass_fraction * max(1, mode_count)))
    halves = []
    for ends in sets:
        diracs = ends.build_diracs(flow.mass)
        if uses_float32:
            diracs = diracs.float() + DENSITY_FLOOR
        with track_subtask(len(ends) / sum(sizes)):
            halves.append(flow.diffuse(diracs, times / 2, tolerance))
    sqrt_mass = flow.mass.sqrt()[:, None]
    block = times.new_zeros(len(times), len(sources), len(targets))
    for nodes in iterate_blocks(len(sqrt_mass), len(times) * sum(sizes), times.device):
        factors = [half[:, nodes] * sqrt_mass[nodes] for half in halves]
        block = block.baddbmm(factors[0].mT, factors[-1])
    return block


def _compute_block_by_diffusion(task: Task, times: Tensor, targets: Sources) -> Tensor:
    """Return the [T, S, A] block by diffusing from the smaller set, in chunks."""
    flow = task.discretisation.flow
    sources = task.level_sources
    smaller, larger = sorted([sources, targets], key=len)
    parts = []
    for chunk in iterate_blocks(len(smaller), len(times) * len(flow.mass), times.device, MAX_BLOCK_ELEMENTS):
        with track_subtask((chunk.stop - chunk.start) / len(smaller)):
            fields = flow.diffuse(smaller[chunk].build_diracs(flow.mass), times, source_nodes=sources.nodes)
        parts.append(larger.interpolate(fields.mT))
        del fields  # before the next chunk is allocated
    block = torch.cat(parts, 1)
    return block if smaller is sources else block.mT


def _compute_block_from_rows(
    root: RootDiscretisation, request: Request, targets: Sources, generator: torch.Generator
) -> Estimate:
    """Return the [T, S, A] block by interpolating whole rows at `targets`, in chunks of sources."""
    node_to_point = root.problem.domain.samples.first_point
    source_count = len(request.sources)
    elements_per_source = len(request.times) * len(node_to_point)
    parts = []
    for chunk in iterate_blocks(source_count, elements_per_source, node_to_point.device, MAX_BLOCK_ELEMENTS):
        chunk_request = replace(request, sources=request.sources[chunk])
        with track_subtask((chunk.stop - chunk.start) / source_count):
            rows = compute_kernel_rows(root, chunk_request, torch.float64, generator)
        value = targets.interpolate(rows.value[..., node_to_point])
        stderr = targets.interpolate(rows.stderr[..., node_to_point]) if request.stderr else value[..., :0]
        parts.append((value, stderr, rows.walked))
    return Estimate(*(torch.cat(field, 1) for field in zip(*parts)))


def _project_semidefinite(matrices: Tensor) -> Tensor:
    """Return the nearest positive semidefinite matrices. The change is within their error, and has no gradient."""
    values, vectors = eigh(matrices.detach())
    negative_part = vectors * values.clamp(max=0)[..., None, :] @ vectors.mT
    return matrices - (negative_part + negative_part.mT) / 2
