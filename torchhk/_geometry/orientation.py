"""Consistent orientation of a mesh's faces and of a cloud's tangent planes.

"Outward" refers to the first three coordinates, and normals follow the right-hand rule.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._linalg.sparse import label_components
from .._util.tensors import find_first_members, find_nonzero, gather_rows, map_blocks, scatter_min, scatter_sum

if TYPE_CHECKING:
    from .mesh.domain import Mesh

MIN_MAJORITY = 0.5  # the net fraction of agreeing input orientations above which a component follows them
FLAT_COMPONENT_DIRECTION = 0.001, 0.003, 0.01  # a flat component has no outside, and faces in this direction
# A component that faces outward by less, as one in four dimensions may, follows its first element.
OUTWARD_TIE_TOLERANCE = 1e-5
# The vote of input normals that agree with the points throughout; two coplanar frames have the vote 1.
INPUT_NORMAL_VOTE = 0.5


def orient_faces(mesh: Mesh) -> tuple[Tensor, Tensor]:
    """Return the faces [F, 3], oriented consistently across every manifold edge, and the ambiguous vertices.

    A vertex is ambiguous if it lies on an edge of more than two faces, where several fans meet, or on the seam of a
    non-orientable component.
    """
    faces = mesh.faces
    order, counts = mesh.edge_groups
    group_ends = gather_rows(counts.cumsum(0), find_nonzero(counts == 2))
    pairs = gather_rows(order, torch.stack([group_ends - 2, group_ends - 1]))  # the half-edges of each manifold edge

    # Two faces conflict if they traverse their common edge in the same direction.
    is_ascending = gather_rows((faces < faces.roll(-1, 1)).flatten(), pairs)
    conflicts = is_ascending[0] == is_ascending[1]

    ambiguous = mesh.edge_groups.nonmanifold_halfedges
    if conflicts.any():
        components, signs = _solve_sign_constraints(pairs // 3, conflicts, len(faces))
        corners = gather_rows(_to_three_dimensions(mesh.points), faces)
        normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        areas = normals.norm(dim=1)
        signs = _orient_components(components, signs, corners.mean(1), normals, areas, torch.ones_like(areas))
        is_flipped = gather_rows(signs, pairs // 3).prod(0) < 0
        ambiguous = torch.cat([ambiguous, pairs[0, conflicts != is_flipped]])
        faces = torch.where(signs[:, None] < 0, faces.flip(1), faces)
    tails = mesh.faces.flatten()
    heads = mesh.faces.roll(-1, 1).flatten()
    boundary_vertices = torch.cat([gather_rows(tails, mesh.boundary_edges), gather_rows(heads, mesh.boundary_edges)])
    pinched_vertices = find_nonzero(boundary_vertices.bincount() > 2)
    return faces, torch.cat([gather_rows(tails, ambiguous), gather_rows(heads, ambiguous), pinched_vertices])


@torch.no_grad()
def orient_tangent_planes(
    points: Tensor, frames: Tensor, edges: Tensor, mass: Tensor, normals: Tensor | None
) -> Tensor:
    """Return signs [n] for the second axes of `frames` [n, 2, D] that orient them consistently along `edges` [2, E].

    The input `normals` [n, 3] are weighted by how well they agree with the points of their component.
    """
    votes = map_blocks(lambda i, j: _compute_edge_votes(points, frames, i, j), *edges, width=8 * points.shape[1])
    frame_normals = torch.linalg.cross(*_to_three_dimensions(frames).unbind(1))
    input_signs = torch.zeros_like(mass)
    if normals is not None:
        input_signs = (frame_normals * normals).sum(1)
        input_votes = gather_rows(input_signs, edges).prod(0)
        component = gather_rows(label_components(edges, len(points)), edges[0])
        agreement = input_votes * votes
        net = scatter_sum(component, agreement, len(points))
        gross = scatter_sum(component, agreement.abs(), len(points))
        reliability = net.clamp(min=0) / gross.clamp(min=1e-30)
        votes = votes + INPUT_NORMAL_VOTE * gather_rows(reliability, component) * input_votes
    components, signs = _propagate_votes(edges, votes, len(points))
    positions = _to_three_dimensions(points)
    return _orient_components(components, signs, positions, frame_normals * mass[:, None], mass, input_signs)


def _to_three_dimensions(vectors: Tensor) -> Tensor:
    """Truncate or zero-pad `vectors` to [..., 3]."""
    return torch.nn.functional.pad(vectors.detach(), (0, 3 - vectors.shape[-1]))


def _compute_edge_votes(points: Tensor, frames: Tensor, tails: Tensor, heads: Tensor) -> Tensor:
    """Return votes [E] from 1 for equally oriented planes to -1 for opposite ones; weak evidence is near zero.

    On a sphere, the reflection that swaps two points maps one tangent plane to the other, with reversed orientation.
    This also holds around a crease or a thin limb, where the planes face apart. Chords that leave the planes get the
    least weight.
    """
    tail_frames = gather_rows(frames, tails)
    head_frames = gather_rows(frames, heads)
    offsets = gather_rows(points, heads) - gather_rows(points, tails)
    chords = torch.nn.functional.normalize(offsets, dim=1, eps=1e-100)[:, None]
    tail_chords = (tail_frames * chords).sum(2)
    head_chords = (head_frames * chords).sum(2)
    reflected_products = tail_frames @ head_frames.mT - 2 * tail_chords[:, :, None] * head_chords[:, None]
    (a, b), (c, d) = reflected_products.permute(1, 2, 0)
    return (b * c - a * d) ** 3 * tail_chords.square().sum(1) * head_chords.square().sum(1)


def _solve_sign_constraints(edges: Tensor, differ: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return components [size], and signs [size] that change across exactly the `edges` [2, E] where `differ` is true.

    The signs are all 1 in a component whose constraints are inconsistent.
    """
    tails = 2 * edges[0]
    heads = 2 * edges[1] + differ
    cover = torch.stack([torch.cat([tails, tails ^ 1]), torch.cat([heads, heads ^ 1])])
    front, back = label_components(cover, 2 * size).view(-1, 2).T
    return torch.minimum(front, back).unique(return_inverse=True)[1], 1 - 2 * (front > back).long()


def _propagate_votes(edges: Tensor, votes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return components [size], and signs [size] whose products along `edges` greedily agree with `votes` [E].

    In each round every patch merges with the patch for which the summed votes are strongest, so single wrong edges are
    outvoted.
    """
    components = torch.arange(size, device=edges.device)
    signs = torch.ones_like(components)
    while len(crossing := find_nonzero(edges[0] != edges[1])):
        # Sum the votes of all edges between the same two patches.
        keys, slots = gather_rows(edges.amin(0) * size + edges.amax(0), crossing).unique(return_inverse=True)
        edges = torch.stack([keys // size, keys % size])
        votes = scatter_sum(slots, gather_rows(votes, crossing), len(keys))

        # Each patch chooses its strongest edge.
        ends = edges.T.flatten()
        costs = -votes.abs().repeat_interleave(2)
        best = find_nonzero(costs == gather_rows(scatter_min(ends, costs, costs.new_zeros(size)), ends))
        first = find_first_members(gather_rows(ends, best), size)
        chosen = gather_rows(best, first[first < len(best)]) // 2

        # Merge along the chosen edges, and express the other edges in the merged patches.
        merged, flips = _solve_sign_constraints(edges[:, chosen], gather_rows(votes, chosen) < 0, size)
        signs = signs * gather_rows(flips, components)
        components = gather_rows(merged, components)
        votes = votes * gather_rows(flips, edges).prod(0)
        edges = gather_rows(merged, edges)
        size = int(merged.max()) + 1
    return components, signs


def _orient_components(
    components: Tensor, signs: Tensor, positions: Tensor, normals: Tensor, areas: Tensor, input_signs: Tensor
) -> Tensor:
    """Flip the `signs` [M] of whole `components` to agree with `input_signs`, or else to face outward.

    The lengths of `normals` [M, 3] are the `areas` [M] of the elements at `positions` [M, 3].
    """
    count = int(components.max()) + 1
    total_area = scatter_sum(components, areas, count).clamp(min=1e-100)
    centroids = scatter_sum(components, positions * areas[:, None], count) / total_area[:, None]
    offsets = positions - gather_rows(centroids, components)
    sizes = scatter_sum(components, offsets.norm(dim=1) * areas, count) / total_area
    offsets = offsets + gather_rows(sizes, components)[:, None] * positions.new_tensor(FLAT_COMPONENT_DIRECTION)
    outward = scatter_sum(components, signs * (normals * offsets).sum(1), count)
    first_signs = gather_rows(signs, find_first_members(components, count))
    outward = outward + OUTWARD_TIE_TOLERANCE * sizes * total_area * first_signs
    majority = scatter_sum(components, signs * input_signs * areas, count)
    has_majority = majority.abs() > MIN_MAJORITY * scatter_sum(components, input_signs.abs() * areas, count)
    is_inverted = torch.where(has_majority, majority, outward) < 0
    return torch.where(gather_rows(is_inverted, components), -signs, signs)
