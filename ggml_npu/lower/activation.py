"""Activations, alone and as gated linear units."""

import math
from collections.abc import Callable

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import clamp, exp, relu
from ggml_npu.shapes import rules


def silu(g: Dataflow, x: Value, slope: float = 1.0) -> Value:
    return g.mul(x, g.sigmoid(x if slope == 1 else g.mul(clamp(g, x, -100, 100), slope)))


def gelu(g: Dataflow, x: Value) -> Value:
    """ggml's tanh form. The gate is 0 or 1 long before the cube would overflow fp16."""
    near, factor = clamp(g, x, -10, 10), 2 * math.sqrt(2 / math.pi)
    inner = g.mul(near, g.add(g.mul(g.mul(near, near), 0.044715 * factor), factor))
    return g.mul(x, g.sigmoid(inner))


def hard_sigmoid(g: Dataflow, x: Value) -> Value:
    return clamp(g, g.add(g.mul(x, 1 / 6), 0.5), 0, 1)


def softplus(g: Dataflow, x: Value) -> Value:
    """log(1 + e) is a series in z = e / (2 + e), since fp16 loses a small e when it adds 1."""
    e = exp(g, g.op("ElementWiseNeg", [g.op("ElementWiseAbs", [x])]))
    z = g.div(e, g.add(e, 2.0))
    square = g.mul(z, z)
    series = g.add(g.mul(square, 2 / 9), 2 / 7)
    for power in (5, 3, 1):
        series = g.add(g.mul(series, square), 2 / power)
    return g.add(relu(g, x), g.mul(series, z))


_ACTIVATIONS: dict[str, Callable[[Dataflow, Value], Value]] = {
    "ELU": lambda g, x: g.add(relu(g, x), g.sub(exp(g, g.minimum(x, 0.0)), 1.0)),
    "GELU": gelu,
    "GELU_ERF": lambda g, x: g.op("Gelu", [x]),
    "GELU_QUICK": lambda g, x: silu(g, x, 1.702),
    "HARDSIGMOID": hard_sigmoid,
    "HARDSWISH": lambda g, x: g.mul(x, hard_sigmoid(g, x)),
    "RELU": relu,
    "SIGMOID": lambda g, x: g.sigmoid(x),
    "SILU": silu,
    "SOFTPLUS": softplus,
    "TANH": lambda g, x: g.op("Tanh", [x]),
}
_GATES = {
    "GEGLU": "GELU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
    "REGLU": "RELU",
    "SWIGLU": "SILU",
}


@lowers(*_ACTIVATIONS, params="_", axes=rules.by_element)
def activation(g: Dataflow, node: Node) -> Value:
    return _ACTIVATIONS[node.op](g, g.read(node.src(0)))


@lowers("LEAKY_RELU", params="f", axes=rules.by_element)
def leaky_relu(g: Dataflow, node: Node, slope: float) -> Value:
    x = g.read(node.src(0))
    return g.add(relu(g, x), g.mul(g.minimum(x, 0.0), slope))


@lowers("XIELU", params="_ffff", axes=rules.by_element)
def xielu(g: Dataflow, node: Node, down: float, up: float, beta: float, epsilon: float) -> Value:
    x = g.read(node.src(0))
    positive, negative = relu(g, x), g.minimum(x, 0.0)
    curve = g.sub(g.sub(exp(g, g.minimum(negative, epsilon)), 1.0), negative)
    curve = g.mul(curve, g.sub(1.0, g.op("ElementWiseSign", [positive])))
    return g.add(g.add(g.mul(g.mul(positive, up), positive), g.mul(curve, down)), g.mul(x, beta))


def glu_halves(g: Dataflow, node: Node, swapped: int) -> tuple[Value, Value]:
    x = g.read(node.src(0))
    if second := node.sources[1]:
        return x, g.read(second)
    n = node.shape[3]
    left, right = g.slice(x, 3, 0, n), g.slice(x, 3, n, 2 * n)
    return (right, left) if swapped else (left, right)


@lowers(*_GATES, sources=2, params="_i", axes=rules.by_row)
def glu(g: Dataflow, node: Node, swapped: int) -> Value:
    gate, up = glu_halves(g, node, swapped)
    return g.mul(_ACTIVATIONS[_GATES[node.op]](g, gate), up)


@lowers("SWIGLU_OAI", sources=2, params="_iff", axes=rules.by_row)
def swiglu_oai(g: Dataflow, node: Node, swapped: int, slope: float, limit: float) -> Value:
    gate, up = glu_halves(g, node, swapped)
    return g.mul(silu(g, g.minimum(gate, limit), slope), g.add(clamp(g, up, -limit, limit), 1.0))


@lowers("SWIGLU_CLAMP", sources=2, params="_i_f", axes=rules.by_row)
def swiglu_clamp(g: Dataflow, node: Node, swapped: int, limit: float) -> Value:
    gate, up = glu_halves(g, node, swapped)
    return g.mul(silu(g, g.minimum(gate, limit)), clamp(g, up, -limit, limit))
