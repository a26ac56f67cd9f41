"""Layers and DiffusionNet, against the usual matrix products with 128 cached eigenpairs."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
import scipy
import torch

from torchhk import Manifold, nn, shapes

from . import peers
from .measuring import DATA_DIRECTORY, load_shape, measure_call, sample_indices, sample_surface

CHECKPOINT_DIRECTORY = Path(os.environ.get("TORCHHK_CHECKPOINTS", DATA_DIRECTORY / "checkpoints"))
LIMB_COUNT = 5  # that are posed and labelled for segmentation


def generate_manifolds():
    yield "scorpion, 6k mesh", Manifold(*load_shape("scorpion")).to(torch.float32)
    yield "human, 7k graded mesh", Manifold(*load_shape("human")).to(torch.float32)
    yield "armadillo, 43k mesh", Manifold(*load_shape("armadillo")).to(torch.float32)
    yield "spot, 20k cloud", Manifold(sample_surface(*load_shape("spot"), 20_000).float())


def time_warm_calls(function, call_count=7):
    """Return the mean seconds of `call_count` consecutive calls after a warm-up, in the fastest of three runs."""
    function()
    return measure_call(lambda: [function() for _ in range(call_count)], 3).seconds / call_count


class SpectralBaseline:
    """The usual implementation of DiffusionNet on one shape, with the weights of torchhk's layers."""

    def __init__(self, manifold):
        self.eigenvalues, eigenvectors = manifold.spectrum(128)
        self.basis = eigenvectors.contiguous()
        self.mass = manifold.mass[:, None]
        self.area = manifold.mass.sum()
        self.gradients = [(matrix * self.area.sqrt()).coalesce() for matrix in manifold.gradient_matrices]

    def apply_diffusion(self, values, layer):
        decay = (-self.eigenvalues[:, None] * layer.times * self.area).exp()
        return self.basis @ (decay * (self.basis.T @ (self.mass * values)))

    def apply_network(self, values, network):
        hidden = network.first(values)
        for block in network.blocks:
            diffused = self.apply_diffusion(hidden, block.diffusion)
            real, imaginary = block.features.real, block.features.imaginary
            dx, dy = (torch.mm(matrix, diffused) for matrix in self.gradients)
            features = (dx * (real(dx) - imaginary(dy)) + dy * (real(dy) + imaginary(dx))).tanh()
            hidden = hidden + block.mlp(torch.cat([hidden, diffused, features], 1))
        return network.last(hidden)


@torch.no_grad()
def compute_layer_error(layer, values, manifold):
    """Return the maximum relative L2 error of a diffusion `layer`, over every ninth channel."""
    expected = manifold.diffuse_channels(values[:, ::9], layer.times[::9] * manifold.time_unit, method="laplacian")
    squared_errors = manifold.mass @ (layer(values, manifold)[:, ::9] - expected).square()
    return float((squared_errors / (manifold.mass @ expected.square())).sqrt().max())


def measure_diffusion_layer():
    ratio_columns = "eigenpairs=128", "untruncated", "at times of 1e-6 to 1e-2"
    yield "shape", "plain, ms", *ratio_columns, "its error", "first call, s"
    for name, manifold in generate_manifolds():
        values, output_gradient = torch.randn(2, len(manifold), 64, generator=torch.Generator().manual_seed(0))
        untruncated = nn.HeatDiffusion(64)
        truncated = nn.HeatDiffusion(64, eigenpairs=128)
        short_time = nn.HeatDiffusion(64, torch.logspace(-6, -2, 64), relative=True)

        def run_both_passes(function, argument):
            function(values.detach().requires_grad_(), argument).backward(output_gradient)

        first_seconds = measure_call(lambda: run_both_passes(untruncated, manifold)).seconds
        baseline = SpectralBaseline(manifold)
        baseline_seconds = time_warm_calls(lambda: run_both_passes(baseline.apply_diffusion, untruncated))
        ratios = [
            time_warm_calls(lambda: run_both_passes(layer, manifold), 3) / baseline_seconds
            for layer in (truncated, untruncated, short_time)
        ]
        error = np.max([compute_layer_error(layer, values, manifold) for layer in (untruncated, short_time)])
        yield name, 1e3 * baseline_seconds, *ratios, error, first_seconds


def time_training_step(network, compute_logits, labels):
    """Return the milliseconds of one Adam step on the parameters of `network`."""
    optimiser = torch.optim.Adam(network.parameters(), 1e-6)

    def run_step():
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(compute_logits(), labels).backward()
        optimiser.step()

    return 1e3 * time_warm_calls(run_step, 1)


def measure_training_step():
    yield "shape", "plain spectral form, ms", "DiffusionNet, ms", "ratio", "untruncated, ms"
    for name, manifold in generate_manifolds():
        baseline = SpectralBaseline(manifold)
        network = nn.DiffusionNet(3, 8)
        untruncated = nn.DiffusionNet(3, 8, eigenpairs=None)
        values = manifold.points.clone()
        labels = torch.arange(len(manifold)) % 8
        baseline_ms = time_training_step(network, lambda: baseline.apply_network(values, network), labels)
        network_ms = time_training_step(network, lambda: network(values, manifold), labels)
        untruncated_ms = time_training_step(untruncated, lambda: untruncated(values, manifold), labels)
        yield name, baseline_ms, network_ms, network_ms / baseline_ms, untruncated_ms


def measure_preparation():
    yield "64 meshes", "vertices", "eigsh alone, s", "prepare, s", "ratio"
    generator = torch.Generator().manual_seed(0)
    network = nn.DiffusionNet(3, 8)
    for name in ("scorpion", "cat", "fandisk", "human"):
        points, faces = load_shape(name)
        meshes = [(points * (1 + torch.rand(3, generator=generator) / 5), faces) for _ in range(64)]
        operators = [peers.build_cotangent_operator(*mesh) for mesh in meshes[::8]]  # the peer's time is extrapolated
        peer_run = measure_call(lambda: [peers.compute_eigenpairs(*operator, 128) for operator in operators])
        peer_seconds = 8 * peer_run.seconds
        seconds = measure_call(lambda: network.prepare([(points.float(), faces) for points, faces in meshes])).seconds
        yield name, len(points), peer_seconds, seconds, peer_seconds / seconds


def measure_shape_cache():
    yield "shapes", "no cache, s", "first call, s", "later calls, s", "MB", "difference in the result"
    generator = torch.Generator().manual_seed(0)
    network = nn.DiffusionNet(3, 8, 16, 1)
    points, faces = shapes.icosphere(2)
    cases = [
        ("meshes of 320 faces", 64, (points, faces)),
        ("soups of 320 faces", 64, (points[faces].flatten(0, 1), torch.arange(faces.numel()).view(-1, 3))),
        ("cats, 8k meshes", 16, load_shape("cat")),
        ("armadillos, 43k meshes", 2, load_shape("armadillo")),
        ("spots, 5k clouds", 4, (sample_surface(*load_shape("spot"), 5000), None)),
    ]
    for name, count, (points, faces) in cases:
        inputs = [((points * (1 + torch.rand(3, generator=generator) / 5)).float(), faces) for _ in range(count)]
        with tempfile.TemporaryDirectory() as directory:
            runs = [
                measure_call(lambda: network.prepare(inputs, cache_directory=cache_directory))
                for cache_directory in (None, directory, directory)
            ]
            megabytes = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6
        values = torch.cat([points for points, _ in inputs])
        with torch.no_grad():
            expected, _, actual = (network(values, run.result) for run in runs)
        yield (
            f"{count} {name}",
            *(run.seconds for run in runs),
            megabytes,
            float((actual - expected).norm() / expected.norm()),
        )


@torch.no_grad()
def compare_with_reference(network, path, as_manifold=False):
    """Return the seconds from raw arrays, the per cent of equal labels and the relative error, for a stored result."""
    with np.load(path) as arrays:
        points, faces, expected = (torch.from_numpy(arrays[name]) for name in ("points", "faces", "result"))

    def run_network():
        manifold = network.prepare(Manifold(points, faces) if as_manifold else (points, faces)).shapes[0]
        if network.first.in_features == 3:
            return network(points, manifold)
        eigenvalues, eigenvectors = manifold.spectrum(128)
        return network(eigenvectors.square() @ (-eigenvalues[:, None] * torch.logspace(-2, 0, 16)).exp(), manifold)

    actual, seconds, _ = measure_call(run_network)
    agreement = 100 * (actual.argmax(1) == expected.argmax(1)).double().mean()
    return seconds, float(agreement), float((actual - expected).norm() / expected.norm())


def measure_checkpoints():
    """Compare with results of DiffusionNet's reference code, which are computed elsewhere.

    CHECKPOINT_DIRECTORY holds `<checkpoint>.pth`, and `<checkpoint>/<data set>/<shape>.npz` with the scaled `points`,
    the `faces`, the `result` at the vertices before any activation, and the reference's `seconds` from raw arrays.
    """
    error_columns = "equal labels, %", "relative error", "on a default `Manifold`, %", "their error"
    yield "checkpoint", "shapes", "reference, s", "torchhk, s", *error_columns
    for directory in sorted(CHECKPOINT_DIRECTORY.glob("*/*/")):
        state_dict = torch.load(f"{directory.parent}.pth", "cpu", weights_only=True)
        network = nn.DiffusionNet.from_reference_state_dict(state_dict)
        paths = sorted(directory.glob("*.npz"))
        peer_seconds = np.mean([np.load(path)["seconds"] for path in paths])
        seconds, *errors = np.mean([compare_with_reference(network, path) for path in paths], 0)
        _, *default_errors = np.mean([compare_with_reference(network, path, True) for path in paths], 0)
        yield (
            directory.parent.name,
            f"{len(paths)} of {directory.name}",
            peer_seconds,
            seconds,
            *errors,
            *default_errors,
        )


def compute_tip_distances(manifold, tip_count):
    """Return the [tip_count, N] distances from farthest-point samples, which lie at the tips of limbs."""
    distances = manifold.distance([0])
    for tip in range(tip_count):
        row = manifold.distance([int(distances.amin(0).argmax())])
        distances = torch.cat([distances, row]) if tip else row
    return distances


def label_limbs(tip_distances):
    """Return [N] labels: 0 for the body, and one each for the outer and the inner half of every limb."""
    nearest_distances, limbs = tip_distances.min(0)
    bands = (nearest_distances / nearest_distances.max() / 0.3).long()
    return torch.where(bands < 2, 1 + 2 * limbs + bands, 0)


def bend_limbs(points, tip_distances, seed):
    """Return the `points` with each limb bent at two joints, by up to 50° about a random axis."""
    generator = torch.Generator().manual_seed(seed)
    max_distance = tip_distances.amin(0).max()
    for distances in tip_distances:
        for joint_distance in (0.3 * max_distance, 0.6 * max_distance):
            centre = points[(distances - joint_distance).abs() < 0.05 * max_distance].mean(0)
            weights = ((joint_distance - distances) / (0.2 * max_distance) + 0.5).clamp(0, 1)
            axis = torch.randn(3, generator=generator, dtype=points.dtype)
            axis = axis / axis.norm()
            angles = math.radians(50) * torch.rand((), generator=generator) * weights[:, None]
            # Rodrigues' rotation formula
            offsets = points - centre
            axial = (offsets @ axis)[:, None] * axis
            tangential = torch.linalg.cross(axis[None], offsets)
            points = centre + axial + (offsets - axial) * angles.cos() + tangential * angles.sin()
    return points


def remesh_surface(points, faces, vertex_count):
    """Return a mesh on `vertex_count` vertices of a subdivision: the dual of their Voronoi cells in its edge graph."""
    points, faces = shapes.subdivide(*shapes.subdivide(points, faces))
    tails, heads = faces.flatten(), faces.roll(1, 1).flatten()
    lengths = (points[tails] - points[heads]).norm(dim=1).numpy()
    graph = scipy.sparse.csr_array((lengths, (tails.int().numpy(), heads.int().numpy())))
    sites = sample_indices(len(points), vertex_count).numpy()
    nearest_sites = scipy.sparse.csgraph.dijkstra(graph, False, sites, True, min_only=True)[2]
    corner_sites = torch.as_tensor(nearest_sites).long()[faces]
    has_distinct_sites = (corner_sites != corner_sites.roll(1, 1)).all(1)
    referenced, faces = corner_sites[has_distinct_sites].unique(return_inverse=True)
    return points[referenced], faces


def train_segmentation(poses, faces, labels, training_count, step_count=600):
    """Return the seconds of training on the first `training_count` poses, and three area-weighted accuracies.

    The accuracies are on the other poses: with the same `faces`, remeshed, and sampled as clouds.
    """
    torch.manual_seed(0)
    network = nn.DiffusionNet(16, int(labels.max()) + 1, width=64)
    training_poses, test_poses = poses[:training_count], poses[training_count:]

    def prepare_batch(inputs):
        batch = network.prepare([(points.float(), faces) for points, faces in inputs])
        with torch.no_grad():
            return batch, nn.HKS(16, method="laplacian")(batch).log()

    def train_network():
        batch, batch_features = prepare_batch([(points, faces) for points in training_poses])
        samples = list(zip(batch.shapes, batch_features.split(batch.sizes)))
        optimiser = torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=step_count)
        for step in range(step_count):
            manifold, features = samples[step % training_count]
            optimiser.zero_grad()
            losses = torch.nn.functional.cross_entropy(network(features, manifold), labels, reduction="none")
            (losses @ manifold.mass / manifold.mass.sum()).backward()
            optimiser.step()
            schedule.step()

    def compute_accuracy(resample):
        inputs = [resample(pose) for pose in test_poses]
        nearest = [scipy.spatial.KDTree(pose).query(points)[1] for pose, (points, _) in zip(test_poses, inputs)]
        batch, features = prepare_batch(inputs)
        with torch.no_grad():
            is_correct = network(features, batch).argmax(1) == labels[np.concatenate(nearest)]
        return 100 * float(batch.mean(is_correct[:, None].float()).mean())

    resamplers = (
        lambda pose: (pose, faces),
        lambda pose: remesh_surface(pose, faces, 4000),
        lambda pose: (sample_surface(pose, faces, 10_000), None),
    )
    return measure_call(train_network).seconds, *map(compute_accuracy, resamplers)


def measure_segmentation():
    yield "shape", "preparing and training, s", "new poses, %", "remeshed, %", "as clouds, %"
    for name in ("human", "cat"):
        points, faces = load_shape(name)
        tip_distances = compute_tip_distances(Manifold(points, faces), LIMB_COUNT)
        poses = [bend_limbs(points, tip_distances, seed) for seed in range(20)]
        yield name, *train_segmentation(poses, faces, label_limbs(tip_distances), 16)


def measure_gaussian_process():
    yield "300 points of", "first step, s", "further steps, ms", "difference from the rows"
    for name, manifold in generate_manifolds():
        indices = sample_indices(len(manifold), 300)
        log_time = (0.01 * manifold.time_unit).log().requires_grad_()
        observations = manifold.points[indices, :1].double()

        def run_step():
            """Differentiate the negative log likelihood at a new time, and return the covariance."""
            log_time.data += 0.01
            covariance = manifold.heat_kernel(indices, log_time.exp(), at=indices)[0].double()
            factor = torch.linalg.cholesky(covariance + 0.01 * covariance.diagonal().mean() * torch.eye(300))
            whitened = torch.linalg.solve_triangular(factor, observations, upper=False)
            (whitened.square().sum() / 2 + factor.diagonal().log().sum()).backward()
            return covariance.detach()

        first_seconds = measure_call(run_step).seconds
        warm_seconds = time_warm_calls(run_step)
        rows = run_step()[:10]
        expected = manifold.heat_kernel(indices[:10], log_time.detach().exp())[0, :, indices]
        yield name, first_seconds, 1e3 * warm_seconds, float((rows - expected).abs().max() / expected.max())


TABLES = {
    "diffusion_layer": measure_diffusion_layer,
    "training_step": measure_training_step,
    "preparing": measure_preparation,
    "shape_cache": measure_shape_cache,
    "checkpoints": measure_checkpoints,
    "segmentation": measure_segmentation,
    "gaussian_process": measure_gaussian_process,
}
