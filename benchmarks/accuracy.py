"""Errors with default settings, against closed forms and reference solutions."""

import math

import torch

from torchhk import Manifold, Settings, load, reference, shapes

from . import peers
from .measuring import DATA_DIRECTORY, compute_l1_error, compute_rms_error, load_shape, measure_call, sample_indices

RELATIVE_TIMES = torch.tensor([0.004, 0.03]).double()  # in units of the area
METHODS = "walk", "laplacian"


def measure_paper_sphere():
    yield "figure", "measured", "target, or the paper's"
    points = shapes.sphere(500)
    points[1] = -points[0]

    times = torch.logspace(math.log10(0.02), math.log10(5), 25).double()
    expected = shapes.sphere_kernel(points[0], points[:2], times)[:, 0]
    diagonal = Manifold(points).hks(times, at=range(200), method="walk", walkers=1250, seed=0)
    error = compute_rms_error(diagonal, expected[:, 0]).max()
    yield "defaults: RMS error of K_t(x, x), worst of 25 times (%)", error, "4"

    manifold = Manifold(points, settings=Settings.paper(step=5e-4, jump=0.05))
    times = torch.logspace(-4, math.log(5), 2000, math.e)
    etas = [manifold.calibrate([source], times[:200], seed=source).eta for source in range(8)]
    yield "paper: η_h from one source, least / greatest of 8", [min(etas), max(etas)], "0.1887"
    yield "paper: η_h from 8 sources", f"{manifold.calibrate(range(8), times[:200], seed=0).eta:.4f}", "0.1887"

    curves = manifold.heat_kernel([0], times, seed=0)[:, 0, :2]
    expected = shapes.sphere_kernel(points[0], points[:2], times)[:, 0]
    diagonal_error = compute_rms_error(curves[:, 0], expected[:, 0])
    antipode_error = 400 * math.pi * (curves - expected)[:, 1].square().mean().sqrt()
    yield "paper, figure 2: RMS error of the diagonal over time (%)", diagonal_error, ""
    yield "paper, figure 2: RMS error at the antipode (% of 1/4π)", antipode_error, ""

    manifold = Manifold(points, settings=Settings.paper(step=1.25e-4, jump=0.05, integrator="srk", flat_after=None))
    radii = manifold.walk([0], torch.linspace(0.0025, 1, 400), walkers=500, seed=0).positions.norm(dim=-1)
    yield "paper, figure 3: mean distance off the sphere", (radii - 1).abs().mean(), "0.005"


def measure_meshes():
    yield "mesh", "vertices", "walk, mean L1", "walk, worst L1", "walk (s)", "laplacian, worst L1", "laplacian (s)"
    for name in ("spot", "cow", "human", "cat", "scorpion", "blub_fish", "fandisk", "armadillo", "face", "bunny"):
        points, faces = load_shape(name)
        stiffness, mass = peers.build_robust_operator(points, faces)
        sources = sample_indices(len(points), 8)
        times = RELATIVE_TIMES * mass.sum()
        expected = reference.rows(stiffness, mass, sources, times)
        walk, laplacian = (
            measure_call(lambda: Manifold(points, faces).heat_kernel(sources, times, method=method, seed=0))
            for method in METHODS
        )
        walk_errors = compute_l1_error(walk.result, expected, mass)
        walk_cells = walk_errors.mean(1), walk_errors.amax(1), walk.seconds
        laplacian_cells = compute_l1_error(laplacian.result, expected, mass).amax(1), laplacian.seconds
        yield name, len(points), *walk_cells, *laplacian_cells


def compute_vertex_normals(points, faces):
    """Return [N, 3] area-weighted sums of face normals."""
    a, b, c = points[faces].unbind(1)
    corner_normals = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
    return torch.zeros_like(points).index_add(0, faces.flatten(), corner_normals)


def measure_vertex_clouds():
    yield "vertices of", "walk", "laplacian", "with normals", "5% flipped", "constant normals", "robust_laplacian"
    for name in ("human", "blub_fish", "scorpion", "cat"):
        points, faces = load_shape(name)
        stiffness, mass = peers.build_robust_operator(points, faces)
        sources = sample_indices(len(points), 24)
        times = RELATIVE_TIMES[:1] * mass.sum()
        expected = reference.rows(stiffness, mass, sources, times)
        true_normals = compute_vertex_normals(points, faces)
        flipped_normals = true_normals * (torch.arange(len(points)) % 20 - 0.5).sign()[:, None]
        normal_variants = true_normals, flipped_normals, torch.ones_like(true_normals)
        kernels = [
            Manifold(points).heat_kernel(sources, times, method="walk", seed=0),
            Manifold(points).heat_kernel(sources, times),
            *(Manifold(points, normals=normals).heat_kernel(sources, times) for normals in normal_variants),
            reference.rows(*peers.build_robust_operator(points), sources, times),
        ]
        row_errors = [compute_l1_error(kernel, expected, mass) for kernel in kernels]
        yield name, *([errors.mean(), errors.max()] for errors in row_errors)


def measure_raw_scans():
    yield "scan", "points", "worst L1 between the methods", "worst change of total heat"
    for path in sorted((DATA_DIRECTORY / "clouds").iterdir()):
        manifold = load(path)
        sources = sample_indices(len(manifold), 8)
        times = RELATIVE_TIMES[:1] * manifold.mass.sum()
        rows = torch.cat([manifold.heat_kernel(sources, times, method=method, seed=0) for method in METHODS])
        difference = compute_l1_error(rows[0], rows[1], manifold.mass).max()
        yield path.stem, len(manifold), difference, (rows @ manifold.mass - 1).abs().max()


def generate_analytic_clouds():
    """Yield a name, points on a manifold with a known kernel, and the input that is derived from them, or None."""
    yield "circle", shapes.sphere(1000, 1), None
    sphere = shapes.sphere(4000)
    yield "S² in R^200", sphere, shapes.embed(sphere, 200)
    candidates = shapes.sphere(8000)
    uniforms = torch.rand(8000, generator=torch.Generator().manual_seed(1))
    yield "S², density 10 to 1", candidates[uniforms < torch.where(candidates[:, 2] > 0, 1, 0.1)], None
    noise = torch.randn(sphere.shape, generator=torch.Generator().manual_seed(1))
    spacing = math.sqrt(4 * math.pi / 4000)
    yield "S², noise of a third of the spacing", sphere, sphere + noise * spacing / 3
    yield "flat torus in R⁴", shapes.flat_torus(8000), None
    for dim, point_count in ((3, 4000), (3, 40_000), (4, 10_000), (6, 10_000)):
        yield f"S^{dim}", shapes.sphere(point_count, dim), None


def measure_dimensions():
    diagonal_columns = "diagonal by walks (%)", "diagonal by the Laplacian (%)"
    yield "manifold", "points", *diagonal_columns, "row, auto", "row, walk", "row, laplacian"
    times = [0.05, 0.3, 2]
    for name, points, derived_points in generate_analytic_clouds():
        manifold = Manifold(points if derived_points is None else derived_points)
        exact_kernel = shapes.flat_torus_kernel if "torus" in name else shapes.sphere_kernel
        expected = exact_kernel(points[:4], points, times)
        diagonals = [manifold.hks(times, at=range(24), method=method, walkers=4096, seed=0) for method in METHODS]
        kernels = [manifold.heat_kernel(range(4), times, method=method, seed=0) for method in ("auto", *METHODS)]
        diagonal_errors = [compute_rms_error(diagonal, expected[:, 0, 0]) for diagonal in diagonals]
        row_errors = [compute_l1_error(kernel, expected, manifold.mass).amax(1) for kernel in kernels]
        yield name, len(manifold), *diagonal_errors, *row_errors


def compare_with_bounded_kernel(mesh, cloud, exact_kernel, times, source_positions):
    """Yield a name and the error cells for the `mesh`, its vertices and the `cloud`, with each boundary condition."""
    samplings = {"mesh": mesh, "its vertices": (mesh[0], None), "10,000 random points": (cloud, None)}
    for name, (points, faces) in samplings.items():
        sources = torch.cdist(torch.tensor(source_positions).double(), points).argmin(1)
        errors = []
        for boundary in ("reflect", "absorb"):
            manifold = Manifold(points, faces, boundary=boundary)
            expected = exact_kernel(points[sources], points, times, boundary)
            rows = torch.stack([manifold.heat_kernel(sources, times, method=method, seed=0) for method in METHODS])
            errors.append(compute_l1_error(rows, expected, manifold.mass).amax((1, 2)))
        survival_ratios = (rows @ manifold.mass) / (expected @ manifold.mass)  # with the absorbing boundary
        yield name, [*errors, 100 * (survival_ratios - 1).abs().amax((1, 2))]


def measure_boundaries():
    yield "shape", "reflect, worst L1", "absorb, worst L1", "absorb, worst surviving heat (%)"
    planar_points = torch.rand(10_000, 2, generator=torch.Generator().manual_seed(0)).double()
    cloud = torch.nn.functional.pad(planar_points, (0, 1))
    source_positions = [[0.5, 0.5, 0], [0.04, 0.5, 0], [0.1, 0.1, 0]]
    rows = compare_with_bounded_kernel(shapes.square(51), cloud, shapes.square_kernel, [0.004, 0.03], source_positions)
    for name, cells in rows:
        yield f"square, {name}", *cells

    cloud = shapes.sphere(10_000)
    cloud[:, 2].abs_()
    mesh = shapes.hemisphere(5)
    source_positions = [[0, 0, 1], [1, 0, 0.1], [0, 1, 0.3]]
    rows = compare_with_bounded_kernel(mesh, cloud, shapes.hemisphere_kernel, [0.025, 0.2], source_positions)
    for name, cells in rows:
        yield f"hemisphere, {name}", *cells


def measure_oscillator():
    yield "plane of 121 by 121 points", "Laplacian, t = 0.1 / 0.5 / 1.5", "walks"
    times = [0.1, 0.5, 1.5]
    points, mesh_faces = shapes.square(121)
    points = 10 * points - torch.tensor([5, 5, 0])
    sources = torch.cdist(points.new_tensor([[0, 0, 0], [1, 0.5, 0], [-2, 0, 0]]), points).argmin(1)
    expected = shapes.oscillator_kernel(points[sources], points, times)
    for name, faces in (("mesh", mesh_faces), ("cloud", None)):
        manifold = Manifold(points, faces, potential=points.square().sum(1))
        kernels = [manifold.heat_kernel(sources, times, method=method, seed=0) for method in ("laplacian", "walk")]
        total_heat = expected @ manifold.mass
        yield name, *((compute_l1_error(kernel, expected, manifold.mass) / total_heat).amax(1) for kernel in kernels)


def measure_call_independence():
    """Compare a row that is computed alone with the same row among other sources and times, or with a gradient."""
    yield "d", "among 100", "with a gradient", "among 100, with a gradient"
    for dim in range(1, 5):
        points = shapes.sphere(4000, dim)
        constant = Manifold(points)
        differentiable = Manifold(points.clone().requires_grad_())
        times = constant.mass.mean() ** (2 / dim) * torch.tensor([0.5, 2, 6, 30])
        expected = torch.cat([constant.heat_kernel([0], [time]) for time in times])
        calls = (constant, range(100)), (differentiable, [0]), (differentiable, range(100))
        first_rows = (manifold.heat_kernel(sources, times)[:, :1].detach() for manifold, sources in calls)
        yield dim, *(compute_l1_error(row, expected, constant.mass).max() for row in first_rows)


TABLES = {
    "papers_sphere": measure_paper_sphere,
    "meshes": measure_meshes,
    "bare_clouds": measure_vertex_clouds,
    "raw_scans": measure_raw_scans,
    "dimensions": measure_dimensions,
    "boundaries": measure_boundaries,
    "oscillator": measure_oscillator,
    "call_independence": measure_call_independence,
}
