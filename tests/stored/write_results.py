"""Writes the command line's result files and the layers' checkpoints with the code of a release.

Run it as `write_fixtures.py` is run, with `tests` on the path too.
A checkpoint is an NPZ file with a `state_dict` and the output that it gave.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from stored.write_fixtures import DIRECTORY, make_irregular_mesh

import torchhk as hk
from torchhk.cli import main

# The result files and checkpoints of each release.
RELEASES = {
    "1da41c5": (["kernel-1", "signatures-1"], ["HKS", "HeatDiffusion", "KDE", "BagOfFeatures"]),
    "bcde65a": (["embedding-1"], ["HKS", "HeatDiffusion", "KDE", "BagOfFeatures", "DiffusionNet"]),
}
COMMANDS = {
    "kernel-1": "kernel {mesh} --sources 0 7 --times 0.5 2 --method laplacian",
    "signatures-1": "hks {mesh} --times 0.5 2 --method laplacian",
    "embedding-1": "embed {table} --components 2 --root 0",
}
LAYERS = {
    "HKS": lambda: hk.nn.HKS([0.5, 2.0]),
    "HeatDiffusion": lambda: hk.nn.HeatDiffusion(3),
    "KDE": lambda: hk.nn.KDE(2),
    "BagOfFeatures": lambda: hk.nn.BagOfFeatures(torch.eye(3)),
    "DiffusionNet": lambda: hk.nn.DiffusionNet(3, 2, 4, 1),
}


def run_command(name, output_path):
    """Run the command of the result file `name` on generated input."""
    points, faces = make_irregular_mesh(2)
    angles = np.linspace(0, 1, 60) ** 1.2 * 4
    with tempfile.TemporaryDirectory() as directory:
        paths = {"mesh": Path(directory, "mesh.obj"), "table": Path(directory, "table.npy")}
        lines = [f"v {x} {y} {z}" for x, y, z in points.tolist()] + [
            f"f {a} {b} {c}" for a, b, c in (faces + 1).tolist()
        ]
        paths["mesh"].write_text("\n".join(lines))
        np.save(paths["table"], np.stack([np.cos(angles), np.sin(angles), angles, angles**2 / 4], 1))
        main([word.format(**paths) for word in COMMANDS[name].split()] + ["-o", str(output_path)])


def apply_layer(layer):
    """Return the output of `layer` on a mesh that resolves its times."""
    points, faces = make_irregular_mesh(3)
    manifold = hk.Manifold(points, faces)
    if isinstance(layer, hk.nn.HKS):
        return layer(manifold)[::16]
    return (layer(points, points) if isinstance(layer, hk.nn.KDE) else layer(points, manifold))[::16]


def write_checkpoint(name, commit):
    torch.manual_seed(0)
    layer = LAYERS[name]().double().eval()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        arrays = {key: tensor.numpy() for key, tensor in layer.state_dict().items()}
        np.savez(DIRECTORY / "checkpoints" / f"{name}-{commit}.npz", output=apply_layer(layer).numpy(), **arrays)


if __name__ == "__main__":
    result_names, layer_names = RELEASES[sys.argv[1]]
    for result_name in result_names:
        run_command(result_name, DIRECTORY / f"{result_name}.npz")
    for layer_name in layer_names:
        write_checkpoint(layer_name, sys.argv[1])
