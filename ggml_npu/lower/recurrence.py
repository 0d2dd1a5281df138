"""State-space and linear-attention layers. QNN has no loop, so each token gets its own ops.

A state is [sequences, heads, rows, columns]. An op's result is its outputs, then its last states.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ggml_npu.ir import Node
from ggml_npu.lower.activation import softplus
from ggml_npu.lower.idioms import exp, outer, pad, take, total
from ggml_npu.lower.table import lowers
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Value


def _tokens(g: Dataflow, rows: Sequence[Value], columns: Sequence[Value]) -> Iterator[list[Value]]:
    """Each token's part of [sequences, tokens, heads, n] values, to broadcast over a state."""
    for t in range(rows[0].shape[1]):
        yield [
            *(g.reshape(g.slice(x, 1, t, t + 1), (x.shape[0], x.shape[2], 1, -1)) for x in rows),
            *(g.reshape(g.slice(x, 1, t, t + 1), (x.shape[0], x.shape[2], -1, 1)) for x in columns),
        ]


def _result(g: Dataflow, node: Node, outputs: Sequence[Value], states: Sequence[Value]) -> Value:
    """`states` starts with the newest. Room for more of them than there were tokens gets zeros."""
    y = g.concat([g.reshape(output, (output.shape[0], 1, -1)) for output in outputs], 1)
    width = y.shape[2]
    flat = g.concat([g.reshape(part, (-1, width)) for part in (y, *states)], 0)
    return pad(g, flat, 0, 0, node.size // width - flat.shape[0])


def _by_sequence(g: Dataflow, node: Node, sources: Sequence[int], state: int) -> list[Value]:
    """The state and then the sources of an RWKV op, whose tokens are all on one axis."""
    _, tokens, heads, n = node.src(sources[0]).shape
    first = g.reshape(g.read(node.src(state)), (-1, heads, n, n))
    shape = (first.shape[0], tokens // first.shape[0], heads, n)
    return [first, *(g.reshape(g.read(node.src(i)), shape) for i in sources)]


# In older ggml the parameter is absent, which reads as 0.
@lowers("SSM_SCAN", sources=7, params="i")
def ssm_scan(g: Dataflow, node: Node, snapshots: int) -> Value:
    table, x, dt, a, b, c = (g.read(node.src(i)) for i in range(6))
    heads = x.shape[2]
    ids = g.reshape(g.read_indices(node.src(6), table.shape[0]), [-1])
    states = [g.gather(table, ids)]
    dt = softplus(g, g.reshape(dt, (*x.shape[:3], 1)))
    decay = exp(g, outer(g, dt, a))
    if b.shape[2] > 1:
        b, c = (take(g, each, np.arange(heads) * b.shape[2] // heads, 2) for each in (b, c))
    outputs = []
    for decay_t, b_t, c_t, x_t in _tokens(g, [decay, b, c], [g.mul(x, dt)]):
        states.append(g.add(g.mul(states[-1], decay_t), outer(g, x_t, b_t)))
        outputs.append(total(g, g.mul(states[-1], c_t)))
    return _result(g, node, outputs, states[:0:-1][: max(snapshots, 1)])


@lowers("GATED_DELTA_NET", sources=6, params="i")
def gated_delta_net(g: Dataflow, node: Node, snapshots: int) -> Value:
    q, k, v, gate, beta, state = (g.read(node.src(i)) for i in range(6))
    sequences, tokens, heads, n = v.shape

    def for_each_head(x: Value) -> Value:
        x = take(g, x, np.arange(sequences) * x.shape[0] // sequences, 0)
        return g.tile(x, (sequences, tokens, heads, n))

    rows = [for_each_head(g.mul(q, n**-0.5)), for_each_head(k), exp(g, gate), beta]
    states, outputs = [g.reshape(state, (sequences, heads, n, n))], []
    for q_t, k_t, decay_t, beta_t, v_t in _tokens(g, rows, [v]):
        decayed = g.mul(states[-1], decay_t)
        delta = g.mul(g.sub(v_t, total(g, g.mul(decayed, k_t))), beta_t)
        states.append(g.add(decayed, outer(g, delta, k_t)))
        outputs.append(total(g, g.mul(states[-1], q_t)))
    return _result(g, node, outputs, states[:0:-1][: max(snapshots, 1)])


@lowers("GATED_LINEAR_ATTN", sources=5, params="f")
def gated_linear_attention(g: Dataflow, node: Node, scale: float) -> Value:
    state, k, v, q, gate = _by_sequence(g, node, range(4), 4)
    outputs = []
    for v_t, k_t, q_t, gate_t in _tokens(g, [v], [k, g.mul(q, scale), gate]):
        state = g.add(g.mul(state, gate_t), outer(g, k_t, v_t))
        outputs.append(total(g, g.mul(state, q_t), 2))
    return _result(g, node, outputs, [state])


@lowers("RWKV_WKV6", sources=6)
def wkv6(g: Dataflow, node: Node) -> Value:
    state, k, v, r, decay = _by_sequence(g, node, (0, 1, 2, 4), 5)
    bonus, outputs = g.reshape(g.read(node.src(3)), (1, *k.shape[2:], 1)), []
    for v_t, k_t, r_t, decay_t in _tokens(g, [v], [k, r, decay]):
        update = outer(g, k_t, v_t)
        outputs.append(total(g, g.mul(g.add(g.mul(update, bonus), state), r_t), 2))
        state = g.add(g.mul(state, decay_t), update)
    return _result(g, node, outputs, [state])


@lowers("RWKV_WKV7", sources=7)
def wkv7(g: Dataflow, node: Node) -> Value:
    state, r, decay, k, v, a, b = _by_sequence(g, node, range(6), 6)
    outputs = []
    for r_t, decay_t, k_t, a_t, b_t, v_t in _tokens(g, [r, decay, k, a, b], [v]):
        recalled = outer(g, total(g, g.mul(state, a_t)), b_t)
        state = g.add(g.add(g.mul(state, decay_t), outer(g, v_t, k_t)), recalled)
        outputs.append(total(g, g.mul(state, r_t)))
    return _result(g, node, outputs, [state])
