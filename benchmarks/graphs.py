"""Eigenpairs of matrices without coordinates, against each mode of `eigsh`, and meshes with many components."""

import multiprocessing

import numpy as np
import scipy
import torch

from torchhk import Manifold, shapes

from . import peers
from .measuring import load_shape, measure_call

NODE_COUNT = 100_000
EIGENPAIR_COUNT = 128
EIGSH_TIMEOUT = 120  # seconds


def build_laplacian(edges, node_count):
    """Return the Laplacian of the undirected, unweighted graph with the [2, E] `edges`."""
    adjacency = scipy.sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))
    return scipy.sparse.csgraph.laplacian(((adjacency + adjacency.T) > 0).astype(float)).tocsc()


def build_knn_laplacian(node_count, dim, neighbour_count=10):
    points = np.random.default_rng(0).random((node_count, dim))
    neighbours = scipy.spatial.cKDTree(points).query(points, neighbour_count + 1, workers=-1)[1]
    edges = np.stack([np.arange(node_count).repeat(neighbour_count), neighbours[:, 1:].ravel()])
    return build_laplacian(edges, node_count)


def build_scale_free_laplacian(node_count, edges_per_node=3):
    """Use Barabási and Albert's preferential attachment: each new node connects to endpoints of random edges."""
    uniforms = np.random.default_rng(0).random((node_count, edges_per_node))
    endpoints = [0, 1]
    for node in range(2, node_count):
        for target in {endpoints[int(uniform * len(endpoints))] for uniform in uniforms[node]}:
            endpoints += node, target
    return build_laplacian(np.reshape(endpoints, (-1, 2)).T, node_count)


def _run_eigsh(stiffness, mass, mode, queue):
    scaling = scipy.sparse.diags_array(mass**-0.5)
    if mode == "shift-invert":
        run = measure_call(lambda: peers.compute_eigenpairs(stiffness, mass, EIGENPAIR_COUNT))
    else:
        run = measure_call(
            lambda: scipy.sparse.linalg.eigsh(scaling @ stiffness @ scaling, EIGENPAIR_COUNT, which="SA", tol=1e-4)
        )
    queue.put(run._replace(result=np.sort(run.result[0])))


def measure_eigsh(stiffness, mass, mode):
    """Return a measurement whose result is the ascending eigenvalues, or None after `EIGSH_TIMEOUT`."""
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    process = context.Process(target=_run_eigsh, args=(stiffness, mass, mode, queue))
    process.start()
    process.join(EIGSH_TIMEOUT)
    process.kill()
    return None if queue.empty() else queue.get()


def generate_operators():
    for name in ("dragon", "igea"):
        yield f"{name}'s cotangent matrices", *peers.build_cotangent_operator(*load_shape(name))
    for dim in (3, 8):
        yield f"10 nearest neighbours in {dim} dimensions", build_knn_laplacian(NODE_COUNT, dim), np.ones(NODE_COUNT)
    yield "scale-free, 3 links a node", build_scale_free_laplacian(NODE_COUNT), np.ones(NODE_COUNT)


def measure_graph_eigenpairs():
    yield "matrix", "rows", "torchhk (s)", "eigsh, shift-invert (s)", "eigsh, SA (s)", "ratio", "eigenvalue error"
    for name, stiffness, mass in generate_operators():
        repeat_count = 2 if "cotangent" in name else 1
        run = measure_call(
            lambda: Manifold.from_operator(stiffness, mass).spectrum(EIGENPAIR_COUNT).values, repeat_count
        )
        peer_runs = [measure_eigsh(stiffness, mass, mode) for mode in ("shift-invert", "SA")]
        peer_cells = [peer_run.seconds if peer_run else f"over {EIGSH_TIMEOUT}" for peer_run in peer_runs]
        if any(peer_runs):
            fastest = min(filter(None, peer_runs), key=lambda peer_run: peer_run.seconds)
            speedup = fastest.seconds / run.seconds
            error = np.abs(run.result.numpy() - fastest.result).max() / fastest.result[-1]
        else:
            speedup = f"over {EIGSH_TIMEOUT / run.seconds:.2g}"
            error = ""
        yield name, len(mass), run.seconds, *peer_cells, speedup, error


def measure_small_components():
    yield "loose triangles beside a sphere of 10,242 vertices", "hks() (s)", "change of the automatic times"
    sphere_points, sphere_faces = shapes.icosphere(5)
    generator = torch.Generator().manual_seed(0)
    expected_times = Manifold(sphere_points, sphere_faces).automatic_times()
    for triangle_count in (0, 2000, 20_000):
        centres = 1.2 * shapes.sphere(20_000)[:triangle_count, None]
        corners = centres + 0.01 * torch.randn(triangle_count, 3, 3, generator=generator)
        points = torch.cat([sphere_points, corners.view(-1, 3)])
        faces = torch.cat([sphere_faces, len(sphere_points) + torch.arange(3 * triangle_count).view(-1, 3)])
        seconds = measure_call(lambda: Manifold(points, faces).hks(), 3).seconds
        yield triangle_count, seconds, (Manifold(points, faces).automatic_times() / expected_times - 1).abs().max()


TABLES = {"graph_eigenpairs": measure_graph_eigenpairs, "specks": measure_small_components}
