"""Distances between the rows of a data set: from coordinates, from a dense matrix, or from a sparse one.

The neighbour graph is built from this interface alone, so all three get the same construction.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.tensors import (
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    iterate_blocks,
    map_blocks,
    scatter_min,
    stable_argsort,
)
from .search.neighbours import NeighbourSearch
from .segments import Segments

DATA_RECALL = 0.95  # the target fraction of true neighbours in an approximate search
LANDMARK_COUNT = 1024  # rows, plus one of each group, whose distances determine which groups are nearest
# A distance that a sparse matrix omits, in units of its largest one. No path along stored distances prefers it.
MISSING_DISTANCE_FACTOR = 100


class NeighbourLists(NamedTuple):
    """The k nearest rows of each of M queries, nearest first. A shorter list is padded with infinite distances."""

    squared_distances: Tensor  # [M, k] float64
    indices: Tensor  # [M, k]


class Metric(ABC):
    """The distances between `size` rows, whose tensors lie on `device`."""

    size: int
    device: torch.device

    @abstractmethod
    def find_neighbours(self, rows: Tensor, k: int) -> NeighbourLists:
        """Return the `k` nearest other rows of each of `rows` [M], for k < `size`."""

    @abstractmethod
    def compute_squared_distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the finite squared distances [M, k] from each of `rows` [M] to its `columns` [M, k]."""

    def compute_distance_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the distances [M, C] from all `rows` [M] to all `columns` [C], without gradient."""
        return self.compute_squared_distances(rows, columns.expand(len(rows), -1)).sqrt()

    def get_all_rows(self) -> Tensor:
        """Return the row indices [size]."""
        return torch.arange(self.size, device=self.device)

    def select_landmarks(self, groups: Tensor) -> Tensor:
        """Return distinct rows that sample the data evenly, and include a member of each of the `groups` [size]."""
        order = self._canonical_order
        first_members = find_first_members(gather_rows(groups, order), int(groups.max()) + 1)
        return torch.cat([order[:: 1 + self.size // LANDMARK_COUNT], gather_rows(order, first_members)]).unique()

    @cached_property
    def _canonical_order(self) -> Tensor:
        return self.get_all_rows()


class EuclideanMetric(Metric):
    """The distances between float64 `coordinates` [n, C], in which they are differentiable."""

    def __init__(self, coordinates: Tensor) -> None:
        self.coordinates = coordinates
        self.size = len(coordinates)
        self.device = coordinates.device

    @cached_property
    def search(self) -> NeighbourSearch:
        """A search over the coordinates."""
        return NeighbourSearch(self.coordinates, recall=DATA_RECALL)

    def find_neighbours(self, rows: Tensor, k: int) -> NeighbourLists:
        queries = self.coordinates if len(rows) == self.size else gather_rows(self.coordinates, rows)
        distances, indices = self.search(queries, k + 1)
        is_self = indices == rows[:, None]
        is_self[:, -1] |= ~is_self.any(1)  # among equal rows, a row may not find itself
        indices = indices[~is_self].view(-1, k)
        if self.coordinates.requires_grad:  # the search's distances have no gradient
            return NeighbourLists(self.compute_squared_distances(rows, indices), indices)
        return NeighbourLists(distances.square()[~is_self].view(-1, k), indices)

    def find_rows_near(self, positions: Tensor, k: int) -> NeighbourLists:
        """Return the `k` rows nearest to each of `positions` [M, C], with differentiable distances."""
        indices = self.search(positions, k)[1]
        width = indices.shape[1] * positions.shape[1]
        return NeighbourLists(map_blocks(self._compute_squared_offsets, positions, indices, width=width), indices)

    def compute_squared_distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        return map_blocks(
            lambda tails, heads: self._compute_squared_offsets(gather_rows(self.coordinates, tails), heads),
            rows,
            columns,
            width=columns.shape[1] * self.coordinates.shape[1],
        )

    def _compute_squared_offsets(self, positions: Tensor, columns: Tensor) -> Tensor:
        return gather_rows(self.coordinates, columns).sub_(positions[:, None]).square().sum(2)

    def compute_distance_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        coordinates = self.coordinates.detach()
        return torch.cdist(gather_rows(coordinates, rows), gather_rows(coordinates, columns))

    @cached_property
    def _canonical_order(self) -> Tensor:
        """An order [n] of the rows that does not depend on the given one."""
        return Segments.from_arrays([self.coordinates]).sort_by_centroid_distance(self.coordinates)


class DenseMetric(Metric):
    """The distances among the `selected_rows` [n] of a dense `matrix` [N, N], which is not copied."""

    def __init__(self, matrix: Tensor, selected_rows: Tensor) -> None:
        self._matrix = matrix
        self._selected_rows = selected_rows
        self.size = len(selected_rows)
        self.device = matrix.device

    def find_neighbours(self, rows: Tensor, k: int) -> NeighbourLists:
        all_rows = self.get_all_rows()
        blocks = []
        for block in iterate_blocks(len(rows), len(self._matrix), self.device):
            distances = self.compute_distance_block(rows[block], all_rows)
            blocks.append(distances.scatter_(1, rows[block, None], torch.inf).topk(k, largest=False))
        distances, indices = (torch.cat(parts) for parts in zip(*blocks))
        return NeighbourLists(distances.square(), indices)

    def compute_squared_distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        tails, heads = (gather_rows(self._selected_rows, indices) for indices in (rows[:, None], columns))
        return self._matrix[tails, heads].double().square()

    def compute_distance_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        matrix_rows = gather_rows(self._matrix, gather_rows(self._selected_rows, rows))
        return matrix_rows.index_select(1, gather_rows(self._selected_rows, columns)).double()


class SparseMetric(Metric):
    """The `distances` [E] of the `pairs` [2, E] of `size` rows. A pair may be given repeatedly, and in either order.

    Attributes:
        missing_distance: the distance of all other pairs, which are in no neighbour list.
    """

    def __init__(self, pairs: Tensor, distances: Tensor, size: int) -> None:
        self.size = size
        self.device = pairs.device
        self.missing_distance = MISSING_DISTANCE_FACTOR * float(distances.max())
        is_off_diagonal = pairs[0] != pairs[1]
        pairs = pairs[:, is_off_diagonal]
        self._keys, self._distances = _reduce_pairs(
            torch.cat([pairs, pairs.flip(0)], 1), distances[is_off_diagonal].repeat(2), size
        )

    def find_neighbours(self, rows: Tensor, k: int) -> NeighbourLists:
        lists = _list_nearest_entries(self._keys, self._distances, self.size, self.size, k)
        return NeighbourLists(*(gather_rows(table, rows) for table in lists))

    def compute_squared_distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        keys = rows[:, None] * self.size + columns
        entries = torch.searchsorted(self._keys, keys).clamp_(max=len(self._keys) - 1)
        is_stored = gather_rows(self._keys, entries) == keys
        distances = gather_rows(self._distances, entries).where(is_stored, self.missing_distance)
        return distances.square() * (rows[:, None] != columns)

    def select_landmarks(self, groups: Tensor) -> Tensor:
        """Add both ends of the shortest stored pair that leaves each group, which an even sample would miss."""
        pairs = torch.stack([self._keys // self.size, self._keys % self.size])
        tail_groups, head_groups = gather_rows(groups, pairs)
        crossing = find_nonzero(tail_groups != head_groups)
        shortest = find_group_minimisers(gather_rows(tail_groups, crossing), gather_rows(self._distances, crossing))
        return torch.cat([super().select_landmarks(groups), pairs[:, crossing[shortest]].flatten()]).unique()


def find_nearest_columns(pairs: Tensor, distances: Tensor, row_count: int, column_count: int, k: int) -> NeighbourLists:
    """Return the `k` nearest columns of each row, given the `distances` [E] of (row, column) `pairs` [2, E]."""
    return _list_nearest_entries(*_reduce_pairs(pairs, distances, column_count), row_count, column_count, k)


def find_group_minimisers(groups: Tensor, values: Tensor) -> Tensor:
    """Return the index [G] of the first smallest of the `values` [E] in each of the `groups` [E] that occurs."""
    order = stable_argsort(values)
    labels, compact_groups = gather_rows(groups, order).unique(return_inverse=True)
    return gather_rows(order, find_first_members(compact_groups, len(labels)))


def _reduce_pairs(pairs: Tensor, distances: Tensor, column_count: int) -> tuple[Tensor, Tensor]:
    """Return the ascending keys row · `column_count` + column of the distinct `pairs`, and their least distances."""
    keys, inverse = (pairs[0] * column_count + pairs[1]).unique(return_inverse=True)
    distances = distances.double()
    return keys, scatter_min(inverse, distances, distances.new_full((len(keys),), torch.inf))


def _list_nearest_entries(keys: Tensor, distances: Tensor, row_count: int, column_count: int, k: int) -> NeighbourLists:
    """Return the `k` smallest entries of each row of the matrix that `_reduce_pairs` describes."""
    rows = keys // column_count
    order = stable_argsort(distances)
    order = gather_rows(order, stable_argsort(gather_rows(rows, order)))  # `rows` ascend, so they keep their order
    ranks = enumerate_rows(rows) - torch.searchsorted(rows, rows)
    is_listed = ranks < k
    slots = rows[is_listed], ranks[is_listed]
    entries = order[is_listed]
    squared_distances = distances.new_full((row_count, k), torch.inf).index_put_(slots, distances[entries].square())
    return NeighbourLists(
        squared_distances, keys.new_zeros(row_count, k).index_put_(slots, keys[entries] % column_count)
    )
