"""Distance in a data set, as the length of the shortest path in its neighbour graph, and pseudotime from it."""

from functools import reduce
from typing import cast

import scipy
import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.data import DataSet
from .._geometry.sources import Sources
from .._linalg.sparse import SparsityPattern
from .._util.tensors import enumerate_rows, gather_rows, iterate_blocks, to_numpy


def build_length_matrix(edges: Tensor, squared_lengths: Tensor, node_count: int) -> scipy.sparse.csr_array:
    """Return the symmetric lengths of `edges` [2, E]. A repeated pair gets the mean of its `squared_lengths` [E]."""
    terms = torch.stack([squared_lengths, torch.ones_like(squared_lengths)], 1).repeat(2, 1)
    pattern, totals = SparsityPattern.from_coo(torch.cat([edges, edges.flip(0)], 1), terms, node_count)
    sums, counts = totals.unbind(1)
    csr_arrays = tuple(map(to_numpy, ((sums / counts).sqrt(), pattern.columns, pattern.row_offsets)))
    return scipy.sparse.csr_array(csr_arrays, (node_count, node_count))


def normalise_pseudotime(lengths: Tensor, is_inlier: Tensor) -> Tensor:
    """Divide the path `lengths` [n] by their maximum in the mask `is_inlier` [n]. An outlier beyond that gets 1."""
    return (lengths / lengths[is_inlier].max().clamp(min=torch.finfo(lengths.dtype).tiny)).clamp(max=1)


class ShortestPaths:
    """The paths in the graph of `data`, whose edges are measured between the denoised points."""

    def __init__(self, data: DataSet) -> None:
        self._points = data.points
        self._denoised = data.compute_denoised()
        edges = data.graph.edges
        with torch.no_grad():
            squared_lengths = data.compute_squared_lengths(self._denoised, edges[0], edges[1, :, None])[:, 0]
        self._length_matrix = build_length_matrix(edges, squared_lengths, len(data.points))

    @staticmethod
    def from_root(root: RootDiscretisation) -> "ShortestPaths":
        """Return the cached paths of `root`, which must be data."""
        data = cast(DataSet, root.geometry.problem.domain)
        return root.get_cached("shortest_paths", lambda: ShortestPaths(data))

    def compute_distances(self, sources: Sources) -> Tensor:
        """Return the [n, S] distances from the nearest node of each source. They are differentiable in the points.

        Denoising contracts a data set that is only a few edges wide, and no path is shorter than its chord. The maximum
        of the two is a metric, as each of them is.
        """
        lengths = self.compute_lengths(sources.nearest)
        chords = torch.cdist(self._points, gather_rows(self._points, sources.nearest))
        return lengths.maximum(chords * (lengths > 0))

    def compute_min_distances(self, sources: Sources) -> Tensor:
        """Return the [n, 1] distances to the nearest of `sources`, which need not be the one with the shortest path."""
        blocks = iterate_blocks(len(sources), len(self._points), self._points.device)
        return reduce(torch.minimum, (self.compute_distances(sources[rows]).amin(1, keepdim=True) for rows in blocks))

    def compute_lengths(self, nodes: Tensor) -> Tensor:
        """Return the [n, S] lengths of the shortest paths from `nodes` [S]. They are differentiable in the points."""
        arrays = scipy.sparse.csgraph.dijkstra(self._length_matrix, indices=to_numpy(nodes), return_predecessors=True)
        lengths, predecessors = (torch.as_tensor(array, device=nodes.device) for array in arrays)
        if self._denoised.requires_grad:
            path_lengths = torch.stack([self._compute_path_lengths(parents.long()) for parents in predecessors])
            lengths = lengths + (path_lengths - path_lengths.detach())
        return lengths.T

    def _compute_path_lengths(self, parents: Tensor) -> Tensor:
        """Return the [n] length of each node's path to its root, by pointer jumping. A root has a negative parent."""
        ancestors = torch.where(parents < 0, enumerate_rows(parents), parents)
        lengths = (gather_rows(self._denoised, ancestors) - self._denoised).norm(dim=1)
        for _ in range(len(parents).bit_length()):
            lengths = lengths + gather_rows(lengths, ancestors)
            ancestors = gather_rows(ancestors, ancestors)
        return lengths
