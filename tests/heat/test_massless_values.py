"""Values and potentials may be NaN at points without mass."""

import math

import pytest
import torch

from torchhk import Batch, Manifold, nn, shapes


def make_open_sphere():
    points, faces = shapes.icosphere(2)
    return points, faces[(points[faces, 2] < 0.7).all(1)]


def make_cloud_with_outlier():
    return torch.cat([shapes.sphere(200), torch.tensor([[9.0, 0, 0]])]), None


def apply_network(manifold, values):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.DiffusionNet(2, 1, width=4, blocks=1, eigenpairs=8).double()
    output = network(values, manifold)
    assert all(
        grad.isfinite().all() for grad in torch.autograd.grad(output.sum(), network.parameters(), retain_graph=True)
    )
    return output


CALLS = {
    "diffuse": lambda m, values: m.diffuse(values, [0.5])[0],
    "gradient": lambda m, values: m.gradient(values),
    "batch": lambda m, values: Batch([m]).diffuse_channels(values, [0.5, 1], method="laplacian"),
    "network": apply_network,
    "potential": lambda m, values: Manifold(m.points, m.faces, potential=values[:, 0]).diffuse(m.mass, [0.5])[0],
}


@pytest.mark.parametrize("make_shape", [make_open_sphere, make_cloud_with_outlier])
def test_nan_without_mass_changes_no_result_and_no_gradient(make_shape, subtests):
    manifold = Manifold(*make_shape())
    is_massless = (manifold.mass == 0)[:, None]
    assert is_massless.any()
    for name, call in CALLS.items():
        with subtests.test(name):
            results = []
            for fill_value in (math.nan, 0):
                values = manifold.points[:, :2].square().masked_fill(is_massless, fill_value).requires_grad_()
                output = call(manifold, values)
                gradient = torch.autograd.grad(output.square().sum(), values)[0]
                results.append((output, gradient.masked_fill(is_massless & gradient.isfinite(), 0)))
            torch.testing.assert_close(*results)
            with pytest.raises(ValueError, match=r"must be finite, but 1 of \d+ rows"):
                call(manifold, values.detach().index_fill(0, manifold.mass.argmax(), math.nan))
