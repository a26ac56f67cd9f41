"""Shortcuts: the few facets that join two distant parts of a surface where they touch.

Where a hand rests on a knee, the samples resolve neither the fingers nor the gap, and no local test tells the facets
between the two from true ones. But one such facet conducts as much as the whole arm. It is recognised at a coarser
scale. The cells are grouped into patches along their most confident facets, and the confidence of the facets between
two patches is summed. Two patches stay joined if that sum is large, if they are a few patches apart anyway, or if
nothing else connects them. So no part is ever cut off, and a loop is only cut where it is both thin and unresolved.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import (
    build_padded_lists,
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    map_blocks,
    scatter_sum,
    sort_keys,
)
from .cells import Cells
from .sheets import Sheets, select_strongest_edges

MIN_PATCH_SIZE = 8  # in cells: a sample and its neighbours
MIN_EVIDENCE = 2.0  # that of one square facet within a flat sheet, which both of its cells report
MAX_PATCH_NEIGHBOURS = 10  # the neighbours with less evidence are not searched for a path
DISPUTE_DAMPING = 0.7  # a facet that one cell alone reports keeps 30% of its weight, so it still connects
CONTEXT_RINGS = 2  # of cells around the rough ones are searched for a path


def _merge_parallel_edges(edges: Tensor, evidence: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct undirected `edges` [2, E] among `count` nodes, their total `evidence`, and the inverse."""
    keys, order = sort_keys(torch.minimum(*edges) * count + torch.maximum(*edges), count**2)
    keys, index = keys.unique_consecutive(return_inverse=True)
    index = torch.empty_like(index).scatter_(0, order, index)
    return torch.stack([keys // count, keys % count]), scatter_sum(index, evidence, len(keys)), index


def _mark_local_edges(queries: Tensor, edges: Tensor, evidence: Tensor, nodes: Tensor) -> Tensor:
    """Return a mask [Q] of the `queries` [2, Q] whose ends are at most three of the `edges` [2, E] apart."""
    tails, heads = torch.cat([edges, edges.flip(0)], 1)
    lists = torch.cat(
        [nodes[:, None], build_padded_lists(tails, heads, -evidence.repeat(2), nodes, MAX_PATCH_NEIGHBOURS)], 1
    )

    def test_block(first: Tensor, second: Tensor) -> Tensor:
        reached = gather_rows(lists, gather_rows(lists, first)).flatten(1)
        near = gather_rows(lists, second)
        return (reached[:, :, None] == near[:, None]).flatten(1).any(1)

    return map_blocks(test_block, queries[0], queries[1], width=lists.shape[1] ** 3)


def _find_shortcuts(edges: Tensor, evidence: Tensor, anchors: Tensor) -> Tensor:
    """Return a mask [E] of the shortcuts among the facets `edges` [2, E], which have the given `evidence` [E].

    Each of the n cells is also connected to its entry of `anchors` [n], by a path that may be long.
    """
    sizes = torch.ones_like(anchors)
    long_paths = torch.stack([enumerate_rows(anchors), anchors])
    pairs, evidence, pair_index = _merge_parallel_edges(edges, evidence, len(sizes))
    while (is_merged := select_strongest_edges(pairs, evidence, sizes < MIN_PATCH_SIZE)).any():
        patches = label_components(pairs[:, is_merged], len(sizes))
        sizes = scatter_sum(patches, sizes, int(patches.max()) + 1)
        long_paths = gather_rows(patches, long_paths)
        pairs, evidence, index = _merge_parallel_edges(gather_rows(patches, pairs), evidence, len(sizes))
        pair_index = gather_rows(index, pair_index)

    is_inner = pairs[0] == pairs[1]
    is_joined = (evidence >= MIN_EVIDENCE) & ~is_inner
    while len(pending := find_nonzero(~is_joined & ~is_inner)):
        is_accepted = _mark_local_edges(
            pairs[:, pending], pairs[:, is_joined], evidence[is_joined], enumerate_rows(sizes)
        )
        if not is_accepted.any():  # Join each component by its strongest pair, as in Borůvka's algorithm.
            components = label_components(torch.cat([pairs[:, is_joined], long_paths], 1), len(sizes))
            is_accepted = select_strongest_edges(
                gather_rows(components, pairs[:, pending]), evidence[pending], sizes > 0
            )
            if not is_accepted.any():
                break
        is_joined[pending] = is_accepted
    return gather_rows(~is_joined & ~is_inner, pair_index)


@torch.no_grad()
def _mark_shortcuts(cells: Cells, sheets: Sheets) -> Tensor:
    """Return a mask [E] of the shortcuts among the facets of `cells`. Only the rough regions are searched."""
    tails, heads = cells.edges
    is_searched = sheets.is_rough
    for _ in range(CONTEXT_RINGS):
        is_searched = is_searched.index_fill(0, heads[gather_rows(is_searched, tails)], True)
    is_inside = gather_rows(is_searched, tails) & gather_rows(is_searched, heads)
    outside_labels = label_components(cells.edges[:, ~is_inside], len(is_searched))[is_searched]
    anchors = gather_rows(find_first_members(outside_labels, len(is_searched)), outside_labels)

    edges = cells.edges[:, is_inside]
    evidence = cells.weights[is_inside].clamp(max=1)
    is_rough = gather_rows(sheets.is_rough, edges).any(0)
    evidence[is_rough] *= sheets.compute_confidence(edges[:, is_rough])
    evidence += MIN_EVIDENCE * ~is_rough
    is_shortcut = _find_shortcuts(gather_rows(is_searched.cumsum(0) - 1, edges), evidence, anchors)
    return is_inside.masked_scatter(is_inside, is_shortcut)


def _damp_disputed_facets(cells: Cells, sheets: Sheets) -> Tensor:
    """Return the weights [E], reduced where the two cells disagree about a facet that may lead to another sheet.

    If the cells report a and b, both are multiplied by 1 - DISPUTE_DAMPING · ((a - b) / (a + b))².
    """
    is_doubtful = sheets.is_rough & ~sheets.surface.is_oriented
    facets = find_nonzero(gather_rows(is_doubtful, cells.edges).any(0))
    weights = gather_rows(cells.weights, facets)
    _, totals, index = _merge_parallel_edges(cells.edges[:, facets], weights, len(is_doubtful))
    disputes = 2 * weights / gather_rows(totals, index) - 1
    return cells.weights.index_copy(0, facets, weights * (1 - DISPUTE_DAMPING * disputes.square()))


def remove_shortcuts(cells: Cells, sheets: Sheets) -> Cells:
    """Return the `cells` of a surface without shortcuts, and with disputed facets damped. The volumes do not change."""
    is_shortcut = _mark_shortcuts(cells, sheets)
    cells = replace(cells, weights=_damp_disputed_facets(cells, sheets))
    if not is_shortcut.any():
        return cells
    retained = find_nonzero(~is_shortcut)
    return replace(cells, edges=cells.edges[:, retained], weights=cells.weights[retained], sites=cells.sites[retained])
