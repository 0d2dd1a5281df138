"""Gives a range to the values inside a lowering, from those of the nodes around it."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import add, mul, or_, sub

import numpy as np

from ggml_npu.ir.graph import Derived, Graph, Load, Op, Value
from ggml_npu.ir.snapshot import Stored
from ggml_npu.wire.ranges import Range

COPIES = ("Reshape", "Transpose", "Cast", "Concat")  # their results hold all of their inputs
MOVES = ("Reshape", "Transpose", "StridedSlice", "Gather", "Tile")


def _at_corners(function: Callable[[float, float], float], a: Range, b: Range) -> Range:
    corners = [function(x, y) for x in a[:2] for y in b[:2]]
    return Range(min(corners), max(corners))


_FROM_OPERANDS: dict[str, Callable[..., Range]] = {
    "Concat": lambda *parts: reduce(or_, parts),
    "ElementWiseAdd": partial(_at_corners, add),
    "ElementWiseSubtract": partial(_at_corners, sub),
    "ElementWiseMultiply": partial(_at_corners, mul),
    "ElementWiseMaximum": partial(_at_corners, max),
    "ElementWiseMinimum": partial(_at_corners, min),
    "Relu": partial(_at_corners, max, Range(0, 0)),
}
_FIXED = {"Sigmoid": Range(0, 1), "Softmax": Range(0, 1), "Tanh": Range(-1, 1)}


def find_bounds(
    graph: Graph, expected: Mapping[Value, Range], vectors: Mapping[str, Range]
) -> dict[Value, Range]:
    bounds = dict(expected)
    for op in graph.ops:
        for value in op.inputs:
            if value not in bounds and (found := _of_constant(value, vectors)):
                bounds[value] = found
        if op.outputs[0] not in bounds and (found := _of_result(op, bounds)):
            bounds[op.outputs[0]] = found
    # What is only copied is made in its copy's range, so that the copy need not change a code.
    readers = Counter(value for op in graph.ops for value in set(op.inputs))
    for op in reversed(graph.ops):
        if op.type in COPIES and (found := bounds.get(op.outputs[0])):
            bounds |= {x: found for x in op.inputs if x not in bounds or readers[x] == 1}
    return {
        value: each
        for value, each in bounds.items()
        if value.dtype.kind == "f" and np.isfinite(each).all()
    }


def reach_of(codes: Value) -> Range:
    assert codes.quantization
    ends = np.array([0, np.iinfo(codes.dtype).max], codes.dtype)
    return Range(*codes.quantization.dequantize(ends).tolist())


def _of_result(op: Op, bounds: Mapping[Value, Range]) -> Range | None:
    first, operands = bounds.get(op.inputs[0]), [bounds.get(value) for value in op.inputs]
    if op.type == "Dequantize":
        return reach_of(op.inputs[0])
    if op.type in (*MOVES, "Cast"):
        return first
    if first and op.type == "ReluMinMax":
        limits = op.params["min_value"], op.params["max_value"]
        return Range(*np.clip(first[:2], *limits).tolist())
    if first and op.type == "MatMul" and (load := op.inputs[1].load) and not op.inputs[1].is_weight:
        axis = -1 if op.params.get("transpose_in1") else -2
        return Range(-first.peak, first.peak).times(float(abs(load()).sum(axis).max()))
    if op.type in _FROM_OPERANDS and all(operands):
        return _FROM_OPERANDS[op.type](*operands)
    return _FIXED.get(op.type)


def _of_constant(value: Value, vectors: Mapping[str, Range]) -> Range | None:
    if not value.load or value.dtype.kind != "f":
        return None
    if value.is_weight:
        return vectors.get(_digest_behind(value.load))
    data = value.load()
    return Range(float(data.min()), float(data.max()))


def _digest_behind(load: Load) -> str:
    """Lowerings only reshape and cast a small weight."""
    while isinstance(load, Derived) and len(load.loads) == 1:
        load = load.loads[0]
    return load.digest[:8].hex() if isinstance(load, Stored) else ""
