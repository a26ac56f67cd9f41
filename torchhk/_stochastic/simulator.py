"""Simulates batches of Brownian motions on an atlas, and records them at the output times.

`simulate_in_batches` splits the sources into batches of bounded memory. For each, `Simulator.run` splits the time axis
into segments, distributes the walkers over the ranks, and has a `Stepper` advance them through each segment.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._geometry.sources import Sources
from .._util.memory import check_memory
from .._util.progress import track_subtask
from .._util.tensors import compute_cumsum, enumerate_rows, find_nonzero, iterate_blocks, stable_argsort
from .._util.torch_context import use_no_grad_mode
from .atlas.base import Atlas
from .compile_policy import CompilePolicy
from .drift import Drift, DriftStepController
from .ensemble import Ensemble
from .state import Scheme, State, accumulate_potential
from .stepping import Stepper
from .stratification import Replicates
from .time_grid import StoppingTimes, TimeSegment, iterate_time_segments

CARRY_OVER_FRACTION = 0.3  # of the time between two sorts may remain at a sort, and is added to the next interval
BURN_IN_STEPS = 8  # in which walkers that were redrawn uniformly spread over their cells
MIXING_TO_BURN_IN_RATIO = 10  # the burn-in is at least this many times shorter than the mixing time
WORKSPACE_BYTES_PER_WALKER = 250  # its state and the temporaries of a step
MAX_BATCH_ELEMENTS = 2**24  # of the recorded walkers, or of the caller's results, for one batch of sources


class SimulationOptions(NamedTuple):
    """The optional inputs of a simulation from S sources. If they are given, exit times are recorded."""

    source_indices: Tensor  # [S] passed to the drift
    initial_walkers: Ensemble | None = None  # [S, W] the end of an earlier walk, which is continued
    end_times: Tensor | None = None  # [S] if each source has its own output time
    mixing_times: Tensor | None = None  # [S] from this end time on, walkers are uniform on their component
    drift: Drift | None = None

    def select(self, rows: slice) -> "SimulationOptions":
        """Return the options of the sources in `rows`."""
        return SimulationOptions(
            self.source_indices[rows],
            None if self.initial_walkers is None else self.initial_walkers[rows],
            None if self.end_times is None else self.end_times[rows],
            None if self.mixing_times is None else self.mixing_times[rows],
            self.drift,
        )


class Shard:
    """This rank's `rows` of `total_count` walkers, and its `generator`. Unless `distributed`, it has all walkers."""

    def __init__(self, total_count: int, generator: torch.Generator, distributed: bool) -> None:
        self.total_count = total_count
        self.generator = generator
        self.world_size = 1
        self.rows = slice(None)
        if not distributed:
            return
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("distributed=True needs a process group: call torch.distributed.init_process_group")
        rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        device = generator.device
        extremes = torch.tensor([total_count, -total_count], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum() != 0:
            raise RuntimeError(
                "distributed=True needs the same sources and walkers on every rank, but the ranks have between "
                f"{-int(extremes[1]):,} and {int(extremes[0]):,} walkers in total"
            )
        seeds = torch.randint(2**62, (self.world_size,), generator=generator, device=device)
        self.generator = torch.Generator(device).manual_seed(int(seeds[rank]))
        self.rows = slice(rank, None, self.world_size)  # interleaved, which balances the load of each source

    def gather(self, local: Tensor) -> Tensor:
        """Return [T, total_count, ...] values on every rank, from the [T, this rank's walkers, ...] `local` ones."""
        if self.world_size == 1:
            return local
        padded = local.new_zeros(len(local), math.ceil(self.total_count / self.world_size), *local.shape[2:])
        padded[:, : local.shape[1]] = local
        shards = [torch.empty_like(padded) for _ in range(self.world_size)]
        dist.all_gather(shards, padded)
        return torch.stack(shards, 2).flatten(1, 2)[:, : self.total_count]


class _Schedule(NamedTuple):
    """The time axis of one simulation from S sources."""

    times: Sequence[float]  # the output times
    segments: list[TimeSegment]
    duration: float  # the simulated time, without the skipped intervals
    end_times: Tensor | None  # [S] the simulated time of each source, if they differ
    is_mixed: Tensor | None  # [S] whether a source's walkers are redrawn uniformly before the first segment


class Simulator:
    """Simulates Brownian motions on `atlas`.

    Args:
        remaining_time_fraction: A segment ends once the mean remaining time is below this fraction of its duration.
        replicate_count: If it is given and the atlas supports stratification, walker w of a source belongs to the
            replicate w % replicate_count, and only replicates are independent of each other.
    """

    def __init__(self, atlas: Atlas, remaining_time_fraction: float = 0, replicate_count: int | None = None) -> None:
        self.atlas = atlas
        self.remaining_time_fraction = remaining_time_fraction
        self.replicate_count = replicate_count if atlas.supports_stratification else None
        self.device = atlas.domain.points.device
        self.max_burn_in_time = BURN_IN_STEPS / atlas.mean_step_rate
        self.policy = CompilePolicy(atlas)
        self._steppers: dict[Scheme, Stepper] = {}

    def run(
        self,
        sources: Sources,
        times: Sequence[float],
        walker_count: int,
        generator: torch.Generator,
        *,
        mixing_time: float = math.inf,
        total_source_count: int | None = None,
        options: SimulationOptions | None = None,
    ) -> Ensemble:
        """Return [T, S, W] walkers at the output `times`, which may be in any order.

        If `options` has end times, `times` is ignored, and the result is [1, S, W] walkers at those.

        Args:
            mixing_time: After an interval of this length, walkers are uniform on their component.
            total_source_count: The sources of all batches of the caller, which decide whether the step is compiled.
        """
        schedule = self._build_schedule(times, mixing_time, options)
        self._update_compile_policy(schedule, total_source_count or len(sources), walker_count, options)
        with use_no_grad_mode(self.device):
            initial = self._create_initial_walkers(sources, walker_count, generator, options)
            shape = initial.chart.shape
            shard = Shard(len(sources) * walker_count, generator, self.atlas.settings.distributed)
            walker_indices = enumerate_rows(initial.chart.flatten())[shard.rows]
            source_rows = walker_indices // walker_count
            replicate_count = min(self.replicate_count or 1, walker_count)
            replicate_labels = source_rows * replicate_count + walker_indices % walker_count % replicate_count
            reference_chart = initial.chart[:, 0][source_rows]
            initial = initial.map(lambda tensor: tensor.flatten(0, 1)[shard.rows])

            output = initial.map(lambda tensor: tensor.new_empty(len(schedule.times), *tensor.shape))
            for rows in iterate_blocks(len(source_rows), 16, self.device):
                labels = replicate_labels[rows].unique(return_inverse=True)[1]
                replicates = Replicates(labels, reference_chart[rows], walker_count // replicate_count)
                with track_subtask(len(labels) / len(source_rows)):
                    self._simulate_block(
                        initial[rows],
                        output[:, rows],
                        source_rows[rows],
                        replicates,
                        schedule,
                        options,
                        shard.generator,
                    )
            self._move_absorbed_to_boundary(output)
            return output.map(lambda tensor: shard.gather(tensor).unflatten(1, shape))

    # Preparation

    def _build_schedule(
        self, times: Sequence[float], mixing_time: float, options: SimulationOptions | None
    ) -> _Schedule:
        end_times = is_mixed = None
        if options is not None and options.end_times is not None:
            end_times = options.end_times
            if options.mixing_times is not None:
                is_mixed = end_times >= options.mixing_times
                burn_in_times = (options.mixing_times / MIXING_TO_BURN_IN_RATIO).clamp(max=self.max_burn_in_time)
                end_times = torch.where(is_mixed, burn_in_times, end_times)
            times = [float(end_times.max())]
        flat_time = (self.atlas.settings.flat_after or math.inf) * max(*times, 1e-300)
        burn_in_time = min(self.max_burn_in_time, mixing_time / MIXING_TO_BURN_IN_RATIO)
        relocation_time = self.atlas.relocation_time or math.inf
        segments = list(iterate_time_segments(times, relocation_time, flat_time, mixing_time, burn_in_time))
        duration = sum(segment.duration * segment.repeat_count for segment in segments)
        return _Schedule(times, segments, duration, end_times, is_mixed)

    def _update_compile_policy(
        self, schedule: _Schedule, source_count: int, walker_count: int, options: SimulationOptions | None
    ) -> None:
        """Pass the size of the job, with `walker_count` walkers for each source, to the compile policy."""
        end_times = schedule.end_times
        active_fraction = 1 if end_times is None else float(end_times.mean()) / schedule.duration
        # If exit times are recorded, all walkers may be absorbed long before the end.
        certain_duration = 0 if self._records_exit_times(options) else schedule.duration
        self.policy.expect_walk(certain_duration, source_count, walker_count * active_fraction, end_times is not None)

    def _records_exit_times(self, options: SimulationOptions | None) -> bool:
        """Return whether walkers can be absorbed, and the times of that are recorded."""
        problem = self.atlas.problem
        return options is not None and (problem.absorbs or problem.dirichlet_mask is not None)

    def _create_initial_walkers(
        self, sources: Sources, walker_count: int, generator: torch.Generator, options: SimulationOptions | None
    ) -> Ensemble:
        """Return the [S, W] walkers before their first step."""
        if options is not None and options.initial_walkers is not None:
            return options.initial_walkers
        uniforms = torch.rand(len(sources), walker_count, generator=generator, device=self.device, dtype=torch.float32)
        chart, u = self.atlas.locate_sources(sources, uniforms)
        alive = ~self.atlas.is_on_dirichlet_boundary(sources)[:, None].expand_as(uniforms)
        potential_integral = None if self.atlas.problem.potential is None else u.new_zeros(uniforms.shape)
        elapsed_time = torch.zeros_like(uniforms, dtype=torch.float64) if self._records_exit_times(options) else None
        return Ensemble(self.atlas, chart.int(), u, alive, potential_integral, elapsed_time)

    def _create_drift_controller(
        self, schedule: _Schedule, source_rows: Tensor, options: SimulationOptions | None
    ) -> DriftStepController | None:
        if options is None or options.drift is None:
            return None
        if schedule.end_times is None:
            first_time = min(time for time in schedule.times if time)
        else:
            first_time = float(schedule.end_times.min())
        source_indices = options.source_indices[source_rows]
        return DriftStepController(self.atlas, options.drift, source_indices, first_time, max(schedule.times))

    # Conversion between `Ensemble` and `State`

    def _load_state(self, walkers: Ensemble) -> State:
        """Return the state of [W] recorded `walkers`, with no remaining time."""
        remaining_time = torch.where(walkers.alive, 0, -math.inf).double()
        state = self.atlas.create_state(walkers.chart, walkers.u, remaining_time)
        if walkers.potential_integral is not None:
            state.potential_integral[0].copy_(walkers.potential_integral)
        if walkers.elapsed_time is not None:
            state = state._replace(elapsed_time=[walkers.elapsed_time.clone()])
        return state

    def _record_state(self, state: State, output: Ensemble) -> None:
        """Write W walkers into the [W] view `output`."""
        output.chart.copy_(state.chart)
        output.alive.copy_(state.remaining_time > -math.inf)
        output.u.copy_(torch.stack(state.u, 1))
        if output.potential_integral is not None:
            integral, _ = accumulate_potential(state.potential_integral, self.atlas.potential, state.chart, 0, True)
            output.potential_integral.copy_(integral)
        if output.elapsed_time is not None:
            output.elapsed_time.copy_(state.elapsed_time[0])

    def _move_absorbed_to_boundary(self, output: Ensemble) -> None:
        """Project absorbed walkers to the true boundary, in place. They stopped at a facet that is shifted inwards."""
        if self.atlas.problem.absorbs:
            is_absorbed = ~output.alive
            output.u[is_absorbed] = self.atlas.project_to_boundary(output.chart[is_absorbed], output.u[is_absorbed])

    # Time stepping

    def _get_stepper(self, state: State, is_curved: bool) -> Stepper:
        """Return the stepper for walkers with the layout of `state`."""
        scheme = self.atlas.scheme._replace(is_curved=is_curved, has_drift=bool(state.drift))
        if scheme not in self._steppers:
            self._steppers[scheme] = Stepper(self.atlas, scheme, self.policy)
        return self._steppers[scheme]

    def _simulate_block(
        self,
        initial: Ensemble,
        output: Ensemble,
        source_rows: Tensor,
        replicates: Replicates,
        schedule: _Schedule,
        options: SimulationOptions | None,
        generator: torch.Generator,
    ) -> None:
        """Advance [W] `initial` walkers from the [W] `source_rows` through all segments, into the [T, W] `output`."""
        state = self._load_state(initial)
        if schedule.is_mixed is not None and schedule.is_mixed.any():
            mixed_indices = find_nonzero(schedule.is_mixed[source_rows])
            state.index_copy_(mixed_indices, self._resample_uniformly(state.select(mixed_indices), generator))
        end_times = None if schedule.end_times is None else schedule.end_times[source_rows]
        controller = self._create_drift_controller(schedule, source_rows, options)
        if controller is not None:
            state = state._replace(drift=[state.u[0].new_zeros(len(source_rows), self.atlas.domain.points.shape[1])])

        for segment in schedule.segments:
            stepper = self._get_stepper(state, segment.is_curved)
            with track_subtask(segment.duration * segment.repeat_count / (schedule.duration or 1)):
                if segment.mixes:
                    state = self._resample_uniformly(state, generator)
                elif controller is not None or end_times is not None:
                    state = self._advance_in_intervals(stepper, state, segment, end_times, controller, generator)
                elif self.atlas.relocation_time:
                    state = self._advance_with_relocation(stepper, state, segment, generator)
                elif segment.duration > 0:
                    state = self._advance_with_transitions(stepper, state, segment, replicates, generator)
            if segment.output_index is not None:
                self._record_state(state, output[segment.output_index])

    def _advance_with_transitions(
        self, stepper: Stepper, state: State, segment: TimeSegment, replicates: Replicates, generator: torch.Generator
    ) -> State:
        """Simulate a segment on an atlas whose steps change charts.

        The sum of the increments is drawn in advance: once, or after each sort if the walkers are stratified.
        """
        is_stratified = bool(self.replicate_count)
        sort_count = (
            replicates.count_sorts(segment.duration, segment.end_time, self.atlas.mean_step_rate)
            if is_stratified
            else 1
        )
        duration = segment.duration / sort_count
        for sort_index in range(sort_count):
            if is_stratified:
                alive = state.remaining_time > -math.inf
                normals = replicates.draw_normals(self.atlas.cell_ordering, state.chart, alive, generator)
            else:
                shape = len(state.keys), len(state.bridge_endpoint)
                normals = torch.randn(shape, generator=generator, device=self.device, dtype=torch.float32)
            endpoint = [x + math.sqrt(duration) * z for x, z in zip(state.bridge_endpoint, normals.T)]
            state = state._replace(bridge_endpoint=endpoint)
            is_last = sort_index == sort_count - 1
            tolerance = self.remaining_time_fraction * segment.duration if is_last else CARRY_OVER_FRACTION * duration
            with track_subtask(1 / sort_count):
                state = stepper.advance(state, duration, generator, tolerance)
        return self.atlas.complete_transitions(state)

    def _advance_with_relocation(
        self, stepper: Stepper, state: State, segment: TimeSegment, generator: torch.Generator
    ) -> State:
        """Simulate a segment on an atlas that changes charts only by relocation."""
        if segment.duration == self.atlas.relocation_time:
            state = stepper.run_cycles(state, segment.repeat_count, generator)
        else:
            state = stepper.advance(state, segment.duration, generator)
            if segment.relocates:
                state = stepper.relocate(state)
        return state if segment.output_index is None else self.atlas.complete_transitions(state)

    def _advance_in_intervals(
        self,
        stepper: Stepper,
        state: State,
        segment: TimeSegment,
        end_times: Tensor | None,
        controller: DriftStepController | None,
        generator: torch.Generator,
    ) -> State:
        """Simulate a segment in the intervals between evaluations of a drift, if any, up to the [W] `end_times`."""
        if end_times is None:
            end_times = torch.full_like(state.remaining_time, math.inf)
        for later_repeats in reversed(range(segment.repeat_count)):
            stop_time = segment.end_time - later_repeats * segment.duration
            time_to_stop = segment.duration
            while time_to_stop > 0:
                active_indices = find_nonzero(
                    (end_times > stop_time - time_to_stop) & (state.remaining_time > -math.inf)
                )
                if len(active_indices) == 0:
                    break
                time = max(0, stop_time - time_to_stop)
                interval = time_to_stop
                if controller is not None:
                    state, interval = controller.update_drift(state, active_indices, time, time_to_stop)
                time_to_stop -= interval

                durations = (end_times - time).clamp(0, interval)
                shape = len(state.bridge_endpoint), len(end_times)
                normals = torch.randn(shape, generator=generator, device=self.device, dtype=torch.float32)
                endpoint = [x + durations.sqrt().float() * z for x, z in zip(state.bridge_endpoint, normals)]
                state = state._replace(bridge_endpoint=endpoint)
                with track_subtask(interval / segment.duration / segment.repeat_count):
                    state = stepper.advance(state, durations, generator)
                if not self.atlas.relocation_time:
                    state = self.atlas.complete_transitions(state)
            if segment.relocates:
                state = stepper.relocate(state)
        if self.atlas.relocation_time and segment.output_index is not None:
            state = self.atlas.complete_transitions(state)
        return state

    def _resample_uniformly(self, state: State, generator: torch.Generator) -> State:
        """Redraw each walker from the uniform measure of its component, by inverting the cumulative cell volume."""
        labels = self.atlas.get_component_labels()
        order = stable_argsort(labels)
        cumulative_volume = compute_cumsum(self.atlas.volume[order])
        cell_counts = labels.bincount()
        component_ends = cell_counts.cumsum(0)
        components = labels[state.chart]
        first = (component_ends - cell_counts)[components]
        last = component_ends[components] - 1

        shape = len(components), 1 + self.atlas.dim
        uniforms = torch.rand(shape, generator=generator, device=self.device, dtype=torch.float32)
        lower_volume = cumulative_volume[first] - self.atlas.volume[order[first]]
        volume = torch.lerp(lower_volume, cumulative_volume[last], uniforms[:, 0].double())
        chart = order[torch.searchsorted(cumulative_volume, volume).clamp(first, last)]
        u = self.atlas.sample_cells(chart, uniforms[:, 1:])
        resampled = self.atlas.create_state(chart, u, state.remaining_time.clamp(max=0))
        return resampled._replace(keys=state.keys, elapsed_time=state.elapsed_time)


def simulate_in_batches(
    simulator: Simulator,
    sources: Sources,
    times: Sequence[float],
    walker_count: int,
    generator: torch.Generator,
    *,
    stopping_times: Sequence[StoppingTimes] | None = None,
    elements_per_source: int = 0,
    options: SimulationOptions | None = None,
    work_fraction: float = 1,
) -> Iterator[tuple[slice, Ensemble]]:
    """Simulate the sources in batches of bounded memory, and yield the rows of each batch with its [T, S', W] walkers.

    Args:
        stopping_times: One for each source. Consecutive sources with equal stopping times can share a batch.
        elements_per_source: The size of the caller's own arrays for one source, which also limits a batch.
        options: If these have end times, `times` must have one entry, whose value is ignored.
        work_fraction: The part of the current progress task that all the batches make up.
    """
    bytes_per_walker = WORKSPACE_BYTES_PER_WALKER + len(times) * (8 + 4 * simulator.atlas.dim)
    check_memory("the walk", walker_count * bytes_per_walker, generator.device, "use fewer walkers or times")
    if options is not None and options.end_times is not None and stopping_times:
        # End times are per source, so they can include the stopping times, and all sources can share a batch.
        mixing_times, absorption_times = options.end_times.new_tensor(stopping_times).T
        options = options._replace(end_times=options.end_times.minimum(absorption_times), mixing_times=mixing_times)
        stopping_times = None

    elements_per_source = max(walker_count * max(8, len(times)), elements_per_source)
    group_start = 0
    for limits, group in groupby(stopping_times or [StoppingTimes()] * len(sources)):
        group_size = len(list(group))
        clamped_times = [min(time, limits.absorption_time) for time in times]
        for block in iterate_blocks(group_size, elements_per_source, generator.device, MAX_BATCH_ELEMENTS):
            rows = slice(group_start + block.start, group_start + block.stop)
            with track_subtask(work_fraction * (rows.stop - rows.start) / len(sources)):
                ensemble = simulator.run(
                    sources[rows],
                    clamped_times,
                    walker_count,
                    generator,
                    mixing_time=limits.mixing_time,
                    total_source_count=len(sources),
                    options=None if options is None else options.select(rows),
                )
            yield rows, ensemble
            del ensemble  # before the next batch is allocated
        group_start += group_size
