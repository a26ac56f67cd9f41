MUTATIONS = {
    "the upper median": (
        "_util/tensors.py",
        "(valid_count - 1).clamp(min=0) // 2",
        "valid_count // 2",
        "median_matches",
    ),
    "atomic sums": ("_util/tensors.py", "if not is_host_device(total.device):", "if False:", "sum_in_a_fixed_order"),
    "TF32 in backward passes": (
        "_util/torch_context.py",
        "if is_precision_reduced:",
        "if False:",
        "algorithms_and_tf32",
    ),
}
