"""Generated shapes, and their exact heat kernels for du/dt = Δu.

Points and kernels are float64. A mesh is a pair of [N, 3] points and [F, 3] faces.
"""

import math
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ._util.checks import ArrayLike, check_choice
from ._util.memory import check_memory
from ._util.torch_context import use_full_precision

_TREE_BRANCH_COUNT = 10
_TREE_BRANCH_LENGTH = 144
_QUADRATURE_NODE_COUNT = 48  # of the Gauss-Legendre rule for Mehler's integral
_MATERN_DEGREES = 40  # over the length scale: for ν = 3/2 the rest of the series is (√3 / this)³
_MIN_ANGLE = 1e-7  # the log kernels of the 2-sphere and the 3-sphere are 0 / 0 at a zero angle


_BYTES_PER_NUMBER = 24  # of a generated shape: each number has 8 bytes, and about two temporaries
_NUMBERS_PER_FACE = 5  # three indices, and the coordinates of half a vertex


def _check_size(number_count: int, parameter_names: str) -> None:
    """Raise MemoryError if a shape of `number_count` coordinates and indices does not fit."""
    check_memory("the shape", _BYTES_PER_NUMBER * number_count, torch.device("cpu"), f"lower {parameter_names}")


# Point clouds


def sphere(count: int, dim: int = 2, *, seed: int = 0) -> Tensor:
    """Sample the unit sphere uniformly.

    Args:
        count: Number of points.
        dim: Intrinsic dimension. 1 gives the circle.
        seed: Seed of the random points.

    Returns:
        [count, dim + 1] points.

    Example:
        >>> sphere(100).shape
        torch.Size([100, 3])
    """
    _check_size(count * (dim + 1), "the number of points or of coordinates")
    generator = torch.Generator().manual_seed(seed)
    gaussian = torch.randn(count, dim + 1, generator=generator, dtype=torch.float64, device="cpu")
    return _project_to_sphere(gaussian)


def _project_to_sphere(points: Tensor) -> Tensor:
    return points / points.norm(dim=1, keepdim=True)


def flat_torus(count: int, *, seed: int = 0) -> Tensor:
    """Sample the product of two unit circles uniformly.

    Args:
        count: Number of points.
        seed: Seed of the random points.

    Returns:
        [count, 4] points (cos a, sin a, cos b, sin b).

    Example:
        >>> flat_torus(100).shape
        torch.Size([100, 4])
    """
    return sphere(2 * count, 1, seed=seed).view(count, 4)


def swiss_roll(count: int, *, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Sample the rolled strip (a cos a, h, a sin a), for a in [1.5π, 4.5π] and h in [0, 21].

    Its turns are 2π apart. The points are uniform in a², which is nearly proportional to the arc length.

    Args:
        count: Number of points.
        seed: Seed of the random points.

    Returns:
        [count, 3] points, and their [count, 2] isometric coordinates: arc length and h.

    Example:
        >>> points, coordinates = swiss_roll(100)
        >>> points.shape, coordinates.shape
        (torch.Size([100, 3]), torch.Size([100, 2]))
    """
    _check_size(5 * count, "count")
    generator = torch.Generator().manual_seed(seed)
    length_fractions, height_fractions = torch.rand((2, count), generator=generator, dtype=torch.float64, device="cpu")
    angles = math.pi * (1.5**2 + length_fractions * (4.5**2 - 1.5**2)).sqrt()
    heights = 21 * height_fractions
    arc_lengths = (angles * (1 + angles**2).sqrt() + angles.asinh()) / 2
    points = torch.stack([angles * angles.cos(), heights, angles * angles.sin()], 1)
    return points, torch.stack([arc_lengths - arc_lengths.min(), heights], 1)


def tree(count: int = 1500, width: int = 60, noise: float = 2.0, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Sample a noisy binary tree of ten straight branches, each of length 144 in a random direction.

    Args:
        count: Number of points, which are evenly spaced along the branches. The first is the root.
        width: Number of coordinates.
        noise: Standard deviation of the Gaussian noise in each coordinate.
        seed: Seed of the directions and the noise.

    Returns:
        [count, width] points, and their [count] distances from the root along the tree, without noise.

    Example:
        >>> points, distances = tree(100, 5)
        >>> points.shape, float(distances[0])
        (torch.Size([100, 5]), 0.0)
    """
    _check_size(count * width, "count or width")
    generator = torch.Generator().manual_seed(seed)
    directions = torch.randn(_TREE_BRANCH_COUNT, width, generator=generator, dtype=torch.float64)
    branch_vectors = _TREE_BRANCH_LENGTH * normalize(directions, dim=1)

    # Branch i runs from node i // 2 to node i + 1.
    node_positions = directions.new_zeros(_TREE_BRANCH_COUNT + 1, width)
    node_distances = directions.new_zeros(_TREE_BRANCH_COUNT + 1)
    for branch, vector in enumerate(branch_vectors):
        node_positions[branch + 1] = node_positions[branch // 2] + vector
        node_distances[branch + 1] = node_distances[branch // 2] + _TREE_BRANCH_LENGTH

    parameters = torch.arange(count, dtype=torch.float64) * (_TREE_BRANCH_COUNT / count)
    branches = parameters.long()
    fractions = parameters.frac()
    points = node_positions[branches // 2] + fractions[:, None] * branch_vectors[branches]
    distances = node_distances[branches // 2] + _TREE_BRANCH_LENGTH * fractions
    return points + noise * torch.randn(count, width, generator=generator, dtype=torch.float64), distances


@use_full_precision
def embed(points: Tensor, width: int, *, seed: int = 0) -> Tensor:
    """Map points into more coordinates by a random linear isometry.

    Args:
        points: [N, D] points.
        width: Number of coordinates of the result, at least D.
        seed: Seed of the isometry.

    Returns:
        [N, width] points with the same distances, dtype and device.

    Example:
        >>> embed(sphere(100), 20).shape
        torch.Size([100, 20])
    """
    _check_size(len(points) * width, "width")
    directions = sphere(points.shape[1], width - 1, seed=seed)
    orthonormal_basis = torch.linalg.qr(directions.T)[0]
    return points @ orthonormal_basis.T.to(points)


# Meshes


def subdivide(points: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """Split each triangle into four at the midpoints of its edges.

    Args:
        points: [N, D] vertices.
        faces: [F, 3] vertex indices.

    Returns:
        [N + E, D] points for a mesh with E edges, of which the first N are `points`, and [4F, 3] faces.

    Example:
        >>> points, faces = subdivide(*icosphere(0))
        >>> len(points), len(faces)
        (42, 80)
    """
    vertex_count = len(points)
    endpoints = torch.stack([faces, faces.roll(-1, 1)]).sort(0)[0]
    edge_keys, face_edges = (endpoints[0] * vertex_count + endpoints[1]).unique(return_inverse=True)
    midpoints = (points[edge_keys // vertex_count] + points[edge_keys % vertex_count]) / 2
    central_faces = face_edges + vertex_count
    corner_faces = torch.stack([faces, central_faces, central_faces.roll(1, 1)], 2).view(-1, 3)
    return torch.cat([points, midpoints]), torch.cat([corner_faces, central_faces])


def _find_polyhedron_faces(points: Tensor, edge_length: float) -> Tensor:
    """Return the [F, 3] outward-oriented triangles of the centred regular polyhedron with these vertices."""
    triples = torch.tensor(list(combinations(range(len(points)), 3)), device="cpu")
    corners = points[triples]
    side_lengths = (corners - corners.roll(1, 1)).norm(dim=2)
    faces = triples[(side_lengths < 1.01 * edge_length).all(1)]
    is_outward = points[faces].det()[:, None] > 0
    return torch.where(is_outward, faces, faces.flip(1))


def _subdivide_on_sphere(points: Tensor, faces: Tensor, subdivisions: int) -> tuple[Tensor, Tensor]:
    """Subdivide a mesh repeatedly, and project its vertices onto the unit sphere each time."""
    _check_size(_NUMBERS_PER_FACE * len(faces) * 4 ** min(subdivisions, 64), "subdivisions")  # 64 exceed any memory
    for _ in range(subdivisions):
        points, faces = subdivide(_project_to_sphere(points), faces)
    return _project_to_sphere(points), faces


def icosphere(subdivisions: int = 4) -> tuple[Tensor, Tensor]:
    """Return a mesh of the unit sphere: a subdivided icosahedron.

    Args:
        subdivisions: Number of times that each triangle is split into four.

    Returns:
        [10 · 4^subdivisions + 2, 3] points and [20 · 4^subdivisions, 3] faces.

    Example:
        >>> points, faces = icosphere(2)
        >>> len(points), len(faces)
        (162, 320)
    """
    golden_ratio = (1 + math.sqrt(5)) / 2
    rectangle = torch.tensor(
        [[0, y, z * golden_ratio] for y in (-1, 1) for z in (-1, 1)], dtype=torch.float64, device="cpu"
    )
    points = torch.cat([rectangle.roll(shift, 1) for shift in range(3)])
    return _subdivide_on_sphere(points, _find_polyhedron_faces(points, edge_length=2), subdivisions)


def hemisphere(subdivisions: int = 5) -> tuple[Tensor, Tensor]:
    """Return a mesh of the half z ≥ 0 of the unit sphere: half of a subdivided octahedron.

    Args:
        subdivisions: Number of times that each triangle is split into four.

    Returns:
        [N, 3] points and [4^(subdivisions + 1), 3] faces.

    Example:
        >>> points, faces = hemisphere(2)
        >>> len(points), len(faces)
        (41, 64)
    """
    axes = torch.eye(3, dtype=torch.float64, device="cpu")
    points = torch.cat([axes, -axes[:2]])
    faces = torch.tensor([[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2]], device="cpu")
    return _subdivide_on_sphere(points, faces, subdivisions)


def creature(limbs: int = 5, subdivisions: int = 4, *, pose: int = 0) -> tuple[Tensor, Tensor]:
    """Return a mesh of a ball with limbs of different lengths, for trials of matching and retrieval.

    Args:
        limbs: Number of limbs.
        subdivisions: That of the `icosphere` that is deformed.
        pose: Seed of the directions in which the limbs bend. 0 leaves them straight. All poses have the same faces.

    Returns:
        [10 · 4^subdivisions + 2, 3] points and [20 · 4^subdivisions, 3] faces.

    Example:
        >>> points, faces = creature(3, 2, pose=1)
        >>> faces.equal(creature(3, 2, pose=2)[1])
        True
    """
    points, faces = icosphere(subdivisions)

    _check_size(len(points) * limbs, "limbs or subdivisions")
    # The directions of the limbs form a Fibonacci lattice on the sphere.
    limb_indices = torch.arange(limbs, dtype=torch.float64, device="cpu")
    heights = 1 - (2 * limb_indices + 1) / limbs
    azimuths = limb_indices * math.pi * (3 - math.sqrt(5))
    radii = (1 - heights**2).sqrt()
    directions = torch.stack([radii * azimuths.cos(), radii * azimuths.sin(), heights], 1)

    limb_lengths = 0.9 + limb_indices / limbs
    extensions = torch.exp(-30 * (1 - points @ directions.T)) * limb_lengths  # [N, limbs]
    bend_vectors = torch.linalg.cross(directions, sphere(limbs, seed=pose)) * (0.2 if pose else 0)
    return points + extensions @ directions + extensions.square() @ bend_vectors, faces


def square(side: int = 41) -> tuple[Tensor, Tensor]:
    """Return a regular mesh of the unit square [0, 1]² in the plane z = 0.

    Args:
        side: Number of vertices along an edge.

    Returns:
        [side², 3] points and [2 (side - 1)², 3] faces.

    Example:
        >>> points, faces = square(5)
        >>> len(points), len(faces)
        (25, 32)
    """
    _check_size(_NUMBERS_PER_FACE * 2 * side**2, "side")
    coordinates = torch.linspace(0, 1, side, dtype=torch.float64, device="cpu")
    cell_origins = torch.arange(side * side, device="cpu").view(side, side)[:-1, :-1].reshape(-1, 1, 1)
    faces = cell_origins + cell_origins.new_tensor([[0, side, side + 1], [0, side + 1, 1]])
    return torch.cartesian_prod(coordinates, coordinates, coordinates[:1]), faces.view(-1, 3)


def cube(side: int = 17) -> tuple[Tensor, Tensor]:
    """Return a regular mesh of the surface of the cube [-1, 1]³.

    Args:
        side: Number of vertices along an edge.

    Returns:
        [6 (side - 1)² + 2, 3] points and [12 (side - 1)², 3] faces.

    Example:
        >>> points, faces = cube(2)
        >>> len(points), len(faces)
        (8, 12)
    """
    _check_size(_NUMBERS_PER_FACE * 12 * side**2, "side")
    square_points, square_faces = square(side)
    # With integer coordinates, the vertices that two squares share are exactly equal, and `unique` merges them.
    top = (square_points * (side - 1)).round() + square_points.new_tensor([0, 0, side - 1])
    bottom = side - 1 - top  # a point reflection, which reverses the orientation
    grids = [grid.roll(axis, 1) for axis in range(3) for grid in (top, bottom)]
    points, merged_index = torch.cat(grids).unique(dim=0, return_inverse=True)
    grid_faces = 3 * [square_faces, square_faces.flip(1)]
    faces = torch.cat([faces + index * len(square_points) for index, faces in enumerate(grid_faces)])
    return 2 * points / (side - 1) - 1, merged_index[faces]


# Exact heat kernels


def _convert_kernel_arguments(x: ArrayLike, y: ArrayLike, times: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
    """Return [S, D] `x`, [N, D] `y` and [T, 1, 1] `times`, as float64 on the device of `x`."""
    x = torch.as_tensor(x, dtype=torch.float64)
    y = torch.as_tensor(y, dtype=torch.float64, device=x.device)
    times = torch.as_tensor(times, dtype=torch.float64, device=x.device)
    return torch.atleast_2d(x), torch.atleast_2d(y), times.reshape(-1, 1, 1)


def _get_image_sign(boundary: str) -> int:
    """Return the sign of a mirror image in the method of images."""
    check_choice("boundary", boundary, "reflect", "absorb")
    return 1 if boundary == "reflect" else -1


def _compute_circle_kernel(offsets: Tensor, times: Tensor, period: float) -> Tensor:
    """Return the [T, S, N] kernel of a circle of length `period`, at [S, N] arc `offsets` and [T, 1, 1] `times`.

    It is the sum over images Σ_k exp(-(offset + k · period)² / 4t) / √(4πt), to a distance of 12 √t.
    """
    max_winding = 2 + math.ceil(12 * math.sqrt(times.max()) / period)
    windings = range(-max_winding, max_winding + 1)
    terms = (torch.exp(-((offsets + winding * period) ** 2) / (4 * times)) for winding in windings)
    return sum(terms) / (4 * math.pi * times).sqrt()


def sphere_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike) -> Tensor:
    """Return the heat kernel of the unit sphere of dimension d = D - 1.

    With α = (d - 1) / 2 and the Gegenbauer polynomials C_n^α,

        K_t(x, y) = Σ_n exp(-n (n + d - 1) t) (n + α) / α · C_n^α(x · y) / area.

    The circle uses the method of images instead.

    Args:
        x: [S, D] positions. They are normalised.
        y: [N, D] positions. They are normalised.
        times: [T] positive times.

    Returns:
        [T, S, N] kernel.

    Example:
        >>> round(float(sphere_kernel([0, 0, 1], [0, 0, -1], 100)) * 4 * math.pi, 9)
        1.0
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    cosines = (normalize(x, dim=1) @ normalize(y, dim=1).T).clamp(-1, 1)
    dim = x.shape[1] - 1
    if dim == 1:
        return _compute_circle_kernel(cosines.acos(), times, 2 * math.pi)
    alpha = (dim - 1) / 2
    term_count = math.ceil(math.sqrt(60 / times.detach().min())) + 2  # later terms have decayed by more than e^-60
    previous = torch.zeros_like(cosines)
    current = torch.ones_like(cosines)
    total = times * cosines * 0
    for n in range(term_count):
        total += torch.exp(-n * (n + dim - 1) * times) * (n + alpha) / alpha * current
        previous, current = current, (2 * (n + alpha) * cosines * current - (n + 2 * alpha - 1) * previous) / (n + 1)
    return total * math.gamma((dim + 1) / 2) / (2 * math.pi ** ((dim + 1) / 2))


def sphere_matern_kernel(x: ArrayLike, y: ArrayLike, nu: float, length_scale: float) -> Tensor:
    """Return the Matérn kernel of variance 1 on the unit sphere S², by its series in Legendre polynomials.

    Args:
        x, y: [S, 3] and [N, 3] unit vectors.
        nu: the smoothness ν. The series is accurate to 1e-4 from ν = 3/2 on.
        length_scale: κ.

    Returns:
        [S, N] covariances.

    Example:
        >>> sphere_matern_kernel([[0, 0, 1]], [[0, 0, 1], [1, 0, 0]], 1.5, 1.0).round(decimals=2).tolist()
        [[1.0, 0.36]]
    """
    cosines = (torch.as_tensor(x).double() @ torch.as_tensor(y).double().T).clamp(-1, 1)
    degrees = np.arange(math.ceil(_MATERN_DEGREES * (1 + 1 / length_scale)))
    weights = (2 * degrees + 1) * (1 + degrees * (degrees + 1) * length_scale**2 / (2 * nu)) ** (-nu - 1)
    values = np.polynomial.legendre.legval(cosines.cpu().numpy(), weights / weights.sum())
    return torch.as_tensor(values, device=cosines.device)


def flat_torus_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike) -> Tensor:
    """Return the heat kernel of `flat_torus`, which is the product of the kernels of its two circles.

    Args:
        x: [S, 4] positions.
        y: [N, 4] positions.
        times: [T] positive times.

    Returns:
        [T, S, N] kernel.

    Example:
        >>> round(float(flat_torus_kernel([1, 0, 1, 0], [0, 1, 0, 1], 100)) * (2 * math.pi) ** 2, 9)
        1.0
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    return sphere_kernel(x[:, :2], y[:, :2], times) * sphere_kernel(x[:, 2:], y[:, 2:], times)


def hemisphere_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike, boundary: str = "reflect") -> Tensor:
    """Return the heat kernel of the half of the unit sphere on which the last coordinate is positive.

    It is K_t(x, y) ± K_t(x', y), where K is `sphere_kernel` and x' is the mirror image of x in the equator.

    Args:
        x: [S, D] positions.
        y: [N, D] positions.
        times: [T] positive times.
        boundary: "reflect" (Neumann, +) or "absorb" (Dirichlet, -).

    Returns:
        [T, S, N] kernel.

    Example:
        >>> float(hemisphere_kernel([0, 0, 1], [1, 0, 0], 0.5, "absorb"))
        0.0
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    mirrored_x = torch.cat([x[:, :-1], -x[:, -1:]], 1)
    return sphere_kernel(x, y, times) + _get_image_sign(boundary) * sphere_kernel(mirrored_x, y, times)


def square_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike, boundary: str = "reflect") -> Tensor:
    """Return the heat kernel of the unit square [0, 1]².

    It is the product over both axes of G_t(x_i - y_i) ± G_t(x_i + y_i), where G is the kernel of a circle of length 2.

    Args:
        x: [S, D] positions. Only the first two coordinates are used.
        y: [N, D] positions. Only the first two coordinates are used.
        times: [T] positive times.
        boundary: "reflect" (Neumann, +) or "absorb" (Dirichlet, -).

    Returns:
        [T, S, N] kernel.

    Example:
        >>> round(float(square_kernel([0.2, 0.3], [0.9, 0.5], 10)), 9)
        1.0
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    sign = _get_image_sign(boundary)

    def compute_interval_kernel(sources: Tensor, targets: Tensor) -> Tensor:
        direct = _compute_circle_kernel(sources[:, None] - targets, times, 2)
        return direct + sign * _compute_circle_kernel(sources[:, None] + targets, times, 2)

    return compute_interval_kernel(x[:, 0], y[:, 0]) * compute_interval_kernel(x[:, 1], y[:, 1])


def oscillator_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike) -> Tensor:
    """Return Mehler's kernel of du/dt = Δu - |x|² u on the plane.

        K_t(x, y) = exp(x · y / sinh 2t - (|x|² + |y|²) / (2 tanh 2t)) / (2π sinh 2t)

    Args:
        x: [S, D] positions. Only the first two coordinates are used.
        y: [N, D] positions. Only the first two coordinates are used.
        times: [T] positive times.

    Returns:
        [T, S, N] kernel.

    Example:
        >>> round(float(oscillator_kernel([0, 0], [0, 0], 0.5)) * 2 * math.pi * math.sinh(1), 9)
        1.0
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    x, y = x[:, :2], y[:, :2]
    sinh = (2 * times).sinh()
    squared_norm_sums = x.square().sum(1, keepdim=True) + y.square().sum(1)
    return (x @ y.T / sinh - squared_norm_sums / (2 * (2 * times).tanh())).exp() / (2 * math.pi * sinh)


# Logarithms of exact heat kernels


def _compute_angles(x: Tensor, y: Tensor) -> Tensor:
    """Return the [B] angles between [B, D] directions. Unlike acos, this formula is accurate near 0 and π."""
    x = normalize(x, dim=1)
    y = normalize(y, dim=1)
    return 2 * torch.atan2((x - y).norm(dim=1), (x + y).norm(dim=1))


def _list_windings(times: Tensor) -> Tensor:
    """Return the winding numbers k whose images θ + 2πk matter at `times`: those within 4π √t, and two more."""
    max_winding = 2 + math.ceil(2 * math.sqrt(times.detach().max()))
    return torch.arange(-max_winding, max_winding + 1, dtype=times.dtype, device=times.device)


def _compute_log_circle_kernel(angles: Tensor, times: Tensor) -> Tensor:
    """Return the [B] log kernel of the unit circle at [B] `angles` and `times`, by the method of images."""
    images = angles[..., None] + 2 * math.pi * _list_windings(times)
    return (-images.square() / (4 * times[..., None])).logsumexp(-1) - (4 * math.pi * times).log() / 2


def _compute_log_gaussian(angles: Tensor, times: Tensor) -> Tensor:
    """Return log((4πt)^(-3/2) exp(-θ² / 4t)), the factor that the kernels of the 2-sphere and 3-sphere share."""
    return -angles.square() / (4 * times) - 1.5 * (4 * math.pi * times).log()


def _sum_images(arcs: Tensor, angles: Tensor, times: Tensor, alternate: bool) -> Tensor:
    """Return the [B, Q] sum Σ_k ± s_k exp((θ² - s_k²) / 4t) over the images s_k = s + 2πk of [B, Q] `arcs` s.

    `angles` θ and `times` are [B, 1]. The sign is (-1)^k if `alternate`, and otherwise positive.
    """
    windings = _list_windings(times)
    signs = 1 - 2 * (windings % 2) if alternate else 1.0
    images = arcs[:, :, None] + 2 * math.pi * windings
    return (signs * images * ((angles.square()[:, None] - images.square()) / (4 * times[:, None])).exp()).sum(2)


def _compute_log_2_sphere_kernel(angles: Tensor, times: Tensor) -> Tensor:
    """Return the [B] log kernel of the unit 2-sphere at [B] `angles` and `times`, by Mehler's integral."""
    angles = angles.clamp(min=_MIN_ANGLE)[:, None]
    times = times[:, None]
    log_gaussian = _compute_log_gaussian(angles, times)
    # The integrand is below e^-40 beyond θ + span. The substitution s = θ + span · u² removes its singularity at θ.
    span = (angles.square() + 160 * times).sqrt().clamp(max=math.pi) - angles
    quadrature_rule = np.polynomial.legendre.leggauss(_QUADRATURE_NODE_COUNT)
    nodes, weights = (torch.as_tensor(array, device=angles.device) for array in quadrature_rule)
    unit_nodes = (nodes + 1) / 2
    offsets = span * unit_nodes.square()
    half_cosine_differences = (angles + offsets / 2).sin() * (offsets / 2).sin()  # (cos θ - cos s) / 2
    image_sums = _sum_images(angles + offsets, angles, times, alternate=True)
    integral = (image_sums * span * unit_nodes * weights / half_cosine_differences.sqrt()).sum(1)
    return (log_gaussian + times / 4)[:, 0] + integral.log()


def _compute_log_3_sphere_kernel(angles: Tensor, times: Tensor) -> Tensor:
    """Return the [B] log kernel of the unit 3-sphere at [B] `angles` and `times`, by the method of images."""
    angles = angles.clamp(min=_MIN_ANGLE)[:, None]
    times = times[:, None]
    log_prefactor = _compute_log_gaussian(angles, times) + times
    return (log_prefactor + (_sum_images(angles, angles, times, alternate=False) / angles.sin()).log())[:, 0]


_LOG_KERNELS_BY_AMBIENT_DIM = {
    2: _compute_log_circle_kernel,
    3: _compute_log_2_sphere_kernel,
    4: _compute_log_3_sphere_kernel,
}


def log_sphere_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike) -> Tensor:
    """Return log K_t(x, y) on the unit sphere in two, three or four coordinates, for pairs of points.

    The result is differentiable, and accurate however small K is. With the angle θ between x and y, and the images
    s_k = s + 2πk of an arc s:

        circle:   K = (4πt)^(-1/2) Σ_k exp(-θ_k² / 4t)
        2-sphere: K = √2 e^(t/4) (4πt)^(-3/2) ∫_θ^π Σ_k (-1)^k s_k exp(-s_k² / 4t) / √(cos θ - cos s) ds  (Mehler)
        3-sphere: K = e^t (4πt)^(-3/2) Σ_k θ_k exp(-θ_k² / 4t) / sin θ

    Args:
        x: [B, D] positions, with D = 2, 3 or 4. They are normalised.
        y: [B, D] positions that are not antipodal to `x`. They are normalised.
        times: [B] positive times, or one for all pairs.

    Returns:
        [B] log kernel.

    Example:
        >>> round(float(log_sphere_kernel([0, 0, 1], [1, 0, 0], 1e-4)))
        -6162
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    ambient_dim = x.shape[1]
    if ambient_dim not in _LOG_KERNELS_BY_AMBIENT_DIM:
        raise ValueError(f"x and y must have 2, 3 or 4 coordinates, got {ambient_dim}: use sphere_kernel for others")
    angles, pair_times = torch.broadcast_tensors(_compute_angles(x, y), times.flatten())
    return _LOG_KERNELS_BY_AMBIENT_DIM[ambient_dim](angles, pair_times)


def log_flat_torus_kernel(x: ArrayLike, y: ArrayLike, times: ArrayLike) -> Tensor:
    """Return log K_t(x, y) on `flat_torus` for pairs of points: the sum of the log kernels of its two circles.

    Args:
        x: [B, 4] positions.
        y: [B, 4] positions.
        times: [B] positive times, or one for all pairs.

    Returns:
        [B] log kernel, which is differentiable, and accurate however small K is.

    Example:
        >>> round(float(log_flat_torus_kernel([1, 0, 1, 0], [0, 1, 1, 0], 1e-4)))
        -6162
    """
    x, y, times = _convert_kernel_arguments(x, y, times)
    return log_sphere_kernel(x[:, :2], y[:, :2], times) + log_sphere_kernel(x[:, 2:], y[:, 2:], times)
