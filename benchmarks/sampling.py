"""Paired walks, drifts, exit times and bridges."""

import math

import scipy
import torch

from torchhk import Manifold, shapes

from .measuring import load_shape, measure_call, sample_surface, sample_uniform

PAIR_COUNT = 10_000
WALKER_COUNT = 20_000
REGION_COUNT = 12


def generate_mesh_and_cloud(name):
    points, faces = load_shape(name)
    yield name, Manifold(points, faces)
    yield f"{name} as a cloud", Manifold(sample_surface(points, faces, 10_000))


def compute_region_error(manifold, positions, density):
    """Return the L1 distance between the histogram of `positions` and that of an unnormalised [N] `density`.

    The bins are `REGION_COUNT` slabs of equal probability along the principal axis of the density.
    """
    points = manifold.points.double()
    weights = (density * manifold.mass).double() / (density @ manifold.mass)
    centred = points - weights @ points
    axis = torch.linalg.eigh((centred.T * weights) @ centred)[1][:, -1]
    order = (points @ axis).argsort()
    regions = torch.empty_like(order)
    regions[order] = (weights[order].cumsum(0) * REGION_COUNT).long().clamp(max=REGION_COUNT - 1)
    indicators = torch.nn.functional.one_hot(regions).double()
    # A walk of negligible duration interpolates the indicators at the positions.
    walk = manifold.walk(positions, 1e-20 * float(manifold.mass.sum()), walkers=1, paired=True)
    return float((walk.read(indicators).mean((0, 1)) - weights @ indicators).abs().sum())


def sample_scored_pairs(manifold, sources, times, seed=None):
    """Walk from each source for its time, and return the gradient of the log kernel at each endpoint."""
    endpoints = manifold.walk(sources, times, walkers=1, paired=True, seed=seed).positions[:, 0].requires_grad_()
    return torch.autograd.grad(manifold.log_heat_kernel(sources, endpoints, times).sum(), endpoints)


def measure_paired_walks():
    columns = "first call (s)", "from indices (s)", "from positions (s)", "drawn and scored (s)"
    yield f"{PAIR_COUNT:,} walks of 3e-4 to 0.1 areas", "points", *columns
    cases = [
        ("sphere", Manifold(*shapes.icosphere(5))),
        ("sphere as a cloud", Manifold(shapes.sphere(10_000))),
        ("creature", Manifold(*shapes.creature(5, 5))),
        *generate_mesh_and_cloud("spot"),
    ]
    generator = torch.Generator().manual_seed(1)
    for name, manifold in cases:
        sources = torch.multinomial(manifold.mass, PAIR_COUNT, True, generator=generator)
        times = manifold.mass.sum() * 3e-4 * (0.1 / 3e-4) ** torch.rand(PAIR_COUNT, generator=generator)
        walk_seconds = [
            measure_call(lambda: manifold.walk(starts, times, walkers=1, paired=True, seed=0), repeat_count).seconds
            for starts, repeat_count in ((sources, 1), (sources, 2), (manifold.points[sources], 2))
        ]
        score_seconds = measure_call(lambda: sample_scored_pairs(manifold, sources, times), 2).seconds
        yield name, len(manifold), *walk_seconds, score_seconds


def measure_exit_times():
    yield "unit disc", "points", "mean exit time from the centre (exactly 0.25)", "seconds"
    squared_radii, turns = sample_uniform(2, 3000, seed=1)
    cloud = torch.view_as_real(torch.polar(squared_radii.sqrt(), 2 * math.pi * turns))
    circle = torch.view_as_real(torch.exp(2j * math.pi * torch.arange(200) / 200))
    vertices = torch.cat([cloud[squared_radii < 0.96], circle])
    for name, points, faces in ("mesh", vertices, scipy.spatial.Delaunay(vertices).simplices), ("cloud", cloud, None):
        manifold = Manifold(points, faces, boundary="absorb")
        run = measure_call(lambda: manifold.walk([[0.0, 0.0]], [100.0], walkers=WALKER_COUNT, seed=0))
        yield name, len(manifold), f"{float(run.result.exit_times.mean()):.4f}", run.seconds


def build_sinusoidal_drift(manifold):
    """Return a drift, and its unnormalised stationary density exp(2 sin(k · x)) at the [N] points."""
    wave_vector = manifold.points.new_tensor([8, 6, 10]) / float(manifold.mass.sum()) ** 0.5

    def compute_drift(positions, times):
        return 2 * (positions @ wave_vector).cos()[:, None] * wave_vector

    return compute_drift, (2 * (manifold.points @ wave_vector).sin()).exp()


def compute_stationary_error(manifold, walker_count=WALKER_COUNT):
    """Return the region error of walkers that start uniformly and follow a drift for a time of 0.3 areas."""
    drift, density = build_sinusoidal_drift(manifold)
    sources = torch.multinomial(manifold.mass, walker_count, True, generator=torch.Generator().manual_seed(1))
    walk = manifold.walk(sources, [0.3 * float(manifold.mass.sum())], walkers=1, seed=0, drift=drift)
    return compute_region_error(manifold, walk.positions[0, :, 0], density)


def compute_midpoint_error(manifold, walker_count=4000):
    """Return the region error of the midpoints of bridges with a duration of 0.02 areas and length 0.4 sqrt(area)."""
    area = float(manifold.mass.sum())
    source = int(manifold.mass.argmax())
    target = int((manifold.distance([source])[0] - 0.4 * area**0.5).abs().argmin())
    bridges = manifold.bridge([source], [target], 0.02 * area, [0.01 * area], walkers=walker_count, seed=0)
    density = manifold.heat_kernel([source, target], [0.01 * area])[0].prod(0)
    return compute_region_error(manifold, bridges.positions[0, 0], density)


def measure_sampled_distributions():
    yield f"L1 error over {REGION_COUNT} regions", "drift (noise 0.02)", "seconds", "midpoint (noise 0.04)", "seconds"
    for name, manifold in (*generate_mesh_and_cloud("spot"), *generate_mesh_and_cloud("blub_fish")):
        drift_run = measure_call(lambda: compute_stationary_error(manifold))
        bridge_run = measure_call(lambda: compute_midpoint_error(manifold))
        yield name, drift_run.result, drift_run.seconds, bridge_run.result, bridge_run.seconds


TABLES = {
    "paired_walks": measure_paired_walks,
    "exit_times": measure_exit_times,
    "sampled_laws": measure_sampled_distributions,
}
