"""A coarse level of a problem, and the prolongation matrices that transfer values between levels."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._linalg.sparse import SparseOperator, build_csr
from .._util.tensors import gather_rows

STATISTIC_SAMPLE_COUNT = 20_000  # edges or nodes from which a median or a mean is estimated


@dataclass(frozen=True, eq=False)
class Transfer:
    """The prolongation P [n, size]: fine node i gets the mean of the coarse values at `nodes[i]` under `weights[i]`.

    The weights are non-negative and sum to 1, so P preserves constants and Pᵀ preserves total heat.
    """

    nodes: Tensor  # [n, c] coarse indices, of which the first is the aggregate of the fine node
    weights: Tensor  # [n, c] float64
    fine_indices: Tensor  # [size] the fine node that each coarse node coincides with

    @property
    def coarse_count(self) -> int:
        """The number of coarse nodes."""
        return len(self.fine_indices)

    @cached_property
    def operator(self) -> SparseOperator:
        """P as a sparse matrix."""
        row_starts = torch.arange(0, self.nodes.numel() + 1, self.nodes.shape[1], device=self.nodes.device)
        columns = self.nodes.flatten().int()
        return SparseOperator(build_csr(row_starts.int(), columns, self.weights.flatten(), self.coarse_count))

    def prolong(self, values: Tensor) -> Tensor:
        """Return P `values`: [size, C] -> [n, C]."""
        return self.operator.multiply(values)

    def apply_transpose(self, amounts: Tensor) -> Tensor:
        """Return Pᵀ `amounts`: [n, C] -> [size, C]."""
        return self.operator.multiply(amounts, transpose=True)


@dataclass(frozen=True, eq=False)
class Level:
    """A coarse `problem`, and the `transfers` between it and the `fine` problem, finest first."""

    problem: Problem
    fine: Problem
    transfers: tuple[Transfer, ...]
    singular_mask: Tensor  # [coarse nodes] where heat flow concentrates. Coarser levels keep the nodes around these.

    def prolong(self, values: Tensor) -> Tensor:
        """Interpolate `values` [coarse nodes, C] to [fine nodes, C]."""
        for transfer in reversed(self.transfers):
            values = transfer.prolong(values)
        return values

    def restrict(self, values: Tensor) -> Tensor:
        """Map densities [fine nodes, C] to densities [coarse nodes, C] with the same total heat.

        This is the adjoint of `prolong` in the mass-weighted inner products.
        """
        heat = values * self.fine.graph.mass.to(values.dtype)[:, None]
        for transfer in self.transfers:
            heat = transfer.apply_transpose(heat)
        return heat / self.problem.graph.mass.to(values.dtype)[:, None]

    @cached_property
    def interpolation_variance(self) -> float:
        """The mean variance, along one axis, of the positions from which a fine value is interpolated.

        The level's diagonal at time t + variance equals the fine diagonal at t, to first order in variance / t.
        """
        points = self.fine.domain.points
        mass = self.fine.graph.mass
        variance = 0.0
        for transfer in self.transfers:
            rows = slice(None, None, 1 + len(points) // STATISTIC_SAMPLE_COUNT)
            coarse_points = gather_rows(points, transfer.fine_indices)
            squared_distances = (gather_rows(coarse_points, transfer.nodes[rows]) - points[rows, None]).square().sum(2)
            node_variances = (transfer.weights[rows] * squared_distances).sum(1)
            variance += float(mass[rows] @ node_variances / mass[rows].sum())
            points = coarse_points
            mass = transfer.apply_transpose(mass[:, None])[:, 0]
        return variance / self.fine.domain.dim

    def locate(self, sources: Sources) -> Sources:
        """Express `sources` on the fine problem as weights on the coarse nodes."""
        nodes = sources.nodes
        weights = sources.weights
        for transfer in self.transfers:
            weights = (weights[:, :, None] * gather_rows(transfer.weights, nodes)).flatten(1)
            nodes = gather_rows(transfer.nodes, nodes).flatten(1)
        return Sources(self.problem.domain, nodes, weights, sources.explicit_positions)
