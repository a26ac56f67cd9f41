"""The distribution of walkers before any smoothing: on rough clouds, under the paper's settings, and at boundaries."""

import math
from functools import cache

import pytest
import scipy
import torch
from helpers import compute_l1_error, get_root_atlas, make_generator, make_sheet_with_solid, make_spiky_sphere

from torchhk import ChartSettings, Manifold, Settings, WalkSettings, shapes
from torchhk._geometry.cloud.conforming_cells import compute_polygon_sides
from torchhk._geometry.sources import Sources
from torchhk._stochastic.cuda_graph import Loop
from torchhk._stochastic.simulator import Simulator


def find_nearest_points(m, positions):
    """Return the distance from each of the [..., D] `positions` to the nearest point, and that point's index."""
    distances, indices = scipy.spatial.cKDTree(m.points.cpu()).query(positions.flatten(0, -2).cpu())
    return torch.as_tensor(distances, device=m.device), torch.as_tensor(indices, device=m.device)


def create_tube(ring_size, ring_count, jitter):
    """Return points of the unit cylinder about the z axis, with equal spacing around it and along it."""
    ring_indices, heights = (
        torch.cartesian_prod(torch.arange(ring_size), torch.arange(ring_count) - ring_count // 2).double().T
    )
    noise = jitter * torch.randn(2, len(ring_indices), generator=make_generator())
    angles = (ring_indices + heights / 2 + noise[0]) * 2 * math.pi / ring_size
    return torch.stack([angles.cos(), angles.sin(), (heights + noise[1]) * 2 * math.pi / ring_size], 1)


def test_the_sides_of_polygons():
    box = torch.tensor([[1, 0], [0, 0], [0, 0.5], [-1 / 3, 0], [0.1, 0.1], [0, -1]])  # one is absent, one redundant
    sides = compute_polygon_sides(box[None])
    torch.testing.assert_close(sides.half.norm(dim=2)[0], torch.tensor([1.5, 0, 2, 1.5, 0, 2]))
    torch.testing.assert_close(sides.wedges.sum(), torch.tensor(12.0))
    torch.testing.assert_close(sides.centroid[0], torch.tensor([-1, 0.5]))


@pytest.mark.parametrize("is_mesh", [False, True])
def test_the_mean_squared_displacement_is_4t(is_mesh, device):
    points, triangles = shapes.square(41)
    points[:, :2] += 0.004 * torch.randn(len(points), 2, generator=make_generator())
    m = Manifold(points.to(device), triangles if is_mesh else None, dim=2)
    displacements = m.walk([840], [0.001, 0.005], walkers=40_000, seed=0).positions[:, 0] - m.points[840]
    assert displacements.square().sum(2).mean(1).tolist() == pytest.approx([0.004, 0.02], rel=0.02)


def test_short_steps_on_a_rough_cloud_are_gaussian(device):
    m = Manifold(make_spiky_sphere()[0].to(device))
    sources = list(range(0, 2562, 200))
    for source in sources:
        time = 0.01 * float(m.mass[source])
        end_positions = m.walk([source], [time], walkers=4000, seed=0).positions[0, 0]
        squares = (end_positions - m.points[source]).square().sum(1) / (4 * time)
        assert float(squares.mean()) == pytest.approx(1, abs=0.1)
        assert float((squares < math.log(2)).double().mean()) == pytest.approx(0.5, abs=0.05)  # exponential
        assert (find_nearest_points(m, end_positions)[0] > 1e-4 * time**0.5).all()


@pytest.mark.parametrize("integrator", ["euler", "srk"])
@pytest.mark.slow
def test_uniform_walkers_stay_uniform_in_limbs_that_no_chart_fits(integrator, device):
    points = make_spiky_sphere()[0].to(device)
    m = Manifold(points, settings=Settings(walk=WalkSettings(integrator=integrator)))
    mass = m.mass
    limbs = points.norm(dim=1) > 1.15
    sources = torch.searchsorted(mass.cumsum(0), (torch.arange(30_000, device=device) + 0.5) * mass.sum() / 30_000)
    end_positions = m.walk(sources, [0.1, 0.2, 0.3], walkers=1, seed=0).positions
    limb_fraction = limbs[find_nearest_points(m, end_positions)[1]].double().mean()
    assert float(limb_fraction / (mass[limbs].sum() / mass.sum())) == pytest.approx(1, abs=0.03)


def test_refraction_balances_cells_of_unequal_area(device):
    """Cells of twice the area have longer facets than their neighbours, and must hold twice the walkers."""
    settings = Settings(walk=WalkSettings(step=0.001))
    m = Manifold(shapes.square(13)[0].to(device), dim=2, settings=settings)
    problem = m._inputs.discretisation.problem
    mass = problem.graph.mass
    is_heavy = torch.arange(169, device=device) % 2 == 0
    mass[is_heavy] *= 2
    sources = Sources.from_nodes(problem.domain, is_heavy.nonzero()[:, 0])
    generator = torch.Generator(device).manual_seed(0)
    ensemble = Simulator(get_root_atlas(m)).run(sources, [0.2, 0.3, 0.4], 200, generator)
    assert float(is_heavy[ensemble.chart].double().mean()) == pytest.approx(
        float(mass[is_heavy].sum() / mass.sum()), abs=0.01
    )


@pytest.mark.parametrize("integrator", ["euler", "srk"])
def test_the_ito_drift_makes_arc_length_a_martingale(integrator, device):
    """On z = x² / 2 the arc length is a martingale. Without the drift its mean would grow at the rate 0.12."""
    x, y = torch.cartesian_prod(torch.arange(-6, 7), torch.arange(-6, 7)).double().T / 2
    settings = Settings(walk=WalkSettings(integrator=integrator, step=0.0005))
    m = Manifold(torch.stack([x, y, x * x / 2], 1).to(device), normals=[[0, 0, 1]] * 169, settings=settings)
    samples = m._inputs.discretisation.samples
    source = m._inputs.discretisation.locate_sources(m.points.new_tensor([[0.12, 0, 0.12**2 / 2]]))
    simulator = Simulator(get_root_atlas(m), replicate_count=1)  # its antithetic pairs cancel the noise
    times = [0, 0.001 / samples.scale**2]
    ensemble = simulator.run(source, times, 40_000, torch.Generator(device).manual_seed(0))
    x = (ensemble.compute_positions() * samples.scale + samples.centre)[:, 0, :, 0]
    start, end = (x * (1 + x * x).sqrt() + x.asinh()) / 2
    assert abs(float((end - start).mean())) / 0.001 < 0.03


def test_the_diffusivity_along_a_thin_tube_is_exact(device):
    m = Manifold(create_tube(7, 61, 0.1).to(device), dim=2)
    sources = (m.points[:, 2].abs() < 1).nonzero()[:, 0]
    end_positions = m.walk(sources, [15.0], walkers=20_000 // len(sources), seed=0).positions[0]
    assert float((end_positions[..., 2] - m.points[sources, 2:]).square().mean()) == pytest.approx(30, rel=0.05)


def test_only_nonmanifold_regions_use_jumps(device):
    m = Manifold(make_sheet_with_solid(50, 1500).to(device), dim=2)
    is_chartless = get_root_atlas(m).polygons.is_chartless[get_root_atlas(m).domain.samples.index]
    assert is_chartless[2500:].double().mean() > 0.9
    assert not is_chartless[(m.points[:, :2] > 0.35).any(1)].any()
    sources = [2600, 15 * 51, 30 * 51]
    time = 0.01
    rows = m.heat_kernel(sources, [time], walkers=8000, seed=0, stderr=True)
    assert ((rows.value - m.heat_kernel(sources, [time])).abs() @ m.mass).max() < 0.05
    assert rows.walked.min() > 0.6
    assert find_nearest_points(m, m.walk([30 * 51], [time], seed=0).positions)[0].min() > 1e-6


SETTINGS = {
    "default": Settings(),
    "srk, long steps": Settings(walk=WalkSettings(integrator="srk", step=1.0)),
    "shared": Settings(ChartSettings(sharing=3)),
    "jumps on the graph": Settings(walk=WalkSettings(jump=0.02, step=0.005)),
    "paper": Settings.paper(),
    "paper, srk, curved": Settings.paper(integrator="srk", flat_after=None, step=1e-3),
    "paper, long steps": Settings.paper(step=0.5, jump=1.0),
    "paper, shared": Settings.paper(neighbours=15, sharing=3, step=1e-3),
}


def create_cloud(shape, device):
    return (make_spiky_sphere()[0] if shape == "spiky" else shapes.square(20)[0] * 2).to(device)


@cache
def compute_neighbourhood_radii(shape, neighbour_count, device):
    """Return the root mean square distance from each point of the cloud `shape` to its nearest neighbours."""
    points = create_cloud(shape, device)
    return torch.cdist(points, points).topk(neighbour_count, largest=False)[0].square().mean(1).sqrt()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("shape", ["spiky", "open"])
def test_no_setting_loses_a_walker(shape, name, device):
    points = create_cloud(shape, device)
    m = Manifold(points, dim=2, settings=SETTINGS[name])
    sources = points.norm(dim=1).topk(20)[1][::5]  # at the tips, or in a corner
    end_positions = m.walk(sources, [0.013, 0.05], walkers=300, seed=0).positions
    distances, index = find_nearest_points(m, end_positions)
    radii = compute_neighbourhood_radii(shape, m.settings.charts.neighbours or 16, device)
    assert (distances < 2 * radii[index]).all()
    assert (end_positions[1] - points[sources, None]).square().sum(2).mean() > 0.05


def create_disc():
    rings = [torch.polar(torch.tensor(r / 12.0), torch.arange(6 * r) * math.pi / (3 * r)) for r in range(1, 13)]
    flat = torch.view_as_real(torch.cat([torch.zeros(1), *rings])).double()
    return torch.nn.functional.pad(flat, (0, 1))


ABSORBING = {
    "mesh": lambda: (*shapes.hemisphere(3), lambda x: x[:, 2].abs(), 1e-4),
    "cloud": lambda: (create_disc(), None, lambda x: (x.norm(dim=1) - 1).abs(), 0.01),
    "curved cloud": lambda: (shapes.hemisphere(4)[0], None, lambda x: x[:, 2].abs(), 0.01),
    "curve": lambda: (
        torch.linspace(-1, 1, 60)[:, None].expand(-1, 2),
        None,
        lambda x: (x[:, 0].abs() - 1).abs(),
        1e-3,
    ),
}


@pytest.mark.parametrize("time", [0.2, 1e9])
@pytest.mark.parametrize("name", ABSORBING)
def test_absorbed_walkers_lie_on_the_boundary_and_stay_absorbed(name, time, device):
    points, faces, boundary_distance, tolerance = ABSORBING[name]()
    eager = Settings(walk=WalkSettings(compile=False))  # all are absorbed long before a compilation would pay off
    m = Manifold(points.float().to(device), faces, dim=1 if name == "curve" else 2, boundary="absorb", settings=eager)
    walk = m.walk([int(boundary_distance(points).argmax())], [time], walkers=400, seed=0)
    end_positions = walk.positions[~walk.alive]
    if time > 1:
        assert len(end_positions) == 400
    else:
        assert 0 < len(end_positions) < 400
    assert boundary_distance(end_positions).max() < tolerance
    restarted = m.walk(end_positions, [1e-4], walkers=2, seed=1)
    assert not restarted.alive.any()
    assert boundary_distance(restarted.positions.flatten(0, 2)).max() < tolerance


@pytest.fixture
def burst_lengths(monkeypatch):
    """Return a list that receives the number of launches of each burst."""
    lengths = []
    run_loop = Loop.__call__

    def count_and_run_loop(loop, state, seeds):
        lengths.append(len(seeds))
        return run_loop(loop, state, seeds)

    monkeypatch.setattr(Loop, "__call__", count_and_run_loop)
    return lengths


def test_a_dense_patch_among_far_points_keeps_to_the_budget_of_steps(burst_lengths, monkeypatch):
    monkeypatch.setattr("torchhk._stochastic.planning.MAX_STEPS", 800)
    flat = torch.rand(3040, 2, generator=make_generator()).double()
    flat[3000:] = 11 * flat[3000:] - 5
    m = Manifold(torch.nn.functional.pad(flat, (0, 1)), repair=False)
    estimate = m.heat_kernel([0], [0.03 * float(m.mass.sum())], walkers=100, seed=0, stderr=True)
    assert 200 < sum(burst_lengths) < 1600
    assert 0 < estimate.walked < 0.5


def test_a_tiny_component_does_not_multiply_the_step_count(burst_lengths):
    points, faces = shapes.icosphere(2)
    m = Manifold(torch.cat([points, 1e-4 * points + 2]), torch.cat([faces, faces + len(points)]))
    end_positions = m.walk([0, len(points)], [0.1], walkers=2000, seed=0).positions[0]
    assert sum(burst_lengths) < 500
    assert float((end_positions[0] @ points[0]).mean()) == pytest.approx(math.exp(-0.2), abs=0.02)
    assert ((end_positions[1] - 2).norm(dim=1) / 1e-4 - 1).abs().max() < 0.05
    assert (end_positions[1] - 2).mean(0).abs().max() < 5e-6


def test_a_step_without_progress_raises_an_error(monkeypatch):
    monkeypatch.setattr(Loop, "__call__", lambda self, state, seeds: state)
    monkeypatch.setattr("torchhk._stochastic.stepping.MAX_LAUNCHES_PER_INCREMENT", 10)
    with pytest.raises(RuntimeError, match="had not finished"):
        Manifold(*shapes.icosphere(1)).walk([0], [0.1], walkers=2)


def create_lidar_rings(count=3000):
    """Return noisy arcs on the ground, much farther apart than the points along them."""
    angles, ring_uniforms = torch.rand(2, count, generator=make_generator(), dtype=torch.float64)
    radii = 1.15 ** (8 * ring_uniforms).floor() + 0.006 * torch.randn(count, generator=make_generator(1))
    return torch.stack(
        [radii * angles.cos(), radii * angles.sin(), 0.003 * torch.randn(count, generator=make_generator(2))], 1
    )


def test_jumps_supply_the_conductance_of_unmatched_facets(device):
    m = Manifold(create_lidar_rings().to(device), dim=2)
    sources = m.mass.argsort()[-2000::250]
    time = 0.01 * float(m.mass.sum())
    rows = m.heat_kernel(sources, [time])
    assert get_root_atlas(m).conductance_deficit is not None
    assert compute_l1_error(m.heat_kernel(sources, [time], method="walk", seed=0), rows, m.mass).max() < 0.05
    spread = (m.walk(sources, [time], walkers=2000, seed=0).positions[0] - m.points[sources, None]).square().sum(2)
    expected = (rows[0] * torch.cdist(m.points[sources], m.points).square()) @ m.mass
    ratios = spread.mean(1) / expected  # down to 0.72 without the jumps
    assert ratios.min() > 0.85
    assert ratios.max() < 1.4


def test_only_cells_that_all_glue_keep_the_step_without_jumps():
    regular_points = shapes.square(40)[0]
    assert get_root_atlas(Manifold(regular_points)).tables.jumps is None
    is_crumpled = (regular_points[:, 0] - 0.5).abs() + (regular_points[:, 1] - 0.5).abs() < 0.06
    shifts = 0.02 * torch.randn(regular_points.shape, generator=make_generator()) * is_crumpled[:, None]
    assert get_root_atlas(Manifold(regular_points + shifts)).tables.jumps is not None


def test_a_point_straight_above_another_isolates_no_cell(device):
    ground = shapes.square(30)[0]
    m = Manifold(torch.cat([ground, ground[465] + torch.tensor([[0, 0, 0.01], [0, 0, -0.01]])]).to(device), dim=2)
    spread = (m.walk([700], [0.005], walkers=2000, seed=0).positions - m.points[700]).square().sum(-1)
    assert float(spread.mean()) == pytest.approx(0.02, rel=0.15)
    assert m.stiffness.values().isfinite().all()
    assert get_root_atlas(m).cells.weights.max() < 1e6


def test_estimates_follow_the_graph_where_heat_meets_a_fin(device, capsys):
    points, faces = shapes.square(25)
    fin = points[:, [2, 1, 0]] + torch.tensor([0.5, 0, 0])
    on_edge = points[:, 0] == 0
    index = torch.where(on_edge, torch.cdist(fin, points).argmin(1), len(points) + torch.arange(len(points)))
    m = Manifold(torch.cat([points, fin]).to(device), torch.cat([faces, index[faces]]))
    near, far = torch.cdist(points.new_tensor([[0.42, 0.5, 0], [0, 0.5, 0]]), points).argmin(1).tolist()
    rows = m.heat_kernel([near], [0.01], method="walk", seed=0)
    assert compute_l1_error(rows, m.heat_kernel([near], [0.01]), m.mass) < 0.03
    for source, expects_jumps in ((near, True), (far, False)):
        m.explain([source], [0.01], method="walk")
        assert ("jumps" in capsys.readouterr().out) == expects_jumps
