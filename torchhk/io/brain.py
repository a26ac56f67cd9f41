"""Readers for GIFTI and FreeSurfer surfaces, which nibabel decodes."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from .parsing import import_optional, translate_decoder_errors
from .raw_shape import RawShape

_FREESURFER_TRIANGLE_MAGIC = b"\xff\xff\xfe"
_POINT_INTENT = "NIFTI_INTENT_POINTSET"
_TRIANGLE_INTENT = "NIFTI_INTENT_TRIANGLE"


def read_gifti(path: Path) -> RawShape:
    """Read the point set and triangles of a GIFTI file, without applying its optional transform."""
    nibabel = import_optional("nibabel", "brain", path)
    with translate_decoder_errors("GIFTI"):
        with nibabel.openers.ImageOpener(path) as file:
            root = ElementTree.fromstring(file.read())
        text_arrays = root.findall("DataArray[@Encoding='ASCII']")
        ambiguous_intents = {array.get("Intent") for array in text_arrays if _has_ambiguous_order(array)}
        for array in text_arrays:
            _normalise_text_array(array)
        if text_arrays:
            image = nibabel.GiftiImage.from_bytes(ElementTree.tostring(root))
        else:
            image = nibabel.GiftiImage.from_filename(path)  # The path locates any external data file.
        point_arrays = [_reshape_to_rows(array.data) for array in image.get_arrays_from_intent(_POINT_INTENT)]
        face_arrays = [_reshape_to_rows(array.data) for array in image.get_arrays_from_intent(_TRIANGLE_INTENT)]
    if not point_arrays:
        raise ValueError("it holds values or labels but no surface: read the surface that they belong to (.surf.gii)")
    surface_count = max(len(point_arrays), len(face_arrays))
    if surface_count > 1:
        raise ValueError(f"it holds {surface_count} surfaces: save each surface in a separate file")
    points = point_arrays[0]
    faces = face_arrays[0] if face_arrays else np.zeros((0, 3), dtype=np.int64)
    if {_POINT_INTENT, _TRIANGLE_INTENT} <= ambiguous_intents:
        # The right order is the one in which the triangles share edges.
        edge_excess = _count_edges(faces) - _count_edges(_restore_line_order(faces))
        if edge_excess > 0:
            return RawShape(_restore_line_order(points)).append_faces(_restore_line_order(faces))
        if edge_excess < 0:
            return RawShape(points).append_faces(faces)
    if ambiguous_intents & {_POINT_INTENT, _TRIANGLE_INTENT}:
        raise ValueError(
            "a text array declares ColumnMajorOrder but has three values on each line, so its order is ambiguous: "
            "save it in RowMajorOrder, or in a binary encoding"
        )
    return RawShape(points).append_faces(faces)


def _has_ambiguous_order(array: ElementTree.Element) -> bool:
    """Return whether a text array [N, 3] is declared column-major, but has three values on each line.

    gifticlib then lists the values in the declared order, whereas nibabel writes one row on each line.
    """
    first_line = array.findtext("Data", "").lstrip().partition("\n")[0]
    is_column_major = array.get("ArrayIndexingOrder") == "ColumnMajorOrder"
    return is_column_major and "1" not in (array.get("Dim0"), array.get("Dim1", "1")) and len(first_line.split()) == 3


def _normalise_text_array(array: ElementTree.Element) -> None:
    """Edit a text array so that nibabel keeps all its digits, and does not take its lines for rows."""
    array.set("DataType", array.attrib["DataType"].replace("FLOAT32", "FLOAT64"))
    for data in array.iter("Data"):
        data.text = " ".join((data.text or "").split())


def _reshape_to_rows(values: np.ndarray) -> np.ndarray:
    """Return [N, 3] from an array of that shape, its transpose, or a flat array."""
    return values.T if values.ndim == 2 and values.shape[1] != 3 == len(values) else values.reshape(-1, 3)


def _restore_line_order(rows: np.ndarray) -> np.ndarray:
    """Return the lines [N, 3] of the text that was decoded in column-major order as `rows` [N, 3]."""
    return rows.T.reshape(-1, 3)


def _count_edges(faces: np.ndarray) -> int:
    """Return the number of distinct edges of `faces` [F, 3], in which an edge from a vertex to itself always counts."""
    edges = np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    is_loop = edges[:, 0] == edges[:, 1]
    return len(np.unique(edges[~is_loop], axis=0)) + int(is_loop.sum())


def is_freesurfer(path: Path) -> bool:
    """Return whether `path` has the magic number of a FreeSurfer triangle surface.

    The names of those files, such as lh.sphere.reg, have no fixed extension.
    """
    with path.open("rb") as file:
        return file.read(len(_FREESURFER_TRIANGLE_MAGIC)) == _FREESURFER_TRIANGLE_MAGIC


def read_freesurfer(path: Path) -> RawShape:
    """Read a FreeSurfer triangle surface."""
    # nibabel would decode per-vertex values, such as lh.area.pial, as quadrilaterals, which have the same magic number.
    if not is_freesurfer(path):
        raise ValueError("it is not a FreeSurfer surface of triangles: it may hold values, such as areas or curvatures")
    freesurfer = import_optional("nibabel.freesurfer", "brain", path)
    with translate_decoder_errors("a FreeSurfer surface"):
        points, faces = freesurfer.read_geometry(path)
    return RawShape(points).append_faces(faces)
