"""Manifolds made from a graph's weights or from an operator."""

import itertools

import numpy as np
import pytest
import scipy
import torch
from helpers import compute_l1_error, compute_rms_error, get_walked_value, make_bumpy_sphere, make_generator

import torchhk as hk
from torchhk import Manifold, shapes


def build_adjacency(edges, size, weights=None):
    weights = np.ones(edges.shape[1]) if weights is None else weights
    half = scipy.sparse.coo_array((weights, tuple(edges)), (size, size))
    return (half + half.T).tocsr()


def make_random_graph(size, degree, seed=0):
    random = np.random.default_rng(seed)
    edges = random.integers(size, size=(2, size * degree // 2))
    return build_adjacency(edges, size, random.lognormal(size=edges.shape[1]))


def make_scale_free_graph(size, links_per_node):
    random = np.random.default_rng(0)
    endpoints = [0, 1]
    for node in range(2, size):
        for target in {endpoints[i] for i in random.integers(len(endpoints), size=links_per_node)}:
            endpoints += node, target
    return build_adjacency(np.reshape(endpoints, (-1, 2)).T, size)


def make_path_graph(size):
    return build_adjacency(np.stack([np.arange(size - 1), np.arange(1, size)]), size)


def make_hypercube_graph(dim):
    nodes = np.arange(2**dim).repeat(dim)
    return build_adjacency(np.stack([nodes, nodes ^ np.tile(2 ** np.arange(dim), 2**dim)]), 2**dim) / 2


GRAPHS = {
    "random, with loops and isolated nodes": lambda: make_random_graph(1100, 4),
    "nearly complete": lambda: make_random_graph(1100, 600),
    "scale-free": lambda: make_scale_free_graph(1200, 3),
    "tree": lambda: make_scale_free_graph(1200, 1),
    "path": lambda: make_path_graph(1100),
    "star": lambda: build_adjacency(np.stack([np.zeros(1100, int), np.arange(1, 1101)]), 1101),
    "hypercube": lambda: make_hypercube_graph(10),
    "complete": lambda: scipy.sparse.csr_array(np.ones((900, 900))),
    "many components": lambda: scipy.sparse.block_diag(
        [make_random_graph(size, 6, size) for size in (900, 200, *range(2, 30))]
    ),
}


def to_sparse_tensor(matrix, device="cpu"):
    return torch.as_tensor(matrix.toarray(), device=device).to_sparse()


def compute_generator(weights, mass=1):
    weights = torch.as_tensor(weights.toarray())
    return (weights.sum(1).diag() - weights) / torch.as_tensor(mass).double().view(-1, 1)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_result_matches_dense_linear_algebra(name, device):
    weights = GRAPHS[name]()
    manifold = Manifold.from_graph(to_sparse_tensor(weights, device))
    expected, vectors = torch.linalg.eigh(compute_generator(weights))
    for k in (5, 60):
        values, actual = (x.cpu() for x in manifold.spectrum(k))
        torch.testing.assert_close(values, expected[:k], rtol=1e-5, atol=1e-9)
        torch.testing.assert_close(actual.T @ actual, torch.eye(k).double(), atol=1e-5, rtol=0)
    times = torch.tensor([0.1, 3, 100]).double() / expected.mean()
    decays = (-times[:, None] * expected.clamp(min=0)).exp()
    rows = vectors[[0, 700]] * decays[:, None] @ vectors.T
    assert compute_l1_error(manifold.heat_kernel([0, 700], times), rows, manifold.mass).max() < 1e-5
    torch.testing.assert_close(manifold.hks(times).cpu(), vectors.square() @ decays.T, rtol=1e-3, atol=0)
    min_eigenvalue = expected[expected > 1e-9 * expected[-1]][0]
    assert float(manifold.automatic_times()[-1] * min_eigenvalue) == pytest.approx(4 * np.log(10), rel=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_rows_with_a_mass_match_expm_at_any_scale(scale):
    weights = make_random_graph(300, 6)
    mass = np.random.default_rng(1).lognormal(size=300)
    expected = torch.as_tensor(scipy.linalg.expm(-0.7 * compute_generator(weights, mass).numpy()) / mass)
    manifold = Manifold.from_graph(weights * scale, mass / scale)
    torch.testing.assert_close(
        manifold.heat_kernel(range(300), [0.7 / scale**2])[0] / scale, expected, atol=1e-7, rtol=0
    )
    values = torch.randn(300, 2, generator=make_generator()).double()
    torch.testing.assert_close(manifold.diffuse(values, [0.7 / scale**2])[0], expected * torch.as_tensor(mass) @ values)
    torch.testing.assert_close(manifold.stiffness.to_dense() / scale, compute_generator(weights))


def test_all_matrix_formats_give_the_same_manifold():
    weights = (make_random_graph(40, 5) > 0).astype(int)
    dense = torch.as_tensor(weights.toarray())
    matrices = [weights.asformat(name) for name in ("csr", "csc", "coo", "lil", "dok")]
    matrices += [scipy.sparse.csr_matrix(weights), weights > 0, weights.toarray(), dense.tolist(), dense.float()]
    matrices += [dense.to_sparse(), dense.float().to_sparse_csr(), dense.float().to_sparse_csc()]
    for matrix in matrices:
        torch.testing.assert_close(Manifold.from_graph(matrix).stiffness.to_dense(), compute_generator(weights).float())
    mass = torch.arange(1.0, 41)
    for matrix in (mass.numpy(), mass.diag(), mass.diag().to_sparse(), scipy.sparse.diags_array(mass.numpy())):
        torch.testing.assert_close(Manifold.from_operator(compute_generator(weights).float(), matrix).mass, mass)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("operator", ["delaunay", "cotangent"])
def test_operator_of_a_mesh_reproduces_mesh_results(operator, dtype, device, set_automatic_pair_count):
    set_automatic_pair_count(60)
    points, faces = make_bumpy_sphere(4)
    settings = hk.Settings(laplacian=hk.LaplacianSettings(operator))
    mesh = Manifold((points * torch.tensor([3, 1, 1])).to(device, dtype), faces, settings=settings)
    manifold = Manifold.from_operator(mesh.stiffness, mesh.mass_matrix)
    assert (manifold.dtype, manifold.device.type, manifold.dim, manifold.faces) == (dtype, device.type, 0, None)
    assert manifold.spectrum(1).values == 0
    torch.testing.assert_close(manifold.automatic_times(), mesh.automatic_times(method="laplacian"), rtol=1e-4, atol=0)
    assert compute_rms_error(manifold.hks(), mesh.hks(method="laplacian")).max() < 1e-3
    assert (
        compute_l1_error(
            manifold.heat_kernel([3], [0.1, 9]), mesh.heat_kernel([3], [0.1, 9], method="laplacian"), manifold.mass
        ).max()
        < 1e-5
    )


def test_row_sums_dissipate_and_normalised_laplacian_keeps_its_null_vector():
    weights = make_scale_free_graph(1200, 3)
    dissipative = compute_generator(weights) + torch.linspace(0, 1e-9, 1200).diag()
    assert float(Manifold.from_operator(dissipative).spectrum(1).values) == pytest.approx(5e-10, rel=0.01)
    normalised = torch.as_tensor(scipy.sparse.csgraph.laplacian(weights, normed=True).toarray())
    manifold = Manifold.from_operator(normalised.to_sparse())
    expected = torch.linalg.eigvalsh(normalised)
    torch.testing.assert_close(manifold.automatic_times(2), 4 * np.log(10) / expected[[300, 1]], rtol=1e-4, atol=0)
    torch.testing.assert_close(manifold.heat_kernel([4], [3.0])[0, 0], torch.matrix_exp(-3 * normalised)[4])
    with pytest.raises(ValueError, match="walkers cannot jump"):
        manifold.walk([0], [1.0])


@pytest.mark.parametrize("time", [0.2, 1.5, 300])
def test_jump_distribution_matches_transition_matrix(time, device):
    """On a bipartite graph, jumps at regular intervals would show their parity."""
    weights = make_hypercube_graph(4)
    mass = np.linspace(1, 2, 16)
    manifold = Manifold.from_graph(to_sparse_tensor(weights, device), mass)
    walk = manifold.walk([3], [time], walkers=40_000, seed=0)
    expected = torch.matrix_exp(-time * compute_generator(weights, mass))[3]
    assert (walk.positions.flatten().bincount(minlength=16).cpu() / 40_000 - expected).abs().sum() < 0.03


def test_estimates_by_jumps_agree_with_the_laplacian(device):
    dirichlet_mask = torch.arange(400) % 40 == 7
    potential = torch.rand(400, generator=make_generator())
    manifold = Manifold.from_graph(
        to_sparse_tensor(make_random_graph(400, 5), device), boundary=dirichlet_mask, potential=potential
    )
    rows = get_walked_value(manifold.heat_kernel([0, 1], [0.1, 1], seed=0, stderr=True))
    expected = manifold.heat_kernel([0, 1], [0.1, 1])
    assert (compute_l1_error(rows, expected, manifold.mass) / expected.sum(2)).max() < 0.03
    assert (
        compute_rms_error(
            get_walked_value(manifold.hks([0.3], at=range(7), seed=0, stderr=True)), manifold.hks([0.3], at=range(7))
        )
        < 0.03
    )
    values = torch.rand(400, generator=make_generator())
    assert (
        get_walked_value(manifold.diffuse(values, [0.5], seed=0, stderr=True)) - manifold.diffuse(values, [0.5])
    ).abs().mean() < 0.015
    walk = manifold.walk([0], [3.0], seed=0)
    assert torch.equal(dirichlet_mask[walk.positions.cpu()], ~walk.alive.cpu())


def compute_features(manifold):
    values = torch.linspace(-1, 1, len(manifold)).to(manifold.device)
    return (
        manifold.heat_kernel([1], [0.4]),
        manifold.hks([0.4, 6]),
        manifold.diffuse(values, [0.4]),
        manifold.spectrum(4).values.sum(),
    )


@pytest.mark.parametrize("layout", ["coo", "csr", "dense"])
def test_gradcheck_in_the_entries_and_the_mass(layout, device):
    """The graph has two parts and zero row sums, so the diagonal's gradient moves the null space."""
    stiffness = compute_generator(scipy.sparse.block_diag([make_random_graph(7, 6), make_random_graph(5, 6)])).to(
        device
    )
    upper = stiffness.triu().nonzero().T

    def compute_results(entries, mass, potential):
        half = torch.zeros_like(stiffness).index_put(tuple(upper), entries)
        matrix = half + half.T + potential
        matrix = {"coo": matrix.to_sparse, "csr": matrix.to_sparse_csr, "dense": lambda: matrix}[layout]()
        return compute_features(Manifold.from_operator(matrix, mass))

    entries = (stiffness - stiffness.diag().diag() / 2)[tuple(upper)].requires_grad_()
    mass = torch.linspace(1, 2, 12).to(stiffness).requires_grad_()
    identity = torch.eye(12).to(stiffness)
    assert torch.autograd.gradcheck(compute_results, (entries, mass, 0.1 * identity), fast_mode=True, nondet_tol=1e-10)
    at_zero, nearby = (
        torch.autograd.functional.jacobian(lambda x, v=v: compute_results(x, mass, v * identity)[1], entries)
        for v in (0, 1e-7)
    )
    torch.testing.assert_close(at_zero, nearby, atol=1e-5, rtol=1e-4)


def test_gradients_of_a_large_graph_match_those_of_diffusing_from_each_node(device):
    mesh = Manifold(*make_bumpy_sphere(4))
    blocks = [
        -mesh.stiffness.to_dense().fill_diagonal_(0),
        *(to_sparse_tensor(make_path_graph(size)).to_dense() for size in (3, 3, 70)),
    ]
    weights = torch.block_diag(*blocks).to(device).to_sparse().requires_grad_()
    manifold = Manifold.from_graph(weights)
    at = [*range(0, 2562, 30), 2562, 2566, 2600]
    all_nodes, selected_nodes = (
        torch.autograd.grad(h.log().sum(), weights)[0] for h in (manifold.hks([40])[at], manifold.hks([40], at=at))
    )
    assert (all_nodes - selected_nodes).to_dense().norm() < 0.005 * selected_nodes.to_dense().norm()


def test_parameter_updates_are_tracked_and_zero_entries_get_gradients():
    weights = torch.nn.Parameter(torch.as_tensor(make_path_graph(4).toarray()))
    manifold = Manifold.from_graph(weights)
    manifold.heat_kernel([0], [0.1])[0, 0, 3].backward()
    assert weights.grad[0, 3] == weights.grad[3, 0] > 0.03
    before = manifold.spectrum(2).values[1].item()
    with torch.no_grad():
        weights *= 3
    assert manifold.spectrum(2).values[1].item() == pytest.approx(3 * before)


def test_loaded_graph_reuses_stored_eigenpairs(tmp_path, monkeypatch):
    options = {"boundary": torch.arange(1200) < 3, "potential": torch.linspace(0, 1, 1200)}
    manifold = Manifold.from_graph(make_scale_free_graph(1200, 2), np.linspace(1, 2, 1200), **options)
    expected = *compute_features(manifold), manifold.stiffness.to_dense()
    manifold.save(tmp_path / "graph.npz")
    monkeypatch.setattr("torchhk._discretisation.symmetric_operator.compute_smallest_eigenpairs", None)
    loaded = hk.load(tmp_path / "graph.npz")
    torch.testing.assert_close((*compute_features(loaded), loaded.stiffness.to_dense()), expected)
    assert "graph of 1,200 nodes" in repr(loaded.to(torch.float32))


def test_signatures_and_layers_work_on_graphs_and_ignore_their_scale():
    mesh = Manifold(*shapes.creature(4, 3), settings=hk.Settings(hk.ChartSettings(mesh="fitted")))  # never refined
    small, large = (Manifold.from_operator(mesh.stiffness * s, mesh.mass * s**3) for s in (1, 7))
    for function in (hk.scale_invariant_hks, hk.nn.HKS(4), lambda manifold: hk.BagOfFeatures().describe(manifold)[0]):
        torch.testing.assert_close(function(small), function(large), rtol=1e-3, atol=1e-4)
    matches = hk.match(small, large)
    assert len(matches.points) >= 4 and torch.equal(matches.points, matches.targets)
    torch.testing.assert_close(hk.wave_kernel_signature(small), hk.wave_kernel_signature(mesh))


def make_modified_laplacian(row, column, value):
    matrix = compute_generator(make_path_graph(5))
    matrix[row, column] = value
    return matrix


INVALID_CALLS = {
    "square matrix": lambda: Manifold.from_graph(scipy.sparse.csr_array((3, 4))),
    r"symmetric, but the entry \(1, 3\)": lambda: Manifold.from_operator(make_modified_laplacian(3, 1, -1)),
    r"finite, but the entry \(2, 2\)": lambda: Manifold.from_graph(make_modified_laplacian(2, 2, np.nan).to_sparse()),
    "pass its negative": lambda: Manifold.from_operator(-compute_generator(make_path_graph(5))),
    "stiffness must be positive semidefinite": lambda: Manifold.from_operator(make_path_graph(5)),
    "eigenvalue of -0.001": lambda: Manifold.from_operator(
        compute_generator(make_path_graph(900)) - 1e-3 * torch.eye(900)
    ),
    "degrees - weights must be": lambda: Manifold.from_graph([[0, 1, -0.7], [1, 0, 1], [-0.7, 1, 0]]),
    "must be real": lambda: Manifold.from_graph(make_path_graph(5) * 1j),
    "mass must be positive": lambda: Manifold.from_graph(make_path_graph(5), [1, 1, 0, 1, 1]),
    r"mass must be a number or have shape \[5\]": lambda: Manifold.from_graph(make_path_graph(5), [1, 1]),
    "lump a full one": lambda: Manifold.from_graph(make_path_graph(5), make_path_graph(5)),
    "no boundary of its own": lambda: Manifold.from_graph(make_path_graph(5), boundary="absorb"),
    "so it has no points": lambda: Manifold.from_graph(make_path_graph(5)).points,
    "so it has no scalar_curvature": lambda: Manifold.from_graph(make_path_graph(5)).scalar_curvature,
    "integer indices .S. on a graph": lambda: Manifold.from_graph(make_path_graph(5)).heat_kernel([[0.0, 1.0]], [1]),
    "kernel density estimator needs coordinates": lambda: Manifold.from_graph(make_path_graph(5)).calibrate([0], [1]),
    "no non-zero eigenvalue": lambda: Manifold.from_graph(np.zeros((3, 3))).hks(),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_matrices_raise_descriptive_errors(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(("size", "method"), [*itertools.product([1, 3, 1500], ["laplacian", "walk"])])
def test_kernel_is_diagonal_without_edges(size, method):
    manifold = Manifold.from_graph(scipy.sparse.csr_array((size, size)), 2.0)
    assert manifold.heat_kernel([0], [5.0], method=method)[0, 0].tolist() == pytest.approx([0.5] + [0] * (size - 1))
    assert manifold.hks([5.0], method=method, walkers=4).flatten().tolist() == pytest.approx([0.5] * size)


@pytest.mark.parametrize("size", [3, 4, 7, 20, 60])
def test_a_singular_semidefinite_matrix_with_negative_weights_is_accepted(size):
    for seed in range(10):
        factor = np.random.default_rng(seed).normal(size=(size, size))
        factor -= factor.mean(0)
        stiffness = factor @ factor.T
        assert Manifold.from_graph(np.diag(stiffness.diagonal()) - stiffness).rank == size
