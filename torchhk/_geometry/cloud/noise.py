"""The noise that repair has left in a cloud, measured by the residual of its charts over their radius."""

import math

from torch import Tensor

from ..search.neighbours import NeighbourSearch
from .charts import Charts, fit_charts

UNRESOLVED_ROUGHNESS = 0.3  # Above this median, the k nearest neighbours show no manifold at all.
UNRESOLVED_CURVE_ROUGHNESS = 0.2
MIN_TESTED_SIZE_FACTOR = 20  # A cloud with fewer points, in multiples of k, may be rough from curvature alone.
MAX_NOISE_ROUGHNESS = 0.2  # Repair removes stronger noise, so a rougher chart holds two sheets.
WIDE_SIZE_FACTOR = 3  # A chart of this many times as many points is smoother in noise, and rougher around a thin part.


def estimate_noise_roughness(search: NeighbourSearch, charts: Charts, neighbour_count: int) -> Tensor:
    """Return the roughness [B] that noise gives most `charts` of each shape, which have `neighbour_count` points."""
    shapes = search.shapes
    probes = search.probes.valid_rows
    wide_lists = search.query_rows(probes, WIDE_SIZE_FACTOR * neighbour_count)[1]
    wide = fit_charts(search.points, probes, wide_lists, charts.dim, shapes=shapes)
    roughness = charts.roughness[probes]
    # Along a scan line the radius grows as on a curve, and a wider chart is smoother for that reason alone.
    growth_dims = math.log(WIDE_SIZE_FACTOR) / (wide.radius / charts.radius[probes]).log()
    is_noise = (wide.roughness < roughness) & (roughness < MAX_NOISE_ROUGHNESS) & (growth_dims > charts.dim - 0.5)
    return shapes.group_rows(probes).median(roughness * is_noise)


def detect_excessive_noise(search: NeighbourSearch, neighbour_lists: Tensor, dim: int) -> Tensor:
    """Return a mask [B] of the large clouds whose charts on `neighbour_lists` [n, k] show no manifold."""
    shapes = search.shapes
    is_large = shapes.sizes >= MIN_TESTED_SIZE_FACTOR * neighbour_lists.shape[1]
    if not is_large.any():
        return is_large
    probes = search.probes.valid_rows
    roughness = fit_charts(search.points, probes, neighbour_lists[probes], dim, shapes=shapes).roughness
    max_roughness = UNRESOLVED_ROUGHNESS if dim > 1 else UNRESOLVED_CURVE_ROUGHNESS
    return is_large & (shapes.group_rows(probes).median(roughness) > max_roughness)
