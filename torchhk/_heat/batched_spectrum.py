"""Eigenpairs of many shapes at once: all pairs of small shapes by dense solves, and the lowest modes of larger ones."""

import torch
from torch import Tensor

from .._discretisation.symmetric_operator import SymmetricOperator
from .._geometry.graph import Equation
from .._linalg.dense_eigh import eigh
from .._linalg.eigenpairs import compute_eigenpairs_per_shape
from .._util.tensors import enumerate_rows, find_first_members, find_nonzero, gather_rows, scatter_sum, stable_argsort

MAX_FLOAT32_ENTRY = 2e4  # the greatest entry of S: beyond it, single precision does not resolve the low eigenvalues
ZERO_EIGENVALUE_FACTOR = 30  # an eigenvalue under this many times eps · λ_max / sqrt(n) is a zero with rounding error
MIN_EXPONENT = -80  # keeps exp(-λt) above float32's subnormal numbers
MAX_RELATIVE_ROUNDING = {torch.float32: 1e-4, torch.float64: 1e-9}  # of the heat that survives from any node


class DenseSpectra:
    """All eigenpairs of B shapes whose disjoint union is one equation. Each shape is padded to n nodes.

    With S = M^-1/2 (L + M V) M^-1/2 = Φ Λ Φᵀ, the kernel is K_t = M^-1/2 Φ exp(-tΛ) Φᵀ M^-1/2.

    Gradients in the equation follow from first-order perturbation theory. Eigenvectors of distinct eigenvalues rotate
    into each other; within a cluster of repeated eigenvalues, Λ is perturbed by a full block instead.

    Attributes:
        values: [B, n] Λ.
        vectors: [B, n, n] Φ.
        cluster_perturbation: [B, n, n] those blocks, which are zero but carry the gradient; or None without one.
    """

    def __init__(self, equation: Equation, shape_index: Tensor, dtype: torch.dtype) -> None:
        """`shape_index` [nodes] is the shape of each node. `dtype` is widened if it cannot resolve the spectrum."""
        shape_count = int(shape_index.max()) + 1
        order = stable_argsort(shape_index)
        sorted_shapes = shape_index[order]
        local_indices = torch.empty_like(shape_index)  # of each node within its shape
        local_indices[order] = enumerate_rows(order) - find_first_members(sorted_shapes, shape_count)[sorted_shapes]
        size = int(local_indices.max()) + 1
        self.padded_indices = shape_index * size + local_indices
        self.sqrt_mass = equation.mass.sqrt()
        self.free_mask = ~equation.dirichlet_mask

        free_nodes = find_nonzero(self.free_mask)
        (rows, columns), entries = equation.assemble_symmetrised(free_nodes)
        flat_indices = gather_rows(self.padded_indices[free_nodes], rows) * size
        flat_indices += gather_rows(local_indices[free_nodes], columns)
        dtype = dtype if entries.detach().max() < MAX_FLOAT32_ENTRY else torch.float64
        matrix = scatter_sum(flat_indices, entries.to(dtype), shape_count * size * size).view(shape_count, size, size)

        # Padding and Dirichlet nodes get the eigenvalue 1, which separates them from the null space.
        is_unused = 1 - scatter_sum(self.padded_indices, self.free_mask.to(dtype), shape_count * size)
        padded_matrix = matrix.detach().clone() if matrix.requires_grad else matrix.detach()
        padded_matrix.diagonal(dim1=1, dim2=2).add_(is_unused.view(shape_count, size))
        values, self.vectors = eigh(padded_matrix)
        zero_threshold = ZERO_EIGENVALUE_FACTOR * torch.finfo(dtype).eps * values[:, -1:] / size**0.5
        self.values = values * (values > zero_threshold)
        self.cluster_perturbation: Tensor | None = None
        if matrix.requires_grad:
            self._attach_gradient(matrix, values)

    def _attach_gradient(self, matrix: Tensor, values: Tensor) -> None:
        """Make the eigenpairs differentiable in the [B, n, n] `matrix`, whose unrounded eigenvalues are `values`."""
        perturbation = self.vectors.mT @ (matrix - matrix.detach()) @ self.vectors
        gaps = values[:, None] - values[:, :, None]
        min_gaps = 4 * torch.finfo(matrix.dtype).eps ** 0.45 * (1 + values[:, None] + values[:, :, None])
        is_repeated = gaps.abs() <= min_gaps
        self.cluster_perturbation = perturbation * is_repeated
        # φ_j changes by Σ_i φ_i · φ_iᵀ δS φ_j / (λ_j - λ_i).
        rotation = perturbation * ~is_repeated / gaps.masked_fill(is_repeated, 1)
        self.vectors = self.vectors + self.vectors @ rotation

    def _remove_padding(self, padded: Tensor, power: int) -> Tensor:
        """Return [B, n, C] `padded` as [nodes, C], divided by sqrt(mass)^power, and zero at Dirichlet nodes."""
        scales = self.free_mask / self.sqrt_mass**power
        return gather_rows(padded.flatten(0, 1), self.padded_indices) * scales[:, None].to(padded)

    def _compute_decay(self, times: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B, n, T] exp(-λt), and the [B, T] `times` as [B, 1, T]."""
        times = times.to(self.values)[:, None]
        return (-self.values[:, :, None] * times).clamp(min=MIN_EXPONENT).exp(), times

    def select_decayed_nodes(self, times: Tensor) -> Tensor:
        """Return a mask [nodes] of where less heat survives the longest of [B, T] `times` than the rounding allows."""
        dtype = self.values.dtype
        with torch.no_grad():
            survival = self.diffuse_channels(torch.ones_like(self.sqrt_mass)[:, None], times.amax(1, keepdim=True))
        return self.free_mask & (survival[:, 0].abs() < torch.finfo(dtype).eps / MAX_RELATIVE_ROUNDING[dtype])

    def compute_diagonal(self, times: Tensor) -> Tensor:
        """Return [nodes, T] K_t(x, x) = Σ_k exp(-λ_k t) φ_k(x)² / mass(x), for [B, T] `times`."""
        decay, times = self._compute_decay(times)
        diagonal = self.vectors.square() @ decay
        if self.cluster_perturbation is not None:
            diagonal = diagonal - (self.vectors @ self.cluster_perturbation * self.vectors) @ (times * decay)
        return self._remove_padding(diagonal, 2)

    def diffuse_channels(self, values: Tensor, times: Tensor) -> Tensor:
        """Return [nodes, C] K_t M values, where channel c of shape b has the time `times[b, c]`."""
        decay, times = self._compute_decay(times)
        weighted = (values * (self.sqrt_mass * self.free_mask)[:, None]).to(decay)
        padded = weighted.new_zeros(self.values.numel(), values.shape[1]).index_copy(0, self.padded_indices, weighted)
        coefficients = self.vectors.mT @ padded.view_as(decay)
        if self.cluster_perturbation is not None:
            coefficients = coefficients - times * (self.cluster_perturbation @ coefficients)
        return self._remove_padding(self.vectors @ (decay * coefficients), 1)


def compute_batched_modes(
    operator: SymmetricOperator, shape_index: Tensor, shape_count: int, k: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the first `k` modes of each shape, as [shape_count, k] values and [k, n] vectors in the layout of `Modes`.

    The operator's equation is the disjoint union of the shapes, and `shape_index` [n] is the shape of each node.
    """
    null_space = operator.null_space
    row_shapes = gather_rows(shape_index, operator.free_nodes)
    component_shapes = gather_rows(row_shapes, find_first_members(null_space.components, len(null_space.is_singular)))
    nullities = scatter_sum(component_shapes, null_space.is_singular.long(), shape_count)
    pair_counts = (row_shapes.bincount(minlength=shape_count).clamp(max=k) - nullities).clamp(min=0)
    solved_values, solved_vectors = compute_eigenpairs_per_shape(
        operator.resolvent, null_space, row_shapes, pair_counts, dtype
    )

    # The solved pairs of a shape follow its null vectors, so shapes of equal nullity are copied together.
    values = solved_values.new_zeros(shape_count, k)
    vectors = solved_vectors.new_zeros(k, len(shape_index), dtype=dtype)
    for nullity in nullities[pair_counts > 0].unique().tolist():
        shape_mask = nullities == nullity
        modes = slice(nullity, nullity + len(solved_vectors))
        values[shape_mask, modes] = solved_values[shape_mask, : k - nullity].nan_to_num(posinf=0)
        rows = slice(None) if shape_mask.all() else find_nonzero(gather_rows(shape_mask, row_shapes))
        vectors[modes].index_copy_(1, operator.free_nodes[rows], solved_vectors[: k - nullity, rows].to(dtype))

    # The null vector of a shape's i-th singular component is its mode i. Other components get the invalid index k.
    singular = find_nonzero(null_space.is_singular)
    singular = gather_rows(singular, stable_argsort(gather_rows(component_shapes, singular)))
    shape_offsets = gather_rows(nullities.cumsum(0) - nullities, gather_rows(component_shapes, singular))
    mode_indices = torch.full_like(component_shapes, k)
    mode_indices[singular] = enumerate_rows(singular) - shape_offsets
    rows = find_nonzero(gather_rows(mode_indices, null_space.components) < k)
    vectors[mode_indices[null_space.components[rows]], operator.free_nodes[rows]] = null_space.packed[rows].to(dtype)
    return values.cummax(1)[0], vectors.mul_(operator.equation.mass.rsqrt().to(dtype))
