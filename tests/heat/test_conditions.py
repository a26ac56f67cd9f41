"""Potentials and Dirichlet masks."""

import math

import pytest
import torch
from helpers import compute_l1_error, compute_rms_error, get_walked_value, make_bumpy_sphere, make_generator

import torchhk as hk
from torchhk import Manifold, Settings, shapes


def make_harmonic_oscillator(side, device, cloud=False):
    """Return the square [-5, 5]² with `side` points along each axis, and the potential |x|²."""
    points, faces = shapes.square(side)
    points = 10 * points - torch.tensor([5, 5, 0])
    return Manifold(points.to(device), None if cloud else faces, potential=points.square().sum(1))


def find_nearest_points(m, *positions):
    return torch.cdist(m.points.new_tensor(positions), m.points).argmin(1)


def make_mehler_rows(m):
    """Return three sources and three times of the harmonic oscillator `m`, and their exact rows."""
    sources = find_nearest_points(m, [0, 0, 0], [1, 0.5, 0], [-2, 0, 0])
    times = [0.1, 0.5, 1.5]
    return sources, times, shapes.oscillator_kernel(m.points[sources], m.points, times)


@pytest.mark.parametrize("cloud", [False, True])
def test_the_harmonic_oscillator_follows_mehlers_kernel(cloud, device):
    m = make_harmonic_oscillator(121, device, cloud)
    sources, times, exact = make_mehler_rows(m)
    total_heat = exact @ m.mass
    assert total_heat.min() < 0.03
    assert (compute_l1_error(m.heat_kernel(sources, times), exact, m.mass) / total_heat).max() < 0.01
    expected_eigenvalues = torch.tensor([2.0, 4, 4, 6, 6, 6]).double()
    torch.testing.assert_close(m.spectrum(6).values.cpu(), expected_eigenvalues, rtol=3e-3, atol=0)


@pytest.mark.parametrize("cloud", [False, True])
def test_walks_in_the_harmonic_oscillator_follow_mehlers_kernel(cloud, device):
    m = make_harmonic_oscillator(41, device, cloud)
    sources, times, exact = make_mehler_rows(m)
    rows = get_walked_value(m.heat_kernel(sources, times, seed=0, stderr=True))
    assert (compute_l1_error(rows, exact, m.mass) / (exact @ m.mass)).max() < 0.05
    diagonal = get_walked_value(m.hks(times[:2], at=sources, seed=0, stderr=True))
    assert compute_rms_error(diagonal, exact[:2, range(3), sources].T).max() < 0.05


def test_walkers_carry_feynman_kac_weights(device):
    m = make_harmonic_oscillator(81, device)
    walk = m.walk(find_nearest_points(m, [0, 0, 0]), [0.5], walkers=20_000, seed=0)
    assert walk.alive.all()
    assert float(walk.weights.mean()) == pytest.approx(1 / math.cosh(1), rel=0.015)
    assert float(walk.positions.square().sum(3).mean()) == pytest.approx(2, rel=0.03)  # V changes only the weights


@pytest.mark.parametrize("is_step", [False, True])
def test_signatures_under_a_potential_agree_with_diffusing_from_each_point(is_step):
    points, faces = shapes.square(81)
    m = Manifold(points, faces, potential=2000.0 * (points[:, 0] > 0.6) if is_step else 900 * points[:, 0] ** 2)
    indices = torch.arange(0, 81 * 81, 61)
    times = [0.0008, 0.003, 0.03]
    actual = m.hks(times, method="laplacian")[indices]
    expected = m.hks(times, at=indices, method="laplacian")
    errors = (actual - expected).abs() / (expected + 0.01 * expected.amax(0))
    # These are the tolerances of probing without a potential.
    assert errors.amax() < 0.03
    assert errors.square().mean(0).sqrt().max() < 0.01


CALLS = {
    "rows": lambda m, t: m.heat_kernel([0], t, seed=0)[:, 0].T,
    "diagonal": lambda m, t: m.hks(t, at=[0, 9], seed=0),
    "rows by walks": lambda m, t: m.heat_kernel([0], t, method="walk", walkers=400, seed=0)[:, 0].T,
    "diagonal by walks": lambda m, t: m.hks(t, at=[0], method="walk", walkers=400, seed=0),
    "diffusion by walks": lambda m, t: m.diffuse(m.mass, t, method="walk", walkers=2, seed=0).T,
    "short-time diagonal": lambda m, t: m.short_time_hks(t),
    "short-time rows": lambda m, t: m.short_time_kernel([0], t)[:, 0].T,
    "weights": lambda m, t: m.walk([0], t, walkers=9, seed=0).weights[:, 0].T,
}
SHAPES = {
    "mesh": lambda: (*shapes.icosphere(3), None),
    "cloud": lambda: (shapes.sphere(900), None, Settings(hk.ChartSettings(coarsen=False))),
    "S³": lambda: (shapes.sphere(2000, 3), None, None),
    "paper": lambda: (shapes.sphere(500), None, Settings.paper(step=0.005, jump=0.05, eta=0.8)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_constant_potential_only_scales_every_result(name, device):
    points, faces, settings = SHAPES[name]()
    undamped, damped = (Manifold(points.to(device), faces, potential=v, settings=settings) for v in (None, 2.0))
    times = torch.tensor([0.04, 0.3], dtype=torch.float64, device=device)
    for label, call in CALLS.items():
        actual = call(damped, times)
        expected = call(undamped, times) * (-2 * times).exp()
        assert (actual - expected).norm() < (0.004 if "walks" in label else 1e-4) * expected.norm(), label


def test_gradcheck_in_the_potential_and_the_points(device, set_automatic_pair_count):
    set_automatic_pair_count(30)  # these still need refinement, but a much smaller mesh
    points, faces = make_bumpy_sphere(1)

    def compute_results(x, potential):
        m = Manifold(x, faces, potential=potential, boundary=points[:, 2] > 0.8)
        return m.heat_kernel([1], [0.4]), m.hks([0.4]), m.diffuse(x, [0.4]), m.spectrum(3).values, m.automatic_times(2)

    inputs = (points.to(device), 1 + torch.rand(42, generator=make_generator()).double().to(device))
    assert torch.autograd.gradcheck(
        compute_results, [x.requires_grad_() for x in inputs], fast_mode=True, nondet_tol=1e-10
    )


@pytest.mark.parametrize("time", [0.3, 3000])
def test_a_potential_can_be_learned_from_zero(time):
    """A constant V multiplies the kernel by exp(-Vt), so the sum of the gradient is -t."""
    potential = torch.zeros(2562, dtype=torch.float64, requires_grad=True)
    m = Manifold(*make_bumpy_sphere(4), potential=potential)
    for result in (m.hks([time]), m.heat_kernel([4], [time]), m.heat_kernel(m.points[:1] * 1.001, [time])):
        assert float(torch.autograd.grad(result.sum().log(), potential)[0].sum()) == pytest.approx(-time, rel=1e-3)
    with pytest.raises(ValueError, match="no gradient in the potential"):
        m.heat_kernel([4], [time], method="walk")
    with torch.no_grad():
        potential += 1.5
    assert m.spectrum(1).values.item() == pytest.approx(1.5)


@pytest.mark.parametrize("method", ["laplacian", "walk"])
def test_a_mask_restricts_a_square_to_a_smaller_absorbing_one(method, device):
    points, faces = shapes.square(81)
    points = 2 * points - torch.tensor([0.5, 0.5, 0])
    inside = ((points[:, :2] - 0.5).abs() < 0.499).all(1)
    m = Manifold(points.to(device), faces, boundary=~inside)
    sources = find_nearest_points(m, [0.5, 0.5, 0], [0.15, 0.3, 0])
    rows = m.heat_kernel(sources, [0.02], method=method, seed=0)
    exact = shapes.square_kernel(points[sources.cpu()], points, [0.02], "absorb") * inside
    assert compute_l1_error(rows, exact, m.mass).max() < 0.015
    assert not rows[..., ~inside].any()
    assert m.rank == inside.sum()


def test_a_mask_leaves_the_rest_of_the_boundary_reflecting(device):
    points, faces = shapes.square(41)
    m = Manifold(points.to(device), faces, boundary=(points[:, 0] == 0).numpy())
    assert m.spectrum(1).values.item() == pytest.approx((math.pi / 2) ** 2, rel=1e-3)
    walk = m.walk([840, 0], [0.2], seed=0)
    assert 0.3 < walk.alive[0, 0].double().mean() < 0.8
    assert not walk.alive[0, 1].any()
    assert walk.positions[~walk.alive][:, 0].abs().max() < 1e-12
    equivalent = Manifold(m.points, faces, boundary=m.on_boundary), Manifold(m.points, faces, boundary="absorb")
    torch.testing.assert_close(*(manifold.hks([0.05]) for manifold in equivalent))


def test_conditions_apply_to_batches_dense_meshes_and_stored_files(tmp_path):
    points, faces = make_bumpy_sphere(2)
    m = Manifold(points, faces, boundary=points[:, 0] > 0.5, potential=points[:, 1].square())
    torch.testing.assert_close(hk.Batch([m, (points, faces)]).hks([0.3])[: len(m)], m.hks([0.3]))
    m.save(tmp_path / "m.npz")
    torch.testing.assert_close(hk.load(tmp_path / "m.npz").hks([0.3]), m.hks([0.3]))
    points, faces = shapes.icosphere(6)
    dense = Manifold(points, faces, potential=3.0)
    total_heat = dense.heat_kernel([0], [0.05], method="walk", walkers=100, seed=0) @ dense.mass
    assert total_heat.item() == pytest.approx(math.exp(-0.15), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"potential": -0.5}, "potential must be non-negative, got -0.5"),
        ({"potential": [1.0, 2.0]}, r"potential must be a number or have shape \[12\]"),
        ({"potential": [math.inf] * 12}, "potential must be finite"),
        ({"boundary": [0, 3]}, r"boolean mask \[12\], got torch.int64"),
        ({"boundary": [True] * 12}, "every point lies on the boundary"),
    ],
)
def test_invalid_conditions_raise_errors_that_name_them(options, message):
    with pytest.raises(ValueError, match=message):
        Manifold(*shapes.icosphere(0), **options).hks([1.0])
