"""Isolates the package from the caller's global torch state, and the caller from the package's.

`public_entry_point` and `use_full_precision` disable autocast and inference mode for the duration of a call. They also
disable TF32 and bfloat16 matrix products, with which the eigensolvers do not converge. Torch has one process-wide
setting for those, so a reference-counted guard holds it across threads and restores it afterwards, and autograd hooks
enter the same guard around the package's nodes in the backward pass.
"""

import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .autograd_guards import is_transformed, run_as_opaque_operation
from .nested import flatten_leaves

REDUCED_PRECISIONS = "tf32", "bf16"
GUARD_KEY = "torchhk.full_precision"  # marks, in its metadata, an autograd node that already has the hooks

_get_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter


def public_entry_point[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function: apply `use_full_precision`, and support forward mode and `torch.func`.

    `function` itself never sees a dual or transformed tensor.
    """
    guarded_function = use_full_precision(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_transformed(*args, *kwargs.values()):
            return run_as_opaque_operation(guarded_function, args, kwargs)
        return guarded_function(*args, **kwargs)

    return wrapper


def use_full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run without autocast, TF32 and inference mode, and to reject tensors on MPS.

    Inference mode is disabled so that cached tensors remain usable with autograd later. If TF32 is enabled at the time
    of the call, it is also disabled in the backward pass of the returned tensors.
    """

    def run_guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Tensor):
                check_device(argument.device)
        is_grad_enabled = torch.is_grad_enabled()
        with ExitStack() as contexts, _precision_guard as is_precision_reduced:
            if torch.is_inference_mode_enabled():
                contexts.enter_context(torch.inference_mode(False))  # which also enables gradients
                contexts.enter_context(torch.set_grad_enabled(is_grad_enabled))
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                contexts.enter_context(torch.autocast(device_type, enabled=False))
            first_node_number = _get_next_node_number()
            result = function(*args, **kwargs)
            if is_precision_reduced:
                _guard_backward_pass(result, (args, kwargs), first_node_number)
            return result

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the process-wide setting or the autograd hooks
            return cast(R, torch.compiler.disable(run_guarded)(*args, **kwargs))
        return run_guarded(*args, **kwargs)

    return wrapper


@contextmanager
def use_no_grad_mode(device: torch.device) -> Iterator[None]:
    """Disable gradients, inference mode and autocast. Walkers always run in this state, to avoid recompilation."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def check_device(device: torch.device) -> None:
    """Raise a `ValueError` if the package cannot run on `device`."""
    if device.type == "mps":
        raise ValueError(
            "torchhk cannot run on Apple's MPS, which has no float64: keep its tensors and layers on the CPU, "
            "and move the results with .to('mps')"
        )


@contextmanager
def ignore_warnings(message: str) -> Iterator[None]:
    """Suppress the warnings whose text starts with a match of the regular expression `message`.

    `warnings.catch_warnings` is unsuitable: it makes the user's once-only warnings repeat, and with several threads it
    can leave its filters installed.
    """
    filters = cast(list[Any], warnings.filters)
    ignore_filter = ("ignore", re.compile(message), Warning, None, 0)
    filters.insert(0, ignore_filter)
    try:
        yield
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(ignore_filter)


# The process-wide precision of matrix products


class _MatmulPrecision(NamedTuple):
    """The state behind both of torch's APIs. A read through the legacy API raises if they disagree."""

    legacy: str  # of `set_float32_matmul_precision` and `allow_tf32`
    cuda: str  # the backends' `matmul.fp32_precision`, or "none" if it is inherited
    mkldnn: str


FULL_PRECISION = _MatmulPrecision("highest", "ieee", "ieee")


def _get_explicit_precision(backend: str) -> str:
    """Return the matmul precision that was set on `backend`, or "none". Torch's getter resolves inheritance."""
    if _get_precision(backend, "all") == "none":
        return _get_precision(backend, "matmul")
    with ExitStack() as restore:
        for parent in (("generic", "all"), (backend, "all")):
            restore.callback(_set_precision, *parent, _get_precision(*parent))
            _set_precision(*parent, "none")
        return _get_precision(backend, "matmul")


def _get_setting() -> _MatmulPrecision:
    """Read the current setting, also when the two APIs disagree."""
    cuda = _get_explicit_precision("cuda")
    mkldnn = _get_explicit_precision("mkldnn")
    _set_precision("mkldnn", "matmul", "ieee")  # which agrees with every legacy value
    try:
        legacy = torch.get_float32_matmul_precision()
    except RuntimeError:  # the only remaining conflict is between "highest" and TF32 on CUDA
        legacy = "highest"
    _set_precision("mkldnn", "matmul", mkldnn)
    return _MatmulPrecision(legacy, cuda, mkldnn)


def _apply_setting(setting: _MatmulPrecision) -> None:
    torch.set_float32_matmul_precision(setting.legacy)  # first, since it also overwrites both backends
    _set_precision("cuda", "matmul", setting.cuda)
    _set_precision("mkldnn", "matmul", setting.mkldnn)


class _PrecisionGuard:
    """A context manager that holds `FULL_PRECISION` until the last thread has left it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # reentrant, since a finalizer may call `__exit__`
        self._depth = 0
        self._saved_setting: _MatmulPrecision | None = None

    def __enter__(self) -> bool:
        """Return whether the user's setting is a reduced precision."""
        with self._lock:
            self._depth += 1
            if any(_get_precision(backend, "matmul") in REDUCED_PRECISIONS for backend in ("cuda", "mkldnn")):
                self._saved_setting = self._get_user_setting()
                _apply_setting(FULL_PRECISION)
            return self._saved_setting is not None

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0 and self._saved_setting is not None:
                _apply_setting(self._get_user_setting())
                self._saved_setting = None

    def _get_user_setting(self) -> _MatmulPrecision:
        """Return the saved setting, updated with each field that the user has changed since it was saved."""
        current_setting = _get_setting()
        if self._saved_setting is None:
            return current_setting
        fields = zip(current_setting, self._saved_setting, FULL_PRECISION)
        return _MatmulPrecision(*(saved if current == full else current for current, saved, full in fields))


_precision_guard = _PrecisionGuard()


# The precision of the backward pass


def _get_next_node_number() -> int:
    """Return the sequence number of the next autograd node that this thread creates."""
    return torch.autograd._get_sequence_nr()


def _guard_backward_pass(outputs: Any, inputs: Any, first_node_number: int) -> None:
    """Run the autograd nodes between the nested `inputs` and `outputs` under `_precision_guard`.

    Only nodes that this thread created since `first_node_number` are guarded, so the user's nodes keep their precision.
    """
    node_numbers = range(first_node_number, _get_next_node_number())
    if not node_numbers:
        return
    pending = list(_iterate_nodes(flatten_leaves(outputs)))
    visited = set(_iterate_nodes(flatten_leaves(inputs)))
    while pending:
        node = pending.pop()
        if node is None or node in visited or node._sequence_nr() not in node_numbers:
            continue
        visited.add(node)
        pending.extend(next_node for next_node, _ in node.next_functions)
        if _may_multiply_matrices(node.__class__) and GUARD_KEY not in node.metadata:
            node.metadata[GUARD_KEY] = True
            node.register_prehook(_enter_node)
            node.register_hook(_exit_node)


def _iterate_nodes(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the `grad_fn` of each tensor among `values`, at every level of `torch.func`."""
    for value in values:
        if isinstance(value, Tensor):
            yield value.grad_fn
            if torch._C._functorch.is_functorch_wrapped_tensor(value):
                yield from _iterate_nodes([torch._C._functorch.get_unwrapped(value)])


@cache
def _may_multiply_matrices(node_type: type) -> bool:
    """Return False for the built-in nodes that save no tensor, such as those of views, casts and sums."""
    is_built_in = re.search(r"Backward\d+$", node_type.__name__) is not None
    return not is_built_in or any(name.startswith("_raw_saved_") for name in dir(node_type))


class _NodeScope:
    """Holds `_precision_guard` until `close` is called or the scope is deleted."""

    def __init__(self) -> None:
        self.first_node_number = _get_next_node_number()
        _precision_guard.__enter__()
        self.close = weakref.finalize(self, _precision_guard.__exit__)


# The scope of the running node, for each backward pass and thread.
_node_scopes: weakref.WeakValueDictionary[tuple[int, int], _NodeScope] = weakref.WeakValueDictionary()


def _get_scope_key() -> tuple[int, int]:
    return torch._C._current_graph_task_id(), threading.get_ident()


def _enter_node(grad_outputs: Any) -> None:
    # If the node raises, `_exit_node` does not run. Only this callback keeps the scope alive, and the autograd engine
    # deletes the callbacks of a failed backward pass.
    scope = _NodeScope()
    _node_scopes[_get_scope_key()] = scope
    torch.autograd.Variable._execution_engine.queue_callback(lambda: scope.close())


def _exit_node(grad_inputs: Any, grad_outputs: Any) -> None:
    scope = _node_scopes.pop(_get_scope_key())
    scope.close()
    _guard_backward_pass(grad_inputs, grad_outputs, scope.first_node_number)  # the nodes of `create_graph=True`
