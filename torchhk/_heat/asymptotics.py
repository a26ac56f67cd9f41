"""The heat kernel at times that the samples do not resolve.

The charts give the paper's short-time expansions, a mesh gives the exact kernel of the cone at each vertex, and the
dispersion of the discrete Laplacian has a known correction. V is the potential, and R the scalar curvature.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation
from .._geometry.cloud.chart_metric import ChartMetric, Vector, dot, evaluate_heights
from .._geometry.cloud.charts import Charts
from .._geometry.graph import build_difference_sum
from .._geometry.mesh.domain import Mesh
from .._geometry.mesh.laplacian import COCIRCULAR_TOLERANCE
from .._geometry.mesh.triangulation import compute_corner_angles, compute_triangle_area
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, scatter_min, scatter_sum
from .request import CallContext, DiagonalBuffer, Estimate, Method, Request, Task

# From t = 6 h² on, for the sample spacing h, the Laplacian's diagonal on a surface is within 2% of the true one.
RESOLVED_TIME_RATIO = 6.0
# Above this kernel-weighted mean of `compute_roughness`, rows from charts that are not glued can be off by 0.05.
MAX_ROUGHNESS = 1e-3
DISPERSION_RING_COUNT = 2  # the diagonal depends on the edges within about sqrt(t) / 2, which is a ring or two
# A smaller excess of the diagonal is no greater than the other errors of a mesh. Leaving it keeps the diagonal equal
# to that of the rows at long times, where results are small differences between them.
MIN_CORRECTED_EXCESS = 0.003
MAX_NORMALISATION_LOG_RATIO = 0.05  # a row is fully renormalised if |log(heat / its quadrature)| is at most this


# Where the charts are accurate


def compute_roughness(problem: Problem, boundary_weight: float) -> Tensor:
    """Return the [n] misfit of the charts, (residual / radius)², averaged over each node's neighbours.

    A boundary or Dirichlet node adds `boundary_weight`, and a term that is linear in its relative residual.
    """
    relative_residual = problem.domain.charts.roughness.detach()
    is_boundary = problem.boundary.nodes
    if problem.dirichlet_mask is not None:
        is_boundary = is_boundary | problem.dirichlet_mask
    return problem.graph.average(relative_residual.square() + is_boundary * (3 * relative_residual + boundary_weight))


def compute_kernel_weighted_mean(
    discretisation: Discretisation, field: Tensor, sources: Sources, times: Tensor
) -> Tensor:
    """Return [T, S] ∫ K_t(source, y) field(y) dy for an [n] `field`, with the kernel of the insulated flow."""
    if not field.any():
        return field.new_zeros(len(times), len(sources))
    means = discretisation.insulated_flow.diffuse(field[:, None], times, tolerance=1e-3 * MAX_ROUGHNESS)[:, :, 0]
    return gather_rows(means.T, sources.nearest).T


def is_smooth(discretisation: Discretisation, sources: Sources, times: Tensor, boundary_weight: float) -> Tensor:
    """Return the [T, S] mask where the mean roughness under K_t(source, ·) is below MAX_ROUGHNESS."""
    roughness = compute_roughness(discretisation.problem, boundary_weight)
    if roughness.max() < MAX_ROUGHNESS or roughness.min() >= MAX_ROUGHNESS:
        return (roughness[0] < MAX_ROUGHNESS).expand(len(times), len(sources))
    return compute_kernel_weighted_mean(discretisation, roughness, sources, times) < MAX_ROUGHNESS


def select_asymptotic_regime(discretisation: Discretisation, sources: Sources, times: Tensor) -> Tensor:
    """Return the [T, S] mask where the samples do not resolve the time, but the charts fit closely.

    That is where t < RESOLVED_TIME_RATIO · h² for the local sample spacing h, and `is_smooth` holds.
    """
    problem = discretisation.problem
    if not problem.has_geometry:
        return torch.zeros(len(times), len(sources), dtype=torch.bool, device=times.device)
    mask = times[:, None] < RESOLVED_TIME_RATIO * gather_rows(problem.spacing, sources.nearest).square()
    time_indices = find_nonzero(mask.any(1))
    if len(time_indices):
        mask[time_indices] &= is_smooth(discretisation, sources, times[time_indices], boundary_weight=1)
    return mask


# Short-time expansions on charts


def compute_survival(problem: Problem, nodes: Tensor, times: Tensor) -> Tensor:
    """Return exp(-V t) for heat that stays near `nodes`, in the broadcast shape of `nodes` and `times`."""
    if problem.potential is None:
        return times.new_ones(())
    return (-gather_rows(problem.potential, nodes) * times).exp()


def _compute_chart_coordinates(charts: Charts, nodes: Tensor, positions: Tensor) -> tuple[Vector, Tensor]:
    """Return the d + n coordinates of [..., S, Q, D] `positions` in the charts of the [S] `nodes`.

    The second result is their squared distances from the charts' origins. Every tensor is [..., S, Q].
    """
    offsets = positions - gather_rows(charts.origin, nodes)[:, None]
    return list((offsets @ charts.get_frames(nodes).mT).unbind(-1)), offsets.square().sum(-1)


def compute_source_metric(sources: Sources) -> ChartMetric:
    """Return the metric at each source in the chart of its nearest node, with entries of shape [S, 1]."""
    charts = sources.domain.charts
    nodes = sources.nearest
    coefficients = gather_rows(charts.height, nodes).permute(1, 2, 0).contiguous()
    heights = [list(height) for height in coefficients[..., None]]
    if sources.explicit_positions is None:
        return ChartMetric(heights, [charts.radius.new_zeros(len(nodes), 1)] * charts.dim)
    coordinates, _ = _compute_chart_coordinates(charts, nodes, sources.explicit_positions[:, None])
    return ChartMetric(heights, coordinates[: charts.dim])


def _compute_scalar_curvature(sources: Sources) -> Tensor:
    """Return R at the sources, as [1, S]."""
    scalar_curvature, _ = compute_source_metric(sources).compute_curvatures()
    return scalar_curvature.T


def compute_scalar_curvature(problem: Problem, sources: Sources) -> Tensor:
    """Return R [S] at the sources: on a mesh twice the angle defect over the mass, and otherwise that of the charts."""
    if isinstance(problem.domain, Mesh):
        return sources.interpolate(2 * problem.domain.compute_angle_defects() / problem.graph.mass)
    return _compute_scalar_curvature(sources)[0]


def _compute_euclidean_diagonal(problem: Problem, sources: Sources, times: Tensor) -> Tensor:
    """Return exp(-V t) (4πt)^(-d/2), which broadcasts to [T, S]."""
    survival = compute_survival(problem, sources.nearest, times[:, None])
    return survival / (4 * math.pi * times[:, None]) ** (sources.domain.dim / 2)


def compute_linear_expansion(problem: Problem, sources: Sources, times: Tensor) -> Tensor:
    """Return [T, S] K_t(x, x) = exp(-V t) (4πt)^(-d/2) (1 + R t / 6), which is eq. 2 of the paper."""
    curvature_factor = 1 + compute_scalar_curvature(problem, sources) * times[:, None] / 6
    return curvature_factor * _compute_euclidean_diagonal(problem, sources, times)


def compute_gaussian_kernel(problem: Problem, sources: Sources, times: Tensor, queries: Tensor) -> Tensor:
    """Return the [T, S, Q] density by volume of one Euler step, which is eq. 5 of the paper.

    `queries` is [S or 1, Q, D] or [T, S, Q, D]. A query's distance from the chart counts as distance from the source,
    so that the far side of a shape does not project onto the near side.
    """
    dim = problem.domain.dim
    metric = compute_source_metric(sources)
    coordinates, squared_distances = _compute_chart_coordinates(problem.domain.charts, sources.nearest, queries)
    u = coordinates[:dim]
    t = times[:, None, None]

    height_residuals = [z - fitted for z, fitted in zip(coordinates[dim:], evaluate_heights(metric.heights, u))]
    squared_off_chart = squared_distances - dot(coordinates, coordinates)  # the directions that the frame omits
    for residual in height_residuals:
        squared_off_chart = squared_off_chart + residual.square()

    displacement = [x - start - drift * t for x, start, drift in zip(u, metric.u, metric.compute_ito_drift())]
    exponent = (dot(displacement, metric.lower_index(displacement)) + squared_off_chart) / (4 * t)
    volume_ratio = metric.compute_volume_element() / ChartMetric(metric.heights, u).compute_volume_element()
    return torch.exp(-exponent) * volume_ratio * _compute_euclidean_diagonal(problem, sources, times)[:, :, None]


# Rows


def compute_normalisation_factor(
    sums: Tensor, heat: Tensor, max_log_ratio: float = MAX_NORMALISATION_LOG_RATIO
) -> Tensor:
    """Return `heat` / `sums`, where `sums` are the quadratures of rows over the points and `heat` their integrals.

    Above `max_log_ratio` the factor falls off, and from twice that on it is 1: such points are too far apart to
    integrate the kernel, and only sample it.
    """
    log_ratio = heat.clamp(min=1e-300).log() - sums.clamp(min=1e-300).log()
    tapered = log_ratio.sign() * (2 * max_log_ratio - log_ratio.abs()).clamp(min=0)
    return torch.where(log_ratio.abs() > max_log_ratio, tapered, log_ratio).exp()


# Meshes


def _get_corner_sides(lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the [F, 3] lengths of the incoming, outgoing and opposite side of each corner, from the side `lengths`."""
    return lengths.roll(1, 1), lengths, lengths.roll(-1, 1)


def compute_star_radii(mesh: Mesh) -> Tensor:
    """Return the [n] distance from each vertex to the nearest opposite edge. Within it, the surface is a cone."""
    triangulation = mesh.triangulation
    incoming, outgoing, opposite = _get_corner_sides(triangulation.lengths.detach())
    altitudes = 2 * compute_triangle_area(incoming, outgoing, opposite) / opposite
    is_altitude_inside = (outgoing.square() - incoming.square()).abs() < opposite.square()
    distances = torch.where(is_altitude_inside, altitudes, torch.minimum(incoming, outgoing))
    initial_radii = distances.new_full((len(mesh.points),), math.inf)
    return scatter_min(triangulation.faces.flatten(), distances.flatten(), initial_radii)


def compute_cone_diagonal(problem: Problem, nodes: Tensor, times: Tensor) -> Tensor:
    """Return [T, S] K_t(x, x) = exp(-V t) / (2 θ t) at the [S] vertices `nodes`, whose angles sum to θ.

    That is exact at the apex of a cone, and therefore of a wedge with reflecting sides, or on an edge that several
    half-planes share. The result is 0 at Dirichlet nodes.
    """
    angle_sums = cast(Mesh, problem.domain).compute_angle_sums()
    is_free = ~gather_rows(problem.equation.dirichlet_mask, nodes)
    survival = compute_survival(problem, nodes, times[:, None])
    return is_free * survival / (2 * gather_rows(angle_sums, nodes) * times[:, None])


def compute_cone_diffusion(problem: Problem, values: Tensor, times: Tensor) -> Tensor:
    """Return [T, n, C] exp(-V t) (f + s sqrt(πt)) for the [n, C] `values` f, and [T, 1, 1 or C] `times`.

    That is the diffusion of the piecewise-linear f at each vertex, while heat stays within the faces around it. Heat
    travels sqrt(πt) on average, and s is the radial slope of f, averaged over the directions. Over a corner with the
    angle α, that slope integrates to tan(α / 2) times the sum of the slopes along its two sides.
    """
    mesh = cast(Mesh, problem.domain)
    lengths = mesh.compute_side_lengths()
    half_angle_tangents = (compute_corner_angles(lengths) / 2).tan()
    # The weight of each half-edge at its tail, and then at its head.
    weights = torch.stack([half_angle_tangents, half_angle_tangents.roll(-1, 1)]) / lengths
    directed_edges = torch.cat([mesh.edges, mesh.edges.flip(0)], 1)
    slope_integrals = build_difference_sum(directed_edges, weights.flatten(), len(values)).multiply(values)
    slopes = slope_integrals / mesh.compute_angle_sums()[:, None]
    survival = compute_survival(problem, enumerate_rows(values)[:, None], times)
    is_free = ~problem.equation.dirichlet_mask[:, None]
    return is_free * survival * (values + slopes * (math.pi * times).sqrt())


# Dispersion


def _smooth_squared_edges(problem: Problem) -> Tensor:
    """Return [n] the mean of q = `Problem.squared_edges` around each node, weighted by the masses.

    A neighbour also counts by the weight of its edge, so the mean is continuous where an edge flips.
    """
    graph = problem.graph
    weights = graph.weights.masked_fill(graph.weights < -COCIRCULAR_TOLERANCE, 0)[:, None]  # as some of a level are
    fields = torch.stack([problem.squared_edges * graph.mass, graph.mass], 1)
    tails, heads = graph.edges
    for _ in range(DISPERSION_RING_COUNT):
        edge_sums = weights * (gather_rows(fields, tails) + gather_rows(fields, heads))
        fields = fields + scatter_sum(tails, edge_sums, len(fields)) + scatter_sum(heads, edge_sums, len(fields))
    return fields[:, 0] / fields[:, 1]


class Dispersion(NamedTuple):
    """The leading error of a discrete Laplacian, under which a wave of number k has the eigenvalue k² - q k⁴ / 16."""

    squared_edges: Tensor  # [n, 1] q, averaged over the neighbours
    areas: Tensor  # [n, 1] of each node's connected component

    @classmethod
    def from_problem(cls, problem: Problem, components: Tensor) -> "Dispersion":
        """Return the dispersion of `problem`, whose nodes lie in the [n] connected `components`."""
        areas = gather_rows(scatter_sum(components, problem.graph.mass, len(components)), components)
        return cls(_smooth_squared_edges(problem)[:, None], areas[:, None] ** (2 / problem.domain.dim))

    def compute_locality(self, times: Tensor) -> Tensor:
        """Return [n, T] exp(-(2πt / area)²). Once heat fills a component, local terms decay so, as on a sphere."""
        return (-(2 * math.pi * times / self.areas).square()).exp()

    def compute_factor(self, times: Tensor) -> Tensor:
        """Return the [n, T] factor 1 + q / 8t by which the discrete diagonal exceeds that of the surface.

        The excess fades to zero between twice and once MIN_CORRECTED_EXCESS.
        """
        excess = self.squared_edges / (8 * times) * self.compute_locality(times)
        fractions = (excess.abs() / MIN_CORRECTED_EXCESS - 1).clamp(0, 1)
        return 1 + excess * fractions.square() * (3 - 2 * fractions)

    def select_sources(self, sources: Sources) -> "Dispersion":
        """Return the fields at `sources`. One between nodes starts with a variance, which lowers its diagonal."""
        squared_edges, areas = (sources.interpolate(field.T).T for field in self)
        if sources.nodes.shape[1] > 1:
            offsets = gather_rows(sources.domain.points, sources.nodes) - sources.centroids[:, None]
            variances = (sources.weights * offsets.square().sum(2)).sum(1, keepdim=True) / 2
            squared_edges = squared_edges - 8 * variances
        return Dispersion(squared_edges, areas)


def get_dispersion(discretisation: Discretisation) -> Dispersion:
    """Return the cached `Dispersion` of `discretisation`, with the components of its operator if that has them all."""
    problem = discretisation.problem

    def build() -> Dispersion:
        operator = discretisation.operators.get("main")
        if operator is None or operator.size < len(problem.graph.mass):
            return Dispersion.from_problem(problem, problem.graph.components)
        return Dispersion.from_problem(problem, operator.extend_by_zero(operator.null_space.components))

    return discretisation.get_cached("dispersion", build)


def correct_eigenvalues(problem: Problem, eigenvalues: Tensor, weights: Tensor) -> Tensor:
    """Return the `eigenvalues` of the discrete Laplacian, plus their leading error q (λ - V)² / (4d + 8).

    Along an edge of length l, a wave of number κ has the eigenvalue κ² - l² κ⁴ / 12. The factor 3 / (d + 2) comes from
    the mean over the directions. q = Σ w l⁴ / Σ w l² and the potential V are averaged under the [n] `weights`.
    """
    dim = problem.domain.dim
    fractions = weights / weights.sum()
    squared_edge = fractions @ problem.squared_edges * 2 / dim  # which assumes Σ w l² = 4 · mass, as for d = 2
    potential = 0 if problem.potential is None else fractions @ problem.potential
    return eigenvalues + squared_edge * (eigenvalues - potential).clamp(min=0).square() / (4 * dim + 8)


# Methods


class ConeAsymptotics(Method):
    """The kernel of the cone at each vertex, for times at which heat reaches no other vertex."""

    def describe(self, task: Task, request: Request) -> str:
        return "the cone at each vertex" + ("" if request.call == "diffuse" else ", exp(-Vt) / 2θt")

    def run_rows(self, task: Task, context: CallContext) -> Estimate:
        problem = task.discretisation.problem
        times = context.request.times[task.time_indices]
        is_apex = task.sources.nearest[:, None] == enumerate_rows(problem.domain.points)
        rows = compute_cone_diagonal(problem, task.sources.nearest, times)[:, :, None] * is_apex
        return Estimate(rows, torch.zeros_like(rows), rows.new_zeros(()))

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        times = context.request.times[task.time_indices]
        output.write_values(task, compute_cone_diagonal(task.discretisation.problem, task.sources.nearest, times))

    def run_diffusion(self, task: Task, context: CallContext, values: Tensor) -> Estimate:
        times = context.request.times[task.time_indices]
        times = times[None, None] if context.request.paired else times[:, None, None]
        fields = compute_cone_diffusion(task.discretisation.problem, values, times)
        return Estimate(fields, fields.new_empty(0))


@dataclass(frozen=True, eq=False)
class DispersionCorrection(Method):
    """Divides the diagonal that earlier tasks computed on a mesh by `Dispersion.compute_factor`."""

    areas: Tensor  # [S, 1] of each source's component in the whole mesh

    def describe(self, task: Task, request: Request) -> str:
        return "a correction of those values for the length of the edges"

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        times = context.request.times[task.time_indices]
        dispersion = get_dispersion(task.discretisation).select_sources(task.sources)._replace(areas=self.areas)
        output.write_values(task, output.read_values(task) / dispersion.compute_factor(times).T)
