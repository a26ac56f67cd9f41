"""Functional maps (Ovsjanikov et al., 2012): their solution from descriptors, and their refinement by ZoomOut.

A map T from a source to a target pulls the target's eigenfunctions Ψ back to Ψ ∘ T ≈ Φ C, for the source's
eigenfunctions Φ. The [k, k] matrix C is its functional map. That of an isometry is orthogonal, and links only equal
eigenvalues. Axes: H hypotheses, n samples, k eigenpairs, L landmarks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._util.checks import ArrayLike, check_count, check_finite, check_positive, convert_to_tensor
from .._util.tensors import find_nonzero, gather_rows, iterate_blocks, make_identity, stable_argsort
from .._util.torch_context import public_entry_point
from ..batch import ShapeLike, as_manifold
from ..manifold import Manifold
from .spectral_basis import (
    EIGENVALUE_SHIFT,
    SAMPLE_COUNTS,
    SampleSet,
    SpectralBasis,
    find_row_maxima,
    get_spectral_basis,
)

DEFAULT_MAP_SIZE = 30  # the usual size of a functional map for smooth functions
# Points are compared by their heat kernels, at the time that damps the last eigenfunction by exp(-this). A hard cutoff
# would make the kernels oscillate.
CUTOFF_DAMPING = 1.2
SIGNATURE_WEIGHT = 0.4  # of the signatures in that comparison, against kernels of unit norm
ORIENTATION_WEIGHT = 0.7  # of the unit bivectors in that comparison, up to `ORIENTATION_PAIR_COUNT` eigenpairs
ORIENTATION_PAIR_COUNT = 15  # beyond this, the weight falls as 1 / k: the map has its orientation, and needs precision
ORIENTATION_FUNCTION_COUNT = 6  # enough eigenfunctions that two have independent gradients almost everywhere
PARALLEL_GRADIENT_TOLERANCE = 0.05  # a bivector under this fraction of the squared gradients counts as zero
# An entry of C is damped by exp(-d² / this²), where d is the relative difference of its frequencies.
FREQUENCY_TOLERANCE = 0.25
GAP_FLOOR = 0.01  # added to d² in a penalty, so that entries which no descriptor determines become zero
LANDMARK_AREA = 0.1  # the weight of one landmark in a fit, as a fraction of the surface; all together get at most 1
RIDGE = 1e-4  # keeps a Gram matrix of unit scale invertible in float32, if its functions miss an eigenfunction
MIN_CELL_COUNT = 64  # fewer cells are wider than the kernels, so the nearest centre says little about a query
SCORE_BLOCK_ELEMENTS = 2**18  # fits the cache of a CPU core
TINY = torch.finfo(torch.float32).tiny  # keeps a division by a zero norm finite


@public_entry_point
def solve_functional_map(
    m: ShapeLike,
    other: ShapeLike,
    descriptors: ArrayLike,
    other_descriptors: ArrayLike,
    *,
    k: int = DEFAULT_MAP_SIZE,
    regularisation: float = 0.1,
) -> Tensor:
    """Return the functional map that carries `other_descriptors` to `descriptors` (Ovsjanikov et al., 2012).

    With Φ = `m.spectrum(k).vectors` and Ψ = `other.spectrum(k).vectors`, it carries the function Ψ b to Φ C b. If the
    columns of A and B are the descriptors' coefficients in Φ and Ψ, it minimises

        |C B - A|² + regularisation · |B|² / k · Σ_ij (d_ij² + 0.01) C_ij²,

    where d_ij is the difference of the frequencies sqrt(λ_i) and sqrt(μ_j) at unit area, relative to the highest. So
    the second term favours isometries. The result is differentiable in the descriptors and in the points.

    Args:
        m: a `Manifold`, a (points, faces) pair or [N, D] points.
        other: the shape that functions are carried from, in any of those forms.
        descriptors: [..., N, C] functions on `m`, such as signatures or the output of a network.
        other_descriptors: [..., N', C] the corresponding functions on `other`.
        k: the number of eigenpairs of each shape.
        regularisation: the positive weight of the second term. It does not depend on the scale of any argument.

    Returns:
        [..., k, k] the matrix C.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> m = Manifold(*shapes.creature(3, 2))
        >>> descriptors = m.heat_kernel(range(20), [0.5])[0].T
        >>> solve_functional_map(m, m, descriptors, descriptors, k=3).diagonal().round(decimals=2).tolist()
        [1.0, 1.0, 1.0]
    """
    m = as_manifold(m, "m")
    other = as_manifold(other, "other").to(m.device)
    k = check_count("k", k)
    check_positive("regularisation", regularisation)
    descriptors = convert_to_tensor("descriptors", descriptors)
    other_descriptors = convert_to_tensor("other_descriptors", other_descriptors)
    values, coefficients = _project_descriptors("descriptors", descriptors, m, k)
    other_values, other_coefficients = _project_descriptors("other_descriptors", other_descriptors, other, k)
    if coefficients.shape != other_coefficients.shape:
        raise ValueError(
            "descriptors and other_descriptors must differ only in their number of points, "
            f"got {list(descriptors.shape)} and {list(other_descriptors.shape)}"
        )
    gaps = compute_frequency_gaps(values, other_values)
    return solve_regularised_maps(coefficients, other_coefficients, gaps, regularisation).to(m.dtype)


def _project_descriptors(name: str, descriptors: Tensor, manifold: Manifold, k: int) -> tuple[Tensor, Tensor]:
    """Return in float64 [k] eigenvalues at unit area, and the coefficients [..., k, C] of the `descriptors`."""
    if descriptors.ndim < 2 or descriptors.shape[-2] != len(manifold) or descriptors.numel() == 0:
        raise ValueError(f"{name} must have shape [..., {len(manifold)}, C], got {list(descriptors.shape)}")
    mass = manifold.mass[:, None]
    descriptors = descriptors.to(mass).masked_fill(mass == 0, 0)
    check_finite(name, descriptors.movedim(-2, 0))
    values, vectors = manifold.spectrum(k)
    return values.double() * manifold.time_unit, (vectors.T @ (mass * descriptors)).double()


def compute_frequency_gaps(values: Tensor, other_values: Tensor) -> Tensor:
    """Return the [k, k] squared differences d² between the frequencies of two spectra, relative to the highest."""
    frequencies = (values + EIGENVALUE_SHIFT).sqrt()
    other_frequencies = (other_values + EIGENVALUE_SHIFT).sqrt()
    return (frequencies[:, None] - other_frequencies).square() / (frequencies[-1] * other_frequencies[-1])


def solve_regularised_maps(
    coefficients: Tensor, other_coefficients: Tensor, gaps: Tensor, regularisation: float
) -> Tensor:
    """Return the [..., k, k] minimisers C of the energy of `solve_functional_map`, with the [k, k] `gaps` as d².

    A and B are the [..., k, C] `coefficients` and `other_coefficients`. Each row of C solves its own linear system.
    """
    gram = other_coefficients @ other_coefficients.mT
    scale = gram.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    scale = torch.where(scale > 0, scale, 1)
    systems = (gram / scale)[..., None, :, :] + (regularisation * (gaps + GAP_FLOOR)).diag_embed()
    right_sides = coefficients @ other_coefficients.mT / scale
    return torch.linalg.solve_ex(systems, right_sides[..., None])[0][..., 0]


class Estimates(NamedTuple):
    """H maps after a step of ZoomOut.

    Attributes:
        maps: [H, k, k] functional maps.
        sample_count: the key of the sample sets that the step used.
        forward: [H, n] the target sample of each source sample.
        backward: [H, n'] the source sample of each target sample.
    """

    maps: Tensor
    sample_count: int
    forward: Tensor
    backward: Tensor


@dataclass(frozen=True, eq=False)
class ShapePair:
    """The bases of a source and a target, and the [L, 2] indices of the points that are known to correspond."""

    source: SpectralBasis
    target: SpectralBasis
    landmarks: Tensor

    @classmethod
    def from_manifolds(cls, source: Manifold, target: Manifold, landmarks: Tensor, pair_count: int) -> "ShapePair":
        """Return the pair with `pair_count` eigenpairs, or as many as both surfaces resolve."""
        source_basis = get_spectral_basis(source, pair_count)
        target_basis = get_spectral_basis(target, pair_count)
        pair_count = min(len(source_basis.values), len(target_basis.values))
        return cls(source_basis.truncate(pair_count), target_basis.truncate(pair_count), landmarks)

    @property
    def pair_count(self) -> int:
        """The number of eigenpairs in each basis."""
        return len(self.source.values)

    def get_landmark_vectors(self) -> tuple[Tensor, Tensor]:
        """Return the [L, k] eigenfunctions of the source and of the target at the landmarks."""
        sources, targets = self.landmarks.unbind(1)
        return gather_rows(self.source.vectors, sources), gather_rows(self.target.vectors, targets)

    def compute_gaps(self, k: int) -> Tensor:
        """Return `compute_frequency_gaps` of the first `k` eigenvalues."""
        return compute_frequency_gaps(self.source.values[:k], self.target.values[:k])

    def compute_damping(self, k: int) -> Tensor:
        """Return the [k] weights exp(-λ t) that turn the eigenfunctions at a point into its heat kernel."""
        values = self.source.values[:k] + self.target.values[:k]
        return (-CUTOFF_DAMPING * values / (values[-1] + EIGENVALUE_SHIFT)).exp()

    def filter_maps(self, maps: Tensor) -> Tensor:
        """Return [..., k, k] `maps` without the entries that link distant frequencies, which a near isometry lacks."""
        return maps * (-self.compute_gaps(maps.shape[-1]) / FREQUENCY_TOLERANCE**2).exp()

    def run_zoomout_step(self, maps: Tensor, sample_count: int, k: int) -> Estimates:
        """Convert [H, k', k'] `maps` to maps between samples, and fit [H, k, k] functional maps to those.

        This is a step of ZoomOut (Melzi et al., 2019) in both directions. The inverse of an orthogonal map is its
        transpose, so the mean of the two fits favours bijections.
        """
        source = self.source.sample_sets[sample_count]
        target = self.target.sample_sets[sample_count]
        maps = self.filter_maps(maps)
        damping = self.compute_damping(maps.shape[-1])
        forward = _match_samples(source, target, maps, damping, self.source.component_count)
        backward = _match_samples(target, source, maps.mT, damping, self.target.component_count)
        source_landmarks, target_landmarks = (vectors[:, :k] for vectors in self.get_landmark_vectors())
        forward_maps = _fit_maps(source, target, forward, source_landmarks, target_landmarks)
        backward_maps = _fit_maps(target, source, backward, target_landmarks, source_landmarks)
        return Estimates((forward_maps + backward_maps.mT) / 2, sample_count, forward, backward)

    def measure_orientation(self, functional_map: Tensor) -> float:
        """Return a number from -1, if `functional_map` reverses the orientation, to 1, if it preserves it.

        Samples are matched by their heat kernels alone, and the bivectors of the matches are compared.
        """
        source = self.source.sample_sets[SAMPLE_COUNTS[1]]
        target = self.target.sample_sets[SAMPLE_COUNTS[1]]
        damping = self.compute_damping(len(functional_map))
        coefficients = damping.diag()[None]
        target_coefficients = damping[:, None] * functional_map[None]
        kernels = _compute_kernels(source, coefficients)[:, 0]
        matches = find_row_maxima(kernels.T @ _compute_kernels(target, target_coefficients)[:, 0])
        bivectors = _compute_bivectors(source, coefficients[:, self.source.component_count :])
        target_bivectors = _compute_bivectors(target, target_coefficients[:, self.source.component_count :])
        return float((bivectors * target_bivectors[..., matches]).sum((0, 1)) @ source.mass)

    def convert_to_targets(self, functional_map: Tensor) -> Tensor:
        """Return the [N] target points whose heat kernels `functional_map` carries nearest to the source points'."""
        k = len(functional_map)
        damping = self.compute_damping(k)
        transform = self.filter_maps(functional_map).T * damping
        queries = self.source.vectors[:, :k] * damping
        keys = normalize(gather_rows(self.target.vectors, self.target.candidates)[:, :k] @ transform, dim=1)
        cell_count = max(MIN_CELL_COUNT, math.isqrt(len(keys)))  # which balances the two stages of the search
        centres = normalize(self.target.sample_sets[SAMPLE_COUNTS[-1]].vectors[:cell_count, :k] @ transform, dim=1)
        targets = gather_rows(self.target.candidates, _search_cells(queries, keys, centres))
        return targets.scatter_reduce(0, self.landmarks[:, 0], self.landmarks[:, 1], "amin", include_self=False)


# Features of samples are stored as [features, H, n]. Sums over the features then vectorise, and one matrix product
# serves all hypotheses.


def _match_samples(source: SampleSet, target: SampleSet, maps: Tensor, damping: Tensor, first_function: int) -> Tensor:
    """Return for [H, k, k] `maps` the [H, n] target samples that are nearest to the source samples.

    Samples are compared by their heat kernels in the source's basis, by their signatures, and by the bivectors of the
    source's eigenfunctions from `first_function` on.
    """
    k = len(damping)
    orientation_weight = ORIENTATION_WEIGHT * min(1, ORIENTATION_PAIR_COUNT / k)

    def compute_features(samples: SampleSet, coefficients: Tensor) -> Tensor:
        kernels = _compute_kernels(samples, coefficients)
        signatures = (SIGNATURE_WEIGHT * samples.signatures.T)[:, None].expand(-1, len(coefficients), -1)
        bivectors = _compute_bivectors(samples, coefficients[:, first_function:])
        return torch.cat([kernels, signatures, orientation_weight * bivectors])

    queries = compute_features(source, damping.diag()[None]).flatten(1)
    keys = compute_features(target, damping[:, None] * maps).flatten(1)
    # The nearest key maximises query · key - |key|² / 2, which one further coordinate turns into a product.
    queries = torch.nn.functional.pad(queries, (0, 0, 0, 1), value=-1 / 2).T
    keys = torch.cat([keys, keys.square().sum(0, keepdim=True)])
    blocks = iterate_blocks(len(queries), keys.shape[1], keys.device, SCORE_BLOCK_ELEMENTS)
    return torch.cat([find_row_maxima((queries[rows] @ keys).unflatten(1, (len(maps), -1))) for rows in blocks]).T


def _compute_kernels(samples: SampleSet, coefficients: Tensor) -> Tensor:
    """Return the values [k, H, n] of the functions with the [H, k, k] rows of `coefficients`, normalised over k."""
    hypothesis_count, k, _ = coefficients.shape
    values = coefficients.transpose(0, 1).flatten(0, 1) @ samples.vectors[:, :k].T
    values = values.view(k, hypothesis_count, -1)
    return values.mul_(values.square().sum(0).clamp(min=TINY).rsqrt())


def _compute_bivectors(samples: SampleSet, coefficients: Tensor) -> Tensor:
    """Return the normalised products ∇f_i × ∇f_j, i < j, as [pairs, H, n], for the first functions f_i of a list.

    The functions have the [H, functions, k] rows of `coefficients`. The products do not depend on the tangent frame,
    and change sign under reflection. So they distinguish a point from its mirror image, as the orientation operators of
    Ren, Poulenard, Wonka and Ovsjanikov (2018) do for whole functions.
    """
    coefficients = coefficients[:, :ORIENTATION_FUNCTION_COUNT].transpose(0, 1).contiguous()
    function_count, _, k = coefficients.shape
    along_x, along_y = (coefficients @ derivatives[:, :k].T for derivatives in samples.gradients.unbind(1))
    first, second = torch.triu_indices(function_count, function_count, 1, device=coefficients.device)
    bivectors = gather_rows(along_x, first) * gather_rows(along_y, second)
    bivectors -= gather_rows(along_y, first) * gather_rows(along_x, second)
    squared_gradients = (along_x.square() + along_y.square()).sum(0)
    scales = bivectors.square().sum(0).sqrt() + PARALLEL_GRADIENT_TOLERANCE * squared_gradients
    return bivectors.div_(scales.clamp(min=TINY))


def _fit_maps(
    source: SampleSet, target: SampleSet, matches: Tensor, source_landmarks: Tensor, target_landmarks: Tensor
) -> Tensor:
    """Return the [H, k, k] least-squares solutions of Φ C = Ψ ∘ T, for the [H, n] `matches` T and the landmarks.

    `source_landmarks` and `target_landmarks` are the [L, k] eigenfunctions at the landmarks.
    """
    landmark_count, k = source_landmarks.shape
    weighted_landmarks = source_landmarks.T * (LANDMARK_AREA / (1 + LANDMARK_AREA * landmark_count))
    gram = source.gram[:k, :k] + weighted_landmarks @ source_landmarks + RIDGE * make_identity(k, source.gram)
    products = (source.vectors[:, :k].T * source.mass) @ gather_rows(target.vectors[:, :k].contiguous(), matches)
    return torch.linalg.inv_ex(gram)[0] @ (products + weighted_landmarks @ target_landmarks)


def _find_two_maxima(scores: Tensor) -> Tensor:
    """Return the [N, 2] columns of the two largest `scores` of each row, and overwrite `scores`. `topk` is slower."""
    first = find_row_maxima(scores)[:, None]
    return torch.cat([first, find_row_maxima(scores.scatter_(1, first, -torch.inf))[:, None]], 1)


def _search_cells(queries: Tensor, keys: Tensor, centres: Tensor) -> Tensor:
    """Return the index of the nearest of the [N', k] `keys` for each of the [N, k] `queries`, by their cosines.

    The keys and the `centres` are unit vectors. The keys are grouped by their nearest centre, and a query searches
    the cells of its two nearest centres. The keys lie on a surface, so these almost always hold the nearest one.
    """
    key_blocks = iterate_blocks(len(keys), len(centres), keys.device)
    key_cells = torch.cat([find_row_maxima(keys[rows] @ centres.T) for rows in key_blocks])
    key_counts = key_cells.bincount(minlength=len(centres))
    occupied = find_nonzero(key_counts > 0)
    centres = gather_rows(centres, occupied)
    key_counts = gather_rows(key_counts, occupied)
    key_order = stable_argsort(key_cells)

    query_blocks = iterate_blocks(len(queries), len(centres), queries.device)
    probes = torch.cat([_find_two_maxima(queries[rows] @ centres.T) for rows in query_blocks])
    probe_order = stable_argsort(probes.flatten())
    cell_queries = (probe_order // probes.shape[1]).split(probes.flatten().bincount(minlength=len(centres)).tolist())

    maxima = []
    for cell_keys, query_indices in zip(gather_rows(keys, key_order).split(key_counts.tolist()), cell_queries):
        for rows in iterate_blocks(len(query_indices), len(cell_keys), queries.device):
            maxima.append((gather_rows(queries, query_indices[rows]) @ cell_keys.T).max(1))
    positions = stable_argsort(probe_order).view_as(probes)  # of each query's probes among the maxima
    similarities, ranks = (gather_rows(torch.cat(parts), positions) for parts in zip(*maxima))
    nearest = gather_rows(key_counts.cumsum(0) - key_counts, probes) + ranks
    return gather_rows(key_order, nearest.gather(1, similarities.argmax(1, keepdim=True))[:, 0])
