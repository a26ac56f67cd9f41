"""Chooses between the eager step and the compiled one.

The two round differently, so a seed repeats only if the choice does. It is therefore made from a model of the time that
a call would take eagerly: never from a clock, from the compile cache, or from earlier calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from .atlas.base import Atlas

MIN_COMPILED_SECONDS = 1.0  # a call that takes less eagerly does not wait for a compilation
MIN_COMPILED_PAIRED_SECONDS = 0.1  # a paired walk is one batch of a training loop, which repeats it
MAX_COMPILED_OPERATIONS = 2000  # compile time grows with the step: about 1,700 operations take a minute and a half
# The steps of a walk over those at the atlas's mean rate. The slowest walkers decide, and on real shapes it is 1 to 6.
TYPICAL_STEP_RATIO = 2


class OperationCost(NamedTuple):
    """An eager tensor operation on W walkers takes `launch_seconds + W · walker_seconds`."""

    launch_seconds: float
    walker_seconds: float


CPU_COST = OperationCost(3e-6, 6e-10)  # one Zen 3 core
GPU_COST = OperationCost(5e-7, 7e-12)  # inferred from the eager step rates of release 0.2.0 on an H100


@dataclass
class _Call:
    """What the walks of one call share. It may walk in many small groups, on several atlases."""

    source_count: int = 0
    eager_seconds: float = 0  # that its steps so far would have taken eagerly
    is_long: bool = False


_current_call: ContextVar[_Call] = ContextVar("current_call")


@contextmanager
def count_as_one_call(source_count: int = 0) -> Iterator[None]:
    """Make one choice for all walks in this context, which together start from `source_count` sources."""
    token = _current_call.set(_Call(source_count))
    try:
        yield
    finally:
        _current_call.reset(token)


class CompilePolicy:
    """Says whether the walkers on one atlas take the compiled step. Once they do, so does the rest of the call."""

    def __init__(self, atlas: Atlas) -> None:
        self.atlas = atlas
        self.cost = CPU_COST if atlas.time_step.is_cpu else GPU_COST
        self.min_compiled_seconds = MIN_COMPILED_SECONDS
        self._call = _current_call.get(_Call())

    @property
    def should_compile(self) -> bool:
        if self.atlas.settings.compile is not None:
            return self.atlas.settings.compile
        return self._call.is_long and self.atlas.step_operation_count <= MAX_COMPILED_OPERATIONS

    def expect_walk(self, duration: float, source_count: int, walkers_per_source: float, is_paired: bool) -> None:
        """Compile from the first step if the call is expected to be long. Its other sources count like these."""
        self.min_compiled_seconds = MIN_COMPILED_PAIRED_SECONDS if is_paired else MIN_COMPILED_SECONDS
        step_count = TYPICAL_STEP_RATIO * duration * self.atlas.mean_step_rate
        walker_count = max(source_count, self._call.source_count) * walkers_per_source
        self._call.is_long |= self._estimate_seconds(step_count, walker_count) >= self.min_compiled_seconds

    def count_steps(self, step_count: int, walker_count: int) -> None:
        """Count steps that are about to be taken, so that a call which outlasts its estimate changes over."""
        self._call.eager_seconds += self._estimate_seconds(step_count, walker_count)
        self._call.is_long |= self._call.eager_seconds >= self.min_compiled_seconds

    def _estimate_seconds(self, step_count: float, walker_count: float) -> float:
        operation_seconds = self.cost.launch_seconds + walker_count * self.cost.walker_seconds
        return step_count * self.atlas.step_operation_count * operation_seconds
