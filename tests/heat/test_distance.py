"""Geodesic distances against exact ones, their gradients, and the reuse of factorisations."""

import copy
import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator, make_grid_torus, make_nonmanifold_soup

from torchhk import Manifold, shapes
from torchhk._linalg.cholesky import Resolvent


def compute_arc_lengths(sources, points):
    """Return the [S, N] distances on the unit sphere."""
    return (sources @ points.T).clamp(-1, 1).acos()


def compute_max_error(actual, expected):
    """Return the largest error divided by the largest distance."""
    return float((actual - expected).abs().max() / expected.max())


def map_to_cylinder(planar_points):
    """Map the plane isometrically onto a cylinder of radius 1/4, on which chords are shorter than distances."""
    angles = 4 * planar_points[:, 0]
    return torch.stack([angles.cos() / 4, angles.sin() / 4, planar_points[:, 1]], 1)


@pytest.fixture
def factorised_shifts(monkeypatch):
    """A list that receives the shift of each Cholesky factorisation."""
    shifts = []
    original_factorise = Resolvent._factorise

    def record_factorisation(self, shift):
        shifts.append(shift)
        return original_factorise(self, shift)

    monkeypatch.setattr(Resolvent, "_factorise", record_factorisation)
    return shifts


@pytest.mark.parametrize(
    ("make_shape", "tolerance"),
    [
        (lambda: shapes.icosphere(4), 0.025),
        (lambda: (shapes.sphere(3000), None), 0.025),
        (lambda: (shapes.sphere(500, 1), None), 0.01),
        (lambda: (shapes.sphere(1200, 3), None), 0.06),
    ],
    ids=["mesh", "cloud", "circle", "3-sphere"],
)
def test_spheres_from_indices_and_positions(make_shape, tolerance):
    points, faces = make_shape()
    dim = points.shape[1] - 1
    manifold = Manifold(5 * points - 2, faces, dim=dim)

    sources = [0, 77, 300]
    distances = manifold.distance(sources)
    assert compute_max_error(distances, 5 * compute_arc_lengths(points[sources], points)) < tolerance
    assert (distances <= 0).nonzero().tolist() == [[0, 0], [1, 77], [2, 300]]
    assert distances[0, 0] == 0

    positions = shapes.sphere(3, dim, seed=1)
    distances = manifold.distance(5 * positions - 2)
    assert compute_max_error(distances, 5 * compute_arc_lengths(positions, points)) < tolerance


@pytest.mark.parametrize("is_mesh", [False, True])
def test_open_surface_with_nonuniform_samples(is_mesh):
    if is_mesh:
        grid, faces = shapes.square(45)
        planar_points = (grid + 2 * grid.square()) / 3
    else:
        faces = None
        planar_points = torch.rand(3000, 2, generator=make_generator(), dtype=torch.float64) ** 1.5
    sources = [0, 44, 1000]
    distances = Manifold(map_to_cylinder(planar_points), faces).distance(sources)
    assert compute_max_error(distances, torch.cdist(planar_points[sources], planar_points)) < 0.04


def test_cube_with_eight_vertices():
    points, faces = shapes.cube(2)
    differing_axis_counts = (points[:, None] != points).sum(2)
    expected = points.new_tensor([0, 2, math.sqrt(8), math.sqrt(20)])[differing_axis_counts]
    assert compute_max_error(Manifold(points, faces).distance(), expected) < 0.03


def test_mesh_of_sliver_triangles():
    grid, faces = shapes.square(40)
    sheared = torch.stack([grid[:, 0], 0.3 * grid[:, 1] + 3 * grid[:, 0]], 1)
    distances = Manifold(map_to_cylinder(sheared), faces).distance([5, 800])
    assert compute_max_error(distances, torch.cdist(sheared[[5, 800]], sheared)) < 0.03


@pytest.mark.parametrize("is_mesh", [False, True])
def test_long_shape_on_which_heat_underflows(is_mesh):
    count = 4000
    angles = torch.arange(count).double() * 2 * math.pi / count
    circle = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    points, faces = circle, None
    if is_mesh:  # a narrow strip between two circles
        tails = torch.arange(count)
        heads = tails.roll(-1)
        lower_faces = torch.stack([tails, heads, tails + count], 1)
        upper_faces = torch.stack([heads, heads + count, tails + count], 1)
        faces = torch.cat([lower_faces, upper_faces])
        points = torch.cat([circle, circle + torch.tensor([0, 0, 1e-3])])

    variable = points.clone().requires_grad_()
    distances = Manifold(variable, faces).distance([0])[:, :count]
    assert compute_max_error(distances.detach(), compute_arc_lengths(circle[:1], circle)) < 0.003
    # A distance is homogeneous of degree 1 in the points.
    scaling_derivative = (torch.autograd.grad(distances.sum(), variable)[0] * points).sum()
    assert float(scaling_derivative) == pytest.approx(float(distances.detach().sum()), rel=1e-3)


def test_three_squares_with_a_common_edge():
    grid, faces = shapes.square(21)
    x, y, _ = grid.T
    squares = [torch.stack([x * math.cos(angle), x * math.sin(angle), y], 1) for angle in (0, 0.5, 3)]
    all_faces = torch.cat([faces + len(grid) * index for index in range(3)])
    distances = Manifold(torch.cat(squares), all_faces).distance([300])
    mirrored = grid * torch.tensor([-1, 1, 1])
    assert compute_max_error(distances, torch.cdist(grid[300:301], torch.cat([grid, mirrored, mirrored]))) < 0.04


@pytest.mark.parametrize("is_mesh", [False, True])
def test_components_have_infinite_distance_and_separate_time_steps(is_mesh):
    points, faces = shapes.icosphere(3)
    count = len(points)
    manifold = Manifold(torch.cat([points, 0.02 * points + 3]), torch.cat([faces, faces + count]) if is_mesh else None)
    distances = manifold.distance([0, count])
    expected = compute_arc_lengths(points[:1], points)
    assert distances[0, count:].isposinf().all()
    assert distances[1, :count].isposinf().all()
    assert compute_max_error(distances[:1, :count], expected) < 0.04
    assert compute_max_error(distances[1:, count:], 0.02 * expected) < 0.04


def test_all_pairs_equal_single_rows_and_share_two_factorisations(factorised_shifts):
    manifold = Manifold(shapes.sphere(700).float().requires_grad_())
    with torch.no_grad():
        all_pairs = manifold.distance()
    assert all_pairs.shape == (700, 700)
    assert all_pairs.dtype == torch.float32
    torch.testing.assert_close(manifold.distance([699, 3]).detach(), all_pairs[[699, 3]])
    assert len(factorised_shifts) == 2
    assert compute_max_error(all_pairs, all_pairs.T) < 0.05


def test_qdldl_for_few_sources_agrees_with_cholesky_for_many(factorised_shifts):
    pytest.importorskip("qdldl")
    manifold = Manifold(*shapes.icosphere(3))
    first_rows = manifold.distance([0, 1, 2])
    assert not factorised_shifts
    for _ in range(5):
        last_rows = manifold.distance(range(40))
    assert len(factorised_shifts) == 2
    torch.testing.assert_close(last_rows[:3], first_rows, rtol=1e-8, atol=1e-8)


def test_distances_ignore_conditions_and_equal_those_of_copies(tmp_path):
    points, faces = shapes.hemisphere(3)
    mesh = Manifold(points, faces)
    expected = mesh.distance([0, 9])
    assert torch.equal(Manifold(points, faces, boundary="absorb", potential=50).distance([0, 9]), expected)
    assert torch.equal(copy.deepcopy(mesh).distance([0, 9]), expected)
    cloud = Manifold(points)
    cloud.save(tmp_path / "cloud.npz")
    torch.testing.assert_close(Manifold.load(tmp_path / "cloud.npz").distance([0]), cloud.distance([0]))


def test_welded_and_missing_points():
    corners, faces, _ = make_nonmanifold_soup()
    soup = Manifold(torch.cat([corners, torch.full((1, 3), math.nan)]), faces)
    distances = soup.distance([50])[0]
    assert torch.equal(distances[:-1] == 0, (corners == corners[50]).all(1))

    indexed_mesh = Manifold(*make_bumpy_sphere(3))
    corner_vertices = indexed_mesh.faces.flatten()
    expected = indexed_mesh.distance(corner_vertices[50])[0, corner_vertices]
    assert compute_max_error(distances[:-4], expected) < 0.02  # omits the extra triangle and the missing point
    with pytest.raises(ValueError, match="which is missing"):
        soup.distance([len(corners)])


SHAPES = {
    "mesh": lambda: make_bumpy_sphere(2),
    "symmetric mesh": lambda: shapes.icosphere(4),
    "coarse grid": lambda: shapes.square(17),
    "grid mesh": lambda: (map_to_cylinder(shapes.square(50)[0]), shapes.square(50)[1]),
    "cloud": lambda: (shapes.sphere(400), None),
    "grid torus": lambda: (make_grid_torus(16), None),
}


@pytest.mark.parametrize(("name", "reduce"), [*((name, None) for name in SHAPES), ("mesh", "min"), ("cloud", "min")])
def test_derivatives_match_finite_differences(name, reduce):
    points, faces = SHAPES[name]()
    direction = torch.randn(points.shape, generator=make_generator(3), dtype=torch.float64)
    weights = torch.randn(2, len(points), generator=make_generator(4), dtype=torch.float64)

    def compute_loss(points):
        return (Manifold(points, faces).distance([0, 101], reduce=reduce) * weights).sum()

    variable = points.clone().requires_grad_()
    derivative = (torch.autograd.grad(compute_loss(variable), variable)[0] * direction).sum()
    difference = compute_loss(points + 1e-8 * direction) - compute_loss(points - 1e-8 * direction)
    assert float(derivative) == pytest.approx(float(difference) / 2e-8, rel=0.01)


def test_distances_are_continuous_across_delaunay_flips():
    points, faces = shapes.creature()
    direction = (7 * points).sin().roll(1, 1)

    def compute_loss(points):
        return Manifold(points, faces).distance([0]).mean()

    variable = points.clone().requires_grad_()
    derivative = float((torch.autograd.grad(compute_loss(variable), variable)[0] * direction).sum())
    for step in (1e-8, 1e-5, 1e-3, 1e-2):
        difference = compute_loss(points + step * direction) - compute_loss(points - step * direction)
        assert float(difference) / (2 * step) == pytest.approx(derivative, rel=0.02)


@pytest.mark.parametrize("is_mesh", [False, True])
def test_distances_and_their_gradients_stay_on_the_device(is_mesh, device):
    points, faces = make_bumpy_sphere(4)

    def compute_distances_and_gradient(points):
        variable = points.clone().requires_grad_()
        manifold = Manifold(variable, faces if is_mesh else None)
        distances = torch.cat([manifold.distance([0, 5]), manifold.distance([0, 500], reduce="min")[None]])
        return [distances.detach(), torch.autograd.grad(distances.mean(), variable)[0]]

    device_points = points.to(device)
    with emulate_gpu():
        results = compute_distances_and_gradient(device_points)
    torch.testing.assert_close([result.cpu() for result in results], compute_distances_and_gradient(points))


def test_distances_on_a_regular_mesh_have_a_small_mean_error():
    points, faces = shapes.icosphere(4)
    expected = compute_arc_lengths(points[::500], points)
    errors = Manifold(points, faces).distance(range(0, len(points), 500)) - expected
    assert errors.abs().mean() < 0.003 * expected.mean()


@pytest.mark.parametrize("is_mesh", [False, True])
@pytest.mark.parametrize("kind", ["scattered", "curve", "cap and point", "positions"])
def test_distance_to_a_set(kind, is_mesh, factorised_shifts):
    points, faces = shapes.icosphere(4) if is_mesh else (shapes.sphere(2500), None)
    heights = points[:, 2]
    indices = {
        "curve": ((heights - 0.5).abs() < 0.03).nonzero()[:, 0],
        "cap and point": ((heights > 0.9) | (heights == heights.min())).nonzero()[:, 0],
    }.get(kind, torch.randperm(len(points), generator=make_generator())[:20])
    positions = shapes.sphere(5, seed=2) if kind == "positions" else points[indices]
    distances = Manifold(points, faces).distance(positions if kind == "positions" else indices, reduce="min")
    expected = compute_arc_lengths(positions, points).amin(0)
    assert distances.shape == expected.shape
    errors = (distances - expected).abs()
    assert errors.mean() < 0.03 * expected.mean()
    assert errors.max() < (0.07 if is_mesh else 0.14)  # one spacing, or two of random points
    assert int((distances == 0).sum()) == (0 if kind == "positions" else len(indices))
    assert len(factorised_shifts) <= 2


def test_distance_to_a_set_ignores_repeats_and_is_infinite_on_components_without_a_source():
    points, faces = shapes.icosphere(2)
    count = len(points)
    manifold = Manifold(
        torch.cat([points + 3 * index for index in range(3)]), torch.cat([faces + count * index for index in range(3)])
    )
    distances = manifold.distance([5, 2 * count + 9, 5], reduce="min")
    assert distances[count : 2 * count].isposinf().all()
    torch.testing.assert_close(distances, manifold.distance([5, 2 * count + 9]).amin(0))


def test_distance_to_a_set_where_heat_underflows():
    angles = torch.arange(6000).double() * 2 * math.pi / 6000
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    sources = [0, 7, 1500]
    expected = compute_arc_lengths(circle[sources], circle).amin(0)
    assert compute_max_error(Manifold(circle).distance(sources, reduce="min"), expected) < 0.003


def test_distance_to_a_set_of_samples_is_the_least_of_their_rows():
    manifold = Manifold(torch.randn(300, 20, generator=make_generator(), dtype=torch.float64))
    sources = [3, 50, 200]
    torch.testing.assert_close(manifold.distance(sources, reduce="min"), manifold.distance(sources).amin(0))


def test_unsupported_calls_raise():
    with pytest.raises(ValueError, match="reduce must be one of None, 'min', got 'max'"):
        Manifold(*shapes.cube(2)).distance([0], reduce="max")
    with pytest.raises(ValueError, match="a graph has no coordinates, so it has no geodesic distance"):
        Manifold.from_graph([[0.0, 1], [1, 0]]).distance([0])
    points = shapes.sphere(200).requires_grad_()
    with pytest.raises(ValueError, match="at positions has no gradient"):
        Manifold(points).distance(points.detach()[:1])
    (gradient,) = torch.autograd.grad(Manifold(points).distance([0]).sum(), points, create_graph=True)
    with pytest.raises(RuntimeError, match="no second or forward-mode derivative"):
        gradient.square().sum().backward()
    with pytest.raises(MemoryError, match="ask for fewer sources"):
        Manifold(torch.rand(2_000_000, 2, generator=make_generator())).distance()
