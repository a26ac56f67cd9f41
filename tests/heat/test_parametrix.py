"""The kernel of a cloud at times near its squared sample spacing."""

import math

import pytest
import torch
from helpers import compute_l1_error, make_generator

from torchhk import Batch, Manifold, shapes

TIME_RATIOS = torch.tensor([0.3, 1, 3, 6, 10, 20], dtype=torch.float64)  # times divided by the squared spacing


def make_grid(side):
    """Return the [side², 2] points of a regular grid on the unit square."""
    return shapes.square(side)[0][:, :2]


def compute_times(manifold):
    return TIME_RATIOS * float(manifold.mass.mean()) ** (2 / manifold.dim)


CLOSED_SHAPES = {
    "coarse sphere": lambda: (shapes.sphere(150, seed=2), shapes.sphere_kernel),
    "sphere": lambda: (shapes.sphere(600, seed=1), shapes.sphere_kernel),
    "flat torus": lambda: (shapes.flat_torus(600), shapes.flat_torus_kernel),
    "circle": lambda: (shapes.sphere(200, 1, seed=1), shapes.sphere_kernel),
}


@pytest.mark.parametrize("name", CLOSED_SHAPES)
def test_rows_of_random_samples_are_accurate_at_every_time(name, device):
    points, compute_exact_kernel = CLOSED_SHAPES[name]()
    m = Manifold(points.to(device))
    times = compute_times(m)
    expected = compute_exact_kernel(points[:60], points, times)
    assert compute_l1_error(m.heat_kernel(range(60), times), expected, m.mass).max() < 0.05
    assert compute_l1_error(m.heat_kernel(range(60), times[:1], method="laplacian"), expected[:1], m.mass).mean() > 0.2


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_rows_include_the_image_in_a_boundary(boundary, device):
    points = make_grid(25)
    m = Manifold(points.to(device), boundary=boundary)
    sources = [12, 25 + 12, 50 + 12, 100 + 12, 0, 1, 25 + 1]  # near the middle of a side, and near a corner
    times = compute_times(m)
    expected = shapes.square_kernel(points[sources], points, times, boundary)
    assert compute_l1_error(m.heat_kernel(sources, times), expected, m.mass).max() < 0.03


def test_the_plane_of_a_distant_boundary_has_no_image():
    """The sides of the removed quadrant, if extended, pass through the source."""
    points = make_grid(31)
    points = points[(points < 0.501).any(1)]
    m = Manifold(points)
    source = int((points - torch.tensor([0.5, 0.3])).norm(dim=1).argmin())
    time = 0.5 / 30**2
    assert float(m.hks([time], at=[source])) == pytest.approx(1 / (4 * math.pi * time), rel=0.01)


def test_the_boundary_of_another_turn_of_a_roll_has_no_image():
    points, planar_points = shapes.swiss_roll(2000)
    m = Manifold(points)
    time = float(m.mass.mean())
    margins = torch.minimum(planar_points - planar_points.amin(0), planar_points.amax(0) - planar_points)
    is_interior = margins.amin(1) > 3 * math.sqrt(time)
    assert (4 * math.pi * time * m.hks([time])[is_interior] - 1).abs().max() < 0.05


def test_log_kernel_of_near_pairs_agrees_with_the_rows():
    points = shapes.sphere(300, 1)
    m = Manifold(points)
    time = 2 * float(m.mass.mean()) ** 2
    rows = m.heat_kernel(range(300), [time])[0]
    x, y = (rows > 0.02 * rows.max()).nonzero().T
    assert (m.log_heat_kernel(x, y, time) - rows[x, y].log()).abs().quantile(0.99) < 0.1


def test_rows_follow_a_varying_potential():
    points = 8 * make_grid(41) - 4
    m = Manifold(points, potential=points.square().sum(1))
    sources = [20 * 41 + 20, 25 * 41 + 28]
    times = compute_times(m)[:3]
    expected = shapes.oscillator_kernel(points[sources], points, times)
    errors = compute_l1_error(m.heat_kernel(sources, times), expected, m.mass)
    assert (errors / (expected @ m.mass)).max() < 0.05


def test_no_heat_crosses_between_two_parts_of_one_curve():
    """The turns of this helix are five spacings apart, which a Gaussian in space would reach."""
    angles = torch.arange(300, dtype=torch.float64) * (2 * math.pi / 100)
    points = torch.stack([angles.cos(), angles.sin(), angles * (5 / 100)], 1)
    m = Manifold(points, dim=1)
    heat = m.heat_kernel([150], [3 * float(m.mass.mean()) ** 2])[0, 0] * m.mass
    assert float(heat[:100].sum() + heat[200:].sum()) < 1e-5


def test_rows_are_smooth_in_time_across_the_handover_to_the_graph():
    points = shapes.sphere(400)
    m = Manifold(points)
    times = float(m.mass.mean()) * torch.logspace(0, 1.5, 120, dtype=torch.float64)
    errors = m.heat_kernel([0, 1, 2], times) - shapes.sphere_kernel(points[:3], points, times)
    assert (errors.diff(dim=0).abs() @ m.mass).max() < 0.003
    torch.testing.assert_close(m.heat_kernel([0], times[-1:]), m.heat_kernel([0], times[-1:], method="laplacian"))


def test_signatures_blocks_rows_and_batches_agree():
    points = shapes.sphere(500) * torch.tensor([1, 0.7, 0.5])
    points = points[points[:, 0] < 0.7]
    m = Manifold(points)
    times = compute_times(m)
    sources = points[:, 0].argsort(descending=True)[::40]
    block = m.heat_kernel(sources, times, at=range(len(m)))
    torch.testing.assert_close(block[:, :, sources], block[:, :, sources].mT, atol=1e-4, rtol=1e-4)
    rows = m.heat_kernel(sources, times)
    factors = (rows @ m.mass) / (block @ m.mass)
    assert factors.log().abs().max() <= 0.02
    torch.testing.assert_close(rows, factors[..., None] * block, atol=1e-4, rtol=1e-4)
    signatures = m.hks(times)
    torch.testing.assert_close(signatures[sources].T, block[:, :, sources].diagonal(0, 1, 2), atol=0, rtol=1e-4)
    torch.testing.assert_close(Batch([m, points]).hks(times), signatures.repeat(2, 1), atol=0, rtol=1e-4)


def test_rows_hold_their_heat_where_the_points_can_sum_them():
    m = Manifold(shapes.sphere(600))
    heat = m.heat_kernel(range(100), compute_times(m)[2:]) @ m.mass
    torch.testing.assert_close(heat, torch.ones_like(heat), atol=1e-5, rtol=0)


def test_blocks_and_signatures_between_the_samples_are_accurate():
    m = Manifold(shapes.sphere(600))
    positions = shapes.sphere(200, seed=1)
    times = compute_times(m)[:2]
    expected = shapes.sphere_kernel(positions[:20], positions, times)
    errors = (m.heat_kernel(positions[:20], times, at=positions) - expected).abs()
    assert (errors / expected.amax(2, keepdim=True)).max() < 0.01
    torch.testing.assert_close(m.hks(times, at=positions[:20]).T, expected.diagonal(0, 1, 2), atol=0, rtol=0.01)


def test_gradients_include_the_weight_of_the_parametrix():
    points = shapes.sphere(300) * torch.tensor([1, 0.8, 0.6])
    times = torch.tensor([0.02, 0.15, 0.25], dtype=torch.float64)
    coefficients = torch.randn(3, 2, 300, generator=make_generator(), dtype=torch.float64)

    def compute_loss(points, times):
        m = Manifold(points, dim=2)
        return (m.heat_kernel([3, 4], times) * coefficients).sum() + m.hks(times, at=[5]).sum()

    arguments = points.clone().requires_grad_(), times.clone().requires_grad_()
    gradients = torch.autograd.grad(compute_loss(*arguments), arguments)
    point_step = 1e-6 * torch.randn(300, 3, generator=make_generator(1), dtype=torch.float64)
    for steps in ((point_step, 0 * times), (0 * points, 1e-5 * times)):
        forward, backward = (compute_loss(points + sign * steps[0], times + sign * steps[1]) for sign in (1, -1))
        expected = sum(float((gradient * step).sum()) for gradient, step in zip(gradients, steps))
        assert float(forward - backward) / 2 == pytest.approx(expected, rel=1e-3)
