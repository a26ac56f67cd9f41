"""Stored manifolds keep what they have prepared, old formats load, and invalid files are rejected."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere

import torchhk
from torchhk import Manifold, Settings, shapes
from torchhk._util.storage import save_arrays

TIMES = torch.tensor([0.05, 0.4]).double()


@pytest.mark.parametrize("cloud", [False, True])
def test_a_saved_manifold_needs_no_eigensolve(cloud, tmp_path, device, monkeypatch):
    points, faces = make_bumpy_sphere(4)
    points = torch.cat([points, points[:9]]).float().to(device)
    m = Manifold(points, None if cloud else faces[40:], boundary="absorb", settings=Settings(progress=False))
    expected_hks = m.hks()
    expected_rows = m.heat_kernel([500], [0.1], method="walk", walkers=100, seed=0)
    m.save(tmp_path / "m.npz")
    assert torchhk.load(tmp_path / "m.npz").boundary == "absorb"
    monkeypatch.setattr("torchhk._discretisation.symmetric_operator.compute_smallest_eigenpairs", None)
    for restored in (Manifold.load(tmp_path / "m.npz", device), copy.deepcopy(m)):
        assert (restored.boundary, restored.settings, restored.dtype) == (m.boundary, m.settings, m.dtype)
        torch.testing.assert_close(restored.hks(), expected_hks)
        torch.testing.assert_close(
            restored.heat_kernel([500], [0.1], method="walk", walkers=100, seed=0), expected_rows
        )


def test_files_of_format_version_1_open(tmp_path):
    directory = Path(__file__).parents[1] / "stored"
    points, faces = shapes.icosphere(1)
    m = Manifold.load(directory / "manifold-1.npz")
    assert torch.equal(m.faces, faces)
    torch.testing.assert_close(m.points, points)
    torch.testing.assert_close(m.hks(TIMES), Manifold(points, faces).hks(TIMES))
    index = torchhk.ShapeIndex.load(directory / "index-1.npz")
    index.save(tmp_path / "resaved.npz")
    for loaded in (index, torchhk.ShapeIndex.load(tmp_path / "resaved.npz")):
        assert loaded.query(shapes.cube(4))[0] == (1, "cube", "box", pytest.approx(0, abs=1e-9))


@pytest.mark.parametrize("load", [Manifold.load, torchhk.ShapeIndex.load])
def test_foreign_files_are_rejected_without_unpickling(load, tmp_path):
    kind = "torchhk manifold" if load == Manifold.load else "torchhk shape index"
    path = tmp_path / "x.npz"
    for arrays, message in [
        ({"points": np.zeros(3)}, "is not a torchhk"),
        ({"format": np.array([{}], object)}, "not a readable"),
        ({"format": kind, "format_version": 99}, "version 99.*upgrade"),
        ({"format": kind, "format_version": 1}, "damaged"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="not a readable"):
        load(path)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "old.npz"
    path.write_text("old")
    with pytest.raises(ValueError, match="Object arrays"):
        save_arrays(path, "x", 1, {"a": np.array([{}], object)})
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("old.npz", "old")]
