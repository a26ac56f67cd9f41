"""Matérn kernels and Gaussian random fields, as weighted sums of heat kernels.

With the rate a = 2ν / κ² and the exponent α = ν + d/2, the kernel is proportional to

    (a - Δ)^-α = ∫ t^α exp(-a t) exp(tΔ) d(log t) / Γ(α),

and a field is (a - Δ)^(-α/2) applied to white noise (Whittle, 1963; Borovitskiy et al., 2020). The trapezoid rule in
log t converges exponentially. Its times are powers of two, and only its weights depend on ν and κ, so heat kernels are
reused while those change. The weights are positive, so a block stays positive semidefinite.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.flow import HeatFlow
from .._discretisation.symmetric_operator import MIXING_EXPONENT
from .._util.memory import check_memory
from .._util.progress import suppress_progress, track_subtask
from .._util.tensors import compute_cumsum, draw_fixed_random, gather_rows, iterate_blocks, map_blocks
from .adaptive_refinement import get_refined_root
from .blocks import GRAM_TOLERANCE
from .diagonal import MAX_FULL_SPECTRUM_NODES
from .diffusion import build_smoothing_step, diffuse_values
from .request import MethodName, Request
from .spectrum import compute_automatic_times
from .thinned import select_signature_root, solve_block, solve_diagonal, solve_rows
from .vectors import get_resolved_root

QUADRATURE_TOLERANCE = 1e-3  # the relative error of the trapezoid rule
NEGLIGIBLE_TAIL = 1e-5  # the fraction of the integral that may lie beyond either end of the rule
MAX_OCTAVES = 48  # below the time 1 / a. A small ν has weight beyond, which the shortest time takes
# The parameters are clamped to these ranges, beyond which the kernel no longer changes and its weights overflow.
NU_RANGE = 1e-12, 1e6
LENGTH_SCALE_RANGE = 1e-12, 1e12
# Up to this fraction of the variance is extrapolated from a longer time, which puts it off by a tenth at thin parts.
EXTRAPOLATED_FRACTION = 0.1
LUMPED_FRACTION = 0.01  # the same for a field, whose shorter times are only replaced by that longer one
# The shortest times that are solved.
MIN_KERNEL_TIME = 2.0  # in mean squared edges: about the least that the samples resolve
MAX_UNSOLVED_TIME = 5e-4  # in units of volume^(2/d): from there on a coarse mesh is refined instead
MAX_FLAT_TIME = 2e-3  # in the same units: from there on every time is solved, however little weight it has
MIN_GRAPH_TIME = 0.01  # in units of the least time that heat stays at a node
PROBE_COUNT = 64  # points, or on a graph random vectors, that give the mean variance at short times
MAX_CACHED_ELEMENTS = 2**24  # of the heat kernels between one pair of sets
MAX_CACHED_SETS = 2  # a training block and a test block
FIELD_RESOLUTION = 20  # a field's mesh resolves the eigenvalues up to this over κ²
MAX_FIELD_PAIRS = 4096  # but no more pairs than this, which bounds the refined mesh
CUTOFF_EIGENVALUE = 2 * math.pi  # times 1 / h². Half that of a surface's last mode, since the noise is smoothed
MIN_VARIANCE = 1e-300  # keeps the gradient of a standard deviation finite
MAX_FIELD_ELEMENTS = 2**26  # of the fields that are diffused at once


class Matern(NamedTuple):
    """The parameters of a Matérn kernel, in normalised units. ν and κ are float64 scalars, which may have gradients."""

    nu: Tensor  # infinite for the heat kernel at the time κ² / 2
    length_scale: Tensor
    dim: int  # 0 for a graph or data
    min_eigenvalue: float  # λ₀ of V - Δ, which is positive if every component loses heat

    @property
    def rate(self) -> Tensor:
        return 2 * self.nu / self.length_scale.square()

    def rescale(self, time_ratio: float) -> "Matern":
        """Return the parameters in units in which every time is `time_ratio` times as large."""
        length_scale = self.length_scale * math.sqrt(time_ratio)
        return self._replace(length_scale=length_scale, min_eigenvalue=self.min_eigenvalue / time_ratio)

    def build_quadrature(self, power: float) -> tuple[Tensor, Tensor]:
        """Return ascending [T] times and the [T] logarithms of weights for ((a + V - Δ) / (a + λ₀))^(-power · α).

        The integrand decays at the rate a + λ₀, which sets the range of the times.
        """
        if self.nu.isinf():
            return power * self.length_scale.square()[None] / 2, self.nu.new_zeros(1)
        exponent = power * (self.nu + self.dim / 2)
        decay_rate = self.rate + self.min_eigenvalue
        alpha = exponent.item()
        step = 1.0  # in octaves; the error is the Fourier transform of the integrand at the sampling frequency
        while 2 * abs(_compute_gamma_ratio(alpha, math.tau / (step * math.log(2)))) > QUADRATURE_TOLERANCE:
            step /= 2
        # A kernel's diagonal grows like t^(-d/2) at short times, so its terms have the exponent ν.
        short_exponent = self.nu if power == 1 else exponent
        shortest = max(scipy.special.gammaincinv(short_exponent.item(), NEGLIGIBLE_TAIL), 2.0**-MAX_OCTAVES)
        longest = max(scipy.special.gammainccinv(alpha, NEGLIGIBLE_TAIL), 1)
        first = math.log2(shortest / decay_rate.item()) / step
        last = math.log2(longest / (self.rate.item() + self.min_eigenvalue / 2)) / step  # λ₀ depends on the level
        times = 2 ** (step * torch.arange(math.floor(first), math.ceil(last) + 1, device=self.nu.device).double())
        log_step = step * math.log(2)
        log_weights = exponent * (decay_rate * times).log() - self.rate * times - exponent.lgamma() + math.log(log_step)
        tail = -(-(-log_step * short_exponent).expm1()).log()  # a geometric series
        return times, torch.cat([log_weights[:1] + tail, log_weights[1:]])


def _compute_gamma_ratio(alpha: float, frequency: float) -> float:
    """Return |Γ(α + i frequency)| / Γ(α)."""
    return math.exp(scipy.special.loggamma(complex(alpha, frequency)).real - math.lgamma(alpha))


def build_matern(root: RootDiscretisation, nu: Tensor, length_scale: Tensor) -> Matern:
    """Return the parameters for a `length_scale` in the user's units."""
    min_eigenvalue = 0.0
    if not root.problem.equation.null_space.any():
        fine = get_resolved_root(root)
        min_eigenvalue = MIXING_EXPONENT / fine.operator.compute_mixing_time() * root.units.time / fine.units.time
    length_scale = (length_scale / math.sqrt(root.units.time)).clamp(*LENGTH_SCALE_RANGE)
    nu = nu if nu.isinf() else nu.clamp(*NU_RANGE)
    return Matern(nu, length_scale, 0 if root.is_data else root.dim, min_eigenvalue)


def _compute_mean_squared_edge(root: RootDiscretisation) -> float:
    problem = root.problem
    return float(problem.squared_edges.detach() @ problem.graph.mass.detach()) / problem.volume


def _compute_min_graph_time(root: RootDiscretisation) -> float:
    """Return `MIN_GRAPH_TIME` over the fastest rate at which heat leaves a node."""
    equation = root.problem.equation.detach()
    return MIN_GRAPH_TIME / max(float(((equation.graph.degree + equation.reaction) / equation.mass).max()), 1e-100)


def _compute_quantile_time(root: RootDiscretisation, matern: Matern, exponent: float, fraction: float) -> float:
    """Return half the time below which the terms t^`exponent` exp(-(a + λ₀) t) have this `fraction` of their sum.

    The result is 0 on a graph, whose kernel follows no power of the time.
    """
    if math.isinf(exponent) or matern.dim == 0:
        return 0
    rate = matern.rate.item() + matern.min_eigenvalue
    max_time = MAX_FLAT_TIME * root.problem.volume ** (2 / matern.dim)
    return min(max_time, scipy.special.gammaincinv(exponent, fraction) / (2 * rate))


def _select_solved_times(times: Tensor, min_time: float) -> Tensor:
    """Return those of the [T] `times` that are at least `min_time`, or else one time just above that."""
    solved = times[times >= min_time]
    return solved if len(solved) else times.new_tensor([2.0 ** math.ceil(math.log2(min_time))])


def _compute_cached(cache: dict[float, Tensor], times: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `compute(times)` [T, ...], and compute only the times that `cache` lacks."""
    if times.requires_grad:
        return compute(times)
    keys = times.tolist()
    if missing := [time for time in keys if time not in cache]:
        cache.update(zip(missing, compute(times.new_tensor(missing))))
    result = torch.stack([cache[time] for time in keys])
    for time in list(cache)[: max(0, len(cache) - MAX_CACHED_ELEMENTS // result[0].numel())]:
        del cache[time]
    return result


class _KernelSum:
    """The terms of a Matérn kernel on `root`, whose heat kernels are computed as `request` asks.

    A time t before the first solved time s takes K_t = K_s · (s / t)^(d/2) exp(-chord² (1/t - 1/s) / 4). That is exact
    on a flat shape, and positive semidefinite by Schur's product theorem. Like K_s, it crosses no gap.

    Attributes:
        solved_times: [T] ascending.
        shorter_times: [U] the times before those.
    """

    def __init__(self, root: RootDiscretisation, request: Request, matern: Matern) -> None:
        times, log_weights = matern.build_quadrature(1)
        if matern.dim:
            max_unsolved_time = MAX_UNSOLVED_TIME * root.problem.volume ** (2 / matern.dim)
            min_time = min(MIN_KERNEL_TIME * _compute_mean_squared_edge(root), max_unsolved_time)
        else:
            min_time = _compute_min_graph_time(root)
        quantile_time = _compute_quantile_time(root, matern, matern.nu.item(), EXTRAPOLATED_FRACTION)
        self.solved_times = _select_solved_times(times, max(min_time, quantile_time))
        shorter_count = int((times < self.solved_times[0]).sum())
        self.shorter_times = times[:shorter_count]
        growth = matern.dim / 2 * (self.solved_times[0] / self.shorter_times).log()
        self._shorter_weights = (log_weights[:shorter_count] + growth).exp()
        self._weights = log_weights[shorter_count:].exp() if shorter_count < len(times) else times.new_zeros(1)

        cache: dict[float, Tensor] = root.get_cached("mean_heat_diagonals", dict)
        means = _compute_cached(cache, self.solved_times, partial(_compute_mean_diagonal, root, request))
        self.mean_variance = self._weights @ means + self._shorter_weights.sum() * means[0]
        if not 0 < self.mean_variance < math.inf:
            length_scale = matern.length_scale.item() * math.sqrt(root.units.time)
            raise ValueError(
                f"the heat that remains at nu={matern.nu.item():g} and length_scale={length_scale:g} underflows: "
                "lower either, or the potential"
            )

    def sum_kernels(self, kernels: Tensor, squared_chords: Tensor) -> Tensor:
        """Return the [S, A] kernel of mean variance 1, given the [T, S, A] heat `kernels` in normalised units."""
        rates = (1 / self.shorter_times - 1 / self.solved_times[0]) / 4
        gaussians = sum(weight * (-rate * squared_chords).exp() for weight, rate in zip(self._shorter_weights, rates))
        return (torch.tensordot(self._weights, kernels, 1) + gaussians * kernels[0]) / self.mean_variance


def _compute_heat_blocks(root: RootDiscretisation, request: Request, at: Tensor | None, times: Tensor) -> Tensor:
    """Return the [T, S, A] heat kernels between `request.sources` and `at`, or all points, in normalised units."""
    request = replace(request, call="heat_kernel", times=times, allows_gram_blocks=True)
    generator = torch.Generator(times.device)
    if at is None:
        return solve_rows(root, request, torch.float64, generator).value * root.units.volume
    return solve_block(root, request, at, generator).value * root.units.volume


def _estimate_traces(flow: HeatFlow, times: Tensor) -> Tensor:
    """Return the [T] traces of the heat semigroup: exact on its slowest modes, and by random signs on the others.

    With k modes and k vectors of signs, the standard error is about 1 / 2k of the trace (Meyer, Musco, Musco and
    Woodruff, 2021).
    """
    fixed = flow.detach()
    mode_count = min(PROBE_COUNT, flow.operator.size)
    pairs = fixed.compute_eigenpairs(fixed.count_required_pairs(mode_count))
    modes = fixed.build_spectrum(mode_count, pairs, torch.float64, volume=1)[1] * fixed.mass.sqrt()[:, None]
    signs = draw_fixed_random(len(modes), PROBE_COUNT, device=times.device, normal=True).sign().double()
    probes = torch.cat([modes, (signs - modes @ (modes.T @ signs)) / math.sqrt(PROBE_COUNT)], 1)
    densities = probes * flow.mass.rsqrt()[:, None]
    blocks = iterate_blocks(len(times), densities.numel(), times.device, MAX_FIELD_ELEMENTS)
    halves = (flow.diffuse(densities, times[block] / 2, GRAM_TOLERANCE) for block in blocks)
    return torch.cat([half.square().sum(2) @ flow.mass for half in halves])


def _compute_mean_diagonal(root: RootDiscretisation, request: Request, times: Tensor) -> Tensor:
    """Return the [T] means of K_t(x, x) over the manifold. At short times a few points give it, drawn by mass."""
    samples = root.problem.domain.samples
    mass = root.problem.graph.mass
    generator = torch.Generator(times.device)

    with suppress_progress():
        if not root.problem.has_geometry and len(mass) > MAX_FULL_SPECTRUM_NODES:
            return _estimate_traces(root.flow, times) / mass.sum()
        short_count = 0
        if root.problem.has_geometry and len(mass) > PROBE_COUNT:
            first_automatic_time = compute_automatic_times(select_signature_root(root, "auto"), 2, "auto")[0]
            short_count = int((times < first_automatic_time).sum())
        means = []
        if short_count:
            order = samples.shapes.sort_by_centroid_distance(samples.nodes.detach())
            cumulative_mass = compute_cumsum(gather_rows(mass.detach(), order))
            quantiles = (torch.arange(PROBE_COUNT, device=times.device) + 0.5) / PROBE_COUNT
            probes = gather_rows(order, torch.searchsorted(cumulative_mass, quantiles * cumulative_mass[-1]))
            probes = gather_rows(samples.first_point, probes)
            blocks = _compute_heat_blocks(root, replace(request, sources=probes), probes, times[:short_count])
            means.append(blocks.diagonal(0, 1, 2).mean(1))
        if short_count < len(times):
            request = replace(request, call="hks", sources=samples.first_point, times=times[short_count:])
            means.append(solve_diagonal(root, request, generator).value @ mass / mass.sum())
    return torch.cat(means)


def _get_block_cache(root: RootDiscretisation, sources: Tensor, at: Tensor | None) -> dict[float, Tensor]:
    """Return the heat kernels that were computed between `sources` and `at`, by their time."""
    caches: dict[tuple[bytes, ...], dict[float, Tensor]] = root.get_cached("matern_blocks", dict)
    key = tuple(b"" if ends is None else bytes([ends.ndim]) + ends.cpu().numpy().tobytes() for ends in (sources, at))
    caches[key] = caches.pop(key, {})
    for old_key in list(caches)[:-MAX_CACHED_SETS]:
        del caches[old_key]
    return caches[key]


def compute_matern_block(root: RootDiscretisation, request: Request, matern: Matern, at: Tensor | None) -> Tensor:
    """Return the [S, A] kernel between `request.sources` and `at`, or the [S, N] rows if that is None."""
    kernel_sum = _KernelSum(root, request, matern)
    domain = root.problem.domain
    element_count = len(request.sources) * len(domain.samples.index if at is None else at)
    required_bytes = 8 * (2 * len(kernel_sum.solved_times) + 4) * element_count
    check_memory("the Matérn kernel", required_bytes, domain.points.device, "ask for fewer sources")
    compute_kernels = partial(_compute_heat_blocks, root, request, at)
    kernels = _compute_cached(_get_block_cache(root, request.sources, at), kernel_sum.solved_times, compute_kernels)
    squared_chords = kernels.new_zeros(())
    if matern.dim:
        targets = domain.samples.expand(domain.points, 0) if at is None else root.locate_sources(at).positions
        sources = root.locate_sources(request.sources).positions
        squared_chords = torch.cdist(sources, targets, compute_mode="donot_use_mm_for_euclid_dist").square()
    return kernel_sum.sum_kernels(kernels, squared_chords)


def _get_field_root(root: RootDiscretisation, matern: Matern) -> RootDiscretisation:
    """Return `root`, or a refined mesh with the given points first if it does not resolve the length scale."""
    # By Weyl's law. A power of two lets similar length scales share the mesh.
    weyl_count = FIELD_RESOLUTION * root.problem.volume / (4 * math.pi * matern.length_scale.item() ** 2)
    pair_count = min(MAX_FIELD_PAIRS, 2 ** max(0, math.ceil(math.log2(weyl_count))))
    return get_refined_root(root, pair_count)


def filter_white_noise(root: RootDiscretisation, request: Request, matern: Matern, normals: Tensor) -> Tensor:
    """Return the [N, C] fields ((a + V - Δ) / (a + λ₀))^(-α/2) W, for the white noise W of `normals` [n, C]."""
    problem = root.problem
    times, log_weights = matern.build_quadrature(0.5)
    weights = log_weights.exp()
    exponent = min(matern.nu.item(), (matern.nu.item() + matern.dim / 2) / 2)
    quantile_time = _compute_quantile_time(root, matern, exponent, LUMPED_FRACTION)
    solved_times = _select_solved_times(times, max(_compute_min_graph_time(root), quantile_time))
    shorter_count = len(times) - len(solved_times)  # their weight goes to the first solved time
    weights = torch.cat([weights[: shorter_count + 1].sum(0, keepdim=True), weights[shorter_count + 1 :]])

    # Noise is no smooth field, so a time that the samples do not resolve is solved on them all the same.
    min_resolved_time = MIN_KERNEL_TIME * _compute_mean_squared_edge(root) if matern.dim else math.inf
    is_resolved = solved_times >= min_resolved_time
    mass = problem.graph.mass[:, None]
    noise = normals * mass.rsqrt()
    # The samples' kernel is too peaked by q / 8t. Each factor of the covariance corrects half of that, by a step that
    # negative weights would make unstable.
    if matern.dim and problem.equation.is_markov:
        noise = noise + build_smoothing_step(problem).multiply(noise) / (2 * mass)
    noise = problem.domain.samples.expand(noise, 0)
    request = replace(request, call="diffuse", sources=torch.arange(len(noise), device=noise.device))
    generator = torch.Generator(noise.device)
    fields = torch.zeros_like(noise)
    masks: dict[MethodName, Tensor] = {"laplacian": ~is_resolved, "auto": is_resolved}
    for method, mask in masks.items():
        for block in iterate_blocks(int(mask.sum()), noise.numel(), noise.device, MAX_FIELD_ELEMENTS):
            block_request = replace(request, times=solved_times[mask][block], method=method)
            with track_subtask(len(block_request.times) / len(solved_times)):
                diffused = diffuse_values(root, block_request, noise, generator).value
            fields = fields + torch.tensordot(weights[mask][block], diffused, 1)
    return fields


def _compute_unresolved_variance(root: RootDiscretisation, matern: Matern) -> Tensor:
    """Return the [n] variance of the details that are smaller than the sample spacing h, before normalisation.

    It is the part of each flat heat kernel's peak (4πt)^(-d/2) that lies beyond the samples' highest eigenvalue.
    """
    problem = root.problem
    times, log_weights = matern.build_quadrature(1)
    peaks = (log_weights - matern.dim / 2 * (4 * math.pi * times).log()).exp()
    half_dim = times.new_tensor(matern.dim / 2)
    cutoffs = CUTOFF_EIGENVALUE / problem.spacing[:, None].square()
    variances = map_blocks(
        lambda rows: torch.special.gammaincc(half_dim, rows * times) @ peaks, cutoffs, width=len(times)
    )
    return variances.masked_fill(problem.equation.dirichlet_mask, 0)


def sample_fields(
    root: RootDiscretisation, request: Request, nu: Tensor, length_scale: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Return [count, N] random fields for a `length_scale` in the user's units."""
    matern = build_matern(root, nu, length_scale)
    fine = _get_field_root(root, matern)
    mean_variance = _KernelSum(root, request, matern).mean_variance * fine.units.volume / root.units.volume
    matern = matern.rescale(root.units.time / fine.units.time)

    def draw_normals() -> Tensor:
        shape = len(fine.problem.graph.mass), count
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device).double()

    fields = filter_white_noise(fine, request, matern, draw_normals())
    if matern.dim:  # Details below the sample spacing are independent from node to node.
        deviations = _compute_unresolved_variance(fine, matern).clamp(min=MIN_VARIANCE).sqrt()
        fields = fields + fine.problem.domain.samples.expand(deviations[:, None] * draw_normals(), 0)
    return (fields[: len(root.inputs.points)] / mean_variance.sqrt()).T.contiguous()
