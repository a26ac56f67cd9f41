"""Runs the test suite in shards. This is also the pytest plugin that selects a shard and logs each outcome at once."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from ..measuring import ROOT

SHARD_COUNT = 6
MAX_PROCESS_COUNT = 12  # each process allocates GPU memory


def run_shard(shard, log_path, test_paths=()):
    """Return whether the `shard`, from 1 to `SHARD_COUNT`, passes. Each finished test adds a line to `log_path`."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_path.write_bytes(b"")
    core_count = len(psutil.Process().cpu_affinity()) if sys.platform != "darwin" else os.cpu_count()
    command = [sys.executable, "-m", "pytest", "-q", "-p", __name__]
    command += [f"--shard={shard}", f"--outcomes={log_path.resolve()}"]
    if not test_paths:
        command += ["-m", "", "-n", str(min(core_count, MAX_PROCESS_COUNT)), "--dist", "worksteal"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return subprocess.run([*command, *test_paths], cwd=ROOT, env=environment).returncode == 0


def pytest_addoption(parser):
    parser.addoption("--shard", type=int)
    parser.addoption("--outcomes")


def pytest_collection_modifyitems(config, items):
    """Assign tests round-robin, so that the slow tests of a file are in different shards."""
    if config.option.shard:
        items[:] = items[config.option.shard - 1 :: SHARD_COUNT]


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist workers report to the controller process
        config.pluginmanager.register(_OutcomeLogger(config.option.outcomes))


class _OutcomeLogger:
    def __init__(self, path):
        self.path = Path(path)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            traceback = f"{report.longreprtext}\n" if report.failed else ""
            with self.path.open("ab", buffering=0) as file:
                file.write(f"{report.outcome} {report.duration:.1f}s {report.nodeid}\n{traceback}".encode())
