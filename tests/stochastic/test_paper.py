"""The paper's estimator, calibration, short-time forms and figures."""

import math
from functools import cache

import pytest
import scipy
import torch
from helpers import compute_l1_error, compute_sphere_diagonal, get_root_atlas, make_bumpy_sphere, make_generator

import torchhk
from torchhk import Manifold, Settings, shapes
from torchhk._stochastic.kde import (
    CalibrationData,
    build_squared_distance_grid,
    compute_distance_histogram,
    compute_rmsle,
)


@pytest.fixture
def sphere_points(device):
    """Return points of the unit sphere, of which the first two are antipodal."""
    points = shapes.sphere(500)
    points[1] = -points[0]
    return points.to(device)


def test_kde_matches_its_formula_far_from_the_origin_too(device):
    samples, queries = (
        torch.randn(n, 5, generator=make_generator(n), dtype=torch.float64).to(device) for n in (700, 3000)
    )
    expected = torch.exp(-((torch.cdist(queries, samples) / 0.8) ** 2)).mean(1) / (0.8**3 * math.pi**1.5)
    torch.testing.assert_close(torchhk.kde(samples + 4e6, queries + 4e6, 0.8, 3), expected)
    assert torchhk.kde(samples.float(), queries.float(), 0.8, 3).dtype == torch.float32


def test_kde_is_differentiable_in_everything(device):
    samples = torch.randn(6, 3, generator=make_generator(), dtype=torch.float64).to(device)
    inputs = [
        x.clone().requires_grad_() for x in (samples, torch.cat([samples[:2], samples[2:] + 0.3]), samples[0, 0].abs())
    ]
    assert torch.autograd.gradcheck(lambda *x: torchhk.kde(*x, dim=2), inputs)


GRID_SEARCH_TIMES = [0.02, 0.03]
GRID_SEARCH_ETAS = torch.logspace(-0.8, -0.2, 25)


@cache
def run_grid_search(device):
    """Return a sphere, its [16, N] exact rows, and [25, 16, N] squared logarithmic errors of the KDE for each η."""
    points = shapes.icosphere(4)[0].to(device)
    m = Manifold(points)
    exact = shapes.sphere_kernel(points[:8], points, GRID_SEARCH_TIMES).flatten(0, 1).to(device)
    end_positions = m.walk(range(8), GRID_SEARCH_TIMES, walkers=1250, seed=1).positions.flatten(0, 1)
    squared_errors = []
    for bandwidth in (GRID_SEARCH_ETAS * 1250 ** (-1 / 6)).tolist():
        estimates = torch.stack([torchhk.kde(samples, points, bandwidth, 2) for samples in end_positions])
        squared_errors.append((estimates.log1p() - exact.log1p()).square())
    return m, exact, torch.stack(squared_errors)


@pytest.mark.parametrize("target", ["gaussian", "expansion", "kernel"])
@pytest.mark.slow
def test_calibration_finds_the_minimum_of_a_grid_search(target, device):
    """The search is over the expected loss: at all points for the kernel, and else weighted by the density."""
    m, exact, squared_errors = run_grid_search(device)
    weights = m.mass * (1 if target == "kernel" else exact)
    best_eta = float(GRID_SEARCH_ETAS[int((squared_errors * weights).sum((1, 2)).argmin())])
    calibrations = []
    for start in (best_eta / 10, best_eta * 10):
        calibrations.append(m.calibrate(range(8), GRID_SEARCH_TIMES, eta=start, walkers=1250, seed=0, target=target))
        assert calibrations[-1].losses[0] > 3 * calibrations[-1].losses[-1]
        assert (calibrations[-1].losses.diff() <= 0).all()
    assert calibrations[0].eta == pytest.approx(calibrations[1].eta, rel=0.02)
    assert calibrations[0].eta == pytest.approx(best_eta, rel=0.1)  # the calibration simulates other walkers


def test_the_loss_from_binned_distances_is_that_of_the_kde(device):
    walkers, queries = (torch.randn(n, 3, generator=make_generator(n)).double().to(device) for n in (900, 40))
    grid = build_squared_distance_grid(queries.new_tensor([0.5]))
    target = queries[:, 0].abs()
    histogram = compute_distance_histogram(queries, walkers, torch.ones_like(walkers[:, 0]), grid)
    data = CalibrationData(histogram, grid, target, torch.full_like(target, 1 / 40), 900, 2, 4 * math.pi)
    errors = torchhk.kde(walkers, queries, 0.9 * 900 ** (-1 / 6), 2).log1p() - target.log1p()
    torch.testing.assert_close(
        compute_rmsle(data, queries.new_tensor(0.9)), errors.square().mean().sqrt(), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("target", ["gaussian", "expansion", "kernel"])
@pytest.mark.slow
def test_calibration_from_one_source_is_steady(target):
    m = Manifold(*make_bumpy_sphere(4))
    etas = [m.calibrate([100], [0.005, 0.01], seed=seed, target=target).eta for seed in range(8)]
    assert max(etas) < 1.3 * min(etas)


def test_the_papers_bandwidth_suits_the_requested_time(device):
    points = shapes.sphere(5000).to(device)
    m = Manifold(points, settings=Settings.paper(step=2e-3, jump=0.01))
    assert (
        compute_l1_error(m.heat_kernel([0], [0.15], seed=0), shapes.sphere_kernel(points[0], points, [0.15]), m.mass)
        < 0.2
    )


def test_explain_and_errors_name_the_kernel_density_estimator(capsys):
    m = Manifold(shapes.sphere(100), settings=Settings.paper())
    m.explain([0], [0.1])
    assert "the kernel density estimator with a calibrated η" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(ValueError, match="kernel density estimator is not differentiable in the times"):
        m.heat_kernel([0], torch.ones(1, requires_grad=True))


def test_calibration_does_not_depend_on_units(sphere_points):
    small, large = (
        Manifold(sphere_points * s).calibrate([0, 5], [0.02 * s * s, 0.03 * s * s], seed=0) for s in (1, 1000)
    )
    assert large.eta == pytest.approx(1000 * small.eta, rel=0.01)


def test_figure_2_the_diagonal_and_the_antipode(sphere_points):
    m = Manifold(sphere_points, settings=Settings.paper(step=2e-3, jump=0.05))
    times = torch.logspace(-4, math.log(5), 300, math.e)
    curves = m.heat_kernel([0, 1], times, seed=0)[:, :, :2].cpu()
    exact = shapes.sphere_kernel(sphere_points[0], sphere_points[:2], times)[:, 0].cpu()
    assert torch.equal(curves[:, 0, 1], curves[:, 1, 0])
    assert (curves[:, 0, 0] / exact[:, 0] - 1).square().mean().sqrt() < 0.15
    assert (curves[:, 0, 1] - exact[:, 1]).square().mean().sqrt() < 0.008  # a tenth of the limit 1/4π


@pytest.mark.parametrize("seed", [1, 3])
def test_signature_is_walked_and_unbiased_around_cells_with_many_facets(seed):
    points = shapes.sphere(500, seed=seed)
    m = Manifold(points)
    edges = m._inputs.discretisation.problem.graph.edges
    neighbours = edges[1, edges[0] == edges[0].bincount().argmax()]
    assert len(neighbours) > 10
    estimate = m.hks([0.02], at=neighbours, method="walk", walkers=4000, seed=0, stderr=True)
    assert estimate.walked.min() > 0.5
    assert (estimate.value / compute_sphere_diagonal(2, [0.02]) - 1).abs().max() < 0.03


def test_figure_3_walkers_stay_near_the_sphere(sphere_points):
    m = Manifold(sphere_points, settings=Settings.paper(step=5e-4, jump=0.05, integrator="srk", flat_after=None))
    positions = m.walk([0], torch.linspace(0.005, 0.5, 100), walkers=500, seed=0).positions
    distances = (positions.norm(dim=-1) - 1).abs().mean((1, 2))
    assert distances.mean() < 0.005
    assert distances[8::10].mean() > 5 * distances[10::10].mean()  # each relocation reduces the distance


def test_a_subset_of_the_points_and_shared_charts_change_little(device):
    points = shapes.sphere(6000).to(device)
    exact = shapes.sphere_kernel(points[0], points, [0.2])
    m = Manifold(points, settings=Settings.paper(step=2e-3, jump=0.01, neighbours=15, eta=0.8, sharing=3, share=0.25))
    rows = m.heat_kernel([0], [0.2], walkers=8000, seed=0, stderr=True)
    assert compute_l1_error(rows.value, exact, m.mass) < 0.12
    assert 0.03 < rows.stderr @ m.mass < 0.12
    assert len(get_root_atlas(m).nodes) < 0.5 * len(points)
    assert float(m.hks([0.2], at=[0], walkers=8000, seed=0)) == pytest.approx(float(exact[0, 0, 0]), rel=0.15)


def test_smoothing_is_scipys_savitzky_golay_filter():
    values = torch.rand(40, 3, generator=make_generator()).double()
    times = torch.logspace(-2, 1, 40).double()
    order = torch.randperm(40, generator=make_generator())
    expected = torch.as_tensor(scipy.signal.savgol_filter(values.numpy(), 9, 1, axis=0))
    torch.testing.assert_close(
        torchhk.smooth_over_time(values[order], times[order], 9), expected[order], atol=1e-6, rtol=0
    )


def test_heat_arrives_later_farther_away():
    points, faces = shapes.icosphere(3)
    times = torch.logspace(-2, 0, 60)
    arrival = torchhk.time_of_arrival(Manifold(points, faces).heat_kernel([0], times), times)[0]
    distance = torchhk.reference.geodesic_distance(points, faces, [0])[0]
    assert torch.corrcoef(torch.stack([arrival.sqrt(), distance]))[0, 1] > 0.98


def test_short_time_forms(device):
    points = shapes.sphere(4000).to(device)
    m = Manifold(points)
    torch.testing.assert_close(m.scalar_curvature, torch.full_like(m.mass, 2), rtol=0.03, atol=0)
    torch.testing.assert_close(
        m.short_time_hks([0.1], at=[7]).cpu()[0], compute_sphere_diagonal(2, [0.1]), rtol=0.002, atol=0
    )
    assert (
        compute_l1_error(
            m.short_time_kernel([0, 1], [0.005]), shapes.sphere_kernel(points[:2], points, [0.005]), m.mass
        ).max()
        < 0.03
    )


def test_the_finite_element_reference():
    points, faces = shapes.icosphere(3)
    untruncated, truncated = (torchhk.reference.heat_kernel(points, faces, [30], [0.3], k) for k in (None, 100))
    torch.testing.assert_close(untruncated, truncated, atol=1e-7, rtol=0)
    torch.testing.assert_close(untruncated, shapes.sphere_kernel(points[30], points, [0.3]), atol=0.005, rtol=0)
    torch.testing.assert_close(torchhk.reference.hks(points, faces, [0.3], 100)[30], untruncated[0, 0, 30, None])
    with pytest.raises(ValueError, match="unreferenced"):
        torchhk.reference.spectrum(torch.cat([points, points[:1]]), faces)
