"""The heat equation posed on a domain. Walkers simulate a `Problem`, and the Laplacian method solves its `equation`."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._util.tensors import compute_squared_norms, gather_rows, map_blocks, scatter_sum
from ..settings import LaplacianSettings
from .domain import Domain
from .gradient import TangentGradient
from .graph import Boundary, Equation, Graph
from .sources import Sources


@dataclass(frozen=True, eq=False)
class Problem:
    """The equation du/dt = Δu - V u, with u = 0 in `dirichlet_mask`, and on the boundary if it `absorbs`.

    The Laplacian is assembled on first use, because the paper's walker does not need it.
    """

    domain: Domain
    laplacian: LaplacianSettings
    absorbs: bool = False
    dirichlet_mask: Tensor | None = None  # [n] bool: the Dirichlet mask
    potential: Tensor | None = None  # [n]
    precomputed: tuple[Graph, Boundary] | None = None  # replaces the Laplacian of the domain

    @cached_property
    def assembled_laplacian(self) -> tuple[Graph, Boundary]:
        if self.precomputed is not None:
            return self.precomputed
        return self.domain.assemble_laplacian(self.laplacian)

    def locate_points(self, positions: Tensor, vertices: Tensor | None = None) -> Sources:
        """Call `Domain.locate_points`. Raise if a position is farther away than the unit size and three spacings."""
        sources = self.domain.locate_points(positions, vertices)
        if not self.has_geometry:
            return sources
        distances = (sources.centroids - positions).detach().norm(dim=1)
        if (distances > 1).any():
            is_far = distances > (3 * gather_rows(self.spacing, sources.nearest)).clamp(min=1)
            if is_far.any():
                raise ValueError(
                    f"source {int(is_far.nonzero()[0])} is farther from the shape than the shape is large: "
                    "pass positions in the coordinates of the points"
                )
        return sources

    @property
    def graph(self) -> Graph:
        return self.assembled_laplacian[0]

    @property
    def boundary(self) -> Boundary:
        return self.assembled_laplacian[1]

    @property
    def has_geometry(self) -> bool:
        return self.domain.dim > 0

    @cached_property
    def equation(self) -> Equation:
        base = Equation.from_graph(*self.assembled_laplacian, self.absorbs)
        fixed = base.dirichlet_mask if self.dirichlet_mask is None else base.dirichlet_mask | self.dirichlet_mask
        hints = (self.domain.points.detach(), self.domain.dim) if self.has_geometry else (None, None)
        return Equation(self.graph, base.robin, fixed, self.potential, *hints)

    @cached_property
    def spacing(self) -> Tensor:
        """The sample spacing h [n] around each node: h^d is the mean mass over two rings of neighbours."""
        graph = self.graph
        return graph.average(graph.average(graph.mass.detach())) ** (1 / self.domain.dim)

    def compute_squared_edge_lengths(self) -> Tensor:
        """Return the squared chord [E] of each edge of `graph`."""
        points = self.domain.points
        return map_blocks(
            lambda tail, head: compute_squared_norms(gather_rows(points, tail) - gather_rows(points, head)),
            *self.graph.edges,
            width=points.shape[1],
        )

    @cached_property
    def squared_edges(self) -> Tensor:
        """q = Σ w l⁴ / Σ w l² [n] over each node's edges of length l: h² on a square grid, and l² / 2 on slivers.

        On a mesh it is at least half the same mean of the squared dual edges (w l)². Only those show the width of a
        polygon whose vertices lie on a circle, since its diagonals have no weight.
        """
        graph = self.graph

        def average_edges(terms: Tensor) -> Tensor:
            tail_sums, head_sums = (scatter_sum(ends, terms, len(graph.mass)) for ends in graph.edges)
            return (tail_sums + head_sums) / (4 * graph.mass)

        moments = graph.weights * self.compute_squared_edge_lengths().square()
        primal = average_edges(moments)
        if not self.domain.is_triangulated:
            return primal
        dual = average_edges(moments * graph.weights.square()) / 2
        return torch.maximum(primal, dual)

    @cached_property
    def volume(self) -> float:
        return float(self.graph.mass.detach().sum())

    @property
    def mean_spacing(self) -> float:
        return (self.volume / len(self.domain.points)) ** (1 / self.domain.dim)


def assemble_tangent_gradient(problem: Problem) -> TangentGradient:
    """Return the tangent gradient, which is differentiable in the points and exact for linear functions if flat."""
    return problem.domain.assemble_gradient(lambda: problem.graph)
