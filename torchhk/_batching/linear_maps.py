"""Linear maps of the values at a batch's points. Each can also apply its transpose, which is its backward pass."""

from typing import Protocol

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.cloud.dimension import SPATIAL_DIM
from .._geometry.gradient import TangentGradient, assemble_one_ring_gradient
from .._geometry.mesh.domain import Mesh
from .._linalg.sparse import SparseOperator, assemble_csr, multiply_sparse
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, scatter_sum
from .disjoint_union import DisjointUnion, concatenate_indices


class BatchMap(Protocol):
    def __call__(self, block: Tensor, adjoint: bool) -> Tensor:
        """Apply the map, or its transpose if `adjoint`, to a `block` with any number of columns."""


class SparseMap:
    """A sparse matrix. A block is reshaped to as many rows as the matrix has columns."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> None:
        # Explicit zeros are dropped, because the value at a missing point may be NaN.
        nonzero = find_nonzero(values != 0)
        rows, columns, values = (gather_rows(array, nonzero) for array in (rows, columns, values))
        self.operator = SparseOperator(assemble_csr(rows, columns, values, shape))

    def __call__(self, block: Tensor, adjoint: bool) -> Tensor:
        matrix = self.operator.get_matrix(transpose=adjoint)
        return multiply_sparse(matrix, block.reshape(matrix.shape[1], -1).contiguous())


class DiagonalMap:
    """The diagonal matrix of `factors` [n], or the identity if `factors` is None."""

    def __init__(self, factors: Tensor | None) -> None:
        self.factors = factors

    def __call__(self, block: Tensor, adjoint: bool) -> Tensor:
        return block if self.factors is None else block * self.factors[:, None]


class ComposedMap:
    """The composition of `maps`, which are applied from first to last."""

    def __init__(self, *maps: BatchMap) -> None:
        self.maps = maps

    def __call__(self, block: Tensor, adjoint: bool) -> Tensor:
        for apply_map in reversed(self.maps) if adjoint else self.maps:
            block = apply_map(block, adjoint)
        return block


def build_pooling_map(union: DisjointUnion, dtype: torch.dtype, average: bool) -> BatchMap:
    """Return the map [N, C] -> [B, C] that sums over each shape, or takes the mass-weighted mean if `average`."""
    mass = union.samples.distribute_mass(union.mass)
    owners = union.points.shape_index
    if average:
        volumes = scatter_sum(owners, mass, union.shape_count)
        weights = mass / gather_rows(volumes, owners)
    else:
        weights = torch.ones_like(mass)
    return SparseMap(owners, enumerate_rows(owners), weights.to(dtype), (union.shape_count, len(owners)))


def get_reference_gradient(root: RootDiscretisation) -> TangentGradient:
    """Return the gradient of DiffusionNet's reference code for a mesh in R³, and else the shape's own.

    On a cloud, that code gives each normal an arbitrary sign, so it defines no result to reproduce.
    """
    domain = root.problem.domain
    if isinstance(domain, Mesh) and domain.points.shape[1] == SPATIAL_DIM:
        return root.get_cached("one-ring gradient", lambda: assemble_one_ring_gradient(domain))
    return root.gradient


def build_gradient_map(union: DisjointUnion, dtype: torch.dtype, is_reference: bool) -> BatchMap:
    """Return the gradient [N, C] -> [N · d, C] in the tangent frames, with each shape scaled to unit volume.

    If `is_reference`, it is `get_reference_gradient` in the user's units instead.
    """
    gradients = [get_reference_gradient(root) if is_reference else root.gradient for root in union.discretisations]
    samples = union.samples
    node_count = len(union.mass)
    point_count = len(samples.index)

    rows, columns = concatenate_indices([gradient.indices for gradient in gradients], union.nodes, 1)
    entries = torch.cat([gradient.entries for gradient in gradients], 1)  # [d, E]
    dim = len(entries)
    length_scales = union.time_scales.rsqrt() if is_reference else union.sum_over_nodes(union.mass) ** (1 / dim)
    entries = (entries * gather_rows(gather_rows(length_scales, union.nodes.shape_index), rows)).to(dtype)
    rows = rows * dim + enumerate_rows(entries)[:, None]
    node_gradient = SparseMap(rows.flatten(), columns.repeat(dim), entries.flatten(), (dim * node_count, node_count))
    if point_count == node_count:
        return node_gradient

    point_indices = enumerate_rows(samples.index)
    mass_fractions = samples.mass_fraction.to(dtype)
    restriction = SparseMap(samples.index, point_indices, mass_fractions, (node_count, point_count))
    expansion = SparseMap(point_indices, samples.index, torch.ones_like(mass_fractions), (point_count, node_count))
    return ComposedMap(restriction, node_gradient, expansion)
