"""The shortest path between two points, as a polyline.

The distances from the two ends add up to their minimum along that path. A path of edges that keeps their sum low is
found first. It is then straightened, by moving each point towards the middle of its neighbours and back onto the shape.
"""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._util.tensors import gather_rows, to_numpy
from .distance import compute_distances
from .vectors import get_resolved_root

# Each stage cuts every segment into parts, and then takes straightening steps. A segment cuts across a crease, so it
# must end much shorter than an edge.
STAGES = (2, 90), (2, 15), (3, 10)
MOMENTUM = 0.9  # lets a stage of k steps straighten about k segments, and not sqrt(k)


def _find_edge_path(problem: Problem, ends: Sources, distance_sums: Tensor) -> Tensor:
    """Return the nodes [P] of a path between the nearest nodes of the two `ends`, given `distance_sums` [n].

    An edge costs its length, times one plus its detour in sample spacings. Lengths alone would favour the directions of
    a regular mesh's edges, by up to 15%.
    """
    edges = problem.graph.edges
    detours = (distance_sums - distance_sums.min()).nan_to_num(posinf=0) / problem.mean_spacing
    costs = problem.compute_squared_edge_lengths().sqrt() * (1 + gather_rows(detours, edges).mean(0))
    keys, first_edges = np.unique(to_numpy(edges[0] * len(detours) + edges[1]), return_index=True)
    graph = scipy.sparse.csr_array((to_numpy(costs)[first_edges], np.divmod(keys, len(detours))), (len(detours),) * 2)
    source, target = ends.nearest.tolist()
    predecessors = scipy.sparse.csgraph.dijkstra(graph, directed=False, indices=target, return_predecessors=True)[1]
    nodes = [source]
    while nodes[-1] != target:
        nodes.append(int(predecessors[nodes[-1]]))
    return edges.new_tensor(nodes)


class _Polyline(NamedTuple):
    """P points of the shape. Each is projected near its own node, so that it cannot jump to a part that is close."""

    points: Tensor  # [P, D]
    nodes: Tensor  # [P]

    def subdivide(self, part_count: int) -> "_Polyline":
        """Cut each segment into `part_count` equal ones. So segments stay in proportion to the edges around them."""
        steps = torch.arange(part_count * (len(self.points) - 1) + 1, device=self.points.device)
        segments = (steps // part_count).clamp(max=len(self.points) - 2)
        fractions = steps.double() / part_count - segments
        points = torch.lerp(self.points[segments], self.points[segments + 1], fractions[:, None])
        return _Polyline(points, self.nodes[segments + (fractions > 0.5)])

    def straighten(self, problem: Problem, step_count: int) -> "_Polyline":
        """Minimise Σ length² / initial length over the segments, by projected gradient steps.

        That keeps their proportions. Equal lengths would let a segment cut through a finely meshed thin part.
        """
        points, nodes = self
        lengths = points.diff(dim=0).norm(dim=1, keepdim=True).clamp(min=1e-30)
        fractions = lengths[:-1] / (lengths[:-1] + lengths[1:])
        previous = points
        for _ in range(step_count):
            ahead = points + MOMENTUM * (points - previous)
            targets = (ahead[1:-1] + torch.lerp(ahead[:-2], ahead[2:], fractions)) / 2
            projected = problem.locate_points(targets, nodes[1:-1])
            previous, points = points, torch.cat([points[:1], projected.positions, points[-1:]])
            nodes = torch.cat([nodes[:1], projected.nearest, nodes[-1:]])
        return _Polyline(points, nodes)


def find_geodesic_path(root: RootDiscretisation, source: Tensor, target: Tensor) -> Tensor:
    """Return the [P, D] path in the user's units. `source` and `target` are each a [1] index or a [1, D] position."""
    fine = get_resolved_root(root)
    problem = fine.geometry.problem
    samples = problem.domain.samples
    located = [fine.locate_sources(end) for end in (source, target)]
    positions = torch.cat([end.positions for end in located])
    ends = Sources.from_nodes(problem.domain, torch.cat([end.nearest for end in located]))
    if gather_rows(problem.graph.components, ends.nearest).diff().any():
        raise ValueError("source and target lie in different components, so no path joins them")

    distances = compute_distances(fine, gather_rows(samples.first_point, ends.nearest), torch.float64)
    nodes = _find_edge_path(problem, ends, gather_rows(distances.sum(0), samples.first_point) / samples.scale)
    nodes = torch.cat([nodes[:1], nodes[1:-1], nodes[-1:]])  # two, even if both ends have one node
    points = torch.cat([positions[:1], gather_rows(problem.domain.points, nodes[1:-1]), positions[1:]])
    path = _Polyline(points, nodes)
    for part_count, step_count in STAGES:
        path = path.subdivide(part_count).straighten(problem, step_count)
    return samples.centre + samples.scale * path.points
