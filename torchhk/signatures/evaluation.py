"""The error of a dense map, retrieval scores of feature vectors, and multidimensional scaling for plotting them.

Retrieval is leave-one-out: each shape in turn is the query, and ranks the others by the L1 distance of the features.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._linalg.dense_eigh import eigh
from .._util.checks import ArrayLike, check_count, check_indices, check_points
from .._util.memory import check_memory
from .._util.tensors import find_nonzero, iterate_blocks
from .._util.torch_context import public_entry_point
from ..batch import ShapeLike, as_manifold

# Peak memory for each entry of the [M, M] distance matrix, with the temporaries of the same shape.
RANKING_BYTES_PER_PAIR = 48
MDS_BYTES_PER_PAIR = 40
DISTANCE_BLOCK_ELEMENTS = 2**22  # geodesic distances in memory at once on a CPU


@public_entry_point
def compute_geodesic_error(other: ShapeLike, targets: ArrayLike, expected: ArrayLike) -> Tensor:
    """Return the geodesic distances between the `targets` of a map and the `expected` ones, at unit area.

    This is the measure of Kim, Lipman and Funkhouser (2011), with the distances of `Manifold.distance`. Papers report
    100 times its mean. Each distinct expected point takes one solve, so evaluate a dense shape on a few hundred points.

    Args:
        other: the shape that is mapped to, as a `Manifold`, a (points, faces) pair or [N, D] points.
        targets: [..., P] indices into `other`. Leading axes hold several maps, which share the solves.
        expected: [P] the true indices into `other`.

    Returns:
        [..., P] distances divided by the square root of the area. They are infinite between components.

    Example:
        >>> from torchhk import shapes
        >>> points, faces = shapes.square(21)
        >>> compute_geodesic_error((5 * points, faces), [0, 220], [0, 210]).round(decimals=1).tolist()
        [0.0, 0.5]
    """
    other = as_manifold(other, "other")
    targets = check_indices("targets", targets, len(other)).to(other.device)
    expected = check_indices("expected", expected, len(other)).to(other.device)
    if expected.ndim != 1 or targets.shape[-1:] != expected.shape:
        raise ValueError(
            f"targets and expected must have shapes [..., P] and [P], got {list(targets.shape)} and "
            f"{list(expected.shape)}"
        )
    sources, source_indices = expected.unique(return_inverse=True)
    errors = torch.zeros_like(targets, dtype=other.dtype)
    for block in iterate_blocks(len(sources), len(other), other.device, DISTANCE_BLOCK_ELEMENTS):
        columns = find_nonzero((source_indices >= block.start) & (source_indices < block.stop))
        distances = other.distance(sources[block])
        errors[..., columns] = distances[source_indices[columns] - block.start, targets[..., columns]]
    return errors / other.time_unit.sqrt().to(errors)


class PrecisionRecall(NamedTuple):
    """The curves of `precision_recall`, averaged over the queries, after 1, 2, ..., M - 1 retrieved shapes.

    Attributes:
        precision: [M - 1] the fraction of the retrieved shapes that have the query's label.
        recall: [M - 1] the fraction of the other shapes with the query's label that have been retrieved.
    """

    precision: Tensor
    recall: Tensor


def precision_recall(features: ArrayLike, labels: ArrayLike) -> PrecisionRecall:
    """Return the mean precision and recall when each shape in turn retrieves the others by L1 distance.

    If h(n) of the first n retrieved shapes have the query's label, the precision is h(n) / n and the recall is
    h(n) / h(M - 1). A shape that is alone in its class is not used as a query.

    Args:
        features: [M, C] one vector for each shape.
        labels: [M] the class of each shape, as a string or a number. At least two must be equal.

    Returns:
        The [M - 1] curves `precision` and `recall`, in float64 on the CPU.

    Example:
        >>> curves = precision_recall([[0.0], [1.0], [5.0]], ["a", "a", "b"])
        >>> curves.precision.tolist(), curves.recall.tolist()
        ([1.0, 0.5], [1.0, 1.0])
    """
    relevance = _rank_relevance(features, labels)
    precision = _compute_precision(relevance).mean(0)
    recall = (relevance.cumsum(1) / relevance.sum(1, keepdim=True)).mean(0)
    return PrecisionRecall(precision, recall)


def mean_average_precision(features: ArrayLike, labels: ArrayLike) -> float:
    """Return the mean average precision when each shape in turn retrieves the others by L1 distance.

    The average precision of a query is the mean of h(n) / n over the ranks n of the shapes with its label, where h(n)
    counts such shapes among the first n. A shape that is alone in its class is not used as a query.

    Args:
        features: [M, C] one vector for each shape.
        labels: [M] the class of each shape, as a string or a number. At least two must be equal.

    Returns:
        A score in (0, 1], which is 1 if the query's class always ranks first.

    Example:
        >>> mean_average_precision([[0.0], [1.0], [5.0], [6.0]], ["a", "a", "b", "b"])
        1.0
    """
    relevance = _rank_relevance(features, labels)
    average_precisions = (_compute_precision(relevance) * relevance).sum(1) / relevance.sum(1)
    return float(average_precisions.mean())


def _rank_relevance(features: ArrayLike, labels: ArrayLike) -> Tensor:
    """Return [Q, M - 1] float64 indicators of whether each other shape, nearest first, has the query's label.

    The Q queries are the shapes whose label occurs more than once.
    """
    features = check_points(features, "features").detach().cpu().double()
    label_array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    classes = torch.from_numpy(np.unique(label_array, return_inverse=True)[1])
    shape_count = len(features)
    if classes.shape != (shape_count,):
        raise ValueError(f"labels must have one entry for each of {shape_count} shapes, got {list(classes.shape)}")
    check_memory("ranking", RANKING_BYTES_PER_PAIR * shape_count**2, features.device, "evaluate a subset")

    # The negative diagonal sorts each query before its exact duplicates, so that the first column is the query itself.
    ranking = torch.cdist(features, features, p=1).fill_diagonal_(-1).argsort(stable=True)[:, 1:]
    is_relevant = classes[ranking] == classes[:, None]
    if not is_relevant.any():
        raise ValueError(
            f"no two shapes share a label, so there is nothing to retrieve: all {shape_count} labels differ. "
            "Pass the class of each shape as labels"
        )
    return is_relevant[is_relevant.any(1)].double()


def _compute_precision(relevance: Tensor) -> Tensor:
    """Return the [Q, M - 1] precision of each query at each rank."""
    ranks = torch.arange(1, relevance.shape[1] + 1, dtype=relevance.dtype, device=relevance.device)
    return relevance.cumsum(1) / ranks


def mds(signatures: ArrayLike, dim: int = 2, p: float = 2) -> Tensor:
    """Return coordinates that approximate the Lp distances of vectors, by classical multidimensional scaling.

    The coordinates are the leading eigenvectors of the Gram matrix -J S J / 2, each multiplied by the square root of
    its eigenvalue. S holds the squared distances, and J = I - 1 1ᵀ / M is the centring matrix.

    Args:
        signatures: [M, C] vectors.
        dim: the number of coordinates. Those beyond the positive eigenvalues are zero.
        p: the exponent of the distance.

    Returns:
        [M, dim] float64 coordinates, without a gradient.

    Example:
        >>> coordinates = mds([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], dim=1)
        >>> torch.pdist(coordinates).round(decimals=9).tolist()
        [5.0, 10.0, 5.0]
    """
    points = check_points(signatures, "signatures").detach().double()
    dim = check_count("dim", dim)
    check_memory("the result", 8 * len(points) * dim, points.device, "lower dim")
    points = points - points.mean(0)
    if p == 2:  # this equals principal component analysis, which needs no [M, M] matrix
        axes, scales, _ = torch.linalg.svd(points, full_matrices=False)
    else:
        check_memory("scaling", MDS_BYTES_PER_PAIR * len(points) ** 2, points.device, "use fewer signatures")
        squares = torch.cdist(points, points, p=p).square()
        eigenvalues, axes = eigh((squares.mean(0) + squares.mean(1, keepdim=True) - squares.mean() - squares) / 2)
        axes = axes.flip(1)
        scales = eigenvalues.flip(0).clamp(min=0).sqrt()
    coordinates = (axes * scales)[:, :dim]
    return torch.nn.functional.pad(coordinates, (0, dim - coordinates.shape[1]))
