"""Which parts of the time axis are simulated: stopping times, the segments between events, and the step budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.cloud.voronoi import compute_ball_volume
from .._geometry.sources import Sources
from .._util.tensors import gather_rows, scatter_sum
from .atlas.base import Atlas

COINCIDENCE_TOLERANCE = 1e-9  # relative: a segment that ends this close to an event reaches it
PROBED_SOURCE_COUNT = 4  # the most densely sampled sources, from which the step rate of all is estimated
TIME_DOUBLINGS = 200  # of the smallest time step, which covers any time
LOOKAHEAD_DOUBLINGS = 5  # of the time, which enlarge a ball of radius sqrt(t) / 2 to 2.8 sqrt(t)


class StoppingTimes(NamedTuple):
    """The times beyond which the walkers of one source need not be simulated."""

    mixing_time: float = math.inf  # after an interval of this length, they are uniform on their component
    absorption_time: float = math.inf  # by this time, all are absorbed


def compute_walked_fractions(times: Tensor, stopping_times: Sequence[StoppingTimes]) -> Tensor:
    """Return the [T, S] fraction of each of the [T] `times` that is simulated for each source.

    An interval between consecutive times is skipped if it is at least the source's mixing time.
    """
    times, order = times.sort()
    intervals = times.diff(prepend=times.new_zeros(1))[:, None]
    mixing_times = times.new_tensor(stopping_times)[:, 0]
    # The rows are added one by one: on CUDA, a floating-point `cumsum` varies between runs.
    walked_times = torch.stack(list(accumulate(intervals * (intervals < mixing_times))))
    return (walked_times / times[:, None])[order.argsort()]


class TimeSegment(NamedTuple):
    """A time interval that is simulated `repeat_count` times in a row, and the events at its end."""

    duration: float
    end_time: float  # of the last repetition
    is_curved: bool = True  # False if charts are treated as flat
    relocates: bool = False  # whether all walkers are relocated after each repetition
    output_index: int | None = None  # if `end_time` is an output time, its index
    mixes: bool = False  # whether the walkers are redrawn from the uniform measure instead of being simulated
    repeat_count: int = 1


def iterate_time_segments(
    times: Sequence[float], relocation_time: float, flat_time: float, mixing_time: float, burn_in_time: float
) -> Iterator[TimeSegment]:
    """Split the time axis at the output `times`, at every `relocation_time`, and at `flat_time`.

    Charts are treated as flat from `flat_time` on. An interval between output times of at least `mixing_time` is
    skipped, except for the last `burn_in_time`, in which the redrawn walkers spread over their cells.
    """
    time = 0.0
    time_since_relocation = 0.0
    for index in sorted(range(len(times)), key=times.__getitem__):
        if times[index] - time >= mixing_time:
            yield TimeSegment(0, time, mixes=True)
            time = times[index] - min(burn_in_time, relocation_time)
            time_since_relocation = 0.0
        reaches_output = False
        while not reaches_output:
            time_to_output = times[index] - time
            is_curved = time < flat_time
            time_to_event = min(time_to_output, flat_time - time) if is_curved else time_to_output
            cycle_count = math.floor(time_to_event / relocation_time - 1e-6)  # whole cycles that end before the event
            if time_since_relocation == 0 and cycle_count > 0:
                time += cycle_count * relocation_time
                yield TimeSegment(relocation_time, time, is_curved, relocates=True, repeat_count=cycle_count)
                continue
            duration = min(time_to_event, relocation_time - time_since_relocation)
            reaches_output = duration >= time_to_output * (1 - COINCIDENCE_TOLERANCE)
            relocates = time_since_relocation + duration >= relocation_time * (1 - COINCIDENCE_TOLERANCE)
            yield TimeSegment(duration, time + duration, is_curved, relocates, index if reaches_output else None)
            time = times[index] if reaches_output else time + duration
            time_since_relocation = 0 if relocates else time_since_relocation + duration


def estimate_time_for_steps(atlas: Atlas, sources: Sources, step_count: float) -> float:
    """Return the time in which the slowest walkers from any of the `sources` take about `step_count` steps.

    At the time t, those walkers are still within sqrt(t) / 2 of their source, or have reached a densely sampled region
    within 2.8 sqrt(t). They step at the mean rate of the cells in that ball, which can far exceed the mean of the
    domain. On a graph, which has no distances, they step at the mean rate of their component.
    """
    points = atlas.domain.points.detach()
    labels = atlas.get_component_labels()
    rate_and_volume = torch.stack([atlas.volume * atlas.cell_step_rates, atlas.volume], 1)
    if not atlas.problem.has_geometry:
        component_totals = scatter_sum(labels, rate_and_volume, len(labels))
        rate_integrals, volumes = gather_rows(component_totals, gather_rows(labels, sources.nearest)).T
        return step_count / float((rate_integrals / volumes).max())

    dim = atlas.domain.dim
    densest_sources = gather_rows(atlas.problem.spacing, sources.nearest).argsort()[:PROBED_SOURCE_COUNT]
    times = atlas.min_time_step * 2 ** torch.arange(TIME_DOUBLINGS, dtype=torch.float64, device=points.device)
    intervals = times.diff(prepend=times.new_zeros(1))
    ball_volumes = compute_ball_volume(dim) * (times / 4) ** (dim / 2)  # of the radius sqrt(t) / 2
    min_time = math.inf
    for position in sources[densest_sources].positions:
        squared_distances = gather_rows(torch.cdist(points, position[None]).square()[:, 0], atlas.nodes)
        in_component = labels == labels[squared_distances.argmin()]
        entry_times = 4 * (squared_distances[in_component] - squared_distances.min())
        first_ball = torch.bucketize(entry_times, times).clamp(max=TIME_DOUBLINGS - 1)
        rate_integrals, volumes = scatter_sum(first_ball, rate_and_volume[in_component], TIME_DOUBLINGS).cumsum(0).T
        # A large cell at the edge of a dense region counts with at most the volume of the ball.
        rates = rate_integrals / volumes.minimum(ball_volumes + volumes[0])
        rates[:-LOOKAHEAD_DOUBLINGS] = rates[:-LOOKAHEAD_DOUBLINGS].maximum(rates[LOOKAHEAD_DOUBLINGS:])
        cumulative_steps = (rates * intervals).cumsum(0)
        last = int((cumulative_steps < step_count).sum().clamp(max=TIME_DOUBLINGS - 1))
        min_time = min(min_time, float(times[last] - (cumulative_steps[last] - step_count) / rates[last]))
    return min_time
