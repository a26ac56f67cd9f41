"""The kernel of a dense cloud at the times that its thinned copy resolves.

The copy is a root discretisation of its own, in the same units, so every method and level applies to it. The charts
and cells of the whole cloud are built only for shorter times. In a narrow band of times both results are blended,
which keeps the kernel continuous in the time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._discretisation.discretisation import Geometry, RootDiscretisation
from .._geometry.cloud.domain import Cloud
from .._geometry.problem import Problem
from .._geometry.samples import Samples
from .._geometry.search.neighbours import NeighbourSearch
from .._multilevel.thinning import CHART_SIZE, SURFACE_DIM, SamplingEstimate, Thinning, estimate_sampling, thin_cloud
from .._repair.cloud import prune_cloud
from .._repair.denoising import detect_noise
from .._util.progress import track_subtask
from .._util.tensors import allocate_empty, find_nonzero, gather_rows, iterate_blocks
from .._util.torch_context import use_no_grad_mode
from ..settings import ChartSettings
from .blocks import compute_block
from .diagonal import compute_diagonal
from .kernel import MAX_BLOCK_ELEMENTS, compute_kernel_rows
from .planning import describe_plan
from .request import Estimate, MethodName, Request, uses_kde
from .resolution import AUTOMATIC_PAIRS, AUTOMATIC_TIME_EXPONENT

# t / H² between which the thinned cloud's weight rises from 0 to 1. Its rows are then within 0.006 in L1.
HANDOVER_TIME_RATIOS = 16.0, 20.0
MIN_THINNED_POINTS = 50_000  # With fewer, only times that are longer than a hundredth of the area would gain.
SHORTEST_AUTOMATIC_TIME = AUTOMATIC_TIME_EXPONENT / (4 * math.pi * AUTOMATIC_PAIRS)  # over the area, by Weyl's law


@dataclass(frozen=True, eq=False)
class ThinnedCloud:
    """The `root` of the M points that `thinning` retains of the nodes of `samples`, which stand for N given points."""

    root: RootDiscretisation
    thinning: Thinning
    samples: Samples

    def interpolate(self, fields: Tensor, indices: Tensor | None = None) -> Tensor:
        """Return the non-negative `fields` [..., M] at all given points, [..., N], or at their [S] `indices`."""
        rows = fields.flatten(0, -2)
        nodes = self.samples.index if indices is None else gather_rows(self.samples.index, indices)
        result = allocate_empty(rows, len(rows), len(nodes))
        for block in iterate_blocks(len(rows), len(self.samples.nodes), rows.device, MAX_BLOCK_ELEMENTS):
            result[block] = self.thinning.interpolate(rows[block].T, nodes).clamp_(min=0).T
        return result.unflatten(0, fields.shape[:-1])

    def convert_to_positions(self, locations: Tensor) -> Tensor:
        """Return [S] indices of the given points, or [S, D] positions, as [S, D] positions in the user's units."""
        if locations.ndim == 2:
            return locations
        repaired = self.root.problem.domain.samples
        nodes = gather_rows(self.samples.index, locations)
        return repaired.centre + repaired.scale * self.thinning.interpolate(repaired.expand(repaired.nodes, 0), nodes)

    def locate_sources(self, request: Request) -> Request:
        """Return `request` with sources that `root` can locate."""
        return replace(request, sources=self.convert_to_positions(request.sources))


def _build_thinned_cloud(root: RootDiscretisation) -> ThinnedCloud | None:
    """Thin the cloud of `root`. Only noise needs the whole cloud to be repaired first."""
    inputs = root.inputs
    samples, search = root.cloud_samples, root.cloud_search
    if inputs.repair and detect_noise(search, CHART_SIZE, SURFACE_DIM):
        samples, search = root.problem.domain.samples, root.problem.domain.search
    normals = None if inputs.normals is None else gather_rows(inputs.normals, samples.first_point)
    if (thinning := thin_cloud(search, normals)) is None:
        return None

    subset = samples.with_nodes(gather_rows(samples.nodes, thinning.retained))
    normals = None if normals is None else gather_rows(normals, thinning.retained)
    inputs = replace(inputs, points=(subset.centre + subset.scale * subset.nodes).to(inputs.points), normals=normals)
    table = None
    if inputs.repair:
        subset, table = prune_cloud(subset, NeighbourSearch(subset.nodes), SURFACE_DIM, None, thinning.is_interior)
    cloud = Cloud(subset, normals, SURFACE_DIM, None, table, gather_rows(thinning.is_interior, subset.first_point))
    geometry = Geometry(Problem(cloud, inputs.settings.laplacian), root.units)
    return ThinnedCloud(RootDiscretisation(replace(inputs, dim=SURFACE_DIM), geometry), thinning, samples)


def _get_thinned_cloud(root: RootDiscretisation) -> ThinnedCloud | None:
    with use_no_grad_mode(root.inputs.points.device):
        return root.get_cached("thinned cloud", lambda: _build_thinned_cloud(root))


def _get_sampling(root: RootDiscretisation, method: MethodName) -> SamplingEstimate | None:
    """Return the sampling of a dense surface cloud, or None if it may not be thinned.

    A mask or a potential may vary between any two points, and the gradient in a removed point would be missing.
    """
    inputs, settings = root.inputs, root.settings
    is_dense_cloud = inputs.faces is None and inputs.matrix is None and len(inputs.points) >= MIN_THINNED_POINTS
    needs_all_points = (
        inputs.potential is not None or isinstance(inputs.boundary, Tensor) or inputs.points.requires_grad
    )
    has_custom_settings = (
        settings.charts != ChartSettings() or settings.walk.step or settings.walk.jump or uses_kde(root)
    )
    if method == "laplacian" or not is_dense_cloud or needs_all_points or has_custom_settings:
        return None
    if root.is_data or root.dim != SURFACE_DIM or len(root.cloud_samples.nodes) < MIN_THINNED_POINTS:
        return None
    return root.get_cached("sampling", lambda: estimate_sampling(root.cloud_search))


def select_signature_root(root: RootDiscretisation, method: MethodName) -> RootDiscretisation:
    """Return the thinned cloud if it resolves all automatic times, and otherwise `root`.

    Signatures at all times share one set of eigenpairs, so a cloud that serves only the longer ones saves nothing.
    """
    sampling = _get_sampling(root, method)
    if sampling and SHORTEST_AUTOMATIC_TIME * sampling.min_area >= HANDOVER_TIME_RATIOS[1] * sampling.seed_spacing**2:
        thinned = _get_thinned_cloud(root)
        return root if thinned is None else thinned.root
    return root


@dataclass(frozen=True, eq=False)
class _Part:
    """Some times of a request, which are solved on the whole cloud or on a `thinned` one."""

    thinned: ThinnedCloud | None
    request: Request
    time_indices: Tensor  # into the times of the whole request
    weights: Tensor  # of this part's result at those times


def _split_times(root: RootDiscretisation, request: Request) -> Iterator[_Part]:
    """Yield the parts whose weighted sum is the result of `request`, or nothing if no time uses a thinned cloud."""
    sampling = _get_sampling(root, request.method) if request.call in ("heat_kernel", "hks") else None
    if sampling is None or (request.call == "hks" and select_signature_root(root, request.method) is root):
        return
    start, end = HANDOVER_TIME_RATIOS
    progress = ((request.times / sampling.seed_spacing**2 - start) / (end - start)).clamp(0, 1)
    thinned_weights = progress.square() * (3 - 2 * progress)
    if not thinned_weights.any() or (thinned := _get_thinned_cloud(root)) is None:
        return
    for cloud, weights in ((None, 1 - thinned_weights), (thinned, thinned_weights)):
        if len(indices := find_nonzero(weights > 0)):
            yield _Part(cloud, replace(request, times=request.times[indices]), indices, weights[indices])


def _solve_in_parts(
    root: RootDiscretisation,
    request: Request,
    solve_whole: Callable[[Request], Estimate],
    solve_thinned: Callable[[ThinnedCloud, Request], Estimate],
) -> Estimate:
    """Return the fields [T, ...] of `request`, each time from the whole cloud, from the thinned one, or blended."""
    parts = list(_split_times(root, request)) or [_Part(None, request, request.times, request.times)]
    estimates = []
    for part in parts:
        with track_subtask(1 / len(parts)):
            estimate = solve_thinned(part.thinned, part.request) if part.thinned else solve_whole(part.request)
        estimates.append(estimate)
    if len(estimates) == 1:
        return estimates[0]

    def blend_fields(*fields: Tensor) -> Tensor:
        if fields[0].numel() == 0:
            return fields[0]
        total = fields[0].new_zeros(len(request.times), *fields[0].shape[1:])
        for part, field in zip(parts, fields):
            total.index_add_(0, part.time_indices, field * part.weights.to(field).view(-1, *[1] * (field.ndim - 1)))
        return total

    return Estimate(*map(blend_fields, *((*estimate, estimate.walked) for estimate in estimates)))


def _map_fields(function: Callable[[Tensor], Tensor], estimate: Estimate) -> Estimate:
    """Apply `function` to the value of `estimate`, and to its standard error if it has one."""
    value, stderr = estimate
    return Estimate(function(value), function(stderr) if stderr.numel() else stderr, estimate.walked)


def solve_rows(root: RootDiscretisation, request: Request, dtype: torch.dtype, generator: torch.Generator) -> Estimate:
    """Return `compute_kernel_rows`, from a thinned cloud at the times that it resolves."""

    def solve_thinned(cloud: ThinnedCloud, part: Request) -> Estimate:
        return _map_fields(
            cloud.interpolate, compute_kernel_rows(cloud.root, cloud.locate_sources(part), dtype, generator)
        )

    return _solve_in_parts(root, request, lambda part: compute_kernel_rows(root, part, dtype, generator), solve_thinned)


def solve_block(root: RootDiscretisation, request: Request, at: Tensor, generator: torch.Generator) -> Estimate:
    """Return `compute_block`, from a thinned cloud at the times that it resolves."""

    def solve_thinned(cloud: ThinnedCloud, part: Request) -> Estimate:
        return compute_block(cloud.root, cloud.locate_sources(part), cloud.convert_to_positions(at), generator)

    return _solve_in_parts(root, request, lambda part: compute_block(root, part, at, generator), solve_thinned)


def _convert_diagonal_request(cloud: ThinnedCloud, request: Request) -> Request:
    """Return `request` for `cloud`. The Laplacian's diagonal at points is interpolated from all retained ones."""
    if request.planner.is_stochastic or request.sources.ndim == 2:
        return cloud.locate_sources(request)
    return replace(request, sources=torch.arange(len(cloud.thinning.retained), device=request.times.device))


def solve_diagonal(root: RootDiscretisation, request: Request, generator: torch.Generator) -> Estimate:
    """Return `compute_diagonal`, from a thinned cloud at the times that it resolves."""

    def solve_thinned(cloud: ThinnedCloud, part: Request) -> Estimate:
        converted = _convert_diagonal_request(cloud, part)
        estimate = compute_diagonal(cloud.root, converted, generator)
        if converted.sources.ndim == 2:
            return estimate
        return _map_fields(lambda field: cloud.interpolate(field, part.sources), estimate)

    return _solve_in_parts(root, request, lambda part: compute_diagonal(root, part, generator), solve_thinned)


def describe_parts(root: RootDiscretisation, request: Request) -> str:
    """Return `describe_plan` for the whole cloud and for the thinned one, as far as `request` uses them."""
    paragraphs = []
    for part in _split_times(root, request):
        if (cloud := part.thinned) is None:
            paragraphs.append(describe_plan(root, part.request))
            continue
        convert = _convert_diagonal_request if request.call == "hks" else ThinnedCloud.locate_sources
        paragraphs.append(f"on {len(cloud.thinning.retained):,} of the points, which resolve these times:")
        paragraphs.append(describe_plan(cloud.root, convert(cloud, part.request)))
    return "\n".join(paragraphs) or describe_plan(root, request)
