"""`HeatDiffusion` agrees with the exact flow, or with the truncated one, on any batch and at any time."""

import math

import pytest
import torch
from batch_shapes import make_soup_with_missing_point, make_white_noise
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere

from torchhk import Batch, Manifold, nn, shapes
from torchhk._linalg import cholesky, cost_model

RELATIVE_TIMES = torch.logspace(-7, 1, 17)


def make_graded_mesh():
    """Return a mesh whose triangles differ a thousandfold in area."""
    points, faces = make_bumpy_sphere(3)
    points = points / points.norm(dim=1, keepdim=True) + torch.tensor([0, 0, 0.85])
    return points / points.norm(dim=1, keepdim=True), faces


def make_mesh_with_many_components():
    """Return a mesh with more connected components than a layer has modes."""
    points, faces = make_bumpy_sphere(3)
    small_points, small_faces = shapes.icosphere(0)
    parts = [(0.02 * small_points + 2 + 0.1 * i, small_faces + len(points) + 12 * i) for i in range(140)]
    return map(torch.cat, zip((points, faces), *parts))


MANIFOLD_FACTORIES = {
    "graded": lambda: Manifold(*make_graded_mesh()),
    "cloud": lambda: Manifold(shapes.sphere(1200)),
    "curve": lambda: Manifold(shapes.sphere(400, 1)),
    "absorbing": lambda: Manifold(*shapes.square(32), boundary="absorb"),
    "potential": lambda: Manifold(*make_bumpy_sphere(3), potential=3 * make_bumpy_sphere(3)[0][:, 0] ** 2),
    "many components": lambda: Manifold(*make_mesh_with_many_components()),
    "soup": lambda: Manifold(*make_soup_with_missing_point()),
    "tiny": lambda: Manifold(*shapes.cube(2)),
    "graph": lambda: Manifold.from_graph(torch.ones(299).diag(1) + torch.ones(299).diag(-1)).to(torch.float64),
}


def compute_output_and_gradients(function, values, log_times):
    """Return the output, and the gradients in `values` and `log_times` of its inner product with other noise."""
    values = values.clone().requires_grad_()
    result = function(values)
    weights = make_white_noise(len(values) + 1, values.shape[1])[1:].to(result)
    return result.detach(), *torch.autograd.grad((result * weights).sum(), (values, log_times))


def assert_matches_exact_diffusion(manifolds, dtype=torch.float32, tolerance=1e-3):
    batch = Batch(manifolds)
    layer = nn.HeatDiffusion(len(RELATIVE_TIMES), RELATIVE_TIMES, relative=True).to(batch.device, dtype)
    values = make_white_noise(sum(batch.sizes), len(RELATIVE_TIMES), batch.device).to(dtype)

    def diffuse_exactly(values):
        parts = zip(manifolds, values.split(batch.sizes))
        times = layer.log_times.double().exp()
        return torch.cat([m.diffuse_channels(part, times * m.time_unit, method="laplacian") for m, part in parts])

    actual, expected = (
        compute_output_and_gradients(f, values, layer.log_times) for f in (lambda v: layer(v, batch), diffuse_exactly)
    )
    assert actual[0].dtype == dtype
    for actual_field, expected_field in zip(actual[:2], expected[:2]):
        error = batch.sum((actual_field - expected_field).square()).sqrt()
        norm = batch.sum(expected_field.square()).sqrt()
        assert (error / norm.clamp(min=1e-3)).max() < tolerance  # the exact flow has an absolute error
    assert (actual[2] - expected[2]).norm() < 3 * tolerance * expected[2].norm()


@pytest.mark.parametrize("name", MANIFOLD_FACTORIES)
def test_white_noise_diffuses_to_a_thousandth_at_every_time(name, device):
    assert_matches_exact_diffusion([MANIFOLD_FACTORIES[name]().to(device)])


@pytest.mark.parametrize("solve_cost", [math.inf, 30], ids=["products", "solves"])
def test_a_ragged_batch_is_accurate_by_either_series(solve_cost, device, monkeypatch):
    monkeypatch.setattr(cost_model, "estimate_amortised_solve_cost", lambda *_: solve_cost)
    similar = [
        Manifold(1e3 * make_bumpy_sphere(3, 1)[0], make_bumpy_sphere(3)[1]),
        Manifold(*shapes.cube(12)),
        Manifold(*make_bumpy_sphere(3, 2)),
    ]
    others = [MANIFOLD_FACTORIES[name]() for name in ("cloud", "soup", "absorbing", "graph")]
    assert_matches_exact_diffusion([m.to(device) for m in (similar[0], *others, *similar[1:])])


def test_double_precision_is_exact(device):
    assert_matches_exact_diffusion(
        [Manifold(*mesh).to(device) for mesh in (make_graded_mesh(), shapes.cube(12))], torch.float64, 1e-6
    )


def test_the_gpu_code_path_matches_the_cpu(device, monkeypatch):
    monkeypatch.setattr(cost_model, "estimate_amortised_solve_cost", lambda *_: 30)
    meshes = [
        (points.to(device), faces)
        for points, faces in (make_bumpy_sphere(3), shapes.cube(12), make_soup_with_missing_point())
    ]
    values = make_white_noise(642 + 728 + 962, 17, device)
    layer = nn.HeatDiffusion(17, RELATIVE_TIMES).to(device)
    with emulate_gpu():
        actual = layer(values, meshes)
    torch.testing.assert_close(actual, layer(values, meshes), atol=1e-3, rtol=0)


def test_changed_times_reuse_eigenpairs_and_factorisations(monkeypatch):
    monkeypatch.setattr(cost_model, "estimate_amortised_solve_cost", lambda *_: 10)
    m = Manifold(*make_graded_mesh())
    layer = nn.HeatDiffusion(17, RELATIVE_TIMES)
    before = layer(make_white_noise(642, 17), m)
    monkeypatch.setattr("torchhk._heat.batched_spectrum.compute_eigenpairs_per_shape", None)
    monkeypatch.setattr(cholesky.Resolvent, "_factorise", None)
    layer.log_times.data += 0.7
    assert not torch.allclose(layer(make_white_noise(642, 17), m), before, atol=0.01)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_truncated_layer_matches_the_spectral_formula(requires_grad, device):
    meshes = [make_bumpy_sphere(3), make_soup_with_missing_point(), make_bumpy_sphere(1), make_bumpy_sphere(3, 1)]
    batch = Batch((points.to(device).requires_grad_(requires_grad), faces) for points, faces in meshes)
    layer = nn.HeatDiffusion(3, [1e-8, 0.01, 0.3], eigenpairs=50).to(device)
    values = make_white_noise(sum(batch.sizes), 3, device)

    def diffuse_spectrally(values):
        parts = []
        for (points, faces), shape_values in zip(meshes, values.split(batch.sizes)):
            m = Manifold(points.to(device), faces)
            eigenvalues, basis = m.spectrum(min(50, m.rank))
            decay = (-eigenvalues[:, None] * layer.times).exp()
            parts.append(basis @ (decay * (basis.T @ (m.mass[:, None] * shape_values))))
        return torch.cat(parts).float()

    actual, expected = (
        compute_output_and_gradients(f, values, layer.log_times)
        for f in (lambda v: layer(v, batch), diffuse_spectrally)
    )
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("eigenpairs", [None, 20])
def test_second_derivatives_in_values_and_times(eigenpairs):
    batch = Batch([make_soup_with_missing_point(), make_bumpy_sphere(2, 1)])
    layer = nn.HeatDiffusion(2, eigenpairs=eigenpairs).double()
    values = make_white_noise(sum(batch.sizes), 2).double().requires_grad_()
    log_times = torch.tensor([-7.0, -5]).double().requires_grad_()

    def apply_layer(values, log_times):
        return torch.func.functional_call(layer, {"log_times": log_times}, (values, batch))

    assert torch.autograd.gradgradcheck(apply_layer, (values, log_times), fast_mode=True, eps=1e-4)


def test_an_edit_after_the_forward_pass_does_not_change_its_gradient():
    m = Manifold(*make_bumpy_sphere(2))
    layer = nn.HeatDiffusion(2)
    values = make_white_noise(162, 2).requires_grad_()
    first, second = (layer(values, m).square().sum() for _ in range(2))
    expected = torch.autograd.grad(first, values)[0]
    m.points[:, 0] *= 3
    assert not torch.allclose(layer(values, m).square().sum(), second)
    del m
    torch.testing.assert_close(torch.autograd.grad(second, values)[0], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, m: layer(make_white_noise(41, 2), m), "one row for each of the 42 points"),
        (
            lambda layer, m: layer(make_white_noise(98, 2).view(2, 49, 2), [m, shapes.cube(4)]),
            "there are 2 of 42 to 56",
        ),
        (lambda layer, m: layer(make_white_noise(42, 2).log(), m), "values must be finite"),
        (
            lambda layer, m: layer(make_white_noise(84, 2), m.points.expand(2, -1, -1), m.faces.expand(3, -1, -1)),
            "one set of",
        ),
        (lambda layer, m: nn.HeatDiffusion(2, eigenpairs=0), "eigenpairs must be an integer"),
        (lambda layer, m: (layer.log_times.data.fill_(math.nan), layer(make_white_noise(42, 2), m)), "times must be"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(nn.HeatDiffusion(2), Manifold(*shapes.icosphere(1)))
