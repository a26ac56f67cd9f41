"""Layers accept PyTorch Geometric's data and the minibatches of a `DataLoader`."""

from types import SimpleNamespace

import pytest
import torch
from batch_shapes import make_mixed_shapes, make_network
from helpers import make_bumpy_sphere, make_generator
from torch.utils.data import DataLoader

from torchhk import Batch, Manifold, nn, shapes


def test_data_like_meshes_equal_their_pairs(device):
    pairs = [(points.to(device), faces.to(device)) for points, faces in (make_bumpy_sphere(1), shapes.cube(4))]
    (first_points, first_faces), (second_points, second_faces) = pairs
    data = SimpleNamespace(
        pos=torch.cat([first_points, second_points]),
        face=torch.cat([first_faces, second_faces + len(first_points)]).T,
        batch=Batch(pairs).index,
    )
    layer = nn.HKS(4, method="laplacian").to(device)
    torch.testing.assert_close(layer(data), layer(pairs))
    torch.testing.assert_close(layer(data.pos, data.face, data.batch), layer(pairs))


@pytest.mark.usefixtures("geometric")
def test_pytorch_geometric_batches_and_transform(device):
    from torch_geometric.data import Batch as GeometricBatch
    from torch_geometric.data import Data

    from torchhk.nn.geometric import AddHKS

    pairs = [pair for pair in make_mixed_shapes(device, torch.float32) if pair[1] is not None]
    items = [Data(pos=points, face=faces.T.to(device)) for points, faces in pairs]
    graphs = GeometricBatch.from_data_list(items)
    layer = nn.HKS(4).to(device)
    expected = layer(pairs)
    torch.testing.assert_close(layer(graphs), expected)
    torch.testing.assert_close(layer(graphs.pos, graphs.face, graphs.batch), expected)
    torch.testing.assert_close(torch.cat([AddHKS(4)(item).hks for item in items]), expected, rtol=1e-3, atol=0)
    assert AddHKS([0.1], name=None)(Data(pos=pairs[0][0], x=pairs[0][0])).x.shape == (162, 4)


def test_the_normals_of_data_like_input_reach_each_cloud():
    sheets = [shapes.sphere(size, seed=size).chunk(2) for size in (600, 800)]
    shells = [(torch.cat([outer, 0.85 * inner]), torch.cat([outer, -inner])) for outer, inner in sheets]
    points, normals = map(torch.cat, zip(*shells))
    graphs = SimpleNamespace(pos=points, normal=normals, batch=torch.repeat_interleave(torch.tensor([600, 800])))
    expected = torch.cat([Manifold(points, normals=normals).mass for points, normals in shells])
    torch.testing.assert_close(nn.as_batch(graphs).mass, expected)
    assert not torch.allclose(Batch.from_vector(graphs.pos, batch=graphs.batch, dim=2).mass, expected)
    with pytest.raises(ValueError, match=r"normals must be \[1400, 3\]"):
        Batch.from_vector(graphs.pos, normals=graphs.normal[1:])


@pytest.mark.parametrize(
    ("faces", "batch"),
    [
        ([[0, 1, 2], [0, 2, 3], [0, 3, 4]], [0] * 5),
        ([[0, 1, 2], [1, 3, 2], [2, 3, 4]], [0] * 5),
        ([[0, 1, 2], [1, 2, 3], [2, 3, 4]], [0] * 5),
        ([[0, 1, 2], [3, 4, 5], [6, 7, 8]], [0, 0, 0, 1, 1, 1, 2, 2, 2]),
    ],
)
def test_the_layout_of_three_faces_is_inferred(faces, batch):
    points = torch.randn(len(batch), 3, generator=make_generator()).double()
    faces = torch.tensor(faces)
    for face_array in (faces, faces.T):
        torch.testing.assert_close(Batch.from_vector(points, face_array, batch).mass, Manifold(points, faces).mass)


def test_three_ambiguous_faces_need_a_layout():
    points = torch.randn(9, 3, generator=make_generator()).double()
    faces = torch.arange(9).view(3, 3)
    with pytest.raises(ValueError, match="two different meshes"):
        Batch.from_vector(points, faces)
    for batch in (
        Batch.from_vector(points, faces, layout="F3"),
        Batch.from_vector(points, faces.T, layout="3F"),
        nn.as_batch(SimpleNamespace(pos=points, face=faces.T)),
    ):
        assert torch.equal(batch.shapes[0].faces, faces)


def test_a_loader_collates_shapes_and_their_fields():
    meshes = [make_bumpy_sphere(1), shapes.cube(4), make_bumpy_sphere(2)]
    items = [{"shape": Manifold(p, f), "x": p.numpy(), "label": i, "box": p.amax(0)} for i, (p, f) in enumerate(meshes)]
    minibatch = next(iter(DataLoader(items, 3, collate_fn=nn.collate)))
    assert (minibatch["shape"].sizes, minibatch["label"].tolist(), minibatch["box"].shape) == (
        [42, 56, 162],
        [0, 1, 2],
        (3, 3),
    )
    expected = make_network()(minibatch["x"], minibatch["shape"])
    data = [SimpleNamespace(pos=p, face=f.T) for p, f in meshes]
    for inputs in (data, nn.collate(data), nn.collate([(0, item) for item in data])[1]):
        torch.testing.assert_close(make_network()(minibatch["x"], inputs), expected)
    with pytest.raises(TypeError, match="must be or hold a Manifold"):
        nn.collate(meshes)


def test_layers_take_stacked_values_and_points():
    faces = make_bumpy_sphere(2)[1]
    points = torch.stack([make_bumpy_sphere(2, seed)[0] for seed in range(3)]).float()
    manifolds = [Manifold(shape_points, faces) for shape_points in points]
    bag = nn.BagOfFeatures(points[0, :5])
    for layer in (nn.HeatDiffusion(3), bag, nn.DiffusionNet(3, 2, 8, 1), nn.DiffusionNet(3, 2, 8, 1, per_shape=True)):
        expected_on_all = torch.stack([layer(values, m) for values, m in zip(points, manifolds)])
        expected_on_first = torch.stack([layer(values, manifolds[0]) for values in points])
        for actual in (
            layer(points, manifolds),
            layer(points, points, faces),
            layer(points, points, faces.expand(3, -1, -1)),
        ):
            torch.testing.assert_close(actual, expected_on_all.squeeze(1), atol=1e-4, rtol=0)
        torch.testing.assert_close(layer(points, manifolds[0]), expected_on_first.squeeze(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(nn.HKS(2)(points, faces), nn.HKS(2)(manifolds).view(3, -1, 2))
