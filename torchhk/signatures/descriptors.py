"""Point descriptors and distances that are computed from the heat kernel and the spectrum of one shape.

K_t is the heat kernel, (λ_i, φ_i) are the eigenpairs of the Laplacian, and the heat kernel signature (HKS) is
K_t(x, x). All results are differentiable in the points of the shape.
"""

import math
from typing import cast

import torch
from torch import Tensor

from .._discretisation.symmetric_operator import EIGENVALUE_TOLERANCE
from .._geometry.mesh.domain import Mesh
from .._geometry.problem import Problem
from .._heat.adaptive_refinement import TRACE_PAIRS, compute_half_width, is_refinable
from .._heat.asymptotics import compute_survival, correct_eigenvalues
from .._heat.resolution import AUTOMATIC_PAIRS
from .._heat.spectrum import compute_spectrum, compute_time_unit, select_ground_states
from .._util.checks import ArrayLike, check_count, check_indices, check_positive, check_times, reject_time_count
from .._util.memory import check_memory
from .._util.progress import track_progress
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, make_linspace, scatter_sum
from .._util.torch_context import public_entry_point
from ..batch import ShapeLike, as_manifold
from ..manifold import Manifold

# The default times of `scale_invariant_hks` are 2^e time units, for evenly spaced exponents e.
SCALE_INVARIANT_EXPONENT_RANGE = (-9, 2)
SCALE_INVARIANT_TIME_COUNT = 65
MAX_LOG_STEP_VARIATION = 1e-3  # the standard deviation of steps in log t, over the first step, that counts as even
REPEATED_EIGENVALUE_GAP = 1e-3  # eigenvalues within this relative distance count as one repeated eigenvalue
MIN_ENERGY_RANGE = 1e-2  # a narrower range of log λ holds only one repeated eigenvalue, and cannot be cut into bands
# `compute_shape_dna` refines for this multiple of its eigenvalue count. Its last eigenvalue is then at most 14% / 6 low
# before the correction, which removes about three quarters of that.
SHAPE_DNA_PAIR_FACTOR = 6
MIN_VERTICES_PER_PAIR = 6  # of a mesh that resolves k eigenpairs


@public_entry_point
def heat_trace(m: ShapeLike, times: ArrayLike | None = None) -> Tensor:
    """Return the heat trace Z(t) = ∫ K_t(x, x) dx = Σ_i exp(-λ_i t), a signature of the whole shape.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        times: [T] positive times, by default the automatic times of `m`. A bare integer is refused as ambiguous.

    Returns:
        [T] the trace at each time.

    Example:
        >>> from torchhk import shapes
        >>> heat_trace(shapes.sphere(400), [1.0]).round(decimals=1).tolist()  # 1 + 3 exp(-2) + 5 exp(-6) + ...
        [1.4]
    """
    return _compute_hks_and_trace(m, times)[1]


@public_entry_point
def scaled_hks(m: ShapeLike, times: ArrayLike | None = None) -> Tensor:
    """Return K_t(x, x) / Z(t), the HKS divided by the `heat_trace`, so that short times do not outweigh long ones.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        times: [T] positive times, by default the automatic times of `m`. A bare integer is refused as ambiguous.

    Returns:
        [N, T] the signature. At each time its integral over the shape is 1.

    Example:
        >>> from torchhk import shapes
        >>> m = Manifold(shapes.sphere(400))
        >>> (m.mass @ scaled_hks(m, [0.5, 1.0])).round(decimals=9).tolist()
        [1.0, 1.0]
    """
    signature, trace = _compute_hks_and_trace(m, times)
    return signature / trace.clamp(min=torch.finfo(trace.dtype).tiny)


def _compute_hks_and_trace(shape: ShapeLike, times: ArrayLike | None) -> tuple[Tensor, Tensor]:
    """Return the [N, T] HKS and its [T] integral over the shape.

    A coarse mesh is refined first, because its own vertices are too few for the quadrature.
    """
    reject_time_count(times)
    manifold = as_manifold(shape, "m")
    refined = manifold.refined(TRACE_PAIRS)
    times = manifold.automatic_times() if times is None else check_times(times).to(manifold.device)
    signature = refined.hks(times)
    trace = refined.mass @ signature
    root = refined._inputs.get_differentiable_discretisation()
    if is_refinable(root.problem, root.settings):
        trace = trace - _compute_boundary_excess(root.problem, times / root.units.time).to(trace.dtype)
    return signature[: len(manifold)], trace


def _compute_boundary_excess(problem: Problem, times: Tensor) -> Tensor:
    """Return [T] the error of summing the HKS over the vertices of a mesh that comes from its boundary.

    The boundary adds ±exp(-V t) / 4πt to the HKS, in a layer of the width sqrt(πt) / 2. If the layer is narrower than
    the cell of a boundary vertex, the sum extends that term over the whole cell.
    """
    mesh = cast(Mesh, problem.domain)
    ends = mesh.edges[:, mesh.boundary_edges]
    tails, heads = gather_rows(mesh.points, ends)
    lengths = scatter_sum(ends.flatten(), (heads - tails).norm(dim=1).repeat(2) / 2, len(mesh.points))
    nodes = find_nonzero(mesh.on_boundary)
    times = times[:, None]
    excess_areas = (problem.graph.mass[nodes] - lengths[nodes] * (math.pi * times).sqrt() / 2).clamp(min=0)
    signs = torch.where(problem.equation.dirichlet_mask[nodes], -1, 1)
    return (signs * excess_areas * compute_survival(problem, nodes, times) / (4 * math.pi * times)).sum(1)


@public_entry_point
def scale_invariant_hks(m: ShapeLike, times: ArrayLike | None = None, frequencies: int = 8) -> Tensor:
    """Return a signature that does not change with the size of the shape (Bronstein and Kokkinos, 2010).

    It is |DFT_j (log K_{t_(j+1)}(x, x) - log K_{t_j}(x, x))|. Scaling a shape multiplies its HKS by a constant and
    shifts it along log t. The difference of logarithms removes the constant, and the magnitude of the discrete Fourier
    transform removes the shift.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        times: at least 2 · `frequencies` increasing times that are evenly spaced in log t. The default is 65 times from
            0.002 to 4 times `m.time_unit`, which is the area of a surface.
        frequencies: the number of lowest frequencies to keep.

    Returns:
        [N, frequencies] the Fourier magnitudes.

    Example:
        >>> from torchhk import shapes
        >>> points = shapes.sphere(200)
        >>> torch.allclose(scale_invariant_hks(points), scale_invariant_hks(10 * points))
        True
    """
    reject_time_count(times)
    m = as_manifold(m, "m")
    frequencies = check_count("frequencies", frequencies)
    if times is None:
        first, last = SCALE_INVARIANT_EXPONENT_RANGE
        factors = torch.logspace(first, last, SCALE_INVARIANT_TIME_COUNT, base=2, dtype=torch.float64, device=m.device)
        times = factors * m.time_unit
    times = check_times(times).to(m.device)
    _check_geometric_times(times, min_count=2 * frequencies)
    log_differences = m.hks(times).clamp(min=torch.finfo(m.dtype).tiny).log().diff(dim=1)
    return torch.fft.rfft(log_differences)[:, :frequencies].abs()


def _check_geometric_times(times: Tensor, min_count: int) -> None:
    """Raise unless the [T] `times` are an increasing geometric sequence of at least `min_count` terms."""
    log_steps = times.detach().log().diff()
    if (
        len(times) < min_count
        or log_steps[0] <= 0
        or log_steps.std(correction=0) > MAX_LOG_STEP_VARIATION * log_steps[0]
    ):
        first, last = times.detach()[[0, -1]].tolist()
        raise ValueError(
            f"times must be at least {min_count} increasing times, evenly spaced in log t, got {len(times)} from "
            f"{first:g} to {last:g}: use numpy.geomspace"
        )


@public_entry_point
def wave_kernel_signature(m: ShapeLike, energies: int = 100, k: int = 128, width: float = 7.0) -> Tensor:
    """Return the wave kernel signature (Aubry, Schlickewei and Cremers, 2011), the mean of φ² in bands of log λ.

    WKS(x, e) = Σ_i w_i(e) φ_i(x)² / Σ_i w_i(e), where w_i(e) = exp(-(log λ_i - e)² / 2σ²) and i runs over the first `k`
    eigenvalues but the lowest of each component, which is zero if heat is conserved. The energies e are evenly spaced
    over the range of log λ_i, less a margin of 2σ at each end. A repeated eigenvalue that `k` would split is omitted
    entirely, so the signature has a gradient on symmetric shapes too.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        energies: the number of bands.
        k: the number of non-zero eigenvalues. A coarse mesh is refined until it resolves them.
        width: σ in units of the range of log λ_i divided by `energies`.

    Returns:
        [N, energies] the signature, in order of increasing energy.

    Example:
        >>> from torchhk import shapes
        >>> m = Manifold(shapes.sphere(400))
        >>> (m.mass @ wave_kernel_signature(m, energies=3, k=15, width=0.5)).round(decimals=6).tolist()
        [1.0, 1.0, 1.0]
    """
    m = as_manifold(m, "m")
    check_count("energies", energies, 2)
    check_positive("width", width)
    check_count("k", k, 2)
    # The weights of the bands have three temporaries.
    check_memory("the signature", 8 * energies * (len(m) + 4 * k), m.device, "lower energies or k")
    refined = _refine_for_eigenpairs(m, k, k)

    # The lowest eigenvalue of each component is omitted. One further pair shows whether k splits a repeated one.
    operator = refined._inputs.discretisation.operator
    component_count = len(operator.null_space.is_singular)
    eigenvalues, eigenvectors = _compute_eigenpairs(refined, min(refined.rank, k + component_count + 1))
    nullity = operator.null_space.nullity
    is_ground_state = torch.nn.functional.pad(select_ground_states(operator, len(eigenvalues) - nullity), (nullity, 0))
    is_selected = _select_complete_eigenspaces(eigenvalues.masked_fill(is_ground_state, 0), k)
    log_eigenvalues = eigenvalues[is_selected].log()
    if len(log_eigenvalues) < 2 or log_eigenvalues[-1] - log_eigenvalues[0] < MIN_ENERGY_RANGE:
        raise ValueError(f"the first k={k} non-zero eigenvalues span no range of energies: raise k")

    min_energy = _average_repeated_energy(log_eigenvalues, log_eigenvalues[0])
    max_energy = _average_repeated_energy(log_eigenvalues, log_eigenvalues[-1])
    sigma = width * (max_energy - min_energy) / energies
    band_centres = make_linspace(min_energy + 2 * sigma, max_energy - 2 * sigma, energies)
    band_weights = (-((log_eigenvalues[:, None] - band_centres) ** 2) / (2 * sigma**2)).softmax(0)
    return (eigenvectors[: len(m), is_selected].square() @ band_weights).to(refined.dtype)


def _refine_for_eigenpairs(manifold: Manifold, resolved_count: int, pair_count: int) -> Manifold:
    """Return `manifold.refined(resolved_count)`, unless `pair_count` eigenvectors of that mesh cannot fit in memory."""
    if manifold._inputs.snapshot.faces is not None:
        vertex_count = max(len(manifold), MIN_VERTICES_PER_PAIR * resolved_count)
        check_memory("the eigensolver", 12 * pair_count * vertex_count, manifold.device, "lower k")
    return manifold.refined(resolved_count)


def _compute_eigenpairs(manifold: Manifold, count: int) -> tuple[Tensor, Tensor]:
    """Return [count] eigenvalues and [N, count] eigenvectors.

    They are float64 if they require a gradient, because that depends on differences within repeated eigenvalues.
    """
    if not manifold._inputs.requires_grad_names:
        return manifold.spectrum(count)
    with track_progress("eigenpairs", manifold.settings.progress):
        discretisation = manifold._inputs.get_differentiable_discretisation()
        return compute_spectrum(discretisation, count, EIGENVALUE_TOLERANCE, torch.float64)


def _select_complete_eigenspaces(eigenvalues: Tensor, k: int) -> Tensor:
    """Return a mask of the first `k` non-zero ascending `eigenvalues`, without those that the next one repeats."""
    is_nonzero = eigenvalues > 0
    is_selected = is_nonzero & (is_nonzero.cumsum(0) <= k)
    excluded = eigenvalues[is_nonzero & ~is_selected]
    if len(excluded):
        is_selected &= eigenvalues < excluded[0] * (1 - REPEATED_EIGENVALUE_GAP)
    return is_selected


def _average_repeated_energy(log_eigenvalues: Tensor, energy: Tensor) -> Tensor:
    """Return a smoothly weighted mean of the [k] `log_eigenvalues` that repeat the scalar `energy`.

    The mean of a repeated eigenvalue has a derivative, whereas its smallest or largest member has none.
    """
    offsets = log_eigenvalues - energy
    weights = (1 - (offsets / REPEATED_EIGENVALUE_GAP).square()).clamp(min=0).square()
    return energy + weights @ offsets / weights.sum()


@public_entry_point
def compute_shape_dna(m: ShapeLike, k: int = 50) -> Tensor:
    """Return the Shape-DNA (Reuter, Wolter and Peinecke, 2006), a signature of the whole shape that ignores its size.

    It is A · (λ_1, ..., λ_k), for the area A and the smallest non-zero eigenvalues of -Δ φ = λ φ. In d dimensions A is
    volume^(2/d). The boundary condition and the potential of `m` apply, as in `Manifold.spectrum`.

    The eigenvalues are those of the surface, within about 1% whatever its triangles: a coarse mesh is refined. Edges of
    the mean squared length q lower an eigenvalue by q λ² / (4d + 8), and that is added, on a cloud too. A cloud cannot
    be refined, and needs about 200 random points for each eigenvalue.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points. A graph and data have no area, and are refused.
        k: the number of eigenvalues.

    Returns:
        [k] ascending values, which are differentiable in the points.

    Example:
        >>> from torchhk import shapes
        >>> dna = compute_shape_dna(shapes.square(2), k=4)  # two triangles; a square has π² (i² + j²)
        >>> [round(value, 2) for value in (dna / torch.pi**2).tolist()]
        [1.0, 1.0, 2.0, 4.0]
    """
    m = as_manifold(m, "m")
    k = check_count("k", k)
    m._require_charts("Shape-DNA")
    # Refinement relies on Weyl's law A λ_k = 4πk. On a narrow shape, an absorbing boundary adds to all eigenvalues.
    weyl_count = k + _estimate_dirichlet_eigenvalue(m._inputs.discretisation.problem) / (4 * math.pi)
    refined = _refine_for_eigenpairs(m, max(AUTOMATIC_PAIRS, round(SHAPE_DNA_PAIR_FACTOR * weyl_count)), k)
    root = refined._inputs.get_differentiable_discretisation()
    nullity = root.operator.null_space.nullity
    if k > root.operator.rank:
        raise ValueError(f"k must be at most {root.operator.rank}, the number of non-zero eigenvalues of m, got {k}")
    eigenvalues = refined.spectrum(nullity + k).values[nullity:].double() * root.units.time
    eigenvalues = correct_eigenvalues(root.problem, eigenvalues, root.problem.graph.mass) / root.units.time
    return (eigenvalues * compute_time_unit(root)).to(m.dtype)


def _estimate_dirichlet_eigenvalue(problem: Problem) -> float:
    """Return A λ_1 of a strip with the area A and the absorbing perimeter of a mesh, or 0 for any other domain."""
    if not isinstance(problem.domain, Mesh):
        return 0
    return problem.volume * (math.pi / (2 * float(compute_half_width(problem)))) ** 2


@public_entry_point
def diffusion_distance(m: ShapeLike, sources: ArrayLike, times: ArrayLike) -> Tensor:
    """Return the L² distance between K_t(x, ·) and K_t(y, ·), which is small where many short paths join x and y.

    Its square is K_2t(x, x) + K_2t(y, y) - 2 K_2t(x, y).

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        sources: [S] indices of the points x.
        times: [T] positive times.

    Returns:
        [T, S, N] the distance from each source to every point y.

    Example:
        >>> from torchhk import shapes
        >>> distances = diffusion_distance(shapes.sphere(400), [7], [0.5])
        >>> tuple(distances.shape), int(distances.argmin())
        ((1, 1, 400), 7)
    """
    m = as_manifold(m, "m")
    sources = check_indices("sources", sources, len(m)).flatten().to(m.device)
    doubled_times = 2 * check_times(times)
    rows = m.heat_kernel(sources, doubled_times)
    diagonal = m.hks(doubled_times).T
    diagonal_at_sources = diagonal[:, sources, None]
    # The rows and the diagonal come from different solvers. Matching them at the source keeps d(x, x) = 0.
    rows_at_sources = rows[:, enumerate_rows(sources), sources, None].clamp(min=torch.finfo(m.dtype).tiny)
    rows = rows / rows_at_sources * diagonal_at_sources
    return compute_safe_sqrt(diagonal_at_sources + diagonal[:, None] - 2 * rows)


def compute_safe_sqrt(squares: Tensor) -> Tensor:
    """Return the square root, with a value and a gradient of zero where `squares` is not positive."""
    is_positive = squares > 0
    return torch.where(is_positive, squares, 1).sqrt() * is_positive


def compute_soft_assignment(descriptors: Tensor, words: Tensor, sigma: Tensor | float) -> Tensor:
    """Return weights ∝ exp(-|p - w|² / 2σ²) of [N, C] `descriptors` p on [V, C] `words` w, as [N, V].

    Each row sums to 1, so the term |p|² cancels. Centring avoids cancellation in the remaining products.
    """
    centre = words.detach().mean(0)
    descriptors = descriptors - centre
    words = words - centre
    return ((descriptors @ words.T - words.square().sum(1) / 2) / sigma**2).softmax(1)
