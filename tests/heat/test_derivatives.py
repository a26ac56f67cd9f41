"""Second derivatives, forward mode and the transforms of `torch.func` are either correct or raise an error."""

from functools import cache

import pytest
import torch
from helpers import make_bumpy_sphere, make_generator
from torch import func
from torch.autograd import forward_ad, functional

import torchhk as hk
from torchhk import Batch, Manifold, nn, shapes
from torchhk._linalg import cost_model

POINTS, FACES = make_bumpy_sphere(1)
CLOUD = make_bumpy_sphere(2)[0]
TIMES = torch.tensor([0.3, 0.7]).double()
VALUES = torch.sin(3 * POINTS[:, :2])
FIELD = 1 + POINTS[:, 0] ** 2
WEIGHTS = torch.cdist(POINTS[:9], POINTS[:9])
LAPLACIAN = {"method": "laplacian"}
UNSUPPORTED_PATTERN = "no second or forward-mode derivative|only first derivatives through a sparse matrix"


@cache
def get_mesh():
    return Manifold(POINTS, FACES)


def compute_dual_jvp(function, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


def compute_func_jvp(function, x, direction):
    return func.jvp(function, (x,), (direction,))[1]


def run_double_backward(function, x, direction):
    x = x.clone().requires_grad_()
    (torch.autograd.grad(function(x), x, create_graph=True)[0] * direction).sum().backward()
    return (x.grad * direction).sum()


# Each takes a scalar function, a point and a direction, and returns a directional derivative.
REVERSE_MODES = {
    "func.grad": lambda f, x, d: (func.grad(f)(x) * d).sum(),
    "func.vmap": lambda f, x, d: func.vmap(f)(torch.stack([x - 1e-4 * d, x + 1e-4 * d])).diff()[0] / 2e-4,
}
FORWARD_MODES = {
    "functional.jvp": lambda f, x, d: functional.jvp(f, x, d)[1],
    "duals": compute_dual_jvp,
    "func.jvp": compute_func_jvp,
}
SECOND_ORDER_MODES = {
    "backward": run_double_backward,
    "functional.vhp": lambda f, x, d: (functional.vhp(f, x, d)[1] * d).sum(),
    "functional.hvp": lambda f, x, d: (functional.hvp(f, x, d)[1] * d).sum(),
    "forward over reverse": lambda f, x, d: (compute_func_jvp(func.grad(f), x, d) * d).sum(),
    "forward over forward": lambda f, x, d: compute_func_jvp(lambda y: compute_func_jvp(f, y, d), x, d),
}


def check_derivatives(x, function, unsupported=()):
    """Assert that each mode matches central differences along one direction, or raises if it is `unsupported`."""

    def compute_loss(x):
        result = function(x).flatten()
        return (result.square() * (1.5 + torch.arange(len(result)).cos())).sum()

    direction = 0.3 * torch.randn(x.shape, generator=make_generator(), dtype=x.dtype)
    step = 1e-4
    with torch.no_grad():
        backward, centre, forward = (compute_loss(x + sign * step * direction) for sign in (-1, 0, 1))
    first_derivative = (forward - backward) / (2 * step)
    second_derivative = (forward - 2 * centre + backward) / step**2
    for name, differentiate in (REVERSE_MODES | FORWARD_MODES | SECOND_ORDER_MODES).items():
        if name in unsupported:
            with pytest.raises(RuntimeError, match=UNSUPPORTED_PATTERN):
                differentiate(compute_loss, x, direction)
        else:
            expected = second_derivative if name in SECOND_ORDER_MODES else first_derivative
            assert differentiate(compute_loss, x, direction).item() == pytest.approx(expected.item(), rel=2e-3), name


def make_parameter_function(layer, name, *arguments):
    """Return `layer(*arguments)` as a function of the layer's parameter `name`."""
    return lambda x: func.functional_call(layer, {name: x}, arguments)


DIFFUSION = nn.HeatDiffusion(2)
ALL_ORDERS = {
    "values of diffuse": (VALUES, lambda v: get_mesh().diffuse(v, TIMES)),
    "values of channels": (VALUES, lambda v: get_mesh().diffuse_channels(v, TIMES)),
    "values of a walk": (VALUES, lambda v: get_mesh().diffuse(v, TIMES, walkers=8, seed=0, stderr=True).value),
    "values of a layer": (VALUES, lambda v: DIFFUSION(v, POINTS, FACES.T)),
    "times and values": (TIMES, lambda t: get_mesh().diffuse((VALUES * t).sin(), t)),
    "times and channels": (TIMES, lambda t: get_mesh().diffuse_channels((VALUES * t).sin(), t)),
    "times of hks": (TIMES, lambda t: get_mesh().hks(t)),
    "times of rows": (TIMES, lambda t: get_mesh().heat_kernel([1, 2], t, **LAPLACIAN)),
    "times of a batch": (TIMES, lambda t: Batch([get_mesh()]).hks(t, **LAPLACIAN)),
    "times of short-time rows": (TIMES, lambda t: get_mesh().short_time_kernel([1], t)),
    "times of a distance": (TIMES, lambda t: hk.hks_distance(Manifold(CLOUD, dim=2), [0], times=t)),
    "times of a layer": (TIMES.log(), make_parameter_function(nn.HKS(2, **LAPLACIAN), "log_times", [(POINTS, FACES)])),
    "kde": (POINTS, lambda p: hk.kde(p, CLOUD * p[0], p[0].norm(), 2)),
    "kde layer": (TIMES[:1], make_parameter_function(nn.KDE(2), "log_eta", POINTS, CLOUD)),
}


@pytest.mark.parametrize("name", ALL_ORDERS)
def test_values_and_times_have_every_derivative(name):
    check_derivatives(*ALL_ORDERS[name])


WITH_FORWARD_MODE = {
    "mass": (POINTS, lambda p: Manifold(p, FACES).mass),
    "mass of a cloud": (CLOUD, lambda p: Manifold(p, dim=2).mass),
    "refined": (POINTS, lambda p: Manifold(p, FACES).refined(10).mass.sum()),
    "batch": (POINTS, lambda p: Batch.from_vector(p, FACES).hks(TIMES, **LAPLACIAN)),
}
ONLY_REVERSE_MODE = {
    "hks": (POINTS, lambda p: Manifold(p, FACES).hks(TIMES, **LAPLACIAN)),
    "rows": (POINTS, lambda p: Manifold(p, FACES).heat_kernel([0], TIMES, **LAPLACIAN)),
    "eigenvalues": (POINTS, lambda p: Manifold(p, FACES).spectrum(4).values),
    "eigenvectors": (POINTS, lambda p: Manifold(p, FACES).spectrum(4).vectors),
    "potential": (FIELD, lambda v: Manifold(POINTS, FACES, potential=v).diffuse(VALUES, TIMES)),
    "weights": (WEIGHTS, lambda w: Manifold.from_graph(w + w.T).hks(TIMES / 10)),
    "mass of a graph": (FIELD[:9], lambda m: Manifold.from_graph(WEIGHTS, m).diffuse(VALUES[:9], TIMES / 10)),
}


@pytest.mark.parametrize("name", WITH_FORWARD_MODE | ONLY_REVERSE_MODE)
def test_the_operator_has_first_derivatives_and_raises_for_others(name):
    unsupported = SECOND_ORDER_MODES if name in WITH_FORWARD_MODE else SECOND_ORDER_MODES | FORWARD_MODES
    check_derivatives(*(WITH_FORWARD_MODE | ONLY_REVERSE_MODE)[name], unsupported)


@pytest.mark.parametrize("solve_cost", [1e30, -1e30], ids=["products", "solves"])
def test_a_second_derivative_in_time_does_not_magnify_the_error_of_a_series(solve_cost, monkeypatch):
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: solve_cost)
    weights = torch.ones(29).double().index_fill(0, torch.tensor(0), 1e5).diag(1)  # a path with one stiff edge
    m = Manifold.from_graph(weights + weights.T)
    time = torch.tensor([0.5]).double()
    values, vectors = torch.linalg.eigh(m.stiffness.to_dense())
    expected = vectors[0].square() @ (values.square() * (-values * time).exp())
    actual = functional.hessian(lambda t: m.heat_kernel([0], t)[0, 0, 0], time)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3)


def test_gradgradcheck(device):
    m = Manifold(POINTS.to(device), FACES)
    inputs = VALUES.to(device, copy=True).requires_grad_(), TIMES.to(device, copy=True).requires_grad_()
    for function in (m.diffuse, m.diffuse_channels):
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-10)


@pytest.mark.parametrize("batched", [False, True])
def test_a_penalty_on_the_gradient_in_the_values_trains_times_and_points(batched):
    def compute_penalty(points, times):
        values = VALUES.clone().requires_grad_()
        m = Manifold(points, FACES)
        result = (Batch([m]) if batched else m).diffuse_channels(values, times)
        return torch.autograd.grad(result.sin().sum(), values, create_graph=True)[0].square().sum()

    inputs = POINTS.clone().requires_grad_(), TIMES.clone().requires_grad_()
    assert torch.autograd.gradcheck(compute_penalty, inputs, fast_mode=True)


@pytest.mark.parametrize("call", [lambda m, t: m.hks(t, **LAPLACIAN), lambda m, t: m.heat_kernel([0], t, **LAPLACIAN)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_mixed_derivative_in_points_and_times_raises(call, order):
    inputs = POINTS.clone().requires_grad_(), TIMES.clone().requires_grad_()
    result = call(Manifold(inputs[0], FACES), inputs[1]).sum()
    (gradient,) = torch.autograd.grad(result, inputs[order[0]], create_graph=True)
    with pytest.raises(RuntimeError, match=UNSUPPORTED_PATTERN):
        torch.autograd.grad(gradient.square().sum(), inputs[order[1]], allow_unused=True)


def test_derivatives_that_would_silently_be_zero_raise():
    def compute_sparse_graph_loss(entries):
        weights = torch.sparse_coo_tensor([[0, 1], [1, 0]], entries.expand(2), (2, 2), check_invariants=False)
        return Manifold.from_graph(weights).hks([0.3]).sum()

    def compute_stiffness(points):
        return Manifold(points, FACES).stiffness.to_dense()

    def compute_eigenvectors(points):
        return Manifold(points, FACES).spectrum(4).vectors

    def compute_eigenvalue_vjp(weights):
        return torch.autograd.grad(differentiable.spectrum(2).values, differentiable.points, weights)[0]

    differentiable = Manifold(POINTS.clone().requires_grad_(), FACES)
    for call, message in [
        (lambda: functional.hessian(compute_sparse_graph_loss, TIMES[:1]), "sparse matrix"),
        (lambda: func.grad(lambda w: func.grad(compute_sparse_graph_loss)(w).sum())(TIMES[:1]), "sparse matrix"),
        (lambda: functional.jvp(compute_stiffness, POINTS, POINTS), "sparse matrix"),
        (lambda: compute_dual_jvp(compute_stiffness, POINTS, POINTS), "sparse matrix"),
        (lambda: functional.jvp(compute_eigenvectors, POINTS, POINTS), UNSUPPORTED_PATTERN),
        (lambda: compute_func_jvp(lambda v: differentiable.diffuse(v, TIMES), VALUES, VALUES), "made outside them"),
        (
            lambda: compute_dual_jvp(lambda t: get_mesh().walk([0], t).positions, TIMES, TIMES),
            "not differentiable in the times",
        ),
        (
            lambda: compute_dual_jvp(lambda x: get_mesh().hks(TIMES, at=x), POINTS[:1], POINTS[:1]),
            "no gradient in the positions",
        ),
        (lambda: functional.jacobian(lambda v: get_mesh().diffuse(v, TIMES), VALUES, vectorize=True), "no batched"),
        (lambda: compute_dual_jvp(compute_eigenvalue_vjp, TIMES, TIMES), "dual backward pass"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


def test_a_tangent_cannot_be_written_into_a_manifold():
    m = Manifold(POINTS, FACES)
    with pytest.raises(RuntimeError, match="cannot be written"):
        compute_dual_jvp(lambda p: (m.points.copy_(p), m.mass)[1], POINTS, POINTS)


def test_a_transform_does_not_change_the_state_of_a_manifold():
    m = Manifold(*shapes.icosphere(1))
    estimate = func.vmap(lambda v: m.diffuse(v, TIMES, walkers=8, seed=0, stderr=True).walked, 1)(VALUES)
    transformed = func.grad(lambda scale: scale * m.hks(TIMES).sum() + m.spectrum(3).values.sum())(TIMES[0])
    torch.testing.assert_close(estimate[0], m.diffuse(VALUES[:, 0], TIMES, walkers=8, seed=0, stderr=True).walked)
    torch.testing.assert_close(transformed, m.hks(TIMES).sum())
