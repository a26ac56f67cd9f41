"""Quadratic charts: a PCA frame, and a moving-least-squares height function over the tangent space."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from ..._util.memory import check_memory
from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows, hash_indices, iterate_blocks, scatter_min
from ..segments import Segments
from .local_pca import compute_principal_frames

CLOSE_FIT_ROUGHNESS = 0.03  # the residual, in chart radii, below which all charts get about the same weight
MIN_CURVATURE = 1e-3  # in chart radii: a normal direction is dropped if no chart's quadratic terms reach it
WEIGHT_EPSILON = 0.5  # the ε of the fit's weights, in squared radii, which keeps the centre's weight finite
FIT_RIDGE = 1e-5  # keeps the fit solvable where the neighbours do not determine a quadratic
MAX_TRIAL_CHARTS = 300  # are fitted first, to find how many normal directions are needed
MAX_FLOAT64_COORDINATES = 2e7  # if the origins have more coordinates in total, frames are stored in float32


@dataclass(frozen=True)
class Charts:
    """M charts. Each is the graph x = origin + (u, z(u)) @ frames, with z(u) = height @ compute_monomials(u).

    A frame holds the d tangent directions, and only the n normal directions that the height uses.
    """

    origin: Tensor  # [M, D]
    frames: Tensor  # [M, d + n, D]
    height: Tensor  # [M, n, 1 + d + d(d+1)/2]
    residual: Tensor  # [M] RMS distance of the neighbours from the chart
    radius: Tensor  # [M] RMS distance of the neighbours from the origin
    joined: Segments | None = None  # set if the charts belong to several shapes

    @classmethod
    def from_arrays(cls, arrays: Iterable[Tensor], joined: Segments | None = None) -> "Charts":
        """Build charts from tensors in the order of the `arrays` property."""
        origin, frames, height, residual, radius = arrays
        return cls(origin, frames, height, residual, radius, joined)

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.origin, self.frames, self.height, self.residual, self.radius

    @property
    def dim(self) -> int:
        return self.frames.shape[1] - self.height.shape[1]

    def get_frames(self, indices: Tensor) -> Tensor:
        """Return the frames of the charts `indices` in full precision, even if they are stored in float32."""
        return gather_rows(self.frames, indices).to(self.origin.dtype)

    @property
    def second_form_norm(self) -> Tensor:
        """The norm [M] of the second fundamental form, which is sqrt(κ₁² + κ₂²) on a surface."""
        factors = self.height.new_tensor([4 if i == j else 2 for i, j in list_quadratic_terms(self.dim)])
        return (self.height[:, :, 1 + self.dim :].square() * factors).sum((1, 2)).sqrt()

    @property
    def roughness(self) -> Tensor:
        """The residual divided by the radius, [M]."""
        return self.residual / self.radius

    def project_points(self, indices: Tensor, positions: Tensor) -> Tensor:
        """Project `positions` [B, k, D] along the normal directions onto the charts `indices` [B]."""
        origin = gather_rows(self.origin, indices)[:, None]
        frames = self.get_frames(indices)
        u = frames[:, : self.dim] @ (positions - origin).mT
        return origin + torch.cat([u, gather_rows(self.height, indices) @ compute_monomials(u)], 1).mT @ frames

    def compute_fit_weight(self, half_weight_roughness: float) -> Tensor:
        """Return 1 / (1 + (roughness / half_weight_roughness)²) [M], which is 1 for an exact fit."""
        return 1 / (1 + (self.roughness / half_weight_roughness).square())

    def clamp_derivatives(self, extent: Tensor, *, slope: Tensor | float, turn: Tensor | float) -> "Charts":
        """Scale the heights down until |∂z/∂u| ≤ `slope` at the origin and |II| · `extent` ≤ `turn`.

        A fit to few or badly distributed points can be arbitrarily steep. A good fit is not changed.
        """
        constant, linear, quadratic = self.height.split([1, self.dim, len(list_quadratic_terms(self.dim))], 2)
        linear_scale = (slope / linear.norm(dim=(1, 2)).clamp(min=1e-30)).clamp(max=1)
        quadratic_scale = (turn / (self.second_form_norm * extent).clamp(min=1e-30)).clamp(max=1)
        linear = linear * linear_scale[:, None, None]
        quadratic = quadratic * quadratic_scale[:, None, None]
        height = torch.cat([constant, linear, quadratic], 2)
        return replace(self, height=height)

    def drop_constant_terms(self) -> "Charts":
        """Return the charts shifted so that each passes through its own origin."""
        return replace(self, height=torch.nn.functional.pad(self.height[:, :, 1:], (1, 0)))


def list_quadratic_terms(dim: int) -> list[tuple[int, int]]:
    """Return the axis pairs (i, j) of the quadratic terms, in the order of `compute_monomials`."""
    return [(i, j) for i in range(dim) for j in range(i, dim)]


def compute_monomials(u: Tensor) -> Tensor:
    """Map `u` [..., d, k] to its monomials [..., terms, k] up to degree two: 1, x, y, x², xy, y² for d = 2."""
    axes = u.unbind(-2)
    products = [a * b for a, b in combinations_with_replacement(axes, 2)]
    return torch.stack([torch.ones_like(axes[0]), *axes, *products], -2)


def compute_taper(squared_distances: Tensor) -> Tensor:
    """Return weights [M, k] that fall from 1 to almost 0 over the last sixth of each row's `squared_distances`."""
    farthest = squared_distances.amax(1, keepdim=True).clamp(min=1e-60)
    return (6 - 5.99999 * squared_distances / farthest).clamp(max=1)


def gather_offsets(points: Tensor, neighbours: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offsets [M, D, k] of the `points` in `neighbours` [M, k] from `origins` [M, D], and their squares."""
    offsets = gather_rows(points, neighbours).mT
    if points.shape[1] < neighbours.shape[1]:  # Operations are vectorised along the last axis in memory.
        offsets = offsets.contiguous()
    offsets = offsets.sub_(origins[:, :, None])
    return offsets, (offsets * offsets).sum(1)


def get_default_neighbour_count(dim: int) -> int:
    return max(8, 16 * (dim - 1), dim * (dim + 3))


def fit_charts(
    points: Tensor,
    centres: Tensor,
    neighbours: Tensor,
    dim: int,
    normals: Tensor | None = None,
    taper: bool = False,
    *,
    shapes: Segments | None = None,
) -> Charts:
    """Fit a chart at each of the `centres` [M] to the `points` in its row of `neighbours` [M, k].

    A row starts with its centre, and may be padded with it. Non-zero `normals` replace PCA. With `taper`, weights fall
    to zero at the farthest neighbour, so that a chart stays continuous when the points move and its neighbours change.
    If `shapes` partitions the points, a shape that needs fewer normal directions than another gets zeros for the rest.
    """
    chart_shapes = shapes.group_rows(centres) if shapes else Segments.from_arrays([centres])
    codim = _count_normal_directions(points.shape[1], dim, neighbours.shape[1])
    codims = None
    if codim > 1:  # keep only the normal directions in which some trial chart is curved
        trial_rows = chart_shapes.sample_probes(gather_rows(points, centres), MAX_TRIAL_CHARTS).valid_rows
        trial = _fit_with_codimension(
            points.detach(), centres[trial_rows], neighbours[trial_rows], dim, codim, None, taper
        )
        curvatures = trial.height[:, :, 1 + dim :].norm(dim=2) * trial.radius[:, None]
        needed = (chart_shapes.group_rows(trial_rows).sum((curvatures > MIN_CURVATURE).long()) > 0).sum(1).clamp(min=1)
        codim = int(needed.max())
        codims = chart_shapes.broadcast(needed) if len(chart_shapes) > 1 else None
    charts = _fit_with_codimension(points, centres, neighbours, dim, codim, normals, taper, codims)
    return replace(charts, joined=chart_shapes) if len(chart_shapes) > 1 else charts


def fit_charts_at_positions(points: Tensor, origins: Tensor, neighbours: Tensor, dim: int) -> Charts:
    """Fit a chart at each of the `origins` [M, D], which need not be samples, to its `neighbours` [M, k].

    The weights fall smoothly to zero at the farthest neighbour.
    """
    count, k = neighbours.shape
    parts = []
    for rows in iterate_blocks(count, k * max(points.shape[1], (dim + 1) ** 2), points.device):
        offsets, squared_distances = gather_offsets(points, neighbours[rows], origins[rows])
        root_weights = 1 - 0.999999 * squared_distances / squared_distances.amax(1, keepdim=True).clamp(min=1e-60)
        codim = _count_normal_directions(points.shape[1], dim, k)
        frames = compute_principal_frames(offsets, root_weights, dim, codim, None)
        parts.append((frames, *_fit_height(offsets, squared_distances, root_weights.square(), frames, dim, False)))
    return Charts.from_arrays([origins, *map(torch.cat, zip(*parts))])


def _count_normal_directions(ambient_dim: int, dim: int, k: int) -> int:
    """Return the number of normal directions in which a quadratic through k points can be curved."""
    return max(0, min(ambient_dim - dim, dim * (dim + 1) // 2, dim + 1, k - 1 - dim))


def refit_charts(template: Charts, points: Tensor, neighbours: Tensor, normals: Tensor | None, taper: bool) -> Charts:
    """Fit a chart to each row of `neighbours` [M, k], with as many tangent and normal directions as `template` has."""
    codim = template.height.shape[1]
    return _fit_with_codimension(points, neighbours[:, 0], neighbours, template.dim, codim, normals, taper)


def _fit_with_codimension(
    points: Tensor,
    centres: Tensor,
    neighbours: Tensor,
    dim: int,
    codim: int,
    normals: Tensor | None,
    taper: bool,
    codims: Tensor | None = None,
) -> Charts:
    """Fit charts with `codim` normal directions. If `codims` [M] is given, chart m uses only its first `codims[m]`."""
    count, k = neighbours.shape
    origin = points if count == len(points) else gather_rows(points, centres)
    is_large = count * points.shape[1] > MAX_FLOAT64_COORDINATES
    frame_bytes = count * (dim + codim) * points.shape[1] * 4
    check_memory("the charts", frame_bytes, points.device, "use fewer points or coordinates")
    frames = points.new_empty(count, dim + codim, points.shape[1], dtype=torch.float32 if is_large else points.dtype)
    height = points.new_empty(count, codim, len(list_quadratic_terms(dim)) + dim + 1)
    residual = points.new_empty(count)
    radius = points.new_empty(count)
    for rows in iterate_blocks(count, k * max(points.shape[1], height.shape[2]), points.device):
        offsets, squared_distances = gather_offsets(points, neighbours[rows], origin[rows])
        root_weights = (neighbours[rows] != centres[rows, None]).to(points.dtype)
        root_weights[:, 0] = 1
        if taper:
            root_weights = root_weights * compute_taper(squared_distances)
        block_normals = None if normals is None else gather_rows(normals, centres[rows])
        frame = compute_principal_frames(offsets, root_weights, dim, codim, block_normals)
        if codims is not None:
            frame = frame * (enumerate_rows(frame[0]) < dim + codims[rows, None])[:, :, None]
        frames[rows] = frame
        height[rows], residual[rows], radius[rows] = _fit_height(
            offsets, squared_distances, root_weights.square(), frame, dim
        )
    return Charts(origin, frames, height, residual, radius)


def _fit_height(
    offsets: Tensor,
    squared_distances: Tensor,
    sample_weights: Tensor,
    frames: Tensor,
    dim: int,
    inverse_distance: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the height [M, n, terms], residual [M] and radius [M] for `offsets` x [M, D, k].

    In units of the radius, the height minimises Σ w |z(u) - normal part of x|² / (|x|² + ε), as in the paper, where w
    are the `sample_weights` [M, k]. Without `inverse_distance` the denominator is omitted, which averages noise better.
    """
    total_weight = sample_weights.sum(1)
    radius = ((squared_distances * sample_weights).sum(1) / total_weight).clamp(min=1e-60).sqrt()
    local = (frames / radius[:, None, None]) @ offsets
    squared_distances = squared_distances / radius.square()[:, None]
    basis = compute_monomials(local[:, :dim])
    weights = sample_weights
    if inverse_distance:
        weights = weights / (squared_distances + WEIGHT_EPSILON)
    weighted = basis * weights[:, None]
    # A mixed term counts half, as in the norm of the second fundamental form, so that the ridge has no preferred axes.
    ridge = basis.new_tensor([1] * (1 + dim) + [1 if i == j else 0.5 for i, j in list_quadratic_terms(dim)])
    gram = weighted @ basis.mT + FIT_RIDGE * ridge.diag()
    height = torch.linalg.solve_ex(gram, weighted @ local[:, dim:].mT)[0].mT
    out_of_frame = squared_distances - local.square().sum(1)
    errors = ((height @ basis - local[:, dim:]).square().sum(1) + out_of_frame) * sample_weights
    residual = (errors.sum(1) / total_weight).clamp(min=1e-24).sqrt() * radius
    # Convert the constant, linear and quadratic coefficients back from units of the radius.
    quadratic_count = len(list_quadratic_terms(dim))
    term_scales = torch.stack([radius] + [torch.ones_like(radius)] * dim + [1 / radius] * quadratic_count, 1)
    return height * term_scales[:, None], residual, radius


def select_chart_centres(neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Select centres until every node is a centre or lies in a centre's row of `neighbours` [N, k].

    The paper's nodes share the charts of these centres. Return the centres [M], and the index [N] among them of
    each node's centre.
    """
    owner = torch.full_like(neighbours[:, 0], len(neighbours))
    priority = hash_indices(enumerate_rows(neighbours))
    while len(pending := find_nonzero(owner == len(neighbours))):
        pending_lists = neighbours[pending]
        k = neighbours.shape[1]
        min_priority = scatter_min(pending_lists.flatten(), priority[pending].repeat_interleave(k), priority)
        selected = pending[min_priority[pending] == priority[pending]]
        unassigned = torch.full_like(owner, len(neighbours))
        covering_centre = scatter_min(neighbours[selected].flatten(), selected.repeat_interleave(k), unassigned)
        owner = torch.where(owner == len(neighbours), covering_centre, owner)
        owner[selected] = selected
    is_centre = owner == enumerate_rows(owner)
    return find_nonzero(is_centre), gather_rows(is_centre.cumsum(0) - 1, owner)
