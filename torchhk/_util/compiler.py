"""Compiles a function of tensors once for each layout of its arguments, whatever the lengths of their first axes.

On a CPU, AOTInductor builds a shared library, which later processes load from the disk cache without a compiler.
On a GPU, `torch.compile` generates Triton kernels, and keeps them in torch's own cache.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import types
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import compile_cache
from .nested import flatten_tensors, map_tensors, replace_tensors
from .progress import print_notice

EXAMPLE_ROW_COUNT = 2**7  # Inductor plans from the sizes of its example: this gives a GPU one row to a thread
BACKEND_FAILURE_STATUS = 3  # the exit status of `aot_build` if the function was traced, but no library could be built
DEFAULT_CXX_COMPILERS = {"win32": "cl", "darwin": "clang++"}  # Inductor's, by `sys.platform`; elsewhere g++
INDUCTOR_OPTIONS: dict[str, Any] = {
    # Keep every intermediate value in registers, so that an elementwise function becomes one loop.
    "realize_reads_threshold": 10_000,
    "realize_acc_reads_threshold": 10_000,
    "max_fusion_size": 1000,
    "assert_indirect_indexing": False,
    "size_asserts": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.enable_tiling_heuristics": False,  # they decline to vectorise a loop with many indexed loads
    "cpp.enable_loop_tail_vec": False,  # a second vectorised copy of the loop keeps GCC from inlining the first
    "triton.autotune_pointwise": False,  # its choice may vary between processes, and the rounding with it
}

# Given the constant arguments of a function, returns the function of its other arguments.
Binder = Callable[[tuple[Any, ...]], Callable[..., Any]]

_binders: dict[Hashable, Binder] = {}


class BackendError(Exception):
    """A function can be traced, but this machine cannot generate or load its machine code."""


def compile_function[R](
    function: Callable[..., R], constants: tuple[Any, ...], examples: tuple[Any, ...], show_progress: bool | None
) -> Callable[..., R]:
    """Return `partial(function, *constants)`, compiled for further arguments with the layout of `examples`.

    Arguments are tensors on one device, in any nesting of lists and tuples, and other values, which are compiled in.
    Their layout is all that but the tensors' values and the lengths of their first axes. Compiled code checks neither
    those lengths nor any index, and has no gradient. If this machine cannot compile, the eager function is returned
    with a warning. An error in `function` is raised.

    Args:
        function: a function at the top level of a module. It must accept tensors of zeros, must not read their values
            on the host, and must return tensors, in any nesting.
        constants: its first arguments, which are the same in every call.
        examples: its other arguments, of which only the layout is used.
        show_progress: False hides the message that announces a compilation.
    """
    arguments = *constants, *examples
    device = flatten_tensors(arguments)[0].device
    key = function, _describe_layout(arguments), device
    if key not in _binders:
        example_arguments = map_tensors(lambda tensor: create_example(tensor, device), arguments)
        example_result = function(*example_arguments)
        try:
            if device.type == "cpu":
                library = _load_or_build_library(function, example_arguments, show_progress)
                _binders[key] = partial(_bind_library, library, example_arguments, example_result)
            else:
                _binders[key] = partial(_bind_function, _compile_for_gpu(function, example_arguments, show_progress))
        except BackendError as error:
            warnings.warn(f"cannot compile `{function.__name__}`, which runs eagerly instead: {error}", stacklevel=2)
            _binders[key] = partial(_bind_function, function)
    return _binders[key](constants)


def count_operations(function: Callable[..., Any], *arguments: Any) -> int:
    """Return the number of tensor operations in an eager call, which predicts its overhead and its time to compile."""
    with _OperationCounter() as counter:
        function(*arguments)
    return counter.count


class _OperationCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.count += isinstance(result, Tensor)
        return result


def create_example(tensor: Tensor, device: torch.device) -> Tensor:
    """Return zeros with the layout of `tensor`."""
    shape = (EXAMPLE_ROW_COUNT, *tensor.shape[1:]) if tensor.ndim else ()
    return torch.zeros(shape, dtype=tensor.dtype, device=device)


def summarise_error(error: Exception) -> str:
    """Return one line for an error whose message may hold a whole compiler log."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error: " in line), lines[0])


def _describe_layout(arguments: tuple[Any, ...]) -> str:
    return repr(map_tensors(_get_tensor_layout, arguments))


def _get_tensor_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.ndim, tensor.shape[1:]


def _bind_function(function: Callable[..., Any], constants: tuple[Any, ...]) -> Callable[..., Any]:
    return partial(function, *constants)


def _bind_library(
    library: Any, example_arguments: tuple[Any, ...], example_result: Any, constants: tuple[Any, ...]
) -> Callable[..., Any]:
    """A library takes a flat list of contiguous tensors, and would read out of bounds in those of another layout."""
    constant_tensors = [tensor.contiguous() for tensor in flatten_tensors(constants)]
    expected_layouts = list(map(_get_tensor_layout, flatten_tensors(example_arguments[len(constants) :])))

    def call_library(*arguments: Any) -> Any:
        tensors = flatten_tensors(arguments)
        layouts = list(map(_get_tensor_layout, tensors))
        if layouts != expected_layouts:
            raise TypeError(f"the function was compiled for tensors of the layouts {expected_layouts}, got {layouts}")
        outputs = library.run(constant_tensors + [tensor.contiguous() for tensor in tensors])
        return replace_tensors(example_result, outputs)

    return call_library


def _load_library(path: Path) -> Any:
    """`torch._inductor.aoti_load_package` would import Inductor and test the C++ compiler, which takes seconds."""
    try:
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)
    except RuntimeError as error:
        raise BackendError(summarise_error(error)) from error


def _load_cached_library(key: str) -> Any | None:
    path = compile_cache.find_entry(key)
    with suppress(BackendError):  # the entry may need system libraries that this machine lacks
        return path and _load_library(path)
    return None


def _load_or_build_library(function: Callable[..., Any], arguments: tuple[Any, ...], show_progress: bool | None) -> Any:
    key = compile_cache.compute_key(function, _describe_layout(arguments))
    if library := _load_cached_library(key):
        return library
    _check_cxx_compiler()
    message = f"compiling `{function.__name__}`, which takes about half a minute"
    directory = compile_cache.get_cache_directory()
    if not compile_cache.create_cache_directory():
        remedy = f"to keep the result, set {compile_cache.DIRECTORY_VARIABLE} to a private, writable directory"
        print_notice(f"{message}. {directory} cannot hold it: {remedy}", show_progress)
        return _build_and_load_library(function, arguments, key=None)
    print_notice(f"{message}. Later runs load it from {directory}", show_progress)
    with compile_cache.lock_entry(key):  # another process may have built it while this one waited
        return _load_cached_library(key) or _build_and_load_library(function, arguments, key)


def _check_cxx_compiler() -> None:
    """Inductor would notice a missing compiler only after seconds of tracing."""
    name = os.environ.get("CXX", DEFAULT_CXX_COMPILERS.get(sys.platform, "g++"))
    if not shutil.which(name):
        raise BackendError(f"the C++ compiler {name} was not found; install it, or name another in CXX")


def _build_and_load_library(function: Callable[..., Any], arguments: tuple[Any, ...], key: str | None) -> Any:
    """Store the library in the cache too, unless `key` is None."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as build_directory:
        library_path = Path(build_directory, "library.so")
        _build_library(function, arguments, library_path)
        library = _load_library(library_path)
        if key is not None:
            with suppress(OSError):  # on a full disk, the next process compiles again
                compile_cache.store_entry(key, library_path.read_bytes())
        return library


def _build_library(function: Callable[..., Any], arguments: tuple[Any, ...], library_path: Path) -> None:
    """Run `aot_build`, which keeps its intermediate files beside `library_path`."""
    request = pickle.dumps((function, map_tensors(lambda tensor: tensor.to("meta"), arguments)))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TORCHINDUCTOR_CACHE_DIR": str(library_path.parent),
    }
    command = [sys.executable, "-P", "-Wignore", "-m", f"{__package__}.aot_build", str(library_path)]
    process = subprocess.run(command, input=request, env=environment, capture_output=True)
    if process.returncode == BACKEND_FAILURE_STATUS:
        raise BackendError(process.stdout.decode(errors="replace").strip())
    if process.returncode < 0:  # as by the system, when memory is short
        raise BackendError(f"the compiler was stopped by signal {-process.returncode}")
    if process.returncode:
        log = process.stderr.decode(errors="replace")
        raise RuntimeError(f"compiling `{function.__name__}` failed with exit status {process.returncode}:\n{log}")


def _compile_for_gpu(
    function: Callable[..., Any], arguments: tuple[Any, ...], show_progress: bool | None
) -> Callable[..., Any]:
    from torch._dynamo import mark_dynamic
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

    print_notice(f"compiling `{function.__name__}` for the GPU", show_progress)
    for tensor in flatten_tensors(arguments):
        if tensor.ndim:
            mark_dynamic(tensor, 0)
    # Dynamo limits the recompilations of each code object, so each layout gets a copy under its own name.
    name = f"{function.__name__}_{len(_binders)}"
    copy = types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
    try:
        compiled = torch.compile(copy, fullgraph=True, options=INDUCTOR_OPTIONS)
        compiled(*arguments)
    except (BackendCompilerFailed, GPUTooOldForTriton, TritonMissing, OSError) as error:
        raise BackendError(summarise_error(error)) from error
    return compiled
