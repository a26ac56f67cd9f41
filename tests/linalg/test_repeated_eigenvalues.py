"""Graphs whose eigenvalues repeat hundreds of times."""

from contextlib import nullcontext

import networkx as nx
import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_generator

from torchhk import Manifold
from torchhk._heat import diagonal
from torchhk._linalg import cost_model
from torchhk._linalg.lanczos import _orthonormalise_block


def make_caterpillar():
    graph = nx.path_graph(10)
    graph.add_edges_from((leaf % 10, leaf) for leaf in range(10, 400))
    return graph


GRAPHS = {
    "star": lambda: nx.star_graph(399),
    "hypercube": lambda: nx.hypercube_graph(9),
    "complete": lambda: nx.complete_graph(400),
    "bipartite": lambda: nx.complete_bipartite_graph(20, 380),
    "caterpillar": make_caterpillar,
    "balanced tree": lambda: nx.balanced_tree(7, 3),
}


@pytest.fixture(autouse=True)
def use_iterative_solvers(monkeypatch):
    monkeypatch.setattr(cost_model, "MAX_DENSE_ROWS", 100)
    monkeypatch.setattr(diagonal, "MAX_FULL_SPECTRUM_NODES", 100)


def make_weights(graph):
    return torch.from_numpy(nx.to_numpy_array(graph))


def build_laplacian(weights):
    return weights.sum(1).diag() - weights


@pytest.mark.parametrize("name", GRAPHS)
def test_the_spectrum_holds_every_copy(name, device):
    weights = make_weights(GRAPHS[name]()).to(device)
    laplacian = build_laplacian(weights)
    exact = torch.linalg.eigvalsh(laplacian)
    for k, tolerance in ((12, 1e-4), (39, 1e-4), (39, 1e-8)):
        values, vectors = Manifold.from_graph(weights).spectrum(k, tolerance=tolerance)
        torch.testing.assert_close(values, exact[:k], rtol=tolerance, atol=1e-10)
        torch.testing.assert_close(vectors.T @ vectors, torch.eye(k).to(vectors), rtol=0, atol=tolerance)
    assert (laplacian @ vectors - vectors * values).norm(dim=0).max() < 1e-6 * values[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_star_has_as_many_orthonormal_vectors_as_requested(dtype):
    """Its Krylov space is invariant after three blocks."""
    m = Manifold.from_graph(nx.to_scipy_sparse_array(nx.star_graph(2000), dtype=float))
    values, vectors = m.spectrum(301, tolerance=1e-4 if dtype == torch.float32 else 1e-8)
    torch.testing.assert_close(values[1:], torch.ones(300).double(), rtol=1e-6, atol=0)
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(301).double(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "make_graph", [lambda: nx.star_graph(399), lambda: nx.disjoint_union_all([nx.star_graph(3)] * 100)]
)
@pytest.mark.parametrize("max_density", [0, 1])
def test_signatures_and_their_gradient_match_the_dense_exponential(make_graph, max_density, monkeypatch):
    monkeypatch.setattr(diagonal, "MAX_DIRECT_DENSITY", max_density)
    monkeypatch.setattr(diagonal, "MAX_PAIRS", 40)
    monkeypatch.setattr(diagonal, "AUTOMATIC_PAIRS", 40)
    weights = make_weights(make_graph())
    mass = torch.ones(len(weights), dtype=torch.float64, requires_grad=True)
    actual = Manifold.from_graph(weights, mass).hks([0.7])[:, 0]
    expected = torch.linalg.matrix_exp(-0.7 * build_laplacian(weights) / mass[:, None]).diag() / mass
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    coefficients = torch.arange(len(mass)).double().cos()
    gradients = (torch.autograd.grad(result @ coefficients, mass)[0] for result in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_the_gradient_of_whole_eigenspaces_matches_that_of_the_dense_solver(monkeypatch):
    def compute_gradient():
        mass = torch.ones(512, dtype=torch.float64, requires_grad=True)
        values, vectors = Manifold.from_graph(weights, mass).spectrum(1 + 9 + 36)
        loss = torch.arange(512).double().cos() @ vectors.square() @ (-0.3 * values).exp()
        return torch.autograd.grad(loss, mass)[0]

    weights = make_weights(nx.hypercube_graph(9))
    actual = compute_gradient()
    monkeypatch.setattr(cost_model, "MAX_DENSE_ROWS", 512)
    expected = compute_gradient()
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_a_column_that_cancels_exactly_stays_finite():
    vectors, factor = _orthonormalise_block(torch.eye(50)[:, [0, 20]], torch.eye(50)[:10])
    torch.testing.assert_close(vectors @ factor.float(), torch.eye(50)[:, [0, 20]] * torch.tensor([0, 1]))


@pytest.mark.parametrize("context", [nullcontext, emulate_gpu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_new_directions_replace_those_of_a_block_that_lie_within_the_basis(dtype, context):
    axes = torch.linalg.qr(torch.randn(50, 11, generator=make_generator(), dtype=dtype))[0]
    basis = axes.T[:10]
    block = axes[:, [0, 1, 10, 10]] * torch.tensor([1, 1, 1, 1.1])
    outside = block - basis.T @ basis @ block
    with context():
        vectors, factor = _orthonormalise_block(block, basis)
    rows = torch.cat([basis, vectors.T])
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(rows @ rows.T, torch.eye(14, dtype=dtype), rtol=0, atol=tolerance)
    torch.testing.assert_close(vectors @ factor.to(dtype), outside, rtol=0, atol=tolerance)
