"""End-to-end jobs. Each starts from raw float32 points on the device, unless its label says "prepared"."""

from dataclasses import replace
from functools import cache, partial

import scipy
import torch

from torchhk import Batch, DiffusionMap, Manifold, nn, shapes

from .. import peers
from ..interfaces import build_feature_calls
from ..measuring import compute_l1_error, compute_rms_error, measure_call, sample_indices
from ..sampling import build_sinusoidal_drift, compute_midpoint_error, compute_region_error, sample_scored_pairs
from ..walking import PAPER_SETTINGS, PAPER_TIMES, sample_paper_cloud
from .figures import generate_mesh, generate_scan
from .steps import generate_creature
from .tables import TABLES, TimedJob, register_timed_job


def generate_paper_inputs(config):
    """Return the cloud, sources and times of the largest job of the paper's Table 1."""
    mesh = shapes.creature(subdivisions=7 if config.scale == 1 else 5)
    cloud, _ = config.transfer_shape(sample_paper_cloud(mesh, config.scale_count(719_560)))
    return cloud, sample_indices(len(cloud), 5), PAPER_TIMES * config.scale


def build_paper_job(config, description, settings):
    cloud, sources, times = generate_paper_inputs(config)
    return TimedJob(
        f"the paper's job on {len(cloud):,} points, {description}",
        lambda: Manifold(cloud, dim=2, settings=settings).heat_kernel(sources, times, walkers=200, seed=0),
    )


@register_timed_job("gpu_jobs")
def prepare_paper_job(config):
    return build_paper_job(config, "by default", PAPER_SETTINGS)


@register_timed_job("gpu_jobs", counting_scale=None)
def prepare_eager_paper_job(config):
    settings = replace(PAPER_SETTINGS, walk=replace(PAPER_SETTINGS.walk, compile=False))
    return build_paper_job(config, "with `compile=False`", settings)


@register_timed_job("gpu_jobs")
def prepare_laplacian_rows(config):
    cloud, sources, times = generate_paper_inputs(config)
    return TimedJob(
        "its rows by the Laplacian", lambda: Manifold(cloud).heat_kernel(sources, times, method="laplacian")
    )


@register_timed_job("gpu_jobs")
def prepare_walk_rows(config):
    cloud, sources, times = generate_paper_inputs(config)

    def summarise_result(rows, seconds):
        manifold = Manifold(cloud)
        expected = manifold.heat_kernel(sources, times, method="laplacian")
        return f"L1 {compute_l1_error(rows, expected, manifold.mass).max():.2g}"

    label = "its rows by default walks"
    return TimedJob(label, lambda: Manifold(cloud).heat_kernel(sources, times, method="walk", seed=0), summarise_result)


@register_timed_job("gpu_jobs")
def prepare_high_dimensional_rows(config):
    sphere = shapes.sphere(config.scale_count(100_000))
    points, _ = config.transfer_shape(shapes.embed(sphere, 784))

    def summarise_result(rows, seconds):
        expected = shapes.sphere_kernel(sphere[:5], sphere, [0.05])
        return f"L1 {compute_l1_error(rows, expected, Manifold(points).mass).max():.2g}"

    label = f"five rows of {len(points):,} points in R^784"
    return TimedJob(label, lambda: Manifold(points).heat_kernel(range(5), [0.05]), summarise_result)


@register_timed_job("gpu_jobs")
def prepare_hks_against_eigsh(config):
    points, faces = config.transfer_shape(*generate_mesh(config.scale_count(200_000)))

    def summarise_result(signature, seconds):
        times = Manifold(points, faces).automatic_times().cpu().numpy()
        cpu_mesh = points.cpu().double(), faces.cpu()
        peer_run = measure_call(lambda: peers.compute_hks(*peers.build_robust_operator(*cpu_mesh), 301, times))
        error = compute_rms_error(signature, peer_run.result).max()
        return f"{peer_run.seconds / seconds:.0f} times as fast as `eigsh`, and {error:.2g}% from it"

    return TimedJob(f"`hks()` of {len(points):,} vertices", lambda: Manifold(points, faces).hks(), summarise_result)


@register_timed_job("gpu_jobs")
def prepare_hks_with_slivers(config):
    points, faces = generate_mesh(config.scale_count(200_000))
    points[faces[::50, 0]] = points[faces[::50, :2]].mT @ points.new_tensor([1e-4, 1 - 1e-4])
    points, faces = config.transfer_shape(points, faces)
    return TimedJob("the same with slivers", lambda: Manifold(points, faces).hks())


@register_timed_job("gpu_dense", counting_scale=0.25)
def prepare_dense_mesh_hks(config):
    points, faces = config.transfer_shape(*generate_mesh(config.scale_count(1_000_000)))

    def summarise_result(signature, seconds):
        manifold = Manifold(points.double(), faces)
        indices = sample_indices(len(points), 32)
        expected = manifold.hks(manifold.automatic_times()[::5], at=indices, method="laplacian")
        return f"{compute_rms_error(signature[indices, ::5], expected).max():.2g}% RMS at the worst time"

    label = f"`hks()` of {len(points):,} vertices"
    return TimedJob(label, lambda: Manifold(points, faces).hks(), summarise_result, "under 0.5 s, within 1%")


def build_eigenpair_job(description, points, faces):
    def compute_eigenvalues(tolerance):
        return Manifold(points, faces).spectrum(96, tolerance=tolerance).values

    def summarise_result(eigenvalues, seconds):
        expected = compute_eigenvalues(1e-6)
        return f"eigenvalues within {(eigenvalues / expected - 1)[expected > 0].abs().max():.2g}"

    label = f"96 eigenpairs of {description} of {len(points):,} points at `tolerance=1e-2`"
    return TimedJob(label, lambda: compute_eigenvalues(1e-2), summarise_result, "under 0.25 s")


@register_timed_job("gpu_dense", counting_scale=0.4)
def prepare_mesh_eigenpairs(config):
    return build_eigenpair_job("a mesh", *config.transfer_shape(*generate_mesh(config.scale_count(512_000))))


@register_timed_job("gpu_dense", counting_scale=0.4)
def prepare_scan_eigenpairs(config):
    return build_eigenpair_job("a scan", *config.transfer_shape(generate_scan(config.scale_count(512_000))))


@register_timed_job("gpu_dense")
def prepare_distances(config):
    points, faces = shapes.cube(round((config.scale_count(200_000) / 6) ** 0.5))
    points, faces = config.transfer_shape(torch.nn.functional.normalize(points), faces)
    sources = sample_indices(len(points), 256)

    def summarise_result(distances, seconds):
        expected = (points[sources].double() @ points.double().T).clamp(-1, 1).acos()
        return f"mean error {100 * (distances - expected).abs().mean() / expected.mean():.2g}%"

    label = f"distances from 256 of a sphere's {len(points):,} vertices"
    return TimedJob(label, lambda: Manifold(points, faces).distance(sources), summarise_result)


@register_timed_job("gpu_dense", counting_scale=0.02)
def prepare_diffusion_map(config):
    points, depths = shapes.tree(config.scale_count(200_000), 60)
    points, _ = config.transfer_shape(points)

    def summarise_result(model, seconds):
        correlation = scipy.stats.spearmanr(model.pseudotime(0).cpu(), depths)[0]
        return f"pseudotime's rank correlation {correlation:.3f}"

    label = f"15 diffusion coordinates of a noisy tree of {len(points):,} points in R^60"
    return TimedJob(label, lambda: DiffusionMap(15).fit(points), summarise_result)


def generate_training_meshes(config, mesh_count):
    """Return meshes of different shapes, with about 5,000 vertices each."""
    return [config.transfer_shape(*generate_mesh(4700 + 350 * (seed % 3), seed)) for seed in range(mesh_count)]


@register_timed_job("gpu_learning", counting_scale=1 / 32)
def prepare_batch_preprocessing(config):
    meshes = generate_training_meshes(config, config.scale_count(256))
    network = nn.DiffusionNet(3, 8).to(config.device)

    def summarise_result(batch, seconds):
        subset = meshes[::4]
        subset_seconds = measure_call(lambda: [network.prepare([mesh]) for mesh in subset]).seconds
        unbatched_seconds = subset_seconds * len(meshes) / len(subset)
        return f"{unbatched_seconds / seconds:.3g} times as fast as one by one"

    label = f"preparing {len(meshes)} meshes of 5k vertices for DiffusionNet"
    return TimedJob(label, lambda: network.prepare(meshes), summarise_result, "under 2 s, 10 times")


@register_timed_job("gpu_learning")
def prepare_small_meshes(config):
    meshes = [config.transfer_shape(*shapes.creature(3 + i % 5, 2, pose=i)) for i in range(config.scale_count(256))]

    def compute_signatures(meshes):
        return Batch(meshes).hks([0.1, 1], method="laplacian")

    def summarise_result(signatures, seconds):
        cpu_meshes = [(points.cpu(), faces.cpu()) for points, faces in meshes]
        speedup = measure_call(lambda: compute_signatures(cpu_meshes), 2).seconds / seconds
        return f"{speedup:.3g} times as fast as {torch.get_num_threads()} CPU threads"

    label = f"`hks` of {len(meshes)} meshes of 162 vertices"
    return TimedJob(label, lambda: compute_signatures(meshes), summarise_result, "10 times")


def build_training_job(config, description, eigenpair_count):
    torch.manual_seed(0)
    network = nn.DiffusionNet(3, 8, eigenpairs=eigenpair_count).to(config.device)
    batch = network.prepare(generate_training_meshes(config, config.scale_count(32)))
    optimiser = torch.optim.Adam(network.parameters(), 1e-6)
    values = torch.cat([manifold.points for manifold in batch.shapes])
    labels = torch.arange(len(values), device=config.device) % 8

    def run_step():
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(values, batch), labels).backward()
        optimiser.step()

    return TimedJob(f"a training step of {description} on {len(batch.sizes)} prepared meshes of 5k vertices", run_step)


@register_timed_job("gpu_learning")
def prepare_training_step(config):
    return build_training_job(config, "DiffusionNet", 128)


@register_timed_job("gpu_learning")
def prepare_untruncated_training_step(config):
    return build_training_job(config, "an untruncated DiffusionNet", None)


def generate_sampling_mesh(config):
    """Return a mesh of 10,000 vertices, or fewer at a scale below 0.1."""
    return config.transfer_shape(*generate_mesh(min(10_000, config.scale_count(100_000))))


def build_scored_pairs_job(config, description, manifold):
    generator = torch.Generator(config.device).manual_seed(1)
    pair_count = config.scale_count(1_000_000)
    sources = torch.multinomial(manifold.mass, pair_count, True, generator=generator)
    uniforms = torch.rand(pair_count, generator=generator, device=config.device)
    times = manifold.mass.sum() * 3e-4 * (0.1 / 3e-4) ** uniforms
    manifold.log_heat_kernel(0, 1, times[0])  # builds the cached model, which is not timed
    return TimedJob(
        f"{pair_count:,} training pairs with scores, on a prepared {description} of {len(manifold):,} points",
        lambda: sample_scored_pairs(manifold, sources, times, seed=0),
        lambda scores, seconds: f"{pair_count / seconds:,.0f} a second",
        "a million a second",
    )


@register_timed_job("gpu_sampling")
def prepare_scored_pairs_on_a_mesh(config):
    return build_scored_pairs_job(config, "mesh", Manifold(*generate_sampling_mesh(config)))


@register_timed_job("gpu_sampling")
def prepare_scored_pairs_on_a_cloud(config):
    return build_scored_pairs_job(config, "cloud", Manifold(generate_sampling_mesh(config)[0]))


@register_timed_job("gpu_sampling", counting_scale=0.02)
def prepare_drifts(config):
    manifold = Manifold(*generate_sampling_mesh(config))
    walker_count = config.scale_count(200_000)
    time = 0.03 * float(manifold.mass.sum())
    drift, density = build_sinusoidal_drift(manifold)
    generator = torch.Generator(config.device).manual_seed(1)
    sources = torch.multinomial(manifold.mass * density, walker_count, True, generator=generator)
    return TimedJob(
        f"{walker_count:,} walkers that a drift keeps to a law, on a prepared mesh of {len(manifold):,} points",
        lambda: manifold.walk(sources, [time], walkers=1, seed=0, drift=drift),
        lambda walk, seconds: f"L1 {compute_region_error(manifold, walk.positions[0, :, 0], density):.2g}",
    )


@register_timed_job("gpu_sampling")
def prepare_bridges(config):
    manifold = Manifold(*generate_sampling_mesh(config))
    walker_count = config.scale_count(40_000)
    return TimedJob(
        f"{walker_count:,} bridges on a prepared mesh of {len(manifold):,} points, with the check of their law",
        lambda: compute_midpoint_error(manifold, walker_count),
        lambda error, seconds: f"L1 {error:.2g} at the midpoint",
    )


@cache
def get_feature_inputs(config):
    """Return the points, faces and calls that the jobs of "gpu_features" share."""
    if config.scale == 1:
        points, faces = generate_creature(config)
    else:
        points, faces = config.transfer_shape(*shapes.creature(subdivisions=3))
    return points, faces, build_feature_calls(points, faces)


def measure_feature(name, config):
    points, mesh_faces, calls = get_feature_inputs(config)
    yield name, *(measure_call(lambda: calls[name](Manifold(points, faces)), 2).seconds for faces in (mesh_faces, None))


FEATURE_NAMES = list(build_feature_calls(*shapes.icosphere(0)))
TABLES["gpu_features"].jobs.update({name: partial(measure_feature, name) for name in FEATURE_NAMES})
