"""Gives out a recurrent state as its change, which the host adds to the old state in float32.

In fp16, a state that decays by less than a part in 4,000 for each token would not decay at all.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ggml_npu.ir.graph import Op, Value
from ggml_npu.ir.snapshot import Node, Type
from ggml_npu.wire.plan import Base

if TYPE_CHECKING:
    from ggml_npu.frontend.dataflow import Dataflow


def write_as_change(g: "Dataflow", node: Node, value: Value) -> bool:
    """False, with nothing written, unless the value is a state whose old one is an input."""
    if not (g.marks.changes and node.type == Type.F32 and node.root.persistent):
        return False
    state, start = _origin(g, value)
    if not (found := g.marks.changes.get(state)) or start or state.size != value.size:
        return False
    if not (base := _base_of(g, found.old)):
        return False
    g.ports.write(node, g.reshape(found.change, value.shape), None)
    g.ports.outputs[-1] = replace(g.ports.outputs[-1], base=base, exponent=-found.lift)
    return True


def _base_of(g: "Dataflow", old: Value) -> Base | None:
    inputs, rows = g.ports.inputs(), None
    source, start = _origin(g, old)
    op = g.producer(source)
    if op and op.type == "Gather" and op.params["axis"] == 0 and source.size == old.size:
        (source, start), (rows, _) = (_origin(g, each) for each in op.inputs)
        if rows not in inputs or rows.size != op.inputs[1].size:
            return None
    return Base(source, start, rows) if source in inputs and source.dtype == np.float32 else None


def _origin(g: "Dataflow", value: Value) -> tuple[Value, int]:
    """The earliest value that has these elements in one run, and where that starts."""
    start, size = 0, value.size
    while value not in g.marks.changes and (op := g.producer(value)):
        if not (found := _source_of_run(op, start, size)):
            break
        value, start = found
    return value, start


def _source_of_run(op: Op, start: int, size: int) -> tuple[Value, int] | None:
    x, shape = op.inputs[0], op.outputs[0].shape
    if op.type in ("Reshape", "Cast"):
        return x, start
    if op.type == "StridedSlice":
        ranges = op.params["ranges"].tolist()
        first = int(np.ravel_multi_index([each[0] for each in ranges], x.shape))
        last = np.ravel_multi_index([range(*each)[-1] for each in ranges], x.shape)
        return (x, first + start) if last - first + 1 == math.prod(shape) else None
    if op.type == "Concat" and math.prod(shape[: int(op.params["axis"])]) == 1:
        for part in op.inputs:
            if start < part.size:
                return (part, start) if start + size <= part.size else None
            start -= part.size
    return None
