"""A surface's Voronoi cells as convex polygons, reshaped so that neighbours agree on the facet between them.

Each cell is computed in its own chart. Where the charts fit badly, two cells give their common facet different lengths,
or only one cell has it. A convex polygon is determined by the directions and lengths of its sides, so each cell is
rebuilt from its own directions and the mean of the two lengths. Its facets then have the conductances of the cloud's
graph. Cells that already agree do not change.

A polygon around the origin is the set {u : pole · u ≤ 1} of its K poles.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import (
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    iterate_blocks,
    make_identity,
    scatter_sum,
)
from .cells import Cells
from .charts import CLOSE_FIT_ROUGHNESS, Charts

MAX_SIDE_EXTENT = 1e4  # an unbounded side ends at this multiple of its distance from the origin
BOUNDARY_FACET = -1  # the neighbour index of a facet on the manifold's boundary
OPEN_FACET = -2  # the neighbour index of any other facet that leads to no cell
NONMANIFOLD_CORE_VALENCE = 8.0  # a higher mean neighbour count marks a non-manifold region
NONMANIFOLD_FRINGE_VALENCE = 7.0  # the region extends as far as the mean count exceeds this
MAX_CLOSURE_ERROR = 0.25  # sides that fail to close by more than this fraction of their length form no polygon
MAX_AREA_RATIO = 3  # a polygon whose area differs from its cell's by this factor is rejected
# In chart radii. Random cells reach 1.6. A longer one at a boundary is a strip that no sample closes, as on a spike.
MAX_POLYGON_RADIUS = 2
MIN_CONFORMING_RATIO = 0.9  # a facet is non-conforming if one cell gives it under this fraction of the mean length
VALENCE_SMOOTHING_STEPS = 10  # so that the neighbour count describes a region and not one cell
MIN_DISTANCE_FRACTION = 0.05  # a facet keeps this fraction of its distance, so that the sample stays inside


class PolygonSides(NamedTuple):
    """The counterclockwise sides of M polygons. A zero or redundant pole has a side of length zero."""

    middle: Tensor  # [M, K, 2] the midpoints
    half: Tensor  # [M, K, 2] the vectors from the midpoints to the ends

    @property
    def wedges(self) -> Tensor:
        """The area [M, K] of the triangle between the origin and each side."""
        return self.middle[..., 0] * self.half[..., 1] - self.middle[..., 1] * self.half[..., 0]

    @property
    def centroid(self) -> Tensor:
        """The centroids of the polygons, [M, 2]."""
        wedges = self.wedges
        return (wedges[..., None] * self.middle).sum(1) * (2 / 3) / wedges.sum(1, keepdim=True)

    def radius(self, centre: Tensor) -> Tensor:
        """Return the distance [M] from each `centre` [M, 2] to the farthest corner."""
        distances = (self.middle + self.half - centre[:, None]).norm(dim=2)
        return (distances * (self.wedges > 0)).amax(1)


def compute_polygon_sides(poles: Tensor) -> PolygonSides:
    """Return the sides of the polygons with `poles` [M, K, 2].

    Side k is foot + s · direction, where foot = pole / |pole|² and direction is foot rotated by 90°. Every other pole p
    bounds s from above or below: s · (p · direction) ≤ 1 - p · foot.
    """
    foot = poles / compute_squared_norms(poles)[..., None].clamp(min=1e-30)
    direction = torch.stack([-foot[..., 1], foot[..., 0]], 2)
    low = torch.empty_like(foot[..., 0])
    high = torch.empty_like(foot[..., 0])
    off_diagonal = 1 - make_identity(poles.shape[1], poles)
    for rows in iterate_blocks(len(poles), poles.shape[1] ** 2, poles.device, 2**17):
        slack = 1 - (foot[rows] @ poles[rows].mT) * off_diagonal
        approach = direction[rows] @ poles[rows].mT
        bounds = slack / approach.abs().clamp(min=1e-12)
        high[rows] = bounds.masked_fill(approach < 0, MAX_SIDE_EXTENT).amin(2)
        low[rows] = -bounds.masked_fill(approach >= 0, MAX_SIDE_EXTENT).amin(2)
    low = low.clamp(-MAX_SIDE_EXTENT, MAX_SIDE_EXTENT)
    high = high.clamp(-MAX_SIDE_EXTENT, MAX_SIDE_EXTENT)
    length = (high - low).clamp(min=0)[..., None]
    midpoint = foot + direction * (low + high)[..., None] / 2
    return PolygonSides(midpoint * (length > 0), direction * length / 2)


class ConformingCells(NamedTuple):
    """M convex polygons around their samples, in flat coordinates. A boundary facet comes first in its cell."""

    foot_points: Tensor  # [M, K, 2] the point of each facet's line that is nearest the sample; zero for none
    neighbours: Tensor  # [M, K] the cell across each facet, BOUNDARY_FACET or OPEN_FACET
    radius: Tensor  # [M] the distance of the farthest corner
    # [M] whether the cell is in a non-manifold region. The facets of such a cell are open from both sides.
    is_nonmanifold: Tensor


def _symmetrise_facets(charts: Charts, cells: Cells) -> Cells:
    """Return cells that list each facet from both sides, with the agreed facet lengths as `weights`.

    The second half of the edges is the first half reversed. Each side's length is weighted by the inverse square of its
    chart's residual. A length that only one side reports is reduced as the other sample rises more than 45° above
    either chart, since it then probably lies on another sheet.
    """
    count = len(cells.volume)
    tails, heads = cells.edges
    undirected = torch.minimum(tails, heads) * count + torch.maximum(tails, heads)
    keys, facet = undirected.unique(return_inverse=True)
    ends = torch.stack([keys // count, keys % count])
    edges = torch.cat([ends, ends.flip(0)], 1)
    side = facet + (tails > heads) * len(keys)
    sites = cells.sites.new_zeros(edges.shape[1], 2).index_copy(0, side, cells.sites)
    one_sided_lengths = torch.zeros_like(sites[:, 0])
    one_sided_lengths.index_copy_(0, side, cells.weights.float() * cells.sites.norm(dim=1))
    fit_weights = gather_rows(charts.compute_fit_weight(CLOSE_FIT_ROUGHNESS).float(), ends)
    lengths = (one_sided_lengths.view(2, -1) * fit_weights).sum(0) / fit_weights.sum(0)
    min_lengths = one_sided_lengths.view(2, -1).amin(0)
    nonconforming = find_nonzero(min_lengths < MIN_CONFORMING_RATIO * lengths)
    for block in iterate_blocks(len(nonconforming), 2 * charts.frames[0].numel(), nonconforming.device):
        facets = nonconforming[block]
        sides = torch.cat([facets, facets + len(keys)])
        offsets = gather_rows(charts.origin, edges[1, sides]) - gather_rows(charts.origin, edges[0, sides])
        distances = offsets.norm(dim=1, keepdim=True)
        tangential = (charts.get_frames(edges[0, sides])[:, :2] * offsets[:, None]).sum(2) / distances + 1e-9
        cosines = tangential.norm(dim=1, keepdim=True)
        # A side that lacks the facet gets the other sample's projection as its site.
        projected_sites = (tangential / cosines * distances).float()
        sites[sides] = torch.where(one_sided_lengths[sides, None] > 0, sites[sides], projected_sites)
        confidence = (2 * cosines.view(2, -1).amin(0).square()).clamp(1e-3, 1).float()
        lengths[facets] = torch.lerp(min_lengths[facets], lengths[facets], confidence)
    return replace(cells, edges=edges, weights=lengths.repeat(2), sites=sites)


def _mark_nonmanifold_cells(edges: Tensor, count: int) -> Tensor:
    """Return a mask [M] of the regions whose cells have more neighbours than is possible on a surface.

    `edges` lists each facet from both sides. By Euler's formula, the cells of a surface have six neighbours on average,
    however thin or noisy it is. In a scan of foliage they have eight or nine.
    """
    valence = edges[0].bincount(minlength=count).float()
    mean = valence
    for _ in range(VALENCE_SMOOTHING_STEPS):
        mean = (mean + scatter_sum(edges[0], gather_rows(mean, edges[1]), count)) / (1 + valence)
    core = mean > NONMANIFOLD_CORE_VALENCE
    fringe = mean > NONMANIFOLD_FRINGE_VALENCE
    if not core.any():
        return core
    patches = label_components(edges[:, gather_rows(fringe, edges).all(0)], count)
    return torch.isin(patches, patches[core])


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _rebuild_polygons(feet: Tensor, lengths: Tensor, fixed: Tensor, area: Tensor) -> Tensor:
    """Return the foot points [M, K, 2] of closed polygons whose side lengths approximate `lengths` [M, K].

    The closure error is distributed among the sides in proportion to their lengths, as in a surveyor's traverse. Each
    polygon is then translated to fit its old `feet`; `fixed` facets keep their direction and position. A polygon whose
    area is far from `area` [M] keeps its old feet.
    """
    distances = feet.norm(dim=2)
    # Represent each side by its outward normal times its length, so that a closed polygon sums to zero.
    spans = feet * (lengths / distances.clamp(min=1e-30))[..., None]
    closure_error = spans.sum(1, keepdim=True)
    free = lengths * ~fixed
    spans = spans - closure_error * (free / free.sum(1, keepdim=True).clamp(min=1e-30))[..., None]
    angles = torch.atan2(spans[..., 1], spans[..., 0])
    slots = enumerate_rows(spans[0])
    tied = angles[:, None] == angles[..., None]
    earlier = (angles[:, None] < angles[..., None]) | (tied & (slots < slots[:, None]))
    normals = torch.nn.functional.normalize(spans, dim=2, eps=1e-30)
    # A side starts where those of smaller angle end.
    offsets = _cross(earlier.to(spans) @ spans, normals)
    # Translate by weighted least squares, so that the facets are near their old distances.
    weights = lengths / lengths.sum(1, keepdim=True).clamp(min=1e-30) + 1e3 * fixed
    weighted = (normals * weights[..., None]).mT.double()
    gram = weighted @ normals.double() + 1e-9 * make_identity(2, weighted)
    shift = torch.linalg.solve_ex(gram, weighted @ (distances - offsets)[..., None].double())[0].to(feet)
    offsets = offsets + (normals @ shift)[..., 0]
    ratio = (spans.norm(dim=2) * offsets).sum(1) / (2 * area)
    keeps_area = (ratio > 1 / MAX_AREA_RATIO) & (ratio < MAX_AREA_RATIO)
    closes = (closure_error[:, 0].norm(dim=1) < MAX_CLOSURE_ERROR * lengths.sum(1)) & keeps_area
    moved = normals * torch.maximum(offsets, MIN_DISTANCE_FRACTION * distances)[..., None]
    return torch.where(closes[:, None, None] & ~fixed[..., None], moved, feet)


def _measure_polygons(feet: Tensor) -> tuple[Tensor, Tensor]:
    """Return the areas [M], which are very large for unbounded polygons, and the radii [M]."""
    sides = compute_polygon_sides(feet / feet.square().sum(2, keepdim=True).clamp(min=1e-36))
    areas = sides.wedges.sum(1).masked_fill(~feet.any(2).any(1), torch.inf)
    return areas, sides.radius(torch.zeros_like(feet[:, 0]))


def _close_polygons(feet: Tensor, area: Tensor) -> Tensor:
    """Replace the last three `feet` of unbounded cells by a box: one facet opposite the first, and one on each side."""
    distance = 1.05 * torch.maximum(feet.norm(dim=2).amax(1), area.sqrt() / 2)
    first = torch.complex(*feet[:, 0].T)
    first = torch.where(first == 0, distance, first)
    box = torch.stack([1j * first, -first, -1j * first], 1).sgn() * distance[:, None]
    return torch.cat([torch.view_as_real(first)[:, None], feet[:, 1:-3], torch.view_as_real(box)], 1)


def build_conforming_cells(charts: Charts, cells: Cells, max_sides: int) -> ConformingCells:
    """Build polygons of at most `max_sides` sides.

    A facet is dropped if either of its cells has that many longer ones.
    """
    boundary_cells = find_nonzero(cells.robin > 0)
    area = cells.volume.float()
    symmetric = _symmetrise_facets(charts, cells)
    facets, valid = symmetric.select_largest_facets(max_sides)
    # Keep a facet only if both of its cells have selected it.
    is_selected = torch.zeros(
        len(boundary_cells) + len(symmetric.weights), dtype=torch.bool, device=boundary_cells.device
    )
    is_selected[facets[valid]] = True
    is_selected[len(boundary_cells) :] &= is_selected[len(boundary_cells) :].roll(len(symmetric.weights) // 2)
    valid &= gather_rows(is_selected, facets)

    def gather_facets(on_boundary: Tensor, interior: Tensor) -> Tensor:
        return gather_rows(torch.cat([on_boundary.to(interior), interior]), facets)

    neighbours = gather_facets(torch.full_like(boundary_cells, BOUNDARY_FACET), symmetric.edges[1])
    neighbours = neighbours.masked_fill(~valid, OPEN_FACET)
    boundary_feet = (cells.outward * cells.clearance[:, None])[boundary_cells]
    feet = gather_facets(boundary_feet, symmetric.sites / 2) * valid[..., None]
    lengths = gather_facets((cells.robin * cells.clearance)[boundary_cells], symmetric.weights) * valid
    for rows in iterate_blocks(len(feet), max_sides**2, feet.device, 2**18):
        feet[rows] = _rebuild_polygons(feet[rows], lengths[rows], neighbours[rows] == BOUNDARY_FACET, area[rows])
    areas, radius = _measure_polygons(feet)
    is_strip = (cells.robin > 0) & (radius > MAX_POLYGON_RADIUS * charts.radius)
    unclosed = find_nonzero(~(areas < MAX_AREA_RATIO * area) | is_strip)
    feet[unclosed] = _close_polygons(feet[unclosed], area[unclosed])
    neighbours[unclosed, -3:] = OPEN_FACET
    areas[unclosed], radius[unclosed] = _measure_polygons(feet[unclosed])
    # Scale each polygon to its cell's area, without moving the boundary.
    stretch = (area / areas).sqrt()
    scale = torch.where(neighbours == BOUNDARY_FACET, 1, stretch[:, None])
    nonmanifold = _mark_nonmanifold_cells(symmetric.edges, len(area))
    is_disconnected = (neighbours >= 0) & (nonmanifold[:, None] | gather_rows(nonmanifold, neighbours.clamp(min=0)))
    neighbours = neighbours.masked_fill(is_disconnected, OPEN_FACET)
    return ConformingCells(feet * scale[..., None], neighbours, radius * stretch, nonmanifold)
