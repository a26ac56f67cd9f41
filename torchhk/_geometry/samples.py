"""The user's points as normalised, distinct nodes, and the map back to one row per point."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._linalg.sparse import build_coo
from .._util.checks import find_missing_rows
from .._util.tensors import (
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    hash_indices,
    is_host_device,
    iterate_blocks,
    scatter_sum,
    stable_argsort,
)
from .search.neighbours import NeighbourSearch
from .segments import Segments

SCALE_SAMPLE_SIZE = 20_000  # points of each shape from which its centre and scale are estimated


@dataclass(frozen=True)
class Samples:
    """The nodes of a shape, centred and of unit size, in float64. A point is `centre + scale * node`.

    Coincident points share a node and its mass. A point off the manifold (unreferenced, or an outlier) has no mass, and
    reports the values of the nearest node. A missing (non-finite) point has no mass either: it reports the values of
    the last finite point before it, or else of the first finite point.
    """

    nodes: Tensor  # [n, D]
    index: Tensor  # [N] the node of each point
    mass_fraction: Tensor  # [N] the point's fraction of its node's mass
    centre: Tensor  # [D]
    scale: float
    joined: Segments | None = None  # set if the nodes belong to several shapes, which are never merged with each other

    @classmethod
    def from_points(cls, points: Tensor) -> "Samples":
        """Normalise `points` [N, D], with one node for each finite point."""
        if (missing := find_missing_rows(points)) is not None:
            present = ~missing
            index = (present.cumsum(0) - 1).clamp(min=0)
            return replace(cls.from_points(points[present]), index=index, mass_fraction=present.double())
        centres, scales = compute_centres_and_scales(points.detach(), Segments.from_arrays([points]))
        centre = centres[0]
        scale = float(scales)
        if math.isnan(scale):
            distances = (points.detach().double() - centre).norm(dim=1)
            if not distances.any():
                raise ValueError(f"too few points: all {len(points)} coincide")
            scale = float(distances[distances > 0].median())
        nodes = (points - centre).div_(scale)
        return cls(nodes, enumerate_rows(nodes), nodes.new_ones(len(nodes)), centre, scale)

    @cached_property
    def shapes(self) -> Segments:
        """The partition of the nodes into shapes."""
        return self.joined or Segments.from_arrays([self.nodes])

    def with_nodes(self, nodes: Tensor) -> "Samples":
        """Return samples in the same units, with one point for each of `nodes`."""
        return replace(self, nodes=nodes, index=enumerate_rows(nodes), mass_fraction=nodes.new_ones(len(nodes)))

    def normalise(self, positions: Tensor) -> Tensor:
        return (positions - self.centre) / self.scale

    def restrict(self, values: Tensor) -> Tensor:
        """Average `values` [N, C] at the points onto the nodes, and return [n, C]."""
        return scatter_sum(self.index, values * self.mass_fraction[:, None], len(self.nodes))

    def distribute_mass(self, mass: Tensor) -> Tensor:
        """Distribute the `mass` [n] of the nodes among the points, and return [N]."""
        return self.expand(mass, 0) * self.mass_fraction

    def expand(self, values: Tensor, dim: int) -> Tensor:
        """Copy `values` from the nodes to the points along the axis `dim`."""
        is_identity = len(self.index) == len(self.nodes)  # merging and dropping keep the order
        return values if is_identity else values.index_select(dim, self.index)

    def expand_matrix(self, indices: Tensor, entries: Tensor) -> Tensor:
        """Return Rᵀ A R as a sparse [N, N] matrix, where A is given in COO form on the nodes and R is `restrict`."""
        massive_points = find_nonzero(self.mass_fraction > 0)
        counts = self.index[massive_points].bincount()
        massive_points = massive_points[stable_argsort(self.index[massive_points])]
        for axis in range(2 if len(self.index) > len(self.nodes) else 0):
            copy_counts = counts[indices[axis]]
            source_entry = enumerate_rows(entries).repeat_interleave(copy_counts)
            indices = indices[:, source_entry]
            # The offsets are negative: they count back from the end of each node's points.
            copy_offsets = enumerate_rows(source_entry) - copy_counts.cumsum(0)[source_entry]
            indices[axis] = massive_points[counts.cumsum(0)[indices[axis]] + copy_offsets]
            entries = entries[source_entry] * self.mass_fraction[indices[axis]]
        return build_coo(indices, entries, len(self.index))

    @property
    def first_point(self) -> Tensor:
        """The first point with mass of each node, [n]."""
        massive_points = find_nonzero(self.mass_fraction > 0)
        return massive_points[find_first_members(self.index[massive_points], len(self.nodes))]

    def merge(self, representatives: Tensor) -> "Samples":
        """Replace each group of nodes by its mean. `representatives` [n] maps each node to one that maps to itself."""
        is_representative = representatives == enumerate_rows(representatives)
        if is_representative.all():
            return self
        group = compact_labels(representatives)
        counts = group.bincount()
        origin = gather_rows(self.nodes.detach(), representatives)
        nodes = origin[is_representative] + scatter_sum(group, self.nodes - origin, len(counts)) / counts[:, None]
        index = group[self.index]
        joined = self.joined and self.joined.select_by_mask(is_representative)
        return replace(self, nodes=nodes, index=index, mass_fraction=self.mass_fraction / counts[index], joined=joined)

    def merge_duplicates(self) -> "Samples":
        """Merge the nodes with equal coordinates."""
        return self.merge(find_first_duplicates(self.nodes))

    def detect_duplicates(self) -> Tensor:
        """Return a mask [B] of the shapes that have nodes with equal coordinates."""
        first_equal = find_first_duplicates(self.shapes.append_shape_index(self.nodes))
        return self.shapes.mark_owners(find_nonzero(first_equal != enumerate_rows(first_equal)))

    def select(self, mask: Tensor) -> "Samples":
        """Drop the nodes outside `mask` [n]. Their points are assigned, without mass, to the nearest remaining node."""
        if mask.all():
            return self
        nodes = self.nodes[mask]
        target = mask.cumsum(0) - 1
        dropped = find_nonzero(~mask)
        joined = self.joined and self.joined.select_by_mask(mask)
        search = NeighbourSearch(nodes, joined)
        target[dropped] = search(self.nodes[dropped], 1, self.shapes.get_owners(dropped))[1][:, 0]
        mass_fraction = self.mass_fraction * mask[self.index]
        return replace(self, nodes=nodes, index=target[self.index], mass_fraction=mass_fraction, joined=joined)


def compute_centres_and_scales(points: Tensor, shapes: Segments) -> tuple[Tensor, Tensor]:
    """Return the median [B, D] of each shape's finite `points` [N, D], and the median distance [B] from it.

    Points at the centre itself are excluded from that distance, which is NaN if no other point is sampled.
    """
    sampled = shapes.sample_strided(SCALE_SAMPLE_SIZE)
    sample = gather_rows(points, sampled.rows).double()
    centres = sampled.median(sample)
    distances = (sample - centres[:, None]).norm(dim=2)
    return centres, sampled.select(distances > 0).median(distances)


def compact_labels(representatives: Tensor) -> Tensor:
    """Return the index [n] that each node has after all nodes are merged into their `representatives` [n]."""
    return gather_rows((representatives == enumerate_rows(representatives)).cumsum(0) - 1, representatives)


def find_first_duplicates(rows: Tensor) -> Tensor:
    """Return, for each of the float64 or int64 `rows` [n, C], the index of the first equal row.

    Rows are hashed to one integer and sorted. A row whose hash collides with a different row's maps to itself.
    """
    keys = torch.empty(len(rows), dtype=torch.long, device=rows.device)
    column_seeds = 2 * hash_indices(enumerate_rows(rows.T) + 1) + 1
    row_blocks = list(iterate_blocks(len(rows), rows.shape[1], rows.device))
    for block in row_blocks:
        bits = (rows[block].detach() + 0).view(torch.long)  # adding zero turns -0.0 into 0.0
        bits = (bits ^ (bits >> 32)) * column_seeds
        keys[block] = ((bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D).sum(1)
    # Several times as fast as an argsort.
    if is_host_device(keys.device) and np.diff(np.sort(keys.numpy())).all():
        return enumerate_rows(keys)
    keys, order = keys.sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    first_index = enumerate_rows(keys)
    if len(counts) < len(rows):
        first_index[order] = order[counts.cumsum(0) - counts].repeat_interleave(counts)
        first_index = torch.where((gather_rows(rows, first_index) == rows).all(1), first_index, enumerate_rows(keys))
    return first_index
