"""The symmetrised matrix of one equation, with its factorisations, its eigenpairs and a Weyl-law spectrum estimate."""

import math
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import scipy
import torch
from torch import Tensor

from .._geometry.graph import Equation
from .._geometry.search.kd_tree import compute_z_order
from .._linalg.cholesky import Resolvent
from .._linalg.eigenpairs import compute_smallest_eigenpairs
from .._linalg.matrix import MatrixHints, NullSpace, SymmetricMatrix
from .._linalg.sparse import SparsityPattern
from .._util.tensors import draw_fixed_random, enumerate_rows, find_nonzero, gather_rows, to_numpy
from .eigenpair_cache import CacheEntry, EigenpairCache, Modes, Precision

MAX_UNORDERED_NODES = 5000  # up to this many nodes, their order does not matter for speed
MAX_FLOAT64_NODES = 20_000  # up to this many nodes, eigenvectors in double precision are cheap
EIGENVALUE_TOLERANCE = 1e-4  # the greatest relative error of a cached eigenvalue
MIXING_EXPONENT = 10  # λ t of the slowest mode at the mixing time

# The estimate of a graph's dimension.
LANDMARK_COUNT = 3  # the nodes whose hop distances are used as coordinates
MESH_FRONTIER_WIDTH = 2.5  # the largest level of a breadth-first search on a triangle mesh, in units of sqrt(n)
MESH_STENCIL_SIZE = 7  # the entries in a row of a triangle mesh's Laplacian
MAX_SEPARATOR_EXPONENT = 0.9  # limits the estimated dimension to 10


class SymmetricOperator:
    """The matrix S = M^-1/2 (L + M V) M^-1/2 on the nodes without a Dirichlet condition.

    Nothing here has a gradient, so all equations with the same values can share one operator.

    Attributes:
        free_nodes: [size] the equation's node for each row of `matrix`.
        loses_heat: whether the equation has a Dirichlet node, a potential or a non-zero row sum.
        resolvent: the cached factorisations of shifts of `matrix`.
    """

    NO_FREE_NODES_MESSAGE = "every point lies on the boundary, where heat is fixed at zero: pass another `boundary`"

    def __init__(
        self,
        equation: Equation,
        is_double: bool,
        cache: EigenpairCache | None = None,
        template: "SymmetricOperator | None" = None,
    ) -> None:
        """`is_double` says whether results are float64. `cache` is the equation's, if it has one already.

        The matrix of a `template` is reused instead of being assembled. Its equation may differ only in `reaction`.
        """
        self.equation = equation.detach()
        if template is None:
            self.free_nodes, self.matrix = self._assemble_matrix()
        else:
            self.free_nodes = template.free_nodes
            self.matrix = template._replace_reaction(self.equation.reaction)
        self.size = len(self.free_nodes)
        self.is_double = is_double
        self.loses_heat = bool(self.equation.is_dissipative.any())
        # Lost heat cancels in a series, which would leave the error of a float32 factor.
        self.resolvent = Resolvent(self.matrix, needs_float64=is_double or self.loses_heat)
        self.cache = EigenpairCache() if cache is None else cache

    def _assemble_matrix(self) -> tuple[Tensor, SymmetricMatrix]:
        """Return the free nodes, and S in their order."""
        free_nodes = find_nonzero(~self.equation.dirichlet_mask)
        hints = estimate_spectrum(self.equation)
        if len(free_nodes) == 0:
            raise ValueError(self.NO_FREE_NODES_MESSAGE)
        if len(free_nodes) > MAX_UNORDERED_NODES:  # products are faster if neighbours are close in memory
            free_nodes = free_nodes[compute_z_order(gather_rows(hints.layout, free_nodes))]
        pattern, entries = SparsityPattern.from_coo(*self.equation.assemble_symmetrised(free_nodes), len(free_nodes))
        return free_nodes, SymmetricMatrix(pattern, entries, hints[free_nodes])

    def _replace_reaction(self, reaction: Tensor) -> SymmetricMatrix:
        """Return S with the [n] `reaction` term instead of the equation's, which changes only the diagonal."""
        matrix = self.matrix
        increments = gather_rows((reaction - self.equation.reaction) / self.equation.mass, self.free_nodes)
        return replace(matrix, values=matrix.values.index_add(0, matrix.pattern.diagonal, increments))

    @cached_property
    def null_space(self) -> NullSpace:
        """The null space of S, spanned by M^1/2 · 1 on each component that conserves heat."""
        vector = self.equation.mass.sqrt() * self.equation.null_space
        return NullSpace.from_vector(gather_rows(vector, self.free_nodes), self.matrix.pattern.components)

    @property
    def rank(self) -> int:
        """The number of eigenpairs outside the null space."""
        return self.size - self.null_space.nullity

    @property
    def cached_pair_count(self) -> int:
        """The number of cached eigenpairs outside the null space."""
        entry = self.cache.largest_entry
        return 0 if entry is None else max(0, min(entry.count, self.size) - self.null_space.nullity)

    @property
    def smooth_precision(self) -> Precision:
        """DOUBLE if results are float64 and a solve in float64 is cheap, and otherwise SINGLE."""
        return Precision.DOUBLE if self.is_double and self.size <= MAX_FLOAT64_NODES else Precision.SINGLE

    def extend_by_zero(self, values: Tensor, dim: int = 0) -> Tensor:
        """Return `values` with axis `dim` extended from the free nodes to all nodes, by zero at the others."""
        shape = list(values.shape)
        shape[dim] = len(self.equation.mass)
        return values.new_zeros(shape).index_copy(dim, self.free_nodes, values)

    def compute_eigenpairs(
        self, k: int, smooth: bool = False, precision: Precision = Precision.INTERPOLATED
    ) -> tuple[Tensor, Tensor]:
        """Return the `k` smallest eigenpairs outside the null space, as [k] and [k, size], in at least `precision`.

        Single precision leaves a noise of 1e-6 in the vectors. With `smooth`, a new solve avoids it if that is cheap.
        """
        if k == 0:
            return self.equation.mass.new_empty(0), self.equation.mass.new_empty(0, self.size)
        entry = self.cache.find_entry(self.null_space.nullity + k, precision)
        if entry is None:
            precision = max(precision, self.smooth_precision) if smooth else precision
            dtype = torch.float64 if precision == Precision.DOUBLE else torch.float32
            values, vectors = compute_smallest_eigenpairs(self.resolvent, self.null_space, k, dtype)
            entry = self.store_eigenpairs(values, vectors, Precision.from_dtype(vectors.dtype))
        values, vectors = self._get_operator_pairs(entry)
        return values[:k], vectors[:k]

    def store_eigenpairs(self, values: Tensor, vectors: Tensor, precision: Precision) -> CacheEntry:
        """Cache pairs in the layout of `compute_eigenpairs`. The values must be within EIGENVALUE_TOLERANCE."""
        count = self.null_space.nullity + len(values)
        return self.cache.add_entry(CacheEntry(count, precision, count >= self.size, (values, vectors)))

    def _get_operator_pairs(self, entry: CacheEntry) -> tuple[Tensor, Tensor]:
        """Return all pairs of `entry` in the layout of `compute_eigenpairs`."""
        if entry.operator_pairs is None:
            values, vectors = (part[self.null_space.nullity : self.size] for part in cast(Modes, entry.modes))
            sqrt_mass = gather_rows(self.equation.mass, self.free_nodes).sqrt().to(vectors.dtype)
            entry.operator_pairs = values, vectors[:, self.free_nodes].mul_(sqrt_mass)
        return entry.operator_pairs

    def build_modes(self, entry: CacheEntry, k: int, dtype: torch.dtype) -> Modes:
        """Return the first k pairs of `entry`, null vectors included, in the layout of layers."""
        null_count = min(k, self.null_space.nullity)
        values, vectors = (part[: k - null_count] for part in self._get_operator_pairs(entry))
        values = torch.nn.functional.pad(values, (null_count, k - null_count - len(values)))
        null_vectors = self.null_space.unpack_vectors(null_count, dtype)
        vectors = self.extend_by_zero(torch.cat([null_vectors, vectors.to(dtype)]), 1)
        vectors *= self.equation.mass.rsqrt().to(dtype)
        return Modes(values.cummax(0)[0], torch.nn.functional.pad(vectors, (0, 0, 0, k - len(vectors))))

    def compute_mixing_time(self, node_mask: Tensor | None = None) -> float:
        """Return MIXING_EXPONENT / λ for the smallest non-zero eigenvalue λ.

        The [n] `node_mask` selects whole components. None selects all of them.
        """
        if node_mask is None:
            rows = enumerate_rows(self.free_nodes)
        else:
            rows = find_nonzero(gather_rows(node_mask, self.free_nodes))
        nullity = self.null_space.is_singular[self.null_space.components[rows].unique()].sum()
        if len(rows) <= nullity:  # the components are isolated nodes, so there is no non-zero eigenvalue
            return 1 / self.matrix.max_eigenvalue if self.matrix.values.any() else math.inf
        if len(rows) == self.size:
            values = self.compute_eigenpairs(1)[0]
        else:
            block = self.matrix.extract_submatrix(rows)
            null_space = NullSpace.from_vector(self.null_space.packed[rows], block.pattern.components)
            values = compute_smallest_eigenpairs(Resolvent(block), null_space, 1, torch.float32)[0]
        return MIXING_EXPONENT / max(float(values[0]), 1e-14 * self.matrix.max_eigenvalue)


def estimate_spectrum(equation: Equation) -> MatrixHints:
    """Return a Weyl-law estimate for all n nodes: from coordinates if there are any, and otherwise from the edges."""
    if equation.coordinates is None or equation.dim is None:
        return _estimate_spectrum_from_edges(equation)
    layout = equation.coordinates
    if layout.shape[1] > 3:
        layout = layout @ draw_fixed_random(layout.shape[1], 3, device=layout.device, normal=True)
    return MatrixHints(
        equation.dim,
        _compute_weyl_coefficients(equation.mass, equation.dim),
        layout,
        is_reliable=equation.potential is None,
    )


def _compute_weyl_coefficients(volumes: Tensor, dim: float) -> Tensor:
    """Return the [n] factors of λ^(d/2) in Weyl's law: a volume v has v (λ / 4π)^(d/2) / Γ(d/2 + 1) modes below λ."""
    return volumes / ((4 * math.pi) ** (dim / 2) * math.gamma(dim / 2 + 1))


def _estimate_spectrum_from_edges(equation: Equation) -> MatrixHints:
    """Return the estimate for a d-dimensional lattice whose separators are as large as those of the graph.

    Such a lattice has separators of n^(1 - 1/d) nodes, which are measured here as the levels of a breadth-first search.
    Its node with the diagonal entry s has the volume (2d / s)^(d/2). Hop distances are used as coordinates.
    """
    graph = equation.graph
    node_count = len(equation.mass)
    components = to_numpy(graph.components)
    edges = to_numpy(graph.edges)
    edge_count = edges.shape[1]
    hop_distances = _compute_landmark_distances(edges, components)

    component_sizes = np.bincount(components)
    in_largest = components == component_sizes.argmax()
    frontier_width = min(np.bincount(hops[in_largest].astype(int)).max() for hops in hop_distances)
    # Removing one node of each independent cycle leaves a tree, which has no large separator.
    cycle_count = edge_count - node_count + len(component_sizes)
    separator_size = min(frontier_width, cycle_count)
    stencil_size = 1 + 2 * edge_count / node_count
    normalised_size = separator_size * MESH_STENCIL_SIZE / (MESH_FRONTIER_WIDTH * stencil_size)
    exponent = math.log(max(1, normalised_size)) / math.log(1 + in_largest.sum())
    dim = 1 / (1 - min(exponent, MAX_SEPARATOR_EXPONENT))

    diagonal = (graph.degree + equation.robin) / equation.mass
    volumes = torch.where(diagonal > 0, 2 * dim / diagonal, 0).clamp(max=1e20) ** (dim / 2)
    layout = torch.as_tensor(np.stack(hop_distances, 1), device=volumes.device)
    return MatrixHints(dim, _compute_weyl_coefficients(volumes, dim), layout, is_reliable=False)


def _compute_landmark_distances(edges: np.ndarray, components: np.ndarray) -> list[np.ndarray]:
    """Return [n] hop distances to each of LANDMARK_COUNT landmarks, by farthest-point sampling in every component."""
    node_count = len(components)
    shape = (node_count, node_count)
    adjacency = scipy.sparse.csr_array((np.ones(edges.shape[1]), tuple(edges.astype(np.int32))), shape)
    adjacency = adjacency + adjacency.T
    last_ranks = np.bincount(components).cumsum() - 1  # of each component, among the nodes sorted by component
    distances = []
    min_distances = np.zeros(node_count)
    for _ in range(1 + LANDMARK_COUNT):  # the first search starts at an arbitrary node, and only finds a landmark
        farthest = np.argsort(components * node_count + min_distances, kind="stable")[last_ranks]
        distances.append(scipy.sparse.csgraph.dijkstra(adjacency, indices=farthest, min_only=True))
        min_distances = np.min(distances[1:] or distances, 0)
    return distances[1:]
