"""A `Batch` gives the results of its shapes, in a number of operations that does not depend on their count."""

import pytest
import torch
from batch_shapes import OperationCounter, make_mixed_shapes, make_network, make_white_noise
from helpers import make_bumpy_sphere, make_generator

from torchhk import Batch, Manifold, nn, shapes
from torchhk._batching import batched_heat
from torchhk._linalg import cost_model, lanczos

TIMES = torch.tensor([0.05, 0.4]).double()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 2e-4)])
@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_a_batch_equals_a_loop(boundary, dtype, tolerance, device):
    manifolds = [Manifold(*shape, boundary=boundary) for shape in make_mixed_shapes(device, dtype)]
    batch = Batch(manifolds)
    tolerances = {"rtol": tolerance, "atol": tolerance}
    values = torch.randn(sum(batch.sizes), 2, generator=make_generator()).to(device, dtype)
    torch.testing.assert_close(batch.mass, torch.cat([m.mass for m in manifolds]))
    torch.testing.assert_close(batch.hks(TIMES), torch.cat([m.hks(TIMES) for m in manifolds]), **tolerances)
    looped = [m.diffuse_channels(part, TIMES) for m, part in zip(manifolds, values.split(batch.sizes))]
    torch.testing.assert_close(batch.diffuse_channels(values, TIMES), torch.cat(looped), **tolerances)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, f: Batch([]), "at least one shape"),
        (lambda p, f: Batch([p, p.float()]), "share a device and dtype"),
        (lambda p, f: Batch([(p, f), (p * 0, f)]).mass, "shape 1 of the batch: too few points"),
        (lambda p, f: Batch.from_vector(p, f, torch.arange(len(p)) % 2), "sorted vector"),
        (lambda p, f: Batch.from_vector(p, f, torch.arange(len(p)) // 21), "joins points of different shapes"),
        (lambda p, f: Batch([p]).hks(torch.ones(3, 2)), r"\[T\] or \[1, T\]"),
        (lambda p, f: nn.HeatDiffusion(2)(p, [(p, f)]), r"values must be \[N, 2\] or"),
        (lambda p, f: Batch([p]).diffuse_channels(p, [1, 2]), "one channel for each of 2 times"),
        (lambda p, f: nn.HeatDiffusion(3, [1, 2]), "one for each of 3 channels"),
        (lambda p, f: nn.BagOfFeatures(p)(p[1:], [(p, f)]), "descriptors must have one row for each of the 42 points"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(*shapes.icosphere(1))


@pytest.mark.parametrize("solve_cost", [1e30, -1e30], ids=["products", "solves"])
def test_more_shapes_take_no_more_operations(solve_cost, monkeypatch):
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: solve_cost)
    net = make_network(eigenpairs=24)
    counts = []
    for copies in (1, 5):
        batch = Batch([make_bumpy_sphere(3), make_bumpy_sphere(3, 1)] * copies)
        with OperationCounter(include_views=False) as counter:
            net.prepare(batch).hks([0.5])
            _ = batch.mass
        counts.append(counter.count)
    assert counts[1] < 1.05 * counts[0]


def test_large_shapes_are_solved_together_as_they_are_alone(device, monkeypatch):
    monkeypatch.setattr(batched_heat, "MAX_DENSE_GROUP_NODES", 100)
    points, faces = make_bumpy_sphere(3)
    small_points, small_faces = make_bumpy_sphere(2)
    two_components = torch.cat([0.8 * small_points + 5, points]), torch.cat([small_faces, faces + len(small_points)])
    cloud = make_bumpy_sphere(3, 1)[0]
    pairs = [(points, faces), shapes.cube(12), two_components, (cloud, None), (0.1 * points, faces), (points, None)]
    batch = Batch((points.to(device), faces) for points, faces in pairs)
    manifolds = [Manifold(points.to(device), faces) for points, faces in pairs]
    times = batch.time_units[:, None] * torch.tensor([[0.03, 0.1]] * 5 + [[1e-6, 3]], device=device)
    values = make_white_noise(sum(batch.sizes), 2, device)

    expected_hks = torch.cat(list(map(Manifold.hks, manifolds, times)))
    expected_values = torch.cat(list(map(Manifold.diffuse_channels, manifolds, values.split(batch.sizes), times)))
    torch.testing.assert_close(batch.hks(times), expected_hks, rtol=2e-3, atol=0)
    torch.testing.assert_close(batch.diffuse_channels(values, times), expected_values, rtol=0, atol=1e-6)
    # Only the last shape, whose first time is unresolved, has built an operator for itself.
    assert ["main" not in m._inputs.discretisation.operators for m in batch.shapes] == [True] * 5 + [False]


def test_a_shape_that_the_shared_filter_does_not_suit_is_solved_alone(monkeypatch):
    monkeypatch.setattr(cost_model, "get_max_stiffness_ratio", lambda _: 1e9)
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: 1e30)
    points, faces = shapes.square(30)
    batch = Batch(Manifold(points * torch.tensor([1, width, 1]), faces, boundary="absorb") for width in (0.9, 0.02))
    block_counts = []
    compute_ritz_pairs = lanczos._compute_ritz_pairs

    def record_block_count(matrix, *arguments):
        block_counts.append(matrix.block_count)
        return compute_ritz_pairs(matrix, *arguments)

    monkeypatch.setattr(lanczos, "_compute_ritz_pairs", record_block_count)
    make_network(eigenpairs=20).prepare(batch)
    assert block_counts[:2] == [2, 1]
    for m in batch.shapes:
        expected = Manifold(m.points, faces, boundary="absorb").spectrum(20).values
        torch.testing.assert_close(m.spectrum(20).values, expected, rtol=1e-4, atol=0)


def test_meshes_that_are_assembled_together_have_independent_gradients():
    meshes = []
    for i in range(4):
        points, faces = make_bumpy_sphere(2, i)
        meshes.append((points.requires_grad_(i > 1), faces[i:]))
    batch = Batch(meshes)
    leaves = [points for points, _ in meshes[2:]]
    unbatched_hks = torch.cat([Manifold(*mesh).hks([0.3], method="laplacian") for mesh in meshes])
    expected = torch.autograd.grad(unbatched_hks.square().sum(), leaves)
    for _ in range(2):
        actual = torch.autograd.grad(batch.hks([0.3], method="laplacian").square().sum(), leaves)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert not batch.shapes[0].mass.requires_grad
