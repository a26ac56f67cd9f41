"""First derivatives match finite differences, and an unsupported one raises an error."""

from functools import partial

import pytest
import torch
from helpers import make_bumpy_sphere, make_generator, make_grid_torus

from torchhk import Batch, ChartSettings, Manifold, Settings, read, shapes

TIMES = [0.05, 0.4]


def compute_feature(m, name, times=TIMES):
    values = torch.sin(torch.arange(2 * len(m)).double()).view(-1, 2).to(m.device)
    functions = {
        "mass": lambda: m.mass,
        "hks": lambda: m.hks(times),
        "hks at": lambda: m.hks(times, at=[1, 5]),
        "kernel": lambda: m.heat_kernel([1, 5], times),
        "diffuse": lambda: m.diffuse(values, times),
        "channels": lambda: m.diffuse_channels(values, times),
        "eigenvalues": lambda: m.spectrum(4).values.sum(),  # whole clusters on the sphere and the cube
    }
    return functions[name]()


FEATURES = ["mass", "hks", "hks at", "kernel", "diffuse", "channels", "eigenvalues"]
SMALL_SHAPES = {
    "sphere": lambda: shapes.icosphere(1),
    "cube": lambda: shapes.cube(3),
    "bumpy": lambda: make_bumpy_sphere(1),
    "open": lambda: (make_bumpy_sphere(1)[0], make_bumpy_sphere(1)[1][5:]),
    "cloud": lambda: (make_bumpy_sphere(2)[0], None),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_gradcheck_in_the_points(name, feature, device):
    points, faces = SMALL_SHAPES[name]()

    def compute_results(x):
        m = Manifold(x, faces, dim=2, boundary="absorb" if name == "open" else "reflect")
        return compute_feature(m, feature)

    assert torch.autograd.gradcheck(
        compute_results, points.to(device).requires_grad_(), fast_mode=True, nondet_tol=1e-10
    )


def test_gradcheck_in_times_and_values(device):
    points, faces = make_bumpy_sphere(0)
    m = Manifold(points.to(device), faces)
    times = torch.tensor(TIMES).double().to(device).requires_grad_()
    values = points[:, :2].to(device).requires_grad_()
    for function in (m.diffuse, m.diffuse_channels):
        assert torch.autograd.gradcheck(function, (values, times), nondet_tol=1e-10)
    for function in (m.hks, lambda t: m.heat_kernel([3], t)):
        assert torch.autograd.gradcheck(function, times, nondet_tol=1e-10)


def compute_directional_error(points, faces, function, step=1e-4, settings=None):
    """Return the relative error of the derivative along a smooth deformation that also scales the shape."""
    direction = (torch.sin(3 * points.roll(1, 1) / points.std()) + 0.3 * points / points.std()) * points.std()
    x = points.clone().requires_grad_()
    result = function(Manifold(x, faces, settings=settings))
    weights = torch.rand(result.shape, generator=make_generator()).to(result) * result.detach().abs().sqrt()
    (result * weights).sum().backward()
    forward, backward = (
        function(Manifold(points + sign * step * direction, faces, settings=settings)) for sign in (1, -1)
    )
    expected = ((forward - backward) * weights).sum() / (2 * step)
    return abs((x.grad * direction).sum() / expected - 1)


LARGE_SHAPES = {
    "sphere": lambda: shapes.icosphere(4),
    "cube": lambda: shapes.cube(21),
    "cloud": lambda: (shapes.sphere(3000) * torch.tensor([1, 0.8, 0.6]), None),
    "cloud in R^20": lambda: (shapes.embed(make_bumpy_sphere(4)[0], 20), None),
    "curve": lambda: (shapes.sphere(1200, 1) * torch.tensor([0.3, 0.2]), None),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", LARGE_SHAPES)
def test_directional_derivatives_with_iterative_solvers(name, feature, device):
    points, faces = LARGE_SHAPES[name]()
    times = [0.15, 0.4] if feature == "hks" else TIMES  # the number of eigenpairs is inverse to the time
    function = partial(compute_feature, name=feature, times=times)
    assert compute_directional_error(points.to(device), faces, function) < 0.02


@pytest.mark.parametrize("feature", ["mass", "kernel", "diffuse"])
def test_directional_derivatives_of_a_gridded_cloud(feature, device):
    """Its cells are close to changing neighbours, where the operator is not smooth, so the step is small."""
    assert (
        compute_directional_error(make_grid_torus().to(device) / 2, None, partial(compute_feature, name=feature), 1e-7)
        < 0.02
    )


def test_the_gradient_of_hks_includes_the_automatic_times(device):
    points, faces = make_bumpy_sphere(4)
    assert compute_directional_error(points.to(device), faces, lambda m: m.hks()) < 0.002


def test_probed_signatures_have_the_gradient_of_exact_ones(device):
    points, faces = make_bumpy_sphere(5)
    at = torch.arange(0, len(points), 90)
    gradients = []
    for is_probed in (True, False):
        x = points.to(device, copy=True).requires_grad_()
        m = Manifold(x, faces)
        hks = partial(m.hks, [0.003], method="laplacian")
        (hks()[at] if is_probed else hks(at=at)).sum().backward()
        gradients.append(x.grad.flatten())
    assert (gradients[0] - gradients[1]).norm() < 0.25 * gradients[1].norm()
    assert float(gradients[0] @ gradients[1] / gradients[1].square().sum()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("feature", ["hks", "kernel"])
@pytest.mark.slow
def test_directional_derivatives_on_the_armadillo(feature, data, device):
    points, faces = read(data / "shapes" / "armadillo.ply")
    points = points.to(device)
    times = torch.tensor([0.004, 0.03]) * float(Manifold(points, faces).mass.sum())
    function = (lambda m: m.hks(times)) if feature == "hks" else (lambda m: m.heat_kernel([7, 9000], times))
    settings = Settings(ChartSettings(coarsen=False))  # A gradient uses all points, so the differences must too.
    assert compute_directional_error(points, faces, function, settings=settings) < 0.02


@pytest.mark.parametrize("name", ["sphere", "cube", "open"])
def test_gradcheck_of_a_batch(name, device):
    points, faces = SMALL_SHAPES[name]()
    other = make_bumpy_sphere(1, seed=1)
    times = torch.tensor(TIMES).double().to(device).requires_grad_()

    def compute_results(x, t):
        boundary = "absorb" if name == "open" else "reflect"
        batch = Batch(Manifold(p.to(device), f, boundary=boundary) for p, f in ((x, faces), other))
        return batch.hks(t), batch.diffuse_channels(torch.cat([x, other[0].to(x)])[:, :2], t), batch.mass

    assert torch.autograd.gradcheck(
        compute_results, (points.to(device).requires_grad_(), times), fast_mode=True, nondet_tol=1e-10
    )


@pytest.mark.parametrize("time", [0.03, 0.4])
def test_walks_are_differentiable_in_time(time, device):
    points = shapes.sphere(800)
    times = torch.tensor([time], dtype=torch.float64, requires_grad=True)
    m = Manifold(points.to(device))
    (exact,) = torch.autograd.grad(shapes.sphere_kernel(points[0], points[0], times).sum(), times)
    diagonal = m.hks(times, at=range(8), method="walk", walkers=4000, seed=0).mean()
    rows = m.heat_kernel(range(8), times, method="walk", seed=0)[0].diagonal().mean()
    for estimate in (diagonal, rows):
        torch.testing.assert_close(torch.autograd.grad(estimate, times)[0], exact, rtol=0.1, atol=0)


def test_unsupported_gradients_in_the_points_raise():
    points, faces = make_bumpy_sphere(2)
    m = Manifold(points.requires_grad_(), faces)
    for call in (
        lambda: m.walk([0], [1]),
        lambda: m.hks([1], at=[0], method="walk"),
        lambda: m.scalar_curvature,
        lambda: m.hks([1], at=points[:1].detach()),
    ):
        with pytest.raises(ValueError, match="no gradient in the points"):
            call()
        with torch.no_grad():
            call()


def test_a_converted_manifold_and_a_batch_follow_the_parameter():
    points, faces = make_bumpy_sphere(2)
    x = points.float().requires_grad_()
    m = Manifold(x, faces).to(torch.float64)
    batch = Batch([(x, faces)])
    area = m.mass.sum()
    area.backward()
    assert (x.grad * x).sum().item() == pytest.approx(2 * area.item(), rel=1e-5)
    x.requires_grad_(False)
    for shape in (m, batch):
        before = shape.mass.sum()
        x.mul_(2)
        torch.testing.assert_close(shape.mass.sum(), 4 * before)


@pytest.mark.parametrize("cloud", [False, True])
def test_an_optimiser_step_invalidates_cached_state(cloud, device):
    points, faces = make_bumpy_sphere(2)
    x = torch.nn.Parameter(points.to(device))
    faces = None if cloud else faces
    m = Manifold(x, faces)
    optimiser = torch.optim.SGD([x], lr=0.01)
    for _ in range(2):
        optimiser.zero_grad()
        m.hks(TIMES).sum().backward()
        m.hks(TIMES).sum().backward()  # the first call has freed its graph
        optimiser.step()
        x.data *= 1.01  # which does not increment the version counter
        fresh = Manifold(x.detach().clone().requires_grad_(), faces)  # a gradient selects the same series
        torch.testing.assert_close(m.hks(TIMES), fresh.hks(TIMES))
        with torch.inference_mode():
            torch.testing.assert_close(m.mass, fresh.mass)


def test_the_gradient_in_a_long_time_is_accurate_on_a_stiff_operator():
    m = Manifold(shapes.sphere(400, 1))  # random points of a circle: some lie very close
    values = torch.randn(400, 2, generator=make_generator()).double()
    times = torch.tensor([3.0, 30]).double().requires_grad_()
    eigenvalues, vectors = m.spectrum(9)
    expected = vectors @ ((-eigenvalues[:, None] * times).exp() * (vectors.T @ (m.mass[:, None] * values)))
    actual = m.diffuse_channels(values, times)
    gradients = (torch.autograd.grad((result * values).sum(), times)[0] for result in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
