"""Sparse Cholesky factorisation in tensor code: the multifrontal method on a nested dissection.

Each level of the dissection is one batch of dense fronts. The front of a part holds its pivots, which are the part's
own nodes, and its border: the nodes of higher separators that it or its descendants touch. Eliminating the pivots
leaves a dense Schur complement on the border, which is added to the parent's front.

`MultifrontalFactor` solves with the dense fronts, `SparseFactor` converts them for repeated float32 solves on a CPU,
and `MixedPrecisionInverse` adds iterative refinement for a GPU.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._util.tensors import (
    FIXED_SEED,
    draw_fixed_random,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    make_identity,
    stable_argsort,
)
from .sparse import assemble_csr, build_csr, multiply_by_embedding_bag, multiply_sparse

# Accuracy
DROP_TOLERANCE = 1e-10  # `SparseFactor` omits smaller entries of an inverse whose norm is at most 1
SOLVE_TOLERANCE = {torch.float32: 2e-5, torch.float64: 3e-9}  # of a refined solution, by the dtype of its block
ERROR_PROBE_COUNT = 4  # random columns on which the error of a float32 factor is measured

# Cost
CUT_DIRECTION_COUNT = 8  # plane normals tried for each separator
DENSE_LEAF_SIZE = 96  # the maximum number of pivots in a front of the last level
SPARSE_LEAF_SIZE = 16  # the same for `SparseFactor`: smaller fronts have fewer entries, but need more levels
MAX_SOLVE_COLUMNS = 128  # right-hand sides solved at once, which bounds the memory of the fronts' vectors
MAX_REFINEMENTS = 2  # each is one more solve. A matrix that needs more is factorised in float64


def _dissect_graph(layout: Tensor, edges: Tensor, root_count: int, leaf_size: int) -> tuple[Tensor, Tensor, int]:
    """Return each node's [n] level and [n] part on that level, and the last level, given each of [2, E] `edges` once.

    Planes bisect the [n, ≤ 3] `layout`, all parts of a level at once, until no part has more than `leaf_size` nodes.
    Level 0 has `root_count` parts: equal ranges of nodes that no edge joins. Part p of level l is a separator: without
    it, no edge joins the subtrees of parts 2p and 2p + 1 of level l + 1. The last level holds the remaining nodes.
    """
    size = len(layout)
    depth = max(0, math.ceil(math.log2(size / root_count / leaf_size)))
    parts = enumerate_rows(layout) // (size // root_count)
    levels = edges.new_full((size,), depth)
    normals = draw_fixed_random(CUT_DIRECTION_COUNT, layout.shape[1], device=layout.device, normal=True)
    order = (normals @ layout.T).argsort(stable=True)
    for level in range(depth):
        # Split each part at its median along every direction. Nodes of earlier separators form one extra group.
        part_count = root_count * 2**level
        groups = torch.where(levels == depth, parts, part_count)
        keys = groups.short() if part_count < 2**15 else groups
        sorted_groups, permutation = gather_rows(keys, order).sort(stable=True)
        order = order.gather(1, permutation)
        counts = groups.bincount(minlength=part_count + 1)
        medians = counts.cumsum(0) - counts // 2
        is_above_median = enumerate_rows(parts) >= medians[sorted_groups[0].long()]
        sides = torch.empty_like(order, dtype=torch.bool).scatter_(1, order, is_above_median.expand_as(order))

        # Each part takes the direction that cuts the fewest edges.
        directions, cut_indices = (sides[:, edges[0]] != sides[:, edges[1]]).nonzero().T
        keys = parts[edges[0, cut_indices]] * CUT_DIRECTION_COUNT + directions
        cut_sizes = keys.bincount(minlength=part_count * CUT_DIRECTION_COUNT)
        best_directions = cut_sizes.view(-1, CUT_DIRECTION_COUNT).argmin(1)
        side = sides.gather(0, gather_rows(best_directions, parts)[None])[0]

        # The separator takes the lower endpoint of each cut edge, unless the upper one is the hub of a fan.
        cut_edges = edges[:, find_nonzero(side[edges[0]] != side[edges[1]])]
        lower, upper = torch.where(side[cut_edges[0]], cut_edges.flip(0), cut_edges)
        degrees = cut_edges.flatten().bincount(minlength=size)
        is_upper_hub = degrees[upper] > 2 * degrees[lower] + 4
        levels[torch.where(is_upper_hub, upper, lower)] = level
        parts = torch.where(levels == depth, 2 * parts + side, parts)
        edges = edges[:, find_nonzero((gather_rows(levels, edges) == depth).all(0))]
    return levels, parts, depth


@dataclass(frozen=True)
class Fronts:
    """The P fronts of one level, each with s pivots followed by r border nodes. Node n stands for padding."""

    pivots: Tensor  # [P, s]
    border: Tensor  # [P, r]; the last column is always padding
    child_slots: Tensor  # [2P, r of the children] the indices of the children's borders among the P · (s + r) slots
    entries: Tensor  # the indices of the matrix entries in the pivot rows whose columns are not yet eliminated
    entry_slots: Tensor  # their indices among the P · (s + r)² elements of the fronts

    @property
    def width(self) -> int:
        return self.pivots.shape[1] + self.border.shape[1]


def _build_padded_lists(groups: Tensor, members: Tensor, group_count: int, padding: int) -> tuple[Tensor, Tensor]:
    """Return a padded table with the `members` of each of the sorted `groups` in a row, and each member's column."""
    sizes = groups.bincount(minlength=group_count)
    slots = enumerate_rows(groups) - gather_rows(sizes.cumsum(0) - sizes, groups)
    table = groups.new_full((group_count, int(sizes.max()) + 1), padding)
    table[groups, slots] = members
    return table, slots


def analyse_pattern(
    layout: Tensor, rows: Tensor, columns: Tensor, block_count: int = 1, leaf_size: int = DENSE_LEAF_SIZE
) -> list[Fronts]:
    """Return the symbolic factorisation of a symmetric pattern of `block_count` equal blocks, from the leaves up."""
    size = len(layout)
    edges = torch.stack([rows, columns])[:, find_nonzero(rows < columns)]
    levels, parts, depth = _dissect_graph(layout, edges, block_count, leaf_size)
    del edges
    levels = torch.cat([levels, levels.new_full((1,), -1)])  # for the padding node
    row_levels, column_levels = gather_rows(levels, rows), gather_rows(levels, columns)
    tree = []
    child_border = rows.new_empty(block_count * 2 ** (depth + 1), 0)
    pivot_slots = torch.zeros_like(levels)
    for level in range(depth, -1, -1):
        front_count = block_count * 2**level
        nodes = find_nonzero(levels == level)
        nodes = nodes[stable_argsort(parts[nodes])]
        pivots, pivot_slots[nodes] = _build_padded_lists(parts[nodes], nodes, front_count, size)
        entries = find_nonzero((row_levels == level) & (column_levels <= level))
        entry_rows = rows[entries]

        # A front needs a slot for the column of each of its entries, and for each node of its children's borders.
        parents = (enumerate_rows(child_border)[:, None] // 2).expand_as(child_border)
        front_indices = torch.cat([parts[entry_rows], parents.flatten()])
        members = torch.cat([columns[entries], child_border.flatten()])
        on_border = find_nonzero((levels[members] < level) & (members < size))
        keys, inverse = (front_indices[on_border] * size + members[on_border]).unique(return_inverse=True)
        border, border_slots = _build_padded_lists(keys // size, keys % size, front_count, size)
        width = pivots.shape[1] + border.shape[1]
        slots = torch.where(members < size, pivot_slots[members], width - 1)
        slots[on_border] = pivots.shape[1] + border_slots[inverse]

        entry_slots = (parts[entry_rows] * width + pivot_slots[entry_rows]) * width + slots[: len(entries)]
        child_slots = (front_indices * width + slots)[len(entries) :].view_as(child_border)
        tree.append(Fronts(pivots, border, child_slots, entries, entry_slots))
        child_border = border
    return tree


def estimate_factor_bytes(tree: list[Fronts]) -> int:
    """Return the peak memory of a float64 factorisation: the factor, and five copies of the largest level."""
    factor_elements = sum(fronts.pivots.numel() * fronts.width for fronts in tree)
    level_elements = max(len(fronts.pivots) * fronts.width**2 for fronts in tree)
    return 8 * (factor_elements + 5 * level_elements)


class MultifrontalFactor:
    """The Cholesky factor of a positive definite matrix with `values` on an analysed pattern, in their dtype.

    A front [[A, B], [Bᵀ, C]] with A = L Lᵀ stores L⁻¹ [P, s, s] and the coupling L⁻¹ B [P, s, r]. It passes the
    Schur complement C - Bᵀ A⁻¹ B to its parent.
    """

    def __init__(self, tree: list[Fronts], values: Tensor, size: int) -> None:
        self.tree = tree
        self.size = size
        self.dtype = values.dtype
        self.blocks: list[tuple[Tensor, Tensor]] = []  # L⁻¹ and L⁻¹ B of each level
        schur = values.new_empty(0)
        statuses = []
        for fronts in tree:
            front_count, pivot_count = fronts.pivots.shape
            width = fronts.width
            schur_slots = fronts.child_slots[:, :, None] * width + fronts.child_slots[:, None] % width
            # No element receives more than two terms at once, so their order does not change the rounding.
            matrix = values.new_zeros(front_count * width * width).index_add_(0, schur_slots.flatten(), schur.flatten())
            matrix = matrix.index_add_(0, fronts.entry_slots, values[fronts.entries]).view(front_count, width, width)
            pivot_block = matrix[:, :pivot_count, :pivot_count] + (fronts.pivots == size).to(values).diag_embed()
            lower, status = torch.linalg.cholesky_ex(pivot_block)  # unlike `cholesky`, this does not synchronise
            inverse = torch.linalg.solve_triangular(lower, make_identity(pivot_count, values), upper=False)
            coupling = inverse @ matrix[:, :pivot_count, pivot_count:]
            schur = torch.baddbmm(matrix[:, pivot_count:, pivot_count:], coupling.mT, coupling, alpha=-1)
            self.blocks.append((inverse, coupling))
            statuses.append(status)
        if torch.cat(statuses).any():
            raise torch.linalg.LinAlgError(f"the matrix is not positive definite in {self.dtype}")

    def solve(self, block: Tensor) -> Tensor:
        """Return the solution for an [n, C] `block` of right-hand sides, in the dtype of `block`."""
        return torch.cat([self._substitute(chunk).to(block) for chunk in block.split(MAX_SOLVE_COLUMNS, 1)], 1)

    def _substitute(self, block: Tensor) -> Tensor:
        """Compute y = L⁻¹ (b + the children's updates) up the tree, and then x = L⁻ᵀ (y - L⁻¹ B x_border) down it."""
        x = torch.nn.functional.pad(block.to(self.dtype), (0, 0, 0, 1)).contiguous()
        updates = x[:0]
        forward_solutions = []
        for fronts, (inverse, coupling) in zip(self.tree, self.blocks):
            front_count, pivot_count = fronts.pivots.shape
            sums = x.new_zeros(front_count * fronts.width, x.shape[1])
            sums = sums.index_add_(0, fronts.child_slots.flatten(), updates).view(front_count, fronts.width, -1)
            forward_solutions.append(inverse @ gather_rows(x, fronts.pivots).add_(sums[:, :pivot_count]))
            updates = torch.baddbmm(sums[:, pivot_count:], coupling.mT, forward_solutions[-1], alpha=-1).flatten(0, 1)
        for fronts, (inverse, coupling) in zip(self.tree[::-1], self.blocks[::-1]):
            border_solution = gather_rows(x, fronts.border)
            x[fronts.pivots] = inverse.mT @ forward_solutions.pop().baddbmm_(coupling, border_solution, alpha=-1)
        return x[:-1]


class SparseFactor:
    """A `MultifrontalFactor` as a short sequence of float32 CSR matrices, for repeated solves on a CPU.

    Without the padding of dense fronts, and on all cores, a solve costs about a dozen sparse products. In elimination
    order, each level is a range of rows. For its fronts [[A, B], [Bᵀ, C]], the forward step is
    y_border -= (A⁻¹ B)ᵀ y_pivots, and the backward step is x_pivots = A⁻¹ y_pivots - A⁻¹ B x_border.
    """

    def __init__(self, factor: MultifrontalFactor) -> None:
        size = factor.size
        self.order = torch.cat([fronts.pivots[fronts.pivots < size] for fronts in factor.tree])
        diagonal = enumerate_rows(self.order)
        ranks = self.order.new_full((size + 1,), size).index_copy_(0, self.order, diagonal)
        self.ranks = ranks[:size]
        self.backward_steps: list[tuple[slice, Tensor]] = []
        forward_entries = [(diagonal, diagonal, self.order.new_ones(size).float())]
        start = 0
        for fronts, (inverse, coupling) in zip(factor.tree, factor.blocks):
            valid = find_nonzero(fronts.pivots.flatten() < size)
            dense = gather_rows((inverse.mT @ torch.cat([inverse, -coupling], 2)).float().flatten(0, 1), valid)
            front_ranks = gather_rows(ranks, torch.cat([fronts.pivots, fronts.border], 1))
            dense_columns = gather_rows(front_ranks, valid // fronts.pivots.shape[1])
            is_stored = (dense_columns < size) & (dense.abs() > DROP_TOLERANCE)
            entries = find_nonzero(is_stored.flatten())
            columns = gather_rows(dense_columns.flatten(), entries)
            values = gather_rows(dense.flatten(), entries)
            row_offsets = torch.nn.functional.pad(is_stored.sum(1).cumsum(0), (1, 0))
            stop = start + len(valid)
            self.backward_steps.append((slice(start, stop), build_csr(row_offsets.int(), columns.int(), values, size)))

            # The forward step is the transpose of the border columns.
            on_border = find_nonzero(columns >= stop)
            pivot_rows = start + gather_rows(entries, on_border) // fronts.width
            forward_entries.append((gather_rows(columns, on_border), pivot_rows, gather_rows(values, on_border)))
            start = stop
        rows, columns, values = map(torch.cat, zip(*forward_entries))
        forward = assemble_csr(rows, columns, values, (size, size))
        self.forward_steps = [(level, _slice_csr_rows(forward, level)) for level, _ in self.backward_steps[1:]]

    def solve(self, block: Tensor) -> Tensor:
        """Return the solution for a float32 [n, C] `block` of right-hand sides."""
        x = gather_rows(block, self.order)
        for rows, matrix in (*self.forward_steps, *reversed(self.backward_steps)):
            x[rows] = multiply_by_embedding_bag(matrix, x)
        return gather_rows(x, self.ranks)


def _slice_csr_rows(matrix: Tensor, rows: slice) -> Tensor:
    offsets = matrix.crow_indices()[rows.start : rows.stop + 1]
    entries = slice(int(offsets[0]), int(offsets[-1]))
    return build_csr(offsets - offsets[0], matrix.col_indices()[entries], matrix.values()[entries], matrix.shape[1])


class MixedPrecisionInverse:
    """Applies A⁻¹ to [n, C] blocks, for a positive definite float64 CSR matrix A that is factorised on first use.

    Most GPUs are many times slower in float64, so the fronts are float32 and only the residuals float64. With the
    float32 inverse G, each refinement x += G (b - A x) multiplies the error by I - G A. Its norm is measured once,
    and determines the number of refinements. If `needs_float64`, float64 blocks use a float64 factor instead.
    """

    def __init__(self, tree: list[Fronts], matrix: Tensor, needs_float64: bool) -> None:
        self.tree = tree
        self.matrix = matrix
        self.needs_float64 = needs_float64

    @cached_property
    def _float64_factor(self) -> MultifrontalFactor:
        return MultifrontalFactor(self.tree, self.matrix.values(), len(self.matrix))

    @cached_property
    def _float32_factor_and_contraction(self) -> tuple[MultifrontalFactor | None, float]:
        """G and the norm of I - G A, or (None, inf) if refinement would converge too slowly."""
        try:
            factor = MultifrontalFactor(self.tree, self.matrix.values().float(), len(self.matrix))
        except torch.linalg.LinAlgError:
            return None, math.inf
        # The power method finds the worst error, so that one stiff region or block is not hidden by the others.
        device = self.matrix.device
        generator = torch.Generator(device).manual_seed(FIXED_SEED)
        error = torch.randn(factor.size, ERROR_PROBE_COUNT, generator=generator, dtype=torch.float64, device=device)
        error = factor.solve(error)
        ratios = []
        for _ in range(2):
            previous_norm = error.norm().clamp(min=1e-300)
            error = error - _solve_scaled(factor, multiply_sparse(self.matrix, error))
            ratios.append(error.norm() / previous_norm)
        contraction = float(torch.stack(ratios).max().nan_to_num(1))
        if contraction ** (1 + MAX_REFINEMENTS) <= SOLVE_TOLERANCE[torch.float32]:
            return factor, contraction
        return None, math.inf

    def count_refinements(self, dtype: torch.dtype) -> int | None:
        """Return the number of refinements for blocks of `dtype`, or None if they use the float64 factor."""
        if self.needs_float64 and dtype == torch.float64:
            return None
        _, contraction = self._float32_factor_and_contraction
        for count in range(1 + MAX_REFINEMENTS):
            if contraction ** (1 + count) <= SOLVE_TOLERANCE[dtype]:
                return count
        return None

    def __call__(self, block: Tensor) -> Tensor:
        refinement_count = self.count_refinements(block.dtype)
        if refinement_count is None or (factor := self._float32_factor_and_contraction[0]) is None:
            return self._float64_factor.solve(block)
        if refinement_count == 0 and block.dtype == torch.float32:
            return factor.solve(block)
        rhs = block.double()
        solution = _solve_scaled(factor, rhs)
        for _ in range(refinement_count):
            solution -= _solve_scaled(factor, multiply_sparse(self.matrix, solution).sub_(rhs))
        return solution.to(block.dtype)


def _solve_scaled(factor: MultifrontalFactor, block: Tensor) -> Tensor:
    """Solve for float64 columns, scaled so that they lie within the range of a float32 `factor`."""
    scales = block.abs().amax(0).clamp(min=1e-300)
    return factor.solve(block / scales).mul_(scales)
