"""The FAISS backend of neighbour search: a flat index, or an inverted file for many points."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The error of a squared distance from float32 products, relative to the query's squared norm.
PRODUCT_ROUNDING_ERROR = 4 * 2.0**-23
MIN_RESOLVED_RATIO = 25  # a squared distance of this many times that error is ranked accurately enough
MAX_FLAT_POINTS = 20_000  # up to this many points are searched exhaustively
MAX_FLAT_POINTS_3D = 1000  # the same for at most three coordinates
MAX_COMPARISONS_PER_QUERY = 8000  # a search may be widened up to this many points for each query
MAX_TOTAL_COMPARISONS = 1e9  # or further, up to this many for all queries together
QUERY_BLOCK_SIZE = 2**17  # bounds the memory of one search
# Query-point pairs per cell above which a matrix product, ten times as fast per pair, is used.
MIN_PAIRS_FOR_PRODUCTS = 20_000
PAIR_BLOCK_SIZE = 2**19  # this many pairs fit in the cache


def _initialise_sklearn_thread_control() -> None:
    """Make scikit-learn, if it is imported, list the thread pools that it controls before FAISS adds one.

    It lists them once. If one is an OpenBLAS built with OpenMP, as that of FAISS is, it no longer limits SciPy's
    OpenBLAS inside its own parallel loops, which then prints a warning in each iteration.
    """
    get_controller = getattr(sys.modules.get("sklearn.utils.parallel"), "_get_threadpool_controller", None)
    if get_controller is not None:
        get_controller()


@contextmanager
def _import_faiss() -> Iterator[Any]:
    """Yield the `faiss` module, temporarily set to torch's thread count.

    That count is one in a DataLoader worker, where FAISS's inherited thread pool would hang.
    """
    if "faiss" not in sys.modules:
        _initialise_sklearn_thread_control()
    import faiss

    previous_thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(torch.get_num_threads())
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(previous_thread_count)


class FaissIndex:
    """An index of float32 points [n, D].

    A query is compared with the points in its `probed_cell_count` nearest cells.
    """

    def __init__(self, points: np.ndarray, probed_cell_count: int) -> None:
        count, ambient_dim = points.shape
        max_flat_count = MAX_FLAT_POINTS_3D if ambient_dim <= 3 else MAX_FLAT_POINTS
        self.cells = 2 * math.isqrt(count) if count > max_flat_count else 1
        self.probed_cell_count = probed_cell_count
        self._count = count
        with _import_faiss() as faiss:
            self._index = faiss.IndexFlatL2(ambient_dim)
            if self.cells > 1:
                self._index = faiss.IndexIVFFlat(self._index, ambient_dim, self.cells)
                self._index.cp.niter = 4
                self._index.cp.min_points_per_centroid = 1
                self._index.cp.max_points_per_centroid = 40
                self._index.train(points)
            self._index.add(points)

    def widen(self) -> bool:
        """Probe 1.5 times as many cells, within the comparison budget. Return whether the count increased."""
        # The size of the cell that contains a typical point.
        cell_size = self._index.invlists.imbalance_factor() * self._count / self.cells
        affordable = int(max(MAX_COMPARISONS_PER_QUERY, MAX_TOTAL_COMPARISONS / self._count) / cell_size)
        new_count = min(self.probed_cell_count * 3 // 2, affordable, self.cells)
        is_wider = new_count > self.probed_cell_count
        self.probed_cell_count = max(new_count, self.probed_cell_count)
        return is_wider

    def __call__(self, queries: np.ndarray, k: int) -> Tensor:
        """Return the indices [Q, k] of the nearest points. If a query's cells hold too few, more cells are probed."""
        with _import_faiss():
            if self.cells == 1:
                return torch.from_numpy(self._index.search(queries, k)[1])
            indices = np.full((len(queries), k), -1)
            probed_cell_count = self.probed_cell_count
            while len(missing := np.flatnonzero(indices[:, -1] < 0)) and probed_cell_count < 4 * self.cells:
                for rows in np.array_split(missing, 1 + len(missing) // QUERY_BLOCK_SIZE):
                    indices[rows] = self._search_cells(queries[rows], k, min(probed_cell_count, self.cells))
                probed_cell_count *= 4
        return torch.from_numpy(indices)

    def _search_cells(self, queries: np.ndarray, k: int, probed_cell_count: int) -> np.ndarray:
        """Search the nearest cells. Queries are sorted by cell, so that a cell's points stay in the cache."""
        cell_distances, cells = self._index.quantizer.search(queries, probed_cell_count)
        rows = np.argsort(cells[:, 0])
        indices = np.empty((len(queries), k), np.int64)
        if cells.size * self._count > MIN_PAIRS_FOR_PRODUCTS * self.cells**2:
            indices[rows], is_resolved = self._search_by_products(queries[rows], k, cells[rows])
            rows = rows[~is_resolved]
        indices[rows] = self._search_by_differences(queries[rows], k, cells[rows], cell_distances[rows])
        return indices

    def _search_by_differences(
        self, queries: np.ndarray, k: int, cells: np.ndarray, cell_distances: np.ndarray
    ) -> np.ndarray:
        """Return the nearest points [Q, k] in `cells` [Q, probed], by FAISS's own scan.

        Threads may share an index only if none writes to it, so `nprobe` is a search parameter. The Python wrapper of
        `search_preassigned` rejects those, and the C++ method is called instead.
        """
        from faiss import SearchParametersIVF, swig_ptr

        queries = np.ascontiguousarray(queries, np.float32)
        distances = np.empty((len(queries), k), np.float32)
        indices = np.empty((len(queries), k), np.int64)
        buffers = map(swig_ptr, (cells, cell_distances, distances, indices))
        parameters = SearchParametersIVF()
        parameters.nprobe = cells.shape[1]
        self._index.search_preassigned_c(len(queries), swig_ptr(queries), k, *buffers, False, parameters)
        return indices

    def _search_by_products(self, queries: np.ndarray, k: int, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest points [Q, k] in `cells` [Q, probed], and whether float32 products resolve them [Q].

        The products are taken relative to each cell's centre.
        """
        from faiss import ResultHeap
        from faiss.contrib.inspect_tools import get_invlist

        centres = self._index.quantizer.reconstruct_n(0, self.cells)
        heap = ResultHeap(len(queries), k)
        order = np.argsort(cells, axis=None, kind="stable")
        cell_starts = np.searchsorted(cells.ravel()[order], np.arange(self.cells))
        queries_by_cell = np.split(order // cells.shape[1], cell_starts)[1:]
        for cell, rows in enumerate(queries_by_cell):
            members, codes = get_invlist(self._index.invlists, cell)
            if len(rows) == 0 or len(members) == 0:
                continue
            points = _lift_points(codes.view(np.float32) - centres[cell], -2)
            for block in np.array_split(rows, 1 + len(rows) * len(members) // PAIR_BLOCK_SIZE):
                squared_distances = _lift_points(queries[block] - centres[cell], 1) @ points.T
                heap.add_result_subset(block, squared_distances.numpy(), members)
        heap.finalize()
        squared_radii = np.square(queries - centres[cells[:, 0]]).sum(1)
        return heap.I, heap.D[:, -1] > MIN_RESOLVED_RATIO * PRODUCT_ROUNDING_ERROR * squared_radii


def _lift_points(points: np.ndarray, factor: int) -> Tensor:
    """Return (x, |x|², 1) for `factor` 1, or (-2 y, 1, |y|²) for -2, as [n, D + 2]. Their dot product is |x - y|²."""
    lifted = np.ones((len(points), points.shape[1] + 2), np.float32)
    np.multiply(points, factor, out=lifted[:, :-2])
    lifted[:, -2 if factor == 1 else -1] = np.einsum("ij,ij->i", points, points)
    return torch.from_numpy(lifted)
