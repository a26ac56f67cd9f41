"""A `RootDiscretisation` as a versioned npz file, and the migrations of older versions.

Version 2 added masks, potentials and graphs, and dropped the null space from the eigenpairs. Version 3 added the
`repair` flag and split faces; earlier files were always repaired. Version 4 added the modes of layers and the tangent
gradient. Version 5 added clouds that are classified as data. Version 6 added their setting "alpha", which
was 1 before.

The keys are part of the format, so some differ from the names in the code: "places" and "gradient_places" are COO
indices, "share" is `Samples.mass_fraction`, "pinned" and "leak" are `Boundary.dirichlet` and `Boundary.robin`, and
"<name>_lost" encodes the non-finite entries of "<name>".
"""

import json
import math
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from .._geometry.cloud.classification import CloudClassification
from .._geometry.cloud.domain import Cloud
from .._geometry.data import DataSet
from .._geometry.domain import Domain
from .._geometry.gradient import TangentGradient
from .._geometry.graph import Boundary, Graph
from .._geometry.matrices import MatrixKind, Units, get_matrix_entries, to_mass_vector
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.samples import Samples
from .._linalg.sparse import build_coo
from .._repair.editable_mesh import find_distinct_faces
from .._util.checks import check_choice
from .._util.storage import PathLike, load_arrays, save_arrays
from .._util.tensors import find_nonzero, scatter_sum, to_numpy
from ..settings import ChartSettings, DataSettings, EstimatorSettings, LaplacianSettings, Settings, WalkSettings
from .discretisation import CONDITION_NAMES, Geometry, RootDiscretisation
from .eigenpair_cache import MIN_MULTIGRID_NODES, Modes, Precision
from .inputs import ManifoldInputs

FORMAT_NAME = "torchhk manifold"
FORMAT_VERSION = 6
LOAD_OPTIONS = ("dim", "boundary", "potential", "settings", "repair")
NON_FINITE_ARRAY_NAMES = ("points", "potential")  # the arrays that may hold NaN or infinity at a massless point
NON_FINITE_OFFSETS = (0, math.nan, math.inf, -math.inf)  # added to a stored entry, indexed by its code in "<name>_lost"

# The ranges outside which a stored value indicates a damaged file.
MIN_POSITIVE_VALUE = 1e-300  # of a mass or a scale
MAX_UNIT_VECTOR_ENTRY = 1.001  # in magnitude, with a margin for rounding
MIN_EDGE_WEIGHT = -1e-3  # only the cotangent operator has weights that are negative by more than rounding


# Settings.


def serialise_settings(settings: Settings) -> str:
    """Return `settings` as JSON. NumPy and torch scalars become plain numbers."""
    return json.dumps(asdict(settings), default=lambda number: number.item())


def parse_settings(text: str) -> Settings:
    """Return the settings in the JSON `text`. A section that an older version lacks takes its defaults."""
    fields = json.loads(text)
    section_types = {
        "charts": ChartSettings,
        "walk": WalkSettings,
        "estimator": EstimatorSettings,
        "laplacian": LaplacianSettings,
        "data": DataSettings,
    }
    sections = {name: section_type(**fields[name]) for name, section_type in section_types.items() if name in fields}
    return Settings(**fields | sections)


def is_stored_manifold(path: PathLike) -> bool:
    """Return whether `path` was written by `save_discretisation`, as opposed to being a plain archive of points."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"format.npy", "format_version.npy", "settings.npy"} <= set(archive.namelist())
    return False


def read_settings(path: PathLike) -> Settings:
    """Return the settings of a stored manifold, without reading its other arrays."""
    try:
        with np.load(path) as archive:
            return parse_settings(str(archive["settings"]))
    except (TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged {FORMAT_NAME} file: {error}") from error


# Writing.


def save_discretisation(discretisation: RootDiscretisation, path: PathLike) -> None:
    """Write `discretisation` to `path` in the current format version."""
    save_arrays(path, FORMAT_NAME, FORMAT_VERSION, _collect_arrays(discretisation))


def move_discretisation(discretisation: RootDiscretisation, device: torch.device) -> RootDiscretisation:
    """Return `discretisation` on `device`, with everything that a stored file would hold."""
    values = _collect_arrays(discretisation) | {"format_version": FORMAT_VERSION}
    arrays = {
        name: np.asarray(to_numpy(value) if isinstance(value, Tensor) else value) for name, value in values.items()
    }
    return _restore_discretisation(arrays, device)


def _collect_arrays(discretisation: RootDiscretisation) -> dict[str, Any]:
    """Return the tensors, numbers and strings of a stored file, by key.

    A shape is stored with its repaired samples and its Laplacian, and a graph as the matrix entries that were given.
    """
    inputs = discretisation.inputs
    problem = discretisation.problem  # building it rejects invalid inputs before anything is written
    arrays: dict[str, Any] = {
        "boundary": inputs.boundary,
        "potential": _to_storable_dtype(inputs.potential),
        "settings": serialise_settings(inputs.settings),
    }
    if inputs.matrix is not None and inputs.mass is not None:
        coo_indices, entries = get_matrix_entries(inputs.matrix)
        arrays |= {"kind": inputs.kind, "places": coo_indices, "entries": _to_storable_dtype(entries)}
        arrays["mass"] = to_mass_vector(inputs.mass, len(inputs.matrix))
    else:
        arrays |= _collect_shape_arrays(discretisation, problem)
    for name in NON_FINITE_ARRAY_NAMES:
        if arrays.get(name) is not None and not arrays[name].isfinite().all():
            arrays[name], arrays[f"{name}_lost"] = _encode_non_finite(arrays[name])
    arrays |= _collect_eigenpair_arrays(discretisation)
    if not discretisation.is_pending("gradient"):
        gradient = discretisation.gradient
        arrays |= {"frames": gradient.frames, "gradient_places": gradient.indices, "gradient": gradient.entries}
    return {name: value for name, value in arrays.items() if value is not None}


def _collect_shape_arrays(discretisation: RootDiscretisation, problem: Problem) -> dict[str, Any]:
    """Return the inputs, the repaired samples and the Laplacian of a mesh, a cloud or a data set."""
    inputs = discretisation.inputs
    samples = problem.domain.samples
    arrays = {
        "points": _to_storable_dtype(inputs.points),
        "faces": inputs.faces,
        "normals": inputs.normals,
        "dim": discretisation.dim,
        "nodes": samples.nodes,
        "index": samples.index,
        "share": samples.mass_fraction,
        "centre": samples.centre,
        "scale": samples.scale,
        "edges": problem.graph.edges,
        "weights": problem.graph.weights,
        "mass": problem.graph.mass,
        "pinned": problem.boundary.dirichlet,
        "leak": problem.boundary.robin,
        "repair": inputs.repair,
        "is_data": discretisation.is_data,
    }
    if isinstance(problem.domain, Mesh):
        arrays |= {"node_faces": problem.domain.faces, "face_origins": problem.domain.origins}
    return arrays


def _collect_eigenpair_arrays(discretisation: RootDiscretisation) -> dict[str, Tensor]:
    """Return the largest cached set of eigenpairs, and the modes of layers unless that set can restore them."""
    largest_entry = discretisation.eigenpair_cache.largest_entry
    layer_entry = discretisation.eigenpair_cache.layer_entry
    arrays: dict[str, Tensor] = {}
    if layer_entry is not None:
        dtype = torch.float64 if layer_entry.precision == Precision.DOUBLE else torch.float32
        has_all_modes = layer_entry.modes is not None and layer_entry.modes.satisfies(layer_entry.count, dtype)
        is_restorable = _infer_precision(dtype, len(discretisation.problem.graph.mass)) == layer_entry.precision
        if has_all_modes or layer_entry is not largest_entry or not is_restorable:
            modes = layer_entry.modes or discretisation.operator.build_modes(layer_entry, layer_entry.count, dtype)
            arrays["mode_values"], arrays["modes"] = modes
        if has_all_modes and layer_entry is largest_entry:
            return arrays
    if largest_entry is not None and (operator := discretisation.operator).cached_pair_count:
        values, vectors = operator.compute_eigenpairs(operator.cached_pair_count)
        arrays["eigenvalues"] = values
        arrays["eigenvectors"] = operator.extend_by_zero(vectors, 1)
    return arrays


def _infer_precision(dtype: torch.dtype, node_count: int) -> Precision:
    """Return the precision of stored "eigenvectors". Float32 ones of a dense shape may come from multigrid."""
    may_be_interpolated = dtype != torch.float64 and node_count >= MIN_MULTIGRID_NODES
    return Precision.INTERPOLATED if may_be_interpolated else Precision.from_dtype(dtype)


def _to_storable_dtype(tensor: Tensor | None) -> Tensor | None:
    """Return `tensor`, converted to float32 if it is bfloat16, which NumPy lacks."""
    return tensor.float() if tensor is not None and tensor.dtype == torch.bfloat16 else tensor


def _encode_non_finite(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` with its non-finite entries zeroed, and each entry's index in NON_FINITE_OFFSETS.

    The arrays of a stored file must be finite.
    """
    codes = values.isnan() + 2 * values.isposinf() + 3 * values.isneginf()
    return values.nan_to_num(0, 0, 0), codes.to(torch.int8)


# Loading with options.


def load_discretisation(path: PathLike, device: torch.device, options: dict[str, Any]) -> RootDiscretisation:
    """Read a stored file. `options` replace fields of its inputs, and only what depends on them is rebuilt."""
    if unknown_names := options.keys() - LOAD_OPTIONS:
        raise TypeError(f"load takes no option {min(unknown_names)!r}: it takes {', '.join(LOAD_OPTIONS)}")
    arrays = load_arrays(path, FORMAT_NAME, FORMAT_VERSION)
    try:
        discretisation = _restore_discretisation(arrays, device)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged {FORMAT_NAME} file: {error}") from error
    stored_inputs = discretisation.inputs
    changed_names = {name for name, value in options.items() if not _is_unchanged(value, getattr(stored_inputs, name))}
    if not changed_names:
        return discretisation
    inputs = stored_inputs.replace_fields(options).validate().copy_detached()
    if "dim" in changed_names or _contradicts_classification(inputs):
        return RootDiscretisation(replace(inputs, classification=None))
    if _get_geometry_options(inputs) != _get_geometry_options(stored_inputs):
        return RootDiscretisation(inputs)
    if changed_conditions := changed_names & CONDITION_NAMES:
        return discretisation.with_inputs(inputs, changed_conditions)
    return discretisation.with_same_equation(inputs)


def _is_unchanged(option: object, stored_value: object) -> bool:
    """Return whether `option` equals `stored_value`. Arrays are not compared, and count as changed."""
    is_comparable = isinstance(option, str | int | Settings) and not isinstance(stored_value, Tensor)
    return is_comparable and option == stored_value


def _contradicts_classification(inputs: ManifoldInputs) -> bool:
    """Return whether the settings ask for charts on stored data, or for data on a stored cloud.

    `DataSettings(kernel=None)` asks for neither, so the stored classification stays.
    """
    if inputs.is_classified_as_data:
        return inputs.settings.data.kernel is False or inputs.settings.needs_charts
    return bool(inputs.settings.data.kernel)


def _get_geometry_options(inputs: ManifoldInputs) -> tuple[object, ...]:
    """Return the options that determine the nodes and the operator of a stored graph, mesh, data set or cloud."""
    settings = inputs.settings
    if inputs.matrix is not None:
        return ()
    if inputs.faces is not None:
        return inputs.repair, settings.charts.rings, settings.laplacian
    if inputs.is_classified_as_data:
        return inputs.repair, settings.data.neighbours, settings.data.axes, settings.data.alpha
    return inputs.repair, settings.charts.neighbours


# Reading and migration.


class _ArrayReader:
    """Converts the arrays of a stored file to tensors on `device`, and validates each one as it is read."""

    def __init__(self, arrays: dict[str, np.ndarray], device: torch.device) -> None:
        self.arrays = arrays
        self.device = device
        self.version = int(arrays["format_version"])

    def read_input(self, name: str) -> Any:
        """Return a constructor argument as a tensor, a string or None. `ManifoldInputs.validate` checks it later."""
        if name not in self.arrays:
            return None
        array = self.arrays[name]
        if array.dtype.kind == "U":
            return str(array)
        values = torch.as_tensor(array, device=self.device)
        if f"{name}_lost" in self.arrays:
            codes = self.read_indices(f"{name}_lost", array.shape, len(NON_FINITE_OFFSETS))
            values = values + values.new_tensor(NON_FINITE_OFFSETS)[codes.long()]
        return values

    def read_tensor(
        self, name: str, kinds: str, shape: tuple[int | None, ...] = (), low: float = -math.inf, high: float = math.inf
    ) -> Tensor:
        """Return the array `name`, which must have one of NumPy's dtype `kinds`, `shape`, and values in [low, high).

        None in `shape` matches any length.
        """
        array = self.arrays[name]
        has_shape = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape)
        )
        if array.dtype.kind not in kinds or not has_shape:
            expected_shape = ", ".join("any" if length is None else str(length) for length in shape)
            raise ValueError(
                f"array {name!r} must have dtype kind {' or '.join(map(repr, kinds))} and shape [{expected_shape}], "
                f"got {array.dtype} {list(array.shape)}"
            )
        if array.size and not low <= array.min() <= array.max() < high:
            raise ValueError(f"array {name!r} must lie in [{low}, {high}), got {array.min()} to {array.max()}")
        return torch.as_tensor(array, device=self.device)

    def read_indices(self, name: str, shape: tuple[int | None, ...], count: int) -> Tensor:
        """Return the array `name` of indices from 0 to `count` - 1."""
        return self.read_tensor(name, "i", shape, low=0, high=count)

    def read_unit_vectors(self, name: str, shape: tuple[int | None, ...]) -> Tensor:
        return self.read_tensor(name, "f", shape, low=-MAX_UNIT_VECTOR_ENTRY, high=MAX_UNIT_VECTOR_ENTRY)


def _restore_discretisation(arrays: dict[str, np.ndarray], device: torch.device) -> RootDiscretisation:
    """Return the discretisation that the `arrays` of any format version describe."""
    reader = _ArrayReader(arrays, device)
    common_inputs = {
        "boundary": reader.read_input("boundary"),
        "potential": reader.read_input("potential"),
        "settings": parse_settings(str(arrays["settings"])),
    }
    if "entries" in arrays:
        discretisation = RootDiscretisation(_restore_graph_inputs(reader, common_inputs))
    else:
        inputs = _restore_shape_inputs(reader, common_inputs)
        discretisation = RootDiscretisation(inputs, _restore_geometry(reader, inputs))
    node_count = len(discretisation.problem.equation.mass)
    if "eigenvalues" in arrays:
        _restore_eigenpairs(reader, discretisation, node_count)
    if "modes" in arrays:
        values = reader.read_tensor("mode_values", "f", (None,), low=0)
        vectors = reader.read_tensor("modes", "f", (len(values), node_count))
        discretisation.eigenpair_cache.add_modes(Modes(values, vectors))
    if "gradient" in arrays:
        ambient_dim = discretisation.inputs.points.shape[1]
        frames = reader.read_unit_vectors("frames", (node_count, discretisation.dim, ambient_dim))
        coo_indices = reader.read_indices("gradient_places", (2, None), node_count)
        entries = reader.read_tensor("gradient", "f", (discretisation.dim, coo_indices.shape[1]))
        discretisation.gradient = TangentGradient(frames, coo_indices, entries)
    return discretisation


def _restore_graph_inputs(reader: _ArrayReader, common_inputs: dict[str, Any]) -> ManifoldInputs:
    mass = reader.read_tensor("mass", "f", (None,))
    coo_indices = reader.read_indices("places", (2, None), len(mass))
    entries = reader.read_tensor("entries", "fib", (coo_indices.shape[1],))
    matrix = build_coo(coo_indices, entries, len(mass))
    kind = reader.read_input("kind")
    check_choice("kind", kind, *get_args(MatrixKind))
    # Validation replaces the placeholder for the points.
    return ManifoldInputs(torch.empty_like(mass), kind=kind, matrix=matrix, mass=mass, **common_inputs).validate()


def _restore_shape_inputs(reader: _ArrayReader, common_inputs: dict[str, Any]) -> ManifoldInputs:
    repair = bool(reader.read_tensor("repair", "b")) if reader.version >= 3 else True
    is_data = bool(reader.read_tensor("is_data", "b")) if reader.version >= 5 else False
    dim = int(reader.read_tensor("dim", "i"))
    inputs = ManifoldInputs(
        points=reader.read_input("points"),
        faces=reader.read_input("faces"),
        normals=reader.read_input("normals"),
        dim=dim,
        repair=repair,
        classification=CloudClassification(dim, "kernel" if is_data else "cells"),
        **common_inputs,
    )
    return inputs.validate()


def _restore_geometry(reader: _ArrayReader, inputs: ManifoldInputs) -> Geometry:
    """Return the stored samples and Laplacian, so that nothing is repaired or assembled again."""
    samples = _restore_samples(reader, *inputs.points.shape)
    domain = _restore_domain(reader, inputs, samples)
    node_count = len(samples.nodes)
    laplacian_settings = inputs.settings.laplacian

    edges = reader.read_indices("edges", (2, None), node_count)
    min_weight = -math.inf if laplacian_settings.operator == "cotangent" else MIN_EDGE_WEIGHT
    weights = reader.read_tensor("weights", "f", (edges.shape[1],), low=min_weight)
    mass = reader.read_tensor("mass", "f", (node_count,), low=MIN_POSITIVE_VALUE)
    dirichlet_mask = reader.read_tensor("pinned", "b", (node_count,))
    robin = reader.read_tensor("leak", "f", (node_count,), low=0)

    laplacian = Graph(edges, weights, mass), Boundary(dirichlet_mask, robin)
    problem = Problem(domain, laplacian_settings, precomputed=laplacian)
    return Geometry(problem, Units(samples.scale**2, samples.scale**domain.dim))


def _restore_samples(reader: _ArrayReader, point_count: int, ambient_dim: int) -> Samples:
    nodes = reader.read_tensor("nodes", "f", (None, ambient_dim))
    scale = float(reader.read_tensor("scale", "f", low=MIN_POSITIVE_VALUE))
    node_indices = reader.read_indices("index", (point_count,), len(nodes))
    mass_fractions = reader.read_tensor("share", "f", (point_count,), low=0)
    if not torch.allclose(scatter_sum(node_indices, mass_fractions, len(nodes)), torch.ones_like(nodes[:, 0])):
        raise ValueError("array 'share' must sum to 1 over the points of each node")
    centre = reader.read_tensor("centre", "f", (ambient_dim,))
    return Samples(nodes, node_indices, mass_fractions, centre, scale)


def _restore_domain(reader: _ArrayReader, inputs: ManifoldInputs, samples: Samples) -> Domain:
    settings = inputs.settings
    if inputs.faces is not None:
        faces = reader.read_indices("node_faces", (None, 3), len(samples.nodes))
        if reader.version >= 3:
            origins = reader.read_indices("face_origins", (len(faces),), len(inputs.faces))
        else:  # no face was split, so the stored faces are the distinct given ones
            origins = find_nonzero(find_distinct_faces(samples.index[inputs.faces]))
        return Mesh(samples, faces, settings.charts.rings, origins=origins)
    if inputs.is_classified_as_data:
        return DataSet(samples, settings.data)
    return Cloud(samples, inputs.normals, inputs.dim or 0, settings.charts.neighbours)


def _restore_eigenpairs(reader: _ArrayReader, discretisation: RootDiscretisation, node_count: int) -> None:
    """Add the stored eigenpairs outside the null space to the operator's cache."""
    values = reader.read_tensor("eigenvalues", "f", (None,), low=0)
    vectors = reader.read_unit_vectors("eigenvectors", (len(values), node_count))
    null_count = 0
    if reader.version == 1:  # its eigenpairs start with the null space
        equation = discretisation.problem.equation
        null_count = len(equation.graph.components[equation.null_space].unique())
    operator = discretisation.operator
    precision = _infer_precision(vectors.dtype, node_count)
    operator.store_eigenpairs(values[null_count:], vectors[null_count:, operator.free_nodes], precision)
