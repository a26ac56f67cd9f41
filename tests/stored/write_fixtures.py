"""Writes stored files with the code of a release, and records what that release computes from them.

Run this once for each new format version, with the release on the path:

    git archive COMMIT torchhk | tar -x -C DIRECTORY
    PYTHONPATH=DIRECTORY python tests/stored/write_fixtures.py COMMIT

An existing stored file is never overwritten. The outputs go to `outputs/`, under the same file name.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import torchhk as hk
from torchhk import Manifold, shapes

DIRECTORY = Path(__file__).parent

# The files of each release. A name ends in the format version.
RELEASES = {
    "1da41c5": ["manifold-1", "parts-absorb-1", "parts-reflect-1", "cloud-1", "index-1", "unit-index-1"],
    "3de1e26": ["seam-2", "conditions-2", "graph-2"],
    "7eb7466": ["junction-3", "unrepaired-3"],
    "51cf9d9": ["layer-4"],
    "bcde65a": ["data-5", "index-2"],
    "04774c9": ["replicates-6"],
}
LAYER_PAIR_COUNT = 8


def make_irregular_mesh(subdivisions=1):
    """Return a deformed icosphere without repeated eigenvalues."""
    points, faces = shapes.icosphere(subdivisions)
    return points * (1 + 0.15 * torch.sin(3 * points + 1).sum(1, keepdim=True)) * torch.tensor([1, 0.8, 0.6]), faces


def make_t_junctions():
    """Return two adjacent squares of 3 and 5 vertices a side, whose common side repair must stitch."""
    coarse_points, coarse_faces = shapes.square(3)
    fine_points, fine_faces = shapes.square(5)
    points = torch.cat([coarse_points, fine_points + torch.tensor([1, 0, 0])])
    return points, torch.cat([coarse_faces, fine_faces + len(coarse_points)])


def build_cloud():
    points = shapes.sphere(40)
    return Manifold(points, normals=points, dim=2)


def build_mesh_with_conditions():
    points, faces = make_irregular_mesh()
    return Manifold(points, faces, boundary=points[:, 0] > 0.7, potential=points[:, 1].square())


def build_graph():
    nodes = torch.arange(12, dtype=torch.float64)
    weights = (1 + nodes[1:] / 4).diag(1)
    return Manifold.from_graph(weights + weights.T, 1 + nodes / 10, boundary=nodes == 11, potential=nodes / 20)


def build_prepared_mesh():
    manifold = Manifold(*make_irregular_mesh(0))
    hk.nn.DiffusionNet(3, 2, 4, 1, eigenpairs=LAYER_PAIR_COUNT).double().prepare([manifold])
    manifold.spectrum(LAYER_PAIR_COUNT + 2)  # more pairs than the modes, so that neither set is redundant
    return manifold


def build_data():
    return Manifold(shapes.sphere(40, 3), settings=hk.Settings(data=hk.DataSettings(kernel=True, neighbours=8)))


def build_replicated_data():
    """Return two distant spheres, each point of which has three near-identical rows."""
    points = torch.cat([shapes.sphere(20, 3), shapes.sphere(20, 3) + 10]).repeat_interleave(3, 0)
    jitter = 1e-4 * torch.arange(points.numel()).sin().view_as(points)
    return Manifold(points + jitter, settings=hk.Settings(data=hk.DataSettings(kernel=True, alpha=0.5)))


def build_index(**bag_options):
    meshes = [shapes.icosphere(1), shapes.cube(4), make_irregular_mesh()]
    bag = hk.BagOfFeatures(4, **bag_options)
    return hk.ShapeIndex.build(meshes, names=["sphere", "cube", "irregular"], labels=[0, 1, 0], bag=bag)


BUILDERS = {
    "cloud-1": build_cloud,
    "unit-index-1": lambda: build_index(descriptor="unit"),
    "conditions-2": build_mesh_with_conditions,
    "graph-2": build_graph,
    "junction-3": lambda: Manifold(*make_t_junctions()),
    "unrepaired-3": lambda: Manifold(*make_t_junctions(), repair=False),
    "layer-4": build_prepared_mesh,
    "data-5": build_data,
    "replicates-6": build_replicated_data,
    "index-2": lambda: build_index(method="auto"),
}


def make_index_query():
    points, faces = shapes.cube(4)
    return points * torch.tensor([1, 0.9, 0.7]), faces


def compute_index_outputs(index):
    hits = index.query(make_index_query(), len(index))
    return {field: np.array(values) for field, values in zip(hits[0]._fields, zip(*hits))}


def compute_manifold_outputs(manifold, has_layer_modes):
    values = torch.arange(2 * len(manifold), dtype=torch.float64).sin().view(-1, 2)
    times = [0.05, 0.5]
    outputs = {}
    if has_layer_modes:
        layer = hk.nn.HeatDiffusion(2, times, eigenpairs=LAYER_PAIR_COUNT).double()
        outputs["layer"] = layer(values, [manifold]).detach()
        outputs["gradient"] = manifold.gradient(values)
    outputs["mass"] = manifold.mass
    outputs["eigenvalues"] = manifold.spectrum(5).values
    outputs["hks"] = manifold.hks(times, method="laplacian")
    outputs["heat_kernel"] = manifold.heat_kernel([4], times, method="laplacian")
    outputs["diffuse"] = manifold.diffuse(values, times, method="laplacian")
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def load_fixture(name):
    stored_type = hk.ShapeIndex if "index" in name else Manifold
    return stored_type.load(DIRECTORY / f"{name}.npz")


def compute_outputs(name):
    """Return public results of the stored file `name` as arrays, by calls that its release and later ones have."""
    loaded = load_fixture(name)
    if isinstance(loaded, Manifold):
        return compute_manifold_outputs(loaded, has_layer_modes=name.startswith("layer"))
    return compute_index_outputs(loaded)


def write_fixture(name):
    path = DIRECTORY / f"{name}.npz"
    if not path.exists():
        instance = BUILDERS[name]()
        if isinstance(instance, Manifold):
            instance.spectrum(5)  # so that the file holds eigenpairs
        instance.save(path)
    np.savez(DIRECTORY / "outputs" / path.name, **compute_outputs(name))


if __name__ == "__main__":
    for fixture_name in RELEASES[sys.argv[1]]:
        write_fixture(fixture_name)
