"""Noise is removed, detail is not, and the move is differentiable."""

import math

import pytest
import torch
from helpers import make_generator

from torchhk import Manifold, read, shapes
from torchhk._geometry.search.neighbours import NeighbourSearch
from torchhk._repair.denoising import denoise_points


def sample_gaussian(*shape, seed=7):
    return torch.randn(shape, generator=make_generator(seed), dtype=torch.float64)


def sample_uniform(*shape):
    return torch.rand(shape, generator=make_generator(), dtype=torch.float64)


def sample_thin_torus(count, radius):
    """Sample `count` points on a torus of tube radius `radius`, at one point per unit area."""
    along, around = 2 * math.pi * sample_uniform(count, 2).T
    radial_distance = count / (4 * math.pi**2 * radius) + radius * around.cos()
    return torch.stack([radial_distance * along.cos(), radial_distance * along.sin(), radius * around.sin()], 1)


def sample_two_sheets(count, gap):
    """Sample `count` points on two squares that are `gap` apart, at one point per unit area of each."""
    heights = gap * (torch.arange(count) % 2)
    return torch.cat([sample_uniform(count, 2) * (count / 2) ** 0.5, heights[:, None]], 1)


THIN_PARTS = {"a tube": lambda: sample_thin_torus(1500, 0.6), "close sheets": lambda: sample_two_sheets(1500, 0.5)}


@pytest.mark.parametrize("name", THIN_PARTS)
def test_exact_thin_parts_are_not_moved(name):
    assert len(Manifold(THIN_PARTS[name](), dim=2).repairs.moved_points) == 0


def test_two_noisy_sheets_are_not_merged():
    points = sample_two_sheets(2000, 1.5) + 0.2 * sample_gaussian(2000, 3)
    assert len(Manifold(points, dim=2).repairs.moved_points) == 0


@pytest.mark.parametrize("name", ["scorpion.obj", "cow.obj", "armadillo.ply"])
def test_sparse_samples_of_thin_limbs_need_no_repair(name, data):
    points, faces = read(data / "shapes" / name)
    a, b, c = points.double()[faces].unbind(1)
    areas = torch.linalg.cross(b - a, c - a).norm(dim=1)
    for count in (1000, 3000):
        generator = make_generator(count)
        face_indices = torch.multinomial(areas, count, replacement=True, generator=generator)
        weights = -torch.rand(count, 1, 3, generator=generator, dtype=torch.float64).log()
        samples = (weights / weights.sum(2, keepdim=True) @ points.double()[faces[face_indices]])[:, 0]
        assert not Manifold(samples, dim=2).repairs


def test_a_thin_ring_is_no_background_noise():
    sphere = shapes.sphere(1500) * (1500 / (4 * math.pi)) ** 0.5
    angles = torch.arange(120).double() * 2 * math.pi / 120
    radii = 24 + 1.2 * (50 * angles).cos()
    ring = torch.stack([radii * angles.cos(), radii * angles.sin(), 1.2 * (50 * angles).sin()], 1)
    assert len(Manifold(torch.cat([sphere, ring]), dim=2).repairs.outliers) == 0


def test_a_curve_in_space_with_noise_of_six_spacings(device):
    circle = torch.nn.functional.pad(shapes.sphere(2000, 1), (0, 1))
    manifold = Manifold((circle + 0.02 * sample_gaussian(2000, 3)).to(device), dim=1)
    assert float(manifold.mass.sum()) == pytest.approx(2 * math.pi, rel=0.03)


def test_the_gradient_of_the_move_matches_finite_differences():
    def move(points):
        search = NeighbourSearch(points)
        return denoise_points(points, search, search.query_all_points(16)[1], 2)

    points = (shapes.sphere(900) + 0.06 * sample_gaussian(900, 3)).requires_grad_()
    weights, direction = sample_gaussian(2, 900, 3, seed=1)
    moved = move(points)
    assert moved.detach().norm(dim=1).std() < 0.03
    (gradient,) = torch.autograd.grad((moved * weights).sum(), points)
    step = 1e-8 * direction
    expected = ((move(points.detach() + step) - move(points.detach() - step)) * weights).sum()
    assert float((gradient * step).sum()) == pytest.approx(float(expected) / 2, rel=1e-3)
