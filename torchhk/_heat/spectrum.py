"""Eigenpairs with canonical signs, by Lanczos or multigrid, and what they give: the automatic times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation, RootDiscretisation
from .._discretisation.eigenpair_cache import Precision
from .._discretisation.flow import HeatFlow
from .._discretisation.symmetric_operator import EIGENVALUE_TOLERANCE, SymmetricOperator
from .._linalg.lanczos import MIN_RELATIVE_EIGENVALUE
from .._linalg.multigrid import MultigridLevel, run_pinvit
from .._linalg.sparse import build_csr
from .._multilevel.levels import Transfer
from .._util.progress import suppress_progress
from .._util.tensors import (
    enumerate_rows,
    find_nonzero,
    gather_rows,
    hash_indices,
    iterate_blocks,
    make_linspace,
    scatter_sum,
)
from .adaptive_refinement import has_signature_levels, is_refinable, loses_heat, subdivide_for_spectrum
from .asymptotics import correct_eigenvalues, get_dispersion
from .diagonal import MAX_FULL_SPECTRUM_NODES
from .request import MethodName
from .resolution import (
    AUTOMATIC_PAIRS,
    AUTOMATIC_TIME_EXPONENT,
    count_multigrid_pairs,
    select_eigenpair_depth,
    select_level_for_eigenvalue,
)
from .signature import (
    AUTOMATIC_OCTAVE,
    MIN_PREPARED_PAIRS,
    count_prepared_pairs,
    count_signature_pairs,
    has_weyl_tail,
    select_signature_level,
)

PRECONDITIONER_SHIFT = 0.5  # relative to the last eigenvalue: less would amplify the first pairs in the others
# The ratio of the longest to the shortest automatic time on several components, a fifth of a sphere's ratio. Many
# similar components would otherwise make the times coincide.
MIN_AUTOMATIC_TIME_SPAN = 30
AVERAGED_PAIR_COUNT = 24  # the eigenvalues from which the last automatic one is extrapolated: a sphere repeats 23 there

# A relative difference up to this is a tie. It lies well above the error of float32 eigenvectors, so the solver's
# error does not break the exact ties of a symmetric shape.
TIE_TOLERANCE = 5e-3


class Spectrum(NamedTuple):
    """Eigenvalues [k] of -Δ + V, ascending, and eigenvectors [N, k] that are orthonormal under the mass.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> values, vectors = Manifold(*shapes.icosphere(1)).spectrum(4)
        >>> tuple(values.shape), tuple(vectors.shape)
        ((4,), (42, 4))
    """

    values: Tensor
    vectors: Tensor


def compute_spectrum(root: RootDiscretisation, k: int, tolerance: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return [k] eigenvalues and [N, k] mass-orthonormal vectors of canonical sign, in the user's units."""
    flow = root.flow
    pairs = _compute_operator_eigenpairs(root, flow.count_required_pairs(k), tolerance)
    values, vectors = flow.build_spectrum(k, pairs, dtype, root.units.volume, min(tolerance, EIGENVALUE_TOLERANCE))
    signs = compute_canonical_signs(vectors, flow.mass)
    vectors = vectors * signs if vectors.requires_grad else vectors.mul_(signs)
    return (values / root.units.time).to(dtype), root.problem.domain.samples.expand(vectors, 0)


def _compute_operator_eigenpairs(root: RootDiscretisation, count: int, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return the operator's first `count` pairs: by multigrid if faster, in float64 for a small `tolerance`."""
    flow = root.flow
    pairs = None
    if depth := select_eigenpair_depth(root, count, tolerance):
        operators = [root.get_coarsened(level).operator for level in range(depth + 1)]
        transfers = root.hierarchy.get_levels(depth)[-1].transfers
        pairs = compute_multigrid_eigenpairs(operators, transfers, count, tolerance)
        if pairs is not None and tolerance <= EIGENVALUE_TOLERANCE:
            flow.operator.store_eigenpairs(*pairs, Precision.INTERPOLATED)
    precision = Precision.DOUBLE if tolerance < EIGENVALUE_TOLERANCE else Precision.INTERPOLATED
    return pairs or flow.compute_eigenpairs(count, precision=precision)


def compute_multigrid_eigenpairs(
    operators: Sequence[SymmetricOperator], transfers: Sequence[Transfer], k: int, tolerance: float
) -> tuple[Tensor, Tensor] | None:
    """Return the `k` smallest pairs of `operators[0]`, with values within a relative `tolerance`, or None on failure.

    `transfers[i]` interpolates from the nodes of `operators[i + 1]` to those of `operators[i]`.
    """
    coarsest = operators[-1]
    if count_multigrid_pairs(k) > coarsest.rank:
        return None
    with suppress_progress():
        values, vectors = coarsest.compute_eigenpairs(count_multigrid_pairs(k))
    shift = PRECONDITIONER_SHIFT * float(values[-1])
    inverse = coarsest.resolvent.get_inverse(shift)
    levels: list[MultigridLevel] = []  # from coarse to fine
    for fine, coarse, transfer in reversed(list(zip(operators, operators[1:], transfers))):
        solve_coarse = levels[-1].apply_v_cycle if levels else lambda residual: inverse(residual) / shift
        prolongation = _build_symmetric_prolongation(transfer, fine, coarse)
        levels.append(MultigridLevel(fine.matrix, prolongation, shift, solve_coarse))
    null_spaces = [operator.null_space for operator in reversed(operators[:-1])]
    return run_pinvit(levels, null_spaces, (values, vectors), k, tolerance)


def _build_symmetric_prolongation(transfer: Transfer, fine: SymmetricOperator, coarse: SymmetricOperator) -> Tensor:
    """Return M^1/2 P M_c^-1/2 between the operators' free nodes, as a float32 CSR matrix. P is the `transfer`."""
    coarse_nodes = gather_rows(transfer.nodes, fine.free_nodes)
    coarse_scales = coarse.equation.mass.rsqrt() * ~coarse.equation.dirichlet_mask
    fine_scales = gather_rows(fine.equation.mass, fine.free_nodes).sqrt()[:, None]
    weights = gather_rows(transfer.weights, fine.free_nodes) * gather_rows(coarse_scales, coarse_nodes) * fine_scales
    columns = gather_rows(coarse.extend_by_zero(enumerate_rows(coarse.free_nodes).int()), coarse_nodes)
    row_offsets = torch.arange(0, columns.numel() + 1, columns.shape[1], device=columns.device, dtype=torch.int32)
    return build_csr(row_offsets, columns.flatten(), weights.flatten().float(), coarse.size)


def compute_canonical_signs(vectors: Tensor, mass: Tensor) -> Tensor:
    """Return the [k] factors ±1 that give the columns φ of the [n, k] `vectors` their canonical signs.

    The first of these quantities that is not a tie becomes positive:

    1. max φ + min φ, so the entry of greatest magnitude is positive;
    2. the third moment Σ mass · φ³;
    3. the dot product of φ with fixed pseudo-random weights of the node indices.

    The first two do not depend on the order of the nodes. Both are zero if a symmetry of the shape maps φ to -φ, and
    then only that order can decide.
    """
    rows = vectors.detach().T
    minimum, maximum = rows.amin(1), rows.amax(1)
    scores = maximum + minimum
    tied = find_nonzero(scores.abs() <= TIE_TOLERANCE * (maximum - minimum))
    if len(tied):
        mass = (mass.detach() / mass.detach().sum()).to(rows)
        weights = (hash_indices(enumerate_rows(mass)) / 2**31 - 0.5).to(rows)
        for block in iterate_blocks(len(tied), len(mass), rows.device):
            indices = tied[block]
            scaled = gather_rows(rows, indices).div_(maximum[indices, None])  # keeps the cubes within float32's range
            projection = scaled @ weights
            cubes = scaled.pow_(3)
            moment = cubes @ mass
            scores[indices] = torch.where(moment.abs() > TIE_TOLERANCE * (cubes.abs_() @ mass), moment, projection)
    return torch.ones_like(scores).copysign(scores)


def _compute_excited_eigenvalues(flow: HeatFlow, count: int) -> Tensor:
    """Return the `count` smallest eigenvalues but the lowest of each component.

    Those lowest ones are zero where heat is conserved, and omitting them in any case makes the result continuous as a
    potential or an absorption vanishes. There are fewer than `count` if the operator has no more.
    """
    operator = flow.operator
    null_space = operator.null_space
    dissipative_count = len(null_space.is_singular) - null_space.nullity
    is_small = operator.size <= MAX_FULL_SPECTRUM_NODES
    pair_count = operator.rank if is_small else min(operator.rank, count + dissipative_count)
    flow.compute_eigenpairs(pair_count, smooth=True)
    values = flow.compute_eigenvalues(pair_count)[: count + dissipative_count]
    indices = find_nonzero(~select_ground_states(operator, len(values)))[:count]
    if len(indices) == 0:
        raise ValueError("the shape has no non-zero eigenvalue to choose times from: pass times")
    values = values[indices]
    return values.clamp(min=MIN_RELATIVE_EIGENVALUE * values[-1].detach())


def select_ground_states(operator: SymmetricOperator, k: int) -> Tensor:
    """Return a mask [k] of the operator's first pairs that are the lowest of a component without a null vector.

    A pair is one if it adds to the number of those components that the pairs so far cover. Counting fractions allows
    for vectors that mix components with an equal eigenvalue.
    """
    null_space = operator.null_space
    if not operator.loses_heat or k == 0:
        return null_space.is_singular.new_zeros(k)
    vectors = operator.compute_eigenpairs(k)[1]
    blocks = (vectors[rows].square().T for rows in iterate_blocks(k, operator.size, vectors.device))
    weights = torch.cat([scatter_sum(null_space.components, block, len(null_space.is_singular)) for block in blocks], 1)
    cumulative_weights = weights @ weights.new_ones(k, k).triu()  # on CUDA, `cumsum` varies from run to run
    covered_counts = (cumulative_weights.clamp(max=1) * ~null_space.is_singular[:, None]).sum(0)
    return covered_counts.diff(prepend=covered_counts.new_zeros(1)) > 1 / 2


def compute_automatic_times(root: RootDiscretisation, count: int, method: MethodName = "auto") -> Tensor:
    """Return [count] times, log-spaced from 4·ln10/λ of the last automatic eigenvalue to that of the first."""
    level: Discretisation = root
    is_surface = method != "laplacian" and has_signature_levels(root)
    if is_surface:
        level = select_signature_level(root, AUTOMATIC_OCTAVE)
    elif method != "laplacian" and (subdivision := subdivide_for_spectrum(root, AUTOMATIC_PAIRS)):
        level = root.refine(subdivision)  # the given mesh has no free node
    pair_count = count_signature_pairs(AUTOMATIC_OCTAVE, count_prepared_pairs(level))
    if is_surface and not loses_heat(level.problem) and has_weyl_tail(level, pair_count):
        values = level.flow.compute_eigenvalues(pair_count)[:MIN_PREPARED_PAIRS]
        values = values.clamp(min=MIN_RELATIVE_EIGENVALUE * values[-1].detach())
        last_value = _extrapolate_eigenvalue(level, values)
    else:
        if method != "laplacian" and level is root:
            level = select_level_for_eigenvalue(root, AUTOMATIC_PAIRS)
        values = _compute_excited_eigenvalues(level.flow, AUTOMATIC_PAIRS)
        last_value = values[-1]
        if method != "laplacian" and (level.level or is_refinable(root.problem, root.settings)):
            last_value = correct_eigenvalues(level.problem, last_value, level.problem.graph.mass)
    if len(level.operator.null_space.is_singular) > 1:
        last_value = torch.maximum(last_value, values[0] * MIN_AUTOMATIC_TIME_SPAN ** (2 / max(root.dim, 2)))
    return AUTOMATIC_TIME_EXPONENT / make_linspace(last_value.log(), values[0].log(), count).exp()


def _extrapolate_eigenvalue(level: Discretisation, values: Tensor) -> Tensor:
    """Return the last automatic eigenvalue of a surface, from the first [k] non-zero eigenvalues `values` of `level`.

    By Weyl's law they grow by 4π / area each. Components that are too small to have such eigenvalues do not count
    towards that area. On a thin shape they grow more slowly, at most with the square of their index, as on a curve.
    """
    areas = level.problem.graph.mass * get_dispersion(level).compute_locality(1 / values[-1])[:, 0]
    mean_value = correct_eigenvalues(level.problem, values[-AVERAGED_PAIR_COUNT:], areas).mean()
    mean_index = len(values) - (AVERAGED_PAIR_COUNT - 1) / 2
    weyl_value = mean_value + 4 * math.pi * (AUTOMATIC_PAIRS - mean_index) / areas.sum()
    return weyl_value.minimum(mean_value * (AUTOMATIC_PAIRS / mean_index) ** 2)


def compute_time_unit(root: RootDiscretisation) -> Tensor:
    """Return volume^(2/d), or 8π / λ₁ on a graph or data, in the user's units."""
    if root.problem.has_geometry:
        return root.problem.graph.mass.sum() ** (2 / root.dim) * root.units.time
    values = _compute_excited_eigenvalues(root.flow, 1)
    return 8 * math.pi / values[0] * root.units.time
