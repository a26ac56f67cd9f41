"""An independent reference solver: linear finite elements, on potpourri3d and SciPy.

It is the baseline of Aumentado-Armstrong and Siddiqi ("the paper"). It shares no computation with the rest of the
package, repairs nothing, runs on the CPU, and returns float64. L is the stiffness matrix and M the lumped mass matrix.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import scipy
import torch
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix
    from scipy.sparse.linalg import SuperLU

    from ._util.checks import ArrayLike

_CONTOUR_NODE_COUNT = 20  # the error of the quadrature falls as 2.85^-count, to about 1e-9


def _to_array(value: ArrayLike, dtype: type = np.float64) -> np.ndarray:
    return np.ascontiguousarray(value.detach().cpu() if isinstance(value, Tensor) else value, dtype)


def _import_potpourri3d() -> ModuleType:
    try:
        import potpourri3d
    except ImportError as error:
        raise ImportError(
            f"torchhk.reference needs potpourri3d ({error}). It has no wheel for Python 3.15, so torchhk does not "
            "install it there: use Python 3.14, or compile it with `pip install potpourri3d`"
        ) from error
    return potpourri3d


def _factorise_shifted(matrix: sparray | spmatrix, diagonal: np.ndarray) -> SuperLU:
    """Return the LU factorisation of the symmetric `matrix + diag(diagonal)`, with diagonal pivots."""
    shifted = (matrix + scipy.sparse.diags_array(diagonal)).tocsc()
    return scipy.sparse.linalg.splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})


def operators(points: ArrayLike, faces: ArrayLike) -> tuple[spmatrix, np.ndarray]:
    """Assemble the cotangent stiffness matrix and the lumped mass of a mesh.

    An edge with the opposite angles α and β has L_ij = -(cot α + cot β) / 2, and each row of L sums to zero. The mass
    of a vertex is a third of the area of its faces.

    Args:
        points: [N, 3] vertices.
        faces: [F, 3] vertex indices.

    Returns:
        The [N, N] SciPy stiffness matrix, and the [N] mass as a NumPy array.

    Example:
        >>> from torchhk import shapes
        >>> stiffness, mass = operators(*shapes.square(5))
        >>> stiffness.shape, round(float(mass.sum()), 9)
        ((25, 25), 1.0)
    """
    potpourri3d = _import_potpourri3d()
    points = _to_array(points)
    faces = _to_array(faces, np.int64)
    stiffness = potpourri3d.cotan_laplacian(points, faces)
    mass = potpourri3d.vertex_areas(points, faces)
    if not (np.isfinite(stiffness.data).all() and (mass > 0).all()):
        raise ValueError(
            "faces include a zero-area face or leave a vertex unreferenced, so the finite elements are undefined: "
            "remove those, or use Manifold, which repairs the mesh"
        )
    return stiffness, mass


def spectrum(points: ArrayLike, faces: ArrayLike, k: int = 300) -> tuple[Tensor, Tensor]:
    """Compute the smallest eigenpairs of L φ = λ M φ, by `eigsh` in shift-invert mode.

    Args:
        points: [N, 3] vertices.
        faces: [F, 3] vertex indices.
        k: Number of eigenpairs. At most N - 1 are computed.

    Returns:
        [k] ascending eigenvalues, and [N, k] mass-orthonormal eigenvectors.

    Example:
        >>> from torchhk import shapes
        >>> values, vectors = spectrum(*shapes.icosphere(2), k=9)
        >>> round(float(values[1]), 1)
        2.0
    """
    stiffness, mass = operators(points, faces)
    shift = -1e-2 / mass.sum()  # just below the zero eigenvalue, at any scale of the mesh
    values, vectors = scipy.sparse.linalg.eigsh(
        stiffness, min(k, len(mass) - 1), scipy.sparse.diags_array(mass), sigma=shift
    )
    order = values.argsort()
    return torch.as_tensor(values[order]), torch.as_tensor(vectors[:, order])


def heat_kernel(
    points: ArrayLike, faces: ArrayLike, sources: ArrayLike, times: ArrayLike, k: int | None = None
) -> Tensor:
    """Compute rows of the heat kernel K_t(x, y) = Σ_i exp(-λ_i t) φ_i(x) φ_i(y) of a mesh.

    Args:
        points: [N, 3] vertices.
        faces: [F, 3] vertex indices.
        sources: [S] vertex indices.
        times: [T] positive times.
        k: Number of eigenpairs in the sum, as in the paper's eq. 1. None computes the untruncated kernel by `rows`.

    Returns:
        [T, S, N] kernel.

    Example:
        >>> from torchhk import shapes
        >>> heat_kernel(*shapes.icosphere(1), [0], [0.1, 1.0]).shape
        torch.Size([2, 1, 42])
    """
    if k is None:
        return rows(*operators(points, faces), sources, times)
    values, vectors = spectrum(points, faces, k)
    decay = torch.exp(-torch.as_tensor(_to_array(times))[:, None, None] * values)
    return decay * vectors[_to_array(sources, np.int64)] @ vectors.T


def hks(points: ArrayLike, faces: ArrayLike, times: ArrayLike, k: int = 300) -> Tensor:
    """Compute the truncated heat kernel signature Σ_i exp(-λ_i t) φ_i(x)², which is too low at short times.

    Args:
        points: [N, 3] vertices.
        faces: [F, 3] vertex indices.
        times: [T] positive times.
        k: Number of eigenpairs in the sum.

    Returns:
        [N, T] signature.

    Example:
        >>> from torchhk import shapes
        >>> hks(*shapes.icosphere(1), [0.5, 1.0], k=9).shape
        torch.Size([42, 2])
    """
    values, vectors = spectrum(points, faces, k)
    return vectors.square() @ torch.exp(-values[:, None] * torch.as_tensor(_to_array(times)))


def rows(stiffness: sparray | spmatrix, mass: ArrayLike, sources: ArrayLike, times: ArrayLike) -> Tensor:
    """Compute untruncated rows of the kernel exp(-t M⁻¹ L) M⁻¹ of any operator, to about 1e-9.

    The trapezoid rule evaluates ∮ e^z (z M + t L)⁻¹ dz / 2πi on Weideman and Trefethen's parabolic contour.

    Args:
        stiffness: [N, N] symmetric SciPy sparse matrix L.
        mass: [N] diagonal of M.
        sources: [S] row indices.
        times: [T] positive times.

    Returns:
        [T, S, N] kernel.

    Example:
        >>> import scipy.sparse
        >>> stiffness = scipy.sparse.csr_array([[1.0, -1.0], [-1.0, 1.0]])
        >>> [round(value, 4) for value in rows(stiffness, [1, 1], [0], [0.5])[0, 0].tolist()]
        [0.6839, 0.3161]
    """
    mass = _to_array(mass)
    sources = _to_array(sources, np.int64)
    times = _to_array(times)
    unit_vectors = np.zeros((len(mass), len(sources)), complex)
    unit_vectors[sources, np.arange(len(sources))] = 1

    # The nodes z(θ) form conjugate pairs, so the sum is twice the real part of that over the upper half-plane.
    angles = np.pi * (2 * np.arange(_CONTOUR_NODE_COUNT // 2) + 1) / _CONTOUR_NODE_COUNT
    nodes = _CONTOUR_NODE_COUNT * (0.1309 - 0.1194 * angles**2 + 0.25j * angles)
    node_derivatives = _CONTOUR_NODE_COUNT * (0.25j - 0.2388 * angles)

    kernel = np.zeros((len(times), len(sources), len(mass)))
    for kernel_at_time, time in zip(kernel, times):
        for node, derivative in zip(nodes, node_derivatives):
            factor = _factorise_shifted(time * stiffness, node * mass)
            weight = 2 / (1j * _CONTOUR_NODE_COUNT) * np.exp(node) * derivative
            kernel_at_time += (weight * factor.solve(unit_vectors)).real.T
    return torch.as_tensor(kernel)


def log_rows(
    stiffness: sparray | spmatrix, mass: ArrayLike, sources: ArrayLike, times: ArrayLike, steps: int = 256
) -> Tensor:
    """Compute the logarithms of `rows` by the implicit Euler steps u ← (M + t L / steps)⁻¹ M u.

    These add only positive terms, so an entry keeps its relative accuracy down to 1e-300. A logarithm that is f below
    that of the diagonal entry is overestimated by about f² / steps.

    Args:
        stiffness: [N, N] symmetric SciPy sparse matrix L, without positive off-diagonal entries.
        mass: [N] diagonal of M.
        sources: [S] row indices.
        times: [T] positive times.
        steps: Number of steps for each time.

    Returns:
        [T, S, N] log kernel.

    Example:
        >>> import scipy.sparse
        >>> stiffness = scipy.sparse.csr_array([[1.0, -1.0], [-1.0, 1.0]])
        >>> round(float(log_rows(stiffness, [1, 1], [0], [1e-30])[0, 0, 1]))
        -69
    """
    mass = _to_array(mass)
    sources = _to_array(sources, np.int64)
    times = _to_array(times)
    kernel = np.zeros((len(times), len(sources), len(mass)))
    for kernel_at_time, time in zip(kernel, times):
        factor = _factorise_shifted(time / steps * stiffness, mass)
        kernel_at_time[np.arange(len(sources)), sources] = 1 / mass[sources]
        for _ in range(steps):
            kernel_at_time[:] = factor.solve((kernel_at_time * mass).T).T
    return torch.as_tensor(kernel).log()


def geodesic_distance(points: ArrayLike, faces: ArrayLike | None, sources: ArrayLike) -> Tensor:
    """Compute geodesic distances by potpourri3d's heat method.

    Args:
        points: [N, 3] points.
        faces: [F, 3] vertex indices, or None for a point cloud.
        sources: [S] point indices.

    Returns:
        [S, N] distances.

    Example:
        >>> from torchhk import shapes
        >>> round(float(geodesic_distance(*shapes.icosphere(2), [0]).max()))
        3
    """
    potpourri3d = _import_potpourri3d()
    if faces is None:
        solver = potpourri3d.PointCloudHeatSolver(_to_array(points))
    else:
        solver = potpourri3d.MeshHeatMethodDistanceSolver(_to_array(points), _to_array(faces, np.int64))
    distances = [solver.compute_distance(int(source)) for source in _to_array(sources, np.int64)]
    return torch.as_tensor(np.stack(distances))
