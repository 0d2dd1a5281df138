"""HTP's number formats, all held in float32.

A quantised tensor is held as whole numbers of its scale, here called steps. Any other is held as
the numbers that it stands for.

HTP's fp16 has no infinity and no NaN in most ops: the highest exponent holds numbers, up to
131,008. NumPy's own float16 cannot say that, and its casts are slow, so this works on bits.
"""

import numpy as np

from ggml_npu.ir.graph import Array, Value

LARGEST = 131008.0
INFINITY = 65536.0  # what the bits of fp16's infinity stand for

_EXPONENT = np.int32(0x7F800000)
_LEAST_NORMAL = np.float32(2.0**-14).view(np.int32)
_INFINITY = np.float32(INFINITY).view(np.int32)
_TO_LAST_PLACE = np.int32(13 << 23 | 1 << 22)  # turns 2^n into 1.5 * 2^(n + 13)
_EXPONENT_GAP = 2.0**112  # between the biases of the two formats
_SIGN_AND_HALF = np.int32(-0x70002000)  # 0x8FFFE000


def round_to_half(x: Array, largest: float = LARGEST) -> Array:
    """In place, with ties to even. What is larger, or not a number, stops at `largest`."""
    power = x.view(np.int32) & _EXPONENT
    if power.max() >= _INFINITY:
        np.maximum(np.fmin(x, largest, out=x), -largest, out=x)
        power = x.view(np.int32) & _EXPONENT
    # A float32 sum with this number has fp16's last place, so the addition does the rounding.
    power.clip(_LEAST_NORMAL, _EXPONENT, out=power)
    power += _TO_LAST_PLACE
    x += power.view(np.float32)
    x -= power.view(np.float32)
    return x


def round_to_steps(x: Array, to_whole: np.ufunc, lowest: Array, highest: Array) -> Array:
    """In place. A quantised value stops at the ends of its range."""
    to_whole(x, out=x)
    return x.clip(lowest, highest, out=x)


def scale_of(value: Value) -> Array:
    """What the numbers that hold it must be multiplied by."""
    if value.channels:
        return value.channels.load_scales()
    return _along_axis(value, value.quantization.scale if value.quantization else 1)


def offset_of(value: Value) -> Array:
    return _along_axis(value, value.quantization.offset if value.quantization else 0)


def range_of(value: Value) -> tuple[Array, Array]:
    """Its lowest step and its highest."""
    limits, offset = np.iinfo(value.dtype.name), offset_of(value)
    return limits.min + offset, limits.max + offset


def _along_axis(value: Value, numbers: float | tuple[float, ...]) -> Array:
    array = np.asarray(numbers, np.float32)
    if not value.quantization or value.quantization.axis is None:
        return array
    return array.reshape(-1, *[1] * (len(value.shape) - value.quantization.axis - 1))


def decode(stored: Array, value: Value) -> Array:
    """From a tensor's bytes in memory, which the result does not share."""
    if value.quantization:
        steps = stored.astype(np.float32)
        steps += offset_of(value)
        return steps
    if stored.dtype == np.float16:
        bits = stored.view(np.int16).astype(np.int32)
        bits <<= 13
        bits &= _SIGN_AND_HALF
        real = bits.view(np.float32)
        real *= _EXPONENT_GAP
        return real
    return round_to_half(stored.copy()) if stored.dtype.kind == "f" else stored.copy()


def encode(held: Array, value: Value) -> Array:
    """To a tensor's bytes in memory. It has been rounded already."""
    if value.quantization:
        held = held - offset_of(value)
    elif value.dtype == np.float16:
        bits = (held * np.float32(1 / _EXPONENT_GAP)).view(np.uint32)
        halves = bits >> 13 & 0x7FFF | bits >> 16 & 0x8000
        return np.ascontiguousarray(halves, np.uint16).view(np.float16)
    return np.ascontiguousarray(held, value.dtype)
