"""Rows K_t(source, ·) of the heat kernel, and the Chebyshev series that computes them by default."""

from dataclasses import replace

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation, RootDiscretisation
from .._linalg.expm import prefers_products
from .._util.progress import track_subtask
from .._util.tensors import allocate_empty, iterate_blocks, to_numpy
from .asymptotics import compute_normalisation_factor
from .request import CallContext, Estimate, Method, Request, Task, iterate_tasks

MAX_BLOCK_ELEMENTS = 2**24  # of the rows that are computed or transferred at once, which bounds the peak memory


class ChebyshevMethod(Method):
    """exp(-tL) as a Chebyshev series."""

    @property
    def supports_blocks(self) -> bool:
        return True

    def describe(self, task: Task, request: Request) -> str:
        flow = task.discretisation.flow
        ascending_times = to_numpy(request.times.detach()[task.time_indices].sort()[0])
        column_count = 1 if request.call == "diffuse" else len(task.source_indices)
        requires_grad = bool(request.requires_grad_names)
        uses_products = prefers_products(
            flow.operator.matrix, ascending_times, column_count, flow.tolerance, torch.float64, requires_grad
        )
        return "a Chebyshev series in the Laplacian" + ("" if uses_products else "'s shifted inverse")

    def run_rows(self, task: Task, context: CallContext) -> Estimate:
        times = context.request.times[task.time_indices]
        rows = task.discretisation.flow.compute_rows(task.level_sources, times)
        return Estimate(rows, rows.new_empty(0), rows.new_zeros(()))

    def run_diffusion(self, task: Task, context: CallContext, values: Tensor) -> Estimate:
        times = context.request.times[task.time_indices]
        fields = task.discretisation.diffuse(values, times, paired=context.request.paired)
        return Estimate(fields, fields.new_empty(0))


def compute_kernel_rows(
    root: RootDiscretisation, request: Request, dtype: torch.dtype, generator: torch.Generator
) -> Estimate:
    """Return [T, S, N] rows in the user's units, which are applied early to avoid a copy.

    The standard error is empty unless `request.stderr` is set.
    """
    context = CallContext(root, request, generator)
    times = request.times
    point_count = len(root.inputs.points)
    result = allocate_empty(times, 1 + request.stderr, len(times), len(request.sources), point_count, dtype=dtype)
    result.zero_()
    walked = result.new_zeros(result.shape[1:3])
    has_stochastic_task = False
    for task, fraction in iterate_tasks(root, request):
        task = replace(task, method=task.method.prepare(context))
        source_count = len(task.source_indices)
        time_count = len(task.time_indices)
        node_count = len(task.discretisation.problem.domain.points)
        for block in iterate_blocks(source_count, time_count * node_count, times.device, MAX_BLOCK_ELEMENTS):
            subtask = task[block]
            block_size = block.stop - block.start
            with track_subtask(fraction * block_size / source_count):
                estimate = subtask.method.run_rows(subtask, context)
            walked[task.time_indices[:, None], subtask.source_indices] = estimate.walked.to(dtype)
            for chunk in iterate_blocks(block_size, time_count * point_count, times.device, MAX_BLOCK_ELEMENTS):
                fields = torch.stack([field[:, chunk] for field in estimate[: len(result)]]) / root.units.volume
                fields = _prolong_rows(task.discretisation, fields.to(dtype))
                fields = _restrict_refined_rows(root, task.discretisation, fields)
                index = slice(None), task.time_indices[:, None], subtask.source_indices[chunk]
                task.write_result(result, index, fields, axis=1)
        has_stochastic_task |= task.method.is_stochastic
    if has_stochastic_task:
        indices = request.sources if request.sources.ndim == 1 else None
        result = request.planner.postprocess(result, times, root.settings, indices)
    return Estimate(result[0], result[1] if request.stderr else result.new_empty(0), walked)


def _prolong_rows(discretisation: Discretisation, fields: Tensor) -> Tensor:
    """Return [1 or 2, T, S, n] rows, and their errors if any, at the points of the shape that was coarsened.

    A level's rows can be negative far from the source, and the area of a decimated shape differs slightly. So rows are
    clamped at zero and rescaled to their total heat.
    """
    level = discretisation.level
    if level is None:
        return discretisation.problem.domain.samples.expand(fields, -1)
    coarse_heat = fields[0].double() @ level.problem.graph.mass
    if level.fine.equation.is_markov:
        fields = fields - fields.detach().clamp(max=0)
    fine = level.prolong(fields.flatten(0, -2).T).T.unflatten(0, fields.shape[:-1])
    fine_heat = (fine[0].double() @ level.fine.graph.mass).detach()
    ratios = torch.where(fine_heat > 0, coarse_heat.detach() / fine_heat, 1).clamp(min=0)
    return level.fine.domain.samples.expand(fine * ratios[..., None].to(fine), -1)


def _restrict_refined_rows(root: RootDiscretisation, discretisation: Discretisation, fields: Tensor) -> Tensor:
    """Return [1 or 2, T, S, n] rows of a refined mesh at the user's points, renormalised where those resolve them."""
    if discretisation.refinement is None:
        return fields
    refinement = discretisation.refinement
    mass = root.problem.graph.mass
    restricted = refinement.restrict_to_original(fields, len(mass))
    restricted_heat = restricted[0].double() @ mass
    refined_heat = fields[0].double() @ refinement.problem.graph.mass
    factors = compute_normalisation_factor(restricted_heat, refined_heat)
    return root.problem.domain.samples.expand(restricted * factors[..., None].to(restricted), -1)
