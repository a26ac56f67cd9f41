"""Removal of geometry that a mesh stores more than once: duplicate vertices, and the back of double-sided faces.

Duplicate vertices occur in triangle soups and along texture seams. They may differ by noise, whose size is estimated
from the distances between duplicate edges.

Back faces are found by patches. A patch is a connected set of faces that meet two at an edge without folding onto each
other. The front and the back of a polygon are two patches on the same vertices, however each is triangulated.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.mesh.triangulation import group_halfedges
from .._geometry.samples import find_first_duplicates
from .._geometry.search.kd_tree import compute_z_order
from .._geometry.search.neighbours import NeighbourSearch, find_close_representatives
from .._linalg.sparse import label_components
from .._util.tensors import (
    compute_dots,
    compute_squared_norms,
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    hash_indices,
    map_blocks,
    scatter_min,
    scatter_sum,
)
from .editable_mesh import EditableMesh, find_collapsed_faces, project_onto_edges, sort_face_corners
from .seams import MAX_WIDTH_PER_HEIGHT, measure_edge_pairs

# Duplicate vertices
NOISE_SAMPLE_COUNT = 1000  # edges whose duplicates are measured
SMALL_NOISE = 0.02  # relative to the edge length. Larger noise is accepted only if most sampled edges have a duplicate.
WELD_TOLERANCE_FACTOR = 2  # the tolerance, in median distances between duplicate edges

# Back faces
MIN_FOLD_COSINE = 0.8  # of the angle between two faces at their edge, above which one lies on the other
MAX_EAR_VALENCE = 4  # faces at the tip of an ear of an isolated polygon, counting both its sides

# Cost
BRUTE_FORCE_SAMPLE_COUNT = 4  # vertices that are compared with all others
GRID_CELL_SIZE = 8  # in tolerances. Duplicates within one grid cell are merged without a neighbour search.
WELD_NEIGHBOUR_COUNT = 4  # in each round of the neighbour search


class _EdgeMatches(NamedTuple):
    """The result of a search for the duplicates of sampled edges. M edges have a duplicate that converges to them."""

    is_noisy: Tensor  # [B] whether most duplicates converge, as noisy copies do and the sides of a gap do not
    is_widespread: bool  # whether most of the sampled edges have a duplicate
    distances: Tensor  # [M] from the duplicate
    lengths: Tensor  # [M]


def estimate_weld_tolerance(mesh: EditableMesh) -> float:
    """Return the distance within which vertices are noisy duplicates, or zero if the edges show no such noise."""
    if len(mesh.boundary_halfedges) > 1:
        tolerance = _estimate_tolerance_from_edges(mesh, mesh.boundary_halfedges, _find_seam_halfedges(mesh))
        if tolerance > 0:
            return tolerance
    if detect_noisy_duplicate_vertices(mesh, BRUTE_FORCE_SAMPLE_COUNT):
        return _estimate_tolerance_from_edges(mesh, mesh.edge_halfedges, mesh.edge_halfedges)
    return 0


def detect_noisy_duplicate_boundaries(mesh: EditableMesh) -> Tensor:
    """Return a mask [B] of the meshes whose boundary edges have noisy duplicates. `mesh` must have a boundary."""
    return _match_duplicate_edges(mesh, mesh.boundary_halfedges, _find_seam_halfedges(mesh)).is_noisy


def detect_noisy_duplicate_vertices(mesh: EditableMesh, sample_count: int) -> Tensor:
    """Return a mask [B] of the meshes in which each sampled vertex has a near-duplicate, as on a separate back.

    Up to `sample_count` vertices are sampled, beginning with the first one of the first face.
    """
    shapes = mesh.shapes
    masks = []
    for face_indices in mesh.face_shapes.sample_strided(sample_count).rows.T:
        vertices, next_vertices, _ = gather_rows(mesh.nodes, gather_rows(mesh.faces, face_indices)).unbind(1)
        radii = SMALL_NOISE * (vertices - next_vertices).norm(dim=1)
        is_close = compute_squared_norms(mesh.nodes - shapes.broadcast(vertices)) < shapes.broadcast(radii * radii)
        masks.append(shapes.sum(is_close.long()) > 1)
    return torch.stack(masks).all(0)


def _estimate_tolerance_from_edges(mesh: EditableMesh, queries: Tensor, candidates: Tensor) -> float:
    """Return the tolerance implied by the duplicates of the half-edges `queries` among the half-edges `candidates`."""
    is_noisy, is_widespread, distances, lengths = _match_duplicate_edges(mesh, queries, candidates)
    if is_noisy and (is_widespread or (distances / lengths).median() < SMALL_NOISE):
        return WELD_TOLERANCE_FACTOR * float(distances.median())
    return 0


def _match_duplicate_edges(mesh: EditableMesh, queries: Tensor, candidates: Tensor) -> _EdgeMatches:
    """Search the half-edges `candidates` for the duplicates of a sample of the half-edges `queries`."""
    shapes = mesh.shapes
    query_shapes = shapes.group_rows(mesh.get_tail_nodes(queries))
    midpoints = mesh.get_end_positions(queries).mean(1)
    queries = gather_rows(queries, query_shapes.sample_probes(midpoints, NOISE_SAMPLE_COUNT).valid_rows)
    query_tails = mesh.get_tail_nodes(queries)
    query_edges = mesh.get_end_positions(queries)
    heights, lengths = mesh.compute_heights_and_lengths(queries)

    candidate_edges = mesh.get_end_positions(candidates)
    search = NeighbourSearch(candidate_edges.mean(1), shapes.group_rows(mesh.get_tail_nodes(candidates)))
    neighbours = search(query_edges.mean(1), WELD_NEIGHBOUR_COUNT, shapes.get_owners(query_tails))[1]
    neighbour_edges = gather_rows(candidate_edges, neighbours)
    forward_distances = (neighbour_edges - query_edges[:, None]).norm(dim=3).amax(2)
    reversed_distances = (neighbour_edges.flip(2) - query_edges[:, None]).norm(dim=3).amax(2)
    is_same_face = gather_rows(candidates, neighbours) // 3 == queries[:, None] // 3
    distances = torch.minimum(forward_distances, reversed_distances)
    distances, closest = distances.masked_fill(is_same_face, torch.inf).min(1)

    matched = find_nonzero(distances < MAX_WIDTH_PER_HEIGHT * heights.minimum(lengths))
    noisy = matched
    if len(matched):
        is_converging = measure_edge_pairs(query_edges[matched], neighbour_edges[matched, closest[matched]])[1]
        noisy = matched[is_converging]
    is_noisy = 2 * shapes.count_rows(query_tails[noisy]) > shapes.count_rows(query_tails[matched])
    return _EdgeMatches(is_noisy, 2 * len(matched) > len(queries), distances[noisy], lengths[noisy])


def _find_seam_halfedges(mesh: EditableMesh) -> Tensor:
    """Return one half-edge of each edge that is on the boundary, or may have been before welding.

    Two of three duplicates may already have closed an edge.
    """
    if torch.equal(mesh.seam_mask, mesh.boundary_mask):
        return mesh.boundary_halfedges
    ends = mesh.get_end_nodes(mesh.edge_halfedges)
    is_welded_shape = mesh.shapes.any(mesh.seam_mask != mesh.boundary_mask)
    was_boundary = gather_rows(mesh.seam_mask, ends).all(1) & mesh.shapes.gather(is_welded_shape, ends[:, 0])
    return mesh.edge_halfedges[was_boundary | (mesh.edge_groups.counts == 1)]


def _cluster_nodes(mesh: EditableMesh, node_indices: Tensor, tolerance: float) -> Tensor:
    """Return a representative [n] for each node, by single-linkage clustering of the ascending `node_indices`.

    Nodes within `tolerance` are linked. All other nodes represent themselves.
    """
    nodes = mesh.shapes.append_shape_index(mesh.nodes)
    if tolerance == 0 and len(node_indices) == len(nodes):
        return find_first_duplicates(nodes)
    representatives = enumerate_rows(nodes)
    positions = gather_rows(nodes, node_indices)
    if tolerance == 0:
        first_equal = find_first_duplicates(positions)
        return representatives.index_copy_(0, node_indices, gather_rows(node_indices, first_equal))

    first_in_cell = find_first_duplicates((positions / (GRID_CELL_SIZE * tolerance)).floor())
    is_near_first = (positions - gather_rows(positions, first_in_cell)).norm(dim=1) <= tolerance
    representatives[node_indices] = torch.where(is_near_first, gather_rows(node_indices, first_in_cell), node_indices)

    node_indices = gather_rows(
        node_indices, compute_z_order(positions[:, :3])
    )  # The search is several times faster in Z-order.
    while True:  # A vertex of high valence has more duplicates than one search returns.
        node_indices = node_indices[gather_rows(representatives, node_indices) == node_indices]
        positions = gather_rows(nodes, node_indices)
        distances, neighbours = NeighbourSearch(positions)(positions, WELD_NEIGHBOUR_COUNT)
        is_close = distances <= tolerance
        representatives[node_indices] = gather_rows(node_indices, find_close_representatives(neighbours, is_close))
        representatives = gather_rows(representatives, representatives)
        if len(node_indices) <= WELD_NEIGHBOUR_COUNT or not is_close[:, -1].any():
            return representatives


def weld_duplicate_vertices(mesh: EditableMesh, tolerance: float) -> EditableMesh:
    """Merge the boundary nodes that lie within `tolerance`, unless that would join two parts at isolated vertices."""
    if len(mesh.boundary_halfedges) == 0:
        return mesh
    is_candidate = mesh.boundary_mask
    if tolerance > 0 and len(closed_nodes := find_nonzero(mesh.seam_mask & ~is_candidate)):
        distances, nearest = NeighbourSearch(gather_rows(mesh.nodes, closed_nodes))(mesh.nodes[is_candidate], 1)
        is_candidate = is_candidate.index_fill(0, closed_nodes[nearest[distances <= tolerance]], True)
    representatives = _cluster_nodes(mesh, find_nonzero(is_candidate), tolerance)
    duplicates = find_nonzero(representatives != enumerate_rows(representatives))
    if len(duplicates) == 0:
        return mesh

    # A cluster that spans several components gets one representative in each.
    components = _label_welded_components(mesh.faces, representatives)
    detached = find_nonzero(components != gather_rows(components, representatives))
    keys = torch.stack([representatives[detached], components[detached]], 1)
    representatives[detached] = detached[find_first_duplicates(keys)]
    return mesh.weld_nodes(representatives)


def _label_welded_components(faces: Tensor, representatives: Tensor) -> Tensor:
    """Return component labels [n], where faces are connected if they share a node, or an edge after welding."""
    order, counts = group_halfedges(gather_rows(representatives, faces), len(representatives))
    first_at_edge = gather_rows(order, counts.cumsum(0) - counts).repeat_interleave(counts)
    first_at_node = find_first_members(faces.flatten(), len(representatives)).clamp(max=len(order) - 1)
    corner_pairs = torch.stack(
        [torch.cat([order, enumerate_rows(order)]), torch.cat([first_at_edge, first_at_node[faces.flatten()]])]
    )
    face_pairs = corner_pairs[:, find_nonzero(corner_pairs[0] != corner_pairs[1])] // 3
    return gather_rows(label_components(face_pairs, len(faces)), first_at_node // 3)


def weld_back_faces(mesh: EditableMesh, tolerance: float) -> EditableMesh:
    """Weld each patch that only duplicates other faces to those faces, within `tolerance`.

    A closed patch must duplicate a single other patch: a cube that is enclosed by other cubes is a separate part.
    """
    is_interior = (mesh.valences > 0) & ~mesh.boundary_mask
    if not is_interior.any():
        return mesh
    representatives = _cluster_nodes(mesh, find_nonzero(mesh.valences > 0), tolerance)
    duplicates = find_nonzero(representatives != enumerate_rows(representatives))
    duplicates = duplicates[is_interior[duplicates] | is_interior[representatives[duplicates]]]
    if len(duplicates) == 0:
        return mesh

    welded_faces = gather_rows(representatives, mesh.faces)
    polygons, is_multi_sided = _label_polygons(EditableMesh(mesh.samples, welded_faces, mesh.original_faces))
    patches, is_closed = _label_patches(mesh)
    # For a polygon with two sides, this is the patch of the other side.
    opposite_patches = gather_rows(torch.add(*_compute_group_extrema(polygons, patches)), polygons) - patches
    min_opposite, max_opposite = _compute_group_extrema(patches, opposite_patches)
    is_unique_face = ~is_multi_sided & ~find_collapsed_faces(welded_faces)
    has_unique_face = patches[is_unique_face].bincount(minlength=len(patches)) > 0
    is_back = ~has_unique_face & (~is_closed | (min_opposite == max_opposite))

    is_welded = welded_faces[gather_rows(is_back, patches)].flatten().bincount(minlength=len(representatives)) > 0
    return mesh.weld_nodes(
        torch.where(gather_rows(is_welded, representatives), representatives, enumerate_rows(representatives))
    )


def detect_back_faces(mesh: EditableMesh) -> Tensor:
    """Return a mask [B] of the meshes that may be double-sided: those with a non-manifold edge or a folded ear."""
    is_nonmanifold = mesh.shapes.mark_owners(mesh.get_tail_nodes(mesh.edge_groups.nonmanifold_halfedges))
    return is_nonmanifold | mesh.shapes.any(_detect_folded_ears(mesh))


def drop_back_faces(mesh: EditableMesh) -> EditableMesh:
    """Keep only the first of the patches on the same vertices. `mesh` must have no duplicate faces."""
    if not detect_back_faces(mesh):
        return mesh
    patches = _label_patches(mesh)[0]
    return mesh.select_faces(gather_rows(_find_front_patches(mesh.faces, patches), patches) == patches)


def _detect_folded_ears(mesh: EditableMesh) -> Tensor:
    """Return a mask [n] of the nodes that may be the tip of an ear of an isolated two-sided polygon.

    Every vertex of such a polygon has two folded edges. That is tested at the nodes with few faces, and then at the
    neighbours of those that pass.
    """
    tails = mesh.faces.flatten()
    twins = mesh.edge_groups.twins

    def detect_creases(node_mask: Tensor) -> tuple[Tensor, Tensor]:
        halfedges = find_nonzero(gather_rows(node_mask, tails))
        is_folded = _detect_folds(mesh, torch.stack([halfedges, gather_rows(twins, halfedges)], 1))
        return scatter_sum(gather_rows(tails, halfedges), is_folded.long(), len(node_mask)) > 1, halfedges

    is_tip, halfedges = detect_creases((mesh.valences <= MAX_EAR_VALENCE) & ~mesh.boundary_mask)
    if not is_tip.any():
        return is_tip
    tips, neighbours = mesh.get_end_nodes(halfedges).T
    is_crease = detect_creases(scatter_sum(neighbours, gather_rows(is_tip, tips).long(), len(is_tip)) > 0)[0]
    return is_tip & (scatter_sum(tips, gather_rows(~is_crease, neighbours).long(), len(is_tip)) == 0)


def _compute_group_extrema(groups: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum [F] and the maximum [F] of the integer `values` [F] for each label in `groups` [F]."""
    initial = torch.full_like(values, 2**40)
    return scatter_min(groups, values, initial), -scatter_min(groups, -values, initial)


def _label_polygons(mesh: EditableMesh) -> tuple[Tensor, Tensor]:
    """Return a label [F] that all sides of a polygon share, and a mask [F] of the polygons with several sides."""
    first_equal = find_first_duplicates(sort_face_corners(mesh.faces))
    is_distinct = (first_equal == enumerate_rows(first_equal)) & ~find_collapsed_faces(mesh.faces)
    polygons = enumerate_rows(first_equal)
    is_front = torch.zeros_like(is_distinct)
    if is_distinct.any():
        patches = _label_patches(mesh.select_faces(is_distinct))[0]
        front_patches = gather_rows(_find_front_patches(mesh.faces[is_distinct], patches), patches)
        polygons[is_distinct] = find_nonzero(is_distinct)[
            gather_rows(find_first_members(patches, len(patches)), front_patches)
        ]
        is_front[is_distinct] = front_patches == patches
    polygons = gather_rows(polygons, first_equal)
    has_back = polygons[~is_front].bincount(minlength=len(polygons)) > 0
    return polygons, gather_rows(has_back, polygons)


def _detect_folds(mesh: EditableMesh, twins: Tensor) -> Tensor:
    """Return a mask [H] of the pairs of half-edges `twins` [H, 2], each on one edge, whose faces lie on each other."""

    def detect_block(block: Tensor) -> Tensor:
        edges = mesh.get_end_positions(block[:, 0])
        offsets = project_onto_edges(gather_rows(mesh.nodes, mesh.get_opposite_nodes(block)), edges)[1]
        return compute_dots(*offsets.unbind(1)) > MIN_FOLD_COSINE * offsets.norm(dim=2).prod(1)

    return map_blocks(detect_block, twins, width=8 * mesh.nodes.shape[1])


def _label_patches(mesh: EditableMesh) -> tuple[Tensor, Tensor]:
    """Return the patch [F] of each face, numbered in order of appearance, and whether each patch is closed [F]."""
    order, counts = mesh.edge_groups
    last_indices = counts.cumsum(0)[counts == 2] - 1
    twins = gather_rows(order, torch.stack([last_indices - 1, last_indices], 1))
    face_pairs = twins[~_detect_folds(mesh, twins)] // 3
    patches = label_components(face_pairs.T, len(mesh.faces))
    interior_side_counts = 2 * gather_rows(patches, face_pairs[:, 0]).bincount(minlength=len(patches))
    return patches, interior_side_counts == 3 * patches.bincount(minlength=len(patches))


def _find_front_patches(faces: Tensor, patches: Tensor) -> Tensor:
    """Return, for each patch, the first patch with the same set of vertices. Sets are compared by sums of hashes."""
    node_count = int(faces.max()) + 1
    keys = (patches[:, None] * node_count + faces).unique()
    nodes = keys % node_count
    hashes = torch.stack([torch.ones_like(nodes), nodes, hash_indices(nodes), hash_indices(hash_indices(nodes + 1))], 1)
    return find_first_duplicates(scatter_sum(keys // node_count, hashes, int(patches.max()) + 1))
