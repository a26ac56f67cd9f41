"""The disk cache of shapes that are prepared for a network.

An entry is a stored manifold, named `<key>.npz`. The key is a hash of all that its content depends on, so any process
that writes an entry writes an equivalent one, and it does so by an atomic rename. Processes therefore need no locks,
and never wait for each other. An entry that cannot be read counts as missing, and is replaced.
"""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._discretisation.discretisation import RootDiscretisation
from .._discretisation.inputs import ManifoldInputs
from .._discretisation.storage import FORMAT_VERSION, load_discretisation, save_discretisation, serialise_settings
from .._linalg.cost_model import MAX_PADDING_RATIO
from .._util.compile_cache import hash_package_source
from .._util.storage import PathLike, check_writable
from .._util.tensors import bucket_by_size, to_numpy
from ..settings import Settings
from .handles import PreparedBatch
from .preprocessing import get_max_group_coordinates


def prepare_with_cache(
    discretisations: Sequence[RootDiscretisation], k: int, dtype: torch.dtype, cache_directory: PathLike
) -> None:
    """Give each shape its Laplacian, its tangent gradient and `k` modes in `dtype`, from its entry if it has one.

    The other shapes are prepared and stored chunk by chunk, so an interrupted call keeps its progress.
    """
    if any(root.inputs.matrix is not None for root in discretisations):
        return  # A graph has no tangent gradient, so the caller rejects it.
    directory = _create_directory(cache_directory)
    paths = [directory / f"{compute_entry_key(root.inputs, k, dtype)}.npz" for root in discretisations]
    chunks = _partition_into_chunks(discretisations)
    # Processes that are given the same shapes share the work, since each starts at other chunks.
    random.SystemRandom().shuffle(chunks)
    for chunk in chunks:
        missing = [i for i in chunk if not _restore_entry(paths[i], discretisations[i], k, dtype)]
        if not missing:
            continue
        check_writable(paths[missing[0]])
        shape_indices = missing if len(discretisations) > 1 else None
        PreparedBatch([discretisations[i] for i in missing], shape_indices).precompute(k, dtype)
        for i in missing:
            _store_entry(paths[i], discretisations[i])


def compute_entry_key(inputs: ManifoldInputs, k: int, dtype: torch.dtype) -> str:
    """Return the SHA-256 hash of a shape's arguments, of the modes' count and dtype, and of the package's source.

    The source counts because another release may repair or discretise the same shape differently. The device does not.
    """
    digest = hashlib.sha256(repr((FORMAT_VERSION, _get_source_hash(), k, dtype)).encode())
    for field in fields(inputs):
        value = getattr(inputs, field.name)
        if isinstance(value, Tensor):
            digest.update(repr((field.name, value.dtype, tuple(value.shape))).encode())
            digest.update(_get_bytes(value).data)
        else:
            description = serialise_settings(value) if isinstance(value, Settings) else value
            digest.update(repr((field.name, description)).encode())
    return digest.hexdigest()


_get_source_hash = cache(hash_package_source)


def _get_bytes(tensor: Tensor) -> np.ndarray:
    """Return the bytes of a dense `tensor` in row-major order, whatever its strides."""
    return to_numpy(tensor.detach().flatten().contiguous().view(torch.uint8))


def _create_directory(cache_directory: PathLike) -> Path:
    """Return `cache_directory` as a path, after creating it and its parents if they are missing."""
    directory = Path(cache_directory).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(f"cache_directory must be a directory, got the file {directory}") from error
    return directory


def _partition_into_chunks(discretisations: Sequence[RootDiscretisation]) -> list[list[int]]:
    """Return the indices of shapes of similar size, with about as many in a chunk as preprocessing takes at once."""
    sizes = np.array([root.inputs.points.numel() for root in discretisations])
    max_size = get_max_group_coordinates(discretisations[0].inputs.points.device)
    return [chunk.tolist() for chunk in bucket_by_size([(sizes, MAX_PADDING_RATIO)], sizes, max_size)]


def _restore_entry(path: Path, root: RootDiscretisation, k: int, dtype: torch.dtype) -> bool:
    """Add the geometry, the gradient and the modes of the entry at `path` to `root`, or return False."""
    if _is_prepared(root, k, dtype):
        return path.is_file()
    try:
        stored = load_discretisation(path, root.inputs.points.device, {})
    except (OSError, ValueError):
        return False
    modes = stored.get_cached_modes(k, dtype)
    if modes is None or stored.is_pending("gradient") or not _has_same_nodes(root, stored):
        return False
    if root.is_pending("geometry"):
        root.set_geometry(stored.geometry)
    root.eigenpair_cache.add_modes(modes)
    root.gradient = stored.gradient
    return True


def _is_prepared(root: RootDiscretisation, k: int, dtype: torch.dtype) -> bool:
    return not root.is_pending("gradient") and root.get_cached_modes(k, dtype) is not None


def _has_same_nodes(root: RootDiscretisation, stored: RootDiscretisation) -> bool:
    """Return whether `stored` has the points of `root`, and its nodes if `root` has built them already.

    Those can differ if the entry was written on another device, whose rounding changed a decision of repair.
    """
    points, stored_points = (shape.inputs.points.double().nan_to_num() for shape in (root, stored))
    if not torch.equal(points, stored_points):
        return False
    if root.is_pending("geometry"):
        return True
    return torch.equal(root.problem.domain.samples.index, stored.problem.domain.samples.index)


def _store_entry(path: Path, root: RootDiscretisation) -> None:
    try:
        save_discretisation(root, path)
    except PermissionError:  # Windows does not replace an entry that another process has written and is reading.
        if not path.is_file():
            raise
