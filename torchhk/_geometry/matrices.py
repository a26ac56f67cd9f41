"""Validation of a user's weight or stiffness matrix, and its conversion to a `Graph`."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._linalg.lanczos import compute_min_ritz_value
from .._linalg.sparse import SparsityPattern, build_coo
from .._util.tensors import find_nonzero, gather_rows, scatter_min, scatter_sum
from .graph import Boundary, Equation, Graph

MatrixKind = Literal["weights", "stiffness"]  # the meaning of a user's matrix
ROUNDING_ULPS = 16  # the rounding error allowed in sums and differences of entries, in units in the last place


class Units(NamedTuple):
    """The size of one normalised unit of time and of volume, in the user's units."""

    time: float
    volume: float


def get_matrix_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted indices [2, E] and the values [E] of a dense or sparse `matrix`.

    Zeros are dropped unless `matrix` requires gradients.
    """
    if matrix.layout == torch.strided:
        indices = (torch.ones_like(matrix, dtype=torch.bool) if matrix.requires_grad else matrix).nonzero().T
        return indices, matrix[indices[0], indices[1]]
    if matrix.layout == torch.sparse_csr:  # the built-in conversion from CSR has no gradient
        rows = torch.repeat_interleave(matrix.crow_indices().diff().long())
        matrix = build_coo(torch.stack([rows, matrix.col_indices().long()]), matrix.values(), len(matrix))
    matrix = matrix.to_sparse_coo().coalesce() if matrix.layout != torch.sparse_coo else matrix.coalesce()
    indices = matrix.indices()
    values = matrix.values()
    return (indices, values) if values.requires_grad else (indices[:, values != 0], values[values != 0])


def to_mass_vector(mass: Tensor, size: int) -> Tensor:
    """Convert `mass` (a scalar, a vector, or a dense or sparse diagonal matrix) to a float64 vector [size]."""
    if mass.ndim < 2:
        return mass.double().expand(size)
    indices, values = get_matrix_entries(mass)
    return scatter_sum(indices[0], values.double() * (indices[0] == indices[1]), size)


def assemble_matrix_laplacian(kind: MatrixKind, matrix: Tensor, mass: Tensor) -> tuple[Graph, Boundary, Units]:
    """Build the graph of L = degrees - `matrix` (for weights) or L = `matrix` (for a stiffness).

    The result is in units in which the mean mass and the mean diagonal are 1. The row sums of L become Robin
    conductances. Row sums within rounding error of zero are set to zero, but keep their gradient.
    """
    size = len(matrix)
    indices, values = get_matrix_entries(matrix)
    values = values.double()
    mass = to_mass_vector(mass, size)
    if not values.isfinite().all():
        row, column = indices[:, find_nonzero(~values.isfinite())[0]].tolist()
        raise ValueError(f"{kind} must be finite, but the entry ({row}, {column}) is NaN or infinite")
    # Also after a cast to float64.
    is_single_precision = torch.equal(values.detach(), values.detach().float().double())
    precision = ROUNDING_ULPS * torch.finfo(torch.float32 if is_single_precision else torch.float64).eps
    magnitudes = scatter_sum(indices[0], values.detach().abs(), size)
    tolerance = _choose_asymmetry_tolerance(matrix.dtype, is_single_precision)
    edges, edge_values = _symmetrise_entries(kind, indices, values, size, tolerance)

    graph = Graph(edges, edge_values if kind == "weights" else -edge_values, mass)
    robin = torch.zeros_like(magnitudes)
    if kind == "stiffness":
        robin = scatter_sum(indices[0], values * (indices[0] == indices[1]), size) - graph.degree
        # Symmetrising moves a row sum by half its difference from the column sum.
        row_sums, column_sums = (scatter_sum(axis, values.detach(), size) for axis in indices)
        robin = robin - robin.detach() * (robin.abs() <= precision * magnitudes + (row_sums - column_sums).abs() / 2)
    _check_semidefinite(kind, graph, robin, precision * float(magnitudes.max()))

    volume = float(mass.detach().mean())
    conductance = float((graph.degree + robin).detach().mean()) or 1.0
    boundary = Boundary(torch.zeros_like(mass, dtype=torch.bool), robin / conductance)
    return Graph(edges, graph.weights / conductance, mass / volume), boundary, Units(volume / conductance, volume)


def _choose_asymmetry_tolerance(dtype: torch.dtype, is_single_precision: bool) -> float:
    """Return the relative difference of A_ij and A_ji that rounding explains.

    An entry such as exp(-γ (|x|² + |y|² - 2 x·y)) may have lost half of its digits to cancellation. Any float64 entry
    may have been rounded to float32 before it was scaled, and one of half precision has been rounded to `dtype`.
    """
    float32_eps = torch.finfo(torch.float32).eps
    computation_error = math.sqrt(float32_eps) if is_single_precision else ROUNDING_ULPS * float32_eps
    return max(computation_error, 2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0)


def _symmetrise_entries(
    kind: MatrixKind, indices: Tensor, values: Tensor, size: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Return the indices [2, E] above the diagonal and (A_ij + A_ji) / 2 at each, or raise if A is asymmetric.

    The `tolerance` of A_ij - A_ji is relative to the largest entry of row i and to that of row j. The diagonal of
    weights does not count, since it has no effect.
    """
    is_off_diagonal = indices[0] != indices[1]
    magnitudes = values.detach().abs() * (is_off_diagonal | (kind == "stiffness"))
    row_maxima = -scatter_min(indices[0], -magnitudes, magnitudes.new_zeros(size))
    off_diagonal = find_nonzero(is_off_diagonal)
    indices = indices[:, off_diagonal]
    values = values[off_diagonal]
    triangles = torch.stack([values * (indices[0] < indices[1]), values * (indices[0] > indices[1])], 1)
    pattern, triangles = SparsityPattern.from_coo(torch.stack([indices.amin(0), indices.amax(0)]), triangles, size)
    edges = torch.stack([pattern.rows, pattern.columns]).long()
    upper, lower = triangles.detach().T
    differences = (upper - lower).abs()
    max_differences = tolerance * gather_rows(row_maxima, edges).amin(0)
    if len(asymmetric := find_nonzero(differences > max_differences)):
        worst = asymmetric[differences[asymmetric].argmax()]
        row, column = edges[:, worst].tolist()
        raise ValueError(
            f"{kind} must be symmetric, but the entry ({row}, {column}) is {upper[worst]:.9g} and ({column}, {row}) "
            f"is {lower[worst]:.9g}. They differ by {differences[worst]:.2g}, of which rounding explains at most "
            f"{max_differences[worst]:.2g}: pass (A + A.T) / 2"
        )
    return edges, triangles.mean(1)


@torch.no_grad()
def _check_semidefinite(kind: str, graph: Graph, robin: Tensor, tolerance: float) -> None:
    """Raise `ValueError` if L has an eigenvalue below `-tolerance`.

    Non-negative weights and row sums prove that it has none. Otherwise a vector f with fᵀ L f < 0 is sought.
    """
    if not ((graph.weights < 0).any() or (robin < 0).any()):
        return
    size = len(robin)
    diagonal = graph.degree + robin
    equation = Equation(graph, robin, torch.zeros_like(robin, dtype=torch.bool))
    pattern, values = SparsityPattern.from_coo(*equation.assemble_stiffness(), size)
    component_count = int(graph.components.max()) + 1
    component_sums = scatter_sum(graph.components, torch.stack([robin, torch.ones_like(robin)], 1), component_count)
    # Rayleigh quotients of a single node, and of a constant on one component.
    min_eigenvalue = min(float(diagonal.min()), float((component_sums[:, 0] / component_sums[:, 1]).min()))
    if min_eigenvalue >= -tolerance:
        min_eigenvalue = compute_min_ritz_value(pattern.to_csr(values))
    if min_eigenvalue < -tolerance:
        is_negated = kind == "stiffness" and bool((diagonal <= 0).all()) and bool(diagonal.any())
        raise ValueError(
            f"{'degrees - weights' if kind == 'weights' else kind} must be positive semidefinite, but it has an "
            f"eigenvalue of {min_eigenvalue:.3g} or less"
            + (": its diagonal is negative, so pass its negative" * is_negated)
        )
