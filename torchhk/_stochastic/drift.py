"""A user-supplied drift f: its term in a step, and the adaptive control of the time between its evaluations.

Each walker stores f as a vector in ambient space, which stays constant for one interval between two evaluations.
Lengths are in units of the shape's size.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.cloud.chart_metric import ChartMetric, Heights, Vector, add_scaled, dot
from .atlas.base import Atlas
from .state import State

MAX_WORK = 50.0  # f · edge beyond which a jump against the drift has a negligible probability

# The target of the mean of |Δf|² dt over the walkers. In a well of stiffness λ on a surface, it gives dt = 0.07 / λ.
ERROR_TOLERANCE = 0.02
MAX_WALKER_ERROR = 4.0  # so that a few walkers at a singularity of f do not shorten the interval of all
MAX_INTERVAL = 0.01  # in a longer interval, walkers could cross a feature of f between two evaluations
MIN_DRIFT_CALLS = 32  # in one walk
MAX_DRIFT_CALLS = 10**6  # no interval is a smaller part of a walk, so the walk ends even where f is singular
MAX_ELAPSED_FRACTION = 1 / 4  # the longest interval, over the elapsed time or the first output time
INITIAL_INTERVAL_FRACTION = 1 / 16  # the first interval, over the longest allowed one and over a typical time step
MAX_INTERVAL_GROWTH = 2.0  # from one interval to the next
MAX_MEDIAN_DISPLACEMENT = 0.1  # how far f may move the median walker in one interval
MAX_DISPLACEMENT = 0.5  # how far f may move any walker in one interval
# The bounds on a bridge's interval over its remaining time. The drift is smooth on that scale, so shorter intervals
# would resolve only noise.
MIN_BRIDGE_FRACTION = 0.01
MAX_BRIDGE_FRACTION = 0.05
BRIDGE_BOUNDARY_INTERVAL = 1e-3  # a boundary or a potential may need this interval, however much time remains


# The drift term of a step


def _pull_back(frames: Tensor, metric: ChartMetric, vectors: Tensor) -> Vector:
    """Return ⟨v, ∂x/∂u⟩ = tangential part + Jᵀ normal part, for [W, D] `vectors` and [W, d + n, D] `frames`."""
    components = list((frames * vectors[:, None]).sum(2).unbind(1))
    dim = len(metric.u)
    covector = components[:dim]
    for normal_component, gradient in zip(components[dim:], metric.jacobian):
        covector = add_scaled(covector, normal_component, gradient)
    return covector


def project_to_chart_tangents(frames: Tensor, heights: Heights, u: Vector, vectors: Tensor) -> Tensor:
    """Project [W, D] `vectors` to the tangent spaces at `u` of charts with [W, d + n, D] `frames`."""
    metric = ChartMetric(heights, u)
    tangent = metric.raise_index(_pull_back(frames, metric, vectors))
    components = torch.stack(tangent + [dot(gradient, tangent) for gradient in metric.jacobian], 1)
    return (frames[:, : components.shape[1]] * components[:, :, None]).sum(1)


def compute_velocity(axes: Tensor, heights: Heights, chart: Tensor, u: Vector, drift: Tensor) -> Vector:
    """Return σᵀ ⟨f, ∂x/∂u⟩, the tangential part of the [W, D] `drift` in the frame of the Brownian increments.

    `axes` [M, d + n, D] are the frames of all charts.
    """
    metric = ChartMetric(heights, u)
    return metric.apply_root_transpose(_pull_back(axes.index_select(0, chart), metric, drift))


def limit_time_step(h: Tensor, velocity: Vector) -> Tensor:
    """Limit the time step `h` to the time in which `velocity` moves a walker by the step length sqrt(2h)."""
    return torch.minimum(h, (2 * h / dot(velocity, velocity).clamp(min=1e-30)).sqrt())


def add_drift_term(increment: Vector, h: Tensor, velocity: Vector) -> Vector:
    """Return ΔB + f h / sqrt(2), since a step moves by sqrt(2) times its increment. `velocity` may be empty."""
    return add_scaled(increment, h / math.sqrt(2), velocity) if velocity else increment


def compute_jump_rate_factor(work: Tensor) -> Tensor:
    """Return x / (1 - exp(-x)), the Scharfetter-Gummel factor on the rate of a jump along which f does the `work` x.

    The factors of the two directions differ by x and have the ratio exp(x), so the mean velocity and the equilibrium
    are both correct. The factor is at most 1 + |x|.
    """
    magnitude = work.abs().clamp(min=1e-6)
    return magnitude / torch.expm1(magnitude.clamp(max=MAX_WORK)) + work.clamp(min=0)


# The time between evaluations


class Drift(NamedTuple):
    """A time-dependent vector field f."""

    # Maps [B, D] positions, the [B] indices of their sources and the elapsed time to [B, D] vectors.
    evaluate: Callable[[Tensor, Tensor, float], Tensor]
    bridge_duration: float | None = None  # if f is the drift of a bridge


class DriftStepController:
    """Evaluates a drift for one batch of W walkers, at intervals that adapt to its rate of change.

    During an interval each walker uses f extrapolated to the midpoint, which is the second-order Adams-Bashforth rule.

    Args:
        source_indices: [W] the source of each walker.
        first_time: The first positive output time.
        last_time: The last output time.
    """

    def __init__(self, atlas: Atlas, drift: Drift, source_indices: Tensor, first_time: float, last_time: float) -> None:
        self.atlas = atlas
        self.drift = drift
        self.source_indices = source_indices
        self.first_time = first_time
        self.last_time = last_time
        self.step_scale = atlas.settings.step_scale
        self._target_interval = INITIAL_INTERVAL_FRACTION * min(self._compute_max_interval(0), 1 / atlas.mean_step_rate)
        self._previous_values: Tensor | None = None  # [W, D] f at the last evaluation
        self._previous_interval = 0.0  # the time since then
        max_time = MAX_DRIFT_CALLS * MAX_INTERVAL
        if drift.bridge_duration is None and last_time > max_time and not atlas.problem.equation.is_dissipative.any():
            time_unit = atlas.domain.samples.scale**2
            raise ValueError(
                f"max(times)={last_time * time_unit:g} needs more than {MAX_DRIFT_CALLS:,} evaluations of `drift`; "
                f"use times <= {max_time * time_unit:g} or drift=None"
            )

    def update_drift(self, state: State, indices: Tensor, time: float, time_to_end: float) -> tuple[State, float]:
        """Evaluate the drift at `time` for the walkers at `indices`.

        Returns:
            `state` with the drift for the next interval, and that interval, which divides `time_to_end` evenly.
        """
        chart = state.chart[indices]
        u = torch.stack(state.u, 1)[indices]
        values = self.drift.evaluate(self.atlas.compute_positions(chart, u), self.source_indices[indices], time).float()
        values = self.atlas.project_to_tangent_spaces(chart, u, values)
        if self._previous_values is None:
            change = values - values
        else:
            change = values - self.atlas.project_to_tangent_spaces(chart, u, self._previous_values[indices])

        errors = (change.square().sum(1) * self._previous_interval).clamp(max=MAX_WALKER_ERROR)
        mean_error, median_speed = torch.stack([errors.mean(), values.norm(dim=1).median()]).tolist()
        self._update_target_interval(time, mean_error, median_speed)
        interval = time_to_end / math.ceil(time_to_end / self._target_interval)

        interval_ratio = min(MAX_INTERVAL_GROWTH, interval / (self._previous_interval or interval))
        midpoint_values = values + change * interval_ratio / 2
        speed_limiter = (MAX_DISPLACEMENT / interval / midpoint_values.norm(dim=1)).clamp(max=1)
        midpoint_values = midpoint_values * speed_limiter[:, None]

        zeros = values.new_zeros(len(state.chart), values.shape[1])
        self._previous_values = zeros.index_copy(0, indices, values)
        self._previous_interval = interval
        return state._replace(drift=[zeros.index_copy(0, indices, midpoint_values)]), interval

    def _compute_max_interval(self, time: float) -> float:
        remaining_bridge_time = (self.drift.bridge_duration or time) - time
        absolute_limit = max(MAX_INTERVAL, MAX_BRIDGE_FRACTION * remaining_bridge_time)
        elapsed_limit = MAX_ELAPSED_FRACTION * max(time, self.first_time)
        return self.step_scale * min(absolute_limit, self.last_time / MIN_DRIFT_CALLS, elapsed_limit)

    def _update_target_interval(self, time: float, mean_error: float, median_speed: float) -> None:
        """Choose the next interval from the mean |Δf|² dt of the last one, which grows like dt², and the median |f|."""
        min_interval = max(time, min(self.last_time, 1)) / MAX_DRIFT_CALLS
        if not median_speed * min_interval < MAX_MEDIAN_DISPLACEMENT:
            raise ValueError(
                f"`drift` has a median norm of {median_speed / self.atlas.domain.samples.scale:g}, so `times` needs "
                f"more than {MAX_DRIFT_CALLS:,} evaluations of it; check its units, or use smaller times"
            )
        if self.drift.bridge_duration:
            bridge_interval = min(MIN_BRIDGE_FRACTION * (self.drift.bridge_duration - time), BRIDGE_BOUNDARY_INTERVAL)
            min_interval = max(min_interval, self.step_scale * bridge_interval)

        interval = MAX_INTERVAL_GROWTH * self._target_interval
        if mean_error:
            error_limit = self.step_scale * self._previous_interval * math.sqrt(ERROR_TOLERANCE / mean_error)
            interval = min(interval, error_limit)
        if median_speed:
            interval = min(interval, self.step_scale * MAX_MEDIAN_DISPLACEMENT / median_speed)
        self._target_interval = min(max(min_interval, interval), self._compute_max_interval(time))
