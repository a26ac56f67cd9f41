"""The exponential map: a walker's motion through the charts without its noise, which follows a geodesic.

On a mesh a ray is traced from face to face, exactly. On a cloud it takes short steps along the quadratic charts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.cloud.chart_metric import ChartMetric, dot, evaluate_heights
from .._geometry.connection import compute_polar_factors, normalise_vectors
from .._geometry.domain import Domain
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._heat.vectors import get_resolved_root
from .._util.autograd_guards import limit_to_first_order
from .._util.compiler import compile_function
from .._util.progress import report_progress
from .._util.tensors import (
    compute_dots,
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    iterate_blocks,
)
from .atlas.triangle import compute_face_axes, compute_unfoldings, lay_out_faces
from .state import group_columns, read_columns

MAX_SPACINGS = 10_000  # a longer geodesic is refused, since rounding would decide where it ends
MAX_STEP_COUNT = 100 * MAX_SPACINGS  # of one geodesic, which allows for a graded mesh
STEPS_PER_COMPACTION = 16  # between two readings of the remaining lengths, each of which synchronises with a GPU
MIN_COMPILED_STEPS = 5e6  # of all rays together, which take a second eagerly
MIN_APPROACH = 1e-6  # a ray that meets an edge at a smaller sine runs along it
CHART_STEP_LENGTH = 0.3  # in chart radii, which is about half a spacing
SECOND_DERIVATIVE_MESSAGE = "compute_exp_map has no second derivative in the vectors"


def _advance_rays[Rays: tuple](step: Callable[[Rays], Rays], rays: Rays) -> Rays:
    """Apply `step` to `rays`, whose first field is the remaining length, until all of those are zero."""
    rows = enumerate_rows(rays[0])
    active = rays
    for _ in range(MAX_STEP_COUNT // STEPS_PER_COMPACTION):
        for _ in range(STEPS_PER_COMPACTION):
            active = step(active)
        rays = type(rays)(*(field.index_copy(0, rows, part) for field, part in zip(rays, active)))
        unfinished = find_nonzero(active[0] > 0)
        if len(unfinished) == 0:
            return rays
        rows = gather_rows(rows, unfinished)
        active = type(rays)(*(gather_rows(field, unfinished) for field in active))
    raise RuntimeError(f"geodesics had not ended after {MAX_STEP_COUNT:,} steps, which is a bug in torchhk")


# Meshes


class FaceRays(NamedTuple):
    """B rays in the flat coordinates of their faces, each with its Jacobi field."""

    remaining_length: Tensor
    face: Tensor  # int32
    x: Tensor
    y: Tensor
    cosine: Tensor  # of the direction
    sine: Tensor
    spread: Tensor  # j, the distance to the ray that starts one radian further left, to first order
    spread_rate: Tensor  # its derivative along the ray
    boundary_slope: Tensor  # at a boundary, the length by which that ray ends sooner, over j; NaN elsewhere


class FaceTables(NamedTuple):
    """The lookup tables of `cross_face` for M faces."""

    faces: Tensor  # [M, 10] the outward normal and the offset of each edge, and the Gaussian curvature
    maps: Tensor  # [3M, 4] the cosine, sine and shift of the rigid motion across each edge
    targets: Tensor  # [3M] int32, the face across each edge, or -1 where a geodesic ends


def cross_face(tables: FaceTables, rays: FaceRays) -> FaceRays:
    """Move each ray to the edge by which it leaves its face, and into the next face, unless it ends sooner."""
    *lines, curvature = read_columns(tables.faces, rays.face)
    position, direction = [rays.x, rays.y], [rays.cosine, rays.sine]
    length = rays.remaining_length
    edge = torch.full_like(rays.face, -1)
    slope = rays.boundary_slope
    for index, line in enumerate(group_columns(lines, 3)):
        approach = dot(line, direction)
        distance = ((line[2] - dot(line, position)) / approach).clamp(min=0)
        is_first = (approach > MIN_APPROACH) & (distance < length)
        length = torch.where(is_first, distance, length)
        edge = torch.where(is_first, index, edge)
        slope = torch.where(is_first, (line[1] * rays.cosine - line[0] * rays.sine) / approach, slope)
    x, y = rays.x + length * rays.cosine, rays.y + length * rays.sine

    # The Jacobi equation j'' = -K j, by a leapfrog step.
    midpoint_spread = rays.spread + length / 2 * rays.spread_rate
    spread_rate = rays.spread_rate - length * curvature * midpoint_spread

    halfedge = 3 * rays.face + edge.clamp(min=0)
    target = gather_rows(tables.targets, halfedge)
    crosses = (edge >= 0) & (target >= 0)
    cosine, sine, shift_x, shift_y = read_columns(tables.maps, halfedge)
    return FaceRays(
        torch.where(crosses, rays.remaining_length - length, 0),
        torch.where(crosses, target, rays.face),
        torch.where(crosses, cosine * x - sine * y + shift_x, x),
        torch.where(crosses, sine * x + cosine * y + shift_y, y),
        torch.where(crosses, cosine * rays.cosine - sine * rays.sine, rays.cosine),
        torch.where(crosses, sine * rays.cosine + cosine * rays.sine, rays.sine),
        midpoint_spread + length / 2 * spread_rate,
        spread_rate,
        torch.where(crosses, rays.boundary_slope, slope),
    )


class MeshTracer:
    """Traces geodesics through the faces of a mesh, whose vertices have the tangent `frames` [n, 2, D]."""

    def __init__(self, problem: Problem, frames: Tensor) -> None:
        mesh = cast(Mesh, problem.domain)
        cover = mesh.triangulation
        self.mesh = mesh
        self.frames = frames
        self.corners = lay_out_faces(cover.lengths)
        self.axes = compute_face_axes(mesh.points, cover.faces, self.corners)
        lines, maps = compute_unfoldings(self.corners, cover.twin)
        curvatures = gather_rows(mesh.compute_angle_defects() / problem.graph.mass, cover.faces).mean(1, keepdim=True)

        # A geodesic ends at an edge that does not lead to exactly one other face.
        order, counts = mesh.edge_groups
        ends = order[(counts != 2).repeat_interleave(counts)]
        back_ends = ends - ends % 3 + 2 - ends % 3 + 3 * len(mesh.faces)
        targets = (cover.twin // 3).index_fill(0, torch.cat([ends, back_ends]), -1)
        face_table = torch.cat([lines.view(-1, 9), curvatures], 1)
        self.tables = FaceTables(face_table.float(), maps[:, [0, 3, 2, 5]].float(), targets.int())

        # The corners as wedges in the frames of their vertices, sorted by vertex and by the angle of their first side.
        vertices = mesh.faces.flatten()
        sides = [
            gather_rows(mesh.points, mesh.faces.roll(shift, 1).flatten()) - mesh.points[vertices] for shift in (-1, 1)
        ]
        outgoing, incoming = (torch.view_as_complex(compute_dots(frames[vertices], side[:, None])) for side in sides)
        self._wedge_angles = (incoming * outgoing.conj()).angle()  # [3F] negative if the corner runs clockwise
        self._wedge_starts = torch.where(self._wedge_angles > 0, outgoing, incoming).angle()
        self._wedge_keys, self._wedge_order = (2 * math.tau * vertices.double() + self._wedge_starts).sort()
        self._vertex_ends = mesh.vertex_corners[1][1:]

    def _start_at_vertices(self, vertices: Tensor, components: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the corners [B] that `components` [B, 2] point into, the complex directions there, and orientations.

        A direction divides the angle of its corner as it divides the projection of that corner.
        """
        angles = torch.view_as_complex(components.contiguous()).angle()
        ranks = torch.searchsorted(self._wedge_keys, 2 * math.tau * vertices.double() + angles, right=True) - 1
        is_wrapped = gather_rows(self._wedge_keys, ranks.clamp(min=0)).div(2 * math.tau).round() != vertices
        ranks = torch.where(is_wrapped | (ranks < 0), gather_rows(self._vertex_ends, vertices) - 1, ranks)
        corners = gather_rows(self._wedge_order, ranks)

        wedge_angles = gather_rows(self._wedge_angles, corners)
        offsets = (angles - gather_rows(self._wedge_starts, corners)) % math.tau
        origins, outgoing, incoming = (self.corners[corners // 3, (corners + shift) % 3] for shift in range(3))
        outgoing, incoming = outgoing - origins, incoming - origins
        fractions = (offsets / wedge_angles.abs().clamp(min=MIN_APPROACH)).clamp(max=1)
        turns = offsets + fractions * ((incoming * outgoing.conj()).angle() - wedge_angles.abs())
        signs = torch.where(wedge_angles > 0, 1, -1)
        return corners, torch.where(signs > 0, outgoing, incoming).sgn() * (1j * signs * turns).exp(), signs

    def trace(self, sources: Sources, vectors: Tensor, frames: Tensor, step: Callable[[FaceRays], FaceRays]) -> Tensor:
        """Return the [B, D] ends of the geodesics along `vectors` [B, D]. At a vertex, they lie in `frames`."""
        components = compute_dots(frames, vectors.detach()[:, None])
        corners, directions, signs = self._start_at_vertices(sources.nearest, components)
        faces = corners // 3
        positions = gather_rows(self.corners.flatten(), corners)
        if sources.faces is not None:
            is_inside = ~sources.is_at_node
            faces = torch.where(is_inside, sources.faces, faces)
            frames = torch.where(is_inside[:, None, None], gather_rows(self.axes, faces), frames)
            components = compute_dots(frames, vectors.detach()[:, None])
            positions = torch.where(is_inside, (gather_rows(self.corners, faces) * sources.weights).sum(1), positions)
            directions = torch.where(is_inside, torch.view_as_complex(components).sgn(), directions)
            signs = signs.masked_fill(is_inside, 1)

        lengths = components.norm(dim=1)
        columns = [*torch.view_as_real(positions).T, *torch.view_as_real(directions).T]
        columns += [torch.full_like(lengths, value) for value in (0, 1, math.nan)]
        rays = FaceRays(lengths.float(), faces.int(), *(column.float().contiguous() for column in columns))
        rays = _advance_rays(step, rays)

        axes = gather_rows(self.axes, rays.face)
        origins = gather_rows(self.mesh.points, gather_rows(self.mesh.triangulation.faces[:, 0], rays.face))
        ends = origins + rays.x[:, None] * axes[:, 0] + rays.y[:, None] * axes[:, 1]
        if not vectors.requires_grad:
            return ends

        # A change of the vector along itself moves the end forward, and a change across it moves the end sideways.
        changes = torch.view_as_complex(compute_dots(frames, (vectors - vectors.detach())[:, None]))
        relative = changes * torch.view_as_complex(components).sgn().conj()
        sideways = signs * relative.imag * rays.spread / lengths.masked_fill(lengths == 0, 1)
        forward = torch.where(rays.boundary_slope.isnan(), relative.real, -sideways * rays.boundary_slope.nan_to_num())
        moves = torch.view_as_real(torch.complex(forward, sideways) * torch.complex(rays.cosine, rays.sine))
        moves = (moves[:, None] @ axes)[:, 0]
        return ends + torch.where(lengths[:, None] > 0, moves, (torch.view_as_real(changes)[:, None] @ frames)[:, 0])


def _trace_on_mesh(root: RootDiscretisation, locations: Tensor, vectors: Tensor) -> Tensor:
    """Return the [B, D] ends in the user's units. A refined mesh keeps the curvature of its vertices close to them."""
    fine = get_resolved_root(root)
    problem = fine.geometry.problem
    samples = problem.domain.samples
    tracer = fine.get_cached("mesh_tracer", lambda: MeshTracer(problem, fine.gradient.frames))
    vectors = vectors / samples.scale

    step: Callable[[FaceRays], FaceRays] = partial(cross_face, tracer.tables)
    step_count = 3 * float(vectors.detach().norm(dim=1).sum()) / problem.mean_spacing
    should_compile = root.settings.walk.compile
    if step_count > MIN_COMPILED_STEPS if should_compile is None else should_compile:
        zeros = tracer.tables.faces.new_zeros(2)
        example = FaceRays(zeros, zeros.int(), *[zeros] * 7)
        step = compile_function(cross_face, (tracer.tables,), (example,), root.settings.progress)

    parts = []
    for rows in iterate_blocks(len(vectors), 32, vectors.device):
        sources = fine.locate_sources(locations[rows])
        frames = gather_rows(tracer.frames, sources.nearest)
        if fine is not root and locations.ndim == 1:
            input_frames = gather_rows(root.gradient.frames, root.locate_sources(locations[rows]).nearest)
            frames = compute_polar_factors(frames @ input_frames.mT) @ input_frames
        parts.append(tracer.trace(sources, vectors[rows], frames, step))
        report_progress(len(sources) / len(vectors))
    return samples.centre + samples.scale * torch.cat(parts)


# Clouds


class ChartRays(NamedTuple):
    """B rays on the charts of a cloud."""

    remaining_length: Tensor
    node: Tensor  # the nearest
    position: Tensor  # [B, D]
    direction: Tensor  # [B, D]


def _project_to_chart(domain: Domain, nodes: Tensor, positions: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Project [B, D] `positions` onto the charts of `nodes` [B], and `vectors` [B, D] onto the tangent spaces there."""
    charts = domain.charts
    frames = charts.get_frames(nodes)
    origins = gather_rows(charts.origin, nodes)
    heights = [list(coefficients.T) for coefficients in gather_rows(charts.height, nodes).unbind(1)]
    local, velocity = (list(compute_dots(frames, x[:, None]).T) for x in (positions - origins, vectors))
    u = local[: domain.dim]
    metric = ChartMetric(heights, u)

    def project_to_tangents(vector: list[Tensor]) -> list[Tensor]:
        """Return the chart coordinates g⁻¹ (v_u + Jᵀ v_z) of the tangent part of `vector`."""
        covector = vector[: domain.dim]
        for gradient, height in zip(metric.jacobian, vector[domain.dim :]):
            covector = [x + height * slope for x, slope in zip(covector, gradient)]
        return metric.raise_index(covector)

    residuals = [z - height for z, height in zip(local[domain.dim :], evaluate_heights(heights, u))]
    u = [x + shift for x, shift in zip(u, project_to_tangents([torch.zeros_like(x) for x in u] + residuals))]
    velocity = project_to_tangents(velocity)
    point = torch.stack(u + evaluate_heights(heights, u), 1)
    tangent = torch.stack(velocity + [dot(gradient, velocity) for gradient in metric.jacobian], 1)
    return origins + (point[:, None] @ frames)[:, 0], (tangent[:, None] @ frames)[:, 0]


def _step_along_charts(domain: Domain, rays: ChartRays) -> ChartRays:
    """Take a straight step, and project it onto the chart of the nearest neighbour. A ray ends at a boundary facet."""
    charts, cells = domain.charts, domain.cells
    lengths = torch.minimum(rays.remaining_length, CHART_STEP_LENGTH * gather_rows(charts.radius, rays.node))
    outward = (gather_rows(cells.outward, rays.node)[:, None] @ charts.get_frames(rays.node)[:, : domain.dim])[:, 0]
    depths = gather_rows(cells.clearance, rays.node) - compute_dots(outward, rays.position - charts.origin[rays.node])
    approaches = compute_dots(outward, rays.direction)
    boundary_lengths = depths.clamp(min=0) / approaches.clamp(min=MIN_APPROACH)
    meets_boundary = (approaches > MIN_APPROACH) & (boundary_lengths < lengths)
    lengths = torch.where(meets_boundary, boundary_lengths, lengths)

    positions = rays.position + lengths[:, None] * rays.direction
    candidates = gather_rows(domain.neighbours, rays.node)
    squared_distances = compute_squared_norms(gather_rows(charts.origin, candidates) - positions.detach()[:, None])
    nodes = candidates.gather(1, squared_distances.argmin(1, keepdim=True))[:, 0]
    positions, directions = _project_to_chart(domain, nodes, positions, rays.direction)
    remaining_lengths = (rays.remaining_length - lengths).masked_fill(meets_boundary, 0)
    stepped = ChartRays(remaining_lengths, nodes, positions, normalise_vectors(directions))
    is_active = rays.remaining_length > 0
    return ChartRays(
        *(torch.where(is_active.view(-1, *[1] * (new.ndim - 1)), new, old) for new, old in zip(stepped, rays))
    )


def _trace_on_cloud(root: RootDiscretisation, locations: Tensor, vectors: Tensor) -> Tensor:
    """Return the [B, D] ends in the user's units. For a gradient, the backward pass traces each block again."""
    domain = root.geometry.problem.domain
    samples = domain.samples

    def trace_block(rows: slice, block: Tensor) -> Tensor:
        sources = root.locate_sources(locations[rows])
        tangents = _project_to_chart(domain, sources.nearest, sources.positions, block / samples.scale)[1]
        lengths = tangents.norm(dim=1)
        rays = ChartRays(lengths, sources.nearest, sources.positions, normalise_vectors(tangents))
        ends = _advance_rays(partial(_step_along_charts, domain), rays).position
        return torch.where(lengths[:, None] > 0, ends, sources.positions + tangents)

    parts = []
    for rows in iterate_blocks(len(vectors), domain.neighbours.shape[1] * vectors.shape[1], vectors.device):
        parts.append(checkpoint(trace_block, rows, vectors[rows], use_reentrant=False, preserve_rng_state=False))
        report_progress(len(parts[-1]) / len(vectors))
    return samples.centre + samples.scale * torch.cat(parts)


def trace_geodesics(root: RootDiscretisation, locations: Tensor, vectors: Tensor) -> Tensor:
    """Return the [B, D] ends of the geodesics from `locations` along `vectors` [B, D], in the user's units."""
    problem = root.geometry.problem
    max_length = MAX_SPACINGS * problem.mean_spacing * problem.domain.samples.scale
    if (longest := float(vectors.detach().norm(dim=1).max())) > max_length:
        raise ValueError(
            f"vectors must be shorter than {max_length:.3g}, which is {MAX_SPACINGS:,} sample spacings, "
            f"got {longest:.3g}: pass them in the units of the points"
        )
    vectors = limit_to_first_order(vectors, SECOND_DERIVATIVE_MESSAGE)
    trace = _trace_on_mesh if isinstance(problem.domain, Mesh) else _trace_on_cloud
    return trace(root, locations, vectors)
