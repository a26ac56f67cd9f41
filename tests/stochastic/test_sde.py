"""The closed forms on a chart against autograd, the orders of the integrators, and the hashed random numbers."""

import math

import pytest
import torch
from helpers import fit_log_slope, make_generator
from torch.func import jacrev

from torchhk._geometry.cloud.chart_metric import ChartMetric, evaluate_heights
from torchhk._geometry.cloud.charts import compute_monomials, fit_charts
from torchhk._stochastic import sde
from torchhk._stochastic.rng import draw_step_seeds, hash_int32, sample_normals
from torchhk._stochastic.sde import project_onto_chart
from torchhk.shapes import embed, sphere

DIMENSIONS = [(1, 1), (2, 1), (2, 3), (3, 2), (4, 1)]


def create_random_chart(dim, codim, device):
    """Return heights, a point u, and functions of u for the embedding, the metric and the Christoffel symbols."""
    term_count = (dim + 1) * (dim + 2) // 2
    coefficients = 0.5 * torch.randn(codim, term_count, generator=make_generator(dim), dtype=torch.float64).to(device)
    u = 0.4 * torch.randn(dim, generator=make_generator(codim), dtype=torch.float64).to(device)

    def compute_embedding(u):
        return torch.cat([u, (coefficients @ compute_monomials(u[:, None]))[:, 0]])

    def compute_metric(u):
        jacobian = jacrev(compute_embedding)(u)
        return jacobian.T @ jacobian

    def compute_christoffel(u):
        dg = jacrev(compute_metric)(u)
        return torch.einsum("il,ljk->ijk", compute_metric(u).inverse(), dg + dg.mT - dg.permute(2, 0, 1)) / 2

    return [list(row) for row in coefficients], u, compute_embedding, compute_metric, compute_christoffel


@pytest.mark.parametrize(("dim", "codim"), DIMENSIONS)
def test_drift_and_diffusion_match_autograd(dim, codim, device):
    heights, u, _, compute_metric, compute_christoffel = create_random_chart(dim, codim, device)
    metric = ChartMetric(heights, list(u))
    inverse = compute_metric(u).inverse()
    torch.testing.assert_close(
        torch.stack(metric.compute_ito_drift()), -torch.einsum("jk,ijk->i", inverse, compute_christoffel(u))
    )
    displacement = 1e-6 * torch.linspace(1, 2, dim).to(u)
    geodesic_term = torch.einsum("ijk,j,k->i", compute_christoffel(u), displacement, displacement) / 2
    torch.testing.assert_close(
        torch.stack(metric.compute_geodesic_correction(list(displacement))), -geodesic_term, rtol=1e-3, atol=0
    )
    sigma = torch.stack([torch.stack(metric.apply_root(list(axis))) for axis in torch.eye(dim).to(u)], 1)
    torch.testing.assert_close(sigma @ sigma.T, inverse)
    torch.testing.assert_close(metric.compute_volume_element(), compute_metric(u).det().sqrt())
    if codim == 1:
        torch.testing.assert_close(sigma, sigma.T)


@pytest.mark.parametrize(("dim", "codim"), DIMENSIONS)
def test_scalar_curvature_matches_the_riemann_tensor(dim, codim, device):
    heights, u, _, compute_metric, compute_christoffel = create_random_chart(dim, codim, device)
    gamma, dgamma = compute_christoffel(u), jacrev(compute_christoffel)(u)
    ricci = torch.einsum("ijki->jk", dgamma) - torch.einsum("ijik->jk", dgamma)
    ricci = ricci + torch.einsum("iip,pjk->jk", gamma, gamma) - torch.einsum("ijp,pik->jk", gamma, gamma)
    torch.testing.assert_close(
        ChartMetric(heights, list(u)).compute_curvatures()[0], (compute_metric(u).inverse() * ricci).sum()
    )


@pytest.mark.parametrize(("dim", "codim"), DIMENSIONS)
def test_projection_leaves_a_normal_residual(dim, codim, device):
    heights, u, compute_embedding, _, _ = create_random_chart(dim, codim, device)
    point = compute_embedding(u) + 0.05
    projected = torch.stack(project_onto_chart(heights, list(point), 20))
    assert (jacrev(compute_embedding)(projected).T @ (point - compute_embedding(projected))).abs().max() < 1e-9
    torch.testing.assert_close(
        torch.stack(evaluate_heights(heights, list(projected))), compute_embedding(projected)[dim:]
    )


@pytest.mark.parametrize(("dim", "ambient_dim"), [(1, 2), (2, 3), (2, 40), (3, 4)])
def test_charts_recover_the_curvature_of_a_sphere(dim, ambient_dim, device):
    points = embed(sphere(10_000, dim), ambient_dim).to(device)
    neighbours = torch.cdist(points[:50], points).topk(12 * dim, largest=False)[1]
    charts = fit_charts(points, neighbours[:, 0], neighbours, dim)
    torch.testing.assert_close(
        charts.second_form_norm, torch.full_like(charts.second_form_norm, dim**0.5), rtol=0.04, atol=0
    )
    identity = torch.eye(charts.frames.shape[1]).to(points).expand(50, -1, -1)
    torch.testing.assert_close(charts.frames @ charts.frames.mT, identity)


def test_strong_orders_are_a_half_and_one():
    path_count = 400
    fine_step_count = 1024
    duration = 0.1
    heights = [[torch.tensor(c, dtype=torch.float64) for c in (0, 0.3, -0.2, 0.8, 0.5, -0.4)]]
    increments = torch.randn(
        fine_step_count, 2, path_count, generator=make_generator(), dtype=torch.float64
    ) * math.sqrt(duration / fine_step_count)

    def integrate_paths(step_count, use_runge_kutta):
        u = [torch.zeros(path_count, dtype=torch.float64)] * 2
        h = torch.full((path_count,), duration / step_count).double()
        for substeps in increments.view(step_count, -1, 2, path_count):
            total = substeps.sum(0)
            midpoints = substeps.cumsum(0) - substeps / 2
            iterated = [
                [(midpoints[:, j] * substeps[:, k]).sum(0) - h / 2 * (j == k) for j in range(2)] for k in range(2)
            ]
            if use_runge_kutta:
                u = sde.integrate_runge_kutta(heights, u, h, list(total), iterated)
            else:
                u = sde.integrate_euler(heights, u, h, list(total))
        return torch.stack(u)

    reference = integrate_paths(fine_step_count, True)
    step_counts = [4, 8, 16, 32]

    def measure_order(use_runge_kutta):
        errors = [(integrate_paths(count, use_runge_kutta) - reference).norm(dim=0).mean() for count in step_counts]
        return -fit_log_slope(step_counts, errors)

    assert 0.4 < measure_order(use_runge_kutta=False) < 0.7
    assert 0.85 < measure_order(use_runge_kutta=True) < 1.2


def test_levy_areas_have_their_exact_variance():
    normals = list(torch.randn(5, 400_000, generator=make_generator(), dtype=torch.float64))
    integrals = sde.compute_iterated_integrals(torch.tensor(1.0), normals[:2], normals[2:])
    assert float(integrals[0][1].var()) == pytest.approx(0.5, rel=0.02)
    torch.testing.assert_close(integrals[0][1] + integrals[1][0], normals[0] * normals[1])


def test_hashed_normals_are_standard_and_independent(device):
    keys = hash_int32(torch.arange(200_000, device=device).int())
    generator = torch.Generator(device).manual_seed(0)
    seeds = draw_step_seeds(2, 2, generator=generator)
    values = torch.stack([value for row in seeds for value in sample_normals(keys, row, 3)])
    values = torch.cat([values, values[:1].roll(1)]).cpu()
    assert values.mean(1).abs().max() < 0.01
    assert (values.cov() - torch.eye(7)).abs().max() < 0.015
    assert (values.pow(4).mean(1) - 3).abs().max() < 0.1
