"""The `Method`s of the Monte Carlo planner, which run an estimator on a task and describe it for `explain`."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._heat.request import CallContext, DiagonalBuffer, Estimate, Method, Request, Task, plan_tasks
from .._util.progress import suppress_progress
from .atlas.base import Atlas
from .atlas.glued import GluedAtlas
from .atlas.jump import JumpAtlas
from .atlas.projected import ProjectedAtlas
from .atlas.triangle import TriangleAtlas
from .kde import Calibration
from .kde_estimator import KDEEstimator
from .splitting import SplittingEstimator, TimeSplit
from .time_grid import StoppingTimes, compute_walked_fractions

ATLAS_DESCRIPTIONS = {
    TriangleAtlas: "on the mesh's triangles",
    GluedAtlas: "on glued charts",
    ProjectedAtlas: "on charts that they are projected between",
    JumpAtlas: "by jumps along the graph",
}


def count_walks(request: Request) -> int:
    """Return how many walks share the simulated part of a time. The diagonal joins a forward and a reverse one."""
    return 2 if request.call == "hks" else 1


@dataclass(frozen=True, eq=False)
class SplittingMethod(Method):
    """Simulates walkers for a part of each time, and smooths for the remainder."""

    is_stochastic = True

    splits: list[TimeSplit]  # one for each time of the task
    walker_count: int  # for each source

    def describe(self, task: Task, request: Request) -> str:
        atlases = dict.fromkeys(ATLAS_DESCRIPTIONS[type(split.atlas)] for split in self.splits)
        kernels = dict.fromkeys("a Gaussian in space" if split.is_ambient else "the Laplacian" for split in self.splits)
        return f"{self.walker_count:,} walkers each {' or '.join(atlases)}, smoothed by {' or '.join(kernels)}"

    def compute_walked_fractions(self, task: Task, request: Request) -> list[float]:
        times = request.times.detach()[task.time_indices].tolist()
        walk_count = count_walks(request)
        return [walk_count * split.duration / (time or 1) for split, time in zip(self.splits, times)]

    def _build_estimator(self, task: Task, context: CallContext) -> SplittingEstimator:
        problem = task.discretisation.problem
        flow = task.discretisation.flow
        times = context.request.times[task.time_indices]
        return SplittingEstimator(problem, flow, task.sources, times, self.splits, context.generator)

    def run_rows(self, task: Task, context: CallContext) -> Estimate:
        estimator = self._build_estimator(task, context)
        return estimator.estimate_rows(self.walker_count, context.request.stderr)

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        estimator = self._build_estimator(task, context)
        output.write_estimate(task, estimator.estimate_diagonal(self.walker_count))

    def run_diffusion(self, task: Task, context: CallContext, values: Tensor) -> Estimate:
        estimator = self._build_estimator(task, context)
        return estimator.estimate_diffusion(values, self.walker_count)


@dataclass(frozen=True, eq=False)
class FullTimeSimulation(Method):
    """Simulates walkers for the whole time. They are recorded, or feed a kernel density estimate or its calibration."""

    is_stochastic = True

    atlas: Atlas
    stopping_times: list[StoppingTimes]  # one for each source of the task
    walker_count: int  # for each source
    calibration_request: Request | None = None  # fits η, unless the settings give it
    eta: float = 0.0  # the bandwidth factor in normalised units, which `prepare` sets

    def describe(self, task: Task, request: Request) -> str:
        description = f"{self.walker_count:,} walkers each {ATLAS_DESCRIPTIONS[type(self.atlas)]}"
        if request.call == "walk":
            return description
        description += ", and the kernel density estimator"
        return description if self.calibration_request is None else f"{description} with a calibrated η"

    def compute_walked_fractions(self, task: Task, request: Request) -> list[float]:
        times = request.times.detach()[task.time_indices]
        return compute_walked_fractions(times, self.stopping_times).flatten().tolist()

    def slice_sources(self, rows: slice) -> Method:
        return replace(self, stopping_times=self.stopping_times[rows])

    def prepare(self, context: CallContext) -> Method:
        root = context.root
        if self.calibration_request is None:
            return replace(self, eta=(root.settings.estimator.eta or 0) / root.samples.scale)
        with suppress_progress():
            calibration = calibrate_bandwidth(root, self.calibration_request, None, context.generator)
        return replace(self, eta=calibration.eta)

    def build_estimator(self, task: Task, times: Tensor, generator: torch.Generator) -> KDEEstimator:
        problem = task.discretisation.problem
        return KDEEstimator(problem, self.atlas, task.sources, self.stopping_times, times, generator)

    def run_rows(self, task: Task, context: CallContext) -> Estimate:
        estimator = self.build_estimator(task, context.request.times[task.time_indices], context.generator)
        evaluated_fraction = task.discretisation.settings.estimator.share
        return estimator.estimate_rows(self.walker_count, self.eta, evaluated_fraction, context.request.stderr)

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        estimator = self.build_estimator(task, context.request.times[task.time_indices], context.generator)
        output.write_estimate(task, estimator.estimate_diagonal(self.walker_count, self.eta))


def calibrate_bandwidth(
    root: RootDiscretisation, request: Request, initial_eta: float | None, generator: torch.Generator
) -> Calibration:
    """Fit the bandwidth factor η of the kernel density estimate, in normalised units."""
    (task,) = plan_tasks(root, request)
    method = cast(FullTimeSimulation, task.method)
    target = task.discretisation.flow if request.target == "kernel" else request.target
    estimator = method.build_estimator(task, request.times, generator)
    return estimator.calibrate(method.walker_count, initial_eta, target)
