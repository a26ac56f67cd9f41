"""Projection of high-dimensional points onto fewer axes that preserve their nearest neighbours.

The axes are the leading principal ones, which also removes most noise. They can miss what matters: if clusters lie far
apart, the directions of largest variance say nothing about any one cluster. The number of axes is therefore doubled
until the projected neighbours are measured to be nearly as close as the true ones, or what the axes omit is noise.
"""

from functools import cached_property

import torch
from torch import Tensor

from ..._linalg.sparse import multiply_sparse, replace_csr_values, transpose_csr
from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks, scatter_sum
from ..segments import Segments, rank_points

INITIAL_AXIS_COUNT = 50  # is doubled until neighbours are preserved
POWER_ITERATIONS = 2  # each shrinks an unwanted direction by the ratio of the variances
MAX_DISTANCE_RATIO = 1.25  # of projected to true neighbours; the removed noise accounts for up to 1.2
MAX_NOISE_COSINE = 0.5  # between the omitted parts of neighbours: 0 for noise, and nearly 1 for a smooth signal
COMPARED_NEIGHBOURS = 5  # of each probe
MIN_PRESERVED_FRACTION = 0.9  # of the probes must keep their neighbours
# Relative to the squared distance between neighbours; axes that lose less can rotate without effect.
LOSSLESS_TOLERANCE = 1e-8
MAX_SAMPLE_ROWS = 8192  # of a dense matrix, from which the axes are computed
PROJECTION_PROBE_COUNT = 64  # rows whose neighbours are compared


class _RowSample:
    """A centred sample of the rows of a dense matrix, or all the rows of a CSR matrix, as a float64 matrix A [n, D]."""

    def __init__(self, points: Tensor) -> None:
        self.is_sparse = points.layout != torch.strided
        if self.is_sparse:
            self.rows = replace_csr_values(points, points.values().double())
            self.columns = transpose_csr(self.rows)
        else:
            indices = Segments.from_arrays([points]).sample_probes(points, MAX_SAMPLE_ROWS).rows[0]
            rows = gather_rows(points, indices).double()
            self.rows = rows - rows.mean(0)
            self.columns = self.rows.T

    def multiply(self, axes: Tensor) -> Tensor:
        """Return A @ `axes` [n, C], for `axes` [D, C]."""
        return multiply_sparse(self.rows, axes.contiguous()) if self.is_sparse else self.rows @ axes

    def multiply_transposed(self, weights: Tensor) -> Tensor:
        """Return Aᵀ @ `weights` [D, C], for `weights` [n, C]."""
        return multiply_sparse(self.columns, weights.contiguous()) if self.is_sparse else self.columns @ weights

    def compute_leading_axes(self, count: int) -> Tensor:
        """Return orthonormal axes [D, count] by subspace iteration.

        The iteration starts from the sums of `count` groups of rows, so that the axes move with the points.
        """
        groups = self._ranks * (count + 1) // len(self.rows)  # The last group is minus the sum of the others.
        is_member = groups[:, None] == torch.arange(count, device=groups.device)
        axes = self._orthonormalise_scores(is_member.double())
        for _ in range(POWER_ITERATIONS):
            axes = self._orthonormalise_scores(self.multiply(axes))
        # Axes beyond the rank of the rows are rounding error, and so would be their gradient.
        return axes.detach() if axes.requires_grad and self._is_lossless(axes) else axes

    def _orthonormalise_scores(self, scores: Tensor) -> Tensor:
        return torch.linalg.qr(self.multiply_transposed(scores - scores.mean(0)))[0]

    @torch.no_grad()
    def _is_lossless(self, axes: Tensor) -> bool:
        lost = (self.rows - self.multiply(axes) @ axes.T).square().sum(1).mean()
        k = min(COMPARED_NEIGHBOURS + 1, len(self.rows))
        nearest_squares, _ = self._true_squared_distances.topk(k, 0, largest=False)
        spacing = nearest_squares[-1].median()
        return bool(lost <= LOSSLESS_TOLERANCE * spacing)

    @cached_property
    @torch.no_grad()
    def _squared_norms(self) -> Tensor:
        if not self.is_sparse:
            return self.rows.norm(dim=1).square()
        owners = torch.repeat_interleave(self.rows.crow_indices().diff().long())
        return scatter_sum(owners, self.rows.values().square(), len(self.rows))

    @cached_property
    @torch.no_grad()
    def _centred_squared_norms(self) -> Tensor:
        """The squared distances |x - c|² [n] from the centroid."""
        norms = self._squared_norms[:, None]
        centroid = self.multiply_transposed(torch.ones_like(norms)) / len(norms)
        return (norms - 2 * self.multiply(centroid))[:, 0] + centroid.square().sum()

    @cached_property
    def _ranks(self) -> Tensor:
        """Ranks [n] that depend only on the distances |x - c| from the centroid, and not on the order of the rows."""
        return rank_points(self._centred_squared_norms[:, None])

    @cached_property
    def _probes(self) -> Tensor:
        return find_nonzero(self._ranks % (1 + len(self.rows) // PROJECTION_PROBE_COUNT) == 0)

    @cached_property
    @torch.no_grad()
    def _true_squared_distances(self) -> Tensor:
        """The squared distances [n, P] from each row to each probe."""
        if self.is_sparse:
            probes = self.multiply_transposed((enumerate_rows(self.rows)[:, None] == self._probes).double())
        else:
            probes = gather_rows(self.rows, self._probes).T
        norm_sums = self._squared_norms[:, None] + gather_rows(self._squared_norms, self._probes)
        return (norm_sums - 2 * self.multiply(probes)).clamp_(min=0)

    @torch.no_grad()
    def preserves_neighbours(self, axes: Tensor) -> bool:
        """Return whether the neighbours along `axes` are at most `MAX_DISTANCE_RATIO` times as far as the true ones.

        A probe passes too if `axes` omit only noise there. Its true neighbours are then the rows with the least noise.
        """
        scores = self.multiply(axes)
        true_squares = self._true_squared_distances
        k = min(COMPARED_NEIGHBOURS + 1, len(self.rows))
        projected_distances = torch.cdist(scores, gather_rows(scores, self._probes))
        projected_sum = true_squares.gather(0, projected_distances.topk(k, 0, largest=False)[1]).sum(0)
        nearest_squares, nearest = true_squares.topk(k, 0, largest=False)
        tolerance = 1e-14 * true_squares.amax(0)
        is_preserved = projected_sum <= MAX_DISTANCE_RATIO**2 * nearest_squares.sum(0) + tolerance

        # For the omitted parts a and b of two centred rows, |a - b|² = |a|² + |b|² - 2 a · b.
        omitted_norms = self._centred_squared_norms - (scores - scores.mean(0)).square().sum(1)
        norm_sums = gather_rows(omitted_norms, nearest[1:]) + gather_rows(omitted_norms, self._probes)
        omitted_squares = (nearest_squares - projected_distances.gather(0, nearest).square())[1:]
        omits_noise = omitted_squares.sum(0) > (1 - MAX_NOISE_COSINE) * norm_sums.sum(0)
        return bool((is_preserved | omits_noise).double().mean() >= MIN_PRESERVED_FRACTION)


def compute_neighbour_axes(points: Tensor, min_count: int = INITIAL_AXIS_COUNT) -> Tensor | None:
    """Return orthonormal float64 axes [D, C] for dense or CSR `points` [n, D], or None if C would exceed D / 2.

    The axes are differentiable in dense points.
    """
    count = min_count
    sample = None
    while 2 * count <= points.shape[1]:
        sample = sample or _RowSample(points)
        axes = sample.compute_leading_axes(count)
        if sample.preserves_neighbours(axes):
            return axes
        count *= 2
    return None


def project_onto_axes(points: Tensor, axes: Tensor | None) -> Tensor:
    """Return dense coordinates [n, C] of dense or CSR `points` along `axes`, or all coordinates if `axes` is None.

    The result is float64 for float64, int32 and int64 input, and float32 otherwise.
    """
    dtype = torch.float64 if points.dtype in (torch.float64, torch.int32, torch.int64) else torch.float32
    if axes is None:
        return points.to_dense().to(dtype)
    axes = axes.to(dtype).contiguous()
    if points.layout != torch.strided:
        return multiply_sparse(replace_csr_values(points, points.values().to(dtype)), axes)
    return torch.cat(
        [points[rows].to(dtype) @ axes for rows in iterate_blocks(len(points), points.shape[1], points.device)]
    )
