"""Interpolation weights of positions on a cloud."""

import pytest
import scipy
import torch
from helpers import make_generator

from torchhk import Manifold, shapes


def locate_positions(manifold, positions):
    """Return the [S, N] weights of `positions` on the points of `manifold`."""
    root = manifold._inputs.discretisation
    sources = root.locate_sources(positions)
    weights = sources.build_diracs(torch.ones_like(root.problem.graph.mass)).T
    return weights[:, root.problem.domain.samples.index].cpu()


@pytest.mark.parametrize("dim", [2, 3])
def test_weights_are_barycentric_in_the_delaunay_simplex(dim, device):
    points = torch.rand(400, dim, generator=make_generator(), dtype=torch.float64)
    positions = 0.3 + 0.4 * torch.rand(300, dim, generator=make_generator(1), dtype=torch.float64)
    weights = locate_positions(Manifold(points.to(device), dim=dim, repair=False), positions.to(device))
    triangulation = scipy.spatial.Delaunay(points.numpy())
    vertices = torch.from_numpy(triangulation.simplices[triangulation.find_simplex(positions.numpy())]).long()
    assert weights.min() >= 0
    assert (weights.gather(1, vertices).sum(1) > 1 - 1e-9).double().mean() > 0.98  # a far vertex is no candidate
    torch.testing.assert_close(weights @ points, positions)


def test_a_sample_gets_its_own_node():
    points = shapes.sphere(300) + 0.01 * torch.randn(300, 3, generator=make_generator(), dtype=torch.float64)
    weights = locate_positions(Manifold(points, repair=False), points)
    torch.testing.assert_close(weights, torch.eye(300, dtype=torch.float64))


def test_a_position_beyond_the_boundary_gets_the_weights_of_the_nearest_point():
    points = shapes.square(21)[0]
    positions = torch.tensor([[-0.02, 0.41, 0], [0.53, 1.01, 0]], dtype=torch.float64)
    centroids = locate_positions(Manifold(points), positions) @ points
    torch.testing.assert_close(centroids, positions.clamp(0, 1), atol=1e-3, rtol=0)


def test_weights_stay_on_one_of_two_sheets_that_normals_separate():
    sphere = shapes.sphere(2400)
    signs = torch.ones(2400, 1, dtype=torch.float64)
    signs[1200:] = -1
    m = Manifold(sphere * (1 + 0.025 * signs), normals=sphere * signs)
    outer_weights = locate_positions(m, shapes.sphere(200, seed=1) * 1.025)[:, :1200].sum(1)
    assert (outer_weights * (1 - outer_weights)).max() < 1e-9
