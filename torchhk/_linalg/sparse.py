"""Sparse tensors: construction, products, sparsity patterns and their connected components.

On a CPU, SciPy assembles, transposes and multiplies sparse matrices, because it needs no sorting. Other devices use
torch. All CSR matrices have int32 indices.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from .._util.autograd_guards import SPARSE_DERIVATIVE_MESSAGE, forbid_higher_derivatives
from .._util.tensors import (
    MIN_MAPPED_BYTES,
    allocate_empty,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    is_host_device,
    map_blocks,
    scatter_min,
    scatter_sum,
    sort_keys,
    to_numpy,
)
from .._util.torch_context import ignore_warnings, public_entry_point

SPARSE_WARNINGS = "Sparse (CSR|invariant)"  # torch warns that CSR is in beta, and that invariants are not checked
MIN_EMBEDDING_BAG_COLUMNS = 24  # from this width on, `embedding_bag` beats `addmm` for float32 blocks on a CPU
SAMPLED_PRODUCT_COLUMNS = 32  # columns converted to float64 at once, which bounds the temporary copies


def build_csr(row_offsets: Tensor, columns: Tensor, values: Tensor, column_count: int) -> Tensor:
    """Return the CSR matrix whose row i holds `columns` and `values` from `row_offsets[i]` to `row_offsets[i + 1]`."""
    shape = len(row_offsets) - 1, column_count
    with ignore_warnings(SPARSE_WARNINGS):
        return torch.sparse_csr_tensor(
            row_offsets, columns, values, shape, device=values.device, check_invariants=False
        )


def replace_csr_values(matrix: Tensor, values: Tensor) -> Tensor:
    """Return a CSR matrix with the indices of `matrix` and the [E] `values`."""
    return build_csr(matrix.crow_indices(), matrix.col_indices(), values, matrix.shape[1])


def build_coo(indices: Tensor, values: Tensor, row_count: int, column_count: int | None = None) -> Tensor:
    """Return a coalesced COO matrix, square by default, from [2, E] `indices`. Duplicate entries are summed."""
    shape = row_count, column_count or row_count

    def build_matrix(entries: Tensor) -> Tensor:
        with ignore_warnings(SPARSE_WARNINGS):
            matrix = torch.sparse_coo_tensor(indices, entries, shape, device=values.device, check_invariants=False)
            return matrix.coalesce()

    return _FirstOrderConstruction.apply(values, build_matrix) if values.requires_grad else build_matrix(values)


class _FirstOrderConstruction(torch.autograd.Function):
    """Calls `build_matrix(values)`, and raises on the higher derivatives that torch would silently take for zero."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, build_matrix: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.values = values.detach()
        ctx.build_matrix = build_matrix
        return build_matrix(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_values = torch.autograd.functional.vjp(ctx.build_matrix, ctx.values, grad.detach())[1]
        return forbid_higher_derivatives(grad_values, grad, reason=SPARSE_DERIVATIVE_MESSAGE), None


def assemble_csr(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a CSR matrix from [E] entries in any order. Duplicate entries are summed."""
    if is_host_device(values.device):
        indices = to_numpy(rows.int()), to_numpy(columns.int())
        return _convert_from_scipy(scipy.sparse.coo_array((to_numpy(values), indices), shape).tocsr())
    matrix = build_coo(torch.stack([rows, columns]).long(), values, *shape)
    row_indices = torch.arange(shape[0] + 1, device=values.device)
    row_offsets = torch.searchsorted(matrix.indices()[0], row_indices, out_int32=True)
    return build_csr(row_offsets, matrix.indices()[1].int(), matrix.values(), shape[1])


def assemble_upper_csr(edges: Tensor, entries: Tensor, size: int) -> Tensor:
    """Return the upper triangular CSR matrix with the [E] `entries` at the undirected [2, E] `edges`."""
    tails, heads = edges.int()
    return assemble_csr(torch.minimum(tails, heads), torch.maximum(tails, heads), entries, (size, size))


def add_transpose(matrix: Tensor) -> Tensor:
    """Return `matrix + matrix.T` for a square CSR `matrix`."""
    if is_host_device(matrix.device):
        array = _convert_to_scipy(matrix)
        return _convert_from_scipy(array + array.T)
    indices = get_csr_indices(matrix)
    return assemble_csr(indices.flatten(), indices.flip(0).flatten(), matrix.values().repeat(2), matrix.shape)


def get_csr_indices(matrix: Tensor) -> Tensor:
    """Return the int32 rows and columns [2, E] of the entries of a CSR `matrix`."""
    return torch.stack([torch.repeat_interleave(matrix.crow_indices().diff()), matrix.col_indices()])


def transpose_csr(matrix: Tensor) -> Tensor:
    """Return the transpose of a CSR `matrix`, also in CSR layout."""
    if is_host_device(matrix.device):
        return _convert_from_scipy(_convert_to_scipy(matrix).T.tocsr())
    rows = torch.repeat_interleave(matrix.crow_indices().diff())
    return assemble_csr(matrix.col_indices(), rows, matrix.values(), (matrix.shape[1], matrix.shape[0]))


def _convert_to_scipy(matrix: Tensor) -> "scipy.sparse.csr_array":
    arrays = to_numpy(matrix.values()), to_numpy(matrix.col_indices()), to_numpy(matrix.crow_indices())
    return scipy.sparse.csr_array(arrays, matrix.shape)


def _convert_from_scipy(matrix: "scipy.sparse.csr_array") -> Tensor:
    row_offsets, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return build_csr(row_offsets.int(), columns.int(), values, matrix.shape[1])


def _convert_to_coo(matrix: Tensor) -> Tensor:
    return build_coo(get_csr_indices(matrix).long(), matrix.values(), *matrix.shape)


def multiply_sparse(matrix: Tensor, block: Tensor, subtrahend: Tensor | None = None) -> Tensor:
    """Return `matrix @ block - subtrahend` for a CSR `matrix` and an [n, C] `block`. May overwrite `subtrahend`."""
    row_count, column_count = len(matrix), block.shape[1]
    is_wide = block.dtype == torch.float32 and column_count >= MIN_EMBEDDING_BAG_COLUMNS
    if is_host_device(block.device) and not (is_wide and 4 * row_count * column_count < MIN_MAPPED_BYTES):
        result = allocate_empty(block, row_count, column_count) if subtrahend is None else subtrahend
        return torch.addmm(result, matrix, block, beta=0 if subtrahend is None else -1, out=result)
    product = multiply_by_embedding_bag(matrix, block)  # cuSPARSE's order of summation varies from run to run
    return product if subtrahend is None else product.sub_(subtrahend)


def multiply_by_embedding_bag(matrix: Tensor, block: Tensor) -> Tensor:
    """Return `matrix @ block` for a CSR `matrix`, as weighted sums of the rows of `block` in a fixed order."""
    return torch.nn.functional.embedding_bag(
        matrix.col_indices(),
        block.contiguous(),
        matrix.crow_indices(),
        mode="sum",
        per_sample_weights=matrix.values(),
        include_last_offset=True,
    )


class SparseOperator:
    """A sparse matrix A whose products are differentiable, to any order. Unlike a CSR tensor, it can be copied."""

    def __init__(self, matrix: Tensor) -> None:
        """Wrap a constant CSR `matrix`."""
        self._csr_arguments = matrix.crow_indices(), matrix.col_indices(), matrix.values(), matrix.shape[1]
        self.indices: Tensor | None = None  # [2, E] of the `entries`
        self.entries: Tensor | None = None  # [E] only if they require a gradient

    @classmethod
    def from_coo(cls, indices: Tensor, entries: Tensor, shape: tuple[int, int]) -> "SparseOperator":
        """Return the matrix with the [E] `entries` at the [2, E] `indices`. Entries at a repeated index are summed."""
        operator = cls(assemble_csr(indices[0], indices[1], entries.detach(), shape))
        if entries.requires_grad:
            operator.indices = indices
            operator.entries = entries
        return operator

    @cached_property
    def _transposed(self) -> "SparseOperator":
        return SparseOperator(transpose_csr(self.get_matrix()))

    def get_matrix(self, transpose: bool = False) -> Tensor:
        """Return A or Aᵀ as a CSR tensor, without gradient."""
        return self._transposed.get_matrix() if transpose else build_csr(*self._csr_arguments)

    def multiply(self, block: Tensor, transpose: bool = False) -> Tensor:
        """Return A or Aᵀ times an [n, C] `block`, in the dtype of `block`."""
        return _SparseProduct.apply(self.entries, block, self, transpose)


class _SparseProduct(torch.autograd.Function):
    """y = A x or Aᵀ x. The gradient in x is a product with the transpose, and that in A is grad · xᵀ at its indices."""

    @staticmethod
    def forward(ctx: Any, entries: Tensor | None, block: Tensor, operator: SparseOperator, transpose: bool) -> Tensor:
        ctx.operator = operator
        ctx.transpose = transpose
        ctx.save_for_backward(None if entries is None else block)
        matrix = operator.get_matrix(transpose)
        if matrix.dtype != block.dtype:
            matrix = replace_csr_values(matrix, matrix.values().to(block.dtype))
        return multiply_sparse(matrix, block.contiguous())

    @staticmethod
    @public_entry_point
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (block,) = ctx.saved_tensors
        grad_block = ctx.operator.multiply(grad, not ctx.transpose)
        if block is None:
            return None, grad_block, None, None
        left, right = (block, grad) if ctx.transpose else (grad, block)

        def sample_outer_product(rows: Tensor, columns: Tensor) -> Tensor:
            return (gather_rows(left, rows) * gather_rows(right, columns)).sum(1)

        grad_entries = map_blocks(sample_outer_product, *ctx.operator.indices, width=4 * block.shape[1])
        return grad_entries, grad_block, None, None


def compute_galerkin_product(matrix: Tensor, basis: Tensor, basis_transpose: Tensor) -> Tensor:
    """Return basisᵀ · matrix · basis. All are CSR matrices."""
    if is_host_device(matrix.device):
        image = _multiply_in_threads(_convert_to_scipy(matrix), _convert_to_scipy(basis))
        return _convert_from_scipy(_multiply_in_threads(_convert_to_scipy(basis_transpose), image))
    image = torch.sparse.mm(_convert_to_coo(matrix), _convert_to_coo(basis))
    product = torch.sparse.mm(_convert_to_coo(basis_transpose), image).coalesce()
    rows, columns = product.indices()
    return assemble_csr(rows, columns, product.values(), product.shape)


def _multiply_in_threads(left: "scipy.sparse.csr_array", right: "scipy.sparse.csr_array") -> "scipy.sparse.csr_array":
    """Return `left @ right` on torch's number of threads. SciPy's product uses one core, but releases the GIL."""
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        return left @ right
    offsets = [left.shape[0] * i // thread_count for i in range(thread_count + 1)]
    with ThreadPoolExecutor(thread_count) as pool:
        return scipy.sparse.vstack(list(pool.map(lambda start, stop: left[start:stop] @ right, offsets, offsets[1:])))


@dataclass(frozen=True, eq=False)
class SparsityPattern:
    """The indices of the E stored entries of an [n, n] matrix, sorted by row and then by column."""

    rows: Tensor  # [E] int32
    columns: Tensor  # [E] int32
    size: int

    @classmethod
    def from_coo(cls, indices: Tensor, entries: Tensor, size: int) -> tuple["SparsityPattern", Tensor]:
        """Return the pattern of [2, M] `indices`, which may repeat, and the [E, ...] sums of `entries` on it."""
        keys, order = sort_keys((indices[0].long() * size).add_(indices[1]), size**2)
        keys, inverse = keys.unique_consecutive(return_inverse=True)
        rows = keys // size
        pattern = cls(rows.int(), (keys - rows * size).int(), size)
        return pattern, scatter_sum(inverse, gather_rows(entries, order), len(keys))

    @cached_property
    def row_offsets(self) -> Tensor:
        """[n + 1] The index of the first entry of each row."""
        rows = torch.arange(self.size + 1, device=self.rows.device, dtype=torch.int32)
        return torch.searchsorted(self.rows, rows, out_int32=True)

    @cached_property
    def diagonal(self) -> Tensor:
        """The indices of the entries on the diagonal."""
        return find_nonzero(self.rows == self.columns)

    @cached_property
    def components(self) -> Tensor:
        """[n] The connected component of each row. The pattern must be symmetric."""
        if is_host_device(self.rows.device) and _is_connected(self.row_offsets, self.columns):
            return self.rows.new_zeros(self.size, dtype=torch.long)
        upper = find_nonzero(self.rows < self.columns)
        return label_components(torch.stack([self.rows[upper], self.columns[upper]]).long(), self.size)

    def to_csr(self, values: Tensor) -> Tensor:
        """Return the CSR matrix with the [E] `values`."""
        return build_csr(self.row_offsets, self.columns, values, self.size)

    def find_row_entries(self, rows: Tensor, row_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the indices of the entries in `rows`, and for each entry the index into `rows` of its row.

        A row where `row_mask` is false contributes only its first entry.
        """
        offsets = gather_rows(self.row_offsets, rows).long()
        counts = gather_rows(self.row_offsets, rows + 1) - offsets
        if row_mask is not None:
            counts = torch.where(row_mask, counts, 1)
        local_rows = torch.repeat_interleave(counts)
        return gather_rows(offsets + counts - counts.cumsum(0), local_rows) + enumerate_rows(local_rows), local_rows

    def sample_product(self, left: Tensor, right: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the [E] entries of left · diag(weights) · rightᵀ on the pattern, for [n, C] `left` and `right`.

        The result is float64, because callers subtract its entries from each other.
        """
        total = torch.zeros_like(self.rows, dtype=torch.float64)
        mask = self.to_csr(total.clone())
        for start in range(0, left.shape[1], SAMPLED_PRODUCT_COLUMNS):
            columns = slice(start, start + SAMPLED_PRODUCT_COLUMNS)
            left_block = left[:, columns].double().contiguous()
            right_block = right[:, columns].double().contiguous()
            if weights is not None:
                left_block = left_block * weights[columns]
            total += torch.sparse.sampled_addmm(mask, left_block, right_block.T, beta=0).values()
        return total


def label_components(edges: Tensor, size: int) -> Tensor:
    """Return the [size] connected component of each node of the [2, E] `edges`, numbered in order of appearance."""
    if not is_host_device(edges.device):
        return _label_by_pointer_jumping(edges, size)
    graph = scipy.sparse.coo_array((np.ones(edges.shape[1]), tuple(to_numpy(edges))), (size, size))
    labels = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return torch.as_tensor(labels, device=edges.device).long()


def _is_connected(row_offsets: Tensor, columns: Tensor) -> bool:
    """Return whether a symmetric CSR pattern on a CPU is connected. One search is much faster than labelling."""
    size = len(row_offsets) - 1
    graph = scipy.sparse.csr_array((np.ones(len(columns)), to_numpy(columns), to_numpy(row_offsets)), (size, size))
    return len(scipy.sparse.csgraph.breadth_first_order(graph, 0, return_predecessors=False)) == size


def _label_by_pointer_jumping(edges: Tensor, size: int) -> Tensor:
    """Hook each tree onto its lowest neighbouring root and compress the paths, until no edge joins two trees."""
    roots = torch.arange(size, device=edges.device)
    while edges.shape[1]:
        roots = scatter_min(edges.amax(0), edges.amin(0), roots)
        for _ in range(size.bit_length()):  # enough for any path, and cheaper than a test that synchronises
            roots = gather_rows(roots, roots)
        edges = gather_rows(roots, edges)
        edges = edges[:, find_nonzero(edges[0] != edges[1])]
    is_root = roots == enumerate_rows(roots)
    return gather_rows(is_root.cumsum(0) - 1, roots)
