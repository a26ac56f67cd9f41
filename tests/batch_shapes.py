"""Shapes, values and assertions that the tests of batches and layers share."""

import math

import torch
from helpers import make_bumpy_sphere, make_generator
from torch.utils._python_dispatch import TorchDispatchMode

from torchhk import nn, shapes
from torchhk._discretisation.inputs import ManifoldInputs


def make_inputs(points, faces=None, **options):
    return ManifoldInputs(points, faces, **options).validate()


def make_white_noise(row_count, channel_count, device="cpu"):
    return torch.randn(row_count, channel_count, generator=make_generator(row_count)).to(device)


def make_soup_with_missing_point():
    """Return unwelded triangles, followed by an unreferenced point and a missing point."""
    points, faces = make_bumpy_sphere(2)
    extra_points = torch.tensor([[9.0, 9, 9], [math.nan, 0, 0]])
    return torch.cat([points[faces].flatten(0, 1), extra_points]), torch.arange(faces.numel()).view(-1, 3)


def make_mixed_shapes(device, dtype=torch.float64):
    """Return (points, faces) pairs of open and closed meshes and a cloud, with different sizes and scales."""
    square = shapes.square(7)
    pairs = [
        make_bumpy_sphere(2),
        (square[0] * 2, square[1]),
        (shapes.sphere(200), None),
        square,
        make_bumpy_sphere(3),
        shapes.cube(4),
        square,
    ]
    return [(points.to(device, dtype), faces) for points, faces in pairs]


def make_network(**options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.DiffusionNet(3, 2, width=8, blocks=2, **options)


def assert_equal_to_rounding(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-9)


def list_discretisation_arrays(discretisation):
    problem = discretisation.problem
    samples = problem.domain.samples
    return [
        [samples.nodes, samples.index, samples.mass_fraction, samples.centre],
        [problem.graph.edges, problem.graph.weights, problem.graph.mass, *problem.boundary],
        [problem.equation.dirichlet_mask, getattr(problem.domain, "faces", 0)],
    ]


def assert_same_discretisation(actual, expected):
    assert actual.problem.domain.dim == expected.dim
    assert_equal_to_rounding(vars(actual.describe_repairs()), vars(expected.describe_repairs()))
    assert_equal_to_rounding(tuple(actual.units), tuple(expected.units))
    assert_equal_to_rounding(list_discretisation_arrays(actual), list_discretisation_arrays(expected))


class OperationCounter(TorchDispatchMode):
    """Counts the dispatched tensor operations. Views count only if `include_views` is true."""

    def __init__(self, include_views):
        super().__init__()
        self.include_views = include_views
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.include_views or not function.is_view:
            self.count += 1
        return function(*args, **(kwargs or {}))
