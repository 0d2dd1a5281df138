"""Copies, and reading and writing rows by index."""

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.ir import Node
from ggml_npu.lower.table import lowers
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Value


@lowers("CPY", "CONT", "DUP", sources=2)
def copy(g: Dataflow, node: Node) -> Value:
    return g.read(node.src(0))


@lowers("GET_ROWS", sources=2)
def get_rows(g: Dataflow, node: Node) -> Value:
    table = g.read(node.src(0))
    *batch, rows, length = table.shape
    indices = g.read_indices(node.src(1), rows)
    if indices.shape[0] != 1 or list(indices.shape[1:3]) != batch:
        raise Unsupported.not_written("GET_ROWS with indices for other batches than its table's")
    if batch != [1, 1]:
        starts = np.arange(np.prod(batch)).reshape(1, *batch, 1) * rows
        indices = g.add(indices, g.constant(starts, np.int32))
    return g.gather(g.reshape(table, (-1, length)), g.reshape(indices, [-1]))


@lowers("SET_ROWS", sources=3)
def set_rows(g: Dataflow, node: Node) -> None:
    if node.src(0).size:
        g.write_rows(node, node.src(1), g.read(node.src(0)))
