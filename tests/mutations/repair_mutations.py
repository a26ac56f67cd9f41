MUTATIONS = {
    "outlier clusters kept": ("_repair/outliers.py", " | clusters.is_outlier", "", "near_a_patchs"),
    "limbs dropped": ("_repair/outliers.py", "variances[:, :dim].mean(1)", "variances[:, dim - 1]", "thin_ring"),
    "no sparse part": (
        "_geometry/cloud/sparse_clusters.py",
        "MAX_CLUSTER_ROUGHNESS = 0.09",
        "MAX_CLUSTER_ROUGHNESS = 0",
        "small_sparse_shape",
    ),
    "parts merged as duplicates": (
        "_repair/cloud.py",
        "MIN_SCATTER_ROUGHNESS = 0.17",
        "MIN_SCATTER_ROUGHNESS = -1",
        "small_parts_stay",
    ),
    "isolated duplicate clusters kept": (
        "_repair/cloud.py",
        "if len(centres) == 0:",
        "if True:",
        "measured_many_times",
    ),
    "all points smoothed": (
        "_repair/denoising.py",
        "(regional_roughness, NOISY_ROUGHNESS)",
        "(regional_roughness, 1e-9)",
        "only_where_it_is",
    ),
    "two sheets smoothed": (
        "_repair/denoising.py",
        "GAUSSIAN_SPREADS = 0.3,",
        "GAUSSIAN_SPREADS = -1,",
        "two_noisy_sheets",
    ),
    "thin parts smoothed": (
        "_repair/denoising.py",
        "    roughness = roughness.minimum(",
        "    roughness = roughness.maximum(",
        "exact_thin_parts",
    ),
    "noise kept": ("_repair/denoising.py", "    if size is None:", "    if True:", "noise_leaves"),
    "no wider fits": ("_repair/denoising.py", "MAX_WIDENING_COUNT = 2", "MAX_WIDENING_COUNT = 0", "noisier_half"),
}
