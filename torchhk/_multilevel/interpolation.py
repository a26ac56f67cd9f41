"""The prolongation of a level: weights that reproduce test vectors at each node from a simplex of neighbouring seeds.

A denotes the number of seeds, C the number of test vectors, and K the number of candidates around a seed. A span is
the difference between the test vectors at a candidate and at the seed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._util.tensors import build_padded_lists, compute_squared_norms, enumerate_rows, gather_rows, iterate_blocks

CANDIDATE_SEEDS_PER_DIM = 4  # neighbouring seeds from which the simplex of a node is chosen
RANDOM_VECTOR_WEIGHT = 0.01  # relative to the coordinates, which are more linear. It picks a side where those coincide.
RANDOM_SCALE_FLOOR = 1  # of the median squared variation. A few random vectors are often nearly constant by chance.
COORDINATE_SCALE_FLOOR = 1e-3  # the same. Coordinates that vary less, as on a tiny component, lose their weight.
RIDGE = 1e-3  # relative to a squared distance. A seed that is collinear with the first one chosen gets no weight.


def fit_prolongation(
    vectors: Tensor, coordinate_count: int, seeds: Tensor, aggregates: Tensor, aggregate_edges: Tensor, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the seed ranks and weights [n, d + 1] of P, and its relative error [n] on the random test vectors.

    The first `coordinate_count` columns of `vectors` [n, C] are the coordinates, and the others are random.
    """
    seed_values = gather_rows(vectors, seeds)
    positions = seed_values[:, :coordinate_count] if coordinate_count > 0 else seed_values
    candidates = _list_candidate_seeds(positions.contiguous(), aggregate_edges, CANDIDATE_SEEDS_PER_DIM * dim)
    spans = gather_rows(seed_values, candidates).sub_(seed_values[:, None])
    candidate_counts = (candidates != enumerate_rows(seeds)[:, None]).sum(1)

    # Around each seed, both kinds of test vector are normalised by their mean squared variation.
    variations = spans.square().sum(1) / candidate_counts.clamp(min=1)[:, None]
    random_scales = _add_median_floor(variations[:, coordinate_count:].sum(1), RANDOM_SCALE_FLOOR) / 2
    coordinate_scales = _add_median_floor(variations[:, :coordinate_count].sum(1), COORDINATE_SCALE_FLOOR)
    is_random = enumerate_rows(vectors.T) >= coordinate_count
    metric = torch.where(is_random, RANDOM_VECTOR_WEIGHT / random_scales[:, None], 1 / coordinate_scales[:, None])

    nodes, weights, squared_errors = _fit_interpolation_weights(
        vectors, seed_values, aggregates, candidates, spans, metric, is_random.to(vectors), dim
    )
    return nodes, weights, (squared_errors / gather_rows(random_scales, aggregates)).sqrt()


def _list_candidate_seeds(positions: Tensor, aggregate_edges: Tensor, max_count: int) -> Tensor:
    """Return the nearest adjacent seeds [A, 1 ≤ K ≤ max_count] of the seeds at `positions`, padded with the seed."""
    tails, heads = torch.cat([aggregate_edges, aggregate_edges.flip(0)], 1)
    offsets = gather_rows(positions, aggregate_edges[0]) - gather_rows(positions, aggregate_edges[1])
    sort_keys = compute_squared_norms(offsets).float().view(torch.int32).repeat(2)  # Integers sort faster.
    candidates = build_padded_lists(tails, heads, sort_keys, enumerate_rows(positions), max_count)
    return candidates if candidates.shape[1] > 0 else enumerate_rows(positions)[:, None]


def _add_median_floor(values: Tensor, fraction: float) -> Tensor:
    """Add `fraction` times the median of the positive `values` to all of them."""
    return values + fraction * values[values > 0].median().nan_to_num(1)


def _fit_interpolation_weights(
    vectors: Tensor,
    seed_values: Tensor,
    aggregates: Tensor,
    candidates: Tensor,
    spans: Tensor,
    metric: Tensor,
    error_weights: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit weights that reproduce `vectors` at each node from its own seed and `dim` neighbouring seeds.

    Args:
        vectors: [n, C] the test vectors, which serve as coordinates.
        seed_values: [A, C] their rows at the seeds.
        aggregates: [n] the rank of each node's seed.
        candidates: [A, K] the neighbours of each seed, padded with the seed itself.
        spans: [A, K, C] the test vectors at the candidates, minus those at the seed.
        metric: [A, C] the diagonal of the inner product around each seed.
        error_weights: [C] the weight of each test vector in the squared error.
        dim: The dimension d of the simplices.

    Returns:
        The seed ranks [n, d + 1], the float64 weights [n, d + 1], and the squared interpolation errors [n].
    """
    node_count = len(aggregates)
    _, candidate_count, vector_count = spans.shape
    inverse_lengths = (spans.square().mul_(metric[:, None]) @ torch.ones_like(error_weights)).add_(1e-12).rsqrt_()
    unit_spans = (spans * inverse_lengths[:, :, None]).float()
    projectors = (unit_spans * metric.float()[:, None]).mT.reshape(-1, candidate_count)  # [A · C, K]
    unit_spans = unit_spans.flatten(0, 1)

    nodes = aggregates.new_empty(node_count, dim + 1)
    weights = vectors.new_empty(node_count, dim + 1, dtype=torch.float64)
    squared_errors = vectors.new_empty(node_count)
    for rows in iterate_blocks(node_count, vector_count, aggregates.device, 2**18):
        block = aggregates[rows]
        project = partial(_sum_weighted_rows, projectors, block[:, None] * vector_count + enumerate_rows(error_weights))
        offsets = (vectors[rows] - gather_rows(seed_values, block)).float()
        span_indices, coordinates = _choose_simplex(offsets, project, unit_spans, block * candidate_count, dim)
        barycentric = (coordinates * gather_rows(inverse_lengths.flatten(), span_indices)).clamp_(0, 1).double()
        barycentric /= barycentric.sum(0).mul_(1 + 1e-6).clamp_(min=1)
        nodes[rows, 0] = block
        nodes[rows, 1:] = gather_rows(candidates.flatten(), span_indices).T
        weights[rows, 0] = 1 - barycentric.sum(0)
        weights[rows, 1:] = barycentric.T
        residuals = _sum_weighted_rows(seed_values, nodes[rows], weights[rows].to(vectors)).sub_(vectors[rows])
        squared_errors[rows] = residuals.square_() @ error_weights
    return nodes, weights, squared_errors


def _sum_weighted_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the sums [M, C] of the rows `indices` [M, K] of `table` under `weights` [M, K], without a temporary."""
    return torch.nn.functional.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)


def _find_max_columns(values: Tensor) -> Tensor:
    """Return `values.argmax(1)` for float32 [M, K ≤ 8] `values`, up to rounding. The last bits carry the column."""
    tagged = values.view(torch.int32).bitwise_and(-8).bitwise_or_(enumerate_rows(values.T).int())
    return tagged.view(torch.float32).T.contiguous().amax(0).view(torch.int32).bitwise_and_(7).long()


def _choose_simplex(
    offsets: Tensor, project: Callable[[Tensor], Tensor], unit_spans: Tensor, row_starts: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """Choose d ≤ 2 spans that enclose each of the `offsets` [M, C] of nodes from their seeds.

    The K spans of each offset start at `row_starts` [M] in `unit_spans` [A · K, C], and `project` maps vectors [M, C]
    to their inner products [M, K] with those. The first span has the smallest angle to the offset, and the second the
    smallest on its other side. Return their rows [d, M], and the coordinates [d, M] of the offsets along them.
    """
    projections = project(offsets)
    first = _find_max_columns(projections)[:, None]
    first_projection = projections.gather(1, first).clamp_(min=0)
    if dim == 1:
        return row_starts + first.T, first_projection.T
    cosines = project(gather_rows(unit_spans, row_starts + first[:, 0]))
    residuals = projections.addcmul(cosines, first_projection, value=-1).scatter_(1, first, 0).clamp_(min=0)
    penalties = residuals.sign().sub_(1)  # -1 for the spans on the side of the first
    second = _find_max_columns(projections.add_(penalties, alpha=1e9))[:, None]
    cosine = cosines.gather(1, second)
    second_coordinate = residuals.gather(1, second) / ((1 - cosine.square()).clamp_(min=0) + RIDGE)
    first_coordinate = first_projection - cosine * second_coordinate
    return row_starts + torch.cat([first.T, second.T]), torch.cat([first_coordinate.T, second_coordinate.T])
