"""Triangular and diagonal matrices."""

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Array, Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import total, where

_KEEPS = (np.less_equal, np.less, np.greater_equal, np.greater)  # by row and column


def _only(g: Dataflow, x: Value, kept: Array) -> Value:
    """Zeros elsewhere, even in place of an infinity."""
    return where(g, g.constant(kept[None, None], np.bool_), x, 0.0)


@lowers("TRI", params="i")
def triangle(g: Dataflow, node: Node, kind: int) -> Value:
    return _only(g, g.read(node.src(0)), _KEEPS[kind](*np.indices(node.shape[2:])))


@lowers("DIAG")
def diagonal(g: Dataflow, node: Node) -> Value:
    return _only(g, g.tile(g.read(node.src(0)), node.shape), np.eye(node.shape[3], dtype=bool))


@lowers("DIAG_MASK_INF", params="i")
def causal_mask(g: Dataflow, node: Node, past: int) -> Value:
    seen = np.tri(node.shape[2], node.shape[3], past, dtype=bool)[None, None]
    return where(g, g.constant(seen, np.bool_), g.read(node.src(0)), -np.inf)


def inverted(g: Dataflow, a: Value, reciprocals: Value | None = None) -> Value:
    """The inverse of a lower triangle whose diagonal has these reciprocals, or else is all ones.

    It inverts the blocks on the diagonal, doubling their size until one is the whole matrix.
    """
    n = a.shape[3]
    row, column = np.indices((n, n))
    inverse = g.constant(np.eye(n)[None, None])
    inverse = g.mul(inverse, reciprocals) if reciprocals else inverse
    for level in range((n - 1).bit_length()):
        corners = _only(g, a, (row > column) & ((row ^ column) >> level == 1))
        if not inverse.is_static:  # which only the identity is
            corners = g.matmul(inverse, g.matmul(corners, inverse))
        inverse = g.sub(inverse, corners)
    return inverse


@lowers("SOLVE_TRI", sources=2)
def solve_triangular(g: Dataflow, node: Node) -> Value:
    if g.target.compute_type == np.float16:
        raise Unsupported.hardware("solving in fp16, where errors compound with every row")
    a = g.read(node.src(0))
    reciprocals = g.div(1.0, total(g, _only(g, a, np.eye(a.shape[3], dtype=bool))))
    return g.matmul(inverted(g, a, reciprocals), g.read(node.src(1)))
