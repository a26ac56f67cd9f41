"""A sparse, symmetric, positive semidefinite matrix S, with estimates of its spectrum and its known null space."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, scatter_sum
from .sparse import SparsityPattern, multiply_sparse

BOUND_POWER_STEPS = 4  # any number gives a valid eigenvalue bound; more steps tighten it
PROJECTION_ROWS = 32  # vectors projected at once, which bounds the temporary copies


@dataclass(frozen=True, eq=False)
class MatrixHints:
    """Estimates about a matrix that change the cost of a solver, but never its result.

    About Σ density · λ^(growth / 2) eigenvalues lie below λ (Weyl's law, with `growth` as the dimension), and a
    separator that bisects the pattern has about n^(1 - 1 / growth) rows.
    """

    dimension: float
    density: Tensor  # [n]
    layout: Tensor  # [n, ≤ 3] coordinates in which coupled rows are close
    is_reliable: bool  # whether the eigenvalue count is accurate to some ten per cent, not only in magnitude

    def __getitem__(self, rows: Tensor) -> "MatrixHints":
        return replace(self, density=gather_rows(self.density, rows), layout=gather_rows(self.layout, rows))

    @cached_property
    def total_density(self) -> float:
        """The sum of `density`, kept positive."""
        return max(float(self.density.sum()), 1e-100)

    def estimate_eigenvalue(self, k: float) -> float:
        """Return the k-th eigenvalue by Weyl's law."""
        return (k / self.total_density) ** (2 / self.dimension)


@dataclass(frozen=True, eq=False)
class SymmetricMatrix:
    """Float64 `values` [E], without gradient, on a pattern that includes the whole diagonal.

    A stack is a block-diagonal matrix of B blocks with s rows each. The first `block_sizes[b]` rows of block b hold a
    matrix, and the others are zero padding. The hints of a stack count the eigenvalues of one block.
    """

    pattern: SparsityPattern
    values: Tensor
    hints: MatrixHints
    block_sizes: Tensor | None = None  # [B], only for a stack of several blocks

    @property
    def block_count(self) -> int:
        return 1 if self.block_sizes is None else len(self.block_sizes)

    @property
    def size(self) -> int:
        return self.pattern.size

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def row_mask(self) -> Tensor:
        """[B, s] True at the rows that are not padding."""
        local_rows = torch.arange(self.size // self.block_count, device=self.device)[None]
        return local_rows < (self.size if self.block_sizes is None else self.block_sizes[:, None])

    @cached_property
    def row_bounds(self) -> Tensor:
        """[n] The Collatz-Wielandt ratios (|S| v) / v, for a positive v from a few power steps on |S|.

        Their maximum over a component bounds the eigenvalues of that component.
        """
        absolute = self.pattern.to_csr(self.values.abs())
        vector = self.values.new_ones(self.size, 1)
        for _ in range(BOUND_POWER_STEPS):
            vector = multiply_sparse(absolute, vector) + 1e-30
            vector /= vector.max()
        return (multiply_sparse(absolute, vector) / vector)[:, 0].clamp(min=1e-30)

    @cached_property
    def max_eigenvalue(self) -> float:
        """λ_max, an upper bound on the eigenvalues."""
        return float(self.row_bounds.max())

    def build_affine(self, scale: float, shift: float, dtype: torch.dtype) -> Tensor:
        """Return scale · S + shift · I as a CSR tensor."""
        values = self.values * scale
        values[self.pattern.diagonal] += shift
        return self.pattern.to_csr(values.to(dtype))

    def extract_submatrix(self, rows: Tensor) -> "SymmetricMatrix":
        """Return the principal submatrix of the ascending `rows`, which must make up whole components."""
        return self.stack_submatrices(rows[None], self.values.new_ones(1))

    def stack_submatrices(self, rows: Tensor, scales: Tensor) -> "SymmetricMatrix":
        """Return the stack of B such submatrices, times the [B] `scales`. `rows` is [B, s], padded with -1."""
        block_count, padded_size = rows.shape
        block_sizes = (rows >= 0).sum(1)
        row_mask = (rows >= 0).flatten()
        # Padding repeats valid rows, so that it has hints too.
        source_rows = rows.gather(1, enumerate_rows(rows.T) % block_sizes[:, None]).flatten()
        entries, new_rows = self.pattern.find_row_entries(source_rows, row_mask)
        new_indices = rows.new_empty(self.size + 1).index_put_((rows.flatten(),), enumerate_rows(row_mask))
        new_columns = gather_rows(new_indices, gather_rows(self.pattern.columns, entries))
        new_columns = torch.where(gather_rows(row_mask, new_rows), new_columns, new_rows)
        pattern = SparsityPattern(new_rows.int(), new_columns.int(), len(row_mask))

        row_scales = scales.repeat_interleave(padded_size)
        values = gather_rows(self.values, entries) * gather_rows(row_scales * row_mask, new_rows)
        hints = self.hints[source_rows]
        hints = replace(hints, density=hints.density * row_mask / (block_count * row_scales ** (hints.dimension / 2)))
        return SymmetricMatrix(pattern, values, hints, block_sizes if block_count > 1 else None)

    def to_dense_blocks(self) -> Tensor:
        """Return the diagonal blocks as a dense [B, s, s] tensor."""
        padded_size = self.size // self.block_count
        dense = self.values.new_zeros(self.size, padded_size)
        dense[self.pattern.rows, self.pattern.columns % padded_size] = self.values
        return dense.view(-1, padded_size, padded_size)


def gather_padded_rows(order: Tensor, offsets: Tensor, sizes: Tensor) -> Tensor:
    """Return the slices of `order` with the [B] `offsets` and `sizes` as a [B, s] tensor, padded with -1."""
    local_rows = enumerate_rows(order[: int(sizes.max())])
    indices = (offsets[:, None] + local_rows).clamp(max=len(order) - 1)
    return gather_rows(order, indices).masked_fill(local_rows >= sizes[:, None], -1)


@dataclass(frozen=True, eq=False)
class NullSpace:
    """A null space that is known in advance, with at most one unit vector for each component.

    The vectors have disjoint supports, so their sum stores all of them.
    """

    packed: Tensor  # [n] the sum of the unit vectors
    components: Tensor  # [n] the component of each row
    is_singular: Tensor  # [components] whether each component has a null vector

    @classmethod
    def from_vector(cls, vector: Tensor, components: Tensor) -> "NullSpace":
        """Normalise an [n] `vector` that is a null vector on some components and zero on the others."""
        norms = scatter_sum(components, vector.square(), int(components.max()) + 1).sqrt()
        return cls(vector / gather_rows(norms, components).clamp(min=1e-300), components, norms > 0)

    @cached_property
    def nullity(self) -> int:
        return int(self.is_singular.sum())

    def unpack_vectors(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return the first `count` unit vectors as rows [count, n]."""
        return (self.components == find_nonzero(self.is_singular)[:count, None]) * self.packed.to(dtype)

    def sum_over_components(self, values: Tensor) -> Tensor:
        """Return [n, ...] `values` with each row replaced by the sum over its component."""
        return gather_rows(scatter_sum(self.components, values, len(self.is_singular)), self.components)

    def deflate_(self, rows: Tensor) -> Tensor:
        """Subtract from [C, n] `rows` their projection onto the null space, in place."""
        packed = self.packed.to(rows)
        if len(self.is_singular) == 1:
            return rows.addr_(rows @ packed, packed, alpha=-1)
        for chunk in rows.split(PROJECTION_ROWS):
            overlaps = scatter_sum(self.components, (chunk * packed).T.contiguous(), len(self.is_singular))
            chunk.addcmul_(gather_rows(overlaps, self.components).T, packed, value=-1)
        return rows
