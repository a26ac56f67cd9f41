"""The registry of tables. A table has jobs, and a job is a function from a `BenchmarkConfig` to rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..measuring import measure_call
from .arithmetic import count_float64_operations, use_eager_gpu_algorithms

DEFAULT_COUNTING_SCALE = 0.1  # operations are counted on inputs that are small enough for a CPU


class BenchmarkConfig(NamedTuple):
    device: str
    scale: float  # of the input sizes; 1 in the published tables

    def scale_count(self, full_count):
        return max(1, round(full_count * self.scale))

    def transfer_shape(self, points, faces=None):
        """Return the float32 `points` and the `faces` on the device."""
        return points.to(self.device, torch.float32), None if faces is None else faces.to(self.device)


class Table(NamedTuple):
    header: tuple[str, ...]
    jobs: dict[str, Callable[[BenchmarkConfig], Iterable]]

    def register_job(self, function):
        self.jobs[function.__name__.removeprefix("measure_")] = function
        return function


class TimedJob(NamedTuple):
    """A `call` to time. `summarise` returns the text of the column "found", given the call's result and seconds."""

    label: str
    call: Callable[[], Any]
    summarise: Callable[[Any, float], str] = lambda result, seconds: ""
    target: str = ""


TIMED_HEADER = "job", "first call (s)", "again (s)", "found", "target"
STEPS_HEADER = (
    "charts",
    "sources",
    "eager",
    "compiled",
    "operations a step",
    "bytes a step",
    "GB/s",
    "the card copies (GB/s)",
)
SOLVERS_HEADER = "matrix", "solver", "analysis (s)", "factorising (s)", "1 column (s)", "64 columns (s)", "error"
FLOAT64_HEADER = "job", "operations (billions)", "in float64 (%)", "most of those in"
TABLES = {
    "gpu_steps": Table(STEPS_HEADER, {}),
    "gpu_jobs": Table(TIMED_HEADER, {}),
    "gpu_dense": Table(TIMED_HEADER, {}),
    "gpu_learning": Table(TIMED_HEADER, {}),
    "gpu_sampling": Table(TIMED_HEADER, {}),
    "gpu_features": Table(("feature", "mesh", "cloud"), {}),
    "gpu_solvers": Table(SOLVERS_HEADER, {}),
    "gpu_float64": Table(FLOAT64_HEADER, {}),
}


def register_timed_job(table_name, counting_scale=DEFAULT_COUNTING_SCALE):
    """Return a decorator that registers a function `prepare_<job name>`, from a `BenchmarkConfig` to a `TimedJob`.

    The job gets a row of times in the table `table_name`. Unless `counting_scale` is None, it also gets a row of
    operation counts in "gpu_float64", with inputs of at most that scale.
    """

    def register_job(prepare_job):
        def measure_times(config):
            job = prepare_job(config)
            first_seconds = measure_call(job.call).seconds
            warm_run = measure_call(job.call, 3 if first_seconds < 5 else 1)
            summary = job.summarise(warm_run.result, warm_run.seconds)
            yield job.label, first_seconds, warm_run.seconds, summary, job.target

        def count_operations(config):
            with use_eager_gpu_algorithms():
                job = prepare_job(config._replace(scale=min(config.scale, counting_scale)))
                yield job.label, *count_float64_operations(job.call)

        job_name = prepare_job.__name__.removeprefix("prepare_")
        TABLES[table_name].jobs[job_name] = measure_times
        if counting_scale is not None:
            TABLES["gpu_float64"].jobs[job_name] = count_operations
        return prepare_job

    return register_job


def describe_machine(device):
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'a CPU'}, torch {torch.__version__}"
