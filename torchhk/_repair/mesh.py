"""The mesh repair pipeline: drop invalid faces, weld duplicates, close seams and undo coarse quantisation.

`repair_mesh` changes one mesh. `detect_mesh_damage` applies the tests of all its steps to a union of meshes, and
`repair_mesh_union` applies the steps that need no statistic of a mesh.
"""

from collections.abc import Callable

from torch import Tensor

from .._geometry.mesh.domain import Mesh
from .._geometry.samples import Samples, find_first_duplicates
from .._util.tensors import enumerate_rows, gather_rows
from .duplicates import (
    detect_back_faces,
    detect_noisy_duplicate_boundaries,
    detect_noisy_duplicate_vertices,
    drop_back_faces,
    estimate_weld_tolerance,
    weld_back_faces,
    weld_duplicate_vertices,
)
from .editable_mesh import EditableMesh, find_collapsed_faces
from .quantisation import Quantisation, dequantise_mesh, detect_coarse_meshes, estimate_coarse_mesh_steps
from .seams import close_seams, detect_damaged_boundaries, drop_degenerate_boundary_faces

AREA_SAMPLE_COUNT = 2000  # faces per shape, of which at least one must have an area
QUICK_AREA_SAMPLE_COUNT = 8  # These are tested first, and nearly always suffice.


def detect_mesh_damage(mesh: EditableMesh, repair: bool, quantisation: Quantisation | None) -> Tensor:
    """Return a mask [B] of the meshes that `repair_mesh` may change or reject. All their points must be finite."""
    return mesh.shapes.any(mesh.valences == 0) | _detect_surface_damage(mesh, repair, quantisation)


def _detect_surface_damage(mesh: EditableMesh, repair: bool, quantisation: Quantisation | None) -> Tensor:
    """Return a mask [B] of the meshes that may have other damage than unreferenced vertices."""
    groups = mesh.edge_groups
    is_damaged = mesh.face_shapes.any(mesh.detect_doubled_faces()) | ~_detect_area(mesh, QUICK_AREA_SAMPLE_COUNT)
    if not groups.is_paired:
        is_damaged |= mesh.face_shapes.any(find_collapsed_faces(mesh.faces))
        is_damaged |= mesh.face_shapes.mark_owners(groups.nonmanifold_halfedges // 3)
    if not repair:
        return is_damaged
    if quantisation is not None:
        is_damaged |= detect_coarse_meshes(mesh, quantisation)
    is_damaged |= mesh.shapes.any(_detect_equal_nodes(mesh))
    is_damaged |= detect_noisy_duplicate_vertices(mesh, 1)
    is_damaged |= detect_back_faces(mesh)
    if groups.is_paired:
        return is_damaged

    # The remaining tests search among the boundary edges, which in a triangle soup are all the edges.
    mesh = mesh.select_faces(mesh.get_face_mask(~is_damaged))
    if len(mesh.faces) and len(mesh.boundary_halfedges):
        is_damaged |= detect_noisy_duplicate_boundaries(mesh)
        is_damaged |= detect_damaged_boundaries(mesh, _get_rounding_error(mesh, quantisation))
    return is_damaged


def _detect_equal_nodes(mesh: EditableMesh) -> Tensor:
    """Return a mask [n] of the nodes that have the coordinates of an earlier node of their shape."""
    first_equal = find_first_duplicates(mesh.shapes.append_shape_index(mesh.nodes))
    return first_equal != enumerate_rows(first_equal)


def _get_rounding_error(mesh: EditableMesh, quantisation: Quantisation | None) -> Tensor:
    return mesh.nodes.new_zeros(len(mesh.shapes)) if quantisation is None else quantisation.rounding_error


def repair_mesh(
    samples: Samples, faces: Tensor, depth: int, repair: bool, quantisation: Quantisation | None = None
) -> Mesh:
    """Drop the faces that are duplicated, collapsed or use a missing point, and then the unreferenced vertices.

    `faces` [F, 3] index the points of `samples`. With `repair`, also weld vertices, close seams, drop the back of
    double-sided surfaces, and allow for the `quantisation` of the coordinates. `depth` is that of `Mesh`.
    """
    mesh = _drop_faces_with_missing_points(samples, faces)
    # An open mesh skips this test, whose searches along the boundary cost as much as the steps themselves.
    if not mesh.edge_groups.is_paired or detect_mesh_damage(mesh, repair, quantisation):
        mesh = _apply_repairs(mesh, repair, quantisation)
    return Mesh(mesh.samples, mesh.faces, depth, mesh.edge_groups, mesh.original_faces)


def repair_mesh_union(mesh: EditableMesh, repair: bool, quantisation: Quantisation) -> tuple[EditableMesh, Tensor]:
    """Remove the exact duplicates and the unreferenced vertices of a union of meshes, whose points are all finite.

    Also return a mask [B] of the meshes that have no other damage, for which that is the result of `repair_mesh`.
    Raise a `ValueError` if any mesh has no area.
    """
    _check_area(mesh)  # No mesh may lose all its faces.
    is_coarse = detect_coarse_meshes(mesh, quantisation) & repair
    mesh = _remove_exact_duplicates(mesh, repair)
    is_damaged = is_coarse | _detect_surface_damage(mesh, repair, quantisation)
    return _drop_unreferenced_nodes(mesh), ~is_damaged


def _remove_exact_duplicates(mesh: EditableMesh, repair: bool) -> EditableMesh:
    """Drop duplicate and collapsed faces. With `repair`, also weld the boundary vertices that coincide."""
    mesh = mesh.drop_duplicate_faces()
    _check_area(mesh)
    return _apply_welding(weld_duplicate_vertices, mesh, 0) if repair else mesh


def _apply_repairs(mesh: EditableMesh, repair: bool, quantisation: Quantisation | None) -> EditableMesh:
    """Apply the steps of `repair_mesh` in turn. A step that finds no damage returns its argument."""
    coarse_steps = None
    if repair and quantisation is not None:
        coarse_steps = estimate_coarse_mesh_steps(mesh, quantisation)
    mesh = _remove_exact_duplicates(mesh, repair)
    if repair:
        mesh = _repair_connectivity(mesh, quantisation)
    mesh = _drop_unreferenced_nodes(mesh)
    return mesh if coarse_steps is None else dequantise_mesh(mesh, coarse_steps)


def _repair_connectivity(mesh: EditableMesh, quantisation: Quantisation | None) -> EditableMesh:
    """Weld exact back faces, then noisy duplicates, then close seams.

    The exact steps come first, so that their cases do not distort the statistics from which tolerances are estimated.
    """
    mesh = _apply_welding(weld_back_faces, mesh, 0)
    mesh = drop_back_faces(mesh)

    tolerance = estimate_weld_tolerance(mesh)
    if tolerance > 0:
        mesh = _apply_welding(weld_duplicate_vertices, mesh, tolerance)
        tolerance *= 2  # for the few duplicates in the tail of the noise distribution
        mesh = _apply_welding(weld_duplicate_vertices, mesh, tolerance)
        mesh = _apply_welding(weld_back_faces, mesh, tolerance)
        mesh = drop_back_faces(mesh)
    if len(mesh.boundary_halfedges) == 0:
        return mesh

    rounding_error = _get_rounding_error(mesh, quantisation)
    mesh = drop_degenerate_boundary_faces(mesh, rounding_error.clamp(min=tolerance))
    stitched_mesh = close_seams(mesh, tolerance, rounding_error)
    return mesh if stitched_mesh is mesh else drop_back_faces(stitched_mesh)


def _apply_welding(
    weld: Callable[[EditableMesh, float], EditableMesh], mesh: EditableMesh, tolerance: float
) -> EditableMesh:
    """Call `weld`, and drop the faces that it has collapsed or made equal."""
    welded_mesh = weld(mesh, tolerance)
    if welded_mesh is not mesh:
        mesh = welded_mesh.drop_duplicate_faces()
        _check_area(mesh)
    return mesh


def _drop_faces_with_missing_points(samples: Samples, faces: Tensor) -> EditableMesh:
    """Return the mesh of the faces whose points are all finite, with point indices converted to node indices."""
    if len(samples.index) == len(samples.nodes):
        return EditableMesh(samples, faces, enumerate_rows(faces))
    is_finite = gather_rows(samples.mass_fraction > 0, faces).all(1)
    if not is_finite.any():
        raise ValueError(
            f"every face uses a missing point: each of the {len(faces)} rows of `faces` indexes a row of `points` "
            "that is not finite; pass finite coordinates for the corners of at least one face"
        )
    return EditableMesh(samples, gather_rows(samples.index, faces), enumerate_rows(faces)).select_faces(is_finite)


def _detect_area(mesh: EditableMesh, sample_count: int) -> Tensor:
    """Return a mask [B] of the meshes in which one of up to `sample_count` sampled faces has an area."""
    if len(mesh.faces) == 0:
        return mesh.shapes.sizes < 0
    corners = gather_rows(mesh.nodes, gather_rows(mesh.faces, mesh.face_shapes.sample_strided(sample_count).rows))
    sides = corners[:, :, 1:] - corners[:, :, :1]
    return (sides.prod(2).sum(2).square() < (1 - 1e-12) * sides.square().sum(3).prod(2)).any(1)


def _check_area(mesh: EditableMesh) -> None:
    if not (_detect_area(mesh, QUICK_AREA_SAMPLE_COUNT).all() or _detect_area(mesh, AREA_SAMPLE_COUNT).all()):
        raise ValueError(
            "faces have no area: the corners of each coincide or are collinear; check `points` and `faces`, "
            "or pass faces=None for a point cloud"
        )


def _drop_unreferenced_nodes(mesh: EditableMesh) -> EditableMesh:
    is_referenced = mesh.valences > 0
    if is_referenced.all():
        return mesh
    samples = mesh.samples.select(is_referenced)
    return EditableMesh(
        samples, gather_rows(is_referenced.cumsum(0) - 1, mesh.faces), mesh.original_faces, mesh.edge_groups
    )
