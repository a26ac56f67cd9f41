"""The Monte Carlo planner: it chooses the atlas, the simulated fraction of each time and the number of walkers.

Walks, the kernel density estimator and its calibration simulate the full time. The default estimators split each time
between a simulation and a smoothing. Below, h is the local sample spacing, and II a chart's second fundamental form.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.samples import find_first_duplicates
from .._geometry.sources import Sources
from .._heat.asymptotics import RESOLVED_TIME_RATIO, compute_kernel_weighted_mean, is_smooth, select_asymptotic_regime
from .._heat.parametrix import compute_task_weights
from .._heat.planning import RefiningPlanner, plan_blended_rows, plan_diagonal
from .._heat.request import Request, Task, uses_kde
from .._heat.resolution import assign_decimations, group_by_octave
from .._util.tensors import find_nonzero, gather_rows, scatter_sum
from .._util.torch_context import use_no_grad_mode
from ..settings import Settings
from .atlas.base import Atlas, get_relocation_time
from .atlas.glued import GluedAtlas
from .atlas.jump import JumpAtlas
from .atlas.projected import ProjectedAtlas
from .atlas.triangle import TriangleAtlas
from .methods import FullTimeSimulation, SplittingMethod, count_walks
from .splitting import TimeSplit
from .time_grid import StoppingTimes, estimate_time_for_steps
from .time_series import postprocess_estimates

# The smoothing.
MAX_AMBIENT_SMOOTHING_CURVATURE = 0.1  # t |II|² / d for an ambient Gaussian, whose correction is of first order only
MIN_SMOOTHING_TIME = 2.5  # in h²: less would leave the pattern of the cells in an estimate
MIN_AMBIENT_TIME = 0.13  # in h²: before it, heat stays within one cell, where the parametrix needs no walkers
MAX_STEPS = 8000  # of one walker of an estimate, which bounds its cost; smoothing supplies the rest of the time

# The choice between charts and jumps, for an estimate.
MAX_SINGULAR_HEAT = 0.03  # relative to the peak of a flat kernel: so little at non-manifold points hardly changes a row
MAX_CONDUCTANCE_DEFICIT = 0.025  # of glued charts: with more, their rows were over 0.05 from those of the graph
BOUNDARY_WEIGHT = 0.2  # of the boundary in `is_smooth`: projected charts locate it less exactly than the graph does

# Stopping times. A mixing time needs an eigenvalue, so it is computed only where it can shorten a simulation.
ABSORPTION_MIXING_TIMES = 5  # after this many mixing times, an absorbing boundary has left e^-50 of the walkers
MIN_MIXING_COVERING_TIMES = 4  # walkers cannot have mixed in fewer covering times
MIN_MIXING_RELAXATION_TIMES = 4  # the same in units of 1 / λ₁, for the estimated first non-zero eigenvalue
MAX_UNCHECKED_STEPS = 2e4  # these cost less than the operator that would show whether they can be skipped

# Walker counts. The defaults give an L1 noise of 0.02 in a row, or 2% on the diagonal. The kernel density estimator
# uses the paper's count, which is that of "calibrate".
DEFAULT_WALKER_COUNTS = {"heat_kernel": 8192, "hks": 2048, "diffuse": 256, "walk": 1000, "calibrate": 1250}
STRATIFIED_WALKER_FACTOR = 3 / 8  # for a row whose walkers are stratified
ABSORBING_WALKER_FACTORS = {"heat_kernel": 16, "hks": 8}  # where few walkers may survive
POTENTIAL_WALKER_FACTOR = 4  # where a potential makes their weights uneven
MAX_CHEAP_STEPS = 1000  # of one walker from each source: below it, launches dominate and twice the walkers are free

# The automatic calibration.
MAX_CALIBRATION_SOURCES = 16  # more do not change η
MAX_CALIBRATION_TIMES = 20  # more do not change η


class MonteCarloPlanner(RefiningPlanner):
    """Solves with walkers, on a decimated shape where the time allows one."""

    is_stochastic = True

    def assign_methods(self, task: Task, request: Request) -> Iterator[Task]:
        estimates_density = uses_kde(task.discretisation) and request.call != "diffuse"
        simulates_full_time = request.call in ("walk", "calibrate") or estimates_density
        plan_subtask = _plan_full_time_simulation if simulates_full_time else _plan_splitting
        for subtask in assign_decimations(task, request):
            yield from plan_subtask(subtask, request)

    def postprocess(self, fields: Tensor, times: Tensor, settings: Settings, indices: Tensor | None = None) -> Tensor:
        return postprocess_estimates(fields, times, settings.estimator, indices)


# The choice of atlas


def get_atlas(discretisation: Discretisation, atlas_type: type[Atlas]) -> Atlas:
    """Return the atlas of `atlas_type` for `discretisation`, building and caching it on first use."""

    def build_atlas() -> Atlas:
        with use_no_grad_mode(discretisation.problem.domain.points.device):
            return atlas_type(discretisation.problem, discretisation.settings)

    return discretisation.get_cached(atlas_type, build_atlas)


def select_atlas_type(discretisation: Discretisation) -> type[Atlas]:
    """Return the atlas type of the problem's charts. Only those of a surface can be glued."""
    problem = discretisation.problem
    settings = discretisation.settings
    if isinstance(problem.domain, Mesh) and settings.charts.mesh == "triangles":
        return TriangleAtlas
    if problem.domain.dim == 2 and not get_relocation_time(problem, settings.walk):
        return GluedAtlas
    return ProjectedAtlas


def _has_explicit_chart_settings(discretisation: Discretisation) -> bool:
    """Return whether the settings ask for particular charts or steps."""
    settings = discretisation.settings
    relocation_time = get_relocation_time(discretisation.problem, settings.walk)
    return any((relocation_time, settings.walk.step, settings.charts.sharing))


def _select_chart_walks(discretisation: Discretisation, sources: Sources, times: Tensor, is_estimate: bool) -> Tensor:
    """Return the [T, S] mask of the walks that move on charts. The others jump along the graph.

    No chart has a facet at the points of a Dirichlet mask. Charts that are not glued must be smooth, and for an
    estimate far from the boundary. An estimate also avoids charts if its heat reaches a mesh's non-manifold vertices
    and edges, or facets of a cloud that lose more conductance than the graph's own error of h² / 8t.
    """
    problem = discretisation.problem
    domain = problem.domain
    all_true = torch.ones(len(times), len(sources), dtype=torch.bool, device=times.device)
    if not problem.has_geometry or (problem.dirichlet_mask is not None and problem.dirichlet_mask.any()):
        return ~all_true
    if _has_explicit_chart_settings(discretisation) or (domain.dim == 2 and not is_estimate):
        return all_true
    if select_atlas_type(discretisation) is TriangleAtlas:
        singular_density = cast(Mesh, domain).singular / problem.graph.mass.detach()
        singular_heat = compute_kernel_weighted_mean(discretisation, singular_density, sources, times)
        return 4 * math.pi * times[:, None] * singular_heat < MAX_SINGULAR_HEAT
    if domain.dim == 2:
        deficits = cast(GluedAtlas, get_atlas(discretisation, GluedAtlas)).conductance_deficit
        if deficits is None:
            return all_true
        graph_errors = gather_rows(problem.spacing, sources.nearest).square() / (8 * times[:, None])
        mean_deficits = compute_kernel_weighted_mean(discretisation, deficits, sources, times)
        return mean_deficits < graph_errors.clamp(min=MAX_CONDUCTANCE_DEFICIT)
    return is_smooth(discretisation, sources, times, boundary_weight=BOUNDARY_WEIGHT if is_estimate else 0.0)


def _get_walk_atlas(discretisation: Discretisation, on_charts: bool) -> Atlas:
    return get_atlas(discretisation, select_atlas_type(discretisation) if on_charts else JumpAtlas)


def _group_equal_columns(keys: Tensor) -> Iterator[Tensor]:
    """Yield the indices of each group of equal columns of the [K, S] integer-valued `keys`."""
    representatives = find_first_duplicates(keys.T.long().contiguous())
    for representative in representatives.unique():
        yield find_nonzero(representatives == representative)


def _compute_covering_time(problem: Problem, volume: float) -> float:
    """Return the time in which heat spreads over a component of this `volume`. It is infinite on a graph."""
    return volume ** (2 / problem.domain.dim) / (4 * math.pi) if problem.has_geometry else math.inf


# Simulation for the full time


def _plan_full_time_simulation(task: Task, request: Request) -> Iterator[Task]:
    """Split `task` by atlas. A path uses the atlas of its longest time, and one η needs one atlas for all sources."""
    discretisation = task.discretisation
    if request.call != "walk" and not discretisation.problem.has_geometry:
        raise ValueError(
            "the kernel density estimator needs coordinates on charts, which a graph and data do not have: "
            'use the default estimator instead of kind="kde" or calibrate'
        )
    _reject_differentiable_times(request)
    walker_count = request.walkers or DEFAULT_WALKER_COUNTS["walk" if request.call == "walk" else "calibrate"]
    needs_calibration = request.call in ("heat_kernel", "hks") and discretisation.settings.estimator.eta is None

    times = request.times.detach()
    if request.paired:
        octave_starts, octave_indices = group_by_octave(times[task.source_indices])
        on_charts = _select_chart_walks(discretisation, task.sources, 2 * octave_starts, is_estimate=False)
        on_charts = on_charts.gather(0, octave_indices[None])
    else:
        on_charts = _select_chart_walks(discretisation, task.sources, times.max()[None], is_estimate=False)
    if request.call == "calibrate":
        on_charts = on_charts & on_charts.all()

    for rows in _group_equal_columns(on_charts):
        subtask = task.select_sources(rows)
        if request.paired:
            subtask = replace(subtask, time_indices=subtask.source_indices)
        atlas = _get_walk_atlas(discretisation, bool(on_charts[0, rows[0]]))
        stopping_times = _compute_stopping_times(subtask, atlas, request)
        calibration_request = _build_calibration_request(subtask, request, walker_count) if needs_calibration else None
        yield replace(subtask, method=FullTimeSimulation(atlas, stopping_times, walker_count, calibration_request))


def plan_continuation(task: Task, request: Request) -> Task:
    """Return the `task` of an earlier walk for the times of `request`. Its walkers stay on their atlas."""
    _reject_differentiable_times(request)
    method = cast(FullTimeSimulation, task.method)
    stopping_times = _compute_stopping_times(task, method.atlas, request)
    return replace(task, method=replace(method, stopping_times=stopping_times))


def _reject_differentiable_times(request: Request) -> None:
    if not request.times.requires_grad:
        return
    if request.call == "walk":
        raise ValueError("walk is not differentiable in the times: pass times.detach()")
    raise ValueError(
        "the kernel density estimator is not differentiable in the times: "
        'pass times.detach(), or use the default estimator instead of kind="kde"'
    )


def _compute_stopping_times(task: Task, atlas: Atlas, request: Request) -> list[StoppingTimes]:
    """Return the mixing or absorption time of each source's component, so that a small component stops early.

    Recorded paths, a potential or a drift allow no early stop, since the result then depends on the whole path.
    """
    problem = task.discretisation.problem
    times = request.times.detach()
    max_time = float((times[task.source_indices] if request.paired else times).max())
    step_count = max_time * atlas.mean_step_rate
    needs_whole_paths = request.paths or request.has_drift or problem.potential is not None
    is_cheap = bool(atlas.relocation_time) and max_time < 1 and step_count < MAX_UNCHECKED_STEPS
    if needs_whole_paths or is_cheap:
        return [StoppingTimes()] * len(task.sources)

    graph = problem.graph
    source_labels = gather_rows(graph.components, task.sources.nearest)
    labels = source_labels.unique()
    node_values = torch.stack([graph.mass, problem.equation.is_dissipative.double()], 1)
    component_totals = scatter_sum(graph.components, node_values, len(graph.mass))[labels]
    stopping_times = {}
    for label, (volume, dissipative_count) in zip(labels.tolist(), component_totals.tolist()):
        if problem.has_geometry:
            may_mix = max_time > MIN_MIXING_COVERING_TIMES * _compute_covering_time(problem, volume)
        else:
            may_mix = step_count > MAX_CHEAP_STEPS
        mixing_time = math.inf
        if may_mix:
            mixing_time = task.discretisation.operator.compute_mixing_time(graph.components == label)
        if dissipative_count:
            stopping_times[label] = StoppingTimes(absorption_time=ABSORPTION_MIXING_TIMES * mixing_time)
        else:
            stopping_times[label] = StoppingTimes(mixing_time=mixing_time)
    return [stopping_times[label] for label in source_labels.tolist()]


def _build_calibration_request(task: Task, request: Request, walker_count: int) -> Request:
    """Return the request that calibrates η at the first tenth of the times, as in the paper.

    The paper's target, the short-time Gaussian of its eq. 5, holds only at short times. Where the sampling resolves the
    times, the target is the Laplacian's rows.
    """
    times = request.times.sort().values[: math.ceil(len(request.times) / 10)]
    times = times[:: math.ceil(len(times) / MAX_CALIBRATION_TIMES)]
    nodes = task.sources[:MAX_CALIBRATION_SOURCES].nearest
    spacing = gather_rows(task.discretisation.problem.spacing, nodes).median()
    target = "kernel" if times[0] >= RESOLVED_TIME_RATIO * spacing**2 else "gaussian"
    sources = request.sources[task.source_indices[:MAX_CALIBRATION_SOURCES]]
    return Request("calibrate", sources, times, request.planner, walkers=walker_count, target=target)


# Splitting


def _plan_splitting(task: Task, request: Request) -> Iterator[Task]:
    """Split `task` by atlas, smoothing kernel and sample spacing: coarser sampling needs a longer smoothing time."""
    discretisation = task.discretisation
    problem = discretisation.problem
    times = request.times.detach()[task.time_indices]
    if problem.has_geometry:
        squared_spacing = gather_rows(problem.spacing, task.sources.nearest).square()
    else:
        squared_spacing = times.new_zeros(len(task.sources))
    operator = discretisation.operator
    may_mix = float(times.max()) * operator.matrix.hints.estimate_eigenvalue(1) >= MIN_MIXING_RELAXATION_TIMES
    mixing_time = operator.compute_mixing_time() if may_mix else math.inf

    on_charts = _select_chart_walks(discretisation, task.sources, times, is_estimate=True)
    if request.call == "diffuse":  # every node is a source, and the values need no sharp kernel
        squared_spacing = squared_spacing.median().expand_as(squared_spacing)
        is_ambient = torch.zeros_like(on_charts)
    else:
        is_ambient = select_asymptotic_regime(discretisation, task.sources, times) & on_charts
        is_ambient &= (times[:, None] > MIN_AMBIENT_TIME * squared_spacing) & (times[:, None] < mixing_time)
    # The doublings of the shortest time until the sampling at each source resolves it.
    resolution_ratios = RESOLVED_TIME_RATIO * squared_spacing.minimum(times.max()) / times.min()
    unresolved_octaves = resolution_ratios.nan_to_num(0, 0).log2().ceil().clamp(min=0)

    walk_count = count_walks(request)
    for rows in _group_equal_columns(torch.cat([unresolved_octaves[None], on_charts, is_ambient])):
        subtask = task.select_sources(rows)
        max_squared_spacing = float(squared_spacing[rows].max())
        atlases = [_get_walk_atlas(discretisation, choice) for choice in on_charts[:, rows[0]].tolist()]
        time_budgets = {atlas: estimate_time_for_steps(atlas, subtask.sources, MAX_STEPS) for atlas in set(atlases)}
        splits = []
        for atlas, time, uses_gaussian in zip(atlases, times.tolist(), is_ambient[:, rows[0]].tolist()):
            if uses_gaussian:
                splits.append(_split_for_ambient_smoothing(subtask, atlas, time, walk_count))
            else:
                budget = time_budgets[atlas] if time < mixing_time else 0
                splits.append(_split_for_graph_smoothing(subtask, atlas, time, walk_count, max_squared_spacing, budget))
        walker_count = request.walkers or _choose_walker_count(subtask, request, atlases, times.tolist())
        yield from _assign_splits(subtask, request, splits, walker_count)


def _assign_splits(task: Task, request: Request, splits: list[TimeSplit], walker_count: int) -> Iterator[Task]:
    """Yield `task` with one of `splits` for each time. Times that are too short to simulate get the parametrix."""
    is_too_short = task.time_indices.new_tensor([not split.duration for split in splits], dtype=torch.bool)
    if is_too_short.any():
        weights = compute_task_weights(task, request)
        is_too_short &= weights.any(1)
        if is_too_short.any():
            short_task = task.select_times(is_too_short)
            if request.call == "hks":
                yield from plan_diagonal(short_task, request, weights[is_too_short])
            else:
                yield plan_blended_rows(short_task)
    simulated = [split for split, is_excluded in zip(splits, is_too_short.tolist()) if not is_excluded]
    if simulated:
        yield replace(task.select_times(~is_too_short), method=SplittingMethod(simulated, walker_count))


def _split_for_ambient_smoothing(task: Task, atlas: Atlas, time: float, walk_count: int) -> TimeSplit:
    """Divide `time` between `walk_count` walks and an ambient Gaussian, whose width the curvature limits."""
    domain = task.discretisation.problem.domain
    max_second_form_norm = float(gather_rows(domain.charts.second_form_norm, task.sources.nearest).max())
    squared_curvature = max(max_second_form_norm**2, 1e-30)
    max_smoothing_time = MAX_AMBIENT_SMOOTHING_CURVATURE * min(domain.dim, 3) / squared_curvature
    covered_time = time - min(task.discretisation.settings.estimator.smoothing * time, max_smoothing_time)
    return TimeSplit(atlas, covered_time / walk_count, covered_time, is_ambient=True)


def _split_for_graph_smoothing(
    task: Task, atlas: Atlas, time: float, walk_count: int, squared_spacing: float, time_budget: float
) -> TimeSplit:
    """Divide `time` between `walk_count` walks, which cover at most `time_budget`, and the heat flow on the graph."""
    problem = task.discretisation.problem
    smoothing_time = max(task.discretisation.settings.estimator.smoothing * time, MIN_SMOOTHING_TIME * squared_spacing)
    covered_time = min(time - smoothing_time, _compute_covering_time(problem, problem.volume), time_budget)
    # Interpolation between walkers and nodes spreads heat like a short diffusion, which is deducted from the walks.
    interpolation_time = 0.0
    if atlas.interpolation_time:
        median_squared_spacing = float(gather_rows(problem.spacing, task.sources.nearest).square().median())
        interpolation_time = walk_count * atlas.interpolation_time * median_squared_spacing
    if covered_time > interpolation_time:
        return TimeSplit(atlas, (covered_time - interpolation_time) / walk_count, covered_time, is_ambient=False)
    return TimeSplit(atlas, duration=0, covered_time=0, is_ambient=False)


def _choose_walker_count(task: Task, request: Request, atlases: list[Atlas], times: list[float]) -> int:
    """Return the default number of walkers for each source, given one of the `atlases` for each of the `times`."""
    walker_count = DEFAULT_WALKER_COUNTS[request.call]
    if request.call == "heat_kernel":
        step_count = len(task.sources) * max(time * atlas.mean_step_rate for time, atlas in zip(times, atlases))
        if step_count < MAX_CHEAP_STEPS:
            walker_count *= 2
        if all(atlas.supports_stratification for atlas in atlases):
            walker_count = round(walker_count * STRATIFIED_WALKER_FACTOR)
    equation = task.discretisation.problem.equation
    if request.call == "diffuse" or not equation.is_dissipative.any():
        return walker_count
    if equation.dirichlet_mask.any() or equation.robin.any():
        return walker_count * ABSORBING_WALKER_FACTORS[request.call]
    return walker_count * POTENTIAL_WALKER_FACTOR
