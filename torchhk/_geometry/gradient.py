"""The gradient of nodal values on a mesh or a cloud, as one sparse matrix for each axis of a tangent frame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from .._linalg.sparse import SparsityPattern
from .._util.tensors import (
    draw_fixed_random,
    enumerate_rows,
    find_nonzero,
    find_unique_keys,
    gather_rows,
    iterate_blocks,
    scatter_min,
    scatter_sum,
)
from .cloud.cells import estimate_noise_level, flatten_offsets
from .cloud.charts import Charts, compute_monomials, compute_taper
from .cloud.local_pca import orthonormalise_rows
from .graph import Graph
from .orientation import orient_faces, orient_tangent_planes

if TYPE_CHECKING:
    from .cloud.domain import Cloud
    from .mesh.domain import Mesh

# Relative to a node's mean squared edge: shorter edges gain no more weight, which would amplify noise.
SHORT_EDGE_FRACTION = 0.01
DEGENERATE_SINE = 1e-6  # a corner with a smaller sine defines no plane
SLIVER_SINE = 0.1  # a corner with a smaller sine is avoided as the first axis of a frame
WEIGHT_EPSILON = 0.3  # in squared chart radii: a neighbour in a cloud has the weight 1 / (distance² + this)²
QUADRATIC_RIDGE = 1e-3  # in a fit of unit radius and weight; linear functions stay exact
LINEAR_RIDGE = 0.2  # in squared residuals, so that a direction that is pure noise gets no slope
MAX_TILT = 0.5  # the largest slope by which a chart tilts its frame
HALF_WEIGHT_ROUGHNESS = 0.1  # the residual, in chart radii, at which a chart's slope gets half weight

# The constants of DiffusionNet's reference code, in the squared units of the user's points.
ONE_RING_AREA_EPSILON = 1e-6  # added to twice a face's area, to normalise its normal
ONE_RING_RIDGE = 1e-5  # added to the diagonal of the normal equations


@dataclass(frozen=True, eq=False)
class TangentGradient:
    """∇f at node i is Σ entries[a, e] · f[column of e] · frames[i, a], over the axes a and the entries e of row i.

    On a surface, the frames are oriented consistently throughout each orientable component.
    """

    frames: Tensor  # [n, d, D] orthonormal
    indices: Tensor  # [2, E] unique row and column indices, sorted by row
    entries: Tensor  # [d, E]

    def compute_components(self, values: Tensor) -> Tensor:
        """Return the gradient [n, C, d] of `values` [n, C] in the coordinates of `frames`."""
        rows, columns = self.indices
        parts = []
        for channels in iterate_blocks(values.shape[1], len(rows), values.device, 2**22):
            column_values = gather_rows(values[:, channels], columns)
            derivatives = [scatter_sum(rows, column_values * axis[:, None], len(values)) for axis in self.entries]
            parts.append(torch.stack(derivatives, 2))
        return torch.cat(parts, 1)


def _assemble_from_differences(frames: Tensor, rows: Tensor, columns: Tensor, coefficients: Tensor) -> TangentGradient:
    """Assemble the gradient from the `coefficients` [d, E] of the differences f[column] - f[row]."""
    size = len(frames)
    nodes = enumerate_rows(frames)
    indices = torch.stack([torch.cat([rows, nodes]), torch.cat([columns, nodes])])
    diagonal = torch.stack([-scatter_sum(rows, axis, size) for axis in coefficients])
    pattern, entries = SparsityPattern.from_coo(
        indices, torch.stack(list(torch.cat([coefficients, diagonal], 1)), 1), size
    )
    return TangentGradient(frames, torch.stack([pattern.rows, pattern.columns]).long(), entries.T.contiguous())


class _Corners:
    """The 3F corners of oriented faces, each with its two sides a and b.

    Vectors are stored as columns, [D, 3F], which is faster for small D.
    """

    def __init__(self, points: Tensor, faces: Tensor) -> None:
        self.size = len(points)
        faces = faces.T.contiguous()
        self.vertex, self.after, self.before = (faces.roll(-shift, 0).flatten() for shift in range(3))
        positions = _gather_columns(points.T.contiguous(), self.vertex).unflatten(1, faces.shape)
        sides = positions.roll(-1, 1) - positions
        self.a = sides.flatten(1)
        self.b = -sides.roll(1, 1).flatten(1)
        self.aa = _dot(self.a, self.a)
        self.ab = _dot(self.a, self.b)
        self.bb = _dot(self.b, self.b)
        squared_length_product = (self.aa * self.bb).clamp(min=1e-200)
        self.squared_sine = (self.aa * self.bb - self.ab.square()) / squared_length_product
        # The area of the parallelogram of a and b.
        self.area = (self.squared_sine.clamp(min=DEGENERATE_SINE**2) * squared_length_product).sqrt()
        short_edge_squares = SHORT_EDGE_FRACTION / 2 * self.sum(self.aa + self.bb) / self.vertex.bincount()
        regulariser = gather_rows(short_edge_squares, self.vertex) + 1e-50
        # A corner's weight is this factor times its area.
        self.weight = (self.squared_sine > DEGENERATE_SINE**2) / ((self.aa + regulariser) * (self.bb + regulariser))
        self.total = self.sum(self.weight * self.area).clamp(min=1e-100)

    def sum(self, values: Tensor) -> Tensor:
        """Sum `values` [3F] over the corners of each vertex, and return [n]."""
        return scatter_sum(self.vertex, values, self.size)

    def rotate_in_plane(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """Multiply `vectors` [D, n] by Σ weight · (b aᵀ - a bᵀ) over each vertex's corners.

        This projects a vector onto the tangent plane and rotates it by a right angle.
        """
        at_corners = _gather_columns(vectors, self.vertex)
        terms = self.b * (weights * _dot(self.a, at_corners)) - self.a * (weights * _dot(self.b, at_corners))
        return torch.stack([self.sum(axis) for axis in terms])


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(0)


def _gather_columns(table: Tensor, index: Tensor) -> Tensor:
    return torch.stack([gather_rows(row, index) for row in table])


def _select_reference_corners(corners: _Corners) -> Tensor:
    """Return each vertex's first corner [n] that is no sliver, else its first non-degenerate one, else its first."""
    vertex = corners.vertex
    count = len(corners.vertex)
    ranks = enumerate_rows(vertex) + count * ((corners.squared_sine < SLIVER_SINE**2).long() + (corners.weight == 0))
    return scatter_min(vertex, ranks, ranks.new_full((corners.size,), 3 * count)) % count


def _compute_corner_signs(corners: _Corners, reference: Tensor, ambiguous: Tensor) -> Tensor:
    """Return signs [3F]: -1 where a corner of an `ambiguous` vertex is oriented against its `reference` corner."""
    signs = torch.ones_like(corners.ab)
    if len(ambiguous):
        selected = find_nonzero(torch.isin(corners.vertex, ambiguous))
        references = reference[corners.vertex[selected]]
        a, b = corners.a[:, selected], corners.b[:, selected]
        c, d = corners.a[:, references], corners.b[:, references]
        signs[selected] = 1 - 2 * (_dot(a, c) * _dot(b, d) < _dot(a, d) * _dot(b, c)).to(signs)
    return signs


def _compute_vertex_frames(corners: _Corners, signs: Tensor, reference: Tensor) -> Tensor:
    """Return frames [n, 2, D] of the signed mean of the corners' planes. If they cancel, `reference` is used."""
    has_plane = gather_rows(corners.weight, reference) > 0
    weights = corners.weight * signs / gather_rows(corners.total, corners.vertex)
    weights = weights.index_add(0, reference, DEGENERATE_SINE * has_plane / gather_rows(corners.area, reference))
    side = _gather_columns(corners.a, reference)
    first = corners.rotate_in_plane(side, weights)
    second = corners.rotate_in_plane(first, weights)
    return orthonormalise_rows(torch.stack([torch.where(has_plane, first, side).T, second.T], 1).contiguous())


def _unfold_corners(corners: _Corners, signs: Tensor, frames: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotate each face minimally into its vertex's frame, and return the coordinates ax, ay, bx and by, each [3F]."""
    axes = [_gather_columns(axis, corners.vertex) for axis in frames.permute(1, 2, 0).contiguous()]
    (ax, ay), (bx, by) = ([_dot(side, axis) for axis in axes] for side in (corners.a, corners.b))
    # As complex numbers in the face, b = (along + i · across) · a, so each side's projection gives an estimate of a.
    squared_lengths = corners.aa.clamp(min=1e-100)
    along = corners.ab / squared_lengths
    across = corners.area * signs / squared_lengths
    x = ax + (by - along * ay) / across
    y = ay - (bx - along * ax) / across
    stretch = ((x * x + y * y) / squared_lengths + DEGENERATE_SINE**2).rsqrt()
    ax, ay = x * stretch, y * stretch
    return ax, ay, along * ax - across * ay, along * ay + across * ax


def assemble_mesh_gradient(mesh: Mesh) -> TangentGradient:
    """Average the gradients of each vertex's faces, rotated into its frame so that a crease does not shorten them.

    A corner with the sides a and b has the weight area / (|a|² |b|²), which gives a sphere's normal exactly (Max,
    1999).
    """
    faces, ambiguous = orient_faces(mesh)
    corners = _Corners(mesh.points, faces)
    reference = _select_reference_corners(corners)
    signs = _compute_corner_signs(corners, reference, ambiguous)
    frames = _compute_vertex_frames(corners, signs, reference)
    ax, ay, bx, by = _unfold_corners(corners, signs, frames)
    weights = corners.weight * signs / gather_rows(corners.total, corners.vertex)
    coefficients = torch.stack([by, -ay, -bx, ax]).mul(weights).view(2, -1)
    columns = torch.cat([corners.after, corners.before])
    return _assemble_from_differences(frames, corners.vertex.repeat(2), columns, coefficients)


def assemble_one_ring_gradient(mesh: Mesh) -> TangentGradient:
    """Fit a linear function to each vertex's neighbours in R³, projected along the mean of its faces' unit normals.

    This is the gradient of DiffusionNet's reference code (Sharp et al., 2022), on which its checkpoints depend. It is
    less accurate than `assemble_mesh_gradient`, and its regularisation depends on the units of the points.
    """
    points, faces = mesh.points, mesh.faces
    size = len(points)
    squared_scale = mesh.samples.scale**2
    first, second, third = gather_rows(points, faces).unbind(1)
    face_normals = torch.linalg.cross(second - first, third - first)
    face_normals = face_normals / (face_normals.norm(dim=1, keepdim=True) + ONE_RING_AREA_EPSILON / squared_scale)
    normals = normalize(scatter_sum(faces.flatten(), face_normals.repeat_interleave(3, 0), size))
    least_aligned_axes = one_hot(normals.abs().argmin(1), 3).to(normals)
    first_axes = normalize(torch.linalg.cross(normals, least_aligned_axes))
    frames = torch.stack([first_axes, torch.linalg.cross(normals, first_axes)], 1)

    heads = faces.roll(-1, 1)
    keys = find_unique_keys(torch.cat([faces * size + heads, heads * size + faces]).flatten())
    rows, columns = keys // size, keys % size
    edges = gather_rows(points, columns) - gather_rows(points, rows)
    x, y = (gather_rows(frames, rows) * edges[:, None]).sum(2).T
    # The normal equations are 2 × 2, and are solved by Cramer's rule.
    ridge = ONE_RING_RIDGE / squared_scale
    moments = scatter_sum(rows, torch.stack([x * x, x * y, y * y], 1), size)
    xx, xy, yy = gather_rows(moments, rows).T
    determinants = (xx * yy - xy * xy).clamp(min=0) + ridge * (xx + yy + ridge)
    coefficients = torch.stack([(yy + ridge) * x - xy * y, (xx + ridge) * y - xy * x]) / determinants
    return _assemble_from_differences(frames, rows, columns, coefficients)


def assemble_cloud_gradient(cloud: Cloud, get_graph: Callable[[], Graph]) -> TangentGradient:
    """Take the slope of a quadratic through each node's value, fitted to its neighbours in its chart.

    On a surface, the frames are oriented along the edges of the graph that `get_graph` returns.
    """
    charts = cloud.charts
    neighbour_lists = cloud.neighbours
    nodes = enumerate_rows(cloud.points)
    noise = estimate_noise_level(charts)
    row_size = neighbour_lists.shape[1] * max(cloud.points.shape[1], charts.height.shape[2])
    parts = [
        _fit_gradient_stencils(charts, nodes[rows], neighbour_lists[rows, 1:], noise)
        for rows in iterate_blocks(len(neighbour_lists), row_size, neighbour_lists.device)
    ]
    frames, coefficients = (torch.cat(part) for part in zip(*parts))
    if cloud.dim == 2:
        graph = get_graph()
        signs = orient_tangent_planes(cloud.points, frames, graph.edges, graph.mass, cloud.input_normals)
        signs = torch.stack([torch.ones_like(signs), signs], 1)[:, :, None]
        frames = frames * signs
        coefficients = coefficients * signs
    rows = nodes.repeat_interleave(neighbour_lists.shape[1] - 1)
    columns = neighbour_lists[:, 1:].flatten()
    return _assemble_from_differences(frames, rows, columns, coefficients.transpose(0, 1).flatten(1))


def _fit_gradient_stencils(charts: Charts, rows: Tensor, neighbours: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return frames [M, d, D] at `rows` [M], and coefficients [M, d, k] of the differences to `neighbours` [M, k]."""
    dim = charts.dim
    radius = gather_rows(charts.radius, rows)[:, None, None]
    offsets = (gather_rows(charts.origin, neighbours) - gather_rows(charts.origin, rows)[:, None]).mT
    sites, squared_slopes = flatten_offsets(charts, rows, offsets, noise)
    squared_distances = offsets.square().sum(1)
    # Weights fall to zero at the farthest neighbour, so that the result is continuous when another replaces it.
    taper = compute_taper(squared_distances) * (neighbours != rows[:, None])
    penalty = (squared_distances / radius[:, 0].square() + WEIGHT_EPSILON) * (1 + squared_slopes)
    weights = (taper / penalty).square()
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-100)

    tangent, normal = charts.get_frames(rows).tensor_split([dim], 1)
    chart_slopes = gather_rows(charts.height, rows)[:, :, 1 : 1 + dim].mT
    tilt = chart_slopes * gather_rows(charts.compute_fit_weight(HALF_WEIGHT_ROUGHNESS), rows)[:, None, None]
    tilt = tilt / (1 + tilt.square().sum((1, 2), keepdim=True) / MAX_TILT**2).sqrt()
    # A chart's axes are discontinuous in the points, but the projections of fixed vectors are continuous.
    rotation = orthonormalise_rows(
        (tangent @ draw_fixed_random(tangent.shape[2], dim, device=rows.device, normal=True)).mT
    )
    frames = orthonormalise_rows(rotation @ (tangent + tilt @ normal))

    terms = compute_monomials(rotation @ sites / radius)[:, 1:]
    weighted = terms * weights[:, None]
    linear_ridge = DEGENERATE_SINE**2 + LINEAR_RIDGE * gather_rows(charts.roughness, rows)[:, None].square()
    ridge = torch.where(enumerate_rows(terms[0]) < dim, linear_ridge, QUADRATIC_RIDGE).diag_embed()
    return frames, torch.linalg.solve_ex(weighted @ terms.mT + ridge, weighted)[0][:, :dim] / radius
