"""Atomic file writes, and versioned array archives that need no pickle."""

import os
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from .tensors import to_numpy

PathLike = str | os.PathLike[str]

# `zipfile` raises a RuntimeError for a member's damaged flags, and NumPy parses an array's header as Python source.
DAMAGED_ARCHIVE_ERRORS = (
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)


def check_writable(path: PathLike) -> None:
    """Raise an `OSError` if `path` cannot be written, so that a caller can fail before a long computation."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the directory {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the directory {path.parent} is not writable")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary binary file that replaces `path` only if the `with` block ends without an exception.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    check_writable(path)
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def save_arrays(path: PathLike, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` atomically to an npz archive, with `kind` as its `format` and `version` as `format_version`."""
    numpy_arrays: dict[str, Any] = {
        name: to_numpy(value) if isinstance(value, torch.Tensor) else value for name, value in arrays.items()
    }
    with write_atomically(path) as file:
        np.savez(file, allow_pickle=False, format=kind, format_version=version, **numpy_arrays)


def load_arrays(path: PathLike, kind: str, version: int) -> dict[str, np.ndarray]:
    """Read an archive written by `save_arrays`.

    Raises:
        ValueError: If the file is unreadable, has a format other than `kind` or a version above `version`, or contains
            NaN or infinity.
    """
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except DAMAGED_ARCHIVE_ERRORS as error:
        raise ValueError(f"{path} is not a readable {kind} file: {error}") from error
    if str(arrays.get("format")) != kind or "format_version" not in arrays:
        raise ValueError(f"{path} is not a {kind} file")
    if int(arrays["format_version"]) > version:
        raise ValueError(
            f"{path} has format version {arrays['format_version']}, but this torchhk reads up to "
            f"{version}: upgrade torchhk"
        )
    for name, array in arrays.items():
        if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
            raise ValueError(f"{path} is a damaged {kind} file: its {name} hold NaN or infinity")
    return arrays
