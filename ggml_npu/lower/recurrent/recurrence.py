"""State-space and linear-attention layers. QNN has no loop, so each step gets its own ops.

A step is a chunk of tokens, or one token.
A state is [sequences, heads, rows, columns]. An op's result is its outputs, then its last states.
A token of padding is given a step or a rate of zero, and so leaves the state as it is.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.activation import softplus
from ggml_npu.lower.recurrent.chunked_scan import BY_TOKEN, TURN, ChannelChunk, HeadChunk, Step
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import exp, pad, spread, total
from ggml_npu.shapes import rules

# A draft of up to 8 tokens goes token by token, so that its snapshots equal shorter drafts' states.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 9, 64


def _token(g: Dataflow, t: int, rows: Sequence[Value], columns: Sequence[Value]) -> list[Value]:
    """One token's part of [sequences, tokens, heads, n] values, to broadcast over a state."""
    return [
        *(g.reshape(g.slice(x, 1, t, t + 1), (x.shape[0], x.shape[2], 1, -1)) for x in rows),
        *(g.reshape(g.slice(x, 1, t, t + 1), (x.shape[0], x.shape[2], -1, 1)) for x in columns),
    ]


def _spans(tokens: int, snapshots: int = 1) -> Iterator[tuple[int, int]]:
    """Chunks, and then one token at a time, so that a span ends at each state that is wanted."""
    bulk = tokens + 1 - max(snapshots, 1)
    bulk = bulk if bulk >= _SHORTEST_CHUNK else 0
    return pairwise([*range(0, bulk, _LONGEST_CHUNK), *range(bulk, tokens + 1)])


def _span(g: Dataflow, start: int, stop: int, values: Sequence[Value]) -> list[Value]:
    return [g.permute(g.slice(x, 1, start, stop), BY_TOKEN) for x in values]


def _result(g: Dataflow, node: Node, outputs: Sequence[Value], states: Sequence[Value]) -> Value:
    """`states` starts with the newest. Room for more of them than there were tokens gets zeros."""
    width = math.prod(node.src(1).shape[2:]) if node.op == "SSM_SCAN" else node.shape[3]
    y = g.concat([g.reshape(output, (output.shape[0], -1, width)) for output in outputs], 1)
    flat = g.concat([g.reshape(part, (-1, width)) for part in (y, *states)], 0)
    return pad(g, flat, 0, 0, node.size // width - flat.shape[0])


def _by_sequence(g: Dataflow, node: Node, sources: Sequence[int], state: int) -> list[Value]:
    """The state and then the sources of an RWKV op, whose tokens are all on one axis."""
    _, tokens, heads, n = node.src(sources[0]).shape
    first = g.reshape(g.read(node.src(state)), (-1, heads, n, n))
    shape = (first.shape[0], tokens // first.shape[0], heads, n)
    return [first, *(g.reshape(g.read(node.src(i)), shape) for i in sources)]


def _scan_by_channel(g: Dataflow, state: Value, *sources: Value) -> Iterator[Step]:
    """Mamba's first form. Its states are short and many, so they are turned to lie side by side."""
    x, dt, a, b, c = sources
    (sequences, tokens, groups, n), wide = b.shape, (*b.shape[:3], -1)
    a = g.reshape(g.tile(g.reshape(a, (-1, 1, n)), state.shape[1:]), (1, groups, -1, n))
    a, turned = (g.permute(v, TURN) for v in (a, g.reshape(state, (sequences, groups, -1, n))))
    rows = [g.reshape(g.mul(x, dt), wide), g.reshape(g.tile(dt, x.shape), wide)]
    for t in range(tokens):
        x_t, dt_t, b_t, c_t = _token(g, t, rows, [b, c])
        turned = g.add(g.mul(turned, exp(g, g.mul(a, dt_t))), g.mul(b_t, x_t))
        yield total(g, g.mul(turned, c_t), 2), g.permute(turned, TURN)


def _scan_by_head(g: Dataflow, state: Value, snapshots: int, *sources: Value) -> Iterator[Step]:
    x, dt, a, b, c = sources
    tokens, heads = x.shape[1:3]
    b, c = (spread(g, each, 2, heads) for each in (b, c))
    x, gate = g.mul(x, dt), g.mul(dt, a)
    for start, stop in _spans(tokens, snapshots):
        if stop - start > 1:
            x_s, b_s, c_s, gate_s = _span(g, start, stop, [x, b, c, gate])
            y, state = HeadChunk(g, gate_s).advance(state, c_s, b_s, x_s)
        else:
            decay_t, b_t, c_t, x_t = _token(g, start, [exp(g, gate), b, c], [x])
            state = g.add(g.mul(state, decay_t), g.mul(x_t, b_t))
            y = total(g, g.mul(state, c_t))
        yield y, state


# In older ggml the parameter is absent, which reads as 0.
@lowers("SSM_SCAN", sources=7, params="i", axes=rules.state_space_scan)
def ssm_scan(g: Dataflow, node: Node, snapshots: int) -> Value:
    table, x, dt, a, b, c = (g.read(node.src(i)) for i in range(6))
    state = g.rows(table, node.src(6))
    dt = g.without_padding(softplus(g, g.reshape(dt, (*x.shape[:3], 1))))
    if a.shape[3] > 1:
        steps = _scan_by_channel(g, state, x, dt, a, b, c)
    else:
        steps = _scan_by_head(g, state, snapshots, x, dt, a, b, c)
    outputs, states = zip(*steps, strict=True)
    return _result(g, node, outputs, states[::-1][: max(snapshots, 1)])


@lowers("GATED_DELTA_NET", sources=6, params="i", axes=rules.delta_scan)
def gated_delta_net(g: Dataflow, node: Node, snapshots: int) -> Value:
    q, k, v, gate, beta, state = (g.read(node.src(i)) for i in range(6))
    gate, beta = g.without_padding(gate), g.without_padding(beta)
    sequences, tokens, heads, n = v.shape
    q, k = (g.tile(spread(g, x, 0, sequences), v.shape) for x in (g.mul(q, n**-0.5), k))
    state, states, outputs = g.reshape(state, (sequences, heads, n, n)), [], []
    decays = exp(g, gate)
    for start, stop in _spans(tokens, snapshots):
        if stop - start > 1:
            q_s, k_s, v_s, gate_s, beta_s = _span(g, start, stop, [q, k, v, gate, beta])
            chunk = (HeadChunk if gate.shape[3] == 1 else ChannelChunk.of_gates)(g, gate_s)
            y, state = chunk.delta_rule(state, q_s, k_s, v_s, beta_s)
        else:
            q_t, k_t, decay_t, beta_t, v_t = _token(g, start, [q, k, decays, beta], [v])
            state = g.mul(state, decay_t)
            delta = g.mul(g.sub(v_t, total(g, g.mul(state, k_t))), beta_t)
            state = g.add(state, g.mul(delta, k_t))
            y = total(g, g.mul(state, q_t))
        outputs.append(y)
        states.append(state)
    return _result(g, node, outputs, states[::-1][: max(snapshots, 1)])


@lowers("GATED_LINEAR_ATTN", sources=5, params="f")
def gated_linear_attention(g: Dataflow, node: Node, scale: float) -> Value:
    state, k, v, q, decay = _by_sequence(g, node, range(4), 4)
    q, outputs = g.mul(q, scale), []
    for start, stop in _spans(k.shape[1]):
        if stop - start > 1:
            q_s, k_s, v_s, decay_s = _span(g, start, stop, [q, k, v, decay])
            chunk = ChannelChunk.of_decays(g, decay_s)
            y, turned = chunk.advance(g.permute(state, TURN), q_s, k_s, v_s)
            state = g.permute(turned, TURN)
        else:
            v_t, k_t, q_t, decay_t = _token(g, start, [v], [k, q, decay])
            state = g.add(g.mul(state, decay_t), g.mul(k_t, v_t))
            y = total(g, g.mul(state, q_t), 2)
        outputs.append(y)
    return _result(g, node, outputs, [state])


@lowers("RWKV_WKV6", sources=6)
def wkv6(g: Dataflow, node: Node) -> Value:
    state, k, v, r, decay = _by_sequence(g, node, (0, 1, 2, 4), 5)
    bonus, outputs = g.reshape(g.read(node.src(3)), (1, *k.shape[2:], 1)), []
    for start, stop in _spans(k.shape[1]):
        if stop - start > 1:
            r_s, k_s, v_s, decay_s = _span(g, start, stop, [r, k, v, decay])
            chunk = ChannelChunk.of_decays(g, decay_s)
            y, turned = chunk.read_first(g.permute(state, TURN), r_s, k_s, v_s)
            own = g.mul(v_s, total(g, g.mul(g.mul(r_s, k_s), g.permute(bonus, TURN))))
            y, state = g.add(y, g.permute(own, BY_TOKEN)), g.permute(turned, TURN)
        else:
            v_t, k_t, r_t, decay_t = _token(g, start, [v], [k, r, decay])
            update = g.mul(k_t, v_t)
            y = total(g, g.mul(g.add(g.mul(update, bonus), state), r_t), 2)
            state = g.add(g.mul(state, decay_t), update)
        outputs.append(y)
    return _result(g, node, outputs, [state])


@lowers("RWKV_WKV7", sources=7)
def wkv7(g: Dataflow, node: Node) -> Value:
    state, r, decay, k, v, a, b = _by_sequence(g, node, range(6), 6)
    outputs = []
    for start, stop in _spans(k.shape[1]):
        if stop - start > 1:
            r_s, decay_s, k_s, v_s, a_s, b_s = _span(g, start, stop, [r, decay, k, v, a, b])
            chunk = ChannelChunk.of_decays(g, decay_s)
            y, state = chunk.feed_back(state, r_s, k_s, v_s, a_s, b_s)
        else:
            r_t, decay_t, k_t, a_t, b_t, v_t = _token(g, start, [r, decay, k, a, b], [v])
            recalled = g.mul(total(g, g.mul(state, a_t)), b_t)
            state = g.add(g.add(g.mul(state, decay_t), g.mul(v_t, k_t)), recalled)
            y = total(g, g.mul(state, r_t))
        outputs.append(y)
    return _result(g, node, outputs, [state])
