"""The interface that meshes, clouds, data sets and graphs share. Each part of the geometry is built on first use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from .._util.tensors import enumerate_rows
from ..settings import LaplacianSettings
from .cloud.cells import Cells, assemble_cell_laplacian, build_cells
from .cloud.charts import Charts, fit_charts
from .gradient import TangentGradient
from .graph import Boundary, Graph
from .samples import Samples
from .search.neighbours import NeighbourSearch
from .sources import Sources, locate_on_charts


class Domain(ABC):
    """The n distinct samples of a manifold of dimension `dim`, in normalised units.

    Callers use `assemble_laplacian`, `assemble_gradient` and `locate_points` without knowing the subclass.
    The defaults here work on the charts and their Voronoi cells. Quantities that only some subclasses need
    are passed as functions, so that they are not computed otherwise.
    """

    is_triangulated = False  # whether the edges of the Laplacian are those of triangles
    uses_taper = False  # whether a chart's weights fall to zero at its farthest neighbour
    no_gradient_message = "a graph has no coordinates, so it has no tangent gradient"

    def __init__(self, samples: Samples, dim: int) -> None:
        self.samples = samples
        self.points = samples.nodes
        self.dim = dim

    @cached_property
    @abstractmethod
    def neighbours(self) -> Tensor:
        """The nodes [n, k] to which each node's chart is fitted. A row starts with its node, and is padded with it."""

    @cached_property
    def normals(self) -> Tensor | None:
        """The normals [n, 3] that define the tangent planes of the charts. Where one is zero, PCA is used."""
        return None

    @cached_property
    def search(self) -> NeighbourSearch:
        return NeighbourSearch(self.points, self.samples.shapes)

    @cached_property
    def charts(self) -> Charts:
        taper = self.uses_taper and len(self.neighbours) > self.neighbours.shape[1]
        centres = enumerate_rows(self.points)
        shapes = self.samples.shapes
        return fit_charts(self.points, centres, self.neighbours, self.dim, self.normals, taper, shapes=shapes)

    @cached_property
    def cells(self) -> Cells:
        return build_cells(self.charts, self.neighbours)

    def assemble_laplacian(self, settings: LaplacianSettings, dim: int | None = None) -> tuple[Graph, Boundary]:
        """Return the discrete Laplacian. Only a data set needs `dim`, since it has no dimension of its own."""
        return assemble_cell_laplacian(self.cells)

    def assemble_gradient(self, get_graph: Callable[[], Graph]) -> TangentGradient:
        """Return the tangent gradient at the nodes. `get_graph` returns the graph of the Laplacian."""
        raise ValueError(self.no_gradient_message)

    def locate_points(self, positions: Tensor, vertices: Tensor | None = None) -> Sources:
        """Return interpolation weights for the points of the manifold that are nearest to `positions` [S, D].

        On a mesh, `vertices` [S] restricts each search to the faces around one vertex; other domains ignore it.
        """
        return locate_on_charts(self, positions)


class Nodes(Domain):
    """Nodes without charts: those of a graph (`positions` [n, 0] and `dim` 0), or those of a coarse level."""

    def __init__(self, positions: Tensor, dim: int = 0, is_triangulated: bool = False) -> None:
        self.is_triangulated = is_triangulated
        count, ambient_dim = positions.shape
        centre = positions.new_zeros(ambient_dim)
        samples = Samples(positions, enumerate_rows(positions), positions.new_ones(count), centre, scale=1.0)
        super().__init__(samples, dim)

    @cached_property
    def neighbours(self) -> Tensor:
        raise ValueError("a graph has no coordinates to fit charts to")
