"""The GPU code paths agree with the CPU's, make their tensors on the device, and copy nothing large to the host.

Without a GPU the same algorithms run on the CPU, under `emulate_gpu`.
"""

import math

import gpu_emulation
import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator, make_grid_torus, make_nonmanifold_soup

import torchhk as hk
from torchhk import ChartSettings, Manifold, Settings, shapes
from torchhk._geometry.search.kd_tree import build_kd_tree, query_approximate, query_exact
from torchhk._linalg import cost_model
from torchhk._linalg.multifrontal import MultifrontalFactor, analyse_pattern
from torchhk._linalg.sparse import label_components


def make_raw_scan():
    """Return a noisy cloud with some flipped normals, near-duplicates, sparse outliers and a small component."""
    sphere = shapes.sphere(2500)
    noise = torch.randn(2600, 3, generator=make_generator(7), dtype=torch.float64)
    surface = sphere + 0.04 * noise[:2500]
    near_duplicates = sphere[0] + 1e-9 * noise[:40]
    outliers = 3 * noise[2500:2520]
    small_component = shapes.sphere(40) - 2
    points = torch.cat([surface, near_duplicates, outliers, small_component]) * torch.tensor([1, 1, 0.9])
    signs = (torch.arange(len(points)) % 50 - 0.5).sign()
    return points, None, {"normals": points * signs[:, None]}


PAPER_SETTINGS = Settings.paper(step=0.005, jump=0.025, sharing=3, share=0.5)

# Each factory returns points, faces and the options of the `Manifold`.
SHAPES = {
    "raw scan": make_raw_scan,
    "non-manifold soup": make_nonmanifold_soup,
    "mesh": lambda: (*make_bumpy_sphere(4), {}),
    "open mesh": lambda: (*shapes.hemisphere(4), {"boundary": "absorb"}),
    "dense mesh": lambda: (*make_bumpy_sphere(6), {}),
    "fitted mesh": lambda: (*make_bumpy_sphere(4), {"settings": Settings(ChartSettings(mesh="fitted"))}),
    "cloud": lambda: (shapes.sphere(2500), None, {}),
    "rough cloud": lambda: (shapes.creature(subdivisions=4)[0], None, {}),
    "wide cloud": lambda: (shapes.embed(shapes.sphere(1500), 60), None, {}),
    "paper": lambda: (shapes.sphere(2500), None, {"settings": PAPER_SETTINGS}),
}


@pytest.fixture(params=[math.inf, -math.inf], ids=["products", "solves"])
def force_solver(request, monkeypatch):
    """Make the cost model always choose sparse products, or always a factorisation."""
    monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: request.param)


def compute_walk_results(manifold):
    """Return a kernel row and a diagonal entry with their standard errors, the walkers' mean position and the mass."""
    source = [int(manifold.points[:, 2].argmax())]
    options = {"method": "walk", "walkers": 4000, "seed": 0, "stderr": True}
    row, row_stderr = manifold.heat_kernel(source, [0.2], **options)
    diagonal, diagonal_stderr = manifold.hks([0.2], at=source, **options)
    return {
        "row": row,
        "row_stderr": row_stderr,
        "diagonal": diagonal,
        "diagonal_stderr": diagonal_stderr,
        "mean_position": manifold.walk(source, [0.05], seed=0).positions.mean(2),
        "mass": manifold.mass,
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name == "paper" else name for name in SHAPES]
)
def test_walks_stay_on_the_device_and_agree_with_the_cpu(name, device):
    points, faces, options = SHAPES[name]()
    device_points = points.to(device)
    with emulate_gpu():
        actual = compute_walk_results(Manifold(device_points, faces, **options))
    assert {result.device for result in actual.values()} == {device_points.device}
    actual = {key: result.cpu() for key, result in actual.items()}
    expected = compute_walk_results(Manifold(points, faces, **options))

    mass = actual["mass"]
    torch.testing.assert_close(mass, expected["mass"])
    row_stderr = torch.hypot(actual["row_stderr"], expected["row_stderr"])
    assert (actual["row"] - expected["row"]).abs() @ mass < 2.5 * row_stderr @ mass
    diagonal_tolerance = 4 * torch.hypot(actual["diagonal_stderr"], expected["diagonal_stderr"])
    if name == "paper":
        diagonal_tolerance += 0.1 * actual["diagonal"]
    assert (actual["diagonal"] - expected["diagonal"]).abs() < diagonal_tolerance
    assert (actual["mean_position"] - expected["mean_position"]).norm() < 0.07


# Each has over 1,000 points: too many for a full spectrum, and for a copy to the host.
LAPLACIAN_SHAPES = {
    "mesh": SHAPES["mesh"],
    "open mesh": SHAPES["open mesh"],
    "cloud": lambda: (shapes.sphere(1050), None, {}),
    "wide cloud": lambda: (shapes.embed(shapes.sphere(1050), 30), None, {}),
}


@pytest.mark.usefixtures("force_solver")
@pytest.mark.parametrize("name", LAPLACIAN_SHAPES)
def test_the_laplacian_and_its_gradients_stay_on_the_device_and_agree_with_the_cpu(name, device):
    points, faces, options = LAPLACIAN_SHAPES[name]()
    # This count splits no cluster of eigenvalues, whose members have no individual gradients.
    eigenvalue_count = 15 if name == "open mesh" else 16

    def compute_values_and_gradients(points):
        x = points.clone().requires_grad_()
        m = Manifold(x, faces, **options)
        values = [
            m.spectrum(eigenvalue_count).values,
            m.hks([0.4, 1]),
            m.heat_kernel([7], [0.1]),
            m.diffuse(x[:, :2], [0.1]),
            m.diffuse_channels(x[:, :2], [0.1, 0.2]),
            hk.kde(x[:50], x, 0.3, 2),
        ]
        return values, [torch.autograd.grad(value.square().sum(), x, retain_graph=True)[0] for value in values]

    device_points = points.to(device)
    with emulate_gpu():
        values, gradients = compute_values_and_gradients(device_points)
    expected_values, expected_gradients = compute_values_and_gradients(points)
    assert_close_on_device(values, expected_values, device_points.device, 1e-5)
    assert_close_on_device(gradients, expected_gradients, device_points.device, 2e-3)


def assert_close_on_device(results, expected_results, device, tolerance):
    """Assert that each result is on `device`, and that its relative error in the L2 norm is within `tolerance`."""
    for index, (result, expected) in enumerate(zip(results, expected_results, strict=True)):
        assert result.device == device, index
        assert (result.cpu() - expected).norm() <= tolerance * expected.norm(), index


@pytest.mark.usefixtures("force_solver")
@pytest.mark.parametrize("name", ["dense mesh", "rough cloud", "wide cloud", "paper", "S³"])
def test_results_repeat_bit_for_bit(name, device):
    points, faces, options = (shapes.sphere(1200, 3), None, {}) if name == "S³" else SHAPES[name]()

    def compute_results():
        m = Manifold(points.to(device), faces, **options)
        return m.mass, m.spectrum(4).vectors, m.heat_kernel([3], [0.2], method="walk", walkers=500, seed=0)

    assert [torch.equal(*pair) for pair in zip(compute_results(), compute_results())] == [True] * 3


def test_reduced_precision_products_do_not_change_the_results(device, set_automatic_pair_count):
    set_automatic_pair_count(60)
    points, faces = make_bumpy_sphere(4)
    points = points.float().to(device)
    expected = Manifold(points, faces).hks()
    torch.set_float32_matmul_precision("medium")
    try:
        torch.testing.assert_close(Manifold(points, faces).hks(), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


CLOUDS = {
    "three points": lambda: shapes.sphere(3),
    "surface": lambda: shapes.sphere(20_000),
    "grid": make_grid_torus,
    "solid in R^9": lambda: torch.randn(3000, 9, generator=make_generator()).double(),
    "duplicates and outliers": lambda: torch.cat([shapes.sphere(30).repeat(90, 1), 1e6 * shapes.sphere(5)]),
}


@pytest.mark.parametrize("name", CLOUDS)
def test_the_kd_tree_finds_the_nearest_points(name, device):
    points = CLOUDS[name]().to(device)
    queries = torch.cat([points[-150:], 1.3 * points[:150] + 0.01, 0 * points[:1]])
    tree = build_kd_tree(points)
    all_distances = torch.cdist(queries, points, compute_mode="donot_use_mm_for_euclid_dist")
    for k in (1, min(16, len(points)), min(200, len(points))):
        distances, indices = query_exact(tree, queries, k)
        torch.testing.assert_close(distances, all_distances.topk(k, largest=False).values)
        torch.testing.assert_close(distances, all_distances.gather(1, indices))
        assert (indices.sort().values.diff() > 0).all()


def test_the_approximate_kd_tree_query_is_nearly_always_exact(device):
    tree = build_kd_tree(shapes.sphere(20_000).to(device))
    queries = shapes.sphere(3000, seed=1).to(device)
    _, exact_indices = query_exact(tree, queries, 1)
    assert (query_approximate(tree, queries) == exact_indices[:, 0]).double().mean() > 0.999


@pytest.mark.parametrize("edge_count", [0, 700, 3000])
def test_component_labels_equal_those_of_the_cpu(edge_count, device):
    edges = torch.randint(1500, (2, edge_count), generator=make_generator())
    device_edges = edges.to(device)
    with emulate_gpu():
        labels = label_components(device_edges, 1500)
    assert torch.equal(labels.cpu(), label_components(edges, 1500))


def make_triangle_fan(count):
    """Return a cone whose apex is adjacent to all `count` vertices of its boundary."""
    boundary = torch.arange(count)
    angles = boundary.double() * 2 * math.pi / count
    points = torch.cat([torch.stack([angles.cos(), angles.sin(), 0 * angles], 1), torch.tensor([[0, 0, 1.0]])])
    return points, torch.stack([boundary, boundary.roll(1), torch.full_like(boundary, count)], 1)


FACTORISED_SHAPES = {
    "tiny": lambda: shapes.cube(2),
    "mesh": lambda: make_bumpy_sphere(5),
    "fan": lambda: make_triangle_fan(3000),
    "two curves": lambda: (torch.cat([shapes.sphere(500, 1), shapes.sphere(500, 1) + 5]), None),
    "S³": lambda: (shapes.sphere(1500, 3), None),
}


@pytest.mark.parametrize("name", FACTORISED_SHAPES)
def test_the_multifrontal_factor_solves_and_stays_sparse(name, device):
    points, faces = FACTORISED_SHAPES[name]()
    matrix = Manifold(points.to(device), faces)._inputs.discretisation.operator.matrix
    shifted = matrix.build_affine(1, 1, torch.float64)
    levels = analyse_pattern(matrix.hints.layout, matrix.pattern.rows.long(), matrix.pattern.columns.long())
    factor = MultifrontalFactor(levels, shifted.values(), matrix.size)
    expected = torch.randn(matrix.size, 130, generator=make_generator()).double().to(device)
    torch.testing.assert_close(factor.solve(shifted @ expected), expected)
    assert max(fronts.width for fronts in levels) < (900 if name == "S³" else 8 * matrix.size**0.5)


@pytest.mark.parametrize("is_cloud", [False, True], ids=["mesh", "cloud"])
def test_sampling_and_networks_stay_on_the_device(is_cloud, device):
    points, faces = make_bumpy_sphere(3)
    points = points.to(device)
    faces = None if is_cloud else faces.to(device)
    other_points = make_bumpy_sphere(3, seed=1)[0].to(device)
    network = hk.nn.DiffusionNet(3, 2, 8, 1).to(device)
    times = points.new_tensor([0.01, 0.03])
    with emulate_gpu():
        m = Manifold(points, faces, settings=Settings(walk=hk.WalkSettings(compile=False)))
        walk = m.walk(points[:2], times, walkers=4, paired=True, seed=0)
        continued_walk = m.walk(walk, times, drift=lambda x, t: x.roll(1, 1), seed=0)
        scores = network(torch.cat([points, other_points]), [(points, faces), (other_points, faces)])
        results = [continued_walk.read(points), continued_walk.exit_times, scores]
        if is_cloud:  # a mesh would be refined first, which is slow in the emulation
            results.append(m.bridge(points[:1], points[5:6], times[1], times[:1], walkers=4, seed=0).positions)
    assert {result.device for result in results} == {points.device}
    torch.testing.assert_close(scores[: len(points)], network(points, m), rtol=0, atol=1e-3)


def test_data_sets_stay_on_the_device_and_agree_with_the_cpu(device, monkeypatch):
    monkeypatch.setattr(gpu_emulation, "MAX_DOWNLOAD_ELEMENTS", math.inf)  # the host orders the graph's nodes
    tree = shapes.tree(900, 60)[0]
    points = torch.cat([tree, tree[::9] + 1e3])

    def compute_results(x):
        m = Manifold(x)
        fitted = hk.DiffusionMap(3).fit(x)
        return m.mass, m.heat_kernel([7], m.automatic_times()[:1]), fitted.eigenvalues_, fitted.transform(1.001 * x)

    device_points = points.to(device)
    with emulate_gpu():
        results = compute_results(device_points)
    assert_close_on_device(results, compute_results(points), device_points.device, 1e-3)
    pseudotime = hk.DiffusionMap().fit(device_points).pseudotime(0)
    torch.testing.assert_close(pseudotime, hk.DiffusionMap().fit(points).pseudotime(0).to(device))


def test_bags_of_features_stay_on_the_device_and_agree_with_the_cpu(device, monkeypatch):
    monkeypatch.setattr(gpu_emulation, "MAX_DOWNLOAD_ELEMENTS", math.inf)  # the host fits the vocabulary
    pairs = [make_bumpy_sphere(2, seed) for seed in range(2)]
    device_pairs = [(points.to(device), faces.to(device)) for points, faces in pairs]
    bag = hk.BagOfFeatures(4, method="laplacian")
    with emulate_gpu():
        features = bag.fit_transform(device_pairs)
    assert_close_on_device([features], [bag.transform(pairs)], device_pairs[0][0].device, 1e-3)
