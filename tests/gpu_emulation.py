"""Detects on a CPU what would fail or be slow on a GPU: a misplaced tensor, a host synchronisation or a CUDA limit.

Under `emulate_gpu`, every CPU tensor counts as a device tensor, unless the package has moved it to the host or made it
from a NumPy array. The default device is "meta", so a tensor that is made without a device fails when it is used.
"""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from cuda_rules import PACKAGE_DIRECTORY, BackwardRules, CudaRules, enable_tf32, get_argument
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from torchhk._stochastic import cuda_graph
from torchhk._stochastic.cuda_graph import CapturedGraph
from torchhk._util import tensors

MAX_DOWNLOAD_ELEMENTS = 1000  # in one copy to the host
EXEMPT_CALLER = "_batching/handles.py: resolve_token"  # it reads a tensor that is always on the host

# Torch functions that synchronise on CUDA: they read values, size their result by values, or check an error code.
VALUE_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
DYNAMIC_SHAPES = {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "masked_select", "coalesce"}
CHECKED_LINALG = {"linalg_eigh", "linalg_eigvalsh", "linalg_cholesky", "linalg_solve", "linalg_inv", "linalg_svd"}

DOWNLOADS = {"cpu", "numpy", "tolist"}
CONSTRUCTORS = {"tensor", "new_tensor", "as_tensor"}  # these upload Python or NumPy data
INDEXING = {"__getitem__", "__setitem__"}
CROSS_DEVICE_FUNCTIONS = {"to", "copy_", "type_as", "as_tensor", *INDEXING}  # these accept host and device tensors
# Any other call needs tracking only if it has a host input or a `device` argument.
TRACKED_NAMES = {*VALUE_READS, *DYNAMIC_SHAPES, *CHECKED_LINALG, *CONSTRUCTORS, *INDEXING, "to", "repeat_interleave"}
FACTORY_FUNCTIONS = _device_constructors()  # these use the default device


class TensorSet:
    """A weak set of tensors, by identity. A lookup is several times faster than in torch's `WeakIdKeyDictionary`."""

    def __init__(self):
        self.references = {}  # by the `id` of the tensor

    def __contains__(self, tensor):
        return id(tensor) in self.references

    def add(self, tensor):
        key = id(tensor)
        self.references[key] = weakref.ref(tensor, lambda _: self.references.pop(key, None))

    def contains_any(self, values):
        """Return whether any tensor in nested lists and tuples is a member."""
        for value in values:
            if id(value) in self.references or (isinstance(value, (list, tuple)) and self.contains_any(value)):
                return True
        return False


def list_tensors(*values):
    """Return the tensors in nested lists, tuples and dicts. It runs for every torch call, so it avoids pytrees."""
    leaves = []
    for value in values:
        if isinstance(value, torch.Tensor):
            leaves.append(value)
        elif isinstance(value, (list, tuple)):
            leaves += list_tensors(*value)
        elif isinstance(value, dict):
            leaves += list_tensors(*value.values())
    return leaves


def is_synchronising(name, args, kwargs):
    """Return whether CUDA would finish all queued work before this call on device tensors returns."""
    if name in INDEXING:
        indices = list_tensors(args[1])
        has_mask = any(index.dtype == torch.bool for index in indices)
        has_scalar_index = any(index.ndim == 0 for index in indices)
        is_masked_fill = name == "__setitem__" and len(indices) == 1 and not list_tensors(args[2])
        return (has_mask and not is_masked_fill) or has_scalar_index
    if name == "repeat_interleave":
        repeats = get_argument(args, kwargs, 1, "repeats", list_tensors(args, kwargs)[0])
        return isinstance(repeats, torch.Tensor) and "output_size" not in kwargs
    return name in VALUE_READS or name in DYNAMIC_SHAPES or name in CHECKED_LINALG


def find_package_caller():
    """Return the innermost running function of the package outside `_util`, as "file: function", or None."""
    frame = sys._getframe()
    while frame := frame.f_back:
        path = frame.f_code.co_filename
        if path.startswith(PACKAGE_DIRECTORY) and "_util" not in path:
            return f"{Path(path).relative_to(PACKAGE_DIRECTORY).as_posix()}: {frame.f_code.co_name}"
    return None


def find_destination(name, args, kwargs):
    """Return where a call explicitly puts its result: "host", "device" or None.

    Only `.cpu()` and the string "cpu" mean the host. A `torch.device` or a tensor is taken for the device, since on a
    CPU the two cannot be told apart.
    """
    targets = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
    if name == "cpu" or any(isinstance(target, str) and target == "cpu" for target in targets):
        return "host"
    if any(isinstance(target, torch.device | torch.Tensor) for target in targets):
        return "device"
    return None


class DeviceTracker(TorchFunctionMode):
    """Tracks which tensors would be on the host, and counts the host synchronisations of each package function.

    It also sets the default device, because `torch.device("meta")` would add a second mode to every call.
    """

    def __init__(self):
        super().__init__()
        self.sync_counts = Counter()
        self.host_tensors = TensorSet()
        self.rules = CudaRules(self.host_tensors)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = kwargs or {}
        uses_default_device = function in FACTORY_FUNCTIONS and kwargs.get("device") is None
        result = self.rules.run_checked(function, args, kwargs | {"device": "meta"} if uses_default_device else kwargs)
        if name in TRACKED_NAMES or "device" in kwargs or self.host_tensors.contains_any((*args, *kwargs.values())):
            return self.track_call(name, args, kwargs, result)
        return result

    def track_call(self, name, args, kwargs, result):
        """Check and count the transfers and synchronisations of a call, and return its `result` or a view of it."""
        if name in DOWNLOADS or (name == "to" and args[0].is_cuda and not result.is_cuda):
            assert args[0].numel() <= MAX_DOWNLOAD_ELEMENTS, f"{name} of {list(args[0].shape)}"
        inputs = list_tensors(args, kwargs) if self.host_tensors.references else []
        host_inputs = [tensor for tensor in inputs if tensor in self.host_tensors]
        has_host_input = bool(host_inputs)
        has_device_input = len(host_inputs) < len(inputs)
        if has_device_input and any(tensor.ndim for tensor in host_inputs):  # CUDA accepts scalars from the host
            self.check_mixed_call(name, args)

        destination = find_destination(name, args, kwargs)
        runs_on_host = has_host_input and not has_device_input
        uploads_data = name in CONSTRUCTORS and not list_tensors(args[-1]) and destination != "host"
        uploads_tensor = destination == "device" and has_host_input
        if uploads_data or uploads_tensor or (not runs_on_host and is_synchronising(name, args, kwargs)):
            caller = find_package_caller()
            if caller not in (None, EXEMPT_CALLER):
                self.sync_counts[caller] += 1

        if (destination == "host" or (runs_on_host and destination is None)) and find_package_caller():
            return self.mark_as_host(result, args)
        if destination == "device" and result in self.host_tensors:
            return result.view_as(result)  # the CPU made no copy, so an unmarked view represents the upload
        return result

    def check_mixed_call(self, name, args):
        """Fail unless CUDA allows this call on both host and device tensors."""
        indexes_host_tensor = name in INDEXING and args[0] in self.host_tensors
        is_allowed = name in CROSS_DEVICE_FUNCTIONS and not indexes_host_tensor
        assert is_allowed, f"{name} of tensors on the host and on the device, in {find_package_caller()}"

    def mark_as_host(self, result, args=()):
        """Record that `result` is on the host. If it is a device tensor among `args`, mark and return a view of it."""
        if isinstance(result, torch.Tensor) and any(result is arg and arg not in self.host_tensors for arg in args):
            result = result.view_as(result)
        for tensor in list_tensors(result):
            self.host_tensors.add(tensor)
        return result


class EmulatedGraph:
    """Replaces `CapturedGraph` on a CPU, and fails if the launch synchronises, as a capture would."""

    def __init__(self, tracker, launch, state, step_seeds):
        self.launch = launch
        previous_counts = tracker.sync_counts.copy()
        launch(state, step_seeds[0])
        new_counts = tracker.sync_counts - previous_counts
        assert not new_counts, f"synchronisation in a graph capture: {new_counts}"

    def replay(self, state, step_seeds):
        for launch_seeds in step_seeds:
            state = self.launch(state, launch_seeds)
        return state


@contextmanager
def emulate_gpu():
    """Run the package's GPU code paths, and yield a `Counter` of host synchronisations by "file: function".

    It also enforces `CudaRules`, with TF32 enabled. A machine with a GPU keeps its TF32 setting, because enabling it
    there would change the results of the tests' own layers.
    """
    tracker = DeviceTracker()
    run_backward = torch.autograd._engine_run_backward
    from_numpy = torch.from_numpy

    def run_tracked_backward(*args, **kwargs):
        """Re-enter the modes, which torch disables at the start of a backward pass."""
        with tracker, BackwardRules(tracker.rules):
            return run_backward(*args, **kwargs)

    def capture_graph(launch, state, step_seeds):
        if step_seeds.is_cuda:
            return CapturedGraph(launch, state, step_seeds)
        return EmulatedGraph(tracker, launch, state, step_seeds)

    def convert_tracked_array(array):
        is_allocation = sys._getframe(1).f_code is tensors.allocate_empty.__code__  # on a GPU it does not use NumPy
        return from_numpy(array) if is_allocation else tracker.mark_as_host(from_numpy(array))

    tf32 = nullcontext() if torch.cuda.is_available() else enable_tf32()
    with pytest.MonkeyPatch.context() as patch, tf32, tracker:
        patch.setattr(tensors, "HOST_DEVICE_TYPES", set())
        patch.setattr(cuda_graph, "supports_graphs", lambda device: True)
        patch.setattr(cuda_graph, "CapturedGraph", capture_graph)
        patch.setattr(torch.autograd, "_engine_run_backward", run_tracked_backward)
        patch.setattr(torch, "from_numpy", convert_tracked_array)
        yield tracker.sync_counts
