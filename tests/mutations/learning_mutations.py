MUTATIONS = {
    "a target is assigned twice": (
        "signatures/matching.py",
        "_solve_assignment if one_to_one else _find_nearest",
        "_find_nearest",
        "no_target_twice",
    ),
    "a layer omits the remainder": ("_batching/operators.py", "if truncated:", "if True:", "white_noise"),
    "the series has a loose tolerance": ("_batching/diffusion.py", "float32: 3e-4", "float32: 3e-2", "white_noise"),
    "gradient features do not rotate": (
        "nn/network.py",
        "[real, -imaginary]",
        "[real, imaginary]",
        "follows_the_paper",
    ),
    "the reference gradient has another ridge": (
        "_geometry/gradient.py",
        "ONE_RING_RIDGE = 1e-5",
        "ONE_RING_RIDGE = 2e-5",
        "gives_the_reference_result",
    ),
    "an earlier checkpoint is not converted": ("nn/network.py", "AREA = 4 * math.pi", "AREA = 1", "with_one_option"),
    "the cache ignores the number of modes": (
        "_batching/shape_cache.py",
        "_get_source_hash(), k, dtype",
        "_get_source_hash(), dtype",
        "key_depends_on_content",
    ),
}
