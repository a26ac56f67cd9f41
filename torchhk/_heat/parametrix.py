"""The heat kernel of a cloud at times that its samples do not resolve.

The graph's kernel G has a relative error of about q / 8t, where q is `Problem.squared_edges`. At short times the charts
give a better kernel: Minakshisundaram's parametrix, with the images of the source in the boundary,

    P_t(x, y) = (4πt)^(-d/2) exp(-ρ² / 4t + Ric(ξ, ξ) / 12 + (R / 6 - V) t) Π (1 ± exp(-c(x) c(y) / t)).

ξ is the geodesic from x to y, ρ its length, R the scalar curvature, V the potential, and c the distance from one plane
of the boundary. Each term is the mean of its estimates at x and at y, so P is symmetric.

Rows, blocks and the diagonal are all G + w(x) w(y) (P - G). The weight w compares the estimated errors of P and G
around one point. It is continuous in the time and in the points, and is zero once the samples resolve the time.
Rows are then scaled to their total heat, unless the points are too far apart to sum them.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation
from .._geometry.cloud.chart_metric import ChartMetric, Vector, dot, evaluate_heights
from .._geometry.cloud.domain import Cloud
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._util.tensors import (
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    iterate_blocks,
    make_identity,
    scatter_sum,
)
from .asymptotics import compute_normalisation_factor, compute_source_metric
from .boundary_planes import BoundaryFacets, Planes
from .kernel import ChebyshevMethod
from .request import CallContext, DiagonalBuffer, Estimate, Method, Request, Task

# The weight.
HANDOVER_TIME_RATIOS = 4.0, 8.0  # t / q between which w falls to zero. Rows of G are then within 0.05 and 0.03 in L1
CURVE_HANDOVER_TIME_RATIOS = 8.0, 16.0  # the same on a curve, where a single wide gap decides the error
AVERAGING_STEPS = 4  # over neighbours, which average the errors over a few dozen nodes
CURVE_AVERAGING_STEPS = 64  # do the same on a curve, where a node has only two neighbours
ROUGHNESS_ERROR = 0.4  # the error of P for each unit of `Charts.roughness`, measured on samples of real meshes
BOUNDARY_ERROR = 0.05  # its error at the boundary for each unit of t / q, as heat reaches where the planes do not fit
LOG_HANDOVER_EXPONENTS = 4.0, 14.0  # chord² / 4t between which the weight of log P in a log kernel falls to zero
NEGLIGIBLE_ERROR_RATIO = 0.1  # w is 1 while the error of P is below this fraction of that of G

# The parametrix.
MAX_EXPONENT = 25  # P is zero where chord² / 4t is larger
CURVATURE_BIAS = 0.7  # a quadratic that is fitted to a sphere overestimates Ric by this times (radius · curvature)²
MAX_RICCI_CORRECTION = 0.5  # relative to ρ² / 4t: a larger one comes from a chart that does not fit
ROUNDING_ERROR = 1e-14  # of a squared chord that is computed from inner products, relative to the squared norms
MAX_QUADRATURE_ERROR = 0.02  # a row is scaled to its heat if the points sum it this well; scaling adds as much in L1

VALUES_PER_COORDINATE = 16  # the peak number of values in memory for each coordinate and dimension of one point


class LocalGeometry(NamedTuple):
    """The terms of the parametrix at Q points of the manifold."""

    positions: Tensor  # [Q, D] on the charts
    tangents: Tensor  # [Q, d, D] an orthonormal basis
    ricci: Tensor  # [Q, d, d] in that basis
    potential: Tensor  # [Q]
    planes: Planes | None  # None if the cloud has no boundary

    def unsqueeze(self) -> "LocalGeometry":
        """Return Q sets of one point each, so that a block with another such geometry holds only the Q pairs."""
        planes = None if self.planes is None else Planes(*(field[:, None] for field in self.planes))
        return LocalGeometry(
            self.positions[:, None], self.tangents[:, None], self.ricci[:, None], self.potential[:, None], planes
        )


def _smooth_step(values: Tensor) -> Tensor:
    """Return 3u² - 2u³ for the `values` u clamped to [0, 1]."""
    clamped = values.clamp(0, 1)
    return clamped.square() * (3 - 2 * clamped)


def _compute_squared_arc_ratio(squared_sines: Tensor) -> Tensor:
    """Return (arc / chord)² = (α / sin α)² for a circular arc that meets its chord at the angle α."""
    sines = squared_sines.clamp(1e-12, 1 - 1e-6).sqrt()
    return (sines.asin() / sines).square()


def _compute_orthonormal_axes(metric: ChartMetric) -> Vector:
    """Return d orthonormal tangent vectors at each of Q points, as one [Q, d] tensor for each coordinate."""
    identity = make_identity(len(metric.u), metric.u[0])
    return metric.apply_root([row.expand(len(metric.u[0]), -1) for row in identity])


def _estimate_ricci_tensor(nodes: Sources) -> Tensor:
    """Return the [Q, d, d] Ricci tensors at the origins of the charts of `nodes`, where those fit best.

    The entries follow from Ric(e_i + e_j, e_i + e_j), by the polarisation identity.
    """
    dim = nodes.domain.dim
    metric = compute_source_metric(nodes)
    axis_sums = [(axis[:, :, None] + axis[:, None]).flatten(1) for axis in _compute_orthonormal_axes(metric)]
    forms = metric.compute_ricci_curvature(axis_sums).view(-1, dim, dim)
    diagonal = forms.diagonal(dim1=1, dim2=2) / 4
    ricci = (forms - diagonal[:, :, None] - diagonal[:, None]) / 2
    squared_radii = gather_rows(nodes.domain.charts.radius, nodes.nearest).square()
    bias = 1 + CURVATURE_BIAS * squared_radii * _compute_squared_second_form(metric) / dim
    return ricci / bias[:, None, None]


def _compute_squared_second_form(metric: ChartMetric) -> Tensor:
    """Return [Q] |II|² = |H|² - R. Unlike the square of a norm, it has a gradient on flat charts."""
    scalar_curvature, squared_mean_curvature = metric.compute_curvatures()
    return (squared_mean_curvature - scalar_curvature)[:, 0]


def _compute_squared_chords(x: Tensor, y: Tensor) -> Tensor:
    """Return the [..., S, A] squared distances between the rows of `x` and `y`, which are zero where those coincide."""
    squared_norms = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :]
    return ((1 - ROUNDING_ERROR) * squared_norms - (2 * x) @ y.mT).clamp(min=1e-30)


def _project_chords(directions: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the [..., S, k, A] components of y - x along `directions` [..., S, k, D], for the rows of `x` and `y`."""
    products = (directions.flatten(-3, -2) @ y.mT).unflatten(-2, directions.shape[-3:-1])
    return products - directions @ x[..., None]


def _measure_tangents(x: LocalGeometry, y: LocalGeometry) -> tuple[Tensor, Tensor]:
    """Return the [..., S, A] squared length of each chord's tangential part at `x`, and Ric along that part."""
    components = _project_chords(x.tangents, x.positions, y.positions)
    squared_lengths = components.square().sum(-2).clamp(min=1e-30)
    return squared_lengths, (x.ricci @ components * components).sum(-2) / squared_lengths


class Parametrix:
    """The parametrix of the cloud of `problem`, and its weight against the graph's kernel."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.dim = problem.domain.dim

    # The weight

    @cached_property
    def _edge_volumes(self) -> Tensor:
        """[E] conductance times squared length. It vanishes as an edge disappears, so averages are continuous."""
        return self.problem.graph.weights * self.problem.compute_squared_edge_lengths()

    def _sum_neighbours(self, field: Tensor) -> Tensor:
        """Return the [n] sums of `field` over each node, weighted by mass, and its neighbours, by edge volume."""
        graph = self.problem.graph
        sums = graph.mass * field
        for tails, heads in (graph.edges, reversed(graph.edges.unbind())):
            sums = sums + scatter_sum(tails, self._edge_volumes * gather_rows(field, heads), len(field))
        return sums

    @cached_property
    def _neighbour_volumes(self) -> Tensor:
        return self._sum_neighbours(torch.ones_like(self.problem.graph.mass))

    def _average_field(self, field: Tensor) -> Tensor:
        """Return the [n] means of `field` over the region that heat covers before the samples resolve it."""
        for _ in range(CURVE_AVERAGING_STEPS if self.dim == 1 else AVERAGING_STEPS):
            field = self._sum_neighbours(field) / self._neighbour_volumes
        return field

    @cached_property
    def _mean_squared_edges(self) -> Tensor:
        return self._average_field(self.problem.squared_edges)

    @cached_property
    def _error_coefficients(self) -> Tensor:
        """The [3, n] terms a, b and |II|² of the error a + b t + exp(-π² / 4t |II|²) of the parametrix.

        a comes from the misfit of the charts, and b from a boundary, a Dirichlet mask or a varying potential. The last
        term is the heat that reaches the far side of a cylinder with the second fundamental form II.
        """
        problem = self.problem
        domain = problem.domain
        constant = ROUGHNESS_ERROR * self._average_field(domain.charts.roughness)

        boundary_errors = BOUNDARY_ERROR * problem.boundary.nodes.double()
        if problem.dirichlet_mask is not None:  # a mask has no planes
            boundary_errors = boundary_errors.masked_fill(problem.dirichlet_mask, 1)
        rate = self._average_field(boundary_errors) / self._mean_squared_edges
        if problem.potential is not None:
            variance = self._average_field(problem.potential.square()) - self._average_field(problem.potential).square()
            rate = rate + variance.clamp(min=1e-30).sqrt() / 2

        metric = compute_source_metric(Sources.from_nodes(domain, enumerate_rows(domain.points)))
        return torch.stack([constant, rate, self._average_field(_compute_squared_second_form(metric))])

    def compute_weights(self, points: Sources, t: Tensor) -> Tensor:
        """Return w = 1 / (1 + error of P / error of G), faded out as the samples resolve the times `t`.

        For Q `points`, the result is [T, Q] if `t` is [T, 1], and [Q] if `t` is [Q].
        """
        start, end = CURVE_HANDOVER_TIME_RATIOS if self.dim == 1 else HANDOVER_TIME_RATIOS
        if t.min() >= end * self.problem.squared_edges.max():
            return t.new_zeros(*t.shape[:-1], len(points))
        time_ratios = t / points.interpolate(self._mean_squared_edges)
        fade = _smooth_step((end - time_ratios) / (end - start))
        if not fade.any():
            return fade
        constant, rate, squared_curvature = points.interpolate(self._error_coefficients)
        wrapped_heat = (-(math.pi**2) / (4 * t * squared_curvature).clamp(min=1e-30)).exp()
        error_ratios = (constant + rate * t + wrapped_heat) * 8 * time_ratios
        return fade / (1 + (error_ratios - NEGLIGIBLE_ERROR_RATIO).clamp(min=0))

    # The parametrix

    @cached_property
    def _facets(self) -> BoundaryFacets | None:
        return BoundaryFacets(self.problem) if self.problem.boundary.nodes.any() else None

    def _compute_geometry(self, points: Sources) -> LocalGeometry:
        """Return the terms at `points`, each from the chart of its nearest node."""
        problem = self.problem
        charts = problem.domain.charts
        nodes = points.nearest
        frames = charts.get_frames(nodes)
        metric = compute_source_metric(points)
        coordinates = torch.cat(metric.u + evaluate_heights(metric.heights, metric.u), 1)
        positions = gather_rows(charts.origin, nodes) + (coordinates[:, None] @ frames)[:, 0]

        axes = _compute_orthonormal_axes(metric)
        tangents = torch.stack(axes + [dot(gradient, axes) for gradient in metric.jacobian], 2) @ frames
        ricci = _estimate_ricci_tensor(Sources.from_nodes(problem.domain, nodes))

        potential = positions.new_zeros(len(points))
        if problem.potential is not None:
            potential = points.interpolate(problem.potential)
        planes = None
        if self._facets is not None:
            planes = self._facets.fit_planes(positions, nodes, points.interpolate(self._mean_squared_edges))
        return LocalGeometry(positions, tangents, ricci, potential, planes)

    def _compute_log_amplitudes(self, x: LocalGeometry, times: Tensor) -> Tensor:
        """Return the [T, Q] logarithms of (4πt)^(-d/2) exp((R / 6 - V) t)."""
        t = times[:, None]
        scalar_curvature = x.ricci.diagonal(dim1=-2, dim2=-1).sum(-1)
        limit = MAX_RICCI_CORRECTION * self.dim / 2
        curvature_term = (scalar_curvature * t / 6).clamp(-limit, limit)
        return curvature_term - x.potential * t - self.dim / 2 * (4 * math.pi * t).log()

    def _sum_images(self, planes: Planes, depths: Tensor, times: Tensor) -> Tensor:
        """Return [T, S, A] Π (1 ± exp(-c(x) c(y) / t)), where `depths` [S, P, A] are the distances c(y)."""
        exponents = planes.clearance[..., None] * depths.clamp(min=0) / times[:, None, None, None]
        images = planes.presence[..., None] * (-exponents.clamp(max=2 * MAX_EXPONENT)).exp()
        return math.prod((1 - images if self.problem.absorbs else 1 + images).unbind(2), start=times.new_ones(()))

    def _evaluate_block(self, x: LocalGeometry, y: LocalGeometry, times: Tensor) -> Tensor:
        """Return the [T, S, A] parametrix. `x` and `y` may have a leading axis T too.

        A geodesic is taken to be the circular arc whose angle with its chord is the mean of those at `x` and `y`.
        """
        squared_chords = _compute_squared_chords(x.positions, y.positions)
        squared_tangents_x, ricci_x = _measure_tangents(x, y)
        squared_tangents_y, ricci_y = _measure_tangents(y, x)
        squared_sines = 1 - (squared_tangents_x + squared_tangents_y.mT) / (2 * squared_chords)
        squared_arcs = squared_chords * _compute_squared_arc_ratio(squared_sines)

        t = times[:, None, None]
        ricci_correction = ((ricci_x + ricci_y.mT) * (t / 6)).clamp(-MAX_RICCI_CORRECTION, MAX_RICCI_CORRECTION)
        exponents = (squared_arcs / (4 * t) * (1 - ricci_correction)).clamp(max=4 * MAX_EXPONENT)
        amplitudes_x, amplitudes_y = ((self._compute_log_amplitudes(end, times) / 2).exp() for end in (x, y))
        kernel = (-exponents).exp() * amplitudes_x[:, :, None] * amplitudes_y[:, None]
        if x.planes is None or y.planes is None:
            return kernel
        depths_x = y.planes.clearance[..., None] - _project_chords(y.planes.outward, y.positions, x.positions)
        depths_y = x.planes.clearance[..., None] - _project_chords(x.planes.outward, x.positions, y.positions)
        images = self._sum_images(x.planes, depths_y, times) + self._sum_images(y.planes, depths_x, times).mT
        return kernel * images / 2

    def _evaluate_diagonal(self, points: Sources, times: Tensor) -> Tensor:
        """Return the [T, Q] diagonal of the parametrix, which is zero at Dirichlet nodes."""
        x = self._compute_geometry(points)
        is_free = points.interpolate((~self.problem.equation.dirichlet_mask).double()) > 0
        diagonal = self._compute_log_amplitudes(x, times).exp() * is_free
        if x.planes is None:
            return diagonal
        return diagonal * self._sum_images(x.planes, x.planes.clearance[:, :, None], times)[:, :, 0]

    # Blends

    def _compute_upper_bound(self, graph_kernel: Tensor, edge_ratios: Tensor) -> Tensor:
        """Return the limit (1 + q / t)^(d/2) G on P, where `edge_ratios` is q / t. On a curve the power is 1.

        G spreads heat at most about as far as the time t + q would. With this limit, heat reaches nothing that the
        graph does not, such as the far side of a gap or of a thin part.
        """
        return graph_kernel.clamp(min=0) * (1 + edge_ratios) ** max(1, self.dim / 2)

    def blend_block(self, sources: Sources, targets: Sources, times: Tensor, graph_block: Tensor) -> Tensor:
        """Return the [T, S, A] kernel between `sources` and `targets`, given the graph's."""
        source_weights = self.compute_weights(sources, times[:, None])
        active = find_nonzero(source_weights.any(1))
        if len(active) == 0:
            return graph_block
        times = times[active]
        source_weights = source_weights[active]
        target_weights = self.compute_weights(targets, times[:, None])
        source_edges, target_edges = (end.interpolate(self._mean_squared_edges) for end in (sources, targets))

        parts = []
        for rows in iterate_blocks(len(sources), len(times) * len(targets), times.device, 2**18):
            graph = graph_block[active, rows]
            squared_chords = _compute_squared_chords(sources.positions[rows].detach(), targets.positions.detach())
            columns = find_nonzero(squared_chords.amin(0) < 4 * MAX_EXPONENT * times.max())
            parametrix = torch.zeros_like(graph)
            if len(columns):
                x, y = self._compute_geometry(sources[rows]), self._compute_geometry(targets[columns])
                edge_ratios = (source_edges[rows, None] + target_edges[columns]) / (2 * times[:, None, None])
                upper_bounds = self._compute_upper_bound(graph[:, :, columns], edge_ratios)
                parametrix[:, :, columns] = self._evaluate_block(x, y, times).minimum(upper_bounds)
            parts.append(torch.lerp(graph, parametrix, source_weights[:, rows, None] * target_weights[:, None]))
        return graph_block.index_copy(0, active, torch.cat(parts, 1))

    def blend_log_kernel(self, x: Sources, y: Sources, times: Tensor, log_kernel: Tensor) -> Tensor:
        """Return [B] log K for pairs with [B] `times`, given another estimate `log_kernel` in place of log G.

        The logarithms are blended. Since the error of log P grows with the exponent, its weight falls with that too.
        """
        start, end = LOG_HANDOVER_EXPONENTS
        exponents = compute_squared_norms(x.positions - y.positions) / (4 * times)
        weights = _smooth_step((end - exponents) / (end - start))
        weights = weights * self.compute_weights(x, times) * self.compute_weights(y, times)
        rows = find_nonzero((weights > 0) & log_kernel.isfinite())
        if len(rows) == 0:
            return log_kernel
        x, y, times, estimate = x[rows], y[rows], times[rows], log_kernel[rows]
        geometry_x, geometry_y = self._compute_geometry(x).unsqueeze(), self._compute_geometry(y).unsqueeze()
        parametrix = self._evaluate_block(geometry_x, geometry_y, times).flatten()
        edge_ratios = (x.interpolate(self._mean_squared_edges) + y.interpolate(self._mean_squared_edges)) / (2 * times)
        log_upper_bounds = estimate + self._compute_upper_bound(torch.ones_like(estimate), edge_ratios).log()
        bounded = parametrix.log().minimum(log_upper_bounds)
        return log_kernel.index_copy(0, rows, torch.lerp(estimate, bounded, weights[rows]))

    def blend_diagonal(self, points: Sources, times: Tensor, graph_diagonal: Tensor) -> Tensor:
        """Return the [T, Q] diagonal at `points`, given the graph's, which is ignored where the weight is 1."""
        weights = self.compute_weights(points, times[:, None])
        columns = find_nonzero(weights.any(0))
        if len(columns) == 0:
            return graph_diagonal
        width = VALUES_PER_COORDINATE * self.dim * self.problem.domain.points.shape[1]
        blocks = iterate_blocks(len(columns), width, times.device, 2**22)
        parametrix = torch.cat([self._evaluate_diagonal(points[columns[rows]], times) for rows in blocks], 1)
        graph, weights = graph_diagonal[:, columns], weights[:, columns]
        edge_ratios = points[columns].interpolate(self._mean_squared_edges) / times[:, None]
        bounded = torch.where(
            weights < 1, parametrix.minimum(self._compute_upper_bound(graph, edge_ratios)), parametrix
        )
        return graph_diagonal.index_copy(1, columns, torch.lerp(graph, bounded, weights.square()))


def get_parametrix(discretisation: Discretisation) -> Parametrix:
    """Return the cached parametrix of `discretisation`, which must be a cloud."""
    return discretisation.get_cached("parametrix", lambda: Parametrix(discretisation.problem))


def compute_task_weights(task: Task, request: Request) -> Tensor:
    """Return the [T, S] weights of the parametrix at the sources of `task`. They are zero where it does not apply."""
    times = request.times.detach()[task.time_indices]
    is_cloud = isinstance(task.discretisation.problem.domain, Cloud) and task.discretisation.level is None
    if not is_cloud or request.method == "laplacian" or request.call == "diffuse":
        return times.new_zeros(len(times), len(task.sources))
    return get_parametrix(task.discretisation).compute_weights(task.sources, times[:, None]).detach()


class ParametrixBlend(ChebyshevMethod):
    """Rows and blocks of the graph, blended with the parametrix."""

    def describe(self, task: Task, request: Request) -> str:
        mask = compute_task_weights(task, request) > 0
        return f"{super().describe(task, request)}, and the parametrix for {int(mask.sum()):,} of {mask.numel():,} rows"

    def correct_block(self, task: Task, times: Tensor, targets: Sources, block: Tensor) -> Tensor:
        return get_parametrix(task.discretisation).blend_block(task.sources, targets, times, block)

    def run_rows(self, task: Task, context: CallContext) -> Estimate:
        estimate = super().run_rows(task, context)
        domain = task.discretisation.problem.domain
        nodes = Sources.from_nodes(domain, enumerate_rows(domain.points))
        rows = self.correct_block(task, context.request.times[task.time_indices], nodes, estimate.value)
        rows = normalise_rows(rows, estimate.value, task.discretisation.problem.graph.mass)
        return Estimate(rows, rows.new_zeros(()).expand_as(rows), estimate.walked)


def normalise_rows(rows: Tensor, graph_rows: Tensor, mass: Tensor) -> Tensor:
    """Scale the [..., n] `rows` to the total heat of `graph_rows`, where the points are dense enough to sum them."""
    return rows * compute_normalisation_factor(rows @ mass, graph_rows @ mass, MAX_QUADRATURE_ERROR)[..., None]


class ParametrixDiagonal(Method):
    """Blends the diagonal that earlier tasks computed on the graph with the parametrix."""

    def describe(self, task: Task, request: Request) -> str:
        mask = compute_task_weights(task, request) > 0
        return f"the short-time expansion, for {int(mask.sum()):,} of these {mask.numel():,} values"

    def run_diagonal(self, task: Task, context: CallContext, output: DiagonalBuffer) -> None:
        times = context.request.times[task.time_indices]
        parametrix = get_parametrix(task.discretisation)
        output.write_values(task, parametrix.blend_diagonal(task.sources, times, output.read_values(task)))
