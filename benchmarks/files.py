"""Checks the default calls on arbitrary files: `python -m benchmarks.files FILE...`."""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import torchhk

from .measuring import compute_l1_error, sample_indices

RELATIVE_TIME = 0.004  # of the kernel rows, in units of the area
MAX_L1_DIFFERENCE = 0.05  # between the rows of the two methods
TIMEOUT = 120  # seconds for each file


def check_file(path):
    """Return a status and its details, from three kernel rows by two methods, `hks` and `spectrum`."""
    try:
        manifold = torchhk.load(path)
        candidates = manifold.mass.nonzero()[:, 0]
    except ValueError as error:
        return "refused", str(error)
    sources = candidates[sample_indices(len(candidates), 3)]
    times = RELATIVE_TIME * manifold.time_unit
    auto_rows, walk_rows = (manifold.heat_kernel(sources, times, method=method, seed=0) for method in ("auto", "walk"))
    # Where a mesh is too coarse to resolve a row, the sum over its vertices is not 1.
    total_heat = (auto_rows @ manifold.mass).clamp(min=1)
    difference = float((compute_l1_error(auto_rows, walk_rows, manifold.mass) / total_heat).max())
    signature = manifold.hks()
    eigenvalues = manifold.spectrum(min(32, manifold.rank)).values
    component_count = int(manifold.components.max()) + 1
    details = f"{len(manifold):,} points, d = {manifold.dim}, {component_count} components, L1 {difference:.3f}"
    if not (signature.isfinite().all() and (signature > 0).all() and eigenvalues.isfinite().all()):
        return "crashed", f"{details}, hks is not finite and positive, or an eigenvalue is not finite"
    return "agrees" if difference <= MAX_L1_DIFFERENCE else "disagrees", details


def send_status(path, connection):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    try:
        connection.send(check_file(path))
    except Exception as error:
        connection.send(("crashed", repr(error)))


def check_in_subprocess(path):
    """Print and return the status of `path`. A crash or a timeout does not affect the other files."""
    context = multiprocessing.get_context("forkserver")
    start = time.perf_counter()
    context.set_forkserver_preload(["torchhk", "scipy.sparse", "scipy.spatial"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_status, args=(path, sender))
    process.start()
    sender.close()
    try:
        status, details = receiver.recv() if receiver.poll(TIMEOUT) else ("timed out", "")
    except EOFError:
        status, details = "crashed", "the process exited without a result"
    process.kill()
    print(f"{path.name}: {status}, {time.perf_counter() - start:.1f} s. {details}", flush=True)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--processes", type=int, default=2, help="the number of single-threaded processes")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.processes) as pool:
        statuses = list(pool.map(check_in_subprocess, arguments.files))
    print(*(f"{statuses.count(status)} {status}" for status in sorted(set(statuses))), sep=", ")


if __name__ == "__main__":
    main()
