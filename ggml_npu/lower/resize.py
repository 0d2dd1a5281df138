"""Padding, rolling and interpolation."""

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Array, Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import pad, take
from ggml_npu.shapes import rules

_NEAREST, _BILINEAR, _BICUBIC = 0, 1, 2
_ALIGN_CORNERS, _ANTIALIAS = 1 << 8, 1 << 9


@lowers("PAD", params="iiiiiiiii", moves=True, axes=rules.padded)
def pad_op(g: Dataflow, node: Node, *params: int) -> Value:
    x, circular = g.read(node.src(0)), params[8]
    for axis, before, after in zip((3, 2, 1, 0), params[0:8:2], params[1:8:2], strict=True):
        if circular:
            x = take(g, x, (np.arange(node.shape[axis]) - before) % x.shape[axis], axis)
        else:
            x = pad(g, x, axis, before, after)
    return x


@lowers("PAD_REFLECT_1D", params="ii", moves=True)
def pad_reflect(g: Dataflow, node: Node, before: int, after: int) -> Value:
    x = g.read(node.src(0))
    return take(g, x, np.pad(np.arange(x.shape[3]), (before, after), "reflect"), 3)


@lowers("ROLL", params="iiii", moves=True)
def roll(g: Dataflow, node: Node, *shifts: int) -> Value:
    x = g.read(node.src(0))
    for axis, shift in enumerate(reversed(shifts)):
        if cut := -shift % x.shape[axis]:
            x = g.concat([g.slice(x, axis, cut, x.shape[axis]), g.slice(x, axis, 0, cut)], axis)
    return x


def _places(old: int, new: int, aligned: bool, offset: float = 0) -> tuple[Array, float]:
    """Where each new sample lies among the old, rounded as ggml rounds it, and the zoom."""
    ends = aligned and old > 1 and new > 1
    zoom = np.float32(new - ends) / np.float32(old - ends)
    return (np.arange(new, dtype=np.float32) + np.float32(offset)) / zoom, float(zoom)


def _interpolation(old: int, new: int, mode: int) -> Array:
    """The [new, old] matrix that resamples one axis."""
    aligned = bool(mode & _ALIGN_CORNERS)
    offset = 0 if aligned else 0.5
    centres, zoom = _places(old, new, aligned, offset)
    if mode & 0xFF == _BILINEAR and mode & _ANTIALIAS:
        support, taps, centres = max(1, 1 / zoom), np.arange(old), centres[:, None]
        weights = np.maximum(1 - abs(taps - centres + offset) / support, 0)
        weights *= taps < np.floor(centres + support + offset)
        return np.asarray(weights / np.maximum(weights.sum(1, keepdims=True), 1e-30))
    centres = centres[:, None] - offset
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = abs(taps - centres), -0.75
    if mode & 0xFF == _BILINEAR:
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


@lowers("UPSCALE", params="i")
def upscale(g: Dataflow, node: Node, mode: int) -> Value:
    if mode & ~(_ALIGN_CORNERS | _ANTIALIAS) > _BICUBIC:
        raise Unsupported.not_written(f"interpolation mode {mode}")
    x = g.read(node.src(0))
    for axis in range(4 if mode & 0xFF == _NEAREST else 2):
        aligned = axis > 1 and bool(mode & _ALIGN_CORNERS)
        x = take(g, x, _places(x.shape[axis], node.shape[axis], aligned)[0].astype(int), axis)
    for axis in () if mode & 0xFF == _NEAREST else (3, 2):
        matrix = g.constant(_interpolation(x.shape[3], node.shape[axis], mode))
        x = g.permute(g.linear(x, matrix), (0, 1, 3, 2))
    return x
