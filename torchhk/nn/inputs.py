"""Conversion of the arguments of layers to shapes and tensors, and the collate function of a `DataLoader`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._geometry.cloud.dimension import SPATIAL_DIM
from .._util.checks import ArrayLike, convert_to_tensor
from ..batch import Batch, FaceLayout, ShapeLike, check_array_like, is_mesh_pair, is_numeric_matrix, list_shapes
from ..manifold import Manifold


class DataLike(Protocol):
    """PyTorch Geometric's `Data` or `Batch`, or any object with `pos` and optionally `face`, `batch` and `normal`."""

    @property
    def pos(self) -> Tensor | None: ...


type BatchLike = Batch | ShapeLike | DataLike  # what `as_batch` accepts


def as_batch(shapes: BatchLike, faces: ArrayLike | None = None, batch: ArrayLike | None = None) -> Batch:
    """Convert anything that a layer accepts as its shapes to a `Batch`, which keeps what is prepared for them.

    A cloud in three coordinates is taken as a surface, so that all shapes of a data set have one dimension. Pass
    `Manifold(points, dim=)` for a curve or a solid.

    Args:
        shapes: A `Batch`, a `Manifold`, a (points, faces) pair, PyTorch Geometric's `Data` or batch, a list of shapes,
            points [N, D], or the points [B, N, D] of B shapes.
        faces: The triangles [3, F] or [F, 3], if `shapes` is an array of points. Points [B, N, D] share them, unless
            they have a first axis of B too.
        batch: The sorted shape index [N] of each point, if `shapes` is points [N, D].

    Returns:
        The batch. A `Batch` is returned unchanged.

    Example:
        >>> from torchhk import shapes
        >>> points, faces = shapes.icosphere(1)
        >>> as_batch(torch.stack([points, 2 * points]), faces).sizes
        [42, 42]
    """
    return convert_to_batch(shapes, faces, batch, {})


def convert_to_batch(
    shapes: BatchLike, faces: ArrayLike | None, batch: ArrayLike | None, mesh_options: Mapping[str, Any]
) -> Batch:
    """Return `as_batch` of the arguments. A `Manifold` that is made from points and faces gets the `mesh_options`."""
    if isinstance(shapes, Batch):
        return shapes
    if isinstance(shapes, Manifold):
        return Batch([shapes])
    if _is_data(shapes):
        return _convert_data(shapes, mesh_options)
    check_array_like("shapes", shapes, "a Manifold, a Batch, a (points, faces) pair, points, Data or a list of shapes")
    if isinstance(shapes, tuple | list):
        items = list_shapes(shapes)
        if faces is None and batch is None:
            return Batch(shape for item in items for shape in _convert_item(item, mesh_options))
        if not is_numeric_matrix(shapes):
            raise ValueError(
                f"faces and batch need an array of points as shapes, got a {type(shapes).__name__} of length "
                f"{len(shapes)}: omit them, and pass each mesh as a (points, faces) pair"
            )
    return _convert_arrays(shapes, faces, batch, mesh_options)


def _get_options(points: Any, faces: Any, mesh_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the `Manifold` of `points` and `faces`. Only points [N, 3] get any, and are a surface."""
    if not (is_numeric_matrix(points) and len(points) and len(points[0]) == SPATIAL_DIM):
        return {}
    return {"dim": 2} if faces is None else {"dim": 2, **mesh_options}


def _convert_item(item: Any, mesh_options: Mapping[str, Any]) -> Sequence[Any]:
    """Return the shapes of one item of a list. An item that is no shape is left for `Batch` to refuse."""
    if _is_data(item):
        return _convert_data(item, mesh_options).shapes
    points, faces = item if is_mesh_pair(item) else (item, None)
    options = _get_options(points, faces, mesh_options)
    return [Manifold(points, faces, **options) if options else item]


def _convert_data(data: Any, mesh_options: Mapping[str, Any]) -> Batch:
    """Return the shapes of a `DataLike`, whose three faces are [3, F] even if they could be read either way."""
    faces = getattr(data, "face", None)
    options = _get_options(data.pos, faces, mesh_options)
    normals = getattr(data, "normal", None) if options else None
    layout: FaceLayout = "3F" if getattr(faces, "shape", None) == (3, 3) else "auto"
    return Batch.from_vector(data.pos, faces, getattr(data, "batch", None), normals=normals, layout=layout, **options)


def _convert_arrays(points: Any, faces: Any, batch: ArrayLike | None, mesh_options: Mapping[str, Any]) -> Batch:
    """Return the shapes of `points` [N, D] with a `batch` vector, or of `points` [B, N, D]."""
    if not is_stacked(points):
        return Batch.from_vector(points, faces, batch, **_get_options(points, faces, mesh_options))
    face_arrays = faces if is_stacked(faces) else [faces] * len(points)
    if len(face_arrays) != len(points) or batch is not None:
        raise ValueError(f"{len(points)} stacked shapes take one set of faces or as many, and no batch vector")
    return Batch(_convert_arrays(*mesh, None, mesh_options).shapes[0] for mesh in zip(points, face_arrays))


def check_layer_values(values: ArrayLike, name: str = "values") -> Tensor:
    """Return the first argument of a layer as a tensor, or raise if it is a shape and so the arguments are swapped."""
    if isinstance(values, Tensor):
        return values
    first_item = values[0] if isinstance(values, tuple | list) and values else values
    if is_mesh_pair(values) or isinstance(first_item, Batch) or _is_shape(first_item):
        raise ValueError(
            f"{name} must be a tensor, array or list of numbers, got shapes ({type(values).__name__}): "
            f"call the layer as layer({name}, shapes)"
        )
    return convert_to_tensor(name, values)


def is_stacked(array: object) -> bool:
    """Return whether `array` has three axes, the first of which lists shapes."""
    return getattr(array, "ndim", None) == 3


def _is_data(value: object) -> bool:
    return hasattr(value, "pos")


def _is_shape(value: object) -> bool:
    """Return whether `value` is a `Manifold` or a `DataLike`. A named tuple with a field `pos` is only a container."""
    return isinstance(value, Manifold) or (_is_data(value) and not isinstance(value, tuple))


def collate(items: Sequence[Any]) -> Any:
    """Combine the items of a data set into one minibatch. Pass this to a `DataLoader` as `collate_fn`.

    Args:
        items: Each is a shape, or a tuple, list or dict that holds one among other fields. A shape is a `Manifold` or
            PyTorch Geometric's `Data`.

    Returns:
        A `Batch`, or a tuple or dict with the fields of an item. Shapes become a `Batch`. Arrays with a row for each
        point, each face or each edge of their item's shape are concatenated. Other fields are collated by torch's
        default.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> meshes = [shapes.icosphere(1), shapes.cube(4)]
        >>> batch, points, labels = collate([(Manifold(p, f), p, i) for i, (p, f) in enumerate(meshes)])
        >>> batch.sizes, tuple(points.shape), labels.tolist()
        ([42, 56], (98, 3), [0, 1])
    """
    first = items[0]
    if _is_shape(first):
        return as_batch(list(items))
    keys: Sequence[Any] = ()
    if isinstance(first, Mapping):
        keys = list(first)
    elif isinstance(first, tuple | list):
        keys = range(len(first))
    fields = {key: [item[key] for item in items] for key in keys}
    batches = {key: as_batch(field) for key, field in fields.items() if _is_shape(field[0])}
    if not batches:
        raise TypeError(f"each item must be or hold a Manifold or PyTorch Geometric's Data, got {type(first).__name__}")
    collated = {
        key: batches[key] if key in batches else _collate_field(key, fields[key], batches.values()) for key in fields
    }
    if isinstance(first, Mapping):
        return collated
    make_tuple = getattr(first, "_make", tuple)  # A named tuple keeps its type.
    return make_tuple(collated.values())


def _collate_field(key: object, field: list[Any], batches: Collection[Batch]) -> Any:
    """Concatenate the arrays in `field` if their rows match one of `batches`, and else use torch's default."""
    if not all(getattr(value, "ndim", 0) for value in field):
        return default_collate(field)
    row_counts = [len(value) for value in field]
    if row_counts in _iterate_row_counts(batches):
        return torch.cat([value if isinstance(value, Tensor) else torch.tensor(value) for value in field])
    if len(set(row_counts)) > 1:
        raise ValueError(
            f"field {key!r} of the items must have one length, or a row for each point, face or edge, got the lengths "
            f"{row_counts} for shapes of {next(iter(batches)).sizes} points"
        )
    return default_collate(field)


def _iterate_row_counts(batches: Collection[Batch]) -> Iterator[list[int]]:
    """Yield the numbers [B] of the points of each batch, then those of its faces, and last those of its edges."""
    yield from (batch.sizes for batch in batches)
    yield from (list(batch._list_mesh_elements("faces").counts) for batch in batches)
    yield from (list(batch._list_mesh_elements("edges").counts) for batch in batches)
