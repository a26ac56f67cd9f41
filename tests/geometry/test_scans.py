"""Robustness of clouds to wrong normals, outliers, many components and noise."""

import math

import pytest
import torch
from helpers import compute_l1_error, make_bumpy_sphere, make_generator, make_rotation

from torchhk import Manifold, shapes

SPHERE_AREA = 4 * math.pi


def sample_gaussian(*shape):
    return torch.randn(shape, generator=make_generator(7), dtype=torch.float64)


def sample_uniform(*shape, seed=0):
    return torch.rand(shape, generator=make_generator(seed), dtype=torch.float64)


def measure_area(manifold):
    return float(manifold.mass.sum())


def compute_vertex_normals(points, faces):
    a, b, c = points[faces].unbind(1)
    sums = torch.zeros_like(points).index_add(
        0, faces.flatten(), torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
    )
    return torch.nn.functional.normalize(sums, dim=1)


NORMAL_CORRUPTIONS = {
    "a few flipped": lambda points, normals: normals * (sample_uniform(len(points), 1) - 0.03).sign(),
    "half flipped": lambda points, normals: normals * sample_gaussian(len(points), 1).sign(),
    "flipped in patches": lambda points, normals: normals * (4 * points[:, :1] + 0.1).sin().sign(),
    "constant": lambda points, normals: torch.tensor([0, 0, 1.0]).expand_as(normals),
    "noisy": lambda points, normals: normals + 0.4 * sample_gaussian(*normals.shape),
    "random": lambda points, normals: sample_gaussian(*normals.shape),
}


@pytest.mark.parametrize("name", NORMAL_CORRUPTIONS)
def test_corrupted_normals_are_no_worse_than_none(name, device):
    points, faces = shapes.creature(subdivisions=4)
    mesh = Manifold(points, faces)
    sources = range(0, len(points), 100)
    expected = mesh.heat_kernel(sources, [0.1], method="laplacian")
    without_normals, manifold = (
        Manifold(points.to(device), normals=normals)
        for normals in (None, NORMAL_CORRUPTIONS[name](points, compute_vertex_normals(points, faces)))
    )
    errors = [
        compute_l1_error(cloud.heat_kernel(sources, [0.1]), expected, mesh.mass).mean()
        for cloud in (without_normals, manifold)
    ]
    assert errors[1] < errors[0] + 0.001
    assert (manifold.mass.cpu() / mesh.mass)[without_normals.mass.cpu() > 0].min() > 0.02


def test_flipped_and_constant_normals_are_reported():
    points = shapes.sphere(900)
    normals = torch.cat([-points[:10], points[10:]])
    assert Manifold(points, normals=normals).repairs.ignored_normals.tolist() == list(range(10))
    assert not Manifold(points, normals=points).repairs
    ignored = Manifold(points, normals=NORMAL_CORRUPTIONS["constant"](points, points)).repairs.ignored_normals
    assert torch.isin((points[:, 2].abs() < 0.5).nonzero(), ignored).all()


@pytest.mark.parametrize(
    ("inner_count", "flipped", "noise"), [(1200, 0, 0), (1200, 12, 0), (1200, 0, 0.02), (300, 0, 0)]
)
def test_good_normals_keep_a_shell_a_fifth_of_a_spacing_thick_apart(inner_count, flipped, noise, device):
    outer, inner = shapes.sphere(1200 + inner_count).split([1200, inner_count])
    normals = torch.cat([outer, -inner]) + noise * sample_gaussian(1200 + inner_count, 3)
    normals[:flipped] *= -1
    manifold = Manifold(torch.cat([1.02 * outer, inner]).to(device), normals=normals)
    assert manifold.components.cpu().bincount().tolist() == [1200, inner_count]
    assert measure_area(manifold) == pytest.approx(SPHERE_AREA * (1 + 1.02**2), rel=0.01)


def test_exact_normals_resolve_a_tube_with_five_points_per_ring(device):
    along, around = torch.cartesian_prod(torch.arange(60.0), torch.arange(5.0)).double().T
    a = along * 2 * math.pi / 60
    b = (around + along / 2) * 2 * math.pi / 5
    ring = torch.stack([a.cos(), a.sin(), 0 * a], 1)
    normals = ring * b.cos()[:, None] + torch.tensor([0, 0, 1]) * b.sin()[:, None]
    manifold = Manifold((ring + 0.09 * normals).to(device), normals=normals, dim=2)
    assert manifold.mass.min() > 0.5 * manifold.mass.median()
    assert measure_area(manifold) == pytest.approx(4 * math.pi**2 * 0.09, rel=0.1)
    assert float(manifold.spectrum(2).values[1]) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("dim", [None, 1])
def test_normals_of_a_curve_are_ignored(dim):
    circle = torch.nn.functional.pad(shapes.sphere(500, 1), (0, 1)) @ make_rotation(0)
    manifold = Manifold(circle, normals=circle, dim=dim)
    assert (manifold.dim, len(manifold.repairs.ignored_normals)) == (1, 500)
    assert measure_area(manifold) == pytest.approx(2 * math.pi, rel=1e-3)


@pytest.mark.parametrize(("count", "extent", "height"), [(40, 5, 0), (40, 1, 0.01), (150, 3, 0.02), (12, 0.5, 0)])
def test_outliers_near_a_patchs_plane(count, extent, height, device):
    patch = torch.nn.functional.pad(sample_uniform(5000, 2), (0, 1))
    outliers = torch.cat(
        [sample_uniform(count, 2, seed=1) * (1 + 2 * extent) - extent, height * sample_gaussian(count, 1)], 1
    )
    manifold = Manifold((torch.cat([patch, outliers]) @ make_rotation(1)).to(device))
    assert measure_area(manifold) == pytest.approx(measure_area(Manifold(patch)), rel=0.03)
    assert not manifold.components.any()


@pytest.mark.parametrize("jitter", [1e-8, 1e-3])
def test_one_point_that_was_measured_many_times_is_one_node(jitter, device):
    clean = shapes.sphere(1000)
    manifold = Manifold(torch.cat([clean, clean[:1] + jitter * sample_gaussian(60, 3)]).to(device))
    assert manifold.repairs.welded_points.tolist() == [0, *range(1000, 1060)]
    assert measure_area(manifold) == pytest.approx(measure_area(Manifold(clean)), rel=1e-4)


def test_sparse_region_is_not_removed_as_outliers():
    points = torch.cat([sample_uniform(5000, 2), sample_uniform(300, 2, seed=1) + torch.tensor([1, 0])])
    manifold = Manifold(points)
    assert measure_area(manifold) == pytest.approx(2, rel=0.05)
    assert not manifold.components.any()


@pytest.mark.parametrize(("size", "flat"), [(120, False), (40, False), (100, True)])
def test_many_small_parts_stay_parts(size, flat, device):
    parts = [sample_uniform(size, 2, seed=i) if flat else shapes.sphere(size, seed=i) for i in range(36)]
    offsets = 20.0 * torch.cartesian_prod(torch.arange(6), torch.arange(6), torch.arange(1))[:, : 3 - flat]
    manifold = Manifold(torch.cat([part + offset for part, offset in zip(parts, offsets)]).to(device))
    assert manifold.dim == 2
    assert manifold.components.cpu().bincount().tolist() == [size] * 36
    assert measure_area(manifold) == pytest.approx(sum(measure_area(Manifold(part, dim=2)) for part in parts), rel=0.03)


def test_a_small_sparse_shape_beside_a_dense_one_is_a_part(device, tmp_path):
    small = shapes.sphere(30)
    manifold = Manifold(torch.cat([shapes.sphere(5000), small + torch.tensor([3, 0, 0])]).to(device))
    assert manifold.components.cpu().bincount().tolist() == [5000, 30]
    assert float(manifold.mass[5000:].sum()) == pytest.approx(SPHERE_AREA, rel=0.05)
    manifold.save(tmp_path / "two.npz")
    end_positions = Manifold.load(tmp_path / "two.npz").walk([5000], [1.0], walkers=200, seed=0).positions
    assert end_positions[..., 0].min() > 1.5


def test_the_automatic_times_of_many_similar_parts_do_not_coincide():
    points, faces = shapes.icosphere(1)
    copies = points * (0.9 + 0.2 * sample_uniform(400, 1, 1)) + 100 * sample_uniform(400, 1, 3)
    manifold = Manifold(copies.flatten(0, 1), (faces + len(points) * torch.arange(400)[:, None, None]).flatten(0, 1))
    times = manifold.automatic_times()
    assert float(times[-1] / times[0]) == pytest.approx(30)


@pytest.mark.parametrize("isotropic", [False, True])
@pytest.mark.parametrize("spacings", [0.4, 0.75, 1.5])
def test_noise_leaves_the_area_and_the_spectrum(spacings, isotropic, device):
    clean = shapes.sphere(6000)
    noise = sample_gaussian(6000, 3) if isotropic else clean * sample_gaussian(6000, 1)
    manifold = Manifold((clean + spacings * (SPHERE_AREA / 6000) ** 0.5 * noise).to(device))
    tolerance = 0.03 if spacings < 1 else 0.05
    assert measure_area(manifold) == pytest.approx(SPHERE_AREA, rel=tolerance)
    assert manifold.spectrum(4).values[1:].tolist() == pytest.approx([2, 2, 2], rel=tolerance)
    assert len(manifold.repairs.moved_points) > 5000


def test_noise_is_removed_only_where_it_is():
    clean = shapes.sphere(6000)
    noisy = clean[:, 2] > -0.2
    moved = Manifold(clean * (1 + 0.04 * sample_gaussian(6000, 1) * noisy[:, None])).repairs.moved_points
    assert clean[moved, 2].min() > -0.45
    assert len(moved) > 0.9 * noisy.sum()


def test_gradient_propagates_through_denoising():
    clean = make_bumpy_sphere(4)[0]
    points = (clean + 0.04 * sample_gaussian(*clean.shape)).requires_grad_()
    manifold = Manifold(points)
    manifold.mass.sum().backward()
    assert len(manifold.repairs.moved_points) > 2000
    assert float((points.grad * points.detach()).sum()) == pytest.approx(
        2 * float(manifold.mass.detach().sum()), rel=1e-3
    )


def test_two_close_sheets_are_not_taken_for_noise():
    sheet = torch.nn.functional.pad(sample_uniform(3000, 2), (0, 1))
    sheet[1500:, 2] = 0.03
    assert len(Manifold(sheet, dim=2).repairs.moved_points) == 0


def test_a_very_noisy_sphere_has_its_area():
    points = shapes.sphere(12_000) * (1 + 3 * (SPHERE_AREA / 12_000) ** 0.5 * sample_gaussian(12_000, 1))
    assert measure_area(Manifold(points)) == pytest.approx(SPHERE_AREA, rel=0.1)


def sample_torus(count, radius):
    """Sample `count` points on a torus of tube radius `radius`, at one point per unit area."""
    along, around = 2 * math.pi * sample_uniform(count, 2).T
    radial_distance = count / (4 * math.pi**2 * radius) + radius * around.cos()
    return torch.stack([radial_distance * along.cos(), radial_distance * along.sin(), radius * around.sin()], 1)


def sample_corrugated_sheet(count):
    """Sample `count` points, one per unit area, on a sheet with folds of depth 6 and period 10."""
    x = torch.linspace(0, 40, 10_000).double()
    z = 3 * (x * math.pi / 5).sin()
    arc_lengths = torch.hypot(x.diff(), z.diff()).cumsum(0)
    across, along = sample_uniform(count, 2).T
    indices = torch.searchsorted(arc_lengths, across * arc_lengths[-1])
    return torch.stack([x[indices], along * count / arc_lengths[-1], z[indices]], 1)


@pytest.mark.parametrize(("radius", "spacings"), [(3, 0.75), (4, 1), (5, 1.5), (None, 1), (None, 1.5)])
def test_noisy_tubes_and_folds_keep_dimension_and_area(radius, spacings, device):
    clean = sample_torus(3000, radius) if radius else sample_corrugated_sheet(3000)
    manifold = Manifold((clean + spacings * sample_gaussian(3000, 3)).to(device))
    assert manifold.dim == 2
    assert measure_area(manifold) == pytest.approx(3000, rel=0.1)


def test_a_noisier_half_gets_wider_fits():
    clean = shapes.sphere(6000)
    deviations = torch.where(clean[:, 2:] > 0, 1.2, 0.4) * (SPHERE_AREA / 6000) ** 0.5
    assert measure_area(Manifold(clean + deviations * sample_gaussian(6000, 3), dim=2)) == pytest.approx(
        SPHERE_AREA, rel=0.08
    )
