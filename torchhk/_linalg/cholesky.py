"""Solves with S + shift · I, by cached sparse Cholesky factorisations.

A CPU factorises with cholespy, and other devices with the multifrontal method, which also replaces a missing cholespy.

For a few right-hand sides a CPU takes qdldl. Its minimum-degree ordering factorises the Laplacian of a surface almost
three times as fast as cholespy's nested dissection, which halves the time of a distance from one source. It solves one
column at a time, which for a wide block is two or three times as slow.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from .._util.memory import check_memory, get_free_memory
from .._util.tensors import is_host_device, to_numpy
from . import cost_model
from .fill import iterate_fill_bounds
from .matrix import SymmetricMatrix
from .multifrontal import (
    DENSE_LEAF_SIZE,
    SPARSE_LEAF_SIZE,
    Fronts,
    MixedPrecisionInverse,
    MultifrontalFactor,
    SparseFactor,
    analyse_pattern,
    estimate_factor_bytes,
)

CACHE_SIZE = 2  # factorisations of one matrix
REUSED_CACHE_SIZE = 8  # the same, for a caller that returns to a fixed grid of shifts

# The memory of cholespy, which runs CHOLMOD's simplicial factorisation.
FACTOR_ENTRY_BYTES = 12  # a float64 value and an int32 row index
MAX_FACTOR_ENTRIES = 2**31 - 1  # its column offsets are int32
WORKSPACE_BYTES_PER_ENTRY = 80  # of the matrix: its four copies, and the graphs of METIS
WORKSPACE_BYTES_PER_ROW = 200 + 4 * 8 * cost_model.CPU_SOLVE_COLUMNS  # the ordering, and the four blocks of a solve

type LinearMap = Callable[[Tensor], Tensor]  # on [n, C] blocks


class Resolvent:
    """Builds the factorisations of one matrix, and caches the latest.

    Threads may share it: the cache is replaced and never modified, so a race at worst repeats a factorisation.

    Args:
        matrix: S.
        reuse_dtype: The dtype of the blocks, if the factorisations will serve many calls. More are then cached. For
            float32 on a CPU they take longer to build, and solve several times as fast.
        needs_float64: If false, a GPU solves float64 blocks only to 3e-9, with a float32 factor.
    """

    def __init__(
        self, matrix: SymmetricMatrix, reuse_dtype: torch.dtype | None = None, needs_float64: bool = True
    ) -> None:
        self.matrix = matrix
        self.needs_float64 = needs_float64
        self._cache_size = REUSED_CACHE_SIZE if reuse_dtype else CACHE_SIZE
        self._uses_sparse_factor = reuse_dtype == torch.float32 and is_host_device(matrix.device)
        self._inverses: dict[float, LinearMap] = {}
        self._qdldl_column_counts: dict[float, int] = {}  # for each qdldl factor, beyond the first of each block
        self._fill_bound = math.inf  # the least bound on the entries of a factor that has been computed

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_inverses": {}, "_qdldl_column_counts": {}}  # library factors cannot be pickled

    def find_cached_shift(self, min_shift: float, max_shift: float) -> float | None:
        """Return a shift in this range whose factorisation is cached, if there is one."""
        return next((shift for shift in self._inverses if min_shift <= shift <= max_shift), None)

    def get_inverse(self, shift: float) -> LinearMap:
        """Return the map x -> shift · (S + shift · I)⁻¹ x, or for a `shift` of 0, x -> S⁻¹ x."""
        inverse = self._inverses.get(shift)
        if inverse is None:
            inverse = self._factorise(shift)
            self._cache_inverse(shift, inverse)
        return inverse

    def _cache_inverse(self, shift: float, inverse: LinearMap) -> None:
        self._inverses = self._inverses | {shift: inverse}
        for old_shift in list(self._inverses)[: -self._cache_size]:
            self._evict_inverse(old_shift)

    def _evict_inverse(self, shift: float) -> None:
        self._inverses = {other: inverse for other, inverse in self._inverses.items() if other != shift}
        self._qdldl_column_counts.pop(shift, None)

    def _register_columns(self, shift: float, column_count: int) -> bool:
        """Return whether to build a qdldl factor for these columns. One that has served too many is evicted."""
        if (served_count := self._qdldl_column_counts.get(shift)) is not None:
            self._qdldl_column_counts[shift] = served_count + column_count
            if not cost_model.prefers_qdldl(self.matrix, served_count + column_count):
                self._evict_inverse(shift)
            return False
        if shift in self._inverses:
            return False
        return cost_model.prefers_qdldl(self.matrix, column_count) and _is_installed("qdldl")

    @cached_property
    def _tree(self) -> list[Fronts]:
        matrix = self.matrix
        rows, columns = matrix.pattern.rows.long(), matrix.pattern.columns.long()
        leaf_size = SPARSE_LEAF_SIZE if self._uses_sparse_factor else DENSE_LEAF_SIZE
        return analyse_pattern(matrix.hints.layout, rows, columns, matrix.block_count, leaf_size)

    def _build_shifted(self, shift: float) -> Tensor:
        matrix = self.matrix
        return matrix.build_affine(1 / shift, 1, torch.float64) if shift else matrix.pattern.to_csr(matrix.values)

    def _factorise(self, shift: float) -> LinearMap:
        shifted = self._build_shifted(shift)
        device = self.matrix.device
        if self._uses_sparse_factor and 2 * estimate_factor_bytes(self._tree) < get_free_memory(device):
            return SparseFactor(MultifrontalFactor(self._tree, shifted.values(), self.matrix.size)).solve
        prefers_cholespy = is_host_device(device) or estimate_factor_bytes(self._tree) > get_free_memory(device)
        if prefers_cholespy and _is_installed("cholespy"):
            self._check_cholespy_memory()
            return _factorise_with_cholespy(shifted)
        check_memory(
            "the factorisation", estimate_factor_bytes(self._tree), device, "install cholespy, which needs less"
        )
        if is_host_device(device):
            return MultifrontalFactor(self._tree, shifted.values(), self.matrix.size).solve
        return MixedPrecisionInverse(self._tree, shifted, self.needs_float64)

    def _check_cholespy_memory(self) -> None:
        """Raise `MemoryError` unless a factor fits. cholespy ignores a failed allocation, and then crashes."""
        matrix = self.matrix
        free_bytes = get_free_memory(torch.device("cpu"))
        workspace_bytes = WORKSPACE_BYTES_PER_ENTRY * len(matrix.values) + WORKSPACE_BYTES_PER_ROW * matrix.size
        max_fill = min(MAX_FACTOR_ENTRIES, (free_bytes - workspace_bytes) / FACTOR_ENTRY_BYTES)
        if self._fill_bound <= max_fill:
            return
        bounds = iterate_fill_bounds(matrix) if max_fill > 0 else [len(matrix.values)]  # the bounds need memory too
        for bound in bounds:
            if bound <= max_fill:
                self._fill_bound = bound
                return
        raise MemoryError(
            f"the factorisation of {matrix.size:,} points needs up to "
            f"{(workspace_bytes + FACTOR_ENTRY_BYTES * bound) / 1e9:,.2f} GB, but {free_bytes / 1e9:,.2f} GB are free, "
            f"and a factor holds at most {FACTOR_ENTRY_BYTES * MAX_FACTOR_ENTRIES / 1e9:.0f} GB: use fewer points"
        )


def prepare_inverses(requests: Sequence[tuple[Resolvent, float]], column_count: int) -> None:
    """Declare that the inverse of each (resolvent, shift) is about to be applied to `column_count` columns.

    For few columns a CPU then factorises with qdldl. That factor is replaced once the columns add up to too many.
    """
    extra_count = column_count - 1  # both libraries solve a single column equally fast
    missing = [(resolvent, shift) for resolvent, shift in requests if resolvent._register_columns(shift, extra_count)]
    inverses = _factorise_with_qdldl([resolvent._build_shifted(shift) for resolvent, shift in missing])
    for (resolvent, shift), inverse in zip(missing, inverses):
        resolvent._cache_inverse(shift, inverse)
        resolvent._qdldl_column_counts[shift] = extra_count


def _is_installed(library: str) -> bool:
    """Return whether `library` can be imported. Neither cholespy nor qdldl has a wheel for every platform."""
    try:
        import_module(library)
    except ImportError:
        return False
    return True


def _factorise_with_cholespy(matrix: Tensor) -> LinearMap:
    """Return the inverse of a CSR `matrix` on any device. It runs on the CPU.

    The CUDA solver of cholespy knows only the first GPU, and not torch's streams.
    """
    import cholespy

    arrays = (array.cpu() for array in (matrix.crow_indices(), matrix.col_indices(), matrix.values()))
    solvers = [cholespy.CholeskySolverD(len(matrix), *arrays, cholespy.MatrixType.CSR)]
    lock = threading.Lock()
    width = cost_model.CPU_SOLVE_COLUMNS

    def solve(block: Tensor) -> Tensor:
        result = torch.empty_like(block)
        for rhs, target in zip(block.split(width, 1), result.split(width, 1)):
            # NumPy allocates these. Beside the 96 bytes that a solver leaks, torch's aligned blocks fragment the heap.
            host_rhs = np.ascontiguousarray(to_numpy(rhs), np.float64)
            solution = np.empty_like(host_rhs)
            with lock:
                solvers[0].solve(host_rhs, solution)
            target.copy_(torch.from_numpy(solution))
        return result

    # A solver that is alive at exit makes cholespy report a leak.
    weakref.finalize(solve, _release_cholespy_solver, solvers, len(matrix), lock)
    return solve


def _release_cholespy_solver(solvers: list[Any], size: int, lock: threading.Lock) -> None:
    """Delete the one solver in `solvers`, whose matrix has `size` rows.

    cholespy frees its copy of the right-hand sides only when their number changes, so it is given a block of none.
    That would crash as the first block of a solver, so one column precedes it.
    """
    solver = solvers.pop()
    with lock:
        for column_count in (1, 0):
            solver.solve(np.zeros((size, column_count)), np.empty((size, column_count)))


def _factorise_with_qdldl(matrices: list[Tensor]) -> list[LinearMap]:
    """Return the inverses of CSR `matrices` with sorted rows. qdldl releases the GIL, so threads share the work."""
    triangles = [_extract_upper_triangle(matrix) for matrix in matrices]
    if len(triangles) < 2 or torch.get_num_threads() == 1:
        factors = list(map(_compute_ldl, triangles))
    else:
        with ThreadPoolExecutor(torch.get_num_threads() - 1) as pool:
            other_factors = pool.map(_compute_ldl, triangles[1:])
            factors = [_compute_ldl(triangles[0]), *other_factors]
    return [partial(_solve_by_column, factor) for factor in factors]


def _extract_upper_triangle(matrix: Tensor) -> "scipy.sparse.csc_matrix":
    """Return the upper triangle of a symmetric CSR `matrix` in CSC layout, which is its lower triangle in CSR."""
    row_offsets, columns, values = map(to_numpy, (matrix.crow_indices(), matrix.col_indices(), matrix.values()))
    rows = np.arange(len(matrix), dtype=columns.dtype).repeat(np.diff(row_offsets))
    lower = np.flatnonzero(columns <= rows)
    return scipy.sparse.csc_matrix((values[lower], columns[lower], lower.searchsorted(row_offsets)), matrix.shape)


def _compute_ldl(upper: "scipy.sparse.csc_matrix") -> Any:
    """Return qdldl's L D Lᵀ of the positive definite matrix with this `upper` triangle."""
    import qdldl

    with suppress(RuntimeError):  # qdldl raises at a zero pivot, but accepts negative ones
        factor = qdldl.Solver(upper, upper=True)
        if factor.factors()[1].min() > 0:
            return factor
    raise ValueError("the matrix is not positive definite")


def _solve_by_column(factor: Any, block: Tensor) -> Tensor:
    rhs = to_numpy(block)
    result = np.empty(rhs.shape, rhs.dtype)
    for column, solution in zip(rhs.T, result.T):
        solution[:] = factor.solve(column)
    return torch.from_numpy(result)
