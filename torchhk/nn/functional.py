"""The stateless forms of the layers: diffusion, tangent gradients and means of values [N, ..., C].

On shapes that need no gradient these are torch operators, which a compiler keeps in its graph. On the others each
shape's own differentiable discretisation is used, outside the graph.
"""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate

import torch
from torch import Tensor

from .._batching.linear_maps import get_reference_gradient
from .._batching.mesh_elements import ElementName
from .._batching.operators import BatchOperators, average_over_corners, validate_values
from .._batching.shape_cache import prepare_with_cache
from .._util.checks import ArrayLike, get_result_dtype
from .._util.storage import PathLike
from .._util.torch_context import public_entry_point
from ..batch import Batch
from ..manifold import Manifold
from .inputs import BatchLike, as_batch, convert_to_batch

type Shapes = Manifold | Batch

# The modes that an untruncated diffusion deflates. They leave to its series only the times under 0.006 of the area.
DEFLATED_MODE_COUNT = 128


def _exclude_from_graph[**P](function: Callable[P, Any]) -> Callable[P, Any]:
    """Return `function` in a form that runs eagerly, even if the caller is being compiled."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _traceable_entry_point[**P](
    function: Callable[Concatenate[Shapes, P], Tensor],
) -> Callable[Concatenate[Shapes, P], Tensor]:
    """Apply `public_entry_point`, except where a compiler traces `function` on shapes that need no gradient."""
    eager = public_entry_point(function)

    def wrapper(shapes: Shapes, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if torch.compiler.is_compiling() and not shapes._handle.may_require_grad:
            return function(shapes, *args, **kwargs)
        return _exclude_from_graph(eager)(shapes, *args, **kwargs)

    return wrapper


def _requires_shape_grad(shapes: Shapes) -> bool:
    return not torch.compiler.is_compiling() and shapes._handle.tracker.requires_grad


def _flatten_channels(values: Tensor) -> Tensor:
    """Return `values` [N, ..., C] as a float32 or float64 matrix with N rows."""
    return values.flatten(1).to(get_result_dtype(values))


def _is_signal_batch(values: Tensor, shapes: Shapes) -> bool:
    """Return whether `values` are B signals [B, N, C] on a single shape."""
    return values.ndim == 3 and shapes._handle.sizes.shape[0] == 1


def convert_shapes(
    shapes: BatchLike, faces: ArrayLike | None, batch: ArrayLike | None, mesh_options: Mapping[str, Any] | None = None
) -> Shapes:
    """Return a `Manifold` or a `Batch` unchanged, and apply `convert_to_batch` to the rest, outside compiled graphs."""
    if isinstance(shapes, Manifold | Batch):
        return shapes
    return _exclude_from_graph(convert_to_batch)(shapes, faces, batch, mesh_options or {})


@_traceable_entry_point
def pack_values(shapes: Shapes, values: Tensor, channel_count: int, name: str = "values") -> Tensor:
    """Validate a layer's argument `name`, and return it with all points on the first axis and zeros in ignored rows.

    Values [N, C] keep their shape. Values [B, N, C] become [B · N, C] on B shapes, and [N, B, C] on a single shape.
    """
    if values.ndim not in (2, 3) or values.shape[-1] != channel_count:
        raise ValueError(f"{name} must be [N, {channel_count}] or [B, N, {channel_count}], got {list(values.shape)}")
    values = values.to(shapes.device, values.dtype if values.is_floating_point() else shapes.dtype)
    is_ignored = validate_values(shapes._handle, values, name)
    if torch.compiler.is_compiling() or shapes._handle.tracker.get_prepared().massless_mask is not None:
        values = values.masked_fill(is_ignored[..., None], 0)
    return values.transpose(0, 1) if _is_signal_batch(values, shapes) else values.flatten(0, -2)


def unpack_result(shapes: Shapes, values: Tensor, result: Tensor, per_shape: bool = False) -> Tensor:
    """Give `result` the leading axes of the `values` that were passed to `pack_values`.

    `result` has a row for each point, or for each shape if `per_shape`.
    """
    if _is_signal_batch(values, shapes):
        return result[0] if per_shape else result.transpose(0, 1)
    return result if per_shape else result.view(*values.shape[:-1], result.shape[-1])


@_traceable_entry_point
def transfer_to_elements(shapes: Shapes, values: Tensor, name: ElementName) -> Tensor:
    """Average `values`, [N, C] or [B, N, C], over the corners of each of the faces or edges."""
    return average_over_corners(shapes._handle, values, name)


@public_entry_point
def prepare_shapes(batch: Batch, k: int, dtype: torch.dtype, cache_directory: PathLike | None) -> None:
    """Compute or load `k` modes and the tangent gradient of each shape, and record its dimension for compiled code."""
    with torch.no_grad():
        if cache_directory is not None:
            prepare_with_cache([m._inputs.discretisation for m in batch.shapes], k, dtype, cache_directory)
        batch._handle.tracker.get_prepared().precompute(k, dtype)
    dim = _resolve_dim(batch)
    for m in batch.shapes:
        m._handle.dim = dim


@public_entry_point
def _resolve_dim(shapes: Shapes) -> int:
    """Return the dimension that all shapes share, and store it in their handle."""
    shapes._handle.dim = shapes._handle.tracker.get_prepared().check_gradient_dim()
    return shapes._handle.dim


@_traceable_entry_point
def diffuse_channels(shapes: Shapes, values: Tensor, times: Tensor, relative: bool, eigenpairs: int | None) -> Tensor:
    """Diffuse channel c of `values` [N, ..., C] for the float64 `times[c]`.

    `relative` times are multiples of each shape's time unit. The diffusion is truncated to `eigenpairs`, unless None.
    """
    columns = _flatten_channels(values)
    times = times.to(values.device).expand(values.shape[1:]).reshape(1, -1)
    if _requires_shape_grad(shapes):
        batch = as_batch(shapes)
        times = times * batch.time_units[:, None] if relative else times.expand(len(batch), -1)
        if eigenpairs:
            diffused = _diffuse_truncated_per_shape(batch, columns, times, eigenpairs)
        else:
            diffused = batch.diffuse_channels(columns, times, method="laplacian")
    else:
        operators = BatchOperators.from_handle(shapes._handle, columns, eigenpairs or DEFLATED_MODE_COUNT)
        time_units = operators.time_units[:, None]
        times = times * time_units if relative else times.expand(time_units.shape[0], -1)
        diffused = operators.diffuse(columns, times, truncated=eigenpairs is not None)
    return diffused.view(values.shape).to(values.dtype)


def _diffuse_truncated_per_shape(batch: Batch, columns: Tensor, times: Tensor, k: int) -> Tensor:
    """Return Φ exp(-tΛ) Φᵀ M `columns` [N, C] for `k` modes and `times` [B, C], differentiable in the shapes."""
    prepared = batch._handle.tracker.get_differentiable()
    parts = []
    for root, shape_columns, shape_times in zip(prepared.discretisations, columns.split(batch.sizes), times):
        samples = root.problem.domain.samples
        diffused = root.flow.diffuse_truncated(samples.restrict(shape_columns), shape_times / root.units.time, k)
        parts.append(samples.expand(diffused, 0))
    return torch.cat(parts)


@_traceable_entry_point
def compute_gradient(shapes: Shapes, values: Tensor, is_reference: bool) -> Tensor:
    """Return the gradient [N, d, ..., C] of `values` in the tangent frames, with each shape scaled to unit volume.

    If `is_reference`, it is the gradient of DiffusionNet's reference code, in the user's units.
    """
    columns = _flatten_channels(values)
    dim = shapes._handle.dim or _exclude_from_graph(_resolve_dim)(shapes)
    if _requires_shape_grad(shapes):
        components = _compute_gradient_per_shape(shapes, columns, dim, is_reference)
    else:
        components = BatchOperators.from_handle(shapes._handle, columns).compute_gradient(columns, dim, is_reference)
    return components.unflatten(2, values.shape[1:]).to(values.dtype)


def _compute_gradient_per_shape(shapes: Shapes, columns: Tensor, dim: int, is_reference: bool) -> Tensor:
    """Return the gradient [N, d, C] of `columns` [N, C] as `compute_gradient` does, differentiable in the shapes."""
    prepared = shapes._handle.tracker.get_differentiable()
    parts = []
    for root, shape_columns in zip(prepared.discretisations, columns.split(list(prepared.union.points.counts))):
        samples = root.problem.domain.samples
        gradient = get_reference_gradient(root) if is_reference else root.gradient
        length_scale = 1 / samples.scale if is_reference else root.problem.graph.mass.sum() ** (1 / dim)
        components = gradient.compute_components(samples.restrict(shape_columns)).mT
        parts.append(samples.expand(components * length_scale, 0))
    return torch.cat(parts)


@_traceable_entry_point
def compute_mean(shapes: Shapes, values: Tensor) -> Tensor:
    """Return the area-weighted mean [B, ..., C] of `values` [N, ..., C] over each shape."""
    columns = _flatten_channels(values)
    if _requires_shape_grad(shapes):
        means = as_batch(shapes).mean(columns)
    else:
        means = BatchOperators.from_handle(shapes._handle, columns).compute_mean(columns)
    return means.unflatten(1, values.shape[1:]).to(values.dtype)
