"""What becomes of numbers beyond fp16, from V81 on.

HTP's casts, sums and products by element go up to 131,008, with the bits of fp16's NaNs. An
infinity in float32 is cast to that. Older chips order those as numbers, and newer ones as NaN.
"""

from collections.abc import Sequence

import numpy as np

from ggml_npu.htp.registry import avoids, repairs
from ggml_npu.ir.graph import Op, Value
from ggml_npu.passes.rewrite import Rewriter
from ggml_npu.qnn import chips, choices
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target

_BOUNDS = ("ElementWiseMaximum", "ElementWiseMinimum", "Relu", "ReluMinMax")
_PASSING_ON = {
    *("Cast", "Concat", "Gather", "Reshape", "ScatterNd", "StridedSlice", "Tile", "Transpose"),
    *(f"ElementWise{name}" for name in ("Add", "Subtract", "Multiply", "Select", "Abs", "Neg")),
    *_BOUNDS,
}


def _keeps_nans(target: Target) -> bool:
    chip = chips.find(target.soc)
    return target.is_htp and (not chip or chip.architecture >= 81)


def _as_halves(
    g: Builder, type: str, inputs: Sequence[Value], shape: Sequence[int], **limits: float
) -> Value:
    """A bound has no effect on a number beyond fp16. Half of any such number is within it."""
    halves = [
        g.constant(x.load() / 2, x.dtype) if x.load and x.size == 1 else g.mul(x, 0.5)
        for x in inputs
    ]
    halved = {name: limit / 2 for name, limit in limits.items()}
    return g.mul(g.op(type, halves, shape, None, None, **halved), 2.0)


@avoids(choices.lowest_score, releases=("2.47", "2.51"))
def keep_hidden_scores_in_range(target: Target, usual: float) -> float | None:
    """A softmax gives nonsense for a row in which a low score plus its mask is beyond fp16.

    This is the lowest score to which a mask of -60,000 can be added.
    """
    return -5500.0 if _keeps_nans(target) else None


@avoids(choices.bound_any, releases=("2.47", "2.51"))
def bound_scores_as_halves(g: Builder, scores: Value, low: float, high: float) -> Value | None:
    """A product passes on a key that is not a number, and a bound then has no effect."""
    if not _keeps_nans(g.target):
        return None
    return _as_halves(g, "ReluMinMax", [scores], scores.shape, min_value=low, max_value=high)


@repairs(*_BOUNDS, releases=("2.47", "2.51"), stage="values")
def bound_infinities_as_halves(g: Rewriter, op: Op) -> Value | None:
    """A mask's infinities pass through any bound."""
    if op.outputs[0].dtype.kind != "f" or not _keeps_nans(g.target):
        return None
    if not _may_be_infinite(g, op):
        return None
    limits = {name: float(limit) for name, limit in op.params.items()}
    return _as_halves(g, op.type, op.inputs, op.outputs[0].shape, **limits)


def _may_be_infinite(g: Rewriter, op: Op) -> bool:
    """Whether it reads what an input or a constant may give it, as a mask does.

    Activations come from products and norms, so they cost nothing more.
    """
    waiting, seen = list(op.inputs), set()
    while waiting:
        if (x := waiting.pop()) in seen or x.dtype.kind != "f" or x.is_weight:
            continue
        seen.add(x)
        if maker := g.producers.get(x):
            waiting += maker.inputs if maker.type in _PASSING_ON else ()
        elif not x.load or not np.isfinite(x.load()).all():
            return True
    return False
