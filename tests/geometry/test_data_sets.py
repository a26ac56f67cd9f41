"""Classification of points as data, and the results on the adaptive kernel."""

import math

import numpy as np
import pytest
import scipy
import torch
from helpers import make_generator
from sklearn import datasets

import torchhk as hk
from torchhk import DataSettings, Manifold, Settings, shapes
from torchhk._geometry.search import faiss_index
from torchhk._geometry.search.neighbours import NeighbourSearch
from torchhk._geometry.search.projection import compute_neighbour_axes

KERNEL_SETTINGS, CELL_SETTINGS = (Settings(data=DataSettings(kernel=choice)) for choice in (True, False))


def sample_gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=make_generator(seed), dtype=torch.float64)


def sample_uniform(*shape):
    return torch.rand(*shape, generator=make_generator(), dtype=torch.float64)


def is_data_set(manifold):
    return "adaptive kernel" in repr(manifold)


def make_sphere_with_segment():
    """The segment leaves the sphere's span, since points that span three dimensions are a scanned shape."""
    sphere = torch.nn.functional.pad(shapes.sphere(1000), (0, 1))
    segment = sphere[0] + torch.nn.functional.pad(2 * sample_uniform(400, 1), (3, 0))
    return shapes.embed(torch.cat([sphere, segment]), 30)


DATA_SETS = {
    "digits": lambda: datasets.load_digits().data,
    "tumours": lambda: datasets.load_breast_cancer().data,
    "wines": lambda: datasets.load_wine().data,
    "a noisy tree": lambda: shapes.tree()[0],
    "a slightly noisy tree": lambda: shapes.tree(noise=0.2)[0],
    "two dimensions": make_sphere_with_segment,
    "a blob in a ring": lambda: torch.cat([shapes.sphere(500, 1), 0.4 * sample_gaussian(500, 2)]),
    "a steep density": lambda: (1.5 * sample_gaussian(1000, 4)).exp(),
    "a solid in ten dimensions": lambda: sample_uniform(1000, 10),
}
MANIFOLDS = {
    "S⁸": (8, lambda: shapes.embed(shapes.sphere(2000, 8), 100)),
    "a torus of four dimensions": (
        4,
        lambda: torch.view_as_real((2j * math.pi * sample_uniform(4000, 4)).exp()).flatten(1),
    ),
    "a dense curve with noise": (1, lambda: shapes.sphere(20_000, 1) + 0.008 * sample_gaussian(20_000, 2)),
    "a cube": (5, lambda: shapes.embed(sample_uniform(2000, 5), 20)),
    "a sphere with noise": (2, lambda: shapes.embed(shapes.sphere(2000), 10) + 0.02 * sample_gaussian(2000, 10)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DATA_SETS)
def test_real_and_irregular_points_are_data(name, device):
    manifold = Manifold(DATA_SETS[name]()).to(device)
    assert is_data_set(manifold)
    assert f"dim={manifold.dim}," in repr(manifold)
    assert not manifold.components.any()
    assert float(manifold.mass.sum()) == pytest.approx(1)


@pytest.mark.parametrize("name", MANIFOLDS)
def test_manifolds_keep_their_charts(name, device):
    manifold = Manifold(MANIFOLDS[name][1]().to(device))
    assert (is_data_set(manifold), manifold.dim) == (False, MANIFOLDS[name][0])


def test_explicit_dim_gets_charts_only_if_it_fits():
    assert is_data_set(Manifold(DATA_SETS["digits"](), dim=6))
    assert not is_data_set(Manifold(sample_uniform(1000, 10), dim=10))
    assert not is_data_set(Manifold(DATA_SETS["digits"](), dim=6, settings=CELL_SETTINGS))


@pytest.mark.filterwarnings("ignore:the points")
@pytest.mark.parametrize(("ambient_dim", "noise"), [(2, 5), (3, 5), (8, 0), (60, 0.05), (60, 4)])
def test_connected_neighbour_graph_is_never_split(ambient_dim, noise):
    points = shapes.tree(1000, ambient_dim, noise)[0]
    neighbour_lists = torch.cdist(points, points).topk(6, largest=False)[1].numpy()
    graph = scipy.sparse.csr_array((np.ones(neighbour_lists.size), neighbour_lists.ravel(), 6 * np.arange(1001)))
    assert scipy.sparse.csgraph.connected_components(graph, directed=False)[0] == 1
    assert not Manifold(points).components.any()
    batch = hk.Batch([points, points + 1])
    assert batch.volumes.tolist() == pytest.approx([float(Manifold(points).mass.sum())] * 2, rel=0.01)


def test_circles_that_are_one_spacing_apart_are_never_split():
    angles = torch.arange(300).double() * 2 * torch.pi / 300
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    points = torch.cat([circle, circle + torch.tensor([2 + angles[1], 0])])
    assert Manifold(points, dim=1).components.any()
    assert not Manifold(points).components.any()


def test_near_duplicates_stay_connected():
    points = sample_gaussian(400, 12)
    manifold = Manifold(torch.cat([points, 0.1 * points[0] + 1e-9 * sample_gaussian(30, 12, seed=1)]))
    assert manifold.spectrum(2).values[1] > 1e-3 * Manifold(points).spectrum(2).values[1]


@pytest.mark.parametrize(("dim", "noise"), [(1, 0), (2, 0), (3, 0), (2, 0.01)])
def test_time_scale_matches_flat_space_at_typical_spacing(dim, noise, device):
    points = shapes.embed(shapes.sphere(2500, dim), 60) + noise * sample_gaussian(2500, 60)
    manifold = Manifold(points.to(device), settings=KERNEL_SETTINGS)
    assert manifold.dim == dim
    first_eigenvalue = float(manifold.spectrum(dim + 2).values[1:].mean())
    assert 0.6 * dim < first_eigenvalue < 1.15 * dim


@pytest.fixture(scope="module")
def tree():
    points, depths = shapes.tree(800)
    return points, depths, Manifold(points)


def test_rows_signatures_and_diffusion_match_matrix_exponential(tree, device):
    manifold = tree[2].to(device)
    time = float(manifold.time_unit) / 500
    mass = manifold.mass
    expected = torch.linalg.matrix_exp(-time * manifold.stiffness.to_dense() / mass[:, None]) / mass
    torch.testing.assert_close(manifold.heat_kernel([0, 400], [time])[0], expected[[0, 400]], atol=1e-4, rtol=0)
    torch.testing.assert_close(manifold.hks([time])[:, 0], expected.diagonal(), atol=0, rtol=2e-3)
    torch.testing.assert_close(manifold.diffuse(mass, [time])[0], expected @ mass**2, atol=0, rtol=1e-5)
    torch.testing.assert_close(manifold.log_heat_kernel(0, [5, 9], time), expected[0, [5, 9]].log(), atol=1e-4, rtol=0)
    assert manifold.hks().isfinite().all()
    assert hk.Batch([manifold, manifold]).hks([time]).allclose(manifold.hks([time]).repeat(2, 1), rtol=2e-3)


def test_walkers_end_on_nodes_and_match_the_kernel(tree, device):
    manifold = tree[2].to(device)
    depths = tree[1].to(device)
    time = float(manifold.time_unit) / 100
    walk = manifold.walk([300], [time], walkers=4000, seed=0)
    distances, end_nodes = torch.cdist(walk.positions[0, 0], manifold.points).min(1)
    assert distances.max() < 1e-4
    assert float(depths[end_nodes].mean()) == pytest.approx(float(manifold.diffuse(depths, [time])[0, 300]), abs=3)
    rows = [manifold.heat_kernel([300], [time], method=method, seed=0) for method in ("walk", "laplacian")]
    assert (rows[0] - rows[1]).abs() @ manifold.mass < 0.05


def test_position_source_at_a_node_equals_index_source(tree):
    points, _, manifold = tree
    time = float(manifold.time_unit) / 100
    torch.testing.assert_close(manifold.heat_kernel(points[[7]], [time]), manifold.heat_kernel([7], [time]))
    torch.testing.assert_close(manifold.distance(points[[7]]), manifold.distance([7]))


@pytest.mark.parametrize("noise", [0.5, 2, 5])
def test_distances_along_the_tree_exclude_noise(noise, device):
    points, depths = shapes.tree(noise=noise)
    actual = Manifold(points.to(device)).distance([0])[0].cpu()
    assert scipy.stats.spearmanr(actual, depths)[0] > 0.98
    assert float(actual.sum() / depths.sum()) == pytest.approx(1, abs=0.12)


def test_spectrum_is_equivariant_under_similarity_transforms(tree):
    points, _, manifold = tree
    transformed = Manifold(1e3 * shapes.embed(points, 300) + 1e6)
    torch.testing.assert_close(transformed.spectrum(6).values * 1e6, manifold.spectrum(6).values, rtol=0.1, atol=1e-12)
    rebuilt = Manifold(1e-3 * transformed.points.flip(1))
    torch.testing.assert_close(rebuilt.spectrum(6).values, transformed.spectrum(6).values * 1e6, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize(("rank", "ambient_dim"), [(8, 8), (8, 120), (120, 120)])
def test_gradients_in_the_points(rank, ambient_dim, device):
    points = shapes.embed(sample_gaussian(150, rank) / torch.arange(1, rank + 1).sqrt(), ambient_dim).to(device)
    step = sample_gaussian(150, ambient_dim, seed=1).to(device)
    weights = sample_gaussian(150, seed=2).to(device)

    def compute_losses(points):
        manifold = Manifold(points, dim=5, settings=KERNEL_SETTINGS)
        return (
            manifold.spectrum(4).values.sum(),
            manifold.heat_kernel([0], [0.3])[0, 0] @ weights,
            manifold.distance([0])[0] @ weights,
        )

    differentiable = points.clone().requires_grad_()
    for actual, upper, lower in zip(
        compute_losses(differentiable), compute_losses(points + 1e-7 * step), compute_losses(points - 1e-7 * step)
    ):
        derivative = (torch.autograd.grad(actual, differentiable, retain_graph=True)[0] * step).sum()
        assert float(derivative) == pytest.approx(float(upper - lower) / 2e-7, rel=2e-3)


def test_far_clusters_keep_their_own_neighbours(device):
    """The cluster offsets span more principal axes than the initial projection has."""
    local_offsets = torch.nn.functional.pad(sample_gaussian(2400, 3), (297, 0))
    points = local_offsets + torch.nn.functional.pad(
        1e4 * sample_gaussian(80, 200, seed=1), (0, 100)
    ).repeat_interleave(30, 0)
    manifold = Manifold(points.to(device), settings=KERNEL_SETTINGS, repair=False)
    nearest = (
        torch.cdist(*[local_offsets.view(80, 30, -1)] * 2).topk(11, largest=False)[1]
        + 30 * torch.arange(80)[:, None, None]
    )
    assert (manifold.stiffness.to_dense().cpu().gather(1, nearest.view(2400, 11)) != 0).double().mean() > 0.999
    assert not manifold.components.any()


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_axes_that_omit_only_noise_are_not_doubled():
    """The true neighbours of every row are the rows with the least noise, which no projection finds."""
    noise_levels = (torch.arange(1000) % 50 > 0)[:, None]
    signal = torch.nn.functional.pad(8 * sample_gaussian(1000, 4), (0, 996))
    points = signal + noise_levels * sample_gaussian(1000, 1000, seed=1)
    assert compute_neighbour_axes(points, 10).shape == (1000, 10)
    assert compute_neighbour_axes(points.add(5).to_sparse_csr(), 10).shape == (1000, 10)


def test_distances_in_a_small_data_set_are_at_least_the_chords(device):
    points = torch.as_tensor(scipy.stats.zscore(datasets.load_wine().data), device=device)
    distances = Manifold(points).distance()
    assert (distances >= (1 - 1e-9) * torch.cdist(points, points) - 1e-6).all()
    assert not distances.diagonal().any()
    torch.testing.assert_close(Manifold(points).distance([3, 90, 170], reduce="min"), distances[[3, 90, 170]].amin(0))
    assert (distances <= (distances[:, :, None] + distances).amin(1) + 1e-9).all()


def test_the_search_is_widened_to_its_recall_and_reports_it(monkeypatch):
    monkeypatch.setattr(faiss_index, "MAX_FLAT_POINTS", 1000)
    points = sample_gaussian(4000, 12)
    expected = torch.cdist(points, points).topk(11, largest=False)[0][:, -1:]
    for target_recall in (0.5, 0.95):
        search = NeighbourSearch(points, recall=target_recall)
        true_recall = float((search.query_all_points(11)[0][:, 1:] <= expected + 1e-9).double().mean())
        assert search.measure_recall() == pytest.approx(true_recall, abs=0.04)
        assert true_recall > target_recall - 0.03


def test_explain_describes_the_data_model(capsys):
    Manifold(shapes.embed(shapes.tree(400)[0], 200)).explain([0], [100.0])
    output = capsys.readouterr().out
    for phrase in ("dimension about 1", "adaptive kernel", "50 principal axes", "recall of 1.00", "one step"):
        assert phrase in output


def test_save_and_load_preserve_data_classification(tree, tmp_path):
    manifold = tree[2]
    manifold.save(tmp_path / "tree.npz")
    rebuilt = hk.load(tmp_path / "tree.npz")
    assert repr(rebuilt) == repr(manifold)
    torch.testing.assert_close(rebuilt.heat_kernel([0], [1e3]), manifold.heat_kernel([0], [1e3]))
    torch.testing.assert_close(rebuilt.distance([0]), manifold.distance([0]))
    assert not is_data_set(hk.load(tmp_path / "tree.npz", settings=CELL_SETTINGS))
    settings = Settings(data=DataSettings(alpha=0))
    expected_mass = Manifold(tree[0], settings=settings).mass
    assert not torch.allclose(expected_mass, manifold.mass)
    torch.testing.assert_close(hk.load(tmp_path / "tree.npz", settings=settings).mass, expected_mass)
    with pytest.raises(ValueError, match="no boundary of its own"):
        hk.load(tmp_path / "tree.npz", boundary="absorb").hks()


def test_data_supports_duplicates_missing_rows_masks_and_potentials(tree):
    points, _, manifold = tree
    with_defects = Manifold(torch.cat([points, points[:50], math.nan * points[:1]]))
    torch.testing.assert_close(with_defects.spectrum(4).values, manifold.spectrum(4).values, rtol=1e-3, atol=1e-12)
    constrained = Manifold(points, boundary=torch.arange(800) == 0, potential=1e-3)
    assert constrained.spectrum(1).values[0] > 1.001e-3


@pytest.mark.parametrize(
    "call",
    [
        lambda manifold: manifold.gradient(manifold.mass),
        lambda manifold: manifold.tangent_frames,
        lambda manifold: manifold.gradient_matrices,
        lambda manifold: manifold.scalar_curvature,
        lambda manifold: manifold.short_time_hks([1.0]),
        lambda manifold: manifold.short_time_kernel([0], [1.0]),
        lambda manifold: manifold.bridge([0], [1], 1.0, [0.5]),
        lambda manifold: manifold.log_heat_kernel(manifold.points[:1], 0, 1.0),
        lambda manifold: hk.nn.DiffusionNet(1, 1, width=4, blocks=1)(torch.ones(800, 1), manifold),
    ],
)
def test_chart_operations_on_data_raise_with_remedy(call, tree):
    with pytest.raises(ValueError, match=r"taken as data.*kernel=False"):
        call(tree[2])


def test_settings_that_conflict_with_the_kernel_raise():
    with pytest.raises(ValueError, match="bare points"):
        Manifold(*shapes.icosphere(1), settings=KERNEL_SETTINGS)
    with pytest.raises(ValueError, match="makes no charts"):
        Settings(charts=hk.ChartSettings(neighbours=12), data=KERNEL_SETTINGS.data)
    with pytest.raises(ValueError, match="neighbours must be"):
        DataSettings(neighbours=1)
