"""`RawShape`, the polygon mesh that every reader returns, and the triangulation of its polygons.

Polygons of mixed sizes are stored as two flat arrays: `corners` concatenates the vertex indices of all polygons, and
`sizes` holds the corner count of each. A polygon becomes a triangle fan if that reverses no triangle, and is otherwise
triangulated by ear clipping.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

EMPTY_INDICES = np.zeros(0, dtype=np.int64)

_MAX_SAMPLED_CELLS = 64  # enough for a majority vote between quadrilaterals and tetrahedra
_STRIP_RESTART_INDEX = -1  # PLY's separator between the triangle strips of one list


class RawShape(NamedTuple):
    """A file's geometry before validation and triangulation."""

    points: np.ndarray  # [N, D]
    corners: np.ndarray = EMPTY_INDICES  # [sum(sizes)] zero-based vertex indices
    sizes: np.ndarray = EMPTY_INDICES  # [P] corner count of each polygon
    normals: np.ndarray | None = None  # [N, 3]

    def append_faces(self, faces: np.ndarray) -> "RawShape":
        """Return a copy that also has the equally sized polygons `faces` [F, size]."""
        sizes = np.full(len(faces), faces.shape[1])
        return self._replace(corners=np.append(self.corners, faces), sizes=np.append(self.sizes, sizes))

    def apply_transform(self, matrix: np.ndarray) -> "RawShape":
        """Return this cloud or triangle mesh under the affine map `matrix` [4, 4], in float64.

        A reflection also reverses the winding, so that outward faces stay outward. Normals transform by the inverse
        transpose.
        """
        linear = matrix[:3, :3]
        corners = self.corners
        if np.linalg.det(linear) < 0:
            corners = corners.reshape(-1, 3)[:, ::-1].ravel()
        normals = None
        with np.errstate(invalid="ignore"):  # A missing point or normal stays non-finite.
            points = self.points @ linear.T + matrix[:3, 3]
            if self.normals is not None:
                normals = self.normals @ np.linalg.pinv(linear)
                normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        return RawShape(points, corners, self.sizes, normals)

    def check_corners(self) -> None:
        """Raise `ValueError` unless every corner is an integer index into `points`."""
        corners = self.corners
        point_count = len(self.points)
        invalid = corners[(corners < 0) | (corners >= point_count) | (corners != np.floor(corners))]
        if invalid.size:
            raise ValueError(
                f"a face has the index {invalid[0]:.12g}, which is out of range for {point_count} vertices"
            )


def concatenate_shapes(parts: Sequence[RawShape]) -> RawShape:
    """Return the disjoint union of three-dimensional `parts`. A part without normals contributes rows of NaN."""
    if not parts:
        return RawShape(np.zeros((0, 3)))
    for part in parts:
        part.check_corners()  # After the offset, an invalid index could refer to a vertex of another part.
    offsets = np.cumsum([0, *(len(part.points) for part in parts)])
    normals = [np.full(part.points.shape, np.nan) if part.normals is None else part.normals for part in parts]
    return RawShape(
        np.concatenate([part.points for part in parts]),
        np.concatenate([part.corners + offset for part, offset in zip(parts, offsets)]),
        np.concatenate([part.sizes for part in parts]),
        np.concatenate(normals),
    )


def reject_volume_cells(cell_name: str) -> NoReturn:
    """Raise the error for a volume mesh whose cells are `cell_name`, such as "tetrahedra"."""
    raise ValueError(
        f"it holds {cell_name}, which fill a volume: extract their surface, or save only their points as a solid cloud"
    )


def is_tetrahedral_mesh(point_count: int, corners: np.ndarray, sizes: np.ndarray) -> bool:
    """Return whether most faces have four corners, and most of a sample of those share three with another.

    Adjacent tetrahedra share a triangle, whereas adjacent quadrilaterals share an edge.
    """
    has_four_corners = sizes == 4
    if 2 * has_four_corners.sum() <= len(sizes):
        return False
    if not has_four_corners.all():
        corners = corners[np.repeat(has_four_corners, sizes)]
    cells = corners.reshape(-1, 4)
    stride = -(-len(cells) // _MAX_SAMPLED_CELLS)
    sampled_cells = cells[::stride]

    # Only a cell with three sampled vertices can share a triangle with a sampled cell.
    is_sampled_vertex = np.zeros(point_count, dtype=np.uint8)
    is_sampled_vertex[sampled_cells] = 1
    sampled_vertex_counts = sum(is_sampled_vertex[column] for column in cells.T)
    candidates = np.sort(cells[sampled_vertex_counts >= 3], axis=1)
    candidates = candidates[np.diff(candidates, axis=1).all(1)]  # A cell with a repeated corner is a triangle.

    def has_shared_triangle(cell: np.ndarray) -> bool:
        return len(set(cell)) == 4 and bool((np.isin(candidates, cell).sum(1) == 3).any())

    return 2 * sum(map(has_shared_triangle, sampled_cells)) > len(sampled_cells)


def triangulate_polygons(points: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return triangles [F, 3], n - 2 for each polygon of n corners, in the polygons' order and winding."""
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    if points.shape[1] != 3:
        raise ValueError(f"only polygons in 3 dimensions can be triangulated, got {points.shape[1]}")
    corner_offsets = np.cumsum(sizes) - sizes
    triangle_offsets = corner_offsets - 2 * np.arange(len(sizes))
    triangles = np.empty((len(corners) - 2 * len(sizes), 3), dtype=np.int64)
    for size in np.unique(sizes):
        has_size = sizes == size
        polygons = corners[corner_offsets[has_size, None] + np.arange(size)]
        polygon_indices = np.arange(len(polygons))[:, None, None]
        with np.errstate(invalid="ignore"):  # A polygon with a non-finite corner becomes a fan.
            polygon_triangles = polygons[polygon_indices, _triangulate_outlines(points[polygons])]
        triangles[triangle_offsets[has_size, None] + np.arange(size - 2)] = polygon_triangles
    return triangles


def _triangulate_outlines(outlines: np.ndarray) -> np.ndarray:
    """Return local corner indices [P, n - 2, 3] that triangulate the polygons with positions `outlines` [P, n, 3].

    The fan around corner 0 is valid if the vector area of each of its triangles points along that of the polygon.
    """
    centred = outlines - outlines[:, :1]
    vector_areas = np.cross(centred[:, 1:-1], centred[:, 2:])
    normals = vector_areas.sum(1)
    second_corners = np.arange(1, outlines.shape[1] - 1)
    fan = np.stack([np.zeros_like(second_corners), second_corners, second_corners + 1], 1)
    triangles = np.tile(fan, (len(outlines), 1, 1))
    has_reversed_triangle = (np.einsum("ptk,pk->pt", vector_areas, normals) <= 0).any(1)
    for index in np.flatnonzero(has_reversed_triangle & normals.any(1)):
        triangles[index] = _clip_ears(centred[index], normals[index])
    return triangles


def _clip_ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return local corner indices [n - 2, 3] for `outline` [n, 3], projected along the dominant axis of `normal`."""
    from mapbox_earcut import triangulate_float64

    size = len(outline)
    projected = np.ascontiguousarray(np.delete(outline, np.abs(normal).argmax(), axis=1))
    ears = triangulate_float64(projected, np.array([size], dtype=np.uint32)).reshape(-1, 3).astype(np.int64)
    # A triangle inside a polygon has the polygon's winding exactly when its corners are in the polygon's order.
    ears.sort(axis=1)

    # earcut skips collinear and repeated corners. Triangles of zero area keep them connected.
    used_corners = np.unique(ears) if len(ears) else np.zeros(1, dtype=np.int64)
    skipped_corners = np.setdiff1d(np.arange(size), used_corners)
    previous_corners = used_corners[np.searchsorted(used_corners, skipped_corners) - 1]
    slivers = np.stack([previous_corners, skipped_corners, (skipped_corners + 1) % size], 1)
    padding = np.zeros((size, 3), dtype=np.int64)
    return np.concatenate([ears, slivers, padding])[: size - 2]


def triangulate_strips(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the non-degenerate triangles [F, 3] of triangle strips, each of which may restart at an index of -1."""
    sequence = np.insert(corners, np.cumsum(sizes), _STRIP_RESTART_INDEX)
    positions = np.arange(len(sequence))
    last_restart = np.maximum.accumulate(np.where(sequence == _STRIP_RESTART_INDEX, positions, -1))
    keeps_winding = (positions - last_restart)[:-2] % 2 == 1  # The winding alternates along a strip.
    a, b, c = sequence[:-2], sequence[1:-1], sequence[2:]
    triangles = np.where(keeps_winding, [a, b, c], [b, a, c]).T
    is_within_strip = (triangles != _STRIP_RESTART_INDEX).all(1)
    return triangles[is_within_strip & (a != b) & (b != c) & (a != c)]
