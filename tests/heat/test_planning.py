"""The other sources and times of a call may change the cost of a result, but not its value. `explain` is accurate."""

import random
from functools import cache

import pytest
import torch
from helpers import compute_l1_error, compute_rms_error, make_bumpy_sphere, make_generator

import torchhk as hk
from torchhk import Manifold, shapes
from torchhk._heat import resolution


def make_spherical_cap(count, dim):
    points = shapes.sphere(count, dim)
    return points[points[:, -1] > -0.7]


SHAPES = {
    "circle": lambda: (shapes.sphere(1200, 1), None),
    "mesh": lambda: make_bumpy_sphere(4),
    "cap of S²": lambda: (make_spherical_cap(2000, 2), None),
    "cap of S³": lambda: (make_spherical_cap(2500, 3), None),
    "S⁴": lambda: (shapes.sphere(1500, 4), None),
}


@cache
def get_manifold(name):
    return Manifold(*SHAPES[name]())


def draw_call(m, seed):
    """Return random sources, times of 0.5 to 30 squared sample spacings, and a random index into each."""
    generator = random.Random(seed)
    squared_spacing = float(m.mass.median()) ** (2 / m.dim)
    sources = generator.sample(range(len(m)), generator.choice([2, 65, 100, 129]))
    times = [squared_spacing * 0.5 * 60 ** generator.random() for _ in range(generator.choice([1, 3]))]
    return sources, times, generator.randrange(len(sources)), generator.randrange(len(times))


@pytest.mark.parametrize("name", SHAPES)
def test_a_result_is_independent_of_other_sources_times_and_gradients(name):
    m = get_manifold(name)
    differentiable = Manifold(m.points.clone().requires_grad_(), m.faces)
    for seed in range(4):
        sources, times, source_index, time_index = draw_call(m, seed)
        row = m.heat_kernel(sources[source_index], times[time_index])[0, 0]
        diagonal = m.hks(times[time_index], at=sources[source_index]).item()
        for other in (m, differentiable) if seed == 0 else (m,):
            assert compute_l1_error(other.heat_kernel(sources, times)[time_index, source_index], row, m.mass) < 1e-5
            assert other.hks(times, at=sources)[source_index, time_index].item() == pytest.approx(diagonal, rel=0.02)


@pytest.mark.parametrize("dim", [3, 4])
def test_rows_near_the_spacing_are_accurate_however_many_there_are(dim, device):
    m = Manifold(shapes.sphere(4000, dim).to(device))
    time = 0.03 * (dim - 2) ** 1.5
    exact = shapes.sphere_kernel(m.points[:100], m.points, [time])
    all_points = range(len(m))  # as a block, rows are not scaled by the error of the quadrature
    off_sample = shapes.sphere(5, dim, seed=1).to(device)
    assert compute_l1_error(m.heat_kernel(range(100), [time], at=all_points), exact, m.mass).max() < 0.01
    assert compute_l1_error(m.heat_kernel(range(100), [time], method="laplacian"), exact, m.mass).mean() > 0.1
    exact = shapes.sphere_kernel(off_sample, m.points, [time])
    assert compute_l1_error(m.heat_kernel(off_sample, [time], at=all_points), exact, m.mass).max() < 0.01


def test_the_parametrix_is_zero_on_other_components():
    sphere = shapes.sphere(3000, 3)
    m = Manifold(torch.cat([torch.nn.functional.pad(sphere, (0, 1), value=height) for height in (0, 0.75)]), dim=3)
    row = m.heat_kernel([0], [0.1])[0, 0]
    assert not row[3000:].any()
    assert compute_l1_error(row[:3000], shapes.sphere_kernel(sphere[0], sphere, [0.1])[0, 0], m.mass[:3000]) < 0.02


def test_short_time_forms_have_the_gradient_of_their_values(capsys):
    points = shapes.sphere(1200, 3) * torch.tensor([1, 1.1, 0.9, 1])
    direction = torch.sin(2 * points.roll(1, 1))
    weights = torch.rand(1200, generator=make_generator()).double()
    x = points.clone().requires_grad_()
    differentiable, *perturbed = (
        Manifold(coordinates, dim=3) for coordinates in (x, points + 1e-7 * direction, points - 1e-7 * direction)
    )
    differentiable.explain([3, 4], [0.06])
    assert "parametrix for 2 of 2" in capsys.readouterr().out
    for function in (lambda m: m.heat_kernel([3, 4], [0.06]) * weights, lambda m: m.hks([0.06], at=[3, 4])):
        derivative = (torch.autograd.grad(function(differentiable).sum(), x)[0] * direction).sum()
        forward, backward = (function(m).sum() for m in perturbed)
        assert float(derivative) == pytest.approx(float(forward - backward) / 2e-7, rel=0.02)


def test_walks_from_an_interior_source_ignore_a_source_on_the_boundary():
    points = make_spherical_cap(5000, 3)
    m = Manifold(points)
    pole = int(points[:, 3].argmax())
    boundary_point = int(points[:, 3].argmin())
    exact = shapes.sphere_kernel(points[pole], points, [0.03])[0, 0]
    assert (
        compute_l1_error(m.heat_kernel([boundary_point, pole], [0.03], method="walk", seed=0)[0, 1], exact, m.mass)
        < 0.05
    )
    diagonal = m.hks([0.03, 2], at=[boundary_point, pole], method="walk", seed=0)
    assert float(diagonal[1, 0]) == pytest.approx(float(exact[pole]), rel=0.06)


def test_passing_walkers_is_as_accurate_with_a_gradient_as_without():
    points = shapes.sphere(2000)
    m = Manifold(points)
    exact = shapes.sphere_kernel(points[:2], points, [0.006])
    for other in (m, Manifold(points.clone().requires_grad_())):
        assert compute_l1_error(other.heat_kernel([0, 1], [0.006], walkers=9000, seed=0), exact, m.mass).max() < 0.04


THRESHOLDS = {
    "torchhk._heat.diagonal.MAX_DIRECT_SOURCES": (0, 10**9),
    "torchhk._heat.diagonal.MAX_DIRECT_NODES": (0, 10**9),
    "torchhk._heat.diagonal.MAX_PAIRS": (0, 480),
    "torchhk._heat.diagonal.MAX_FULL_SPECTRUM_NODES": (0, 10**9),
    "torchhk._heat.diagonal.MAX_FINE_TAIL_ELEMENTS": (0, 1e12),
    "torchhk._discretisation.symmetric_operator.MAX_UNORDERED_NODES": (0, 10**9),
    "torchhk._discretisation.symmetric_operator.MAX_FLOAT64_NODES": (0, 10**9),
    "torchhk._linalg.cost_model.MAX_DENSE_ROWS": (0, 10**9),
    "torchhk._linalg.cost_model.MAX_PADDING_RATIO": (1, 10),
    "torchhk._util.tensors.MIN_MAPPED_BYTES": (1, 10**15),
    "torchhk._batching.batched_heat.MAX_DENSE_GROUP_NODES": (0, 200),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_size_thresholds_of_the_laplacian_do_not_change_results(name, monkeypatch):
    cube_points, cube_faces = shapes.cube(16)
    small_points, small_faces = make_bumpy_sphere(2)
    points = torch.cat([cube_points, 0.3 * small_points + 3])
    faces = torch.cat([cube_faces, small_faces + len(cube_points)])
    times = [0.02, 0.5]
    results = []
    for value in THRESHOLDS[name]:
        monkeypatch.setattr(name, value)
        m = Manifold(points, faces)
        batched = hk.Batch([m, (small_points, small_faces)]).hks(times)
        results.append(
            torch.cat([batched, m.hks(times, at=range(0, len(m), 9)), m.spectrum(30).values[2:].view(-1, 2)])
        )
    assert compute_rms_error(*results).max() < 0.005
    assert (results[0] / results[1] - 1).abs().max() < 0.03  # the maximum is at a corner


@pytest.mark.parametrize(("method", "tolerance"), [("auto", 0.01), ("walk", 0.05)])
@pytest.mark.parametrize("cloud", [False, True])
def test_rows_from_a_coarse_level_match_the_fine_rows(cloud, method, tolerance, monkeypatch, capsys):
    points, faces = make_bumpy_sphere(5)
    m = Manifold(points, None if cloud else faces)
    fine = m.heat_kernel([0, 77], [0.22], method="laplacian")
    monkeypatch.setattr(resolution, "MESH_DECIMATION_NODES", (0, 4000))
    monkeypatch.setattr(resolution, "TARGET_LEVEL_NODES", 0)
    m.explain([0, 77], [0.22], method=method)
    assert "coarse level" in capsys.readouterr().out
    assert compute_l1_error(m.heat_kernel([0, 77], [0.22], method=method, seed=0), fine, m.mass).max() < tolerance


def make_sphere_with_isolated_triangles(count, size):
    points, faces = shapes.icosphere(4)
    corners = 1.2 * shapes.sphere(count)[:, None] + size * torch.randn(count, 3, 3, generator=make_generator())
    isolated_faces = len(points) + torch.arange(3 * count).view(-1, 3)
    return torch.cat([points, corners.view(-1, 3)]), torch.cat([faces, isolated_faces])


def test_isolated_triangles_need_no_eigenpairs_and_do_not_change_the_automatic_times(device):
    points, faces = make_sphere_with_isolated_triangles(2000, 0.01)
    m = Manifold(points.to(device), faces)
    sphere = Manifold(*shapes.icosphere(4)).to(device)
    torch.testing.assert_close(m.automatic_times(), sphere.automatic_times(), rtol=1e-4, atol=0)
    signature = m.hks()
    torch.testing.assert_close(signature[:2562], sphere.hks(), rtol=1e-3, atol=0)
    torch.testing.assert_close(signature[2562::3, 0], 1 / m.mass[2562:].view(-1, 3).sum(1))
    assert m._inputs.discretisation.operator.cached_pair_count < 400
    assert m.spectrum(2002).values[-2:].tolist() == pytest.approx([0, 2], abs=0.01)


@pytest.mark.parametrize(
    ("shape", "arguments", "options", "phrases"),
    [
        ("mesh", ([0], [0.1]), {}, ["Chebyshev series", "all 2,562 nodes", "walked: 0%", "nothing asks for walkers"]),
        ("mesh", (), {}, ["hks at 2,562 locations and 16 times", "eigenpairs"]),
        ("mesh", ([0, 1], [0.1]), {"call": "hks"}, ["one diffusion", "few"]),
        ("mesh", ([0], [0.2]), {"stderr": True}, ["triangles", "walked: 66%", "standard error"]),
        ("mesh", (None, [0.2]), {"call": "diffuse", "walkers": 8}, ["8 walkers", "a number of walkers"]),
        ("cap of S²", ([0], [0.2]), {"call": "walk"}, ["glued charts", "walked: 100%"]),
        ("S⁴", ([0], [0.05, 5]), {}, ["parametrix for 1 of 2 rows", "do not resolve"]),
    ],
)
def test_explain_prints_the_plan_and_its_reason(shape, arguments, options, phrases, capsys):
    get_manifold(shape).explain(*arguments, **options)
    text = capsys.readouterr().out
    assert [phrase for phrase in phrases if phrase not in text] == [], text
