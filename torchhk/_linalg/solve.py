"""A solve with a shift of S that is differentiable in the right-hand side and in the entries of S."""

from typing import Any

import torch
from torch import Tensor

from .._util.autograd_guards import check_unbatched_gradient, forbid_higher_derivatives
from .._util.torch_context import use_full_precision
from .cholesky import Resolvent
from .sparse import SparsityPattern


class ShiftedSolve(torch.autograd.Function):
    """x = A⁻¹ b for A = S + shift · I, with a shift of 0 or 1.

    With the adjoint y = A⁻¹ grad, the loss changes by yᵀ δb - yᵀ δS x.
    """

    @staticmethod
    def forward(
        ctx: Any, entries: Tensor | None, block: Tensor, pattern: SparsityPattern, resolvent: Resolvent, shift: int
    ) -> Tensor:
        """Solve for the [n, C] `block`. `entries` on `pattern` carry the gradient of the matrix of `resolvent`."""
        solution = resolvent.get_inverse(shift)(block)
        ctx.pattern = pattern
        ctx.resolvent = resolvent
        ctx.shift = shift
        ctx.save_for_backward(solution)
        return solution

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_unbatched_gradient(grad)
        (solution,) = ctx.saved_tensors
        grad_entries = None
        with torch.no_grad():
            adjoint = ctx.resolvent.get_inverse(ctx.shift)(grad)
            if ctx.needs_input_grad[0]:
                grad_entries = -ctx.pattern.sample_product(adjoint, solution)
        if grad_entries is not None:
            grad_entries = forbid_higher_derivatives(grad_entries, grad, solution)
        return grad_entries, forbid_higher_derivatives(adjoint, grad, solution), None, None, None
