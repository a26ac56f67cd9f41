"""The action of exp(-tS) on a block of vectors, as a Chebyshev series in S or in its shifted inverse.

The series in S needs about sqrt(t · λ_max) cheap products. The series in the inverse needs one factorisation and a
few dozen solves, however long the time or wide the spectrum. `ExpmExpansion` builds both, and two callers choose:

- `ExpmAction` takes the best shift for the times of one call, and has gradients by the adjoint recurrence.
- `StackedExpm` serves times that change from call to call. It takes shifts from a fixed grid, whose factorisations are
  cached, and it can exploit a block from which the slow modes have been deflated.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.autograd_guards import check_unbatched_gradient, forbid_higher_derivatives
from .._util.memory import check_memory
from .._util.progress import track_subtask
from .._util.tensors import to_numpy
from .._util.torch_context import use_full_precision
from . import cost_model
from .chebyshev import ChebyshevSeries, ChebyshevStep, accumulate_series, build_product_step, fit_coefficients
from .cholesky import Resolvent
from .matrix import SymmetricMatrix
from .sparse import SparseOperator, SparsityPattern

# Accuracy
INVERSE_NODE_COUNT = 1024  # a series in the inverse is fitted at far more nodes than its few dozen terms
STACKED_INVERSE_NODE_COUNT = 128  # fewer for `StackedExpm`, which fits one series for each block and column
MAX_TIME_TIMES_EIGENVALUE = 1e11  # t · λ_max: at longer times, the rounding of a zero eigenvalue would show

# Cost
MAX_TIME_RATIO = 150  # times that differ by more get separate factorisations, since the series grows with the ratio
OPTIMAL_SHIFT_FACTOR = 0.6  # the shortest series has a shift of about this factor times log(1 / tolerance) / t
SHIFT_GRID_BASE = 4  # the cached shifts are SHIFT_GRID_BASE · SHIFT_GRID_RATIO^j
SHIFT_GRID_RATIO = 16
# Rounding spreads through a long series in S at about 1e-28 of its source, whereas the inverse damps it as exp(-tS)
# does. Where such small entries count, the series in S must be this many times cheaper, which on a surface only a
# harmless, short one is.
SMALL_ENTRY_COST_FACTOR = 32
MIN_SAMPLED_COLUMNS = 64  # the adjoint collects this many columns for each sampled product


@dataclass(frozen=True, eq=False)
class ExpmExpansion:
    """The expansion of exp(-tS) for the eigenvalues λ in [lower, upper], in the variable X = 1 - 2 y.

    Without a `shift`, y = (λ - lower) / (upper - lower). With one, y is (λ - lower) / (λ + shift) over its value at
    `upper`, which may then be infinite. `lower` is positive if the modes below it have been deflated from the block.
    """

    resolvent: Resolvent
    lower: float
    upper: float
    shift: float | None = None

    @property
    def _max_ratio(self) -> float:
        """(λ - lower) / (λ + shift) at `upper`."""
        if self.shift is None or self.upper == math.inf:
            return 1
        return (self.upper - self.lower) / (self.upper + self.shift)

    def fit(self, times: np.ndarray, errors: np.ndarray | float, orders: range, node_count: int) -> np.ndarray:
        """Return the [orders, T, terms] coefficients of (-S)^m exp(-tS), for [T] `times` and each m in `orders`.

        t^m times each is within `errors`, a scalar or [T], in the operator norm. A derivative has a series of its own
        because a product with S would magnify the error by t · λ_max.
        """
        width = self.upper - self.lower if self.shift is None else self.lower + self.shift
        powers = np.array(orders)[:, None, None]
        tolerance = float(np.max(errors))
        time_scales = times[:, None] + 1 / max(self.resolvent.matrix.max_eigenvalue, 2 * self.lower)
        weights = time_scales**powers * (tolerance / np.reshape(errors, (-1, 1)))

        def evaluate_weighted(y: np.ndarray) -> np.ndarray:
            ratio = y * self._max_ratio
            denominator = 1 if self.shift is None else 1 - ratio
            eigenvalues = self.lower + width * ratio / denominator
            exponents = -times[:, None] * width * ratio / denominator - times[:, None] * self.lower
            return ((-eigenvalues) ** powers * np.exp(exponents) * weights).reshape(-1, len(y))

        coefficients = fit_coefficients(evaluate_weighted, node_count, tolerance)
        return coefficients.reshape(len(orders), len(times), -1) / weights

    def build_step(self, dtype: torch.dtype) -> ChebyshevStep:
        """Return the step of the recurrence in X. With a shift, it uses R = shift / (λ + shift) from the resolvent."""
        if self.shift is None:
            return build_product_step(self.resolvent.matrix, self.lower, self.upper, dtype)
        inverse = self.resolvent.get_inverse(self.shift)
        gain = 4 * (1 + self.lower / self.shift) / self._max_ratio
        offset = 2 - 4 / self._max_ratio
        return lambda previous, current: inverse(current).mul_(gain).add_(current, alpha=offset).sub_(previous)


def _count_product_nodes(expected_term_count: float) -> int:
    """Return the number of nodes at which a series in S is fitted: safely more than its terms."""
    return 32 + 2 * math.ceil(expected_term_count)


def _build_expansion(resolvent: Resolvent, shift: float | None) -> ExpmExpansion:
    """Return the expansion for the whole spectrum."""
    return ExpmExpansion(resolvent, 0, resolvent.matrix.max_eigenvalue if shift is None else math.inf, shift)


def prefers_products(
    matrix: SymmetricMatrix,
    times: np.ndarray,
    column_count: int,
    tolerance: float,
    dtype: torch.dtype,
    stores_terms: bool = False,
    needs_small_entries: bool = False,
) -> bool:
    """Return whether the series in S is cheaper for the ascending `times` within MAX_TIME_RATIO of the longest."""
    if times[-1] == 0:
        return True
    group = times[times * MAX_TIME_RATIO >= times[-1]]
    product_count = math.sqrt(times[-1] * matrix.max_eigenvalue * math.log(1 / tolerance))
    solve_count = 1.1 * math.log(1 / tolerance) * (group[-1] / group[0]) ** 0.17  # an empirical fit
    product_cost = product_count * cost_model.estimate_term_cost(matrix, dtype, stores_terms)
    if needs_small_entries:
        product_cost *= SMALL_ENTRY_COST_FACTOR
    return product_cost <= cost_model.estimate_solve_cost(matrix, solve_count, column_count)


def build_inverse_series(resolvent: Resolvent, times: np.ndarray, tolerance: float) -> ChebyshevSeries:
    """Return the series of exp(-tS) in the shifted inverse, for ascending positive `times`."""
    shift = OPTIMAL_SHIFT_FACTOR * math.log(1 / tolerance) / math.sqrt(times[0] * times[-1])
    expansion = _build_expansion(resolvent, shift)
    coefficients = expansion.fit(times, tolerance, range(1), INVERSE_NODE_COUNT)[0]
    return ChebyshevSeries(np.arange(len(times)), coefficients, expansion.build_step(torch.float64), shift)


def _plan_series(
    resolvent: Resolvent,
    times: np.ndarray,
    block: Tensor,
    tolerance: float,
    stores_terms: bool,
    needs_small_entries: bool,
) -> Iterator[ChebyshevSeries]:
    """Yield series that together give exp(-tS) at all `times`, each within `tolerance` in the operator norm.

    A caller that `stores_terms` for a gradient pays for each term, which favours the short series in the inverse.
    """
    matrix = resolvent.matrix
    column_count, dtype = block.shape[1], block.dtype
    remaining = np.argsort(times)
    while len(remaining):
        max_time = times[remaining[-1]]
        if prefers_products(
            matrix, times[remaining], column_count, tolerance, dtype, stores_terms, needs_small_entries
        ):
            expansion = _build_expansion(resolvent, None)
            node_count = _count_product_nodes(math.sqrt(max_time * matrix.max_eigenvalue * math.log(1 / tolerance)))
            coefficients = expansion.fit(times[remaining], tolerance, range(1), node_count)[0]
            yield ChebyshevSeries(remaining.copy(), coefficients, expansion.build_step(dtype))
            return
        group = remaining[times[remaining] * MAX_TIME_RATIO >= max_time]
        yield replace(build_inverse_series(resolvent, times[group], tolerance), time_indices=group)
        remaining = remaining[: -len(group)]


class ExpmAction(torch.autograd.Function):
    """exp(-tS) `block`, from [n, C] to [T, n, C], or if `paired`, to [1, n, C] with column c at time c.

    `entries` are those of S on `pattern`, and serve only to receive its gradient. That pattern may have more entries
    than the matrix of `resolvent`, with the value zero. `needs_small_entries` is for a step of `time_stepping`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        entries: Tensor | None,
        block: Tensor,
        times: Tensor,
        pattern: SparsityPattern,
        resolvent: Resolvent,
        tolerance: float,
        paired: bool,
        needs_small_entries: bool = False,
    ) -> Tensor:
        ctx.pattern = pattern
        ctx.resolvent = resolvent
        ctx.tolerance = tolerance
        ctx.paired = paired
        ctx.needs_small_entries = needs_small_entries
        stores_terms = entries is not None
        ctx.series = list(_plan_series(resolvent, to_numpy(times), block, tolerance, stores_terms, needs_small_entries))
        stored_terms = []
        result = block.new_empty(1 if paired else len(times), *block.shape)
        for series in ctx.series:
            indices = torch.as_tensor(series.time_indices, device=block.device)
            columns = block[:, indices] if paired else block
            with track_subtask(len(indices) / len(times)):
                if stores_terms:
                    stored_terms.append(_store_terms(series, columns))
                    coefficients = columns.new_tensor(series.coefficients)
                    diffused = torch.einsum("ck,knc->nc" if paired else "tk,knc->tnc", coefficients, stored_terms[-1])
                else:
                    diffused = series.apply_paired(columns) if paired else series.apply(columns)
            result[(0, slice(None), indices) if paired else indices] = diffused
        saved_block = block if stores_terms or ctx.needs_input_grad[2] else None
        ctx.save_for_backward(entries, saved_block, times, *stored_terms)
        return result

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        entries, block, times, *stored_terms = ctx.saved_tensors
        needs_adjoint = any(ctx.needs_input_grad[:2])
        grad_entries = grad_block = grad_times = None
        if torch.is_grad_enabled():
            check_unbatched_gradient(grad)
            if stored_terms and needs_adjoint:
                with torch.no_grad():
                    grad_entries = _compute_adjoint_gradients(ctx, grad, stored_terms)[0]
            if grad_entries is not None:
                grad_entries = forbid_higher_derivatives(grad_entries, entries, block, times, grad)
            grad_block, grad_times = _compute_differentiable_gradients(ctx, grad, entries, block, times)
        else:
            if needs_adjoint:
                check_unbatched_gradient(grad)
                grad_entries, grad_block = _compute_adjoint_gradients(ctx, grad, stored_terms)
            if ctx.needs_input_grad[2]:
                grad_times = _compute_time_gradient(ctx, grad, block, times)
        return grad_entries, grad_block, grad_times, None, None, None, None, None


def _store_terms(series: ChebyshevSeries, block: Tensor) -> Tensor:
    """Return all terms of `series` for an [n, C] `block`, as [terms, n, C]."""
    check_memory("the gradient", series.term_count * block.nbytes, block.device, "use fewer sources or channels")
    terms = block.new_empty(series.term_count, *block.shape)
    for slot, term in zip(terms, series.iterate_terms(block)):
        slot.copy_(term)
    return terms


def _compute_adjoint_gradients(ctx: Any, grad: Tensor, stored_terms: list[Tensor]) -> tuple[Tensor | None, Tensor]:
    """Return the gradients of `ExpmAction` in the entries, if terms were stored, and in the block, without a graph."""
    grad_block = grad.new_zeros(grad.shape[1:])
    grad_entries = torch.zeros_like(ctx.pattern.rows, dtype=torch.float64) if stored_terms else None
    for series, terms in zip_longest(ctx.series, stored_terms):
        columns = series.time_indices if ctx.paired else slice(None)
        series_grad = grad[0][:, columns] if ctx.paired else grad[series.time_indices]
        grad_block[:, columns] += _run_clenshaw(
            ctx.resolvent.matrix, ctx.pattern, series, series_grad.contiguous(), terms, grad_entries
        )
    return grad_entries, grad_block


def _compute_time_gradient(ctx: Any, grad: Tensor, block: Tensor, times: Tensor) -> Tensor:
    """Return the [T] gradient of `ExpmAction` in the times, from series of -S exp(-tS), without a graph."""
    grad_times = torch.zeros_like(times)
    for series in ctx.series:
        expansion = _build_expansion(ctx.resolvent, series.shift)
        node_count = 2 * series.term_count + INVERSE_NODE_COUNT
        coefficients = expansion.fit(to_numpy(times)[series.time_indices], ctx.tolerance, range(1, 2), node_count)[0]
        derivative = replace(series, coefficients=coefficients)
        indices = torch.as_tensor(series.time_indices, device=block.device)
        if ctx.paired:
            sums = (grad[0][:, indices] * derivative.apply_paired(block[:, indices])).sum(0)
        else:
            sums = (grad[indices] * derivative.apply(block)).sum((1, 2))
        grad_times[indices] = sums.to(grad_times)
    return grad_times


def _compute_differentiable_gradients(
    ctx: Any, grad: Tensor, entries: Tensor | None, block: Tensor, times: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `ExpmAction` in the block and the times, as exponentials that have gradients too.

    The one in t is -(exp(-tS/2) grad)ᵀ S exp(-tS/2) block. Each further derivative then puts its S beside an
    exponential of its own, whereas a power of S would magnify the error of one series.
    """
    time_count, _, column_count = grad.shape
    column_times = times if ctx.paired else times.repeat_interleave(column_count)

    def diffuse_blocks(blocks: Tensor, time_fraction: float) -> Tensor:
        """Map [T, n, C] `blocks` to [n, T · C], each column after `time_fraction` of its time."""
        columns = blocks.transpose(0, 1).flatten(1)
        options = ctx.pattern, ctx.resolvent, ctx.tolerance, True, ctx.needs_small_entries
        return ExpmAction.apply(entries, columns, time_fraction * column_times, *options)[0]

    grad_block = grad_times = None
    if ctx.needs_input_grad[1]:
        grad_block = diffuse_blocks(grad, 1).unflatten(1, (time_count, column_count)).sum(1)
    if ctx.needs_input_grad[2]:
        negated = ctx.resolvent.matrix.build_affine(-1, 0, grad.dtype)
        rates = SparseOperator(negated).multiply(diffuse_blocks(block.expand_as(grad), 0.5))
        column_sums = (diffuse_blocks(grad, 0.5) * rates).sum(0, dtype=torch.float64)
        grad_times = forbid_higher_derivatives(column_sums.view(len(times), -1).sum(1), entries)
    return grad_block, grad_times


def _run_clenshaw(
    matrix: SymmetricMatrix,
    pattern: SparsityPattern,
    series: ChebyshevSeries,
    grad: Tensor,
    terms: Tensor | None,
    grad_entries: Tensor | None,
) -> Tensor:
    """Return the [n, C] gradient in the block, by the adjoint recurrence b_k = Σ_t c_tk grad_t + 2 X b_{k+1} - b_{k+2}.

    `grad` is [T, n, C], or [n, T] if each column has its own time. Given the stored `terms`, this also converts the
    gradient in X, Σ_k 2 b_{k+1} T_kᵀ, to one in S, and adds it to `grad_entries`. For the series in the inverse R,
    dX = -2 R dS R / shift, and R times each term follows from the recurrence itself.
    """
    coefficients = grad.new_tensor(series.coefficients.T.copy())

    def weight_gradient(k: int) -> Tensor:
        return coefficients[k] * grad if grad.ndim == 2 else torch.tensordot(coefficients[k], grad, 1)

    current = weight_gradient(-1)
    following = torch.zeros_like(current)
    left_factors, right_factors = [], []
    for k in range(len(coefficients) - 2, -1, -1):
        doubled = series.step(torch.zeros_like(current), current)
        if terms is not None and grad_entries is not None:
            if series.shift is None:
                left, right = current, terms[k]
            else:
                left = (doubled + 2 * current) / 4
                right = (terms[k + 1] + terms[abs(k - 1)] + 2 * terms[k]) / 4
            left_factors.append(left * (-(4 if k else 2) / (series.shift or matrix.max_eigenvalue)))
            right_factors.append(right)
            if k == 0 or len(left_factors) * grad.shape[-1] >= MIN_SAMPLED_COLUMNS:
                grad_entries += pattern.sample_product(torch.cat(left_factors, 1), torch.cat(right_factors, 1))
                left_factors, right_factors = [], []
        following, current = current, (doubled if k else doubled / 2) - following + weight_gradient(k)
    return current


class StackedExpm:
    """exp(-tS) on [B, s, C] blocks of a stack, with a time for each block and column, and without gradient.

    `min_eigenvalue` is 1 if the modes below 1 have been deflated from the blocks, and 0 otherwise. After deflation,
    only short times leave anything of a block.
    """

    def __init__(self, matrix: SymmetricMatrix, min_eigenvalue: float, dtype: torch.dtype) -> None:
        self.resolvent = Resolvent(matrix, reuse_dtype=dtype)
        self.dtype = dtype
        self.min_eigenvalue = min_eigenvalue
        self.max_eigenvalue = max(matrix.max_eigenvalue, 2 * min_eigenvalue)

    def is_significant(self, times: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return whether more than the allowed `errors` can remain of a block after each of the `times`."""
        return np.exp(-times * self.min_eigenvalue) > errors

    def apply(self, block: Tensor, times: np.ndarray, errors: np.ndarray, orders: range) -> Tensor:
        """Return the derivatives (-S)^m exp(-tS) `block` as [orders, B, s, C], for [B, C] `times` and m in `orders`.

        t^m times each is within the [B, C] `errors` in the operator norm.
        """
        times = times.clip(max=MAX_TIME_TIMES_EIGENVALUE / self.max_eigenvalue)
        result = block.new_zeros(len(orders), *block.shape)
        for shift, mask in self._assign_shifts(times, errors):
            expansion = self._build_expansion(shift)
            if shift is None:
                exponents = -times[mask] * (self.max_eigenvalue - self.min_eigenvalue) * np.log(errors[mask])
                node_count = _count_product_nodes(math.sqrt(exponents.max()))
                step = self._product_step
            else:
                node_count = STACKED_INVERSE_NODE_COUNT
                step = expansion.build_step(self.dtype)
            fitted = expansion.fit(times[mask], errors[mask], orders, node_count)

            # Sum over the columns in which any block takes this shift. The other blocks get zero coefficients.
            columns = np.flatnonzero(mask.any(0))
            table = np.zeros((fitted.shape[2], len(orders), len(mask), len(columns)))
            table[:, :, mask[:, columns]] = fitted.transpose(2, 0, 1)
            coefficients = block.new_tensor(table[:, :, :, None])
            if len(columns) == block.shape[2]:
                accumulate_series(result, step, block, coefficients)
            else:
                indices = torch.as_tensor(columns, device=block.device)
                subset = block.index_select(2, indices)
                total = subset.new_zeros(len(orders), *subset.shape)
                result.index_add_(3, indices, accumulate_series(total, step, subset, coefficients))
        return result

    def _assign_shifts(self, times: np.ndarray, errors: np.ndarray) -> Iterator[tuple[float | None, np.ndarray]]:
        """Yield each shift that is needed, or None for the series in S, and the [B, C] mask of its `times`."""
        log_accuracy = (-np.log(errors.clip(min=1e-300)) - times * self.min_eigenvalue).clip(min=1)
        product_counts = np.sqrt(times * self.max_eigenvalue * log_accuracy)
        typical_log_accuracy = -math.log(cost_model.TYPICAL_TOLERANCE[self.dtype])
        solve_count = 1.3 * typical_log_accuracy  # an empirical fit
        solve_cost = cost_model.estimate_amortised_solve_cost(self.resolvent.matrix, solve_count, self.dtype)

        ratios = OPTIMAL_SHIFT_FACTOR * typical_log_accuracy / SHIFT_GRID_BASE / times.clip(min=1e-300)
        grid_indices = np.round(np.log(ratios) / math.log(SHIFT_GRID_RATIO))
        if self.min_eigenvalue:
            grid_indices = grid_indices.clip(min=0)
        grid_indices = np.where(product_counts <= solve_cost, np.inf, grid_indices)
        is_significant = self.is_significant(times, errors)
        for index in np.unique(grid_indices[is_significant]).tolist():
            shift = None if index == np.inf else SHIFT_GRID_BASE * SHIFT_GRID_RATIO**index
            yield shift, is_significant & (grid_indices == index)

    def _build_expansion(self, shift: float | None) -> ExpmExpansion:
        return ExpmExpansion(self.resolvent, self.min_eigenvalue, self.max_eigenvalue, shift)

    @cached_property
    def _product_step(self) -> ChebyshevStep:
        return self._build_expansion(None).build_step(self.dtype)
