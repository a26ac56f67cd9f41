"""The public readers: they select a format by the file's extension, then validate and triangulate its geometry."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from .._discretisation.storage import is_stored_manifold
from .._util.storage import PathLike
from ..manifold import Manifold
from ..settings import Settings
from .arrays import read_npy, read_npz
from .brain import is_freesurfer, read_freesurfer, read_gifti
from .columns import Columns
from .gltf import read_gltf
from .parsing import add_path_to_errors
from .ply import read_ply
from .raw_shape import RawShape, is_tetrahedral_mesh, reject_volume_cells, triangulate_polygons
from .scans import read_e57, read_las, read_pcd
from .tables import read_table
from .text_meshes import read_obj, read_off, read_stl
from .vtk import read_vtk

_SHAPE_READERS: dict[str, Callable[[Path], RawShape]] = {
    ".ply": read_ply,
    ".obj": read_obj,
    ".off": read_off,
    ".stl": read_stl,
    ".pcd": read_pcd,
    ".e57": read_e57,
    **dict.fromkeys((".las", ".laz"), read_las),
    **dict.fromkeys((".glb", ".gltf"), read_gltf),
    **dict.fromkeys((".vtk", ".vtp", ".vtu"), read_vtk),
    **dict.fromkeys((".gii", ".gii.gz"), read_gifti),
    **dict.fromkeys((".pial", ".white", ".inflated", ".sphere", ".orig", ".smoothwm", ".surf"), read_freesurfer),
}
_TABLE_READERS: dict[str, Callable[[Path, Columns], RawShape]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys((".xyz", ".pts", ".csv", ".tsv", ".txt"), read_table),
}

SUFFIXES = frozenset({*_SHAPE_READERS, *_TABLE_READERS})
"""The file extensions that `read_shape` supports, in lower case and with the leading dot."""


class Shape(NamedTuple):
    """A file's geometry, as CPU tensors in the file's vertex order.

    Attributes:
        points: [N, D] float64 coordinates. The row of a missing point is not finite.
        faces: [F, 3] int64 vertex indices, or None for a point cloud.
        normals: [N, 3] float64, with NaN for a point without a normal, or None if no point has one.
    """

    points: torch.Tensor
    faces: torch.Tensor | None
    normals: torch.Tensor | None


def load(
    path: PathLike,
    *,
    columns: Columns = None,
    dim: int | None = None,
    boundary: str | torch.Tensor | ArrayLike | None = None,
    potential: torch.Tensor | ArrayLike | None = None,
    settings: Settings | None = None,
    repair: bool | None = None,
) -> Manifold:
    """Build a `Manifold` from a file, with the file's normals if it has any.

    An option that is None takes the default of `Manifold`, or its stored value in a file from `Manifold.save`.

    Args:
        path: A file that `read_shape` supports, or one from `Manifold.save`.
        columns: The coordinate columns of a table, as in `read_shape`.
        dim: The intrinsic dimension of a point cloud. It is estimated by default.
        boundary: The boundary condition, as in `Manifold`. The default is "reflect".
        potential: The potential, as in `Manifold`.
        settings: The numerical settings.
        repair: Whether to repair the shape. The default is True.

    Returns:
        A manifold on the CPU, whose point i is vertex i of the file.

    Example:
        >>> import tempfile, torchhk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     torchhk.io.write_ply(f"{directory}/sphere.ply", *torchhk.shapes.icosphere(1))
        ...     manifold = torchhk.load(f"{directory}/sphere.ply")
        >>> len(manifold)
        42
    """
    options: dict[str, Any] = {
        "dim": dim,
        "boundary": boundary,
        "potential": potential,
        "settings": settings,
        "repair": repair,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    if columns is None and is_stored_manifold(path):
        return Manifold.load(path, **overrides)
    points, faces, normals = read_shape(path, columns=columns)
    return Manifold(points, faces, normals=normals, **overrides)


def read(path: PathLike, *, columns: Columns = None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Read the points and triangles of a file. This is `read_shape` without the normals.

    Args:
        path: A file that `read_shape` supports.
        columns: The coordinate columns of a table, as in `read_shape`.

    Returns:
        Points [N, D] as float64, and triangles [F, 3] as int64 or None for a point cloud.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "square.obj")
        ...     _ = path.write_text("v 0 0 0\\nv 1 0 0\\nv 1 1 0\\nv 0 1 0\\nf 1 2 3 4\\n")
        ...     points, faces = read(path)
        >>> faces.tolist()
        [[0, 1, 2], [0, 2, 3]]
    """
    shape = read_shape(path, columns=columns)
    return shape.points, shape.faces


def read_shape(path: PathLike, *, columns: Columns = None) -> Shape:
    """Read the points, triangles and normals of a mesh, point cloud or table.

    Vertices are never merged, split or reordered. Those of an STL file are its distinct corners in order of first
    appearance. A polygon of n corners becomes n - 2 triangles.

    Args:
        path: A file whose extension is in `SUFFIXES`, or a FreeSurfer surface of any name.
        columns: The coordinate columns of a table, as names or zero-based indices, or "all" for D-dimensional data.
            By default they are inferred from the header.

    Returns:
        A `Shape` of `points` [N, D], `faces` [F, 3] or None, and `normals` [N, 3] or None.

    Raises:
        FileNotFoundError: `path` does not exist.
        ImportError: The format needs an extra that is not installed.
        ValueError: The content is invalid, ambiguous or unsupported.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "scan.csv")
        ...     _ = path.write_text("id,x,y,z\\n7,0.5,1,2\\n8,3,4,5\\n")
        ...     shape = read_shape(path, columns=["x", "z"])
        >>> shape.points.tolist()
        [[0.5, 2.0], [3.0, 5.0]]
    """
    path = Path(path)
    with add_path_to_errors(path):
        return _build_shape(_read_raw_shape(path, columns))


def get_suffix(path: Path) -> str:
    """Return the lower-case extension that selects a reader. After a final ".gz" it has two parts, as in ".gii.gz"."""
    part_count = 2 if path.suffix.lower() == ".gz" else 1
    return "".join(path.suffixes[-part_count:]).lower()


def _read_raw_shape(path: Path, columns: Columns) -> RawShape:
    """Call the reader of the format of `path`."""
    file_size = path.stat().st_size  # This raises FileNotFoundError before any other check.
    if not (columns is None or isinstance(columns, str)):
        columns = list(columns)
    selects_columns = columns not in (None, "all")
    if not path.is_file():
        raise ValueError("it is not a regular file")
    if not selects_columns and is_freesurfer(path):
        return read_freesurfer(path)
    suffix = get_suffix(path)
    if suffix not in SUFFIXES:
        raise ValueError(f"its extension must be one of {' '.join(sorted(SUFFIXES))}, got {suffix!r}")
    if file_size == 0:
        raise ValueError("the file is empty")
    if suffix in _TABLE_READERS:
        return _TABLE_READERS[suffix](path, columns)
    if selects_columns:
        raise ValueError(f"a {suffix} file has no columns to select, got columns={columns!r}: omit columns")
    return _SHAPE_READERS[suffix](path)


def _build_shape(raw_shape: RawShape) -> Shape:
    """Validate and triangulate `raw_shape`, and convert it to tensors."""
    points = _to_float64(raw_shape.points)
    sizes = raw_shape.sizes
    if len(points) == 0:
        raise ValueError("it holds no points")
    if not np.isfinite(points).all(1).any():
        raise ValueError(f"each of its {len(points)} points has a coordinate that is not finite")
    incomplete_faces = np.flatnonzero(sizes < 3)
    if incomplete_faces.size:
        index = incomplete_faces[0]
        raise ValueError(f"face {index} (counting from 0) has only {sizes[index]} corners")
    raw_shape.check_corners()
    corners = raw_shape.corners.astype(np.int64)
    if is_tetrahedral_mesh(len(points), corners, sizes):
        reject_volume_cells("tetrahedra")
    faces = torch.from_numpy(triangulate_polygons(points, corners, sizes)) if len(sizes) else None
    return Shape(torch.from_numpy(points), faces, _mask_missing_normals(raw_shape.normals))


def _mask_missing_normals(normals: np.ndarray | None) -> torch.Tensor | None:
    """Return `normals` [N, 3] with NaN in the missing rows, or None if all are missing.

    Exporters write a missing normal as zero or as non-finite values.
    """
    if normals is None:
        return None
    normals = _to_float64(normals)
    is_valid = np.isfinite(normals).all(1) & normals.any(1)
    if not is_valid.any():
        return None
    if not is_valid.all():
        normals = np.where(is_valid[:, None], normals, np.nan)
    return torch.from_numpy(normals)


def _to_float64(array: np.ndarray) -> np.ndarray:
    """Return `array` as a contiguous, writable float64 base-class array, copying it only if necessary."""
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN sets the flag.
        return np.require(array, np.float64, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
