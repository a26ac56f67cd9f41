"""At times that its sampling does not resolve, a mesh is subdivided and a cloud uses short-time asymptotics."""

import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import compute_rms_error, make_bumpy_sphere, make_generator

import torchhk as hk
from torchhk import Manifold, shapes
from torchhk._heat import adaptive_refinement
from torchhk._heat.request import plan_tasks
from torchhk._multilevel.subdivision import Region, subdivide_mesh

RELATIVE_TIMES = torch.logspace(-8, 0, 13, dtype=torch.float64)


def make_sliver_tube(side_count=48, length=6.0):
    """Return a cylinder of sliver triangles between two boundary circles of radius 1."""
    indices = torch.arange(side_count)
    angles = 2 * math.pi * indices.double() / side_count
    next_indices = indices.roll(-1)
    heights = torch.tensor([0, length]).double().repeat_interleave(side_count)
    points = torch.stack([angles.cos().repeat(2), angles.sin().repeat(2), heights], 1)
    faces = torch.cat(
        [
            torch.stack([indices, next_indices, next_indices + side_count], 1),
            torch.stack([indices, next_indices + side_count, indices + side_count], 1),
        ]
    )
    return points, faces


def make_plate():
    """Return the unit square with three interior vertices: two close together, and one close to the boundary."""
    interior_points = [[0.3, 0.4, 0], [0.3005, 0.4, 0], [0.8, 0.004, 0]]
    points = torch.cat([shapes.square(2)[0], torch.tensor(interior_points).double()])
    faces = [[0, 2, 6], [2, 3, 6], [6, 3, 5], [0, 6, 5], [0, 5, 4], [4, 5, 3], [4, 3, 1], [0, 4, 1]]
    return points, torch.tensor(faces)


def subdivide_uniformly(points, faces, rounds):
    for _ in range(rounds):
        points, faces = shapes.subdivide(points, faces)
    return points, faces


def get_diagonal(kernel):
    return kernel.diagonal(dim1=1, dim2=2).T


def count_refined_nodes(manifold, call, locations, times):
    tasks = plan_tasks(*manifold._build_request(call, locations, times))
    return [len(task.discretisation.problem.domain.points) for task in tasks if task.discretisation.refinement]


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_a_plate_of_eight_triangles_has_the_squares_diagonal_at_every_time(boundary, device):
    points, faces = make_plate()
    times = RELATIVE_TIMES if boundary == "reflect" else RELATIVE_TIMES[RELATIVE_TIMES < 0.05]
    manifold = Manifold(shapes.embed(points, 20).to(device), faces, boundary=boundary)
    expected = get_diagonal(shapes.square_kernel(points, points, times, boundary))
    free = slice(0 if boundary == "reflect" else 4, None)
    actual = manifold.hks(times).cpu()
    assert compute_rms_error(actual[free], expected[free]).max() < (0.02 if boundary == "reflect" else 0.05)
    if boundary == "absorb":
        assert not actual[:4].any()
    assert (manifold.hks(times, method="laplacian").cpu()[free] / expected[free]).min() < 1e-4


def test_a_tube_of_slivers_has_the_diagonal_of_a_flat_cylinder(device):
    manifold = Manifold(*make_sliver_tube()).to(device)
    circumference = 96 * math.sin(math.pi / 48)
    times = RELATIVE_TIMES * 6 * circumference
    images = torch.arange(-9, 10).double()[:, None]
    angular_sum, axial_sum = ((-((images * period) ** 2) / (4 * times)).exp().sum(0) for period in (circumference, 12))
    assert compute_rms_error(manifold.hks(times), 2 * angular_sum * axial_sum / (4 * math.pi * times)).max() < 0.02
    assert manifold.hks([0.01], at=[[1.0, 0, 3]]).item() == pytest.approx(1 / (0.04 * math.pi), rel=0.03)
    assert manifold.refined(20).spectrum(2).values[1].item() == pytest.approx((math.pi / 6) ** 2, rel=0.01)
    assert manifold.spectrum(2).values[1].item() == pytest.approx(1 / 9)  # without subdivision


def make_nonmanifold_sheets():
    sheet, faces = shapes.square(2)
    sheets = [torch.stack([sheet[:, 0] * math.cos(a), sheet[:, 1], sheet[:, 0] * math.sin(a)], 1) for a in (0, 1.5, 4)]
    return torch.cat(sheets), torch.cat([faces + 4 * i for i in range(3)])


@pytest.mark.parametrize(
    "make_mesh",
    [lambda: shapes.cube(2), make_nonmanifold_sheets, lambda: make_bumpy_sphere(0)],
    ids=["cube", "non-manifold edge", "bumpy"],
)
def test_a_shape_has_the_signature_and_the_rows_of_its_subdivision(make_mesh, device):
    points, faces = make_mesh()
    manifold = Manifold(points.to(device), faces)
    fine = Manifold(*subdivide_uniformly(points, faces, 5))
    times = torch.tensor([0.002, 0.01, 0.05, 0.3]) * fine.time_unit
    indices = range(len(points))
    expected = fine.heat_kernel(indices, times, method="laplacian")[..., indices]
    assert compute_rms_error(manifold.hks(times), get_diagonal(expected)).max() < 0.03
    errors = (manifold.heat_kernel(indices, times).cpu() - expected).abs() / expected.amax(2, keepdim=True)
    assert errors.max() < 0.06


def test_the_corners_of_a_cube_are_cones():
    manifold = Manifold(*shapes.cube(2))
    times = torch.tensor([1e-30, 1e-3]).double()
    torch.testing.assert_close(manifold.hks(times), (1 / (3 * math.pi * times)).expand(8, 2))
    torch.testing.assert_close(
        manifold.heat_kernel([5], times)[:, 0], (torch.arange(8) == 5) / (3 * math.pi * times[:, None])
    )
    with pytest.raises(ValueError, match="too short for any mesh"):
        manifold.hks(times, at=[[1.0, 0, 0]])


@pytest.mark.parametrize("method", ["auto", "walk"])
def test_positions_inside_large_faces(method, device):
    points, faces = make_plate()
    manifold = Manifold(points.to(device), faces)
    times = [1e-7, 1e-5, 3e-3, 0.1]
    locations = torch.tensor([[0.3002, 0.4001, 0], [0.801, 0.003, 0]]).double()
    options = {"method": method, "seed": 0}
    assert (
        compute_rms_error(
            manifold.hks(times, at=locations, **options),
            get_diagonal(shapes.square_kernel(locations, locations, times)),
        ).max()
        < 0.04
    )
    expected = shapes.square_kernel(locations, points, times)
    peaks = get_diagonal(shapes.square_kernel(locations, locations, times))
    assert (
        (manifold.heat_kernel(locations, times, **options).cpu() - expected).abs() / peaks.T[..., None]
    ).max() < 0.07


def test_walkers_walk_on_the_finer_mesh():
    points, faces = make_plate()
    estimate = Manifold(points, faces).hks([1e-8, 2e-5, 0.15], at=[6, 3], seed=0, stderr=True)
    expected = get_diagonal(shapes.square_kernel(points[[6, 3]], points[[6, 3]], [1e-8, 2e-5, 0.15]))
    assert (estimate.value / expected - 1).abs().max() < 0.06
    assert (estimate.walked > 0.4).tolist() == [[False, True, True], [False, False, True]]


def test_rows_have_unit_mass_where_the_points_resolve_the_kernel(device):
    manifold = Manifold(*make_bumpy_sphere(2)).to(device)
    assert count_refined_nodes(manifold, "heat_kernel", [0], [0.15])
    heat = manifold.heat_kernel(range(0, 162, 9), [0.15, 1e-3]) @ manifold.mass
    torch.testing.assert_close(heat[0], torch.ones_like(heat[0]))
    assert heat[1].min() > 2  # the kernel's value at the source, over a cell far wider than it


def test_a_potential_and_a_mask_are_interpolated(device):
    points, faces = shapes.square(3)
    fine_points, fine_faces = subdivide_uniformly(points, faces, 6)
    manifold, fine = (
        Manifold(x.to(device), triangles, potential=300 * x[:, 0], boundary=x[:, 1] == 0)
        for x, triangles in ((points, faces), (fine_points, fine_faces))
    )
    times = [0.002, 0.008]
    free = [1, 2, 4, 5, 7, 8]
    expected = fine.hks(times, at=free, method="laplacian")
    assert compute_rms_error(manifold.hks(times)[free], expected).max() < 0.03
    assert compute_rms_error(manifold.refined().hks(times, at=free, method="laplacian"), expected).max() < 0.03
    assert not manifold.hks(times)[::3].any()
    masked = Manifold(points, faces, boundary=points[:, 0] < 0.6)
    assert masked.hks([1e-5], at=[[0.2, 0.3, 0]]).item() == 0


@pytest.mark.parametrize("call", ["hks", "heat_kernel"])
def test_gradients_pass_through_cones_corrections_and_finer_meshes(call, device):
    points, faces = make_bumpy_sphere(0)

    def compute_output(x, times, potential):
        manifold = Manifold(x, faces, potential=potential)
        return (
            manifold.hks(times).log() if call == "hks" else manifold.heat_kernel([1, 5], times) * times[:, None, None]
        )

    arguments = (
        points,
        torch.tensor([1e-4, 0.03, 0.3]).double(),
        1 + torch.rand(12, generator=make_generator()).double(),
    )
    inputs = [x.to(device).requires_grad_() for x in arguments]
    assert torch.autograd.gradcheck(compute_output, inputs, eps=1e-7, fast_mode=True, nondet_tol=1e-10)


def test_a_refined_manifold_keeps_the_points_and_their_gradient():
    corners, faces = shapes.cube(2)
    soup = torch.cat([corners[faces.flatten()], torch.tensor([[9.0, 9, 9]])]).float().requires_grad_()
    manifold = Manifold(soup, torch.arange(36).view(12, 3))
    fine = manifold.refined(40)
    assert torch.equal(fine.points[:37], soup) and fine.dtype == torch.float32 and not fine.on_boundary.any()
    assert len(fine) > 500
    fine.mass.sum().backward()
    assert (soup.grad * soup).sum().item() == pytest.approx(48, rel=1e-4)  # twice the area
    cloud = Manifold(shapes.sphere(100))
    assert fine.refined(40) is fine and cloud.refined() is cloud


def test_automatic_times_and_the_wave_signature_match_the_surface():
    points, faces = shapes.square(2)
    orders = torch.arange(30).double().square()
    expected = 4 * math.log(10) / (math.pi**2 * (orders + orders[:, None]).flatten().sort()[0][[300, 1]])
    torch.testing.assert_close(Manifold(points, faces).automatic_times(2), expected, rtol=0.05, atol=0)
    coarse, fine = (
        hk.wave_kernel_signature(Manifold(*subdivide_uniformly(points, faces, n)), 20, 12, 2) for n in (0, 6)
    )
    assert compute_rms_error(coarse, fine[:4]).max() < 0.05


def test_the_heat_trace_sums_over_the_faces_too():
    times = torch.tensor([0.005, 0.1]).double()
    orders = torch.arange(30).double()[:, None]
    expected = (-((math.pi * orders) ** 2) * times).exp().sum(0).square()
    torch.testing.assert_close(hk.heat_trace(Manifold(*shapes.square(2)), times), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize(("boundary", "sign"), [("reflect", 1), ("absorb", -1)])
def test_the_heat_trace_has_the_boundary_term_far_below_the_spacing(boundary, sign):
    times = torch.tensor([1e-9, 1e-5]).double()
    expected = (1 / (4 * math.pi * times).sqrt() + sign / 2).square()
    actual = hk.heat_trace(Manifold(*shapes.square(2), boundary=boundary), times)
    torch.testing.assert_close(actual, expected, rtol=0.003, atol=0)


def test_a_shape_and_its_subdivision_retrieve_each_other():
    cube, faces = shapes.cube(2)
    parts = [(cube * torch.tensor([1, 1, height]), faces) for height in (1, 1.6, 2.5)] + [
        make_sliver_tube(8, 3),
        make_sliver_tube(8, 6),
    ]
    collection = parts + [subdivide_uniformly(*part, 3) for part in parts]
    labels = [*range(5)] * 2
    scores = [
        hk.mean_average_precision(hk.BagOfFeatures(method=method).fit_transform(collection), labels)
        for method in ("auto", "laplacian")
    ]
    assert scores[0] == 1 and scores[1] < 0.8


def test_batches_layers_and_distances_describe_the_surface(device):
    pairs = [
        (points.to(device), faces) for points, faces in (shapes.cube(2), make_bumpy_sphere(0), make_bumpy_sphere(2))
    ]
    unbatched = {
        method: [Manifold(*pair).hks([0.3], method=method) for pair in pairs] for method in ("auto", "laplacian")
    }
    for method, expected in unbatched.items():
        layer = hk.nn.HKS([0.3], method=method).to(device, torch.float64)
        torch.testing.assert_close(layer(pairs), torch.cat(expected), rtol=1e-6, atol=0)
    assert (unbatched["auto"][0] / unbatched["laplacian"][0]).min() > 1.2
    distances = hk.diffusion_distance(Manifold(*pairs[0]), [0], [1e-3])[0, 0, 1:]
    torch.testing.assert_close(distances, torch.full_like(distances, (2 / (6e-3 * math.pi)) ** 0.5))


def test_resolved_times_use_the_laplacian_without_subdivision():
    manifold = Manifold(*shapes.cube(12))
    time = 6 * float(manifold.mass.max())
    assert not count_refined_nodes(manifold, "hks", None, [time]) and not count_refined_nodes(
        manifold, "heat_kernel", [0], [time]
    )
    excess = manifold.hks([time], method="laplacian") / manifold.hks([time]) - 1
    excess = excess[manifold.points.abs().amin(1) < 1]  # at a corner, the estimated tail of the spectrum is off too
    torch.testing.assert_close(excess, torch.full_like(excess, 1 / 48), rtol=0.1, atol=0)  # h² / 8t


def test_regions_are_bounded_in_size_and_do_not_change_results(monkeypatch):
    manifold = Manifold(*make_bumpy_sphere(2))
    time = 0.004
    unpartitioned = manifold.hks([time])
    row = manifold.heat_kernel(range(162), [time])[0, 7]
    assert (
        len(node_counts := count_refined_nodes(manifold, "hks", None, [time])) == 2
    )  # the diagonal, and its correction
    torch.testing.assert_close(manifold.heat_kernel([7], [time])[0, 0], row, rtol=0, atol=1e-3 * float(row.max()))
    monkeypatch.setattr(adaptive_refinement, "EXTRA_FACE_BUDGET", 2000)
    assert max(count_refined_nodes(manifold, "hks", None, [time])) < min(2000, node_counts[0] / 4)
    torch.testing.assert_close(manifold.hks([time]), unpartitioned, rtol=2e-3, atol=0)
    monkeypatch.setattr(adaptive_refinement, "get_free_memory", lambda device: 1e6)
    with pytest.raises(MemoryError, match="the refined mesh needs more"):
        manifold.refined()


@pytest.mark.parametrize("is_local", [False, True])
def test_slivers_become_triangle_strips_on_the_same_surface(is_local):
    points, faces = make_sliver_tube(100, 8.0)
    subdivision = subdivide_mesh(
        points, faces, 0.01 if is_local else 0.3, region=Region(points[:1], 0.05) if is_local else None
    )
    fine = Manifold(subdivision.interpolate(points), subdivision.faces)
    assert (fine.points[subdivision.faces] - fine.points[subdivision.faces.roll(1, 1)]).norm(
        dim=2
    ).max() <= subdivision.max_length
    if is_local:
        assert len(fine) < 300
        assert fine.hks([3e-4], at=[0], method="laplacian").item() == pytest.approx(1 / (6e-4 * math.pi), rel=0.05)
    else:
        assert len(fine) < 200 * 33 and fine.on_boundary.sum() == 200  # 31 new points on each long edge
        assert fine.mass.sum().item() == pytest.approx(Manifold(points, faces).mass.sum().item(), rel=1e-9)


@pytest.mark.parametrize("method", ["auto", "walk"])
def test_far_below_its_spacing_a_cloud_has_the_short_time_form(method, device):
    options = {"method": method, "seed": 0}
    times = torch.tensor([1e-9, 1e-5]).double()
    irregular = Manifold(shapes.creature(subdivisions=3)[0].to(device), potential=1e4)
    assert compute_rms_error(irregular.hks(times, **options), (-1e4 * times).exp() / (4 * math.pi * times)).max() < 1e-3
    points = shapes.square(21)[0]
    indices = [10, 220]  # on an edge, and in the middle
    for boundary, image_factor in (("reflect", 2), ("absorb", 0)):
        actual = Manifold(points.to(device), boundary=boundary).hks(times[1:], at=indices, **options)[:, 0]
        assert (4 * math.pi * times[1] * actual.cpu()).tolist() == pytest.approx([image_factor, 1], abs=0.01)


def test_refining_stays_on_the_device(device):
    points, faces = make_bumpy_sphere(1)

    def compute_outputs(points):
        manifold = Manifold(points, faces[3:], boundary="absorb", potential=points[:, 0].square())
        times = [1e-6, 0.004, 0.3]
        return manifold.hks(times), manifold.heat_kernel([7, 30], times), manifold.refined(20).mass

    device_points = points.to(device)
    with emulate_gpu():
        actual = compute_outputs(device_points)
    torch.testing.assert_close([x.cpu() for x in actual], compute_outputs(points))


def test_explain_says_why_it_refines(capsys):
    Manifold(*make_plate()).explain(None, [1e-9, 0.01])
    text = capsys.readouterr().out
    for phrase in ("refined copy", "need edges under", "the cone", "correction"):
        assert phrase in text


@pytest.mark.parametrize("name", ["more_formats/cylinder.stl", "formats/binary_cube.stl"])
def test_real_parts_have_the_signature_of_their_subdivision(name, data):
    points, faces = hk.read(data / name)
    manifold = Manifold(points, faces)
    indices = faces[:: len(faces) // 6, 0]
    times = torch.tensor([0.004, 0.03, 0.3]) * manifold.time_unit
    expected = Manifold(*subdivide_uniformly(points, faces, 4)).hks(times, at=indices, method="laplacian")
    assert compute_rms_error(manifold.hks(times, at=indices), expected).max() < 0.05
