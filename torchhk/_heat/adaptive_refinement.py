"""The plan for times that the samples do not resolve: a closed short-time form, or a refined mesh of the same surface.

q is `Problem.squared_edges`. Each octave of time has its own refined mesh, independent of the rest of the call. A call
builds only the part of it that lies within the support of its sources' heat.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._discretisation.discretisation import Discretisation, RootDiscretisation
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._geometry.sources import Sources
from .._linalg.cost_model import MAX_DENSE_ROWS
from .._multilevel.fans import flip_planar_fans
from .._multilevel.subdivision import Region, Subdivision, find_absorbing_edges, subdivide_mesh
from .._util.memory import check_memory, get_free_memory
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, scatter_min, stable_argsort
from ..settings import Settings
from .asymptotics import ConeAsymptotics, DispersionCorrection, compute_star_radii, get_dispersion
from .diagonal import MAX_DIRECT_SOURCES, MAX_FULL_SPECTRUM_NODES, ColouredDiagonal, DirectDiagonal, estimate_pair_count
from .probing import SOURCE_SEPARATION
from .request import Request, Task, uses_kde
from .resolution import AUTOMATIC_TIME_EXPONENT

# Accuracy.
MAX_UNCORRECTED_RATIO = 0.24  # q / t up to which no correction is needed: the diagonal is at most q / 8t = 3% high
MAX_CORRECTED_RATIO = 1.0  # edge² / t up to which the diagonal is within about 3% after subtracting that excess
MAX_SMOOTHED_RATIO = 2.0  # edge² / t up to which `diffuse` is within about 3% after smoothing its initial values
# The same for single one-rings, if the mean over the area is within that. They are off by up to a tenth of the
# differences between neighbouring values.
MAX_LOCAL_SMOOTHED_RATIO = 8.0
MAX_SQUARED_EDGE_FACTOR = 0.7  # the greatest q / limit² of a mesh whose edges were bisected down to a length limit
MAX_EDGE_AREA_RATIO = 2**-7  # edge² / area of a refined mesh: longer edges miss corners and holes at any time
DIFFUSION_EDGE_AREA_RATIO = 2**-9  # the same for `diffuse`, whose greater ratio to t would miss them at short times too
MAX_EDGE_WIDTH_RATIO = 0.35  # edge / (area / absorbing perimeter) for walks: six edges span a strip
OCTAVE_ORIGIN = 0.98  # in units of the area; it keeps round multiples of the area away from the ends of octaves
FIRST_SIGNATURE_OCTAVE = -10  # from 0.001 of the area on, eigenpairs give the diagonal faster than probing does
# In sqrt(t), the distance beyond which the surface does not matter: a row is e^-12 there, and a reflection from there
# changes the diagonal by e^-9. For `diffuse`, 0.4% of the heat gets that far.
SUPPORT_RADIUS = {"heat_kernel": 7.0, "hks": 3.0, "diffuse": 5.0}
# In sqrt(t), the radius that a vertex's cone needs to replace the surface. The diagonal tolerates a reflection of 1%.
# For `diffuse`, 0.5% of the heat reaches a straight edge at that distance.
CONE_RADIUS = SUPPORT_RADIUS | {"hks": 2.2, "diffuse": 4.0}
MAX_POTENTIAL_VARIATION = 0.01  # |∇V| t^(3/2) up to which the potential around a vertex is treated as constant
MIN_EDGE_LENGTH = 1e-11  # of a shape of unit size: shorter edges would have only five digits
# The k for which `Manifold.refined` has enough vertices for a quadrature over the surface.
HISTOGRAM_PAIRS = 22  # gives 500 or more, for a histogram
TRACE_PAIRS = 88  # gives 1,600 or more, for a trace

# Cost.
# If the heat of one source covers this fraction of the area, the whole mesh is refined and cached. So it is if all
# sources cover the area, and the mesh is within the face budget.
MIN_FULL_REFINEMENT_FRACTION = 1 / 16
# A partial refinement has at most these faces plus twice the given ones, unless its sources are close together.
EXTRA_FACE_BUDGET = 2**16
FACES_PER_SQUARED_EDGE = 4  # at least this many faces cover the area edge², if edges are bisected to that length
BYTES_PER_FACE = 2000  # the memory of assembly and solving
MAX_OVERLAPPING_SOURCES = 1500  # if the heat of more sources overlaps, probing is far cheaper than diffusing from them
OVERLAP_SAMPLE_COUNT = 64  # the number of sources at which that overlap is counted
SOURCES_PER_PAIR = 5  # an eigenpair costs as much as the diffusions from this many overlapping sources

NO_HEAT_REASON = "the boundary leaves no heat there"
MEMORY_REMEDY = "ask for fewer eigenpairs or longer times, or use method='laplacian'"


def is_refinable(problem: Problem, settings: Settings) -> bool:
    """Return whether `problem` is the surface of a mesh. Fitted charts or another operator use only its vertices."""
    has_default_operator = settings.charts.mesh == "triangles" and settings.laplacian.operator == "delaunay"
    return has_default_operator and isinstance(problem.domain, Mesh)


def compute_coarseness(problem: Problem) -> Tensor:
    """Return [n] the area-weighted mean of q over each node's one-ring."""
    graph = problem.graph
    return graph.average(problem.squared_edges.detach() * graph.mass.detach()) / graph.average(graph.mass.detach())


def _compute_mean_coarseness(problem: Problem) -> Tensor:
    """Return the area-weighted mean of q over the whole mesh."""
    return problem.squared_edges.detach() @ problem.graph.mass.detach() / problem.volume


def select_unresolved_nodes(problem: Problem, times: Tensor) -> Tensor:
    """Return the [n] mask of the nodes at which the Laplacian needs a correction, for [n] `times`, one per node."""
    return compute_coarseness(problem) > MAX_UNCORRECTED_RATIO * times


def limit_diffusion_times(times: Tensor, areas: Tensor) -> Tensor:
    """Return the times that a mesh of these `areas` must resolve to diffuse values for `times` without a correction.

    Even the steady state needs short edges: it is the mean of the values by area, and not by the lumped mass. The time
    0 needs nothing, and becomes infinite.
    """
    max_times = MAX_SQUARED_EDGE_FACTOR * MAX_EDGE_AREA_RATIO / MAX_UNCORRECTED_RATIO * areas
    return times.minimum(max_times).masked_fill(times == 0, math.inf)


def _is_resolved(problem: Problem, limits: Tensor) -> Tensor:
    """Return the [T] mask of the `limits` that `compute_coarseness` exceeds nowhere."""
    is_resolved = limits >= problem.squared_edges.detach().max()
    return is_resolved if is_resolved.all() else limits >= compute_coarseness(problem).max()


def compute_octave_starts(times: Tensor, areas: Tensor | float) -> Tensor:
    """Return the start of the octave of each of `times`, on a surface of these `areas`."""
    origins = OCTAVE_ORIGIN * areas
    return origins * (times / origins).log2().floor().exp2()


def _compute_edge_lengths(
    problem: Problem, times: Tensor, ratio: float = MAX_UNCORRECTED_RATIO, area_ratio: float = MAX_EDGE_AREA_RATIO
) -> Tensor:
    """Return [T] the longest edge of each time's refined mesh, for this `ratio` of edge² to t and to the area."""
    max_squared_length = area_ratio * OCTAVE_ORIGIN * problem.volume
    return (ratio * compute_octave_starts(times, problem.volume)).clamp(max=max_squared_length).sqrt()


def _compute_weyl_time(problem: Problem, k: int) -> Tensor:
    """Return [1] the shortest time that `k` eigenpairs describe: 4·ln10 / λ_k, with Weyl's law λ_k = 4πk / area."""
    return problem.domain.points.new_tensor([AUTOMATIC_TIME_EXPONENT * problem.volume / (4 * math.pi * k)])


def subdivide_for_spectrum(root: RootDiscretisation, k: int) -> Subdivision | None:
    """Return the subdivision that resolves `k` eigenpairs everywhere, or None if the given mesh does."""
    problem = root.problem
    if not is_refinable(problem, root.settings):
        return None
    time = _compute_weyl_time(problem, min(k, 2**63))  # a greater integer need not fit a float
    if _is_resolved(problem, MAX_UNCORRECTED_RATIO * time):
        return None
    subdivision = _subdivide_within_memory(problem, float(_compute_edge_lengths(problem, time)))
    return subdivision if subdivision.rounds else None


def get_refined_root(root: RootDiscretisation, k: int) -> RootDiscretisation:
    """Return `root` if it resolves `k` eigenpairs, and else a cached mesh that does, with the given points first."""

    def refine_root() -> RootDiscretisation | None:
        subdivision = subdivide_for_spectrum(root, k)
        return None if subdivision is None else RootDiscretisation(root.build_refined_inputs(subdivision))

    return root.get_cached(("refined root", k), refine_root) or root


def compute_correctable_coarseness(times: Tensor, areas: Tensor | float) -> Tensor:
    """Return the greatest coarseness at which a mesh of these `areas` has the diagonal at `times`, once corrected."""
    max_squared_lengths = (MAX_CORRECTED_RATIO * times).clamp(max=MAX_EDGE_AREA_RATIO * areas)
    return (MAX_SQUARED_EDGE_FACTOR * max_squared_lengths).maximum(MAX_UNCORRECTED_RATIO * times)


def refine_for_diagonal(root: Discretisation, octave_start: float) -> Discretisation:
    """Return `root`, or a refinement of all of it, whose corrected diagonal is accurate from `octave_start` on."""
    problem = root.problem

    def is_resolved() -> bool:
        time = torch.full_like(problem.graph.mass[0], octave_start)
        limit = compute_correctable_coarseness(time, problem.volume)
        return bool(problem.squared_edges.max() <= limit or compute_coarseness(problem).max() <= limit)

    if root.get_cached(("resolves diagonal", octave_start), is_resolved):
        return root
    max_squared_length = MAX_EDGE_AREA_RATIO * OCTAVE_ORIGIN * problem.volume
    return _get_full_refinement(root, math.sqrt(min(MAX_CORRECTED_RATIO * octave_start, max_squared_length)))


def loses_heat(problem: Problem) -> bool:
    """Return whether `problem` has a sink. Without conditions, that needs no synchronisation."""
    has_conditions = problem.absorbs or problem.dirichlet_mask is not None or problem.potential is not None
    return has_conditions and bool(problem.equation.is_dissipative.any())


def has_signature_levels(discretisation: Discretisation) -> bool:
    """Return whether `discretisation` is a whole surface with a free node, which `plan_signature` can rediscretise."""
    problem = discretisation.problem
    is_surface = problem.domain.dim == 2 and discretisation.refinement is None and discretisation.level is None
    return is_surface and not (loses_heat(problem) and problem.equation.dirichlet_mask.all())


def select_signature_times(task: Task, request: Request) -> Tensor:
    """Return the mask of the times of `task` whose diagonal `plan_signature` solves together, on one level."""
    times = gather_rows(request.times.detach(), task.time_indices)
    if request.method == "laplacian" or not has_signature_levels(task.discretisation):
        return torch.zeros_like(times, dtype=torch.bool)
    return times >= OCTAVE_ORIGIN * task.discretisation.problem.volume * 2.0**FIRST_SIGNATURE_OCTAVE


def _estimate_face_count(problem: Problem, edge_length: float) -> float:
    """Return a low estimate of the faces of a refinement of the whole mesh to edges of at most `edge_length`."""
    return FACES_PER_SQUARED_EDGE * problem.volume / edge_length**2


def _subdivide_within_memory(
    problem: Problem, edge_length: float, faces: Tensor | None = None, region: Region | None = None
) -> Subdivision:
    """Subdivide `faces`, or all faces, to edges of at most `edge_length`. Raise MemoryError if they would not fit."""
    mesh = _get_mesh(problem)
    device = mesh.points.device
    if region is None:
        required_bytes = BYTES_PER_FACE * _estimate_face_count(problem, edge_length)
        check_memory("the refined mesh", required_bytes, device, MEMORY_REMEDY)
    free_bytes = get_free_memory(device)
    subdivision = subdivide_mesh(
        mesh.points,
        mesh.faces if faces is None else faces,
        edge_length,
        max_faces=free_bytes / BYTES_PER_FACE,
        region=region,
        absorbing=find_absorbing_edges(problem),
    )
    if subdivision is None:
        raise MemoryError(
            f"the refined mesh needs more than the {free_bytes / 1e9:,.1f} GB that are free: {MEMORY_REMEDY}"
        )
    return subdivision


def _get_mesh(problem: Problem) -> Mesh:
    return cast(Mesh, problem.domain)


def _get_base_faces(root: Discretisation, interpolates_values: bool) -> Tensor:
    """Return the faces to subdivide. They are the given ones if values, a mask or a potential are linear on those."""
    problem = root.problem
    mesh = _get_mesh(problem)
    if interpolates_values or problem.dirichlet_mask is not None or problem.potential is not None:
        return mesh.faces
    return root.get_cached("faces without fans", lambda: flip_planar_fans(mesh.points, mesh.faces))


def _get_cached_refinements(root: Discretisation) -> dict[tuple[float, bool], Discretisation | None]:
    """Return the full refinements by longest edge and by whether they keep the given faces, least recently used first.

    None stands for the given mesh.
    """
    return root.get_cached("refinements", dict)


def is_cached_refinement(root: RootDiscretisation, discretisation: Discretisation) -> bool:
    """Return whether `discretisation` is a refinement of the whole mesh that `root` caches, or a level of one."""
    refinements = _get_cached_refinements(root).values()
    return any(cached is not None and cached.refinement is discretisation.refinement for cached in refinements)


def _get_full_refinement(root: Discretisation, edge_length: float, interpolates_values: bool = False) -> Discretisation:
    """Return the whole mesh with no edge longer than `edge_length`.

    The other cached meshes are limited to the faces of two partial refinements.
    """
    cache = _get_cached_refinements(root)
    faces = _get_base_faces(root, interpolates_values)
    key = edge_length, faces is _get_mesh(root.problem).faces
    if key in cache:
        refined = cache.pop(key)
    else:
        subdivision = _subdivide_within_memory(root.problem, edge_length, faces)
        refined = root.refine(subdivision) if subdivision.rounds else None
    max_face_count = 2 * _get_max_face_count(root.problem)
    while sum(len(_get_mesh((cached or root).problem).faces) for cached in cache.values()) > max_face_count:
        del cache[next(iter(cache))]
    cache[key] = refined
    return refined or root


def _get_max_face_count(problem: Problem) -> int:
    """Return the face limit of one partial refinement."""
    return 2 * len(_get_mesh(problem).faces) + EXTRA_FACE_BUDGET


def plan_refinement(root: RootDiscretisation, full_task: Task, request: Request) -> Iterator[Task]:
    """Split `full_task` into tasks whose discretisations resolve their times. Some have the method UNASSIGNED."""
    problem = full_task.discretisation.problem
    is_mesh = is_refinable(problem, root.settings)
    if is_mesh and request.call == "walk":
        yield transfer_task(full_task, _refine_for_walks(root))
    elif not is_mesh or request.method == "laplacian" or request.call not in SUPPORT_RADIUS or uses_kde(root):
        yield full_task
    elif not _corrects_dispersion(request):
        yield from _plan_mesh(root, full_task, request)
    elif (is_signature_time := select_signature_times(full_task, request)).all():
        yield full_task
    else:
        yield from _plan_mesh(root, full_task.select_times(~is_signature_time), request)
        if is_signature_time.any():
            yield full_task.select_times(is_signature_time)


def _corrects_dispersion(request: Request) -> bool:
    """Return whether `request` is for a diagonal by the Laplacian, which a correction allows on longer edges."""
    return request.call == "hks" and not request.planner.is_stochastic and not request.walkers


def compute_half_width(problem: Problem) -> Tensor:
    """Return the area of a mesh over the length of its absorbing edges. For a strip that is half its width."""
    mesh = _get_mesh(problem)
    edges = find_absorbing_edges(problem)
    if problem.dirichlet_mask is not None:  # a face whose corners are all masked lies outside the surface
        is_masked = gather_rows(problem.dirichlet_mask, mesh.faces)
        edges = mesh.edges[:, (is_masked & is_masked.roll(-1, 1) & ~is_masked.roll(1, 1)).flatten()]
    tails, heads = gather_rows(mesh.points.detach(), edges)
    return problem.volume / (heads - tails).norm(dim=1).sum()


def _refine_for_walks(root: RootDiscretisation) -> Discretisation:
    """Return a mesh that resolves the conditions at all times, since a walk can be continued.

    Walkers unfold faces of any size. But they see an absorbing boundary only at their steps, which follow the edges,
    a mask only at the vertices, and one potential in each face.
    """
    problem = root.problem
    half_width = compute_half_width(problem)
    has_varying_potential = problem.potential is not None and bool((problem.potential != problem.potential[0]).any())
    if not (half_width.isfinite() or has_varying_potential):
        return root
    area = OCTAVE_ORIGIN * problem.volume
    min_squared_length = FACES_PER_SQUARED_EDGE * area / EXTRA_FACE_BUDGET
    limit = (MAX_EDGE_WIDTH_RATIO * half_width[None]).square().clamp(min_squared_length, MAX_EDGE_AREA_RATIO * area)
    if _is_resolved(problem, limit) and not problem.equation.dirichlet_mask.all():
        return root
    return _get_full_refinement(root, float(limit.sqrt()))


def _plan_mesh(root: RootDiscretisation, task: Task, request: Request) -> Iterator[Task]:
    """Split `task` among the given mesh, vertex cones and refined meshes. A correction allows longer edges."""
    problem = root.problem
    times = request.times.detach()[task.time_indices]
    is_diffusion = request.call == "diffuse"
    corrects_dispersion = _corrects_dispersion(request)
    edge_ratio = MAX_UNCORRECTED_RATIO
    if is_diffusion or corrects_dispersion:
        edge_ratio = MAX_SMOOTHED_RATIO if is_diffusion else MAX_CORRECTED_RATIO
    area_ratio = DIFFUSION_EDGE_AREA_RATIO if is_diffusion else MAX_EDGE_AREA_RATIO
    edge_lengths = _compute_edge_lengths(problem, times, edge_ratio, area_ratio)

    # Times that the given mesh resolves, with or without a correction. Without a free vertex it resolves none.
    required_times = limit_diffusion_times(times, times.new_tensor(problem.volume)) if is_diffusion else times
    is_accurate = _is_resolved(problem, MAX_UNCORRECTED_RATIO * required_times)
    is_resolved = is_accurate
    if (is_diffusion or corrects_dispersion) and not is_accurate.all():
        local_ratio = MAX_LOCAL_SMOOTHED_RATIO if is_diffusion else edge_ratio
        max_squared_edges = (local_ratio * times).clamp(max=MAX_EDGE_AREA_RATIO * problem.volume)
        is_correctable = _is_resolved(problem, MAX_SQUARED_EDGE_FACTOR * max_squared_edges)
        if is_diffusion:
            is_correctable &= _compute_mean_coarseness(problem) <= MAX_SQUARED_EDGE_FACTOR * edge_ratio * times
        is_resolved = is_accurate | is_correctable
    if problem.absorbs and problem.equation.dirichlet_mask.all():
        is_resolved = is_accurate = times == 0
        if is_resolved.any():
            yield replace(task.select_times(is_resolved), method=ConeAsymptotics(), reason=NO_HEAT_REASON)
    elif (is_uncorrected := is_accurate if is_diffusion else is_resolved).any():
        yield task.select_times(is_uncorrected)
    needs_correction = is_resolved & ~is_accurate
    if needs_correction.any():
        corrected = task.select_times(needs_correction)
        if is_diffusion:
            yield replace(corrected, smooths_values=True)
        else:
            yield _plan_correction(corrected, _get_component_areas(task))
    if is_resolved.all():
        return

    # The other times, grouped by the edge length that they need.
    areas = _get_component_areas(task)
    is_fully_masked = problem.dirichlet_mask is not None and bool(problem.dirichlet_mask.all())
    cone_times = _compute_cone_times(problem, task.sources, CONE_RADIUS[request.call])
    for edge_length in edge_lengths[~is_resolved].unique().tolist():
        time_mask = ~is_resolved & (edge_lengths == edge_length)
        group = task.select_times(time_mask)
        max_time = 2 * float(compute_octave_starts(times[time_mask], problem.volume).max())
        is_conical = max_time <= cone_times
        if len(apex_rows := find_nonzero(is_conical)):
            reason = "heat does not leave the faces around its vertex in this time"
            yield replace(group.select_sources(apex_rows), method=ConeAsymptotics(), reason=reason)
        refined_rows = find_nonzero(~is_conical)
        if len(refined_rows) == 0:
            continue
        radius = SUPPORT_RADIUS[request.call] * math.sqrt(max_time)
        centres = task.sources.positions[refined_rows].detach()
        for rows, refined in _iterate_refinements(root, centres, edge_length, radius, is_diffusion):
            subtask = transfer_task(group.select_sources(refined_rows[rows]), refined)
            if refined.problem.equation.dirichlet_mask.all() and not is_fully_masked:
                yield replace(subtask, method=ConeAsymptotics(), reason=NO_HEAT_REASON)
            elif corrects_dispersion:
                yield _assign_refined_diagonal_method(subtask, request.times.detach()[subtask.time_indices])
                yield _plan_correction(subtask, areas[refined_rows[rows]])
            else:
                yield replace(subtask, smooths_values=is_diffusion)


def _get_component_areas(full_task: Task) -> Tensor:
    """Return [S, 1] the area of each source's connected component."""
    return gather_rows(get_dispersion(full_task.discretisation).areas, full_task.sources.nearest)


def _plan_correction(task: Task, areas: Tensor) -> Task:
    """Return the task that corrects the diagonal of `task` for dispersion, on components of these [S, 1] `areas`."""
    reason = f"some squared edges are over {MAX_UNCORRECTED_RATIO:g} t"
    return replace(task, method=DispersionCorrection(areas), reason=reason)


def _compute_cone_times(problem: Problem, sources: Sources, cone_radius: float) -> Tensor:
    """Return [S] the times until which heat stays in each vertex's cone, at a constant potential; 0 for positions."""
    if sources.explicit_positions is not None:
        return torch.zeros_like(sources.weights[:, 0])
    mesh = _get_mesh(problem)
    radii = compute_star_radii(mesh)
    times = (radii / cone_radius).square()
    if problem.potential is not None:
        directed_edges = torch.cat([mesh.edges, mesh.edges.flip(0)], 1)
        differences = gather_rows(problem.potential.detach(), directed_edges).diff(dim=0)[0].abs()
        tails = directed_edges[0]
        edge_times = (MAX_POTENTIAL_VARIATION * gather_rows(radii, tails) / differences) ** (2 / 3)
        times = scatter_min(tails, edge_times, times)
    return gather_rows(times, sources.nearest)


def _iterate_refinements(
    root: RootDiscretisation, centres: Tensor, edge_length: float, radius: float, interpolates_values: bool
) -> Iterator[tuple[Tensor, Discretisation]]:
    """Yield index groups of the [S, D] `centres`, each with a refined mesh that covers `radius` around them."""
    problem = root.problem
    if edge_length < MIN_EDGE_LENGTH:
        raise ValueError("times are too short for any mesh in double precision: use longer ones, or short_time_hks")
    max_face_count = _get_max_face_count(problem)
    covered_fraction = math.pi * radius**2 / problem.volume  # by one source
    fits_budget = _estimate_face_count(problem, edge_length) <= max_face_count
    if covered_fraction >= MIN_FULL_REFINEMENT_FRACTION or (fits_budget and len(centres) * covered_fraction >= 1):
        yield enumerate_rows(centres), _get_full_refinement(root, edge_length, interpolates_values)
        return
    points = problem.domain.points.detach()
    absorbing = find_absorbing_edges(problem)
    stack = [(enumerate_rows(centres), _get_base_faces(root, interpolates_values))]
    while stack:
        rows, faces = stack.pop()
        region = Region(centres[rows], radius)
        faces = faces[region.find_overlapping_faces(points, faces, edge_length)]
        width, axis = (region.centres.amax(0) - region.centres.amin(0)).max(0)
        if width <= radius:
            yield rows, root.refine(_subdivide_within_memory(problem, edge_length, faces, region))
            continue
        subdivision = subdivide_mesh(
            points, faces, edge_length, max_faces=max_face_count, region=region, absorbing=absorbing
        )
        if subdivision:
            yield rows, root.refine(subdivision)
        else:  # too many faces: bisect the centres along their longest axis
            stack += [(half, faces) for half in rows[stable_argsort(region.centres[:, axis])].chunk(2)]


def transfer_task(task: Task, discretisation: Discretisation) -> Task:
    """Return `task` on `discretisation`. If that is refined, the sources are located on the refined mesh."""
    refinement = discretisation.refinement
    if refinement is None:
        return task
    problem = refinement.problem
    if task.sources.explicit_positions is None:
        sources = Sources.from_nodes(problem.domain, refinement.find_refined_indices(task.sources.nearest))
    else:
        sources = problem.locate_points(task.sources.explicit_positions)
    return replace(task, discretisation=discretisation, sources=sources)


def _assign_refined_diagonal_method(task: Task, times: Tensor) -> Task:
    """Return `task` with a diffusion method if that is cheapest, as it may be for few of a refined mesh's nodes."""
    operator = task.discretisation.operator
    if operator.size <= MAX_DENSE_ROWS:
        return task
    positions = task.sources.positions.detach()
    sampled = positions[:: 1 + len(positions) // OVERLAP_SAMPLE_COUNT]
    overlap_count = int((torch.cdist(sampled, positions) < SOURCE_SEPARATION * times.max().sqrt()).sum(1).max())
    if overlap_count > MAX_OVERLAPPING_SOURCES:
        return task
    is_small = operator.size <= MAX_FULL_SPECTRUM_NODES
    if not (is_small or overlap_count <= SOURCES_PER_PAIR * estimate_pair_count(operator, times).max()):
        return task
    # A diffusion of a single source needs only half the time, so sharing must save more than that.
    shares_diffusions = len(positions) > max(MAX_DIRECT_SOURCES, 4 * overlap_count)
    method = ColouredDiagonal() if shares_diffusions else DirectDiagonal()
    return replace(task, method=method, reason="the locations are few among the nodes")
