"""Classification of a cloud as a manifold, which gets Voronoi cells, or as data, which gets an adaptive kernel.

Only the affine span of the points matters, not their number of coordinates. Points that span three dimensions are
shapes, however rough, since scans have their own repairs. In more, charts of one dimension must fit nearly everywhere.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import enumerate_rows
from ..samples import find_first_duplicates
from ..search.neighbours import NeighbourSearch
from ..segments import Segments
from .charts import fit_charts, get_default_neighbour_count
from .dimension import (
    MAX_NEIGHBOUR_COUNT,
    MIN_FITTING_FRACTION,
    SPATIAL_DIM,
    SpannedCloud,
    detect_surfaces,
    estimate_dimension,
)

MAX_CHART_ROUGHNESS = 1 / 3  # the residual, in radii, of a chart through points with noise of about their spacing
MAX_SPACING_RATIO = 3.7  # of large to small spacings in a solid. Data, such as clusters of several widths, exceeds it.
SPACING_NEIGHBOUR_COUNT = 10  # measure the spacing, and how the number of points grows with the distance
DATA_PROBE_COUNT = 32  # vote on the dimension of data, which sets only its unit of time
CONNECTIVITY_NEIGHBOURS = 5  # cells must not separate points that this many nearest neighbours connect


class CloudClassification(NamedTuple):
    """How a cloud is discretised: by Voronoi cells, or by the adaptive kernel.

    With "cells unless split", the kernel is used if the cells separate points that their nearest neighbours connect.
    """

    dim: int | None  # None if it is to be estimated for the kernel
    kind: Literal["cells", "cells unless split", "kernel"]


def classify_cloud(points: Tensor, dim: int | None, search: NeighbourSearch | None = None) -> CloudClassification:
    """Classify `points` [n, D] of the intrinsic dimension `dim`, which is estimated if it is None.

    A surface in space keeps its cells even if they are disconnected. `search` is as in `SpannedCloud.from_points`.
    """
    if dim is not None and points.shape[1] <= SPATIAL_DIM:
        return CloudClassification(dim, "cells")
    cloud = SpannedCloud.from_points(points, search)
    is_spatial = cloud.span_dim <= SPATIAL_DIM
    if dim is not None:
        if is_spatial:
            return CloudClassification(dim, "cells")
        return CloudClassification(dim, "cells unless split" if _measure_chart_fit(cloud, dim) >= 0.5 else "kernel")

    dim, is_uniform, alternative = estimate_dimension(cloud)
    if dim is None or not is_uniform or not (is_spatial or _is_manifold(cloud, dim)):
        return CloudClassification(None, "kernel")
    _check_unambiguous(dim, alternative)
    return CloudClassification(dim, "cells" if (dim, cloud.span_dim) == (2, SPATIAL_DIM) else "cells unless split")


def classify_surfaces(points: Tensor, shapes: Segments) -> list[CloudClassification | None]:
    """Classify those `shapes` of `points` [n, 3] that are clearly surfaces. The others get None."""
    is_first = find_first_duplicates(shapes.append_shape_index(points)) == enumerate_rows(points)
    is_surface = detect_surfaces(NeighbourSearch(points[is_first], shapes.select_by_mask(is_first)))
    return [CloudClassification(2, "cells") if flag else None for flag in is_surface.tolist()]


def estimate_chart_dimension(points: Tensor, has_normals: bool, search: NeighbourSearch | None = None) -> int:
    """Return the dimension of `points` [n, D] that must get charts. In doubt, normals imply a surface."""
    dim, is_uniform, alternative = estimate_dimension(SpannedCloud.from_points(points, search))
    if has_normals and not (is_uniform and alternative is None):
        return 2
    if dim is None:
        raise ValueError(
            "the points do not determine their intrinsic dimension: no few directions dominate their neighbourhoods. "
            "Pass dim=, or omit the arguments that require charts, so that the points are taken as data"
        )
    _check_unambiguous(dim, alternative)
    return dim


def estimate_data_dimension(points: Tensor) -> int:
    """Return the dimension of the data `points` [n, D]: the one in which most of its neighbourhoods are thin, if any.

    Otherwise it is that of `estimate_growth_dimension`.
    """
    cloud = SpannedCloud.from_points(points)
    search = cloud.search
    growth_dim = estimate_growth_dimension(_measure_neighbour_distances(cloud)[:, 1:])
    search.probes = search.shapes.sample_probes(search.points, DATA_PROBE_COUNT)
    dim = estimate_dimension(cloud).dim
    return dim if dim is not None and dim < cloud.span_dim else min(growth_dim, cloud.span_dim)


def estimate_growth_dimension(distances: Tensor) -> int:
    """Return the maximum-likelihood d under the model that the number of points within r grows as r^d.

    `distances` [P, k] ascend from P points to their neighbours, and may end in infinity (Levina and Bickel, 2004).
    """
    radii = distances.nan_to_num(posinf=0).amax(1, keepdim=True)
    log_ratios = (radii / distances[:, :-1]).log()
    mean_log_ratio = log_ratios[log_ratios.isfinite()].mean().nan_to_num(1)
    return int((1 / mean_log_ratio).round().clamp(1, len(distances)))


def is_connected(points: Tensor) -> bool:
    """Return whether the nearest-neighbour graph of the distinct `points` [n, D] is connected."""
    neighbour_lists = NeighbourSearch(points).query_all_points(CONNECTIVITY_NEIGHBOURS + 1)[1]
    owners = enumerate_rows(neighbour_lists).repeat_interleave(neighbour_lists.shape[1])
    return not label_components(torch.stack([owners, neighbour_lists.flatten()]), len(neighbour_lists)).any()


def _check_unambiguous(dim: int, alternative: int | None) -> None:
    if alternative is not None:
        lower, higher = sorted([dim, alternative])
        names = {1: "curves", 2: "a surface"}
        raise ValueError(
            f"the points do not determine their intrinsic dimension: they fit {names.get(lower, 'a manifold')} about "
            f"as well as {names.get(higher, 'a solid')}. Pass dim={lower} or dim={higher}"
        )


def _is_manifold(cloud: SpannedCloud, dim: int) -> bool:
    """Return whether charts of dimension `dim` fit nearly everywhere, or, for a solid, whether it is evenly sampled."""
    if dim < cloud.span_dim:
        return _measure_chart_fit(cloud, dim) >= MIN_FITTING_FRACTION
    spacings = _measure_neighbour_distances(cloud)[:, -1]
    return bool(spacings.quantile(0.95) < MAX_SPACING_RATIO * spacings.quantile(0.05))


def _measure_chart_fit(cloud: SpannedCloud, dim: int) -> float:
    """Return the fraction of the probes at which a chart of dimension `dim` fits, at the default radius or twice it."""
    search, span_dim = cloud
    if dim >= span_dim:
        return 1
    probes = search.probes.valid_rows
    default_count = get_default_neighbour_count(dim)
    neighbours = search.query_rows(probes, max(default_count, min(2**dim * default_count, MAX_NEIGHBOUR_COUNT)))[1]
    narrow, wide = (fit_charts(search.points, probes, neighbours[:, :k], dim) for k in (default_count, None))
    return float((narrow.roughness.minimum(wide.roughness) < MAX_CHART_ROUGHNESS).double().mean())


def _measure_neighbour_distances(cloud: SpannedCloud) -> Tensor:
    """Return the ascending distances [P, 1 + SPACING_NEIGHBOUR_COUNT] of each probe from itself and its neighbours."""
    return cloud.search.query_rows(cloud.search.probes.valid_rows, 1 + SPACING_NEIGHBOUR_COUNT)[0]
