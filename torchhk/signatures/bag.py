"""Bags of features, after Shape Google: a shape is described by a soft histogram of its heat kernel signatures.

The bins are the *words* of a vocabulary, which k-means learns from the descriptors of a collection of shapes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import scipy
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from .._heat.adaptive_refinement import HISTOGRAM_PAIRS
from .._util.checks import check_choice, check_count, check_positive, check_times, reject_time_count
from .._util.memory import check_memory
from .._util.progress import track_progress, track_subtask
from .._util.tensors import draw_fixed_random, to_numpy
from .._util.torch_context import ignore_warnings
from ..batch import Batch, ShapeLike, as_manifold, list_shapes
from ..manifold import Manifold
from .descriptors import compute_soft_assignment

DEFAULT_TIMES = tuple(0.008 * 2 ** (i / 2) for i in range(8))  # chosen on SHREC'11, for shapes of unit area
MAX_BATCH_POINTS = 2**15  # in the shapes that are described together, which bounds the memory
KMEANS_SAMPLE_COUNT = 20_000  # descriptors that the vocabulary is fitted to, divided equally among the shapes
KMEANS_ITERATION_COUNT = 30
MIN_WORD_DISTANCE = 1e-6  # keeps `sigma_` positive when most words coincide
# The HKS is clamped from below, so that it has a logarithm and a direction where it is zero.
MIN_RELATIVE_HKS = 1e-12  # as a fraction of its maximum
MIN_ABSOLUTE_HKS = 1e-30  # in case that maximum is zero too


class ShapeDescriptors(NamedTuple):
    """The result of `BagOfFeatures.describe`.

    Attributes:
        descriptors: [n, T] the descriptor of each point.
        weights: [n] the area that each point represents.
    """

    descriptors: Tensor
    weights: Tensor


type SampleLike = ShapeLike | ShapeDescriptors
type SamplesLike = Iterable[SampleLike] | SampleLike | Batch


def list_samples(shapes: SamplesLike, name: str) -> list[SampleLike]:
    """Return `list_shapes` of the argument `name`, whose shapes may also be results of `BagOfFeatures.describe`."""
    return [shapes] if isinstance(shapes, ShapeDescriptors) else list_shapes(shapes, name)


class BagOfFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that reduces each shape to a histogram of its descriptors over learned words.

    The feature of the word w_j is f_j = ∫ θ_j(x) dx. The weights θ_j(x) ∝ exp(-|p(x) - w_j|² / 2σ²) of the descriptor
    p(x) sum to 1 over the words. Shapes are compared by the L1 distance of their features.

    The samples `X` are shapes: `Manifold`s, (points, faces) pairs or clouds. The results are tensors, unless
    `set_output` requests a data frame.

    Args:
        words: the size of the vocabulary.
        times: the [T] times of the HKS, by default eight from 0.008 to 0.09.
        relative: whether to scale each shape to unit area first, so that the features do not depend on its size.
        descriptor: "log" for the logarithm of the HKS, or "unit" for the HKS normalised to unit length.
        sigma: σ, in units of the median distance between words.
        random_state: the seed of k-means: an integer, a `numpy.random.RandomState`, or None for NumPy's global one.
        method: "auto" describes the surface, and "laplacian" only the given vertices.

    Attributes:
        vocabulary_: [words, T] the words, in float64 on the CPU.
        sigma_: σ, in the units of the descriptors.

    Example:
        >>> from torchhk import shapes
        >>> bag = BagOfFeatures(words=8, method="laplacian")
        >>> features = bag.fit_transform([shapes.icosphere(2), shapes.cube(6)])
        >>> tuple(features.shape), features.sum(1).round(decimals=6).tolist()
        ((2, 8), [1.0, 1.0])
    """

    vocabulary_: Tensor
    sigma_: float

    def __init__(
        self,
        words: int = 64,
        *,
        times: Sequence[float] | None = None,
        relative: bool = True,
        descriptor: Literal["log", "unit"] = "log",
        sigma: float = 0.2,
        random_state: int | np.random.RandomState | None = 0,
        method: Literal["auto", "laplacian"] = "auto",
    ) -> None:
        self.words = words
        self.times = times
        self.relative = relative
        self.descriptor = descriptor
        self.sigma = sigma
        self.random_state = random_state
        self.method = method

    @classmethod
    def report(cls, words: int = 48, count: int = 6) -> Self:
        """Return a transformer with the settings of the study that docs/mathematics.md calls the report.

        Descriptors have unit length, and `sigma` is 2. The features depend on the size of a shape and retrieve far
        worse than the defaults, so they are only for comparison.

        Args:
            words: the size of the vocabulary.
            count: the number of times 0.1 · 1.32^i, which are in the units of the shapes.

        Returns:
            An unfitted transformer.

        Example:
            >>> [round(time, 3) for time in BagOfFeatures.report(count=3).times]
            [0.1, 0.132, 0.174]
        """
        return cls(words, times=[0.1 * 1.32**i for i in range(count)], relative=False, descriptor="unit", sigma=2.0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.transformer_tags.preserves_dtype = []
        return tags

    @property
    def _n_features_out(self) -> int:
        """The number of features, which `ClassNamePrefixFeaturesOutMixin` reads."""
        return len(self.vocabulary_)

    def describe(self, shape: SampleLike) -> ShapeDescriptors:
        """Compute the descriptor and the area of each point of a shape.

        `fit` and `transform` accept the result in place of the shape, so that it is computed only once.

        Args:
            shape: a `Manifold`, a (points, faces) pair or [N, D] points.

        Returns:
            [n, T] `descriptors` and [n] `weights`. With `method="auto"` a coarse mesh is also described inside its
            faces, at additional points that follow the N given ones.

        Example:
            >>> from torchhk import shapes
            >>> descriptors, weights = BagOfFeatures(method="laplacian").describe(shapes.icosphere(1))
            >>> tuple(descriptors.shape), round(float(weights.sum()), 6)
            ((42, 8), 1.0)
        """
        return shape if isinstance(shape, ShapeDescriptors) else self._describe_batch([as_manifold(shape)])[0]

    def _describe_batch(self, manifolds: list[Manifold]) -> list[ShapeDescriptors]:
        """Return `describe` of each of `manifolds`, which share a device and a dtype, from one batched solve."""
        check_choice("descriptor", self.descriptor, "log", "unit")
        check_choice("method", self.method, "auto", "laplacian")
        reject_time_count(self.times, "times=numpy.geomspace(0.008, 0.09, {})")
        batch = Batch(manifolds)
        times = check_times(DEFAULT_TIMES if self.times is None else self.times).to(batch.device)
        if self.relative:
            times = times * batch.time_units[:, None]
        if self.method == "auto":
            batch = Batch([manifold.refined(HISTOGRAM_PAIRS) for manifold in manifolds])
        signatures = batch.hks(times, method=self.method).split(batch.sizes)
        return list(map(self._convert_signature, signatures, batch.mass.split(batch.sizes)))

    def _convert_signature(self, signature: Tensor, mass: Tensor) -> ShapeDescriptors:
        """Return the descriptors and the weights of one shape, from its [n, T] HKS and its [n] `mass`."""
        if self.relative:
            signature = signature * mass.sum()
            mass = mass / mass.sum()
        signature = signature.clamp(min=MIN_RELATIVE_HKS * signature.detach().max() + MIN_ABSOLUTE_HKS)
        descriptors = signature.log() if self.descriptor == "log" else signature / signature.norm(dim=1, keepdim=True)
        return ShapeDescriptors(descriptors, mass)

    def fit(self, X: SamplesLike, y: object = None) -> Self:
        """Learn `vocabulary_` and `sigma_` by k-means, from descriptors sampled uniformly over each shape's area.

        Args:
            X: the shapes, or the results of `describe` for them.
            y: ignored.

        Returns:
            This transformer.
        """
        word_count = check_count("words", self.words, 2)
        # The distances of all pairs of words in float64, and a sorted copy for their median.
        check_memory("the vocabulary", 8 * word_count**2, torch.device("cpu"), "lower words")
        check_positive("sigma", self.sigma)
        seed = _draw_seed(self.random_state)
        samples = _sample_descriptors(self._describe_all(X))
        self.vocabulary_ = _fit_vocabulary(samples, word_count, seed)
        median_distance = float(torch.pdist(self.vocabulary_).median())
        self.sigma_ = self.sigma * max(median_distance, MIN_WORD_DISTANCE)
        return self

    def transform(self, X: SamplesLike) -> Tensor:
        """Compute the area of each shape that is assigned to each word.

        Args:
            X: M shapes, or the results of `describe` for them.

        Returns:
            [M, words] features, on the device and in the dtype of the shapes. With `relative`, each row sums to 1.

        Raises:
            sklearn.exceptions.NotFittedError: if `fit` has not been called.
        """
        check_is_fitted(self)
        return torch.stack([self._compute_histogram(shape) for shape in self._describe_all(X)])

    def fit_transform(self, X: SamplesLike, y: object = None) -> Tensor:
        """Call `fit` and `transform`, and describe each shape only once.

        Args:
            X: M shapes, or the results of `describe` for them.
            y: ignored.

        Returns:
            [M, words] features.
        """
        described_shapes = self._describe_all(X)
        return self.fit(described_shapes).transform(described_shapes)

    def _describe_all(self, X: SamplesLike) -> list[ShapeDescriptors]:
        shapes = list_samples(X, "X")
        if not shapes:
            raise ValueError("X holds no shapes: pass at least one")
        described_shapes: list[ShapeDescriptors] = []
        with track_progress("describing shapes", None):
            for batch in _iterate_batches(shapes):
                with track_subtask(len(batch) / len(shapes)):
                    described_shapes += batch if isinstance(batch[0], ShapeDescriptors) else self._describe_batch(batch)
        return described_shapes

    def _compute_histogram(self, shape: ShapeDescriptors) -> Tensor:
        """Return the [words] features of one shape, accumulated in float64."""
        words = self.vocabulary_.to(shape.weights.device)
        assignment = compute_soft_assignment(shape.descriptors.double(), words, self.sigma_)
        return (shape.weights.double() @ assignment).to(shape.weights)


def _iterate_batches(shapes: list[SampleLike]) -> Iterator[list[Any]]:
    """Yield `shapes` in order: each `ShapeDescriptors` alone, and the others as manifolds that can form a `Batch`."""
    batch: list[Any] = []
    batch_key = None
    point_count = 0
    for shape in shapes:
        item = shape if isinstance(shape, ShapeDescriptors) else as_manifold(shape)
        key = (item.device, item.dtype) if isinstance(item, Manifold) else None
        point_count += len(item)
        if batch and (key is None or key != batch_key or point_count > MAX_BATCH_POINTS):
            yield batch
            batch, point_count = [], len(item)
        batch.append(item)
        batch_key = key
    yield batch


def _draw_seed(random_state: object) -> int:
    """Return an integer `random_state` itself, and otherwise draw a seed from it by scikit-learn's convention."""
    if isinstance(random_state, Integral):
        return check_count("random_state", random_state, 0)
    if not (random_state is None or isinstance(random_state, np.random.RandomState)):
        raise ValueError(f"random_state must be an integer, a numpy.random.RandomState or None, got {random_state!r}")
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))


def _sample_descriptors(shapes: list[ShapeDescriptors]) -> Tensor:
    """Return [S, T] float64 descriptors on the CPU: equally many of each shape, by stratified sampling of its area."""
    count = math.ceil(KMEANS_SAMPLE_COUNT / len(shapes))
    jitter = to_numpy(draw_fixed_random(count, device=torch.device("cpu")))
    quantiles = (np.arange(count) + jitter) / count
    samples = []
    for descriptors, weights in shapes:
        cumulative_area = to_numpy(weights.double()).cumsum()
        indices = cumulative_area.searchsorted(quantiles * cumulative_area[-1])
        samples.append(to_numpy(descriptors.double())[indices])
    return torch.from_numpy(np.concatenate(samples))


def _fit_vocabulary(samples: Tensor, word_count: int, seed: int) -> Tensor:
    """Cluster [S, T] `samples` into [word_count, T] words by SciPy's k-means++.

    Words repeat if there are fewer than `word_count` distinct samples.
    """
    # SciPy expands |p - q|² into products, which loses small differences far from the origin.
    centre = samples.mean(0)
    centred = (samples - centre).numpy()
    # Its initialisation divides by zero once every distinct sample is a word.
    cluster_count = min(word_count, len(np.unique(centred, axis=0)))
    with ignore_warnings("One of the clusters is empty"):  # such a word keeps its position
        centroids, _ = scipy.cluster.vq.kmeans2(
            centred, cluster_count, iter=KMEANS_ITERATION_COUNT, minit="++", rng=np.random.default_rng(seed)
        )
    return torch.from_numpy(centroids[np.arange(word_count) % cluster_count]) + centre
