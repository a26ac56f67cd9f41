"""Blocks of the heat kernel agree with its rows, and square ones are valid covariance matrices."""

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import compute_dense_kernel, make_bumpy_sphere

from torchhk import Manifold, shapes
from torchhk._heat import blocks
from torchhk._linalg import chebyshev

SOURCES, TARGETS = list(range(0, 160, 7)), list(range(3, 160, 5))
SHAPES = {
    "mesh": lambda: (Manifold(*make_bumpy_sphere(3)), [0.3, 40.0, 1e9]),
    "cloud": lambda: (Manifold(shapes.sphere(500)), [0.004, 0.3]),
    "absorbing": lambda: (Manifold(*shapes.square(13), boundary="absorb"), [0.05, 0.4]),
    "graph": lambda: (Manifold.from_graph(torch.ones(199).diag(1) + torch.ones(199).diag(-1)), [0.1, 300.0]),
    "solid": lambda: (Manifold(shapes.sphere(600, 3)), [0.03, 0.5]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_block_equals_the_rows_with_and_without_cached_moments(name, device):
    m, times = SHAPES[name]()
    m = m.to(device)
    for sources, at in ((SOURCES, TARGETS), (TARGETS, SOURCES)):
        rows = m.heat_kernel(sources, times)
        if name in ("cloud", "solid"):  # at short times their rows are scaled to their heat, and blocks are not
            factors = (m.heat_kernel(sources, times, at=range(len(m))) @ m.mass) / (rows @ m.mass)
            assert factors.log().abs().max() <= 0.02
            rows = rows * factors[..., None]
        rows = rows[:, :, at]
        for _ in range(2):
            torch.testing.assert_close(m.heat_kernel(sources, times, at=at), rows, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("time", [1e-5, 0.002, 0.05])
def test_a_coarse_mesh_gives_the_surfaces_block_at_indices_and_positions(time):
    points, faces = shapes.square(5)
    m = Manifold(points, faces)
    positions = torch.cat([points[[6, 12]] + time**0.5 * torch.eye(3)[0], points[[6, 24]]])
    for sources, source_positions in (([6, 12], points[[6, 12]]), (positions, positions)):
        exact = shapes.square_kernel(source_positions, positions, [time])
        assert (m.heat_kernel(sources, [time], at=positions) - exact).norm() < 0.05 * exact.norm()
    exact = shapes.square_kernel(points[[6, 12]], points[[12, 7, 6]], [time])
    assert (m.heat_kernel([6, 12], [time], at=[12, 7, 6]) - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("options", [{}, {"method": "walk", "walkers": 64, "seed": 0}])
def test_a_square_block_is_symmetric_and_semidefinite(options):
    m = Manifold(*make_bumpy_sphere(3))
    times = torch.tensor([0.3, 5.0], dtype=torch.float64, requires_grad=not options)
    block = m.heat_kernel(range(100), times, at=range(100), **options).detach()
    assert torch.equal(block, block.mT)
    assert torch.linalg.eigvalsh(block).min() > -1e-13
    exact = compute_dense_kernel(m, times.detach())[:, :100, :100]
    assert (block - exact).norm() < (0.3 if options else 1e-6) * exact.norm()


def test_walks_give_a_block_with_its_error():
    m = Manifold(*make_bumpy_sphere(3))
    actual, rows = (m.heat_kernel([1, 2], [0.3], at=at, walkers=200, seed=0, stderr=True) for at in (TARGETS, None))
    torch.testing.assert_close((*actual, actual.walked), (*(field[:, :, TARGETS] for field in rows), rows.walked))


def test_a_differentiable_time_reuses_the_moments_and_has_correct_derivatives(device, monkeypatch):
    points, faces = make_bumpy_sphere(3)
    m = Manifold(points.to(device), faces)
    time = torch.tensor([0.3], dtype=torch.float64, device=device)
    with emulate_gpu():
        m.heat_kernel(SOURCES, time.requires_grad_(), at=TARGETS)
    monkeypatch.setattr(chebyshev.ChebyshevSeries, "iterate_terms", None)
    assert torch.autograd.gradcheck(lambda t: m.heat_kernel(SOURCES, 1.5 * t, at=TARGETS), time, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda t: m.heat_kernel(SOURCES, t, at=TARGETS), time, fast_mode=True)


def test_the_gradient_in_the_points_is_that_of_the_rows():
    points, faces = make_bumpy_sphere(2)
    m = Manifold(points.requires_grad_(), faces)
    actual, rows = (m.heat_kernel(SOURCES, [0.5], at=at, method="laplacian") for at in (TARGETS, None))
    torch.testing.assert_close(
        *(torch.autograd.grad(block.square().sum(), points) for block in (actual, rows[..., TARGETS]))
    )
    with pytest.raises(ValueError, match="no gradient in the points"):
        m.heat_kernel([0], [0.5], at=points[:2].detach())
    with pytest.raises(ValueError, match="at must be indices from 0 to 161"):
        m.heat_kernel([0], [0.5], at=[162])


def test_a_block_on_a_coarse_level_of_a_refined_mesh_equals_the_rows_and_caches_its_moments(monkeypatch, capsys):
    monkeypatch.setattr("torchhk._heat.resolution.TARGET_LEVEL_NODES", 0)
    points, faces = shapes.square(100)
    apex = points.new_tensor([[-0.5, 0.5, 0]])  # of one large triangle, which needs refinement
    side = (points[:, 0] == 0).nonzero()[:2, 0]
    m = Manifold(torch.cat([points, apex]), torch.cat([faces, torch.tensor([[*side.tolist(), len(points)]])]))
    sources = [5050]
    targets = [5050, 5052, 5350, 9000]
    times = [0.03]
    m.explain(sources, times)
    assert "coarse level" in capsys.readouterr().out
    expected = m.heat_kernel(sources, times)[:, :, targets]
    for _ in range(2):  # the second call computes the moments
        torch.testing.assert_close(m.heat_kernel(sources, times, at=targets), expected, rtol=0.01, atol=0)
    monkeypatch.setattr(blocks, "_compute_block_by_diffusion", None)
    torch.testing.assert_close(m.heat_kernel(sources, times, at=targets), expected, rtol=0.01, atol=0)
