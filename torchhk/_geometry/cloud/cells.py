"""The Voronoi cell of each chart (volume, facets and boundary), and the finite-volume Laplacian on the cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._util.tensors import build_padded_lists, enumerate_rows, find_nonzero, gather_rows, iterate_blocks, scatter_min
from ..graph import Boundary, Graph
from ..segments import Segments
from .charts import CLOSE_FIT_ROUGHNESS, Charts, compute_monomials, gather_offsets, list_quadratic_terms
from .hull import add_corner_planes, find_hull_facets
from .voronoi import compute_conductances, compute_covariant_frames, find_boundary, get_cell_workspace_size

NOISE_BAND = 4  # in noise levels: a neighbour this far from a chart gets the mean of its fitted and measured heights
OTHER_SHEET_SQUARED_SLOPE = 0.6  # a far neighbour that is at least this steep lies on another sheet
MAX_REVERSE_NEIGHBOURS = 12  # for each cell, which bounds the width of the final neighbour lists
MIN_RELATIVE_CONDUCTANCE = 1e-9  # relative to a cell's largest conductance; less is rounding error
MIN_CELL_WIDTH = 1e-4  # in chart radii, so that no mass is zero
# A site cuts a cell only within twice its radius, so a neighbour list is long enough if the radius is under this
# fraction of the distance to its farthest site.
MAX_EXACT_CELL_RADIUS = 0.5
MAX_RAY_CAST_CELL_RADIUS = 0.55  # the same fraction for d > 2, where cells are measured by ray casting
MAX_CONDUCTANCE = 60  # relative to a square cell's; bounds the conductance between nearly coincident samples
DIRICHLET_DISTANCE = 0.05  # in sample spacings: a position this close to a boundary facet lies on the boundary


@dataclass(frozen=True)
class Cells:
    """M Voronoi cells, with E facets between cells and at most one boundary facet for each cell.

    That boundary facet represents all the boundary planes that cut the cell.
    """

    edges: Tensor  # [2, E] the cell, and the cell across the facet
    weights: Tensor  # [E] facet size / distance
    sites: Tensor  # [E, d] where the second cell's centre lies in the first cell's chart
    volume: Tensor  # [M]
    outward: Tensor  # [M, d] the boundary facet's normal; zero where there is none
    clearance: Tensor  # [M] the boundary facet's distance
    robin: Tensor  # [M] the boundary facet's size / distance

    @property
    def spacing(self) -> Tensor:
        """The sample spacing volume^(1/d), [M]."""
        return self.volume.detach() ** (1 / self.sites.shape[1])

    def select_largest_facets(self, max_count: int) -> tuple[Tensor, Tensor]:
        """Return each cell's boundary facet and its best-conducting facets, [M, max_count], and a mask of valid slots.

        The facet indices count the boundary facets of all cells first, and then the facets in `edges`.
        """
        boundary_cells = find_nonzero(self.robin > 0)
        owners = torch.cat([boundary_cells, self.edges[0]])
        rank = torch.cat([torch.zeros_like(boundary_cells), 2**30 - self.weights.float().log().mul(2**20).long()])
        order = ((owners << 32) + rank).argsort(stable=True)
        counts = owners.bincount(minlength=len(self.volume))
        starts = counts.cumsum(0) - counts
        slots = torch.arange(max_count, device=owners.device)
        facets = gather_rows(order, (starts[:, None] + slots).clamp(max=len(order) - 1))
        return facets, slots < counts[:, None]


def estimate_noise_level(charts: Charts) -> Tensor:
    """Return the typical residual [M] of each chart's shape.

    It is the mean of the middle fifth of the residuals, because the median has a kink at ties.
    """
    shapes = charts.joined or Segments.from_arrays([charts.residual])
    sampled = shapes.get_all_rows()
    ascending = gather_rows(charts.residual, sampled.rows).masked_fill(~sampled.valid, torch.inf).sort()[0]
    ranks = enumerate_rows(ascending.T)
    counts = sampled.valid.sum(1, keepdim=True)
    middle_fifth = sampled.select((ranks >= 2 * counts // 5) & (ranks <= 3 * counts // 5))
    return shapes.broadcast(torch.maximum(middle_fifth.mean(ascending), 1e-6 * shapes.median(charts.radius.detach())))


def _compute_mean_sectional_curvature(height: Tensor, dim: int) -> Tensor:
    """Return the mean [M] over all planes of the curvature of the charts with `height` [M, n, terms]."""
    is_square = height.new_tensor([i == j for i, j in list_quadratic_terms(dim)])
    quadratic = height[:, :, 1 + dim :]
    scalar = (2 * quadratic @ is_square).square() - quadratic.square() @ (2 + 2 * is_square)  # |H|² - |II|²
    return scalar.sum(1) / max(1, dim * (dim - 1))


def flatten_offsets(charts: Charts, rows: Tensor, offsets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten `offsets` [M, D, k] into the charts `rows`, with the lengths of their geodesics.

    The results are the sites [M, d, k] and the squared slopes [M, k].

    An offset with the tangential part u and the height z has slope² = |z|² / |u|², and its chord the length
    |u| · sqrt(1 + slope²). Its site lies along u, at the length of the circular arc that is tangent to the chart. That
    is α / sin α times the chord's for the angle α = atan(slope), here to fourth order in sin α.
    Heights within the `noise` level of the chart are replaced by the chart's, so that noise adds no area.
    """
    dim = charts.dim
    noise = noise[rows, None]
    local = charts.get_frames(rows) @ offsets
    u = local[:, :dim]
    height = gather_rows(charts.height, rows)
    squared_tangential = u.square().sum(1).clamp(min=1e-200)
    measured = (offsets.square().sum(1) - squared_tangential).clamp(min=0)
    fitted = height @ compute_monomials(u)
    residual = measured + (fitted * (fitted - 2 * local[:, dim:])).sum(1)
    denoised = (fitted - height[:, :, :1]).square().sum(1)
    denoised = denoised * denoised / (denoised + noise.square())  # noise alone also curves a fit
    denoised = torch.minimum(denoised, measured)  # a quadratic overshoots around a thin limb
    fit_weight = 1 / (1 + (residual / (NOISE_BAND * noise).square()).square())
    squared_slopes = torch.lerp(measured, denoised, fit_weight) / squared_tangential
    # Positive curvature shrinks a cell. On a sphere that cancels the arc's excess: there the chord preserves volumes.
    curvature = _compute_mean_sectional_curvature(height, dim)
    roughness = gather_rows(charts.residual, rows) / gather_rows(charts.radius, rows)
    curvature = curvature / (1 + (roughness / CLOSE_FIT_ROUGHNESS).square())
    squared_secants = 1 + squared_slopes
    squared_sines = squared_slopes / squared_secants - curvature[:, None] / 4 * squared_tangential * squared_secants
    squared_sines = squared_sines.clamp(-1, 1)
    arc_ratios = 1 + squared_sines * (1 / 6 + 3 / 40 * squared_sines)
    return u * (squared_secants.sqrt() * arc_ratios)[:, None], squared_slopes


def _find_reverse_neighbours(points: Tensor, neighbours: Tensor, rows: Tensor, extended_lists: Tensor) -> Tensor:
    """Return the charts that list each of `rows` but are missing from its `extended_lists`, padded with the row.

    Where sparse samples meet dense ones, these are the neighbours that a k-nearest search misses.
    """
    slot = torch.full_like(neighbours[:, 0], -1)
    slot[rows] = enumerate_rows(rows)
    candidates = []
    for owners, table in ((enumerate_rows(neighbours), neighbours), (rows, extended_lists)):
        entry, rank = (gather_rows(slot, table) >= 0).nonzero().T
        candidates.append(torch.stack([slot[table[entry, rank]] * len(neighbours) + owners[entry], rank]))
    pairs, rank = torch.cat(candidates, 1)
    is_new = ~torch.isin(pairs, enumerate_rows(rows)[:, None] * len(neighbours) + extended_lists)
    pairs, inverse = pairs[is_new].unique(return_inverse=True)
    rank = scatter_min(inverse, rank[is_new], torch.full_like(pairs, extended_lists.shape[1]))
    slots, others = pairs // len(neighbours), pairs % len(neighbours)
    distances = (gather_rows(points, others) - gather_rows(points, rows[slots])).norm(dim=1)
    rank = rank + distances / (1 + distances)  # or the order of the points would break the many ties
    neighbour_lists = build_padded_lists(slots, others, rank, rows, MAX_REVERSE_NEIGHBOURS)
    # Padding is a site at the origin, which every list must contain.
    return torch.cat([neighbour_lists, rows[:, None]], 1)


def _compute_max_distance(squared_distances: Tensor, count: int | None = None) -> Tensor:
    """Return the largest distance [M] among the first `count` of `squared_distances` [M, k]."""
    return squared_distances[:, :count].amax(1).clamp(min=1e-60).sqrt()


def _merge_boundary_facets(normals: Tensor, distances: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `outward`, `clearance` and `robin` fields of cells with P boundary planes each.

    The last P of `weights` [M, k] are the conductances to the origin's mirror images. The planes' `normals` [M, d, P]
    and `distances` [M, P] are averaged with them as weights.
    """
    mirrored = weights[:, -distances.shape[1] :]
    mirrored = mirrored * (mirrored > MIN_RELATIVE_CONDUCTANCE * weights.amax(1, keepdim=True))
    total = mirrored.sum(1, keepdim=True)
    fractions = mirrored / torch.where(total > 0, total, 1)
    outward = torch.nn.functional.normalize((normals * fractions[:, None]).sum(2), dim=1)
    # A plane is half as far as the mirror image.
    return outward, (distances * fractions).sum(1), 2 * total[:, 0]


class _CellBuilder:
    """Accumulates cells over several passes, each of which handles the unresolved cells with longer neighbour lists."""

    def __init__(self, charts: Charts, neighbours: Tensor) -> None:
        count = len(neighbours)
        self.charts = charts
        self.neighbours = neighbours
        self.dim = charts.dim
        self.near_count = neighbours.shape[1] - 1
        self.noise = estimate_noise_level(charts)
        self.roughness = charts.roughness
        self.volume = self.noise.new_zeros(count)
        self.outward = self.noise.new_zeros(count, self.dim)
        self.clearance = self.noise.new_zeros(count)
        self.robin = self.noise.new_zeros(count)
        self.facets: list[tuple[Tensor, Tensor, Tensor]] = []  # the edges, weights and sites of each block

    def add_cells(self, pending: Tensor, neighbour_lists: Tensor, boundary_count: int | None = None) -> Tensor:
        """Record the cells `pending` [P] that their neighbour lists [P, k] determine, and return the other ones.

        With `boundary_count` the pass is final: it records every cell, and seeks the boundary within the distance of
        the first `boundary_count` neighbours.
        """
        dim = self.dim
        is_final = boundary_count is not None
        max_radius = MAX_EXACT_CELL_RADIUS if dim <= 2 else MAX_RAY_CAST_CELL_RADIUS
        near_boundary = None
        if boundary_count is not None and dim > 2:
            near_boundary = self._mark_near_boundary(pending, neighbour_lists, boundary_count)
        unresolved = []
        for rows, others, sites, valid in self._iterate_blocks(pending, neighbour_lists):
            squared_distances = sites.square().sum(1) * valid
            limit = _compute_max_distance(squared_distances)
            chart_sites = sites.detach()
            if dim > 2 or (dim == 2 and is_final):  # rays are cast
                frames = compute_covariant_frames(sites if dim > 2 else chart_sites, valid)
                sites = frames @ sites
            if boundary_count is not None:
                search_radius = _compute_max_distance(squared_distances, boundary_count)
                if near_boundary is None:
                    planes = find_boundary(sites, valid, search_radius, boundary_count)
                    if dim == 2:
                        is_smooth = self.roughness[rows] < CLOSE_FIT_ROUGHNESS  # or no row of sites is straight
                        planes = add_corner_planes(planes, sites, valid, search_radius, boundary_count, is_smooth)
                else:
                    planes = find_hull_facets(sites, valid, search_radius, boundary_count, near_boundary[rows])
                # A boundary plane is the facet between the origin and its mirror image.
                sites = torch.cat([sites, 2 * planes.distances[:, None] * planes.normals], 2)
                valid = torch.cat([valid, planes.exists], 1)
                squared_distances = torch.cat([squared_distances, 4 * planes.distances.square()], 1)
            weights, radius = compute_conductances(sites, valid, limit)
            self.volume[rows] = (weights * squared_distances).sum(1) / (2 * dim)
            if is_final:
                normals = frames.mT @ planes.normals if dim > 1 else planes.normals
                boundary = _merge_boundary_facets(normals, planes.distances, weights)
                self.outward[rows], self.clearance[rows], self.robin[rows] = boundary
                weights = weights[:, : others.shape[1]]
            is_resolved = (radius < max_radius * limit) | is_final
            unresolved.append(rows[~is_resolved])
            min_weight = (0 if weights.requires_grad else MIN_RELATIVE_CONDUCTANCE) * weights.amax(1, keepdim=True)
            cell, slot = ((weights > min_weight) & is_resolved[:, None]).nonzero().T
            edges = torch.stack([rows[cell], others[cell, slot]])
            self.facets.append((edges, weights[cell, slot], chart_sites[cell, :, slot].float()))
        return torch.cat(unresolved)

    def collect_cells(self) -> Cells:
        edges, weights, sites = zip(*self.facets)
        volume = torch.maximum(self.volume, (MIN_CELL_WIDTH * self.charts.radius) ** self.dim)
        return Cells(
            torch.cat(edges, 1), torch.cat(weights), torch.cat(sites), volume, self.outward, self.clearance, self.robin
        )

    def _iterate_blocks(
        self, pending: Tensor, neighbour_lists: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Yield blocks of `pending`: rows [B], neighbours [B, k], flattened sites [B, d, k] and their mask [B, k]."""
        origin = self.charts.origin
        k = neighbour_lists.shape[1]
        row_size = max(get_cell_workspace_size(k, self.dim) // 4, k * origin.shape[1])
        for block in iterate_blocks(len(pending), row_size, pending.device, 2**18 if self.dim <= 2 else 2**20):
            rows = pending[block]
            others = neighbour_lists[block, 1:]
            offsets = gather_offsets(origin, others, gather_rows(origin, rows))[0]
            sites, squared_slopes = flatten_offsets(self.charts, rows, offsets, self.noise)
            valid = others != rows[:, None]
            valid[:, self.near_count :] &= squared_slopes[:, self.near_count :] < OTHER_SHEET_SQUARED_SLOPE
            valid &= sites.square().sum(1) > 0  # a neighbour straight above the chart has no direction
            yield rows, others, sites, valid

    @torch.no_grad()
    def _mark_near_boundary(self, pending: Tensor, neighbour_lists: Tensor, boundary_count: int) -> Tensor:
        """Return a mask [M] of the cells that reach an empty half-space, or have a neighbour that does.

        Only the `pending` cells are tested. Concavities are accepted only inside the mask, because elsewhere they are
        as likely to be regions of sparse samples.
        """
        is_exposed = torch.zeros_like(self.volume, dtype=torch.bool)
        for rows, _, sites, valid in self._iterate_blocks(pending, neighbour_lists):
            sites = compute_covariant_frames(sites, valid) @ sites
            squared_distances = sites.square().sum(1) * valid
            search_radius = _compute_max_distance(squared_distances, boundary_count)
            plane = find_boundary(sites, valid, search_radius, boundary_count)
            foot_point = plane.normals.mT * plane.distances[:, :, None]
            is_nearer_site = valid & (2 * (foot_point @ sites)[:, 0] > squared_distances)
            is_exposed[rows] = plane.exists[:, 0] & ~is_nearer_site.any(1)
        return gather_rows(is_exposed, self.neighbours).any(1)


def build_cells(charts: Charts, neighbours: Tensor, extend_lists: Callable[[Tensor], Tensor] | None = None) -> Cells:
    """Build the Voronoi cell of each chart among its `neighbours` [M, k].

    A row starts with its own chart, and may be padded with it. Where a cell extends as far as its neighbours,
    `extend_lists(rows)` supplies more of them, and boundary facets are sought. A cell's volume is
    Σ conductance · distance² / 2d over its facets.
    """
    builder = _CellBuilder(charts, neighbours)
    pending = builder.add_cells(enumerate_rows(neighbours), neighbours)
    if len(pending) == 0:
        return builder.collect_cells()
    extended = extend_lists(pending) if extend_lists else neighbours[pending]
    if charts.dim <= 2 and extended.shape[1] > 2 * builder.near_count:
        # Most cells need only half of the extended list, at a quarter of the cost.
        remaining = builder.add_cells(pending, extended[:, : 2 * builder.near_count - 2])
        extended = extended[torch.searchsorted(pending, remaining)]
        pending = remaining
    if len(pending):
        reverse = _find_reverse_neighbours(charts.origin.detach(), neighbours, pending, extended)
        builder.add_cells(pending, torch.cat([extended, reverse], 1), extended.shape[1] - 1)
    return builder.collect_cells()


def assemble_cell_laplacian(cells: Cells) -> tuple[Graph, Boundary]:
    """Return the graph with w = facet size / distance, averaged over the two cells, and the cell volumes as mass."""
    dim = cells.sites.shape[1]
    max_weights = MAX_CONDUCTANCE * gather_rows(cells.volume, cells.edges[0]) ** (1 - 2 / dim)
    graph = Graph(cells.edges, torch.minimum(cells.weights, max_weights) / 2, cells.volume)
    dirichlet = (cells.robin > 0) & (cells.clearance < DIRICHLET_DISTANCE * cells.spacing)
    return graph, Boundary(dirichlet, cells.robin)
