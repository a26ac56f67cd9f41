"""`compile_function` and its disk cache."""

import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compilable import fail_eagerly, fail_in_tracing, scale_rows

from torchhk._util import compile_cache, compiler
from torchhk._util.compiler import compile_function

TABLE = torch.arange(20.0).view(10, 2)
INDICES, OFFSETS = torch.tensor([7, 0, 3]), torch.tensor([0.5, 1.5, 2.5])
EXPECTED_ROWS = [28.5, 1.5, 14.5]

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


def compile_scale_rows(show_progress=None):
    """As a new process would."""
    compiler._binders.clear()
    return compile_function(scale_rows, (2, TABLE), (INDICES, OFFSETS), show_progress)


def compute_rows(show_progress=None):
    return compile_scale_rows(show_progress)(INDICES, OFFSETS)["rows"][0].tolist()


def list_entries():
    return sorted(compile_cache.get_cache_directory().glob("scale_rows-*.so"))


def overwrite_file(path, content):
    """With a new inode: this process may have mapped the old one."""
    path.unlink()
    path.write_bytes(content)


@pytest.fixture(scope="module")
def library_content():
    """The one library that these tests really build."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_binders", {})
        compile_scale_rows()
    return max(list_entries(), key=lambda path: path.stat().st_mtime).read_bytes()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHHK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_binders", {})


@pytest.fixture
def builds(library_content, empty_cache, monkeypatch):
    """The list of builds, which copy `library_content`."""
    calls = []

    def copy_library(function, arguments, library_path):
        calls.append(function)
        time.sleep(0.02)  # in which concurrent callers reach the lock
        library_path.write_bytes(library_content)

    monkeypatch.setattr(compiler, "_build_library", copy_library)
    return calls


@pytest.mark.parametrize("row_count", [0, 1, 2, 1001])
def test_a_library_takes_any_length_and_strides(row_count, builds):
    indices, offsets = (torch.arange(2 * row_count) % 10)[::2], torch.ones(1).expand(row_count)
    function = compile_function(scale_rows, (2, TABLE.T.contiguous().T), (INDICES, OFFSETS), False)
    torch.testing.assert_close(function(indices, offsets), scale_rows(2, TABLE, indices, offsets))


@pytest.mark.parametrize("arguments", [(INDICES.int(), OFFSETS), (INDICES, OFFSETS[:, None]), (INDICES,)])
def test_a_library_refuses_another_layout(arguments, builds):
    with pytest.raises(TypeError, match="compiled for tensors of the layouts"):
        compile_scale_rows()(*arguments)


def test_only_the_first_process_builds_and_says_so(builds, capsys):
    assert compute_rows() == EXPECTED_ROWS
    assert "compiling `scale_rows`" in capsys.readouterr().err
    assert compute_rows() == EXPECTED_ROWS
    assert (len(builds), len(list_entries()), capsys.readouterr().err) == (1, 1, "")


def test_the_message_can_be_hidden(builds, capsys):
    compute_rows(show_progress=False)
    assert (len(builds), capsys.readouterr().err) == (1, "")


def test_concurrent_callers_build_once(builds):
    arguments = compiler.map_tensors(lambda x: compiler.create_example(x, x.device), (2, TABLE, INDICES, OFFSETS))
    with ThreadPoolExecutor(4) as pool:  # each opens the lock file itself, as a process does
        libraries = list(pool.map(lambda _: compiler._load_or_build_library(scale_rows, arguments, False), range(4)))
    assert [library.run([TABLE, INDICES, OFFSETS])[0].tolist() for library in libraries] == [EXPECTED_ROWS] * 4
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:5000] + bytes(100) + x[5000:]]
)
def test_a_damaged_entry_is_rebuilt(damage, builds, library_content):
    compute_rows()
    overwrite_file(list_entries()[0], damage(library_content))
    assert (compute_rows(), compute_rows(), len(builds)) == (EXPECTED_ROWS, EXPECTED_ROWS, 2)
    assert [path.read_bytes() for path in list_entries()] == [library_content]


def test_an_intact_entry_that_cannot_be_loaded_is_rebuilt(builds):
    compute_rows()
    compile_cache.store_entry(list_entries()[0].name.rpartition("-")[0], b"a library for another system")
    assert (compute_rows(), len(builds), len(list_entries())) == (EXPECTED_ROWS, 2, 1)


def test_an_interrupted_write_leaves_no_entry(builds, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError("no space left on device")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    assert compute_rows() == EXPECTED_ROWS
    assert {path.suffix for path in compile_cache.get_cache_directory().iterdir()} <= {".lock"}


def test_a_read_only_cache_serves_its_entries(builds, monkeypatch):
    compute_rows()
    for name in ("create_cache_directory", "lock_entry", "store_entry"):  # all that writes; root ignores permissions
        monkeypatch.setattr(compile_cache, name, None)
    assert (compute_rows(), len(builds)) == (EXPECTED_ROWS, 1)


def test_without_a_writable_cache_each_process_builds(builds, tmp_path, capsys):
    (tmp_path / "cache").write_bytes(b"a file in place of the directory")
    assert (compute_rows(), compute_rows(), len(builds)) == (EXPECTED_ROWS, EXPECTED_ROWS, 2)
    assert "set TORCHHK_CACHE_DIR" in capsys.readouterr().err


@requires_posix
def test_entries_are_private_under_any_umask(builds):
    previous_umask = os.umask(0)
    try:
        compute_rows()
    finally:
        os.umask(previous_umask)
    paths = compile_cache.get_cache_directory(), *list_entries()
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600]


@requires_posix
@pytest.mark.parametrize("is_directory", [False, True])
def test_an_entry_that_others_can_write_is_not_loaded(is_directory, builds):
    compute_rows()
    (compile_cache.get_cache_directory() if is_directory else list_entries()[0]).chmod(0o777)
    assert (compute_rows(), len(builds)) == (EXPECTED_ROWS, 2)


def test_the_key_covers_the_source_torch_the_cpu_and_the_layout(tmp_path, monkeypatch):
    def compute_key(factor=2, table=TABLE):
        return compile_cache.compute_key(scale_rows, compiler._describe_layout((factor, table)))

    monkeypatch.setattr(compile_cache, "PACKAGE_DIRECTORY", tmp_path)
    keys = [compute_key(), compute_key(factor=3), compute_key(table=TABLE.double()), compute_key(table=TABLE[:, :1])]
    assert compute_key(table=TABLE[:5] + 1) == keys[0]
    for source in ("LIMIT = 1", "LIMIT = 2"):
        (tmp_path / "constants.py").write_text(source)
        keys.append(compute_key())
    monkeypatch.setattr(torch, "__version__", "99.0")
    keys.append(compute_key())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"another_feature": True})
    keys.append(compute_key())
    assert len(set(keys)) == len(keys)


def test_without_a_compiler_the_function_runs_eagerly_at_once(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setattr(subprocess, "run", None)
    with pytest.warns(UserWarning, match="runs eagerly instead: the C.. compiler .*missing was not found"):
        assert compute_rows() == EXPECTED_ROWS


@requires_posix
def test_with_a_faulty_compiler_the_function_runs_eagerly(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(UserWarning, match="runs eagerly instead: .*compiler"):
        assert compute_rows() == EXPECTED_ROWS
    assert list_entries() == []


def test_an_error_in_the_function_is_raised(empty_cache, device):
    values = OFFSETS.to(device)
    with pytest.raises(ZeroDivisionError, match="a fault in the function"):
        compile_function(fail_eagerly, (), (values,), False)
    with pytest.raises(RuntimeError, match="a fault in the compiled branch"):
        compile_function(fail_in_tracing, (), (values,), False)


def test_torch_compile_falls_back_for_a_missing_triton_but_not_for_an_error_in_the_function(monkeypatch):
    from torch._dynamo.exc import TorchDynamoException
    from torch._inductor.exc import TritonMissing

    def compile_without_triton(*arguments, **options):
        raise TritonMissing(None)

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile_without_triton)
    with pytest.raises(compiler.BackendError, match="triton"):
        compiler._compile_for_gpu(scale_rows, (2, TABLE.clone(), INDICES.clone(), OFFSETS.clone()), False)
    with pytest.raises(TorchDynamoException, match="a fault in the compiled branch"):
        compiler._compile_for_gpu(fail_in_tracing, (OFFSETS.clone(),), False)
