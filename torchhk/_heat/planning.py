"""The plan of a request, the deterministic planner, and the text of `Manifold.explain`.

A rule that can change a result depends on one source and one time, and on nothing else of the call. The rest of the
call decides only which of them are solved together, and chooses among methods that agree within their stated error.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from torch import Tensor

from .._discretisation.discretisation import Discretisation, RootDiscretisation
from .._geometry.data import DataSet
from .._geometry.sources import Sources
from .._util.tensors import enumerate_rows, find_nonzero
from .adaptive_refinement import plan_refinement
from .kernel import ChebyshevMethod
from .parametrix import ParametrixBlend, ParametrixDiagonal, compute_task_weights
from .request import UNASSIGNED, Planner, Request, Task, format_count, plan_tasks
from .resolution import assign_levels
from .signature import plan_signature

PARAMETRIX_REASON = "the samples do not resolve some of these times"


class RefiningPlanner(Planner):
    """Moves unresolved times to a refined mesh or a closed form, and leaves the other tasks to `assign_methods`."""

    def plan(self, root: RootDiscretisation, request: Request) -> Iterator[Task]:
        if request.call == "diffuse":
            domain = root.problem.domain
            sources = Sources.from_nodes(domain, enumerate_rows(domain.points))
        else:
            sources = root.locate_sources(request.sources)
        full_task = Task(
            root, enumerate_rows(request.times), enumerate_rows(sources.nodes), sources, UNASSIGNED, self.reason
        )
        for task in plan_refinement(root, full_task, request):
            if task.method is not UNASSIGNED:
                yield task
                continue
            renumbered = replace(task, source_indices=enumerate_rows(task.source_indices))
            for subtask in self.assign_methods(renumbered, request):
                yield replace(subtask, source_indices=task.source_indices[subtask.source_indices])

    @abstractmethod
    def assign_methods(self, task: Task, request: Request) -> Iterator[Task]:
        """Split `task`, whose sources are numbered from 0, into tasks that each have a method."""


class LaplacianPlanner(RefiningPlanner):
    """Solves with the discrete Laplacian, and with the parametrix where that is more accurate."""

    is_stochastic = False

    def assign_methods(self, task: Task, request: Request) -> Iterator[Task]:
        weights = compute_task_weights(task, request)
        if request.call == "hks":
            yield from plan_diagonal(task, request, weights)
        elif not weights.any():
            yield from (replace(subtask, method=ChebyshevMethod()) for subtask in assign_levels(task, request))
        else:
            for subtask in assign_levels(task, request):
                yield from _plan_rows(task.discretisation, subtask, request)


def plan_diagonal(task: Task, request: Request, weights: Tensor) -> Iterator[Task]:
    """Yield the tasks for the graph's diagonal, and then one that blends in the parametrix by its [T, S] `weights`."""
    if not weights.any():
        yield from plan_signature(task, request)
        return
    needs_graph = weights < 1
    if needs_graph.any():
        graph_task = task.select_times(needs_graph.any(1)).select_sources(find_nonzero(needs_graph.any(0)))
        yield from plan_signature(graph_task, request)
    yield replace(task.select_times(weights.any(1)), method=ParametrixDiagonal(), reason=PARAMETRIX_REASON)


def plan_blended_rows(task: Task) -> Task:
    """Return `task` with the method that blends the parametrix into its rows."""
    return replace(task, method=ParametrixBlend(), reason=f"{task.reason}; {PARAMETRIX_REASON}")


def _plan_rows(fine: Discretisation, task: Task, request: Request) -> Iterator[Task]:
    """Split `task`, which may be on a level of `fine`. Sources that need the parametrix are solved on `fine` itself."""
    fine_task = replace(task, discretisation=fine)
    is_blended = compute_task_weights(fine_task, request).any(0)
    if task.discretisation is fine and is_blended.any():
        yield plan_blended_rows(task)
        return
    if len(rows := find_nonzero(is_blended)):
        yield plan_blended_rows(fine_task.select_sources(rows))
    if len(rows := find_nonzero(~is_blended)):
        yield replace(task.select_sources(rows), method=ChebyshevMethod())


def describe_plan(root: RootDiscretisation, request: Request) -> str:
    """Return one paragraph for each task: its sources and times, level, method, simulated fraction and reason."""
    lines = _describe_data(root) if root.is_data else []
    for task in plan_tasks(root, request):
        times = (request.times.detach()[task.time_indices] * root.units.time).tolist()
        sources = format_count(len(task.source_indices), "location")
        lines += [
            f"{request.call} at {sources} and {format_count(len(times), 'time')}, {_format_range(times, '.3g')}",
            f"  level:  {_describe_level(task.discretisation, root.units.time)}",
            f"  solver: {task.method.describe(task, request)}",
            f"  walked: {_format_range(task.method.compute_walked_fractions(task, request), '.0%')} of the time",
            f"  reason: {task.reason}",
        ]
    return "\n".join(lines)


def _describe_level(discretisation: Discretisation, time_unit: float) -> str:
    """Return the "level" line of `Manifold.explain`."""
    node_count = len(discretisation.problem.domain.points)
    if discretisation.level:
        return f"a coarse level of {node_count:,} nodes, which resolves these times"
    if discretisation.refinement:
        edge_length = discretisation.refinement.max_length * time_unit**0.5
        return f"a refined copy of {node_count:,} nodes, since these times need edges under {edge_length:.3g}"
    return f"all {node_count:,} nodes"


def _describe_data(root: RootDiscretisation) -> list[str]:
    """Return the lines that describe the neighbour graph and the time scale of a data set."""
    data = cast(DataSet, root.problem.domain)
    graph = root.problem.graph
    step_time = float((graph.mass.sum() / graph.degree.sum()).detach()) * root.units.time
    axes_text = "" if data.axes is None else f" along {data.coordinates.shape[1]} principal axes"
    return [
        f"data of dimension about {root.dim}, by an adaptive kernel in place of charts",
        f"  graph:  the {data.k} nearest neighbours{axes_text}, with a recall of {data.search.measure_recall():.2f}",
        f"  time:   one step to a neighbour takes {step_time:.3g}, however far that is",
    ]


def _format_range(values: list[float], format_spec: str) -> str:
    """Return "min to max" of `values`, or one number if both are formatted alike."""
    return " to ".join(dict.fromkeys(format(value, format_spec) for value in (min(values), max(values))))
