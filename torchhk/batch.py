"""`Batch`: shapes of different sizes that are computed together, and the conversion of arguments to shapes."""

import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ._batching.batched_heat import ShapeGroup, compute_group_hks, diffuse_group, find_coarse_meshes
from ._batching.handles import Handle, PreparedBatch
from ._batching.mesh_elements import ElementName, MeshElements, list_mesh_elements
from ._batching.operators import BatchOperators
from ._util import checks
from ._util.autograd_guards import propagate_transforms
from ._util.checks import ArrayLike
from ._util.memory import check_memory
from ._util.tensors import scatter_sum, stable_argsort
from ._util.torch_context import public_entry_point
from .manifold import Manifold

type ShapeLike = Manifold | Tensor | np.ndarray | Sequence[Any]  # what `as_manifold` accepts
FaceLayout = Literal["auto", "3F", "F3"]


class Batch:
    """B shapes with N points in total, which are listed one shape after another, as in PyTorch Geometric.

    Shapes of similar size are assembled and solved as one block-diagonal problem, and each gets the result that it
    would get alone, within the solver's error. Each manifold keeps its operator, eigenpairs and gradient for whatever
    batch it is in next.

    Args:
        shapes: A collection of `Manifold`s, (points, faces) pairs or clouds, or a single one of those. They must share
            a device and a dtype.

    Attributes:
        shapes: The B manifolds.
        sizes: The number of points of each shape.
        device: The device of the shapes.
        dtype: The dtype of the shapes, and of the results.

    Example:
        >>> from torchhk import shapes
        >>> batch = Batch([shapes.icosphere(1), shapes.cube(4)])
        >>> len(batch), batch.sizes
        (2, [42, 56])
    """

    def __init__(self, shapes: "Iterable[ShapeLike] | ShapeLike | Batch") -> None:
        self.shapes: list[Manifold] = [
            as_manifold(shape, f"shapes[{i}]") for i, shape in enumerate(list_shapes(shapes))
        ]
        if not self.shapes:
            raise ValueError("shapes is empty: a batch needs at least one shape")
        tensor_types = sorted({f"{m.dtype} on {m.device}" for m in self.shapes})
        if len(tensor_types) > 1:
            raise ValueError(
                f"the shapes of a batch must share a device and dtype, got {' and '.join(tensor_types)}: "
                "convert them with Manifold.to"
            )
        self.sizes = [len(m) for m in self.shapes]
        self.device = self.shapes[0].device
        self.dtype = self.shapes[0].dtype
        self._handle = self.shapes[0]._handle if len(self.shapes) == 1 else Handle([m._inputs for m in self.shapes])
        propagate_transforms(self, self.shapes)

    @classmethod
    def from_vector(
        cls,
        points: ArrayLike,
        faces: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        *,
        normals: ArrayLike | None = None,
        layout: FaceLayout = "auto",
        **options: Any,
    ) -> "Batch":
        """Build a batch from PyTorch Geometric's `pos`, `face`, `batch` and `normal`.

        Args:
            points: The points [N, D] of all shapes, one shape after another.
            faces: Triangles [3, F] or [F, 3] of indices into `points`, or None for clouds.
            batch: The sorted shape index [N] of each point, or None for a single shape.
            normals: The normals [N, 3] of clouds. They are ignored if there are faces.
            layout: "3F" or "F3" for the axes of `faces`. It is needed only for three faces that make a mesh either way.
            **options: Keyword arguments for each `Manifold`.

        Returns:
            A batch with one shape for each value of `batch`.

        Example:
            >>> from torchhk import shapes
            >>> points = torch.cat([shapes.sphere(60), shapes.sphere(80)])
            >>> Batch.from_vector(points, batch=[0] * 60 + [1] * 80).sizes
            [60, 80]
        """
        checks.check_choice("layout", layout, *get_args(FaceLayout))
        return cls(
            Manifold(shape_points, shape_faces, normals=shape_normals, **options)
            for shape_points, shape_faces, shape_normals in _split_by_batch_vector(
                points, faces, batch, normals, layout
            )
        )

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"Batch({len(self)} shapes, {sum(self.sizes):,} points, {self.device}, {self.dtype})"

    @public_entry_point
    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Move the shapes, and what they have prepared, to another device or dtype.

        Args:
            *args: A device, a dtype or both, as for `Manifold.to`.
            **kwargs: The same as keywords.

        Returns:
            A new batch, or this one if nothing changes.

        Example:
            >>> from torchhk import shapes
            >>> Batch(shapes.icosphere(1)).to(torch.float32).dtype
            torch.float32
        """
        moved = [m.to(*args, **kwargs) for m in self.shapes]
        return self if moved == self.shapes else Batch(moved)

    @property
    def index(self) -> Tensor:
        """The shape index [N] of each point, which is PyTorch Geometric's `batch` vector."""
        return torch.repeat_interleave(torch.tensor(self.sizes, device=self.device))

    @property
    def faces(self) -> Tensor:
        """The given triangles [F, 3] of all meshes, as indices of the batch's points."""
        return self._list_mesh_elements("faces").corners

    @property
    def edges(self) -> Tensor:
        """The edges [E, 2] of `faces`: each pair of point indices i < j once, sorted by i and then by j."""
        return self._list_mesh_elements("edges").corners

    @public_entry_point
    def _list_mesh_elements(self, name: ElementName) -> MeshElements:
        return list_mesh_elements([m._inputs.discretisation.inputs for m in self.shapes], name)

    @property
    @public_entry_point
    def mass(self) -> Tensor:
        """The area (d-volume) [N] of each point, as `Manifold.mass`."""
        return self._handle.tracker.get_differentiable().union.point_mass.to(self.dtype)

    @property
    def volumes(self) -> Tensor:
        """The area (d-volume) [B] of each shape."""
        return self.sum(self.mass)

    @property
    @public_entry_point
    def time_units(self) -> Tensor:
        """The `Manifold.time_unit` [B] of each shape."""
        return self._handle.tracker.get_differentiable().time_units.to(self.dtype, copy=True)

    def sum(self, values: ArrayLike) -> Tensor:
        """Sum values over the points of each shape.

        Args:
            values: [N, ...]. Booleans are counted.

        Returns:
            The sums [B, ...].

        Example:
            >>> from torchhk import shapes
            >>> Batch([shapes.icosphere(1), shapes.cube(4)]).sum(torch.ones(98)).tolist()
            [42.0, 56.0]
        """
        return scatter_sum(self.index, self._check_values(values), len(self))

    def mean(self, values: ArrayLike) -> Tensor:
        """Average values over each shape by area: Σ_i m_i u_i / Σ_i m_i, for the masses m and the values u.

        Args:
            values: [N, ...]. The values at points without mass are ignored.

        Returns:
            The means [B, ...].

        Example:
            >>> from torchhk import shapes
            >>> Batch([shapes.icosphere(1), shapes.cube(4)]).mean(torch.ones(98)).tolist()
            [1.0, 1.0]
        """
        values = self._check_values(values)
        mass = self.mass.view(-1, *[1] * (values.ndim - 1))
        return self.sum(mass * torch.where(mass > 0, values, 0)) / self.sum(mass)

    @public_entry_point
    def hks(self, times: ArrayLike, *, method: Literal["auto", "laplacian"] = "auto") -> Tensor:
        """Compute the heat kernel signature K_t(x, x) = Σ_i exp(-λ_i t) φ_i(x)² at every point.

        A shape whose samples or first few hundred eigenpairs do not resolve its times is solved alone.

        Args:
            times: Positive times: [T] for all shapes, or [B, T] with a row for each shape.
            method: "auto" describes the surface, and refines a mesh that is too coarse for a time. "laplacian"
                describes the given vertices, which keeps such a mesh in the batch and is several times faster.

        Returns:
            The signatures [N, T], as densities with respect to area.

        Example:
            >>> from torchhk import shapes
            >>> tuple(Batch([shapes.icosphere(1), shapes.cube(4)]).hks([0.5, 1.0], method="laplacian").shape)
            (98, 2)
        """
        checks.check_choice("method", method, "auto", "laplacian")
        checks.reject_time_count(times, "times=[m.automatic_times({}) for m in batch.shapes]")
        shape_times = self._check_times(times)
        required_bytes = 4 * sum(self.sizes) * shape_times.shape[1] * self.dtype.itemsize  # with three temporaries
        check_memory("the signature", required_bytes, self.device, "ask for fewer times")
        return self._solve_by_group(
            self._handle.tracker.get_differentiable(),
            lambda group: compute_group_hks(group, shape_times[group.shape_indices], self.dtype, method),
            lambda i: self.shapes[i].hks(shape_times[i], method=method),
        )

    @public_entry_point
    def diffuse_channels(
        self, values: ArrayLike, times: ArrayLike, *, method: Literal["auto", "laplacian"] = "auto"
    ) -> Tensor:
        """Diffuse each channel for its own time: u_c becomes exp(t_c Δ) u_c.

        Args:
            values: The channels u as [N, C].
            times: Non-negative times: [C] for all shapes, or [B, C] with a row for each shape.
            method: "auto" describes the surface, and solves a mesh that is too coarse for a time alone. "laplacian"
                describes the given vertices, as the layers do: it conserves `mean`, and is several times faster.

        Returns:
            The diffused values [N, C].

        Example:
            >>> from torchhk import shapes
            >>> batch = Batch([shapes.icosphere(1), shapes.cube(4)])
            >>> values = torch.linspace(0, 1, 98).double()[:, None]
            >>> diffused = batch.diffuse_channels(values, [0.1], method="laplacian")
            >>> torch.allclose(batch.mean(diffused), batch.mean(values))
            True
        """
        checks.check_choice("method", method, "auto", "laplacian")
        tracker = self._handle.tracker
        shape_times = self._check_times(times, allow_zero=True)
        prepared = tracker.get_differentiable()
        values = checks.check_values(values, sum(self.sizes), prepared.massless_mask).to(self.device)
        if values.shape[1:] != shape_times.shape[1:]:
            raise ValueError(
                f"values must have one channel for each of {shape_times.shape[1]} times, got {list(values.shape)}"
            )

        coarse_indices: set[int] = set()
        for group in prepared.groups if method == "auto" else ():
            coarse_indices.update(find_coarse_meshes(group, shape_times[group.shape_indices]))
        shape_values = values.split(self.sizes)

        def solve_shape(i: int) -> Tensor:
            return self.shapes[i].diffuse_channels(shape_values[i], shape_times[i], method=method)

        def solve_group(group: ShapeGroup) -> dict[int, Tensor]:
            if coarse_indices.issuperset(group.shape_indices):
                return {}
            group_values = [shape_values[i] for i in group.shape_indices]
            results = diffuse_group(group, group_values, shape_times[group.shape_indices], self.dtype)
            return {i: result for i, result in results.items() if i not in coarse_indices}

        # The batched series pays off for several large shapes, but has no gradient in the shapes.
        sparse_groups = [group for group in prepared.groups if not group.is_dense]
        if tracker.requires_grad or all(len(set(group.shape_indices) - coarse_indices) <= 1 for group in sparse_groups):
            return self._solve_by_group(prepared, solve_group, solve_shape)
        operators = BatchOperators.from_handle(self._handle, values)
        diffused = operators.diffuse(values, shape_times, truncated=False).to(self.dtype)
        if not coarse_indices:
            return diffused
        parts = enumerate(diffused.split(self.sizes))
        return torch.cat([solve_shape(i) if i in coarse_indices else part for i, part in parts])

    def _check_values(self, values: ArrayLike) -> Tensor:
        """Return [N, ...] `values` as a tensor on the batch's device. Booleans become integers, which can be summed."""
        values = checks.convert_to_tensor("values", values)
        point_count = sum(self.sizes)
        if values.shape[:1] != (point_count,):
            raise ValueError(
                f"values must have shape [{point_count}, ...], one row for each point of the batch, "
                f"got {list(values.shape)}"
            )
        return values.to(self.device, torch.long if values.dtype == torch.bool else values.dtype)

    def _check_times(self, times: ArrayLike, allow_zero: bool = False) -> Tensor:
        """Return [T] or [B, T] `times` as float64 [B, T] on the batch's device. `allow_zero` allows the time 0."""
        table = torch.atleast_2d(checks.convert_to_tensor("times", times))
        if table.ndim != 2 or len(table) not in (1, len(self)):
            raise ValueError(f"times must have shape [T] or [{len(self)}, T], got {list(table.shape)}")
        table = checks.check_times(table.flatten(), allow_zero=allow_zero).view(table.shape)
        return table.expand(len(self), -1).to(self.device)

    def _solve_by_group(
        self,
        prepared: PreparedBatch,
        solve_group: Callable[[ShapeGroup], dict[int, Tensor]],
        solve_shape: Callable[[int], Tensor],
    ) -> Tensor:
        """Concatenate the results of all shapes. `solve_shape` is called for those that `solve_group` omits."""
        results = {i: result for group in prepared.groups for i, result in solve_group(group).items()}
        return torch.cat([results[i] if i in results else solve_shape(i) for i in range(len(self))])


@public_entry_point
def _split_by_batch_vector(
    points: ArrayLike, faces: ArrayLike | None, batch: ArrayLike | None, normals: ArrayLike | None, layout: FaceLayout
) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
    """Validate the arguments of `Batch.from_vector`, and return each shape's points, faces and normals."""
    points = checks.check_rows("points", points)
    if batch is None:
        owners = points.new_zeros(len(points), dtype=torch.long)
    else:
        owners = checks.check_indices("batch", batch, len(points))
    if owners.shape != points.shape[:1] or (owners.diff() < 0).any():
        raise ValueError(f"batch must be a sorted vector with one entry for each of the {len(points)} points")
    sizes = owners.bincount().tolist()
    shape_points = points.split(sizes)

    triangles = None if faces is None else _check_face_layout(faces, owners, layout)
    if triangles is not None:
        shape_faces = _split_faces(triangles, owners, len(sizes))
        return [(part, part_faces, None) for part, part_faces in zip(shape_points, shape_faces)]
    if normals is None:
        return [(part, None, None) for part in shape_points]
    normals = checks.convert_to_tensor("normals", normals)
    if normals.shape != points.shape:
        raise ValueError(f"normals must be {list(points.shape)}, like the points, got {list(normals.shape)}")
    return [(part, None, part_normals) for part, part_normals in zip(shape_points, normals.split(sizes))]


def _split_faces(faces: Tensor, owners: Tensor, shape_count: int) -> Sequence[Tensor]:
    """Split `faces` [F, 3] into each shape's, with local indices. `owners` [N] is the shape index of each point."""
    corner_owners = owners[faces]
    if (corner_owners != corner_owners[:, :1]).any():
        raise ValueError(
            "a face joins points of different shapes of the batch: faces must index the concatenated points"
        )
    face_owners = corner_owners[:, 0]
    local_faces = faces - torch.searchsorted(owners, corner_owners.contiguous())
    return local_faces[stable_argsort(face_owners)].split(face_owners.bincount(minlength=shape_count).tolist())


def _check_face_layout(faces: ArrayLike, owners: Tensor, layout: FaceLayout) -> Tensor | None:
    """Return validated `faces` as [F, 3], or None if there are none. `owners` [N] is the shape index of each point.

    With `layout="auto"`, a [3, 3] array gets the layout that has more non-degenerate triangles within a shape.
    """
    faces = checks.convert_to_tensor("faces", faces).to(owners.device)
    if layout != "auto" or faces.shape != (3, 3):
        is_transposed = faces.ndim == 2 and (len(faces) == 3 if layout == "auto" else layout == "3F")
        return checks.check_faces(faces.T if is_transposed else faces, len(owners))

    def list_valid_triangles(rows: Tensor) -> list[list[int]]:
        return sorted(sorted(face) for face in rows.tolist() if len(set(face)) == 3 and not owners[face].diff().any())

    faces = checks.check_indices("faces", faces, len(owners))
    row_triangles = list_valid_triangles(faces)
    column_triangles = list_valid_triangles(faces.T)
    if len(row_triangles) == len(column_triangles) and row_triangles != column_triangles:
        raise ValueError(
            "three faces can be read as [3, F] or as [F, 3], and these give two different meshes: "
            "pass layout='3F' or layout='F3' to Batch.from_vector"
        )
    return faces if len(row_triangles) > len(column_triangles) else faces.T


def as_manifold(shape: Any, name: str = "shape") -> Manifold:
    """Return `shape` as a `Manifold`. It is one already, a (points, faces) pair or [N, D] points.

    `name` is the parameter that error messages refer to.
    """
    if isinstance(shape, Manifold):
        return shape
    if isinstance(shape, tuple | list) and len(shape) == 2:
        return Manifold(*shape)
    check_array_like(name, shape, "a Manifold, a (points, faces) pair or [N, D] points")
    return Manifold(shape)


def check_array_like(name: str, value: Any, expected: str) -> None:
    """Raise unless the shape argument `name` is an array or a list. `expected` lists the forms that it may take."""
    if not (isinstance(value, tuple | list) or hasattr(value, "__array__")):
        is_path = isinstance(value, str | os.PathLike)
        remedy = f"open it with torchhk.load({str(value)!r})" if is_path else "build one with Manifold(points, faces)"
        raise ValueError(f"{name} must be {expected}, got {type(value).__name__}: {remedy}")


def list_shapes(shapes: Any, name: str = "shapes") -> list[Any]:
    """Return the items of a collection of shapes, or a list of one item if `shapes` is a single shape."""
    if isinstance(shapes, Batch):
        return list(shapes.shapes)
    if isinstance(shapes, Manifold) or is_numeric_matrix(shapes) or is_mesh_pair(shapes):
        return [shapes]
    if isinstance(shapes, str) or not (isinstance(shapes, Iterable) or hasattr(shapes, "__getitem__")):
        check_array_like(name, shapes, "a Manifold, a (points, faces) pair, [N, D] points or a list of those")
    return list(shapes)


def is_numeric_matrix(value: Any) -> bool:
    """Return whether `value` is a two-dimensional array of numbers, or such a nested list."""
    if isinstance(value, tuple | list):
        first_row = value[0] if value else None
        if isinstance(first_row, tuple | list):
            return bool(first_row) and isinstance(first_row[0], Real)
        return isinstance(first_row, Tensor | np.ndarray) and first_row.ndim == 1
    return getattr(value, "ndim", None) == 2 and getattr(value, "dtype", None) != np.dtype(object)


def is_mesh_pair(value: Any) -> bool:
    """Return whether `value` is (points, faces), as opposed to two clouds.

    The faces are None, empty or integers. A list is the usual container of several clouds, whose coordinates may be
    integers, so there the points must also be floats and the faces must be triangles of their indices.
    """
    if not (isinstance(value, tuple | list) and len(value) == 2 and is_numeric_matrix(value[0])):
        return False
    points, faces = value
    if not is_numeric_matrix(faces):
        return faces is None or (isinstance(faces, tuple | list) and not faces)
    faces = checks.convert_to_tensor("faces", faces)
    if faces.numel() == 0 or faces.is_floating_point():
        return faces.numel() == 0
    if isinstance(value, tuple):
        return True
    has_triangles = faces.shape[1] == 3 and int(faces.min()) >= 0 and int(faces.max()) < len(points)
    return has_triangles and checks.convert_to_tensor("points", points).is_floating_point()
