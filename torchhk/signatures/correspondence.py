"""Dense maps between two surfaces in any pose and at any scale.

1. A beam search assigns the extremities of the source to samples of the target, so that their distances agree.
2. Each assignment gives a functional map, from the signatures and from the heat kernels of the assigned points, as in
   the heat kernel maps of Ovsjanikov, Mérigot, Mémoli and Guibas (2010).
3. ZoomOut refines all these hypotheses in one batch. It preserves the orientation, which excludes mirror images.
4. The hypotheses of least distortion are refined further, until one remains.

Axes: N points, H hypotheses, n samples, k eigenpairs, L landmarks.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._util.checks import ArrayLike, check_count, check_finite, check_indices, convert_to_tensor
from .._util.tensors import enumerate_rows, gather_rows, stable_argsort
from .._util.torch_context import public_entry_point
from ..batch import ShapeLike, as_manifold
from ..manifold import Manifold
from .functional_maps import DEFAULT_MAP_SIZE, TINY, Estimates, ShapePair, solve_regularised_maps
from .spectral_basis import (
    MIN_PAIR_COUNT,
    PAIR_COUNT,
    SAMPLE_COUNTS,
    SampleSet,
    SpectralBasis,
    compute_biharmonic_embedding,
    is_surface,
)

# The beam search. Its distances are biharmonic, in units of their mean over the surface.
ANCHOR_COUNT = 12  # the first samples of the source, which are its extremities
BEAM_WIDTH = 40  # the partial assignments that are extended
EXTENSION_COUNT = 4 * BEAM_WIDTH  # shared equally among them; the cheapest distinct extensions form the next beam
RING_SIZE = 4  # a sample and its nearest neighbours, of which only the cheapest may extend an assignment
SIGNATURE_COST = 0.01  # of a unit difference of signatures, against the squared difference of two unit distances
LANDMARK_COST = 4.0  # of the distances to the landmarks, against those to other anchors, which may be misplaced
SHORT_DISTANCE = 0.1  # about the spacing of the samples, below which distances do not get more precise
MIN_ASSIGNMENT_DISTANCE = 0.25  # two assignments that are nearer, in the root mean square, converge to the same map
INITIAL_REGULARISATION = 0.5  # the first maps barely change from a fifth of this to four times this

# ZoomOut and the selection among its results.
HYPOTHESIS_COUNTS = {17: 16, 28: 4, 46: 2}  # the number of hypotheses that are refined up to each number of eigenpairs
ZOOM_FACTOR = 1.3  # the growth of the number of eigenpairs in one step
MIN_SAMPLES_PER_PAIR = 7.5  # of a well-conditioned fit
DUPLICATE_COSINE = 0.9  # two functional maps with a greater cosine are the same hypothesis
MIN_DISTORTION = 0.01  # the noise of sampling in each factor of the distortion
SHORT_OFFSET = 0.01  # a third of the finest samples' spacing: the direction of a shorter offset is mostly noise
DISTORTION_EXPONENT = 8  # the odds of two hypotheses are this power of their distortions' ratio: 2 to 1 at 9%
REVERSAL_PENALTY = 1.5  # the factor by which a map against the given orientation must have less distortion


@dataclass(frozen=True, eq=False)
class Correspondence:
    """A dense map from the N points of a shape `m` to the N' points of a shape `other`.

    Attributes:
        targets: [N] the index in `other` of each point of `m`.
        functional_map: [k, k] the matrix C with Ψ[targets] ≈ Φ C, for Φ = `m.spectrum(k).vectors` and
            Ψ = `other.spectrum(k).vectors`. So it carries coefficients from `other` to `m`.
        score: a confidence from 0 to 1. It falls as the map departs from an isometry, and if another map fits about as
            well. A copy has 1, another pose about 0.8, and an unrelated shape under 0.3.
    """

    targets: Tensor
    functional_map: Tensor
    score: float
    _other_point_count: int = field(repr=False)

    def transfer_values(self, values: ArrayLike) -> Tensor:
        """Return `values[targets]`: colours, labels or coordinates of `other`, carried to the points of `m`.

        Args:
            values: [N', ...] values at the points of `other`.

        Returns:
            [N, ...] values of the same dtype, which are differentiable in `values`.
        """
        values = convert_to_tensor("values", values)
        if values.shape[:1] != (self._other_point_count,):
            raise ValueError(
                f"values must have shape [{self._other_point_count}, ...], one row for each point of other, "
                f"got {list(values.shape)}"
            )
        return gather_rows(values.to(self.targets.device), self.targets)


@public_entry_point
def find_correspondence(m: ShapeLike, other: ShapeLike, landmarks: ArrayLike | None = None) -> Correspondence:
    """Return a dense map from the surface `m` to a nearly isometric surface `other`, in any pose and at any scale.

    The map preserves the orientation, so it tells left from right. Each `Manifold` caches what it needs, so pass those
    to match a shape more than once.

    Args:
        m: a mesh or a cloud of a surface, as a `Manifold`, a (points, faces) pair or [N, 3] points.
        other: the surface to map to, in any of those forms.
        landmarks: [L, 2] pairs of an index into `m` and the corresponding index into `other`. They decide between the
            maps of a symmetric shape, and may select one that reverses the orientation.

    Returns:
        A `Correspondence` on the device of `m`, without a gradient.

    Example:
        >>> from torchhk import shapes
        >>> straight, bent = shapes.creature(subdivisions=3), shapes.creature(subdivisions=3, pose=1)
        >>> result = find_correspondence(straight, bent)
        >>> errors = (result.transfer_values(bent[0]) - bent[0]).norm(dim=1)  # both poses have the same vertices
        >>> float(errors.median()), result.score > 0.7
        (0.0, True)
    """
    m, other = _check_surfaces(m, other)
    landmarks = _check_landmarks(landmarks, m, other)
    with torch.no_grad():
        pair = ShapePair.from_manifolds(m, other, landmarks, PAIR_COUNT)
        orientations = _list_orientations(pair)
        maps, distortions = map(torch.stack, zip(*map(_search_maps, orientations)))
        distortions[1:] *= REVERSAL_PENALTY
        orientation, hypothesis = divmod(int(distortions.argmin()), distortions.shape[1])
        best_map = maps[orientation, hypothesis]
        result = _complete_correspondence(m, other, orientations[orientation], best_map, DEFAULT_MAP_SIZE)
        return replace(result, score=result.score * _measure_consensus(maps.flatten(0, 1), distortions.flatten()))


@public_entry_point
def refine_zoomout(
    m: ShapeLike, other: ShapeLike, initial: ArrayLike, *, k: int = PAIR_COUNT, landmarks: ArrayLike | None = None
) -> Correspondence:
    """Refine a rough map from the surface `m` to the surface `other` by ZoomOut (Melzi et al., 2019).

    Each step converts the functional map to a map between points, and fits a larger functional map to that. The result
    keeps the orientation that most of `initial` has.

    Args:
        m: a mesh or a cloud of a surface, as a `Manifold`, a (points, faces) pair or [N, 3] points.
        other: the surface to map to, in any of those forms.
        initial: a square functional map, as from `solve_functional_map`, or the [N] index in `other` of each point.
        k: the number of eigenpairs to end with, from 10 to 200. Small clouds take fewer.
        landmarks: [L, 2] pairs of an index into `m` and the corresponding index into `other`.

    Returns:
        A `Correspondence` on the device of `m`, without a gradient.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> m = Manifold(*shapes.creature(subdivisions=3))
        >>> refine_zoomout(m, m, torch.eye(8), k=30).targets[:5].tolist()
        [0, 1, 2, 3, 4]
    """
    m, other = _check_surfaces(m, other)
    landmarks = _check_landmarks(landmarks, m, other)
    if check_count("k", k, MIN_PAIR_COUNT) > 2 * PAIR_COUNT:
        raise ValueError(f"k must be at most {2 * PAIR_COUNT}, which the samples of a shape resolve, got {k}")
    with torch.no_grad():
        initial = _check_initial_map(initial, m, other)
        pair = ShapePair.from_manifolds(m, other, landmarks, int(k))
        functional_map = _project_initial_map(initial, m, other, pair)
        if pair.measure_orientation(functional_map) < 0:
            pair = replace(pair, target=pair.target.reverse_orientation(flip_normals=False))
        return _complete_correspondence(m, other, pair, functional_map, int(k))


# Arguments


def _check_surfaces(m: ShapeLike, other: ShapeLike) -> tuple[Manifold, Manifold]:
    """Return both shapes as manifolds on the device of `m`, or raise if one is not a surface."""
    manifolds = {"m": as_manifold(m, "m"), "other": as_manifold(other, "other")}
    for name, manifold in manifolds.items():
        if not is_surface(manifold):
            raise ValueError(
                f"{name} must be a mesh or a cloud of a surface with two or three coordinates, got {manifold!r}: "
                "pass dim=2 to Manifold if it is one, or compare signatures with match"
            )
    return manifolds["m"], manifolds["other"].to(manifolds["m"].device)


def _check_landmarks(landmarks: ArrayLike | None, m: Manifold, other: Manifold) -> Tensor:
    """Return `landmarks` as [L, 2] indices on the device of `m`. None and an empty array give L = 0."""
    pairs = convert_to_tensor("landmarks", [] if landmarks is None else landmarks).to(m.device)
    if pairs.numel() == 0:
        return pairs.long().reshape(0, 2)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            f"landmarks must have shape [L, 2], pairs of indices into m and other, got {list(pairs.shape)}"
        )
    check_indices("landmarks[:, 0]", pairs[:, 0], len(m))
    check_indices("landmarks[:, 1]", pairs[:, 1], len(other))
    return pairs.long()


def _check_initial_map(initial: ArrayLike, m: Manifold, other: Manifold) -> Tensor:
    """Return `initial` as [N] indices into `other`, or as a finite, square float32 matrix."""
    initial = convert_to_tensor("initial", initial).detach().to(m.device)
    if initial.shape == (len(m),):
        return check_indices("initial", initial, len(other))
    max_size = min(m.rank, other.rank)
    if initial.ndim != 2 or not 0 < len(initial) == initial.shape[1] <= max_size:
        raise ValueError(
            f"initial must be [{len(m)}] indices into other, or a functional map [k, k] with k at most {max_size}, "
            f"got {list(initial.shape)}"
        )
    return check_finite("initial", initial).float()


def _project_initial_map(initial: Tensor, m: Manifold, other: Manifold, pair: ShapePair) -> Tensor:
    """Return the functional map in the bases of `pair`, of targets or of a functional map in those of `spectrum`."""
    if initial.ndim == 1:
        k = min(2 * MIN_PAIR_COUNT, pair.pair_count)
        pulled_back = gather_rows(pair.target.vectors[:, :k], initial)
    else:
        k = min(len(initial), pair.pair_count)
        coefficients = _project_values(other, pair.target.vectors[:, :k], len(initial))
        pulled_back = m.spectrum(len(initial)).vectors @ (initial.to(coefficients) @ coefficients).to(m.dtype)
    mass = (m.mass / m.mass.sum()).float()
    return pair.source.vectors[:, :k].T @ (mass[:, None] * pulled_back.float())


def _project_values(manifold: Manifold, values: Tensor, k: int) -> Tensor:
    """Return the [k, C] coefficients of [N, C] `values` in the eigenvectors of `manifold.spectrum(k)`."""
    return manifold.spectrum(k).vectors.T @ (manifold.mass[:, None] * values.to(manifold.dtype))


# The hypotheses


def _list_orientations(pair: ShapePair) -> list[ShapePair]:
    """Return `pair`, followed by its variants with a reversed target where the orientation is in doubt."""
    targets = [pair.target]
    if not (pair.source.encloses_volume and pair.target.encloses_volume):
        targets.append(pair.target.reverse_orientation(flip_normals=True))
    if len(pair.landmarks):
        targets.append(pair.target.reverse_orientation(flip_normals=False))
    return [replace(pair, target=target) for target in targets]


def _compute_distances(basis: SpectralBasis, landmark_vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalised distances [n, n] between the coarsest samples, and [L, n] from the landmarks to them."""
    samples = basis.sample_sets[SAMPLE_COUNTS[0]]
    embedding = compute_biharmonic_embedding(basis, torch.cat([samples.vectors, landmark_vectors]))
    sample_count = len(samples.mass)
    distances = torch.cdist(embedding, embedding[:sample_count])
    mean_distance = (samples.mass @ distances[:sample_count] @ samples.mass).clamp(min=TINY)
    distances = distances / mean_distance
    return distances[:sample_count], distances[sample_count:]


def _compare_distances(distances: Tensor, other_distances: Tensor) -> Tensor:
    """Return the [..., n] cost of a point with [A, 1] `distances` to A others, at n with [..., A, n] `other_distances`.

    The variance of a distance grows in proportion to it, as its errors add up along the path. The errors of the A
    distances are correlated, so their sum is divided by sqrt(A).
    """
    costs = (distances - other_distances).square() / ((distances + other_distances) / 2 + SHORT_DISTANCE)
    return costs.sum(-2) / math.sqrt(max(len(distances), 1))


def _assign_anchors(pair: ShapePair, hypothesis_count: int) -> Tensor:
    """Return [H, A] distinct assignments of the source's first A samples to target samples, the cheapest first."""
    source = pair.source.sample_sets[SAMPLE_COUNTS[0]]
    target = pair.target.sample_sets[SAMPLE_COUNTS[0]]
    source_landmarks, target_landmarks = pair.get_landmark_vectors()
    source_distances, source_landmark_distances = _compute_distances(pair.source, source_landmarks)
    target_distances, target_landmark_distances = _compute_distances(pair.target, target_landmarks)
    rings = target.neighbours[:, :RING_SIZE]

    assignments = rings.new_zeros(1, 0)
    totals = target.mass.new_zeros(1)
    separations = target.mass.new_zeros(1, 1)  # between two assignments, the sum of their anchors' squared distances
    for anchor in range(min(ANCHOR_COUNT, len(source.mass))):
        costs = _compare_distances(source_distances[:anchor, anchor, None], gather_rows(target_distances, assignments))
        landmark_costs = _compare_distances(source_landmark_distances[:, anchor, None], target_landmark_distances)
        costs += LANDMARK_COST * landmark_costs
        costs += SIGNATURE_COST * (source.signatures[anchor] - target.signatures).square().sum(1)
        is_local_minimum = costs <= gather_rows(costs.T.contiguous(), rings).amin(1).T
        costs = costs.masked_fill(~is_local_minimum, torch.inf)
        branch_count = min(EXTENSION_COUNT // len(totals), len(target.mass))
        costs, samples = costs.topk(branch_count, largest=False)
        totals, order = (totals[:, None] + costs).flatten().sort(stable=True)
        parents = order // branch_count
        samples = gather_rows(samples.flatten(), order)

        # Near copies of the cheapest assignment would fill the beam, and displace its symmetric alternatives.
        separations = _gather_block(separations, parents) + _gather_block(target_distances, samples).square()
        is_duplicate = _find_duplicates(separations < (anchor + 1) * MIN_ASSIGNMENT_DISTANCE**2)
        totals, order = totals.masked_fill(is_duplicate, torch.inf).sort(stable=True)
        totals, survivors = totals[:BEAM_WIDTH], order[:BEAM_WIDTH]
        assignments = torch.cat([assignments[parents], samples[:, None]], 1)[survivors]
        separations = _gather_block(separations, survivors)
    return assignments[:hypothesis_count]


def _gather_block(symmetric_matrix: Tensor, indices: Tensor) -> Tensor:
    """Return the rows and columns `indices` of `symmetric_matrix`."""
    return gather_rows(gather_rows(symmetric_matrix, indices).T.contiguous(), indices)


def _find_duplicates(is_similar: Tensor) -> Tensor:
    """Return the [H] mask of the items that an earlier item is similar to, by the [H, H] mask `is_similar`."""
    return is_similar.tril(-1).any(1)


def _solve_initial_maps(pair: ShapePair, assignments: Tensor, k: int) -> Tensor:
    """Return the [H, k, k] functional maps that carry signatures, and the heat kernels of the [H, A] `assignments`."""
    damping = pair.compute_damping(k)

    def compute_coefficients(basis: SpectralBasis, anchors: Tensor, landmark_vectors: Tensor) -> Tensor:
        samples = basis.sample_sets[SAMPLE_COUNTS[0]]
        vectors = samples.vectors[:, :k]
        functions = torch.nn.functional.pad(samples.signatures, (0, 1), value=1)  # a map also preserves constants
        shared = [functions.T * samples.mass @ vectors, normalize(landmark_vectors[:, :k] * damping, dim=-1)]
        kernels = normalize(vectors[anchors] * damping, dim=-1)
        return torch.cat([kernels, torch.cat(shared).expand(len(anchors), -1, -1)], 1).mT

    source_landmarks, target_landmarks = pair.get_landmark_vectors()
    source_anchors = torch.arange(assignments.shape[1], device=assignments.device)[None]
    return solve_regularised_maps(
        compute_coefficients(pair.source, source_anchors, source_landmarks),
        compute_coefficients(pair.target, assignments, target_landmarks),
        pair.compute_gaps(k),
        INITIAL_REGULARISATION,
    )


# Refinement and selection


def _search_maps(pair: ShapePair) -> tuple[Tensor, Tensor]:
    """Return the [H, k, k] functional maps of the last round of `HYPOTHESIS_COUNTS`, and their [H] distortions."""
    # Each further component adds a constant eigenfunction, which locates no point within it.
    extra_count = max(pair.source.component_count, pair.target.component_count) - 1
    initial_size, *sizes = (min(k + extra_count, pair.pair_count) for k in (MIN_PAIR_COUNT, *HYPOTHESIS_COUNTS))
    assignments = _assign_anchors(pair, max(HYPOTHESIS_COUNTS.values()))
    maps = _solve_initial_maps(pair, assignments, initial_size)
    for k, count in zip(sizes, HYPOTHESIS_COUNTS.values()):
        # Duplicates move to the end. Removing them would need a host synchronisation.
        is_duplicate = _find_duplicates(_compare_maps(maps) > DUPLICATE_COSINE)
        maps = gather_rows(maps, stable_argsort(is_duplicate.int())[:count])
        estimates = _zoom_out(pair, maps, k)
        distortions, order = _measure_distortions(pair, estimates).sort(stable=True)
        maps = gather_rows(estimates.maps, order)
    return maps, distortions


def _compare_maps(maps: Tensor) -> Tensor:
    """Return the [H, H] cosines between [H, k, k] `maps`, without the constant function, on which all agree."""
    directions = normalize(maps[:, 1:, 1:].flatten(1), dim=1)
    return directions @ directions.T


def _zoom_out(pair: ShapePair, maps: Tensor, final_size: int) -> Estimates:
    """Grow the [H, k, k] `maps` geometrically to `final_size` eigenpairs, in at least one step."""
    initial_size = maps.shape[-1]
    step_count = max(1, math.ceil(math.log(final_size / initial_size, ZOOM_FACTOR)))
    for step in range(1, step_count + 1):
        k = round(initial_size * (final_size / initial_size) ** (step / step_count))
        sample_count = next((count for count in SAMPLE_COUNTS if count >= MIN_SAMPLES_PER_PAIR * k), SAMPLE_COUNTS[-1])
        estimates = pair.run_zoomout_step(maps, sample_count, k)
        maps = estimates.maps
    return estimates


def _measure_isometry(pair: ShapePair, maps: Tensor) -> Tensor:
    """Return for [H, k, k] `maps` the [H] mean squared norms of their rows, within the band of equal frequencies.

    It is 1 for an isometry. It falls where the fits of the two directions disagree, and where frequencies change.
    """
    return (pair.filter_maps(maps).square().sum((1, 2)) / maps.shape[-1]).clamp(max=1)


def _measure_bending(source: SampleSet, target: SampleSet, matches: Tensor) -> Tensor:
    """Return for [H, n] `matches` the [H] mean changes of the angles at which neighbours lie below the tangent plane.

    The front and the back of a body are almost isometric, but are curved differently in space. A pose changes that
    curvature only at the joints.
    """

    neighbours = source.neighbours.T.flatten()

    def compute_sines(samples: SampleSet, indices: Tensor) -> Tensor:
        """Return the [H, neighbours, n] sines between the `samples` with the [H, n] `indices`."""
        points = gather_rows(samples.points, indices).permute(2, 0, 1).contiguous()  # [3, H, n], which vectorises
        normals = gather_rows(samples.normals, indices).permute(2, 0, 1).contiguous()
        neighbour_points = points.flatten(0, 1).index_select(1, neighbours)
        offsets = neighbour_points.view(3, len(indices), -1, len(source.mass)) - points[:, :, None]
        squared_lengths = offsets.square().sum(0) + SHORT_OFFSET**2
        return (offsets * normals[:, :, None]).sum(0) * squared_lengths.rsqrt()

    changes = compute_sines(source, enumerate_rows(source.mass)[None]) - compute_sines(target, matches)
    return changes.abs().mean(1) @ source.mass


def _measure_distortions(pair: ShapePair, estimates: Estimates) -> Tensor:
    """Return the [H] products of the intrinsic and the squared extrinsic distortion of the `estimates`.

    The intrinsic distortion includes the mismatch of the heat kernels at the landmarks.
    """
    source = pair.source.sample_sets[estimates.sample_count]
    target = pair.target.sample_sets[estimates.sample_count]
    maps = estimates.maps
    k = maps.shape[-1]
    damping = pair.compute_damping(k)
    source_landmarks, target_landmarks = pair.get_landmark_vectors()
    kernels = normalize(source_landmarks[:, :k] * damping, dim=-1)
    images = normalize(target_landmarks[:, :k] @ maps.mT * damping, dim=-1)
    landmark_errors = (kernels - images).square().sum((1, 2)) / max(len(kernels), 1)
    stretching = 1 - _measure_isometry(pair, maps) + landmark_errors
    bending = _measure_bending(source, target, estimates.forward) + _measure_bending(target, source, estimates.backward)
    return (stretching + MIN_DISTORTION) * (bending + MIN_DISTORTION).square()


def _measure_consensus(maps: Tensor, distortions: Tensor) -> float:
    """Return the mean cosine of the [H, k, k] `maps` with the best one, weighted by the odds of their `distortions`.

    It is 1 if one map stands out, and about 1 / 2 if two unlike maps have the same distortion.
    """
    probabilities = (-DISTORTION_EXPONENT * distortions.log()).softmax(0)
    return float(_compare_maps(maps)[distortions.argmin()].clamp(0, 1) @ probabilities)


def _complete_correspondence(
    m: Manifold, other: Manifold, pair: ShapePair, functional_map: Tensor, size: int
) -> Correspondence:
    """Refine `functional_map` to all eigenpairs of `pair`, and convert it to targets and to a map of `size` pairs.

    The score is the product of `_measure_isometry` and the fraction of the signatures' variance that the map explains.
    """
    estimates = _zoom_out(pair, functional_map[None], pair.pair_count)
    targets = pair.convert_to_targets(estimates.maps[0])
    source = pair.source.sample_sets[estimates.sample_count]
    target = pair.target.sample_sets[estimates.sample_count]
    residuals = source.signatures - gather_rows(target.signatures, estimates.forward[0])
    explained_fraction = (1 - source.mass @ residuals.square().sum(1)).clamp(min=0)
    score = float(_measure_isometry(pair, estimates.maps)[0] * explained_fraction)
    size = min(size, m.rank, other.rank)
    functional_map = _project_values(m, gather_rows(other.spectrum(size).vectors, targets), size)
    return Correspondence(targets, functional_map, score, len(other))
