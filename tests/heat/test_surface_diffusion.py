"""On a coarse mesh, `diffuse` follows the surface for the field that is linear on each face."""

import math

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator

from torchhk import Batch, Manifold, nn, shapes
from torchhk._heat.request import plan_tasks

TIMES = torch.tensor([0, 1e-12, 1e-7, 1e-5, 1e-3, 0.02, 0.3, 50], dtype=torch.float64)


def make_strips():
    """Return the unit square as three strips of unequal widths, each of two triangles."""
    points = torch.cartesian_prod(
        *(torch.tensor(axis, dtype=torch.float64) for axis in ([0, 0.3, 0.31, 1], [0, 1], [0]))
    )
    return points, torch.tensor([[i, i + 3, i + 1] for i in (0, 2, 4)] + [[i, i + 2, i + 3] for i in (0, 2, 4)])


def diffuse_ramp(x, times):
    """Return [T, N] the diffusion of f(x) = max(x - 0.3, 0) on [0, 1] with reflecting ends."""
    wave_numbers = math.pi * torch.arange(1, 20_001).double()
    coefficients = 2 * (wave_numbers.cos() - (0.3 * wave_numbers).cos()) / wave_numbers**2
    return 0.245 + (coefficients * (-times[:, None] * wave_numbers**2).exp()) @ (wave_numbers[:, None] * x).cos()


def list_node_counts(manifold, times):
    tasks = plan_tasks(*manifold._build_request("diffuse", None, times))
    return [len(task.discretisation.problem.domain.points) for task in tasks]


def test_a_ramp_on_slivers_has_the_exact_diffusion_at_every_time(device):
    points, faces = make_strips()
    values = (points[:, 0] - 0.3).clamp(min=0)
    manifold = Manifold(points.to(device), faces)
    actual = manifold.diffuse(values, TIMES).cpu()
    expected = diffuse_ramp(points[:, 0], TIMES[2:])
    changes = (expected - values).abs().amax(1)
    assert ((actual[2:] - expected).abs().amax(1) / changes).max() < 0.04
    torch.testing.assert_close(actual[0], values)
    assert float(actual[1, 2]) == pytest.approx(math.sqrt(TIMES[1] / math.pi), rel=1e-6)  # at the kink
    assert (manifold.diffuse(values, TIMES[2:], method="laplacian").cpu() - expected).abs().max() > 0.04
    assert max(list_node_counts(manifold, [1e-300, *TIMES])) < 5000


def test_the_steady_state_is_the_mean_by_area():
    points, faces = shapes.cube(2)
    values = torch.randn(8, generator=make_generator(), dtype=torch.float64)
    steady_state = Manifold(points, faces).diffuse(values, [1e3])
    torch.testing.assert_close(steady_state, values[faces].mean().expand(1, 8), rtol=0, atol=0.005)


@pytest.mark.parametrize("method", ["auto", "walk"])
def test_an_absorbing_boundary_and_a_potential(method):
    points, faces = shapes.square(3)
    times = torch.tensor([1e-6, 0.01, 0.05]).double()
    orders = torch.arange(1, 4000, 2).double()[:, None]
    interval = (4 / (math.pi * orders) * (orders * math.pi / 2).sin() * (-times * (math.pi * orders) ** 2).exp()).sum(0)
    manifold = Manifold(points, faces, boundary="absorb", potential=5)
    actual = manifold.diffuse(torch.ones(9), times, method=method, seed=0)
    torch.testing.assert_close(actual[:, 4], interval.square() * (-5 * times).exp(), rtol=0, atol=0.03)
    assert not actual[:, manifold.on_boundary].any()


def test_smoothing_replaces_refinement_near_the_squared_spacing():
    points, faces = shapes.square(21)
    values = (torch.arange(441) // 21 == 10).double()  # a ridge along x = 0.5
    manifold = Manifold(points, faces)
    time = 0.8 / 20**2
    assert list_node_counts(manifold, [time]) == [441]
    actual = manifold.diffuse(values, [time])[0]
    deviation = math.sqrt(2 * 0.8)  # in edges
    expected = math.erf(1 / deviation / 2**0.5) - deviation * (2 / math.pi) ** 0.5 * -math.expm1(-0.5 / deviation**2)
    assert float(actual[220]) == pytest.approx(expected, abs=0.02)
    assert float(manifold.mass @ actual) == pytest.approx(float(manifold.mass @ values))
    assert torch.equal(manifold.diffuse(values, [0.02]), manifold.diffuse(values, [0.02], method="laplacian"))


def test_gradients_pass_through_cones_and_refined_meshes(device):
    points, faces = make_bumpy_sphere(0)
    values = torch.rand(12, 2, generator=make_generator()).double()
    times = torch.tensor([1e-4, 0.04, 0.3]).double()
    inputs = [x.to(device).requires_grad_() for x in (points, values, times)]

    def compute_output(points, values, times):
        return Manifold(points, faces).diffuse(values, times)

    assert torch.autograd.gradcheck(compute_output, inputs, eps=1e-7, fast_mode=True, nondet_tol=1e-10)


def test_channels_and_batches_equal_diffuse_and_layers_keep_the_given_vertices(device):
    manifolds = [Manifold(*pair).to(device) for pair in (make_strips(), shapes.square(15), shapes.cube(2))]
    values = torch.randn(241, 3, generator=make_generator(), dtype=torch.float64).to(device)
    batch = Batch(manifolds)
    parts = values.split(batch.sizes)
    results = {}
    for method in ("auto", "laplacian"):
        for times in ([0, 1e-4, 0.05], [0.03, 0.1, 0.05]):  # the second row is resolved on the grid
            fields = [m.diffuse(part, times, method=method) for m, part in zip(manifolds, parts)]
            expected = torch.cat(fields, 1).diagonal(dim1=0, dim2=2)
            with emulate_gpu():
                results[method] = batch.diffuse_channels(values, times, method=method)
            torch.testing.assert_close(results[method], expected, rtol=0, atol=1e-6)
    assert (results["auto"] - results["laplacian"]).abs().max() > 0.1

    layer = nn.HeatDiffusion(3, times).to(device, torch.float64)
    differentiable = [Manifold(m.points.clone().requires_grad_(), m.faces) for m in manifolds]
    for layer_shapes in (manifolds, differentiable):
        torch.testing.assert_close(layer(values, layer_shapes), results["laplacian"], rtol=0, atol=1e-3)
