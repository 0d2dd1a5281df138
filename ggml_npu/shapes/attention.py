"""Finds attention over a KV cache in its usual forms, with flash attention on or off."""

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ggml_npu.frontend.layout import Layout
from ggml_npu.ir.snapshot import Node, Tensor, block_of
from ggml_npu.shapes.axes import NoSignature, require
from ggml_npu.shapes.caches import Cache


@dataclass(frozen=True)
class Attention:
    result: Node  # its memory is [streams, tokens, heads, channels]
    queries: Tensor  # [streams, heads, tokens, channels]
    keys: Cache
    values: Cache
    masks: tuple[Tensor, ...]  # the graph's input, then any cast of it
    sinks: Tensor | None
    scale: float
    cap: float = 0.0
    inner: tuple[Node, ...] = ()  # without flash attention: scores, weights and their product
    stores: bool = True  # no earlier layer has attended its caches

    @property
    def caches(self) -> tuple[Cache, Cache]:
        return self.keys, self.values

    @property
    def absorbed(self) -> set[Node]:
        """The nodes that need no lowering of their own."""
        return {*self.inner, *self.masks[1:], self.keys.write, self.values.write}


_Users = Mapping[Tensor, list[Node]]


def attends(node: Node) -> bool:
    return node.op == "FLASH_ATTN_EXT" or (node.op == "SOFT_MAX" and bool(node.sources[1]))


def find_attention(nodes: Sequence[Node], caches: Sequence[Cache]) -> list[Attention]:
    """None at all, unless every cache is read in one of these forms alone."""
    users: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for root in {source.root for source in node.sources if source}:
            users[root].append(node)
    by_view = {view: cache for cache in caches for view in cache.views}
    try:
        found = [
            _flash(node, by_view) if node.op == "FLASH_ATTN_EXT" else _plain(node, by_view, users)
            for node in nodes
            if attends(node) and _may_read(node, by_view)
        ]
    except NoSignature:
        return []
    inside = {node for each in found for node in (*each.absorbed, each.result)}
    hidden = [tensor for each in found for tensor in (*each.inner, *each.masks)]
    read = [*hidden, *(cache.view.root for cache in caches)]
    if any(t.kept or t.view_of for t in hidden) or not all(
        inside.issuperset(users[t]) for t in read
    ):
        return []
    firsts = {each.keys.write: each for each in reversed(found)}
    if any(firsts[each.keys.write].caches != each.caches for each in found):
        return []
    return [replace(each, stores=firsts[each.keys.write] is each) for each in found]


def _may_read(node: Node, caches: Mapping[Tensor, Cache]) -> bool:
    if node.op == "FLASH_ATTN_EXT":
        return node.src(1) in caches
    return node.src(0).op != "MUL_MAT" or node.src(0).src(0) in caches


def _flash(node: Node, caches: Mapping[Tensor, Cache]) -> Attention:
    scale, max_bias, cap = struct.unpack_from("<fff", node.params)
    require(not max_bias and not any(node.params[20:]) and node.sources[3], "it is unusual")
    keys, values = _caches(caches, node.src(1), node.src(2), transposed=False)
    masks = _masks(node.src(3))
    return Attention(node, node.src(0), keys, values, masks, node.sources[4], scale, cap)


def _plain(weights: Node, caches: Mapping[Tensor, Cache], users: _Users) -> Attention:
    def only_user(node: Node, op: str) -> Node:
        require([user.op for user in users[node]] == [op], f"it lacks its {op}")
        return users[node][0]

    scale, max_bias = struct.unpack_from("<ff", weights.params)
    require(not any(weights.params[4:]) and not max_bias, "it is unusual")
    scores, product = weights.src(0), only_user(weights, "MUL_MAT")
    result = only_user(product, "CONT")
    require(scores.op == "MUL_MAT" and product.src(1) is weights, "it lacks its products")
    require(not any(scores.params[16:] + product.params[16:]), "a product is unusual")
    whole, copied = Layout.of(product), Layout.of(result.src(0))
    by_token = (tuple(each[i] for i in (0, 2, 1, 3)) for each in (whole.shape, whole.strides))
    require(copied == Layout(0, *by_token), "its result lies otherwise")
    keys, values = _caches(caches, scores.src(0), product.src(0), transposed=True)
    masks, inner = _masks(weights.src(1)), (scores, weights, product)
    return Attention(
        result, scores.src(1), keys, values, masks, weights.sources[2], scale, 0, inner
    )


def _masks(mask: Tensor) -> tuple[Tensor, ...]:
    chain = (mask.src(0), mask) if mask.op == "CPY" else (mask,)
    require(not chain[0].op and chain[0].shape == mask.shape, "the mask is no input")
    return chain


def _caches(
    caches: Mapping[Tensor, Cache], keys: Tensor, values: Tensor, transposed: bool
) -> tuple[Cache, Cache]:
    require(keys in caches and values in caches, "it reads no cache")
    require(caches[keys] is not caches[values], "its values are a part of its keys")
    require(keys.shape[1] == values.shape[1], "keys and values differ in heads")
    return _by_head(caches[keys], keys, False), _by_head(caches[values], values, transposed)


def _by_head(cache: Cache, view: Tensor, transposed: bool) -> Cache:
    heads, channels = view.shape[1], view.shape[2 if transposed else 3]
    block, size = block_of(view.type)
    head = channels // block * size
    strides = (head, cache.cell_size, size)
    if transposed:
        strides = (cache.cells * head, cache.cells * size, size)
    require(cache.transposed == transposed and heads * channels == cache.row, "its rows are wider")
    require(view.strides[1 + (heads == 1) :] == strides[heads == 1 :], "it is laid out otherwise")
    require(channels % block == 0 and view.offset == cache.start, "a block spans two heads")
    return replace(cache, heads=heads)
