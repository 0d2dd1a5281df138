"""Arithmetic, activations and gated linear units."""

from ggml_npu.ir import Node
from ggml_npu.lower.table import lowers
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Value

_BINARY = {
    "ADD": "ElementWiseAdd",
    "SUB": "ElementWiseSubtract",
    "MUL": "ElementWiseMultiply",
    "DIV": "ElementWiseDivide",
}


def repeat_for(g: Dataflow, x: Value, like: Value) -> Value:
    """ggml repeats a smaller operand whole. QNN only stretches axes of length 1."""
    return g.tile(x, [1 if n == 1 else m for n, m in zip(x.shape, like.shape, strict=True)])


@lowers(*_BINARY, sources=2)
def binary(g: Dataflow, node: Node) -> Value:
    a, b = g.read(node.src(0)), g.read(node.src(1))
    return g.binary(_BINARY[node.op], a, repeat_for(g, b, a))


@lowers("SCALE", params="ff")
def scale(g: Dataflow, node: Node, factor: float, bias: float) -> Value:
    return g.add(g.mul(g.read(node.src(0)), factor), bias)


@lowers("SILU", params="_")
def silu(g: Dataflow, node: Node) -> Value:
    x = g.read(node.src(0))
    return g.mul(x, g.sigmoid(x))


def glu_halves(g: Dataflow, node: Node, swapped: int) -> tuple[Value, Value]:
    x = g.read(node.src(0))
    if second := node.sources[1]:
        return x, g.read(second)
    n = node.shape[3]
    left, right = g.slice(x, 3, 0, n), g.slice(x, 3, n, 2 * n)
    return (right, left) if swapped else (left, right)


@lowers("SWIGLU", sources=2, params="_i")
def swiglu(g: Dataflow, node: Node, swapped: int) -> Value:
    gate, up = glu_halves(g, node, swapped)
    return g.mul(g.mul(gate, g.sigmoid(gate)), up)
