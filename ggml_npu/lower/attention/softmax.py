"""Softmax and flash attention."""

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node, Tensor
from ggml_npu.lower.attention.centring import FINE, UNCLAMPED, Centre, needs_centring
from ggml_npu.lower.attention.masking import bounded, finite, masked, with_mask
from ggml_npu.lower.products.matrix import grouped, ungrouped
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import above, repeat_for, where
from ggml_npu.shapes import rules


def _mask(g: Dataflow, mask: Tensor, scores: Value, max_bias: float) -> Value:
    """A finite mask that broadcasts over [batch, heads, tokens, cells], with ALiBi's slopes."""
    _, heads, tokens, _ = scores.shape
    x = g.maximum(repeat_for(g, g.slice(g.unmark(g.read(mask)), 2, 0, tokens), scores), masked(g))
    if max_bias > 0:
        power = 1 << (heads.bit_length() - 1)
        h = np.arange(heads)
        slopes = 2 ** (-max_bias / power * np.where(h < power, h + 1, h - power + 0.5))
        sloped = g.mul(x, g.constant(slopes.reshape(1, -1, 1, 1)))
        x = where(g, above(g, x, masked(g)), sloped, masked(g))
    return x


def _cells(g: Dataflow, cache: Value, choices: Value) -> Value:
    """The cells of a shared cache that each sequence chooses."""
    _, heads, _, length = cache.shape
    rows = g.gather(cache, g.reshape(g.maximum(g.sub(choices, 1), 0), [-1]), 2)
    return g.permute(g.reshape(rows, (heads, choices.shape[0], -1, length)), (1, 0, 2, 3))


def _softmax(g: Dataflow, scores: Value, sinks: Tensor | None, centre: Centre | None) -> Value:
    """A sink is one more score for each head, which takes its share and is then dropped."""
    if not sinks:
        return g.softmax(scores)
    column = g.tile(g.reshape(g.read(sinks), (1, -1, 1, 1)), (*scores.shape[:3], 1))
    column = centre.sinks(column) if centre else column
    return g.slice(g.softmax(g.concat([scores, column], 3)), 3, 0, scores.shape[3])


def _products(g: Dataflow, q: Value, k: Value, centre: Centre | None = None) -> Value:
    """In the groups of queries that share their keys."""
    if centre:
        q, k = centre.queries(q), centre.keys(k)
    return g.matmul(grouped(g, q, k.shape[:2]), k, transpose_b=True)


def _made_of(scores: Tensor) -> tuple[Node, Tensor | None] | None:
    """The product of keys and queries, and any bias that is added to it."""
    product, bias = (scores.src(0), scores.src(1)) if scores.op == "ADD" else (scores, None)
    is_plain = product.op == "MUL_MAT" and not (scores.view_of or product.src(0).root.constant)
    return (product, bias) if is_plain and product.src(0).size else None


@lowers("SOFT_MAX", sources=3, params="ff", axes=rules.softmax)
def soft_max(g: Dataflow, node: Node, scale: float, max_bias: float) -> Value:
    mask, centre, parts = node.sources[1], None, _made_of(node.src(0))

    def within(scores: Value) -> Value:
        return bounded(g, scores, of_any_keys=True) if mask else g.maximum(scores, masked(g))

    def hidden(scores: Value) -> Value:
        return with_mask(g, [scores], _mask(g, mask, scores, max_bias)) if mask else scores

    def again(factor: float, centre: Centre | None = None) -> Value:
        assert parts
        (product, bias), factor = parts, factor * scale
        q, k = g.mul(g.read(product.src(1)), factor), g.read(product.src(0))
        scores = ungrouped(g, _products(g, q, k, centre), node.shape)
        return within(
            g.add(scores, g.mul(repeat_for(g, g.read(bias), scores), factor)) if bias else scores
        )

    if parts and needs_centring(g, node):
        centre = Centre.find(g, node, lambda factor: hidden(again(factor)))
        scores = again(1, centre)
    else:
        scores = within(g.mul(g.read(node.src(0)), scale))
        if parts or mask:
            g.watch_inside(scores, node, FINE if parts else UNCLAMPED)
        for each in (parts[0], node.src(0)) if parts else ():
            if not each.kept:
                g.unmark(g.read(each))
    return _softmax(g, hidden(scores), node.sources[2], centre)


# The last two parameters are hints: on precision, and on how many cells the mask leaves.
@lowers("FLASH_ATTN_EXT", sources=6, params="fff__", axes=rules.attention)
def flash_attention(g: Dataflow, node: Node, scale: float, max_bias: float, cap: float) -> Value:
    q, k, v = (g.read(node.src(i)) for i in range(3))
    if k.shape[:2] != v.shape[:2]:
        raise Unsupported.not_written("attention with other heads for values than for keys")
    choices = node.sources[5] and g.read_choices(node.src(5), k.shape[2])
    if choices:
        choices = g.reshape(choices, (q.shape[0], 1, 1, -1))
        k, v = _cells(g, k, choices), _cells(g, v, choices)
    q, shape = g.mul(q, scale / cap if cap else scale), (*q.shape[:3], k.shape[2])

    def scores_of(q: Value, centre: Centre | None = None) -> Value:
        products = _products(g, q, k, centre)
        within = bounded(g, products, of_any_keys=True) if node.sources[3] else products
        return ungrouped(g, within, shape)

    scores, centre = scores_of(q), None
    mask = node.sources[3] and _mask(g, node.src(3), scores, max_bias)
    if mask and choices:  # a place for which no cell was chosen is masked
        chosen = g.cast(g.minimum(choices, 1), mask.dtype)
        mask = g.minimum(mask, g.mul(g.sub(1.0, g.mul(chosen, 2.0)), masked(g)))

    def hidden(scores: Value) -> Value:
        return with_mask(g, [scores], mask) if mask else scores

    if cap:
        scores = g.mul(g.op("Tanh", [scores]), cap)
    elif needs_centring(g, node):
        centre = Centre.find(g, node, lambda factor: hidden(scores_of(g.mul(q, factor))))
        scores = scores_of(q, centre)
    else:
        g.watch_inside(scores, node, FINE)
    weights, v = _softmax(g, hidden(scores), node.sources[4], centre), finite(g, v) if mask else v
    out = ungrouped(g, g.matmul(grouped(g, weights, v.shape[:2]), v), (*q.shape[:3], v.shape[3]))
    if mask:  # a token that may see nothing gets zeros
        out = g.mul(out, g.minimum(g.sub(g.reduce("ReduceMax", mask), masked(g)), 1.0))
    return g.permute(out, (0, 2, 1, 3))
