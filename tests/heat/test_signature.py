"""Signatures from the eigenpairs of one level and a tail: accuracy, continuity in the time, gradients and reuse."""

import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import compute_rms_error, make_bumpy_sphere, make_generator

from torchhk import Batch, Manifold, nn, shapes
from torchhk._discretisation import symmetric_operator
from torchhk._heat import batched_spectrum, diagonal
from torchhk._heat.adaptive_refinement import OCTAVE_ORIGIN


@pytest.fixture
def solved_counts(monkeypatch):
    """Return a list that receives the number of eigenpairs of each solve."""
    counts = []
    solve_one = symmetric_operator.compute_smallest_eigenpairs
    solve_many = batched_spectrum.compute_eigenpairs_per_shape
    monkeypatch.setattr(
        symmetric_operator, "compute_smallest_eigenpairs", lambda *args: counts.append(args[2]) or solve_one(*args)
    )
    monkeypatch.setattr(
        batched_spectrum,
        "compute_eigenpairs_per_shape",
        lambda *args: counts.append(int(args[3].max())) or solve_many(*args),
    )
    return counts


def make_graded_square(count):
    """Return a mesh of the unit square whose spacing varies by a factor of three along each axis."""
    points, faces = shapes.square(count)
    return points + 0.5 * (math.pi * points).sin() / math.pi, faces


@pytest.mark.parametrize("count", [20, 55, 150], ids=["refined", "given", "coarsened"])
def test_a_square_has_its_exact_signature_from_one_small_solve(count, solved_counts, device):
    points, faces = make_graded_square(count)
    manifold = Manifold(points.to(device), faces)
    signature = manifold.hks().cpu()
    times = manifold.automatic_times().cpu()
    manifold.hks(times[[0, 5]])
    assert solved_counts == [160]

    indices = torch.randperm(len(points), generator=make_generator())[:150]
    expected = shapes.square_kernel(points[indices], points[indices], times).diagonal(dim1=1, dim2=2).T
    assert compute_rms_error(signature[indices], expected).max() < 0.01


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_the_signature_is_smooth_in_the_time_where_the_level_changes(boundary):
    manifold = Manifold(*make_graded_square(14), boundary=boundary)
    is_free = ~manifold.on_boundary | (boundary == "reflect")
    octave_end = OCTAVE_ORIGIN * 2.0**-7

    def compute_log_signature(factor):
        """Return the signature at a short and at a long time. The short one selects the level of both."""
        return manifold.hks(torch.stack([factor * octave_end, torch.tensor(0.05).double()]))[is_free].log()

    for centre in (2**-0.2, 0.93, 1.0):  # the start, the middle and the end of the blend
        factor = torch.tensor(centre, dtype=torch.float64, requires_grad=True)
        weights = torch.rand(int(is_free.sum()), 2, generator=make_generator(), dtype=torch.float64)
        (derivative,) = torch.autograd.grad((weights * compute_log_signature(factor)).sum(), factor)
        after, before = (compute_log_signature(factor.detach() + step) for step in (1e-5, -1e-5))
        assert (after - before).abs().max() < 1e-4
        assert float(derivative) == pytest.approx(float((weights * (after - before)).sum()) / 2e-5, rel=1e-3)


def test_the_gradient_includes_the_window_and_the_tail():
    points, faces = make_bumpy_sphere(3)
    direction = torch.randn(points.shape, generator=make_generator(), dtype=torch.float64)
    weights = torch.randn(len(points), 1, generator=make_generator(1), dtype=torch.float64)

    def compute_loss(x):
        return (weights * Manifold(x.requires_grad_(), faces).hks([0.11])).sum()  # where λ · t is 6 at the cutoff

    derivative = (torch.autograd.grad(compute_loss(x := points.clone()), x)[0] * direction).sum()
    after, before = (compute_loss(points + step * direction).item() for step in (1e-7, -1e-7))
    assert float(derivative) == pytest.approx((after - before) / 2e-7, rel=5e-4)


def test_prepared_shapes_need_no_further_solve(solved_counts):
    meshes = [make_bumpy_sphere(4, seed) for seed in range(2)]
    manifolds = [Manifold(*mesh) for mesh in meshes]
    nn.DiffusionNet(3, 2, 4, 1).prepare(manifolds)
    solved_counts.clear()
    times = manifolds[0].automatic_times()
    signatures = [manifold.hks(times) for manifold in manifolds]
    torch.testing.assert_close(Batch(manifolds).hks(times), torch.cat(signatures), rtol=1e-5, atol=0)
    assert solved_counts == []
    assert compute_rms_error(signatures[0], Manifold(*meshes[0]).hks(times)).max() < 0.005


def test_a_thin_strip_takes_more_eigenpairs_instead_of_a_large_tail():
    length, width = 100, 0.1
    points, faces = shapes.square(2)
    manifold = Manifold(points * torch.tensor([length, width, 1]), faces).refined(40)
    time = 0.05 * length * width  # at which λ · t is 0.5 for the 32 eigenpairs that the area suggests
    is_interior = (manifold.points[:, 0] - length / 2).abs() < length / 4
    signature = manifold.hks([time])[is_interior]
    expected = torch.full_like(signature, 1 / (width * math.sqrt(4 * math.pi * time)))  # the kernel of a line
    torch.testing.assert_close(signature, expected, rtol=0.02, atol=0)


def test_random_probes_complete_the_signature_of_data_and_its_gradient(monkeypatch):
    monkeypatch.setattr(diagonal, "MAX_FULL_SPECTRUM_NODES", 0)
    monkeypatch.setattr(diagonal, "MAX_PAIRS", 0)
    monkeypatch.setattr(diagonal, "AUTOMATIC_PAIRS", 60)
    direct_times = []
    compute_direct = diagonal.compute_direct_diagonal
    monkeypatch.setattr(
        diagonal, "compute_direct_diagonal", lambda *args: direct_times.append(len(args[2])) or compute_direct(*args)
    )
    data = Manifold(torch.randn(600, 8, generator=make_generator(), dtype=torch.float64))
    stiffness = data.stiffness.to_dense()
    times = torch.tensor([1, 7, 9]) / data.spectrum(61).values[-1]
    mass = data.mass.clone().requires_grad_()
    expected = torch.stack([torch.linalg.matrix_exp(-t * stiffness / mass[:, None]).diag() / mass for t in times], 1)

    assert compute_rms_error(data.hks(times), expected.detach()).max() < 1.5e-3
    actual = Manifold.from_operator(data.stiffness, mass).hks(times)
    assert direct_times == [1, 1]  # only the shortest time leaves too much to the probes
    weights = torch.randn(expected.shape, generator=make_generator(), dtype=torch.float64)
    gradient, expected_gradient = (torch.autograd.grad(x.log(), mass, weights)[0] for x in (actual, expected))
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_a_signature_needs_few_synchronisations(device):
    points, faces = make_bumpy_sphere(4)
    device_points = points.to(device)
    with emulate_gpu() as sync_counts:
        signature = Manifold(device_points, faces).hks()
    assert sync_counts.total() <= 60
    torch.testing.assert_close(signature.cpu(), Manifold(points, faces).hks(), rtol=1e-4, atol=0)
