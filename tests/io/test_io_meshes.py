"""Reading PLY, OBJ, MNI, OFF and STL files, and writing PLY."""

import struct
import tracemalloc

import numpy as np
import pytest
import torch

from torchhk.io import read, read_shape, write_ply

# The first vertex is unreferenced, and the last repeats the second.
POINTS = [[9, 9, 9], [0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0.5, 0, -1], [0, 0, 0]]
POLYGONS = [[5, 2, 6], [1, 2, 3, 4]]
TRIANGLES = [[5, 2, 6], [1, 2, 3], [1, 3, 4]]


def format_rows(table, prefix=""):
    return "".join(prefix + " ".join(map(str, row)) + "\n" for row in table)


def encode_ply(points, polygons, encoding="ascii", element="face"):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment café\nelement vertex {len(points)}\n"
        + format_rows("xyz", "property float ")
        + f"element {element} {len(polygons)}\nproperty list int int vertex_indices\nend_header\n"
    ).encode("latin-1")
    prefixed_polygons = [[len(polygon), *polygon] for polygon in polygons]
    if encoding == "ascii":
        return header + format_rows(points + prefixed_polygons).encode()
    order = ">" if "big" in encoding else "<"
    packed = [struct.pack(f"{order}3f", *point) for point in points]
    return b"".join([header, *packed, *(struct.pack(f"{order}{len(row)}i", *row) for row in prefixed_polygons)])


def encode_obj(points, polygons):
    return (format_rows(points, "v ") + format_rows([[i + 1 for i in polygon] for polygon in polygons], "f ")).encode()


def encode_off(points, polygons):
    prefixed_polygons = [[len(polygon), *polygon] for polygon in polygons]
    return f"OFF\n{len(points)} {len(polygons)} 0\n{format_rows(points + prefixed_polygons)}".encode()


def encode_text_stl(facets):
    loops = [f"facet normal 0 0 0\nouter loop\n{format_rows(f, 'vertex ')}endloop\nendfacet\n" for f in facets]
    return f"solid part\n{''.join(loops)}endsolid part\n".encode()


def encode_binary_stl(facets):
    packed = [struct.pack("<12x9f2x", *np.ravel(facet)) for facet in facets]
    return b"".join([b"solid".ljust(80), struct.pack("<I", len(facets)), *packed])


def zero_facet_count(stl):
    return stl[:80] + bytes(4) + stl[84:]


ENCODERS = {
    "text.ply": encode_ply,
    "little.ply": lambda *mesh: encode_ply(*mesh, "binary_little_endian"),
    "big.ply": lambda *mesh: encode_ply(*mesh, "binary_big_endian"),
    "a.obj": encode_obj,
    "a.off": encode_off,
}


@pytest.fixture
def parse_mesh(tmp_path):
    """Return a function that writes `content` to a file, and reads back its points, faces and normals as lists."""

    def write_and_read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [None if part is None else part.tolist() for part in read_shape(tmp_path / name)]

    return write_and_read


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(
    ("polygons", "triangles"),
    [(POLYGONS, TRIANGLES), (TRIANGLES, TRIANGLES), (POLYGONS[1:], TRIANGLES[1:]), ([], None)],
)
def test_vertices_and_faces_keep_their_order(parse_mesh, name, polygons, triangles):
    assert parse_mesh(name, ENCODERS[name](POINTS, polygons)) == [POINTS, triangles, None]


def test_binary_ply_handles_mixed_sizes_whose_mean_equals_the_first(parse_mesh):
    polygons = [[1, 2, 3, 4], [5, 2, 6], [1, 5, 2, 3, 4]]
    assert parse_mesh("a.ply", encode_ply(POINTS, polygons, "binary_little_endian")) == parse_mesh(
        "a.off", encode_off(POINTS, polygons)
    )


@pytest.mark.parametrize("name", ["text.ply", "a.obj", "a.off"])
def test_text_with_bom_and_crlf_keeps_every_digit(parse_mesh, name):
    points = [[4320978.61, 0.1, -3e-9], *POINTS[1:]]
    content = b"\xef\xbb\xbf" + ENCODERS[name](points, POLYGONS).replace(b"\n", b" \r\n\r\n")
    assert parse_mesh(name, content) == [points, TRIANGLES, None]


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(
    "outline",
    [
        [(0, 0), (2, 1), (4, 0), (2, 4)],
        [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)],
        [(0, 0), (1, 0), (2, 0), (2, 1), (2, 2), (1, 2), (1, 1), (0, 1)],
        [(0, 0), (0, 0), (2, 1), (4, 0), (2, 4), (2, 4)],
        [(0, 0), (1, 1), (2, 2), (3, 3)],
    ],
    ids=["dart", "u", "collinear", "repeated", "flat"],
)
def test_concave_polygons_are_tiled_exactly(parse_mesh, name, outline):
    size = len(outline)
    points = np.array([[x, x + y, y] for x, y in outline], dtype=float)
    ring = list(range(size))
    for polygon in (order[k:] + order[:k] for order in (ring, ring[::-1]) for k in ring):
        faces = np.array(parse_mesh(name, ENCODERS[name](points.tolist(), [polygon]))[1])
        area = np.cross(points[polygon], np.roll(points[polygon], -1, 0)).sum(0)
        triangle_areas = np.cross(points[faces[:, 1]] - points[faces[:, 0]], points[faces[:, 2]] - points[faces[:, 0]])
        assert len(faces) == size - 2 and set(faces.ravel()) == set(ring)
        np.testing.assert_allclose(triangle_areas.sum(0), area)
        assert np.linalg.norm(triangle_areas, axis=1).sum() == pytest.approx(np.linalg.norm(area))


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_triangle_strips_alternate_winding_and_restart(parse_mesh, encoding):
    strips = [[0, 1, 2, 3, 4, -1, 1, 2, 5, 5, 6], [3, 4, 5]]
    faces = parse_mesh("a.ply", encode_ply(POINTS, strips, encoding, "tristrips"))[1]
    assert faces == [[0, 1, 2], [2, 1, 3], [2, 3, 4], [1, 2, 5], [3, 4, 5]]


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(
    ("polygon", "message"),
    [([0, 1, 7], "out of range for 7 vertices"), ([0, 1, -9], "out of range"), ([0, 1], "only 2 corners")],
)
def test_invalid_faces_raise(parse_mesh, name, polygon, message):
    with pytest.raises(ValueError, match=message):
        parse_mesh(name, ENCODERS[name](POINTS, [[0, 1, 2], polygon]))


FACETS = [[[1, 0, 0], [0, 0, 0], [0, 1, 0]], [[0, 1, 0], [-0.0, 0, 0], [-1, 0, 0.5]]]


@pytest.mark.parametrize("writer", [encode_text_stl, encode_binary_stl])
def test_stl_corners_are_welded_in_order_of_appearance(parse_mesh, writer):
    assert parse_mesh("a.stl", writer(FACETS)) == [[*FACETS[0], FACETS[1][2]], [[0, 1, 2], [2, 1, 3]], None]


def test_stl_normals_may_be_unreadable(parse_mesh, caplog):
    content = encode_text_stl(FACETS).replace(b"normal 0", b"normal -1.#IND").upper()
    assert parse_mesh("a.stl", content) == parse_mesh("a.stl", encode_binary_stl(FACETS)) and not caplog.records


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, ENCODERS[name](POINTS, POLYGONS)) for name in ENCODERS if name != "a.obj"),
        ("uniform.ply", ENCODERS["little.ply"](POINTS, TRIANGLES)),
        ("text.stl", encode_text_stl(FACETS).removesuffix(b" part\n")),
        ("binary.stl", encode_binary_stl(FACETS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_truncation_is_rejected(parse_mesh, name, content):
    for length in range(len(content.rstrip())):
        with pytest.raises(ValueError, match=name):
            parse_mesh(name, content[:length])


TEXT_PLY = encode_ply(POINTS, POLYGONS)
BINARY_PLY = ENCODERS["little.ply"](POINTS, TRIANGLES)
TEXT_OFF = encode_off(POINTS, POLYGONS)
TEXT_MNI = (
    f"P 0.3 0.3 0.4 10 1 7\n{format_rows(POINTS)}\n{format_rows([[0, 0, 1]] * 7)}\n"
    "2\n0 1 1 1 1\n\n3 7\n\n5 2 6 1 2\n3 4\n"
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ply", TEXT_PLY.replace(b"vertex 7", b"vertex 7000000000000"), "declares 7000000000000"),
        ("a.ply", BINARY_PLY.replace(b"face 3", b"face 3000000000000"), "does not match the file's size"),
        ("a.ply", BINARY_PLY.replace(b"face 3", b"face 2"), "does not match the file's size"),
        ("a.ply", BINARY_PLY[:-16] + struct.pack("<4i", 2**31 - 1, 0, 1, 2), "does not match the file's size"),
        ("a.ply", TEXT_PLY.replace(b"float x", b"quad x"), "header line 'property quad x'"),
        ("a.ply", TEXT_PLY.replace(b"float x", b"float w"), "no vertex with x, y and z"),
        ("a.ply", TEXT_PLY.replace(b"vertex_indices", b"others"), "no vertex_indices"),
        ("a.ply", TEXT_PLY.replace(b"9 9 9", b"9 9"), "vertex 0 has 2 values instead of 3"),
        ("a.ply", TEXT_PLY.replace(b"0.5", b"0,5"), "not a number"),
        ("a.ply", TEXT_PLY.replace(b"3 5 2 6", b"3 5 2 6 1"), "face 0 has 5 values instead of 4"),
        ("a.ply", TEXT_PLY.replace(b"3 5 2 6", b"3.5 5 2 6"), "face 0 has a list whose length is not a count"),
        ("a.ply", TEXT_PLY.replace(b"3 5 2 6", b"-1 5 2 6"), "face 0 has a list whose length is not a count"),
        ("a.ply", TEXT_PLY.replace(b"face 2", b"face 1"), "9 lines follow, and their 30 values do not form"),
        ("a.ply", TEXT_PLY.replace(b"list int int", b"int"), "no vertex_indices list"),
        ("a.ply", encode_ply([[1, 0, 0, 0]], []).replace(b"float x", b"list int float x"), "no vertex with x, y and z"),
        ("a.ply", BINARY_PLY + b"A", "does not match the file's size"),
        ("a.ply", BINARY_PLY[:-16] + struct.pack("<4i", -1, 0, 0, 0), "does not match the file's size"),
        ("a.off", TEXT_OFF.replace(b"7 2", b"7000000000000 2"), "declares 7000000000000"),
        ("a.off", TEXT_OFF.replace(b"OFF", b"4OFF"), "does not start with OFF"),
        ("a.off", TEXT_OFF.replace(b"4 1 2", b"5 1 2"), "line 11 is not a complete face"),
        ("a.off", TEXT_OFF + b"3 0 1 2\n", "7 vertices and 2 faces, but 3 faces follow"),
        ("a.off", b"OFF BINARY\n" + bytes(12), "binary OFF"),
        ("a.ply", TEXT_PLY.replace(b"float x", b"uint packed_position"), "compressed Gaussian splat"),
        ("a.obj", "v 0 0 0 \\\nv 1 2 3\n", "line 2 starts a statement"),
        ("a.obj", TEXT_MNI[:-4], "MNI surface that is truncated"),
        ("a.obj", TEXT_MNI + TEXT_MNI, "MNI file of several objects"),
        ("a.obj", b"p" + struct.pack("<5fi", 0.3, 0.3, 0.4, 10, 1, 7), "MNI object that is binary"),
        (
            "a.stl",
            zero_facet_count(encode_binary_stl(FACETS))[:-9],
            "declares no facets, and the last one is incomplete",
        ),
        ("a.stl", encode_binary_stl(FACETS) + encode_binary_stl(FACETS)[84:], "declares 2 facets"),
        ("a.obj", "v 0 0 0\nv 1 2", "line 2 has a missing or unreadable number"),
        ("a.obj", "v 0 0 0\nf 1 1 0", "line 2 has the index 0"),
        ("a.obj", "v 0 0 0\nf 1 1 x", "unreadable index"),
        ("a.obj", "v 0 0 0\nf 1 1 " + "9" * 30, "unreadable index"),
        ("a.obj", "v 0 0 0\nf 1 1 1 \\\n", "truncated"),
        ("a.stl", encode_text_stl([[*FACETS[0], *FACETS[1]]]), "6 corners instead of three each"),
        ("a.stl", encode_text_stl([]), "no points"),
        ("a.stl", encode_binary_stl([]), "no points"),
        ("a.stl", bytes(80) + b"\xff" * 54, "declares 4294967295 facets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_meshes_raise(parse_mesh, name, content, message):
    with pytest.raises(ValueError, match=message):
        parse_mesh(name, content)


def wrap_values(content, width):
    """Return the text PLY `content` with `width` values on each line, regardless of where its records end."""
    header, end, body = content.partition(b"end_header\n")
    tokens = body.split()
    return header + end + b"".join(b" ".join(tokens[i : i + width]) + b"\n" for i in range(0, len(tokens), width))


@pytest.mark.parametrize("padding", [bytes(1), bytes(500), b"\r\n\0\0\x1a", b"\xff" * 7], ids=len)
@pytest.mark.parametrize("polygons", [POLYGONS, TRIANGLES, []])
def test_binary_ply_may_be_padded(parse_mesh, polygons, padding):
    content = ENCODERS["big.ply"](POINTS, polygons) + padding
    assert parse_mesh("a.ply", content) == [POINTS, TRIANGLES if polygons else None, None]


@pytest.mark.parametrize("polygons", [POLYGONS, TRIANGLES])
def test_ply_records_may_be_wrapped_or_share_lines(parse_mesh, polygons):
    for width in range(1, 35):
        assert parse_mesh("a.ply", wrap_values(encode_ply(POINTS, polygons), width)) == [POINTS, TRIANGLES, None]
    equal_line_count = encode_ply(POINTS, polygons).replace(b"9 9 9\n", b"9 9\n9 ")
    assert parse_mesh("a.ply", equal_line_count) == [POINTS, TRIANGLES, None]


@pytest.mark.parametrize("width", [1, 2, 4, 6, 21])
def test_ply_clouds_may_be_wrapped_or_share_lines(parse_mesh, width):
    assert parse_mesh("a.ply", wrap_values(encode_ply(POINTS, []), width)) == [POINTS, None, None]


def test_ply_lines_may_end_in_extra_values(parse_mesh):
    content = encode_ply([[*point, 0.25] for point in POINTS], POLYGONS)
    content = content.replace(b"5 2 6\n", b"5 2 6 255\n").replace(b"2 3 4\n", b"2 3 4 255 0\n")
    assert parse_mesh("a.ply", content) == [POINTS, TRIANGLES, None]


def test_ply_is_ambiguous_if_both_text_layouts_give_valid_faces(parse_mesh):
    header = TEXT_PLY[: TEXT_PLY.index(b"3 5 2 6")]
    # Line by line, the second face would have one corner.
    assert parse_mesh("a.ply", header + b"3 5 2 6 4\n1 2 3 4\n") == [POINTS, TRIANGLES, None]
    # Two triangles with an extra value each, or a triangle and a pentagon.
    with pytest.raises(ValueError, match="ambiguous: its lines may be records with extra values"):
        parse_mesh("a.ply", header + b"3 5 2 6 5\n3 1 2 3 4\n")
    # As a stream, the second face would have the index 255.
    assert parse_mesh("a.ply", header + b"3 5 2 6 5\n3 1 2 3 255\n") == [POINTS, TRIANGLES[:2], None]


def test_truncated_ply_with_extra_values_is_not_read_as_wrapped(parse_mesh):
    content = encode_ply([[*point, 5] for point in POINTS[:5]], [])
    for length in range(len(content) - len(b" 5\n")):
        with pytest.raises(ValueError, match=r"a\.ply"):
            parse_mesh("a.ply", content[:length])
    with pytest.raises(ValueError, match=r"ambiguous: .* wrapped at 7 values or a truncated file"):
        parse_mesh("a.ply", wrap_values(encode_ply(POINTS, []), 7))


@pytest.mark.parametrize("ending", [b"\r", b"\r\n", b"\n"])
def test_ply_header_line_endings_consume_no_data_bytes(parse_mesh, ending):
    assert parse_mesh("a.ply", TEXT_PLY.replace(b"\n", ending)) == [POINTS, TRIANGLES, None]
    header, end, body = BINARY_PLY.partition(b"end_header\n")
    body = b"\n" + body[1:]
    points = np.frombuffer(body, "<f4", 21).reshape(7, 3).tolist()
    assert parse_mesh("a.ply", (header + end).replace(b"\n", ending) + body) == [points, TRIANGLES, None]


@pytest.mark.parametrize("name", ["text.ply", "little.ply"])
def test_the_first_of_repeated_ply_properties_is_used(parse_mesh, name):
    content = ENCODERS["text.ply"]([[x, y, z, 7] for x, y, z in POINTS], POLYGONS)
    if name == "little.ply":
        original = ENCODERS[name](POINTS, POLYGONS)
        start = original.index(b"end_header\n") + 11
        content = (
            original[:start] + np.float32([[*p, 7] for p in POINTS]).astype("<f4").tobytes() + original[start + 84 :]
        )
    assert parse_mesh(name, content.replace(b"float z\n", b"float z\nproperty float x\n")) == [POINTS, TRIANGLES, None]


def test_binary_ply_lists_may_be_interleaved_with_scalars(parse_mesh):
    polygons = [[5, 2, 6], [5, 2, 6], [1, 2, 3, 4], [5, 2, 6]]
    layout = b"uchar a\nproperty list short double uv\nproperty list uchar ushort vertex_indices\nproperty float b"
    content = ENCODERS["big.ply"](POINTS, []).replace(b"face 0", b"face 4")
    content = content.replace(b"list int int vertex_indices", layout)
    for count, polygon in zip([1, 1, 0, 2], polygons):
        content += struct.pack(f">Bh{count}dB{len(polygon)}Hf", 9, count, *[0.5] * count, len(polygon), *polygon, 1)
    assert parse_mesh("a.ply", content) == parse_mesh("a.off", encode_off(POINTS, polygons))


def test_unused_ply_elements_may_hold_any_text(parse_mesh):
    content = TEXT_PLY.replace(b"end_header", b"element material 1\nproperty int name\nend_header") + b"old brass\n"
    assert parse_mesh("a.ply", content) == [POINTS, TRIANGLES, None]


@pytest.mark.parametrize(
    "content",
    [
        TEXT_PLY.replace(b"vertex 7", b"vertex 10000000"),
        TEXT_PLY.replace(b"4 1 2", b"10000000 1 2"),
        BINARY_PLY.replace(b"vertex 7", b"vertex 10000000"),
        BINARY_PLY[:-16] + struct.pack("<4i", 10**7, 0, 1, 2),
    ],
    ids=["text count", "text length", "binary count", "binary length"],
)
def test_invalid_ply_counts_allocate_no_memory(parse_mesh, content):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"declares|instead of"):
            parse_mesh("a.ply", content)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding", [b"", bytes(2), bytes(512), b"\r\n", b"\x1a" * 70], ids=len)
def test_stl_may_have_padding_and_a_zero_facet_count(parse_mesh, padding):
    expected = parse_mesh("a.stl", encode_binary_stl(FACETS))
    for content in (encode_binary_stl(FACETS), zero_facet_count(encode_binary_stl(FACETS)), encode_text_stl(FACETS)):
        assert parse_mesh("a.stl", content + padding) == expected


def test_off_keyword_is_optional_and_faces_may_span_lines(parse_mesh):
    assert parse_mesh("a.off", TEXT_OFF.removeprefix(b"OFF\n")) == [POINTS, TRIANGLES, None]
    multiline = TEXT_OFF.replace(b"3 5 2 6", b"3\n5\n2\n6 255 0 0").replace(b"4 1 2 ", b"4 1 2\n")
    assert parse_mesh("a.off", multiline) == [POINTS, TRIANGLES, None]


def test_mni_surface_is_distinguished_from_wavefront_obj(parse_mesh):
    for colours in ("0 1 1 1 1", "1" + " 1" * 8, "2" + " 1" * 28):
        assert parse_mesh("a.obj", TEXT_MNI.replace("0 1 1 1 1", colours)) == [POINTS, TRIANGLES, [[0, 0, 1]] * 7]


def test_obj_directory_with_trailing_backslash_is_not_a_continuation(parse_mesh):
    assert parse_mesh("a.obj", b"mtllib C:\\models\\\n" + encode_obj(POINTS, POLYGONS)) == [POINTS, TRIANGLES, None]


@pytest.mark.parametrize("token", ["-nan(ind)", "nan", "-1.#IND00", "1.#QNAN0", "inf", "0"])
def test_missing_normal_leaves_the_other_normals_intact(parse_mesh, token):
    vertices = f"v 0 0 0\nv 1 0 0\nv 0 1 0\nvn 0 0 1\nvn {token} {token} {token}\n"
    points, faces, normals = parse_mesh("a.obj", vertices + "f 1//1 2//2 3//1\n")
    assert (len(points), faces) == (3, [[0, 1, 2]])
    np.testing.assert_array_equal(normals, [[0, 0, 1], [np.nan] * 3, [0, 0, 1]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_missing_vertices_keep_their_rows(parse_mesh, name, value):
    expected_points = [*POINTS[:2], [value] * 3, *POINTS[3:]]
    points, faces, _ = parse_mesh(name, ENCODERS[name](expected_points, POLYGONS))
    np.testing.assert_array_equal(points, expected_points)
    assert faces == TRIANGLES


def test_obj_negative_indices_count_back_from_their_line(parse_mesh):
    content = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf -3 -2 -1 # first\ng other\nv 1 1 0 1 0 0\nf -1/1 \\\n-2/1 -3/1\n"
    assert parse_mesh("a.obj", content)[1] == [[0, 1, 2], [3, 2, 1]]


def test_obj_normals_are_returned_only_where_corners_agree(parse_mesh):
    vertices = "v 0 0 0\nv 1 0 0\nv 0 1 0\nvn 0 0 1\nvn 0 1 0\nvn 1 0 0\n"
    assert parse_mesh("a.obj", vertices)[2] == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    assert parse_mesh("a.obj", vertices + "f 1//3 2//1 3//-3\n")[2] == [[1, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert parse_mesh("a.obj", vertices + "f 1//1 2//1 3//1\nf 3//2 2//2 1//2\n")[2] is None
    assert parse_mesh("a.obj", vertices + "f 1//1 2//1 3//4\n")[2] is None


def test_off_normals_are_not_colours_and_not_zero(parse_mesh):
    assert parse_mesh("a.off", "NOFF 1 0 0\n1 2 3 0 0 1\n") == [[[1, 2, 3]], None, [[0, 0, 1]]]
    assert parse_mesh("a.off", "COFF 1 0 0\n1 2 3 0 0 1 1\n")[2] is None
    assert parse_mesh("a.off", "NOFF 1 0 0\n1 2 3 0 0 0\n")[2] is None


@pytest.mark.parametrize("faces", [TRIANGLES, None])
def test_write_ply_round_trips_exactly(tmp_path, device, faces):
    from trimesh.exchange.ply import load_ply

    points = torch.tensor(POINTS, dtype=torch.float64, device=device, requires_grad=True) + 4320978.61
    colours = np.arange(21, dtype=np.uint8).reshape(7, 3) * 12
    heat = torch.arange(7, dtype=torch.bfloat16, device=device) / 4
    write_ply(tmp_path / "a.ply", points, faces, colours=colours, fields={"heat": heat})
    actual_points, triangles = read(tmp_path / "a.ply")
    assert actual_points.tolist() == points.tolist()
    assert (triangles if faces is None else triangles.tolist()) == faces
    with (tmp_path / "a.ply").open("rb") as file:
        trimesh_result = load_ply(file, skip_materials=True)
    assert trimesh_result["vertex_colors"].tolist() == colours.tolist()
    header, body = (tmp_path / "a.ply").read_bytes().split(b"end_header\n")
    assert b"property uchar blue\nproperty double heat\n" in header
    assert np.frombuffer(body, "(3,)<f8,(3,)u1,<f8", 7)["f2"].tolist() == heat.tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"points": np.zeros((7, 4))}, r"points must have shape \[any, 3\], got \[7, 4\]"),
        ({"faces": [[0, 1, 7]]}, "faces must be integers from 0 to 6"),
        ({"colours": np.full((7, 3), 0.5)}, "colours must be integers from 0 to 255"),
        ({"fields": {"heat": [1.0]}}, r"'heat' must have shape \[7\]"),
        ({"fields": {"x": np.zeros(7)}}, "field's name"),
        ({"fields": {"two words": np.zeros(7)}}, "field's name"),
    ],
)
def test_write_ply_with_invalid_arguments_writes_nothing(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        write_ply(tmp_path / "a.ply", **{"points": POINTS, "faces": TRIANGLES} | overrides)
    assert not list(tmp_path.iterdir())
