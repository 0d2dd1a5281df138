"""Hides cells from a softmax, whatever their scores.

HTP fuses the sum of scores and mask into its softmax, and any other way to mask costs a prefill ten
times as much. So scores are bounded, which is free after a product, and the mask outweighs them.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ggml_npu.ir.graph import Value
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.choices import bound_any, lowest_score, masks_in_parts
from ggml_npu.qnn.ops import above, where
from ggml_npu.wire.schema import MASKED as MASKED


def masked(g: Builder) -> float:
    return MASKED if g.target.compute_type == np.float16 else -1e30


def widened(g: Builder, mask: Value) -> Value:
    """A mask that hides with `MASKED`, for the range of the device's scores."""
    return mask if masked(g) == MASKED else where(g, above(g, mask, MASKED), mask, masked(g))


def _within(g: Builder, x: Value, low: float, high: float) -> Value:
    """Finite, even where `x` is not a number."""
    return g.op("ReluMinMax", [x], min_value=low, max_value=high)


def bounded(g: Builder, scores: Value, of_any_keys: bool = False) -> Value:
    """So that the highest score, hidden, stays far below the lowest.

    In a decoder's step the host keeps keys finite. Elsewhere they may be anything.
    """
    high = masked(g) * -29 / 60
    low = lowest_score(g.target, -high)
    if of_any_keys:
        return bound_any(g, scores, low, high)
    return _within(g, scores, low, high)


def finite(g: Builder, values: Value) -> Value:
    """A hidden cell gets a weight of 0, which must not meet an infinity."""
    largest = float(np.finfo(values.dtype).max)
    return _within(g, values, -largest, largest)


def with_mask(g: Builder, parts: Sequence[Value], mask: Value, repeats: int = 1) -> Value:
    """Bounded scores side by side, plus the mask. Their rows hold the mask's `repeats` times."""
    rows, length = mask.shape[2:]
    if not masks_in_parts(g.target, rows, length):
        parts = [g.concat(parts, 3)]
    elif len(parts) == 1:
        middle = 1 << (length - 1).bit_length() - 1
        parts = [g.slice(parts[0], 3, 0, middle), g.slice(parts[0], 3, middle, length)]
    edges = itertools.accumulate((part.shape[3] for part in parts), initial=0)
    masks = [g.concat([g.slice(mask, 3, *each)] * repeats, 2) for each in itertools.pairwise(edges)]
    return g.concat(list(map(g.add, parts, masks)), 3)
