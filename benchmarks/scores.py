"""The error and time of log kernels and scores, against closed forms and subdivided real shapes.

The exponent of a pair is max log K - log K, which is about distance² / 4t.
"""

import math

import robust_laplacian
import torch

from torchhk import Manifold, reference, shapes

from . import peers
from .distances import compute_exact_distances, generate_meshes
from .measuring import compute_face_areas, load_shape, measure_call, sample_indices, sample_uniform

PAIR_COUNT = 10_000
RELATIVE_TIMES = torch.tensor([3e-4, 1e-3, 3e-3, 2e-2], dtype=torch.float64)  # in units of the area
EXPONENT_RANGES = (0, 5), (5, 20)  # above these, the tail of the reference is too heavy
VARADHAN_RELATIVE_TIME = 1e-5  # in units of the area; log K of distant pairs is then almost -distance² / 4t
FIRST_RELATIVE_TIME = 0.01  # in units of the area
RELATIVE_TOLERANCE = 0.05  # of log K
ABSOLUTE_TOLERANCE = 0.15


def sample_sphere_pairs(distances):
    """Return two [P, 3] tensors of points on the unit sphere, at the [P] geodesic `distances` from each other."""
    x, directions = (shapes.sphere(len(distances), seed=seed) for seed in (1, 2))
    tangents = torch.nn.functional.normalize(directions - x * (x * directions).sum(1, keepdim=True))
    return x, x * distances.cos()[:, None] + tangents * distances.sin()[:, None]


def sample_torus_pairs(distances):
    """Return two [P, 4] tensors of points on the flat torus, at the [P] geodesic `distances` from each other."""
    start_angles = 2 * math.pi * sample_uniform(2 * len(distances), seed=1).view(-1, 2)
    end_angles = start_angles + distances[:, None] * shapes.sphere(len(distances), 1, seed=2)
    return [torch.stack([angles.cos(), angles.sin()], 2).flatten(1) for angles in (start_angles, end_angles)]


def compute_score(log_kernel, x, y, times):
    y = y.clone().requires_grad_()
    return torch.autograd.grad(log_kernel(x, y, times).sum(), y)[0]


def measure_exact_log_kernels():
    yield "10k points", "worst error, in tolerances", "score error (%)", "set-up (s)", "10,000 scores (s)"
    cases = {
        "sphere, mesh": (shapes.icosphere(5), sample_sphere_pairs, shapes.log_sphere_kernel),
        "sphere, cloud": ([shapes.sphere(10_000)], sample_sphere_pairs, shapes.log_sphere_kernel),
        "flat torus, cloud": ([shapes.flat_torus(10_000)], sample_torus_pairs, shapes.log_flat_torus_kernel),
    }
    for name, (shape, sample_pairs, exact_log_kernel) in cases.items():
        manifold = Manifold(*shape)
        setup_seconds = measure_call(lambda: manifold.log_heat_kernel(0, 1, 0.003)).seconds

        # Values are compared at independent distances and times.
        x, y = sample_pairs(2.8 * sample_uniform(PAIR_COUNT, seed=3))
        times = 0.003 * 1000 ** sample_uniform(PAIR_COUNT, seed=4)
        expected = exact_log_kernel(x, y, times)
        tolerances = (RELATIVE_TOLERANCE * expected.abs()).clamp(min=ABSOLUTE_TOLERANCE)
        errors = (manifold.log_heat_kernel(x, y, times) - expected).abs() / tolerances

        # Scores are compared at the distances of planar Brownian motion, as in training.
        times = manifold.mass.sum() * 3e-4 * (0.1 / 3e-4) ** sample_uniform(PAIR_COUNT, seed=5)
        x, y = sample_pairs((-4 * times * sample_uniform(PAIR_COUNT, seed=6).log()).sqrt().clamp(max=3.1))
        run = measure_call(lambda: compute_score(manifold.log_heat_kernel, x, y, times), 2)
        expected = compute_score(exact_log_kernel, x, y, times)
        squared_error = times @ (run.result - expected).square().sum(1) / (times @ expected.square().sum(1))
        yield name, errors.max(), 100 * squared_error.sqrt(), setup_seconds, run.seconds


def extrapolate_log_rows(points, faces, sources, times):
    """Return [T, S, N] log K and its error estimate, by Richardson extrapolation in edge length and time step."""

    def compute_log_rows(mesh, step_count):
        stiffness, mass = robust_laplacian.mesh_laplacian(*(tensor.numpy() for tensor in mesh))
        return reference.log_rows(stiffness, mass.diagonal(), sources, times, step_count)[:, :, : len(points)]

    coarse_mesh = shapes.subdivide(points, faces)
    fine_64 = compute_log_rows(shapes.subdivide(*coarse_mesh), 64)
    coarse_64, coarse_192, coarse_384 = (compute_log_rows(coarse_mesh, step_count) for step_count in (64, 192, 384))
    log_rows = 2 * coarse_384 - coarse_192 + 4 / 3 * (fine_64 - coarse_64)
    return log_rows, (fine_64 - coarse_64).abs() / 3 + (coarse_384 - coarse_192).abs()


def generate_error_cells(points, faces):
    """Yield the 95th percentile and the maximum of the errors in each exponent range, in units of the tolerance."""
    manifold = Manifold(points, faces)
    area = compute_face_areas(points, faces).sum()
    sources = sample_indices(len(points), 4)
    times = RELATIVE_TIMES * area
    expected, reference_errors = extrapolate_log_rows(points, faces, sources, times)
    exponents = expected.amax(2, keepdim=True) - expected
    tolerances = (RELATIVE_TOLERANCE * exponents).clamp(min=ABSOLUTE_TOLERANCE)
    is_reliable = reference_errors < 2 * tolerances
    for min_exponent, max_exponent in EXPONENT_RANGES:
        candidates = ((exponents >= min_exponent) & (exponents < max_exponent) & is_reliable).nonzero()
        time_indices, source_indices, targets = indices = tuple(candidates[sample_indices(len(candidates), 3000)].T)
        log_kernel = manifold.log_heat_kernel(sources[source_indices], targets, times[time_indices])
        errors = (log_kernel - expected[indices]).abs() / tolerances[indices]
        yield [errors.quantile(0.95), errors.max()]
    errors = compute_varadhan_errors(manifold, points, faces, sources, area)
    yield [errors.quantile(0.95), errors.max()]


def compute_varadhan_errors(manifold, points, faces, sources, area):
    """Return errors in units of the tolerance, against exact geodesic distances, for exponents above 200."""
    time = VARADHAN_RELATIVE_TIME * area
    exponents = compute_exact_distances(points, faces, sources).square() / (4 * time)
    candidates = (exponents > 200).nonzero()
    source_indices, targets = candidates[sample_indices(len(candidates), 2000)].T
    normalised = manifold.log_heat_kernel(sources[source_indices], targets, time) + (4 * math.pi * time).log()
    return (normalised / exponents[source_indices, targets] + 1).abs() / RELATIVE_TOLERANCE


def measure_real_log_kernels():
    range_columns = (f"{lower} to {upper} below the peak" for lower, upper in EXPONENT_RANGES)
    yield "95th percentile / worst error, in tolerances", *range_columns, "over 200 below, by geodesics"
    for name in ("spot", "human"):
        points, faces = load_shape(name)
        yield name, *generate_error_cells(points.double(), faces)


def measure_first_log_kernels():
    columns = "points", "first row (s)", "MB", "`eigsh`, 300 pairs (s)", "ratio", "worst error, in tolerances"
    yield f"t = {FIRST_RELATIVE_TIME} of the area", *columns
    for name, points, faces in generate_meshes("spot", "fandisk", "human"):
        time = FIRST_RELATIVE_TIME * compute_face_areas(points, faces).sum()
        run = measure_call(lambda: Manifold(points, faces).log_heat_kernel(0, torch.arange(len(points)), time))
        peer_run = measure_call(lambda: peers.compute_eigenpairs(*peers.build_robust_operator(points, faces), 300))
        operator = peers.build_robust_operator(*shapes.subdivide(points, faces))
        coarse, fine = (reference.log_rows(*operator, [0], [time], count)[0, 0, : len(points)] for count in (192, 384))
        expected = 2 * fine - coarse
        exponents = expected.max() - expected
        errors = (run.result - expected).abs() / (RELATIVE_TOLERANCE * exponents).clamp(min=ABSOLUTE_TOLERANCE)
        max_error = errors[exponents < EXPONENT_RANGES[-1][1]].max()
        yield name, len(points), run.seconds, run.megabytes, peer_run.seconds, peer_run.seconds / run.seconds, max_error


TABLES = {
    "first_log_kernels": measure_first_log_kernels,
    "exact_log_kernels": measure_exact_log_kernels,
    "real_log_kernels": measure_real_log_kernels,
}
