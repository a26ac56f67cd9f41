"""Eigenpairs, heat kernel signatures and diffusion for groups of similar shapes.

A group is one block-diagonal equation. A group of small shapes is solved by one batched dense eigendecomposition, and a
group of larger shapes by batched Lanczos iteration. Signatures and diffusion are returned only for the shapes that gain
from the group; the caller solves the others alone.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.eigenpair_cache import Modes
from .._discretisation.symmetric_operator import SymmetricOperator, estimate_spectrum
from .._geometry.cloud.domain import Cloud
from .._geometry.domain import Nodes
from .._geometry.problem import Problem
from .._geometry.segments import Segments
from .._geometry.sources import Sources
from .._heat.adaptive_refinement import (
    compute_coarseness,
    compute_correctable_coarseness,
    compute_octave_starts,
    is_refinable,
    limit_diffusion_times,
    loses_heat,
    select_unresolved_nodes,
)
from .._heat.asymptotics import Dispersion
from .._heat.batched_spectrum import DenseSpectra, compute_batched_modes
from .._heat.diagonal import (
    MAX_PAIRS,
    PAIR_COUNT_MULTIPLE,
    TAIL_FRACTION,
    compute_weyl_exponent,
    estimate_weyl_pair_count,
)
from .._heat.parametrix import get_parametrix
from .._heat.signature import (
    AUTOMATIC_OCTAVE,
    MIN_CUTOFF_EXPONENT,
    compute_cutoffs,
    compute_weyl_tail,
    count_signature_pairs,
    locate_in_octaves,
)
from .._linalg.cost_model import MAX_DENSE_ROWS, MAX_PADDING_RATIO
from .._linalg.eigen_gradients import compute_spectral_weights
from .._util.tensors import bucket_by_size, enumerate_rows, find_nonzero, gather_rows, is_host_device
from .disjoint_union import DisjointUnion, concatenate_laplacians, concatenate_optional

MAX_DENSE_GROUP_NODES = 600  # a shape with up to this many nodes may be solved as a dense matrix
# The number of array elements in a group: n² for each dense shape, and n · SPARSE_ELEMENTS_PER_NODE for each other one.
MAX_CPU_GROUP_ELEMENTS = 2**22
MAX_GPU_GROUP_ELEMENTS = 2**28
SPARSE_ELEMENTS_PER_NODE = 32
FREE_PADDING_NODES = 64  # added to the node counts before their ratios are compared, so that tiny shapes share a group
MAX_UNCOARSENED_NODES = 12_000  # a larger surface has its signature sooner alone, from a coarse level
MIN_SIGNATURE_DECAY = 1e-30  # a smaller exp(-λt) is flushed to zero, because subnormal numbers are slow


class ShapeGroup(DisjointUnion):
    """The shapes at `shape_indices` of a batch, which have the same kind and conditions and a similar size.

    In the padded layout, each of the B shapes has `padded_length` slots, and its nodes occupy the first ones.
    """

    def __init__(self, discretisations: Sequence[RootDiscretisation], shape_indices: list[int]) -> None:
        super().__init__([discretisations[i] for i in shape_indices])
        self.shape_indices = shape_indices
        self.padded_length = max(self.nodes.counts)
        self._dense_solver: DenseSpectra | None = None

    @property
    def is_dense(self) -> bool:
        """Whether one dense decomposition can compute all eigenpairs."""
        first = self.problems[0]
        return self.padded_length <= MAX_DENSE_GROUP_NODES and first.has_geometry and first.potential is None

    def get_dense_solver(self, dtype: torch.dtype) -> DenseSpectra:
        """Return the dense decomposition. It is computed on first use, in the `dtype` of that call."""
        if self._dense_solver is None:
            self._dense_solver = DenseSpectra(self.problem.equation, self.nodes.shape_index, dtype)
        return self._dense_solver

    @cached_property
    def problem(self) -> Problem:
        """The block-diagonal problem of all shapes."""
        problems = self.problems
        first = problems[0]
        if len(problems) == 1:
            return first
        points = torch.cat([problem.domain.points for problem in problems])
        return replace(
            first,
            domain=Nodes(points, first.domain.dim, first.domain.is_triangulated),
            dirichlet_mask=concatenate_optional([problem.dirichlet_mask for problem in problems]),
            potential=concatenate_optional([problem.potential for problem in problems]),
            precomputed=concatenate_laplacians([problem.assembled_laplacian for problem in problems], self.nodes),
        )

    @cached_property
    def operator(self) -> SymmetricOperator:
        """The operator of `problem`. A single shape uses its own, which may hold factorisations already."""
        if self.shape_count == 1:
            return self.discretisations[0].operator
        return SymmetricOperator(self.problem.equation, is_double=False)

    @cached_property
    def dispersion(self) -> Dispersion:
        """The leading error of the Laplacian of `problem`."""
        return Dispersion.from_problem(self.problem, self.problem.graph.components)

    @cached_property
    def node_slots(self) -> Tensor:
        """The index [n] of each node in the padded layout."""
        offsets = enumerate_rows(self.nodes.starts) * self.padded_length - self.nodes.starts
        return enumerate_rows(self.nodes.shape_index) + gather_rows(offsets, self.nodes.shape_index)

    def get_modes(self, k: int, dtype: torch.dtype) -> list[Modes]:
        """Return at least `k` modes of each shape. Those that the eigenpair caches lack are computed together."""
        cached = [root.get_cached_modes(k, dtype) for root in self.discretisations]
        missing = [i for i, modes in enumerate(cached) if modes is None]
        group = ShapeGroup(self.discretisations, missing) if 0 < len(missing) < len(cached) else self
        computed = iter(group._compute_modes(k, dtype) if missing else ())
        return [next(computed) if modes is None else modes for modes in cached]

    def get_padded_modes(self, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues [B, k] and the zero-padded eigenvectors [B, k, padded_length]."""

        def truncate(array: Tensor) -> Tensor:
            return array if len(array) == k else array[:k]

        modes = self.get_modes(k, dtype)
        values = [truncate(shape_values) for shape_values, _ in modes]
        vectors = [truncate(shape_vectors) for _, shape_vectors in modes]
        if self.shape_count == 1:
            return values[0][None], vectors[0][None].to(dtype)
        padding_counts = [self.padded_length - count for count in self.nodes.counts]
        paddings = vectors[0].new_zeros(k, sum(padding_counts)).split(padding_counts, 1)
        padded = torch.cat([part for pair in zip(vectors, paddings) for part in pair], 1).to(dtype)
        return torch.stack(values), padded.view(k, self.shape_count, -1).transpose(0, 1)

    def _compute_modes(self, k: int, dtype: torch.dtype) -> list[Modes]:
        """Compute `k` modes of every shape, and add them to its eigenpair cache."""
        values, vectors = compute_batched_modes(self.operator, self.nodes.shape_index, self.shape_count, k, dtype)
        split_values = Segments([k] * self.shape_count, self.device).split(values.flatten())
        computed = list(map(Modes, split_values, self.nodes.split(vectors, 1)))
        for root, modes in zip(self.discretisations, computed):
            root.eigenpair_cache.add_modes(modes)
        return computed


def partition_into_groups(discretisations: Sequence[RootDiscretisation]) -> list[ShapeGroup]:
    """Return groups that contain every shape exactly once."""
    indices_by_key: dict[Hashable, list[int]] = {}
    for i, root in enumerate(discretisations):
        # A graph forms a group by itself, because there is no estimate of its eigenvalues.
        key = _get_group_key(root) if root.problem.has_geometry else i
        indices_by_key.setdefault(key, []).append(i)

    is_on_host = is_host_device(discretisations[0].inputs.points.device)
    max_elements = MAX_CPU_GROUP_ELEMENTS if is_on_host else MAX_GPU_GROUP_ELEMENTS
    groups = []
    for indices in indices_by_key.values():
        node_counts = np.array([len(discretisations[i].problem.domain.points) for i in indices])
        column_counts = np.where(node_counts <= MAX_DENSE_GROUP_NODES, node_counts, SPARSE_ELEMENTS_PER_NODE)
        measures = [(node_counts + FREE_PADDING_NODES, MAX_PADDING_RATIO)]
        for bucket in bucket_by_size(measures, node_counts * column_counts, max_elements):
            groups.append(ShapeGroup(discretisations, [indices[i] for i in bucket]))
    return groups


def _get_group_key(root: RootDiscretisation) -> Hashable:
    """Return what the shapes of a group share."""
    problem = root.problem
    kind = type(problem.domain), problem.domain.dim, root.inputs.points.shape[1], root.inputs.settings
    conditions = problem.absorbs, problem.dirichlet_mask is None, problem.potential is None
    return kind, conditions, len(problem.domain.points) <= MAX_DENSE_GROUP_NODES


def diffuse_group(group: ShapeGroup, values: Sequence[Tensor], times: Tensor, dtype: torch.dtype) -> dict[int, Tensor]:
    """Diffuse each shape's `values` [N, C] for its row of the user's `times` [B, C].

    Returns the results [N, C] by index in the batch. Omits a shape unless the group is dense and enough heat survives.
    """
    if not group.is_dense:
        return {}
    node_values = group.samples.restrict(torch.cat(list(values)))
    times = times / group.time_scales[:, None]
    diffused = group.get_dense_solver(dtype).diffuse_channels(node_values, times)
    return _split_by_shape(group, diffused, dtype, _select_undecayed_shapes(group, times, dtype))


def _select_undecayed_shapes(group: ShapeGroup, times: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return a mask [B] of the shapes whose heat the dense solver resolves at normalised `times`, or None for all."""
    if not (group.problem.absorbs or group.problem.dirichlet_mask is not None):
        return None
    return group.sum_over_nodes(group.get_dense_solver(dtype).select_decayed_nodes(times).long()) == 0


def find_coarse_meshes(group: ShapeGroup, times: Tensor) -> list[int]:
    """Return the batch indices of the meshes that are too coarse to diffuse for their row of `times` [B, C]."""
    if not is_refinable(group.problems[0], group.discretisations[0].inputs.settings):
        return []
    areas = group.sum_over_nodes(group.mass.detach())
    required_times = limit_diffusion_times(times.detach() / group.time_scales[:, None], areas[:, None]).amin(1)
    is_unresolved = select_unresolved_nodes(group.problem, gather_rows(required_times, group.nodes.shape_index))
    unresolved_counts = group.sum_over_nodes(is_unresolved.long()).tolist()
    return [i for i, count in zip(group.shape_indices, unresolved_counts) if count]


def compute_group_hks(group: ShapeGroup, times: Tensor, dtype: torch.dtype, method: str) -> dict[int, Tensor]:
    """Compute each shape's signature [N, T] at its row of `times` [B, T], all in the user's units.

    Returns the signatures by index in the batch. A shape is omitted if its nodes or its first `MAX_PAIRS` eigenpairs do
    not resolve its shortest time. With `method="laplacian"`, the nodes are accepted at any time.
    """
    problem = group.problem
    times = times / group.time_scales[:, None]
    can_use_modes = problem.potential is None and not problem.equation.requires_grad
    if not (group.is_dense or (can_use_modes and group.shape_count > 1)):
        return {}
    is_surface = method == "auto" and problem.domain.dim == 2
    is_mesh = is_surface and is_refinable(group.problems[0], group.discretisations[0].inputs.settings)
    is_solved = _select_resolved_meshes(group, times) if is_mesh else torch.ones_like(times[:, 0], dtype=torch.bool)
    if not is_solved.any():
        return {}

    has_tail = is_surface and not loses_heat(problem)
    prefers_modes = can_use_modes and has_tail and group.padded_length > MAX_DENSE_ROWS
    if group.is_dense and not prefers_modes:
        diagonal = group.get_dense_solver(dtype).compute_diagonal(times)
        if (is_undecayed := _select_undecayed_shapes(group, times, dtype)) is not None:
            is_solved &= is_undecayed
    else:
        diagonal, is_solved = (_sum_with_tail if has_tail else _sum_without_tail)(group, times, is_solved, dtype)
        if not is_solved.any():
            return {}
    if is_mesh:
        diagonal = diagonal / group.dispersion.compute_factor(gather_rows(times, group.nodes.shape_index))
    if method == "auto" and isinstance(group.problems[0].domain, Cloud):
        diagonal = _blend_parametrix(group, times, diagonal, is_solved)
    volume_scales = gather_rows(group.volume_scales, group.nodes.shape_index)
    return _split_by_shape(group, diagonal / volume_scales[:, None], dtype, is_solved)


def _select_resolved_meshes(group: ShapeGroup, times: Tensor) -> Tensor:
    """Return a mask [B] of the meshes that `method="auto"` does not refine for their rows of [B, T] `times`."""
    areas = group.sum_over_nodes(group.mass.detach())
    limits = compute_correctable_coarseness(compute_octave_starts(times.detach().amin(1), areas), areas)
    is_unresolved = compute_coarseness(group.problem) > gather_rows(limits, group.nodes.shape_index)
    return group.sum_over_nodes(is_unresolved.long()) == 0


def _sum_without_tail(
    group: ShapeGroup, times: Tensor, shape_mask: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the [n, T] diagonal at [B, T] `times` as a `SpectralSum`, and where in the [B] `shape_mask` it is valid.

    Weyl's law predicts the number of pairs, and the computed eigenvalues then confirm it.
    """
    dim = group.problem.domain.dim
    min_times = times.detach().amin(1)
    weyl_coefficients = group.sum_over_nodes(estimate_spectrum(group.problem.equation).density)
    pair_counts = estimate_weyl_pair_count(weyl_coefficients, dim, min_times)
    shape_mask = shape_mask & (pair_counts <= MAX_PAIRS)
    if not shape_mask.any():
        return times.new_empty(0), shape_mask
    k = PAIR_COUNT_MULTIPLE * math.ceil(float(pair_counts[shape_mask].max()) / PAIR_COUNT_MULTIPLE)
    values, vectors = group.get_padded_modes(k, torch.float32)
    shape_mask &= (values[:, -1] - values[:, 0]) * min_times >= compute_weyl_exponent(dim, TAIL_FRACTION)
    shape_mask &= values[:, 0] * times.amax(1) < math.log(TAIL_FRACTION / MIN_SIGNATURE_DECAY)
    return _sum_squared_modes(group, values, vectors, times, values[:, -1], dtype), shape_mask


def _sum_with_tail(group: ShapeGroup, times: Tensor, shape_mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the [n, T] diagonal at [B, T] `times` as a `WeylSum`, and where in the [B] `shape_mask` it is valid.

    Shapes that gain more from a coarse level of their own are left out, unless they have their eigenpairs already.
    """
    areas = group.sum_over_nodes(group.mass.detach())
    min_times = times.amin(1)
    octaves, next_weights = locate_in_octaves(min_times / areas)
    shape_mask = shape_mask & (octaves >= AUTOMATIC_OCTAVE)
    octaves = octaves.clamp(min=AUTOMATIC_OCTAVE)
    entries = [root.eigenpair_cache.layer_entry for root in group.discretisations]
    prepared_count = min(0 if entry is None else entry.count - 1 for entry in entries)
    pair_counts = [
        [count_signature_pairs(octave + step, prepared_count) for step in (0, 1)] for octave in octaves.tolist()
    ]
    pair_count = max(counts[0] for counts in pair_counts)
    if (pair_count > prepared_count and group.padded_length > MAX_UNCOARSENED_NODES) or not shape_mask.any():
        return times.new_empty(0), torch.zeros_like(shape_mask)

    values, vectors = group.get_padded_modes(1 + pair_count, torch.float32)
    all_cutoffs = compute_cutoffs(values)
    indices = octaves.new_tensor(pair_counts) + (all_cutoffs.shape[1] - values.shape[1])
    cutoffs, next_cutoffs = all_cutoffs.gather(1, indices).unbind(1)
    cutoffs = cutoffs.lerp(next_cutoffs, next_weights)
    shape_mask &= cutoffs * min_times >= MIN_CUTOFF_EXPONENT
    node_cutoffs, node_times = (gather_rows(part, group.nodes.shape_index) for part in (cutoffs[:, None], times))
    tail = compute_weyl_tail(node_cutoffs, node_times, group.dispersion)
    return _sum_squared_modes(group, values, vectors, times, cutoffs, dtype) + tail, shape_mask


def _sum_squared_modes(
    group: ShapeGroup, values: Tensor, vectors: Tensor, times: Tensor, cutoffs: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return Σ_i exp(-λ_i t) w(λ_i) φ_i(x)² as [n, T], with the window w that ends at the [B] `cutoffs`.

    `values` is [B, k], `vectors` is [B, k, padded_length] and `times` is [B, T].
    """
    weights, _ = compute_spectral_weights(values[:, :, None], times[:, None], cutoffs[:, None, None])
    weights = weights * (weights > MIN_SIGNATURE_DECAY)
    return gather_rows((vectors.mT.to(dtype).square() @ weights.to(dtype)).flatten(0, 1), group.node_slots)


def _blend_parametrix(group: ShapeGroup, times: Tensor, diagonal: Tensor, shape_mask: Tensor) -> Tensor:
    """Return the graph's [n, T] `diagonal` at the [B, T] `times`, corrected for the clouds in the [B] `shape_mask`."""
    parts = list(group.nodes.split(diagonal))
    for i in find_nonzero(shape_mask).tolist():
        root = group.discretisations[i]
        nodes = Sources.from_nodes(root.problem.domain, enumerate_rows(parts[i]))
        parts[i] = get_parametrix(root).blend_diagonal(nodes, times[i], parts[i].T.double()).T.to(diagonal.dtype)
    return torch.cat(parts)


def _split_by_shape(
    group: ShapeGroup, node_values: Tensor, dtype: torch.dtype, shape_mask: Tensor | None = None
) -> dict[int, Tensor]:
    """Transfer `node_values` [n, C] to the points, and return those of the shapes in `shape_mask` by batch index."""
    parts = group.samples.expand(node_values, 0).to(dtype).split(list(group.points.counts))
    flags = [True] * len(parts) if shape_mask is None else shape_mask.tolist()
    return {i: part for i, part, is_selected in zip(group.shape_indices, parts, flags) if is_selected}
