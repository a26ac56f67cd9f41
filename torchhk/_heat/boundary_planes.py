"""The planes that approximate a cloud's boundary around a position, for the method of images.

Each cell at the boundary has one facet. Single facets of random samples are noisy, and the facet of a corner's cell
belongs to neither side, so a plane is the weighted mean of a cluster of facets with similar normals.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.problem import Problem
from .._geometry.search.neighbours import NeighbourSearch
from .._geometry.sources import compute_outward_normals
from .._util.tensors import (
    compute_dots,
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    map_blocks,
    scatter_sum,
)

# Divided by d, the most edges between the boundary and a point that has planes: farther than heat spreads before the
# samples resolve it. Counting edges ignores the boundary of another sheet.
MAX_EDGE_DISTANCE = 24
SQUARED_WINDOW_RATIO = 5.0  # the weight of a facet is exp(-distance² / (this · q)), so about five facets share a plane
MIN_CLUSTER_COSINE = 0.75  # between the normals of one cluster; it excludes the diagonal facet at a right angle
MAX_CORNER_COSINE = 0.5  # between the normals of two planes; a smaller turn is the curvature of one plane
# A plane fades in as its facets cover this range of the area that it has in the window, next to a corner.
COVERAGE_RANGE = 0.3, 0.7
MIN_WINDOW_EXPONENT = -200  # keeps the weights of distant facets positive


class Planes(NamedTuple):
    """P planes around each of Q positions."""

    outward: Tensor  # [Q, P, D] the unit normals
    clearance: Tensor  # [Q, P] the distances from the position
    presence: Tensor  # [Q, P] from 0 where there is no such plane, to 1


class BoundaryFacets:
    """The boundary facets of the cloud of `problem`, which must have some."""

    def __init__(self, problem: Problem) -> None:
        domain = problem.domain
        cells = domain.cells
        is_near = problem.boundary.nodes
        nodes = find_nonzero(is_near)
        clearance = gather_rows(cells.clearance, nodes)

        self.dim = domain.dim
        self.normals = compute_outward_normals(domain, nodes)
        self.feet = gather_rows(domain.points, nodes) + clearance[:, None] * self.normals
        self.areas = gather_rows(cells.robin, nodes) * clearance
        self.search = NeighbourSearch(self.feet)
        self.candidate_count = 2 * domain.neighbours.shape[1]

        tails, heads = torch.cat([problem.graph.edges, problem.graph.edges.flip(0)], 1)
        for _ in range(MAX_EDGE_DISTANCE // self.dim):
            is_near = is_near | (scatter_sum(tails, gather_rows(is_near, heads).float(), len(is_near)) > 0)
        self.is_near = is_near

    def fit_planes(self, positions: Tensor, nodes: Tensor, squared_edges: Tensor) -> Planes:
        """Return d planes around each of the [Q, D] `positions`, given its nearest node and the local q, both [Q]."""
        rows = find_nonzero(gather_rows(self.is_near, nodes))
        table = positions.new_zeros(len(positions), self.dim, positions.shape[1] + 2)
        if len(rows):
            windows = SQUARED_WINDOW_RATIO * squared_edges[rows, None]
            width = self.candidate_count * max(self.candidate_count, positions.shape[1])
            table = table.index_copy(0, rows, map_blocks(self._fit_clusters, positions[rows], windows, width=width))
        return Planes(table[:, :, :-2], table[:, :, -2], table[:, :, -1])

    def _fit_clusters(self, positions: Tensor, windows: Tensor) -> Tensor:
        """Return the fields of `Planes` as [Q, d, D + 2], for the [Q, 1] squared radii `windows`.

        Each plane takes the heaviest cluster among the facets that form a convex corner with the earlier planes.
        """

        def evaluate_window(squared_distances: Tensor) -> Tensor:
            return (-squared_distances / windows).clamp(min=MIN_WINDOW_EXPONENT).exp()

        facets = self.search(positions, self.candidate_count)[1]
        offsets = gather_rows(self.feet, facets) - positions[:, None]
        normals = gather_rows(self.normals, facets)
        weights = gather_rows(self.areas, facets) * evaluate_window(compute_squared_norms(offsets))
        # These only select a seed, for which float32 suffices.
        excess_cosines = (normals.detach().float() @ normals.detach().float().mT).sub_(MIN_CLUSTER_COSINE).relu_()
        corner_area = ((math.pi * windows).sqrt() / 2) ** (self.dim - 1)
        min_coverage, full_coverage = COVERAGE_RANGE

        planes = []
        for _ in range(self.dim):
            relative_weights = (weights / weights.amax(1, keepdim=True)).detach().nan_to_num().clamp(min=1e-20).float()
            seeds = ((relative_weights[:, None] @ excess_cosines)[:, 0] * (weights > 0)).argmax(1)
            cosines = compute_dots(normals, normals[enumerate_rows(seeds), seeds, None])
            members = weights * ((cosines - MIN_CLUSTER_COSINE) / (1 - MIN_CLUSTER_COSINE)).clamp(min=0)
            area = members.sum(1, keepdim=True)
            fractions = members / torch.where(area > 0, area, 1)
            outward = torch.nn.functional.normalize((fractions[:, None] @ normals)[:, 0], dim=1)

            # Each facet is continued along a circular arc to the position's own foot point.
            heights = compute_dots(offsets, outward[:, None])
            lateral_offsets = offsets - heights[:, :, None] * outward[:, None]
            sagittas = compute_dots(lateral_offsets, normals) / 2
            clearance = (fractions * (heights + sagittas)).sum(1, keepdim=True)
            distance = clearance.clamp(min=0)

            coverage = area / (corner_area * evaluate_window(distance.square()))
            presence = ((coverage - min_coverage) / (full_coverage - min_coverage)).clamp(0, 1)
            planes.append(torch.cat([outward, distance, presence], 1))
            is_corner = (compute_dots(normals, outward[:, None]) < MAX_CORNER_COSINE) & (heights < clearance)
            weights = weights * is_corner
        return torch.stack(planes, 1)
