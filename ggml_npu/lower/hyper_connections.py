"""Hyper-connections, which mix several residual streams."""

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import total
from ggml_npu.shapes import rules


@lowers("DSV4_HC_COMB", sources=3, params="fi", axes=rules.stream_mixing)
def mixing_matrix(g: Dataflow, node: Node, epsilon: float, rounds: int) -> Value:
    """Sinkhorn's iteration: columns and rows take turns to be scaled to a sum of 1."""
    mixes, scales, bases = (g.read(node.src(i)) for i in range(3))
    n = node.shape[3]
    mixes, bases = (g.slice(x, 3, 2 * n, (2 + n) * n) for x in (mixes, bases))
    logits = g.add(g.mul(mixes, g.slice(scales, 3, 2, 3)), bases)
    x = g.add(g.softmax(g.reshape(logits, node.shape)), epsilon)
    for axis in [2] + [3, 2] * (rounds - 1):
        x = g.div(x, g.add(total(g, x, axis), epsilon))
    return x


@lowers("DSV4_HC_PRE", sources=2, params="fi", axes=rules.merged_streams)
def merge_streams(g: Dataflow, node: Node, scale: float, gated: int) -> Value:
    x, weights = g.read(node.src(0)), g.read(node.src(1))
    weights = g.sigmoid(weights) if gated else g.reshape(weights, (*x.shape[:3], 1))
    return g.mul(total(g, g.mul(x, weights), 2), scale)


@lowers("DSV4_HC_POST", sources=4, axes=rules.updated_streams)
def update_streams(g: Dataflow, node: Node) -> Value:
    x, streams, weights = (g.read(node.src(i)) for i in range(3))
    _, tokens, n, length = streams.shape
    if mixing := node.sources[3]:
        by_source = g.reshape(g.read(mixing), (tokens, n, n, 1))
        mixed = total(g, g.mul(g.reshape(streams, (tokens, n, 1, length)), by_source), 1)
        streams = g.reshape(mixed, streams.shape)
    update = g.mul(g.reshape(x, (1, tokens, 1, length)), g.reshape(weights, (1, tokens, n, 1)))
    return g.add(update, streams)
