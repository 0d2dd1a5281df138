"""Attends a long window block by block, each with a softmax of its own."""

import functools
from collections.abc import Sequence

from ggml_npu.ir.graph import Value
from ggml_npu.lower.attention.masking import masked
from ggml_npu.qnn.builder import Builder

BLOCK = 4096  # cells
_NOTHING = -100.0  # a block whose highest score is this far below another's has no share


def attend_blocks(g: Builder, scores: Sequence[Value], values: Sequence[Value]) -> Value:
    """The same as one softmax of the masked scores side by side, times the values in a column.

    Scores beyond a block's values, such as a sink, take their share and add nothing.
    """
    peaks, tops, results = [], [], []
    for each, rows in zip(scores, values, strict=True):
        finite = g.maximum(each, masked(g))
        weights = g.softmax(finite)
        peaks.append(g.reduce("ReduceMax", finite))
        tops.append(g.reduce("ReduceMax", weights))
        results.append(g.matmul(g.slice(weights, 3, 0, rows.shape[2]), rows))
    # A block's highest weight is the exponential of its highest score over the sum of them all.
    peak = g.concat(peaks, 3)
    highest = g.reduce("ReduceMax", peak)
    behind = g.sub(g.maximum(peak, g.add(highest, _NOTHING)), highest)  # so it cannot overflow
    shares = g.softmax(g.sub(behind, g.op("ElementWiseLog", [g.concat(tops, 3)])))
    terms = (g.mul(each, g.slice(shares, 3, i, i + 1)) for i, each in enumerate(results))
    return functools.reduce(g.add, terms)
