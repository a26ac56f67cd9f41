"""Eigenpairs of S from those of a coarse matrix PᵀSP, by preconditioned inverse iteration (PINVIT) with a V-cycle.

For a unit vector v with the Rayleigh quotient λ and the residual r = S v - λ v, the correction is B r, where B is close
to (S + σ)⁻¹. It lowers λ by about rᵀ B r, which therefore estimates the error.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._util.progress import report_progress
from .._util.tensors import allocate_empty, gather_rows, is_host_device, scatter_sum
from .cholesky import LinearMap
from .dense_eigh import compute_whitening, eigh
from .matrix import NullSpace, SymmetricMatrix
from .sparse import multiply_sparse, replace_csr_values, transpose_csr

# Accuracy. The estimate rᵀ B r captures all of a high-frequency error, such as interpolation leaves, but only an eighth
# of an error just above the last pair, such as a correction leaves. It is multiplied by these factors.
INTERPOLATED_SAFETY_FACTOR = 1.5
CORRECTED_SAFETY_FACTOR = 8
CHECKED_PAIR_COUNT = 8  # the error is estimated on this many evenly spaced pairs, including the first and the last
FLOAT32_ROUNDING_MARGIN = 3e-7  # five times the rounding of float32, which may thus use a fifth of the tolerance

# Cost
SMOOTHING_SWEEPS = 3  # before and after each coarse correction
MAX_ITERATIONS = 6  # one is typical
CPU_BLOCK_COLUMNS = 16  # vectors corrected at once, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class MultigridLevel:
    """One level of a V-cycle for S + σ, where σ is `shift`."""

    matrix: SymmetricMatrix
    prolongation: Tensor  # P, a float32 CSR matrix from the rows of the next coarser level
    shift: float
    coarse_inverse: LinearMap  # (PᵀSP + σ)⁻¹, or an approximation

    @cached_property
    def _restriction(self) -> Tensor:
        return transpose_csr(self.prolongation)

    @cached_property
    def _jacobi_system(self) -> tuple[Tensor, Tensor]:
        """D⁻¹ (S + σ), whose eigenvalues are at most 1, and the absolute row sums D as [n, 1]."""
        shifted = self.matrix.build_affine(1, self.shift, torch.float32)
        rows = self.matrix.pattern.rows
        row_sums = scatter_sum(rows, shifted.values().abs(), self.matrix.size)
        return replace_csr_values(shifted, shifted.values() / gather_rows(row_sums, rows)), row_sums[:, None]

    def apply_v_cycle(self, rhs: Tensor) -> Tensor:
        """Return about (S + σ)⁻¹ `rhs` for an [n, C] block, by one V-cycle. Residuals are scaled by D⁻¹."""
        scaled, row_sums = self._jacobi_system
        solution = allocate_empty(rhs, *rhs.shape).zero_()
        residual = torch.div(rhs, row_sums, out=allocate_empty(rhs, *rhs.shape))
        step = allocate_empty(rhs, *rhs.shape).zero_()
        residual = self._smooth(solution, residual, step, needs_residual=True)

        coarse_rhs = multiply_sparse(self._restriction, torch.mul(residual, row_sums, out=step))
        step = multiply_sparse(self.prolongation, self.coarse_inverse(coarse_rhs), step.zero_())
        solution += step
        residual = multiply_sparse(scaled, step, residual).neg_()
        self._smooth(solution, residual, step.zero_(), needs_residual=False)
        return solution

    def _smooth(self, solution: Tensor, residual: Tensor, step: Tensor, needs_residual: bool) -> Tensor:
        """Apply fourth-kind Chebyshev sweeps (Lottes, 2023) in place. Return the new residual if `needs_residual`."""
        scaled, _ = self._jacobi_system
        for i in range(1, SMOOTHING_SWEEPS + 1):
            solution += step.mul_((2 * i - 3) / (2 * i + 1)).add_(residual, alpha=(8 * i - 4) / (2 * i + 1))
            if needs_residual or i < SMOOTHING_SWEEPS:
                residual = multiply_sparse(scaled, step, residual).neg_()
        return residual


def _make_contiguous(block: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if block.is_contiguous() and block.dtype == dtype:
        return block
    return allocate_empty(block, *block.shape, dtype=dtype).copy_(block)


class _InverseIteration:
    """PINVIT on one level, with products in a precision that resolves `min_eigenvalue` to `tolerance`."""

    def __init__(self, level: MultigridLevel, null_space: NullSpace, min_eigenvalue: float, tolerance: float) -> None:
        self.level = level
        self.null_space = null_space
        matrix = level.matrix
        diagonal = gather_rows(matrix.values, matrix.pattern.diagonal)
        rounding = FLOAT32_ROUNDING_MARGIN * float(diagonal.norm()) / matrix.size
        dtype = torch.float32 if rounding < tolerance * min_eigenvalue else torch.float64
        self.stiffness = matrix.build_affine(1, 0, dtype)

    def _split_columns(self, vectors: Tensor) -> tuple[Tensor, ...]:
        return vectors.split(CPU_BLOCK_COLUMNS if is_host_device(vectors.device) else vectors.shape[1], 1)

    def _multiply(self, block: Tensor) -> Tensor:
        return _make_contiguous(multiply_sparse(self.stiffness, _make_contiguous(block, self.stiffness.dtype)))

    def _compute_correction(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """Return B r for an [n, C] `block`, and the [C] relative errors of its Rayleigh quotients."""
        block = _make_contiguous(block)
        product = self._multiply(block)
        energies = (block.T @ product).diagonal()
        residual = product.addcmul_(block, energies / (block.T @ block).diagonal(), value=-1)
        correction = self.level.apply_v_cycle(residual)
        self.null_space.deflate_(correction.T)
        return correction, (residual.T @ correction).diagonal() / energies.abs()

    def estimate_error(self, vectors: Tensor) -> float:
        """Return the largest relative error of the Rayleigh quotients of [n, C] `vectors`."""
        return float(self._compute_correction(vectors)[1].max())

    def correct_(self, vectors: Tensor) -> None:
        """Subtract the correction from [n, K] `vectors`, in place."""
        for block in self._split_columns(vectors):
            block.sub_(self._compute_correction(block)[0])

    def solve_rayleigh_ritz(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [K] ascending Ritz values of [n, K] `vectors`, and the [K, K] map to orthonormal Ritz vectors."""
        projected = torch.cat([self._multiply(block).T @ vectors for block in self._split_columns(vectors)]).double()
        whitening = compute_whitening((vectors.T @ vectors).double())
        values, rotation = eigh(whitening.T @ (projected + projected.T) @ whitening / 2)
        return values.clamp(min=0), (whitening @ rotation).float()


def run_pinvit(
    levels: list[MultigridLevel],
    null_spaces: list[NullSpace],
    coarse_pairs: tuple[Tensor, Tensor],
    k: int,
    tolerance: float,
) -> tuple[Tensor, Tensor] | None:
    """Return the k smallest eigenvalues [k] of the last level outside its null space, and their vectors [k, n].

    `levels` go from coarse to fine, and `coarse_pairs` holds more than k such pairs of the matrix below the first.
    Returns None if the values do not converge to the relative `tolerance`.
    """
    coarse_values, coarse_vectors = coarse_pairs
    vectors = coarse_vectors.T.float().contiguous()
    for level, null_space in zip(levels, null_spaces):
        vectors = multiply_sparse(level.prolongation, vectors)
        iteration = _InverseIteration(level, null_space, float(coarse_values[0]), tolerance)
        if level is not levels[-1]:
            iteration.correct_(vectors)
    checked = torch.linspace(0, k - 1, min(k, CHECKED_PAIR_COUNT), device=vectors.device).long()
    is_accurate = INTERPOLATED_SAFETY_FACTOR * iteration.estimate_error(vectors[:, checked]) <= tolerance
    for _ in range(MAX_ITERATIONS):
        if not is_accurate:
            iteration.correct_(vectors)
        values, rotation = iteration.solve_rayleigh_ritz(vectors)
        report_progress(1 / 2)
        if not is_accurate:
            error = iteration.estimate_error(vectors @ rotation[:, checked])
            is_accurate = CORRECTED_SAFETY_FACTOR * error <= tolerance
        if is_accurate:
            return values[:k], torch.mm(rotation[:, :k].T, vectors.T, out=allocate_empty(vectors, k, len(vectors)))
        vectors = vectors @ rotation
    return None
