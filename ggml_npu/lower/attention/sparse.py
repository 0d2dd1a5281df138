"""Sparse attention's choice of cells."""

import math

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import above, clamp, full, is_unmasked, pad, relu, total, where
from ggml_npu.shapes import rules


@lowers("LIGHTNING_INDEXER", sources=4, axes=rules.indexer)
def lightning_indexer(g: Dataflow, node: Node) -> Value:
    q, k, weights, mask = (g.read(node.src(i)) for i in range(4))
    streams, tokens, heads, length = q.shape
    q, k = g.reshape(q, (streams, -1, length)), g.reshape(k, (streams, -1, length))
    scores = g.reshape(relu(g, g.matmul(q, k, transpose_b=True)), (streams, tokens, heads, -1))
    scores = total(g, g.mul(scores, g.reshape(weights, (streams, tokens, heads, 1))), 2)
    mask = g.tile(g.slice(mask, 2, 0, tokens), node.shape)
    return where(g, is_unmasked(g, mask), g.add(g.reshape(scores, node.shape), mask), -math.inf)


def _slots(g: Dataflow, indices: Value, limit: int) -> Value:
    """Rows of indices with 1 added. Those out of range land on 0 or on `limit` + 1."""
    return g.add(clamp(g, g.reshape(indices, (-1, indices.shape[3])), -1, limit), 1)


def _flat(g: Dataflow, slots: Value, limit: int) -> Value:
    starts = np.arange(slots.shape[0])[:, None] * (limit + 2)
    return g.reshape(g.add(slots, g.constant(starts, np.int32)), [-1])


@lowers("TOP_K_MASK", sources=5, axes=rules.chosen_cells)
def top_k_mask(g: Dataflow, node: Node) -> Value:
    score, blocks, extra = (source and g.read(source) for source in node.sources[2:5])
    cells = node.shape[3]
    rows, dtype = node.size // cells, g.target.compute_type
    limit = blocks.shape[2] if blocks else score.shape[3] if score else cells
    slots = _slots(g, g.read(node.src(1)), limit)
    if score:
        live = g.cast(is_unmasked(g, g.reshape(score, (rows, -1))), dtype)
        live = g.gather(g.reshape(pad(g, live, 1, 1, 1), (-1, 1)), _flat(g, slots, limit))
        slots = g.mul(slots, g.cast(g.reshape(live, slots.shape), np.int32))
    if blocks:
        members = pad(g, _slots(g, blocks, cells), 0, 1, 1)
        slots = g.reshape(g.gather(members, g.reshape(slots, [-1])), (rows, -1))
    elif limit > cells:
        slots = g.minimum(slots, cells + 1)
    if extra:
        slots = g.concat([slots, _slots(g, extra, cells)], 1)
    blank, marks = full(g, (rows * (cells + 2), 1), 0, dtype), full(g, (slots.size, 1), 1, dtype)
    kept = g.reshape(g.scatter(blank, _flat(g, slots, cells), marks), (*node.shape[:3], -1))
    mask = g.tile(g.read(node.src(0)), node.shape)
    return where(g, above(g, g.slice(kept, 3, 1, cells + 1), 0.0), mask, -math.inf)
