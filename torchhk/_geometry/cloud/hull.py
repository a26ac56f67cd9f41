"""The boundary planes of a cell in a solid or a surface's corner: the faces of its neighbours' hull, plus a margin.

A position is in the hull if it is a weighted mean of sites whose mean squared distance from the origin is at most σ².
Without that limit this is the convex hull. With it, distant sites cannot span a concavity, so the hull follows concave
boundaries too. Each face borders a void {u : n · u - κ |u|² > h}, which is a half-space or a ball.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.tensors import enumerate_rows, find_nonzero, make_identity
from .voronoi import (
    COPLANAR_TOLERANCE,
    MIN_CLEARANCE,
    BoundaryPlanes,
    compute_random_gap,
    compute_site_spacing,
    get_ray_directions,
)

# The limit σ² lies this far from the mean squared distance of the nearest quarter of the sites to that of all.
VARIANCE_INTERPOLATION = 0.8
MARGIN_FACTOR = 2.7  # times the depth of the d sites that follow the d outermost
# In mean depths of the k sites, times (d / k)^(2 / (d + 1)), which is how the depth of d of them shrinks.
MAX_MARGIN = 1.0
FOOTPRINT_RADIUS = 0.5  # in spacings: a ball is replaced by the plane that meets it this far from its axis
MIN_HULL_WIDTH = 1e-4  # in units of the neighbourhood's radius
SIMPLEX_TOLERANCE = 1e-7  # a constraint that is violated by less holds, and a smaller pivot is zero
MIN_VOID_RATIO = 1.25  # relative to a random gap, since a ball fits into more gaps than a half-space does
FACETS_PER_DIMENSION = 2  # as many as a box has
PIVOTS_PER_UNKNOWN = 3  # a truncated search still finds a void, though not the nearest
EXTENT_RAY_COUNT = 128  # rays that find where a cell extends farthest
CORNER_DEPTH = 0.28  # in neighbourhood radii; along a straight edge, the sites reach sin 45° = 0.71
MIN_EDGE_SITES = 4  # on one face; any face has two
VOID_SAMPLE_COUNT = 512  # quadrature points that measure a void's volume


class Hull(NamedTuple):
    """The sites of M cells, in units of the neighbourhood's radius. The first and all invalid sites are the origin."""

    sites: Tensor  # [M, d, K]
    valid: Tensor  # [M, K]
    centre: Tensor  # [M, d, 1] an interior point
    # [M, d + 1, 2d + 1 + K] constraint columns a with a · (p, κ) ≤ 1, except for column d, which means -κ ≤ 0.
    bounds: Tensor

    @classmethod
    def from_sites(cls, sites: Tensor, valid: Tensor, k: int) -> "Hull":
        """Build the constraints p · (s - centre) - κ (|s|² - σ²) ≤ 1 that keep each site s inside a face (p, κ).

        The first `k` sites determine σ².
        """
        dim = sites.shape[1]
        sites = torch.nn.functional.pad(sites * valid[:, None], (1, 0))
        valid = torch.nn.functional.pad(valid, (1, 0), value=True)
        lifted = torch.cat([sites, -sites.square().sum(1, keepdim=True)], 1)
        near_mean, full_mean = (_compute_masked_mean(lifted, valid, count) for count in (1 + k // 4, 1 + k))
        negative_variance = torch.lerp(near_mean[:, dim:], full_mean[:, dim:], VARIANCE_INTERPOLATION)  # -σ²
        centre = torch.cat([near_mean[:, :dim], negative_variance], 1)
        axes = make_identity(dim + 1, sites)
        box = torch.cat([MIN_HULL_WIDTH * axes[:, :dim], -axes[:, dim:], -MIN_HULL_WIDTH * axes[:, :dim]], 1)
        bounds = torch.cat([box.expand(len(sites), -1, -1), (lifted - centre) * valid[:, None]], 2)
        return cls(sites, valid, near_mean[:, :dim].detach(), bounds)

    def find_face(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normal n [M, d] and curvature κ [M, 1] of the face that a ray along `direction` [M, d] hits.

        The ray starts at the centre. The results are differentiable in the sites that touch the face.
        """
        dim = direction.shape[1]
        limits = (enumerate_rows(self.bounds[0, 0]) != dim).to(direction)
        objective = torch.nn.functional.pad(direction, (0, 1), value=-SIMPLEX_TOLERANCE)
        basis = _find_active_constraints(self.bounds.detach(), limits, objective)
        face = torch.linalg.solve_ex(self.bounds.take_along_dim(basis[:, None], 2).mT, limits[basis])[0]
        face = face / face[:, :dim].norm(dim=1, keepdim=True).clamp(min=SIMPLEX_TOLERANCE)
        return face[:, :dim], face[:, dim:].clamp(min=0)


def _compute_masked_mean(values: Tensor, valid: Tensor, count: int) -> Tensor:
    """Return the mean [M, C, 1] of the `valid` [M, K] entries among the first `count` of `values` [M, C, K]."""
    weights = valid[:, None, :count]
    return (values[:, :, :count] * weights).sum(2, keepdim=True) / weights.sum(2, keepdim=True)


def _find_active_constraints(bounds: Tensor, limits: Tensor, objective: Tensor) -> Tensor:
    """Return the columns [M, d + 1] of a hull's `bounds` that are active where objective · (p, κ) is maximal.

    This is the dual simplex method. It starts from the box constraints, and pivots on the most violated constraint.
    """
    size = objective.shape[1]
    basis = enumerate_rows(objective.T) + size * ((objective < 0) & (enumerate_rows(objective.T) < size - 1))
    inverse = torch.diag_embed(1 / bounds.take_along_dim(basis[:, None], 2).diagonal(dim1=1, dim2=2))
    for _ in range(PIVOTS_PER_UNKNOWN * size):
        violation, entering = (limits[basis][:, None] @ inverse @ bounds - limits).max(2)
        column = bounds.take_along_dim(entering[:, None], 2)
        weights, change = (inverse @ torch.cat([objective[:, :, None], column], 2)).unbind(2)
        leaving = torch.where(change > SIMPLEX_TOLERANCE, weights / change, torch.inf).argmin(1, keepdim=True)
        pivot = change.gather(1, leaving)
        swaps = (violation > SIMPLEX_TOLERANCE) & (pivot > SIMPLEX_TOLERANCE)
        if not swaps.any():
            break
        step = torch.where(swaps, change.scatter(1, leaving, pivot - 1) / pivot, 0)
        inverse = inverse - step[:, :, None] * inverse.take_along_dim(leaving[:, :, None], 1)
        basis = torch.where(swaps, basis.scatter(1, leaving, entering), basis)
    return basis


def _compute_heights(normal: Tensor, curvature: Tensor, positions: Tensor) -> Tensor:
    """Return n · u - κ |u|² [M, K] at the `positions` u, which are [M, d, K] or [d, K]."""
    return (normal[:, None] @ positions).squeeze(1) - curvature * positions.square().sum(-2)


def _estimate_boundary_distance(hull: Hull, heights: Tensor, curvature: Tensor, k: int) -> Tensor:
    """Return the distance [M, 1] from the origin to the boundary, given the sites' `heights` [M, K] over a face.

    Random samples leave as much volume empty beyond a face as d of them occupy. The margin is therefore measured by the
    depth of the next d sites, and is zero where they tie, as on a lattice. Where the density decays gradually, the mean
    depth of all sites limits it.
    """
    dim = hull.sites.shape[1]
    outermost = heights.masked_fill(~hull.valid, -1e3).topk(min(2 * dim, heights.shape[1]))[0]
    top = outermost[:, :1]
    depth = top - _compute_masked_mean(heights[:, None], hull.valid, 1 + k)[:, 0]
    max_margin = MAX_MARGIN * (dim / k) ** (2 / (dim + 1)) * depth
    distance = top + torch.minimum(MARGIN_FACTOR * (top - outermost[:, -1:]), max_margin)
    spacing = compute_site_spacing(dim, k)
    plane_offset = curvature * (top.square() + (FOOTPRINT_RADIUS * spacing) ** 2)  # replaces a ball by a plane
    return (distance + plane_offset).clamp(min=MIN_CLEARANCE * spacing)


def _compute_whitening(hull: Hull, k: int) -> Tensor:
    """Return linear maps [M, d, d] that make the first `k` sites isotropic around the centre."""
    offsets = ((hull.sites.detach() - hull.centre) * hull.valid[:, None])[:, :, : 1 + k]
    moments = offsets @ offsets.mT + MIN_HULL_WIDTH**2 * make_identity(offsets.shape[1], offsets)
    return torch.linalg.inv_ex(torch.linalg.cholesky_ex(moments)[0])[0]


def _sample_unit_ball(dim: int, like: Tensor) -> Tensor:
    """Return points [d, ≤ VOID_SAMPLE_COUNT] that fill the unit ball evenly, in antipodal pairs."""
    rays = get_ray_directions(dim, VOID_SAMPLE_COUNT).to(like)
    pair_count = len(rays) // 2
    return rays.T * (((enumerate_rows(rays) % pair_count).to(like) + 0.5) / pair_count) ** (1 / dim)


def find_hull_facets(sites: Tensor, valid: Tensor, limit: Tensor, k: int, mask: Tensor) -> BoundaryPlanes:
    """Find up to 2d boundary planes for each cell in `mask` [M], with `k` of its `sites` [M, d, K] within `limit` [M].

    Each plane in turn is sought where the cell still extends farthest, and is accepted if its void is larger than a
    random gap.
    """
    count, dim = sites.shape[:2]
    normals = sites.new_zeros(count, dim, FACETS_PER_DIMENSION * dim)
    distances = sites.new_ones(count, FACETS_PER_DIMENSION * dim)
    exists = torch.zeros_like(distances, dtype=torch.bool)
    if len(rows := find_nonzero(mask)) == 0:
        return BoundaryPlanes(normals, distances, exists)
    hull = Hull.from_sites(sites[rows] / limit[rows, None, None], valid[rows], k)
    rays = get_ray_directions(dim, EXTENT_RAY_COUNT).to(sites)
    ball_samples = _sample_unit_ball(dim, sites)
    poles = 2 * hull.sites.detach() / hull.sites.detach().square().sum(1, keepdim=True).clamp(min=1e-30)
    inverse_lengths = (rays @ poles).amax(2).clamp(min=1)  # of the rays inside the cell
    whitening = _compute_whitening(hull, k)
    untried = torch.ones_like(inverse_lengths)
    for i in range(FACETS_PER_DIMENSION * dim):
        ends = rays.T / inverse_lengths[:, None] - hull.centre
        farthest = ((whitening @ ends).square().sum(1) * untried).argmax(1, keepdim=True)
        untried.scatter_(1, farthest, 0)
        normal, curvature = hull.find_face(ends.take_along_dim(farthest[:, None], 2).squeeze(2))
        heights = _compute_heights(normal, curvature, hull.sites)
        distance = _estimate_boundary_distance(hull, heights, curvature, k)
        with torch.no_grad():
            is_in_void = _compute_heights(normal, curvature, ball_samples) > heights.amax(1, keepdim=True)
            void_fraction = is_in_void.to(sites).mean(1)
            is_new = (normal[:, None] @ normals[rows]).amax((1, 2)) < 1 - SIMPLEX_TOLERANCE
            is_boundary = is_new & (void_fraction > MIN_VOID_RATIO * compute_random_gap(dim, k))
            inverse_lengths = torch.maximum(inverse_lengths, is_boundary[:, None] * (normal @ rays.T) / distance)
        normals[rows, :, i] = normal
        distances[rows, i] = distance[:, 0]
        exists[rows, i] = is_boundary
    return BoundaryPlanes(normals, distances * limit[:, None], exists)


def add_corner_planes(
    plane: BoundaryPlanes, sites: Tensor, valid: Tensor, limit: Tensor, k: int, mask: Tensor
) -> BoundaryPlanes:
    """Replace the one boundary `plane` of each surface cell in `mask` [M] by the faces of its hull, in a corner.

    There the `sites` [M, 2, K] also leave a half-plane empty that is turned by 45° from the first. One face must be
    a straight row of sites, as on a grid, since the gaps between noisy scan lines look like corners too.
    """
    x, y = plane.normals.detach()[:, :, 0].T
    turned = torch.stack([x - y, x + y, x + y, y - x], 1).view(-1, 2, 2) / 2**0.5
    depths = (turned @ (sites.detach() * valid[:, None])).amax(2).amin(1)
    is_corner = mask & plane.exists[:, 0] & (depths < CORNER_DEPTH * limit)
    if not is_corner.any():
        return plane
    faces = find_hull_facets(sites, valid, limit, k, is_corner)
    heights = (faces.normals.mT @ (sites * valid[:, None])).detach()
    tolerance = COPLANAR_TOLERANCE * compute_site_spacing(2, k) * limit.detach()[:, None, None]
    tie_counts = ((heights > heights.amax(2, keepdim=True) - tolerance) & valid[:, None]).sum(2)
    is_corner = (faces.exists & (tie_counts >= MIN_EDGE_SITES)).any(1, keepdim=True)
    return BoundaryPlanes(
        torch.cat([plane.normals, faces.normals], 2),
        torch.cat([plane.distances, faces.distances], 1),
        torch.cat([plane.exists & ~is_corner, faces.exists & is_corner], 1),
    )
