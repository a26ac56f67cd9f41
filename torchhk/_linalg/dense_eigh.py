"""Eigenpairs of dense symmetric matrices, in bounded batches, and in float32 where that resolves the requested ones."""

import math

import torch
from torch import Tensor

from .._util.memory import MIN_CHECKED_BYTES, get_free_memory
from .._util.tensors import is_host_device

# Accuracy
FLOAT32_EIGENVALUE_ERROR = 5e-7  # float32 moves no eigenvalue by more than this fraction of the largest
EIGENVALUE_TOLERANCE = 1e-4  # the relative error allowed in each requested eigenvalue
# Close eigenvalues mix by 1e-5 in float32 if the requested ones span this ratio. Shift-invert Lanczos expects 21.
MAX_FLOAT32_RANGE = 25
REFINED_PAIR_COUNT = 24  # the smallest float32 pairs that are recomputed in float64, within their span
MAX_SMALL_MATRIX_ROWS = 32  # above this, torch before 2.12 solves float32 matrices on CUDA by Jacobi's method

# Limits of one solver call
MAX_BATCH_SIZE = 4096  # matrices. cuSOLVER rejects more than about 32,000 of size 2, and fewer of a larger size
MAX_BATCH_ELEMENTS = 2**26  # cuSOLVER indexes a batch with 32-bit integers
WORKSPACE_BYTES_PER_MATRIX = 2**19  # reported for cuSOLVER, even for the smallest matrices
WORKSPACE_COPIES = 4  # the outputs and the rest of the workspace, as a multiple of the input's size


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `torch.linalg.eigh` of [..., s, s] `matrices`, for any batch size. Differentiable."""
    values, vectors = _solve_in_batches(matrices, compute_vectors=True)
    return values, vectors


def eigvalsh(matrices: Tensor) -> Tensor:
    """Return `torch.linalg.eigvalsh` of [..., s, s] `matrices`, for any batch size. Differentiable."""
    return _solve_in_batches(matrices, compute_vectors=False)[0]


def _solve_in_batches(matrices: Tensor, compute_vectors: bool) -> tuple[Tensor, ...]:
    """Solve symmetric eigenproblems in batches within cuSOLVER's limits. All those of the package pass through here."""
    batch_shape = matrices.shape[:-2]
    batch_count = math.ceil(batch_shape.numel() / _choose_batch_size(matrices))
    if batch_count <= 1:
        return _solve_batch(matrices, compute_vectors)
    results = [_solve_batch(batch, compute_vectors) for batch in matrices.flatten(0, -3).tensor_split(batch_count)]
    return tuple(torch.cat(outputs).unflatten(0, batch_shape) for outputs in zip(*results))


def _choose_batch_size(matrices: Tensor) -> int:
    """Return the number of `matrices` per solver call. On a GPU their workspace takes at most half the free memory."""
    element_count = max(1, matrices.shape[-1] ** 2)
    batch_size = min(matrices.shape[:-2].numel(), MAX_BATCH_SIZE, MAX_BATCH_ELEMENTS // element_count)
    bytes_per_matrix = WORKSPACE_BYTES_PER_MATRIX + WORKSPACE_COPIES * element_count * matrices.element_size()
    if not is_host_device(matrices.device) and batch_size * bytes_per_matrix >= MIN_CHECKED_BYTES:
        batch_size = min(batch_size, get_free_memory(matrices.device) // (2 * bytes_per_matrix))
    return max(1, batch_size)


def _solve_batch(matrices: Tensor, compute_vectors: bool) -> tuple[Tensor, ...]:
    """Return (values, vectors), or (values,) unless `compute_vectors`, from one solver call."""
    size, dtype = matrices.shape[-1], matrices.dtype
    if matrices.is_cuda and size > MAX_SMALL_MATRIX_ROWS and torch.__version__ < "2.12":
        matrices = matrices.double()
    outputs = torch.linalg.eigh(matrices) if compute_vectors else (torch.linalg.eigvalsh(matrices),)
    return tuple(output.to(dtype) for output in outputs)


def eigh_descending(matrices: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return all pairs of [..., s, s] `matrices`, descending and in their dtype, the first k as precise as `dtype`."""
    if dtype != matrices.dtype:
        values, vectors = eigh(matrices.to(dtype))
        if (values[..., -1] <= MAX_FLOAT32_RANGE * values[..., -k]).all():
            return values.flip(-1).to(matrices), vectors.flip(-1).to(matrices)
    values, vectors = eigh(matrices)
    return values.flip(-1), vectors.flip(-1)


def eigh_semidefinite(matrices: Tensor, nullity: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return all pairs of positive semidefinite float64 [..., s, s] `matrices`, ascending and as precise as `dtype`.

    The values are float64. Float32 gives all of them the same absolute error, which is too large for the smallest.
    A Rayleigh-Ritz step in float64 reduces their error to its square over the gap to the unrefined values. If that
    is still too large, the whole decomposition is repeated in float64.
    """
    if dtype == torch.float32 and matrices.shape[-1] > REFINED_PAIR_COUNT:
        values, vectors = eigh(matrices.float())
        subspace = vectors[..., :REFINED_PAIR_COUNT].double()
        refined_values, rotation = eigh(subspace.mT @ (matrices @ subspace))
        error = FLOAT32_EIGENVALUE_ERROR * values[..., -1].double()
        gap = values[..., REFINED_PAIR_COUNT]
        is_rest_accurate = error <= EIGENVALUE_TOLERANCE * gap
        is_refined_accurate = error.square() <= EIGENVALUE_TOLERANCE * refined_values[..., nullity] * gap
        if (is_rest_accurate & is_refined_accurate).all():
            vectors[..., :REFINED_PAIR_COUNT] = subspace @ rotation
            return torch.cat([refined_values, values[..., REFINED_PAIR_COUNT:]], -1).cummax(-1)[0], vectors
    return eigh(matrices)


def compute_whitening(gram: Tensor) -> Tensor:
    """Return W with Wᵀ · gram · W = I, for positive definite [..., k, k] Gram matrices."""
    squared_norms, axes = eigh(gram)
    return axes * squared_norms.rsqrt()[..., None, :]
