"""The error and the time of dense maps, beside pyFM with ZoomOut.

`TORCHHK_CORRESPONDENCE` is the directory `Dataset` of github.com/llorz/SGA18_orientation_BCICP_dataset. Other shapes
may be given in its layout: `test_pairs.txt`, `vtx_5k/NAME.off`, and `vtx_5k/corres/NAME.vts` and `NAME.sym.vts`.
"""

import itertools
import os
from functools import cache, partial
from pathlib import Path

import numpy as np
import scipy
import torch

import torchhk
from torchhk import Manifold

from .measuring import DATA_DIRECTORY, measure_call, measure_in_subprocess, sample_indices, sample_surface_with_normals

DATA_SET_DIRECTORY = Path(os.environ.get("TORCHHK_CORRESPONDENCE", DATA_DIRECTORY / "correspondence"))
FAUST = DATA_SET_DIRECTORY / "FAUST"
QUERY_COUNT = 100  # the known correspondences of each pair that are evaluated
SUBSET_STEP = 20  # pyFM and the clouds take one in this many test pairs
CLOUD_POINT_COUNT = 5000
COLLECTION_SIZE = 20
TIMED_PAIR_COUNT = 5
DENSE_VERTEX_COUNT = 200_000


def list_test_pairs(directory):
    return [tuple(line.split()) for line in (directory / "test_pairs.txt").read_text().splitlines() if line.strip()]


def read_mesh(directory, name):
    return torchhk.read(directory / "vtx_5k" / f"{name}.off")


def read_queries(directory, name, suffix="vts"):
    """Return `QUERY_COUNT` vertices that correspond between the shapes of a class. "sym.vts" mirrors them."""
    indices = torch.as_tensor(np.loadtxt(directory / "vtx_5k" / "corres" / f"{name}.{suffix}", dtype=int) - 1)
    return indices[sample_indices(len(indices), QUERY_COUNT)]


def prepare_pyfm_mesh(points, faces):
    from pyFM.mesh import TriMesh

    return TriMesh(points.double().numpy(), faces.numpy(), area_normalize=True, center=True).process(128)


def compute_pyfm_targets(mesh, other):
    """Return pyFM's map from wave kernel signatures, with its orientation term and ZoomOut from 20 to 60 eigenpairs."""
    from pyFM.functional import FunctionalMapping

    model = FunctionalMapping(other, mesh)
    model.preprocess(descr_type="WKS", subsample_step=5, k_process=128)
    model.fit(K=(20, 20), w_orient=1)
    return torch.as_tensor(model.get_p2p(model.zoomout_refine(nit=8, step=5)))


def sample_cloud(mesh, queries):
    """Return a random cloud with normals on the manifold `mesh`, and its points nearest to the vertices `queries`."""
    points, normals = sample_surface_with_normals(mesh.points, mesh.faces, CLOUD_POINT_COUNT)
    query_normals = torch.linalg.cross(*mesh.tangent_frames[queries].unbind(1))
    # The normals keep a query on its own side where two parts touch. Their weight is about the spacing of the points.
    weight = (mesh.mass.sum() / CLOUD_POINT_COUNT).sqrt()
    tree = scipy.spatial.KDTree(torch.cat([points, weight * normals], 1))
    _, nearest = tree.query(torch.cat([mesh.points[queries], weight * query_normals], 1))
    return Manifold(points, normals=normals), torch.as_tensor(nearest)


def measure_data_set(directory):
    """Yield the rows of one data set. A pair is mirrored if its map is nearer to the mirror image than to the truth."""
    get_manifold = cache(lambda name: Manifold(*read_mesh(directory, name)))
    get_pyfm_mesh = cache(lambda name: prepare_pyfm_mesh(*read_mesh(directory, name)))
    get_queries = cache(partial(read_queries, directory))

    def map_mesh(source, target):
        return torchhk.find_correspondence(get_manifold(source), get_manifold(target)).targets[get_queries(source)]

    def map_cloud(source, target):
        cloud, queries = sample_cloud(get_manifold(source), get_queries(source))
        return torchhk.find_correspondence(cloud, get_manifold(target)).targets[queries]

    def map_by_pyfm(source, target):
        return compute_pyfm_targets(get_pyfm_mesh(source), get_pyfm_mesh(target))[get_queries(source)]

    pairs = list_test_pairs(directory)
    subset = pairs[::SUBSET_STEP]
    methods = {"mesh to mesh": (map_mesh, pairs), "cloud to mesh": (map_cloud, subset), "pyFM": (map_by_pyfm, subset)}
    targets = {}
    for label, (map_pair, method_pairs) in methods.items():
        for pair in method_pairs:
            targets.setdefault(pair[1], {})[label, pair] = map_pair(*pair)
    errors = {}
    for name, maps in targets.items():  # all maps to one shape share its distances
        evaluate = partial(torchhk.compute_geodesic_error, get_manifold(name), list(maps.values()))
        direct, mirrored = (100 * evaluate(get_queries(name, suffix)).mean(1) for suffix in ("vts", "sym.vts"))
        errors.update(zip(maps, zip(direct.tolist(), mirrored.tolist())))
    for label, row_pairs in [("mesh to mesh", pairs), *((label, subset) for label in methods)]:
        direct, mirrored = np.array([errors[label, pair] for pair in row_pairs]).T
        statistics = direct.mean(), np.median(direct), 100 * (mirrored < direct).mean()
        yield directory.name, label, len(row_pairs), *map(float, statistics)


def measure_errors():
    yield "data set", "map", "pairs", "mean error", "median error", "mirrored (%)"
    for name in ("FAUST", "TOSCA_Isometric"):
        yield from measure_data_set(DATA_SET_DIRECTORY / name)


def make_dense_mesh(name):
    """Return a FAUST mesh subdivided twice, with centroids added to reach `DENSE_VERTEX_COUNT` vertices."""
    points, faces = torchhk.shapes.subdivide(*torchhk.shapes.subdivide(*read_mesh(FAUST, name)))
    split_faces, other_faces = faces.tensor_split([DENSE_VERTEX_COUNT - len(points)])
    centroids = len(points) + torch.arange(len(split_faces))[:, None]
    fans = [torch.cat([split_faces.roll(shift, 1)[:, :2], centroids], 1) for shift in range(3)]
    return torch.cat([points, points[split_faces].mean(1)]), torch.cat([other_faces, *fans])


def measure_times():
    """pyFM's time for the collection is extrapolated from the median times of its spectra and of its maps."""
    yield "task", "torchhk (s)", "pyFM (s)", "ratio", "peak memory (MB)"
    names = sorted({name for pair in list_test_pairs(FAUST) for name in pair})
    meshes = [read_mesh(FAUST, names[index]) for index in sample_indices(len(names), COLLECTION_SIZE)]
    compute_pyfm_targets(*(prepare_pyfm_mesh(*mesh) for mesh in meshes[:2]))  # imports and warms up

    seconds = []
    for pair in itertools.pairwise(meshes[: TIMED_PAIR_COUNT + 1]):
        ours = measure_call(partial(torchhk.find_correspondence, *pair))
        spectra = measure_call(lambda pair=pair: [prepare_pyfm_mesh(*mesh) for mesh in pair])
        seconds.append(
            (ours.seconds, spectra.seconds, measure_call(partial(compute_pyfm_targets, *spectra.result)).seconds)
        )
    pair_seconds, spectra_seconds, map_seconds = np.median(seconds, 0).tolist()
    peer_seconds = spectra_seconds + map_seconds
    yield "one pair from arrays", pair_seconds, peer_seconds, peer_seconds / pair_seconds, ""

    def match_collection():
        manifolds = [Manifold(*mesh) for mesh in meshes]
        return [torchhk.find_correspondence(*pair) for pair in itertools.combinations(manifolds, 2)]

    collection = measure_call(match_collection)
    pair_count = len(collection.result)
    peer_seconds = len(meshes) * spectra_seconds / 2 + pair_count * map_seconds
    ratio = peer_seconds / collection.seconds
    yield f"all {pair_count} pairs of {len(meshes)} shapes", collection.seconds, peer_seconds, ratio, ""

    setup = "import torchhk\nfrom benchmarks.matching import make_dense_mesh\n"
    setup += f"meshes = [make_dense_mesh(name) for name in {names[0], names[-1]}]"
    dense = measure_in_subprocess(setup, "torchhk.find_correspondence(*meshes)")
    yield f"two meshes of {DENSE_VERTEX_COUNT:,} vertices", dense.seconds, "", "", dense.megabytes


TABLES = {"correspondence_errors": measure_errors, "correspondence_times": measure_times}
