"""The scalar curvature of a mesh is its angle defect, and obeys the theorem of Gauss and Bonnet."""

import math

import pytest
import torch

from torchhk import Manifold, shapes


def make_pinched_cubes():
    points, faces = shapes.cube(2)
    return torch.cat([points, points[1:] + 2]), torch.cat([faces, faces + 7])


def make_tetrahedra_with_common_face():
    points = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0.2, 0.3, 1], [0.4, 0.1, -2]]).double()
    return points, torch.tensor([[0, 1, 2]] + [[i, (i + 1) % 3, apex] for i in range(3) for apex in (3, 4)])


@pytest.mark.parametrize(
    ("make_mesh", "euler_characteristic"),
    [
        (lambda: shapes.creature(subdivisions=2), 2),
        (lambda: shapes.cube(2), 2),
        (make_pinched_cubes, 3),
        (make_tetrahedra_with_common_face, 3),
    ],
)
def test_total_curvature_is_the_euler_characteristic(make_mesh, euler_characteristic, device):
    manifold = Manifold(*make_mesh()).to(device)
    assert float(manifold.scalar_curvature @ manifold.mass) == pytest.approx(4 * math.pi * euler_characteristic)
    # The constant term of the heat trace is χ / 6.
    trace = manifold.mass @ manifold.short_time_hks([0.01])[:, 0]
    assert float(trace - manifold.mass.sum() / (0.04 * math.pi)) == pytest.approx(euler_characteristic / 6)


def test_creases_and_boundaries_have_no_curvature():
    points, faces = shapes.cube(4)
    is_corner = (points.abs() == 1).all(1)
    cube = Manifold(5 * points, faces)
    torch.testing.assert_close(cube.scalar_curvature * cube.mass, math.pi * is_corner.double())
    box = Manifold(points, faces[(points[faces, 2] < 1).any(1)])  # without its lid
    torch.testing.assert_close(box.scalar_curvature * box.mass, math.pi * (is_corner & (points[:, 2] < 0)).double())
