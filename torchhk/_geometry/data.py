"""A data set as a `Domain`: its neighbour graph, and the coordinates without noise that measure lengths along it."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from .._linalg.sparse import build_csr, multiply_sparse
from .._util.tensors import enumerate_rows, gather_rows, sort_keys
from ..settings import DataSettings, LaplacianSettings
from .domain import Domain
from .graph import Boundary, Graph
from .metrics import EuclideanMetric, NeighbourLists
from .neighbour_graph import MIN_SEPARATION, NeighbourGraph, find_replicates
from .samples import Samples
from .search.neighbours import NeighbourSearch
from .search.projection import compute_neighbour_axes, project_onto_axes
from .sources import Sources

# The placeholder is the name of the unavailable quantity.
NO_CHARTS_MESSAGE = (
    "these points are taken as data, which has no charts, and so no {}: if they sample a manifold, pass "
    "settings=Settings(data=DataSettings(kernel=False))"
)


class DataSet(Domain):
    """Distinct samples without charts. The solvers treat them as a graph, so `dim` is 0."""

    no_gradient_message = NO_CHARTS_MESSAGE.format("tangent gradient")

    def __init__(self, samples: Samples, settings: DataSettings) -> None:
        super().__init__(samples, 0)
        self.settings = settings
        self.k = min(settings.neighbours, len(samples.nodes) - 1)

    @classmethod
    def from_samples(cls, samples: Samples, settings: DataSettings, merges_replicates: bool) -> "DataSet":
        """Return the data set with one node for equal `samples`, and with `merges_replicates` for replicates too."""
        data = cls(samples.merge_duplicates(), settings)
        while merges_replicates and (representatives := find_replicates(data.metric, data._lists)) is not None:
            data = cls(data.samples.merge(representatives), settings)
        return data

    @cached_property
    def axes(self) -> Tensor | None:
        """The axes [D, C] along which distances are measured, or None if all coordinates are used."""
        return compute_neighbour_axes(self.points, self.settings.axes) if self.settings.axes else None

    @cached_property
    def coordinates(self) -> Tensor:
        """The points projected onto `axes`, [n, C]."""
        return project_onto_axes(self.points, self.axes)

    @cached_property
    def metric(self) -> EuclideanMetric:
        """The distances between the `coordinates`."""
        return EuclideanMetric(self.coordinates)

    @cached_property
    def search(self) -> NeighbourSearch:
        """A search over the `coordinates`."""
        return self.metric.search

    @cached_property
    def _lists(self) -> NeighbourLists:
        return self.metric.find_neighbours(self.metric.get_all_rows(), self.k)

    @cached_property
    def neighbours(self) -> Tensor:
        return self._lists.indices

    @cached_property
    def graph(self) -> NeighbourGraph:
        """The connected graph on the nodes."""
        return NeighbourGraph.from_lists(self.metric, self._lists, self.settings.alpha)

    def _build_averaging_operator(self) -> Callable[[Tensor], Tensor]:
        """Return the function that multiplies [n, C] values by the transition matrix of the listed edges.

        Links are left out, since they would move the rows beside a gap into it. An outlier's row is zero.
        """
        node_count = len(self.points)
        pairs = torch.stack([enumerate_rows(self.points).repeat_interleave(self.k), self.neighbours.flatten()])
        rows, order = sort_keys(pairs.flatten().clone(), node_count)
        starts = torch.searchsorted(rows, torch.arange(node_count + 1, device=rows.device), out_int32=True)
        columns = gather_rows(pairs.int().flip(0).flatten(), order)
        weights = gather_rows(self.graph.list_weights.flatten().repeat(2), order)
        probabilities = weights / gather_rows(self.graph.list_degrees, rows)
        if not probabilities.requires_grad:
            return partial(multiply_sparse, build_csr(starts, columns, probabilities, node_count))
        multiply = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
        return lambda values: multiply(columns, values, starts, per_sample_weights=probabilities)

    def compute_denoised(self) -> Tensor:
        """Return the coordinates [n, C], averaged twice over their neighbours. An outlier keeps its own.

        This removes most of the noise from the length of a path, and little of its curvature.
        """
        average = self._build_averaging_operator()
        return average(average(self.coordinates)).where(self.graph.is_edge.any(1, keepdim=True), self.coordinates)

    def compute_squared_lengths(self, positions: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the positive squared lengths [M, k] from `rows` [M] to `columns` [M, k] for nodes at `positions`."""
        squared_lengths = EuclideanMetric(positions).compute_squared_distances(rows, columns)
        return squared_lengths + MIN_SEPARATION * gather_rows(self.graph.squared_bandwidths, rows)[:, None]

    def _compute_mean_squares(self) -> Tensor:
        """Return local averages [n] of the increase in mean squared displacement per step of the random walk.

        Between denoised nodes, the mean square of a step is exactly the increase from the fifth step. Earlier steps add
        more, because they cross the noise.
        """
        average = self._build_averaging_operator()
        denoised = average(average(self.coordinates))
        squared_lengths = self.compute_squared_lengths(denoised, enumerate_rows(denoised), self.neighbours)
        return average(average(self.graph.compute_mean_squares(squared_lengths)[:, None]))[:, 0]

    def compute_interpolation_weights(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nodes [M, k] around `positions` [M, D], and differentiable weights [M, k] that sum to one."""
        lists = self.metric.find_rows_near(project_onto_axes(positions, self.axes), self.k)
        return lists.indices, self.graph.compute_interpolation_weights(lists)

    def assemble_laplacian(self, settings: LaplacianSettings, dim: int | None = None) -> tuple[Graph, Boundary]:
        if dim is None:
            raise ValueError("dim is None, but the Laplacian of data needs it: pass the intrinsic dimension")
        graph = self.graph.assemble_laplacian(self._compute_mean_squares(), dim)
        zeros = torch.zeros_like(graph.mass.detach())
        return graph, Boundary(zeros > 0, zeros)

    def locate_points(self, positions: Tensor, vertices: Tensor | None = None) -> Sources:
        nodes, weights = self.compute_interpolation_weights(positions)
        return Sources(self, nodes, weights, positions)
