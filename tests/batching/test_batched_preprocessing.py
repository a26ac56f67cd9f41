"""Batched preprocessing gives each shape the geometry that it gets alone, whatever else is in the batch."""

import pickle
import warnings
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from batch_shapes import OperationCounter, assert_equal_to_rounding, assert_same_discretisation, make_inputs
from damage import (
    add_t_junctions,
    concatenate_meshes,
    convert_to_soup,
    jitter_mesh,
    make_back_faces,
    make_strip,
    make_tube,
    translate_mesh,
)
from gpu_emulation import emulate_gpu
from helpers import make_bumpy_sphere, make_generator, make_nonmanifold_soup

from torchhk import ChartSettings, LaplacianSettings, Settings, shapes
from torchhk._batching import preprocessing
from torchhk._batching.preprocessing import assemble_geometries, assemble_tangent_gradients
from torchhk._discretisation import storage
from torchhk._discretisation.discretisation import RootDiscretisation
from torchhk._discretisation.inputs import ManifoldInputs
from torchhk._geometry.cloud.domain import Cloud
from torchhk._geometry.problem import assemble_tangent_gradient


def sample_gaussian(*shape, seed=0):
    return torch.randn(shape, generator=make_generator(seed), dtype=torch.float64)


@cache
def make_mesh_cases():
    """Return the meshes that are assembled in groups, and those that must be assembled alone, by name."""
    closed = make_bumpy_sphere(2)
    points, faces = closed
    sheet = make_strip(9, 9)
    finer_sheet = translate_mesh(make_strip(6, 12), 1, 0, 0)
    sliver = torch.cat([torch.lerp(*points[faces[0, 1:]], 0.5)[None], points[1:]])
    cotangent = Settings(laplacian=LaplacianSettings("cotangent"))
    fine = make_bumpy_sphere(3)
    batchable = {
        "closed": make_inputs(*closed),
        "huge scale": make_inputs(1e6 * points + 3e6, faces),
        "tiny scale": make_inputs(1e-6 * points, faces),
        "stretched": make_inputs(points * torch.tensor([9, 1, 0.2]), faces),
        "sliver": make_inputs(sliver, faces),
        "spike": make_inputs(points * (1 + 1e6 * (torch.arange(len(points)) == 5))[:, None], faces),
        "open": make_inputs(*shapes.hemisphere(3), boundary="absorb"),
        "grid": make_inputs(*sheet),
        "holed grid": make_inputs(sheet[0], sheet[1][(sheet[0][sheet[1]].mean(1) - 0.5)[:, :2].abs().amax(1) > 0.25]),
        "one face": make_inputs(points[:3], torch.tensor([[0, 1, 2]])),
        "flipped and repeated": make_inputs(points, torch.cat([faces[:9].flip(1), faces[5:], faces[:2] * 0])),
        "exact soup": make_inputs(*convert_to_soup(closed)),
        "non-manifold edge": make_inputs(*make_nonmanifold_soup()[:2]),
        "seam": make_inputs(*make_tube(12, 0, 1)),
        "t-junctions": make_inputs(*add_t_junctions(closed, torch.arange(0, 300, 40), fillers=True)),
        "mismatched seam": make_inputs(*concatenate_meshes(sheet, finer_sheet)),
        "gap": make_inputs(*concatenate_meshes(sheet, translate_mesh(finer_sheet, 0.01, 0, 0))),
        "double-sided": make_inputs(*concatenate_meshes(sheet, (sheet[0], make_back_faces(sheet[1])))),
        "noisy soup": make_inputs(*jitter_mesh(convert_to_soup(closed), 1e-5)),
        "noisy double-sided": make_inputs(*concatenate_meshes(closed, jitter_mesh((points, faces.flip(1)), 1e-5))),
        "rounded": make_inputs((3 * fine[0]).round(decimals=1), fine[1]),
        "unused point": make_inputs(torch.cat([points, 2 * points[:1]]), faces),
        "repeated face": make_inputs(points, torch.cat([faces, faces[:1]]), repair=False),
        "collapsed face": make_inputs(points, torch.cat([faces, torch.tensor([[0, 0, 3]])]), repair=False),
        "degenerate boundary face": make_inputs(
            torch.cat([sheet[0], sheet[0][:2].mean(0, keepdim=True)]),
            torch.cat([sheet[1], torch.tensor([[0, 1, len(sheet[0])]])]),
        ),
        "unrepaired soup": make_inputs(*jitter_mesh(convert_to_soup(closed), 1e-5), repair=False),
        "unrepaired": make_inputs(*make_tube(12, 0, 1), repair=False),
        "cotangent": make_inputs(*closed, settings=cotangent),
        "open cotangent": make_inputs(*sheet, settings=cotangent),
        "half": make_inputs(points.half(), faces),
        "open half": make_inputs(sheet[0].half(), sheet[1]),
        "embedded": make_inputs(shapes.embed(points, 7), faces),
        "open embedded": make_inputs(shapes.embed(sheet[0], 7), sheet[1]),
    }
    unbatchable = {
        "missing": make_inputs(points.index_fill(0, torch.tensor([7]), torch.nan), faces),
        "no area": make_inputs(points[:, :1].expand(-1, 3), faces),
        "collapsed": make_inputs(points, faces[:, [0, 0, 1]]),
        "coincident points": make_inputs(torch.ones_like(points), faces),
        "overflowing": make_inputs(1e20 * points.float(), faces),
        "only one of its dtype": make_inputs(points.float(), faces),
        "belkin": make_inputs(*closed, settings=Settings(laplacian=LaplacianSettings("belkin"))),
        "graph": ManifoldInputs(points, matrix=torch.ones(4, 4)).validate(),
    }
    return batchable, unbatchable


@cache
def make_cloud_cases():
    """Return the clouds that are assembled in groups, and those that must be assembled alone, by name."""
    sphere = shapes.sphere(500)
    few_neighbours = Settings(ChartSettings(neighbours=10))
    flat = torch.rand(450, 2, generator=make_generator(), dtype=torch.float64)
    angles = torch.rand(200, 1, generator=make_generator(1), dtype=torch.float64) * 2 * torch.pi
    lines = torch.cartesian_prod(
        *(torch.linspace(0, 1, n, dtype=torch.float64) for n in (5, 48)), torch.zeros(1).double()
    )
    signs = (torch.arange(500) % 50 - 0.5).sign()[:, None]
    batchable = {
        "sphere": make_inputs(sphere),
        "huge scale": make_inputs(1e6 * shapes.sphere(300, seed=1) + 3e6),
        "tiny scale": make_inputs(1e-6 * shapes.sphere(100, seed=2), dim=2),
        "cap": make_inputs(sphere[sphere[:, 2] > 0], boundary="absorb"),
        "lattice": make_inputs(shapes.cube(8)[0]),
        "rough": make_inputs(sphere + 0.01 * sample_gaussian(500, 3)),
        "noisy": make_inputs(shapes.sphere(1200) + 0.04 * sample_gaussian(1200, 3), dim=2),
        "outliers and duplicates": make_inputs(
            torch.cat([sphere, sphere[:30], sphere[30:50] + 1e-9, 5 * sample_gaussian(9, 3)])
        ),
        "small components": make_inputs(
            torch.cat([shapes.sphere(1500), 1.4 * sphere[:4].repeat(3, 1) + 0.01 * sample_gaussian(12, 3)])
        ),
        "near-duplicates": make_inputs(torch.cat([sphere, sphere[0] + 1e-9 * sample_gaussian(40, 3)])),
        "only near-duplicates": make_inputs(sphere[:60].repeat(20, 1) + 1e-6 * sample_gaussian(1200, 3), dim=2),
        "only outliers": make_inputs(torch.cat([sphere, 5 * sample_gaussian(9, 3)])),
        "one near-duplicate": make_inputs(torch.cat([sphere, sphere[:1] + 1e-9])),
        "duplicates with normals": make_inputs(
            torch.cat([sphere[:30], sphere]), normals=torch.cat([sphere[:30], sphere])
        ),
        "zero normals": make_inputs(sphere, normals=0 * sphere),
        "sparse part": make_inputs(torch.cat([sphere, 3 * shapes.sphere(40) - 2.5]), dim=2),
        "scan lines": make_inputs(lines, dim=2),
        "flipped normals": make_inputs(sphere, normals=sphere * signs),
        "shell": make_inputs(
            torch.cat([sphere, 0.9 * sphere.flip(1)]), normals=torch.cat([sphere, -sphere.flip(1)]), dim=2
        ),
        "random normals": make_inputs(shapes.creature(subdivisions=3)[0], normals=sample_gaussian(642, 3), dim=2),
        "circle": make_inputs(torch.cat([angles.cos(), angles.sin(), 0 * angles], 1)),
        "knot": make_inputs(torch.cat([angles.cos(), angles.sin(), (3 * angles).sin() / 3], 1)),
        "plane": make_inputs(flat),
        "disc": make_inputs(flat[flat.norm(dim=1) < 1]),
        "torus": make_inputs(shapes.flat_torus(500)),
        "sphere in R⁴": make_inputs(shapes.embed(sphere, 4) + 1e-6 * sample_gaussian(500, 4)),
        "few neighbours": make_inputs(sphere, settings=few_neighbours),
        "fewer points": make_inputs(sphere[:60], dim=2, settings=few_neighbours),
        "unrepaired": make_inputs(torch.cat([sphere, sphere[:30], 5 * sample_gaussian(3, 3)]), repair=False),
        "unrepaired cap": make_inputs(sphere[sphere[:, 2] > 0], repair=False),
    }
    unbatchable = {
        "sliced": make_inputs((shapes.sphere(3000) + torch.tensor([0, 0, 1e6])).float(), dim=2),
        "tiny": make_inputs(sphere[:20], dim=2),
        "three points": make_inputs(sphere[:3].repeat(30, 1)),
        "a line": make_inputs(angles.expand(-1, 3), dim=2),
        "only one of its dtype": make_inputs(sphere.float()),
    }
    return batchable, unbatchable


def get_batchable_case(name):
    return (make_mesh_cases()[0] | make_cloud_cases()[0])[name]


@pytest.fixture(autouse=True)
def raise_group_size(monkeypatch):
    """Put all shapes with the same options into one group."""
    monkeypatch.setattr(preprocessing, "MAX_CPU_GROUP_COORDINATES", 2**20)


@pytest.mark.parametrize("make_cases", [make_mesh_cases, make_cloud_cases], ids=["meshes", "clouds"])
def test_batched_shapes_are_as_they_are_alone(make_cases):
    batchable, unbatchable = make_cases()
    cases = batchable | unbatchable
    geometries = dict(zip(cases, assemble_geometries(list(cases.values()))))
    assert {name for name, geometry in geometries.items() if geometry is None} == set(unbatchable)
    roots = [RootDiscretisation(shape, geometries[name]) for name, shape in batchable.items()]
    gradients = assemble_tangent_gradients([root.problem for root in roots])
    for root, gradient in zip(roots, gradients):
        expected = RootDiscretisation(root.inputs)
        assert_same_discretisation(root, expected)
        assert_equal_to_rounding(vars(gradient), vars(assemble_tangent_gradient(expected.problem)))


@pytest.mark.parametrize(
    ("make_cases", "names"),
    [
        (make_mesh_cases, ["closed", "tiny scale", "open", "holed grid", "one face", "seam", "t-junctions"]),
        (make_cloud_cases, ["tiny scale", "lattice", "outliers and duplicates", "sparse part"]),
    ],
    ids=["meshes", "clouds"],
)
def test_batched_shapes_are_unchanged_and_so_they_are_on_a_gpu(make_cases, names, device):
    batchable, _ = make_cases()
    inputs = [
        shape.replace_fields({field: tensor.to(device) for field, tensor in shape.tensors.items()})
        for name, shape in batchable.items()
        if name in names
    ]
    assert len(inputs) == len(names)
    with emulate_gpu():
        roots = list(map(RootDiscretisation, inputs, assemble_geometries(inputs)))
        gradients = assemble_tangent_gradients([root.problem for root in roots])
        expected_roots = [RootDiscretisation(shape) for shape in inputs]
        for root in expected_roots:
            _ = root.problem.graph  # The lazy assembly must run in this context.
        expected_gradients = [assemble_tangent_gradient(root.problem) for root in expected_roots]
    for root, expected_root, gradient, expected_gradient in zip(roots, expected_roots, gradients, expected_gradients):
        assert root.problem.precomputed is not None
        assert_same_discretisation(root, expected_root)
        assert_equal_to_rounding(vars(gradient), vars(expected_gradient))


def test_batched_gradients_of_loaded_new_and_used_problems(tmp_path):
    mesh_names = ["open", "non-manifold edge"]
    cloud_names = ["sphere", "cap", "torus", "flipped normals", "random normals", "sphere in R⁴"]
    inputs = [get_batchable_case(name) for name in mesh_names + cloud_names]
    loaded = []
    for shape, geometry in zip(inputs, assemble_geometries(inputs)):
        storage.save_discretisation(RootDiscretisation(shape, geometry), tmp_path / "shape.npz")
        loaded.append(storage.load_discretisation(tmp_path / "shape.npz", torch.device("cpu"), {}))
    new = [RootDiscretisation(shape) for shape in inputs]
    used = [RootDiscretisation(shape) for shape in inputs]
    expected_gradients = [assemble_tangent_gradient(root.problem) for root in used]
    gradients = assemble_tangent_gradients([root.problem for root in loaded + new + used])
    for gradient, expected in zip(gradients, 3 * expected_gradients):
        assert_equal_to_rounding(vars(gradient), vars(expected))


def test_cached_laplacians_are_reused(monkeypatch):
    problems = [RootDiscretisation(make_inputs(shapes.sphere(count), dim=2)).problem for count in (100, 120)]
    expected_gradients = [assemble_tangent_gradient(problem) for problem in problems]
    for problem in problems:
        _ = problem.graph
    monkeypatch.setattr(Cloud, "assemble_laplacian", lambda *_: pytest.fail("a Laplacian was assembled again"))
    for gradient, expected in zip(assemble_tangent_gradients(problems), expected_gradients):
        assert_equal_to_rounding(vars(gradient), vars(expected))


def test_only_damaged_shapes_are_repaired(monkeypatch):
    clean_names = ["closed", "open", "grid", "gap", "sphere", "cap", "lattice", "plane", "disc"]
    damaged_names = ["seam", "only outliers"]
    inputs = [get_batchable_case(name) for name in clean_names + damaged_names]
    spies = [Mock(wraps=preprocessing.repair_mesh), Mock(wraps=preprocessing.repair_cloud)]
    monkeypatch.setattr(preprocessing, "repair_mesh", spies[0])
    monkeypatch.setattr(preprocessing, "repair_cloud", spies[1])
    assert None not in assemble_geometries(inputs)
    assert [spy.call_count for spy in spies] == [1, 1]


def test_exact_duplicates_and_unused_vertices_are_removed_together(monkeypatch, device):
    points, faces = make_bumpy_sphere(1)
    soup = convert_to_soup((points, faces))
    meshes = [
        soup,
        soup,  # It must not be welded to the first.
        convert_to_soup(shapes.hemisphere(2)),
        (torch.cat([2 * points[:5], points]), faces + 5),
        (torch.cat([points, 0.9 * soup[0][:1]]), torch.cat([faces[:3], faces])),
    ]
    inputs = [make_inputs(points.to(device), faces) for points, faces in meshes]
    monkeypatch.setattr(preprocessing, "repair_mesh", None)
    with emulate_gpu():
        geometries = assemble_geometries(inputs)
    for shape, geometry in zip(inputs, geometries):
        assert geometry is not None
        assert_same_discretisation(RootDiscretisation(shape, geometry), RootDiscretisation(shape))


def test_damaged_meshes_in_one_group_are_as_they_are_alone():
    """Without a mesh that has no area, all of them are first repaired together."""
    inputs = list(make_mesh_cases()[0].values())
    for shape, geometry in zip(inputs, assemble_geometries(inputs)):
        assert_same_discretisation(RootDiscretisation(shape, geometry), RootDiscretisation(shape))


@pytest.mark.parametrize("name", ["no area", "a line"])
def test_a_group_of_invalid_shapes_is_unbatched(name):
    shape = (make_mesh_cases()[1] | make_cloud_cases()[1])[name]
    assert assemble_geometries([shape, shape]) == [None, None]


def test_a_shape_that_would_warn_is_unbatched():
    inputs = [make_inputs(sample_gaussian(400, 3), dim=2), get_batchable_case("sphere"), get_batchable_case("cap")]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [geometry is None for geometry in assemble_geometries(inputs)] == [True, False, False]


def test_shapes_that_require_grad_have_independent_backward_passes():
    points, faces = make_bumpy_sphere(1)
    leaves = [points.clone().requires_grad_() for _ in range(2)]
    problems = [RootDiscretisation(make_inputs(leaf, faces)).problem for leaf in leaves]
    for leaf, gradient in zip(leaves, assemble_tangent_gradients(problems)):
        gradient.entries.square().sum().backward()
        assert leaf.grad.any()


@pytest.mark.parametrize("name", ["closed", "sphere"])
def test_a_shape_shares_no_storage_with_its_batch(name):
    shape = get_batchable_case(name)

    def measure_pickled_size(shape_count):
        geometries = assemble_geometries([shape] * shape_count)
        gradients = assemble_tangent_gradients([geometry.problem for geometry in geometries])
        return len(pickle.dumps((geometries[0], gradients[0])))

    assert measure_pickled_size(6) < 1.01 * measure_pickled_size(2)


@pytest.mark.parametrize("kind", ["meshes", "clouds", "clouds with normals"])
def test_operations_do_not_grow_with_the_number_of_shapes(kind):
    if kind == "meshes":
        inputs = [
            make_inputs(*mesh)
            for mesh in (make_bumpy_sphere(1), make_bumpy_sphere(2), shapes.hemisphere(2), make_strip(9, 9))
        ]
    else:
        spheres = [shapes.sphere(count, seed=count) for count in (72, 76, 80, 84)]
        inputs = [make_inputs(sphere, normals=None if kind == "clouds" else sphere) for sphere in spheres]

    def count_operations(batch):
        with OperationCounter(include_views=True) as counter:
            assemble_tangent_gradients([geometry.problem for geometry in assemble_geometries(batch)])
        return counter.count

    assert count_operations(8 * inputs) < 1.15 * count_operations(inputs)
