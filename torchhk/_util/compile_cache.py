"""The disk cache of compiled functions.

An entry is one shared library, named `<key>-<checksum>.so`. The key is a hash of all that the library depends on, and
the checksum is a hash of its content, so an entry never changes once it has its name. Loading a library runs its code:
only entries that match their checksum, and that no other user can have written, are used.
"""

import hashlib
import inspect
import os
import platform
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from .storage import write_atomically

DIRECTORY_VARIABLE = "TORCHHK_CACHE_DIR"
HASH_LENGTH = 24  # hexadecimal digits of a key or a checksum
PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_cache_directory() -> Path:
    """Return the directory of the entries, which may not exist yet."""
    from platformdirs import user_cache_path

    root = os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("torchhk", appauthor=False)
    return Path(root).expanduser().absolute() / "compiled"


def compute_key(function: Callable[..., Any], layout: str) -> str:
    """Return the key of `function`, compiled on this machine for arguments with the given `layout`.

    Any module of the package may define a helper or a constant that `function` uses, so all their source counts.
    The compiler's options are part of that source.
    """
    source_hashes = _compute_hash(Path(inspect.getfile(function)).read_bytes()), hash_package_source()
    dependencies = function.__module__, function.__qualname__, layout, source_hashes, describe_platform()
    return f"{function.__name__}-{_compute_hash(repr(dependencies).encode())}"


def hash_package_source() -> str:
    """Return a hash of the content of all modules of the package."""
    file_hashes = [_compute_hash(path.read_bytes()) for path in sorted(PACKAGE_DIRECTORY.rglob("[!.]*.py"))]
    return _compute_hash("".join(file_hashes).encode())


def describe_platform() -> tuple[Any, ...]:
    """Return what a library needs of the machine that loads it: torch's build, the C library and the CPU's features."""
    # The other capabilities are the CPU's name and its numbers of cores, which differ among the nodes of a cluster.
    cpu_features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    torch_build = str(torch.__version__), torch.version.git_version
    return torch_build, sys.platform, platform.machine(), platform.libc_ver(), cpu_features


def find_entry(key: str) -> Path | None:
    """Return the path of an intact, private entry with this `key`, or None."""
    directory = get_cache_directory()
    for path in sorted(directory.glob(f"{key}-*.so")):
        with suppress(OSError):
            if _is_private(directory) and _is_private(path) and path.name == _name_entry(key, path.read_bytes()):
                return path
    return None


def create_cache_directory() -> bool:
    """Create the directory of the entries if it is missing. Return whether it is private and writable."""
    directory = get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return _is_private(directory) and os.access(directory, os.W_OK)


@contextmanager
def lock_entry(key: str) -> Iterator[None]:
    """Keep other processes and threads from building the entry `key` too. Entries stay intact without the lock."""
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(get_cache_directory() / f"{key}.lock", mode=0o600))
        yield


def store_entry(key: str, library: bytes) -> None:
    """Store `library` atomically as the only entry with this `key`."""
    directory = get_cache_directory()
    for unusable_entry in directory.glob(f"{key}-*.so"):
        unusable_entry.unlink()
    with write_atomically(directory / _name_entry(key, library)) as file:
        Path(file.name).chmod(0o600)
        file.write(library)


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


def _name_entry(key: str, library: bytes) -> str:
    return f"{key}-{_compute_hash(library)}.so"


def _is_private(path: Path) -> bool:
    """Return whether only this user and root can write to `path`. Windows keeps a user's cache private itself."""
    if sys.platform == "win32":
        return True
    status = path.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
