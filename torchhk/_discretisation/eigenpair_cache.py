"""The eigenpairs that have been computed for one equation. `spectrum`, signatures and layers all read them here."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

MIN_MULTIGRID_NODES = 200_000  # from this node count on, multigrid saves more time than building its levels costs


class Precision(IntEnum):
    """The accuracy of computed eigenpairs, in ascending order."""

    INTERPOLATED = 0  # by multigrid: the values meet the default tolerance, but the vectors have high-frequency error
    SINGLE = 1
    DOUBLE = 2

    @classmethod
    def from_dtype(cls, dtype: torch.dtype) -> "Precision":
        """Return the precision of a Lanczos or dense solve in `dtype`."""
        return cls.DOUBLE if dtype == torch.float64 else cls.SINGLE


class Modes(NamedTuple):
    """Eigenvalues [k] in float64, ascending, and rows [k, n] on all nodes that are orthonormal under the mass.

    Null vectors come first. Where there are fewer than k, the other rows are zero and repeat the last value.
    """

    values: Tensor
    vectors: Tensor

    def satisfies(self, k: int, dtype: torch.dtype) -> bool:
        """Return whether there are at least `k` modes, in a dtype at least as wide as `dtype`."""
        return len(self.values) >= k and self.vectors.dtype.itemsize >= dtype.itemsize


@dataclass(eq=False)
class CacheEntry:
    """The result of one solve, in the layout that the solve produced. The other layout is derived on first use.

    Attributes:
        count: the number of eigenpairs, null vectors included.
        is_complete: whether the equation is known to have no further eigenpairs.
        operator_pairs: in the layout of `SymmetricOperator.compute_eigenpairs`.
        modes: in the layout of layers. Derived ones may be fewer than `count`, or in a narrower dtype.
    """

    count: int
    precision: Precision
    is_complete: bool = False
    operator_pairs: tuple[Tensor, Tensor] | None = None
    modes: Modes | None = None

    def satisfies(self, count: int, precision: Precision) -> bool:
        """Return whether the entry holds the first `count` eigenpairs in at least this `precision`."""
        return (self.is_complete or self.count >= count) and self.precision >= precision


class EigenpairCache:
    """At most one entry for each precision, so that a few precise eigenpairs do not evict many less precise ones.

    It needs no `SymmetricOperator`, so a batch can fill it without assembling a matrix for each shape.
    """

    def __init__(self) -> None:
        self._entries: list[CacheEntry] = []
        self.layer_entry: CacheEntry | None = None  # the entry that a layer or a batch used last

    @property
    def largest_entry(self) -> CacheEntry | None:
        """The entry with the most eigenpairs, or None if the cache is empty."""
        return max(self._entries, key=lambda entry: entry.count, default=None)

    def find_entry(self, count: int, precision: Precision) -> CacheEntry | None:
        """Return the most precise entry that holds `count` eigenpairs in `precision`, or None."""
        candidates = (entry for entry in self._entries if entry.satisfies(count, precision))
        return max(candidates, key=lambda entry: entry.precision, default=None)

    def select_layer_entry(self, count: int, precision: Precision) -> CacheEntry | None:
        """As `find_entry`, but prefer `layer_entry`, so that layers keep their basis within repeated eigenvalues."""
        if self.layer_entry is not None and self.layer_entry.satisfies(count, precision):
            return self.layer_entry
        entry = self.find_entry(count, precision)
        self.layer_entry = entry or self.layer_entry
        return entry

    def add_entry(self, entry: CacheEntry) -> CacheEntry:
        """Add `entry` in place of the entries that it makes redundant, and return it."""
        remaining = [other for other in self._entries if not entry.satisfies(other.count, other.precision)]
        if self.layer_entry is not None and self.layer_entry not in remaining:
            self.layer_entry = entry
        self._entries = [*remaining, entry]
        return entry

    def add_modes(self, modes: Modes) -> None:
        """Add eigenpairs that were computed for a layer."""
        precision = Precision.from_dtype(modes.vectors.dtype)
        self.layer_entry = self.add_entry(CacheEntry(len(modes.values), precision, modes=modes))
