"""Chebyshev series of functions of S: the three-term recurrence, the fit of coefficients, and their sums.

A series is Σ_k c_k T_k(X), where X is a function of S with its spectrum in [-1, 1]. X is given by a `ChebyshevStep`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from .._util.progress import report_progress, track_subtask
from .._util.tensors import is_host_device
from .matrix import SymmetricMatrix
from .sparse import multiply_sparse

CPU_BLOCK_ELEMENTS = 2**21  # in the columns that are summed at once, so that they stay in the cache
GPU_BLOCK_ELEMENTS = 2**27  # the same, enough to occupy a GPU
MIN_BLOCK_COLUMNS = 16  # summed at once however long they are, so that each pass over the matrix serves several
MAX_UNBUFFERED_TIMES = 3  # for this many, adding each term to each sum is faster than a matrix product
MAX_BUFFERED_TERMS = 16  # terms that one matrix product adds to the sums of all times

type ChebyshevStep = Callable[[Tensor, Tensor], Tensor]  # (previous, current) -> 2 X current - previous


def build_product_step(matrix: SymmetricMatrix, lower: float, upper: float, dtype: torch.dtype) -> ChebyshevStep:
    """Return the step for the affine function X of S that maps the eigenvalues [lower, upper] onto [1, -1]."""
    doubled = matrix.build_affine(-4 / (upper - lower), 2 * (upper + lower) / (upper - lower), dtype)
    return lambda previous, current: multiply_sparse(doubled, current, previous)


def iterate_recurrence(step: ChebyshevStep, block: Tensor, term_count: int) -> Iterator[Tensor]:
    """Yield T_k(X) `block` [n, C] for k < `term_count`, by T_{k+1} = 2 X T_k - T_{k-1}.

    A term may be overwritten two steps after it was yielded.
    """
    previous = torch.zeros_like(block)
    current = block.clone(memory_format=torch.contiguous_format)
    yield current
    for k in range(1, term_count):
        previous, current = current, step(previous.contiguous(), current)
        yield current.mul_(0.5) if k == 1 else current


def accumulate_series(total: Tensor, step: ChebyshevStep, block: Tensor, coefficients: Tensor) -> Tensor:
    """Add Σ_k coefficients[k] · T_k(X) `block` to `total` in place, with broadcasting, for a [..., s, C] `block`."""
    terms = iterate_recurrence(step, block.flatten(0, -2), len(coefficients))
    for term, coefficient in zip(terms, coefficients):
        total.addcmul_(term.view(block.shape), coefficient)
    return total


def fit_coefficients(function: Callable[[np.ndarray], np.ndarray], node_count: int, tolerance: float) -> np.ndarray:
    """Return [T, terms] Chebyshev coefficients of T functions of y = (1 - x) / 2, with a tail sum under `tolerance`.

    They are the cosine transform of the values at x = cos θ, y = sin²(θ / 2), for θ = π (j + 1/2) / `node_count`.
    """
    half_angles = np.pi * (np.arange(node_count) + 0.5) / (2 * node_count)
    coefficients = scipy.fft.dct(function(np.sin(half_angles) ** 2), axis=1) / node_count
    coefficients[:, 0] /= 2
    tail_sums = np.abs(coefficients[:, ::-1]).cumsum(1).max(0)[::-1]
    term_count = max(2, int((tail_sums > tolerance).sum()))
    coefficients = coefficients[:, :term_count].copy()
    coefficients[:, 0] += function(np.zeros(1))[:, 0] - coefficients.sum(1)  # exact at y = 0, which conserves heat
    return coefficients


@dataclass(frozen=True)
class ChebyshevSeries:
    """The series Σ_k coefficients[t, k] T_k(X) for T times, which share their terms."""

    time_indices: np.ndarray  # [T] the indices of these times among those of the call
    coefficients: np.ndarray  # [T, terms]
    step: ChebyshevStep
    shift: float | None = None  # if X is a function of (S + shift)⁻¹

    @property
    def term_count(self) -> int:
        return self.coefficients.shape[1]

    def iterate_terms(self, block: Tensor) -> Iterator[Tensor]:
        """Yield T_k(X) `block` [n, C] for each k. A term may be overwritten two steps after it was yielded."""
        return iterate_recurrence(self.step, block, self.term_count)

    def apply_paired(self, block: Tensor) -> Tensor:
        """Apply the series of time t to column t of an [n, T] `block`."""
        return accumulate_series(torch.zeros_like(block), self.step, block, block.new_tensor(self.coefficients.T))

    def apply(self, block: Tensor) -> Tensor:
        """Apply the series of every time to an [n, C] `block`, and return [T, n, C]."""
        element_count = CPU_BLOCK_ELEMENTS if is_host_device(block.device) else GPU_BLOCK_ELEMENTS
        chunks = block.split(max(MIN_BLOCK_COLUMNS, element_count // len(block)), 1)
        sums = []
        for chunk in chunks:
            with track_subtask(chunk.shape[1] / block.shape[1]):
                sums.append(self._sum_terms(chunk))
        return sums[0] if len(sums) == 1 else torch.cat(sums, 2)

    def _sum_terms(self, block: Tensor) -> Tensor:
        coefficients = block.new_tensor(self.coefficients)
        total = block.new_zeros(len(coefficients), block.numel())
        buffer = block.new_empty(min(len(coefficients), MAX_BUFFERED_TERMS), block.numel())
        for k, term in enumerate(self.iterate_terms(block)):
            if len(total) <= MAX_UNBUFFERED_TIMES:
                for index, coefficient in enumerate(self.coefficients[:, k]):
                    total[index].add_(term.view(-1), alpha=coefficient)
            else:
                slot = k % len(buffer)
                buffer[slot] = term.view(-1)
                if slot == len(buffer) - 1 or k == self.term_count - 1:
                    total.addmm_(coefficients[:, k - slot : k + 1], buffer[: slot + 1])
            report_progress(1 / self.term_count)
        return total.view(-1, *block.shape)
