"""Progress bars: how subtasks add up, and that the long calls advance their bar in steps."""

import pytest
import torch
import tqdm

from torchhk import Manifold, Settings, shapes
from torchhk._util.progress import report_progress, suppress_progress, track_progress, track_subtask


@pytest.fixture
def positions(monkeypatch):
    """The positions of all progress bars after each update."""
    recorded = []

    class RecordingBar(tqdm.tqdm):
        def update(self, increment):
            super().update(increment)
            recorded.append(self.n)

    monkeypatch.setattr(tqdm, "tqdm", RecordingBar)
    return recorded


def test_subtasks_keep_to_their_fractions(positions):
    with track_progress("job", True):
        with track_subtask(0.5), track_subtask(0.5):
            report_progress(0.5)
            report_progress(7)
        with suppress_progress(), track_subtask(0.5):
            report_progress(1)
        with track_progress("hidden job", False):
            report_progress(1)
        report_progress(0.25)
    assert sorted(set(positions)) == [0.125, 0.25, 0.5, 0.75, 1]


def test_a_failed_job_is_not_completed_and_releases_its_bar(positions):
    with pytest.raises(ZeroDivisionError), track_progress("job", True), track_subtask(0.5):
        report_progress(0.5)
        report_progress(1 / 0)
    report_progress(1)
    assert positions == [0.25]


CALLS = {
    "rows": lambda m: m.heat_kernel([0, 1], [0.1, 0.5]),
    "rows by walks": lambda m: m.heat_kernel([0], [0.3], walkers=50, seed=0),
    "diffuse": lambda m: m.diffuse(torch.ones(len(m)), [0.1]),
    "spectrum": lambda m: m.spectrum(20),
    "walk": lambda m: m.walk([0], [0.1, 0.2], walkers=10, seed=0),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_advances_its_bar_gradually(name, positions):
    CALLS[name](Manifold(*shapes.icosphere(4), settings=Settings(progress=True)))
    assert any(0.1 < position < 0.5 for position in positions)
    assert any(0.5 < position < 0.9 for position in positions)
    assert positions[-1] == pytest.approx(1)
