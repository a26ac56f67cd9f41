"""The reader for a data set's feature matrix and labels, from a text table or an NPY file.

Text, row indices and columns named as an id or a class are excluded. Any other column is a feature, but it may still be
an identifier or have a far larger unit than the rest. It would then become the first diffusion coordinate, so
`reject_identifiers` and `reject_dominant_feature` raise an error that names the options of `torchhk embed` to pass.
"""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
import torch

from .._util.tensors import iterate_blocks
from .arrays import describe_array, read_array
from .columns import Columns, describe_column, find_column, normalise_name, select_columns
from .parsing import add_path_to_errors
from .tables import MISSING_MARKERS, Table, is_number, parse_table, reject_unlabelled_total

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_MAX_INFERRED_CLASSES = 20  # A column with more distinct values is unlikely to hold class labels.
_SAMPLE_ROWS = 200  # enough for a majority vote on the type of a column, or on its step between rows
_METADATA_NAME_PATTERN = re.compile(
    r"(row|point|sample|cell)?id|index|unnamed0|rownames?|labels?|class(ification)?|target|cluster|name"
)
# "id" as a word of its own, as in patient_id, PatientID and "ID of donor", but not in lipid or the gene ID2.
_IDENTIFIER_NAME_PATTERN = re.compile(r"(?<![^\W_])(?i:id|idx|identifier)(?![^\W_])|(?<=[a-z])I[Dd](?![a-z\d])")
_FALSE_ALARM_PROBABILITY = 1e-3  # that any column of a table of random measurements is taken for an identifier
_MAX_VARIANCE_SHARE = 0.95  # of one feature. Beyond it, all the others together lengthen a typical distance by 2.6%.
_OUTLIER_FRACTION = 0.01  # of the rows at each end of a feature's range, which cannot make it dominant


class Features(NamedTuple):
    """A data set with one row for each point."""

    matrix: np.ndarray  # [N, D], finite
    labels: list[str] | None  # [N]
    names: list[str]  # [C] of all the file's columns, with "" for an unnamed one
    column_indices: list[int]  # [D] the file's column of each feature
    is_inferred: np.ndarray  # [D] whether the feature is a column that the caller did not name
    excluded_names: list[str]  # of the columns that are not features; empty if `columns` was given


class _Selection(NamedTuple):
    """The columns that the arguments of `read_features` select, as indices."""

    candidates: list[int]
    named: set[int]  # These are features whatever they look like.
    label: int | None


def read_features(
    path: Path,
    columns: Columns = None,
    label_column: str | int | None = None,
    excluded_columns: Sequence[str | int] = (),
    retained_columns: Sequence[str | int] = (),
) -> Features:
    """Read the features and labels of a data set. An array of images is flattened to [N, D].

    Args:
        path: An NPY file or a text table.
        columns: The feature columns. By default they are all but text, empty columns, row indices, `label_column`, and
            columns named as an id or a class.
        label_column: The name or index of the labels. By default it is the first excluded column with few distinct
            values.
        excluded_columns: Further columns that are not features.
        retained_columns: Columns that are features, whatever their names and values.
    """
    suffix = path.suffix.lower()
    arguments = (columns, label_column, excluded_columns, retained_columns)
    with add_path_to_errors(path):
        if suffix == ".npy":
            array = read_array(path)
            if array.ndim < 2 or array.size == 0 or array.dtype.kind not in "fiub":
                raise ValueError(f"it must hold real numbers [N, ...], got {describe_array(array)}")
            return _extract_array_features(array, _resolve_columns([""] * array[0].size, *arguments))
        if suffix not in _TABLE_SUFFIXES:
            raise ValueError(f"its extension must be one of .npy {' '.join(_TABLE_SUFFIXES)}, got {suffix!r}")
        table = parse_table(path)
        features = _extract_table_features(table, _resolve_columns(table.names, *arguments))
        return features if columns is None else features._replace(excluded_names=[])


def _resolve_columns(
    names: list[str],
    columns: Columns,
    label_column: str | int | None,
    excluded_columns: Sequence[str | int],
    retained_columns: Sequence[str | int],
) -> _Selection:
    """Return the selection that the arguments of `read_features` make among the columns `names`."""
    keys = [normalise_name(name) for name in names]
    label = None if label_column is None else find_column(names, keys, label_column)
    excluded = {label, *(find_column(names, keys, column) for column in excluded_columns)}
    retained = {find_column(names, keys, column) for column in retained_columns}
    selected, _ = select_columns(names, columns or "all")
    candidates = [index for index in (*sorted(retained.difference(selected)), *selected) if index not in excluded]
    if not candidates:
        raise ValueError("it has no column of features")
    return _Selection(candidates, retained if columns is None else set(candidates), label)


def _extract_array_features(array: np.ndarray, selection: _Selection) -> Features:
    rows = array.reshape(len(array), -1)
    indices = selection.candidates
    matrix = rows if indices == list(range(rows.shape[1])) else rows[:, indices]  # Indexing would copy the array.
    invalid_rows = np.flatnonzero(~np.isfinite(matrix).all(1))
    if len(invalid_rows):
        raise ValueError(
            f"{len(invalid_rows)} of its rows hold NaN or infinity (the first is row {invalid_rows[0]}, from 0)"
        )
    labels = None if selection.label is None else [f"{value:g}" for value in rows[:, selection.label]]
    is_inferred = np.array([array.ndim == 2 and index not in selection.named for index in indices])  # not a pixel
    return Features(matrix, labels, [""] * rows.shape[1], indices, is_inferred, [])


def _extract_table_features(table: Table, selection: _Selection) -> Features:
    names = table.names
    is_feature = _find_feature_columns(table)
    indices = [index for index in selection.candidates if index in selection.named or is_feature[index]]
    if not indices:
        raise ValueError("it has no column of features")
    matrix = table.parse_columns(indices)
    is_invalid = ~np.isfinite(matrix)
    if is_invalid.any():
        row_index, feature_index = divmod(int(is_invalid.argmax()), len(indices))
        column = indices[feature_index]
        raise ValueError(
            f"{table.describe_invalid_cell(row_index, column)}. {is_invalid.any(1).sum()} of its rows lack a finite "
            f"value: correct or delete them, or pass --exclude {_format_column_argument(names, column)}"
        )
    reject_unlabelled_total(matrix, table.cells.index[-1])

    excluded_indices = sorted(set(range(len(names))) - set(indices))
    label = selection.label
    if label is None:
        class_counts = range(2, min(_MAX_INFERRED_CLASSES, len(matrix) // 2) + 1)
        label = next(
            (index for index in excluded_indices if table.cells.iloc[:, index].nunique() in class_counts), None
        )
    labels = None if label is None else [str(cell).strip() for cell in table.cells.iloc[:, label]]
    is_inferred = np.array([index not in selection.named for index in indices])
    excluded_names = [names[index] or f"column {index}" for index in excluded_indices]
    return Features(matrix, labels, names, indices, is_inferred, excluded_names)


def _find_feature_columns(table: Table) -> np.ndarray:
    """Return a mask [C] of the numeric columns that are neither a row index nor named as an id or a class.

    A column is numeric if at least half of its values are numbers. So one label "7" leaves a column of text excluded,
    and one corrupt cell in a column of numbers raises an error.
    """
    is_numeric = table.cells.notna().any().to_numpy(copy=True)
    for index in np.flatnonzero(table.find_text_columns()):
        cells = table.cells.iloc[:, index].dropna()
        cells = cells[~cells.isin(MISSING_MARKERS)]
        sample = cells.iloc[:: len(cells) // _SAMPLE_ROWS + 1]
        is_numeric[index] = 2 * sum(is_number(str(cell).strip()) for cell in sample) >= len(sample) > 0
    first_column = table.cells.iloc[:, 0].tolist()
    if any(first_column == list(range(start, start + len(first_column))) for start in (0, 1)):
        is_numeric[0] = False
    return is_numeric & [not _METADATA_NAME_PATTERN.fullmatch(normalise_name(name)) for name in table.names]


def _format_column_argument(names: list[str], index: int) -> str:
    """Return the command-line argument that selects column `index`: its name if that is unambiguous, or its index."""
    name = names[index]
    return shlex.quote(name) if name[:1].isalpha() and names.count(name) == 1 else str(index)


# Columns that would take over the embedding


def reject_identifiers(features: Features) -> None:
    """Raise `ValueError` if an inferred feature holds integers that number the rows rather than measure them."""
    sample = features.matrix[:_SAMPLE_ROWS]
    is_candidate = features.is_inferred & (sample == np.floor(sample)).all(0) & (sample != sample[0]).any(0)
    significance = _FALSE_ALARM_PROBABILITY / max(1, is_candidate.sum())
    for feature_index in np.flatnonzero(is_candidate):
        column = features.column_indices[feature_index]
        values = features.matrix[:, feature_index]
        if _IDENTIFIER_NAME_PATTERN.search(features.names[column]):
            evidence = "it is named as one"
        elif _compute_counter_p_value(values[:_SAMPLE_ROWS].astype(np.float64)) < significance:
            evidence = "it counts in equal steps from row to row"
        elif _compute_distinctness_p_value(values) < significance:
            evidence = "its integers never repeat"
        else:
            continue
        argument = _format_column_argument(features.names, column)
        raise ValueError(
            f"{describe_column(features.names, column)} looks like an identifier, because {evidence}: "
            f"pass --exclude {argument}, or --keep {argument} if it is a feature"
        )


def _compute_counter_p_value(values: np.ndarray) -> float:
    """Return a bound on the probability that `values` [n] in random order have as many equal non-zero steps.

    Two random rows differ by a given step with a probability of at most Σ f², where f are the frequencies of the
    values. The result is 1 unless most steps are equal, as they are in a counter that restarts or skips.
    """
    steps = np.diff(values)
    common_step = np.sort(steps)[len(steps) // 2]
    match_count = np.count_nonzero(steps == common_step)
    if common_step == 0 or 2 * match_count <= len(steps):
        return 1.0
    frequencies = np.unique_counts(values).counts / len(values)
    return float(scipy.special.bdtrc(match_count - 1, len(steps), frequencies @ frequencies))


def _compute_distinctness_p_value(values: np.ndarray) -> float:
    """Return a bound on the probability that n random integers in the range of `values` [n] are distinct, or 1.

    Among R possible values it is at most exp(-n (n - 1) / 2R) for any distribution, as in the birthday problem. The
    result is 1 if `values` repeat.
    """
    sample = values[:_SAMPLE_ROWS]  # Most columns repeat within a few rows, and then need not be sorted.
    if len(np.unique(sample)) < len(sample) or len(np.unique(values)) < len(values):
        return 1.0
    range_size = float(values.max()) - float(values.min()) + 1
    return float(np.exp(-len(values) * (len(values) - 1) / (2 * range_size)))


def reject_dominant_feature(features: Features) -> None:
    """Raise `ValueError` if an inferred feature has over `_MAX_VARIANCE_SHARE` of the variance, without its outliers.

    Its share of the variance is its share of the mean squared distance between rows.
    """
    matrix = features.matrix
    if not features.is_inferred.any():
        return
    blocks = iterate_blocks(matrix.shape[1], len(matrix), torch.device("cpu"))
    variances = np.concatenate([matrix[:, block].var(0, dtype=np.float64) for block in blocks])
    feature_index = int(variances.argmax())
    other_variance = np.delete(variances, feature_index).sum()
    if other_variance == 0 or not features.is_inferred[feature_index]:
        return
    values = np.sort(matrix[:, feature_index].astype(np.float64))
    outlier_count = int(np.ceil(_OUTLIER_FRACTION * len(values)))
    variance = values.clip(values[outlier_count], values[-1 - outlier_count]).var()
    share = variance / (variance + other_variance)
    if share > _MAX_VARIANCE_SHARE:
        column = features.column_indices[feature_index]
        argument = _format_column_argument(features.names, column)
        raise ValueError(
            f"{describe_column(features.names, column)} would dominate the distances, with {share:.1%} of the "
            f"variance: pass --standardise if the features have different units, --exclude {argument} if it is not "
            f"a feature, or --keep {argument} to use it unscaled"
        )
