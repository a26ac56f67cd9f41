"""The selection of columns in any table: by name or index, or the coordinates and normals that the names imply."""

import re
from collections.abc import Sequence
from numbers import Integral

from .parsing import MAX_DETAIL_LENGTH, MAX_QUOTED_LINE_LENGTH

Columns = str | Sequence[str | int] | None  # "all", names or zero-based indices, or None to infer the coordinates

UNIT_PATTERN = re.compile(r"\s*(\(.*?\)|\[.*?\])")
# The patterns and names below apply to normalised column names.
_ATTRIBUTE_PATTERN = re.compile(
    r"[rgb]f?|red|green|blue|alpha|rgba?|colou?r.*|i|intensity|reflectance|n[xyz]|normals?[xyz012]|[xyz]normal"
    r"|(point)?id|index|label|class|classification|name"
)
_LONGITUDE_NAMES = {"lon", "long", "lng", "longitude"}
_LATITUDE_NAMES = {"lat", "latitude"}
_NORMAL_NAMES = (("nx", "ny", "nz"), ("normalx", "normaly", "normalz"), ("normals0", "normals1", "normals2"))
COLUMNS_REMEDY = 'pass columns="all" if all are coordinates, or select them, as in columns=[0, 1, 2]'


def normalise_name(name: str) -> str:
    """Return a column name in lower case, without its unit and punctuation: "//X (m)" becomes "x"."""
    return re.sub(r"[\W_]", "", UNIT_PATTERN.sub("", name)).lower()


def describe_column(names: Sequence[str], index: int) -> str:
    """Return a column's name, or its index if it has none, for a message."""
    return f"column {names[index][:MAX_QUOTED_LINE_LENGTH]!r}" if names[index] else f"column {index} (counting from 0)"


def select_columns(names: Sequence[str], columns: Columns) -> tuple[list[int], list[int]]:
    """Return the indices of the coordinate columns, and those of the normals or an empty list.

    `names` has "" for an unnamed column.
    """
    keys = [normalise_name(name) for name in names]
    axis_columns = [index for axis in "xyz" for index, key in enumerate(keys) if key == axis]
    has_row_labels = any(names) and not names[0]  # pandas and R write them in an unnamed first column.
    data_columns = list(range(1 if has_row_labels else 0, len(names)))
    if columns is None:
        selected = _infer_coordinate_columns(keys, axis_columns, data_columns)
    elif isinstance(columns, str):
        selected = data_columns if columns == "all" else []
    else:
        selected = [find_column(names, keys, column) for column in columns]
    if not selected or len(set(selected)) < len(selected):
        raise ValueError(f'columns must be "all" or a list of distinct names or indices, got {columns!r}')
    if len(selected) == 3 and (columns is None or selected == axis_columns):
        for normal_names in _NORMAL_NAMES:
            if set(normal_names) <= set(keys):
                return selected, [keys.index(name) for name in normal_names]
    return selected, []


def _infer_coordinate_columns(keys: list[str], axis_columns: list[int], data_columns: list[int]) -> list[int]:
    """Return the columns named x, y and z, or else those that are not known attributes. `keys` are normalised names."""
    axes = "".join(keys[index] for index in axis_columns)
    if axes == "xyz" and "w" not in keys:
        return axis_columns
    candidates = [index for index in data_columns if not _ATTRIBUTE_PATTERN.fullmatch(keys[index])]
    if axes == "xy" and len(candidates) == 2:
        return axis_columns
    # One letter does not identify an attribute by itself: in "a, b, c" the b is not a colour.
    if not {"r", "g", "b"} <= set(keys):
        candidates = [index for index in data_columns if index in candidates or len(keys[index]) == 1]
    is_planar = len(candidates) == len(data_columns) == 2
    if axes or not (len(candidates) == 3 or is_planar):
        raise ValueError(f"it is not clear which of its {len(keys)} columns are coordinates: {COLUMNS_REMEDY}")
    candidate_keys = {keys[index] for index in candidates}
    if candidate_keys & _LONGITUDE_NAMES and candidate_keys & _LATITUDE_NAMES:
        raise ValueError(
            "its longitudes and latitudes are degrees, not lengths: project them to metres, "
            "or select the columns, as in columns=[0, 1, 2], to use them unchanged"
        )
    return candidates


def find_column(names: Sequence[str], keys: list[str], column: str | int) -> int:
    """Return the index of `column`: an index, one of `names`, or a name whose normalised form is one of `keys`."""
    if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    if isinstance(column, str) and column:
        matches = [index for index, name in enumerate(names) if name == column]
        if not matches:
            matches = [index for index, key in enumerate(keys) if key and key == normalise_name(column)]
        if len(matches) == 1:
            return matches[0]
    description = f", named {', '.join(names)[:MAX_DETAIL_LENGTH]}" if any(names) else " without names"
    raise ValueError(f"{column!r} does not select one of its {len(names)} columns{description}")
