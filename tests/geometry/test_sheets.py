"""Sparse clouds of thin and touching parts: their sheets, shortcuts, areas and corners."""

import math

import pytest
import torch
from helpers import make_generator, make_rotation

import torchhk
from torchhk import Manifold, shapes


def sample_faces(points, faces, count, seed=0):
    """Return `count` uniformly random points of a mesh, and the normals of their faces."""
    corners = points[faces].double()
    normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    generator = make_generator(seed)
    face_indices = torch.multinomial(normals.norm(dim=1), count, replacement=True, generator=generator)
    weights = torch.rand(count, 3, 1, generator=generator, dtype=torch.float64).log()
    samples = (corners[face_indices] * weights).sum(1) / weights.sum(1)
    return samples, torch.nn.functional.normalize(normals[face_indices], dim=1)


def compute_eigenvalue_error(manifold, expected):
    return float((manifold.spectrum(len(expected)).values[1:].cpu() / expected[1:] - 1).abs().mean())


def sample_bent_limb(count, gap):
    """Return points and normals of a tube of radius 0.1 around the unit circle, and the length of its axis.

    The tube has two conical tips, between which there is a `gap`, in radians.
    """
    along, around, acceptance = torch.rand(3, count, generator=make_generator(), dtype=torch.float64)
    length = 2 * math.pi - gap
    along, around = along * length, 2 * math.pi * around
    radii = (0.04 + 0.2 * torch.minimum(along, length - along)).clamp(max=0.1)
    ring = torch.stack([along.cos(), along.sin(), 0 * along], 1)
    normals = ring * around.cos()[:, None] + torch.tensor([0, 0, 1]) * around.sin()[:, None]
    is_kept = 0.1 * acceptance < radii
    return (ring + radii[:, None] * normals)[is_kept], normals[is_kept], length


@pytest.mark.parametrize("distance", [1.97, 1.8])
def test_normals_separate_spheres_that_press_into_each_other(distance, device):
    normals = shapes.sphere(3000)
    points = normals + torch.tensor([distance, 0, 0]) * (torch.arange(3000) >= 1500)[:, None]
    manifold = Manifold(points.to(device), normals=normals)
    assert manifold.components.cpu().bincount().tolist() == [1500, 1500]
    assert float(manifold.mass.sum()) == pytest.approx(8 * math.pi, rel=0.005)


def test_a_thin_ring_stays_closed(device):
    along, around = 2 * math.pi * torch.rand(2, 1000, generator=make_generator(), dtype=torch.float64)
    radii = 1 + 0.06 * around.cos()
    points = torch.stack([radii * along.cos(), radii * along.sin(), 0.06 * around.sin()], 1)
    assert Manifold(points.to(device), dim=2).spectrum(3).values[1:].tolist() == pytest.approx([1, 1], rel=0.1)


@pytest.mark.parametrize(
    ("name", "has_normals", "max_error"),
    [("human", True, 0.04), ("human", False, 0.08), ("scorpion", True, 0.08), ("cat", False, 0.05)],
)
def test_eigenvalues_of_3000_random_points_match_the_mesh(name, has_normals, max_error, data):
    points, faces = torchhk.read(data / "shapes" / f"{name}.obj")
    samples, normals = sample_faces(points, faces, 3000)
    manifold = Manifold(samples, normals=normals if has_normals else None)
    assert compute_eigenvalue_error(manifold, Manifold(points, faces).spectrum(11).values) < max_error


def test_a_bridge_of_a_few_samples_between_two_tips_is_a_shortcut():
    points, _, length = sample_bent_limb(2000, gap=0.12)
    bridge = torch.tensor([[1.0, -0.09, 0.02], [1.02, -0.04, -0.02]], dtype=torch.float64)
    first_eigenvalue = float(Manifold(torch.cat([points, bridge]), dim=2).spectrum(2).values[1])
    assert first_eigenvalue == pytest.approx((math.pi / length) ** 2, rel=0.15)  # a closed ring has four times that


def test_slight_noise_is_not_taken_for_sheets():
    noise = torch.randn(3000, 3, generator=make_generator(1), dtype=torch.float64)
    manifold = Manifold(shapes.sphere(3000) + 0.18 * math.sqrt(4 * math.pi / 3000) * noise)
    assert not manifold.repairs
    assert not manifold.on_boundary.any()
    assert manifold.spectrum(4).values[1:].tolist() == pytest.approx([2, 2, 2], rel=0.025)


def test_outliers_above_other_outliers_give_no_low_eigenvalue():
    haze = 2 * torch.rand(300, 3, generator=torch.Generator().manual_seed(0)).double() - 1
    assert float(Manifold(torch.cat([shapes.sphere(3000), haze])).spectrum(2).values[1]) > 1.5  # The haze adds area.


def test_zero_columns_and_rotation_do_not_change_the_sheets():
    points = sample_faces(*shapes.creature(subdivisions=3), 1000)[0]
    moved = torch.nn.functional.pad(points @ make_rotation(0), (1, 1))
    torch.testing.assert_close(Manifold(moved, dim=2).mass, Manifold(points, dim=2).mass, rtol=1e-3, atol=0)


def test_the_corners_of_a_grid_have_a_quarter_of_a_cell(device):
    mass = Manifold(shapes.square(21)[0].to(device)).mass * 20**2
    assert mass[[0, 1, 22]].tolist() == pytest.approx([0.25, 0.5, 1], rel=0.02)


def test_a_coarse_sphere_and_a_coarse_tube_have_their_areas():
    assert float(Manifold(shapes.sphere(100), dim=2).mass.sum()) == pytest.approx(4 * math.pi, rel=0.01)
    along, around = torch.cartesian_prod(torch.arange(150) / 150, torch.arange(8) / 8).double().T * 2 * math.pi
    radii = 1 + 0.05 * around.cos()
    points = torch.stack([radii * along.cos(), radii * along.sin(), 0.05 * around.sin()], 1)
    assert float(Manifold(points, dim=2).mass.sum()) == pytest.approx(4 * math.pi**2 * 0.05, rel=0.01)
