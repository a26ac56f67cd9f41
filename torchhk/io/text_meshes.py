"""Readers for the text mesh formats: Wavefront OBJ, MNI surfaces, Geomview OFF, and STL with its binary variant."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .parsing import (
    BLANK_BYTES,
    MAX_QUOTED_LINE_LENGTH,
    NumberedLines,
    is_padding,
    parse_floats,
    parse_indices,
    read_lines,
    strip_comments,
)
from .raw_shape import RawShape

# An MNI object starts with a letter for its type, in lower case if binary data follows. Wavefront's keywords are in
# lower case too, but no zero byte follows them.
_MNI_START_PATTERN = re.compile(rb"\s*(?P<polygons>P)(\s+[\d.]+){5}\s|\s*L\s+[\d.]+\s+\d+\s|[pl][^\n]{0,23}\0")
_MNI_START_BYTES = 200  # enough for the pattern above
_MNI_HEADER_TOKEN_COUNT = 6  # "P" and five material coefficients

# The keyword is optional, and ModelNet writes the counts directly after it: "OFF700 664 0".
_OFF_HEADER_PATTERN = re.compile(
    r"(?:(?:ST)?C?(?P<normals>N?)C?OFF\s*)?(?P<vertices>\d+)[ \t]+(?P<faces>\d+)(?![\d.]).*", re.IGNORECASE
)
_OFF_KEYWORD_BYTES = 80  # enough for the keyword line, which is all the text that a binary file has

_STL_HEADER_BYTES = 84  # The last four hold the facet count.
_STL_FACET_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


# Wavefront OBJ


def read_obj(path: Path) -> RawShape:
    """Read a Wavefront OBJ file, or an MNI surface, which has the same extension."""
    with path.open("rb") as file:
        mni_start = _MNI_START_PATTERN.match(file.read(_MNI_START_BYTES))
    if mni_start is None:
        return _read_wavefront(path)
    if not mni_start["polygons"]:
        raise ValueError("it is an MNI object that is binary or holds lines: only text with polygons is supported")
    return _read_mni(path)


def _read_wavefront(path: Path) -> RawShape:
    statements = _group_statements(strip_comments(read_lines(path)))
    if not statements["v"]:
        raise ValueError("it holds no points: read as UTF-8 text, it has no line that starts with v")
    points = parse_floats(statements["v"], (1, 2, 3))
    normals = parse_floats(statements["vn"], (1, 2, 3))
    if not statements["f"]:
        return RawShape(points, normals=normals if len(normals) == len(points) else None)
    polygons = [line.split()[1:] for line in statements["f"].values()]
    sizes = np.array([len(polygon) for polygon in polygons])
    references = [token for polygon in polygons for token in polygon]  # Each is v, v/vt, v//vn or v/vt/vn.
    line_numbers = np.repeat(list(statements["f"]), sizes)

    def resolve_indices(keyword: str, tokens: list[str]) -> np.ndarray:
        """Return zero-based indices. Positive ones count from 1, and negative ones back from the face's line."""
        indices = parse_indices(tokens)
        preceding_counts = np.searchsorted(list(statements[keyword]), line_numbers)
        return np.where(indices < 0, indices + preceding_counts, indices - 1)

    corners = resolve_indices("v", [token.partition("/")[0] for token in references])
    invalid = np.flatnonzero((corners < 0) | (corners >= len(points)))
    if invalid.size:
        raise ValueError(
            f"line {line_numbers[invalid[0]]} has the index {references[invalid[0]]}, "
            f"which is out of range for {len(points)} vertices"
        )
    has_corner_normals = all(token.count("/") == 2 and token[-1] != "/" for token in references)
    if not has_corner_normals:
        return RawShape(points, corners, sizes)
    normal_indices = resolve_indices("vn", [token.rpartition("/")[2] for token in references])
    return RawShape(points, corners, sizes, _assign_vertex_normals(len(points), corners, normals, normal_indices))


def _group_statements(lines: NumberedLines) -> dict[str, NumberedLines]:
    """Return the "v", "vn" and "f" statements by keyword.

    A final backslash continues only those statements. In any other it may be the end of a Windows path.
    """
    statements: dict[str, NumberedLines] = {"v": {}, "vn": {}, "f": {}}
    continued_text = ""
    for number, line in lines.items():
        if continued_text and line.split(None, 1)[0] in statements:
            raise ValueError(f"line {number} starts a statement, but the previous line ends in a backslash")
        statement = continued_text + line
        continued_text = ""
        keyword = statement.split(None, 1)[0]
        if keyword not in statements:
            continue
        if statement.endswith("\\"):
            continued_text = statement[:-1] + " "
        else:
            statements[keyword][number] = statement
    if continued_text:
        raise ValueError("it is truncated: the last line ends in a backslash")
    return statements


def _assign_vertex_normals(
    vertex_count: int, corners: np.ndarray, normals: np.ndarray, normal_indices: np.ndarray
) -> np.ndarray | None:
    """Return vertex normals [N, 3], or None if an index is invalid or the corners at some vertex disagree."""
    if ((normal_indices < 0) | (normal_indices >= len(normals))).any():
        return None
    corner_normals = normals[normal_indices]
    vertex_normals = np.zeros((vertex_count, 3))
    vertex_normals[corners] = corner_normals
    return vertex_normals if np.array_equal(vertex_normals[corners], corner_normals, equal_nan=True) else None


# Surfaces of the Montreal Neurological Institute (MNI)


def _read_mni(path: Path) -> RawShape:
    """Read the sections that follow the header: points, normals, colours, polygon end offsets and corners."""
    tokens = " ".join(read_lines(path).values()).split()
    cursor = _MNI_HEADER_TOKEN_COUNT

    def consume_tokens(count: int) -> list[str]:
        nonlocal cursor
        cursor += count
        if count < 0 or cursor > len(tokens):
            raise ValueError("it is an MNI surface that is truncated or compressed")
        return tokens[cursor - count : cursor]

    point_count = int(consume_tokens(1)[0])
    points, normals = np.array(consume_tokens(6 * point_count), dtype=np.float64).reshape(2, point_count, 3)
    polygon_count, colour_mode = map(int, consume_tokens(2))
    colour_count = {0: 1, 1: polygon_count}.get(colour_mode, point_count)  # per object, polygon or vertex
    consume_tokens(4 * colour_count)  # RGBA
    sizes = np.diff(parse_indices(consume_tokens(polygon_count)), prepend=0)
    corners = parse_indices(consume_tokens(int(sizes.sum())))
    if cursor < len(tokens):
        raise ValueError("it is an MNI file of several objects: save each surface in a separate file")
    return RawShape(points, corners, sizes, normals)


# Geomview OFF


def read_off(path: Path) -> RawShape:
    """Read a text OFF file, or its variants with colours, normals or texture coordinates."""
    with path.open("rb") as file:
        if b"OFF BINARY" in file.readline(_OFF_KEYWORD_BYTES):
            raise ValueError("it is a binary OFF: save it as text, or as PLY")
    lines = list(strip_comments(read_lines(path)).items())
    header = _OFF_HEADER_PATTERN.match("\n".join(line for _, line in lines[:2]))
    if header is None:
        raise ValueError("read as UTF-8 text, it does not start with OFF, COFF or NOFF and the vertex and face counts")
    vertex_count = int(header["vertices"])
    face_count = int(header["faces"])
    has_normals = bool(header["normals"])
    header_line_count = header[0].count("\n") + 1
    body = lines[header_line_count:]

    declared_counts = f"the header declares {vertex_count} vertices and {face_count} faces"
    if len(body) < vertex_count + face_count:
        raise ValueError(f"{declared_counts}, but {len(body)} lines follow")
    vertices = parse_floats(dict(body[:vertex_count]), range(6 if has_normals else 3))
    corner_tokens, sizes = _split_off_faces(iter(body[vertex_count:]))
    if len(sizes) != face_count:
        raise ValueError(f"{declared_counts}, but {len(sizes)} faces follow")
    normals = vertices[:, 3:] if has_normals else None
    return RawShape(vertices[:, :3], parse_indices(corner_tokens), np.array(sizes, dtype=np.int64), normals)


def _split_off_faces(lines: Iterator[tuple[int, str]]) -> tuple[list[str], list[int]]:
    """Return the concatenated corner tokens and the size of each face.

    A face continues over lines until it has all its corners. The remainder of its last line is a colour.
    """
    corner_tokens = []
    sizes = []
    for number, line in lines:
        size_token, *tokens = line.split()
        size = int(size_token) if size_token.isdecimal() else -1
        while len(tokens) < size and (continuation := next(lines, None)):
            tokens += continuation[1].split()
        if not 0 <= size <= len(tokens):
            raise ValueError(f"line {number} is not a complete face: {line[:MAX_QUOTED_LINE_LENGTH]!r}")
        sizes.append(size)
        corner_tokens += tokens[:size]
    return corner_tokens, sizes


# STL


def read_stl(path: Path) -> RawShape:
    """Read a text or binary STL file. Its vertices are the distinct corners, in order of first appearance."""
    content = path.read_bytes()
    # A binary file may also start with "solid", but a text file has zero bytes only as trailing padding.
    count_high_byte = content[_STL_HEADER_BYTES - 1 : _STL_HEADER_BYTES]
    is_binary = b"\0" in content.rstrip(BLANK_BYTES) or count_high_byte == b"\0"
    parse_positions = _parse_binary_stl if is_binary else _parse_text_stl
    positions = parse_positions(content).astype(np.float64)
    positions += 0.0  # This turns -0 into 0, so that equal positions have equal bytes.
    position_bytes = positions.view("V24").ravel()
    _, first_occurrences, inverse = np.unique(position_bytes, return_index=True, return_inverse=True)
    vertex_rows = np.sort(first_occurrences)
    vertex_indices = np.searchsorted(vertex_rows, first_occurrences)
    return RawShape(positions[vertex_rows], vertex_indices[inverse], np.full(len(positions) // 3, 3))


def _parse_binary_stl(content: bytes) -> np.ndarray:
    """Return the corner positions [3 F, 3] of all facets."""
    facet_size = _STL_FACET_DTYPE.itemsize
    facet_count = int.from_bytes(content[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    if facet_count == 0:
        facet_count = _infer_facet_count(content)
    end = _STL_HEADER_BYTES + facet_size * facet_count
    has_undeclared_facets = len(content) >= end + facet_size and not is_padding(content[end:])
    if len(content) < end or has_undeclared_facets:
        raise ValueError(
            f"the header declares {facet_count} facets, which take {end} bytes, but the file has {len(content)}"
        )
    return np.frombuffer(content, _STL_FACET_DTYPE, facet_count, _STL_HEADER_BYTES)["corners"].reshape(-1, 3)


def _infer_facet_count(content: bytes) -> int:
    """Return the number of facets before any padding. Streaming writers leave the count in the header at zero."""
    facet_size = _STL_FACET_DTYPE.itemsize
    facet_count = max(len(content) - _STL_HEADER_BYTES, 0) // facet_size
    end = _STL_HEADER_BYTES + facet_size * facet_count
    while facet_count and is_padding(content[end - facet_size : end]):
        facet_count -= 1
        end -= facet_size
    if not is_padding(content[end:]):
        raise ValueError("it is truncated or not STL: its header declares no facets, and the last one is incomplete")
    return facet_count


def _parse_text_stl(content: bytes) -> np.ndarray:
    """Return the corner positions [3 F, 3] of all facets of all solids."""
    from trimesh.exchange.stl import load_stl_ascii

    text = content.rstrip(BLANK_BYTES).decode("ascii", errors="ignore").lower()
    # Without the keyword trimesh skips the facet normals. It would log a traceback for a value such as "-1.#IND".
    text = text.replace("normal", "")
    if "endsolid" not in text.rpartition("endfacet")[2]:
        raise ValueError("it is truncated or not STL: it does not end in endsolid")
    facet_count = text.count("endfacet")
    decoded = load_stl_ascii(io.BytesIO(text.encode()))
    solids = decoded["geometry"].values() if "geometry" in decoded else [decoded]
    positions = np.concatenate([np.zeros((0, 3)), *(solid["vertices"] for solid in solids)])
    if len(positions) != 3 * facet_count:
        raise ValueError(f"its {facet_count} facets have {len(positions)} corners instead of three each")
    return positions
