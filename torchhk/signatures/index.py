"""A collection of shapes that is searched exhaustively, by the L1 distance between their bags of features."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from .._util.checks import check_count
from .._util.storage import PathLike, load_arrays, save_arrays
from .bag import DEFAULT_TIMES, BagOfFeatures, SampleLike, SamplesLike, list_samples

type LabelsLike = Iterable[str | int] | np.ndarray | Tensor

FILE_FORMAT = "torchhk shape index"
FORMAT_VERSION = 2


class Hit(NamedTuple):
    """One result of `ShapeIndex.query`.

    Attributes:
        position: the row of the shape in the index.
        name: its name.
        label: its label, or None if the index has no labels.
        distance: the L1 distance between its features and those of the query.
    """

    position: int
    name: str
    label: str | int | None
    distance: float


@dataclass
class ShapeIndex:
    """The bags of features of M shapes, searched by the L1 distance Σ_j |f_j - g_j|. Create one by `build` or `load`.

    Attributes:
        bag: the fitted transformer that computes the features.
        features: [M, words] in float64 on the CPU.
        names: the name of each shape.
        labels: the class of each shape, or None.

    Example:
        >>> from torchhk import shapes
        >>> bag = BagOfFeatures(words=8, method="laplacian")
        >>> index = ShapeIndex.build([shapes.icosphere(2), shapes.cube(6)], labels=["ball", "box"], bag=bag)
        >>> index.classify(shapes.cube(7))
        'box'
        >>> [hit.position for hit in index.query(shapes.cube(7))]
        [1, 0]
    """

    bag: BagOfFeatures
    features: Tensor
    names: list[str]
    labels: list[str | int] | None = None

    @classmethod
    def build(
        cls,
        shapes: SamplesLike,
        *,
        names: Sequence[object] | None = None,
        labels: LabelsLike | None = None,
        bag: BagOfFeatures | None = None,
    ) -> Self:
        """Learn a vocabulary from `shapes`, and index them.

        Args:
            shapes: M shapes, each a `Manifold`, a (points, faces) pair, a cloud or a result of `bag.describe`.
            names: M names, which are converted to strings. The default is the position of each shape.
            labels: M strings or integers, which `classify` needs.
            bag: the options of the features, by default `BagOfFeatures()`. A copy of it is fitted.

        Returns:
            The index.
        """
        samples = list_samples(shapes, "shapes")
        names = range(len(samples)) if names is None else names
        _check_length("names", names, len(samples))
        label_list = None if labels is None else _check_labels(labels, len(samples))
        bag = BagOfFeatures() if bag is None else clone(bag)
        bag.set_output(transform="default")  # tensors, even if scikit-learn is configured for data frames
        features = bag.fit_transform(samples).detach().cpu().double()
        return cls(bag, features, [str(name) for name in names], label_list)

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        label_count = len(set(self.labels)) if self.labels else 0
        return f"ShapeIndex({len(self)} shapes, {label_count} labels, {self.features.shape[1]} words)"

    def query(self, shape: SampleLike, k: int = 5) -> list[Hit]:
        """Find the indexed shapes that are nearest to `shape`.

        Args:
            shape: a `Manifold`, a (points, faces) pair, a cloud or a result of `bag.describe`.
            k: the maximum number of hits.

        Returns:
            min(k, M) hits, in order of increasing distance.
        """
        k = check_count("k", k)
        query_features = self.bag.transform([shape]).detach().to(self.features)
        distances = (self.features - query_features).abs().sum(1)
        nearest = distances.argsort(stable=True)[:k].tolist()
        return [Hit(i, self.names[i], self.labels[i] if self.labels else None, float(distances[i])) for i in nearest]

    def classify(self, shape: SampleLike, k: int = 1) -> str | int | None:
        """Predict the label of `shape` by a majority vote of its nearest neighbours.

        Args:
            shape: a `Manifold`, a (points, faces) pair, a cloud or a result of `bag.describe`.
            k: the number of neighbours.

        Returns:
            The most frequent of their labels. In a tie, the label of the nearer shape wins.
        """
        if not self.labels:
            raise ValueError("this index has no labels: pass labels to ShapeIndex.build")
        votes = Counter(hit.label for hit in self.query(shape, k))
        return votes.most_common(1)[0][0]

    def save(self, path: PathLike) -> None:
        """Write the index to a versioned NPZ file, which `load` reads.

        Args:
            path: the file to create or replace.
        """
        parameters = self.bag.get_params()
        times = DEFAULT_TIMES if self.bag.times is None else self.bag.times
        parameters["times"] = [float(time) for time in times]
        if isinstance(self.bag.random_state, np.random.RandomState):  # it has no JSON form, and only `fit` reads it
            parameters["random_state"] = None
        description = {"bag": parameters, "names": self.names, "labels": self.labels}
        arrays = {
            "features": self.features,
            "vocabulary": self.bag.vocabulary_,
            "sigma": self.bag.sigma_,
            "description": json.dumps(description, default=np.generic.item),
        }
        save_arrays(path, FILE_FORMAT, FORMAT_VERSION, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read an index that `save` wrote.

        Args:
            path: the NPZ file.

        Returns:
            The index.
        """
        arrays = load_arrays(path, FILE_FORMAT, FORMAT_VERSION)
        try:
            description = json.loads(str(arrays["description"]))
            bag = BagOfFeatures(**description["bag"]).set_output(transform="default")
            if arrays["format_version"] == 1:  # its words and features describe the given vertices
                bag.method = "laplacian"
            bag.vocabulary_ = torch.from_numpy(arrays["vocabulary"])
            bag.sigma_ = float(arrays["sigma"])
            return cls(bag, torch.from_numpy(arrays["features"]), description["names"], description["labels"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is a damaged {FILE_FORMAT} file: {error!r}") from error


def _check_length(name: str, values: Sized, shape_count: int) -> None:
    if len(values) != shape_count:
        raise ValueError(f"{name} must have one entry for each of {shape_count} shapes, got {len(values)}")


def _check_labels(labels: LabelsLike, shape_count: int) -> list[str | int]:
    """Return `labels` as `shape_count` Python strings or integers, which JSON can store."""
    label_list = [label.item() if hasattr(label, "item") else label for label in labels]
    _check_length("labels", label_list, shape_count)
    for label in label_list:
        if not isinstance(label, str | int):
            raise ValueError(f"labels must be strings or integers, got {label!r}")
    return label_list
