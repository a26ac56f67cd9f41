"""Paired and continued walks, drifts, exit times and bridges."""

import copy
import math
from functools import cache

import numpy as np
import pytest
import scipy
import torch
from helpers import make_generator

from torchhk import Manifold, Settings, WalkSettings, shapes
from torchhk._heat import log_kernel
from torchhk._stochastic import bridges
from torchhk._stochastic import drift as drift_module
from torchhk._stochastic.atlas import jump, triangle

EAGER = Settings(walk=WalkSettings(compile=False))
LONG_STEPS = Settings(walk=WalkSettings(step=0.002, compile=False))


@cache
def get_sphere(kind, device="cpu"):
    points, faces = shapes.icosphere(3)
    arguments = {
        "mesh": (points, faces, {}),
        "cloud": (shapes.sphere(1000), None, {}),
        "wide": (torch.cat([points, 0 * points], 1), faces, {}),
        "circle": (shapes.sphere(300, 1), None, {}),
        "masked": (points, faces, {"boundary": points[:, 0] < -0.999}),
    }
    points, faces, options = arguments[kind]
    return Manifold(points.to(device), faces, settings=EAGER, **options)


def create_disc(rings, mesh=True, device="cpu"):
    counts = torch.arange(rings + 1)
    radii = counts.repeat_interleave((6 * counts).clamp(min=1)).double()
    angles = torch.arange(len(radii)) * math.pi / (3 * radii.clamp(min=1))
    points = torch.view_as_real(torch.polar(radii / rings, angles))
    faces = scipy.spatial.Delaunay(points).simplices if mesh else None
    return Manifold(points.to(device), faces, boundary="absorb", settings=EAGER)


def compute_cosines(m, sources, positions):
    return (torch.nn.functional.normalize(positions, dim=-1) * m.points[sources, None]).sum(-1).cpu()


def compute_histogram_error(samples, grid, weights, bins=8):
    """Return the L1 distance between scalar `samples` and `weights` on an ascending `grid`, in equal-weight bins."""
    edges = grid[torch.searchsorted(weights.cumsum(0) / weights.sum(), torch.arange(1, bins) / bins)]
    fractions = torch.bucketize(samples.cpu().contiguous(), edges).bincount(minlength=bins) / len(samples)
    return float((fractions - 1 / bins).abs().sum())


@pytest.mark.parametrize("kind", ["mesh", "cloud", "decimated", "paper"])
def test_each_source_walks_for_its_paired_time(kind, device):
    settings = Settings.paper(step=0.002, jump=0.01, flat_after=None) if kind == "paper" else EAGER
    settings = Settings(settings.charts, WalkSettings(**vars(settings.walk) | {"compile": False}))
    is_large = kind in ("decimated", "paper")
    m = Manifold(shapes.sphere(4000).to(device), settings=settings) if is_large else get_sphere(kind, device)
    sources = torch.randint(len(m), (6000,), generator=make_generator(1))
    durations = torch.tensor([0.02, 0.4, 0.1])
    walk = m.walk(sources, durations.repeat(2000), walkers=1, paired=True, seed=0)
    assert (walk.positions.shape, walk.alive.shape, walk.exit_times.shape) == ((6000, 1, 3), (6000, 1), (6000, 1))
    depths = 1 - compute_cosines(m, sources, walk.positions).view(-1, 3).mean(0)
    torch.testing.assert_close(depths.float(), 1 - (-2 * durations).exp(), rtol=0.07, atol=0)
    assert len(walk._state.chunks) == (2 if kind == "decimated" else 1)
    assert (walk.read(m.points) - walk.positions).norm(dim=-1).mean() < 0.06


def test_paired_walks_start_at_their_positions():
    m = get_sphere("mesh")
    positions = m.walk([0], [1.0], walkers=500, seed=0).positions[0, 0]
    torch.testing.assert_close(
        m.walk(positions, 1e-16, walkers=1, paired=True).positions[:, 0], positions, atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="farther from the shape"):
        m.walk(positions + 9, 0.1, paired=True)


def test_a_paired_time_may_be_very_short_or_very_long():
    m = get_sphere("mesh")
    short, long = compute_cosines(m, [0, 0], m.walk([0, 0], [1e-10, 1e12], walkers=3000, paired=True, seed=0).positions)
    assert float((1 - short).mean()) == pytest.approx(2e-10, rel=0.1)
    assert abs(float(long.mean())) < 0.04


@pytest.mark.parametrize("kind", ["mesh", "cloud"])
def test_a_walk_continues_without_a_search_and_with_the_same_seed(kind, device, monkeypatch):
    m = get_sphere(kind, device)
    walk = m.walk([3], [0.04, 0.01], walkers=3000, seed=0)
    monkeypatch.setattr(type(m._inputs.discretisation), "locate_sources", None)
    assert torch.equal(m.walk(walk, [0.1], seed=1).positions, m.walk(walk, [0.1], seed=1).positions)
    for _ in range(4):
        walk = m.walk(walk, 0.04, seed=0, paired=True)
    assert float(compute_cosines(m, [3], walk.positions).mean()) == pytest.approx(math.exp(-0.4), abs=0.015)


def test_a_continued_walk_keeps_its_weights_exits_and_clock():
    shape = create_disc(5)
    drift_times = []

    def record_times(positions, times):
        drift_times.append(times)
        return 0 * positions

    m = Manifold(
        shape.points, shape.faces, boundary="absorb", potential=torch.full((len(shape),), 2.0), settings=LONG_STEPS
    )
    first = m.walk([0, 3], [0.1, 0.2], walkers=200, paired=True, seed=0)
    later = m.walk(first, [0.1], seed=0, drift=record_times)
    assert drift_times[0].unique().tolist() == pytest.approx([0.1, 0.2])
    totals = torch.tensor([[0.2], [0.3]], dtype=torch.float64)
    torch.testing.assert_close(later.weights[0], (-2 * totals).exp() * later.alive[0], rtol=1e-4, atol=0)
    assert torch.equal(later.exit_times[~first.alive], first.exit_times[~first.alive])
    assert torch.equal(later.exit_times > totals - 0.1 + 1e-9, first.alive)
    assert torch.equal(later.exit_times.isinf(), later.alive[0])


def test_a_field_is_interpolated_at_the_walkers(device):
    points, faces = shapes.icosphere(2)
    soup = (3 * points[faces].flatten(0, 1) + 1).to(device)
    m = Manifold(soup, torch.arange(len(soup)).view(-1, 3))
    walk = m.walk([0, 7], [0.5, 0.1], walkers=9, seed=0)
    values = soup.clone().requires_grad_()
    torch.testing.assert_close(walk.read(values), walk.positions)
    assert float(torch.autograd.grad(walk.read(values[:, 0]).mean(), values)[0].sum()) == pytest.approx(1)


def compute_equilibrium_error(m, drift_scale=1):
    """Return the L1 error from p ∝ exp(4x + 3x²) on a sphere, where x is the first coordinate."""

    def drift(positions, times):
        return drift_scale * torch.nn.functional.pad(4 + 6 * positions[:, :1], (0, positions.shape[1] - 1))

    ends = m.walk([int(m.points[:, 0].argmax())], [0.4], walkers=8000, seed=0, drift=drift).positions[0, 0]
    angles = torch.linspace(math.pi, 0, 2000, dtype=torch.float64)
    weights = (4 * angles.cos() + 3 * angles.cos() ** 2).exp() * angles.sin().abs() ** (m.dim - 1)
    return compute_histogram_error(ends[:, 0] / ends.norm(dim=1), angles.cos(), weights)


@pytest.mark.parametrize("kind", ["mesh", "wide", "cloud", "circle"])
def test_the_gradient_of_log_p_has_the_equilibrium_p(kind, device):
    assert compute_equilibrium_error(get_sphere(kind, device)) < 0.05


def test_a_drift_of_the_wrong_size_or_rarely_evaluated_is_detected(monkeypatch):
    assert compute_equilibrium_error(get_sphere("mesh"), 2**-0.5) > 0.15
    loose_limits = {
        "ERROR_TOLERANCE": 1e9,
        "MAX_INTERVAL": 1,
        "MIN_DRIFT_CALLS": 1,
        "MAX_ELAPSED_FRACTION": 1,
        "MAX_MEDIAN_DISPLACEMENT": 9,
    }
    for name, value in loose_limits.items():
        monkeypatch.setattr(drift_module, name, value)
    assert compute_equilibrium_error(get_sphere("mesh")) > 0.1


def test_a_drift_biases_jump_rates(monkeypatch):
    m = get_sphere("masked")

    def compute_mean_depth():
        force = m.points.new_tensor([20, 0, 0])
        walk = m.walk(
            [int(m.points[:, 0].argmax())], [0.2], walkers=4000, seed=0, drift=lambda x, t: force.expand_as(x)
        )
        return float(1 - walk.positions[..., 0].mean())

    weights = m.mass * (20 * m.points[:, 0]).exp()
    assert compute_mean_depth() == pytest.approx(float(weights @ (1 - m.points[:, 0]) / weights.sum()), rel=0.05)
    monkeypatch.setattr(jump, "compute_jump_rate_factor", torch.ones_like)
    assert compute_mean_depth() > 0.2


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_a_drift_is_in_the_users_units_and_loses_its_normal_part(scale):
    points, faces = shapes.square(9)
    m = Manifold(scale * (points + 3), faces, settings=EAGER)
    end_time = 0.002 * scale**2

    def drift(positions, times):
        return (times / end_time)[:, None] * positions.new_tensor([200, 0, 1e5]) / scale

    displacements = (
        m.walk([40, 40], [end_time, end_time / 2], walkers=2000, seed=0, paired=True, drift=drift).positions
        - m.points[40]
    )
    expected = torch.tensor([[0.2, 0, 0], [0.05, 0, 0]], dtype=torch.float64)
    torch.testing.assert_close(displacements.mean(1) / scale, expected, atol=0.005, rtol=0)


def test_a_drift_may_be_a_network_or_use_autograd():
    class Network(torch.nn.Linear):
        def forward(self, positions, times):
            return super().forward(positions)

    def compute_drift_by_autograd(positions, times):
        return torch.autograd.grad(positions.requires_grad_()[:, 0].sum(), positions)[0]

    m = get_sphere("mesh")
    network = Network(3, 3)
    network.load_state_dict({"weight": torch.zeros(3, 3), "bias": torch.eye(3)[0]})
    first, second = (
        m.walk([0], [0.1], walkers=5, seed=0, drift=f).positions for f in (network, compute_drift_by_autograd)
    )
    assert torch.equal(first, second)
    assert not first.requires_grad


def compute_mean_exit_time(m, **options):
    return float(m.walk([0], [100.0], walkers=20_000, seed=0, **options).exit_times.mean())


@pytest.mark.parametrize("mesh", [True, False])
def test_the_mean_exit_time_from_the_centre_of_a_disc_is_a_quarter(mesh, device):
    assert compute_mean_exit_time(create_disc(10 if mesh else 20, mesh, device)) == pytest.approx(0.25, rel=0.02)


def test_exits_seen_only_at_the_steps_are_detected(monkeypatch):
    def create_disc_with_long_steps():
        shape = create_disc(5)
        return Manifold(shape.points, shape.faces, boundary="absorb", settings=LONG_STEPS)

    assert compute_mean_exit_time(create_disc_with_long_steps()) == pytest.approx(0.25, rel=0.02)
    monkeypatch.setattr(triangle, "BOUNDARY_SHIFT", 0)
    assert compute_mean_exit_time(create_disc_with_long_steps()) > 0.26


def test_exit_times_of_a_graph_are_exact_and_agree_with_alive():
    m = Manifold.from_graph([[0.0, 3.0], [3.0, 0.0]], boundary=torch.tensor([False, True]))
    walk = m.walk([0, 1], [20.0, 0.2], walkers=20_000, seed=0)
    assert walk.exit_times.mean(1).tolist() == pytest.approx([1 / 3, 0], rel=0.02)
    assert torch.equal(walk.exit_times > 0.2, walk.alive[1])
    assert get_sphere("mesh").walk([0], [0.1], walkers=2).exit_times.isinf().all()


def compute_bridge_errors(m, angle, duration, walkers=2500):
    """Return the L1 error of the midpoint's polar angle, and that of the lateral correlation between t/3 and 2t/3."""
    ends = m.points.new_tensor([[1, 0, 0], [math.cos(angle), math.sin(angle), 0]]).cpu()
    times = [duration / 3, duration / 2, 2 * duration / 3]
    early, middle, late = m.bridge(ends[:1], ends[1:], duration, times, walkers=walkers, seed=0).positions[:, 0].cpu()
    angles = torch.linspace(0.001, 3.14, 700).double()
    azimuths = torch.linspace(0, math.pi, 80).double()[:, None]
    grid = torch.stack([angles.cos() + 0 * azimuths, angles.sin() * azimuths.cos(), angles.sin() * azimuths.sin()], 2)
    source_logs = shapes.log_sphere_kernel(ends[:1], grid[0], duration / 2)  # the same at every azimuth
    target_logs = np.interp((grid @ ends[1]).clamp(-1, 1).acos(), angles, source_logs)  # a function of the angle
    weights = (source_logs + torch.as_tensor(target_logs)).exp().sum(0) * angles.sin()
    error = compute_histogram_error((middle[:, 0] / middle.norm(dim=1)).acos(), angles, weights, 4)
    return error, abs(float(torch.corrcoef(torch.stack([early[:, 2], late[:, 2]]))[0, 1]) - 0.5)


@pytest.mark.parametrize(("kind", "angle", "duration"), [("cloud", 0.5, 0.2), ("mesh", 1.2, 0.02)])
def test_a_bridge_has_the_law_of_one(kind, angle, duration, monkeypatch):
    monkeypatch.setattr(log_kernel, "MAX_BASIS_FUNCTIONS", 400)  # fewer modes are quicker to find
    assert max(compute_bridge_errors(get_sphere(kind), angle, duration, 1500)) < 0.08


def test_a_bridge_with_half_its_drift_is_detected(monkeypatch):
    original_log_kernel = bridges.compute_log_kernel
    monkeypatch.setattr(bridges, "compute_log_kernel", lambda *arguments: original_log_kernel(*arguments) / 2)
    assert compute_bridge_errors(get_sphere("cloud"), 1.2, 0.1, 300)[0] > 0.3


def test_a_bridge_has_its_endpoints_and_avoids_an_absorbing_boundary(device, monkeypatch):
    m = create_disc(8, False, device)
    walks = []
    original_walk = bridges.simulate_walk

    def record_walk(*arguments):
        walks.append(original_walk(*arguments))
        return walks[-1]

    monkeypatch.setattr(bridges, "simulate_walk", record_walk)
    bridge = m.bridge([130, 140], [150], 0.3, [0.3, 0.15, 0], walkers=400, seed=0)
    torch.testing.assert_close(bridge.positions[2, :, 0], m.points[[130, 140]])
    torch.testing.assert_close(bridge.positions[0, :, 0], m.points[[150, 150]])
    rows = m.heat_kernel([130, 140, 150], [0.15])[0]
    probabilities = rows[:2] * rows[2] * m.mass
    radii = bridge.positions[1].norm(dim=-1)
    torch.testing.assert_close(
        radii.mean(1), probabilities @ m.points.norm(dim=1) / probabilities.sum(1), atol=0.03, rtol=0
    )
    assert len(walks) > 1
    assert sum(int(attempt.alive.sum()) for attempt in walks) == 800


def run_short_walk(m, **options):
    return m.walk([0, 1], [0.01], walkers=2, **options)


def create_two_circles():
    return Manifold(torch.cat([shapes.sphere(100, 1), shapes.sphere(100, 1) + 5]))


GRAPH = [[0.0, 1.0], [1.0, 0.0]]
INVALID_CALLS = {
    "one time for each of the 3 sources, got 2": lambda m: m.walk([0, 1, 2], [0.1, 0.2], paired=True),
    "cannot keep them": lambda m: run_short_walk(m, paired=True, paths=True),
    "drift must be a function": lambda m: run_short_walk(m, drift=m.points),
    "a vector for each position": lambda m: run_short_walk(m, drift=lambda x, t: t),
    "drift must be finite": lambda m: run_short_walk(m, drift=lambda x, t: x / 0),
    "check its units": lambda m: run_short_walk(m, drift=lambda x, t: 1e30 * x.roll(1, 1)),
    "evaluations of `drift`; use times <= ": lambda m: m.walk([0], [1e9], drift=lambda x, t: x),
    "no drift": lambda m: run_short_walk(Manifold.from_graph(GRAPH), drift=lambda x, t: x),
    "another manifold": lambda m: get_sphere("mesh").walk(run_short_walk(m), [0.1]),
    "its 2 walkers": lambda m: m.walk(run_short_walk(m), [0.1], walkers=3),
    "copied": lambda m: copy.deepcopy(run_short_walk(m)).read(m.mass),
    "values must have shape": lambda m: run_short_walk(m).read([1.0]),
    "walk is not differentiable": lambda m: m.walk(run_short_walk(m), torch.ones(1, requires_grad=True)),
    "at most the duration": lambda m: m.bridge([0], [1], 0.1, [0.2]),
    "duration must be positive": lambda m: m.bridge([0], [1], 0, [0]),
    "duration must be one number": lambda m: m.bridge([0], [1], [1, 2], [0]),
    "as many, or one": lambda m: m.bridge([0, 1], [1, 2, 3], 0.1, [0.05]),
    "bridge is not differentiable": lambda m: m.bridge([0], [1], torch.ones(1, requires_grad=True), [0.5]),
    "different components": lambda m: create_two_circles().bridge([0], [150], 0.1, [0.05]),
    "no bridges": lambda m: Manifold.from_graph(GRAPH).bridge([0], [1], 1, [0.5]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_invalid_call_raises_a_specific_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message](get_sphere("cloud"))
