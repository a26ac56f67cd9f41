"""Where heat is lost, errors are relative to the heat that survives, and vanishing losses change nothing."""

import math
from functools import cache

import pytest
import torch
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere

import torchhk as hk
from torchhk import Manifold, shapes
from torchhk._discretisation import flow
from torchhk._heat import diagonal, resolution
from torchhk._linalg import cost_model

POINTS, FACES = shapes.square(13)
X, Y = POINTS[:, 0], POINTS[:, 1]
SOURCES = [int((POINTS - torch.tensor([x, 0.5, 0])).norm(dim=1).argmin()) for x in (0.15, 0.9)]
HALF = (X - 0.5).abs() < 0.01
CONDITIONS = {  # the Dirichlet mask, the potential, and the times
    "absorbing": ((X * (1 - X) * Y * (1 - Y)) == 0, 0 * X, [2.0, 0.01]),
    "constant": (X < 0, 1000 + 0 * X, [0.05, 0.001]),
    "wall": (X < 0, 1e7 * (X > 0.3).double(), [0.1, 0.001]),
    "components": (HALF, 500 * (X > 0.5).double(), [0.1, 0.01]),
    "channel": (((Y - 0.5).abs() > 0.05) & (X > 0.3), 0 * X, [1.3, 0.02]),
}


def compute_positive_kernel(points, potential, mask, time):
    """Return the [N, N] kernel from sums of non-negative terms, which keep the relative precision of every entry."""
    plain = Manifold(points, FACES)
    free = (~mask).nonzero()[:, 0]
    generator = (plain.stiffness.to_dense() / plain.mass[:, None] + potential.diag())[free][:, free]
    rate = float(generator.detach().diag().max())
    squaring_count = math.ceil(math.log2(max(1, rate * time.item())))
    step = time / 2**squaring_count
    power = flow = torch.eye(len(free)).double()
    transitions = step * (rate * power - generator)
    for order in range(1, 24):
        power = power @ transitions / order
        flow = flow + power
    flow = flow * (-rate * step).exp()
    for _ in range(squaring_count):
        flow = flow @ flow
    return flow.new_zeros(len(mask), len(mask)).index_put((free[:, None], free), flow / plain.mass[free])


@cache
def get_exact_kernels(name):
    mask, potential, times = CONDITIONS[name]
    return torch.stack([compute_positive_kernel(POINTS, potential, mask, t) for t in X.new_tensor(times)])


def make_manifold(name, dtype=torch.float64, device="cpu"):
    mask, potential, _ = CONDITIONS[name]
    return Manifold(POINTS.to(device, dtype), FACES, boundary=mask, potential=potential if potential.any() else None)


@pytest.mark.parametrize(
    ("name", "solve_cost"),
    [*((name, None) for name in CONDITIONS), ("components", math.inf), ("components", -math.inf)],
)
def test_errors_are_relative_to_the_surviving_heat(name, solve_cost, device, monkeypatch):
    if solve_cost is not None:
        monkeypatch.setattr(cost_model, "estimate_solve_cost", lambda *_: solve_cost)
    m, times, exact = make_manifold(name, device=device), CONDITIONS[name][2], get_exact_kernels(name).to(device)
    survival = exact @ m.mass
    assert survival[:, SOURCES].min() < 1e-14

    rows = m.heat_kernel(SOURCES, times, method="laplacian")
    assert ((rows - exact[:, SOURCES]).abs() @ m.mass < 1e-6 * survival[:, SOURCES]).all()
    for _ in range(2):  # the second call uses moments where they suffice
        block = m.heat_kernel(SOURCES, times, at=SOURCES[:1], method="laplacian")
        assert ((block - exact[:, SOURCES, SOURCES[0], None]).abs() < 1e-5 * survival[:, SOURCES, None]).all()
    ones = torch.ones_like(survival.T)
    torch.testing.assert_close(m.diffuse(ones[:, 0], times, method="laplacian"), survival, rtol=1e-6, atol=0)
    torch.testing.assert_close(m.diffuse_channels(ones, times, method="laplacian").T, survival, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-5)])
@pytest.mark.parametrize("name", ["absorbing", "constant", "components", "channel"])
def test_layers_and_batches_are_relative_to_the_surviving_heat(name, dtype, tolerance):
    m, times = make_manifold(name, dtype), CONDITIONS[name][2]
    values = torch.zeros(len(m), 2, dtype=dtype).index_fill_(0, torch.tensor(SOURCES[1]), 1)
    expected = get_exact_kernels(name)[:, SOURCES[1]].T * m.mass[SOURCES[1]]
    batch = hk.Batch([(POINTS.to(dtype), FACES), m, m])
    layer = hk.nn.HeatDiffusion(2, times).to(dtype)
    for diffused in (
        layer(values.repeat(3, 1), batch),
        batch.diffuse_channels(values.repeat(3, 1), times, method="laplacian"),
    ):
        assert ((diffused[-len(m) :] - expected).abs().sum(0) < tolerance * expected.sum(0)).all()


def test_a_truncated_layer_decays_as_far_as_float64_reaches():
    layer = hk.nn.HeatDiffusion(1, 0.5, eigenpairs=4).double()
    diffused = layer(torch.ones(len(POINTS), 1).double(), make_manifold("constant"))
    torch.testing.assert_close(diffused.log(), torch.full_like(diffused, -500))


def test_gradients_of_a_decayed_row_match_the_dense_ones():
    def compute_gradients(compute_row):
        inputs = [POINTS.clone(), 3000 * (X > 0.3).double() + Y, X.new_tensor(0.02)]
        row = compute_row(*(value.requires_grad_() for value in inputs))
        assert row.max() < 1e-8
        return torch.autograd.grad((row @ (1 + Y)).log(), inputs)

    def compute_row(points, potential, time):
        return Manifold(points, FACES, potential=potential).heat_kernel(SOURCES[1:], time, method="laplacian")[0, 0]

    expected = compute_gradients(lambda x, v, t: compute_positive_kernel(x, v, X < 0, t)[SOURCES[1]])
    for actual, exact in zip(compute_gradients(compute_row), expected):
        assert (actual - exact).norm() < 1e-5 * exact.norm()


def test_gradients_of_a_decayed_layer_match_those_of_diffuse_channels():
    m = make_manifold("components")
    layer = hk.nn.HeatDiffusion(2, [0.1, 1e-4]).double()
    values = torch.stack([X > 0.6, X > 0.2], 1).double().requires_grad_()
    gradients = [
        torch.autograd.grad((((1 + Y) * (X > 0.5)) @ diffused).log().sum(), [values, *layer.parameters()])
        for diffused in (layer(values, m), m.diffuse_channels(values, layer.times, method="laplacian"))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)


def test_only_the_components_that_lose_their_heat_take_steps(device, monkeypatch):
    small_points, small_faces = shapes.square(5)
    parts = [(POINTS, FACES), (0.1 * small_points + 2, small_faces)]
    points = torch.cat([part[0] for part in parts]).to(device).requires_grad_()
    sizes = []
    apply_in_steps = flow.apply_expm_in_steps

    def record_size(expm, block, *arguments):
        sizes.append(len(block))
        return apply_in_steps(expm, block, *arguments)

    def compute_survival(points, faces):
        m = Manifold(points, faces, boundary="absorb")
        return m.diffuse(torch.ones_like(points[:, 0]), [0.02], method="laplacian")[0]

    expected = torch.cat(
        [compute_survival(part, faces) for part, faces in zip(points.split(len(POINTS)), (FACES, small_faces))]
    )
    monkeypatch.setattr(flow, "apply_expm_in_steps", record_size)
    actual = compute_survival(points, torch.cat([FACES, small_faces + len(POINTS)]))
    assert sizes == [9]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    gradients = [torch.autograd.grad(result[result > 0].log().sum(), points)[0] for result in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_coarse_level_is_not_used_once_its_rate_would_show(monkeypatch):
    monkeypatch.setattr(resolution, "TARGET_LEVEL_NODES", 3000)
    m = Manifold(*shapes.square(65), boundary="absorb")
    actual, expected = (m.heat_kernel([2112], [0.2, 3], method=method) @ m.mass for method in ("auto", "laplacian"))
    early_error, late_error = (actual / expected - 1).abs()[:, 0]
    assert 1e-5 < early_error < 0.01
    assert late_error < 1e-5


@pytest.mark.parametrize("scale", [1, 0.01])  # which decides whether λ₁ is of mixing or of the decay
def test_heat_underflows_to_zero_beside_a_component_that_conserves_it(scale):
    points, faces = shapes.icosphere(1)
    m = Manifold(
        torch.cat([scale * points, points + 5]), torch.cat([faces, faces + 42]), potential=[0.0] * 42 + [50.0] * 42
    )
    diffused = m.diffuse(torch.ones(84), [13, 1e9], method="laplacian")
    expected = torch.tensor([[1, math.exp(-650)], [1, 0]], dtype=torch.float64).repeat_interleave(42, 1)
    torch.testing.assert_close(diffused, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("weak_components", [[0], [1], [0, 1, 2]])
def test_automatic_times_are_continuous_as_a_potential_vanishes(weak_components):
    points, faces = make_bumpy_sphere(1)
    mesh = torch.cat([points, points + 5, 2 * points - 9]), torch.cat([faces, faces + 42, faces + 84])
    potential = 1e-7 * torch.isin(torch.arange(126) // 42, torch.tensor(weak_components))
    actual, expected = (Manifold(*mesh, potential=v).automatic_times(method="laplacian") for v in (potential, None))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_automatic_times_are_continuous_as_an_absorbing_link_vanishes():
    weights = torch.ones(30).double().diag(1)
    weights[-2, -1] = 1e-9
    weights = weights + weights.T
    leaky = Manifold.from_graph(weights, boundary=torch.arange(31) == 30)
    closed = Manifold.from_graph(weights[:-1, :-1])
    torch.testing.assert_close(leaky.automatic_times(), closed.automatic_times(), rtol=1e-6, atol=0)
    torch.testing.assert_close(leaky.time_unit, closed.time_unit, rtol=1e-6, atol=0)


def test_wave_kernel_signatures_are_continuous_as_a_potential_vanishes():
    actual, expected = (
        hk.wave_kernel_signature(Manifold(*make_bumpy_sphere(2), potential=v), k=8) for v in (1e-7, None)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("exponent", [8, 40])
def test_a_constant_potential_only_scales_a_probed_signature(exponent, monkeypatch):
    monkeypatch.setattr(diagonal, "MAX_DIRECT_NODES", 0)
    monkeypatch.setattr(diagonal, "MAX_FULL_SPECTRUM_NODES", 0)
    monkeypatch.setattr(diagonal, "MAX_PAIRS", 0)
    time = 0.02
    manifolds = (Manifold(*shapes.square(31), potential=v) for v in (exponent / time, None))
    actual, expected = (m.hks([time], method="laplacian") for m in manifolds)
    torch.testing.assert_close(actual * math.exp(exponent), expected, rtol=5e-3, atol=0)


def test_decayed_results_stay_on_the_device_and_agree_with_the_cpu(device):
    def build_computation(device):
        m, times = make_manifold("components", torch.float32, device), CONDITIONS["components"][2]
        values = torch.ones(len(m), 2, device=device) * (m.points[:, :1] > 0.6)
        layer = hk.nn.HeatDiffusion(2, times).to(device)
        return lambda: [
            m.heat_kernel(SOURCES[1:], times, method="laplacian")[0],
            layer(values, m)[:, 0],
            m.automatic_times(method="laplacian"),
        ]

    compute_on_device = build_computation(device)
    with emulate_gpu():
        results = compute_on_device()
    for actual, expected in zip(results, build_computation("cpu")()):
        assert (actual.cpu() - expected).abs().max() < 1e-4 * expected.max()
