"""The smallest eigenpairs match a dense decomposition, also for stiff matrices and repeated eigenvalues."""

import sys

import pytest
import torch
from eigenpair_helpers import TOLERANCES, compute_gradients, compute_heat_outputs, make_ring_weights, replicate_mesh
from helpers import make_bumpy_sphere, make_generator, make_grid_torus

from torchhk import Manifold, shapes
from torchhk._discretisation.symmetric_operator import EIGENVALUE_TOLERANCE
from torchhk._linalg import cost_model
from torchhk._linalg.eigenpairs import compute_smallest_eigenpairs
from torchhk._linalg.lanczos import run_block_lanczos


def transform_mesh(mesh, function):
    return function(mesh[0]), mesh[1]


def make_uniform_noise(size):
    return torch.rand(size, generator=make_generator(), dtype=torch.float64)


def make_dumbbell_weights(link_weight):
    weights = torch.block_diag(make_ring_weights(150), make_ring_weights(150))
    weights[0, 150] = weights[150, 0] = link_weight
    return weights


def make_mesh_factory(make_mesh, **options):
    def build_manifold(dtype):
        points, faces = make_mesh()
        return Manifold(points.to(dtype), faces, **options)

    return build_manifold


SIMPLE_CASES = {  # with simple eigenvalues
    "bumpy": make_mesh_factory(make_bumpy_sphere),
    "graded": make_mesh_factory(lambda: transform_mesh(shapes.square(25), lambda x: x**4 * torch.tensor([1.3, 1, 1]))),
    "slivers": make_mesh_factory(lambda: transform_mesh(make_bumpy_sphere(), lambda x: x * torch.tensor([300, 1, 1]))),
    "mask": make_mesh_factory(make_bumpy_sphere, boundary=make_bumpy_sphere()[0][:, 0] > 0.7),
    "potential": make_mesh_factory(make_bumpy_sphere, potential=20 * make_uniform_noise(642)),
    "cloud": make_mesh_factory(lambda: (make_bumpy_sphere()[0], None), dim=2),
}
DEGENERATE_CASES = {
    "sphere": make_mesh_factory(lambda: shapes.icosphere(3)),
    "small sphere": make_mesh_factory(lambda: shapes.icosphere(2)),
    "perturbed sphere": make_mesh_factory(
        lambda: transform_mesh(shapes.icosphere(3), lambda x: x * (1 + 1e-8 * make_uniform_noise(642)[:, None]))
    ),
    "cube": make_mesh_factory(lambda: shapes.cube(9)),
    "torus": make_mesh_factory(lambda: (make_grid_torus(24), None)),
    "absorbing square": make_mesh_factory(lambda: shapes.square(21), boundary="absorb"),
    "equal components": make_mesh_factory(lambda: replicate_mesh(make_bumpy_sphere(2), 5)),
    "mixed component sizes": make_mesh_factory(
        lambda: tuple(
            torch.cat([large, small + offset])
            for large, small, offset in zip(shapes.icosphere(3), replicate_mesh(shapes.icosphere(0), 4), (5, 642))
        )
    ),
    "halves separated by a mask": make_mesh_factory(
        lambda: shapes.cube(9), boundary=shapes.cube(9)[0][:, 0].abs() < 0.2
    ),
    "high potential": make_mesh_factory(make_bumpy_sphere, potential=1e5 + make_uniform_noise(642)),
    "equal wells": make_mesh_factory(
        lambda: shapes.icosphere(3), potential=1e4 * (shapes.icosphere(3)[0].abs().amax(1) < 0.95)
    ),
    "ring": lambda dtype: Manifold.from_graph(make_ring_weights(300).to(dtype)),
    "dumbbell": lambda dtype: Manifold.from_graph(make_dumbbell_weights(1e-13).to(dtype)),
    "star": lambda dtype: Manifold.from_graph(((torch.arange(200) == 0) ^ (torch.arange(200) == 0)[:, None]).to(dtype)),
}


def get_solver(m):
    return m._inputs.get_differentiable_discretisation().operator


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SIMPLE_CASES | DEGENERATE_CASES)
def test_few_pairs_match_a_dense_decomposition(name, dtype):
    solver = get_solver((SIMPLE_CASES | DEGENERATE_CASES)[name](dtype))
    matrix = solver.matrix.to_dense_blocks()[0]
    exact = torch.linalg.eigvalsh(matrix)[solver.null_space.nullity :]
    rounding = 1e-14 * float(exact[-1])
    for k in (1, 2, 3, 5, 8, 11, 16):
        values, vectors = compute_smallest_eigenpairs(solver.resolvent, solver.null_space, k, dtype)
        vectors = vectors.double()
        torch.testing.assert_close(values, exact[:k], rtol=EIGENVALUE_TOLERANCE, atol=rounding)
        torch.testing.assert_close(vectors @ vectors.T, torch.eye(k).double(), rtol=0, atol=EIGENVALUE_TOLERANCE)
        assert (vectors @ solver.null_space.packed).abs().max() < EIGENVALUE_TOLERANCE
        if dtype == torch.float64 and name in SIMPLE_CASES:
            torch.testing.assert_close(values, exact[:k], rtol=1e-9, atol=rounding)
            # Lanczos bounds the residual under its filter, which damps the high frequencies as this inverse does.
            residuals = (vectors @ matrix - values[:, None] * vectors).T
            damped = solver.resolvent.get_inverse(float(values[-1]))(residuals)
            assert damped.norm(dim=0).max() < 1e-7 * values[-1] + rounding


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("make_mesh", "k", "options"),
    [
        (make_bumpy_sphere, 7, {}),
        (make_bumpy_sphere, 7, {"boundary": make_uniform_noise(642) < 0.02}),
        (lambda: shapes.icosphere(3), 4, {}),
    ],
)
def test_lanczos_gradients_match_those_of_the_dense_solver(make_mesh, k, options, dtype, monkeypatch):
    points, faces = make_mesh()

    def compute_outputs(x):
        return compute_heat_outputs(Manifold(x, faces, **options), k, 0.15)

    actual = compute_gradients(points.to(dtype), compute_outputs)
    monkeypatch.setattr(cost_model, "MAX_DENSE_ROWS", len(points))
    expected = compute_gradients(points.to(dtype), compute_outputs)
    assert ((actual - expected).norm(dim=1) < TOLERANCES[dtype] * expected.norm(dim=1)).all()


def test_lanczos_finds_more_copies_than_its_block_width():
    solver = get_solver(Manifold(*replicate_mesh(make_bumpy_sphere(2), 12)))
    exact = torch.linalg.eigvalsh(solver.matrix.extract_submatrix(torch.arange(162)).to_dense_blocks()[0])
    for k in (9, 14, 20, 26):
        values, _ = run_block_lanczos(solver.resolvent, k, torch.float64)
        torch.testing.assert_close(values, exact.repeat_interleave(12)[:k], rtol=1e-6, atol=1e-10)


def test_results_do_not_depend_on_qdldl(monkeypatch):
    pytest.importorskip("qdldl")

    def compute_results():
        m = Manifold(*make_bumpy_sphere())
        return m.spectrum(8).values, m.distance([0, 5])

    expected = compute_results()
    monkeypatch.setitem(sys.modules, "qdldl", None)
    torch.testing.assert_close(compute_results(), expected, rtol=1e-6, atol=1e-9)
