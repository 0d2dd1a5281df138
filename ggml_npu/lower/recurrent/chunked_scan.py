"""Runs a recurrence over many tokens at once, as products.

Tokens' values are [sequences, heads, tokens, n], and a state is [sequences, heads, values, keys].
A gate is the logarithm of a decay. Each stretch of tokens gets its decay by itself: in fp16,
differences of running sums lose the digits, and quotients of running products overflow.

HTP compiles a batched product head by head, in a time that grows with the square of their number.
So operands are stacked where that saves a product.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Array, Value
from ggml_npu.lower.products.triangle import inverted
from ggml_npu.lower.recurrent.memory import TURN, Decay, Memory
from ggml_npu.qnn.ops import exp, pad, repeat_for

BY_TOKEN = (0, 2, 1, 3)
_LOWEST_GATE = -100.0  # so that no sum overflows fp16


class Chunk(ABC):
    """Each of its steps advances a memory, and gives outputs as [sequences, tokens, heads, n]."""

    def __init__(self, g: Dataflow, decay: Decay) -> None:
        """`decay` is that of the state from before the chunk, after the last token."""
        self._g, self._decay = g, decay

    @abstractmethod
    def _recalled(self, state: Value, queries: Value) -> Value:
        """What each query finds of the state from before the chunk."""

    @abstractmethod
    def _likeness(self, keys: Value, *queries: Value) -> list[Value]:
        """For each set of queries, how much each finds of the values up to its own token."""

    @abstractmethod
    def _added(self, keys: Value, values: Value) -> Value:
        """What is left of the tokens' outer products after the last token."""

    def _step(
        self, memory: Memory, queries: Value, likeness: Value, keys: Value, values: Value
    ) -> Value:
        y = self._g.add(self._g.matmul(likeness, values), self._recalled(memory.state, queries))
        memory.advance(self._decay, self._added(keys, values))
        return self._g.permute(y, BY_TOKEN)

    def advance(self, memory: Memory, queries: Value, keys: Value, values: Value) -> Value:
        (likeness,) = self._likeness(keys, queries)
        return self._step(memory, queries, likeness, keys, values)

    def delta_rule(
        self, memory: Memory, queries: Value, keys: Value, values: Value, rates: Value
    ) -> Value:
        """What a token adds depends on what its key finds, and so on what was added before."""
        g = self._g
        likeness, among_keys = self._likeness(keys, queries, keys)
        mixing = inverted(g, g.mul(among_keys, rates))
        deltas = g.matmul(mixing, g.mul(g.sub(values, self._recalled(memory.state, keys)), rates))
        return self._step(memory, queries, likeness, keys, deltas)


class HeadChunk(Chunk):
    """Each head decays by one number, which factors out of the products."""

    def __init__(self, g: Dataflow, gates: Value) -> None:
        *batch, n, _ = gates.shape
        logs = g.reshape(g.maximum(gates, _LOWEST_GATE), (-1, n))
        later, earlier, step = np.indices((n, n, n))
        stretches = g.constant(((earlier < step) & (step <= later)).reshape(-1, n))
        between = g.reshape(exp(g, g.linear(logs, stretches)), (*batch, n, n))
        self._between = g.mul(between, _matrix(g, np.tri(n)))
        so_far = g.reshape(g.linear(logs, g.constant(np.tri(n))), gates.shape)
        self._from_start = exp(g, so_far)
        super().__init__(g, Decay.of_gate(g, _last(g, so_far)))

    def _recalled(self, state: Value, queries: Value) -> Value:
        return self._g.mul(self._g.matmul(queries, state, transpose_b=True), self._from_start)

    def _likeness(self, keys: Value, *queries: Value) -> list[Value]:
        g = self._g
        return [g.mul(g.matmul(each, keys, transpose_b=True), self._between) for each in queries]

    def _added(self, keys: Value, values: Value) -> Value:
        g = self._g
        return g.matmul(g.mul(g.permute(values, TURN), _last(g, self._between)), keys)


class ChannelChunk(Chunk):
    """Each channel of the keys has its own decay.

    The tokens form blocks of 1, 2, 4 and so on, up to the whole chunk. At one of those levels, a
    key and a later query lie in the two halves of a pair of blocks. The key decays to the end of
    its block, and the query from the start of its own, so each level is one product.
    """

    def __init__(
        self, g: Dataflow, from_start: Sequence[Value], to_end: Sequence[Value], decay: Decay
    ) -> None:
        """At each level, the decay within a block up to and at each token, and that after it."""
        super().__init__(g, decay)
        self._from_start, self._to_end = from_start, to_end

    @classmethod
    def of_gates(cls, g: Dataflow, gates: Value) -> Self:
        n, logs = gates.shape[2], g.maximum(gates, _LOWEST_GATE)
        token, step = np.indices((n, n))
        blocks = [token >> level == step >> level for level in range((n - 1).bit_length() + 1)]

        def decays(side: Array) -> list[Value]:
            return [exp(g, _sums(g, block & side, logs)) for block in blocks]

        whole = Decay.of_gate(g, _last(g, _sums(g, blocks[-1] & (step <= token), logs)))
        return cls(g, decays(step <= token), decays(step > token), whole)

    @classmethod
    def of_decays(cls, g: Dataflow, decays: Value) -> Self:
        n = decays.shape[2]
        token, step = np.indices((n, n))

        def picked(choice: Array, x: Value) -> Value:
            """One for a token that picks nothing."""
            ones = _matrix(g, 1 - choice.sum(1, keepdims=True))
            return g.add(_sums(g, choice, x), ones)

        from_start, to_end = [decays], [_matrix(g, np.ones((1, 1)))]
        for level in range((n - 1).bit_length()):
            ends_block = ((step + 1) % (1 << level) == 0) | (step == n - 1)
            other_half, running = ends_block & ((token ^ step) >> level == 1), from_start[-1]
            from_start.append(g.mul(running, picked(other_half & (step < token), running)))
            to_end.append(g.mul(to_end[-1], picked(other_half & (step > token), running)))
        return cls(g, from_start, to_end, Decay.of_factor(g, _last(g, from_start[-1])))

    def _recalled(self, state: Value, queries: Value) -> Value:
        return self._g.matmul(self._g.mul(queries, self._from_start[-1]), state, transpose_b=True)

    def _likeness(self, keys: Value, *queries: Value) -> list[Value]:
        """`keys` may be a stack of several sets."""
        g, n = self._g, queries[0].shape[2]
        stack = g.concat(queries, 2)
        row, column = np.indices((stack.shape[2], keys.shape[2])) % n
        likeness = g.mul(g.matmul(stack, keys, transpose_b=True), _matrix(g, row == column))
        for level in range(len(self._to_end) - 1):
            since, until = self._from_start[level], self._to_end[level]
            part = g.matmul(_faded(g, stack, since), _faded(g, keys, until), transpose_b=True)
            halves = (row > column) & ((row ^ column) >> level == 1)
            likeness = g.add(likeness, g.mul(part, _matrix(g, halves)))
        return [g.slice(likeness, 2, i * n, i * n + n) for i in range(len(queries))]

    def _added(self, keys: Value, values: Value) -> Value:
        g = self._g
        return g.matmul(g.permute(values, TURN), _faded(g, keys, self._to_end[-1]))

    def _found_before(self, state: Value, queries: Value, likeness: Value, values: Value) -> Value:
        """What each query finds before its own token decays the state and adds to it."""
        g = self._g
        faded = g.mul(queries, _delayed(g, self._from_start[-1], 1, fill=1))
        return g.add(g.matmul(likeness, values), g.matmul(faded, state, transpose_b=True))

    def read_first(self, memory: Memory, queries: Value, keys: Value, values: Value) -> Value:
        """Like `advance`, but a token's output comes from the state before it."""
        g = self._g
        (likeness,) = self._likeness(keys, _delayed(g, queries, -1))
        y = self._found_before(memory.state, queries, _delayed(g, likeness, 1), values)
        memory.advance(self._decay, self._added(keys, values))
        return g.permute(y, BY_TOKEN)

    def feed_back(
        self, memory: Memory, queries: Value, keys: Value, values: Value, a: Value, b: Value
    ) -> Value:
        """Like `advance`, but a token first queries with `a`, and adds its find under key `b`."""
        g, n = self._g, keys.shape[2]
        keys = g.concat([keys, b], 2)
        likeness, early = self._likeness(keys, queries, _delayed(g, a, -1))
        of_values, of_finds = (g.slice(_delayed(g, early, 1), 3, i, i + n) for i in (0, n))
        mixing = inverted(g, g.mul(of_finds, -1.0))
        finds = g.matmul(mixing, self._found_before(memory.state, a, of_values, values))
        values = g.concat([values, finds], 2)
        return self._step(memory, queries, likeness, keys, values)


def _sums(g: Dataflow, chosen: Array, x: Value) -> Value:
    """For each token, the sum over the tokens that its row of `chosen` marks."""
    sequences, heads, n, _ = x.shape
    rows = g.reshape(g.permute(x, BY_TOKEN), (sequences, n, -1))
    sums = g.matmul(g.constant(chosen[None]), rows)
    return g.permute(g.reshape(sums, (sequences, n, heads, -1)), BY_TOKEN)


def _faded(g: Dataflow, stack: Value, decays: Value) -> Value:
    return g.mul(stack, repeat_for(g, decays, stack))


def _delayed(g: Dataflow, x: Value, tokens: int, fill: float = 0) -> Value:
    return pad(g, x, 2, tokens, -tokens, fill)


def _matrix(g: Dataflow, entries: Array) -> Value:
    return g.constant(entries[None, None])


def _last(g: Dataflow, x: Value) -> Value:
    return g.slice(x, 2, x.shape[2] - 1, x.shape[2])
