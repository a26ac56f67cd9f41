"""Geodesic distances between arbitrary pairs of points, from those to a few landmarks.

The excess e = distance - chord is interpolated, so flat regions are exact. With weights W that average the landmarks
around each point, e(x, y) ≈ Σ W_xl e(l, y) + Σ W_yk e(x, k) - Σ W_xl W_yk e(l, k). The error of this sum is the product
of the interpolation errors at the two ends (Gordon, 1971).
"""

from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._multilevel.aggregation import contract_edges
from .._multilevel.coarsening import Hierarchy
from .._util.tensors import enumerate_rows, gather_rows, iterate_blocks
from .distance import VALUES_PER_NODE, HeatMethod
from .reduced_basis import partition_into_cells

LANDMARK_COUNT = 256  # more lower the error of far pairs little: it is then that of the heat method
MAX_TABLE_NODES = 32_000  # limits the table to 130 MB. A larger shape uses a coarse level, which is less accurate.
WEIGHT_WIDTH = 0.4  # the standard deviation of W, in spacings of the landmarks


def estimate_landmark_spacing(problem: Problem) -> float:
    """Return the typical distance between neighbouring landmarks."""
    return (problem.volume / LANDMARK_COUNT) ** (1 / problem.domain.dim)


class LandmarkDistances:
    """The excess of distances over chords on the problem of `hierarchy`, which has no gradient."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        problem = hierarchy.problem
        self._level = None
        for depth in count(1):
            if len(problem.graph.mass) <= MAX_TABLE_NODES or (level := hierarchy.get_level(depth)) is None:
                break
            self._level, problem = level, level.problem
        graph = problem.graph
        points = problem.domain.points
        edges = contract_edges(graph.edges, enumerate_rows(points), len(points))  # without loops and repeats
        landmarks = partition_into_cells(problem, edges, points, LANDMARK_COUNT)[1]
        markov_graph = replace(graph, weights=graph.weights.clamp(min=0))  # a coarse level has a few negative weights
        heat_method = HeatMethod(replace(problem, precomputed=(markov_graph, problem.boundary)), {})
        sources = Sources.from_nodes(heat_method.problem.domain, landmarks)
        blocks = iterate_blocks(len(landmarks), VALUES_PER_NODE * len(points), points.device, 2**22)
        distances = torch.cat([heat_method.compute_distances(sources[block]) for block in blocks], 1)
        distances = gather_rows(distances, heat_method.ranks[: len(points)])

        weights = (distances / (WEIGHT_WIDTH * estimate_landmark_spacing(problem))).square().div(-2).softmax(1)
        excesses = (distances - torch.cdist(points, gather_rows(points, landmarks))).nan_to_num(posinf=0)
        mean_excesses = weights @ gather_rows(excesses, landmarks)
        self._table = torch.cat([weights, excesses - mean_excesses / 2], 1)  # [n, 2 · landmarks]

    def interpolate_excess(self, x: Sources, y: Sources) -> Tensor:
        """Return e [B] for the pairs `x` and `y`, each in one component. It is differentiable in their weights."""
        (weights_x, excesses_x), (weights_y, excesses_y) = (self._interpolate_table(end).chunk(2, 1) for end in (x, y))
        return (weights_x * excesses_y + weights_y * excesses_x).sum(1)

    def _interpolate_table(self, end: Sources) -> Tensor:
        end = end if self._level is None else self._level.locate(end)
        return torch.nn.functional.embedding_bag(end.nodes, self._table, mode="sum", per_sample_weights=end.weights)
