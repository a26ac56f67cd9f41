"""The GPU benchmark stores its results when a job fails, and counts operations correctly."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1]))
pytest.importorskip("cholespy")  # imported by benchmarks.peers

from benchmarks.gpu import running
from benchmarks.gpu.arithmetic import OperationCounter
from benchmarks.gpu.tables import TABLES, BenchmarkConfig, Table


def yield_row(config):
    yield "result", 1.5


def crash_process(config):
    yield "before the crash", 2.5
    os._exit(1)


def raise_error(config):
    raise MemoryError("too large")


FAKE_TABLE = Table(("job", "seconds"), {"crashes": crash_process, "raises": raise_error, "succeeds": yield_row})


def serve_fake_jobs(connection, config):
    TABLES["fake"] = FAKE_TABLE
    running.serve_jobs(connection, config)


def test_failed_job_keeps_its_rows_and_later_jobs_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(TABLES, "fake", FAKE_TABLE)
    if sys.platform == "linux":  # each of the three workers is as new as a spawned one, but torch is imported once
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        monkeypatch.setattr(multiprocessing, "get_context", lambda start_method: context)
    worker = running.Worker(BenchmarkConfig("cpu", 1), 120, serve_fake_jobs)
    try:
        assert running.run_table(worker, "fake", list(FAKE_TABLE.jobs), tmp_path) == ["fake: crashes", "fake: raises"]
    finally:
        worker.stop()
    stored_rows = [(tmp_path / "fake" / f"{job}.md").read_text() for job in FAKE_TABLE.jobs]
    assert stored_rows == [
        "| before the crash | 2.5 |\n| crashes | failed: the worker process exited |\n",
        "| raises | failed: MemoryError: too large |\n",
        "| result | 1.5 |\n",
    ]
    assert "".join(stored_rows) in capsys.readouterr().out
    assert running.load_stored_table("fake", tmp_path) is None
    monkeypatch.setitem(TABLES, "fake", FAKE_TABLE._replace(jobs={"succeeds": yield_row}))
    assert running.load_stored_table("fake", tmp_path) == "| job | seconds |\n|---|---|\n| result | 1.5 |"


def test_operations_are_counted_by_dtype_in_both_passes():
    left, right = torch.ones(4, 5, 6, requires_grad=True), torch.ones(4, 6, 7)
    sparse = torch.eye(9).double().to_sparse()
    block = torch.ones(9, 3).double()
    with OperationCounter() as counter:
        (left @ right).backward(torch.ones(4, 5, 7))
        torch.sparse.mm(sparse, block).clone().exp_().float()
    assert counter.counts_by_dtype == {torch.float32: 2 * 2 * 4 * 5 * 6 * 7, torch.float64: 2 * 9 * 3 + 27}
