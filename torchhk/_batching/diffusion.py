"""Deflated diffusion on a batch, with one time for each shape and channel.

With the lowest k eigenpairs (Λ, Φ) of a shape and its mass matrix M,

    exp(tΔ) u = Φ exp(-tΛ) Φᵀ M u + exp(tΔ) (u - Φ Φᵀ M u).

The first term is the truncated diffusion. The second, the remainder, decays at least as fast as exp(-t λ_k), so only
short times need it. It is computed by a Chebyshev series on the spectrum above λ_k.

The error of both terms is relative to the slowest mode. Where a shape loses heat, a channel can decay much faster than
that. Such a channel is not deflated: its first term is omitted, and the shape's own flow gives all of it.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from .._discretisation.flow import HeatFlow
from .._discretisation.symmetric_operator import SymmetricOperator
from .._linalg.expm import StackedExpm
from .._linalg.matrix import gather_padded_rows
from .._util.tensors import allocate_empty, enumerate_rows, find_nonzero, gather_rows, stable_argsort, to_numpy
from .batched_heat import ShapeGroup
from .disjoint_union import DisjointUnion
from .linear_maps import BatchMap, DiagonalMap, SparseMap

# The error of the remainder relative to diffused white noise, which has the smallest result among inputs of its norm.
RELATIVE_TOLERANCE = {torch.float32: 3e-4, torch.float64: 1e-8}
ROUNDING_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-13}  # the least error, relative to the slowest mode
UNDEFLATED_TOLERANCE = 1e-9  # in the operator norm, if there are no modes to estimate the size of the result from
MIN_TOLERANCE = 1e-30  # keeps the tolerance positive when every mode has decayed
MIN_DEFLATED_EIGENVALUE_RATIO = 1e-9  # λ_k / λ_max; a smaller λ_k may be a rounded zero, and bounds no spectrum

# A channel is not deflated if over MAX_DECAYED_FRACTION of its heat starts where the survival is under
# MIN_RELATIVE_SURVIVAL of the slowest mode's. That fraction exempts the strip along an absorbing boundary.
MIN_RELATIVE_SURVIVAL = 0.01
MAX_DECAYED_FRACTION = 0.1
MIN_SLOWEST_DECAY = 1e-10  # nor if the slowest mode keeps less: the others would approach their flush to zero


class _GroupExpm:
    """The matrix exponential of a group, on the padded layout. Dirichlet nodes and padding get zeros.

    Block b of the matrix is divided by `eigenvalue_scales[b]`. These are the `min_eigenvalues` [B] that remain after
    deflation, so that one series serves all blocks. If any of those is zero, no block is scaled.
    """

    def __init__(self, group: ShapeGroup, min_eigenvalues: Tensor, dtype: torch.dtype) -> None:
        operator = group.operator
        owners = gather_rows(group.nodes.shape_index, operator.free_nodes)
        free_counts = owners.bincount(minlength=group.shape_count)
        if not free_counts.all():
            raise ValueError(SymmetricOperator.NO_FREE_NODES_MESSAGE)
        block_rows = gather_padded_rows(stable_argsort(owners), free_counts.cumsum(0) - free_counts, free_counts)

        is_deflated = bool((min_eigenvalues > MIN_DEFLATED_EIGENVALUE_RATIO * operator.matrix.max_eigenvalue).all())
        self.eigenvalue_scales = min_eigenvalues if is_deflated else torch.ones_like(min_eigenvalues)
        stacked_matrix = operator.matrix.stack_submatrices(block_rows, 1 / self.eigenvalue_scales)
        self.expm = StackedExpm(stacked_matrix, float(is_deflated), dtype)

        # The stacked matrix has rows only for free nodes. These tables map its rows to the group's slots and back.
        self._row_slots = gather_rows(group.node_slots, operator.free_nodes)[block_rows]
        is_valid = block_rows >= 0
        self._slot_rows = block_rows.new_full((group.shape_count * group.padded_length,), -1)
        self._slot_rows[self._row_slots[is_valid]] = enumerate_rows(block_rows.flatten())[is_valid.flatten()]
        self._unused_slots = find_nonzero(self._slot_rows < 0)
        self._slot_rows.clamp_(min=0)

    def apply(self, block: Tensor, times: np.ndarray, tolerances: np.ndarray, orders: range) -> Tensor:
        """Call `StackedExpm.apply` on `block` [B, padded_length, C]. Times and derivatives are in scaled units."""
        result = self.expm.apply(gather_rows(block.flatten(0, 1), self._row_slots), times, tolerances, orders)
        result = result.flatten(1, 2).index_select(1, self._slot_rows).index_fill_(1, self._unused_slots, 0)
        return result.unflatten(1, block.shape[:2])


class BatchedDiffusion:
    """The two terms of diffusion on all shapes of a batch, for `k` modes each and one `dtype`.

    The work is done on slots: the padded layouts of the `groups`, concatenated.
    """

    def __init__(self, union: DisjointUnion, groups: Sequence[ShapeGroup], k: int, dtype: torch.dtype) -> None:
        self.union = union
        self.groups = groups
        self.k = k
        self.dtype = dtype

        offsets = list(accumulate((group.shape_count * group.padded_length for group in groups), initial=0))
        self._slot_count = offsets[-1]
        self._group_slices = [slice(start, stop) for start, stop in pairwise(offsets)]
        node_slots = self._assign_node_slots()
        sqrt_mass = union.mass.new_ones(self._slot_count).index_copy_(0, node_slots, union.mass.sqrt())
        self._sqrt_mass = sqrt_mass.to(dtype)[:, None]
        self._points_to_slots, self._slots_to_points = self._build_transfers(node_slots)

        self._shape_indices = [union.make_tensor(group.shape_indices) for group in groups]
        self._eigenvalues = union.mass.new_empty(union.shape_count, k)  # in normalised units
        self._eigenvectors: list[Tensor] = []  # [B, k, padded_length] for each group
        if k:
            for group, shape_indices in zip(groups, self._shape_indices):
                values, vectors = group.get_padded_modes(k, dtype)
                self._eigenvalues[shape_indices] = values
                self._eigenvectors.append(vectors)

    def _assign_node_slots(self) -> Tensor:
        """Return the slot [n] of each node of the batch."""
        nodes = self.union.nodes
        first_slots = [0] * self.union.shape_count
        for group, slots in zip(self.groups, self._group_slices):
            for position, shape_index in enumerate(group.shape_indices):
                first_slots[shape_index] = slots.start + position * group.padded_length
        offsets = self.union.make_tensor(first_slots) - nodes.starts
        return enumerate_rows(self.union.mass) + gather_rows(offsets, nodes.shape_index)

    def _build_transfers(self, node_slots: Tensor) -> tuple[BatchMap, BatchMap]:
        """Return the maps from u at the points to M u at the slots, and from values at the slots to the points."""
        samples = self.union.samples
        point_count = len(samples.index)
        mass = samples.distribute_mass(self.union.mass).to(self.dtype)
        shape_order = [i for group in self.groups for i in group.shape_indices]
        if shape_order == sorted(shape_order) and self._slot_count == len(node_slots) == point_count:
            return DiagonalMap(mass), DiagonalMap(None)
        point_indices = enumerate_rows(samples.index)
        point_slots = gather_rows(node_slots, samples.index)
        to_slots = SparseMap(point_slots, point_indices, mass, (self._slot_count, point_count))
        to_points = SparseMap(point_indices, point_slots, torch.ones_like(mass), (point_count, self._slot_count))
        return to_slots, to_points

    @cached_property
    def eigenvalues(self) -> Tensor:
        """The eigenvalues [B, k] in the user's units."""
        return self._eigenvalues / self.union.time_scales[:, None]

    def apply_analysis(self, block: Tensor, adjoint: bool) -> Tensor:
        """Apply Φᵀ M, which maps values [N, C] to mode coefficients [B · k, C], or its transpose."""
        if adjoint:
            return self._points_to_slots(self._combine_modes(block), True)
        return self._project_on_modes(self._points_to_slots(block, False))

    def apply_synthesis(self, block: Tensor, adjoint: bool) -> Tensor:
        """Apply Φ, which maps mode coefficients [B · k, C] to values [N, C], or its transpose."""
        if adjoint:
            return self._project_on_modes(self._slots_to_points(block, True))
        return self._slots_to_points(self._combine_modes(block), False)

    def _project_on_modes(self, block: Tensor) -> Tensor:
        """Return Φᵀ `block` as [B · k, C], for a `block` [slots, C]."""
        if self.union.shape_count == 1:  # Unlike a batched product, a plain one can parallelise its long sum.
            return self._eigenvectors[0][0] @ block
        coefficients = block.new_empty(*self._eigenvalues.shape, block.shape[1])
        for slots, shape_indices, vectors in zip(self._group_slices, self._shape_indices, self._eigenvectors):
            coefficients.index_copy_(0, shape_indices, vectors @ block[slots].unflatten(0, (len(shape_indices), -1)))
        return coefficients.flatten(0, 1)

    def _combine_modes(self, coefficients: Tensor) -> Tensor:
        """Return Φ `coefficients` as [slots, C], for `coefficients` [B · k, C]."""
        result = allocate_empty(coefficients, self._slot_count, coefficients.shape[1])
        coefficients = coefficients.unflatten(0, self._eigenvalues.shape)
        for slots, shape_indices, vectors in zip(self._group_slices, self._shape_indices, self._eigenvectors):
            output = result[slots].unflatten(0, (len(shape_indices), -1))
            torch.bmm(vectors.mT, gather_rows(coefficients, shape_indices), out=output)
        return result

    @cached_property
    def _exponentials(self) -> list[_GroupExpm]:
        eigenvalues = self._eigenvalues
        min_eigenvalues = eigenvalues[:, -1] if self.k else eigenvalues.new_zeros(len(eigenvalues))
        return [
            _GroupExpm(group, min_eigenvalues[shape_indices], self.dtype)
            for group, shape_indices in zip(self.groups, self._shape_indices)
        ]

    def _compute_tolerances(self, times: Tensor) -> Tensor:
        """Return the error [B, C] that the remainder may have in the operator norm, at the normalised `times` [B, C].

        White noise keeps at least its component in the modes, a fraction sqrt(Σ_i exp(-2 λ_i t) / n) of its norm.
        """
        if not self.k:
            return torch.full_like(times, UNDEFLATED_TOLERANCE)
        decay = (-self._eigenvalues[:, :, None] * times[:, None]).exp()
        noise_fraction = (decay.square().sum(1) / self.union.nodes.sizes[:, None]).sqrt().clamp(max=1)
        rounding_error = ROUNDING_TOLERANCE[self.dtype] * decay[:, 0]
        return (RELATIVE_TOLERANCE[self.dtype] * noise_fraction).maximum(rounding_error).clamp(min=MIN_TOLERANCE)

    @cached_property
    def _dissipative_shapes(self) -> list[tuple[int, HeatFlow, slice]]:
        """The index, the flow and the slots of each shape that loses heat."""
        shapes = []
        for group, slots in zip(self.groups, self._group_slices):
            if not group.problem.equation.is_dissipative.any():
                continue
            starts = range(slots.start, slots.stop, group.padded_length)
            for index, root, start in zip(group.shape_indices, group.discretisations, starts):
                if root.flow.loses_heat:
                    shapes.append((index, root.flow, slice(start, start + len(root.flow.mass))))
        return shapes

    def select_undeflated(self, block: Tensor, times: Tensor) -> Tensor:
        """Return a mask [B, C] of the channels of `block` [N, C] that decay too much to deflate, at `times` [B, C]."""
        mask = times.new_zeros(times.shape, dtype=torch.bool)
        if not self._dissipative_shapes:
            return mask
        if not self.k:
            return mask.index_fill_(
                0, self.union.make_tensor([index for index, _, _ in self._dissipative_shapes]), True
            )
        exponents = self.eigenvalues[:, :, None] * times[:, None]
        relative_decay = (exponents[:, :1] - exponents).exp().flatten(0, 1)
        relative_decay *= relative_decay > torch.finfo(self.dtype).eps  # subnormal products are slow
        constant_coefficients = self._project_on_modes(self._sqrt_mass.square())
        relative_survival = self._combine_modes(constant_coefficients * relative_decay.to(self.dtype))
        heat = self._points_to_slots(block.abs(), False)
        for index, flow, slots in self._dissipative_shapes:
            free_heat = heat[slots] * ~flow.equation.dirichlet_mask[:, None]
            decayed_heat = free_heat * (relative_survival[slots] < MIN_RELATIVE_SURVIVAL)
            mask[index] = decayed_heat.sum(0) > MAX_DECAYED_FRACTION * free_heat.sum(0)
            mask[index] |= exponents[index, 0] > -math.log(MIN_SLOWEST_DECAY)
        return mask

    def diffuse_remainder(
        self, block: Tensor, times: Tensor, is_undeflated: Tensor, adjoint: bool, orders: range
    ) -> Tensor:
        """Return the time derivatives [orders, N, C] of the remainder of `block` [N, C]. Order 0 is the remainder.

        `times` [B, C] and the derivatives are in the user's units. `adjoint` applies the transposed operator. Where the
        mask `is_undeflated` [B, C] is set, the remainder is the whole diffusion.
        """
        times = times / self.union.time_scales[:, None]
        tolerances = self._compute_tolerances(times)
        if not (self._dissipative_shapes and is_undeflated.any()):
            return self._diffuse_deflated(block, times, tolerances, adjoint, orders)
        result = self._diffuse_deflated(block, times, tolerances.masked_fill(is_undeflated, 1), adjoint, orders)
        input_map, output_map = self._get_transfers(adjoint)
        heat = input_map(block, adjoint)
        for output, order in zip(result, orders):
            derivative = torch.zeros_like(heat)
            for index, flow, slots in self._dissipative_shapes:
                if len(columns := find_nonzero(is_undeflated[index])):
                    densities = heat[slots, columns] / flow.mass[:, None]
                    normalised = flow.compute_time_derivative(densities, times[index, columns], order)
                    derivative[slots, columns] = (normalised / self.union.time_scales[index] ** order).to(derivative)
            output += output_map(derivative, adjoint)
        return result

    def _get_transfers(self, adjoint: bool) -> tuple[BatchMap, BatchMap]:
        """Return the map to the slots and the one back. An `adjoint` applies the transposes of those."""
        transfers = self._points_to_slots, self._slots_to_points
        return transfers[::-1] if adjoint else transfers

    def _diffuse_deflated(
        self, block: Tensor, times: Tensor, tolerances: Tensor, adjoint: bool, orders: range
    ) -> Tensor:
        """Return `diffuse_remainder` by a series, for normalised `times`. A tolerance of 1 gives zero."""
        result = block.new_zeros(len(orders), *block.shape)

        # Choose the columns in which some shape has a remainder above its tolerance.
        scaled_times, group_tolerances = [], []
        is_significant = np.zeros(block.shape[1], dtype=bool)
        for shape_indices, exponential in zip(self._shape_indices, self._exponentials):
            scaled_times.append(to_numpy(times[shape_indices] * exponential.eigenvalue_scales[:, None]))
            group_tolerances.append(to_numpy(tolerances[shape_indices]))
            is_significant |= exponential.expm.is_significant(scaled_times[-1], group_tolerances[-1]).any(0)
        host_columns = np.flatnonzero(is_significant)
        if len(host_columns) == 0:
            return result
        columns = torch.as_tensor(host_columns, device=block.device)

        # Deflate, in the variable M^1/2 u in which the operator is symmetric.
        input_map, output_map = self._get_transfers(adjoint)
        weighted = input_map(block.index_select(1, columns), adjoint)
        deflated = weighted / self._sqrt_mass
        if self.k:
            deflated.addcmul_(self._combine_modes(self._project_on_modes(weighted)), self._sqrt_mass, value=-1)

        derivatives = deflated.new_empty(len(orders), *deflated.shape)
        powers = torch.arange(orders.start, orders.stop, device=block.device)[:, None, None, None]
        for i, exponential in enumerate(self._exponentials):
            slots = self._group_slices[i]
            shape_indices = self._shape_indices[i]
            group_block = deflated[slots].unflatten(0, (len(shape_indices), -1))
            scaled_derivatives = exponential.apply(
                group_block, scaled_times[i][:, host_columns], group_tolerances[i][:, host_columns], orders
            )
            # By the chain rule, order m gains the m-th power of the ratio of scaled time to the user's time.
            time_ratios = exponential.eigenvalue_scales / self.union.time_scales[shape_indices]
            factors = (time_ratios[:, None, None] ** powers).to(scaled_derivatives)
            torch.mul(scaled_derivatives, factors, out=derivatives[:, slots].unflatten(1, group_block.shape[:2]))

        for output, derivative in zip(result, derivatives.div_(self._sqrt_mass)):
            output.index_copy_(1, columns, output_map(derivative, adjoint))
        return result
