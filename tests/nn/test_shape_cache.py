"""`DiffusionNet.prepare` keeps shapes on disk, whatever other processes do there."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from batch_shapes import make_network, make_soup_with_missing_point, make_white_noise
from helpers import make_bumpy_sphere

from torchhk import Batch, LaplacianSettings, Manifold, Settings, nn, shapes
from torchhk._batching import batched_heat, handles, preprocessing, shape_cache
from torchhk._discretisation import discretisation, storage

WORKER_SCRIPT = Path(__file__).parents[1] / "processes.py"


def make_manifolds(device="cpu"):
    points, faces = (array.to(device) for array in make_bumpy_sphere(2))
    square_points, square_faces = shapes.square(6)
    return [
        Manifold(points, faces),
        Manifold(points, faces, boundary=points[:, 0] > 0.8, potential=points[:, 1].abs()),
        Manifold(points * 2, normals=points),
        Manifold(points * 3),
        Manifold(square_points.to(device), square_faces, boundary="absorb"),
        Manifold(*make_soup_with_missing_point()).to(device),
    ]


def run_network(net, batch):
    return net(make_white_noise(sum(batch.sizes), 3, batch.device), batch)


def forbid_preparation(monkeypatch):
    """Make any repair, assembly of a gradient or solve for eigenpairs raise an error."""
    for name in ("repair_mesh", "repair_cloud", "assemble_tangent_gradient"):
        monkeypatch.setattr(discretisation, name, None)
    monkeypatch.setattr(batched_heat.ShapeGroup, "_compute_modes", None)
    for name in ("assemble_geometries", "assemble_tangent_gradients"):
        monkeypatch.setattr(handles, name, lambda pending: pytest.fail("a shape is prepared") if pending else [])


@pytest.mark.parametrize("eigenpairs", [16, None])
def test_cached_shapes_give_the_same_result_without_being_prepared(eigenpairs, device, tmp_path, monkeypatch):
    net = make_network(eigenpairs=eigenpairs).to(device)
    directory = tmp_path / "new" / "cache"
    expected = run_network(net, net.prepare(make_manifolds(device), cache_directory=str(directory)))
    torch.testing.assert_close(run_network(net, Batch(make_manifolds(device))), expected, rtol=0, atol=1e-3)
    manifolds = make_manifolds(device)
    _ = manifolds[0].mass  # its geometry is built already
    forbid_preparation(monkeypatch)
    net.prepare(manifolds[::-1], cache_directory=directory)
    net.prepare(manifolds, cache_directory=directory)
    torch.testing.assert_close(run_network(net, Batch(manifolds)), expected)
    assert len(list(directory.iterdir())) == len(manifolds)


def test_shapes_that_are_prepared_already_are_stored(tmp_path, monkeypatch):
    net = make_network(eigenpairs=16)
    m = Manifold(*make_bumpy_sphere(2))
    m.spectrum(40)
    expected = run_network(net, net.prepare(m))
    net.prepare(m, cache_directory=tmp_path)
    forbid_preparation(monkeypatch)
    torch.testing.assert_close(run_network(net, net.prepare(make_bumpy_sphere(2), cache_directory=tmp_path)), expected)
    with np.load(next(tmp_path.iterdir()), allow_pickle=False) as entry:
        assert dict(entry)["format_version"] == storage.FORMAT_VERSION


def test_the_key_depends_on_content_and_settings_but_not_on_strides(monkeypatch):
    points, faces = make_bumpy_sphere(1)

    def compute_key(points=points, faces=faces, k=16, dtype=torch.float32, **options):
        return shape_cache.compute_entry_key(Manifold(points, faces, **options)._inputs.snapshot, k, dtype)

    assert compute_key(points.T.contiguous().T.requires_grad_(), faces.int().numpy()) == compute_key()
    variants = [
        {},
        {"points": points.index_put((torch.tensor(41), torch.tensor(2)), points[41, 2] + 1e-15)},
        {"points": points.float()},
        {"points": points.bfloat16()},
        {"faces": faces.flip(1)},
        {"faces": None},
        {"faces": None, "dim": 2},
        {"faces": None, "normals": points},
        {"boundary": "absorb"},
        {"boundary": points[:, 0] > 0},
        {"potential": 1.0},
        {"potential": 2.0},
        {"repair": False},
        {"settings": Settings(laplacian=LaplacianSettings("cotangent"))},
        {"k": 17},
        {"dtype": torch.float64},
    ]
    keys = [compute_key(**variant) for variant in variants]
    monkeypatch.setattr(shape_cache, "_get_source_hash", lambda: "another release")
    assert len({*keys, compute_key()}) == len(variants) + 1


def test_an_unusable_entry_is_replaced(tmp_path, monkeypatch):
    net = make_network(eigenpairs=16)
    mesh = make_bumpy_sphere(1)
    expected = run_network(net, net.prepare(mesh, cache_directory=tmp_path))
    (path,) = tmp_path.iterdir()
    intact = path.read_bytes()
    net.prepare(make_bumpy_sphere(1, 1)).shapes[0].save(path)
    other_shape = path.read_bytes()
    Manifold(*mesh).save(path)
    unprepared = path.read_bytes()
    middle = len(intact) // 2
    zeroed = intact[:middle] + bytes(64) + intact[middle + 64 :]
    flags_offset = intact.rindex(b"PK\x01\x02") + 8  # of the last member, in the archive's directory
    marked_as_encrypted = intact[:flags_offset] + b"\x01" + intact[flags_offset + 1 :]
    for content in (b"", intact[:middle], zeroed, marked_as_encrypted, other_shape, unprepared):
        path.write_bytes(content)
        torch.testing.assert_close(run_network(net, net.prepare(mesh, cache_directory=tmp_path)), expected)
        with monkeypatch.context() as patch:
            forbid_preparation(patch)
            net.prepare(mesh, cache_directory=tmp_path)


def test_errors_name_the_argument_or_the_shape(tmp_path, monkeypatch):
    net = make_network(eigenpairs=16)
    points, faces = make_bumpy_sphere(1)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="cache_directory must be a directory"):
        net.prepare((points, faces), cache_directory=tmp_path / "file")
    with pytest.raises(ValueError, match="a graph has no"):
        net.prepare(Manifold.from_graph(torch.ones(9, 9).to_sparse()), cache_directory=tmp_path)
    monkeypatch.setattr(preprocessing, "MAX_CPU_GROUP_COORDINATES", 1)  # a chunk for each shape
    collinear_points = points[:, :1] * torch.ones(3)
    with pytest.raises(ValueError, match="shape 2 of the batch: faces have no area"):
        net.prepare([(points, faces), (2 * points, faces), (collinear_points, faces)], cache_directory=tmp_path)


def test_an_edited_shape_gets_its_own_entry(tmp_path):
    net = make_network(eigenpairs=16)
    m = Manifold(*make_bumpy_sphere(1))
    net.prepare(m, cache_directory=tmp_path)
    m.points[:, 0] *= 2
    actual = run_network(net, net.prepare(m, cache_directory=tmp_path))
    torch.testing.assert_close(actual, run_network(net, nn.as_batch((m.points, m.faces))))
    assert len(list(tmp_path.iterdir())) == 2


def run_processes(*arguments):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.parametrize(
    "start_method", ["fork"] * (sys.platform == "linux") + [pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_workers_share_a_directory_after_a_process_is_killed_while_writing(start_method, tmp_path):
    (report,) = run_processes(WORKER_SCRIPT, "cache_workers", tmp_path, start_method)
    assert report["suffixes_after_kill"] == [".npz", ".part"]
    assert report["difference"] < 1e-4
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".npz"] * report["shape_count"] + [".part"]
    assert all(len(Manifold.load(path)) == 162 for path in tmp_path.glob("*.npz"))


@pytest.mark.slow
def test_torchrun_ranks_share_a_directory(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"
    (report,) = run_processes(*launcher, WORKER_SCRIPT, "cache_rank", tmp_path)
    assert report["difference"] < 1e-4
    assert [path.suffix for path in tmp_path.iterdir()] == [".npz"] * report["shape_count"]
