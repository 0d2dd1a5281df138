"""Shapes that HTP gets wrong, cannot compile or crawls on, and others with the same elements."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.htp.registry import avoids, repairs
from ggml_npu.ir.graph import Op, Shape, Value
from ggml_npu.passes.rewrite import Rewriter
from ggml_npu.qnn import choices
from ggml_npu.qnn.target import Target

TILE_HEIGHT, LONGEST_ROW, LONG_COLUMN = 8, 2048, 1 << 16
_BY_ELEMENT = ("ElementWise", "Cast", "Elu", "Gelu", "Relu", "Sigmoid", "Tanh")


def folded(shape: Shape) -> Shape:
    """As many elements, in rows that HTP handles well."""
    size = math.prod(shape)
    length = next(n for n in range(LONGEST_ROW, 0, -1) if size % n == 0)
    return (1, 1, size // length, length)


@avoids(releases=("2.51",))
def fold_ragged_rows(shape: Shape) -> bool:
    """Half of a float32 output of over 1,024 long rows is misplaced, unless they fill tiles."""
    rows, columns = (1, *shape)[-2:]
    return rows > 1024 and rows % TILE_HEIGHT > 0 and columns > LONGEST_ROW


@avoids(releases=("2.47", "2.51"))
def fold_many_rows(shape: Shape) -> bool:
    """The time to compile even one sum grows faster than its rows, to minutes."""
    return (1, *shape)[-2] > 1 << 17


@avoids(releases=("2.47", "2.51"))
def fold_long_axes(shape: Shape) -> bool:
    """A row of millions of floats does not fit VTCM, and is not split."""
    return max(shape) > 1 << 21


@avoids(releases=("2.47", "2.51"))
def fold_long_batches(target: Target, shape: Shape) -> bool:
    """A long first axis of four is not split, even if that is all that would fit VTCM."""
    return len(shape) == 4 and shape[0] > 64 and target.fills_vtcm(4 * math.prod(shape))


@avoids(releases=("2.47", "2.51"))
def lay_columns_flat(shape: Shape) -> list[int] | None:
    """A tile has room for 32 channels or more, and a lone channel or row takes all of it."""
    is_column = shape[-1] == 1 and math.prod(shape) >= LONG_COLUMN
    if is_column or (shape[-2:-1] == (1,) and math.prod(shape[:-1]) >= LONG_COLUMN):
        return sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)
    return None


@avoids(releases=("2.47", "2.51"))
def move_batches_inwards(shape: Shape) -> list[int] | None:
    """Long rows of [n, 1, rows, columns] are misplaced where their type changes, or crash it."""
    return [1, 0, 2, 3] if len(shape) == 4 and shape[1] == 1 and shape[2] > 1 else None


def check_declared_ports(inputs: Sequence[Value], outputs: Sequence[Value], build: str) -> None:
    """Ports whose shapes a user chose cannot be repaired, so those that go wrong are refused."""
    for port in (each for each in (*inputs, *outputs) if each.dtype == np.float32):
        shape, advice = port.shape, ""
        if port in outputs and fold_ragged_rows(shape) and "v2.47" not in build:
            advice = "Make it float16, or its rows a multiple of 8"
        if move_batches_inwards(shape) and shape[0] > 1 and shape[3] > LONGEST_ROW:
            advice = "Make it float16, or swap its first two axes"
        if advice:
            raise Unsupported.hardware(
                f"place {port.name!r}, float32 of the shape {shape}. {advice}"
            )


def safe_shape(target: Target, shape: Shape) -> Shape:
    """For a port, or for work that goes element by element."""
    if not target.is_htp:
        return shape
    is_long = fold_many_rows(shape) or fold_long_axes(shape) or fold_long_batches(target, shape)
    return folded(shape) if is_long or fold_ragged_rows(shape) else _ordered(shape, shape)


choices.port_shape.overrule = safe_shape


def _ordered(shape: Shape, result: Shape) -> Shape:
    """In the order that suits `result`. Only axes of length 1 move, so no element does."""
    order = lay_columns_flat(result) or move_batches_inwards(result) or range(len(result))
    whole = (1,) * (len(order) - len(shape)) + shape
    moved = tuple(whole[axis] for axis in order)
    return shape if moved == whole else moved


@repairs(releases=("2.47", "2.51"))
def work_in_safe_shapes(g: Rewriter, op: Op) -> Value | None:
    """Ops that go element by element have the defects above, as ports do."""
    shapes, shape = [value.shape for value in op.inputs], op.outputs[0].shape
    if not op.type.startswith(_BY_ELEMENT) or (safe := safe_shape(g.target, shape)) == shape:
        return None
    if all(each == shape or each == (1,) for each in shapes):
        return _in_shapes(g, op, [safe if each == shape else each for each in shapes], safe)
    *moved, result = (_ordered(each, shape) for each in (*shapes, shape))
    return _in_shapes(g, op, moved, result) if result != shape else None


@repairs("RmsNorm", releases=("2.47", "2.51"))
def norm_rows_on_one_axis(g: Rewriter, op: Op) -> Value | None:
    """Beyond the first tile of axis 1, a row can be scaled by another's mean square."""
    shape = op.outputs[0].shape
    if len(shape) != 4 or op.params["axes"].tolist() != [3] or shape[0] * shape[1] <= TILE_HEIGHT:
        return None
    flat = (1, 1, math.prod(shape[:3]), shape[3])
    return _in_shapes(g, op, [flat, *(x.shape for x in op.inputs[1:])], flat)


def _in_shapes(g: Rewriter, op: Op, shapes: Sequence[Shape], result: Shape) -> Value:
    def reshaped(x: Value, shape: Shape) -> Value:
        if x.shape != shape and x in g.producers and g.producers[x].type == "Reshape":
            x = g.producers[x].inputs[0]
        return x if x.shape == shape else g.op("Reshape", [x], shape)

    outputs = [replace(op.outputs[0], shape=result, name="")]
    return g.multi_op(op.type, list(map(reshaped, op.inputs, shapes)), outputs, **op.params)[0]
