"""Takes ggml's block types apart into the codes, scales and offsets that HTP multiplies directly.

Nothing is requantised: each code is ggml's own, moved into the signed range.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggml_npu.ir import Type
from ggml_npu.qnn.graph import Array

# Codes [blocks, groups, group], then a scale and a minimum [blocks, groups] for each group.
# An element is code * scale + minimum.
Parts = tuple[Array, Array, Array | None]


@dataclass(frozen=True)
class Packing:
    bits: int
    group: int
    split: Callable[[Array], Parts]

    def unpack(self, blocks: Array) -> tuple[Array, Array]:
        """Flat codes, and a scale and an offset for each group: (code + offset) * scale."""
        codes, scale, minimum = self.split(blocks)
        codes, scale = codes.astype(np.int8).reshape(-1, self.group), scale.ravel()
        if minimum is None:
            return codes, np.stack([scale, np.zeros_like(scale)], -1)
        # A group with no scale is its minimum throughout, which no offset can express.
        flat, minimum = scale == 0, minimum.ravel()
        codes[flat] = 1
        offset = np.divide(minimum, scale, out=np.zeros_like(scale), where=~flat)
        return codes, np.stack([np.where(flat, minimum, scale), offset], -1)


PACKINGS: dict[Type, Packing] = {}


def _packs(type: Type, bits: int, group: int = 32) -> Callable[[Callable[[Array], Parts]], None]:
    return lambda split: PACKINGS.update({type: Packing(bits, group, split)})


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold several runs of fields, the first in their lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)
    return fields.reshape(len(data), -1).view(np.int8)


def _scales_and_minimums(blocks: Array) -> tuple[Array, Array]:
    """The eight six-bit pairs that follow two halves at the start of a K-quant's block."""
    low, high, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([low & 63, rest & 15 | low >> 6 << 4])
    minimums = np.hstack([high & 63, rest >> 4 | high >> 6 << 4])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


@_packs(Type.Q4_0, bits=4)
def _q4_0(blocks: Array) -> Parts:
    return _fields(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0), None


@_packs(Type.Q4_1, bits=4)
def _q4_1(blocks: Array) -> Parts:
    scale = _half(blocks, 0)
    return _fields(blocks[:, 4:], 4, 16) - 8, scale, _half(blocks, 2) + 8 * scale


@_packs(Type.Q5_0, bits=8)
def _q5_0(blocks: Array) -> Parts:
    codes = _fields(blocks[:, 6:], 4, 16) | _fields(blocks[:, 2:6], 1, 1) << 4
    return codes - 16, _half(blocks, 0), None


@_packs(Type.Q8_0, bits=8)
def _q8_0(blocks: Array) -> Parts:
    return blocks[:, 2:].view(np.int8), _half(blocks, 0), None


@_packs(Type.Q4_K, bits=4)
def _q4_k(blocks: Array) -> Parts:
    scale, minimum = _scales_and_minimums(blocks)
    return _fields(blocks[:, 16:], 4, 32) - 8, scale, minimum + 8 * scale


@_packs(Type.Q6_K, bits=8, group=16)
def _q6_k(blocks: Array) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes - 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None
