"""Rotary position embeddings. The host works out the angles, which are too large for fp16."""

import math

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Array, Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.shapes import rules
from ggml_npu.wire.plan import ROTATION

# ggml's NORMAL turns adjacent channels together. The other modes pair the two halves, and from
# _SECTIONS on a token has four positions.
_ADJACENT, _HALVES, _SECTIONS, _VISION, _INTERLEAVED = 0, 2, 8, 24, 40


def _yarn_ramp(pairs: int, dims: int, context: int, base: float, betas: Array, exact: int) -> Array:
    """For each pair, from 1 where its frequency is kept to 0 where it is scaled."""
    with np.errstate(divide="ignore"):
        low, high = dims * np.log(context / (betas * 2 * math.pi)) / (2 * math.log(base))
    if not exact:
        low, high = np.floor(low), np.ceil(high)
    low, high = max(0, low), min(dims - 1, high)
    return np.asarray(1 - np.clip((np.arange(pairs) - low) / max(0.001, high - low), 0, 1))


def _sections(pairs: int, mode: int, lengths: Array) -> tuple[Array, Array]:
    """For each pair, which position turns it, and the step of its frequency."""
    steps = np.arange(pairs)
    if mode < _SECTIONS:
        return np.zeros_like(steps), steps
    place = steps % lengths.sum()
    if mode == _INTERLEAVED:
        return np.where(place < 3 * lengths[place % 3], place % 3, 3), steps
    starts = lengths.cumsum() - lengths
    section = np.searchsorted(starts, place, side="right") - 1
    if mode == _VISION:  # each section starts again, unless it follows an empty one
        restarts = (section == 0) | (lengths[section - 1] > 0)
        steps = np.where(restarts, place - starts[section], steps)
    return section, steps


@lowers("ROPE", "ROPE_BACK", sources=3, params="_iiiiffffffiiiii", axes=rules.rotated)
def rope(
    g: Dataflow, node: Node, dims: int, mode: int, exact: int, context: int, *rest: float
) -> Value:
    base, scale, extrapolation, magnitude, *betas = rest[:6]
    start = int(rest[10])
    if mode not in (_ADJACENT, _HALVES, _SECTIONS, _VISION, _INTERLEAVED):
        raise Unsupported.not_written(f"RoPE mode {mode}")
    if not dims:
        return g.read(node.src(0))

    pairs = np.zeros(dims if mode == _VISION else dims // 2, ROTATION)
    pairs["section"], steps = _sections(len(pairs), mode, np.array(rest[6:10], int))
    # ggml rounds this ratio to float32, and large positions show the difference.
    ratio = float(np.float32(base ** float(np.float32(-2 / dims))))
    frequency = scale * ratio**steps
    if extrapolation:
        kept = extrapolation * _yarn_ramp(len(pairs), dims, context, base, np.array(betas), exact)
        frequency *= 1 - kept + kept / scale
        magnitude *= 1 - 0.1 * math.log(scale)
    pairs["frequency"] = frequency if node.op == "ROPE" else -frequency
    pairs["magnitude"], pairs["factor"] = magnitude, np.arange(len(pairs))

    # Each channel gets its own angle, negative for the first of a pair, so that one formula
    # serves both: x * cos + partner * sin.
    backward = pairs.copy()
    backward["frequency"] *= -1
    table = np.stack([backward, pairs], axis=1 if mode == _ADJACENT else 0).ravel()
    factors = node.sources[2] and g.on_host(node.src(2))
    codes = g.forms.table_quantization(node, magnitude)
    angles = g.ports.rotary(g.on_host(node.src(1)), factors, node.shape[1], table, codes)
    cos, sin = g.slice(angles, 0, 0, 1), g.slice(angles, 0, 1, 2)

    x = g.read(node.src(0))
    stop = start + len(table)
    turning = g.slice(x, 3, start, stop)
    turned = g.add(g.mul(turning, cos), g.mul(_partners(g, turning, mode), sin))
    before = [g.slice(x, 3, 0, start)] if start else []
    after = [g.slice(x, 3, stop, x.shape[3])] if stop < x.shape[3] else []
    return g.concat([*before, turned, *after], 3)


def _partners(g: Dataflow, x: Value, mode: int) -> Value:
    dims = x.shape[3]
    if mode != _ADJACENT:
        return g.concat([g.slice(x, 3, dims // 2, dims), g.slice(x, 3, 0, dims // 2)], 3)
    if g.target.is_htp:  # its matrix unit swaps neighbours many times faster than a Gather
        return g.matmul(x, g.constant(np.eye(dims)[np.arange(dims) ^ 1]))
    return g.gather(x, g.constant(np.arange(dims) ^ 1, np.int32), 3)
