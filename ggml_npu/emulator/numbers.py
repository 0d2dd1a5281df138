"""HTP's number formats. Each is held as the float32 that it stands for.

HTP's fp16 has no infinity and no NaN in most ops: the highest exponent holds numbers, up to
131,008. NumPy's own float16 cannot say that, and its casts are slow, so this works on bits.
"""

import numpy as np

from ggml_npu.ir.graph import Array, Value
from ggml_npu.ir.quantization import Quantization

LARGEST = 131008.0
INFINITY = 65536.0  # what the bits of fp16's infinity stand for

_EXPONENT = np.int32(0x7F800000)
_LEAST_NORMAL = np.float32(2.0**-14).view(np.int32)
_INFINITY = np.float32(INFINITY).view(np.int32)
_TO_LAST_PLACE = np.int32(13 << 23 | 1 << 22)  # turns 2^n into 1.5 * 2^(n + 13)
_EXPONENT_GAP = 2.0**112  # between the biases of the two formats
_SIGN_AND_HALF = np.int32(-0x70002000)  # 0x8FFFE000


def to_half(x: Array, largest: float = LARGEST) -> Array:
    """The nearest fp16, ties to even. What is larger, or not a number, stops at `largest`."""
    x = np.asarray(x, np.float32)
    power = x.view(np.int32) & _EXPONENT
    if power.max() >= _INFINITY:
        x = np.maximum(np.fmin(x, largest), -largest)
        power = x.view(np.int32) & _EXPONENT
    # A float32 sum with this number has fp16's last place, so the addition does the rounding.
    np.maximum(power, _LEAST_NORMAL, out=power)
    power += _TO_LAST_PLACE
    rounded: Array = x + power.view(np.float32)
    rounded -= power.view(np.float32)
    return rounded


def to_steps(x: Array, value: Value, to_whole: np.ufunc) -> Array:
    """What a quantised tensor makes of `x`. It stops at the ends of its range."""
    assert value.quantization
    scale, offset = scale_and_offset(value.quantization, x.ndim)
    limits = np.iinfo(value.dtype.name)
    steps: Array = x / scale
    to_whole(steps, out=steps)
    np.clip(steps, limits.min + offset, limits.max + offset, out=steps)
    steps *= scale
    return steps


def scale_and_offset(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    shape = [-1 if axis == quantization.axis else 1 for axis in range(rank)]
    return (
        np.asarray(quantization.scale, np.float32).reshape(shape),
        np.asarray(quantization.offset, np.float32).reshape(shape),
    )


def decode(stored: Array, value: Value) -> Array:
    """From a tensor's bytes in memory."""
    if value.quantization:
        scale, offset = scale_and_offset(value.quantization, stored.ndim)
        real: Array = stored.astype(np.float32)
        real += offset
        real *= scale
        return real
    if stored.dtype == np.float16:
        bits = stored.view(np.int16).astype(np.int32)
        bits <<= 13
        bits &= _SIGN_AND_HALF
        real = bits.view(np.float32)
        real *= _EXPONENT_GAP
        return real
    return to_half(stored) if stored.dtype.kind == "f" else stored


def encode(real: Array, value: Value) -> Array:
    """To a tensor's bytes in memory. `real` has been rounded for it already."""
    if value.quantization:
        scale, offset = scale_and_offset(value.quantization, real.ndim)
        real = np.rint(real / scale) - offset
    elif value.dtype == np.float16:
        bits = (real * np.float32(1 / _EXPONENT_GAP)).view(np.uint32)
        halves = bits >> 13 & 0x7FFF | bits >> 16 & 0x8000
        return np.ascontiguousarray(halves, np.uint16).view(np.float16)
    return np.ascontiguousarray(real, value.dtype)
