"""Full-dimensional clouds: volumes and first eigenvalues with default settings, as ratios to the exact values."""

import math

import torch

from torchhk import Manifold, shapes
from torchhk._geometry.cloud.voronoi import compute_ball_volume

from .measuring import load_shape, sample_uniform

SEEDS = range(2)
POINT_COUNT = 4000
CUBE_EIGENVALUE = math.pi**2
BALL_EIGENVALUES = {3: 4.333, 5: 6.255}  # the squares of the first zeros of (r^(1 - d/2) J_(d/2)(r))'
L_EIGENVALUE = 5.9025  # of the unit square without a quarter, from Trefethen and Betcke's 1.4756 for twice the size


def generate_solids(seed):
    """Yield the name, points, dimension, volume and first non-zero eigenvalue (None if unknown) of each solid."""

    def sample_cube(dim):
        return sample_uniform(POINT_COUNT, dim, seed=seed)

    def sample_region(contains):
        candidates = sample_uniform(50 * POINT_COUNT, 3, seed=seed)
        return candidates[contains(candidates)][:POINT_COUNT]

    for dim in (3, 4, 5, 6):
        yield f"{dim}-cube", sample_cube(dim), dim, 1, CUBE_EIGENVALUE
    yield "4-cube in R^50", shapes.embed(sample_cube(4), 50), 4, 1, CUBE_EIGENVALUE
    yield "box of 1 by 1/2 by 1/4 by 1/8", sample_cube(4) / 2 ** torch.arange(4), 4, 1 / 64, CUBE_EIGENVALUE
    graded_cube = sample_cube(4)
    graded_cube[:, 0] = (1 + 9 * graded_cube[:, 0]).log10()
    yield "4-cube, density 10 to 1", graded_cube, 4, 1, CUBE_EIGENVALUE
    for dim, eigenvalue in BALL_EIGENVALUES.items():
        ball = shapes.sphere(POINT_COUNT, dim + 1, seed=seed)[:, :dim]
        yield f"{dim}-ball", ball, dim, compute_ball_volume(dim), eigenvalue
    yield "4-simplex", sample_cube(4).sort()[0], 4, 1 / 24, None
    yield "L", sample_region(lambda x: (x[:, :2] < 0.5).any(1)), 3, 3 / 4, L_EIGENVALUE
    yield "cross", sample_region(lambda x: ((x - 0.5).abs() > 1 / 6).sum(1) < 2), 3, 7 / 27, None
    shell = sample_region(lambda x: ((x - 0.5).norm(dim=1) - 0.4).abs() < 0.1)
    yield "shell", shell, 3, compute_ball_volume(3) * (0.5**3 - 0.3**3), None
    hemisphere = shapes.sphere(POINT_COUNT, 3, seed=seed)
    hemisphere[:, 0].abs_()
    yield "half of S³", hemisphere, 3, math.pi**2, 3


def measure_solids():
    yield "4,000 random points of", "volume, least / greatest", "first eigenvalue", "first absorbing eigenvalue"
    for trials in zip(*map(generate_solids, SEEDS)):
        name, _, dim, volume, eigenvalue = trials[0]
        volume_ratios, neumann_ratios, dirichlet_ratios = columns = [], [], []
        for _, points, *_ in trials:
            manifold = Manifold(points)
            volume_ratios.append(manifold.mass.sum() / volume)
            if eigenvalue is not None:
                neumann_ratios.append(manifold.spectrum(2).values[1] / eigenvalue)
            if name == f"{dim}-cube":
                dirichlet_ratios.append(Manifold(points, boundary="absorb").spectrum(1).values[0] / (dim * eigenvalue))
        yield name, *([min(ratios), max(ratios)] if ratios else "" for ratios in columns)


def sample_interior(points, faces, sample_count):
    """Return uniformly random points inside a closed mesh: those with an odd number of faces above them."""
    box_min, box_max = points.amin(0), points.amax(0)
    corners = points[faces]
    face_min, face_max = corners.amin(1), corners.amax(1)
    z_axis = torch.tensor(2)
    to_barycentric = torch.linalg.inv_ex(corners.mT.index_fill(1, z_axis, 1))[0]  # from (x, y, 1)
    batches = []
    while sum(map(len, batches)) < sample_count:
        candidates = box_min + (box_max - box_min) * sample_uniform(500, 3, seed=len(batches))
        x, y = candidates[:, :1], candidates[:, 1:2]
        is_in_box = (face_min[:, 0] < x) & (x < face_max[:, 0]) & (face_min[:, 1] < y) & (y < face_max[:, 1])
        candidate_indices, face_indices = is_in_box.nonzero().T
        weights = (to_barycentric[face_indices] * candidates.index_fill(1, z_axis, 1)[candidate_indices, None]).sum(2)
        face_heights = (weights * corners[face_indices, :, 2]).sum(1)
        is_face_above = (weights > 0).all(1) & (face_heights > candidates[candidate_indices, 2])
        crossing_counts = candidate_indices[is_face_above].bincount(minlength=len(candidates))
        batches.append(candidates[crossing_counts % 2 == 1])
    return torch.cat(batches)[:sample_count]


def measure_filled_meshes():
    yield "random points within", "volume from 4,000 / 16,000, over the mesh's"
    for name in ("spot", "cow", "fandisk", "blub_fish"):
        points, faces = load_shape(name)
        volume = torch.linalg.det(points[faces]).sum().abs() / 6
        cloud = sample_interior(points, faces, 16_000)
        yield name, [Manifold(cloud[:point_count], dim=3).mass.sum() / volume for point_count in (4000, 16_000)]


TABLES = {"solids": measure_solids, "filled_meshes": measure_filled_meshes}
