"""Log kernels and their gradients against exact ones."""

import math

import numpy as np
import pytest
import scipy
import torch
from gpu_emulation import emulate_gpu
from helpers import make_generator

from torchhk import Manifold, reference, shapes
from torchhk._heat import log_kernel


@pytest.fixture(autouse=True)
def limit_basis_size(monkeypatch):
    """A smaller basis than the default is faster to build."""
    monkeypatch.setattr(log_kernel, "MAX_BASIS_FUNCTIONS", 300)


@pytest.fixture(scope="module", params=["mesh", "cloud"])
def sphere(request):
    return Manifold(*shapes.icosphere(4)) if request.param == "mesh" else Manifold(shapes.sphere(3000))


def draw_uniform(*shape, seed=0):
    return torch.rand(shape, generator=make_generator(seed), dtype=torch.float64, device="cpu")


def draw_sphere_pairs(angles, dim=2):
    """Return random points x and y on the unit sphere whose geodesic distances are `angles`."""
    x = shapes.sphere(len(angles), dim, seed=1)
    directions = shapes.sphere(len(angles), dim, seed=2)
    tangents = torch.nn.functional.normalize(directions - x * (x * directions).sum(1, keepdim=True))
    return x, x * angles.cos()[:, None] + tangents * angles.sin()[:, None]


def assert_log_kernel_close(actual, expected):
    """Assert that each error is below 0.15 or 5%, whichever is larger."""
    tolerances = (0.05 * expected.abs()).clamp(min=0.15)
    assert ((actual - expected).abs() / tolerances).max() < 1


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_exact_log_kernels_agree_with_the_series(dim):
    x, y = draw_sphere_pairs(3 * draw_uniform(20), dim)
    for time in (0.2, 3.0):
        expected = shapes.sphere_kernel(x, y, time)[0].diagonal().log()
        assert torch.allclose(shapes.log_sphere_kernel(x, y, time), expected, atol=1e-7)


def test_reference_log_rows_agree_with_the_contour_integral():
    stiffness, mass = reference.operators(*shapes.icosphere(2))
    expected = reference.rows(stiffness, mass, [0], [0.3]).log()
    assert (reference.log_rows(stiffness, mass, [0], [0.3], 2000) - expected).abs().max() < 0.02


def test_sphere_at_all_angles_and_times(sphere):
    x, y = draw_sphere_pairs(2.8 * draw_uniform(400))
    times = 0.003 * 1000 ** draw_uniform(400, seed=1)
    expected = shapes.log_sphere_kernel(x, y, times)
    assert expected.min() < -500
    assert_log_kernel_close(sphere.log_heat_kernel(x, y, times), expected)


def test_score_matches_the_exact_tangent_vector(sphere):
    times = 0.004 * 300 ** draw_uniform(500)
    angles = (-4 * times * draw_uniform(500, seed=1).log()).sqrt().clamp(max=3)  # of planar Brownian motion
    x, y = (positions.requires_grad_() for positions in draw_sphere_pairs(angles))
    scores = torch.autograd.grad(sphere.log_heat_kernel(x, y, times).sum(), (x, y))
    expected_scores = torch.autograd.grad(shapes.log_sphere_kernel(x, y, times).sum(), (x, y))
    for actual, expected in zip(scores, expected_scores):
        assert times @ (actual - expected).square().sum(1) < 0.1**2 * (times @ expected.square().sum(1))


@pytest.mark.parametrize(("angle", "time"), [(2.5, 0.3), (1.5, 1.0)])
def test_every_score_of_a_far_pair_is_accurate(sphere, angle, time):
    x, y = draw_sphere_pairs(torch.full((1000,), angle, dtype=torch.float64))
    y.requires_grad_()
    (actual,) = torch.autograd.grad(sphere.log_heat_kernel(x, y, time).sum(), y)
    (expected,) = torch.autograd.grad(shapes.log_sphere_kernel(x, y, time).sum(), y)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.35


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_score_beyond_the_outermost_samples_obeys_the_boundary_condition(boundary):
    manifold = Manifold(draw_uniform(500, 2), boundary=boundary)
    y = torch.stack([torch.linspace(0.2, 0.8, 50), torch.full((50,), 0.002)], 1).double().requires_grad_()
    (score,) = torch.autograd.grad(manifold.log_heat_kernel([[0.5, 0.5]], y, 0.05).sum(), y)
    normal_score = float(score[:, 1].median())  # it would be 5 without a boundary
    assert normal_score > 20 if boundary == "absorb" else abs(normal_score) < 0.5


def test_gradients_match_finite_differences(sphere):
    points, faces = shapes.icosphere(4)
    centroids = points[faces].mean(1)
    x, y = (centroids[(5000 * draw_uniform(40, seed=seed)).long()] for seed in (1, 2))
    y[:10] = centroids[torch.cdist(x[:10], centroids).argsort(1)[:, 30]]  # pairs at a short distance
    arguments = [argument.requires_grad_() for argument in (x, y, 0.002 * 300 ** draw_uniform(40))]
    gradients = torch.autograd.grad(sphere.log_heat_kernel(*arguments).sum(), arguments)

    def evaluate_perturbed(index, step):
        return sphere.log_heat_kernel(*arguments[:index], arguments[index] + step, *arguments[index + 1 :])

    for index, gradient in enumerate(gradients):
        step = 1e-6 * draw_uniform(*gradient.shape, seed=3)
        difference = (evaluate_perturbed(index, step) - evaluate_perturbed(index, -step)) / 2
        assert torch.allclose(difference, (gradient * step).view(40, -1).sum(1), rtol=5e-3, atol=1e-7)


def test_pair_is_symmetric_and_independent_of_other_pairs(sphere):
    x, y = draw_sphere_pairs(3 * draw_uniform(50))
    times = 0.003 * 100 ** draw_uniform(50, seed=1)
    all_values = sphere.log_heat_kernel(x, y, times)
    assert torch.allclose(sphere.log_heat_kernel(y[:3], x[:3], times[:3]), all_values[:3])
    assert torch.allclose(sphere.log_heat_kernel(7, y, 0.1), sphere.log_heat_kernel([7] * 50, y, [0.1] * 50))


@pytest.mark.parametrize(("dim", "point_count", "time"), [(1, 1000, 0.003), (3, 1500, 0.5)])
def test_curves_and_solids(dim, point_count, time):
    x, y = draw_sphere_pairs(2.8 * draw_uniform(100), dim)
    actual = Manifold(shapes.sphere(point_count, dim)).log_heat_kernel(x, y, time)
    assert_log_kernel_close(actual, shapes.log_sphere_kernel(x, y, time))


def test_kernel_follows_a_folded_surface_and_is_zero_between_components():
    points, faces = shapes.square(33)
    folded = torch.stack([(points[:, 0] - 0.5).abs(), points[:, 1], 0.02 * points[:, 0]], 1)
    manifold = Manifold(torch.cat([folded, folded[:66] + 2]), torch.cat([faces, faces[:64] + len(points)]))
    x, y = 8 * 33 + 16, 24 * 33 + 16  # their geodesic distance is 0.5, and their Euclidean distance 0.01
    for time in (0.001, 0.02):
        same_component, other_component = manifold.log_heat_kernel(x, [y, len(points)], time)
        expected = -(0.5**2) / (4 * time) - torch.tensor(4 * math.pi * time).log()
        assert_log_kernel_close(same_component, expected)
        assert other_component == -math.inf


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_boundaries_and_potentials(boundary):
    points, faces = shapes.square(33)
    manifold = Manifold(3 * points, faces, boundary=boundary, potential=torch.full((len(points),), 2.0))
    x = torch.nn.functional.pad(0.02 + 0.76 * draw_uniform(100, 2), (0, 1))
    y = x + torch.nn.functional.pad(0.2 * draw_uniform(100, 2, seed=1), (0, 1))
    for time in (0.005, 0.3):
        expected = (shapes.square_kernel(x, y, time, boundary)[0].diagonal() / 9).log() - 18 * time
        assert_log_kernel_close(manifold.log_heat_kernel(3 * x, 3 * y, 9 * time), expected)
    assert manifold.log_heat_kernel(5, 500, 1).isinf() == (boundary == "absorb")
    if boundary == "absorb":
        with pytest.raises(ValueError, match="so near an absorbing boundary"):
            manifold.log_heat_kernel([[0.01, 1.5, 0]], [[0.02, 1.5, 0]], 1e-5)


def test_distant_pair_under_a_steep_potential_raises():
    points, faces = shapes.square(33)
    manifold = Manifold(points, faces, potential=3000 * (points[:, 0] - 0.5).square())
    with pytest.raises(ValueError, match="the potential takes too much"):
        manifold.log_heat_kernel([[0.1, 0.5, 0]], [[0.9, 0.5, 0]], 1e-3)


def test_dense_mesh_uses_a_coarse_level_on_any_device():
    points, faces = shapes.icosphere(5)
    x, y = draw_sphere_pairs(draw_uniform(100))
    with emulate_gpu():
        manifold = Manifold(points, faces)
        actual = manifold.log_heat_kernel(x, y, 0.05)
    assert manifold._inputs.discretisation.cache["log_kernel", 300].mode_sums.level is not None
    assert_log_kernel_close(actual, shapes.log_sphere_kernel(x, y, 0.05))


def test_a_long_time_builds_only_a_small_basis_and_results_do_not_depend_on_the_others(monkeypatch):
    monkeypatch.setattr(log_kernel, "MAX_BASIS_FUNCTIONS", 400)
    manifold = Manifold(*shapes.icosphere(3))
    cache = manifold._inputs.discretisation.cache
    x, y = draw_sphere_pairs(2.8 * draw_uniform(20))
    first_values = manifold.log_heat_kernel(x, y, 0.7)
    assert ("log_kernel", 100) in cache
    assert ("log_kernel", 400) not in cache
    assert_log_kernel_close(first_values, shapes.log_sphere_kernel(x, y, 0.7))

    times = torch.linspace(0.3, 0.7, 401, dtype=torch.float64, requires_grad=True)  # includes the change of basis
    values = manifold.log_heat_kernel(x[:1], y[:1], times)
    assert ("log_kernel", 400) in cache
    assert torch.equal(manifold.log_heat_kernel(x, y, 0.7), first_values)
    (slopes,) = torch.autograd.grad(values.sum(), times)
    assert (values.diff() - (slopes[1:] + slopes[:-1]) / 2 * times.diff()).abs().max() < 1e-6


def test_far_pairs_follow_the_geodesic_around_a_corner():
    points, faces = shapes.square(41)
    manifold = Manifold(points, faces[~(points[faces].mean(1)[:, :2] > 0.5).all(1)])  # an L
    x = torch.nn.functional.pad(draw_uniform(50, 2) * 0.15 + torch.tensor([0.8, 0.3]), (0, 1))
    y = x[:, [1, 0, 2]].roll(1, 0)
    corner = torch.tensor([0.5, 0.5, 0])
    distances = (x - corner).norm(dim=1) + (y - corner).norm(dim=1)
    exponents = -manifold.log_heat_kernel(x, y, 1e-6) * 4e-6
    assert (exponents / distances.square() - 1).abs().max() < 0.05


def test_far_pairs_follow_the_inner_side_of_a_bent_tube():
    grid, faces = shapes.square(49)
    around, along = 2 * math.pi * grid[:, 0], 1.5 * math.pi * grid[:, 1]
    radii = 1 + 0.3 * around.cos()
    points = torch.stack([radii * along.cos(), radii * along.sin(), 0.3 * around.sin()], 1).round(decimals=12)
    points, vertices = (points + 0).unique(dim=0, return_inverse=True)  # closes the seam
    faces = vertices[faces]
    source = int(vertices[333])
    solver = pytest.importorskip("pygeodesic.geodesic").PyGeodesicAlgorithmExact(points.numpy(), faces.int().numpy())
    distances = torch.tensor(solver.geodesicDistances(np.array([source]), None)[0])
    targets = (distances > 1.5).nonzero()[:, 0]
    exponents = -Manifold(points, faces).log_heat_kernel(source, targets, 1e-6) * 4e-6
    assert (exponents / distances[targets].square() - 1).abs().mean() < 0.03  # the modes alone give 0.05


def test_path_graph_matches_bessel_functions_at_any_distance():
    weights = scipy.sparse.diags_array([np.r_[np.ones(399), 0]] * 2, offsets=[1, -1])  # the last node is isolated
    graph = Manifold.from_graph(weights, mass=np.full(401, 2.0))
    hops = np.array([0, 5, 40, 150])
    times = torch.full((4,), 3.0, dtype=torch.float64, requires_grad=True)
    bessel = scipy.special.ive
    actual = graph.log_heat_kernel(200, 200 + hops, times)
    assert np.allclose(actual.detach(), np.log(bessel(hops, 3) / 2))
    expected_derivatives = (bessel(hops - 1, 3) + bessel(hops + 1, 3)) / (2 * bessel(hops, 3)) - 1
    assert np.allclose(torch.autograd.grad(actual.sum(), times)[0], expected_derivatives)
    assert graph.log_heat_kernel(0, 400, 1) == -math.inf


def test_graph_entries_beyond_uniformisation_raise():
    signed_graph = Manifold.from_graph(
        scipy.sparse.diags_array([-0.1, 1, 1, -0.1], offsets=[-2, -1, 1, 2], shape=(50, 50))
    )
    with pytest.raises(ValueError, match=r"negative weights.*below 1e-07"):
        signed_graph.log_heat_kernel(0, 2, 0.01)
    with pytest.raises(ValueError, match="multiply times by at most"):
        Manifold.from_graph(np.array([[0, 1, 0], [1, 0, 1e-15], [0, 1e-15, 0]])).log_heat_kernel(0, 2, 1e5)


def test_unsupported_calls_raise(sphere):
    with pytest.raises(ValueError, match="one length"):
        sphere.log_heat_kernel([0, 1], [0, 1, 2], 0.1)
    with pytest.raises(ValueError, match="in y is farther from the shape"):
        sphere.log_heat_kernel(0, [[9.0, 0, 0]], 0.1)
    y = shapes.sphere(1).requires_grad_()
    (score,) = torch.autograd.grad(sphere.log_heat_kernel(0, y, 0.1), y, create_graph=True)
    with pytest.raises(RuntimeError, match="only first derivatives"):
        score.sum().backward()
    with pytest.raises(ValueError, match="no gradient in the manifold's own points"):
        Manifold(shapes.sphere(100).requires_grad_()).log_heat_kernel(0, 1, 0.1)
