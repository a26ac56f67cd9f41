"""Exponential maps and shortest paths."""

import math

import pytest
import torch
from helpers import make_generator, make_moebius_strip
from torch.nn.functional import normalize

import torchhk
from torchhk import Manifold, Settings, WalkSettings, shapes

SPHERES = {
    "mesh": lambda: shapes.icosphere(4),
    "cloud": lambda: (shapes.sphere(2500), None),
    "wide cloud": lambda: (shapes.embed(shapes.sphere(1500), 7), None),
    "S³": lambda: (shapes.sphere(2500, 3), None),
}


def draw_normals(*shape, seed=0):
    return torch.randn(shape, generator=make_generator(seed), dtype=torch.float64)


def compute_length(path):
    return float(path.diff(dim=0).norm(dim=1).sum())


@pytest.mark.parametrize("name", SPHERES)
@pytest.mark.parametrize("from_positions", [False, True])
def test_exp_maps_and_their_gradients_follow_the_great_circles(name, from_positions, device):
    points, faces = SPHERES[name]()
    starts = normalize(points[:100] + from_positions * points[100:200] / 3, dim=1)
    others = points[300:400]
    directions = normalize(others - starts * (others * starts).sum(1, keepdim=True), dim=1)
    lengths = torch.linspace(0.01, math.radians(120), 100).double()[:, None].requires_grad_()
    turns = torch.zeros_like(lengths).requires_grad_()
    sideways = points[400:500] - starts * (points[400:500] * starts).sum(1, keepdim=True)
    vectors = lengths * directions + turns * sideways
    angles = vectors.norm(dim=1, keepdim=True)
    expected = angles.cos() * starts + angles.sin() * vectors / angles

    sources = starts if from_positions else torch.arange(100)
    ends = Manifold(points.to(device), faces).compute_exp_map(sources, vectors).cpu()
    assert (ends - expected).norm() < 0.03 * angles.norm()
    weights = points[500:600]
    gradient, expected_gradient = (
        torch.cat(torch.autograd.grad((result * weights).sum(), (lengths, turns), retain_graph=True))
        for result in (ends, expected)
    )
    assert (gradient - expected_gradient).norm() < (0.15 if name == "S³" else 0.05) * expected_gradient.norm()


def test_a_geodesic_unfolds_across_the_edges_of_a_cube():
    points, faces = shapes.cube(2)
    faces[::3] = faces[::3].flip(1)  # the winding has no effect
    ends = Manifold(points, faces).compute_exp_map([[0.5, 0.1, 1.0]], [[2.0, 0.4, 0], [8.0, 0, 0], [0, 0, 0]])
    expected = torch.tensor([[1, 0.5, -0.5], [0.5, 0.1, 1], [0.5, 0.1, 1]]).double()
    torch.testing.assert_close(ends, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_cloud", [False, True])
def test_on_a_square_a_geodesic_is_straight_and_stops_at_the_boundary(is_cloud):
    points, faces = shapes.square(21)
    starts = torch.arange(len(points))[(points[:, :2] - 0.5).abs().amax(1) < 0.49]
    vectors = 0.4 * draw_normals(len(starts), 3)
    vectors[:8, 1] = 0  # along the edges, through every vertex
    vectors[8] = 0
    vectors.requires_grad_()
    x, v = points[starts, :2], vectors[:, :2]
    fractions = (((v > 0).double() - x) / v.masked_fill(v == 0, -1e-9)).amin(1, keepdim=True).clamp(max=1)
    expected = x + fractions * v
    assert 0.2 < (fractions < 1).double().mean() < 0.8

    ends = Manifold(points, None if is_cloud else faces).compute_exp_map(starts, vectors)[:, :2]
    is_regular = (expected - 0.5).abs().amin(1) < 0.4  # a cloud has one facet in a corner
    torch.testing.assert_close(ends[is_regular], expected[is_regular], atol=2e-3, rtol=0)
    weights = draw_normals(len(starts), 2, seed=1) * is_regular[:, None]
    gradient, expected_gradient = (torch.autograd.grad((y * weights).sum(), vectors)[0] for y in (ends, expected))
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_a_geodesic_from_the_boundary_moves_only_inward():
    points, faces = shapes.square(21)
    source = int((points - torch.tensor([0.5, 0, 0])).norm(dim=1).argmin())
    ends = Manifold(points, faces).compute_exp_map([source], [[0.1, 0.2, 0], [0.1, -0.2, 0], [-0.3, 0, 0]])
    torch.testing.assert_close(ends, points.new_tensor([[0.6, 0.2, 0], [0.5, 0, 0], [0.2, 0, 0]]), atol=1e-4, rtol=0)


def test_a_geodesic_crosses_the_seam_of_a_moebius_strip():
    points, faces, along, _ = make_moebius_strip()
    centres = torch.arange(2, len(points), 5)
    ends = Manifold(points, faces).compute_exp_map(centres, along[centres] * 2 * math.pi / 120 * 4)
    assert (ends - points[centres.roll(-4)]).norm(dim=1).max() < 0.03


def test_exp_maps_invert_log_maps():
    points, faces = shapes.creature(subdivisions=4)
    m = Manifold(points, faces)
    logs = m.compute_log_map([100])[0]
    is_near = logs.norm(dim=1) < logs.norm(dim=1).quantile(0.1)
    errors = (m.compute_exp_map([100], logs[is_near]) - points[is_near]).norm(dim=1)
    assert errors.median() < 0.05 * logs[is_near].norm(dim=1).median()


@pytest.mark.slow
def test_compiled_and_eager_geodesics_agree(device):
    points, faces = shapes.hemisphere(4)
    vectors = draw_normals(len(points), 3)
    eager, compiled = (
        Manifold(points.to(device), faces, settings=Settings(walk=WalkSettings(compile=flag))).compute_exp_map(
            torch.arange(len(points)), vectors
        )
        for flag in (False, True)
    )
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)


def test_an_endless_geodesic_and_a_second_derivative_are_refused():
    m = Manifold(*shapes.icosphere(3))
    with pytest.raises(ValueError, match="vectors must be shorter than"):
        m.compute_exp_map([0], [[1e9, 0, 0]])
    vector = torch.tensor([[0.3, 0.2, 0.1]], requires_grad=True)
    (gradient,) = torch.autograd.grad(m.compute_exp_map([0], vector).exp().sum(), vector, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", ["mesh", "cloud"])
def test_a_shortest_path_on_the_sphere_is_a_great_circle(name, device):
    points, faces = SPHERES[name]()
    target = normalize(torch.tensor([1.0, 2, 3]).double() - 3 * points[7], dim=0)
    path = Manifold(points.to(device), faces).compute_geodesic_path(7, target).cpu()
    torch.testing.assert_close(path[[0, -1]], torch.stack([points[7], target]), atol=2e-3, rtol=0)
    assert compute_length(path) == pytest.approx(float((points[7] @ target).acos()), rel=0.003)
    assert (path.norm(dim=1) - 1).abs().max() < 2e-3


def test_a_shortest_path_bends_around_a_corner_of_the_boundary():
    points, faces = shapes.square(21)
    faces = faces[~(points[faces].mean(1)[:, :2] > 0.5).all(1)]
    path = Manifold(points, faces).compute_geodesic_path([0.9, 0.2, 0], [0.2, 0.9, 0])
    assert compute_length(path) == pytest.approx(1, rel=0.005)


def test_a_shortest_path_crosses_the_faces_of_a_coarse_cube():
    m = Manifold(*shapes.cube(2))
    path = m.compute_geodesic_path([-1.0, -1, -1], [1.0, 1, 1])
    assert compute_length(path) == pytest.approx(math.sqrt(20), rel=0.01)
    assert compute_length(m.compute_geodesic_path(3, 3)) < 1e-9


def test_no_path_joins_two_components():
    points, faces = shapes.icosphere(1)
    m = Manifold(torch.cat([points, points + 3]), torch.cat([faces, faces + len(points)]))
    with pytest.raises(ValueError, match="different components"):
        m.compute_geodesic_path(0, len(points))
    with pytest.raises(ValueError, match="target must be one index or one position, got 2"):
        m.compute_geodesic_path(0, points[:2])


def test_a_shortest_path_does_not_cut_through_a_finely_meshed_thin_part(data):
    m = Manifold(*torchhk.read(data / "shapes" / "human.obj"))
    assert compute_length(m.compute_geodesic_path(5895, 6029)) == pytest.approx(
        float(m.distance([5895])[0, 6029]), rel=0.05
    )
