"""Readers for the formats of range scans: PCD through pypcd4, E57 through pye57, and LAS and LAZ through laspy.

The three axes of a LAS file may have different units, such as degrees beside feet. Its coordinate reference system
(CRS), which pyproj interprets, is used to convert them to one unit of length.
"""

import io
import re
import struct
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import scipy

from .parsing import MAX_DETAIL_LENGTH, import_optional, parse_floats, read_lines, translate_decoder_errors
from .raw_shape import RawShape, concatenate_shapes

_PCD_DATA_LINE_PATTERN = re.compile(rb"^DATA[ \t]+\w+[ \t\r]*\n", re.MULTILINE)
_PCD_COORDINATE_FIELDS = ("x", "y", "z")
_PCD_NORMAL_FIELDS = ("normal_x", "normal_y", "normal_z")

_E57_CARTESIAN_FIELDS = ("cartesianX", "cartesianY", "cartesianZ")
_E57_SPHERICAL_FIELDS = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_E57_NORMAL_FIELDS = ("nor:normalX", "nor:normalY", "nor:normalZ")

# Sizes and identifiers from the LAS specification. A VLR is a variable-length record of metadata.
_LAS_MIN_HEADER_BYTES = 227
_LAS_VLR_HEADER_BYTES = 54
_LAS_DATA_OFFSET_FIELD = 96  # the byte offset of two uint32: the offset of the points, and the number of VLRs
_LAS_WKT_RECORD_ID = 2112  # the VLR that holds a CRS as well-known text (WKT)
_LAS_CHUNK_POINTS = 2**20  # The size of a compressed file does not bound its point count, so it is read in chunks.

# Identifiers from the GeoTIFF specification
_MODEL_TYPE_KEY = 1024
_GEOGRAPHIC_CRS_KEY = 2048
_PROJECTED_CRS_KEY = 3072
_HORIZONTAL_UNIT_KEY = 3076
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNIT_KEY = 4099
_GEOGRAPHIC_MODEL_TYPE = 2  # the value of `_MODEL_TYPE_KEY` for longitude and latitude

_WGS84_EPSG_CODE = 4326
_MIN_CRS_MATCH_CONFIDENCE = 25  # PROJ's lowest grade, which accepts another axis order or datum name
_MAX_SCALE_ERROR = 0.01  # of a map projection. Survey grids stay far below it, and Web Mercator exceeds it.
_DEGREE_STEP_RATIO = 1000  # x and y are suspected to be degrees if their quantisation is this much finer than z's,
_DEGREE_EXTENT_RATIO = 100  # or if their extent is this much smaller.
_STEP_RATIO_MARGIN = 1.01  # so that rounding cannot hide a ratio of exactly `_DEGREE_STEP_RATIO`


# The Point Cloud Library's PCD


def read_pcd(path: Path) -> RawShape:
    """Read the points and normals of a text, binary or compressed PCD file."""
    pypcd4 = import_optional("pypcd4", "pcd", path)
    content = path.read_bytes()
    data_line = _PCD_DATA_LINE_PATTERN.search(content)
    if data_line is None:
        raise ValueError("it does not start with a PCD header that ends in a DATA line")
    header_size = data_line.end()
    with translate_decoder_errors("PCD"):
        header = pypcd4.MetaData.parse_header(_upgrade_pcd_header(content[:header_size].decode(errors="replace")))
        record_dtype = header.build_dtype()
    names = [name.lower() for name in record_dtype.names]
    if not set(_PCD_COORDINATE_FIELDS) <= set(names):
        raise ValueError(f"it holds no points: its fields are {' '.join(header.fields)[:MAX_DETAIL_LENGTH]}")
    has_normals = set(_PCD_NORMAL_FIELDS) <= set(names)
    selected_fields = _PCD_COORDINATE_FIELDS + _PCD_NORMAL_FIELDS if has_normals else _PCD_COORDINATE_FIELDS
    field_indices = [names.index(name) for name in selected_fields]

    if header.data == "ascii":  # pypcd4 would round the digits to the declared type.
        header_line_count = content.count(b"\n", 0, header_size)
        rows = {number: line for number, line in read_lines(path).items() if number > header_line_count}
        first_row = next(iter(rows.values()), "")
        delimiter = "," if first_row.count(",") == len(names) - 1 else None
        values = parse_floats(rows, field_indices, delimiter)
    else:
        with translate_decoder_errors("PCD"):
            file = io.BytesIO(header.compose_header().encode() + content[header_size:])
            records = pypcd4.PointCloud.from_fileobj(file).pc_data
        values = np.column_stack([records[records.dtype.names[index]] for index in field_indices])
    if len(values) != header.points:
        raise ValueError(f"the header declares {header.points} points, but the file holds {len(values)}")
    return RawShape(values[:, :3], normals=values[:, 3:] if has_normals else None)


def _upgrade_pcd_header(header: str) -> list[str]:
    """Return the lines of `header` as version 0.7, the only one that pypcd4 accepts. Older ones omit some entries."""
    lines = header.replace("COLUMNS", "FIELDS").splitlines()
    entries = {tokens[0]: tokens[1:] for tokens in map(str.split, lines) if tokens}
    field_count = len(entries.get("FIELDS", ()))
    defaults = {"SIZE": ["4"] * field_count, "TYPE": ["F"] * field_count, "COUNT": ["1"] * field_count, "WIDTH": ["0"]}
    entries = defaults | entries | {"VERSION": ["0.7"]}
    return [" ".join([keyword, *values]) for keyword, values in entries.items()]


# E57


def read_e57(path: Path) -> RawShape:
    """Read all scans of an E57 file, each transformed by its pose."""
    pye57 = import_optional("pye57", "e57", path)
    with translate_decoder_errors("E57"), pye57.E57(str(path)) as file:
        headers = [file.get_header(index) for index in range(file.scan_count)]
        scans = [
            _read_e57_scan(pye57, file, header).apply_transform(_build_pose_matrix(header.node))
            for header in headers
            if header.point_count
        ]
        return concatenate_shapes(scans)


def _read_e57_scan(pye57: ModuleType, file: Any, header: Any) -> RawShape:
    """Return one scan in its local frame, with NaN for the invalid points, which pye57's `read_scan` would drop."""
    is_cartesian = set(_E57_CARTESIAN_FIELDS) <= set(header.point_fields)
    coordinate_fields = _E57_CARTESIAN_FIELDS if is_cartesian else _E57_SPHERICAL_FIELDS
    invalid_field = "cartesianInvalidState" if is_cartesian else "sphericalInvalidState"
    optional_fields = [name for name in (invalid_field, *_E57_NORMAL_FIELDS) if name in header.point_fields]
    fields = {name: np.empty(header.point_count) for name in (*coordinate_fields, *optional_fields)}

    buffers = pye57.libe57.VectorSourceDestBuffer()
    for name, values in fields.items():
        # The two flags enable type conversion and scaling.
        buffers.append(pye57.libe57.SourceDestBuffer(file.image_file, name, values, len(values), True, True))
    reader = header.points.reader(buffers)
    point_count = reader.read()
    reader.close()
    if point_count != header.point_count:
        raise ValueError(f"a scan declares {header.point_count} points, but holds {point_count}")

    points = np.column_stack([fields[name] for name in coordinate_fields])
    if invalid_field in fields:
        points[fields[invalid_field] != 0] = np.nan
    if not is_cartesian:
        points = pye57.utils.convert_spherical_to_cartesian(points)
    has_normals = set(_E57_NORMAL_FIELDS) <= set(fields)
    normals = np.column_stack([fields[name] for name in _E57_NORMAL_FIELDS]) if has_normals else None
    return RawShape(points, normals=normals)


def _build_pose_matrix(scan_node: Any) -> np.ndarray:
    """Return the map [4, 4] from a scan's frame to the file's. Components are read by name: their order varies."""
    matrix = np.eye(4)
    if scan_node.isDefined("pose/rotation"):
        quaternion = [scan_node["pose"]["rotation"][component].value() for component in "xyzw"]
        if any(quaternion):  # Some writers leave it at zero.
            matrix[:3, :3] = scipy.spatial.transform.Rotation.from_quat(quaternion).as_matrix()
    if scan_node.isDefined("pose/translation"):
        matrix[:3, 3] = [scan_node["pose"]["translation"][axis].value() for axis in "xyz"]
    return matrix


# LAS and LAZ


def read_las(path: Path) -> RawShape:
    """Read the points of a LAS or LAZ file, with one unit of length on all three axes."""
    laspy = import_optional("laspy", "las", path)
    file_size = path.stat().st_size
    with path.open("rb") as file:
        fixed_header = file.read(_LAS_MIN_HEADER_BYTES)
        if len(fixed_header) < _LAS_MIN_HEADER_BYTES or not fixed_header.startswith(b"LASF"):
            raise ValueError("it does not start with a complete LAS header")
        # laspy trusts the declared counts: it loops over that many records, and allocates that many points.
        data_offset, vlr_count = struct.unpack_from("<II", fixed_header, _LAS_DATA_OFFSET_FIELD)
        if not vlr_count * _LAS_VLR_HEADER_BYTES <= data_offset <= file_size:
            raise ValueError("the header declares more variable-length records than the file holds")

        file.seek(0)
        with translate_decoder_errors("LAS"):
            reader = laspy.open(file, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs)
        header = reader.header
        max_point_count = (file_size - data_offset) // header.point_format.size
        if header.are_points_compressed:
            import_optional("lazrs", "las", path)
        elif header.point_count > max_point_count:
            raise ValueError(f"the header declares {header.point_count} points, but the file holds {max_point_count}")
        with translate_decoder_errors("LAZ" if header.are_points_compressed else "LAS"):
            points = _read_las_points(reader)
            max_evlr_offset = file_size - header.number_of_evlrs * _LAS_VLR_HEADER_BYTES
            if data_offset <= header.start_of_first_evlr <= max_evlr_offset:
                header.read_evlrs(file)
    is_valid = ~np.isnan(points[:, 0])
    if is_valid.all():
        return RawShape(_convert_to_one_unit(points, header, path) if len(points) else points)
    if not is_valid.any():
        raise ValueError(f"each of its {len(points)} points is marked as withheld, which means deleted")
    points[is_valid] = _convert_to_one_unit(points[is_valid], header, path)
    return RawShape(points)


def _read_las_points(reader: Any) -> np.ndarray:
    """Return the scaled coordinates [N, 3] as float64, with NaN for the withheld points, which count as deleted."""
    blocks = [np.zeros((0, 3))]
    for chunk in reader.chunk_iterator(_LAS_CHUNK_POINTS):
        points = np.column_stack([chunk.x, chunk.y, chunk.z])
        points[np.asarray(chunk.withheld, dtype=bool)] = np.nan
        blocks.append(points)
    return np.concatenate(blocks)


# The units of LAS


class _Georeference(NamedTuple):
    """The CRS and units that a file declares, with None for those that it omits."""

    crs: Any = None  # the `pyproj.CRS` of x and y
    horizontal_unit: float | None = None  # in metres; None if x and y are angles
    vertical_unit: float | None = None  # in metres

    @classmethod
    def from_records(cls, pyproj: ModuleType, records: list[Any]) -> "_Georeference":
        """Read a file's projection records. WKT takes precedence, and GeoTIFF keys may supply the vertical unit."""
        keys = {key.id: key.value_offset for record in records for key in getattr(record, "geo_keys", ())}
        geotiff = cls.from_geotiff_keys(pyproj, keys)
        for record in records:
            if record.record_id == _LAS_WKT_RECORD_ID:
                wkt = cls.from_definition(pyproj, getattr(record, "string", ""))
                if wkt.crs is not None:
                    return wkt._replace(vertical_unit=wkt.vertical_unit or geotiff.vertical_unit)
        return geotiff

    @classmethod
    def from_geotiff_keys(cls, pyproj: ModuleType, keys: dict[int, int]) -> "_Georeference":
        """Read GeoTIFF keys. A unit key overrides the unit of a CRS that is given by its EPSG code."""

        def resolve_key(key: int) -> "_Georeference":
            return cls.from_definition(pyproj, keys[key]) if key in keys else cls()

        model_type = keys.get(_MODEL_TYPE_KEY)
        horizontal = resolve_key(_PROJECTED_CRS_KEY)
        if horizontal.crs is None and model_type in (None, _GEOGRAPHIC_MODEL_TYPE):
            horizontal = resolve_key(_GEOGRAPHIC_CRS_KEY)
        if horizontal.crs is None and model_type == _GEOGRAPHIC_MODEL_TYPE:
            horizontal = cls(pyproj.CRS(_WGS84_EPSG_CODE))  # The ellipsoids in use differ negligibly.

        metres_by_code = {int(unit.code): unit.conv_factor for unit in pyproj.get_units_map("EPSG", "linear").values()}
        horizontal_unit = metres_by_code.get(keys.get(_HORIZONTAL_UNIT_KEY, 0), horizontal.horizontal_unit)
        default_vertical_unit = resolve_key(_VERTICAL_CRS_KEY).vertical_unit or horizontal.vertical_unit
        vertical_unit = metres_by_code.get(keys.get(_VERTICAL_UNIT_KEY, 0), default_vertical_unit)
        return cls(horizontal.crs, horizontal_unit, vertical_unit)

    @classmethod
    def from_definition(cls, pyproj: ModuleType, definition: str | int) -> "_Georeference":
        """Parse WKT or an EPSG code. An empty, private or unknown definition declares nothing."""
        try:
            crs = pyproj.CRS.from_epsg(definition) if isinstance(definition, int) else pyproj.CRS.from_wkt(definition)
        except pyproj.exceptions.CRSError:
            return cls()
        vertical_units = [axis.unit_conversion_factor for axis in crs.axis_info if axis.direction in ("up", "down")]
        if crs.is_compound:
            crs = crs.sub_crs_list[0]
        if crs.is_bound:
            crs = crs.source_crs
        has_horizontal_lengths = not (crs.is_geographic or crs.is_vertical)
        horizontal_unit = crs.axis_info[0].unit_conversion_factor if has_horizontal_lengths else None
        return cls(crs, horizontal_unit, vertical_units[0] if vertical_units else None)


def _convert_to_one_unit(points: np.ndarray, header: Any, path: Path) -> np.ndarray:
    """Return `points` [N, 3] in coordinates whose distances are proportional to those on the ground.

    Heights take the unit of x and y. Longitude and latitude become metres east, north and up (ENU) from the centre of
    the scan. A projection with a large scale error also becomes ENU, in the projection's unit.
    """
    records = [record for record in (*header.vlrs, *(header.evlrs or ())) if record.user_id == "LASF_Projection"]
    if not records:
        _reject_undeclared_degrees(points, header.scales)
        return points
    pyproj = import_optional("pyproj", "las", path)
    crs, horizontal_unit, vertical_unit = _Georeference.from_records(pyproj, records)
    x, y, z = points.T
    if crs is not None and crs.is_geographic:
        longitude, latitude = np.degrees(crs.axis_info[0].unit_conversion_factor) * points.T[:2]
        if _is_in_degree_range(longitude, latitude):  # Otherwise the record names only the datum of some projection.
            if _is_recentred(points):
                raise ValueError(
                    "it declares longitude and latitude, but lies around (0, 0), so it may have been recentred: "
                    "remove its reference system if x and y are lengths, and otherwise project it to metres"
                )
            return _convert_to_enu(pyproj, crs, longitude, latitude, z * (vertical_unit or 1))
    _reject_undeclared_degrees(points, header.scales)
    if horizontal_unit is None:
        return points

    vertical_unit = vertical_unit or horizontal_unit
    heights = z * vertical_unit
    is_on_map = crs is not None and crs.is_projected and not _is_recentred(points)
    if is_on_map and _has_scale_error(pyproj, crs, np.array([x.mean(), y.mean()]) * horizontal_unit):
        longitude, latitude = _unproject_coordinates(pyproj, crs, x * horizontal_unit, y * horizontal_unit)
        return _convert_to_enu(pyproj, crs, longitude, latitude, heights) / horizontal_unit
    # The international and US survey feet differ by two parts in a million, and files confuse them.
    if np.isclose(vertical_unit, horizontal_unit):
        return points
    return np.column_stack([x, y, heights / horizontal_unit])


def _is_recentred(points: np.ndarray) -> bool:
    """Return whether 0 is in the range of both x and y, or no farther from each range than its width.

    Programs that move a scan to the origin often keep its CRS record, which then no longer applies.
    """
    return all(max(values.min(), -values.max()) <= np.ptp(values) for values in points.T[:2])


def _is_in_degree_range(longitude: np.ndarray, latitude: np.ndarray) -> bool:
    return bool(np.abs(longitude).max() <= 360 and np.abs(latitude).max() <= 90)


def _reject_undeclared_degrees(points: np.ndarray, quantisation_steps: np.ndarray) -> None:
    """Raise `ValueError` if x and y could be angles, and are far finer than z in their steps [3] or their extent."""
    if not _is_in_degree_range(points[:, 0], points[:, 1]):
        return
    extents = np.ptp(points, axis=0)
    has_fine_steps = _DEGREE_STEP_RATIO * quantisation_steps[:2].max() <= _STEP_RATIO_MARGIN * quantisation_steps[2]
    has_small_extent = 0 < _DEGREE_EXTENT_RATIO * extents[:2].max() < extents[2]
    if has_fine_steps or has_small_extent:
        raise ValueError(
            "its x and y seem to be degrees of longitude and latitude, beside heights in another unit, but it "
            "declares no geographic reference system: assign one (EPSG:4326 for GPS), or project it to metres"
        )


def _unproject_coordinates(pyproj: ModuleType, crs: Any, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitudes and latitudes [N], in degrees, of the projected coordinates `x` and `y`, in metres."""
    metres_per_unit = crs.axis_info[0].unit_conversion_factor
    transformer = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    longitude, latitude = transformer.transform(x / metres_per_unit, y / metres_per_unit)
    degrees_per_unit = np.degrees(crs.geodetic_crs.axis_info[0].unit_conversion_factor)
    return degrees_per_unit * longitude, degrees_per_unit * latitude


def _has_scale_error(pyproj: ModuleType, crs: Any, position: np.ndarray) -> bool:
    """Return whether the projection's scale error exceeds `_MAX_SCALE_ERROR` at `position` [2], in metres.

    The scales are the singular values of the Jacobian, from steps of one metre in x and in y. The result is False
    outside the projection's area of use, where a scan lies only if it was moved.
    """
    x = position[0] + np.array([0, 1, 0])
    y = position[1] + np.array([0, 0, 1])
    try:
        longitude, latitude = _unproject_coordinates(pyproj, crs, x, y)
    except pyproj.exceptions.ProjError:
        return False
    if not np.isfinite(np.stack([longitude, latitude])).all():
        return False
    ground_points = _convert_to_enu(pyproj, crs, longitude, latitude, np.zeros(3))
    scales = np.linalg.svd(ground_points[1:] - ground_points[0], compute_uv=False)
    has_error = bool(np.abs(scales - 1).max() > _MAX_SCALE_ERROR)
    return has_error and _is_in_area_of_use(pyproj, crs, longitude[0], latitude[0])


def _is_in_area_of_use(pyproj: ModuleType, crs: Any, longitude: float, latitude: float) -> bool:
    """Return whether a position, in degrees, is in the area of use of `crs`, or True if that area is unknown.

    WKT1 cannot state the area, so it is taken from the closest match in PROJ's database.
    """
    area = crs.area_of_use
    if area is None and (authority := crs.to_authority(min_confidence=_MIN_CRS_MATCH_CONFIDENCE)):
        area = pyproj.CRS.from_authority(*authority).area_of_use
    if area is None:
        return True
    longitude += np.degrees(crs.prime_meridian.longitude * crs.prime_meridian.unit_conversion_factor)
    longitude_span = (area.east - area.west) % 360 or 360  # An area may cross longitude 180°.
    return bool(area.south <= latitude <= area.north and (longitude - area.west) % 360 <= longitude_span)


def _convert_to_enu(
    pyproj: ModuleType, crs: Any, longitude: np.ndarray, latitude: np.ndarray, heights: np.ndarray
) -> np.ndarray:
    """Return metres east, north and up [N, 3] from the point of the ellipsoid below the centre of the scan."""
    # The mean is circular because a scan may cross longitude 180°.
    mean_longitude = np.angle(np.exp(1j * np.radians(longitude)).mean(), deg=True)
    ellipsoid = f"+a={crs.ellipsoid.semi_major_metre} +b={crs.ellipsoid.semi_minor_metre}"
    pipeline = (
        f"+proj=pipeline +step +proj=cart {ellipsoid} "
        f"+step +proj=topocentric {ellipsoid} +lon_0={mean_longitude} +lat_0={latitude.mean()} +h_0=0"
    )
    return np.column_stack(pyproj.Transformer.from_pipeline(pipeline).transform(longitude, latitude, heights))
