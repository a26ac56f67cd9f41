"""Shared helpers: time and memory measurement, input shapes, error metrics and Markdown tables."""

import ctypes
import gc
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import torchhk
from torchhk._util.storage import write_atomically

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = Path(os.environ.get("TORCHHK_DATA", ROOT.parent / "shared" / "data"))
MEMORY_POLL_INTERVAL = 0.02  # seconds


class Measurement(NamedTuple):
    result: Any
    seconds: float
    megabytes: float  # peak resident memory


def load_libraries(device="cpu"):
    """Run a small computation, so that the first measurement does not include lazy imports."""
    torchhk.Manifold(torchhk.shapes.sphere(2000).to(device)).hks()


def wait_for_gpu():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _measure_once(function):
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide the peak
    process = psutil.Process()
    finished = threading.Event()
    resident_sizes = [process.memory_info().rss]

    def poll_memory():
        while not finished.wait(MEMORY_POLL_INTERVAL):
            resident_sizes.append(process.memory_info().rss)

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        wait_for_gpu()
        start = time.perf_counter()
        result = function()
        wait_for_gpu()
        seconds = time.perf_counter() - start
    finally:
        finished.set()
    peak_size = max(*resident_sizes, process.memory_info().rss)
    return Measurement(result, seconds, (peak_size - resident_sizes[0]) / 1e6)


def measure_call(function, repeat_count=1):
    """Return the fastest of `repeat_count` calls of `function`, with the largest increase in resident memory."""
    runs = [_measure_once(function) for _ in range(repeat_count)]
    fastest = min(runs, key=lambda run: run.seconds)
    return fastest._replace(megabytes=max(run.megabytes for run in runs))


def measure_in_subprocess(setup, *statements):
    """Run the source code `setup`, and then time the `statements`, in a new interpreter. Requires Linux.

    The measurement's `result` lists the seconds of each statement, and its `megabytes` are of the whole process.
    """
    lines = ["import re, time, torch", setup, "seconds = []"]
    for statement in statements:
        lines += ["start = time.perf_counter()", statement, "seconds.append(time.perf_counter() - start)"]
    lines.append("print(*seconds, re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])")
    command = [sys.executable, "-c", "\n".join(lines)]
    process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    *seconds, kilobytes = map(float, process.stdout.splitlines()[-1].split())
    return Measurement(seconds, sum(seconds), kilobytes * 1024 / 1e6)


def load_shape(name, subdivisions=0):
    """Return the points and faces of a mesh of the data directory, without its unreferenced vertices."""
    directory = DATA_DIRECTORY / "shapes"
    path = next(directory.glob(f"{name}.*"), None)
    if path is None:
        raise FileNotFoundError(f"no shape {name!r} in {directory}; set TORCHHK_DATA to the data directory")
    points, faces = torchhk.read(path)
    referenced, faces = faces.unique(return_inverse=True)
    points = points[referenced]
    for _ in range(subdivisions):
        points, faces = torchhk.shapes.subdivide(points, faces)
    return points, faces


def generate_meshes(*names):
    """Yield the name, points and faces of these meshes, or of those in the directory TORCHHK_SHAPES if it is set."""
    if directory := os.environ.get("TORCHHK_SHAPES"):
        for path in sorted(Path(directory).iterdir()):
            points, faces = torchhk.read(path)
            referenced, faces = faces.unique(return_inverse=True)
            yield path.stem, points[referenced].double(), faces
    else:
        yield from ((name, *load_shape(name)) for name in names)


def compute_face_areas(points, faces):
    a, b, c = points[faces].unbind(1)
    return torch.linalg.cross(b - a, c - a).norm(dim=1) / 2


def sample_surface(points, faces, sample_count):
    """Return [sample_count, 3] uniformly random points on a mesh, with a fixed seed."""
    return sample_surface_with_normals(points, faces, sample_count)[0]


def sample_surface_with_normals(points, faces, sample_count):
    """Return the points of `sample_surface`, and the unit normals of their faces."""
    generator = torch.Generator().manual_seed(0)
    areas = compute_face_areas(points, faces)
    face_indices = torch.multinomial(areas, sample_count, replacement=True, generator=generator)
    # Normalised exponential variates are uniform barycentric coordinates.
    weights = -torch.rand(sample_count, 3, generator=generator).clamp(min=1e-9).log()
    corners = points[faces[face_indices]].unbind(1)
    samples = sum(corner * (weight / weights.sum(1))[:, None] for corner, weight in zip(corners, weights.T))
    normals = torch.linalg.cross(corners[1] - corners[0], corners[2] - corners[0])
    return samples, torch.nn.functional.normalize(normals, dim=1)


def sample_indices(population_size, sample_count):
    """Return up to `sample_count` distinct random indices below `population_size`, with a fixed seed."""
    return torch.randperm(population_size, generator=torch.Generator().manual_seed(1))[:sample_count]


def sample_uniform(*size, seed):
    """Return a float64 tensor of the given `size`, uniformly random in [0, 1)."""
    return torch.rand(*size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def compute_l1_error(rows, expected, mass):
    """Return the [...] L1 errors of [..., N] `rows`, weighted by the [N] `mass`."""
    rows, expected, mass = (torch.as_tensor(array).cpu().double() for array in (rows, expected, mass))
    return (rows - expected).abs() @ mass


def compute_rms_error(values, expected):
    """Return the root mean square over the first axis of the relative error, in per cent."""
    return 100 * (values.cpu() / expected.cpu() - 1).square().mean(0).sqrt()


def format_cell(value):
    """Return the text of a table cell. The items of a sequence are separated by slashes."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return " / ".join(map(format_cell, value))
    if isinstance(value, float):
        if abs(value) >= 100:
            return f"{value:,.0f}"
        return f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def format_table(rows):
    """Return a Markdown table whose header is the first of `rows`."""
    header, *lines = ("| " + " | ".join(map(format_cell, row)) + " |" for row in rows)
    column_count = header.count(" | ") + 1
    return "\n".join([header, "|" + "---|" * column_count, *lines])


def write_table(name, text):
    """Replace the table under the marker `name` in docs/benchmarks.md with `text`."""
    path = ROOT / "docs" / "benchmarks.md"
    page = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", lambda match: f"{match[1]}{text}\n", path.read_text("utf-8"))
    with write_atomically(path) as file:
        file.write(page.encode())
