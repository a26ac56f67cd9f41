"""The links of a neighbour graph: the edges across gaps, which no list of k nearest neighbours contains.

With its links the graph contains a minimum spanning tree of its components, so it is connected. A closed curve needs
more than a tree. So spanning links of nearly equal length are all kept, and two ends that face each other are linked if
random sampling explains their gap.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.sparse import label_components
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks, scatter_min, stable_argsort
from .metrics import Metric, NeighbourLists, find_group_minimisers

MAX_BANDWIDTH_RATIO = 4  # beyond this a row is an outlier beside another. Random sampling rarely exceeds it.
END_NEIGHBOUR_COUNT = 5  # a row is an end if this many nearest rows lie on one side of it
MIN_COLLINEARITY = 0.8  # of a straight distance to the path through a third row, or of a step to its gain in distance
OPEN_GAP_PROBABILITY = 1e-3  # that a random sample of a curve has a gap across which no ends are compared
MAX_TIE_RATIO = 1.5  # of the lengths of two links between groups, up to which the data does not prefer either
REFINEMENT_STEPS = 3  # each moves one end of a link to the row of its group that is nearest to the other end
BLOCK_ELEMENTS = 2**22


class Links(NamedTuple):
    """B edges across gaps."""

    pairs: Tensor  # [2, B]
    multiplicities: Tensor  # [B] the number of links that join the same two groups, and share one conductance


def find_links(metric: Metric, lists: NeighbourLists, squared_bandwidths: Tensor, edges: Tensor) -> Links:
    """Return the links that close the gaps in `edges` [2, E], which were selected from the neighbour `lists` [n, k].

    Each round of Borůvka's algorithm links groups of rows to their nearest groups. Groups of at most k rows come first,
    since their lists contain their shortest links.
    """
    lists = NeighbourLists(lists.squared_distances.detach(), lists.indices)
    pairs = _link_facing_ends(metric, lists)
    rounds = [Links(pairs, torch.ones_like(pairs[0]))]
    groups = label_components(torch.cat([edges, pairs], 1), metric.size)
    while groups.any():
        if (pairs := _link_small_groups(lists, groups)).numel():
            links = Links(pairs, torch.ones_like(pairs[0]))
        else:
            links = _link_nearest_groups(metric, squared_bandwidths.detach(), groups)
        rounds.append(links)
        groups = gather_rows(label_components(gather_rows(groups, links.pairs), int(groups.max()) + 1), groups)
    return Links(*(torch.cat(parts, -1) for parts in zip(*rounds)))


def _link_facing_ends(metric: Metric, lists: NeighbourLists) -> Tensor:
    """Return the pairs [2, B] of ends of curves each of which is the nearest row ahead of the other.

    The m nearest rows of a random sample of a curve lie on one side with the probability 2^-m, which sets the number of
    rows that an end is compared with. Only distances are used. The ends of a U lie side by side, and not ahead.
    """
    distances = lists.squared_distances[:, :END_NEIGHBOUR_COUNT].sqrt()
    neighbours = lists.indices[:, :END_NEIGHBOUR_COUNT]
    farthest = neighbours[:, -1]
    radii = distances[:, -1]
    with torch.no_grad():
        path_lengths = distances[:, :-1] + metric.compute_squared_distances(farthest, neighbours[:, :-1]).sqrt()
        ends = find_nonzero((MIN_COLLINEARITY * path_lengths.mean(1) < radii) & radii.isfinite())
        if len(ends) == 0:
            return ends.expand(2, 0)
        candidate_count = min(metric.size - 1, math.ceil(math.log2(metric.size / OPEN_GAP_PROBABILITY)))
        squared_steps, candidates = metric.find_neighbours(ends, candidate_count)
        gains = metric.compute_squared_distances(farthest[ends], candidates).sqrt() - radii[ends, None]
    is_ahead = gains > MIN_COLLINEARITY * squared_steps.sqrt()
    nearest_ahead = candidates.gather(1, is_ahead.byte().argmax(1, keepdim=True))[:, 0]
    partners = metric.get_all_rows().index_copy(0, ends, nearest_ahead.where(is_ahead.any(1), ends))
    tails = ends[(partners[partners[ends]] == ends) & (ends < partners[ends])]
    return torch.stack([tails, partners[tails]])


def _link_small_groups(lists: NeighbourLists, groups: Tensor) -> Tensor:
    """Return the shortest listed pair [2, B] that leaves each of the `groups` [n] with at most k rows."""
    rows = find_nonzero(gather_rows(groups.bincount(), groups) <= lists.indices.shape[1])
    squared_distances, neighbours = (gather_rows(table, rows) for table in lists)
    is_inside = gather_rows(groups, neighbours) == groups[rows, None]
    squared_lengths, slots = squared_distances.masked_fill(is_inside, torch.inf).min(1)
    pairs = torch.stack([rows, neighbours.gather(1, slots[:, None])[:, 0]])
    shortest = find_group_minimisers(groups[rows], squared_lengths)
    return _deduplicate_pairs(pairs[:, shortest[squared_lengths[shortest].isfinite()]])


def _link_nearest_groups(metric: Metric, squared_bandwidths: Tensor, groups: Tensor) -> Links:
    """Return the cheapest link of each of the `groups` [n], and the links across other gaps that tie with it.

    A link of length r costs r² + σ_i² + σ_j², so two dense groups are linked directly, and not through sparse outliers
    (compare Campello, Moulavi and Sander, 2013). Candidates are found among landmarks, and are then refined.
    """
    landmarks = metric.select_landmarks(groups)
    landmark_groups = gather_rows(groups, landmarks)
    blocks = []
    for block in iterate_blocks(len(landmarks), len(landmarks), metric.device, BLOCK_ELEMENTS):
        costs = _compute_costs(metric, squared_bandwidths, landmarks[block], landmarks)
        blocks.append(costs.masked_fill_(landmark_groups[block, None] == landmark_groups, torch.inf).min(1))
    costs, partners = (torch.cat(parts) for parts in zip(*blocks))
    is_candidate = gather_rows(partners, partners) == enumerate_rows(partners)
    is_candidate.index_fill_(0, find_group_minimisers(landmark_groups, costs), True)

    tails = landmarks[is_candidate]
    heads = gather_rows(landmarks, partners[is_candidate])
    for _ in range(REFINEMENT_STEPS):
        tails, heads = _refine_heads(metric, squared_bandwidths, groups, tails, heads), tails
    pairs = _deduplicate_pairs(torch.stack([tails, heads]))

    squared_lengths = metric.compute_squared_distances(pairs[0], pairs[1, :, None])[:, 0].detach()
    end_bandwidths = gather_rows(squared_bandwidths, pairs)
    costs = squared_lengths + end_bandwidths.sum(0)
    pair_groups = gather_rows(groups, pairs)
    group_minima = scatter_min(pair_groups.flatten(), costs.repeat(2), costs.new_full(groups.shape, torch.inf))
    lower, upper = gather_rows(group_minima, pair_groups).sort(0)[0]
    joins_inliers = end_bandwidths.amax(0) <= MAX_BANDWIDTH_RATIO**2 * end_bandwidths.amin(0)
    is_tie = joins_inliers & (costs <= MAX_TIE_RATIO**2 * lower)
    pairs = pairs[:, (costs <= upper) | is_tie]
    first_groups, second_groups = gather_rows(groups, pairs).sort(0)[0]
    _, inverse, counts = (first_groups * metric.size + second_groups).unique(return_inverse=True, return_counts=True)
    return Links(pairs, gather_rows(counts, inverse))


def _compute_costs(metric: Metric, squared_bandwidths: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the costs [M, C] of the links from all `rows` [M] to all `columns` [C]."""
    costs = metric.compute_distance_block(rows, columns).square_()
    return costs.add_(squared_bandwidths[rows, None]).add_(gather_rows(squared_bandwidths, columns))


def _refine_heads(metric: Metric, squared_bandwidths: Tensor, groups: Tensor, tails: Tensor, heads: Tensor) -> Tensor:
    """Return, for each link from `tails` [B] to `heads` [B], the cheapest head [B] in the same one of the `groups`."""
    members = stable_argsort(groups).split(groups.bincount().tolist())
    head_groups = gather_rows(groups, heads)
    labels, counts = head_groups.unique(return_counts=True)
    result = torch.empty_like(heads)
    for label, indices in zip(labels.tolist(), stable_argsort(head_groups).split(counts.tolist())):
        candidates = members[label]
        for block in iterate_blocks(len(indices), len(candidates), metric.device, BLOCK_ELEMENTS):
            costs = _compute_costs(metric, squared_bandwidths, tails[indices[block]], candidates)
            result[indices[block]] = gather_rows(candidates, costs.argmin(1))
    return result


def _deduplicate_pairs(pairs: Tensor) -> Tensor:
    """Return the distinct unordered `pairs` [2, B]."""
    return pairs.sort(0)[0].unique(dim=1) if pairs.numel() else pairs
