"""The discrete Laplacian as a weighted graph with a boundary, and the heat equation on it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.sparse import SparseOperator, label_components
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, scatter_sum


@dataclass(frozen=True, eq=False)
class Graph:
    """The Dirichlet energy Σ w (f_i - f_j)² over the edges, and a lumped mass. An edge may be listed repeatedly."""

    edges: Tensor  # [2, E]
    weights: Tensor  # [E]
    mass: Tensor  # [n]

    @cached_property
    def components(self) -> Tensor:
        """The connected component of each node, [n]."""
        return label_components(self.edges, len(self.mass))

    @property
    def degree(self) -> Tensor:
        """The sum of the weights at each node, [n]."""
        tail, head = self.edges
        return scatter_sum(tail, self.weights, len(self.mass)) + scatter_sum(head, self.weights, len(self.mass))

    @cached_property
    def _valence(self) -> Tensor:
        return 1 + self.edges.flatten().bincount(minlength=len(self.mass))

    def average(self, values: Tensor) -> Tensor:
        """Return the mean [n] of `values` [n] over each node and its neighbours."""
        tail, head = self.edges
        size = len(values)
        head_sums = scatter_sum(tail, gather_rows(values, head), size)
        tail_sums = scatter_sum(head, gather_rows(values, tail), size)
        sums = values + head_sums + tail_sums
        return sums / self._valence


def build_difference_sum(edges: Tensor, weights: Tensor, node_count: int) -> SparseOperator:
    """Return the matrix that maps f [n] to Σ w (f_head - f_tail) over the directed `edges` [2, E] from each node."""
    degrees = scatter_sum(edges[0], weights, node_count)
    indices = torch.cat([edges, enumerate_rows(degrees).expand(2, -1)], 1)
    return SparseOperator.from_coo(indices, torch.cat([weights, -degrees]), (node_count, node_count))


class Boundary(NamedTuple):
    """The boundary of a graph's manifold, as the conditions that apply if it absorbs."""

    dirichlet: Tensor  # [n] whether the node lies on the boundary, and is fixed at zero
    robin: Tensor  # [n] the conductance from the node to the boundary

    @property
    def nodes(self) -> Tensor:
        """A mask [n] of the nodes on or next to the boundary."""
        return self.dirichlet | (self.robin != 0)


@dataclass(frozen=True, eq=False)
class Equation:
    """The heat equation M du/dt = -(L + M V) u on n nodes, with u = 0 at the `fixed` nodes.

    M is the graph's mass, V is the `potential`, and fᵀ L f = Σ w (f_i - f_j)² + Σ robin · f². Each may require
    gradients. `coordinates` and `dim` are hints that speed up the solvers and do not change the result.
    """

    graph: Graph
    robin: Tensor  # [n]
    dirichlet_mask: Tensor  # [n] bool
    potential: Tensor | None = None  # [n]
    coordinates: Tensor | None = None  # [n, D]
    dim: int | None = None

    @classmethod
    def from_graph(cls, graph: Graph, boundary: Boundary, absorbs: bool) -> "Equation":
        """Return the equation without potential, whose `boundary` either `absorbs` or reflects."""
        robin = boundary.robin if absorbs else torch.zeros_like(boundary.robin)
        return cls(graph, robin, boundary.dirichlet & absorbs)

    @property
    def mass(self) -> Tensor:
        return self.graph.mass

    @property
    def reaction(self) -> Tensor:
        """The row sums [n] of L + M V, which are the rates at which the nodes lose heat."""
        return self.robin if self.potential is None else self.robin + self.mass * self.potential

    @property
    def requires_grad(self) -> bool:
        parts = self.graph.weights, self.mass, self.robin, self.potential
        return any(part is not None and part.requires_grad for part in parts)

    @cached_property
    def is_dissipative(self) -> Tensor:
        """A mask [n] of the nodes at which heat is lost."""
        return self.dirichlet_mask | (self.reaction != 0)

    @cached_property
    def null_space(self) -> Tensor:
        """A mask [n] of the components that conserve heat. The constants on each of them span the null space."""
        if not self.is_dissipative.any():
            return ~self.is_dissipative
        components = self.graph.components
        return ~torch.isin(components, components[self.is_dissipative].unique())

    @cached_property
    def is_markov(self) -> bool:
        """Whether solutions stay non-negative, which plain cotangent weights or a user's matrix do not ensure."""
        weights = self.graph.weights.detach()
        return len(weights) == 0 or bool(weights.min() >= -1e-6 * weights.abs().mean())

    def assemble_stiffness(self) -> tuple[Tensor, Tensor]:
        """Return L in uncoalesced COO form: indices [2, E] and values [E]."""
        return self._assemble_entries(self.robin)

    def assemble_symmetrised(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Return S = M^-1/2 (L + M V) M^-1/2 in uncoalesced COO form, restricted to the `free` nodes in their order."""
        indices, entries = self._assemble_entries(self.reaction)
        entries = entries * gather_rows(self.mass.rsqrt(), indices).prod(0)
        free_index = torch.full_like(self.dirichlet_mask, -1, dtype=torch.long).index_copy_(
            0, free, enumerate_rows(free)
        )
        indices = gather_rows(free_index, indices)
        if len(free) == len(self.mass):
            return indices, entries
        free_entries = find_nonzero((indices >= 0).all(0))
        return indices[:, free_entries], entries[free_entries]

    def _assemble_entries(self, row_sums: Tensor) -> tuple[Tensor, Tensor]:
        graph = self.graph
        indices = torch.cat([graph.edges, graph.edges.flip(0), enumerate_rows(self.mass).expand(2, -1)], 1)
        return indices, torch.cat([-graph.weights, -graph.weights, graph.degree + row_sums])

    def detach(self) -> "Equation":
        """Return the equation without gradients, and without the zero-weight edges that only carry a gradient."""
        if not self.requires_grad:
            return self
        nonzero = find_nonzero(self.graph.weights != 0)
        graph = Graph(self.graph.edges[:, nonzero], self.graph.weights.detach()[nonzero], self.mass.detach())
        potential = None if self.potential is None else self.potential.detach()
        return replace(self, graph=graph, robin=self.robin.detach(), potential=potential)
