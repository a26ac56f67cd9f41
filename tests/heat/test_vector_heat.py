"""Diffusion and parallel transport of tangent vectors, and logarithmic maps."""

import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator, make_moebius_strip, make_rotation
from torch.nn.functional import normalize

from torchhk import LaplacianSettings, Manifold, Settings, shapes

SPHERES = {"mesh": lambda: shapes.icosphere(4), "cloud": lambda: (shapes.sphere(3000), None)}
SOURCES = [0, 700, 1500]


def compute_relative_error(values, expected, mask=...):
    return float((values.cpu() - expected)[mask].norm() / expected[mask].norm())


def draw_normals(*shape):
    return torch.randn(shape, generator=make_generator(), dtype=torch.float64)


@pytest.mark.parametrize("name", SPHERES)
@pytest.mark.parametrize("from_positions", [False, True])
def test_transport_and_log_maps_follow_the_great_circles(name, from_positions, device):
    points, faces = SPHERES[name]()
    m = Manifold(points.to(device), faces)
    centres = shapes.sphere(3, seed=1) if from_positions else points[SOURCES]
    sources = centres if from_positions else SOURCES
    x = centres[:, None]
    cosines = (x * points).sum(2, keepdim=True).clamp(-1, 1)
    is_near = cosines[:, :, 0] > math.cos(math.radians(120))

    expected_logs = normalize(points - cosines * x, dim=2) * cosines.acos()
    assert compute_relative_error(m.compute_log_map(sources), expected_logs, is_near) < 0.04
    v = torch.linalg.cross(x, draw_normals(3, 1, 3))
    expected = v - (v * points).sum(2, keepdim=True) / (1 + cosines) * (x + points)
    assert compute_relative_error(m.transport_vectors(sources, v[:, 0]), expected, is_near) < 0.03


@pytest.mark.parametrize("name", SPHERES)
def test_a_rotation_field_of_the_sphere_decays_at_the_rate_one(name):
    points, faces = SPHERES[name]()
    field = torch.linalg.cross(points, torch.tensor([0.0, 0.6, 0.8]).double().expand_as(points))
    times = torch.tensor([0, 0.3, 1.0]).double()
    diffused = Manifold(points, faces).diffuse_vectors(field + points, times)  # the normal part is dropped
    assert compute_relative_error(diffused, (-times).exp()[:, None, None] * field) < 0.02


def test_on_a_plane_vectors_diffuse_like_their_coordinates():
    points, faces = shapes.square(15)
    m = Manifold(points, faces, boundary="absorb", potential=30 * points[:, 0])
    fields = draw_normals(len(points), 2, 3) * torch.tensor([1, 1, 0])
    expected = m.diffuse(fields.flatten(1), [0.002, 0.02], method="laplacian").unflatten(2, (2, 3))
    torch.testing.assert_close(m.diffuse_vectors(fields, [0.002, 0.02]), expected, atol=1e-6, rtol=0)


def test_a_solid_transports_vectors_unchanged():
    points = torch.cartesian_prod(*[torch.linspace(0, 1, 7).double()] * 3) + 0.01 * draw_normals(343, 3)
    m = Manifold(points, dim=3)
    vector = torch.tensor([[1.0, -2, 0.5]]).double()
    torch.testing.assert_close(m.transport_vectors([171], vector)[0], vector.expand(343, -1), atol=1e-5, rtol=0)
    directions = normalize(m.compute_log_map([171])[0], dim=1)
    assert compute_relative_error(directions, normalize(points - points[171], dim=1), torch.arange(343) != 171) < 1e-4


@pytest.mark.parametrize("is_cloud", [False, True])
def test_transport_along_a_moebius_strip_is_continuous(is_cloud):
    points, faces, along, across = make_moebius_strip()
    m = Manifold(points, None if is_cloud else faces)
    for source in (2, len(points) // 2 + 2):  # so one of them crosses the seam of the frames, wherever that is
        is_near = (points - points[source]).norm(dim=1) < 1.6
        transported = m.transport_vectors([source], torch.stack([along[source], across[source]]))
        assert transported.prod(0).sum(1)[is_near].abs().max() < 0.1  # they stay perpendicular
        tails, heads = faces[:, :2][is_near[faces[:, :2]].all(1)].T
        assert (transported[:, tails] * transported[:, heads]).sum(2).min() > 0.9


def test_a_cube_of_twelve_triangles_has_the_log_map_of_its_surface():
    points, faces = shapes.cube(2)
    logs = Manifold(points, faces).compute_log_map([[0.3, 0.1, 1.0]])[0]
    is_top = points[:, 2] > 0
    expected = points - torch.tensor([0.3, 0.1, 1.0])
    assert compute_relative_error(logs, expected, is_top) < 0.05


def test_a_position_beside_a_crease_has_the_tangent_plane_of_its_face():
    points, faces = shapes.cube(2)
    m = Manifold(points, faces)
    source = [[0.99, 0.1, 1.0]]
    assert m.compute_log_map(source)[0, :, 2].abs().max() < 1e-9
    torch.testing.assert_close(m.transport_vectors(source, [1.0, 0, 0])[0].norm(dim=1), torch.ones(8).double())


def test_negative_cotangent_weights_do_not_change_the_results():
    points, faces = shapes.icosphere(2)
    points = normalize(points + 0.12 * draw_normals(len(points), 3), dim=1)
    expected, m = (
        Manifold(points, faces, settings=Settings(laplacian=LaplacianSettings(operator)))
        for operator in ("delaunay", "cotangent")
    )
    torch.testing.assert_close(m.compute_log_map([5]), expected.compute_log_map([5]))
    torch.testing.assert_close(m.diffuse_vectors(points.flip(1), 0.1), expected.diffuse_vectors(points.flip(1), 0.1))


def test_other_components_get_zero_vectors_and_no_log_map():
    points, faces = shapes.icosphere(3)
    m = Manifold(torch.cat([points, points / 50 + 3]), torch.cat([faces, faces + len(points)]))
    logs = m.compute_log_map([0, len(points)]).unflatten(1, (2, -1))
    assert logs[0, 1].isnan().all() and logs[1, 0].isnan().all()
    is_near = points @ points[0] > -0.5
    assert compute_relative_error(50 * logs[1, 1], logs[0, 0], is_near) < 0.02
    lengths = m.transport_vectors([0], m.tangent_frames[0, 0])[0].norm(dim=1).view(2, -1)
    assert not lengths[1].any() and (lengths[0, is_near] - 1).abs().max() < 1e-6


def test_transport_reaches_the_end_of_a_long_spiral():
    length = 1500
    arcs, heights = torch.cartesian_prod(torch.arange(length).double(), torch.arange(2).double()).T
    points = torch.stack([20 * (arcs / 20).cos(), 20 * (arcs / 20).sin(), heights], 1) * (1 + arcs[:, None] / 3000)
    points[:, 2] = heights
    faces = (2 * torch.arange(length - 1)[:, None, None] + torch.tensor([[0, 2, 1], [1, 2, 3]])).flatten(0, 1)
    transported = Manifold(points, faces).transport_vectors([0], [[0, 0, 1.0]])[0]
    assert transported[:, 2].min() > 0.999


def test_log_maps_follow_a_rigid_motion_and_a_scaling():
    points, faces = make_bumpy_sphere(3)
    rotation = make_rotation(3)
    expected = 7 * Manifold(points, faces).compute_log_map([5]) @ rotation
    assert compute_relative_error(Manifold(7 * points @ rotation + 2, faces).compute_log_map([5]), expected) < 1e-6


@pytest.mark.parametrize("is_cloud", [False, True])
@pytest.mark.parametrize("feature", ["diffusion", "transport", "log map"])
def test_gradients_agree_with_finite_differences(feature, is_cloud):
    points, faces = (shapes.sphere(600), None) if is_cloud else make_bumpy_sphere(3)
    weights = draw_normals(len(points), 3) * (points @ points[4] > 0)[:, None]

    def compute_loss(points, vectors):
        m = Manifold(points, faces)
        if feature == "diffusion":
            return (m.diffuse_vectors(vectors, 0.05) * weights).sum()
        result = m.transport_vectors([4], vectors[4]) if feature == "transport" else m.compute_log_map([4])
        return (result * weights).sum() + 0 * vectors.sum()

    inputs = points.clone().requires_grad_(), draw_normals(len(points), 3).flip(0).requires_grad_()
    gradients = torch.autograd.grad(compute_loss(*inputs), inputs)
    moves = [1e-7 * (3 * points + shift).sin() for shift in (0, 1)]
    with torch.no_grad():
        ahead, behind = (compute_loss(*(x + sign * move for x, move in zip(inputs, moves))) for sign in (1, -1))
    predicted = sum((gradient * move).sum() for gradient, move in zip(gradients, moves))
    assert float(predicted) == pytest.approx(float(ahead - behind) / 2, rel=0.01)


def test_the_gpu_code_path_agrees_with_the_cpu(device):
    points, faces = make_bumpy_sphere(4)
    vectors = draw_normals(len(points), 3)

    def compute_results(m):
        return [
            m.diffuse_vectors(vectors, 0.1),
            m.transport_vectors([3], vectors[3]),
            m.compute_log_map([3]),
            m.compute_exp_map([3], vectors[:50] / 4),
        ]

    device_points = points.to(device)
    with emulate_gpu():
        results = compute_results(Manifold(device_points, faces))
    for result, expected in zip(results, compute_results(Manifold(points, faces))):
        assert result.device == device_points.device
        assert compute_relative_error(result, expected) < 1e-4


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("diffuse_vectors", (torch.ones(2, 3), 1.0)),
        ("transport_vectors", ([0], [[1.0, 0, 0]])),
        ("compute_log_map", ([0],)),
        ("compute_exp_map", ([0], [[1.0, 0, 0]])),
        ("compute_geodesic_path", (0, 1)),
    ],
)
def test_input_without_tangent_spaces_is_refused_by_name(method, arguments):
    with pytest.raises(ValueError, match=f"a graph has no coordinates, so it has no {method}"):
        getattr(Manifold.from_graph([[0.0, 1], [1, 0]]), method)(*arguments)
    with pytest.raises(ValueError, match=method):
        getattr(Manifold(shapes.tree(300)[0]), method)(*arguments)


def test_vectors_of_the_wrong_shape_are_refused():
    m = Manifold(*shapes.icosphere(1))
    with pytest.raises(ValueError, match=r"vectors must have shape \[42, 3\] or \[42, C, 3\], got \[42, 2\]"):
        m.diffuse_vectors(torch.ones(42, 2), 1.0)
    with pytest.raises(ValueError, match=r"vectors must have shape \[B, 3\], got \[1, 2\]"):
        m.transport_vectors([0], [1.0, 0])
    with pytest.raises(ValueError, match="as many, or one, got 2 and 3"):
        m.transport_vectors([0, 1], torch.ones(3, 3))
