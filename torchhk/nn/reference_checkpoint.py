"""Conversion of a checkpoint of DiffusionNet's reference code (Sharp et al., 2022) to this package's parameters."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

FIRST_KEY = "first_lin.weight"  # every reference network has it, behind the prefix of any module that contains it
MIN_DIFFUSION_TIME = 1e-8  # the reference code clamps its times to this in every forward pass


class ReferenceBlock(NamedTuple):
    """The parameters of a block of C channels. A matrix of the gradient features is None if the block omits it."""

    times: Tensor  # [C] in the squared units of the points
    real: Tensor | None  # [C, C]
    imaginary: Tensor | None  # [C, C]
    mlp: list[dict[str, Tensor]]  # the `state_dict` of each linear layer; the first takes 3C channels


class ReferenceNetwork(NamedTuple):
    """The parameters of a network. `first` and `last` are the `state_dict`s of linear layers."""

    first: dict[str, Tensor]
    blocks: list[ReferenceBlock]
    last: dict[str, Tensor]


def parse_reference_state_dict(state_dict: Mapping[str, Tensor]) -> ReferenceNetwork:
    """Return the parameters of the one reference network in `state_dict`, or raise if any is missing or unknown."""
    entries = _select_network_entries(state_dict)
    first = _pop_linear_layer(entries, "first_lin")
    last = _pop_linear_layer(entries, "last_lin")
    block_names = {match[0] for key in entries if (match := re.match(r"block_\d+", key))}
    blocks = [_pop_block(entries, f"block_{i}") for i in range(max(1, len(block_names)))]
    if entries:
        raise ValueError(
            f"state_dict has keys that the reference DiffusionNet lacks, such as {min(entries)!r}: "
            "remove those of other modules"
        )
    return ReferenceNetwork(first, blocks, last)


def _select_network_entries(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries that share the prefix of FIRST_KEY, without that prefix."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a mapping of names to tensors, got {type(state_dict).__name__}: "
            "pass torch.load(path, map_location='cpu', weights_only=True)"
        )
    prefixes = [key.removesuffix(FIRST_KEY) for key in state_dict if f".{key}".endswith(f".{FIRST_KEY}")]
    if not prefixes:
        raise ValueError(
            f"state_dict must have the reference DiffusionNet's key {FIRST_KEY!r}, got {list(state_dict)[:3]}: "
            "pass the model's entry of a training checkpoint, or use load_state_dict for a network of torchhk"
        )
    if len(prefixes) > 1:
        raise ValueError(f"state_dict has networks under the prefixes {prefixes}: pass the keys of only one")
    return {key.removeprefix(prefixes[0]): value for key, value in state_dict.items() if key.startswith(prefixes[0])}


def _pop_tensor(entries: dict[str, Tensor], key: str) -> Tensor:
    if key not in entries:
        raise ValueError(f"state_dict lacks the key {key!r}: pass all parameters of the reference DiffusionNet")
    return entries.pop(key).detach()


def _pop_linear_layer(entries: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {part: _pop_tensor(entries, f"{name}.{part}") for part in ("weight", "bias")}


def _pop_block(entries: dict[str, Tensor], name: str) -> ReferenceBlock:
    """Remove the parameters of the block `name` from `entries`, and return them."""
    times = _pop_tensor(entries, f"{name}.diffusion.diffusion_time").double().clamp(min=MIN_DIFFUSION_TIME)
    layer_prefix = f"{name}.mlp.miniMLP_mlp_layer_"
    layer_names = {key.rpartition(".")[0] for key in entries if key.startswith(layer_prefix)}
    mlp = [_pop_linear_layer(entries, f"{layer_prefix}{i:03d}") for i in range(max(1, len(layer_names)))]

    features = f"{name}.gradient_features"
    if f"{features}.A.weight" in entries:  # with_gradient_rotations=False
        return ReferenceBlock(times, _pop_tensor(entries, f"{features}.A.weight"), None, mlp)
    if mlp[0]["weight"].shape[1] == 2 * len(times):  # with_gradient_features=False
        mlp[0]["weight"] = torch.nn.functional.pad(mlp[0]["weight"], (0, len(times)))
        return ReferenceBlock(times, None, None, mlp)
    real, imaginary = (_pop_tensor(entries, f"{features}.A_{part}.weight") for part in ("re", "im"))
    return ReferenceBlock(times, real, imaginary, mlp)
