MUTATIONS = {
    "undetected edits": (
        "_discretisation/tracker.py",
        "return torch.equal(tensor, copy)",
        "return True",
        "editing_tracked_tensors",
    ),
    "a rule that counts rows": (
        "_heat/parametrix.py",
        "if not is_cloud or",
        "if not is_cloud or len(task.sources) > 50 or",
        "however_many",
    ),
    "lumped automatic times": (
        "_heat/spectrum.py",
        "correct_eigenvalues(level.problem, values[-AVERAGED_PAIR_COUNT:], areas)",
        "values[-AVERAGED_PAIR_COUNT:]",
        "automatic_times_and_the_wave",
    ),
    "no decimation of a curve": (
        "_heat/resolution.py",
        "axis_node_count**domain.dim",
        "axis_node_count**2 * 9",
        "have_outlines_too",
    ),
    "coinciding times": (
        "_heat/spectrum.py",
        "MIN_AUTOMATIC_TIME_SPAN = 30",
        "MIN_AUTOMATIC_TIME_SPAN = 1",
        "do_not_coincide",
    ),
    "an indefinite block": ("_heat/blocks.py", "values if is_semidefinite else", "values if True else", "semidefinite"),
}
