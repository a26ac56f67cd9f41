"""Intrinsic triangulations: half-edge connectivity, the tufted cover, Delaunay flips and vertex rings.

Half-edge 3f + c runs from corner c of face f to corner c + 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..._linalg.sparse import label_components
from ..._util.memory import check_memory
from ..._util.tensors import (
    allocate_empty,
    build_padded_lists,
    enumerate_rows,
    find_nonzero,
    find_unique_keys,
    gather_rows,
    iterate_blocks,
    map_blocks,
    scatter_min,
    sort_keys,
)
from ..segments import Segments

MOLLIFICATION_MARGIN = 1e-5  # every triangle inequality holds by this fraction of the mean edge length
FLIP_TOLERANCE = 1e-10  # cot α + cot β must be this far below zero, or rounding could flip an edge back and forth
PRIORITY_MULTIPLIER = (
    0x61C8864680B583EB  # odd, so that its products modulo 2^64 permute the indices (Fibonacci hashing)
)
FACE_WIDTH = 48  # the temporary values for each face of a block, which then stays in the cache of a CPU
BYTES_PER_RING_ENTRY = 56  # seven index arrays exist at once while the rings grow


@dataclass(frozen=True)
class IntrinsicTriangulation:
    """A closed oriented surface that covers the mesh, given by edge lengths and the gluing of half-edges.

    A closed oriented mesh is its own cover. Any other mesh gets a front and a back copy of each face, glued around each
    edge (the tufted cover of Sharp and Crane, 2020). At a boundary a face is glued to its own back, which acts as a
    mirror. At a non-manifold edge the faces are glued in a cycle.
    """

    faces: Tensor  # [F, 3]
    twin: Tensor  # [3F] the half-edge that each is glued to
    lengths: Tensor  # [F, 3]
    sheets: int  # how many times the mesh is covered
    shapes: Segments  # of the faces of one sheet


@dataclass(frozen=True)
class DelaunayTriangulation(IntrinsicTriangulation):
    """A triangulation in which cot α + cot β ≥ 0 for the two angles opposite each edge."""

    cotangents: Tensor  # [3F] of the angle opposite each half-edge


@dataclass(frozen=True)
class EdgeGroups:
    """The half-edges of a mesh, grouped by undirected edge. It unpacks as `order, counts`."""

    order: Tensor  # [3F] the half-edges, sorted by undirected edge
    counts: Tensor  # [E] the number of half-edges on each edge
    is_paired: bool  # whether each edge consists of two opposite half-edges, as in a closed oriented mesh

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.order, self.counts))

    @cached_property
    def boundary_halfedges(self) -> Tensor:
        """The boundary half-edges, which are the only ones on their edge."""
        return self.order[:0] if self.is_paired else self.order[self.counts.cumsum(0)[self.counts == 1] - 1]

    @cached_property
    def nonmanifold_halfedges(self) -> Tensor:
        """The half-edges of the edges that have more than two faces."""
        if self.is_paired or not (is_nonmanifold := self.counts > 2).any():
            return self.order[:0]
        return self.order[is_nonmanifold.repeat_interleave(self.counts, output_size=len(self.order))]

    @property
    def successors(self) -> Tensor:
        """The index [3F] into `order` of the entry that follows each, cyclically within its edge."""
        return (enumerate_rows(self.order) + 1).index_add_(0, self.counts.cumsum(0) - 1, self.counts, alpha=-1)

    @cached_property
    def twins(self) -> Tensor:
        """The next half-edge [3F] on the edge of each: the other one of a pair, and itself on the boundary."""
        order = self.order
        twins = allocate_empty(order, len(order))
        if self.is_paired:
            return twins.scatter_(0, order[::2], order[1::2]).scatter_(0, order[1::2], order[::2])
        return twins.scatter_(0, order, gather_rows(order, self.successors))


def group_halfedges(faces: Tensor, vertex_count: int) -> EdgeGroups:
    """Group the half-edges of `faces` [F, 3], whose entries are less than `vertex_count`, by undirected edge."""

    def compute_keys(tails: Tensor) -> Tensor:
        heads = _get_heads(tails)
        return torch.maximum(tails, heads).add_(torch.minimum(tails, heads), alpha=vertex_count)

    def are_opposite(keys: Tensor, ascending: Tensor) -> Tensor:
        return (keys[:, 0] == keys[:, 1]) & (ascending[:, 0] != ascending[:, 1])

    keys, order = sort_keys(map_blocks(compute_keys, faces, width=FACE_WIDTH).flatten(), vertex_count**2)
    if len(keys) % 2 == 0:
        is_opposite = are_opposite(keys.view(-1, 2), _is_ascending(faces, order).view(-1, 2))
        if is_opposite.all() & (keys[2::2] != keys[:-2:2]).all():
            return EdgeGroups(order, order.new_full((1,), 2).expand(len(order) // 2), True)
    return EdgeGroups(order, keys.unique_consecutive(return_counts=True)[1], False)


def _get_heads(faces: Tensor) -> Tensor:
    """Return `faces.roll(-1, 1)`, the heads [F, 3] of the half-edges. A CPU interleaves the columns faster."""
    first, second, third = faces.unbind(1)
    return torch.stack([second, third, first], 1)


def compute_side_lengths(points: Tensor, faces: Tensor) -> Tensor:
    """Return the lengths [F, 3] of the half-edges."""
    coordinates = points.T.contiguous().unbind()  # a CPU gathers scalars ten times as fast as rows

    def compute_block(block: Tensor) -> Tensor:
        corners = torch.stack([*block.unbind(1), block[:, 0]])
        squared_lengths = points.new_full((), torch.finfo(points.dtype).tiny)  # sqrt has no gradient at zero
        for coordinate in coordinates:
            values = gather_rows(coordinate, corners)
            differences = values[1:] - values[:-1]
            squared_lengths = torch.addcmul(squared_lengths, differences, differences)
        return torch.stack(squared_lengths.sqrt().unbind(), 1)

    return map_blocks(compute_block, faces, width=FACE_WIDTH)


def mollify_lengths(lengths: Tensor, shapes: Segments) -> Tensor:
    """Add a constant to the `lengths` [F, 3] of each shape, in place, so that a + b - c ≥ margin · mean length."""
    a, b, c = lengths.detach().T
    perimeters = (a + b).add_(c)
    margins = shapes.reduce_min(perimeters.sub(a.maximum(b).maximum(c), alpha=2))
    growth = (MOLLIFICATION_MARGIN / 3 * shapes.mean(perimeters) - margins).clamp(min=0)
    return lengths.add_(shapes.broadcast(growth)[:, None])


def _is_ascending(faces: Tensor, order: Tensor) -> Tensor:
    """Return whether each half-edge in `order` [3F] runs to a vertex of greater index."""
    return gather_rows(map_blocks(lambda tails: tails < _get_heads(tails), faces, width=FACE_WIDTH).flatten(), order)


def find_unpaired_halfedges(faces: Tensor, groups: EdgeGroups) -> Tensor:
    """Return one half-edge of each edge that does not consist of two opposite half-edges.

    A closed oriented mesh has none.
    """
    order, counts = groups
    ascending = _is_ascending(faces, order)
    last = counts.cumsum(0) - 1
    return gather_rows(order, last[(counts != 2) | gather_rows(ascending == ascending.roll(1), last)])


def build_tufted_cover(points: Tensor, faces: Tensor, groups: EdgeGroups, shapes: Segments) -> IntrinsicTriangulation:
    """Build the cover, with mollified lengths, of `faces` [F, 3] on `points` [N, D]. `shapes` partitions the faces."""
    lengths = mollify_lengths(compute_side_lengths(points, faces), shapes)
    if groups.is_paired:
        return IntrinsicTriangulation(faces, groups.twins, lengths, 1, shapes)
    # Glue each face to the next one around the edge. `back` is the same half-edge in the back copy of its face.
    order = groups.order
    ascending = _is_ascending(faces, order)
    back = order.sub(order % 3, alpha=2).add_(3 * len(faces) + 2)
    up = torch.where(ascending, order, back)
    down = gather_rows(torch.where(ascending, back, order), groups.successors)
    twin = allocate_empty(order, 2 * len(order)).scatter_(0, up, down).scatter_(0, down, up)
    faces = torch.cat([faces, _get_heads(faces).flip(1)])
    return IntrinsicTriangulation(faces, twin, torch.cat([lengths, lengths.flip(1)]), 2, shapes)


def compute_triangle_area(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Apply Heron's formula sqrt(s (s - a) (s - b) (s - c)), with s = (a + b + c) / 2."""
    return _compute_quadruple_area(a, b, c) / 4


def _compute_quadruple_area(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    total = a + b
    difference = a - b
    return ((total + c) * (total - c) * (c + difference) * (c - difference)).clamp(min=1e-300).sqrt()


def _compute_side_cotangents(sides: Tensor) -> Tensor:
    """Return cot α = (b² + c² - a²) / (4 · area) [3, ...] opposite each of the `sides` [3, ...] of triangles."""
    squares = sides * sides
    perimeters = sides.sum(0)
    first, second, third = torch.sub(perimeters, sides, alpha=2)
    return torch.sub(squares.sum(0), squares, alpha=2) * (perimeters * first * second * third).clamp(min=1e-300).rsqrt()


def compute_cotangents(lengths: Tensor) -> Tensor:
    """Return the cotangent [F, 3] of the angle opposite each half-edge, from the `lengths` [F, 3]."""

    def compute_block(block: Tensor) -> Tensor:
        return torch.stack(_compute_side_cotangents(torch.stack(block.unbind(1))).unbind(), 1)

    return map_blocks(compute_block, lengths, width=FACE_WIDTH)


def compute_corner_angles(lengths: Tensor) -> Tensor:
    """Return the angle [F, 3] at the tail of each half-edge, from the `lengths` [F, 3]."""
    return torch.pi / 2 - compute_cotangents(lengths).roll(-1, 1).atan()


def compute_apex(base: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and y ≥ 0 of the point at distance `left` from (0, 0) and `right` from (base, 0)."""
    twice_base = base + base
    x = (base * base + left * left - right * right) / twice_base
    y = _compute_quadruple_area(base, left, right) / twice_base
    return x, y


def get_next_halfedge(halfedge: Tensor) -> Tensor:
    return torch.where(halfedge % 3 == 2, halfedge - 2, halfedge + 1)


def get_endpoints(faces: Tensor, halfedges: Tensor) -> Tensor:
    """Return the tails and heads [E, 2] of `halfedges` [E]."""
    return gather_rows(faces.flatten(), torch.stack([halfedges, get_next_halfedge(halfedges)], 1))


def mark_endpoints(faces: Tensor, halfedges: Tensor, count: int) -> Tensor:
    """Return a mask [count] of the vertices that are an endpoint of any of `halfedges`."""
    mask = faces.new_zeros(count, dtype=torch.bool)
    return mask.index_fill_(0, get_endpoints(faces, halfedges).flatten(), True) if len(halfedges) else mask


def label_fans(triangulation: IntrinsicTriangulation) -> Tensor:
    """Label each half-edge [3F] with the fan of faces around its tail to which it belongs."""
    twin = triangulation.twin
    return label_components(torch.stack([enumerate_rows(twin), get_next_halfedge(twin)]), len(twin))


def _to_local_halfedges(halfedges: Tensor, shapes: Segments) -> Tensor:
    """Return the indices that `halfedges` would have in the cover of their shape alone."""
    if len(shapes) == 1:
        return halfedges
    count = len(shapes.shape_index)
    is_back = halfedges >= 3 * count
    owners = gather_rows(shapes.shape_index, halfedges // 3 - is_back * count)
    return halfedges - 3 * (gather_rows(shapes.starts, owners) + is_back * (count - gather_rows(shapes.sizes, owners)))


def _violates_delaunay(cotangents: Tensor) -> Tensor:
    """Return whether the sum of the two `cotangents` [2, ...] is negative, beyond absolute and relative rounding."""
    cotangents = cotangents.detach()
    return cotangents.add(cotangents.abs(), alpha=FLIP_TOLERANCE).sum(0) < -FLIP_TOLERANCE


def _append_spare_face(values: Tensor, fill_value: int) -> Tensor:
    """Return the [3F] or [F, 3] `values` of the half-edges as [3F + 3], followed by three times `fill_value`."""
    result = allocate_empty(values, values.numel() + 3)
    result[:-3] = values.flatten()
    result[-3:] = fill_value
    return result


def make_delaunay(triangulation: IntrinsicTriangulation) -> DelaunayTriangulation:
    """Flip edges until the triangulation is intrinsically Delaunay. The surface itself does not change.

    Each round flips a set of edges that share no face, and synchronises with the host once. The new lengths are
    differentiable in the old ones.
    """
    sheets, shapes = triangulation.sheets, triangulation.shapes
    spare = len(triangulation.twin)  # the index to which the deferred edges of a round write, instead of being removed
    tails = _append_spare_face(triangulation.faces, 0)
    twin = _append_spare_face(triangulation.twin, spare)
    lengths = _append_spare_face(triangulation.lengths, 1)
    del triangulation  # frees its tensors, unless the caller holds a reference
    cotangents = compute_cotangents(lengths.view(-1, 3)).flatten()

    is_pending = torch.empty_like(twin, dtype=torch.bool)  # marks the lower half-edge of each edge that must flip
    for rows in iterate_blocks(len(twin), FACE_WIDTH // 3, twin.device):
        is_violating = _violates_delaunay(torch.stack([cotangents[rows], gather_rows(cotangents, twin[rows])]))
        is_pending[rows] = is_violating & (torch.arange(rows.start, rows.stop, device=twin.device) < twin[rows])
    face_priorities = twin.new_empty(spare // 3)
    rotations = torch.arange(3, device=twin.device)[:, None, None]
    while len(edges := find_nonzero(is_pending[:spare])):
        # An edge is deferred unless it has the lowest pseudo-random priority in both of its faces.
        pairs = torch.stack([edges, gather_rows(twin, edges)])
        faces = pairs // 3
        priorities = _to_local_halfedges(edges, shapes).expand(2, -1) * PRIORITY_MULTIPLIER
        face_priorities.scatter_reduce_(0, faces.flatten(), priorities.flatten(), "amin", include_self=False)
        is_deferred = (gather_rows(face_priorities, faces) != priorities).any(0)

        # The faces abc and bad, as the half-edges [[ab, ba], [bc, ad], [ca, db]], become adc and bcd.
        halfedges = (pairs + rotations).remainder_(3).add_(faces, alpha=3)
        _, _, bc, ad, ca, db = gather_rows(lengths, halfedges).flatten(0, 1)
        exterior_angles = gather_rows(cotangents, halfedges.flatten(0, 1)[2::3]).atan().sum(0)  # π minus the angle cad
        cd = torch.hypot(torch.addcmul(ad, ca, exterior_angles.cos()), ca * exterior_angles.sin())
        sides = torch.stack([ad, bc, cd, cd, ca, db]).view(halfedges.shape)
        halfedges = halfedges.masked_fill(is_deferred, spare)
        written = halfedges.flatten()
        lengths.index_copy_(0, written, sides.flatten())
        cotangents.index_copy_(0, written, _compute_side_cotangents(sides).flatten())

        # Two sides move to the indices of the old diagonal. Their twins may move too, so they are read after a write.
        targets, diagonals, _ = halfedges.flatten(1)
        _, sources, apexes = halfedges.flip(1).flatten(1)
        tails.index_copy_(0, diagonals, gather_rows(tails, apexes))
        twin.index_copy_(0, gather_rows(twin, sources), targets)
        twin.index_copy_(0, targets, gather_rows(twin, sources)).index_copy_(0, diagonals, sources)

        pairs = torch.stack([written, gather_rows(twin, written)])
        is_violating = _violates_delaunay(gather_rows(cotangents, pairs))
        is_pending.index_fill_(0, pairs.flatten(), False).index_copy_(0, torch.minimum(*pairs), is_violating)
    faces = tails[:spare].view(-1, 3)
    return DelaunayTriangulation(faces, twin[:spare], lengths[:spare].view(-1, 3), sheets, shapes, cotangents[:spare])


def grade_sizes(sizes: Tensor, edges: Tensor, max_increases: Tensor, rounds: int = 8) -> Tensor:
    """Reduce `sizes` [n] so that they grow by at most `max_increases` [E] across `edges` [2, E]."""
    for _ in range(rounds):
        for tail, head in (edges, edges.flip(0)):
            sizes = scatter_min(head, gather_rows(sizes, tail) + max_increases, sizes)
    return sizes


def find_ring_neighbours(points: Tensor, edges: Tensor, depth: int, max_count: int = 48) -> Tensor:
    """Return the nearest vertices [N, ≤ max_count] within `depth` steps along `edges` [2, E] of each vertex.

    A row starts with its own vertex, and is padded with it.
    """
    size = len(points)
    indices = torch.cat([edges, edges.flip(0), enumerate_rows(points).expand(2, -1)], 1)
    keys = find_unique_keys(indices[0] * size + indices[1])
    starts = torch.searchsorted(keys, size * torch.arange(size + 1, device=keys.device))
    centre = keys // size
    member = keys % size
    adjacent = member
    valence = starts.diff()
    for _ in range(depth - 1):
        # Bounds the quadratic cost around a high-valence vertex.
        counts = gather_rows(valence, member).clamp(max=4 * max_count)
        check_memory("the rings", BYTES_PER_RING_ENTRY * int(counts.sum()), counts.device, "lower ChartSettings.rings")
        entry = torch.repeat_interleave(counts)
        slot = gather_rows(gather_rows(starts, member) + counts - counts.cumsum(0), entry) + enumerate_rows(entry)
        keys = find_unique_keys(torch.cat([keys, gather_rows(centre, entry) * size + gather_rows(adjacent, slot)]))
        if len(keys) == len(centre):  # every ring holds its whole component
            break
        centre = keys // size
        member = keys % size
    distances = map_blocks(
        lambda a, b: (gather_rows(points, a) - gather_rows(points, b)).norm(dim=1),
        centre,
        member,
        width=points.shape[1],
    )
    return build_padded_lists(centre, member, distances, enumerate_rows(points), max_count)
