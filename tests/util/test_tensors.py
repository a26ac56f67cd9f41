"""Tensor utilities equal the torch functions that they replace."""

import pytest
import torch
from helpers import make_generator

from torchhk._util.tensors import find_top_indices


@pytest.mark.parametrize("size", [4, 31, 32, 165])
def test_top_indices_select_the_values_of_topk(size, device):
    values = torch.randn(6, size, 50, generator=make_generator())
    values[1] = -values[1].abs()
    values[2] = values[2].round()  # with ties, and zeros of both signs
    values[3] = 1 + 1e-7 * values[3]  # adjacent float32 numbers
    values = values.to(device)
    indices = find_top_indices(values, 4)
    assert torch.equal(values.gather(1, indices), values.topk(4, 1).values)
    assert (indices.sort(1).values.diff(dim=1) > 0).all()
