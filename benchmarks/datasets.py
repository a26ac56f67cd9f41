"""Diffusion maps of real data sets against scanpy: accuracy, run time, pseudotime, defects and scaling."""

import gzip
import os
from pathlib import Path

import numpy as np
import scipy
import torch
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale

from torchhk import DiffusionMap, Manifold, shapes

from .measuring import measure_call, measure_in_subprocess

# The default is where Debian's package installs the files.
FASHION_DIRECTORY = Path(os.environ.get("TORCHHK_FASHION", "/usr/share/datasets/fashion-mnist"))
# Data sets that replace the default ones, as NPZ files with the arrays "points" [N, D] and "labels" [N].
EXTRA_DIRECTORY = os.environ.get("TORCHHK_DATA_SETS")
COMPONENT_COUNT = 15


def load_fashion_mnist():
    """Return the 60,000 training images as [N, 784] bytes, and their labels."""

    def read_idx_file(name, header_size):
        content = gzip.decompress((FASHION_DIRECTORY / f"train-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    return read_idx_file("images-idx3", 16).reshape(-1, 784).copy(), read_idx_file("labels-idx1", 8)


def run_scanpy(points, root=None):
    """Return scanpy's non-constant diffusion coordinates, or its pseudotime from the index `root`."""
    import scanpy

    scanpy.settings.n_jobs = torch.get_num_threads()
    data = scanpy.AnnData(points.astype(np.float32))
    if points.shape[1] > 50:
        scanpy.pp.pca(data, 50)
    scanpy.pp.neighbors(data)
    scanpy.tl.diffmap(data, COMPONENT_COUNT + 1)
    if root is None:
        return data.obsm["X_diffmap"][:, 1:]
    data.uns["iroot"] = root
    scanpy.tl.dpt(data)
    return data.obs["dpt_pseudotime"].to_numpy()


def score_classifier(features, labels, *transformers):
    """Return, as text, the cross-validated accuracy of 5 nearest neighbours after the `transformers`."""
    model = make_pipeline(*transformers, KNeighborsClassifier(5, algorithm="brute"))
    return f"{cross_val_score(model, features, labels).mean():.3f}"


def load_data_sets():
    """Return the points and labels of each data set by name: those of `EXTRA_DIRECTORY`, if it is set."""
    import scanpy

    if EXTRA_DIRECTORY:
        archives = {path.stem: np.load(path) for path in sorted(Path(EXTRA_DIRECTORY).glob("*.npz"))}
        return {name: (archive["points"], archive["labels"]) for name, archive in archives.items()}
    tumours, diagnoses = datasets.load_breast_cancer(return_X_y=True)
    blood_cells = scanpy.datasets.pbmc68k_reduced()
    return {
        "digits": datasets.load_digits(return_X_y=True),
        "breast cancer, standardised": (scale(tumours), diagnoses),
        "blood cells": (blood_cells.X, blood_cells.obs["bulk_labels"].cat.codes.to_numpy()),
        "Fashion-MNIST": load_fashion_mnist(),
    }


def measure_data_sets():
    yield "data", "size", "d", "recall", "fitted", "placed", "scanpy", "seconds", "scanpy", "ratio", "`Manifold` (s)"
    for name, (points, labels) in load_data_sets().items():
        run = measure_call(lambda: DiffusionMap(COMPONENT_COUNT).fit(points), 2)
        peer_run = measure_call(lambda: run_scanpy(points), 2)
        manifold_run = measure_call(lambda: Manifold(points).spectrum(COMPONENT_COUNT + 1), 2)
        model = run.result
        accuracies = [
            score_classifier(model.embedding_, labels),
            score_classifier(points, labels, DiffusionMap(COMPONENT_COUNT)),
            score_classifier(peer_run.result, labels),
        ]
        timings = run.seconds, peer_run.seconds, peer_run.seconds / run.seconds, manifold_run.seconds
        yield name, f"{len(points):,} × {points.shape[1]}", model.dim_, model.recall_, *accuracies, *timings


def measure_pseudotime():
    yield "noise", "components", "rank correlation", "scanpy's `dpt`", "length found / true"
    for noise in (0.5, 2.0, 4.0, 8.0):
        trials = []
        for seed in range(5):
            points, depths = (tensor.numpy() for tensor in shapes.tree(noise=noise, seed=seed))
            manifold = Manifold(points)
            pseudotimes = DiffusionMap().fit(points).pseudotime(0), run_scanpy(points, 0)
            correlations = [scipy.stats.spearmanr(pseudotime, depths)[0] for pseudotime in pseudotimes]
            component_count = len(manifold.components.unique())
            trials.append([component_count, *correlations, float(manifold.distance([0]).sum()) / depths.sum()])
        component_counts, correlations, peer_correlations, length_ratios = np.array(trials).T
        min_correlations = f"{correlations.min():.3f}", f"{peer_correlations.min():.3f}"
        yield noise, int(component_counts.max()), *min_correlations, float(length_ratios.mean())


def generate_untidy_curve(defect, seed, row_count=600):
    """Return the rows of a helix with noise and a `defect`, and the positions along it of all but the outliers."""
    generator = np.random.default_rng(seed)
    positions = np.sort(generator.random(row_count))
    if defect in ("a gap", "all three"):
        positions = positions[abs(positions - 0.6) > 0.03]
    rows = 0.005 * generator.normal(size=(len(positions), 20))
    rows[:, :3] += np.column_stack([np.cos(4 * positions), np.sin(4 * positions), positions])
    if defect in ("12 replicates", "all three"):
        positions, rows = positions[::4].repeat(12), rows[::4].repeat(12, 0)
        rows += 1e-4 * generator.normal(size=rows.shape)
    if defect in ("5 outliers", "all three"):
        rows = np.vstack([rows, 100 * generator.normal(size=(5, 20))])
    return rows, positions


def measure_untidy_data():
    def compute_peer_coordinate(rows):
        try:
            return run_scanpy(rows)[:, 0]
        except scipy.sparse.linalg.ArpackNoConvergence:
            return np.full(len(rows), np.nan)  # counts as the correlation 0

    yield "a curve with", "first coordinate", "scanpy", "pseudotime", "seconds"
    for defect in ("no defect", "a gap", "12 replicates", "5 outliers", "all three"):
        trials = []
        for seed in range(3):
            rows, positions = generate_untidy_curve(defect, seed)
            run = measure_call(lambda: DiffusionMap(COMPONENT_COUNT).fit(rows), 1)
            orders = run.result.embedding_[:, 0], compute_peer_coordinate(rows), run.result.pseudotime(0)
            correlations = [abs(scipy.stats.spearmanr(order[: len(positions)], positions)[0]) for order in orders]
            trials.append([*np.nan_to_num(correlations), run.seconds])
        *correlations, seconds = np.array(trials).T
        yield defect, *(f"{values.min():.3f}" for values in correlations), float(seconds.mean())


def generate_data_set(name, point_count=10**6):
    """Return [point_count, 50] float32 points."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(point_count, 50, generator=generator)
    if name == "a noisy tree":
        return shapes.tree(point_count, 50)[0].float()
    if name == "20 Gaussian clusters":
        return noise.add_(3 * torch.randn(20, 50, generator=generator).repeat(point_count // 20, 1))
    factors = torch.randn(point_count, 8, generator=generator)
    return (factors @ torch.randn(8, 50, generator=generator) / 8**0.5).tanh_().add_(noise, alpha=0.05)


def measure_million_points():
    yield "a million points in 50 dimensions", "seconds", "GB, with the data"
    for name in ("8 hidden factors", "a noisy tree", "20 Gaussian clusters"):
        setup = f"from benchmarks.datasets import *; points = generate_data_set({name!r})"
        run = measure_in_subprocess(setup, "DiffusionMap(COMPONENT_COUNT).fit(points)")
        yield name, run.seconds, run.megabytes / 1e3


TABLES = {
    "data_sets": measure_data_sets,
    "pseudotime": measure_pseudotime,
    "untidy_data": measure_untidy_data,
    "million_points": measure_million_points,
}
