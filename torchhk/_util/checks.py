"""Validation and conversion of the arguments of public functions.

Each check raises a `ValueError` that names the parameter (`name`) and the value that it received.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

# What `convert_to_tensor` accepts: a tensor, a NumPy array, a (nested) sequence of numbers, or a number.
type ArrayLike = Tensor | np.ndarray | Sequence[Any] | float


def convert_to_tensor(name: str, value: Any) -> Tensor:
    """Convert an `ArrayLike` of real numbers to a tensor. Python floats keep their double precision."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
        value = torch.stack(list(value))
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value)
            # Torch needs native byte order and writable memory, and has few operations on unsigned integers.
            supported_dtype = np.int64 if array.dtype.kind == "u" else array.dtype.newbyteorder("=")
            value = torch.from_numpy(np.require(array, supported_dtype, ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers ({error})") from error
    if value.is_complex():
        raise ValueError(f"{name} must be real, got {value.dtype}")
    return value


def get_result_dtype(value: Tensor) -> torch.dtype:
    """Return float64 if `value` is float64, and otherwise float32: integers and half precision cannot hold a kernel."""
    return torch.float64 if value.dtype == torch.float64 else torch.float32


def _is_all_finite(value: Tensor) -> bool:
    """Test the minimum and maximum only, which propagate NaN. This needs no mask and one host synchronisation."""
    if value.numel() == 0:
        return True
    extrema = torch.stack(value.detach().aminmax()).tolist()
    return all(map(math.isfinite, extrema))


def check_finite(name: str, value: Tensor) -> Tensor:
    """Return the [N, ...] `value` if it contains neither NaN nor infinity."""
    if not _is_all_finite(value):
        invalid_rows = (~value.isfinite()).reshape(len(value), -1).any(1).nonzero()
        raise ValueError(
            f"{name} must be finite, but {len(invalid_rows)} of {len(value)} rows hold NaN or infinity "
            f"(the first is row {int(invalid_rows[0])})"
        )
    return value


def check_rows(name: str, value: Any) -> Tensor:
    """Return `value` as an [N, D] tensor with D ≥ 1. Its entries need not be finite."""
    rows = convert_to_tensor(name, value)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} must have shape [N, D], got {list(rows.shape)}")
    return rows


def check_points(value: Any, name: str = "points") -> Tensor:
    """Return `value` as a finite [N, D] tensor."""
    return check_finite(name, check_rows(name, value))


def find_missing_rows(points: Tensor) -> Tensor | None:
    """Return the [N] mask of the [N, D] `points` that have a non-finite coordinate, or None if there are none."""
    return None if _is_all_finite(points) else ~points.isfinite().all(1)


def zero_missing_rows(values: Tensor, missing: Tensor | None) -> Tensor:
    """Return the [N, ...] `values` with zeros in the rows of the [N] mask `missing`, which may hold NaN."""
    if missing is None:
        return values
    mask = missing.to(values.device).view(-1, *[1] * (values.ndim - 1))
    return values.masked_fill(mask, 0)


def check_indices(name: str, value: Any, count: int) -> Tensor:
    """Return `value` as a non-empty int64 tensor of indices in [0, count)."""
    indices = convert_to_tensor(name, value)
    if indices.numel() == 0:
        raise ValueError(f"{name} is empty: pass at least one index")
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise ValueError(f"{name} must be integer indices, got {indices.dtype}")
    indices = indices.long()
    out_of_range = indices[(indices < 0) | (indices >= count)]
    if len(out_of_range):
        raise ValueError(f"{name} must be indices from 0 to {count - 1}, got {int(out_of_range[0])}")
    return indices


def check_locations(name: str, value: Any, count: int, ambient_dim: int) -> Tensor:
    """Return `value` as [S] indices in [0, count), or as detached [S, ambient_dim] float64 positions.

    A graph has `ambient_dim=0`, and accepts only indices.
    """
    locations = torch.atleast_1d(convert_to_tensor(name, value))
    # An empty list has a floating-point dtype, but is reported as a list of no indices.
    if locations.ndim == 1 and (not locations.is_floating_point() or len(locations) == 0):
        return check_indices(name, locations, count)
    received = f"{locations.dtype} {list(locations.shape)}"
    if ambient_dim == 0:
        raise ValueError(f"{name} must be integer indices [S] on a graph, got {received}")
    if locations.ndim != 2 or locations.shape[1] != ambient_dim or len(locations) == 0:
        raise ValueError(f"{name} must be integer indices [S] or positions [S, {ambient_dim}], got {received}")
    if locations.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"results have no gradient in the positions of {name}: detach them, or pass indices")
    return check_finite(name, locations).detach().double()


def check_values(value: Any, count: int, is_massless: Tensor | None) -> Tensor:
    """Return `value` as finite [count] or [count, C] float64, with zeros in the rows of the mask `is_massless`."""
    values = convert_to_tensor("values", value)
    if values.ndim not in (1, 2) or len(values) != count or values.numel() == 0:
        raise ValueError(f"values must have shape [{count}] or [{count}, C], got {list(values.shape)}")
    return check_finite("values", zero_missing_rows(values.double(), is_massless))


def check_vectors(value: Any, ambient_dim: int) -> Tensor:
    """Return `value` as finite float64 vectors [B, ambient_dim]. One vector [ambient_dim] gets the length 1."""
    vectors = torch.atleast_2d(convert_to_tensor("vectors", value))
    if vectors.ndim != 2 or vectors.shape[1] != ambient_dim or len(vectors) == 0:
        raise ValueError(f"vectors must have shape [B, {ambient_dim}], got {list(vectors.shape)}")
    return check_finite("vectors", vectors.double())


def check_positive_scalar(name: str, value: Any, allow_infinity: bool = False) -> Tensor:
    """Return `value` as one positive float64 number, which keeps its gradient."""
    scalar = convert_to_tensor(name, value)
    if scalar.numel() != 1 or scalar.dtype == torch.bool:
        raise ValueError(f"{name} must be one number, got {scalar.dtype} {list(scalar.shape)}")
    if not (scalar.item() > 0 and (allow_infinity or scalar.isfinite())):
        raise ValueError(f"{name} must be positive{'' if allow_infinity else ' and finite'}, got {scalar.item():g}")
    return scalar.double().reshape(())


def check_faces(value: Any, count: int) -> Tensor | None:
    """Return `value` as [F, 3] vertex indices in [0, count), or None if it is None or empty."""
    if value is None:
        return None
    faces = convert_to_tensor("faces", value)
    if faces.numel() == 0:
        return None
    if faces.ndim != 2 or faces.shape[1] != 3:
        raise ValueError(f"faces must be triangles of shape [F, 3], got {list(faces.shape)}")
    return check_indices("faces", faces, count)


def check_matrix(name: str, value: Any) -> Tensor:
    """Return `value` as a square tensor, sparse or dense. A SciPy sparse matrix of any format becomes a COO tensor."""
    if hasattr(value, "tocoo"):
        coo = value.tocoo()
        coo_indices = torch.from_numpy(np.stack(coo.coords)).long()
        entries = convert_to_tensor(name, coo.data)
        value = torch.sparse_coo_tensor(coo_indices, entries, coo.shape, check_invariants=True)
    matrix = convert_to_tensor(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) == 0:
        raise ValueError(f"{name} must be a square matrix [N, N], got {list(matrix.shape)}")
    return matrix


def check_times(value: Any, name: str = "times", allow_zero: bool = False) -> Tensor:
    """Return `value` as [T] finite float64 times. They must be positive, or non-negative if `allow_zero` is true."""
    times = torch.atleast_1d(convert_to_tensor(name, value))
    if times.dtype == torch.bool:
        raise ValueError(f"{name} must be a number or a list of numbers, not a bool, got {value!r}")
    times = times.double()
    if times.ndim != 1 or len(times) == 0:
        raise ValueError(f"{name} must be a number or a non-empty list, got shape {list(times.shape)}")
    has_valid_sign = times >= 0 if allow_zero else times > 0
    invalid_times = times.detach()[~(has_valid_sign & times.isfinite())]
    if len(invalid_times):
        requirement = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{name} must be {requirement} and finite, got {float(invalid_times[0]):g}")
    return times


def is_scalar_integer(value: object) -> bool:
    """Return whether `value` is an integer without axes: a Python or NumPy integer, or a 0-d integer array."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return isinstance(value, Integral) and not isinstance(value, bool)


def reject_time_count(times: Any, count_spelling: str = "times=m.automatic_times({})") -> None:
    """Raise if the `times` of a signature are a scalar integer, which could be a count of times or a single time.

    `count_spelling` is a format string for the argument that requests a count of automatic times.
    """
    if is_scalar_integer(times):
        number = int(times)
        raise ValueError(
            f"times={number} is ambiguous: pass {count_spelling.format(number)} for {number} automatic times, "
            f"or times=[{number}] for the single time {number}"
        )


def check_choice(name: str, value: object, *choices: object) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an `int` of at least `minimum`. A bool is rejected."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def check_positive(name: str, value: Any, maximum: float = math.inf) -> None:
    """Raise unless `value` is None, or a finite number in (0, maximum]."""
    if value is None:
        return
    if isinstance(value, bool):
        raise ValueError(f"{name} must be a positive number, not a bool, got {value!r}")
    if not (isinstance(value, Real) and 0 < float(value) <= maximum and value != math.inf):
        requirement = "finite" if maximum == math.inf else f"at most {maximum:g}"
        raise ValueError(f"{name} must be positive and {requirement}, got {value!r}")
