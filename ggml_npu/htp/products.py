"""Products that HTP cannot compile or run as they are."""

from functools import reduce
from itertools import pairwise

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.htp.registry import repairs
from ggml_npu.ir.graph import Array, Blocks, Graph, Op, Value, derive
from ggml_npu.passes.rewrite import Rewriter


def _row_lengths(g: Rewriter, value: Value) -> set[int]:
    """Of all that it is reshaped to."""
    reshaped = [op.outputs[0] for op in g.readers[value] if op.type == "Reshape"]
    return {value.shape[-1]}.union(*(_row_lengths(g, each) for each in reshaped))


@repairs("FullyConnected", releases=("2.47", "2.51"), stage="values")
def multiply_parts_of_rows_as_matrices(g: Rewriter, op: Op) -> Value | None:
    """The reshapes around a square layer are taken to cancel.

    It then does not compile. Or, between rows of one element, it takes each for a whole row.
    """
    x, weight, *bias = op.inputs
    (rows, length), source = weight.shape, x
    while source in g.producers and g.producers[source].type == "Reshape":
        source = g.producers[source].inputs[0]
    is_undone = source.shape[-1] < length and source.shape[-1] in _row_lengths(g, op.outputs[0])
    if rows != length or not (source.shape[-1] > length or is_undone):
        return None
    return reduce(g.add, [g.matmul(g.reshape(x, (-1, length)), weight, transpose_b=True), *bias])


@repairs("FullyConnected", releases=("2.47", "2.51"), stage="values")
def split_long_packed_products(g: Rewriter, op: Op) -> Value | None:
    """Packed weights are expanded 64 whole rows at a time, which must fit VTCM."""
    x, weight, *bias = op.inputs
    length = weight.shape[1]
    if not weight.blocks or not g.target.fills_vtcm(160 * length):
        return None
    rows, step = g.reshape(x, (-1, length)), g.target.vtcm_mb * 4096
    bounds = [(start, min(start + step, length)) for start in range(0, length, step)]
    products = [g.linear(g.slice(rows, 1, *each), _columns(g, weight, *each)) for each in bounds]
    return reduce(g.add, [*products, *bias])


def columns_of(data: Array, rows: int, start: int, stop: int) -> Array:
    return np.ascontiguousarray(data.reshape(rows, -1)[:, start:stop])


def _columns(g: Rewriter, weight: Value, start: int, stop: int) -> Value:
    assert weight.load and weight.blocks
    rows, size = weight.shape[0], weight.blocks.size
    pairs = derive(
        columns_of, [weight.blocks.load_pairs], rows, start // size * 2, stop // size * 2
    )
    codes = derive(columns_of, [weight.load], rows, start, stop)
    blocks = Blocks(weight.blocks.bits, size, pairs)
    return g.common.shared(
        (weight, start, stop), g.static((rows, stop - start), weight.dtype, codes, blocks)
    )


@repairs("MatMul", releases=("2.51",), stage="values")
def sum_over_tall_operands_in_parts(g: Rewriter, op: Op) -> Value | None:
    """A matrix that is no weight is read past its end, which crashes at the end of VTCM.

    Large ones often end there, as their sizes and VTCM's are powers of two. Thirds rarely do.
    """
    a, b, *bias = op.inputs
    if b.is_static or any(op.params.values()) or min(len(a.shape), len(b.shape)) < 2:
        return None
    length, width = b.shape[-2:]
    size = 2 * length * (width + -width % 64)
    if length <= width or not g.target.fills_vtcm(4 * size):
        return None
    count = 3 * -(-size // (g.target.vtcm_mb << 20))
    cuts = sorted({length * i // count // 64 * 64 for i in range(count)} | {length})
    products = [g.matmul(g.slice(a, -1, *each), g.slice(b, -2, *each)) for each in pairwise(cuts)]
    return reduce(g.add, [*products, *bias])


@repairs("MatMul", releases=("2.51",), stage="values")
def halve_shallow_products(g: Rewriter, op: Op) -> Value | None:
    """A product over 32 channels is left whole if its result nearly fills VTCM, and cannot fit."""
    (a, b, *bias), size = op.inputs, op.outputs[0].nbytes
    if bias or b.is_static or any(op.params.values()) or len(b.shape) < 2 or b.shape[-2] > 32:
        return None
    if not g.target.fills_vtcm(2 * size) or g.target.fills_vtcm(size) or b.shape[-1] < 128:
        return None
    middle = b.shape[-1] // 128 * 64
    halves = [g.matmul(a, g.slice(b, -1, *each)) for each in ((0, middle), (middle, b.shape[-1]))]
    return g.concat(halves, len(halves[0].shape) - 1)


def check_declared_products(graph: Graph) -> None:
    """Refuses columns that are stacked for a MatMul whose result then becomes lone rows."""
    columns: set[Value] = set()  # and what is moved from them
    products: set[Value] = set()
    for op in graph.ops:
        x, result = op.inputs[0], op.outputs[0]
        if op.type == "MatMul" and x in columns and min(x.shape[-2:]) > 1:
            products.add(result)
        elif op.type == "Reshape" and x in products and result.shape[-2:] == (1, x.shape[-1]):
            raise Unsupported.hardware(
                f"multiply columns that a reshape has stacked, into the shape {result.shape}. "
                "Keep the MatMul's own shape, or repeat its other operand"
            )
        elif op.type in ("Reshape", "Transpose", "Cast"):
            if x in columns or x.shape[-1] == 1:
                columns.add(result)
            if x in products:
                products.add(result)
