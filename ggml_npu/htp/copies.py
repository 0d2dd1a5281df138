"""HTP fetches an input whole if it only moves its data, and cannot if that is larger than VTCM."""

from dataclasses import replace

from ggml_npu.htp.layouts import folded
from ggml_npu.htp.registry import repairs
from ggml_npu.ir.graph import Op, Value
from ggml_npu.passes.rewrite import Rewriter


@repairs(releases=("2.47", "2.51"), stage="copies", quantized=True)
def copy_large_inputs_in_tiles(g: Rewriter, op: Op) -> Value | list[Op] | None:
    """A plain copy of an input that is larger than VTCM, or a Gather from it, does not compile."""
    if _passes_on(op) and op.outputs[0] in g.graph.outputs:
        return _tiled(g, op.outputs[0], op.inputs[0])
    if op.type in ("Concat", "Gather", "ScatterNd"):
        return [replace(op, inputs=tuple(_tiled(g, x, x) or x for x in op.inputs))]
    return None


def _passes_on(op: Op) -> bool:
    """HTP drops casts from one float type to another and back."""
    floats = op.inputs[0].dtype.kind == op.outputs[0].dtype.kind == "f"
    return op.type == "Reshape" or (op.type == "Cast" and floats)


def _tiled(g: Rewriter, like: Value, x: Value) -> Value | None:
    """The first of two repetitions of the input behind `x`: HTP removes simpler ways to copy."""
    if op := g.producers.get(x):
        return _tiled(g, like, op.inputs[0]) if _passes_on(op) else None
    if x.is_static or x.dtype != like.dtype or like.quantization:
        return None
    if not g.target.fills_vtcm(x.nbytes):
        return None
    rows = g.reshape(x, folded(x.shape))
    return g.reshape(g.slice(g.tile(rows, (2, *rows.shape[1:])), 0, 0, 1), like.shape)
