"""Attention of a step. The cache is read where it lies, and only the new rows leave the graph.

Old and new cells are scored apart, so the cache is never copied to put the new ones in. C prepares
a finite mask to match: a window of old cells, then the chunk's own tokens.
"""

import numpy as np

from ggml_npu.ir import Type
from ggml_npu.lower.attention import MASKED
from ggml_npu.passes.attention import Attention, Cache
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.passes.heads import head_of
from ggml_npu.qnn.graph import Shape, Value
from ggml_npu.qnn.target import Target
from ggml_npu.wire_step import Order

_MOST_ROWS = 128  # query heads that share keys go through one chain, up to this many rows
_AS_IN_GGML: Order = (0, 2, 1, 3)
# For keys and for values.
_BY_HEAD: tuple[Order, Order] = (0, 1, 3, 2), (0, 1, 2, 3)
_AS_FILTERS: tuple[Order, Order] = (0, 3, 1, 2), _AS_IN_GGML


def cache_orders(target: Target, attention: Attention) -> tuple[Order, Order]:
    """How the keys and the values are to lie in memory. Blocks cannot be taken apart."""
    keys, values = _AS_FILTERS if target.attends_by_convolution else _BY_HEAD
    return (
        keys if attention.keys.view.type in (Type.F16, Type.F32) else _AS_IN_GGML,
        values if attention.values.view.type in (Type.F16, Type.F32) else _AS_IN_GGML,
    )


def lower_attention(g: Dataflow, attention: Attention) -> None:
    _, _, tokens, window = attention.masks[0].shape
    mask = g.ports.step_mask(attention.masks[0], window + tokens, MASKED)
    scale = attention.scale / attention.cap if attention.cap else attention.scale
    queries = _scaled(g, g.permute(g.read(attention.queries), (0, 2, 1, 3)), scale)
    attend = _by_convolution if g.target.attends_by_convolution else _by_head
    g.write(attention.result, attend(g, attention, queries, mask))


def _scaled(g: Dataflow, x: Value, factor: float) -> Value:
    """After RoPE, the factor goes into its tables, which all heads and layers share."""
    total = g.producer(x)
    terms = [g.producer(each) for each in total.inputs] if total else []
    products = [term.inputs for term in terms if term and term.type == "ElementWiseMultiply"]
    if not total or total.type != "ElementWiseAdd" or len(products) != 2:
        return g.mul(x, factor)
    return g.add(*(g.mul(a, g.mul(table, factor)) for a, table in products))


def _new_rows(g: Dataflow, cache: Cache) -> Value:
    """[1, tokens, heads, channels], rounded as the cache will round them."""
    rows = g.reshape(g.read(cache.rows), (1, -1, cache.heads, cache.channels))
    return g.as_stored(cache.view, rows)


def _windows(g: Dataflow, attention: Attention, orders: tuple[Order, Order]) -> list[Value]:
    window, caches = attention.masks[0].shape[3], (attention.keys, attention.values)
    found = []
    for cache, stored, wanted in zip(
        caches, cache_orders(g.target, attention), orders, strict=True
    ):
        value = g.ports.cache_window(cache.view, (1, cache.heads, window, cache.channels), stored)
        found.append(g.permute(value, [stored.index(axis) for axis in wanted]))
    return found


def _sinks(g: Dataflow, attention: Attention, shape: Shape, axis: int = 1) -> Value | None:
    """One more score for each head and token. The heads lie along `axis`."""
    if not attention.sinks:
        return None
    by_head = [-1 if each == axis else 1 for each in range(4)]
    return g.tile(g.reshape(g.read(attention.sinks), by_head), shape)


def _weights(
    g: Dataflow, attention: Attention, scores: list[Value], mask: Value, sinks: Value | None
) -> tuple[Value, Value]:
    """One softmax over the old and the new scores, split again."""
    joined = g.concat(scores, 3)
    if attention.cap:
        joined = g.mul(g.op("Tanh", [joined]), attention.cap)
    joined = g.add(joined, mask)
    old, end = scores[0].shape[3], joined.shape[3]
    weights = g.softmax(g.concat([joined, sinks], 3) if sinks else joined)
    return g.slice(weights, 3, 0, old), g.slice(weights, 3, old, end)


def _by_head(g: Dataflow, attention: Attention, queries: Value, mask: Value) -> Value:
    """Separate chains of products, whose tiles stay in the NPU's own memory."""
    _, tokens, heads, _ = queries.shape
    kv_heads, width = attention.keys.heads, attention.values.channels
    group = heads // kv_heads
    old_keys, old_values = _windows(g, attention, _BY_HEAD)
    keys, values = _new_rows(g, attention.keys), _new_rows(g, attention.values)
    new_keys = [head_of(g, keys, head) for head in range(kv_heads)]
    indices = attention.keys.indices
    g.ports.cache_rows(attention.keys.view, indices, g.concat(new_keys, 1), (0, 1, 2, 3))
    g.ports.cache_rows(attention.values.view, indices, values, _AS_IN_GGML)
    together = max(
        n for n in range(1, group + 1) if group % n == 0 and n * tokens <= max(tokens, _MOST_ROWS)
    )
    if tokens > 1:
        mask = g.concat([mask] * together, 2)
    sinks = _sinks(g, attention, (1, heads, tokens, 1))
    sinks = sinks and g.reshape(sinks, (1, heads // together, -1, 1))

    results = []
    for chain, first in enumerate(range(0, heads, together)):
        head = first // group
        q = g.concat([head_of(g, queries, first + i) for i in range(together)], 2)
        old = g.matmul(q, g.slice(old_keys, 1, head, head + 1))
        scores = [old, g.matmul(q, new_keys[head], transpose_b=True)]
        sink = sinks and g.slice(sinks, 1, chain, chain + 1)
        of_old, of_new = _weights(g, attention, scores, mask, sink)
        from_old = g.matmul(of_old, g.slice(old_values, 1, head, head + 1))
        result = g.add(from_old, g.matmul(of_new, head_of(g, values, head)))
        results += [g.slice(result, 2, i * tokens, (i + 1) * tokens) for i in range(together)]
    return g.reshape(g.concat(results, 3), (1, tokens, heads, width))


def _by_convolution(g: Dataflow, attention: Attention, queries: Value, mask: Value) -> Value:
    """All heads at once, as groups of a convolution whose filters are the cache."""
    _, tokens, heads, _ = queries.shape
    kv_heads = attention.keys.heads
    rows = (tokens, heads // kv_heads, kv_heads, -1)

    def product(x: Value, filters: Value) -> Value:
        x = g.reshape(x, (1, 1, -1, kv_heads * x.shape[3]))
        filters = g.reshape(filters, (1, 1, filters.shape[1], -1))
        shape, bias = (*x.shape[:3], filters.shape[3]), g.constant(np.zeros(filters.shape[3]))
        result = g.op(
            "Conv2d",
            [x, filters, bias],
            shape,
            stride=[1, 1],
            pad_amount=[[0, 0], [0, 0]],
            group=kv_heads,
        )
        return g.reshape(result, rows)

    def by_group(x: Value) -> Value:
        return g.permute(g.reshape(x, (x.shape[1], kv_heads, -1, x.shape[3])), (0, 2, 1, 3))

    old_keys, old_values = _windows(g, attention, _AS_FILTERS)
    keys, values = _new_rows(g, attention.keys), _new_rows(g, attention.values)
    for cache, new in ((attention.keys, keys), (attention.values, values)):
        g.ports.cache_rows(cache.view, attention.keys.indices, new, _AS_IN_GGML)
    sinks = _sinks(g, attention, (1, tokens, heads, 1), axis=2)
    sinks = sinks and by_group(sinks)

    q = by_group(queries)
    scores = [product(q, old_keys), product(q, g.permute(keys, (0, 3, 2, 1)))]
    of_old, of_new = _weights(g, attention, scores, g.reshape(mask, (tokens, 1, 1, -1)), sinks)
    return g.permute(g.add(product(of_old, old_values), product(of_new, values)), (0, 2, 1, 3))
