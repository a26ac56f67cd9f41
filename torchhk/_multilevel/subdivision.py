"""Subdivision of a mesh by edge bisection, which leaves its surface unchanged, globally or near some positions.

Edges are bisected in rounds, so each new vertex is the mean of two earlier ones and every face lies in an original
face. The decisions depend on values only. The new vertices then carry the gradient of the original ones.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._geometry.mesh.domain import Mesh
from .._geometry.mesh.triangulation import compute_side_lengths, compute_triangle_area, get_next_halfedge
from .._geometry.problem import Problem
from .._geometry.search.neighbours import MAX_TREE_DIM, NeighbourSearch
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows

SLIVER_ASPECT_RATIO = 3  # of length to height, above which a triangle is a sliver
MIN_ABSORBING_LENGTH = 1 / 64  # of the maximum length. Heat that passes between closer vertices is absorbed anyway.
TIE_FACTOR = 1.0137  # A length counts as longer only by this factor, so that round-off decides no comparison.

# The kinds of half-edge
INNER_EDGE = 0  # inside an original face
ORIGINAL_EDGE = 1  # on a side of an original face
ABSORBING_EDGE = 2  # on such a side where u = 0

# The children of a face, in terms of its corners 0, 1, 2 and the midpoints 3, 4, 5 of the sides that start there.
# Rows 0 to 7 are indexed by the bit mask of the bisected sides. Rows 8, 9 and 10 are for the same sides as the rows
# TWO_SIDE_PATTERNS, with the other diagonal.
NO_CHILD = (-1, -1, -1)
SPLIT_PATTERNS = (
    ((0, 1, 2), NO_CHILD, NO_CHILD, NO_CHILD),
    ((0, 3, 2), (3, 1, 2), NO_CHILD, NO_CHILD),
    ((1, 4, 0), (4, 2, 0), NO_CHILD, NO_CHILD),
    ((3, 1, 4), (0, 3, 2), (3, 4, 2), NO_CHILD),
    ((2, 5, 1), (5, 0, 1), NO_CHILD, NO_CHILD),
    ((5, 0, 3), (2, 5, 1), (5, 3, 1), NO_CHILD),
    ((4, 2, 5), (1, 4, 0), (4, 5, 0), NO_CHILD),
    ((0, 3, 5), (3, 1, 4), (5, 4, 2), (3, 4, 5)),
    ((3, 1, 4), (0, 3, 4), (0, 4, 2), NO_CHILD),
    ((4, 2, 5), (1, 4, 5), (1, 5, 0), NO_CHILD),
    ((5, 0, 3), (2, 5, 3), (2, 3, 1), NO_CHILD),
)
ALL_SIDES_PATTERN = 7
TWO_SIDE_PATTERNS = (3, 6, 5)  # Entry i bisects side i and the next one.


class Region(NamedTuple):
    """The part of a mesh within the Euclidean distance `radius` of any of the `centres` [S, D]."""

    centres: Tensor
    radius: float

    def find_overlapping_faces(self, points: Tensor, faces: Tensor, max_length: float) -> Tensor:
        """Return a mask [F] of the faces whose bounding balls meet the region.

        A ball whose radius exceeds `max_length` is tripled, to retain the neighbours that edge flips need.
        """
        corners = gather_rows(points, faces)
        centroids = corners.mean(1)
        face_radii = (corners - centroids[:, None]).norm(dim=2).amax(1)
        centres = self.centres
        if centres.shape[1] > MAX_TREE_DIM:  # The search would be approximate. A projection loses no face.
            offsets = centroids[:: 1 + len(centroids) // 64] - centres[0]
            axes = torch.linalg.svd(offsets, full_matrices=False)[2][:MAX_TREE_DIM].T
            centres = centres @ axes
            centroids = centroids @ axes
        distances = NeighbourSearch(centres)(centroids, 1)[0][:, 0]
        return distances <= self.radius + face_radii * (1 + 2 * (face_radii > max_length))


@dataclass(frozen=True, eq=False)
class Refinement:
    """A problem on a subdivided mesh, whose first nodes are the `original_indices` in their order."""

    problem: Problem
    original_indices: Tensor  # ascending: the nodes of the original mesh that are retained
    subdivision: "Subdivision"

    @property
    def max_length(self) -> float:
        """The maximum edge length."""
        return self.subdivision.max_length

    def find_refined_indices(self, original_indices: Tensor) -> Tensor:
        """Return the indices in the subdivided mesh of retained nodes of the original mesh."""
        return torch.searchsorted(self.original_indices, original_indices.contiguous())

    def restrict_to_original(self, fields: Tensor, original_count: int) -> Tensor:
        """Return `fields` [..., n] at the original nodes [..., original_count], with zero at those not retained."""
        result = fields.new_zeros(*fields.shape[:-1], original_count)
        return result.index_copy(-1, self.original_indices, fields[..., : len(self.original_indices)])


class Subdivision(NamedTuple):
    """The construction of a subdivided mesh.

    Its candidate vertices are the `original_indices`, followed by the midpoints of each round.
    """

    original_indices: Tensor  # ascending: the nodes of the original mesh that the input faces use
    rounds: list[Tensor]  # [2, m] the two candidates between which each midpoint lies
    vertex_indices: Tensor  # [n] ascending: the candidates that are vertices of the result
    faces: Tensor  # [F, 3] indices into those n vertices
    max_length: float  # the maximum edge length

    def interpolate(self, values: Tensor) -> Tensor:
        """Interpolate `values` [original nodes, ...] to the vertices [n, ...], linearly on each original face."""
        values = gather_rows(values, self.original_indices)
        for ends in self.rounds:
            values = torch.cat([values, gather_rows(values, ends).mean(0)])
        return gather_rows(values, self.vertex_indices)

    def refine_problem(self, problem: Problem) -> Refinement:
        """Return `problem` on the subdivided mesh.

        The potential is interpolated. A Dirichlet mask covers the edges and faces whose corners are all masked.
        """
        mesh = cast(Mesh, problem.domain)
        fine_mesh = Mesh(mesh.samples.with_nodes(self.interpolate(mesh.points)), self.faces, mesh.depth)
        dirichlet_mask = (
            None if problem.dirichlet_mask is None else self.interpolate(problem.dirichlet_mask.double()) == 1
        )
        potential = None if problem.potential is None else self.interpolate(problem.potential)
        fine_problem = replace(
            problem, domain=fine_mesh, dirichlet_mask=dirichlet_mask, potential=potential, precomputed=None
        )
        is_original = self.vertex_indices < len(self.original_indices)
        retained_indices = gather_rows(self.original_indices, self.vertex_indices[is_original])
        return Refinement(fine_problem, retained_indices, self)


class _Triangles(NamedTuple):
    """Triangles that each lie in one original face."""

    faces: Tensor  # [F, 3]
    lengths: Tensor  # [F, 3] of the half-edges
    edge_kinds: Tensor  # [F, 3] INNER_EDGE, ORIGINAL_EDGE or ABSORBING_EDGE
    original_faces: Tensor  # [F]

    def select(self, mask: Tensor) -> "_Triangles":
        rows = find_nonzero(mask)
        return _Triangles(*(gather_rows(field, rows) for field in self))


def find_absorbing_edges(problem: Problem) -> Tensor:
    """Return the edges [2, E] of a mesh on which u = 0."""
    mesh = cast(Mesh, problem.domain)
    if problem.dirichlet_mask is not None:
        return mesh.edges[:, gather_rows(problem.dirichlet_mask, mesh.edges).all(0)]
    return mesh.edges[:, mesh.boundary_edges] if problem.absorbs else mesh.faces.new_empty(2, 0)


def subdivide_mesh(
    points: Tensor,
    faces: Tensor,
    max_length: float,
    *,
    max_faces: float = math.inf,
    region: Region | None = None,
    absorbing: Tensor | None = None,
) -> Subdivision | None:
    """Bisect edges until none is longer than `max_length`. Return None if that needs more than `max_faces` faces.

    The longest edges are bisected first, one octave of lengths per round. Bisecting all edges of a sliver would give
    three slivers of half its length. Instead its original sides are bisected and the edges between them are flipped,
    which gives a strip with twice as many triangles. Faces outside `region` are dropped.

    The `absorbing` edges [2, E] are bisected further while the opposite angle is obtuse: the Delaunay triangulation
    would flip such an edge away, and heat would pass between its endpoints.
    """
    edge_kinds = torch.full_like(faces, ORIGINAL_EDGE)
    if absorbing is not None:
        is_absorbing = torch.isin(_compute_edge_keys(faces), _compute_edge_keys(absorbing.T)[:, 0])
        edge_kinds.masked_fill_(is_absorbing, ABSORBING_EDGE)
    original_indices, faces = faces.unique(return_inverse=True)
    points = gather_rows(points.detach(), original_indices)
    triangles = _Triangles(faces, compute_side_lengths(points, faces), edge_kinds, enumerate_rows(faces))

    rounds = []
    finished_faces = []
    while True:
        is_active = ((triangles.lengths > max_length) | (triangles.edge_kinds == ABSORBING_EDGE)).any(1)
        finished_faces.append(triangles.faces[~is_active])
        triangles = triangles.select(is_active)
        if len(triangles.faces) == 0:
            break
        if sum(map(len, finished_faces)) + 2 * len(triangles.faces) > max_faces:
            return None

        longest = float(triangles.lengths.max())
        threshold = max_length
        while 2 * threshold < longest:
            threshold *= 2
        triangles = _flip_inner_edges(points, triangles, threshold)
        if longest > max_length:
            keys, midpoints = _select_long_edges(triangles, threshold)
        else:
            keys, midpoints = _select_encroached_edges(triangles, MIN_ABSORBING_LENGTH * max_length)
            if len(keys) == 0:
                break

        ends = _decode_edge_keys(keys)
        rounds.append(ends)
        midpoints = torch.where(midpoints < 0, midpoints, len(points) + midpoints)
        points = torch.cat([points, gather_rows(points, ends).mean(0)])
        triangles = _split_triangles(points, triangles, midpoints)
        if region is not None:
            triangles = triangles.select(region.find_overlapping_faces(points, triangles.faces, max_length))
    vertex_indices, faces = torch.cat([*finished_faces, triangles.faces]).unique(return_inverse=True)
    return Subdivision(original_indices, rounds, vertex_indices, faces, max_length)


def subdivide_uniformly(points: Tensor, faces: Tensor, round_count: int) -> Subdivision:
    """Split every face into four, `round_count` times. The result depends on `points` only by its `max_length`."""
    original_indices = enumerate_rows(points)
    max_length = float(compute_side_lengths(points.detach(), faces).max()) / 2**round_count
    vertex_count = len(points)
    rounds = []
    for _ in range(round_count):
        keys, edge_indices = _compute_edge_keys(faces).unique(return_inverse=True)
        rounds.append(_decode_edge_keys(keys))
        corners_and_midpoints = torch.cat([faces, vertex_count + edge_indices], 1)
        faces = corners_and_midpoints[:, faces.new_tensor(SPLIT_PATTERNS[ALL_SIDES_PATTERN])].flatten(0, 1)
        vertex_count += len(keys)
    return Subdivision(original_indices, rounds, torch.arange(vertex_count, device=faces.device), faces, max_length)


def _decode_edge_keys(keys: Tensor) -> Tensor:
    """Return the two nodes [2, E] of each of the edge `keys` [E]."""
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF])


def _compute_edge_keys(faces: Tensor) -> Tensor:
    """Return a key [F, 3] for each half-edge that both directions share: the lower node index, then the higher."""
    heads = faces.roll(-1, 1)
    return (torch.minimum(faces, heads) << 32) + torch.maximum(faces, heads)


def _select_long_edges(triangles: _Triangles, threshold: float) -> tuple[Tensor, Tensor]:
    """Enumerate the edges longer than `threshold`, except the inner edges of a sliver with a long original side."""
    is_long = triangles.lengths > threshold
    is_inner = triangles.edge_kinds == INNER_EDGE
    longest_sides = (triangles.lengths * (is_long & ~is_inner)).amax(1)
    is_sliver = longest_sides.square() > 2 * SLIVER_ASPECT_RATIO * compute_triangle_area(*triangles.lengths.unbind(1))
    return _enumerate_edges(triangles.faces, is_long, is_sliver[:, None] & is_inner, select_marked=False)


def _select_encroached_edges(triangles: _Triangles, min_length: float) -> tuple[Tensor, Tensor]:
    """Enumerate the absorbing edges that are longer than `min_length` and opposite an obtuse angle."""
    squares = triangles.lengths.square()
    is_obtuse = squares > TIE_FACTOR * (squares.sum(1, keepdim=True) - squares)
    is_candidate = (triangles.edge_kinds == ABSORBING_EDGE) & (triangles.lengths > min_length)
    return _enumerate_edges(triangles.faces, is_candidate, is_obtuse, select_marked=True)


def _enumerate_edges(
    faces: Tensor, is_candidate: Tensor, is_marked: Tensor, select_marked: bool
) -> tuple[Tensor, Tensor]:
    """Select the candidate edges that have a marked half-edge if `select_marked`, or else those that have none.

    Both masks are [F, 3]. Return the keys [E] of the selected edges, and each half-edge's index [F, 3] in them, or -1.
    """
    keys, edge_indices = _compute_edge_keys(faces)[is_candidate].unique(return_inverse=True)
    is_selected = torch.full_like(keys, not select_marked, dtype=torch.bool)
    is_selected.index_fill_(0, edge_indices[is_marked[is_candidate]], select_marked)
    ranks = torch.where(is_selected, is_selected.cumsum(0) - 1, -1)
    return keys[is_selected], torch.full_like(faces, -1).masked_scatter_(is_candidate, gather_rows(ranks, edge_indices))


def _split_triangles(points: Tensor, triangles: _Triangles, midpoints: Tensor) -> _Triangles:
    """Split the triangles at the vertices `midpoints` [F, 3] of their sides, where -1 leaves a side whole.

    Of two bisected sides, the midpoint of the longer is joined to the opposite corner, which is the shorter diagonal.
    """
    patterns = ((midpoints >= 0) * midpoints.new_tensor([1, 2, 4])).sum(1)
    is_next_longer = triangles.lengths.roll(-1, 1) > TIE_FACTOR * triangles.lengths
    for side, pattern in enumerate(TWO_SIDE_PATTERNS):
        patterns = patterns.masked_fill((patterns == pattern) & is_next_longer[:, side], 8 + side)
    children = gather_rows(midpoints.new_tensor(SPLIT_PATTERNS), patterns)
    parents, child_indices = (children[:, :, 0] >= 0).nonzero().T
    tails = children[parents, child_indices]
    faces = gather_rows(torch.cat([triangles.faces, midpoints], 1), parents).gather(1, tails)

    # Children keep the orientation, so a half-edge on side s ends at the midpoint of s or at the next corner.
    sides = tails % 3
    heads = tails.roll(-1, 1)
    is_on_parent_side = (heads == sides + 3) | (heads == (sides + 1) % 3)
    edge_kinds = torch.where(is_on_parent_side, gather_rows(triangles.edge_kinds, parents).gather(1, sides), INNER_EDGE)
    return _Triangles(
        faces, compute_side_lengths(points, faces), edge_kinds, gather_rows(triangles.original_faces, parents)
    )


def _flip_inner_edges(points: Tensor, triangles: _Triangles, threshold: float) -> _Triangles:
    """Flip the inner edges that are longer than `threshold`, the longest in both their faces, and not Delaunay."""
    faces, lengths, edge_kinds, original_faces = triangles
    while len(halfedges := find_nonzero(((lengths > threshold) & (edge_kinds == INNER_EDGE)).flatten())):
        keys, order = gather_rows(_compute_edge_keys(faces).flatten(), halfedges).sort(stable=True)
        halfedges = gather_rows(halfedges, order)
        parents = gather_rows(original_faces, halfedges // 3)
        matches = find_nonzero((keys[1:] == keys[:-1]) & (parents[1:] == parents[:-1]))
        twins = torch.stack([halfedges[matches], halfedges[matches + 1]])
        following = get_next_halfedge(twins)
        preceding = get_next_halfedge(following)

        a, b, c = (gather_rows(lengths.flatten(), indices) for indices in (twins, following, preceding))
        opposite_cosines = (b * b + c * c - a * a) / (2 * b * c).clamp(min=1e-300)
        is_longest = (a > TIE_FACTOR * torch.maximum(b, c)).all(0)
        flips = find_nonzero(is_longest & (opposite_cosines.sum(0) < 1 - TIE_FACTOR))
        if len(flips) == 0:
            break

        # The faces (p, q, r) and (q, p, s) become (p, s, r) and (q, r, s).
        twins, following, preceding = (indices[:, flips] for indices in (twins, following, preceding))
        faces = _copy_entries(faces, preceding.flip(0), following)
        edge_kinds = _copy_entries(edge_kinds, torch.cat([following.flip(0), twins]), torch.cat([twins, following]))
        changed_faces = twins.flatten() // 3
        lengths = lengths.index_copy(0, changed_faces, compute_side_lengths(points, gather_rows(faces, changed_faces)))
    return _Triangles(faces, lengths, edge_kinds, original_faces)


def _copy_entries(table: Tensor, source_indices: Tensor, target_indices: Tensor) -> Tensor:
    """Return the [F, 3] `table` with its entries at the flat `source_indices` copied to the `target_indices`.

    `Tensor.put` would raise under `torch.use_deterministic_algorithms(True)`.
    """
    entries = table.flatten()
    copied_entries = gather_rows(entries, source_indices.flatten())
    return entries.index_copy(0, target_indices.flatten(), copied_entries).view_as(table)
