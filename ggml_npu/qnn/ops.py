"""Short phrases of QNN ops that several families of lowerings use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ggml_npu.ir.graph import Value
from ggml_npu.qnn.builder import Builder, Operand


def repeat_for(g: Builder, x: Value, like: Value) -> Value:
    """ggml repeats a smaller operand whole. QNN only stretches axes of length 1."""
    return g.tile(x, [1 if n == 1 else m for n, m in zip(x.shape, like.shape, strict=True)])


def full(g: Builder, shape: Sequence[int], value: float, dtype: DTypeLike) -> Value:
    return g.static(shape, dtype, lambda: np.full(shape, value, dtype))


def take(g: Builder, x: Value, indices: ArrayLike, axis: int) -> Value:
    """Gathers by indices that are known when compiling."""
    places = np.ravel(indices)
    if np.array_equal(places, np.arange(x.shape[axis])):
        return x
    return g.gather(x, g.constant(places, np.int32), axis)


def spread(g: Builder, x: Value, axis: int, length: int) -> Value:
    """Repeats each entry in place until the axis has `length`, as when heads share a group's."""
    return take(g, x, np.arange(length) * x.shape[axis] // length, axis)


def pad(g: Builder, x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    """A negative amount crops. This is a Concat because HTP's Pad takes no int32."""
    x = g.slice(x, axis, max(0, -before), x.shape[axis] - max(0, -after))

    def border(length: int) -> list[Value]:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return [full(g, shape, fill, x.dtype)] if length > 0 else []

    return g.concat([*border(before), x, *border(after)], axis)


def clamp(g: Builder, x: Value, low: float, high: float) -> Value:
    return g.maximum(g.minimum(x, high), low)


def above(g: Builder, a: Operand, b: Operand) -> Value:
    return g.binary("ElementWiseGreater", a, b, np.bool_)


def where(g: Builder, condition: Value, yes: Operand, no: Operand) -> Value:
    like = next((x.dtype for x in (yes, no) if isinstance(x, Value)), None)
    a, b = (x if isinstance(x, Value) else g.constant(x, like) for x in (yes, no))
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    return g.op("ElementWiseSelect", [condition, a, b], shape, a.dtype)


def is_unmasked(g: Builder, x: Value) -> Value:
    """False at minus infinity, and at the lowest number, to which QNN's CPU backend clips it."""
    return above(g, x, float(np.finfo(x.dtype).min))


def total(g: Builder, x: Value, axis: int = -1) -> Value:
    """The sum along an axis, which stays with length 1."""
    return x if x.shape[axis] == 1 else g.reduce("ReduceSum", x, axis)


def mean(g: Builder, x: Value) -> Value:
    """Of each row. On QNN's CPU backend, ReduceMean's last bit depends on where its buffer lies."""
    if x.dtype == np.float16:  # the sum may overflow
        return g.reduce("ReduceMean", x)
    return g.mul(total(g, x), 1 / x.shape[-1])


def exp(g: Builder, x: Value) -> Value:
    return g.op("ElementWiseExp", [x])


def relu(g: Builder, x: Value) -> Value:
    return g.op("Relu", [x])
