"""Tangent gradients, frames and their matrices."""

import math

import pytest
import scipy
import torch
from gpu_emulation import emulate_gpu
from helpers import (
    fit_log_slope,
    make_bumpy_sphere,
    make_generator,
    make_grid_torus,
    make_nonmanifold_soup,
    make_rotation,
)

from torchhk import Manifold, shapes


def evaluate_wave_on_sphere(points):
    """Return the values of a plane wave at `points`, and its tangent gradient on the unit sphere."""
    direction = torch.linspace(1, 1.5, points.shape[1], dtype=torch.float64)
    ambient_gradient = (points @ direction).cos()[:, None] * direction
    return (points @ direction).sin(), ambient_gradient - points * (ambient_gradient * points).sum(1, keepdim=True)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def get_frame_normals(manifold):
    return torch.linalg.cross(*manifold.tangent_frames[:, :, :3].unbind(1))


def triangulate_convex_hull(points):
    """Return the faces of the convex hull of `points`, with arbitrary orientations."""
    return torch.as_tensor(scipy.spatial.ConvexHull(points).simplices).long()


@pytest.mark.parametrize("is_mesh", [False, True])
def test_the_gradient_on_a_random_sphere(is_mesh):
    points = shapes.sphere(5000)
    manifold = Manifold(7 * points + 3, triangulate_convex_hull(points) if is_mesh else None)
    values, expected = evaluate_wave_on_sphere(points)
    assert compute_relative_error(manifold.gradient(values), expected / 7) < (0.02 if is_mesh else 0.005)
    assert (get_frame_normals(manifold) * points).sum(1).min() > 0.999


@pytest.mark.parametrize(("dim", "ambient_dim"), [(1, 2), (1, 5), (2, 40), (3, 4)])
def test_clouds_of_any_dimension_converge_at_second_order(dim, ambient_dim):
    counts = (400, 1600)
    errors = []
    for count in counts:
        points = shapes.sphere(count, dim)
        manifold = Manifold(shapes.embed(points, ambient_dim), dim=dim)
        values, expected = evaluate_wave_on_sphere(points)
        frames = manifold.tangent_frames
        torch.testing.assert_close(frames @ frames.mT, torch.eye(dim).double().expand(count, dim, dim))
        errors.append(compute_relative_error(manifold.gradient(values), shapes.embed(expected, ambient_dim)))
    assert fit_log_slope(counts, errors) < -1.7 / dim


@pytest.mark.parametrize("ambient_dim", [2, 3, 9])
@pytest.mark.parametrize("is_mesh", [False, True])
def test_linear_functions_are_exact_up_to_the_boundary(is_mesh, ambient_dim):
    points, faces = shapes.square(12)
    points, slopes = points[:, :2] * torch.tensor([1, 0.002 if is_mesh else 1]), make_rotation(0, 2)
    actual = Manifold(shapes.embed(points, ambient_dim), faces if is_mesh else None, dim=2).gradient(points @ slopes.T)
    torch.testing.assert_close(actual, shapes.embed(slopes, ambient_dim).expand_as(actual), atol=1e-5, rtol=0)


@pytest.mark.parametrize("angle", [0.5 * math.pi, 0.9 * math.pi])
def test_gradient_norm_is_preserved_at_a_crease(angle):
    flat, faces = shapes.square(9)
    x, y, _ = flat.T
    beyond = (x - 0.5).clamp(min=0)
    folded = torch.stack([x - beyond + beyond * math.cos(angle), y, beyond * math.sin(angle)], 1)
    actual = Manifold(folded, faces).gradient(3 * x + 4 * y)
    torch.testing.assert_close(actual.norm(dim=1), torch.full_like(x, 5), atol=1e-4, rtol=0)
    torch.testing.assert_close(actual[:, 1], torch.full_like(x, 4), atol=1e-4, rtol=0)


def test_frames_follow_the_winding_or_else_face_outward():
    points, faces = shapes.icosphere(2)
    random_values = torch.rand(len(faces), 1, generator=make_generator())
    for fraction, sign in (0, 1), (0.1, 1), (0.45, 1), (0.55, 1), (0.9, -1), (1, -1):
        manifold = Manifold(points, torch.where(random_values < fraction, faces.flip(1), faces))
        assert (sign * get_frame_normals(manifold) * points).sum(1).min() > 0.99


def test_cloud_orientation_matches_mesh_unless_normals_override_it():
    points, faces = shapes.creature(subdivisions=4)
    outward = get_frame_normals(Manifold(points, faces))
    random_values = torch.rand(len(points), 1, generator=make_generator())
    for fraction, sign in (None, 1), (0.5, 1), (0.95, -1):
        normals = None if fraction is None else torch.where(random_values < fraction, -outward, outward)
        agrees = sign * (get_frame_normals(Manifold(points, normals=normals)) * outward).sum(1) > 0
        assert agrees.double().mean() > 0.99


def test_each_cloud_component_is_oriented_outward():
    unit_points = shapes.sphere(1200).view(4, 300, 3)
    centres = 5 * torch.eye(4, 3)[:, None]
    assert (get_frame_normals(Manifold((unit_points + centres).flatten(0, 1))) * unit_points.flatten(0, 1)).sum(
        1
    ).min() > 0.9


def test_gradient_is_accurate_on_the_seam_of_a_moebius_strip():
    flat, faces = shapes.square(41)
    angle = 2 * math.pi * flat[:, 0]
    across = 0.4 * (flat[:, 1] - 0.5)
    radius = 1 + across * (angle / 2).cos()
    points = torch.stack([radius * angle.cos(), radius * angle.sin(), across * (angle / 2).sin()], 1)
    manifold = Manifold(points, faces)
    assert len(manifold.repairs.welded_points) == 82
    normals = get_frame_normals(manifold)
    expected = torch.eye(3).double()[0] - normals * normals[:, :1]
    assert (manifold.gradient(points[:, 0]) - expected).norm(dim=1).max() < 0.05


def test_disjoint_meshes_have_independent_gradients():
    points, faces = make_bumpy_sphere(2)
    values = torch.randn(162, generator=make_generator(), dtype=torch.float64)
    pair = torch.cat([torch.nn.functional.pad(points, (0, 1), value=shift) for shift in (0, 9)])
    single = Manifold(points, faces)
    combined = Manifold(pair, torch.cat([faces, faces + 162]))
    torch.testing.assert_close(combined.tangent_frames[162:, :, :3], single.tangent_frames)
    torch.testing.assert_close(combined.gradient(values.repeat(2))[162:, :3], single.gradient(values))


def test_matrices_and_frames_give_the_gradient_at_welded_unused_and_missing_points():
    corners, faces, _ = make_nonmanifold_soup()
    points = torch.cat([torch.tensor([[0, 0, 2.0], [math.nan, 0, 0]]), corners]).float()
    manifold = Manifold(points, faces + 2)
    values = torch.randn(len(points), 2, generator=make_generator())
    parts = torch.stack([matrix @ values for matrix in manifold.gradient_matrices], 2)
    torch.testing.assert_close(parts @ manifold.tangent_frames, manifold.gradient(values), atol=1e-4, rtol=1e-4)
    clean_mesh = Manifold(*make_bumpy_sphere(3))
    expected = clean_mesh.gradient(clean_mesh.points[:, 0])[clean_mesh.faces].flatten(0, 1)
    assert (manifold.gradient(points[:, 0])[2:-3] - expected).norm(dim=1).median() < 1e-5


def test_degenerate_faces_leave_gradients_accurate():
    points, faces = shapes.square(5)
    points = torch.cat([points, points[:2].mean(0, keepdim=True), points[:1]]).requires_grad_()
    manifold = Manifold(points, torch.cat([faces, torch.tensor([[0, 25, 1], [0, 26, 1]])]), repair=False)
    frames = manifold.tangent_frames
    actual = manifold.gradient(points[:, 0])
    torch.testing.assert_close(frames @ frames.mT, torch.eye(2).double().expand(27, 2, 2))
    torch.testing.assert_close(actual[:25], torch.eye(3).double()[0].expand(25, 3))
    assert torch.autograd.grad(actual.square().sum(), points)[0].abs().max() < 100


SHAPES = {
    "mesh": lambda: make_bumpy_sphere(2),
    "grid mesh": lambda: shapes.square(8),
    "cloud": lambda: (shapes.sphere(400), None),
    "grid cloud": lambda: (shapes.square(12)[0], None),
    "grid torus": lambda: (make_grid_torus(16), None),
    "curve": lambda: (shapes.sphere(100, 1), None),
}


@pytest.mark.parametrize("name", SHAPES)
def test_derivatives_in_the_points_and_values_match_finite_differences(name):
    points, faces = SHAPES[name]()
    generator = make_generator(3)
    direction, weights = torch.randn(2, *points.shape, generator=generator, dtype=torch.float64)
    if name == "grid cloud":  # the farthest neighbours tie at the boundary, where the derivative is undefined
        weights = weights * ((points[:, :2] - 0.5).abs() < 0.35).all(1, keepdim=True)

    def compute_losses(x):
        manifold = Manifold(x, faces)
        values = (2 * x[:, 0] + x[:, 1]).sin()
        by_matrix = (manifold.gradient_matrices[0] @ values[:, None]) * manifold.tangent_frames[:, -1]
        return [(field * weights).sum() for field in (manifold.gradient(values), by_matrix)]

    x = points.clone().requires_grad_()
    for loss, upper, lower in zip(
        compute_losses(x), compute_losses(points + 1e-7 * direction), compute_losses(points - 1e-7 * direction)
    ):
        actual = (torch.autograd.grad(loss, x, retain_graph=True)[0] * direction).sum()
        assert float(actual) == pytest.approx(float(upper - lower) / 2e-7, rel=0.01)


@pytest.mark.parametrize("is_mesh", [False, True])
def test_gradients_stay_on_the_device(is_mesh, device):
    points = shapes.sphere(1200)
    faces = triangulate_convex_hull(points) if is_mesh else None
    device_points = points.to(device)

    def compute_results(x):
        manifold = Manifold(x, faces)
        return manifold.gradient(x), manifold.tangent_frames, manifold.gradient_matrices[1] @ x

    with emulate_gpu():
        actual = compute_results(device_points)
    torch.testing.assert_close([x.cpu() for x in actual], list(compute_results(points)))


def test_graphs_and_wrong_value_shapes_raise():
    graph = Manifold.from_graph([[0.0, 1], [1, 0]])
    for call in (lambda: graph.gradient([0, 1]), lambda: graph.tangent_frames, lambda: graph.gradient_matrices):
        with pytest.raises(ValueError, match="a graph has no coordinates"):
            call()
    with pytest.raises(ValueError, match=r"values must have shape \[12\]"):
        Manifold(*shapes.icosphere(0)).gradient([1, 2])
