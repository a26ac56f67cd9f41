"""Point descriptors, the distances between them, and matching by those distances."""

import itertools

import pytest
import scipy
import torch
from helpers import compute_dense_kernel, make_bumpy_sphere, make_generator, make_rotation

import torchhk as hk
from torchhk import Manifold, shapes
from torchhk.signatures import matching

TIMES = torch.tensor([0.1, 0.3, 1.0]).double()
RESOLVED_TIMES = torch.tensor([0.5, 1.0]).double()  # at which the kernel of the cloud is that of its graph
FLOAT32_PAIRS = {"rtol": 2e-5, "atol": 1e-6}  # the precision of a signature from eigenvectors in single precision


@pytest.fixture(params=["mesh", "cloud"])
def manifold(request, device):
    points, faces = make_bumpy_sphere()
    return Manifold(points.to(device), faces if request.param == "mesh" else None)


def make_similar_copy(manifold, scale):
    """Return the same shape rotated and scaled, with its points in reverse order."""
    points = (manifold.points @ make_rotation(1).to(manifold.device) * scale).flip(0)
    return Manifold(points, None if manifold.faces is None else len(manifold) - 1 - manifold.faces)


def disable_refinement(manifold):
    """Return the shape with fitted charts, under which a mesh represents only its vertices and is never refined."""
    return Manifold(manifold.points, manifold.faces, settings=hk.Settings(hk.ChartSettings(mesh="fitted")))


def test_the_heat_trace_is_the_sum_over_the_spectrum(manifold):
    manifold = disable_refinement(manifold)
    eigenvalues = manifold.spectrum(len(manifold)).values
    expected = torch.exp(-eigenvalues * RESOLVED_TIMES[:, None].to(manifold.device)).sum(1)
    torch.testing.assert_close(hk.heat_trace(manifold, RESOLVED_TIMES), expected, **FLOAT32_PAIRS)
    torch.testing.assert_close(
        hk.scaled_hks(manifold, RESOLVED_TIMES), manifold.hks(RESOLVED_TIMES) / expected, **FLOAT32_PAIRS
    )


def test_hks_distance_is_the_integral_over_log_time(manifold):
    """The reference is equation 6 of the report that docs/mathematics.md cites."""
    times = torch.logspace(-1, 0, 400).double()
    signature = hk.scaled_hks(manifold, times)
    expected = torch.trapezoid((signature[5] - signature).square(), times.log().to(manifold.device)).sqrt()
    torch.testing.assert_close(hk.hks_distance(manifold, [5], times=[0.1, 1])[0], expected, rtol=0.01, atol=0)
    distances_to_copy = hk.hks_distance(manifold, [5], make_similar_copy(manifold, 3), times=[0.1, 1], rescale=True)[0]
    torch.testing.assert_close(distances_to_copy.flip(0), expected, rtol=0.01, atol=1e-7)


def test_diffusion_distance_is_the_distance_between_rows(manifold):
    times = [0.8, 1.2]  # at which the diagonal of the mesh needs no correction
    kernel = compute_dense_kernel(manifold, times)
    expected = ((kernel[:, [2, 9], None] - kernel[:, None]).square() @ manifold.mass).sqrt()
    torch.testing.assert_close(hk.diffusion_distance(manifold, [2, 9], times), expected, atol=1e-4, rtol=0)


def test_the_scale_invariant_hks_ignores_scale_and_varies_between_points(manifold):
    signature = hk.scale_invariant_hks(manifold)
    torch.testing.assert_close(
        hk.scale_invariant_hks(make_similar_copy(manifold, 40)).flip(0), signature, **FLOAT32_PAIRS
    )
    assert hk.scale_invariant_hks(disable_refinement(manifold)).std(0).min() > 1e-3


def test_the_wave_kernel_signature_is_a_density(manifold):
    scaled_copy = disable_refinement(make_similar_copy(manifold, 40))
    manifold = disable_refinement(manifold)
    signature = hk.wave_kernel_signature(manifold)
    torch.testing.assert_close(hk.wave_kernel_signature(scaled_copy).flip(0) * 40**2, signature)
    torch.testing.assert_close(manifold.mass @ signature, torch.ones(100).to(signature))


def test_the_wave_kernel_signature_keeps_symmetry_when_k_splits_an_eigenspace():
    points, faces = shapes.cube(9)
    cube = Manifold(points, faces)
    is_corner = (points.abs() == 1).all(1)
    for k in (20, 21, 22):
        signature = hk.wave_kernel_signature(cube, k=k)[is_corner]
        assert (signature / signature[0] - 1).abs().max() < 1e-6


def test_the_salient_points_of_a_cube_are_its_corners(device):
    points, faces = shapes.cube(9)
    points = torch.cat([points, points[:1]])  # a duplicate of a corner
    indices = hk.salient_points(Manifold(points.to(device), faces)).cpu()
    assert len(indices) == 8
    assert (points[indices].abs() == 1).all()


def test_matching_recovers_a_correspondence(manifold, set_automatic_pair_count):
    set_automatic_pair_count(100)
    matches = hk.match(manifold, make_similar_copy(manifold, 3))
    assert len(matches.points) > 2
    assert torch.equal(matches.targets, len(manifold) - 1 - matches.points)
    assert hk.match(manifold, manifold, [4], among=[7]).targets.tolist() == [7]


def test_one_to_one_matching_uses_no_target_twice(device):
    cloud = Manifold(make_bumpy_sphere()[0].to(device))
    other = make_similar_copy(cloud, 3)
    matches = hk.match(cloud, other, one_to_one=True)
    assert len(matches.points) > 2
    assert torch.equal(matches.targets, len(cloud) - 1 - matches.points)

    points = torch.arange(0, len(cloud), 40)
    matches = hk.match(cloud, other, points, among=[3, 90, 90, 200], times=[0.1, 1.0], one_to_one=True)
    assert sorted(matches.targets.tolist()) == [3, 90, 200]
    assert matches.points.tolist() == sorted(set(matches.points.tolist()))
    distances = hk.hks_distance(cloud, points, other, times=[0.1, 1.0], rescale=True)[:, [3, 90, 200]].cpu()
    assignments = torch.tensor(list(itertools.permutations(range(len(points)), 3)))
    torch.testing.assert_close(matches.distances.sum().cpu(), distances.gather(0, assignments).sum(1).min())


@pytest.mark.parametrize(("query_count", "target_count"), [(600, 600), (300, 900), (900, 300), (20, 900)])
def test_large_assignments_are_split_and_stay_nearly_optimal(query_count, target_count, device, monkeypatch):
    deviations = torch.tensor([1, 0.3, 0.05])
    queries = (torch.randn(query_count, 3, generator=make_generator(0)) * deviations).to(device)
    targets = (torch.randn(target_count, 3, generator=make_generator(1)) * deviations).to(device)
    rows, columns = matching._solve_assignment(queries, targets)
    optimal_cost = (queries[rows] - targets[columns]).norm(dim=1).sum()

    max_elements = 2**15
    solve = scipy.optimize.linear_sum_assignment

    def solve_small_problem(costs):
        assert costs.size <= max_elements
        return solve(costs)

    monkeypatch.setattr(matching, "MAX_ASSIGNMENT_ELEMENTS", max_elements)
    monkeypatch.setattr(scipy.optimize, "linear_sum_assignment", solve_small_problem)
    rows, columns = matching._solve_assignment(queries, targets)
    assert len(rows.unique()) == len(columns.unique()) == min(query_count, target_count)
    assert (queries[rows] - targets[columns]).norm(dim=1).sum() <= 1.15 * optimal_cost
    _, columns = matching._solve_assignment(targets[::3], targets)
    assert columns.tolist() == list(range(0, target_count, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: hk.hks_distance(m, [0], times=[1]), "span an interval, got only 1"),
        (lambda m: hk.scale_invariant_hks(m, range(1, 40)), "evenly spaced in log t, got 39 from 1 to 39"),
        (lambda m: hk.wave_kernel_signature(m, k=3), "k=3 .* raise k"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(Manifold(*shapes.icosphere(1)))
