"""Damaged shapes give the results of clean ones, separate parts stay separate, and `repairs` reports each change."""

import dataclasses
import math
from pathlib import Path

import pytest
import torch
from damage import (
    add_t_junctions,
    concatenate_meshes,
    convert_to_soup,
    jitter_mesh,
    make_back_faces,
    make_strip,
    make_tube,
    translate_mesh,
)
from gpu_emulation import emulate_gpu
from helpers import compute_l1_error, count_walk_nodes, make_bumpy_sphere, make_generator, make_rotation

import torchhk as hk
from torchhk import Manifold, shapes

UTM_OFFSET = torch.tensor([5e5, 5.4e6, 300], dtype=torch.float64)  # where float32 has steps of 1/32, 1/2 and 1/32768
SPHERE = shapes.icosphere(2)
SLIT_SQUARE = concatenate_meshes(make_strip(6, 11, 0, 0.5), make_strip(6, 11, 0.5, 1))


def get_repairs(manifold):
    fields = {
        field.name: getattr(manifold.repairs, field.name).tolist() for field in dataclasses.fields(manifold.repairs)
    }
    return {name: indices for name, indices in fields.items() if indices}


def count_components(manifold):
    return int(manifold.components.max()) + 1


def assert_same_shape(manifold, clean, tolerance=0.01):
    """Compare the area, the spectrum and the boundary length, which any remaining crack would increase."""
    assert float(manifold.mass.sum()) == pytest.approx(float(clean.mass.sum()), rel=tolerance)
    actual, expected = (shape.spectrum(6).values.double() for shape in (manifold, clean))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-9)
    if clean.faces is not None:
        assert compute_perimeter(manifold) == pytest.approx(compute_perimeter(clean), rel=tolerance)


def compute_perimeter(manifold):
    mesh = manifold._inputs.discretisation.problem.domain
    return float(mesh.points[mesh.edges[:, mesh.boundary_edges]].diff(dim=0).norm(dim=2).sum()) * mesh.samples.scale


# The report and the `repair` option


def test_repairs_index_the_input_points_and_faces():
    points = [[0, 0], [2, 0], [0, 2], [2, 0], [1, 1], [0, 2], [2, 2], [9, 9], [math.nan, 0]]
    manifold = Manifold(points, [[0, 1, 8], [0, 1, 2], [3, 6, 4], [4, 6, 5], [2, 1, 0], [7, 7, 0]])
    assert get_repairs(manifold) == {
        "missing_points": [8],
        "unused_points": [7],
        "welded_points": [1, 2, 3, 5],
        "dropped_faces": [0, 4, 5],
        "split_faces": [1],
    }
    assert manifold.repairs
    assert "welded_points: 4 [1, 2, 3, ...], dropped_faces: 3 [0, 4, 5]" in repr(manifold.repairs)


def test_repairs_of_a_cloud_with_and_without_repair():
    sphere = shapes.sphere(400)
    points = torch.cat([sphere, sphere[7:8] + 1e-8, sphere[9:10], 30 * sphere[:1]])
    assert get_repairs(Manifold(points)) == {"welded_points": [7, 9, 400, 401], "outliers": [402]}
    assert get_repairs(Manifold(points, repair=False)) == {"welded_points": [9, 401]}


def test_clean_shapes_need_no_repair():
    tetrahedron = torch.eye(4)[:, :3], torch.combinations(torch.arange(4), 3)
    clean = [
        Manifold(*mesh) for mesh in (SPHERE, make_strip(2, 2), make_strip(30, 2, 0, 1e-3), tetrahedron, shapes.cube(3))
    ]
    for manifold in (*clean, Manifold(SPHERE[0].float()), Manifold.from_graph([[0, 1.0], [1, 0]])):
        assert not manifold.repairs
        assert repr(manifold.repairs) == "Repairs(none)"


def test_a_slit_stays_open_without_repair(tmp_path):
    manifold = Manifold(*SLIT_SQUARE, repair=False)
    path = tmp_path / "slit.npz"
    manifold.save(path)
    edited = Manifold(*SLIT_SQUARE, repair=False)
    edited.points.mul_(2)
    reconfigured = hk.load(path, settings=hk.Settings(progress=False))
    assert len(manifold.refined()) > len(manifold)
    for variant in (manifold, manifold.to(torch.float32), manifold.refined(), hk.load(path), reconfigured, edited):
        assert (count_components(variant), bool(variant.repairs)) == (2, False)
    assert count_components(Manifold(*SLIT_SQUARE)) == count_components(Manifold.load(path, repair=True)) == 1


def test_a_stored_manifold_keeps_its_repairs(tmp_path):
    points, faces = add_t_junctions(SPHERE, torch.arange(0, 320, 40))
    points = torch.cat([points, torch.tensor([[math.nan, math.inf, -math.inf]])])
    manifold = Manifold(points, torch.cat([faces, faces[:1]]), potential=points[:, 0].square())
    manifold.save(tmp_path / "m.npz")
    assert get_repairs(manifold).keys() == {"missing_points", "dropped_faces", "split_faces"}
    loaded = hk.load(tmp_path / "m.npz")
    assert get_repairs(loaded) == get_repairs(manifold)
    torch.testing.assert_close((loaded.points, loaded.potential), (manifold.points, manifold.potential), equal_nan=True)


def test_a_version_2_file_keeps_the_repair_that_its_eigenpairs_belong_to(monkeypatch, tmp_path):
    """Version 2 welded the seam of this mesh only at its two ends."""
    manifold = hk.load(Path(__file__).parents[1] / "stored" / "seam-2.npz")
    assert Manifold(manifold.points, manifold.faces).spectrum(2).values[1] > 2 * manifold.spectrum(2).values[1]
    manifold.save(tmp_path / "again.npz")
    monkeypatch.setattr("torchhk._discretisation.symmetric_operator.compute_smallest_eigenpairs", None)
    for legacy in (manifold, hk.load(tmp_path / "again.npz")):
        assert get_repairs(legacy) == {
            "unused_points": [27],
            "welded_points": [10, 14, 15, 18],
            "dropped_faces": [3, 4],
        }
        values, vectors = legacy.spectrum(25)
        torch.testing.assert_close(legacy.stiffness @ vectors, legacy.mass[:, None] * vectors * values)


# Seams

STORAGE_FORMATS = {
    "exact": lambda mesh: mesh,
    "4 decimals": lambda mesh: (mesh[0].round(decimals=4), mesh[1]),
    "float32": lambda mesh: ((mesh[0] + 300).float(), mesh[1]),
    "jittered": lambda mesh: jitter_mesh(mesh, 1e-4),
    "soup": lambda mesh: jitter_mesh(convert_to_soup(mesh), 1e-5),
}


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
@pytest.mark.parametrize("row_counts", [(21, 20), (21, 41), (17, 120)])
def test_a_seam_of_t_junctions_is_closed(row_counts, storage):
    points, faces = concatenate_meshes(make_strip(11, row_counts[0], 0, 0.5), make_strip(11, row_counts[1], 0.5, 1))
    assert_same_shape(
        Manifold(*STORAGE_FORMATS[storage]((points @ make_rotation(1), faces))), Manifold(*make_strip(21, 31))
    )


def test_a_rounded_seam_that_nearly_follows_an_axis_is_closed():
    """Rounding leaves the sides of the seam parallel over long runs, like those of a gap."""
    points, faces = concatenate_meshes(make_strip(6, 80, 0, 0.5), make_strip(6, 81, 0.5, 1))
    points[:, 0] += 1e-3 * points[:, 1] + 6e-5 * (torch.arange(len(points)) >= 480)
    assert compute_perimeter(Manifold(points.round(decimals=4), faces)) == pytest.approx(4, rel=1e-3)


def test_many_vertices_on_several_sides_of_one_face():
    corners = torch.tensor([[0, 0], [1, 0], [0.4, 0.9]], dtype=torch.float64)
    meshes = [(corners, torch.tensor([[0, 1, 2]]))]
    for side, count in enumerate((2, 9, 70)):
        a, b, c = corners.roll(-side, 0)
        fan = torch.cat([torch.lerp(a, b, torch.linspace(0, 1, count + 1).double()[:, None]), (a + b - c)[None]])
        meshes.append((fan, torch.tensor([[i, i + 1, count + 1] for i in range(count)])))
    manifold = Manifold(*concatenate_meshes(*meshes))
    assert float(manifold.mass.sum()) == pytest.approx(4 * 0.45)
    assert compute_perimeter(manifold) == pytest.approx(2 * float((corners - corners.roll(1, 0)).norm(dim=1).sum()))


@pytest.mark.parametrize("side_counts", [(32, 64), (32, 45), (24, 120)])
def test_a_curved_seam_is_closed(side_counts):
    assert_same_shape(
        Manifold(*concatenate_meshes(make_tube(side_counts[0], 0, 1), make_tube(side_counts[1], 1, 2))),
        Manifold(*make_tube(40, 0, 2)),
        0.03,
    )


@pytest.mark.parametrize("storage", ["exact", "4 decimals", "soup"])
@pytest.mark.parametrize("fillers", [False, True])
def test_kernels_spectra_and_gradients_are_correct_across_t_junctions(fillers, storage):
    clean = make_strip(13, 13)
    points, faces = STORAGE_FORMATS[storage](add_t_junctions(clean, torch.arange(0, 288, 7), fillers))
    manifold = Manifold(points, faces)
    points = points.clone().requires_grad_()
    source = [int((manifold.points - 0.45)[:, :2].norm(dim=1).argmin())]
    expected = shapes.square_kernel(manifold.points[source], manifold.points, [0.05])
    assert compute_l1_error(manifold.heat_kernel(source, [0.05]), expected, manifold.mass) < 0.01
    assert (
        compute_l1_error(
            manifold.heat_kernel(source, [0.05], method="walk", walkers=1500, seed=0), expected, manifold.mass
        )
        < 0.05
    )
    refined = manifold.refined(20)
    assert float(refined.spectrum(4).values[3]) == pytest.approx(2 * math.pi**2, rel=0.01)
    assert compute_perimeter(refined) == pytest.approx(4, rel=1e-3)
    value = Manifold(points, faces).spectrum(4).values[1:].sum()
    (gradient,) = torch.autograd.grad(value, points)
    assert float((gradient * points.detach()).sum()) == pytest.approx(-2 * value.item(), rel=1e-3)  # λ ∝ 1 / size²


def test_a_dangling_zero_area_face_is_dropped():
    points, faces = SPHERE
    fin = torch.cat([faces[0, :2], torch.tensor([162])])
    manifold = Manifold(torch.cat([points, points[fin[:2]].mean(0)[None]]), torch.cat([faces, fin[None]]))
    assert get_repairs(manifold) == {"unused_points": [162], "dropped_faces": [320]}


def make_graded_square():
    """Return a square whose edge lengths range from 0.003 to 0.2."""
    points, faces = make_strip(15, 15)
    return (0.04 * points + 0.96 * points**3) @ make_rotation(2), faces


def make_cone():
    """Return a cone whose apex has 300 faces."""
    base_indices = torch.arange(300)
    angles = base_indices.double() * math.pi / 150
    points = torch.cat([torch.stack([angles.cos(), angles.sin(), 0 * angles], 1), torch.tensor([[0, 0, 1.0]])])
    return points, torch.stack([base_indices, base_indices.roll(1), torch.full_like(base_indices, 300)], 1)


SOUP_ROUNDINGS = {
    "jitter": lambda mesh: jitter_mesh(mesh, 1e-4),
    "4 decimals": lambda mesh: (jitter_mesh(mesh, 1e-5)[0].round(decimals=4), mesh[1]),
    "6 decimals": lambda mesh: (jitter_mesh(mesh, 1e-7)[0].round(decimals=6), mesh[1]),
    "far float32": lambda mesh: ((jitter_mesh(mesh, 1e-5)[0] + 1000).float(), mesh[1]),
}


@pytest.mark.parametrize("rounding", SOUP_ROUNDINGS)
@pytest.mark.parametrize(
    "make_mesh", [lambda: make_bumpy_sphere(2), make_graded_square, make_cone], ids=["bumpy", "graded", "cone"]
)
def test_a_rounded_soup_is_welded(make_mesh, rounding):
    mesh = make_mesh()
    manifold = Manifold(*SOUP_ROUNDINGS[rounding](convert_to_soup(mesh)))
    clean = Manifold(*mesh)
    assert_same_shape(manifold, clean)
    assert manifold.rank == clean.rank


# Double-sided faces


def make_saddle():
    points, faces = make_strip(9, 9)
    points[:, 2] = 0.3 * (3 * points[:, 0]).sin() * (3 * points[:, 1]).cos()
    return points, faces


def make_polygon():
    angles = torch.arange(9).double() * 2 * math.pi / 9
    indices = torch.arange(1, 8)
    return torch.stack([angles.cos(), angles.sin()], 1), torch.stack([0 * indices, indices, indices + 1], 1)


BACK_FACES = {
    "other diagonals": lambda: (make_saddle(), make_back_faces(make_saddle()[1])),
    "a part": lambda: (make_saddle(), make_back_faces(make_saddle()[1])[:70]),
    "closed": lambda: (SPHERE, SPHERE[1].flip(1)),
    "an isolated polygon": lambda: (make_polygon(), 8 - make_polygon()[1]),
}


def test_a_two_sided_soup_with_few_corners_one_digit_off():
    points, faces = jitter_mesh(convert_to_soup(concatenate_meshes(make_bumpy_sphere(3), make_bumpy_sphere(3))), 1e-6)
    assert_same_shape(Manifold(points.round(decimals=4), faces), Manifold(*make_bumpy_sphere(3)), 1e-3)


@pytest.mark.parametrize("storage", ["same vertices", "exact", "jittered", "soup"])
@pytest.mark.parametrize("name", BACK_FACES)
def test_back_faces_are_dropped(name, storage):
    (points, faces), back = BACK_FACES[name]()
    mesh = (
        (points, torch.cat([faces, back]))
        if storage == "same vertices"
        else concatenate_meshes((points, faces), (points, back))
    )
    manifold = Manifold(*STORAGE_FORMATS.get(storage, STORAGE_FORMATS["exact"])(mesh))
    assert_same_shape(manifold, Manifold(points, faces), 1e-3)
    assert manifold.repairs.dropped_faces.tolist() == list(range(len(faces), len(faces) + len(back)))


# Separate parts

SEPARATE_PARTS = {
    "a narrow gap": (lambda: concatenate_meshes(make_strip(6, 11, 0, 0.5), make_strip(6, 11, 0.501, 1)), 2),
    "a gap between differently sampled sides": (
        lambda: concatenate_meshes(make_strip(6, 11, 0, 0.5), make_strip(6, 30, 0.501, 1)),
        2,
    ),
    "a gap between tubes": (lambda: concatenate_meshes(make_tube(32, 0, 1), make_tube(45, 1.015, 2)), 2),
    "three sheets": (lambda: concatenate_meshes(*(translate_mesh(make_saddle(), 0, 0, z) for z in (0, 1e-3, 3e-3))), 3),
    "two shells": (lambda: concatenate_meshes(SPHERE, (1.001 * SPHERE[0], SPHERE[1].flip(1))), 2),
    "touching spheres": (lambda: concatenate_meshes(SPHERE, (2 * SPHERE[0][0] - SPHERE[0], SPHERE[1])), 2),
    "touching corners": (lambda: concatenate_meshes(make_strip(4, 4), translate_mesh(make_strip(4, 4), 1, 1, 0)), 2),
}


@pytest.mark.parametrize("storage", ["exact", "soup"])
@pytest.mark.parametrize("name", SEPARATE_PARTS)
def test_separate_parts_stay_separate(name, storage):
    make_mesh, component_count = SEPARATE_PARTS[name]
    manifold = Manifold(*STORAGE_FORMATS[storage](make_mesh()))
    assert (count_components(manifold), len(manifold.repairs.dropped_faces), len(manifold.repairs.split_faces)) == (
        component_count,
        0,
        0,
    )


def test_sliver_faces_keep_their_area():
    points, faces = make_strip(2, 3, -0.02, 0.02)
    points[:, 0] *= 1.01 - points[:, 1]
    assert not Manifold(*concatenate_meshes(*(translate_mesh((points, faces), 0, 0, z) for z in range(5)))).repairs


def test_adjacent_closed_cubes_are_not_welded():
    offsets = torch.cartesian_prod(*[torch.tensor([0.0, 2, 4])] * 3).roll(13, 0)
    assert not Manifold(*concatenate_meshes(*(translate_mesh(shapes.cube(2), *offset) for offset in offsets))).repairs


def test_a_tapering_cut_stays_open():
    points, faces = concatenate_meshes(make_strip(6, 21, 0, 0.5), make_strip(6, 21, 0.5, 1))
    points[126:147, 0] += 1e-3 * math.e * (points[126:147, 1] - 0.25).clamp(min=0)
    assert compute_perimeter(Manifold(points, faces)) == pytest.approx(5.5, rel=1e-3)


# Missing points


@pytest.mark.parametrize("is_cloud", [False, True])
def test_missing_points_keep_their_indices_and_propagate_no_nan(is_cloud, device):
    points, faces = make_bumpy_sphere(2)
    is_missing = torch.zeros(162, dtype=torch.bool).index_fill(0, torch.tensor([0, 50, 161]), True)
    finite_faces = ((~is_missing).cumsum(0) - 1)[faces[~is_missing[faces].any(1)]]
    incomplete = points.clone()
    incomplete[is_missing, 1] = torch.tensor([math.nan, math.inf, -math.inf]).double()

    def compute_outputs(points, faces, source):
        points = points.to(device).requires_grad_()
        manifold = Manifold(points, None if is_cloud else faces, potential=points.detach()[:, 1].square())
        outputs = [
            manifold.mass,
            manifold.hks([0.3]),
            manifold.heat_kernel([source], [0.3])[0, 0],
            manifold.diffuse(points, [0.1])[0],
        ]
        eigenvalues = manifold.spectrum(4).values.sum()
        return [x.cpu() for x in (*outputs, torch.autograd.grad(eigenvalues + outputs[3][source].sum(), points)[0])]

    actual = compute_outputs(incomplete, faces, 1)
    torch.testing.assert_close([x[~is_missing] for x in actual], compute_outputs(points[~is_missing], finite_faces, 0))
    assert all(x.isfinite().all() for x in actual)
    assert not actual[0][is_missing].any()
    assert not actual[-1][is_missing].any()


def test_normals_that_are_not_finite_are_unknown():
    normals = SPHERE[0].clone()
    normals[3, 0], normals[4, 1] = math.nan, math.inf
    lengths = Manifold(SPHERE[0], normals=normals)._inputs.snapshot.normals.norm(dim=1)
    assert lengths[2:6].tolist() == pytest.approx([1, 0, 0, 1])


# Coarse quantisation

COARSE_ROUNDINGS = {
    "float32": lambda points: (points + UTM_OFFSET).float(),
    "float32 in float64": lambda points: (points + UTM_OFFSET).float().double(),
    "rounded heights": lambda points: torch.cat([points[:, :2], (2 * points[:, 2:]).round() / 2], 1),
}


@pytest.mark.parametrize("rounding", COARSE_ROUNDINGS)
def test_a_sliced_cloud_is_dequantised(rounding):
    manifold = Manifold(COARSE_ROUNDINGS[rounding](4 * shapes.sphere(6000)))
    assert float(manifold.mass.sum()) == pytest.approx(64 * math.pi, rel=0.03)
    assert manifold.spectrum(4).values[1:].tolist() == pytest.approx([1 / 8] * 3, rel=0.03)


@pytest.mark.parametrize(
    ("size", "rounding"), [(5, COARSE_ROUNDINGS["float32"]), (0.12, lambda x: x.round(decimals=2))]
)
def test_a_rounded_mesh_is_dequantised(size, rounding):
    points, faces = make_bumpy_sphere(3)
    clean = Manifold(size * points, faces)
    quantised = rounding(size * points)
    assert Manifold(quantised, faces, repair=False).mass.sum() > 1.02 * clean.mass.sum()
    manifold = Manifold(quantised, faces)
    assert_same_shape(manifold, clean)
    assert get_repairs(manifold).keys() == {"moved_points"}
    assert float(manifold.refined().mass.sum()) == pytest.approx(float(manifold.mass.sum()), rel=1e-5)


@pytest.mark.parametrize("rounding", [COARSE_ROUNDINGS["float32"], lambda x: x / 5, lambda x: (2 * x).round().int()])
def test_exact_lattices_are_unchanged(rounding):
    points, faces = shapes.cube(11)
    voxels = (8 * shapes.sphere(3000)).round().unique(dim=0) / 2
    pixels = 10 * shapes.square(21)[0]
    for shape in ((rounding(2.5 * points), faces), (rounding(pixels),)):
        assert not Manifold(*shape).repairs
    ball = Manifold(rounding(voxels))  # The voxel staircase is noise around a sphere.
    radius = (ball.points.double() - ball.points.double().mean(0)).norm(dim=1).mean()
    assert len(ball.repairs.welded_points) == 0
    assert float(ball.mass.sum() / radius**2) == pytest.approx(4 * torch.pi, rel=0.03)


def test_a_solid_grid_is_not_dequantised():
    points = torch.cartesian_prod(*map(torch.arange, (11, 11, 60))).double()
    assert len(Manifold(points)._inputs.discretisation.cloud_samples.nodes) == len(points)


def test_repeated_points_are_not_dequantised():
    points = SPHERE[0][:100].half()[torch.randint(100, (3000,), generator=make_generator())]
    assert get_repairs(Manifold(points, dim=2)).keys() == {"welded_points"}


def test_stacked_sheets_are_not_dequantised():
    sheet = torch.rand(2400, 3, generator=make_generator(), dtype=torch.float64)
    sheet[:, 2] = torch.arange(2400) % 12 / 4
    assert len(Manifold(sheet, dim=2).repairs.welded_points) < 24


# Devices


def test_repair_stays_on_the_device(device):
    points, faces = add_t_junctions(make_bumpy_sphere(2), torch.arange(0, 320, 9))
    soup = jitter_mesh(convert_to_soup(concatenate_meshes((points, faces), (points, faces))), 1e-5)
    quantised = COARSE_ROUNDINGS["float32"](3 * make_bumpy_sphere(2)[0]), make_bumpy_sphere(2)[1]
    for points, faces in (soup, quantised, (COARSE_ROUNDINGS["rounded heights"](3 * shapes.sphere(2000)), None)):
        device_points = points.to(device)
        with emulate_gpu():
            manifold = Manifold(device_points, faces)
            mass = manifold.mass
            repairs = manifold.repairs
        assert repairs
        torch.testing.assert_close(mass.cpu(), Manifold(points, faces).mass)


# Other entry points


def test_load_and_batches_repair_as_a_manifold_does(tmp_path):
    hk.io.write_ply(tmp_path / "slit.ply", *SLIT_SQUARE)
    slit = hk.load(tmp_path / "slit.ply", repair=False)
    closed = hk.load(tmp_path / "slit.ply")
    assert (count_components(slit), count_components(closed)) == (2, 1)
    incomplete = Manifold(SLIT_SQUARE[0].index_fill(0, torch.tensor(7), math.nan), SLIT_SQUARE[1])
    quantised = Manifold(COARSE_ROUNDINGS["float32"](3 * SPHERE[0]).double(), SPHERE[1])
    members = [slit, closed, incomplete, quantised, Manifold(*STORAGE_FORMATS["soup"](make_strip(6, 6)))]
    unbatched = torch.cat([manifold.hks([0.2], method="laplacian") for manifold in members])
    torch.testing.assert_close(hk.Batch(members).hks([0.2], method="laplacian"), unbatched)
    assert hk.Batch([incomplete]).diffuse_channels(incomplete.points, [0.1] * 3).isfinite().all()
    assert count_components(hk.Batch.from_vector(*SLIT_SQUARE, repair=False).shapes[0]) == 2


def test_reading_points_with_nan_does_not_count_as_an_edit():
    manifold = Manifold(SLIT_SQUARE[0].index_fill(0, torch.tensor(7), math.nan), SLIT_SQUARE[1])
    assert manifold.points.isnan().any()
    assert manifold._inputs.discretisation is manifold._inputs.discretisation


def test_decimation_keeps_the_slit_of_a_dense_mesh():
    manifold = Manifold(*concatenate_meshes(make_strip(101, 201, 0, 0.5), make_strip(101, 201, 0.5, 1)), repair=False)
    assert count_walk_nodes(manifold, [90 * 201 + 100], [0.1]) < len(manifold) / 2
    assert (
        manifold.heat_kernel([90 * 201 + 100], [0.1], method="walk", walkers=200, seed=0)[
            ..., len(manifold) // 2 :
        ].max()
        == 0
    )
