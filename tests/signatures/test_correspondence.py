"""Dense maps between surfaces, functional maps and the geodesic error."""

from functools import cache

import pytest
import scipy
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator, make_rotation

import torchhk as hk
from torchhk import Manifold, shapes
from torchhk.signatures import functional_maps


def move_points(points):
    """Return `points` turned without reflection, scaled and shifted, in reverse order."""
    rotation = make_rotation(1)
    return (3 * points @ (rotation * rotation.det()) + 7).flip(0)


def move_mesh(points, faces):
    return move_points(points), len(points) - 1 - faces


def count_down(count):
    return torch.arange(count).flip(0)


@cache
def make_creature(pose=0):
    return Manifold(*shapes.creature(5, 3, pose=pose))


@cache
def make_symmetric_pair():
    """Return a mesh with one mirror plane, a moved copy, and the index in the copy of each point's mirror image."""
    sphere, faces = shapes.icosphere(3)
    directions = torch.tensor([[0.8, 0.6, 0], [-0.8, 0.6, 0], [0, -0.6, 0.8], [0, -0.6, -0.8]]).double()
    lengths = torch.tensor([1.2, 1.2, 0.5, 1.6]).double()
    points = sphere + (torch.exp(-15 * (1 - sphere @ directions.T)) * lengths) @ directions
    distances, mirror_indices = scipy.spatial.KDTree(points).query(points * torch.tensor([-1, 1, 1]))
    assert distances.max() < 1e-9
    return Manifold(points, faces), Manifold(*move_mesh(points, faces)), len(points) - 1 - torch.tensor(mirror_indices)


def compute_exact_fraction(result, expected):
    return float((result.targets.cpu() == expected).double().mean())


def test_a_moved_copy_is_matched_exactly(device):
    points, faces = make_bumpy_sphere()
    m, other = Manifold(points.to(device), faces), Manifold(*move_mesh(points, faces))
    result = hk.find_correspondence(m, other)
    assert result.targets.device == m.device
    assert compute_exact_fraction(result, count_down(len(m))) == 1
    assert result.score > 0.95
    pulled_back = result.transfer_values(other.spectrum(30).vectors)
    torch.testing.assert_close(m.spectrum(30).vectors @ result.functional_map, pulled_back, atol=1e-3, rtol=0)


def test_the_score_separates_another_pose_from_another_shape():
    posed = hk.find_correspondence(make_creature(), make_creature(1))
    assert compute_exact_fraction(posed, torch.arange(642)) > 0.95
    assert posed.score > 0.7
    assert hk.find_correspondence(make_creature(), make_symmetric_pair()[0]).score < 0.3


@pytest.mark.parametrize("winding", ["outward", "inward", "random"])
def test_left_is_told_from_right_whatever_the_winding(winding):
    m, other, _ = make_symmetric_pair()
    reversed_fraction = {"outward": 0, "inward": 1, "random": 0.5}[winding]
    is_reversed = torch.rand(len(other.faces), 1, generator=make_generator()) < reversed_fraction
    other = Manifold(other.points, torch.where(is_reversed, other.faces.flip(1), other.faces))
    assert compute_exact_fraction(hk.find_correspondence(m, other), count_down(len(m))) > 0.95


def test_a_reflection_is_not_chosen_even_where_it_is_the_only_isometry():
    m = make_creature()
    result = hk.find_correspondence(m, (-m.points, m.faces))
    assert compute_exact_fraction(result, torch.arange(len(m))) < 0.5


def test_a_cloud_without_normals_is_matched_with_a_mesh():
    m, other, _ = make_symmetric_pair()
    cloud = m.points[m.faces].mean(1)
    targets = hk.find_correspondence(cloud, other).targets
    errors = hk.compute_geodesic_error(other, targets[::8], len(m) - 1 - m.faces[::8, 0])
    assert errors.mean() < 0.045  # a centroid is about 0.03 from its vertices


def test_landmarks_select_the_mirror_image_and_zoomout_keeps_it():
    m, other, mirror_indices = make_symmetric_pair()
    sources = torch.stack([m.points[:, 0].argmax(), m.points[:, 2].argmin(), m.points[:, 2].argmax()])
    result = hk.find_correspondence(m, other, torch.stack([sources, mirror_indices[sources]], 1))
    assert compute_exact_fraction(result, mirror_indices) > 0.9
    assert compute_exact_fraction(hk.refine_zoomout(m, other, result.functional_map[:8, :8]), mirror_indices) > 0.9


def test_landmarks_fix_the_rotation_of_a_sphere_and_are_kept_exactly():
    points, faces = shapes.icosphere(3)
    m, other = Manifold(points, faces), Manifold(*move_mesh(points, faces))
    result = hk.find_correspondence(m, other, [[0, 641], [100, 541], [300, 341]])
    assert compute_exact_fraction(result, count_down(642)) > 0.9
    assert hk.refine_zoomout(m, other, result.targets, landmarks=[[7, 3]]).targets[7] == 3


def test_a_flat_shape_is_matched_from_either_side():
    points, faces = shapes.square(20)
    x, y, z = points.T
    points = torch.stack([x * (1 + 0.6 * y), y * (1 + 0.2 * x), z], 1)
    result = hk.find_correspondence((points[:, :2], faces), move_mesh(points, faces.flip(1)))
    assert compute_exact_fraction(result, count_down(400)) > 0.95


def test_components_are_matched_and_debris_follows_the_nearest_point():
    (first, first_faces), (second, second_faces) = shapes.creature(5, 3), shapes.creature(3, 3)
    points = torch.cat([first, 0.7 * second + 6])
    faces = torch.cat([first_faces, second_faces + 642])
    fragment, fragment_faces = shapes.icosphere(0)
    hosts = torch.arange(0, 600, 5)
    fragments = (1.02 * first[hosts, None] + 0.003 * fragment).flatten(0, 1)
    debris_faces = (len(points) + 12 * torch.arange(len(hosts))[:, None, None] + fragment_faces).flatten(0, 1)
    missing = torch.full((1, 3), torch.nan)
    m = Manifold(torch.cat([points, fragments, missing]), torch.cat([faces, debris_faces]))
    targets = hk.find_correspondence(m, move_mesh(points, faces)).targets
    expected = len(points) - 1 - torch.cat([torch.arange(len(points)), hosts.repeat_interleave(12)])
    assert (targets[:-1] == expected).double().mean() > 0.95


def test_a_tetrahedron_is_matched_through_its_refined_surface():
    points = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3]]).double()
    faces = torch.tensor([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    result = hk.find_correspondence((points, faces), move_mesh(points, faces))
    assert result.targets.tolist() == [3, 2, 1, 0]
    assert result.functional_map.shape == (4, 4)


def test_a_second_call_reuses_the_bases_until_the_points_change(monkeypatch):
    m, other = Manifold(*shapes.creature(5, 3)), make_creature(1)
    expected = hk.find_correspondence(m, other)
    monkeypatch.setattr("torchhk.signatures.spectral_basis._build_spectral_basis", lambda *_: 1 / 0)
    assert torch.equal(hk.find_correspondence(m, other).targets, expected.targets)
    m.points[:, 0] *= 2
    with pytest.raises(ZeroDivisionError):
        hk.find_correspondence(m, other)


def test_match_tells_left_from_right(set_automatic_pair_count):
    set_automatic_pair_count(30)
    m, other, mirror_indices = make_symmetric_pair()
    points = torch.arange(0, len(m), 7)
    assert torch.equal(hk.match(m, other, points).targets, len(m) - 1 - points)
    tips = torch.stack([m.points[:, 0].argmax(), m.points[:, 0].argmin()])
    for one_to_one in (False, True):
        matches = hk.match(m, other, tips, among=mirror_indices[tips], one_to_one=one_to_one)
        assert torch.equal(matches.targets, len(m) - 1 - tips)


def test_values_keep_their_dtype_and_gradient():
    result = hk.find_correspondence(make_creature(), make_creature(1))
    assert torch.equal(result.transfer_values(range(642)), result.targets)
    values = torch.zeros(642, 2, 3, requires_grad=True)
    result.transfer_values(values).sum().backward()
    assert torch.equal(values.grad[:, 0, 0].long(), result.targets.bincount(minlength=642))


def test_zoomout_repairs_a_map_with_a_third_of_its_targets_wrong():
    random_targets = torch.randint(642, (642,), generator=make_generator())
    initial = torch.where(torch.arange(642) % 3 == 0, random_targets, torch.arange(642))
    result = hk.refine_zoomout(make_creature(), make_creature(1), initial)
    assert compute_exact_fraction(result, torch.arange(642)) > 0.95
    assert result.functional_map.shape == (100, 100)


def test_the_cell_search_agrees_with_brute_force_on_a_surface():
    keys, queries = shapes.sphere(3000), shapes.sphere(1000, seed=1)
    even_centres = shapes.icosphere(1)[0]
    centres = torch.cat([even_centres, even_centres[:3]])  # a repeated centre has an empty cell
    nearest = functional_maps._search_cells(queries, keys, centres)
    assert (nearest == (queries @ keys.T).argmax(1)).double().mean() > 0.99


def test_the_functional_map_minimises_its_documented_energy(device):
    m, other, k = make_creature().to(device), make_creature(1).to(device), 6
    descriptors = torch.randn(2, 2, 642, 4, generator=make_generator(), dtype=torch.float64).to(device)
    maps = hk.solve_functional_map(m, other, *descriptors, k=k, regularisation=0.3).requires_grad_()
    (a, frequencies), (b, other_frequencies) = (
        (shape.spectrum(k).vectors.T * shape.mass @ values, shape.spectrum(k).values * shape.mass.sum() + 8 * torch.pi)
        for shape, values in zip((m, other), descriptors)
    )
    frequencies, other_frequencies = frequencies.sqrt(), other_frequencies.sqrt()
    gaps = (frequencies[:, None] - other_frequencies).square() / (frequencies[-1] * other_frequencies[-1])
    penalties = 0.3 * b.square().sum((1, 2)) / k * ((gaps + 0.01) * maps.square()).sum((1, 2))
    (gradient,) = torch.autograd.grad((maps @ b - a).square().sum() + penalties.sum(), maps)
    assert gradient.abs().max() < 1e-9 * maps.abs().max()


def test_the_functional_map_is_differentiable_in_descriptors_and_points():
    points, faces = make_bumpy_sphere(1)
    other = Manifold(*make_bumpy_sphere(1, seed=1))
    descriptors, directions = torch.randn(2, 42, 3, generator=make_generator(), dtype=torch.float64)

    def solve(steps):
        m = Manifold(points + steps[0] * directions, faces)
        values = descriptors + steps[1] * directions, descriptors + steps[2] * directions
        return hk.solve_functional_map(m, other, *values, k=4)

    assert torch.autograd.gradcheck(solve, torch.zeros(3, dtype=torch.float64, requires_grad=True), eps=1e-5, atol=1e-4)


def test_the_geodesic_error_on_a_sphere_is_the_angle_at_unit_area(device, monkeypatch):
    monkeypatch.setattr("torchhk.signatures.evaluation.DISTANCE_BLOCK_ELEMENTS", 3 * 642)
    points, faces = shapes.icosphere(3)
    targets = torch.randint(642, (2, 10), generator=make_generator())
    expected = torch.tensor([5, 600, 5, 80, 7, 300, 2, 80, 41, 1])
    errors = hk.compute_geodesic_error((7 * points.to(device), faces), targets, expected)
    angles = (points[targets] * points[expected]).sum(-1).acos()
    torch.testing.assert_close(errors.cpu(), angles / (4 * torch.pi) ** 0.5, atol=0.02, rtol=0)


def test_a_map_follows_the_rules_of_a_gpu():
    cloud = make_bumpy_sphere(2)[0].float()
    other = move_points(cloud.double()).float()
    with emulate_gpu():
        result = hk.find_correspondence(cloud, other, [[0, 161]])
    assert compute_exact_fraction(result, count_down(162)) > 0.95


@pytest.mark.parametrize("name", ["spot", "human"])
@pytest.mark.slow
def test_a_random_cloud_of_a_real_shape_is_matched_with_its_mesh(name, data):
    points, faces = hk.read(data / "shapes" / f"{name}.obj")
    m = Manifold(points, faces)
    corners = points[faces]
    areas = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]).norm(dim=1)
    selected = torch.multinomial(areas, 8000, replacement=True, generator=make_generator())
    weights = -torch.rand(8000, 3, 1, generator=make_generator(1), dtype=points.dtype).log()
    cloud = (corners[selected] * weights).sum(1) / weights.sum(1)
    targets = hk.find_correspondence(move_points(cloud.double()), m).targets.flip(0)
    assert hk.compute_geodesic_error(m, targets[:200], faces[selected[:200], 0]).mean() < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: hk.find_correspondence(m, shapes.sphere(50, 3)), "other must be .* a surface .* got Manifold"),
        (lambda m: hk.find_correspondence(Manifold.from_graph([[0.0, 1], [1, 0]]), m), "m must be .*graph of 2"),
        (lambda m: hk.find_correspondence(m, m, [1, 2]), r"landmarks must have shape \[L, 2\].* got \[2\]"),
        (lambda m: hk.find_correspondence(m, m, [[1, 642]]), r"landmarks\[:, 1\] must be .* to 641, got 642"),
        (
            lambda m: hk.find_correspondence(m, m).transfer_values([1]),
            r"values must have shape \[642, ...\].* got \[1\]",
        ),
        (lambda m: hk.refine_zoomout(m, m, torch.ones(3, 4)), r"initial must be \[642\] indices .* got \[3, 4\]"),
        (lambda m: hk.refine_zoomout(m, m, torch.eye(3) / 0), "initial must be finite"),
        (lambda m: hk.refine_zoomout(m, m, torch.eye(3), k=201), "k must be at most 200, .* got 201"),
        (lambda m: hk.refine_zoomout(m, m, torch.eye(3), k=9), "k must be .* 10, got 9"),
        (lambda m: hk.solve_functional_map(m, m, m.mass, m.points), r"descriptors must have shape \[..., 642, C\]"),
        (lambda m: hk.solve_functional_map(m, m, m.points, m.points[:, :2]), r"got \[642, 3\] and \[642, 2\]"),
        (lambda m: hk.solve_functional_map(m, m, m.points, m.points / 0), "other_descriptors must be finite"),
        (lambda m: hk.solve_functional_map(m, m, m.points, m.points, regularisation=0), "regularisation must be"),
        (lambda m: hk.compute_geodesic_error(m, [1, 2], [1]), r"\[..., P\] and \[P\], got \[2\] and \[1\]"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_creature())
