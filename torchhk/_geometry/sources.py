"""Points on the manifold as interpolation weights on a few nodes, and the point location that computes them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._util.tensors import (
    compute_squared_norms,
    draw_fixed_random,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    hash_indices,
    iterate_blocks,
    make_identity,
    sum_into_columns,
)
from .search.neighbours import NeighbourSearch

if TYPE_CHECKING:
    from .domain import Domain
    from .mesh.domain import Mesh

ON_FACE_TOLERANCE = 1e-6  # a position this close to a face lies on it, to float32 precision
VERTEX_TOLERANCE = 1e-4  # a source whose largest barycentric weight is this close to 1 starts at that vertex
INITIAL_FACE_CANDIDATES = 4  # the faces with the nearest centroids, which are tested first

# Delaunay simplices on charts. Lengths are in chart radii.
NEAREST_CANDIDATES = 16  # plus 4d: fewer than one random position in 100,000 is then outside their hull
GHOST_DISTANCE = 0.7  # from a boundary facet to its ghost node, which is about one sample spacing
SLACK_COST = 1e3  # for each unit by which the mean misses the position; it exceeds the diameter of any circumsphere
TIE_BREAK_COST = 1e-6  # selects one triangulation of cocircular nodes for all positions
PIVOT_TOLERANCE = 1e-9  # a smaller gain or pivot is rounding error
MAX_PIVOTS_PER_VERTEX = 12  # about three are typical; a truncated search still interpolates


@dataclass(frozen=True)
class Sources:
    """S points of a domain. Source s is the mean of `nodes[s]` under `weights[s]`, or on a cloud its projection."""

    domain: Domain
    nodes: Tensor  # [S, c]
    weights: Tensor  # [S, c]
    explicit_positions: Tensor | None = None  # [S, D] the positions; None if the sources are nodes
    # [S] the face of each source on a mesh; None if the sources are vertices.
    faces: Tensor | None = None

    @classmethod
    def from_nodes(cls, domain: Domain, nodes: Tensor) -> Sources:
        return cls(domain, nodes[:, None], domain.points.new_ones(len(nodes), 1))

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice | Tensor) -> Sources:
        between, faces = (None if field is None else field[rows] for field in (self.explicit_positions, self.faces))
        return Sources(self.domain, self.nodes[rows], self.weights[rows], between, faces)

    @cached_property
    def positions(self) -> Tensor:
        """The positions of the sources, [S, D]."""
        return (
            gather_rows(self.domain.points, self.nodes[:, 0])
            if self.explicit_positions is None
            else self.explicit_positions
        )

    @property
    def nearest(self) -> Tensor:
        """The node of greatest weight of each source, [S]."""
        return self.nodes.gather(1, self.weights.argmax(1, keepdim=True)).squeeze(1)

    @property
    def is_at_node(self) -> Tensor:
        """A mask [S] of the sources that coincide with their `nearest` node."""
        return self.weights.amax(1) >= 1 - VERTEX_TOLERANCE

    @property
    def centroids(self) -> Tensor:
        """The weighted means [S, D] of the nodes."""
        return (self.weights[:, :, None] * gather_rows(self.domain.points, self.nodes)).sum(1)

    def build_diracs(self, mass: Tensor) -> Tensor:
        """Return the densities [n, S] of one unit of heat at each source, for the nodes' `mass` [n]."""
        return sum_into_columns(self.nodes, self.weights / mass[self.nodes], len(mass))

    def interpolate(self, fields: Tensor) -> Tensor:
        """Interpolate `fields` [..., n] at the sources, and return [..., S]."""
        return (fields[..., self.nodes] * self.weights).sum(-1)

    def interpolate_diagonal(self, fields: Tensor) -> Tensor:
        """Interpolate each of `fields` [T, S, n] at its own source, and return [T, S]."""
        return (fields.take_along_dim(self.nodes[None], 2) * self.weights).sum(-1)


def locate_on_mesh(mesh: Mesh, positions: Tensor) -> Sources:
    """Return the points of `mesh` that are nearest to `positions` [S, D].

    Their gradient in `positions` is that of a displacement within the face.
    """
    faces, coordinates = find_nearest_faces(mesh, positions.detach())
    if positions.requires_grad:
        corners = gather_rows(mesh.points.detach(), gather_rows(mesh.faces, faces))
        sides = corners[:, 1:] - corners[:, :1]
        gram = sides @ sides.mT
        ridge = (1e-12 * gram.sum((1, 2), keepdim=True).abs() + 1e-60) * make_identity(2, gram)
        dual_basis = torch.linalg.solve_ex(gram + ridge, sides)[0]
        increments = (dual_basis * (positions - positions.detach())[:, None]).sum(2)  # zeros that carry the gradient
        coordinates = coordinates + torch.cat([-increments.sum(1, keepdim=True), increments], 1)
    return _build_face_sources(mesh, faces, coordinates)


def locate_on_charts(domain: Domain, positions: Tensor) -> Sources:
    """Project `positions` [S, D] onto the charts, and return the weights of the Delaunay simplex around each.

    The weights are constant in the points. Like the projections, they are continuous and differentiable in `positions`.
    """
    candidate_count = NEAREST_CANDIDATES + 4 * domain.dim
    width = candidate_count * max(positions.shape[1], domain.neighbours.shape[1])
    blocks = list(iterate_blocks(len(positions), width, positions.device)) or [slice(0)]
    with torch.set_grad_enabled(positions.requires_grad and torch.is_grad_enabled()):
        parts = [_locate_block(domain, positions[rows], candidate_count) for rows in blocks]
        nodes, weights, projections = map(torch.cat, zip(*parts))
    return Sources(domain, nodes, weights, projections)


def _locate_block(domain: Domain, positions: Tensor, candidate_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nodes [S, d + 1], the weights [S, d + 1] and the projections [S, D] of `locate_on_charts`."""
    charts = domain.charts
    candidates = _find_candidate_nodes(domain, positions, candidate_count)
    nearest = candidates[:, 0]
    centres = charts.project_points(nearest, positions.detach()[:, None])
    radii = gather_rows(charts.radius, nearest)[:, None, None]
    axes = charts.get_frames(nearest)[:, : domain.dim] / radii

    offsets = gather_rows(domain.points, candidates) - centres
    if (domain.cells.robin > 0).any():
        offsets = torch.cat([offsets, offsets + _compute_ghost_offsets(domain, candidates)], 1)
        candidates = candidates.repeat(1, 2)
    costs = compute_squared_norms(offsets / radii) + TIE_BREAK_COST * hash_indices(candidates) / 2**31
    simplices, inverses = _find_enclosing_simplices(axes @ offsets.mT, costs)
    is_vertex = simplices < candidates.shape[1]
    nodes = candidates.gather(1, simplices * is_vertex)

    def compute_weights(points: Tensor) -> Tensor:
        """Return the barycentric coordinates of [S, D] `points`. Negative ones are zeroed, but keep their gradient."""
        coordinates = axes @ (points[:, None] - centres).mT
        weights = (inverses[:, :, -1] + (inverses[:, :, :-1] @ coordinates)[:, :, 0]) * is_vertex
        weights = weights - weights.detach().clamp(max=0)
        return weights / weights.sum(1, keepdim=True)

    # The projections onto the vertices' charts are interpolated, so that no single chart decides.
    repeated = positions.repeat_interleave(nodes.shape[1], 0)[:, None]
    vertex_projections = charts.project_points(nodes.flatten(), repeated).view(*nodes.shape, positions.shape[1])
    projections = (compute_weights(positions)[:, :, None] * vertex_projections).sum(1)
    return nodes, compute_weights(projections), projections


def _find_candidate_nodes(domain: Domain, positions: Tensor, count: int) -> Tensor:
    """Return [S, c] nodes around `positions`: the `count` nearest, in order, and the neighbours of the first.

    Where normals separate two sheets, a node whose neighbours include none of the first's is replaced by the first.
    """
    candidates = domain.search(positions, count)[1]
    neighbours = gather_rows(domain.neighbours, candidates[:, 0])
    if domain.normals is not None:
        table = neighbours.sort(1)[0]
        queries = gather_rows(domain.neighbours, candidates).flatten(1)
        matches = table.gather(1, torch.searchsorted(table, queries).clamp(max=table.shape[1] - 1)) == queries
        is_same_sheet = matches.unflatten(1, (candidates.shape[1], -1)).any(2)
        candidates = torch.where(is_same_sheet, candidates, candidates[:, :1])
    return torch.cat([candidates, neighbours], 1)


def _compute_ghost_offsets(domain: Domain, nodes: Tensor) -> Tensor:
    """Return the [S, c, D] offsets from `nodes` [S, c] to their copies beyond the boundary, or zeros if they have none.

    These ghost nodes extend values evenly across the boundary, and replace the slivers along the hull of the samples.
    """
    charts = domain.charts
    distances = gather_rows(domain.cells.clearance, nodes) + GHOST_DISTANCE * gather_rows(charts.radius, nodes)
    return distances[..., None] * compute_outward_normals(domain, nodes)


def compute_outward_normals(domain: Domain, nodes: Tensor) -> Tensor:
    """Return the [..., D] unit normals of the boundary facets of `nodes` [...], or zeros where there is none."""
    tangents = domain.charts.get_frames(nodes)[..., : domain.dim, :]
    return (gather_rows(domain.cells.outward, nodes)[..., None] * tangents).sum(-2)


def _find_enclosing_simplices(sites: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Minimise Σ w · cost over the weights w ≥ 0 for which the mean of the `sites` [S, d, c] is the origin.

    With squared distances as `costs` [S, c], the optimal basis of this linear programme is the Delaunay simplex around
    the origin. The simplex method starts from the first site. Costly slack variables, one for each direction of each
    axis, keep it feasible outside the hull.

    Returns:
        The [S, d + 1] columns of the basis, which are slack variables from c on, and the [S, d + 1, d + 1] inverse of
        the basis, which maps (u, 1) to the barycentric coordinates of u.
    """
    count, dim, site_count = sites.shape
    identity = make_identity(dim + 1, sites)
    slack = torch.cat([identity[:, :dim], -identity[:, :dim]], 1).expand(count, -1, -1)
    columns = torch.cat([torch.nn.functional.pad(sites, (0, 0, 0, 1), value=1), slack], 2)
    costs = torch.nn.functional.pad(costs, (0, 2 * dim), value=SLACK_COST)
    slack_columns = site_count + enumerate_rows(identity[:dim]) + dim * (sites[:, :, 0] > 0)
    basis = torch.nn.functional.pad(slack_columns, (0, 1))
    inverses = torch.linalg.inv_ex(columns.take_along_dim(basis[:, None], 2))[0]

    pending = enumerate_rows(sites)
    for _ in range(MAX_PIVOTS_PER_VERTEX * (dim + 1)):
        inverse = inverses[pending]
        prices = costs.gather(1, basis[pending])[:, None] @ inverse
        gains, entering = ((prices @ columns)[:, 0] - costs).max(1, keepdim=True)
        rows = find_nonzero(gains[:, 0] > PIVOT_TOLERANCE)
        if len(rows) == 0:
            break
        pending, columns, costs, inverse, entering = (
            gather_rows(tensor, rows) for tensor in (pending, columns, costs, inverse, entering)
        )
        change = (inverse @ columns.take_along_dim(entering[:, None], 2))[:, :, 0]
        weights = inverse[:, :, -1].clamp(min=0)
        leaving = torch.where(change > PIVOT_TOLERANCE, weights / change, torch.inf).argmin(1, keepdim=True)
        pivot = change.gather(1, leaving)
        step = change.scatter(1, leaving, pivot - 1) / pivot
        inverses[pending] = inverse - step[:, :, None] * inverse.take_along_dim(leaving[:, :, None], 1)
        basis[pending] = basis[pending].scatter(1, leaving, entering)
    return basis, inverses


def find_nearest_faces(mesh: Mesh, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the face [S] nearest to each of `positions` [S, D], and the barycentric coordinates [S, 3] on it.

    Faces are tested in the order of their centroids' distances, until no untested face can be nearer.
    """
    search, max_radius = mesh.centroid_search
    pending = enumerate_rows(positions)
    faces = torch.empty_like(pending)
    coordinates = positions.new_empty(len(positions), 3)
    count = INITIAL_FACE_CANDIDATES
    while len(pending):
        unresolved = []
        for block in iterate_blocks(len(pending), 9 * count * positions.shape[1], positions.device):
            rows = pending[block]
            centroid_distances, candidates = search(positions[rows], count)
            faces[rows], coordinates[rows], distances = _select_nearest_face(mesh, positions[rows], candidates)
            lower_bound = centroid_distances[:, -1] - max_radius
            unresolved.append(rows[find_nonzero((distances > ON_FACE_TOLERANCE) & (lower_bound < distances))])
        if count >= len(mesh.faces):
            break
        pending = torch.cat(unresolved)
        count *= 4
    return faces, coordinates


def locate_around_vertices(mesh: Mesh, positions: Tensor, vertices: Tensor) -> Sources:
    """Return the point nearest to each of `positions` [S, D] on the faces around its entry of `vertices` [S]."""
    order, offsets = mesh.vertex_corners
    starts = gather_rows(offsets, vertices)
    counts = gather_rows(offsets, vertices + 1) - starts
    slots = enumerate_rows(order[: int(counts.max())])
    parts = []
    for rows in iterate_blocks(len(positions), 9 * len(slots) * positions.shape[1], positions.device):
        candidates = gather_rows(order, starts[rows, None] + slots % counts[rows, None]) // 3
        parts.append(_select_nearest_face(mesh, positions[rows], candidates)[:2])
    faces, coordinates = map(torch.cat, zip(*parts))
    return _build_face_sources(mesh, faces, coordinates)


def _select_nearest_face(mesh: Mesh, positions: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nearest [S] of the `candidates` [S, m], the barycentric coordinates [S, 3] and the distance [S]."""
    corners = gather_rows(mesh.points.detach(), gather_rows(mesh.faces, candidates)) - positions[:, None, None]
    coordinates, distances = _project_origin_on_triangles(corners.flatten(0, 1))
    distances, best = distances.view_as(candidates).min(1)
    best = best + candidates.shape[1] * enumerate_rows(best)
    return gather_rows(candidates.flatten(), best), gather_rows(coordinates, best), distances


def _build_face_sources(mesh: Mesh, faces: Tensor, coordinates: Tensor) -> Sources:
    nodes = gather_rows(mesh.faces, faces)
    positions = (coordinates[:, None] @ gather_rows(mesh.points.detach(), nodes)).squeeze(1)
    return Sources(mesh, nodes, coordinates, positions, faces)


def _project_origin_on_triangles(corners: Tensor) -> tuple[Tensor, Tensor]:
    """Return the barycentric coordinates [P, 3] and distance [P] of each triangle's point nearest to the origin.

    `corners` is [P, 3, D]. The candidates are the projections onto the three edges and onto the interior.
    """
    sides = corners.roll(-1, 1) - corners
    eye = make_identity(3, corners)
    edge_parameters = (-(corners * sides).sum(2) / sides.square().sum(2).clamp(min=1e-300)).clamp(0, 1)
    on_edges = torch.lerp(eye, eye.roll(-1, 0), edge_parameters[:, :, None])
    spans = corners[:, 1:] - corners[:, :1]
    interior = torch.linalg.solve_ex(spans @ spans.mT, -spans @ corners[:, 0, :, None])[0].mT
    interior = torch.cat([1 - interior.sum(2, keepdim=True), interior], 2)
    candidates = torch.cat([on_edges, torch.where((interior >= 0).all(2, keepdim=True), interior, eye[0])], 1)
    distances, best = (candidates @ corners).norm(dim=2).min(1)
    return candidates[enumerate_rows(best), best], distances


def build_subset_interpolation(points: Tensor, fraction: float, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a random `fraction` of `points`, indices [N, k] into it, and inverse-square-distance weights."""
    subset = draw_fixed_random(len(points), device=points.device).argsort()[: max(k, round(fraction * len(points)))]
    distances, index = NeighbourSearch(points[subset])(points, k)
    weights = 1 / (distances.square() + 1e-24)
    return subset, index, weights / weights.sum(1, keepdim=True)
