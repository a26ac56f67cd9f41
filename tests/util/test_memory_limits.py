"""The free memory respects the limits of control groups, and a call that would exceed it raises `MemoryError`."""

import types

import pytest
import torch

from torchhk import Manifold, shapes
from torchhk._util import memory

AVAILABLE_BYTES = 10**6


def make_v1_files(limit):
    """Return the files of a version 1 control group that uses 1000 bytes, of which 300 are reclaimable."""
    statistics = "cache 900\ntotal_active_file 100\ntotal_inactive_file 200\n"
    return {"memory.limit_in_bytes": f"{limit}\n", "memory.usage_in_bytes": "1000\n", "memory.stat": statistics}


def make_v2_files(limit):
    """Return the files of a version 2 control group that uses 1000 bytes, of which 300 are reclaimable."""
    statistics = "file 900\nactive_file 100\ninactive_file 200\n"
    return {"memory.max": f"{limit}\n", "memory.current": "1000\n", "memory.stat": statistics}


@pytest.mark.parametrize(
    ("membership", "groups", "expected_bytes"),
    [
        ("0::/\n", {"": make_v2_files(5000)}, 4300),
        ("0::/job/step\n", {"job": make_v2_files(3000), "job/step": make_v2_files("max")}, 2300),
        ("0::/job/step\n", {"job": make_v2_files(3000), "job/step": make_v2_files(500)}, 0),
        ("0::/other\n", {"job": make_v2_files(3000), "other": make_v2_files("max")}, AVAILABLE_BYTES),
        (
            "5:cpu:/small\n4:memory:/docker/a\n0::/\n",
            {"memory": make_v1_files(5000), "memory/small": make_v1_files(9)},
            4300,
        ),
        ("4:memory:/job\n", {"memory": make_v1_files(2**63 - 4096), "memory/job": make_v1_files(3000)}, 2300),
        (None, {}, AVAILABLE_BYTES),
    ],
)
def test_free_memory_respects_cgroup_limits(membership, groups, expected_bytes, tmp_path, monkeypatch):
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(text)
    if membership:
        (tmp_path / "cgroup").write_text(membership)
    system_memory = types.SimpleNamespace(available=AVAILABLE_BYTES, total=10**7)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: system_memory)
    assert memory.get_free_memory(torch.device("cpu")) == expected_bytes


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.heat_kernel(torch.zeros(10**6, dtype=torch.long), torch.ones(10**5)),
        lambda m: m.walk([0], [1], walkers=10**12),
        lambda m: m.heat_kernel([0], [1], method="walk", walkers=10**12),
        lambda m: m.walk([0], [1e12], paths=True),
    ],
)
def test_call_that_exceeds_free_memory_is_rejected(call):
    m = Manifold(*shapes.icosphere(2))
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB, but .* are free: .*fewer"):
        call(m)
