"""Invalid input raises an error that names the cause, imports stay lazy, and a manifold aliases no user tensor."""

import math
import subprocess
import sys

import pytest
import torch

import torchhk as hk
from torchhk import Manifold, shapes

POINTS, FACES = shapes.icosphere(2)
MESH = Manifold(POINTS, FACES)
POINTS_WITH_NAN = POINTS.index_fill(0, torch.tensor(7), math.nan)
FINE_POINTS, FINE_FACES = shapes.icosphere(3)
UTM_OFFSET = torch.tensor([5e5, 5.4e6, 300])
BELKIN_SETTINGS = hk.Settings(laplacian=hk.LaplacianSettings("belkin"))

INVALID_CALLS = [
    (lambda: Manifold(POINTS * math.nan), "no point is finite: all 162 rows"),
    (lambda: Manifold(POINTS_WITH_NAN).heat_kernel([3, 7], [1]), "sources include point 7, which is missing"),
    (lambda: Manifold(POINTS_WITH_NAN, FACES).walk([7], [1]), "point 7, which is missing"),
    (lambda: Manifold(POINTS_WITH_NAN, [[7, 8, 9]]).mass, "every face uses a missing point"),
    (
        lambda: Manifold((shapes.sphere(900) + UTM_OFFSET).float()).mass,
        "float32 holds axis 1 .* steps of 0.5.*Subtract",
    ),
    (lambda: Manifold((POINTS + UTM_OFFSET).float(), FACES).mass, "too coarse: float32 .* edges are only"),
    (lambda: Manifold((FINE_POINTS / 30).round(decimals=2), FINE_FACES).mass, "rounded to steps of 0.01.*more digits"),
    (lambda: Manifold(POINTS, repair="no"), "repair must be one of True, False"),
    (lambda: Manifold(POINTS[:, 0]), r"shape \[N, D\]"),
    (lambda: Manifold([[1, 2], [3]]), "rectangular array of numbers"),
    (lambda: Manifold("bunny.ply"), "rectangular array of numbers"),
    (lambda: Manifold(POINTS * 1j), "must be real"),
    (lambda: Manifold(POINTS[:3]), "too few points.*got 3"),
    (lambda: Manifold(POINTS[:0]), "too few points.*got 0"),
    (lambda: Manifold(POINTS[:1].expand(50, 3)).mass, "too few points.*coincide"),
    (lambda: Manifold(POINTS[:3].repeat(20, 1), dim=2).mass, "too few points.*got 3"),
    (lambda: Manifold(POINTS, FACES + 1), "faces must be indices from 0 to 161, got 162"),
    (lambda: Manifold(POINTS, FACES.double()), "integer indices"),
    (lambda: Manifold(POINTS, FACES[:, :2]), r"\[F, 3\]"),
    (lambda: Manifold(POINTS, [[0, 0, 1]]).mass, "no area"),
    (lambda: Manifold(POINTS * torch.tensor([1, 0, 0]), FACES).mass, "no area"),
    (lambda: Manifold(POINTS, FACES, dim=3), "mesh has dim=2"),
    (lambda: Manifold(shapes.sphere(800, 7).float() * 1e6, dim=7).mass, "overflow float32"),
    (lambda: Manifold(POINTS, dim=4), "dim must be at most the 3"),
    (lambda: Manifold(POINTS, dim=0), "dim must be an integer"),
    (lambda: Manifold(POINTS, normals=POINTS[1:]), "normals must be"),
    (lambda: Manifold(POINTS, boundary="open"), "boundary must be one of"),
    (lambda: Manifold(POINTS, settings=BELKIN_SETTINGS), "needs a mesh"),
    (lambda: Manifold(POINTS, settings=hk.Settings.paper(neighbours=4)).mass, "neighbours must be more"),
    (lambda: Manifold(POINTS, boundary="absorb", settings=hk.Settings.paper()).walk([0], [1]), "knows no boundary"),
    (lambda: Manifold(POINTS, FACES[:1], boundary="absorb").spectrum(1), "every point lies on the boundary"),
    (lambda: MESH.heat_kernel([162], [1]), "sources must be indices from 0 to 161, got 162"),
    (lambda: MESH.heat_kernel([-1], [1]), "got -1"),
    (lambda: MESH.heat_kernel([], [1]), "sources is empty"),
    (lambda: MESH.heat_kernel([0.5], [1]), r"integer indices \[S\] or positions \[S, 3\]"),
    (lambda: MESH.heat_kernel([[0, 0, math.inf]], [1]), "sources must be finite"),
    (lambda: MESH.heat_kernel([[0, 0, 50.0]], [1]), "farther from the shape"),
    (lambda: MESH.heat_kernel(POINTS[:1].clone().requires_grad_(), [1]), "no gradient in the positions"),
    (lambda: MESH.heat_kernel([0], [1, -0.1]), "times must be positive and finite, got -0.1"),
    (lambda: MESH.heat_kernel([0], [0]), "times must be positive"),
    (lambda: MESH.heat_kernel([0], [math.nan]), "times must be positive"),
    (lambda: MESH.heat_kernel([0], []), "non-empty"),
    (lambda: MESH.heat_kernel([0], [1], method="fem"), "method must be one of"),
    (lambda: MESH.heat_kernel([0], [1], method="laplacian", stderr=True), "no standard error"),
    (lambda: MESH.walk([0], [1], walkers=0), "walkers must be an integer"),
    (lambda: MESH.walk([0], [1], seed=0.5), "seed must be an integer"),
    (lambda: MESH.walk([0], torch.ones(1, requires_grad=True)), "not differentiable in the times"),
    (lambda: MESH.hks([1], method="walk", walkers=1), "walkers.*at least 2"),
    (lambda: MESH.hks([1], at=[999]), "at must be indices"),
    (lambda: MESH.diffuse(POINTS[1:], [1]), r"values must have shape \[162\]"),
    (lambda: MESH.diffuse(POINTS_WITH_NAN, [1]), "values must be finite"),
    (lambda: MESH.diffuse_channels(POINTS, [1]), "for each channel"),
    (lambda: MESH.spectrum(163), "k must be at most 162"),
    (lambda: MESH.spectrum(0), "k must be an integer"),
    (lambda: MESH.calibrate([0], [1], eta=-1), "eta must be positive"),
    (lambda: hk.kde(POINTS, POINTS, 0, 2), "bandwidth must be positive"),
    (lambda: hk.kde(POINTS, POINTS, [1, 2], 2), "one bandwidth"),
    (lambda: hk.kde(POINTS, POINTS[:, :2], 1, 2), "queries have 2"),
    (lambda: hk.time_of_arrival(POINTS, [1, 2]), "one entry for each of 2 times"),
    (lambda: hk.WalkSettings(step=-1), "step must be positive"),
    (lambda: shapes.square_kernel(POINTS, POINTS, 1, "open"), "boundary must be one of .* got 'open'"),
    (lambda: hk.Settings(walk=hk.WalkSettings(step=0.1), data=hk.DataSettings(True)), "no charts.*walk.step=0.1"),
    (lambda: hk.EstimatorSettings(eta=1), "kind='kde'"),
    (lambda: hk.Settings(walk=hk.WalkSettings(lookup="faiss")), "needs fitted charts"),
]


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS, ids=[message for _, message in INVALID_CALLS])
def test_invalid_input_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_import_does_not_load_slow_dependencies():
    slow_modules = ["faiss", "matplotlib", "potpourri3d", "trimesh", "cholespy", "qdldl", "sklearn", "plotly"]
    slow_modules += ["scipy.sparse", "scipy.spatial", "scipy.cluster", "torch._dynamo"]
    slow_modules += ["laspy", "mapbox_earcut", "nibabel", "vtkmodules", "pypcd4", "pye57", "pyproj"]  # of the readers
    script = f"import sys, torchhk, torchhk.io; print(*[name for name in {slow_modules} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_editing_the_input_or_a_result_does_not_change_a_manifold():
    points, faces = POINTS.clone(), FACES.clone()
    m = Manifold(points, faces)
    points *= 2
    faces.zero_()
    for result in (m.mass, m.on_boundary, m.components, *m.spectrum(162), m.hks([1])):
        result.fill_(1)
    torch.testing.assert_close(m.hks([1]), MESH.hks([1]))
    assert not m.on_boundary.any()
