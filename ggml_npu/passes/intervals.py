"""The least and the most that an op's result can be, for any inputs within their own bounds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ggml_npu.ir.graph import Op, Value

MOVES = {"Cast", "Concat", "Gather", "Reshape", "ScatterNd", "StridedSlice", "Tile", "Transpose"}
_LARGEST_READ = 1 << 16  # elements of a constant: a gain or a bias, but no matrix


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @staticmethod
    def about_zero(peak: float) -> "Interval":
        return Interval(-peak, peak)

    def within(self, low: float, high: float) -> "Interval":
        return Interval(*(min(max(end, low), high) for end in self))


_READ: WeakKeyDictionary[Value, Interval] = WeakKeyDictionary()


def of_constant(x: Value) -> Interval:
    is_row = x.size == x.shape[-1]
    if not x.load or x.is_coded or x.size > _LARGEST_READ or (x.is_weight and not is_row):
        return Interval()
    if x not in _READ:
        data = np.asarray(x.load(), np.float32)
        _READ[x] = Interval(*map(float, np.nan_to_num([data.min(), data.max()], nan=math.inf)))
    return _READ[x]


def of_result(op: Op, of: Callable[[Value], Interval]) -> Interval:
    """`of` gives the bounds of an input."""
    if op.type in ("Sigmoid", "Softmax"):
        return Interval(0, 1)
    if op.type in ("Tanh", "ElementWiseSin", "ElementWiseCos", "ElementWiseSign", "L2Norm"):
        return Interval(-1, 1)
    if op.type not in MOVES and op.type not in _RULES:
        return Interval()
    if not (operands := [of(x) for x in op.inputs if x.dtype.kind == "f"]):
        return Interval()
    return _RULES.get(op.type, _either)(op, operands)


_Operands = Sequence[Interval]


def _either(op: Op, operands: _Operands) -> Interval:
    return Interval(min(x.low for x in operands), max(x.high for x in operands))


def _product(op: Op, operands: _Operands) -> Interval:
    ends = [a * b if a and b else 0 for a in operands[0] for b in operands[1]]
    return Interval(min(ends), max(ends))


def _quotient(op: Op, operands: _Operands) -> Interval:
    low, high = operands[1]
    return _product(op, [operands[0], Interval(1 / high, 1 / low)]) if low > 0 else Interval()


def _sum(a: Interval, b: Interval) -> Interval:
    peak = a.peak + b.peak
    return Interval(a.low + b.low, a.high + b.high) if peak < math.inf else Interval()


def _normed(op: Op, operands: _Operands) -> Interval:
    length = math.prod(op.inputs[0].shape[axis] for axis in op.params["axes"].tolist())
    gain, bias = (*(x.peak for x in operands[1:]), 0)[:2]
    return Interval.about_zero(math.sqrt(length) * gain + bias)


def _clamped(op: Op, operands: _Operands) -> Interval:
    return operands[0].within(float(op.params["min_value"]), float(op.params["max_value"]))


def _exponential(op: Op, operands: _Operands) -> Interval:
    return Interval(0, math.exp(operands[0].high) if operands[0].high < 80 else math.inf)


def _no_larger(op: Op, operands: _Operands) -> Interval:
    return Interval.about_zero(operands[0].peak + 1)


_RULES: dict[str, Callable[[Op, _Operands], Interval]] = {
    "ElementWiseAbs": lambda _, xs: Interval(0, xs[0].peak),
    "ElementWiseAdd": lambda _, xs: _sum(*xs),
    "ElementWiseDivide": _quotient,
    "ElementWiseExp": _exponential,
    "ElementWiseMaximum": lambda _, xs: Interval(*map(max, *xs)),
    "ElementWiseMinimum": lambda _, xs: Interval(*map(min, *xs)),
    "ElementWiseMultiply": _product,
    "ElementWiseNeg": lambda _, xs: Interval(-xs[0].high, -xs[0].low),
    "ElementWiseSubtract": lambda _, xs: _sum(xs[0], Interval(-xs[1].high, -xs[1].low)),
    "LayerNorm": _normed,
    "Relu": lambda _, xs: xs[0].within(0, math.inf),
    "ReluMinMax": _clamped,
    "RmsNorm": _normed,
    **dict.fromkeys(("ElementWiseSelect", "ReduceMax", "ReduceMean", "ReduceMin"), _either),
    **dict.fromkeys(("ElementWiseCeil", "ElementWiseFloor", "ElementWiseRound"), _no_larger),
    **dict.fromkeys(("ElementWiseSquareRoot", "Gelu"), _no_larger),
}
