"""Diffusion maps: the lowest eigenvectors of a data set's graph Laplacian as coordinates, for scikit-learn.

Wide data is first projected onto principal axes. New points are interpolated from their nearest fitted points.
"""

from typing import Any, Literal, Self, cast, get_args

import numpy as np
import scipy
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ._geometry.data import DataSet
from ._geometry.neighbour_graph import NeighbourGraph
from ._geometry.search.projection import compute_neighbour_axes, project_onto_axes
from ._heat.precomputed import PrecomputedGraph, check_distances
from ._heat.shortest_paths import ShortestPaths, normalise_pseudotime
from ._linalg.sparse import build_coo, build_csr, replace_csr_values
from ._util.checks import (
    ArrayLike,
    check_choice,
    check_count,
    check_finite,
    check_indices,
    check_rows,
    check_times,
    convert_to_tensor,
    get_result_dtype,
)
from ._util.tensors import find_nonzero, gather_rows, scatter_sum, to_numpy
from ._util.torch_context import public_entry_point, use_full_precision
from .manifold import Manifold
from .settings import DataSettings, Settings

# A dense or sparse tensor, or any table that scikit-learn accepts, such as a data frame.
type TableLike = Tensor | np.typing.ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix
MetricName = Literal["euclidean", "cosine", "precomputed"]

# scikit-learn converts other dtypes to the first. Images stay uint8, and are converted one block at a time.
ACCEPTED_DTYPES = [np.float64, np.float32, np.uint8]
MAX_CLUSTER_MODES = 128  # More clusters are so small that the eigensolver factorises them.


class DiffusionMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that embeds data by the slowest modes of heat on its neighbour graph.

    The coordinates of a point x are exp(-λ_i t) φ_i(x) for i = 1, ..., `n_components`, where (λ_i, φ_i) are the lowest
    eigenpairs of the graph Laplacian after the constant one. Each φ_i has mean 0 and variance 1 under the mass.
    The graph is connected: it links the data across gaps, counts replicates once, and attaches an outlier by one edge.

    `X` may be an array, a data frame, a SciPy sparse matrix, or a dense or sparse tensor. A tensor gives tensors on its
    device, with a gradient if it is dense. Any other input gives NumPy arrays.

    Args:
        n_components: the number of coordinates.
        n_neighbors: the number of neighbours of each point in the graph.
        n_axes: the minimum number of principal axes that wide data is projected onto. None keeps all features.
        time: the diffusion time t. If it is positive, Euclidean distances approximate diffusion distances.
        metric: "euclidean"; "cosine", which scales each row to unit length; or "precomputed". With the last, `X` holds
            the distances to the fitted rows: all of them, or those of the nearest as a sparse matrix.
        alpha: the power of the density at both ends by which an affinity is divided, from 0 to 1.

    Attributes:
        embedding_: [N, n_components] the coordinates of the fitted points.
        eigenvalues_: [n_components] the eigenvalues λ_i, in ascending order.
        manifold_: the `Manifold` of the projected points, for kernel rows, signatures and walks. None if
            the distances are precomputed.
        dim_: the estimated intrinsic dimension.
        recall_: the measured fraction of the true nearest neighbours that the graph contains.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> images = load_digits().data
        >>> fitted = DiffusionMap(5).fit(images[:300])
        >>> fitted.embedding_.shape, fitted.transform(images[300:400]).shape
        ((300, 5), (100, 5))
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_neighbors: int = 10,
        n_axes: int | None = 50,
        time: float = 0,
        metric: MetricName = "euclidean",
        alpha: float = 1.0,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.n_axes = n_axes
        self.time = time
        self.metric = metric
        self.alpha = alpha

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled transformer. A parameter that it lacks takes its default."""
        super().__setstate__(DiffusionMap().get_params() | state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @use_full_precision
    def fit(self, X: TableLike, y: object = None) -> Self:
        """Build the neighbour graph of `X`, and compute the coordinates of its points.

        Args:
            X: [N, D] finite points, of which more than `n_components` are distinct, or their [N, N] distances.
            y: ignored.

        Returns:
            This transformer.
        """
        mode_count = check_count("n_components", self.n_components)
        neighbour_count = check_count("n_neighbors", self.n_neighbors, 2)
        min_axis_count = None if self.n_axes is None else check_count("n_axes", self.n_axes)
        time = float(check_times(self.time, "time", allow_zero=True))
        settings = Settings(data=DataSettings(kernel=True, neighbours=neighbour_count, axes=None, alpha=self.alpha))
        rows = self._prepare_rows(X, is_fitting=True)
        self.manifold_: Manifold | None
        if self.metric == "precomputed":
            self._precomputed, eigenvalues, modes = _embed_distances(rows, mode_count, settings)
            row_nodes = self._precomputed.row_nodes
            self.manifold_ = None
            self.dim_ = self._precomputed.dim
            self.recall_ = 1.0
        else:
            manifold, self._axes, eigenvalues, modes = _embed_features(rows, mode_count, min_axis_count, settings)
            data_set = cast(DataSet, manifold._inputs.discretisation.problem.domain)
            row_nodes = data_set.samples.index
            self.manifold_ = manifold
            self.dim_ = manifold.dim
            self.recall_ = data_set.search.measure_recall()

        self._node_coordinates = modes * (-time * eigenvalues).exp()
        self._is_fitted_on_tensor = isinstance(X, Tensor)
        self._n_features_out = mode_count
        self.eigenvalues_ = _convert_output(eigenvalues, self._is_fitted_on_tensor)
        self.embedding_ = _convert_output(gather_rows(self._node_coordinates, row_nodes), self._is_fitted_on_tensor)
        return self

    def fit_transform(self, X: TableLike, y: object = None) -> Tensor | np.ndarray:
        """Call `fit`, and return `embedding_`.

        Args:
            X: [N, D] finite points, of which more than `n_components` are distinct, or their [N, N] distances.
            y: ignored.

        Returns:
            [N, n_components] coordinates.
        """
        return self.fit(X).embedding_

    def transform(self, X: TableLike) -> Tensor | np.ndarray:
        """Embed new points, as weighted means of the coordinates of their nearest fitted points.

        A fitted point receives its own coordinates, and a distant point those of the nearest edge of the data.

        Args:
            X: [M, D] finite points, or their [M, N] distances to the fitted ones.

        Returns:
            [M, n_components] coordinates, as a tensor if `X` is one.
        """
        check_is_fitted(self)
        rows = self._prepare_rows(X, is_fitting=False)
        device = self._node_coordinates.device
        if self.manifold_ is None:
            nodes, weights = self._precomputed.compute_interpolation_weights(rows.to(device))
            coordinates = _average_coordinates(self._node_coordinates, nodes, weights)
        else:
            coordinates = _interpolate_coordinates(self.manifold_, self._axes, self._node_coordinates, rows.to(device))
        return _convert_output(coordinates.to(rows.device, get_result_dtype(rows)), isinstance(X, Tensor))

    def pseudotime(self, root: ArrayLike) -> Tensor | np.ndarray:
        """Order the fitted points by d(x) / max d, where d(x) is the distance along the data from the nearest root.

        The maximum excludes outliers, and one that lies beyond it receives 1.

        Args:
            root: the index of one fitted point, or several indices.

        Returns:
            [N] values from 0 to 1, as a tensor if `fit` received one.

        Example:
            >>> from torchhk import shapes
            >>> pseudotime = DiffusionMap().fit(shapes.tree(300)[0]).pseudotime(0)
            >>> tuple(pseudotime.shape), float(pseudotime[0]), float(pseudotime.max())
            ((300,), 0.0, 1.0)
        """
        check_is_fitted(self)
        roots = check_indices("root", torch.atleast_1d(convert_to_tensor("root", root)), len(self.embedding_))
        roots = roots.flatten().to(self._node_coordinates.device)
        if self.manifold_ is None:
            pseudotime = self._precomputed.compute_pseudotime(roots).to(self._node_coordinates.dtype)
        else:
            pseudotime = _compute_pseudotime(self.manifold_, roots)
        return _convert_output(pseudotime, self._is_fitted_on_tensor)

    def _prepare_rows(self, X: TableLike, is_fitting: bool) -> Tensor:
        """Return `X` as a dense or CSR tensor: of features in the Euclidean metric, or of precomputed distances."""
        check_choice("metric", self.metric, *get_args(MetricName))
        rows = self._check_table(X, is_fitting)
        if self.metric == "precomputed":
            check_distances(rows, is_fitting)
        return _normalise_rows(rows) if self.metric == "cosine" else rows

    def _check_table(self, X: TableLike, is_fitting: bool) -> Tensor:
        """Return `X` as a finite [N, D] tensor, dense or CSR, and let scikit-learn record or check its features."""
        if isinstance(X, Tensor):
            validate_data(self, check_rows("X", X), reset=is_fitting, skip_check_array=True)
            if X.layout == torch.strided:
                return check_finite("X", X.float() if X.dtype == torch.bool else X)
            if X.requires_grad and torch.is_grad_enabled():
                raise ValueError("there is no gradient in a sparse X: detach it, or make it dense")
            csr = X.to_sparse_csr()
            row_offsets, columns, values = csr.crow_indices(), csr.col_indices(), csr.values()
        else:
            min_rows = 2 if is_fitting else 1
            table = validate_data(
                self, X, reset=is_fitting, accept_sparse="csr", dtype=ACCEPTED_DTYPES, ensure_min_samples=min_rows
            )
            if isinstance(table, np.ndarray):
                return torch.from_numpy(np.require(table, requirements=["C", "W"]))
            # The round trip sorts the indices and sums duplicates, without modifying the caller's matrix.
            csr = table if table.has_canonical_format else table.tocoo(copy=True).tocsr()
            parts = (csr.indptr, csr.indices, csr.data)
            row_offsets, columns, values = (convert_to_tensor("X", part) for part in parts)
        if not values.isfinite().all():
            raise ValueError("X must be finite, but some of its entries are NaN or infinite")
        return build_csr(row_offsets.int(), columns.int(), values, csr.shape[1])


def _convert_output(values: Tensor, as_tensor: bool) -> Any:
    """Return `values` as a tensor or as a NumPy array."""
    return values if as_tensor else to_numpy(values)


def _normalise_rows(rows: Tensor) -> Tensor:
    """Return the dense or CSR `rows` [N, D] at unit length, where their squared distance is 2 - 2 cos."""
    is_dense = rows.layout == torch.strided
    values = (rows if is_dense else rows.values()).to(get_result_dtype(rows))
    if is_dense:
        norms = values.norm(dim=1)
    else:
        owners = torch.repeat_interleave(rows.crow_indices().diff().long())
        norms = scatter_sum(owners, values.square(), len(rows)).sqrt()
    if len(zero_rows := find_nonzero(norms == 0)):
        raise ValueError(f"row {int(zero_rows[0])} of X is zero, so metric='cosine' is undefined for it: remove it")
    return values / norms[:, None] if is_dense else replace_csr_values(rows, values / gather_rows(norms, owners))


def _compute_modes(manifold: Manifold, graph: NeighbourGraph, mode_count: int) -> tuple[Tensor, Tensor]:
    """Return the first [mode_count] eigenvalues and [N, mode_count] modes after the constant one."""
    node_count = len(graph.densities)
    if mode_count >= node_count:
        raise ValueError(f"n_components must be less than the {node_count} distinct points, got {mode_count}")
    # The eigenvalues between clusters are nearly zero. A polynomial filter finds all of them far sooner than a few.
    cluster_count = graph.count_clusters()
    pair_count = max(mode_count, cluster_count if cluster_count <= MAX_CLUSTER_MODES else 0) + 1
    eigenvalues, modes = manifold.spectrum(pair_count)
    return eigenvalues[1 : mode_count + 1], modes[:, 1 : mode_count + 1]


def _embed_distances(matrix: Tensor, mode_count: int, settings: Settings) -> tuple[PrecomputedGraph, Tensor, Tensor]:
    """Return the graph of the [N, N] distance `matrix`, and the eigenvalues and [n, mode_count] modes of its nodes."""
    precomputed = PrecomputedGraph.from_distances(matrix, settings.data, merges_replicates=True)
    if precomputed.row_nodes.max() < mode_count:  # further modes lie within the groups of replicates
        precomputed = PrecomputedGraph.from_distances(matrix, settings.data, merges_replicates=False)
    graph = precomputed.assemble_laplacian()
    weights = build_coo(torch.cat([graph.edges, graph.edges.flip(0)], 1), graph.weights.repeat(2), len(graph.mass))
    eigenvalues, modes = _compute_modes(Manifold.from_graph(weights, graph.mass), precomputed.graph, mode_count)
    dtype = get_result_dtype(matrix)
    return precomputed, eigenvalues.to(dtype), modes.to(dtype)


def _average_coordinates(node_coordinates: Tensor, nodes: Tensor, weights: Tensor) -> Tensor:
    """Return the means [M, C] of the `node_coordinates` [n, C] at `nodes` [M, k], under the `weights` [M, k]."""
    return (weights.to(node_coordinates)[:, None] @ gather_rows(node_coordinates, nodes))[:, 0]


# These steps are functions rather than methods, because `public_entry_point` must see their tensors and manifolds as
# arguments to support forward mode and `torch.func`.


@public_entry_point
def _embed_features(
    rows: Tensor, mode_count: int, min_axis_count: int | None, settings: Settings
) -> tuple[Manifold, Tensor | None, Tensor, Tensor]:
    """Project the [N, D] `rows`, and compute the slowest modes of their neighbour graph.

    Returns:
        The manifold of the projected points, the [D, C] axes (None without a projection), the [mode_count]
        eigenvalues, and the [n, mode_count] modes at the graph's nodes, which are the distinct points.
    """
    axes = None if min_axis_count is None else compute_neighbour_axes(rows, min_axis_count)
    points = project_onto_axes(rows, axes)
    manifold = Manifold(points, settings=settings)
    if manifold.rank <= mode_count:
        manifold = Manifold(points, settings=settings, repair=False)  # further modes lie within groups of replicates
    data_set = cast(DataSet, manifold._inputs.discretisation.problem.domain)
    eigenvalues, modes = _compute_modes(manifold, data_set.graph, mode_count)
    dtype = get_result_dtype(rows)
    return manifold, axes, eigenvalues.to(dtype), gather_rows(modes, data_set.samples.first_point).to(dtype)


@public_entry_point
def _interpolate_coordinates(manifold: Manifold, axes: Tensor | None, node_coordinates: Tensor, rows: Tensor) -> Tensor:
    """Interpolate the [n, C] `node_coordinates` at the unprojected [M, D] `rows`, as [M, C]."""
    data_set = cast(DataSet, manifold._inputs.get_differentiable_discretisation().problem.domain)
    positions = data_set.samples.normalise(project_onto_axes(rows, axes))
    return _average_coordinates(node_coordinates, *data_set.compute_interpolation_weights(positions))


@public_entry_point
def _compute_pseudotime(manifold: Manifold, roots: Tensor) -> Tensor:
    """Return the [N] normalised lengths of the shortest paths from the nearest of the rows `roots`."""
    discretisation = manifold._inputs.get_differentiable_discretisation()
    data_set = cast(DataSet, discretisation.problem.domain)
    lengths = ShortestPaths.from_root(discretisation).compute_lengths(gather_rows(data_set.samples.index, roots))
    pseudotime = normalise_pseudotime(lengths.amin(1), data_set.graph.is_inlier)
    return data_set.samples.expand(pseudotime, 0).to(manifold.dtype)
