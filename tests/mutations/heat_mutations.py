MUTATIONS = {
    "a doubled gradient": (
        "_heat/probing.py",
        "square_sums.split",
        "(2 * square_sums - square_sums.detach()).split",
        "probed_signatures",
    ),
    "a single step however much heat is lost": (
        "_discretisation/flow.py",
        "(max_decay := float(decay.max())) > MAX_STEP_DECAY:",
        "(max_decay := 0.0):",
        "relative_to_the_surviving",
    ),
    "steps by a long polynomial": (
        "_linalg/expm.py",
        "SMALL_ENTRY_COST_FACTOR = 32",
        "SMALL_ENTRY_COST_FACTOR = 1",
        "errors_are_relative_to",
    ),
    "decayed channels are deflated": (
        "_batching/diffusion.py",
        "MAX_DECAYED_FRACTION = 0.1",
        "MAX_DECAYED_FRACTION = 2",
        "layers_and_batches_are",
    ),
    "a level at any decay": (
        "_heat/resolution.py",
        "MIN_LEVEL_SURVIVAL = 1e-6",
        "MIN_LEVEL_SURVIVAL = -1",
        "once_its_rate",
    ),
    "ground states set the times": (
        "_heat/spectrum.py",
        "if not operator.loses_heat or k == 0:",
        "if True:",
        "vanishes",
    ),
}
