"""The runs of ops that HTP computes as one, where that changes the result."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ggml_npu.emulator.numbers import scale_of
from ggml_npu.ir.graph import Graph, Op, Value

_FP16 = np.dtype(np.float16)
_HIDDEN = -60000.0
_LEAST_GAP = 19.9  # a gap of 20 fuses, and one of 2 does not


def fuse(graph: Graph) -> Graph:
    """A quantised `Softmax(Select(seen, x, ReduceMin(x) - 20))` gives hidden cells exactly 0,
    even if the range of `x` has no room for the 20."""
    makers = {value: op for op in graph.ops for value in op.outputs}
    masks: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        if not (select := _masking(op, makers)):
            ops.append(op)
            continue
        seen, scores, _ = select.inputs
        if seen not in masks:
            masks[seen] = Value(seen.shape, _FP16)
            choices = seen, _constant(0), _constant(_HIDDEN)
            ops.append(Op("ElementWiseSelect", choices, (masks[seen],), {}))
        ops.append(replace(op, type="MaskedSoftmax", inputs=(scores, masks[seen])))
    return replace(graph, ops=Graph.reaching(graph.outputs, ops).ops) if masks else graph


def _masking(softmax: Op, makers: Mapping[Value, Op]) -> Op | None:
    def maker(value: Value, type: str) -> Op | None:
        op = makers.get(value)
        return op if op and op.type == type else None

    if softmax.type != "Softmax" or not softmax.inputs[0].quantization:
        return None
    select = maker(softmax.inputs[0], "ElementWiseSelect")
    below = select and maker(select.inputs[2], "ElementWiseAdd")
    lowest = below and maker(below.inputs[0], "ReduceMin")
    if not (select and below and lowest and lowest.inputs[0] is select.inputs[1]):
        return None
    gap = below.inputs[1]
    return select if gap.load and (gap.load() * scale_of(gap) < -_LEAST_GAP).all() else None


def _constant(number: float) -> Value:
    return Value((1,), _FP16, partial(np.full, 1, number, np.float32))
