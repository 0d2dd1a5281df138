"""Softmax and flash attention."""

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node, Tensor
from ggml_npu.lower.attention.masking import bounded, finite, masked, with_mask
from ggml_npu.lower.products.matrix import grouped, ungrouped
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import above, repeat_for, where
from ggml_npu.shapes import rules


def _mask(g: Dataflow, mask: Tensor, scores: Value, max_bias: float) -> Value:
    """A finite mask that broadcasts over [batch, heads, tokens, cells], with ALiBi's slopes."""
    _, heads, tokens, _ = scores.shape
    x = g.maximum(repeat_for(g, g.slice(g.read(mask), 2, 0, tokens), scores), masked(g))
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


def _softmax(g: Dataflow, scores: Value, sinks: Tensor | None) -> Value:
    """A sink is one more score for each head, which takes its share and is then dropped."""
    if not sinks:
        return g.softmax(scores)
    column = g.tile(g.reshape(g.read(sinks), (1, -1, 1, 1)), (*scores.shape[:3], 1))
    return g.slice(g.softmax(g.concat([scores, column], 3)), 3, 0, scores.shape[3])


@lowers("SOFT_MAX", sources=3, params="ff", axes=rules.softmax)
def soft_max(g: Dataflow, node: Node, scale: float, max_bias: float) -> Value:
    scores = g.mul(g.read(node.src(0)), scale)
    if mask := node.sources[1]:
        scores = bounded(g, scores, of_any_keys=True)
        scores = with_mask(g, [scores], _mask(g, mask, scores, max_bias))
    else:
        scores = g.maximum(scores, masked(g))
    return _softmax(g, scores, node.sources[2])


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
    q = g.mul(q, scale / cap if cap else scale)
    scores = g.matmul(grouped(g, q, k.shape[:2]), k, transpose_b=True)
    if node.sources[3]:
        scores, v = bounded(g, scores, of_any_keys=True), finite(g, v)
    scores = ungrouped(g, scores, (*q.shape[:3], k.shape[2]))
    if cap:
        scores = g.mul(g.op("Tanh", [scores]), cap)
    mask = node.sources[3] and _mask(g, node.src(3), scores, max_bias)
    if mask and choices:  # a place for which no cell was chosen is masked
        chosen = g.cast(g.minimum(choices, 1), mask.dtype)
        mask = g.minimum(mask, g.mul(g.sub(1.0, g.mul(chosen, 2.0)), masked(g)))
    weights = _softmax(g, with_mask(g, [scores], mask) if mask else scores, node.sources[4])
    out = ungrouped(g, g.matmul(grouped(g, weights, v.shape[:2]), v), (*q.shape[:3], v.shape[3]))
    if mask:  # a token that may see nothing gets zeros
        out = g.mul(out, g.minimum(g.sub(g.reduce("ReduceMax", mask), masked(g)), 1.0))
    return g.permute(out, (0, 2, 1, 3))
