"""The smallest eigenpairs of S outside a known null space, for one shape or for many in one matrix.

Components may share any number of eigenvalues, and a small one may be far stiffer than the rest, so each has its own
pairs. Components of similar size and stiffness are solved together as a stack: densely if small, and else by Lanczos.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.memory import check_memory
from .._util.progress import track_subtask
from .._util.tensors import (
    bucket_by_size,
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    is_host_device,
    scatter_min,
    scatter_sum,
    stable_argsort,
    to_numpy,
)
from . import cost_model
from .cholesky import Resolvent
from .dense_eigh import eigh_semidefinite
from .lanczos import run_block_lanczos
from .matrix import NullSpace, SymmetricMatrix, gather_padded_rows

# A large component is first asked for its expected number of pairs with these margins, so that few need a second solve.
PAIR_COUNT_FACTOR = 1.15
EXTRA_PAIR_COUNT = 8


class _StackVectors(NamedTuple):
    """The first m eigenvectors of B components, padded to s rows."""

    components: Tensor  # [B]
    rows: Tensor  # [B, s], with -1 for padding
    vectors: Tensor  # [B, m, s]


def compute_smallest_eigenpairs(
    resolvent: Resolvent, null_space: NullSpace, k: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the k smallest eigenvalues [k] in float64, and orthonormal eigenvectors [k, n] as precise as `dtype`."""
    if len(null_space.is_singular) == 1:
        return _solve_stack(resolvent, null_space.packed, k, dtype)
    row_shapes = torch.zeros_like(null_space.components)
    pair_counts = row_shapes.new_tensor([k])
    values, vectors = compute_eigenpairs_per_shape(resolvent, null_space, row_shapes, pair_counts, dtype)
    return values[0], vectors


def compute_eigenpairs_per_shape(
    resolvent: Resolvent, null_space: NullSpace, row_shapes: Tensor, pair_counts: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the [B] `pair_counts` smallest pairs of B shapes, to which the [n] `row_shapes` assign the rows.

    The values are [B, k] and the vectors [k, n], for the largest count k: row j holds the j-th vector of every shape.
    Beyond its own count, a shape's values are infinite and its vectors zero. Each component is asked for a little more
    than its expected number of pairs, and again for twice as many if all of those are selected.
    """
    shape_count = len(pair_counts)
    components = _Components(resolvent.matrix, null_space, resolvent.needs_float64)
    component_shapes = gather_rows(row_shapes, gather_rows(components.row_order, components.row_offsets))
    shape_pair_counts = gather_rows(pair_counts, component_shapes)
    capacities = (components.sizes - null_space.is_singular.long()).minimum(shape_pair_counts)
    shape_densities = scatter_sum(component_shapes, components.densities, shape_count)
    fractions = components.densities / gather_rows(shape_densities, component_shapes)
    requested = (PAIR_COUNT_FACTOR * shape_pair_counts * fractions).ceil().long() + EXTRA_PAIR_COUNT
    requested = torch.where(components.sizes > cost_model.MAX_DENSE_ROWS, requested, capacities)

    # Each component has a range of `capacities` slots for its values, from `offsets` on.
    offsets = capacities.cumsum(0) - capacities
    slot_shapes = gather_rows(component_shapes, torch.repeat_interleave(capacities))
    values = resolvent.matrix.values.new_full((len(slot_shapes),), torch.inf)
    ranks = enumerate_rows(values)
    stacks: list[_StackVectors] = []
    is_pending = capacities > 0
    while is_pending.any():
        requested = requested.minimum(capacities)
        for members in components.group_into_stacks(find_nonzero(is_pending), requested):
            stack_values, stack = components.solve(members, int(requested[members].max()), dtype)
            slots = enumerate_rows(stack_values.T)
            is_valid = slots < capacities[members, None]
            values[(offsets[members, None] + slots)[is_valid]] = stack_values[is_valid]
            requested[members] = is_valid.sum(1)
            stacks.append(stack)
        ranks = rank_within_groups(values, slot_shapes, shape_count)
        last_ranks = gather_rows(ranks, (offsets + requested - 1).clamp(min=0))
        is_pending = (requested < capacities) & (last_ranks < shape_pair_counts - 1)
        requested = requested * (1 + is_pending)

    k = int(pair_counts.max())
    ranks = ranks.masked_fill(ranks >= gather_rows(pair_counts, slot_shapes), k)  # rank k collects the unselected pairs
    table = values.new_full((shape_count, k + 1), torch.inf).index_put_((slot_shapes, ranks), values)
    return table[:, :k], _merge_vectors(stacks, ranks, offsets, capacities, k, resolvent.matrix)


def rank_within_groups(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the rank of each of `values` among those with the same entry in `groups`."""
    order = stable_argsort(values)
    order = gather_rows(order, stable_argsort(gather_rows(groups, order)))
    sorted_groups = gather_rows(groups, order)
    ranks = torch.empty_like(order)
    ranks[order] = enumerate_rows(order) - gather_rows(find_first_members(sorted_groups, group_count), sorted_groups)
    return ranks


class _Components:
    """The connected components of a matrix: their rows, and estimates of their spectra."""

    def __init__(self, matrix: SymmetricMatrix, null_space: NullSpace, needs_float64: bool) -> None:
        self.matrix = matrix
        self.null_space = null_space
        self.needs_float64 = needs_float64
        labels = null_space.components
        self.sizes = labels.bincount()
        self.row_order = stable_argsort(labels)
        self.row_offsets = self.sizes.cumsum(0) - self.sizes
        self.densities = scatter_sum(labels, matrix.hints.density, len(self.sizes)).clamp(min=1e-100)
        self.max_eigenvalues = -scatter_min(labels, -matrix.row_bounds, torch.zeros_like(self.densities))
        self.weyl_scales = self.densities ** (2 / matrix.hints.dimension)  # so scaled, all expect the same eigenvalues

    def group_into_stacks(self, indices: Tensor, pair_counts: Tensor) -> Iterator[Tensor]:
        """Yield the components `indices` in groups that share one dense decomposition or one Lanczos iteration."""
        matrix = self.matrix
        dense_mask = _prefers_dense(self.sizes, pair_counts)
        for is_dense, is_singular in product((True, False), repeat=2):
            subset = indices[(dense_mask[indices] == is_dense) & (self.null_space.is_singular[indices] == is_singular)]
            if len(subset) == 0:
                continue
            sizes = to_numpy(self.sizes[subset])
            max_ratios = [(sizes, cost_model.MAX_PADDING_RATIO)]
            max_elements = cost_model.get_max_stack_elements(matrix.device)
            if is_dense:
                element_counts = sizes**2
            else:
                counts = to_numpy(pair_counts[subset])
                stiffness = to_numpy((self.max_eigenvalues * self.weyl_scales)[subset])
                element_counts = cost_model.estimate_basis_elements(sizes, counts)
                max_ratios.append((counts + 16, cost_model.MAX_PADDING_RATIO))
                max_ratios.append((stiffness, cost_model.get_max_stiffness_ratio(matrix)))
                if not matrix.hints.is_reliable:
                    max_elements = 1  # no filter can be expected to suit several components
            for group in bucket_by_size(max_ratios, element_counts, max_elements):
                yield subset[torch.as_tensor(group, device=subset.device)]

    def solve(self, members: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, _StackVectors]:
        """Return the [B, k] smallest eigenvalues of the B components `members`, and their vectors."""
        sizes = self.sizes[members]
        rows = gather_padded_rows(self.row_order, self.row_offsets[members], sizes)
        scales = 1 / self.max_eigenvalues[members] if _prefers_dense(sizes.min(), k) else self.weyl_scales[members]
        null_vectors = self.null_space.packed[rows] * (rows >= 0)
        resolvent = Resolvent(self.matrix.stack_submatrices(rows, scales), needs_float64=self.needs_float64)
        with track_subtask(float(self.densities[members].sum()) / self.matrix.hints.total_density):
            values, vectors = _solve_stack(resolvent, null_vectors.squeeze(0), k, dtype)
        return values / scales[:, None], _StackVectors(members, rows, vectors.view(len(rows), k, -1))


def _prefers_dense(size: Tensor, k: Tensor | int) -> Tensor:
    """Return whether a dense decomposition is cheaper, or the Krylov space would be most of the whole space."""
    return (size <= cost_model.MAX_DENSE_ROWS) | (4 * k + 200 > size)


def _solve_stack(resolvent: Resolvent, null_vectors: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return k pairs of a connected matrix, or of a stack of them, whose [..., s] `null_vectors` are unit or zero."""
    matrix = resolvent.matrix
    nullity = int(null_vectors.any())
    count = k + nullity
    row_mask = matrix.row_mask
    if not _prefers_dense(row_mask.sum(1).min(), k):
        return _remove_null_pair(null_vectors, *run_block_lanczos(resolvent, count, dtype))
    required_bytes = 32 * row_mask.numel() * row_mask.shape[1]
    check_memory(f"{k} eigenpairs of {matrix.size} points", required_bytes, matrix.device, "ask for fewer")
    dense = matrix.to_dense_blocks()
    if matrix.block_sizes is not None:
        dense.diagonal(0, 1, 2).masked_fill_(~row_mask, 2 * matrix.max_eigenvalue)  # so that the padding sorts last
    precision = torch.float64 if resolvent.needs_float64 or is_host_device(matrix.device) else dtype
    values, vectors = eigh_semidefinite(dense.squeeze(0), nullity, precision)
    return _remove_null_pair(null_vectors, values[..., :count], vectors.mT[..., :count, :].contiguous())


def _remove_null_pair(null_vectors: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first pairs, [..., m] `values` and [..., m, s] `vectors`, without the null vector.

    If other eigenvalues are nearly zero, the first vector is only some mixture of theirs. A Householder reflection of
    the rows therefore moves the null vector into the first row, and leaves the others orthogonal to it.
    """
    if not null_vectors.any():
        return values.clamp(min=0), vectors
    normal = torch.nn.functional.normalize(vectors @ null_vectors.to(vectors)[..., None], dim=-2, eps=1e-30)
    normal[..., 0, :] += torch.where(normal[..., 0, :] < 0, -1, 1)
    normal = torch.nn.functional.normalize(normal, dim=-2)
    reflected = vectors[..., 1:, :].addcmul_(normal[..., 1:, :], normal.mT @ vectors, value=-2)
    return values[..., 1:].clamp(min=0), reflected


def _merge_vectors(
    stacks: list[_StackVectors], ranks: Tensor, offsets: Tensor, capacities: Tensor, k: int, matrix: SymmetricMatrix
) -> Tensor:
    """Return [k, n] with each vector of `stacks` in the row of its rank. Later stacks overwrite earlier ones."""
    # The narrowest dtype, so that the dtype of the result states its precision.
    dtype = min((stack.vectors.dtype for stack in stacks), key=lambda dtype: dtype.itemsize, default=torch.float64)
    merged = matrix.values.new_zeros(k + 1, matrix.size + 1, dtype=dtype)  # the last column collects the padding
    for members, rows, vectors in stacks:
        slots = enumerate_rows(vectors[0])
        indices = (offsets[members, None] + slots).clamp(max=len(ranks) - 1)
        target_rows = gather_rows(ranks, indices).masked_fill(slots >= capacities[members, None], k)
        ranked = merged.new_zeros(k + 1, *rows.shape)
        ranked.index_put_((target_rows, enumerate_rows(members)[:, None]), vectors.to(dtype))
        merged.index_copy_(1, rows.flatten() % (matrix.size + 1), ranked.flatten(1))
    return merged[:k, :-1]
