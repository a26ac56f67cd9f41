"""Seeded property test: the order of the rows, a rigid motion, a scaling and zero columns change no result."""

import dataclasses
import math
from functools import cache

import pytest
import torch
from helpers import make_bumpy_sphere, make_generator, make_rotation

from torchhk import Manifold, read, shapes
from torchhk._geometry.search.neighbours import NeighbourSearch

TOLERANCE = 0.005  # at every point
SOURCES = torch.tensor([5, 300])


def sample_gaussian(*shape, seed=7):
    return torch.randn(shape, generator=make_generator(seed), dtype=torch.float64)


def sample_uniform(*shape, seed=3):
    return torch.rand(shape, generator=make_generator(seed), dtype=torch.float64)


def add_noise(points, deviation):
    return points + deviation * sample_gaussian(*points.shape)


def add_defects(points):
    """Append exact duplicates, near-duplicates, a cluster around one point, and outliers."""
    ambient_dim = points.shape[1]
    cluster = add_noise(points[:1].expand(30, -1), 1e-3)
    outliers = 6 * sample_uniform(12, ambient_dim, seed=4) - 3
    return torch.cat([points, points[10:20], add_noise(points[20:30], 1e-7), cluster, outliers])


def sample_helix(count):
    angles = 4 * math.pi * sample_uniform(count)
    return torch.stack([angles.cos(), angles.sin(), 0.3 * angles], 1)


def sample_flat_ellipsoid(count, deviation):
    """Return the options of an ellipsoid whose two sides lie close together, with noise and exact normals."""
    axes = torch.tensor([1, 0.7, 0.15]).double()
    directions = shapes.sphere(count)
    return {"points": add_noise(directions * axes, deviation), "normals": directions / axes}


def read_scan(path):
    points = read(path)[0].double()
    return points - points.mean(0)


INPUTS = {
    "curve": lambda: {"points": sample_helix(500)},
    "noisy curve": lambda: {"points": add_noise(shapes.sphere(800, 1), 0.01)},
    "plane with defects": lambda: {"points": add_defects(sample_uniform(600, 2))},
    "surface with defects": lambda: {"points": add_defects(shapes.sphere(700) * torch.tensor([1, 0.7, 0.5]))},
    "noisy surface with defects": lambda: {"points": add_defects(add_noise(shapes.sphere(900), 0.06))},
    "normals": lambda: sample_flat_ellipsoid(700, 0),
    "noisy with normals": lambda: sample_flat_ellipsoid(900, 0.03),
    "solid": lambda: {"points": sample_uniform(500, 3), "dim": 3},
    "mesh": lambda: dict(zip(("points", "faces"), make_bumpy_sphere())),
    "wide data": lambda: {"points": shapes.tree(600, 120)[0].double()},
}


def transform_options(options, seed, dtype, zero_column_count):
    """Return the transformed `options` of a manifold, the new index [N] of each point, and the scale factor."""
    points = options["points"]
    order = torch.randperm(len(points), generator=make_generator(seed))
    rotation = make_rotation(seed, points.shape[1])
    scale = math.exp(4 * float(sample_uniform(1, seed=seed)) - 2)
    points = scale * (points[order] @ rotation + 0.3 * points.std())
    transformed = options | {"points": torch.nn.functional.pad(points, (0, zero_column_count)).to(dtype)}
    if "faces" in options:
        transformed["faces"] = order.argsort()[options["faces"]].flip(0)
    if "normals" in options:
        transformed["normals"] = options["normals"][order] @ rotation
    return transformed, order.argsort(), scale


def list_repairs(manifold, indices):
    """Return, for each kind of repair, the entries of `indices` [N] whose points it changed."""
    names = [field.name for field in dataclasses.fields(manifold.repairs) if "faces" not in field.name]
    return {name: torch.isin(indices, getattr(manifold.repairs, name)).nonzero()[:, 0].tolist() for name in names}


def compute_results(manifold, indices, scale, times):
    """Return results at the points `indices` [N], for the shape divided by `scale`."""
    volume = 1 if manifold._inputs.discretisation.is_data else scale**manifold.dim
    times = times * scale**2
    return {
        "mass": manifold.mass[indices] / volume,
        "spectrum": manifold.spectrum(8).values[1:] * scale**2,
        "hks": manifold.hks(times)[indices] * volume,
        "rows": manifold.heat_kernel(indices[SOURCES], times)[..., indices] * volume,
        "distances": manifold.distance(indices[SOURCES])[..., indices].nan_to_num(posinf=0) / scale,
    }


@cache
def compute_expected_results(name):
    manifold = Manifold(**INPUTS[name]())
    indices = torch.arange(len(manifold))
    times = torch.tensor([0.5, 3]).double() / manifold.spectrum(8).values[-1]
    return times, manifold.dim, list_repairs(manifold, indices), compute_results(manifold, indices, 1, times)


@pytest.mark.parametrize(("dtype", "zero_column_count"), [(torch.float32, 0), (torch.float64, 2)])
@pytest.mark.parametrize("name", INPUTS)
def test_results_are_invariant(name, dtype, zero_column_count):
    options = INPUTS[name]()
    times, dim, repairs, expected_results = compute_expected_results(name)
    zero_column_count *= "normals" not in options  # Normals need three coordinates.
    options, indices, scale = transform_options(options, 1 + zero_column_count, dtype, zero_column_count)
    manifold = Manifold(**options)
    assert manifold.dim == dim
    assert list_repairs(manifold, indices) == repairs
    assert ("noisy" in name) == (len(repairs["moved_points"]) > 0)
    for key, actual in compute_results(manifold, indices, scale, times).items():
        expected = expected_results[key]
        magnitudes = expected.amax(-1, keepdim=True) if key in ("rows", "distances") else expected
        max_error = float(((actual - expected).abs() / magnitudes).nan_to_num(0).max())
        assert max_error < TOLERANCE, key


def test_the_masses_of_a_noisy_scan_are_invariant(data):
    points = read_scan(data / "clouds" / "bun000.ply")
    points = add_noise(points[points[:, 1] > 0.05], 3e-4)
    expected = Manifold(points, dim=2)
    options, indices, scale = transform_options({"points": points, "dim": 2}, 1, torch.float32, 0)
    manifold = Manifold(**options)
    assert len(expected.repairs.moved_points) > len(points) / 2
    assert list_repairs(manifold, indices) == list_repairs(expected, torch.arange(len(points)))
    torch.testing.assert_close(manifold.mass[indices].double() / scale**2, expected.mass, rtol=TOLERANCE, atol=0)


def test_a_probed_signature_is_invariant():
    options = {"points": shapes.sphere(3500) * torch.tensor([1, 0.7, 0.5])}
    transformed, indices, scale = transform_options(options, 1, torch.float64, 0)
    expected = Manifold(**options).hks([0.004], method="laplacian")
    actual = Manifold(**transformed).hks([0.004 * scale**2], method="laplacian")[indices] * scale**2
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE / 10, atol=0)


def test_a_sliced_cloud_is_dequantised_despite_zero_columns():
    points = 4 * shapes.sphere(4000)
    points[:, 2] = (2 * points[:, 2]).round() / 2
    expected, padded = Manifold(points), Manifold(torch.nn.functional.pad(points, (1, 1)))
    assert len(expected.repairs.welded_points) > 0
    assert torch.equal(padded.repairs.welded_points, expected.repairs.welded_points)
    assert float(padded.mass.sum()) == pytest.approx(float(expected.mass.sum()), rel=TOLERANCE)


def test_coarse_levels_are_invariant():
    def list_coarse_points(options, indices):
        level = Manifold(**options)._inputs.discretisation.hierarchy.get_level(1)
        return torch.isin(indices, level.transfers[0].fine_indices), level.transfers[0].weights[indices]

    options = dict(zip(("points", "faces"), make_bumpy_sphere(4)))
    expected = list_coarse_points(options, torch.arange(len(options["points"])))
    actual = list_coarse_points(*transform_options(options, 1, torch.float64, 0)[:2])
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)


def test_an_approximate_search_does_not_depend_on_the_order(monkeypatch):
    monkeypatch.setattr("torchhk._geometry.search.faiss_index.MAX_FLAT_POINTS", 100)
    points = sample_gaussian(2000, 20)
    order = torch.randperm(2000, generator=make_generator())
    distances, shuffled_distances = (
        NeighbourSearch(rows, recall=0.5)(points, 5)[0] for rows in (points, points[order])
    )
    torch.testing.assert_close(shuffled_distances, distances)
