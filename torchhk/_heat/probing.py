"""The diagonal of the heat kernel at short times, from diffusions that distant sources share.

K_t(x, x) = ∫ K_{t/2}(x, z)² dz, and the integrand is smooth on the scale sqrt(t). The surface is partitioned into
patches narrower than that, so the integral is a sum of squares of the heat released from each patch. Patches whose heat
does not overlap share one probe vector, with random signs. The number of probes then depends on neither the time nor
the number of nodes.

A graph has no patches. Its slow modes are summed exactly, and random probes estimate the small rest, as in Hutch++
(Meyer, Musco, Musco and Woodruff, 2021).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._discretisation.flow import HeatFlow
from .._geometry.domain import Domain
from .._geometry.problem import Problem
from .._geometry.segments import rank_points
from .._geometry.sources import Sources
from .._linalg.dense_eigh import eigh
from .._linalg.sparse import label_components
from .._util.progress import track_subtask
from .._util.tensors import FIXED_SEED, draw_fixed_random, find_nonzero, gather_rows, iterate_blocks, scatter_sum
from .colouring import compute_distance_colouring

# Accuracy. Lengths are in units of sqrt(t). The heat from two points at a distance r overlaps by exp(-r² / 4).
PATCH_WIDTH = 0.6
PATCH_SEPARATION = 4.7  # the minimum distance between the patches of one probe
SOURCE_SEPARATION = 6.0  # the same for single sources, whose overlap does not average out: it is then 1e-4
GRID_OFFSET = 0.318  # in patch widths: keeps the coordinate planes, where many samples lie, inside the grid cells
EARLIER_TIME_RATIO = 0.9  # the time derivative is a finite difference between t and this multiple of t
MAX_POTENTIAL_VARIATION = 0.3  # the maximum variation of V · t within a patch
MAX_POTENTIAL_EXPONENT = 20  # this far above the least V · t no heat remains, so its variation is ignored
PROBE_TOLERANCE = 1e-5  # of the diffusion of a probe, in the operator norm
MIN_PROBE_SURVIVAL = 0.01  # if no node keeps this much heat, that tolerance would show, and the error must be relative
DEFLATED_TOLERANCE = 1e-3  # the relative noise that random probes may leave in a graph's diagonal, RMS over the nodes
MIN_DIVISOR = 1e-150  # its square, in the gradient of a quotient, is still positive

# Cost.
MAX_GROUP_TIME_RATIO = 2.0  # times within this factor share their probes
MAX_PCA_ELEMENTS = 2**22  # coordinates of the points from which the principal axes are estimated
MAX_DIFFUSION_ELEMENTS = 2**24  # the size of the [T, n, C] result of one block of diffusions
PILOT_PROBE_COUNT = 32  # random probes from which the necessary number is estimated
MIN_BLOCK_PROBES = 32  # a block has at least this many probes, even if it then exceeds MAX_DIFFUSION_ELEMENTS


def probe_diagonal(problem: Problem, flow: HeatFlow, times: Tensor) -> Tensor:
    """Return the [n, T] diagonal at all nodes."""
    positions = _project_on_principal_axes(problem.domain)
    diagonal = times.new_empty(len(positions), len(times))
    pending = times.detach().argsort()
    while len(pending):
        group_size = int((times[pending] <= MAX_GROUP_TIME_RATIO * times[pending[0]]).sum())
        group, pending = pending[:group_size], pending[group_size:]
        with track_subtask(group_size / len(times)):
            diagonal[:, group] = _probe_time_group(problem, flow, positions, times[group]).T
    return diagonal


def _project_on_principal_axes(domain: Domain) -> Tensor:
    """Return the nodes' coordinates along at most 2d + 1 principal axes, without gradient.

    A projection only shortens distances, so patches that are separated in it are separated on the shape. Each axis
    points to the side of its third moment, so the coordinates do not depend on the shape's pose.
    """
    points = domain.points.detach()
    probes = domain.samples.shapes.sample_probes(points, MAX_PCA_ELEMENTS // points.shape[1])
    sample = gather_rows(points, probes.rows[0])
    centroid = sample.mean(0)
    centred = sample - centroid
    axes = eigh(centred.T @ centred)[1].flip(1)[:, : 2 * domain.dim + 1]
    positions = points @ axes - centroid @ axes
    return torch.where(positions.pow(3).sum(0) < 0, -positions, positions)


def _get_min_potential(problem: Problem) -> Tensor | float:
    """Return the constant part of the potential. It only scales the diagonal, so the patches need not allow for it."""
    return 0 if problem.potential is None else problem.potential.detach().min()


def _label_patches(problem: Problem, positions: Tensor, min_length: float, max_length: float) -> Tensor:
    """Return the [n] patch of each node: the connected components within the cells of a grid.

    `min_length` and `max_length` are the extremes of sqrt(t). A potential is one more axis of the grid.
    """
    cells = (positions / (PATCH_WIDTH * min_length) + GRID_OFFSET).floor()
    if problem.potential is not None:
        exponents = ((problem.potential.detach() - _get_min_potential(problem)) * max_length**2).clamp(
            max=MAX_POTENTIAL_EXPONENT
        )
        cells = torch.cat([cells, (exponents / MAX_POTENTIAL_VARIATION).floor()[:, None]], 1)
    edges = problem.graph.edges
    is_within_cell = (gather_rows(cells, edges[0]) == gather_rows(cells, edges[1])).all(1)
    patches = label_components(edges[:, is_within_cell], len(positions))

    # The signs and colours of the patches depend on their labels, which must not depend on the order of the nodes.
    counts = patches.bincount()
    centroids = scatter_sum(patches, positions, len(counts)) / counts[:, None]
    return gather_rows(rank_points(centroids), patches)


def _build_probes(problem: Problem, positions: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the probe index, the value in that probe and the variance of each node, all [n], for ascending `times`.

    A probe is ±1 / sqrt(area) on each of its patches. The variance of a node is its squared distance from the centroid
    of its patch, divided by d.
    """
    points = problem.domain.points
    mass = problem.graph.mass
    min_length, max_length = (math.sqrt(time) for time in times.detach()[[0, -1]])
    patches = _label_patches(problem, positions, min_length, max_length)
    patch_count = int(patches.max()) + 1
    areas = scatter_sum(patches, mass, patch_count)
    mass_fractions = (mass / gather_rows(areas, patches)).detach()

    projected_centroids = scatter_sum(patches, positions * mass_fractions[:, None], patch_count)
    spacing = scatter_sum(patches, problem.spacing * mass_fractions, patch_count).detach()
    radii = PATCH_SEPARATION * max_length + (2 * spacing - max_length).clamp(min=0)  # wider where samples are sparse
    colours = gather_rows(compute_distance_colouring(projected_centroids, radii), patches)

    signs = draw_fixed_random(patch_count, device=patches.device, normal=True).sign()
    amplitudes = gather_rows(signs * areas.rsqrt(), patches).float()
    centroids = scatter_sum(patches, points * mass[:, None], patch_count) / areas[:, None]
    variances = (points - gather_rows(centroids, patches)).square().sum(1) / problem.domain.dim
    if problem.potential is not None:
        # The variance of a patch acts as a time offset, during which the heat must also decay.
        patch_variances = gather_rows(scatter_sum(patches, variances * mass_fractions, patch_count), patches)
        excess_potential = problem.potential - _get_min_potential(problem)
        amplitudes = amplitudes * (-excess_potential * patch_variances / 2).exp().float()
    return colours, amplitudes, variances


def _probe_time_group(problem: Problem, flow: HeatFlow, positions: Tensor, times: Tensor) -> Tensor:
    """Return the [T, n] diagonal at ascending `times` that share their probes, given the projected `positions`."""
    colours, amplitudes, variances = _build_probes(problem, positions, times)
    device = colours.device
    probe_count = int(colours.max()) + 1
    half_times = torch.cat([times, EARLIER_TIME_RATIO * times]) / 2

    # Averaging over a patch of variance v along each axis gives the diagonal at t + v.
    fields = torch.stack([variances, torch.ones_like(variances)], 1)
    diffuse: Callable[[Tensor, Tensor, float], Tensor] = flow.diffuse_in_one_step
    diffused = diffuse(fields, times / 4, PROBE_TOLERANCE)
    min_survival = 100 * PROBE_TOLERANCE
    if flow.loses_heat and diffused[-1, :, 1].max().square() < MIN_PROBE_SURVIVAL:
        diffuse = flow.diffuse
        diffused = diffuse(fields, times / 4, PROBE_TOLERANCE)
        min_survival = MIN_DIVISOR
        amplitudes = amplitudes.double()
    time_offsets = diffused[:, :, 0] / diffused[:, :, 1].clamp(min=min_survival)

    square_sums = times.new_zeros(len(half_times), len(positions))
    elements_per_probe = square_sums.numel()
    max_elements = max(MAX_DIFFUSION_ELEMENTS, MIN_BLOCK_PROBES * elements_per_probe)
    for block in iterate_blocks(probe_count, elements_per_probe, device, max_elements):
        probes = amplitudes[:, None] * (colours[:, None] == torch.arange(block.start, block.stop, device=device))
        with track_subtask(probes.shape[1] / probe_count):
            square_sums = square_sums + diffuse(probes, half_times, PROBE_TOLERANCE).square().sum(2)

    # Extrapolate the logarithm back to t.
    diagonal, earlier_diagonal = square_sums.split(len(times))
    time_steps = (1 - EARLIER_TIME_RATIO) * times[:, None]
    ratios = (earlier_diagonal + MIN_DIVISOR) / (diagonal + MIN_DIVISOR)
    ratios = ratios * (-_get_min_potential(problem) * time_steps).exp()
    return diagonal * ratios ** (time_offsets / time_steps)


def probe_deflated_diagonal(flow: HeatFlow, times: Tensor, pair_count: int, max_probes: int) -> tuple[Tensor, Tensor]:
    """Return the [n, T] diagonal, and the [T] mask of the times for which at most `max_probes` make it accurate.

    With E = exp(-tS / 2), it is Σ (E φ)² over the null space and `pair_count` eigenvectors, plus the mean of (E z)²
    over random signs z without their part along those. That holds for any orthonormal φ, so they need no gradient.
    The relative variance of the mean of m probes is at most 2 / m.
    """
    operator = flow.operator
    vectors = operator.compute_eigenpairs(pair_count)[1]
    generator = torch.Generator(vectors.device).manual_seed(FIXED_SEED)

    def sum_diffused_squares(rows: Tensor, times: Tensor) -> Tensor:
        densities = operator.extend_by_zero(rows.T / flow.sqrt_mass.to(rows.dtype)[:, None])
        sums = times.new_zeros(len(times), len(densities))
        for block in iterate_blocks(len(rows), sums.numel(), rows.device, MAX_DIFFUSION_ELEMENTS):
            sums = sums + flow.diffuse(densities[:, block], times / 2, PROBE_TOLERANCE).square().sum(2)
        return sums

    def draw_probes(count: int) -> Tensor:
        signs = torch.randint(2, (count, operator.size), generator=generator, device=vectors.device).to(vectors) * 2 - 1
        return operator.null_space.deflate_(signs.addmm_(signs @ vectors.T, vectors, alpha=-1))

    if flow.equation.requires_grad:
        head = sum_diffused_squares(torch.cat([operator.null_space.packed[None], vectors.double()]), times)
    else:
        head = flow.compute_spectral_diagonal(pair_count, times, None).T
    tail_sums = sum_diffused_squares(draw_probes(PILOT_PROBE_COUNT), times)
    tail_fractions = (tail_sums / (tail_sums + PILOT_PROBE_COUNT * head).clamp(min=MIN_DIVISOR)).detach()
    required_counts = 2 * tail_fractions.square().mean(1) / DEFLATED_TOLERANCE**2
    is_accurate = required_counts <= max_probes

    probe_counts = torch.full_like(required_counts, PILOT_PROBE_COUNT)
    batch_size = max(MIN_BLOCK_PROBES, MAX_DIFFUSION_ELEMENTS // tail_sums.numel())
    while len(pending := find_nonzero(is_accurate & (probe_counts < required_counts))):
        count = min(batch_size, int(probe_counts.max()))  # doubling, so that each time takes about what it needs
        tail_sums = tail_sums.index_add(0, pending, sum_diffused_squares(draw_probes(count), times[pending]))
        probe_counts[pending] += count
    return (head + tail_sums / probe_counts[:, None]).T, is_accurate


def compute_coloured_diagonal(flow: HeatFlow, sources: Sources, times: Tensor) -> Tensor:
    """Return [T, S] K_t(x, x), from one diffusion for each set of sources that are SOURCE_SEPARATION apart."""
    mass = flow.mass
    positions = sources.positions.detach()
    max_time = float(times.detach().max())
    radii = torch.full_like(positions[:, 0], SOURCE_SEPARATION * math.sqrt(max_time))
    colours = compute_distance_colouring(positions, radii)

    # An error of ε in the operator norm is one of ε / mass in a diagonal of about 1 / 4πt.
    min_mass = float(gather_rows(mass.detach(), sources.nodes).min())
    overlap = math.exp(-(SOURCE_SEPARATION**2) / 4)
    tolerance = max(1e-13, overlap * min(1, min_mass / (4 * math.pi * max_time)))
    return compute_shared_diagonal(flow, sources, times, colours, tolerance)


def compute_shared_diagonal(
    flow: HeatFlow, sources: Sources, times: Tensor, colours: Tensor, tolerance: float
) -> Tensor:
    """Return [T, S] K_t(x, x), from one diffusion for each of the [S] `colours`, whose sources exchange no heat."""
    mass = flow.mass
    colour_count = int(colours.max()) + 1
    densities = sources.weights / gather_rows(mass, sources.nodes)
    diagonal = times.new_empty(len(times), len(sources))
    for block in iterate_blocks(colour_count, len(mass) * len(times), mass.device, MAX_DIFFUSION_ELEMENTS):
        members = find_nonzero((colours >= block.start) & (colours < block.stop))
        column_count = block.stop - block.start
        flat_indices = sources.nodes[members] * column_count + colours[members, None] - block.start
        initial = scatter_sum(flat_indices.flatten(), densities[members].flatten(), len(mass) * column_count)
        with track_subtask(column_count / colour_count):
            diffused = flow.diffuse(initial.view(-1, column_count), times, tolerance)
        diagonal[:, members] = (diffused.flatten(1)[:, flat_indices] * sources.weights[members]).sum(2)
    return diagonal
