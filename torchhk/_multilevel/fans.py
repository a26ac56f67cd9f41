"""Retriangulation of planar fans, as importers make of polygons, before a mesh is subdivided.

Subdividing a fan of n triangles would bisect all its spokes, and the Delaunay triangulation of the result would take
n² flips. Flipping spokes to the short diagonals between their neighbours leaves the surface as it is. Each round
removes about a third of them, and the total length of the edges falls from the order of n to that of log n.
"""

import torch
from torch import Tensor

from .._geometry.mesh.triangulation import get_next_halfedge, group_halfedges
from .._geometry.segments import rank_points
from .._util.tensors import compute_dots, enumerate_rows, find_nonzero, gather_rows, hash_indices, scatter_min

MIN_FAN_SIZE = 32  # faces around one vertex. The spokes of a smaller fan add few vertices.
MAX_DIAGONAL_RATIO = 0.5  # of a new diagonal's length to the old one's
MAX_DIHEDRAL_ANGLE = 1e-3  # of planar neighbours, which allows for float32 coordinates. Lengths change by its square.
MIN_EAR_HEIGHT = 2e-5  # of a new face, relative to the new diagonal. Below it, three vertices count as collinear.


def flip_planar_fans(points: Tensor, faces: Tensor) -> Tensor:
    """Return faces [F, 3] of the same surface without large planar fans, or `faces` itself if it has none."""
    is_hub = faces.flatten().bincount() >= MIN_FAN_SIZE
    fan_rows = find_nonzero(gather_rows(is_hub, faces).any(1))
    if len(fan_rows) == 0:
        return faces
    points = points.detach()
    ranks = rank_points(points)
    fan_faces = gather_rows(faces, fan_rows)
    while (flipped_faces := _flip_spokes(points, fan_faces, is_hub, ranks)) is not None:
        fan_faces = flipped_faces
        faces = faces.index_copy(0, fan_rows, fan_faces)
    return faces


def _flip_spokes(points: Tensor, faces: Tensor, is_hub: Tensor, ranks: Tensor) -> Tensor | None:
    """Flip edges at `is_hub` [n] that share no face, by hashes of their `ranks` [n]. Return None if none is due."""
    groups = group_halfedges(faces, len(points))
    halfedges = enumerate_rows(groups.twins)
    halfedges = find_nonzero((halfedges < groups.twins) & (gather_rows(groups.twins, groups.twins) == halfedges))
    twins = torch.stack([halfedges, gather_rows(groups.twins, halfedges)])
    following = get_next_halfedge(twins)
    tails, heads, apexes = (gather_rows(faces.flatten(), i) for i in (twins, following, get_next_halfedge(following)))
    is_spoke = (tails[0] == heads[1]) & gather_rows(is_hub, tails).any(0)
    is_due = is_spoke & _has_short_planar_diagonal(*gather_rows(points, torch.cat([tails, apexes])))
    if len(due := find_nonzero(is_due)) == 0:
        return None

    face_indices = twins[:, due] // 3
    priorities = hash_indices(gather_rows(ranks, tails[:, due]).sum(0)) << 32 | due
    min_priorities = scatter_min(face_indices.flatten(), priorities.repeat(2), priorities.max().repeat(len(faces)))
    flips = due[(gather_rows(min_priorities, face_indices) == priorities).all(0)]
    # The faces (p, q, r) and (q, p, s) become (p, s, r) and (q, r, s).
    new_faces = torch.stack([tails[:, flips], apexes[:, flips].flip(0), apexes[:, flips]], 2)
    return faces.index_copy(0, twins[:, flips].flatten() // 3, new_faces.flatten(0, 1))


def _has_short_planar_diagonal(p: Tensor, q: Tensor, r: Tensor, s: Tensor) -> Tensor:
    """Return a mask [E] of the quadrilaterals psqr [E, D] that are planar and convex, with rs much shorter than pq."""
    length = (q - p).norm(dim=1)
    direction = (q - p) / length[:, None]
    offsets = torch.stack([r, s]) - p
    positions = compute_dots(offsets, direction)  # of r and s along pq
    perpendiculars = offsets - positions[..., None] * direction
    heights = perpendiculars.norm(dim=2)
    is_planar = (perpendiculars / heights[..., None]).sum(0).norm(dim=1) < MAX_DIHEDRAL_ANGLE

    diagonal = (s - r).norm(dim=1)
    crossing = (positions * heights.flip(0)).sum(0) / heights.sum(0)  # of the two diagonals, along pq
    ear_height = torch.minimum(crossing, length - crossing) * heights.sum(0) / diagonal
    return is_planar & (ear_height > MIN_EAR_HEIGHT * diagonal) & (diagonal < MAX_DIAGONAL_RATIO * length)
