"""Each step traces to one graph that reads no value on the host, and creates no tensor on another device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchhk._geometry.search.kd_tree import KdTree
from torchhk._stochastic.atlas.facet_tracing import MAX_FACETS, FacetTables, step_glued
from torchhk._stochastic.atlas.jump import JumpTable, step_ctmc
from torchhk._stochastic.atlas.projected import relocate
from torchhk._stochastic.atlas.quadratic import ChartFrames
from torchhk._stochastic.atlas.transition import TransitionTables, step_overshooting
from torchhk._stochastic.state import Scheme, State

WALKER_COUNT = 7
CELL_COUNT = 9
AMBIENT_DIM = 5


class MetaOnlyMode(TorchDispatchMode):
    """Fails if an operation returns a tensor that is not on the meta device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not isinstance(result, torch.Tensor) or result.is_meta, function
        return result


def create_meta(*shape):
    return torch.empty(shape, dtype=torch.float32, device="meta")


def create_state(dim, has_endpoint=False, has_increment=False):
    return State(
        chart=create_meta(WALKER_COUNT).int(),
        remaining_time=create_meta(WALKER_COUNT).double(),
        keys=create_meta(WALKER_COUNT).int(),
        u=list(create_meta(dim, WALKER_COUNT)),
        bridge_endpoint=list(create_meta(dim * has_endpoint, WALKER_COUNT)),
        remaining_increment=list(create_meta(dim * has_increment, WALKER_COUNT)),
        potential_integral=[create_meta(WALKER_COUNT), create_meta(WALKER_COUNT)],
        elapsed_time=[create_meta(WALKER_COUNT).double()],
        drift=[create_meta(WALKER_COUNT, AMBIENT_DIM)],
    )


def create_seeds(scheme, dim):
    return create_meta(scheme.count_seeds(dim)).int()


def create_jump_table():
    node_values = [create_meta(CELL_COUNT).int(), create_meta(CELL_COUNT), create_meta(CELL_COUNT)]
    return JumpTable(*node_values, target=create_meta(50).int(), rate=create_meta(50))


def create_transition_tables(dim, codim, axes=None):
    facet_count = 4
    frame_size = dim + codim
    return TransitionTables(
        time_step=create_meta(CELL_COUNT, 2),
        reach=create_meta(CELL_COUNT),
        heights=create_meta(CELL_COUNT, codim * (dim + 1) * (dim + 2) // 2),
        facets=create_meta(CELL_COUNT, facet_count * (dim + 1)),
        maps=create_meta(CELL_COUNT * facet_count, frame_size * (frame_size + 1)),
        targets=create_meta(CELL_COUNT * facet_count).int(),
        potential=create_meta(CELL_COUNT),
        axes=axes,
    )


def create_facet_tables(codim, jumps, axes=None):
    cells = create_meta(CELL_COUNT, MAX_FACETS + 1 + 3 * codim).int()
    facets = create_meta(CELL_COUNT * MAX_FACETS, 7).int()
    return FacetTables(cells, facets, jumps, create_meta(CELL_COUNT), axes)


def assert_traces_on_its_device(function, *arguments):
    """Meta tensors have no values, so a host synchronisation fails, as does a tensor from another device."""
    inputs = arguments[-2].get_tensors()
    with MetaOnlyMode():
        assert [x.shape for x in function(*arguments).get_tensors()] == [x.shape for x in inputs]
    traced = torch.compile(lambda *arguments: function(*arguments), backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=64):
        assert [x.dtype for x in traced(*arguments).get_tensors()] == [x.dtype for x in inputs]


@pytest.mark.parametrize(
    "scheme", [Scheme(), Scheme(use_runge_kutta=True), Scheme(is_curved=False, has_transitions=False)]
)
@pytest.mark.parametrize(("dim", "codim"), [(2, 0), (2, 1), (3, 2)])
def test_the_overshooting_step_traces(scheme, dim, codim):
    tables = create_transition_tables(dim, codim)
    state = create_state(dim, has_endpoint=codim == 0)
    assert_traces_on_its_device(step_overshooting, scheme, tables, state, create_seeds(scheme, dim))


@pytest.mark.parametrize("scheme", [Scheme(), Scheme(use_runge_kutta=True), Scheme(is_curved=False)])
@pytest.mark.parametrize(("codim", "has_jumps"), [(0, False), (1, True), (2, False)])
def test_the_glued_step_traces(scheme, codim, has_jumps):
    tables = create_facet_tables(codim, create_jump_table() if has_jumps else None)
    state = create_state(2, has_endpoint=True, has_increment=True)
    assert_traces_on_its_device(step_glued, scheme, tables, state, create_seeds(scheme, 2))


@pytest.mark.parametrize("codim", [0, 2])
def test_every_step_traces_with_a_drift(codim):
    scheme = Scheme(has_drift=True)
    seeds = create_seeds(scheme, 2)
    axes = create_meta(CELL_COUNT, 2 + codim, AMBIENT_DIM)
    positions = create_meta(CELL_COUNT, AMBIENT_DIM)
    jumps = create_jump_table()._replace(positions=positions, max_jump_length=create_meta(CELL_COUNT))

    state = create_state(2, has_endpoint=True)
    assert_traces_on_its_device(step_overshooting, scheme, create_transition_tables(2, codim, axes), state, seeds)
    state = create_state(2, has_endpoint=True, has_increment=True)
    assert_traces_on_its_device(step_glued, scheme, create_facet_tables(codim, jumps, axes), state, seeds)
    assert_traces_on_its_device(step_ctmc, scheme, jumps, create_meta(CELL_COUNT), create_state(1), seeds)


def test_the_ctmc_step_traces():
    scheme = Scheme()
    potential = create_meta(CELL_COUNT)
    seeds = create_seeds(scheme, 1)
    assert_traces_on_its_device(step_ctmc, scheme, create_jump_table(), potential, create_state(1), seeds)


def test_the_relocation_traces():
    origin = create_meta(CELL_COUNT, 3).double()
    frames = ChartFrames(origin, create_meta(CELL_COUNT, 3, 3), create_meta(CELL_COUNT, 6), create_meta(40).long())
    tree = KdTree([create_meta(2, 2, 3, 16).double()], create_meta(32, 3, 32).double(), create_meta(32, 32).long())
    mask = create_meta(WALKER_COUNT).bool()
    assert_traces_on_its_device(relocate, frames, create_meta(CELL_COUNT), tree, create_state(2), mask)
