"""Counter-based random numbers, which are computed by hashing and therefore fuse with the step.

The seeded generator draws a few int32 seeds for each step. A walker's random numbers are a hash of a step seed and the
walker's key, so they are the same whether the step runs eagerly or compiled.
"""

import math

import torch
from torch import Tensor

from .._geometry.cloud.chart_metric import Vector

UNIFORM_BITS = 24  # the precision of float32
RADIUS_BITS = 19  # of one hash, for the radius of a Box-Muller pair
ANGLE_COUNT = 2 ** (32 - RADIUS_BITS)  # the other bits select one of this many angles
SQRT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) in float32


def _extract_high_bits(words: Tensor, bit_count: int) -> Tensor:
    """Return the `bit_count` leading bits of int32 `words`, as non-negative integers."""
    return (words >> (32 - bit_count)) & (2**bit_count - 1)


def hash_int32(words: Tensor) -> Tensor:
    """Return a bijective hash of int32 `words`. The products wrap around; the multipliers are hash-prospector's."""
    words = (words ^ _extract_high_bits(words, 16)) * 0x21F0AAAD
    words = (words ^ _extract_high_bits(words, 17)) * 0x735A2D97
    return words ^ _extract_high_bits(words, 17)


def draw_step_seeds(*shape: int, generator: torch.Generator) -> Tensor:
    """Return uniformly random int32 words of the given `shape`."""
    return torch.randint(-(2**31), 2**31, shape, generator=generator, device=generator.device).int()


def _evaluate_polynomial(x: Tensor, *coefficients: float) -> Tensor:
    """Apply Horner's rule, with `coefficients` from the highest power down."""
    result = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def _compute_log(x: Tensor) -> Tensor:
    """Return the logarithm of positive float32 numbers.

    Compiled code uses a series that is accurate to 1e-6: on a CPU, a call of a library function spills every register.
    """
    if not torch.compiler.is_compiling():
        return x.log()
    bits = x.view(torch.int32)
    exponent = (bits - SQRT_HALF_BITS) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).view(torch.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    return math.log(2) * exponent.float() + ratio * _evaluate_polynomial(ratio.square(), 2 / 7, 2 / 5, 2 / 3, 2)


def _compute_sine(x: Tensor) -> Tensor:
    """Return sin(x) for |x| ≤ π/2. As in `_compute_log`, compiled code uses a series, which is accurate to 1e-7."""
    if not torch.compiler.is_compiling():
        return x.sin()
    taylor_coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(5, -1, -1)]
    return x * _evaluate_polynomial(x.square(), *taylor_coefficients)


def sample_uniform(keys: Tensor, seed: Tensor) -> Tensor:
    """Return a float32 number in [0, 1) for each of the [W] `keys`."""
    return _extract_high_bits(hash_int32(keys ^ seed), UNIFORM_BITS).float() * 2.0**-UNIFORM_BITS


def sample_exponential(keys: Tensor, seed: Tensor) -> Tensor:
    """Return an exponentially distributed float32 number of mean 1 for each of the [W] `keys`."""
    return -_compute_log(1 - sample_uniform(keys, seed))


def sample_normals(keys: Tensor, seeds: Tensor, count: int) -> Vector:
    """Return `count` float32 standard normals for each of the [W] `keys`, by the Box-Muller transform.

    Each of the `seeds` gives one pair sqrt(-2 ln U) · (cos θ, sin θ). Both U and θ come from the bits of one hash.
    """
    normals = []
    for pair_index in range((count + 1) // 2):
        bits = hash_int32(keys ^ seeds[pair_index])
        uniform = (_extract_high_bits(bits, RADIUS_BITS).float() + 0.5) * 2.0**-RADIUS_BITS
        radius = (-2 * _compute_log(uniform)).sqrt()
        half_angle = ((bits & (ANGLE_COUNT - 1)).float() - (ANGLE_COUNT - 1) / 2) * (math.pi / ANGLE_COUNT)
        sine = _compute_sine(half_angle)
        cosine = _compute_sine(math.pi / 2 - half_angle.abs())
        normals += [radius * (cosine.square() - sine.square()), radius * (2 * sine * cosine)]
    return normals[:count]
