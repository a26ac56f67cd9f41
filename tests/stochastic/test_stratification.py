"""The variance reduction by stratification, and the standard errors and walked fractions that estimates report."""

import pickle

import pytest
import torch
from helpers import get_walked_value, make_bumpy_sphere

from torchhk import Manifold, Settings, shapes
from torchhk._stochastic.stratification import Replicates
from torchhk._stochastic.time_grid import StoppingTimes, compute_walked_fractions


def test_an_estimate_says_what_share_was_walked(device):
    points, faces = shapes.icosphere(4)
    m = Manifold(points.to(device), faces)
    times = [1e-4, 0.1, 1e3]
    rows = m.heat_kernel([0, 5], times, walkers=64, seed=0, stderr=True)
    expected = torch.tensor([0, 2 / 3, 0], device=device).double()
    torch.testing.assert_close(rows.walked[1:], expected[1:, None].expand(2, 2), atol=0.01, rtol=0)
    torch.testing.assert_close(rows.value[2], m.heat_kernel([0, 5], times[2:])[0])  # nothing is walked at this time
    diagonal = m.hks(times[1:], at=[0], walkers=64, seed=0, stderr=True)
    torch.testing.assert_close(diagonal.walked, expected[None, 1:], atol=0.01, rtol=0)
    diffused = m.diffuse(m.points[:, 0], times, walkers=4, seed=0, stderr=True)
    torch.testing.assert_close(diffused.walked, expected, atol=0.01, rtol=0)

    value, stderr = copy = pickle.loads(pickle.dumps(rows))
    assert [torch.equal(*pair) for pair in zip((value, stderr, copy.walked), (*rows, rows.walked))] == [True] * 3


def test_the_kde_walks_all_but_the_skipped_intervals():
    m = Manifold(shapes.sphere(300), settings=Settings.paper(step=0.01, jump=0.05, eta=0.5))
    fractions = m.hks([100, 0.1], at=[0], walkers=8, seed=0, stderr=True).walked
    assert fractions[0].tolist() == pytest.approx([0.001, 1])


def test_walked_fractions_are_exact_over_any_range_of_times(device):
    times = torch.tensor([1e12, 1e-12, 1], dtype=torch.float64, device=device)
    fractions = compute_walked_fractions(times, [StoppingTimes(), StoppingTimes(mixing_time=10)])
    torch.testing.assert_close(fractions, times.new_tensor([[1, 1e-12], [1, 1], [1, 1]]), rtol=1e-14, atol=0)


@pytest.mark.parametrize("is_cloud", [pytest.param(False, marks=pytest.mark.default_compile_policy), True])
def test_stratified_walkers_have_under_half_the_variance_of_independent_ones(is_cloud, device, monkeypatch):
    points, faces = make_bumpy_sphere(4)
    m = Manifold(points.to(device), None if is_cloud else faces)

    def measure_noise():
        """Return the standard deviation of a row. With fewer than 96 rows, its sampling error would exceed 3%."""
        return (
            get_walked_value(m.heat_kernel([7] * 96, [0.06], walkers=2000, seed=0, stderr=True)).std(1) @ m.mass
        ).item()

    def draw_independent_normals(self, ordering, chart, alive, generator):
        return torch.randn(len(chart), 2, generator=generator, device=chart.device)

    stratified_noise = measure_noise()
    monkeypatch.setattr(Replicates, "draw_normals", draw_independent_normals)
    assert stratified_noise**2 < measure_noise() ** 2 / 2


@pytest.mark.parametrize("is_cloud", [False, True])
def test_standard_errors_of_stratified_walkers_match_their_scatter(is_cloud, device):
    points, faces = make_bumpy_sphere(3)
    m = Manifold(points.to(device), None if is_cloud else faces)
    rows = m.heat_kernel([7] * 30, [0.3], walkers=1000, seed=0, stderr=True)
    assert 0.85 < (get_walked_value(rows).var(1) @ m.mass / (rows.stderr.square().mean(1) @ m.mass)).sqrt() < 1.15
    diagonal = m.hks([0.3], at=[7] * 80, walkers=1000, seed=0, stderr=True)
    assert 0.75 < get_walked_value(diagonal).std() / diagonal.stderr.square().mean().sqrt() < 1.25
    first, second = (m.diffuse(m.points[:, 0], [0.3], walkers=64, seed=seed, stderr=True) for seed in (0, 1))
    assert 0.9 < (get_walked_value(first) - second.value).norm() / torch.hypot(first.stderr, second.stderr).norm() < 1.1
