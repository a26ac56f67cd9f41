"""The SDE of Brownian motion on one quadratic chart, and its integrators.

A chart is the graph of a quadratic height z: R^d -> R^n. Brownian motion with generator Δ on it solves

    du = -g^{jk} Γ^i_{jk} dt + sqrt(2) σ dB,    σσᵀ = g⁻¹,    g = I + JᵀJ,    J = ∂z/∂u.

`ChartMetric` gives these coefficients in closed form. A `Vector` is a list with one tensor per coordinate, usually of
shape [W], so every formula is elementwise over the walkers.
"""

import math

import torch
from torch import Tensor

from .._geometry.cloud.chart_metric import ChartMetric, Heights, Vector, add_scaled, dot, evaluate_heights


def select_vector(mask: Tensor, if_true: Vector, if_false: Vector) -> Vector:
    """Apply `torch.where` to each coordinate."""
    return [torch.where(mask, a, b) for a, b in zip(if_true, if_false)]


# Projection onto a chart


def project_onto_chart(heights: Heights, point: Vector, iteration_count: int) -> Vector:
    """Return the coordinates u of the point of the chart that is nearest to `point`, by Gauss-Newton iteration.

    `point` has d tangential coordinates p and n normal coordinates q in the chart's frame. Starting from u = p, each
    iteration adds g⁻¹ (p - u + Jᵀ (q - z(u))) to u, which reduces |u - p|² + |z(u) - q|².
    """
    dim = len(point) - len(heights)
    u = point[:dim]
    for iteration in range(iteration_count if heights else 0):
        metric = ChartMetric(heights, u)
        residuals = [q - z for q, z in zip(point[dim:], evaluate_heights(heights, u))]
        descent = [residuals[0] * slope for slope in metric.jacobian[0]]
        for residual, gradient in zip(residuals[1:], metric.jacobian[1:]):
            descent = add_scaled(descent, residual, gradient)
        if iteration > 0:  # in the first iteration p - u is zero
            descent = [term + p - x for term, p, x in zip(descent, point, u)]
        u = [x + update for x, update in zip(u, metric.raise_index(descent))]
    return u


def reflect_into_ball(u: Vector, radius: Tensor) -> Vector:
    """Reflect points outside the ball of `radius` in its sphere: |u| becomes min(|u|, max(2 · radius - |u|, 0))."""
    length = dot(u, u).sqrt().clamp(min=1e-30)
    scale = ((2 * radius - length).clamp(min=0) / length).clamp(max=1)
    return [x * scale for x in u]


# Integrators of du = a dt + sqrt(2) σ dB, for given Brownian increments


def compute_brownian_increment(
    normals: Vector, h: Tensor, remaining_time: Tensor, bridge_endpoint: Vector
) -> tuple[Vector, Vector]:
    """Return the increment of the next time `h` from standard `normals`, and `bridge_endpoint` minus that increment.

    `bridge_endpoint` is the sum of all increments of `remaining_time`, drawn in advance. With r = h / remaining_time,
    the increment is then that of a Brownian bridge, with mean r · bridge_endpoint and variance h (1 - r). If
    `bridge_endpoint` is empty, the increment is unconditioned.
    """
    if not bridge_endpoint:
        return [h.sqrt() * z for z in normals], bridge_endpoint
    time_fraction = h / remaining_time.clamp(min=1e-36)
    deviation = (h * (1 - time_fraction)).sqrt()
    increment = [time_fraction * x + deviation * z for x, z in zip(bridge_endpoint, normals)]
    return increment, add_scaled(bridge_endpoint, -1, increment)


def integrate_euler(heights: Heights, u: Vector, h: Tensor, increment: Vector) -> Vector:
    """Return the Euler-Maruyama step u + a h + sqrt(2) σ ΔB, of weak order 1 and strong order 1/2."""
    if not heights:
        return add_scaled(u, math.sqrt(2), increment)
    metric = ChartMetric(heights, u)
    drifted = add_scaled(u, h, metric.compute_ito_drift())
    return add_scaled(drifted, math.sqrt(2), metric.apply_root(increment))


def integrate_runge_kutta(
    heights: Heights, u: Vector, h: Tensor, increment: Vector, iterated_integrals: list[Vector]
) -> Vector:
    """Return one step of Rößler's scheme SRI2 (2010), of strong order 1.

    `iterated_integrals[k][l]` is the Itô integral I_kl = ∫∫ dB_l dB_k. With b = sqrt(2) σ, its columns b_k, and the
    predictor v = u + a(u) h, the result is

        u + (a(u) + a(v)) h / 2 + b(u) ΔB + sqrt(h) / 2 · Σ_k Σ_± ±b_k(v ± b(u) I_k / sqrt(h)).
    """
    metric = ChartMetric(heights, u)
    root_h = h.clamp(min=1e-30).sqrt()
    drift = metric.compute_ito_drift()
    predictor = add_scaled(u, h, drift)
    result = add_scaled(u, h / 2, drift)
    result = add_scaled(result, h / 2, ChartMetric(heights, predictor).compute_ito_drift())
    result = add_scaled(result, math.sqrt(2), metric.apply_root(increment))
    for k, integrals in enumerate(iterated_integrals):
        offset = metric.apply_root(integrals)
        unit_vector = [torch.full_like(h, float(i == k)) for i in range(len(u))]
        for sign in (1, -1):
            stage = add_scaled(predictor, sign * math.sqrt(2) / root_h, offset)
            column = ChartMetric(heights, stage).apply_root(unit_vector)
            result = add_scaled(result, sign * root_h / math.sqrt(2), column)
    return result


def count_runge_kutta_normals(dim: int) -> int:
    """Return the standard normals that one Runge-Kutta step needs: d for ΔB, and d(d+1)/2 for the Lévy areas."""
    return dim * (dim + 3) // 2


def compute_iterated_integrals(h: Tensor, increment: Vector, normals: Vector) -> list[Vector]:
    """Return I_ij = (ΔB_i ΔB_j - h δ_ij) / 2 + A_ij, from d(d+1)/2 standard `normals`.

    The Lévy areas A_ij = -A_ji are Gaussian, with their exact variance h (h + ΔB_i² + ΔB_j²) / 12 given the increment.
    """
    dim = len(increment)
    pair_normals = list(normals[dim:])
    integrals = [[(a * b - h * (i == j)) / 2 for j, b in enumerate(increment)] for i, a in enumerate(increment)]
    for i in range(dim):
        for j in range(i):
            cross_product = increment[i] * normals[j] - increment[j] * normals[i]
            levy_area = (cross_product * h.sqrt() + pair_normals.pop() * h) / math.sqrt(12)
            integrals[i][j] = integrals[i][j] + levy_area
            integrals[j][i] = integrals[j][i] - levy_area
    return integrals


def integrate_segment(use_runge_kutta: bool, metric: ChartMetric, increment: Vector, displacement: Vector) -> Vector:
    """Return the end of one step from `metric.u` along a straight segment of a Brownian path.

    `displacement` is sqrt(2) σ · `increment`. A segment that ends at a facet has no isotropic variance, so its drift is
    computed from the segment itself.
    """
    if not metric.heights:
        return add_scaled(metric.u, 1, displacement)
    if not use_runge_kutta:
        tangent_step = add_scaled(metric.u, 1, displacement)
        return add_scaled(tangent_step, 1, metric.compute_geodesic_correction(displacement))
    dim = len(increment)
    h = dot(increment, increment) / dim
    zero_normals = [torch.zeros_like(h)] * (dim * (dim + 1) // 2)  # a straight segment has no Lévy area
    integrals = compute_iterated_integrals(h, increment, zero_normals)
    return integrate_runge_kutta(metric.heights, metric.u, h, increment, integrals)
