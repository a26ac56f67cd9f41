"""Reader selection and validation, real files, NumPy files and LAS headers."""

import io
import struct
import zipfile

import numpy as np
import pytest
import torch

from torchhk.io import SUFFIXES, read, read_shape

POINTS = np.array([[0.5, 0, 0], [4320978.61, 1, 0], [0, 1, -2.25], [3, 3, 3]])
FACES = np.array([[0, 1, 2], [2, 1, 3]])

# For each file: the vertex count, the triangle count (0 for a cloud), and whether it has vertex normals.
EXPECTED_COUNTS = {
    "formats/ascii_quads_cube.ply": (8, 12, False),
    "formats/ascii_blender_uv.ply": (24, 12, True),
    "formats/ascii_colours_normals_edges.ply": (4, 4, True),
    "formats/binle_meshlab_texture.ply": (502, 1000, False),
    "formats/binle_cube.ply": (8, 12, False),
    "formats/binle_tristrips_cow.ply": (2903, 5804, False),
    "formats/binle_points_normals.ply": (1435, 0, True),
    "formats/points_emptyface.ply": (1024, 0, False),
    "formats/binbe_sphere_normals.ply": (386, 768, True),
    "formats/binbe_many_props.ply": (5, 3, True),
    "formats/quads_vt_spot.obj": (188, 372, False),
    "formats/blender_suzanne.obj": (507, 968, True),
    "formats/ngon_concave.obj": (64, 64, True),
    "formats/groups_vtn_spider.obj": (762, 1368, False),
    "formats/negative_indices.obj": (8, 12, False),
    "formats/vertex_colours.obj": (8, 12, False),
    "formats/crlf.obj": (92, 66, True),
    "formats/plain_quads.off": (25, 50, False),
    "formats/comment_first.off": (8, 12, False),
    "formats/coff_cactus.off": (620, 1236, False),
    "formats/modelnet_glued_bathtub.off": (700, 664, False),
    "formats/ascii_sphere_hole.stl": (146, 285, False),
    "formats/ascii_multibody.stl": (20, 32, False),
    "formats/binary_cube.stl": (132, 260, False),
    "formats/binary_solid_header.stl": (398, 704, False),
    "formats/agisoft_rgb.xyz": (100, 0, False),
    "formats/header_spaces.xyz": (10, 0, False),
    "formats/count_header.pts": (19, 0, False),
    "formats/header_crlf.csv": (10, 0, False),
    "formats/quoted_header.csv": (103, 0, True),  # some of its normals are zero
    "more_formats/fuze_ascii.ply": (502, 1000, False),  # its faces end in extra values
    "more_formats/fsa5.pial.lh.gii": (10242, 20480, False),
    "more_formats/fsaverage5_10k_midthickness-lh.vtk": (10242, 20480, False),
    "more_formats/Bunny.vtp": (872, 1000, True),
    "more_formats/mni-surface-mesh.obj": (1558, 3112, True),
    "more_formats/lamppost.pcd": (1771, 0, False),
    "more_formats/capture0001.pcd": (307200, 0, False),  # a depth image
    "more_formats/simple.laz": (1065, 0, False),
    "more_formats/A4.e57": (4, 0, False),
    "shapes/spot.obj": (2930, 5856, False),
    "shapes/bunny.ply": (35947, 69451, False),
    "shapes/igea.ply": (134345, 268686, False),
    "clouds/bun000.ply": (40256, 0, False),
    "clouds/autzen_lidar.ply": (110000, 0, False),
}


@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_real_files_have_the_expected_counts(data, name):
    points, faces, normals = read_shape(data / name)
    assert (len(points), 0 if faces is None else len(faces), normals is not None) == EXPECTED_COUNTS[name]
    assert points.shape[1] == 3 and points.dtype == torch.float64
    assert faces is None or faces.dtype == torch.int64


@pytest.mark.parametrize("name", ["binle_tristrips_cow.ply", "quads_vt_spot.obj", "plain_quads.off", "binary_cube.stl"])
def test_closed_shapes_stay_closed_and_oriented(data, name):
    edges = read(data / "formats" / name)[1][:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).tolist()
    assert sorted(edges) == sorted([b, a] for a, b in edges)


def test_real_annular_polygon_has_no_reversed_triangle(data):
    points, faces, normals = read_shape(data / "formats" / "ngon_concave.obj")
    a, b, c = points[faces].unbind(1)
    assert (torch.linalg.cross(b - a, c - a) @ normals[0] >= 0).all()


def test_read_accepts_str_paths_and_mixed_case_suffixes(tmp_path):
    (tmp_path / "cloud.XyZ").write_text("1 2 3\n4 5 6\n")
    points, faces = read(str(tmp_path / "cloud.XyZ"))
    assert points.tolist() == [[1, 2, 3], [4, 5, 6]] and faces is None


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
@pytest.mark.parametrize("content", [b"", b" \r\n\n", b"<html>\nNot Found\n</html>\n", bytes(range(256))])
def test_empty_or_invalid_content_raises_a_one_line_error(tmp_path, suffix, content):
    path = tmp_path / f"shape{suffix}"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read .*shape{suffix}: .") as error_info:
        read(path)
    assert "\n" not in str(error_info.value)


def test_unreadable_paths_raise(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.ply"):
        read(tmp_path / "absent.ply")
    with pytest.raises(ValueError, match="not a regular file"):
        read(tmp_path)
    (tmp_path / "scene.fbx").write_text("FBX")
    with pytest.raises(ValueError, match=r"extension must be one of .*\.ply"):
        read(tmp_path / "scene.fbx")


def test_mesh_formats_reject_a_column_selection(tmp_path):
    (tmp_path / "a.obj").write_text("v 1 2 3\n")
    assert read(tmp_path / "a.obj", columns="all")[0].tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match="no columns to select"):
        read(tmp_path / "a.obj", columns=[0, 1])


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "i4"])
@pytest.mark.parametrize("order", "CF")
def test_npy_is_read_in_any_dtype_and_memory_order(tmp_path, dtype, order):
    array = POINTS.astype(dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    points, _ = read(tmp_path / "a.npy")
    assert points.tolist() == array.tolist() and points.dtype == torch.float64 and points.is_contiguous()


def test_wide_npy_requires_columns(tmp_path):
    array = np.arange(24.0).reshape(4, 6)
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match='columns="all"'):
        read(tmp_path / "a.npy")
    assert read(tmp_path / "a.npy", columns="all")[0].tolist() == array.tolist()
    assert read(tmp_path / "a.npy", columns=np.array([4, 0]))[0].tolist() == array[:, [4, 0]].tolist()


def test_npy_records_are_read_by_name(tmp_path):
    np.save(tmp_path / "a.npy", np.rec.fromarrays([[9] * 4, *POINTS.T], names="intensity,x,y,z"))
    assert read(tmp_path / "a.npy")[0].tolist() == POINTS.tolist()


def test_npz_arrays_are_selected_by_name(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", normals=POINTS + 1, faces=FACES, vertices=POINTS, notes=[None])
    shape = read_shape(tmp_path / "a.npz")
    assert [part.tolist() for part in shape] == [POINTS.tolist(), FACES.tolist(), (POINTS + 1).tolist()]
    np.savez(tmp_path / "b.npz", POINTS)
    assert read(tmp_path / "b.npz")[0].tolist() == POINTS.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": POINTS, "b": POINTS}, "none of its arrays"),
        ({"points": np.array([[1, None, 3]])}, "pickled"),
        ({"points": np.zeros(3)}, r"\[N, D\] array"),
        ({"points": POINTS * 1j}, "real numbers"),
        ({"points": POINTS * np.nan}, "each of its 4 points .* not finite"),
        ({"points": POINTS, "normals": POINTS[:2]}, "normals must be"),
        ({"points": POINTS, "faces": FACES.ravel()}, "faces must be"),
        ({"points": POINTS, "faces": FACES + 1}, "index 4, which is out of range"),
        ({"points": POINTS, "faces": FACES + 0.5}, "index 0.5"),
        ({"points": POINTS[:, :2], "faces": [[0, 1, 2, 3]]}, "polygons in 3 dimensions"),
    ],
)
def test_invalid_npz_arrays_raise(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.npz")


def test_array_headers_are_checked_before_allocating(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3)})
    (tmp_path / "a.npy").write_bytes(header.getvalue() + bytes(48))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "points.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match="more than the file holds"):
            read(tmp_path / name)
    (tmp_path / "a.npy").write_bytes(header.getvalue().replace(b"}", b" "))
    with pytest.raises(ValueError, match="header is corrupt"):
        read(tmp_path / "a.npy")


@pytest.fixture
def las_path(tmp_path):
    laspy = pytest.importorskip("laspy")
    cloud = laspy.create(point_format=3, file_version="1.2")
    cloud.x, cloud.y, cloud.z = POINTS.T
    cloud.write(tmp_path / "a.las")
    return tmp_path / "a.las"


def test_las_coordinates_round_trip(las_path):
    points, faces = read(las_path)
    np.testing.assert_allclose(points, POINTS, rtol=0, atol=1e-6)
    assert faces is None


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (107, struct.pack("<I", 2**32 - 1), "4294967295 points, but the file holds 4"),
        (107, struct.pack("<I", 0), "no points"),
        (100, struct.pack("<I", 2**32 - 1), "variable-length records"),
        (104, bytes([128 + 3]), "corrupt or not LAZ"),
        (104, bytes([42]), "corrupt or not LAS"),
    ],
)
def test_corrupt_las_header_raises(las_path, offset, patch, message):
    content = las_path.read_bytes()
    las_path.write_bytes(content[:offset] + patch + content[offset + len(patch) :])
    with pytest.raises(ValueError, match=message):
        read(las_path)
