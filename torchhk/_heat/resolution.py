"""The choice of the coarsest level that resolves a time: a Galerkin level for the Laplacian, a decimation for walks."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation
from .._discretisation.eigenpair_cache import MIN_MULTIGRID_NODES
from .._discretisation.symmetric_operator import EIGENVALUE_TOLERANCE, estimate_spectrum
from .._geometry.mesh.domain import Mesh
from .._util.tensors import find_nonzero
from .request import Request, Task, uses_kde

AUTOMATIC_PAIRS = 300  # the eigenvalue that gives the shortest automatic time, as in Sun, Ovsjanikov and Guibas
AUTOMATIC_TIME_EXPONENT = 4 * math.log(10)  # λ · t at an automatic time, from the same paper

# Accuracy. The ratios are the least t / H² at which a level is used, where H is the width of its cells.
MIN_LEVEL_TIME_RATIO = 26  # rows are then within 0.01 in L1, and the diagonal within 1% RMS
MIN_WALK_TIME_RATIO = 12  # lower, since walks have a noise of 0.02
MIN_DISSIPATIVE_TIME_RATIO = 40  # the dissipated heat is then within 0.002
MIN_LEVEL_SURVIVAL = 1e-6  # a level's decay rate is off by up to 6e-4, which then changes the surviving heat by 1%
BLEND_START = 0.8  # A level is blended in from this fraction of such a limit, so results are continuous in the time.
MAX_GRAPH_DIM = 2.5  # of a graph with levels: interpolation on triangles misses the modes of a higher-dimensional one

# Cost.
TARGET_LEVEL_NODES = 12_000  # with fewer nodes, a coarser level would save the Laplacian little time
# For walks: the node count from which decimation saves time, and the one below which further decimation gains little.
MESH_DECIMATION_NODES = 30_000, 4000  # a decimated mesh loses corners, so it must save more than a cloud
CLOUD_DECIMATION_NODES = 55, 30  # along each dimension
MAX_INITIAL_GUESS_RATIO = 0.25  # λ H² up to which a level's eigenvector, as an initial guess, saves more than it costs
# Multigrid iterates on extra pairs, which separate the last requested ones from the rest of the spectrum.
EXTRA_PAIR_FRACTION = 0.125  # of the requested pairs
MIN_EXTRA_PAIRS = 8  # in addition to that fraction


def count_multigrid_pairs(k: int) -> int:
    """Return the number of eigenpairs that multigrid iterates on to deliver `k`."""
    return k + math.ceil(EXTRA_PAIR_FRACTION * k) + MIN_EXTRA_PAIRS


def _has_levels(discretisation: Discretisation) -> bool:
    """Return whether `discretisation` may be coarsened: curves, surfaces and graphs without gradient may.

    A level's gradient in the equation would be correct only on average.
    """
    problem = discretisation.problem
    return problem.domain.dim <= 2 and discretisation.settings.charts.coarsen and not problem.equation.requires_grad


def allows_coarse_results(discretisation: Discretisation) -> bool:
    """Return whether results may come from a level. A graph's levels are 1 to 3% too conductive, so they may not."""
    return discretisation.problem.has_geometry and _has_levels(discretisation)


def _list_depths(discretisation: Discretisation, max_width: float, target_node_count: int) -> list[int]:
    """Return 0, and the depths whose cells are at most `max_width` wide and that have fewer edges than all before.

    The search ends at the first level with at most `target_node_count` nodes.
    """
    hierarchy = discretisation.hierarchy
    depths = [0]
    graphs = [discretisation.problem.graph]
    while len(graphs[-1].mass) > target_node_count and hierarchy.get_width(len(graphs)) <= max_width:
        if (level := hierarchy.get_level(len(graphs))) is None:
            break
        if len(level.problem.graph.weights) < len(graphs[depths[-1]].weights):
            depths.append(len(graphs))
        graphs.append(level.problem.graph)
    return depths


def select_level(discretisation: Discretisation, max_width: float, target_node_count: int = 0) -> Discretisation:
    """Return the cheapest level whose cells are at most `max_width` wide, or else `discretisation` itself."""
    return discretisation.get_coarsened(_list_depths(discretisation, max_width, target_node_count)[-1])


def _group_by_depth(
    discretisation: Discretisation, times: Tensor, time_ratio: float, target_node_count: int
) -> Iterator[tuple[Tensor, int]]:
    """Yield the indices of the [T] `times` that each depth resolves at the least cost, and that depth."""
    widths = [math.sqrt(time / time_ratio) for time in times.tolist()]
    depths = torch.tensor(
        [_list_depths(discretisation, width, target_node_count)[-1] for width in widths], device=times.device
    )
    return ((find_nonzero(depths == depth), depth) for depth in depths.unique().tolist())


def _compute_blend_weights(ratios: Tensor) -> Tensor:
    """Return weights that rise smoothly from 0 to 1 as `ratios` go from BLEND_START to 1."""
    fractions = ((ratios - BLEND_START) / (1 - BLEND_START)).clamp(0, 1)
    return fractions.square() * (3 - 2 * fractions)


def assign_levels(task: Task, request: Request) -> Iterator[Task]:
    """Split a task of the Laplacian among the levels that its times need. Its sources stay on the fine problem."""
    fine = task.discretisation
    if request.method == "laplacian" or not allows_coarse_results(fine):
        yield task
        return
    loses_heat = bool(fine.problem.equation.is_dissipative.any())
    time_ratio = MIN_DISSIPATIVE_TIME_RATIO if loses_heat and request.call != "hks" else MIN_LEVEL_TIME_RATIO
    times = request.times[task.time_indices]
    max_width = math.sqrt(float(times.detach().max()) / (BLEND_START * time_ratio))
    depths = _list_depths(fine, max_width, TARGET_LEVEL_NODES)
    if depths == [0]:
        yield task
        return

    coarser_weights = decayed_weights = torch.zeros_like(times)
    for depth in reversed(depths[1:]):
        level = fine.get_coarsened(depth)
        total_weights = _compute_blend_weights(times / (time_ratio * fine.hierarchy.get_width(depth) ** 2))
        weights = total_weights - coarser_weights
        coarser_weights = total_weights
        if loses_heat and weights.any():
            survival = level.flow.compute_mean_survival(times * (weights > 0))
            surviving_weights = weights * _compute_blend_weights(survival / MIN_LEVEL_SURVIVAL)
            decayed_weights = decayed_weights + (weights - surviving_weights)
            weights = surviving_weights
        yield from _weight_task(replace(task, discretisation=level), weights, request)
    yield from _weight_task(task, 1 - coarser_weights + decayed_weights, request)


def _weight_task(task: Task, weights: Tensor, request: Request) -> Iterator[Task]:
    """Yield `task` for the times at which its `weights` [T] are positive, if there are any."""
    if len(indices := find_nonzero(weights > 0)):
        all_weights = torch.zeros_like(request.times).index_copy(0, task.time_indices, weights)
        yield replace(task.select_times(indices), weights=all_weights if (weights[indices] < 1).any() else None)


def select_level_for_eigenvalue(discretisation: Discretisation, k: int) -> Discretisation:
    """Return the level on which `hks` is solved at the automatic time of eigenvalue `k`."""
    if not allows_coarse_results(discretisation):
        return discretisation
    time = AUTOMATIC_TIME_EXPONENT / estimate_spectrum(discretisation.problem.equation).estimate_eigenvalue(k)
    return select_level(discretisation, math.sqrt(time / MIN_LEVEL_TIME_RATIO), TARGET_LEVEL_NODES)


def select_eigenpair_depth(discretisation: Discretisation, k: int, tolerance: float) -> int:
    """Return the depth whose `k` smallest pairs are the best initial guess for multigrid, or 0 to use Lanczos."""
    operator = discretisation.operator
    if k <= operator.cached_pair_count or tolerance < EIGENVALUE_TOLERANCE:
        return 0
    if len(operator.equation.mass) < MIN_MULTIGRID_NODES or not _has_levels(discretisation):
        return 0
    hints = operator.matrix.hints
    max_width = math.sqrt(MAX_INITIAL_GUESS_RATIO / hints.estimate_eigenvalue(count_multigrid_pairs(k)))
    return _list_depths(discretisation, max_width, TARGET_LEVEL_NODES)[-1] if hints.dimension < MAX_GRAPH_DIM else 0


def _get_decimation_node_counts(discretisation: Discretisation) -> tuple[int, ...]:
    """Return the node count from which decimation saves time, and the one at which decimation stops."""
    domain = discretisation.problem.domain
    if isinstance(domain, Mesh):
        return MESH_DECIMATION_NODES
    return tuple(axis_node_count**domain.dim for axis_node_count in CLOUD_DECIMATION_NODES)


def _allows_decimation(discretisation: Discretisation, request: Request) -> bool:
    """Return whether walks may use a decimated shape: a dense curve or surface with default conditions and settings."""
    problem = discretisation.problem
    settings = discretisation.settings
    has_custom_charts = (
        settings.charts.mesh != "triangles" or settings.laplacian.operator != "delaunay" or settings.charts.sharing
    )
    has_custom_walk = settings.walk.step or settings.walk.jump or uses_kde(discretisation)
    is_default = (
        problem.potential is None and problem.dirichlet_mask is None and not has_custom_charts and not has_custom_walk
    )
    is_dense = len(problem.domain.points) >= _get_decimation_node_counts(discretisation)[0]
    return (
        request.call in ("heat_kernel", "hks", "walk")
        and is_default
        and is_dense
        and allows_coarse_results(discretisation)
    )


def group_by_octave(times: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [K] starts of the octaves that contain `times`, and the octave index of each time."""
    return times.log2().floor().exp2().unique(return_inverse=True)


def _move_to_decimation(task: Task, decimated: Discretisation) -> Task:
    """Return `task` on `decimated`, with its sources located there."""
    sources = task.sources if decimated.level is None else decimated.level.locate(task.sources)
    return replace(task, discretisation=decimated, sources=sources)


def _assign_paired_decimations(task: Task, times: Tensor) -> Iterator[Task]:
    """Split the sources among the decimated shapes that their own [S] `times` need."""
    discretisation = task.discretisation
    octave_starts, octave_indices = group_by_octave(times)
    target_node_count = _get_decimation_node_counts(discretisation)[1]
    octaves_by_decimation: dict[Discretisation, list[Tensor]] = {}
    for octaves, depth in _group_by_depth(discretisation, octave_starts, MIN_WALK_TIME_RATIO, target_node_count):
        octaves_by_decimation.setdefault(discretisation.get_decimated(depth), []).append(octaves)
    for decimated, octave_groups in octaves_by_decimation.items():
        rows = find_nonzero(torch.isin(octave_indices, torch.cat(octave_groups)))
        yield _move_to_decimation(task.select_sources(rows).select_times(rows), decimated)


def assign_decimations(task: Task, request: Request) -> Iterator[Task]:
    """Split a task of walks among the decimated shapes that its times need. A path uses that of its shortest time."""
    discretisation = task.discretisation
    times = request.times.detach()[task.time_indices]
    if not _allows_decimation(discretisation, request):
        yield task
        return
    if request.paired:
        yield from _assign_paired_decimations(task, times)
        return
    if request.call == "walk":
        times = times.min().expand_as(times)
    target_node_count = _get_decimation_node_counts(discretisation)[1]
    for indices, depth in _group_by_depth(discretisation, times, MIN_WALK_TIME_RATIO, target_node_count):
        yield _move_to_decimation(task.select_times(indices), discretisation.get_decimated(depth))
