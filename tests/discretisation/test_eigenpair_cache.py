"""The tolerance and the signs of `spectrum`, and the cache that it shares with `hks` and the layers."""

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere, make_generator, make_rotation

import torchhk as hk
from torchhk import Manifold, nn, reference, shapes
from torchhk._discretisation import symmetric_operator
from torchhk._heat import batched_spectrum, diagonal


@pytest.fixture
def solver_calls(monkeypatch):
    """Return a list that gains an item for each call of an eigensolver."""
    calls = []
    for module, name in (
        (symmetric_operator, "compute_smallest_eigenpairs"),
        (batched_spectrum, "compute_eigenpairs_per_shape"),
    ):
        solve = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, solve=solve: calls.append(solve) or solve(*args))
    # `hks` of a small mesh then computes only the pairs that it needs.
    monkeypatch.setattr(diagonal, "MAX_FULL_SPECTRUM_NODES", 0)
    return calls


def prepare_shapes(manifolds, pair_count=32):
    return nn.DiffusionNet(3, 2, 4, 1, eigenpairs=pair_count).prepare(manifolds)


def make_ellipsoid():
    """Return a mesh with three mirror planes and distinct eigenvalues. Most eigenvectors are antisymmetric."""
    points, faces = shapes.icosphere(3)
    return points * torch.tensor([1, 0.8, 0.55]), faces


@pytest.mark.parametrize("fill_cache", [len, lambda m: m.spectrum(30), prepare_shapes])
def test_a_small_tolerance_is_met_whatever_is_cached(fill_cache, solver_calls, device):
    points, faces = make_bumpy_sphere(3)
    m = Manifold(points.to(device), faces, settings=hk.Settings(laplacian=hk.LaplacianSettings("cotangent")))
    fill_cache(m)
    values, vectors = m.spectrum(12, tolerance=1e-12)
    torch.testing.assert_close(values[1:].cpu(), reference.spectrum(points, faces, 12)[0][1:], rtol=1e-12, atol=0)
    torch.testing.assert_close(vectors.T @ (m.mass[:, None] * vectors), torch.eye(12).to(vectors), rtol=0, atol=1e-12)


def test_few_precise_pairs_and_many_others_are_both_cached(solver_calls):
    m = Manifold(*make_bumpy_sphere(3))
    for _ in range(2):
        m.spectrum(30)
        m.spectrum(5, tolerance=1e-9)
    assert len(solver_calls) == 2


def test_signs_do_not_depend_on_the_solver_or_the_dtype(solver_calls, device):
    points, faces = make_ellipsoid()
    points = points.to(device)
    expected = Manifold(points, faces).spectrum(20, tolerance=1e-12).vectors
    after_hks, prepared = Manifold(points, faces), Manifold(points, faces)
    after_hks.hks([0.3], method="laplacian")
    prepare_shapes([prepared, Manifold(2 * points, faces)])
    rotated = Manifold(points @ make_rotation(3).to(device), faces)
    differentiable = Manifold(points.clone().requires_grad_(), faces)
    for m in (after_hks, prepared, rotated, differentiable, Manifold(points.float(), faces)):
        torch.testing.assert_close(m.spectrum(20).vectors.detach().double(), expected, rtol=0, atol=5e-3)


def test_the_greatest_entry_and_then_the_third_moment_are_positive():
    vectors = Manifold(*shapes.creature(subdivisions=2)).spectrum(6).vectors
    assert (vectors.amax(0) > -vectors.amin(0)).all()

    # The extremes of this eigenvector tie, and its third moment is positive.
    expected = torch.tensor([2.0, -2, 1.5, -0.5, -0.5, -0.5], dtype=torch.float64)
    expected /= expected.norm()
    stiffness = torch.eye(6).double() - 1 / 6 - 0.5 * expected.outer(expected)
    for shift in range(6):
        vector = Manifold.from_operator(stiffness.roll((shift, shift), (0, 1))).spectrum(2).vectors[:, 1]
        torch.testing.assert_close(vector, expected.roll(shift))


def test_a_loss_that_depends_on_signs_has_its_gradient():
    points, faces = make_bumpy_sphere(1)
    assert torch.autograd.gradcheck(
        lambda x: Manifold(x, faces).spectrum(5).vectors, points.requires_grad_(), fast_mode=True
    )


def test_spectrum_and_hks_reuse_the_pairs_of_prepare(solver_calls, tmp_path, device):
    points, faces = make_bumpy_sphere(3)
    small_points, small_faces = make_bumpy_sphere(1)
    two_components = torch.cat([points, small_points + 5]).to(device), torch.cat([faces, small_faces + len(points)])
    arguments = [(two_components, {}), ((points.to(device), faces), {"boundary": points[:, 0] > 0.9})]
    manifolds = [Manifold(*mesh, **options) for mesh, options in arguments]
    prepare_shapes(manifolds)
    for m, (mesh, options) in zip(manifolds, arguments):
        fresh = Manifold(*mesh, **options)
        expected = fresh.spectrum(32), fresh.hks([2.0], method="laplacian")
        solver_calls.clear()
        for _ in range(2):
            torch.testing.assert_close((m.spectrum(32), m.hks([2.0], method="laplacian")), expected, rtol=0, atol=2e-3)
            m.save(tmp_path / "m.npz")
            m = Manifold.load(tmp_path / "m.npz", device)
        assert solver_calls == []


def test_prepare_reuses_the_pairs_of_spectrum_and_a_file_holds_them_once(solver_calls, tmp_path):
    m = Manifold(*make_bumpy_sphere(3))
    m.spectrum(40)
    prepare_shapes(m)
    m.save(tmp_path / "m.npz")
    assert len(solver_calls) == 1
    assert {"eigenvectors", "modes"} & set(np.load(tmp_path / "m.npz")) == {"eigenvectors"}


def test_the_gradient_of_hks_does_not_depend_on_prepare(solver_calls):
    points, faces = make_bumpy_sphere(3)
    weights = torch.randn(len(points), 1, generator=make_generator(), dtype=torch.float64)
    fresh, prepared = (Manifold(points.requires_grad_(), faces) for _ in range(2))
    prepare_shapes(prepared, 48)  # enough for the values at this time, but too few and imprecise for the gradient
    expected, actual = (
        torch.autograd.grad(m.hks([0.25], method="laplacian"), points, weights)[0] for m in (fresh, prepared)
    )
    assert (actual - expected).norm() < 1e-9 * expected.norm()
