"""Readers for NumPy's NPY and NPZ files. Nothing is ever unpickled."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from .columns import Columns, select_columns
from .raw_shape import RawShape, reject_volume_cells

# The lower-case names of the arrays in an NPZ archive, in order of preference
_POINT_ARRAY_NAMES = ("points", "vertices", "verts", "xyz", "pos", "v")
_FACE_ARRAY_NAMES = ("faces", "triangles", "f", "face")
_TETRAHEDRON_ARRAY_NAMES = ("tetrahedra", "tetras", "tetra", "tets", "tet")

_REAL_DTYPE_KINDS = "fiu"  # floating point, signed integer and unsigned integer


def read_npy(path: Path, columns: Columns) -> RawShape:
    """Read the points of an NPY file: an [N, D] array, or records with named fields."""
    return _extract_points(read_array(path), columns)


def read_array(path: Path) -> np.ndarray:
    """Return the array of an NPY file."""
    with path.open("rb") as file:
        return _parse_array(file, path.stat().st_size)


def read_npz(path: Path, columns: Columns) -> RawShape:
    """Read the only array of an NPZ archive as points, or its points, faces and normals by name."""
    content = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            members = {info.filename.removesuffix(".npy").lower(): info for info in archive.infolist()}

            def read_first_member(names: Iterable[str]) -> np.ndarray | None:
                for name in names:
                    if name in members:
                        with archive.open(members[name]) as file:
                            return _parse_array(file, members[name].file_size)
                return None

            has_only_points = len(members) == 1 and members.keys().isdisjoint([*_FACE_ARRAY_NAMES, "normals"])
            points = read_first_member(members if has_only_points else _POINT_ARRAY_NAMES)
            faces = read_first_member(_FACE_ARRAY_NAMES)
            normals = read_first_member(["normals"])
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is truncated or not an NPZ archive ({error})") from error
    if points is None:
        raise ValueError(f"none of its arrays {list(members)} is named 'points' or 'vertices'")
    shape = _extract_points(points, columns)
    if normals is not None and columns in (None, "all") and shape.points.shape[1] == 3:
        if normals.shape != shape.points.shape or normals.dtype.kind not in _REAL_DTYPE_KINDS:
            raise ValueError(f"its normals must be [{len(points)}, 3] numbers, got {describe_array(normals)}")
        shape = shape._replace(normals=normals)
    if faces is not None and faces.size:
        return _add_polygons(shape, faces)
    if not members.keys().isdisjoint(_TETRAHEDRON_ARRAY_NAMES):
        reject_volume_cells("tetrahedra")
    return shape


def describe_array(array: np.ndarray) -> str:
    """Return the dtype and shape of `array` for an error message."""
    return f"{array.dtype} of shape {list(array.shape)}"


def _parse_array(file: IO[bytes], file_size: int) -> np.ndarray:
    """Parse an NPY stream. Its header is first checked against `file_size`, because NumPy allocates before it reads."""
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    try:
        shape, _, dtype = read_header(file)
    except (TokenError, SyntaxError, TypeError) as error:
        raise ValueError("its array header is corrupt") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects: save an array of numbers instead")
    if math.prod(shape) * dtype.itemsize > file_size - file.tell():
        raise ValueError(f"the header declares an array of shape {list(shape)}, more than the file holds")
    file.seek(0)
    return npy_format.read_array(file, allow_pickle=False)


def _extract_points(array: np.ndarray, columns: Columns) -> RawShape:
    """Return the coordinates, and any normals, among the columns of `array` [N, D] or the fields of records [N]."""
    if array.dtype.names and array.ndim == 1:
        names = list(array.dtype.names)
        column_values = [array[name] for name in names]
    elif array.ndim == 2 and array.size:
        names = [""] * array.shape[1]
        column_values = list(array.T)
    else:
        remedy = ": if it is an image of points, save it reshaped to [-1, D]" if array.ndim == 3 else ""
        raise ValueError(f"points must be a non-empty [N, D] array, got {describe_array(array)}{remedy}")
    coordinate_columns, normal_columns = select_columns(names, columns)
    coordinates = [column_values[index] for index in coordinate_columns]
    normals = [column_values[index] for index in normal_columns]
    if any(values.dtype.kind not in _REAL_DTYPE_KINDS or values.ndim != 1 for values in coordinates + normals):
        raise ValueError(f"points must be real numbers, got {describe_array(array)}")
    points = np.column_stack(coordinates) if array.ndim == 1 else array[:, coordinate_columns]
    return RawShape(points, normals=np.column_stack(normals) if normals else None)


def _add_polygons(cloud: RawShape, faces: np.ndarray) -> RawShape:
    """Return `cloud` with `faces`: [F, size], PyTorch Geometric's [3, F], or PyVista's size-prefixed polygons."""
    if faces.ndim == 1 and faces.dtype.kind in "iu":
        size_indices = _find_size_prefixes(faces)
        if size_indices is not None:
            return cloud._replace(corners=np.delete(faces, size_indices), sizes=faces[size_indices].astype(np.int64))
    if faces.ndim != 2 or faces.dtype.kind not in _REAL_DTYPE_KINDS:
        raise ValueError(
            f"its faces must be [F, corners] indices, or PyVista's padded list, got {describe_array(faces)}"
        )
    row_count, column_count = faces.shape
    has_size_prefixes = column_count > 3 and (faces[:, 0] == column_count - 1).all()
    if has_size_prefixes:
        return cloud.append_faces(faces[:, 1:])
    is_transposed = row_count == 3 and column_count > 4  # [3, 4] is three quadrilaterals.
    return cloud.append_faces(faces.T if is_transposed else faces)


def _find_size_prefixes(faces: np.ndarray) -> list[int] | None:
    """Return the indices of the sizes in a flat array of size-prefixed polygons, or None if `faces` is not one."""
    values = faces.tolist()
    size_indices = []
    index = 0
    while index < len(values) and values[index] >= 3:
        size_indices.append(index)
        index += values[index] + 1
    return size_indices if index == len(values) else None
