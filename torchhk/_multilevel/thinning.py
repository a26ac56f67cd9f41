"""Thinning of a dense surface cloud, before any of its charts or cells are built.

One point in about twenty becomes a seed, the seeds get charts, and the other points test them. A chart fails if the
points nearest to its seed lie off it, as at a crease or a second sheet, or if it passes over a void, as at a boundary,
a gap or a hole. Around such a chart all points are retained, so the thinned cloud has the cells of the whole cloud
there. One further ring of seeds retains a quarter of its points, since a larger jump in density can pass for a
boundary. Elsewhere only the seeds remain, and the value at another point is extrapolated linearly from its seed.

h denotes the local spacing of all n points, and H that of the A seeds. M points are retained.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.cloud.charts import Charts, compute_monomials, fit_charts, get_default_neighbour_count
from .._geometry.search.neighbours import NeighbourSearch, NeighbourTable
from .._linalg.sparse import SparseOperator, build_csr
from .._util.tensors import (
    compute_dots,
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    hash_indices,
    invert_permutation,
    make_identity,
    map_blocks,
    scatter_sum,
)

SURFACE_DIM = 2
CHART_SIZE = get_default_neighbour_count(SURFACE_DIM)

# Seeds
CANDIDATE_FRACTION = 1 / 4  # of the points. Seeds that exclude each other among these are evenly spaced.
RING_SIZE = 8  # a point and the nearest ones, which surround it
SPACING_RATIO = 4.5  # the H / h that these two give
SEED_DISTANCE = 0.74  # in H. Random seeds with this minimum distance have an area of about H² each.
SPACING_NEIGHBOUR_COUNT = 64  # of a probe measure its h with a standard error of 6%
SPACING_QUANTILE = 0.75  # Where h exceeds this quantile, fewer points are removed, so that H has one bound.

# Tests of a chart
MAX_MISFIT = 0.4  # the RMS residual, in h. Two sheets with less are under a spacing apart, and merge in any case.
MAX_POINT_MISFIT = 3  # in `MAX_MISFIT`: a larger residual counts as this, so that one outlier does not fail a chart
VOID_POINT_COUNT = 12  # Random points leave a disc empty that should hold so many with the probability exp(-12).
VOID_PROBE_COUNT = 6  # on the circle of the radius H around each seed

# Of the points. With more, thinning gains little. And the cloud is then rough, so its repair and its sheets depend on
# statistics of all points.
MAX_RETAINED_FRACTION = 1 / 3


@dataclass(frozen=True, eq=False)
class Thinning:
    """The M retained points of a cloud, and the linear map from values at those to values at all n points."""

    retained: Tensor  # [M]
    is_interior: Tensor  # [M] whether the point's chart passed both tests, so that it is no outlier and at no boundary
    slopes: SparseOperator  # [2 A, M] gives the two derivatives at each seed
    extrapolation: SparseOperator  # [n, M + 2 A] gives the values at all points from those values and derivatives
    rows: Tensor  # [n] the row of each point in `extrapolation`

    def interpolate(self, values: Tensor, points: Tensor) -> Tensor:
        """Return the [S, C] values at the indices `points` [S], given those [M, C] at the retained points."""
        coefficients = torch.cat([values, self.slopes.multiply(values)])
        return gather_rows(self.extrapolation.multiply(coefficients), gather_rows(self.rows, points))


class SamplingEstimate(NamedTuple):
    """What a few probes show of a cloud's sampling."""

    seed_spacing: float  # the largest H
    min_area: float  # of the surface. It omits the excess of the sparsest parts, whose probes may be outliers.


def estimate_sampling(search: NeighbourSearch) -> SamplingEstimate:
    """Estimate the sampling of the surface whose points `search` indexes."""
    radii = search.query_rows(search.probes.valid_rows, 1 + SPACING_NEIGHBOUR_COUNT)[0][:, -1]
    areas = math.pi * radii.square() / SPACING_NEIGHBOUR_COUNT
    max_area = float(areas.quantile(SPACING_QUANTILE))
    min_area = len(search.points) * float(areas.clamp(max=max_area).mean())
    return SamplingEstimate(SPACING_RATIO * math.sqrt(max_area), min_area)


def thin_cloud(search: NeighbourSearch, normals: Tensor | None) -> Thinning | None:
    """Thin the distinct points of a surface, which `search` indexes. Return None if too many would be retained.

    The unit or zero `normals` [n, 3] may show sheets that the positions do not.
    """
    order = invert_permutation(search.spatial_ranks)
    points = gather_rows(search.points, order)
    priorities = hash_indices(gather_rows(invert_permutation(search.centroid_order), order)).int()
    is_candidate = priorities < round(CANDIDATE_FRACTION * 2**31)
    candidates = find_nonzero(is_candidate)
    table = NeighbourTable.from_search(NeighbourSearch(gather_rows(points, candidates)), RING_SIZE)
    is_seed = _select_seeds(table, gather_rows(priorities, candidates), estimate_sampling(search).seed_spacing)
    seeds = candidates[is_seed]

    seed_search = NeighbourSearch(gather_rows(points, seeds))
    neighbours = seed_search.query_all_points(CHART_SIZE)[1]
    rings = neighbours[:, :RING_SIZE]
    charts = fit_charts(seed_search.points, enumerate_rows(seeds), neighbours, SURFACE_DIM, taper=True)
    disc_areas = math.pi * gather_rows(table.distances[is_seed, -1], rings).square().mean(1)
    spacing = (disc_areas * CANDIDATE_FRACTION / (RING_SIZE - 1)).sqrt()
    owners = seed_search(points, 1)[1][:, 0]
    coordinates = map_blocks(partial(_locate_in_charts, charts), owners, points, width=16 * points.shape[1])

    misfits = (coordinates[:, -1] / gather_rows(MAX_MISFIT * spacing, owners)).clamp_(max=MAX_POINT_MISFIT)
    if normals is not None:
        normals = gather_rows(normals, order)
        is_opposed = compute_dots(normals, gather_rows(normals, gather_rows(seeds, owners))) < 0
        misfits.masked_fill_(is_opposed, MAX_POINT_MISFIT)
    is_misfit = scatter_sum(owners, misfits.square() - 1, len(seeds)) > 0
    is_misfit |= 2 * gather_rows(is_misfit, rings).sum(1) >= RING_SIZE  # Between two sheets, a chart may fit by chance.
    # The cells at the edge of a void depend on points that are up to one ring of seeds away from it.
    is_complete = is_misfit | gather_rows(_detect_voids(search, charts, rings[:, 1], spacing), rings).any(1)
    is_transition = gather_rows(is_complete, rings).any(1)

    is_interior = gather_rows(~is_complete, owners)
    is_retained = (~is_interior | (is_candidate & gather_rows(is_transition, owners))).index_fill_(0, seeds, True)
    retained = find_nonzero(is_retained)
    if len(retained) > MAX_RETAINED_FRACTION * len(points):
        return None
    operators = _build_interpolation(charts, rings, seeds, owners, coordinates[:, :-1], is_retained)
    return Thinning(gather_rows(order, retained), gather_rows(is_interior, retained), *operators, search.spatial_ranks)


def _select_seeds(table: NeighbourTable, priorities: Tensor, max_spacing: float) -> Tensor:
    """Return a mask [C] of evenly spaced seeds among the points of `table`, at most `max_spacing` apart.

    They are a maximal independent set in its graph, by Luby's algorithm with the distinct `priorities` [C].
    """
    rows = enumerate_rows(priorities)
    neighbours = torch.where(table.distances < SEED_DISTANCE * max_spacing, table.neighbours, rows[:, None])
    is_seed = torch.zeros_like(rows, dtype=torch.bool)
    is_undecided = ~is_seed

    def compute_neighbourhood_max(values: Tensor) -> Tensor:
        """Return the maximum [C] of `values` over each of `rows`, the points that it lists, and those that list it."""
        maxima = values.index_copy(0, rows, gather_rows(values, neighbours).amax(1))
        listing_values = gather_rows(values, rows)[:, None].expand_as(neighbours)
        return maxima.scatter_reduce_(0, neighbours.flatten(), listing_values.flatten(), "amax")

    while len(rows):
        is_new_seed = compute_neighbourhood_max(priorities.masked_fill(~is_undecided, -1)) == priorities
        is_seed |= is_new_seed
        is_undecided &= compute_neighbourhood_max(is_new_seed.int()) == 0
        pending = find_nonzero(gather_rows(is_undecided, rows))
        rows, neighbours = gather_rows(rows, pending), gather_rows(neighbours, pending)
    return is_seed


def _locate_in_charts(charts: Charts, owners: Tensor, positions: Tensor) -> Tensor:
    """Return [P, 3] the two coordinates of `positions` [P, D] in the charts `owners` [P], and their distance off it."""
    offsets = positions - gather_rows(charts.origin, owners)
    local = compute_dots(charts.get_frames(owners), offsets[:, None])
    u, heights = local.tensor_split([SURFACE_DIM], 1)
    fitted = (gather_rows(charts.height, owners) * compute_monomials(u.T).T[:, None]).sum(2)
    out_of_frame = compute_squared_norms(offsets) - compute_squared_norms(local)
    distances = ((fitted - heights).square().sum(1) + out_of_frame).clamp(min=0).sqrt()
    return torch.cat([u, distances[:, None]], 1)


def _detect_voids(search: NeighbourSearch, charts: Charts, nearest: Tensor, spacing: Tensor) -> Tensor:
    """Return a mask [A] of the `charts` that pass over a disc without any point of `search`.

    The disc would hold `VOID_POINT_COUNT` points of the given `spacing` [A]. Its centre is sought on a circle of the
    radius H around the seed, starting towards the seed `nearest` [A], and then on a circle of the radius h around the
    best of those probes, if its disc is nearly large enough.
    """
    # k seeds of the spacing H fill a disc whose RMS radius is H · sqrt(k / 2π).
    seed_spacing = math.sqrt(2 * math.pi / CHART_SIZE) * charts.radius
    angles = 2 * math.pi / VOID_PROBE_COUNT * torch.arange(VOID_PROBE_COUNT, device=nearest.device)
    circle = torch.stack([angles.cos(), angles.sin()], 1).to(spacing)

    def probe_circles(rows: Tensor, centres: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probe [P, D] with the largest empty disc around each centre, and the points [P] it would hold."""
        tangents = charts.get_frames(rows)[:, :SURFACE_DIM]
        chords = gather_rows(charts.origin, nearest[rows]) - gather_rows(charts.origin, rows)
        x, y = torch.nn.functional.normalize(compute_dots(tangents, chords[:, None]), dim=1).T * radii[rows]
        rotations = torch.stack([x, y, -y, x], 1).view(-1, 2, 2)
        probes = charts.project_points(rows, centres[:, None] + circle @ (rotations @ tangents))
        distances, best = search(probes.flatten(0, 1), 1)[0].view(-1, VOID_PROBE_COUNT).max(1)
        return probes[enumerate_rows(rows), best], math.pi * (distances / spacing[rows]).square()

    def detect_in_block(rows: Tensor) -> Tensor:
        centres, counts = probe_circles(rows, gather_rows(charts.origin, rows), seed_spacing)
        close = find_nonzero(counts > VOID_POINT_COUNT / 3)
        counts[close] = counts[close].maximum(probe_circles(rows[close], centres[close], spacing)[1])
        return counts > VOID_POINT_COUNT

    return map_blocks(detect_in_block, enumerate_rows(nearest), width=VOID_PROBE_COUNT * search.points.shape[1])


def _build_interpolation(
    charts: Charts, rings: Tensor, seeds: Tensor, owners: Tensor, coordinates: Tensor, is_retained: Tensor
) -> tuple[SparseOperator, SparseOperator]:
    """Return the `slopes` and the `extrapolation` of a `Thinning`.

    A point that is not retained has the `coordinates` [n, 2] in the chart of its entry of `owners` [n].
    """
    nodes = is_retained.cumsum(0) - 1
    node_count = int(nodes[-1]) + 1
    seed_nodes = gather_rows(nodes, seeds)
    ring_nodes = gather_rows(seed_nodes, rings).repeat_interleave(SURFACE_DIM, 0)
    slopes = _build_operator(ring_nodes, _fit_slope_weights(charts, rings).flatten(0, 1), node_count)

    value_columns = torch.where(is_retained, nodes, gather_rows(seed_nodes, owners))
    slope_columns = node_count + SURFACE_DIM * owners
    columns = torch.stack([value_columns.int(), slope_columns.int(), slope_columns.int() + 1], 1)
    weights = torch.nn.functional.pad(coordinates * ~is_retained[:, None], (1, 0), value=1)
    return slopes, _build_operator(columns, weights, node_count + SURFACE_DIM * len(seeds))


def _fit_slope_weights(charts: Charts, rings: Tensor) -> Tensor:
    """Return weights [A, 2, k] of the values at the seeds `rings` [A, k] that give their least-squares gradient."""

    def fit_block(block: Tensor) -> Tensor:
        offsets = gather_rows(charts.origin, block) - gather_rows(charts.origin, block[:, :1])
        sites = charts.get_frames(block[:, 0])[:, :SURFACE_DIM] @ offsets.mT
        sites = sites - sites.mean(2, keepdim=True)
        gram = sites @ sites.mT
        ridge = 1e-9 * gram.abs().sum((1, 2), keepdim=True) * make_identity(SURFACE_DIM, gram)
        return torch.linalg.solve_ex(gram + ridge, sites)[0]

    return map_blocks(fit_block, rings, width=RING_SIZE * charts.origin.shape[1])


def _build_operator(columns: Tensor, weights: Tensor, column_count: int) -> SparseOperator:
    """Return the matrix whose row i has the `weights[i]` in the `columns[i]`, both [rows, c]."""
    row_starts = torch.arange(0, columns.numel() + 1, columns.shape[1], device=columns.device)
    return SparseOperator(build_csr(row_starts.int(), columns.flatten().int(), weights.flatten(), column_count))
