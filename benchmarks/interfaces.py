"""Every public feature through each interface, from raw points, and the cost of gradients."""

import tempfile
from pathlib import Path

import torch

import torchhk as hk
from torchhk import Manifold, io, nn

from .measuring import compute_face_areas, load_shape, measure_call, measure_in_subprocess

CLI_COMMANDS = (
    "kernel {path} --sources 0 --times 0.004 --relative -o {path}.npz",
    "hks {path} -o {path}.npz",
    "index {path} -o {path}.npz",
    "query {path}.npz {path}",  # reads the output of `index`
)
FINITE_DIFFERENCE_STEP = 1e-4


def build_feature_calls(points, faces):
    """Return a dict from each feature's name to a function of a `Manifold` with these `points`."""
    area = float(compute_face_areas(points, faces).sum())
    times = [0.004 * area, 0.03 * area]
    values = torch.sin(points.repeat(1, 11)[:, :32] * 9 / points.std())
    squared_spacing = area / len(points)
    return {
        "mass, stiffness": lambda manifold: (manifold.mass, manifold.stiffness),
        "heat_kernel, 5 sources": lambda manifold: manifold.heat_kernel(range(5), times),
        "heat_kernel by walks": lambda manifold: manifold.heat_kernel(range(5), times[:1], method="walk"),
        "hks": lambda manifold: manifold.hks(),
        "hks at 20 points by walks": lambda manifold: manifold.hks(times[:1], at=range(20), method="walk"),
        "diffuse, 32 channels": lambda manifold: manifold.diffuse(values, times),
        "diffuse by walks, t = 8 spacings²": lambda manifold: manifold.diffuse(
            values[:, 0], [8 * squared_spacing], method="walk", walkers=32
        ),
        "walk": lambda manifold: manifold.walk(range(5), times[:1]),
        "calibrate": lambda manifold: manifold.calibrate(range(5), [squared_spacing, 2 * squared_spacing]),
        "short_time_kernel, short_time_hks": lambda manifold: (
            manifold.short_time_kernel([0], times),
            manifold.short_time_hks(times),
        ),
        "spectrum(128)": lambda manifold: manifold.spectrum(128),
        "kde, 1,000 samples": lambda manifold: hk.kde(points[:1000], points, squared_spacing**0.5, 2),
        "scale_invariant_hks": hk.scale_invariant_hks,
        "wave_kernel_signature": hk.wave_kernel_signature,
        "diffusion_distance": lambda manifold: hk.diffusion_distance(manifold, range(5), times),
        "match (salient_points, hks_distance)": lambda manifold: hk.match(manifold, manifold),
        "BagOfFeatures": lambda manifold: hk.BagOfFeatures().fit_transform([manifold]),
        "nn.HKS, with backward": lambda manifold: nn.HKS().to(manifold.device)(manifold).sum().backward(),
        "nn.HeatDiffusion, with backward": lambda manifold: (
            nn.HeatDiffusion(32).to(manifold.device)(values, manifold).square().sum().backward()
        ),
        "nn.KDE, with backward": lambda manifold: nn.KDE(2).to(manifold.device)(points[:1000], points).sum().backward(),
        "nn.BagOfFeatures, with backward": lambda manifold: (
            nn.BagOfFeatures(values[:64]).to(manifold.device)(values, manifold)[0, 0].backward()
        ),
    }


def format_costs(runs):
    """Return a cell of seconds and megabytes for each measurement of `runs`."""
    return [[run.seconds, round(run.megabytes)] for run in runs]


def measure_command(command):
    return measure_in_subprocess("", f"from torchhk.cli import main; assert main({command.split()}) == 0")


def measure_features():
    yield "feature", "fandisk, 6k mesh", "dragon, 100k mesh", "bunny, 35k cloud"
    fandisk, dragon, bunny = meshes = [load_shape(name) for name in ("fandisk", "dragon", "bunny")]
    inputs = fandisk, dragon, (bunny[0], None)
    columns = [build_feature_calls(*mesh) for mesh in meshes]
    for name in columns[0]:
        runs = [measure_call(lambda: calls[name](Manifold(*shape))) for calls, shape in zip(columns, inputs)]
        yield name, *format_costs(runs)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{i}.ply") for i in range(len(inputs))]
        for path, shape in zip(paths, inputs):
            io.write_ply(path, *shape)
        for command in CLI_COMMANDS:
            runs = [measure_command(command.format(path=path)) for path in paths]
            yield f"torchhk {command.split()[0]}", *format_costs(runs)


def measure_first_call():
    yield "first call on 5,000 points", "seconds"
    for call in ("heat_kernel([0], [0.05])", "heat_kernel([0], [0.05], method='walk')", "hks()"):
        statement = f"import torchhk as hk; hk.Manifold(hk.shapes.sphere(5000)).{call}"
        yield f"`{call}`", measure_in_subprocess("", statement).seconds


def measure_gradients():
    yield "shape", "feature", "forward (s)", "backward (s)", "against finite differences (%)"
    for name, is_cloud in (("armadillo", False), ("blub_fish", True)):
        points, mesh_faces = load_shape(name)
        faces = None if is_cloud else mesh_faces
        label = f"{name} as a cloud" if is_cloud else name
        times = torch.tensor([0.004, 0.03]) * compute_face_areas(points, mesh_faces).sum()
        field = torch.sin(3 * points.roll(1, 1) / points.std())
        direction = field * points.std() + 0.3 * points
        features = {
            "mass": lambda manifold: manifold.mass,
            "64 eigenvalues": lambda manifold: manifold.spectrum(64).values,
            "hks": lambda manifold: manifold.hks(times),
            "heat_kernel": lambda manifold: manifold.heat_kernel([5, 900], times),
            "diffuse": lambda manifold: manifold.diffuse(field, times),
        }
        for feature_name, feature in features.items():

            def compute_loss(points):
                return feature(Manifold(points, faces)).square().sum()

            variables = points.clone().requires_grad_()
            forward = measure_call(lambda: compute_loss(variables))
            backward = measure_call(forward.result.backward)
            offset = FINITE_DIFFERENCE_STEP * direction
            expected = (compute_loss(points + offset) - compute_loss(points - offset)) / (2 * FINITE_DIFFERENCE_STEP)
            error = 100 * abs((variables.grad * direction).sum() / expected - 1)
            yield label, feature_name, forward.seconds, backward.seconds, error


TABLES = {"features": measure_features, "first_result": measure_first_call, "gradients": measure_gradients}
