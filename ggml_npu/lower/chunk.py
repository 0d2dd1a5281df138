"""Runs a recurrence over many tokens at once, as products.

Tokens' values are [sequences, heads, tokens, n], and a state is [sequences, heads, values, keys].
A gate is the logarithm of a decay. Each stretch of tokens gets its decay by itself: in fp16,
differences of running sums lose the digits, and quotients of running products overflow.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from ggml_npu.lower.idioms import exp, pad
from ggml_npu.lower.triangle import inverted
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Array, Value

_TURN = (0, 1, 3, 2)
_LOWEST_GATE = -100.0  # so that no sum overflows fp16


class Chunk(ABC):
    def __init__(self, g: Dataflow) -> None:
        self._g = g

    @abstractmethod
    def _recalled(self, state: Value, queries: Value) -> Value:
        """What each query finds of the state from before the chunk."""

    @abstractmethod
    def _likeness(self, queries: Value, keys: Value) -> Value:
        """How much each query finds of the value at its own token and at each earlier one."""

    @abstractmethod
    def _kept(self, state: Value) -> Value:
        """What is left of the state after the last token."""

    @abstractmethod
    def _added(self, keys: Value, values: Value) -> Value:
        """What is left of the tokens' outer products after the last token."""

    def deltas(self, state: Value, keys: Value, values: Value, rates: Value) -> Value:
        """What the delta rule adds at each token, which depends on what it added before."""
        g = self._g
        mixing = inverted(g, g.mul(self._likeness(keys, keys), rates))
        return g.matmul(mixing, g.mul(g.sub(values, self._recalled(state, keys)), rates))

    def after(self, state: Value, *updates: tuple[Value, Value]) -> Value:
        """The state after the last token. An update is the tokens' keys and values."""
        state = self._kept(state)
        for keys, values in updates:
            state = self._g.add(state, self._added(keys, values))
        return state

    def advance(
        self, state: Value, queries: Value, *updates: tuple[Value, Value]
    ) -> tuple[Value, Value]:
        """The outputs, as [sequences, tokens, heads, n], and the state after the last token."""
        g, y = self._g, self._recalled(state, queries)
        for keys, values in updates:
            y = g.add(g.matmul(self._likeness(queries, keys), values), y)
        return g.permute(y, (0, 2, 1, 3)), self.after(state, *updates)


class HeadChunk(Chunk):
    """Each head decays by one number, which factors out of the products."""

    def __init__(self, g: Dataflow, gates: Value) -> None:
        super().__init__(g)
        *batch, n, _ = gates.shape
        logs = g.reshape(g.maximum(gates, _LOWEST_GATE), (-1, n))
        later, earlier, step = np.indices((n, n, n))
        stretches = g.constant(((earlier < step) & (step <= later)).reshape(-1, n))
        between = g.reshape(exp(g, g.linear(logs, stretches)), (*batch, n, n))
        self._between = g.mul(between, _matrix(g, np.tri(n)))
        self._from_start = g.reshape(exp(g, g.linear(logs, g.constant(np.tri(n)))), gates.shape)

    def _recalled(self, state: Value, queries: Value) -> Value:
        return self._g.mul(self._g.matmul(queries, state, transpose_b=True), self._from_start)

    def _likeness(self, queries: Value, keys: Value) -> Value:
        return self._g.mul(self._g.matmul(queries, keys, transpose_b=True), self._between)

    def _kept(self, state: Value) -> Value:
        return self._g.mul(state, _last(self._g, self._from_start))

    def _added(self, keys: Value, values: Value) -> Value:
        g = self._g
        return g.matmul(g.mul(g.permute(values, _TURN), _last(g, self._between)), keys)


class ChannelChunk(Chunk):
    """Each channel of the keys has its own decay.

    The tokens form blocks of 1, 2, 4 and so on, up to the whole chunk. At one of those levels, a
    key and a later query lie in the two halves of a pair of blocks. The key decays to the end of
    its block, and the query from the start of its own, so each level is one product.
    """

    def __init__(self, g: Dataflow, from_start: Sequence[Value], to_end: Sequence[Value]) -> None:
        """At each level, the decay within a block up to and at each token, and that after it."""
        super().__init__(g)
        self._from_start, self._to_end = from_start, to_end

    @classmethod
    def of_gates(cls, g: Dataflow, gates: Value) -> Self:
        n, logs = gates.shape[2], g.maximum(gates, _LOWEST_GATE)
        token, step = np.indices((n, n))
        blocks = [token >> level == step >> level for level in range((n - 1).bit_length() + 1)]

        def decays(side: Array) -> list[Value]:
            return [exp(g, g.matmul(_matrix(g, block & side), logs)) for block in blocks]

        return cls(g, decays(step <= token), decays(step > token))

    @classmethod
    def of_decays(cls, g: Dataflow, decays: Value) -> Self:
        n = decays.shape[2]
        token, step = np.indices((n, n))

        def picked(choice: Array, x: Value) -> Value:
            """One for a token that picks nothing."""
            ones = _matrix(g, 1 - choice.sum(1, keepdims=True))
            return g.add(g.matmul(_matrix(g, choice), x), ones)

        from_start, to_end = [decays], [_matrix(g, np.ones((1, 1)))]
        for level in range((n - 1).bit_length()):
            ends_block = ((step + 1) % (1 << level) == 0) | (step == n - 1)
            other_half, running = ends_block & ((token ^ step) >> level == 1), from_start[-1]
            from_start.append(g.mul(running, picked(other_half & (step < token), running)))
            to_end.append(g.mul(to_end[-1], picked(other_half & (step > token), running)))
        return cls(g, from_start, to_end)

    def _recalled(self, state: Value, queries: Value) -> Value:
        return self._g.matmul(self._g.mul(queries, self._from_start[-1]), state, transpose_b=True)

    def _likeness(self, queries: Value, keys: Value) -> Value:
        g = self._g
        row, column = np.indices((keys.shape[2],) * 2)
        likeness = g.mul(g.matmul(queries, keys, transpose_b=True), _matrix(g, row == column))
        for level, (since, until) in enumerate(
            zip(self._from_start[:-1], self._to_end, strict=False)
        ):
            part = g.matmul(g.mul(queries, since), g.mul(keys, until), transpose_b=True)
            halves = (row > column) & ((row ^ column) >> level == 1)
            likeness = g.add(likeness, g.mul(part, _matrix(g, halves)))
        return likeness

    def _kept(self, state: Value) -> Value:
        return self._g.mul(state, _last(self._g, self._from_start[-1]))

    def _added(self, keys: Value, values: Value) -> Value:
        g = self._g
        return g.matmul(g.permute(values, _TURN), g.mul(keys, self._to_end[-1]))

    def _likeness_before(self, queries: Value, keys: Value) -> Value:
        """Each query takes the place of the token before it."""
        return pad(self._g, self._likeness(pad(self._g, queries, 2, -1, 1), keys), 2, 1, -1)

    def found_before(self, state: Value, queries: Value, keys: Value, values: Value) -> Value:
        """What each query finds before its own token decays the state and adds to it."""
        g = self._g
        faded = g.mul(queries, pad(g, self._from_start[-1], 2, 1, -1, fill=1))
        recalled = g.matmul(faded, state, transpose_b=True)
        return g.add(g.matmul(self._likeness_before(queries, keys), values), recalled)

    def fed_back(self, found: Value, queries: Value, keys: Value) -> Value:
        """What the queries find if each token also adds its find to the state, under `keys`."""
        g = self._g
        return g.matmul(inverted(g, g.mul(self._likeness_before(queries, keys), -1.0)), found)


def _matrix(g: Dataflow, entries: Array) -> Value:
    return g.constant(entries[None, None])


def _last(g: Dataflow, x: Value) -> Value:
    return g.slice(x, 2, x.shape[2] - 1, x.shape[2])
