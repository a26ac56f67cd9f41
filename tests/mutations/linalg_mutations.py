MUTATIONS = {
    "uncorrected eigenpairs": (
        "_linalg/multigrid.py",
        "FACTOR = 1.5\nCORRECTED_SAFETY_FACTOR = 8",
        "FACTOR = 0\nCORRECTED_SAFETY_FACTOR = 0",
        "by_way_of_levels",
    ),
    "repeated values are not separated": (
        "_linalg/eigen_gradients.py",
        "GAP_WIDENING_FACTOR * min_gaps, gaps",
        "0 * min_gaps, gaps",
        "in_a_graph",
    ),
    "unbounded eigh batches": ("_linalg/dense_eigh.py", "SIZE = 4096", "SIZE = 2**20", "cusolver_batch_limit"),
    "no forward substitution": (
        "_linalg/multifrontal.py",
        "(*self.forward_steps, *rev",
        "(*self.forward_steps[:0], *rev",
        "either_series",
    ),
    "no check of multiplicities": (
        "_linalg/lanczos.py",
        "ritz_values.device) >= width",
        "ritz_values.device) >= 10**9",
        "more_copies_than",
    ),
    "shapes are not stacked": (
        "_linalg/cost_model.py",
        "2**24 if is_host_device",
        "1 if is_host_device",
        "no_more_operations",
    ),
}
