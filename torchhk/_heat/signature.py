"""The signature K_t(x, x) of a surface, from the eigenpairs of one level and Weyl's law for the rest of the spectrum.

The shortest time of a call selects the level and the number of eigenpairs, by its octave in units of the area. The
level is the given mesh or cloud, a refinement of a mesh that is too coarse, or a coarse level of a dense shape. At the
end of an octave the result is blended into that of the next, so it is continuous in the times.

Beyond a cutoff λ_c, the eigenfunctions of any surface have the mean density 1 / 4π per unit of area and of λ. They add
the tail exp(-λ_c t) / 4πt. Thin parts and boundaries deviate from that density, which leaves about half of the tail as
the error. Where heat is lost the deviation has no bound, so the methods of `diagonal` replace the tail.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation
from .._linalg.cost_model import MAX_DENSE_ROWS
from .._linalg.eigen_gradients import WINDOW_EXPONENT
from .._util.tensors import gather_rows
from .adaptive_refinement import (
    FIRST_SIGNATURE_OCTAVE,
    OCTAVE_ORIGIN,
    is_refinable,
    loses_heat,
    refine_for_diagonal,
    select_signature_times,
    transfer_task,
)
from .asymptotics import Dispersion, get_dispersion
from .diagonal import AllNodesDiagonal, DiagonalMethod, assign_diagonal_methods, prefers_direct_diagonal
from .request import Request, Task, format_count
from .resolution import allows_coarse_results, assign_levels, select_level

# The number of eigenpairs in each octave from FIRST_SIGNATURE_OCTAVE on. The last serves all longer times. By Weyl's
# law λ_c · t is then at least 3.8, and it is 4.9 at the first automatic time, where the error is about 0.3% RMS.
PAIR_COUNTS = (400, 160, 112, 56, 32)
AUTOMATIC_OCTAVE = FIRST_SIGNATURE_OCTAVE + 1  # it holds the first automatic time, which is about 0.0024 of the area
MIN_PREPARED_PAIRS = 127  # the non-constant modes of a layer's default 128. From this count on, they are reused
MIN_CUTOFF_EXPONENT = 3.3  # λ_c · t below which the tail is too large to estimate: it is 4.7% of a flat diagonal
BLEND_WIDTH = 0.2  # the final fraction of an octave, in which it is blended into the next
SOURCES_PER_SIGNATURE_PAIR = 1 / 8  # an eigenpair costs as much as diffusing this many sources for all the times
LEVEL_TIME_RATIO = 10  # t / H² of a coarse level with the cell width H. After its correction the error is 0.5% RMS


def locate_in_octaves(relative_times: Tensor) -> tuple[Tensor, Tensor]:
    """Return the octave of each time in units of the area, and the differentiable weight of the next octave."""
    positions = (relative_times / OCTAVE_ORIGIN).log2().clamp(min=FIRST_SIGNATURE_OCTAVE)
    octaves = positions.detach().floor()
    fractions = ((positions - octaves - 1) / BLEND_WIDTH + 1).clamp(min=0)
    return octaves.long(), fractions.square() * (3 - 2 * fractions)


def count_signature_pairs(octave: int, prepared_count: int = 0) -> int:
    """Return the number of non-null eigenpairs for `octave`, on a level that has `prepared_count` of a layer."""
    pair_count = PAIR_COUNTS[min(octave - FIRST_SIGNATURE_OCTAVE, len(PAIR_COUNTS) - 1)]
    if prepared_count >= MIN_PREPARED_PAIRS and octave >= AUTOMATIC_OCTAVE:
        return min(pair_count, prepared_count)
    return pair_count


def count_prepared_pairs(discretisation: Discretisation) -> int:
    """Return the number of non-null eigenpairs that a layer or a batch has computed on `discretisation`."""
    entry = discretisation.eigenpair_cache.layer_entry
    return 0 if entry is None else entry.count - discretisation.operator.null_space.nullity


def select_signature_level(root: Discretisation, octave: int) -> Discretisation:
    """Return the discretisation that resolves the diagonal from the start of `octave` on.

    A coarse level is not selected where heat is lost, since that depends on each time, or where a layer has already
    computed enough eigenpairs of `root`.
    """
    problem = root.problem
    start_time = OCTAVE_ORIGIN * problem.volume * 2.0**octave
    if is_refinable(problem, root.settings) and (refined := refine_for_diagonal(root, start_time)) is not root:
        return refined
    if not allows_coarse_results(root) or loses_heat(problem):
        return root
    prepared_count = count_prepared_pairs(root)
    if prepared_count >= count_signature_pairs(octave, prepared_count):
        return root
    # Longer times share the level of the automatic ones: a coarser one would cost more to build than it saves.
    level_time = OCTAVE_ORIGIN * problem.volume * 2.0 ** min(octave, AUTOMATIC_OCTAVE)
    return select_level(root, math.sqrt(level_time / LEVEL_TIME_RATIO))


def compute_cutoffs(eigenvalues: Tensor) -> Tensor:
    """Return the cutoff for each count of ascending [..., k] `eigenvalues`, as [..., k - 7]. The last is for all k.

    It is the mean of the last eight under triangular weights. The last alone would have no derivative where it repeats.
    """
    return eigenvalues.unfold(-1, 4, 1).mean(-1).unfold(-1, 5, 1).mean(-1)


def compute_weyl_tail(cutoffs: Tensor, times: Tensor, dispersion: Dispersion) -> Tensor:
    """Return ∫ (1 - w(λ)) exp(-λt) (1 + qλ / 8) dλ / 4π, the diagonal that the window w of `cutoffs` removes.

    The factor with the squared edge q is the excess density of the discrete spectrum. The arguments broadcast with the
    [n, 1] fields of `dispersion`. The window equals a sharp cutoff at its centre, to 0.6% of the tail.
    """
    exponents = cutoffs * times - WINDOW_EXPONENT / 2
    flat_tails = (-exponents).exp() / (4 * math.pi * times)
    excess = dispersion.squared_edges * ((exponents + 1) / (8 * times))
    return flat_tails * (1 + excess) * dispersion.compute_locality(times)


@dataclass(frozen=True, eq=False)
class WeylSum(AllNodesDiagonal):
    """The sum over `pair_count` eigenpairs, and the tail beyond the last.

    With a `next_weight`, the cutoff moves by that fraction towards the eigenvalue of the `next_pair_count`.
    """

    pair_count: int
    next_pair_count: int
    next_weight: Tensor

    def describe(self, task: Task, request: Request) -> str:
        return f"{format_count(self.pair_count, 'eigenpair')} of the Laplacian, and Weyl's law for the rest"

    def compute_at_nodes(self, discretisation: Discretisation, times: Tensor) -> Tensor:
        flow = discretisation.flow
        cutoffs = compute_cutoffs(flow.compute_eigenvalues(self.pair_count))
        cutoff = cutoffs[-1].lerp(cutoffs[self.next_pair_count - self.pair_count - 1], self.next_weight)
        tail = compute_weyl_tail(cutoff, times, get_dispersion(discretisation))
        return flow.compute_spectral_diagonal(self.pair_count, times, cutoff) + tail


@dataclass(frozen=True, eq=False)
class CorrectedDiagonal(DiagonalMethod):
    """The diagonal of a mesh by `method`, corrected for its dispersion."""

    method: DiagonalMethod

    def describe(self, task: Task, request: Request) -> str:
        return f"{self.method.describe(task, request)}, with a correction for the length of the edges"

    def compute_values(self, task: Task, times: Tensor) -> Tensor:
        factors = get_dispersion(task.discretisation).select_sources(task.sources).compute_factor(times)
        return self.method.compute_values(task, times) / factors.T


def plan_signature(task: Task, request: Request) -> Iterator[Task]:
    """Yield the tasks for the diagonal of the discrete Laplacian at all times of `task`."""
    is_signature_time = select_signature_times(task, request)
    signature_count = int(is_signature_time.sum())
    if signature_count < len(task.time_indices):
        yield from _plan_each_time(task.select_times(~is_signature_time), request)
    if signature_count == 0:
        return
    if signature_count < len(task.time_indices):
        task = task.select_times(is_signature_time)

    root = task.discretisation
    octave_tensor, next_weight = locate_in_octaves(request.times.min() / root.problem.graph.mass.sum())
    octave = int(octave_tensor)
    level = select_signature_level(root, octave)
    next_level = select_signature_level(root, octave + 1) if next_weight > 0 else level
    if next_level is level:
        yield from _plan_level(task, request, level, (octave, octave + 1), next_weight)
        return
    for part_level, part_octave, weight in ((level, octave, 1 - next_weight), (next_level, octave + 1, next_weight)):
        for subtask in _plan_level(task, request, part_level, (part_octave, part_octave), next_weight):
            weights = torch.ones_like(request.times) if subtask.weights is None else subtask.weights
            yield replace(subtask, weights=weight * weights)


def _plan_level(
    task: Task, request: Request, level: Discretisation, octaves: tuple[int, int], next_weight: Tensor
) -> Iterator[Task]:
    """Yield the tasks that solve `task` on `level`, which may be refined or coarse. Those on a mesh are corrected."""
    task = replace(transfer_task(task, level), discretisation=level)
    for subtask in _assign_methods(task, request, octaves, next_weight):
        if is_refinable(subtask.discretisation.problem, level.settings):
            subtask = replace(subtask, method=CorrectedDiagonal(cast(DiagonalMethod, subtask.method)))
        yield subtask


def _plan_each_time(task: Task, request: Request) -> Iterator[Task]:
    """Yield tasks without an estimated tail, each on the coarsest level that resolves its own times."""
    for subtask in assign_levels(task, request):
        yield from assign_diagonal_methods(subtask, request.times.detach()[subtask.time_indices])


def _assign_methods(task: Task, request: Request, octaves: tuple[int, int], next_weight: Tensor) -> Iterator[Task]:
    """Yield `task` with the `WeylSum` between two `octaves`, or with other methods if it is costly or inexact."""
    level = task.discretisation
    if loses_heat(level.problem):
        yield from _plan_each_time(task, request)
        return
    times = gather_rows(request.times.detach(), task.time_indices)
    prepared_count = count_prepared_pairs(level)
    pair_count, next_pair_count = (count_signature_pairs(octave, prepared_count) for octave in octaves)
    has_few_sources = len(task.sources) <= SOURCES_PER_SIGNATURE_PAIR * pair_count
    is_direct = prefers_direct_diagonal(task) and (has_few_sources or task.sources.explicit_positions is not None)
    if has_weyl_tail(level, pair_count) and not is_direct:
        eigenvalues = level.flow.compute_eigenpairs(pair_count)[0]
        cutoff = eigenvalues[-1].lerp(eigenvalues[next_pair_count - 1], next_weight.detach())
        if cutoff * times.min() >= MIN_CUTOFF_EXPONENT:
            method = WeylSum(pair_count, next_pair_count, next_weight)
            yield replace(task, method=method, reason="the shortest time needs that level and those eigenpairs")
            return
    yield from assign_diagonal_methods(task, times)


def has_weyl_tail(level: Discretisation, pair_count: int) -> bool:
    """Return whether `level` has a tail beyond `pair_count` eigenpairs. A dense solver gives all at the same cost."""
    operator = level.operator
    return operator.size > MAX_DENSE_ROWS and operator.rank > pair_count
