"""Launches are captured as CUDA graphs only where that is allowed, and replaying them changes no result."""

import pytest
import torch
from gpu_emulation import emulate_gpu

from torchhk import Manifold, Settings, WalkSettings, shapes
from torchhk._stochastic import cuda_graph
from torchhk._stochastic.atlas import glued
from torchhk._stochastic.atlas.projected import ProjectedAtlas

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def run_papers_walk(ambient_dim, device):
    points = shapes.embed(shapes.sphere(600), ambient_dim).to(device)
    with emulate_gpu():
        m = Manifold(points, settings=Settings.paper(step=0.005, jump=0.025))
        return m.walk([0], [0.2], walkers=20, seed=0).positions


@pytest.mark.parametrize("ambient_dim", [12, 13])
def test_the_papers_walk_never_synchronises_in_a_capture(ambient_dim, device, monkeypatch):
    positions = run_papers_walk(ambient_dim, device)
    monkeypatch.setattr(cuda_graph, "MAX_CAPTURED_WALKERS", 0)
    assert torch.equal(positions, run_papers_walk(ambient_dim, device))


def test_the_emulation_catches_a_synchronisation_in_a_capture(monkeypatch):
    monkeypatch.setattr(ProjectedAtlas, "relocation_synchronises", False)
    with pytest.raises(AssertionError, match="synchronisation in a graph capture"):
        run_papers_walk(13, "cpu")


def test_the_emulation_catches_a_table_in_bfloat16(monkeypatch):
    monkeypatch.setattr(glued, "pack_pairs", lambda table: table)
    points = shapes.sphere(300)
    with pytest.raises(AssertionError, match="bfloat16"), emulate_gpu():
        Manifold(points).walk([0], [0.1])


@pytest.mark.parametrize(("free_bytes", "expected_count"), [(59, 1), (60, 0)])
def test_the_cache_is_emptied_if_it_exceeds_the_free_memory(free_bytes, expected_count, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 100)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 40)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, 1000))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(True))
    cuda_graph.release_cached_memory()
    assert len(calls) == expected_count


@requires_cuda
@pytest.mark.parametrize(
    "settings",
    [Settings(), Settings(walk=WalkSettings(compile=True)), Settings.paper(step=1e-4, jump=5e-4, flat_after=None)],
)
def test_cuda_graphs_change_no_bit_and_do_not_accumulate(settings, monkeypatch):
    m = Manifold(shapes.creature(subdivisions=5)[0].cuda(), settings=settings)
    replays = []
    replay = cuda_graph.CapturedGraph.replay

    def count_and_replay(*arguments):
        replays.append(True)
        return replay(*arguments)

    monkeypatch.setattr(cuda_graph.CapturedGraph, "replay", count_and_replay)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        replayed = [m.walk([0], [0.1, 0.3], seed=0).positions.cpu() for _ in range(3)]
        reserved_bytes = torch.cuda.memory_reserved()
        replayed += [m.walk([0], [0.1, 0.3], seed=0).positions.cpu() for _ in range(3)]
    assert replays
    assert torch.cuda.memory_reserved() <= reserved_bytes
    monkeypatch.setattr(cuda_graph, "MAX_CAPTURED_WALKERS", 0)
    expected = m.walk([0], [0.1, 0.3], seed=0).positions.cpu()
    assert all(torch.equal(positions, expected) for positions in replayed)
