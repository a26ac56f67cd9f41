"""Graph aggregation: seeds that are a unit distance apart along the edges, and the nodes nearest to each seed.

Edge lengths are in units of the seed spacing. Distances follow the edges only, so no aggregate spans a gap.
"""

import torch
from torch import Tensor

from .._util.tensors import allocate_empty, find_nonzero, gather_rows, hash_indices, scatter_min, sort_keys

SHORT_EDGE_LENGTH = 0.6  # A path of two shorter edges spans at most about one unit, given the angle between them.
FIXED_POINT_SCALE = 2**20  # A distance is packed into the high half of an int64, above the index of its seed.
UNREACHED_KEY = 2**62  # exceeds every packed distance


def select_edges(edges: Tensor, mask: Tensor) -> Tensor:
    """Return `edges[:, mask]`, several times faster than indexing on a CPU."""
    indices = find_nonzero(mask)
    result = allocate_empty(edges, 2, len(indices))
    for ends, selected in zip(edges, result):
        torch.index_select(ends, 0, indices, out=selected)
    return result


def _propagate_max(values: Tensor, edges: Tensor, initial: Tensor) -> Tensor:
    """Return the maximum [n] of `initial` [n] and the `values` [n] of each node's neighbours along `edges` [2, E]."""
    result = initial.scatter_reduce(0, edges[0], gather_rows(values, edges[1]), "amax")
    return result.scatter_reduce_(0, edges[1], gather_rows(values, edges[0]), "amax")


def _compute_neighbourhood_max(values: Tensor, short_edges: Tensor, long_edges: Tensor) -> Tensor:
    """Return the maximum [n] of `values` [n] within two `short_edges` or one of the `long_edges`."""
    one_hop = _propagate_max(values, short_edges, values)
    two_hops = _propagate_max(one_hop, short_edges, one_hop)
    return _propagate_max(values, long_edges, two_hops)


def select_seeds(edges: Tensor, lengths: Tensor, node_count: int, ranks: Tensor | None = None) -> Tensor:
    """Return a mask [node_count] of a maximal independent set, by Luby's algorithm.

    No two seeds are joined by one of the `edges` [2, E] with `lengths` [E] below 1, or by two below
    `SHORT_EDGE_LENGTH`. The priorities are hashes of the distinct `ranks` [node_count], or else of the node indices.
    """
    short_edges = select_edges(edges, lengths < SHORT_EDGE_LENGTH)
    long_edges = select_edges(edges, (lengths >= SHORT_EDGE_LENGTH) & (lengths < 1))
    priorities = hash_indices(torch.arange(node_count, device=edges.device) if ranks is None else ranks).int()
    is_seed = torch.zeros_like(priorities, dtype=torch.bool)
    is_undecided = ~is_seed
    while is_undecided.any():
        max_priorities = _compute_neighbourhood_max(priorities.masked_fill(~is_undecided, -1), short_edges, long_edges)
        is_new_seed = max_priorities == priorities
        is_seed |= is_new_seed
        is_undecided &= _compute_neighbourhood_max(is_new_seed.int(), short_edges, long_edges) == 0
        short_edges = select_incident_edges(short_edges, is_undecided)
        long_edges = select_incident_edges(long_edges, is_undecided)
    return is_seed


def select_incident_edges(edges: Tensor, node_mask: Tensor) -> Tensor:
    """Return those of `edges` [2, E] that have an endpoint in `node_mask` [n]."""
    return select_edges(edges, gather_rows(node_mask, edges[0]) | gather_rows(node_mask, edges[1]))


def assign_to_seeds(edges: Tensor, lengths: Tensor, is_seed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rank [n] of each node's nearest seed, among those within two edges, and its distance [n]."""
    packed_lengths = (lengths.clamp(max=8) * FIXED_POINT_SCALE + 1).long() << 32
    keys = torch.where(is_seed, is_seed.cumsum(0) - 1, UNREACHED_KEY)
    for _ in range(2):
        previous_keys = keys.clone()  # Both directions read these, or the result would depend on each edge's direction.
        for tails, heads in ((edges[0], edges[1]), (edges[1], edges[0])):
            keys.scatter_reduce_(0, heads, gather_rows(previous_keys, tails).add_(packed_lengths), "amin")
    return keys & 0xFFFFFFFF, (keys >> 32).float() / FIXED_POINT_SCALE


def contract_edges(edges: Tensor, aggregates: Tensor, aggregate_count: int) -> Tensor:
    """Return the distinct edges [2, E'] of the quotient graph under `aggregates` [n], with the lower index first."""
    ends = gather_rows(aggregates, edges)
    tails, heads = select_edges(ends, ends[0] != ends[1])
    keys = torch.minimum(tails, heads) * aggregate_count + torch.maximum(tails, heads)
    keys = sort_keys(keys, aggregate_count**2)[0].unique_consecutive()
    return torch.stack([keys // aggregate_count, keys % aggregate_count])


def dilate_mask(mask: Tensor, edges: Tensor, lengths: Tensor, radius: float) -> Tensor:
    """Return a mask [n] of the nodes that are adjacent to `mask` [n], or within `radius` of it along `edges` [2, E]."""
    distances = torch.where(mask, 0.0, torch.inf)
    tails = edges.flatten()
    heads = edges.flip(0).flatten()
    lengths = lengths.repeat(2)
    while True:
        relaxed = scatter_min(heads, gather_rows(distances, tails) + lengths, distances)
        relaxed = relaxed.masked_fill(relaxed > radius, torch.inf)
        if torch.equal(relaxed, distances):
            return relaxed.isfinite().index_fill_(0, heads[gather_rows(mask, tails)], True)
        distances = relaxed
