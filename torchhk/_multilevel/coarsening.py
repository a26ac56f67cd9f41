"""Adaptive algebraic coarsening: a hierarchy of equations, each on a subset of the nodes of the one before.

The coarse stiffness is Pᵀ L P and the coarse mass Pᵀ m, so every cut of the graph conducts at least as well as before,
and none that was open is closed. The prolongation P is fitted to test vectors that the equation itself has smoothed:
the coordinates, which then bend around holes and ignore wrinkles (Owhadi and Zhang's harmonic coordinates), and random
vectors. A node at which P does not reproduce the random vectors stays a coarse node. That one rule preserves necks,
slits, folds and sharp changes of conductance, so a level is graded: it is fine only around those.

The random vectors are smoothed first on the graph of the aggregates, where a long smoothing is cheap. The nodes then
only have to remove the steps between aggregates.

H denotes the width of a coarse cell, A the number of aggregates, and C the number of test vectors.
"""

import math
from collections import deque

import torch
from torch import Tensor

from .._geometry.domain import Nodes
from .._geometry.graph import Boundary, Equation, Graph
from .._geometry.problem import Problem
from .._geometry.segments import rank_points
from .._linalg.chebyshev import iterate_recurrence
from .._linalg.sparse import (
    add_transpose,
    assemble_upper_csr,
    compute_galerkin_product,
    get_csr_indices,
    multiply_sparse,
    replace_csr_values,
)
from .._util.tensors import (
    draw_fixed_random,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    hash_indices,
    map_blocks,
    scatter_min,
    scatter_sum,
)
from .aggregation import assign_to_seeds, dilate_mask, select_edges, select_seeds
from .interpolation import fit_prolongation
from .levels import Level, Transfer

# Cell widths of the hierarchy
REFERENCE_CELL_COUNT = 7000  # One level has cells of this fraction of the volume, which resolves the automatic times.
MIN_FIRST_WIDTH = 1.9  # in typical edge lengths, at which the first level has a third of the nodes
MAX_RETAINED_FRACTION = 0.75  # of the nodes that are not seeds. A level that retains more ends the hierarchy.

# Coarse nodes
SEED_SPACING = 0.74  # in H. Random seeds with this minimum distance have an area of about H² each.
WEAK_EDGE_FRACTION = 0.02  # An edge with less of its endpoints' conductance does not make them neighbours.
MAX_INTERPOLATION_ERROR = 0.08  # of the random vectors' difference between seeds. Their curvature causes about 0.02.
SINGULAR_ERROR = 0.75  # Chance hardly ever gives this error. Heat flow concentrates there, as in a neck.
MAX_SMOOTH_REACTION = 0.05  # V · H² up to which a potential leaves the solutions linear over a cell
BUFFER_RADIUS = 2.5  # in H. This close to a singularity or a sink, solutions are too far from linear.
MIN_BUFFER_EDGE_LENGTH = 0.2  # in H, which bounds the number of rings in a buffer

# Test vectors. Each of their two filters reduces the modes above its cutoff to its gain.
AGGREGATE_CUTOFF = 0.015  # relative to the highest mode of the aggregates, for a standard deviation of about 6 H
AGGREGATE_GAIN = 1e-3
NODE_CUTOFF = 3  # in 1 / H², below the lowest mode of the largest aggregates
NODE_GAIN = 0.03  # of the steps between aggregates, which then stay below the error that curvature causes
MAX_EMBEDDING_DIM = 11  # A surface that is randomly projected to this many coordinates is nowhere folded.
MAX_FLOAT32_COORDINATE = 1000  # in H. Beyond it, smoothing in float32 moves a coordinate by more than 0.01 H.
MIN_RANDOM_VECTOR_COUNT = 5
MIN_TEST_VECTOR_COUNT = 8  # These fill a vector register, so fewer would cost as much.
# A node's rate, 2 · degree / mass, is capped by raising its mass, which distorts the test vectors there. The cap is the
# lowest within these bounds at which nearly all nodes stay below half the mass of a median aggregate.
MIN_RATE_CAP = 90  # in 1 / H²
MAX_RATE_CAP = 400
HEAVY_NODE_FRACTION = 5e-4  # of the nodes may exceed that mass


class Hierarchy:
    """The coarse levels of a problem. They depend on no request, and are built on first use.

    Level 0 is the problem itself. The cells of each further level are at least twice as wide as those before.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._dim = problem.domain.dim or 2  # of the simplices on which levels interpolate. A graph has no dimension.
        self._levels: tuple[Level, ...] = (
            Level(problem, problem, (), torch.zeros_like(problem.equation.dirichlet_mask)),
        )
        self._widths: dict[int, float] = {}
        self._is_complete = False

    def get_width(self, depth: int) -> float:
        """Return the cell width of level `depth` ≥ 1, for which only the levels before it are built.

        Up to that of `REFERENCE_CELL_COUNT` cells, it is rounded up to that width over a power of two.
        Widths below the typical edge of the previous level are skipped, as after the slivers of a mesh are gone.
        """
        if depth not in self._widths:
            previous = self.get_level(depth - 1)
            if previous is None:
                return math.inf
            graph = previous.problem.graph
            # On a lattice, a node's mass over its degree is the squared edge length over 2d.
            edge_length = float((2 * self._dim * graph.mass / graph.degree).nanmedian().sqrt())
            min_width = MIN_FIRST_WIDTH * edge_length
            if depth > 1:
                min_width = max(edge_length, 2 * self.get_width(depth - 1))
            if not 0 < min_width < math.inf:
                return math.inf
            reference_width = (self.problem.volume / REFERENCE_CELL_COUNT) ** (1 / self._dim)
            width = reference_width * 2 ** math.ceil(math.log2(min_width / reference_width))
            self._widths[depth] = min_width if min_width > reference_width else width
        return self._widths[depth]

    def get_level(self, depth: int) -> Level | None:
        """Return level `depth`, or None if the hierarchy ends before it."""
        while depth >= len(levels := self._levels) and not self._is_complete:
            previous = levels[-1]
            width = self.get_width(len(levels))
            step = _coarsen_equation(previous.problem.equation, previous.singular_mask, width, self._dim)
            if step is None:
                self._is_complete = True
            else:
                equation, singular_mask, transfer = step
                problem = self._build_problem(equation)
                self._levels = (*levels, Level(problem, self.problem, (*previous.transfers, transfer), singular_mask))
        return self._levels[depth] if depth < len(self._levels) else None

    def get_levels(self, depth: int) -> tuple[Level, ...]:
        """Return those of the levels 1 to `depth` that exist."""
        self.get_level(depth)
        return self._levels[1 : depth + 1]

    def _build_problem(self, equation: Equation) -> Problem:
        """Wrap a coarse `equation` as a problem on bare nodes."""
        positions = equation.coordinates
        if positions is None:
            positions = equation.mass.new_empty(len(equation.mass), 0)
        domain = Nodes(positions, 0 if equation.dim is None else equation.dim)
        assembled = equation.graph, Boundary(equation.dirichlet_mask, equation.robin)
        return Problem(domain, self.problem.laplacian, True, None, equation.potential, assembled)


def _coarsen_equation(
    equation: Equation, singular_mask: Tensor, width: float, dim: int
) -> tuple[Equation, Tensor, Transfer] | None:
    """Coarsen to simplices of dimension `dim` that are about `width` across, wherever the equation allows it.

    `singular_mask` [n] marks where an earlier step found heat flow to concentrate. Return the coarse equation, the
    same mask for its nodes, and the transfer, or None if no wider cells would coarsen the equation either.
    """
    if not width**dim < equation.mass.sum():
        return None
    degree = equation.graph.degree
    half_stiffness = _assemble_half_stiffness(equation.graph, degree)
    graph = equation.graph
    if len(graph.weights) > 1.5 * (len(half_stiffness.values()) - len(degree)):  # Clouds list each edge twice.
        graph = _convert_to_graph(half_stiffness, graph.mass)
    embedding = compute_embedding(equation)

    lengths = _compute_edge_lengths(graph, embedding).div_(SEED_SPACING * width)
    lengths.masked_fill_(find_weak_edges(graph, degree), math.inf)
    ranks = enumerate_rows(degree) if equation.coordinates is None else rank_points(equation.coordinates)
    is_seed = select_seeds(graph.edges, lengths, len(degree), ranks)
    seeds = find_nonzero(is_seed)
    aggregates, seed_distances = assign_to_seeds(graph.edges, lengths, is_seed)
    aggregate_graph = _build_aggregate_graph(graph, lengths, aggregates, seed_distances, len(seeds))
    aggregate_edges = aggregate_graph.edges
    del graph, lengths
    if aggregate_edges.numel() == 0:
        return None

    embedding = _reduce_precision(embedding, width)  # The lengths above must not depend on the pose by rounding.
    random_count = max(MIN_RANDOM_VECTOR_COUNT, MIN_TEST_VECTOR_COUNT - embedding.shape[1])
    random_vectors = _draw_smooth_vectors(aggregate_graph, ranks[seeds], random_count).to(embedding)
    vectors = torch.cat([embedding, gather_rows(random_vectors, aggregates)], 1)
    vectors = _smooth_test_vectors(vectors, half_stiffness, equation.mass, aggregate_graph.mass.median(), width)
    nodes, weights, errors = fit_prolongation(vectors, embedding.shape[1], seeds, aggregates, aggregate_edges, dim)

    is_sink = equation.dirichlet_mask | (equation.reaction.abs() * width**2 > MAX_SMOOTH_REACTION * equation.mass)
    singular_mask = singular_mask | (errors > SINGULAR_ERROR)
    needs_buffer = scatter_sum(aggregates, (is_sink | singular_mask).int(), len(seeds)) > 0
    radii = scatter_min(aggregates, -seed_distances, seed_distances.new_zeros(len(seeds))).neg() * SEED_SPACING
    aggregate_distances = gather_rows(radii, aggregate_edges).sum(0).clamp(min=MIN_BUFFER_EDGE_LENGTH)
    is_in_buffer = gather_rows(
        dilate_mask(needs_buffer, aggregate_edges, aggregate_distances, BUFFER_RADIUS), aggregates
    )

    retained = find_nonzero(((errors > MAX_INTERPOLATION_ERROR) | is_in_buffer) & ~is_seed)
    if len(retained) > MAX_RETAINED_FRACTION * (len(degree) - len(seeds)):
        return None
    nodes[retained] = (len(seeds) + enumerate_rows(retained))[:, None]
    transfer = Transfer(nodes, weights, torch.cat([seeds, retained]))
    coarse_equation = _project_equation(equation, half_stiffness, transfer)
    return coarse_equation, gather_rows(singular_mask, transfer.fine_indices), transfer


def _assemble_half_stiffness(graph: Graph, degree: Tensor) -> Tensor:
    """Return the upper triangular CSR matrix U with U + Uᵀ = L, without the sinks. Each row starts at its diagonal."""
    edges = torch.cat([enumerate_rows(degree).int().expand(2, -1), graph.edges.int()], 1)
    return assemble_upper_csr(edges, torch.cat([degree / -2, graph.weights]).neg_(), len(degree))


def _convert_to_graph(stiffness: Tensor, mass: Tensor) -> Graph:
    """Return the graph whose weights are the negated entries of the CSR `stiffness` above its diagonal."""
    indices = get_csr_indices(stiffness)
    upper = find_nonzero(indices[0] < indices[1])
    edges = torch.stack([gather_rows(ends, upper) for ends in indices]).long()
    return Graph(edges, gather_rows(stiffness.values(), upper).neg_(), mass)


def find_weak_edges(graph: Graph, degree: Tensor) -> Tensor:
    """Return a mask [E] of the edges whose weight is small relative to the `degree` [n] of both endpoints."""
    limits = degree.float().clamp(min=0) * WEAK_EDGE_FRACTION

    def compare_weights(weights: Tensor, tails: Tensor, heads: Tensor) -> Tensor:
        return weights.float() <= torch.minimum(gather_rows(limits, tails), gather_rows(limits, heads))

    return map_blocks(compare_weights, graph.weights, *graph.edges)


def _compute_edge_lengths(graph: Graph, embedding: Tensor) -> Tensor:
    """Return the float32 lengths [E] of the edges in `embedding` [n, D].

    If D = 0, a length is the square root of the diffusion time across the edge, scaled as on a triangular lattice.
    """
    if embedding.shape[1] == 0:
        return (2 / 3 * gather_rows(graph.mass, graph.edges).amin(0) / graph.weights).float().sqrt_()
    columns = embedding.T.contiguous()

    def measure_edges(tails: Tensor, heads: Tensor) -> Tensor:
        squared_lengths = columns.new_zeros(len(tails))
        for column in columns:
            offsets = gather_rows(column, tails).sub_(gather_rows(column, heads))
            squared_lengths.addcmul_(offsets, offsets)
        return squared_lengths.float().sqrt_()

    return map_blocks(measure_edges, *graph.edges)


def _build_aggregate_graph(
    graph: Graph, lengths: Tensor, aggregates: Tensor, seed_distances: Tensor, aggregate_count: int
) -> Graph:
    """Return the graph of the `aggregates` [n], with each edge once.

    An edge of `graph` between two aggregates conducts as if it were stretched from its length in `lengths` [E] to that
    of the path between their seeds. `seed_distances` [n] are in the same unit. Edges of infinite length are dropped.
    """
    ends = gather_rows(aggregates.int(), graph.edges)
    is_cut = (ends[0] != ends[1]).logical_and_(lengths < math.inf)
    lengths, weights = (gather_rows(values, find_nonzero(is_cut)) for values in (lengths, graph.weights))
    path_lengths = gather_rows(seed_distances, select_edges(graph.edges, is_cut)).sum(0).add_(lengths)
    entries = (lengths / path_lengths).nan_to_num_(1).mul_(weights.float()).neg_()
    stiffness = assemble_upper_csr(select_edges(ends, is_cut), entries, aggregate_count)
    return _convert_to_graph(stiffness, scatter_sum(aggregates, graph.mass, aggregate_count))


def _project_equation(equation: Equation, half_stiffness: Tensor, transfer: Transfer) -> Equation:
    """Return the Galerkin equation Pᵀ L P, with lumped mass and sinks. Some of its weights are slightly negative."""
    operator = transfer.operator
    half_product = compute_galerkin_product(half_stiffness, operator.get_matrix(), operator.get_matrix(transpose=True))
    amounts = [equation.mass, equation.robin]
    if equation.potential is not None:
        amounts.append(equation.mass * equation.potential)
    coarse_amounts = transfer.apply_transpose(torch.stack(amounts, 1)).T.contiguous()
    mass, robin = coarse_amounts[:2]
    potential = None if equation.potential is None else coarse_amounts[2] / mass
    coordinates = None if equation.coordinates is None else gather_rows(equation.coordinates, transfer.fine_indices)
    dirichlet_mask = gather_rows(equation.dirichlet_mask, transfer.fine_indices)
    graph = _convert_to_graph(add_transpose(half_product), mass)
    return Equation(graph, robin, dirichlet_mask, potential, coordinates, equation.dim)


# Test vectors


def compute_embedding(equation: Equation) -> Tensor:
    """Return the coordinates [n, D ≤ MAX_EMBEDDING_DIM], with D = 0 if the equation has none.

    More coordinates are projected at random, preserving distances on average.
    """
    coordinates = equation.coordinates
    if coordinates is None:
        return equation.mass.new_empty(len(equation.mass), 0)
    ambient_dim = coordinates.shape[1]
    if ambient_dim <= MAX_EMBEDDING_DIM:
        return coordinates
    axes = draw_fixed_random(ambient_dim, MAX_EMBEDDING_DIM, device=coordinates.device, normal=True)
    return coordinates @ torch.linalg.qr(axes)[0] * math.sqrt(ambient_dim / MAX_EMBEDDING_DIM)


def _reduce_precision(embedding: Tensor, width: float) -> Tensor:
    """Return `embedding` in float32, unless the round-off would matter within a cell of this `width`."""
    if embedding.numel() > 0 and embedding.abs().max() > MAX_FLOAT32_COORDINATE * width:
        return embedding
    return embedding.float()


def _draw_smooth_vectors(graph: Graph, ranks: Tensor, count: int) -> Tensor:
    """Return `count` random vectors [A, count] that are smooth over several edges of `graph`.

    They start as hashes of the distinct `ranks` [A]. The degree stands in for the mass, so the smoothing follows the
    local size of the aggregates.
    """
    hashes = hash_indices(hash_indices(ranks[:, None] + 1) ^ torch.arange(count, device=ranks.device))
    noise = (hash_indices(hashes) / 2**30 - 1).float()
    degree = graph.degree
    half_stiffness = _assemble_half_stiffness(graph, degree)
    mass = 2 * degree.clamp(min=1e-30)
    return _apply_low_pass_filter(noise, half_stiffness, mass, 1, AGGREGATE_CUTOFF, AGGREGATE_GAIN)


def _smooth_test_vectors(
    vectors: Tensor, half_stiffness: Tensor, mass: Tensor, aggregate_mass: Tensor, width: float
) -> Tensor:
    """Return `vectors` [n, C] without their variation within a cell of this `width`. `aggregate_mass` is a median."""
    magnitudes = half_stiffness.values().abs()
    row_sums = torch.segment_reduce(magnitudes, "sum", offsets=half_stiffness.crow_indices(), unsafe=True)
    row_sums += scatter_sum(
        half_stiffness.col_indices().long(), magnitudes, len(mass)
    )  # of |L|, for Gershgorin's bound
    large_row_sum = row_sums.topk(1 + int(HEAVY_NODE_FRACTION * len(row_sums)))[0][-1]
    rate_cap = (2 * large_row_sum / aggregate_mass).clamp(MIN_RATE_CAP / width**2, MAX_RATE_CAP / width**2)
    mass = torch.maximum(mass, row_sums / rate_cap)
    max_eigenvalue = float((row_sums / mass).max())
    return _apply_low_pass_filter(vectors, half_stiffness, mass, max_eigenvalue, NODE_CUTOFF / width**2, NODE_GAIN)


def _apply_low_pass_filter(
    vectors: Tensor, half_stiffness: Tensor, mass: Tensor, max_eigenvalue: float, cutoff: float, gain: float
) -> Tensor:
    """Return p(M⁻¹ L) `vectors` [n, C], for a single Chebyshev polynomial p with p(0) = 1.

    It falls about exponentially for small λ, and is below `gain` from `cutoff` up to `max_eigenvalue`.
    """
    max_eigenvalue = max(max_eigenvalue, 2 * cutoff)
    angle_at_zero = math.acosh((max_eigenvalue + cutoff) / (max_eigenvalue - cutoff))
    order = math.ceil(math.acosh(1 / gain) / angle_at_zero)

    # The recurrence multiplies by 2X, where X maps the stopband of M⁻¹ L to [-1, 1].
    diagonal = half_stiffness.crow_indices()[:-1].long()
    shifted_diagonal = gather_rows(half_stiffness.values(), diagonal) - (max_eigenvalue + cutoff) / 4 * mass
    values = half_stiffness.values().to(vectors, copy=True).index_copy_(0, diagonal, shifted_diagonal.to(vectors))
    operator = add_transpose(replace_csr_values(half_stiffness, values))
    row_scales = (-4 / (max_eigenvalue - cutoff) / mass).to(vectors)
    operator.values().mul_(gather_rows(row_scales, torch.repeat_interleave(operator.crow_indices().diff())))
    terms = iterate_recurrence(
        lambda previous, current: multiply_sparse(operator, current, previous), vectors, order + 1
    )
    (last_term,) = deque(terms, maxlen=1)
    return last_term.div_(math.cosh(order * angle_at_zero))
