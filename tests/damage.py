"""Meshes with the defects that exporters produce. A mesh is a pair of points and faces."""

import torch
from helpers import make_generator


def concatenate_meshes(*meshes):
    offsets = torch.tensor([0] + [len(points) for points, _ in meshes]).cumsum(0)
    all_points = torch.cat([points for points, _ in meshes])
    all_faces = torch.cat([faces + offset for (_, faces), offset in zip(meshes, offsets)])
    return all_points, all_faces


def convert_to_soup(mesh):
    """Give each face its own three vertices."""
    points, faces = mesh
    return points[faces.flatten()], torch.arange(faces.numel()).view(-1, 3)


def jitter_mesh(mesh, deviation, seed=0):
    points, faces = mesh
    return points + deviation * torch.randn(points.shape, generator=make_generator(seed), dtype=torch.float64), faces


def translate_mesh(mesh, *offset):
    points, faces = mesh
    return points + torch.tensor(offset, dtype=torch.float64), faces


def make_strip(column_count, row_count, left=0.0, right=1.0):
    """Triangulate a grid on [left, right] × [0, 1]. Faces 2i and 2i + 1 form a quadrilateral."""
    x = torch.linspace(left, right, column_count, dtype=torch.float64)
    y = torch.linspace(0, 1, row_count, dtype=torch.float64)
    first_corners = torch.arange(column_count * row_count).view(column_count, row_count)[:-1, :-1].reshape(-1, 1)
    faces = first_corners + torch.tensor([0, row_count, row_count + 1, 0, row_count + 1, 1])
    return torch.cartesian_prod(x, y, y[:1]), faces.view(-1, 3)


def make_back_faces(faces):
    """Return the backs of a strip's quadrilaterals, triangulated along their other diagonals."""
    quadrilaterals = torch.cat([faces[::2], faces[1::2, 2:]], 1)
    return quadrilaterals[:, [3, 2, 1, 3, 1, 0]].view(-1, 3)


def make_tube(side_count, bottom, top):
    """Roll a strip into a cylinder of radius 1. The vertices along its seam are duplicated."""
    points, faces = make_strip(side_count + 1, 7, 0, 2 * torch.pi)
    return torch.stack([points[:, 0].cos(), points[:, 0].sin(), bottom + (top - bottom) * points[:, 1]], 1), faces


def add_t_junctions(mesh, face_indices, fillers=False):
    """Insert two vertices into the first side of each of `face_indices`, but not into the neighbouring face.

    With `fillers`, zero-area faces close the junctions.
    """
    points, faces = mesh
    a, b, c = faces[face_indices].T
    u, v = len(points) + torch.arange(2 * len(a)).view(2, -1)
    pieces = [(a, u, c), (u, v, c), (v, b, c)]
    if fillers:
        pieces += [(a, v, u), (a, b, v)]
    new_points = [torch.lerp(points[a], points[b], fraction) for fraction in (0.3, 0.65)]
    unchanged_faces = faces[~torch.isin(torch.arange(len(faces)), face_indices)]
    return torch.cat([points, *new_points]), torch.cat([unchanged_faces, *(torch.stack(piece, 1) for piece in pieces)])
