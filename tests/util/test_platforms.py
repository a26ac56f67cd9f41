"""Results do not depend on the operating system, or on whether FAISS and cholespy are installed."""

import math
import sys
import types

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere, make_generator

from torchhk import Manifold, Settings, shapes
from torchhk._geometry.search import faiss_index, neighbours
from torchhk._geometry.search.faiss_index import FaissIndex
from torchhk._geometry.search.neighbours import NeighbourSearch
from torchhk._linalg import cholesky, cost_model

requires_faiss = pytest.mark.skipif(sys.platform != "linux", reason="needs FAISS")


def mock_platform(platform, monkeypatch):
    """Make the neighbour search see `platform`. FAISS is installed only on Linux."""
    monkeypatch.setattr(neighbours, "sys", types.SimpleNamespace(platform=platform))
    if platform != "linux":
        monkeypatch.setitem(sys.modules, "faiss", None)


@pytest.fixture(params=[sys.platform, "win32"])
def each_platform(request, monkeypatch):
    mock_platform(request.param, monkeypatch)


def make_clusters(cluster_count, cluster_size, separation):
    """Return unit Gaussian clusters in 20 coordinates, whose centres have the standard deviation `separation`."""
    centres = separation * torch.randn(cluster_count, 1, 20, generator=make_generator(), dtype=torch.float64)
    offsets = torch.randn(cluster_count, cluster_size, 20, generator=make_generator(1), dtype=torch.float64)
    return (centres + offsets).flatten(0, 1)


CLOUD_FACTORIES = {
    "two distant clusters": lambda: make_clusters(2, 400, 1e3),
    "beyond float64 products": lambda: make_clusters(3, 200, 1e10),
    "many small clusters": lambda: make_clusters(40, 20, 1e4),
    "nested clusters": lambda: make_clusters(6, 100, 1e4) + 1e9 * (torch.arange(600) % 2)[:, None],
    "duplicates": lambda: make_clusters(2, 20, 1e4).repeat(15, 1),
    "an outlier whose square overflows": lambda: torch.cat([make_clusters(1, 300, 0), 1e30 * make_clusters(1, 1, 0)]),
    "scale 1e30": lambda: 1e30 * make_clusters(2, 200, 1e3),
    "scale 1e-30": lambda: 1e-30 * make_clusters(2, 200, 1e3),
}


@pytest.mark.parametrize("name", CLOUD_FACTORIES)
def test_neighbour_search_in_many_coordinates_is_exact(name, each_platform, device):
    points = CLOUD_FACTORIES[name]().to(device)
    distances, indices = NeighbourSearch(points)(points, 10)
    exact_distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    torch.testing.assert_close(distances, exact_distances.topk(10, largest=False)[0], rtol=1e-6, atol=0)
    torch.testing.assert_close(distances, exact_distances.gather(1, indices), rtol=1e-6, atol=0)


def test_distant_spheres_in_many_coordinates_keep_their_area(each_platform):
    points = torch.cat([shapes.sphere(600), shapes.sphere(600) + 1e4])
    assert Manifold(shapes.embed(points, 64), dim=2).mass.sum().item() == pytest.approx(8 * math.pi, rel=0.01)


def test_nan_query_is_rejected(each_platform):
    points = make_clusters(1, 50, 0)
    with pytest.raises(ValueError, match="NaN"):
        NeighbourSearch(points)(points[:2] * torch.tensor([[1], [math.nan]]), 3)


@requires_faiss
def test_faiss_search_terminates_after_probing_all_cells():
    points = shapes.sphere(1200).float().numpy()
    indices = FaissIndex(points, 4)(np.stack([points[0], points[0] * np.nan]), 1200)
    assert indices[0].sort()[0].tolist() == list(range(1200))


@requires_faiss
@pytest.mark.parametrize("spread", [1, 1e-4])
def test_cell_search_by_matrix_products_gives_the_neighbours_of_a_scan(spread, monkeypatch):
    """Half of the points lie in clusters, which float32 products cannot resolve at the smaller `spread`."""
    points = torch.randn(3000, 3, generator=torch.Generator().manual_seed(0)) + 5
    points[:1500] = points[1500:1550].repeat(30, 1) + spread * points[:1500]
    index = FaissIndex(points.numpy(), 4)

    def search_neighbours(product_threshold):
        monkeypatch.setattr(faiss_index, "MIN_PAIRS_FOR_PRODUCTS", product_threshold)
        return index(points.numpy(), 8).sort()[0]

    assert (search_neighbours(0) == search_neighbours(math.inf)).all(1).double().mean() > 0.99


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_paper_lookup_works_without_faiss(platform, monkeypatch):
    mock_platform(platform, monkeypatch)
    points = shapes.sphere(1200)
    m = Manifold(points, settings=Settings.paper(step=0.002, jump=0.01))
    positions = m.walk([0], [0.1], walkers=1000, seed=0).positions
    assert (positions @ points[0]).mean().item() == pytest.approx(math.exp(-0.2), abs=0.03)


def test_multifrontal_factor_is_the_fallback_without_cholespy(monkeypatch):
    def compute_results():
        m = Manifold(*make_bumpy_sphere(3))
        return m.spectrum(8).values, m.heat_kernel([0], [0.3])

    expected = compute_results()
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: -math.inf)
    monkeypatch.setitem(sys.modules, "cholespy", None)
    torch.testing.assert_close(compute_results(), expected, rtol=1e-4, atol=1e-6)
    monkeypatch.setattr(cholesky, "estimate_factor_bytes", lambda _: 2**60)
    with pytest.raises(MemoryError, match="install cholespy"):
        compute_results()
