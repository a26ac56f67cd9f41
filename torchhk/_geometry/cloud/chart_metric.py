"""The Riemannian metric of a quadratic chart in closed form: its inverse, root, Christoffel symbols and curvature.

A chart is the graph of a quadratic height z: R^d -> R^n. Its metric is g = I + JᵀJ, with J = ∂z/∂u.

A `Vector` is a list with one tensor per coordinate. Every formula is then elementwise over the points, which the
compiler fuses into one loop, for any d and n. All tensors of a call broadcast to one shape.
"""

from collections.abc import Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor

from .charts import list_quadratic_terms

Vector = list[Tensor]
# For each normal direction, the coefficients c_0, c_i and c_ij (i ≤ j) of its height. A flat chart has none.
Heights = list[Vector]


def sum_terms(terms: Iterable[Tensor]) -> Tensor:
    """Return the sum of `terms`, without the addition to 0 that the built-in `sum` starts with."""
    return reduce(torch.add, terms)


def dot(a: Vector, b: Vector) -> Tensor:
    """Return the inner product of `a` and `b` over their common leading coordinates."""
    return sum_terms([x * y for x, y in zip(a, b)])


def add_scaled(a: Vector, scale: Tensor | float, b: Vector) -> Vector:
    """Return a + scale · b."""
    return [x + y * scale for x, y in zip(a, b)]


def _evaluate_quadratic_form(coefficients: Vector, u: Vector) -> Tensor:
    """Return Σ_{i ≤ j} c_ij u_i u_j, the second-degree part of one height."""
    dim = len(u)
    return sum_terms([c * u[i] * u[j] for c, (i, j) in zip(coefficients[1 + dim :], list_quadratic_terms(dim))])


def _build_hessian(coefficients: Vector, dim: int) -> list[Vector]:
    """Return ∂_ij z of one height as d rows: 2 c_ii on the diagonal, and c_ij off it."""
    terms = dict(zip(list_quadratic_terms(dim), coefficients[1 + dim :]))
    return [[2 * terms[i, i] if i == j else terms[min(i, j), max(i, j)] for j in range(dim)] for i in range(dim)]


def evaluate_heights(heights: Heights, u: Vector) -> Vector:
    """Return z(u) = c_0 + Σ c_i u_i + Σ_{i ≤ j} c_ij u_i u_j for each of the n normal directions."""
    return [c[0] + dot(c[1:], u) + _evaluate_quadratic_form(c, u) for c in heights]


class ChartMetric:
    """The metric g of a chart at the points `u`.

    g is the identity plus one rank-one term for each normal direction, so its inverse and a root σ of its inverse
    follow by the Sherman-Morrison formula. With one normal direction, σ is the symmetric root g^{-1/2}. With more it
    is another root, which gives the same process.
    """

    def __init__(self, heights: Heights, u: Vector) -> None:
        self.heights = heights
        self.u = u
        self.hessians = [_build_hessian(coefficients, len(u)) for coefficients in heights]
        self.jacobian = [
            [coefficients[1 + i] + dot(row, u) for i, row in enumerate(hessian)]
            for coefficients, hessian in zip(heights, self.hessians)
        ]
        self._root_factors: list[tuple[Vector, Tensor]] = []  # (p, c) with σ = Π (I - c p pᵀ)
        self._inverse_terms: list[tuple[Vector, Tensor]] = []  # (q, c) with g⁻¹ = I - Σ c q qᵀ
        for gradient in self.jacobian:
            p = self.apply_root_transpose(gradient)
            determinant = 1 + dot(p, p)  # of I + p pᵀ
            self._inverse_terms.append((self.apply_root(p), determinant.reciprocal()))
            self._root_factors.append((p, (determinant + determinant.sqrt()).reciprocal()))

    def apply_root(self, v: Vector) -> Vector:
        """Return σ v."""
        for p, c in self._root_factors[::-1]:
            v = add_scaled(v, -c * dot(p, v), p)
        return v

    def apply_root_transpose(self, v: Vector) -> Vector:
        """Return σᵀ v."""
        for p, c in self._root_factors:
            v = add_scaled(v, -c * dot(p, v), p)
        return v

    def raise_index(self, v: Vector) -> Vector:
        """Return g⁻¹ v."""
        result = v
        for q, c in self._inverse_terms:
            result = add_scaled(result, -c * dot(q, v), q)
        return result

    def lower_index(self, v: Vector) -> Vector:
        """Return g v."""
        result = v
        for gradient in self.jacobian:
            result = add_scaled(result, dot(gradient, v), gradient)
        return result

    def compute_volume_element(self) -> Tensor:
        """Return sqrt(det g)."""
        return reduce(torch.mul, [c.rsqrt() for _, c in self._inverse_terms], torch.ones_like(self.u[0]))

    def _compute_hessian_traces(self) -> Vector:
        """Return g^{jk} ∂_jk z for each normal direction."""
        traces = []
        for coefficients, hessian in zip(self.heights, self.hessians):
            diagonal = [hessian[i][i] for i in range(len(hessian))]
            corrections = [-2 * c * _evaluate_quadratic_form(coefficients, q) for q, c in self._inverse_terms]
            traces.append(sum_terms(diagonal + corrections))
        return traces

    def compute_ito_drift(self) -> Vector:
        """Return the drift of Brownian motion, -g^{jk} Γ^i_{jk} = -g⁻¹ Jᵀ (g^{jk} ∂_jk z)."""
        if not self.heights:
            return [torch.zeros_like(x) for x in self.u]
        traces = self._compute_hessian_traces()
        columns = [[gradient[i] for gradient in self.jacobian] for i in range(len(self.u))]
        return self.raise_index([-dot(column, traces) for column in columns])

    def compute_geodesic_correction(self, displacement: Vector) -> Vector:
        """Return -Γ^i_{jk} v^j v^k / 2 for the `displacement` v.

        Its mean over the Brownian displacements of a time h is h times the Itô drift. It is one Gauss-Newton step,
        -g⁻¹ Jᵀ · residual, that projects the tangent step back onto the chart. J is evaluated a third of the way along
        v, so that the two steps together follow the geodesic to third order.
        """
        terms = []
        for gradient, hessian in zip(self.jacobian, self.hessians):
            gradient_change = [dot(row, displacement) for row in hessian]
            residual = dot(gradient_change, displacement) * -0.5
            terms.append([residual * x for x in add_scaled(gradient, 1 / 3, gradient_change)])
        return self.raise_index([sum_terms(coordinate) for coordinate in zip(*terms)])

    def _iterate_normal_products(self) -> Iterator[tuple[int, int, Tensor]]:
        """Yield a, b and δ_ab - J_a g⁻¹ J_b, the inner product of the normal parts of the height axes a and b."""
        for a, gradient_a in enumerate(self.jacobian):
            for b, gradient_b in enumerate(self.jacobian):
                yield a, b, float(a == b) - dot(gradient_a, self.raise_index(gradient_b))

    def compute_ricci_curvature(self, v: Vector) -> Tensor:
        """Return Ric(v, v) = ⟨H, II(v, v)⟩ - |II(v, ·)|², by the Gauss equation."""
        result = torch.zeros_like(v[0])
        traces = self._compute_hessian_traces()
        covectors = [[dot(row, v) for row in hessian] for hessian in self.hessians]
        vectors = [self.raise_index(covector) for covector in covectors]
        for a, b, product in self._iterate_normal_products():
            result = result + product * (traces[a] * dot(covectors[b], v) - dot(covectors[a], vectors[b]))
        return result

    def compute_curvatures(self) -> tuple[Tensor, Tensor]:
        """Return the scalar curvature |H|² - |II|², by the Gauss equation, and the squared mean curvature |H|²."""
        squared_mean = squared_second_form = torch.zeros_like(self.u[0])
        traces = self._compute_hessian_traces()
        axes = range(len(self.u))
        shape_operators = [[self.raise_index(row) for row in hessian] for hessian in self.hessians]
        for a, b, product in self._iterate_normal_products():
            squared_mean = squared_mean + product * traces[a] * traces[b]
            trace = sum_terms([shape_operators[a][i][j] * shape_operators[b][j][i] for i in axes for j in axes])
            squared_second_form = squared_second_form + product * trace
        return squared_mean - squared_second_form, squared_mean
