"""Dense meshes and clouds, which are solved on the coarse levels of their hierarchy."""

import math
import tempfile
from functools import cache

import numpy as np
import torch

from torchhk import ChartSettings, Manifold, Settings, shapes
from torchhk._heat.request import plan_tasks

from . import peers
from .interfaces import build_feature_calls
from .measuring import (
    compute_face_areas,
    compute_l1_error,
    compute_rms_error,
    load_shape,
    measure_call,
    measure_in_subprocess,
    sample_indices,
    sample_surface,
    sample_uniform,
)

HUMAN_FACE_FRACTION = 0.71  # gives five million vertices after five subdivisions
SKIPPED_FEATURES = ["diffuse by walks, t = 8 spacings²"]  # starts walkers at every point, which takes minutes


@cache
def build_dense_mesh(name, subdivisions, face_fraction=1.0):
    """Return the uppermost `face_fraction` of a mesh, subdivided and smoothed.

    After each subdivision, every vertex moves halfway to the mean of its neighbours.
    """
    points, faces = load_shape(name)
    if face_fraction < 1:
        heights = points[faces, 1].mean(1)
        referenced, faces = faces[heights > heights.quantile(1 - face_fraction)].unique(return_inverse=True)
        points = points[referenced]
    for _ in range(subdivisions):
        points, faces = shapes.subdivide(points, faces)
        tails, heads = faces.flatten(), faces.roll(-1, 1).flatten()
        neighbour_means = torch.zeros_like(points).index_add_(0, tails, points[heads]) / tails.bincount()[:, None]
        points = (points + neighbour_means) / 2
    return points, faces


def format_label(name, points):
    return f"{name}, {len(points) // 1000}k"


def measure_dense_meshes(meshes=(("spot", 4), ("cow", 4))):
    yield "mesh", "job", "peer (s)", "peer, error", "torchhk (s)", "torchhk, error", "ratio"
    for name, subdivisions in meshes:
        points, faces = build_dense_mesh(name, subdivisions)
        manifold = Manifold(points, faces)
        sources = sample_indices(len(points), 5)
        values = torch.sin(points * 9 / points.std())
        time = 0.004 * float(manifold.mass.sum())
        assembly = measure_call(lambda: peers.build_cotangent_operator(points, faces))
        jobs = {
            "five rows": (
                lambda manifold, **options: manifold.heat_kernel(sources, [time], **options)[0],
                lambda: peers.compute_euler_rows(*assembly.result, sources, time),
            ),
            "diffuse, 3 channels": (
                lambda manifold, **options: manifold.diffuse(values, [time], **options)[0].T,
                lambda: peers.diffuse_by_euler(*assembly.result, values, time).T,
            ),
        }
        for job_name, (solve, solve_by_peer) in jobs.items():
            expected = solve(manifold, method="laplacian")
            peer_run = measure_call(solve_by_peer)
            run = measure_call(lambda: solve(Manifold(points, faces)), 2)
            peer_seconds = assembly.seconds + peer_run.seconds
            peer_error, error = (
                (compute_l1_error(result, expected, manifold.mass) / (expected.abs() @ manifold.mass)).max()
                for result in (peer_run.result, run.result)
            )
            speedup = peer_seconds / run.seconds
            yield format_label(name, points), job_name, peer_seconds, peer_error, run.seconds, error, speedup


def measure_levels(meshes=(("armadillo", 0), ("dragon", 0), ("scorpion", 2), ("cow", 3))):
    """Compare the solver's level and the walkers' mesh for 0.004 of the area with all vertices, at eight sources."""
    yield "mesh", "level, nodes", "building it (s)", "auto, L1", "walkers' mesh, nodes", "walk, L1"
    for name, subdivisions in meshes:
        points, faces = build_dense_mesh(name, subdivisions)
        manifold = Manifold(points, faces)
        arguments = sample_indices(len(points), 8), [0.004 * float(manifold.mass.sum())]
        expected = manifold.heat_kernel(*arguments, method="laplacian")
        cells = []
        for method in ("auto", "walk"):
            run = measure_call(lambda: list(plan_tasks(*manifold._build_request("heat_kernel", *arguments, method))))
            node_count = max(len(task.discretisation.problem.graph.mass) for task in run.result)
            error = compute_l1_error(manifold.heat_kernel(*arguments, method=method, seed=0), expected, manifold.mass)
            cells += [node_count, run.seconds, error.max()] if method == "auto" else [node_count, error.max()]
        yield format_label(name, points), *cells


def measure_fans():
    yield "vertices of a disc as a fan", "first row (s)", "error at the source (%)"
    time = 0.012
    # The leading terms of the diagonal at a reflecting boundary of curvature 1.
    expected = (1 + math.sqrt(math.pi * time) / 4) / (2 * math.pi * time)
    for vertex_count in (1000, 4000, 16_000):
        angles = torch.arange(vertex_count, dtype=torch.float64) * 2 * math.pi / vertex_count
        indices = torch.arange(1, vertex_count - 1)
        fan = torch.stack([angles.cos(), angles.sin()], 1), torch.stack([0 * indices, indices, indices + 1], 1)
        run = measure_call(lambda: Manifold(*fan).heat_kernel([0], [time]), 2)
        yield vertex_count, run.seconds, 100 * abs(float(run.result[0, 0, 0]) / expected - 1)


def measure_shape_in_subprocess(points, faces, *statements):
    """Measure the `statements` in a new interpreter, where the dict `shape` holds `points` and any `faces`."""
    arrays = {"points": points} if faces is None else {"points": points, "faces": faces}
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **arrays)
        return measure_in_subprocess(f"import numpy, torchhk; shape = dict(numpy.load({file.name!r}))", *statements)


def build_peer_hks_calls(points, faces, times):
    """Return a dict from the name of each applicable peer to its computation of the HKS with 300 eigenpairs."""
    if faces is None:
        return {"robust_laplacian, eigsh": lambda: peers.compute_hks(*peers.build_robust_operator(points), 300, times)}
    calls = {
        "potpourri3d, eigsh": lambda: peers.compute_hks(*peers.build_cotangent_operator(points, faces), 300, times)
    }
    if len(points) < 400_000:
        calls["LaPy with CHOLMOD"] = lambda: peers.compute_lapy_hks(points, faces, 300, times)
    return calls


def measure_dense_signatures(cases=(("cow", 3, "mesh"), ("cow", 3, "cloud"), ("spot", 4, "mesh"))):
    yield "shape", "peer", "peer (s)", "torchhk (s)", "ratio", "RMS error (%)", "peak memory (MB)"
    for name, subdivisions, kind in cases:
        points, mesh_faces = build_dense_mesh(name, subdivisions)
        faces = mesh_faces if kind == "mesh" else None
        manifold = Manifold(points, faces)
        indices = sample_indices(len(points), 32)
        run = measure_call(lambda: Manifold(points, faces).hks(), 2)
        times = manifold.automatic_times()
        expected = manifold.hks(times[::5], at=indices, method="laplacian")
        error = compute_rms_error(run.result[indices, ::5], expected).max()
        megabytes = measure_shape_in_subprocess(points, faces, "torchhk.Manifold(**shape).hks()").megabytes
        label = f"{format_label(name, points)} {kind}"
        for peer_name, call in build_peer_hks_calls(points, faces, times.numpy()).items():
            peer_seconds = measure_call(call).seconds
            yield label, peer_name, peer_seconds, run.seconds, peer_seconds / run.seconds, error, megabytes


def measure_dense_eigenpairs():
    yield "mesh", "tolerance", "seconds", "times as fast as Lanczos", "eigenvalue error"
    points, faces = build_dense_mesh("cat", 3)
    single_level_settings = Settings(ChartSettings(coarsen=False))
    lanczos = measure_call(lambda: Manifold(points, faces, settings=single_level_settings).spectrum(128).values)
    runs = {"1e-4, Lanczos": lanczos} | {
        tolerance: measure_call(lambda: Manifold(points, faces).spectrum(128, tolerance=tolerance).values)
        for tolerance in (1e-4, 1e-2)
    }
    for tolerance, run in runs.items():
        error = (run.result / lanczos.result - 1)[1:].abs().max()
        yield format_label("cat", points), tolerance, run.seconds, lanczos.seconds / run.seconds, error


def measure_narrow_features():
    yield "feature of 220,000 random points", "boundary", "auto, L1", "auto, total heat", "walk, L1"
    points = sample_uniform(220_000, 2, seed=0)
    x, y = (points - 0.5).abs().T
    half_width = 2.5 / len(points) ** 0.5
    times = [0.003, 0.03]
    masks = {
        "gap of 5 spacings": x > half_width,
        "bridge of 5 over a gap of 22": (x > 4.4 * half_width) | (y < half_width),
        "hole of 5": torch.hypot(x, y) > half_width,
    }
    for name, mask in masks.items():
        sources = torch.cdist(points.new_tensor([[0.46, 0.5], [0.3, 0.3]]), points[mask]).argmin(1)
        for boundary in ("reflect", "absorb"):
            manifold = Manifold(points[mask], boundary=boundary)
            expected = manifold.heat_kernel(sources, times, method="laplacian")
            auto_rows = manifold.heat_kernel(sources, times, method="auto")
            walk_rows = manifold.heat_kernel(sources, times, walkers=8192, seed=0)
            auto_error = compute_l1_error(auto_rows, expected, manifold.mass).max()
            total_heat_error = ((auto_rows - expected) @ manifold.mass).abs().max()
            walk_error = compute_l1_error(walk_rows, expected, manifold.mass).max()
            yield name, boundary, auto_error, total_heat_error, walk_error


def measure_scaling():
    yield "human as a", "points", "operator (s)", "then hks() (s)", "five rows (s)", "peak memory (MB)"
    meshes = [build_dense_mesh("human", subdivisions, HUMAN_FACE_FRACTION) for subdivisions in (2, 4, 5)]
    clouds = [(sample_surface(*meshes[0], point_count), None) for point_count in (100_000, 1_000_000)]
    time = 0.004 * float(compute_face_areas(*meshes[0]).sum())
    statements = "m = torchhk.Manifold(**shape); m.mass", "m.hks()", f"m.heat_kernel(range(5), [{time}])"
    for points, faces in meshes + clouds:
        run = measure_shape_in_subprocess(points, faces, *statements)
        yield "cloud" if faces is None else "mesh", len(points), *run.result, run.megabytes


def time_features(points, faces):
    """Return a dict from each feature's name to its seconds. All features share one manifold and its caches."""
    manifold = Manifold(points, faces)
    calls = build_feature_calls(points, faces)
    return {
        name: measure_call(lambda: call(manifold) is None).seconds  # the comparison frees the result
        for name, call in calls.items()
        if name not in SKIPPED_FEATURES
    }


def measure_feature_scaling():
    meshes = [build_dense_mesh("human", subdivisions, HUMAN_FACE_FRACTION) for subdivisions in (2, 4)]
    small_size, large_size = (len(points) for points, _ in meshes)
    size_columns = f"{small_size:,} vertices (s)", f"{large_size:,} vertices (s)"
    yield "feature", *size_columns, "time for each vertex, large over small"
    small_seconds, large_seconds = (time_features(points.float(), faces) for points, faces in meshes)
    for name, seconds in small_seconds.items():
        yield name, seconds, large_seconds[name], large_seconds[name] / seconds * small_size / large_size


TABLES = {
    "dense_meshes": measure_dense_meshes,
    "levels": measure_levels,
    "fans": measure_fans,
    "dense_signatures": measure_dense_signatures,
    "dense_eigenpairs": measure_dense_eigenpairs,
    "narrow_features": measure_narrow_features,
    "scaling": measure_scaling,
    "feature_scaling": measure_feature_scaling,
}
