"""Stored files of every released version open, options of `load` apply, and damaged files are rejected."""

import json

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere, make_generator
from stored import write_fixtures as fixtures
from stored import write_results

import torchhk as hk
from torchhk import Manifold, shapes

FIXTURE_NAMES = [name for names in fixtures.RELEASES.values() for name in names]


def read_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def test_every_format_version_has_a_fixture(tmp_path):
    assert {path.stem for path in fixtures.DIRECTORY.glob("*.npz")} == {*FIXTURE_NAMES, *write_results.COMMANDS}
    archives = [read_arrays(fixtures.DIRECTORY / f"{name}.npz") for name in FIXTURE_NAMES]
    for name in ("manifold-1", "index-1"):
        fixtures.load_fixture(name).save(tmp_path / "current.npz")
        current = read_arrays(tmp_path / "current.npz")
        versions = {int(arrays["format_version"]) for arrays in archives if arrays["format"] == current["format"]}
        assert versions == set(range(1, current["format_version"] + 1))


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_a_released_file_loses_nothing_when_it_is_loaded_and_saved(name, tmp_path):
    fixtures.load_fixture(name).save(tmp_path / "saved.npz")
    actual = read_arrays(tmp_path / "saved.npz")
    expected = read_arrays(fixtures.DIRECTORY / f"{name}.npz")
    if expected.pop("format_version") == 1 and "eigenvalues" in expected:  # later versions omit the null space
        is_nonzero = expected["eigenvalues"] > 1e-9
        expected |= {key: expected[key][is_nonzero] for key in ("eigenvalues", "eigenvectors")}
    for key, array in expected.items():
        if key in ("settings", "description"):
            assert_contains_fields(json.loads(str(actual[key])), json.loads(str(array)))
        else:
            np.testing.assert_array_equal(actual[key], array, err_msg=key, strict=True)


def assert_contains_fields(actual, expected):
    """Compare nested dictionaries. `actual` may have more keys, since later versions add settings."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_contains_fields(actual[key], value)
        else:
            assert actual[key] == value, key


def compute_distance_tolerance(index):
    """Return how far an error of 1% in the signature moves the features of the query. That release stated 3%."""
    described = index.bag.describe(fixtures.make_index_query())
    shifted = described._replace(descriptors=described.descriptors + np.log(1.01))
    return float(index.bag.transform([described, shifted]).diff(dim=0).abs().sum())


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_a_released_file_gives_the_outputs_of_its_release(name):
    actual = fixtures.compute_outputs(name)
    expected = read_arrays(fixtures.DIRECTORY / "outputs" / f"{name}.npz")
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        if array.dtype.kind == "f":  # series are truncated, and eigenvectors may be float32
            tolerance = 1e-5 * abs(array).max()
            if name == "index-2":  # its signatures lack the correction for the length of the edges at longer times
                tolerance = compute_distance_tolerance(fixtures.load_fixture(name))
            np.testing.assert_allclose(actual[key], array, rtol=0, atol=tolerance, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], array, err_msg=key)


def test_options_of_load_replace_only_what_they_name(tmp_path):
    points, faces = shapes.square(11)
    path = tmp_path / "m.npz"
    settings = hk.Settings(laplacian=hk.LaplacianSettings("cotangent"))
    m = Manifold(points, faces, boundary="absorb", potential=2.0, settings=settings)
    m.hks()
    m.save(path)
    for options in ({}, {"boundary": "reflect"}, {"boundary": points[:, 0] == 0}, {"settings": hk.Settings()}):
        expected = Manifold(points, faces, **{"boundary": "absorb", "potential": 2.0, "settings": settings} | options)
        torch.testing.assert_close(hk.load(path, **options).hks([0.05]), expected.hks([0.05]))


@pytest.fixture(scope="module")
def intact_arrays(tmp_path_factory):
    """Return the arrays of a stored mesh with eigenpairs."""
    path = tmp_path_factory.mktemp("stored") / "m.npz"
    m = Manifold(*shapes.square(7))
    m.spectrum(20)
    m.save(path)
    return read_arrays(path)


def overwrite_entry(value):
    """Return a function that overwrites the middle entry of an array with `value`."""

    def damage(array):
        array.flat[array.size // 2] = value
        return array

    return damage


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(
            (name, overwrite_entry(np.nan))
            for name in ("weights", "mass", "nodes", "scale", "eigenvalues", "eigenvectors")
        ),
        *(
            (name, overwrite_entry(10**7))
            for name in ("edges", "index", "node_faces", "faces", "share", "eigenvectors")
        ),
        ("face_origins", overwrite_entry(10**7)),
        ("repair", lambda array: "no"),
        *((name, overwrite_entry(-1)) for name in ("mass", "edges", "leak", "eigenvalues", "weights")),
        *((name, lambda array: array[1:]) for name in ("weights", "pinned", "centre", "eigenvectors", "points")),
        ("edges", lambda array: array / 2),
        ("settings", lambda array: "{"),
        ("boundary", lambda array: "mirror"),
    ],
)
def test_a_damaged_file_is_rejected_by_load(name, damage, intact_arrays, tmp_path):
    path = tmp_path / "m.npz"
    np.savez(path, **intact_arrays | {name: damage(intact_arrays[name].copy())})
    with pytest.raises(ValueError, match="is a damaged torchhk manifold file"):
        hk.load(path)


@pytest.mark.parametrize("boundary", ["reflect", "absorb"])
def test_a_version_1_file_of_several_components_keeps_its_eigenpairs(boundary, monkeypatch):
    m = hk.load(fixtures.DIRECTORY / f"parts-{boundary}-1.npz")
    fresh = Manifold(m.points, m.faces, boundary=boundary)
    expected = fresh.spectrum(fresh.rank).values, fresh.hks(method="laplacian")
    monkeypatch.setattr("torchhk._discretisation.symmetric_operator.compute_smallest_eigenpairs", None)
    torch.testing.assert_close((m.spectrum(m.rank).values, m.hks(method="laplacian")), expected)


def make_cluster_in_ring():
    """Return planar points that are classified as data, since half lie on a curve and the rest do not."""
    cluster = 0.4 * torch.randn(500, 2, generator=make_generator(), dtype=torch.float64)
    return torch.cat([shapes.sphere(500, 1), cluster])


@pytest.mark.parametrize(
    "make_manifold",
    [
        lambda: Manifold(make_cluster_in_ring()),
        lambda: Manifold(shapes.sphere(200), settings=hk.Settings(data=hk.DataSettings(kernel=True))),
        lambda: Manifold(make_cluster_in_ring(), dim=2, settings=hk.Settings(data=hk.DataSettings(kernel=False))),
        lambda: Manifold(*make_bumpy_sphere(1)),
    ],
    ids=["data", "requested data", "requested charts", "mesh"],
)
def test_load_keeps_geometry_and_eigenpairs_under_unrelated_settings(make_manifold, tmp_path, monkeypatch):
    stored = make_manifold()
    path = tmp_path / "m.npz"
    expected = stored.mass, stored.spectrum(5).values
    stored.save(path)
    monkeypatch.setattr("torchhk._discretisation.symmetric_operator.compute_smallest_eigenpairs", None)
    for settings in (hk.Settings(progress=False), hk.Settings(hk.ChartSettings(coarsen=False))):
        loaded = Manifold.load(path, settings=settings)
        assert (repr(loaded), loaded.settings) == (repr(stored), settings)
        torch.testing.assert_close((loaded.mass, loaded.spectrum(5).values), expected, rtol=0, atol=0)
        assert torch.equal(Manifold.load(path, settings=settings, potential=1.0).mass, stored.mass)


@pytest.mark.parametrize("options", [{"repair": False}, {"settings": hk.Settings(data=hk.DataSettings(neighbours=20))}])
def test_load_rebuilds_data_as_data(options, tmp_path):
    points = make_cluster_in_ring()
    Manifold(points).save(tmp_path / "m.npz")
    loaded = Manifold.load(tmp_path / "m.npz", **options)
    expected = Manifold(points, **options)
    assert float(loaded.mass.sum()) == pytest.approx(1)
    torch.testing.assert_close(loaded.stiffness.to_dense(), expected.stiffness.to_dense())
