"""Thousands of smooth eigenpairs at once, by the Rayleigh-Ritz method in a smoothed-aggregation basis.

The nodes are partitioned into m cells, and each basis function is the smoothed indicator of one cell. The functions are
local, so the kernel of the Ritz pairs has a small relative error down to a noise floor, which decreases with the time.
`build_reduced_basis` computes the modes, and `ModeSums` evaluates their kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._discretisation.symmetric_operator import SymmetricOperator
from .._geometry.problem import Problem
from .._geometry.search.kd_tree import compute_z_order
from .._geometry.segments import rank_points
from .._geometry.sources import Sources
from .._linalg.cholesky import Resolvent
from .._linalg.dense_eigh import eigh
from .._linalg.sparse import multiply_sparse
from .._multilevel.aggregation import assign_to_seeds, contract_edges, select_seeds
from .._multilevel.levels import Level
from .._util.memory import check_memory
from .._util.tensors import (
    allocate_empty,
    enumerate_rows,
    find_nonzero,
    gather_rows,
    hash_indices,
    is_host_device,
    make_identity,
    stable_argsort,
    sum_into_columns,
)

# Accuracy of the basis.
CELL_GROWTH = 1.04  # cells widen by this factor in each round of aggregation, which keeps their sizes even
SMOOTHING_STEPS = 12  # implicit diffusion steps that turn the indicator of a cell into a basis function
SMOOTHING_SHIFT_RATIO = 1.2  # the shift of those steps, divided by the m-th eigenvalue
BASIS_CUTOFF = 1e-6  # a basis function is zero where it would be below this fraction of its peak
RETAINED_MODE_FRACTION = 0.85  # the wavelengths of the other Ritz pairs are too near the cell width to be accurate
RELAXED_EIGENVALUE_FRACTION = 0.35  # modes below this fraction of the cutoff eigenvalue are relaxed
RELAXATION_SWEEPS = 7
MIN_SQUARED_EDGE_FRACTION = 0.05  # the lower bound of q, relative to its mean: on a coarse level q can be negative

# Accuracy of the sums over modes.
MAX_DECAY_EXPONENT = 34  # a mode is omitted once (λ - λ_min) · t exceeds this
MIN_KERNEL_RATIO = 1e-15  # a smaller K(x, y) / sqrt(K(x, x) K(y, y)) is rounding error
NOISE_SAMPLE_ROWS = 128  # rows of the kernel in which the noise is measured

# Cost.
BLOCK_ROWS = 256  # neighbouring nodes that are processed together, and share most of their basis functions
BLOCK_COLUMNS = 64  # basis functions or modes that are smoothed together
MAX_COUNTED_TIMES = 1000  # the modes are counted at this many times; any other uses the count of the previous one
HOST_BLOCK_ELEMENTS = 2**17  # entries of the modes that are gathered at once, which fit in the CPU cache
DEVICE_BLOCK_RATIO = 256  # a block on an accelerator is this many times as large


@dataclass(frozen=True, eq=False)
class ReducedBasis:
    """K_t(i, j) = Σ_k exp(-t · eigenvalues[p][k]) modes[rows[i], k] modes[rows[j], k] for nodes of the component p."""

    modes: Tensor  # [free nodes, k] the modes of each node's component, padded with zeros
    rows: Tensor  # [n] the row of each free node in `modes`
    components: Tensor  # [n] the connected component among the free nodes; -1 at a Dirichlet node
    eigenvalues: list[Tensor]  # ascending, for each component
    cutoff_eigenvalue: float  # modes from this eigenvalue on are omitted; infinite if the basis is complete


def build_reduced_basis(problem: Problem, basis_size: int) -> ReducedBasis:
    """Return the Ritz pairs in the span of `basis_size` basis functions, or of all nodes if there are no more.

    The eigenvalues are those of the continuum to fourth order in the edge length.
    """
    operator = SymmetricOperator(problem.equation, True)
    matrix = operator.matrix
    free_nodes = operator.free_nodes
    check_memory("the log kernel's modes", 12 * operator.size * basis_size, matrix.device, "use a coarser shape")
    root_mass = gather_rows(problem.graph.mass, free_nodes).sqrt()[:, None]
    components = matrix.pattern.components

    entries = torch.stack([matrix.pattern.rows, matrix.pattern.columns]).long()
    edges = entries[:, entries[0] < entries[1]]
    cells = partition_into_cells(problem, edges, gather_rows(problem.domain.points, free_nodes), basis_size)[0]
    corrected = _DispersionCorrectedOperator(problem, operator)
    basis = _build_basis_functions(corrected.resolvent, cells, root_mass)
    eigenvalues, modes, cutoff_eigenvalue = _compute_ritz_pairs(corrected, basis, cells)
    del basis  # frees [n, m] values before the relaxation
    if cutoff_eigenvalue < torch.inf:
        _relax_low_modes(corrected, eigenvalues, modes, RELAXED_EIGENVALUE_FRACTION * cutoff_eigenvalue)
    for component in components[gather_rows(problem.equation.null_space, free_nodes)].unique().tolist():
        eigenvalues[component][0] = 0
    return ReducedBasis(
        modes=modes.div_(root_mass),
        rows=operator.extend_by_zero(enumerate_rows(free_nodes)),
        components=operator.extend_by_zero(components + 1) - 1,
        eigenvalues=eigenvalues,
        cutoff_eigenvalue=cutoff_eigenvalue,
    )


def partition_into_cells(problem: Problem, edges: Tensor, points: Tensor, cell_count: int) -> tuple[Tensor, Tensor]:
    """Return the [n] cell of each of `points` and one point of each cell, by repeated aggregation along `edges` [2, E].

    There are `cell_count` connected cells of about equal width, or one for each component if that is more.
    """
    cells = seeds = enumerate_rows(points)
    cell_width = (problem.volume / cell_count) ** (1 / problem.domain.dim) / 4
    while len(points) > cell_count and edges.shape[1]:
        lengths = (gather_rows(points, edges[0]) - gather_rows(points, edges[1])).norm(dim=1) / cell_width
        ranks = rank_points(points)
        is_seed = select_seeds(edges, lengths, len(points), ranks)
        # If there are too few seeds, add pseudo-random ones to reach `cell_count` exactly.
        candidates = find_nonzero(~is_seed)
        missing_count = max(0, cell_count - int(is_seed.sum()))
        is_seed[candidates[stable_argsort(hash_indices(ranks[candidates]))[:missing_count]]] = True

        aggregates = assign_to_seeds(edges, lengths, is_seed)[0]
        cells = gather_rows(aggregates, cells)
        points = points[is_seed]
        seeds = seeds[is_seed]
        edges = contract_edges(edges, aggregates, len(points))
        cell_width *= CELL_GROWTH
    return cells, seeds


def _build_basis_functions(resolvent: Resolvent, cells: Tensor, root_mass: Tensor) -> Tensor:
    """Return the [n, m] float32 basis: the smoothed indicator of each cell with peak 1, times a multiple of M^1/2."""
    cell_count = int(cells.max()) + 1
    if cell_count == len(cells):
        return make_identity(cell_count, root_mass).float()
    smooth = resolvent.get_inverse(SMOOTHING_SHIFT_RATIO * resolvent.matrix.hints.estimate_eigenvalue(cell_count))
    basis = allocate_empty(root_mass, len(cells), cell_count, dtype=torch.float32)
    scale = (root_mass / root_mass.mean()).float()
    for columns in torch.arange(cell_count, device=cells.device).split(BLOCK_COLUMNS):
        block = scale * ((cells[:, None] == columns) + BASIS_CUTOFF**3)  # the offset avoids slow subnormal numbers
        for _ in range(SMOOTHING_STEPS):
            block = smooth(block).float()
        block = block / scale
        basis[:, columns] = (block / block.amax(0) - BASIS_CUTOFF).clamp_(min=0) * scale
    return basis


def _iterate_nonzero_blocks(basis: Tensor, row_blocks: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each of `row_blocks`, the columns of `basis` that are non-zero, and that submatrix in float64."""
    is_nonzero = torch.stack([gather_rows(basis, rows).amax(0) > 0 for rows in row_blocks])
    column_blocks = is_nonzero.nonzero()[:, 1].split(is_nonzero.sum(1).tolist())
    for rows, columns in zip(row_blocks, column_blocks):
        yield columns, gather_rows(basis, rows).index_select(1, columns).double()


class _DispersionCorrectedOperator:
    """A = S + S₀ C S₀ on the free nodes, where S is the operator's matrix and S₀ is S without the potential.

    On a smooth function S₀ is -Δ - C Δ², with C = q / 2d(d + 2) for q = `Problem.squared_edges`. The second term of A
    cancels that error.
    """

    def __init__(self, problem: Problem, operator: SymmetricOperator) -> None:
        graph = problem.graph
        dim = problem.domain.dim
        squared_edges = graph.average(problem.squared_edges * graph.mass) / graph.average(graph.mass)
        lower_bound = MIN_SQUARED_EDGE_FRACTION * float(squared_edges @ graph.mass) / problem.volume
        squared_edges = squared_edges.clamp(min=lower_bound)
        potential = torch.zeros_like(graph.mass) if problem.potential is None else problem.potential

        self.matrix = operator.matrix
        self.resolvent = Resolvent(self.matrix, torch.float32)
        self._potential = gather_rows(potential, operator.free_nodes)[:, None]
        self._dispersion = gather_rows(squared_edges, operator.free_nodes)[:, None] / (2 * dim * (dim + 2))  # C
        self._root_dispersion = self._dispersion.sqrt()
        roots = self._root_dispersion[:, 0]
        scales = gather_rows(roots, self.matrix.pattern.rows) * gather_rows(roots, self.matrix.pattern.columns)
        scaled_matrix = replace(self.matrix, values=self.matrix.values * scales)  # C^1/2 S C^1/2
        self._scaled_resolvent = Resolvent(scaled_matrix, torch.float32)

    def multiply(self, block: Tensor) -> Tensor:
        """Return A times an [n, C] `block`."""
        matrix = self.matrix.pattern.to_csr(self.matrix.values)
        product = multiply_sparse(matrix, block)
        correction = self._dispersion * product.addcmul(self._potential, block, value=-1)  # C S₀ block
        return multiply_sparse(matrix, correction).add_(product).addcmul_(self._potential, correction, value=-1)

    def project(self, basis: Tensor, row_blocks: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return the [m, m] matrices Bᵀ B and Bᵀ A B of the `basis` B, as sums over `row_blocks` of BLOCK_ROWS rows.

        A block's halo is the sorted set of columns of S that are non-zero in its rows. All products are dense, and
        restricted to the halo and to the basis functions that are non-zero on it.
        """
        pattern = self.matrix.pattern
        values = self.matrix.values
        entries, entry_rows = pattern.find_row_entries(torch.cat(row_blocks))
        entry_blocks = entry_rows // BLOCK_ROWS
        entry_columns = gather_rows(pattern.columns, entries).long()
        halo_keys = (entry_blocks * pattern.size + entry_columns).unique()
        halos = (halo_keys % pattern.size).split((halo_keys // pattern.size).bincount().tolist())
        entry_table = torch.stack([entry_rows % BLOCK_ROWS, entry_columns, entries])
        block_entries = entry_table.split(entry_blocks.bincount().tolist(), 1)

        gram, stiffness = values.new_zeros(2, basis.shape[1], basis.shape[1])
        blocks = zip(row_blocks, halos, block_entries, _iterate_nonzero_blocks(basis, halos))
        for rows, halo, (local_rows, columns, value_indices), (functions, halo_basis) in blocks:
            submatrix = halo_basis.new_zeros(len(rows), len(halo))
            submatrix[local_rows, torch.searchsorted(halo, columns)] = gather_rows(values, value_indices)
            block = gather_rows(halo_basis, torch.searchsorted(halo, rows))
            product = submatrix @ halo_basis
            laplacian = product - self._potential[rows] * block  # S₀ B
            indices = functions[:, None], functions
            gram[indices] += block.T @ block
            stiffness[indices] += block.T @ product + laplacian.T @ (self._dispersion[rows] * laplacian)
        return gram, stiffness

    def relax(self, modes: Tensor, eigenvalues: Tensor, shift: float) -> Tensor:
        """Return the [n, C] `modes` with less high-frequency error, where the [n, C] `eigenvalues` are below `shift`.

        That error would hide the tail of the kernel. Each sweep subtracts the residual (A - λ) φ, preconditioned by
        the inverse of (S + shift) (I + C S).
        """
        factors = (eigenvalues < shift) / (shift * self._root_dispersion)
        for _ in range(RELAXATION_SWEEPS):
            residual = self.multiply(modes).addcmul_(eigenvalues, modes, value=-1).float()
            step = self.resolvent.get_inverse(shift)(residual)
            modes = modes - self._root_dispersion * self._scaled_resolvent.get_inverse(1.0)((step * factors).float())
        return modes


def _compute_ritz_pairs(
    operator: _DispersionCorrectedOperator, basis: Tensor, cells: Tensor
) -> tuple[list[Tensor], Tensor, float]:
    """Return the eigenvalues of each component, the [n, k] orthonormal modes, and the cutoff eigenvalue."""
    matrix = operator.matrix
    row_blocks = compute_z_order(matrix.hints.layout).split(BLOCK_ROWS)
    gram, stiffness = operator.project(basis, row_blocks)
    basis_size = len(gram)

    cell_components = cells.new_empty(basis_size).index_copy_(0, cells, matrix.pattern.components)
    component_cells = stable_argsort(cell_components).split(cell_components.bincount().tolist())
    eigenpairs = [
        _solve_generalised_eigenproblem(stiffness[members[:, None], members], gram[members[:, None], members])
        for members in component_cells
    ]
    cutoff = torch.inf
    if basis_size < len(cells):
        cutoff = float(torch.cat([values for values, _ in eigenpairs]).quantile(RETAINED_MODE_FRACTION))
    eigenvalues = [values[: max(1, int((values < cutoff).sum()))] for values, _ in eigenpairs]

    coefficients = gram.new_zeros(basis_size, max(map(len, eigenvalues)))
    for members, (_, vectors), values in zip(component_cells, eigenpairs, eigenvalues):
        coefficients[members, : len(values)] = vectors[:, : len(values)]
    modes = allocate_empty(gram, len(cells), coefficients.shape[1])
    for rows, (functions, block) in zip(row_blocks, _iterate_nonzero_blocks(basis, row_blocks)):
        modes[rows] = block @ gather_rows(coefficients, functions)
    return eigenvalues, modes, cutoff


def _solve_generalised_eigenproblem(stiffness: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenpairs of stiffness · x = λ · gram · x, with xᵀ · gram · x = 1."""
    lower = torch.linalg.cholesky(gram + 1e-13 * gram.diagonal().diag())
    left_reduced = torch.linalg.solve_triangular(lower, stiffness, upper=False)
    values, vectors = eigh(torch.linalg.solve_triangular(lower, left_reduced.T, upper=False))
    return values, torch.linalg.solve_triangular(lower.T, vectors, upper=True)


def _relax_low_modes(
    operator: _DispersionCorrectedOperator, eigenvalues: list[Tensor], modes: Tensor, max_eigenvalue: float
) -> None:
    """Relax the `modes` below `max_eigenvalue` in place.

    They are not orthogonalised again, which would spread their remaining error over the whole shape.
    """
    padded_eigenvalues = torch.nn.utils.rnn.pad_sequence(eigenvalues, batch_first=True, padding_value=max_eigenvalue)
    mode_count = int((padded_eigenvalues < max_eigenvalue).sum(1).max())
    for start in range(0, mode_count, BLOCK_COLUMNS):
        columns = slice(start, start + BLOCK_COLUMNS)
        node_eigenvalues = gather_rows(padded_eigenvalues[:, columns], operator.matrix.pattern.components)
        modes[:, columns] = operator.relax(modes[:, columns].contiguous(), node_eigenvalues, max_eigenvalue)


# The kernel of the modes


class LogKernelTerms(NamedTuple):
    """The terms of log K between c nodes x and c' nodes y, for each of B pairs.

    Axis 1 holds the value and its first two derivatives in log t. The entries of a node outside the component are
    finite but meaningless.
    """

    exponents: Tensor  # [B, 3, c, c'] log sqrt(K(x, x) K(y, y)) - log K(x, y)
    log_diagonal_x: Tensor  # [B, 3, c] log K(x, x)
    log_diagonal_y: Tensor  # [B, 3, c'] log K(y, y)


class ModeSums:
    """Evaluates the kernel of `basis` at the nodes of a problem.

    If `level` is not None, `basis` belongs to that coarse level of the problem, and the modes are interpolated.
    """

    def __init__(self, basis: ReducedBasis, level: Level | None) -> None:
        self.basis = basis
        self.level = level
        # Interpolation smooths the kernel as this much more time would, so it is subtracted from the times.
        self.time_offset = 0.0 if level is None else level.interpolation_variance

    def get_components(self, nodes: Tensor) -> Tensor:
        """Return the component of each of `nodes`, or -1 for a Dirichlet node."""
        if self.level is None:
            return gather_rows(self.basis.components, nodes)
        coarse = self.level.locate(Sources.from_nodes(self.level.fine.domain, nodes.flatten()))
        components = gather_rows(self.basis.components, coarse.nearest).view_as(nodes)
        return components.masked_fill(gather_rows(self.level.fine.equation.dirichlet_mask, nodes), -1)

    def measure_noise(self, time: float) -> float:
        """Return the largest -K(x, y) / sqrt(K(x, x) K(y, y)), or 0, in a sample of rows of the largest component."""
        basis = self.basis
        component = max(range(len(basis.eigenvalues)), key=lambda index: len(basis.eigenvalues[index]))
        rows = basis.rows[basis.components == component]
        rates = basis.eigenvalues[component] - basis.eigenvalues[component][0]
        rates = rates[rates * time < MAX_DECAY_EXPONENT]
        features = gather_rows(basis.modes[:, : len(rates)], rows).mul_((-rates * time / 2).exp())
        norms = features.norm(dim=1)
        features /= norms[:, None].clamp(min=1e-100)
        sampled = stable_argsort(norms)[:: 1 + len(rows) // NOISE_SAMPLE_ROWS]  # independent of the order of the nodes
        normalised_kernel = gather_rows(features, sampled) @ features.T
        return -float(normalised_kernel.min().clamp(max=0))

    def evaluate(self, component: int, x: Tensor, y: Tensor, times: Tensor) -> LogKernelTerms:
        """Return the terms between the [B, c] nodes `x` and [B, c'] nodes `y` at the [B] `times`, without gradient."""
        eigenvalues = self.basis.eigenvalues[component]
        min_eigenvalue = eigenvalues[0]
        kernel, diagonal_x, diagonal_y = self._sum_modes(component, eigenvalues - min_eigenvalue, x, y, times)
        log_diagonal_x = _compute_log_derivatives(diagonal_x, 1e-100)
        log_diagonal_y = _compute_log_derivatives(diagonal_y, 1e-100)
        log_mean = (log_diagonal_x[:, :, :, None] + log_diagonal_y[:, :, None]) / 2
        log_kernel = _compute_log_derivatives(kernel.view_as(log_mean), MIN_KERNEL_RATIO * log_mean[:, 0].exp())
        decay = (min_eigenvalue * times)[:, None, None]  # λ_min t equals each of its derivatives in log t
        return LogKernelTerms(log_mean - log_kernel, log_diagonal_x - decay, log_diagonal_y - decay)

    def _sum_modes(self, component: int, rates: Tensor, x: Tensor, y: Tensor, times: Tensor) -> list[Tensor]:
        """Return K(x, y) [B, 3c, c'], K(x, x) [B, 3, c] and K(y, y) [B, 3, c'], with two derivatives in log t.

        The modes decay at the [k] `rates`. Pairs are processed in ascending order of time, so that each block needs
        only the modes that have not decayed at its first time.
        """
        order = stable_argsort(times)
        stride = 1 + len(order) // MAX_COUNTED_TIMES
        max_rates = MAX_DECAY_EXPONENT / (times[order[::stride]] - self.time_offset)
        mode_counts = torch.searchsorted(rates, max_rates).tolist()
        stencils = [self._build_interpolation(nodes) for nodes in (x, y)]
        stencil_size = max(nodes.shape[1] for nodes, _ in stencils)
        block_elements = HOST_BLOCK_ELEMENTS * (1 if is_host_device(times.device) else DEVICE_BLOCK_RATIO)

        blocks = []
        start = 0
        while start < len(order):
            mode_count = mode_counts[start // stride]
            pairs = order[start : start + max(1, block_elements // (stencil_size * mode_count))]
            modes_x, modes_y = (self._gather_modes(component, *stencil, pairs, mode_count) for stencil in stencils)
            exponents = -rates[:mode_count] * times[pairs, None]
            decays = (exponents + rates[:mode_count] * self.time_offset).clamp_(min=-4 * MAX_DECAY_EXPONENT).exp_()
            first_derivatives = decays * exponents
            factors = torch.stack([decays, first_derivatives, first_derivatives * (1 + exponents)], 1)
            kernel = (factors[:, :, None] * modes_x[:, None]).flatten(1, 2) @ modes_y.mT
            blocks.append((kernel, factors @ modes_x.square_().mT, factors @ modes_y.square_().mT))
            start += len(pairs)
        inverse_order = torch.empty_like(order).index_copy_(0, order, enumerate_rows(order))
        return [gather_rows(torch.cat(field), inverse_order) for field in zip(*blocks)]

    def _build_interpolation(self, nodes: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the [B, u] distinct coarse nodes that interpolate the [B, c] `nodes`, and the [B, c, u] weights.

        Without a level, return `nodes` and None.
        """
        if self.level is None:
            return nodes, None
        coarse = self.level.locate(Sources.from_nodes(self.level.fine.domain, nodes.flatten()))
        sorted_nodes, order = coarse.nodes.view(len(nodes), -1).sort(1)
        ranks = (sorted_nodes.diff(dim=1, prepend=sorted_nodes[:, :1]) > 0).cumsum(1)
        distinct_nodes = sorted_nodes.new_zeros(len(nodes), int(ranks.max()) + 1).scatter_(1, ranks, sorted_nodes)
        distinct_indices = torch.empty_like(ranks).scatter_(1, order, ranks).view_as(coarse.nodes)
        weights = sum_into_columns(distinct_indices, coarse.weights, distinct_nodes.shape[1]).T.contiguous()
        return distinct_nodes, weights.view(*nodes.shape, -1)

    def _gather_modes(
        self, component: int, nodes: Tensor, weights: Tensor | None, pairs: Tensor, mode_count: int
    ) -> Tensor:
        """Return the first modes [len(pairs), c, mode_count], given `nodes` and `weights` of `_build_interpolation`."""
        nodes = gather_rows(nodes, pairs)
        modes = gather_rows(self.basis.modes[:, :mode_count], gather_rows(self.basis.rows, nodes))
        if weights is None:
            return modes
        is_in_component = gather_rows(self.basis.components, nodes) == component
        return (gather_rows(weights, pairs) * is_in_component[:, None]) @ modes


def _compute_log_derivatives(derivatives: Tensor, lower_bound: Tensor | float) -> Tensor:
    """Map (f, f', f'') along axis 1 to log f and its two derivatives. Below `lower_bound`, f is that constant."""
    value = derivatives[:, 0].clamp(min=lower_bound)
    ratios = derivatives[:, 1:] / value[:, None] * (value > lower_bound)[:, None]
    first, second = ratios[:, :1], ratios[:, 1:]
    return torch.cat([value.log()[:, None], first, second - first.square()], 1)
