"""The speed of each feature relative to its peer, on three meshes, or on any by `python -m benchmarks.gaps FILE...`.

A cell is the peer's time over torchhk's, both from raw arrays. The last rows use the vertices as a cloud.
"""

import itertools
import math
import sys
from pathlib import Path

import potpourri3d
import torch

import torchhk as hk
from torchhk import Manifold

from . import peers
from .dense import build_dense_mesh
from .measuring import (
    compute_face_areas,
    compute_l1_error,
    format_table,
    load_libraries,
    load_shape,
    measure_call,
    sample_indices,
    sample_surface,
)
from .spectral import load_shrec

DENSE_POINT_COUNT = 700_000  # which a mesh is subdivided to, within a factor of 2
EULER_STEP_COUNT = 128  # gives an L1 error of 0.005


def build_call_pairs(points, faces):
    """Return a dict from each job's name to torchhk's call and the peer's call."""
    time = 0.004 * float(compute_face_areas(points, faces).sum())
    values = torch.sin(points.repeat(1, 11)[:, :32] / points.std())
    sources = list(range(5))

    def build_mesh():
        return Manifold(points, faces)

    def build_cloud():
        return Manifold(points, dim=2)

    def build_cotangent():
        return peers.build_cotangent_operator(points, faces)

    def build_robust():
        return peers.build_robust_operator(points, faces)

    def build_robust_cloud():
        return peers.build_robust_operator(points)

    def run_eigsh(operator, k):
        return peers.compute_eigenpairs(*operator, min(k, len(points) - 2))

    def compute_peer_distances(source_count):
        solver = potpourri3d.MeshHeatMethodDistanceSolver(points.numpy(), faces.numpy())
        return [solver.compute_distance(source) for source in range(source_count)]

    return {
        "operator (robust_laplacian)": (lambda: build_mesh().stiffness, build_robust),
        "6 eigenpairs (cotangents, eigsh)": (lambda: build_mesh().spectrum(6), lambda: run_eigsh(build_cotangent(), 6)),
        "6 eigenpairs (robust_laplacian, eigsh)": (
            lambda: build_mesh().spectrum(6),
            lambda: run_eigsh(build_robust(), 6),
        ),
        "128 eigenpairs (cotangents, eigsh)": (
            lambda: build_mesh().spectrum(128),
            lambda: run_eigsh(build_cotangent(), 128),
        ),
        "`hks`, Laplacian (300 pairs)": (
            lambda: build_mesh().hks(method="laplacian"),
            lambda: run_eigsh(build_cotangent(), 300),
        ),
        "`hks` (300 pairs of the given vertices)": (
            lambda: build_mesh().hks(),
            lambda: run_eigsh(build_cotangent(), 300),
        ),
        "5 rows (Cholesky steps)": (
            lambda: build_mesh().heat_kernel(sources, [time]),
            lambda: peers.compute_euler_rows(*build_cotangent(), sources, time, EULER_STEP_COUNT),
        ),
        "`diffuse`, 32 channels (Cholesky steps)": (
            lambda: build_mesh().diffuse(values, [time]),
            lambda: peers.diffuse_by_euler(*build_cotangent(), values, time, EULER_STEP_COUNT // 4),
        ),
        "`nn.HeatDiffusion`, first call (128 pairs)": (
            lambda: hk.nn.HeatDiffusion(32)(values.float(), build_mesh()),
            lambda: run_eigsh(build_cotangent(), 128),
        ),
        "distances from 1 source (potpourri3d)": (
            lambda: build_mesh().distance([0]),
            lambda: compute_peer_distances(1),
        ),
        "distances from 64 (potpourri3d)": (
            lambda: build_mesh().distance(range(64)),
            lambda: compute_peer_distances(64),
        ),
        "cloud: operator (robust_laplacian)": (lambda: build_cloud().stiffness, build_robust_cloud),
        "cloud: 6 eigenpairs (and eigsh)": (
            lambda: build_cloud().spectrum(6),
            lambda: run_eigsh(build_robust_cloud(), 6),
        ),
        "cloud: distances from 1 (potpourri3d)": (
            lambda: build_cloud().distance([0]),
            lambda: potpourri3d.PointCloudHeatSolver(points.numpy()).compute_distance(0),
        ),
    }


def compare_with_peers(named_meshes):
    """Yield a table with one column for each (name, mesh) pair of `named_meshes`."""
    yield "job (peer)", *(f"{name}, {len(points):,}" for name, (points, _) in named_meshes)
    columns = [build_call_pairs(*mesh) for _, mesh in named_meshes]
    repeat_counts = [5 if len(points) < 10_000 else 1 for _, (points, _) in named_meshes]
    for job_name in columns[0]:
        cells = []
        for call_pairs, repeat_count in zip(columns, repeat_counts):
            seconds, peer_seconds = (measure_call(call, repeat_count).seconds for call in call_pairs[job_name])
            cells.append(f"{peer_seconds / seconds:.2g} ({seconds:.2g} s)")
        yield job_name, *cells


def measure_peer_ratios():
    meshes = {"SHREC": load_shrec().meshes[0], "spot": load_shape("spot"), "armadillo": load_shape("armadillo")}
    return compare_with_peers(meshes.items())


def measure_dense_clouds(names=("spot", "cow")):
    """Five rows of the vertices of subdivided meshes. Other `names` are those of files in the data directory."""
    yield "cloud", "peer (s)", "peer, L1", "auto (s)", "auto, L1", "ratio", "walk (s)", "walk, L1", "ratio"
    for name in names:
        points, faces = build_dense_mesh(name, round(math.log(DENSE_POINT_COUNT / len(load_shape(name)[0]), 4)))
        mesh = Manifold(points, faces)
        sources = sample_indices(len(points), 5)
        time = 0.004 * float(mesh.mass.sum())
        expected = mesh.heat_kernel(sources, [time], method="laplacian")
        peer = measure_call(lambda: peers.compute_euler_rows(*peers.build_robust_operator(points), sources, time))
        cells = [peer.seconds, compute_l1_error(peer.result, expected, mesh.mass).max()]
        for method in ("auto", "walk"):  # The first of the two runs may compile the walkers' step.
            run = measure_call(lambda: Manifold(points).heat_kernel(sources, [time], method=method, seed=0), 2)
            cells += [run.seconds, compute_l1_error(run.result, expected, mesh.mass).max(), peer.seconds / run.seconds]
        yield f"{name}, {len(points) // 1000}k", *cells


def measure_cloud_ratios(names=("spot", "cow"), point_counts=(3000, 10_000, 30_000)):
    """The time of robust_laplacian and its solver over torchhk's, for random points of meshes."""
    yield "cloud", "operator", "five rows", "`hks()`"
    for name, point_count in itertools.product(names, point_counts):
        mesh = load_shape(name)
        points = sample_surface(*mesh, point_count)
        time = 0.004 * float(compute_face_areas(*mesh).sum())
        jobs = [
            (lambda: Manifold(points).stiffness, lambda operator: operator),
            (
                lambda: Manifold(points).heat_kernel(range(5), [time]),
                lambda operator: peers.compute_euler_rows(*operator, range(5), time),
            ),
            (lambda: Manifold(points).hks(), lambda operator: peers.compute_eigenpairs(*operator, 300)),
        ]
        assembly = measure_call(lambda: peers.build_robust_operator(points), 2)
        cells = []
        for call, solve_by_peer in jobs:
            seconds = measure_call(call, 2).seconds
            peer_seconds = assembly.seconds + measure_call(lambda: solve_by_peer(assembly.result)).seconds
            cells.append(f"{peer_seconds / seconds:.2g} ({seconds:.2g} s)")
        yield f"{name}, {point_count:,}", *cells


TABLES = {"gaps": measure_peer_ratios, "dense_clouds": measure_dense_clouds, "cloud_ratios": measure_cloud_ratios}

if __name__ == "__main__":
    load_libraries()
    print(format_table(compare_with_peers([(path.stem, hk.read(path)) for path in map(Path, sys.argv[1:])])))
