"""Eigenpairs, signatures, kernel rows and retrieval against the peers."""

import math
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import scipy.sparse
import torch
from matplotlib.figure import Figure
from torch.utils._python_dispatch import TorchDispatchMode

import torchhk
from torchhk import BagOfFeatures, Batch, Manifold, ShapeIndex, reference, shapes
from torchhk._multilevel.subdivision import subdivide_mesh

from . import peers
from .measuring import (
    DATA_DIRECTORY,
    ROOT,
    compute_l1_error,
    compute_rms_error,
    generate_meshes,
    load_shape,
    measure_call,
    sample_indices,
)

REFERENCE_COUNT = 96  # vertices at which a signature is checked, each by a diffusion of its own
SIGNATURE_HEADER = "mesh", "vertices", "eigsh, 300 pairs (s)", "hks() (s)", "ratio", "RMS error (%)", "peak memory (MB)"
METADATA_OPERATORS = "empty", "_local_scalar", "lift_fresh", "_unsafe_view"  # parts of names; these launch nothing


class KernelCounter(TorchDispatchMode):
    """Counts the torch operators that would launch a kernel on a GPU. A dense factorisation counts as one."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not (operator.is_view or any(name in operator.__name__ for name in METADATA_OPERATORS))
        return operator(*args, **(kwargs or {}))


class LabelledMeshes(NamedTuple):
    meshes: list[tuple[torch.Tensor, torch.Tensor]]
    labels: list[str]
    read_seconds: float


@cache
def load_shrec():
    """Return the 600 shapes of SHREC'11."""
    with tempfile.TemporaryDirectory() as directory, tarfile.open(DATA_DIRECTORY / "shrec11.tar.xz") as archive:
        archive.extractall(directory, filter="data")
        paths = sorted(Path(directory).glob("*/*/*.obj"))
        run = measure_call(lambda: [torchhk.read(path) for path in paths])
    return LabelledMeshes(run.result, [path.parent.name for path in paths], run.seconds)


def compute_eigenvalue_error(eigenvalues, manifold):
    """Return the maximum relative error of the non-zero `eigenvalues`, against `eigsh` on the same matrices."""
    stiffness = scipy.sparse.csc_array(
        (manifold.stiffness.values().numpy(), tuple(manifold.stiffness.indices().numpy()))
    )
    expected, _ = peers.compute_eigenpairs(stiffness, manifold.mass.numpy(), len(eigenvalues))
    return (eigenvalues / torch.as_tensor(expected).sort()[0] - 1)[1:].abs().max()


def measure_eigenpairs():
    yield "mesh", "vertices", "k", "eigsh (s)", "torchhk (s)", "ratio", "eigenvalue error", "peak memory (MB)"
    for name in ("SHREC", "spot", "armadillo", "igea"):
        points, faces = load_shrec().meshes[0] if name == "SHREC" else load_shape(name)
        is_small = len(points) < 10_000
        eigenpair_counts = [6, 16, 128] if is_small else [128]
        if len(points) > 300:
            eigenpair_counts.append(300)
        for k in eigenpair_counts:
            peer_seconds = measure_call(
                lambda: peers.compute_eigenpairs(*peers.build_cotangent_operator(points, faces), k),
                5 if is_small else 1,
            ).seconds
            run = measure_call(lambda: Manifold(points, faces).spectrum(k).values, 5 if is_small else 2)
            error = ""
            if len(points) < 100_000 or k == 128:
                error = compute_eigenvalue_error(run.result, Manifold(points, faces))
            yield name, len(points), k, peer_seconds, run.seconds, peer_seconds / run.seconds, error, run.megabytes


def compute_signature_error(points, faces, signature, times):
    """Return the worst RMS error of `signature` over some of its `times`, in per cent, at REFERENCE_COUNT vertices.

    The reference is the Laplacian of the mesh, subdivided until it is at most 0.3% high at the first time.
    """
    indices = sample_indices(len(points), REFERENCE_COUNT)
    fine = subdivide_mesh(points, faces, math.sqrt(times[0] / 20))
    columns = [0, 2, 5]
    reference_mesh = Manifold(fine.interpolate(points), fine.faces)
    expected = reference_mesh.hks(times[columns], at=indices, method="laplacian")
    return compute_rms_error(signature[indices][:, columns], expected).max()


def measure_default_signature(name, points, faces):
    """Return the row of `hks()` and its peer for a mesh."""
    pair_count = min(300, len(points) - 1)
    peer_seconds = measure_call(
        lambda: peers.compute_eigenpairs(*peers.build_cotangent_operator(points, faces), pair_count)
    ).seconds
    run = measure_call(lambda: Manifold(points, faces).hks(), 3)
    error = compute_signature_error(points, faces, run.result, Manifold(points, faces).automatic_times())
    return name, len(points), peer_seconds, run.seconds, peer_seconds / run.seconds, error, run.megabytes


def measure_signature_sizes():
    yield SIGNATURE_HEADER
    for name, *mesh in generate_meshes("cow", "spot", "human", "blub_fish", "armadillo"):
        yield measure_default_signature(name, *mesh)


def measure_large_signature():
    yield SIGNATURE_HEADER
    yield measure_default_signature("armadillo, subdivided", *load_shape("armadillo", 1))


def measure_launches():
    """Count on a CPU what the GPU code path of `hks()` would launch: each torch operator that is not a view."""
    sys.path.append(str(ROOT / "tests"))
    from gpu_emulation import emulate_gpu

    yield "mesh", "vertices", "kernels", "synchronisations", "of which for the mass"
    for name, *mesh in generate_meshes("spot", "fandisk", "human", "cow"):
        counts = []
        for call in (Manifold.hks, lambda manifold: manifold.mass):
            with emulate_gpu() as sync_counts, KernelCounter() as counter:
                call(Manifold(*mesh))
            counts.append([counter.count, sync_counts.total()])
        yield name, len(mesh[0]), *counts[0], counts[1]


def measure_signatures():
    def compare_seconds(peer_seconds, call, repeat_count):
        seconds = measure_call(call, repeat_count).seconds
        return peer_seconds, seconds, peer_seconds / seconds

    yield "job", "peer", "peer (s)", "torchhk (s)", "ratio"
    cloud = load_shape("igea")[0]
    eigenvalue_range = Manifold(cloud).spectrum(128).values[[-1, 1]]
    spectral_times = 9.21 / torch.logspace(*eigenvalue_range.log10(), 16)  # 4 ln 10 / λ
    peer_seconds = measure_call(
        lambda: peers.compute_hks(*peers.build_robust_operator(cloud), 128, spectral_times.numpy())
    ).seconds
    for name, times in (("times of 128 pairs", spectral_times), ("automatic times", None)):
        cells = compare_seconds(peer_seconds, lambda: Manifold(cloud).hks(times), 2)
        yield f"igea as a cloud, {name}", "robust_laplacian, eigsh, 128 pairs", *cells

    armadillo = load_shape("armadillo")
    peer_seconds = measure_call(lambda: peers.compute_pyfm_hks(*armadillo, 300)).seconds
    cells = compare_seconds(peer_seconds, lambda: Manifold(*armadillo).hks(), 2)
    yield "armadillo, automatic times", "pyFM, 300 pairs", *cells

    meshes = load_shrec().meshes[:256]
    times = torch.logspace(-2, 0, 16)
    peer_seconds = measure_call(
        lambda: [peers.compute_hks(*peers.build_cotangent_operator(*mesh), 128, times.numpy()) for mesh in meshes]
    ).seconds
    for dtype in (torch.float32, torch.float64):
        inputs = [(points.to(dtype), faces) for points, faces in meshes]
        cells = compare_seconds(peer_seconds, lambda: Batch(inputs).hks(times, method="laplacian"), 3)
        yield f"a batch of 256 SHREC shapes by the Laplacian, {dtype}", "eigsh in a loop, 128 pairs", *cells


def measure_short_times():
    yield "t / area", "torchhk (%)", "torchhk (s)", "eigsh, 300 pairs (%)", "1 / 4πt (%)"
    points, faces = load_shape("armadillo")
    stiffness, mass = peers.build_robust_operator(points, faces)
    indices = sample_indices(len(points), 200)
    relative_times = torch.tensor([0.0002, 0.0005, 0.001, 0.004, 0.03]).double()
    times = relative_times * mass.sum()
    truncated_hks = peers.compute_hks(stiffness, mass, 300, times.numpy())[indices]
    subdivided_hks = Manifold(*load_shape("armadillo", 1)).hks(times, at=indices, method="laplacian")
    for relative_time, time, truncated, expected in zip(relative_times, times, truncated_hks.T, subdivided_hks.T):
        run = measure_call(lambda: Manifold(points, faces).hks([time]))
        error = compute_rms_error(run.result[indices, 0], expected)
        planar_error = compute_rms_error(1 / (4 * torch.pi * time), expected)
        yield relative_time, error, run.seconds, compute_rms_error(truncated, expected), planar_error


def build_row_methods(mesh, sources, time):
    """Return a dict from each method's name to its settings and a function from one setting to kernel rows."""

    def run_peer(compute_rows, *setting):
        return compute_rows(*peers.build_robust_operator(*mesh), sources, time, *setting)

    return {
        "torchhk, laplacian": ([""], lambda _: Manifold(*mesh).heat_kernel(sources, [time])),
        "torchhk, walkers": (
            [1024, 16384],
            lambda walkers: Manifold(*mesh).heat_kernel(sources, [time], method="walk", walkers=walkers, seed=0),
        ),
        "Cholesky, steps": ([8, 32, 256], lambda step_count: run_peer(peers.compute_euler_rows, step_count)),
        "PyGSP, order": ([30, 100, 300], lambda order: run_peer(peers.compute_pygsp_rows, order)),
        "eigsh, pairs": ([64, 128, 256], lambda k: run_peer(peers.compute_spectral_rows, k)),
        "expm_multiply": ([""], lambda _: run_peer(peers.compute_expm_rows)),
    }


def measure_rows():
    """Yield the table, and then save the plot of error against time as docs/images/rows.png."""
    yield "mesh", "method", "setting", "seconds", "worst L1"
    figure = Figure((11, 4.2), layout="constrained")
    for ax, name in zip(figure.subplots(1, 2), ("spot", "armadillo")):
        mesh = load_shape(name)
        stiffness, mass = peers.build_robust_operator(*mesh)
        sources = sample_indices(len(mesh[0]), 5)
        time = 0.004 * mass.sum()
        expected = reference.rows(stiffness, mass, sources, [time])
        for label, (settings, compute_rows) in build_row_methods(mesh, sources, time).items():
            runs = [measure_call(lambda: compute_rows(setting), 3 if name == "spot" else 1) for setting in settings]
            seconds = [run.seconds for run in runs]
            errors = [float(compute_l1_error(run.result, expected, mass).max()) for run in runs]
            ax.loglog(seconds, [min(2, max(error, 1e-6)) for error in errors], "o-", label=label)
            yield name, label, settings, seconds, errors
        ax.set(
            title=f"five rows of {name}, t = 0.004 area",
            xlabel="seconds from raw arrays",
            ylabel="worst L1 error (within 1e-6 to 2)",
        )
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right upper")
    torchhk.plot.save(figure, ROOT / "docs" / "images" / "rows.png")


def measure_retrieval():
    yield "settings", "mean average precision", "80/20 accuracy, 1 / 3 nearest", "seconds, with reading"
    original_meshes, labels, read_seconds = load_shrec()
    transformed_meshes = [
        (shapes.embed(points, 3, seed=i) * 10 ** (i % 9 / 2 - 2), faces)
        for i, (points, faces) in enumerate(original_meshes)
    ]
    order = sample_indices(600, 600).tolist()
    training_indices, test_indices = order[:480], order[480:]
    training_labels = [labels[i] for i in training_indices]
    for name, bag, meshes in (
        ("defaults", BagOfFeatures(), original_meshes),
        ("defaults, each shape rotated and rescaled", BagOfFeatures(), transformed_meshes),
        ("the report's", BagOfFeatures.report(), original_meshes),
    ):
        run = measure_call(lambda: bag.fit_transform(meshes))
        index = ShapeIndex.build([meshes[i] for i in training_indices], labels=training_labels, bag=bag)
        correct_counts = [sum(index.classify(meshes[i], k) == labels[i] for i in test_indices) for k in (1, 3)]
        accuracies = [f"{count / len(test_indices):.3f}" for count in correct_counts]
        yield name, f"{torchhk.mean_average_precision(run.result, labels):.4f}", accuracies, run.seconds + read_seconds


TABLES = {
    "eigenpairs": measure_eigenpairs,
    "signature_sizes": measure_signature_sizes,
    "large_signature": measure_large_signature,
    "launches": measure_launches,
    "signatures": measure_signatures,
    "short_times": measure_short_times,
    "rows": measure_rows,
    "retrieval": measure_retrieval,
}
