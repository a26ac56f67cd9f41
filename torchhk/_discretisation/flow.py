"""The solution of an equation, as densities at its nodes, differentiable in the equation, the times and the values."""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from .._geometry.graph import Equation
from .._geometry.sources import Sources
from .._linalg.eigen_gradients import (
    DeflationBasis,
    add_guard_count,
    attach_eigenpair_gradient,
    attach_eigenvalue_gradient,
    compute_windowed_diagonal,
    count_complete_pairs,
    has_large_residual,
)
from .._linalg.expm import ExpmAction
from .._linalg.solve import ShiftedSolve
from .._linalg.sparse import SparsityPattern, multiply_sparse
from .._linalg.time_stepping import (
    MAX_STEP_DECAY,
    STEP_TOLERANCE,
    UNDERFLOW_DECAY,
    apply_expm_in_steps,
    apply_monitored_expm,
)
from .._util.progress import suppress_progress
from .._util.tensors import allocate_empty, enumerate_rows, gather_rows, iterate_blocks
from .eigenpair_cache import Precision
from .symmetric_operator import EIGENVALUE_TOLERANCE, MIXING_EXPONENT, SymmetricOperator

KERNEL_TOLERANCE = 1e-5  # the error allowed in each entry of the kernel, relative to the kernel's mean
MIN_OPERATOR_TOLERANCE = 1e-13  # a series in float64 cannot be more accurate
MAX_OPERATOR_TOLERANCE = 1e-8  # which also suffices for a field, unlike for a Dirac delta at a light node
STEADY_STATE_EXPONENT = 40  # λ₁ t from which conserved heat no longer changes in double precision
MAX_UNCLAMPED_EXPONENT = 1000  # the estimate of λ₁ t up to which times are used without solving for the mixing time


class HeatFlow:
    """The semigroup u(t) = M^-1/2 exp(-tS) M^1/2 u(0). `operator` is of `equation`, or of one with the same values."""

    def __init__(self, equation: Equation, operator: SymmetricOperator) -> None:
        self.equation = equation
        self.operator = operator
        self.mass = equation.mass
        self.loses_heat = operator.loses_heat

    def detach(self) -> "HeatFlow":
        """Return the same flow without a gradient in the equation."""
        return HeatFlow(self.operator.equation, self.operator)

    @cached_property
    def sqrt_mass(self) -> Tensor:
        """M^1/2 at the free nodes."""
        return gather_rows(self.mass, self.operator.free_nodes).sqrt()

    @cached_property
    def _differentiable_matrix(self) -> tuple[SparsityPattern, Tensor | None]:
        """The sparsity pattern of S, and its differentiable entries, or None if the equation needs no gradient."""
        operator = self.operator
        if not self.equation.requires_grad:
            return operator.matrix.pattern, None
        return SparsityPattern.from_coo(*self.equation.assemble_symmetrised(operator.free_nodes), operator.size)

    @cached_property
    def tolerance(self) -> float:
        """The tolerance in the operator norm that gives KERNEL_TOLERANCE at the node of least mass."""
        mass = self.sqrt_mass.detach().square()
        tolerance = KERNEL_TOLERANCE * float(mass.min() / mass.sum())
        max_tolerance = STEP_TOLERANCE if self.loses_heat else MAX_OPERATOR_TOLERANCE
        return min(max_tolerance, max(MIN_OPERATOR_TOLERANCE, tolerance))

    def diffuse(
        self,
        values: Tensor,
        times: Tensor,
        tolerance: float | None = None,
        paired: bool = False,
        source_nodes: Tensor | None = None,
    ) -> Tensor:
        """Return the [n, C] densities `values` after each of the [T] `times`, as [T, n, C] in their own dtype.

        If `paired`, the result is [1, n, C], with column c after time c. `tolerance` is in the operator norm. Where
        heat is lost, the error is relative to what survives of the heat from each of `source_nodes`. By default these
        are the nodes with a non-zero value.
        """
        if not self.loses_heat:
            return self.diffuse_in_one_step(values, times, tolerance or self.tolerance, paired)
        operator = self.operator
        if source_nodes is None:
            source_mask = values.detach().any(1)
        else:
            source_mask = torch.zeros_like(self.equation.dirichlet_mask).index_fill_(0, source_nodes.flatten(), True)
        times = self.clamp_to_steady_state(times)
        expm = partial(self._apply_expm, self.tolerance, paired)
        block = self._symmetrise(values.double())
        diffused, decay = apply_monitored_expm(expm, block, times, paired, self.sqrt_mass.detach())
        decay = operator.extend_by_zero(decay) * source_mask
        fields = self._to_densities(diffused)
        if (max_decay := float(decay.max())) > MAX_STEP_DECAY:
            # Only the components with such sources take steps, so that a small one does not slow the others.
            components = operator.matrix.pattern.components
            is_decayed = gather_rows(decay, operator.free_nodes) > MAX_STEP_DECAY
            is_stepped = operator.extend_by_zero(torch.isin(components, components[is_decayed].unique()))
            stepped = self._restrict(is_stepped)._diffuse_in_steps(values.double(), times, paired, max_decay)
            fields = torch.where(is_stepped[:, None], stepped, fields)
        return fields.to(values.dtype)

    def _restrict(self, node_mask: Tensor) -> "HeatFlow":
        """Return the flow on the whole components of free nodes in `node_mask` [n], which is zero elsewhere."""
        if torch.equal(node_mask, ~self.equation.dirichlet_mask):
            return self
        equation = replace(self.equation, dirichlet_mask=~node_mask)
        return HeatFlow(equation, SymmetricOperator(equation, self.operator.is_double))

    def _diffuse_in_steps(self, values: Tensor, times: Tensor, paired: bool, max_decay: float) -> Tensor:
        expm = partial(self._apply_expm, self.tolerance, paired)
        block = self._symmetrise(values)
        return self._to_densities(apply_expm_in_steps(expm, block, times, paired, self.sqrt_mass.detach(), max_decay))

    def diffuse_in_one_step(self, values: Tensor, times: Tensor, tolerance: float, paired: bool = False) -> Tensor:
        """As `diffuse`, but with an error of `tolerance` in the operator norm however little heat survives."""
        times = self.clamp_to_steady_state(times)
        return self._to_densities(self._apply_expm(tolerance, paired, self._symmetrise(values), times))

    def take_implicit_step(self, values: Tensor) -> Tensor:
        """Return the [n, C] densities `values` after one backward Euler step of unit length."""
        pattern, entries = self._differentiable_matrix
        solution = ShiftedSolve.apply(entries, self._symmetrise(values), pattern, self.operator.resolvent, 1)
        return self._to_densities(solution[None])[0]

    def _symmetrise(self, values: Tensor) -> Tensor:
        """Return M^1/2 `values` at the free nodes, for [n, C] densities."""
        return gather_rows(values, self.operator.free_nodes) * self.sqrt_mass.to(values.dtype)[:, None]

    def _to_densities(self, blocks: Tensor) -> Tensor:
        """Return M^-1/2 `blocks` [T, size, C] at all nodes."""
        return self.operator.extend_by_zero(blocks / self.sqrt_mass.to(blocks.dtype)[:, None], 1)

    def _apply_expm(
        self, tolerance: float, paired: bool, block: Tensor, times: Tensor, needs_small_entries: bool = False
    ) -> Tensor:
        pattern, entries = self._differentiable_matrix
        resolvent = self.operator.resolvent
        return ExpmAction.apply(entries, block, times, pattern, resolvent, tolerance, paired, needs_small_entries)

    def compute_mean_survival(self, times: Tensor) -> Tensor:
        """Return the [T] fractions of a constant temperature's heat that remain at `times`, to within `tolerance`."""
        with suppress_progress():
            survival = self.diffuse_in_one_step(torch.ones_like(self.mass)[:, None], times, self.tolerance)
        return survival[:, :, 0] @ self.mass / self.mass.sum()

    def compute_time_derivative(self, values: Tensor, times: Tensor, order: int) -> Tensor:
        """Return the [n, C] derivative of this `order` of `diffuse`, with column c at time c, and without gradient.

        Each product with S is followed by a diffusion of its own, since it magnifies the error of the one before.
        """
        negated = self.operator.matrix.build_affine(-1, 0, values.dtype)
        partial_times = times / (order + 1)
        values = self.diffuse(values, partial_times, paired=True)[0]
        for _ in range(order):
            rates = self._to_densities(multiply_sparse(negated, self._symmetrise(values))[None])[0]
            values = self.diffuse(rates, partial_times, paired=True)[0]
        return values

    def clamp_to_steady_state(self, times: Tensor) -> Tensor:
        """Return `times` clamped to when the steady state is reached, since the rounding of λ = 0 grows with t.

        A steady state of zero is reached only when even the largest float64 has decayed to underflow.
        """
        exponent = float(times.detach().max()) * self.operator.matrix.hints.estimate_eigenvalue(1)
        if exponent <= MAX_UNCLAMPED_EXPONENT or self._has_unbounded_gradient:
            return times
        steady_exponent = 2 * UNDERFLOW_DECAY if self.loses_heat else STEADY_STATE_EXPONENT
        return times.clamp(max=steady_exponent / MIXING_EXPONENT * self.operator.compute_mixing_time())

    @property
    def _has_unbounded_gradient(self) -> bool:
        """Whether a reaction term requires a gradient where heat is conserved. That gradient is proportional to t."""
        equation = self.equation
        reaction = equation.potential if equation.potential is not None else equation.robin
        return reaction.requires_grad and bool(equation.null_space.any())

    def compute_rows(self, sources: Sources, times: Tensor) -> Tensor:
        """Return [T, S, n] rows of the kernel. Negative rounding errors are zeroed, but keep their gradient."""
        rows = self.diffuse(sources.build_diracs(self.mass), times).mT
        return rows - rows.detach().clamp(max=0) if self.equation.is_markov else rows

    def compute_eigenpairs(
        self, k: int, smooth: bool = False, precision: Precision = Precision.INTERPOLATED
    ) -> tuple[Tensor, Tensor]:
        """Return the operator's pairs. For a gradient they are `smooth`, and cached ones must be accurate enough."""
        operator = self.operator
        if not self.equation.requires_grad:
            return operator.compute_eigenpairs(k, smooth, precision)
        needs_smooth_precision = operator.smooth_precision == Precision.DOUBLE
        if not needs_smooth_precision and 0 < k <= operator.cached_pair_count:
            needs_smooth_precision = has_large_residual(operator.matrix, *operator.compute_eigenpairs(k))
        if needs_smooth_precision:
            precision = max(precision, operator.smooth_precision)
        return operator.compute_eigenpairs(k, True, precision)

    def compute_eigenvalues(self, k: int) -> Tensor:
        """Return the [k] smallest eigenvalues outside the null space."""
        pattern, entries = self._differentiable_matrix
        values, vectors = self.compute_eigenpairs(k)
        return values if entries is None else attach_eigenvalue_gradient(entries, values, vectors, pattern)

    def count_required_pairs(self, k: int) -> int:
        """Return how many non-null pairs the first `k` pairs need. A gradient needs guard vectors too."""
        count = max(0, k - self.operator.null_space.nullity)
        return min(self.operator.rank, add_guard_count(count)) if self.equation.requires_grad else count

    def build_spectrum(
        self,
        k: int,
        pairs: tuple[Tensor, Tensor],
        dtype: torch.dtype,
        volume: float,
        tolerance: float = EIGENVALUE_TOLERANCE,
    ) -> tuple[Tensor, Tensor]:
        """Return the first `k` pairs, null vectors first, with eigenvectors [n, k] orthonormal under `volume` · M.

        `pairs` are the operator's first `count_required_pairs(k)`. A gradient moves values within `tolerance`.
        """
        operator = self.operator
        pattern, entries = self._differentiable_matrix
        sqrt_mass = (self.sqrt_mass * volume**0.5).to(dtype)
        if entries is not None:
            basis = DeflationBasis(operator.resolvent, operator.null_space, *pairs)
            values, vectors = attach_eigenpair_gradient(entries, pattern, basis, k, tolerance, dtype)
            return values, operator.extend_by_zero(vectors / sqrt_mass, 1).T

        values, vectors = pairs
        null_count = k - len(values)
        parts = [operator.null_space.unpack_vectors(null_count, vectors.dtype), vectors] if null_count else [vectors]
        node_count = len(self.mass)
        result = allocate_empty(values, k, node_count, dtype=dtype)
        # Gathering is faster than scattering. A Dirichlet node reads column 0, which its infinite divisor zeroes.
        columns = operator.extend_by_zero(enumerate_rows(operator.free_nodes))
        divisors = operator.extend_by_zero(sqrt_mass).masked_fill_(self.equation.dirichlet_mask, torch.inf)
        offset = 0
        for part in parts:
            for rows in iterate_blocks(len(part), node_count, result.device):
                block = part[rows]
                result[offset : offset + len(block)].copy_(block.index_select(1, columns)).div_(divisors)
                offset += len(block)
        return torch.nn.functional.pad(values, (null_count, 0)), result.T

    def diffuse_truncated(self, values: Tensor, times: Tensor, k: int) -> Tensor:
        """Return [n, C] Φ exp(-tΛ) Φᵀ M values, with column c at time c, for at most the first `k` pairs.

        `k` counts the null vectors. If it ends within a repeated eigenvalue that has not decayed, the result depends on
        the basis chosen there, and its gradient in the equation raises an error. `count_complete_pairs` avoids that.
        """
        k = min(k, self.operator.size)
        # A gradient uses float64, so that differences within a cluster of eigenvalues are exact.
        dtype = torch.float64 if self.equation.requires_grad else values.dtype
        pairs = self.compute_eigenpairs(self.count_required_pairs(k))
        eigenvalues, vectors = self.build_spectrum(k, pairs, dtype, volume=1)
        coefficients = vectors.T @ (values * self.mass.to(dtype)[:, None])
        decay = (-eigenvalues[:, None] * times).exp().to(dtype)
        return (vectors @ (coefficients * decay)).to(values.dtype)

    def count_complete_pairs(self, k: int) -> int:
        """Return the largest pair count up to `k`, null vectors included, that splits no non-zero eigenvalue."""
        operator = self.operator
        k = min(k, operator.size)
        null_count = min(k, operator.null_space.nullity)
        pairs = self.compute_eigenpairs(min(operator.rank, add_guard_count(k - null_count)))
        basis = DeflationBasis(operator.resolvent, operator.null_space, *pairs)
        return null_count + count_complete_pairs(basis, k - null_count)

    def compute_spectral_diagonal(self, k: int, times: Tensor, cutoff: Tensor | None) -> Tensor:
        """Return [n, T] Σ exp(-λt) w(λ) φ² over the null space and `k` more eigenpairs.

        The window w falls to zero at the scalar `cutoff`, which is at most the last eigenvalue. None means w = 1, for
        which a gradient in the equation requires all eigenpairs.
        """
        operator = self.operator
        pattern, entries = self._differentiable_matrix
        basis = DeflationBasis(operator.resolvent, operator.null_space, *self.compute_eigenpairs(k))
        diagonal = compute_windowed_diagonal(entries, pattern, basis, times, cutoff)
        return operator.extend_by_zero(diagonal / self.sqrt_mass.square()[:, None])
