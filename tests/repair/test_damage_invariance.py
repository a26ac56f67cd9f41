"""Seeded property tests: results are invariant under defects of the input that leave its shape unchanged."""

import math
import random
from functools import cache

import numpy as np
import pytest
import torch
from damage import add_t_junctions, concatenate_meshes, jitter_mesh
from helpers import compute_l1_error, make_bumpy_sphere, make_generator, make_rotation

from torchhk import DataSettings, Manifold, Settings, shapes

TIMES = [0.1, 0.25]
SOURCES = torch.tensor([3, 200])


def sample_indices(count, size, seed):
    return torch.randperm(count, generator=make_generator(seed))[:size]


# Each of these returns points, faces, and for each input point the index of an output point at the same position.


def shuffle_points(points, faces, seed):
    order = sample_indices(len(points), len(points), seed)
    return points[order], None if faces is None else order.argsort()[faces], order.argsort()


def duplicate_points(points, faces, seed):
    return (
        torch.cat([points, points, points[sample_indices(len(points), 1, seed)].expand(40, 3)]),
        faces,
        torch.arange(len(points)),
    )


def add_near_duplicates(points, faces, seed):
    return (
        torch.cat([points, points + 1e-8 * torch.randn(points.shape, generator=make_generator(seed))]),
        faces,
        torch.arange(len(points)),
    )


def add_outliers(points, faces, seed):
    outliers = shapes.sphere(3, seed=seed) * torch.tensor([[3], [50], [1e7]])
    return torch.cat([outliers, points]), None if faces is None else faces + 3, torch.arange(len(points)) + 3


def move_far_from_origin(points, faces, seed):
    return points @ make_rotation(seed) + 4e6, faces, torch.arange(len(points))


def split_into_soup(points, faces, seed):
    point_indices = torch.empty(len(points), dtype=torch.long).scatter_(0, faces.flatten(), torch.arange(faces.numel()))
    corners = points[faces.flatten()] + 1e-8 * seed * torch.randn(faces.numel(), 3, generator=make_generator(seed))
    return corners, torch.arange(faces.numel()).view(-1, 3), point_indices


def add_invalid_faces(points, faces, seed):
    face_indices = sample_indices(len(faces), 50, seed)
    faces = torch.cat([faces, faces[face_indices], faces[face_indices].flip(1), faces[face_indices][:, [0, 0, 1]]])
    faces[face_indices[:25]] = faces[face_indices[:25]].flip(1)
    return points, faces, torch.arange(len(points))


def add_zero_area_faces(points, faces, seed):
    edges = faces[sample_indices(len(faces), 5, seed), :2]
    degenerate_faces = torch.cat([edges, len(points) + torch.arange(5)[:, None]], 1)
    return torch.cat([points, points[edges].mean(1)]), torch.cat([faces, degenerate_faces]), torch.arange(len(points))


COMMON_DAMAGE = [shuffle_points, duplicate_points, add_near_duplicates, add_outliers, move_far_from_origin]
CASES = [(damage, True) for damage in COMMON_DAMAGE] + [
    (damage, False) for damage in [*COMMON_DAMAGE, split_into_soup, add_invalid_faces, add_zero_area_faces]
]


@cache
def get_clean_manifold(is_cloud, seed, device):
    points, faces = make_bumpy_sphere(seed=seed)
    return Manifold(points.to(device), None if is_cloud else faces)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("damage", "is_cloud"), CASES)
def test_results_are_invariant_under_damage(damage, is_cloud, seed, device):
    points, faces = make_bumpy_sphere(seed=seed)
    faces = None if is_cloud else faces
    clean = get_clean_manifold(is_cloud, seed, device)
    damaged, new_faces, point_indices = damage(points, faces, seed)
    manifold = Manifold(damaged.to(device), new_faces)
    tolerance = 1e-4
    for method, max_error in (("laplacian", tolerance), ("auto", tolerance), ("walk", 0.05)):
        expected = clean.heat_kernel(SOURCES, TIMES, method="auto" if method == "walk" else method)
        rows = manifold.heat_kernel(point_indices[SOURCES], TIMES, method=method, seed=0)
        assert rows.shape[2] == len(damaged)
        assert rows.isfinite().all()
        assert compute_l1_error(rows[..., point_indices], expected, clean.mass).max() < max_error
        torch.testing.assert_close(rows @ manifold.mass, torch.ones_like(rows[..., 0]), atol=1e-5, rtol=0)
    torch.testing.assert_close(manifold.hks(TIMES)[point_indices], clean.hks(TIMES), rtol=5 * tolerance, atol=0)
    values, vectors = manifold.spectrum(6)
    torch.testing.assert_close(
        manifold.stiffness @ vectors, manifold.mass[:, None] * vectors * values, atol=1e-4, rtol=0
    )


def add_missing_points(points, faces, seed):
    missing_points = points.new_tensor([[math.nan, 0, 0], [0, math.inf, 0]])
    faces = None if faces is None else torch.cat([faces + 2, torch.tensor([[0, 2, 3]])])
    return torch.cat([missing_points, points]), faces, torch.arange(len(points)) + 2


def insert_t_junctions(points, faces, seed):
    return *add_t_junctions((points, faces), sample_indices(len(faces), 12, seed), seed % 2), torch.arange(len(points))


def add_back_faces(points, faces, seed):
    return *concatenate_meshes((points, faces), (points, faces.flip(1))), torch.arange(len(points))


def split_into_rounded_soup(points, faces, seed):
    corners, faces, point_indices = split_into_soup(points, faces, 0)
    return (
        jitter_mesh((corners, faces), 10 ** -(4 + seed % 4), seed)[0].round(decimals=4 + seed % 3),
        faces,
        point_indices,
    )


# These are listed in an order in which they can be composed.
MESH_DAMAGE = [
    insert_t_junctions,
    add_invalid_faces,
    add_back_faces,
    split_into_rounded_soup,
    duplicate_points,
    add_outliers,
    move_far_from_origin,
    add_missing_points,
    shuffle_points,
]
CLOUD_DAMAGE = [
    add_near_duplicates,
    duplicate_points,
    add_outliers,
    move_far_from_origin,
    add_missing_points,
    shuffle_points,
]


@pytest.mark.parametrize("seed", [*range(15), 27])
def test_a_random_shape_with_random_damage_keeps_its_spectrum_and_signature(seed):
    generator = random.Random(seed)
    is_cloud = seed % 4 == 0
    points, faces = generator.choice([make_bumpy_sphere(3, seed), shapes.hemisphere(4), shapes.square(25)])
    points = points @ make_rotation(seed) * torch.tensor([generator.uniform(0.8, 1.3) for _ in range(3)])
    points = points + 0.1 * (3 * points.roll(1, 1)).sin()
    faces = None if is_cloud else faces
    clean = Manifold(points, faces)
    point_indices = torch.arange(len(points))
    for damage in CLOUD_DAMAGE if is_cloud else MESH_DAMAGE:
        if generator.random() < 0.6:
            points, faces, new_indices = damage(points, faces, seed)
            point_indices = new_indices[point_indices]
    manifold = Manifold(points, faces)
    times = clean.mass.sum() * torch.tensor([0.02, 0.1])
    assert float(manifold.mass.sum()) == pytest.approx(float(clean.mass.sum()), rel=0.01)
    torch.testing.assert_close(manifold.spectrum(8).values, clean.spectrum(8).values, rtol=0.01, atol=1e-9)
    torch.testing.assert_close(manifold.hks(times)[point_indices], clean.hks(times), rtol=0.01, atol=0)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("is_cloud", [False, True])
@pytest.mark.parametrize("method", ["walk", "laplacian"])
def test_scaling_points_and_time_scales_the_kernel(method, is_cloud, scale, device, set_automatic_pair_count):
    set_automatic_pair_count(60)
    points, faces = make_bumpy_sphere()
    unit, scaled = (Manifold((points * s).float().to(device), None if is_cloud else faces) for s in (1, scale))
    rows = scaled.heat_kernel(SOURCES, [t * scale**2 for t in TIMES], method=method, seed=0)
    expected = unit.heat_kernel(SOURCES, TIMES, method="auto" if method == "walk" else method)
    assert compute_l1_error(rows * scale**2, expected, unit.mass).max() < (0.05 if method == "walk" else 1e-4)
    torch.testing.assert_close(scaled.hks() * scale**2, unit.hks(), rtol=1e-3, atol=0)


CONVERSIONS = {
    "list": lambda x: x.long().tolist(),
    "int16": lambda x: x.short(),
    "half": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "strided": lambda x: x.T.contiguous().T,
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "reversed": lambda x: x.numpy()[:, ::-1],
    "unsigned": lambda x: (x + 4).numpy().astype(np.uint32),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_array_types_give_the_same_signature(name):
    points, faces = shapes.cube(9)
    points = (4 * points).float()
    actual = Manifold(CONVERSIONS[name](points), faces.numpy().astype(np.uint16)).hks(np.array([2.0]))
    torch.testing.assert_close(actual, Manifold(points, faces).hks([2.0]))


@pytest.mark.parametrize("method", ["walk", "laplacian"])
def test_heat_divides_evenly_at_a_non_manifold_edge(method, device):
    sheet, faces = shapes.square(21)
    sheets = [torch.stack([sheet[:, 0] * np.cos(a), sheet[:, 1], sheet[:, 0] * np.sin(a)], 1) for a in (0, 1.5, 4)]
    manifold = Manifold(torch.cat(sheets).to(device), torch.cat([faces + i * len(sheet) for i in range(3)]))
    heat = (manifold.heat_kernel([10], [0.03], method=method, seed=0)[0, 0] * manifold.mass).view(3, -1).sum(1)
    assert (heat - 1 / 3).abs().max() < 0.015


def test_walkers_pass_where_two_parts_touch_at_a_vertex(device):
    points, faces = shapes.icosphere(3)
    second = torch.where(faces == 0, 0, faces + len(points))
    manifold = Manifold(torch.cat([points, 2 * points[0] - points]).to(device), torch.cat([faces, second]))
    source = [int((points @ points[0] - 0.96).abs().argmin())]  # two edges from the vertex
    expected = manifold.heat_kernel(source, [0.3])
    assert (expected * manifold.mass)[..., len(points) :].sum() > 0.1
    assert compute_l1_error(manifold.heat_kernel(source, [0.3], method="walk", seed=0), expected, manifold.mass) < 0.05


@pytest.mark.parametrize("method", ["walk", "laplacian"])
@pytest.mark.parametrize("stretch", [1, 6, 10, 20])
def test_a_scan_of_parallel_lines(stretch, method, device):
    x = torch.linspace(0, 1, 25).double()
    y = torch.linspace(0, 1, 24 * stretch + 1).double()
    points = torch.cartesian_prod(x, y, x[:1])
    manifold = Manifold((points @ make_rotation(1)).to(device))
    source = len(points) // 2
    assert float(manifold.mass.sum()) == pytest.approx(1, abs=0.03)
    rows = manifold.heat_kernel([source], [0.02], method=method, seed=0)
    assert compute_l1_error(rows, shapes.square_kernel(points[source], points, [0.02]), manifold.mass) < 0.05


def make_manifold(device, points, **options):
    return Manifold(points.to(device), **options)


def test_a_helix_is_a_curve(device):
    angles = torch.linspace(0, 12 * torch.pi, 1500).double()
    manifold = make_manifold(device, torch.stack([angles.cos(), angles.sin(), 0.2 * angles], 1))
    assert (manifold.dim, float(manifold.mass.sum())) == (1, pytest.approx(12 * torch.pi * 1.04**0.5, rel=1e-3))


def test_points_on_a_line(device):
    points = torch.linspace(0, 1, 200).double()[:, None] * torch.tensor([2, -1, 2]) / 3
    manifold = make_manifold(device, points)
    assert manifold.dim == 1
    torch.testing.assert_close(
        manifold.spectrum(3).values.cpu(), torch.tensor([0, 1, 4]).double() * torch.pi**2, rtol=1e-3, atol=0
    )
    with pytest.raises(ValueError, match="span fewer than 2 dimensions"):
        make_manifold(device, points, dim=2).hks([0.1])


def test_normals_keep_close_sheets_apart(device):
    sheet, _ = shapes.square(31)
    points = torch.cat([sheet, sheet + torch.tensor([0.015, 0.015, -0.01])]).to(device)
    normals = torch.tensor([[0, 0, 1.0], [0, 0, -1]]).repeat_interleave(len(sheet), 0)
    manifold = Manifold(points, normals=normals)
    assert float(manifold.mass.sum()) == pytest.approx(2, abs=0.02)
    assert manifold.heat_kernel([480], [0.1])[..., len(sheet) :].max() == 0


def test_unoriented_normals_do_not_disconnect_a_cloud(device):
    points = shapes.sphere(1000)
    manifold = make_manifold(device, points, normals=points * torch.randn(1000, 1, generator=make_generator()))
    assert (
        compute_l1_error(
            manifold.heat_kernel([0], [0.3]), shapes.sphere_kernel(points[0], points, [0.3]), manifold.mass
        )
        < 0.02
    )


def assert_is_the_unit_sphere(manifold, tolerance):
    assert float(manifold.mass.sum()) == pytest.approx(4 * torch.pi, rel=tolerance)
    torch.testing.assert_close(
        manifold.spectrum(4).values.cpu(), torch.tensor([0, 2, 2, 2]).double(), rtol=tolerance, atol=1e-6
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("count", [60, 300])
def test_uniform_background_outliers_are_dropped(count, seed, device):
    background = 4 * torch.rand(count, 3, generator=make_generator(seed + 1)).double() - 2
    assert_is_the_unit_sphere(make_manifold(device, torch.cat([shapes.sphere(3000), background])), 0.04)


@pytest.mark.parametrize("count", [2, 3, 8, 15])
@pytest.mark.parametrize("offset", [3, 100])
def test_a_far_cluster_of_outliers_is_dropped(count, offset, device):
    assert_is_the_unit_sphere(
        make_manifold(device, torch.cat([shapes.sphere(1500), offset + 0.01 * shapes.sphere(count)])), 0.01
    )


@pytest.mark.parametrize(("copies", "jitter"), [(2, 1e-3), (5, 1e-3), (12, 1e-3), (30, 1e-3), (30, 1e-7)])
def test_repeated_scans_are_merged(copies, jitter, device):
    points = shapes.icosphere(3)[0].repeat(copies, 1)
    assert_is_the_unit_sphere(
        make_manifold(device, points + jitter * torch.randn(points.shape, generator=make_generator())), 0.02
    )


@pytest.mark.parametrize(
    ("ring_count", "points_per_ring", "radius"),
    [(30, 60, 0.3), (40, 60, 0.3), (60, 120, 0.3), (30, 120, 0.3), (200, 8, 0.03)],
)
def test_a_torus_sampled_in_rings(ring_count, points_per_ring, radius, device):
    a, b = torch.cartesian_prod(*(torch.arange(n).double() * 2 * torch.pi / n for n in (ring_count, points_per_ring))).T
    manifold = make_manifold(
        device, torch.stack([(1 + radius * b.cos()) * a.cos(), (1 + radius * b.cos()) * a.sin(), radius * b.sin()], 1)
    )
    assert float(manifold.mass.sum()) == pytest.approx(
        4 * torch.pi**2 * radius, rel=0.03 if points_per_ring > 8 else 0.1
    )
    assert not manifold.components.any()
    assert not manifold.on_boundary.any()


def test_a_sphere_sampled_by_latitude_and_longitude(device):
    a, b = torch.cartesian_prod(torch.linspace(0, torch.pi, 40), torch.linspace(0, 2 * torch.pi, 81)).double().T
    assert_is_the_unit_sphere(
        make_manifold(device, torch.stack([a.sin() * b.cos(), a.sin() * b.sin(), a.cos()], 1)), 0.02
    )


def test_a_curve_with_noise_as_large_as_its_spacing(device):
    manifold = make_manifold(device, shapes.sphere(2000, 1) + 0.003 * torch.randn(2000, 2, generator=make_generator(1)))
    torch.testing.assert_close(
        manifold.spectrum(3).values.cpu(), torch.tensor([0, 1, 1]).double(), rtol=0.08, atol=1e-6
    )


def test_noise_that_hides_the_manifold_is_reported(device):
    points = shapes.embed(shapes.sphere(1200), 200) + 0.05 * torch.randn(1200, 200, generator=make_generator(1))
    with pytest.warns(UserWarning, match="farther from any manifold"):
        Manifold(points.to(device), dim=2, settings=Settings(data=DataSettings(kernel=False))).heat_kernel([0], [1.0])
