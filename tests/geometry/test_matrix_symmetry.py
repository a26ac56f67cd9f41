"""An asymmetry of a user's matrix is removed if it is rounding, and refused otherwise."""

import pytest
import torch
from helpers import make_generator

from torchhk import Manifold


def make_affinity(dtype):
    """Return Gaussian weights whose squared distances have lost digits to cancellation, differently for ij and ji."""
    points = (10 + torch.randn(60, 3, generator=make_generator(), dtype=torch.float64)).to(dtype)
    squared_norms = points.square().sum(1)
    return (2 * points @ points.T - squared_norms[:, None] - squared_norms).exp()


@pytest.mark.parametrize(
    "make_weights",
    [
        lambda: make_affinity(torch.float64),
        lambda: make_affinity(torch.float32),
        lambda: make_affinity(torch.float32).double(),
        lambda: make_affinity(torch.float64) * (1 + 1e-7 * torch.ones(60, 60).triu()),
        lambda: (make_affinity(torch.float32) * (1 + 1e-4 * torch.ones(60, 60).triu())).bfloat16(),
    ],
)
def test_rounding_is_symmetrised(make_weights):
    weights = make_weights()
    assert not torch.equal(weights, weights.T)
    symmetric = (weights.double() + weights.double().T) / 2
    expected = torch.linalg.eigvalsh(symmetric.sum(1).diag() - symmetric)[:5]
    torch.testing.assert_close(Manifold.from_graph(weights).spectrum(5).values.double(), expected, rtol=1e-6, atol=1e-9)


def test_the_laplacian_of_rounded_weights_still_conserves_heat():
    weights = make_affinity(torch.float32).fill_diagonal_(0) * (1 + 1e-4 * torch.ones(60, 60).triu())
    m = Manifold.from_operator(weights.sum(1).diag() - weights)
    torch.testing.assert_close(m.diffuse(torch.ones(60), [1e9])[0], torch.ones(60))


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float64, 1.0001), (torch.float32, 1.002)])
def test_one_asymmetric_entry_of_a_dense_matrix_is_refused(dtype, factor):
    weights = torch.full((500, 500), 0.1, dtype=dtype).fill_diagonal_(1e6)
    weights[7, 3] *= factor
    with pytest.raises(ValueError, match=rf"entry \(3, 7\) is 0.1.* differ by {(factor - 1) / 10:.2g}, of which"):
        Manifold.from_graph(weights)
