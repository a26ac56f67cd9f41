"""Runs the test suite and the benchmark on a GPU. Each shard of the tests and each table can be run alone."""

import argparse
import sys
from pathlib import Path

import torch

from ..measuring import ROOT, write_table
from .running import Worker, load_stored_table, run_table
from .suite import SHARD_COUNT, run_shard
from .tables import TABLES, BenchmarkConfig, describe_machine

REHEARSAL_SCALE = 0.02
REHEARSAL_TEST_PATHS = "torchhk/nn", "torchhk/signatures", "torchhk/shapes.py", "torchhk/manifold.py"
TEST_SHARDS = {f"tests_{shard}": shard for shard in range(1, SHARD_COUNT + 1)}
GROUPS = {"tests": list(TEST_SHARDS), "tables": list(TABLES)}
DEVICE_INDEPENDENT_TABLE = "gpu_float64"  # holds operation counts, and no times


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    names = [*GROUPS, *TEST_SHARDS, *TABLES]
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(names)} (default: tests tables)")
    parser.add_argument("-k", default="", metavar="WORD", help="run only the jobs whose names contain WORD")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu", help="the output directory")
    parser.add_argument("--timeout", type=float, default=240, help="the maximum seconds to wait for each row of a job")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--rehearse", action="store_true", help="run on the CPU, with small inputs")
    modes.add_argument("--write", action="store_true", help="write the complete tables into docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.parts) - set(names):
        parser.error(f"unknown part {min(unknown_names)!r}; --help lists the parts")
    arguments.parts = [part for name in arguments.parts or GROUPS for part in GROUPS.get(name, [name])]
    if not (arguments.rehearse or torch.cuda.is_available() or arguments.parts == [DEVICE_INDEPENDENT_TABLE]):
        parser.error(f"no CUDA device is available; only --rehearse and {DEVICE_INDEPENDENT_TABLE} run without one")
    job_names = [job_name for name in arguments.parts if name in TABLES for job_name in TABLES[name].jobs]
    if arguments.k and not any(arguments.k in job_name for job_name in job_names):
        parser.error(f"-k {arguments.k!r} matches no job of the selected tables; their jobs are {job_names}")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.rehearse:
        config = BenchmarkConfig("cpu", REHEARSAL_SCALE)
        output_directory = arguments.output / "rehearsal"
        test_paths = REHEARSAL_TEST_PATHS
    else:
        config = BenchmarkConfig("cuda" if torch.cuda.is_available() else "cpu", 1)
        output_directory = arguments.output
        test_paths = ()
    print(f"{describe_machine(config.device)}. Results are stored in {output_directory}", flush=True)

    worker = Worker(config, arguments.timeout)
    failures = []
    try:
        for name in arguments.parts:
            if name in TEST_SHARDS:
                if not run_shard(TEST_SHARDS[name], output_directory / f"{name}.log", test_paths):
                    failures.append(name)
            elif job_names := [job_name for job_name in TABLES[name].jobs if arguments.k in job_name]:
                failures += run_table(worker, name, job_names, output_directory)
                worker.stop(grace_period=10)  # so that a table's first calls cost the same alone and after others
                if arguments.write and (text := load_stored_table(name, output_directory)):
                    write_table(name, text)
    finally:
        worker.stop()
    return f"failed: {', '.join(failures)}" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
