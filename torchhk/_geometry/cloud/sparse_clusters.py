"""The sparse clusters of a point cloud, each of which is a manifold in its own right, or consists of outliers.

A point's radius is the distance to its farthest listed neighbour. A sparse point is linked to the neighbours that have
it within their own radius, so a gradual change of density stays connected to the bulk of the cloud. The components
that do not connect to the bulk are its sparse clusters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows, scatter_sum
from ..search.neighbours import NeighbourSearch
from ..segments import Segments
from .charts import fit_charts
from .neighbourhoods import move_padding_last

MAX_LINK_DISTANCE = 1.2  # relative to the neighbour's radius. A point farther from all its neighbours is isolated.
SPARSE_RADIUS = 1.8  # relative to the median radius. A point with a larger radius is a candidate outlier.
REMOTE_RATIO = 8  # A remote cluster exceeds this relative radius, and a remote point this relative distance.
# The cosine of the elevation of a cluster's denser neighbours, above which they continue its manifold
MIN_COPLANAR_COSINE = 0.95
MAX_CLUSTER_ROUGHNESS = 0.09  # 30 points of a sphere have 0.06, and the outer shell of background noise has 0.13.
MAX_CLUSTER_FRACTION = 0.05  # of the points. A larger cluster is part of the shape, however sparse it is.


class SparseClusters(NamedTuple):
    """The classification of each point's sparse cluster."""

    is_outlier: Tensor  # [n] The cluster is too small to be a manifold, or is scattered around a much denser one.
    is_manifold: Tensor  # [n] The cluster is a manifold, even if its single points look like outliers.
    parts: Tensor  # [n] the label of such a manifold if its neighbour lists reach into another, or else 0


def estimate_median_radius(radii: Tensor, shapes: Segments) -> Tensor:
    """Return, for each point [n], the median of `radii` [n] over its shape."""
    return shapes.broadcast(shapes.median(radii))


def _label_sparse_clusters(distances: Tensor, neighbours: Tensor, median_radii: Tensor) -> Tensor:
    """Return the sparse cluster [n] of each point, or 0 for the bulk."""
    radii = distances[:, -1].contiguous()
    sparse = find_nonzero(radii > SPARSE_RADIUS * median_radii)
    # Vertex 0 of this graph is the whole bulk, and vertex 1 + i is sparse point i.
    vertices = torch.zeros_like(neighbours[:, 0]).index_copy_(0, sparse, 1 + enumerate_rows(sparse))
    sparse_neighbours = neighbours[sparse]
    rows, columns = (distances[sparse] <= MAX_LINK_DISTANCE * gather_rows(radii, sparse_neighbours)).nonzero().T
    links = torch.stack([1 + rows, gather_rows(vertices, sparse_neighbours[rows, columns])])
    return gather_rows(label_components(links, 1 + len(sparse)), vertices)


def restrict_neighbours_to_parts(search: NeighbourSearch, parts: Tensor, rows: Tensor, neighbours: Tensor) -> Tensor:
    """Restrict the `neighbours` [M, k] of the points `rows` [M] to points with the same label in `parts` [n].

    Points with a non-zero label are searched again among the labelled points. Lists are padded with their own row.
    """
    members = find_nonzero(parts > 0)
    labelled = find_nonzero(gather_rows(parts, rows) > 0)
    if len(labelled):
        count = neighbours.shape[1]
        queries = rows[labelled]
        member_search = NeighbourSearch(search.points[members], search.shapes.group_rows(members))
        nearest = gather_rows(
            members, member_search(search.points[queries], count, search.shapes.get_owners(queries))[1]
        )
        padding = queries[:, None].expand(-1, count - nearest.shape[1])
        neighbours = neighbours.index_copy(0, labelled, torch.cat([nearest, padding], 1))
    is_same_part = gather_rows(parts, neighbours) == gather_rows(parts, rows)[:, None]
    return move_padding_last(torch.where(is_same_part, neighbours, rows[:, None]))


def classify_sparse_clusters(
    search: NeighbourSearch, distances: Tensor, neighbours: Tensor, dim: int
) -> SparseClusters:
    """Classify the sparse clusters by a vote of their points, given the k-nearest `distances` and `neighbours` [n, k].

    A cluster is a manifold if it has at least k points, most of its charts are smooth, and the foreign neighbours of
    its points do not mostly lie in their tangent planes.
    """
    points = search.points
    shapes = search.shapes
    radii = distances[:, -1]
    median_radii = estimate_median_radius(radii, shapes)
    labels = _label_sparse_clusters(distances, neighbours, median_radii)
    sizes = labels.bincount()
    is_cluster = enumerate_rows(sizes) > 0
    is_large = (sizes >= neighbours.shape[1]) & is_cluster
    is_outlier = ~is_large & is_cluster
    is_manifold = torch.zeros_like(is_large)
    is_separate_part = torch.zeros_like(is_large)

    rows = find_nonzero(gather_rows(is_large, labels))
    if len(rows):
        row_labels = labels[rows]
        row_neighbours = neighbours[rows]
        cluster_neighbours = restrict_neighbours_to_parts(
            search, labels * gather_rows(is_large, labels), rows, row_neighbours
        )
        charts = fit_charts(points, rows, cluster_neighbours, dim, shapes=shapes)
        is_foreign = gather_rows(labels, row_neighbours) != row_labels[:, None]
        nearest_foreign = row_neighbours.gather(1, is_foreign.byte().argmax(1, keepdim=True))[:, 0]
        cosines = compute_elevation_cosines(
            charts.frames[:, :dim], gather_rows(points, nearest_foreign) - charts.origin
        )

        is_smooth = charts.roughness < MAX_CLUSTER_ROUGHNESS
        is_remote = radii[rows] > REMOTE_RATIO * median_radii[rows]
        is_adjacent = is_foreign.any(1)
        is_off_plane = is_adjacent & (cosines < MIN_COPLANAR_COSINE)
        votes = torch.stack([is_smooth, is_remote, is_adjacent, is_off_plane], 1).long()
        smooth_counts, remote_counts, adjacent_counts, off_plane_counts = scatter_sum(row_labels, votes, len(sizes)).T

        is_manifold = is_large & (2 * smooth_counts > sizes) & (2 * off_plane_counts >= adjacent_counts)
        is_separate_part = is_manifold & (adjacent_counts > 0)
        shape_sizes = torch.zeros_like(sizes).index_put_((row_labels,), shapes.gather(shapes.sizes, rows))
        is_minor = sizes < MAX_CLUSTER_FRACTION * shape_sizes.double()
        is_outlier |= is_large & ~is_manifold & (adjacent_counts > 0) & (2 * remote_counts > sizes) & is_minor
    return SparseClusters(
        gather_rows(is_outlier, labels),
        gather_rows(is_manifold, labels),
        labels * gather_rows(is_separate_part, labels),
    )


def compute_elevation_cosines(tangents: Tensor, offsets: Tensor) -> Tensor:
    """Return the cosines [M] of the angles between `offsets` [M, D] and the planes of `tangents` [M, d, D]."""
    directions = torch.nn.functional.normalize(offsets, dim=1)
    return (tangents * directions[:, None]).sum(2).norm(dim=1)
