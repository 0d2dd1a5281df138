"""Bounds the Euclidean lengths of rows. A matmul's result is at most the product of two.

So the projections of a norm's result need no watch, which would cost a decode a fifth of its time.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ggml_npu.frontend import constants
from ggml_npu.ir.graph import Array, Load, Op, Value
from ggml_npu.ir.snapshot import Tensor, Type, block_of

_RUN = 1 << 23  # weights are read so many at a time
# Decoding would take far longer than reading the scales. For each fp16 scale of a block: its place,
# and the least and the most by which a weight multiplies it.
_SCALES = {
    Type.Q4_0: [(0, -8, 7)],
    Type.Q4_1: [(0, 0, 15), (2, 1, 1)],
    Type.Q5_0: [(0, -16, 15)],
    Type.Q5_1: [(0, 0, 31), (2, 1, 1)],
    Type.Q8_0: [(0, -128, 127)],
    Type.Q2_K: [(80, 0, 15 * 3), (82, -15, 0)],
    Type.Q3_K: [(108, -32 * 4, 32 * 4)],
    Type.Q4_K: [(0, 0, 63 * 15), (2, -63, 0)],
    Type.Q5_K: [(0, 0, 63 * 31), (2, -63, 0)],
    Type.Q6_K: [(208, -128 * 32, 128 * 32)],
    Type.IQ4_NL: [(0, -127, 113)],
    Type.IQ4_XS: [(0, -32 * 127, 32 * 127)],
}


def of_result(
    op: Op, length_of: Callable[[Value], float], peak_of: Callable[[Value], float]
) -> float:
    """Infinite unless a norm has made the rows, and little has been done to them since."""
    x, size = op.inputs[0], op.outputs[0].shape[-1]
    if x.shape[-1] != size:
        return math.inf
    if op.type in ("RmsNorm", "LayerNorm") and op.params["axes"].tolist() == [len(x.shape) - 1]:
        return math.sqrt(size) * sum(map(peak_of, op.inputs[1:]))
    if op.type in ("Cast", "Reshape", "StridedSlice"):
        return length_of(x)
    if op.type == "Gather" and int(op.params["axis"]) < len(x.shape) - 1:
        return length_of(x)
    if op.type == "ElementWiseMultiply" and length_of(x) < math.inf:
        return length_of(x) * peak_of(op.inputs[1])
    if op.type == "ElementWiseAdd":
        return length_of(x) + math.sqrt(size) * peak_of(op.inputs[1])
    return math.inf


def of_weights(matrix: Tensor) -> float:
    *batch, rows, length = matrix.shape
    step, lengths = max(1, _RUN // length), []
    for *at, run in np.ndindex(*batch, math.ceil(rows / step)):
        offset = matrix.offset + int(np.dot([*at, run * step], matrix.strides[:3]))
        shape = (1, 1, min(step, rows - run * step), length)
        part = replace(matrix, shape=shape, offset=offset, view_of=matrix.root)
        lengths.append(longest_row(constants.blocks(part), matrix.type, length))
    return max(lengths)


@lru_cache(1 << 14)  # each bucket of a plan asks again
def longest_row(load: Load, type: Type, length: int) -> float:
    blocks = load()
    with np.errstate(over="ignore", invalid="ignore"):
        if type in _SCALES:
            sizes, share = _largest_in(blocks, type), block_of(type)[0]
        else:
            sizes, share = constants.decode(blocks, type).astype(np.float32, copy=False), 1
        rows = np.reshape(sizes, (-1, length // share))
        longest = math.sqrt(share * float(np.einsum("ij,ij->i", rows, rows).max()))
    return math.inf if math.isnan(longest) else longest


def _largest_in(blocks: Array, type: Type) -> Array:
    low = high = np.zeros(len(blocks), np.float32)
    for at, *factors in _SCALES[type]:
        scale = blocks.view(np.float16)[:, at // 2].astype(np.float32)
        ends = [scale * factor for factor in factors]
        low, high = low + np.minimum(*ends), high + np.maximum(*ends)
    return np.asarray(np.maximum(-low, high))
