"""The Levi-Civita connection on the edges of a graph, and the heat equation of tangent vectors.

A tangent field is stored as its components in the frames of the nodes, with component a of node i in row d i + a.
"""

from functools import cached_property

import torch
from torch import Tensor

from .._linalg.sparse import SparseOperator
from .._util.tensors import compute_dots, enumerate_rows, gather_rows, map_blocks
from .graph import Equation, Graph
from .mesh.domain import Mesh
from .orientation import orient_faces
from .problem import Problem

POLAR_ITERATIONS = 12  # each multiplies a small singular value by 1.5, so they align planes that are up to 88° apart
MIN_SQUARED_NORM = 1e-40  # keeps the direction of a zero vector, and its gradient, finite


def normalise_vectors(vectors: Tensor, dim: int = -1) -> Tensor:
    """Scale `vectors` to unit length along `dim`. Zero stays zero."""
    return vectors * (vectors.square().sum(dim, keepdim=True) + MIN_SQUARED_NORM).rsqrt()


def compute_polar_factors(matrices: Tensor, is_reflection: Tensor | None = None) -> Tensor:
    """Return the orthogonal matrices that are nearest to `matrices` [..., d, d], whose norms are at most 1.

    For d = 2, the mask `is_reflection` [...] can prescribe the sign of each determinant.
    """
    if matrices.shape[-1] != 2:  # the iteration of Newton and Schulz
        for _ in range(POLAR_ITERATIONS):
            matrices = 1.5 * matrices - 0.5 * matrices @ matrices.mT @ matrices
        return matrices
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    signs = 1 - 2 * (a * d < b * c if is_reflection is None else is_reflection).to(a)
    cosines, sines = normalise_vectors(torch.stack([a + signs * d, c - signs * b]), 0)
    return torch.stack([cosines, -signs * sines, sines, signs * cosines], -1).unflatten(-1, (2, 2))


class Connection:
    """Parallel transport along the E edges of the graph of `problem`, between the tangent `frames` [n, d, D].

    A vector is transported by the least rotation of one tangent space onto the other.

    Attributes:
        transports: [E, d, d] orthogonal matrices, which map the components at an edge's head to those at its tail.
        preserves_orientation: whether the manifold is a surface on which no transport is a reflection.
    """

    def __init__(self, problem: Problem, frames: Tensor) -> None:
        self.problem = problem
        self.frames = frames
        self.dim = frames.shape[1]

        def multiply_frames(tails: Tensor, heads: Tensor) -> Tensor:
            return compute_dots(gather_rows(frames, tails)[:, :, None], gather_rows(frames, heads)[:, None])

        overlaps = map_blocks(multiply_frames, *problem.graph.edges, width=self.dim * frames[0].numel())
        is_reflection = self._mark_reflections(overlaps) if self.dim == 2 else None
        self.transports = compute_polar_factors(overlaps, is_reflection)
        self.preserves_orientation = is_reflection is not None and not is_reflection.any()

    def _mark_reflections(self, overlaps: Tensor) -> Tensor:
        """Return a mask [E] of the edges whose frames are oriented against each other, given their `overlaps`.

        On a mesh that can be so only where the faces have no common orientation, however sharp a fold is.
        """
        is_opposed = overlaps[:, 0, 0] * overlaps[:, 1, 1] < overlaps[:, 0, 1] * overlaps[:, 1, 0]
        mesh = self.problem.domain
        if isinstance(mesh, Mesh) and is_opposed.any():
            is_opposed &= torch.isin(self.problem.graph.edges, orient_faces(mesh)[1]).any(0)
        return is_opposed

    def _expand_nodes(self, nodes: Tensor) -> Tensor:
        """Return the rows [..., d] of the components at `nodes` [...]."""
        return self.dim * nodes[..., None] + enumerate_rows(self.frames[0])

    def build_equation(self, scalar: Equation) -> Equation:
        """Return the vector heat equation with the weights, mass and conditions of `scalar`, on this graph.

        Its energy Σ w |u_i - R_ij u_j|² is that of a graph on the d n components, whose weights w R_ij have either
        sign. The Robin term restores the diagonal of `scalar`.
        """
        dim = self.dim
        tails, heads = self._expand_nodes(scalar.graph.edges)
        edges = torch.stack(torch.broadcast_tensors(tails[:, :, None], heads[:, None])).flatten(1)
        weights = (scalar.graph.weights[:, None, None] * self.transports).flatten()
        graph = Graph(edges, weights, scalar.mass.repeat_interleave(dim))
        robin = (scalar.graph.degree + scalar.reaction).repeat_interleave(dim) - graph.degree
        coordinates = self.problem.domain.points.detach().repeat_interleave(dim, 0)
        return Equation(graph, robin, scalar.dirichlet_mask.repeat_interleave(dim), None, coordinates, dim)

    @cached_property
    def displacement_sum(self) -> SparseOperator:
        """The matrix that maps values f [n] to the tangent field Σ_j w_ij f_j e_ij, for the edges e_ij from node i.

        An edge has the length of its chord. Its direction is the mean of the chord's projections at its two ends.
        """
        graph = self.problem.graph
        points = self.problem.domain.points

        def project_chords(tails: Tensor, heads: Tensor, transports: Tensor) -> Tensor:
            chords = (gather_rows(points, heads) - gather_rows(points, tails))[:, None]
            at_tails, at_heads = (compute_dots(gather_rows(self.frames, ends), chords) for ends in (tails, heads))
            forward = normalise_vectors(at_tails + compute_dots(transports, at_heads[:, None])) * chords.norm(dim=2)
            return torch.stack([forward, -compute_dots(transports.mT, forward[:, None])], 1)

        edge_vectors = map_blocks(project_chords, *graph.edges, self.transports, width=4 * self.frames[0].numel())
        rows = self._expand_nodes(graph.edges.T)
        indices = torch.stack(torch.broadcast_tensors(rows, graph.edges.flip(0).T[:, :, None])).flatten(1)
        entries = (graph.weights[:, None, None] * edge_vectors).flatten()
        return SparseOperator.from_coo(indices, entries, (self.dim * len(points), len(points)))
