"""Watches floats that become indices or angles, which need more digits the larger they are.

Counts that can be told from what comes before them never get here: see native/backend/counts.c.
"""

from collections.abc import Iterator

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.frontend.marks import Limit
from ggml_npu.ir.graph import Graph, Value
from ggml_npu.passes.intervals import MOVES
from ggml_npu.wire.schema import WHOLE_LIMIT

_FINE_ANGLE = 128  # radians. Below it, fp16 is off by at most 0.03.
_ARITHMETIC = {
    *MOVES,
    *(f"ElementWise{name}" for name in ("Add", "Subtract", "Multiply", "Divide", "Neg", "Abs")),
    *(f"ElementWise{name}" for name in ("Minimum", "Maximum", "Floor", "Ceil")),
}


def watch_angles(g: Dataflow, graph: Graph) -> None:
    for op in graph.ops:
        if op.type in ("ElementWiseSin", "ElementWiseCos"):
            g.marks.inner[op.inputs[0]] = Limit(most=_FINE_ANGLE)


def watch_indices(g: Dataflow, graph: Graph) -> None:
    for op in graph.ops:
        if op.type == "Cast" and op.outputs[0].dtype == np.int32:
            counts = set(_made_from(g, op.inputs[0], _ARITHMETIC))
        elif op.type == "Cast" and op.inputs[0].dtype == np.int32:
            counts = g.marks.tensors.keys() & op.outputs
        elif op.type == "TopK" and op.params["k"] == op.inputs[0].shape[-1] > WHOLE_LIMIT:
            # Sorting an input inverts a permutation that was handed over as floats.
            counts = set(_made_from(g, op.inputs[0], {*MOVES, "ElementWiseNeg"}))
            counts = set() if counts.isdisjoint(graph.inputs) else counts
        else:
            continue
        g.marks.inner |= dict.fromkeys(counts, Limit(most=WHOLE_LIMIT - 1))


def _made_from(g: Dataflow, x: Value, types: set[str]) -> Iterator[Value]:
    """`x` if it is a float, and the floats from which ops of these types made it."""
    seen, left = {x}, [x]
    while left:
        if (x := left.pop()).dtype.kind != "f" or x.is_static:
            continue
        yield x
        if (op := g.producer(x)) and op.type in types:
            left += (each for each in op.inputs if each not in seen)
            seen.update(op.inputs)
