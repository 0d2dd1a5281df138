"""Usual attention. The cache is read where it lies, and only the new rows leave the graph.

On HTP old and new cells are scored apart, so the cache is never copied to put the new ones in. C
prepares a finite mask to match: a window of old cells, then the chunk's own tokens.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.frontend.forms import Cells, QuantisedAttention
from ggml_npu.frontend.rounding import can_round, rounded
from ggml_npu.ir.graph import Shape, Value
from ggml_npu.ir.snapshot import Node, Tensor, Type
from ggml_npu.lower.attention.blocks import BLOCK, attend_blocks
from ggml_npu.lower.attention.centring import FINE, Centre, needs_centring
from ggml_npu.lower.attention.heads import head_of
from ggml_npu.lower.attention.kv_windows import AS_IN_GGML, new_rows, window_order
from ggml_npu.lower.attention.masking import MASKED, bounded, widened, with_mask
from ggml_npu.qnn.choices import attends_in_blocks
from ggml_npu.qnn.target import Target
from ggml_npu.shapes.attention import Attention
from ggml_npu.shapes.caches import Cache
from ggml_npu.wire.signature import Order

_MOST_ROWS = 128  # query heads that share keys go through one chain, up to this many rows
# For keys and for values.
BY_HEAD: tuple[Order, Order] = (0, 1, 3, 2), (0, 1, 2, 3)
_AS_WEIGHTS: tuple[Order, Order] = (0, 1, 2, 3), (0, 1, 3, 2)


def cache_orders(target: Target, caches: Sequence[Cache], fuses: bool) -> list[Order]:
    """How each is to lie in memory: if this file attends them, keys and values take turns."""
    if not all(can_round(cache.view.type) for cache in caches):
        raise Unsupported.not_written("rounding rows to this type of cache")
    orders = _AS_WEIGHTS if target.attends_in_layers else BY_HEAD
    return [  # blocks cannot be taken apart
        (orders[i % 2] if cache.view.type in (Type.F16, Type.F32) else AS_IN_GGML)
        if fuses
        else window_order(cache)
        for i, cache in enumerate(caches)
    ]


def lower_attention(g: Dataflow, attention: Attention, spans_of_a_lane: int) -> None:
    lanes, _, tokens, window = attention.masks[0].shape
    scale = attention.scale / attention.cap if attention.cap else attention.scale
    coding = g.forms.attention(attention, scale)
    codes = coding.mask if coding else None
    width = window + attention.keys.write.src(0).size // (lanes * attention.keys.row)
    masks = widened(g, g.ports.step_mask(attention.masks[0], width, MASKED, codes))
    queries = g.permute(g.read(attention.queries), (0, 2, 1, 3))
    queries = _scaled(g, g.reshape(queries, (1, -1, *queries.shape[2:])), scale)
    results = []
    for lane in range(lanes):
        rows = lane * tokens, (lane + 1) * tokens
        own, mask = g.slice(queries, 1, *rows), g.slice(masks, 2, *rows)
        keys, values = (_lane_of(each, lane, lanes, spans_of_a_lane) for each in attention.caches)
        each = replace(attention, keys=keys, values=values)
        if g.target.attends_in_layers:
            results.append(_as_layers(g, each, own, mask))
        else:
            results.append(_by_head(g, each, own, mask, coding))
    g.write(attention.result, g.concat(results, 1))


def _moved(tensor: Tensor, spans: int) -> Tensor:
    return replace(tensor, index=tensor.index + spans) if spans else tensor


def _lane_of(cache: Cache, lane: int, lanes: int, spans: int) -> Cache:
    """One stream's, which has spans and rows of its own."""
    if lanes == 1:
        return cache
    rows, count = cache.write.src(0), cache.write.src(0).shape[2] // lanes
    offset = rows.offset + lane * count * rows.strides[2]
    rows = replace(rows, shape=(1, 1, count, rows.shape[3]), offset=offset, view_of=rows.root)
    write = replace(cache.write, sources=(rows, _moved(cache.indices, lane * spans)))
    return replace(cache, write=write, views=[_moved(cache.view, lane * spans)])


def _scaled(g: Dataflow, x: Value, factor: float) -> Value:
    """After RoPE, the factor goes into its tables, which all heads and layers share."""
    total = g.producer(x)
    terms = [g.producer(each) for each in total.inputs] if total else []
    products = [term.inputs for term in terms if term and term.type == "ElementWiseMultiply"]
    if not total or total.type != "ElementWiseAdd" or len(products) != 2:
        return g.mul(x, factor)
    result = g.add(*(g.mul(a, g.mul(table, factor)) for a, table in products))
    g.mark(result, g.marks.tensors.get(x))
    return g.expect(result, g.expected[x].times(factor) if x in g.expected else None)


def _read_back(g: Dataflow, cache: Cache) -> Value:
    """The new rows as the cache will hold them."""
    return rounded(g, new_rows(g, cache), cache.view.type)


def _window(g: Dataflow, attention: Attention, which: int, wanted: Order) -> Value:
    """Of the keys (0) or the values (1)."""
    cache, stored = attention.caches[which], cache_orders(g.target, attention.caches, True)[which]
    shape = (1, cache.heads, attention.masks[0].shape[3], cache.channels)
    value = g.ports.cache_window(cache.view, shape, stored)
    return g.permute(value, [stored.index(axis) for axis in wanted])


def _with_new_rows(g: Dataflow, attention: Attention, which: int, head: int) -> Value:
    """A head's old and new cells as one matrix. Each op on the way copies it, so they are few."""
    cache, order = attention.caches[which], _AS_WEIGHTS[which]
    rows = g.permute(g.slice(_read_back(g, cache), 2, head, head + 1), (0, 2, 1, 3))
    new = g.permute(rows, order)
    lengths = {2: attention.masks[0].shape[3], 3: cache.channels}
    shape = tuple(lengths[axis] for axis in order[2:])
    if cache_orders(g.target, attention.caches, True)[which] == order:
        old = g.ports.cache_head(cache.view, shape, head)
    else:
        old = g.reshape(g.slice(_window(g, attention, which, order), 1, head, head + 1), shape)
    return g.concat([old, g.reshape(new, new.shape[2:])], order.index(2) - 2)


def _sinks(g: Dataflow, attention: Attention, shape: Shape, axis: int = 1) -> Value | None:
    """One more score for each head and token. The heads lie along `axis`."""
    if not attention.sinks:
        return None
    by_head = [-1 if each == axis else 1 for each in range(4)]
    return g.tile(g.reshape(g.read(attention.sinks), by_head), shape)


def _scores(g: Dataflow, attention: Attention, products: Value) -> Value:
    if attention.cap:
        return g.mul(g.op("Tanh", [products]), attention.cap)
    # The host keeps keys within the range of fp16, so in fp32 the mask outweighs any product.
    return bounded(g, products) if products.dtype == np.float16 else products


def _softmax_of(attention: Attention) -> Node:
    return attention.inner[1] if attention.inner else attention.result


def _own_scores(g: Dataflow, attention: Attention, products: Value) -> Value:
    """Of a chunk's own keys. What all scores share shows in these, which are few to watch."""
    scores = _scores(g, attention, products)
    if attention.cap or needs_centring(g, _softmax_of(attention)):
        return scores
    return g.watch_inside(scores, _softmax_of(attention), FINE)


def _centred(
    g: Dataflow,
    attention: Attention,
    queries: Value,
    keys: Sequence[Value],
    mask: Value,
    sink: Value | None,
) -> tuple[Value, list[Value], Value | None]:
    """One chain's queries, its old and new keys, and its sink."""

    def masked_scores(factor: float) -> Value:
        small, tokens = g.mul(queries, factor), mask.shape[2]
        products = g.matmul(small, keys[0]), g.matmul(small, keys[1], transpose_b=True)
        repeats = queries.shape[2] // tokens if tokens > 1 else 1
        return with_mask(g, [bounded(g, each) for each in products], mask, repeats)

    centre = Centre.find(g, _softmax_of(attention), masked_scores)
    longer = [centre.keys(keys[0], channels=2), centre.keys(keys[1])]
    return centre.queries(queries), longer, sink and centre.sinks(sink)


def _weights(g: Dataflow, scores: Value, sinks: Value | None) -> Value:
    """The softmax of the old and the new cells' scores, and after them of the sink."""
    return g.softmax(g.concat([scores, sinks], 3) if sinks else scores)


def _cells(g: Dataflow, attention: Attention, which: int) -> Cells:
    """Of the keys (0) or the values (1). It also stores the new rows."""
    cache, cells = attention.caches[which], attention.keys.indices
    rows, heads = new_rows(g, cache), range(cache.heads)
    if attention.stores and which:
        g.ports.cache_rows(cache.view, cells, rows, AS_IN_GGML)
    elif attention.stores:
        by_head = g.concat([head_of(g, rows, head) for head in heads], 1)
        g.ports.cache_rows(cache.view, cells, by_head, (0, 1, 2, 3))
    window, stored = _window(g, attention, which, BY_HEAD[which]), _read_back(g, cache)
    old = [g.slice(window, 1, head, head + 1) for head in heads]
    return old, [head_of(g, stored, head) for head in heads]


def _as_reals(g: Dataflow, x: Value) -> Value:
    return g.op("Dequantize", [x], None, g.target.compute_type) if x.quantization else x


def _by_head(
    g: Dataflow,
    attention: Attention,
    queries: Value,
    mask: Value,
    coding: QuantisedAttention | None,
) -> Value:
    """Separate chains of products, whose tiles stay in the NPU's own memory."""
    _, tokens, heads, _ = queries.shape
    group, width = heads // attention.keys.heads, attention.values.channels
    (old_keys, new_keys), (old_values, new_values) = (
        coding.cells(g, attention, which) if coding else _cells(g, attention, which)
        for which in (0, 1)
    )
    together = max(
        n for n in range(1, group + 1) if group % n == 0 and n * tokens <= max(tokens, _MOST_ROWS)
    )
    chains: Sequence[Value] = [
        g.concat([head_of(g, queries, first + i) for i in range(together)], 2)
        for first in range(0, heads, together)
    ]
    if tokens > 1 and not attention.sinks:
        chains, new_keys, new_values = g.set_apart(chains, new_keys, new_values)
    sinks = _sinks(g, attention, (1, heads, tokens, 1))
    sinks = sinks and g.reshape(sinks, (1, heads // together, -1, 1))

    results = []
    for chain, q in enumerate(chains):
        head = chain * together // group
        keys = [_as_reals(g, each[head]) for each in (old_keys, new_keys)]
        values = [_as_reals(g, each[head]) for each in (old_values, new_values)]
        sink = sinks and g.slice(sinks, 1, chain, chain + 1)
        if not (coding or attention.cap) and needs_centring(g, _softmax_of(attention)):
            q, keys, sink = _centred(g, attention, q, keys, mask, sink)
        if not coding and attends_in_blocks(g.target, values[0].shape[2]):
            result = _in_blocks(g, attention, q, keys, values, mask, sink)
        else:
            old, new = g.matmul(q, keys[0]), g.matmul(q, keys[1], transpose_b=True)
            parts = [_scores(g, attention, old), _own_scores(g, attention, new)]
            scores = with_mask(g, parts, mask, together if tokens > 1 else 1)
            weights = _weights(g, scores, sink)
            of_old = g.slice(weights, 3, 0, old.shape[3])
            of_new = g.slice(weights, 3, old.shape[3], scores.shape[3])
            terms = [g.matmul(*each) for each in zip((of_old, of_new), values, strict=True)]
            result = g.expect(g.add(*terms), g.range_of(attention.result))
        if coding:
            coding.expect(g, head, (old, new), scores, terms)
        results += [g.slice(result, 2, i * tokens, (i + 1) * tokens) for i in range(together)]
    return g.reshape(g.concat(results, 3), (1, tokens, heads, width))


def _in_blocks(
    g: Dataflow,
    attention: Attention,
    queries: Value,
    keys: Sequence[Value],
    values: Sequence[Value],
    mask: Value,
    sink: Value | None,
) -> Value:
    """One chain over a long window. The new rows and the sink are the last block."""
    window, tokens = values[0].shape[2], mask.shape[2]
    repeats = queries.shape[2] // tokens if tokens > 1 else 1
    spans = [(first, min(first + BLOCK, window)) for first in range(0, window, BLOCK)]
    parts = [_scores(g, attention, g.matmul(queries, g.slice(keys[0], 3, *span))) for span in spans]
    parts.append(_own_scores(g, attention, g.matmul(queries, keys[1], transpose_b=True)))
    scores = [
        with_mask(g, [each], g.slice(mask, 3, *span), repeats)
        for each, span in zip(parts, [*spans, (window, mask.shape[3])], strict=True)
    ]
    if sink:
        scores[-1] = g.concat([scores[-1], sink], 3)
    return attend_blocks(g, scores, [*(g.slice(values[0], 2, *span) for span in spans), values[1]])


def _as_layers(g: Dataflow, attention: Attention, queries: Value, mask: Value) -> Value:
    """The fewest products: a head's cells, old and new, are the weights of two linear layers."""
    _, tokens, heads, _ = queries.shape
    group = heads // attention.keys.heads

    def product(x: Value, weight: Value) -> Value:
        # A product of one row starts at once, and one of several after some milliseconds.
        rows = [g.slice(x, 2, i, i + 1) for i in range(group)] if tokens == 1 else [x]
        return g.concat([g.linear(each, weight) for each in rows], 2)

    for cache in attention.caches if attention.stores else ():
        g.ports.cache_rows(cache.view, attention.keys.indices, new_rows(g, cache), AS_IN_GGML)
    mask = g.reshape(mask, (1, tokens, 1, -1))
    sinks = _sinks(g, attention, (1, tokens, heads, 1), axis=2)

    results = []
    for head, first in enumerate(range(0, heads, group)):
        keys, values = (_with_new_rows(g, attention, which, head) for which in (0, 1))
        products = product(g.slice(queries, 2, first, first + group), keys)
        scores = g.add(_scores(g, attention, products), mask)
        sink = sinks and g.slice(sinks, 2, first, first + group)
        weights = g.slice(_weights(g, scores, sink), 3, 0, scores.shape[3])
        results.append(product(weights, values))
    return g.concat(results, 2)
