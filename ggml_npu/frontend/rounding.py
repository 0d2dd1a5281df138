"""What a value becomes when ggml stores it in a narrower type, for a graph that reads it again.

The host's encoder still makes the bytes. These are the types that llama.cpp offers for a KV cache.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from gguf import quants

from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Type
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.ops import above, mean, where

_BLOCK = 32
_SMALLEST_HALF = 2.0**-24


def can_round(type: Type, as_bits: bool = False) -> bool:
    """If not, the host must store the value before it is read."""
    return type in (Type.F32, Type.F16, Type.I32) or (
        type in (Type.BF16, *_BY_BLOCK) and not as_bits
    )


def rounded(g: Builder, x: Value, type: Type) -> Value:
    """`x` has been cast to the type already, if QNN has it."""
    if type not in _BY_BLOCK:
        return _to_eight_bits(g, x) if type == Type.BF16 else x
    return g.reshape(_BY_BLOCK[type](g, g.reshape(x, (1, 1, -1, _BLOCK))), x.shape)


def _nearest(g: Builder, x: Value) -> Value:
    return g.op("ElementWiseRound", [x])


def _as_half(g: Builder, x: Value) -> Value:
    return g.cast(g.cast(x, np.float16), x.dtype)


def _share(g: Builder, x: Value, whole: Value) -> Value:
    """`x / whole`, for a `whole` that is not negative. 0 stays 0."""
    return g.div(x, g.maximum(whole, _SMALLEST_HALF))


def _by_peak(g: Builder, x: Value) -> tuple[Value, Value]:
    """Each block's element of greatest magnitude, and the elements as shares of it."""
    high, low = g.reduce("ReduceMax", x), g.reduce("ReduceMin", x)
    depth = g.mul(low, -1.0)
    sign, height = where(g, above(g, depth, high), -1.0, 1.0), g.maximum(high, depth)
    return g.mul(height, sign), _share(g, g.mul(x, sign), height)


def _symmetric(g: Builder, x: Value, steps: int, lowest: int) -> Value:
    """The peak gets the code `steps`, whatever its sign."""
    peak, shares = _by_peak(g, x)
    codes = g.maximum(_nearest(g, g.mul(shares, steps)), lowest)
    return g.mul(codes, _as_half(g, g.mul(peak, 1 / steps)))


def _from_minimum(g: Builder, x: Value, steps: int) -> Value:
    """Works on halves, since a block's range may exceed fp16 where its elements do not."""
    x = g.mul(x, 0.5)
    low = g.reduce("ReduceMin", x)
    span = g.sub(g.reduce("ReduceMax", x), low)
    codes = _nearest(g, g.mul(_share(g, g.sub(x, low), span), steps))
    scale, least = (_as_half(g, each) for each in (g.mul(span, 2 / steps), g.mul(low, 2.0)))
    return g.mul(g.add(g.mul(codes, g.mul(scale, 0.5)), g.mul(least, 0.5)), 2.0)


def _non_linear(g: Builder, x: Value) -> Value:
    """Codes come from a table. The scale is then fitted, weighing each element by its square."""
    peak, shares = _by_peak(g, x)
    table = [value / -128 for value in reversed(quants.IQ4_NL.kvalues)]  # exact in fp16
    codes: Value | float = table[0]
    for lower, upper in pairwise(table):
        codes = where(g, above(g, shares, (lower + upper) / 2 / table[-1]), upper, codes)
    assert isinstance(codes, Value)
    weighted = g.mul(g.mul(shares, shares), codes)
    fit = _share(g, mean(g, g.mul(weighted, shares)), mean(g, g.mul(weighted, codes)))
    return g.mul(g.mul(codes, 128.0), _as_half(g, g.mul(g.mul(peak, 1 / 128), fit)))


def _to_eight_bits(g: Builder, x: Value) -> Value:
    """Of significand. In a product with 2^n + 1, rounding drops the lowest n bits (Veltkamp)."""
    about = np.finfo(x.dtype)
    factor = 2.0 ** (about.nmant + 1 - 8)
    room = where(g, above(g, g.op("ElementWiseAbs", [x]), 1.0), 0.5 / factor, 1.0)
    small = g.mul(x, room)
    product = g.mul(small, factor + 1)
    return g.div(g.sub(product, g.sub(product, small)), room)


_BY_BLOCK: dict[Type, Callable[[Builder, Value], Value]] = {
    Type.Q8_0: partial(_symmetric, steps=127, lowest=-127),
    Type.Q4_0: partial(_symmetric, steps=8, lowest=-7),
    Type.Q5_0: partial(_symmetric, steps=16, lowest=-15),
    Type.Q4_1: partial(_from_minimum, steps=15),
    Type.Q5_1: partial(_from_minimum, steps=31),
    Type.IQ4_NL: _non_linear,
}
