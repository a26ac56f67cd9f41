"""Geodesic distances against potpourri3d's and exact ones, and the error of tangent gradients."""

import numpy as np
import scipy
import torch

from torchhk import Manifold, shapes

from .measuring import generate_meshes, load_shape, measure_call, sample_indices, sample_surface

TIMED_SOURCE_COUNT = 256
CHECKED_SOURCE_COUNT = 8


def compute_exact_distances(points, faces, sources):
    """Return the [S, N] polyhedral geodesic distances from the `sources`."""
    from pygeodesic.geodesic import PyGeodesicAlgorithmExact

    solver = PyGeodesicAlgorithmExact(points.numpy(), faces.int().numpy())
    return torch.tensor(np.stack([solver.geodesicDistances(np.array([i]), None)[0] for i in sources.tolist()]))


def compute_distance_errors(distances, expected):
    """Return the mean error over the mean distance, and the maximum error over the maximum distance, in per cent."""
    errors = (distances - expected).abs()
    return [float(100 * errors.mean() / expected.mean()), float(100 * errors.max() / expected.max())]


def build_peer_solver(points, faces=None):
    """Return potpourri3d's heat method, as a function from [S] sources to [S, N] distances."""
    import potpourri3d

    if faces is None:
        solver = potpourri3d.PointCloudHeatSolver(points.numpy())
    else:
        solver = potpourri3d.MeshHeatMethodDistanceSolver(points.numpy(), faces.numpy())
    return lambda sources: torch.from_numpy(np.stack([solver.compute_distance(i) for i in sources.tolist()]))


def measure_distance_times():
    yield "with set-up", "points", "sources", "seconds", "potpourri3d", "ratio", "mean error (%)", "potpourri3d"
    for name, points, faces in generate_meshes("spot", "human", "blub_fish", "armadillo"):
        sources = sample_indices(len(points), TIMED_SOURCE_COUNT)
        expected = compute_exact_distances(points, faces, sources[:1])
        for count, repeat_count in (1, 5), (TIMED_SOURCE_COUNT, 1):
            runs = (
                measure_call(lambda: Manifold(points, faces).distance(sources[:count]), max(2, repeat_count)),
                measure_call(lambda: build_peer_solver(points, faces)(sources[:count]), repeat_count),
            )
            errors = [compute_distance_errors(run.result[:1], expected)[0] for run in runs]
            seconds, peer_seconds = (run.seconds for run in runs)
            yield name, len(points), count, seconds, peer_seconds, peer_seconds / seconds, *errors


def measure_set_distances():
    import potpourri3d
    from pygeodesic.geodesic import PyGeodesicAlgorithmExact

    yield "with set-up", "sources", "seconds", "potpourri3d", "mean / greatest error (%)", "potpourri3d"
    for name, points, faces in generate_meshes("human", "armadillo"):
        is_below = points[:, 1] < points[:, 1].median()
        crossing_faces = faces[is_below[faces].any(1) & ~is_below[faces].all(1)]
        curve = crossing_faces[is_below[crossing_faces]].unique()
        for kind, sources in ("scattered", sample_indices(len(points), len(points) // 43)), ("on a curve", curve):
            arrays = points.numpy(), faces.int().numpy()
            expected = torch.tensor(PyGeodesicAlgorithmExact(*arrays).geodesicDistances(sources.numpy(), None)[0])
            runs = (
                measure_call(lambda: Manifold(points, faces).distance(sources, reduce="min"), 2),
                measure_call(lambda: potpourri3d.compute_distance_multisource(*arrays, sources.tolist()), 2),
            )
            errors = [compute_distance_errors(torch.as_tensor(run.result), expected) for run in runs]
            yield name, f"{len(sources):,} {kind}", *(run.seconds for run in runs), *errors


def measure_distance_errors():
    yield "shape", "points", "mean / greatest error (%)", "potpourri3d"
    for name in ("armadillo", "cat", "human", "spot", "blub_fish", "fandisk", "face"):
        points, faces = load_shape(name)
        sources = sample_indices(len(points), CHECKED_SOURCE_COUNT)
        expected = compute_exact_distances(points, faces, sources)
        solvers = Manifold(points, faces).distance, build_peer_solver(points, faces)
        yield name, len(points), *(compute_distance_errors(solve(sources), expected) for solve in solvers)
        if name in ("spot", "fandisk"):
            cloud = torch.cat([points, sample_surface(points, faces, 20_000 - len(points))])
            solvers = Manifold(cloud).distance, build_peer_solver(cloud)
            errors = [compute_distance_errors(solve(sources)[:, : len(points)], expected) for solve in solvers]
            yield f"{name} as a cloud", len(cloud), *errors


def measure_gradient_errors():
    yield "RMS error (%) on a sphere of 5,000 random points", "z", "xy", "xyz"
    points = shapes.sphere(5000)
    variables = points.clone().requires_grad_()
    fields = [variables[:, 2], variables[:, :2].prod(1), variables.prod(1)]
    ambient_gradients = torch.stack([torch.autograd.grad(field.sum(), variables)[0] for field in fields], 1)
    expected = ambient_gradients - (ambient_gradients @ points[:, :, None]) * points[:, None]
    for name, faces in ("as a cloud", None), ("as a mesh", scipy.spatial.ConvexHull(points).simplices):
        gradients = Manifold(points, faces).gradient(torch.stack(fields, 1).detach())
        yield name, *(100 * (gradients - expected).norm(dim=(0, 2)) / expected.norm(dim=(0, 2)))


TABLES = {
    "distance_times": measure_distance_times,
    "set_distances": measure_set_distances,
    "distance_errors": measure_distance_errors,
    "gradient_errors": measure_gradient_errors,
}
