"""Index bookkeeping for several shapes that are concatenated in one array.

The same code builds the geometry of one shape and of many. Local computations need nothing from this module. Every
statistic of a whole shape is computed by `Segments`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.tensors import (
    compute_median,
    compute_squared_norms,
    enumerate_rows,
    gather_rows,
    hash_indices,
    invert_permutation,
    is_host_device,
    iterate_blocks,
    map_blocks,
    scatter_sum,
    sort_keys,
)

DISTANCE_LEVEL_COUNT = 2**40  # Distances are rounded to so many levels, so that rounding errors do not break ties.


class PaddedIndices(NamedTuple):
    """Up to M row indices for each of B shapes. A shape with fewer rows is padded with its first row."""

    rows: Tensor  # [B, M]
    valid: Tensor  # [B, M] false for padding

    @property
    def valid_rows(self) -> Tensor:
        """The rows without padding, [≤ B · M]."""
        return self.rows[self.valid]

    def scatter_valid(self, values: Tensor) -> Tensor:
        """Scatter `values`, one for each of the `valid_rows`, into a zero-padded [B, M] tensor."""
        return values.new_zeros(self.valid.shape).masked_scatter(self.valid, values)

    def select(self, mask: Tensor) -> "PaddedIndices":
        """Mark the entries outside `mask` ([B, M] or [B, 1]) as padding."""
        return PaddedIndices(self.rows, self.valid & mask)

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean [B] of the valid entries of `values` [B, M]."""
        return values.double().masked_fill(~self.valid, 0).sum(1) / self.valid.sum(1)

    def median(self, values: Tensor) -> Tensor:
        """Return the median [B, ...] of the valid entries of `values` [B, M, ...], or NaN for a shape with none."""
        padding = ~self.valid.view(*self.valid.shape, *[1] * (values.ndim - 2))
        values = values.masked_fill(padding, torch.nan)
        if is_host_device(values.device):
            return values.nanmedian(1).values  # several times as fast as a sort
        return compute_median(values, 1, ignore_nan=True)


@dataclass(frozen=True, eq=False)
class Segments:
    """A partition of n rows into B contiguous ranges, one for each shape."""

    counts: Sequence[int]  # [B]
    device: torch.device

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tensor]) -> "Segments":
        """Return the segments of the concatenation of `arrays`."""
        return cls([array.shape[0] for array in arrays], arrays[0].device)

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def sizes(self) -> Tensor:
        """The row counts as a tensor, [B]."""
        if len(self) == 1:  # a fill needs no copy from the host
            return torch.full((1,), self.counts[0], device=self.device)
        return torch.tensor(self.counts, device=self.device)

    @cached_property
    def slices(self) -> list[slice]:
        """The slice of rows of each shape."""
        return [slice(end - count, end) for count, end in zip(self.counts, accumulate(self.counts))]

    @cached_property
    def starts(self) -> Tensor:
        """The first row of each shape, [B]."""
        return self.sizes.cumsum(0) - self.sizes

    @cached_property
    def shape_index(self) -> Tensor:
        """The shape index of each row, [n]."""
        return torch.repeat_interleave(self.sizes, output_size=sum(self.counts))

    def get_owners(self, rows: Tensor) -> Tensor | None:
        """Return the shape index [M] of each of `rows` [M], or None if there is only one shape."""
        return gather_rows(self.shape_index, rows) if len(self) > 1 else None

    def group_rows(self, rows: Tensor) -> "Segments":
        """Return the segments of M items that belong to `rows` [M], which must be ordered by shape."""
        return Segments(self.count_rows(rows).tolist() if len(self) > 1 else [len(rows)], self.device)

    def select_by_mask(self, mask: Tensor) -> "Segments":
        """Return the segments of the rows that `mask` [n] selects."""
        return Segments(self.sum(mask.long()).tolist(), self.device)

    def count_rows(self, rows: Tensor) -> Tensor:
        """Return how many of `rows` [M] belong to each shape, [B]."""
        owners = self.get_owners(rows)
        return rows.new_full((1,), len(rows)) if owners is None else owners.bincount(minlength=len(self))

    def mark_owners(self, rows: Tensor) -> Tensor:
        """Return a mask [B] of the shapes that own any of `rows` [M]."""
        return self.count_rows(rows) > 0

    def gather(self, values: Tensor, rows: Tensor) -> Tensor:
        """Look up the per-shape `values` [B, ...] for each of `rows` [M], and return [M, ...]."""
        owners = self.get_owners(rows)
        return values.expand(len(rows), *values.shape[1:]) if owners is None else gather_rows(values, owners)

    def append_shape_index(self, values: Tensor) -> Tensor:
        """Append the shape index to `values` [n, C] if there are several shapes, so that they never compare equal."""
        return values if len(self) == 1 else torch.cat([values, self.shape_index[:, None]], 1)

    def broadcast(self, values: Tensor) -> Tensor:
        """Broadcast per-shape `values` [B, ...] to the rows, [n, ...]."""
        return (
            values.expand(self.counts[0], *values.shape[1:])
            if len(self) == 1
            else gather_rows(values, self.shape_index)
        )

    def sum(self, values: Tensor) -> Tensor:
        """Sum `values` [n, ...] over each shape, and return [B, ...]."""
        return values.sum(0, keepdim=True) if len(self) == 1 else scatter_sum(self.shape_index, values, len(self))

    def any(self, mask: Tensor) -> Tensor:
        """Return whether `mask` [n] is true at any row of each shape, [B]."""
        return mask.any(0, keepdim=True) if len(self) == 1 else self.sum(mask.long()) > 0

    def mean(self, values: Tensor) -> Tensor:
        """Return the float64 mean [B] of `values` [n] over each shape."""
        return self.sum(values.double()) / self.sizes

    def median(self, values: Tensor) -> Tensor:
        """Return the median [B] of `values` [n] over each shape."""
        if len(self) == 1:
            return values.nanmedian()[None]  # several times as fast as a sort
        return compute_median(self.pad(values, torch.nan), 1, ignore_nan=True)

    def pad(self, values: Tensor, padding: float) -> Tensor:
        """Reshape `values` [n, ...] to [B, M, ...], where M is the largest row count, filling with `padding`."""
        if len(self) == 1:
            return values[None]
        rows, valid = self.get_all_rows()
        return gather_rows(values, rows).masked_fill(~valid.view(*valid.shape, *[1] * (values.ndim - 1)), padding)

    def reduce_min(self, values: Tensor) -> Tensor:
        """Return the minimum [B] of `values` [n] over each shape."""
        if len(self) == 1:
            return values.amin(0, keepdim=True)
        return values.new_zeros(len(self)).scatter_reduce(0, self.shape_index, values, "amin", include_self=False)

    def get_all_rows(self) -> PaddedIndices:
        """Return all the rows of each shape."""
        return self._to_padded_indices(torch.arange(max(self.counts), device=self.device))

    def sort_by_centroid_distance(self, points: Tensor) -> Tensor:
        """Return the rows [n] of each shape in turn, by ascending distance of its `points` [n, D] from their centroid.

        This order depends neither on that of the rows, nor on the position, orientation or size of the shape. The rows
        only decide among points at equal distances, as on a symmetric shape.
        """
        points = points.detach()
        blocks = iterate_blocks(len(points), points.shape[1], points.device)  # a float64 copy of wide data is large
        sums = sum(scatter_sum(self.shape_index[rows], points[rows].double(), len(self)) for rows in blocks)
        centroids = self.broadcast(sums / self.sizes[:, None])
        distances = map_blocks(
            lambda a, b: compute_squared_norms(a - b).sqrt(), points, centroids, width=8 * points.shape[1]
        )
        fractions = (distances / (distances + self.broadcast(self.mean(distances)))).nan_to_num(0)
        keys = (fractions * DISTANCE_LEVEL_COUNT).round().long()
        if len(self) > 1:
            keys += 2 * DISTANCE_LEVEL_COUNT * self.shape_index
        return sort_keys(keys, 2 * DISTANCE_LEVEL_COUNT * len(self))[1]

    def sample_probes(self, points: Tensor, max_count: int, order: Tensor | None = None) -> PaddedIndices:
        """Return up to `max_count` distinct, ascending rows of each shape, which sample its `points` [n, D] evenly.

        They lie at fixed ranks of `sort_by_centroid_distance`, and are as invariant. Pass that `order` if it is known.
        """
        if max(self.counts) <= max_count:
            return self.get_all_rows()
        # One pseudo-random rank is taken from each stratum, since a stride would alias with the shells of a lattice.
        strata = torch.arange(max_count + 1, device=self.device)
        bounds = strata * self.sizes[:, None].clamp(min=max_count) // max_count
        ranks, valid = self._to_padded_indices(bounds[:, :-1] + hash_indices(strata[1:]) % bounds.diff())
        order = self.sort_by_centroid_distance(points) if order is None else order
        local_rows = gather_rows(order, ranks) - self.starts[:, None]
        return self._to_padded_indices(local_rows.where(valid, max_count).sort()[0])

    def sample_strided(self, max_count: int) -> PaddedIndices:
        """Return `rows[:: 1 + len(rows) // max_count]` of each shape."""
        if max(self.counts) < max_count:
            return self.get_all_rows()
        sample_count = max(-(-count // (1 + count // max_count)) for count in self.counts)
        return self._to_padded_indices(
            torch.arange(sample_count, device=self.device) * (1 + self.sizes[:, None] // max_count)
        )

    def sample_up_to(self, max_count: int) -> PaddedIndices:
        """Return all the rows of each shape, or `max_count` random rows if it has more.

        A stride is no substitute, because every k-th row of a grid looks like a coarser grid. Both depend on the order
        of the rows, so they serve only where `sample_probes` would cost too much, and any sample gives the same result.
        """
        if max(self.counts) <= max_count:
            return self.get_all_rows()
        random_rows = hash_indices(torch.arange(max_count, device=self.device)) % self.sizes[:, None].clamp(min=1)
        is_small = self.sizes[:, None] <= max_count
        return self._to_padded_indices(torch.where(is_small, enumerate_rows(random_rows.T), random_rows))

    def _to_padded_indices(self, local_rows: Tensor) -> PaddedIndices:
        """Convert per-shape `local_rows` ([M] or [B, M]) to global rows. Rows beyond a shape's end become padding."""
        if len(self) == 1:
            local_rows = local_rows.view(1, -1)
            return PaddedIndices(local_rows, torch.ones_like(local_rows, dtype=torch.bool))
        valid = local_rows < self.sizes[:, None]
        return PaddedIndices(self.starts[:, None] + local_rows * valid, valid)

    def split(self, values: Tensor, dim: int = 0) -> Sequence[Tensor]:
        """Split `values` along `dim` into one tensor for each shape, each with its own storage."""
        return torch.ops.aten.split_with_sizes_copy(values, self.counts, dim)


def rank_points(points: Tensor) -> Tensor:
    """Return the rank [n] of each of one shape's `points` [n, D] in `Segments.sort_by_centroid_distance`."""
    return invert_permutation(Segments.from_arrays([points]).sort_by_centroid_distance(points))
