"""Walks on a mesh that is too coarse for its boundary condition or its potential."""

import math

import pytest
import torch

from torchhk import Manifold, shapes

POINTS, FACES = shapes.square(2)  # two triangles, without an interior vertex
CENTRE = POINTS.mean(0, keepdim=True)


@pytest.mark.parametrize(("width", "expected"), [(1, 0.07367), (0.05, 0.05**2 / 8)])
def test_mean_exit_time_of_a_rectangle(width, expected):
    scales = torch.tensor([1, width, 1]).double()
    manifold = Manifold(POINTS * scales, FACES, boundary="absorb")
    walk = manifold.walk(CENTRE * scales, [20 * expected], walkers=1500, seed=0)
    assert float(walk.exit_times.mean()) == pytest.approx(expected, rel=0.06)
    torch.testing.assert_close(walk.read(manifold.points), walk.positions, rtol=0, atol=1e-5)


def test_a_mask_covers_the_edge_between_its_vertices():
    walk = Manifold(POINTS, FACES, boundary=POINTS[:, 0] == 0).walk(CENTRE, [5.0], walkers=1000, seed=0)
    assert float(walk.exit_times.mean()) == pytest.approx(0.375, rel=0.08)  # x - x² / 2


def test_the_potential_varies_within_a_face():
    walk = Manifold(POINTS, FACES, potential=1000 * POINTS[:, 0]).walk([[0.9, 0.2, 0]], [1e-3], walkers=200, seed=0)
    assert float(walk.weights.mean()) == pytest.approx(math.exp(-0.9), rel=0.03)


def test_estimates_need_no_interior_vertex():
    manifold = Manifold(POINTS, FACES, boundary="absorb")
    assert manifold.hks([9.0], at=CENTRE).item() < 1e-9
    assert not manifold.diffuse(POINTS[:, 0], [0, 9], method="walk").any()
