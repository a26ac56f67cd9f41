"""Entry points reject unsupported devices, and leave the process-wide precision and warning filters unchanged."""

import threading
import warnings

import pytest
import torch
from helpers import make_bumpy_sphere

import torchhk as hk
from torchhk import Batch, Manifold, nn, shapes
from torchhk._util.torch_context import public_entry_point

CUDA_MATMUL = torch.backends.cuda.matmul
TIMEOUT_SECONDS = 60


class FakeMPSTensor(torch.Tensor):
    """Reports the device "mps" on any machine. It has no storage, and every operation on it fails."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was called on MPS")


def test_mps_is_rejected_by_name():
    points, faces = make_bumpy_sphere(1)
    m = Manifold(points, faces)
    mps_tensor = torch.Tensor._make_wrapper_subclass(FakeMPSTensor, (42, 3), device="mps")
    for call in (
        lambda: Manifold(mps_tensor, faces),
        lambda: Manifold.from_graph(mps_tensor),
        lambda: Manifold.load("prepared.npz", "mps"),
        lambda: m.diffuse(mps_tensor, [1]),
        lambda: m._inputs.move_to(mps_tensor.device, torch.float32),
        lambda: Batch([(mps_tensor, faces)]),
        lambda: Batch.from_vector(mps_tensor, faces),
        lambda: hk.kde(points, queries=mps_tensor, bandwidth=1, dim=2),
        lambda: nn.HeatDiffusion(3)(mps_tensor, m),
        lambda: torch.func.functional_call(nn.HKS(2), {"log_times": mps_tensor}, m),
    ):
        with pytest.raises(ValueError, match="cannot run on Apple's MPS"):
            call()


@pytest.fixture
def default_precision():
    """Reset torch's matmul precision to its default before and after the test."""

    def reset_precision():
        for backend in (torch.backends, CUDA_MATMUL, torch.backends.mkldnn.matmul):
            backend.fp32_precision = "none"

    reset_precision()
    yield
    reset_precision()


@pytest.mark.parametrize(("backend_precision", "expected"), [("none", "ieee"), ("tf32", "tf32")])
def test_call_preserves_whether_the_precision_is_inherited(backend_precision, expected, default_precision):
    torch.backends.fp32_precision = "tf32"
    CUDA_MATMUL.fp32_precision = backend_precision
    assert public_entry_point(lambda: CUDA_MATMUL.fp32_precision)() == "ieee"
    assert torch.backends.fp32_precision == CUDA_MATMUL.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert CUDA_MATMUL.fp32_precision == expected


def test_overlapping_calls_in_two_threads_both_have_full_precision(default_precision):
    second_call_started = threading.Event()
    first_call_finished = threading.Event()
    observed_precisions = []

    @public_entry_point
    def run_second_call():
        second_call_started.set()
        first_call_finished.wait(TIMEOUT_SECONDS)
        observed_precisions.append(CUDA_MATMUL.fp32_precision)

    thread = threading.Thread(target=run_second_call)

    @public_entry_point
    def run_first_call():
        thread.start()
        second_call_started.wait(TIMEOUT_SECONDS)

    CUDA_MATMUL.fp32_precision = "tf32"
    run_first_call()
    first_call_finished.set()
    thread.join()
    assert observed_precisions == ["ieee"]
    assert CUDA_MATMUL.fp32_precision == "tf32"


def test_precision_set_during_a_call_persists(default_precision):
    CUDA_MATMUL.fp32_precision = "tf32"
    public_entry_point(setattr)(CUDA_MATMUL, "fp32_precision", "none")
    assert CUDA_MATMUL.fp32_precision == "none"


def test_once_only_warning_does_not_repeat_after_a_call():
    def call_package():
        Manifold(shapes.sphere(200)).heat_kernel([0], [0.3])
        hk.BagOfFeatures(4, method="laplacian").fit([shapes.icosphere(1)])

    call_package()  # libraries add filters when they are first imported
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("default")
        expected_filters = list(warnings.filters)
        for _ in range(2):
            warnings.warn("user warning", stacklevel=1)
            call_package()
        assert warnings.filters == expected_filters
    assert [str(warning.message) for warning in recorded_warnings] == ["user warning"]
