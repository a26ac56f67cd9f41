"""The cost of each way of solving, on a CPU and on a GPU. It chooses among solvers that give the same result.

Costs are in products of the matrix with a block. The coefficients were fitted to meshes and clouds of 1,000 to 700,000
points, on two CPU cores and on a Hopper GPU.
"""

import numpy as np
import torch

from .._util.tensors import is_host_device
from .matrix import SymmetricMatrix

MAX_DENSE_ROWS = 400  # up to this size, a dense eigendecomposition beats Lanczos
MAX_PADDING_RATIO = 1.25  # blocks whose sizes differ by up to this ratio are padded to one size
CPU_SOLVE_COLUMNS = 16  # wider blocks fall out of a CPU's cache in a triangular solve
MAX_QDLDL_COLUMNS = 120  # solving this many more one by one takes the time that qdldl saves in factorising
MAX_QDLDL_SEPARATOR = 250  # rows of the first separator at which qdldl's worse ordering cancels that saving
TYPICAL_TOLERANCE = {torch.float32: 3e-5, torch.float64: 1e-9}  # for which the cached shifts are chosen
EXPECTED_REUSE_COUNT = 32  # calls that a cached factorisation is expected to serve
TYPICAL_CHANNEL_COUNT = 32  # columns in each of those calls
STORED_TERM_COST = 20  # of a term of a series that is stored for a gradient
# k eigenpairs converge in about a · k / width + b blocks of Lanczos. These are (a, b) by the solves in its filter.
LANCZOS_BLOCK_COUNTS = ((1.4, 6), (2.3, 8), (1.7, 8))
MAX_DENSE_INVERSE_ROWS = 8192  # the inverse factor then takes 270 MB, and under a teraflop to compute
DENSE_INVERSE_DEGREE = 16  # a polynomial of a lower degree needs too few launches to pay for that
MESH_ROW_ENTRIES = 7  # the mean number in the Laplacian of a triangle mesh


def _estimate_structure(matrix: SymmetricMatrix) -> tuple[float, float, float]:
    """Return the rows of one block, the entries of one row, and the rows of the first separator."""
    size = matrix.size / matrix.block_count
    degree = len(matrix.values) / matrix.size
    separator = degree / MESH_ROW_ENTRIES * size ** (1 - 1 / matrix.hints.dimension)
    return size, degree, min(separator, size)


def estimate_solve_cost(matrix: SymmetricMatrix, solve_count: float, column_count: int) -> float:
    """Return the cost of one factorisation and `solve_count` solves, in products with as many columns.

    Nested dissection ends with a dense front on the s rows of the first separator, which takes s³ to factorise and
    s² to solve with.
    """
    size, degree, separator = _estimate_structure(matrix)
    if is_host_device(matrix.device):
        solve = 29 * min(1, separator) + separator**2 / size
        factorisation = 10_000 * min(1, separator) + 3 * separator**3 / size
        return (factorisation / (4 + column_count) + solve_count * solve) * MESH_ROW_ENTRIES / degree + solve_count
    # These terms are in microseconds. Small problems pay mostly for kernel launches.
    product = 18 + matrix.size * degree * (50 + column_count) * (1e-6 if column_count > 1 else 1e-7)
    solve = 1400 + (matrix.size + separator**2 / 30) * (32 + column_count) * 1e-4
    factorisation = 20_000 + 0.15 * matrix.size + separator**3 * 1e-5
    return (factorisation + solve_count * solve) / product


def estimate_term_cost(matrix: SymmetricMatrix, dtype: torch.dtype, is_stored: bool = False) -> float:
    """Return the cost of one term of a series in S. On a CPU, the unit is a bare float32 product."""
    if is_stored:
        return STORED_TERM_COST
    return 4 if dtype == torch.float64 and is_host_device(matrix.device) else 1


def estimate_amortised_solve_cost(matrix: SymmetricMatrix, solve_count: float, dtype: torch.dtype) -> float:
    """Return the cost of one of many calls that share a factorisation, in terms of a series in S."""
    total = estimate_solve_cost(matrix, EXPECTED_REUSE_COUNT * solve_count, TYPICAL_CHANNEL_COUNT)
    cost = total / EXPECTED_REUSE_COUNT / estimate_term_cost(matrix, dtype)
    uses_sparse_factor = dtype == torch.float32 and is_host_device(matrix.device)
    return cost / 5 if uses_sparse_factor else cost


def prefers_qdldl(matrix: SymmetricMatrix, extra_column_count: float) -> bool:
    """Return whether qdldl is cheaper than cholespy, for blocks with this many columns beyond the first of each."""
    if not is_host_device(matrix.device):
        return False
    _, _, separator = _estimate_structure(matrix)
    return extra_column_count < MAX_QDLDL_COLUMNS * (1 - (separator / MAX_QDLDL_SEPARATOR) ** 2)


def choose_lanczos_width(matrix: SymmetricMatrix, k: int) -> int:
    """Return the block width for k eigenpairs. Wider blocks use the hardware better, but need more products."""
    return min(16, max(4, k // 2)) if is_host_device(matrix.device) else min(64, max(8, k // 4))


def estimate_lanczos_blocks(k: int, width: int, solve_count: int) -> float:
    """Return the typical number of blocks in which k eigenpairs converge, under a filter of `solve_count` solves."""
    blocks_per_width, extra_count = LANCZOS_BLOCK_COUNTS[solve_count]
    return blocks_per_width * k / width + extra_count


def choose_first_convergence_check(size: int, expected_count: float) -> float:
    """Return the basis size at which convergence is first tested. On a small matrix a test costs more than a block."""
    return expected_count * (0.75 if size > 60 * expected_count else 0.9)


def prefers_dense_inverse(matrix: SymmetricMatrix) -> bool:
    """Return whether a Lanczos filter inverts `matrix` as a dense one. On a GPU that saves hundreds of launches."""
    return not is_host_device(matrix.device) and matrix.block_count == 1 and matrix.size <= MAX_DENSE_INVERSE_ROWS


def choose_filter_solves(matrix: SymmetricMatrix, k: int, width: int, degree: int) -> int:
    """Return the solves in the cheapest Lanczos filter: 0 for a polynomial of this `degree` in S, or else 1 or 2.

    Two solves need an estimate of the last eigenvalue, as the polynomial does.
    """
    max_solve_count = 2 if matrix.hints.is_reliable else 1
    if prefers_dense_inverse(matrix):
        return max_solve_count if degree > DENSE_INVERSE_DEGREE else 0
    # On a CPU, wide solves slow down as the factor outgrows the cache.
    cache_penalty = min(2.3, max(0.5, len(matrix.values) / 140_000)) if is_host_device(matrix.device) else 1

    def estimate_cost(solve_count: int) -> float:
        block_count = estimate_lanczos_blocks(k, width, solve_count)
        orthogonalisation = block_count**2 * width / 12
        if solve_count == 0:
            return orthogonalisation + block_count * degree
        return orthogonalisation + cache_penalty * estimate_solve_cost(matrix, block_count * solve_count, width)

    return min(range(max_solve_count + 1), key=estimate_cost)


def estimate_basis_elements(sizes: np.ndarray, pair_counts: np.ndarray) -> np.ndarray:
    """Return the number of elements in the Lanczos bases for `pair_counts` eigenpairs of matrices of these `sizes`."""
    return sizes * (2 * pair_counts + 64)


def get_max_stack_elements(device: torch.device) -> int:
    """Return the maximum number of elements in the bases or dense blocks of one stack."""
    return 2**24 if is_host_device(device) else 2**29


def get_max_stiffness_ratio(matrix: SymmetricMatrix) -> float:
    """Return the ratio of λ_max up to which blocks share a filter, whose degree grows with the root of the largest."""
    return 1.5 if is_host_device(matrix.device) else 16
