"""The distribution of walkers on real clouds (the vertices of meshes, and a raw scan), and the effect of noise."""

import math
from dataclasses import replace
from unittest import mock

import scipy
import torch

from torchhk import Manifold, Settings, WalkSettings, kde, read, shapes
from torchhk._stochastic.stratification import Replicates

from . import peers
from .measuring import (
    DATA_DIRECTORY,
    compute_face_areas,
    compute_l1_error,
    load_shape,
    measure_call,
    sample_indices,
    sample_surface,
    sample_surface_with_normals,
)
from .walking import measure_step_rate

CLOUD_NAMES = ["spot", "cow", "human", "cat", "scorpion", "blub_fish", "bunny", "bun000"]
COMPILED_SETTINGS = Settings(walk=WalkSettings(compile=True))


def load_cloud(name):
    """Return the points, a reference manifold whose first points they are, and a time of 0.004 of its area."""
    if name == "bun000":  # has no mesh, so the cloud is the reference
        points = read(DATA_DIRECTORY / "clouds" / "bun000.ply")[0]
        reference = Manifold(points)
    else:
        mesh = load_shape(name)
        points = mesh[0]
        while len(mesh[0]) < 20_000:
            mesh = shapes.subdivide(*mesh)
        reference = Manifold(*mesh)
    return points, reference, 0.004 * float(reference.mass.sum())


def find_nearest_points(points, positions):
    """Return the distance to, and the index of, the nearest of the `points` for each of the `positions`."""
    distances, indices = scipy.spatial.cKDTree(points).query(positions, workers=-1)
    return torch.as_tensor(distances), torch.as_tensor(indices)


def compute_displacement_range(manifold, sources):
    """Return the range over `sources` of the mean squared displacement over 4t, at t = 0.01 squared spacings."""
    ratios = []
    for source, time in zip(sources.tolist(), (0.01 * manifold.mass[sources]).tolist()):
        endpoints = manifold.walk([source], [time], walkers=8000, seed=source).positions[0, 0]
        ratios.append(float((endpoints - manifold.points[source]).square().sum(1).mean()) / (4 * time))
    return [min(ratios), max(ratios)]


def compute_uniformity_error(manifold, reference, time, walker_count=200_000):
    """Return the maximum relative change, in per cent, in the number of initially uniform walkers in five bins.

    The bins are quantiles of a smoothed HKS, which is high on thin parts. Each has at least 3% of the area.
    """
    mass = manifold.mass
    thinness = reference.diffuse(reference.hks([time / 2])[:, 0], [time / 8])[0, : len(manifold)]
    order = thinness.argsort()
    quantiles = (mass[order].cumsum(0) / mass.sum())[order.argsort()]
    bins = torch.bucketize(quantiles, torch.tensor([0.6, 0.8, 0.92, 0.97]).double())
    sources = torch.searchsorted(mass.cumsum(0), (torch.arange(walker_count) + 0.5) * mass.sum() / walker_count)
    positions = manifold.walk(sources, [time / 2, time], walkers=1, seed=0).positions.flatten(0, 2)
    _, nearest = find_nearest_points(manifold.points, positions)
    count_ratios = bins[nearest].bincount() / bins[sources].bincount() / 2  # each walker counts at two times
    return 100 * float((count_ratios - 1).abs().max())


def measure_walker_distribution(names=CLOUD_NAMES):
    yield "cloud", "on a sample (%)", "short steps", "own density, median L1", "uneven (%)", "million steps a second"
    walker_count = 16_384
    for name in names:
        points, reference, time = load_cloud(name)
        manifold = Manifold(points, settings=COMPILED_SETTINGS)
        sources = sample_indices(len(points), 16)
        endpoints = manifold.walk(sources, [2 * time / 3], walkers=walker_count, seed=0).positions[0]
        distances, nearest = find_nearest_points(reference.points, endpoints)
        histograms = torch.stack([row.bincount(minlength=len(reference)) for row in nearest], 1) / walker_count
        densities = (histograms / reference.mass[:, None]).nan_to_num(0, 0)
        rows = reference.diffuse(densities, [time / 3], method="laplacian").mT
        on_sample_percentage = 100 * float((distances < 1e-6 * math.sqrt(time)).double().mean())
        row_error = compute_l1_error(rows, reference.heat_kernel(sources, [time]), reference.mass).median()
        displacement_range = compute_displacement_range(manifold, sources)
        uniformity_error = compute_uniformity_error(manifold, reference, time)
        step_rate = measure_step_rate(manifold, True, step_count=100)
        yield name, on_sample_percentage, displacement_range, row_error, uniformity_error, step_rate


def estimate_row_noise(manifold, sources, time, walker_count):
    """Return the mean L1 noise of the rows: measured from two seeds, and predicted from their standard errors."""
    first, second = (
        manifold.heat_kernel(sources, [time], walkers=walker_count, seed=seed, stderr=True) for seed in (0, 1)
    )
    measured = compute_l1_error(first.value, second.value, manifold.mass).mean() / math.sqrt(2)
    predicted = first.stderr @ manifold.mass * math.sqrt(2 / math.pi)
    return measured, predicted.mean()


def draw_independent_normals(replicates, ordering, chart, alive, generator):
    """Replace `Replicates.draw_normals`, to disable stratification."""
    return torch.randn(len(chart), 2, generator=generator)


def measure_stratification(names=CLOUD_NAMES):
    yield "cloud", "8,192 independent", "2,731 stratified", "its standard error", "five rows by default (s)"
    for name in names:
        points, _, time = load_cloud(name)
        manifold = Manifold(points, settings=COMPILED_SETTINGS)
        sources = sample_indices(len(points), 16)
        with mock.patch.object(Replicates, "draw_normals", draw_independent_normals):
            independent_noise, _ = estimate_row_noise(manifold, sources, time, 8192)
        run = measure_call(lambda: Manifold(points).heat_kernel(sources[:5], [time], method="walk", seed=0))
        yield name, independent_noise, *estimate_row_noise(manifold, sources, time, 2731), run.seconds


def measure_paper_settings(names=CLOUD_NAMES):
    yield "cloud", "farthest from a sample (radii)", "rows, median / worst L1", "greatest η over least, 20 seeds"
    settings = Settings.paper()
    settings = replace(settings, walk=replace(settings.walk, compile=True))
    for name in names:
        points, reference, time = load_cloud(name)
        manifold = Manifold(points, settings=settings)
        sources = sample_indices(len(points), 8)
        bandwidth = manifold.calibrate(sources, [time], target="kernel", seed=0).eta * 1250 ** (-1 / 6)
        endpoints = manifold.walk(sources, [time], walkers=1250, seed=1).positions[0]
        rows = torch.stack([kde(samples, reference.points, bandwidth, 2) for samples in endpoints])
        errors = compute_l1_error(rows, reference.heat_kernel(sources, [time]), reference.mass)
        radii = torch.as_tensor(scipy.spatial.cKDTree(points).query(points, 10)[0]).square().mean(1).sqrt()
        distances, nearest = find_nearest_points(points, endpoints)

        manifold = Manifold(points, settings=COMPILED_SETTINGS)
        short_times = [fraction * time / 4 for fraction in (0.3, 0.5, 1)]
        etas = [manifold.calibrate(sources[:1], short_times, seed=seed).eta for seed in range(20)]
        yield name, (distances / radii[nearest]).max(), [errors.median(), errors.max()], max(etas) / min(etas)


def measure_noisy_areas():
    noise_levels = 0, 0.4, 0.75, 1.5
    yield "random points of", *(f"noise of {level} spacings" for level in noise_levels)
    generator = torch.Generator().manual_seed(7)
    point_counts = {"spot": 20_000, "cow": 30_000, "human": 60_000, "fandisk": 20_000, "bunny": 5000}
    for name, point_count in point_counts.items():
        mesh = load_shape(name)
        points = sample_surface(*mesh, point_count)
        true_area = float(compute_face_areas(*mesh).sum())
        noise = (true_area / point_count) ** 0.5 * torch.randn(points.shape, generator=generator)
        areas = (float(Manifold(points + level * noise).mass.sum()) for level in noise_levels)
        yield f"{name}, {point_count:,}", *(f"{area / true_area:.3f}" for area in areas)


def compute_eigenvalue_errors(mesh, point_count):
    """Return the mean errors of the first ten eigenvalues of random points of a connected `mesh`, in per cent.

    They are those with normals, without normals, and of robust_laplacian.
    """
    expected = Manifold(*mesh).spectrum(11).values[1:]
    points, normals = sample_surface_with_normals(*mesh, point_count)
    spectra = [Manifold(points, normals=given).spectrum(11).values for given in (normals, None)]
    spectra.append(torch.from_numpy(peers.compute_eigenpairs(*peers.build_robust_operator(points), 11)[0]))
    return [100 * float((values[1:] / expected - 1).abs().mean()) for values in spectra]


def measure_sparse_clouds():
    yield "3,000 random points of", "with normals (%)", "without normals (%)", "robust_laplacian (%)"
    for name in ("spot", "cow", "human", "cat", "scorpion", "blub_fish", "armadillo", "fandisk"):
        yield name, *compute_eigenvalue_errors(load_shape(name), 3000)


TABLES = {
    "sparse_clouds": measure_sparse_clouds,
    "noise": measure_noisy_areas,
    "scan_walkers": measure_walker_distribution,
    "scan_noise": measure_stratification,
    "scan_paper": measure_paper_settings,
}
