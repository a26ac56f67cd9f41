"""The maps of a `PreparedBatch` as differentiable torch operators.

A compiler sees the sizes of each operator's results and its backward pass, and nothing of the shapes. Each backward
pass calls the same operators again, so derivatives of any order exist in the values and the times.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._util import checks
from .._util.autograd_guards import check_unbatched_gradient
from .._util.tensors import enumerate_rows, gather_rows
from .._util.torch_context import use_full_precision
from .handles import BatchTracker, Handle, PreparedBatch, create_token, resolve_token
from .mesh_elements import CORNER_COUNTS, ElementName

MIN_MODE_DECAY = 1e-20  # of the slowest mode. A smaller exp(-λt) is flushed to zero: subnormal products are slow


def _register_operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers `_name` as `torchhk::name`. `fake` returns empty results of the right sizes.

    Eager code calls the function directly, because dispatch would take as long as the products of a small shape.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__.removeprefix("_")
        eager = use_full_precision(function)
        # The operators read device values and allocate cached tensors, so a CUDA graph must not capture them.
        torch.library.define(f"torchhk::{name}", schema, tags=(torch.Tag.cudagraph_unsafe,))
        torch.library.impl(f"torchhk::{name}", "default", eager)
        torch.library.register_fake(f"torchhk::{name}", fake)
        traced = getattr(torch.ops.torchhk, name).default
        return lambda *arguments: (traced if torch.compiler.is_compiling() else eager)(*arguments)

    return register


@_register_operator(
    "(Tensor token, Tensor values, str name) -> Tensor",
    lambda token, values, name: values.new_empty(values.shape[:-1], dtype=torch.bool),
)
def _validate_values(token: Tensor, values: Tensor, name: str) -> Tensor:
    tracker: BatchTracker = resolve_token(token)
    prepared = tracker.get_prepared()
    sizes = prepared.union.points.counts
    if values.ndim == 2 and len(values) != sum(sizes):
        raise ValueError(f"{name} must have one row for each of the {sum(sizes)} points, got {list(values.shape)}")
    if values.ndim == 3 and (set(sizes) != {values.shape[1]} or len(sizes) not in (1, len(values))):
        raise ValueError(
            f"{name} {list(values.shape)} need one shape or {len(values)}, of {values.shape[1]} points each, but there "
            f"are {len(sizes)} of {min(sizes)} to {max(sizes)}: pass [N, C] for shapes of different sizes"
        )
    # The masks are repeated for B signals on one shape.
    is_ignored = values.new_zeros(values.shape[:-1], dtype=torch.bool)
    if prepared.massless_mask is not None:
        is_ignored |= prepared.massless_mask.view(-1, values.shape[-2]).squeeze(0) & ~values.isfinite().all(-1)
        if prepared.missing_mask is not None:
            is_ignored |= prepared.missing_mask.view(-1, values.shape[-2]).squeeze(0)
        values = values.masked_fill(is_ignored[..., None], 0)
    checks.check_finite(name, values.flatten(0, -2))
    return is_ignored


def validate_values(handle: Handle, values: Tensor, name: str) -> Tensor:
    """Validate the argument `name`, [N, C] or [B, N, C]. Return a mask [N] or [B, N] of the rows to ignore.

    Those are the rows of missing points, and the non-finite rows of other points without mass.
    """
    return _validate_values(handle.token, values.detach(), name)


def _make_fake_corners(token: Tensor, values: Tensor, name: str) -> Tensor:
    element_count = torch.library.get_ctx().new_dynamic_size()
    return values.new_empty(*values.shape[:-2], element_count, CORNER_COUNTS[name], dtype=torch.long)


@_register_operator("(Tensor token, Tensor values, str name) -> Tensor", _make_fake_corners)
def _list_corners(token: Tensor, values: Tensor, name: ElementName) -> Tensor:
    tracker: BatchTracker = resolve_token(token)
    corners, counts = tracker.get_prepared().get_mesh_elements(name)
    if 0 in counts:
        raise ValueError(
            f"outputs_at={name!r} needs meshes, but shape {counts.index(0)} has no faces: use outputs_at='vertices'"
        )
    if values.ndim == 2:
        return corners.clone()  # Compiled code may overwrite an operator's result.
    if len(set(counts)) > 1:
        raise ValueError(
            f"[B, N, C] values need shapes with equal numbers of {name}, got {min(counts)} to "
            f"{max(counts)}: pass [N, C] values"
        )
    if len(counts) == 1:  # B signals on one shape
        return corners + values.shape[1] * enumerate_rows(values)[:, None, None]
    return corners.unflatten(0, (len(counts), -1)).clone()


def average_over_corners(handle: Handle, values: Tensor, name: ElementName) -> Tensor:
    """Return the mean of `values` over the corners of each of the M faces or edges.

    Values [N, C] give [M, C], and values [B, N, C] give [B, M, C].
    """
    corners = _list_corners(handle.token, values.detach(), name)
    return gather_rows(values.flatten(0, -2), corners).mean(-2)


def _make_fake_snapshot(
    token: Tensor, like: Tensor, shape_count: int, k: int, grad_enabled: bool
) -> tuple[Tensor, ...]:
    eigenvalues = like.new_empty(shape_count, k, dtype=torch.float64)
    return torch.empty_like(token), eigenvalues, eigenvalues.new_empty(shape_count)


@_register_operator(
    "(Tensor token, Tensor like, SymInt shape_count, int k, bool grad_enabled) -> (Tensor, Tensor, Tensor)",
    _make_fake_snapshot,
)
def _take_snapshot(token: Tensor, like: Tensor, shape_count: int, k: int, grad_enabled: bool) -> tuple[Tensor, ...]:
    """Return the fields of `BatchOperators` for the current state of the `BatchTracker` that `token` identifies."""
    tracker: BatchTracker = resolve_token(token)
    with torch.set_grad_enabled(grad_enabled):
        if tracker.requires_grad:
            raise RuntimeError(
                "compiled code has no gradient in a shape that began to require one after it was made: "
                "call requires_grad_() on its tensors before constructing the Manifold"
            )
    with torch.no_grad():
        prepared = tracker.get_prepared()
        if k:
            eigenvalues = prepared.get_diffusion(k, like.dtype).eigenvalues.clone()
        else:
            eigenvalues = prepared.time_units.new_empty(shape_count, 0)
        return create_token(prepared), eigenvalues, prepared.time_units.clone()


@_register_operator(
    "(Tensor token, Tensor block, str name, int k, bool adjoint, SymInt row_count) -> Tensor",
    lambda token, block, name, k, adjoint, row_count: block.new_empty(row_count, block.shape[1]),
)
def _apply_map(token: Tensor, block: Tensor, name: str, k: int, adjoint: bool, row_count: int) -> Tensor:
    prepared: PreparedBatch = resolve_token(token)
    with torch.no_grad():
        result = prepared.get_map(name, k, block.dtype)(block, adjoint)
        return result.view(row_count, -1).detach()  # Detaching hides from autograd that the result is a view.


class _ApplyMap(torch.autograd.Function):
    """The map `PreparedBatch.get_map(name, k)` or its transpose, applied to `block`. The result is [row_count, C]."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, block: Tensor, name: str, k: int, adjoint: bool, row_count: int) -> Tensor:
        ctx.save_for_backward(token)
        ctx.map_name = name
        ctx.k = k
        ctx.adjoint = adjoint
        ctx.input_row_count = block.shape[0]
        return _apply_map(token, block, name, k, adjoint, row_count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_eager_gradient(grad)
        (token,) = ctx.saved_tensors
        block_grad = _ApplyMap.apply(token, grad, ctx.map_name, ctx.k, not ctx.adjoint, ctx.input_row_count)
        return None, block_grad, None, None, None, None


@_register_operator(
    "(Tensor token, Tensor block, Tensor times, int k) -> Tensor",
    lambda token, block, times, k: times.new_empty(times.shape, dtype=torch.bool),
)
def _select_undeflated(token: Tensor, block: Tensor, times: Tensor, k: int) -> Tensor:
    prepared: PreparedBatch = resolve_token(token)
    with torch.no_grad():
        return prepared.get_diffusion(k, block.dtype).select_undeflated(block, times)


@_register_operator(
    "(Tensor token, Tensor block, Tensor times, Tensor mask, int k, bool adjoint, int first_order, int order_count)"
    " -> Tensor",
    lambda token, block, times, mask, k, adjoint, first_order, order_count: block.new_empty(order_count, *block.shape),
)
def _diffuse_remainder(
    token: Tensor, block: Tensor, times: Tensor, mask: Tensor, k: int, adjoint: bool, first_order: int, order_count: int
) -> Tensor:
    prepared: PreparedBatch = resolve_token(token)
    with torch.no_grad():
        checks.check_times(times.flatten(), allow_zero=True)
        orders = range(first_order, first_order + order_count)
        return prepared.get_diffusion(k, block.dtype).diffuse_remainder(block, times, mask, adjoint, orders)


class _DiffuseRemainder(torch.autograd.Function):
    """`BatchedDiffusion.diffuse_remainder` for `order_count` consecutive orders, differentiable in block and times."""

    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        block: Tensor,
        times: Tensor,
        mask: Tensor,
        k: int,
        adjoint: bool,
        first_order: int,
        order_count: int,
    ) -> Tensor:
        ctx.save_for_backward(token, block, times, mask)
        ctx.k = k
        ctx.adjoint = adjoint
        ctx.orders = range(first_order, first_order + order_count)
        ctx.needs_time_grad = times.requires_grad
        return _diffuse_remainder(token, block, times, mask, k, adjoint, first_order, order_count)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        """For each order, one series gives its transpose and that of the next order, which is its time derivative."""
        _check_eager_gradient(grads)
        token, block, times, mask = ctx.saved_tensors
        order_count = 2 if ctx.needs_time_grad else 1
        terms = [
            _DiffuseRemainder.apply(token, grads[i], times, mask, ctx.k, not ctx.adjoint, order, order_count)
            for i, order in enumerate(ctx.orders)
        ]
        total = sum(terms[1:], terms[0])
        time_grad = None
        if ctx.needs_time_grad:
            time_grad = _ApplyMap.apply(token, block * total[1], "sum", 0, False, times.shape[0]).to(times.dtype)
        return None, total[0], time_grad, None, None, None, None, None


def _check_eager_gradient(grad: Tensor) -> None:
    """Reject a batched gradient. A compiler cannot trace this check."""
    if not torch.compiler.is_compiling():
        check_unbatched_gradient(grad)


class BatchOperators(NamedTuple):
    """The operators of a snapshot of B shapes, which later edits do not affect. Values are float32 or float64."""

    token: Tensor  # identifies a `PreparedBatch`
    eigenvalues: Tensor  # [B, k] in the user's units
    time_units: Tensor  # [B]

    @classmethod
    def from_handle(cls, handle: Handle, like: Tensor, k: int = 0) -> "BatchOperators":
        """Take a snapshot with `k` modes of each shape, for values of the dtype of `like`."""
        shape_count = handle.sizes.shape[0]
        return cls(*_take_snapshot(handle.token, like.new_empty(0), shape_count, k, torch.is_grad_enabled()))

    def diffuse(self, values: Tensor, times: Tensor, truncated: bool) -> Tensor:
        """Diffuse channel c of `values` [N, C] on shape b for `times[b, c]`. `truncated` omits the remainder."""
        k = self.eigenvalues.shape[1]
        decay = (-self.eigenvalues[:, :, None] * times[:, None]).exp()
        is_significant = decay > MIN_MODE_DECAY * decay[:, :1]
        if truncated:
            return self._scale_modes(values, decay * is_significant)
        is_undeflated = _select_undeflated(self.token, values.detach(), times.detach(), k)
        remainder = _DiffuseRemainder.apply(self.token, values, times, is_undeflated, k, False, 0, 1)[0]
        if not k:
            return remainder
        return self._scale_modes(values, decay * (is_significant & ~is_undeflated[:, None])) + remainder

    def _scale_modes(self, values: Tensor, factors: Tensor) -> Tensor:
        """Return Φ diag(factors) Φᵀ M `values` [N, C], with [B, k, C] `factors` for each shape, mode and channel."""
        shape_count, k = self.eigenvalues.shape
        coefficients = _ApplyMap.apply(self.token, values, "analysis", k, False, shape_count * k)
        coefficients = coefficients * factors.flatten(0, 1).to(coefficients.dtype)
        return _ApplyMap.apply(self.token, coefficients, "synthesis", k, False, values.shape[0])

    def compute_gradient(self, values: Tensor, dim: int, is_reference: bool) -> Tensor:
        """Return the gradient [N, d, C] of `values` [N, C] that `build_gradient_map` defines."""
        name = "reference gradient" if is_reference else "gradient"
        components = _ApplyMap.apply(self.token, values, name, 0, False, values.shape[0] * dim)
        return components.unflatten(0, (-1, dim))

    def compute_mean(self, values: Tensor) -> Tensor:
        """Return the mass-weighted mean [B, C] of `values` [N, C] over each shape."""
        return _ApplyMap.apply(self.token, values, "mean", 0, False, self.eigenvalues.shape[0])
