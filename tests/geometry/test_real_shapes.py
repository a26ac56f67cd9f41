"""Default settings on real meshes and scans, against the intrinsic Delaunay Laplacian."""

import pytest
import robust_laplacian
import scipy
import torch
from helpers import compute_delaunay_rows, compute_l1_error, compute_rms_error, get_walked_value

import torchhk
from torchhk import Manifold, reference


def read_mesh(data, name):
    points, faces = torchhk.read(next((data / "shapes").glob(f"{name}.*")))
    used_vertices, faces = faces.unique(return_inverse=True)
    return points[used_vertices], faces


@pytest.mark.default_compile_policy
@pytest.mark.parametrize("name", ["spot", "cow", "human", "cat", "scorpion", "blub_fish", "fandisk", "face", "bunny"])
def test_rows_of_meshes(name, data, device):
    points, faces = read_mesh(data, name)
    sources = [len(points) // 3, int(points[:, 0].argmin())]
    expected, times, mass = compute_delaunay_rows(
        points, faces, sources, [0.004, 0.03] if len(points) < 10_000 else [0.004]
    )
    manifold = Manifold(points.to(device), faces)
    assert (
        compute_l1_error(
            get_walked_value(manifold.heat_kernel(sources, times, seed=0, stderr=True), 0), expected, mass
        ).max()
        < 0.05
    )
    assert compute_l1_error(manifold.heat_kernel(sources, times, method="laplacian"), expected, mass).max() < 0.01


def test_walkers_do_not_cross_thin_fins(data, device):
    points, faces = read_mesh(data, "blub_fish")
    manifold = Manifold(points.to(device), faces)
    sources = torch.cat([points.argmax(0), points.argmin(0)])
    time = 2e-4 * float(manifold.mass.sum())
    distances, nearest = torch.cdist(
        manifold.walk(sources, [time], walkers=500, seed=0).positions[0].cpu(), points
    ).min(2)
    edges = (points[faces] - points[faces.roll(1, 1)]).norm(dim=2).amax(1).repeat_interleave(3)
    longest = torch.zeros(len(points)).double().scatter_reduce(0, faces.flatten(), edges, "amax")
    assert (distances < longest[nearest]).all()
    assert reference.geodesic_distance(points, faces, sources).gather(1, nearest).max() < 9 * time**0.5


@pytest.mark.parametrize("name", ["human", "blub_fish", "scorpion"])
@pytest.mark.slow
def test_vertex_cloud_matches_mesh_rows(name, data, device):
    points, faces = read_mesh(data, name)
    sources = list(range(0, len(points), len(points) // 8))
    expected, times, mass = compute_delaunay_rows(points, faces, sources, [0.004])
    stiffness, lumped = robust_laplacian.point_cloud_laplacian(points.numpy())
    baseline_error = compute_l1_error(
        reference.rows(stiffness, lumped.diagonal(), sources, times), expected, mass
    ).mean()
    for method in ("walk", "laplacian"):
        rows = Manifold(points.to(device)).heat_kernel(sources, times, method=method, seed=0)
        assert compute_l1_error(rows, expected, mass).mean() < max(0.06, baseline_error / 2)


@pytest.mark.parametrize("name", ["spot", "cow", "scorpion", "cat"])
@pytest.mark.default_compile_policy
def test_walker_density_on_vertex_cloud_matches_mesh(name, data, device):
    points, faces = read_mesh(data, name)
    sources = list(range(0, len(points), len(points) // 6))
    mesh = Manifold(*torchhk.shapes.subdivide(points, faces))
    time = 0.004 * float(mesh.mass.sum())
    tree = scipy.spatial.cKDTree(mesh.points)
    end_positions = Manifold(points.to(device)).walk(sources, [2 * time / 3], walkers=8000, seed=0).positions[0].cpu()
    distances, nearest = map(torch.as_tensor, tree.query(end_positions))
    assert (distances < 1e-6 * time**0.5).double().mean() < 0.01
    density = torch.stack([row.bincount(minlength=len(mesh)) for row in nearest], 1) / (8000 * mesh.mass[:, None])
    assert (
        compute_l1_error(mesh.diffuse(density, [time / 3]).mT, mesh.heat_kernel(sources, [time]), mesh.mass).median()
        < 0.04
    )


@pytest.mark.parametrize("name", ["spot", "cow", "scorpion"])
@pytest.mark.slow
def test_paper_settings_on_vertex_cloud_match_mesh_rows(name, data, device):
    points, faces = read_mesh(data, name)
    sources = list(range(0, len(points), len(points) // 12))
    expected, times, mass = compute_delaunay_rows(points, faces, sources, [0.004])
    rows = Manifold(points.to(device), settings=torchhk.Settings.paper()).heat_kernel(sources, times, seed=0)
    assert compute_l1_error(rows, expected, mass).median() < 0.25


@pytest.mark.parametrize(
    "name", ["clouds/bun000.ply", "clouds/autzen_lidar.ply", "shapes/dragon.ply", "shapes/bunny.ply"]
)
@pytest.mark.slow
def test_the_methods_agree_on_raw_scans(name, data, device):
    manifold = torchhk.load(data / name).to(device)
    sources = list(range(1000, len(manifold), len(manifold) // 4))
    times = [0.004 * float(manifold.mass.sum())]
    actual = get_walked_value(manifold.heat_kernel(sources, times, seed=0, stderr=True))
    laplacian_rows = manifold.heat_kernel(sources, times, method="laplacian")
    assert compute_l1_error(actual, laplacian_rows, manifold.mass).max() < 0.1
    for rows in (actual, laplacian_rows):
        torch.testing.assert_close(rows @ manifold.mass, torch.ones_like(rows[..., 0]), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_signatures_of_the_armadillo(data, device):
    """The reference is subdivided: at the shorter time, the input mesh's Laplacian is itself 2.6% off."""
    points, faces = read_mesh(data, "armadillo")
    manifold = Manifold(points.to(device), faces)
    at = list(range(0, len(points), 1500))
    times = [fraction * manifold.time_unit for fraction in (0.0002, 0.001)]
    expected = Manifold(*torchhk.shapes.subdivide(points, faces)).hks(times, at=at, method="laplacian")
    assert compute_rms_error(manifold.hks(times)[at], expected).max() < 0.01


@pytest.mark.slow
def test_every_sample_file_gives_a_finite_kernel(data, device):
    for path in sorted((data / "formats").iterdir()):
        manifold = torchhk.load(path).to(device)
        times = [0.05 * float(manifold.mass.sum()) ** (2 / manifold.dim)]
        if manifold.faces is None:  # a cloud has no finer copy, so its own points must be able to sum the row
            times = [max(times[0], 3 * float(manifold.mass.max()) ** (2 / manifold.dim))]
        for method in ("walk", "laplacian"):
            fine = manifold.refined(4) if method == "walk" else manifold  # dense enough to sum a walked row
            rows = fine.heat_kernel([0], times, method=method, walkers=500, seed=0)
            assert float(rows @ fine.mass) == pytest.approx(1, abs=1e-4), path.name
        assert manifold.hks().isfinite().all(), path.name
