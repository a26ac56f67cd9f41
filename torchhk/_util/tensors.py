"""Tensor helpers that the whole package shares: blocking, indexing, reproducible reductions and fixed random numbers.

Several have a fast path for a CPU and a deterministic path for a GPU, which `is_host_device` selects.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

FIXED_SEED = 0x7B1D5E63  # arbitrary, so that it is unlikely to be the seed of a user's own random points
HOST_DEVICE_TYPES = {"cpu"}  # tests empty this set to run the GPU code paths on a CPU
MIN_MAPPED_BYTES = 2**24  # from this size, the allocator maps fresh pages for every array
CACHE_LINE_BYTES = 64
GPU_BLOCK_ELEMENTS = 2**26  # enough to saturate a GPU


# Devices and construction


def is_host_device(device: torch.device) -> bool:
    """Return whether CPU libraries search and factorise on `device`. Other devices use tensor code, without copies."""
    return device.type in HOST_DEVICE_TYPES


def to_numpy(value: Tensor) -> np.ndarray:
    """Return `value` as a NumPy array, which shares its memory if it is on a CPU."""
    return value.detach().cpu().numpy()


def allocate_empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_empty(shape, dtype=dtype)`.

    NumPy allocates a large CPU tensor, because it requests huge pages, whose first access is ten times as fast.
    """
    dtype = dtype or like.dtype
    byte_count = math.prod(shape) * dtype.itemsize
    if not like.is_cpu or byte_count < MIN_MAPPED_BYTES:
        return like.new_empty(shape, dtype=dtype)
    buffer = torch.from_numpy(np.empty(byte_count + CACHE_LINE_BYTES, np.uint8))
    aligned_start = -buffer.data_ptr() % CACHE_LINE_BYTES
    return buffer[aligned_start:][:byte_count].view(dtype).view(shape).detach()


def enumerate_rows(like: Tensor) -> Tensor:
    """Return the int64 row indices 0, ..., len(like) - 1 on the device of `like`."""
    return torch.arange(len(like), device=like.device)


def make_linspace(first: Tensor, last: Tensor, count: int) -> Tensor:
    """Return `count` evenly spaced values from `first` to `last`, differentiable in both, unlike `torch.linspace`."""
    return torch.lerp(first, last, torch.linspace(0, 1, count, dtype=first.dtype, device=first.device))


def make_identity(size: int, like: Tensor) -> Tensor:
    """Return the [size, size] identity matrix with the dtype and device of `like`."""
    return torch.eye(size, dtype=like.dtype, device=like.device)


# Blocking


def iterate_blocks(count: int, width: int, device: torch.device, budget: int = 2**20) -> Iterator[slice]:
    """Yield slices that cover `count` rows of `width` elements each.

    On a CPU a block has at most `budget` elements (or one row), to stay in the cache. On a GPU the limit is at least
    `GPU_BLOCK_ELEMENTS`.
    """
    block_elements = budget if is_host_device(device) else max(budget, GPU_BLOCK_ELEMENTS)
    block_rows = max(1, block_elements // max(1, width))
    return (slice(start, min(start + block_rows, count)) for start in range(0, count, block_rows))


def map_blocks(function: Callable[..., Tensor], *tensors: Tensor, width: int = 8) -> Tensor:
    """Return `function(*tensors)` for a `function` that treats rows independently, evaluated one block at a time.

    `width` is the number of elements per row in the temporaries of `function`, which then stay in the cache.
    """
    row_count = len(tensors[0])
    first_rows, *other_rows = list(iterate_blocks(row_count, width, tensors[0].device)) or [slice(0)]
    first_output = function(*(tensor[first_rows] for tensor in tensors))
    if not other_rows:
        return first_output
    other_outputs = (function(*(tensor[rows] for tensor in tensors)) for rows in other_rows)
    if first_output.requires_grad:
        return torch.cat([first_output, *other_outputs])
    result = allocate_empty(first_output, row_count, *first_output.shape[1:])
    result[first_rows] = first_output
    for rows, output in zip(other_rows, other_outputs):
        result[rows] = output
    return result


def bucket_by_size(
    measures: Sequence[tuple[np.ndarray, float]], sizes: np.ndarray, max_total_size: float
) -> Iterator[np.ndarray]:
    """Partition n items into buckets that can each be processed as one padded tensor.

    The number of buckets grows with the spread of the measures, not with n, until `max_total_size` is reached.

    Args:
        measures: Pairs of [n] non-negative values and the maximum ratio between two of them within a bucket.
        sizes: [n] sizes of the items.
        max_total_size: Approximate upper bound on the sum of `sizes` within a bucket.

    Yields:
        The ascending item indices of each bucket.
    """

    def split_items(items: np.ndarray, measure_index: int) -> Iterator[np.ndarray]:
        if measure_index == len(measures):
            bucket_count = min(len(items), int(sizes[items].sum() / max_total_size) + 1)
            yield from map(np.sort, np.array_split(items, bucket_count))
            return
        values, max_ratio = measures[measure_index]
        items = items[values[items].argsort(kind="stable")]
        while len(items):
            end = values[items].searchsorted(max_ratio * values[items[0]], "right")
            yield from split_items(items[:end], measure_index + 1)
            items = items[end:]

    return split_items(np.arange(len(sizes)), 0)


# Indexing and sorting


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` for an integer `index` of any shape. `index_select` is several times faster on a CPU."""
    if index.ndim == 1:
        return table.index_select(0, index)
    return table.index_select(0, index.reshape(-1)).view(*index.shape, *table.shape[1:])


def find_nonzero(mask: Tensor) -> Tensor:
    """Return the ascending indices at which the 1-d `mask` is true."""
    return mask.nonzero().squeeze(1)


def find_top_indices(values: Tensor, count: int) -> Tensor:
    """Return `values.topk(count, 1).indices` for finite float32 [M, K, R] `values`. Four times faster on a CPU.

    Float64 has spare low bits, which carry each index through a vectorised maximum without changing the order.
    """
    size = values.shape[1]
    index_mask = 2 ** size.bit_length() - 1
    tagged_values = values.double()
    tagged_values.view(torch.int64).bitwise_or_(torch.arange(size, device=values.device)[:, None])
    indices = []
    for _ in range(count):
        indices.append(tagged_values.amax(1, keepdim=True).view(torch.int64) & index_mask)
        tagged_values.scatter_(1, indices[-1], -torch.inf)
    return torch.cat(indices, 1)


def stable_argsort(keys: Tensor) -> Tensor:
    """Return the ascending order of `keys` along the last axis. Equal keys keep their order, on every device."""
    return keys.argsort(stable=True)


def invert_permutation(order: Tensor) -> Tensor:
    """Return the position [n] of each index in the permutation `order` [n]."""
    return torch.empty_like(order).scatter_(0, order, enumerate_rows(order))


def sort_keys(keys: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """Return `keys.sort(stable=True)` for 1-d int64 `keys` in [0, bound]. `keys` may be overwritten.

    If a key and its index fit into one integer, NumPy's vectorised sort of the packed pairs is three times as fast.
    """
    index_bits = len(keys).bit_length()
    if not is_host_device(keys.device) or bound.bit_length() + index_bits > 63:
        return keys.sort(stable=True)
    order = enumerate_rows(keys)
    packed = keys.bitwise_left_shift_(index_bits).bitwise_or_(order)
    packed.numpy().sort()
    torch.bitwise_and(packed, 2**index_bits - 1, out=order)
    return packed.bitwise_right_shift_(index_bits), order


def find_unique_keys(keys: Tensor) -> Tensor:
    """Return `keys.unique()` for 1-d int64 `keys`, which may be overwritten. On a CPU, NumPy sorts much faster."""
    if not is_host_device(keys.device):
        return keys.unique()
    keys.numpy().sort()
    return keys.unique_consecutive()


def build_padded_lists(owner: Tensor, member: Tensor, rank: Tensor, padding: Tensor, width: int) -> Tensor:
    """Convert E (owner, member) pairs into one padded row of members for each of n owners.

    Args:
        owner: [E] row of each pair, in [0, n).
        member: [E] value of each pair.
        rank: [E] sort keys. A row lists its members by ascending rank.
        padding: [n] values that fill the rest of each row.
        width: Maximum row length. Members of higher rank are dropped.

    Returns:
        [n, min(width, length of the longest list)] members.
    """
    owner_count = len(padding)
    rank_order = stable_argsort(rank)
    owner, owner_order = sort_keys(gather_rows(owner, rank_order), owner_count)
    member = gather_rows(member, gather_rows(rank_order, owner_order))
    column = enumerate_rows(owner) - gather_rows(find_first_members(owner, owner_count), owner)
    max_length = int(column.max()) + 1 if len(column) else 0
    width = min(width, max_length)
    lists = padding[:, None].repeat(1, width + 1)  # The extra column receives the dropped members.
    lists.view(-1).scatter_(0, owner * (width + 1) + column.clamp_(max=width), member)
    return lists[:, :width].contiguous()


# Reductions


def compute_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return the [...] dot products of [..., D] vectors.

    For D ≤ 3, a CPU adds the components one by one several times as fast as it reduces over the last axis.
    """
    products = left * right
    return reduce(torch.add, products.unbind(-1)) if products.shape[-1] <= 3 else products.sum(-1)


def compute_squared_norms(vectors: Tensor) -> Tensor:
    """Return the [...] squared Euclidean norms of [..., D] `vectors`."""
    return compute_dots(vectors, vectors)


def scatter_sum(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Sum the [E, ...] `values` into [size, ...] bins by their [E] `index`, in the same order in every run."""
    total = values.new_zeros((size, *values.shape[1:]))
    if not is_host_device(total.device):  # index_add uses atomics on CUDA, so its rounding varies
        return total.index_put_((index,), values, accumulate=True)
    return total.index_add_(0, index, values)


def sum_into_columns(index: Tensor, values: Tensor, row_count: int) -> Tensor:
    """Return the [row_count, S] matrix with each of the [S, k] `values[s, j]` added at (`index[s, j]`, s)."""
    column_count = len(index)
    flat_index = index.long() * column_count + enumerate_rows(index)[:, None]
    return scatter_sum(flat_index.flatten(), values.flatten(), row_count * column_count).view(row_count, column_count)


def scatter_min(index: Tensor, values: Tensor, initial: Tensor) -> Tensor:
    """Return, for each of n bins, the minimum of its [n] `initial` value and the [E] `values` with its [E] `index`."""
    return initial.scatter_reduce(0, index, values, "amin")


def find_first_members(groups: Tensor, size: int) -> Tensor:
    """Return the [size] first index at which each label occurs in the [E] `groups`, or E if it does not occur."""
    return scatter_min(groups, enumerate_rows(groups), groups.new_full((size,), len(groups)))


def compute_median(values: Tensor, dim: int, ignore_nan: bool = False) -> Tensor:
    """Return the values of `median(dim)`, or of `nanmedian(dim)` if `ignore_nan`, for floating-point `values`.

    Before torch 2.16 both raise on CUDA under `torch.use_deterministic_algorithms(True)`, so this sorts.
    """
    is_nan = values.isnan()
    valid_count = (~is_nan).sum(dim, keepdim=True)
    ascending = values.masked_fill(is_nan, torch.inf).sort(dim=dim, stable=True).values
    medians = ascending.gather(dim, (valid_count - 1).clamp(min=0) // 2)
    required_count = 1 if ignore_nan else values.shape[dim]
    return medians.masked_fill(valid_count < required_count, torch.nan).squeeze(dim)


def compute_cumsum(values: Tensor) -> Tensor:
    """Return the `cumsum` of finite [n] `values` in fixed point: on CUDA a floating-point scan varies between runs."""
    resolution = values.abs().sum().clamp(min=1e-200) / 2**60  # no partial sum overflows int64
    return (values / resolution).long().cumsum(0) * resolution


# Fixed pseudo-random numbers


def draw_fixed_random(*shape: int, device: torch.device, normal: bool = False) -> Tensor:
    """Return float64 pseudo-random numbers that are the same on every call and device, for example to break ties.

    They are uniform in [0, 1), or standard normal if `normal` is true.
    """
    draw = torch.randn if normal else torch.rand
    generator = torch.Generator().manual_seed(FIXED_SEED)
    return draw(shape, generator=generator, dtype=torch.float64, device="cpu").to(device)


def hash_indices(index: Tensor) -> Tensor:
    """Return a pseudo-random priority in [0, 2^31) for each int64 `index` in that range.

    The hash is a bijection (odd multipliers and an xorshift), so distinct indices get distinct priorities.
    """
    mixed = (index * 0x21F0AAAD) & 0x7FFFFFFF
    return ((mixed ^ (mixed >> 15)) * 0x735A2D97) & 0x7FFFFFFF
