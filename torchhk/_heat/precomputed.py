"""The neighbour graph of a data set that is given only by the distances between its rows.

Without coordinates nothing is denoised, so the unit of time and the lengths of paths include the noise.
"""

import warnings
from dataclasses import dataclass

import scipy
import torch
from torch import Tensor

from .._geometry.cloud.classification import estimate_growth_dimension
from .._geometry.graph import Graph
from .._geometry.metrics import DenseMetric, Metric, NeighbourLists, SparseMetric, find_nearest_columns
from .._geometry.neighbour_graph import NeighbourGraph, find_replicates
from .._geometry.samples import compact_labels
from .._geometry.search.neighbours import find_linked_representatives
from .._util.tensors import enumerate_rows, find_first_members, gather_rows, iterate_blocks, to_numpy
from ..settings import DataSettings
from .shortest_paths import build_length_matrix, normalise_pseudotime


@dataclass(frozen=True, eq=False)
class PrecomputedGraph:
    """The graph on the n distinct rows of a distance matrix [N, N]. It does not keep the matrix."""

    graph: NeighbourGraph
    row_nodes: Tensor  # [N] the node of each row
    squared_lengths: Tensor  # [E] of the graph's edges
    dim: int

    @classmethod
    def from_distances(cls, matrix: Tensor, settings: DataSettings, merges_replicates: bool) -> "PrecomputedGraph":
        """Build the graph of the dense or CSR `matrix` [N, N]. Rows at the distance zero share a node."""
        row_nodes = compact_labels(find_linked_representatives(_find_zero_pairs(matrix), len(matrix)))
        if not row_nodes.any():
            raise ValueError(f"too few points: all {len(matrix)} coincide")
        while True:
            metric = _build_metric(matrix, row_nodes)
            lists = metric.find_neighbours(metric.get_all_rows(), min(settings.neighbours, metric.size - 1))
            representatives = find_replicates(metric, lists) if merges_replicates else None
            if representatives is None:
                break
            row_nodes = gather_rows(compact_labels(representatives), row_nodes)

        graph = NeighbourGraph.from_lists(metric, lists, settings.alpha)
        squared_lengths = metric.compute_squared_distances(graph.edges[0], graph.edges[1, :, None])[:, 0]
        if isinstance(metric, SparseMetric) and squared_lengths.max().sqrt() > metric.missing_distance / 2:
            warnings.warn(
                "the sparse X is not connected, so its components are linked in an arbitrary order: store more "
                "neighbours of each row, or pass all distances or the features",
                stacklevel=1,
            )
        return cls(graph, row_nodes, squared_lengths, estimate_growth_dimension(lists.squared_distances.sqrt()))

    def assemble_laplacian(self) -> Graph:
        """Return the Laplacian, in the squared unit of the distances."""
        mean_squares = self.graph.compute_mean_squares(self.graph.lists.squared_distances)
        return self.graph.assemble_laplacian(mean_squares, self.dim)

    def compute_interpolation_weights(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Return nodes [M, k] and weights [M, k] for new rows, from their dense or CSR distances [M, N]."""
        node_count, k = self.graph.lists.indices.shape
        if matrix.layout == torch.strided:
            columns = find_first_members(self.row_nodes, node_count)
            blocks = iterate_blocks(len(matrix), matrix.shape[1], matrix.device)
            nearest = [matrix[rows].index_select(1, columns).double().topk(k, largest=False) for rows in blocks]
            distances, indices = (torch.cat(parts) for parts in zip(*nearest))
            lists = NeighbourLists(distances.square(), indices)
        else:
            rows, columns = _get_stored_pairs(matrix)
            pairs = torch.stack([rows, gather_rows(self.row_nodes, columns)])
            lists = find_nearest_columns(pairs, matrix.values(), len(matrix), node_count, k)
        return lists.indices, self.graph.compute_interpolation_weights(lists)

    def compute_pseudotime(self, roots: Tensor) -> Tensor:
        """Return the [N] normalised lengths of the shortest paths from the nearest of the rows `roots`."""
        is_inlier = self.graph.is_inlier
        length_matrix = build_length_matrix(self.graph.edges, self.squared_lengths, len(is_inlier))
        root_nodes = to_numpy(gather_rows(self.row_nodes, roots))
        lengths = scipy.sparse.csgraph.dijkstra(length_matrix, indices=root_nodes, min_only=True)
        pseudotime = normalise_pseudotime(torch.as_tensor(lengths, device=roots.device), is_inlier)
        return gather_rows(pseudotime, self.row_nodes)


def _get_stored_pairs(matrix: Tensor) -> Tensor:
    """Return the indices [2, E] of the entries of a CSR `matrix`."""
    return torch.stack([torch.repeat_interleave(matrix.crow_indices().diff().long()), matrix.col_indices().long()])


def _find_zero_pairs(matrix: Tensor) -> Tensor:
    """Return the indices [2, Z] of the zeros of a dense `matrix`, or of the stored zeros of a CSR one."""
    if matrix.layout == torch.strided:
        return (matrix == 0).nonzero().T
    return _get_stored_pairs(matrix)[:, matrix.values() == 0]


def _build_metric(matrix: Tensor, row_nodes: Tensor) -> Metric:
    """Return the distances between nodes: those of their first rows, or the least stored one of any of their rows."""
    node_count = int(row_nodes.max()) + 1
    if matrix.layout == torch.strided:
        return DenseMetric(matrix, find_first_members(row_nodes, node_count))
    return SparseMetric(gather_rows(row_nodes, _get_stored_pairs(matrix)), matrix.values(), node_count)


def check_distances(matrix: Tensor, is_fitting: bool) -> None:
    """Raise unless the dense or CSR `matrix` holds distances to the fitted rows, which are its own if `is_fitting`."""
    if matrix.requires_grad and torch.is_grad_enabled():
        raise ValueError("there is no gradient in X with metric='precomputed': detach it, or pass the features")
    if is_fitting and len(matrix) != matrix.shape[1]:
        raise ValueError(f"X must be square with metric='precomputed', got the shape {list(matrix.shape)}")
    is_dense = matrix.layout == torch.strided
    if not is_dense and len(empty_rows := enumerate_rows(matrix)[matrix.crow_indices().diff() == 0]):
        raise ValueError(f"row {int(empty_rows[0])} of the sparse X has no distance: store those of its neighbours")
    values = matrix if is_dense else matrix.values()
    if values.min() < 0:  # The first words are those that scikit-learn requires.
        raise ValueError(f"Negative values in data: X must hold distances, got {float(values.min()):g}")
    if is_fitting:
        diagonal = matrix.diagonal() if is_dense else values[_get_stored_pairs(matrix).diff(dim=0)[0] == 0]
        # Distances from matrix products have rounding errors there, and similarities have their largest values.
        if len(diagonal) and diagonal.double().mean() > values.mean(dtype=torch.float64) / 2:
            raise ValueError(
                f"X must hold distances with metric='precomputed', but its diagonal reaches {float(diagonal.max()):g}: "
                "pass similarities to Manifold.from_graph instead"
            )
