"""Nearest-neighbour search, with one entry point over SciPy, FAISS, matrix products and the tensor k-d tree."""

import math
import sys
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import (
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    invert_permutation,
    is_host_device,
    iterate_blocks,
    sort_keys,
    stable_argsort,
    to_numpy,
)
from ..segments import PaddedIndices, Segments
from .faiss_index import MIN_RESOLVED_RATIO, PRODUCT_ROUNDING_ERROR, FaissIndex
from .kd_tree import KdTree, build_kd_tree, query_with_stable_ties
from .projection import compute_neighbour_axes, project_onto_axes

DEFAULT_RECALL = 0.995  # the fraction of true neighbours to which an inverted file's search is widened, if affordable
EXTRA_CANDIDATES = 3  # beyond the k requested, since float32 may rank near ties wrongly
MAX_COORDINATE = 2.0**50  # relative to the typical norm; coordinates are clamped so that no square overflows
MAX_TREE_DIM = 12  # with more coordinates, FAISS is faster than a k-d tree
MAX_TREE_DIM_FOR_DATA = 6  # the same for points that may fill their space
MANIFOLD_PROBED_CELLS = 16  # the initial number of probed cells of an inverted file, for a manifold's charts
DATA_PROBED_CELLS = 4  # the same for data, and for at most three coordinates
PROBE_COUNT = 128  # estimates a fraction of a shape's points with a standard error of at most 0.045
RECALL_NEIGHBOUR_COUNT = 10  # neighbours of each probe, among which the recall is measured
MAX_UNPROJECTED_WORK = 1e10  # points² · coordinates, up to which all coordinates are searched
RECENTRING_RADIUS = 1 / 8  # queries within this fraction of their norm of each other are searched again together
SHAPE_SEPARATION = 2.0**400  # between the shapes in a shared tree: larger than any coordinate, and exact in sums
MAX_SERIAL_QUERIES = 2000  # up to this many queries of SciPy's tree do not justify starting threads


class NeighbourSearch:
    """Finds the nearest neighbours among fixed, centred `points` [n, D].

    For small D it uses a k-d tree: SciPy's on a CPU, and the tensor tree on a GPU. For larger D, candidates come from
    FAISS on a CPU under Linux, and from a matrix product elsewhere. Both work in float32, and for very large D on a
    projection, so they propose extra candidates, which are ranked by true distance. Where float32 cannot separate a
    query's neighbours, the search is repeated around a nearer origin.

    Among very many points, FAISS probes only as many cells as are needed for the target `recall`. Pass `recall` for
    data, which may fill its space and tolerates a lower recall than a manifold's charts. `faiss` selects FAISS for any
    D, where it is available.

    For small D, `shapes` may partition the points. A query then finds only the points of its own shape.
    """

    def __init__(
        self, points: Tensor, shapes: Segments | None = None, *, faiss: bool = False, recall: float | None = None
    ) -> None:
        self.points = points.detach()
        self.on_host = is_host_device(points.device)
        self.shapes = shapes or Segments.from_arrays([points])
        self.tree: Any = None
        # On macOS and Windows, FAISS's OpenMP runtime beside torch's can abort the process.
        self.uses_faiss = self.on_host and sys.platform == "linux"
        may_fill_space = recall is not None and points.shape[1] > MAX_TREE_DIM_FOR_DATA
        if len(self.shapes) > 1:
            self.tree = _PerShapeSearch(self.points, self.shapes)
        elif points.shape[1] > MAX_TREE_DIM or (self.uses_faiss and (faiss or may_fill_space)):
            self._build_index(recall)
        elif self.on_host:
            self.tree = _build_scipy_tree(to_numpy(points))
        else:
            self.tree = build_kd_tree(self.points)

    def __call__(self, queries: Tensor, k: int, owners: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the ascending distances [Q, k] and the indices [Q, k] of the points nearest to `queries` [Q, D].

        With several shapes, `owners` [Q] holds the shape index of each query.
        """
        queries = queries.detach()
        k = min(k, len(self.points))
        if owners is not None:
            return self.tree.nearest(queries, k, owners)
        if self.tree is None:
            return self._query_index(queries, k)
        if not self.on_host:
            return query_with_stable_ties(self.tree, len(self.points), queries, k)
        distances, indices = map(torch.from_numpy, _query_scipy_tree(self.tree, to_numpy(queries), k))
        return distances, indices

    def query_rows(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Query with the points `rows` [Q] themselves."""
        if not self._has_scipy_tree or len(rows) <= MAX_SERIAL_QUERIES:
            return self(gather_rows(self.points, rows), k, self.shapes.get_owners(rows))
        # Successive queries that lie close together find their leaves in the cache.
        order = sort_keys(gather_rows(self.spatial_ranks, rows), len(self.points))[1]
        distances, indices = self(gather_rows(self.points, gather_rows(rows, order)), k)
        inverse = invert_permutation(order)
        return gather_rows(distances, inverse), gather_rows(indices, inverse)

    def query_all_points(self, k: int) -> tuple[Tensor, Tensor]:
        """Query with all the points themselves."""
        return self.query_rows(enumerate_rows(self.points), k)

    @property
    def _has_scipy_tree(self) -> bool:
        return isinstance(self.tree, scipy.spatial.cKDTree)

    @cached_property
    def spatial_ranks(self) -> Tensor:
        """The ranks [n] of the points in an order that keeps near ones together, if that suits a cache."""
        return (
            invert_permutation(torch.tensor(self.tree.indices)) if self._has_scipy_tree else enumerate_rows(self.points)
        )

    def _compress(self, points: Tensor) -> Tensor:
        """Project `points` onto the search axes, and return float32 [n, ≤ D] in a unit that suits its range."""
        scaled = project_onto_axes(points, self.axes) / self.unit
        return scaled.float().clamp_(-MAX_COORDINATE, MAX_COORDINATE).contiguous()

    def _build_index(self, recall: float | None) -> None:
        count, ambient_dim = self.points.shape
        sample = gather_rows(self.points, self.probes.rows[0])
        self.unit = 2.0 ** math.frexp(float(sample.norm(dim=1).median()))[1]
        needs_projection = recall is None and count**2 * ambient_dim > MAX_UNPROJECTED_WORK
        self.axes = compute_neighbour_axes(self.points) if needs_projection else None
        self.index: Any = self._compress(self.points)
        if self.uses_faiss:
            probed_cell_count = DATA_PROBED_CELLS if ambient_dim <= 3 or recall else MANIFOLD_PROBED_CELLS
            # The cells of an inverted file, and so the neighbours that it misses, depend on the order of its points.
            self.index = FaissIndex(to_numpy(gather_rows(self.index, self.centroid_order)), probed_cell_count)
        if ambient_dim > 3 and self._is_inverted_file:
            while self.measure_recall() < (recall or DEFAULT_RECALL):
                if not self.index.widen():
                    break

    @property
    def _is_inverted_file(self) -> bool:
        return self.tree is None and self.uses_faiss and self.index.cells > 1

    @cached_property
    def probes(self) -> PaddedIndices:
        """The `PROBE_COUNT` points of each shape whose neighbourhoods represent it."""
        return self.sample_probes(PROBE_COUNT)

    def sample_probes(self, max_count: int) -> PaddedIndices:
        """Return `Segments.sample_probes` of the points, which are sorted only once."""
        return self.shapes.sample_probes(self.points, max_count, self.centroid_order)

    @cached_property
    def centroid_order(self) -> Tensor:
        """The rows [n] in the order of `Segments.sort_by_centroid_distance`."""
        return self.shapes.sort_by_centroid_distance(self.points)

    @cached_property
    def _true_probe_radii(self) -> tuple[Tensor, Tensor]:
        """The positions [P, D] of the probes, and the true distance [P, 1] to the last neighbour of each."""
        probes = gather_rows(self.points, self.probes.valid_rows)
        nearest = find_nearest_by_products(self.points, probes, min(RECALL_NEIGHBOUR_COUNT + 1, len(self.points)))
        return probes, self._compute_distances(probes, nearest).amax(1, keepdim=True)

    def measure_recall(self) -> float:
        """Measure the fraction of returned neighbours that are as near as the true ones, on a sample of the points."""
        probes, true_radii = self._true_probe_radii
        return float((self(probes, RECALL_NEIGHBOUR_COUNT + 1)[0][:, 1:] <= true_radii * (1 + 1e-9)).double().mean())

    def _compute_distances(self, queries: Tensor, indices: Tensor) -> Tensor:
        """Return the distances [Q, k] from `queries` [Q, D] to the points `indices` [Q, k]."""
        distances = queries.new_empty(indices.shape)
        for rows in iterate_blocks(len(queries), indices.shape[1] * queries.shape[1], queries.device):
            distances[rows] = gather_rows(self.points, indices[rows]).sub_(queries[rows, None]).norm(dim=-1)
        return distances

    def _query_index(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        count = len(self.points)
        candidate_count = min(count, k + EXTRA_CANDIDATES + (0 if self.axes is None else k // 2))
        compressed = self._compress(queries)
        if compressed.sum().isnan():
            raise ValueError("cannot find the neighbours of a position that is NaN")
        if self.uses_faiss:
            indices = gather_rows(self.centroid_order, self.index(to_numpy(compressed), candidate_count))
        else:
            indices = find_nearest_by_products(self.index, compressed, candidate_count)
        distances = self._compute_distances(queries, indices)
        farthest_square = distances.amax(1).square()
        distances, order = distances.topk(k, largest=False)
        indices = indices.gather(1, order)
        kth_square = distances[:, -1].square()
        # A point that is no candidate is at most two errors nearer than the farthest candidate.
        error = PRODUCT_ROUNDING_ERROR * queries.norm(dim=1).square()
        # An inverted file resolves the rest within its cells.
        resolution = error if self._is_inverted_file else MIN_RESOLVED_RATIO * error
        unresolved = find_nonzero((kth_square > (farthest_square - 2 * error).clamp(min=0)) & (kth_square < resolution))
        if len(unresolved) and candidate_count < count:
            radii = distances[unresolved, -1]
            distances[unresolved], indices[unresolved] = self._query_recentred(queries[unresolved], radii, k)
        return distances, indices

    def _query_recentred(self, queries: Tensor, radii: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Repeat the search for `queries` whose k neighbours lie within `radii` [Q] far below their norms.

        Each group of queries is searched among the points around it, with one query as the origin. The norms shrink by
        `RECENTRING_RADIUS` each time, so the recursion terminates.
        """
        distances = queries.new_empty(len(queries), k)
        indices = torch.empty_like(distances, dtype=torch.long)
        pending = enumerate_rows(queries)
        while len(pending):
            origin = queries[pending[0]]
            query_distances = _compute_distances_from(origin, queries)[pending]
            in_group = query_distances <= RECENTRING_RADIUS * origin.norm()
            rows = pending[in_group]
            pending = pending[~in_group]
            radius = 1.01 * (query_distances[in_group] + radii[rows]).max()  # with a margin for rounding
            nearby = find_nonzero(_compute_distances_from(origin, self.points) <= radius)
            local_search = NeighbourSearch(gather_rows(self.points, nearby) - origin)
            distances[rows], local_indices = local_search(queries[rows] - origin, k)
            indices[rows] = gather_rows(nearby, local_indices)
        return distances, indices


class NeighbourTable(NamedTuple):
    """A search over n points, and the distances and indices [n, k] of their nearest neighbours."""

    search: NeighbourSearch
    distances: Tensor
    neighbours: Tensor

    @classmethod
    def from_search(cls, search: NeighbourSearch, neighbour_count: int) -> "NeighbourTable":
        return cls(search, *search.query_all_points(neighbour_count))


def _compute_distances_from(origin: Tensor, points: Tensor) -> Tensor:
    """Return the distances [n] from `origin` to `points` by differences, without an [n, D] temporary."""
    return torch.cdist(origin[None].to(points), points, compute_mode="donot_use_mm_for_euclid_dist")[0]


def find_nearest_by_products(points: Tensor, queries: Tensor, k: int) -> Tensor:
    """Return the indices [Q, k] of the nearest `points` by brute force, ranked by |p|² - 2 p · q."""
    squared_norms = points.norm(dim=1).square()
    indices = queries.new_empty(len(queries), k, dtype=torch.long)
    for rows in iterate_blocks(len(queries), len(points), points.device, 2**23):
        indices[rows] = torch.addmm(squared_norms, queries[rows], points.T, alpha=-2).topk(k, largest=False)[1]
    return indices


def find_close_representatives(neighbours: Tensor, is_close: Tensor) -> Tensor:
    """Return the first node [n] of each node's group, as linked by the `neighbours` [n, k] where `is_close` [n, k]."""
    node, slot = is_close.nonzero().T
    return find_linked_representatives(torch.stack([node, neighbours[node, slot]]), len(neighbours))


def find_linked_representatives(links: Tensor, count: int) -> Tensor:
    """Return the first node [count] of each node's connected component under `links` [2, E]."""
    groups = label_components(links, count)
    return gather_rows(find_first_members(groups, count), groups)


def _build_scipy_tree(points: np.ndarray) -> Any:
    return scipy.spatial.cKDTree(points, balanced_tree=False)


def _query_scipy_tree(tree: Any, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances [Q, k] and the indices [Q, k] of the nearest points."""
    worker_count = torch.get_num_threads() if len(queries) > MAX_SERIAL_QUERIES else 1
    distances, indices = tree.query(queries, k, workers=worker_count)
    return distances.reshape(-1, k), indices.reshape(-1, k)


class _PerShapeSearch:
    """Searches each of several shapes, with the result of a search in that shape alone, even where distances tie.

    On a CPU each shape has a SciPy tree. On a GPU they share one tree, in which an extra coordinate separates them.
    """

    def __init__(self, points: Tensor, shapes: Segments) -> None:
        self.points = points
        self.shapes = shapes
        self._trees: dict[int, Any] = {}

    def nearest(self, queries: Tensor, k: int, owners: Tensor) -> tuple[Tensor, Tensor]:
        """Return distances and indices [Q, k] within the shapes `owners` [Q], which must not be empty.

        A shape with fewer than k points repeats its last distance and its first index.
        """
        distances, indices = (self._query_host if is_host_device(queries.device) else self._query_device)(
            queries, k, owners
        )
        if all(count >= k for count in self.shapes.counts if count):
            return distances, indices
        last = gather_rows(self.shapes.sizes, owners)[:, None] - 1
        ranks = enumerate_rows(distances.T)
        return distances.gather(1, ranks.minimum(last)), indices.gather(1, ranks * (ranks <= last))

    def _query_host(self, queries: Tensor, k: int, owners: Tensor) -> tuple[Tensor, Tensor]:
        points = to_numpy(self.points)
        host_queries = to_numpy(queries)
        host_owners = to_numpy(owners)
        distances = np.empty((len(host_queries), k))
        indices = np.empty((len(host_queries), k), np.int64)
        order = np.argsort(host_owners, kind="stable")
        for shape, (segment, rows) in enumerate(
            zip(self.shapes.slices, np.split(order, np.bincount(host_owners).cumsum()))
        ):
            if len(rows):
                if shape not in self._trees:
                    self._trees[shape] = _build_scipy_tree(points[segment])
                distances[rows], local_indices = _query_scipy_tree(self._trees[shape], host_queries[rows], k)
                indices[rows] = local_indices + segment.start
        return torch.from_numpy(distances), torch.from_numpy(indices)

    @cached_property
    def _shared_tree(self) -> KdTree:
        # So that a split within one shape's extra coordinate is a plane too.
        order = stable_argsort(self.points[:, 0])
        tree = build_kd_tree(gather_rows(_append_shape_coordinate(self.points, self.shapes.shape_index), order))
        return tree._replace(members=gather_rows(order, tree.members))

    def _query_device(self, queries: Tensor, k: int, owners: Tensor) -> tuple[Tensor, Tensor]:
        return query_with_stable_ties(self._shared_tree, len(self.points), _append_shape_coordinate(queries, owners), k)


def _append_shape_coordinate(positions: Tensor, owners: Tensor) -> Tensor:
    return torch.cat([positions, SHAPE_SEPARATION * owners[:, None].to(positions)], 1)
