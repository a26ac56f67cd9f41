"""The paper's estimator of the heat kernel: a kernel density estimate of walkers that are simulated for the whole time.

One bandwidth serves all sources and times. `KDEEstimator.calibrate` simulates the data to which it is fitted.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._discretisation.flow import HeatFlow
from .._geometry.problem import Problem
from .._geometry.sources import Sources, build_subset_interpolation
from .._heat.asymptotics import compute_gaussian_kernel, compute_linear_expansion
from .._heat.request import Estimate
from .._util.memory import check_memory
from .._util.progress import suppress_progress
from .._util.tensors import compute_cumsum, gather_rows
from .atlas.base import Atlas
from .ensemble import Ensemble
from .kde import (
    Calibration,
    CalibrationData,
    build_squared_distance_grid,
    compute_bandwidth,
    compute_distance_histogram,
    compute_gaussian_mean,
    fit_eta,
)
from .simulator import Simulator, simulate_in_batches
from .time_grid import StoppingTimes, compute_walked_fractions

KERNEL_DTYPE = torch.float32  # of the exponentials in a row, whose Monte Carlo noise far exceeds the rounding

# Calibration.
MIN_ENSEMBLES = 8  # which make η steady. If there are fewer sources, each is simulated several times
QUERY_RADIUS = 5  # in units of sqrt(t): only 0.2% of the heat lies farther from the source
MAX_QUERIES_PER_ENSEMBLE = 512  # at one time, which bounds the cost of one histogram
MAX_TOTAL_QUERIES = 2**13  # of all ensembles and times, which bounds the cost of evaluating the loss


class _CalibrationTarget(NamedTuple):
    """The density to which the estimate is fitted, at Q queries for each time and source."""

    queries: Tensor  # [T, S, Q, D]
    density: Tensor  # [T, S, Q]
    weights: Tensor  # [T, S, Q] of the queries in the loss, not normalised


class KDEEstimator:
    """Estimates the heat kernel from [S] `sources`, each with its `stopping_times`, at [T] `times`."""

    def __init__(
        self,
        problem: Problem,
        atlas: Atlas,
        sources: Sources,
        stopping_times: list[StoppingTimes],
        times: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.problem = problem
        self.domain = problem.domain
        self.atlas = atlas
        self.sources = sources
        self.stopping_times = stopping_times
        self.times = times
        self.generator = generator

    def _simulate_batches(self, walker_count: int) -> Iterator[tuple[slice, Ensemble]]:
        """Yield the rows of each batch of sources, with its [T, S', W] walkers."""
        return simulate_in_batches(
            Simulator(self.atlas),
            self.sources,
            self.times.tolist(),
            walker_count,
            self.generator,
            stopping_times=self.stopping_times,
        )

    # Estimates

    def estimate_rows(self, walker_count: int, eta: float, evaluated_fraction: float, stderr: bool) -> Estimate:
        """Return [T, S, n] rows, which are evaluated at `evaluated_fraction` of the nodes and interpolated to the rest.

        The standard error is empty unless `stderr` is true.
        """
        points = self.domain.points
        bandwidth = compute_bandwidth(eta, walker_count, self.domain.dim)
        fields = points.new_empty(1 + stderr, len(self.times), len(self.sources), len(points))
        is_interpolated = evaluated_fraction < 1
        queries = points
        if is_interpolated:
            subset, neighbours, weights = build_subset_interpolation(points, evaluated_fraction, self.domain.dim + 1)
            queries = points[subset]
        for rows, ensemble in self._simulate_batches(walker_count):
            for time_index in range(len(self.times)):
                for offset in range(rows.stop - rows.start):
                    estimate = self._estimate_density(ensemble[time_index, offset], queries, bandwidth, stderr)
                    if is_interpolated:
                        estimate = torch.stack([(gather_rows(row, neighbours) * weights).sum(1) for row in estimate])
                    fields[:, time_index, rows.start + offset] = estimate
        error = fields[1] if stderr else fields.new_empty(0)
        return Estimate(fields[0], error, compute_walked_fractions(self.times, self.stopping_times))

    def _estimate_density(self, ensemble: Ensemble, queries: Tensor, bandwidth: float, stderr: bool) -> Tensor:
        """Return the [1, Q] density of [W] walkers at [Q, D] `queries`, or [2, Q] with its standard error.

        For the kernel k, that error is sqrt((mean of k² - (mean of k)²) / W). The square of the kernel is a narrower
        kernel: k_δ² = k_{δ / sqrt(2)} / (sqrt(2π) δ)^d.
        """
        dim = self.domain.dim
        walker_count = len(ensemble.alive)
        positions = ensemble.compute_positions()[ensemble.alive]
        weights = ensemble.weights[ensemble.alive]
        if len(positions) == 0:
            return queries.new_zeros(1 + stderr, len(queries))
        alive_fraction = len(positions) / walker_count
        mean = alive_fraction * compute_gaussian_mean(positions, queries, bandwidth, dim, weights, KERNEL_DTYPE)
        if not stderr:
            return mean[None]
        narrow_mean = alive_fraction * compute_gaussian_mean(
            positions, queries, bandwidth / math.sqrt(2), dim, weights.square(), KERNEL_DTYPE
        )
        variance = narrow_mean / (math.sqrt(2 * math.pi) * bandwidth) ** dim - mean.square()
        return torch.stack([mean, (variance.clamp(min=0) / walker_count).sqrt()])

    def estimate_diagonal(self, walker_count: int, eta: float) -> Estimate:
        """Return the [T, S] density of each source's walkers at that source."""
        bandwidth = compute_bandwidth(eta, walker_count, self.domain.dim)
        kernel_volume = (math.sqrt(math.pi) * bandwidth) ** self.domain.dim
        value = self.times.new_empty(len(self.times), len(self.sources))
        error = torch.empty_like(value)
        for rows, ensemble in self._simulate_batches(walker_count):
            squared_distances = (ensemble.compute_positions() - self.sources.positions[rows, None]).square().sum(3)
            kernels = (-squared_distances / bandwidth**2).exp() * ensemble.weights / kernel_volume
            value[:, rows] = kernels.mean(2)
            error[:, rows] = kernels.std(2) / math.sqrt(walker_count)
        return Estimate(value, error, compute_walked_fractions(self.times, self.stopping_times))

    # Calibration

    def calibrate(self, walker_count: int, initial_eta: float | None, target: str | HeatFlow) -> Calibration:
        """Fit η for ensembles of `walker_count` walkers.

        The best η for one ensemble at one query is mostly noise, so the loss is a mean over many of both.

        Args:
            initial_eta: If it is None, the initial bandwidth is sqrt(t) / 2 at the shortest time t.
            target: The flow whose rows are the target, or the short-time form "gaussian" or "expansion". The queries of
                a short-time form are the positions of additional walkers, which are where the density matters.
        """
        dim = self.domain.dim
        ensembles_per_source = math.ceil(MIN_ENSEMBLES / len(self.sources))
        ensemble_count = len(self.sources) * ensembles_per_source
        walkers_per_source = ensembles_per_source * walker_count
        query_count = max(1, min(MAX_QUERIES_PER_ENSEMBLE, MAX_TOTAL_QUERIES // (len(self.times) * ensemble_count)))
        grid = build_squared_distance_grid(self.times)
        elements_per_time = ensemble_count * query_count * len(grid) + walkers_per_source * self.domain.points.shape[1]
        byte_count = 3 * 8 * len(self.times) * elements_per_time  # three copies in float64
        check_memory("calibration", byte_count, grid.device, "use fewer sources or times")

        comparisons = []
        for rows, ensemble in self._simulate_batches(walkers_per_source + query_count):
            for offset in range(rows.stop - rows.start):
                source = self.sources[rows][offset : offset + 1]
                walkers = ensemble[:, offset : offset + 1]
                if isinstance(target, HeatFlow):
                    reference = self._sample_kernel_rows(target, source, query_count)
                else:
                    queries = walkers[:, :, -query_count:].compute_positions()
                    reference = self._evaluate_short_time_form(target, source, queries)
                for start in range(0, walkers_per_source, walker_count):
                    subset = walkers[:, :, start : start + walker_count]
                    histogram = compute_distance_histogram(
                        reference.queries, subset.compute_positions(), subset.weights, grid
                    )
                    comparisons.append((histogram, reference.density, reference.weights))

        histogram, density, weights = (torch.cat(tensors).flatten(0, 2) for tensors in zip(*comparisons))
        weights = weights / weights.sum()
        data = CalibrationData(histogram, grid, density, weights, walker_count, dim, self.problem.volume)
        return fit_eta(data, initial_eta or math.sqrt(self.times.min()) / compute_bandwidth(2.0, walker_count, dim))

    def _sample_kernel_rows(self, flow: HeatFlow, sources: Sources, query_count: int) -> _CalibrationTarget:
        """Return the rows of `flow` at `query_count` nodes for each time and source.

        The nodes are quantiles of the volume within QUERY_RADIUS sqrt(t) of the source. That volume is their weight.
        """
        points = self.domain.points
        mass = flow.mass
        with suppress_progress():
            kernel = flow.diffuse(sources.build_diracs(mass), self.times)  # [T, n, S]
        distances = torch.cdist(sources.positions, points)
        quantiles = (torch.arange(query_count, dtype=mass.dtype, device=mass.device) + 0.5) / query_count
        queries, densities, weights = [], [], []
        for columns, time in zip(kernel, self.times):
            is_near = distances <= distances.amin(1, keepdim=True) + QUERY_RADIUS * time.sqrt()
            cumulative_volume = torch.stack([compute_cumsum(mass * mask) for mask in is_near])
            total_volume = cumulative_volume[:, -1:]
            nodes = torch.searchsorted(cumulative_volume, total_volume * quantiles).clamp(max=len(mass) - 1)
            queries.append(gather_rows(points, nodes))
            densities.append(columns.T.gather(1, nodes))
            weights.append(total_volume.expand_as(nodes))
        return _CalibrationTarget(torch.stack(queries), torch.stack(densities), torch.stack(weights))

    def _evaluate_short_time_form(self, name: str, sources: Sources, queries: Tensor) -> _CalibrationTarget:
        """Return the short-time form `name` at the [T, S, Q, D] `queries`, which have equal weights."""
        if name == "gaussian":
            density = compute_gaussian_kernel(self.problem, sources, self.times, queries)
        else:
            squared_distances = (queries - sources.positions[:, None]).square().sum(3)
            decay = (squared_distances / (-4 * self.times[:, None, None])).exp()
            density = compute_linear_expansion(self.problem, sources, self.times)[:, :, None] * decay
        return _CalibrationTarget(queries, density, torch.ones_like(density))
