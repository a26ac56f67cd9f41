"""The Laplacians of a triangle mesh: cotangent, intrinsic Delaunay, and that of Belkin, Sun and Wang."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._util.memory import check_memory
from ..._util.tensors import allocate_empty, enumerate_rows, find_nonzero, gather_rows, scatter_sum
from ...settings import LaplacianSettings
from ..graph import Boundary, Graph
from ..search.neighbours import NeighbourSearch
from .triangulation import (
    DelaunayTriangulation,
    IntrinsicTriangulation,
    compute_apex,
    compute_cotangents,
    compute_triangle_area,
    get_next_halfedge,
    make_delaunay,
)

if TYPE_CHECKING:
    from .domain import Mesh

COCIRCULAR_TOLERANCE = 1e-9  # an edge of smaller weight is a diagonal of a cyclic quadrilateral
BELKIN_CUTOFF = 7  # in units of sqrt(h): the pairs beyond it contribute under 1e-4 of the sum
INITIAL_BELKIN_NEIGHBOURS = 128  # about 77 lie within the cutoff at the default width
BELKIN_BYTES_PER_PAIR = 100  # for the search, the weights and the assembly


def assemble_mesh_laplacian(mesh: Mesh, settings: LaplacianSettings) -> tuple[Graph, Boundary]:
    """Assemble the operator that `settings` selects. The Dirichlet nodes are the ends of the boundary edges."""
    size = len(mesh.points)
    if settings.operator == "delaunay":
        graph = assemble_delaunay_graph(make_delaunay(mesh.build_cover()), size)
    else:
        graph = assemble_cotangent_graph(mesh.build_cover(), size)
    if settings.operator == "belkin":
        graph = assemble_belkin_graph(mesh.points, graph, settings.width)
    return graph, Boundary(mesh.on_boundary, torch.zeros_like(graph.mass))


def _weigh_edges(triangulation: IntrinsicTriangulation, cotangents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lower half-edge [E], the ends [2, E] and w = (cot α + cot β) / 2 [E] of each edge of the cover."""
    twin = triangulation.twin
    lower = (enumerate_rows(twin) < twin).nonzero_static(size=len(twin) // 2)[:, 0]
    upper = gather_rows(twin, lower)
    weights = gather_rows(cotangents, lower).add_(gather_rows(cotangents, upper)).div_(2 * triangulation.sheets)
    edges = allocate_empty(twin, 2, len(lower))
    for ends, halfedges in zip(edges, (lower, upper)):
        torch.index_select(triangulation.faces.flatten(), 0, halfedges, out=ends)
    return lower, edges, weights


def assemble_cotangent_graph(triangulation: IntrinsicTriangulation, size: int) -> Graph:
    """Return the cotangent weights on `size` vertices, each of which has a third of the area of its faces as mass."""
    _, edges, weights = _weigh_edges(triangulation, compute_cotangents(triangulation.lengths).flatten())
    areas = compute_triangle_area(*triangulation.lengths.unbind(1)) / (3 * triangulation.sheets)
    return Graph(edges, weights, scatter_sum(triangulation.faces.flatten(), areas.repeat_interleave(3), size))


def assemble_delaunay_graph(triangulation: DelaunayTriangulation, size: int) -> Graph:
    """Return the cotangent weights w on `size` vertices, with the areas of their Voronoi cells as masses.

    That area is Σ w · length² / 4 over the edges of a vertex, and is continuous across flips.
    """
    lower, edges, weights = _weigh_edges(triangulation, triangulation.cotangents)
    areas = weights * gather_rows(triangulation.lengths.flatten(), lower).square()
    mass = (scatter_sum(edges[0], areas, size) + scatter_sum(edges[1], areas, size)) / 4
    if weights.requires_grad:
        cocircular = find_nonzero(weights.abs() < COCIRCULAR_TOLERANCE)
        extra_edges, extra_weights = _build_flip_gradient_edges(triangulation, lower[cocircular], weights[cocircular])
        edges = torch.cat([edges, extra_edges], 1)
        weights = torch.cat([weights, extra_weights])
    return Graph(edges, weights, mass)


def _build_flip_gradient_edges(
    triangulation: IntrinsicTriangulation, ab: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return zero-weight edges that give cyclic quadrilaterals the mean gradient of their two triangulations.

    Flipping the diagonal `ab` of weight w adds w g gᵀ / (g_a g_b) to the stiffness, where g is the affine dependency of
    the four corners. The stiffness therefore has a kink at w = 0, as in any rectangle.
    """
    tails = triangulation.faces.flatten()
    lengths = triangulation.lengths.detach().flatten()
    ba = triangulation.twin[ab]
    bc, ad = get_next_halfedge(ab), get_next_halfedge(ba)
    ca, db = get_next_halfedge(bc), get_next_halfedge(ad)
    cx, cy = compute_apex(lengths[ab], lengths[ca], lengths[bc])
    dx, dy = compute_apex(lengths[ab], lengths[ad], lengths[db])
    across = cy / (cy + dy)
    along = (torch.lerp(cx, dx, across) / lengths[ab]).clamp(1e-6, 1 - 1e-6)
    corners = tails[torch.stack([ab, ba, ca, db])]
    dependency = torch.stack([1 - along, along, across - 1, -across])
    pairs = torch.triu_indices(4, 4, 1, device=ab.device)
    # [6, quadrilaterals] the off-diagonal stiffness of the flip, divided by w.
    flip = dependency[pairs].prod(0) / (dependency[0] * dependency[1])
    return corners[pairs].flatten(1), (flip * (weights.detach() - weights) / 2).flatten()


def assemble_belkin_graph(points: Tensor, cotangent_graph: Graph, width: float) -> Graph:
    """Return the mesh Laplacian of Belkin, Sun and Wang: w = a_i a_j exp(-|p_i - p_j|² / 4h) / (4πh²).

    `cotangent_graph` supplies the vertex areas a, and h is `width` times their mean. Pairs beyond `BELKIN_CUTOFF` are
    omitted.
    """
    h = width * cotangent_graph.mass.mean()
    edges = _find_close_pairs(points, BELKIN_CUTOFF * math.sqrt(h.detach()))
    squared_distances = (gather_rows(points, edges[0]) - gather_rows(points, edges[1])).square().sum(1)
    area_products = gather_rows(cotangent_graph.mass, edges).prod(0)
    gaussians = (-squared_distances / (4 * h)).exp()
    weights = area_products * gaussians / (4 * math.pi * h * h)
    return replace(cotangent_graph, edges=edges, weights=weights)


def _find_close_pairs(points: Tensor, radius: float) -> Tensor:
    """Return each pair [2, E] of `points` within `radius` once. Lists that end within it are searched again, longer."""
    search = NeighbourSearch(points)
    pending = enumerate_rows(points)
    pairs = []
    k = INITIAL_BELKIN_NEIGHBOURS
    while len(pending):
        k = min(k, len(points))
        check_memory("Belkin's operator", BELKIN_BYTES_PER_PAIR * k * len(pending), points.device, "lower its width")
        distances, neighbours = search.query_rows(pending, k)
        is_close = distances <= radius
        is_complete = ~is_close[:, -1] | (k == len(points))
        rows, slots = (is_close & (neighbours > pending[:, None]) & is_complete[:, None]).nonzero().T
        pairs.append(torch.stack([pending[rows], neighbours[rows, slots]]))
        pending = pending[~is_complete]
        k *= 2
    return torch.cat(pairs, 1)
