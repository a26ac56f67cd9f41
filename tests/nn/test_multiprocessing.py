"""The package works in `DataLoader` workers, and across the ranks of a process group."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import make_bumpy_sphere

import torchhk
from torchhk import Manifold, Settings

WORKER_SCRIPT = Path(__file__).parents[1] / "processes.py"
START_METHODS = ["fork"] * (sys.platform == "linux") + ["spawn"]


@pytest.fixture(scope="module")
def loader_differences():
    command = [sys.executable, WORKER_SCRIPT, "loaders", *START_METHODS]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("start_method", START_METHODS)
def test_data_loader_workers_match_a_parent_that_has_computed(start_method, loader_differences):
    assert loader_differences[start_method] < 1e-4


@pytest.fixture(scope="module")
def rank_outputs(tmp_path_factory):
    """The standard output and the standard error of each of two ranks."""
    store_path = tmp_path_factory.mktemp("ranks") / "store"
    commands = [[sys.executable, WORKER_SCRIPT, "rank", str(rank), store_path] for rank in range(2)]
    ranks = [subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for c in commands]
    try:
        return [rank.communicate(timeout=120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_agree_with_one_within_the_standard_error(rank_outputs):
    assert rank_outputs[0][0] == rank_outputs[1][0] != "", rank_outputs
    actual = json.loads(rank_outputs[0][0])
    expected = Manifold(*make_bumpy_sphere()).hks([0.3], at=range(30), walkers=999, seed=0, stderr=True)
    scores = (torch.tensor(actual["value"]) - expected.value) / torch.hypot(
        torch.tensor(actual["stderr"]), expected.stderr
    )
    assert 0.6 < scores.square().mean().sqrt() < 1.5
    assert actual["distinct"] == 101  # no two walkers share a random stream


def test_a_rank_that_exits_raises_in_the_other(rank_outputs):
    output, errors = rank_outputs[0]
    assert len(output.splitlines()) == 1  # only the estimate before the exit
    assert "RuntimeError" in errors or "DistNetworkError" in errors


def test_sharding_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Manifold(*make_bumpy_sphere(1), settings=Settings(walk=torchhk.WalkSettings(distributed=True))).walk([0], [1])


@pytest.mark.slow
def test_the_example_trains_under_torchrun(tmp_path):
    with tarfile.open(tmp_path / "shapes.tar", "w") as archive:
        for label in range(2):
            for seed in range(12):
                points, faces = make_bumpy_sphere(1, seed)
                rows = [("v", points * torch.tensor([1, 1, 1 + 4 * label])), ("f", faces + 1)]
                lines = [f"{kind} {x} {y} {z}\n" for kind, part in rows for x, y, z in part.tolist()]
                (tmp_path / "one.obj").write_text("".join(lines))
                archive.add(tmp_path / "one.obj", f"shapes/{label}/{seed}.obj")
    script = Path(__file__).parents[2] / "docs" / "examples" / "classify.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", script, tmp_path / "shapes.tar"]
    if torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs, or none")
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (process.returncode, process.stdout.strip()) == (0, "test accuracy 100.0%"), process.stderr
