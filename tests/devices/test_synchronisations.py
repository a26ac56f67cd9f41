"""The number of host synchronisations does not grow with the size of a job, and the GPU emulation detects faults."""

import gpu_emulation
import numpy as np
import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import compute_rms_error, make_bumpy_sphere, make_generator

from torchhk import Batch, Manifold, Settings, WalkSettings, nn, shapes
from torchhk._heat import diagonal, reduced_basis, resolution
from torchhk._heat.colouring import compute_distance_colouring

SHAPE_VALIDATION = "_discretisation/inputs.py: _validate_shape"  # it synchronises once for each new shape


def count_syncs(job):
    """Return the host synchronisations of `job()` by function, without those that validate its shapes."""
    with emulate_gpu() as sync_counts:
        job()
    del sync_counts[SHAPE_VALIDATION]
    return sync_counts


def assert_syncs_do_not_grow(make_job, small_size, large_size, tolerance=0):
    """Compare the jobs `make_job(size)`. A loop that runs until it converges may synchronise `tolerance` more times."""
    small_counts = count_syncs(make_job(small_size))
    large_counts = count_syncs(make_job(large_size))
    assert small_counts, "the job has no synchronisation to compare"
    increases = {
        caller: (small_counts[caller], count)
        for caller, count in large_counts.items()
        if count > small_counts[caller] + tolerance
    }
    assert increases == {}


def warm_up(job):
    """Run `job` once to fill its caches, and return it."""
    count_syncs(job)
    return job


class BackwardWithoutDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.ones(len(grad))


DEVICE_FAULTS = {
    "no device": lambda x: x + torch.ones(len(x)),
    "no device in a backward pass": lambda x: BackwardWithoutDevice.apply(x.requires_grad_()).sum().backward(),
    "an array from NumPy": lambda x: x + 2 * torch.from_numpy(np.ones(len(x))),
    "a copy that stays on the host": lambda x: x[:9] + x[:9].cpu(),
    "device indices into a host tensor": lambda x: torch.ones(5, device="cpu")[x.long()],
    "a large download": lambda x: x.tolist(),
}


@pytest.mark.parametrize("name", DEVICE_FAULTS)
def test_the_emulation_detects_device_faults(name, monkeypatch):
    monkeypatch.setattr(gpu_emulation, "find_package_caller", lambda: "caller")
    x = torch.ones(2000)
    with pytest.raises((AssertionError, RuntimeError), match=r"meta|on the host|tolist of"), emulate_gpu():
        DEVICE_FAULTS[name](x)


def test_the_emulation_counts_each_kind_of_synchronisation(monkeypatch):
    monkeypatch.setattr(gpu_emulation, "find_package_caller", lambda: "caller")
    x = torch.ones(5)
    index = torch.arange(5)
    with emulate_gpu() as sync_counts:
        x[x > 0] = 2
        x[index].masked_fill(x > 0, 1).repeat_interleave(2)
        assert not sync_counts
        host_copy = x.cpu()
        float(x[0])
        bool(x.any())
        x[x > 0]
        x[index[1]]
        index.unique()
        x.new_tensor([1])
        host_copy.tolist()  # the only call here that does not synchronise
        x + host_copy.to(x.device)
    assert sync_counts == {"caller": 8}


def make_scaled_copies(count, subdivisions, device, is_cloud=False):
    """Return (points, faces) of one shape at `count` sizes, so that loops converge equally fast in every batch."""
    points, faces = make_bumpy_sphere(subdivisions)
    return [(points.float().to(device) * 2**i, None if is_cloud else faces.to(device)) for i in range(count)]


@pytest.mark.parametrize("is_cloud", [False, True], ids=["mesh", "cloud"])
@pytest.mark.parametrize("subdivisions", [2, 3], ids=["dense", "Lanczos"])
def test_preparation_syncs_do_not_grow_with_the_shape_count(subdivisions, is_cloud, device):
    def make_job(shape_count):
        pairs = make_scaled_copies(shape_count, subdivisions, device, is_cloud)
        network = nn.DiffusionNet(3, 2, 8, 1, eigenpairs=16).to(device)
        return lambda: network.prepare(pairs)

    assert_syncs_do_not_grow(make_job, 2, 8, tolerance=4)


@pytest.mark.parametrize("subdivisions", [2, 3], ids=["dense", "Lanczos"])
def test_signature_and_diffusion_syncs_do_not_grow_with_the_shape_count(subdivisions, device):
    def make_job(shape_count):
        pairs = make_scaled_copies(shape_count, subdivisions, device)
        batch = Batch(pairs)
        values = torch.cat([points for points, _ in pairs])
        layer = nn.HKS([0.1, 0.2], relative=True, method="laplacian").to(device)

        def run_job():
            layer(batch).sum().backward()
            times = batch.time_units[:, None] * values.new_tensor([0.01, 0.02, 0.1])
            batch.mean(batch.diffuse_channels(values, times, method="laplacian"))

        return run_job

    assert_syncs_do_not_grow(make_job, 2, 8, tolerance=4)


def make_training_step(device, shape_count, block_count, eigenpairs, time=0.01, exposes_points=True):
    """Return a warmed-up training step. With `exposes_points` it must check `Manifold.points` for in-place edits."""
    network = nn.DiffusionNet(3, 2, 4 * shape_count, block_count, per_shape=True, eigenpairs=eigenpairs).to(device)
    for block in network.blocks:
        block.diffusion.log_times.data.fill_(np.log(time))
    pairs = make_scaled_copies(shape_count, 2, device)
    batch = Batch(pairs)
    values = torch.cat([m.points for m in batch.shapes] if exposes_points else [points for points, _ in pairs])
    return warm_up(lambda: network(values, batch).sum().backward())


def test_a_training_step_synchronises_only_to_check_its_values(device):
    step = make_training_step(device, shape_count=3, block_count=3, eigenpairs=16, exposes_points=False)
    assert count_syncs(step) == {"_batching/operators.py: _validate_values": 1}


def test_the_batched_check_for_in_place_edits_detects_them(device):
    batch = Batch(make_scaled_copies(3, 1, device))
    points = batch.shapes[1].points
    faces = batch.shapes[2].faces
    with emulate_gpu():
        initial_volumes = batch.volumes
        points *= 2
        torch.testing.assert_close(batch.volumes / initial_volumes, initial_volumes.new_tensor([1, 4, 1]))
        points /= 2
        assert batch.shapes[1].mass.sum() < 1.01 * initial_volumes[1]  # the shape detects this edit before its batch
        torch.testing.assert_close(batch.volumes, initial_volumes)
        faces[0] = faces[1]
        assert batch.volumes[2] < initial_volumes[2]


def test_untruncated_step_syncs_do_not_grow_with_shapes_channels_or_series_length(device):
    def make_job(shape_count):
        return make_training_step(device, shape_count, block_count=1, eigenpairs=None, time=1e-5 * shape_count**2)

    assert_syncs_do_not_grow(make_job, 2, 6)


@pytest.mark.parametrize("is_cloud", [False, True], ids=["mesh", "cloud"])
def test_coarsening_syncs_do_not_grow_with_the_point_count(is_cloud, device):
    def make_job(subdivisions):
        discretisation = Manifold(*make_scaled_copies(1, subdivisions, device, is_cloud)[0])._inputs.discretisation
        assert discretisation.problem.graph.mass.device.type == device.type
        return lambda: discretisation.hierarchy.get_level(1).problem

    assert_syncs_do_not_grow(make_job, 4, 6, tolerance=10)  # seeds are chosen in about log n rounds


def test_coarse_level_syncs_do_not_grow_with_rows_or_eigenpairs(device, monkeypatch):
    for name in ("MIN_MULTIGRID_NODES", "TARGET_LEVEL_NODES"):
        monkeypatch.setattr(resolution, name, 1000)

    def make_job(count):
        m = Manifold(*make_scaled_copies(1, 5, device)[0])
        times = torch.linspace(3, 3.1, count)
        assert resolution.select_eigenpair_depth(m._inputs.discretisation, count, 1e-2) > 0
        return warm_up(lambda: (m.heat_kernel(range(count), times), m.spectrum(count, tolerance=1e-2)))

    assert_syncs_do_not_grow(make_job, 2, 12)


def test_reduced_basis_syncs_do_not_grow_with_the_block_count(device, monkeypatch):
    def make_job(block_rows):
        monkeypatch.setattr(reduced_basis, "BLOCK_ROWS", block_rows)
        problem = Manifold(*make_scaled_copies(1, 3, device)[0])._inputs.discretisation.problem
        return lambda: reduced_basis.build_reduced_basis(problem, 60)

    assert_syncs_do_not_grow(make_job, 256, 16)


def test_score_syncs_do_not_grow_with_the_pair_count(device, monkeypatch):
    monkeypatch.setattr(reduced_basis, "HOST_BLOCK_ELEMENTS", 2**7)
    points, _ = make_scaled_copies(1, 3, device, is_cloud=True)[0]
    m = Manifold(points, settings=Settings(walk=WalkSettings(compile=False)))

    def make_job(pair_count):
        sources = torch.arange(pair_count, device=device) % 100
        times = torch.logspace(-1.5, -1, 100).repeat(pair_count // 100).to(device)

        def compute_scores():
            targets = points[sources + 7].requires_grad_()
            (scores,) = torch.autograd.grad(m.log_heat_kernel(sources, targets, times).sum(), targets)
            assert scores.device == points.device

        return warm_up(compute_scores)

    assert_syncs_do_not_grow(make_job, 100, 1200)


def test_colouring_syncs_grow_slower_than_the_block_count(device):
    def make_job(point_count):
        positions = shapes.sphere(point_count).to(device)
        return lambda: compute_distance_colouring(positions, torch.full_like(positions[:, 0], 10 / point_count**0.5))

    assert_syncs_do_not_grow(make_job, 4000, 16_000, tolerance=40)  # the larger job has 100 more blocks


def test_diagonal_probing_stays_on_the_device(device, monkeypatch):
    monkeypatch.setattr(diagonal, "MAX_DIRECT_NODES", 0)
    m = Manifold(*make_bumpy_sphere(4)).to(device)
    with emulate_gpu() as sync_counts:
        signature = m.hks([2e-3], method="laplacian")
    assert sync_counts["_heat/colouring.py: compute_distance_colouring"]
    expected = m.hks([2e-3], at=range(0, len(m), 200), method="laplacian")
    assert compute_rms_error(signature[::200], expected) < 0.03


POSITIONS_AND_RADII = {
    "one point": lambda: (torch.zeros(1, 3), torch.ones(1)),
    "duplicates": lambda: (shapes.sphere(7).repeat(43, 1) + 1e3, torch.zeros(301)),
    "surface": lambda: (shapes.sphere(2001), torch.full((2001,), 0.3)),
    "mixed radii": lambda: (shapes.sphere(1500), 0.05 / torch.rand(1500, generator=make_generator()).sqrt()),
    "wide": lambda: (shapes.embed(shapes.sphere(700, 3), 50), torch.full((700,), 0.5)),
}


@pytest.mark.parametrize("name", POSITIONS_AND_RADII)
def test_the_colouring_is_proper_and_about_as_small_as_a_greedy_one(name, device):
    positions, radii = (tensor.double() for tensor in POSITIONS_AND_RADII[name]())
    device_inputs = positions.to(device), radii.to(device)
    with emulate_gpu():
        colours = compute_distance_colouring(*device_inputs)
    colours = colours.cpu()
    distances = torch.cdist(positions, positions, compute_mode="donot_use_mm_for_euclid_dist")
    is_adjacent = (distances <= radii.maximum(radii[:, None])).fill_diagonal_(False)
    assert not (is_adjacent & (colours == colours[:, None])).any()

    greedy_colours = np.full(len(positions), -1)
    for index in positions[:, 0].argsort().tolist():
        neighbour_colours = greedy_colours[is_adjacent[index].numpy()]
        greedy_colours[index] = min(set(range(len(neighbour_colours) + 1)) - set(neighbour_colours))
    assert colours.min() == 0
    assert colours.max() <= 1.1 * greedy_colours.max() + 1


def test_a_clean_mesh_synchronises_once_for_each_round_of_flips_and_a_few_times_more(device):
    points, faces = shapes.creature(subdivisions=3)
    sync_counts = count_syncs(lambda: Manifold(points.to(device), faces.to(device)).mass)
    assert 1 < sync_counts.pop("_geometry/mesh/triangulation.py: make_delaunay") <= 8
    assert sync_counts.total() <= 11
