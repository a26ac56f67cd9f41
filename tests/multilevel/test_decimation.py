"""Dense clouds and meshes are decimated for walks, so that the step count does not grow with the sampling density."""

import pytest
import torch
from helpers import (
    compute_l1_error,
    compute_rms_error,
    count_walk_nodes,
    get_walked_value,
    make_generator,
    make_rotation,
)

from torchhk import ChartSettings, Manifold, Settings, shapes
from torchhk._heat.request import plan_tasks
from torchhk._stochastic.cuda_graph import Loop


@pytest.mark.default_compile_policy
def test_a_dense_cloud_is_coarsened_without_losing_accuracy(device):
    points = shapes.sphere(60_000)
    manifold = Manifold(points.to(device))
    times = [0.025, 0.1]
    expected = shapes.sphere_kernel(points[:2], points, times)
    mass = torch.full((len(points),), 4 * torch.pi / len(points))
    assert count_walk_nodes(manifold, [0], times) < 0.4 * len(manifold)
    assert compute_l1_error(manifold.heat_kernel([0, 1], times), expected, mass).max() < 0.015
    assert (
        compute_l1_error(
            get_walked_value(manifold.heat_kernel([0, 1], times, seed=0, stderr=True)), expected, mass
        ).max()
        < 0.05
    )
    assert compute_rms_error(manifold.hks(times, at=[0, 1, 2], method="walk", seed=0), expected[:, 0, 0]).max() < 0.05
    end_positions = manifold.walk([0], times, walkers=100, seed=0).positions
    assert (end_positions.norm(dim=-1) - 1).abs().max() < 0.004
    assert len(end_positions[0, 0].unique(dim=0)) == 100  # The walkers are not snapped to coarse nodes.


@pytest.mark.parametrize(("dim", "ambient_dim"), [(1, 2), (1, 30), (2, 30)])
def test_curves_and_wide_clouds_have_outlines_too(dim, ambient_dim, device):
    sphere = shapes.sphere(6000, dim)
    manifold = Manifold((sphere if ambient_dim == 2 else shapes.embed(sphere, ambient_dim)).to(device))
    times = [0.3]
    rows = get_walked_value(manifold.heat_kernel([0, 1], times, seed=0, stderr=True))
    assert count_walk_nodes(manifold, [0], times) < 0.3 * len(manifold)
    assert compute_l1_error(rows, shapes.sphere_kernel(sphere[:2], sphere, times), manifold.mass).max() < 0.04


@pytest.mark.parametrize("gap", [0.008, 0.024])
def test_coarsening_keeps_the_two_sides_of_a_thin_plate_apart(gap, device):
    sheet = shapes.square(166)[0]
    points = torch.cat([sheet, sheet + torch.tensor([0.002, 0.004, -gap])]) @ make_rotation(2)
    normals = (
        torch.stack([make_rotation(2)[2], -make_rotation(2)[2]]).repeat_interleave(len(sheet), 0)
        if gap < 0.02
        else None
    )
    source = 83 * 167
    row = Manifold(points.to(device), normals=normals).heat_kernel([source], [0.03])[0, 0].cpu()
    assert row[len(sheet) :].max() < 1e-3
    assert (row[: len(sheet)] - shapes.square_kernel(sheet[source], sheet, [0.03])).abs().mean() < 0.02


@pytest.mark.default_compile_policy
def test_a_dense_mesh_is_coarsened_without_losing_accuracy(device):
    points, faces = shapes.creature(subdivisions=6)
    points = torch.cat([points[:1] + 0.01, points])  # an unreferenced vertex shifts the numbering
    manifold = Manifold(points.to(device), faces + 1)
    times = [0.035, 0.1]
    sources = [0, 77, int(points.norm(dim=1).argmax())]  # the last is the tip of a limb
    for locations in (sources, points[faces[[5, 9000]] + 1].mean(1)):
        rows = get_walked_value(manifold.heat_kernel(locations, times, seed=0, stderr=True))
        assert count_walk_nodes(manifold, locations, times) < 0.6 * len(points)
        assert compute_l1_error(rows, manifold.heat_kernel(locations, times), manifold.mass).max() < 0.04
        torch.testing.assert_close(rows @ manifold.mass, torch.ones_like(rows[..., 0]))
    diagonal = manifold.hks(times, at=sources, method="walk", walkers=20_000, seed=0)
    torch.testing.assert_close(diagonal, manifold.hks(times, at=sources), rtol=0.04, atol=0)


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
@pytest.mark.slow
def test_a_coarsened_mesh_keeps_its_boundary(boundary, device):
    points, faces = shapes.square(241)
    manifold = Manifold(points.to(device), faces, boundary=boundary)
    sources = [12 * 241 + 120, 24 * 242]
    rows = manifold.heat_kernel(sources, [0.01], method="walk", seed=0)
    expected = shapes.square_kernel(points[sources], points, [0.01], boundary)
    assert count_walk_nodes(manifold, sources, [0.01]) < len(manifold)
    assert compute_l1_error(rows, expected, manifold.mass).max() < 0.04
    torch.testing.assert_close(rows @ manifold.mass, expected.to(device) @ manifold.mass, rtol=0.02, atol=0)


def test_a_coarsened_closed_mesh_has_no_boundary_and_its_close_sides_stay_apart(device):
    points, faces = shapes.cube(74)
    points = points * torch.tensor([1, 1, 0.0005])
    source = int((points - torch.tensor([0, 0, 1])).norm(dim=1).argmin())
    manifold = Manifold(points.to(device), faces, boundary="absorb")
    row = manifold.heat_kernel([source], [0.03], method="walk", seed=0)[0, 0]
    assert (row * manifold.mass)[manifold.points[:, 2] < 0].sum() < 1e-3
    assert manifold.walk([source], [0.3], walkers=8, seed=0).alive.all()
    assert count_walk_nodes(manifold, [source], [0.3], "walk") < len(manifold)


def test_faces_of_any_orientation_are_walked_correctly():
    points, faces = shapes.icosphere(6)
    faces = torch.where(torch.rand(len(faces), 1, generator=make_generator()) < 0.1, faces.flip(1), faces)
    manifold = Manifold(points, faces)
    assert (
        compute_l1_error(
            manifold.heat_kernel([0], [0.03], method="walk", seed=0),
            shapes.sphere_kernel(points[0], points, [0.03]),
            manifold.mass,
        )
        < 0.04
    )


def test_coarsening_can_be_turned_off():
    manifold = Manifold(*shapes.cube(80), settings=Settings(ChartSettings(coarsen=False)))
    assert (manifold.walk([0], [0.05], walkers=100, seed=0).positions.abs().amax(-1) - 1).abs().max() < 1e-9


@pytest.mark.parametrize("is_cloud", [False, True])
@pytest.mark.parametrize("method_name", ["walk", "heat_kernel"])
@pytest.mark.slow
def test_four_times_the_points_take_no_more_steps(method_name, is_cloud, monkeypatch):
    step_counts = []
    original_call = Loop.__call__

    def count_steps(self, state, step_seeds):
        step_counts[-1] += len(step_seeds) * len(state.chart)
        return original_call(self, state, step_seeds)

    monkeypatch.setattr(Loop, "__call__", count_steps)
    for size in (120, 240):
        points, faces = shapes.cube(size)
        step_counts.append(0)
        manifold = Manifold(points / points.norm(dim=1, keepdim=True), None if is_cloud else faces)
        getattr(manifold, method_name)([0], [0.05], walkers=2000, seed=0)
    assert 0 < step_counts[1] < 1.3 * step_counts[0]


@pytest.mark.slow
def test_a_thin_rod_and_a_tiny_component_survive_decimation():
    sphere, faces = shapes.icosphere(6)
    part_points, part_faces = shapes.cube(9)
    thin_rod = (part_points * torch.tensor([0.05, 4e-4, 4e-4])) @ make_rotation(0) + torch.tensor([1.06, 0, 0])
    points = torch.cat([sphere, thin_rod, 1e-3 * part_points + torch.tensor([0, 1.01, 0])])
    manifold = Manifold(
        points, torch.cat([faces, part_faces + len(sphere), part_faces + len(sphere) + len(part_points)])
    )
    sources = [len(sphere), len(points) - 1]
    rows = manifold.heat_kernel(sources, [0.1], method="walk", walkers=100, seed=0)
    assert count_walk_nodes(manifold, sources, [0.1]) < len(manifold)
    assert compute_l1_error(rows, manifold.heat_kernel(sources, [0.1]), manifold.mass).max() < 0.02


@pytest.mark.parametrize("width", [0.04, 0.015])
def test_a_thin_part_keeps_its_area_and_does_not_keep_the_rest_fine(width):
    sphere, faces = shapes.icosphere(6)
    part_points, part_faces = shapes.icosphere(4)
    lens = part_points * torch.tensor([0.08, width, 1e-4]) + torch.tensor([0, 0, 1.2])
    manifold = Manifold(torch.cat([sphere, lens]), torch.cat([faces, part_faces + len(sphere)]))
    (task,) = plan_tasks(*manifold._build_request("heat_kernel", [len(sphere)], [0.2], "walk"))
    graph = task.discretisation.problem.graph
    volume_fraction = graph.mass[graph.components == graph.components[task.sources.nearest]].sum() / graph.mass.sum()
    assert (graph.components != graph.components[task.sources.nearest]).sum() < 2500
    assert float(volume_fraction / (manifold.mass[len(sphere) :].sum() / manifold.mass.sum())) == pytest.approx(
        1, abs=0.03
    )
