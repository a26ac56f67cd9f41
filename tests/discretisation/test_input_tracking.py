"""Edits of a manifold's tensors take effect, and its inputs and results share no memory with its state."""

import copy

import pytest
import torch
from helpers import make_bumpy_sphere, make_generator

import torchhk as hk
from torchhk import Manifold, shapes


def test_editing_tracked_tensors_changes_the_manifold(device):
    points, faces = shapes.square(9)
    m = Manifold(points.to(device), faces, potential=torch.zeros(81), boundary=torch.zeros(81, dtype=torch.bool))
    member = Manifold(points.to(device), faces)
    batch = hk.Batch([member])
    assert [m.mass.sum().item(), batch.volumes.item()] == pytest.approx([1, 1])
    m.points.mul_(2)
    member.points.data *= 2  # which does not increment the version counter
    assert [m.mass.sum().item(), batch.volumes.item()] == pytest.approx([4, 4])
    m.potential.fill_(3)
    assert m.spectrum(1).values.item() == pytest.approx(3)
    m.boundary[:9] = True
    assert m.rank == 72
    m.faces[64:] = m.faces[0].clone()
    assert m.mass.sum().item() == pytest.approx(2)
    m.points[3] = torch.nan
    assert m.repairs.missing_points.tolist() == [3]


def test_editing_inputs_or_results_does_not_change_the_manifold():
    points, faces = make_bumpy_sphere(1)
    potential = torch.ones(42)
    m = Manifold(points, faces, potential=potential)

    def compute_results():
        return [m.mass, m.on_boundary, m.components, m.stiffness.values(), *m.spectrum(4), m.hks(), m.time_unit]

    expected = [result.clone() for result in compute_results()]
    for tensor in (points, faces, potential, *compute_results()):
        tensor.fill_(7)
    torch.testing.assert_close(compute_results(), expected)


@pytest.mark.parametrize("method", ["laplacian", "walk"])
def test_diffusion_at_time_zero_returns_the_initial_values(method, device):
    m = Manifold(*make_bumpy_sphere(2)).to(device)
    values = torch.randn(162, 2, generator=make_generator()).double().to(device)
    times = torch.tensor([0, 0.3], requires_grad=True)
    actual = m.diffuse(values, times, method=method, seed=0)
    torch.testing.assert_close(actual[0], values)
    derivative = torch.autograd.grad(actual[0, 5, 0], times)[0][0]
    assert float(derivative) == pytest.approx(-float((m.stiffness @ values)[5, 0] / m.mass[5]))
    for owner in (m, hk.Batch([m])):
        torch.testing.assert_close(owner.diffuse_channels(values, [0, 50])[:, 0], values[:, 0])
    with pytest.raises(ValueError, match="non-negative and finite, got -1"):
        m.diffuse(values, [-1])


def test_large_results_can_be_stored_shared_and_differentiated(monkeypatch, tmp_path):
    monkeypatch.setattr("torchhk._util.tensors.MIN_MAPPED_BYTES", 1)
    points, faces = make_bumpy_sphere(2)
    m = Manifold(points, faces)
    for result in (m.heat_kernel([0, 1], [0.5]), m.spectrum(5).vectors):
        torch.save(copy.deepcopy(result), tmp_path / "result.pt")
        assert torch.equal(torch.load(tmp_path / "result.pt"), result.share_memory_())
    assert torch.autograd.gradcheck(
        lambda x: Manifold(x, faces).heat_kernel([0], [0.5], method="laplacian"),
        points.requires_grad_(),
        fast_mode=True,
    )
