"""Measures free memory, including container and resource limits, and rejects work that would not fit."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
MIN_CHECKED_BYTES = 2**28  # smaller allocations do not justify a query of the free memory


class _CgroupInterface(NamedTuple):
    """The names that one version of Linux's control groups uses for its memory controller."""

    subdirectory: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, str]  # the entries of memory.stat that count reclaimable pages


CGROUP_V1 = _CgroupInterface(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
CGROUP_V2 = _CgroupInterface("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def _read_system_file(path: Path) -> str:
    """Return the stripped text of `path`, or "" if it is absent or unreadable."""
    try:
        return path.read_text("utf-8").strip()
    except OSError:
        return ""


def _read_cgroup_usage(directory: Path, interface: _CgroupInterface) -> int:
    """Return the bytes that the control group in `directory` uses, without its reclaimable page cache."""
    statistics = dict(line.split() for line in _read_system_file(directory / "memory.stat").splitlines())
    page_cache_bytes = sum(int(statistics.get(key, 0)) for key in interface.page_cache_keys)
    return int(_read_system_file(directory / interface.usage_file) or 0) - page_cache_bytes


def _iterate_cgroup_free_bytes(physical_bytes: int) -> Iterator[int]:
    """Yield the free bytes of each control group of this process whose limit is below `physical_bytes`."""
    for line in _read_system_file(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        interface = CGROUP_V1 if controllers else CGROUP_V2
        process_group = Path(path.lstrip("/"))
        for group in (process_group, *process_group.parents):  # a container may see its own group as the root
            directory = CGROUP_ROOT / interface.subdirectory / group
            limit = _read_system_file(directory / interface.limit_file)
            if limit.isdigit() and int(limit) < physical_bytes:
                yield max(0, int(limit) - _read_cgroup_usage(directory, interface))


def _iterate_rlimit_free_bytes() -> Iterator[int]:
    """Yield the free bytes under each resource limit (`ulimit -v` and `-d`) of this process. Linux enforces them."""
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield max(0, limit - used_bytes)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated on `device`. On CUDA, this includes torch's unused cache."""
    if device.type == "cuda":
        unreserved_bytes = torch.cuda.mem_get_info(device)[0]
        return unreserved_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    system_memory = psutil.virtual_memory()
    return min(
        [system_memory.available, *_iterate_cgroup_free_bytes(system_memory.total), *_iterate_rlimit_free_bytes()]
    )


def check_memory(operation: str, size: float, device: torch.device, remedy: str) -> None:
    """Raise a `MemoryError` that names `operation` and `remedy` if `device` has fewer than `size` free bytes."""
    if size >= MIN_CHECKED_BYTES and size > (free_bytes := get_free_memory(device)):
        gigabytes = min(size, sys.float_info.max) / 1e9  # an integer may exceed the range of a float
        size_text = format(gigabytes, ",.1f" if gigabytes < 1e12 else ".1e")
        raise MemoryError(f"{operation} needs {size_text} GB, but {free_bytes / 1e9:,.1f} GB are free: {remedy}")


def check_parameter_memory(operation: str, parameter_count: int, remedy: str) -> None:
    """Call `check_memory` for the parameters of a module, on torch's default device. A meta device needs no memory."""
    device = torch.get_default_device()
    if device.type != "meta":
        check_memory(operation, parameter_count * torch.get_default_dtype().itemsize, device, remedy)


def retain_freed_memory() -> None:
    """Make the allocator reuse the pages of temporary CPU tensors, whose first access can cost more than their use.

    glibc returns free memory to the system beyond twice the largest mapped block that has been freed, if that had at
    most 32 MiB. The block here is never accessed, so it occupies no memory.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
