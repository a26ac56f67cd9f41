"""The smallest eigenpairs of S, by thick-restart block Lanczos on a filter: a function of S that makes them largest.

The filter is a Chebyshev polynomial in S, which needs only sparse products, or one of degree 1 or 2 in the shifted
inverse, which needs a factorisation but is insensitive to the width of the spectrum. The cheapest is used.

A block of w vectors finds w copies of a repeated eigenvalue. If it does find that many, the pairs so far are locked,
and the iteration goes on in their orthogonal complement from a new block of twice the width.

Where the hints do not locate the last requested eigenvalue, stochastic Lanczos quadrature does (Ubaru, Chen and Saad,
2017). For a random unit vector z, zᵀ f(S) z estimates the mean of f over the spectrum. Lanczos steps from z give the
Gauss rule of that measure, whose nodes cluster at the ends of the spectrum.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import scipy
import torch
from torch import Tensor

from .._util.memory import check_memory
from .._util.progress import report_progress, suppress_progress
from .._util.tensors import (
    FIXED_SEED,
    GPU_BLOCK_ELEMENTS,
    allocate_empty,
    draw_fixed_random,
    find_nonzero,
    is_host_device,
    make_identity,
    to_numpy,
)
from . import cost_model
from .chebyshev import build_product_step, iterate_recurrence
from .cholesky import LinearMap, Resolvent, prepare_inverses
from .dense_eigh import compute_whitening, eigh, eigh_descending
from .matrix import SymmetricMatrix
from .sparse import multiply_sparse

# The residual of a pair under the filter, relative to its filtered eigenvalue, by the dtype of the basis.
RESIDUAL_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-8}
FILTER_LOG_GAIN = 6.0  # the polynomial is cosh of this at zero: more would lose the last pairs in float32 rounding
CUTOFF_MARGIN = 1.25  # it is at most 1 above this multiple of the last eigenvalue, which is only an estimate
MIN_POLYNOMIAL_VALUE = 1.2  # an eigenvalue that it maps below this is not separated from those above that cutoff
RELATIVE_SHIFT = 1 / 20  # of the inverse, as a fraction of the last eigenvalue: less adds range and gains nothing
# The filter hardly separates the first pairs, so its rounding mixes them. They dominate long times, so this many get a
# Rayleigh-Ritz step in float64.
RAYLEIGH_RITZ_PAIR_COUNT = 24
MIN_RELATIVE_EIGENVALUE = 1e-14  # a smaller fraction of λ_max is float64 rounding
MAX_FILTER_ATTEMPTS = 24  # far more than any matrix was seen to need
MAX_RESTARTS = 200  # likewise
# A Gram matrix in float64 resolves a float32 block of any condition at once. A float64 block gains 6 digits in a pass.
ORTHONORMALISATION_PASSES = {torch.float32: 2, torch.float64: 4}
GRAM_SHIFT = 1e-13  # relative to the diagonal: it exceeds the rounding, so the Gram matrix stays positive definite
MIN_SQUARED_NORM = 1e-60  # of a column, so that one that cancels exactly has a finite scale in float32
MIN_REMAINING_FRACTION = 1e-2  # of a column's squared norm, above which a pass loses at most a digit
MAX_FLOAT32_CONDITION = 1e5  # of a shifted matrix whose float32 Cholesky factor is accurate enough for a filter
MAX_WIDTH = 64  # of a block that seeks further copies: a wider one would make the projected matrix the main cost
CLUSTER_TOLERANCE = 2e-4  # relatively closer Ritz values count as copies: two float32 residuals could separate them

QUADRATURE_PROBE_COUNT = 4
MIN_QUADRATURE_STEPS = 32
MAX_QUADRATURE_STEPS = 2048
QUADRATURE_STEP_RATIO = 1.4  # between the step counts of successive rules
QUADRATURE_CONVERGED_RATIO = 0.9  # an unresolved node falls by half from one rule to the next
QUADRATURE_RESOLUTION = 1e-6  # of λ_max: neither the most steps nor float32 resolve a smaller eigenvalue
RITZ_BOUND_STEPS = 128  # resolve the smallest eigenvalue to about a thousandth of the spectrum's range


@dataclass(frozen=True)
class _Filter:
    """A decreasing function of S. It is suitable if it maps the last requested eigenvalue between its two bounds."""

    apply: LinearMap
    min_value: float  # below this, eigenvalues are not separated
    max_value: float  # above this, convergence is needlessly slow
    solve_count: int  # of the filter whose convergence it shares, in `cost_model.estimate_lanczos_blocks`


def run_block_lanczos(resolvent: Resolvent, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the k smallest eigenvalues [k] in float64, and orthonormal eigenvectors [k, n] computed in `dtype`.

    For a stack the shapes are [B, k] and [B, k, s]. Its blocks share one filter and advance together, and a block for
    which that filter proves unsuitable is solved again alone.
    """
    matrix = resolvent.matrix
    width = cost_model.choose_lanczos_width(matrix, k)
    last_value = matrix.hints.estimate_eigenvalue(k + width)
    if not (matrix.hints.is_reliable or _uses_inverse_filter(matrix, k)):
        # The inverse tolerates a poor estimate, but a polynomial does not.
        last_value = _estimate_eigenvalue_by_quadrature(matrix, k + width)
    if matrix.block_sizes is not None:
        return _solve_stack(resolvent, k, width, last_value, dtype)

    locked = matrix.values.new_empty(0, matrix.size, dtype=dtype)
    spectral_filter = _build_filter(resolvent, k, width, last_value, dtype)
    unsuitable_count = 0
    while unsuitable_count < MAX_FILTER_ATTEMPTS:
        remaining_count = k - len(locked)
        values, vectors, final_count = _compute_ritz_pairs(matrix, spectral_filter, remaining_count, width, locked)
        if final_count == k:
            return values, vectors
        if final_count == remaining_count:
            return _merge_pairs(matrix, torch.cat([locked, vectors]))
        if final_count:
            locked = torch.cat([locked, vectors[:final_count]])
            width = min(2 * width, MAX_WIDTH)
        else:  # the estimate was far off; the last Rayleigh quotient is an upper bound
            last_value = max(min(float(values[-1]), 4 * last_value), MIN_RELATIVE_EIGENVALUE * matrix.max_eigenvalue)
            del spectral_filter  # it may hold a copy of the matrix, or a factor
            spectral_filter = _build_filter(resolvent, k, width, last_value, dtype)
            unsuitable_count += 1
    raise RuntimeError(f"the eigensolver did not converge for k={k} with {MAX_FILTER_ATTEMPTS} filters: try another k")


def _solve_stack(
    resolvent: Resolvent, k: int, width: int, last_value: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return k pairs of each block of a stack, as [B, k] and [B, k, s], under one filter or else alone."""
    matrix = resolvent.matrix
    size = matrix.size // matrix.block_count
    locked = matrix.values.new_empty(matrix.block_count, 0, size, dtype=dtype)
    spectral_filter = _build_filter(resolvent, k, width, last_value, dtype)
    values, vectors, final_counts = _compute_ritz_pairs(matrix, spectral_filter, k, width, locked)
    del spectral_filter
    for block in find_nonzero(final_counts < k).tolist():
        rows = block * size + find_nonzero(matrix.row_mask[block])
        with suppress_progress():
            pairs = run_block_lanczos(Resolvent(matrix.extract_submatrix(rows)), k, dtype)
        values[block], vectors[block, :, : len(rows)] = pairs
    return values, vectors


def _merge_pairs(matrix: SymmetricMatrix, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [k] ascending eigenvalues and the [k, n] eigenvectors within the span of `vectors`."""
    operator = matrix.build_affine(1, 0, torch.float64)
    return _sort_pairs(operator, _solve_rayleigh_ritz(operator, vectors).to(vectors).contiguous())


def _count_final_pairs(ritz_values: Tensor, is_converged: Tensor, width: int) -> Tensor:
    """Return how many of the [..., k] descending `ritz_values` are known to be the largest of the filter, or zero.

    A Krylov space holds at most `width` copies of an eigenvalue, unless rounding adds some. If a converged cluster has
    that many, others may be missing, so the count ends with it. Otherwise it is k, once all have converged.
    """
    k = ritz_values.shape[-1]
    converged_counts = is_converged.long().cummin(-1)[0].sum(-1, keepdim=True)
    ascending = -ritz_values.contiguous()
    cluster_ends = torch.searchsorted(ascending, ascending + CLUSTER_TOLERANCE * ascending.abs(), right=True)
    cluster_ends = cluster_ends.minimum(converged_counts)
    is_full = cluster_ends - torch.arange(k, device=ritz_values.device) >= width
    counts = torch.where(is_full, cluster_ends, k).amin(-1)
    return counts * (counts <= converged_counts[..., 0])


def _choose_filter_degree(matrix: SymmetricMatrix, last_value: float) -> int:
    """Return the least m with T_m(x) ≥ cosh(FILTER_LOG_GAIN), for the image x of 0 under [cutoff, λ_max] -> [1, -1]."""
    cutoff = min(CUTOFF_MARGIN * last_value, matrix.max_eigenvalue / 2)
    return math.ceil(FILTER_LOG_GAIN / (2 * math.atanh(math.sqrt(cutoff / matrix.max_eigenvalue))))


def _uses_inverse_filter(matrix: SymmetricMatrix, k: int) -> bool:
    """Return whether the filter for k pairs is the inverse, if they lie where the hints expect them."""
    width = cost_model.choose_lanczos_width(matrix, k)
    degree = _choose_filter_degree(matrix, matrix.hints.estimate_eigenvalue(k + width))
    return cost_model.choose_filter_solves(matrix, k, width, degree) == 1


def _build_filter(resolvent: Resolvent, k: int, width: int, last_value: float, dtype: torch.dtype) -> _Filter:
    """Return the cheapest filter for a k-th eigenvalue near `last_value`."""
    matrix = resolvent.matrix
    degree = _choose_filter_degree(matrix, last_value)
    solve_count = cost_model.choose_filter_solves(matrix, k, width, degree)
    if solve_count == 1:
        max_value = RELATIVE_SHIFT / (RELATIVE_SHIFT + 1 / 8)  # the filter at an eighth of `last_value`
        shift = RELATIVE_SHIFT * last_value
        prepare_inverses([(resolvent, shift)], int(width * cost_model.estimate_lanczos_blocks(k, width, solve_count)))
        return _Filter(_build_inverse(resolvent, shift, dtype), 0, max_value, solve_count)
    cutoff = CUTOFF_MARGIN * last_value
    if cutoff > matrix.max_eigenvalue / 2:  # the spectrum is so narrow that 2 - S / λ_max suffices
        reflected = matrix.build_affine(-1 / matrix.max_eigenvalue, 2, dtype)
        return _Filter(partial(multiply_sparse, reflected), 0, 1.9, solve_count=1)
    if solve_count == 2:
        return _build_quadratic_filter(resolvent, last_value, dtype)
    step = build_product_step(matrix, cutoff, matrix.max_eigenvalue, dtype)

    def apply_polynomial(block: Tensor) -> Tensor:
        return deque(iterate_recurrence(step, block, degree + 1), maxlen=1).pop()

    log_gain = 2 * degree * math.atanh(math.sqrt(cutoff / matrix.max_eigenvalue))
    max_value = math.cosh(log_gain * math.sqrt(1 - 1 / (2 * CUTOFF_MARGIN)))  # the filter at half of `last_value`
    return _Filter(apply_polynomial, MIN_POLYNOMIAL_VALUE, max_value, solve_count)


def _build_quadratic_filter(resolvent: Resolvent, last_value: float, dtype: torch.dtype) -> _Filter:
    """Return T_2(2Y - 1) = 1 - 8Y (1 - Y), for the multiple Y of a shifted inverse that is 1 at the cutoff."""
    cutoff = CUTOFF_MARGIN * last_value
    shift = 2 * cutoff / (math.cosh(FILTER_LOG_GAIN / 2) - 1)
    inverse = _build_inverse(resolvent, shift, dtype)
    scale = 1 + cutoff / shift

    def apply_quadratic(block: Tensor) -> Tensor:
        return block.sub(inverse(block.sub(inverse(block), alpha=scale)), alpha=8 * scale)

    inverse_at_half = (cutoff + shift) / (last_value / 2 + shift)  # Y at half of `last_value`
    return _Filter(apply_quadratic, MIN_POLYNOMIAL_VALUE, 1 - 8 * inverse_at_half * (1 - inverse_at_half), 2)


def _build_inverse(resolvent: Resolvent, shift: float, dtype: torch.dtype) -> LinearMap:
    """Return the map x -> shift · (S + shift)⁻¹ x for blocks of `dtype`. A filter needs it only to their rounding."""
    matrix = resolvent.matrix
    if not cost_model.prefers_dense_inverse(matrix):
        return resolvent.get_inverse(shift)
    factor_dtype = dtype if matrix.max_eigenvalue < MAX_FLOAT32_CONDITION * shift else torch.float64
    dense = matrix.build_affine(1 / shift, 1, factor_dtype).to_dense()
    lower = torch.linalg.cholesky_ex(dense)[0]
    inverse = torch.linalg.solve_triangular(lower, make_identity(matrix.size, lower), upper=False).to(dtype)
    return lambda block: inverse.T @ (inverse @ block)


def _project_out_(block: Tensor, basis: Tensor) -> Tensor:
    """Subtract from a [..., s, w] `block` its projection onto the rows of `basis`. Return the [..., m, w] overlap."""
    overlap = block.mT @ basis.mT  # transposed, since a float64 product with a narrow result runs at half the speed
    block.sub_((overlap @ basis).mT)
    return overlap.mT


def _orthonormalise_block(block: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return an orthonormal V and R such that V R is the part of `block` orthogonal to the rows of `basis`.

    Each pass is a projection and a shifted Cholesky QR (Fukaya et al., 2020). A direction that lies within `basis`
    leaves only rounding noise, which the further passes make a new random direction. A CPU stops after a pass that
    cancelled little, which a GPU could not tell without a synchronisation. `block` is overwritten.
    """
    identity = torch.eye(block.shape[-1], dtype=torch.float64, device=block.device)
    factors = []
    for _ in range(ORTHONORMALISATION_PASSES[block.dtype]):
        overlap = _project_out_(block, basis)
        wide_block = block.double()
        gram = wide_block.mT @ wide_block
        diagonal = gram.diagonal(0, -2, -1).mul_(1 + GRAM_SHIFT).clamp_(min=MIN_SQUARED_NORM)
        upper = torch.linalg.cholesky_ex(gram, upper=True)[0]
        block = block @ torch.linalg.solve_triangular(upper, identity, upper=True).to(block)
        factors.append(upper)
        if is_host_device(block.device):
            squared_norms = diagonal + overlap.square().sum(-2)
            if (upper.diagonal(0, -2, -1).square() > MIN_REMAINING_FRACTION * squared_norms).all():
                break
    return block, reduce(torch.matmul, reversed(factors))


def _compute_ritz_pairs(
    matrix: SymmetricMatrix, spectral_filter: _Filter, k: int, width: int, locked: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return k values and vectors from the Krylov space of the filter F, and `_count_final_pairs` of them.

    The space is orthogonal to the [m, n] `locked` vectors, and has their dtype. The rows of `basis` are Q, and
    `projected` holds the lower half of Q F Qᵀ. A full basis is cut back to its best Ritz vectors (a thick restart),
    unless the filter is unsuitable. For a stack, all have a leading block axis.
    """
    device, dtype = matrix.device, locked.dtype
    locked_count = locked.shape[-2]
    batch_shape = () if matrix.block_sizes is None else (matrix.block_count,)
    size = matrix.size // matrix.block_count
    min_size = size if matrix.block_sizes is None else int(matrix.block_sizes.min())
    expected_count = cost_model.estimate_lanczos_blocks(k, width, spectral_filter.solve_count) * width
    capacity = min(min_size - locked_count - width, int(2 * expected_count) + 8 * width) // width * width
    required_bytes = 4 * matrix.size * (1.3 * expected_count + k + locked_count)
    check_memory(f"{k} eigenpairs of {matrix.size} points", required_bytes, device, "ask for fewer")
    # A positive `min_value` bounds the range of the requested values, so that `dtype` resolves them.
    projected_dtype = dtype if spectral_filter.min_value else torch.float64
    all_vectors = allocate_empty(matrix.values, *batch_shape, locked_count + capacity, size, dtype=dtype)
    all_vectors[..., :locked_count, :] = locked
    basis = all_vectors[..., locked_count:, :]
    projected = torch.zeros(*batch_shape, capacity + width, capacity + width, dtype=projected_dtype, device=device)

    def apply_filter(block: Tensor) -> Tensor:
        return spectral_filter.apply(block.view(-1, width)).view(block.shape)

    generator = torch.Generator(device).manual_seed(FIXED_SEED + locked_count)
    noise = torch.randn(size, width, generator=generator, dtype=dtype, device=device)
    block, _ = _orthonormalise_block(apply_filter(noise * matrix.row_mask.view(*batch_shape, size, 1)), locked)
    identity = make_identity(width, block)
    count = restart_count = 0
    next_check = max(k, cost_model.choose_first_convergence_check(size, expected_count))
    while True:
        count += width
        newest = slice(count - width, count)
        last_two = slice(max(0, count - 2 * width), count)
        basis[..., newest, :] = identity @ block.mT  # a product transposes faster than a copy does
        block = apply_filter(block)
        projected[..., newest, newest] = _project_out_(block, basis[..., last_two, :])[..., -width:, :]
        block, coupling = _orthonormalise_block(block, all_vectors[..., : locked_count + count, :])
        projected[..., count : count + width, newest] = coupling
        report_progress(width / expected_count)
        if count < min(next_check, capacity):
            continue

        ritz_values, ritz_vectors = eigh_descending(projected[..., :count, :count], k, dtype)
        residuals = coupling.to(projected_dtype) @ ritz_vectors[..., newest, :]
        requested = ritz_values[..., :k]
        is_inexact = residuals[..., :k].norm(dim=-2) > RESIDUAL_TOLERANCE[dtype] * requested
        is_converged = ~is_inexact & (requested > spectral_filter.min_value)
        final_counts = _count_final_pairs(requested, is_converged, width)
        is_full = count == capacity
        is_too_low = (requested[..., -1] <= spectral_filter.min_value) & (count > expected_count)
        is_slow = (2 * is_converged.sum(-1) < k) & (count > expected_count) | is_full
        is_too_high = ((requested[..., -1] > spectral_filter.max_value) & is_slow) | (restart_count == MAX_RESTARTS)
        is_finished = (final_counts > 0) | is_too_low | is_too_high
        pending_count = int(((~is_converged).sum(-1) * ~is_finished).max())
        if pending_count == 0:
            break
        if is_full:
            count = (k + capacity) // (2 * width) * width
            basis[..., :count, :] = ritz_vectors[..., :count].mT.to(dtype) @ basis
            projected.zero_().diagonal(0, -2, -1)[..., :count] = ritz_values[..., :count]
            projected[..., count : count + width, :count] = residuals[..., :count]
            restart_count += 1
        next_check = count + 0.7 * pending_count

    vectors = ritz_vectors[..., :k].mT.to(dtype) @ basis[..., :count, :]
    operator = matrix.build_affine(1, 0, torch.float64)
    leading = slice(RAYLEIGH_RITZ_PAIR_COUNT)
    vectors[..., leading, :] = _solve_rayleigh_ritz(operator, vectors[..., leading, :])
    return *_sort_pairs(operator, vectors), final_counts


def _sort_pairs(operator: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending Rayleigh quotients [..., k] of the [..., k, s] `vectors`, and the vectors in that order."""
    values, order = _compute_rayleigh_quotients(operator, vectors).sort()
    if not (order.diff() == 1).all():
        vectors = vectors.take_along_dim(order[..., None], -2)
    return values, vectors


def _multiply_rows(operator: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return [..., k, s] `rows` as float64 columns [..., s, k], and the CSR `operator` times those."""
    block = rows.mT.to(torch.float64, memory_format=torch.contiguous_format)
    return block, multiply_sparse(operator, block.flatten(0, -2)).view(block.shape)


def _solve_rayleigh_ritz(operator: Tensor, vectors: Tensor) -> Tensor:
    """Return orthonormal float64 rows that span the [..., k, s] `vectors` and diagonalise `operator` there."""
    block, image = _multiply_rows(operator, vectors)
    whitening = compute_whitening(block.mT @ block)
    _, rotation = eigh(whitening.mT @ (block.mT @ image) @ whitening)
    return (block @ (whitening @ rotation)).mT


def _compute_rayleigh_quotients(operator: Tensor, vectors: Tensor) -> Tensor:
    """Return vᵀ S v / vᵀ v in float64 for each row v of the [..., k, s] `vectors`."""
    quotients = []
    row_count = 8 if is_host_device(vectors.device) else max(64, GPU_BLOCK_ELEMENTS // len(operator))
    for rows in vectors.split(row_count, -2):
        block, image = _multiply_rows(operator, rows)
        quotients.append((block * image).sum(-2) / block.square().sum(-2))
    return torch.cat(quotients, -1)


def _iterate_gauss_rules(matrix: Tensor, probe_count: int) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Yield each probe's ascending nodes and their weights for a CSR `matrix`, after ever more Lanczos steps."""
    current = draw_fixed_random(len(matrix), probe_count, device=matrix.device, normal=True).to(matrix.dtype)
    current /= current.norm(dim=0)
    previous = torch.zeros_like(current)
    diagonal = []
    off_diagonal = [torch.zeros_like(current[0])]
    next_step: float = MIN_QUADRATURE_STEPS
    for step in range(1, MAX_QUADRATURE_STEPS + 1):
        following = multiply_sparse(matrix, current, previous.mul_(off_diagonal[-1]))
        diagonal.append((following.T @ current).diagonal())  # a matrix product needs no [n, probes] temporary
        following.addcmul_(current, diagonal[-1], value=-1)
        off_diagonal.append((following.T @ following).diagonal().sqrt())
        previous, current = current, following.div_(off_diagonal[-1].clamp(min=torch.finfo(matrix.dtype).tiny ** 0.5))
        if step >= next_step:
            next_step *= QUADRATURE_STEP_RATIO
            tridiagonals = zip(*(to_numpy(torch.stack(band, 1).double()) for band in (diagonal, off_diagonal[1:-1])))
            pairs = (scipy.linalg.eigh_tridiagonal(*bands, lapack_driver="stev") for bands in tridiagonals)
            yield [(nodes, vectors[0] ** 2) for nodes, vectors in pairs]


def _estimate_eigenvalue_by_quadrature(matrix: SymmetricMatrix, k: int) -> float:
    """Return an estimate of the k-th smallest eigenvalue. The underlying count is off by about sqrt(k / 2)."""
    estimate = math.inf
    for rules in _iterate_gauss_rules(
        matrix.build_affine(1 / matrix.max_eigenvalue, 0, torch.float32), QUADRATURE_PROBE_COUNT
    ):
        quantiles = [nodes[np.count_nonzero(weights.cumsum()[:-1] < k / matrix.size)] for nodes, weights in rules]
        previous, estimate = estimate, float(np.mean(quantiles))
        if estimate > QUADRATURE_CONVERGED_RATIO * previous:
            break
    return max(estimate, QUADRATURE_RESOLUTION) * matrix.max_eigenvalue


def compute_min_ritz_value(matrix: Tensor) -> float:
    """Return an upper bound on the smallest eigenvalue of a symmetric CSR `matrix`, within about 1e-3 of its range."""
    node_sets = (rules[0][0] for rules in _iterate_gauss_rules(matrix, 1))
    ritz_values = next(nodes for nodes in node_sets if len(nodes) >= RITZ_BOUND_STEPS)
    # Each Lanczos step can move the Ritz values beyond the spectrum by a rounding error of the matrix's norm.
    rounding_error = len(ritz_values) * torch.finfo(matrix.dtype).eps * abs(ritz_values).max()
    return float(ritz_values[0] + rounding_error)
