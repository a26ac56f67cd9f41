"""The disjoint union of several shapes: concatenation of their arrays and graphs, and the inverse splitting.

Each shape keeps its own normalised units in a union. Only node indices change, by the offset of the shape.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.graph import Boundary, Graph
from .._geometry.samples import Samples
from .._geometry.segments import Segments
from .._util.tensors import gather_rows, scatter_sum, sort_keys


class DisjointUnion:
    """The n `nodes` and N `points` of B discretised shapes, concatenated in the order of the shapes."""

    def __init__(self, discretisations: Sequence[RootDiscretisation]) -> None:
        self.discretisations = discretisations
        self.problems = [root.problem for root in discretisations]
        self.device = discretisations[0].inputs.points.device
        self.nodes = Segments.from_arrays([problem.domain.points for problem in self.problems])
        self.points = Segments.from_arrays([root.inputs.points for root in discretisations])

    @property
    def shape_count(self) -> int:
        return len(self.discretisations)

    def make_tensor(self, numbers: Sequence[float], dtype: torch.dtype = torch.long) -> Tensor:
        """Return `numbers` as a vector on the device of the shapes."""
        return torch.tensor(numbers, dtype=dtype, device=self.device)

    def sum_over_nodes(self, values: Tensor) -> Tensor:
        """Sum `values` [n] over each shape, and return [B]."""
        return scatter_sum(self.nodes.shape_index, values, self.shape_count)

    @cached_property
    def samples(self) -> Samples:
        """The map between all points and all nodes. It has no coordinates, since the shapes' may differ in number."""
        parts = [problem.domain.samples for problem in self.problems]
        mass_fractions = torch.cat([part.mass_fraction for part in parts])
        positions = mass_fractions.new_empty(sum(self.nodes.counts), 0)
        point_nodes = concatenate_indices([part.index for part in parts], self.nodes)
        return Samples(positions, point_nodes, mass_fractions, positions[0], 1.0)

    @cached_property
    def mass(self) -> Tensor:
        """The mass [n] of each node, in normalised units."""
        return torch.cat([problem.graph.mass for problem in self.problems])

    @cached_property
    def time_scales(self) -> Tensor:
        """The user's time [B] that one normalised unit of time stands for."""
        return self.make_tensor([root.units.time for root in self.discretisations], torch.float64)

    @cached_property
    def volume_scales(self) -> Tensor:
        """The user's volume [B] that one normalised unit of volume stands for."""
        return self.make_tensor([root.units.volume for root in self.discretisations], torch.float64)

    @property
    def point_mass(self) -> Tensor:
        """The mass [N] of each point, in the user's units."""
        return self.samples.distribute_mass(self.mass) * gather_rows(self.volume_scales, self.points.shape_index)


def concatenate_optional(arrays: Sequence[Tensor | None]) -> Tensor | None:
    """Concatenate `arrays`, which are either all tensors or all None."""
    tensors = [array for array in arrays if array is not None]
    return torch.cat(tensors) if tensors else None


def concatenate_indices(arrays: Sequence[Tensor], nodes: Segments, dim: int = 0) -> Tensor:
    """Concatenate one array of local node indices for each shape along `dim`, as node indices of the union."""
    segments = Segments([array.shape[dim] for array in arrays], nodes.device)
    indices = torch.cat(list(arrays), dim)
    indices.movedim(dim, -1).add_(segments.broadcast(nodes.starts))
    return indices


def concatenate_laplacians(laplacians: Sequence[tuple[Graph, Boundary]], nodes: Segments) -> tuple[Graph, Boundary]:
    """Return the block-diagonal Laplacian of the union, given one for each shape."""
    graphs, boundaries = zip(*laplacians)
    edges = concatenate_indices([graph.edges for graph in graphs], nodes, 1)
    weights = torch.cat([graph.weights for graph in graphs])
    mass = torch.cat([graph.mass for graph in graphs])
    boundary = Boundary(*(torch.cat(field) for field in zip(*boundaries)))
    return Graph(edges, weights, mass), boundary


def split_coo(coo_indices: Tensor, values: Tensor, nodes: Segments) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Split block-diagonal `coo_indices` [2, E] and `values` [..., E] into each shape's local indices and values.

    The entries of a shape keep their order.
    """
    owners = gather_rows(nodes.shape_index, coo_indices[0])
    if (owners[1:] < owners[:-1]).any():
        owners, order = sort_keys(owners, len(nodes))
        coo_indices = torch.stack([gather_rows(indices, order) for indices in coo_indices])
        values = values[..., order]
    entries = Segments(owners.bincount(minlength=len(nodes)).tolist(), nodes.device)
    return entries.split(coo_indices - gather_rows(nodes.starts, owners), 1), entries.split(values, -1)


def split_laplacian(laplacian: tuple[Graph, Boundary], nodes: Segments) -> list[tuple[Graph, Boundary]]:
    """Split the Laplacian of a union into one for each shape."""
    graph, boundary = laplacian
    edges, weights = split_coo(graph.edges, graph.weights, nodes)
    graphs = map(Graph, edges, weights, nodes.split(graph.mass))
    boundaries = map(Boundary, *(nodes.split(field) for field in boundary))
    return list(zip(graphs, boundaries))
