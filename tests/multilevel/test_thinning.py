"""A dense cloud is thinned before its cells are built, and gives the results of all its points."""

import math
from functools import cache

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_generator, make_rotation

from torchhk import ChartSettings, Manifold, Settings, shapes
from torchhk._geometry.search.neighbours import NeighbourSearch
from torchhk._heat.thinned import HANDOVER_TIME_RATIOS
from torchhk._multilevel.thinning import estimate_sampling, thin_cloud

POINT_COUNT = 12_000
SPHERE = shapes.sphere(POINT_COUNT)
SPHERE_SPACING = math.sqrt(4 * math.pi / POINT_COUNT)
SPHERE_TIME = 0.7  # which the thinned sphere resolves


@pytest.fixture(autouse=True)
def _thin_small_clouds(monkeypatch):
    monkeypatch.setattr("torchhk._heat.thinned.MIN_THINNED_POINTS", 1000)


def sample_square(count):
    return torch.rand(count, 2, generator=make_generator(), dtype=torch.float64)


def get_root(manifold):
    return manifold._inputs.discretisation


def count_retained_points(manifold):
    thinned = get_root(manifold).cache.get("thinned cloud")
    return len(manifold) if thinned is None else len(thinned.thinning.retained)


def compute_sphere_error(rows, sources, time):
    expected = shapes.sphere_kernel(SPHERE[sources], SPHERE, [time])
    return float((rows[..., :POINT_COUNT] - expected).abs().mean(-1).max()) * 4 * math.pi


@cache
def get_sphere():
    return Manifold(SPHERE)


def test_a_sphere_is_solved_without_the_cells_of_all_points(device):
    manifold = Manifold(SPHERE.to(device))
    rows = manifold.heat_kernel([0, 1], [SPHERE_TIME])
    assert compute_sphere_error(rows.cpu(), [0, 1], SPHERE_TIME) < 0.005
    assert count_retained_points(manifold) < POINT_COUNT / 10
    assert get_root(manifold).is_pending("geometry")
    block = manifold.heat_kernel([0, 1], [SPHERE_TIME], at=[5, 6, 7])
    torch.testing.assert_close(block, rows[..., 5:8], rtol=0, atol=0.01 * float(rows.max()))


def test_rows_agree_on_both_sides_of_the_size_threshold(monkeypatch):
    thinned_rows = get_sphere().heat_kernel([0, 1], [SPHERE_TIME])
    monkeypatch.setattr("torchhk._heat.thinned.MIN_THINNED_POINTS", POINT_COUNT + 1)
    rows = get_sphere().heat_kernel([0, 1], [SPHERE_TIME])
    assert 0 < float(((thinned_rows - rows).abs() @ get_sphere().mass).max()) < 0.005


def test_thinning_stays_on_the_device():
    with emulate_gpu():
        rows = Manifold(SPHERE[:4000].clone()).heat_kernel([0], [2.0])
    assert float(rows.mean()) == pytest.approx(1 / (4 * math.pi), rel=0.01)


def test_walks_use_the_thinned_cloud(capsys):
    estimate = get_sphere().heat_kernel([0], [SPHERE_TIME], walkers=2048, seed=0, stderr=True)
    assert compute_sphere_error(estimate.value, [0], SPHERE_TIME) < 0.05
    assert estimate.stderr.shape == estimate.value.shape
    get_sphere().explain([0], [SPHERE_TIME], method="walk")
    assert f"on {count_retained_points(get_sphere())} of the points" in capsys.readouterr().out


def test_signatures_use_the_thinned_cloud_if_it_resolves_the_automatic_times(monkeypatch):
    manifold = Manifold(SPHERE)
    monkeypatch.setattr("torchhk._heat.thinned.SHORTEST_AUTOMATIC_TIME", 0.05)
    signatures = manifold.hks([SPHERE_TIME])
    expected = shapes.sphere_kernel(SPHERE[:1], SPHERE[:1], [SPHERE_TIME])[0].expand(POINT_COUNT, 1)
    torch.testing.assert_close(signatures, expected, rtol=0.01, atol=0)
    torch.testing.assert_close(manifold.hks([SPHERE_TIME], at=[7, 3]), signatures[[7, 3]])
    assert get_root(manifold).is_pending("geometry")


def test_rows_are_continuous_in_the_time_and_have_its_gradient():
    manifold = get_sphere()
    root = get_root(manifold)
    time_unit = estimate_sampling(root.cloud_search).seed_spacing ** 2 * root.units.time
    start, end = (ratio * time_unit for ratio in HANDOVER_TIME_RATIOS)
    times = torch.tensor([start, (start + end) / 2, end], dtype=torch.float64, requires_grad=True)
    step = 1e-4 * start
    earlier, later = manifold.heat_kernel([0], torch.cat([times - step, times + step]).detach())[:, 0, 0].view(2, 3)
    (slopes,) = torch.autograd.grad(manifold.heat_kernel([0], times)[:, 0, 0].sum(), times)
    torch.testing.assert_close(slopes, (later - earlier) / (2 * step), rtol=2e-3, atol=0)


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_a_gap_and_its_bridge_keep_their_cells(boundary, monkeypatch):
    # Much of so small a cloud is near its boundary.
    monkeypatch.setattr("torchhk._multilevel.thinning.MAX_RETAINED_FRACTION", 0.6)
    points = sample_square(16_000)
    x, y = (points - 0.5).abs().T * math.sqrt(len(points))
    points = points[(x > 3) | (y < 3)]
    manifold = Manifold(points, dim=2, boundary=boundary)
    sources = torch.cdist(points.new_tensor([[0.42, 0.5], [0.3, 0.3]]), points).argmin(1)
    rows = manifold.heat_kernel(sources, [0.035])
    assert count_retained_points(manifold) < 0.6 * len(points)
    expected = manifold.heat_kernel(sources, [0.035], method="laplacian")
    assert float(((rows - expected).abs() @ manifold.mass).max()) < 0.007


@pytest.mark.parametrize(("distance", "has_normals"), [(1.5, False), (0.25, True)])
def test_all_points_of_two_close_sheets_are_retained(distance, has_normals):
    is_covered = SPHERE[:, 2] > 0.9
    points = torch.cat([SPHERE, (1 + distance * SPHERE_SPACING) * SPHERE[is_covered] * SPHERE.new_tensor([-1, 1, 1])])
    normals = torch.nn.functional.normalize(points, dim=1)
    normals[POINT_COUNT:] *= -1
    thinning = thin_cloud(NeighbourSearch(points), normals if has_normals else None)
    assert torch.isin((points[:, 2] > 0.95).nonzero(), thinning.retained).all()
    assert len(thinning.retained) < len(points) / 4


def test_damage_is_repaired_and_a_small_part_is_kept():
    outliers = 4 * torch.rand(40, 3, generator=make_generator(), dtype=torch.float64) - 2
    satellite = 0.06 * shapes.sphere(60) + torch.tensor([0, 0, 1.15])
    points = torch.cat([SPHERE, SPHERE[:50], torch.nan * SPHERE[:1], outliers, satellite])
    manifold = Manifold(points)
    rows = manifold.heat_kernel([0, len(points) - 1], [SPHERE_TIME])
    assert count_retained_points(manifold) < POINT_COUNT / 4
    assert compute_sphere_error(rows[:, :1], [0], SPHERE_TIME) < 0.01
    assert torch.equal(rows[..., POINT_COUNT : POINT_COUNT + 50], rows[..., :50])
    assert float(rows[0, 1, -1]) == pytest.approx(1 / (4 * math.pi * 0.06**2), rel=0.1)


def test_thinned_rows_are_invariant():
    points = SPHERE * torch.tensor([1, 0.8, 0.5])
    order = torch.randperm(POINT_COUNT, generator=make_generator())
    moved = torch.nn.functional.pad(3 * points[order] @ make_rotation(1, 3) + 2, (0, 2))
    expected = Manifold(points).heat_kernel(order[:2], [SPHERE_TIME])[..., order]
    torch.testing.assert_close(9 * Manifold(moved).heat_kernel([0, 1], [9 * SPHERE_TIME]), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"potential": 1.0}, {"boundary": SPHERE[:, 0] > 0.9}, {"settings": Settings(ChartSettings(coarsen=False))}],
    ids=["potential", "mask", "coarsen=False"],
)
def test_conditions_at_points_and_settings_prevent_thinning(options, capsys):
    Manifold(
        SPHERE[:3000], **{name: value[:3000] if name == "boundary" else value for name, value in options.items()}
    ).explain([0], [4.0])
    assert "all 3,000 nodes" in capsys.readouterr().out
