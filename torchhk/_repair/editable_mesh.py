"""A triangle mesh under repair: its connectivity queries, and the edits that drop faces, weld nodes and split edges.

Half-edge 3f + i runs from corner i of face f (its tail) to the next corner (its head).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._geometry.mesh.triangulation import EdgeGroups, get_endpoints, group_halfedges, mark_endpoints
from .._geometry.samples import Samples, compact_labels, find_first_duplicates
from .._geometry.segments import Segments
from .._util.tensors import (
    compute_dots,
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    map_blocks,
    scatter_sum,
)


@dataclass(frozen=True, eq=False)
class EditableMesh:
    """A mesh, whose edits return a new object, so that the cached connectivity is never stale.

    Splitting applies to a single mesh, and all else also to a union of meshes.
    """

    samples: Samples
    faces: Tensor  # [F, 3] node indices
    original_faces: Tensor  # [F] the index of the input face that contains each face
    precomputed_groups: EdgeGroups | None = None

    @cached_property
    def nodes(self) -> Tensor:
        """The node positions [n, D], detached: the decisions of repair depend on values only."""
        return self.samples.nodes.detach()

    @property
    def shapes(self) -> Segments:
        """The partition of the nodes into shapes."""
        return self.samples.shapes

    @cached_property
    def face_shapes(self) -> Segments:
        """The partition of the faces into shapes."""
        return self.shapes.group_rows(self.faces[:, 0])

    @cached_property
    def edge_groups(self) -> EdgeGroups:
        """The half-edges, grouped by undirected edge."""
        return self.precomputed_groups or group_halfedges(self.faces, len(self.nodes))

    @cached_property
    def boundary_halfedges(self) -> Tensor:
        """The half-edges that are alone on their edge."""
        return self.edge_groups.boundary_halfedges

    @cached_property
    def edge_halfedges(self) -> Tensor:
        """One half-edge of each edge."""
        return gather_rows(self.edge_groups.order, self.edge_groups.counts.cumsum(0) - 1)

    @cached_property
    def boundary_mask(self) -> Tensor:
        """A mask [n] of the endpoints of boundary edges."""
        return mark_endpoints(self.faces, self.boundary_halfedges, len(self.nodes))

    @cached_property
    def seam_mask(self) -> Tensor:
        """A mask [n] of the nodes that are on the boundary, or were until they were welded."""
        fractions = self.samples.mass_fraction
        welded_nodes = self.samples.index[(fractions > 0) & (fractions < 1)]
        return self.boundary_mask.index_fill(0, welded_nodes, True)

    @cached_property
    def valences(self) -> Tensor:
        """The number of faces [n] at each node."""
        return scatter_sum(self.faces.flatten(), self.faces.new_ones(1).expand(self.faces.numel()), len(self.nodes))

    def get_opposite_nodes(self, halfedges: Tensor) -> Tensor:
        """Return the corner opposite each half-edge in its face."""
        return gather_rows(self.faces.flatten(), torch.where(halfedges % 3 == 0, halfedges + 2, halfedges - 1))

    def get_tail_nodes(self, halfedges: Tensor) -> Tensor:
        """Return the node at which each half-edge starts."""
        return gather_rows(self.faces.flatten(), halfedges)

    def get_end_nodes(self, halfedges: Tensor) -> Tensor:
        """Return the tails and heads [E, 2] of `halfedges` [E]."""
        return get_endpoints(self.faces, halfedges)

    def get_end_positions(self, halfedges: Tensor) -> Tensor:
        """Return the positions [E, 2, D] of the tails and heads of `halfedges` [E]."""
        return gather_rows(self.nodes, self.get_end_nodes(halfedges))

    def compute_heights_and_lengths(self, halfedges: Tensor) -> tuple[Tensor, Tensor]:
        """Return the height [E] of each half-edge's face over it, and the half-edge's length [E]."""
        edges = self.get_end_positions(halfedges)
        opposite = gather_rows(self.nodes, self.get_opposite_nodes(halfedges))
        offsets = project_onto_edges(opposite[:, None], edges)[1]
        return offsets[:, 0].norm(dim=1), compute_edge_lengths(edges)

    def get_face_mask(self, shape_mask: Tensor) -> Tensor:
        """Return a mask [F] of the faces that belong to the shapes in `shape_mask` [B]."""
        return self.shapes.gather(shape_mask, self.faces[:, 0])

    def select_faces(self, face_mask: Tensor) -> "EditableMesh":
        """Return the mesh with the faces in `face_mask` [F] and all its nodes."""
        if face_mask.all():
            return self
        return EditableMesh(self.samples, self.faces[face_mask], self.original_faces[face_mask])

    def drop_duplicate_faces(self) -> "EditableMesh":
        """Drop the faces that repeat a corner, or have the same corners as an earlier face."""
        mesh = self.select_faces(~find_collapsed_faces(self.faces))
        return mesh.drop_faces(mesh.find_duplicate_faces()) if len(mesh.faces) else mesh

    def drop_faces(self, face_indices: Tensor) -> "EditableMesh":
        """Return the mesh without the faces `face_indices`, and with all its nodes."""
        if len(face_indices) == 0:
            return self
        return self.select_faces(
            torch.ones_like(self.original_faces, dtype=torch.bool).index_fill_(0, face_indices, False)
        )

    def detect_doubled_faces(self) -> Tensor:
        """Return a mask [F] of the faces whose first two sides adjoin one other face, which has the same corners.

        Any other duplicate face has a non-manifold edge.
        """
        first, second, _ = self.edge_groups.twins.view(-1, 3).T
        neighbours = first // 3
        return (neighbours == second // 3) & (neighbours != enumerate_rows(neighbours))

    def find_duplicate_faces(self) -> Tensor:
        """Return the indices of the faces that have the same corners as an earlier face."""
        is_candidate = self.detect_doubled_faces().index_fill_(0, self.edge_groups.nonmanifold_halfedges // 3, True)
        candidates = find_nonzero(is_candidate)
        return candidates[~find_distinct_faces(gather_rows(self.faces, candidates))] if len(candidates) else candidates

    def weld_nodes(self, representatives: Tensor) -> "EditableMesh":
        """Merge each node into its entry of `representatives` [n], which represents itself. Faces keep their rows."""
        samples = self.samples.merge(representatives)
        if samples is self.samples:
            return self
        return EditableMesh(samples, gather_rows(compact_labels(representatives), self.faces), self.original_faces)

    def split_halfedges(self, halfedges: Tensor, node_indices: Tensor) -> "EditableMesh":
        """Insert the nodes `node_indices` [K] into the ascending `halfedges` [K].

        The nodes of one half-edge must be ordered from its tail to its head. Each side of a face in turn becomes a
        triangle fan about the opposite corner. The first piece keeps its row, and the others are appended.
        """
        faces = self.faces.clone()
        origins = self.original_faces
        side_rows = enumerate_rows(faces)[:, None].repeat(1, 3)  # the piece that holds each side of each original face
        for side in range(3):
            next_side = (side + 1) % 3
            selected = find_nonzero(halfedges % 3 == side)
            face_indices = halfedges[selected] // 3
            inserted = node_indices[selected]
            rows = side_rows[face_indices, side]
            is_first = face_indices.diff(prepend=face_indices.new_full((1,), -1)) != 0
            is_last = is_first.roll(-1)

            pieces = faces[rows]
            pieces[:, side] = inserted
            pieces[:, next_side] = torch.where(is_last, pieces[:, next_side], inserted.roll(-1))
            faces[rows[is_first], next_side] = inserted[is_first]

            # The last piece of a fan inherits the next side from the face that was split.
            inheriting = find_nonzero(is_last & (side_rows[face_indices, next_side] == rows))
            side_rows[face_indices[inheriting], next_side] = len(faces) + inheriting
            faces = torch.cat([faces, pieces])
            origins = torch.cat([origins, origins[rows]])
        return EditableMesh(self.samples, faces, origins)


def compute_edge_lengths(edges: Tensor) -> Tensor:
    """Return the lengths [E] of `edges` [E, 2, D]."""
    return edges.diff(dim=1)[:, 0].norm(dim=1)


def project_onto_edges(points: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """Project `points` [P, c, D] onto the lines through `edges` [P, 2, D].

    Return the line parameters [P, c], which are 0 at the tail and 1 at the head, and the normal offsets [P, c, D].
    """
    directions = edges.diff(dim=1)
    relative = points - edges[:, :1]
    parameters = compute_dots(relative, directions) / compute_squared_norms(directions).clamp(min=1e-300)
    return parameters, relative - parameters[:, :, None] * directions


def sort_face_corners(faces: Tensor) -> Tensor:
    """Return `faces` [F, 3] with each row in ascending order."""

    def sort_block(block: Tensor) -> Tensor:
        a, b, c = block.T.contiguous()
        minimum = a.minimum(b).minimum(c)
        maximum = a.maximum(b).maximum(c)
        return torch.stack([minimum, a + b + c - minimum - maximum, maximum], 1)

    return map_blocks(sort_block, faces)


def find_collapsed_faces(faces: Tensor) -> Tensor:
    """Return a mask [F] of the faces that repeat a corner."""
    a, b, c = faces.T
    return (a == b) | (b == c) | (c == a)


def find_distinct_faces(faces: Tensor) -> Tensor:
    """Return a mask [F] of the faces that have three different corners, and are the first to have those."""
    return ~find_collapsed_faces(faces) & (find_first_duplicates(sort_face_corners(faces)) == enumerate_rows(faces))
