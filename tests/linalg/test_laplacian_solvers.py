"""Operators, the eigensolver, the exponential and its diagonal."""

import math
from functools import cache

import pytest
import robust_laplacian
import torch
from helpers import (
    compute_dense_kernel,
    compute_l1_error,
    compute_rms_error,
    make_bumpy_sphere,
    make_generator,
    make_grid_torus,
)

from torchhk import LaplacianSettings, Manifold, Settings, reference, shapes
from torchhk._linalg import cost_model
from torchhk._linalg.chebyshev import ChebyshevSeries


@pytest.fixture(params=["products", "solves"])
def force_solver(request, monkeypatch):
    """Force each of the two ways to apply a function of the operator."""
    monkeypatch.setattr(
        cost_model, "estimate_solve_cost", lambda *_: math.inf if request.param == "products" else -math.inf
    )


def make_operator_settings(name):
    return Settings(laplacian=LaplacianSettings(name))


def make_sheared_square():
    points, faces = shapes.square(15)
    return points @ torch.tensor([[1, 0, 0], [-4, 1, 0], [0, 0, 1]]).double(), faces


@pytest.mark.parametrize("shape", [make_bumpy_sphere, make_sheared_square])
def test_the_stiffness_is_the_intrinsic_delaunay_one(shape, device):
    points, faces = shape()
    stiffness, mass = robust_laplacian.mesh_laplacian(points.numpy(), faces.numpy())
    m = Manifold(points.to(device), faces)
    torch.testing.assert_close(m.stiffness.to_dense().cpu(), torch.as_tensor(stiffness.toarray()), atol=1e-5, rtol=1e-5)
    assert float(m.mass.sum()) == pytest.approx(mass.sum())
    torch.testing.assert_close(m.mass_matrix.to_dense(), m.mass.diag())


def test_flips_keep_heat_positive_where_plain_cotangents_do_not():
    points, faces = make_sheared_square()
    cotangent_manifold = Manifold(points, faces, settings=make_operator_settings("cotangent"))
    torch.testing.assert_close(
        cotangent_manifold.heat_kernel([112], [0.002]),
        reference.heat_kernel(points, faces, [112], [0.002]),
        atol=1e-4,
        rtol=0,
    )
    assert cotangent_manifold.heat_kernel([112], [0.002]).min() < -1
    assert Manifold(points, faces).diffuse(torch.arange(len(points)) == 112, [0.002]).min() > -1e-8


def test_belkin_operator_matches_its_formula(device):
    points, faces = shapes.icosphere(3)
    m = Manifold(points.to(device), faces, settings=make_operator_settings("belkin"))
    h = 0.5 * m.mass.mean()
    weights = (
        m.mass * m.mass[:, None] * (-torch.cdist(m.points, m.points).square() / (4 * h)).exp() / (4 * math.pi * h * h)
    )
    torch.testing.assert_close(m.stiffness.to_dense(), weights.sum(1).diag() - weights, atol=1e-4, rtol=0)
    torch.testing.assert_close(m.spectrum(4).values.cpu(), torch.tensor([0, 2, 2, 2]).double(), atol=0.06, rtol=0)


def replicate_mesh(count, points, faces):
    return torch.cat([points + 5 * i for i in range(count)]), torch.cat([faces + i * len(points) for i in range(count)])


SHAPES = {
    "sphere": lambda: shapes.icosphere(4),
    "cube": lambda: shapes.cube(17),
    "cloud": lambda: (shapes.sphere(1500), None),
    "gridded torus": lambda: (make_grid_torus(), None),
    "30 equal components": lambda: replicate_mesh(30, *shapes.icosphere(1)),
    "two large components": lambda: replicate_mesh(2, *shapes.cube(13)),
    "needle": lambda: (shapes.cube(17)[0] * torch.tensor([30, 1, 1]), shapes.cube(17)[1]),
}


@cache
def compute_dense_eigenvalues(name):
    m = Manifold(*SHAPES[name]())
    sqrt_mass = m.mass.sqrt()
    return torch.linalg.eigvalsh(m.stiffness.to_dense() / sqrt_mass / sqrt_mass[:, None])


@pytest.mark.parametrize("name", SHAPES)
def test_the_spectrum_misses_no_repeated_eigenvalue(name, force_solver, device):
    points, faces = SHAPES[name]()
    m = Manifold(points.to(device), faces)
    stiffness, sqrt_mass = m.stiffness, m.mass.sqrt()
    exact = compute_dense_eigenvalues(name).to(device)
    for k in (3, 130):
        values, vectors = m.spectrum(k)
        torch.testing.assert_close(values, exact[:k], rtol=1e-5, atol=1e-8)
        torch.testing.assert_close(vectors.T * m.mass @ vectors, torch.eye(k).to(vectors), atol=1e-5, rtol=0)
    residuals = (stiffness @ vectors / sqrt_mass[:, None] - sqrt_mass[:, None] * vectors * values).norm(dim=0)
    assert residuals.max() < 0.02 * values[-1]


@pytest.mark.parametrize("cloud", [False, True])
def test_the_exponential_is_not_truncated(cloud, force_solver, device):
    points, faces = make_bumpy_sphere()
    m, times = Manifold(points.to(device), None if cloud else faces), [1.0, 1e-7, 1e-3, 0.05, 30.0]
    exact, values = (
        compute_dense_kernel(m, times),
        torch.randn(len(m), 20, generator=make_generator()).double().to(device),
    )
    assert (
        (m.heat_kernel([4, 90], times, method="laplacian") - exact[:, [4, 90]]).abs()
        / exact[:, [4, 90]].amax(2, keepdim=True)
    ).max() < 1e-5
    torch.testing.assert_close(m.diffuse(values, times, method="laplacian"), exact * m.mass @ values, atol=1e-6, rtol=0)
    channels = m.diffuse_channels(values[:, :5], times, method="laplacian")
    torch.testing.assert_close(channels, (exact * m.mass @ values)[range(5), :, range(5)].T, atol=1e-6, rtol=0)


def test_slivers_do_not_lengthen_the_series(monkeypatch, device):
    points, faces = make_bumpy_sphere()
    points[faces[::40, 0]] = points[faces[::40, 1]] + 1e-9
    lengths = []
    iterate_terms = ChebyshevSeries.iterate_terms

    def record_length(series, block):
        lengths.append(series.term_count)
        return iterate_terms(series, block)

    monkeypatch.setattr(ChebyshevSeries, "iterate_terms", record_length)
    m = Manifold(points.to(device), faces)
    assert compute_l1_error(m.heat_kernel([3], [0.5]), compute_dense_kernel(m, [0.5])[:, [3]], m.mass) < 1e-5
    assert max(lengths) < 100


@pytest.mark.parametrize("cloud", [False, True])
def test_unit_mass_symmetry_and_semigroup_law(cloud, device):
    points, faces = make_bumpy_sphere(seed=3)
    m = Manifold(points.to(device), None if cloud else faces)
    half, full = m.heat_kernel(range(len(m)), [0.1, 0.2], method="laplacian")
    torch.testing.assert_close(half @ m.mass, torch.ones_like(m.mass))
    torch.testing.assert_close(half, half.T, atol=1e-6, rtol=0)
    torch.testing.assert_close(half * m.mass @ half, full, atol=1e-6, rtol=0)
    torch.testing.assert_close(m.hks([0.2], method="laplacian")[:, 0], full.diag(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("level", "cloud", "boundary"),
    [(4, False, "reflect"), (5, False, "reflect"), (5, True, "reflect"), (6, False, "absorb")],
)
def test_signatures_are_accurate_at_short_times(level, cloud, boundary, device):
    points, faces = shapes.hemisphere(level) if boundary == "absorb" else make_bumpy_sphere(level)
    m = Manifold(points.to(device), None if cloud else faces, boundary=boundary)
    at, times = (~m.on_boundary).nonzero()[:: len(m) // 90, 0], [1e-5, 0.002, 0.003, 0.01, 0.2]
    assert compute_rms_error(m.hks(times, method="laplacian")[at], m.hks(times, at=at, method="laplacian")).max() < 0.01


@pytest.mark.parametrize("name", ["sphere", "cube"])
def test_symmetric_points_have_equal_signatures(name, device):
    points, faces = SHAPES[name]()
    signature = Manifold(points.to(device), faces).hks().cpu()
    images = [points.roll(1, 1), -points] + [points[:, [1, 0, 2]]] * (name == "cube")
    for image in images:
        assert (signature / signature[torch.cdist(image, points).argmin(1)] - 1).abs().max() < 1e-3


def test_automatic_times_skip_the_zeros_of_every_component(device):
    m = Manifold(*replicate_mesh(3, *shapes.icosphere(3))).to(device)
    times = m.automatic_times()
    assert (4 * math.log(10) / times[[0, -1]]).tolist() == pytest.approx([101, 2], rel=0.03)  # Weyl, and l (l + 1)
    torch.testing.assert_close(m.hks(), m.hks(times))
    assert Manifold(*shapes.cube(2)).hks().shape == (8, 16)
