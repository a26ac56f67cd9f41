"""A checkpoint in the layout of DiffusionNet's reference code gives the result of that code's formulas."""

import pytest
import torch
from batch_shapes import make_network, make_white_noise
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator

from torchhk import LaplacianSettings, Manifold, Settings, nn, shapes

WIDTH = 6
MODE_COUNT = 20
COTANGENT_OPTIONS = {"settings": Settings(laplacian=LaplacianSettings("cotangent")), "repair": False}


def make_checkpoint(matrix_names=("A_re", "A_im"), hidden_widths=(WIDTH, WIDTH), scale=1.0):
    """Return a random `state_dict` of two blocks, whose times and gradient features suit shapes of size `scale`."""
    generator = make_generator()
    checkpoint = {}

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64) / shape[-1] ** 0.5

    def add_linear_layer(name, input_width, output_width):
        checkpoint.update({f"{name}.weight": draw(output_width, input_width), f"{name}.bias": draw(output_width)})

    add_linear_layer("first_lin", 3, WIDTH)
    add_linear_layer("last_lin", WIDTH, 2)
    for block in ("block_0", "block_1"):
        checkpoint[f"{block}.diffusion.diffusion_time"] = torch.linspace(-0.02, 0.2, WIDTH).double() * scale**2
        for name in matrix_names:
            checkpoint[f"{block}.gradient_features.{name}.weight"] = draw(WIDTH, WIDTH) * scale**2
        widths = [(3 if matrix_names else 2) * WIDTH, *hidden_widths, WIDTH]
        for i in range(len(widths) - 1):
            add_linear_layer(f"{block}.mlp.miniMLP_mlp_layer_{i:03d}", widths[i], widths[i + 1])
    return checkpoint


def build_one_ring_gradient(points, faces):
    """Return the complex gradient matrix [N, N], by a ridge regression for each vertex."""
    a, b, c = points[faces].unbind(1)
    face_normals = torch.linalg.cross(b - a, c - a)
    face_normals /= face_normals.norm(dim=1, keepdim=True) + 1e-6
    matrix = torch.zeros(len(points), len(points), dtype=torch.complex128)
    for i, point in enumerate(points):
        is_adjacent = (faces == i).any(1)
        normal = face_normals[is_adjacent].sum(0)
        first_axis = torch.linalg.svd(normal[None]).Vh[1]
        axes = torch.stack([first_axis, torch.linalg.cross(normal / normal.norm(), first_axis)])
        ring = faces[is_adjacent].unique()
        offsets = axes @ (points[ring] - point).T
        weights = torch.complex(*torch.linalg.solve(offsets @ offsets.T + 1e-5 * torch.eye(2).double(), offsets))
        matrix[i, ring] = weights
        matrix[i, i] = -weights.sum()
    return matrix


def run_checkpoint(checkpoint, values, m, gradient):
    """Evaluate the reference's formulas with the eigenpairs of `m` and the complex `gradient` [N, N]."""

    def apply_linear_layer(name, x):
        return x @ checkpoint[f"{name}.weight"].T + checkpoint[f"{name}.bias"]

    eigenvalues, basis = m.spectrum(MODE_COUNT)
    x = apply_linear_layer("first_lin", values)
    for block in ("block_0", "block_1"):
        decay = (-eigenvalues[:, None] * checkpoint[f"{block}.diffusion.diffusion_time"].clamp(min=1e-8)).exp()
        inputs = [x, basis @ (decay * (basis.T @ (m.mass[:, None] * x)))]
        matrices = [value for key, value in checkpoint.items() if key.startswith(f"{block}.gradient_features")]
        if matrices:
            w = gradient @ inputs[1].to(gradient)
            matrix = sum(unit * part for unit, part in zip((1 + 0j, 1j), matrices))
            inputs.append((w.conj() * (w @ matrix.T)).real.tanh())
        hidden = torch.cat(inputs, 1)
        layers = [key.removesuffix(".bias") for key in checkpoint if key.startswith(f"{block}.mlp") and "bias" in key]
        for name in layers[:-1]:
            hidden = apply_linear_layer(name, hidden).relu()
        x = x + apply_linear_layer(layers[-1], hidden)
    return apply_linear_layer("last_lin", x)


def load_checkpoint(checkpoint, **options):
    return nn.DiffusionNet.from_reference_state_dict(checkpoint, eigenpairs=MODE_COUNT, **options)


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 3),
        ({}, 0.005),  # the reference's regularisation shortens gradients by more than half
        ({"matrix_names": ("A",)}, 1),
        ({"matrix_names": (), "hidden_widths": (4, 9, 5)}, 1),
    ],
)
def test_a_checkpoint_gives_the_reference_result_on_a_mesh(options, scale, device):
    checkpoint = make_checkpoint(scale=scale, **options)
    points, faces = make_bumpy_sphere(2)
    values = points.clone()
    points *= scale
    m = Manifold(points, faces, **COTANGENT_OPTIONS)
    expected = run_checkpoint(checkpoint, values, m, build_one_ring_gradient(points, faces)).to(device)
    net = load_checkpoint({key: value.to(device) for key, value in checkpoint.items()})
    torch.testing.assert_close(net(values, m.to(device)), expected)
    differentiable = Manifold(points.to(device).requires_grad_(), faces, **COTANGENT_OPTIONS)
    torch.testing.assert_close(net(values, differentiable), expected)


def test_a_cloud_in_a_batch_takes_its_own_gradient_in_its_units():
    checkpoint = make_checkpoint(scale=3)
    points, faces = make_bumpy_sphere(2)
    mesh, cloud = Manifold(2 * points, faces), Manifold(3 * shapes.sphere(200) * torch.tensor([1, 0.8, 0.6]))
    gradients = (
        build_one_ring_gradient(2 * points, faces),
        torch.complex(*(g.to_dense() for g in cloud.gradient_matrices)),
    )
    expected = [run_checkpoint(checkpoint, m.points, m, gradient) for m, gradient in zip((mesh, cloud), gradients)]
    actual = load_checkpoint(checkpoint)(torch.cat([mesh.points, cloud.points]), [mesh, cloud])
    torch.testing.assert_close(actual, torch.cat(expected))


def test_the_gradient_in_the_points_matches_finite_differences():
    net = load_checkpoint(make_checkpoint(), outputs_at="faces")
    points, faces = make_bumpy_sphere(1)
    direction = 1e-6 * make_white_noise(42, 3).double()

    def compute_loss(moved_points):
        return net(points, (moved_points, faces)).sin().sum()

    leaf = points.clone().requires_grad_()
    actual = (torch.autograd.grad(compute_loss(leaf), leaf)[0] * direction).sum()
    expected = (compute_loss(points + direction) - compute_loss(points - direction)) / 2
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_converted_network_keeps_its_result_in_its_own_state_dict():
    checkpoint = {f"module.extractor.{key}": value for key, value in make_checkpoint().items()}
    source = load_checkpoint(checkpoint | {"module.head.weight": torch.ones(2)}, outputs_at="edges")
    other = nn.DiffusionNet(3, 2, WIDTH, 2).double()
    other.load_state_dict(source.state_dict())
    m = Manifold(*make_bumpy_sphere(1))
    torch.testing.assert_close(other(m.points, m), source(m.points, m))


def test_training_leaves_omitted_rotations_off_and_the_checkpoint_unchanged():
    checkpoint = make_checkpoint(("A",))
    net = load_checkpoint(checkpoint)
    m = Manifold(*make_bumpy_sphere(1))
    net(m.points, m).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    features = net.blocks[0].features
    assert features.real.weight.grad.any()
    assert not features.imaginary.weight.any()
    torch.testing.assert_close(checkpoint, make_checkpoint(("A",)))


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda state: "faust_hks.pth", TypeError, "got str"),
        (lambda state: {"model": state, "epoch": 3}, ValueError, r"got \['model', 'epoch'\]"),
        (lambda state: make_network().state_dict(), ValueError, "use load_state_dict"),
        (lambda state: state | {f"b.{key}": state[key] for key in state}, ValueError, r"prefixes \['', 'b.'\]"),
        (lambda state: state | {"norm.weight": torch.ones(1)}, ValueError, "such as 'norm.weight'"),
        (lambda state: {key: state[key] for key in state if "A_im" not in key}, ValueError, "lacks the key .*A_im"),
    ],
)
def test_other_checkpoints_are_rejected(edit, error, message):
    with pytest.raises(error, match=message):
        load_checkpoint(edit(make_checkpoint()))


def test_a_converted_network_and_its_cached_shapes_stay_on_the_device(device, tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_emulation.MAX_DOWNLOAD_ELEMENTS", torch.inf)  # the host hashes the inputs
    points, faces = (array.to(device) for array in make_bumpy_sphere(1))
    net = load_checkpoint(make_checkpoint(), outputs_at="edges").to(device)
    expected = net(points, net.prepare((points, faces), cache_directory=tmp_path))
    with emulate_gpu():
        actual = net(points, net.prepare((points, faces), cache_directory=tmp_path))
    torch.testing.assert_close(actual, expected)


def test_meshes_given_as_arrays_get_the_reference_laplacian():
    points, faces = make_bumpy_sphere(2)
    net = nn.DiffusionNet.from_reference_state_dict(make_checkpoint(), eigenpairs=MODE_COUNT)
    expected = net(points, Manifold(points, faces, **COTANGENT_OPTIONS))
    assert not torch.allclose(net(points, Manifold(points, faces)), expected, atol=1e-3)
    for arguments in (points, faces), ((points, faces),), (points[None], faces), (net.prepare([(points, faces)]),):
        torch.testing.assert_close(net(points, *arguments), expected, atol=1e-5, rtol=0)
