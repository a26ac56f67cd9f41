"""The rules of CUDA and its libraries that a CPU does not enforce. `emulate_gpu` checks them."""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchhk

PACKAGE_DIRECTORY = str(Path(torchhk.__file__).parent)
LINEAR_LAYERS_FILE = str(Path(PACKAGE_DIRECTORY, "nn", "network.py"))  # its products follow the user's TF32 setting
PUBLIC_NAMES = {*torchhk.__all__, *torchhk.nn.__all__, *torchhk.signatures.__all__}

STEP_NAMES = {"step_glued", "step_overshooting", "step_ctmc"}

MAX_EIGH_BATCH_SIZE = 4096  # cuSOLVER needs a workspace for each matrix, and refuses batches of over about 32,000
MAX_SCAN_LENGTH = 512  # CUB scans a vector in tiles of at least this length, and combines them in no fixed order
EIGENSOLVERS = {"linalg_eigh", "linalg_eigvalsh"}
ATOMIC_SUMS = {"scatter_add", "index_add", "scatter_reduce"}
NONDETERMINISTIC_OPERATIONS = {"put", "histc", "index_reduce"}
MATRIX_PRODUCTS = {
    *("matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv"),
    *("einsum", "tensordot", "inner", "linear", "linalg_multi_dot", "cdist", "euclidean_dist"),
}
CHECKED_OPERATIONS = {
    *(EIGENSOLVERS | ATOMIC_SUMS | NONDETERMINISTIC_OPERATIONS | MATRIX_PRODUCTS),
    *("median", "nanmedian", "bincount", "embedding_bag", "cumsum"),
}


@contextmanager
def enable_tf32():
    """Enable TF32 on CUDA, which does not change a CPU's results."""
    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = previous_precision == "tf32"
        matmul.fp32_precision = previous_precision


def iterate_package_frames():
    """Yield the package's frames on the call stack, innermost first."""
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            yield frame


def requires_full_precision():
    """Return whether the caller runs inside a public entry point, and outside the networks' linear layers."""
    for depth, frame in enumerate(iterate_package_frames()):
        if depth == 0 and frame.f_code.co_filename == LINEAR_LAYERS_FILE:
            return False
        outer_name = frame.f_code.co_qualname.partition(".")[0]
        if outer_name in PUBLIC_NAMES or outer_name == "use_full_precision":
            return True
    return False


def get_argument(args, kwargs, index, name, default=None):
    return args[index] if len(args) > index else kwargs.get(name, default)


def is_rejected_when_deterministic(name, args, kwargs):
    """Return whether CUDA raises under `torch.use_deterministic_algorithms(True)`, in any supported torch release."""
    if name in ("median", "nanmedian"):
        return get_argument(args, kwargs, 1, "dim") is not None
    if name == "bincount":
        return get_argument(args, kwargs, 1, "weights") is not None
    if name == "scatter_reduce":
        return get_argument(args, kwargs, 4, "reduce") == "prod"
    if name == "embedding_bag":
        return kwargs.get("mode") == "max"
    return name in NONDETERMINISTIC_OPERATIONS


def is_order_dependent(name, args, kwargs):
    """Return whether the rounding of this call could vary between runs on CUDA."""
    if name == "cumsum":
        values = args[0]
        dim = get_argument(args, kwargs, 1, "dim")
        return values.is_floating_point() and values.numel() == values.shape[dim] > MAX_SCAN_LENGTH
    if name not in ATOMIC_SUMS or not args[0].is_floating_point():
        return False
    if name == "scatter_reduce" and get_argument(args, kwargs, 4, "reduce") not in ("sum", "mean"):
        return False
    target, dim, index, source = (x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in args[:4])
    if name == "index_add":
        add = target.index_add
        reversed_index = index.flip(0)
    else:
        add = target.scatter_add
        reversed_index = index.flip(dim)
        source = source[tuple(map(slice, index.shape))]  # it may be larger than the index
    sums = add(dim, index, source)
    reversed_sums = add(dim, reversed_index, source.flip(dim))
    return not ((sums == reversed_sums) | sums.isnan()).all()


def is_tf32_product(name, args, kwargs):
    if name not in MATRIX_PRODUCTS or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return False
    if name == "cdist" and (kwargs.get("p", 2) != 2 or kwargs.get("compute_mode", "").startswith("donot")):
        return False
    return any(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in tree_leaves(args))


def is_bfloat16_in_step(args):
    """Return whether a walker's step uses bfloat16, which Inductor refuses below compute capability 8."""
    for argument in args:
        if type(argument) is torch.Tensor and argument.dtype is torch.bfloat16:
            return any(frame.f_code.co_name in STEP_NAMES for frame in iterate_package_frames())
    return False


def report_violation(name, description):
    frames = list(iterate_package_frames())
    locations = [f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in frames[:3]]
    raise AssertionError(f"{name} {description}, at {locations or torch._C._current_autograd_node()}")


class CudaRules:
    """Checks the package's calls of torch functions, and records the autograd nodes that they create.

    Calls on `host_tensors` are exempt, since they run on the CPU in any case.
    """

    def __init__(self, host_tensors):
        self.host_tensors = host_tensors
        self.package_node_numbers = set()

    def check_call(self, name, args, kwargs):
        if name in EIGENSOLVERS and args[0].shape[:-2].numel() > MAX_EIGH_BATCH_SIZE and any(iterate_package_frames()):
            report_violation(name, f"exceeds the batch limit of {MAX_EIGH_BATCH_SIZE}: {list(args[0].shape)}")
        if is_rejected_when_deterministic(name, args, kwargs) and any(iterate_package_frames()):
            report_violation(name, "raises on CUDA under deterministic algorithms")
        is_forward_pass = torch._C._current_autograd_node() is None
        if is_forward_pass and is_order_dependent(name, args, kwargs) and any(iterate_package_frames()):
            report_violation(name, "depends on the order of its additions")
        if is_tf32_product(name, args, kwargs) and requires_full_precision():
            report_violation(name, "would run in TF32")

    def run_checked(self, function, args, kwargs):
        name = function.__name__.strip("_")
        if name in CHECKED_OPERATIONS and not any(x in self.host_tensors for x in args if torch.is_tensor(x)):
            self.check_call(name, args, kwargs)
        if is_bfloat16_in_step(args):
            report_violation(name, "uses bfloat16 in a step, which older GPUs cannot compile")
        first_node_number = torch.autograd._get_sequence_nr()
        result = function(*args, **kwargs)
        next_node_number = torch.autograd._get_sequence_nr()
        if next_node_number > first_node_number and requires_full_precision():
            self.package_node_numbers.update(range(first_node_number, next_node_number))
        return result


class BackwardRules(TorchDispatchMode):
    """Checks the operations of the built-in autograd nodes that `rules` has recorded. No function mode sees those."""

    def __init__(self, rules):
        super().__init__()
        self.node_numbers = rules.package_node_numbers

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() in self.node_numbers:
            name = function.overloadpacket.__name__.strip("_")
            if is_rejected_when_deterministic(name, args, kwargs):
                report_violation(name, "raises on CUDA under deterministic algorithms")
            if is_tf32_product(name, args, kwargs):
                report_violation(name, "would run in TF32")
            if torch.is_grad_enabled():  # with create_graph, the latest node is that of this operation
                self.node_numbers.add(torch.autograd._get_sequence_nr() - 1)
        return function(*args, **kwargs)
