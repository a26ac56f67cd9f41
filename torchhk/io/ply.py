"""Reading and writing PLY.

The header declares elements (vertex, face, ...). An element is a sequence of records, and a record holds one value or
one length-prefixed list for each property. The reader computes the byte offset of every property in every record, and
then gathers only the properties that it needs. Text is first parsed to float64, so the same code decodes both
encodings. Declared counts are checked against the data before memory is allocated for them.
"""

import re
import struct
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from .._util.storage import PathLike, write_atomically
from .parsing import is_padding, normalise_nan
from .raw_shape import EMPTY_INDICES, RawShape, triangulate_strips

# The type code of each PLY type, in the notation that NumPy and `struct` share.
_TYPE_CODES = {
    **dict(zip(["char", "uchar", "short", "ushort", "int", "uint", "float", "double"], "bBhHiIfd")),
    **dict(zip(["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"], "bBhHiIqQ")),
    **dict(zip(["float16", "float32", "float64"], "efd")),
    "bool": "B",
}
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_HEADER_START_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*ply(?=\s)", re.IGNORECASE)
# If lines end in CR alone, an LF after the last one is the first byte of the data.
_HEADER_END_PATTERN = re.compile(
    rb"\n[ \t]*end_header[ \t]*(?:\r\n?|\n|\Z)|\r[ \t]*end_header[ \t]*(?:\r|\n|\Z)", re.IGNORECASE
)
_GEOMETRY_ELEMENTS = ("vertex", "face", "tristrips")
_TEXT_VALUE_BYTES = 8  # Each text value is parsed to a float64.
_INVALID_LENGTH = 2**40  # This replaces a list length that is not a count, so that the record ends beyond any file.
_NO_POINTS_MESSAGE = "it holds no points: there is no vertex with x, y and z"


class _Property(NamedTuple):
    """One value in each record, or a list of values that follows its length."""

    name: str
    value_code: str  # such as "<f"
    length_code: str | None = None  # the type of a list's length; None for a scalar


class _Element(NamedTuple):
    """A sequence of records, each of which holds all the properties in order."""

    name: str
    record_count: int
    properties: list[_Property]

    @property
    def has_lists(self) -> bool:
        return any(prop.length_code for prop in self.properties)


class _Header(NamedTuple):
    is_text: bool
    elements: list[_Element]  # only the non-empty ones
    byte_count: int

    def describe_counts(self) -> str:
        counts = " and ".join(f"{element.record_count} of {element.name!r}" for element in self.elements)
        return f"the header declares {counts}"


class _Column(NamedTuple):
    """A view of one property in R records. Nothing is copied before `gather_values`."""

    data: memoryview
    value_code: str
    offsets: np.ndarray | range  # [R], in bytes
    lengths: np.ndarray | None = None  # [R] for a list property

    def gather_values(self) -> np.ndarray:
        """Return the concatenated values of all records: [R] for a scalar property, and [sum(lengths)] for a list."""
        value_size = struct.calcsize(self.value_code)
        if self.lengths is None:
            return _gather_bytes(self.data, self.offsets, value_size).view(self.value_code)
        max_length = int(self.lengths.max())
        if self.lengths.min() == max_length > 0:
            return _gather_bytes(self.data, self.offsets, value_size * max_length).view(self.value_code)
        preceding_counts = np.cumsum(self.lengths) - self.lengths
        value_offsets = np.repeat(np.asarray(self.offsets) - value_size * preceding_counts, self.lengths)
        value_offsets += np.arange(0, value_size * len(value_offsets), value_size)
        return _gather_bytes(self.data, value_offsets, value_size).view(self.value_code)


_Table = dict[str, _Column]  # the columns of one element, by property name
_Tables = dict[str, _Table]  # by element name


def read_ply(path: Path) -> RawShape:
    """Read the vertices, normals, polygons and triangle strips of a text or binary PLY file."""
    content = path.read_bytes()
    header = _parse_header(content)
    _check_vertex_properties(header)
    if header.is_text:
        tables = _locate_text_tables(header, normalise_nan(content[header.byte_count :].rstrip(b"\0\x1a")))
    else:
        tables = _locate_binary_tables(header, memoryview(content)[header.byte_count :])
    points = _gather_vectors(tables["vertex"], "x", "y", "z")
    if points is None:
        raise ValueError(_NO_POINTS_MESSAGE)
    corners, sizes = _gather_index_lists(tables, "face")
    shape = RawShape(points, corners, sizes, _gather_vectors(tables["vertex"], "nx", "ny", "nz"))
    strip_triangles = triangulate_strips(*_gather_index_lists(tables, "tristrips"))
    return shape.append_faces(strip_triangles) if len(strip_triangles) else shape


def _gather_vectors(table: _Table, *names: str) -> np.ndarray | None:
    """Return the properties `names` as [R, len(names)], or None if one is missing or is a list."""
    if any(name not in table or table[name].lengths is not None for name in names):
        return None
    return np.column_stack([table[name].gather_values() for name in names])


def _get_index_column(table: _Table) -> _Column | None:
    """Return the vertex indices of a face or strip element, under either of their usual names."""
    return table.get("vertex_indices", table.get("vertex_index"))


def _gather_index_lists(tables: _Tables, element_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return an element's concatenated vertex indices and the length of each list. Both are empty if it is absent."""
    if element_name not in tables:
        return EMPTY_INDICES, EMPTY_INDICES
    column = _get_index_column(tables[element_name])
    if column is None or column.lengths is None:
        raise ValueError(f"the {element_name} element has no vertex_indices list")
    return column.gather_values(), column.lengths


# The header


def _parse_header(content: bytes) -> _Header:
    start = _HEADER_START_PATTERN.match(content)
    end = _HEADER_END_PATTERN.search(content, start.end()) if start else None
    if start is None or end is None:
        raise ValueError("it does not start with a header from 'ply' to 'end_header'")
    encoding = ""
    elements: list[_Element] = []

    def get_code(type_name: str) -> str:
        # float64 keeps every digit of a text value, whatever its declared type, and lets no index overflow.
        return "=d" if encoding == "ascii" else _BYTE_ORDERS[encoding] + _TYPE_CODES[type_name]

    for line in content[start.end() : end.start()].decode(errors="replace").splitlines():
        match line.split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if encoding and count.isdecimal():
                elements.append(_Element(name, int(count), []))
            case ["property", value_type, name] if elements and value_type in _TYPE_CODES:
                elements[-1].properties.append(_Property(name, get_code(value_type)))
            case ["property", "list", length_type, value_type, name] if (
                elements and length_type in _TYPE_CODES and value_type in _TYPE_CODES
            ):
                elements[-1].properties.append(_Property(name, get_code(value_type), get_code(length_type)))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"the header line {line!r} is not valid")
    nonempty_elements = [element for element in elements if element.record_count and element.properties]
    return _Header(encoding == "ascii", nonempty_elements, end.end())


def _check_vertex_properties(header: _Header) -> None:
    """Raise `ValueError` unless the header declares vertices with uncompressed coordinates."""
    has_coordinates = False
    for element in header.elements:
        names = {prop.name for prop in element.properties}
        if "packed_position" in names:
            raise ValueError("it is a compressed Gaussian splat: export it as an uncompressed PLY")
        has_coordinates |= element.name == "vertex" and {"x", "y", "z"} <= names
    if not has_coordinates:
        raise ValueError(_NO_POINTS_MESSAGE)


# Records in a byte buffer


def _locate_binary_tables(header: _Header, body: memoryview) -> _Tables:
    """Return the tables of a binary body, in which only padding may follow the records."""
    located = _locate_elements(header.elements, body)
    if located is not None:
        tables, end_offset = located
        if is_padding(bytes(body[end_offset:])):
            return tables
    raise ValueError(f"{header.describe_counts()}, which does not match the file's size")


def _locate_elements(elements: list[_Element], data: memoryview) -> tuple[_Tables, int] | None:
    """Return the tables of consecutive `elements` and their end offset, or None if they do not fit in `data`."""
    tables = {}
    offset = 0
    for element in elements:
        located = _locate_element(element, data, offset)
        if located is None:
            return None
        tables[element.name], offset = located
    return tables, offset


def _locate_element(element: _Element, data: memoryview, start: int) -> tuple[_Table, int] | None:
    """Return the table and the end offset of the element at `start`, or None if it does not fit in `data`.

    Records usually have the size of the first one, which a vectorised pass verifies. The sequential scan starts only
    at the first record of another size.
    """
    available_bytes = len(data) - start
    min_record_size = sum(struct.calcsize(prop.length_code or prop.value_code) for prop in element.properties)
    if element.record_count * min_record_size > available_bytes:
        return None
    first_bounds = _scan_record_bounds(element, data, start, 1)
    if first_bounds is None:
        return None
    stride = int(first_bounds[1]) - start
    if not element.has_lists:
        starts = range(start, start + stride * element.record_count, stride)
        table, _ = _locate_properties(element, data, first_bounds[:1], len(data))
        return {name: column._replace(offsets=starts) for name, column in table.items()}, starts.stop

    assumed_count = min(element.record_count, available_bytes // stride)
    bounds = np.arange(start, start + stride * assumed_count + 1, stride)
    table, ends = _locate_properties(element, data, bounds[:-1], len(data))
    has_assumed_size = ends == bounds[1:]
    verified_count = assumed_count if has_assumed_size.all() else int(has_assumed_size.argmin())
    remaining_count = element.record_count - verified_count
    if remaining_count:
        remaining_bounds = _scan_record_bounds(element, data, int(bounds[verified_count]), remaining_count)
        if remaining_bounds is None:
            return None
        record_starts = np.concatenate([bounds[:verified_count], remaining_bounds[:-1]])
        table, ends = _locate_properties(element, data, record_starts, len(data))
    return table, int(ends[-1])


def _locate_properties(
    element: _Element, data: memoryview, starts: np.ndarray, limits: np.ndarray | int
) -> tuple[_Table, np.ndarray]:
    """Return the table of the records at the byte offsets `starts` [R], and their end offsets [R].

    A list whose length field would extend beyond `limits` counts as empty. Of properties that share a name, the first
    is kept.
    """
    table: _Table = {}
    # A property is at `offsets + fixed_size`. Only lists change `offsets`, so scalars share one array.
    offsets = starts
    fixed_size = 0
    for name, value_code, length_code in element.properties:
        if length_code is None:
            table.setdefault(name, _Column(data[fixed_size:], value_code, offsets))
            fixed_size += struct.calcsize(value_code)
            continue
        length_column = _Column(data[fixed_size:], length_code, offsets)
        fixed_size += struct.calcsize(length_code)
        lengths = _gather_list_lengths(length_column, is_in_bounds=offsets <= limits - fixed_size)
        table.setdefault(name, _Column(data[fixed_size:], value_code, offsets, lengths))
        offsets = offsets + lengths * struct.calcsize(value_code)
    return table, offsets + fixed_size


def _scan_record_bounds(element: _Element, data: memoryview, offset: int, record_count: int) -> np.ndarray | None:
    """Return the byte boundaries [record_count + 1] of the records from `offset`, or None if they do not fit."""
    list_layouts = []
    scalar_size = 0  # of the scalars since the previous list
    for _, value_code, length_code in element.properties:
        if length_code is None:
            scalar_size += struct.calcsize(value_code)
        else:
            byte_order, length_type = length_code[0], length_code[1]
            prefix = struct.Struct(f"{byte_order}{scalar_size}x{length_type}")  # It skips the scalars.
            list_layouts.append((prefix.unpack_from, prefix.size, struct.calcsize(value_code)))
            scalar_size = 0
    bounds = array("q", [offset])
    try:
        for _ in range(record_count):
            for unpack_length, prefix_size, value_size in list_layouts:
                (length,) = unpack_length(data, offset)
                if not 0 <= length < _INVALID_LENGTH or length % 1:
                    return None
                offset += prefix_size + int(length) * value_size
            offset += scalar_size
            bounds.append(offset)
    except struct.error:
        return None
    return np.asarray(bounds) if offset <= len(data) else None


def _gather_list_lengths(column: _Column, is_in_bounds: np.ndarray) -> np.ndarray:
    """Return int64 list lengths [R]: 0 if out of bounds, and `_INVALID_LENGTH` if negative, fractional or too large."""
    if is_in_bounds.all():
        stored = column.gather_values()
    else:
        stored = np.zeros(len(is_in_bounds), column.value_code)
        stored[is_in_bounds] = column._replace(offsets=np.asarray(column.offsets)[is_in_bounds]).gather_values()
    with np.errstate(invalid="ignore"):
        lengths = stored.astype(np.int64)
    lengths[(lengths != stored) | (lengths < 0) | (lengths > _INVALID_LENGTH)] = _INVALID_LENGTH
    return lengths


def _gather_bytes(data: memoryview, offsets: np.ndarray | range, size: int) -> np.ndarray:
    """Return the `size` bytes at each of `offsets`, which need not be aligned, as an array of void items."""
    window_count = max(len(data) - size + 1, 0)
    windows: np.ndarray = np.ndarray(window_count, f"V{size}", data, strides=(1,))
    if isinstance(offsets, range):
        return windows[offsets.start : offsets.stop : offsets.step]
    return windows[offsets]


# Text has two layouts: one record per line, possibly with extra values, or a stream in which line breaks mean nothing.


def _locate_text_tables(header: _Header, body: bytes) -> _Tables:
    """Return the tables of a text body in the layout that fits the header. Raise `ValueError` if both layouts do."""
    lines = list(filter(bytes.strip, body.splitlines()))
    value_counts = np.fromiter(map(len, map(bytes.split, lines)), np.int64, len(lines))
    if len(lines) == sum(element.record_count for element in header.elements):
        return _select_text_layout(header.elements, lines, value_counts)
    mismatch = f"{header.describe_counts()}, but {len(lines)} lines follow"
    try:
        tables = _parse_as_stream(header.elements, lines, value_counts)
    except ValueError as error:
        raise ValueError(f"{mismatch}, and {error}") from None
    ends_in_newline = body.rstrip(b" \t").endswith((b"\n", b"\r"))
    if _may_be_truncated(header.elements, value_counts, ends_in_newline):
        raise ValueError(
            f"it is ambiguous: {mismatch}, which may be records wrapped at {value_counts[0]} values "
            "or a truncated file with extra values on each line"
        )
    return tables


def _select_text_layout(elements: list[_Element], lines: list[bytes], value_counts: np.ndarray) -> _Tables:
    """Return the tables of a body that has as many lines as records. If both layouts fit, valid faces decide."""
    try:
        line_tables, has_extra_values = _parse_by_line(elements, lines, value_counts)
    except ValueError as line_error:
        try:
            return _parse_as_stream(elements, lines, value_counts)
        except ValueError:
            raise line_error from None
    if not has_extra_values:
        return line_tables
    try:
        stream_tables = _parse_as_stream(elements, lines, value_counts)
    except ValueError:
        return line_tables
    if not _has_valid_faces(stream_tables):
        return line_tables
    if not _has_valid_faces(line_tables):
        return stream_tables
    raise ValueError("it is ambiguous: its lines may be records with extra values, or records that span lines")


def _parse_by_line(elements: list[_Element], lines: list[bytes], value_counts: np.ndarray) -> tuple[_Tables, bool]:
    """Return the tables if each line is a record, and whether all lines of some element end in extra values."""
    tables = {}
    has_extra_values = False
    next_line = 0
    for element in elements:
        element_lines = slice(next_line, next_line + element.record_count)
        next_line = element_lines.stop
        if element.name not in _GEOMETRY_ELEMENTS:
            continue
        actual_counts = value_counts[element_lines]
        limits = _TEXT_VALUE_BYTES * np.cumsum(actual_counts)
        starts = limits - _TEXT_VALUE_BYTES * actual_counts
        data = _parse_text_values(lines[element_lines], actual_counts)
        tables[element.name], ends = _locate_properties(element, data, starts, limits)
        expected_counts = (ends - starts) // _TEXT_VALUE_BYTES
        is_long = actual_counts > expected_counts
        is_short = actual_counts < expected_counts
        # Extra values on only some lines indicate corruption, such as a wrong length or a number split in two.
        if is_long.all():
            has_extra_values = True
        elif is_short.any() or is_long.any():
            row = np.argmax(is_short if is_short.any() else is_long)
            if expected_counts[row] >= _INVALID_LENGTH:
                raise ValueError(f"{element.name} {row} has a list whose length is not a count")
            raise ValueError(f"{element.name} {row} has {actual_counts[row]} values instead of {expected_counts[row]}")
    return tables, has_extra_values


def _parse_as_stream(elements: list[_Element], lines: list[bytes], value_counts: np.ndarray) -> _Tables:
    """Return the tables if line breaks are ignored. The records must consume every value."""
    data = _parse_text_values(lines, value_counts)
    located = _locate_elements(elements, data)
    if located is not None:
        tables, end_offset = located
        if end_offset == len(data):
            return tables
    raise ValueError(f"their {value_counts.sum()} values do not form those records")


def _has_valid_faces(tables: _Tables) -> bool:
    """Return whether every face, if there are any, has at least three corners, all of which are vertex indices."""
    column = _get_index_column(tables.get("face", {}))
    if column is None or column.lengths is None:
        return True
    vertex_count = max(len(vertex_column.offsets) for vertex_column in tables["vertex"].values())
    return bool(column.lengths.min() >= 3 and np.isin(column.gather_values(), np.arange(vertex_count)).all())


def _may_be_truncated(elements: list[_Element], value_counts: np.ndarray, ends_in_newline: bool) -> bool:
    """Return whether a valid stream could also be the first lines of a longer file with extra values on each line.

    List lengths confirm where records start, and so do lines that hold a whole number of records.
    """
    if len(value_counts) < 2 or any(element.has_lists for element in elements):
        return False
    line_width = value_counts[0]
    record_width = len(elements[0].properties)
    complete_line_widths = value_counts if ends_in_newline else value_counts[:-1]
    splits_records = line_width > record_width and line_width % record_width != 0
    return bool(splits_records and (complete_line_widths == line_width).all())


def _parse_text_values(lines: list[bytes], value_counts: np.ndarray) -> memoryview:
    """Return all values of `lines` as the bytes of a float64 array."""
    try:
        # The count detects a parse that stops early without raising. The sentinel 0 extends that to the last token.
        values = np.fromstring(b" ".join([*lines, b"0"]), sep=" ")[:-1]
        if len(values) == value_counts.sum():
            return values.view(np.uint8).data
    except ValueError:
        pass
    raise ValueError("one of its values is not a number")


# Writing


def write_ply(
    path: PathLike,
    points: torch.Tensor | ArrayLike,
    faces: torch.Tensor | ArrayLike | None,
    *,
    colours: torch.Tensor | ArrayLike | None = None,
    fields: Mapping[str, torch.Tensor | ArrayLike] | None = None,
) -> None:
    """Write a binary little-endian PLY file atomically.

    Args:
        path: The output file. An existing file is replaced only once the new one is complete.
        points: [N, 3] coordinates, stored as float64.
        faces: [F, 3] vertex indices, or None for a point cloud.
        colours: [N, 3] RGB integers from 0 to 255.
        fields: [N] values by name, each stored as a float64 vertex property. A name is one ASCII word.

    Example:
        >>> import tempfile, torchhk
        >>> points, faces = torchhk.shapes.icosphere(1)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_ply(f"{directory}/sphere.ply", points, faces, fields={"height": points[:, 2]})
        ...     torch.equal(torchhk.read(f"{directory}/sphere.ply")[1], faces)
        True
    """
    coordinates = _to_checked_array("points", points, (None, 3))
    point_count = len(coordinates)
    properties = {axis: ("double", values) for axis, values in zip("xyz", coordinates.T)}
    if colours is not None:
        channels = _to_checked_array("colours", colours, (point_count, 3), upper_bound=256).T
        properties |= {name: ("uchar", values) for name, values in zip(("red", "green", "blue"), channels)}
    for name, field in (fields or {}).items():
        if name in properties or not re.fullmatch(r"[!-~]+", name):
            raise ValueError(f"a field's name must be one ASCII word other than {list(properties)}, got {name!r}")
        properties[name] = ("double", _to_checked_array(f"the field {name!r}", field, (point_count,)))

    header = ["ply", "format binary_little_endian 1.0", f"element vertex {point_count}"]
    header += [f"property {type_name} {name}" for name, (type_name, _) in properties.items()]
    vertex_dtype = np.dtype([(name, "<" + _TYPE_CODES[type_name]) for name, (type_name, _) in properties.items()])
    element_records = [np.rec.fromarrays([values for _, values in properties.values()], vertex_dtype)]
    if faces is not None:
        triangles = _to_checked_array("faces", faces, (None, 3), upper_bound=point_count)
        header += [f"element face {len(triangles)}", "property list uchar int vertex_indices"]
        face_dtype = np.dtype("u1,<i4,<i4,<i4")
        element_records.append(np.rec.fromarrays([np.full(len(triangles), 3), *triangles.T], face_dtype))
    with write_atomically(path) as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        file.writelines(records.tobytes() for records in element_records)


def _to_checked_array(
    name: str, value: torch.Tensor | ArrayLike, shape: tuple[int | None, ...], upper_bound: int | None = None
) -> np.ndarray:
    """Return the argument `name` as an array of `shape`, in which None matches any length.

    With `upper_bound`, the entries must be integers from 0 to `upper_bound - 1`.
    """
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.double()  # NumPy has no bfloat16.
        value = tensor.numpy()
    values = np.asarray(value)
    lengths_match = all(expected in (None, actual) for expected, actual in zip(shape, values.shape))
    if values.ndim != len(shape) or not lengths_match:
        expected_shape = str(list(shape)).replace("None", "any")
        raise ValueError(f"{name} must have shape {expected_shape}, got {list(values.shape)}")
    if upper_bound is not None:
        requirement = f"{name} must be integers from 0 to {upper_bound - 1}"
        if values.dtype.kind not in "iu":
            raise ValueError(f"{requirement}, got dtype {values.dtype}")
        out_of_range = values[(values < 0) | (values >= upper_bound)]
        if out_of_range.size:
            raise ValueError(f"{requirement}, got {out_of_range[0]}")
    return values
