"""Shape-DNA against exact spectra."""

import math

import pytest
import torch
from helpers import make_bumpy_sphere

from torchhk import Manifold, compute_shape_dna, shapes


@pytest.mark.parametrize(("width", "boundary", "potential"), [(1, "reflect", None), (0.04, "absorb", 3e4)])
def test_two_triangles_have_the_spectrum_of_a_rectangle(width, boundary, potential, device):
    points, faces = shapes.square(2)
    points = points * torch.tensor([1, width, 1]).double()
    squared_orders = torch.arange(boundary == "absorb", 60).double().square()
    eigenvalues = (math.pi**2 * (squared_orders[:, None] + squared_orders / width**2)).flatten().sort()[0]
    expected = width * (eigenvalues[eigenvalues > 0][:50] + (potential or 0))
    actual = compute_shape_dna(Manifold(points.to(device), faces, boundary=boundary, potential=potential))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0.004, atol=0)


def test_clouds_of_a_sphere_and_of_two_circles():
    expected = 4 * math.pi * torch.tensor([n * (n + 1) for n in range(1, 4) for _ in range(2 * n + 1)]).double()
    torch.testing.assert_close(compute_shape_dna(7 * shapes.icosphere(3)[0], 15), expected, rtol=0.01, atol=0)

    angles = torch.arange(100).double() * math.pi / 50
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    expected = (4 * math.pi * torch.arange(1, 11).double().repeat_interleave(4)).square()
    torch.testing.assert_close(compute_shape_dna(torch.cat([circle, circle + 5]), 40), expected, rtol=0.003, atol=0)


def test_gradient_matches_a_central_difference():
    points, faces = make_bumpy_sphere(0)
    direction = (5 * points).sin()
    variable = points.clone().requires_grad_()
    compute_shape_dna((variable, faces), 4).sum().backward()
    upper, lower = (compute_shape_dna((points + step * direction, faces), 4).sum() for step in (1e-3, -1e-3))
    assert float((variable.grad * direction).sum()) == pytest.approx(float(upper - lower) / 2e-3, rel=1e-3)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="a graph has no coordinates, so it has no Shape-DNA"):
        compute_shape_dna(Manifold.from_graph([[0.0, 1], [1, 0]]), 1)
    with pytest.raises(ValueError, match="k must be at most 99, the number of non-zero eigenvalues"):
        compute_shape_dna(shapes.sphere(100), 100)
