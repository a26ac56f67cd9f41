"""Bags of features, the shape index, and the scores of retrieval."""

import math
import pickle
import tarfile
from functools import cache

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere, make_generator, make_rotation
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import torchhk as hk
from torchhk import BagOfFeatures, Manifold, ShapeIndex, shapes
from torchhk.signatures.bag import ShapeDescriptors

SEMI_AXES = {"ball": [1, 1, 1], "cigar": [4, 1, 1], "disc": [3, 3, 0.7]}


def make_ellipsoids(device):
    """Return (points, faces) pairs and labels: four perturbed ellipsoids of each class, at very different sizes."""
    points, faces = shapes.icosphere(2)
    perturbations = 1 + 0.05 * torch.randn(4, 3, generator=make_generator())
    pairs = [
        ((points * torch.tensor(semi_axes) * perturbation * (1 + 9 * index)).to(device), faces)
        for semi_axes in SEMI_AXES.values()
        for index, perturbation in enumerate(perturbations)
    ]
    return pairs, [label for label in SEMI_AXES for _ in perturbations]


@cache
def get_ellipsoid_manifolds(device):
    """Return the ellipsoids as manifolds and their labels. Tests share the refinements and eigenpairs of these."""
    pairs, labels = make_ellipsoids(device)
    return [Manifold(*pair) for pair in pairs], labels


def make_described_shapes(descriptors):
    """Return a collection of one shape that has these [N, T] descriptors, with equal weights."""
    return [ShapeDescriptors(descriptors, torch.ones(len(descriptors)) / len(descriptors))]


def test_bags_retrieve_their_own_class(device):
    manifolds, labels = get_ellipsoid_manifolds(device)
    features = BagOfFeatures().fit_transform(manifolds)
    assert features.shape == (12, 64)
    assert features.device.type == device.type
    torch.testing.assert_close(features.sum(1), torch.ones(12).to(features))
    assert hk.mean_average_precision(features, labels) == 1
    size_dependent_features = BagOfFeatures.report().fit_transform(manifolds)
    assert hk.mean_average_precision(size_dependent_features, labels) < 0.7


def test_the_report_settings_follow_its_equations_7_to_9():
    manifold = Manifold(*make_bumpy_sphere(2)).refined(22)
    bag = BagOfFeatures.report(words=5)
    features = bag.fit_transform([manifold])[0]
    descriptors = torch.nn.functional.normalize(manifold.hks([0.1 * 1.32**i for i in range(6)]), dim=1)
    sigma = 2 * torch.pdist(bag.vocabulary_).median()
    theta = torch.exp(-torch.cdist(descriptors, bag.vocabulary_).square() / (2 * sigma**2))
    torch.testing.assert_close(features, manifold.mass @ (theta / theta.sum(1, keepdim=True)))


def test_words_depend_on_random_state_and_global_generators_are_unchanged():
    def get_global_states():
        return pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002

    collection = make_described_shapes(torch.randn(300, 8, generator=make_generator()))
    initial_states = get_global_states()
    first, repeated, other = (BagOfFeatures(8, random_state=seed).fit(collection).vocabulary_ for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert get_global_states() == initial_states


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_words_are_the_cluster_means_at_any_scale(scale):
    means = torch.eye(8).double()[:4]
    offset = torch.eye(8).double()[7] / 100
    descriptors = 5 + scale * torch.cat([means + offset, means - offset])
    words = (BagOfFeatures(4).fit(make_described_shapes(descriptors)).vocabulary_ - 5) / scale
    torch.testing.assert_close(words[words.argmax(1).argsort()], means, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("distinct_count", [1, 3])
@pytest.mark.parametrize("noise_level", [0, 1e-13])
def test_fewer_distinct_descriptors_than_words(distinct_count, noise_level):
    centres = torch.randn(distinct_count, 8, generator=make_generator()).double()
    noise = torch.randn(50 * distinct_count, 8, generator=make_generator()).double()
    collection = make_described_shapes(centres.repeat(50, 1) + noise_level * noise)
    bag = BagOfFeatures(16).fit(collection)
    distances = (bag.vocabulary_[:, None] - centres).norm(dim=2)
    assert len(distances) == 16
    assert distances.amin(0).max() < 1e-9  # every centre is a word
    assert distances.amin(1).max() < 1e-9  # every word is a centre
    torch.testing.assert_close(bag.transform(collection).sum(), torch.tensor(1.0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("subdivisions", [0, 2])
def test_the_bag_of_a_single_sphere_sums_to_one(subdivisions):
    features = BagOfFeatures().fit_transform([shapes.icosphere(subdivisions)])
    assert features.shape == (1, 64)
    assert float(features.sum()) == pytest.approx(1)


def test_the_bag_works_in_a_scikit_learn_grid_search():
    manifolds, labels = get_ellipsoid_manifolds(torch.device("cpu"))
    pipeline = make_pipeline(BagOfFeatures(), KNeighborsClassifier(1, p=1))
    search = GridSearchCV(pipeline, {"bagoffeatures__words": [4, 8]}, cv=2, error_score="raise")
    assert search.fit(manifolds[::2], labels[::2]).best_score_ == 1


def test_precision_and_recall_match_a_worked_example():
    features = [[0.0], [1.0], [2.5], [10.0], [50.0]]
    labels = ["a", "b", "a", "b", "singleton"]
    assert hk.mean_average_precision(features, labels) == pytest.approx((1 / 2 + 1 / 3 + 1 / 2 + 1 / 2) / 4)
    curves = hk.precision_recall(features, labels)
    assert curves.recall.tolist() == [0, 0.75, 1, 1]
    assert curves.precision.tolist() == pytest.approx([0, 0.375, 1 / 3, 0.25])


@pytest.mark.parametrize("p", [2, 2.000001], ids=["SVD", "Gram matrix"])
def test_mds_recovers_a_plane(p):
    plane = torch.randn(30, 2, generator=make_generator()).double()
    coordinates = hk.mds(shapes.embed(plane, 9), p=p)
    torch.testing.assert_close(torch.pdist(coordinates), torch.pdist(plane), atol=1e-4, rtol=0)


def test_a_loaded_index_equals_the_saved_one(tmp_path, device):
    pairs, labels = make_ellipsoids(device)
    index = ShapeIndex.build(pairs[1:], labels=np.array(labels[1:]), names=[f"é{i}" for i in range(11)])
    index.save(tmp_path / "index.npz")
    loaded = ShapeIndex.load(tmp_path / "index.npz")
    assert loaded.query(pairs[0], 20) == index.query(pairs[0], 20)
    assert loaded.classify(pairs[0], k=3) == "ball"
    assert loaded.query(pairs[5])[0] == (4, "é4", "cigar", pytest.approx(0, abs=1e-5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: BagOfFeatures().transform([m]), "not fitted"),
        (lambda m: BagOfFeatures().fit([]), "no shapes"),
        (lambda m: BagOfFeatures().set_params(size=3), "Invalid parameter 'size'"),
        (lambda m: ShapeIndex.build([m], labels=[1, 2]), "labels must have one entry for each of 1"),
        (lambda m: ShapeIndex.build([m], names=[]), "names must have one entry for each of 1"),
        (lambda m: ShapeIndex.build([m], labels=[0.5]), "strings or integers, got 0.5"),
        (lambda m: ShapeIndex.build([m]).classify(m), "no labels"),
        (lambda m: hk.mean_average_precision(m.points, range(len(m))), "no two shapes share"),
        (lambda m: hk.precision_recall(m.points, [1]), "one entry for each of 42"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(Manifold(*shapes.icosphere(1)))


@pytest.mark.slow
def test_shrec11_retrieval_is_accurate_and_invariant(data, tmp_path):
    with tarfile.open(data / "shrec11.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    paths = sorted(tmp_path.glob("*/*/*.obj"))
    pairs = [hk.read(path) for path in paths]
    labels = [path.parent.name for path in paths]
    bag = BagOfFeatures()
    features = bag.fit_transform(pairs)
    assert hk.mean_average_precision(features, labels) >= 0.99
    transformed = [(points @ make_rotation(i) * math.exp(i % 7 - 3), faces) for i, (points, faces) in enumerate(pairs)]
    torch.testing.assert_close(bag.transform(transformed[::10]), features[::10], atol=1e-5, rtol=0)
