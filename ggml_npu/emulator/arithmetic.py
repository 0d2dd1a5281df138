"""Where HTP departs from exact arithmetic: how each op rounds, and what it does on overflow.

All of it was measured on the simulator, and tests/emulator/test_ops.py holds it to that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ggml_npu.emulator import numbers
from ggml_npu.emulator.ops import MATMULS, MOVES, OPS
from ggml_npu.ir.graph import Array, Op, Value

Rounding = Callable[[Array], Array]

# In integers these round down, so a softmax over many cells sums to less than 1.
_ROUNDING_DOWN = ("Softmax", "RmsNorm", "Sigmoid", "Tanh")
_LAST_PLACE_OF_SUMS = 256  # a matmul of 16-bit integers drops the lowest 8 bits of its sums
_FAR = 2.0**60  # no finite term outweighs a number that is multiplied by this


def function_of(op: Op) -> Callable[..., Any]:
    params = {name: value.tolist() for name, value in op.params.items()}
    function = partial(OPS[op.type], shape=op.outputs[0].shape, **params)
    if _has_infinities(op):
        return partial(_keeping_infinities, op, function)
    if op.type in MATMULS and op.inputs[0].quantization and op.inputs[0].dtype == np.uint16:
        unit = _LAST_PLACE_OF_SUMS * _scales(op.inputs[0]) * _scales(op.inputs[1])
        return lambda *inputs: np.floor(function(*inputs) / unit) * unit
    return function


def rounding_of(op: Op, result: Value) -> Rounding:
    if op.type in MOVES and all(_format(x) == _format(result) for x in _moved(op)):
        return lambda x: x
    if result.quantization:
        to_whole = np.floor if op.type in _ROUNDING_DOWN else np.rint
        return partial(numbers.to_steps, value=result, to_whole=to_whole)
    if result.dtype.kind != "f":
        return lambda x: x.astype(result.dtype, copy=False)
    largest = numbers.INFINITY if _has_infinities(op) else numbers.LARGEST
    return partial(numbers.to_half, largest=largest)


def _has_infinities(op: Op) -> bool:
    """These ops overflow to infinity and keep one that they are given, as IEEE's fp16 does."""
    is_plain_sum = op.type == "ElementWiseAdd" and op.inputs[0].shape == op.inputs[1].shape
    return op.outputs[0].dtype.kind == "f" and (is_plain_sum or op.type in MATMULS)


def _keeping_infinities(op: Op, function: Callable[..., Any], *inputs: Array) -> Any:
    pairs = zip(inputs, op.inputs, strict=True)
    return function(*(x if value.is_static else _spread(x) for x, value in pairs))


def _scales(value: Value) -> Array:
    if value.channels:
        return value.channels.load_scales()
    assert value.quantization
    return np.asarray(value.quantization.scale, np.float32)


def _spread(x: Array) -> Array:
    """Makes what has overflowed outweigh everything but a weight of 0."""
    if max(x.max(), -x.min()) < numbers.INFINITY:
        return x
    return np.where(abs(x) < numbers.INFINITY, x, x * _FAR)


def _moved(op: Op) -> list[Value]:
    """Its inputs, without indices and conditions."""
    if op.type == "ElementWiseSelect":
        return list(op.inputs[1:])
    if op.type in ("Gather", "ScatterNd"):
        return list(op.inputs[::2])
    return list(op.inputs)


def _format(value: Value) -> object:
    """HTP computes float32 tensors in fp16 too."""
    return "fp16" if value.dtype.kind == "f" else (value.dtype, value.quantization)
