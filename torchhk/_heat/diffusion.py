"""Diffusion of values at the points, exp(tΔ) values. On a mesh they stand for a field that is linear on each face."""

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.graph import build_difference_sum
from .._geometry.problem import Problem
from .._linalg.sparse import SparseOperator
from .._util.progress import track_subtask
from .._util.tensors import gather_rows
from .request import CallContext, Estimate, Request, Task, iterate_tasks

# With edges of the length l, linear interpolation spreads a value as the time l² / 16 would, and the Laplacian's heat
# lags by as much at the wave number 1 / sqrt(t). Both figures are for equilateral faces, and are l² / 12 in a strip.
SMOOTHING_TIME_FACTOR = 1 / 8


def build_smoothing_step(problem: Problem) -> SparseOperator:
    """Return the heat [n] that values gain in one explicit step, whose time along an edge is a multiple of its length².

    On equilateral faces that is the consistent mass matrix minus the lumped one. On any mesh the step conserves heat
    and takes weighted means, since Σ w l² is four times the mass.
    """
    graph = problem.graph
    tails, heads = gather_rows(problem.domain.points, graph.edges)
    weights = SMOOTHING_TIME_FACTOR * graph.weights * (heads - tails).square().sum(1)
    directed_edges = torch.cat([graph.edges, graph.edges.flip(0)], 1)
    return build_difference_sum(directed_edges, weights.repeat(2), len(graph.mass))


def _transfer_values(task: Task, values: Tensor) -> Tensor:
    """Return the initial values of `task`, given those [n, C] at the nodes of the given shape."""
    discretisation = task.discretisation
    if discretisation.refinement is not None:
        values = discretisation.refinement.subdivision.interpolate(values)
    if task.smooths_values:
        problem = discretisation.level.fine if discretisation.level else discretisation.problem
        step = discretisation.get_cached("smoothing step", lambda: build_smoothing_step(problem))
        values = values + step.multiply(values) / problem.graph.mass[:, None]
    return values


def diffuse_values(root: RootDiscretisation, request: Request, values: Tensor, generator: torch.Generator) -> Estimate:
    """Return [N, C] `values` after each time, as [T, N, C]. `walked` is [T], the minimum over the points.

    If the request is paired, the result is [1, N, C], with channel c after the time c.
    """
    context = CallContext(root, request, generator)
    samples = root.problem.domain.samples
    initial = samples.restrict(values)
    walked = torch.full_like(request.times.detach(), request.planner.is_stochastic)
    result_shape = 1 if request.paired else len(request.times), *initial.shape
    result = initial.new_zeros(result_shape)
    errors = initial.new_zeros(result_shape if request.planner.is_stochastic else 0)

    for task, fraction in iterate_tasks(root, request):
        task_values = initial[:, task.time_indices] if request.paired else initial
        with track_subtask(fraction):
            estimate = task.method.run_diffusion(task, context, _transfer_values(task, task_values))
        fields = estimate.value
        if task.method.is_stochastic:
            errors[task.time_indices[:, None], task.source_indices] = estimate.stderr
            walked[task.time_indices] = walked[task.time_indices].minimum(estimate.walked[:, 0])
        else:
            walked[task.time_indices] = 0
            if task.discretisation.refinement is not None or len(task.sources) < len(initial):
                fields = fields.index_select(1, task.sources.nearest)

        if request.paired:
            task.write_result(result, (0, task.source_indices[:, None], task.time_indices), fields[0], axis=1)
        else:
            task.write_result(result, (task.time_indices[:, None], task.source_indices), fields, axis=0)
    return Estimate(samples.expand(result, 1), samples.expand(errors, 1) if len(errors) else errors, walked)
