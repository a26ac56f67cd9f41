"""Boundaries of clouds that fill three or more dimensions: faces, edges, corners and concavities."""

import math

import pytest
import torch
from batch_shapes import assert_same_discretisation, make_inputs
from gpu_emulation import emulate_gpu
from helpers import make_generator
from scipy.spatial import ConvexHull

from torchhk import Manifold, shapes
from torchhk._batching.preprocessing import assemble_geometries
from torchhk._discretisation.discretisation import RootDiscretisation


def sample_cube(count, dim, seed=0):
    return torch.rand(count, dim, generator=make_generator(seed), dtype=torch.float64)


def measure_volume(points, dim):
    return float(Manifold(points, dim=dim).mass.sum())


@pytest.mark.parametrize(("count", "dim"), [(800, 3), (800, 5)])
def test_a_cube_has_its_volume_and_first_eigenvalue(count, dim):
    manifold = Manifold(sample_cube(count, dim), dim=dim)
    assert manifold.mass.sum() == pytest.approx(1, rel=0.1)
    assert manifold.spectrum(2).values[1] == pytest.approx(math.pi**2, rel=0.12)


def test_all_boundary_planes_at_a_corner_absorb():
    manifold = Manifold(shapes.embed(sample_cube(600, 4), 20), dim=4, boundary="absorb")
    assert manifold.spectrum(1).values[0] == pytest.approx(4 * math.pi**2, rel=0.08)


def test_the_hollow_of_a_shell_stays_empty():
    points = 2 * sample_cube(3500, 3) - 1
    shell = points[(points.norm(dim=1) - 0.8).abs() < 0.2]
    assert measure_volume(shell, 3) == pytest.approx(4 / 3 * math.pi * (1 - 0.6**3), rel=0.04)


def test_lattice_boundary_passes_through_outermost_samples():
    manifold = Manifold(torch.cartesian_prod(*[torch.linspace(0, 1, 8, dtype=torch.float64)] * 3), dim=3)
    values = manifold.spectrum(4).values[1:]
    assert manifold.mass.sum() == pytest.approx(1, rel=0.01)
    assert values.tolist() == pytest.approx([math.pi**2] * 3, rel=0.06)


def test_gaussian_volume_is_near_its_convex_hull():
    points = torch.randn(300, 4, generator=make_generator(), dtype=torch.float64) * torch.tensor([1, 1, 0.3, 0.1])
    hull = ConvexHull(points).volume
    box = (points.amax(0) - points.amin(0)).prod()
    assert hull < measure_volume(points, 4) < min(2.5 * hull, box / 2)


def test_density_step_creates_no_boundary():
    points = shapes.sphere(1200, 3)
    points[:, 0] = points[:, 0].abs() * torch.where(torch.arange(1200) % 11 == 0, -1, 1)
    assert Manifold(points, dim=3, boundary="absorb").spectrum(1).values[0] < 1e-6


def test_walkers_do_not_escape_at_corners():
    points = sample_cube(600, 4)
    end_positions = Manifold(points, dim=4).walk([points.sum(1).argmin()], [0.3], walkers=2000, seed=0).positions
    assert ((end_positions - 0.5).abs().amax(-1) > 0.65).double().mean() < 0.01


def test_boundary_gradients_match_finite_differences():
    def compute_loss(points):
        manifold = Manifold(points, dim=3, boundary="absorb")
        return manifold.mass.sum() + manifold.heat_kernel([0], [0.02], method="laplacian").mean()

    points = sample_cube(150, 3).requires_grad_()
    direction = sample_cube(150, 3, 1) - 0.5
    derivative = (torch.autograd.grad(compute_loss(points), points)[0] * direction).sum()
    after, before = (compute_loss(points.detach() + step * direction) for step in (1e-7, -1e-7))
    assert derivative == pytest.approx(float(after - before) / 2e-7, rel=1e-4)


def test_batched_solids_equal_unbatched_solids():
    descriptions = [make_inputs(scale * sample_cube(count, 3, count), dim=3) for scale, count in ((1, 200), (50, 260))]
    for geometry, description in zip(assemble_geometries(descriptions), descriptions):
        assert geometry is not None
        assert_same_discretisation(RootDiscretisation(description, geometry), RootDiscretisation(description))


def test_hull_is_computed_on_the_input_device():
    points = sample_cube(200, 3)
    with emulate_gpu():
        mass = Manifold(points, dim=3).mass
    torch.testing.assert_close(mass, Manifold(points, dim=3).mass)
