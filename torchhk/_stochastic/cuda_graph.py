"""Repeats a launch many times. On CUDA, a sequence of launches is captured once as a graph, and replayed."""

import threading

import torch
from torch import Tensor

from .state import Launch, State

MAX_CAPTURED_WALKERS = 2**22  # above this, launching is a small part of a step
# A capture costs as much as two runs of its launches, so it waits until this many times their number were requested.
MIN_REPLAY_COUNT = 4

_thread_state = threading.local()


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Loop:
    """Applies `launch` once for each row of seeds. Replaying changes the speed, and not one bit of the result.

    A graph holds `graph_length` launches. That must be None if `launch` reads device values on the host, which is an
    error during a capture.
    """

    def __init__(self, launch: Launch, graph_length: int | None) -> None:
        self.launch, self.graph_length = launch, graph_length
        self._walker_count = 0
        self._launch_count = 0  # requested for batches of this `_walker_count`
        self._graph: CapturedGraph | None = None

    def __call__(self, state: State, seeds: Tensor) -> State:
        if self.graph_length and supports_graphs(seeds.device) and len(state.chart) <= MAX_CAPTURED_WALKERS:
            state, seeds = self._replay(state, seeds, self.graph_length)
        for row in seeds:
            state = self.launch(state, row)
        return state

    def _replay(self, state: State, seeds: Tensor, graph_length: int) -> tuple[State, Tensor]:
        """Take as many of the launches as fill whole graphs. Return the walkers, and the seeds that remain."""
        if len(state.chart) != self._walker_count:
            self._walker_count, self._launch_count, self._graph = len(state.chart), 0, None
        self._launch_count += len(seeds)
        if self._graph is None and self._launch_count > MIN_REPLAY_COUNT * graph_length and len(seeds) > graph_length:
            state, seeds = self.launch(state, seeds[0]), seeds[1:]  # kernels must have run before they are captured
            self._graph = CapturedGraph(self.launch, state, seeds[:graph_length])
        replayed_count = len(seeds) - len(seeds) % graph_length
        if self._graph is None or not replayed_count:
            return state, seeds
        return self._graph.replay(state, seeds[:replayed_count]), seeds[replayed_count:]


class CapturedGraph:
    """A CUDA graph that advances its own copy of the walkers, with its own copy of the seeds."""

    def __init__(self, launch: Launch, state: State, seeds: Tensor) -> None:
        self.state, self.seeds = state.clone(), seeds.clone()
        self.graph = torch.cuda.CUDAGraph()
        # Graphs that run one after another share a memory pool, which lives as long as the last of them is referenced.
        key = repr(torch.cuda.current_stream(seeds.device))
        stream, previous_graph = vars(_thread_state).get(key) or (torch.cuda.Stream(seeds.device), None)
        with torch.cuda.device(seeds.device), torch.cuda.stream(stream):
            release_cached_memory()
            self.graph.capture_begin(previous_graph and previous_graph.pool(), capture_error_mode="thread_local")
            try:
                state = self.state
                for row in self.seeds:
                    state = launch(state, row)
                self._load_state(state)
            finally:
                self.graph.capture_end()
        vars(_thread_state)[key] = stream, self.graph

    def _load_state(self, state: State) -> None:
        for target, source in zip(self.state.get_tensors(), state.get_tensors()):
            target.copy_(source)

    def replay(self, state: State, seeds: Tensor) -> State:
        self._load_state(state)
        for rows in seeds.split(len(self.seeds)):
            self.seeds.copy_(rows)
            self.graph.replay()
        return self.state.clone()


def release_cached_memory() -> None:
    """Empty the allocator's cache of the current device, if a capture might otherwise run out of memory.

    A capture can neither use that cache nor release it. The launch has just run and left its temporaries there, so the
    capture needs at most the cache's size. Emptying it waits for the device, and is skipped if that much is free.
    """
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if torch.cuda.mem_get_info()[0] < cached_bytes:
        torch.cuda.empty_cache()
