"""The interfaces between a call and the algorithms that compute it.

A `Planner` divides a `Request` into `Task`s. Each task has a subset of the sources and times, the `Discretisation` on
which they are solved, and a `Method`, which can run the task and describe it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation, RootDiscretisation
from .._geometry.sources import Sources
from .._util.progress import suppress_progress
from ..settings import Settings

CallName = Literal["heat_kernel", "hks", "diffuse", "walk", "calibrate"]
MethodName = Literal["auto", "walk", "laplacian"]


class _ValueAndError(NamedTuple):
    value: Tensor
    stderr: Tensor


class Estimate(_ValueAndError):
    """A Monte Carlo estimate and its standard error, which does not include the bias of the sampling.

    It unpacks as `value, stderr`.

    Attributes:
        value: the estimate, in the shape of the deterministic result.
        stderr: its standard error, in the same shape.
        walked: the fraction of each time that was simulated: [T, S] for rows, [S, T] for signatures and [T] for
            `diffuse`. The remainder comes from a smoothing kernel, usually the Laplacian's. Where it is 0, the value
            is the Laplacian's, so agreement with that method is no independent check.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> estimate = Manifold(*shapes.icosphere(2)).heat_kernel([0], [0.5], walkers=40, seed=0, stderr=True)
        >>> value, stderr = estimate
        >>> tuple(stderr.shape), tuple(estimate.walked.shape)
        ((1, 1, 162), (1, 1))
    """

    walked: Tensor

    def __new__(cls, value: Tensor, stderr: Tensor, walked: Tensor | None = None) -> "Estimate":
        estimate = super().__new__(cls, value, stderr)
        if walked is not None:
            estimate.walked = walked
        return estimate


@dataclass(frozen=True, eq=False)
class Request:
    """One call of a `Manifold`, validated and in normalised units."""

    call: CallName
    sources: Tensor  # [S] point indices or [S, D] positions; unused by "diffuse"
    times: Tensor  # [T]
    planner: "Planner"
    method: MethodName = "auto"
    walkers: int | None = None
    stderr: bool = False
    requires_grad_names: Set[str] = frozenset()  # the inputs in which the result must be differentiable
    paired: bool = False  # whether each channel of "diffuse", or each source of "walk", has a time of its own
    paths: bool = False  # whether "walk" records every step
    allows_gram_blocks: bool = False  # whether a block may be off by about 1e-4 of its diagonal
    has_drift: bool = False  # whether "walk" has a drift
    target: str = "gaussian"  # the reference density of "calibrate"


class CallContext(NamedTuple):
    """What all tasks of one call share while they run."""

    root: RootDiscretisation
    request: Request
    generator: torch.Generator


@dataclass(frozen=True, eq=False)
class Task:
    """A subset of a request's sources and times that one method solves on one discretisation."""

    discretisation: Discretisation
    time_indices: Tensor  # into `Request.times`
    source_indices: Tensor  # into `Request.sources`
    sources: Sources  # on the decimated shape if the discretisation is one, and otherwise before any coarsening
    method: "Method"
    reason: str
    smooths_values: bool = False  # whether "diffuse" corrects its initial values for the length of the edges
    weights: Tensor | None = None  # for each of `Request.times`, if other tasks supply the remainder of the result

    @property
    def level_sources(self) -> Sources:
        """The sources as weights on the nodes of `discretisation`, which may be a coarse level."""
        level = self.discretisation.level
        if level is None or self.sources.domain is level.problem.domain:
            return self.sources
        return level.locate(self.sources)

    def select_times(self, selection: Tensor) -> "Task":
        """Return the task for the indices or the mask `selection` of its times. Its method is not adjusted."""
        return replace(self, time_indices=self.time_indices[selection])

    def select_sources(self, rows: Tensor) -> "Task":
        """Return the task for the indices `rows` of its sources. Its method is not adjusted."""
        return replace(self, source_indices=self.source_indices[rows], sources=self.sources[rows])

    def write_result(self, output: Tensor, index: tuple[Tensor | slice | int, ...], values: Tensor, axis: int) -> None:
        """Write `values`, whose `axis` is that of the times, at `index` of `output`, which must start as zeros."""
        if self.weights is not None:
            weights = self.weights[self.time_indices].to(values)
            values = output[index] + (values.movedim(axis, -1) * weights).movedim(-1, axis)
        output[index] = values

    def __getitem__(self, rows: slice) -> "Task":
        """Return the task for a slice of its sources."""
        method = self.method.slice_sources(rows)
        return replace(self, source_indices=self.source_indices[rows], sources=self.sources[rows], method=method)


class DiagonalBuffer:
    """The [T, S] diagonal of a request. Tasks write to it in order, and a later one may correct an earlier one.

    Attributes:
        fields: [1, T, S] values, or [2, T, S] values and standard errors if the request is stochastic.
        walked: [T, S] the simulated fraction of each time. It is empty unless the request is stochastic.
    """

    def __init__(self, request: Request) -> None:
        self.has_errors = request.planner.is_stochastic
        # In the memory layout of the result, which has a row for each source.
        self.fields = request.times.new_zeros(1 + self.has_errors, len(request.sources), len(request.times)).mT
        self.walked = torch.zeros_like(self.fields[0]) if self.has_errors else self.fields.new_empty(0)

    def read_values(self, task: Task) -> Tensor:
        """Return the task's [T, S] values, as earlier tasks have written them."""
        return self.fields[0, task.time_indices[:, None], task.source_indices]

    def write_values(self, task: Task, values: Tensor) -> None:
        """Overwrite the task's [T, S] values, and keep their standard errors."""
        self.fields[0, task.time_indices[:, None], task.source_indices] = values

    def write_estimate(self, task: Task, estimate: Estimate) -> None:
        """Overwrite the task's [T, S] values, standard errors and simulated fractions."""
        self.fields[:, task.time_indices[:, None], task.source_indices] = torch.stack(estimate)
        self.walked[task.time_indices[:, None], task.source_indices] = estimate.walked


class Method:
    """An algorithm with its parameters. A subclass implements `describe`, and `run_*` for each result that it gives."""

    is_stochastic: ClassVar[bool] = False

    @property
    def supports_blocks(self) -> bool:
        """Whether a block of the kernel follows from that of `HeatFlow` by `correct_block`, without whole rows."""
        return False

    def describe(self, task: Task, request: Request) -> str:
        """Return the "solver" line of `Manifold.explain`."""
        raise NotImplementedError

    def compute_walked_fractions(self, task: Task, request: Request) -> list[float]:
        """Return the fractions of the task's times that walkers simulate."""
        return [0]

    def slice_sources(self, rows: slice) -> "Method":
        """Return the method for a slice of the task's sources."""
        return self

    def prepare(self, context: CallContext) -> "Method":
        """Return the method after any work that all slices of the task share."""
        return self

    def run_rows(self, task: Task, context: CallContext) -> Estimate:
        """Return [T, S, n] rows of the kernel at the nodes of `task.discretisation`."""
        raise NotImplementedError

    def correct_block(self, task: Task, times: Tensor, targets: Sources, block: Tensor) -> Tensor | None:
        """Return the [T, S, A] block at `targets` given that of `HeatFlow`, or None if that is the result."""
        return None

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        """Write the task's [T, S] entries of the diagonal to `output`."""
        raise NotImplementedError

    def run_diffusion(self, task: Task, context: CallContext, values: Tensor) -> Estimate:
        """Return the diffusion of [n, C] `values`, as [T, S, C] at the task's sources if the method is stochastic.

        Otherwise it is [T, n, C] at all nodes, or [1, n, C] if the request is paired.
        """
        raise NotImplementedError


UNASSIGNED = Method()  # the method of a task for which the planner has not chosen one yet


class Planner(ABC):
    """Chooses the discretisation and the method for each source and time of a request."""

    is_stochastic: ClassVar[bool]

    def __init__(self, reason: str) -> None:
        """`reason` says why this planner was chosen, for `Manifold.explain`."""
        self.reason = reason

    @abstractmethod
    def plan(self, root: RootDiscretisation, request: Request) -> Iterator[Task]:
        """Yield the tasks that together cover `request`."""

    def postprocess(self, fields: Tensor, times: Tensor, settings: Settings, indices: Tensor | None = None) -> Tensor:
        """Return the [1 or 2, T, S, ...] results of stochastic tasks after the filters in `settings`.

        `indices` are the [S] sources of rows, if those are points.
        """
        return fields


def plan_tasks(root: RootDiscretisation, request: Request) -> Iterator[Task]:
    """Yield the tasks that together cover `request`."""
    return request.planner.plan(root, request)


def iterate_tasks(root: RootDiscretisation, request: Request) -> Iterator[tuple[Task, float]]:
    """Yield each task of `request` with its fraction of the work. Planning counts as none of it."""
    source_count = len(root.problem.domain.points if request.call == "diffuse" else request.sources)
    tasks = plan_tasks(root, request)
    while True:
        with suppress_progress():
            task = next(tasks, None)
        if task is None:
            return
        entry_count = len(task.time_indices) * len(task.source_indices)
        yield task, entry_count / (len(request.times) * source_count)


def uses_kde(discretisation: Discretisation) -> bool:
    """Return whether the settings ask for the paper's kernel density estimator (its eq. 4)."""
    return discretisation.settings.estimator.kind == "kde"


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or the plural, as in "2,000 nodes"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
