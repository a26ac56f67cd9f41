"""Gradients of eigenpairs, and of the diagonal of exp(-tS), in the entries of S, by first-order perturbation theory.

To first order, dλ_i = φ_iᵀ dS φ_i and dφ_i = (λ_i - S)⁻¹ dS φ_i, where the inverse acts outside φ_i. Given the
gradient g_i in φ_i, the gradient in S is Σ_i m_i φ_iᵀ for adjoint vectors m_i. Outside the known eigenvectors, m_i is a
deflated solve with S - λ_i. Its component along another known φ_j is

    (g_i·φ_j - g_j·φ_i) / 2 (λ_i - λ_j).

For a loss built from Σ f(λ_i) φ_i φ_iᵀ this is a divided difference of f, which is 0 / 0 where λ_i = λ_j.
`compute_windowed_diagonal` knows f, and substitutes its derivative. For an arbitrary loss, f' cannot be recovered from
the gradients, so `attach_eigenpair_gradient` returns repeated eigenvalues slightly separated. The pairs are then those
of a matrix very near S, and the loss itself takes the difference.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._util.autograd_guards import check_unbatched_gradient, forbid_higher_derivatives
from .._util.tensors import compute_cumsum, find_nonzero, gather_rows, iterate_blocks, scatter_min, stable_argsort
from .._util.torch_context import use_full_precision
from . import cost_model
from .chebyshev import accumulate_series, build_product_step
from .cholesky import LinearMap, Resolvent
from .matrix import NullSpace, SymmetricMatrix
from .sparse import SparsityPattern, multiply_sparse

# The deflated solve
SOLVE_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-5}  # of a residual, by the dtype of the eigenvectors
MIN_RELATIVE_RHS_NORM = 0.1  # a right-hand side below this fraction of the RMS is solved only as closely as one at it
MAX_CG_STEPS = 1000  # far more than any matrix was seen to need
TYPICAL_CG_STEPS = 6
PRECONDITIONER_SHIFT = 1 / 8  # as a fraction of the last eigenvalue
CG_BLOCK_ELEMENTS = 2**20  # in the columns that are solved at once, so that they stay in the cache

# Eigenvectors
MIN_RELATIVE_GAP = {torch.float32: 2e-5, torch.float64: 1e-10}  # the smallest that each dtype resolves
MIN_ABSOLUTE_GAP = 1e-12  # as a fraction of the last eigenvalue
GAP_WIDENING_FACTOR = 4  # an unresolved gap is widened to this multiple of the resolution
MAX_TOLERANCE_FRACTION = 0.8  # of the eigenvalues' tolerance that the widening may use
NEGLIGIBLE_GRADIENT_RATIO = 1e-6  # a gradient this small relative to the largest is rounding
MAX_RELATIVE_ROUNDING = 0.02  # of the whole gradient; more raises an error
MAX_ERROR_ENERGY = 1e-7  # the energy of a vector's error, as a fraction of its eigenvalue
FLOAT32_ERROR_ENERGY = 1e-11  # the energy that float32 rounding leaves in any case, as a fraction of the diagonal
MIN_RELATIVE_DIAGONAL = 1e-12  # of λ_max, so that the Jacobi step is finite

# The diagonal of exp(-tS)
DIAGONAL_REPEATED_GAP = 1e-3  # relatively closer eigenvalues count as one: their divided difference would be rounding
# The width of the window at the end of a partial spectrum, in λ · t. A sharp end would have no gradient where two
# eigenvalues cross it, and a wider window would waste eigenpairs.
WINDOW_EXPONENT = 0.5


class DeflationBasis(NamedTuple):
    """The null space of S, and its k smallest other eigenpairs."""

    resolvent: Resolvent
    null_space: NullSpace
    values: Tensor  # [k]
    vectors: Tensor  # [k, n]

    @property
    def is_complete(self) -> bool:
        return len(self.values) + self.null_space.nullity == len(self.null_space.packed)

    def deflate_(self, rows: Tensor) -> Tensor:
        """Subtract from [C, n] `rows` their projection onto the basis, in place."""
        return self.null_space.deflate_(rows.addmm_(rows @ self.vectors.T, self.vectors, alpha=-1))


def _compute_divided_differences(overlaps: Tensor, gaps: Tensor, is_singular: Tensor, limits: Tensor | float) -> Tensor:
    """Return the [k, k] matrix (overlaps_ij - overlaps_ji) / gaps_ij, with `limits` where `is_singular`."""
    return torch.where(is_singular, limits, (overlaps - overlaps.T) / gaps.masked_fill(is_singular, 1))


def _solve_deflated(basis: DeflationBasis, values: Tensor, rows: Tensor) -> Tensor:
    """Return (S - values[i])⁻¹ rows[i] for [C, n] `rows` orthogonal to `basis`, and `values` below its last.

    S - values[i] is positive definite outside the basis, so conjugate gradients apply.
    """
    result = torch.zeros_like(rows)
    norms = rows.norm(dim=1).double()
    min_norm = MIN_RELATIVE_RHS_NORM * norms.square().mean().sqrt()
    tolerances = SOLVE_TOLERANCE[rows.dtype] * (min_norm / norms).clamp(min=1)
    active = find_nonzero(tolerances < 1)
    if len(active) == 0:
        return result
    matrix = basis.resolvent.matrix
    last_value = float(basis.values[-1])
    tolerances *= (1 - values / last_value).clamp(min=1e-6).sqrt()  # a smaller gap magnifies the residual more
    preconditioner = _build_preconditioner(basis, len(active))
    operator = matrix.build_affine(1 / last_value, 0, torch.float64)
    for chunk in iterate_blocks(len(active), matrix.size, rows.device, max(CG_BLOCK_ELEMENTS, 16 * matrix.size)):
        indices = active[chunk]
        rhs = (rows[indices] / norms[indices, None].to(rows)).T.contiguous()
        shifts = values[indices] / last_value
        solution = _run_conjugate_gradients(basis, operator, preconditioner, shifts, rhs, tolerances[indices])
        result[indices] = solution.T * (norms[indices, None] / last_value).to(rows)
    return basis.deflate_(result)


def _run_conjugate_gradients(
    basis: DeflationBasis,
    operator: Tensor,
    preconditioner: LinearMap,
    shifts: Tensor,
    residual: Tensor,
    tolerances: Tensor,
) -> Tensor:
    """Return (`operator` - shifts[c])⁻¹ times each of the [n, C] unit columns of `residual`, which is overwritten.

    Only the residuals are deflated, so the result has a small part within the basis. A column stops once its residual
    has fallen to its tolerance in both the Euclidean norm and the preconditioner's. The first weighs the high
    frequencies, to which a gradient in the mass is sensitive, and the second the low ones.
    """
    result = torch.zeros_like(residual)
    solution = torch.zeros_like(residual)
    direction = torch.zeros_like(residual)
    active = find_nonzero(tolerances > 0)
    previous_energy = target_energy = None
    for _ in range(MAX_CG_STEPS):
        preconditioned = preconditioner(residual)
        energy = torch.linalg.vecdot(residual, preconditioned, dim=0)
        if target_energy is None or previous_energy is None:
            target_energy = tolerances.square() * energy
            direction = preconditioned
            predicted_energy = energy
        else:
            ratio = energy / previous_energy
            direction = preconditioned.addcmul_(direction, ratio)
            predicted_energy = energy * ratio.clamp(max=1)  # assuming the same decrease again saves the last solve
        previous_energy = energy
        image = multiply_sparse(operator, direction.double().contiguous()).to(direction)
        basis.deflate_(image.addcmul_(direction, shifts.to(direction), value=-1).T)
        curvature = torch.linalg.vecdot(direction, image, dim=0)
        step_size = torch.where(curvature > 0, energy / curvature, 0)
        solution.addcmul_(direction, step_size)
        residual.addcmul_(image, step_size, value=-1)

        is_residual_small = torch.linalg.vecdot(residual, residual, dim=0) <= tolerances.square()
        is_converged = ((predicted_energy <= target_energy) & is_residual_small) | (energy <= 1e-6 * target_energy)
        if is_converged.any():
            result[:, active[is_converged]] = solution[:, is_converged]
            remaining = find_nonzero(~is_converged)
            if len(remaining) == 0:
                return result
            solution, direction, residual = (block[:, remaining] for block in (solution, direction, residual))
            active, shifts, tolerances = (vector[remaining] for vector in (active, shifts, tolerances))
            target_energy, previous_energy = target_energy[remaining], previous_energy[remaining]
    raise RuntimeError(
        f"the gradient of the eigenvectors did not converge in {MAX_CG_STEPS} steps: "
        "ask for more eigenpairs than the loss uses"
    )


def _build_preconditioner(basis: DeflationBasis, column_count: int) -> LinearMap:
    """Return a positive definite map near a multiple of (S + shift)⁻¹: that inverse, or a polynomial if cheaper."""
    resolvent = basis.resolvent
    matrix = resolvent.matrix
    last_value = float(basis.values[-1])
    if cached_shift := resolvent.find_cached_shift(last_value / 50, last_value):
        return resolvent.get_inverse(cached_shift)
    degree = math.ceil(math.sqrt(matrix.max_eigenvalue / last_value))
    if cost_model.estimate_solve_cost(matrix, TYPICAL_CG_STEPS, column_count) < 2 * TYPICAL_CG_STEPS * degree:
        return resolvent.get_inverse(PRECONDITIONER_SHIFT * last_value)
    return _build_polynomial_inverse(matrix, last_value, degree, basis.vectors.dtype)


def _build_polynomial_inverse(matrix: SymmetricMatrix, lower: float, degree: int, dtype: torch.dtype) -> LinearMap:
    """Return the polynomial of this `degree` that is relatively nearest to a multiple of 1 / λ above `lower`.

    If X maps [lower, λ_max + lower] onto [1, -1] and 0 to cosh θ, that is (1 - T_m(X) / cosh mθ) / λ for
    m = `degree` + 1. Its Chebyshev coefficients are proportional to sinh (m - k)θ, with the first halved.
    """
    angle = math.acosh(1 + 2 * lower / matrix.max_eigenvalue)
    coefficients = (angle * torch.arange(degree + 1, 0, -1, dtype=dtype, device=matrix.device)).sinh()
    coefficients[0] /= 2
    coefficients /= coefficients.sum()
    step = build_product_step(matrix, lower, matrix.max_eigenvalue + lower, dtype)
    return lambda block: accumulate_series(torch.zeros_like(block), step, block, coefficients)


def add_guard_count(k: int) -> int:
    """Return how many pairs the gradient of k pairs needs. The guards reveal a cut, and condition the solves."""
    return k + k // 8 + 4


def has_large_residual(matrix: SymmetricMatrix, values: Tensor, vectors: Tensor) -> bool:
    """Return whether some of [k] pairs, such as interpolated ones, have accurate values but would spoil a gradient.

    A value is off by the energy of its vector's error, and a gradient by the square root of that. A Jacobi step on a
    sample of the [k, n] `vectors` estimates the energy.
    """
    sample = slice(None, None, 1 + len(values) // 4)
    values = values[sample]
    block = vectors[sample].T.double().contiguous()
    min_diagonal = MIN_RELATIVE_DIAGONAL * matrix.max_eigenvalue
    diagonal = gather_rows(matrix.values, matrix.pattern.diagonal).clamp(min=min_diagonal)
    residuals = multiply_sparse(matrix.build_affine(1, 0, torch.float64), block, block * values)
    energies = diagonal.reciprocal() @ residuals.square()
    return bool((energies > MAX_ERROR_ENERGY * values + FLOAT32_ERROR_ENERGY * diagonal @ block.square()).any())


def count_complete_pairs(basis: DeflationBasis, k: int) -> int:
    """Return the largest count up to k at which the pairs of `basis` do not end within a repeated eigenvalue.

    The gap is that of float32 in any precision, so that the count is the same with and without a gradient.
    """
    values = basis.values[: k + 1]
    if k == len(values):
        return k
    eigenspace_ends = find_nonzero(values.diff() > _compute_resolution(values[1:], basis, torch.float32)) + 1
    return int(eigenspace_ends[-1]) if len(eigenspace_ends) else 0


def _compute_resolution(values: Tensor, basis: DeflationBasis, dtype: torch.dtype) -> Tensor:
    """Return the smallest gap that `dtype` resolves at each of the eigenvalues `values`."""
    last_value = float(basis.values[-1]) if len(basis.values) else 0
    return (MIN_RELATIVE_GAP[dtype] * values).clamp(min=MIN_ABSOLUTE_GAP * (last_value or 1))


class _ReturnedPairs(NamedTuple):
    """The k pairs that the caller receives, null vectors first. `basis` also holds the guard pairs."""

    basis: DeflationBasis
    null_count: int
    values: Tensor  # [k]
    separated_values: Tensor  # [k] with the unresolved gaps widened
    components: Tensor  # [k] the component of the pattern that supports each vector, or -1 if unknown


def attach_eigenvalue_gradient(entries: Tensor, values: Tensor, vectors: Tensor, pattern: SparsityPattern) -> Tensor:
    """Return the [k] eigenvalues `values` as a function of the `entries` of S, given their [k, n] `vectors`."""
    return _Eigenpairs.apply(entries, values, vectors, pattern, None)[0]


def attach_eigenpair_gradient(
    entries: Tensor, pattern: SparsityPattern, basis: DeflationBasis, k: int, tolerance: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the first k pairs, null vectors included, as a function of the `entries` of S: [k], and [k, n] in `dtype`.

    `basis` must hold further pairs, if S has any. The values move by less than their relative `tolerance`.
    """
    null_count = min(k, basis.null_space.nullity)
    values = torch.nn.functional.pad(basis.values[: k - null_count], (null_count, 0))
    vectors = torch.cat([basis.null_space.unpack_vectors(null_count, dtype), basis.vectors[: k - null_count].to(dtype)])
    components = _find_vector_components(vectors, pattern, null_count)
    resolution = _compute_resolution(values, basis, dtype)
    separated = _separate_values(values, components, resolution, MAX_TOLERANCE_FRACTION * tolerance)
    pairs = _ReturnedPairs(basis, null_count, values, separated, components)
    separated, vectors = _Eigenpairs.apply(entries, separated, vectors, pattern, pairs)
    if (separated.diff() < 0).any():  # the values of congruent components now interleave
        order = stable_argsort(separated)
        return separated[order], gather_rows(vectors, order)
    return separated, vectors


def _find_vector_components(vectors: Tensor, pattern: SparsityPattern, null_count: int) -> Tensor:
    """Return the [k] component of each row of `vectors`. If any spans several, all but the null vectors get -1."""
    row_components = pattern.components
    if not row_components.any():
        return row_components.new_zeros(len(vectors))
    components = row_components[vectors.abs().argmax(1)]
    if ((row_components != components[:, None]) & (vectors != 0)).any():
        components[null_count:] = -1
    return components


def _separate_values(values: Tensor, components: Tensor, resolution: Tensor, max_relative_move: float) -> Tensor:
    """Return the [k] `values` with each gap under `resolution` widened, within each component.

    Neighbours are displaced as little as possible: this is isotonic regression, in the maximum norm, of the running
    sum of the gaps' surpluses. A cluster in which a value would move by over `max_relative_move` is widened less.
    """
    order = stable_argsort(components)
    grouped = values[order]
    min_gaps = resolution[order][1:]
    gaps = grouped.diff().masked_fill(components[order].diff() != 0, torch.inf)
    target_gaps = torch.where(
        gaps <= min_gaps, GAP_WIDENING_FACTOR * min_gaps, gaps.clamp(max=GAP_WIDENING_FACTOR * min_gaps)
    )
    surpluses = (gaps - target_gaps).clamp(max=float(target_gaps.sum()))
    slack = torch.nn.functional.pad(compute_cumsum(surpluses.double()).to(surpluses), (1, 0))
    upper_envelope = slack.cummax(0)[0]
    lower_envelope = slack.flip(0).cummin(0)[0].flip(0)
    is_positive = grouped > 0  # a zero must not become positive
    moves = torch.where(is_positive, (upper_envelope + lower_envelope) / 2, lower_envelope) - slack
    clusters = torch.nn.functional.pad((upper_envelope[:-1] < lower_envelope[1:]).cumsum(0), (1, 0))
    max_scales = torch.where(is_positive, max_relative_move * grouped / moves.abs(), 1)
    cluster_scales = scatter_min(clusters, max_scales, torch.ones_like(grouped))
    return values.index_add(0, order, moves * cluster_scales[clusters])


class _Eigenpairs(torch.autograd.Function):
    """Returns [k] `values` and [k, n] `vectors` as functions of `entries`. Only the vectors' gradient needs `pairs`."""

    @staticmethod
    def forward(
        ctx: Any,
        entries: Tensor,
        values: Tensor,
        vectors: Tensor,
        pattern: SparsityPattern,
        pairs: _ReturnedPairs | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.entries = entries
        ctx.values = values
        ctx.vectors = vectors
        ctx.pattern = pattern
        ctx.pairs = pairs
        ctx.set_materialize_grads(False)
        return values.clone(), vectors.detach()

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad_values: Tensor | None, grad_vectors: Tensor | None) -> tuple[Tensor | None, ...]:
        check_unbatched_gradient(grad_values, grad_vectors)
        vectors = ctx.vectors
        weights = torch.zeros_like(ctx.values) if grad_values is None else grad_values.detach()
        if grad_vectors is None or not grad_vectors.any():
            grad_entries = ctx.pattern.sample_product(vectors.T, vectors.T, weights)
        else:
            adjoints = _compute_eigenpair_adjoints(ctx.pairs, ctx.pattern, vectors, weights, grad_vectors.detach())
            grad_entries = ctx.pattern.sample_product(adjoints.T, vectors.T)
        return forbid_higher_derivatives(grad_entries, ctx.entries, grad_values, grad_vectors), None, None, None, None


def _compute_eigenpair_adjoints(
    pairs: _ReturnedPairs, pattern: SparsityPattern, vectors: Tensor, grad_values: Tensor, grad_vectors: Tensor
) -> Tensor:
    """Return the adjoint vectors m_i as rows [k, n], from the gradients in the [k] values and the [k, n] `vectors`."""
    basis = pairs.basis
    k = len(vectors)
    guards = slice(k - pairs.null_count, None)
    known_vectors = torch.cat([vectors, basis.vectors[guards].to(vectors)])
    overlaps = pairs.values.new_zeros(k, len(known_vectors))
    squared_norms = pairs.values.new_zeros(k)
    for columns in iterate_blocks(known_vectors.shape[1], len(known_vectors), vectors.device):
        block = grad_vectors[:, columns].double()
        overlaps.addmm_(block, known_vectors[:, columns].double().T)
        squared_norms += block.square().sum(1)
    norms = squared_norms.sqrt()
    complete_count = _count_differentiable_vectors(pairs, pattern)
    if (norms[complete_count:] > NEGLIGIBLE_GRADIENT_RATIO * norms.max()).any():
        raise RuntimeError(
            f"the first {k} eigenpairs end within a repeated eigenvalue, so a result of the last vectors has no "
            f"gradient: take {complete_count} eigenpairs, or enough to hold all of that eigenvalue"
        )

    coupling, rounding = _compute_coupling(pairs, overlaps, norms, grad_vectors.dtype)
    guard_coupling = overlaps[:, k:] / (pairs.values[:, None] - basis.values[guards])
    guard_coupling[complete_count:] = 0
    adjoints = torch.cat([coupling + grad_values.diag(), guard_coupling], 1).to(known_vectors) @ known_vectors
    if not basis.is_complete and complete_count:
        scale = float(norms.max())  # keeps the rows within the range of float32
        rhs = (grad_vectors[:complete_count] / scale).to(basis.vectors).contiguous()
        basis.deflate_(basis.deflate_(rhs))  # the second pass removes the rounding of the first
        adjoints[:complete_count].sub_(_solve_deflated(basis, pairs.values[:complete_count], rhs), alpha=scale)

    typical_norm = overlaps.norm() / basis.values[-1] if len(basis.values) else 0  # the gradient's terms may cancel
    if rounding > MAX_RELATIVE_ROUNDING * typical_norm and rounding > MAX_RELATIVE_ROUNDING * adjoints.double().norm():
        dtype_name = str(grad_vectors.dtype).removeprefix("torch.")
        raise RuntimeError(
            f"the eigenvalues are too close for the eigenvectors to have a gradient in {dtype_name}: use float64, and "
            "at least the default tolerance"
        )
    return adjoints


def _count_differentiable_vectors(pairs: _ReturnedPairs, pattern: SparsityPattern) -> int:
    """Return how many of `pairs` belong to eigenspaces that `pairs` contain completely.

    Null vectors of different components are determined individually, unless `pattern` has entries that join those.
    """
    null_space = pairs.basis.null_space
    if pairs.null_count < null_space.nullity:
        has_same_components = int(pattern.components.max()) + 1 == len(null_space.is_singular)
        return pairs.null_count if has_same_components else 0
    return pairs.null_count + count_complete_pairs(pairs.basis, len(pairs.values) - pairs.null_count)


def _compute_coupling(
    pairs: _ReturnedPairs, overlaps: Tensor, norms: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the [k, k] components of m_i along φ_j for i ≠ j, and the norm of their rounding for a loss in `dtype`.

    `overlaps` holds g_i·φ_j for all vectors of the basis, and `norms` the [k] lengths of the g_i.
    """
    basis, _, values, separated_values, components = pairs
    k = len(values)
    eps = torch.finfo(dtype).eps
    is_coupled = (components[:, None] == components) | (components[:, None] < 0) | (components < 0)
    coupled_overlaps = overlaps[:, :k] * is_coupled.fill_diagonal_(False)
    asymmetry = (coupled_overlaps - coupled_overlaps.T).abs()
    magnitudes = coupled_overlaps.abs() + coupled_overlaps.T.abs()
    gaps = values[:, None] - values
    separated_gaps = separated_values[:, None] - separated_values

    # A smooth function of the values has an asymmetry proportional to their gap. A choice of basis does not.
    solver_resolution = _compute_resolution(values, basis, basis.vectors.dtype)
    resolution = _compute_resolution(values, basis, dtype).maximum(solver_resolution)
    resolution = torch.maximum(resolution[:, None], resolution)
    is_repeated = gaps.abs() <= resolution
    row_scales = torch.cat([coupled_overlaps, overlaps[:, k:]], 1).abs().amax(1)
    root_gaps = (separated_gaps.abs() / torch.maximum(values[:, None], values).clamp(min=resolution)).sqrt()
    max_asymmetry = root_gaps * torch.maximum(row_scales[:, None], row_scales) + 8 * eps * norms.max()
    basis_dependent = (is_repeated & (asymmetry > max_asymmetry)).nonzero()
    if len(basis_dependent):
        i, j = basis_dependent[0].tolist()
        raise RuntimeError(
            f"this loss depends on the basis chosen within a repeated eigenvalue (pairs {i} and {j}), so it has no "
            "gradient: treat those vectors alike, weight them by a smooth function of their values, or use float64 if "
            "the values only nearly repeat"
        )

    # A loss that selects vectors by index is unaffected by the separation of the values, so it takes the true gaps.
    selects_by_index = asymmetry > max_asymmetry
    is_uncoupled = magnitudes == 0
    gaps = torch.where(selects_by_index, gaps, separated_gaps).masked_fill(is_uncoupled, 1)
    coupling = _compute_divided_differences(coupled_overlaps, gaps, is_uncoupled, 0) / 2
    return coupling, (eps / 4 * magnitudes / gaps).norm()


def compute_spectral_weights(values: Tensor, times: Tensor, cutoffs: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return f(λ) = exp(-λt) w(λ) at the eigenvalues `values`, and its derivative in λ. The arguments broadcast.

    The window w is a smooth step from 1 to 0 that ends at the `cutoffs`, or 1 if those are None.
    """
    decay = (-values * times).exp()
    if cutoffs is None:
        return decay, -times * decay
    fractions = ((cutoffs - values) * times / WINDOW_EXPONENT).clamp(0, 1)
    window = fractions.square() * (3 - 2 * fractions)
    return decay * window, -times * decay * (window + 6 / WINDOW_EXPONENT * fractions * (1 - fractions))


def compute_windowed_diagonal(
    entries: Tensor | None, pattern: SparsityPattern, basis: DeflationBasis, times: Tensor, cutoff: Tensor | None
) -> Tensor:
    """Return the [n, T] diagonal of f(S), for the function f of `compute_spectral_weights`, which is 1 at zero.

    f must vanish beyond `basis`. The result is differentiable in the `entries` of S, the `times` and the `cutoff`.
    """
    weights, slopes = compute_spectral_weights(basis.values[:, None], times, cutoff)
    return _MatrixFunctionDiagonal.apply(entries, weights, slopes.detach(), times.detach(), pattern, basis)


class _MatrixFunctionDiagonal(torch.autograd.Function):
    """Σ_i f_t(λ_i) φ_i² as [n, T], from the [k, T] `weights` f_t(λ_i) and their derivatives `slopes`.

    The gradient is that of the whole matrix function (Daleckii and Krein), not of the eigenvectors. With
    p_i = Σ_t f_t(λ_i) grad_t ⊙ φ_i, it is

        Σ_ij (p_i·φ_j - p_j·φ_i) / (λ_i - λ_j) φ_j φ_iᵀ  -  2 Σ_i (S - λ_i)⁻¹ p_i φ_iᵀ,

    where the inverse acts outside the basis. An entry between two components has no first-order effect.
    """

    @staticmethod
    def forward(
        ctx: Any,
        entries: Tensor | None,
        weights: Tensor,
        slopes: Tensor,
        times: Tensor,
        pattern: SparsityPattern,
        basis: DeflationBasis,
    ) -> Tensor:
        ctx.entries = entries
        ctx.pattern = pattern
        ctx.basis = basis
        ctx.save_for_backward(weights, slopes, times)
        diagonal = basis.null_space.packed.square()[:, None].repeat(1, len(times))
        for rows, squares in _iterate_squares(basis.vectors):
            diagonal.addmm_(squares.T, weights[rows])
        return diagonal

    @staticmethod
    @use_full_precision
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, slopes, times = ctx.saved_tensors
        basis, pattern = ctx.basis, ctx.pattern
        grad_weights = torch.cat([grad[:0], *(squares @ grad for _, squares in _iterate_squares(basis.vectors))])
        grad_entries = None
        if ctx.needs_input_grad[0]:
            check_unbatched_gradient(grad)
            adjoints, vectors = _compute_diagonal_adjoints(basis, weights.detach(), slopes, times, grad.detach())
            components = basis.null_space.components
            is_within_component = gather_rows(components, pattern.rows) == gather_rows(components, pattern.columns)
            grad_entries = pattern.sample_product(adjoints.T, vectors.T) * is_within_component
            grad_entries = forbid_higher_derivatives(grad_entries, ctx.entries, weights, grad)
        return grad_entries, forbid_higher_derivatives(grad_weights, ctx.entries), None, None, None, None


def _compute_diagonal_adjoints(
    basis: DeflationBasis, weights: Tensor, slopes: Tensor, times: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Return rows m_i and φ_i [1 + k, n] whose Σ_i m_i φ_iᵀ is the gradient. The first stands for all null vectors."""
    null_space = basis.null_space
    values = torch.nn.functional.pad(basis.values, (1, 0))
    vectors = torch.cat([null_space.packed.to(basis.vectors)[None], basis.vectors])
    weights = torch.nn.functional.pad(weights, (0, 0, 1, 0), value=1)
    slopes = torch.cat([-times[None], slopes])
    grad_rows = grad.to(vectors).T
    weighted = (weights.to(vectors) @ grad_rows).mul_(vectors)  # the p_i
    overlaps = (weighted @ vectors.T).double()
    derivatives = ((slopes.to(vectors) @ grad_rows).mul_(vectors) @ vectors.T).double()

    gaps = values[:, None] - values
    is_repeated = gaps.abs() <= DIAGONAL_REPEATED_GAP * values.clamp(min=1 / float(times.max()))[:, None]
    is_repeated = is_repeated | is_repeated.T
    coupling = _compute_divided_differences(overlaps, gaps, is_repeated, (derivatives + derivatives.T) / 2)
    coupling[0, 0] = 0  # each null vector has its own derivative, which is added below
    adjoints = coupling.to(vectors) @ vectors
    adjoints[0] -= null_space.packed * null_space.sum_over_components(null_space.packed.square() * (grad @ times))
    if not basis.is_complete:
        basis.deflate_(basis.deflate_(weighted))  # the second pass removes the rounding of the first
        adjoints.sub_(_solve_deflated(basis, values, weighted), alpha=2)
    return adjoints, vectors


def _iterate_squares(vectors: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield blocks of rows, and φ² of those `vectors` in float64, renormalised since rounding would not average out."""
    for rows in iterate_blocks(len(vectors), vectors.shape[1], vectors.device, 2**22):
        squares = vectors[rows].double().square()
        yield rows, squares.div_(squares.sum(1, keepdim=True))
