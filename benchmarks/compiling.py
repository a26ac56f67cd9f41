"""The default compiled step beside the eager one, each in a new process with a warm compile cache."""

import statistics

from .measuring import DATA_DIRECTORY, measure_in_subprocess

CLOUD_PATHS = DATA_DIRECTORY / "clouds" / "bun000.ply", DATA_DIRECTORY / "shapes" / "armadillo.ply"
REPEAT_COUNT = 3

SETUP = """
import torchhk as hk
points = hk.read({path!r})[0]
settings = hk.Settings(walk=hk.WalkSettings(compile={choice}))
sources = torch.randperm(len(points), generator=torch.Generator().manual_seed(1))
"""
PREPARE = "m = hk.Manifold(points, settings=settings); t = 0.004 * float(m.time_unit)"
ROWS = "m.heat_kernel(sources[:10], [t], method='walk', seed=0)"
PAIRED_WALK = "m.walk(sources[:1000], torch.linspace(t / 10, t, 1000), walkers=1, paired=True, seed=0)"
# Two walks that end within their first step, of which only the second loads the compiled step.
LOADING = (
    "m = hk.Manifold(*hk.shapes.icosphere(1), settings=hk.Settings(walk=hk.WalkSettings(compile=False)))",
    "m.walk([0], [1e-6])",
    "hk.Manifold(*hk.shapes.icosphere(1), settings=hk.Settings(walk=hk.WalkSettings(compile=True))).walk([0], [1e-6])",
)


def measure_median_seconds(setup, *statements):
    """Return the median seconds of each statement, after one process that fills the cache."""
    runs = [measure_in_subprocess(setup, *statements).result for _ in range(1 + REPEAT_COUNT)]
    return [statistics.median(seconds) for seconds in zip(*runs[1:])]


def measure_default_compilation(paths=CLOUD_PATHS):
    yield "cloud", "call", "preparation (s)", "`compile=False` (s)", "default (s)", "ratio", "ratio with preparation"
    for path in paths:
        for name, call in (("ten rows", ROWS), ("1,000 paired walks", PAIRED_WALK)):
            setups = (SETUP.format(path=str(path), choice=choice) for choice in (False, None))
            eager, default = (measure_median_seconds(setup, PREPARE, call) for setup in setups)
            yield path.stem, name, default[0], eager[1], default[1], eager[1] / default[1], sum(eager) / sum(default)
    loading_seconds = measure_median_seconds("import torchhk as hk", *LOADING)[-1]
    yield "", "loading the step, with one step on a tiny mesh", "", "", loading_seconds, "", ""


TABLES = {"compiled_by_default": measure_default_compilation}
