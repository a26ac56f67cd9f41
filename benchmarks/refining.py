"""Coarse CAD parts against the same surfaces finely subdivided."""

import math

import torch

import torchhk
from torchhk import BagOfFeatures, Manifold, shapes
from torchhk._multilevel.subdivision import Region, subdivide_mesh

from .measuring import DATA_DIRECTORY, compute_rms_error, measure_call, sample_indices

PART_PATHS = (
    "more_formats/cylinder.stl",
    "formats/binary_cube.stl",
    "formats/binary_solid_header.stl",
    "formats/ascii_multibody.stl",
    "formats/modelnet_glued_bathtub.off",
    "shapes/fandisk.obj",
)
RELATIVE_TIMES = torch.logspace(-8, 0, 17, dtype=torch.float64)  # in units of the area


def build_open_cylinder(side_count=64, length=6.0):
    bottom = torch.arange(side_count)
    next_bottom = bottom.roll(-1)
    top, next_top = bottom + side_count, next_bottom + side_count
    angles = 2 * math.pi * bottom.double() / side_count
    heights = torch.tensor([0, length]).double().repeat_interleave(side_count)
    points = torch.stack([angles.cos().repeat(2), angles.sin().repeat(2), heights], 1)
    faces = torch.cat([torch.stack([bottom, next_bottom, next_top], 1), torch.stack([bottom, next_top, top], 1)])
    return points, faces


def generate_parts():
    """Yield names and meshes. They are welded, so that every point is a vertex of the surface."""
    yield "cube of 12 triangles", shapes.cube(2)
    yield "pipe", build_open_cylinder()
    for path in PART_PATHS:
        mesh = torchhk.load(DATA_DIRECTORY / path)._inputs.discretisation.problem.domain
        yield path.split("/")[1], (mesh.points, mesh.faces)


def compute_reference_diagonal(points, faces, vertices, time, area):
    """Return K_t(x, x) at the ascending `vertices`, by the Laplacian of a locally subdivided mesh.

    That mesh extends 3.5 sqrt(t) around the `vertices`, and its squared edge lengths are below t / 12.
    """
    max_edge_length = math.sqrt(min(time, area / 50) / 12)
    fine = subdivide_mesh(points, faces, max_edge_length, region=Region(points[vertices], 3.5 * time**0.5))
    nodes = torch.searchsorted(fine.vertex_indices, vertices)
    return Manifold(fine.interpolate(points), fine.faces).hks([time], at=nodes, method="laplacian")[:, 0]


def measure_coarse_parts():
    yield "part", "vertices", "auto (%)", "laplacian (%)", "all vertices, 17 times (s / MB)", "hks() (s)"
    is_long_time = RELATIVE_TIMES > 0.002
    for name, (points, faces) in generate_parts():
        vertices = sample_indices(len(points), 24).sort()[0]
        area = float(Manifold(points, faces).mass.sum())
        times = RELATIVE_TIMES * area
        columns = [compute_reference_diagonal(points, faces, vertices, time, area) for time in times.tolist()]
        expected = torch.stack(columns, 1)
        run = measure_call(lambda: Manifold(points, faces).hks(times))
        unrefined = Manifold(points, faces).hks(times[is_long_time], at=vertices, method="laplacian")
        auto_error = compute_rms_error(run.result[vertices], expected).max()
        laplacian_error = compute_rms_error(unrefined, expected[:, is_long_time]).max()
        default_seconds = measure_call(lambda: Manifold(points, faces).hks()).seconds
        yield name, len(points), auto_error, laplacian_error, [run.seconds, run.megabytes], default_seconds


def measure_subdivided_parts():
    yield "method", "shapes whose nearest is their own other mesh"
    coarse_meshes = [mesh for _, mesh in generate_parts()]
    meshes = coarse_meshes + [shapes.subdivide(*shapes.subdivide(*mesh)) for mesh in coarse_meshes]
    expected = torch.arange(len(meshes)).roll(len(coarse_meshes))
    for method in ("auto", "laplacian"):
        features = BagOfFeatures(method=method).fit_transform(meshes)
        nearest = torch.cdist(features, features, p=1).fill_diagonal_(math.inf).argmin(1)
        yield method, f"{int((nearest == expected).sum())} of {len(meshes)}"


TABLES = {"coarse_parts": measure_coarse_parts, "subdivided_parts": measure_subdivided_parts}
