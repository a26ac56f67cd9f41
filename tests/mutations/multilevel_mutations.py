MUTATIONS = {
    "only seeds are retained": ("_multilevel/coarsening.py", "& ~is_seed)", "& False)", "too_large_for"),
    "necks are not marked": (
        "_multilevel/coarsening.py",
        "SINGULAR_ERROR = 0.75",
        "SINGULAR_ERROR = 99",
        "neck_of_one_vertex",
    ),
    "no buffer at sinks": (
        "_multilevel/coarsening.py",
        "(is_sink | singular_mask).int()",
        "singular_mask.int()",
        "bridges_and_holes",
    ),
    "far parts in float32": (
        "_multilevel/coarsening.py",
        "MAX_FLOAT32_COORDINATE = 1000",
        "MAX_FLOAT32_COORDINATE = 1e30",
        "too_large_for and far",
    ),
    "a folded embedding": (
        "_multilevel/coarsening.py",
        "MAX_EMBEDDING_DIM = 11",
        "MAX_EMBEDDING_DIM = 2",
        "many_coordinates",
    ),
    "a doubled adjoint": ("_linalg/sparse.py", "multiply(grad,", "multiply(2 * grad,", "signed_fields"),
    "folded decimation": ("_multilevel/decimation.py", "MAX_BENDING = math", "MAX_BENDING = 99 * math", "a_thin_part"),
    "levels switch abruptly": (
        "_heat/resolution.py",
        "fractions.square() * (3 - 2 * fractions)",
        "fractions.floor()",
        "across_a_change",
    ),
    "steps on all components": ("_discretisation/flow.py", "self._restrict(is_stepped)", "self", "only_the_components"),
    "cones are flipped": ("_multilevel/fans.py", "return is_planar & ", "return ", "a_cone_keeps"),
    "values on flipped fans": (
        "_heat/adaptive_refinement.py",
        "if interpolates_values or ",
        "if ",
        "given_faces_of_a_fan",
    ),
    "no dual edges": ("_geometry/problem.py", "torch.maximum(primal, dual)", "primal", "polygon_on_a_circle"),
}
