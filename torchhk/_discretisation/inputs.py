"""The constructor arguments of a `Manifold`, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from .._geometry.cloud.classification import CloudClassification
from .._geometry.cloud.domain import check_point_count
from .._geometry.matrices import MatrixKind, get_matrix_entries, to_mass_vector
from .._util.checks import (
    check_choice,
    check_count,
    check_faces,
    check_finite,
    check_matrix,
    check_rows,
    convert_to_tensor,
    find_missing_rows,
    get_result_dtype,
    zero_missing_rows,
)
from .._util.memory import check_memory
from ..settings import Settings

BYTES_PER_NEIGHBOUR = 100  # of a cloud: its index and distance, and an edge of the graph in both directions


@dataclass(frozen=True, eq=False)
class ManifoldInputs:
    """The arguments of a `Manifold`. A graph has a `matrix`, and [N, 0] points that carry its device and dtype."""

    points: Tensor
    faces: Tensor | None = None
    normals: Tensor | None = None
    dim: int | None = None
    boundary: str | Tensor = "reflect"
    potential: Tensor | None = None
    settings: Settings = field(default_factory=Settings)
    kind: MatrixKind = "weights"
    matrix: Tensor | None = None
    mass: Tensor | None = None
    repair: bool = True
    classification: CloudClassification | None = None  # of a cloud; if set, it is not classified again

    @property
    def may_be_data(self) -> bool:
        """Whether the inputs are a point cloud for which no argument or setting requires charts."""
        absorbs = isinstance(self.boundary, str) and self.boundary == "absorb"
        is_plain = self.faces is None and self.matrix is None and self.normals is None and not absorbs
        return is_plain and self.settings.data.kernel is not False and not self.settings.needs_charts

    @property
    def is_classified_as_data(self) -> bool:
        """Whether the inputs carry a `classification`, and it selects the adaptive kernel."""
        return self.classification is not None and self.classification.kind == "kernel"

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that are tensors, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def replace_fields(self, values: Mapping[str, Any]) -> "ManifoldInputs":
        """Return a copy in which `values` replace the fields of the same names, without validation."""
        return replace(self, **values)

    def copy_detached(self) -> "ManifoldInputs":
        """Return a copy that is independent of in-place edits and of the autograd graph."""
        return self.replace_fields({name: tensor.detach().clone() for name, tensor in self.tensors.items()})

    def validate(self) -> "ManifoldInputs":
        """Return the inputs with every field validated, and all arrays as tensors on one device."""
        if not isinstance(self.settings, Settings):
            raise TypeError(f"settings must be a torchhk.Settings, got {type(self.settings).__name__}")
        check_choice("repair", self.repair, True, False)
        inputs = _validate_shape(self) if self.matrix is None else _validate_graph(self)
        boundary = _validate_boundary(self.boundary, len(inputs.points), inputs.points.device)
        if inputs.matrix is not None and isinstance(boundary, str) and boundary != "reflect":
            raise ValueError(
                f"boundary={boundary!r} is invalid, since a graph has no boundary of its own: pass a boolean mask of "
                "the nodes to fix at zero"
            )
        potential = None if self.potential is None else _validate_potential(self.potential, inputs.points)
        inputs = replace(inputs, boundary=boundary, potential=potential, repair=bool(self.repair))
        if inputs.settings.data.kernel and not inputs.may_be_data:
            raise ValueError(
                "DataSettings(kernel=True) is for bare points, without faces, normals or boundary='absorb'"
            )
        return inputs


def _validate_shape(inputs: ManifoldInputs) -> ManifoldInputs:
    """Return `inputs` with the points, faces, normals and dimension of a mesh or a cloud validated."""
    points = check_rows("points", inputs.points)
    point_count, ambient_dim = points.shape
    missing_mask = find_missing_rows(points)
    if missing_mask is not None and missing_mask.all():
        raise ValueError(f"no point is finite: all {point_count} rows of points hold NaN or infinity")
    faces = check_faces(inputs.faces, point_count)
    dim = inputs.dim
    if dim is not None and check_count("dim", dim) > ambient_dim:
        raise ValueError(f"dim must be at most the {ambient_dim} coordinates of the points, got {dim}")
    normals = inputs.normals
    if normals is not None:
        normals = check_rows("normals", normals).detach().to(points.device, torch.float64)
        if normals.shape != points.shape or ambient_dim != 3:
            raise ValueError(f"normals must be [N, 3], for N points in space, got {list(normals.shape)}")
        normals = zero_missing_rows(normals, find_missing_rows(normals))  # a zero normal is an unknown one
        normals = torch.nn.functional.normalize(normals, dim=1, eps=1e-300)
    if faces is None:
        if not (inputs.settings.data.kernel or inputs.classification):
            check_point_count(point_count, dim or min(2, ambient_dim))
        _check_neighbour_memory(points, inputs.settings)
        operator = inputs.settings.laplacian.operator
        if operator != "delaunay":
            raise ValueError(f"operator={operator!r} needs a mesh, but there are no faces")
    elif dim not in (None, 2):
        raise ValueError(f"a triangle mesh has dim=2, got {dim}")
    else:
        faces = faces.to(points.device)
        dim = 2
    return replace(inputs, points=points, faces=faces, normals=normals, dim=None if dim is None else int(dim))


def _check_neighbour_memory(points: Tensor, settings: Settings) -> None:
    """Raise MemoryError if the neighbours that `settings` ask for do not fit for the [N, D] `points`."""
    neighbour_count = min(len(points), max(settings.charts.neighbours or 0, settings.data.neighbours))
    required_bytes = BYTES_PER_NEIGHBOUR * len(points) * neighbour_count
    check_memory("the neighbour graph", required_bytes, points.device, "use fewer neighbours or points")


def _validate_graph(inputs: ManifoldInputs) -> ManifoldInputs:
    """Return `inputs` with the matrix and the mass of a graph validated, and with [N, 0] points."""
    matrix = check_matrix(inputs.kind, inputs.matrix)
    node_count = len(matrix)
    mass = 1.0 if inputs.mass is None else inputs.mass
    is_scipy_sparse = hasattr(mass, "tocoo")
    mass = check_matrix("mass", mass) if is_scipy_sparse else convert_to_tensor("mass", mass)
    mass_values = mass
    if mass.ndim == 2:
        if mass.shape != matrix.shape or not get_matrix_entries(mass.detach())[0].diff(dim=0).eq(0).all():
            raise ValueError(
                f"mass must be [{node_count}], or a diagonal matrix [{node_count}, {node_count}]: lump a full one by "
                "its row sums"
            )
        mass_values = to_mass_vector(mass, node_count)
    mass_values = _validate_field("mass", mass_values, node_count, matrix.device)
    if not (mass_values > 0).all():
        raise ValueError(f"mass must be positive at every node, got {float(mass_values.detach().min()):g}")
    points = torch.empty(node_count, 0, dtype=get_result_dtype(matrix), device=matrix.device)
    return replace(inputs, points=points, matrix=matrix, mass=mass.to(matrix.device))


def _validate_potential(value: Any, points: Tensor) -> Tensor:
    """Return the potential as a non-negative tensor. Its values at missing points are not checked.

    It may be NaN or infinite at other points without mass too. Repair finds those, so `RootDiscretisation.problem`
    completes the check.
    """
    potential = convert_to_tensor("potential", value)
    checked_values = potential
    if potential.shape == points.shape[:1]:
        checked_values = zero_missing_rows(potential, find_missing_rows(points))
        if points.shape[1]:  # every node of a graph has mass
            checked_values = checked_values.nan_to_num(0, 0, 0)
    if (_validate_field("potential", checked_values, len(points), points.device) < 0).any():
        raise ValueError(f"potential must be non-negative, got {float(checked_values.detach().min()):g}")
    return potential.to(points.device)


def _validate_field(name: str, value: Any, count: int, device: torch.device) -> Tensor:
    """Return the argument `name` as a finite tensor of shape [] or [count]."""
    values = convert_to_tensor(name, value)
    if values.shape not in ((), (count,)):
        raise ValueError(f"{name} must be a number or have shape [{count}], got {list(values.shape)}")
    check_finite(name, values.view(-1) if values.ndim == 0 else values)
    return values.to(device)


def _validate_boundary(value: Any, count: int, device: torch.device) -> str | Tensor:
    """Return the argument `boundary` as "reflect", "absorb" or a boolean mask [count]."""
    if isinstance(value, str) or value is None:
        check_choice("boundary", value, "reflect", "absorb")
        return str(value)
    mask = convert_to_tensor("boundary", value)
    if mask.dtype != torch.bool or mask.shape != (count,):
        raise ValueError(
            f"boundary must be 'reflect', 'absorb' or a boolean mask [{count}], got {mask.dtype} {list(mask.shape)}"
        )
    return mask.to(device)
