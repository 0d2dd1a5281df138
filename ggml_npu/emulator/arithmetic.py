"""Where HTP departs from exact arithmetic: how each op rounds, and what it does on overflow.

All of it was measured on the simulator, and tests/emulator/test_ops.py holds it to that.

The time goes into passes over attention's scores. So a quantised tensor stays in steps wherever
its op allows, and a result is rounded in place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ggml_npu.emulator import numbers
from ggml_npu.emulator.numbers import scale_of
from ggml_npu.emulator.ops import MATMULS, MOVES, OPS, Function
from ggml_npu.ir.graph import Array, Op, Value

# In integers these round down, so a softmax over many cells sums to less than 1.
_ROUNDING_DOWN = ("Softmax", "MaskedSoftmax", "RmsNorm", "Sigmoid", "Tanh")
_LAST_PLACE_OF_SUMS = 256  # a matmul of 16-bit integers drops the lowest 8 bits of its sums
_FAR = 2.0**60  # no finite term outweighs a number that is multiplied by this

# Their results have no digits that their operands lack.
_KEEPING_DIGITS = {"ElementWiseAbs", "ElementWiseNeg", "ElementWiseMaximum", "ElementWiseMinimum"}
_KEEPING_DIGITS |= {"Relu", "ReduceMax", "ReduceMin"}
# Scaling all their operands by a positive factor scales their results by it.
_HOMOGENEOUS = {*MOVES, *_KEEPING_DIGITS, "ElementWiseAdd", "ElementWiseSubtract", "ReduceSum"}


def function_of(op: Op) -> Function:
    """From the op's inputs to its results, all as `numbers` holds them."""
    params = {name: value.tolist() for name, value in op.params.items()}
    function: Function = partial(OPS[op.type], shape=op.outputs[0].shape, **params)
    result = op.outputs[0]
    if len(op.outputs) > 1:
        return partial(_several, op, _on_scaled(function, list(map(scale_of, op.inputs))))
    if _is_exact(op):
        return function
    if op.type == "ReluMinMax" and _format(op.inputs[0]) == _format(result) == "fp16":
        return partial(function, **{name: _half(params[name]) for name in params})
    if op.type in MATMULS and op.inputs[0].quantization:
        function = _integer_matmul(op, function)
    elif _has_infinities(op):
        function = _keeping_infinities(op, function)
    else:
        function = _in_steps_of_result(op, function)
    rounded = _rounding_of(op, result)
    return lambda *inputs: rounded(function(*inputs))


def _is_exact(op: Op) -> bool:
    formats = {_format(x) for x in (*_operands(op), *op.outputs)}
    if any(scale_of(x).ndim for x in op.inputs):
        return False
    return len(formats) == 1 and (
        op.type in MOVES or (op.type in _KEEPING_DIGITS and formats == {"fp16"})
    )


def _several(op: Op, function: Function, *inputs: Array) -> list[Array]:
    pairs = zip(function(*inputs), op.outputs, strict=True)
    return [_rounding_of(op, x)(result / scale_of(x)) for result, x in pairs]


def _rounding_of(op: Op, result: Value) -> Callable[[Array], Array]:
    if result.dtype.kind != "f" and not result.quantization:
        return lambda x: x.astype(result.dtype, copy=False)
    if result.quantization:
        to_whole = np.floor if op.type in _ROUNDING_DOWN else np.rint
        lowest, highest = numbers.range_of(result)
        return lambda x: numbers.round_to_steps(_float(x), to_whole, lowest, highest)
    largest = numbers.INFINITY if _has_infinities(op) else numbers.LARGEST
    return lambda x: numbers.round_to_half(_float(x), largest)


def _float(x: Array) -> Array:
    return np.asarray(x, np.float32)


def _half(number: float) -> float:
    return float(numbers.round_to_half(np.array([number], np.float32))[0])


# Scales


def _in_steps_of_result(op: Op, function: Function) -> Function:
    """The result is a new array, so that it can be rounded in place."""
    scales, step = list(map(scale_of, op.inputs)), scale_of(op.outputs[0])
    if op.type in _HOMOGENEOUS and not step.ndim:
        operands = _operands(op)
        factors = [s / step if x in operands else s for x, s in zip(op.inputs, scales, strict=True)]
        function = _on_scaled(function, factors)
        is_view = op.type in MOVES and op.type != "Concat" and (factors[0] == 1).all()
        return (lambda *inputs: function(*inputs).copy()) if is_view else function
    if op.type == "ElementWiseMultiply":
        return _times(function, scales[0] * scales[1] / step)
    function = _on_scaled(function, scales)
    if op.type in MOVES:
        return lambda *inputs: function(*inputs) / step
    return _times(function, 1 / step)


def _on_scaled(function: Function, factors: Sequence[Array]) -> Function:
    changed = [(index, factor) for index, factor in enumerate(factors) if (factor != 1).any()]

    def scaled(*inputs: Array) -> Any:
        operands = list(inputs)
        for index, factor in changed:
            operands[index] = operands[index] * factor
        return function(*operands)

    return scaled if changed else function


def _times(function: Function, factor: Array) -> Function:
    def scaled(*inputs: Array) -> Array:
        result = _float(function(*inputs))
        result *= factor
        return result

    return scaled if (factor != 1).any() else function


def _integer_matmul(op: Op, function: Function) -> Function:
    """A weight has one scale, or one for each channel of the result."""
    x, weight, *bias = op.inputs
    last_place = _LAST_PLACE_OF_SUMS if x.dtype == np.uint16 else 1
    unit = last_place * scale_of(x) * scale_of(weight).reshape(-1)
    to_sums: list[Array] = [np.asarray(1 / last_place, np.float32), np.ones(())]
    to_sums += [scale_of(each) / unit for each in bias]
    function = _on_scaled(function, to_sums)
    factor = unit / scale_of(op.outputs[0])
    factor = factor if factor.size > 1 else factor.reshape(())

    def matmul(*inputs: Array) -> Array:
        sums: Array = function(*inputs)
        np.floor(sums, out=sums)
        sums *= factor
        return sums

    return matmul


# Infinities


def _has_infinities(op: Op) -> bool:
    """These ops overflow to infinity and keep one that they are given, as IEEE's fp16 does."""
    is_plain_sum = op.type == "ElementWiseAdd" and op.inputs[0].shape == op.inputs[1].shape
    is_float = all(x.dtype.kind == "f" for x in (*op.inputs, *op.outputs))
    return is_float and (is_plain_sum or op.type in MATMULS)


def _keeping_infinities(op: Op, function: Function) -> Function:
    known = [bool(x.load and _is_finite(x.load())) for x in op.inputs]

    def keeping(*inputs: Array) -> Any:
        pairs = zip(inputs, known, strict=True)
        return function(
            *(x if is_finite or _is_finite(x) else _spread(x) for x, is_finite in pairs)
        )

    return keeping


def _is_finite(x: Array) -> bool:
    return bool(max(x.max(), -x.min()) < numbers.INFINITY)


def _spread(x: Array) -> Array:
    """Makes what has overflowed outweigh everything but a factor of 0."""
    return np.where(abs(x) < numbers.INFINITY, x, x * _FAR)


def _operands(op: Op) -> list[Value]:
    """Its inputs, without indices and conditions."""
    if op.type == "ElementWiseSelect":
        return list(op.inputs[1:])
    if op.type in ("Gather", "ScatterNd"):
        return list(op.inputs[::2])
    return list(op.inputs)


def _format(value: Value) -> object:
    """HTP computes float32 tensors in fp16 too."""
    return "fp16" if value.dtype.kind == "f" else (value.dtype, value.quantization)
