"""The triangles of a mesh as flat charts. A change of chart unfolds the next triangle, which is exact.

Points of a chart are complex numbers. A face has its corners at 0, on the positive real axis, and above that axis.
"""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ..._geometry.mesh.domain import Mesh
from ..._geometry.mesh.triangulation import compute_apex, compute_cotangents, compute_triangle_area, label_fans
from ..._geometry.problem import Problem
from ..._geometry.sources import Sources
from ..._util.tensors import (
    compute_cumsum,
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    scatter_sum,
    stable_argsort,
)
from ...settings import Settings
from ..stratification import CellOrdering
from .base import BOUNDARY_SHIFT, compute_surface_step_lengths
from .transition import TransitionAtlas, TransitionTables


def _connect_pinched_fans(mesh: Mesh) -> Tensor:
    """Return the [3M] twin of each half-edge, with a connection at each vertex where separate fans of faces touch.

    Heat flows through such a vertex in the mesh's Laplacian, but Brownian motion never hits a point. One edge of each
    fan is therefore cut, and glued to the cut edge of the next fan.
    """
    twin = mesh.triangulation.twin
    is_pinched = mesh.pinched
    if not is_pinched.any():
        return twin
    tails = mesh.triangulation.faces.flatten()
    heads = tails[twin]
    fan_labels = label_fans(mesh.triangulation)
    is_reflecting = (twin // 3 - enumerate_rows(twin) // 3).abs() == len(
        mesh.faces
    )  # glued to the back of its own face
    candidates = find_nonzero(is_pinched[tails] & ~is_pinched[heads] & ~is_reflecting)
    first_in_fan = find_first_members(fan_labels[candidates], int(fan_labels.max()) + 1)
    cuts = candidates[first_in_fan[first_in_fan < len(candidates)]]
    cuts = cuts[stable_argsort(tails[cuts])]

    cuts_per_vertex = tails[cuts].unique_consecutive(return_counts=True)[1]
    next_cut = enumerate_rows(cuts) + 1  # cyclic within each vertex
    next_cut[cuts_per_vertex.cumsum(0) - 1] -= cuts_per_vertex
    new_twins = twin[cuts[next_cut]]
    twin = twin.clone()
    twin[cuts] = new_twins
    twin[new_twins] = cuts
    return twin


def compute_unfoldings(corners: Tensor, twin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [3M, 3] outward normal and offset of each half-edge, and the [3M, 6] affine map across it.

    Crossing the half-edge from a to b, whose twin runs from a' to b', is the rigid motion
    z -> b' + (z - a) (a' - b') / (b - a). The two sides of a cut differ in length, and are aligned at their midpoints.
    """
    tails = corners.flatten()
    heads = corners.roll(-1, 1).flatten()
    direction = (heads - tails).sgn()
    rotation = -gather_rows(direction, twin) / direction
    shift = (gather_rows(heads + tails, twin) - rotation * (heads + tails)) / 2
    maps = torch.stack([rotation.real, -rotation.imag, shift.real, rotation.imag, rotation.real, shift.imag], 1)
    offsets = direction.imag * tails.real - direction.real * tails.imag
    return torch.stack([direction.imag, -direction.real, offsets], 1), maps


def lay_out_faces(lengths: Tensor) -> Tensor:
    """Return the complex corners [M, 3] of the faces with the side `lengths` [M, 3], each in its own chart."""
    third_corner = torch.complex(*compute_apex(lengths[:, 0], lengths[:, 2], lengths[:, 1]))
    return torch.stack([torch.zeros_like(third_corner), lengths[:, 0].to(third_corner.dtype), third_corner], 1)


def compute_face_axes(points: Tensor, faces: Tensor, corners: Tensor) -> Tensor:
    """Return the [M, 2, D] images among `points` of the coordinate axes of `faces`, which have the given `corners`."""
    vertices = gather_rows(points, faces)
    x, y = corners.real, corners.imag
    first_axis = (vertices[:, 1] - vertices[:, 0]) / x[:, 1:2]
    second_axis = (vertices[:, 2] - vertices[:, 0] - first_axis * x[:, 2:]) / y[:, 2:]
    return torch.stack([first_axis, second_axis], 1)


class TriangleAtlas(TransitionAtlas):
    """An atlas with one chart for each face of a mesh's triangulation."""

    interpolation_time = 0.06
    max_final_transitions = 1000
    supports_stratification = True

    def __init__(self, problem: Problem, settings: Settings) -> None:
        super().__init__(problem, settings)
        mesh = cast(Mesh, problem.domain)
        self.relocation_time = None  # unfolding is exact, so deferring it would change nothing
        self.faces = mesh.triangulation.faces
        self.sheet_count = mesh.triangulation.sheets
        self.nodes = self.faces[:, 0]
        twin = _connect_pinched_fans(mesh)

        lengths = mesh.triangulation.lengths.detach()
        self.volume = compute_triangle_area(*lengths.unbind(1))
        self.angles = torch.pi / 2 - compute_cotangents(lengths).roll(-1, 1).atan().flatten()  # [3M] at the corners
        self.altitudes = (2 * self.volume[:, None] / lengths).float()  # [M, 3] over the edges
        self.corners = lay_out_faces(lengths)

        facets, maps = compute_unfoldings(self.corners, twin)
        self.edge_lines = facets.float().view(-1, 3, 3).clone()  # without the shift of absorbing facets
        step_lengths = self._compute_step_lengths(mesh, lengths)
        targets = twin // 3
        if problem.absorbs:
            absorbing_edges = torch.cat([mesh.boundary_edges, twin[mesh.boundary_edges]])
            targets[absorbing_edges] = -1
            facets[absorbing_edges, 2] -= BOUNDARY_SHIFT * step_lengths[absorbing_edges // 3]
        time_step = self._build_time_step_table(
            step_lengths, gather_rows(problem.boundary.dirichlet, self.faces).any(1)
        )
        self.time_step = time_step[:, 0]
        self.tables = TransitionTables(
            time_step,
            reach=torch.full_like(self.time_step, torch.inf),
            heights=time_step.new_empty(len(time_step), 0),
            facets=facets.float().view(-1, 9),
            maps=maps.float(),
            targets=targets.int(),
            potential=self.potential,
        )

    def _compute_step_lengths(self, mesh: Mesh, edge_lengths: Tensor) -> Tensor:
        """Return the [M] step length of each face: the minimum of those that its vertices' angle defects allow."""
        on_boundary = self.problem.boundary.dirichlet
        angle_sums = scatter_sum(self.faces.flatten(), self.angles, len(on_boundary))
        angle_defects = (2 * torch.pi - angle_sums / torch.where(on_boundary, 1, self.sheet_count)).abs()
        step_lengths = self.problem.spacing * compute_surface_step_lengths(angle_defects)
        front_lengths = edge_lengths[: len(mesh.faces)].flatten()
        step_lengths = self._grade_from_boundary(step_lengths, mesh.edges, front_lengths, on_boundary)
        return gather_rows(step_lengths, self.faces).amin(1)

    @cached_property
    def potential(self) -> Tensor | None:
        return (
            None if self.problem.potential is None else gather_rows(self.problem.potential, self.faces).mean(1).float()
        )

    def _compute_ambient_frames(self) -> tuple[Tensor, Tensor]:
        """Return the [M, D] centroids of the faces, and the [M, 2, D] images of their coordinate axes."""
        points = self.domain.points.detach()
        return gather_rows(points, self.faces).mean(1), compute_face_axes(points, self.faces, self.corners)

    @cached_property
    def cell_ordering(self) -> CellOrdering:
        return CellOrdering.from_frames(*self._compute_ambient_frames())

    @cached_property
    def axes(self) -> Tensor:
        return self._compute_ambient_frames()[1].float()

    @cached_property
    def _corner_distribution(self) -> tuple[Tensor, Tensor, Tensor]:
        """The [3M] corners sorted by vertex, their [3M + 1] cumulative angles, and those before each vertex [n + 1]."""
        order = stable_argsort(self.faces.flatten())
        cumulative_angles = torch.cat([self.angles.new_zeros(1), compute_cumsum(self.angles[order])])
        vertex_ends = self.faces.flatten().bincount().cumsum(0)
        return order, cumulative_angles, cumulative_angles[torch.cat([vertex_ends.new_zeros(1), vertex_ends])]

    def _sample_corners(self, vertices: Tensor, uniforms: Tensor) -> Tensor:
        """Return a corner at each of the `vertices`, with a probability proportional to its angle."""
        order, cumulative_angles, vertex_offsets = self._corner_distribution
        quantiles = uniforms.double().clamp(1e-6, 1 - 1e-6)
        angle = torch.lerp(vertex_offsets[vertices], vertex_offsets[vertices + 1], quantiles)
        return order[torch.searchsorted(cumulative_angles, angle) - 1]

    def locate_sources(self, sources: Sources, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        corner = self._sample_corners(sources.nearest[:, None], uniforms)
        chart = corner // 3
        u = self.corners.flatten()[corner]
        if sources.faces is not None:
            # A source inside a face starts on a random sheet. The back of a face has its last two corners swapped.
            interior = find_nonzero(~sources.is_at_node)
            faces = sources.faces[interior]
            weights = sources.weights[interior]
            sheet = (uniforms[interior] * self.sheet_count).long()
            chart[interior] = faces[:, None] + sheet * (len(self.faces) // self.sheet_count)
            front_u = (self.corners[faces] * weights).sum(1, keepdim=True)
            back_u = (self.corners[chart[interior]] * weights[:, None, [0, 2, 1]]).sum(2)
            u[interior] = torch.where(sheet > 0, back_u, front_u)
        return chart, torch.view_as_real(u).float()

    def sample_cells(self, chart: Tensor, uniforms: Tensor) -> Tensor:
        weights = torch.where(uniforms.sum(1, keepdim=True) > 1, 1 - uniforms, uniforms)
        return torch.view_as_real((self.corners[chart, 1:] * weights).sum(1)).float()

    def compute_interpolation_weights(self, chart: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B, 3] vertices and barycentric weights: the distance from the opposite edge over the altitude."""
        lines = gather_rows(self.edge_lines, chart)
        distances = lines[:, :, 2] - lines[:, :, 0] * u[:, :1] - lines[:, :, 1] * u[:, 1:]
        weights = (distances / gather_rows(self.altitudes, chart)).roll(-1, 1).clamp(min=1e-12).double()
        return gather_rows(self.faces, chart), weights / weights.sum(1, keepdim=True)

    def compute_positions(self, chart: Tensor, u: Tensor) -> Tensor:
        nodes, weights = self.compute_interpolation_weights(chart, u)
        return (gather_rows(self.domain.points.detach(), nodes) * weights[:, :, None]).sum(1)

    def project_to_boundary(self, chart: Tensor, u: Tensor) -> Tensor:
        lines = gather_rows(self.edge_lines, chart)
        is_absorbing = gather_rows(self.tables.targets.view(-1, 3), chart) < 0
        distances = lines[:, :, 2] - (lines[:, :, :2] * u[:, None]).sum(2)
        nearest_edge = distances.masked_fill(~is_absorbing, torch.inf).argmin(1)
        rows = enumerate_rows(nearest_edge)
        return u + lines[rows, nearest_edge, :2] * (distances[rows, nearest_edge] * is_absorbing.any(1))[:, None]
