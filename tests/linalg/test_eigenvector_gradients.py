"""Eigenvector gradients match finite differences, or raise an error where they do not exist."""

import math

import pytest
import torch
from eigenpair_helpers import (
    TOLERANCES,
    compute_gradients,
    compute_heat_outputs,
    compute_losses,
    make_noise,
    make_ring_weights,
    replicate_mesh,
)
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere

import torchhk as hk
from torchhk import Manifold, shapes
from torchhk._heat import resolution
from torchhk._linalg import cost_model
from torchhk._linalg.cholesky import Resolvent


def check_gradients(x, function, tolerances=TOLERANCES, step=1e-6):
    """Compare the gradient of each row of `function(x)` with central differences, in float64 and float32."""

    def evaluate_losses(y):  # with a gradient, the vectors are computed in float64
        return compute_losses(function(y.requires_grad_())).detach()

    exact = compute_gradients(x, function)
    directions = make_noise(2, *x.shape, seed=1).to(x)
    expected = torch.stack(
        [(evaluate_losses(x + step * d) - evaluate_losses(x - step * d)) / (2 * step) for d in directions], 1
    )
    assert ((exact @ directions.flatten(1).T - expected).norm(dim=1) < tolerances[x.dtype] * expected.norm(dim=1)).all()
    assert (
        (compute_gradients(x.float(), function) - exact).norm(dim=1) < tolerances[torch.float32] * exact.norm(dim=1)
    ).all()


SHAPES = {  # each with a k that does not end within a repeated eigenvalue
    "sphere": (lambda: shapes.icosphere(3), 16, {}),
    "cube": (lambda: shapes.cube(5), 9, {}),
    "all pairs": (lambda: shapes.icosphere(1), 42, {}),
    "congruent components": (lambda: replicate_mesh(shapes.icosphere(1), 3), 27, {}),
    "null vectors": (lambda: replicate_mesh(make_bumpy_sphere(1), 3), 2, {}),
    "absorbing": (lambda: shapes.hemisphere(2), 6, {"boundary": "absorb"}),
    "cloud": (lambda: (make_bumpy_sphere(2)[0], None), 12, {"dim": 2}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_gradient_in_the_points(name, device):
    build, k, options = SHAPES[name]
    points, faces = build()
    check_gradients(points.to(device), lambda x: compute_heat_outputs(Manifold(x, faces, **options), k, 0.15))


def test_vector_of_a_simple_eigenvalue_has_a_gradient(device):
    points, faces = make_bumpy_sphere(3)
    check_gradients(points.to(device), lambda x: Manifold(x, faces).spectrum(12).vectors.T[[0, 1, 7, 11]].square())


def test_gradient_in_the_potential(device):
    points, faces = shapes.icosphere(2)
    potential = torch.ones(len(points)).double().to(device)
    check_gradients(potential, lambda v: compute_heat_outputs(Manifold(points.to(v), faces, potential=v), 9, 0.3))


GRAPHS = {
    "weights": (make_ring_weights(30), lambda w: Manifold.from_graph((w + w.T) * make_ring_weights(30).to(w))),
    "mass": (torch.ones(30).double(), lambda mass: Manifold.from_graph(make_ring_weights(30).to(mass), mass)),
    "operator": (
        3 * torch.eye(30) - make_ring_weights(30),
        lambda entries: Manifold.from_operator(entries + entries.T),
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_gradient_in_a_graph(name, device):
    x, build = GRAPHS[name]
    check_gradients(x.to(device), lambda x: compute_heat_outputs(build(x), 7, 1))


def test_gradient_in_zero_weights_between_components():
    def compute_kernel(weights):
        values, vectors = Manifold.from_graph(weights + weights.T).spectrum(10)
        return (vectors * (-values).exp() @ vectors.T)[None]

    def compute_exact_kernel(weights):
        weights = weights + weights.T
        return (weights - weights.sum(1).diag()).matrix_exp()[None]

    weights = torch.block_diag(make_ring_weights(5), make_ring_weights(5)) / 2
    torch.testing.assert_close(
        compute_gradients(weights, compute_kernel), compute_gradients(weights, compute_exact_kernel), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("solve_cost", [math.inf, -math.inf], ids=["products", "solves"])
def test_each_preconditioner_stays_on_the_device_and_matches_the_full_basis(solve_cost, device, monkeypatch):
    points, faces = make_bumpy_sphere(2)

    def make_squared_vectors(count):
        return lambda x: Manifold(x, faces).spectrum(count).vectors.T[None, :9].square()

    expected, device_points = compute_gradients(points, make_squared_vectors(len(points))), points.to(device)
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: solve_cost)
    if solve_cost > 0:
        monkeypatch.delattr(Resolvent, "get_inverse")
    with emulate_gpu():
        actual = compute_gradients(device_points, make_squared_vectors(9))
    assert (actual.cpu() - expected).norm() < 1e-4 * expected.norm()


def test_gradient_of_pairs_interpolated_from_coarse_levels(monkeypatch):
    points, faces = make_bumpy_sphere(5)
    monkeypatch.setattr(resolution, "MIN_MULTIGRID_NODES", 0)
    monkeypatch.setattr(resolution, "TARGET_LEVEL_NODES", 4000)

    def compute_from_coarse_pairs(x):
        m = Manifold(x, faces)
        with torch.no_grad():
            assert resolution.select_eigenpair_depth(m._inputs.discretisation, 9, 1e-4)
            m.spectrum(10)
        return compute_heat_outputs(m, 4, 0.5)[:1]

    expected = compute_gradients(points.float(), lambda x: compute_heat_outputs(Manifold(x, faces), 4, 0.5)[:1])
    assert (compute_gradients(points.float(), compute_from_coarse_pairs) - expected).norm() < 1e-3 * expected.norm()


def test_differentiable_pairs_are_cached(monkeypatch):
    points, faces = make_bumpy_sphere(3)
    m = Manifold(points.float(), faces, potential=torch.ones(len(points), requires_grad=True))
    expected = m.spectrum(8).vectors
    monkeypatch.delattr("torchhk._discretisation.symmetric_operator.compute_smallest_eigenpairs")
    assert torch.equal(m.spectrum(8).vectors, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float32, 1e-5), (torch.float64, 1e-9)])
def test_separated_values_are_ascending_and_within_tolerance(dtype, tolerance):
    points, faces = replicate_mesh(shapes.icosphere(1), 3)
    m = Manifold(points.to(dtype).requires_grad_(), faces)
    values, vectors = m.spectrum(27, tolerance=tolerance)
    with torch.no_grad():
        torch.testing.assert_close(values, m.spectrum(27).values, rtol=tolerance, atol=0)
        torch.testing.assert_close(m.stiffness @ vectors, m.mass[:, None] * vectors * values, atol=1e-4, rtol=0)
    assert (values.diff() >= 0).all()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_basis_dependent_losses_raise(dtype):
    points, faces = shapes.icosphere(2)
    m = Manifold(points.to(dtype).requires_grad_(), faces)
    with pytest.raises(RuntimeError, match=r"basis chosen within a repeated eigenvalue \(pairs 1 and 2\)"):
        compute_losses(m.spectrum(4).vectors.T[1:2].square()).backward()
    with pytest.raises(RuntimeError, match=r"first 6 eigenpairs end within a repeated eigenvalue.* take 4 "):
        compute_losses(compute_heat_outputs(m, 6, 0.1))[0].backward()


def test_gaps_at_rounding_level_raise():
    points, faces = shapes.icosphere(1)
    values, vectors = Manifold(points.float().requires_grad_(), faces).spectrum(4, tolerance=1e-6)
    with pytest.raises(RuntimeError, match=r"too close .* use float64"):
        (vectors.square() @ (-values / 10).exp() @ (points[:, 0] * points[:, 1]).float()).backward()


def test_truncated_eigenspace_with_negligible_weight_is_accepted():
    points, faces = shapes.icosphere(2)
    truncated, complete = (
        compute_gradients(points, lambda x, k=k: compute_heat_outputs(Manifold(x, faces), k, 3)[:2]) for k in (6, 9)
    )
    assert (truncated - complete).norm() < 1e-4 * complete.norm()


@pytest.mark.parametrize("name", ["sphere", "cube", "congruent components"])
def test_wave_kernel_signature_gradient(name, device):
    points, faces = shapes.icosphere(2) if name == "sphere" else SHAPES[name][0]()
    fitted = hk.Settings(hk.ChartSettings(mesh="fitted"))  # which is never refined

    def compute_signature(x):
        actual = hk.wave_kernel_signature(Manifold(x, faces, settings=fitted), k=30)
        assert actual.dtype == x.dtype
        return actual[None]

    check_gradients(points.to(device), compute_signature, dict.fromkeys(TOLERANCES, 1e-3), 1e-7)


def get_flow(m):
    return m._inputs.get_differentiable_discretisation().flow


@pytest.mark.parametrize("requires_grad", [False, True])
def test_truncated_diffusion_is_the_product_with_the_spectrum(requires_grad, device):
    points, faces = replicate_mesh(make_bumpy_sphere(1), 2)
    points[42:] *= 1.2
    m = Manifold(points.to(device).requires_grad_(requires_grad), faces, boundary=torch.arange(84) == 5)
    initial, times = make_noise(84, 2).to(device), torch.tensor([0.01, 0.3]).double().to(device)
    values, vectors = m.spectrum(11)
    expected = vectors @ ((-values[:, None] * times).exp() * (vectors.T @ (m.mass[:, None] * initial)))
    times = times / m._inputs.discretisation.units.time
    torch.testing.assert_close(get_flow(m).diffuse_truncated(initial, times, 11), expected)
    torch.testing.assert_close(
        get_flow(m).diffuse_truncated(initial, times, 128), get_flow(m).diffuse(initial, times, paired=True)[0]
    )


def test_truncated_diffusion_gradient_on_a_sphere(device):
    points, faces = shapes.icosphere(2)
    initial, times = make_noise(len(points), 2).to(device), torch.tensor([0.01, 0.3]).double().to(device)

    def diffuse_truncated(x, initial=initial, times=times):
        m = Manifold(x, faces)
        assert get_flow(m).count_complete_pairs(9) == 9
        return (
            get_flow(m)
            .diffuse_truncated(initial.to(x), times / m._inputs.get_differentiable_discretisation().units.time, 9)
            .T
        )

    check_gradients(points.to(device), diffuse_truncated, dict.fromkeys(TOLERANCES, 1e-3))
    inputs = [x.to(device, copy=True).requires_grad_() for x in (points, initial, times)]
    assert torch.autograd.gradcheck(diffuse_truncated, inputs, fast_mode=True, nondet_tol=1e-10)
    assert [get_flow(Manifold(points, faces)).count_complete_pairs(k) for k in (1, 3, 4, 8, 500)] == [1, 1, 4, 4, 162]
