MUTATIONS = {
    "chords for geodesics": (
        "_heat/parametrix.py",
        "squared_chords * _compute_squared_arc_ratio(squared_sines)",
        "squared_chords",
        "rows_of_random_samples",
    ),
    "an abrupt handover": ("_heat/parametrix.py", "= 4.0, 8.0", "= 3.999, 4.0", "smooth_in_time"),
    "a weight without gradient": (
        "_heat/parametrix.py",
        "time_ratios = t / points.interpolate(self._mean_squared_edges)",
        "time_ratios = t / points.interpolate(self._mean_squared_edges.detach())",
        "include_the_weight",
    ),
    "a parametrix that crosses gaps": (
        "_heat/parametrix.py",
        "times).minimum(upper_bounds)",
        "times)",
        "two_parts_of_one_curve",
    ),
    "no images": ("_heat/parametrix.py", "return kernel * images / 2", "return kernel", "include_the_image"),
    "images in planes without facets": (
        "_heat/boundary_planes.py",
        "COVERAGE_RANGE = 0.3, 0.7",
        "COVERAGE_RANGE = 0, 1e-90",
        "has_no_image",
    ),
    "a simplex that is not Delaunay": (
        "_geometry/sources.py",
        "TIE_BREAK_COST = 1e-6",
        "TIE_BREAK_COST = 10",
        "delaunay_simplex or every_score",
    ),
    "cells of eight facets": ("_stochastic/atlas/facet_tracing.py", "MAX_FACETS = 12", "MAX_FACETS = 8", "many_facets"),
}
