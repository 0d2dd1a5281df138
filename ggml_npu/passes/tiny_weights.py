"""Multiplies a matrix of tiny weights by a power of two, which the pass for scales takes out again.

Below 2^-14, fp16 has fewer digits for a weight, or for the scale of a block of them.
"""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ggml_npu.frontend import constants
from ggml_npu.ir.graph import Array, Load, Value, derive
from ggml_npu.ir.snapshot import Tensor, Type

_TINY, _USUAL = 2.0**-11, 2.0**-6  # root mean squares of a row
_SAMPLED_ROWS = 16


def lift_of(matrix: Tensor) -> int:
    """The power of two. Planning reads little: one usual row shows that a matrix needs none."""
    (_, experts, rows, _), largest = matrix.shape, 0.0
    for index in range(0, experts * rows, max(1, experts * rows // _SAMPLED_ROWS) | 1):
        offset = (
            matrix.offset + index // rows * matrix.strides[1] + index % rows * matrix.strides[2]
        )
        row = replace(matrix, shape=(1, 1, 1, matrix.shape[3]), offset=offset, view_of=matrix.root)
        largest = max(largest, _size_of(constants.blocks(row), matrix.type))
        if largest >= _TINY:
            return 0
    return round(math.log2(_USUAL / largest)) if largest else 0


@lru_cache(1 << 14)  # each bucket of a plan asks again
def _size_of(blocks: Load, type: Type) -> float:
    values = constants.decode(blocks(), type).astype(np.float64)
    return float(np.sqrt(np.mean(values**2)))


def lifted(weights: Value, lift: int) -> Value:
    assert weights.load
    if not weights.blocks:
        return replace(weights, load=derive(times_power_of_two, [weights.load], lift))
    pairs = derive(lift_scales, [weights.blocks.load_pairs], lift)
    return replace(weights, blocks=replace(weights.blocks, load_pairs=pairs))


def times_power_of_two(data: Array, exponent: int) -> Array:
    return np.asarray(np.ldexp(np.asarray(data, np.float32), exponent))


def lift_scales(pairs: Array, lift: int) -> Array:
    return np.asarray(pairs * np.array([2.0**lift, 1], np.float32))
