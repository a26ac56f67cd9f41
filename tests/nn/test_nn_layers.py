"""The layers have correct gradients, and their `state_dict` holds their options."""

import pytest
import torch
from batch_shapes import make_mixed_shapes
from helpers import make_bumpy_sphere, make_generator

import torchhk
from torchhk import Batch, Manifold, nn, shapes

TIMES = torch.tensor([0.05, 0.4]).double()


class AllLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hks = nn.HKS(3)
        self.linear = torch.nn.Linear(3, 4)
        self.diffusion = nn.HeatDiffusion(4)
        self.bag = nn.BagOfFeatures(torch.randn(5, 4, generator=make_generator()))
        self.kde = nn.KDE(2)

    def forward(self, batch):
        bags = self.bag(self.diffusion(self.linear(self.hks(batch).log()), batch), batch)
        return self.kde(bags, bags + 0.1)


def test_parameter_gradients_match_finite_differences(device):
    network = AllLayers().to(device, torch.float64)
    batch = Batch(make_mixed_shapes(device, torch.float64))
    network(batch).sum().backward()
    for name, parameter in network.named_parameters():
        original = parameter.data
        direction = torch.nn.functional.normalize(parameter.grad.flatten(), dim=0).view_as(original)
        losses = []
        for step in (1e-4, -1e-4):
            parameter.data = original + step * direction
            losses.append(network(batch).sum().item())
        parameter.data = original
        assert (losses[0] - losses[1]) / 2e-4 == pytest.approx(parameter.grad.norm().item(), rel=0.02), name


def test_layers_support_dtype_conversion_and_autocast(device):
    network = AllLayers().to(device)
    batch = Batch(make_mixed_shapes(device, torch.float32))
    expected = network(batch)
    expected.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in network.parameters())
    with torch.autocast(device.type, dtype=torch.bfloat16):
        torch.testing.assert_close(network(batch), expected, rtol=0.05, atol=0)
        assert network.hks(batch).dtype == torch.float32
    other = AllLayers().to(device, torch.float64)
    other.load_state_dict(network.state_dict())
    torch.testing.assert_close(other(Batch(make_mixed_shapes(device))), expected.double(), rtol=1e-3, atol=0)


def test_relative_layers_ignore_scale_and_the_bag_matches_the_fitted_one():
    pairs = make_mixed_shapes("cpu")
    fitted = torchhk.BagOfFeatures(8, times=TIMES / 10, method="laplacian").fit(pairs)
    larger = [(7 * points, faces) for points, faces in pairs]
    descriptors = nn.HKS(TIMES / 10, relative=True, method="laplacian").double()(larger).log()
    bags = nn.BagOfFeatures(fitted.vocabulary_, fitted.sigma_).double()(descriptors, larger)
    torch.testing.assert_close(bags, fitted.transform(pairs), atol=1e-4, rtol=0)


def test_a_state_dict_restores_the_method_and_release_0_2_implies_laplacian():
    box = [shapes.cube(3)]
    stored = {"0.log_times": torch.tensor([-4.0, -2.0])}
    old = torch.nn.Sequential(nn.HKS(2, relative=False))
    old.load_state_dict(stored)
    torch.testing.assert_close(old(box), Batch(box).hks(stored["0.log_times"].double().exp(), method="laplacian"))
    assert list(stored) == ["0.log_times"]
    for source in (old, torch.nn.Sequential(nn.HKS([0.02, 0.1]))):
        for method in ("auto", "laplacian"):
            other = torch.nn.Sequential(nn.HKS(2, relative=False, method=method))
            other.load_state_dict(source.state_dict())
            torch.testing.assert_close(other(box), source(box))


@pytest.mark.parametrize(
    ("make_layer", "options"),
    [
        (lambda **options: nn.HKS(2, **options), {"relative": False, "method": "laplacian"}),
        (lambda **options: nn.HKS([0.1, 0.2], **options), {"relative": True}),
        (lambda **options: nn.HeatDiffusion(3, **options), {"times": 0.01}),
        (lambda **options: nn.HeatDiffusion(3, 0.01, **options), {"relative": True}),
        (lambda dim=2: nn.KDE(dim), {"dim": 3}),
    ],
)
def test_a_state_dict_holds_every_option_that_changes_the_output(make_layer, options, tmp_path):
    m = Manifold(*make_bumpy_sphere(1))
    source = make_layer(**options)
    other = make_layer()
    arguments = {nn.HKS: (m,), nn.HeatDiffusion: (m.points, m), nn.KDE: (m.points, m.points)}[type(source)]
    assert not torch.allclose(other(*arguments), source(*arguments))
    torch.save(source.state_dict(), tmp_path / "layer.pt")
    other.load_state_dict(torch.load(tmp_path / "layer.pt", weights_only=True))
    torch.testing.assert_close(other(*arguments), source(*arguments))


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(("stored", "method"), [(None, "laplacian"), (0, "laplacian"), (1, "auto")])
def test_older_state_dicts_load_and_keep_the_options_that_they_lack(stored, method, relative):
    """Release 0.2 stored no option, and the versions after it only the method."""
    old = {"0.log_times": torch.tensor([-4.0, -2]), "1.log_times": torch.tensor([-3.0]), "2.log_eta": torch.ones(1)}
    extra = {} if stored is None else {"0._extra_state": torch.tensor(stored)}
    layers = torch.nn.Sequential(nn.HKS(2, relative=relative), nn.HeatDiffusion(1, relative=relative), nn.KDE(3))
    layers.load_state_dict(old | extra)
    assert (layers[0].method, layers[0].relative, layers[1].relative, layers[2].dim) == (method, relative, relative, 3)
    torch.testing.assert_close(dict(layers.named_parameters()), old)
