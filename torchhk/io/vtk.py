"""The reader for legacy VTK, VTP and VTU files, which VTK decodes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .parsing import MAX_DETAIL_LENGTH, import_optional
from .raw_shape import RawShape, reject_volume_cells, triangulate_strips

_LEGACY_HEADER_PATTERN = re.compile(
    rb"\s*# vtk DataFile.*\n.*\n\s*(?P<encoding>ascii|binary)\s+(?:dataset\s+)?(?P<type>\w+)", re.IGNORECASE
)
_XML_HEADER_PATTERN = re.compile(rb"<VTKFile\b[^>]*\btype=[\"'](?P<type>\w+)")
_LEGACY_FLOAT_POINTS_PATTERN = re.compile(rb"(\bPOINTS\s+\d+\s+)float", re.IGNORECASE)
_XML_ASCII_POINTS_PATTERN = re.compile(rb"<Points>\s*<DataArray\b[^>]*format=[\"']ascii[^>]*>")
_ERROR_LOG_PATTERN = re.compile(r"^(?:ERROR|Generic Warning): In .*\n(?:vtk\w+ \(\w+\): )?(.*)", re.MULTILINE)

# The supported dataset types: the legacy keyword, and the name in XML files and in VTK's classes.
_DATASET_TYPES = {"polydata": "PolyData", "unstructured_grid": "UnstructuredGrid", "structured_grid": "StructuredGrid"}

_POLYGON_CELL_TYPES = (5, 7, 9)  # VTK_TRIANGLE, VTK_POLYGON, VTK_QUAD
_STRIP_CELL_TYPE = 6  # VTK_TRIANGLE_STRIP
# These cell types do not list their points in order along the boundary. The permutations give that order.
_BOUNDARY_ORDERS = {
    8: [0, 1, 3, 2],  # VTK_PIXEL
    22: [3, 1, 4, 2, 5, 0],  # VTK_QUADRATIC_TRIANGLE
    23: [4, 1, 5, 2, 6, 3, 7, 0],  # VTK_QUADRATIC_QUAD
}


def read_vtk(path: Path) -> RawShape:
    """Read the points, point normals and surface cells of polygonal data or of a grid."""
    numpy_support = import_optional("vtkmodules.util.numpy_support", "vtk", path)
    reader = _create_reader(path.read_bytes())
    with _raise_logged_errors():
        reader.Update()
    dataset = reader.GetOutput()
    if not dataset.GetNumberOfPoints():
        return RawShape(np.zeros((0, 3)))
    points = numpy_support.vtk_to_numpy(dataset.GetPoints().GetData()).copy()
    vtk_normals = dataset.GetPointData().GetNormals()
    normals = None if vtk_normals is None else numpy_support.vtk_to_numpy(vtk_normals).copy()
    cloud = RawShape(points, normals=normals)
    if dataset.IsA("vtkPolyData"):
        corners, sizes = _convert_cell_array(dataset.GetPolys())
        strip_triangles = triangulate_strips(*_convert_cell_array(dataset.GetStrips()))
        return cloud._replace(corners=corners, sizes=sizes).append_faces(strip_triangles)
    if dataset.IsA("vtkStructuredGrid"):
        return cloud.append_faces(_build_grid_quads(dataset.GetExtent()))
    return _add_surface_cells(cloud, dataset)


def _create_reader(content: bytes) -> Any:
    """Return VTK's reader for the dataset type that `content` declares.

    Points in text are redeclared as float64, so that they keep all their digits.
    """
    from vtkmodules import vtkIOLegacy, vtkIOXML
    from vtkmodules.util.numpy_support import numpy_to_vtk
    from vtkmodules.util.vtkConstants import VTK_CHAR

    reader_class = None
    if header := _LEGACY_HEADER_PATTERN.match(content):
        dataset_type = header["type"].decode().lower()
        if dataset_type in _DATASET_TYPES:
            reader_class = getattr(vtkIOLegacy, f"vtk{_DATASET_TYPES[dataset_type]}Reader")
        if header["encoding"].lower() == b"ascii":
            content = _LEGACY_FLOAT_POINTS_PATTERN.sub(rb"\1double", content) + b"\n"
    elif header := _XML_HEADER_PATTERN.search(content):
        dataset_type = header["type"].decode()
        if dataset_type in _DATASET_TYPES.values():
            reader_class = getattr(vtkIOXML, f"vtkXML{dataset_type}Reader")
        content = _XML_ASCII_POINTS_PATTERN.sub(lambda tag: tag[0].replace(b"Float32", b"Float64"), content)
    else:
        raise ValueError("it does not start with a VTK header")
    if reader_class is None:
        raise ValueError(f"it holds {dataset_type} data, not a surface or a cloud: extract a surface from it")
    reader = reader_class()
    reader.SetInputArray(numpy_to_vtk(np.frombuffer(content, np.int8), deep=True, array_type=VTK_CHAR))
    reader.ReadFromInputStringOn()
    return reader


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Capture VTK's log and raise its first error. VTK itself raises nothing, and continues with partial data."""
    from vtkmodules.vtkCommonCore import vtkLogger, vtkOutputWindow, vtkStringOutputWindow

    capture_window = vtkStringOutputWindow()
    previous_window = vtkOutputWindow.GetInstance()
    previous_verbosity = vtkLogger.ConvertToVerbosity(vtkLogger.GetCurrentVerbosityCutoff())
    vtkOutputWindow.SetInstance(capture_window)
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    try:
        yield
    finally:
        vtkLogger.SetStderrVerbosity(previous_verbosity)
        vtkOutputWindow.SetInstance(previous_window)
    if logged_error := _ERROR_LOG_PATTERN.search(capture_window.GetOutput()):
        raise ValueError(f"it is truncated or corrupt (VTK: {logged_error[1][:MAX_DETAIL_LENGTH]})")


def _convert_cell_array(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated corners and the cell sizes of a `vtkCellArray`."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    corners = vtk_to_numpy(cells.GetConnectivityArray()).astype(np.int64)
    sizes = np.diff(vtk_to_numpy(cells.GetOffsetsArray())).astype(np.int64)
    if sizes.sum() != len(corners) or (sizes < 0).any():
        raise ValueError(f"it is corrupt: the sizes of its cells do not match their {len(corners)} corners")
    return corners, sizes


def _build_grid_quads(extent: tuple[int, ...]) -> np.ndarray:
    """Return the quadrilaterals [F, 4] of a structured grid. `extent` has the first and last index of each axis."""
    grid_shape = np.subtract(extent[1::2], extent[::2])[::-1] + 1  # VTK's first axis varies fastest.
    if grid_shape.min() > 1:
        reject_volume_cells("hexahedra")
    grid = np.atleast_2d(np.arange(grid_shape.prod()).reshape(grid_shape).squeeze())
    return np.stack([grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]], axis=-1).reshape(-1, 4)


def _add_surface_cells(cloud: RawShape, grid: Any) -> RawShape:
    """Return `cloud` with the surface cells of a `vtkUnstructuredGrid`.

    VTK's own surface filter is not used, because it crashes on indices that are out of range.
    """
    cell_types = np.array([grid.GetCellType(index) for index in range(grid.GetNumberOfCells())], dtype=np.int64)
    _check_cell_types(cell_types)
    if not len(cell_types):
        return cloud
    corners, sizes = _convert_cell_array(grid.GetCells())

    def select_cells(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return corners[np.repeat(mask, sizes)], sizes[mask]

    polygon_corners, polygon_sizes = select_cells(np.isin(cell_types, _POLYGON_CELL_TYPES))
    shape = cloud._replace(corners=polygon_corners, sizes=polygon_sizes)
    for cell_type, order in _BOUNDARY_ORDERS.items():
        cell_corners, cell_sizes = select_cells(cell_types == cell_type)
        if (cell_sizes != len(order)).any():
            raise ValueError(f"it is corrupt: a cell of type {cell_type} does not have {len(order)} points")
        shape = shape.append_faces(cell_corners.reshape(-1, len(order))[:, order])
    return shape.append_faces(triangulate_strips(*select_cells(cell_types == _STRIP_CELL_TYPE)))


def _check_cell_types(cell_types: np.ndarray) -> None:
    """Raise `ValueError` for volume cells and for unsupported surface cells. Vertex and line cells are ignored."""
    from vtkmodules.vtkCommonDataModel import vtkCellTypeUtilities

    supported_types = [*_POLYGON_CELL_TYPES, *_BOUNDARY_ORDERS, _STRIP_CELL_TYPE]
    for cell_type in np.setdiff1d(cell_types, supported_types).tolist():
        class_name = vtkCellTypeUtilities.GetClassNameFromTypeId(cell_type)
        dimension = vtkCellTypeUtilities.GetDimension(cell_type)
        if dimension == 3:
            reject_volume_cells("tetrahedra" if "Tetra" in class_name else f"cells of the type {class_name}")
        if dimension == 2:
            raise ValueError(f"it holds cells of the type {class_name}: triangulate them")
