"""Computes a [1, tokens, heads, channels] value one head at a time.

HTP tiles a tensor over its last three axes. With a head's tokens and channels as the only two, its
norm and RoPE need no transposes, which Qualcomm's compiler estimates at a seventh of a prefill.
"""

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Op, Value

_BY_ELEMENT = {"ElementWiseAdd", "ElementWiseMultiply"}


def head_of(g: Dataflow, x: Value, head: int) -> Value:
    """[1, 1, tokens, channels]. Where they can be, the ops that made `x` are repeated."""
    if len(x.shape) < 4:  # a constant that all heads share
        return x
    _, tokens, heads, channels = x.shape
    shape = (1, 1, tokens, channels)
    if heads == 1:
        return g.reshape(x, shape)
    op = g.producer(x)
    if tokens == 1 or not op or not _keeps_heads_apart(op):
        rows = g.reshape(x, (1, 1, tokens, heads * channels))
        return g.slice(rows, 3, head * channels, (head + 1) * channels)
    parts = [head_of(g, each, head) for each in op.inputs]
    if op.type == "StridedSlice":
        return g.slice(parts[0], 3, *op.params["ranges"].tolist()[3])
    (result,) = g.multi_op(op.type, parts, [Value(shape, x.dtype)], **op.params)
    return g.expect(g.mark(result, g.marks.tensors.get(x)), g.expected.get(x))


def _keeps_heads_apart(op: Op) -> bool:
    result, first, *others = (*op.outputs, *op.inputs)
    if first.shape[:3] != result.shape[:3]:
        return False
    if op.type in _BY_ELEMENT:
        return all(len(each.shape) in (1, 4) for each in others)
    if op.type == "RmsNorm":
        return bool(op.params["axes"].tolist() == [3])
    if op.type == "MatMul":
        return len(others[0].shape) == 2
    return op.type in ("Concat", "StridedSlice")
