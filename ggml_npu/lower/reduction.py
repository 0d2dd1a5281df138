"""Sums and orderings."""

import numpy as np

from ggml_npu.ir import Node
from ggml_npu.lower.idioms import clamp, mean, pad, total
from ggml_npu.lower.table import lowers
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Value

_LONGEST = 1 << 15  # HTP's TopK gives wrong places in rows that 16 bits cannot index
_SHEET = 256  # HTP's time to compile TopK grows with the square of the rows on one axis
_RUN = 64  # how many elements one triangular product adds up


@lowers("SUM", "SUM_ROWS")
def sum_op(g: Dataflow, node: Node) -> Value:
    return total(g, g.reshape(g.read(node.src(0)), (node.size, -1)))


@lowers("MEAN")
def mean_op(g: Dataflow, node: Node) -> Value:
    return mean(g, g.read(node.src(0)))


def _running_sums(g: Dataflow, x: Value) -> Value:
    """HTP's CumulativeSum rounds after every element. A product rounds once."""
    rows, length = x.shape
    if length <= _RUN:
        return g.linear(x, g.constant(np.tri(length)))
    runs = g.reshape(pad(g, x, 1, 0, -length % _RUN), (rows, -1, _RUN))
    within = g.linear(runs, g.constant(np.tri(_RUN)))
    ends = g.reshape(g.slice(within, 2, _RUN - 1, _RUN), (rows, -1))
    before = g.reshape(_running_sums(g, pad(g, ends, 1, 1, -1)), (rows, -1, 1))
    return g.slice(g.reshape(g.add(within, before), (rows, -1)), 1, 0, length)


@lowers("CUMSUM")
def cumulative_sum(g: Dataflow, node: Node) -> Value:
    return _running_sums(g, g.reshape(g.read(node.src(0)), (-1, node.shape[3])))


@lowers("ARGMAX")
def argmax(g: Dataflow, node: Node) -> Value:
    rows = _comparable(g, g.read(node.src(0)))
    return g.op("Argmax", [rows], [node.size], np.int32, axis=1, keep_dims=False)


def _comparable(g: Dataflow, x: Value) -> Value:
    """As a matrix, and finite: HTP misorders infinities."""
    rows, most = g.reshape(x, (-1, x.shape[-1])), float(np.finfo(x.dtype).max)
    return clamp(g, rows, -most, most) if x.dtype == np.float16 else rows


def _top(g: Dataflow, rows: Value, count: int) -> tuple[Value, ...]:
    """Each row's largest elements in descending order, and their places."""
    height, length = rows.shape
    if g.target.is_htp and height > 2 * _SHEET:
        rows = g.reshape(pad(g, rows, 0, 0, -height % _SHEET), (1, -1, _SHEET, length))
    shape = (*rows.shape[:-1], min(count, length))
    results = [Value(shape, rows.dtype), Value(shape, np.dtype(np.int32))]
    found = g.multi_op("TopK", [rows], results, k=shape[-1])
    return tuple(g.slice(g.reshape(each, (-1, shape[-1])), 0, 0, height) for each in found)


def _largest(g: Dataflow, x: Value, count: int) -> Value:
    """A long row is searched in parts, and then the winners of the parts."""
    rows = _comparable(g, x)
    height, length = rows.shape
    if length <= _LONGEST or 2 * count > _LONGEST:
        return _top(g, rows, count)[1]
    starts = range(0, length, _LONGEST)
    parts = [_top(g, g.slice(rows, 1, at, min(at + _LONGEST, length)), count) for at in starts]
    values = g.concat([part[0] for part in parts], 1)
    places = g.concat([g.add(part[1], at) for at, part in zip(starts, parts, strict=True)], 1)
    firsts = g.constant(np.arange(height)[:, None] * values.shape[1], np.int32)
    winners = g.add(g.reshape(_largest(g, values, count), (height, count)), firsts)
    return g.gather(g.reshape(places, (-1, 1)), g.reshape(winners, [-1]))


@lowers("TOP_K")
def top_k(g: Dataflow, node: Node) -> Value:
    return _largest(g, g.read(node.src(0)), node.shape[3])


@lowers("ARGSORT", params="i")
def argsort(g: Dataflow, node: Node, descending: int) -> Value:
    x = g.read(node.src(0))
    return _largest(g, x if descending else g.op("ElementWiseNeg", [x]), node.shape[3])
