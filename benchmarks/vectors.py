"""Transport, logarithmic and exponential maps and shortest paths against potpourri3d's; Matérn kernels and fields."""

import math

import numpy as np
import torch
from torch.nn.functional import normalize

from torchhk import Manifold, shapes

from .measuring import load_shape, measure_call, sample_indices

SHAPE_NAMES = "spot", "cat", "human", "fandisk"
TARGET_COUNT = 12  # for each of two sources, each with an exact geodesic


def compute_relative_error(values, expected):
    """Return the RMS error over the RMS of `expected`, in per cent."""
    return float(100 * (values - expected).norm() / expected.norm())


def draw_normals(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def build_peer_solver(points, faces):
    import potpourri3d

    if faces is None:
        return potpourri3d.PointCloudHeatSolver(points.numpy())
    return potpourri3d.MeshVectorHeatSolver(points.numpy(), faces.numpy())


def measure_sphere_errors():
    yield "RMS error (%) within 120° of the source", "transport", "potpourri3d", "log map", "potpourri3d", "exp map"
    for name, (points, faces) in ("mesh", shapes.icosphere(5)), ("random cloud", (shapes.sphere(10_000), None)):
        source = 777
        x = points[source]
        cosines = (points @ x).clamp(-1, 1)[:, None]
        is_near = cosines[:, 0] > -0.5
        peer = build_peer_solver(points, faces)
        frames = torch.tensor(np.stack(peer.get_tangent_frames()[:2], 1))
        vector = normalize(frames[source, 0] - x * (x @ frames[source, 0]), dim=0)
        transport = vector - (points @ vector)[:, None] / (1 + cosines) * (x + points)
        logs = normalize(points - cosines * x, dim=1) * cosines.acos()

        m = Manifold(points, faces)
        peer_transport = (torch.tensor(peer.transport_tangent_vector(source, [1.0, 0]))[:, None] @ frames)[:, 0]
        peer_logs = torch.tensor(peer.compute_log_map(source)) @ frames[source]
        results = m.transport_vectors([source], vector)[0], peer_transport, m.compute_log_map([source])[0], peer_logs
        expected = transport, transport, logs, logs
        errors = [compute_relative_error(result[is_near], exact[is_near]) for result, exact in zip(results, expected)]
        ends = m.compute_exp_map([source], logs[is_near])
        yield name, *errors, float(100 * (ends - points[is_near]).norm() / logs[is_near].norm())


def compare_with_exact_geodesics(points, faces):
    """Return the mean error (%) of our log map and of the peer's two, and the greatest error of a path's length."""
    from pygeodesic.geodesic import PyGeodesicAlgorithmExact

    m, peer = Manifold(points, faces, repair=False), build_peer_solver(points, faces)
    exact = PyGeodesicAlgorithmExact(points.numpy(), faces.int().numpy())
    peer_frames = torch.tensor(np.stack(peer.get_tangent_frames()[:2], 1))
    log_errors, path_errors = [], []
    for source in sample_indices(len(points), 2).tolist():
        frame = m.tangent_frames[source]
        order = m.distance([source])[0].argsort()
        targets = order[torch.linspace(30, 0.6 * len(points), TARGET_COUNT).long()]
        expected = []
        for target in targets.tolist():
            length, path = exact.geodesicDistance(source, target)
            first_step = torch.tensor(path[-2] - path[-1])  # the path starts at the target
            expected.append(length * normalize(frame @ first_step, dim=0) @ frame)
            path_errors.append(m.compute_geodesic_path(source, target).diff(dim=0).norm(dim=1).sum() / length - 1)
        expected = torch.stack(expected)
        logs = [m.compute_log_map([source])[0]]
        for strategy in ("AffineLocal", "VectorHeat"):
            logs.append(torch.tensor(peer.compute_log_map(source, strategy)) @ peer_frames[source])
        log_errors.append(torch.stack([(log[targets] - expected).norm(dim=1) / expected.norm(dim=1) for log in logs]))
    return *(100 * torch.cat(log_errors, 1).mean(1)), 100 * torch.stack(path_errors).abs().max()


def measure_geodesic_errors(names=SHAPE_NAMES):
    yield "error (%)", "log map, mean", "potpourri3d's default", "its `VectorHeat`", "length of a path, greatest"
    for name in names:
        points, faces = load_shape(name)
        yield name, *compare_with_exact_geodesics(points.double(), faces)


def measure_vector_times():
    import potpourri3d

    yield "on the armadillo, with set-up", "seconds", "potpourri3d", "ratio"
    points, faces = load_shape("armadillo")
    points = points.double()
    sources = sample_indices(len(points), 64)

    def compute_peer_logs():
        solver = build_peer_solver(points, faces)
        return [solver.compute_log_map(source) for source in sources.tolist()]

    starts = torch.arange(100_000) % len(points)
    vectors = 0.1 * math.sqrt(Manifold(points, faces).time_unit) * draw_normals(len(starts), 3)

    def trace_with_peer():
        tracer = potpourri3d.GeodesicTracer(points.numpy(), faces.numpy())
        return [tracer.trace_geodesic_from_vertex(*ray)[-1] for ray in zip(starts.tolist(), vectors.numpy())]

    jobs = {
        "64 log maps": (lambda: Manifold(points, faces).compute_log_map(sources), compute_peer_logs),
        "100,000 exp maps": (lambda: Manifold(points, faces).compute_exp_map(starts, vectors), trace_with_peer),
    }
    for label, (run, run_peer) in jobs.items():
        seconds, peer_seconds = measure_call(run, 2).seconds, measure_call(run_peer).seconds
        yield label, seconds, peer_seconds, peer_seconds / seconds


def measure_matern_errors():
    length_scales = 0.1, 0.3, 1.0, 2.0
    yield "greatest error, in % of the variance", *(f"κ = {length_scale:g}" for length_scale in length_scales)
    for name, (points, faces) in ("mesh", shapes.icosphere(5)), ("random cloud", (shapes.sphere(10_000), None)):
        m = Manifold(points, faces)
        for nu in (1.5, 2.5):
            kernels = torch.stack([m.compute_matern_kernel([0, 777], nu, scale) for scale in length_scales])
            expected = [shapes.sphere_matern_kernel(points[[0, 777]], points, nu, scale) for scale in length_scales]
            yield f"{name}, ν = {nu}", *(100 * (kernels - torch.stack(expected)).abs().amax((1, 2)))


def compute_peer_block(points, faces, sources, length_scale):
    """Return GeometricKernels' block with its defaults, which truncate the kernel after 1,000 eigenpairs."""
    from geometric_kernels.kernels import MaternGeometricKernel
    from geometric_kernels.spaces import Mesh

    kernel = MaternGeometricKernel(Mesh(points.numpy(), faces.numpy()))
    return kernel.K({"nu": np.array([1.5]), "lengthscale": np.array([length_scale])}, sources.numpy()[:, None])


def measure_matern_times():
    yield "ν = 3/2, κ = sqrt(area) / 10, with set-up", "seconds", "GeometricKernels", "ratio"
    points, faces = load_shape("armadillo")
    points = points.double()
    sources = sample_indices(len(points), 300)
    length_scale = 0.1 * math.sqrt(Manifold(points, faces).time_unit)
    m = Manifold(points, faces)
    first, second = (
        measure_call(lambda: m.compute_matern_kernel(sources, 1.5, scale, at=sources)).seconds
        for scale in (length_scale, 1.01 * length_scale)
    )
    peer_seconds = measure_call(lambda: compute_peer_block(points, faces, sources, length_scale)).seconds
    yield "a block of 300 points on the armadillo", first, peer_seconds, peer_seconds / first
    yield "the same block at another κ", second, "", ""
    points, faces = load_shape("bunny", 2)
    length_scale = 0.1 * math.sqrt(Manifold(*load_shape("bunny")).time_unit)
    seconds = measure_call(lambda: Manifold(points, faces).sample_matern_field(16, 1.5, length_scale)).seconds
    yield f"16 fields on {len(points):,} vertices", seconds, "", ""


TABLES = {
    "vector_sphere_errors": measure_sphere_errors,
    "geodesic_errors": measure_geodesic_errors,
    "vector_times": measure_vector_times,
    "matern_errors": measure_matern_errors,
    "matern_times": measure_matern_times,
}
