"""Traversal of nested lists, tuples and dictionaries. Every other value is a leaf."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return the structure of `value` with `function` applied to each leaf.

    The instance attributes of a named tuple's subclass are traversed too, after its fields.
    """
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return function(value)
    make_container = getattr(value, "_make", type(value))
    mapped = make_container([map_leaves(function, item) for item in value])
    if attributes := getattr(value, "__dict__", None):
        vars(mapped).update(map_leaves(function, attributes))
    return mapped


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return the structure of `value` with `function` applied to each tensor. Other leaves are unchanged."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def flatten_leaves(value: Any) -> list[Any]:
    """Return the leaves of `value`, in the order in which `map_leaves` visits them."""
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def flatten_tensors(value: Any) -> list[Tensor]:
    """Return the tensors among the leaves of `value`."""
    return [leaf for leaf in flatten_leaves(value) if isinstance(leaf, Tensor)]


def replace_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    """Return the structure of `value` with other `tensors`: the inverse of `flatten_tensors`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)
