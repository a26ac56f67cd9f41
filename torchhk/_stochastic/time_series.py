"""Operations along the time axis of a heat kernel: smoothing, arrival times, and the paper's filters of an estimate."""

import torch
from torch import Tensor

from .._util.checks import ArrayLike, check_count, check_times, convert_to_tensor, get_result_dtype
from .._util.tensors import enumerate_rows
from .._util.torch_context import public_entry_point
from ..settings import EstimatorSettings

MIN_SMOOTHING_WINDOW = 3  # a line through fewer times reproduces their values


def _check_time_series(name: str, values: ArrayLike, times: ArrayLike) -> tuple[Tensor, Tensor]:
    """Return the argument `name` as [T, ...] floating-point values, and the [T] `times` on their device."""
    values = convert_to_tensor(name, values)
    times = check_times(times)
    if values.ndim == 0 or len(values) != len(times):
        raise ValueError(
            f"{name} must have one entry for each of {len(times)} times on its first axis, "
            f"got shape {list(values.shape)}"
        )
    return values.to(get_result_dtype(values)), times.to(values.device)


@public_entry_point
def smooth_over_time(values: ArrayLike, times: ArrayLike, window: int) -> Tensor:
    """Reduce the noise of a time series, by a Savitzky-Golay filter of degree 1 over log t.

    The value at t is replaced by a + b log t, where a and b are fitted by least squares to `window` consecutive times.
    The window is centred on t, and is shifted inwards at the ends of the series.

    Args:
        values: [T, ...] values.
        times: [T] positive times, which need not be sorted or evenly spaced.
        window: The number of times in each fit. If it exceeds T, all times are used.

    Returns:
        [T, ...] smoothed values, in the order of `times`.

    Example:
        >>> smooth_over_time([0.0, 3.0, 0.0], [1, 10, 100], window=3).round().tolist()
        [1.0, 1.0, 1.0]
    """
    values, times = _check_time_series("values", values, times)
    window = min(check_count("window", window), len(times))
    order = times.argsort(stable=True)
    window_starts = (order.argsort() - window // 2).clamp(0, len(times) - window)
    window_indices = order[window_starts[:, None] + enumerate_rows(order[:window])]  # [T, window]

    # At x = log t, the least-squares line gives value j the weight 1 / window + (x_j - m) (x - m) / Σ_i (x_i - m)²,
    # where m is the mean of the x_i in the window.
    log_times = times.log()
    means = log_times[window_indices].mean(1, keepdim=True)
    deviations = log_times[window_indices] - means
    sums_of_squares = deviations.square().sum(1, keepdim=True).clamp(min=1e-20)
    weights = 1 / window + deviations * (log_times[:, None] - means) / sums_of_squares
    filter_matrix = weights.new_zeros(len(times), len(times)).scatter(1, window_indices, weights)
    return torch.tensordot(filter_matrix.to(values), values, 1)


@public_entry_point
def time_of_arrival(kernel: ArrayLike, times: ArrayLike, threshold: float = 1e-4) -> Tensor:
    """Find the earliest time at which each entry of a heat kernel exceeds a threshold: min {t : K_t > threshold}.

    Args:
        kernel: [T, ...] values of the kernel, such as the result of `Manifold.heat_kernel`.
        times: [T] positive times, in any order.
        threshold: A density in the units of `kernel`. The default is the paper's.

    Returns:
        [...] entries of `times`, or infinity where the kernel exceeds `threshold` at none of them.

    Example:
        >>> time_of_arrival([[0.0, 0.0], [0.5, 0.0]], [1, 2]).tolist()
        [2.0, inf]
    """
    kernel, times = _check_time_series("kernel", kernel, times)
    times = times.to(kernel).view(-1, *[1] * (kernel.ndim - 1))
    return torch.where(kernel > threshold, times, torch.inf).amin(0)


def postprocess_estimates(
    estimates: Tensor, times: Tensor, settings: EstimatorSettings, source_indices: Tensor | None = None
) -> Tensor:
    """Apply the symmetric averaging and the smoothing over time that `settings` ask for.

    Args:
        estimates: [1, T, ...] values, or [2, T, ...] values and standard errors. They may be overwritten. The smoothed
            standard errors are an upper bound, since the times share their walkers.
        source_indices: The [S] point indices of the sources, if `estimates` holds [S, N] rows from points.
    """
    if settings.symmetric and source_indices is not None:
        _symmetrise_source_block(estimates, source_indices)
    window = round((settings.window or 0) * len(times))
    if window < MIN_SMOOTHING_WINDOW:
        return estimates
    return torch.stack([smooth_over_time(field, times, window).clamp(min=0) for field in estimates])


def _symmetrise_source_block(estimates: Tensor, source_indices: Tensor) -> None:
    """Replace K(x, y) and K(y, x) by their mean for distinct sources x and y, in [1 or 2, T, S, N] `estimates`."""
    block = estimates[..., source_indices]
    values = (block[:1] + block[:1].mT) / 2
    errors = torch.hypot(block[1:], block[1:].mT) / 2
    is_distinct = source_indices[:, None] != source_indices
    estimates[..., source_indices] = torch.where(is_distinct, torch.cat([values, errors]), block)
