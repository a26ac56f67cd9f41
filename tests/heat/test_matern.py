"""Matérn kernels and random fields."""

import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator

from torchhk import Manifold, shapes
from torchhk._heat import blocks, matern

SPHERES = {"mesh": lambda: shapes.icosphere(4), "cloud": lambda: (shapes.sphere(2500), None)}


def make_weighted_graph(size=40, **options):
    weights = torch.rand(size, size, generator=make_generator(), dtype=torch.float64).sub(0.85).relu().triu(2)
    weights = weights + torch.ones(size - 1).diag(1)
    return Manifold.from_graph(weights + weights.T, torch.linspace(0.5, 2, size).double(), **options)


def compute_dense_matern(m, nu, length_scale):
    """Return the [N, N] kernel of a graph, from all its eigenpairs."""
    values, vectors = m.spectrum(m.rank)
    kernel = vectors * ((2 * nu / length_scale**2 + values) / (2 * nu / length_scale**2 + values[0])) ** -nu @ vectors.T
    return kernel * m.mass.sum() / (kernel.diagonal() @ m.mass)


@pytest.mark.parametrize("name", SPHERES)
def test_the_kernel_of_the_sphere_is_its_series(name, device):
    points, faces = SPHERES[name]()
    m = Manifold(points.to(device), faces)
    for nu, length_scale in (1.5, 0.1), (2.5, 0.3), (1.5, 2.0):
        expected = shapes.sphere_matern_kernel(points[:2], points, nu, length_scale)
        assert (m.compute_matern_kernel([0, 1], nu, length_scale).cpu() - expected).abs().max() < 0.02


def test_a_block_at_positions_is_semidefinite_and_right_between_the_vertices():
    positions = shapes.sphere(30)
    positions = torch.cat([positions, torch.nn.functional.normalize(positions + 0.02, dim=1)])
    block = Manifold(*shapes.icosphere(4)).compute_matern_kernel(positions, 1.5, 0.5, at=positions)
    assert (block - shapes.sphere_matern_kernel(positions, positions, 1.5, 0.5)).abs().max() < 0.02
    torch.testing.assert_close(block, block.T)
    assert torch.linalg.eigvalsh(block).min() > -1e-12


@pytest.mark.parametrize("nu", [0.3, 1.5, 40.0])
@pytest.mark.parametrize("options", [{}, {"boundary": torch.arange(40) < 3, "potential": 0.3}], ids=["free", "lossy"])
def test_the_kernel_of_a_graph_is_the_power_of_its_matrix(nu, options):
    m = make_weighted_graph(**options)
    for length_scale in (0.5, 30.0, 300.0):
        expected = compute_dense_matern(m, nu, length_scale)
        kernel = m.compute_matern_kernel(torch.arange(40), nu, length_scale)
        assert (kernel - expected).abs().max() < 0.02 * expected.max()


def test_the_mean_variance_of_a_large_graph_is_estimated(monkeypatch):
    monkeypatch.setattr(matern, "MAX_FULL_SPECTRUM_NODES", 0)
    monkeypatch.setattr(matern, "solve_diagonal", None)
    m = make_weighted_graph(300, boundary=torch.arange(300) < 3)
    expected = compute_dense_matern(m, 1.5, 0.5)[:9]
    assert (m.compute_matern_kernel(torch.arange(9), 1.5, 0.5) - expected).abs().max() < 0.02 * expected.max()


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_gram_blocks_agree_with_diffusion(boundary, monkeypatch):
    def compute_blocks():
        m = Manifold(*shapes.hemisphere(4), boundary=boundary)
        sources = torch.arange(0, len(m), 150)
        return [m.compute_matern_kernel(sources, 2.5, 0.8, at=at) for at in (sources, sources[1:] + 1)]

    results = compute_blocks()
    monkeypatch.setattr(blocks, "MAX_GRAM_ELEMENTS", 0)
    torch.testing.assert_close(results, compute_blocks(), atol=5e-4, rtol=0)


def test_extreme_parameters_give_the_limits_or_an_error():
    m = Manifold(shapes.sphere(200))
    torch.testing.assert_close(
        m.compute_matern_kernel([0], 1.5, 1e200), torch.ones(1, 200).double(), atol=matern.NEGLIGIBLE_TAIL, rtol=0
    )
    torch.testing.assert_close(
        m.compute_matern_kernel([0], 1.5, 1e-200), torch.eye(200)[:1].double(), atol=0.02, rtol=0
    )
    expected = m.compute_matern_kernel([0], math.inf, 1.0)
    torch.testing.assert_close(m.compute_matern_kernel([0], 1e300, 1.0), expected, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="nu=inf and length_scale=1000 underflows"):
        make_weighted_graph(potential=1.0).compute_matern_kernel([0], math.inf, 1000)


@pytest.mark.parametrize(("nu", "length_scale"), [(1e-9, 0.3), (0.5, 0.3), (1.5, 0.1), (1.5, 1e-9)])
def test_fields_keep_the_variance_of_details_below_the_spacing(nu, length_scale):
    m = Manifold(shapes.sphere(400))
    variances = m.sample_matern_field(100, nu, length_scale, seed=0).square().mean(0)
    assert float(variances @ m.mass / m.mass.sum()) == pytest.approx(1, abs=0.06)


def test_infinite_smoothness_gives_the_heat_kernel():
    m = Manifold(*make_bumpy_sphere(3))
    expected = m.heat_kernel([3], 0.32)[0] * m.mass.sum() / (m.mass @ m.hks([0.32]))
    torch.testing.assert_close(m.compute_matern_kernel([3], math.inf, 0.8), expected, atol=1e-6, rtol=0)


def test_the_kernel_does_not_cross_a_gap_and_ignores_the_units():
    points, faces = shapes.square(21)
    points, faces = torch.cat([points, points + torch.tensor([0, 0, 1e-3])]), torch.cat([faces, faces + len(points)])
    row = Manifold(points, faces).compute_matern_kernel([220], 0.5, 0.3)[0]
    assert row[220] > 0.5 and row[441:].abs().max() < 1e-9
    torch.testing.assert_close(Manifold(40 * points, faces).compute_matern_kernel([220], 0.5, 12)[0], row)


def test_gradients_in_the_parameters_are_right_and_reuse_the_heat_kernels(monkeypatch):
    m = Manifold(*shapes.icosphere(3))
    sources = torch.arange(0, 600, 60)

    def compute_loss(parameters):
        return m.compute_matern_kernel(sources, *parameters, at=sources).square().sum()

    parameters = torch.tensor([1.7, 0.9], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(parameters), parameters)
    for name in ("solve_block", "solve_diagonal"):
        monkeypatch.setattr(matern, name, None)
    moves = 1e-5 * torch.eye(2).double()
    differences = [compute_loss(parameters + move) - compute_loss(parameters - move) for move in moves]
    torch.testing.assert_close(gradient, torch.stack(differences) / 2e-5)


def test_the_gradient_in_the_potential_agrees_with_a_finite_difference():
    def compute_loss(potential):
        return make_weighted_graph(potential=potential).compute_matern_kernel([0, 9], 1.5, 2.0).sum()

    potential = torch.linspace(0.1, 1, 40).double().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_loss(potential), potential)
    move = 1e-4 * potential.detach()
    difference = compute_loss(potential.detach() + move) - compute_loss(potential.detach() - move)
    assert float(gradient @ move) == pytest.approx(float(difference) / 2, rel=1e-3)


@pytest.mark.parametrize("name", ["cloud", "coarse cube", "graph"])
def test_fields_have_the_covariance_of_the_kernel(name):
    factories = {
        "cloud": lambda: Manifold(shapes.sphere(500)),
        "coarse cube": lambda: Manifold(*shapes.cube(2)),
        "graph": make_weighted_graph,
    }
    m = factories[name]()
    count, length_scale = (2000, 2.0) if name == "graph" else (400, 0.8)
    fields = m.sample_matern_field(count, 1.5, length_scale, seed=0)
    sources = torch.arange(0, len(m), 1 + len(m) // 20)
    kernel = m.compute_matern_kernel(sources, 1.5, length_scale)
    errors = fields[:, sources].T @ fields / count - kernel
    assert errors.square().mean().sqrt() < 1.5 / math.sqrt(count)
    assert (errors * kernel).sum().abs() < 0.1 * kernel.square().sum()


def test_fields_repeat_with_a_seed_and_have_a_gradient_in_the_length_scale():
    m = Manifold(shapes.sphere(300))

    def compute_loss(length_scale):
        return m.sample_matern_field(2, 2.5, length_scale, seed=3).square().sum()

    length_scale = torch.tensor(0.9, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(length_scale), length_scale)
    assert float(gradient) == pytest.approx(float(compute_loss(0.90001) - compute_loss(0.89999)) / 2e-5, rel=1e-3)
    assert not torch.equal(m.sample_matern_field(1, 2.5, 0.9), m.sample_matern_field(1, 2.5, 0.9))


def test_the_gpu_code_path_agrees_with_the_cpu(device):
    points, faces = shapes.icosphere(4)
    device_points = points.to(device)
    with emulate_gpu():
        m = Manifold(device_points, faces)
        block = m.compute_matern_kernel([0, 50], 1.5, 0.8, at=[0, 50])
        fields = m.sample_matern_field(2, 1.5, 0.8, seed=0)
    assert block.device == fields.device == device_points.device
    expected = Manifold(points, faces).compute_matern_kernel([0, 50], 1.5, 0.8, at=[0, 50])
    torch.testing.assert_close(block.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("nu", "length_scale", "message"),
    [
        (0, 1.0, "nu must be positive, got 0"),
        (math.nan, 1.0, "nu must be positive, got nan"),
        (1.5, math.inf, "length_scale must be positive and finite, got inf"),
        (1.5, [1.0, 2.0], "length_scale must be one number"),
    ],
)
def test_invalid_parameters_are_refused(nu, length_scale, message):
    with pytest.raises(ValueError, match=message):
        make_weighted_graph().compute_matern_kernel([0], nu, length_scale)
