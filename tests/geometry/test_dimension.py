"""The intrinsic dimension of clouds: curves, scan lines, surfaces with noise, solids, and the ambiguous cases."""

import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_generator

import torchhk
from torchhk import Manifold, shapes
from torchhk._geometry.cloud.classification import classify_cloud, classify_surfaces
from torchhk._geometry.segments import Segments

pytestmark = pytest.mark.filterwarnings("error")


def sample_uniform(*shape, seed=0):
    return torch.rand(shape, generator=make_generator(seed), dtype=torch.float64)


def add_noise(points, deviation):
    return points + deviation * torch.randn(points.shape, generator=make_generator(1), dtype=torch.float64)


def make_grid(*counts):
    return torch.cartesian_prod(*(torch.linspace(0, 1, count, dtype=torch.float64) for count in counts))


def make_helix(turns, pitch):
    return torch.stack([(2 * math.pi * turns).cos(), (2 * math.pi * turns).sin(), pitch * turns], 1)


def make_rings(ring_count, points_per_ring):
    angles, heights = make_grid(points_per_ring, ring_count).T
    return torch.cat([make_helix(angles, 0)[:, :2], 2 * heights[:, None]], 1)


def make_star(corner_count, points_per_side):
    indices = torch.arange(corner_count, dtype=torch.float64)
    corners = make_helix(indices / corner_count, 0)[:, :2] * (1 - 0.6 * (indices[:, None] % 2))
    fractions = torch.arange(points_per_side, dtype=torch.float64)[:, None, None] / points_per_side
    return corners.lerp(corners.roll(1, 0), fractions).flatten(0, 1)


def make_zigzag(period_count, point_count):
    x = torch.linspace(0, 2 * math.pi, point_count, dtype=torch.float64)
    return torch.stack([x, (period_count * x).sin()], 1)


def sample_annulus(count, inner_radius):
    return shapes.sphere(count, 1) * (inner_radius**2 + (1 - inner_radius**2) * sample_uniform(count, 1)).sqrt()


def sample_tube(count, radius):
    """Sample a torus whose tube has a `radius` of so many spacings."""
    along, around = sample_uniform(count, 2).T
    cross_section = radius * make_helix(around, 0)
    ring = make_helix(along, 0) * (count / (4 * math.pi**2 * radius) + cross_section[:, :1])
    return torch.cat([ring[:, :2], cross_section[:, 1:2]], 1)


def sample_box(count, *sides):
    return sample_uniform(count, len(sides)) * torch.tensor(sides)


def sample_wall(count, thickness):
    """Sample both faces of a unit square of this `thickness`."""
    return torch.cat([sample_uniform(count, 2), thickness * (torch.arange(count)[:, None] % 2)], 1)


def select_ball(count, inner_radius):
    cube = 2 * sample_uniform(count, 3) - 1
    return cube[(cube.norm(dim=1) < 1) & (cube.norm(dim=1) > inner_radius)]


CLOUDS = {
    "helix with turns 3.5 spacings apart": (1, lambda: make_helix(torch.arange(2400).double() / 120, 0.185)),
    "random helix": (1, lambda: make_helix(8 * sample_uniform(4000), 0.3)),
    "noisy helix": (1, lambda: add_noise(make_helix(4 * sample_uniform(2500), 0.8), 0.02)),
    "zigzag": (1, lambda: make_zigzag(15, 4500)),
    "outline of a star": (1, lambda: make_star(10, 30)),
    "three circles": (1, lambda: shapes.sphere(1500, 1) * (1 + torch.arange(1500)[:, None] % 3)),
    "circles far apart": (1, lambda: (shapes.sphere(120, 1) + 20 * make_grid(4, 4)[:, None]).flatten(0, 1)),
    "noisy circle": (1, lambda: add_noise(shapes.sphere(1000, 1), 0.02)),
    "two noisy lines": (1, lambda: add_noise(make_grid(400, 2) * torch.tensor([1, 0.1]), 0.004)),
    "noisy circle in space": (1, lambda: add_noise(shapes.embed(shapes.sphere(5000, 1), 3), 0.1)),
    "annulus": (2, lambda: sample_annulus(1000, 0.85)),
    "strip": (2, lambda: sample_box(2000, 1, 0.02)),
    "elongated cluster": (2, lambda: add_noise(torch.zeros(1500, 2), 1) * torch.tensor([1, 0.12])),
    "grid of 150 by 30": (2, lambda: make_grid(150, 30)),
    "grid of 500 by 9": (2, lambda: make_grid(500, 9)),
    "graded grid": (2, lambda: (math.pi * make_grid(50, 50)).cos()),
    "rings": (2, lambda: make_rings(16, 250)),
    "noisy rings": (2, lambda: add_noise(make_rings(12, 500), 0.008)),
    "thin tube": (2, lambda: sample_tube(2000, 0.8)),
    "thin wall": (2, lambda: add_noise(sample_wall(2000, 0.06), 0.012)),
    "very noisy sphere": (2, lambda: add_noise(shapes.sphere(12_000), 3 * (4 * math.pi / 12_000) ** 0.5)),
    "repeated scans": (2, lambda: add_noise(shapes.sphere(600).repeat(5, 1), 1e-4)),
    "three planes": (2, lambda: make_grid(25, 25, 3) * torch.tensor([1, 1, 0.4])),
    "sphere of 20 points": (2, lambda: shapes.sphere(20)),
    "slab": (3, lambda: sample_box(3000, 1, 1, 0.12)),
    "dense slab": (3, lambda: sample_box(20_000, 1, 1, 0.15)),
    "rod": (3, lambda: sample_box(3000, 1, 0.05, 0.05)),
    "shell": (3, lambda: select_ball(8000, 0.6)),
    "ball": (3, lambda: select_ball(6000, 0)),
    "cross": (3, lambda: (cube := 2 * sample_uniform(20_000, 3) - 1)[cube.abs().amin(1) < 0.2]),
    "lattice": (3, lambda: make_grid(15, 15, 15)),
    "lattice of layers": (3, lambda: make_grid(25, 25, 9)),
    "lattice of lines": (3, lambda: make_grid(45, 10, 10)),
    "Gaussian": (3, lambda: add_noise(torch.zeros(5000, 3), 1) * torch.tensor([1, 0.7, 0.4])),
    "four Gaussians": (3, lambda: add_noise(10 * torch.eye(4, 3).repeat(1000, 1), 1)),
}


@pytest.mark.parametrize("name", CLOUDS)
def test_dimension_is_estimated(name, device):
    expected_dim, make_points = CLOUDS[name]
    assert classify_cloud(make_points().to(device), None).dim == expected_dim


@pytest.mark.parametrize("name", ["random helix", "noisy circle", "annulus", "grid of 150 by 30", "thin tube", "slab"])
def test_classification_ignores_order_similarity_and_zero_columns(name):
    points = CLOUDS[name][1]()
    expected = classify_cloud(points, None)
    shuffled = points[torch.randperm(len(points), generator=make_generator())]
    for transformed in (torch.nn.functional.pad(shuffled, (0, 1)), (7 * shapes.embed(shuffled, 40) + 1).float()):
        assert classify_cloud(transformed.double(), None) == expected


@pytest.mark.parametrize(("is_random", "pitch"), [(False, 0.125), (False, 0.25), (True, 0.35)])
def test_helix_with_close_turns_has_its_length(is_random, pitch, device):
    """The turns are 2.5, 5 and 7 mean spacings apart."""
    fractions = sample_uniform(1000).sort()[0] if is_random else torch.linspace(0, 1, 1000, dtype=torch.float64)
    manifold = Manifold(make_helix(8 * fractions, pitch).to(device))
    length = 8 * math.hypot(2 * math.pi, pitch)
    assert not manifold.repairs
    assert float(manifold.distance([0])[0, -1]) == pytest.approx(length, rel=0.01)
    assert float(manifold.spectrum(2).values[1]) == pytest.approx((math.pi / length) ** 2, rel=0.01)


def test_branches_that_leave_a_junction_side_by_side_stay_connected():
    assert not Manifold(shapes.tree(1000, 2, 0)[0], dim=1).components.any()


def test_anisotropic_grid_is_one_square():
    manifold = Manifold(make_grid(130, 22))
    assert float(manifold.mass.sum()) == pytest.approx(1, rel=0.02)
    assert manifold.spectrum(3).values[1:].tolist() == pytest.approx([math.pi**2] * 2, rel=0.03)


def test_slab_has_its_volume():
    manifold = Manifold(sample_box(1500, 1, 1, 0.15))
    assert float(manifold.mass.sum()) == pytest.approx(0.15, rel=0.03)
    assert len(manifold.repairs.moved_points) == 0


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ((200, 5), "curves about as well as a surface. Pass dim=1 or dim=2"),
        ((36, 36, 6), "a surface about as well as a solid. Pass dim=2 or dim=3"),
    ],
)
def test_a_few_parallel_pieces_are_ambiguous(counts, message):
    points = make_grid(*counts)
    points[:, -1] *= 0.4
    with pytest.raises(ValueError, match=message):
        Manifold(points).hks()
    assert torchhk.DiffusionMap().fit(points).dim_ <= len(counts)


def test_normals_resolve_an_ambiguous_dimension():
    points = torch.nn.functional.pad(make_grid(200, 5), (0, 1))
    assert Manifold(points, normals=torch.tensor([0, 0, 1.0]).expand_as(points)).dim == 2


@pytest.mark.parametrize("name", ["cow.obj", "human.obj", "scorpion.obj"])
def test_sparse_and_noisy_samples_of_real_shapes_are_surfaces(name, data):
    vertices, faces = torchhk.read(data / "shapes" / name)
    corners = vertices[faces].double()
    areas = torch.linalg.cross(*(corners[:, 1:] - corners[:, :1]).unbind(1)).norm(dim=1) / 2
    for count, spacings in ((500, 0), (1000, 0.5), (3000, 1)):
        triangles = corners[torch.multinomial(areas, count, replacement=True, generator=make_generator())]
        weights = torch.nn.functional.normalize(-sample_uniform(count, 1, 3, seed=2).log(), p=1, dim=2)
        points = add_noise((weights @ triangles)[:, 0], spacings * (areas.sum() / count).sqrt())
        assert classify_cloud(points, None) == (2, "cells")


def test_batched_estimate_finds_only_the_surfaces(device):
    clouds = [
        shapes.sphere(300),
        CLOUDS["slab"][1](),
        CLOUDS["rings"][1](),
        shapes.sphere(8),
        shapes.swiss_roll(800)[0],
    ]
    clouds = [points.to(device) for points in clouds]
    classifications = classify_surfaces(torch.cat(clouds), Segments.from_arrays(clouds))
    assert classifications == [(2, "cells"), None, None, None, (2, "cells")]


@pytest.mark.filterwarnings("ignore:the points lie farther")
def test_layers_take_clouds_in_three_coordinates_as_surfaces():
    cube = sample_uniform(300, 3)
    clouds = torch.stack([shapes.sphere(300), cube])
    batches = [
        torchhk.nn.as_batch(clouds),
        torchhk.nn.as_batch([clouds[0], (cube, None)]),
        torchhk.nn.as_batch(clouds.flatten(0, 1), batch=torch.arange(600) // 300),
    ]
    assert [[manifold.dim for manifold in batch.shapes] for batch in batches] == [[2, 2]] * 3
    assert torchhk.nn.as_batch([Manifold(cube)]).shapes[0].dim == 3
    assert torchhk.nn.as_batch(shapes.sphere(200, 1)).shapes[0].dim == 1
    assert torchhk.nn.DiffusionNet(3, 4, width=8, blocks=1, per_shape=True)(clouds.float(), clouds).shape == (2, 4)


@pytest.mark.parametrize("name", ["rings", "rod"])
def test_dimension_is_estimated_by_tensor_code_on_a_gpu(name):
    expected_dim, make_points = CLOUDS[name]
    points = make_points()
    with emulate_gpu():
        assert classify_cloud(points, None).dim == expected_dim
