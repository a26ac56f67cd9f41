"""What a dense map needs of one surface: its eigenfunctions at unit area, and nested sets of samples of them.

A basis is built once for each shape and cached on it. Maps are refined on the samples, so that their cost does not grow
with the number of points. Axes: N points, n samples, k eigenpairs, E energies.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .._geometry.cloud.dimension import SPATIAL_DIM
from .._geometry.search.neighbours import NeighbourSearch
from .._util.tensors import (
    enumerate_rows,
    find_first_members,
    find_nonzero,
    gather_rows,
    is_host_device,
    iterate_blocks,
    scatter_min,
    scatter_sum,
)
from ..manifold import Manifold

PAIR_COUNT = 100  # the error of a map falls slowly beyond this many eigenpairs, and their cost grows faster
RESOLVED_PAIR_FRACTION = 1 / 3  # a mesh is refined for this part of the eigenpairs; the rest need not be accurate
MIN_POINTS_PER_PAIR = 6  # a cloud with fewer points for each eigenpair does not resolve the last ones
MIN_PAIR_COUNT = 10  # taken even from a cloud that is too small to resolve them
# The first eigenvalue of a sphere of unit area. Added to an eigenvalue, it keeps weights finite where that is zero.
EIGENVALUE_SHIFT = 8 * math.pi
BIHARMONIC_SHIFT = 5.0  # about the first eigenvalue of a shape with limbs; a larger shift would shorten the limbs
SAMPLE_COUNTS = 128, 256, 512, 1024  # the sizes of the nested sample sets
MIN_SAMPLE_DISTANCE_RATIO = 0.7  # a round of sampling takes points at least this fraction as far as the farthest one
NEIGHBOUR_COUNT = 24  # of each sample: about three rings
SIGNATURE_ENERGY_COUNT = 12  # bands of the wave kernel signature, which are about half an octave apart
MIN_SIGNATURE_DEVIATION = 0.05  # a band whose logarithm varies less, as on a sphere, holds only discretisation error


@dataclass(frozen=True, eq=False)
class SampleSet:
    """n samples that cover a surface of unit area, in the order of farthest point sampling.

    Attributes:
        vectors: [n, k] the eigenfunctions.
        gradients: [n, 2, k] their derivatives along the axes of an oriented tangent frame.
        signatures: [n, E] the standardised logarithm of the wave kernel signature, of mean squared norm 1.
        points: [n, 3] positions.
        normals: [n, 3] unit normals.
        mass: [n] the area of each sample's Voronoi cell.
        embedding: [n, k] the coordinates in which the samples are evenly spaced.
        gram: [k, k] Φᵀ diag(mass) Φ for the `vectors` Φ, which is near the identity for eigenpairs that n resolves.
    """

    vectors: Tensor
    gradients: Tensor
    signatures: Tensor
    points: Tensor
    normals: Tensor
    mass: Tensor
    embedding: Tensor
    gram: Tensor

    @cached_property
    def neighbours(self) -> Tensor:
        """[n, `NEIGHBOUR_COUNT`] the nearest samples along the surface, starting with the sample itself."""
        distances = torch.cdist(self.embedding, self.embedding)
        return distances.topk(min(NEIGHBOUR_COUNT, len(distances)), largest=False).indices


@dataclass(frozen=True, eq=False)
class SpectralBasis:
    """The first k eigenpairs of a surface that is scaled to unit area, in float32.

    Attributes:
        values: [k] ascending eigenvalues.
        vectors: [N, k] the eigenfunctions at the given points. A point without them has those of the nearest point.
        candidates: the indices of the points that may be targets of a map: those with mass in a matched component.
        sample_sets: a `SampleSet` for each of `SAMPLE_COUNTS`. On a small shape it has fewer samples.
        component_count: the number of matched components. The first so many eigenfunctions are their ground states.
        encloses_volume: whether the surface tells its inside from its outside, which a flat sheet does not.
    """

    values: Tensor
    vectors: Tensor
    candidates: Tensor
    sample_sets: dict[int, SampleSet]
    component_count: int
    encloses_volume: bool

    def truncate(self, k: int) -> "SpectralBasis":
        """Return the basis with at most `k` eigenpairs. Signatures compare only if they come from equally many."""
        if k >= len(self.values):
            return self
        finest = self.sample_sets[SAMPLE_COUNTS[-1]]
        signatures = _compute_signatures(self.values[:k], finest.vectors[:, :k], finest.mass)
        sample_sets = {
            count: replace(samples, vectors=samples.vectors[:, :k], signatures=signatures[:count])
            for count, samples in self.sample_sets.items()
        }
        return replace(self, values=self.values[:k], vectors=self.vectors[:, :k], sample_sets=sample_sets)

    def reverse_orientation(self, *, flip_normals: bool) -> "SpectralBasis":
        """Return the basis of the mirror image, or with `flip_normals` that of the other side of the surface."""
        sample_sets = {
            count: replace(
                samples,
                gradients=samples.gradients.flip(1),
                normals=-samples.normals if flip_normals else samples.normals,
            )
            for count, samples in self.sample_sets.items()
        }
        return replace(self, sample_sets=sample_sets)


def is_surface(manifold: Manifold) -> bool:
    """Return whether `manifold` is a mesh or a cloud of dimension 2 in the plane or in space."""
    inputs = manifold._inputs.snapshot
    if inputs.matrix is not None or inputs.points.shape[1] > SPATIAL_DIM:
        return False
    return manifold.dim == 2 and not manifold._inputs.discretisation.is_data


def get_spectral_basis(manifold: Manifold, pair_count: int = PAIR_COUNT) -> SpectralBasis:
    """Return the cached basis of a surface, with `pair_count` eigenpairs or as many as its points resolve."""
    with torch.no_grad():
        root = manifold._inputs.discretisation
        return root.get_cached((SpectralBasis, pair_count), lambda: _build_spectral_basis(manifold, pair_count))


def compute_biharmonic_embedding(basis: SpectralBasis, vectors: Tensor) -> Tensor:
    """Return [..., k] coordinates of points with the eigenfunctions `vectors`, for the biharmonic distance.

    That distance (Lipman, Rustamov and Funkhouser, 2010) grows with the geodesic one, and is finite between components.
    """
    return vectors / (basis.values + BIHARMONIC_SHIFT)


def find_row_maxima(scores: Tensor) -> Tensor:
    """Return `scores.argmax(-1)`. On a CPU, NumPy's vectorised search is eight times as fast."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if is_host_device(scores.device) else scores.argmax(-1)


def _build_spectral_basis(manifold: Manifold, pair_count: int) -> SpectralBasis:
    matched = _remove_small_components(manifold)
    surface = matched.refined(math.ceil(RESOLVED_PAIR_FRACTION * pair_count))
    pair_count = min(pair_count, surface.rank, max(MIN_PAIR_COUNT, surface.rank // MIN_POINTS_PER_PAIR))
    values, vectors = surface.spectrum(pair_count)
    area = surface.mass.double().sum()
    length = area.sqrt()
    values = (values * area).float()
    vectors = (vectors * length).float().contiguous()
    mass = (surface.mass / area).float()

    # Eigenfunctions vanish on an absorbing boundary, and have no meaning at a point without mass.
    is_embedded = (mass > 0) & (vectors != 0).any(1)
    embedded = find_nonzero(is_embedded)
    points = torch.cat(
        [manifold._inputs.snapshot.points.double(), surface._inputs.snapshot.points[len(manifold) :].double()]
    )
    points = _pad_to_space((points - gather_rows(points, embedded).mean(0)) / length).nan_to_num(0, 0, 0)
    input_vectors = gather_rows(vectors, _find_proxies(points, is_embedded)[: len(manifold)])
    candidates = find_nonzero(mass[: len(manifold)] > 0)

    points = points.float()
    normals = torch.linalg.cross(*_pad_to_space(surface.tangent_frames.float()).unbind(1))
    _, components = surface.components.unique(return_inverse=True)
    component_count = int(components.max()) + 1
    signs, encloses_volume = _orient_outward(points, normals, mass, components, component_count)

    embedding = gather_rows(vectors, embedded) * (values + EIGENVALUE_SHIFT).rsqrt()
    order, cell_masses = _sample_farthest_points(embedding, gather_rows(mass, embedded), surface.rank)
    samples = gather_rows(embedded, order)
    sample_vectors = gather_rows(vectors, samples)
    sample_signs = gather_rows(signs, samples)[:, None]
    matrices = [(matrix.index_select(0, samples) * length).float() for matrix in surface.gradient_matrices]
    gradients = torch.stack([matrices[0] @ vectors, sample_signs * (matrices[1] @ vectors)], 1)
    signatures = _compute_signatures(values, sample_vectors, cell_masses[-1])
    sample_points = gather_rows(points, samples)
    sample_normals = gather_rows(normals, samples) * sample_signs
    sample_embedding = gather_rows(embedding, order)

    sample_sets = {}
    for count, cell_mass in zip(SAMPLE_COUNTS, cell_masses):
        sample_sets[count] = SampleSet(
            vectors=sample_vectors[:count],
            gradients=gradients[:count],
            signatures=signatures[:count],
            points=sample_points[:count],
            normals=sample_normals[:count],
            mass=cell_mass,
            embedding=sample_embedding[:count],
            gram=sample_vectors[:count].T * cell_mass @ sample_vectors[:count],
        )
    return SpectralBasis(values, input_vectors, candidates, sample_sets, component_count, encloses_volume)


def _pad_to_space(vectors: Tensor) -> Tensor:
    """Return [..., D] `vectors` of the plane or of space as [..., 3]."""
    return torch.nn.functional.pad(vectors, (0, SPATIAL_DIM - vectors.shape[-1]))


def _remove_small_components(manifold: Manifold) -> Manifold:
    """Return `manifold` with the points of its smallest components marked as missing, or itself if there are none.

    By Weyl's law, a component under 1 / `PAIR_COUNT` of the largest has no eigenfunction in the basis but its constant.
    Those constants would displace the eigenfunctions of the other components.
    """
    areas = scatter_sum(manifold.components, manifold.mass, len(manifold))
    is_small = gather_rows(areas, manifold.components) * PAIR_COUNT < areas.max()
    if not is_small.any():
        return manifold
    inputs = manifold._inputs.snapshot
    return Manifold(
        inputs.points.to(manifold.dtype).masked_fill(is_small[:, None], torch.nan),
        inputs.faces,
        normals=inputs.normals,
        dim=2,
        boundary=inputs.boundary,
        potential=inputs.potential,
        settings=inputs.settings,
        repair=inputs.repair,
    )


def _find_proxies(points: Tensor, is_embedded: Tensor) -> Tensor:
    """Return the [N] index of the nearest of the [N, 3] `points` in the mask `is_embedded`, for each of the points."""
    proxies = enumerate_rows(points)
    others = find_nonzero(~is_embedded)
    if len(others):
        embedded = find_nonzero(is_embedded)
        _, nearest = NeighbourSearch(gather_rows(points, embedded))(gather_rows(points, others), 1)
        proxies[others] = gather_rows(embedded, nearest[:, 0])
    return proxies


def _orient_outward(
    points: Tensor, normals: Tensor, mass: Tensor, components: Tensor, component_count: int
) -> tuple[Tensor, bool]:
    """Return [N] signs that turn the [N, 3] `normals` outward, and whether the largest component encloses a volume.

    The flux ∫ n · (x - c) is three times the signed volume of a closed surface. On an open one it changes with the
    origin c, by the vector area ∫ n. A component encloses a volume if no origin within its mean radius changes the
    sign of the flux. Any other component keeps its orientation.
    """

    def integrate(values: Tensor) -> Tensor:
        return scatter_sum(components, values * mass[:, None], component_count)

    areas = integrate(torch.ones_like(mass)[:, None])
    offsets = points - gather_rows(integrate(points) / areas, components)
    radii = integrate(offsets.norm(dim=1, keepdim=True)) / areas
    fluxes = integrate((normals * offsets).sum(1, keepdim=True))
    flux_variations = radii * integrate(normals).norm(dim=1, keepdim=True)
    encloses_volume = fluxes.abs() > flux_variations
    signs = torch.where(encloses_volume & (fluxes < 0), -1.0, 1.0).to(mass)[:, 0]
    return gather_rows(signs, components), bool(encloses_volume[areas.argmax()])


def _sample_farthest_points(embedding: Tensor, mass: Tensor, distinct_count: int) -> tuple[Tensor, list[Tensor]]:
    """Return the indices of samples of the [N, k] `embedding`, and their cell masses for each of `SAMPLE_COUNTS`.

    This is farthest point sampling in rounds. The farthest point of each Voronoi cell is a candidate, and a round takes
    all candidates that are nearly as far as the farthest one, and no nearer to a farther candidate than to a sample.
    """
    squared_norms = embedding.square().sum(1)
    squared_distances = torch.full_like(mass, torch.inf)
    cells = torch.zeros_like(mass, dtype=torch.long)
    samples = cells[:0]
    cell_masses = []
    for count in SAMPLE_COUNTS:
        count = min(count, distinct_count)
        while len(samples) < count:
            if len(samples):
                added = _select_distant_points(embedding, squared_distances, cells, len(samples))
                added = added[: count - len(samples)]
            else:
                added = squared_norms.argmax()[None]
            added_embedding = gather_rows(embedding, added)
            added_norms = gather_rows(squared_norms, added)
            for rows in iterate_blocks(len(embedding), len(added), embedding.device):
                scores = torch.addmm(-added_norms, embedding[rows], added_embedding.T, alpha=2)
                nearest = find_row_maxima(scores)
                new_distances = (squared_norms[rows] - scores.gather(1, nearest[:, None])[:, 0]).clamp(min=0)
                cells[rows] = torch.where(new_distances < squared_distances[rows], len(samples) + nearest, cells[rows])
                squared_distances[rows] = torch.minimum(squared_distances[rows], new_distances)
            samples = torch.cat([samples, added])
        cell_masses.append(scatter_sum(cells, mass, count))
    return samples, cell_masses


def _select_distant_points(embedding: Tensor, squared_distances: Tensor, cells: Tensor, cell_count: int) -> Tensor:
    """Return the points that one round of sampling adds, the farthest first. There is at least one."""
    squared_radii = -scatter_min(cells, -squared_distances, squared_distances.new_full((cell_count,), torch.inf))
    is_distant = squared_distances >= MIN_SAMPLE_DISTANCE_RATIO**2 * squared_radii.max()
    candidates = find_nonzero(is_distant & (squared_distances == gather_rows(squared_radii, cells)))
    first_members = find_first_members(gather_rows(cells, candidates), cell_count)  # ties within a cell count once
    candidates = gather_rows(candidates, first_members[first_members < len(candidates)])
    squared_radii, order = gather_rows(squared_distances, candidates).sort(descending=True, stable=True)
    candidates = gather_rows(candidates, order)
    positions = gather_rows(embedding, candidates)
    is_covered = (torch.cdist(positions, positions).square() < squared_radii[:, None]).tril(-1).any(1)
    return candidates[~is_covered]


def _compute_signatures(values: Tensor, vectors: Tensor, mass: Tensor) -> Tensor:
    """Return the standardised logarithm [n, E] of the wave kernel signature of the eigenfunctions `vectors` [n, k].

    Unlike those of `wave_kernel_signature`, the energies are the same for every shape, so that two shapes compare.
    They span the first `PAIR_COUNT` eigenvalues of Weyl's law λ_i = 4πi, with a margin of one band at each end.
    """
    first, last = math.log(EIGENVALUE_SHIFT), math.log(4 * math.pi * PAIR_COUNT)
    width = (last - first) / (SIGNATURE_ENERGY_COUNT + 1)
    energies = first + width * torch.arange(1, SIGNATURE_ENERGY_COUNT + 1, device=values.device)
    log_values = values.clamp(min=1).log()  # which leaves a zero eigenvalue far below the first band
    band_weights = (-((log_values[:, None] - energies) / width).square() / 2).softmax(0)
    signatures = (vectors.square() @ band_weights).clamp(min=torch.finfo(vectors.dtype).eps).log()
    signatures = signatures - mass @ signatures
    variances = (mass @ signatures.square()).clamp(min=MIN_SIGNATURE_DEVIATION**2)
    return signatures * (SIGNATURE_ENERGY_COUNT * variances).rsqrt()
