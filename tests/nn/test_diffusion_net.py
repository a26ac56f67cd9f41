"""`DiffusionNet` matches its published definition, is invariant, compiles, and reuses prepared shapes."""

import copy
import pickle

import pytest
import torch
from batch_shapes import make_network, make_soup_with_missing_point, make_white_noise
from helpers import make_bumpy_sphere, make_generator, make_rotation

from torchhk import Batch, Manifold, nn, shapes


def run_reference_network(net, values, m, gradient_area=1):
    """Evaluate the paper's formulas in complex numbers, from the public eigenpairs and gradient matrices."""
    eigenvalues, basis = m.spectrum(128)
    area = m.mass.sum()
    gradient = torch.complex(*(matrix.to_dense() for matrix in m.gradient_matrices)) * (area / gradient_area).sqrt()
    x = net.first(values)
    for block in net.blocks:
        decay = (-eigenvalues[:, None] * block.diffusion.times * area).exp()
        diffused = basis @ (decay * (basis.T @ (m.mass[:, None] * x)))
        w = gradient @ diffused.to(gradient.dtype)
        rotated = w @ torch.complex(block.features.real.weight, block.features.imaginary.weight).T
        x = x + block.mlp(torch.cat([x, diffused, (w.conj() * rotated).real.tanh()], 1))
    return net.last(x)


def compute_parameter_gradients(net, result):
    return torch.autograd.grad(result.sin().sum(), list(net.parameters()))


def test_a_ragged_batch_follows_the_paper(device):
    soup_points, soup_faces = make_soup_with_missing_point()
    inputs = [
        make_bumpy_sphere(3),
        (make_bumpy_sphere(3, 1)[0], None),
        (soup_points[:-1], soup_faces),
        (5 * make_bumpy_sphere(3, 2)[0], make_bumpy_sphere(3)[1]),
    ]
    batch = Batch((points.to(device), faces) for points, faces in inputs)
    net = make_network().to(device, torch.float64)
    values = make_white_noise(sum(batch.sizes), 3, device).double()
    manifolds = [Manifold(points.to(device), faces) for points, faces in inputs]
    expected = torch.cat([run_reference_network(net, part, m) for m, part in zip(manifolds, values.split(batch.sizes))])
    actual = net(values, batch)
    tolerances = {"rtol": 2e-3, "atol": 2e-3}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(
        compute_parameter_gradients(net, actual), compute_parameter_gradients(net, expected), **tolerances
    )
    net.per_shape = True
    torch.testing.assert_close(net(values, batch), batch.mean(actual))


def test_output_is_invariant_to_motion_scale_and_sampling_but_not_reflection():
    points, faces = make_bumpy_sphere(4)
    net = make_network()
    for block in net.blocks:
        block.features.imaginary.weight.data *= 24
        block.diffusion.log_times.data.clamp_(min=-5)
    values = points.float()
    proper_rotation = make_rotation(1) * make_rotation(1).det()
    expected = net(values, Manifold(points, faces))

    def measure_error(values, *shape):
        return (net(values, Manifold(*shape))[: len(points)] - expected).norm() / (expected - expected.mean(0)).norm()

    assert measure_error(values, 40 * points @ proper_rotation + 7, faces) < 1e-3
    assert measure_error(shapes.subdivide(values, faces)[0], *shapes.subdivide(points, faces)) < 0.02
    assert measure_error(values, points) < 0.02
    assert measure_error(values, -points) > 0.06


@pytest.mark.parametrize("points", [shapes.sphere(300, 1), shapes.embed(shapes.sphere(700, 3), 9)], ids=["S¹", "S³"])
def test_other_dimensions_do_not_depend_on_the_axes(points):
    net = make_network(eigenpairs=None)
    values = make_white_noise(len(points), 3)
    output = net(values, Manifold(points))
    axes = make_rotation(2, Manifold(points).dim).float()
    features = net.blocks[0].features
    components = 3 * make_white_noise(5 * len(axes), 8).view(5, -1, 8)
    torch.testing.assert_close(features(axes @ components), features(components))
    assert all(gradient.isfinite().all() for gradient in compute_parameter_gradients(net, output))


def test_a_missing_point_does_not_affect_the_others():
    points, faces = make_soup_with_missing_point()
    net = make_network()
    actual = net(points, [(points, faces)])
    torch.testing.assert_close(actual[:-1], net(points[:-1], [(points[:-1], faces)]), rtol=0, atol=1e-4)
    assert all(gradient.isfinite().all() for gradient in compute_parameter_gradients(net, actual))


@pytest.mark.parametrize("eigenpairs", [None, 20])
def test_the_gradient_in_the_points_matches_finite_differences(eigenpairs):
    points, faces = make_bumpy_sphere(2)
    net = make_network(eigenpairs=eigenpairs, per_shape=True).double()
    values = make_white_noise(204, 3).double()
    direction = 1e-5 * torch.randn(points.shape, generator=make_generator())

    def compute_loss(points):
        return net(values, [(points, faces), make_bumpy_sphere(1)]).sum()

    leaf = points.clone().requires_grad_()
    loss = compute_loss(leaf)
    torch.testing.assert_close(loss, compute_loss(points))
    expected = (compute_loss(points + direction) - compute_loss(points - direction)) / 2
    assert (torch.autograd.grad(loss, leaf)[0] * direction).sum().item() == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize("options", [{}, {"eigenpairs": None, "per_shape": True}])
def test_it_compiles_to_one_graph_without_recompiling(options, device):
    net = make_network(**options).to(device)
    net.blocks = net.blocks[:1]
    torch._dynamo.reset()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True, dynamic=True)
    meshes = [
        make_bumpy_sphere(1),
        make_soup_with_missing_point(),
        make_bumpy_sphere(2),
        make_bumpy_sphere(1),
        make_bumpy_sphere(2),
    ]
    meshes_and_clouds = [shapes.cube(5), (shapes.sphere(250), None)] * 3
    for inputs in (meshes, meshes_and_clouds):
        batch = net.prepare([(points.to(device), faces) for points, faces in inputs])
        values = make_white_noise(sum(batch.sizes), 3, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = compiled(values, batch)
            expected = net(values, batch)
        del batch  # The backward pass must keep what it needs alive.
        torch.testing.assert_close(
            (actual, compute_parameter_gradients(net, actual)), (expected, compute_parameter_gradients(net, expected))
        )


def test_compiled_code_gives_or_refuses_the_gradient_in_the_points():
    torch._dynamo.reset()
    layer = nn.HeatDiffusion(3)
    points, faces = make_bumpy_sphere(1)
    compiled = torch.compile(layer, backend="eager")
    values = make_white_noise(42, 3)
    initially_constant = Manifold(points, faces)
    m = Manifold(points.requires_grad_(), faces)
    actual, expected = (torch.autograd.grad(f(values, m).square().sum(), points) for f in (compiled, layer))
    torch.testing.assert_close(actual, expected)
    initially_constant.points.requires_grad_()
    with pytest.raises(RuntimeError, match="began to require"):
        compiled(values, initially_constant)


def test_autocast_and_inference_mode(device):
    net = make_network().to(device)
    values = make_white_noise(642, 3, device)
    m = Manifold(*make_bumpy_sphere(3)).to(device)
    with torch.inference_mode():
        expected = net(values, m)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        actual = net(values, m)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0.03)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in compute_parameter_gradients(net, actual))


@pytest.mark.parametrize("warm_up", [lambda m: None, Manifold.hks])
def test_a_saved_or_copied_shape_holds_all_that_a_network_needs(warm_up, tmp_path, monkeypatch):
    net = make_network()
    manifolds = [
        Manifold(*make_bumpy_sphere(3)),
        Manifold(make_bumpy_sphere(3, 1)[0]),
        Manifold(*make_soup_with_missing_point()),
    ]
    warm_up(manifolds[0])
    batch = net.prepare(manifolds)
    for i, m in enumerate(manifolds):
        m.save(tmp_path / f"{i}.npz")
    for name in (
        "_discretisation.discretisation.assemble_tangent_gradient",
        "_heat.batched_spectrum.compute_eigenpairs_per_shape",
        "_discretisation.symmetric_operator.compute_smallest_eigenpairs",
    ):
        monkeypatch.setattr(f"torchhk.{name}", None)
    monkeypatch.setattr("torchhk._batching.handles.assemble_tangent_gradients", lambda problems: [])
    values = make_white_noise(sum(batch.sizes), 3)
    expected = net(values, batch)
    loaded = [Manifold.load(tmp_path / f"{i}.npz") for i in range(3)]
    moved = [Manifold._from_tracker(m._inputs.move_to(m.device, m.dtype)) for m in manifolds]  # as to another device
    for restored in (loaded, moved, copy.deepcopy(batch), pickle.loads(pickle.dumps(manifolds))):
        torch.testing.assert_close(net(values, restored), expected)


def test_a_state_dict_holds_the_options():
    source = make_network(eigenpairs=None, per_shape=True)
    other = nn.DiffusionNet(3, 2, 8, 2)
    m = Manifold(*make_bumpy_sphere(2))
    other.load_state_dict(source.state_dict())
    torch.testing.assert_close(other(make_white_noise(162, 3), m), source(make_white_noise(162, 3), m))


@pytest.mark.parametrize("is_cloud", [False, True])
def test_a_checkpoint_with_one_option_has_the_gradients_of_the_unit_sphere_area(is_cloud):
    source = make_network().double()
    checkpoint = {f"0.{key}": value for key, value in source.state_dict().items()} | {
        "0._extra_state": torch.tensor([0])
    }
    original = copy.deepcopy(checkpoint)
    model = torch.nn.Sequential(nn.DiffusionNet(3, 2, 8, 2)).double()
    model.load_state_dict(checkpoint)
    model.load_state_dict(copy.deepcopy(model.state_dict()))  # which must not convert it again
    points, faces = make_bumpy_sphere(2)
    m = Manifold(points, None if is_cloud else faces)
    torch.testing.assert_close(model[0](points, m), run_reference_network(source, points, m, 4 * torch.pi))
    torch.testing.assert_close(checkpoint, original)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([Manifold.from_graph(torch.ones(9, 9))], "a graph has no"),
        ([make_bumpy_sphere(1), shapes.sphere(50, 1)], r"got \[1, 2\]"),
    ],
)
def test_graphs_and_mixed_dimensions_are_rejected(inputs, message):
    with pytest.raises(ValueError, match=message):
        make_network()(make_white_noise(sum(Batch(inputs).sizes), 3), inputs)
