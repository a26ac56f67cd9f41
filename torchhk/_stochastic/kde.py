"""Gaussian kernel density estimation (KDE) on a submanifold, and the calibration of its bandwidth.

This is eq. 4 of Aumentado-Armstrong and Siddiqi, "Stochastic Heat Kernel Estimation on Sampled Manifolds". For W
samples of a d-manifold, the bandwidth is δ = η W^(-1 / (4 + d)). The factor η is fitted by gradient descent on the root
mean squared logarithmic error (RMSLE) between the estimate and a target density.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._geometry.cloud.voronoi import compute_ball_volume
from .._util.checks import ArrayLike, check_count, check_points, check_times, convert_to_tensor, get_result_dtype
from .._util.tensors import is_host_device, iterate_blocks
from .._util.torch_context import public_entry_point

MIN_EXPONENT = -600  # avoids float64's subnormal numbers, which are slow
BLOCK_PAIRS = 2**17  # pairs of a sample and a query in one block, which then fits the cache of a CPU
CHECKPOINTED_BLOCK_PAIRS = 2**20  # larger, since each checkpoint has a fixed cost

# The histogram of squared distances.
LOG_BIN_WIDTH = 0.1  # in the logarithm of the squared distance; binning then changes the estimate by under 0.1%
BIN_WEIGHT_UNITS = 1024  # a walker is binned in integer units, whose sums are exact in any order of addition on a GPU
LOG_RANGE_BELOW = 14  # the first bin is e^-14 of the shortest time, far below any useful squared bandwidth
LOG_RANGE_ABOVE = 8  # the last bin is e^8 times the longest time, far above any useful squared bandwidth
MIN_BINNED_EXPONENT = -80  # of the kernel at a bin, which is negligible from there on

# The descent on log η.
RESTART_FACTORS = [2.0**power for power in range(-5, 6)]  # multiples of the initial η at which the loss is evaluated
DESCENT_COUNT = 3  # from the restarts of lowest loss, since one can end in a local minimum
MAX_DESCENT_ITERATIONS = 30  # bounds the cost of one descent
INITIAL_STEP_SIZE = 0.3  # about half the distance between two restarts
MIN_STEP_SIZE = 1e-4  # a descent has converged once its step is shorter
STEP_GROWTH_FACTOR = 1.2  # after a step that lowers the loss
STEP_SHRINK_FACTOR = 0.4  # after a step that does not


# The density estimate


@public_entry_point
def kde(samples: ArrayLike, queries: ArrayLike, bandwidth: ArrayLike, dim: int) -> Tensor:
    """Estimate the density of samples X_j of a d-manifold, with a Gaussian kernel in ambient space.

        K(y) = 1 / (W δ^d π^(d/2)) · Σ_j exp(-|X_j - y|² / δ²)

    The result is differentiable in the samples, the queries and the bandwidth. No [W, Q] array is stored, in the
    backward pass either.

    Args:
        samples: [W, D] positions X_j. There must be at least one.
        queries: [Q, D] positions y.
        bandwidth: The positive length δ.
        dim: The intrinsic dimension d.

    Returns:
        [Q] densities with respect to d-dimensional volume, on the device of `samples`.

    Example:
        >>> density = kde([[0.0, 0.0]], [[0.0, 0.0]], bandwidth=1.0, dim=2)
        >>> round(float(density) * math.pi, 6)
        1.0
    """
    samples = check_points(samples, "samples")
    queries = check_points(queries, "queries")
    bandwidths = check_times(convert_to_tensor("bandwidth", bandwidth).flatten(), "bandwidth")
    if len(samples) == 0:
        raise ValueError(f"samples must have at least one row, got shape {list(samples.shape)}")
    if len(bandwidths) != 1:
        raise ValueError(f"kde needs one bandwidth, got {len(bandwidths)}: call it once for each")
    if samples.shape[1] != queries.shape[1]:
        raise ValueError(
            f"samples have {samples.shape[1]} coordinates, but queries have {queries.shape[1]}: "
            "pass both in the same ambient space"
        )
    dim = check_count("dim", dim)
    dtype = torch.promote_types(get_result_dtype(samples), get_result_dtype(queries))
    device = samples.device
    density = compute_gaussian_mean(samples, queries.to(device), bandwidths[0].to(device), dim, dtype=dtype)
    return density.to(dtype)


def compute_gaussian_mean(
    samples: Tensor,
    queries: Tensor,
    bandwidth: Tensor | float,
    dim: int,
    weights: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """Return `kde` as [Q] float64 for validated input, with each of the [W, D] `samples` scaled by its weight.

    The exponents are computed in float64, in which expanding |x - y|² into a matrix product loses no relevant digits.
    A GPU computes the exponentials, which are most of the work, in `dtype`.
    """
    if is_host_device(samples.device):
        dtype = torch.float64
    centre = samples.detach().double().mean(0)
    samples = (samples - centre) / bandwidth
    queries = (queries - centre) / bandwidth
    log_weights = 0 if weights is None else weights.double().log()
    requires_grad = samples.requires_grad or queries.requires_grad
    block_pairs = CHECKPOINTED_BLOCK_PAIRS if requires_grad else BLOCK_PAIRS
    sums = queries.new_empty(len(queries))
    for rows in iterate_blocks(len(queries), len(samples), samples.device, block_pairs):
        if requires_grad:
            sums[rows] = checkpoint(
                _sum_kernels, samples, queries[rows], log_weights, dtype, use_reentrant=False, preserve_rng_state=False
            )
        else:
            sums[rows] = _sum_kernels(samples, queries[rows], log_weights, dtype)
    return sums / (len(samples) * (math.sqrt(math.pi) * bandwidth) ** dim)


def _sum_kernels(samples: Tensor, queries: Tensor, log_weights: Tensor | int, dtype: torch.dtype) -> Tensor:
    """Return the [Q] sums Σ_j exp(log_weights_j - |samples_j - query|²), with the exponentials in `dtype`."""
    exponents = torch.addmm(log_weights - samples.square().sum(1), queries, samples.T, alpha=2)
    exponents.sub_(queries.square().sum(1, keepdim=True))
    if dtype == torch.float64:
        return exponents.clamp_(min=MIN_EXPONENT).exp_().sum(1)
    exponents = exponents.to(dtype).clamp_(min=MIN_EXPONENT)
    max_exponents = exponents.detach().amax(1, keepdim=True)  # factored out, so that a distant query does not underflow
    return (exponents - max_exponents).exp_().sum(1) * max_exponents[:, 0].double().exp()


def compute_bandwidth[Scalar: (float, Tensor)](eta: Scalar, walker_count: int, dim: int) -> Scalar:
    """Return the bandwidth δ = η W^(-1 / (4 + d)) for W = `walker_count` samples."""
    return eta * walker_count ** (-1 / (4 + dim))


# Calibration


class Calibration(NamedTuple):
    """The result of `Manifold.calibrate`: the fitted factor η of the bandwidth δ = η W^(-1 / (4 + d)).

    The loss is the root mean square of ln(1 + estimate) - ln(1 + target), with the manifold scaled to the volume of the
    unit d-sphere.

    Attributes:
        eta: The fitted η, a length in the units of the points.
        losses: [K] the loss at the initial η, and then after each iteration of the best descent.
        etas: [K] the η of each of those losses. The last one is `eta`.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> calibration = Manifold(*shapes.icosphere(2)).calibrate([0], [0.05], walkers=100, seed=0)
        >>> bool(calibration.losses[-1] <= calibration.losses[0])
        True
    """

    eta: float
    losses: Tensor
    etas: Tensor


class CalibrationData(NamedTuple):
    """The P queries at which the estimate is compared with a target density.

    The estimate depends on the walkers only through their distances from a query, so one histogram serves every η.
    """

    histogram: Tensor  # [P, B] the fraction of the walkers at each squared distance from the query
    squared_distances: Tensor  # [B] the centres of the bins
    target: Tensor  # [P]
    weights: Tensor  # [P] of the queries in the loss, with sum 1
    walker_count: int
    dim: int
    volume: float  # of the manifold


class _Iterate(NamedTuple):
    """One evaluation of the loss. Iterates are ordered by their loss."""

    loss: float
    log_eta: float
    derivative: float  # of the loss with respect to log η


def build_squared_distance_grid(times: Tensor) -> Tensor:
    """Return [B] log-spaced squared distances that cover every useful squared bandwidth for the `times`."""
    log_start = float(times.min().log()) - LOG_RANGE_BELOW
    log_stop = float(times.max().log()) + LOG_RANGE_ABOVE
    return torch.arange(log_start, log_stop, LOG_BIN_WIDTH, dtype=torch.float64, device=times.device).exp()


def compute_distance_histogram(queries: Tensor, positions: Tensor, weights: Tensor, grid: Tensor) -> Tensor:
    """Return [..., Q, B] histograms of the squared distances from [..., Q, D] `queries` to [..., W, D] `positions`.

    Each of the [..., W] `weights` is divided by W, and split between the two nearest squared distances of the [B]
    `grid`, linearly in their logarithm.
    """
    centre = queries[..., :1, :]
    distances = torch.cdist(queries - centre, positions - centre)
    # The upper bound leaves a bin above each coordinate.
    bin_coordinates = ((distances.square() / grid[0]).log() / LOG_BIN_WIDTH).clamp(0, len(grid) - 1.001)
    upper_units = (bin_coordinates.frac() * BIN_WEIGHT_UNITS).round()
    counts = distances.new_zeros(*distances.shape[:-1], len(grid))
    counts.scatter_add_(-1, bin_coordinates.long(), ((BIN_WEIGHT_UNITS - upper_units) * weights[..., None, :]).round())
    counts.scatter_add_(-1, bin_coordinates.long() + 1, (upper_units * weights[..., None, :]).round())
    return counts / (BIN_WEIGHT_UNITS * positions.shape[-2])


def compute_rmsle(data: CalibrationData, eta: Tensor) -> Tensor:
    """Return the weighted root mean square of ln(1 + estimate) - ln(1 + target), for the scalar `eta`.

    That depends on the units, so densities are taken with the manifold scaled to the volume of the unit d-sphere, on
    which the paper calibrates.
    """
    bandwidth = compute_bandwidth(eta, data.walker_count, data.dim)
    exponents = (-data.squared_distances / bandwidth**2).clamp(min=MIN_BINNED_EXPONENT)
    kernel = exponents.exp() / (math.sqrt(math.pi) * bandwidth) ** data.dim
    estimate = data.histogram @ kernel
    sphere_volume = (data.dim + 1) * compute_ball_volume(data.dim + 1)
    density_scale = data.volume / sphere_volume
    errors = (estimate * density_scale).log1p() - (data.target.clamp(min=0) * density_scale).log1p()
    return (errors.square() @ data.weights).sqrt()


def fit_eta(data: CalibrationData, initial_eta: float) -> Calibration:
    """Minimise `compute_rmsle` over log η.

    Far below its minimum the loss is flat and has local minima, so descents start from the best few of a geometric grid
    around `initial_eta`.
    """
    initial = _evaluate_loss(data, math.log(initial_eta))
    restarts = sorted(_evaluate_loss(data, math.log(initial_eta * factor)) for factor in RESTART_FACTORS)
    descents = [_run_descent(data, restart) for restart in restarts[:DESCENT_COUNT]]
    history = [initial, *min(descents, key=lambda descent: descent[-1])]
    losses, log_etas, _ = torch.tensor(history, dtype=torch.float64, device="cpu").T
    return Calibration(math.exp(history[-1].log_eta), losses, log_etas.exp())


@torch.enable_grad()
def _evaluate_loss(data: CalibrationData, log_eta: float) -> _Iterate:
    variable = torch.tensor(log_eta, dtype=torch.float64, device=data.histogram.device, requires_grad=True)
    loss = compute_rmsle(data, variable.exp())
    (derivative,) = torch.autograd.grad(loss, variable)
    return _Iterate(loss.item(), log_eta, float(derivative))


def _run_descent(data: CalibrationData, start: _Iterate) -> list[_Iterate]:
    """Return the best iterate after each step of a sign gradient descent from `start`.

    A step that lowers the loss lengthens the next one. Any other step is rejected, and shortens the next one.
    """
    best = start
    step_size = INITIAL_STEP_SIZE
    history = []
    for _ in range(MAX_DESCENT_ITERATIONS):
        trial = _evaluate_loss(data, best.log_eta - math.copysign(step_size, best.derivative))
        if trial.loss < best.loss:
            best = trial
            step_size *= STEP_GROWTH_FACTOR
        else:
            step_size *= STEP_SHRINK_FACTOR
        history.append(best)
        if step_size < MIN_STEP_SIZE:
            break
    return history
