"""Planar fans are retriangulated before subdivision, which changes neither the surface nor interpolated values."""

import math

import pytest
import torch
from helpers import count_walk_nodes, make_rotation

from torchhk import Manifold
from torchhk._geometry.mesh.triangulation import compute_side_lengths, compute_triangle_area
from torchhk._multilevel.fans import flip_planar_fans


def make_fan(count, ripple=0.0, height=0.0):
    """Return a disc as a fan from a boundary vertex. With a `ripple` or a `height`, it is a fan from its centre."""
    angles = torch.arange(count, dtype=torch.float64) * 2 * math.pi / count
    radii = 1 + ripple * (9 * angles).cos()
    points = torch.stack([radii * angles.cos(), radii * angles.sin(), 0 * angles], 1)
    if ripple or height:
        points = torch.cat([points.new_tensor([[0, 0, height]]), points])
        indices = torch.arange(count)
        return points, torch.stack([0 * indices, 1 + indices, 1 + indices.roll(-1)], 1)
    indices = torch.arange(1, count - 1)
    return points, torch.stack([0 * indices, indices, indices + 1], 1)


@pytest.mark.parametrize("ripple", [0, 0.3], ids=["convex", "star"])
def test_flips_shorten_the_edges_and_keep_the_area(ripple, device):
    points, faces = make_fan(500, ripple)
    points, faces = (points @ make_rotation(0)).float().double().to(device), faces.to(device)
    lengths, flipped_lengths = (compute_side_lengths(points, f) for f in (faces, flip_planar_fans(points, faces)))
    area, flipped_area = (compute_triangle_area(*sides.unbind(1)).sum() for sides in (lengths, flipped_lengths))
    assert flipped_lengths.sum() < 0.4 * lengths.sum()
    torch.testing.assert_close(flipped_area, area, rtol=1e-6, atol=0)


def test_a_cone_keeps_its_faces():
    points, faces = make_fan(200, height=0.5)
    assert flip_planar_fans(points, faces) is faces


def test_rows_of_a_fan_need_few_nodes_and_equal_those_of_its_own_faces():
    points, faces = make_fan(150)
    manifold = Manifold(points, faces)
    with_given_faces = Manifold(points, faces, potential=0.0)
    rows, expected = (m.heat_kernel([0, 40], [0.1]) for m in (manifold, with_given_faces))
    assert (rows - expected).abs().max() < 0.02 * expected.max()
    assert count_walk_nodes(Manifold(*make_fan(1500)), [0], [0.1]) < 4000


def test_a_polygon_on_a_circle_is_refined():
    points, faces = make_fan(100)
    decay_rate = 1.8412**2  # the first zero of the derivative of the Bessel function J₁, squared
    rows = Manifold(points, faces).heat_kernel([0], [0.5, 0.7])[:, 0]
    contrasts = rows[:, 0] - rows[:, 50]
    assert float(contrasts[0] / contrasts[1]) == pytest.approx(math.exp(0.2 * decay_rate), rel=0.02)


def test_diffuse_interpolates_on_the_given_faces_of_a_fan():
    points, faces = make_fan(100)
    manifold = Manifold(points, faces)
    manifold.heat_kernel([0], [10.0])
    hub_indicator = (torch.arange(100) == 0).double()
    steady_state = manifold.diffuse(hub_indicator, [10.0])[0]
    torch.testing.assert_close(steady_state, torch.full_like(steady_state, 1 / 3), rtol=0.02, atol=0)
