"""The package respects the limits of CUDA's libraries, and the CPU emulation detects each kind of violation."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import cuda_rules
import pytest
import torch
from cuda_rules import enable_tf32
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator

import torchhk as hk
from torchhk import Manifold, Settings, WalkSettings, shapes
from torchhk._geometry.sources import Sources
from torchhk._linalg import dense_eigh
from torchhk._util import tensors
from torchhk._util.torch_context import public_entry_point, use_full_precision

CUDA_MATMUL, MKLDNN_MATMUL = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
EAGER_SETTINGS = Settings(walk=WalkSettings(compile=False))


@pytest.fixture(autouse=True)
def restore_default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, CUDA_MATMUL, MKLDNN_MATMUL):
        backend.fp32_precision = "none"


@contextmanager
def enable_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def make_symmetric_matrices(*shape, device):
    matrices = torch.randn(*shape, shape[-1], generator=make_generator(), dtype=torch.float64)
    return (matrices + matrices.mT).to(device)


def test_eigenproblems_above_the_cusolver_batch_limit(device):
    matrices = make_symmetric_matrices(2, 20_000, 3, device=device).requires_grad_()
    with emulate_gpu():
        values, vectors = dense_eigh.eigh(matrices)
        only_values = dense_eigh.eigvalsh(matrices)
        (gradient,) = torch.autograd.grad(only_values.square().sum(), matrices)
    torch.testing.assert_close(vectors * values[..., None, :] @ vectors.mT, matrices)
    torch.testing.assert_close(only_values, values)
    torch.testing.assert_close(gradient, 2 * matrices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_eigenproblems_above_32_rows(dtype, requires_grad, device):
    matrices = make_symmetric_matrices(3, 40, device=device).to(dtype).requires_grad_(requires_grad)
    values, vectors = dense_eigh.eigh(matrices)
    assert values.requires_grad == requires_grad
    assert (vectors * values[:, None] @ vectors.mT - matrices).norm() < 1e-5 * matrices.norm()
    assert (dense_eigh.eigvalsh(matrices) - values).norm() < 1e-5 * values.norm()


def test_eigenproblem_batches_shrink_when_memory_is_short(device, monkeypatch):
    matrices = make_symmetric_matrices(1000, 2, device=device)
    solve = torch.linalg.eigvalsh
    batch_sizes = []

    def record_and_solve(batch):
        batch_sizes.append(len(batch))
        return solve(batch)

    monkeypatch.setattr(torch.linalg, "eigvalsh", record_and_solve)
    monkeypatch.setattr(dense_eigh, "get_free_memory", lambda device: 2**27)
    with emulate_gpu():
        values = dense_eigh.eigvalsh(matrices)
    assert batch_sizes == [125] * 8  # 0.5 MB each, in half of the free memory
    torch.testing.assert_close(values, solve(matrices))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("ignore_nan", [False, True])
def test_median_matches_torch(dim, ignore_nan, device):
    values = torch.randn(6, 7, 4, generator=make_generator()).round(decimals=1)
    values[values > 1.2] = torch.nan
    values[values < -1.2] = torch.inf
    values[values == 0.1] = -torch.inf
    values[0] = torch.nan
    values[:, 0] = -torch.nan
    expected = (values.nanmedian(dim) if ignore_nan else values.median(dim)).values
    values = values.to(device)
    with enable_deterministic_algorithms(), emulate_gpu():
        medians = tensors.compute_median(values, dim, ignore_nan)
    torch.testing.assert_close(medians.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_running_sum_of_signed_values(device):
    values = torch.randn(5000, generator=make_generator(), dtype=torch.float64)
    values -= values.mean()
    torch.testing.assert_close(tensors.compute_cumsum(values.to(device)).cpu(), values.cumsum(0), rtol=0, atol=1e-10)


def test_sources_with_repeated_nodes_sum_in_a_fixed_order(device):
    points, faces = make_bumpy_sphere(1)
    problem = Manifold(points.to(device), faces)._inputs.discretisation.problem
    nodes = torch.randint(3, (50, 12), generator=make_generator()).to(device)
    weights = torch.rand(50, 12, generator=make_generator(), dtype=torch.float64).to(device)
    mass = problem.graph.mass
    with emulate_gpu():
        diracs = Sources(problem.domain, nodes, weights).build_diracs(mass)
    expected = (torch.nn.functional.one_hot(nodes, len(mass)) * weights[..., None]).sum(1) / mass
    torch.testing.assert_close(diracs, expected.T)


def compute_public_features(points, faces, network, bag_layer):
    """Return the results of the public features, followed by a gradient through the differentiable ones."""
    fixed = Manifold(points, faces, settings=EAGER_SETTINGS)
    variable = points.clone().requires_grad_()
    manifold = Manifold(variable, faces)
    differentiable = [
        manifold.mass,
        manifold.hks([2.0]),
        manifold.diffuse(variable, [0.1], method="laplacian"),
        manifold.gradient(variable[:, 0]),
        manifold.distance([0]),
        hk.heat_trace(manifold, [2.0]),
        hk.diffusion_distance(manifold, [0], [2.0]),
        hk.hks_distance(manifold, [0], times=[2.0, 3.0]),
        hk.kde(variable, points, 0.3, 2),
        fixed.heat_kernel(points[:3] * 0.99, [2.0]),
        network(variable, fixed),
        bag_layer(variable, fixed),
    ]
    if faces is None:  # a mesh would be refined first, which takes long in the emulation
        differentiable.append(fixed.log_heat_kernel([0], variable[5:6], [0.3]))
    (gradient,) = torch.autograd.grad(sum(result.square().sum() for result in differentiable), variable)
    walk = fixed.walk([0], [0.02], walkers=8, seed=0)
    rows = fixed.heat_kernel([0], [0.05], method="walk", walkers=100, seed=0)
    return *differentiable, gradient, walk.read(points), rows, hk.wave_kernel_signature(fixed, 4, 12)


@pytest.mark.parametrize("is_cloud", [False, True], ids=["mesh", "cloud"])
def test_public_features_under_deterministic_algorithms_and_tf32(is_cloud, device):
    points, faces = make_bumpy_sphere(2)
    points = points.float().to(device)
    faces = None if is_cloud else faces.to(device)
    network = hk.nn.DiffusionNet(3, 2, 4, 1).to(device)
    bag_layer = hk.nn.BagOfFeatures(points[:4]).to(device)
    with enable_deterministic_algorithms(), enable_tf32(), emulate_gpu():
        results = compute_public_features(points, faces, network, bag_layer)
    # This mode fills `torch.empty` with NaN, so a read of uninitialised memory shows here.
    assert [index for index, result in enumerate(results) if not result.isfinite().all()] == []


def test_edge_flips_under_deterministic_algorithms(device):
    points, faces = shapes.icosphere(1)
    points = (points * torch.tensor([1, 1, 8])).to(device)
    expected = Manifold(points, faces).refined()
    with enable_deterministic_algorithms():
        refined = Manifold(points, faces).refined()
    assert len(refined) > len(points) and torch.equal(refined.faces, expected.faces)


def read_precision_setting():
    """Return what each of torch's getters reports, with None for one that raises."""
    setting = [backend.fp32_precision for backend in (torch.backends, CUDA_MATMUL, MKLDNN_MATMUL)]
    for getter in (torch.get_float32_matmul_precision, lambda: CUDA_MATMUL.allow_tf32):
        try:
            setting.append(getter())
        except RuntimeError:
            setting.append(None)
    return setting


TF32_SETTERS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(CUDA_MATMUL, "allow_tf32", True),
    "cuda": lambda: setattr(CUDA_MATMUL, "fp32_precision", "tf32"),
    "generic": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(TF32_SETTERS, repeat=2)))
def test_both_precision_apis_are_readable_during_a_call_and_restored_after_it(first, second):
    TF32_SETTERS[first]()
    TF32_SETTERS[second]()
    expected = read_precision_setting()
    with ThreadPoolExecutor(1) as executor:
        setting_in_call = public_entry_point(lambda: executor.submit(read_precision_setting).result())()
    assert setting_in_call[1:] == ["ieee", "ieee", "highest", False]
    assert read_precision_setting() == expected


def record_precision(node, precisions, label):
    node.register_prehook(lambda gradients: precisions.append((label, CUDA_MATMUL.fp32_precision)))


@pytest.mark.parametrize("setter", ["high", "cuda"])
def test_only_the_package_loses_tf32_in_a_backward_pass(setter, device):
    TF32_SETTERS[setter]()
    weight = torch.ones(3, 3, device=device, requires_grad=True)
    precisions = []
    before = weight @ weight
    inside = public_entry_point(lambda matrix: matrix @ matrix @ weight)(before)
    after = inside @ weight
    for label, tensor in {"before": before, "inside": inside, "after": after}.items():
        record_precision(tensor.grad_fn, precisions, label)
    for _ in range(2):
        after.sum().backward(retain_graph=True)
    assert precisions == [("after", "tf32"), ("inside", "ieee"), ("before", "tf32")] * 2


@pytest.mark.parametrize("setter", TF32_SETTERS)
def test_precision_is_restored_after_an_error_in_a_backward_pass(setter, device):
    TF32_SETTERS[setter]()
    expected = read_precision_setting()
    matrix = torch.ones(3, 3, device=device, requires_grad=True).clone()
    product = public_entry_point(torch.mm)(matrix, matrix)
    matrix.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    assert read_precision_setting() == expected


def compute_third_derivative(function, values):
    result = function(values.requires_grad_())
    for _ in range(3):
        (result,) = torch.autograd.grad(result.square().sum(), values, create_graph=True)
    return result


DERIVATIVES = {
    "third": compute_third_derivative,
    "jacrev": lambda function, values: torch.func.jacrev(function)(values),
    "grad of grad": lambda function, values: torch.func.grad(
        lambda outer: torch.func.grad(lambda inner: function(inner).square().sum())(outer).square().sum()
    )(values),
}


@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.parametrize("decorator", [public_entry_point, use_full_precision])
def test_higher_derivatives_and_transforms_keep_full_precision(name, decorator, device):
    function = decorator(lambda matrix: (matrix @ matrix.T).tanh())
    values = torch.randn(8, 8, generator=make_generator()).to(device) / 4
    expected = DERIVATIVES[name](function, values.clone())
    with enable_tf32(), emulate_gpu() if name == "third" else nullcontext():
        derivative = DERIVATIVES[name](function, values.clone())
        assert CUDA_MATMUL.allow_tf32
    torch.testing.assert_close(derivative, expected)


def test_custom_operators_are_excluded_from_cuda_graphs():
    names = [name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchhk::")]
    assert names and all(torch.Tag.cudagraph_unsafe in getattr(torch.ops.torchhk, name).default.tags for name in names)


def multiply_without_backward_guard(values, order):
    CUDA_MATMUL.allow_tf32 = False
    result = values.requires_grad_() @ values.T
    for _ in range(order - 1):
        (result,) = torch.autograd.grad(result.sum(), values, create_graph=True)
    CUDA_MATMUL.allow_tf32 = True
    result.sum().backward()


VIOLATIONS = {
    "eigh": (lambda x, index: torch.linalg.eigh(x.view(-1, 1, 1)), "batch limit"),
    "eigvalsh": (lambda x, index: torch.linalg.eigvalsh(x.view(2, -1, 1, 1)), "batch limit"),
    "median": (lambda x, index: x.median(1), "deterministic"),
    "nanmedian": (lambda x, index: torch.nanmedian(x, dim=0), "deterministic"),
    "bincount": (lambda x, index: index.bincount(x[:, 0]), "deterministic"),
    "histc": (lambda x, index: x.histc(), "deterministic"),
    "put": (lambda x, index: x.put(index, x[:, 0]), "deterministic"),
    "prod": (lambda x, index: x[0].scatter_reduce(0, index, x[:, 0], "prod"), "deterministic"),
    "take backward": (lambda x, index: x.requires_grad_().take(index).sum().backward(), "deterministic"),
    "index_add": (lambda x, index: torch.zeros_like(x).index_add_(0, index, x), "order"),
    "scatter_add": (lambda x, index: x.scatter_add(0, index[:, None].expand_as(x), x), "order"),
    "cumsum": (lambda x, index: x.flatten().cumsum(0), "order"),
    "forward product": (lambda x, index: x @ x.T, "TF32"),
    "backward product": (lambda x, index: multiply_without_backward_guard(x, 1), "TF32"),
    "double backward product": (lambda x, index: multiply_without_backward_guard(x, 2), "TF32"),
}


@pytest.mark.parametrize("name", VIOLATIONS)
def test_the_emulation_detects_violations(name, monkeypatch):
    monkeypatch.setattr(cuda_rules, "PACKAGE_DIRECTORY", __file__)
    monkeypatch.setattr(cuda_rules, "PUBLIC_NAMES", {"test_the_emulation_detects_violations"})
    violate, message = VIOLATIONS[name]
    values = torch.randn(100, 50, generator=make_generator())
    index = torch.arange(100) % 3
    with pytest.raises(AssertionError, match=message), enable_tf32(), emulate_gpu():
        violate(values, index)


def test_the_emulation_uses_gpu_block_sizes():
    with emulate_gpu():
        assert list(tensors.iterate_blocks(2**26, 1, torch.device("cpu"))) == [slice(0, 2**26)]
