"""Geodesic distance: the heat method (Crane, Weischedel and Wardetzky, 2013).

Heat flows from the source for one short implicit step, (Δ - κ²) u = -δ. The distance is the function whose gradient is
nearest to the unit vectors X = -∇u / |∇u|, and so solves the Poisson equation Δφ = div X.

Every step uses only the weights, edge lengths and masses of the Laplacian's graph, so it serves meshes and clouds of
any dimension. On a mesh these are continuous in the points, whereas a gradient on triangles jumps at a Delaunay flip.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.symmetric_operator import MAX_UNORDERED_NODES, estimate_spectrum
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.search.kd_tree import compute_z_order
from .._geometry.search.neighbours import NeighbourSearch
from .._geometry.sources import Sources
from .._linalg.cholesky import Resolvent, prepare_inverses
from .._linalg.matrix import SymmetricMatrix
from .._linalg.solve import ShiftedSolve
from .._linalg.sparse import SparseOperator, SparsityPattern
from .._multilevel.subdivision import subdivide_mesh, subdivide_uniformly
from .._util.memory import retain_freed_memory
from .._util.progress import report_progress
from .._util.tensors import (
    allocate_empty,
    compute_squared_norms,
    enumerate_rows,
    find_first_members,
    gather_rows,
    iterate_blocks,
    map_blocks,
    scatter_sum,
    sum_into_columns,
)
from .shortest_paths import ShortestPaths

# The time step 1 / κ², in mean squared edge lengths. A longer step smooths away short paths, and a shorter one follows
# the directions of the edges, the more so the less regular they are.
MESH_TIME_STEP = 0.2
CLOUD_TIME_STEP = 0.35
MEAN_SERIES_TERMS = 4  # of the mean of exp(κ l cos θ). The truncation keeps it finite on any edge.
MIN_LOG_GRADIENT = (
    0.05  # |∇ log u| / κ is about 1. Below this value X is shorter than a unit vector, as at an antipode.
)

# Where u underflows, X comes from a longer step.
SOURCE_HEAT = 1e150  # centres the range of u, so that its reciprocal and the derivative of that stay finite
MIN_HEAT = 1e-145  # less may have come through an entry of the factor that has underflowed
HEAT_FLOOR = 1e-152  # u is clamped to this
TIME_STEP_GROWTH = 64  # the ratio of consecutive steps. 1 / κ is then 1.2% of the distance at which a step takes over
MAX_TIME_STEPS = 8  # the last of these reaches 500 million edges

# Subdivision of a mesh. A uniform one depends only on the face count, so distances stay continuous in the points.
MIN_FACE_COUNT = 4000  # of the subdivided mesh. With equilateral faces it has edges of sqrt(area) / 42
# If the uniform subdivision leaves long edges, as in a CAD part, edges are bisected by their length instead. That is
# where the root mean square length exceeds sqrt(area of the component) / this.
MIN_UNIFORM_EDGES_PER_SIDE = 22.3
# No edge then stays longer than sqrt(area of its component) / this. Neither is round, so that no round length ties.
EDGES_PER_SIDE = 31.7
MIN_COMPONENT_AREA_FRACTION = 1 / 16  # a smaller component gets the edge length of one with this fraction of the area
MAX_EXTRA_FACES = 2**17  # the subdivided mesh has at most this many faces more than twice the original count

VALUES_PER_NODE = 16  # the peak number of values in memory for each node and source
BLOCK_VALUES = 2**23  # of a block of sources on a CPU, which then stays within the retained memory
SOLVE_WIDTH = 4  # CHOLMOD solves for four columns at once


class _Stencil:
    """The graph of a problem on a symmetric sparsity pattern of M entries, with neighbouring nodes close in memory.

    Attributes:
        ranks: [n] the row of each node of the problem. All other attributes are in the order of the rows.
        weights: [M] w, which is not negative whatever the problem's own operator is.
        squared_lengths: [M] l², of the chords.
    """

    def __init__(self, problem: Problem) -> None:
        if isinstance(problem.domain, Mesh) and problem.laplacian.operator != "delaunay":
            problem = Problem(problem.domain, replace(problem.laplacian, operator="delaunay"))
        self.problem = problem
        graph = problem.graph
        hints = estimate_spectrum(problem.equation)
        rows = enumerate_rows(graph.mass)
        order = compute_z_order(hints.layout) if len(rows) > MAX_UNORDERED_NODES else rows
        self.ranks = torch.empty_like(order).index_copy_(0, order, rows)
        self.hints = replace(hints, density=hints.density.detach())[order]
        self.points = gather_rows(problem.domain.points, order)
        self.mass = gather_rows(graph.mass, order)

        edges = gather_rows(self.ranks, graph.edges)
        indices = torch.cat([edges, edges.flip(0), rows.expand(2, -1)], 1)
        weights = torch.cat([graph.weights, graph.weights, torch.zeros_like(self.mass)])
        self.pattern, self.weights = SparsityPattern.from_coo(indices, weights, len(rows))
        self._rows = self.pattern.rows.long()
        self.squared_lengths = map_blocks(
            lambda tails, heads: compute_squared_norms(
                gather_rows(self.points, tails) - gather_rows(self.points, heads)
            ),
            self._rows,
            self.pattern.columns,
            width=4 * self.points.shape[1],
        )
        self.components = self.pattern.components
        self.component_count = int(self.components.max()) + 1

    @cached_property
    def squared_spacings(self) -> Tensor:
        """Σ w l⁴ / Σ w l² [n] over the component of each row: a mean squared length that leans to the long edges."""
        moments = self.weights * self.squared_lengths
        second, fourth = (self.sum_components(self.sum_rows(x)) for x in (moments, moments * self.squared_lengths))
        return (fourth / second.clamp(min=1e-100)).clamp(min=1e-30)

    def sum_components(self, values: Tensor) -> Tensor:
        """Return the sum [n] of `values` [n] over the component of each row."""
        return gather_rows(scatter_sum(self.components, values, self.component_count), self.components)

    def sum_rows(self, entries: Tensor) -> Tensor:
        """Return the row sums [n] of `entries` [M]."""
        return scatter_sum(self._rows, entries, len(self.mass))

    def expand_rows(self, values: Tensor) -> Tensor:
        """Return the value [M] of `values` [n] for the row of each entry."""
        return gather_rows(values, self._rows)

    def subtract_from_diagonal(self, diagonal: Tensor, entries: Tensor) -> Tensor:
        """Return the entries [M] of diag(`diagonal`) - `entries`."""
        return (-entries).index_add_(0, self.pattern.diagonal, diagonal)

    def build_operator(self, entries: Tensor) -> SparseOperator:
        """Return the matrix with these `entries` [M], whose products are differentiable in them."""
        operator = SparseOperator(self.pattern.to_csr(entries.detach()))
        if entries.requires_grad:
            operator.indices = torch.stack([self.pattern.rows, self.pattern.columns])
            operator.entries = entries
        return operator


class _Inverse(NamedTuple):
    """The inverse of the positive definite matrix A with `entries` [M] on `pattern`."""

    pattern: SparsityPattern
    entries: Tensor
    resolvent: Resolvent  # of a matrix with the same values

    def solve(self, block: Tensor) -> Tensor:
        """Solve for an [n, C] `block`, with first derivatives in it and in the entries."""
        return ShiftedSolve.apply(self.entries, block, self.pattern, self.resolvent, 0)


def _refine_for_distance(stencil: _Stencil) -> _Stencil:
    """Subdivide the edges of a mesh on which a distance is far from linear. The original nodes keep their indices."""
    mesh = stencil.problem.domain
    if not isinstance(mesh, Mesh):
        return stencil
    points = mesh.points.detach()
    mass = stencil.mass.detach()
    areas = stencil.sum_components(mass).clamp(min=MIN_COMPONENT_AREA_FRACTION * mass.sum())
    rms_length = math.sqrt((stencil.squared_spacings.detach() / areas) @ mass / mass.sum())
    round_count = max(0, math.ceil(math.log(MIN_FACE_COUNT / len(mesh.faces), 4)))
    subdivision = None
    if rms_length * MIN_UNIFORM_EDGES_PER_SIDE > 2**round_count:
        # Scale each component to unit area, so that one target length serves all of them.
        scaled_points = points * gather_rows(areas.rsqrt(), stencil.ranks)[:, None]
        max_faces = 2 * len(mesh.faces) + MAX_EXTRA_FACES
        target_length = 1 / EDGES_PER_SIDE
        while subdivision is None:
            subdivision = subdivide_mesh(scaled_points, mesh.faces, target_length, max_faces=max_faces)
            target_length *= 2
    elif round_count:
        subdivision = subdivide_uniformly(points, mesh.faces, round_count)
    return stencil if subdivision is None else _Stencil(subdivision.refine_problem(stencil.problem).problem)


def _average_exponential(squared_exponents: Tensor, dim: int) -> Tensor:
    """Return the mean of exp(x cos θ) over the directions of `dim` dimensions, by its series in x²; I₀(x) for 2."""
    ones = squared_exponents.new_ones(())
    mean = ones
    for k in range(MEAN_SERIES_TERMS, 0, -1):
        mean = torch.addcmul(ones, mean, squared_exponents, value=1 / (2 * k * (2 * k + dim - 2)))
    return mean


class _HeatStep(NamedTuple):
    """The operators of one step length, fitted to plane waves u = exp(-κ x).

    Over the directions of an edge of length l, the ratio of such a u at its ends has the mean I = I₀(κl). The heat
    solves Σ w (√I u_i - u_j / √I) = δ_i, so it decays at the rate κ on long edges as on short ones. The slope of
    -log u / κ towards i is taken as g = c (√(u_j / u_i) - √(u_i / u_j)) / κl, where c(κl) makes it right on average.
    """

    inverse: _Inverse
    flux: SparseOperator  # w c / κ
    energy: SparseOperator  # w c² / 2κ²m, less its row sums on the diagonal

    def compute_divergence(self, heat: Tensor, mask: Tensor | None, excluded_mask: Tensor | None) -> Tensor:
        """Return the net flux [n, C] of X into each node, for the positive `heat` [n, C].

        X needs no tangent frames. Its component along an edge is g over the geometric mean of |∇ log u| / κ at the
        ends, and the square of that is the density Σ w l² g² / 2m of the Dirichlet energy. An edge counts if it lies
        within `mask` [n, C] and not within the subset `excluded_mask`. None stands for all nodes, and for no node.
        """
        reciprocals = heat.reciprocal()
        energies = self.energy.multiply(heat).mul_(reciprocals).addcmul_(self.energy.multiply(reciprocals), heat)
        roots = (energies.clamp_(min=MIN_LOG_GRADIENT**2).rsqrt_() * heat).sqrt_()  # √(u κ / |∇ log u|)

        def sum_fluxes(roots: Tensor) -> Tensor:
            ratios = roots * reciprocals
            return self.flux.multiply(roots).mul_(ratios).addcmul_(self.flux.multiply(ratios), roots, value=-1)

        divergence = sum_fluxes(roots if mask is None else roots * mask)
        return divergence if excluded_mask is None else divergence - sum_fluxes(roots * excluded_mask)


class HeatMethod:
    """The operators of the heat method, for a `problem` without boundary condition or potential.

    The factorisations are stored in `factor_cache`, which instances with the same values can share.
    """

    def __init__(self, problem: Problem, factor_cache: dict[Hashable, Resolvent]) -> None:
        self._stencil = stencil = _refine_for_distance(_Stencil(problem))
        self.problem = stencil.problem
        self.ranks = stencil.ranks
        self._factor_cache = factor_cache
        self._steps = [self._build_step(0)]

        # The divergence sums to zero on each component, so a Robin term at one node only fixes the free constant.
        degrees = stencil.sum_rows(stencil.weights)
        self._degrees = degrees.detach().clamp(min=1e-100)
        grounded = find_first_members(stencil.components, stencil.component_count)
        robin = gather_rows(degrees + stencil.mass, grounded).detach()
        self._poisson_inverse = self._build_inverse("Poisson", degrees.index_add(0, grounded, robin), stencil.weights)

    def _build_inverse(self, name: Hashable, diagonal: Tensor, weights: Tensor) -> _Inverse:
        """Return the inverse of diag(`diagonal`) - `weights`, with the factorisation that is cached under `name`."""
        stencil = self._stencil
        entries = stencil.subtract_from_diagonal(diagonal, weights)
        if name not in self._factor_cache:
            self._factor_cache[name] = Resolvent(SymmetricMatrix(stencil.pattern, entries.detach(), stencil.hints))
        return _Inverse(stencil.pattern, entries, self._factor_cache[name])

    def _build_step(self, index: int) -> _HeatStep:
        """Return the operators of the step that is TIME_STEP_GROWTH^`index` times as long as the first."""
        stencil = self._stencil
        dim = self.problem.domain.dim
        time_step = MESH_TIME_STEP if isinstance(self.problem.domain, Mesh) else CLOUD_TIME_STEP
        times = time_step * TIME_STEP_GROWTH**index * stencil.squared_spacings
        squared_exponents = stencil.squared_lengths / stencil.expand_rows(times)
        root_means = _average_exponential(squared_exponents, dim).sqrt()
        diagonal = stencil.sum_rows(stencil.weights * root_means)
        inverse = self._build_inverse(index, diagonal + (diagonal == 0), stencil.weights / root_means)

        slope_factors = stencil.expand_rows(times.sqrt()) / _average_exponential(squared_exponents / 4, dim + 2)
        fluxes = stencil.weights * slope_factors
        energies = fluxes * slope_factors / stencil.expand_rows(-2 * stencil.mass)
        energies = stencil.subtract_from_diagonal(stencil.sum_rows(energies), energies)
        return _HeatStep(inverse, stencil.build_operator(fluxes), stencil.build_operator(energies))

    def factorise(self, column_count: int) -> None:
        """Factorise both matrices with the solver that is fastest for `column_count` right-hand sides."""
        inverses = self._steps[0].inverse, self._poisson_inverse
        prepare_inverses([(inverse.resolvent, 0) for inverse in inverses], column_count)

    def compute_distances(self, sources: Sources) -> Tensor:
        """Return the [n, S] distances from `sources` on the domain of `self.problem`, in the order of `ranks`."""
        stencil = self._stencil
        rows, weights, components = self._locate_rows(sources)
        strengths = SOURCE_HEAT * gather_rows(self._degrees, rows).amax(1, keepdim=True)
        is_unreachable = stencil.components[:, None] != components if stencil.component_count > 1 else None
        heats, masks = self._diffuse(sum_into_columns(rows, weights * strengths, len(stencil.mass)), is_unreachable)
        potentials = self._integrate_directions(heats, masks)

        # Near the source, where the heat is, distances equal chords. That fixes the constant.
        chords = torch.cdist(stencil.points, sources.positions, compute_mode="donot_use_mm_for_euclid_dist")
        excesses = potentials - chords
        fit_weights = _weigh_chords(chords).mul_(heats[0])
        offsets = stencil.mass @ (excesses * fit_weights) / (stencil.mass @ fit_weights)
        return _add_chords(excesses - offsets, chords, (rows, enumerate_rows(rows)[:, None]), is_unreachable)

    def compute_min_distances(self, sources: Sources) -> Tensor:
        """Return the [n, 1] distances to the nearest of `sources`, in the order of `ranks`."""
        stencil = self._stencil
        solve = self._steps[0].inverse.solve
        mass = stencil.mass[:, None]
        rows, weights, components = self._locate_rows(sources)
        is_unreachable = ~torch.isin(stencil.components, components)[:, None]
        # Scale each source so that the heat there is about the same, however densely the sources lie.
        diracs = torch.zeros_like(mass).scatter_reduce(0, rows.view(-1, 1), weights.view(-1, 1), "amax")
        diracs = diracs / solve(diracs).where(diracs > 0, 1) * SOURCE_HEAT
        heats, masks = self._diffuse(diracs, is_unreachable)
        potentials = self._integrate_directions(heats, masks)

        # Each source has its own constant. A node takes their mean, weighted by the heat that arrives from each.
        nearest = NeighbourSearch(sources.positions.detach())(stencil.points.detach(), 1)[1][:, 0]
        chords = (stencil.points - gather_rows(sources.positions, nearest)).norm(dim=1, keepdim=True)
        excesses = potentials - chords
        fit_weights = _weigh_chords(chords).mul_(mass)
        weighted_offsets = diracs * (solve(excesses * fit_weights) / solve(fit_weights))
        *means, offsets = (step.inverse.solve(weighted_offsets) / heat for step, heat in zip(self._steps, heats))
        for mean, mask in zip(means[::-1], masks[::-1]):
            offsets = mean.where(mask, offsets)
        return _add_chords(excesses - offsets, chords, (rows,), is_unreachable)

    def _locate_rows(self, sources: Sources) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows [S, c] and weights [S, c] of `sources`, and the one component [S] to which each belongs."""
        components = self._stencil.components
        rows = gather_rows(self.ranks, sources.nodes)
        nearest_rows = gather_rows(self.ranks, sources.nearest)
        source_components = gather_rows(components, nearest_rows)
        weights = sources.weights * (gather_rows(components, rows) == source_components[:, None])
        return rows.where(weights > 0, nearest_rows[:, None]), weights, source_components

    def _diffuse(self, diracs: Tensor, is_unreachable: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """Return the heat [n, C] after ever longer steps, until it underflows at no node outside `is_unreachable`.

        The second list holds, for each step but the last, the mask [n, C] of the nodes at which it does not underflow.
        """
        heats: list[Tensor] = []
        masks: list[Tensor] = []
        while True:
            if len(heats) == len(self._steps):
                with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):  # not in a checkpoint
                    self._steps = [*self._steps[: len(heats)], self._build_step(len(heats))]
            heat = self._steps[len(heats)].inverse.solve(diracs)
            if is_unreachable is not None:
                heat = heat.masked_fill(is_unreachable, 1)
            if heat.amin() > MIN_HEAT:
                return [*heats, heat], masks
            heats.append(heat.clamp(min=HEAT_FLOOR))
            if len(heats) == MAX_TIME_STEPS:
                return heats, masks
            masks.append(heat > MIN_HEAT)

    def _integrate_directions(self, heats: list[Tensor], masks: list[Tensor]) -> Tensor:
        """Return φ [n, C], up to a constant. Each edge takes X from the first of `heats` that is valid at both ends."""
        divergences = (
            step.compute_divergence(heat, mask, previous_mask)
            for step, heat, mask, previous_mask in zip(self._steps, heats, [*masks, None], [None, *masks])
        )
        return self._poisson_inverse.solve(reduce(torch.add, divergences))


def _weigh_chords(chords: Tensor) -> Tensor:
    """Return the positive factors by which the fit of a constant omits the first ring, where φ rounds off its cone.

    The product of chord⁴ and the heat is greatest about two edges from the source.
    """
    return chords.square().square_().add_(1e-100)


def _add_chords(excesses: Tensor, chords: Tensor, sources: tuple[Tensor, ...], is_unreachable: Tensor | None) -> Tensor:
    """Return the distances [n, C] that exceed the `chords` by `excesses`, but by 0 at the indices `sources`.

    No distance is less than its chord.
    """
    distances = excesses.clamp_(min=0).index_put_(sources, excesses.new_zeros(())).add_(chords)
    return distances if is_unreachable is None else distances.masked_fill_(is_unreachable, torch.inf)


def _prepare_solver(
    root: RootDiscretisation, locations: Tensor, factor_owner: RootDiscretisation
) -> tuple[HeatMethod | ShortestPaths, Sources, Tensor]:
    """Return the cached solver of `root`, `locations` as sources on its nodes, and its row [N] for each point."""
    problem = root.geometry.problem
    samples = problem.domain.samples
    if root.is_data:
        return ShortestPaths.from_root(root), root.locate_sources(locations), samples.index

    factor_cache: dict[Hashable, Resolvent] = factor_owner.get_cached("distance_factors", dict)
    heat_method = root.get_cached("heat_method", lambda: HeatMethod(problem, factor_cache))
    if locations.ndim == 2:
        sources = heat_method.problem.locate_points(samples.normalise(locations))
    else:
        sources = Sources.from_nodes(heat_method.problem.domain, gather_rows(samples.index, locations))
    return heat_method, sources, gather_rows(heat_method.ranks, samples.index)


def compute_distances(
    root: RootDiscretisation,
    locations: Tensor,
    dtype: torch.dtype,
    *,
    to_nearest: bool = False,
    factor_owner: RootDiscretisation | None = None,
) -> Tensor:
    """Return [S, N] distances in the user's units, from `locations` that are [S] indices or [S, D] positions.

    With `to_nearest`, return the [N] distances to the nearest of them instead. Sources are processed in blocks. For a
    gradient only the result is stored, and the backward pass solves each block again. The factorisations are cached on
    `factor_owner`, a root with the same values that outlives `root`.
    """
    solver, sources, point_rows = _prepare_solver(root, locations, factor_owner or root)
    if isinstance(solver, HeatMethod):
        solver.factorise(1 if to_nearest else len(sources))
    scale = root.geometry.problem.domain.samples.scale
    points = sources.domain.points

    def convert_to_points(distances: Tensor) -> Tensor:
        return gather_rows(distances, point_rows).mul_(scale).to(dtype).T

    def compute_rows(rows: slice) -> Tensor:
        distances = solver.compute_distances(sources[rows])
        report_progress((rows.stop - rows.start) / len(sources))
        return convert_to_points(distances)

    if to_nearest:
        return convert_to_points(solver.compute_min_distances(sources))[0]
    values_per_source = VALUES_PER_NODE * len(points)
    max_values = SOLVE_WIDTH * values_per_source * max(1, BLOCK_VALUES // (SOLVE_WIDTH * values_per_source))
    retain_freed_memory()
    blocks = iterate_blocks(len(sources), values_per_source, locations.device, max_values)
    if points.requires_grad:
        return torch.cat(
            [checkpoint(compute_rows, rows, use_reentrant=False, preserve_rng_state=False) for rows in blocks]
        )
    result = allocate_empty(points, len(sources), len(point_rows), dtype=dtype)
    for rows in blocks:
        result[rows] = compute_rows(rows)
    return result
