"""The base class of the atlases of fitted quadratic charts, and the maps between those charts and ambient space."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..._geometry.cloud.cells import DIRICHLET_DISTANCE, Cells, build_cells
from ..._geometry.cloud.chart_metric import Vector, evaluate_heights, sum_terms
from ..._geometry.cloud.charts import fit_charts, select_chart_centres
from ..._geometry.problem import Problem
from ..._geometry.sources import Sources
from ..._util.tensors import build_padded_lists, enumerate_rows, gather_rows
from ...settings import Settings
from ..sde import project_onto_chart
from ..state import read_heights
from .base import Atlas

PROJECTION_ITERATIONS = 6  # of Gauss-Newton, from a point that may be far from the chart
SHARED_NEIGHBOURS_PER_DIM = 12  # the candidates for the facets of a shared chart's cell
NEAREST_NODE_HOPS = 2  # along the neighbour lists, from a chart's node towards the node nearest to a walker


class ChartFrames(NamedTuple):
    """The embedding of M charts in ambient space."""

    origin: Tensor  # [M, D]
    axes: Tensor  # [M, d + n, D]
    heights: Tensor  # [M, n · terms]
    point_chart: Tensor  # [N] the chart that each point belongs to

    def compute_positions(self, chart: Tensor, u: Vector) -> Tensor:
        """Return the [W, D] positions origin + (u, z(u)) @ axes, for the [W] `chart`."""
        components = u + evaluate_heights(read_heights(self.heights, chart, len(u)), u)
        axes = self.axes.index_select(0, chart).to(self.origin.dtype).unbind(1)
        return self.origin.index_select(0, chart) + sum_terms([x[:, None] * axis for x, axis in zip(components, axes)])

    def project_positions(self, chart: Tensor, positions: Tensor, dim: int) -> Vector:
        """Return the coordinates of the points of the [W] `chart` that are nearest to the [W, D] `positions`."""
        offsets = positions - self.origin.index_select(0, chart)
        components = (self.axes.index_select(0, chart) * offsets[:, None]).sum(2).float()
        heights = read_heights(self.heights, chart, dim)
        return project_onto_chart(heights, list(components.unbind(1)), PROJECTION_ITERATIONS)


class QuadraticAtlas(Atlas):
    """An atlas with one fitted chart for each point, or with `ChartSettings.sharing` one for several points.

    A subclass may give walkers other coordinates than those of the charts, by overriding `_to_walker_coordinates` and
    `_to_chart_coordinates`.
    """

    interpolation_time = 0.045

    def __init__(self, problem: Problem, settings: Settings) -> None:
        super().__init__(problem, settings)
        domain = problem.domain
        points_per_chart = round(domain.neighbours.shape[1] / (settings.charts.sharing or torch.inf))
        self.shares_charts = points_per_chart > 1
        if self.shares_charts:
            self.nodes, self.point_chart = select_chart_centres(domain.neighbours[:, :points_per_chart])
            neighbours = domain.neighbours[self.nodes]
            self.charts = fit_charts(domain.points, self.nodes, neighbours, self.dim, domain.normals)
        else:
            self.nodes = self.point_chart = enumerate_rows(domain.points)
            self.charts = domain.charts

    @cached_property
    def frames(self) -> ChartFrames:
        charts = self.charts
        heights = charts.height.flatten(1).float()
        return ChartFrames(charts.origin.contiguous(), charts.frames, heights, self.point_chart)

    @cached_property
    def cells(self) -> Cells:
        """The Voronoi cells of the charts. Two shared charts are neighbours if any of their points are."""
        if not self.shares_charts:
            return replace(self.domain.cells, volume=self.problem.graph.mass)
        chart_count = len(self.nodes)
        pair_keys = (
            self.point_chart[:, None] * chart_count + gather_rows(self.point_chart, self.domain.neighbours)
        ).unique()
        tail = pair_keys // chart_count
        head = pair_keys % chart_count
        distances = (gather_rows(self.charts.origin, tail) - gather_rows(self.charts.origin, head)).norm(dim=1)
        neighbours = build_padded_lists(
            tail, head, distances, enumerate_rows(self.nodes), SHARED_NEIGHBOURS_PER_DIM * self.dim
        )
        return build_cells(self.charts, neighbours)

    @property
    def spacing(self) -> Tensor:
        """[M] the distance between charts."""
        return self.cells.spacing if self.shares_charts else self.problem.spacing

    def _to_walker_coordinates(self, chart: Tensor, u: Tensor) -> Tensor:
        """Convert [B, d] coordinates of the charts to those that walkers store."""
        return u

    def _to_chart_coordinates(self, chart: Tensor, u: Tensor) -> Tensor:
        """Convert the [B, d] coordinates that walkers store to those of the charts."""
        return u

    def _project_positions(self, chart: Tensor, positions: Tensor) -> Tensor:
        """Return the [B, d] walker coordinates in the [B] `chart` that are nearest to the [B, D] `positions`."""
        u = torch.stack(self.frames.project_positions(chart, positions, self.dim), 1)
        return self._to_walker_coordinates(chart, u)

    def locate_sources(self, sources: Sources, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        nearest = sources.nearest
        if sources.nodes.shape[1] > 1:
            nearest = self.domain.search(sources.positions, 1)[1][:, 0]
        chart = self.point_chart[nearest]
        u = self._project_positions(chart, sources.positions)
        return chart[:, None].expand_as(uniforms), u[:, None].expand(*uniforms.shape, -1)

    def sample_cells(self, chart: Tensor, uniforms: Tensor) -> Tensor:
        return self._to_walker_coordinates(chart, (uniforms - 0.5) * self.charts.radius[chart, None].float() / 2)

    def compute_positions(self, chart: Tensor, u: Tensor) -> Tensor:
        return self.frames.compute_positions(chart, list(self._to_chart_coordinates(chart, u).double().T))

    def compute_interpolation_weights(self, chart: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [B, 1] node nearest to each walker, with the weight 1."""
        nodes = gather_rows(self.nodes, chart)[:, None]
        if self.shares_charts or self.relocation_time:  # then the chart's own node need not be the nearest
            positions = self.compute_positions(chart, u)[:, None]
            for _ in range(NEAREST_NODE_HOPS):
                candidates = gather_rows(self.domain.neighbours, nodes[:, 0])
                squared_distances = (gather_rows(self.domain.points, candidates) - positions).square().sum(2)
                nodes = candidates.gather(1, squared_distances.argmin(1, keepdim=True))
        return nodes, torch.ones_like(nodes, dtype=torch.float64)

    def project_to_boundary(self, chart: Tensor, u: Tensor) -> Tensor:
        u = self._to_chart_coordinates(chart, u)
        outward = gather_rows(self.cells.outward, chart).float()
        distance = gather_rows(self.cells.clearance, chart).float() - (outward * u).sum(1)
        return self._to_walker_coordinates(chart, u + outward * distance[:, None])

    def is_on_dirichlet_boundary(self, sources: Sources) -> Tensor:
        """Neighbouring cells disagree slightly about the boundary, so the boundary facet of any of them counts."""
        on_dirichlet_nodes = super().is_on_dirichlet_boundary(sources)
        if not self.problem.absorbs or sources.nodes.shape[1] == 1:
            return on_dirichlet_nodes
        chart = gather_rows(self.point_chart, sources.nodes).flatten()
        positions = sources.positions.repeat_interleave(sources.nodes.shape[1], 0)
        boundary_u = self.project_to_boundary(chart, self._project_positions(chart, positions))
        distances = (self.compute_positions(chart, boundary_u) - positions).norm(dim=1)
        on_facet = (distances < DIRICHLET_DISTANCE * gather_rows(self.cells.spacing, chart)) & (
            gather_rows(self.cells.robin, chart) > 0
        )
        return on_dirichlet_nodes | on_facet.view_as(sources.nodes).any(1)
