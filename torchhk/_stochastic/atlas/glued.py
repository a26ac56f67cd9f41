"""The quadratic charts of a surface, cut to their Voronoi cells and glued along the facets that two cells share.

The atlas is built in three stages. Each cell becomes a polygon on its chart. The two sides of each facet are matched,
which gives the tables of `step_glued`. Conductance of the cloud's Laplacian that the matched facets do not carry is
then supplied by jumps.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..._geometry.cloud.cells import Cells, assemble_cell_laplacian
from ..._geometry.cloud.chart_metric import ChartMetric, Heights, Vector, dot, evaluate_heights
from ..._geometry.cloud.charts import Charts
from ..._geometry.cloud.conforming_cells import (
    BOUNDARY_FACET,
    OPEN_FACET,
    PolygonSides,
    build_conforming_cells,
    compute_polygon_sides,
)
from ..._geometry.graph import Equation, Graph
from ..._geometry.problem import Problem
from ..._linalg.sparse import build_coo
from ..._util.memory import check_memory
from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks, map_blocks, scatter_sum
from ...settings import Settings
from ..drift import project_to_chart_tangents
from ..state import FIXED_POINT_SCALE, Scheme, pack_pairs, read_heights
from ..stratification import CellOrdering
from .base import BOUNDARY_SHIFT, StepFunction, compute_surface_step_lengths
from .facet_tracing import MAX_FACETS, MAX_LENGTH_RATIO, FacetTables, step_glued
from .jump import JumpTable
from .quadratic import QuadraticAtlas

# The limits on a chart's heights. Steep cells bias the equilibrium by up to 3%.
MAX_SLOPE = 0.5  # at its sample
MAX_SLOPE_CHANGE = 0.5  # over its cell
HALF_WEIGHT_RESIDUAL = 0.04  # in chart radii: at this residual, both limits are halved

# An edge gets jumps if the facets miss this fraction of its conductance, and that causes this deficit in a cell.
MIN_MISSING_FRACTION = 0.25
MIN_DEFICIT = 0.02

BOUNDARY_STEP_LENGTH = 0.1  # in sample spacings, at an absorbing boundary
MAX_SHIFT_FRACTION = 0.7  # of an absorbing facet's distance from the centroid, which must stay inside the cell
MAX_PROPOSAL_FRACTION = 0.99  # the time step over the time between jump proposals, with a margin for bfloat16 rounding
FACETS_PER_SPACING = 1.6  # the mean number of facets that a step of one sample spacing meets
BUILD_BYTES_PER_CELL = 2250  # the peak while the tables are built


# Cells as polygons


class CellPolygons(NamedTuple):
    """M cells. The point u of a cell has the chart coordinates centre + size · u.

    `poles`, `heights` and `coordinate_scale` are exactly representable in bfloat16.
    """

    centre: Tensor  # [M, 2]
    size: Tensor  # [M]
    poles: Tensor  # [M, MAX_FACETS, 2] a facet is the line pole · u = 1
    heights: Tensor  # [M, n, 6] as functions of u, and in its units
    coordinate_scale: Tensor  # [M] units of u per unit of length, such that the cell's area is its point's mass
    sides: PolygonSides
    neighbours: Tensor  # [M, MAX_FACETS] the cell behind each facet, `BOUNDARY` or `OPEN`
    is_chartless: Tensor  # [M] in a non-manifold region, where walkers only jump
    total_curvature: Tensor  # [M] the chart's Gaussian curvature times the cell's area


def _round_to_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def _unbind_heights(table: Tensor) -> Heights:
    """Return an [M, n, 6] table as coefficients [M, 1], which broadcast over K points in each cell."""
    return [list(coefficients[:, :, None].unbind(1)) for coefficients in table.unbind(1)]


def _unbind_coordinates(points: Tensor) -> Vector:
    return list(points.unbind(-1))


def _compute_poles(height_table: Tensor, foot_points: Tensor) -> Tensor:
    """Return the [M, K, 2] poles of the facets that are perpendicular to the [M, K, 2] `foot_points`.

    Each foot point is first laid off along the chart from its origin, keeping its distance. If it then has the
    coordinates f, the pole is g f / (fᵀ g f), with the metric g at f.
    """
    heights = _unbind_heights(height_table)
    flat_foot = _unbind_coordinates(foot_points)
    origin = _unbind_coordinates(torch.zeros_like(foot_points[:, :1]))
    ray = ChartMetric(heights, origin).apply_root(flat_foot)
    chord = ray + evaluate_heights(heights, ray)
    length_ratio = (dot(flat_foot, flat_foot) / dot(chord, chord).clamp(min=1e-36)).sqrt()
    foot = [x * length_ratio for x in ray]
    normal = ChartMetric(heights, foot).lower_index(foot)
    return torch.stack(normal, 2) / dot(normal, foot).clamp(min=1e-36)[..., None]


def _integrate_area(height_table: Tensor, sides: PolygonSides) -> Tensor:
    """Return the [M] areas of curved polygons, by the edge-midpoint rule on the triangle over each side.

    The rule is exact for a quadratic volume element.
    """
    heights = _unbind_heights(height_table)
    midpoints = sides.middle, (sides.middle + sides.half) / 2, (sides.middle - sides.half) / 2
    density = sum(ChartMetric(heights, _unbind_coordinates(points)).compute_volume_element() for points in midpoints)
    return (sides.wedges * (density / 3)).sum(1)


def build_polygons(charts: Charts, cells: Cells) -> tuple[Charts, CellPolygons]:
    """Return the charts with clamped derivatives, on which walkers move, and their cells as polygons."""
    foot_points, neighbours, cell_radius, is_chartless = build_conforming_cells(charts, cells, MAX_FACETS)
    mass = cells.volume.float()
    fit_weight = charts.compute_fit_weight(HALF_WEIGHT_RESIDUAL)
    charts = charts.clamp_derivatives(
        cell_radius.double(), slope=MAX_SLOPE * fit_weight, turn=MAX_SLOPE_CHANGE * fit_weight
    )
    charts = charts.drop_constant_terms()
    chart_heights = charts.height.float()
    poles = _compute_poles(chart_heights, foot_points)

    # Move the origin to the centroid, and scale the polygon into the unit disc.
    sides = compute_polygon_sides(poles)
    centre = sides.centroid
    size = sides.radius(centre)
    poles = _round_to_bfloat16(poles * size[:, None, None] / (1 - poles @ centre[:, :, None]).clamp(min=1e-6))
    sides = compute_polygon_sides(poles)
    centre_metric = ChartMetric(_unbind_heights(chart_heights), _unbind_coordinates(centre[:, None]))
    heights = torch.cat([chart_heights[:, :, :3], chart_heights[:, :, 3:] * size[:, None, None]], 2)
    for normal_index, gradient in enumerate(centre_metric.jacobian):
        heights[:, normal_index, 1:3] = torch.cat(gradient, 1)
    heights = _round_to_bfloat16(heights)

    scale = _round_to_bfloat16((_integrate_area(heights, sides) / mass).sqrt())
    total_curvature = centre_metric.compute_curvatures()[0][:, 0] / 2 * mass
    return charts, CellPolygons(centre, size, poles, heights, scale, sides, neighbours, is_chartless, total_curvature)


# Matching the two sides of each facet


def _match_facets(polygons: CellPolygons, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [M, MAX_FACETS] flat index of each facet's twin in the cell behind it, and whether it has one.

    A facet is its own twin if the cell behind it has no such facet, or if their `lengths` differ too much.
    """
    neighbours = polygons.neighbours.masked_fill(lengths == 0, OPEN_FACET)
    cell = enumerate_rows(neighbours)[:, None]
    flat_index = cell * MAX_FACETS + enumerate_rows(neighbours.T)
    twin = flat_index.clone()
    for rows in iterate_blocks(len(neighbours), MAX_FACETS**2, neighbours.device):
        next_cell = neighbours[rows].clamp(min=0)
        is_mutual, column = (gather_rows(neighbours, next_cell) == cell[rows, None]).max(2)
        twin[rows] = torch.where(is_mutual & (neighbours[rows] >= 0), next_cell * MAX_FACETS + column, flat_index[rows])
    twin_lengths = gather_rows(lengths.flatten(), twin)
    is_comparable = (lengths < MAX_LENGTH_RATIO * twin_lengths) & (twin_lengths < MAX_LENGTH_RATIO * lengths)
    is_matched = (twin != flat_index) & is_comparable
    return torch.where(is_matched, twin, flat_index), is_matched


def _find_antiparallel_twins(frames: Tensor, half_edges: Tensor, twin: Tensor) -> Tensor:
    """Return a bool mask [M, MAX_FACETS] of the facets whose twins run the opposite way in ambient space.

    That is the case between charts of the same orientation.
    """
    is_antiparallel = torch.empty_like(twin, dtype=torch.bool)
    tangents = frames[:, :2]
    for rows in iterate_blocks(len(twin), MAX_FACETS * tangents[0].numel(), twin.device):
        vectors = half_edges[rows].to(frames) @ tangents[rows]
        twin_half_edges = gather_rows(half_edges.flatten(0, 1), twin[rows])
        twin_vectors = (twin_half_edges[..., None] * gather_rows(tangents, twin[rows] // MAX_FACETS)).sum(2)
        is_antiparallel[rows] = (vectors * twin_vectors).sum(2) < 0
    # Both sides use the result of the lower index, so that they agree even if the vectors are perpendicular.
    has_lower_twin = twin < enumerate_rows(twin.flatten()).view_as(twin)
    return torch.where(has_lower_twin, gather_rows(is_antiparallel.flatten(), twin), is_antiparallel)


def glue_facets(polygons: CellPolygons, frames: Tensor, is_absorbing: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Match the two sides of each facet. An unmatched facet reflects, and so does the boundary unless `is_absorbing`.

    Returns:
        `FacetTables.facets`; the [M, MAX_FACETS] length of each facet that walkers can cross; and the [M] sum of those
        lengths as a fraction of the cell's interior perimeter.
    """
    midpoints, half_edges = polygons.sides
    metric = ChartMetric(_unbind_heights(polygons.heights), _unbind_coordinates(midpoints))
    # The columns of σ are an orthonormal frame, in which a tangent vector v has the components σᵀ g v.
    covectors = metric.lower_index(_unbind_coordinates(half_edges))
    zero = torch.zeros_like(half_edges[..., 0])
    unit_vectors = [zero + 1, zero], [zero, zero + 1]
    components = torch.stack([dot(metric.apply_root(axis), covectors) for axis in unit_vectors], 2)
    half_lengths = components.norm(dim=2) / polygons.coordinate_scale[:, None]
    direction = torch.nn.functional.normalize(components, dim=2, eps=1e-30)
    twin, is_matched = _match_facets(polygons, half_lengths)

    def gather_twins(values: Tensor) -> Tensor:
        return gather_rows(values.flatten(0, 1), twin)

    sign = torch.where(_find_antiparallel_twins(frames, half_edges, twin), -1.0, 1.0)
    absorbs = (polygons.neighbours == BOUNDARY_FACET) & is_absorbing
    length_ratio = sign * half_lengths / gather_twins(half_lengths).clamp(min=1e-36) * ~absorbs
    fields = [  # in the order of `Facet`
        direction,
        (direction * midpoints).sum(2, keepdim=True),
        (direction * half_edges).sum(2, keepdim=True).clamp(min=1 / FIXED_POINT_SCALE),
        gather_twins(direction) * sign[..., None],
        gather_twins(midpoints),
        gather_twins(half_edges) * sign[..., None],
        length_ratio[..., None] / MAX_LENGTH_RATIO,
        zero[..., None],  # pads the last pair
    ]
    fixed_point_fields = (torch.cat(fields, 2) * FIXED_POINT_SCALE).round_().clamp_(-32767, 32767).short()
    targets = (twin // MAX_FACETS).masked_fill(absorbs, -1).int()
    table = torch.cat([pack_pairs(fixed_point_fields), targets[..., None]], 2).flatten(0, 1)

    interior_half_lengths = half_lengths * (polygons.neighbours != BOUNDARY_FACET)
    open_half_lengths = torch.minimum(half_lengths, gather_twins(half_lengths)) * is_matched
    glued_fraction = open_half_lengths.sum(1) / interior_half_lengths.sum(1).clamp(min=1e-36)
    return table, 2 * open_half_lengths, glued_fraction


# Residual conductance


def compute_residual_conductance(
    graph: Graph, points: Tensor, polygons: CellPolygons, open_lengths: Tensor
) -> tuple[Graph, Tensor] | None:
    """Return the part of the conductances of `graph` that jumps must supply, and the [M] deficit of each cell.

    That part is the edges of chartless cells, and what the facets miss of the other edges. A cell's deficit is
    Σ missing conductance · distance² / (4 · mass), the fraction of its diffusion that the facets do not carry. The
    result is None if no walker would ever jump, so that the faster step without jumps is equivalent.

    Args:
        points: [M, D] the samples of the cells.
        open_lengths: [M, MAX_FACETS] the length of each facet that walkers can cross.
    """
    cell_count = len(points)
    adjacency = build_coo(graph.edges.sort(0)[0], graph.weights, cell_count)
    edges, weights = adjacency.indices(), adjacency.values()

    def measure_edges(tail: Tensor, head: Tensor) -> Tensor:
        distances = (gather_rows(points, tail) - gather_rows(points, head)).norm(dim=1)
        lengths = (gather_rows(open_lengths, tail) * (gather_rows(polygons.neighbours, tail) == head[:, None])).sum(1)
        return torch.stack([lengths / distances, distances.square()], 1)

    facet_conductances, squared_distances = map_blocks(measure_edges, *edges, width=16 + 2 * points.shape[1]).T
    touches_chartless = gather_rows(polygons.is_chartless, edges).any(0)
    missing = (weights - facet_conductances).clamp(min=0)
    # A jump starts anywhere in a cell and ends at a centroid, so its mean squared length exceeds that of the edge.
    cell_variances = gather_rows(polygons.size.square() * ~polygons.is_chartless, edges).sum(0) / 3
    missing = torch.where(
        touches_chartless, missing, missing * squared_distances / (squared_distances + cell_variances)
    )
    deficits = missing * squared_distances * ~touches_chartless / (4 * gather_rows(graph.mass, edges))

    is_isolated = ~open_lengths.any(1) & ~polygons.is_chartless
    is_significant = (facet_conductances < (1 - MIN_MISSING_FRACTION) * weights) & (deficits.amax(0) > MIN_DEFICIT)
    jump_edges = find_nonzero(touches_chartless | is_significant | gather_rows(is_isolated, edges).any(0))
    if len(jump_edges) == 0 and not (polygons.is_chartless | is_isolated).any():
        return None
    residual_graph = Graph(edges[:, jump_edges], missing[jump_edges], graph.mass)
    return residual_graph, scatter_sum(edges.flatten(), deficits.flatten(), cell_count)


class GluedAtlas(QuadraticAtlas):
    """The default atlas of a surface given as a point cloud. Walkers store the coordinates of their polygons."""

    supports_stratification = True
    stops_at_facets = True
    conductance_deficit: Tensor | None = None  # [n] the conductance deficit at each point, if there are jumps

    def __init__(self, problem: Problem, settings: Settings) -> None:
        super().__init__(problem, settings)
        check_memory("the charts", BUILD_BYTES_PER_CELL * len(self.nodes), self.nodes.device, "use fewer points")
        cells = self.cells
        self.volume = cells.volume
        self.charts, self.polygons = build_polygons(self.charts, cells)
        facets, open_lengths, glued_fraction = glue_facets(self.polygons, self.charts.frames, problem.absorbs)
        is_absorbing = (cells.robin > 0) & problem.absorbs
        time_step = self._compute_time_steps(glued_fraction, is_absorbing)

        jumps = None
        graph, boundary = assemble_cell_laplacian(cells)
        residual = compute_residual_conductance(graph, self.charts.origin, self.polygons, open_lengths)
        if residual is not None:
            residual_graph, deficits = residual
            self.conductance_deficit = gather_rows(deficits, self.point_chart)
            is_chartless = self.polygons.is_chartless
            jumps = JumpTable.from_equation(
                Equation.from_graph(residual_graph, boundary, problem.absorbs), is_chartless
            )
            max_time_step = MAX_PROPOSAL_FRACTION * jumps.time_step
            time_step = torch.where(is_chartless, max_time_step, time_step.minimum(max_time_step))
        self.time_step = _round_to_bfloat16(time_step)
        self.tables = FacetTables(self._build_cell_table(is_absorbing), facets, jumps, self.potential)

    def _compute_time_steps(self, glued_fraction: Tensor, is_absorbing: Tensor) -> Tensor:
        """Return the [M] time steps. The unglued fraction of a cell's perimeter counts as an angle defect."""
        angle_defects = self.polygons.total_curvature.abs() + (1 - glued_fraction)
        relative_lengths = compute_surface_step_lengths(angle_defects).masked_fill(is_absorbing, BOUNDARY_STEP_LENGTH)
        edge_lengths = self.cells.sites.norm(dim=1).double()
        step_lengths = self._grade_step_lengths(self.spacing * relative_lengths, self.cells.edges, edge_lengths)
        return (step_lengths.square() / 2).float()

    def _build_cell_table(self, is_absorbing: Tensor) -> Tensor:
        """Return `FacetTables.cells`. An absorbing facet, which is the first of its cell, is shifted inwards."""
        polygons = self.polygons
        poles = polygons.poles.clone()
        shift = BOUNDARY_SHIFT * (2 * self.time_step).sqrt() * polygons.coordinate_scale * is_absorbing
        poles[:, 0] /= 1 - (shift * poles[:, 0].norm(dim=1)).clamp(max=MAX_SHIFT_FRACTION)[:, None]
        coordinate_scale = polygons.coordinate_scale * ~polygons.is_chartless  # with 0, walkers move only by jumps
        columns = [poles.flatten(1), self.time_step[:, None], coordinate_scale[:, None], polygons.heights.flatten(1)]
        return pack_pairs(torch.cat(columns, 1).bfloat16())

    @cached_property
    def _drift_tables(self) -> FacetTables:
        """The tables with the fields that a drift needs. A cell is scaled to its point's mass, and so are its axes."""
        polygons = self.polygons
        scale = (polygons.coordinate_scale * polygons.size).masked_fill(polygons.is_chartless, 0)
        axes = self.charts.frames.float() * scale[:, None, None]
        jumps = None if self.tables.jumps is None else self.tables.jumps.attach_positions(self.charts.origin)
        return self.tables._replace(axes=axes, jumps=jumps)

    def get_step_function(self, scheme: Scheme) -> StepFunction:
        return step_glued, (scheme, self._drift_tables if scheme.has_drift else self.tables)

    @cached_property
    def cell_step_rates(self) -> Tensor:
        """[M] steps per unit time: one step for each increment, and one more for each facet that it meets."""
        time_step = self.time_step.double()
        return (1 + FACETS_PER_SPACING * (2 * time_step).sqrt() / self.spacing) / time_step

    @cached_property
    def cell_ordering(self) -> CellOrdering:
        return CellOrdering.from_frames(self.charts.origin, self.charts.frames[:, :2])

    def project_to_tangent_spaces(self, chart: Tensor, u: Tensor, vectors: Tensor) -> Tensor:
        frames = gather_rows(self.charts.frames, chart).float()
        heights = read_heights(self.frames.heights, chart, 2)
        projected = project_to_chart_tangents(frames, heights, list(self._to_chart_coordinates(chart, u).T), vectors)
        return torch.where(gather_rows(self.polygons.is_chartless, chart)[:, None], vectors, projected)

    def _to_walker_coordinates(self, chart: Tensor, u: Tensor) -> Tensor:
        """Convert to the coordinates of the polygons. A point outside its cell is moved towards the centroid."""
        u = (u - gather_rows(self.polygons.centre, chart)) / gather_rows(self.polygons.size, chart)[:, None]
        gauge = (gather_rows(self.polygons.poles, chart) * u[:, None]).sum(2).amax(1, keepdim=True)  # 1 on the facets
        return u / gauge.clamp(min=1)

    def _to_chart_coordinates(self, chart: Tensor, u: Tensor) -> Tensor:
        return gather_rows(self.polygons.centre, chart) + u * gather_rows(self.polygons.size, chart)[:, None]
