"""A point cloud as a `Domain`, and a decimated cloud that inherits the geometry of its parent."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.tensors import enumerate_rows, find_nonzero, gather_rows
from ..domain import Domain
from ..gradient import TangentGradient, assemble_cloud_gradient
from ..graph import Graph
from ..mesh.triangulation import find_ring_neighbours
from ..samples import Samples
from ..search.neighbours import NeighbourSearch, NeighbourTable
from .cells import Cells, build_cells
from .charts import Charts, fit_charts, get_default_neighbour_count, refit_charts
from .neighbourhoods import CrossLineNeighbours, find_cross_line_neighbours, move_padding_last
from .noise import detect_excessive_noise
from .normals import ValidatedNormals, validate_normals
from .sheets import Sheets, separate_sheets
from .shortcuts import remove_shortcuts
from .sparse_clusters import classify_sparse_clusters, restrict_neighbours_to_parts
from .turns import compute_chord_tangents, restrict_to_turn

PART_DISTANCE_RATIO = 4  # an extended list ends where successive distances grow by this factor, at another part
SUBCLOUD_NEIGHBOUR_COUNT = 48  # the length of a subcloud's extended neighbour lists


class CloudFit(NamedTuple):
    """The neighbours, charts and normals that a cloud has computed."""

    neighbours: Tensor  # [n, k]
    charts: Charts | None
    input_normals: Tensor | None  # [n, 3]
    # The normals [n, 3] that define tangent planes, and a mask [n] of the ignored input normals.
    normal_validation: tuple[Tensor, Tensor] | None


class Cloud(Domain):
    """Samples of a manifold without connectivity, discretised by Voronoi cells on fitted charts."""

    def __init__(
        self,
        samples: Samples,
        normals: Tensor | None,
        dim: int,
        count: int | None,
        nearest: NeighbourTable | None = None,
        interior_mask: Tensor | None = None,
    ) -> None:
        """Create a cloud whose charts are fitted to `count` neighbours, or by default to as many as `dim` needs.

        `normals` has one row for each of the user's points. `nearest` holds the nearest neighbours, if they are known.
        The nodes in `interior_mask` [n] are known not to lie at the boundary.
        """
        check_point_count(len(samples.nodes), dim)
        super().__init__(samples, dim)
        self.count = count
        self.known_neighbours = nearest
        self.interior_mask = interior_mask
        self.uses_taper = count is None
        self.input_normals = None if normals is None else gather_rows(normals, samples.first_point)

    @classmethod
    def from_fit(cls, samples: Samples, dim: int, count: int | None, fitted: CloudFit) -> "Cloud":
        """Return the cloud of `samples`, reusing the neighbours and charts in `fitted`."""
        cloud = cls(samples, None, dim, count)
        cloud.neighbours = fitted.neighbours
        cloud.input_normals = fitted.input_normals
        cloud._normal_validation = fitted.normal_validation
        if fitted.charts is not None:
            cloud.charts = fitted.charts
        return cloud

    @property
    def is_fitted(self) -> bool:
        """Whether the charts have been computed."""
        return "charts" in vars(self)

    @property
    def fitted(self) -> CloudFit:
        return CloudFit(self.neighbours, self.charts, self.input_normals, self._normal_validation)

    @cached_property
    def search(self) -> NeighbourSearch:
        if self.known_neighbours is not None:
            return self.known_neighbours.search
        return NeighbourSearch(self.points, self.samples.shapes)

    @cached_property
    def _nearest(self) -> tuple[Tensor, Tensor | None]:
        """The nearest neighbours [n, k] within each point's own part, and the part labels [n], or None for one part."""
        search = self.search
        k = get_neighbour_count(self.dim, self.count)
        if self.known_neighbours is None:
            distances, neighbour_lists = search.query_all_points(k)
        else:
            _, distances, neighbour_lists = self.known_neighbours
        self.known_neighbours = None
        parts = classify_sparse_clusters(search, distances, neighbour_lists, self.dim).parts
        if not parts.any():
            return neighbour_lists, None
        return restrict_neighbours_to_parts(search, parts, enumerate_rows(parts), neighbour_lists), parts

    def _query_within_parts(self, rows: Tensor, k: int) -> Tensor:
        """Return the nearest neighbours [M, ≤ k] of `rows` within their own parts."""
        nearest, parts = self._nearest
        distances, neighbour_lists = self.search.query_rows(rows, k)
        last = nearest.shape[1] - 1
        is_beyond_gap = (distances[:, last + 1 :] > PART_DISTANCE_RATIO * distances[:, last:-1]).cummax(1)[0]
        neighbour_lists[:, last + 1 :] = torch.where(is_beyond_gap, rows[:, None], neighbour_lists[:, last + 1 :])
        return (
            neighbour_lists
            if parts is None
            else restrict_neighbours_to_parts(self.search, parts, rows, neighbour_lists)
        )

    @cached_property
    def _cross_line_neighbours(self) -> CrossLineNeighbours:
        search = self.search
        return find_cross_line_neighbours(
            search.points, search.shapes, self._query_within_parts, self._nearest[0], self.dim
        )

    @cached_property
    def _curve_tangents(self) -> Tensor:
        return compute_chord_tangents(self.search.points, self.samples.shapes, self._nearest[0])

    @cached_property
    def _spatial_neighbours(self) -> Tensor:
        """The nearest neighbours [n, k]: on a curve those of the same turn, on a scan line those across the lines."""
        if self.dim == 1:
            return restrict_to_turn(
                self.search.points, self._curve_tangents, self._nearest[0], self._query_within_parts
            )
        rows, across, _ = self._cross_line_neighbours
        return self._nearest[0].index_copy(0, rows, across) if len(rows) else self._nearest[0]

    @cached_property
    def _spatial_charts(self) -> Charts:
        """The charts of the `_spatial_neighbours`, without regard to normals or sheets."""
        neighbours = self._spatial_neighbours
        shapes = self.samples.shapes
        return fit_charts(self.points, neighbours[:, 0], neighbours, self.dim, None, self._has_taper, shapes=shapes)

    @property
    def _has_taper(self) -> bool:
        return self.uses_taper and len(self.points) > self._nearest[0].shape[1]

    @cached_property
    def _validated_normals(self) -> ValidatedNormals | None:
        normals = self.input_normals
        if normals is None or self.dim != 2:
            return None
        pca_normals = self._spatial_charts.frames[:, 2].detach()
        return validate_normals(self.search.points, self.samples.shapes, normals, pca_normals, self._spatial_neighbours)

    @cached_property
    def _sheets(self) -> Sheets | None:
        """The sheets of a surface in space, or None if every sample's nearest neighbours lie on its own."""
        return separate_sheets(
            self._spatial_charts,
            self._spatial_neighbours,
            self._validated_normals,
            self._cross_line_neighbours.rows,
            self.search,
            self._query_within_parts,
        )

    @cached_property
    def _corrected_neighbours(self) -> tuple[Tensor, Tensor]:
        """The neighbours [n, k] within sheets and across scan lines, and a mask [B] of the too noisy shapes."""
        neighbours = self._spatial_neighbours if self._sheets is None else self._sheets.neighbours
        if self.count:
            return neighbours, torch.zeros_like(self._cross_line_neighbours.is_curve)
        # Without normals, sheets are found in any noise.
        tested = self._spatial_neighbours if self.input_normals is None else neighbours
        return neighbours, detect_excessive_noise(self.search, tested, self.dim)

    def detect_dimension_mismatch(self) -> Tensor:
        """Return a mask [B] of the shapes that do not sample a manifold of dimension `dim`.

        For such a shape alone, `neighbours` raises an error or warns. For a union of shapes it does neither.
        """
        return self._cross_line_neighbours.is_curve | self._corrected_neighbours[1]

    @cached_property
    def neighbours(self) -> Tensor:
        is_single_shape = self.samples.joined is None
        if is_single_shape and self._cross_line_neighbours.is_curve:
            raise ValueError("the points span fewer than 2 dimensions: they lie on curves, so pass dim=1")
        neighbours, is_noisy = self._corrected_neighbours
        if is_single_shape and is_noisy:
            warnings.warn(
                f"the points lie farther from any manifold of dimension {self.dim} than from each other, which "
                "inflates volumes and distances: check dim, or reduce the noise first (by PCA, for example)",
                stacklevel=1,
            )
        return neighbours

    @cached_property
    def _normal_validation(self) -> tuple[Tensor, Tensor] | None:
        """The normals [n, 3] that define tangent planes, and a mask [n] of the contradicted input normals."""
        input_normals = self.input_normals
        if (validated := self._validated_normals) is None:
            return None if input_normals is None else (torch.zeros_like(input_normals), input_normals.any(1))
        return validated.normals * validated.is_accurate[:, None], validated.is_contradicted

    @cached_property
    def charts(self) -> Charts:
        """The spatial charts, fitted again where the sheets or the normals change them."""
        neighbours = self.neighbours
        charts = self._spatial_charts
        is_changed = (neighbours != self._spatial_neighbours).any(1)
        rows = find_nonzero(is_changed if self.normals is None else is_changed | self.normals.any(1))
        if len(rows) == 0:
            return charts
        refitted = refit_charts(charts, self.points, neighbours[rows], self.normals, self._has_taper)
        fields = [old.index_copy(0, rows, new.to(old)) for old, new in zip(charts.arrays[1:], refitted.arrays[1:])]
        return Charts.from_arrays([charts.origin, *fields], charts.joined)

    @cached_property
    def normals(self) -> Tensor | None:
        return self._normal_validation[0] if self._normal_validation else None

    @property
    def ignored_normals(self) -> Tensor | None:
        """A mask [n] of the input normals that contradict the points. On a curve or a solid, all of them do."""
        return self._normal_validation[1] if self._normal_validation else None

    def _extend_lists(self, rows: Tensor) -> Tensor:
        """Return longer neighbour lists for the cells `rows`, which their current lists do not determine."""
        k = self.neighbours.shape[1]
        count = _get_extended_count(self.dim, k)
        if self.dim == 1:
            nearest = self._query_within_parts(rows, count)
            return restrict_to_turn(self.search.points, self._curve_tangents, nearest, self._query_within_parts)
        if self._sheets is None:
            extended_lists = self._query_within_parts(rows, count)
        else:
            extended_lists = self._sheets.extend_lists(rows, count, self._query_within_parts)
        on_line = find_nonzero(torch.isin(rows, self._cross_line_neighbours.rows))
        current = self.neighbours[rows[on_line]]
        additional = extended_lists[on_line]
        additional = torch.where((additional[:, :, None] == current[:, None]).any(2), current[:, :1], additional)
        extended_lists[on_line] = move_padding_last(torch.cat([current, additional], 1))[:, : extended_lists.shape[1]]
        return extended_lists

    @cached_property
    def cells(self) -> Cells:
        cells = build_cells(self.charts, self.neighbours, self._extend_lists)
        if (mask := self.interior_mask) is not None:
            cells = replace(cells, outward=cells.outward * ~mask[:, None], robin=cells.robin * ~mask)
        return cells if self._sheets is None else remove_shortcuts(cells, self._sheets)

    def assemble_gradient(self, get_graph: Callable[[], Graph]) -> TangentGradient:
        return assemble_cloud_gradient(self, get_graph)


def _get_extended_count(dim: int, k: int) -> int:
    """Return the neighbour count for a cell that `k` neighbours do not determine."""
    return max(48, 3 * get_default_neighbour_count(dim), 2 * k)


def has_full_neighbour_lists(point_count: int, dim: int, count: int | None) -> bool:
    """Return whether `count` is valid and `point_count` points fill every neighbour list, as those of a union must."""
    k = count or get_default_neighbour_count(dim)
    return k > 2 * dim and point_count >= _get_extended_count(dim, k)


def get_neighbour_count(dim: int, count: int | None) -> int:
    """Return the validated `count` of neighbours in a chart of dimension `dim`, or the default if it is None."""
    k = count or get_default_neighbour_count(dim)
    if k <= 2 * dim:
        raise ValueError(f"neighbours must be more than twice the dimension {dim}, got {k}")
    return k


def check_point_count(count: int, dim: int) -> None:
    """Raise `ValueError` if `count` points are too few to determine a quadratic in `dim` variables."""
    min_count = (dim + 1) * (dim + 2) // 2
    if count < min_count:
        raise ValueError(
            f"too few points: a cloud of dimension {dim} needs at least {min_count} distinct points, got {count}"
        )


class Subcloud(Cloud):
    """A subset of a cloud, in which each member represents a group of points.

    Neighbours are found along the `edges` [2, E] between groups, because spatial neighbours could lie across a gap.
    Where no point was removed, the charts and cells are the parent cloud's. The boundary is always the parent's,
    because a short neighbour list can have an empty side by chance.
    """

    def __init__(self, cloud: Cloud, members: Tensor, group: Tensor, edges: Tensor) -> None:
        """Select the `members` of `cloud`. `group` [n] holds the index of the member that represents each point."""
        super().__init__(cloud.samples.with_nodes(gather_rows(cloud.points, members)), None, cloud.dim, None)
        self._parent = cloud
        self._members = members
        self._group = group
        self._edges = edges

    @cached_property
    def normals(self) -> Tensor | None:
        return None if self._parent.normals is None else gather_rows(self._parent.normals, self._members)

    @cached_property
    def _is_intact(self) -> Tensor:
        """A mask of the members that are alone in their group, as are all the neighbours of their cell."""
        is_singleton = gather_rows(self._group.bincount() == 1, self._group)
        tails, heads = self._parent.cells.edges
        return gather_rows(is_singleton.index_fill(0, tails[~gather_rows(is_singleton, heads)], False), self._members)

    @cached_property
    def _rings(self) -> Tensor:
        neighbour_lists = find_ring_neighbours(self.points, self._edges, 2, SUBCLOUD_NEIGHBOUR_COUNT)
        padding = neighbour_lists[:, :1].expand(-1, SUBCLOUD_NEIGHBOUR_COUNT - neighbour_lists.shape[1])
        return torch.cat([neighbour_lists, padding], 1)

    @cached_property
    def neighbours(self) -> Tensor:
        return self._rings[:, : get_default_neighbour_count(self.dim)].contiguous()

    def _merge_with_parent(self, values: Tensor, parent_values: Tensor) -> Tensor:
        """Return `values` [members, ...], with the rows of intact members taken from `parent_values` [n, ...]."""
        rows = find_nonzero(self._is_intact)
        return values.index_copy(0, rows, gather_rows(parent_values, gather_rows(self._members, rows)).to(values))

    @cached_property
    def charts(self) -> Charts:
        parent = self._parent.charts
        refitted = refit_charts(parent, self.points, self.neighbours, self.normals, taper=False)
        return Charts.from_arrays(map(self._merge_with_parent, refitted.arrays, parent.arrays))

    @cached_property
    def cells(self) -> Cells:
        rebuilt = build_cells(self.charts, self.neighbours, lambda rows: gather_rows(self._rings, rows))
        parent = self._parent.cells
        rebuilt_facets = find_nonzero(~gather_rows(self._is_intact, rebuilt.edges[0]))
        parent_facets = find_nonzero(gather_rows(self._is_intact, gather_rows(self._group, parent.edges[0])))
        return Cells(
            torch.cat([rebuilt.edges[:, rebuilt_facets], gather_rows(self._group, parent.edges[:, parent_facets])], 1),
            torch.cat([rebuilt.weights[rebuilt_facets], parent.weights[parent_facets]]),
            torch.cat([rebuilt.sites[rebuilt_facets], parent.sites[parent_facets]]),
            self._merge_with_parent(rebuilt.volume, parent.volume),
            *(gather_rows(part, self._members) for part in (parent.outward, parent.clearance, parent.robin)),
        )
