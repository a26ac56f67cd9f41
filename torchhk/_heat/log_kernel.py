"""log K_t(x, y) for pairs of points, with a small relative error where K itself is far below rounding.

    log K_t(x, y) = (log K_t(x, x) + log K_t(y, y)) / 2 - F,    where the exponent F is about distance² / 4t.

The modes of a reduced basis give F accurately up to a maximum that grows with the time. The reference time s of a pair
is the first time from t on at which F is within that maximum. From s back to t, F follows Varadhan's law a + b / t,
with its value and slope at s. For a far pair on a surface, b then tends to the geodesic distance² / 4. Between nodes,
only the excess of F over chord² / 4t is interpolated. On a cloud, near pairs at times that the samples do not resolve
are then blended with the parametrix, as rows are.

A long time needs few modes, so each pair takes the smallest of a few bases that resolves its time.

λ is the cutoff eigenvalue of the basis, and q the mean of `Problem.squared_edges` on its nodes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.symmetric_operator import estimate_spectrum
from .._geometry.cloud.domain import Cloud
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.sources import Sources, compute_outward_normals
from .._multilevel.coarsening import Hierarchy
from .._multilevel.levels import Level
from .._multilevel.subdivision import find_absorbing_edges, subdivide_mesh
from .._util.autograd_guards import limit_to_first_order
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks
from .adaptive_refinement import is_refinable
from .landmark_distances import LandmarkDistances, estimate_landmark_spacing
from .log_expm import compute_log_entries
from .parametrix import get_parametrix
from .reduced_basis import LogKernelTerms, ModeSums, build_reduced_basis
from .resolution import BLEND_START

# The size of the basis.
MAX_BASIS_FUNCTIONS = 2000  # these resolve a surface from t = 4e-4 of its area on
MIN_BASIS_FUNCTIONS = 100
BASIS_SIZE_RATIO = 4  # of consecutive bases, so that all the smaller ones add little to the cost of the largest
MIN_BASIS_DECAY_EXPONENT = 55  # λ t from which a smaller basis serves: it then gives F up to 12 or more
MIN_CELL_NODES = 4  # above MIN_BASIS_FUNCTIONS, there is at most one basis function for this many nodes
MAX_CELL_NODES = 16  # limits memory: with more nodes for each of MAX_BASIS_FUNCTIONS, a coarser level is used
MAX_RESOLVED_EIGENVALUE = 5.0  # in units of 1 / q: higher modes depend on the nodes, and not on the shape
MAX_EDGE_LENGTH = 0.56  # of a mesh, in units of sqrt(area / basis size)

# The modes give F accurately up to min(exponent_rate · s, max_exponent).
TRUNCATION_RATE_FACTOR = 0.26  # exponent_rate is at most this times λ
DISCRETISATION_RATE_FACTOR = 0.45  # exponent_rate is at most this divided by q
RATE_TEST_EXPONENT = 4  # exponent_rate is tested at the time at which it allows this F
RATE_NOISE_MARGIN = 3.5  # the measured noise must then be below exp(-F - RATE_NOISE_MARGIN)
RATE_REDUCTION = 0.75  # each failed test multiplies exponent_rate by this
MAX_RATE_REDUCTIONS = 5
MAX_EXPONENT_CANDIDATES = (18, 16, 14, 12, 10, 8, 6)  # max_exponent is the first that passes its test, or the last
EXPONENT_NOISE_MARGIN = 5  # in that test, the measured noise must be below exp(-F - EXPONENT_NOISE_MARGIN)
MIN_VALID_EXPONENT = 2.0  # the modes are used from the time at which exponent_rate allows this F

# The reference time.
MAX_CHORD_FRACTION = 0.85  # chord² / 4s is at most this fraction of the largest accurate F
MAX_NEWTON_ITERATIONS = 60
NEWTON_TOLERANCE = 1e-7  # of the last step in log s

# The noise in the excess is (EXCESS_NOISE + edge factor · q / s) · sqrt(chord² / 4s + NOISE_EXPONENT_OFFSET).
EXCESS_NOISE = 0.02
MESH_EDGE_NOISE_FACTOR = 0.3
CLOUD_EDGE_NOISE_FACTOR = 0.8
NOISE_EXPONENT_OFFSET = 0.1
DIAGONAL_NOISE = 0.02  # a diagonal within this fraction of the Euclidean one has no measurable trend in time
FAR_DISTANCE_RANGE = 1, 3  # in spacings of the landmarks: their distances are blended in over this range
LIMIT_RAMP_WIDTH = 0.01  # relative: the lesser of the two limits of t · F is taken smoothly within this width

# Where a boundary or a potential absorbs heat, inaccurate pairs are rejected.
MAX_ABSOLUTE_ERROR = 0.3  # a pair is rejected if the error bound of F exceeds both this and MAX_RELATIVE_ERROR · F
MAX_RELATIVE_ERROR = 0.06
MIN_DIAGONAL_RATIO = 0.5  # a diagonal below this fraction of the Euclidean one is near an absorbing boundary
MIN_BOUNDARY_TIME_RATIO = 0.2  # it is then rejected before this fraction of the first time that the modes resolve
BOUNDARY_UNCERTAINTY = 0.3  # in chart radii: the distance from a cloud's boundary is smoothed over this length
MIN_LOG_DIAGONAL = -50  # a smaller log K_t(x, x) + λ_min t is rounding error

VALUES_PER_PAIR = 64  # the peak number of values in memory for each pair and coordinate

_FIRST_ORDER_MESSAGE = "the log kernel has only first derivatives in its positions and times"


def _make_absorption_error(cause: str) -> ValueError:
    return ValueError(
        "log_heat_kernel: the absorbing boundary or the potential takes too much of the heat between a pair "
        f"({cause}): use larger times, or move x and y closer together or farther from where heat is absorbed"
    )


class Pairs(NamedTuple):
    """The two ends of B pairs. Their weights are zero outside the pair's component."""

    x: Sources
    y: Sources
    # [B] what t · F gains where the ends are moved into the hull of a cloud's samples, whose values they take.
    hull_offsets: Tensor

    def select(self, rows: Tensor) -> "Pairs":
        return Pairs(self.x[rows], self.y[rows], self.hull_offsets[rows])

    @property
    def ends(self) -> tuple[Sources, Sources]:
        return self.x, self.y

    @property
    def squared_half_chords(self) -> Tensor:
        """[B] chord² / 4, which is t · F in Euclidean space."""
        return (self.x.positions - self.y.positions).square().sum(1) / 4


def _normalise_weights(end: Sources) -> Tensor:
    """Return [B, c] weights that sum to 1 again after some were set to zero."""
    return end.weights / end.weights.sum(1, keepdim=True)


def _smooth_ramp(values: Tensor, widths: Tensor) -> Tensor:
    """Return max(`values`, 0), smoothed over `widths`, so that it is positive and increasing everywhere."""
    return (values + torch.hypot(values, widths)) / 2


def _smooth_step(fractions: Tensor) -> Tensor:
    """Return weights that rise from 0 to 1, with a continuous slope, as `fractions` do."""
    fractions = fractions.clamp(0, 1)
    return fractions.square() * (3 - 2 * fractions)


def _calibrate_exponent_limits(mode_sums: ModeSums, mean_squared_edge: float) -> tuple[float, float]:
    """Return exponent_rate and max_exponent, such that exp(-F) stays above the measured noise of the modes."""
    rate = min(
        TRUNCATION_RATE_FACTOR * mode_sums.basis.cutoff_eigenvalue, DISCRETISATION_RATE_FACTOR / mean_squared_edge
    )
    max_noise = math.exp(-RATE_TEST_EXPONENT - RATE_NOISE_MARGIN)
    for _ in range(MAX_RATE_REDUCTIONS):
        is_noisy = mode_sums.measure_noise(RATE_TEST_EXPONENT / rate) > max_noise
        if not is_noisy:
            break
        rate *= RATE_REDUCTION
    for exponent in MAX_EXPONENT_CANDIDATES:
        if mode_sums.measure_noise(exponent / rate) < math.exp(-exponent - EXPONENT_NOISE_MARGIN):
            return rate, exponent
    return rate, MAX_EXPONENT_CANDIDATES[-1]


def _attach_time_gradient(derivatives: Tensor, times: Tensor) -> Tensor:
    """Return the first two of the [B, 3, ...] `derivatives` in log t, made differentiable in `times`."""
    log_time_increments = times / times.detach() - 1
    return derivatives[:, :2] + derivatives[:, 1:] * log_time_increments[:, None]


class LogKernel:
    """The log kernel of the problem of `hierarchy`, from the modes of `mode_sums`. `mean_squared_edge` is q."""

    def __init__(self, hierarchy: Hierarchy, mode_sums: ModeSums, mean_squared_edge: float) -> None:
        self.problem = problem = hierarchy.problem
        self._hierarchy = hierarchy
        self.mode_sums = mode_sums
        noise_factor = MESH_EDGE_NOISE_FACTOR if isinstance(problem.domain, Mesh) else CLOUD_EDGE_NOISE_FACTOR
        self._edge_noise = mean_squared_edge * noise_factor
        self._exponent_rate, self._max_exponent = _calibrate_exponent_limits(mode_sums, mean_squared_edge)
        self._min_resolved_time = max(MIN_VALID_EXPONENT / self._exponent_rate, 2 * mode_sums.time_offset)

    def evaluate(self, x: Sources, y: Sources, times: Tensor) -> Tensor:
        """Return [B] log K, with first derivatives in the ends and in `times`."""
        overshoots_x, log_factors_x = self._extend_beyond_hull(x)
        overshoots_y, log_factors_y = self._extend_beyond_hull(y)
        chords = y.positions - x.positions
        shortening = overshoots_y - overshoots_x
        x, components_x = self._restrict_to_component(x)
        y, components_y = self._restrict_to_component(y)
        pairs = Pairs(x, y, hull_offsets=(shortening * (shortening - 2 * chords)).sum(1) / 4)
        components = components_x.masked_fill(components_x != components_y, -1)
        # Pairs without a common component stay at -inf, with a zero gradient.
        result = 0 * (times + pairs.squared_half_chords) - torch.inf
        for component in components[components >= 0].unique().tolist():
            rows = find_nonzero(components == component)
            values = self._evaluate_component(component, pairs.select(rows), gather_rows(times, rows))
            result = result.index_copy(0, rows, values)
        return result + log_factors_x + log_factors_y

    def _extend_beyond_hull(self, end: Sources) -> tuple[Tensor, Tensor]:
        """Return how far the positions lie beyond a cloud's samples, as [B, D], and the [B] terms of log K for that.

        K is constant from the outermost samples to a boundary that reflects, and falls linearly to one that absorbs.
        """
        domain = self.problem.domain
        overshoots = torch.zeros_like(end.positions)
        if isinstance(domain, Mesh) or not self.problem.boundary.nodes.any():
            return overshoots, overshoots[:, 0]
        tangents = domain.charts.get_frames(end.nearest)[:, : domain.dim]
        overshoots = ((end.positions - end.centroids)[:, None] @ tangents.mT @ tangents)[:, 0]
        if not self.problem.absorbs:
            return overshoots, torch.zeros_like(overshoots[:, 0])
        depths = (compute_outward_normals(domain, end.nodes) * overshoots[:, None]).sum(2)
        clearances = gather_rows(domain.cells.clearance, end.nodes)
        uncertainties = BOUNDARY_UNCERTAINTY * gather_rows(domain.charts.radius, end.nodes)
        factors = _smooth_ramp(clearances - depths, uncertainties) / _smooth_ramp(clearances, uncertainties)
        return overshoots, (end.weights * factors).sum(1).log()

    def _restrict_to_component(self, end: Sources) -> tuple[Sources, Tensor]:
        """Set the weights to zero outside the component of each end's free node of largest weight.

        Also return those [B] components, which are -1 on a Dirichlet boundary.
        """
        node_components = self.mode_sums.get_components(end.nodes)
        max_weights, max_indices = (end.weights.detach() * (node_components >= 0)).max(1, keepdim=True)
        components = node_components.gather(1, max_indices).masked_fill(max_weights < 1e-12, -1)
        return replace(end, weights=end.weights * (node_components == components)), components[:, 0]

    def _evaluate_component(self, component: int, pairs: Pairs, times: Tensor) -> Tensor:
        """Return [B] log K for `pairs` that all lie in `component`."""
        resolved_times = times.clamp(min=self._min_resolved_time)
        min_reference_times = torch.maximum(resolved_times, self._compute_chord_times(pairs))
        reference_times, terms = self._find_reference_times(component, pairs, min_reference_times)
        excess = self._interpolate_excess(pairs, terms, reference_times.detach())
        differentiable_excess = _attach_time_gradient(excess, reference_times)
        exponents = self._extrapolate_exponents(pairs, differentiable_excess, reference_times, times)

        # The diagonal is accurate before the reference time, so it is evaluated at the resolved time.
        log_diagonal_x, log_diagonal_y = terms.log_diagonal_x, terms.log_diagonal_y
        rows = find_nonzero(reference_times > resolved_times)
        if len(rows):
            earlier_terms = self.mode_sums.evaluate(
                component, pairs.x.nodes[rows], pairs.y.nodes[rows], resolved_times.detach()[rows]
            )
            log_diagonal_x = log_diagonal_x.index_copy(0, rows, earlier_terms.log_diagonal_x)
            log_diagonal_y = log_diagonal_y.index_copy(0, rows, earlier_terms.log_diagonal_y)

        if self.problem.equation.is_dissipative.any():
            residuals = self._compute_varadhan_residuals(pairs, terms, excess, reference_times)
            error_bounds = residuals * (1 - resolved_times / reference_times) * (reference_times / times - 1) / 2
            _check_error_bounds(error_bounds.detach(), exponents.detach())

        log_root_x = self._interpolate_log_root_diagonal(component, pairs.x, log_diagonal_x, resolved_times, times)
        log_root_y = self._interpolate_log_root_diagonal(component, pairs.y, log_diagonal_y, resolved_times, times)
        return log_root_x + log_root_y - exponents

    def _interpolate_excess(self, pairs: Pairs, terms: LogKernelTerms, times: Tensor) -> Tensor:
        """Return [B, 3] F - chord² / 4t and its two derivatives in log t, interpolated from the ends' nodes."""
        points_x, points_y = (gather_rows(self.problem.domain.points, end.nodes) for end in pairs.ends)
        squared_chords = torch.cdist(points_x, points_y, compute_mode="donot_use_mm_for_euclid_dist").square()
        signs = times.new_tensor([1, -1, 1])[:, None, None]  # each derivative of 1 / t in log t changes its sign
        excess = terms.exponents - signs * (squared_chords / (4 * times[:, None, None]))[:, None]
        weights_x, weights_y = (_normalise_weights(end) for end in pairs.ends)
        interpolated = (excess * (weights_x[:, :, None] * weights_y[:, None])[:, None]).sum((2, 3))
        return interpolated + signs.flatten() * (pairs.hull_offsets / times)[:, None]

    # The reference time

    def _compute_chord_times(self, pairs: Pairs) -> Tensor:
        """Return the [B] times from which chord² / 4t is within MAX_CHORD_FRACTION of the largest accurate F."""
        numerators = pairs.squared_half_chords / MAX_CHORD_FRACTION
        return torch.maximum((numerators / self._exponent_rate + 1e-60).sqrt(), numerators / self._max_exponent)

    def _compute_limit_residuals(self, pairs: Pairs, terms: LogKernelTerms, times: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B] log(F / the largest accurate F), and its derivative in log t, which is negative and detached."""
        excess = self._interpolate_excess(pairs, terms, times)
        chord_exponents = pairs.squared_half_chords / times
        exponents = (chord_exponents + excess[:, 0]).clamp(min=1e-3)
        limits = (self._exponent_rate * times).clamp(max=self._max_exponent)
        slopes = (excess[:, 1] - chord_exponents) / exponents - (limits < self._max_exponent).double()
        return (exponents / limits).log(), slopes.detach().clamp(max=-0.1)

    def _find_reference_times(self, component: int, pairs: Pairs, min_times: Tensor) -> tuple[Tensor, LogKernelTerms]:
        """Return the [B] first times from `min_times` on at which F is accurate, and the terms at those times."""
        terms = self.mode_sums.evaluate(component, pairs.x.nodes, pairs.y.nodes, min_times.detach())
        with torch.no_grad():
            rows = find_nonzero(self._compute_limit_residuals(pairs, terms, min_times)[0] > 0)
        if len(rows) == 0:
            return min_times, terms

        pairs = pairs.select(rows)
        roots = self._solve_reference_times(component, pairs, min_times.detach()[rows])
        root_terms = self.mode_sums.evaluate(component, pairs.x.nodes, pairs.y.nodes, roots)
        # A Newton step of length zero gives the roots their gradient, by the implicit function theorem.
        residuals, slopes = self._compute_limit_residuals(pairs, root_terms, roots)
        roots = roots * (1 - (residuals - residuals.detach()) / slopes)
        merged_terms = (field.index_copy(0, rows, update) for field, update in zip(terms, root_terms))
        return min_times.index_copy(0, rows, roots), LogKernelTerms(*merged_terms)

    @torch.no_grad()
    def _solve_reference_times(self, component: int, pairs: Pairs, min_times: Tensor) -> Tensor:
        """Return the [B] roots of `_compute_limit_residuals` after `min_times`, by safeguarded Newton steps."""
        times = 1.5 * min_times
        lower_bounds = min_times.clone()
        upper_bounds = torch.full_like(min_times, torch.inf)
        active = find_nonzero(min_times > 0)
        for _ in range(MAX_NEWTON_ITERATIONS):
            active_pairs = pairs.select(active)
            current = times[active]
            terms = self.mode_sums.evaluate(component, active_pairs.x.nodes, active_pairs.y.nodes, current)
            residuals, slopes = self._compute_limit_residuals(active_pairs, terms, current)
            lower = torch.where(residuals > 0, current, lower_bounds[active])
            upper = torch.where(residuals > 0, upper_bounds[active], current)
            lower_bounds[active] = lower
            upper_bounds[active] = upper

            # A step at most doubles the time. One that leaves the bracket is replaced by bisection.
            newton = current * (-residuals / slopes).clamp(max=math.log(2)).exp()
            times[active] = torch.where((newton >= lower) & (newton <= upper), newton, (lower * upper).sqrt())
            active = active[(times[active] / current).log().abs() > NEWTON_TOLERANCE]
            if len(active) == 0:
                break
        divergence_time = 2.0 ** (MAX_NEWTON_ITERATIONS // 2) * self._min_resolved_time
        if (upper_bounds.isinf() & (times > divergence_time)).any():
            raise _make_absorption_error("its kernel is below the accuracy of the modes at every time")
        return times

    # Extrapolation to earlier times

    def _extrapolate_exponents(self, pairs: Pairs, excess: Tensor, reference_times: Tensor, times: Tensor) -> Tensor:
        """Return [B] F at `times`, from the [B, 2] `excess` and its derivative in log t at `reference_times`.

        A slope above the noise means that the geodesic is longer than the chord, and that excess grows as 1 / t. Any
        other excess vanishes with t. Both continuations match the value and the slope at the reference time.
        """
        squared_half_chords = pairs.squared_half_chords
        time_ratios = times / reference_times
        relative_noise = EXCESS_NOISE + self._edge_noise / reference_times
        noise = relative_noise * (squared_half_chords / reference_times + NOISE_EXPONENT_OFFSET).sqrt()
        arc_excess = self._estimate_arc_excess(pairs) / reference_times
        arc_excess = torch.minimum(arc_excess, noise - excess[:, 1].clamp(max=0))

        values = excess[:, 0] - arc_excess
        slopes = -excess[:, 1] - arc_excess
        geodesic_weights = (1 - (noise / torch.maximum(slopes, noise)) ** 4).square()
        growing = values + slopes * (1 / time_ratios - 1)
        vanishing = time_ratios * (values * (2 - time_ratios) + slopes * (1 - time_ratios))
        exponents = (
            squared_half_chords / times + arc_excess / time_ratios + torch.lerp(vanishing, growing, geodesic_weights)
        )
        limits = squared_half_chords + reference_times * (arc_excess + geodesic_weights * slopes)
        return exponents + self._correct_far_exponents(pairs, limits, reference_times, times)

    def _correct_far_exponents(self, pairs: Pairs, limits: Tensor, reference_times: Tensor, times: Tensor) -> Tensor:
        """Return [B] terms of F that lower the `limits` [B] of t · F, as t tends to 0, to geodesic distance² / 4.

        The slope at a reference time averages over paths that are longer than the shortest. What it has in excess is
        continued as a multiple of log t, as for diffraction at a vertex, so that F and its slope stay continuous. The
        heat method's distances err on the long side too, so they never raise a limit.
        """
        corrections = torch.zeros_like(limits)
        if self.problem.domain.dim != 2 or self.problem.equation.is_dissipative.any():
            return corrections
        start, end = (spacings * estimate_landmark_spacing(self.problem) for spacings in FAR_DISTANCE_RANGE)
        weights = _smooth_step((4 * limits - start**2) / (end**2 - start**2))
        rows = find_nonzero((weights > 0) & (times < reference_times))
        if len(rows) == 0:
            return corrections
        pairs = pairs.select(rows)
        ends = (replace(end, weights=_normalise_weights(end)) for end in pairs.ends)
        excesses = self._landmark_distances.interpolate_excess(*ends)
        geodesic_limits = (
            pairs.squared_half_chords.clamp(min=1e-30).sqrt() + excesses / 2
        ).square() + pairs.hull_offsets
        ratios = gather_rows(reference_times / times, rows)
        surpluses = _smooth_ramp(gather_rows(limits, rows) - geodesic_limits, LIMIT_RAMP_WIDTH * geodesic_limits)
        factors = gather_rows(weights / reference_times, rows) * (1 + ratios.log() - ratios)
        return corrections.index_copy(0, rows, surpluses * factors)

    @cached_property
    def _landmark_distances(self) -> LandmarkDistances:
        return LandmarkDistances(self._hierarchy)

    def _estimate_arc_excess(self, pairs: Pairs) -> Tensor:
        """Return [B] (arc² - chord²) / 4 on a cloud, for a circular arc that is tangent to the charts at both ends.

        The noise of a cloud's modes would hide so small an excess. On a mesh the result is zero.
        """
        domain = self.problem.domain
        chords = pairs.y.positions - pairs.x.positions
        if isinstance(domain, Mesh):
            return torch.zeros_like(chords[:, 0])
        normal_lengths = []
        for end in pairs.ends:
            normals = domain.charts.get_frames(end.nodes)[:, :, domain.dim :]
            squared_lengths = (normals * chords[:, None, None]).sum(3).square().sum(2)
            normal_lengths.append((squared_lengths * _normalise_weights(end)).sum(1).clamp(min=1e-60).sqrt())
        # For half the arc's angle α, (α / sin α)² - 1 = sin² α / 3 + 8 sin⁴ α / 45 + ...
        squared_sines = normal_lengths[0] * normal_lengths[1] / (4 * pairs.squared_half_chords + 1e-30)
        return pairs.squared_half_chords * squared_sines * (1 / 3 + 8 / 45 * squared_sines)

    def _compute_varadhan_residuals(
        self, pairs: Pairs, terms: LogKernelTerms, excess: Tensor, reference_times: Tensor
    ) -> Tensor:
        """Return [B] |F'' + F'|, with derivatives in log t. It is zero under Varadhan's law.

        With a varying potential, also bound how far the decay of each diagonal differs from that at the local V.
        """
        residuals = (excess[:, 2] + excess[:, 1]).abs()
        potential = self.problem.potential
        if potential is None or potential.min() == potential.max():
            return residuals
        for end, log_diagonal in zip(pairs.ends, (terms.log_diagonal_x, terms.log_diagonal_y)):
            local_decay = gather_rows(potential, end.nodes) * reference_times[:, None]
            slope_errors = log_diagonal[:, 1] + self.problem.domain.dim / 2 + local_decay
            residuals = torch.maximum(residuals, (slope_errors * _normalise_weights(end)).sum(1).abs())
        return 2 * residuals  # a varying potential also deflects the paths

    # The diagonal

    def _interpolate_log_root_diagonal(
        self, component: int, end: Sources, log_diagonal: Tensor, resolved_times: Tensor, times: Tensor
    ) -> Tensor:
        """Return [B] log sqrt K_t(x, x) at `times`, from the [B, 3, c] `log_diagonal` of the nodes at `resolved_times`.

        The square root is interpolated, since it is linear in the distance from an absorbing boundary.
        """
        is_in_component = self.mode_sums.get_components(end.nodes) == component
        min_decay = self.mode_sums.basis.eigenvalues[component][0] * resolved_times.detach()
        max_log_diagonal = log_diagonal[:, 0].masked_fill(~is_in_component, -torch.inf).amax(1)
        if (max_log_diagonal + min_decay < MIN_LOG_DIAGONAL).any():
            raise _make_absorption_error(f"K(x, x) or K(y, y) is below exp({MIN_LOG_DIAGONAL}) of the slowest decay")

        log_diagonal = _attach_time_gradient(log_diagonal, resolved_times[:, None])
        values = log_diagonal[:, 0]
        rows = find_nonzero(times < resolved_times)
        if len(rows):
            extrapolated = self._extrapolate_log_diagonal(
                end.nodes[rows],
                is_in_component[rows],
                log_diagonal[rows],
                resolved_times[rows, None],
                times[rows, None],
            )
            values = values.index_copy(0, rows, extrapolated)

        log_roots = values.masked_fill(~is_in_component, -torch.inf) / 2
        max_log_roots = log_roots.detach().amax(1, keepdim=True)
        summands = end.weights * (log_roots - max_log_roots).exp()
        return max_log_roots[:, 0] + summands.sum(1).log()

    def _extrapolate_log_diagonal(
        self, nodes: Tensor, is_in_component: Tensor, log_diagonal: Tensor, resolved_times: Tensor, times: Tensor
    ) -> Tensor:
        """Return log K_t(x, x) at [B, c] `nodes` and [B, 1] `times`, from [B, 2, c] `log_diagonal` at `resolved_times`.

        The ratio to the Euclidean diagonal tends to 1 as the image term of a boundary does, as 1 + b exp(-a / t). The
        value and the slope at the resolved time determine a and b.
        """
        half_dim = self.problem.domain.dim / 2
        potential = 0.0 if self.problem.potential is None else gather_rows(self.problem.potential, nodes)
        log_ratios = log_diagonal[:, 0] + half_dim * (4 * math.pi * resolved_times).log() + potential * resolved_times
        ratios = log_ratios.clamp(-30, 30).exp()
        if self.problem.equation.is_dissipative.any():
            _check_boundary_times(is_in_component & (ratios < MIN_DIAGONAL_RATIO), resolved_times, times)

        image_terms = ratios - 1
        image_slopes = ratios * (log_diagonal[:, 1] + half_dim + potential * resolved_times)
        relative_slopes = image_terms * image_slopes / (image_terms.square() + DIAGONAL_NOISE**2)
        image_exponents = relative_slopes.clamp(min=0)  # a / t
        earlier_log_ratios = (image_terms * (image_exponents * (1 - resolved_times / times)).exp()).log1p()
        return earlier_log_ratios - half_dim * (4 * math.pi * times).log() - potential * times


def _check_error_bounds(error_bounds: Tensor, exponents: Tensor) -> None:
    """Raise if any of the [B] `error_bounds` of `exponents` exceeds both the absolute and the relative limit."""
    limits = (MAX_RELATIVE_ERROR * exponents).clamp(min=MAX_ABSOLUTE_ERROR)
    is_inaccurate = error_bounds > limits
    if is_inaccurate.any():
        index = int(find_nonzero(is_inaccurate)[0])
        raise _make_absorption_error(
            f"the estimated error is {float(error_bounds[index]):.3g}, above the limit of {float(limits[index]):.3g}"
        )


def _check_boundary_times(is_near_boundary: Tensor, resolved_times: Tensor, times: Tensor) -> None:
    """Raise if one of the [B, 1] `times` is too short for a node in the [B, c] mask `is_near_boundary`."""
    min_times = MIN_BOUNDARY_TIME_RATIO * resolved_times
    if (is_near_boundary & (times < min_times)).any():
        raise ValueError(
            "log_heat_kernel is not accurate so near an absorbing boundary at so short a time: multiply times by up to "
            f"{float((min_times / times).detach().max()):.2g}, or move x and y farther from the boundary"
        )


# Construction


def _list_basis_sizes(root: RootDiscretisation) -> list[int]:
    """Return the descending sizes of the bases of `root`, without those that are not well below what it resolves."""
    problem = root.problem
    max_size = MAX_BASIS_FUNCTIONS if is_refinable(problem, root.settings) else _count_resolved_functions(problem)
    sizes = [MAX_BASIS_FUNCTIONS]
    size = MAX_BASIS_FUNCTIONS
    while (size := size // BASIS_SIZE_RATIO) >= MIN_BASIS_FUNCTIONS:
        if 2 * size <= max_size:
            sizes.append(size)
    return sizes


def _assign_bases(root: RootDiscretisation, times: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each basis size with its weights [B] for the `times` [B]. They sum to 1, and are smooth in the time."""
    hints = root.get_cached("log_kernel_hints", lambda: estimate_spectrum(root.problem.equation))
    sizes = root.get_cached("log_kernel_sizes", lambda: _list_basis_sizes(root))
    total_weights = torch.ones_like(times)  # of this basis and all smaller ones
    for size, smaller_size in pairwise(sizes):
        ratios = times * hints.estimate_eigenvalue(smaller_size) / MIN_BASIS_DECAY_EXPONENT
        smaller_weights = _smooth_step((ratios - BLEND_START) / (1 - BLEND_START))
        yield size, total_weights - smaller_weights
        total_weights = smaller_weights
    yield sizes[-1], total_weights


def _build_log_kernel(root: RootDiscretisation, basis_size: int) -> LogKernel:
    """Return the kernel of up to `basis_size` functions. If a mesh is refined, its nodes keep their indices."""
    problem = _refine_for_log_kernel(root, basis_size)
    hierarchy = root.hierarchy if problem is root.problem else Hierarchy(problem)
    level = _select_basis_level(hierarchy, basis_size)
    basis_problem = problem if level is None else level.problem
    basis = build_reduced_basis(basis_problem, min(basis_size, _count_resolved_functions(basis_problem)))
    return LogKernel(hierarchy, ModeSums(basis, level), _average_squared_edges(basis_problem))


def _refine_for_log_kernel(root: RootDiscretisation, basis_size: int) -> Problem:
    """Return the problem of `root`, subdivided if it is a mesh with edges that are too long for the basis."""
    problem = root.problem
    if not is_refinable(problem, root.settings):
        return problem
    mesh = cast(Mesh, problem.domain)
    target_length = MAX_EDGE_LENGTH * math.sqrt(problem.volume / basis_size)
    subdivision = subdivide_mesh(mesh.points, mesh.faces, target_length, absorbing=find_absorbing_edges(problem))
    if subdivision and subdivision.rounds:
        return subdivision.refine_problem(problem).problem
    return problem


def _select_basis_level(hierarchy: Hierarchy, basis_size: int) -> Level | None:
    """Return the coarsest level that has enough nodes for the basis, or a coarser one if that has too many for memory.

    None stands for the problem itself.
    """
    level = None
    sufficient_count = MAX_CELL_NODES * basis_size
    for depth in count(1):
        node_count = len((level or hierarchy).problem.graph.mass)
        coarser_level = hierarchy.get_level(depth) if node_count > sufficient_count else None
        if coarser_level is None:
            break
        is_too_large = node_count > MAX_CELL_NODES * MAX_BASIS_FUNCTIONS
        if not is_too_large and 2 * len(coarser_level.problem.graph.mass) < sufficient_count:
            break
        level = coarser_level
    return level


def _average_squared_edges(problem: Problem) -> float:
    """Return q, the mean of `Problem.squared_edges` over the mass."""
    return float(problem.squared_edges @ problem.graph.mass) / problem.volume


def _count_resolved_functions(problem: Problem) -> int:
    """Return the number of basis functions that the nodes of `problem` resolve, by Weyl's law."""
    hints = estimate_spectrum(problem.equation)
    max_eigenvalue = MAX_RESOLVED_EIGENVALUE / _average_squared_edges(problem)
    resolved_count = int(hints.total_density * max_eigenvalue ** (hints.dimension / 2))
    return max(MIN_BASIS_FUNCTIONS, min(resolved_count, len(problem.graph.mass) // MIN_CELL_NODES))


# Entry point


def compute_log_kernel(root: RootDiscretisation, x: Tensor, y: Tensor, times: Tensor) -> Tensor:
    """Return [B] log K in the user's units, for [B] indices or [B, D] positions and [B] normalised `times`."""
    log_unit_volume = math.log(root.units.volume)
    if not root.problem.has_geometry:
        return _compute_graph_log_kernel(root, x, y, times) - log_unit_volume
    x, y, times = (
        limit_to_first_order(tensor, _FIRST_ORDER_MESSAGE) if tensor.requires_grad else tensor
        for tensor in (x, y, times)
    )
    result = torch.zeros_like(times)
    for basis_size, weights in _assign_bases(root, times):
        indices = find_nonzero(weights > 0)
        for block in iterate_blocks(len(indices), VALUES_PER_PAIR * root.inputs.points.shape[1], times.device, 2**22):
            rows = indices[block]
            values = _evaluate_pairs(root, basis_size, x[rows], y[rows], times[rows])
            result = result.index_add(0, rows, values * weights[rows].where(values.isfinite(), 1))
    return result - log_unit_volume


def _evaluate_pairs(root: RootDiscretisation, basis_size: int, x: Tensor, y: Tensor, times: Tensor) -> Tensor:
    """Return [B] log K in normalised units from one basis, which is built and cached on first use."""
    kernel = root.get_cached(("log_kernel", basis_size), lambda: _build_log_kernel(root, basis_size))
    ends_x = _locate_ends(root, kernel, "x", x)
    ends_y = _locate_ends(root, kernel, "y", y)
    values = kernel.evaluate(ends_x, ends_y, times)
    # Where heat is lost, the relative error of the parametrix has no bound.
    if isinstance(root.problem.domain, Cloud) and not root.problem.equation.is_dissipative.any():
        return get_parametrix(root).blend_log_kernel(ends_x, ends_y, times, values)
    return values


def _locate_ends(root: RootDiscretisation, kernel: LogKernel, parameter_name: str, locations: Tensor) -> Sources:
    """Return weights on the nodes of `kernel` for [B] point indices or [B, D] positions in the user's units."""
    samples = root.problem.domain.samples
    if locations.ndim == 1:
        return Sources.from_nodes(kernel.problem.domain, gather_rows(samples.index, locations))
    positions = samples.normalise(locations)
    end = kernel.problem.domain.locate_points(positions)
    is_near = (end.centroids - positions).detach().norm(dim=1) <= 1
    if not is_near.all():
        raise ValueError(
            f"the position {locations[~is_near][0].tolist()} in {parameter_name} is farther from the shape than the "
            "shape is large: pass positions in the coordinates of the points"
        )
    return end


def _compute_graph_log_kernel(root: RootDiscretisation, x: Tensor, y: Tensor, times: Tensor) -> Tensor:
    """Return [B] log K = log exp(-tS)[x, y] - log sqrt(mass[x] mass[y]) for the [B] point indices `x` and `y`."""
    operator = root.operator
    nodes = gather_rows(root.problem.domain.samples.index, torch.stack([x, y]))
    node_rows = operator.extend_by_zero(enumerate_rows(operator.free_nodes) + 1) - 1  # -1 at Dirichlet nodes
    rows_x, rows_y = gather_rows(node_rows, nodes)
    components = operator.matrix.pattern.components
    connected = find_nonzero((rows_x >= 0) & (rows_y >= 0) & (components[rows_x] == components[rows_y]))

    log_entries = torch.full_like(times, -torch.inf)
    time_derivatives = torch.zeros_like(times)
    log_entries[connected], time_derivatives[connected] = compute_log_entries(
        operator, rows_x[connected], rows_y[connected], times.detach()[connected]
    )
    time_increments = limit_to_first_order(times, _FIRST_ORDER_MESSAGE) - times.detach()  # zeros with a gradient
    log_root_mass = gather_rows(operator.equation.mass, nodes).log().mean(0)
    return log_entries + time_derivatives * time_increments - log_root_mass
