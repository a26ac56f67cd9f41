"""Detection and correction of quantised coordinates.

`Quantisation` estimates the step to which the coordinates were rounded, by their floating-point type or by printing.
A step that is coarse relative to the point spacing cuts a cloud into slices and roughens a mesh, which
`dequantise_cloud` and `dequantise_mesh` undo. Points that lie on a lattice by design are left unchanged.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from .._geometry.cloud.local_pca import compute_principal_components
from .._geometry.mesh.triangulation import compute_side_lengths, compute_triangle_area
from .._geometry.samples import Samples, find_first_duplicates
from .._geometry.search.neighbours import NeighbourSearch
from .._geometry.segments import Segments
from .._linalg.dense_eigh import eigvalsh
from .._util.checks import find_missing_rows
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, map_blocks, scatter_sum
from .editable_mesh import EditableMesh

# Detection
STEP_SAMPLE_COUNT = 2000  # points from which the steps are estimated
SHAPE_SAMPLE_COUNT = 500  # points or faces from which the effect of the steps is estimated
LATTICE_TOLERANCE = 0.02  # in steps: the maximum distance of a value from a multiple of the step
PRINTED_STEPS = (1e-4, 1e-5, 1e-6)  # A coarser decimal step may be a design unit, such as a millimetre.
MIN_REGULAR_FRACTION = 0.9  # of the voxels or edges of an exact lattice are alike

# Clouds. A voxel is a cube whose side is the coarsest step.
MIN_POINTS_PER_VOXEL = 1.3  # From this mean occupancy, neighbourhoods resolve the slices.
MIN_VOXEL_COUNT = 150  # With fewer, the shape cannot be recovered.
MIN_SLICE_COUNT = 8  # Fewer slices are separate planes, not the result of rounding.
PLANE_NEIGHBOUR_COUNT = 20  # voxels in the plane fit that removes their staircase
MIN_SLICE_VARIANCE_RATIO = 0.03  # of a neighbourhood within a slice. That of a scan line is lower.
MIN_SAME_SLICE_FRACTION = 0.2  # of the neighbours in projection along the axis. That of stacked sheets is lower.

# Meshes
NEGLIGIBLE_STEP = 0.15  # in mean edge lengths. A finer step does not roughen the surface.
MAX_STEP = 1.0  # in mean edge lengths. A coarser step cannot be undone.
MIN_DECIMAL_VERTEX_COUNT = 200  # A smaller mesh with few decimals was written by hand.
MAX_LATTICE_COLLAPSED_FRACTION = 0.005  # An exact lattice has fewer zero-area faces.
MIN_AREA_REDUCTION = 0.002  # relative. If smoothing removes less, rounding had not roughened the surface.
SMOOTHING_RATE = 0.3  # the step size of the gradient descent
SMOOTHING_STEP_COUNT = 30
LATTICE_SHIFTS = (0.125, 0.375, 0.625, 0.875)  # in steps. The area that rounding adds is averaged over these.


class Quantisation:
    """The quantisation steps of the input `points` [N, D], in units of `scale`.

    The points are those of one shape, or the finite points of B `shapes` with scales [B]. Float64 values that are all
    representable in float32 count as float32.
    """

    def __init__(self, points: Tensor, scale: float | Tensor, shapes: Segments | None = None) -> None:
        if (is_missing := find_missing_rows(points)) is not None:
            points = torch.zeros_like(points) if is_missing.all() else points[~is_missing]
        shapes = shapes or Segments.from_arrays([points])
        values = gather_rows(points.detach(), shapes.sample_probes(points, STEP_SAMPLE_COUNT).rows).double()
        counts = [min(count, STEP_SAMPLE_COUNT) for count in shapes.counts]
        self.values = values  # [B, M, D] sampled points, padded with the first of each shape
        self.sample_segments = Segments(counts, points.device)
        self.scales = torch.as_tensor(scale, dtype=torch.float64, device=points.device).view(-1, 1)
        self.dtype = points.dtype if points.is_floating_point() else torch.float64
        self.is_upcast_float32 = (values.float() == values).flatten(1).all(1) & (points.dtype == torch.float64)

    @cached_property
    def float_steps(self) -> Tensor:
        """The spacing [B, D] of the dtype at the 80th percentile of each axis's magnitudes, or 0 if it is constant."""
        values = self.values
        is_valid = self.sample_segments.get_all_rows().valid
        sorted_magnitudes = values.abs().masked_fill(~is_valid[:, :, None], torch.inf).sort(1)[0]
        magnitudes = sorted_magnitudes.take_along_dim((is_valid.sum(1) * 4 // 5)[:, None, None], 1)[:, 0]
        magnitudes = magnitudes * (values != values[:, :1]).any(1)
        return magnitudes.log2().floor().exp2() * self._epsilon

    @property
    def float_step_bound(self) -> Tensor:
        """An upper bound [B] of `float_steps` that is much faster to compute."""
        return self.values.abs().amax((1, 2)) * self._epsilon[:, 0]

    @cached_property
    def _epsilon(self) -> Tensor:
        """The machine epsilon [B, 1] of the effective dtype, divided by the scale."""
        epsilon = torch.full_like(self.is_upcast_float32, torch.finfo(self.dtype).eps, dtype=torch.float64)
        return epsilon.masked_fill_(self.is_upcast_float32, torch.finfo(torch.float32).eps)[:, None] / self.scales

    @cached_property
    def lattice(self) -> tuple[Tensor, Tensor]:
        """The smallest gap [B, D] between the values of each axis, and the number [B, D] of gaps of that size.

        The gap is reported as zero unless it divides 99% of the gaps.
        """
        sorted_values = self.values.mT.contiguous().sort()[0]
        gaps = sorted_values.diff(prepend=sorted_values[:, :, :1])
        min_gaps = gaps.masked_fill(gaps == 0, torch.inf).amin(2, keepdim=True)
        multiples = gaps / min_gaps
        is_lattice = 100 * (~_are_near_integers(multiples)).sum(2) < self.sample_segments.sizes[:, None]
        steps = torch.where(is_lattice, min_gaps[:, :, 0], 0).nan_to_num(posinf=0)
        return steps / self.scales, (multiples.round() == 1).sum(2)

    def detect_decimal_step(self, min_step: Tensor) -> Tensor:
        """Return the power of ten [B] to which all axes are rounded, or zero if none is at least `min_step` [B]."""
        min_decimal_step = 10 ** (min_step[:, None] * self.scales).log10().ceil()
        is_decimal = _are_near_integers(self.values.flatten(1) / min_decimal_step).all(1)
        if not is_decimal.any():
            return torch.zeros_like(min_step)
        finest, coarsest = (self.lattice[0] * self.scales).aminmax(dim=1)
        is_decimal &= (finest > 0) & (coarsest <= 0.5) & (coarsest <= (1 + LATTICE_TOLERANCE) * finest)
        return coarsest / self.scales[:, 0] * (is_decimal & _are_near_integers(coarsest.log10()))

    @cached_property
    def rounding_error(self) -> Tensor:
        """The distance [B] by which the dtype or decimal printing may have separated two copies of a point."""
        printing_error = self._detect_printed_step() * math.sqrt(self.values.shape[2]) / self.scales[:, 0]
        return self.float_steps.norm(dim=1).maximum(printing_error)

    def _detect_printed_step(self) -> Tensor:
        """Return the entry [B] of `PRINTED_STEPS` to which the values were rounded, in input units, or zero.

        All ten digits must occur in the last decimal position, which excludes values that are round by design.
        """
        values = self.values.flatten(1)
        steps = torch.zeros_like(values[:, 0])
        is_undecided = torch.ones_like(self.is_upcast_float32)
        for step in PRINTED_STEPS:
            multiples = values / step
            is_match = is_undecided & _are_near_integers(multiples).all(1)
            if is_match.any():
                digits = multiples.round().remainder(10).nan_to_num().long()
                has_all_digits = digits.new_zeros(len(digits), 10).scatter_(1, digits, 1).all(1)
                steps = steps.masked_fill(is_match & has_all_digits, step)
                is_undecided = is_undecided & ~is_match
        return steps

    def build_coarse_step_error(self, step: float, comparison: str) -> ValueError:
        """Return the error for a single shape whose `step` cannot be undone. `comparison` says why."""
        if step <= float(self.float_steps.max()):
            axis = int(self.float_steps.argmax())
            dtype = torch.float32 if self.is_upcast_float32 else self.dtype
            cause = f"{str(dtype).removeprefix('torch.')} holds axis {axis} of the points only in steps of"
            remedy = "Subtract the offset before casting to that type, or export float64"
        else:
            cause = "the points are rounded to steps of"
            remedy = "Export more digits"
        return ValueError(
            f"coordinates too coarse: {cause} {step * float(self.scales):.3g}, {comparison}. "
            f"{remedy}; or pass repair=False to take the points as they are"
        )


def _are_near_integers(values: Tensor) -> Tensor:
    return (values - values.round()).abs() < LATTICE_TOLERANCE


def _sample_points(points: Tensor) -> Tensor:
    """Return `SHAPE_SAMPLE_COUNT` of the `points` [n, D], or all if there are no more."""
    return gather_rows(points, Segments.from_arrays([points]).sample_probes(points, SHAPE_SAMPLE_COUNT).rows[0])


def detect_sliced_clouds(samples: Samples, quantisation: Quantisation) -> Tensor:
    """Return a mask [B] of the clouds that rounding may have cut into slices, since their points share voxels."""
    shapes = samples.shapes
    steps = _find_slice_steps(quantisation)[0]
    is_coarse = steps * shapes.sizes >= 1
    if not is_coarse.any():
        return is_coarse

    # The origin of the nodes is a coordinate-wise median, so it lies on the lattice.
    voxels = (samples.nodes.detach() / shapes.broadcast(steps.where(is_coarse, 1e-9))[:, None]).round()
    representatives = find_first_duplicates(shapes.append_shape_index(voxels))
    voxel_counts = shapes.sum((representatives == enumerate_rows(representatives)).double())
    return is_coarse & (shapes.sizes >= MIN_POINTS_PER_VOXEL * voxel_counts)


def _find_slice_steps(quantisation: Quantisation) -> tuple[Tensor, Tensor]:
    """Return the coarsest step [B] of each cloud, and its axis [B]."""
    lattice_steps, slice_counts = quantisation.lattice
    return torch.maximum(quantisation.float_steps, lattice_steps * (slice_counts >= MIN_SLICE_COUNT)).max(1)


def dequantise_cloud(samples: Samples, quantisation: Quantisation) -> Samples:
    """If rounding has cut a cloud into slices, merge the points of each voxel and flatten the staircase.

    Constant coordinates are ignored. At most three others may remain.
    """
    if not detect_sliced_clouds(samples, quantisation):
        return samples
    is_varying = samples.nodes.any(0)
    nodes = samples.nodes.detach()[:, is_varying]
    step, axis = _find_slice_steps(quantisation)
    voxels = (nodes / step).round()
    representatives = find_first_duplicates(voxels)
    is_float_step = bool(step <= quantisation.float_steps[0, axis])
    if not _has_irregular_occupancy(voxels, representatives):
        return samples
    if not is_float_step and not _is_sliced_surface(nodes, int(is_varying[: int(axis)].sum()), float(step)):
        return samples

    merged = samples.merge(representatives)
    if len(merged.nodes) < MIN_VOXEL_COUNT:
        comparison = f"and the whole shape fills only {len(merged.nodes)} cubes of that size"
        raise quantisation.build_coarse_step_error(float(step), comparison)
    corrections = _compute_staircase_correction(merged.nodes.detach()[:, is_varying], float(step))
    return replace(merged, nodes=merged.nodes.index_add(1, find_nonzero(is_varying), corrections))


def _has_irregular_occupancy(voxels: Tensor, representatives: Tensor) -> bool:
    """Return whether the points' `voxels` [N, D] are adjacent and, unlike those of a lattice, unequally occupied."""
    counts = representatives.bincount(minlength=len(representatives))
    voxels = voxels[counts > 0]
    counts = counts[counts > 0]
    if counts.bincount().max() >= MIN_REGULAR_FRACTION * len(counts):
        return False
    distances = NeighbourSearch(voxels)(_sample_points(voxels), 2)[0]
    return bool(distances[:, 1].median() < 2)


def _compute_staircase_correction(nodes: Tensor, step: float) -> Tensor:
    """Return displacements [n, D] of at most `step` / 2 per axis onto each node's local plane.

    Their local mean is subtracted, since it is due to curvature.
    """
    neighbours = NeighbourSearch(nodes)(nodes, PLANE_NEIGHBOUR_COUNT)[1]

    def compute_plane_displacements(block: Tensor) -> Tensor:
        positions = gather_rows(nodes, block)
        centred = positions - positions.mean(1, keepdim=True)
        normals = compute_principal_components(centred.mT, nodes.shape[1])[1][:, -1]
        return -normals * (normals * centred[:, 0]).sum(1, keepdim=True)

    row_size = 4 * PLANE_NEIGHBOUR_COUNT
    displacements = map_blocks(compute_plane_displacements, neighbours, width=row_size)
    local_means = map_blocks(lambda block: gather_rows(displacements, block).mean(1), neighbours, width=row_size)
    return (displacements - local_means).clamp(-step / 2, step / 2)


def _is_sliced_surface(nodes: Tensor, axis: int, step: float) -> bool:
    """Return whether the slices along `axis` are adjacent bands, rather than voxels, scan lines or stacked sheets."""
    if nodes.shape[1] < 3:
        return False
    nodes = nodes[find_first_duplicates(nodes) == enumerate_rows(nodes)]
    queries = _sample_points(nodes)
    other_axes = [other for other in range(3) if other != axis]

    # Stretching the axis confines each neighbourhood to one slice.
    stretch = nodes.new_ones(3).index_fill_(0, nodes.new_tensor([axis], dtype=torch.long), 1e3)
    distances, neighbours = NeighbourSearch(nodes * stretch)(queries * stretch, 4)
    if distances[:, 1].median() > 0.9 * step:  # voxels
        return False
    positions = gather_rows(nodes, neighbours)[:, :, other_axes]
    centred = positions - positions.mean(1, keepdim=True)
    minor_variances, major_variances = eigvalsh(centred.mT @ centred).T
    is_two_dimensional = minor_variances > MIN_SLICE_VARIANCE_RATIO * major_variances

    neighbours = NeighbourSearch(nodes[:, other_axes])(queries[:, other_axes], 3)[1][:, 1:]
    is_same_slice = (gather_rows(nodes[:, axis], neighbours) - queries[:, axis, None]).abs() < step / 2
    return bool(is_two_dimensional.double().mean() > 0.5 and is_same_slice.double().mean() > MIN_SAME_SLICE_FRACTION)


def detect_coarse_meshes(mesh: EditableMesh, quantisation: Quantisation) -> Tensor:
    """Return a mask [B] of the meshes whose steps are not negligible beside their edges."""
    return _find_significant_steps(mesh, quantisation).any(1)


def _measure_sampled_sides(mesh: EditableMesh) -> tuple[Tensor, Tensor]:
    """Return the extents [B, M, 3, D] of the sides of M sampled faces along each axis, and their mean length [B]."""
    probes = mesh.face_shapes.sample_up_to(SHAPE_SAMPLE_COUNT)
    corners = gather_rows(mesh.nodes, gather_rows(mesh.faces, probes.rows))
    extents = (corners - corners.roll(1, 2)).abs()
    return extents, probes.mean(extents.norm(dim=3).mean(2))


def _find_significant_steps(mesh: EditableMesh, quantisation: Quantisation) -> Tensor:
    """Return the steps [B, D], with zeros for a mesh whose steps are all negligible."""
    negligible_steps = NEGLIGIBLE_STEP * _measure_sampled_sides(mesh)[1]
    decimal_steps = quantisation.detect_decimal_step(negligible_steps) * (mesh.shapes.sizes >= MIN_DECIMAL_VERTEX_COUNT)
    if not (quantisation.float_step_bound.maximum(decimal_steps) > negligible_steps).any():
        return torch.zeros_like(quantisation.values[:, 0])
    steps = quantisation.float_steps.maximum(decimal_steps[:, None])
    return steps.where((steps.amax(1) > negligible_steps)[:, None], 0)


def estimate_coarse_mesh_steps(mesh: EditableMesh, quantisation: Quantisation) -> Tensor | None:
    """Return the steps [D] if they are coarse enough to roughen `mesh` and it is no exact lattice, or else None."""
    steps = _find_significant_steps(mesh, quantisation)
    if not steps.any():
        return None
    extents, mean_lengths = _measure_sampled_sides(mesh)
    if _is_lattice_mesh(extents[0], extents[0].norm(dim=2)):
        return None
    mean_length = float(mean_lengths)
    max_step = float(steps.max())
    if max_step > MAX_STEP * mean_length:
        comparison = f"but the edges are only {mean_length * float(quantisation.scales):.3g} long"
        raise quantisation.build_coarse_step_error(max_step, comparison)
    return steps[0]


def _is_lattice_mesh(extents: Tensor, lengths: Tensor) -> bool:
    """Return whether faces with side `extents` [M, 3, D] and `lengths` [M, 3] are regular along two or more axes."""
    has_area = compute_triangle_area(*lengths.T) > 1e-6 * lengths.amax(1).square() + 1e-100
    if has_area.double().mean() <= 1 - MAX_LATTICE_COLLAPSED_FRACTION:
        return False
    return sum(map(_is_regular_axis, extents.flatten(0, 1).T)) >= 2


def _is_regular_axis(extents: Tensor) -> bool:
    """Return whether nearly all non-zero edge `extents` [E] along one axis are equal."""
    extents = extents[extents > 0]
    if len(extents) == 0:
        return False
    is_typical = (extents / extents.median() - 1).abs() < 0.01
    return bool(is_typical.double().mean() >= MIN_REGULAR_FRACTION)


def dequantise_mesh(mesh: EditableMesh, steps: Tensor) -> EditableMesh:
    """Move the vertices by at most `steps` [D] / 2, until the mesh has the area that it had before rounding.

    Further smoothing would remove real features. The area that rounding adds is measured by rounding the smoothest
    iterate again. The displacements are constants, so gradients pass through unchanged.
    """

    def compute_area(positions: Tensor) -> float:
        return float(compute_triangle_area(*compute_side_lengths(positions, mesh.faces).T).sum())

    def quantise_positions(positions: Tensor, shift: float) -> Tensor:
        return torch.where(steps > 0, (positions / steps + shift).round() * steps, positions)

    smoothest = min(_iterate_smoothing(mesh, steps), key=compute_area)
    requantised_area = fmean(compute_area(quantise_positions(smoothest, shift)) for shift in LATTICE_SHIFTS)
    input_area = compute_area(mesh.nodes)
    min_area = compute_area(smoothest)
    target_area = max(min_area, input_area * min_area / requantised_area)
    if target_area > (1 - MIN_AREA_REDUCTION) * input_area:
        return mesh
    smoothed = next(iterate for iterate in _iterate_smoothing(mesh, steps) if compute_area(iterate) <= target_area)
    return replace(mesh, samples=replace(mesh.samples, nodes=mesh.samples.nodes + (smoothed - mesh.nodes)))


def _iterate_smoothing(mesh: EditableMesh, steps: Tensor) -> Iterator[Tensor]:
    """Yield the iterates [n, D] of projected gradient descent on Σ |x - mean of its neighbours|².

    Each coordinate stays within half a step of its input value, and boundary nodes are fixed.
    """
    nodes = mesh.nodes
    ends = mesh.get_end_nodes(mesh.edge_halfedges)
    tails = ends.T.flatten()
    heads = ends.flip(1).T.flatten()
    degrees = tails.bincount(minlength=len(nodes))[:, None]
    is_interior = ~mesh.boundary_mask[:, None]

    def apply_uniform_laplacian(field: Tensor) -> Tensor:
        return (field - scatter_sum(tails, gather_rows(field, heads), len(nodes)) / degrees) * is_interior

    positions = nodes
    for _ in range(SMOOTHING_STEP_COUNT):
        positions = positions - SMOOTHING_RATE * apply_uniform_laplacian(apply_uniform_laplacian(positions))
        positions = positions.clamp(nodes - steps / 2, nodes + steps / 2)
        yield positions
