import gc
import importlib
import os
from pathlib import Path

import pytest
import torch

from torchhk._stochastic import compile_policy, exp_map

THREADS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"
# glibc keeps freed memory and uses huge pages, so that each large temporary does not fault its pages in again.
MALLOC_TUNABLES = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**30}:glibc.malloc.hugetlb=1"
# Each of these shortens a build by seconds, and neither changes the code of the step itself.
INDUCTOR_VARIABLES = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL": "O0"}
GC_THRESHOLD = 50_000  # new objects between collections; the default of 2,000 rescans torch's modules too often


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Under `-n`, each worker takes one thread, and an idle one takes over tests that wait for another.

    The workers start after this, and pass their environment on to subprocesses and notebooks.
    """
    if config.getoption("numprocesses", None):
        os.environ.update(dict.fromkeys(THREADS, "1"))
        os.environ.setdefault("GLIBC_TUNABLES", MALLOC_TUNABLES)
        if config.option.dist == "no":
            config.option.dist = "worksteal"
    return (yield)


def pytest_configure(config):
    """Keep compiled steps out of the user's cache. Workers and subprocesses inherit the directory."""
    os.environ.setdefault("TORCHHK_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "torchhk"))
    os.environ.update(INDUCTOR_VARIABLES | dict(os.environ))
    gc.set_threshold(GC_THRESHOLD)


def pytest_collection_finish():
    gc.freeze()  # the imported modules live until the end


@pytest.fixture(autouse=True)
def raise_compile_threshold(request, monkeypatch):
    """The tests use dozens of layouts, each of which would compile for half a minute to save a few seconds.

    The marker `default_compile_policy` suits a long walk in a layout that test_compiled.py builds in any case: on a
    mesh or a randomly sampled surface in R³, without a potential, a drift or exit times.
    Any other layout adds a build, which shows as another library in `.pytest_cache/torchhk/compiled`.
    """
    if not request.node.get_closest_marker("default_compile_policy"):
        monkeypatch.setattr(compile_policy, "MIN_COMPILED_SECONDS", 30)
        monkeypatch.setattr(compile_policy, "MIN_COMPILED_PAIRED_SECONDS", 30)
        monkeypatch.setattr(exp_map, "MIN_COMPILED_STEPS", 30 * exp_map.MIN_COMPILED_STEPS)


@pytest.fixture
def set_automatic_pair_count(monkeypatch):
    """Return a function that replaces the 300 eigenpairs behind the automatic times, which take seconds to compute."""

    def set_pair_count(pair_count):
        monkeypatch.setattr("torchhk._heat.spectrum.AUTOMATIC_PAIRS", pair_count)

    return set_pair_count


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def geometric():
    """Return PyTorch Geometric, or skip. Release 2.8 calls `torch.jit.script` on import, which torch 2.16 lacks."""
    try:
        return importlib.import_module("torch_geometric")
    except (ImportError, AttributeError) as error:
        pytest.skip(f"PyTorch Geometric cannot be imported with torch {torch.__version__}: {error}")


@pytest.fixture(scope="session")
def data():
    """The directory of real shapes, which are not part of the repository."""
    directory = Path(os.environ.get("TORCHHK_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("real shapes not found: set TORCHHK_DATA to their directory")
    return directory
