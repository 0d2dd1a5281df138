"""Shapes that HTP's compiler gets wrong in silence, and equal ones that it gets right."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ggml_npu.qnn.graph import Graph, Op, Shape, Value
from ggml_npu.qnn.target import Target

_TILE_HEIGHT = 8
_BY_ELEMENT = ("ElementWise", "Cast", "Elu", "Gelu", "Relu", "Sigmoid", "Tanh")


def without_batch(target: Target, shape: Shape) -> Shape:
    """Long rows of [n, 1, rows, columns] are misplaced where their type changes, or crash it."""
    if target.is_htp and len(shape) == 4 and shape[1] == 1 and shape[2] > 1:
        return _swapped(shape)
    return shape


def repair(target: Target, graph: Graph) -> Graph:
    if not target.is_htp:
        return graph
    ops: list[Op] = []
    sources: dict[Value, Value] = {}  # what each reshaped value came from

    def reshaped(x: Value, shape: Shape) -> Value:
        if x.shape != shape:
            x = sources.get(x, x)
        if x.shape != shape:
            ops.append(Op("Reshape", (x,), (x := Value(shape, x.dtype),), {}))
        return x

    for op in graph.ops:
        if shapes := _safe_shapes(target, op):
            result = Value(shapes[-1], op.outputs[0].dtype)
            ops.append(
                replace(op, inputs=tuple(map(reshaped, op.inputs, shapes)), outputs=(result,))
            )
            op = Op("Reshape", (result,), op.outputs, {})
        if op.type == "Reshape":
            sources[op.outputs[0]] = op.inputs[0]
        ops.append(op)
    return Graph.reaching(graph.outputs, ops)


def _safe_shapes(target: Target, op: Op) -> Sequence[Shape]:
    """For the op's inputs and then its result, if they need others."""
    shapes, shape = [value.shape for value in op.inputs], op.outputs[0].shape
    if op.type == "RmsNorm" and op.params["axes"].tolist() == [3]:
        # Beyond the first tile of axis 1, a row can be scaled by another's mean square.
        flat = (1, 1, math.prod(shape[:3]), shape[3])
        return [flat, *shapes[1:], flat] if shape[0] * shape[1] > _TILE_HEIGHT else []
    if op.type.startswith(_BY_ELEMENT) and without_batch(target, shape) != shape:
        return [_swapped(each) if len(each) == 4 else each for each in (*shapes, shape)]
    return []


def _swapped(shape: Shape) -> Shape:
    return (1, shape[0], *shape[2:])
