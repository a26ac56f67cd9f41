"""Stitching of seams whose two sides do not share their vertices: T-junctions and cracks.

Near-parallel boundary edges are paired, and each seam is classified as a crack, which is closed, or as a gap, which
stays open. A gap, or an offset between two sheets, has a constant width along an edge. A crack comes from rounding,
jitter or two samplings of one curve: within the length of an edge, its sides converge to much less than their maximum
distance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.samples import compact_labels
from .._geometry.search.neighbours import NeighbourSearch, find_linked_representatives
from .._geometry.segments import Segments
from .._linalg.sparse import label_components
from .._util.tensors import (
    enumerate_rows,
    find_nonzero,
    gather_rows,
    iterate_blocks,
    scatter_min,
    scatter_sum,
    stable_argsort,
)
from .editable_mesh import EditableMesh, compute_edge_lengths, project_onto_edges

# Pairing of edges
MAX_PAIR_WIDTH = 0.1  # relative to the longer edge
MIN_PAIR_OVERLAP = 0.4  # the fraction of the shorter edge that lies alongside the longer one
MAX_WIDTH_PER_HEIGHT = 0.3  # An edge farther off, relative to the face's height, is a feature such as a ribbon's side.
CONVERGENCE_RATIO = 0.7  # The sides of a crack come within this fraction of their maximum distance.
NARROW_PAIR_WIDTH = 0.01  # relative to the longer edge. Closer sides also converge if they twist about each other.

# Stitching
CONTACT_WIDTH = 1e-4  # relative to the edge length. No intended gap is this narrow.
CRACK_WIDTH_FACTOR = 4  # A crack is closed up to this multiple of its median width.
MAX_SNAP_DISTANCE = 0.3  # relative to the shorter edge. Endpoints farther apart along a seam stay two vertices.
DEGENERATE_HEIGHT = 1e-6  # relative to the edge length. A lower face has no area.
SLIVER_HEIGHT = 1e-2  # relative to the edge length. A lower face may be an artefact of noise.

# Cost
EDGE_NEIGHBOUR_COUNT = 8  # edges returned by each query along an edge
MAX_QUERY_BISECTIONS = 12  # of an edge, in the search for the edges beside it
MAX_STITCH_ROUNDS = 4  # Each round leaves the parts of a crack that were much wider than the rest.
MAX_DEGENERATE_LAYERS = 8  # of faces that are dropped from a boundary edge


class EdgePairs(NamedTuple):
    """P pairs of near-parallel edges."""

    longer: Tensor  # [P] edge indices
    shorter: Tensor  # [P] the indices of edges that are no longer than those
    widths: Tensor  # [P] the maximum distance between the two where they overlap
    is_converging: Tensor  # [P] bool

    def select(self, mask: Tensor) -> "EdgePairs":
        return EdgePairs(*(field[mask] for field in self))


def measure_edge_pairs(longer: Tensor, shorter: Tensor) -> tuple[Tensor, Tensor]:
    """Return the widths [P] between two sets of edges [P, 2, D], and a mask [P] of the pairs that converge.

    The width is infinite unless the edges overlap, are nearly parallel and are close.
    """
    parameters, offsets = project_onto_edges(shorter, longer)
    extent = parameters.diff(dim=1)
    clamped = parameters.clamp(0, 1)
    overlap = clamped.diff(dim=1)[:, 0].abs()

    # The offset is linear in the parameter of the longer edge. Expand it about the centre of the overlap.
    slope = offsets.diff(dim=1)[:, 0] / extent.masked_fill(extent == 0, 1)
    centre_offset = offsets[:, 0] + slope * (clamped.mean(1, keepdim=True) - parameters[:, :1])
    half_change = slope * overlap[:, None] / 2
    widths = torch.maximum((centre_offset - half_change).norm(dim=1), (centre_offset + half_change).norm(dim=1))
    closest_parameter = -(centre_offset * slope).sum(1) / slope.square().sum(1).clamp(min=1e-300)
    min_widths = (centre_offset + slope * closest_parameter.clamp(-0.5, 0.5)[:, None]).norm(dim=1)

    lengths = compute_edge_lengths(longer)
    slope_norms = slope.norm(dim=1)
    is_overlapping = overlap * lengths > MIN_PAIR_OVERLAP * compute_edge_lengths(shorter)
    is_parallel = slope_norms < lengths / 2
    is_pair = is_overlapping & is_parallel & (widths <= MAX_PAIR_WIDTH * lengths)
    is_twisting = (widths < NARROW_PAIR_WIDTH * lengths) & (slope_norms > (1 - CONVERGENCE_RATIO) * widths)
    is_converging = (min_widths < CONVERGENCE_RATIO * widths) | is_twisting
    return widths.masked_fill(~is_pair, torch.inf), is_converging


def _find_edge_pairs(edges: Tensor, face_indices: Tensor, shapes: Segments) -> EdgePairs:
    """Return the pairs among `edges` [E, 2, D] within each shape, except those with equal `face_indices` [E]."""
    edge_count = len(edges)
    lengths = compute_edge_lengths(edges)
    first, second = _find_candidate_pairs(edges, lengths, shapes)
    is_first_longer = (lengths[first] > lengths[second]) | ((lengths[first] == lengths[second]) & (first < second))
    keys = torch.where(is_first_longer, first * edge_count + second, second * edge_count + first)
    keys = keys[face_indices[first] != face_indices[second]].unique()
    longer = keys // edge_count
    shorter = keys % edge_count

    widths = edges.new_empty(len(keys))
    is_converging = torch.empty_like(keys, dtype=torch.bool)
    for rows in iterate_blocks(len(keys), 4 * edges.shape[2], keys.device):
        widths[rows], is_converging[rows] = measure_edge_pairs(
            gather_rows(edges, longer[rows]), gather_rows(edges, shorter[rows])
        )
    return EdgePairs(longer, shorter, widths, is_converging).select(widths.isfinite())


def _find_candidate_pairs(edges: Tensor, lengths: Tensor, shapes: Segments) -> Tensor:
    """Return index pairs [2, P] of an edge and another edge whose midpoint lies beside it.

    Each edge is bisected until the midpoints that are nearest to each segment cover the whole segment.
    """
    queries = edges.mean(1)
    search = NeighbourSearch(queries, shapes)
    edge_indices = enumerate_rows(edges)
    half_extent = 0.5  # of a segment, relative to its edge
    pairs = []
    for _ in range(MAX_QUERY_BISECTIONS):
        distances, neighbours = search(queries, EDGE_NEIGHBOUR_COUNT, shapes.get_owners(edge_indices))
        query_lengths = gather_rows(lengths, edge_indices)
        is_in_range = distances < (half_extent + MAX_PAIR_WIDTH) * query_lengths[:, None]
        rows, columns = (is_in_range & (neighbours != edge_indices[:, None])).nonzero().T
        pairs.append(torch.stack([edge_indices[rows], neighbours[rows, columns]]))

        is_covered = distances[:, -1].square() - distances[:, 0].square() >= (half_extent * query_lengths).square()
        is_covered |= shapes.gather(shapes.sizes <= EDGE_NEIGHBOUR_COUNT, edge_indices)
        uncovered = find_nonzero(~is_covered & is_in_range[:, 0])
        if len(uncovered) == 0:
            break
        half_extent /= 2
        shifts = half_extent * gather_rows(edges, edge_indices[uncovered]).diff(dim=1)[:, 0]
        edge_indices = edge_indices[uncovered].repeat(2)
        queries = torch.cat([queries[uncovered] - shifts, queries[uncovered] + shifts])
    return torch.cat(pairs, 1)


def detect_damaged_boundaries(mesh: EditableMesh, rounding_error: Tensor) -> Tensor:
    """Return a mask [B] of the meshes with a degenerate boundary face or a seam, given their `rounding_error` [B]."""
    degenerate_faces = _find_degenerate_boundary_faces(mesh, rounding_error)
    seam_halfedges = gather_rows(mesh.boundary_halfedges, _find_closable_pairs(mesh, 0, rounding_error)[0].longer)
    return mesh.shapes.mark_owners(torch.cat([mesh.faces[degenerate_faces, 0], mesh.get_tail_nodes(seam_halfedges)]))


def drop_degenerate_boundary_faces(mesh: EditableMesh, noise: Tensor) -> EditableMesh:
    """Drop the degenerate faces at the boundary, unless no other is left. They would form a false boundary."""
    for _ in range(MAX_DEGENERATE_LAYERS):
        if len(mesh.boundary_halfedges) == 0:
            break
        remainder = mesh.drop_faces(_find_degenerate_boundary_faces(mesh, noise))
        if remainder is mesh or len(remainder.faces) == 0:
            break
        mesh = remainder
    return mesh


def _find_degenerate_boundary_faces(mesh: EditableMesh, noise: Tensor) -> Tensor:
    """Return the indices of the zero-area faces that have a boundary edge.

    A sliver with two or more boundary edges is included if it is lower than the coordinate `noise` [B].
    """
    halfedges = mesh.boundary_halfedges
    heights, lengths = mesh.compute_heights_and_lengths(halfedges)
    face_indices = halfedges // 3
    is_dangling = gather_rows(face_indices.bincount(), face_indices) > 1
    min_heights = (SLIVER_HEIGHT * lengths).minimum(mesh.shapes.gather(noise, mesh.get_tail_nodes(halfedges)))
    return face_indices[(heights < DEGENERATE_HEIGHT * lengths) | (is_dangling & (heights < min_heights))]


def close_seams(mesh: EditableMesh, tolerance: float, rounding_error: Tensor) -> EditableMesh:
    """Stitch the boundary edges that are in contact or separated by a crack. If none are, return `mesh` itself."""
    for _ in range(MAX_STITCH_ROUNDS):
        if len(mesh.boundary_halfedges) < 2:
            break
        pairs, max_widths = _find_closable_pairs(mesh, tolerance, rounding_error)
        if len(max_widths) == 0:
            break
        mesh = _stitch_pairs(mesh, pairs, max_widths).drop_duplicate_faces()
    return mesh


def _find_closable_pairs(mesh: EditableMesh, tolerance: float, rounding_error: Tensor) -> tuple[EdgePairs, Tensor]:
    """Return the P pairs of boundary edges to stitch, and the width [P] up to which the seam of each is closed.

    Edges are in contact within the weld `tolerance`, and within the `rounding_error` [B] of the coordinates if that is
    small relative to the height of the face.
    """
    halfedges = mesh.boundary_halfedges
    ends = mesh.get_end_nodes(halfedges)
    pairs = _find_edge_pairs(gather_rows(mesh.nodes, ends), halfedges // 3, mesh.shapes.group_rows(ends[:, 0]))
    if len(pairs.longer) == 0:
        return pairs, pairs.widths
    heights, lengths = (gather_rows(values, pairs.longer) for values in mesh.compute_heights_and_lengths(halfedges))
    tails = ends[pairs.longer, 0]
    feature_widths = MAX_WIDTH_PER_HEIGHT * heights
    contact_widths = (CONTACT_WIDTH * lengths).maximum(mesh.shapes.gather(rounding_error, tails))
    contact_widths = contact_widths.minimum(feature_widths).clamp(min=tolerance)

    is_voting = _find_closest_pairs(pairs, len(ends)) & (pairs.widths <= contact_widths.maximum(feature_widths))
    is_separated = (pairs.widths > contact_widths)[is_voting]
    is_narrow = (pairs.widths < NARROW_PAIR_WIDTH * lengths)[is_voting]
    crack_widths = _estimate_crack_widths(pairs.select(is_voting), is_separated, is_narrow, ends, len(mesh.nodes))

    max_widths = contact_widths.maximum(crack_widths[tails].minimum(crack_widths[ends[pairs.shorter, 0]]))
    is_closable = pairs.widths <= max_widths
    return pairs.select(is_closable), max_widths[is_closable]


def _find_closest_pairs(pairs: EdgePairs, edge_count: int) -> Tensor:
    """Return a mask [P] of the pairs whose shorter edge is in no narrower pair."""
    min_widths = scatter_min(pairs.longer, pairs.widths, pairs.widths.new_full((edge_count,), torch.inf))
    min_widths = scatter_min(pairs.shorter, pairs.widths, min_widths)
    return pairs.widths <= gather_rows(min_widths, pairs.shorter)


def _estimate_crack_widths(
    pairs: EdgePairs, is_separated: Tensor, is_narrow: Tensor, ends: Tensor, node_count: int
) -> Tensor:
    """Return the width [node_count] up to which the seam at each node is closed.

    It is zero unless most of the seam's pairs with `is_separated` [P] converge. A seam is a connected component of
    pairs, so the tapering end of a gap is outvoted by the rest of it. A single pair may cross by chance, so it counts
    as a seam only with `is_narrow` [P]. `ends` [E, 2] are the nodes of the edges.
    """
    pair_nodes = torch.cat([gather_rows(ends, pairs.longer), gather_rows(ends, pairs.shorter)], 1)
    links = torch.stack([pair_nodes[:, :3].flatten(), pair_nodes[:, 1:].flatten()])
    seam_labels = label_components(links, node_count)
    is_seam = scatter_sum(gather_rows(seam_labels, pair_nodes[:, 0]), 1 + is_narrow.long(), node_count) > 1

    pair_labels = gather_rows(seam_labels, pair_nodes[is_separated, 0])
    pairs = pairs.select(is_separated)
    pair_counts = pair_labels.bincount(minlength=node_count)
    converging_counts = scatter_sum(pair_labels, pairs.is_converging.long(), node_count)
    cracks = find_nonzero(is_seam & (2 * converging_counts > pair_counts))

    # Sort by seam and then by width, to read off the median of each seam.
    widths, order = pairs.widths.sort(stable=True)
    widths = gather_rows(widths, stable_argsort(gather_rows(pair_labels, order)))
    median_indices = pair_counts.cumsum(0) - (pair_counts + 1) // 2
    medians = widths.new_zeros(node_count)
    medians[cracks] = widths[median_indices[cracks]]
    return CRACK_WIDTH_FACTOR * gather_rows(medians, seam_labels)


def _stitch_pairs(mesh: EditableMesh, pairs: EdgePairs, max_widths: Tensor) -> EditableMesh:
    """Weld each endpoint of a pair to an endpoint of the other edge, or insert it there if it lies between them."""
    node_count = len(mesh.nodes)
    ends = mesh.get_end_nodes(mesh.boundary_halfedges)
    target_edges = torch.cat([pairs.longer, pairs.shorter])
    target_nodes = gather_rows(ends, target_edges)
    source_nodes = gather_rows(ends, torch.cat([pairs.shorter, pairs.longer]))
    target_positions = gather_rows(mesh.nodes, target_nodes)
    lengths = target_positions.diff(dim=1).norm(dim=2)
    parameters = project_onto_edges(gather_rows(mesh.nodes, source_nodes), target_positions)[0]

    shorter_lengths = lengths[len(max_widths) :]
    snap_distances = max_widths[:, None].minimum(MAX_SNAP_DISTANCE * shorter_lengths).repeat(2, 1)
    is_snapped = torch.minimum(parameters.abs(), (1 - parameters).abs()) * lengths <= snap_distances
    nearer_ends = target_nodes.gather(1, (parameters > 0.5).long())
    representatives = find_linked_representatives(
        torch.stack([source_nodes[is_snapped], nearer_ends[is_snapped]]), node_count
    )

    rows, columns = (~is_snapped & (parameters > 0) & (parameters < 1)).nonzero().T
    halfedges = gather_rows(mesh.boundary_halfedges, target_edges[rows])
    inserted = gather_rows(compact_labels(representatives), source_nodes[rows, columns])
    mesh = mesh.weld_nodes(representatives)
    is_corner = (gather_rows(mesh.faces, halfedges // 3) == inserted[:, None]).any(1)
    keys = (halfedges * node_count + inserted)[~is_corner].unique()
    halfedges = keys // node_count
    inserted = keys % node_count

    # Sort by half-edge and then from tail to head.
    parameters = project_onto_edges(gather_rows(mesh.nodes, inserted)[:, None], mesh.get_end_positions(halfedges))[0]
    order = stable_argsort(parameters[:, 0])
    order = gather_rows(order, stable_argsort(gather_rows(halfedges, order)))
    return mesh.split_halfedges(gather_rows(halfedges, order), gather_rows(inserted, order))
