"""Point descriptors, distances, matching and shape retrieval from the heat kernel, for meshes and clouds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .correspondence import Correspondence, find_correspondence, refine_zoomout
from .descriptors import (
    compute_shape_dna,
    diffusion_distance,
    heat_trace,
    scale_invariant_hks,
    scaled_hks,
    wave_kernel_signature,
)
from .evaluation import compute_geodesic_error, mds, mean_average_precision, precision_recall
from .functional_maps import solve_functional_map
from .matching import Matches, hks_distance, match, salient_points

if TYPE_CHECKING:
    from .bag import BagOfFeatures
    from .index import Hit, ShapeIndex

_LAZY_MODULES = {"BagOfFeatures": ".bag", "Hit": ".index", "ShapeIndex": ".index"}

__all__ = [
    "BagOfFeatures",
    "Correspondence",
    "Hit",
    "Matches",
    "ShapeIndex",
    "compute_geodesic_error",
    "compute_shape_dna",
    "diffusion_distance",
    "find_correspondence",
    "heat_trace",
    "hks_distance",
    "match",
    "mds",
    "mean_average_precision",
    "precision_recall",
    "refine_zoomout",
    "salient_points",
    "scale_invariant_hks",
    "scaled_hks",
    "solve_functional_map",
    "wave_kernel_signature",
]


def __getattr__(name: str) -> Any:
    """Import the names that need scikit-learn on first use, since it is slow to import."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
