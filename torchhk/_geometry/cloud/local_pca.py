"""Batched principal component analysis of many small neighbourhoods."""

import math

import torch
from torch import Tensor

from ..._linalg.dense_eigh import eigh
from ..._util.tensors import draw_fixed_random, make_identity

SHIFT_MARGIN = 1e-5  # relative to the smallest variance, so that the adjugate stays far above its rounding error
ADJUGATE_SQUARINGS = 3  # raise the adjugate to the eighth power, which separates variances that differ by 0.02%
OVERSAMPLING = 8  # extra directions in a subspace iteration, so that the requested ones converge sooner
SUBSPACE_ITERATIONS = 4  # each shrinks an unwanted direction by the ratio of the variances
MIN_EIGENVALUE_GAP = 1e-9  # relative to the largest variance; the gradient of the axes divides by the gap
MAX_BATCHED_EIGH_SIZE = 32  # on CUDA, torch 2.11 decomposes larger matrices one at a time


def compute_principal_frames(
    offsets: Tensor, root_weights: Tensor, dim: int, codim: int, normals: Tensor | None
) -> Tensor:
    """Return the leading principal axes [M, dim + codim, D] of `offsets` [M, D, k].

    Each offset is weighted by the square of `root_weights` [M, k]. For a surface in three dimensions, non-zero
    `normals` [M, 3] replace the estimated normal.
    """
    weights = root_weights.square()[:, :, None]
    mean = offsets @ weights / weights.sum(1, keepdim=True)
    centred = (offsets - mean) * root_weights[:, None]
    if (dim, codim, offsets.shape[1]) != (2, 1, 3):
        axes = _compute_differentiable_axes(centred, dim, codim)
        # Rotate the tangent axes to a basis that, unlike that of PCA, varies smoothly with the tangent space.
        reference = draw_fixed_random(offsets.shape[1], dim, device=axes.device, normal=True)
        rotation = orthonormalise_rows((axes[:, :dim] @ reference).mT)
        return torch.cat([rotation @ axes[:, :dim], axes[:, dim:]], 1)
    normal = compute_minor_axis(centred @ centred.mT)
    if normals is not None:
        normal = torch.where(normals.any(1, keepdim=True), normals, normal)
    return complete_frames(normal)


def complete_frames(normal: Tensor) -> Tensor:
    """Return right-handed orthonormal frames [M, 3, 3] whose last axis is the unit `normal` [M, 3]."""
    auxiliary_axis = make_identity(3, normal)[normal.abs().argmin(1)]
    first = torch.nn.functional.normalize(torch.linalg.cross(normal, auxiliary_axis), dim=1)
    return torch.stack([first, torch.linalg.cross(normal, first), normal], 1)


def orthonormalise_rows(rows: Tensor) -> Tensor:
    """Apply Gram-Schmidt to `rows` [M, r, D]. On CUDA, `linalg.qr` would process the M matrices one at a time."""
    perturbations = draw_fixed_random(*rows.shape[1:], device=rows.device, normal=True)
    basis = rows[:, :0]
    for row, perturbation in zip(rows.split(1, 1), perturbations):
        # A tiny perturbation completes the basis if the rows are linearly dependent.
        row = row + perturbation * (1e-13 * rows[:, :1].detach().norm(dim=2, keepdim=True) + 1e-100)
        for _ in range(2 if basis.shape[1] else 0):
            row = row - (row @ basis.mT) @ basis
        basis = torch.cat([basis, row / row.norm(dim=2, keepdim=True)], 1)
    return basis


def compute_minor_axis(covariance: Tensor) -> Tensor:
    """Return the unit eigenvector [M, 3] of the smallest eigenvalue λ of each `covariance` C [M, 3, 3].

    It is the dominant direction of the adjugate of C - σ I, for a shift σ just below λ. Squaring the adjugate removes
    the other directions and their gradients. A symmetric matrix is held as [[a, b, c], [b, d, e], [c, e, f]].
    """
    entries = covariance.permute(1, 2, 0).contiguous()
    (a, b, c), (_, d, e), (_, _, f) = entries / (entries[0, 0] + entries[1, 1] + entries[2, 2]).clamp(min=1e-200)
    with torch.no_grad():  # the trigonometric solution of the characteristic cubic (Smith, 1961)
        x, y, z = a - 1 / 3, d - 1 / 3, f - 1 / 3
        spread = ((x * x + y * y + z * z) / 6 + (b * b + c * c + e * e) / 3).clamp(min=1e-30).sqrt()
        determinant = x * (y * z - e * e) - b * (b * z - 2 * c * e) - c * c * y
        angle = (determinant / (2 * spread**3)).clamp(-1, 1).acos() / 3
        shift = (1 - SHIFT_MARGIN) * (1 / 3 + 2 * spread * (angle + 2 * math.pi / 3).cos()).clamp(min=0) - 1e-9
    a, d, f = a - shift, d - shift, f - shift
    a, b, c, d, e, f = (d * f - e * e, c * e - b * f, b * e - c * d, a * f - c * c, b * c - a * e, a * d - b * b)
    for _ in range(ADJUGATE_SQUARINGS):  # The entries start above 1e-18, so they do not underflow.
        bb, cc, ee = b * b, c * c, e * e
        diagonal = a * a + bb + cc, bb + d * d + ee, cc + ee + f * f
        b, c, e = b * (a + d) + c * e, c * (a + f) + b * e, e * (d + f) + b * c
        a, d, f = diagonal
    columns = torch.stack([a, b, c, b, d, e, c, e, f]).view(3, 3, -1)
    axis = torch.where((a >= d) & (a >= f), columns[0], torch.where(d >= f, columns[1], columns[2])) / (a + d + f)
    return (axis * axis.square().sum(0).rsqrt()).T.contiguous()


def compute_smaller_gram(centred: Tensor) -> Tensor:
    """Return the smaller of the two Gram matrices of `centred` [M, D, k], which have the same non-zero eigenvalues."""
    return centred.mT @ centred if centred.shape[1] > centred.shape[2] else centred @ centred.mT


def compute_principal_components(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest sums of squares [M, count] of `centred` [M, D, k], and their axes [M, count, D]."""
    gram = compute_smaller_gram(centred)
    basis = None
    subspace_size = count + OVERSAMPLING
    if gram.shape[1] > max(MAX_BATCHED_EIGH_SIZE, subspace_size):  # first reduce the matrix by subspace iteration
        basis = draw_fixed_random(subspace_size, gram.shape[1], device=gram.device, normal=True)
        for _ in range(SUBSPACE_ITERATIONS):
            basis = orthonormalise_rows(basis @ gram)
        gram = basis @ gram @ basis.mT
    variances, axes = eigh(gram)
    variances = variances.flip(1)[:, :count]
    axes = axes.flip(2)[:, :, :count].mT
    axes = axes if basis is None else axes @ basis
    return variances, orthonormalise_rows(axes @ centred.mT) if centred.shape[1] > centred.shape[2] else axes


def _compute_differentiable_axes(centred: Tensor, dim: int, codim: int) -> Tensor:
    """Return principal axes [M, dim + codim, D] with the gradient of the tangent space alone.

    That gradient stays finite where variances repeat. With C = centred · centredᵀ, the tangent axis i rotates towards
    the normal axis j by v_jᵀ δC v_i / (λ_i - λ_j). Outside the frame, λ_j is taken as zero.
    """
    variances, axes = compute_principal_components(centred.detach(), dim + codim)
    if not centred.requires_grad:
        return axes
    tangent = axes[:, :dim]
    normal = axes[:, dim:]
    perturbation = tangent @ centred @ centred.mT
    perturbation = perturbation - perturbation.detach()
    min_gap = MIN_EIGENVALUE_GAP * variances[:, :1, None]
    gaps = (variances[:, :dim, None] - variances[:, None, dim:]).clamp(min=min_gap)
    tilt = perturbation @ normal.mT / gaps
    out_of_frame = (perturbation - perturbation @ axes.mT @ axes) / variances[:, :dim, None].clamp(min=min_gap)
    return torch.cat([tangent + tilt @ normal + out_of_frame, normal - tilt.mT @ tangent], 1)
