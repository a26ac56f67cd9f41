"""Heat kernels of meshes, point clouds and high-dimensional data, in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import nn, plot, reference, shapes, signatures
from ._heat.request import Estimate
from ._heat.spectrum import Spectrum
from ._repair.report import Repairs
from ._stochastic.kde import Calibration, kde
from ._stochastic.time_series import smooth_over_time, time_of_arrival
from ._stochastic.walks import Walk
from .batch import Batch
from .io import load, read
from .manifold import Manifold
from .settings import ChartSettings, DataSettings, EstimatorSettings, LaplacianSettings, Settings, WalkSettings
from .signatures import (
    Correspondence,
    Matches,
    compute_geodesic_error,
    compute_shape_dna,
    diffusion_distance,
    find_correspondence,
    heat_trace,
    hks_distance,
    match,
    mds,
    mean_average_precision,
    precision_recall,
    refine_zoomout,
    salient_points,
    scale_invariant_hks,
    scaled_hks,
    solve_functional_map,
    wave_kernel_signature,
)

if TYPE_CHECKING:
    from .embedding import DiffusionMap
    from .signatures.bag import BagOfFeatures
    from .signatures.index import Hit, ShapeIndex

_LAZY_MODULES = {"DiffusionMap": ".embedding"} | dict.fromkeys(signatures._LAZY_MODULES, ".signatures")

__all__ = [
    "BagOfFeatures",
    "Batch",
    "Calibration",
    "ChartSettings",
    "Correspondence",
    "DataSettings",
    "DiffusionMap",
    "Estimate",
    "EstimatorSettings",
    "Hit",
    "LaplacianSettings",
    "Manifold",
    "Matches",
    "Repairs",
    "Settings",
    "ShapeIndex",
    "Spectrum",
    "Walk",
    "WalkSettings",
    "compute_geodesic_error",
    "compute_shape_dna",
    "diffusion_distance",
    "find_correspondence",
    "heat_trace",
    "hks_distance",
    "kde",
    "load",
    "match",
    "mds",
    "mean_average_precision",
    "nn",
    "plot",
    "precision_recall",
    "read",
    "reference",
    "refine_zoomout",
    "salient_points",
    "scale_invariant_hks",
    "scaled_hks",
    "shapes",
    "signatures",
    "smooth_over_time",
    "solve_functional_map",
    "time_of_arrival",
    "wave_kernel_signature",
]


def __getattr__(name: str) -> Any:
    """Import the names that need scikit-learn on first use, since it is slow to import."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
