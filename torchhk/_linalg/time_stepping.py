"""exp(-tS) with an error relative to the heat that survives, by steps in which little of it is lost.

The survival of row x is s_x(t) = (exp(-tS) w)_x / w_x, where w is the constant temperature. It is the fraction that
remains of heat released at x. A series has an error ε in the operator norm, which exceeds the result once s_x < ε.

Steps τ_j that sum to t give Π (exp(-τ_j S) + E_j) instead. Each error E_j is a function of S, so the other steps damp
it as they damp the solution. For heat released at x, the relative error is then about Σ ε · s_x(t - τ_j) / s_x(t).
Either of two conditions keeps each term under ε / MIN_STEP_SURVIVAL:

- No row loses more than that in the step. By the maximum principle, the greatest loss of a step bounds that of the
  next one of the same length, so one more column w, diffused along with the block, shows how long a step may be.
- The step is at most t · MAX_STEP_DECAY / D, for a bound D on the decay -log s_x(t). The norm of a solution is
  log-convex in time, so it cannot lose more in so short a last step. Underflow always gives such a bound.

The number of steps therefore grows with the number of digits lost, and not with the time or the size of S.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._util.progress import track_subtask

STEP_TOLERANCE = 1e-12  # ε, which leaves a margin over the rounding of a series in float64
MIN_STEP_SURVIVAL = 1e-5  # so each step adds a relative error of at most 1e-7
MAX_STEP_DECAY = -math.log(MIN_STEP_SURVIVAL)
UNDERFLOW_DECAY = -math.log(math.ulp(0))  # exp(-UNDERFLOW_DECAY) is the least positive float64
MAX_MEASURED_DECAY = 2 * MAX_STEP_DECAY  # the survival is then 100 ε, so that one step still measures it
MONITOR_SCALE = 1e100  # of the column w, which thus outlasts every result that can be represented

# (block [n, C], times [T], needs_small_entries) -> the result of `ExpmAction`
type Expm = Callable[[Tensor, Tensor, bool], Tensor]


def apply_monitored_expm(
    expm: Expm, block: Tensor, times: Tensor, paired: bool, constant: Tensor
) -> tuple[Tensor, Tensor]:
    """Return exp(-tS) `block` in one step for a float64 `block`, and the decay -log s [n] at the longest time.

    The result is [T, n, C], or if `paired`, [1, n, C] with column c at time c. `expm` must be accurate to
    STEP_TOLERANCE, and `constant` is the [n] vector w. The step suffices for sources up to MAX_STEP_DECAY.
    """
    last = times.detach().argmax(0, keepdim=True)
    all_times = torch.cat([times, times.detach()[last]]) if paired else times
    result = expm(torch.cat([block, constant[:, None]], 1), all_times, False)
    monitor = result.detach()[:, :, -1].index_select(0, torch.zeros_like(last) if paired else last)[0]
    return result[:, :, :-1], _compute_decay(monitor, constant)


def _compute_decay(monitor: Tensor, constant: Tensor) -> Tensor:
    """Return [n] -log s, up to UNDERFLOW_DECAY, given `monitor` = exp(-tS) `constant`."""
    return (constant.log() - monitor.abs().log()).clamp(max=UNDERFLOW_DECAY)


def apply_expm_in_steps(
    expm: Expm, block: Tensor, times: Tensor, paired: bool, constant: Tensor, max_decay: float
) -> Tensor:
    """Return exp(-tS) `block` by steps, given the `max_decay` of a source that `apply_monitored_expm` has measured.

    A step grows only by integer factors, so most reuse a factorisation.
    """
    constant = constant * MONITOR_SCALE
    # Each step may take this fraction of the next time, whatever it loses.
    safe_fraction = MAX_STEP_DECAY / (MAX_MEASURED_DECAY if max_decay <= MAX_MEASURED_DECAY else UNDERFLOW_DECAY)
    order = times.detach().argsort()
    pending_times = times[order]
    host_times = pending_times.tolist()
    max_time = host_times[-1]
    state = torch.cat([block[:, order] if paired else block, constant[:, None]], 1)
    decay = torch.zeros_like(constant)
    outputs = []
    start = 0.0
    step = safe_fraction * min(time for time in host_times if time > 0)
    while True:
        count = sum(time - start <= step for time in host_times)  # of the times that end within this step
        continuing_count = len(host_times) - count
        step_count = continuing_count + 1 if paired else min(continuing_count, 1)
        step_times = torch.cat([pending_times[:count] - start, times.new_full((step_count,), step)])
        with track_subtask(step / max_time):
            result = expm(state, step_times, True)
        outputs.append(result[:, :, :count] if paired else result[:count, :, :-1])
        if not continuing_count:
            break
        state = result[0, :, count:] if paired else result[-1]
        pending_times = pending_times[count:]
        host_times = host_times[count:]
        start += step

        previous_decay, decay = decay, _compute_decay(state.detach()[:, -1], constant)
        step_decay = max(float((decay - previous_decay).max()), STEP_TOLERANCE / MIN_STEP_SURVIVAL)
        step *= math.floor(max(1, MAX_STEP_DECAY / step_decay, safe_fraction * host_times[0] / step))
    axis = 2 if paired else 0
    return torch.cat(outputs, axis).index_select(axis, order.argsort())
