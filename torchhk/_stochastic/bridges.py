"""Brownian bridges, by Doob's h-transform: walks with the drift 2 ∇ log K towards their targets."""

from dataclasses import replace

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._heat.log_kernel import compute_log_kernel
from .._heat.request import Request
from .._util.memory import check_memory
from .._util.progress import suppress_progress
from .._util.tensors import find_nonzero
from .drift import Drift
from .walks import Walk, simulate_walk

MAX_RESAMPLING_ATTEMPTS = 50  # of an absorbed walker. Few are needed, since the drift repels it from the boundary


def simulate_bridges(
    root: RootDiscretisation,
    request: Request,
    targets: Tensor,
    duration: float,
    dtype: torch.dtype,
    generator: torch.Generator,
) -> Walk:
    """Return bridges, in the user's units, that reach their `targets` after `duration`.

    Args:
        request: That of a walk with a drift and a walker count. Its times are in [0, duration].
        targets: [S] point indices or [S, D] positions, one for each source.
    """
    samples = root.samples
    times = request.times
    source_count = len(targets)
    walker_count = request.walkers or 1
    coordinate_count = len(times) * source_count * walker_count * samples.nodes.shape[1]
    check_memory("the bridges", 2 * 8 * coordinate_count, times.device, "use fewer walkers")  # two copies in float64
    start_positions = root.locate_sources(request.sources).positions * samples.scale + samples.centre
    end_positions = root.locate_sources(targets).positions * samples.scale + samples.centre

    log_kernel = compute_log_kernel(root, request.sources, targets, times.new_full((source_count,), duration))
    unreachable = find_nonzero(log_kernel.isinf())
    if len(unreachable):
        raise ValueError(
            f"no bridge joins source {int(unreachable[0])} to its target: they lie on different components, "
            "or one lies on an absorbing boundary; choose two interior points of one component"
        )

    endpoints = torch.where((times == 0)[:, None, None], start_positions, end_positions).to(dtype)
    positions = endpoints[:, :, None].repeat(1, 1, walker_count, 1)
    interior_indices = find_nonzero((times > 0) & (times < duration))
    if len(interior_indices):
        interior_request = replace(request, times=times[interior_indices])
        positions[interior_indices] = _sample_surviving_walkers(
            root, interior_request, targets, duration, dtype, generator
        )

    shape = len(times), source_count, walker_count
    bridges = Walk(positions, alive=positions.new_ones(shape, dtype=torch.bool))
    bridges.weights = positions.new_ones(shape)
    bridges.exit_times = positions.new_full((source_count, walker_count), torch.inf)
    return bridges


def _build_bridge_drift(root: RootDiscretisation, targets: Tensor, duration: float) -> Drift:
    """Return the drift 2 ∇ log K_{duration - t}(target, ·), for [S] indices or [S, D] positions `targets`."""
    samples = root.samples

    @torch.enable_grad()
    def compute_drift(positions: Tensor, source_indices: Tensor, time: float) -> Tensor:
        positions = positions.detach().requires_grad_()
        user_positions = positions * samples.scale + samples.centre
        remaining_times = positions.new_full((len(positions),), duration - time)
        log_kernel = compute_log_kernel(root, targets[source_indices], user_positions, remaining_times)
        (score,) = torch.autograd.grad(log_kernel.sum(), positions)
        return 2 * score.masked_fill(log_kernel.isinf()[:, None], 0)

    return Drift(compute_drift, duration)


def _sample_surviving_walkers(
    root: RootDiscretisation,
    request: Request,
    targets: Tensor,
    duration: float,
    dtype: torch.dtype,
    generator: torch.Generator,
) -> Tensor:
    """Return the [T, S, W, D] positions of bridges at times strictly between 0 and `duration`.

    An exact bridge is never absorbed, so a walker that a discrete step takes across the boundary is simulated again.
    """
    walk = simulate_walk(root, request, dtype, generator, _build_bridge_drift(root, targets, duration))
    positions = walk.positions
    source_indices, walker_indices = (~walk.alive.all(0)).nonzero().T
    for _ in range(MAX_RESAMPLING_ATTEMPTS):
        if len(source_indices) == 0:
            break
        retry_request = replace(request, sources=request.sources[source_indices], walkers=1)
        drift = _build_bridge_drift(root, targets[source_indices], duration)
        with suppress_progress():
            walk = simulate_walk(root, retry_request, dtype, generator, drift)
        positions[:, source_indices, walker_indices] = walk.positions[:, :, 0]
        is_absorbed = ~walk.alive.all(0)[:, 0]
        source_indices = source_indices[is_absorbed]
        walker_indices = walker_indices[is_absorbed]
    if len(source_indices):
        raise ValueError(
            f"bridge {int(source_indices[0])} runs closer to the absorbing boundary than the samples resolve: "
            "move its source and target away from the boundary, or sample the shape more densely"
        )
    return positions
