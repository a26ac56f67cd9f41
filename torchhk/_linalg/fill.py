"""Upper bounds on the fill: the number of entries of a sparse Cholesky factor under a good elimination order.

A library reveals its own order only by factorising. Each bound here is that of a simpler order, on which the library's
nested dissection with minimum degree improves.
"""

from collections.abc import Iterator

import numpy as np
import scipy

from .._util.tensors import to_numpy
from .matrix import SymmetricMatrix
from .multifrontal import SPARSE_LEAF_SIZE, analyse_pattern


def iterate_fill_bounds(matrix: SymmetricMatrix) -> Iterator[int]:
    """Yield non-increasing bounds on the fill of `matrix`. Each takes longer to compute than the one before."""
    bound = matrix.size * (matrix.size // matrix.block_count + 1) // 2
    yield bound
    for compute_bound in (_bound_by_envelope, _bound_by_cycles, _bound_by_dissection):
        bound = min(bound, compute_bound(matrix))
        yield bound


def _bound_by_cycles(matrix: SymmetricMatrix) -> int:
    """Return a bound that suits graphs that are nearly trees.

    Eliminating a node with at most two neighbours takes three entries. If there are c independent cycles, at most 2c
    nodes remain after all such eliminations.
    """
    edge_count = (len(matrix.values) - matrix.size) // 2
    cycle_count = edge_count - matrix.size + int(matrix.pattern.components.max()) + 1
    return 3 * matrix.size + cycle_count * (2 * cycle_count + 1)


def _bound_by_envelope(matrix: SymmetricMatrix) -> int:
    """Return the entries between each row's first one and the diagonal, in the reverse Cuthill-McKee order."""
    row_offsets, columns = to_numpy(matrix.pattern.row_offsets), to_numpy(matrix.pattern.columns)
    graph = scipy.sparse.csr_array((np.ones(len(columns), bool), columns, row_offsets), (matrix.size, matrix.size))
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(matrix.size)
    first_ranks = np.minimum.reduceat(ranks[columns], row_offsets[:-1])
    return int((ranks - first_ranks + 1).sum(dtype=np.int64))


def _bound_by_dissection(matrix: SymmetricMatrix) -> int:
    """Return the entries of the dense fronts of a nested dissection by planes, without their padding."""
    rows, columns = matrix.pattern.rows.long(), matrix.pattern.columns.long()
    entry_count = rows.new_zeros(())
    for fronts in analyse_pattern(matrix.hints.layout, rows, columns, matrix.block_count, SPARSE_LEAF_SIZE):
        pivot_counts = (fronts.pivots < matrix.size).sum(1)
        border_counts = (fronts.border < matrix.size).sum(1)
        entry_count += (pivot_counts * (pivot_counts + 1) // 2 + pivot_counts * border_counts).sum()
    return int(entry_count)
