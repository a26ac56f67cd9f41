"""Runs jobs in a subprocess, because a CUDA error leaves its process unusable. Each row is stored as it arrives."""

import multiprocessing
import re
import sys
import traceback

import torch

from torchhk._util.storage import write_atomically

from ..measuring import format_cell, format_table, load_libraries
from . import jobs, solvers, steps  # noqa: F401, importing them registers their jobs
from .tables import TABLES

FAILURE_PREFIX = "failed: "


def serve_jobs(connection, config):
    """Run each requested job until the `connection` closes.

    The response is a list of cells for each row, and then None on success or an error message on failure.
    """
    load_libraries(config.device)
    while True:
        try:
            table_name, job_name = connection.recv()
        except EOFError:
            return
        try:
            for row in TABLES[table_name].jobs[job_name](config):
                connection.send([format_cell(value) for value in row])
        except Exception as error:
            traceback.print_exc()
            connection.send(f"{type(error).__name__}: {error}")
            return
        torch.cuda.empty_cache()
        connection.send(None)


class Worker:
    """A subprocess that starts on demand. It is stopped if a job fails, or yields no row for `timeout` seconds."""

    def __init__(self, config, timeout, entry_point=serve_jobs):
        self.config = config
        self.timeout = timeout
        self.entry_point = entry_point
        self.process = None

    def run_job(self, table_name, job_name):
        """Yield the rows of a job. If it fails, the last row holds the error message."""
        if self.process is None:
            self._start_process()
        try:
            self.connection.send((table_name, job_name))
            while isinstance(response := self._receive_response(), list):
                yield response
        except (EOFError, ConnectionError):
            response = "the worker process exited"
        if response is not None:
            self.stop()
            message = FAILURE_PREFIX + response.partition("\n")[0].replace("|", "/")
            empty_cells = [""] * (len(TABLES[table_name].header) - 2)
            yield [job_name, message, *empty_cells]

    def stop(self, grace_period=0):
        """Kill the process, unless it exits and cleans up within `grace_period` seconds, as an idle one does."""
        if self.process is not None:
            self.connection.close()
            self.process.join(grace_period)
            self.process.kill()
            self.process.join()
            self.process = None

    def _start_process(self):
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=self.entry_point, args=(child_connection, self.config))
        self.process.start()
        child_connection.close()

    def _receive_response(self):
        if not self.connection.poll(self.timeout):
            return f"no result within the timeout of {self.timeout} s"
        return self.connection.recv()


def _get_result_path(output_directory, table_name, job_name):
    return output_directory / table_name / (re.sub(r"\W+", "_", job_name) + ".md")


def run_table(worker, table_name, job_names, output_directory):
    """Print the rows of the jobs, store them in one file for each job, and return the names of the failed jobs."""
    (output_directory / table_name).mkdir(parents=True, exist_ok=True)
    print(f"\n{table_name}\n\n{format_table([TABLES[table_name].header])}", flush=True)
    failures = []
    for job_name in job_names:
        lines = []
        for row in worker.run_job(table_name, job_name):
            lines.append(f"| {' | '.join(row)} |\n")
            with write_atomically(_get_result_path(output_directory, table_name, job_name)) as file:
                file.write("".join(lines).encode())
            sys.stdout.write(lines[-1])
            sys.stdout.flush()
            if row[1].startswith(FAILURE_PREFIX):
                failures.append(f"{table_name}: {job_name}")
    return failures


def load_stored_table(table_name, output_directory):
    """Return the Markdown table of this run and earlier ones, or None if a job is missing or has failed."""
    table = TABLES[table_name]
    paths = [_get_result_path(output_directory, table_name, job_name) for job_name in table.jobs]
    if not all(path.exists() for path in paths):
        return None
    rows = "".join(path.read_text("utf-8") for path in paths)
    if f"| {FAILURE_PREFIX}" in rows:
        return None
    return f"{format_table([table.header])}\n{rows}".rstrip()
