"""Coarse levels give the results of the full discretisation, also across gaps, necks and holes."""

import copy
import pickle

import pytest
import scipy
import torch
from gpu_emulation import emulate_gpu
from helpers import compute_l1_error, compute_rms_error, get_walked_value, make_bumpy_sphere, make_generator

from torchhk import ChartSettings, Manifold, Settings, shapes
from torchhk._heat import resolution
from torchhk._heat.request import plan_tasks


@pytest.fixture(autouse=True)
def enable_levels_for_small_shapes(monkeypatch):
    monkeypatch.setattr(resolution, "MIN_MULTIGRID_NODES", 0)
    monkeypatch.setattr(resolution, "MESH_DECIMATION_NODES", (0, 4000))
    monkeypatch.setattr(resolution, "TARGET_LEVEL_NODES", 4000)


def find_nearest_points(manifold, *positions):
    return torch.cdist(manifold.points.new_tensor(positions), manifold.points[:, :2]).argmin(1)


def compute_node_fraction(manifold, times, call="heat_kernel", method="auto"):
    tasks = plan_tasks(*manifold._build_request(call, [0], times, method))
    return max(len(task.discretisation.problem.domain.points) for task in tasks) / len(manifold)


def make_plates(kind, count=24_000):
    """Return random points of the unit square, with a gap of eight spacings, or a bridge or a hole of five."""
    points = torch.rand(count, 2, generator=make_generator(), dtype=torch.float64)
    x, y = (points - 0.5).abs().T
    half_width = 2.5 / count**0.5
    keep_mask = {
        "gap": x > 1.6 * half_width,
        "bridge": (x > 1.6 * half_width) | (y < half_width),
        "hole": torch.hypot(x, y) > half_width,
    }[kind]
    return torch.nn.functional.pad(points[keep_mask], (0, 1))


@pytest.mark.parametrize(
    ("kind", "boundary"), [("gap", "reflect"), ("bridge", "reflect"), ("bridge", "absorb"), ("hole", "absorb")]
)
@pytest.mark.default_compile_policy
def test_a_cloud_keeps_its_gaps_bridges_and_holes(kind, boundary, device):
    manifold = Manifold(make_plates(kind).to(device), boundary=boundary)
    times = [0.012, 0.04]
    sources = find_nearest_points(manifold, [0.45, 0.5], [0.47, 0.7], [0.02, 0.3])
    rows = manifold.heat_kernel(sources, times)
    expected = manifold.heat_kernel(sources, times, method="laplacian")
    assert compute_node_fraction(manifold, times) < 0.7 and rows.min() >= 0
    assert compute_l1_error(rows, expected, manifold.mass).max() < 0.01
    assert ((rows - expected) @ manifold.mass).abs().max() < (2e-3 if boundary == "absorb" else 1e-9)
    walk_rows = get_walked_value(manifold.heat_kernel(sources[:2], times[:1], walkers=6000, seed=0, stderr=True), 0.1)
    assert compute_node_fraction(manifold, times[:1], method="walk") < 0.6
    assert compute_l1_error(walk_rows, expected[:1, :2], manifold.mass).max() < 0.05
    if kind == "gap":
        assert (
            not rows[..., manifold.points[:, 0] > 0.5].any() and not walk_rows[..., manifold.points[:, 0] > 0.5].any()
        )


def make_sheets_sharing_a_vertex(side):
    points, faces = shapes.square(side)
    upper_faces = faces + len(points)
    centre_index = len(points) // 2
    upper_faces[upper_faces == centre_index + len(points)] = centre_index
    return Manifold(torch.cat([points, points + torch.tensor([0, 0, 1e-3])]), torch.cat([faces, upper_faces]))


def make_thin_box():
    points, faces = shapes.cube(80)
    return Manifold((points + 1) / 2 * torch.tensor([1, 1, 1e-3]), faces)


def make_distant_squares():
    points, faces = shapes.square(111)
    return Manifold(torch.cat([points, points + 3e4]), torch.cat([faces, faces + len(points)]))


def make_square(side=151, **conditions):
    points, faces = shapes.square(side)
    return Manifold(points, faces, **{name: condition(*points.T[:2]) for name, condition in conditions.items()})


MESHES_WITH_SMALL_FEATURES = {
    "neck": lambda: make_sheets_sharing_a_vertex(141),
    "low-contrast neck": lambda: make_sheets_sharing_a_vertex(117),  # similar test vectors on both sheets
    "fold": make_thin_box,
    "far apart": make_distant_squares,
    "point sink": lambda: make_square(boundary=lambda x, y: torch.hypot(x - 0.5, y - 0.5) < 1e-3),
    "potential barrier": lambda: make_square(potential=lambda x, y: 2e4 * ((x - 0.5).abs() < 0.01) + 20 * y),
}


@pytest.mark.parametrize("name", MESHES_WITH_SMALL_FEATURES)
def test_a_mesh_keeps_what_its_cells_are_too_large_for(name, device):
    manifold = MESHES_WITH_SMALL_FEATURES[name]().to(device)
    times = [0.032, 0.15]
    sources = torch.cat(
        [find_nearest_points(manifold, [0.52, 0.5], [0.98, 0.4]), torch.tensor([len(manifold) - 3000], device=device)]
    )
    expected = manifold.heat_kernel(sources, times, method="laplacian")
    assert compute_node_fraction(manifold, times) < 0.7
    assert compute_l1_error(manifold.heat_kernel(sources, times), expected, manifold.mass).max() < (
        0.02 if name == "low-contrast neck" else 0.01
    )


@pytest.mark.parametrize("side", [61, 73, 103, 115])
def test_a_neck_of_one_vertex_is_found_whatever_the_random_vectors(side, monkeypatch):
    monkeypatch.setattr(resolution, "TARGET_LEVEL_NODES", 1000)
    manifold = make_sheets_sharing_a_vertex(side)
    sources = find_nearest_points(manifold, [0.53, 0.5], [0.5, 0.45])
    rows, expected = (manifold.heat_kernel(sources, [0.15], method=method) for method in ("auto", "laplacian"))
    assert compute_node_fraction(manifold, [0.15]) < 0.4
    assert compute_l1_error(rows, expected, manifold.mass).max() < 0.006


def test_slivers_do_not_end_the_hierarchy():
    points, faces = shapes.cube(50)
    hierarchy = Manifold(points * torch.tensor([1, 1, 1e-3]), faces)._inputs.discretisation.hierarchy
    assert hierarchy.get_width(2) > 100 * hierarchy.get_width(1)
    assert len(hierarchy.get_level(2).problem.graph.mass) < 0.4 * len(points)


@pytest.mark.parametrize("call", ["rows", "block", "diffuse", "channels"])
def test_results_are_differentiable_in_the_time_across_a_change_of_level(call, device):
    manifold = Manifold(*make_bumpy_sphere(5)).to(device)
    root = manifold._inputs.discretisation
    values = torch.sin(5 * manifold.points[:, :1])
    compute_result = {
        "rows": lambda times: manifold.heat_kernel([3], times)[:, 0, 3],
        "block": lambda times: manifold.heat_kernel([3], times, at=[3, 9])[:, 0, 0],
        "diffuse": lambda times: manifold.diffuse(values, times)[:, 3, 0],
        "channels": lambda times: manifold.diffuse_channels(values.expand(-1, len(times)), times)[3],
    }[call]
    switch_time = resolution.MIN_LEVEL_TIME_RATIO * root.hierarchy.get_width(1) ** 2 * root.units.time
    times = switch_time * manifold.mass.new_tensor([resolution.BLEND_START, 0.9, 1]).requires_grad_()
    assert compute_node_fraction(manifold, [0.79 * switch_time]) == 1
    assert compute_node_fraction(manifold, [1.01 * switch_time]) < 0.4
    (slopes,) = torch.autograd.grad(compute_result(times).sum(), times)
    step = 1e-4 * switch_time
    later, earlier = compute_result(torch.cat([times + step, times - step]).detach()).chunk(2)
    torch.testing.assert_close((later - earlier) / (2 * step), slopes, rtol=1e-3, atol=0)


def test_a_surface_in_many_coordinates_has_levels():
    manifold = Manifold((shapes.sphere(12_000) @ torch.randn(3, 30, generator=make_generator()).double()).sin())
    times = manifold.time_unit * torch.tensor([0.016, 0.04])
    assert compute_node_fraction(manifold, times) < 0.5
    assert (
        compute_l1_error(
            manifold.heat_kernel(range(6), times),
            manifold.heat_kernel(range(6), times, method="laplacian"),
            manifold.mass,
        ).max()
        < 0.008
    )


def test_levels_diffuse_signed_fields_with_their_gradients(device):
    manifold = Manifold(*make_bumpy_sphere(5)).to(device)
    values = torch.stack([torch.sin(3 * manifold.points[:, 0]), manifold.points[:, 1].sign() + 0.3], 1).requires_grad_()
    times = torch.tensor([0.4, 0, 0.22, 0.004], dtype=torch.float64, device=device, requires_grad=True)
    weights = manifold.mass[:, None] * manifold.points[:, :2]
    results = []
    assert compute_node_fraction(manifold, [0.22], "diffuse") < 0.4
    for method in ("auto", "laplacian"):
        diffused = manifold.diffuse(values, times, method=method)
        results.append((diffused, *torch.autograd.grad((diffused * weights).sum(), (values, times))))
    for actual, expected in zip(*results):
        assert (actual - expected).norm() < 0.005 * expected.norm()
    torch.testing.assert_close(manifold.mass @ results[0][0], (manifold.mass @ values).expand(4, -1))
    per_channel = manifold.diffuse_channels(values, times[[3, 0]])
    torch.testing.assert_close(per_channel, torch.stack([results[0][0][3, :, 0], results[0][0][0, :, 1]], 1))


def test_points_that_require_a_gradient_are_not_coarsened():
    points, faces = make_bumpy_sphere(5)
    assert compute_node_fraction(Manifold(points.requires_grad_(), faces), [0.4]) == 1


def test_signatures_and_their_times_come_from_a_level(monkeypatch, device):
    monkeypatch.setattr("torchhk._heat.spectrum.AUTOMATIC_PAIRS", 80)
    mesh = shapes.creature(subdivisions=6)
    manifold = Manifold(*mesh).to(device)
    uncoarsened = Manifold(*mesh, settings=Settings(ChartSettings(coarsen=False))).to(device)
    times = uncoarsened.automatic_times(4)
    torch.testing.assert_close(manifold.automatic_times(4), times, rtol=0.01, atol=0)
    signature = uncoarsened.hks(times)
    indices = [3, 500, 9000]
    assert compute_rms_error(manifold.hks(times), signature).max() < 0.005  # it is 0.01 without `Level.blur`
    torch.testing.assert_close(manifold.hks(times, at=indices), signature[indices], rtol=0.01, atol=0)
    assert manifold._inputs.discretisation.operator.cached_pair_count == 0


def test_the_hierarchy_is_built_once_and_depends_on_no_request():
    first = Manifold(*make_bumpy_sphere(5))
    second = Manifold(*make_bumpy_sphere(5))
    first.heat_kernel([7], [0.9])
    first_level = first._inputs.discretisation.hierarchy.get_level(1)
    assert torch.equal(first.heat_kernel([0], [0.2]), second.heat_kernel([0], [0.2]))
    assert first._inputs.discretisation.hierarchy.get_level(1) is first_level
    for duplicate in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert torch.equal(duplicate.heat_kernel([0], [0.2]), first.heat_kernel([0], [0.2]))


@pytest.mark.parametrize("kind", ["mesh", "absorbing", "graph"])
def test_eigenpairs_by_way_of_levels_meet_their_tolerance(kind, monkeypatch, device):
    def make_manifold():
        if kind == "absorbing":
            return Manifold(*shapes.square(141), boundary="absorb").to(device)
        manifold = Manifold(*shapes.creature(subdivisions=6 if kind == "graph" else 5)).to(device)
        return Manifold.from_operator(manifold.stiffness, manifold.mass) if kind == "graph" else manifold

    expected = make_manifold().spectrum(20, tolerance=1e-6).values
    errors = []
    for tolerance in (1e-2, 1e-4):
        manifold = make_manifold()
        values, vectors = manifold.spectrum(20, tolerance=tolerance)
        errors.append(float(((values - expected).abs() / expected.clamp(min=1e-9)).max()))
        assert errors[-1] < tolerance
        torch.testing.assert_close(
            vectors.T @ (vectors * manifold.mass[:, None]), torch.eye(20).to(values), atol=2e-5, rtol=0
        )
        torch.testing.assert_close((vectors * (manifold.stiffness @ vectors)).sum(0), values, atol=1e-6, rtol=2e-5)
        assert bool(manifold._inputs.discretisation.operator.cached_pair_count) == (
            tolerance == 1e-4
        )  # Only accurate pairs are cached.
    assert errors[0] > 2 * errors[1]


def test_a_tolerance_must_be_positive():
    with pytest.raises(ValueError, match="tolerance must be positive"):
        Manifold(*make_bumpy_sphere(1)).spectrum(3, tolerance=0)


def test_the_rows_of_a_graph_stay_exact():
    path = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(100, 100))
    assert compute_node_fraction(Manifold.from_graph(scipy.sparse.kronsum(path, path)), [500.0]) == 1


@pytest.mark.parametrize("is_cloud", [False, True])
def test_levels_stay_on_the_device_and_agree_with_the_cpu(is_cloud, device):
    points, faces = make_bumpy_sphere(5)

    def compute_outputs(manifold):
        return manifold.heat_kernel([0], [0.3]), manifold.spectrum(8).values, manifold.mass

    device_points = points.to(device)
    with emulate_gpu():
        rows, values, _ = compute_outputs(Manifold(device_points, None if is_cloud else faces))
    cpu_outputs = compute_outputs(Manifold(points, None if is_cloud else faces))
    assert rows.device == device_points.device and compute_l1_error(rows, cpu_outputs[0], cpu_outputs[2]).max() < 0.005
    torch.testing.assert_close(values.cpu(), cpu_outputs[1], rtol=2e-4, atol=1e-9)


def test_probes_and_positions_work_on_a_level(monkeypatch):
    monkeypatch.setattr("torchhk._heat.adaptive_refinement.FIRST_SIGNATURE_OCTAVE", 10)
    monkeypatch.setattr("torchhk._heat.diagonal.MAX_DIRECT_NODES", 0)
    monkeypatch.setattr("torchhk._heat.diagonal.MAX_PAIRS", 0)
    points, faces = make_bumpy_sphere(5)
    manifold = Manifold(points, faces)
    times = [0.22]
    centroids = points[faces[[5, 900]]].mean(1)
    assert compute_node_fraction(manifold, times, "hks") < 0.4
    assert (
        compute_rms_error(
            manifold.hks(times)[::200], manifold.hks(times, at=range(0, len(manifold), 200), method="laplacian")
        )
        < 0.006
    )
    assert (
        compute_l1_error(
            manifold.heat_kernel(centroids, times),
            manifold.heat_kernel(centroids, times, method="laplacian"),
            manifold.mass,
        ).max()
        < 0.01
    )


def test_a_decimated_cloud_has_the_same_boundary():
    solvers = Manifold(make_plates("hole", 50_000), boundary="absorb")._inputs.discretisation
    boundary_points = [
        problem.domain.points[problem.boundary.nodes] for problem in (solvers.problem, solvers.get_decimated(2).problem)
    ]
    assert solvers.get_decimated(2).level is not None and torch.equal(*boundary_points)
