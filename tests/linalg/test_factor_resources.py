"""Factorisations fit in memory or are refused, release what they allocate, and can be shared by threads."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import numpy as np
import psutil
import pytest
import scipy
import torch
from helpers import make_bumpy_sphere

from torchhk import Manifold, shapes
from torchhk._geometry.search.faiss_index import FaissIndex
from torchhk._linalg import cholesky
from torchhk._linalg.cholesky import Resolvent
from torchhk._linalg.fill import iterate_fill_bounds


def get_matrix(m):
    return m._inputs.discretisation.operator.matrix


def make_graph_matrix(graph):
    return get_matrix(Manifold.from_graph(nx.to_scipy_sparse_array(graph, dtype=float)))


@pytest.mark.parametrize(
    "make_matrix",
    [
        lambda: get_matrix(Manifold(*shapes.icosphere(4))),
        lambda: make_graph_matrix(nx.grid_graph([11] * 3)),
        lambda: make_graph_matrix(nx.random_labeled_tree(2000, seed=0)),
    ],
)
def test_fill_bounds_descend_to_about_a_minimum_degree_factor(make_matrix):
    matrix = make_matrix()
    shifted = matrix.build_affine(1, 1, torch.float64)
    arrays = shifted.values().numpy(), shifted.col_indices().numpy(), shifted.crow_indices().numpy()
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    fill = scipy.sparse.linalg.splu(scipy.sparse.csc_array(arrays), **options).L.count_nonzero()
    bounds = list(iterate_fill_bounds(matrix))
    assert bounds == sorted(bounds, reverse=True)
    assert 0.9 * fill < bounds[-1] < 2.5 * fill  # on a surface, nested dissection is the better order


def test_a_factor_that_does_not_fit_raises_memory_error(monkeypatch):
    pytest.importorskip("cholespy")
    matrix = make_graph_matrix(nx.grid_graph([14] * 3))  # its factor takes 2 MB, and the workspace 3.4 MB
    free_byte_counts = iter([10**6, 4 * 10**6, 10**7])
    monkeypatch.setattr(cholesky, "get_free_memory", lambda device: next(free_byte_counts))
    for _ in range(2):
        with pytest.raises(MemoryError, match=r"factorisation of 2,744 points needs up to .* use fewer points"):
            Resolvent(matrix).get_inverse(1.0)
    ones = torch.ones(matrix.size, 1).double()
    torch.testing.assert_close(Resolvent(matrix).get_inverse(1.0)(ones), ones)


def test_deleted_factors_leave_no_right_hand_sides_behind():
    matrix = make_graph_matrix(nx.path_graph(10_000))
    block = torch.ones(matrix.size, 16).double()

    def measure_resident_bytes(factor_count):
        for _ in range(factor_count):
            Resolvent(matrix).get_inverse(1.0)(block)
        gc.collect()
        return psutil.Process().memory_info().rss

    initial_bytes = measure_resident_bytes(5)
    assert measure_resident_bytes(40) - initial_bytes < 10 * block.nbytes


def run_in_threads(function, arguments):
    """Return `function` of each argument, from four threads that switch as often as possible."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(function, arguments))
    finally:
        sys.setswitchinterval(interval)


def test_a_factor_can_be_deleted_before_its_first_solve():
    resolvent = Resolvent(get_matrix(Manifold(*shapes.icosphere(2))))
    inverse = weakref.ref(resolvent.get_inverse(10.0))
    del resolvent
    assert inverse() is None


def test_threads_share_a_faiss_index():
    pytest.importorskip("faiss")
    points = np.random.default_rng(0).random((3000, 3), np.float32)
    index = FaissIndex(points, 4)
    expected = {k: index(points[:50], k) for k in (1, 150)}  # 150 neighbours need more cells
    assert all(run_in_threads(lambda k: torch.equal(index(points[:50], k), expected[k]), [1, 150] * 60))


def test_threads_share_a_manifold():
    def compute_results(m, index):
        time = [10.0 ** (1 + index % 5)]  # more shifts than a cache holds
        calls = m.heat_kernel([index], time), m.heat_kernel([3], time, at=[index]), m.distance([index])
        return *calls, m.spectrum(2 + index).values

    shared, private = (Manifold(*make_bumpy_sphere()) for _ in range(2))
    expected = [compute_results(private, index) for index in range(12)]
    actual = run_in_threads(lambda index: compute_results(shared, index), range(12))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7)
