"""The step rate of walkers, data of high ambient dimension, and the paper's Table 1."""

import math
from contextlib import contextmanager
from unittest import mock

import torch

from torchhk import Manifold, Settings, shapes
from torchhk._geometry.sources import Sources
from torchhk._stochastic.planning import get_atlas, select_atlas_type
from torchhk._stochastic.rng import draw_step_seeds
from torchhk._stochastic.simulator import Simulator
from torchhk._stochastic.stepping import Launches
from torchhk._util.torch_context import use_no_grad_mode

from .measuring import (
    compute_face_areas,
    load_shape,
    measure_call,
    measure_in_subprocess,
    sample_indices,
    sample_surface,
)

PAPER_SETTINGS = Settings.paper(step=0.05, jump=0.25, neighbours=15, eta=14.9, sharing=3, share=0.25)
PAPER_TIMES = torch.logspace(math.log10(0.5), math.log10(500), 5)
PAPER_AREA_PER_POINT = 0.22
# By shape and point count, and then by source count: the seconds of the charts, the walks and the KDE.
PAPER_SECONDS = {
    ("igea", 152_807): {1: [30.5, 159.31, 38.75], 5: [30.5, 811.26, 192.93]},
    ("armadillo", 172_974): {1: [36.75, 174.02, 43.24], 5: [36.75, 874.21, 214.85]},
    ("dragon", 719_560): {1: [143.44, 176.11, 173.63], 5: [143.44, 896.88, 870.8]},
}


def get_walk_atlas(manifold):
    """Return the atlas that `manifold.walk` uses."""
    discretisation = manifold._inputs.discretisation
    return get_atlas(discretisation, select_atlas_type(discretisation))


def measure_step_rate(manifold, compiled, walker_count=2**16, step_count=200, source_count=5):
    """Return the millions of walker steps per second, including chart transitions."""
    atlas = get_walk_atlas(manifold)
    device = manifold.device
    with use_no_grad_mode(device):
        generator = torch.Generator(device).manual_seed(0)
        sources = Sources.from_nodes(atlas.domain, sample_indices(len(atlas.domain.points), source_count).to(device))
        chart, u = atlas.locate_sources(sources, torch.rand(source_count, walker_count // source_count, device=device))
        remaining_time = torch.full((chart.numel(),), 1e9, dtype=torch.float64, device=device)
        state = atlas.create_state(chart.flatten(), u.flatten(0, 1), remaining_time)
        launches = Launches(atlas, atlas.scheme, state, compiled)

        def advance_walkers():
            nonlocal state
            step_seeds = draw_step_seeds(step_count, atlas.scheme.count_seeds(atlas.dim), generator=generator)
            state = launches.advance(state, step_seeds)

        advance_walkers()  # disperses the walkers before they are timed
        return len(remaining_time) * step_count / measure_call(advance_walkers, 3).seconds / 1e6


def measure_steps():
    yield "charts", "eager", "compiled", "ratio"
    points, faces = load_shape("armadillo", 1)
    for name, manifold in (
        ("triangles, 173k vertices", Manifold(points, faces)),
        ("quadratic, 173k points", Manifold(points)),
        ("quadratic, sphere of 20k points, D = 3", Manifold(shapes.sphere(20_000))),
        ("quadratic, sphere of 20k points, D = 784", Manifold(shapes.embed(shapes.sphere(20_000), 784))),
    ):
        eager_rate = measure_step_rate(manifold, compiled=False, step_count=50)
        compiled_rate = measure_step_rate(manifold, compiled=True)
        yield name, eager_rate, compiled_rate, compiled_rate / eager_rate


def measure_high_ambient_dimension():
    yield "points in R^784", "method", "seconds", "peak memory (MB)"
    for point_count, method in ((10_000, "auto"), (100_000, "auto"), (100_000, "walk")):
        setup = f"import torchhk as hk; x = (hk.shapes.sphere({point_count}).float() @ torch.randn(3, 784)).sin() / 28"
        run = measure_in_subprocess(setup, f"hk.Manifold(x).heat_kernel(range(5), [0.05, 0.5], method={method!r})")
        yield point_count, method, run.seconds, run.megabytes


def sample_paper_cloud(mesh, point_count):
    """Return random points on the `mesh`, scaled to the sample spacing of the paper."""
    area = float(compute_face_areas(*mesh).sum())
    return sample_surface(*mesh, point_count) * math.sqrt(PAPER_AREA_PER_POINT * point_count / area)


@contextmanager
def time_method_calls(cls, method_name):
    """Yield a list that receives the seconds of each call of a method."""
    method = getattr(cls, method_name)
    seconds = []

    def wrapper(*arguments, **options):
        run = measure_call(lambda: method(*arguments, **options))
        seconds.append(run.seconds)
        return run.result

    with mock.patch.object(cls, method_name, wrapper):
        yield seconds


def time_paper_stages(points, source_count):
    """Return the seconds of the charts, the walks and the KDE in the job of Table 1."""
    manifold = Manifold(points, dim=2, settings=PAPER_SETTINGS)
    sources = sample_indices(len(points), source_count)
    chart_seconds = measure_call(lambda: manifold.walk(sources, [0.25], walkers=2)).seconds
    with time_method_calls(Simulator, "run") as walk_seconds:
        kernel_seconds = measure_call(lambda: manifold.heat_kernel(sources, PAPER_TIMES, walkers=200, seed=0)).seconds
    return chart_seconds, sum(walk_seconds), kernel_seconds - sum(walk_seconds)


def measure_paper_table():
    yield "points", "sources", "charts (s)", "walks (s)", "KDE (s)", "total (s)", "the paper's charts / walks / KDE (s)"
    for (name, point_count), seconds_by_source_count in PAPER_SECONDS.items():
        mesh = load_shape(name)
        for source_count, published_seconds in seconds_by_source_count.items():
            seconds = time_paper_stages(sample_paper_cloud(mesh, point_count), source_count)
            yield point_count, source_count, *seconds, sum(seconds), published_seconds


TABLES = {"steps": measure_steps, "wide_data": measure_high_ambient_dimension, "table_1": measure_paper_table}
