"""A triangle mesh as a `Domain`."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..._util.tensors import enumerate_rows, find_first_members, gather_rows, scatter_sum, stable_argsort
from ...settings import LaplacianSettings
from ..domain import Domain
from ..gradient import TangentGradient, assemble_mesh_gradient
from ..graph import Boundary, Graph
from ..samples import Samples
from ..search.neighbours import NeighbourSearch
from ..sources import Sources, locate_around_vertices, locate_on_mesh
from .laplacian import assemble_mesh_laplacian
from .triangulation import (
    EdgeGroups,
    IntrinsicTriangulation,
    build_tufted_cover,
    compute_corner_angles,
    compute_side_lengths,
    find_ring_neighbours,
    group_halfedges,
    label_fans,
    mark_endpoints,
    mollify_lengths,
)


class Mesh(Domain):
    """A surface of triangular `faces` [F, 3], discretised by linear finite elements."""

    is_triangulated = True

    def __init__(
        self,
        samples: Samples,
        faces: Tensor,
        depth: int,
        groups: EdgeGroups | None = None,
        origins: Tensor | None = None,
    ) -> None:
        """Create a mesh whose charts are fitted to `depth` rings of vertices.

        `groups` are the edge groups of `faces`, if they are known. `origins` [F] are the input faces that contain
        `faces`; None means that `faces` are the input faces.
        """
        super().__init__(samples, 2)
        self.faces = faces
        self.depth = depth
        self._groups = groups
        self.origins = enumerate_rows(faces) if origins is None else origins

    @cached_property
    def edge_groups(self) -> EdgeGroups:
        return self._groups or group_halfedges(self.faces, len(self.points))

    def compute_side_lengths(self) -> Tensor:
        """Return the mollified lengths [F, 3] of the half-edges, with which every face has an area."""
        face_shapes = self.samples.shapes.group_rows(self.faces[:, 0])
        return mollify_lengths(compute_side_lengths(self.points, self.faces), face_shapes)

    def compute_angle_sums(self) -> Tensor:
        """Return the sum θ [n] of the angles of the faces at each vertex."""
        angles = compute_corner_angles(self.compute_side_lengths())
        return scatter_sum(self.faces.flatten(), angles.flatten(), len(self.points))

    def compute_angle_defects(self) -> Tensor:
        """Return the Gaussian curvature [n] that is concentrated at each vertex, which is 2π - θ on a manifold.

        In general it is π (2 - edges + faces) - θ for the numbers of edges and faces at the vertex. On any mesh these
        sum to 2π (vertices - edges + faces), the theorem of Gauss and Bonnet. On the boundary that term is the turning
        angle of the boundary curve and no curvature of the surface, so the result is 0 there.
        """
        order, counts = self.edge_groups
        edge_ends = self.edges[:, gather_rows(order, counts.cumsum(0) - 1)]
        edge_counts = edge_ends.flatten().bincount(minlength=len(self.points))
        face_counts = self.faces.flatten().bincount(minlength=len(self.points))
        flat_angle_sums = torch.pi * (2 - edge_counts + face_counts).double()
        return (flat_angle_sums - self.compute_angle_sums()).masked_fill(self.on_boundary, 0)

    def build_cover(self) -> IntrinsicTriangulation:
        """Build the `triangulation` without caching it, since it is several times as large as the mesh."""
        face_shapes = self.samples.shapes.group_rows(self.faces[:, 0])
        return build_tufted_cover(self.points, self.faces, self.edge_groups, face_shapes)

    @cached_property
    def triangulation(self) -> IntrinsicTriangulation:
        return self.build_cover()

    @cached_property
    def boundary_edges(self) -> Tensor:
        """The half-edges of `faces` that lie on the boundary."""
        return self.edge_groups.boundary_halfedges

    @cached_property
    def on_boundary(self) -> Tensor:
        """A mask [n] of the boundary vertices."""
        return mark_endpoints(self.faces, self.boundary_edges, len(self.points))

    @cached_property
    def edges(self) -> Tensor:
        """The tails and heads of the half-edges, [2, 3F]."""
        return torch.stack([self.faces.flatten(), self.faces.roll(-1, 1).flatten()])

    @cached_property
    def vertex_corners(self) -> tuple[Tensor, Tensor]:
        """The corners [3F] sorted by vertex, and the offsets [n + 1] of each vertex's among them."""
        corners = self.faces.flatten()
        counts = corners.bincount(minlength=len(self.points))
        return stable_argsort(corners), torch.nn.functional.pad(counts.cumsum(0), (1, 0))

    @cached_property
    def pinched(self) -> Tensor:
        """A mask [n] of the vertices at which separate fans of faces touch."""
        fans = label_fans(self.triangulation)
        tails = self.triangulation.faces.flatten()
        counts = gather_rows(tails, find_first_members(fans, int(fans.max()) + 1)).bincount(minlength=len(self.points))
        return counts > torch.where(self.on_boundary, 1, self.triangulation.sheets)

    @cached_property
    def singular(self) -> Tensor:
        """A mask [n] of the vertices that are pinched, or lie on an edge of more than two faces."""
        return self.pinched | mark_endpoints(self.faces, self.edge_groups.nonmanifold_halfedges, len(self.points))

    @cached_property
    def centroid_search(self) -> tuple[NeighbourSearch, float]:
        """A search over the face centroids, and the largest distance from a centroid to a corner of its face."""
        corners = gather_rows(self.points.detach(), self.faces)
        centroids = corners.mean(1)
        return NeighbourSearch(centroids), float((corners - centroids[:, None]).norm(dim=2).max())

    @cached_property
    def neighbours(self) -> Tensor:
        return find_ring_neighbours(self.points.detach(), self.edges, self.depth)

    def assemble_laplacian(self, settings: LaplacianSettings, dim: int | None = None) -> tuple[Graph, Boundary]:
        return assemble_mesh_laplacian(self, settings)

    def assemble_gradient(self, get_graph: Callable[[], Graph]) -> TangentGradient:
        return assemble_mesh_gradient(self)

    def locate_points(self, positions: Tensor, vertices: Tensor | None = None) -> Sources:
        if vertices is not None:
            return locate_around_vertices(self, positions, vertices)
        return locate_on_mesh(self, positions)
