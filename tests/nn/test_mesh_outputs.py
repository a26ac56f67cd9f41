"""`DiffusionNet` gives results at the given faces and edges, and `collate` concatenates labels for them."""

from itertools import combinations

import pytest
import torch
from batch_shapes import make_network, make_soup_with_missing_point, make_white_noise
from helpers import make_bumpy_sphere

from torchhk import Batch, Manifold, nn, shapes


def list_elements(faces, name):
    """Return the faces, or the sorted edges, of one mesh."""
    if name == "faces":
        return faces
    return torch.tensor(sorted({edge for face in faces.tolist() for edge in combinations(sorted(set(face)), 2)}))


@pytest.mark.parametrize("name", ["faces", "edges"])
def test_a_ragged_batch_has_a_row_for_each_given_element(name, device):
    points, faces = make_bumpy_sphere(1)
    invalid_faces = torch.cat([faces[:2], torch.tensor([[0, 0, 7]]), faces])  # repair drops three of them
    meshes = [(points, invalid_faces), make_soup_with_missing_point(), shapes.square(4)]
    batch = Batch(meshes).to(device)
    values = make_white_noise(sum(batch.sizes), 3, device).requires_grad_()
    at_vertices = make_network().to(device)(values, batch)
    parts = zip(at_vertices.split(batch.sizes), meshes)
    expected = torch.cat([part[list_elements(faces, name)].mean(1) for part, (_, faces) in parts])
    actual = make_network(outputs_at=name).to(device)(values, batch)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(at_vertices[getattr(batch, name)].mean(1), expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), values) for result in (actual, expected)))


@pytest.mark.parametrize("name", ["faces", "edges"])
def test_stacked_values_give_stacked_results(name):
    manifolds = [Manifold(*make_bumpy_sphere(1, seed)) for seed in range(3)]
    values = make_white_noise(126, 3).view(3, 42, 3)
    net = make_network(outputs_at=name, eigenpairs=16)
    torch.testing.assert_close(net(values, manifolds), torch.stack(list(map(net, values, manifolds))))
    torch.testing.assert_close(net(values, manifolds[0]), torch.stack([net(x, manifolds[0]) for x in values]))


def test_results_follow_an_edit_of_the_faces():
    m = Manifold(*make_bumpy_sphere(1))
    net = make_network(outputs_at="faces")
    expected = net(m.points, m).flip(0)
    m.faces.copy_(m.faces.flip(0))
    torch.testing.assert_close(net(m.points, m), expected)


def test_results_at_edges_compile_to_one_graph():
    net = make_network(outputs_at="edges")
    net.blocks = net.blocks[:0]
    torch._dynamo.reset()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True, dynamic=True)
    for meshes in ([shapes.cube(4)] * 5, [make_bumpy_sphere(1), shapes.square(4)] * 3):
        batch = Batch(meshes)
        values = make_white_noise(sum(batch.sizes), 3)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = compiled(values, batch), net(values, batch)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), net.first.weight) for result in results))


def test_invalid_outputs_are_rejected():
    points, faces = make_bumpy_sphere(2)
    net = make_network(outputs_at="faces")
    with pytest.raises(ValueError, match="shape 1 has no faces"):
        net(torch.cat([points, points]), [(points, faces), points])
    with pytest.raises(ValueError, match="equal numbers of faces, got 319 to 320"):
        net(torch.stack([points, points]), [(points, faces), (points, faces[1:])])
    with pytest.raises(ValueError, match="outputs_at must be one of"):
        make_network(outputs_at="global_mean")
    with pytest.raises(ValueError, match="per_shape=True"):
        make_network(outputs_at="edges", per_shape=True)


@pytest.mark.parametrize("meshes", [[shapes.icosphere(1), shapes.square(4)], [shapes.cube(3)] * 2])
def test_collate_concatenates_labels_for_faces_and_edges(meshes):
    items = [(Manifold(p, f), p[f].sum(1).numpy(), p[list_elements(f, "edges")].sum(1), p[0]) for p, f in meshes]
    batch, face_labels, edge_labels, shape_labels = nn.collate(items)
    points = torch.cat([points for points, _ in meshes])
    torch.testing.assert_close((face_labels, edge_labels), (points[batch.faces].sum(1), points[batch.edges].sum(1)))
    assert shape_labels.shape == (2, 3)


def test_collate_names_a_field_that_matches_nothing():
    items = [{"shape": Manifold(*shapes.icosphere(1)), "labels": torch.zeros(length)} for length in (80, 79)]
    with pytest.raises(ValueError, match=r"field 'labels' .* lengths \[80, 79\]"):
        nn.collate(items)
