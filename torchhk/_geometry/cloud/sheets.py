"""The neighbours of each sample on its own sheet of a surface in space, where the nearest ones are not all on it.

That is so around thin limbs, at creases, and where parts touch or press into each other. There the surface is unfolded
into each sample's tangent plane, with the distances stretched wherever the normal turns or the two tangent planes are
offset. Two samples are linked if each bounds the other's Voronoi cell, as in the tangential Delaunay complex of
Boissonnat and Ghosh (2014). A sheet that continues therefore hides every other sheet, and one that ends at a crease is
linked to the next. A sample's neighbours are those within a few links.

Nothing here carries a gradient: it only selects the neighbours from which charts and cells are computed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.tensors import (
    build_padded_lists,
    compute_dots,
    compute_squared_norms,
    enumerate_rows,
    find_nonzero,
    find_unique_keys,
    gather_rows,
    iterate_blocks,
    map_blocks,
)
from ..search.neighbours import NeighbourSearch
from .charts import Charts
from .local_pca import complete_frames, compute_principal_components
from .neighbourhoods import move_padding_last
from .noise import estimate_noise_roughness
from .normals import ValidatedNormals, estimate_normals
from .voronoi import compute_conductances

NOISE_MARGIN = 2  # a chart is rough if its roughness exceeds this many times the shape's median, which is noise
MIN_ROUGHNESS = 0.025  # of that threshold: a smoother chart holds one sheet
MAX_SMOOTH_ROUGHNESS = 0.06  # a rougher chart may hold two sheets, unless the roughness is known to be noise
CANDIDATE_COUNT = 32  # nearest points among which links are sought: twice a chart's, since two sheets share them
NORMAL_NEIGHBOUR_COUNT = 24  # of those determine an estimated normal
# In spacings: a right angle between the normals adds this much distance. Random
# samples leave a disc of this radius empty with the probability exp(-π · 1.5²) = 0.001.
TURN_PENALTY = 1.5
OPPOSED_COSINE = -0.5  # normals with a smaller cosine face away from each other
OPPOSITION_WIDTH = 0.06  # in 1 + cosine: the penalty doubles 20° before the normals are opposed, and then diverges
MISFIT_HEIGHT = 0.3  # in spacings: a chord of this height is as likely to lead to another sheet as not
STEP_PENALTY = 5.6  # an offset between two tangent planes counts as this many times as much distance
MIN_LINK_CONDUCTANCE = 1e-3  # a smaller facet is a tie, as on a lattice
MIN_NEIGHBOUR_COUNT = 3  # fewer define no plane, since the farthest has no weight; the nearest ones replace them
MAX_LINKS = 10  # of one sample; a Voronoi cell among random samples has more facets with the probability 0.002
TIE_TOLERANCE = 1e-5  # relative: strengths that differ by less are equal but for rounding
WIDE_SEARCH_FACTOR = 4  # this many times as many points are searched where most candidates face away
TINY_ANGLE = 1e-4  # parallel normals are taken to turn by this angle along their chord
MAX_CELL_RADIUS = 6.0  # in spacings: twice the distance of the candidates, which closes a cell at a boundary
UNLINKED_CONFIDENCE = 0.1  # of a facet between samples that are not linked, relative to one between linked ones
MAX_RESIDUAL_VARIANCE = 1e-10  # relative: points with less variance outside three directions lie in space


class _Pairs(NamedTuple):
    """M samples with k others each. Vectors are in the frame of the first sample, and lengths in its spacing."""

    chords: Tensor  # [3, M, k]
    normals: Tensor  # [3, M, k] of the other samples
    other_heights: Tensor  # [M, k] the chords' components along those normals
    spacing: Tensor  # [M, k] the larger of the two samples'

    @property
    def turns(self) -> Tensor:
        """The distances [M, k] that the angles between the normals add."""
        cosines = self.normals[2]
        opposition = 1 + OPPOSITION_WIDTH / (1 + cosines).clamp(min=TINY_ANGLE)
        return TURN_PENALTY * self.spacing * (1 - cosines) * opposition

    @property
    def squared_steps(self) -> Tensor:
        """The squared distances [M, k] that the offsets between the tangent planes add.

        Along a convex or concave patch, or across a crease, the chord's components along the two normals have opposite
        signs. Otherwise the smaller of them is the offset.
        """
        height, other = self.chords[2], self.other_heights
        return (
            STEP_PENALTY * torch.maximum(torch.minimum(height, other), -torch.maximum(height, other)).relu()
        ).square()

    @property
    def misfits(self) -> Tensor:
        """The squared heights [M, k] of the chords along the mean normals, in units of `MISFIT_HEIGHT`."""
        return ((self.chords[2] + self.other_heights) / (2 * MISFIT_HEIGHT * self.spacing)).square()

    def flip_normals(self, signs: Tensor | float) -> "_Pairs":
        return self._replace(normals=self.normals * signs, other_heights=self.other_heights * signs)

    def unfold(self) -> Tensor:
        """Return the stretched sites [M, 2, k] of the other samples.

        The surface is unrolled like a cylinder: the chord becomes an arc along the direction in which the normal turns.
        A strip is inserted across that direction, so that the two sides of a crease still agree about their facets.
        """
        x, y, z = self.chords
        half_angles = (self.normals[2].clamp(-1, 1).acos() / 2).clamp(min=TINY_ANGLE)
        turn = self.normals[:2] + TINY_ANGLE * self.chords[:2]
        turn_x, turn_y = turn * turn.square().sum(0).clamp(min=1e-30).rsqrt()
        along = (x * turn_x + y * turn_y) * half_angles.cos() - z * half_angles.sin()
        across = y * turn_x - x * turn_y
        scale = (self.chords.square().sum(0) / (along.square() + across.square()).clamp(min=1e-20)).sqrt()
        along = along * scale * half_angles / half_angles.sin() + along.sign() * self.turns
        across = across * scale
        stretch = (1 + self.squared_steps / (along.square() + across.square()).clamp(min=1e-20)).sqrt()
        return torch.stack([along * turn_x - across * turn_y, along * turn_y + across * turn_x], 1) * stretch[:, None]


class _Surface(NamedTuple):
    """The n samples of a surface in three coordinates."""

    points: Tensor  # [n, 3]
    normals: Tensor  # [n, 3]
    is_oriented: Tensor  # [n] whether the normal's sign is known
    spacing: Tensor  # [n]

    def orient_pairs(self, rows: Tensor, others: Tensor) -> _Pairs:
        """Pair `rows` [M] with `others` [M, k]. An unknown sign is chosen so that the distance is shorter."""
        frames = complete_frames(gather_rows(self.normals, rows))
        centre_spacing = gather_rows(self.spacing, rows)[:, None]
        offsets = gather_rows(self.points, others).sub_(gather_rows(self.points, rows)[:, None])
        chords = (frames @ offsets.div_(centre_spacing[:, :, None]).mT).transpose(0, 1).contiguous()
        normals = (frames @ gather_rows(self.normals, others).mT).transpose(0, 1).contiguous()
        spacing = (gather_rows(self.spacing, others) / centre_spacing).clamp(min=1)
        pairs = _Pairs(chords, normals, (chords * normals).sum(0), spacing)
        lengths = chords.square().sum(0).sqrt()
        unflipped, flipped = ((lengths + p.turns).square() + p.squared_steps for p in (pairs, pairs.flip_normals(-1)))
        is_unsigned = ~(gather_rows(self.is_oriented, others) & gather_rows(self.is_oriented, rows)[:, None])
        return pairs.flip_normals(1 - 2 * (is_unsigned & (flipped < unflipped)).double())

    def mark_opposed(self, neighbour_lists: Tensor) -> Tensor:
        """Return a mask [M, k] of the entries of `neighbour_lists` that are known to face away from the first."""
        normals = gather_rows(self.normals, neighbour_lists)
        is_oriented = gather_rows(self.is_oriented, neighbour_lists)
        return (compute_dots(normals, normals[:, :1]) < OPPOSED_COSINE) & is_oriented & is_oriented[:, :1]


@dataclass(frozen=True)
class Sheets:
    """The links between the n samples of a surface. Each list is padded with its own sample."""

    surface: _Surface
    is_rough: Tensor  # [n] whether the nearest neighbours may lie on several sheets
    links: Tensor  # [n, MAX_LINKS] where the sample is not rough, its nearest neighbours
    misfit: Tensor  # [n] the mean misfit over the facets of the sample's cell; zero where it is not rough
    neighbours: Tensor  # [n, k] on the sample's own sheet

    def extend_lists(self, rows: Tensor, count: int, query: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Return lists [M, ≤ count] for `rows` [M] that are longer than their `neighbours`, and stay on their sheets.

        The list of a rough sample holds its `neighbours`, followed by the nearest samples that are linked to them.
        """
        surface = self.surface

        def follow_links(near: Tensor) -> Tensor:
            centres = near[:, :1]
            ring = torch.cat([centres, gather_rows(self.links, near).flatten(1).sort()[0]], 1)
            is_dropped = _mark_members(ring, near) | (ring == ring.roll(1, 1))
            ring = move_padding_last(torch.where(is_dropped, centres, ring))[:, :count]
            ring = torch.where(surface.mark_opposed(ring), centres, ring)
            offsets = gather_rows(surface.points, ring) - gather_rows(surface.points, centres)
            ring = ring.gather(1, compute_squared_norms(offsets).argsort(stable=True))
            return move_padding_last(torch.cat([near, ring], 1))[:, :count]

        def search_block(block: Tensor) -> Tensor:
            lists = query(block, count)
            return torch.where(surface.mark_opposed(lists), lists[:, :1], lists)

        count = min(count, len(self.links))
        is_rough = gather_rows(self.is_rough, rows)
        lists = rows.new_empty(len(rows), count)
        lists[is_rough] = map_blocks(follow_links, gather_rows(self.neighbours, rows[is_rough]), width=16 * count)
        if len(plain := find_nonzero(~is_rough)):
            lists[plain] = map_blocks(search_block, rows[plain], width=count)
        return lists

    def compute_confidence(self, edges: Tensor) -> Tensor:
        """Return a weight [E] in (0, 1] for each of `edges` [2, E], which is 1 for a link within a flat sheet."""

        def compute_block(tails: Tensor, heads: Tensor) -> Tensor:
            misfit = self.surface.orient_pairs(tails, heads[:, None]).misfits[:, 0]
            misfit = misfit + gather_rows(self.misfit, tails) + gather_rows(self.misfit, heads)
            is_linked = (gather_rows(self.links, tails) == heads[:, None]).any(1) | ~gather_rows(self.is_rough, tails)
            return torch.where(is_linked, 1, UNLINKED_CONFIDENCE) / (1 + misfit).square()

        return map_blocks(compute_block, edges[0], edges[1], width=2 * MAX_LINKS)


def _mark_members(queries: Tensor, table: Tensor) -> Tensor:
    """Return a mask [M, k] of the `queries` [M, k] that occur in their row of `table` [M, K]."""
    queries, table = queries.int(), table.int()
    is_member = torch.zeros_like(queries, dtype=torch.bool)
    for columns in table.split(4 * MAX_LINKS, 1):
        is_member |= (columns[:, :, None] - queries[:, None]).abs_().amin(1) == 0
    return is_member


def project_into_space(points: Tensor, tangents: Tensor, search: NeighbourSearch) -> tuple[Tensor, Tensor, Tensor]:
    """Return `points` [n, D] in three coordinates, the normals [n, 3] of their `tangents` [n, 2, D], and a mask [n].

    The mask holds the points of the shapes that span only three dimensions, for which the projection is a rigid motion.
    """
    shapes = search.shapes
    is_spatial = torch.ones_like(points[:, 0], dtype=torch.bool)
    if points.shape[1] > 3:
        probes = gather_rows(points, search.probes.rows)
        variances, axes = compute_principal_components((probes - probes[:, :1]).mT, 4)
        is_spatial = shapes.broadcast(variances[:, 3] < MAX_RESIDUAL_VARIANCE * variances[:, 0])

        def project_block(rows: Tensor, block_points: Tensor, block_tangents: Tensor) -> Tensor:
            return torch.cat([block_points[:, None], block_tangents], 1) @ shapes.gather(axes[:, :3], rows).mT

        projected = map_blocks(project_block, enumerate_rows(points), points, tangents, width=6 * points.shape[1])
        points, tangents = projected[:, 0].contiguous(), projected[:, 1:]
    return points, torch.linalg.cross(tangents[:, 0], tangents[:, 1]), is_spatial


def _build_surface(
    points: Tensor, pca_normals: Tensor, validated: ValidatedNormals | None, spacing: Tensor, candidates: Tensor
) -> _Surface:
    """Return the surface with the `validated` normals where they are accurate, and else with estimated ones.

    Normals are estimated for the rows of `candidates` [M, K]. The other samples keep their `pca_normals` [n, 3].
    """
    normals = pca_normals
    neighbour_lists = candidates[:, :NORMAL_NEIGHBOUR_COUNT]
    if validated is None:
        normals = estimate_normals(points, normals, neighbour_lists, spacing)
        return _Surface(points, normals, torch.zeros_like(spacing, dtype=torch.bool), spacing)
    normals = torch.where(validated.is_accurate[:, None], validated.normals, normals)
    neighbour_lists = neighbour_lists[~gather_rows(validated.is_accurate, candidates[:, 0])]
    normals = estimate_normals(points, normals, neighbour_lists, spacing)
    normals = torch.where(compute_dots(normals, validated.normals)[:, None] < 0, -normals, normals)
    return _Surface(points, normals, validated.is_oriented, spacing)


def _correct_for_opposed_sheets(
    surface: _Surface, candidates: Tensor, query: Callable[[Tensor, int], Tensor]
) -> tuple[_Surface, Tensor]:
    """Return the surface with the spacing of each sample's own sheet, and `candidates` [M, K] with enough of it."""
    rows, count = candidates[:, 0], candidates.shape[1]
    sheet_fractions = 1 - map_blocks(surface.mark_opposed, candidates, width=4 * count).double().mean(1)

    def search_block(block: Tensor) -> Tensor:
        lists = query(block, WIDE_SEARCH_FACTOR * count)
        is_dropped = surface.mark_opposed(lists) & (enumerate_rows(lists.T) >= count // 4)
        return move_padding_last(torch.where(is_dropped, lists[:, :1], lists))[:, :count]

    if len(crowded := find_nonzero(sheet_fractions < 0.5)):
        candidates[crowded] = map_blocks(search_block, rows[crowded], width=4 * WIDE_SEARCH_FACTOR * count)
    spacing = surface.spacing.index_copy(0, rows, gather_rows(surface.spacing, rows) / sheet_fractions.sqrt())
    return surface._replace(spacing=spacing), candidates


def _find_facets(surface: _Surface, candidates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the facets [2, E] of the cells among `candidates` [M, K], their closeness [E], and the mean misfits [M].

    The closeness is the inverse of the stretched distance, in spacings.
    """
    parts = []
    for block in iterate_blocks(len(candidates), candidates.shape[1] ** 2 // 4, candidates.device, 2**18):
        tails, heads = candidates[block, 0], candidates[block, 1:]
        pairs = surface.orient_pairs(tails, heads)
        sites = pairs.unfold()
        squared_distances = sites.square().sum(1)
        valid = (heads != tails[:, None]) & (squared_distances > 0)
        limit = torch.full_like(tails, MAX_CELL_RADIUS, dtype=torch.float64)
        is_facet = compute_conductances(sites, valid, limit)[0] > MIN_LINK_CONDUCTANCE
        cell, slot = is_facet.nonzero().T
        misfits = (pairs.misfits * is_facet).sum(1) / is_facet.sum(1).clamp(min=1)
        parts.append((torch.stack([tails[cell], heads[cell, slot]]), squared_distances[cell, slot].rsqrt(), misfits))
    facets, closeness, misfits = (torch.cat(part, -1) for part in zip(*parts))
    return facets, closeness, misfits


def select_strongest_edges(edges: Tensor, strengths: Tensor, is_active: Tensor) -> Tensor:
    """Return a mask [E] of the `edges` [2, E] that lead from a node that `is_active` [n] to its strongest neighbour.

    This is one round of Borůvka's algorithm. All edges that tie are selected, so the order of the nodes has no effect.
    """
    strengths = strengths * (edges[0] != edges[1])
    best = strengths.new_zeros(len(is_active)).scatter_reduce(0, edges.flatten(), strengths.repeat(2), "amax")
    is_best = strengths > (1 - TIE_TOLERANCE) * gather_rows(best, edges)
    return (is_best & gather_rows(is_active, edges)).any(0)


def _link_samples(surface: _Surface, facets: Tensor, closeness: Tensor, nearest: Tensor, is_rough: Tensor) -> Tensor:
    """Return `Sheets.links`: the `facets` [2, E] that both cells have, and the closest that connect the pieces.

    A sample that is not rough has no facets here. It agrees to those of its `nearest` neighbours [n, k].
    """
    points = surface.points
    count = len(points)
    tails, heads = facets
    keys, reversed_keys = tails * count + heads, heads * count + tails
    is_link = torch.isin(reversed_keys, keys, assume_unique=True)
    to_plain = find_nonzero(~gather_rows(is_rough, heads))
    is_link[to_plain] |= (gather_rows(nearest, heads[to_plain]) == tails[to_plain, None]).any(1)

    plain = nearest[~is_rough, : MAX_LINKS + 1]
    plain_links = torch.stack([plain[:, :1].expand_as(plain), plain]).flatten(1)
    labels = label_components(torch.cat([facets[:, is_link], plain_links], 1), count)
    pieces = gather_rows(labels, facets)
    # Two whole parts that face away from each other stay apart.
    between_parts = find_nonzero(
        (gather_rows(labels.bincount(), pieces) >= CANDIDATE_COUNT).all(0) & (pieces[0] != pieces[1])
    )
    closeness = closeness.index_fill(0, between_parts[surface.mark_opposed(facets[:, between_parts].T)[:, 1]], 0)
    while (is_bridge := select_strongest_edges(pieces, closeness, torch.ones_like(is_rough))).any():
        is_link |= is_bridge
        pieces = gather_rows(label_components(pieces[:, is_bridge], count), pieces)

    keys = find_unique_keys(torch.cat([keys[is_link], reversed_keys[is_link]]))
    tails, heads = keys // count, keys % count
    lengths = compute_squared_norms(gather_rows(points, tails) - gather_rows(points, heads))
    links = build_padded_lists(tails, heads, lengths, enumerate_rows(nearest), MAX_LINKS)

    def pad_lists(lists: Tensor) -> Tensor:
        return torch.cat([lists[:, :MAX_LINKS], nearest[:, :1].expand(-1, max(0, MAX_LINKS - lists.shape[1]))], 1)

    return torch.where(is_rough[:, None], pad_lists(links), pad_lists(nearest[:, 1:]))


def _select_neighbours(surface: _Surface, links: Tensor, candidates: Tensor, k: int) -> Tensor:
    """Return lists [M, k] of the linked `candidates` [M, K], filled up with the nearest that are a few links away."""
    centres = candidates[:, :1]
    ring = gather_rows(links, candidates[:, 0])
    is_linked = _mark_members(candidates, ring) & (candidates != centres)
    is_near = is_linked
    for _ in range(max(1, math.isqrt(k // 4) - 1)):  # r links reach about 4 r² samples
        is_near = is_near | _mark_members(candidates, gather_rows(links, ring).flatten(1))
        ring = torch.where(is_near, candidates, centres)
    is_near = is_near & ~is_linked & ~surface.mark_opposed(candidates) & (candidates != centres)
    is_selected = is_linked | (is_near & (is_near.cumsum(1) < k - is_linked.sum(1, keepdim=True)))
    return move_padding_last(torch.where(is_selected, candidates, centres))[:, :k]


@torch.no_grad()
def separate_sheets(
    charts: Charts,
    nearest: Tensor,
    validated: ValidatedNormals | None,
    exempt_rows: Tensor,
    search: NeighbourSearch,
    query: Callable[[Tensor, int], Tensor],
) -> Sheets | None:
    """Return the sheets of a surface whose `charts` are fitted to the `nearest` neighbours [n, k].

    The result is None if no chart is rough, or if the points do not span exactly three dimensions. The `exempt_rows`
    keep their lists. `query(rows, count)` returns the lists of the `count` nearest points.
    """
    roughness = charts.roughness
    thresholds = NOISE_MARGIN * search.shapes.median(roughness)
    noise = torch.zeros_like(thresholds)
    if charts.dim == 2 and (thresholds > MAX_SMOOTH_ROUGHNESS).any():
        noise = estimate_noise_roughness(search, charts, nearest.shape[1])
    max_thresholds = (NOISE_MARGIN * noise).clamp(min=MAX_SMOOTH_ROUGHNESS)
    is_rough = roughness > search.shapes.broadcast(thresholds.minimum(max_thresholds).clamp(min=MIN_ROUGHNESS))
    if validated is not None:
        is_rough |= validated.faces_sheet
    if charts.dim != 2 or charts.origin.shape[1] < 3 or not is_rough.any():
        return None
    points, pca_normals, is_spatial = project_into_space(charts.origin.detach(), charts.frames[:, :2], search)
    is_rough = (is_rough & is_spatial).index_fill_(0, exempt_rows, False)
    if len(rows := find_nonzero(is_rough)) == 0:
        return None
    k = nearest.shape[1]
    candidates = query(rows, max(CANDIDATE_COUNT, 2 * k))
    # k samples of the spacing h fill a disc whose RMS radius is h · sqrt(k / 2π).
    spacing = math.sqrt(2 * math.pi / k) * gather_rows(charts.radius, nearest).mean(1)
    surface = _build_surface(points, pca_normals, validated, spacing, candidates)
    if validated is not None:
        surface, candidates = _correct_for_opposed_sheets(surface, candidates, query)
    facets, closeness, misfits = _find_facets(surface, candidates[:, :CANDIDATE_COUNT])
    links = _link_samples(surface, facets, closeness, nearest, is_rough)
    selected = map_blocks(lambda block: _select_neighbours(surface, links, block, k), candidates, width=64 * k)
    is_short = (selected != selected[:, :1]).sum(1, keepdim=True) < MIN_NEIGHBOUR_COUNT
    selected = torch.where(is_short, gather_rows(nearest, rows), selected)
    misfit = misfits.new_zeros(len(points)).index_copy_(0, rows, misfits)
    return Sheets(surface, is_rough, links, misfit, nearest.index_copy(0, rows, selected))
