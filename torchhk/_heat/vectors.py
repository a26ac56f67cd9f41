"""The vector heat method (Sharp, Soliman and Crane, 2019): diffusion, parallel transport and logarithmic maps.

A vector that diffuses for a short time arrives along the shortest geodesic, so its direction is the parallel transport
along that. The direction from a point to the source comes from the affine heat method (Soliman and Sharp, 2025), which
is exact on flat shapes. Transported back to the source and scaled to the distance, it gives the logarithmic map.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._discretisation.discretisation import Geometry, RootDiscretisation
from .._discretisation.flow import MAX_OPERATOR_TOLERANCE, HeatFlow
from .._discretisation.symmetric_operator import SymmetricOperator
from .._geometry.connection import Connection, compute_polar_factors, normalise_vectors
from .._geometry.graph import Equation
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._linalg.cost_model import CPU_SOLVE_COLUMNS
from .._util.progress import report_progress, suppress_progress
from .._util.tensors import (
    allocate_empty,
    compute_dots,
    compute_squared_norms,
    find_first_members,
    gather_rows,
    iterate_blocks,
    scatter_sum,
    sum_into_columns,
)
from ..settings import LaplacianSettings
from .adaptive_refinement import get_refined_root
from .distance import compute_distances

# The time of the implicit step, in mean squared edge lengths. A long step averages over paths that are not the
# shortest. With a short one, heat follows the chains of close samples in a random cloud.
MESH_TIME_STEP = 0.1
CLOUD_TIME_STEP = 0.5
# Heat decays by at most exp(-distance / sqrt(t)). Between any two nodes it may decay twice as much as from the one that
# is tested, and float64 ends at exp(-708).
MAX_DECAY_EXPONENT = 280
DIAMETER_RATIO = 5  # the longest geodesic over the RMS distance from the centroid; 3 on a sphere
TIME_STEP_GROWTH = 8  # of a step that underflows all the same
MAX_TIME_STEP_COUNT = 12  # the last of these reaches 100,000 times as far as the first
RESOLVED_PAIRS = 64  # a mesh that does not resolve this many eigenpairs is refined, as a CAD part is
VALUES_PER_FRAME_ENTRY = 4  # the peak number of values in memory for each node, source and entry of a frame


def _build_flow(root: RootDiscretisation, name: str, equation: Equation) -> HeatFlow:
    """Return the flow of `equation`, whose operator is shared by the roots with the same values."""
    if name not in root.operators:
        root.operators[name] = SymmetricOperator(equation, True)
    return HeatFlow(equation, root.operators[name])


def _get_delaunay_root(root: RootDiscretisation) -> RootDiscretisation:
    """Return `root` with the default operator. A negative weight would make the connection Laplacian indefinite."""
    if root.inputs.faces is None or root.settings.laplacian.operator == "delaunay":
        return root

    def build_root() -> RootDiscretisation:
        settings = replace(root.settings, laplacian=LaplacianSettings())
        geometry = Geometry(Problem(root.problem.domain, settings.laplacian), root.units)
        return RootDiscretisation(replace(root.inputs, settings=settings), geometry)

    return root.get_cached("delaunay_root", build_root)


def diffuse_vector_field(root: RootDiscretisation, vectors: Tensor, times: Tensor) -> Tensor:
    """Return the [T, N, C, D] tangent parts of the [N, C, D] `vectors` after each of the [T] `times`."""
    root = _get_delaunay_root(root)
    frames = root.gradient.frames
    samples = root.problem.domain.samples

    def build_flow() -> HeatFlow:
        equation = Connection(root.problem, frames).build_equation(root.problem.equation)
        return _build_flow(root, "vector heat", equation)

    node_vectors = samples.restrict(vectors.flatten(1)).unflatten(1, vectors.shape[1:])
    components = (frames @ node_vectors.mT).flatten(0, 1)
    diffused = root.get_cached("vector_flow", build_flow).diffuse_in_one_step(components, times, MAX_OPERATOR_TOLERANCE)
    return samples.expand(diffused.unflatten(1, frames.shape[:2]).mT @ frames, 1)


def get_resolved_root(root: RootDiscretisation) -> RootDiscretisation:
    """Return `root`, or a refined mesh with the given points first if its faces are too long for tangent fields."""
    return get_refined_root(_get_delaunay_root(root), RESOLVED_PAIRS)


def _estimate_time_steps(problem: Problem) -> Tensor:
    """Return the [n] time step of each node's component, doubled until heat should cross it without underflow."""
    graph = problem.graph
    components = graph.components
    count = int(components.max()) + 1

    def average(values: Tensor) -> Tensor:
        weights = graph.mass.view(-1, *[1] * (values.ndim - 1))
        means = scatter_sum(components, values * weights, count) / scatter_sum(components, weights, count)
        return gather_rows(means, components)

    time_step = MESH_TIME_STEP if isinstance(problem.domain, Mesh) else CLOUD_TIME_STEP
    times = time_step * average(problem.squared_edges).clamp(min=1e-60)
    points = problem.domain.points
    min_times = (DIAMETER_RATIO / MAX_DECAY_EXPONENT) ** 2 * average(compute_squared_norms(points - average(points)))
    return times * 2 ** (min_times / times).detach().log2().ceil().clamp(min=0)


def _build_scalar_flow(root: RootDiscretisation) -> HeatFlow:
    """Return the insulated flow with the mass M / t, whose unit time gives each component its own time step t.

    The step is lengthened while the heat from one node decays too much within its component, as along a spiral.
    """
    problem = root.geometry.problem
    components = problem.graph.components
    first_nodes = find_first_members(components, int(components.max()) + 1)
    times = _estimate_time_steps(problem)
    zeros = torch.zeros_like(times.detach())
    for attempt in range(MAX_TIME_STEP_COUNT):
        graph = replace(problem.graph, mass=problem.graph.mass / times)
        equation = Equation(graph, zeros, zeros > 0, None, problem.domain.points.detach(), problem.domain.dim)
        flow = _build_flow(root, f"transport of scalars {attempt}", equation)
        heat = flow.detach().take_implicit_step(zeros.index_fill(0, first_nodes, 1)[:, None])[:, 0]
        underflows = torch.isin(components, components[heat.abs() < math.exp(-MAX_DECAY_EXPONENT)])
        if not underflows.any():
            break
        times = torch.where(underflows, TIME_STEP_GROWTH * times, times)
    return flow


class _TangentSources(NamedTuple):
    """S sources, with a basis of the tangent space at each."""

    sources: Sources
    frames: Tensor  # [S, d, D] those of the nearest nodes
    output_frames: Tensor  # [S, d, D] the same frames, rotated into the tangent spaces of the given shape


class ParallelTransport:
    """Transport along the shortest geodesics of a shape, whatever its boundary condition and potential are.

    Attributes:
        nodes: [N] the node of each given point in `problem`, which may be a refined mesh.
        output_frames: [N, d, D] the frames of those nodes, rotated into the tangent spaces of the given shape.
    """

    def __init__(self, root: RootDiscretisation) -> None:
        fine = get_resolved_root(root)
        self.problem = fine.geometry.problem
        self.connection = Connection(self.problem, fine.gradient.frames)
        self.output_frames = root.problem.domain.samples.expand(root.gradient.frames, 0)
        self.nodes = self.problem.domain.samples.index[: len(self.output_frames)]
        if fine is not root:
            overlaps = gather_rows(self.connection.frames, self.nodes) @ self.output_frames.mT
            self.output_frames = compute_polar_factors(overlaps) @ self.output_frames

        self._scalar_flow = _build_scalar_flow(fine)
        vector_equation = self.connection.build_equation(self._scalar_flow.equation)
        self._vector_flow = _build_flow(fine, "transport of vectors", vector_equation)

    def _spread_vectors(self, sources: Sources, vectors: Tensor) -> Tensor:
        """Return the [d n, S] heat that has the [S, c, d] `vectors`, times their weights, at the nodes of `sources`."""
        node_count = len(self.connection.frames)
        components = (vectors * sources.weights[:, :, None]).unbind(2)
        return torch.stack([sum_into_columns(sources.nodes, part, node_count) for part in components], 1).flatten(0, 1)

    def _diffuse_to_directions(self, heat: Tensor) -> Tensor:
        """Return the [N, d, S] unit vectors along the [d n, S] `heat` after the step, or zero where none arrives."""
        diffused = self._vector_flow.take_implicit_step(heat / self._vector_flow.mass[:, None])
        vectors = gather_rows(diffused.unflatten(0, (-1, self.connection.dim)), self.nodes)
        scales = vectors.detach().abs().amax(1, keepdim=True)  # the squares of the heat would underflow
        return normalise_vectors(vectors / scales.masked_fill(scales == 0, 1), 1)

    def transport_axes(self, located: _TangentSources) -> list[Tensor]:
        """Return the [N, d, S] transport of each of the d axes at the sources."""
        sources = located.sources
        rotations = compute_polar_factors(
            gather_rows(self.connection.frames, sources.nodes) @ located.frames[:, None].mT
        )
        if self.connection.preserves_orientation:
            first = self._diffuse_to_directions(self._spread_vectors(sources, rotations[..., 0]))
            return [first, torch.stack([-first[:, 1], first[:, 0]], 1)]
        return [self._diffuse_to_directions(self._spread_vectors(sources, axis)) for axis in rotations.unbind(3)]

    def compute_source_directions(self, sources: Sources) -> Tensor:
        """Return the [N, d, S] unit vectors that point along the shortest geodesics towards `sources`.

        Let (M / t + L) u = δ be the scalar heat. On a flat shape, the field Y_i = u_i (source - x_i) solves the
        vector equation with the right-hand side δ_i (source - x_i) + Σ_j w_ij u_j e_ij. So Y is defined that way.
        """
        heat = self._scalar_flow.take_implicit_step(sources.build_diracs(self._scalar_flow.mass))
        chords = sources.positions[:, None] - gather_rows(self.problem.domain.points, sources.nodes)
        offsets = (gather_rows(self.connection.frames, sources.nodes) @ chords[..., None])[..., 0]
        displacements = self.connection.displacement_sum.multiply(heat)
        return self._diffuse_to_directions(displacements + self._spread_vectors(sources, offsets))


def _rotate_into_faces(sources: Sources, frames: Tensor) -> Tensor:
    """Return the [S, d, D] `frames`, rotated into the plane of the face of each source that is no vertex."""
    if sources.faces is None:
        return frames
    apex, *corners = gather_rows(sources.domain.points, sources.nodes).unbind(1)
    first, second = (normalise_vectors(corner - apex) for corner in corners)
    axes = torch.stack([first, normalise_vectors(second - compute_dots(first, second)[:, None] * first)], 1)
    rotated = compute_polar_factors(frames @ axes.mT) @ axes
    return torch.where(sources.is_at_node[:, None, None], frames, rotated)


def _map_source_blocks(
    root: RootDiscretisation,
    locations: Tensor,
    dtype: torch.dtype,
    compute_block: Callable[[ParallelTransport, _TangentSources, slice], Tensor],
) -> Tensor:
    """Return the [S, N, D] results of `compute_block` for blocks of `locations`, which bounds the temporaries."""
    transport = root.get_cached("parallel_transport", lambda: ParallelTransport(root))
    sources = get_resolved_root(root).locate_sources(locations)
    frames = gather_rows(transport.connection.frames, sources.nearest)
    if locations.ndim == 2:
        output_frames = _rotate_into_faces(sources, frames)
    else:
        output_frames = gather_rows(transport.output_frames, locations)
    values_per_source = VALUES_PER_FRAME_ENTRY * transport.connection.frames.numel()
    max_values = max(2**22, CPU_SOLVE_COLUMNS * values_per_source)
    result = allocate_empty(frames, len(locations), *root.inputs.points.shape, dtype=dtype)
    for rows in iterate_blocks(len(locations), values_per_source, locations.device, max_values):
        located = _TangentSources(sources[rows], frames[rows], output_frames[rows])
        with suppress_progress():
            result[rows] = compute_block(transport, located, rows)
        report_progress(len(located.sources) / len(locations))
    return result


def transport_source_vectors(
    root: RootDiscretisation, locations: Tensor, vectors: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the [S, N, D] parallel transport of the tangent parts of `vectors` [S, D] from their `locations`."""

    def compute_block(transport: ParallelTransport, located: _TangentSources, rows: slice) -> Tensor:
        components = (located.output_frames @ vectors[rows, :, None])[:, :, 0]
        transported = sum(axis * component for axis, component in zip(transport.transport_axes(located), components.T))
        return torch.einsum("nas,nax->snx", transported, transport.output_frames)

    return _map_source_blocks(root, locations, dtype, compute_block)


def compute_log_vectors(root: RootDiscretisation, locations: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the [S, N, D] logarithmic maps around `locations`, in the user's units. They are NaN where none exists."""
    distances = compute_distances(root, locations, dtype)

    def compute_block(transport: ParallelTransport, located: _TangentSources, rows: slice) -> Tensor:
        inward = transport.compute_source_directions(located.sources)
        components = torch.stack([-(axis * inward).sum(1) for axis in transport.transport_axes(located)], 1)
        lengths = distances[rows, :, None]
        coordinates = normalise_vectors(components, 1).permute(2, 0, 1) * lengths.nan_to_num(posinf=0)
        return (coordinates @ located.output_frames).masked_fill_(lengths.isinf(), torch.nan)

    return _map_source_blocks(root, locations, dtype, compute_block)
