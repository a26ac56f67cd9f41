"""The normals of a surface in space: given ones are validated against the points, and missing ones are estimated.

On a smooth surface, the chord between two samples is perpendicular to the mean of their normals up to third order. The
chord's component along that mean, after flipping an opposed normal, is called its height here, and the height over the
length its slope. It is about zero on one sheet, however the normals are flipped, and not between two sheets.

A zero normal is unknown. Each row of a neighbour list starts with its own point, and is padded with it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.tensors import compute_dots, compute_squared_norms, find_nonzero, gather_rows, iterate_blocks, map_blocks
from ..segments import Segments
from .local_pca import compute_minor_axis

REGION_STEPS = 2  # a statistic of a region is averaged this many times over the neighbour lists
MIN_SLOPE = 0.01  # a smaller slope may be the surface's own third-order term
# Slopes are compared by their geometric means, which a few chords to another sheet hardly change.
MIN_SHEET_SLOPE_RATIO = 2  # the chords to opposed neighbours are this much steeper if they lead to another sheet
MAX_SHEET_SLOPE_RATIO = 3  # a single chord on a point's own sheet is rarely steeper than this many times the mean
MAX_SLOPE_RATIO = 1.3  # of given normals to PCA normals, which are fitted to the very chords
FLIPPED_MAJORITY = 2  # a normal is flipped if this many times as many neighbours on its sheet oppose it as agree
MIN_AGREEING_COSINE = 0.7  # an unused normal is reported if its cosine to the PCA normal is below this
PCA_WIDTH = 1.5  # in squared spacings: the weights of the first estimate are exp(-distance² / this)
REFINEMENT_WIDTH = 2.0  # the same for its refinement
REFINEMENT_STEPS = 5
OUTLIER_SLOPE = 0.4  # a chord of this slope has a quarter of the weight in the refinement
REFINEMENT_RIDGE = 0.1  # in the weight of one near neighbour: bounds a step where the chords are collinear


class ValidatedNormals(NamedTuple):
    """The given normals of n points, and which of their properties the points confirm."""

    normals: Tensor  # [n, 3] with single flipped ones corrected
    is_accurate: Tensor  # [n] whether the normal defines the tangent plane
    is_oriented: Tensor  # [n] whether its sign tells sheets apart
    faces_sheet: Tensor  # [n] whether its sign places a neighbour on another sheet
    is_contradicted: Tensor  # [n] whether it is flipped, or is far from the surface's normal


class _Chords(NamedTuple):
    """The chords from M points to their k - 1 neighbours. Both masks exclude padding and unknown normals."""

    log_slopes: Tensor  # [M, k - 1] log(|slope| / MIN_SLOPE), and about zero for smaller slopes
    is_aligned: Tensor  # [M, k - 1] whether the two normals point to the same side
    is_opposed: Tensor  # [M, k - 1]


def _compute_directions(points: Tensor, neighbour_lists: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unit chords [M, k - 1, 3] of `neighbour_lists` [M, k], and their lengths [M, k - 1]."""
    offsets = gather_rows(points, neighbour_lists[:, 1:]) - gather_rows(points, neighbour_lists[:, :1])
    lengths = compute_squared_norms(offsets).sqrt()
    return (offsets / lengths.clamp(min=1e-100)[:, :, None]), lengths


def _measure_chords(directions: Tensor, normals: Tensor, neighbour_lists: Tensor) -> _Chords:
    normal = gather_rows(normals, neighbour_lists[:, :1])
    others = gather_rows(normals, neighbour_lists[:, 1:])
    cosines = compute_dots(normal, others) * (neighbour_lists[:, 1:] != neighbour_lists[:, :1])
    slopes = (compute_dots(directions, normal) + cosines.sign() * compute_dots(directions, others)) / 2
    return _Chords((1 + (slopes / MIN_SLOPE).square()).log() / 2, cosines > 0, cosines < 0)


def _sum_chords(chords: _Chords) -> Tensor:
    """Return [M, 4] the count and the summed log slope of the aligned chords, and the same of the opposed ones."""
    masks = chords.is_aligned, chords.is_opposed
    return torch.stack([(mask * term).sum(1) for mask in masks for term in (1.0, chords.log_slopes)], 1)


def _has_second_sheet(sums: Tensor) -> Tensor:
    """Return a mask [M] of the `sums` [M, 4] from `_sum_chords` whose opposed chords lead to another sheet."""
    aligned_count, aligned_sum, opposed_count, opposed_sum = sums.T
    aligned_mean = aligned_sum / aligned_count.clamp(min=1e-30)
    return opposed_sum > (aligned_mean + math.log(MIN_SHEET_SLOPE_RATIO)) * opposed_count


def _average_over_regions(values: Tensor, neighbour_lists: Tensor) -> Tensor:
    """Return the mean of `values` [n, C] over a region of a few `neighbour_lists` [n, k] around each point."""
    width = values.shape[1] * neighbour_lists.shape[1]
    for _ in range(REGION_STEPS):
        values = map_blocks(lambda block, table=values: gather_rows(table, block).mean(1), neighbour_lists, width=width)
    return values


def validate_normals(
    points: Tensor, shapes: Segments, normals: Tensor, pca_normals: Tensor, neighbour_lists: Tensor
) -> ValidatedNormals:
    """Test the given `normals` [n, 3] on the chords of `neighbour_lists` [n, k], region by region.

    Their directions count if the chords are about as flat as with the `pca_normals` [n, 3]. Their signs count if the
    opposed neighbours lie on another sheet, in the region and in most of the shape. Where signs are random or flipped
    in patches, they do not.
    """
    input_normals = normals.detach()
    width = 12 * neighbour_lists.shape[1]

    def sum_block(block: Tensor) -> Tensor:
        directions = _compute_directions(points, block)[0]
        chords = _measure_chords(directions, input_normals, block)
        pca_sums = (_measure_chords(directions, pca_normals, block).log_slopes * chords.is_aligned).sum(1)
        return torch.cat([_sum_chords(chords), pca_sums[:, None]], 1)

    def find_flipped(block: Tensor, regional_sums: Tensor) -> Tensor:
        chords = _measure_chords(_compute_directions(points, block)[0], input_normals, block)
        typical = regional_sums[:, 1:2] / regional_sums[:, :1].clamp(min=1e-30)
        is_on_sheet = chords.log_slopes < typical + math.log(MAX_SHEET_SLOPE_RATIO)
        agreeing, opposed = ((is_on_sheet & mask).sum(1) for mask in (chords.is_aligned, chords.is_opposed))
        return opposed > FLIPPED_MAJORITY * (1 + agreeing)

    local_sums = map_blocks(sum_block, neighbour_lists, width=width)
    sums = _average_over_regions(local_sums, neighbour_lists)
    mixed = find_nonzero(local_sums[:, 2] > FLIPPED_MAJORITY)
    is_known = input_normals.any(1)
    is_flipped = torch.zeros_like(is_known)
    is_flipped[mixed] = map_blocks(find_flipped, neighbour_lists[mixed], sums[mixed], width=width)
    if is_flipped.any():
        normals = torch.where(is_flipped[:, None], -normals, normals)
        input_normals = normals.detach()
        changed = find_nonzero(gather_rows(is_flipped, neighbour_lists).any(1))
        local_sums[changed] = map_blocks(sum_block, neighbour_lists[changed], width=width)
        sums = _average_over_regions(local_sums, neighbour_lists)

    is_accurate = is_known & (sums[:, 1] < sums[:, 4] + math.log(MAX_SLOPE_RATIO) * sums[:, 0])
    is_askew = is_known & ~is_accurate & (compute_dots(input_normals, pca_normals).abs() < MIN_AGREEING_COSINE)
    has_opposed = local_sums[:, 2] > 0
    is_consistent = _has_second_sheet(sums[:, :4]) | (sums[:, 2] == 0)
    is_mostly_consistent = 2 * shapes.mean(has_opposed & is_consistent) >= shapes.mean(has_opposed)
    is_oriented = is_known & ~is_askew & is_consistent & shapes.broadcast(is_mostly_consistent)
    return ValidatedNormals(normals, is_accurate, is_oriented, is_oriented & has_opposed, is_flipped | is_askew)


def estimate_normals(points: Tensor, normals: Tensor, neighbour_lists: Tensor, spacing: Tensor) -> Tensor:
    """Return the `normals` [n, 3], with those of the rows of `neighbour_lists` [M, k] estimated anew.

    PCA of a whole list fails around a thin limb and between close sheets. So it is applied within about one `spacing`
    [n], and each normal then takes damped Gauss-Newton steps on the squared slopes of its chords, in which steep chords
    count little. The sign of a result is arbitrary.
    """
    rows = neighbour_lists[:, 0]
    normals = normals.clone()
    blocks = []
    for block in iterate_blocks(len(rows), 12 * neighbour_lists.shape[1], rows.device):
        directions, lengths = _compute_directions(points, neighbour_lists[block])
        lengths = lengths / gather_rows(spacing, rows[block])[:, None]
        weights = (-lengths.square() / PCA_WIDTH).clamp(min=-7).exp() * (lengths > 0)
        offsets = directions * lengths[:, :, None]
        first_moment = weights[:, None] @ offsets
        total_weight = 1 + weights.sum(1)[:, None, None]
        covariance = (offsets * weights[:, :, None]).mT @ offsets - first_moment.mT @ first_moment / total_weight
        normals[rows[block]] = compute_minor_axis(covariance)
        blocks.append((neighbour_lists[block], directions, (-lengths.square() / REFINEMENT_WIDTH).clamp(min=-30).exp()))
    for _ in range(REFINEMENT_STEPS if blocks else 0):
        normals[rows] = torch.cat([_refine_normals(normals, *block) for block in blocks])
    return normals


def _refine_normals(normals: Tensor, neighbour_lists: Tensor, directions: Tensor, weights: Tensor) -> Tensor:
    """Return the normals [M, 3] after half a Gauss-Newton step; the neighbours take the other half."""
    normal = gather_rows(normals, neighbour_lists[:, :1])
    others = gather_rows(normals, neighbour_lists[:, 1:])
    tail_sines = compute_dots(directions, normal)
    other_sines = compute_dots(directions, others)
    cosines = compute_dots(normal, others)
    # On one sheet, a normal reflected in the bisector of a chord is the normal at the chord's other end.
    signs = (cosines - 2 * tail_sines * other_sines).sign()
    slopes = (tail_sines + signs * other_sines) / 2
    weights = weights * ((1 + signs * cosines) / 2 / (1 + (slopes / OUTLIER_SLOPE).square())).square()
    tangential = directions - normal * tail_sines[:, :, None]
    weighted = (tangential * weights[:, :, None]).mT
    gram = weighted @ tangential
    gram.diagonal(dim1=1, dim2=2).add_(REFINEMENT_RIDGE)
    step = torch.linalg.solve_ex(gram, weighted @ slopes[:, :, None])[0]
    return torch.nn.functional.normalize(normal[:, 0] - step[:, :, 0], dim=1)
