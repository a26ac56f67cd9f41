"""The Monte Carlo method and the Laplacian method against kernels that are known exactly."""

import pytest
import torch
from helpers import (
    compute_l1_error,
    compute_rms_error,
    compute_sphere_diagonal,
    fit_log_slope,
    get_walked_value,
    make_generator,
)

from torchhk import Manifold, shapes

METHODS = ["walk", "laplacian"]
REFLECTING_WALKER_COUNT = 6144  # the default for a row on a cloud whose boundary reflects


@pytest.mark.default_compile_policy
def test_diagonal_on_the_sphere_of_the_paper(device):
    times = [0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5, 5]
    diagonal = Manifold(shapes.sphere(500).to(device)).hks(times, at=range(40), method="walk", walkers=1250, seed=0)
    assert compute_rms_error(diagonal, compute_sphere_diagonal(2, times)).max() < 0.04


def make_embedded_sphere():
    """Return points on a 2-sphere in R^200, and its exact kernel."""
    axes = shapes.embed(torch.eye(3).double(), 200)
    return shapes.sphere(2000) @ axes, lambda x, y, t: shapes.sphere_kernel(x @ axes.T, y @ axes.T, t)


# The intrinsic dimension, and a function that returns the points and the exact kernel.
MANIFOLDS = {
    "circle": (1, lambda: (shapes.sphere(300, 1), shapes.sphere_kernel)),
    "sphere in R^200": (2, make_embedded_sphere),
    "flat torus": (2, lambda: (shapes.flat_torus(6000), shapes.flat_torus_kernel)),
    "3-sphere": (3, lambda: (shapes.sphere(4000, 3), shapes.sphere_kernel)),
}


@pytest.mark.parametrize("name", MANIFOLDS)
def test_any_dimension(name, device):
    dim, make_shape = MANIFOLDS[name]
    points, exact_kernel = make_shape()
    times = [0.05, 0.3, 2]
    expected_rows = exact_kernel(points[:2], points, times)
    expected_diagonal = expected_rows[:, 0, 0]
    manifold = Manifold(points.to(device))
    assert manifold.dim == dim

    estimate = manifold.hks(times, at=range(5), walkers=4096, seed=0, stderr=True)
    assert compute_rms_error(estimate.value, expected_diagonal).max() < 0.05
    assert estimate.walked[:, 1].min() > 0.2
    assert compute_rms_error(manifold.hks(times), expected_diagonal).max() < 0.05
    resolved_times = slice(1 if dim > 2 else 0, None)  # 4,000 points of the 3-sphere have the spacing sqrt(0.03)
    laplacian_diagonal = manifold.hks(times, at=range(50), method="laplacian")
    assert compute_rms_error(laplacian_diagonal, expected_diagonal)[resolved_times].max() < 0.05

    assert compute_l1_error(manifold.heat_kernel([0, 1], times), expected_rows, manifold.mass).max() < 0.08
    simulated_rows = get_walked_value(manifold.heat_kernel([0, 1], times[:2], seed=0, stderr=True), 0.2)
    assert compute_l1_error(simulated_rows, expected_rows[:2], manifold.mass).max() < 0.08


@pytest.mark.parametrize("dim", [1, 2, 3, 4, 6])
def test_dimension_is_estimated(dim, device):
    assert Manifold(shapes.embed(shapes.sphere(3000, dim), 30).to(device)).dim == dim


def test_charts_of_data_without_a_dimension_raise():
    with pytest.raises(ValueError, match=r"do not determine.*dim="):
        Manifold(torch.randn(2000, 60, generator=make_generator()), boundary="absorb").hks([1.0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sampling", ["nonuniform", "noisy"])
@pytest.mark.default_compile_policy
def test_imperfect_samples_of_a_sphere(sampling, method, device):
    if sampling == "nonuniform":  # the northern hemisphere is ten times as dense
        points = shapes.sphere(8000)
        points = points[torch.rand(8000, generator=make_generator()) < torch.where(points[:, 2] > 0, 1, 0.1)]
    else:  # the noise is a third of the spacing
        points = shapes.sphere(3000)
        points = points + torch.randn(points.shape, generator=make_generator(1)) * (4 * torch.pi / 3000) ** 0.5 / 3
    manifold = Manifold(points.to(device))
    sources = points[:, 2].abs().argsort()[:: len(points) // 8]
    times = [0.1, 0.5, 2]
    assert (
        compute_rms_error(
            manifold.hks(times, at=sources, method=method, seed=0), compute_sphere_diagonal(2, times)
        ).max()
        < 0.08
    )
    rows = manifold.heat_kernel(sources[:2], [0.3], method=method, seed=0)
    assert compute_l1_error(rows, shapes.sphere_kernel(points[sources[:2]], points, [0.3]), manifold.mass).max() < 0.08


@pytest.mark.parametrize("method", METHODS)
def test_no_heat_crosses_between_the_turns_of_a_swiss_roll(method, device):
    points, planar_points = shapes.swiss_roll(2000)
    manifold = Manifold(points.to(device))
    sources = [0, 1, int(planar_points[:, 1].argmin()), int(planar_points[:, 0].argmax())]
    heat = (manifold.heat_kernel(sources, [8.0], method=method, seed=0)[0] * manifold.mass).cpu()
    is_distant = torch.cdist(planar_points[sources], planar_points) > 22
    assert (heat * is_distant).sum(1).max() < 1e-4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
@pytest.mark.parametrize("is_cloud", [pytest.param(False, marks=pytest.mark.default_compile_policy), True])
@pytest.mark.parametrize("name", ["square", "hemisphere"])
def test_boundaries(name, is_cloud, boundary, method, device):
    # The first source is far from the boundary, and the others are near it.
    if name == "square":
        points, faces = shapes.square(51)
        exact_kernel = shapes.square_kernel
        times = [0.004, 0.02]
        source_positions = [[0.5, 0.5, 0], [0.06, 0.5, 0], [0.1, 0.1, 0]]
        is_boundary = ((points[:, :2] - 0.5).abs() > 0.499).any(1)
    else:
        points, faces = shapes.hemisphere(5)
        exact_kernel = shapes.hemisphere_kernel
        times = [0.03, 0.15]
        source_positions = [[0, 0, 1], [0.6, 0.8, 0.15]]
        is_boundary = points[:, 2] < 1e-9
    manifold = Manifold(points.to(device), None if is_cloud else faces, boundary=boundary)
    sources = torch.cdist(torch.tensor(source_positions).double(), points).argmin(1)

    if (name, boundary, method) == ("square", "absorb", "walk"):
        # The default count allows for few survivors. Most walkers of the first source survive, so it needs fewer.
        interior_row = manifold.heat_kernel(sources[:1], times, method=method, walkers=REFLECTING_WALKER_COUNT, seed=0)
        rows = torch.cat([interior_row, manifold.heat_kernel(sources[1:], times, method=method, seed=0)], 1)
    else:
        rows = manifold.heat_kernel(sources, times, method=method, seed=0)
    expected = exact_kernel(points[sources], points, times, boundary)
    assert torch.equal(manifold.on_boundary.cpu(), is_boundary)
    assert compute_l1_error(rows, expected, manifold.mass).max() < 0.05
    torch.testing.assert_close(rows @ manifold.mass, expected.to(rows) @ manifold.mass, rtol=0.02, atol=0)


@pytest.mark.parametrize("is_cloud", [False, True])
def test_walkers_are_reflected_or_absorbed_at_the_boundary(is_cloud, device):
    points, faces = shapes.square(41)
    points = points.to(device)
    faces = None if is_cloud else faces
    source = 4 * 41 + 20  # at x = 0.1
    boundary_source = 20

    positions = Manifold(points, faces).walk([source], [0.01], walkers=20_000, seed=0).positions[0, 0]
    is_far_from_corners = (positions[:, 1] - 0.5).abs() < 0.45  # a cloud's corner has one reflection for two sides
    assert positions[is_far_from_corners, 0].min() > -0.005
    assert positions.min() > -1 / 40
    assert float(positions[:, 0].mean()) == pytest.approx(0.1399, abs=0.003)  # the mean of a folded normal

    absorbing = Manifold(points, faces, boundary="absorb")
    alive = absorbing.walk([source], [0.01], walkers=20_000, seed=0).alive
    assert float(alive.double().mean()) == pytest.approx(0.5205, abs=0.015)  # erf(x / 2 sqrt(t))
    alive = absorbing.walk([source, boundary_source], [0.01, 1e6], walkers=200, seed=0).alive
    assert alive[0, 0].any()
    assert not alive[1].any()
    assert not alive[:, 1].any()


def test_error_is_inverse_to_the_square_root_of_the_walker_count():
    manifold = Manifold(*shapes.icosphere(4))
    expected = manifold.heat_kernel(range(24), [0.1])
    walker_counts = [100, 400, 1600]
    errors = []
    for walker_count in walker_counts:
        rows = manifold.heat_kernel(range(24), [0.1], method="walk", walkers=walker_count, seed=0)
        errors.append(compute_l1_error(rows, expected, manifold.mass).mean())
    assert -0.6 < fit_log_slope(walker_counts, errors) < -0.4


@pytest.mark.parametrize("is_cloud", [False, True])
def test_error_is_quadratic_in_the_spacing(is_cloud):
    errors = []
    for subdivisions in (2, 3, 4):
        points, faces = shapes.icosphere(subdivisions)
        manifold = Manifold(points, None if is_cloud else faces)
        expected = shapes.sphere_kernel(points[20], points, [0.3])
        rows = manifold.heat_kernel([20], [0.3], method="laplacian" if is_cloud else "auto")
        errors.append(compute_l1_error(rows, expected, manifold.mass).max())
    assert 1.8 < fit_log_slope([4, 2, 1], errors) < 2.2


@pytest.mark.parametrize("time", [0.02, 0.3])
def test_standard_errors_match_the_deviation_of_replicates(time, device):
    manifold = Manifold(shapes.sphere(800).to(device))
    diagonal = manifold.hks([time], at=[0] * 60, walkers=500, seed=0, stderr=True)
    assert 0.7 < diagonal.value.std() / diagonal.stderr.mean() < 1.4
    rows = manifold.heat_kernel([0] * 30, [time], walkers=500, seed=0, stderr=True)
    assert 0.8 < (rows.value.std(1) @ manifold.mass) / (rows.stderr.mean(1) @ manifold.mass) < 1.25


@pytest.mark.parametrize("method", METHODS)
def test_diffusion_damps_a_harmonic(method, device):
    points, faces = shapes.icosphere(3)
    times = torch.tensor([0.01, 0.3]).double()
    harmonics = torch.stack([points[:, 0], torch.ones(len(points))], 1)
    eigenvalues = torch.tensor([2, 0])
    expected = harmonics * torch.exp(-times[:, None, None] * eigenvalues)
    actual = Manifold(points.to(device), faces).diffuse(harmonics, times, method=method, seed=0).cpu()
    assert (actual - expected).square().mean(1).sqrt().max() < 0.03
