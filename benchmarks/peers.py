"""Baselines from other libraries. An operator is a SciPy stiffness matrix and a NumPy vector of lumped masses."""

import cholespy
import numpy as np
import potpourri3d
import robust_laplacian
import scipy.sparse.linalg
import torch


def build_cotangent_operator(points, faces):
    points, faces = points.numpy(), faces.numpy()
    return potpourri3d.cotan_laplacian(points, faces), potpourri3d.vertex_areas(points, faces)


def build_robust_operator(points, faces=None):
    if faces is None:
        stiffness, mass = robust_laplacian.point_cloud_laplacian(points.numpy())
    else:
        stiffness, mass = robust_laplacian.mesh_laplacian(points.numpy(), faces.numpy())
    return stiffness, mass.diagonal()


def compute_eigenpairs(stiffness, mass, k):
    """Return the `k` smallest eigenvalues and their eigenvectors, by `eigsh` in shift-invert mode."""
    return scipy.sparse.linalg.eigsh(stiffness, k, scipy.sparse.diags_array(mass), sigma=-1e-6 / mass.sum())


def _evaluate_hks(values, vectors, times):
    return torch.as_tensor(vectors**2 @ np.exp(-np.outer(values, times)))


def compute_hks(stiffness, mass, k, times):
    """Return the [N, T] heat kernel signature, truncated to `k` eigenpairs."""
    return _evaluate_hks(*compute_eigenpairs(stiffness, mass, k), times)


def compute_pyfm_hks(points, faces, k):
    from pyFM.mesh import TriMesh
    from pyFM.signatures import mesh_HKS

    return mesh_HKS(TriMesh(points.numpy(), faces.numpy()).process(k=k, intrinsic=True), 16)


def compute_lapy_hks(points, faces, k, times):
    import lapy

    solver = lapy.Solver(lapy.TriaMesh(points.numpy(), faces.numpy()), lump=True, use_cholmod=True)
    return _evaluate_hks(*solver.eigs(k), times)


def diffuse_by_euler(stiffness, mass, values, time, step_count=16):
    """Return the [N, C] `values` diffused by implicit Euler steps, with one Cholesky factorisation."""
    matrix = scipy.sparse.csr_array(scipy.sparse.diags_array(mass) + time / step_count * stiffness)
    csr_arrays = map(torch.as_tensor, (matrix.indptr, matrix.indices, matrix.data))
    solver = cholespy.CholeskySolverD(len(mass), *csr_arrays, cholespy.MatrixType.CSR)
    heat = torch.as_tensor(values).clone()
    mass = torch.tensor(mass)[:, None]
    for _ in range(step_count):
        solver.solve(heat * mass, heat)
    return heat


def _build_impulses(mass, sources):
    """Return [N, S] discrete Dirac deltas at the `sources`."""
    sources = np.asarray(sources)
    impulses = np.zeros((len(mass), len(sources)))
    impulses[sources, range(len(sources))] = 1 / mass[sources]
    return impulses


def compute_euler_rows(stiffness, mass, sources, time, step_count=16):
    return diffuse_by_euler(stiffness, mass, _build_impulses(mass, sources), time, step_count).T


def compute_spectral_rows(stiffness, mass, sources, time, k):
    values, vectors = compute_eigenpairs(stiffness, mass, k)
    return vectors[np.asarray(sources)] * np.exp(-values * time) @ vectors.T


def compute_expm_rows(stiffness, mass, sources, time):
    exponent = scipy.sparse.diags_array(-time / mass) @ stiffness
    return scipy.sparse.linalg.expm_multiply(exponent.tocsr(), _build_impulses(mass, sources)).T


def compute_pygsp_rows(stiffness, mass, sources, time, order):
    """Return rows by PyGSP's Chebyshev filter, with the graph's Laplacian replaced by the mesh's symmetric one."""
    import pygsp

    sqrt_mass = np.sqrt(mass)
    graph = pygsp.graphs.Graph(scipy.sparse.csr_matrix(abs(stiffness - scipy.sparse.diags(stiffness.diagonal()))))
    scaling = scipy.sparse.diags(1 / sqrt_mass)
    graph.L = scipy.sparse.csr_matrix(scaling @ stiffness @ scaling)
    graph._lmax = 1.01 * scipy.sparse.linalg.eigsh(graph.L, 1, tol=5e-3, return_eigenvectors=False)[0]
    heat_filter = pygsp.filters.Heat(graph, time * graph.lmax)
    return heat_filter.filter(_build_impulses(mass, sources) * sqrt_mass[:, None], order=order).T / sqrt_mass
