"""The default estimators, by semigroup splitting: simulate for t - ε, and smooth with a kernel of variance 2ε.

Since K_t = K_ε K_{t-ε}, the smoothing adds no bias. Its kernel is the heat flow on the problem's graph, so it neither
crosses gaps nor loses heat at a boundary. Only where the time is too short for the graph to resolve, and the charts fit
closely, is it a Gaussian in ambient space.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._discretisation.flow import HeatFlow
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._heat.asymptotics import compute_source_metric, compute_survival
from .._heat.parametrix import normalise_rows
from .._heat.request import Estimate
from .._util.progress import suppress_progress
from .._util.tensors import find_nonzero
from .atlas.base import Atlas
from .ensemble import Ensemble
from .kde import compute_gaussian_mean
from .simulator import Simulator, simulate_in_batches

# The independent replicates from which a standard error is estimated. Fewer and larger ones are stratified better.
ROW_REPLICATES = 8
DIAGONAL_REPLICATES = 32  # half for the forward walkers, and half for the reverse ones
DIFFUSION_REPLICATES = 16

# This fraction of the duration may remain at the end: the last walkers, in tiny cells, would take most of the launches.
REMAINING_TIME_FRACTION = 1e-3
# An ambient Gaussian is zeroed where the graph's kernel is below this fraction of its peak, as on a nearby sheet.
MIN_RELATIVE_DENSITY = 1e-5


class TimeSplit(NamedTuple):
    """The division of one time between the simulation and the smoothing."""

    atlas: Atlas
    duration: float  # for which each walker is simulated
    covered_time: float  # that the walks and their interpolation account for; the smoothing supplies the remainder
    is_ambient: bool  # whether the smoothing kernel is a Gaussian in ambient space instead of the graph's heat flow


class SplittingEstimator:
    """Estimates from [S] `sources` at [T] `times`, each with its split. Results are differentiable in the times."""

    def __init__(
        self,
        problem: Problem,
        flow: HeatFlow,
        sources: Sources,
        times: Tensor,
        splits: list[TimeSplit],
        generator: torch.Generator,
    ) -> None:
        self.problem = problem
        self.domain = problem.domain
        self.flow = flow
        self.mass = flow.mass
        self.sources = sources
        self.splits = splits
        self.generator = generator
        self.smoothing_times = times - times.new_tensor([split.covered_time for split in splits])
        durations = times.new_tensor([split.duration for split in splits])
        self.walked_fractions = durations / times.detach().clamp(min=1e-300)

    def _simulate_batches(
        self, walker_count: int, replicate_count: int, elements_per_source: int
    ) -> Iterator[tuple[int, slice, Ensemble]]:
        """Yield each time's index with the rows of each batch of sources, and their [S', W] walkers.

        All times on one atlas share one simulation.
        """
        for atlas in dict.fromkeys(split.atlas for split in self.splits):
            time_indices = [index for index, split in enumerate(self.splits) if split.atlas is atlas]
            batches = simulate_in_batches(
                Simulator(atlas, REMAINING_TIME_FRACTION, replicate_count),
                self.sources,
                [self.splits[index].duration for index in time_indices],
                walker_count,
                self.generator,
                elements_per_source=elements_per_source,
                work_fraction=len(time_indices) / len(self.splits),
            )
            for rows, ensemble in batches:
                for output_index, time_index in enumerate(time_indices):
                    yield time_index, rows, ensemble[output_index]

    # Smoothing

    def _smooth_values(self, values: Tensor, time_index: int) -> Tensor:
        """Return the [n, C] `values` after heat flow on the graph for the smoothing time."""
        with suppress_progress():
            return self.flow.diffuse(values, self.smoothing_times[time_index, None])[0]

    def _compute_smoothed_density(self, ensemble: Ensemble, sources: Sources, time_index: int) -> Tensor:
        """Return the [S, n] densities of [S, W] walkers, smoothed on the graph."""
        if self.splits[time_index].duration:
            return self._smooth_values(ensemble.compute_density(self.mass), time_index).T
        return self._smooth_values(sources.build_diracs(self.mass), time_index).T

    def _compute_ambient_gaussians(self, sources: Sources, time_index: int) -> tuple[Tensor, Tensor]:
        """Return the [S] bandwidths and integrals of ambient Gaussians that spread like heat in the smoothing time.

        Chords are shorter than arcs, and the volume of a ball differs from that in a plane. Both are corrected to first
        order in the scalar curvature R and the squared mean curvature |H|².
        """
        curvatures = compute_source_metric(sources).compute_curvatures()
        scalar_curvature, squared_mean_curvature = (curvature[:, 0] for curvature in curvatures)
        time = self.smoothing_times[time_index]
        corrected_time = time / (1 + time * (squared_mean_curvature - scalar_curvature) / self.domain.dim)
        bandwidths = 2 * corrected_time.sqrt()
        integrals = (corrected_time * (squared_mean_curvature / 4 - scalar_curvature / 2)).exp()
        return bandwidths, integrals

    # Rows

    def estimate_rows(self, walker_count: int, stderr: bool) -> Estimate:
        """Return the [T, S, n] rows K_t(source, ·). The standard error is empty unless `stderr` is true."""
        node_count = len(self.mass)
        replicate_count = min(ROW_REPLICATES, walker_count)
        value = self.mass.new_empty(len(self.splits), len(self.sources), node_count)
        error = torch.zeros_like(value) if stderr else value.new_empty(0)
        for time_index, rows, ensemble in self._simulate_batches(walker_count, ROW_REPLICATES, node_count):
            sources = self.sources[rows]
            value[time_index, rows] = self._compute_rows(ensemble, sources, time_index)
            if stderr:
                with torch.no_grad():
                    replicate_rows = [
                        self._compute_rows(ensemble[:, replicate::replicate_count], sources, time_index)
                        for replicate in range(replicate_count)
                    ]
                    error[time_index, rows] = torch.stack(replicate_rows).std(0) / math.sqrt(replicate_count)
        return Estimate(value, error, self.walked_fractions[:, None])

    def _compute_rows(self, ensemble: Ensemble, sources: Sources, time_index: int) -> Tensor:
        """Return [S, n] rows from [S, W] walkers.

        With an ambient Gaussian, a row takes its support from the row that is smoothed on the graph.
        """
        graph_rows = self._compute_smoothed_density(ensemble, sources, time_index).clamp(min=0)
        if not self.splits[time_index].is_ambient:
            return graph_rows
        ambient_rows = torch.zeros_like(graph_rows)
        bandwidths, integrals = self._compute_ambient_gaussians(sources, time_index)
        positions = ensemble.compute_positions()
        weights = ensemble.weights
        for index, graph_row in enumerate(graph_rows.detach()):
            support = find_nonzero(graph_row > MIN_RELATIVE_DENSITY * graph_row.max())
            density = compute_gaussian_mean(
                positions[index], self.domain.points[support], bandwidths[index], self.domain.dim, weights[index]
            )
            survival = compute_survival(self.problem, support, self.smoothing_times[time_index])
            ambient_rows[index, support] = density * survival
        return normalise_rows(ambient_rows / integrals[:, None], graph_rows, self.mass)

    # The diagonal

    def estimate_diagonal(self, walker_count: int) -> Estimate:
        """Return the [T, S] forward-reverse estimate of K_t(x, x) = ∫∫ K_s(x, y) K_ε(y, z) K_s(z, x), with 2s + ε = t.

        The even replicates sample y and the odd ones z, so the two are independent.
        """
        value = self.mass.new_empty(len(self.splits), len(self.sources))
        error = torch.zeros_like(value)
        batches = self._simulate_batches(walker_count, DIAGONAL_REPLICATES, len(self.mass))
        for time_index, rows, ensemble in batches:
            samples = self._sample_diagonal(ensemble[:, 0::2], ensemble[:, 1::2], self.sources[rows], time_index)
            value[time_index, rows] = samples.mean(1).clamp(min=0)
            # The samples show the variance from the reverse walkers. The forward walkers add the same amount.
            error[time_index, rows] = math.sqrt(2) * _compute_standard_error(samples, DIAGONAL_REPLICATES // 2)
        return Estimate(value, error, 2 * self.walked_fractions[:, None])

    def _sample_diagonal(self, forward: Ensemble, reverse: Ensemble, sources: Sources, time_index: int) -> Tensor:
        """Return the smoothed density of the `forward` walkers at each `reverse` walker, times its weight, as [S, W].

        If nothing is simulated, the result is the [S, 1] diagonal of the graph's kernel.
        """
        split = self.splits[time_index]
        if not split.is_ambient:
            density = self._compute_smoothed_density(forward, sources, time_index)
            return reverse.interpolate(density) if split.duration else sources.interpolate_diagonal(density[None]).T
        bandwidths, integrals = self._compute_ambient_gaussians(sources, time_index)
        densities = [
            compute_gaussian_mean(forward_positions, reverse_positions, bandwidth, self.domain.dim, weights)
            for forward_positions, reverse_positions, bandwidth, weights in zip(
                forward.compute_positions(), reverse.compute_positions(), bandwidths, forward.weights
            )
        ]
        factors = compute_survival(self.problem, sources.nearest, self.smoothing_times[time_index]) / integrals
        return torch.stack(densities) * reverse.weights * factors[:, None]

    # Diffusion

    def estimate_diffusion(self, values: Tensor, walker_count: int) -> Estimate:
        """Return E[(K_ε values)(X_{t-ε})] for walkers X from each source, as [T, S, C] for [n, C] `values`."""
        channel_count = values.shape[1]
        smoothed_values = [self._smooth_values(values, index) for index in range(len(self.splits))]
        value = values.new_empty(len(self.splits), len(self.sources), channel_count)
        error = torch.zeros_like(value)
        elements_per_source = 3 * walker_count * channel_count  # a walker interpolates at the corners of a triangle
        batches = self._simulate_batches(walker_count, DIFFUSION_REPLICATES, elements_per_source)
        for time_index, rows, ensemble in batches:
            field = smoothed_values[time_index]
            if not self.splits[time_index].duration:
                value[time_index, rows] = self.sources[rows].interpolate(field.T).T
                continue
            nodes, weights = ensemble.compute_interpolation_weights()
            samples = (field[nodes] * weights[..., None]).sum(2)
            value[time_index, rows] = samples.mean(1)
            error[time_index, rows] = _compute_standard_error(samples, DIFFUSION_REPLICATES)
        return Estimate(value, error, self.walked_fractions[:, None])


def _compute_standard_error(samples: Tensor, replicate_count: int) -> Tensor:
    """Return the [S, ...] standard error of the mean of [S, W, ...] `samples`, from the means of their replicates."""
    replicate_count = min(replicate_count, samples.shape[1])
    means = torch.stack([samples.detach()[:, index::replicate_count].mean(1) for index in range(replicate_count)])
    return means.std(0, correction=min(1, replicate_count - 1)) / math.sqrt(replicate_count)
