"""The scikit-learn transformer `DiffusionMap`, and the command `torchhk embed`."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy
import torch
from helpers import make_generator
from matplotlib.image import imread
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchhk import DiffusionMap, Manifold, shapes
from torchhk.cli import main

IMAGES, DIGITS = datasets.load_digits(return_X_y=True)


@parametrize_with_checks([DiffusionMap(), DiffusionMap(metric="precomputed")])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_digits_are_classified_from_fitted_and_from_interpolated_coordinates():
    fitted_accuracy = cross_val_score(KNeighborsClassifier(5), DiffusionMap(15).fit_transform(IMAGES), DIGITS).mean()
    pipeline = make_pipeline(DiffusionMap(15), KNeighborsClassifier(5))
    interpolated_accuracy = cross_val_score(pipeline, IMAGES, DIGITS).mean()
    assert fitted_accuracy > 0.97
    assert interpolated_accuracy > fitted_accuracy - 0.02


def test_coordinates_are_the_damped_eigenvectors_of_the_manifold(device):
    points = shapes.tree(700)[0].to(device)
    eigenvalues, eigenvectors = Manifold(points).spectrum(4)
    fitted = DiffusionMap(3, time=1e3).fit(points)
    expected = (eigenvectors * (-1e3 * eigenvalues).exp())[:, 1:]
    torch.testing.assert_close(fitted.eigenvalues_, eigenvalues[1:], rtol=1e-4, atol=0)
    torch.testing.assert_close(fitted.embedding_.abs(), expected.abs(), atol=1e-3, rtol=0)
    torch.testing.assert_close(fitted.transform(points), fitted.embedding_)
    unpickled = pickle.loads(pickle.dumps(fitted))
    torch.testing.assert_close(unpickled.transform(points[:9] + 1), fitted.transform(points[:9] + 1))


CONVERTERS = {
    "CSR array": scipy.sparse.csr_array,
    "CSC matrix": scipy.sparse.csc_matrix,
    "sparse tensor": lambda array: torch.as_tensor(array).to_sparse(),
    "uint8": lambda array: array.astype(np.uint8),
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_every_format_of_wide_data_gives_the_same_embedding(name):
    convert = CONVERTERS[name]
    table = np.hstack([IMAGES[:700], IMAGES[:700] // 2, np.zeros((700, 80))])
    training_rows, new_rows = np.split(table, [600])
    expected = DiffusionMap(4).fit(training_rows)
    actual = DiffusionMap(4).fit(convert(training_rows))
    np.testing.assert_allclose(actual.eigenvalues_, expected.eigenvalues_, rtol=0.02)
    np.testing.assert_allclose(actual.transform(convert(new_rows)), expected.transform(new_rows), atol=0.1)


@pytest.mark.parametrize("component_count", [2, 8])
def test_separate_clusters_stay_apart_at_a_finite_distance(component_count, device):
    offsets = torch.tensor([0, 1, 2.5, 6, 30]) * 1e3
    clusters = torch.randn(5, 100, 20, generator=make_generator(), dtype=torch.float64) + offsets[:, None, None]
    fitted = DiffusionMap(component_count).fit(clusters.flatten(0, 1).to(device))
    coordinates = fitted.embedding_
    mass = fitted.manifold_.mass
    covariance = coordinates.T @ (mass[:, None] * coordinates)
    torch.testing.assert_close(covariance, torch.eye(component_count).to(covariance), atol=1e-4, rtol=0)
    assert (mass @ coordinates).abs().max() < 1e-4
    assert (fitted.eigenvalues_ > 0).all()
    assert torch.pdist(coordinates.view(5, 100, -1).mean(1)).min() > 0.05
    mean_pseudotimes = fitted.pseudotime(0).view(5, 100).mean(1).cpu()
    torch.testing.assert_close(mean_pseudotimes, offsets.double() / 3e4, atol=1e-3, rtol=0)


def test_small_clusters_do_not_occupy_the_coordinates():
    points, depths = shapes.tree(1000)
    centres = points[::50, None] + 6 * torch.randn(20, 1, 60, generator=make_generator())
    small_clusters = centres + 1e-3 * torch.randn(20, 12, 60, generator=make_generator(1))
    fitted = DiffusionMap(3).fit(torch.cat([points, small_clusters.flatten(0, 1)]))
    # A coordinate that only separated clusters would be constant on the tree, and lower the rank.
    assert torch.linalg.lstsq(fitted.embedding_[:1000], (depths - depths.mean())[:, None], driver="gelsd").rank == 3


@pytest.mark.parametrize("seed", range(3))
def test_pseudotime_follows_a_noisy_tree(seed):
    points, depths = shapes.tree(noise=2 + seed, seed=seed)
    fitted = DiffusionMap().fit(points.numpy())
    pseudotime = fitted.pseudotime(0)
    assert scipy.stats.spearmanr(pseudotime, depths.numpy()).statistic > 0.98
    assert pseudotime[0] == 0
    assert pseudotime.max() == 1
    assert fitted.pseudotime([0, 1499])[1499] == 0


def test_the_gradient_in_a_tensor_matches_finite_differences(device):
    offsets = torch.tensor([0, 20])[:, None, None]
    clusters = torch.randn(2, 60, 6, generator=make_generator(), dtype=torch.float64) + offsets
    points = clusters.flatten(0, 1).to(device)
    direction = torch.randn(120, 6, generator=make_generator(1), dtype=torch.float64).to(device)

    def compute_loss(points):
        fitted = DiffusionMap(3, time=1).fit(points)
        return fitted.eigenvalues_.log().sum() + fitted.transform(points[:5] + 0.3).square().sum()

    variable = points.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_loss(variable), variable)
    difference = compute_loss(points + 1e-6 * direction) - compute_loss(points - 1e-6 * direction)
    assert float((gradient * direction).sum()) == pytest.approx(float(difference) / 2e-6, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DiffusionMap(5).fit(np.eye(5).repeat(3, 0)), "less than the 5 distinct points"),
        (lambda: DiffusionMap(0).fit(IMAGES), "n_components must be"),
        (lambda: DiffusionMap(n_neighbors=1).fit(IMAGES), "n_neighbors must be"),
        (lambda: DiffusionMap(time=-1).fit(IMAGES), "time must be"),
        (lambda: DiffusionMap().fit(torch.full((9, 3), torch.nan)), "X must be finite"),
        (lambda: DiffusionMap().fit(torch.full((9, 3), torch.nan).to_sparse()), "X must be finite"),
        (lambda: DiffusionMap().fit(torch.eye(9).to_sparse().requires_grad_()), "no gradient in a sparse"),
        (lambda: DiffusionMap().fit(torch.eye(9)).transform(torch.eye(8)), "expecting 9 features"),
        (lambda: DiffusionMap().fit(IMAGES[:50]).pseudotime(50), "root must be indices from 0 to 49"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


PIXEL_NAMES = [f"p{i}" for i in range(64)]

# The header, if any, and a function from the index and the pixels of an image to the cells of its row.
TABLE_LAYOUTS = {
    "features only": (None, lambda i, pixels: pixels),
    "with an id and a numeric class": (["id", *PIXEL_NAMES, "target"], lambda i, pixels: [7 * i, *pixels, DIGITS[i]]),
    "from pandas": (["", *range(64), "kind"], lambda i, pixels: [i, *pixels, f"$digit {DIGITS[i]}$"]),
    "from pandas, without the index": ([*range(64)], lambda i, pixels: pixels),
    "with row numbers": (None, lambda i, pixels: [i + 1, *pixels]),
}


@pytest.mark.usefixtures("temporary_working_directory")
@pytest.mark.parametrize("name", TABLE_LAYOUTS)
def test_the_command_finds_the_feature_columns_of_a_table(name):
    header, make_row = TABLE_LAYOUTS[name]
    rows = [make_row(i, pixels) for i, pixels in enumerate(IMAGES[:200].astype(int).tolist())]
    if header:
        rows.insert(0, header)
    Path("table.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    assert main(["embed", "table.csv", "-o", "out.csv", "--components", "3"]) == 0
    coordinates = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(coordinates, DiffusionMap(3).fit_transform(IMAGES[:200]), atol=1e-6)


@pytest.mark.usefixtures("temporary_working_directory")
def test_the_command_embeds_images_and_plots_them(device):
    np.save("images.npy", IMAGES[:300].reshape(-1, 8, 8))
    assert main(f"embed images.npy -o out.npz --root 3 --plot out.png --device {device}".split()) == 0
    fitted = DiffusionMap(15).fit(torch.as_tensor(IMAGES[:300], device=device))
    with np.load("out.npz") as stored:
        np.testing.assert_allclose(stored["embedding"], fitted.embedding_.cpu())
        np.testing.assert_allclose(stored["pseudotime"], fitted.pseudotime(3).cpu())
    assert imread("out.png").std() > 0.05


@pytest.mark.usefixtures("temporary_working_directory")
def test_the_command_standardises_and_excludes_the_labels():
    features, labels = datasets.load_wine(return_X_y=True)
    np.save("wine.npy", np.column_stack([features, np.ones(178), labels]))
    flags = "--labels 14 --standardise --components 2 --plot out.png"
    assert main(["embed", "wine.npy", "-o", "out.npy", *flags.split()]) == 0
    expected = DiffusionMap().fit_transform(scipy.stats.zscore(features))
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-6)


@pytest.mark.usefixtures("temporary_working_directory")
@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b\n1,2\n3,nan\n5,1", "line 3"), ("a,b\n1,2\n3,x\n5,1", "line 3"), ("id,label\n5,2\n3,1\n9,1", "no column of")],
)
def test_the_command_reports_an_invalid_row_and_writes_nothing(text, message, capsys):
    Path("table.csv").write_text(text)
    assert main(["embed", "table.csv", "-o", "out.csv"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out.csv").exists()
