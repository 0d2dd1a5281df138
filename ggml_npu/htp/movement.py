"""Gathers, joins and transposes that HTP gets wrong or cannot compile."""

import math

import numpy as np

from ggml_npu.htp.layouts import LONG_COLUMN, LONGEST_ROW, TILE_HEIGHT, folded
from ggml_npu.htp.registry import repairs
from ggml_npu.ir.graph import Op, Value
from ggml_npu.passes.rewrite import Rewriter


@repairs("Gather", releases=("2.47", "2.51"))
def lengthen_short_integer_rows(g: Rewriter, op: Op) -> Value | None:
    """Gather misreads int32 rows of 2, 4 or 8, so they get one more element."""
    return _gather_longer(g, op.inputs[0], op.inputs[1], int(op.params.get("axis", 0)))


def _gather_longer(g: Rewriter, x: Value, indices: Value, axis: int) -> Value | None:
    if x.dtype != np.int32 or math.prod(x.shape[axis:][1:]) not in (2, 4, 8):
        return None
    rows = g.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
    longer = g.concat([rows, g.slice(rows, 2, 0, 1)], 2)
    return g.slice(g.gather(longer, g.reshape(indices, [-1]), 1), 2, 0, rows.shape[2])


@repairs("Gather", releases=("2.47", "2.51"))
def gather_long_rows_in_pieces(g: Rewriter, op: Op) -> Value | None:
    """A result of rows longer than 2,048 is not split, and does not compile if it fills VTCM."""
    (x, indices), axis = op.inputs, int(op.params.get("axis", 0))
    row, is_large = math.prod(x.shape[axis:][1:]), g.target.fills_vtcm(2 * op.outputs[0].nbytes)
    if not (is_large and row > LONGEST_ROW and x.size == x.shape[axis] * row):
        return None
    *_, pieces, length = folded((row,))
    firsts = g.tile(g.mul(g.reshape(indices, (-1, 1)), pieces), (indices.size, pieces))
    places = g.add(firsts, g.constant(np.arange(pieces)[None], indices.dtype))
    table, places = g.reshape(x, (-1, length)), g.reshape(places, [-1])
    return _gather_longer(g, table, places, 0) or g.gather(table, places)


@repairs("StridedSlice", releases=("2.47", "2.51"), quantized=True)
def slice_long_rows_as_runs(g: Rewriter, op: Op) -> Value | None:
    """To cut columns from an input, eight whole rows are fetched, which may not fit VTCM."""
    (x,), (*others, (start, stop, step)) = op.inputs, op.params["ranges"].tolist()
    length, first, rows = x.shape[-1], 0, math.prod(x.shape[:-1])
    if op.outputs[0].shape[:-1] != x.shape[:-1] or step != 1 or len(others) != 3:
        return None
    if not g.target.fills_vtcm(8 * length * x.dtype.itemsize + 4096):
        return None
    if (source := g.producers.get(x)) and source.type == "StridedSlice":  # of one head
        (x,), first = source.inputs, source.params["ranges"].tolist()[1][0] * rows
        if source.outputs[0].shape != (1, 1, *x.shape[2:]) or x.shape[0] != 1:
            return None
    if x in g.producers or x.is_static:
        return None
    run = math.gcd(length, start, stop, LONGEST_ROW)
    runs = g.slice(g.reshape(x, (1, -1, length // run, run)), 1, first, first + rows)
    return g.slice(runs, 2, start // run, stop // run)


@repairs("Transpose", releases=("2.47", "2.51"))
def transpose_small_blocks_by_gather(g: Rewriter, op: Op) -> Value | None:
    """A transpose within each of very many small blocks takes too long to compile."""
    (x,), order = op.inputs, op.params["perm"].tolist()
    kept = next((axis for axis, source in enumerate(order) if axis != source), len(order))
    block = math.prod(x.shape[kept:])
    if x.size // block < LONG_COLUMN or block > 64:
        return None
    places = np.arange(block).reshape((1,) * kept + x.shape[kept:]).transpose(order)
    return g.gather(g.reshape(x, (-1, block)), g.constant(places.ravel(), np.int32), 1)


@repairs("Concat", releases=("2.47", "2.51"))
def compute_constant_borders(g: Rewriter, op: Op) -> Value | None:
    """A constant border may stay unwritten: around integers, or around a slice of an input."""

    def source(x: Value) -> Op | None:
        op = g.producers.get(x)
        return source(op.inputs[0]) if op and op.type == "Reshape" else op

    def slices_input(x: Value) -> bool:
        op = source(x)
        if not op or op.type != "StridedSlice":
            return False
        return not source(op.inputs[0]) or slices_input(op.inputs[0])

    parts, axis, dtype = op.inputs, int(op.params["axis"]), op.inputs[0].dtype
    is_lost = dtype == np.int32 or (dtype.kind == "f" and any(map(slices_input, parts)))
    if not is_lost or len({x.is_static for x in parts}) < 2:
        return None
    edge = g.slice(next(x for x in parts if not x.is_static), axis, 0, 1)
    if dtype != np.int32:  # an infinity would not give 0
        edge = g.maximum(g.minimum(edge, 1), -1)
    zeros = g.mul(edge, 0)
    return g.concat([g.add(g.tile(zeros, x.shape), x) if x.is_static else x for x in parts], axis)


@repairs("Concat", "Tile", releases=("2.47",))
def stack_rows_in_blocks(g: Rewriter, op: Op) -> Value | None:
    """Above an eighth of VTCM, rows that were stacked reach a sum or a product in another order."""
    *batch, rows, columns = (1, *op.outputs[0].shape)
    heights = [(1, *x.shape)[-2] for x in op.inputs]
    block, nbytes = math.gcd(*heights), 2 * rows * (columns + -columns % 64)
    if math.prod(batch) > 1 or rows == heights[0] or block % TILE_HEIGHT:
        return None
    if not g.target.fills_vtcm(8 * nbytes - 1):
        return None
    parts = [g.reshape(x, (1, -1, block, x.shape[-1])) for x in op.inputs]
    if op.type == "Tile":
        return g.tile(parts[0], (1, rows // block, block, columns))
    return g.concat(parts, 1)


@repairs("FullyConnected", releases=("2.47", "2.51"))
def multiply_lone_channels_by_element(g: Rewriter, op: Op) -> Value | None:
    """HTP makes a product over one channel go by element, and then cannot compile its reshape."""
    x, weight, *bias = op.inputs
    if bias or weight.shape[1] > 1:
        return None
    column = g.tile(g.reshape(x, (-1, 1)), (x.size, weight.size))
    return g.mul(column, g.reshape(weight, (1, -1)))
