"""The distribution of walkers under each configuration, and the reproducibility of a simulation."""

import math

import pytest
import torch
from helpers import fit_log_slope, make_bumpy_sphere

from torchhk import ChartSettings, Manifold, Settings, WalkSettings, shapes
from torchhk._stochastic import sde


def compute_mean_cosine(m, time, walkers=20_000):
    """Return E[X_t · X_0], which on the unit d-sphere is exp(-d t)."""
    return float((m.walk([0], [time], walkers=walkers, seed=0).positions[0, 0] @ m.points[0]).mean())


CONFIGURATIONS = {
    "default": Settings(),
    "srk": Settings(walk=WalkSettings(integrator="srk")),
    "shared charts": Settings(ChartSettings(sharing=4)),
    "jumps on the graph": Settings(walk=WalkSettings(step=0.002, jump=0.004)),
    "paper": Settings.paper(step=0.002, jump=0.01),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_every_configuration_is_brownian_on_a_sphere(name, device):
    m = Manifold(shapes.sphere(2000).to(device), settings=CONFIGURATIONS[name])
    assert compute_mean_cosine(m, 0.25) == pytest.approx(math.exp(-0.5), abs=0.015)


@pytest.mark.parametrize("walk", [WalkSettings(), WalkSettings(step=0.002, jump=0.01)], ids=["steps", "jumps"])
@pytest.mark.parametrize("mesh", ["triangles", "fitted"])
def test_walks_on_a_mesh_are_brownian(mesh, walk, device):
    points, faces = shapes.icosphere(4)
    m = Manifold(points.to(device), faces, settings=Settings(ChartSettings(mesh=mesh), walk))
    assert compute_mean_cosine(m, 0.25) == pytest.approx(math.exp(-0.5), abs=0.01)


def test_a_walk_without_drift_is_detected(monkeypatch):
    def compute_arc_length_variance():
        x = torch.linspace(-2, 2, 2001, dtype=torch.float64)
        settings = Settings.paper(step=0.001, jump=1.0, neighbours=200, flat_after=None)  # one chart, which is exact
        m = Manifold(torch.stack([x, x * x], 1), dim=1, settings=settings)
        x = m.walk([1000], [0.2], walkers=20_000, seed=0).positions[0, 0, :, 0]
        return float((x * (1 + 4 * x * x).sqrt() / 2 + (2 * x).asinh() / 4).square().mean())

    assert compute_arc_length_variance() == pytest.approx(0.4, rel=0.03)  # the arc length has variance 2t
    monkeypatch.setattr(sde.ChartMetric, "compute_ito_drift", lambda self: [torch.zeros_like(x) for x in self.u])
    assert compute_arc_length_variance() > 0.48


def test_the_bias_is_proportional_to_the_step():
    points = shapes.sphere(3000)
    steps = [0.1, 0.05, 0.025]
    manifolds = [Manifold(points, settings=Settings.paper(step=h, jump=h)) for h in steps]
    assert (
        0.7
        < fit_log_slope(steps, [abs(compute_mean_cosine(m, 0.2, 150_000) - math.exp(-0.4)) for m in manifolds])
        < 1.4
    )


def test_positions_have_the_requested_shape_dtype_and_order(device):
    m = Manifold(shapes.sphere(500).float().to(device))
    walk = m.walk([3, 7], [0.5, 0.001, 0.5], walkers=50, seed=0)
    assert (walk.positions.shape, walk.positions.dtype) == ((3, 2, 50, 3), torch.float32)
    assert walk.positions.device.type == device.type
    assert walk.paths is None
    assert walk.alive.all()
    assert torch.equal(walk.positions[0], walk.positions[2])
    assert (walk.positions[1] - m.points[[3, 7], None]).norm(dim=-1).max() < 0.25


def test_a_seed_is_reproducible_and_the_global_generator_is_unchanged(device):
    points, faces = make_bumpy_sphere()
    state = torch.get_rng_state()
    first, repeated, reseeded, unseeded = (
        Manifold(points.to(device), faces).heat_kernel([1], [0.3], method="walk", walkers=500, seed=seed)
        for seed in (4, 4, 5, None)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, reseeded)
    assert not torch.equal(first, unseeded)
    assert torch.equal(state, torch.get_rng_state())


def test_paths_start_at_the_source_and_are_continuous(device):
    points, faces = shapes.icosphere(3)
    walk = Manifold(points.to(device), faces).walk([5], [0.1, 0.5], walkers=20, seed=0, paths=True)
    assert walk.paths.shape == (len(walk.path_times), 1, 20, 3)
    torch.testing.assert_close(walk.paths[0, 0].cpu(), points[5].expand(20, 3), atol=1e-5, rtol=0)
    torch.testing.assert_close(walk.paths[-1], walk.positions[1], atol=1e-4, rtol=0)
    assert walk.paths.diff(dim=0).norm(dim=-1).max() < 6 * (2 * walk.path_times[1]).sqrt()


@pytest.mark.parametrize("is_cloud", [False, True])
def test_positions_serve_as_sources(is_cloud, device):
    points, faces = shapes.icosphere(4)
    m = Manifold(points.to(device), None if is_cloud else faces)
    sources = shapes.sphere(3, seed=5)
    start = m.walk(1.05 * sources, [1e-9], walkers=4, seed=0).positions[0].cpu()
    assert (start - sources[:, None]).norm(dim=-1).max() < 0.005
    for method in ("walk", "laplacian"):
        rows = m.heat_kernel(sources, [0.05], method=method, seed=0)
        assert ((rows.cpu() - shapes.sphere_kernel(sources, points, [0.05])).abs() @ m.mass.cpu()).max() < 0.04
        diagonal = m.hks([0.1], at=sources, method=method, seed=0)
        torch.testing.assert_close(diagonal, m.hks([0.1], at=[0, 1, 2]), rtol=0.06, atol=0)


def test_a_very_long_walk_ends_uniform_on_its_component(device):
    points, faces = shapes.icosphere(2)
    m = Manifold(torch.cat([points, 2 * points + 10]).to(device), torch.cat([faces, faces + len(points)]))
    end_positions = m.walk([0], [1e12], walkers=5000, seed=0).positions[0, 0]
    assert end_positions.norm(dim=1).max() < 1.001
    assert end_positions.mean(0).abs().max() < 0.04
    row = m.heat_kernel([0], [1e12], method="walk", seed=0)[0, 0]
    torch.testing.assert_close(row, (m.components == 0) / m.mass[: len(points)].sum(), rtol=1e-5, atol=0)


def test_walkers_do_not_cross_between_the_sides_of_a_thin_slab(device):
    points, faces = shapes.cube(21)
    m = Manifold((points * torch.tensor([1, 1, 0.002])).to(device), faces)
    source = int((points - torch.tensor([0, 0, 1])).norm(dim=1).argmin())
    end_positions = m.walk([source], [0.01], walkers=5000, seed=0).positions
    assert (end_positions[..., 2] - 0.002).abs().max() < 1e-6
    row = m.heat_kernel([source], [0.01], method="walk", seed=0)[0, 0]
    assert (row * m.mass)[m.points[:, 2] < 0].sum() < 1e-4


@pytest.mark.parametrize("show_progress", [None, True])
def test_progress_is_quiet_unless_interactive_or_requested(show_progress, capsys):
    Manifold(shapes.sphere(300), settings=Settings(progress=show_progress)).walk([0], [0.2], walkers=10)
    assert ("100%" in capsys.readouterr().err) == bool(show_progress)


def test_an_interrupted_manifold_still_works(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    m = Manifold(shapes.sphere(300))
    with monkeypatch.context() as patch:
        patch.setattr(sde.ChartMetric, "apply_root", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            m.walk([0], [0.2])
    assert torch.is_grad_enabled()
    assert torch.equal(m.walk([0], [0.2], seed=0).positions, Manifold(m.points).walk([0], [0.2], seed=0).positions)
