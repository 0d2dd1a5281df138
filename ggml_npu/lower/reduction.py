"""Sums and orderings."""

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import mean, total
from ggml_npu.shapes import rules


@lowers("SUM")
@lowers("SUM_ROWS", axes=rules.by_row)
def sum_op(g: Dataflow, node: Node) -> Value:
    return total(g, g.reshape(g.read(node.src(0)), (node.size, -1)))


@lowers("MEAN", axes=rules.by_row)
def mean_op(g: Dataflow, node: Node) -> Value:
    return mean(g, g.read(node.src(0)))


@lowers("CUMSUM", axes=rules.by_row)
def cumulative_sum(g: Dataflow, node: Node) -> Value:
    rows = g.reshape(g.read(node.src(0)), (-1, node.shape[3]))
    return g.op("CumulativeSum", [rows], axis=1, exclusive=False, reverse=False)


@lowers("ARGMAX", axes=rules.one_for_each_row)
def argmax(g: Dataflow, node: Node) -> Value:
    rows = g.reshape(g.read(node.src(0)), (node.size, -1))
    return g.op("Argmax", [rows], [node.size], np.int32, axis=1, keep_dims=False)


def _largest(g: Dataflow, x: Value, count: int) -> Value:
    """The places of each row's largest elements, in descending order."""
    rows = g.reshape(x, (-1, x.shape[-1]))
    results = [Value((rows.shape[0], count), dtype) for dtype in (x.dtype, np.dtype(np.int32))]
    return g.multi_op("TopK", [rows], results, k=count)[1]


@lowers("TOP_K", axes=rules.largest)
def top_k(g: Dataflow, node: Node) -> Value:
    return _largest(g, g.read(node.src(0)), node.shape[3])


@lowers("ARGSORT", params="i", axes=rules.by_row)
def argsort(g: Dataflow, node: Node, descending: int) -> Value:
    x = g.read(node.src(0))
    return _largest(g, x if descending else g.op("ElementWiseNeg", [x]), node.shape[3])
