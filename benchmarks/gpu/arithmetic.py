"""Counts floating-point operations by dtype, from the tensor sizes of each torch operator call."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchhk
from torchhk._stochastic import cuda_graph
from torchhk._stochastic.compile_policy import CompilePolicy
from torchhk._util import tensors

PACKAGE_DIRECTORY = Path(torchhk.__file__).parent
UTILITY_PATHS = "_util/", "_linalg/sparse.py"  # their operations are attributed to their callers
COPY_OPERATORS = {"clone", "where", "masked_fill"}  # tagged as pointwise, but without arithmetic
REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "cumsum", "cummax", "cummin"}


def _count_entries(matrix):
    return matrix.numel() if matrix.layout == torch.strided else matrix._nnz()


def _count_product(left, right):
    """Return the number of operations of a dense, sparse or batched matrix product."""
    return (
        2 * _count_entries(left) * (_count_entries(right) / max(1, right.shape[-2]) / max(1, right.shape[:-2].numel()))
    )


def _build_cubic_rule(factor):
    """Return the rule `factor` · m · n · min(m, n) for [..., m, n] matrices. The factors are Golub and Van Loan's."""
    return lambda matrix, *_: factor * matrix.numel() * min(matrix.shape[-2:])


# From the name of an ATen operator to its operation count, as a function of its arguments.
COUNTING_RULES = {
    **dict.fromkeys(["mm", "bmm", "_sparse_sparse_matmul"], _count_product),
    **dict.fromkeys(["addmm", "baddbmm", "_sparse_addmm"], lambda _, left, right, *rest: _count_product(left, right)),
    **dict.fromkeys(
        ["mv", "dot", "addr", "linalg_vector_norm", "var", "std"], lambda first, *_: 2 * _count_entries(first)
    ),
    **dict.fromkeys(
        ["_embedding_bag", "_embedding_bag_forward_only"], lambda x, indices, *_: 2 * len(indices) * x.shape[1]
    ),
    **dict.fromkeys(
        ["index_add", "scatter_add", "scatter_reduce"], lambda _, dim, indices, values, *rest: values.numel()
    ),
    **dict.fromkeys(REDUCTIONS, lambda first, *_: _count_entries(first)),
    "addmv": lambda _, matrix, vector: 2 * _count_entries(matrix),
    "index_put": lambda _, indices, values, accumulate=False: accumulate * values.numel(),
    "sparse_sampled_addmm": lambda mask, left, right: 2 * _count_entries(mask) * left.shape[1],
    "_cdist_forward": lambda x, y, *_: 3 * x.numel() * y.shape[-2],
    "_euclidean_dist": lambda x, y: 2 * x.numel() * y.shape[-2],
    "linalg_cross": lambda x, y: 3 * max(x.numel(), y.numel()),
    "linalg_solve_triangular": lambda matrix, right: matrix.numel() * right.shape[-1],
    "_linalg_solve_ex": _build_cubic_rule(2 / 3),
    "linalg_cholesky_ex": _build_cubic_rule(1 / 3),
    "linalg_inv_ex": _build_cubic_rule(2),
    "linalg_qr": _build_cubic_rule(4),
    "_linalg_eigh": _build_cubic_rule(9),
    "_linalg_svd": _build_cubic_rule(21),
}


def _find_calling_file():
    """Return the path, relative to the package, of the innermost caller that is not in `UTILITY_PATHS`."""
    frame = sys._getframe()
    prefix = str(PACKAGE_DIRECTORY)
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(prefix):
            path = frame.f_code.co_filename[len(prefix) + 1 :].replace("\\", "/")
            if not path.startswith(UTILITY_PATHS):
                return path
    return "autograd"


class OperationCounter(TorchDispatchMode):
    """Counts one operation for each element of an elementwise result, whatever the function. Sorting is not counted."""

    def __init__(self):
        super().__init__()
        self.counts_by_dtype = Counter()
        self.float64_counts_by_file = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__.removesuffix("_")
        if name in COUNTING_RULES:
            count = COUNTING_RULES[name](*args)
        elif name not in COPY_OPERATORS and torch.Tag.pointwise in function.tags and isinstance(result, torch.Tensor):
            count = _count_entries(result)
        else:
            return result
        floats = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if floats:
            dtype = max(floats, key=lambda x: (x.ndim > 0, x.dtype.itemsize)).dtype  # a scalar does not promote
            self.counts_by_dtype[dtype] += count
            if dtype == torch.float64:
                self.float64_counts_by_file[_find_calling_file()] += count
        return result


@contextmanager
def use_eager_gpu_algorithms():
    """Use the GPU algorithms on any device, without compilation or CUDA graphs, which bypass the dispatcher."""
    with (
        mock.patch.object(tensors, "HOST_DEVICE_TYPES", set()),
        mock.patch.object(cuda_graph, "MAX_CAPTURED_WALKERS", 0),
        mock.patch.object(CompilePolicy, "should_compile", False),
    ):
        yield


def count_float64_operations(call):
    """Return the billions of operations of `call`, the percentage in float64, and the two main files of those."""
    with OperationCounter() as counter:
        call()
    total_count = counter.counts_by_dtype.total()
    float64_count = counter.counts_by_dtype[torch.float64]
    main_files = counter.float64_counts_by_file.most_common(2)
    summary = ", ".join(f"`{path}` {count / float64_count:.0%}" for path, count in main_files if count)
    return total_count / 1e9, 100 * float64_count / total_count, summary
