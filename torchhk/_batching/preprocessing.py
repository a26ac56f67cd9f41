"""Batched assembly of geometries and tangent gradients.

Shapes with the same options and a similar size form a group. One test of the group's disjoint union finds the shapes
that need repair. Meshes lose their exact duplicates and unreferenced vertices together, and a shape with other damage
is repaired alone. The union then runs through the code that assembles a single shape, and the result is split again, so
each shape gets what it would get alone. A shape that would warn or raise an error gets None, and is left to its own
`RootDiscretisation`.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._discretisation.discretisation import Geometry, RootDiscretisation
from .._discretisation.inputs import ManifoldInputs
from .._geometry.cloud.charts import Charts
from .._geometry.cloud.classification import CloudClassification, classify_surfaces
from .._geometry.cloud.dimension import SPATIAL_DIM
from .._geometry.cloud.domain import Cloud, CloudFit, get_neighbour_count, has_full_neighbour_lists
from .._geometry.domain import Domain
from .._geometry.gradient import TangentGradient
from .._geometry.graph import Boundary, Graph
from .._geometry.matrices import Units
from .._geometry.mesh.domain import Mesh
from .._geometry.mesh.triangulation import find_unpaired_halfedges
from .._geometry.problem import Problem, assemble_tangent_gradient
from .._geometry.samples import Samples, compute_centres_and_scales
from .._geometry.search.neighbours import MAX_TREE_DIM, NeighbourSearch, NeighbourTable
from .._geometry.segments import Segments
from .._repair.cloud import detect_cloud_damage, repair_cloud
from .._repair.editable_mesh import EditableMesh
from .._repair.mesh import detect_mesh_damage, repair_mesh, repair_mesh_union
from .._repair.quantisation import Quantisation, detect_sliced_clouds
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, is_host_device
from ..settings import LaplacianSettings
from .disjoint_union import (
    concatenate_indices,
    concatenate_laplacians,
    concatenate_optional,
    split_coo,
    split_laplacian,
)

# The number of coordinates in a group, if every shape is padded to the largest. These affect only the cost.
MAX_CPU_GROUP_COORDINATES = 3 * 2**15
MAX_GPU_GROUP_COORDINATES = 3 * 2**21
MAX_CPU_GRADIENT_VERTICES = 4000  # a larger mesh fills a CPU's cache, and its gradient is assembled faster alone
MAX_LOG10_MAGNITUDE = 30  # of a volume unit, its inverse or a normalised coordinate; beyond it a dtype may overflow


class _Shape(NamedTuple):
    """A shape between two stages of preprocessing."""

    inputs: ManifoldInputs
    samples: Samples
    normals: Tensor | None  # [n, D] at the nodes
    nearest: tuple[Tensor, Tensor] | None = None  # the distances and indices [n, k] of a cloud's nearest neighbours


def assemble_geometries(shapes: Sequence[ManifoldInputs]) -> list[Geometry | None]:
    """Return `RootDiscretisation(shape).geometry` for each shape, or None for a shape that must be built alone.

    The `shapes` are validated and share a device. The points of meshes may require gradients.
    """
    points = [shape.points for shape in shapes]
    normalised = _map_groups(_normalise_shapes, dict(enumerate(shapes)), points, _get_normalisation_key)
    geometries = _map_groups(_assemble_meshes, normalised, points, _get_mesh_key)

    clouds = {i: shape for i, shape in normalised.items() if shape.inputs.faces is None}
    surfaces = _map_groups(_classify_surfaces, clouds, points, _get_surface_key)
    clouds = {i: cloud._replace(inputs=_classify_cloud(cloud.inputs, surfaces.get(i))) for i, cloud in clouds.items()}
    for stage in (_merge_cloud_duplicates, _repair_clouds):
        clouds = _map_groups(stage, clouds, points, _get_cloud_key)
    geometries |= _map_groups(_assemble_clouds, clouds, points, _get_cloud_key)
    return [geometries.get(i) for i in range(len(shapes))]


def assemble_tangent_gradients(problems: Sequence[Problem]) -> list[TangentGradient]:
    """Return the tangent gradient of each problem. The problems share a device, and need not come from a batch."""
    points = [problem.domain.points for problem in problems]
    batched = _map_groups(_assemble_group_gradients, dict(enumerate(problems)), points, _get_gradient_key)
    return [batched[i] if i in batched else assemble_tangent_gradient(problem) for i, problem in enumerate(problems)]


# Grouping


def get_max_group_coordinates(device: torch.device) -> int:
    """Return the number of coordinates that are preprocessed at once on `device`."""
    return MAX_CPU_GROUP_COORDINATES if is_host_device(device) else MAX_GPU_GROUP_COORDINATES


def _map_groups[Item, Result](
    build: Callable[[list[Item]], Sequence[Result | None]],
    items: dict[int, Item],
    points: Sequence[Tensor],
    get_key: Callable[[Item], Hashable | None],
) -> dict[int, Result]:
    """Call `build` on each group of at least two `items`, and return the results that are not None, by shape index.

    `points` holds the [N, D] points of each shape.
    """
    results: dict[int, Result] = {}
    for indices in _partition_by_key(points, {i: get_key(item) for i, item in items.items()}):
        if len(indices) > 1:
            group_results = build([items[i] for i in indices])
            results |= {i: result for i, result in zip(indices, group_results) if result is not None}
    return results


def _partition_by_key(points: Sequence[Tensor], keys: dict[int, Hashable | None]) -> Iterator[list[int]]:
    """Yield the indices of shapes with equal key, ambient dimension and dtype, and with a similar size.

    A shape is omitted if its key is None, or if it has too many coordinates for a k-d tree.
    """
    groups_by_key: dict[Hashable, list[list[int]]] = {}
    for i in sorted(keys, key=lambda i: points[i].shape[0]):
        ambient_dim = points[i].shape[1]
        if keys[i] is None or ambient_dim > MAX_TREE_DIM:
            continue
        groups = groups_by_key.setdefault((keys[i], ambient_dim, points[i].dtype), [[]])
        padded_size = (len(groups[-1]) + 1) * points[i].numel()
        if padded_size > get_max_group_coordinates(points[i].device):
            groups.append([])
        groups[-1].append(i)
    for groups in groups_by_key.values():
        yield from groups


def _get_normalisation_key(shape: ManifoldInputs) -> Hashable | None:
    """Return whether `shape` is a cloud or a mesh, or None for a graph."""
    return shape.faces is None if shape.matrix is None else None


def _normalise_shapes(shapes: Sequence[ManifoldInputs]) -> list[_Shape | None]:
    """Apply `Samples.from_points` to each shape, except those with missing, coincident or extremely distant points."""
    arrays = [shape.points for shape in shapes]
    segments = Segments.from_arrays(arrays)
    points = torch.cat(arrays)
    centres, scales = compute_centres_and_scales(points.detach(), segments)
    nodes = (points - segments.broadcast(centres)).div_(segments.broadcast(scales)[:, None])
    is_in_range = segments.sum(nodes.detach().abs().sum(1)) < 10.0**MAX_LOG10_MAGNITUDE  # false for NaN

    samples = map(
        Samples,
        segments.split(nodes),
        _enumerate_segments(segments),
        segments.split(nodes.new_ones(len(nodes))),
        Segments([centres.shape[1]] * len(shapes), points.device).split(centres.flatten()),
        scales.tolist(),
    )
    return [
        _Shape(shape, part, shape.normals) if is_valid else None
        for shape, part, is_valid in zip(shapes, samples, is_in_range.tolist())
    ]


def _enumerate_segments(segments: Segments) -> Sequence[Tensor]:
    """Return the indices 0, 1, ... of the rows of each shape."""
    offsets = segments.broadcast(segments.starts)
    return segments.split(enumerate_rows(offsets) - offsets)


def _has_extreme_scale(samples: Samples, dim: int) -> bool:
    return dim * abs(math.log10(samples.scale)) > MAX_LOG10_MAGNITUDE


def _concatenate_samples(parts: Sequence[Samples]) -> Samples:
    """Return the union of the nodes of `parts`, each in its own units, with one point for each node."""
    arrays = [part.nodes for part in parts]
    nodes = torch.cat(arrays)
    centre = nodes.new_zeros(nodes.shape[1])
    return Samples(nodes, enumerate_rows(nodes), nodes.new_ones(len(nodes)), centre, 1.0, Segments.from_arrays(arrays))


def _estimate_quantisation(shapes: Sequence[_Shape]) -> Quantisation:
    arrays = [shape.inputs.points for shape in shapes]
    scales = torch.tensor([shape.samples.scale for shape in shapes], dtype=torch.float64, device=arrays[0].device)
    return Quantisation(torch.cat(arrays), scales, Segments.from_arrays(arrays))


def _make_geometry(domain: Domain, shape: ManifoldInputs, laplacian: tuple[Graph, Boundary]) -> Geometry:
    """Return the geometry of one shape, whose `laplacian` has been assembled in a group."""
    scale = domain.samples.scale
    problem = Problem(domain, shape.settings.laplacian, precomputed=laplacian)
    return Geometry(problem, Units(scale**2, scale**domain.dim))


# Meshes


def _get_mesh_key(shape: _Shape) -> Hashable | None:
    """Return the options that the meshes of a group share. Belkin's operator is not batched."""
    operator = shape.inputs.settings.laplacian.operator
    if shape.inputs.faces is None or operator == "belkin" or _has_extreme_scale(shape.samples, 2):
        return None
    return shape.inputs.repair, operator


def _assemble_meshes(shapes: Sequence[_Shape]) -> list[Geometry | None]:
    """Repair and discretise meshes with equal `_get_mesh_key`."""
    options = shapes[0].inputs
    face_arrays = [shape.inputs.faces for shape in shapes if shape.inputs.faces is not None]
    origins = _enumerate_segments(Segments.from_arrays(face_arrays))
    meshes = {
        i: Mesh(shape.samples, face_arrays[i], shape.inputs.settings.charts.rings, origins=origins[i])
        for i, shape in enumerate(shapes)
    }
    union = _concatenate_meshes(list(meshes.values()))
    damaged_indices = find_nonzero(detect_mesh_damage(union, options.repair, _estimate_quantisation(shapes))).tolist()
    repaired = _repair_meshes_together([shapes[i] for i in damaged_indices], [meshes[i] for i in damaged_indices])
    for i, repaired_mesh in zip(damaged_indices, repaired):
        mesh = meshes[i]
        quantisation = Quantisation(shapes[i].inputs.points, mesh.samples.scale)
        try:
            meshes[i] = repaired_mesh or repair_mesh(mesh.samples, mesh.faces, mesh.depth, options.repair, quantisation)
        except ValueError:
            del meshes[i]  # It raises again when it is built alone.
    if not meshes:
        return [None] * len(shapes)
    if damaged_indices:
        union = _concatenate_meshes(list(meshes.values()))

    laplacians = dict(zip(meshes, _assemble_mesh_laplacians(union, options.settings.laplacian)))
    return [
        _make_geometry(meshes[i], shape.inputs, laplacians[i]) if i in meshes else None
        for i, shape in enumerate(shapes)
    ]


def _repair_meshes_together(shapes: Sequence[_Shape], meshes: Sequence[Mesh]) -> list[Mesh | None]:
    """Return the repaired mesh of each shape that `repair_mesh_union` repairs completely, and None for the others."""
    if len(meshes) < 2:
        return [None] * len(meshes)
    original = _concatenate_meshes(meshes)
    try:
        union, is_repaired = repair_mesh_union(original, shapes[0].inputs.repair, _estimate_quantisation(shapes))
    except ValueError:
        return [None] * len(meshes)  # The invalid mesh raises again when it is repaired alone.
    nodes, points, faces = union.shapes, original.shapes, union.face_shapes
    parts = zip(
        nodes.split(union.samples.nodes),
        points.split(union.samples.index - points.broadcast(nodes.starts)),
        points.split(union.samples.mass_fraction),
        faces.split(union.faces - faces.broadcast(nodes.starts)[:, None]),
        faces.split(union.original_faces - faces.broadcast(original.face_shapes.starts)),
    )
    results: list[Mesh | None] = []
    for mesh, is_complete, part in zip(meshes, is_repaired.tolist(), parts):
        shape_nodes, index, mass_fraction, shape_faces, origins = part
        samples = replace(mesh.samples, nodes=shape_nodes, index=index, mass_fraction=mass_fraction)
        results.append(Mesh(samples, shape_faces, mesh.depth, origins=origins) if is_complete else None)
    return results


def _concatenate_meshes(meshes: Sequence[Mesh]) -> EditableMesh:
    samples = _concatenate_samples([mesh.samples for mesh in meshes])
    faces = concatenate_indices([mesh.faces for mesh in meshes], samples.shapes)
    return EditableMesh(samples, faces, enumerate_rows(faces))


def _assemble_mesh_laplacians(union: EditableMesh, settings: LaplacianSettings) -> list[tuple[Graph, Boundary]]:
    """Return the Laplacian of each mesh in `union`.

    A closed, oriented mesh is its own tufted cover, so such meshes are discretised separately from the others.
    """
    nodes = union.shapes
    needs_cover = nodes.mark_owners(union.get_tail_nodes(find_unpaired_halfedges(union.faces, union.edge_groups)))
    laplacians: dict[int, tuple[Graph, Boundary]] = {}
    for shape_mask in (needs_cover, ~needs_cover):
        if shape_indices := find_nonzero(shape_mask).tolist():
            subset = union.select_faces(union.get_face_mask(shape_mask))
            laplacian = Mesh(subset.samples, subset.faces, 0, subset.edge_groups).assemble_laplacian(settings)
            parts = split_laplacian(laplacian, nodes)
            laplacians |= {i: parts[i] for i in shape_indices}
    return [laplacians[i] for i in range(len(nodes))]


# Clouds


def _get_surface_key(cloud: _Shape) -> Hashable | None:
    """Return a key for a cloud in three coordinates whose dimension must be estimated, and else None."""
    inputs = cloud.inputs
    needs_estimate = inputs.dim is None and not inputs.settings.data.kernel
    return Cloud if needs_estimate and inputs.points.shape[1] == SPATIAL_DIM else None


def _classify_surfaces(clouds: Sequence[_Shape]) -> list[CloudClassification | None]:
    """Classify those of the `clouds` that are clearly surfaces.

    This skips the thinning of quantised slices. `_merge_cloud_duplicates` omits the clouds that have any.
    """
    samples = _concatenate_samples([cloud.samples for cloud in clouds])
    return classify_surfaces(samples.nodes, samples.shapes)


def _classify_cloud(shape: ManifoldInputs, classification: CloudClassification | None) -> ManifoldInputs:
    """Return a cloud with its dimension and `classification` filled in. If that is None, it is classified alone."""
    if shape.dim is not None and shape.points.shape[1] <= SPATIAL_DIM and not shape.settings.data.kernel:
        return shape
    try:
        classification = classification or RootDiscretisation(shape).classification
    except ValueError:
        return replace(shape, dim=None)  # The cloud joins no group, and raises again when it is built alone.
    return replace(shape, dim=classification.dim, classification=classification)


def _get_cloud_key(cloud: _Shape) -> Hashable | None:
    """Return the options that the clouds of a group share. Data and clouds of unknown dimension are not batched."""
    inputs = cloud.inputs
    count = inputs.settings.charts.neighbours
    is_data = inputs.classification is not None and inputs.classification.kind == "kernel"
    if is_data or not inputs.dim or _has_extreme_scale(cloud.samples, inputs.dim):
        return None
    if not has_full_neighbour_lists(cloud.samples.nodes.shape[0], inputs.dim, count):
        return None
    return inputs.dim, inputs.repair, inputs.normals is None, count


def _merge_cloud_duplicates(clouds: Sequence[_Shape]) -> list[_Shape | None]:
    """Merge the coincident points of clouds with equal `_get_cloud_key`, and omit the clouds that may be sliced."""
    union = _concatenate_samples([cloud.samples for cloud in clouds])
    results: list[_Shape | None] = list(clouds)
    for i in find_nonzero(union.detect_duplicates()).tolist():
        inputs = clouds[i].inputs
        samples = clouds[i].samples.merge_duplicates()
        normals = None if inputs.normals is None else gather_rows(inputs.normals, samples.first_point)
        results[i] = _Shape(inputs, samples, normals)
    if clouds[0].inputs.repair:
        for i in find_nonzero(detect_sliced_clouds(union, _estimate_quantisation(clouds))).tolist():
            results[i] = None
    return results


def _repair_clouds(clouds: Sequence[_Shape]) -> list[_Shape | None]:
    """Repair clouds of distinct nodes with equal `_get_cloud_key`, and find their nearest neighbours."""
    options = clouds[0].inputs
    dim = options.dim or 0
    count = options.settings.charts.neighbours
    union = _concatenate_samples([cloud.samples for cloud in clouds])
    nodes = union.shapes
    table = NeighbourTable.from_search(NeighbourSearch(union.nodes, nodes), get_neighbour_count(dim, count))
    nearest = zip(nodes.split(table.distances), _split_indices(table.neighbours, nodes))
    results: list[_Shape | None] = [cloud._replace(nearest=lists) for cloud, lists in zip(clouds, nearest)]
    if options.repair:
        for i in find_nonzero(detect_cloud_damage(table, dim, count)).tolist():
            results[i] = _repair_single_cloud(clouds[i], dim, count)
    return results


def _repair_single_cloud(cloud: _Shape, dim: int, count: int | None) -> _Shape | None:
    try:
        repaired = repair_cloud(cloud.samples, cloud.inputs.normals, dim, count)
    except ValueError:
        return None  # It raises again when it is built alone.
    table = repaired.known_neighbours
    nearest = None if table is None else (table.distances, table.neighbours)
    return _Shape(cloud.inputs, repaired.samples, repaired.input_normals, nearest)


def _assemble_clouds(clouds: Sequence[_Shape]) -> list[Geometry | None]:
    """Discretise repaired clouds with equal `_get_cloud_key`, except those that do not fit their dimension."""
    union = _build_cloud_union(clouds)
    indices = find_nonzero(~union.detect_dimension_mismatch()).tolist()
    geometries: list[Geometry | None] = [None] * len(clouds)
    if not indices:
        return geometries
    if len(indices) < len(clouds):
        clouds = [clouds[i] for i in indices]
        union = _build_cloud_union(clouds)

    nodes = union.samples.shapes
    laplacian = union.assemble_laplacian(clouds[0].inputs.settings.laplacian)
    may_be_data = _detect_split_clouds(clouds, laplacian[0], nodes)
    laplacians = split_laplacian(laplacian, nodes)
    fits = _split_cloud_fit(union.fitted, nodes, [cloud.samples for cloud in clouds])
    for i, cloud in enumerate(clouds):
        if not may_be_data[i]:
            domain = Cloud.from_fit(cloud.samples, union.dim, union.count, fits[i])
            geometries[indices[i]] = _make_geometry(domain, cloud.inputs, laplacians[i])
    return geometries


def _build_cloud_union(clouds: Sequence[_Shape]) -> Cloud:
    """Return the union of `clouds`, which have their nearest neighbours."""
    options = clouds[0].inputs
    samples = _concatenate_samples([cloud.samples for cloud in clouds])
    search = NeighbourSearch(samples.nodes, samples.shapes)
    distances, neighbours = zip(*(cloud.nearest for cloud in clouds if cloud.nearest is not None))
    table = NeighbourTable(search, torch.cat(distances), concatenate_indices(neighbours, samples.shapes))
    normals = concatenate_optional([cloud.normals for cloud in clouds])
    return Cloud(samples, normals, options.dim or 0, options.settings.charts.neighbours, table)


def _detect_split_clouds(clouds: Sequence[_Shape], graph: Graph, nodes: Segments) -> list[bool]:
    """Return whether each cloud is disconnected in `graph`, and counts as a manifold only if it is connected."""
    classifications = [cloud.inputs.classification for cloud in clouds]
    must_be_connected = [result is not None and result.kind != "cells" for result in classifications]
    if not any(must_be_connected):
        return must_be_connected
    first_components = nodes.broadcast(nodes.reduce_min(graph.components))
    is_disconnected = (nodes.sum(graph.components != first_components) > 0).tolist()
    return [all(flags) for flags in zip(must_be_connected, is_disconnected)]


def _split_indices(neighbours: Tensor, nodes: Segments) -> Sequence[Tensor]:
    """Split the `neighbours` [n, k] of a union into the local node indices of each shape."""
    return nodes.split(neighbours - nodes.broadcast(nodes.starts)[:, None])


def _split_cloud_fit(fit: CloudFit, nodes: Segments, samples: list[Samples]) -> list[CloudFit]:
    """Split the neighbours, charts and normals of a union into those of each shape, which has the given `samples`.

    Charts with several normal directions are dropped, because the number of directions differs between shapes.
    """

    def split_optional(values: Tensor | None) -> Sequence[Any]:
        return [None] * len(nodes) if values is None else nodes.split(values)

    neighbours = _split_indices(fit.neighbours, nodes)
    charts = split_optional(None)
    if fit.charts is not None and fit.charts.height.shape[1] <= 1:
        origins = [part.nodes for part in samples]
        other_fields = [split_optional(field) for field in fit.charts.arrays[1:]]
        charts = [Charts.from_arrays(fields) for fields in zip(origins, *other_fields)]
    validations = split_optional(None)
    if fit.normal_validation is not None:
        validations = list(zip(*(nodes.split(field) for field in fit.normal_validation)))
    return list(map(CloudFit, neighbours, charts, split_optional(fit.input_normals), validations))


# Tangent gradients


def _get_gradient_key(problem: Problem) -> Hashable | None:
    """Return what the problems of a group share.

    A shape that requires gradients joins no group, since that would tie it to the backward passes of the others.
    Nor does a cloud without a Laplacian, whose points may not fit its dimension.
    """
    domain = problem.domain
    if domain.points.requires_grad:
        return None
    if type(domain) is Cloud:
        is_large_enough = has_full_neighbour_lists(domain.points.shape[0], domain.dim, domain.count)
        if not is_large_enough or _get_cached_laplacian(problem) is None:
            return None
        frame_size = domain.charts.frames.shape[1] if domain.is_fitted else None
        return domain.dim, domain.count, domain.input_normals is None, frame_size
    is_faster_alone = is_host_device(domain.points.device) and len(domain.points) > MAX_CPU_GRADIENT_VERTICES
    return Mesh if isinstance(domain, Mesh) and not is_faster_alone else None


def _assemble_group_gradients(problems: Sequence[Problem]) -> list[TangentGradient]:
    """Assemble the tangent gradients of problems with equal `_get_gradient_key`."""
    domains = [problem.domain for problem in problems]
    samples = _concatenate_samples([domain.samples for domain in domains])
    nodes = samples.shapes
    settings = problems[0].laplacian
    if face_arrays := [domain.faces for domain in domains if isinstance(domain, Mesh)]:
        union = Problem(Mesh(samples, concatenate_indices(face_arrays, nodes), 0), settings)
    else:
        cloud = _concatenate_clouds([domain for domain in domains if isinstance(domain, Cloud)], samples)
        laplacian = concatenate_laplacians([problem.assembled_laplacian for problem in problems], nodes)
        union = Problem(cloud, settings, precomputed=laplacian)
    gradient = assemble_tangent_gradient(union)
    frames = nodes.split(gradient.frames)
    coo_indices, entries = split_coo(gradient.indices, gradient.entries, nodes)
    return list(map(TangentGradient, frames, coo_indices, entries))


def _concatenate_clouds(clouds: list[Cloud], samples: Samples) -> Cloud:
    """Return the union of `clouds` on its `samples`, reusing their charts if those have been fitted."""
    first = clouds[0]
    nodes = samples.shapes
    normals = concatenate_optional([cloud.input_normals for cloud in clouds])
    if not first.is_fitted:
        return Cloud(samples, normals, first.dim, first.count)
    chart_fields = zip(*(cloud.charts.arrays for cloud in clouds))
    charts = Charts.from_arrays((torch.cat(field) for field in chart_fields), nodes)
    neighbours = concatenate_indices([cloud.neighbours for cloud in clouds], nodes)
    return Cloud.from_fit(samples, first.dim, first.count, CloudFit(neighbours, charts, normals, None))


def _get_cached_laplacian(problem: Problem) -> tuple[Graph, Boundary] | None:
    """Return the Laplacian of `problem` if it is assembled already, and else None."""
    return vars(problem).get("assembled_laplacian", problem.precomputed)
