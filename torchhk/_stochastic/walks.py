"""Recorded walks: their simulation, their positions in the user's space, and the state from which they continue."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.problem import Problem
from .._geometry.samples import Samples
from .._heat.request import Request, Task, plan_tasks
from .._util.checks import ArrayLike, check_values, convert_to_tensor
from .._util.memory import check_memory
from .._util.progress import track_subtask
from .._util.tensors import gather_rows, iterate_blocks, stable_argsort
from .._util.torch_context import public_entry_point
from .compile_policy import count_as_one_call
from .drift import Drift
from .ensemble import Ensemble
from .methods import FullTimeSimulation
from .planning import DEFAULT_WALKER_COUNTS, plan_continuation
from .simulator import SimulationOptions, Simulator, simulate_in_batches

# Separates random streams, so that one seed can serve for a walk, for its continuations, and for drawing paired times.
SEED_STREAM_STRIDE = 0x9E3779B97F4A7C15
OVERHEAD_BYTES_PER_WALKER = 30  # at each recorded time, besides its position: its chart, coordinates and weight
OVERHEAD_BYTES_PER_TIME = 100  # of the Python objects for each recorded time


# The result


class WalkChunk(NamedTuple):
    """The walkers of S' sources that were simulated together."""

    source_indices: Tensor  # [S']
    walkers: Ensemble  # [T, S', W]
    task: Task  # from which a continuation is planned


@dataclass(frozen=True, eq=False)
class WalkState:
    """The walkers of a `Walk` in chart coordinates, from which it is continued and values are interpolated."""

    problem: Problem  # of the manifold. The walkers may be on a decimation or a refinement of it
    chunks: list[WalkChunk]
    last_time_index: int  # of the latest of the T times
    elapsed_times: Tensor  # [S] at that time, since the start of the first walk
    walk_count: int  # this walk and those that it continues
    positions: Tensor  # of the `Walk` to which this state belongs, which identify it


class _WalkFields(NamedTuple):
    positions: Tensor
    alive: Tensor
    paths: Tensor | None = None
    path_times: Tensor | None = None


class Walk(_WalkFields):
    """W Brownian motions from each of S sources, at T times. `Manifold.walk` and `Manifold.bridge` return one.

    It unpacks as `positions, alive, paths, path_times`. A paired walk has no axis T. On a graph, a position is the
    index of a node, so there is no axis D. A walk can be passed to `Manifold.walk` as its sources, which continues it.
    A copied or loaded walk, or a bridge, has only the results: it cannot be continued, and `read` refuses it.

    Attributes:
        positions: [T, S, W, D] positions at the requested times. An absorbed walker stays on the boundary, also if a
            new walk starts from there.
        alive: [T, S, W] mask that is false once a walker is absorbed.
        paths: [P, S, W, D] positions at `path_times`, or None unless `paths=True` was passed.
        path_times: [P] times from 0 to the last requested one, a typical time step apart, or None.
        weights: [T, S, W] Feynman-Kac weights exp(-∫ V dt) for the potential V, and 0 once a walker is absorbed.
        exit_times: [S, W] times of absorption, and infinity for a walker that is alive at the last time.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> m = Manifold(*shapes.icosphere(1))
        >>> walk = m.walk([0, 1], [0.01, 0.02, 0.03], walkers=5, seed=0)
        >>> tuple(walk.positions.shape), bool(walk.alive.all())
        ((3, 2, 5, 3), True)
    """

    weights: Tensor
    exit_times: Tensor
    _state: WalkState

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the state from copies and pickles, since it refers to the whole atlas."""
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def read(self, values: ArrayLike) -> Tensor:
        """Interpolate values from the manifold's points to the walkers.

        The interpolation is linear in a triangle of a mesh, and constant in a cell of a cloud.

        Args:
            values: [N] or [N, C] values at the points.

        Returns:
            [T, S, W] or [T, S, W, C] values, without the axis T for a paired walk. They are differentiable in `values`.

        Example:
            >>> from torchhk import Manifold, shapes
            >>> m = Manifold(*shapes.icosphere(1))
            >>> walk = m.walk([0], [0.02], walkers=5, seed=0)
            >>> torch.allclose(walk.read(m.points), walk.positions, atol=1e-5)
            True
        """
        interpolated = _interpolate_at_walkers(get_walk_state(self), values).to(self.weights.dtype)
        is_paired = self.alive.ndim == 2
        return interpolated[0] if is_paired else interpolated


def get_walk_state(walk: Walk) -> WalkState:
    """Return the state of `walk`, or raise a `ValueError` if it has only its results."""
    state = vars(walk).get("_state")
    if state is None or state.positions is not walk.positions:
        raise ValueError(
            "this Walk has no chart coordinates for its walkers, since it was copied, loaded or transformed, "
            "or is a bridge: pass its positions as sources instead"
        )
    return state


@public_entry_point
def _interpolate_at_walkers(state: WalkState, values: ArrayLike) -> Tensor:
    """Return the [N] or [N, C] `values` at the walkers, as [T, S, W] or [T, S, W, C] float64."""
    samples = state.problem.domain.samples
    values = check_values(values, len(samples.index), samples.mass_fraction == 0).to(samples.index.device)
    node_values = samples.restrict(values.reshape(len(values), -1))
    chunk_values = []
    for chunk in state.chunks:
        nodes, weights = _compute_interpolation_weights(state.problem, chunk.walkers)
        terms = (gather_rows(node_values, column) * weight[:, None] for column, weight in zip(nodes.T, weights.T))
        total = sum(terms, node_values.new_zeros(()))
        chunk_values.append(total.view(*chunk.walkers.chart.shape, *values.shape[1:]))
    source_order = stable_argsort(torch.cat([chunk.source_indices for chunk in state.chunks]))
    return torch.cat(chunk_values, 1)[:, source_order]


def _compute_interpolation_weights(problem: Problem, walkers: Ensemble) -> tuple[Tensor, Tensor]:
    """Return [B, c] interpolation nodes of `problem`, and their weights, for the B flattened `walkers`.

    Walkers on a decimation or a refinement are located on the given shape, whose nodes hold the values.
    """
    if walkers.atlas.domain is problem.domain:
        return walkers.atlas.compute_interpolation_weights(walkers.chart.flatten(), walkers.u.flatten(0, -2))
    located = problem.locate_points(walkers.compute_positions().flatten(0, -2))
    return located.nodes, located.weights


# The simulation


def simulate_walk(
    root: RootDiscretisation,
    request: Request,
    dtype: torch.dtype,
    generator: torch.Generator,
    drift: Drift | None = None,
    initial_state: WalkState | None = None,
) -> Walk:
    """Return a `Walk` in the user's units, from the sources of `request` or else from `initial_state`."""
    initial_walkers: list[Ensemble | None]
    if initial_state is None:
        walker_count = request.walkers or DEFAULT_WALKER_COUNTS["walk"]
        _check_walk_memory(root.problem, request, walker_count, 1 if request.paired else len(request.times), dtype)
        tasks = list(plan_tasks(root, request))
        initial_walkers = [None] * len(tasks)
        earlier_walk_count = 0
    else:
        tasks = [plan_continuation(chunk.task, request) for chunk in initial_state.chunks]
        initial_walkers = [chunk.walkers[initial_state.last_time_index] for chunk in initial_state.chunks]
        earlier_walk_count = initial_state.walk_count
    stream_index = 2 * earlier_walk_count + request.paired
    if stream_index:
        generator.manual_seed((generator.initial_seed() + SEED_STREAM_STRIDE * stream_index) % 2**64)

    methods = [cast(FullTimeSimulation, task.method) for task in tasks]
    path_rate = max(method.atlas.mean_step_rate for method in methods) if request.paths else None
    recorder = _WalkRecorder(root.problem, request, methods[0].walker_count, path_rate, dtype, initial_state)
    source_count = len(request.sources)
    with count_as_one_call(source_count):
        for task, method, walkers in zip(tasks, methods, initial_walkers):
            end_times = request.times[task.source_indices] if request.paired else None
            batches = simulate_in_batches(
                Simulator(method.atlas),
                task.sources,
                recorder.times.tolist(),
                method.walker_count,
                generator,
                stopping_times=method.stopping_times,
                options=SimulationOptions(task.source_indices, walkers, end_times, drift=drift),
            )
            with track_subtask(len(task.source_indices) / source_count):
                recorder.record_task(task, batches)
    return recorder.build_walk(root.units.time)


def _check_walk_memory(
    problem: Problem, request: Request, walker_count: int, time_count: int, dtype: torch.dtype
) -> None:
    """Raise MemoryError if `walker_count` walkers from each source cannot be recorded at `time_count` times."""
    bytes_per_walker = problem.domain.points.shape[1] * dtype.itemsize + OVERHEAD_BYTES_PER_WALKER
    bytes_per_time = len(request.sources) * walker_count * bytes_per_walker + OVERHEAD_BYTES_PER_TIME
    remedy = "use fewer walkers, sources or times, or no paths"
    check_memory("the walk", time_count * bytes_per_time, request.times.device, remedy)


class _WalkRecorder:
    """Collects batches of walkers into the arrays of a `Walk`.

    Attributes:
        times: The output times of the simulation: the T requested ones, followed by `path_rate` per unit time for the
            paths. A paired walk has T = 1, and here only the longest of its times.
        elapsed_times: [T, S] the requested times of each source, since the start of the first walk.
    """

    def __init__(
        self,
        problem: Problem,
        request: Request,
        walker_count: int,
        path_rate: float | None,
        dtype: torch.dtype,
        initial_state: WalkState | None,
    ) -> None:
        self.problem = problem
        self.dtype = dtype
        self.is_paired = request.paired
        self.walk_count = 1 if initial_state is None else initial_state.walk_count + 1
        self.chunks: list[WalkChunk] = []

        times = request.times
        source_count = len(request.sources)
        start_times = times.new_zeros(source_count) if initial_state is None else initial_state.elapsed_times
        if request.paired:
            self.elapsed_times = start_times + times[None]
            times = times.max()[None]
        else:
            self.elapsed_times = start_times + times[:, None]
        self.requested_time_count = len(times)
        self.last_time_index = int(times.argmax())

        max_time = float(times.max())
        # The factor keeps rounding from adding a time where `max_time` is a whole number of steps.
        path_time_count = math.ceil(max_time * path_rate * (1 - 1e-6)) + 1 if path_rate else 0
        ambient_dim = problem.domain.points.shape[1]
        _check_walk_memory(problem, request, walker_count, len(times) + path_time_count, dtype)
        path_times = torch.linspace(0, max_time, path_time_count, dtype=times.dtype, device=times.device)
        self.times = torch.cat([times, path_times])

        if ambient_dim:
            self.positions = times.new_empty(len(self.times), source_count, walker_count, ambient_dim, dtype=dtype)
        else:
            self.positions = times.new_empty(len(self.times), source_count, walker_count, dtype=torch.long)
        self.weights = times.new_empty(len(times), source_count, walker_count, dtype=dtype)
        self.alive = torch.empty_like(self.weights, dtype=torch.bool)
        self.exit_times = times.new_full((source_count, walker_count), math.inf)

    @property
    def has_paths(self) -> bool:
        return len(self.times) > self.requested_time_count

    def record_task(self, task: Task, batches: Iterable[tuple[slice, Ensemble]]) -> None:
        """Record `batches`, each of which has rows of the sources of `task` and their walkers at all output times."""
        for rows, ensemble in batches:
            source_indices = task.source_indices[rows]
            # The clone lets the chart coordinates of the paths be freed.
            walkers = ensemble[: self.requested_time_count].map(torch.clone) if self.has_paths else ensemble
            self.alive[:, source_indices] = walkers.alive
            self.weights[:, source_indices] = walkers.weights.to(self.dtype)
            self._record_exit_times(source_indices, walkers)
            self._record_positions(source_indices, ensemble)
            self.chunks.append(WalkChunk(source_indices, walkers, task[rows]))

    def _record_exit_times(self, source_indices: Tensor, walkers: Ensemble) -> None:
        if walkers.elapsed_time is None:
            return
        # Rounding must not put an exit after a time at which the walker is already absorbed. The clamp is in place, so
        # that a continuation reports the same exit times.
        max_exit_times = torch.where(walkers.alive, math.inf, self.elapsed_times[:, source_indices, None]).amin(0)
        walkers.elapsed_time.clamp_(max=max_exit_times)
        last = self.last_time_index
        self.exit_times[source_indices] = torch.where(walkers.alive[last], math.inf, walkers.elapsed_time[last])

    def _record_positions(self, source_indices: Tensor, ensemble: Ensemble) -> None:
        if not ensemble.atlas.domain.points.shape[1]:
            self.positions[:, source_indices] = ensemble.chart.long()
            return
        samples = self.problem.domain.samples
        elements_per_time = len(source_indices) * self.positions[0, 0].numel()
        for time_block in iterate_blocks(len(self.times), elements_per_time, source_indices.device):
            positions = ensemble[time_block].compute_positions() * samples.scale + samples.centre
            self.positions[time_block, source_indices] = positions.to(self.dtype)

    def build_walk(self, time_unit: float) -> Walk:
        """Return the recorded `Walk`, with its times multiplied by `time_unit`."""
        paths = path_times = None
        if self.has_paths:
            paths = self.positions[self.requested_time_count :]
            path_times = (self.times[self.requested_time_count :] * time_unit).to(self.dtype)
        requested = 0 if self.is_paired else slice(self.requested_time_count)
        walk = Walk(self.positions[requested], self.alive[requested], paths, path_times)
        walk.weights = self.weights[requested]
        walk.exit_times = (self.exit_times * time_unit).to(self.dtype)
        last = self.last_time_index
        walk._state = WalkState(
            self.problem, self.chunks, last, self.elapsed_times[last], self.walk_count, walk.positions
        )
        return walk


def wrap_user_drift(
    function: Callable[[Tensor, Tensor], ArrayLike], samples: Samples, elapsed_times: Tensor, dtype: torch.dtype
) -> Drift:
    """Return the `Drift`, in normalised units, of `function(positions [B, D], times [B])` in the user's units.

    The function runs in the caller's grad mode, so that it can differentiate a potential.

    Args:
        elapsed_times: [S] the times for which the walkers of each source have already been simulated.
        dtype: Of the function's arguments. A module receives the dtype of its parameters instead.
    """
    if not callable(function):
        raise TypeError(f"drift must be a function of positions [B, D] and times [B], got {type(function).__name__}")
    if isinstance(function, torch.nn.Module):
        dtype = next((parameter.dtype for parameter in function.parameters() if parameter.is_floating_point()), dtype)
    is_grad_enabled = torch.is_grad_enabled()

    def compute_drift(positions: Tensor, source_indices: Tensor, time: float) -> Tensor:
        user_positions = positions * samples.scale + samples.centre
        user_times = (elapsed_times[source_indices] + time) * samples.scale**2
        with torch.set_grad_enabled(is_grad_enabled):
            vectors = function(user_positions.to(dtype, copy=True), user_times.to(dtype))
            vectors = convert_to_tensor("the result of drift", vectors)
        if vectors.shape != positions.shape:
            raise ValueError(
                f"drift must return a vector for each position, {list(positions.shape)}, got {list(vectors.shape)}"
            )
        vectors = vectors.detach().to(positions)
        nonfinite_indices = (~vectors.isfinite()).nonzero()
        if len(nonfinite_indices):
            row = nonfinite_indices[0, 0]
            raise ValueError(
                f"drift must be finite, but is {vectors[row].tolist()} at {user_positions[row].tolist()} "
                f"and the time {float(user_times[row]):g}"
            )
        return vectors * samples.scale

    return Drift(compute_drift)
