"""The reader for text tables (XYZ, PTS, CSV, TSV, TXT).

`parse_table` accepts tables as spreadsheets, pandas, R and scanners export them. It infers the delimiter from the last
rows, drops comments and summary rows, and finds the first data row and the header above it. pandas then parses the data
rows, and `select_columns` finds the coordinates and normals. An ambiguous table raises `ValueError`.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .columns import COLUMNS_REMEDY, UNIT_PATTERN, Columns, describe_column, normalise_name, select_columns
from .parsing import MAX_QUOTED_LINE_LENGTH, NumberedLines, read_lines
from .raw_shape import RawShape

if TYPE_CHECKING:
    from pandas import DataFrame

MISSING_MARKERS = frozenset(("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "?", "."))

_DELIMITERS = (";", "\t", ",", None)  # in order of preference; None is any white space
_BLANK_CELLS = ',;"\t '  # the characters of a row without content
_NUMBER_PATTERN = re.compile(
    r"""[-+(]? ([$€£]\ ?)? (?=[.,]?\d)                     # a sign and a currency
    (\d* | \d{1,3} ([.,'’\ \u202f]\d{3})+) (\.\d* | ,\d+)?  # digits, which may be grouped, and decimals
    (e[-+]?\d+)? (\ ?[-%$€£)])?                            # an exponent and a suffix
    | [-+]?(nan|inf) | true | false | (?-i:NA)""",
    re.IGNORECASE | re.VERBOSE,
)
_NAN_SPELLINGS = ["".join(parts) for parts in product(("", "-", "+"), "nN", "aA", "nN")]
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_GROUPED_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DECIMAL_POINT_PATTERN = re.compile(r"(?<![\w.])(?![1-9]\d{0,2}(\.\d{3})+\b)\d*\.\d")  # one that cannot group digits
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+)")  # such as "#DIV/0!" and "###"
_COMMENT_PATTERN = re.compile(r"\s*(//|%|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")  # A spreadsheet error is a cell.
_LAYOUT_SAMPLE_ROWS = 20  # enough for a few malformed rows not to decide the delimiter or the width
_MIN_SORTED_HEADER_CELLS = 8  # So many measurements are sorted by chance in 2 of 8! = 40,320 rows.
_MIN_EVENLY_SPACED_HEADER_CELLS = 4  # more than the coordinates of a point such as (1, 2, 3)
_MAX_SCAN_COLUMNS = 10  # x y z with an intensity, a colour and a normal
_NORMAL_LENGTH_TOLERANCE = 0.01  # Normals are often written with few digits.

_STATISTIC_NAMES = r"(?:sub-?)?totals?|sum|mean|average|avg|median|min(?:imum)?|max(?:imum)?|count|std|stdev"
# The lookahead excludes a name that continues, such as "total station".
_STATISTIC_LABEL_PATTERN = re.compile(
    rf'(?:^|[,;\s"])({_STATISTIC_NAMES})[:.]?(?=$|[,;\t"]| +(?![ a-z]))', re.IGNORECASE
)
_WORD_PATTERN = re.compile(r"[^\W\d_]{2}")  # Two letters, so that the exponent in "2e-3" does not match.
_MAX_FOOTER_ROWS = 20  # more than there are statistics in `_STATISTIC_NAMES`
_SUM_TOLERANCE = 1e-3  # Cells are rounded for display, so their total differs from the sum of the displayed values.


class Table(NamedTuple):
    """The data rows of a text table. Column indices do not count empty columns in the margins."""

    cells: "DataFrame"  # [N, C], indexed by line number. A column with any cell that is not a number holds strings.
    names: list[str]  # [C], with "" for an unnamed column

    def find_text_columns(self) -> np.ndarray:
        """Return a mask [C] of the columns that hold strings."""
        return np.array([dtype.kind == "O" for dtype in self.cells.dtypes])

    def parse_columns(self, columns: Sequence[int]) -> np.ndarray:
        """Return `columns` as float64 [N, len(columns)], with NaN for each missing or unreadable number."""
        is_text = self.find_text_columns()[columns]
        selected = self.cells.iloc[:, list(columns)]
        if not is_text.any():
            return selected.to_numpy(np.float64)
        numbers = selected.iloc[:, ~is_text]
        has_float_column = any(dtype.kind == "f" for dtype in numbers.dtypes)
        values = np.empty(selected.shape)
        values[:, ~is_text] = numbers.to_numpy(np.float64)
        values[:, is_text] = _parse_localised_numbers(selected.iloc[:, is_text], has_float_column)
        return values

    def parse_points(self, columns: Sequence[int]) -> np.ndarray:
        """Return `columns` as float64 [N, len(columns)], with NaN only for "nan" and in the rows of missing points.

        All cells of a missing point are "NA", as R writes them, or empty, as pandas does. An empty row with no number
        in its other columns is a note and not a point.
        """
        values = self.parse_columns(columns)
        selected = self.cells.iloc[:, list(columns)]
        is_unreadable = np.isnan(values) & selected.notna().to_numpy()
        row_indices = np.flatnonzero(is_unreadable.any(1))
        is_missing = selected.iloc[row_indices].isin(["", "NA"]).to_numpy().all(1)
        if self.find_text_columns().all():
            rows = self.cells.iloc[row_indices].to_numpy()
            is_missing = is_missing & np.array([_count_numbers(map(str, row)) > 0 for row in rows], dtype=bool)
        if not is_missing.all():
            row_index = int(row_indices[is_missing.argmin()])
            raise ValueError(self.describe_invalid_cell(row_index, columns[is_unreadable[row_index].argmax()]))
        return values

    def describe_invalid_cell(self, row_index: int, column: int) -> str:
        """Return the clause of an error message that gives the line, the column and the text of a cell."""
        text = str(self.cells.iloc[row_index, column])[:MAX_QUOTED_LINE_LENGTH]
        return (
            f"line {self.cells.index[row_index]} has a missing or unreadable number "
            f"in {describe_column(self.names, column)}: {text!r}"
        )


def read_table(path: Path, columns: Columns) -> RawShape:
    """Read the points, and any normals, of a text table with one point in each row."""
    table = parse_table(path)
    is_unnamed_scan = not any(table.names) and path.suffix.lower() in (".xyz", ".pts")
    if columns is None and is_unnamed_scan and 3 < len(table.names) <= _MAX_SCAN_COLUMNS:
        shape = _read_unnamed_scan(table)
    else:
        coordinate_columns, normal_columns = select_columns(table.names, columns)
        values = table.parse_points(coordinate_columns + normal_columns)
        shape = RawShape(values[:, : len(coordinate_columns)], normals=values[:, -3:] if normal_columns else None)
    reject_unlabelled_total(shape.points, table.cells.index[-1])
    return shape


def _read_unnamed_scan(table: Table) -> RawShape:
    """Read an XYZ or PTS table without a header: x y z, then normals if the next three are signed unit vectors."""
    values = table.parse_points(range(min(len(table.names), 6)))
    if len(values) > 3 and (np.diff(values[:, 0]) == 1).all():
        raise ValueError(f"its first column is a row index, so it may not be x: {COLUMNS_REMEDY}")
    points, vectors = values[:, :3], values[:, 3:]
    lengths = np.linalg.norm(vectors, axis=1)
    valid_lengths = lengths[np.isfinite(lengths) & (lengths > 0)]
    are_unit_vectors = vectors.shape[1] == 3 and np.allclose(valid_lengths, 1, atol=_NORMAL_LENGTH_TOLERANCE)
    are_normals = are_unit_vectors and (vectors < 0).any()  # A colour such as (1, 0, 0) also has unit length.
    return RawShape(points, normals=vectors if are_normals else None)


# The layout of a text table


def parse_table(path: Path) -> Table:
    """Find the delimiter, the header and the data rows of a text table, and parse those rows."""
    lines = read_lines(path)
    delimiter = _infer_delimiter(list(_iterate_last_rows(lines)))
    lines = {number: line for number, line in _join_quoted_lines(lines, delimiter).items() if line.strip(_BLANK_CELLS)}
    rows = {number: line for number, line in lines.items() if not _COMMENT_PATTERN.match(line)}
    summary_lines = _find_summary_lines(rows)
    for number in summary_lines:
        del rows[number]
    last_rows = [_split_cells(row, delimiter) for row in _iterate_last_rows(rows)]
    last_rows = [cells for cells in last_rows if _count_numbers(cells)]
    rows = _select_data_rows(rows, last_rows, delimiter)

    sample = [_split_cells(row, delimiter) for row in islice(rows.values(), _LAYOUT_SAMPLE_ROWS)]
    width = _find_common_width(sample)
    used_cells = {index for cells in sample if len(cells) == width for index, cell in enumerate(cells) if cell}
    first_line, first_row = next(iter(rows.items()))
    preamble = {number: line for number, line in lines.items() if number < first_line}
    has_row_labels = _has_row_labels(first_row, [cells[0] for cells in sample], width)
    names = _find_column_names(preamble, delimiter, width, max(used_cells) + 1, has_row_labels)
    if not any(names) and _may_be_header(sample[0], last_rows):
        raise ValueError(
            f"line {first_line} may be column numbers or names, or a row of data: "
            "start it with # if it is the header, and otherwise add a header above it"
        )
    used_cells |= {index for index, name in enumerate(names) if name}
    cell_range = range(min(used_cells), max(used_cells) + 1)
    _check_row_widths(rows, delimiter, cell_range)
    cells = _parse_rows(rows, delimiter, cell_range)
    if delimiter in (";", "\t"):  # as spreadsheets export in the locales that group digits with points
        _reject_grouping_points(cells, rows, delimiter)
    table = Table(cells, [names[index] for index in cell_range])
    inner_total_line = next((number for number in summary_lines if first_line < number < cells.index[-1]), None)
    if inner_total_line is not None:
        _check_subtotal(table, inner_total_line, _split_cells(lines[inner_total_line], delimiter))
    return table


def _iterate_last_rows(lines: NumberedLines) -> Iterator[str]:
    """Yield the last `_LAYOUT_SAMPLE_ROWS` of `lines` that are neither blank nor comments, from the end."""
    rows = (line for line in reversed(lines.values()) if line.strip(_BLANK_CELLS) and not _COMMENT_PATTERN.match(line))
    return islice(rows, _LAYOUT_SAMPLE_ROWS)


def _parse_record(lines: Iterable[str], delimiter: str | None, strict: bool = False) -> tuple[list[str], int]:
    """Return the cells of the first CSV record in `lines`, and the number of lines that it spans."""
    if delimiter is None:
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter or " ", skipinitialspace=True, strict=strict)
    return next(reader), reader.line_num


def _split_cells(line: str, delimiter: str | None) -> list[str]:
    """Return the stripped cells of `line`. Only a line with quotes needs the slower CSV parser."""
    if '"' not in line:
        return line.split() if delimiter is None else [cell.strip() for cell in line.split(delimiter)]
    try:
        return [cell.strip() for cell in _parse_record([line], delimiter)[0]]
    except csv.Error:  # A cell exceeds the parser's limit, as when a wide row is split at the wrong delimiter.
        return [line]


def _join_quoted_lines(lines: NumberedLines, delimiter: str | None) -> NumberedLines:
    """Return `lines` with one entry for each row: a line break inside a quoted cell becomes a space."""
    unbalanced = [index for index, line in enumerate(lines.values()) if '"' in line and line.count('"') % 2]
    if not unbalanced:
        return lines
    line_numbers = list(lines)
    rows = dict(lines)
    for start in unbalanced:
        number = line_numbers[start]
        if number not in rows or _COMMENT_PATTERN.match(rows[number]):
            continue
        remaining_lines = (lines[line_numbers[index]] for index in range(start, len(lines)))
        try:
            _, line_count = _parse_record(remaining_lines, delimiter, strict=True)
        except csv.Error as error:
            raise ValueError(f"line {number} opens a quoted cell that is not closed ({error})") from error
        rows[number] = " ".join([rows[number], *map(rows.pop, line_numbers[start + 1 : start + line_count])])
    return rows


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number as a spreadsheet may format it, a boolean, or R's missing number."""
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def _is_name(cell: str) -> bool:
    """Return whether `cell` is text that does not stand for a number."""
    return not (is_number(cell) or cell in MISSING_MARKERS or _SPREADSHEET_ERROR_PATTERN.fullmatch(cell))


def _count_numbers(cells: Iterable[str]) -> int:
    return sum(map(is_number, cells))


def _extract_numbers(cells: list[str]) -> np.ndarray:
    """Return the finite numbers among `cells`, in their order."""
    from pandas import to_numeric

    values = to_numeric([cell.replace(",", ".") for cell in cells], errors="coerce").astype(np.float64)
    return values[np.isfinite(values)]


def _find_common_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def _infer_delimiter(rows: list[str]) -> str | None:
    """Return the delimiter that splits `rows` into the most numbers, each weighted by the rows of its row's width."""

    def count_aligned_numbers(delimiter: str | None) -> int:
        split_rows = [_split_cells(row, delimiter) for row in rows]
        row_counts = Counter(map(len, split_rows))
        return sum(_count_numbers(cells) * row_counts[len(cells)] for cells in split_rows)

    return max(_DELIMITERS, key=count_aligned_numbers)


def _select_data_rows(rows: NumberedLines, last_rows: list[list[str]], delimiter: str | None) -> NumberedLines:
    """Return the rows from the first data row onwards, checked against a point count above them if there is one.

    `last_rows` holds the cells of the table's last rows with numbers, which show what a data row looks like.
    """
    first_line = _find_first_data_line(rows, last_rows, delimiter) if last_rows else None
    if first_line is None:
        raise ValueError("it holds no points: read as UTF-8 text, it does not end in rows of numbers")
    data_rows = {number: row for number, row in rows.items() if number >= first_line}
    if any(row.strip().isdecimal() for row in islice(rows.values(), len(rows) - len(data_rows))):
        # A PTS file has a count above each of its scans.
        declared_counts = {number: int(row) for number, row in rows.items() if row.strip().isdecimal()}
        data_rows = {number: row for number, row in data_rows.items() if number not in declared_counts}
        declared_count = sum(declared_counts.values())
        if declared_count != len(data_rows):
            raise ValueError(f"it declares {declared_count} points, but holds {len(data_rows)}")
    return data_rows


def _find_first_data_line(rows: NumberedLines, last_rows: list[list[str]], delimiter: str | None) -> int | None:
    """Return the line number of the first data row, judging each row by its cells in the numeric columns.

    A data row has mostly numbers there, and a header mostly names. An incomplete or corrupt data row must not be
    skipped as a title. It has three of these: the table's width, a header above it, a number, and no name.
    """
    width = _find_common_width(sorted(last_rows, key=len, reverse=True))
    last_rows = [cells for cells in last_rows if len(cells) == width]
    is_numeric = [_count_numbers(column) > sum(map(_is_name, column)) for column in zip(*last_rows)]
    majority = sum(is_numeric) // 2 + 1
    has_header = False
    first_line = None
    for number, row in rows.items():
        cells = _split_cells(row, delimiter)
        values = list(compress(cells, is_numeric))
        number_count = _count_numbers(values)
        name_count = sum(map(_is_name, values))
        is_text_header = name_count >= majority and not (has_header and number_count)
        if is_text_header or (first_line is None and _is_index_header(cells, last_rows[0])):
            has_header, first_line = True, None
        elif number_count >= majority:
            return first_line or number
        elif len(cells) > 1 or width == 1:  # A single number is a point count.
            evidence = (len(cells) == width, has_header, number_count > 0, name_count == 0)
            if sum(evidence) >= 3:
                first_line = first_line or number
    return first_line


def is_index_sequence(cells: Sequence[str], start: int = 0) -> bool:
    """Return whether `cells` are the consecutive integers from `start`."""
    return all(cell == str(index) for index, cell in enumerate(cells, start))


def _is_index_header(cells: list[str], data_cells: list[str]) -> bool:
    """Return whether `cells` is the header 0, 1, 2, ... that pandas writes for an array with rows like `data_cells`."""
    has_empty_corner = not cells[0]
    names = cells[1:] if has_empty_corner else cells
    if len(names) >= _MIN_SORTED_HEADER_CELLS and is_index_sequence(names[:_MIN_SORTED_HEADER_CELLS]):
        return True
    has_row_labels = has_empty_corner and bool(data_cells[0])
    return has_row_labels and is_index_sequence(names)


def _may_be_header(cells: list[str], last_rows: list[list[str]]) -> bool:
    """Return whether `cells`, the first row of numbers, may be numeric column names, such as years or wavelengths.

    Unlike the other rows, such a header has an empty corner, a name, or numbers in ascending or descending order.
    """
    others = [row for row in last_rows if row != cells]
    if not others:
        return False
    has_empty_corner = not cells[0] and all(row[0] for row in others)
    has_name = any(_is_name(cell) and all(map(is_number, column)) for cell, *column in zip(cells, *others))
    has_column_indices = is_index_sequence(cells) and all("." in cell for cell in others[0])
    is_only_sorted_row = _is_sorted_row(cells) and not any(map(_is_sorted_row, others))
    return has_empty_corner or has_name or has_column_indices or is_only_sorted_row


def _is_sorted_row(cells: list[str]) -> bool:
    """Return whether the numbers in `cells` are strictly monotonic, and too many or too regular to be so by chance."""
    steps = np.diff(_extract_numbers(cells))
    min_count = _MIN_EVENLY_SPACED_HEADER_CELLS if len(set(steps)) == 1 else _MIN_SORTED_HEADER_CELLS
    return len(steps) + 1 >= min_count and abs(np.sign(steps).sum()) == len(steps)


def _has_row_labels(first_row: str, first_column: list[str], width: int) -> bool:
    """Return whether `first_column` labels the rows: it is quoted unlike other cells, is text, or counts from 1."""
    is_quoted = first_row.startswith('"') and first_row.count('"') < 2 * width
    is_counter = len(first_column) > 1 and is_index_sequence(first_column, 1)
    return is_quoted or is_counter or all(map(_is_name, first_column))


def _find_column_names(
    preamble: NumberedLines, delimiter: str | None, width: int, used_width: int, has_row_labels: bool
) -> list[str]:
    """Return the header among the lines above the data: the one that names x and y, or else the last that fits.

    A row of units does not replace a header with more distinct names. The data rows have `width` cells, of which only
    the first `used_width` hold values. If `has_row_labels`, the header may omit the first column, as R's `write.table`
    does.
    """
    names = [""] * width
    for number, line in preamble.items():
        line = line.lstrip("#/% ")
        if delimiter is None:
            line = UNIT_PATTERN.sub("", line)  # Otherwise "X [m]" would be two cells.
        cells = _split_cells(line, delimiter)
        if has_row_labels and len(cells) == width - 1 == used_width - 1:
            cells.insert(0, "")
        padded_cells = cells + [""] * (len(names) - len(cells))
        fits_rows = len(cells) >= used_width and not any(cells[width:])
        if {"x", "y"} <= set(map(normalise_name, cells)):
            if fits_rows:
                return padded_cells
            if normalise_name(cells[0]) == "x":
                raise ValueError(f"line {number} names {len(cells)} columns, but the rows have {width}")
        is_mostly_filled = fits_rows and 2 * sum(map(bool, cells)) >= used_width + bool(cells[0])
        if is_mostly_filled and _count_distinct_names(padded_cells) >= _count_distinct_names(names):
            names = padded_cells
    return names


def _count_distinct_names(cells: list[str]) -> int:
    """Return the number of distinct names after the first cell, which is empty above row labels."""
    return len(set(map(normalise_name, cells[1:])) - {""})


def _check_row_widths(rows: NumberedLines, delimiter: str | None, cell_range: range) -> None:
    """Raise `ValueError` for a row that lacks a cell of `cell_range`, or has a value outside it.

    pandas would pad or truncate such a row.
    """
    width = cell_range.stop
    for number, row in rows.items():
        cells = _split_cells(row, delimiter) if '"' in row else row.split(delimiter)  # Stripping each cell is slow.
        if len(cells) == len(cell_range) == width:
            continue
        if len(cells) < width or "".join(cells[: cell_range.start] + cells[width:]).strip():
            excerpt = row[:MAX_QUOTED_LINE_LENGTH]
            raise ValueError(f"line {number} has {len(cells)} columns where others have {width}: {excerpt!r}")


# The cells of a text table


def _parse_rows(rows: NumberedLines, delimiter: str | None, cell_range: range) -> "DataFrame":
    """Return the cells of `rows` in `cell_range`, indexed by line number. Only a cell that spells "nan" becomes NaN."""
    from pandas import read_csv

    cells = read_csv(
        io.BytesIO("\n".join(rows.values()).encode()),
        sep=delimiter or r"\s+",
        header=None,
        usecols=cell_range,
        skipinitialspace=True,
        keep_default_na=False,
        na_values=_NAN_SPELLINGS,
        low_memory=False,  # Otherwise the type of a column is inferred anew for each block of rows.
    )
    return cells.set_axis(np.fromiter(rows, np.int64)).copy()  # A copy merges the columns of each dtype.


def _reject_grouping_points(cells: "DataFrame", rows: NumberedLines, delimiter: str) -> None:
    """Raise `ValueError` if every point in `rows` may group thousands, and a column mixes "1.407" with "532".

    Decimals are either padded, as in "532.000", or trimmed, so that some have fewer than three digits.
    """
    floats = cells.select_dtypes(np.float64)
    if floats.empty or any(map(_DECIMAL_POINT_PATTERN.search, rows.values())):
        return
    values = floats.to_numpy()
    is_integer = values == np.floor(values)
    has_fractions = (np.isfinite(values) & ~is_integer).any(0)
    for row_index, index in np.argwhere(is_integer & (values != 0) & has_fractions):
        line_number = floats.index[row_index]
        text = _split_cells(rows[line_number], delimiter)[floats.columns[index]]
        if text.lstrip("+-").isdecimal():
            raise ValueError(
                f"line {line_number} has {text!r} in a column whose points may mark decimals or thousands: "
                "save the numbers without grouping, and with equally many decimals"
            )


def _parse_localised_numbers(cells: "DataFrame", has_decimal_points: bool) -> np.ndarray:
    """Return the strings `cells` [N, C] as float64, with NaN where unreadable, accepting unambiguous decimal commas.

    `has_decimal_points` says whether other columns of the table have them.
    """
    from pandas import to_numeric

    text = "\n".join(map(str, cells.to_numpy(object).flat))
    if "," in text:
        comma_cells = {index: cell.strip() for index, cell in enumerate(text.split("\n")) if "," in cell}
        may_be_grouped = all(map(_GROUPED_THOUSANDS_PATTERN.fullmatch, comma_cells.values()))
        index = next((index for index, cell in comma_cells.items() if is_number(cell)), None)
        if index is not None and (may_be_grouped or has_decimal_points or "." in text):
            raise ValueError(
                f"the comma in {comma_cells[index][:MAX_QUOTED_LINE_LENGTH]!r} on line "
                f"{cells.index[index // cells.shape[1]]} may mark decimals or thousands: "
                "save the numbers with decimal points and without grouping"
            )
    texts = np.array(text.replace(",", ".").split("\n"), dtype=object)
    values = to_numeric(texts, errors="coerce").astype(np.float64)
    is_nan = np.isnan(values)
    values[is_nan] = [_BOOLEAN_VALUES.get(cell.strip().lower(), np.nan) for cell in texts[is_nan]]
    return values.reshape(cells.shape)


# Summary rows, which spreadsheets put among the points


def _find_summary_lines(rows: NumberedLines) -> list[int]:
    """Return the sorted line numbers of the rows labelled as a total, and of final rows with another statistic.

    A label names a class of points instead if it is a total in at least half the rows, or occurs twice in the footer.
    """
    total_lines = {
        number
        for number, row in rows.items()
        if ("otal" in row or "OTAL" in row) and "total" in _find_statistic_label(row)  # The substring test is faster.
    }
    summary_lines = total_lines if 2 * len(total_lines) < len(rows) else set()
    footer = islice(reversed(rows.items()), _MAX_FOOTER_ROWS)
    footer_labels = {number: _find_statistic_label(row) for number, row in footer}
    label_counts = Counter(footer_labels.values())
    for number, label in footer_labels.items():
        has_unique_label = label != "" and label_counts[label] == 1
        if number not in summary_lines and not has_unique_label:
            break
        summary_lines.add(number)
    return sorted(summary_lines)


def _check_subtotal(table: Table, line_number: int, cells: list[str]) -> None:
    """Raise `ValueError` unless one of `cells`, the first row labelled as a total, is the sum of a column above it."""
    rows_above = table._replace(cells=table.cells.loc[:line_number])
    numeric_columns = [index for index, cell in enumerate(table.cells.iloc[0]) if is_number(str(cell).strip())]
    sums = np.nansum(rows_above.parse_columns(numeric_columns), axis=0)
    if not any(np.isclose(value, sums, _SUM_TOLERANCE, 0).any() for value in _extract_numbers(cells) if value):
        raise ValueError(
            f"line {line_number} is labelled as a total, but is not the sum of the rows above it: "
            "delete it, or change its label if it is a row of data"
        )


def _find_statistic_label(row: str) -> str:
    """Return the lower-case statistic that the only text cell of a numeric row names, or "" if there is none."""
    label = _STATISTIC_LABEL_PATTERN.search(row)
    text_cell_count = sum(_WORD_PATTERN.search(cell) is not None for cell in re.split(r"[,;\t]", row))
    if label and text_cell_count == 1 and any(map(str.isdigit, row)):
        return label[1].lower()
    return ""


def reject_unlabelled_total(points: np.ndarray, last_line: int) -> None:
    """Raise `ValueError` if the last of `points` [N, D] is the sum of the others and is outside their bounding box."""
    others, last = points[:-1], points[-1]
    if len(others) < 3:
        return
    sums = others.sum(0, where=np.isfinite(others))
    is_sum = np.linalg.norm(last - sums) <= _SUM_TOLERANCE * np.linalg.norm(sums)
    if is_sum and ((last < np.fmin.reduce(others)) | (last > np.fmax.reduce(others))).any():
        raise ValueError(
            f"line {last_line} is the sum of the rows above it, so it may be a total and not a point: delete it"
        )
