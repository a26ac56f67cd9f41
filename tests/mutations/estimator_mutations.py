MUTATIONS = {
    "no walking": ("_stochastic/planning.py", "MAX_STEPS = 8000", "MAX_STEPS = 0", "share_was_walked"),
    "no budget of steps": ("_stochastic/planning.py", "time_budgets[atlas] if", "math.inf if", "budget_of_steps"),
    "one query in calibration": (
        "_stochastic/kde_estimator.py",
        "MAX_QUERIES_PER_ENSEMBLE = 512",
        "MAX_QUERIES_PER_ENSEMBLE = 1",
        "is_steady",
    ),
    "half the drift of a bridge": ("_stochastic/bridges.py", "2 * score", "score", "law_of_one"),
}
