"""The owner of a shape's geometry, operator, levels and caches.

A `Discretisation` is one resolution of a shape. The `RootDiscretisation` is the one at the user's points; coarser,
decimated and refined ones are derived from it. Every part is built on first use and is never invalidated: an edit
of the inputs makes a new root.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._geometry.cloud.classification import (
    CloudClassification,
    classify_cloud,
    estimate_chart_dimension,
    estimate_data_dimension,
    is_connected,
)
from .._geometry.cloud.dimension import SPATIAL_DIM
from .._geometry.cloud.domain import Cloud
from .._geometry.data import DataSet
from .._geometry.domain import Domain, Nodes
from .._geometry.gradient import TangentGradient
from .._geometry.graph import Equation
from .._geometry.matrices import Units, assemble_matrix_laplacian
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem, assemble_tangent_gradient
from .._geometry.samples import Samples
from .._geometry.search.neighbours import NeighbourSearch
from .._geometry.sources import Sources
from .._linalg.sparse import SparsityPattern, build_coo
from .._multilevel.coarsening import Hierarchy
from .._multilevel.decimation import decimate_shape
from .._multilevel.levels import Level
from .._multilevel.subdivision import Refinement, Subdivision
from .._repair.cloud import repair_cloud
from .._repair.mesh import repair_mesh
from .._repair.quantisation import Quantisation, dequantise_cloud
from .._repair.report import Repairs
from .._util.checks import check_finite, find_missing_rows, get_result_dtype, zero_missing_rows
from .._util.tensors import enumerate_rows, gather_rows
from .._util.torch_context import use_no_grad_mode
from ..settings import Settings
from .eigenpair_cache import EigenpairCache, Modes, Precision
from .flow import MAX_OPERATOR_TOLERANCE, HeatFlow
from .inputs import ManifoldInputs
from .symmetric_operator import SymmetricOperator

CONDITION_NAMES = {"boundary", "potential"}  # the inputs that leave the geometry as it is
MAX_FLOAT32_VOLUME_DIGITS = 33  # |log10| of the volume unit up to which masses and densities fit in float32
MAX_RELATIVE_ROUNDING = 0.01  # the rounding error allowed in a refined mesh's vertices, relative to its longest edge

_Value = TypeVar("_Value")


class Geometry(NamedTuple):
    """A problem without its boundary conditions and potential, and the units that normalise it."""

    problem: Problem
    units: Units


class Discretisation:
    """A heat equation on a set of nodes, in normalised units.

    Attributes:
        problem: the domain with its boundary conditions and potential.
        level: the transfers to the finer problem, if this is a coarse level or a decimated shape.
        refinement: the relation to the given mesh, if this is a refined mesh or a coarse level of one.
        operators: the operators built so far, by name. Discretisations with equal values may share this dictionary.
        cache: the objects that features keep here through `get_cached`.
    """

    problem: Problem

    def __init__(
        self, settings: Settings, is_double: bool, level: Level | None = None, refinement: Refinement | None = None
    ) -> None:
        """Use `from_problem` or `RootDiscretisation`, which supply `problem`. `is_double` is for float64 results."""
        self.settings = settings
        self.is_double = is_double
        self.level = level
        self.refinement = refinement
        self.operators: dict[str, SymmetricOperator] = {}
        self.eigenpair_cache = EigenpairCache()
        self.cache: dict[Hashable, Any] = {}

    @staticmethod
    def from_problem(
        problem: Problem,
        settings: Settings,
        is_double: bool,
        level: Level | None = None,
        refinement: Refinement | None = None,
    ) -> "Discretisation":
        """Return the discretisation of a problem that is already built."""
        discretisation = Discretisation(settings, is_double, level, refinement)
        discretisation.problem = problem
        return discretisation

    def get_cached(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Return the object cached under `key`, calling `build` on first use.

        The object must not refer to this discretisation: a reference cycle would delay the release of its tensors.
        """
        if key not in self.cache:
            self.cache[key] = build()
        return self.cache[key]

    def _build_flow(self, name: str, equation: Equation, eigenpair_cache: EigenpairCache | None = None) -> HeatFlow:
        """Return the flow of `equation`, with the operator that is cached under `name`."""
        if name not in self.operators:
            self.operators[name] = SymmetricOperator(equation, self.is_double, eigenpair_cache)
        return HeatFlow(equation, self.operators[name])

    @cached_property
    def flow(self) -> HeatFlow:
        """The heat semigroup of `problem`, differentiable in its equation."""
        return self._build_flow("main", self.problem.equation, self.eigenpair_cache)

    @property
    def operator(self) -> SymmetricOperator:
        """The matrix of `problem`, without gradient."""
        return self.flow.operator

    @cached_property
    def insulated_flow(self) -> HeatFlow:
        """The flow with a Neumann boundary and no potential, without gradient."""
        equation = self.problem.equation.detach()
        if not equation.is_dissipative.any():
            return self.flow.detach()
        empty_mask = torch.zeros_like(equation.dirichlet_mask)
        insulated = replace(equation, robin=empty_mask.to(equation.robin), dirichlet_mask=empty_mask, potential=None)
        return self._build_flow("insulated", insulated)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """The coarse levels of `problem`, each of which is built on first use."""
        return Hierarchy(self.problem)

    def get_coarsened(self, depth: int) -> "Discretisation":
        """Return the coarse level at `depth`, or `self` if `depth` is 0 or the hierarchy ends before it."""
        return self._get_level("coarsened", depth, self.hierarchy.get_level)

    def get_decimated(self, depth: int) -> "Discretisation":
        """Return a mesh or cloud with the resolution of the level at `depth`, or `self` if there is none."""
        return self._get_level("decimated", depth, lambda depth: decimate_shape(self.hierarchy.get_levels(depth)))

    def _get_level(self, kind: str, depth: int, build_level: Callable[[int], Level | None]) -> "Discretisation":
        """Return the cached level of this `kind` at `depth`, or `self` if `build_level` returns None."""

        def build() -> Discretisation | None:
            with use_no_grad_mode(self.problem.domain.points.device):
                level = build_level(depth)
            if level is None:
                return None
            return Discretisation.from_problem(level.problem, self.settings, False, level, self.refinement)

        coarse = self.get_cached((kind, depth), build) if depth else None
        return self if coarse is None else coarse

    def refine(self, subdivision: Subdivision) -> "Discretisation":
        """Return the discretisation of a subdivided mesh, which may cover only a part of the surface."""
        refinement = subdivision.refine_problem(self.problem)
        return Discretisation.from_problem(refinement.problem, self.settings, self.is_double, refinement=refinement)

    def diffuse(self, values: Tensor, times: Tensor, paired: bool = False) -> Tensor:
        """Apply `HeatFlow.diffuse` to [n, C] `values`. On a coarse level, input and result are at the fine nodes."""
        level = self.level
        if level is None:
            return self.flow.diffuse(values, times, MAX_OPERATOR_TOLERANCE, paired)
        coarse_fields = self.flow.diffuse(level.restrict(values), times, MAX_OPERATOR_TOLERANCE, paired)
        return torch.stack([level.prolong(field) for field in coarse_fields])


class RootDiscretisation(Discretisation):
    """The discretisation at the user's points. It classifies, repairs and assembles `inputs` on first use."""

    def __init__(self, inputs: ManifoldInputs, geometry: Geometry | None = None) -> None:
        """`geometry` is that of `inputs`, if it is already built."""
        super().__init__(inputs.settings, inputs.points.dtype == torch.float64)
        self.inputs = inputs
        self.known_dim = inputs.dim
        self._prebuilt_geometry = geometry

    def with_inputs(
        self, inputs: ManifoldInputs, changed_names: set[str], same_values: bool = False
    ) -> "RootDiscretisation":
        """Return a root for `inputs`, whose fields in `changed_names` differ or require a gradient.

        The geometry is reused if only conditions changed. With `same_values`, so are the operators and eigenpairs.
        """
        geometry = None
        if changed_names <= CONDITION_NAMES:
            geometry = Geometry(replace(self.problem, precomputed=self.problem.assembled_laplacian), self.units)
        if inputs.matrix is None:
            inputs = replace(inputs, dim=self.dim, classification=self.classification)
        result = RootDiscretisation(inputs, geometry)
        if same_values:
            result.operators = self.operators
            result.eigenpair_cache = self.eigenpair_cache
        return result

    def with_same_equation(self, inputs: ManifoldInputs) -> "RootDiscretisation":
        """Return a root that shares the geometry, eigenpairs and gradient, since `inputs` changes none of them."""
        result = self.with_inputs(inputs, set(), same_values=True)
        if not self.is_pending("gradient"):
            result.gradient = self.gradient
        return result

    def is_pending(self, part: str) -> bool:
        """Return whether `part`, which is "classification", "geometry" or "gradient", is not built yet."""
        return part not in vars(self) and (part != "geometry" or self._prebuilt_geometry is None)

    def set_geometry(self, geometry: Geometry) -> None:
        """Use `geometry`, which batched preprocessing has built from the same inputs."""
        self._prebuilt_geometry = geometry
        self.known_dim = geometry.problem.domain.dim

    @property
    def dim(self) -> int:
        """The intrinsic dimension, or 0 for a graph."""
        if self.known_dim is None and self.inputs.matrix is None:
            self.known_dim = self.classification.dim or estimate_data_dimension(self._data_set.coordinates)
        return self.known_dim or 0

    @cached_property
    def classification(self) -> CloudClassification:
        """The classification of the points. Only a cloud can be classified as data."""
        inputs = self.inputs
        if inputs.classification is not None:
            return inputs.classification
        if inputs.settings.data.kernel:
            return CloudClassification(inputs.dim, "kernel")
        if self._prebuilt_geometry is not None or inputs.matrix is not None or inputs.faces is not None:
            return CloudClassification(self.known_dim, "cells")
        nodes = self.cloud_samples.nodes
        search = self.cloud_search if nodes.shape[1] <= SPATIAL_DIM else None
        if inputs.may_be_data:
            return classify_cloud(nodes, inputs.dim, search)
        dim = inputs.dim or estimate_chart_dimension(nodes, inputs.normals is not None, search)
        return CloudClassification(dim, "cells")

    @property
    def is_data(self) -> bool:
        """Whether the operator is the adaptive kernel on the neighbour graph."""
        if self.classification.kind == "cells unless split":
            return isinstance(self.geometry.problem.domain, DataSet)
        return self.classification.kind == "kernel"

    @cached_property
    def _data_set(self) -> DataSet:
        """The distinct samples with their neighbour graph."""
        return DataSet.from_samples(self.samples, self.inputs.settings.data, self.inputs.repair)

    @cached_property
    def samples(self) -> Samples:
        """One node for each finite point, before any repair."""
        if self._prebuilt_geometry is None:
            return Samples.from_points(self.inputs.points)
        repaired = self._prebuilt_geometry.problem.domain.samples
        return repaired.with_nodes(repaired.normalise(self.inputs.points))

    @cached_property
    def cloud_samples(self) -> Samples:
        """The distinct `samples`, without the slices that coarse rounding creates, which would pass for curves."""
        samples = self.samples
        if self.inputs.repair and samples.nodes.any(0).sum() <= SPATIAL_DIM:  # Constant coordinates are zero.
            samples = dequantise_cloud(samples, Quantisation(self.inputs.points, samples.scale))
        return samples.merge_duplicates()

    @cached_property
    def cloud_search(self) -> NeighbourSearch:
        """The search over `cloud_samples` that classification, thinning and repair share."""
        return NeighbourSearch(self.cloud_samples.nodes)

    @cached_property
    def units(self) -> Units:
        """The units of time and volume. For a mesh or a cloud they need no geometry."""
        if self._prebuilt_geometry is not None or self.inputs.matrix is not None or self.is_data:
            return self.geometry.units
        return self._compute_shape_units()

    def _compute_shape_units(self) -> Units:
        """Return the units of a mesh or a cloud: scale² for time, and scale^d for volume."""
        scale = self.samples.scale
        if self.inputs.points.dtype != torch.float64 and abs(math.log10(scale)) * self.dim > MAX_FLOAT32_VOLUME_DIGITS:
            raise ValueError(f"volumes of size {scale:.3g}^{self.dim} overflow float32: use float64, or rescale")
        return Units(scale**2, scale**self.dim)

    @cached_property
    def geometry(self) -> Geometry:
        """The repaired domain with its discrete Laplacian, without boundary conditions and potential."""
        inputs = self.inputs
        settings = inputs.settings
        if self._prebuilt_geometry is not None:
            return self._prebuilt_geometry
        if inputs.matrix is not None and inputs.mass is not None:
            graph, boundary, units = assemble_matrix_laplacian(inputs.kind, inputs.matrix, inputs.mass)
            nodes = Nodes(inputs.points.double())
            return Geometry(Problem(nodes, settings.laplacian, precomputed=(graph, boundary)), units)
        if self.classification.kind != "kernel":
            units = self._compute_shape_units()
            problem = Problem(self._build_domain(), settings.laplacian)
            # A cloud of the kind "cells unless split" is data if its cells split a connected neighbour graph.
            is_split = self.classification.kind != "cells" and bool(problem.graph.components.any())
            if not (is_split and is_connected(self._data_set.points)):
                return Geometry(problem, units)
        laplacian = self._data_set.assemble_laplacian(settings.laplacian, self.dim)
        problem = Problem(self._data_set, settings.laplacian, precomputed=laplacian)
        return Geometry(problem, Units(self.samples.scale**2, 1.0))

    def _build_domain(self) -> Domain:
        """Return the mesh or the cloud of the inputs, repaired if they ask for that."""
        inputs = self.inputs
        charts = inputs.settings.charts
        if inputs.faces is not None:
            quantisation = Quantisation(inputs.points, self.samples.scale)
            return repair_mesh(self.samples, inputs.faces, charts.rings, inputs.repair, quantisation)
        samples = self.cloud_samples
        if inputs.repair:
            return repair_cloud(samples, inputs.normals, self.dim, charts.neighbours, self.cloud_search)
        return Cloud(samples, inputs.normals, self.dim, charts.neighbours)

    def describe_repairs(self) -> Repairs:
        """Return what repair changed, in terms of the given points, faces and normals."""
        inputs = self.inputs
        domain = self.geometry.problem.domain
        piece_counts = None  # the number of repaired faces that each given face became
        if isinstance(domain, Mesh) and inputs.faces is not None:
            piece_counts = domain.origins.bincount(minlength=len(inputs.faces))
        ignored_normals = domain.ignored_normals if isinstance(domain, Cloud) else None
        return Repairs.from_samples(inputs.points, domain.samples, piece_counts, ignored_normals)

    @cached_property
    def missing_mask(self) -> Tensor | None:
        """The [N] mask of the points that are not finite, or None if there are none."""
        return find_missing_rows(self.inputs.points)

    @property
    def absorbs(self) -> bool:
        """Whether heat leaves through the domain's boundary. That of a graph is where a row sum is not zero."""
        boundary = self.inputs.boundary
        return self.inputs.matrix is not None or (isinstance(boundary, str) and boundary == "absorb")

    @cached_property
    def problem(self) -> Problem:  # type: ignore[override]  # a cached property is writeable
        """The geometry with its conditions.

        A node is fixed at zero if any of its points is, and has the mean of their potentials.
        """
        inputs = self.inputs
        problem, units = self.geometry
        samples = problem.domain.samples
        if self.absorbs and isinstance(problem.domain, DataSet):
            raise ValueError(
                "boundary='absorb' is invalid, since data has no boundary of its own: pass a boolean mask of the "
                "points to fix at zero"
            )
        dirichlet_mask = potential = None
        if isinstance(inputs.boundary, Tensor):
            dirichlet_mask = samples.restrict(inputs.boundary[:, None].double())[:, 0] > 0
        if inputs.potential is not None:
            potential = inputs.potential.double().expand(len(inputs.points))
            potential = check_finite("potential", zero_missing_rows(potential, samples.mass_fraction == 0))
            potential = samples.restrict(potential[:, None])[:, 0] * units.time
        return replace(problem, absorbs=self.absorbs, dirichlet_mask=dirichlet_mask, potential=potential)

    def get_cached_modes(self, k: int, dtype: torch.dtype) -> Modes | None:
        """Return at least k modes that are as precise as `dtype`, or None if the cache does not hold them."""
        entry = self.eigenpair_cache.select_layer_entry(k, Precision.from_dtype(dtype))
        if entry is None:
            return None
        if entry.modes is None or not entry.modes.satisfies(k, dtype):
            entry.modes = self.operator.build_modes(entry, k, dtype)
        return entry.modes

    @cached_property
    def gradient(self) -> TangentGradient:
        """The tangent gradient operator at the nodes."""
        return assemble_tangent_gradient(self.problem)

    def build_refined_inputs(self, subdivision: Subdivision) -> ManifoldInputs:
        """Return the inputs of a subdivided mesh, given points first. They are float64 if float32 is too coarse."""
        inputs = self.inputs
        samples = self.problem.domain.samples
        node_count = len(samples.nodes)
        fine = subdivision.refine_problem(self.problem).problem
        positions = samples.centre + samples.scale * fine.domain.points
        added_points = positions[node_count:]

        points = inputs.points.double()
        moved_indices = self.describe_repairs().moved_points
        if len(moved_indices):
            points = points.index_copy(0, moved_indices, positions[samples.index[moved_indices]])
        dtype = get_result_dtype(inputs.points)
        rounding_error = (positions.to(dtype) - positions).detach().abs().max()
        is_precise = rounding_error < MAX_RELATIVE_ROUNDING * subdivision.max_length * samples.scale
        points = torch.cat([points, added_points]).to(dtype if is_precise else torch.float64)

        node_to_point = torch.cat([samples.first_point, len(inputs.points) + enumerate_rows(added_points)])
        point_to_node = torch.cat([samples.index, node_count + enumerate_rows(added_points)])
        boundary = inputs.boundary if fine.dirichlet_mask is None else fine.dirichlet_mask[point_to_node]
        potential = None if fine.potential is None else fine.potential[point_to_node] / self.units.time
        faces = node_to_point[subdivision.faces]
        return replace(inputs, points=points, faces=faces, normals=None, boundary=boundary, potential=potential)

    def locate_sources(self, locations: Tensor) -> Sources:
        """Return [S] point indices or [S, D] positions in the user's units as weights on the nodes."""
        if locations.ndim == 2:
            return self.problem.locate_points(self.samples.normalise(locations))
        domain = self.problem.domain
        return Sources.from_nodes(domain, domain.samples.index[locations])


def compute_gradient(root: RootDiscretisation, values: Tensor) -> Tensor:
    """Return the [N, C, D] tangent gradients of [N, C] `values`, in the user's units."""
    samples = root.problem.domain.samples
    gradient = root.gradient
    vectors = gradient.compute_components(samples.restrict(values)) @ gradient.frames / samples.scale
    return samples.expand(vectors, 0)


def build_gradient_matrices(root: RootDiscretisation, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return a sparse [N, N] derivative matrix for each tangent axis, in the user's units.

    A point has the row of its node, and its mass fraction of the column of its node.
    """
    samples = root.problem.domain.samples
    gradient = root.gradient
    point_count = len(samples.index)
    representatives = gather_rows(samples.first_point, samples.index)  # the first point of each point's node
    matrices = []
    for axis_entries in gradient.entries / samples.scale:
        # The expansion scales rows by their mass fractions too, so each point takes its representative's row unscaled.
        expanded = samples.expand_matrix(gradient.indices, axis_entries)
        rows, columns = expanded.indices()
        pattern = SparsityPattern(rows.int(), columns.int(), point_count)
        entry_indices, result_rows = pattern.find_row_entries(representatives)
        entries = gather_rows(expanded.values() / gather_rows(samples.mass_fraction, rows), entry_indices)
        coo_indices = torch.stack([result_rows, gather_rows(columns, entry_indices)])
        matrices.append(build_coo(coo_indices, entries.to(dtype), point_count))
    return tuple(matrices)
