"""Makes every derivative of the package either correct or an error.

**Unsupported derivatives.** Torch treats a dependency that is absent from the graph as a zero derivative.
`forbid_higher_derivatives` inserts a node that raises instead. `once_differentiable` is not enough: its error node is
connected to no input, so `autograd.grad` prunes it.

**Forward mode and `torch.func`.** The package's algorithms support only plain tensors and reverse mode.
`run_as_opaque_operation` wraps a whole call in one autograd function. Each of its derivatives is another such function,
which repeats the call in reverse mode. So a transform is correct where reverse mode is, and raises where that raises.

A shape (a `Manifold` or a `Batch`) holds only plain tensors. One that was constructed from transformed tensors also
stores that call in its attribute `_constructor_call`. Those tensors are then inputs of each operation on the shape,
which constructs it again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad, functional

from .nested import flatten_leaves, map_leaves

OPERATOR_DERIVATIVE_MESSAGE = (
    "this result has no second or forward-mode derivative in the points, the potential or a graph's entries and "
    "mass: take first derivatives in reverse mode (backward, grad, vjp or jacrev), or detach them"
)
SPARSE_DERIVATIVE_MESSAGE = (  # the backward pass of `sparse_coo_tensor` silently records no graph
    "torch has only first derivatives through a sparse matrix: use backward or torch.autograd.grad, "
    "without create_graph, forward mode or torch.func"
)

type _FlatFunction = Callable[..., tuple[Tensor, ...]]  # from tensors to tensors


# Unsupported derivatives


class _RaiseOnBackward(torch.autograd.Function):
    """Returns a scalar sentinel that depends on `tensors` in the graph, and whose backward pass raises `reason`."""

    @staticmethod
    def forward(ctx: Any, reason: str, *tensors: Tensor | None) -> Tensor:
        ctx.reason = reason
        return torch.ones((), device="cpu")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(ctx.reason)


class _AttachSentinel(torch.autograd.Function):
    """Copies a dense or sparse tensor. The copy, and its derivatives of every order, depend on `sentinel`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sentinel: Tensor) -> Tensor:
        ctx.sentinel = sentinel
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return _AttachSentinel.apply(grad, ctx.sentinel), torch.zeros((), device="cpu")


def forbid_higher_derivatives(
    gradient: Tensor, *dependencies: Tensor | None, reason: str = OPERATOR_DERIVATIVE_MESSAGE
) -> Tensor:
    """Return `gradient`, which depends on `dependencies` in a way that its graph does not record.

    Differentiating the result with respect to one of `dependencies`, or to a tensor that they were computed from,
    raises `RuntimeError(reason)`. Other derivatives are unaffected.
    """
    if not torch.is_grad_enabled() or not any(tensor is not None and tensor.requires_grad for tensor in dependencies):
        return gradient
    return _AttachSentinel.apply(gradient, _RaiseOnBackward.apply(reason, *dependencies))


class _FirstOrderIdentity(torch.autograd.Function):
    """The identity, with a gradient that cannot be differentiated with respect to the input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        ctx.tensor = tensor  # not `save_for_backward`: only its graph node is needed, so in-place edits are allowed
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() and ctx.tensor.layout != torch.strided and not ctx.tensor.is_leaf:
            # Raise immediately, since the sparse backward pass that follows would drop the sentinel with the graph.
            raise RuntimeError(SPARSE_DERIVATIVE_MESSAGE)
        return forbid_higher_derivatives(grad, ctx.tensor, reason=ctx.reason), None


def limit_to_first_order(tensor: Tensor, reason: str = OPERATOR_DERIVATIVE_MESSAGE) -> Tensor:
    """Return a copy of `tensor` for code that is correct only to first order. A second derivative raises `reason`."""
    return _FirstOrderIdentity.apply(tensor, reason)


def check_unbatched_gradient(*grads: Tensor | None) -> None:
    """Raise if one of `grads` is batched by vmap or has a tangent. The sparse solvers support neither."""
    for grad in grads:
        if grad is not None and (
            torch._C._functorch.is_legacy_batchedtensor(grad)
            or torch._C._functorch.is_functorch_wrapped_tensor(grad)
            or forward_ad.unpack_dual(grad).tangent is not None
        ):
            raise RuntimeError(
                "this result has no batched or dual backward pass: turn off vectorize or is_grads_batched, or apply "
                "torch.func.jacrev or jvp to a function that includes the call"
            )


# Forward mode and torch.func


class _RecordedCall(NamedTuple):
    """A call that can be repeated with other tensors in its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, tensors: Iterator[Tensor]) -> Any:
        """Call `function` with the next items of `tensors` substituted for the tensors in the arguments."""
        args, kwargs = _substitute_tensors((self.args, self.kwargs), tensors)
        return self.function(*args, **kwargs)


def _has_constructor_call(value: Any) -> bool:
    return hasattr(value, "_constructor_call")


def _iterate_tensors(nested: Any) -> Iterator[Tensor]:
    """Yield the tensors in `nested`, including those in the constructor calls of its shapes."""
    for leaf in flatten_leaves(nested):
        if isinstance(leaf, Tensor):
            yield leaf
        elif _has_constructor_call(leaf):
            yield from _iterate_tensors(leaf._constructor_call)


def _substitute_tensors(nested: Any, tensors: Iterator[Tensor]) -> Any:
    """Return `nested` with `tensors` substituted in the order of `_iterate_tensors`. Shapes are constructed again."""

    def substitute_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return next(tensors)
        return leaf._constructor_call.run(tensors) if _has_constructor_call(leaf) else leaf

    return map_leaves(substitute_leaf, nested)


def is_transformed(*arguments: Any) -> bool:
    """Return whether a `torch.func` transform is active, or an argument is dual or built from transformed tensors."""
    if torch._C._are_functorch_transforms_active() or any(map(_has_constructor_call, arguments)):
        return True
    if forward_ad._current_level < 0:
        return False
    dense_tensors = (tensor for tensor in _iterate_tensors(arguments) if tensor.layout == torch.strided)
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in dense_tensors)


def propagate_transforms(container: Any, members: list[Any]) -> None:
    """Record that `container` is `type(container)(members)`, if one of those shapes has transformed tensors."""
    if any(map(_has_constructor_call, members)):
        container._constructor_call = _RecordedCall(type(container), (members,), {})


def run_as_opaque_operation(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `function(*args, **kwargs)` for arguments that may be transformed. `function` sees only plain tensors."""
    call = _RecordedCall(function, args, kwargs)
    flat_call = _FlatCall(call)
    outputs = _OpaqueOperation.apply(flat_call, *_iterate_tensors(call))
    result = flat_call.result
    flat_call.result = None  # the graph keeps `flat_call` alive, and must not keep the result
    if not flat_call.has_transformed_input:
        return result
    if function.__name__ == "__init__":
        shape = args[0]
        shape._constructor_call = _RecordedCall(partial(_construct_shape, type(shape), function), args[1:], kwargs)
        return result
    if hasattr(result, "_inputs"):  # a `Manifold`, returned by a factory or a method
        result._constructor_call = call
        return result
    # The inputs were detached, so such a gradient can only come from tensors that a shape holds.
    if any(tensor.requires_grad for tensor in _iterate_tensors(result)):
        raise RuntimeError(
            "forward mode and torch.func cannot use a shape that was made outside them from tensors that require "
            "a gradient: make it from detached tensors, or inside the function that torch.func transforms"
        )
    return _substitute_tensors(result, iter(outputs))


def _construct_shape(shape_type: Any, initialise: Callable[..., None], /, *args: Any, **kwargs: Any) -> Any:
    """Return a new `shape_type`, set up by `initialise`, which is its `__init__` without the handling of transforms."""
    shape = shape_type.__new__(shape_type)
    initialise(shape, *args, **kwargs)
    return shape


class _FlatCall:
    """A `_RecordedCall` as a function from its input tensors to its output tensors.

    The first run is the user's own call: it uses their grad mode, and stores the nested `result`. Later runs compute
    derivatives or further samples of a vmap.
    """

    def __init__(self, call: _RecordedCall) -> None:
        self.call = call
        self.is_grad_enabled = torch.is_grad_enabled()
        self.has_run = False
        self.result: Any = None
        self.has_transformed_input = False  # whether an input requires a gradient, or has a tangent or a batch axis

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self.has_run:
            result = self.call.run(iter(tensors))
        else:
            with torch.set_grad_enabled(self.is_grad_enabled):
                result = self.call.run(iter(tensors))
            self.result = result
            self.has_run = True
        outputs = tuple(_iterate_tensors(result))
        return outputs or (torch.zeros((), dtype=torch.bool, device="cpu"),)  # an autograd function needs an output


def _mark_transformed(function: _FlatFunction) -> None:
    if isinstance(function, _FlatCall):
        function.has_transformed_input = True


def _compute_jacobian_product(
    product: Callable[..., Any], function: _FlatFunction, active_indices: list[int], input_count: int, *tensors: Tensor
) -> tuple[Tensor, ...]:
    """Differentiate the floating-point outputs of `function` with respect to its inputs at `active_indices`.

    `product` is `functional.vjp` or `functional.jvp`, which both use reverse mode only. `tensors` holds the
    `input_count` inputs, followed by the vectors that multiply the Jacobian.
    """
    inputs = tensors[:input_count]
    vectors = tensors[input_count:]
    active_inputs = tuple(inputs[index] for index in active_indices)
    if any(tensor.layout != torch.strided for tensor in active_inputs):
        raise RuntimeError(SPARSE_DERIVATIVE_MESSAGE)

    def compute_floating_outputs(*active_values: Tensor) -> tuple[Tensor, ...]:
        replacements = dict(zip(active_indices, active_values))
        outputs = function(*(replacements.get(index, tensor) for index, tensor in enumerate(inputs)))
        return tuple(output for output in outputs if output.is_floating_point())

    is_differentiated_again = any(tensor.requires_grad for tensor in tensors)
    return product(compute_floating_outputs, active_inputs, vectors, create_graph=is_differentiated_again)[1]


@contextmanager
def _allow_checkpointing() -> Iterator[None]:
    """Enable saved-tensor hooks. `torch.func` disables them, though those inside an operation do not affect it."""
    error_message = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if error_message is not None:
            torch._C._autograd._saved_tensors_hooks_disable(error_message)


class _OpaqueOperation(torch.autograd.Function):
    """Applies a `_FlatFunction` to detached tensors. Its vjp, jvp and vmap rules apply this operation recursively."""

    @staticmethod
    def forward(function: _FlatFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _allow_checkpointing():
            outputs = function(*(tensor.detach() for tensor in tensors))
        return tuple(output.detach().clone() for output in outputs)  # an output may be a view, or cached by a shape

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, *tensors = inputs
        if any(ctx.needs_input_grad):
            _mark_transformed(ctx.function)
        ctx.is_floating = [tensor.is_floating_point() for tensor in output]
        ctx.zero_factories = [
            partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in output
        ]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a tangent of zeros would request a derivative that may be unsupported

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        active_indices = [index for index, needs_grad in enumerate(ctx.needs_input_grad[1:]) if needs_grad]
        cotangents = [
            make_zeros() if grad is None else grad
            for grad, make_zeros, is_floating in zip(grads, ctx.zero_factories, ctx.is_floating)
            if is_floating
        ]
        compute_vjp = partial(_compute_jacobian_product, functional.vjp, ctx.function, active_indices, len(inputs))
        input_grads = dict(zip(active_indices, _OpaqueOperation.apply(compute_vjp, *inputs, *cotangents)))
        return None, *(input_grads.get(index) for index in range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _mark_transformed(ctx.function)
        if not any(ctx.is_floating):
            return (None,) * len(ctx.is_floating)
        inputs = ctx.saved_tensors
        active_indices = [index for index, tangent in enumerate(tangents) if tangent is not None]
        active_tangents = [tangents[index] for index in active_indices]
        compute_jvp = partial(_compute_jacobian_product, functional.jvp, ctx.function, active_indices, len(inputs))
        output_tangents = iter(_OpaqueOperation.apply(compute_jvp, *inputs, *active_tangents))
        return tuple(next(output_tangents) if is_floating else None for is_floating in ctx.is_floating)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], function: _FlatFunction, *tensors: Tensor) -> tuple[Any, int]:
        _mark_transformed(function)
        sample_outputs = []
        for index in range(info.batch_size):
            sample = (tensor if dim is None else tensor.select(dim, index) for tensor, dim in zip(tensors, in_dims[1:]))
            sample_outputs.append(_OpaqueOperation.apply(function, *sample))
        return tuple(torch.stack(samples) for samples in zip(*sample_outputs)), 0
