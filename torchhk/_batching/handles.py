"""The prepared state of a batch, and the opaque handles through which compiled code refers to it.

A `PreparedBatch` belongs to fixed discretisations. A `BatchTracker` replaces it when the user edits a shape. Compiled
code sees either only as a token: an integer in a host tensor, which the package's torch operators look up. So no size
or kind of shape becomes part of a graph.
"""

import ctypes
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.tracker import InputTracker
from .._heat.spectrum import compute_time_unit
from .._util.autograd_guards import is_transformed
from .._util.checks import find_missing_rows
from .._util.tensors import is_host_device
from .batched_heat import ShapeGroup, partition_into_groups
from .diffusion import BatchedDiffusion
from .disjoint_union import DisjointUnion
from .linear_maps import BatchMap, build_gradient_map, build_pooling_map
from .mesh_elements import ElementName, MeshElements, list_mesh_elements
from .preprocessing import assemble_geometries, assemble_tangent_gradients


class PreparedBatch:
    """The groups and linear maps of fixed `discretisations`. The constructor assembles the shapes' Laplacians.

    If the shapes are a part of the user's batch, errors refer to them by their `shape_indices` there.
    """

    def __init__(
        self, discretisations: Sequence[RootDiscretisation], shape_indices: Sequence[int] | None = None
    ) -> None:
        self.discretisations = discretisations
        _assemble_pending_laplacians(discretisations, shape_indices)
        self.union = DisjointUnion(discretisations)
        self._diffusions: dict[tuple[int, torch.dtype], BatchedDiffusion] = {}
        self._maps: dict[tuple[str, torch.dtype], BatchMap] = {}
        self._mesh_elements: dict[ElementName, MeshElements] = {}

    @cached_property
    def groups(self) -> list[ShapeGroup]:
        return partition_into_groups(self.discretisations)

    @cached_property
    def missing_mask(self) -> Tensor | None:
        """A mask [N] of the points that have a non-finite coordinate, or None if there are none."""
        arrays = [root.inputs.points for root in self.discretisations]
        if find_missing_rows(torch.cat([points.flatten() for points in arrays])[:, None]) is None:
            return None
        return torch.cat([~points.isfinite().all(1) for points in arrays])

    @cached_property
    def massless_mask(self) -> Tensor | None:
        """A mask [N] of the missing points, unused vertices and outliers, or None if there are none."""
        mask = self.union.samples.mass_fraction == 0
        return mask if mask.any() else None

    @cached_property
    def time_units(self) -> Tensor:
        """The float64 `Manifold.time_unit` [B] of each shape: volume^(2/d), except for a graph or data."""
        union = self.union
        volumes = union.sum_over_nodes(union.mass) * union.volume_scales
        dims = [problem.domain.dim for problem in union.problems]
        units = volumes ** union.make_tensor([2 / (dim or 2) for dim in dims], torch.float64)
        if all(dims):
            return units
        shapes = zip(units, dims, self.discretisations)
        return torch.stack([unit if dim else compute_time_unit(root) for unit, dim, root in shapes])

    def check_gradient_dim(self) -> int:
        """Return the dimension d of the shapes' tangent gradients, or raise unless they all have one of the same d."""
        domains_by_dim = {problem.domain.dim: problem.domain for problem in self.union.problems}
        if 0 in domains_by_dim:
            raise ValueError(domains_by_dim[0].no_gradient_message)
        dims = sorted(domains_by_dim)
        if len(dims) > 1:
            raise ValueError(f"tangent gradients need shapes of one dimension, got {dims}: pass dim= to each Manifold")
        return dims[0]

    def precompute(self, k: int, dtype: torch.dtype) -> None:
        """Compute what a network needs of each shape: its tangent gradient and `k` modes."""
        self._assemble_pending_gradients()
        for group in self.groups:
            group.get_modes(k, dtype)

    def get_diffusion(self, k: int, dtype: torch.dtype) -> BatchedDiffusion:
        """Return the diffusion with `k` modes of each shape, building it on first use."""
        if (k, dtype) not in self._diffusions:
            self._diffusions[k, dtype] = BatchedDiffusion(self.union, self.groups, k, dtype)
        return self._diffusions[k, dtype]

    def get_map(self, name: str, k: int, dtype: torch.dtype) -> BatchMap:
        """Return the map "analysis" or "synthesis" for `k` modes, or one that needs no modes.

        Those are "gradient", "reference gradient", "mean" and "sum".
        """
        if name == "analysis":
            return self.get_diffusion(k, dtype).apply_analysis
        if name == "synthesis":
            return self.get_diffusion(k, dtype).apply_synthesis
        if (name, dtype) not in self._maps:
            if name in ("gradient", "reference gradient"):
                self._assemble_pending_gradients()
                self._maps[name, dtype] = build_gradient_map(self.union, dtype, is_reference=name != "gradient")
            else:
                self._maps[name, dtype] = build_pooling_map(self.union, dtype, average=name == "mean")
        return self._maps[name, dtype]

    def get_mesh_elements(self, name: ElementName) -> MeshElements:
        """Return the faces or the edges of the shapes, listing them on first use."""
        if name not in self._mesh_elements:
            self._mesh_elements[name] = list_mesh_elements([root.inputs for root in self.discretisations], name)
        return self._mesh_elements[name]

    def _assemble_pending_gradients(self) -> None:
        self.check_gradient_dim()
        pending = _select_pending(self.discretisations, "gradient")
        for root, gradient in zip(pending, assemble_tangent_gradients([root.problem for root in pending])):
            root.gradient = gradient


def _select_pending(discretisations: Sequence[RootDiscretisation], name: str) -> list[RootDiscretisation]:
    """Return the distinct discretisations that have not yet computed their attribute `name`."""
    return [root for root in dict.fromkeys(discretisations) if root.is_pending(name)]


def _assemble_pending_laplacians(
    discretisations: Sequence[RootDiscretisation], shape_indices: Sequence[int] | None
) -> None:
    """Assemble every shape's geometry and Laplacian: in groups where possible, and else alone."""
    # Meshes that require gradients form their own groups. The other geometries are cached across calls, so they must
    # not be tied to a backward pass.
    pending = _select_pending(discretisations, "geometry")
    constant = [root for root in pending if not root.inputs.points.requires_grad]
    differentiable = [root for root in pending if root.inputs.points.requires_grad and root.inputs.faces is not None]
    for roots in (constant, differentiable):
        for root, geometry in zip(roots, assemble_geometries([root.inputs for root in roots])):
            if geometry is not None:
                root.set_geometry(geometry)

    for i, root in zip(shape_indices or itertools.count(), discretisations):
        try:
            _ = root.problem.assembled_laplacian
        except ValueError as error:
            if shape_indices is None and len(discretisations) == 1:
                raise
            raise ValueError(f"shape {i} of the batch: {error}") from error


class BatchTracker:
    """Keeps a `PreparedBatch` consistent with the tensors that the user can edit through `trackers`."""

    def __init__(self, trackers: Sequence[InputTracker]) -> None:
        self.trackers = trackers
        self._prepared: PreparedBatch | None = None

    @property
    def requires_grad(self) -> bool:
        """Whether results need a gradient in a tensor of some shape."""
        return any(tracker.requires_grad_names for tracker in self.trackers)

    def get_prepared(self) -> PreparedBatch:
        """Return the prepared batch of the current tensors, without gradient."""
        prepared = self._prepared
        if prepared is not None and _is_known_unchanged(self.trackers, prepared.discretisations):
            return prepared
        discretisations = [tracker.discretisation for tracker in self.trackers]
        if prepared is None or discretisations != prepared.discretisations:
            prepared = self._prepared = PreparedBatch(discretisations)
        return prepared

    def get_differentiable(self) -> PreparedBatch:
        """Return a prepared batch that carries the shapes' gradients, if they need any. It is valid for one call."""
        # A tensor under a `torch.func` transform takes this branch too, so that its tracker rejects it.
        if self.requires_grad or any(is_transformed(tracker.tracked) for tracker in self.trackers):
            return PreparedBatch([tracker.get_differentiable_discretisation() for tracker in self.trackers])
        return self.get_prepared()


def _is_known_unchanged(trackers: Sequence[InputTracker], discretisations: Sequence[RootDiscretisation]) -> bool:
    """Return True if one comparison for each dtype shows that no tracked tensor has changed.

    A comparison for each shape would synchronise a GPU each time. False means that the trackers must check their own
    tensors, which on a CPU they always do.
    """
    if is_host_device(discretisations[0].inputs.points.device):
        return False
    pairs_by_dtype = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
    for tracker, root in zip(trackers, discretisations):
        for name, tensor in tracker.tracked.items():
            snapshot = root.inputs.tensors[name]
            if _get_metadata(tensor) != _get_metadata(snapshot) or snapshot.layout != torch.strided:
                return False
            pairs_by_dtype[snapshot.dtype].append((tensor.detach().flatten(), snapshot.flatten()))
    for pairs in pairs_by_dtype.values():
        current, previous = (torch.cat(tensors) for tensors in zip(*pairs))
        if not ((current == previous) | (current.isnan() & previous.isnan())).all():
            return False
    return True


def _get_metadata(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


class _TokenBuffer(ctypes.c_int64):
    """The memory of a token. The token's storage references it, and it references the `target`."""

    target: Any


_token_buffers = weakref.WeakValueDictionary[int, _TokenBuffer]()
_token_counter = itertools.count()


def create_token(target: object) -> Tensor:
    """Return a host tensor [1] that identifies `target`, and keeps it alive as long as the tensor's storage lives."""
    buffer = _TokenBuffer(next(_token_counter))
    buffer.target = target
    _token_buffers[buffer.value] = buffer
    with torch.inference_mode(False):
        return torch.frombuffer(buffer, dtype=torch.int64)


def resolve_token(token: Tensor) -> Any:
    """Return the object that `token` was created for."""
    return _token_buffers[int(token)].target


class Handle:
    """What compiled code sees of one or more shapes. Only the sizes of its tensors differ from batch to batch.

    A copy keeps what each shape has cached, and builds its own `PreparedBatch`.
    """

    def __init__(self, trackers: Sequence[InputTracker]) -> None:
        self.tracker = BatchTracker(trackers)
        self.token = create_token(self.tracker)
        self.sizes = torch.tensor([len(tracker.snapshot.points) for tracker in trackers], device="cpu")
        self.may_require_grad = any(tensor.requires_grad for tracker in trackers for tensor in tracker.tracked.values())
        dims = {tracker.known_dim for tracker in trackers}
        self.dim = dims.pop() if len(dims) == 1 else None  # None unless it is shared, and known without an estimate

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.tracker.trackers,)
