"""The formats that libraries decode, the unit conversion of LAS, and the detection of volume cells."""

import base64
import json
import struct
import sys

import laspy
import nibabel
import numpy as np
import pye57
import pypcd4
import pyproj
import pytest
import trimesh
from scipy.spatial import Delaunay
from scipy.spatial.distance import pdist
from vtkmodules import vtkCommonCore, vtkIOLegacy, vtkIOXML

from torchhk import shapes
from torchhk.io import read, read_shape

SPHERE_POINTS, SPHERE_FACES = (part.numpy() for part in shapes.icosphere(1))
OFFSET_POINTS = SPHERE_POINTS + np.array([500000.123, 5400000.456, 300])  # float32 would round these to half a unit


def format_rows(table):
    return "".join(" ".join(map(repr, row)) + "\n" for row in np.asarray(table, dtype=object).tolist())


def assert_geometry(path, points, faces=None, atol=0.0):
    """Assert that `path` holds the expected `points` and `faces`."""
    actual_points, triangles = read(path)
    np.testing.assert_allclose(actual_points, points, rtol=0, atol=atol)
    if faces is None:
        assert triangles is None
    else:
        assert triangles.tolist() == np.array(faces).tolist()


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("a.gii", "nibabel", "brain"),
        ("lh.sphere.reg", "nibabel.freesurfer", "brain"),
        ("a.vtp", "vtkmodules.util.numpy_support", "vtk"),
        ("a.pcd", "pypcd4", "pcd"),
        ("a.laz", "laspy", "las"),
        ("a.e57", "pye57", "e57"),
    ],
)
def test_missing_extra_error_names_the_install_command(tmp_path, monkeypatch, name, module, extra):
    (tmp_path / name).write_bytes(b"\xff\xff\xfe" if name.startswith("lh.") else b"content")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'`{extra}` extra .* clone .* pip install "\.\[{extra}\]"'):
        read(tmp_path / name)


def build_gifti(*arrays, encoding="GIFTI_ENCODING_B64GZ"):
    data_arrays = [nibabel.gifti.GiftiDataArray(values, intent, encoding=encoding) for intent, values in arrays]
    return nibabel.GiftiImage(darrays=data_arrays)


@pytest.mark.parametrize("name", ["a.L.surf.gii", "a.GII.gz"])
def test_gifti_round_trips(tmp_path, name):
    build_gifti(("triangle", SPHERE_FACES.astype("i4")), ("pointset", SPHERE_POINTS.astype("f4"))).to_filename(
        tmp_path / name
    )
    assert_geometry(tmp_path / name, SPHERE_POINTS.astype("f4"), SPHERE_FACES)


def test_gifti_as_text_keeps_every_digit(tmp_path):
    image = build_gifti(("pointset", np.float32([[1.5, 2, 3]] * 2)), encoding="ASCII")
    (tmp_path / "a.gii").write_bytes(image.to_bytes().replace(b"1.500000", b"5400000.456"))
    assert_geometry(tmp_path / "a.gii", [[5400000.456, 2, 3]] * 2)


def format_column_major_gifti(arrange_lines, **arrays):
    """Return a text GIFTI file that declares column-major order, whose lines are the rows of `arrange_lines(array)`."""
    elements = [
        f'<DataArray Intent="NIFTI_INTENT_{intent}" DataType="NIFTI_TYPE_{array.dtype.name.upper()}" Encoding="ASCII" '
        f'Dimensionality="2" Dim0="{array.shape[0]}" Dim1="{array.shape[1]}" ArrayIndexingOrder="ColumnMajorOrder" '
        f'Endian="LittleEndian"><Data>\n{format_rows(arrange_lines(array))}</Data></DataArray>'
        for intent, array in arrays.items()
    ]
    return f'<GIFTI Version="1.0" NumberOfDataArrays="{len(arrays)}">{"".join(elements)}</GIFTI>'


COLUMN_MAJOR_LAYOUTS = {
    "gifticlib before 2017": lambda array: array.T,
    "gifticlib": lambda array: array.T.reshape(-1, 3),
    "MATLAB": lambda array: array.T.reshape(1, -1),
    "nibabel": lambda array: array,
}


@pytest.mark.parametrize("writer", COLUMN_MAJOR_LAYOUTS)
def test_column_major_text_gifti_is_read_in_each_writers_layout(tmp_path, writer):
    arrays = {"POINTSET": SPHERE_POINTS, "TRIANGLE": SPHERE_FACES.astype("i4")}
    (tmp_path / "a.gii").write_text(format_column_major_gifti(COLUMN_MAJOR_LAYOUTS[writer], **arrays))
    assert_geometry(tmp_path / "a.gii", SPHERE_POINTS, SPHERE_FACES)


def test_gifti_may_hold_transposed_arrays(tmp_path):
    build_gifti(("pointset", SPHERE_POINTS.T.astype("f4"))).to_filename(tmp_path / "a.gii")
    assert_geometry(tmp_path / "a.gii", SPHERE_POINTS.astype("f4"))


def test_column_major_text_gifti_without_triangles_may_be_ambiguous(tmp_path):
    (tmp_path / "a.gii").write_text(format_column_major_gifti(lambda array: array, POINTSET=SPHERE_POINTS))
    with pytest.raises(ValueError, match=r"ColumnMajorOrder .* ambiguous"):
        read(tmp_path / "a.gii")


@pytest.mark.parametrize("name", ["lh.white", "lh.sphere.reg", "cortex", "a.obj"])
def test_freesurfer_is_detected_under_any_name(tmp_path, name):
    nibabel.freesurfer.write_geometry(tmp_path / name, SPHERE_POINTS, SPHERE_FACES)
    assert_geometry(tmp_path / name, SPHERE_POINTS.astype("f4"), SPHERE_FACES)


def test_brain_files_without_exactly_one_surface_raise(tmp_path):
    nibabel.freesurfer.write_morph_data(tmp_path / "lh.area.pial", SPHERE_POINTS[:, 0])
    build_gifti(("shape", SPHERE_POINTS[:, 0].astype("f4"))).to_filename(tmp_path / "a.shape.gii")
    build_gifti(*[("pointset", SPHERE_POINTS.astype("f4"))] * 2).to_filename(tmp_path / "both.gii")
    for name, message in {"lh.area.pial": "may hold values", "a.shape.gii": "no surface", "both.gii": "2 surf"}.items():
        with pytest.raises(ValueError, match=message):
            read(tmp_path / name)


def format_legacy_vtk(type_id, points, cells="", dimensions=""):
    header = f"# vtk DataFile Version 2.0\ntitle\nASCII\nDATASET {type_id}\n{dimensions}"
    return f"{header}POINTS {len(points)} float\n{format_rows(points)}{cells}"


def format_cells(keyword, cells):
    prefixed_cells = [[len(cell), *cell] for cell in cells]
    return f"{keyword} {len(cells)} {sum(map(len, prefixed_cells))}\n{format_rows(prefixed_cells)}"


def format_unstructured_grid(points, cells, cell_types):
    return format_legacy_vtk(
        "UNSTRUCTURED_GRID",
        points,
        f"{format_cells('CELLS', cells)}CELL_TYPES {len(cell_types)}\n{format_rows([cell_types])}",
    )


def test_vtk_in_each_encoding_keeps_every_digit(tmp_path):
    text = format_legacy_vtk("POLYDATA", OFFSET_POINTS, format_cells("POLYGONS", SPHERE_FACES.tolist()))
    (tmp_path / "text.vtk").write_text(text, newline="\r\n")
    reader = vtkIOLegacy.vtkPolyDataReader(read_from_input_string=True)
    reader.SetInputString(text.replace("float", "double"))
    writers = {
        "binary.vtk": vtkIOLegacy.vtkPolyDataWriter(file_type=2),
        "text.vtp": vtkIOXML.vtkXMLPolyDataWriter(data_mode=0),
        "raw.vtp": vtkIOXML.vtkXMLPolyDataWriter(encode_appended_data=False),
    }
    for name, writer in writers.items():
        writer.SetInputConnection(reader.GetOutputPort())
        writer.SetFileName(str(tmp_path / name))
        writer.Write()
    (tmp_path / "text.vtp").write_text((tmp_path / "text.vtp").read_text().replace("Float64", "Float32"))
    for name in ("text.vtk", *writers):
        assert_geometry(tmp_path / name, OFFSET_POINTS, SPHERE_FACES)


GRID_POINTS = [[x, y, 0] for y in range(3) for x in range(3)]


@pytest.mark.parametrize(
    "text",
    [
        format_legacy_vtk(
            "POLYDATA", GRID_POINTS, format_cells("TRIANGLE_STRIPS", [[3, 0, 4, 1, 5, 2], [6, 3, 7, 4, 8, 5]])
        ),
        format_legacy_vtk("STRUCTURED_GRID", GRID_POINTS, dimensions="DIMENSIONS 3 1 3\n"),
        format_unstructured_grid(GRID_POINTS, [[0, 1], [0, 1, 4, 3], [1, 2, 4, 5], [6, 3, 7, 4, 8, 5]], [3, 9, 8, 6]),
        format_unstructured_grid(GRID_POINTS, [[0, 2, 8, 1, 5, 4], [0, 8, 6, 4, 7, 3]], [22, 22]),
        format_unstructured_grid(GRID_POINTS, [[0, 2, 8, 6, 1, 5, 7, 3]], [23]),
    ],
    ids=["strips", "structured", "mixed", "quadratic triangles", "quadratic quad"],
)
def test_vtk_cells_tile_a_square(tmp_path, text):
    (tmp_path / "a.vtk").write_text(text)
    points, faces = (part.numpy() for part in read(tmp_path / "a.vtk"))
    areas = np.cross(points[faces[:, 1]] - points[faces[:, 0]], points[faces[:, 2]] - points[faces[:, 0]])[:, 2] / 2
    assert points.tolist() == GRID_POINTS and areas.sum() == 4 and areas.min() > 0


VOLUME_POINTS = np.random.default_rng(0).random((200, 3))
TETRAHEDRA = Delaunay(VOLUME_POINTS).simplices


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            format_legacy_vtk("POLYDATA", VOLUME_POINTS, format_cells("POLYGONS", TETRAHEDRA.tolist())),
            "holds tetrahedra",
        ),
        (format_unstructured_grid(VOLUME_POINTS, [[0, 1, 2], [0, 1, 2, 3]], [5, 10]), "holds tetrahedra"),
        (format_unstructured_grid(VOLUME_POINTS, [list(range(8))], [12]), "vtkHexahedron, which fill a volume"),
        (format_legacy_vtk("STRUCTURED_GRID", VOLUME_POINTS[:8], dimensions="DIMENSIONS 2 2 2\n"), "holds hexahedra"),
        (format_unstructured_grid(GRID_POINTS, [list(range(9))], [28]), "vtkBiQuadraticQuad: triangulate"),
        (format_unstructured_grid(GRID_POINTS, [[0, 1, 99]], [5]), "index 99"),
        (format_unstructured_grid(GRID_POINTS, [[0, 1, 2]], [8]), "does not have 4 points"),
        (format_legacy_vtk("STRUCTURED_POINTS", []), "holds structured_points data"),
        (format_legacy_vtk("POLYDATA", VOLUME_POINTS)[:300], "truncated or corrupt"),
    ],
    ids=range(9),
)
def test_vtk_errors_name_the_cause_and_print_nothing(tmp_path, capfd, text, message):
    (tmp_path / "a.vtk").write_text(text)
    window = vtkCommonCore.vtkOutputWindow.GetInstance()
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.vtk")
    assert capfd.readouterr() == ("", "") and vtkCommonCore.vtkOutputWindow.GetInstance() is window


def prefix_sizes(cells):
    return np.insert(cells, 0, cells.shape[1], axis=1)


@pytest.mark.parametrize(
    "cells",
    [
        {"faces": TETRAHEDRA},
        {"faces": prefix_sizes(TETRAHEDRA)},
        {"f": prefix_sizes(TETRAHEDRA).ravel()},
        {"tets": TETRAHEDRA},
    ],
)
def test_npz_tetrahedra_are_rejected(tmp_path, cells):
    np.savez(tmp_path / "a.npz", points=VOLUME_POINTS, **cells)
    with pytest.raises(ValueError, match="holds tetrahedra"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "faces", [prefix_sizes(SPHERE_FACES), prefix_sizes(SPHERE_FACES).ravel().astype("u4"), SPHERE_FACES.T]
)
def test_npz_accepts_pyvista_and_pytorch_geometric_face_layouts(tmp_path, faces):
    np.savez(tmp_path / "a.npz", points=SPHERE_POINTS, faces=faces)
    assert_geometry(tmp_path / "a.npz", SPHERE_POINTS, SPHERE_FACES)


def test_double_sided_or_degenerate_quadrilaterals_are_not_tetrahedra(tmp_path):
    quads = np.array([[0, 1, 4, 3], [1, 2, 5, 4], [3, 4, 7, 6], [4, 5, 8, 7]])
    for points, faces in ((GRID_POINTS, np.r_[quads, quads[:, ::-1]]), (SPHERE_POINTS, SPHERE_FACES[:, [0, 1, 2, 2]])):
        np.savez(tmp_path / "a.npz", points=points, faces=faces)
        assert len(read(tmp_path / "a.npz")[1]) == 2 * len(faces)


def build_gltf(nodes, roots, corners=((1, 0, 0), (0, 1, 0), (0, 0, 1)), dtype="<f4", **accessor):
    """Return a glTF document with one triangle mesh, whose default scene has the nodes `roots`."""
    data = np.array(corners, dtype).tobytes()
    type_id = {"<f4": 5126, "<i2": 5122}[dtype]
    return {
        "asset": {"version": "2.0"},
        "scene": 1,
        "scenes": [{"nodes": []}, {"nodes": roots}],
        "nodes": nodes,
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "accessors": [{"bufferView": 0, "componentType": type_id, "count": len(corners), "type": "VEC3", **accessor}],
        "bufferViews": [{"buffer": 0, "byteLength": len(data)}],
        "buffers": [{"byteLength": len(data), "uri": f"data:;base64,{base64.b64encode(data).decode()}"}],
    }


def test_gltf_transforms_each_instance_in_double_precision(tmp_path):
    quarter_turn = [0, 0, 0.5**0.5, 0.5**0.5]
    nodes = [
        {"mesh": 0, "matrix": [-1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 7, 1]},
        {"children": [2], "translation": [5400000.456, 0, 0], "rotation": quarter_turn, "scale": [2, 3, 4]},
        {"mesh": 0, "translation": [1, 0, 0]},
        {"mesh": 0},
    ]
    (tmp_path / "a.gltf").write_text(json.dumps(build_gltf(nodes, [1, 0])))
    rotated = np.array([[0, 4, 0], [-3, 2, 0], [0, 2, 4]]) + np.array([5400000.456, 0, 0])
    mirrored = [[-1, 0, 7], [0, 1, 7], [0, 0, 8]]
    assert_geometry(tmp_path / "a.gltf", [*rotated, *mirrored], [[0, 1, 2], [5, 4, 3]], atol=1e-8)


def test_gltf_skips_lines_and_primitives_without_positions(tmp_path):
    corners = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]
    document = build_gltf([{"mesh": 0}], [0], corners)
    lines_and_fan = [{"attributes": {"POSITION": 0}, "mode": mode} for mode in (1, 2, 3, 6)]
    document["meshes"][0]["primitives"] = [{"attributes": {"NORMAL": 0}}, *lines_and_fan]
    (tmp_path / "a.gltf").write_text(json.dumps(document))
    assert_geometry(tmp_path / "a.gltf", corners, [[0, 1, 2], [0, 2, 3]])


def test_gltf_clouds_keep_their_normals(tmp_path):
    document = build_gltf([{"mesh": 0}], [0], np.r_[2 * SPHERE_POINTS, -SPHERE_POINTS], count=42)
    document["accessors"].append(document["accessors"][0] | {"byteOffset": 42 * 12})
    document["meshes"][0]["primitives"] = [{"attributes": {"POSITION": 0, "NORMAL": 1}, "mode": 0}] * 2
    (tmp_path / "a.gltf").write_text(json.dumps(document))
    assert_geometry(tmp_path / "a.gltf", np.tile(2 * SPHERE_POINTS, (2, 1)), atol=1e-6)
    np.testing.assert_allclose(read_shape(tmp_path / "a.gltf").normals, np.tile(-SPHERE_POINTS, (2, 1)), atol=1e-6)


def test_gltf_buffer_names_are_percent_decoded_and_their_lengths_checked(tmp_path):
    document = build_gltf([{"mesh": 0}], [0]) | {"buffers": [{"uri": "my%20b%C3%BCste%25.bin", "byteLength": 36}]}
    (tmp_path / "a.gltf").write_text(json.dumps(document))
    (tmp_path / "my büste%.bin").write_bytes(np.eye(3, dtype="<f4").tobytes())
    assert_geometry(tmp_path / "a.gltf", np.eye(3), [[0, 1, 2]])
    (tmp_path / "my büste%.bin").write_bytes(bytes(20))
    with pytest.raises(ValueError, match="buffer 0 has 20 of its 36 bytes"):
        read(tmp_path / "a.gltf")


def test_gltf_transforms_apply_to_the_children_of_a_skinned_node_but_not_to_its_mesh(tmp_path):
    nodes = [
        {"children": [1], "scale": [2] * 3},
        {"mesh": 0, "skin": 0, "scale": [3] * 3, "children": [2]},
        {"mesh": 0},
    ]
    (tmp_path / "a.gltf").write_text(json.dumps(build_gltf(nodes, [0]) | {"skins": [{"joints": [0]}]}))
    assert_geometry(tmp_path / "a.gltf", np.r_[np.eye(3), 6 * np.eye(3)], [[0, 1, 2], [3, 4, 5]])


def test_corrupt_draco_stream_raises(tmp_path):
    content = trimesh.Scene(trimesh.Trimesh(SPHERE_POINTS, SPHERE_FACES)).export(file_type="glb", extension_draco=True)
    (tmp_path / "a.glb").write_bytes(content.replace(b"DRACO", bytes(5)))
    with pytest.raises(ValueError, match="KHR_draco_mesh_compression could not be decoded"):
        read(tmp_path / "a.glb")


def test_gltf_positions_may_be_quantised(tmp_path):
    document = build_gltf([{"mesh": 0}], [0], -32767 * np.eye(3), "<i2", normalized=True)
    (tmp_path / "a.gltf").write_text(json.dumps(document))
    assert_geometry(tmp_path / "a.gltf", -np.eye(3), [[0, 1, 2]])


@pytest.mark.parametrize(("draco", "tolerance"), [(False, 1e-6), (True, 1e-3)])
def test_glb_normals_transform_under_anisotropic_scaling(tmp_path, draco, tolerance):
    scale = np.array([1, 2, 3])
    scene = trimesh.Scene()
    mesh = trimesh.Trimesh(SPHERE_POINTS, SPHERE_FACES, vertex_normals=SPHERE_POINTS, process=False)
    scene.add_geometry(mesh, transform=np.diag([*scale, 1]))
    scene.export(tmp_path / "a.glb", include_normals=True, extension_draco=draco)
    assert_geometry(tmp_path / "a.glb", SPHERE_POINTS * scale, SPHERE_FACES, atol=tolerance)
    normals = SPHERE_POINTS / scale / np.linalg.norm(SPHERE_POINTS / scale, axis=1, keepdims=True)
    np.testing.assert_allclose(read_shape(tmp_path / "a.glb").normals, normals, atol=10 * tolerance)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"asset": {"version": "1.0"}}, "version 1"),
        ({"extensionsUsed": ["EXT_meshopt_compression"]}, "EXT_meshopt_compression"),
        ({"meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 3}]}]}, "lines are not read"),
        ({"accessors": [{"sparse": {}}]}, "sparse accessor"),
        ({"nodes": [{"children": [0]}]}, "several parents"),
        ({"buffers": [{"uri": "absent.bin"}]}, "missing: .*absent.bin"),
    ],
)
def test_unsupported_or_invalid_gltf_raises(tmp_path, overrides, message):
    (tmp_path / "a.gltf").write_text(json.dumps(build_gltf([{"mesh": 0}], [0]) | overrides))
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.gltf")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_keeps_missing_pixels_and_doubles(tmp_path, encoding):
    table = np.tile(np.c_[np.ones(len(OFFSET_POINTS)), OFFSET_POINTS, SPHERE_POINTS], (4, 1))
    table[3] = np.nan
    fields = ("intensity", "x", "y", "z", "normal_x", "normal_y", "normal_z")
    pypcd4.PointCloud.from_points(table, fields, [np.float64] * 7).save(tmp_path / "a.pcd", pypcd4.Encoding(encoding))
    assert_geometry(tmp_path / "a.pcd", table[:, 1:4], atol=1e-8)
    np.testing.assert_allclose(read_shape(tmp_path / "a.pcd").normals, table[:, 4:], atol=1e-8)


def test_old_text_pcd_keeps_every_digit_and_checks_the_point_count(tmp_path):
    header = "# .PCD v.5\nVERSION .5\nFIELDS X Y Z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 42\nDATA ascii\n"
    for separator in " \t,":
        (tmp_path / "a.pcd").write_text(header + format_rows(OFFSET_POINTS).replace(" ", separator))
        assert_geometry(tmp_path / "a.pcd", OFFSET_POINTS)
    (tmp_path / "a.pcd").write_text(header + format_rows(OFFSET_POINTS[1:]))
    with pytest.raises(ValueError, match="declares 42 points, but the file holds 41"):
        read(tmp_path / "a.pcd")


def test_e57_applies_poses_and_keeps_invalid_points(tmp_path):
    invalid = np.arange(len(SPHERE_POINTS)) % 5 == 0
    scan = {f"cartesian{axis}": values.copy() for axis, values in zip("XYZ", SPHERE_POINTS.T)}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(scan, rotation=np.array([1.0, 0, 0, 1]) / 2**0.5, translation=np.array([0, 5400000.456, 0]))
        file.write_scan_raw(scan | {"cartesianInvalidState": 2 * invalid.astype("i1")})
    rotated = SPHERE_POINTS[:, [1, 0, 2]] * [-1, 1, 1] + [0, 5400000.456, 0]
    assert_geometry(tmp_path / "a.e57", [*rotated, *np.where(invalid[:, None], np.nan, SPHERE_POINTS)], atol=1e-6)


GROUND_POINTS = np.random.default_rng(0).random((50, 3)) * [1000, 1000, 40]  # metres
METRES_PER_FOOT = 0.3048


def write_las(path, points, steps, keys=None, wkt_crs=None, wkt_version="WKT2_2019", withheld=False):
    """Write a LAS or LAZ file with the GeoTIFF `keys`, and with `wkt_crs` as well-known text. Return `path`."""
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = np.array(steps), points.mean(0).round()
    if keys is not None:
        entries = [1, 1, 0, len(keys), *(word for key, value in keys.items() for word in (key, 0, 1, value))]
        header.vlrs.append(laspy.VLR("LASF_Projection", 34735, record_data=struct.pack(f"<{len(entries)}H", *entries)))
    scan = laspy.LasData(header)
    if wkt_crs is not None:
        record = laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(wkt_crs).to_wkt(wkt_version))
        scan.evlrs = laspy.vlrs.vlrlist.VLRList([record])
    scan.x, scan.y, scan.z = points.T
    scan.withheld = np.full(len(points), withheld)
    scan.write(path)
    return path


def project_ground_points(crs, longitude=10):
    """Return `GROUND_POINTS` with x and y in `crs`, and heights in metres."""
    transformer = pyproj.Transformer.from_crs(
        f"+proj=aeqd +lat_0=50 +lon_0={longitude} +datum=WGS84", crs, always_xy=True
    )
    return np.column_stack([*transformer.transform(*GROUND_POINTS.T[:2]), GROUND_POINTS[:, 2]])


@pytest.mark.parametrize(
    ("crs", "height_unit", "declaration"),
    [
        (4326, 1, {"keys": {1024: 2, 2048: 4326}}),
        (4326, 1, {"keys": {1024: 2, 2048: 32767}}),
        (4326, METRES_PER_FOOT, {"keys": {1024: 2, 2048: 4326, 4099: 9002}}),
        (4326, METRES_PER_FOOT, {"wkt_crs": "EPSG:4326+8228"}),
        (3857, 1, {"keys": {1024: 1, 3072: 3857}}),
        (3857, 1, {"wkt_crs": 3857, "wkt_version": "WKT1_GDAL"}),
        (3857, 1, {"wkt_crs": 3857, "wkt_version": "WKT1_ESRI"}),
        (32632, METRES_PER_FOOT, {"keys": {1024: 1, 3072: 32632, 4096: 8228}}),
        (32632, METRES_PER_FOOT, {"keys": {1024: 1, 2048: 4326, 3072: 32767, 3076: 9001, 4099: 9002}}),
        (32632, METRES_PER_FOOT, {"wkt_crs": "EPSG:32632+8228"}),
    ],
)
def test_las_in_mixed_units_preserves_ground_distances(tmp_path, crs, height_unit, declaration):
    step = 1e-9 if crs == 4326 else 1e-4
    points, _ = read(
        write_las(
            tmp_path / "a.laz", project_ground_points(crs) / [1, 1, height_unit], [step, step, 1e-4], **declaration
        )
    )
    np.testing.assert_allclose(pdist(points), pdist(GROUND_POINTS), rtol=1e-3)
    np.testing.assert_allclose(
        points[:, 2], GROUND_POINTS[:, 2], atol=0.05
    )  # The tolerance covers the Earth's curvature.


def test_las_in_degrees_may_cross_the_antimeridian(tmp_path):
    points, _ = read(
        write_las(tmp_path / "a.las", project_ground_points(4326, 179.995), [1e-6, 1e-6, 1e-3], wkt_crs="EPSG:4326")
    )
    np.testing.assert_allclose(points - points.mean(0), GROUND_POINTS - GROUND_POINTS.mean(0), atol=0.2)


@pytest.mark.parametrize("keys", [None, {3072: 32632}, {2048: 4326}, {3072: 2992, 4099: 9003}])
def test_las_in_one_unit_is_read_as_stored(tmp_path, keys):
    assert_geometry(write_las(tmp_path / "a.laz", OFFSET_POINTS, [1e-4] * 3, keys), OFFSET_POINTS, atol=1e-4)


@pytest.mark.parametrize("wkt_version", ["WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"])
@pytest.mark.parametrize(
    ("crs", "offset"),
    [
        (2154, [0, 0, 0]),
        (3031, [-500, -500, 0]),  # The origin is in the area of use, with a scale of 0.973.
        ("+proj=tmerc +lon_0=11 +x_0=4000000 +ellps=GRS80", [0, 0, 0]),  # No database has its area of use.
        (3035, [50_000, 80_000, 0]),
        (31467, [500_000, 6_400_000, 0]),  # The easting has lost its zone prefix.
    ],
)
def test_las_that_was_moved_from_its_map_position_is_read_as_stored(tmp_path, crs, offset, wkt_version):
    points = GROUND_POINTS + offset
    path = write_las(tmp_path / "a.las", points, [1e-4] * 3, wkt_crs=crs, wkt_version=wkt_version)
    assert_geometry(path, points, atol=1e-4)


def test_recentred_las_with_a_geographic_record_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="may have been recentred"):
        read(write_las(tmp_path / "a.las", GROUND_POINTS / 20, [1e-4] * 3, wkt_crs=4326))


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_withheld_las_points_become_nan_and_do_not_affect_the_others(tmp_path, suffix):
    stored = project_ground_points(4326)
    is_withheld = np.arange(len(stored)) % 3 == 0
    stored[is_withheld] = 0
    steps = [1e-7, 1e-7, 1e-3]
    expected = np.full_like(stored, np.nan)
    expected[~is_withheld] = read(write_las(tmp_path / "valid.las", stored[~is_withheld], steps, wkt_crs=4326))[0]
    path = write_las(tmp_path / f"a.{suffix}", stored, steps, wkt_crs=4326, withheld=is_withheld)
    assert_geometry(path, expected, atol=1e-2)
    with pytest.raises(ValueError, match="each of its 50 points is marked as withheld"):
        read(write_las(path, stored, steps, withheld=True))


@pytest.mark.parametrize("steps", [[1e-7, 1e-7, 1e-2], [1e-7] * 3])
def test_las_in_undeclared_degrees_is_rejected(tmp_path, steps):
    with pytest.raises(ValueError, match="seem to be degrees"):
        read(write_las(tmp_path / "a.las", project_ground_points(4326), steps))


def test_real_geographic_las_is_converted_and_real_tetrahedra_are_rejected(data):
    extents = np.ptp(read(data / "more_formats" / "epsg_4326.las")[0].numpy(), axis=0)
    np.testing.assert_allclose(extents, [0.0228 * 95_400, 0.0106 * 110_900, 39], rtol=0.01)
    with pytest.raises(ValueError, match="holds tetrahedra"):
        read(data / "more_formats" / "thalamus_tetrahedra.vtk")
