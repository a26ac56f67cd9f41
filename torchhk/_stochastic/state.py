"""The arguments that all step functions share, and the elementwise operations with which a step reads its tables.

A step function has the signature `step(scheme, *tables, state, seeds) -> State`. One source serves eager and compiled
execution, so its arguments are named tuples and lists of tensors, and it never reads a value on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry.cloud.chart_metric import Heights, Vector
from .._util.tensors import gather_rows
from .sde import count_runge_kutta_normals

FIXED_POINT_SCALE = 2**14  # an int16 table holds numbers between -2 and 2, multiplied by this
JUMP_SEED_COUNT = 2  # the last seeds of a step: one selects an edge, and one accepts or rejects the jump
SEED_ALIGNMENT = 4  # a step has a multiple of this many seeds, so that each row of seeds is aligned in memory


class State(NamedTuple):
    """W walkers during a simulation. An optional field is an empty list where it is not used.

    `bridge_endpoint` and `remaining_increment` are tangent vectors in an orthonormal frame.
    """

    chart: Tensor  # [W] int32
    remaining_time: Tensor  # [W] float64; -inf once absorbed
    keys: Tensor  # [W] int32, identifies the walker's stream of random numbers
    u: Vector  # d tensors [W], the coordinates in the chart
    bridge_endpoint: Vector  # optional: the sum of the Brownian increments of `remaining_time`
    remaining_increment: Vector  # optional: the part of the last increment that lies beyond a facet
    potential_integral: Vector  # optional: ∫ V dt so far, and the time that is not yet included in it
    elapsed_time: Vector  # optional: one float64 tensor [W], which stops increasing at absorption
    drift: Vector  # optional: one tensor [W, D], the drift f in ambient coordinates

    def _get_vectors(self) -> tuple[Vector, ...]:
        return (
            self.u,
            self.bridge_endpoint,
            self.remaining_increment,
            self.potential_integral,
            self.elapsed_time,
            self.drift,
        )

    def get_tensors(self) -> list[Tensor]:
        """Return all tensors as a flat list."""
        coordinates = [tensor for vector in self._get_vectors() for tensor in vector]
        return [self.chart, self.remaining_time, self.keys, *coordinates]

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        """Apply `function` to each tensor."""
        vectors = ([function(tensor) for tensor in vector] for vector in self._get_vectors())
        return State(function(self.chart), function(self.remaining_time), function(self.keys), *vectors)

    def clone(self) -> "State":
        return self.map(torch.clone)

    def select(self, indices: Tensor) -> "State":
        """Return a copy of the walkers at `indices`."""
        return self.map(lambda tensor: tensor.index_select(0, indices))

    def index_copy_(self, indices: Tensor, source: "State") -> "State":
        """Overwrite the walkers at `indices` with those of `source`, and return `self`."""
        for target, values in zip(self.get_tensors(), source.get_tensors()):
            target.index_copy_(0, indices, values)
        return self


Launch = Callable[[State, Tensor], State]  # advances walkers, given step seeds


class Scheme(NamedTuple):
    """The options of a step that are constants of its compiled code."""

    use_runge_kutta: bool = False
    is_curved: bool = True  # False treats charts as flat, as the paper does late in a walk
    has_transitions: bool = True  # False leaves changes of chart to the caller
    has_drift: bool = False

    def count_seeds(self, dim: int) -> int:
        """Return the number of seeds of one step of walkers with `dim` coordinates."""
        normal_count = count_runge_kutta_normals(dim) if self.use_runge_kutta else dim
        seed_count = (normal_count + 1) // 2 + JUMP_SEED_COUNT
        return seed_count + -seed_count % SEED_ALIGNMENT


# Updates of the state


def subtract_step_time(remaining_time: Tensor, h: Tensor, is_absorbed: Tensor) -> Tensor:
    """Return `remaining_time` - `h`, or -inf where `is_absorbed`. Masking the float32 operand is much cheaper."""
    return remaining_time - h.masked_fill(is_absorbed, torch.inf)


def accumulate_potential(
    potential_integral: Vector, potential: Tensor | None, chart: Tensor, h: Tensor | float, has_arrived: Tensor | bool
) -> Vector:
    """Add steps of [W] durations `h` to ∫ V dt by the trapezoid rule, given the [M] `potential` of the cells.

    Half of a step counts in the cell where it starts. The other half is deferred until the walker `has_arrived` in the
    cell where the step ends.
    """
    if potential is None:
        return potential_integral
    integral, deferred_time = potential_integral
    due_time = deferred_time * has_arrived
    return [integral + gather_rows(potential, chart) * (due_time + h / 2), deferred_time - due_time + h / 2]


# Lookup tables


def pack_pairs(table: Tensor) -> Tensor:
    """Return a [..., 2C] table of bfloat16 or int16 entries as [..., C] int32 words, which a step loads whole.

    A compiled step must not see bfloat16 itself: Inductor refuses that dtype on GPUs below compute capability 8.
    """
    return table.contiguous().view(torch.int32)


def unpack_bfloat16(words: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two bfloat16 entries of each of the int32 `words`, as float32."""
    return (words << 16).view(torch.float32), (words & -(2**16)).view(torch.float32)


def unpack_fixed_point(words: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two int16 entries of each of the int32 `words`, divided by `FIXED_POINT_SCALE`, as float32."""
    unit = 2**-16 / FIXED_POINT_SCALE
    return (words << 16).float() * unit, (words & -(2**16)).float() * unit


def read_columns(
    table: Tensor, rows: Tensor, unpack: Callable[[Tensor], tuple[Tensor, Tensor]] = unpack_bfloat16
) -> Vector:
    """Return the [W] `rows` of a table, as one tensor [W] for each column.

    An int32 table comes from `pack_pairs`, and `unpack` turns each of its columns into two.
    """
    is_packed = table.dtype == torch.int32
    if torch.compiler.is_compiling():  # single loads fuse into the loop
        rows = rows.clamp(min=0)  # lets the compiler omit its handling of negative indices
        columns = [table[rows, column] for column in range(table.shape[1])]
        return [entry for words in columns for entry in unpack(words)] if is_packed else columns
    block = table.T.gather(1, rows.long().expand(table.shape[1], -1))
    return [entry for pair in zip(*unpack(block)) for entry in pair] if is_packed else list(block)


def group_columns(columns: Vector, group_size: int) -> list[Vector]:
    """Split `columns` into consecutive groups of `group_size`, and drop an incomplete last group."""
    return [columns[start : start + group_size] for start in range(0, len(columns) - group_size + 1, group_size)]


def read_heights(table: Tensor, chart: Tensor, dim: int) -> Heights:
    """Return the height coefficients of the [W] `chart` from an [M, n · (d+1)(d+2)/2] table."""
    return group_columns(read_columns(table, chart), (dim + 1) * (dim + 2) // 2)


def find_maximum(values: Vector) -> tuple[Tensor, Tensor]:
    """Return the index of the largest of a few float32 `values`, if any is positive, and that value to six digits.

    Positive floats are ordered like their bit patterns, so the lowest bits can carry the index through the maximum.
    """
    index_range = 2 ** (len(values) - 1).bit_length()
    maximum = values[0].view(torch.int32) & -index_range
    for index, value in enumerate(values[1:], 1):
        maximum = torch.maximum(maximum, (value.view(torch.int32) & -index_range) | index)
    return maximum & (index_range - 1), maximum.view(torch.float32)
