"""Diffusion maps follow curves, loops and trees through gaps, replicates and outliers."""

import numpy as np
import pytest
import scipy
import torch

from torchhk import DiffusionMap, Manifold, shapes

AMBIENT_DIM = 12
MIN_RANK_CORRELATION = 0.98


def compute_rank_correlation(first, second):
    return scipy.stats.spearmanr(first, second).statistic


def compute_circular_rank_correlation(first_angles, second_angles):
    """Return the mean resultant length of the differences of the circular ranks, in the better orientation."""
    first, second = (scipy.stats.rankdata(angles) / len(angles) for angles in (first_angles, second_angles))
    return max(abs(np.exp(2j * np.pi * (first + sign * second)).mean()) for sign in (1, -1))


def pad_columns(*columns):
    return np.pad(np.column_stack(columns), ((0, 0), (0, AMBIENT_DIM - len(columns))))


def make_helix(parameters):
    return pad_columns(np.cos(4 * parameters), np.sin(4 * parameters), parameters)


def make_circle(parameters):
    return pad_columns(np.cos(2 * np.pi * parameters), np.sin(2 * np.pi * parameters))


def sample_shape(kind, generator, gap_count, row_count=400):
    """Return random rows of a shape with gaps, and their positions along it. The first row is the root."""
    parameters = np.sort(generator.random(row_count))
    gap_width = 0.012 if kind == "tree" else 0.05
    gap_centres = generator.uniform(0.1, 0.9, gap_count)
    parameters = parameters[(abs(parameters[:, None] - gap_centres) > gap_width / 2).all(1)]
    if kind != "tree":
        return (make_helix if kind == "curve" else make_circle)(parameters), parameters
    points, depths = shapes.tree(10 * row_count, AMBIENT_DIM, 0, int(generator.integers(1000)))
    indices = (parameters * len(points)).astype(int)
    return points.numpy()[indices] / 300, depths.numpy()[indices]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
@pytest.mark.parametrize("kind", ["curve", "loop", "tree"])
def test_the_order_of_a_shape_is_recovered(kind, seed):
    generator = np.random.default_rng(seed)
    rows, positions = sample_shape(kind, generator, gap_count=1 + seed % 3)
    rows += generator.choice([0, 0.002, 0.005]) * generator.normal(size=rows.shape)
    outliers = generator.normal(size=(4, AMBIENT_DIM)) * 10 ** generator.uniform(0, 4, (4, 1))
    copy_counts = [1, 4, 12, generator.integers(1, 20, len(rows)), 2, 8][seed % 6]
    rows, positions = (np.repeat(array, copy_counts, 0) for array in (rows, positions))
    rows += 10 ** generator.uniform(-7, -3) * generator.normal(size=rows.shape)

    fitted = DiffusionMap().fit(np.vstack([rows, outliers]))
    first, second = fitted.embedding_[: len(rows)].T
    if kind == "loop":
        assert compute_circular_rank_correlation(np.arctan2(second, first), positions) >= MIN_RANK_CORRELATION
    else:
        assert compute_rank_correlation(fitted.pseudotime(0)[: len(rows)], positions) >= MIN_RANK_CORRELATION
    if kind == "curve":
        assert abs(compute_rank_correlation(first, positions)) >= MIN_RANK_CORRELATION


@pytest.mark.parametrize("gap", [10, 100])
def test_a_gap_conducts_as_the_missing_curve_would(gap, device):
    positions = torch.arange(600.0, dtype=torch.float64) + gap * (torch.arange(600) >= 350)
    fitted = DiffusionMap().fit(positions[:, None].expand(-1, 4).to(device) / 2)
    assert float(fitted.eigenvalues_[0]) == pytest.approx((np.pi / (600 + gap)) ** 2, rel=0.12)
    assert abs(compute_rank_correlation(fitted.embedding_[:, 0].cpu(), positions)) > 0.9999
    torch.testing.assert_close(fitted.pseudotime(0).cpu(), positions / positions[-1], atol=0.02, rtol=0)


@pytest.mark.parametrize("gaps", [{100: 14}, {100: 40, 350: 45}], ids=["by chance", "two that tie"])
def test_a_loop_with_gaps_stays_closed(gaps):
    missing_indices = np.concatenate([np.arange(start, start + width) for start, width in gaps.items()])
    parameters = np.delete(np.arange(600), missing_indices) / 600
    expected = 2 * np.minimum(parameters, 1 - parameters)
    np.testing.assert_allclose(DiffusionMap().fit(make_circle(parameters)).pseudotime(0), expected, atol=0.02)


def test_ends_that_lie_side_by_side_are_not_linked():
    """The curve is a U of unit spacing, whose ends are as near as those of a gap that is closed."""
    positions = np.arange(-200.0, 201)
    angles = np.clip(positions / 6, -np.pi / 2, np.pi / 2)
    rows = pad_columns(6 * np.sin(angles), abs(positions - 6 * angles) - 6 * np.cos(angles))
    np.testing.assert_allclose(DiffusionMap().fit(rows).pseudotime(0), np.linspace(0, 1, 401), atol=0.02)


@pytest.fixture(scope="module")
def noisy_curve():
    generator = np.random.default_rng(0)
    rows = make_helix(np.sort(generator.random(300))) + 0.02 * generator.normal(size=(300, AMBIENT_DIM))
    return rows, DiffusionMap().fit(rows)


@pytest.mark.parametrize("copy_counts", [2, 4, 12, 1 + 200 * (np.arange(300) == 150)], ids=["2", "4", "12", "one row"])
def test_replicates_change_no_result(copy_counts, noisy_curve):
    rows, expected = noisy_curve
    table = np.repeat(rows, copy_counts, 0)
    actual = DiffusionMap().fit(table + 1e-5 * np.random.default_rng(1).normal(size=table.shape))
    np.testing.assert_allclose(actual.eigenvalues_, expected.eigenvalues_, rtol=0.01)
    np.testing.assert_allclose(actual.embedding_, np.repeat(expected.embedding_, copy_counts, 0), atol=0.01)


@pytest.mark.parametrize(
    "make_outliers",
    [
        lambda generator: 30 * np.eye(AMBIENT_DIM)[[5]],
        lambda generator: 1e6 * generator.normal(size=(20, AMBIENT_DIM)),
        lambda generator: 100 + 0.02 * generator.normal(size=(3, AMBIENT_DIM)),
    ],
    ids=["one", "scattered", "a group"],
)
def test_outliers_change_no_result_of_the_other_rows(make_outliers, noisy_curve):
    rows, expected = noisy_curve
    actual = DiffusionMap().fit(np.vstack([rows, make_outliers(np.random.default_rng(1))]))
    assert actual.eigenvalues_[0] == pytest.approx(expected.eigenvalues_[0], rel=0.25)
    assert abs(np.corrcoef(actual.embedding_[:300, 0], expected.embedding_[:, 0])[0, 1]) > 0.99
    np.testing.assert_allclose(actual.pseudotime(0)[:300], expected.pseudotime(0), atol=1e-6)
    assert (actual.pseudotime(0)[300:] == 1).all()


@pytest.mark.parametrize("name", ["a dense cluster", "segments of a curve"])
def test_clusters_are_no_replicates(name):
    generator = np.random.default_rng(0)
    if name == "a dense cluster":
        rows = np.vstack([generator.normal(size=(300, 30)), 5 + 0.3 * generator.normal(size=(40, 30))])
    else:
        rows = make_helix((np.arange(600) + 15 * (np.arange(600) // 30)) / 900)
    assert len(np.unique(DiffusionMap().fit_transform(rows), axis=0)) == len(rows)


def test_replicates_are_resolved_without_repair_or_for_more_coordinates_than_groups():
    generator = np.random.default_rng(0)
    rows = np.repeat(generator.normal(size=(12, AMBIENT_DIM)), 12, 0) + 1e-3 * generator.normal(size=(144, AMBIENT_DIM))
    settings = DiffusionMap().fit(rows).manifold_.settings
    assert Manifold(rows, settings=settings).rank == 12
    assert Manifold(rows, settings=settings, repair=False).rank == 144
    assert np.linalg.matrix_rank(DiffusionMap(15).fit_transform(rows)) == 15
    distances = scipy.spatial.distance.cdist(rows, rows)
    assert np.linalg.matrix_rank(DiffusionMap(15, metric="precomputed").fit_transform(distances)) == 15
