"""Takes each query's highest score out of all its scores, before they are rounded to fp16.

Biases can add 1,000 to every score, and fp16's step is then 1. So a first product finds the highest
roughly. It becomes one more channel of the query, which the second product subtracts while its sums
are still exact. That doubles the work, so only an attention whose scores were seen to be large does
it, and the others are watched.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.attention.masking import MASKED
from ggml_npu.qnn.ops import above, pad, where

FINE = 128  # fp16's step is 1/16 below this
UNCLAMPED = 4096  # within what any chip bounds scores to
_LARGEST_SHIFT = 15


def needs_centring(g: Dataflow, softmax: Node) -> bool:
    return g.target.compute_type == np.float16 and softmax.seen.inner > 0.75 * FINE


@dataclass(frozen=True)
class Centre:
    g: Dataflow
    highest: Value  # of each query, over `unit`
    unit: float

    @staticmethod
    def find(g: Dataflow, softmax: Node, masked_scores: Callable[[float], Value]) -> "Centre":
        """`masked_scores(factor)` has the scores times that, in the queries' rows."""
        shift = math.ceil(math.log2(4 * softmax.seen.inner / UNCLAMPED))
        unit = 2.0 ** min(max(shift, 0), _LARGEST_SHIFT)
        highest = g.reduce("ReduceMax", masked_scores(1 / unit))
        highest = where(g, above(g, highest, MASKED / 2), highest, 0.0)  # a query may see nothing
        return Centre(g, g.watch_inside(highest, softmax, UNCLAMPED, unit), unit)

    def queries(self, queries: Value) -> Value:
        return self.g.concat([queries, self.highest], 3)

    def keys(self, keys: Value, channels: int = 3) -> Value:
        """`channels` is an axis."""
        return pad(self.g, keys, channels, 0, 1, -self.unit)

    def sinks(self, sinks: Value) -> Value:
        g = self.g
        lowered = g.sub(g.mul(sinks, 1 / self.unit), self.highest)
        limit = UNCLAMPED / self.unit
        return g.mul(g.op("ReluMinMax", [lowered], min_value=-limit, max_value=limit), self.unit)
