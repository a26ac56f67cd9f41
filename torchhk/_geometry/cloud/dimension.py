"""Estimation of a cloud's intrinsic dimension, from the finest scale at which its neighbourhoods are thin.

A neighbourhood is *thin* in dimension d if the gap between its d-th principal variance and the next is more than
sampling explains. Each probe takes the dimension of its smallest thin neighbourhood (compare Little, Maggioni and
Rosasco, 2017). Larger ones do not count, since they merge the turns of a helix and the sides of a limb.

A solid is thin too, in neighbourhoods that are wider than it. The residuals of a chart tell it from a manifold: they
are uniform across a solid, Gaussian across noise, and avoid the middle of a thin limb or wall.

Lines are a sample of a surface, and no curves, if they are many separate pieces that run side by side.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import compute_median, enumerate_rows, find_nonzero, gather_rows, make_identity, map_blocks
from ..samples import find_first_duplicates
from ..search.faiss_index import MAX_FLAT_POINTS
from ..search.neighbours import DEFAULT_RECALL, NeighbourSearch
from ..segments import Segments
from .charts import FIT_RIDGE, compute_monomials, get_default_neighbour_count
from .local_pca import compute_principal_components

SPATIAL_DIM = 3  # Points that span this many dimensions are a surface, unless they show otherwise.
MAX_SOLID_DIM = 6  # In more dimensions, nearly every point of a solid is at its boundary.
SPAN_TOLERANCE = 1e-3  # relative to the widest direction. A narrower one is rounding error.

# The test of one neighbourhood of k points
POINTS_PER_DIMENSION = 6  # are needed to measure a gap
MIN_NEIGHBOUR_COUNT = 5  # a point of a curve and two on each side, so its turns may be just over two spacings apart
GAP_SIGNIFICANCE = 5.0  # of log(gap) · sqrt(k - 2). About 3% of the uniform samples of a ball exceed it.
VARIANCE_FLOOR = 0.01  # relative to the first variance. Below it, the bend of a curve would count as a dimension.
VOID_SIGNIFICANCE = 1.3  # of sqrt(k - 2) times the longest empty fraction of the first axis, as in Kolmogorov's test
MAX_NEIGHBOUR_COUNT = 192  # Larger neighbourhoods are represented by half as many points of a subsample.

# The decision
MIN_FITTING_FRACTION = 0.8  # of the probes must fit a manifold. The rest is for junctions, outliers and chance.
MAX_SOLID_SCORE = 0.5  # halfway between the scores of a uniform cross-section, 0, and of a Gaussian one, 1
HOLLOWNESS_WEIGHT = 3.0  # gives two sheets with noise a score above that, wherever their kurtosis alone does not
MIN_PLANE_CURVE_GAP = 16.0  # at some scale. A cluster in the plane that is less elongated is a region, not noise.
MIN_PARALLEL_COSINE = 0.9  # of a chord or a tangent that follows a line
MIN_ARC_COSINE = 0.995  # between a long chord of a line and the mean of its two tangents, which is 1 on an arc
MIN_PIECE_COUNT = 8  # of lines that sample a surface. Half as many are ambiguous, and fewer are curves.


class SpannedCloud(NamedTuple):
    """A search over a cloud's distinct points, and the dimension of their affine span."""

    search: NeighbourSearch
    span_dim: int

    @classmethod
    def from_points(cls, points: Tensor, search: NeighbourSearch | None = None) -> "SpannedCloud":
        """Index `points` [n, D]. If they span only a few of many coordinates, they are projected onto their span.

        If they span many, a subsample that can be searched exhaustively represents them. For points in space, `search`
        may be a search over the distinct ones that exists already.
        """
        points = points.detach()
        if points.shape[1] > SPATIAL_DIM:
            sample_search = _index_distinct_points(_subsample_points(points, MAX_FLAT_POINTS))
            axes = _find_affine_span(sample_search)
            if len(axes) > MAX_SOLID_DIM:
                return cls(sample_search, len(axes))
            points = points @ axes.T
        search = search or _index_distinct_points(points)
        return cls(search, len(_find_affine_span(search)))


class DimensionEstimate(NamedTuple):
    """The intrinsic dimension of a cloud."""

    dim: int | None  # None if no dimension holds at most probes
    is_uniform: bool  # whether the cloud can be taken to have that dimension everywhere
    alternative: int | None = None  # another dimension that fits about as well


class _Scale(NamedTuple):
    """The neighbourhoods of k points around P probes."""

    search: NeighbourSearch  # over the cloud, or over a subsample that makes the neighbourhoods larger
    neighbours: Tensor  # [P, k] rows of the search's points, sorted by the distance from the centre
    means: Tensor  # [P, D]
    axes: Tensor  # [P, r, D] the principal axes
    coordinates: Tensor  # [P, r, k] along those axes
    gaps: Tensor  # [P] the largest ratio of one variance to the next
    dims: Tensor  # [P] the dimension at the largest gap, or that of the span if the gap is not significant
    is_thin: Tensor  # [P] whether the gap is significant, and not caused by separate clusters

    @property
    def k(self) -> int:
        return self.neighbours.shape[1]

    def gather_points(self) -> Tensor:
        """Return the points [P, k, D] of the neighbourhoods."""
        return gather_rows(self.search.points, self.neighbours)


class _FinestFits(NamedTuple):
    """The smallest thin neighbourhoods of P probes."""

    indices: Tensor  # [P] of their scales, or the number of scales for a probe that is never thin
    dim: int  # their most frequent dimension
    fraction: float  # of the probes that have it


def _subsample_points(points: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` of the `points` [n, D], whatever their order."""
    if len(points) <= max_count:
        return points
    return gather_rows(points, Segments.from_arrays([points]).sample_probes(points, max_count).valid_rows)


def _index_distinct_points(points: Tensor) -> NeighbourSearch:
    return NeighbourSearch(points[find_first_duplicates(points) == enumerate_rows(points)], recall=DEFAULT_RECALL)


def _find_affine_span(search: NeighbourSearch) -> Tensor:
    """Return orthonormal axes [r, D] of the chords within and between the neighbourhoods of the probes.

    The chords are normalised, so parts may be any distance apart.
    """
    centres = gather_rows(search.points, search.probes.valid_rows)
    neighbours = search(centres, get_default_neighbour_count(SPATIAL_DIM))[1]
    chords = torch.cat([gather_rows(search.points, neighbours[:, -1]) - centres, centres.diff(dim=0)])
    _, singular_values, axes = torch.linalg.svd(torch.nn.functional.normalize(chords, dim=1), full_matrices=False)
    return axes[: max(1, int((singular_values > SPAN_TOLERANCE * singular_values[0]).sum()))]


# Neighbourhoods


def _fit_scale(search: NeighbourSearch, neighbours: Tensor, span_dim: int) -> _Scale:
    """Find the principal axes of the points in each row of `neighbours` [P, k], and the dimension that they show."""
    k = neighbours.shape[1]
    max_dim = max(1, k // POINTS_PER_DIMENSION)
    neighbourhoods = gather_rows(search.points, neighbours)
    means = neighbourhoods.mean(1)
    centred = neighbourhoods.sub_(means[:, None]).mT
    variances, axes = compute_principal_components(centred, min(span_dim, max(MAX_SOLID_DIM, max_dim + 1)))
    variances = variances.maximum(VARIANCE_FLOOR * variances[:, :1])
    gaps, gap_indices = (variances[:, :-1] / variances[:, 1:])[:, :max_dim].max(1)
    is_significant = gaps.log() * math.sqrt(k - 2) > GAP_SIGNIFICANCE

    coordinates = axes @ centred
    steps = coordinates[:, 0].sort()[0].diff()
    is_contiguous = steps.amax(1) * math.sqrt(k - 2) < VOID_SIGNIFICANCE * steps.sum(1)
    dims = torch.where(is_significant, gap_indices + 1, span_dim)
    return _Scale(search, neighbours, means, axes, coordinates, gaps, dims, is_significant & is_contiguous)


def _iterate_scales(search: NeighbourSearch, span_dim: int) -> Iterator[_Scale]:
    """Yield neighbourhoods of the probes that double in size, up to a fraction of the largest shape.

    Each is centred on the mean of the one before, which moves it into a solid, and onto a manifold with noise.
    """
    count = max(search.shapes.counts)
    probes = search.probes.valid_rows
    owners = search.shapes.get_owners(probes)
    centres = gather_rows(search.points, probes)
    may_be_solid = span_dim <= MAX_SOLID_DIM
    max_count = min(count // 2, MAX_NEIGHBOUR_COUNT if may_be_solid else MAX_NEIGHBOUR_COUNT // 2)
    max_size = max(POINTS_PER_DIMENSION, max_count, count // POINTS_PER_DIMENSION if may_be_solid else 0)
    size = POINTS_PER_DIMENSION
    while size <= max_size:
        k = size if size <= MAX_NEIGHBOUR_COUNT else MAX_NEIGHBOUR_COUNT // 2
        if k < size:
            search = NeighbourSearch(_subsample_points(search.points, count * k // size))
        k = MIN_NEIGHBOUR_COUNT if size == POINTS_PER_DIMENSION else k
        scale = _fit_scale(search, search(centres, k, owners)[1], span_dim)
        yield scale
        centres = scale.means
        size *= 2


def _measure_cross_sections(coordinates: Tensor, dim: int) -> Tensor:
    """Return the kurtosis and the hollowness [M, 2] across charts of dimension `dim` through `coordinates` [M, r, k].

    The kurtosis of the residuals in the c = r - d normal directions (Mardia, 1970) is scaled to be 0 for a uniform ball
    and 1 for k samples of a Gaussian. It is at most 1, so that outliers do not decide its mean.

    The hollowness is the mean of -cos 2πu, where u is the fraction of that ball within a residual's radius. It is 0 for
    the ball and for a Gaussian, and near 1 for two sheets or a tube.
    """
    _, span_dim, k = coordinates.shape
    codim = span_dim - dim
    coordinates = coordinates / coordinates.abs().amax((1, 2), keepdim=True)
    basis = compute_monomials(coordinates[:, :dim])
    heights = coordinates[:, dim:]
    gram = basis @ basis.mT + FIT_RIDGE * make_identity(basis.shape[1], basis)
    squared_residuals = (heights - torch.linalg.solve_ex(gram, basis @ heights.mT)[0].mT @ basis).square()
    squared_radii = (squared_residuals / squared_residuals.mean(2, keepdim=True)).nan_to_num(1).mean(1)

    uniform_kurtosis = (codim + 2) ** 2 / (codim * (codim + 4))
    gaussian_kurtosis = (1 + 2 / codim) * (k - 1) / (k + 1)
    kurtosis = (squared_radii.square().mean(1) - uniform_kurtosis) / (gaussian_kurtosis - uniform_kurtosis)
    ball_fractions = (squared_radii * codim / (codim + 2)) ** (codim / 2)
    return torch.stack([kurtosis.clamp(max=1), -(2 * math.pi * ball_fractions).cos().mean(1)], 1)


def _has_interior(k: int, dim: int) -> bool:
    """Return whether a cloud that is first thin in dimension `dim` among `k` points has room for cells of one more."""
    return k > get_default_neighbour_count(dim + 1)


def _find_finest_fits(scales: list[_Scale]) -> _FinestFits:
    """Find the first of the `scales` at which each probe is thin."""
    indices = (torch.stack([scale.is_thin for scale in scales]).cumsum(0) == 0).sum(0)
    dims = torch.stack([*(scale.dims for scale in scales), torch.zeros_like(indices)])[indices, enumerate_rows(indices)]
    count, dim_index = dims.bincount(minlength=2)[1:].max(0)
    return _FinestFits(indices, int(dim_index) + 1, int(count) / len(dims))


def _collect_cross_sections(scales: list[_Scale], first_indices: Tensor) -> Tensor:
    """Measure the cross-sections [≥ P, 2] of each probe at its scale in `first_indices` [P] and the next, if thin.

    A probe that is never thin lies in a solid, and counts as uniform. One without an interior counts as Gaussian.
    """
    gaps = scales[0].gaps
    sections = [gaps.new_zeros(int((first_indices == len(scales)).sum()), 2)]
    for index, scale in enumerate(scales):
        is_selected = scale.is_thin & (first_indices + 1 >= index)
        for dim in scale.dims[is_selected].unique().tolist():
            coordinates = scale.coordinates[is_selected & (scale.dims == dim)]
            if _has_interior(scale.k, dim):
                sections.append(_measure_cross_sections(coordinates, dim))
            else:
                sections.append(make_identity(2, gaps)[0].expand(len(coordinates), 2))
    return torch.cat(sections)


# The decision


def detect_surfaces(search: NeighbourSearch) -> Tensor:
    """Return a mask [B] of the shapes in space at most of whose probes the finest fit is a sheet without an interior.

    This shortcut of `estimate_dimension` omits shapes whose sheets all have one orientation: they may span only a
    plane, or be the layers of a lattice.
    """
    shapes = search.shapes
    probes = search.probes.valid_rows
    probe_shapes = shapes.group_rows(probes)
    shape_sizes = shapes.gather(shapes.sizes, probes)
    is_pending = torch.ones_like(probes, dtype=torch.bool)
    normals = search.points.new_zeros(len(probes), 1, SPATIAL_DIM)
    is_surface = torch.zeros_like(shapes.sizes, dtype=torch.bool)
    for scale in _iterate_scales(search, SPATIAL_DIM):
        is_first = is_pending & scale.is_thin & (2 * scale.k <= shape_sizes)
        is_pending &= ~is_first
        normals += scale.axes[:, 2:] * (is_first & (scale.dims == 2))[:, None, None]
        is_surface |= (probe_shapes.mean(normals.any((1, 2))) > 0.5) & ~_detect_one_orientation(normals, probe_shapes)
        if _has_interior(2 * scale.k, 2) or is_surface.all():
            break
    return is_surface


def _detect_one_orientation(axes: Tensor, shapes: Segments) -> Tensor:
    """Return a mask [B] of the shapes whose orthonormal `axes` [P, m, D] all span one space. Zeros are ignored."""
    projectors = shapes.sum(axes.mT @ axes)
    traces = projectors.diagonal(dim1=1, dim2=2).sum(1)
    return projectors.norm(dim=(1, 2)) * math.sqrt(axes.shape[1]) > (1 - SPAN_TOLERANCE) * traces


def estimate_dimension(cloud: SpannedCloud) -> DimensionEstimate:
    """Estimate the intrinsic dimension of a `cloud`."""
    search, span_dim = cloud
    if span_dim == 1:
        return DimensionEstimate(1, True)
    if span_dim == SPATIAL_DIM and detect_surfaces(search):
        return DimensionEstimate(2, True)

    remaining_scales = _iterate_scales(search, span_dim)
    scales = []
    for scale in remaining_scales:
        scales.append(scale)
        fits = _find_finest_fits(scales)
        if fits.fraction >= MIN_FITTING_FRACTION and not _has_interior(scale.k, fits.dim):
            break
    else:
        if estimate := _estimate_solid(cloud, scales, fits.indices):
            return estimate

    if fits.fraction > 0.5 and (fits.dim == 1 or span_dim == SPATIAL_DIM):
        scales.extend(remaining_scales)
        if estimate := _estimate_filled_dimension(scales, fits, span_dim):
            return estimate
    is_region = span_dim == 2 and all(compute_median(scale.gaps, 0) < MIN_PLANE_CURVE_GAP for scale in scales)
    if fits.fraction >= MIN_FITTING_FRACTION and not is_region:
        return DimensionEstimate(fits.dim, True)

    # No dimension fits everywhere. In the plane, only a part that is thin at every scale is certainly no surface.
    curve_fraction = torch.stack([scale.is_thin for scale in scales]).double().mean(1).min()
    if span_dim == SPATIAL_DIM or (span_dim == 2 and curve_fraction <= 1 - MIN_FITTING_FRACTION):
        return DimensionEstimate(2, True)
    dim = _find_majority_dimension(scales, span_dim)
    return DimensionEstimate(dim, dim == span_dim and SPATIAL_DIM < span_dim <= MAX_SOLID_DIM)


def _estimate_solid(cloud: SpannedCloud, scales: list[_Scale], first_indices: Tensor) -> DimensionEstimate | None:
    """Return the estimate of a `cloud` whose cross-sections are filled or hollow, or None if they show noise."""
    search, span_dim = cloud
    if span_dim > MAX_SOLID_DIM or (span_dim == SPATIAL_DIM and not _has_interior(len(search.points) // 2, 2)):
        return None
    kurtosis, hollowness = _collect_cross_sections(scales, first_indices).T
    score = float(kurtosis.mean())
    if score >= MAX_SOLID_SCORE:
        return None
    if span_dim != SPATIAL_DIM:
        return DimensionEstimate(span_dim, True)
    score += HOLLOWNESS_WEIGHT * max(0, float(hollowness.mean()))
    if score >= MAX_SOLID_SCORE:
        return DimensionEstimate(2, True)
    standard_error = float(kurtosis.std()) / math.sqrt(len(kurtosis))
    return DimensionEstimate(span_dim, True, 2 if score + standard_error > MAX_SOLID_SCORE else None)


def _find_majority_dimension(scales: list[_Scale], span_dim: int) -> int | None:
    """Return the dimension of most neighbourhoods at the finest scale where they are thin and agree.

    If there is no such scale, return `span_dim` if it is low enough for a gap to have been measurable.
    """
    for scale in scales:
        counts = scale.dims[scale.is_thin].bincount(minlength=1)
        if 2 * counts.max() > len(scale.dims):
            return int(counts.argmax())
    return span_dim if POINTS_PER_DIMENSION * span_dim <= scales[-1].k else None


# Scan lines and layers


def _estimate_filled_dimension(scales: list[_Scale], fits: _FinestFits, span_dim: int) -> DimensionEstimate | None:
    """Return the dimension that a cloud fills, if it consists of many pieces that run side by side.

    Lines fill a surface. Lines or sheets of one orientation are a lattice if wider neighbourhoods cease to be thin.
    """
    fine_index = int(compute_median(fits.indices.double(), 0))
    fine = scales[fine_index]
    tangents = fine.axes[:, : fits.dim] * (fine.dims == fits.dim)[:, None, None]
    filled_sizes = [
        POINTS_PER_DIMENSION << i for i in range(fine_index + 1, len(scales)) if _is_filled(scales[i], span_dim)
    ]
    is_lattice = (
        span_dim == SPATIAL_DIM and filled_sizes and _detect_one_orientation(tangents, Segments.from_arrays([tangents]))
    )
    if fits.dim > 1 and not is_lattice:
        return None
    candidates = torch.cat([scale.gather_points() for scale in scales], 1)
    piece_count = _count_parallel_pieces(fine, candidates, fits.dim, span_dim)
    if piece_count is None:
        return None
    if piece_count < MIN_PIECE_COUNT / 2:
        # The turns of an exact curve may be so close that some of the smallest neighbourhoods reach across them.
        is_exact = compute_median(scales[0].gaps, 0) > 0.5 / VARIANCE_FLOOR
        return DimensionEstimate(1, True, 2) if is_exact and fits.fraction < MIN_FITTING_FRACTION else None
    is_ambiguous = piece_count < MIN_PIECE_COUNT or (is_lattice and filled_sizes[0] > MAX_NEIGHBOUR_COUNT // 2)
    return DimensionEstimate(span_dim if is_lattice else 2, True, fits.dim if is_ambiguous else None)


def _is_filled(scale: _Scale, span_dim: int) -> bool:
    return bool((scale.dims == span_dim).double().mean() > 0.5)


def _count_parallel_pieces(fine: _Scale, candidates: Tensor, dim: int, span_dim: int) -> float | None:
    """Return the size of the cloud over that of a typical piece, or None unless it runs side by side with itself.

    It does if most probes of the scale `fine` have `candidates` [P, m, D] straight across the tangent on both sides,
    and the nearest has a parallel tangent. A helix does, and is one piece. The sides of a polygon do not.
    """
    compute_tangents = partial(_compute_tangents, fine.search, fine.k, dim, span_dim)
    centre_rows = fine.neighbours[:, 0]
    tangents = compute_tangents(centre_rows)
    neighbourhoods = fine.gather_points()
    centres = neighbourhoods[:, :1]

    offsets = neighbourhoods - centres
    noise_reach = (offsets - offsets @ tangents.mT @ tangents).norm(dim=2).amax(1, keepdim=True)
    chords = candidates - centres
    distances = chords.norm(dim=2)
    is_across = _compute_cosines(tangents[:, None], chords).square() < 1 - MIN_PARALLEL_COSINE**2
    is_across &= distances > 2 * noise_reach
    nearest = distances.masked_fill(~is_across, torch.inf).argmin(1)
    opposite_rows = fine.search(candidates[enumerate_rows(nearest), nearest], 1)[1][:, 0]
    opposite_tangents = compute_tangents(opposite_rows)

    measured_count = (tangents.any((1, 2)) & opposite_tangents.any((1, 2))).sum()
    is_parallel = (_compute_cosines(tangents[:, None], opposite_tangents) > MIN_PARALLEL_COSINE).all(1)
    is_behind = (chords * chords[enumerate_rows(nearest), nearest, None]).sum(2) < 0
    is_parallel &= (is_across & is_behind).any(1)
    if 2 * is_parallel.sum() <= measured_count:
        return None
    labels = _label_pieces(fine.search, fine.k, dim, span_dim)
    return len(labels) / float(compute_median(labels.bincount()[labels[centre_rows[is_parallel]]].double(), 0))


def _compute_tangents(search: NeighbourSearch, k: int, dim: int, span_dim: int, rows: Tensor) -> Tensor:
    """Return the tangents [M, d, D] of the `k` points around each of `rows` [M], or zeros if they are not thin."""
    scale = _fit_scale(search, search.query_rows(rows, k)[1], span_dim)
    return scale.axes[:, :dim] * (scale.dims == dim)[:, None, None]


def _compute_cosines(tangents: Tensor, vectors: Tensor) -> Tensor:
    """Return the cosines [...] between `vectors` [..., D] and the spaces with orthonormal `tangents` [..., d, D]."""
    return (tangents * torch.nn.functional.normalize(vectors, dim=-1)[..., None, :]).sum(-1).norm(dim=-1)


def _label_pieces(search: NeighbourSearch, k: int, dim: int, span_dim: int) -> Tensor:
    """Return the piece [n] of each point. Two points are linked if their chord follows the tangents at both.

    Tangents are fitted to `k` points. Links are sought among four times as many, to bridge the gaps of a random sample.
    Two points that are among each other's two nearest are linked in any direction, which carries a curve round corners.
    """
    points = search.points
    all_rows = enumerate_rows(points)
    width = 4 * k * dim * points.shape[1]
    tangents = map_blocks(partial(_compute_tangents, search, k, dim, span_dim), all_rows, width=width)
    nearest = search.query_all_points(3)[1]

    def find_links(rows: Tensor) -> Tensor:
        neighbours = search.query_rows(rows, 4 * k)[1]
        is_linked = _follows_tangents(points, tangents, neighbours)
        is_linked[:, :3] |= (gather_rows(nearest, neighbours[:, :3]) == rows[:, None, None]).any(2)
        return torch.where(is_linked, neighbours, rows[:, None])

    links = map_blocks(find_links, all_rows, width=width)
    edges = torch.stack([all_rows.repeat_interleave(links.shape[1]), links.flatten()])
    if dim == 1:
        edges = torch.cat([edges, _bridge_gaps(search, tangents, links)], 1)
    return label_components(edges, len(points))


def _follows_tangents(points: Tensor, tangents: Tensor, neighbours: Tensor) -> Tensor:
    """Return a mask [M, k] of the `neighbours` whose chord from the first of the row follows both `tangents`."""
    chords = gather_rows(points, neighbours) - gather_rows(points, neighbours[:, :1])
    cosines = [_compute_cosines(gather_rows(tangents, ends), chords) for ends in (neighbours[:, :1], neighbours)]
    return torch.minimum(*cosines) > MIN_PARALLEL_COSINE


def _bridge_gaps(search: NeighbourSearch, tangents: Tensor, links: Tensor) -> Tensor:
    """Return edges [2, E] from the points whose `links` [n, k] are all on one side to far points on the same arc."""
    points = search.points

    def find_ends(rows: Tensor) -> Tensor:
        steps = (gather_rows(points, links[rows]) - points[rows, None]) @ tangents[rows].mT
        return (steps > 0).any((1, 2)) != (steps < 0).any((1, 2))

    def find_bridges(rows: Tensor) -> Tensor:
        neighbours = search.query_rows(rows, MAX_NEIGHBOUR_COUNT)[1]
        tangent, other = (gather_rows(tangents, ends) for ends in (rows[:, None], neighbours))
        bisectors = torch.nn.functional.normalize(
            tangent + other * (tangent * other).sum(3, keepdim=True).sign(), dim=3
        )
        is_on_arc = _compute_cosines(bisectors, gather_rows(points, neighbours) - points[rows, None]) > MIN_ARC_COSINE
        return torch.where(is_on_arc & _follows_tangents(points, tangents, neighbours), neighbours, rows[:, None])

    ends = find_nonzero(map_blocks(find_ends, enumerate_rows(points), width=links.shape[1] * points.shape[1]))
    if len(ends) == 0:
        return links.new_empty(2, 0)
    bridges = map_blocks(find_bridges, ends, width=MAX_NEIGHBOUR_COUNT * points.shape[1])
    return torch.stack([ends.repeat_interleave(bridges.shape[1]), bridges.flatten()])
