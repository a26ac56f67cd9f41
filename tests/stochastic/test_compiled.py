"""The compiled step equals the eager one, is compiled once, and is chosen by the call alone."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere, make_sheet_with_solid

from torchhk import Manifold, Settings, WalkSettings, shapes
from torchhk._stochastic import compile_policy, stepping, walks
from torchhk._stochastic.simulator import Simulator
from torchhk._util import compiler
from torchhk.cli import main

pytestmark = pytest.mark.default_compile_policy


def create_shape(is_cloud, size, device="cpu"):
    points, faces = (shapes.sphere(150 * 2**size), None) if is_cloud else make_bumpy_sphere(size)
    return points.to(device), faces


def compute_positions(points, faces, compiled, walkers=3000, sources=(0, 9), times=(0.02, 0.1)):
    m = Manifold(points, faces, dim=2, settings=Settings(walk=WalkSettings(compile=compiled)))
    return m.walk(sources, times, walkers=walkers, seed=0).positions


def compute_matching_fraction(positions, expected, tolerance=1e-4):
    """Rounding may send a few walkers across another facet."""
    return ((positions - expected).norm(dim=-1) < tolerance).double().mean()


def count_compilations():
    """Return the number of layouts that this process has compiled or loaded, and that of Dynamo's graphs."""
    from torch._dynamo.utils import counters

    return len(compiler._binders), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("is_cloud", [False, True])
def test_compiled_equals_eager_and_never_recompiles(is_cloud, device):
    points, faces = create_shape(is_cloud, 3, device)
    compiled, eager = (compute_positions(points, faces, choice) for choice in (True, False))
    assert compute_matching_fraction(compiled, eager) > 0.99
    assert not torch.equal(compiled, eager)

    compilation_counts = count_compilations()
    for size, walkers in ((2, 1), (4, 17), (3, 70_000)):
        compute_positions(*create_shape(is_cloud, size, device), True, walkers)
    with torch.inference_mode(), torch.autocast(device.type):
        compute_positions(points.float(), faces, True)
    assert count_compilations() == compilation_counts


def test_a_single_walker_takes_the_compiled_step(device):
    run_walk = partial(compute_positions, *create_shape(False, 3, device), walkers=1, sources=[0])
    assert compute_matching_fraction(run_walk(True), run_walk(False)) == 1


def test_a_new_process_loads_the_step_without_a_compiler_and_repeats_the_seed(tmp_path):
    """It also has another number of threads, and imports none of torch's compiler."""
    expected = compute_positions(*shapes.icosphere(3), True)
    script = (
        "import sys, numpy, torch, torchhk as hk\n"
        f"torch.set_num_threads({torch.get_num_threads() + 1})\n"
        "m = hk.Manifold(*hk.shapes.icosphere(3), settings=hk.Settings(walk=hk.WalkSettings(compile=True)))\n"
        "numpy.save(sys.argv[1], m.walk([0, 9], [0.02, 0.1], walkers=3000, seed=0).positions.numpy())\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    output_path = tmp_path / "positions.npy"
    environment = os.environ | {"CXX": str(tmp_path / "missing")}
    process = subprocess.run([sys.executable, "-c", script, output_path], env=environment, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    assert torch.equal(torch.from_numpy(np.load(output_path)), expected)


def test_the_step_stays_compiled_between_the_calls_of_a_drift(device):
    def run_walk(compiled, walkers):
        points, faces = shapes.hemisphere(3)
        m = Manifold(
            points.to(device), faces, boundary="absorb", settings=Settings(walk=WalkSettings(compile=compiled))
        )
        top = int(points[:, 2].argmax())
        return m.walk([top], [0.02], walkers=walkers, seed=0, drift=lambda x, t: 3 * x.roll(1, 1)).positions

    assert compute_matching_fraction(run_walk(True, 500), run_walk(False, 500), 1e-3) > 0.98
    compilation_counts = count_compilations()
    run_walk(True, 17)
    assert count_compilations() == compilation_counts


def test_jumps_among_points_without_charts_compile(device):
    torch.set_float32_matmul_precision("high")  # as many training scripts do
    try:
        points = make_sheet_with_solid(30, 700).to(device)
        compiled, eager = (compute_positions(points, None, choice, times=[0.002, 0.01]) for choice in (True, False))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert compute_matching_fraction(compiled, eager) > 0.99


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_papers_lookup_compiles_once_on_cuda():
    def run_walk(size, compiled):
        settings = Settings.paper(step=1e-4, jump=5e-4, flat_after=None)
        settings = replace(settings, walk=replace(settings.walk, compile=compiled))
        return Manifold(shapes.sphere(size).cuda(), settings=settings).walk([0], [0.02], seed=0).positions

    assert compute_matching_fraction(run_walk(30_000, True), run_walk(30_000, False)) > 0.98
    compilation_counts = count_compilations()
    run_walk(100_000, True)
    assert count_compilations() == compilation_counts


class CompilationRequestedError(Exception):
    pass


@pytest.fixture
def count_eager_launches(monkeypatch):
    """Return a function that counts a call's launches until it asks for the compiled step, or gives None."""
    launch_counts = []
    run_loop = stepping.Loop.__call__

    def request_compilation(*arguments):
        raise CompilationRequestedError

    def count_and_run_loop(loop, state, seeds):
        launch_counts.append(len(seeds))
        return run_loop(loop, state, seeds)

    def run_call(function, *arguments, **options):
        launch_counts.clear()
        try:
            function(*arguments, **options)
        except CompilationRequestedError:
            return sum(launch_counts)
        return None

    monkeypatch.setattr(stepping, "compile_function", request_compilation)
    monkeypatch.setattr(stepping.Loop, "__call__", count_and_run_loop)
    return run_call


def test_the_command_line_compiles_rows_of_a_scan_without_a_flag(data, count_eager_launches):
    options = ["--sources", "0", "500", "1000", "20000", "30000", "--times", "0.004", "--relative", "--method", "walk"]
    arguments = ["kernel", str(data / "clouds" / "bun000.ply"), *options]
    assert count_eager_launches(main, arguments) == 0


def test_small_jobs_never_compile_however_often_they_run(count_eager_launches, monkeypatch):
    m = Manifold(*make_bumpy_sphere(3))
    monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 0.1)
    assert [count_eager_launches(m.walk, [0], [0.1], seed=0) for _ in range(12)] == [None] * 12
    assert count_eager_launches(m.walk, [0], [0.1], walkers=200_000) == 0


def test_the_demo_does_not_compile(tmp_path, count_eager_launches):
    assert count_eager_launches(main, ["demo", "-o", str(tmp_path / "demo.png")]) is None


def test_a_paired_walk_compiles_at_a_tenth_of_the_time(count_eager_launches):
    m = Manifold(*make_bumpy_sphere(3), settings=Settings(walk=WalkSettings(step_scale=0.02)))
    assert count_eager_launches(m.walk, range(50), [0.05], walkers=1, seed=0) is None
    assert count_eager_launches(m.walk, range(50), [0.05] * 50, walkers=1, paired=True, seed=0) == 0


def test_a_call_that_outlasts_its_estimate_changes_over_at_a_repeatable_launch(count_eager_launches, monkeypatch):
    monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 0.05)
    m = Manifold(*make_bumpy_sphere(3))
    times = torch.linspace(1e-6, 1e-3, 300)  # each takes a launch, though all are within one step
    first, second = (count_eager_launches(m.walk, [0], times, walkers=10, seed=0) for _ in range(2))
    assert 0 < first == second < len(times)


def test_the_groups_of_one_call_count_together(count_eager_launches, monkeypatch):
    m = Manifold(*make_bumpy_sphere(3))
    walk = partial(m.walk, [0], [0.1], seed=0)
    monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 0.1)
    simulate_in_batches = walks.simulate_in_batches

    def run_in_groups(simulator, *arguments, **options):
        for _ in range(12):
            results = list(simulate_in_batches(Simulator(simulator.atlas), *arguments, **options))
        return results

    assert count_eager_launches(walk) is None
    monkeypatch.setattr(walks, "simulate_in_batches", run_in_groups)
    assert count_eager_launches(walk) > 0


def test_a_small_group_of_a_long_call_compiles_from_its_first_step(count_eager_launches, monkeypatch):
    m = Manifold(*make_bumpy_sphere(3))
    monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 0.1)
    simulate_in_batches = walks.simulate_in_batches

    def run_first_source(simulator, sources, *arguments, **options):
        return simulate_in_batches(simulator, sources[:1], *arguments, **options | {"stopping_times": None})

    assert count_eager_launches(m.walk, [0], [0.1], seed=0) is None
    monkeypatch.setattr(walks, "simulate_in_batches", run_first_source)
    assert count_eager_launches(m.walk, range(200), [0.1], seed=0) == 0


def test_walkers_that_are_soon_absorbed_do_not_compile(count_eager_launches):
    points, faces = shapes.hemisphere(3)
    m = Manifold(points, faces, boundary="absorb")
    assert count_eager_launches(m.walk, [int(points[:, 2].argmax())], [1000.0], walkers=4, seed=0) is None


def test_a_step_of_very_many_operations_is_not_compiled(count_eager_launches, monkeypatch):
    monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 0)
    walk = partial(Manifold(*make_bumpy_sphere(2)).walk, [0], [0.01])
    assert count_eager_launches(walk) == 0
    monkeypatch.setattr(compile_policy, "MAX_COMPILED_OPERATIONS", 100)
    assert count_eager_launches(walk) is None


@pytest.mark.parametrize(("choice", "expected"), [(True, 0), (False, None)])
def test_the_setting_overrides_the_estimate(choice, expected, count_eager_launches, monkeypatch):
    monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 1e9 if choice else 0)
    m = Manifold(*make_bumpy_sphere(2), settings=Settings(walk=WalkSettings(compile=choice)))
    assert count_eager_launches(m.walk, [0], [0.01]) == expected


def test_a_gpu_compiles_the_papers_job_but_not_a_short_one(count_eager_launches, monkeypatch):
    monkeypatch.setattr(compile_policy, "CPU_COST", compile_policy.GPU_COST)
    m = Manifold(60 * shapes.sphere(3000), dim=2, settings=Settings.paper(step=0.05, jump=0.25, eta=14.9))
    assert count_eager_launches(m.heat_kernel, range(5), [500], walkers=200) == 0  # 2.5 s eagerly on an H100
    assert count_eager_launches(m.heat_kernel, range(5), [5], walkers=200) is None
