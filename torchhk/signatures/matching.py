"""Pairing chosen points of two shapes, and the multi-scale distance between their heat kernel signatures.

The points of both shapes are embedded in one space: through `find_correspondence` on surfaces, and otherwise as their
scaled HKS, weighted so that Euclidean distances are `hks_distance`. They are then paired with their nearest neighbours,
or one to one by linear assignment.
"""

from collections.abc import Iterator
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from .._linalg.dense_eigh import eigh
from .._linalg.sparse import label_components
from .._util.checks import ArrayLike, check_count, check_indices, check_times, reject_time_count
from .._util.tensors import (
    enumerate_rows,
    find_first_members,
    find_nonzero,
    iterate_blocks,
    make_linspace,
    stable_argsort,
    to_numpy,
)
from .._util.torch_context import public_entry_point
from ..batch import ShapeLike, as_manifold
from ..manifold import Manifold
from .correspondence import find_correspondence
from .descriptors import compute_safe_sqrt, scaled_hks
from .spectral_basis import compute_biharmonic_embedding, get_spectral_basis, is_surface

QUADRATURE_TIME_COUNT = 32  # samples of the integral over log t, unless the caller lists the times
SALIENT_TIME = 0.02  # the default time of `salient_points`, in time units
SALIENT_RING_COUNT = 2  # a salient point is a maximum over this many rings of neighbours
NEAREST_BLOCK_ELEMENTS = 2**22  # distances in memory at once during a nearest-neighbour search on a CPU
MAX_ASSIGNMENT_ELEMENTS = 2**20  # distances in one problem for SciPy, whose time grows faster than their number


class Matches(NamedTuple):
    """The pairs that `match` found.

    Attributes:
        points: [P] indices into the first shape.
        targets: [P] the index of each point's partner in the other shape.
        distances: [P] the `hks_distance` of each pair.
    """

    points: Tensor
    targets: Tensor
    distances: Tensor


@public_entry_point
def hks_distance(
    m: ShapeLike,
    points: ArrayLike,
    other: ShapeLike | None = None,
    *,
    times: ArrayLike | None = None,
    rescale: bool = False,
) -> Tensor:
    """Return the multi-scale distance between signatures, d(x, y)² = ∫ (k_t(x) - k_t(y))² d log t.

    k_t is the `scaled_hks`, and the integral is evaluated by the trapezoid rule.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        points: [S] indices of the points x of `m`.
        other: the shape that holds the points y, by default `m` itself.
        times: an interval [t1, t2], or more than two times to sample. The default is 32 automatic times of `m`.
        rescale: whether to compare with `other` scaled to the size of `m`.

    Returns:
        [S, N] the distance from each of `points` to every point of `other`, or of `m`.

    Example:
        >>> from torchhk import shapes
        >>> ellipsoid = shapes.sphere(300) * torch.tensor([1.0, 1.5, 2.0])
        >>> distances = hks_distance(ellipsoid, [7], times=[0.5, 2.0])
        >>> tuple(distances.shape), float(distances[0, 7])
        ((1, 300), 0.0)
    """
    reject_time_count(times)
    m = as_manifold(m, "m")
    other = None if other is None else as_manifold(other, "other")
    points = check_indices("points", points, len(m)).flatten().to(m.device)
    embedding, other_embedding = _embed_signatures(m, other, times, rescale)
    return _compute_differentiable_distances(embedding[points], other_embedding)


@public_entry_point
def salient_points(m: ShapeLike, time: float | None = None, count: int | None = None) -> Tensor:
    """Return the local maxima of K_t(x, x) over two rings of neighbours, which are the tips of limbs.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        time: the time t. The default is 0.02 of `m.time_unit`, which is the area of a surface.
        count: the maximum number of points to return, by default all of them.

    Returns:
        [P] indices, in order of decreasing HKS. Neighbours that tie, such as copies of one point, count once.

    Example:
        >>> from torchhk import shapes
        >>> points, faces = shapes.cube(9)
        >>> corners = salient_points((points, faces))
        >>> len(corners), points[corners].abs().unique().tolist()
        (8, [1.0])
    """
    m = as_manifold(m, "m")
    with torch.no_grad():
        signature = m.hks(SALIENT_TIME * m.time_unit if time is None else [time])[:, 0]
        edges = m.stiffness.indices()
        tails, heads = edges
        neighbourhood_maxima = signature
        for _ in range(SALIENT_RING_COUNT):
            neighbourhood_maxima = neighbourhood_maxima.scatter_reduce(0, tails, neighbourhood_maxima[heads], "amax")
        is_maximum = (signature == neighbourhood_maxima) & (m.mass > 0) & (signature > 0)

    # Adjacent maxima have equal values. Each connected plateau of them is represented by its first point.
    plateau_labels = label_components(edges[:, is_maximum[tails] & is_maximum[heads]], len(m))
    is_representative = find_first_members(plateau_labels, len(m))[plateau_labels] == enumerate_rows(is_maximum)
    maxima = find_nonzero(is_maximum & is_representative)
    maxima = maxima[signature[maxima].argsort(descending=True, stable=True)]
    return maxima if count is None else maxima[: check_count("count", count, 0)]


@public_entry_point
def match(
    m: ShapeLike,
    other: ShapeLike,
    points: ArrayLike | None = None,
    *,
    among: ArrayLike | None = None,
    times: ArrayLike | None = None,
    rescale: bool = True,
    one_to_one: bool = False,
) -> Matches:
    """Pair points of `m` with the corresponding points of `other`.

    On two surfaces, the partner of a point is the candidate nearest to its target under `find_correspondence`. With
    `times` or `rescale=False`, and on other shapes, it is the candidate of least `hks_distance`. That compares each
    point by itself, so it cannot tell left from right.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        other: the shape to match with, in any of those forms.
        points: [S] indices into `m`, by default its `salient_points`.
        among: indices of the candidates in `other`, by default all its points that have mass. With `one_to_one` and
            no `points`, the default is its salient points, so that two neighbours on one tip are not both used.
        times: an interval [t1, t2], or more than two times to sample. The default is 32 automatic times of `m`.
        rescale: whether to compare with `other` scaled to the size of `m`.
        one_to_one: whether to use each candidate at most once and minimise the sum of those distances. The minimum
            is exact up to 1,024 points and candidates, and beyond that within groups of similar points.

    Returns:
        `Matches` of [S] `points`, `targets` and `distances`. With `one_to_one` and fewer candidates than points, they
        hold only the points that received a candidate.

    Example:
        >>> from torchhk import shapes
        >>> ellipsoid = shapes.sphere(300) * torch.tensor([1.0, 1.5, 2.0])
        >>> match(ellipsoid, 3 * ellipsoid.flip(0), [0, 1, 2], times=[0.5, 2.0]).targets.tolist()
        [299, 298, 297]
    """
    reject_time_count(times)
    m = as_manifold(m, "m")
    other = as_manifold(other, "other")
    if among is not None:
        candidates = check_indices("among", among, len(other)).flatten()
    elif one_to_one and points is None:
        candidates = salient_points(other)
    else:
        candidates = find_nonzero(other.mass > 0)
    candidates = candidates.to(m.device)
    if one_to_one:
        candidates = candidates.unique()
    sources = salient_points(m) if points is None else check_indices("points", points, len(m)).flatten().to(m.device)

    def find_pairs(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        pair_vectors = _solve_assignment if one_to_one else _find_nearest
        query_indices, key_indices = pair_vectors(queries.detach(), keys[candidates].detach())
        return sources[query_indices], candidates[key_indices]

    signatures, other_signatures = _embed_signatures(m, other, times, rescale)
    if times is None and rescale and is_surface(m) and is_surface(other):
        targets = find_correspondence(m, other).targets[sources]
        if among is not None or one_to_one:
            basis = get_spectral_basis(other)
            embedding = compute_biharmonic_embedding(basis, basis.vectors).to(m.device)
            sources, targets = find_pairs(embedding[targets], embedding)
    else:
        sources, targets = find_pairs(signatures[sources], other_signatures)
    squared_distances = (signatures[sources] - other_signatures[targets]).double().square().sum(1)
    return Matches(sources, targets, compute_safe_sqrt(squared_distances).to(signatures))


# The embedding and its distances


def _embed_signatures(
    manifold: Manifold, other: Manifold | None, times: ArrayLike | None, rescale: bool
) -> tuple[Tensor, Tensor]:
    """Return the [N, T] scaled HKS of both shapes, multiplied by the square roots of the trapezoid weights in log t.

    The Euclidean distance between two rows is then `hks_distance`. If `other` is None, both results are of `manifold`.
    """
    times = _select_quadrature_times(manifold, times)
    log_steps = torch.nn.functional.pad(times.log().diff(), (1, 1))
    sqrt_weights = ((log_steps[1:] + log_steps[:-1]) / 2).sqrt().to(manifold.dtype)
    embedding = scaled_hks(manifold, times) * sqrt_weights
    if other is None:
        return embedding, embedding
    # Scaling a shape multiplies its times by the ratio of the time units, and divides its scaled HKS by that of the
    # volumes.
    time_ratio = other.time_unit.to(times) / manifold.time_unit if rescale else 1
    volume_ratio = other.mass.sum().to(embedding) / manifold.mass.sum() if rescale else 1
    return embedding, scaled_hks(other, times * time_ratio).to(embedding) * sqrt_weights * volume_ratio


def _select_quadrature_times(manifold: Manifold, times: ArrayLike | None) -> Tensor:
    """Return [T] ascending float64 times. Two `times` are the ends of an interval, which is sampled evenly in log t."""
    samples = manifold.automatic_times(QUADRATURE_TIME_COUNT) if times is None else check_times(times)
    samples = samples.to(manifold.device).double().sort().values
    if len(samples) == 2:
        samples = make_linspace(samples[0].log(), samples[1].log(), QUADRATURE_TIME_COUNT).exp()
    if not samples[-1] > samples[0]:
        raise ValueError(
            f"times must span an interval, got only {float(samples.detach()[0]):g}: "
            "pass [t1, t2], or the times to sample"
        )
    return samples


def _compute_pairwise_distances(queries: Tensor, targets: Tensor) -> Tensor:
    """Return [A, B] distances from differences. A matrix product would lose the small ones to rounding."""
    return torch.cdist(queries, targets, compute_mode="donot_use_mm_for_euclid_dist")


def _compute_differentiable_distances(queries: Tensor, targets: Tensor) -> Tensor:
    """Return [A, B] distances between [A, C] `queries` and [B, C] `targets`, with derivatives of every order.

    `cdist` has only a first derivative. It supplies the values, and |a|² + |b|² - 2 a·b supplies all derivatives.
    """
    distances = _compute_pairwise_distances(queries.detach(), targets.detach())
    if not (queries.requires_grad or targets.requires_grad):
        return distances
    queries = queries.double()
    targets = targets.double()
    expanded_squares = queries.square().sum(1, keepdim=True) + targets.square().sum(1) - 2 * queries @ targets.T
    return compute_safe_sqrt(distances.double().square() + (expanded_squares - expanded_squares.detach())).to(distances)


# Pairing [A, C] queries with [B, C] targets. Both methods return the indices of the queries and of their targets.


def _find_nearest(queries: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Pair every query with its nearest target."""
    blocks = iterate_blocks(len(queries), len(targets), queries.device, NEAREST_BLOCK_ELEMENTS)
    nearest = [_compute_pairwise_distances(queries[block], targets).argmin(1) for block in blocks]
    return enumerate_rows(queries), torch.cat(nearest)


def _solve_assignment(queries: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return min(A, B) disjoint pairs that minimise the sum of their distances, ordered by query.

    Large sets are split into groups of similar vectors and each group is solved exactly, which is nearly optimal.
    """
    if len(queries) > len(targets):
        target_indices, query_indices = _solve_assignment(targets, queries)
        order = stable_argsort(query_indices)
        return query_indices[order], target_indices[order]

    scale = queries.abs().max().clamp(min=torch.finfo(queries.dtype).tiny)  # so that squares stay in range
    queries = queries / scale
    targets = targets / scale
    query_indices = enumerate_rows(queries)
    target_indices = torch.empty_like(query_indices)
    for rows, columns in _split_assignment(queries, targets, query_indices, _prune_targets(queries, targets)):
        costs = to_numpy(_compute_pairwise_distances(queries[rows], targets[columns]))
        _, assigned_columns = scipy.optimize.linear_sum_assignment(costs)
        target_indices[rows] = columns[torch.as_tensor(assigned_columns, device=queries.device)]
    return query_indices, target_indices


def _prune_targets(queries: Tensor, targets: Tensor) -> Tensor:
    """Return the indices of a subset of the targets that contains an optimal assignment.

    Each of the A queries needs only its A nearest targets, since the other queries leave at least one of those free.
    """
    query_count = len(queries)
    if query_count**2 >= len(targets):
        return enumerate_rows(targets)
    nearest = [
        _compute_pairwise_distances(queries[block], targets).topk(query_count, largest=False).indices
        for block in iterate_blocks(query_count, len(targets), queries.device)
    ]
    return torch.cat(nearest).unique()


def _split_assignment(
    queries: Tensor, targets: Tensor, rows: Tensor, columns: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Partition `rows` (indices of queries) and `columns` (indices of targets) into small assignment problems.

    The queries are bisected recursively at the median along their principal axis. The targets are split at the same
    coordinate, or as near to it as leaves each half with at least as many targets as queries.
    """
    if len(rows) * len(columns) <= MAX_ASSIGNMENT_ELEMENTS or len(rows) == 1:
        yield rows, columns
        return
    centred = queries[rows] - queries[rows].mean(0)
    principal_axis = eigh((centred.T @ centred).double())[1][:, -1].to(queries)
    row_coordinates, row_order = (queries[rows] @ principal_axis).sort(stable=True)
    column_coordinates, column_order = (targets[columns] @ principal_axis).sort(stable=True)

    row_split = len(rows) // 2
    median = row_coordinates[row_split - 1 : row_split + 1].mean()
    column_split = int((column_coordinates < median).sum())
    max_column_split = len(columns) - (len(rows) - row_split)
    column_split = min(max(column_split, row_split), max_column_split)
    yield from _split_assignment(queries, targets, rows[row_order[:row_split]], columns[column_order[:column_split]])
    yield from _split_assignment(queries, targets, rows[row_order[row_split:]], columns[column_order[column_split:]])
