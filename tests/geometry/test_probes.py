"""Probes sample each shape evenly, whatever the order of its rows, its pose and the other shapes of a batch."""

import torch
from helpers import make_generator, make_rotation

from torchhk import shapes
from torchhk._geometry.segments import Segments


def sample_probes(points, count):
    return Segments.from_arrays([points]).sample_probes(points, count).valid_rows


def test_probes_are_invariant_and_even(device):
    points = torch.rand(5000, 3, generator=make_generator(), dtype=torch.float64).to(device)
    order = torch.randperm(5000, generator=make_generator(1)).to(device)
    moved = torch.nn.functional.pad(points[order], (0, 2)) @ make_rotation(0, 5).to(device) * 3.7 + 11
    probes = sample_probes(points, 500)
    assert torch.equal(order[sample_probes(moved, 500)].sort()[0], probes)
    assert len(probes.unique()) == 500
    torch.testing.assert_close(points[probes].var(0), points.var(0), rtol=0.15, atol=0)


def test_probes_of_a_union_are_those_of_each_shape():
    arrays = [shapes.sphere(300), shapes.sphere(20), shapes.icosphere(2)[0] + 0.1, shapes.square(15)[0]]
    segments = Segments.from_arrays(arrays)
    expected = [sample_probes(points, 32) + start for points, start in zip(arrays, segments.starts)]
    assert torch.equal(segments.sample_probes(torch.cat(arrays), 32).valid_rows, torch.cat(expected))
