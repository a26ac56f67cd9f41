"""Progress bars and notices for long computations.

A public call opens a bar with `track_progress`. Code below it calls `report_progress` with fractions of the current
task, which a context variable holds, and divides that task with `track_subtask`. Outside a bar, these do nothing.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"
AUTOMATIC_BAR_DELAY_SECONDS = 1  # with `show=None`, a shorter job shows no bar


@dataclass
class _Task:
    """A job or a part of one. Its completed fraction stays in [0, 1], and `on_change` receives each change of it."""

    on_change: Callable[[float], object]
    completed: float = 0

    def advance(self, increment: float) -> None:
        increment = min(max(increment, -self.completed), 1 - self.completed)
        self.completed += increment
        self.on_change(increment)


_current_task: ContextVar[_Task | None] = ContextVar("torchhk_progress", default=None)


@contextmanager
def _run_task(task: _Task | None) -> Iterator[None]:
    """Make `task` the current one inside the block, and complete it if the block does not raise."""
    token = _current_task.set(task)
    try:
        yield
        report_progress(1)
    finally:
        _current_task.reset(token)


def report_progress(increment: float) -> None:
    """Record that a further fraction `increment` of the current task is complete."""
    if task := _current_task.get():
        task.advance(increment)


def track_subtask(fraction: float) -> AbstractContextManager[None]:
    """Return a context whose work makes up `fraction` of the current task."""
    parent = _current_task.get()
    return _run_task(parent and _Task(lambda increment: parent.advance(increment * fraction)))


def suppress_progress() -> AbstractContextManager[None]:
    """Return a context for auxiliary work, which is no part of the current task."""
    return _run_task(None)


def _is_interactive() -> bool:
    """Return whether standard error is a terminal, or the process is a notebook's kernel."""
    return (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules


@contextmanager
def track_progress(label: str, show: bool | None) -> Iterator[None]:
    """Show the progress of the block in a bar named `label`.

    The bar is shown always (`show=True`), never (False), or for a long job in an interactive session (None).
    """
    if show is False or (show is None and not _is_interactive()):
        with suppress_progress():
            yield
        return
    from tqdm import tqdm

    delay = 0 if show else AUTOMATIC_BAR_DELAY_SECONDS
    with (
        tqdm(total=1.0, desc=label, bar_format=BAR_FORMAT, delay=delay, leave=bool(show)) as bar,
        _run_task(_Task(lambda increment: bar.update(min(increment, 1 - bar.n)))),  # rounding must not pass the total
    ):
        yield


def print_notice(message: str, show: bool | None) -> None:
    """Announce a long pause on standard error, above any bar. Only `show=False` hides it, so logs have it too."""
    if show is not False and sys.stderr:
        from tqdm import tqdm

        tqdm.write(f"torchhk: {message}", file=sys.stderr)
