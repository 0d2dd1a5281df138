"""Matrix products."""

from dataclasses import replace

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node, Tensor
from ggml_npu.lower.attention.masking import finite
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.choices import keeps_batches
from ggml_npu.qnn.ops import spread
from ggml_npu.shapes import rules

_ROW_TILE = 64


def weight(g: Dataflow, matrix: Tensor) -> Value:
    """All of a weight's rows as one matrix, packed if the device takes it so."""
    if g.forms.is_packed(matrix):
        value = g.forms.packed(g, matrix)
    else:
        value = g.reshape(g.read(matrix), (-1, matrix.shape[3]))
    g.marks.matrices[value] = matrix
    return value


def matrix_at(tensor: Tensor, outer: int, inner: int) -> Tensor:
    """One matrix of a batch of constant ones."""
    offset = tensor.offset + outer * tensor.strides[0] + inner * tensor.strides[1]
    return replace(tensor, shape=(1, 1, *tensor.shape[2:]), offset=offset, view_of=tensor.root)


def _linear(g: Dataflow, x: Value, matrix: Tensor) -> Value:
    """A matrix that would fill a shard, as a large head does, is cut into runs of rows."""
    rows, count = matrix.shape[2], -(-matrix.size // g.largest_weight)
    step = -(-rows // (count * _ROW_TILE)) * _ROW_TILE
    parts = [
        replace(
            matrix,
            shape=(1, 1, min(step, rows - first), matrix.shape[3]),
            offset=matrix.offset + first * matrix.strides[2],
        )
        for first in range(0, rows, step)
    ]
    return g.concat([g.linear(x, weight(g, part)) for part in parts], -1)


def grouped(g: Dataflow, x: Value, batch: tuple[int, ...]) -> Value:
    """Stacks the matrices of `x` that meet the same matrix of an operand with a smaller batch."""
    outer, inner, _, length = x.shape
    split = g.reshape(x, (batch[0], outer // batch[0], batch[1], -1, length))
    if outer > batch[0] and inner > 1:
        split = g.permute(split, (0, 2, 1, 3, 4))
    return g.reshape(split, (*batch, -1, length))


def ungrouped(g: Dataflow, x: Value, shape: tuple[int, ...]) -> Value:
    """The reverse of `grouped`."""
    if shape[0] > x.shape[0] and shape[1] > 1:
        split = g.reshape(x, (*x.shape[:2], shape[0] // x.shape[0], -1, shape[3]))
        x = g.permute(split, (0, 2, 1, 3, 4))
    return g.reshape(x, shape)


# The parameters are hints on precision, which passes/exponents.py reads, and on structure.
@lowers("MUL_MAT", sources=2, params="____", axes=rules.product)
def mul_mat(g: Dataflow, node: Node) -> Value:
    a, batch = node.src(0), node.src(0).shape[:2]
    if not a.size:
        return g.static(node.shape, g.target.compute_type, lambda: np.zeros(node.shape))
    x = grouped(g, g.read(node.src(1)), batch)
    if a.root.constant and (batch == (1, 1) or g.forms.is_packed(a)):
        stack = g.reshape(x, (-1, *x.shape[2:]))
        parts = [
            _linear(g, g.slice(stack, 0, i, i + 1), matrix_at(a, *at))
            for i, at in enumerate(np.ndindex(batch))
        ]
        product = g.reshape(g.concat(parts, 0), (*batch, -1, node.shape[3]))
    else:
        weights = node.src(1).root
        is_masked = weights.op == "SOFT_MAX" and weights.sources[1]
        product = g.matmul(x, finite(g, g.read(a)) if is_masked else g.read(a), transpose_b=True)
    return ungrouped(g, product, node.shape)


@lowers("OUT_PROD", sources=2)
def outer_product(g: Dataflow, node: Node) -> Value:
    a, b = g.read(node.src(0)), g.permute(g.read(node.src(1)), (0, 1, 3, 2))
    if not keeps_batches(b.shape):
        return ungrouped(g, g.matmul(grouped(g, b, a.shape[:2]), a), node.shape)
    for axis in (0, 1):
        a = spread(g, a, axis, b.shape[axis])
    return g.matmul(b, a)
