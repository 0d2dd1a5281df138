"""Normalisations."""

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import mean, total
from ggml_npu.shapes import rules

# Some models have no epsilon, and a token of padding is all zeros. No real row can tell this from
# 0.
_LEAST_EPSILON = 1e-30


@lowers("RMS_NORM", params="f", axes=rules.by_row)
def rms_norm(g: Dataflow, node: Node, epsilon: float) -> Value:
    x, epsilon = g.read(node.src(0)), epsilon or _LEAST_EPSILON
    if not g.target.has_rms_norm:
        mean_square = mean(g, g.mul(x, x))
        return g.mul(x, g.op("ElementWiseRsqrt", [g.add(mean_square, epsilon)]))
    # Squares of real activations overflow fp16; HTP's own op copes.
    gain, bias = g.constant(np.ones(x.shape[3])), g.constant(np.zeros(x.shape[3]))
    return g.op("RmsNorm", [x, gain, bias], epsilon=epsilon, axes=[3])


def _standardised(g: Dataflow, x: Value, epsilon: float) -> Value:
    gain, bias = g.constant(np.ones(x.shape[3])), g.constant(np.zeros(x.shape[3]))
    return g.op("LayerNorm", [x, gain, bias], epsilon=epsilon or _LEAST_EPSILON, axes=[3])


@lowers("NORM", params="f", axes=rules.by_row)
def norm(g: Dataflow, node: Node, epsilon: float) -> Value:
    return _standardised(g, g.read(node.src(0)), epsilon)


@lowers("GROUP_NORM", params="if")
def group_norm(g: Dataflow, node: Node, groups: int, epsilon: float) -> Value:
    x = g.read(node.src(0))
    batch, channels, height, width = x.shape
    size = -(-channels // groups)
    even = channels // size * size  # the channels after these make a smaller last group
    parts = []
    for start, stop in ((0, even), (even, channels)):
        if start < stop:
            part = g.slice(x, 1, start, stop)
            rows = g.reshape(part, (1, batch, -1, min(size, stop - start) * height * width))
            parts.append(g.reshape(_standardised(g, rows, epsilon), part.shape))
    return g.concat(parts, 1)


@lowers("L2_NORM", params="f", axes=rules.by_row)
def l2_norm(g: Dataflow, node: Node, epsilon: float) -> Value:
    x = g.read(node.src(0))
    if g.target.compute_type == np.float16:  # HTP's op compares epsilon with the sum of squares
        return g.op("L2Norm", [x], epsilon=epsilon**2, axis=3)
    length = g.op("ElementWiseSquareRoot", [total(g, g.mul(x, x))])
    return g.div(x, g.maximum(length, epsilon or _LEAST_EPSILON))
