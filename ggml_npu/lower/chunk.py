"""Runs a recurrence over many tokens at once, as products, where each head decays by one number.

Tokens' values are [sequences, heads, tokens, n], and a state is [sequences, heads, values, keys].
"""

import numpy as np

from ggml_npu.lower.idioms import exp
from ggml_npu.lower.triangle import inverted
from ggml_npu.passes.dataflow import Dataflow
from ggml_npu.qnn.graph import Value


class Chunk:
    def __init__(self, g: Dataflow, gates: Value) -> None:
        """`gates` holds the logarithm of each token's decay."""
        self._g = g
        *batch, n, _ = gates.shape
        logs = g.reshape(g.maximum(gates, -100.0), (-1, n))  # so that no sum overflows fp16
        # Each stretch is summed by itself: in fp16, differences of running sums lose the digits.
        later, earlier, step = np.indices((n, n, n))
        stretches = g.constant(((earlier < step) & (step <= later)).reshape(-1, n))
        between = g.reshape(exp(g, g.linear(logs, stretches)), (*batch, n, n))
        self._between = g.mul(between, g.constant(np.tri(n)[None, None]))
        self._from_start = g.reshape(exp(g, g.linear(logs, g.constant(np.tri(n)))), gates.shape)

    def _recalled(self, state: Value, keys: Value) -> Value:
        return self._g.mul(self._g.matmul(keys, state, transpose_b=True), self._from_start)

    def _likeness(self, queries: Value, keys: Value) -> Value:
        return self._g.mul(self._g.matmul(queries, keys, transpose_b=True), self._between)

    def deltas(self, state: Value, keys: Value, values: Value, rates: Value) -> Value:
        """What the delta rule adds at each token, which depends on what it added before."""
        g = self._g
        mixing = inverted(g, g.mul(self._likeness(keys, keys), rates))
        return g.matmul(mixing, g.mul(g.sub(values, self._recalled(state, keys)), rates))

    def advance(
        self, state: Value, queries: Value, keys: Value, values: Value
    ) -> tuple[Value, Value]:
        """The outputs, as [sequences, tokens, heads, n], and the state after the last token."""
        g, n = self._g, keys.shape[2]
        y = g.add(g.matmul(self._likeness(queries, keys), values), self._recalled(state, queries))
        to_end = g.slice(self._between, 2, n - 1, n)
        added = g.matmul(g.mul(g.permute(values, (0, 1, 3, 2)), to_end), keys)
        kept = g.mul(state, g.slice(self._from_start, 2, n - 1, n))
        return g.permute(y, (0, 2, 1, 3)), g.add(kept, added)
