"""Projection of noisy points onto blended quadratic charts (Levin, 1998), and the statistics of the charts' residuals.

The charts are centred at a subset of the points, so the cost does not grow with the size of their neighbourhoods. All
weights fall to zero where a neighbour or a chart is replaced, so the results are continuous in the points.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.cloud.charts import Charts, compute_monomials, compute_taper, fit_charts_at_positions
from .._geometry.search.neighbours import NeighbourSearch
from .._linalg.dense_eigh import eigvalsh
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, make_identity, map_blocks

NARROW_FIT_RADIUS = 0.82  # of a chart's, so that it has two thirds of the points of a surface
CHARTS_PER_POINT = 16  # the mean number of neighbourhoods that contain a point
BLENDED_CHART_COUNT = 7  # charts onto which each point is projected. They lie within 0.6 radii on a surface.
CURVE_BLENDED_CHART_COUNT = 12  # within the same distance on a curve. Steeper transitions would add length.
CUTOFF_MARGIN = 1.1  # keeps the charts whose priorities tie, as on a lattice, from fading out together
FADING_DISTANCE = 0.15  # in chart radii, of a half-faded chart. A larger one makes the blend steeper in the points.


class FitQuality(NamedTuple):
    """Statistics [M] of the residuals of M charts, or their blend at M points."""

    roughness: Tensor  # the held-out residual over the radius
    # The held-out residual, over the radius of a ball with the neighbourhood's least tangential variance. A long piece
    # of a thin tube is therefore thick, however small its residual is beside its length.
    thickness: Tensor
    # The variance of the squared residuals, over that of Gaussian noise. It is 0 for two sheets and for a tube.
    spread: Tensor
    # The part of the residuals that a narrower fit explains, over the part that it would explain of independent noise.
    bias: Tensor


def fit_centred_charts(
    points: Tensor, search: NeighbourSearch, centres: Tensor, size: int, dim: int, owners: Tensor | None = None
) -> tuple[Charts, Tensor, FitQuality]:
    """Return charts of the `size` points near `centres` [M, D], the centres projected onto them, and their quality.

    A ball far off the manifold has too few points from the other side, so it is moved to its chart and fitted again.
    """
    for _ in range(2):
        neighbours = search(centres, size, owners)[1]
        charts = fit_charts_at_positions(points, centres, neighbours, dim)
        centres = charts.project_points(enumerate_rows(centres), centres[:, None])[:, 0]
    statistics = map_blocks(
        lambda *blocks: _measure_residuals(points, blocks[0], Charts.from_arrays(blocks[1:])),
        neighbours,
        *charts.arrays,
        width=size * max(points.shape[1], charts.height.shape[2]),
    )
    return charts, centres, FitQuality(*statistics.T)


def _measure_residuals(points: Tensor, neighbours: Tensor, charts: Charts) -> Tensor:
    """Return the fields [M, 4] of `FitQuality` for `charts` of the `points` in `neighbours` [M, k]."""
    dim = charts.dim
    offsets = (gather_rows(points, neighbours) - charts.origin[:, None]).mT
    squared_distances = offsets.square().sum(1)
    squared_reach = squared_distances.amax(1, keepdim=True)
    u, heights = (charts.frames @ offsets).tensor_split([dim], 1)
    residuals = heights - charts.height @ compute_monomials(u)  # [M, n, k]
    term_count = charts.height.shape[2]

    # A fit of p terms to m effective points underestimates the held-out residual by the factor 1 - p / m.
    fit_weights = _normalise_weights((1 - squared_distances / squared_reach).square() + 1e-12)
    leverage = (term_count * fit_weights.square().sum((1, 2))).clamp(max=0.9)
    held_out_residual = charts.residual / (1 - leverage)
    centred = u - u @ fit_weights.mT
    min_variance = eigvalsh((centred * fit_weights) @ centred.mT)[:, 0]
    thickness = held_out_residual / (dim * min_variance).clamp(min=1e-60).sqrt()

    # The squared norm of Gaussian noise with the covariance C has the variance 2 tr C².
    taper = compute_taper(squared_distances)
    weights = _normalise_weights(taper)
    covariance = (residuals * weights) @ residuals.mT
    squares = residuals.square().sum(1, keepdim=True)
    variance = (squares * weights).sum((1, 2))
    square_variance = (squares.square() * weights).sum((1, 2)) - variance.square()
    spread = square_variance / (2 * covariance.square().sum((1, 2))).clamp(min=1e-120)

    # The narrower fit selects its points by their tangential position alone, so that it cannot follow the noise.
    u = u / (NARROW_FIT_RADIUS * squared_reach.sqrt())[:, None]
    narrow_weights = _normalise_weights(taper * (1 - u.square().sum(1)).clamp(min=1e-3).square())
    basis = compute_monomials(u)
    moments = (basis * narrow_weights) @ residuals.mT
    gram = (basis * narrow_weights) @ basis.mT + 1e-8 * make_identity(term_count, basis)
    explained = (moments * torch.linalg.solve_ex(gram, moments)[0]).sum((1, 2))
    bias = explained / (variance * term_count * narrow_weights.square().sum((1, 2))).clamp(min=1e-60)
    return torch.stack([held_out_residual / charts.radius, thickness, spread, bias], 1)


def _normalise_weights(weights: Tensor) -> Tensor:
    """Return `weights` [M, k] as [M, 1, k], with a sum of one in each row."""
    return (weights / weights.sum(1, keepdim=True))[:, None]


def project_onto_charts(
    points: Tensor, search: NeighbourSearch, rows: Tensor, priorities: Tensor, size: int, dim: int
) -> tuple[Tensor, FitQuality]:
    """Return the blended projections [M, D] of the points `rows` [M] onto charts of `size` points, and their quality.

    The charts are centred at the points with the lowest `priorities` [n], so the cost does not grow with `size`.
    """
    positions = points[rows]
    blended_count = BLENDED_CHART_COUNT if dim > 1 else CURVE_BLENDED_CHART_COUNT

    # The cutoff is a mean, which spreads its gradient over many points.
    chart_count = min(CHARTS_PER_POINT * len(points) // size, 3 * len(points) // 4)
    cutoff = CUTOFF_MARGIN * priorities.sort()[0][2 * chart_count // 3 : 4 * chart_count // 3].mean()
    chart_rows = find_nonzero(priorities < cutoff)
    if 2 * len(rows) < len(points):  # Only the charts near the rows are needed.
        chart_rows = chart_rows[NeighbourSearch(points[chart_rows])(positions, 2 * blended_count)[1].unique()]
    charts, centres, quality = fit_centred_charts(points, search, points[chart_rows], size, dim)

    # A chart fades out as its priority approaches the cutoff, by receding along one more axis.
    fading = (priorities[chart_rows] / cutoff) ** 3  # about uniform in [0, 1]
    centres = torch.cat([centres, (FADING_DISTANCE * charts.radius * fading / (1 - fading))[:, None]], 1)
    centre_search = NeighbourSearch(centres)
    statistics = torch.stack(quality, 1)

    def blend_charts(queries: Tensor, chart_indices: Tensor) -> Tensor:
        # The weights fall to zero at the distance of the last chart.
        squared_distances = (gather_rows(centres, chart_indices) - queries[:, None]).square().sum(2)
        weights = _normalise_weights((1 - squared_distances[:, :-1] / squared_distances[:, -1:]).square() + 1e-12)
        blended = chart_indices[:, :-1].flatten()
        repeated = queries[:, None, :-1].repeat_interleave(weights.shape[2], 0)
        values = torch.cat([charts.project_points(blended, repeated)[:, 0], gather_rows(statistics, blended)], 1)
        return (weights @ values.unflatten(0, (len(queries), -1)))[:, 0]

    # The weights also depend on a point's height, so only a second projection puts all points on one sheet.
    for _ in range(2):
        queries = torch.nn.functional.pad(positions, (0, 1))
        nearest_charts = centre_search(queries, blended_count + 1)[1]
        values = map_blocks(blend_charts, queries, nearest_charts, width=blended_count * charts.frames[0].numel())
        positions = values[:, : points.shape[1]]
    return positions, FitQuality(*values[:, points.shape[1] :].T)
