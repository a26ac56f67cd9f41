"""Runs the step function of an atlas, eagerly or compiled, until the walkers have no remaining time.

Each walker has its own clock, because time steps are local. Reading the clocks synchronises with the device, so
launches are issued in bursts between two readings, and finished walkers are removed from the batch.

A launch is one step. On an atlas that changes charts only by relocation it is a round: several steps and a relocation.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.cloud.chart_metric import dot
from .._util.compiler import compile_function
from .._util.progress import report_progress, track_subtask
from .._util.tensors import enumerate_rows, find_nonzero
from .atlas.base import Atlas
from .compile_policy import CompilePolicy
from .cuda_graph import Loop
from .rng import draw_step_seeds
from .state import Launch, Scheme, State

MAX_STEPS_PER_ROUND = 8  # a walker beyond the reach of its chart waits at most this long for its relocation
TIME_ROUNDING = 1e-6  # time steps are float32, so a smaller fraction of a time is rounding error

MAX_LAUNCHES_PER_INCREMENT = 10_000  # an increment may cross many facets, or wait for a change of chart
COMPILED_GRAPH_LENGTH = 32  # steps in one CUDA graph
EAGER_GRAPH_LENGTH = 8  # fewer, because an eager step is many kernels
MAX_ROUNDS_PER_DRAW = 128  # bounds the memory of the seeds, and the time between progress reports
STRICT_TOLERANCE_FRACTION = 0.01  # of the duration: under this tolerance, nearly all walkers must finish


class BatchLimits(NamedTuple):
    """When to read the clocks, and when to remove finished walkers from the batch."""

    min_compacted_size: int  # a smaller batch is no faster, so one of this size is not compacted
    max_active_fraction: float  # a batch is compacted once at most this fraction of it is active
    max_burst: int  # launches between two readings of the clocks


CPU_LIMITS = BatchLimits(min_compacted_size=64, max_active_fraction=0.8, max_burst=64)
GPU_LIMITS = BatchLimits(min_compacted_size=2**17, max_active_fraction=0.5, max_burst=1024)


class RemainingWork(NamedTuple):
    """One reading of the clocks of W walkers."""

    is_active: Tensor  # [W]
    active_count: float
    total_time: float  # summed over the walkers
    total_steps: float  # the expected number, summed over the walkers


def _run_round(
    step: Launch, relocate: Callable[[State, bool], State], added_time: float, state: State, seeds: Tensor
) -> State:
    """Take one step for each row of `seeds`. Then relocate all walkers if `added_time` > 0, else those out of reach."""
    state = state._replace(remaining_time=state.remaining_time + added_time)
    for step_seeds in seeds:
        state = step(state, step_seeds)
    return relocate(state, added_time > 0)


class Launches:
    """The eager or the compiled functions that move walkers with the layout of `state`.

    `advance` runs one launch for each row of its seeds. An atlas with a relocation time also has `relocate`, and
    `cycle`, whose launches each add that time to the clocks and end with the relocation of all walkers.
    """

    def __init__(self, atlas: Atlas, scheme: Scheme, state: State, compiled: bool) -> None:
        step_function, tables = atlas.get_step_function(scheme)
        step: Launch = partial(step_function, *tables)
        if compiled:
            example_seeds = state.keys  # have the same layout
            step = compile_function(step_function, tables, (state, example_seeds), atlas.show_progress)
        if atlas.relocation_time:
            self.relocate = atlas.build_relocator(state, compiled)
            graph_length = None if atlas.relocation_synchronises else 1
            self.advance = Loop(partial(_run_round, step, self.relocate, 0), graph_length)
            self.cycle = Loop(partial(_run_round, step, self.relocate, atlas.relocation_time), graph_length)
        else:
            self.advance = Loop(step, COMPILED_GRAPH_LENGTH if compiled else EAGER_GRAPH_LENGTH)


class Stepper:
    """Advances walkers on one atlas with one scheme."""

    def __init__(self, atlas: Atlas, scheme: Scheme, policy: CompilePolicy) -> None:
        self.atlas = atlas
        self.scheme = scheme
        self.policy = policy
        self.relocation_time = atlas.relocation_time
        self.limits = CPU_LIMITS if atlas.time_step.is_cpu else GPU_LIMITS
        self.steps_per_launch = 1
        self.seed_shape: tuple[int, ...] = (scheme.count_seeds(atlas.dim),)  # of one launch
        if self.relocation_time:
            steps_per_cycle = self.relocation_time / (atlas.fixed_step or self.relocation_time) * (1 - TIME_ROUNDING)
            round_length = min(MAX_STEPS_PER_ROUND, steps_per_cycle, 2 * atlas.steps_within_reach)
            self.steps_per_launch = max(1, math.ceil(round_length))
            self.seed_shape = (self.steps_per_launch, *self.seed_shape)
        self._launches: dict[bool, Launches] = {}

    def get_launches(self, state: State, launch_count: int = 0) -> Launches:
        """Return the functions with which the policy has `state` take its next `launch_count` launches."""
        self.policy.count_steps(launch_count * self.steps_per_launch, len(state.chart))
        compiled = self.policy.should_compile
        if compiled not in self._launches:
            self._launches[compiled] = Launches(self.atlas, self.scheme, state, compiled)
        return self._launches[compiled]

    def relocate(self, state: State) -> State:
        """Move all walkers to the charts at their positions."""
        return self.get_launches(state).relocate(state, True)

    def run_cycles(self, state: State, cycle_count: int, generator: torch.Generator) -> State:
        """Advance by the relocation time and then relocate, `cycle_count` times."""
        interval = self.relocation_time or 0
        round_duration = self.steps_per_launch * (self.atlas.fixed_step or 0)
        if cycle_count == 1 or round_duration < interval * (1 - TIME_ROUNDING):
            for _ in range(cycle_count):
                with track_subtask(1 / cycle_count):
                    state = self.relocate(self.advance(state, interval, generator))
            return state
        # One round reaches the next relocation, so no clock is read. Walkers that had to wait catch up afterwards.
        for start in range(0, cycle_count, MAX_ROUNDS_PER_DRAW):
            round_count = min(MAX_ROUNDS_PER_DRAW, cycle_count - start)
            seeds = draw_step_seeds(round_count, *self.seed_shape, generator=generator)
            state = self.get_launches(state, round_count).cycle(state, seeds)
            report_progress(round_count / cycle_count)
        return self.relocate(self.advance(state, 0, generator))

    def advance(
        self, state: State, duration: float | Tensor, generator: torch.Generator, remaining_time_tolerance: float = 0
    ) -> State:
        """Advance `state` by `duration` (a float, or [W] per walker).

        Stop when all walkers have finished, or when the mean remaining time is below `remaining_time_tolerance`.
        """
        walker_count = len(state.chart)
        state = state._replace(remaining_time=state.remaining_time + duration)
        mean_duration = float(duration.mean()) if isinstance(duration, Tensor) else duration
        negligible_time = self._compute_negligible_time(duration)
        is_strict = remaining_time_tolerance <= STRICT_TOLERANCE_FRACTION * mean_duration

        batch = state  # the walkers that are still launched
        batch_indices = enumerate_rows(state.chart)
        mean_remaining_time = mean_duration
        launch_count = 0
        max_launch_count = 1.0
        while launch_count < max_launch_count:
            work = self._measure_remaining_work(batch, negligible_time)
            if launch_count == 0:
                max_launch_count = MAX_LAUNCHES_PER_INCREMENT * (1 + work.total_time / self.atlas.min_time_step)
            previous_remaining_time = mean_remaining_time
            mean_remaining_time = work.total_time / walker_count
            report_progress((previous_remaining_time - mean_remaining_time) / (mean_duration or math.inf))

            is_finished = work.active_count == 0 or (
                launch_count > 0 and mean_remaining_time < remaining_time_tolerance
            )
            if is_finished or self._should_compact(work):
                state = batch if len(batch_indices) == walker_count else state.index_copy_(batch_indices, batch)
                if is_finished:
                    return state
                work.is_active[:2] = True  # a batch of one walker would be compiled again
                batch_indices = batch_indices[work.is_active]
                batch = batch.select(find_nonzero(work.is_active))

            burst = self._choose_burst(work, launch_count, is_strict)
            launches = self.get_launches(batch, burst)
            batch = launches.advance(batch, draw_step_seeds(burst, *self.seed_shape, generator=generator))
            launch_count += burst
        raise RuntimeError(f"walkers had not finished after {launch_count:,} launches, which is a bug in torchhk")

    def _compute_negligible_time(self, duration: float | Tensor) -> float:
        """Return the remaining time below which a walker has finished, given the smallest positive `duration`."""
        if isinstance(duration, Tensor):
            duration = float(duration.masked_fill(duration == 0, math.inf).min())
        return max(TIME_ROUNDING * min(duration or math.inf, 1 / self.atlas.mean_step_rate), 1e-36)

    def _measure_remaining_work(self, state: State, negligible_time: float) -> RemainingWork:
        """Read the clocks with one synchronisation. A remaining increment ΔB counts as the time |ΔB|² / d."""
        remaining_time = state.remaining_time.clamp(min=0)
        is_active = remaining_time > negligible_time
        if state.remaining_increment:
            squared_increment = dot(state.remaining_increment, state.remaining_increment)
            remaining_time = remaining_time + squared_increment / len(state.u)
            is_active = is_active | (squared_increment > 0)
        total_steps = (remaining_time * self.atlas.cell_step_rates.index_select(0, state.chart)).sum()
        return RemainingWork(is_active, *torch.stack([is_active.sum(), remaining_time.sum(), total_steps]).tolist())

    def _should_compact(self, work: RemainingWork) -> bool:
        """Return whether removing the finished walkers from the batch saves time."""
        batch_size = len(work.is_active)
        is_sparse = work.active_count <= self.limits.max_active_fraction * batch_size
        return is_sparse and batch_size > self.limits.min_compacted_size

    def _choose_burst(self, work: RemainingWork, launch_count: int, is_strict: bool) -> int:
        """Return the number of launches until the next reading of the clocks, after `launch_count` earlier ones."""
        expected_launches = work.total_steps / work.active_count
        if self.relocation_time:
            expected_launches /= self.steps_per_launch
        elif is_strict:  # nearly all walkers must finish, so read the clocks again halfway
            expected_launches /= 2
        burst = max(1, math.ceil(min(self.limits.max_burst, expected_launches - 1e-4)))
        replays_steps = not (self.atlas.time_step.is_cpu or self.relocation_time)
        if replays_steps and launch_count + burst > COMPILED_GRAPH_LENGTH:  # round up to whole CUDA graphs
            burst = COMPILED_GRAPH_LENGTH * math.ceil(burst / COMPILED_GRAPH_LENGTH)
        return burst
