"""On a GPU the bulk of the arithmetic is in float32, and results are as accurate as on a CPU."""

import math

import pytest
import torch
from helpers import make_bumpy_sphere, make_generator

import torchhk
from torchhk import Manifold, shapes
from torchhk._linalg import cost_model, multifrontal
from torchhk._linalg.cholesky import Resolvent
from torchhk._linalg.dense_eigh import eigh_descending, eigh_semidefinite
from torchhk._linalg.multifrontal import MultifrontalFactor, analyse_pattern
from torchhk._util import tensors


@pytest.fixture(autouse=True)
def use_gpu_code_paths(monkeypatch):
    monkeypatch.setattr(tensors, "HOST_DEVICE_TYPES", set())


@pytest.fixture
def factor_dtypes(monkeypatch):
    """Return a list that receives the dtype of each factor that is built."""
    dtypes = []

    def build_factor(tree, values, size):
        dtypes.append(values.dtype)
        return MultifrontalFactor(tree, values, size)

    monkeypatch.setattr(multifrontal, "MultifrontalFactor", build_factor)
    return dtypes


def make_needle_mesh(width):
    """Return a mesh in which some edges are shortened to the fraction `width` of their length."""
    points, faces = make_bumpy_sphere(4)
    points[faces[::200, 0]] = points[faces[::200, :2]].mT @ points.new_tensor([width, 1 - width])
    return points, faces


def build_matrix(points, faces, device):
    return Manifold(points.to(device), faces, repair=False)._inputs.discretisation.operator.matrix


@pytest.mark.parametrize(
    ("width", "refinements"), [(1, [{0}, {1}]), (5e-4, [{1}, {1, 2}]), (1e-6, [{2, None}, {None}])]
)
def test_solves_are_refined_as_often_as_the_mesh_needs(width, refinements, device):
    matrix = build_matrix(*make_needle_mesh(width), device)
    shift = matrix.hints.estimate_eigenvalue(10)
    rhs = torch.randn(matrix.size, 3, generator=make_generator()).to(device)
    exact = Resolvent(matrix).get_inverse(shift)(rhs.double())
    inverse = Resolvent(matrix, needs_float64=False).get_inverse(shift)
    for dtype, counts, tolerance, scale in zip(
        (torch.float32, torch.float64), refinements, (2e-5, 3e-9), (1, 2.0**-200)
    ):
        actual = inverse(rhs.to(dtype) * scale)
        assert actual.dtype == dtype and (actual / scale - exact).norm() < tolerance * exact.norm()
        assert inverse.count_refinements(dtype) in counts


def test_refinement_resolves_one_stiff_component_among_many(device):
    points, faces = make_bumpy_sphere(2)
    stiff_points = points.clone()
    stiff_points[faces[0, 0]] = stiff_points[faces[0, :2]].T @ stiff_points.new_tensor([1e-4, 1 - 1e-4])
    parts = [stiff_points] + [points + 3 * i for i in range(1, 100)]
    matrix = build_matrix(torch.cat(parts), torch.cat([faces + i * len(points) for i in range(100)]), device)
    resolvent = Resolvent(matrix)
    rhs = torch.randn(matrix.size, 8, generator=make_generator()).to(device)
    inverse = resolvent.get_inverse(matrix.hints.estimate_eigenvalue(100))
    is_stiff = matrix.pattern.components == matrix.pattern.components[matrix.row_bounds.argmax()]
    exact = inverse(rhs.double())[is_stiff]
    assert (inverse(rhs)[is_stiff] - exact).norm() < 2e-5 * exact.norm()


def test_matrix_singular_in_float32_is_factorised_in_float64(factor_dtypes, device):
    matrix = build_matrix(*make_bumpy_sphere(3), device)
    inverse = Resolvent(matrix, needs_float64=False).get_inverse(1e-10 * matrix.max_eigenvalue)
    constant = matrix.hints.density.sqrt().float()[:, None]
    torch.testing.assert_close(inverse(constant), constant, rtol=1e-4, atol=0)
    assert factor_dtypes == [torch.float32, torch.float64]


def test_indefinite_matrix_raises(device):
    matrix = build_matrix(*make_bumpy_sphere(3), device)
    tree = analyse_pattern(matrix.hints.layout, matrix.pattern.rows.long(), matrix.pattern.columns.long())
    with pytest.raises(torch.linalg.LinAlgError, match="not positive definite"):
        MultifrontalFactor(
            tree, matrix.build_affine(1, -matrix.hints.estimate_eigenvalue(3), torch.float64).values(), matrix.size
        )


def check_float32_accuracy(points, faces, device, monkeypatch, max_dense_rows=0):
    monkeypatch.setattr(cost_model, "MAX_DENSE_INVERSE_ROWS", max_dense_rows)
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: -math.inf)
    m = Manifold(points.float().to(device), faces)
    times, values = m.time_unit * m.points.new_tensor([0.02, 0.3]), m.spectrum(40).values.cpu()
    signature, rows = m.hks(times, method="laplacian").cpu(), m.heat_kernel([0, 9], times, method="laplacian").cpu()
    monkeypatch.setattr(tensors, "HOST_DEVICE_TYPES", {"cpu"})
    exact = Manifold(points.float().double(), faces)
    exact_rows = exact.heat_kernel([0, 9], times.cpu(), method="laplacian")
    torch.testing.assert_close(values.double(), exact.spectrum(40).values, rtol=1e-5, atol=0)
    torch.testing.assert_close(signature[[0, 9]].double().T, exact_rows[:, [0, 1], [0, 9]], rtol=5e-4, atol=0)
    assert (rows - exact_rows).abs().max() < 1e-5 / exact.mass.sum()


@pytest.mark.parametrize("width", [1, 1e-3, 1e-5])
@pytest.mark.parametrize("max_dense_rows", [0, 8192])
def test_results_keep_their_tolerances_on_a_stiff_mesh(width, max_dense_rows, device, monkeypatch):
    check_float32_accuracy(*make_needle_mesh(width), device, monkeypatch, max_dense_rows)


def test_results_keep_their_tolerances_on_a_graded_scan(data, device, monkeypatch):
    check_float32_accuracy(*torchhk.read(data / "shapes" / "human.obj"), device, monkeypatch)


def test_eigenpairs_and_layers_factorise_in_single_precision(factor_dtypes, device, monkeypatch):
    monkeypatch.setattr(cost_model, "MAX_DENSE_INVERSE_ROWS", 0)
    for name in ("estimate_solve_cost", "estimate_amortised_solve_cost"):
        monkeypatch.setattr(cost_model, name, lambda *_: -math.inf)
    m = Manifold(*make_bumpy_sphere(4)).to(device, torch.float32)
    m.spectrum(20)
    torchhk.nn.HeatDiffusion(3, 1e-3).to(device)(m.points, m)
    assert len(factor_dtypes) >= 2 and set(factor_dtypes) == {torch.float32}


def test_float64_results_take_a_float64_factor(factor_dtypes, device, monkeypatch):
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: -math.inf)
    Manifold(*make_bumpy_sphere(3)).to(device).heat_kernel([0], [0.3], method="laplacian")
    assert set(factor_dtypes) == {torch.float64}


def make_matrices_with_spectrum(values, device):
    axes = torch.linalg.qr(torch.randn(2, len(values), len(values), generator=make_generator(), dtype=torch.float64))[0]
    return (axes * values @ axes.mT).to(device)


@pytest.mark.parametrize(
    ("first", "last", "is_float32"), [(1, 600, True), (1e-2, 600, True), (1e-9, 600, False), (1, 1e6, False)]
)
def test_smallest_pairs_use_float32_where_it_resolves_them(first, last, is_float32, device):
    exact = torch.arange(520).double()
    exact[1], exact[-1] = first, last
    matrix = make_matrices_with_spectrum(exact, device)
    values, vectors = eigh_semidefinite(matrix, 1, torch.float32)
    assert vectors.dtype == (torch.float32 if is_float32 else torch.float64)
    assert (values.cpu() / exact - 1)[:, 1:].abs().max() < 1e-4
    assert (matrix @ vectors.double() - vectors * values[:, None]).norm(dim=1).max() < 1e-3


@pytest.mark.parametrize("power", [1, 6])
def test_largest_pairs_use_float32_where_it_resolves_them(power, device):
    exact = (1 + torch.arange(520).double()) ** -power
    values = eigh_descending(make_matrices_with_spectrum(exact, device), 20, torch.float32)[0].cpu()
    assert (values / exact - 1)[:, :20].abs().max() < 1.3e-5
    assert torch.equal(values, values.float().double()) == (power == 1)


def test_kde_keeps_float32_accuracy_far_from_its_samples(device):
    samples = (1e3 + 1e-3 * shapes.sphere(200, 7)).float().to(device)
    queries = (1e3 + 1e-3 * shapes.sphere(50, 7) * torch.linspace(0, 12, 50)[:, None]).float().to(device)

    def compute_density_and_score(dtype):
        positions = queries.to(dtype).clone().requires_grad_()
        density = torchhk.kde(samples.to(dtype), positions, 1e-3, 7)
        return density.double(), torch.autograd.grad(density.log().sum(), positions)[0].double()

    (actual, score), (exact, exact_score) = (
        compute_density_and_score(torch.float32),
        compute_density_and_score(torch.float64),
    )
    assert 1e-36 < exact.min() < 1e-25  # where the kernels themselves underflow in float32
    torch.testing.assert_close(actual, exact, rtol=2e-5, atol=0)
    assert (score - exact_score).norm() < 1e-5 * exact_score.norm()
