"""`Manifold`, the public class for one shape. It validates arguments, converts units and chooses the method.

Axes: N points, D ambient and d intrinsic dimension, S sources, T times, W walkers, C channels, B pairs.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, cast, get_args, overload

import scipy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ._batching.handles import Handle
from ._discretisation.discretisation import RootDiscretisation, build_gradient_matrices, compute_gradient
from ._discretisation.inputs import ManifoldInputs
from ._discretisation.storage import load_discretisation, save_discretisation
from ._discretisation.symmetric_operator import EIGENVALUE_TOLERANCE
from ._discretisation.tracker import InputTracker
from ._geometry.cloud.dimension import SPATIAL_DIM
from ._geometry.data import NO_CHARTS_MESSAGE
from ._geometry.matrices import MatrixKind
from ._heat.adaptive_refinement import subdivide_for_spectrum
from ._heat.asymptotics import compute_gaussian_kernel, compute_linear_expansion, compute_scalar_curvature
from ._heat.diffusion import diffuse_values
from ._heat.distance import compute_distances
from ._heat.geodesic_path import find_geodesic_path
from ._heat.log_kernel import compute_log_kernel
from ._heat.matern import build_matern, compute_matern_block, sample_fields
from ._heat.planning import LaplacianPlanner
from ._heat.request import CallName, Estimate, MethodName, Planner, Request
from ._heat.resolution import AUTOMATIC_PAIRS
from ._heat.spectrum import Spectrum, compute_automatic_times, compute_spectrum, compute_time_unit
from ._heat.thinned import describe_parts, select_signature_root, solve_block, solve_diagonal, solve_rows
from ._heat.vectors import compute_log_vectors, diffuse_vector_field, transport_source_vectors
from ._linalg.sparse import build_coo
from ._repair.report import Repairs
from ._stochastic.bridges import simulate_bridges
from ._stochastic.compile_policy import count_as_one_call
from ._stochastic.exp_map import trace_geodesics
from ._stochastic.kde import Calibration
from ._stochastic.methods import calibrate_bandwidth
from ._stochastic.planning import DEFAULT_WALKER_COUNTS, MonteCarloPlanner
from ._stochastic.walks import Walk, WalkState, get_walk_state, simulate_walk, wrap_user_drift
from ._util import checks
from ._util.checks import check_choice, check_count, check_positive
from ._util.memory import check_memory
from ._util.progress import track_progress
from ._util.storage import PathLike
from ._util.tensors import enumerate_rows
from ._util.torch_context import check_device, public_entry_point
from .settings import Settings

type TensorLike = Tensor | ArrayLike
type MatrixLike = TensorLike | scipy.sparse.sparray | scipy.sparse.spmatrix
type BoundaryLike = Literal["reflect", "absorb"] | TensorLike

_AUTOMATIC_TIME_COUNT = 16  # the number of times of `hks()`
_DURATION_TOLERANCE = 2e-7  # a time within this relative distance of a bridge's duration equals it in float32
_FEWER_SOURCES_REMEDY = "ask for fewer sources or times"


class Manifold:
    """A d-manifold sampled at N points: a triangle mesh, a point cloud, a data set or a graph.

    The heat equation is du/dt = Δu - V u. Times are in the squared units of the points, and kernels are densities
    with respect to `mass`. Results have the device, the order and the floating dtype of the points.

    Points that no single dimension fits are treated as data: heat then moves by an adaptive kernel on their neighbour
    graph, and `mass` sums to one. The repr shows the classification, and `DataSettings` overrides it.

    A point with a non-finite coordinate is missing: it keeps its row in results, and has no mass. Nor has an unused
    vertex or an outlier. Values and the potential may be NaN at any point without mass.

    Inputs are copied, unless they require a gradient: those are tracked through in-place updates. So are the tensors
    that `points`, `faces`, `boundary` and `potential` return.

    Args:
        points: [N, D] coordinates.
        faces: [F, 3] vertex indices of triangles, or None for a point cloud.
        normals: [N, 3], for a surface given as a cloud. They separate close sheets, if they agree with the points.
        dim: d. None estimates it.
        boundary: "reflect" (Neumann), "absorb" (Dirichlet), or a boolean mask [N] of the points fixed at zero.
        potential: V ≥ 0, as [N] values or one, in units of 1 / time. None is zero.
        settings: a `Settings`. The defaults need no tuning.
        repair: whether to close seams, drop duplicate faces and outliers, undo coarse rounding, and merge replicates
            in data; `repairs` lists the changes. False takes the shape as it is given, so that a slit stays open.

    Example:
        >>> from torchhk import shapes
        >>> m = Manifold(*shapes.icosphere(3))
        >>> kernel = m.heat_kernel([0, 5], [0.1, 1.0])
        >>> tuple(kernel.shape), round(float(kernel[0, 0] @ m.mass), 6)
        ((2, 2, 642), 1.0)
    """

    # Construction and storage.

    @public_entry_point
    def __init__(
        self,
        points: TensorLike,
        faces: TensorLike | None = None,
        *,
        normals: TensorLike | None = None,
        dim: int | None = None,
        boundary: BoundaryLike = "reflect",
        potential: TensorLike | None = None,
        settings: Settings | None = None,
        repair: bool = True,
    ) -> None:
        inputs = _collect_inputs(
            settings,
            points=points,
            faces=faces,
            normals=normals,
            dim=dim,
            boundary=boundary,
            potential=potential,
            repair=repair,
        )
        self._set_tracker(InputTracker.from_inputs(inputs))
        root = self._inputs.discretisation
        if root.inputs.potential is not None and not root.inputs.potential.isfinite().all():
            _ = root.problem  # building it validates the potential, which may be NaN where repair leaves no mass

    @classmethod
    def from_graph(
        cls,
        weights: MatrixLike,
        mass: MatrixLike | None = None,
        *,
        boundary: BoundaryLike = "reflect",
        potential: TensorLike | None = None,
        settings: Settings | None = None,
    ) -> "Manifold":
        """Return the heat equation on a graph: `from_operator` with the stiffness L = degrees - weights.

        Args:
            weights: [N, N] symmetric edge weights, from SciPy or torch, sparse or dense.
            mass, boundary, potential, settings: as in `from_operator`.

        Returns:
            A manifold of N nodes, without coordinates.

        Example:
            >>> path = Manifold.from_graph([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
            >>> path.spectrum(3).values.round(decimals=9).tolist()
            [0.0, 1.0, 3.0]
        """
        return cls._from_matrix("weights", weights, mass, boundary, potential, settings)

    @classmethod
    def from_operator(
        cls,
        stiffness: MatrixLike,
        mass: MatrixLike | None = None,
        *,
        boundary: BoundaryLike = "reflect",
        potential: TensorLike | None = None,
        settings: Settings | None = None,
    ) -> "Manifold":
        """Return the equation M du/dt = -(L + M V) u. Results are differentiable in the entries of L and M.

        Args:
            stiffness: [N, N] symmetric, positive semidefinite L, from SciPy or torch, sparse or dense.
            mass: M, as [N] values or a diagonal matrix. None is 1 at every node.
            boundary: "reflect", or a boolean mask [N] of the nodes fixed at zero.
            potential: V ≥ 0, as [N] values or one. None is zero.
            settings: a `Settings`.

        Returns:
            A manifold of N nodes, without coordinates.

        Example:
            >>> pair = Manifold.from_operator([[1.0, -1.0], [-1.0, 1.0]], mass=[0.5, 0.5])
            >>> round(float(pair.spectrum(2).values[1]), 4)
            4.0
        """
        return cls._from_matrix("stiffness", stiffness, mass, boundary, potential, settings)

    @classmethod
    @public_entry_point
    def _from_matrix(
        cls,
        kind: MatrixKind,
        matrix: MatrixLike,
        mass: MatrixLike | None,
        boundary: BoundaryLike,
        potential: TensorLike | None,
        settings: Settings | None,
    ) -> "Manifold":
        matrix = checks.check_matrix(kind, matrix)
        inputs = _collect_inputs(
            settings, points=torch.empty(0), kind=kind, matrix=matrix, mass=mass, boundary=boundary, potential=potential
        )
        tracker = InputTracker.from_inputs(inputs)
        _ = tracker.discretisation.geometry  # building it validates the entries of the matrix
        return cls._from_tracker(tracker)

    @classmethod
    def _from_tracker(cls, tracker: InputTracker) -> "Manifold":
        manifold = cls.__new__(cls)
        manifold._set_tracker(tracker)
        return manifold

    def _set_tracker(self, tracker: InputTracker) -> None:
        self._inputs = tracker
        self._handle = Handle([tracker])

    @public_entry_point
    def to(self, *args: Any, **kwargs: Any) -> "Manifold":
        """Return the manifold on another device or in another dtype, or `self` if neither changes.

        Args:
            *args, **kwargs: as in `Tensor.to`.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(1)).to(torch.float32).dtype
            torch.float32
        """
        points = self._inputs.snapshot.points
        target = points[:0].to(*args, **kwargs)
        if (target.device, target.dtype) == (points.device, points.dtype):
            return self
        return self._from_tracker(self._inputs.move_to(target.device, target.dtype))

    @public_entry_point
    def refined(self, k: int = AUTOMATIC_PAIRS) -> "Manifold":
        """Return the same surface on a mesh that resolves its first `k` eigenpairs.

        Args:
            k: the number of eigenpairs to resolve.

        Returns:
            A manifold whose first N points are the given ones. A mesh that resolves `k` eigenpairs already, a cloud
            and a graph are returned as they are.

        Example:
            >>> from torchhk import shapes
            >>> plate = Manifold(*shapes.square(2))  # two triangles
            >>> [round(float(m.spectrum(2).values[1]) / torch.pi**2, 2) for m in (plate, plate.refined())]
            [0.41, 1.0]
        """
        root = self._inputs.get_differentiable_discretisation()
        subdivision = subdivide_for_spectrum(root, check_count("k", k))
        if subdivision is None:
            return self
        return self._from_tracker(InputTracker.from_inputs(root.build_refined_inputs(subdivision)))

    @public_entry_point
    def save(self, path: PathLike) -> None:
        """Store the shape, its operator, and the eigenpairs and gradient computed so far, in a versioned npz file.

        Args:
            path: the file to write. `Manifold.load` reads it.

        Example:
            >>> import tempfile
            >>> from torchhk import shapes
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     Manifold(*shapes.square(3)).save(f"{directory}/square.npz")
            ...     Manifold.load(f"{directory}/square.npz", boundary="absorb").rank
            1
        """
        save_discretisation(self._inputs.discretisation, path)

    @classmethod
    @public_entry_point
    def load(cls, path: PathLike, device: torch.device | str = "cpu", **options: Any) -> "Manifold":
        """Return the manifold that `save` stored.

        Only what depends on a changed option is rebuilt. Data stays data, and a cloud keeps its charts, unless `dim`
        changes or `settings` ask for the other classification.

        Args:
            path: the file to read.
            device: the device of the result.
            **options: `dim`, `boundary`, `potential`, `settings` or `repair`, which replace the stored ones.

        Returns:
            A manifold with the stored eigenpairs and gradient, unless an option invalidates them. See `save`.
        """
        check_device(torch.device(device))
        return cls._from_tracker(InputTracker(load_discretisation(path, torch.device(device), options), {}))

    # Properties.

    def __len__(self) -> int:
        return len(self._inputs.snapshot.points)

    def __repr__(self) -> str:
        inputs = self._inputs.snapshot
        is_data, dim = self._peek_classification()
        if inputs.faces is not None:
            kind = f"mesh with {len(inputs.faces):,} faces"
        else:
            kind = "data by an adaptive kernel" if is_data else "cloud"
        if inputs.matrix is not None:
            shape = f"graph of {len(self):,} nodes"
        else:
            shape = f"{len(self):,} points in R^{inputs.points.shape[1]}, {kind}, dim={dim}"
        boundary = repr(inputs.boundary) if isinstance(inputs.boundary, str) else "mask"
        potential = "" if inputs.potential is None else ", with a potential"
        return f"Manifold({shape}, boundary={boundary}{potential}, {self.device}, {self.dtype})"

    @public_entry_point
    def _peek_classification(self) -> tuple[bool, int | None]:
        """Return whether the points are data, and their dimension, without building the geometry.

        A few neighbourhoods decide that. A cloud in R³ is not classified just for this purpose.
        """
        root = self._inputs.discretisation
        inputs = root.inputs
        if inputs.may_be_data and (inputs.points.shape[1] != SPATIAL_DIM or not root.is_pending("classification")):
            with suppress(ValueError):  # every result raises the same error
                is_data = root.classification.kind == "kernel" if root.is_pending("geometry") else root.is_data
                return is_data, root.dim
        is_data = inputs.is_classified_as_data if inputs.classification else inputs.settings.data.kernel is True
        return is_data, root.known_dim

    @property
    def settings(self) -> Settings:
        """The settings that the manifold was made with."""
        return self._inputs.snapshot.settings

    @property
    def device(self) -> torch.device:
        """The device of the points, and of all results."""
        return self._inputs.snapshot.points.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of results: float64 for float64 points or matrices, and otherwise float32."""
        return checks.get_result_dtype(self._inputs.snapshot.points)

    @property
    @public_entry_point
    def points(self) -> Tensor:
        """[N, D] coordinates. An in-place edit changes the manifold."""
        self._require_coordinates("points")
        return cast(Tensor, self._inputs.get_tracked_tensor("points"))

    @property
    @public_entry_point
    def faces(self) -> Tensor | None:
        """[F, 3] the given triangles, or None. An in-place edit changes the manifold."""
        return self._inputs.get_tracked_tensor("faces")

    @property
    @public_entry_point
    def boundary(self) -> str | Tensor:
        """The boundary condition: "reflect", "absorb", or a boolean mask [N] whose edits change the manifold."""
        mask = self._inputs.get_tracked_tensor("boundary")
        return self._inputs.snapshot.boundary if mask is None else mask

    @property
    @public_entry_point
    def potential(self) -> Tensor | None:
        """The potential V as it was given, or None. An in-place edit changes the manifold."""
        return self._inputs.get_tracked_tensor("potential")

    @property
    @public_entry_point
    def repairs(self) -> Repairs:
        """The given points, faces and normals that were welded, split, dropped or ignored.

        Example:
            >>> Manifold([[0, 0], [1, 0], [0, 1], [5, 5]], [[0, 1, 2], [2, 1, 0]]).repairs
            Repairs(unused_points: 1 [3], dropped_faces: 1 [1])
        """
        return self._inputs.discretisation.describe_repairs()

    @property
    @public_entry_point
    def dim(self) -> int:
        """The intrinsic dimension d, or 0 for a graph. That of data is an estimate, which only sets its time unit."""
        return self._inputs.snapshot.dim or self._inputs.discretisation.dim

    @property
    @public_entry_point
    def mass(self) -> Tensor:
        """[N] the area (d-volume) of each point. In data it is the point's fraction of the total."""
        root = self._inputs.get_differentiable_discretisation()
        return (root.problem.domain.samples.distribute_mass(root.problem.graph.mass) * root.units.volume).to(self.dtype)

    @property
    @public_entry_point
    def time_unit(self) -> Tensor:
        """A float64 time that grows with the manifold: volume^(2/d), which is the area of a surface.

        On a graph or data it is 8π / λ₁, which on a sphere is the same.
        """
        return compute_time_unit(self._inputs.get_differentiable_discretisation())

    @property
    @public_entry_point
    def stiffness(self) -> Tensor:
        """[N, N] the sparse, positive semidefinite L with fᵀ L f = ∫ |∇f|², so that Δ = -M⁻¹ L."""
        root = self._inputs.get_differentiable_discretisation()
        coo_indices, entries = root.problem.equation.assemble_stiffness()
        unit = root.units.volume / root.units.time
        return root.problem.domain.samples.expand_matrix(coo_indices, entries * unit).to(self.dtype)

    @property
    @public_entry_point
    def mass_matrix(self) -> Tensor:
        """[N, N] `mass` as a sparse diagonal matrix."""
        return build_coo(self._all_indices.expand(2, -1), self.mass, len(self))

    @property
    @public_entry_point
    def on_boundary(self) -> Tensor:
        """[N] whether each point lies on the shape's boundary; on a graph, whether its row sum is not zero."""
        problem = self._inputs.discretisation.problem
        return problem.domain.samples.expand(problem.boundary.nodes, 0)

    @property
    @public_entry_point
    def components(self) -> Tensor:
        """[N] the label of each point's connected component."""
        problem = self._inputs.discretisation.problem
        return problem.domain.samples.expand(problem.graph.components, 0).clone()

    @property
    @public_entry_point
    def rank(self) -> int:
        """The number of eigenpairs, which is the number of distinct points without a Dirichlet condition."""
        return self._inputs.discretisation.operator.size

    @property
    @public_entry_point
    def scalar_curvature(self) -> Tensor:
        """[N] the scalar curvature R; on a surface, twice the Gaussian curvature.

        That of a cloud comes from its charts. On a mesh it is twice the angle defect over the mass, and 0 on the
        boundary. So `scalar_curvature @ mass` of a closed mesh is exactly 4π (vertices - edges + faces).
        """
        self._require_charts("scalar_curvature")
        root = self._get_fixed_geometry("scalar_curvature")
        curvature = compute_scalar_curvature(root.problem, root.locate_sources(self._all_indices))
        return (curvature / root.units.time).to(self.dtype)

    @property
    @public_entry_point
    def tangent_frames(self) -> Tensor:
        """[N, d, D] orthonormal axes of each point's tangent space.

        On a surface their orientation follows the winding of the faces, or the given normals, or else the outward
        normal.
        """
        self._require_charts("tangent_frames")
        root = self._get_geometry("tangent_frames")
        return root.problem.domain.samples.expand(root.gradient.frames, 0).to(self.dtype, copy=True)

    @property
    @public_entry_point
    def gradient_matrices(self) -> tuple[Tensor, ...]:
        """d sparse [N, N] matrices. Matrix a maps values to their derivatives along `tangent_frames[:, a]`."""
        self._require_charts("gradient_matrices")
        return build_gradient_matrices(self._get_geometry("gradient_matrices"), self.dtype)

    # The heat kernel, its diagonal, diffusion and the spectrum.

    @overload
    def heat_kernel(
        self,
        sources: TensorLike,
        times: TensorLike,
        *,
        at: TensorLike | None = ...,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def heat_kernel(
        self,
        sources: TensorLike,
        times: TensorLike,
        *,
        at: TensorLike | None = ...,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: Literal[True],
    ) -> Estimate: ...

    @overload
    def heat_kernel(
        self,
        sources: TensorLike,
        times: TensorLike,
        *,
        at: TensorLike | None = ...,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: bool,
    ) -> Tensor | Estimate: ...

    @public_entry_point
    def heat_kernel(
        self,
        sources: TensorLike,
        times: TensorLike,
        *,
        at: TensorLike | None = None,
        method: MethodName = "auto",
        walkers: int | None = None,
        seed: int | None = None,
        stderr: bool = False,
    ) -> Tensor | Estimate:
        """Return the heat kernel K_t(source, y) = Σ_i exp(-λ_i t) φ_i(source) φ_i(y), without truncating the sum.

        Args:
            sources: [S] point indices or [S, D] positions.
            times: [T] positive times.
            at: [A] point indices or [A, D] positions y. None means all points. If they equal `sources`, the block is
                symmetric and positive semidefinite. Further times for the same `sources` and `at` cost almost nothing.
            method: "laplacian" solves on the given points, and "walk" simulates walkers. "auto" uses the Laplacian at
                the resolution that each time needs, unless `walkers`, `stderr` or the settings ask for walkers.
            walkers: the number of walkers for each source. None chooses it.
            seed: the seed of the walkers. None draws a new one.
            stderr: whether to return an `Estimate`, with the standard error and the simulated fraction of each time.

        Returns:
            [T, S, N] densities with respect to `mass`, or [T, S, A] with `at`.

        Example:
            >>> from torchhk import shapes
            >>> m = Manifold(*shapes.icosphere(2))
            >>> m.heat_kernel([0, 5], [0.5, 1.0], at=[0, 5, 7]).shape
            torch.Size([2, 2, 3])
        """
        root, request = self._build_request("heat_kernel", sources, times, method, walkers, stderr)
        row_count = (1 + stderr) * len(request.times) * len(request.sources)
        generator = self._build_generator(seed)
        with track_progress("heat kernel", self.settings.progress), count_as_one_call(len(request.sources)):
            if at is None:
                self._check_result_size("the kernel", row_count, _FEWER_SOURCES_REMEDY)
                estimate = solve_rows(root, request, self.dtype, generator)
            else:
                targets = self._validate_locations("at", at)
                if targets.ndim == 2:
                    root = self._get_fixed_geometry("a result at positions")
                check_memory("the block", 32 * row_count * len(targets), self.device, _FEWER_SOURCES_REMEDY)
                estimate = solve_block(root, request, targets, generator)
                estimate = Estimate(*(field.to(self.dtype) for field in (*estimate, estimate.walked)))
        return estimate if stderr else estimate.value

    @overload
    def hks(
        self,
        times: TensorLike | None = ...,
        *,
        at: TensorLike | None = ...,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def hks(
        self,
        times: TensorLike | None = ...,
        *,
        at: TensorLike | None = ...,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: Literal[True],
    ) -> Estimate: ...

    @overload
    def hks(
        self,
        times: TensorLike | None = ...,
        *,
        at: TensorLike | None = ...,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: bool,
    ) -> Tensor | Estimate: ...

    @public_entry_point
    def hks(
        self,
        times: TensorLike | None = None,
        *,
        at: TensorLike | None = None,
        method: MethodName = "auto",
        walkers: int | None = None,
        seed: int | None = None,
        stderr: bool = False,
    ) -> Tensor | Estimate:
        """Return the heat kernel signature K_t(x, x) = Σ_i exp(-λ_i t) φ_i(x)², with its high frequencies.

        Args:
            times: [T] positive times. None means `automatic_times(method=method)`. A bare integer raises an error:
                pass `automatic_times(16)` for 16 times, or `[16]` for one.
            at: [A] point indices or [A, D] positions x. None means all points.
            method, walkers, seed, stderr: as in `heat_kernel`.

        Returns:
            [N, T] values, or [A, T] with `at`.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(2)).hks([0.5, 1.0]).shape
            torch.Size([162, 2])
        """
        generator = self._build_generator(seed)
        with track_progress("signatures", self.settings.progress):
            root, request = self._build_request("hks", at, times, method, walkers, stderr)
            self._check_signature_size(len(request.times), max(len(self), len(request.sources)))
            with count_as_one_call(len(request.sources)):
                estimate = solve_diagonal(root, request, generator)
        fields = [(field.T.contiguous() / root.units.volume).to(self.dtype) for field in estimate[: 1 + stderr]]
        return Estimate(fields[0], fields[1], estimate.walked.T.to(self.dtype)) if stderr else fields[0]

    @overload
    def diffuse(
        self,
        values: TensorLike,
        times: TensorLike,
        *,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def diffuse(
        self,
        values: TensorLike,
        times: TensorLike,
        *,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: Literal[True],
    ) -> Estimate: ...

    @overload
    def diffuse(
        self,
        values: TensorLike,
        times: TensorLike,
        *,
        method: MethodName = ...,
        walkers: int | None = ...,
        seed: int | None = ...,
        stderr: bool,
    ) -> Tensor | Estimate: ...

    @public_entry_point
    def diffuse(
        self,
        values: TensorLike,
        times: TensorLike,
        *,
        method: MethodName = "auto",
        walkers: int | None = None,
        seed: int | None = None,
        stderr: bool = False,
    ) -> Tensor | Estimate:
        """Return exp(t (Δ - V)) values, the solution of the heat equation at each time.

        On a mesh the values stand for a field that is linear on each face, and a mesh that is too coarse for a time is
        refined. `method="laplacian"` applies the matrix of the given vertices instead, which conserves `mass @ values`.

        Args:
            values: [N] or [N, C] initial values.
            times: [T] times, which may be 0.
            method, walkers, seed, stderr: as in `heat_kernel`. Walkers start from every point.

        Returns:
            [T, N] or [T, N, C] values.

        Example:
            >>> pair = Manifold.from_graph([[0.0, 1.0], [1.0, 0.0]])
            >>> [round(value, 3) for value in pair.diffuse([1.0, 0.0], [0.5])[0].tolist()]
            [0.684, 0.316]
        """
        root, request = self._build_request("diffuse", None, times, method, walkers, stderr)
        initial = self._validate_values(root, values)
        time_count = len(request.times)
        self._check_result_size(
            "the result", 6 * time_count * initial[0].numel(), "diffuse fewer channels or times at once"
        )
        with track_progress("diffusion", self.settings.progress), count_as_one_call():
            generator = self._build_generator(seed)
            estimate = diffuse_values(root, request, initial.reshape(len(self), -1), generator)
        fields = [field.to(self.dtype).view(time_count, *initial.shape) for field in estimate[: 1 + stderr]]
        return Estimate(fields[0], fields[1], estimate.walked.to(self.dtype)) if stderr else fields[0]

    @public_entry_point
    def diffuse_channels(
        self, values: TensorLike, times: TensorLike, *, method: Literal["auto", "laplacian"] = "auto"
    ) -> Tensor:
        """Return `values` with channel c diffused for `times[c]`, as by `diffuse`.

        Args:
            values: [N, C] initial values.
            times: [C] times, which may be 0.
            method: "auto" or "laplacian", as in `diffuse`. The layers use "laplacian", which never refines a mesh.

        Returns:
            [N, C] values.

        Example:
            >>> pair = Manifold.from_graph([[0.0, 1.0], [1.0, 0.0]])
            >>> [round(value, 3) for value in pair.diffuse_channels([[1.0, 1.0], [0.0, 0.0]], [0, 0.5])[0].tolist()]
            [1.0, 0.684]
        """
        check_choice("method", method, "auto", "laplacian")
        root, request = self._build_request("diffuse", None, times, method, paired=True)
        initial = self._validate_values(root, values)
        if initial.shape[1:] != request.times.shape:
            raise ValueError(
                f"values must be [N, C] with one of the {len(request.times)} times for each channel, "
                f"got {list(initial.shape)}"
            )
        return diffuse_values(root, request, initial, self._build_generator(0)).value[0].to(self.dtype)

    @public_entry_point
    def spectrum(self, k: int, *, tolerance: float = EIGENVALUE_TOLERANCE) -> Spectrum:
        """Return the `k` smallest eigenpairs of (-Δ + V) φ = λ φ.

        Eigenpairs that `hks` or a layer has computed are reused if they are accurate enough.

        Each vector's entry of greatest magnitude is positive. Where the two extremes tie, as on a symmetric shape, the
        third moment and then the order of the points decide. The basis within a repeated eigenvalue is arbitrary.

        Values and vectors are both differentiable: the vectors for any loss that does not depend on that basis.

        Args:
            k: the number of eigenpairs, at most `rank`.
            tolerance: the relative error of the values. A greater one is faster on a dense shape. One under 1e-4
                solves in float64, down to the rounding error of the operator and of the result's dtype.

        Returns:
            A `Spectrum` of [k] ascending `values`, and [N, k] `vectors` that are orthonormal under `mass`.

        Example:
            >>> from torchhk import shapes
            >>> [round(value) for value in Manifold(*shapes.icosphere(2)).spectrum(5).values.tolist()]
            [0, 2, 2, 2, 6]
        """
        root = self._inputs.get_differentiable_discretisation()
        rank = root.operator.size
        if check_count("k", k) > rank:
            raise ValueError(f"k must be at most {rank}, the number of distinct free points, got {k}")
        check_positive("tolerance", tolerance)
        self._check_result_size("the eigenvectors", 3 * k, "ask for fewer eigenpairs")
        with track_progress("eigenpairs", self.settings.progress):
            return Spectrum(*compute_spectrum(root, int(k), tolerance, self.dtype))

    @public_entry_point
    def automatic_times(self, count: int = _AUTOMATIC_TIME_COUNT, *, method: MethodName = "auto") -> Tensor:
        """Return the times of `hks()`, log-spaced from 4·ln10/λ of the 300th non-zero eigenvalue to that of the first.

        The lowest eigenvalue of each component counts as zero, also under a potential or an absorbing boundary. The
        times of many similar components would almost coincide, so they start earlier and span a factor of at least 30.

        Args:
            count: the number of times.
            method: "laplacian" takes the eigenvalues of the given vertices, and the others those of the surface.

        Returns:
            [count] ascending times.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(1)).automatic_times(4, method="laplacian").shape
            torch.Size([4])
        """
        check_choice("method", method, *get_args(MethodName))
        count = check_count("count", count)
        check_memory("the times", 4 * 8 * count, self.device, "lower count")  # four temporaries in float64
        root = self._inputs.get_differentiable_discretisation()
        with track_progress("eigenpairs", self.settings.progress):
            times = compute_automatic_times(select_signature_root(root, method), count, method)
        return (times * root.units.time).to(self.dtype)

    @public_entry_point
    def explain(
        self,
        sources: TensorLike | None = None,
        times: TensorLike | None = None,
        *,
        call: CallName | None = None,
        method: MethodName = "auto",
        walkers: int | None = None,
        stderr: bool = False,
    ) -> None:
        """Print how a call with these arguments would be solved, and why. Whatever planning builds is cached.

        Args:
            sources: the `sources` of the call, or `at` of `hks`.
            times: the `times` of the call.
            call: the name of the call. None means "heat_kernel" if there are `sources`, and otherwise "hks".
            method, walkers, stderr: as in `heat_kernel`.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(3)).explain([0], [0.2])
            heat_kernel at 1 location and 1 time, 0.2
              level:  all 642 nodes
              solver: a Chebyshev series in the Laplacian
              walked: 0% of the time
              reason: nothing asks for walkers, and the Laplacian is faster and more accurate
        """
        call = call or ("hks" if sources is None else "heat_kernel")
        check_choice("call", call, *get_args(CallName))
        print(describe_parts(*self._build_request(call, sources, times, method, walkers, stderr)))

    # Short-time forms.

    @public_entry_point
    def short_time_kernel(self, sources: TensorLike, times: TensorLike) -> Tensor:
        """Return the Gaussian that K_t(source, ·) tends to at short times: the density of one Euler step.

        Args:
            sources: [S] point indices or [S, D] positions.
            times: [T] positive times.

        Returns:
            [T, S, N] densities with respect to `mass`.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(2)).short_time_kernel([0], [0.01]).shape
            torch.Size([1, 1, 162])
        """
        self._require_charts("short_time_kernel")
        root = self._get_fixed_geometry("short_time_kernel")
        located = root.locate_sources(self._validate_locations("sources", sources))
        times = self._normalise_times(root, times)
        self._check_result_size("the kernel", 12 * len(times) * len(located), _FEWER_SOURCES_REMEDY)
        domain = root.problem.domain
        kernel = compute_gaussian_kernel(root.problem, located, times, domain.points[None])
        return domain.samples.expand(kernel / root.units.volume, -1).to(self.dtype)

    @public_entry_point
    def short_time_hks(self, times: TensorLike, *, at: TensorLike | None = None) -> Tensor:
        """Return the short-time expansion K_t(x, x) ≈ (4πt)^(-d/2) (1 + R t / 6), for the scalar curvature R.

        Args:
            times: [T] positive times.
            at: [A] point indices or [A, D] positions x. None means all points.

        Returns:
            [N, T] values, or [A, T] with `at`.

        Example:
            >>> from torchhk import shapes
            >>> round(float(Manifold(*shapes.icosphere(2)).short_time_hks([0.01], at=[0])), 1)
            8.0
        """
        self._require_charts("short_time_hks")
        checks.reject_time_count(times)
        root = self._get_fixed_geometry("short_time_hks")
        locations = self._all_indices if at is None else self._validate_locations("at", at)
        times = self._normalise_times(root, times)
        self._check_signature_size(len(times), len(locations))
        values = compute_linear_expansion(root.problem, root.locate_sources(locations), times)
        return (values.T / root.units.volume).to(self.dtype).contiguous()

    # Gradients, distances and log kernels.

    @public_entry_point
    def gradient(self, values: TensorLike) -> Tensor:
        """Return the gradient of `values` along the manifold.

        Args:
            values: [N] or [N, C] values at the points.

        Returns:
            [N, D] or [N, C, D] tangent vectors.

        Example:
            >>> from torchhk import shapes
            >>> points, faces = shapes.square(5)
            >>> slope = Manifold(points, faces).gradient(3 * points[:, 0] + 4 * points[:, 1])
            >>> slope[0, :2].round(decimals=6).tolist()
            [3.0, 4.0]
        """
        self._require_charts("gradient")
        root = self._get_geometry("gradient")
        values = self._validate_values(root, values)
        ambient_dim = root.inputs.points.shape[1]
        self._check_result_size("the gradient", 6 * values[0].numel() * ambient_dim, "pass fewer channels")
        return compute_gradient(root, values.reshape(len(self), -1)).to(self.dtype).view(*values.shape, -1)

    @public_entry_point
    def distance(self, sources: TensorLike | None = None, *, reduce: Literal["min"] | None = None) -> Tensor:
        """Return geodesic distances, by the heat method.

        They are infinite between components, and do not depend on `boundary` or `potential`. In data they are the
        lengths of the shortest paths along the neighbour graph, with the noise averaged out.

        Args:
            sources: [S] point indices or [S, D] positions. None means all points.
            reduce: "min" gives the distance to the nearest of the sources, such as the points of a region or a curve,
                at about the cost of one source.

        Returns:
            [S, N] distances, or [N] with `reduce`.

        Example:
            >>> from torchhk import shapes
            >>> round(float(Manifold(*shapes.icosphere(4)).distance([0]).max()), 1)
            3.1
            >>> round(float(Manifold(*shapes.square(60)).distance(range(60), reduce="min").max()), 1)
            1.0
        """
        self._require_coordinates("geodesic distance")
        check_choice("reduce", reduce, None, "min")
        sources = self._all_indices if sources is None else self._validate_locations("sources", sources)
        root = (
            self._get_fixed_geometry("a result at positions") if sources.ndim == 2 else self._get_geometry("distance")
        )
        if reduce is None:
            copy_count = 2 if self._inputs.requires_grad_names else 1
            self._check_result_size("the distances", copy_count * len(sources), "ask for fewer sources")
        with track_progress("distances", self.settings.progress):
            return compute_distances(
                root, sources, self.dtype, to_nearest=bool(reduce), factor_owner=self._inputs.discretisation
            )

    @public_entry_point
    def log_heat_kernel(self, x: TensorLike, y: TensorLike, times: TensorLike) -> Tensor:
        """Return log K_t(x, y) for B pairs, with an error that stays relative however small K is.

        It is differentiable in the positions, which gives the score, and in the times.

        Args:
            x, y: [B] point indices or [B, D] positions, or one for all pairs.
            times: [B] positive times, or one for all pairs.

        Returns:
            [B] logarithms. They are -inf between components, and on a Dirichlet boundary.

        Example:
            >>> pair = Manifold.from_graph([[0.0, 1.0], [1.0, 0.0]])
            >>> round(float(pair.log_heat_kernel(0, 1, 1e-100)), 2)
            -230.26
        """
        if names := self._inputs.requires_grad_names:
            raise ValueError(
                f"log_heat_kernel has no gradient in the manifold's own {' or '.join(sorted(names))}: make the "
                "manifold from detached tensors, or call it under torch.no_grad()"
            )
        root = self._inputs.discretisation
        arguments = (
            self._validate_endpoints("x", x),
            self._validate_endpoints("y", y),
            self._normalise_times(root, times),
        )
        lengths = [len(argument) for argument in arguments]
        pair_count = max(lengths)
        if any(length not in (1, pair_count) for length in lengths):
            raise ValueError(f"x, y and times must have one length, or the length 1, got {lengths}")
        x, y, times = (argument.expand(pair_count, *argument.shape[1:]) for argument in arguments)
        return compute_log_kernel(root, x, y, times).to(self.dtype)

    # Tangent vectors and geodesics. Vectors have the D ambient coordinates, and their normal parts are dropped.

    @public_entry_point
    def diffuse_vectors(self, vectors: TensorLike, times: TensorLike) -> Tensor:
        """Return a tangent field after the heat flow of the connection Laplacian, which compares vectors in parallel.

        It is solved on the given points, like `diffuse(method="laplacian")`, and is differentiable in all its inputs.

        Args:
            vectors: [N, D] a vector at each point, or [N, C, D] for C fields.
            times: [T] non-negative times.

        Returns:
            [T, N, D] or [T, N, C, D] tangent vectors.

        Example:
            >>> from torchhk import shapes
            >>> m = Manifold(*shapes.icosphere(3))
            >>> uphill = m.gradient(m.points[:, 2])
            >>> round(float(m.diffuse_vectors(uphill, 1.0).norm() / uphill.norm()), 2)  # exp(-1)
            0.37
        """
        root = self._get_tangent_geometry("diffuse_vectors", depends_on_conditions=True)
        times = self._normalise_times(root, times, allow_zero=True)
        field = checks.convert_to_tensor("vectors", vectors)
        point_count, ambient_dim = root.inputs.points.shape
        if field.ndim not in (2, 3) or (len(field), field.shape[-1]) != (point_count, ambient_dim) or not field.numel():
            raise ValueError(
                f"vectors must have shape [{point_count}, {ambient_dim}] or [{point_count}, C, {ambient_dim}], "
                f"got {list(field.shape)}"
            )
        self._check_result_size("the result", 6 * len(times) * field[0].numel(), "diffuse fewer fields or times")
        is_massless = root.problem.domain.samples.mass_fraction == 0
        columns = checks.zero_missing_rows(field.to(self.device).double().flatten(1), is_massless)
        columns = checks.check_finite("vectors", columns).unflatten(1, (-1, ambient_dim))
        with track_progress("diffusion", self.settings.progress):
            return diffuse_vector_field(root, columns, times).to(self.dtype).reshape(len(times), *field.shape)

    @public_entry_point
    def transport_vectors(self, sources: TensorLike, vectors: TensorLike) -> Tensor:
        """Return the parallel transport of a vector from each source to every point, along the shortest geodesic.

        It is differentiable in the vectors, and from indices in the points.

        Args:
            sources: [S] point indices or [S, D] positions, or one for all vectors.
            vectors: [S, D] a vector at each source, or one for all sources.

        Returns:
            [S, N, D] tangent vectors. They are zero in the components that do not hold the source.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.square(9)).transport_vectors([0], [[0.6, 0.8, 0]])[0, -1].round(decimals=3).tolist()
            [0.6, 0.8, 0.0]
        """
        sources, vectors = self._validate_source_vectors("transport_vectors", sources, vectors)
        root = self._get_tangent_geometry("transport_vectors", sources)
        self._check_result_size("the transported vectors", 2 * vectors.numel(), "ask for fewer sources")
        with track_progress("transport", self.settings.progress):
            return transport_source_vectors(root, sources, vectors, self.dtype)

    @public_entry_point
    def compute_log_map(self, sources: TensorLike) -> Tensor:
        """Return, for each source and point, the tangent vector at the source whose geodesic is the shortest to it.

        Its length is `distance`. Its components in `tangent_frames[source]` are flat coordinates around the source,
        from which polar ones follow. From indices, it is differentiable in the points.

        Args:
            sources: [S] point indices or [S, D] positions.

        Returns:
            [S, N, D] vectors. They are NaN in the components that do not hold the source.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.square(9)).compute_log_map([0])[0, -1, :2].round(decimals=1).tolist()
            [1.0, 1.0]
        """
        self._require_charts("compute_log_map")
        sources = self._validate_locations("sources", sources)
        root = self._get_tangent_geometry("compute_log_map", sources)
        value_count = len(sources) * (1 + 2 * root.inputs.points.shape[1])
        self._check_result_size("the logarithmic maps", value_count, "ask for fewer sources")
        with track_progress("logarithmic maps", self.settings.progress):
            return compute_log_vectors(root, sources, self.dtype)

    @public_entry_point
    def compute_exp_map(self, sources: TensorLike, vectors: TensorLike) -> Tensor:
        """Return the end of the geodesic that starts at each source along its vector, and is as long as that.

        A geodesic stops at a boundary, and at an edge of more than two faces. The result is differentiable in the
        vectors. On a mesh, the derivative spreads the curvature of each vertex over its faces.

        Args:
            sources: [B] point indices or [B, D] positions, or one for all vectors.
            vectors: [B, D] a vector at each source, or one for all sources.

        Returns:
            [B, D] positions on the manifold.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.square(9)).compute_exp_map([0], [[0.3, 0.4, 0], [4, 2, 0]]).round(decimals=3).tolist()
            [[0.3, 0.4, 0.0], [1.0, 0.5, 0.0]]
        """
        sources, vectors = self._validate_source_vectors("compute_exp_map", sources, vectors)
        root = self._get_fixed_geometry("compute_exp_map")
        with track_progress("geodesics", self.settings.progress):
            return trace_geodesics(root, sources, vectors).to(self.dtype)

    @public_entry_point
    def compute_geodesic_path(self, source: TensorLike, target: TensorLike) -> Tensor:
        """Return the shortest path between two points, as a polyline. It has no gradient.

        Args:
            source, target: each a point index or a [D] position.

        Returns:
            [P, D] positions on the manifold from `source` to `target`, about ten for each sample spacing.

        Example:
            >>> from torchhk import shapes
            >>> path = Manifold(*shapes.icosphere(4)).compute_geodesic_path([1.0, 0, 0], [0.0, 1, 0])
            >>> round(float(path.diff(dim=0).norm(dim=1).sum()), 2)
            1.57
        """
        self._require_charts("compute_geodesic_path")
        root = self._get_fixed_geometry("compute_geodesic_path")
        ends = [self._validate_location(name, end) for name, end in (("source", source), ("target", target))]
        return find_geodesic_path(root, *ends).to(self.dtype)

    # Matérn kernels and random fields.

    @public_entry_point
    def compute_matern_kernel(
        self, sources: TensorLike, nu: TensorLike, length_scale: TensorLike, *, at: TensorLike | None = None
    ) -> Tensor:
        """Return the Matérn kernel (2ν / κ² - Δ + V)^(-ν - d/2), scaled to a mean variance of 1, without truncation.

        On a graph or data, d is 0. The result is differentiable in ν and κ, and further values of them for the same
        `sources` and `at` cost almost nothing.

        Args:
            sources: [S] point indices or [S, D] positions.
            nu: the smoothness ν > 0. `math.inf` gives the heat kernel at the time κ² / 2.
            length_scale: κ > 0, in the units of the points.
            at: [A] point indices or [A, D] positions. None means all points. If they equal `sources`, the block is
                symmetric and positive semidefinite.

        Returns:
            [S, N] covariances, or [S, A] with `at`.

        Example:
            >>> from torchhk import shapes
            >>> m = Manifold(*shapes.icosphere(3))
            >>> m.compute_matern_kernel([0, 1], 1.5, 1.0, at=[0, 1]).round(decimals=1).tolist()
            [[1.0, 0.3], [0.3, 1.0]]
        """
        root, request = self._build_request("heat_kernel", sources, 1.0, is_deterministic=True)
        targets = None if at is None else self._validate_locations("at", at)
        if targets is not None and targets.ndim == 2:
            root = self._get_fixed_geometry("a result at positions")
        matern = build_matern(root, *self._validate_matern_parameters(nu, length_scale))
        with track_progress("Matérn kernel", self.settings.progress):
            return compute_matern_block(root, request, matern, targets).to(self.dtype)

    @public_entry_point
    def sample_matern_field(
        self, count: int, nu: TensorLike, length_scale: TensorLike, *, seed: int | None = None
    ) -> Tensor:
        """Return Gaussian random fields with the mean 0 and the covariance `compute_matern_kernel`.

        Args:
            count: the number of independent fields.
            nu, length_scale: as in `compute_matern_kernel`. The fields are differentiable in them.
            seed: the seed of the noise. None draws a new one.

        Returns:
            [count, N] values.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(3)).sample_matern_field(4, 1.5, 1.0, seed=0).shape
            torch.Size([4, 642])
        """
        count = check_count("count", count)
        self._check_result_size("the fields", 12 * count, "lower count")
        root, request = self._build_request("diffuse", None, 1.0, is_deterministic=True)
        parameters = self._validate_matern_parameters(nu, length_scale)
        with track_progress("random fields", self.settings.progress):
            return sample_fields(root, request, *parameters, count, self._build_generator(seed)).to(self.dtype)

    # Walks, bridges and calibration.

    @public_entry_point
    def walk(
        self,
        sources: TensorLike | Walk,
        times: TensorLike,
        *,
        walkers: int | None = None,
        seed: int | None = None,
        paths: bool = False,
        paired: bool = False,
        drift: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Walk:
        """Simulate Brownian motion dX = f dt + sqrt(2) dB on the manifold. For f = 0 its density is the heat kernel.

        Args:
            sources: [S] point indices or [S, D] positions, or a `Walk` whose walkers continue for the further `times`.
                Their weights, their exit times and the times that `drift` receives still count from the first sources.
            times: [T] positive times.
            walkers: W, the number of walkers for each source. None means 1,000.
            seed: the seed of the walkers. None draws a new one.
            paths: whether to record every step too.
            paired: whether each source has its own of the [S] `times`.
            drift: f, which maps [B, D] positions and [B] times to [B, D] vectors, of which the tangent part is used.
                No gradient reaches it.

        Returns:
            A `Walk` with `positions` [T, S, W, D], or [S, W, D] if `paired`.

        Example:
            >>> from torchhk import shapes
            >>> m = Manifold(*shapes.icosphere(2))
            >>> walk = m.walk([0, 5], [0.1, 0.3], walkers=4, paired=True)
            >>> m.walk(walk, [0.1], drift=lambda x, t: -x).positions.shape
            torch.Size([1, 2, 4, 3])
        """
        if isinstance(sources, Walk):
            state = get_walk_state(sources)
            root, request = self._build_continuation_request(state, times, walkers)
        else:
            state = None
            root, request = self._build_request("walk", sources, times, walkers=walkers)
        source_count = len(request.sources)
        if paired and paths:
            raise ValueError(
                "paths=True records the same times for all sources, so paired=True cannot keep them: pass "
                "paired=False, and walk to the longest time"
            )
        if paired and len(request.times) not in (1, source_count):
            raise ValueError(
                f"paired=True needs one time for each of the {source_count} sources, got {len(request.times)}"
            )
        times = request.times.expand(source_count) if paired else request.times
        request = replace(request, times=times, paired=paired, paths=paths, has_drift=drift is not None)
        normalised_drift = None
        if drift is not None:
            self._require_coordinates("drift")
            elapsed_times = times.new_zeros(source_count) if state is None else state.elapsed_times
            normalised_drift = wrap_user_drift(drift, root.samples, elapsed_times, self.dtype)
        with track_progress("walking", self.settings.progress):
            generator = self._build_generator(seed)
            return simulate_walk(root, request, self.dtype, generator, normalised_drift, state)

    @public_entry_point
    def bridge(
        self,
        sources: TensorLike,
        targets: TensorLike,
        duration: TensorLike,
        times: TensorLike,
        *,
        walkers: int | None = None,
        seed: int | None = None,
    ) -> Walk:
        """Simulate Brownian motion from each source, conditioned to be at its target after `duration`.

        At the time t it has the density K_t(source, ·) K_{duration - t}(·, target) / K_duration(source, target).

        Args:
            sources, targets: [S] point indices or [S, D] positions. Either may be one, for all bridges.
            duration: one positive time.
            times: [T] times from 0 to `duration`.
            walkers, seed: as in `walk`.

        Returns:
            A `Walk` with `positions` [T, S, W, D].

        Example:
            >>> from torchhk import shapes
            >>> m = Manifold(shapes.sphere(300))
            >>> torch.allclose(m.bridge([0], [5], 0.2, [0.2], walkers=3).positions[0, 0], m.points[5])
            True
        """
        self._require_charts("bridges")
        root, request = self._build_request("walk", sources, checks.check_times(duration, "duration"), walkers=walkers)
        targets = self._validate_locations("targets", targets)
        times = self._normalise_times(root, times, allow_zero=True)
        if len(request.times) > 1:
            raise ValueError(f"duration must be one number, got {len(request.times)}")
        if torch.is_grad_enabled() and (times.requires_grad or request.times.requires_grad):
            raise ValueError("bridge is not differentiable in the times or the duration: detach them")

        end_time = float(request.times.detach())
        times = times.detach()
        if times.max() > end_time * (1 + _DURATION_TOLERANCE):
            unit = root.units.time
            raise ValueError(
                f"times must be at most the duration {end_time * unit:g}, got {float(times.max()) * unit:g}"
            )
        times = times.masked_fill(times > end_time * (1 - _DURATION_TOLERANCE), end_time)

        bridge_count = max(len(request.sources), len(targets))
        if {len(request.sources), len(targets)} - {1, bridge_count}:
            raise ValueError(
                f"sources and targets must be as many, or one, got {len(request.sources)} and {len(targets)}"
            )
        sources, targets = (ends.expand(bridge_count, *ends.shape[1:]) for ends in (request.sources, targets))
        walkers = request.walkers or DEFAULT_WALKER_COUNTS["walk"]
        request = replace(request, sources=sources, times=times, walkers=walkers, has_drift=True)
        with track_progress("bridging", self.settings.progress):
            return simulate_bridges(root, request, targets, end_time, self.dtype, self._build_generator(seed))

    @public_entry_point
    def calibrate(
        self,
        sources: TensorLike,
        times: TensorLike,
        *,
        eta: float | None = None,
        walkers: int | None = None,
        seed: int | None = None,
        target: Literal["gaussian", "expansion", "kernel"] = "gaussian",
    ) -> Calibration:
        """Fit the factor η of the bandwidth η · W^(-1/(4+d)) with which `kde` turns W walkers into a density.

        Gradient descent lowers the root mean squared logarithmic error against `target`. Only
        `EstimatorSettings(kind="kde")` needs an η.

        Args:
            sources: [S] point indices or [S, D] positions.
            times: [T] positive times.
            eta: the initial η. None derives it from the shortest time.
            walkers, seed: as in `heat_kernel`.
            target: "kernel" for the Laplacian's rows. At short times it may instead be "gaussian" for
                `short_time_kernel`, or "expansion" for a Gaussian whose peak is `short_time_hks`.

        Returns:
            A `Calibration` with the fitted `eta`, and the `losses` and `etas` of the descent.

        Example:
            >>> from torchhk import shapes
            >>> Manifold(*shapes.icosphere(2)).calibrate([0], [0.01], walkers=50, seed=0).eta > 0
            True
        """
        check_choice("target", target, "gaussian", "expansion", "kernel")
        eta = None if eta is None else float(eta)
        check_positive("eta", eta)
        with torch.no_grad(), track_progress("calibrating", self.settings.progress):
            root, request = self._build_request("calibrate", sources, times, walkers=walkers)
            length_unit = root.units.time**0.5
            initial_eta = None if eta is None else eta / length_unit
            generator = self._build_generator(seed)
            fit = calibrate_bandwidth(root, replace(request, target=target), initial_eta, generator)
        losses = fit.losses.to(self.device, self.dtype)
        etas = (fit.etas * length_unit).to(self.device, self.dtype)
        return Calibration(fit.eta * length_unit, losses, etas)

    # Validation and the choice of method.

    def _build_request(
        self,
        call: CallName,
        sources: TensorLike | None,
        times: TensorLike | None,
        method: MethodName = "auto",
        walkers: int | None = None,
        stderr: bool = False,
        paired: bool = False,
        is_deterministic: bool = False,
    ) -> tuple[RootDiscretisation, Request]:
        """Validate the arguments of `call`, and return the discretisation to solve on and the normalised request."""
        check_choice("method", method, *get_args(MethodName))
        if walkers is not None:
            min_walkers = 4 if stderr else 2 if call == "hks" else 1
            walkers = check_count("walkers", walkers, min_walkers)
        if method == "laplacian" and stderr:
            raise ValueError("method='laplacian' is deterministic and has no standard error")

        if sources is None and call in ("hks", "diffuse"):
            sources = self._all_indices
        else:
            sources = self._validate_locations("at" if call == "hks" else "sources", sources)
        if sources.ndim == 2:
            root = self._get_fixed_geometry("a result at positions")
        else:
            root = self._inputs.get_differentiable_discretisation()

        if call == "hks":
            checks.reject_time_count(times)
        if times is None and call == "hks":
            times = compute_automatic_times(select_signature_root(root, method), _AUTOMATIC_TIME_COUNT, method)
        else:
            times = self._normalise_times(root, times, allow_zero=call == "diffuse")

        planner = self._choose_planner(call, "laplacian" if is_deterministic else method, walkers, stderr, paired)
        names = self._inputs.requires_grad_names
        return root, Request(call, sources, times, planner, method, walkers, stderr, names, paired)

    def _build_continuation_request(
        self, state: WalkState, times: TensorLike, walkers: int | None
    ) -> tuple[RootDiscretisation, Request]:
        """Return the discretisation and the request that continue the walk that ended in `state`."""
        root = self._inputs.discretisation
        walker_count = state.chunks[0].walkers.chart.shape[2]
        if state.problem is not root.problem:
            raise ValueError(
                "this Walk was made by another manifold, or before this one was edited: pass its positions instead"
            )
        if walkers is not None and check_count("walkers", walkers) != walker_count:
            raise ValueError(f"a Walk continues with its {walker_count} walkers for each source, got walkers={walkers}")
        times = self._normalise_times(root, times)
        return root, Request("walk", enumerate_rows(state.elapsed_times), times, self._choose_planner("walk"))

    def _choose_planner(
        self,
        call: CallName,
        method: MethodName = "auto",
        walkers: int | None = None,
        stderr: bool = False,
        paired: bool = False,
    ) -> Planner:
        """Return the Laplacian planner, unless the arguments or the settings ask for walkers."""
        if method == "laplacian":
            return LaplacianPlanner("method='laplacian' was asked for")
        if paired and call != "walk":
            return LaplacianPlanner("walkers cannot give each channel its own time")
        requires_grad_names = self._inputs.requires_grad_names
        reasons_to_walk = {
            f"{call} is made of walks": call in ("walk", "calibrate"),
            "method='walk' was asked for": method == "walk",
            "only walks have a standard error": stderr,
            "the settings ask for the kernel density estimator": self.settings.estimator.kind == "kde",
            "the settings ask for distributed walkers": self.settings.walk.distributed,
            "a number of walkers was given": walkers is not None and not requires_grad_names,
        }
        reason = next((reason for reason, applies in reasons_to_walk.items() if applies), None)
        if reason is None and walkers is not None:
            return LaplacianPlanner("walks have no gradient")
        if reason is None:
            return LaplacianPlanner("nothing asks for walkers, and the Laplacian is faster and more accurate")
        if requires_grad_names:
            feature = "walk" if call == "walk" else "method='walk'"
            raise ValueError(
                f"{feature} has no gradient in the {min(requires_grad_names)}: use method='laplacian', detach them, "
                "or call it under torch.no_grad()"
            )
        return MonteCarloPlanner(reason)

    def _require_coordinates(self, feature: str) -> None:
        """Raise an error that names `feature` if the manifold is a graph."""
        if self._inputs.snapshot.matrix is not None:
            raise ValueError(f"a graph has no coordinates, so it has no {feature}")

    def _require_charts(self, feature: str) -> None:
        """Raise an error that names `feature` if the manifold is a graph or data."""
        self._require_coordinates(feature)
        if self._inputs.discretisation.is_data:
            raise ValueError(NO_CHARTS_MESSAGE.format(feature))

    def _get_geometry(self, feature: str) -> RootDiscretisation:
        """Return the discretisation for a `feature` that depends on the points, but not on boundary or potential."""
        self._require_coordinates(feature)
        if "points" in self._inputs.requires_grad_names:
            return self._inputs.get_differentiable_discretisation()
        return self._inputs.discretisation

    def _get_fixed_geometry(self, feature: str) -> RootDiscretisation:
        """Return the discretisation for a `feature` that needs coordinates and is not differentiable in them."""
        self._require_coordinates(feature)
        if "points" in self._inputs.requires_grad_names:
            raise ValueError(
                f"{feature} has no gradient in the points: use method='laplacian' with indices, detach the "
                "points, or call it under torch.no_grad()"
            )
        return self._inputs.get_differentiable_discretisation()

    def _get_tangent_geometry(
        self, feature: str, sources: Tensor | None = None, depends_on_conditions: bool = False
    ) -> RootDiscretisation:
        """Return the root for a `feature` of tangent vectors, which has no gradient in the points at positions."""
        self._require_charts(feature)
        if sources is not None and sources.ndim == 2:
            return self._get_fixed_geometry("a result at positions")
        return (
            self._inputs.get_differentiable_discretisation() if depends_on_conditions else self._get_geometry(feature)
        )

    @property
    def _all_indices(self) -> Tensor:
        return torch.arange(len(self), device=self.device)

    def _validate_locations(self, name: str, value: TensorLike | None) -> Tensor:
        """Return the argument `name` as [S] point indices or [S, D] positions. No source may be a missing point."""
        locations = checks.check_locations(name, value, *self._inputs.snapshot.points.shape).to(self.device)
        if name == "sources" and locations.ndim == 1:
            self._reject_missing_points("sources include", locations)
        return locations

    def _validate_location(self, name: str, value: TensorLike) -> Tensor:
        """Return one point as a [1] index or a [1, D] position."""
        tensor = checks.convert_to_tensor(name, value)
        location = self._validate_locations(name, tensor[None] if tensor.ndim == 1 and len(tensor) > 1 else tensor)
        if len(location) > 1:
            raise ValueError(f"{name} must be one index or one position, got {len(location)}")
        if location.ndim == 1:
            self._reject_missing_points(f"{name} is", location)
        return location

    def _validate_source_vectors(self, feature: str, sources: TensorLike, vectors: TensorLike) -> tuple[Tensor, Tensor]:
        """Return [B] indices or [B, D] positions and [B, D] vectors, of which either may be given once for all."""
        self._require_charts(feature)
        sources = self._validate_locations("sources", sources)
        vectors = checks.check_vectors(vectors, self._inputs.snapshot.points.shape[1]).to(self.device)
        count = max(len(sources), len(vectors))
        if {len(sources), len(vectors)} - {1, count}:
            raise ValueError(f"sources and vectors must be as many, or one, got {len(sources)} and {len(vectors)}")
        return sources.expand(count, *sources.shape[1:]), vectors.expand(count, -1)

    def _validate_matern_parameters(self, nu: TensorLike, length_scale: TensorLike) -> tuple[Tensor, Tensor]:
        nu = checks.check_positive_scalar("nu", nu, allow_infinity=True)
        return nu.to(self.device), checks.check_positive_scalar("length_scale", length_scale).to(self.device)

    def _validate_endpoints(self, name: str, value: TensorLike) -> Tensor:
        """Return the argument `name` as [B] point indices, or as [B, D] float64 positions that keep their gradient."""
        tensor = checks.convert_to_tensor(name, value)
        locations = self._validate_locations(name, tensor.detach())
        if locations.ndim == 2:
            self._require_charts("log kernel at positions")
            return tensor.to(locations)
        self._reject_missing_points(f"{name} includes", locations)
        return locations

    def _reject_missing_points(self, message_prefix: str, indices: Tensor) -> None:
        missing_mask = self._inputs.discretisation.missing_mask
        if missing_mask is not None and len(missing := indices[missing_mask[indices]]):
            raise ValueError(
                f"{message_prefix} point {int(missing[0])}, which is missing: its coordinates are not finite"
            )

    def _validate_values(self, root: RootDiscretisation, values: TensorLike) -> Tensor:
        return checks.check_values(values, len(self), root.problem.domain.samples.mass_fraction == 0).to(self.device)

    def _normalise_times(self, root: RootDiscretisation, times: TensorLike | None, allow_zero: bool = False) -> Tensor:
        """Return the validated `times` as [T] float64 values in the normalised units of `root`."""
        return checks.check_times(times, allow_zero=allow_zero).to(self.device) / root.units.time

    def _check_result_size(self, description: str, values_per_point: int, remedy: str) -> None:
        """Raise MemoryError if `values_per_point` values at each point, temporaries included, would not fit."""
        check_memory(description, values_per_point * len(self) * self.dtype.itemsize, self.device, remedy)

    def _check_signature_size(self, time_count: int, location_count: int) -> None:
        """Raise MemoryError if signatures of this size, and three temporaries, would not fit."""
        required_bytes = 4 * time_count * location_count * self.dtype.itemsize
        check_memory("the signature", required_bytes, self.device, "ask for fewer times or locations")

    def _build_generator(self, seed: int | None) -> torch.Generator:
        generator = torch.Generator(self.device)
        if seed is None:
            generator.seed()
            return generator
        return generator.manual_seed(check_count("seed", seed, 0) % 2**64)


def _collect_inputs(settings: Settings | None, **arguments: Any) -> ManifoldInputs:
    """Return constructor arguments of any type as `ManifoldInputs`, whose `validate` converts them to tensors."""
    return ManifoldInputs(settings=settings or Settings(), **arguments)
