"""The Voronoi cell of the origin among its neighbours in a flat chart, and the half-space that they leave empty."""

import math
from functools import cache
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from ..._util.tensors import compute_dots, draw_fixed_random, enumerate_rows, find_top_indices, iterate_blocks
from .local_pca import orthonormalise_rows

COCIRCULAR_TOLERANCE = 1e-9  # cotangents or conductances this close are equal, as for four points on a circle
# A ray also counts towards a facet that it meets within 1 / this of its distance to the first facet.
RIDGE_SHARING_RATIO = 0.92
BOUNDARY_DESCENT_STEPS = 14  # towards the outward direction, each on a sharper soft maximum
MAX_RANDOM_GAP = 0.45  # as a fraction of a ball: a larger empty cap is a boundary, which leaves about half empty
COPLANAR_TOLERANCE = 1e-2  # in spacings: sites this close to the origin's height tie with it as the outermost
MIN_CLEARANCE = 1e-3  # of a boundary facet, in spacings, which keeps its conductance finite
RAY_REPULSION_STEPS = 40  # spread the ray directions; they are run once for each dimension
RAY_COUNT = 512  # for each cell, if d ≠ 2
LATTICE_WEIGHT = 1e-4  # of the nearest site in an axis: far above float32 rounding, and far below a random sum
BOUNDARY_CANDIDATES = 64  # directions, from the best of which the descent starts


class BoundaryPlanes(NamedTuple):
    """P candidate boundary planes for each of M cells."""

    normals: Tensor  # [M, d, P] outward
    distances: Tensor  # [M, P] from the origin
    exists: Tensor  # [M, P] which of the candidates are boundaries


def get_cell_workspace_size(k: int, dim: int) -> int:
    """Return how many numbers `compute_conductances` holds at once for each cell with k sites."""
    return k * k if dim <= 2 else 8 * RAY_COUNT


def compute_conductances(sites: Tensor, valid: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the conductances (facet size / distance) [M, k] to `sites` [M, d, k], and each cell's radius [M].

    Only the sites that are `valid` [M, k] count, and cells are truncated at the radius `limit` [M]. A cell's volume is
    Σ conductance · distance² / 2d.
    """
    squared_distances = torch.where(valid, sites.square().sum(1), 1).clamp(min=1e-200)
    solve = _measure_polygon if sites.shape[1] == 2 else _measure_polytope
    weights, radius = solve(sites * valid[:, None], squared_distances, limit[:, None])
    return weights * valid, (radius.detach() * valid).amax(1)


def _select_third_sites(sites: Tensor, count: int) -> Tensor:
    """Return [2, count, M, k] the sites m with the least cot(0-m-j), to the left and to the right of each site j.

    The `sites` [M, 2, k] are of about unit size. Float32 suffices to select among them. The cells run along the last
    axis, and each index is carried in the low bits of its cotangent, so that every step is vectorised.
    """
    cell_count, _, k = sites.shape
    index_mask = 2 ** (k - 1).bit_length() - 1
    indices = torch.arange(k, dtype=torch.int32, device=sites.device)[:, None, None]
    selected = indices.new_empty(2, count, k, cell_count)
    for block in iterate_blocks(cell_count, k * k, sites.device, 2**17):
        x, y = sites[block].permute(1, 2, 0).float().contiguous()
        mx, my = x[:, None], y[:, None]
        squares = mx * mx + my * my
        squares.masked_fill_(squares == 0, 1)  # An invalid site lies at the origin, and bounds nothing.
        cross = (x * my).sub_(y * mx)  # [m, j, cells]
        cotangents = torch.addcmul(squares, x, mx, value=-1).addcmul_(y, my, value=-1)
        cotangents.diagonal().fill_(1)
        cotangents.div_(cross.abs().clamp_(min=1e-20))
        for side, side_selected in zip((-1e30, 1e30), selected):
            bounds = (side * cross).clamp_(min=cotangents)  # huge on the other side
            bounds.view(torch.int32).bitwise_and_(~index_mask).bitwise_or_(indices)
            for rank in range(count):
                side_selected[rank, :, block] = bounds.amin(0).view(torch.int32) & index_mask
                if rank + 1 < count:
                    bounds.scatter_(0, side_selected[rank, None, :, block].long(), torch.inf)
    return selected.clamp_(max=k - 1).mT.contiguous().long()


def _measure_polygon(sites: Tensor, squared_distances: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the exact conductances (cot α + cot β) / 2 [M, k], and the distance [M, k] to each facet's farther end.

    α and β are the angles 0-m-j of least cotangent, among the sites m on either side of site j.
    """
    x, y = sites.unbind(1)
    counts_ties = sites.requires_grad and sites.shape[2] > 1  # four points on a circle tie: take the mean gradient
    third_sites = _select_third_sites(sites.detach() / limit.detach()[:, None], 1 + counts_ties)
    max_cotangent = (4 * limit.square() / squared_distances - 1).clamp(min=1e-12).sqrt()

    def compute_cotangent(sign: int, third_site: Tensor) -> Tensor:
        mx, my = x.gather(1, third_site), y.gather(1, third_site)
        cross = sign * (x * my - y * mx)
        dot = squared_distances.gather(1, third_site) - x * mx - y * my
        epsilon = 1e-9 * squared_distances
        unbounded = (cross <= epsilon) & ((dot > -epsilon) | (cross < -1e3 * epsilon))
        return torch.where(unbounded, max_cotangent, torch.minimum(dot / torch.maximum(cross, epsilon), max_cotangent))

    side_cotangents = []
    for sign, candidates in zip((1, -1), third_sites):
        first, *second = (compute_cotangent(sign, third_site) for third_site in candidates)
        if counts_ties:
            first = torch.where((first - second[0]).abs() < COCIRCULAR_TOLERANCE, (first + second[0]) / 2, first)
        side_cotangents.append(first)
    weights = (side_cotangents[0] + side_cotangents[1]) / 2
    if sites.requires_grad:
        weights = torch.where(weights.abs() < COCIRCULAR_TOLERANCE, (weights - weights.detach()) / 2 + 1e-12, weights)
    weights = weights.clamp(min=0)
    corner_distance = (squared_distances * (1 + torch.maximum(*side_cotangents).square())).sqrt() / 2
    return weights, corner_distance * (weights > COCIRCULAR_TOLERANCE)


def _measure_polytope(sites: Tensor, squared_distances: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the conductances 2d · pyramid volume / distance² [M, k], and the longest ray [M, k] to each facet.

    The rays that hit a facet fill its pyramid. Among R rays, one of length r represents the volume |unit ball| · r^d /
    R.
    """
    dim = sites.shape[1]
    rays = get_ray_directions(dim, RAY_COUNT).to(sites)
    poles = 2 * sites / squared_distances[:, None]
    poles_float32 = poles.detach().float()
    row_blocks = iterate_blocks(len(sites), len(rays) * sites.shape[2], sites.device, 2**18)
    hit_count = min(4, sites.shape[2])
    hits = torch.cat([find_top_indices(poles_float32[block].mT @ rays.float().T, hit_count).mT for block in row_blocks])
    hit_poles = poles.take_along_dim(hits.flatten(1)[:, None], 2).unflatten(2, hits.shape[1:])
    inverse_distances = (hit_poles * rays.T[:, :, None]).sum(1)  # [M, rays, ≤ 4] to each facet along the ray
    lengths = 1 / torch.maximum(inverse_distances[:, :, 0], 1 / limit)
    # A ray that passes close to a ridge is shared between its facets, which makes the volumes continuous in the sites.
    floor = RIDGE_SHARING_RATIO * inverse_distances[:, :, :1] if dim > 1 else inverse_distances[:, :, :1]
    if hits.shape[2] == 4:
        floor = torch.maximum(floor, inverse_distances[:, :, 3:])
    ray_weights = (inverse_distances - floor).clamp(min=0)
    ray_weights = torch.cat([ray_weights[:, :, :1] + 1e-9 / limit[:, :, None], ray_weights[:, :, 1:]], 2)
    ray_volumes = lengths**dim * (compute_ball_volume(dim) / len(rays))
    cones = ray_weights * (ray_volumes / ray_weights.sum(2))[:, :, None]
    rounding_offset = 2 * cones.detach().sum((1, 2), keepdim=True)
    # Round to a grid on which sums are exact, so that the order of a GPU's additions does not matter.
    cones = cones + rounding_offset - rounding_offset
    volumes = torch.zeros_like(squared_distances).scatter_add(1, hits.flatten(1), cones.flatten(1))
    weights = 2 * dim * volumes / squared_distances
    return weights, torch.zeros_like(squared_distances).scatter_reduce(1, hits[:, :, 0], lengths, "amax")


@cache
def get_ray_directions(dim: int, count: int) -> Tensor:
    """Return unit vectors [≤ count, d] in ± orthonormal sets, so that their second moment is exactly isotropic.

    All cells of a lattice have the same quadrature error, which does not average out. The rays are therefore spread
    evenly, and include every cyclic shift of their coordinates, which treats all axes alike.
    """
    if dim == 2:
        angles = torch.arange(count, dtype=torch.float64, device="cpu") * (2 * math.pi / count)
        return torch.stack([angles.cos(), angles.sin()], 1)
    set_count = 1 if dim == 1 else max(1, count // (2 * dim))
    frames = draw_fixed_random(max(1, set_count // dim), dim, dim, device=torch.device("cpu"), normal=True)
    frames = torch.linalg.qr(frames)[0]

    def append_shifts(frames: Tensor) -> Tensor:
        return torch.cat([frames.roll(shift, 2) for shift in range(min(dim, set_count))]).flatten(0, 1)

    for _ in range(RAY_REPULSION_STEPS if dim > 1 else 0):  # descend Σ cosine^34 over the pairs of rays
        rays = append_shifts(frames)
        repulsion = (frames.flatten(0, 1) @ rays.T).fill_diagonal_(0) ** 33
        gradient = repulsion @ rays / repulsion.abs().sum(1).mean().clamp(min=1e-9)
        left, _, right = torch.linalg.svd(frames - 0.3 * gradient.view_as(frames))
        frames = left @ right
    return torch.cat([append_shifts(frames), -append_shifts(frames)])


def compute_covariant_frames(sites: Tensor, valid: Tensor) -> Tensor:
    """Return orthonormal frames [M, d, d] that rotate with the `valid` `sites` [M, d, k], whatever their order.

    Rays that are cast in such a frame give a result that does not depend on the cloud's orientation. Each axis follows
    a sum of the sites with smooth radial weights. On a lattice those vanish, and the nearest sites decide.
    """
    dim = sites.shape[1]
    squared_distances = sites.square().sum(1) * valid
    max_squared_distance = squared_distances.amax(1, keepdim=True).clamp(min=1e-200)
    scaled = sites * (valid * max_squared_distance.rsqrt())[:, None]
    phases = squared_distances / max_squared_distance
    waves = (math.pi * enumerate_rows(sites[0])[:, None] * phases[:, None]).cos() * (1 - phases[:, None]).square()
    sums = waves @ scaled.mT
    residuals = scaled.detach()
    axes: list[Tensor] = []
    for index in range(dim):
        nearness = residuals.square().sum(1) / phases.detach().square().clamp(min=1e-200)
        axis = sums[:, index]
        axis = axis + LATTICE_WEIGHT * residuals.take_along_dim(nearness.argmax(1)[:, None, None], 2)[:, :, 0]
        axis = orthonormalise_rows(torch.stack([*axes, axis], 1))[:, -1]
        residuals = residuals - axis.detach()[:, :, None] * (axis.detach()[:, None] @ residuals)
        axes.append(axis)
    return torch.stack(axes, 1)


def compute_ball_volume(dim: int) -> float:
    """Return the volume π^(d/2) / Γ(d/2 + 1) of the unit ball in R^d."""
    return math.pi ** (dim / 2) / math.gamma(dim / 2 + 1)


def compute_random_gap(dim: int, k: int) -> float:
    """Return the fraction c of a ball that k random sites may leave empty: (1 - c)^k = exp(-13 - 2d), capped."""
    return min(MAX_RANDOM_GAP, -math.expm1(-(13 + 2 * dim) / k))


def compute_site_spacing(dim: int, k: int) -> float:
    """Return the spacing of k sites that fill half of the unit ball."""
    return (compute_ball_volume(dim) / (2 * k)) ** (1 / dim)


def find_boundary(sites: Tensor, valid: Tensor, limit: Tensor, k: int) -> BoundaryPlanes:
    """Find at most one boundary plane for each cell with `sites` [M, d, K].

    The candidate is the nearest face of the sites' convex hull. It is a boundary if the empty cap beyond it is larger
    than a random gap among the `k` sites within the radius `limit` [M].
    """
    dim = sites.shape[1]
    scaled = sites * valid[:, None] / limit[:, None, None]
    initial = torch.nn.functional.normalize(1e-9 - scaled.sum(2), dim=1)[:, None]
    rays = get_ray_directions(dim, BOUNDARY_CANDIDATES).to(scaled)
    candidates = torch.cat([initial, rays.expand(len(scaled), -1, -1)], 1)
    depths = (scaled.mT @ candidates.mT).amax(1) - 1e-6 * compute_dots(candidates, initial)
    outward = candidates.take_along_dim(depths.argmin(1)[:, None, None], 1).squeeze(1)
    for i in range(BOUNDARY_DESCENT_STEPS if dim > 1 else 0):  # descend a soft maximum
        temperature = 0.015 * dim * 0.8**i
        support = (outward[:, None] @ scaled).squeeze(1).masked_fill(~valid, -1e3)
        contact = (scaled @ (support / temperature).softmax(1)[:, :, None]).squeeze(2)
        outward = torch.nn.functional.normalize(outward - 3 * temperature * contact, dim=1)
    support = (outward[:, None] @ sites).squeeze(1).masked_fill(~valid, -math.inf)
    outermost = torch.cat([support, torch.zeros_like(support[:, :1])], 1).topk(min(dim + 1, k))[0]
    cap = compute_random_gap(dim, k)
    # The cap's distance from the centre of a unit ball.
    cap_base = math.sqrt(1 - scipy.special.betaincinv((dim + 1) / 2, 0.5, 2 * cap))
    exists = outermost[:, 0] < limit * cap_base
    # Random samples stop short of the true boundary by about as much as the outermost are scattered.
    spacing = limit * compute_site_spacing(dim, k)
    margin = torch.minimum(2 * (outermost[:, 0] - outermost[:, -1]), 0.3 * spacing) * (dim > 1)
    tolerance = COPLANAR_TOLERANCE * spacing[:, None]
    is_coplanar = (support > -tolerance) & (outermost[:, :1] < tolerance)
    # On the straight edge of a grid, many sites tie for the outermost. The facet then passes through the origin.
    distance = (outermost[:, 0] + margin) * (is_coplanar.sum(1) < dim)
    distance = torch.maximum(distance, MIN_CLEARANCE * spacing)
    return BoundaryPlanes(outward[:, :, None], distance[:, None], exists[:, None])
