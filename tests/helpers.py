"""Error measures, test shapes and reference solutions that several test modules use."""

import math

import robust_laplacian
import torch

import torchhk
from torchhk import reference
from torchhk._heat.request import plan_tasks
from torchhk._stochastic.planning import get_atlas, select_atlas_type

# Error measures


def compute_l1_error(kernel, exact, mass):
    """Return the mass-weighted L1 error of each row of the [..., N] `kernel`."""
    return (kernel - exact.to(kernel)).abs() @ mass.to(kernel)


def compute_rms_error(values, exact):
    """Return the RMS relative error over the first axis."""
    return (values / exact.to(values) - 1).square().mean(0).sqrt()


def fit_log_slope(x, y):
    """Return the least-squares slope of log y against log x, such as an order of convergence."""
    log_x = torch.tensor(x, dtype=torch.float64).log()
    log_y = torch.tensor(y, dtype=torch.float64).log()
    centred_x = log_x - log_x.mean()
    return float((centred_x * log_y).sum() / centred_x.square().sum())


def get_walked_value(estimate, min_fraction=0.5):
    """Return `estimate.value`, after asserting that walkers simulated more than `min_fraction` of each time."""
    assert estimate.walked.min() > min_fraction
    return estimate.value


# Random inputs and shapes


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make_rotation(seed, size=3):
    """Return a random orthogonal [size, size] matrix in float64."""
    return torch.linalg.qr(torch.randn(size, size, generator=make_generator(seed), dtype=torch.float64)).Q


def make_bumpy_sphere(subdivisions=3, seed=0):
    """Return the points and faces of a closed mesh that has no symmetry, and irregular triangles."""
    points, faces = torchhk.shapes.icosphere(subdivisions)
    noise = torch.randn(points.shape, generator=make_generator(seed), dtype=torch.float64)
    points = points + 0.2 / 2**subdivisions * noise
    points = points / points.norm(dim=1, keepdim=True)
    x, y, z = (points @ make_rotation(seed)).T
    radii = 1 + 0.25 * torch.sin(3 * x) * torch.cos(2 * y) + 0.15 * torch.sin(4 * z + 1)
    return points * radii[:, None], faces


def make_spiky_sphere():
    """Return a closed mesh with spikes of a few long triangles each, so that no charts fit its vertices there."""
    points, faces = torchhk.shapes.icosphere(4)
    tips = torchhk.shapes.icosphere(0)[0] @ make_rotation(1)
    return points + torch.exp(-150 * (1 - points @ tips.T)) @ tips, faces


def make_nonmanifold_soup():
    """Return points, faces and (empty) `Manifold` options of unwelded triangles, three of which share one edge."""
    points, faces = make_bumpy_sphere(3)
    extra_triangle = points[faces[:1]] * torch.tensor([[1], [1], [1.3]])
    corners = torch.cat([points[faces], extra_triangle]).flatten(0, 1)
    return corners, torch.arange(len(corners)).view(-1, 3), {}


def make_sheet_with_solid(side, solid_count):
    """Return a side × side grid on the unit square, and `solid_count` points that fill the cube [0, 1/4]³."""
    solid = torch.rand(solid_count, 3, generator=make_generator(), dtype=torch.float64) / 4
    return torch.cat([torchhk.shapes.square(side)[0], solid])


def make_grid_torus(side=40):
    """Return the [side², 4] points of a regular grid on the flat torus S¹ × S¹."""
    angles = torch.arange(side).double() * 2 * math.pi / side
    first, second = torch.cartesian_prod(angles, angles).T
    return torch.stack([first.cos(), first.sin(), second.cos(), second.sin()], 1)


# Reference solutions


def compute_delaunay_rows(points, faces, sources, area_fractions):
    """Return untruncated kernel rows of the intrinsic Delaunay Laplacian, their times and the mass.

    The times are `area_fractions` of the area.
    """
    stiffness, mass = robust_laplacian.mesh_laplacian(points.cpu().numpy(), faces.cpu().numpy())
    times = [fraction * mass.sum() for fraction in area_fractions]
    return reference.rows(stiffness, mass.diagonal(), sources, times), times, torch.as_tensor(mass.diagonal())


def compute_dense_kernel(manifold, times):
    """Return the [T, N, N] heat kernel of the public stiffness and mass, by a dense eigendecomposition."""
    sqrt_mass = manifold.mass.sqrt()
    values, vectors = torch.linalg.eigh(manifold.stiffness.to_dense() / sqrt_mass / sqrt_mass[:, None])
    vectors = vectors / sqrt_mass[:, None]
    return torch.stack([vectors * (-time * values.clamp(min=0)).exp() @ vectors.T for time in times])


def compute_sphere_diagonal(dim, times):
    """Return the exact [T] values K_t(x, x) of the unit sphere of dimension `dim`."""
    pole = torch.eye(dim + 1)[0]
    return torchhk.shapes.sphere_kernel(pole, pole, times)[:, 0, 0]


# Access to internals


def get_root_atlas(manifold):
    """Return the atlas on all points of `manifold`, as opposed to that of a coarser level."""
    discretisation = manifold._inputs.discretisation
    return get_atlas(discretisation, select_atlas_type(discretisation))


def count_walk_nodes(manifold, sources, times, call="heat_kernel"):
    """Return the largest node count among the discretisations that `call` would use with `method="walk"`."""
    tasks = plan_tasks(*manifold._build_request(call, sources, times, "walk"))
    return max(len(task.discretisation.problem.domain.points) for task in tasks)


def make_moebius_strip(length=120, width=5):
    """Return the points and faces of a narrow Möbius strip, and unit vectors [N, 3] along it and across it."""
    angles = (torch.arange(length).double() * 2 * math.pi / length).repeat_interleave(width)[:, None]
    zeros = torch.zeros_like(angles)
    radial = torch.cat([angles.cos(), angles.sin(), zeros], 1)
    across = (angles / 2).cos() * radial + torch.cat([zeros, zeros, (angles / 2).sin()], 1)
    points = radial + torch.linspace(-0.1, 0.1, width).double().repeat(length)[:, None] * across
    grid = torch.arange(length * width).view(length, width)
    grid = torch.cat([grid, grid[:1].flip(1)])
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    faces = torch.stack([a, b, c, a, c, d], 2).view(-1, 3)
    return points, faces, torch.cat([-angles.sin(), angles.cos(), zeros], 1), across
