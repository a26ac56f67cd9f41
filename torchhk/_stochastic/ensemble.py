"""The output of a simulation: walkers at the output times, and their transfer to and from the nodes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .._util.tensors import enumerate_rows, iterate_blocks, scatter_sum
from .atlas.base import Atlas


@dataclass(frozen=True)
class Ensemble:
    """Recorded walkers, in any batch shape."""

    atlas: Atlas
    chart: Tensor  # [...]
    u: Tensor  # [..., d]
    alive: Tensor  # [...] False once absorbed
    potential_integral: Tensor | None  # [...] ∫ V dt along each path, if there is a potential
    elapsed_time: Tensor | None = None  # [...] until each walker was recorded or absorbed, if exit times are recorded

    def map(self, function: Callable[[Tensor], Tensor]) -> "Ensemble":
        """Apply `function` to each tensor."""
        integral = None if self.potential_integral is None else function(self.potential_integral)
        elapsed_time = None if self.elapsed_time is None else function(self.elapsed_time)
        return Ensemble(
            self.atlas, function(self.chart), function(self.u), function(self.alive), integral, elapsed_time
        )

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Ensemble":
        return self.map(lambda tensor: tensor[index])

    @property
    def weights(self) -> Tensor:
        """[...] the Feynman-Kac weight exp(-∫ V dt) of each walker, or 0 once it is absorbed."""
        if self.potential_integral is None:
            return self.alive.float()
        return self.alive * (-self.potential_integral).exp()

    def compute_positions(self) -> Tensor:
        """Return the [..., D] positions in ambient space."""
        chart = self.chart.flatten()
        u = self.u.flatten(0, -2)
        points = self.atlas.domain.points
        positions = points.new_empty(len(chart), points.shape[1])
        for rows in iterate_blocks(len(chart), 4 * points.shape[1], chart.device):
            positions[rows] = self.atlas.compute_positions(chart[rows], u[rows])
        return positions.view(*self.chart.shape, -1)

    def compute_interpolation_weights(self) -> tuple[Tensor, Tensor]:
        """Return the [..., c] interpolation nodes of each walker, and weights that sum to the walker's weight."""
        nodes, weights = self.atlas.compute_interpolation_weights(self.chart.flatten(), self.u.flatten(0, -2))
        shape = *self.chart.shape, -1
        return nodes.view(shape), weights.view(shape) * self.weights[..., None]

    def compute_density(self, mass: Tensor) -> Tensor:
        """Return the [n, C] densities of [C, W] walkers: their mean weight at each node, over the node's `mass`."""
        nodes, weights = self.compute_interpolation_weights()
        channel_count, walker_count = self.chart.shape
        bins = nodes * channel_count + enumerate_rows(nodes)[:, None, None]
        totals = scatter_sum(bins.flatten(), weights.flatten(), len(mass) * channel_count).view(-1, channel_count)
        return totals / (walker_count * mass[:, None])

    def interpolate(self, fields: Tensor) -> Tensor:
        """Interpolate each of the [C, n] `fields` at its row of [C, W] walkers, and multiply by their weights."""
        nodes, weights = self.compute_interpolation_weights()
        return (fields.gather(1, nodes.flatten(1)).view_as(weights) * weights).sum(2)
