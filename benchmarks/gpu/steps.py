"""Billions of walker steps per second, against the memory bandwidth of the GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchhk import Manifold, shapes
from torchhk._stochastic.state import Scheme

from ..measuring import measure_call
from ..walking import get_walk_atlas, measure_step_rate
from .figures import generate_scan
from .tables import TABLES

register_job = TABLES["gpu_steps"].register_job


class PointwiseCounter(TorchDispatchMode):
    """Counts calls of elementwise operations. A logarithm or a sine counts as one."""

    call_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.call_count += torch.Tag.pointwise in function.tags
        return function(*args, **(kwargs or {}))


def count_step_operations(atlas):
    """Return the number of elementwise operations in one eager step."""
    step, constants = atlas.get_step_function(Scheme())
    zeros = atlas.time_step.new_zeros(4)
    state = atlas.create_state(zeros, zeros.expand(2, -1).T, zeros.double())
    with PointwiseCounter() as counter:
        step(*constants, state, zeros.int())
    return counter.call_count


def count_step_bytes(atlas):
    """Return the memory traffic of one step: it reads the state and a row of each table, and writes all but the key."""
    state_bytes = 32 + 8 * atlas.stops_at_facets
    key_bytes = 4
    table_bytes = sum(table[0].nbytes for table in atlas.tables if isinstance(table, torch.Tensor))
    return 2 * state_bytes - key_bytes + table_bytes


def measure_copy_bandwidth(config):
    """Return the GB/s that the device reads and writes while it copies a large tensor."""
    block = torch.rand(config.scale_count(2**28), device=config.device)
    seconds = measure_call(lambda: [block.copy_(block.clone()) for _ in range(10)], 2).seconds
    return 40 * block.nbytes / seconds / 1e9  # each of the 10 iterations reads and writes twice


def measure_step_rates(config, label, manifold):
    copy_bandwidth = measure_copy_bandwidth(config)
    atlas = get_walk_atlas(manifold)
    walker_count = config.scale_count(1e6)
    step_bytes = count_step_bytes(atlas)
    for source_count in (5, config.scale_count(10_000)):
        eager_rate = measure_step_rate(manifold, False, walker_count, 48, source_count) / 1e3
        compiled_rate = measure_step_rate(manifold, True, walker_count, 256, source_count) / 1e3
        memory_cells = step_bytes, compiled_rate * step_bytes, copy_bandwidth
        yield label, source_count, eager_rate, compiled_rate, count_step_operations(atlas), *memory_cells


def generate_creature(config):
    return config.transfer_shape(*shapes.creature(subdivisions=7 if config.scale == 1 else 4))


@register_job
def measure_steps_on_triangles(config):
    return measure_step_rates(config, "triangles", Manifold(*generate_creature(config)))


@register_job
def measure_steps_on_fitted_charts(config):
    return measure_step_rates(config, "quadratic", Manifold(generate_creature(config)[0]))


@register_job
def measure_steps_on_a_scan(config):
    points, _ = config.transfer_shape(generate_scan(config.scale_count(500_000)))
    label = f"quadratic, a scan of {len(points):,} points with thin parts (target 10)"
    return measure_step_rates(config, label, Manifold(points))
