"""The `metric` and `alpha` of `DiffusionMap`, and its effect on scikit-learn's thread control."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy
import torch
from scipy.spatial.distance import cdist
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsTransformer, kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from torchhk import DiffusionMap
from torchhk.cli import main

IMAGES, DIGITS = (array[:400] for array in datasets.load_digits(return_X_y=True))
ROWS = IMAGES + 0.1 * np.random.default_rng(0).normal(size=IMAGES.shape)  # without tied distances
TRAINING_ROWS, NEW_ROWS = np.split(ROWS, [350])


def make_untidy_line():
    """Return the rows of a line with a gap, replicates, duplicates and an outlier."""
    generator = np.random.default_rng(0)
    positions = np.sort(generator.random(150)) + 0.3 * (np.arange(150) >= 90)
    rows = np.repeat(np.outer(positions, [0.6, 0.8, 0]), 4, 0) + 1e-9 * generator.normal(size=(600, 3))
    return np.vstack([rows, rows[:5], [0.2, 0.3, 50]])


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, torch.as_tensor])
def test_cosine_is_euclidean_on_unit_rows(convert):
    scaled_rows = ROWS * np.random.default_rng(1).lognormal(size=(400, 1))
    expected = DiffusionMap(3).fit(normalize(TRAINING_ROWS))
    actual = DiffusionMap(3, metric="cosine").fit(convert(scaled_rows[:350]))
    np.testing.assert_allclose(actual.embedding_, expected.embedding_, atol=1e-3)
    new_coordinates = actual.transform(convert(scaled_rows[350:]))
    np.testing.assert_allclose(new_coordinates, expected.transform(normalize(NEW_ROWS)), atol=1e-3)


def test_dense_distances_give_the_embedding_of_their_features(device):
    expected = DiffusionMap(3).fit(TRAINING_ROWS)
    distances = torch.as_tensor(cdist(ROWS, TRAINING_ROWS), device=device)
    actual = pickle.loads(pickle.dumps(DiffusionMap(3, metric="precomputed").fit(distances[:350])))
    np.testing.assert_allclose(actual.embedding_.cpu(), expected.embedding_, atol=1e-3)
    np.testing.assert_allclose(actual.transform(distances).cpu(), expected.transform(ROWS), atol=1e-3)


def test_dense_distances_get_the_same_links_and_replicates():
    rows = make_untidy_line()
    expected = DiffusionMap().fit(rows)
    actual = DiffusionMap(metric="precomputed").fit(cdist(rows, rows))
    np.testing.assert_allclose(actual.embedding_, expected.embedding_, atol=1e-3)
    np.testing.assert_allclose(actual.eigenvalues_, expected.eigenvalues_, rtol=0.3)
    np.testing.assert_allclose(actual.pseudotime(0), expected.pseudotime(0), atol=0.06)
    assert actual.dim_ == 1


def test_a_sparse_neighbour_graph_gives_the_embedding_of_its_features():
    rows = np.random.default_rng(0).normal(size=(400, 6)) / np.arange(1, 7)
    expected = DiffusionMap(3).fit(rows[:350])
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=15), DiffusionMap(3, metric="precomputed"))
    np.testing.assert_allclose(pipeline.fit_transform(rows[:350]), expected.embedding_, atol=1e-3)
    np.testing.assert_allclose(pipeline.transform(rows), expected.transform(rows), atol=1e-3)


def test_stored_distances_beyond_the_neighbours_link_a_gap():
    positions = np.arange(3000.0) + 12 * (np.arange(3000) >= 1700)
    graph = kneighbors_graph(positions[:, None], 4, mode="distance").tolil()
    with pytest.warns(UserWarning, match="X is not connected"):
        assert np.isfinite(DiffusionMap(metric="precomputed").fit_transform(graph)).all()
    graph[1699, 1700] = 13
    fitted = DiffusionMap(n_neighbors=3, metric="precomputed").fit(graph)
    np.testing.assert_allclose(fitted.pseudotime(0), positions / positions[-1])


def test_cross_validation_splits_a_distance_matrix():
    precomputed, euclidean = (
        make_pipeline(DiffusionMap(10, metric=metric), KNeighborsClassifier())
        for metric in ("precomputed", "euclidean")
    )
    expected = cross_val_score(euclidean, ROWS, DIGITS, cv=2)
    np.testing.assert_allclose(cross_val_score(precomputed, cdist(ROWS, ROWS), DIGITS, cv=2), expected, atol=0.01)


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_alpha_is_the_power_of_the_density(alpha):
    squared_distances = kneighbors_graph(ROWS[:100], 10, mode="distance").toarray() ** 2
    squared_bandwidths = squared_distances.sum(1) / 10
    affinities = np.exp(-4 * squared_distances / np.add.outer(squared_bandwidths, squared_bandwidths))
    affinities *= squared_distances > 0
    affinities += affinities.T
    degrees = (affinities / np.outer(affinities.sum(1), affinities.sum(1)) ** alpha).sum(1)
    np.testing.assert_allclose(DiffusionMap(alpha=alpha).fit(ROWS[:100]).manifold_.mass, degrees / degrees.sum())


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        ({"metric": "manhattan"}, ROWS, "metric must be one of"),
        ({"alpha": 1.5}, ROWS, "alpha must be a number from 0 to 1, got 1.5"),
        ({"metric": "cosine"}, np.eye(9, 8), "row 8 of X is zero"),
        ({"metric": "precomputed"}, IMAGES, "must be square"),
        ({"metric": "precomputed"}, np.eye(9) - 1, "must hold distances, got -1"),
        ({"metric": "precomputed"}, 0.1 + np.eye(9), "diagonal reaches 1.1"),
        ({"metric": "precomputed"}, np.zeros((9, 9)), "all 9 coincide"),
        ({"metric": "precomputed"}, scipy.sparse.eye_array(9, k=1), "row 8 of the sparse X has no distance"),
        ({"metric": "precomputed"}, (1 - torch.eye(9)).requires_grad_(), "no gradient in X"),
    ],
)
def test_invalid_options_and_distances_are_rejected(options, table, message):
    with pytest.raises(ValueError, match=message):
        DiffusionMap(**options).fit(table)


@pytest.mark.parametrize("metric", ["cosine", "precomputed"])
def test_the_command_passes_metric_and_alpha(metric, tmp_path, capsys):
    table = cdist(ROWS[:80], ROWS[:80]) if metric == "precomputed" else ROWS[:80]
    np.savetxt(tmp_path / "table.csv", table, delimiter=",")
    command = ["embed", str(tmp_path / "table.csv"), "-o", str(tmp_path / "out.npy"), "--metric", metric]
    assert main([*command, "--alpha", "0.5"]) == 0
    expected = DiffusionMap(15, metric=metric, alpha=0.5).fit_transform(table)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-6)
    assert main([*command, "--standardise"]) == (metric == "precomputed")
    assert ("--standardise would change the distances" in capsys.readouterr().err) == (metric == "precomputed")


THREAD_CONTROL_SCRIPT = """
from sklearn import datasets, neighbors
from sklearn.utils import parallel
import threadpoolctl, torchhk
images, digits = datasets.load_digits(return_X_y=True)
torchhk.DiffusionMap().fit(images[:100])
neighbors.KNeighborsClassifier(algorithm="brute").fit(images, digits).predict(images)

# Not every build of OpenBLAS prints the warning, so its cause is checked too.
with parallel._get_threadpool_controller().limit(limits="sequential_blas_under_openmp"):
    pools = threadpoolctl.threadpool_info()
assert all(pool["num_threads"] == 1 for pool in pools if pool.get("threading_layer") == "pthreads"), pools
"""


@pytest.mark.slow
def test_scikit_learn_prints_no_openblas_warning_afterwards():
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    command = [sys.executable, "-c", THREAD_CONTROL_SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "OpenBLAS" not in result.stdout + result.stderr
