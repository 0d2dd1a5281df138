"""Divides values by powers of two where fp16 cannot hold them, which adds no rounding.

A scale passes through moves, sums and products. It ends at a norm, whose epsilon is scaled too, or
at a port, where the host applies it in float32.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Graph, Op, Value, derive
from ggml_npu.passes import intervals
from ggml_npu.passes.intervals import MOVES, Interval
from ggml_npu.passes.tiny_weights import lift_of, lifted, times_power_of_two
from ggml_npu.qnn.ops import clamp, relu
from ggml_npu.wire.plan import Port, PortKind
from ggml_npu.wire.schema import WATCH_LIMIT

_WIDEST_STEP = 14  # fp16 holds two to this power, and its reciprocal, with all their digits
_LARGEST = float(np.finfo(np.float16).max)
_LARGEST_FACTOR = 1e30  # float32 holds a peak times this
_LEAST_EPSILON = 1e-30
_LINEAR = {  # scaling all their real operands alike scales their results
    *MOVES,
    *(f"ElementWise{name}" for name in ("Abs", "Add", "Maximum", "Minimum", "Neg", "Select")),
    *("ElementWiseSubtract", "CumulativeSum", "Relu", "ReluMinMax", "TopK"),
    *(f"Reduce{name}" for name in ("Max", "Mean", "Min", "Sum")),
}
_PRODUCTS = {"ElementWiseMultiply", "FullyConnected", "MatMul"}
_PRODUCTS |= {"Conv2d", "DepthWiseConv2d", "TransposeConv2d"}


class Scaled(NamedTuple):
    """`value` times two to the `exponent` is the real thing."""

    value: Value
    exponent: int = 0


def scale(g: Dataflow, graph: Graph, exponents: Mapping[int, int]) -> Graph:
    """`exponents` are by the index of a tensor. It updates the ports and marks of `g`."""
    lifts = {x: lift for x, matrix in g.marks.matrices.items() if (lift := lift_of(matrix))}
    if not (lifts or any(exponents.values())):
        return graph
    wanted = {x: exponents[t.index] for x, t in g.marks.tensors.items() if t.index in exponents}
    scaler = _Scaler(g, wanted, _least_exponents(graph, wanted))
    scaler.take_inputs()
    scaler.take_weights(lifts)
    ports = {port.value: place for place, port in enumerate(g.ports.outputs)}
    for op in graph.ops:
        g.place = g.places[op]
        if (place := ports.get(op.outputs[0])) is None:
            scaler.take(op)
        else:
            g.ports.outputs[place] = scaler.output(op, g.ports.outputs[place])
    return g.finish([port.value for port in g.ports.outputs])


def _least_exponents(graph: Graph, wanted: Mapping[Value, int]) -> dict[Value, int]:
    """What makes a node's result must fit as well, back to the op that makes it large."""
    least = dict(wanted)
    for op in reversed(graph.ops):
        if not (exponent := least.get(op.outputs[0])):
            continue
        sources = op.inputs if op.type in _LINEAR else ()
        if op.type == "ElementWiseMultiply":
            sources, exponent = op.inputs[:1], exponent - wanted.get(op.inputs[1], 0)
        for x in sources:
            if x not in wanted and _is_real(x):
                least[x] = max(exponent, least.get(x, 0))
    return least


def _is_real(x: Value) -> bool:
    return x.dtype.kind == "f"


class _Scaler:
    def __init__(self, g: Dataflow, wanted: Mapping[Value, int], least: Mapping[Value, int]):
        self.g, self._wanted, self._least = g, wanted, least
        self._made: dict[Value, Scaled] = {}
        self._bounds: dict[Value, Interval] = {}

    def of(self, x: Value) -> Scaled:
        return self._made.get(x) or Scaled(x)

    def at(self, x: Value, exponent: int) -> Value:
        """The old graph's `x`, over two to this power."""
        if not _is_real(x):
            return self.of(x).value
        return self._noted(x, self._moved(self.of(x), exponent))

    def saturated(self, x: Scaled) -> Value:
        """Unscaled, for a function that is flat long before fp16 ends."""
        value, exponent = x
        while exponent > 0:
            step = min(exponent, _WIDEST_STEP)
            limit = WATCH_LIMIT / 2**step
            value = self.g.mul(clamp(self.g, value, -limit, limit), 2.0**step)
            exponent -= step
        return value

    def like(self, op: Op, inputs: Sequence[Value], **params: float) -> tuple[Value, ...]:
        outputs = [replace(x) for x in op.outputs]
        return self.g.multi_op(op.type, inputs, outputs, **{**op.params, **params})

    def take_inputs(self) -> None:
        changed = {}
        for value, port in self.g.ports.inputs().items():
            if (exponent := self._wanted.get(value)) and _host_scales(port):
                changed[value] = replace(port, exponent=exponent)
                self._made[value] = Scaled(value, exponent)
                self.g.marks.exponents[value] = exponent
        self.g.ports.update_inputs(changed)

    def take_weights(self, lifts: Mapping[Value, int]) -> None:
        for x, lift in lifts.items():
            self._made[x] = Scaled(self.g.shared((x, -lift), lifted(x, lift)), -lift)

    def take(self, op: Op) -> None:
        result = op.outputs[0]
        self._bounds[result] = intervals.of_result(op, self._bounds_of)
        is_small = self._bounds[result].peak <= WATCH_LIMIT and result not in self._wanted
        least = 0 if is_small or not _is_real(result) else self._least.get(result, 0)
        if not least and self._made.keys().isdisjoint(op.inputs):
            return
        values, exponent = _rule_for(op)(self, op, least)
        made = Scaled(values[0], exponent if _is_real(result) else 0)
        final = 0 if is_small else self._wanted.get(result, max(made.exponent, least))
        self._made[result] = self._moved(made, final) if _is_real(result) else made
        self._made |= {
            old: Scaled(new) for old, new in zip(op.outputs[1:], values[1:], strict=True)
        }
        self._noted(result, self._made[result])
        self._pass_on_marks(result)

    def output(self, op: Op, port: Port) -> Port:
        (x,) = op.inputs
        if x not in self._made:
            return port
        exponent = self.of(x).exponent if _host_scales(port) else 0
        dtype = None if x.quantization else port.value.dtype
        value = self.g.output(self.at(x, exponent), dtype)
        return replace(port, value=value, exponent=port.exponent + exponent)

    def _bounds_of(self, x: Value) -> Interval:
        return self._bounds.get(x) or intervals.of_constant(x)

    def _moved(self, x: Scaled, wanted: int) -> Scaled:
        g, (value, exponent) = self.g, x
        if value.load and exponent != wanted:  # before its elements are rounded to fp16
            load = derive(times_power_of_two, [value.load], exponent - wanted)
            return Scaled(g.shared((value, wanted), replace(value, load=load)), wanted)
        while step := max(-_WIDEST_STEP, min(exponent - wanted, _WIDEST_STEP)):
            value = g.mul(value, 2.0**step)
            exponent -= step
        if wanted < x.exponent:
            g.marks.unscaled.add(value)
        return Scaled(value, wanted)

    def _noted(self, old: Value, new: Scaled) -> Value:
        if within := self.g.expected.get(old):
            self.g.expected.setdefault(new.value, within.times(2.0**-new.exponent))
        return new.value

    def _pass_on_marks(self, old: Value) -> None:
        marks, (value, exponent) = self.g.marks, self._made[old]
        marks.exponents[value] = exponent
        if tensor := marks.tensors.get(old):
            marks.tensors[value] = tensor
        if limit := marks.inner.get(old):
            marks.inner[value] = limit._replace(
                most=limit.most / 2**exponent if limit.most < WATCH_LIMIT else limit.most,
                factor=min(limit.factor * 2**exponent, _LARGEST_FACTOR),
            )


def _host_scales(port: Port) -> bool:
    return port.kind in (PortKind.VIEW, PortKind.ROWS) and port.value.dtype == np.float32


# A rule gets the least exponent that the result may have, and gives the results and the exponent of
# the first.
_Results = tuple[Sequence[Value], int]
_Rule = Callable[[_Scaler, Op, int], _Results]


def _linear(s: _Scaler, op: Op, least: int) -> _Results:
    exponent = max(least, *(s.of(x).exponent for x in op.inputs))
    # A bound at fp16's own end is there to keep values finite, whatever their scale.
    bounds = {name: float(x) for name, x in op.params.items() if "_value" in name}
    limits = {name: x / 2**exponent for name, x in bounds.items() if abs(x) < _LARGEST}
    return s.like(op, [s.at(x, exponent) for x in op.inputs], **limits), exponent


def _product(s: _Scaler, op: Op, least: int) -> _Results:
    """An operand is scaled first, so that the product never overflows."""
    a, b, *bias = op.inputs
    of_a, of_b = s.of(a).exponent, s.of(b).exponent
    more = max(0, least - of_a - of_b)
    if a is b:
        of_a = of_b = of_a + math.ceil(more / 2)
    elif op.type == "ElementWiseMultiply" and b.is_weight:  # a gain, which may not fit fp16 itself
        of_b += more
    else:
        of_a += more
    operands = [s.at(a, of_a), s.at(b, of_b), *(s.at(x, of_a + of_b) for x in bias)]
    return s.like(op, operands), of_a + of_b


def _quotient(s: _Scaler, op: Op, least: int) -> _Results:
    a, b = op.inputs
    divisor = s.of(b)
    exponent = max(least, s.of(a).exponent - divisor.exponent)
    return s.like(op, [s.at(a, divisor.exponent + exponent), divisor.value]), exponent


def _root(s: _Scaler, op: Op, least: int) -> _Results:
    half = math.ceil(s.of(op.inputs[0]).exponent / 2)
    return s.like(op, [s.at(op.inputs[0], 2 * half)]), half


def _logarithm(s: _Scaler, op: Op, least: int) -> _Results:
    value, exponent = s.of(op.inputs[0])
    return [s.g.add(s.like(op, [value])[0], exponent * math.log(2))], 0


def _norm(s: _Scaler, op: Op, least: int) -> _Results:
    value, exponent = s.of(op.inputs[0])
    epsilon = max(float(op.params["epsilon"]) / 4**exponent, _LEAST_EPSILON)
    return s.like(op, [value, *op.inputs[1:]], epsilon=epsilon), 0


def _ordering(s: _Scaler, op: Op, least: int) -> _Results:
    return _linear(s, op, 0)[0], 0


def _saturating(s: _Scaler, op: Op, least: int) -> _Results:
    return s.like(op, [s.saturated(s.of(op.inputs[0]))]), 0


def _softmax(s: _Scaler, op: Op, least: int) -> _Results:
    g, (value, exponent) = s.g, s.of(op.inputs[0])
    if exponent:
        value = g.sub(value, g.reduce("ReduceMax", value, int(op.params["axis"])))
    return s.like(op, [s.saturated(Scaled(value, exponent))]), 0


def _gelu(s: _Scaler, op: Op, least: int) -> _Results:
    """Far from zero it is a ReLU."""
    g, (x,) = s.g, op.inputs
    exponent, near = max(least, s.of(x).exponent), s.saturated(s.of(x))
    dip = g.sub(s.like(op, [near])[0], relu(g, near))
    return [g.add(relu(g, s.at(x, exponent)), g.mul(dip, 2.0**-exponent))], exponent


def _any_other(s: _Scaler, op: Op, least: int) -> _Results:
    return s.like(op, [s.at(x, 0) for x in op.inputs]), 0


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_LINEAR, _linear),
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(("L2Norm", "LayerNorm", "RmsNorm"), _norm),
    **dict.fromkeys(("Argmax", "ElementWiseEqual", "ElementWiseGreater"), _ordering),
    **dict.fromkeys(("ElementWiseExp", "Sigmoid", "Tanh"), _saturating),
    "ElementWiseDivide": _quotient,
    "ElementWiseLog": _logarithm,
    "ElementWiseSign": _ordering,
    "ElementWiseSquareRoot": _root,
    "Gelu": _gelu,
    "Softmax": _softmax,
}


def _rule_for(op: Op) -> _Rule:
    is_conversion = op.type == "Cast" and not all(map(_is_real, (*op.inputs, *op.outputs)))
    return _any_other if is_conversion else _RULES.get(op.type, _any_other)
