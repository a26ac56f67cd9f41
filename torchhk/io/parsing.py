"""Helpers that the readers share: numbered text lines, binary padding, optional libraries and error context.

A reader raises `ValueError` with a clause about the file, such as "it holds no points". `add_path_to_errors` turns
that clause into the one-line message that the user sees.
"""

import importlib
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

NumberedLines = dict[int, str]  # stripped text by line number, which starts at 1

BLANK_BYTES = b"\0\x1a \t\n\v\f\r"  # 0x1a is the DOS end-of-file marker
MAX_QUOTED_LINE_LENGTH = 80  # characters of a file's line in an error message
MAX_DETAIL_LENGTH = 200  # characters of a library's message, or of a list of names, in an error message

_WINDOWS_NAN_PATTERN = re.compile(rb"nan\(\w*\)|1\.#(?:IND|INF|[QS]NAN)\d*(?:e[-+]\d+)?", re.IGNORECASE)


def normalise_nan(content: bytes) -> bytes:
    """Replace the Windows C runtime's spellings of non-finite values, such as "nan(ind)" and "1.#QNAN", by "nan"."""
    # Substring searches are much faster than the pattern, and a search for one byte is the fastest.
    has_hash_form = b"#" in content and b".#" in content
    has_parenthesis_form = b"(" in content and (b"nan(" in content or b"NAN(" in content)
    if has_hash_form or has_parenthesis_form:
        return _WINDOWS_NAN_PATTERN.sub(b"nan", content)
    return content


def read_lines(path: Path) -> NumberedLines:
    """Return the non-blank lines of a UTF-8 file, whichever line endings it uses."""
    text = io.TextIOWrapper(io.BytesIO(normalise_nan(path.read_bytes())), "utf-8-sig", errors="replace").read()
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ")
    return {number: stripped for number, line in enumerate(text.split("\n"), 1) if (stripped := line.strip(" \x1a"))}


def strip_comments(lines: NumberedLines) -> NumberedLines:
    """Remove the text from "#" to the end of each line, and drop the lines that become blank."""
    return {number: stripped for number, line in lines.items() if (stripped := line.partition("#")[0].strip())}


def parse_floats(lines: NumberedLines, columns: Sequence[int], delimiter: str | None = None) -> np.ndarray:
    """Return `columns` of `lines` as float64 [len(lines), len(columns)]. An error names the first invalid line."""

    def parse_rows(rows: list[str]) -> np.ndarray:
        return np.loadtxt(rows, delimiter=delimiter, usecols=columns, comments=None, quotechar='"', ndmin=2)

    if not lines:
        return np.zeros((0, len(columns)))
    try:
        return parse_rows(list(lines.values()))
    except ValueError:
        for number, line in lines.items():
            try:
                parse_rows([line])
            except ValueError:
                excerpt = line[:MAX_QUOTED_LINE_LENGTH]
                raise ValueError(f"line {number} has a missing or unreadable number: {excerpt!r}") from None
        raise


def parse_indices(tokens: list[str]) -> np.ndarray:
    """Return the face indices in `tokens` as int64."""
    try:
        return np.array(tokens, dtype=np.int64)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"a face has an unreadable index: {error}") from None


def is_padding(trailer: bytes) -> bool:
    """Return whether `trailer` is blank or one repeated byte. Other bytes may be records that a header omits."""
    is_blank = not trailer.strip(BLANK_BYTES)
    return is_blank or (len(trailer) > 1 and not trailer.strip(trailer[:1]))


def import_optional(module_name: str, extra: str, path: Path) -> ModuleType:
    """Import a module that reading `path` needs, or raise an `ImportError` that says how to install `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f'reading {path} needs the `{extra}` extra ({error}): in the clone of torchhk, run pip install ".[{extra}]"'
        ) from error


@contextmanager
def translate_decoder_errors(format_name: str) -> Iterator[None]:
    """Convert any exception that a library raises about a file's content into a `ValueError`."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError, KeyboardInterrupt, SystemExit):
        raise
    except FileNotFoundError as error:
        raise ValueError(f"it refers to another file, which is missing: {error}") from error
    except BaseException as error:  # A panic in a Rust library, such as lazrs, is not an `Exception`.
        detail = str(error)[:MAX_DETAIL_LENGTH]
        raise ValueError(f"it is corrupt or not {format_name} ({type(error).__name__}: {detail})") from error


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Prefix the message of a `ValueError` with "cannot read `path`", and join it into one line."""
    try:
        yield
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"cannot read {path}: {reason}") from error
