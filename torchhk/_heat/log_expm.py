"""Logarithms of entries of exp(-tS), with a small relative error however small the entry is.

A Chebyshev series gives the entries that are well above its absolute error. The others come from uniformisation, a
series of non-negative terms that is summed in logarithms.
"""

import math

import torch
from torch import Tensor

from .._discretisation.symmetric_operator import SymmetricOperator
from .._linalg.expm import ExpmAction
from .._linalg.sparse import multiply_sparse
from .._util.tensors import enumerate_rows, find_nonzero, gather_rows, iterate_blocks, scatter_sum

CHEBYSHEV_TOLERANCE = 1e-13  # in the operator norm
MIN_CHEBYSHEV_ENTRY = 1e-7  # a smaller entry is too near that tolerance, and is computed by uniformisation
TRUNCATION_EXPONENT = 30  # the omitted terms of the uniformisation sum to at most exp(-30) of the result
MAX_POISSON_MEAN = 10**5  # limits the cost: uniformisation takes about this many sparse products


def compute_log_entries(operator: SymmetricOperator, x: Tensor, y: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Return [B] log exp(-tS)[x, y] and its [B] derivative in t. `x[b]` and `y[b]` are rows of one component."""
    entries, derivatives = _compute_entries(operator, x, y, times)
    small_pairs = find_nonzero(entries < MIN_CHEBYSHEV_ENTRY)
    if len(small_pairs) and not operator.equation.is_markov:
        raise ValueError(
            "a graph with negative weights has no log kernel where its kernel is negative or near zero: the entry of "
            f"x and y is {float(entries.min()):.3g}, below {MIN_CHEBYSHEV_ENTRY:g}; use larger times or nearer pairs"
        )
    log_entries = entries.log()
    log_derivatives = derivatives / entries
    for block in iterate_blocks(len(small_pairs), len(operator.matrix.values), times.device):
        pairs = small_pairs[block]
        log_entries[pairs], log_derivatives[pairs] = _sum_uniformisation(operator, x[pairs], y[pairs], times[pairs])
    return log_entries, log_derivatives


def _compute_entries(operator: SymmetricOperator, x: Tensor, y: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Return [B] exp(-tS)[x, y] and its [B] derivative in t, to the absolute error CHEBYSHEV_TOLERANCE."""
    entries, derivatives = times.new_empty(2, len(times))
    pattern = operator.matrix.pattern
    matrix = pattern.to_csr(operator.matrix.values)
    for pairs in iterate_blocks(len(times), operator.size, times.device, 2**22):
        columns = enumerate_rows(times[pairs])
        unit_vectors = times.new_zeros(operator.size, len(columns))
        unit_vectors.index_put_((x[pairs], columns), times.new_ones(()))
        heat = ExpmAction.apply(
            None, unit_vectors, times[pairs], pattern, operator.resolvent, CHEBYSHEV_TOLERANCE, True
        )[0]
        entries[pairs] = heat[y[pairs], columns]
        derivatives[pairs] = -multiply_sparse(matrix, heat)[y[pairs], columns]
    return entries, derivatives


def _sum_uniformisation(operator: SymmetricOperator, x: Tensor, y: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Return [B] log exp(-tS)[x, y] and its [B] derivative in t, from exp(-tS) = exp(-rt) Σ (rt)^k / k! · P^k.

    With r the largest eigenvalue of S, P = I - S / r has no negative entry and a norm of at most 1. The derivative is
    E[k] / t - r, where the mean is weighted by the terms.
    """
    pattern = operator.matrix.pattern
    rows, columns = pattern.rows.long(), pattern.columns.long()
    rate = operator.matrix.max_eigenvalue
    poisson_means = rate * times
    max_mean = float(poisson_means.max())
    if max_mean > MAX_POISSON_MEAN:
        raise ValueError(
            f"log_heat_kernel needs {max_mean:.3g} sparse products for so small a kernel on this graph, above the "
            f"limit of {MAX_POISSON_MEAN:,}: multiply times by at most {MAX_POISSON_MEAN / max_mean:.2g}"
        )
    transitions = -operator.matrix.values / rate
    transitions[pattern.diagonal] += 1
    log_transitions = transitions.clamp_(min=0).log_()[:, None]

    sources, source_indices = x.unique(return_inverse=True)
    log_powers = times.new_full((operator.size, len(sources)), -torch.inf)  # log P^k[:, sources]
    log_powers.index_put_((sources, enumerate_rows(sources)), times.new_zeros(()))
    log_sum, log_moment = times.new_full((2, len(times)), -torch.inf)
    for k in range(2 * MAX_POISSON_MEAN):
        log_poisson = k * poisson_means.log() - poisson_means - math.lgamma(k + 1)
        log_term = log_poisson + log_powers[y, source_indices]
        log_sum = log_sum.logaddexp(log_term)
        log_moment = log_moment.logaddexp(log_term + math.log(k or 1e-300))
        if k > max_mean:  # a geometric series then bounds the remaining Poisson weights
            log_remainder = log_poisson + (poisson_means / (k + 1 - poisson_means)).log()
            if (log_remainder < log_sum - TRUNCATION_EXPONENT).all():
                break
        log_powers = _sum_rows_in_logarithms(rows, gather_rows(log_powers, columns) + log_transitions, operator.size)
    return log_sum, (log_moment - log_sum).exp() / times - rate


def _sum_rows_in_logarithms(rows: Tensor, log_terms: Tensor, row_count: int) -> Tensor:
    """Return the [row_count, C] log-sum-exp of the [E, C] `log_terms` by their [E] `rows`. Overwrites `log_terms`."""
    maxima = log_terms.new_full((row_count, log_terms.shape[1]), -1e300)
    maxima.scatter_reduce_(0, rows[:, None].expand_as(log_terms), log_terms, "amax")
    scaled_terms = log_terms.sub_(gather_rows(maxima, rows)).exp_()
    return scatter_sum(rows, scaled_terms, row_count).log_().add_(maxima)
