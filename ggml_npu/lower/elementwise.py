"""Arithmetic, element by element."""

import math

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import above, clamp, exp, full, pad, relu, repeat_for, where
from ggml_npu.shapes import rules

_BINARY = {
    "ADD": "ElementWiseAdd",
    "ADD1": "ElementWiseAdd",
    "SUB": "ElementWiseSubtract",
    "MUL": "ElementWiseMultiply",
    "DIV": "ElementWiseDivide",
}
_UNARY = {
    "ABS": "ElementWiseAbs",
    "CEIL": "ElementWiseCeil",
    "COS": "ElementWiseCos",
    "FLOOR": "ElementWiseFloor",
    "LOG": "ElementWiseLog",
    "NEG": "ElementWiseNeg",
    "SGN": "ElementWiseSign",
    "SIN": "ElementWiseSin",
    "SQRT": "ElementWiseSquareRoot",
}


@lowers(*_BINARY, sources=2, axes=rules.by_element)
def binary(g: Dataflow, node: Node) -> Value:
    a, b = g.read(node.src(0)), g.read(node.src(1))
    return g.binary(_BINARY[node.op], a, repeat_for(g, b, a))


# The first parameter of the ops in ggml's UNARY family is the op's own number.
@lowers(*_UNARY, params="_", axes=rules.by_element)
def unary(g: Dataflow, node: Node) -> Value:
    return g.op(_UNARY[node.op], [g.read(node.src(0))])


@lowers("SCALE", params="ff", axes=rules.by_element)
def scale(g: Dataflow, node: Node, factor: float, bias: float) -> Value:
    x, about = g.read(node.src(0)), np.finfo(g.target.compute_type)
    if 0 < abs(factor) < math.inf and not about.smallest_normal <= abs(factor) <= about.max:
        step = 2.0 ** round(math.log2(abs(factor)) / 2)  # the type holds each half of it
        x, factor = g.mul(x, step), factor / step
    return g.add(g.mul(x, factor), bias)


@lowers("SCALE_BY", sources=3, axes=rules.by_scalars)
def scale_by(g: Dataflow, node: Node) -> Value:
    """No op of ggml's: a snapshot has it for a SCALE whose numbers are inputs."""
    scaled, bias = g.mul(g.read(node.src(0)), g.read(node.src(1))), node.sources[2]
    return g.add(scaled, g.read(bias)) if bias else scaled


@lowers("CLAMP", params="ff", axes=rules.by_element)
def clamp_op(g: Dataflow, node: Node, low: float, high: float) -> Value:
    return clamp(g, g.read(node.src(0)), low, high)


@lowers("SQR", axes=rules.by_element)
def square(g: Dataflow, node: Node) -> Value:
    x = g.read(node.src(0))
    return g.mul(x, x)


@lowers("STEP", params="_", axes=rules.by_element)
def step(g: Dataflow, node: Node) -> Value:
    return relu(g, g.op("ElementWiseSign", [g.read(node.src(0))]))


@lowers("EXP", "EXPM1", params="_", axes=rules.by_element)
def exponential(g: Dataflow, node: Node) -> Value:
    """Where the result overflows, QNN gives a large number."""
    x = g.read(node.src(0))
    limit = float(np.nextafter(x.dtype.type(math.log(np.finfo(x.dtype).max)), x.dtype.type(0)))
    return where(g, above(g, x, limit), math.inf, g.add(exp(g, x), -(node.op == "EXPM1")))


def _truncated(g: Dataflow, x: Value) -> Value:
    whole = g.op("ElementWiseFloor", [g.op("ElementWiseAbs", [x])])
    return g.mul(whole, g.op("ElementWiseSign", [x]))


@lowers("TRUNC", params="_", axes=rules.by_element)
def truncate(g: Dataflow, node: Node) -> Value:
    return _truncated(g, g.read(node.src(0)))


@lowers("ROUND", params="_", axes=rules.by_element)
def round_op(g: Dataflow, node: Node) -> Value:
    """ggml rounds halves away from zero, and QNN to even."""
    x = g.read(node.src(0))
    whole = _truncated(g, x)
    return g.add(whole, _truncated(g, g.mul(g.sub(x, whole), 2.0)))


@lowers("FILL", params="f", axes=rules.by_element)
def fill(g: Dataflow, node: Node, value: float) -> Value:
    return full(g, node.shape, value, g.target.compute_type)


@lowers("ARANGE", sources=0, params="f_f")
def arange(g: Dataflow, node: Node, start: float, step: float) -> Value:
    return g.static(node.shape, g.target.compute_type, lambda: start + step * np.arange(node.size))


@lowers("TIMESTEP_EMBEDDING", params="ii")
def timestep_embedding(g: Dataflow, node: Node, length: int, period: int) -> Value:
    if g.target.compute_type == np.float16:
        raise Unsupported.hardware("angles of up to 1,000 radians in fp16")
    half = length // 2
    frequencies = g.constant(float(period) ** (-np.arange(half) / half))
    angles = g.mul(g.reshape(g.read(node.src(0)), (-1, 1)), frequencies)
    waves = g.concat([g.op("ElementWiseCos", [angles]), g.op("ElementWiseSin", [angles])], 1)
    return pad(g, waves, 1, 0, node.shape[3] - 2 * half)
