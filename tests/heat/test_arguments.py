"""Argument forms: one shape or several, arrays as values, and integers or bools in place of floats."""

import sys

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere, make_generator
from matplotlib.figure import Figure
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchhk as hk
from torchhk import Batch, Manifold, nn, shapes

POINTS, FACES = make_bumpy_sphere(1)
MESH = Manifold(POINTS, FACES)


@pytest.mark.parametrize("trailing_shape", [(), (2,), (2, 3)])
def test_batch_mean_keeps_trailing_axes(trailing_shape, device):
    batch = Batch([make_bumpy_sphere(1), shapes.cube(4)]).to(device)
    values = torch.randn(98, *trailing_shape, generator=make_generator(), dtype=torch.float64).to(device)
    parts = zip(batch.shapes, values.split(batch.sizes))
    expected = torch.stack([torch.tensordot(m.mass, part, 1) / m.mass.sum() for m, part in parts])
    torch.testing.assert_close(batch.mean(values), expected)
    torch.testing.assert_close(batch.mean(values.tolist()), expected)


def test_batch_reductions_count_masks_and_ignore_missing_points():
    points = torch.cat([POINTS, torch.full((1, 3), torch.nan)])
    batch = Batch((points, FACES))
    assert batch.sum(points[:, 0].isfinite()).tolist() == [42]
    torch.testing.assert_close(batch.mean(points), Batch(MESH).mean(POINTS))


@pytest.mark.parametrize("convert", [Batch, nn.as_batch])
def test_one_shape_is_distinguished_from_several(convert):
    points, voxels = POINTS.float(), (POINTS * 100).long()
    meshes = (points, FACES), [points, FACES], (points.numpy(), FACES.numpy()), (voxels.tolist(), FACES.tolist()), MESH
    for mesh in meshes:
        (manifold,) = convert(mesh).shapes
        assert torch.equal(manifold.faces, FACES)
    for cloud in (points, points.numpy(), points.tolist(), (points, None)):
        assert convert(cloud).sizes == [42]
    for pair in (
        (points, points),
        [points, voxels],
        [voxels, FACES[:42]],
        (MESH, MESH),
        (make_bumpy_sphere(1), make_bumpy_sphere(1)),
    ):
        assert convert(pair).sizes == [42, 42]


def test_layers_take_arrays_lists_and_pairs():
    for layer in (nn.DiffusionNet(3, 2, 4, 1), nn.HeatDiffusion(3), nn.BagOfFeatures(POINTS[:4])):
        expected = layer(POINTS, MESH)
        torch.testing.assert_close(layer(POINTS.numpy(), (POINTS, FACES)), expected)
        torch.testing.assert_close(layer(POINTS.tolist(), (POINTS.numpy(), FACES.numpy())), expected)
        torch.testing.assert_close(layer(POINTS, POINTS.tolist(), FACES.tolist()), expected)
        for shape in (MESH, Batch(MESH), [MESH], (POINTS, FACES)):
            with pytest.raises(ValueError, match=r"got shapes .* as layer\((values|descriptors), shapes\)"):
                layer(shape, POINTS)


@pytest.mark.parametrize(
    "compute",
    [
        lambda m: hk.heat_trace(m, [1.0]),
        lambda m: hk.scaled_hks(m, [1.0]),
        lambda m: hk.scale_invariant_hks(m, [1.0, 2.0, 4.0, 8.0], 2),
        lambda m: hk.wave_kernel_signature(m, 4, 8),
        lambda m: hk.diffusion_distance(m, [0], [1.0]),
        lambda m: hk.hks_distance(m, [0], m, times=[1.0, 2.0]),
        lambda m: hk.salient_points(m, 1.0),
        lambda m: hk.match(m, m, [3], times=[1.0, 2.0]).targets,
        lambda m: hk.plot.field(m, ax=Figure().add_subplot(projection="3d")).get_xlim(),
    ],
)
def test_functions_of_a_manifold_take_a_pair(compute):
    torch.testing.assert_close(compute((POINTS, FACES)), compute(MESH), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("count", [16, np.int64(16), np.array(16), torch.tensor(16)])
def test_a_bare_integer_is_a_count_or_raises(count):
    assert len(nn.HKS(count).times) == 16
    for call in (
        MESH.hks,
        MESH.short_time_hks,
        Batch(MESH).hks,
        lambda times: MESH.explain(times=times),
        lambda times: hk.scaled_hks(MESH, times),
        lambda times: hk.heat_trace(MESH, times),
        lambda times: hk.scale_invariant_hks(MESH, times),
        lambda times: hk.hks_distance(MESH, [0], times=times),
        lambda times: hk.match(MESH, MESH, times=times),
        lambda times: hk.BagOfFeatures(times=times).fit([MESH]),
    ):
        with pytest.raises(ValueError, match=r"times=16 is ambiguous: .*16\).* or times=\[16\]"):
            call(count)


def test_a_float_or_a_list_is_one_time():
    expected = MESH.heat_kernel([0], 2, method="laplacian")[0, 0, 0]
    for times in (2.0, [2], torch.tensor([2])):
        torch.testing.assert_close(MESH.hks(times, method="laplacian")[0], expected[None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.DiffusionNet(3, 2, dropout=True), "dropout must be .* got True: pass dropout=0.5"),
        (lambda: nn.DiffusionNet(3, 2, dropout=1.0), "dropout must be .* got 1.0"),
        (lambda: nn.DiffusionNet(3, 2, dropout=None), "dropout must be .* got None"),
        (lambda: hk.WalkSettings(jump=True), "jump must be a positive number, not a bool, got True"),
        (lambda: nn.HeatDiffusion(3, True), "times must be .* not a bool, got True"),
        (lambda: nn.HKS(True), "times must be .* not a bool, got True"),
        (lambda: Batch(MESH).mean(POINTS[1:]), r"values must have shape \[42, ...\].* got \[41, 3\]"),
        (lambda: Batch((POINTS, FACES + 1)), "faces must be indices from 0 to 41, got 42"),
        (lambda: Batch([MESH, "cow.ply"]), r"shapes\[1\] must be .* torchhk.load\('cow.ply'\)"),
        (lambda: Batch(None), "shapes must be a Manifold, .* got NoneType"),
        (lambda: nn.HKS(4)(None), "shapes must be a Manifold, .* got NoneType"),
        (lambda: nn.HKS(4)([POINTS, POINTS], FACES), "faces and batch need an array of points"),
        (lambda: hk.match(MESH, {}), "other must be a Manifold, .* got dict"),
        (lambda: hk.BagOfFeatures(random_state="a").fit([MESH]), "random_state must be .* got 'a'"),
    ],
)
def test_an_error_names_the_parameter(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bag_of_features_follows_scikit_learns_conventions(tmp_path):
    bag = hk.BagOfFeatures(4, method="laplacian")
    with pytest.raises(NotFittedError):
        bag.transform([MESH])
    samples = [bag.describe(shape) for shape in (MESH, shapes.cube(3))]
    first, repeated, other = (
        bag.set_params(random_state=np.random.RandomState(seed)).fit(samples).vocabulary_ for seed in (0, 0, 1)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    with config_context(transform_output="pandas"):  # an index needs tensors, whatever the configuration
        hk.ShapeIndex.build(samples, bag=bag).save(tmp_path / "index.npz")
        assert hk.ShapeIndex.load(tmp_path / "index.npz").query(MESH, 1)[0].position == 0

    pipeline = make_pipeline(bag.set_params(random_state=None), StandardScaler()).set_output(transform="default")
    assert pipeline.fit(samples).get_feature_names_out().tolist() == [f"bagoffeatures{i}" for i in range(4)]
    for shape in ((POINTS, FACES), MESH, samples[0]):
        torch.testing.assert_close(bag.transform(shape), bag.transform([MESH]))


def test_reference_names_its_missing_dependency(monkeypatch):
    monkeypatch.setitem(sys.modules, "potpourri3d", None)
    for function in (hk.reference.operators, lambda *mesh: hk.reference.geodesic_distance(*mesh, [0])):
        with pytest.raises(ImportError, match=r"torchhk\.reference needs potpourri3d .* Python 3\.15"):
            function(POINTS, FACES)
