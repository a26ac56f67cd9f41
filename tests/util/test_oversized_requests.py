"""A count that cannot fit in memory is refused before the work starts, and resource limits count."""

import sys

import psutil
import pytest
import torch

import torchhk as hk
from torchhk import Manifold, nn, shapes
from torchhk._util import memory

HUGE = 10**12
MANY = torch.ones(10**6, dtype=torch.long)
CALLS = {
    "refined": lambda m: m.refined(HUGE),
    "refined beyond the range of floats": lambda m: m.refined(10**400),
    "energies": lambda m: hk.wave_kernel_signature(m, energies=HUGE),
    "eigenvalues": lambda m: hk.compute_shape_dna(m, 10**6),
    "automatic times": lambda m: m.automatic_times(HUGE),
    "signatures": lambda m: m.hks(MANY, at=MANY),
    "short-time signatures": lambda m: m.short_time_hks(MANY, at=MANY),
    "batched signatures": lambda m: hk.Batch([shapes.square(1000)]).hks(MANY, method="laplacian"),
    "words": lambda m: hk.BagOfFeatures(words=10**7).fit([m]),
    "mds": lambda m: hk.mds(m.points, dim=HUGE),
    "neighbours": lambda m: Manifold(MANY[:, None], settings=hk.Settings(data=hk.DataSettings(neighbours=HUGE))),
    "layer times": lambda m: nn.HKS(HUGE),
    "layer channels": lambda m: nn.HeatDiffusion(HUGE),
    "blocks": lambda m: nn.DiffusionNet(3, 3, blocks=HUGE),
    "cloud": lambda m: shapes.sphere(HUGE),
    "subdivisions": lambda m: shapes.icosphere(HUGE),
    "side": lambda m: shapes.cube(HUGE),
}


@pytest.mark.parametrize("name", CALLS)
def test_oversized_count_is_refused_with_its_size_and_a_remedy(name):
    with pytest.raises(MemoryError, match=r"needs [\d,.e+]+ GB, but .* are free: .*(fewer|lower)"):
        CALLS[name](Manifold(*shapes.icosphere(1)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit_name", "usage_name"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_free_memory_respects_resource_limits(limit_name, usage_name, monkeypatch):
    limit = getattr(psutil.Process().memory_info(), usage_name) + 10**8

    def get_limits(process, resource):
        return (limit if resource == getattr(psutil, limit_name) else psutil.RLIM_INFINITY), psutil.RLIM_INFINITY

    monkeypatch.setattr(psutil.Process, "rlimit", get_limits)
    assert memory.get_free_memory(torch.device("cpu")) == pytest.approx(10**8, rel=0.1)
