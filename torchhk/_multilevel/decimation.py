"""Decimation of a mesh or a cloud by vertex clustering, for walkers, which need charts and not only a matrix.

Each node joins the largest of its aggregates in the hierarchy that is flat and away from the boundary. The seeds of
those aggregates are the retained nodes, so the cells are graded: each is as wide as the time and the local feature size
allow, and a thin part, a fold or a boundary keeps only its own surroundings fine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from .._geometry.cloud.domain import Cloud, Subcloud
from .._geometry.domain import Domain
from .._geometry.graph import Graph
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.samples import find_first_duplicates
from .._geometry.sources import Sources
from .._linalg.dense_eigh import eigvalsh
from .._repair.editable_mesh import find_collapsed_faces, sort_face_corners
from .._repair.mesh import repair_mesh
from .._util.tensors import (
    enumerate_rows,
    find_nonzero,
    gather_rows,
    iterate_blocks,
    map_blocks,
    scatter_min,
    scatter_sum,
)
from .aggregation import contract_edges, dilate_mask, select_edges, select_incident_edges
from .coarsening import compute_embedding, find_weak_edges
from .levels import Level, Transfer

MAX_NORMAL_VARIANCE = 0.15  # the mean squared sine of the normal's tilt in a flat aggregate. Shapes lose 1% of area.
MAX_CHART_NORMAL_VARIANCE = 0.33  # the same with the neighbouring aggregates, beyond which a quadratic chart misfits
MAX_BENDING = math.sqrt(12 * MAX_NORMAL_VARIANCE)  # the mean curvature times the width of a cylinder's flat aggregate
MAX_RETAINED_FRACTION = 0.6  # of the nodes. With more, decimation does not repay its cost.
MIN_NODES_PER_DIM = 18  # A decimated shape has at least this number to the power d of nodes.


@dataclass(frozen=True, eq=False)
class DecimatedLevel(Level):
    """A level whose domain is a mesh or a cloud."""

    clusters: Tensor  # [fine nodes] the coarse node that represents each

    @property
    def fine_indices(self) -> Tensor:
        """The fine node that each coarse node coincides with."""
        indices = enumerate_rows(self.clusters)
        for transfer in self.transfers:
            indices = gather_rows(indices, transfer.fine_indices)
        return indices

    def locate(self, sources: Sources) -> Sources:
        """Return sources at the same positions, searched from their own clusters so that they stay on their sheet."""
        domain = self.problem.domain
        positions = sources.positions
        clusters = gather_rows(self.clusters, sources.nearest)
        if isinstance(domain, Mesh):
            return self.problem.locate_points(positions, clusters)
        candidates = gather_rows(domain.neighbours, clusters)
        distances = (gather_rows(domain.points, candidates) - positions[:, None]).norm(dim=2)
        nearest = candidates.gather(1, distances.argmin(1, keepdim=True))
        return Sources(domain, nearest, torch.ones_like(positions[:, :1]), positions)


def decimate_shape(levels: Sequence[Level]) -> DecimatedLevel | None:
    """Decimate a curve or a surface by its `levels` 1 to k. Return None if too many nodes would remain."""
    levels = [level for level in levels if len(level.problem.graph.mass) >= MIN_NODES_PER_DIM**level.fine.domain.dim]
    if not levels:
        return None
    fine = levels[0].fine
    embedding = compute_embedding(fine.equation)
    is_retained = _find_flat_aggregate_seeds(fine, embedding, levels) == enumerate_rows(fine.graph.mass)
    retained = find_nonzero(is_retained)
    if len(retained) > MAX_RETAINED_FRACTION * len(is_retained):
        return None

    transfers = _extend_transfers(levels[-1].transfers, is_retained)
    clusters = _assign_clusters(embedding, transfers)
    if isinstance(fine.domain, Mesh):
        clusters = _relax_to_voronoi_cells(embedding, retained, clusters, fine.graph.edges)
    domain = _build_domain(fine, retained, clusters)

    samples = domain.samples  # A mesh drops the retained nodes that are left without a face.
    last = transfers[-1]
    transfers[-1] = Transfer(
        gather_rows(samples.index, last.nodes), last.weights, gather_rows(last.fine_indices, samples.first_point)
    )
    singular_mask = torch.zeros_like(transfers[-1].fine_indices, dtype=torch.bool)
    problem = Problem(domain, fine.laplacian, fine.absorbs)
    return DecimatedLevel(problem, fine, tuple(transfers), singular_mask, gather_rows(samples.index, clusters))


def _find_flat_aggregate_seeds(fine: Problem, embedding: Tensor, levels: Sequence[Level]) -> Tensor:
    """Return the seed [n] of each node's largest flat aggregate away from the boundary, or else the node itself.

    Both sides of a thin part have the same tangents, so an aggregate around its rim would look flat. The mean curvature
    shows the rim at the scale of its own radius, and no larger aggregate may contain it.
    """
    dim = fine.domain.dim
    moments, curvatures = _compute_edge_moments(fine.graph, embedding)
    volumes = fine.graph.mass
    is_folded = _detect_folds(curvatures, volumes, dim)
    is_boundary = fine.boundary.nodes
    if isinstance(fine.domain, Mesh):  # The flux through a non-manifold vertex depends on the cells around it.
        is_boundary = is_boundary | fine.domain.singular
    seeds = ancestors = fine_indices = enumerate_rows(is_boundary)
    for level in levels:
        transfer = level.transfers[-1]
        graph = level.problem.graph
        aggregates = transfer.nodes[:, 0]
        sum_aggregates = partial(scatter_sum, aggregates, size=transfer.coarse_count)
        moments, curvatures, volumes = map(sum_aggregates, (moments, curvatures, volumes))
        edges = select_edges(graph.edges, ~find_weak_edges(graph, graph.degree))
        is_boundary = sum_aggregates(is_boundary.int()) > 0
        is_interior = ~dilate_mask(is_boundary, edges, torch.ones_like(edges[0], dtype=torch.float32), 1)

        is_folded = (sum_aggregates(is_folded.int()) > 0) | _detect_folds(curvatures, volumes, dim)
        is_flat = (_compute_normal_variances(moments, dim) < MAX_NORMAL_VARIANCE) & ~is_folded
        if isinstance(fine.domain, Cloud):
            neighbour_moments = sum(
                scatter_sum(a, gather_rows(moments, b), len(moments)) for a, b in (edges, edges.flip(0))
            )
            is_flat &= _compute_normal_variances(moments + neighbour_moments, dim) < MAX_CHART_NORMAL_VARIANCE

        ancestors = gather_rows(aggregates, ancestors)
        fine_indices = gather_rows(fine_indices, transfer.fine_indices)
        seeds = torch.where(gather_rows(is_flat & is_interior, ancestors), gather_rows(fine_indices, ancestors), seeds)
    return seeds


def _compute_edge_moments(graph: Graph, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return ½ Σ w δx δxᵀ [n, D, D] and Σ w δx [n, D] over each node's edges.

    They are the integrals over its cell of the projection onto the tangent space, and of the mean curvature vector.
    """
    node_count, ambient_dim = points.shape
    moments = points.new_zeros(node_count, ambient_dim**2, dtype=torch.float32)
    curvatures = points.new_zeros(node_count, ambient_dim, dtype=torch.float32)
    for block in iterate_blocks(len(graph.weights), ambient_dim**2, points.device, 2**26):
        tails, heads = graph.edges[:, block]
        offsets = (gather_rows(points, heads) - gather_rows(points, tails)).float()
        fluxes = offsets * graph.weights[block, None].float()
        terms = (fluxes[:, :, None] * offsets[:, None]).flatten(1)
        moments += scatter_sum(tails, terms, node_count) + scatter_sum(heads, terms, node_count)
        curvatures += scatter_sum(tails, fluxes, node_count) - scatter_sum(heads, fluxes, node_count)
    return moments.div_(2).view(node_count, ambient_dim, ambient_dim), curvatures


def _compute_normal_variances(moments: Tensor, dim: int) -> Tensor:
    """Return the mean squared sine [A] of the tilt in each region, given the `moments` [A, D, D] of its tangents."""
    eigenvalues = eigvalsh(moments)
    return dim * eigenvalues[:, :-dim].sum(1) / eigenvalues.sum(1)


def _detect_folds(curvatures: Tensor, volumes: Tensor, dim: int) -> Tensor:
    """Return a mask [A] of the regions that bend too much, given their integrated mean `curvatures` [A, D]."""
    return curvatures.norm(dim=1) > MAX_BENDING * volumes ** (1 - 1 / dim)


def _extend_transfers(transfers: tuple[Transfer, ...], is_retained: Tensor) -> list[Transfer]:
    """Add the fine nodes in `is_retained` [n] to every level of `transfers`, where they keep their own values."""
    extended_transfers = []
    level_nodes = enumerate_rows(is_retained)  # the fine indices of the hierarchy's current level
    extended_nodes = level_nodes  # those together with the retained nodes, ascending
    for transfer in transfers:
        level_rows = torch.zeros_like(is_retained, dtype=torch.long).index_copy_(
            0, level_nodes, enumerate_rows(level_nodes)
        )
        rows = gather_rows(level_rows, extended_nodes)
        level_nodes = gather_rows(level_nodes, transfer.fine_indices)
        is_coarse = is_retained.index_fill(0, level_nodes, True)

        stencils = gather_rows(level_nodes, gather_rows(transfer.nodes, rows))
        stencils = torch.where(gather_rows(is_retained, extended_nodes)[:, None], extended_nodes[:, None], stencils)
        stencils = gather_rows(is_coarse.cumsum(0) - 1, stencils)
        fine_indices = find_nonzero(gather_rows(is_coarse, extended_nodes))
        extended_transfers.append(Transfer(stencils, gather_rows(transfer.weights, rows), fine_indices))
        extended_nodes = find_nonzero(is_coarse)
    return extended_transfers


def _assign_clusters(points: Tensor, transfers: list[Transfer]) -> Tensor:
    """Return the nearest [n] of the coarsest nodes from which each of `points` [n, D] is interpolated."""
    level_points = [points]
    for transfer in transfers:
        level_points.append(gather_rows(level_points[-1], transfer.fine_indices))
    centres = level_points.pop()

    def choose_nearest(candidates: Tensor, weights: Tensor, positions: Tensor) -> Tensor:
        distances = (
            (gather_rows(centres, candidates) - positions[:, None]).norm(dim=2).masked_fill_(weights <= 0, torch.inf)
        )
        return candidates.gather(1, distances.argmin(1, keepdim=True))[:, 0]

    clusters = enumerate_rows(centres)
    for transfer, positions in zip(reversed(transfers), reversed(level_points)):
        clusters = map_blocks(
            choose_nearest, gather_rows(clusters, transfer.nodes), transfer.weights, positions, width=16
        )
    return clusters


def _relax_to_voronoi_cells(points: Tensor, retained: Tensor, clusters: Tensor, edges: Tensor) -> Tensor:
    """Move nodes to a neighbour's cluster while its centre is nearer than their own, and return the `clusters` [n].

    The clusters are then Voronoi cells of the `retained` nodes, so the triangles between them do not fold.
    """
    centres = gather_rows(points, retained)
    squared_distances = (points - gather_rows(centres, clusters)).square().sum(1)
    has_changed = torch.ones_like(clusters, dtype=torch.bool)
    while True:
        frontier = select_incident_edges(edges, has_changed)
        frontier = select_edges(frontier, gather_rows(clusters, frontier[0]) != gather_rows(clusters, frontier[1]))
        nodes = frontier.flatten()
        candidates = gather_rows(clusters, frontier.flip(0).flatten())
        candidate_distances = (gather_rows(points, nodes) - gather_rows(centres, candidates)).square().sum(1)
        min_distances = scatter_min(nodes, candidate_distances, squared_distances)
        has_changed = min_distances < squared_distances
        if not has_changed.any():
            return clusters
        best = find_nonzero(
            gather_rows(has_changed, nodes) & (candidate_distances == gather_rows(min_distances, nodes))
        )
        clusters = scatter_min(nodes[best], candidates[best], clusters.masked_fill(has_changed, len(retained)))
        squared_distances = min_distances


def _build_domain(fine: Problem, retained: Tensor, clusters: Tensor) -> Domain:
    """Return the cloud or the mesh on the `retained` nodes, with the connectivity of their `clusters` [n]."""
    if isinstance(fine.domain, Cloud):
        return Subcloud(fine.domain, retained, clusters, contract_edges(fine.graph.edges, clusters, len(retained)))
    mesh = cast(Mesh, fine.domain)
    samples = mesh.samples.with_nodes(gather_rows(mesh.points, retained))
    faces = _drop_collapsed_and_folded_faces(gather_rows(clusters, mesh.faces))
    return repair_mesh(samples, faces, mesh.depth, repair=False)


def _drop_collapsed_and_folded_faces(faces: Tensor) -> Tensor:
    """Drop collapsed faces, and cancel faces on the same corners in pairs, since they would leave a fin."""
    faces = faces[~find_collapsed_faces(faces)]
    multiplicities = find_first_duplicates(sort_face_corners(faces)).bincount(minlength=len(faces))
    return faces[multiplicities % 2 == 1]
