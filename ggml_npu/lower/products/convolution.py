"""Convolutions and pooling. ggml lists lengths from the innermost, and QNN has channels last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Array, Shape, Value, derive
from ggml_npu.ir.snapshot import Node
from ggml_npu.lower.table import lowers
from ggml_npu.qnn.ops import pad, take, total, where
from ggml_npu.shapes import rules

_LOWEST = float(np.finfo(np.float32).min)
_MAXIMUM = 0  # of ggml's pooling ops; the other is the average


@dataclass(frozen=True)
class _Sweep:
    """How a kernel moves along one axis."""

    length: int
    steps: int
    kernel: int
    stride: int
    padding: int
    dilation: int = 1


def _sweeps(image: Shape, result: Shape, kernel: Shape, params: Sequence[int]) -> list[_Sweep]:
    """`params` holds the strides, then the paddings, then any dilations, in ggml's order."""
    settings = np.reshape(params, (-1, len(image))).T[::-1].tolist()
    return [_Sweep(n, m, k, *s) for n, m, k, s in zip(image, result, kernel, settings, strict=True)]


def _taps(sweeps: Sequence[_Sweep]) -> Array:
    """[steps, taps]: the pixel under each tap at each step, or the pixel count in the padding."""
    places, inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
    for s in sweeps:
        at = np.arange(s.steps)[:, None] * s.stride + np.arange(s.kernel) * s.dilation - s.padding
        places = np.kron(places * s.length, np.ones_like(at)) + np.tile(at, places.shape)
        inside = np.kron(inside, (at >= 0) & (at < s.length))
    return np.where(inside, places, math.prod(s.length for s in sweeps))


def _windows(g: Dataflow, x: Value, sweeps: Sequence[_Sweep], fill: float = 0) -> Value:
    """[steps, taps, planes]: what the kernel sees of each plane of `x`."""
    pixels = g.permute(g.reshape(x, (-1, math.prod(s.length for s in sweeps))), (1, 0))
    taps = _taps(sweeps)
    pixels = pad(g, pixels, 0, 0, int(taps.max() == pixels.shape[0]), fill)
    return g.reshape(take(g, pixels, taps, 0), (*taps.shape, -1))


def _columns(g: Dataflow, x: Value, sweeps: Sequence[_Sweep], channels: int) -> Value:
    """[batch, steps, channels * taps]"""
    windows = _windows(g, x, sweeps)
    steps, taps, _ = windows.shape
    columns = g.permute(g.reshape(windows, (steps, taps, -1, channels)), (2, 0, 3, 1))
    return g.reshape(columns, (-1, steps, channels * taps))


@lowers("IM2COL", sources=2, params="iiiiiii")
def im2col(g: Dataflow, node: Node, *params: int) -> Value:
    kernel, x = node.src(0).shape, g.read(node.src(1))
    if params[6]:
        sweeps = _sweeps(x.shape[2:], node.shape[1:3], kernel[2:], params[:6])
        return _columns(g, x, sweeps, x.shape[1])
    sweeps = _sweeps(x.shape[3:], node.shape[2:3], kernel[3:], params[0:6:2])
    return _columns(g, x, sweeps, x.shape[2])


@lowers("IM2COL_3D", sources=2, params="iiiiiiiiii")
def im2col_3d(g: Dataflow, node: Node, *params: int) -> Value:
    x, channels = g.read(node.src(1)), params[9]
    result = (node.shape[0] * channels // x.shape[0], *node.shape[1:3])
    return _columns(g, x, _sweeps(x.shape[1:], result, node.src(0).shape[1:], params[:9]), channels)


def _filters(g: Dataflow, kernel: Value, order: Sequence[int]) -> Value:
    """A kernel in QNN's order. One that is a constant stays a constant."""
    if not (load := kernel.load):
        return g.permute(kernel, order)
    shape = [kernel.shape[axis] for axis in order]
    shaped = derive(np.reshape, [load], kernel.shape)
    return g.static(shape, kernel.dtype, derive(np.transpose, [shaped], tuple(order)))


def _convolved(g: Dataflow, op: str, x: Value, filters: Value, shape: Shape, *params: int) -> Value:
    """The image and the result have their channels last."""
    sx, sy, px, py, dx, dy = params
    borders = [[py, py], [px, px]]
    return g.op(op, [x, filters], shape, stride=[sy, sx], pad_amount=borders, dilation=[dy, dx])


@lowers("CONV_2D", "CONV_2D_DW", sources=2, params="iiiiii")
def conv_2d(g: Dataflow, node: Node, *params: int) -> Value:
    batch, channels, height, width = node.shape
    op = "Conv2d" if node.op == "CONV_2D" else "DepthWiseConv2d"
    filters = _filters(g, g.read(node.src(0)), (2, 3, 1, 0))
    x = g.permute(g.read(node.src(1)), (0, 2, 3, 1))
    y = _convolved(g, op, x, filters, (batch, height, width, channels), *params)
    return g.permute(y, (0, 3, 1, 2))


@lowers("CONV_3D", sources=2, params="iiiiiiiiiiii")
def conv_3d(g: Dataflow, node: Node, *params: int) -> Value:
    """Each layer of the result convolves an image that has the layers it sees as channels."""
    kernel, x = g.read(node.src(0)), g.read(node.src(1))
    (inputs, batch, outputs), (_, depth, height, width) = params[9:], node.shape
    taps = _taps(_sweeps(x.shape[1:2], (depth,), kernel.shape[1:2], params[2:9:3]))
    layers = g.permute(g.reshape(x, (batch, inputs, x.shape[1], -1)), (0, 2, 3, 1))
    seen = take(g, pad(g, layers, 1, 0, int(taps.max() == x.shape[1])), taps, 1)
    stacks = g.permute(g.reshape(seen, (batch * depth, -1, *seen.shape[2:])), (0, 2, 1, 3))
    images = g.reshape(stacks, (batch * depth, *x.shape[2:], -1))
    turned = _filters(g, g.reshape(kernel, (outputs, -1)), (1, 0))
    by_layer = _filters(g, g.reshape(turned, (inputs, kernel.shape[1], -1, outputs)), (2, 1, 0, 3))
    filters = g.reshape(by_layer, (*kernel.shape[2:], -1, outputs))
    shape = (batch * depth, height, width, outputs)
    y = _convolved(g, "Conv2d", images, filters, shape, *params[0:2], *params[3:5], *params[6:8])
    return g.permute(g.reshape(y, (batch, depth, -1, outputs)), (0, 3, 1, 2))


def _overlap_add(g: Dataflow, x: Value, stride: int, crop: int, length: int) -> Value:
    """From [steps, taps, planes] to [length, planes]: each step adds its taps `stride` further."""
    steps, taps, planes = x.shape
    at = np.arange(length)[:, None] + crop
    step = np.minimum(at // stride, steps - 1) - np.arange(min(steps, -(-taps // stride)))
    tap = at - step * stride
    places = np.where((step >= 0) & (tap < taps), step * taps + tap, steps * taps)
    has_gaps = (places == steps * taps).any()  # which read a row of zeros
    terms = take(g, pad(g, g.reshape(x, (-1, planes)), 0, 0, int(has_gaps)), places, 0)
    return g.reshape(total(g, g.reshape(terms, (length, -1, planes)), 1), (length, planes))


@lowers("COL2IM_1D", params="iii")
def col2im(g: Dataflow, node: Node, stride: int, channels: int, crop: int) -> Value:
    x = g.reshape(g.read(node.src(0)), (node.src(0).shape[2], channels, -1))
    return g.permute(_overlap_add(g, g.permute(x, (0, 2, 1)), stride, crop, node.shape[3]), (1, 0))


@lowers("CONV_TRANSPOSE_1D", sources=2, params="i__")  # ggml allows no padding or dilation
def conv_transpose_1d(g: Dataflow, node: Node, stride: int) -> Value:
    kernel, x = g.read(node.src(0)), g.read(node.src(1))
    _, inputs, outputs, taps = kernel.shape
    matrix = g.reshape(_filters(g, kernel, (0, 3, 2, 1)), (-1, inputs))
    terms = g.reshape(g.linear(g.permute(x, (0, 1, 3, 2)), matrix), (-1, taps, outputs))
    return g.permute(_overlap_add(g, terms, stride, 0, node.shape[3]), (1, 0))


@lowers("CONV_TRANSPOSE_2D", sources=2, params="i")
def conv_transpose_2d(g: Dataflow, node: Node, stride: int) -> Value:
    batch, channels, height, width = node.shape
    kernel = _filters(g, g.read(node.src(0)), (2, 3, 0, 1))
    y = g.op(
        "TransposeConv2d",
        [g.permute(g.read(node.src(1)), (0, 2, 3, 1)), kernel],
        (batch, height, width, channels),
        stride=[stride, stride],
        pad_amount=[[0, 0], [0, 0]],
    )
    return g.permute(y, (0, 3, 1, 2))


def _pool(g: Dataflow, x: Value, sweeps: Sequence[_Sweep], kind: int, counts: Array) -> Value:
    """QNN's own pooling ops refuse a window that lies wholly in the padding."""
    if kind == _MAXIMUM:
        pooled = g.reduce("ReduceMax", _windows(g, x, sweeps, _LOWEST), 1)
        if not (seen := _taps(sweeps).min(1) < math.prod(s.length for s in sweeps)).all():
            pooled = where(g, g.constant(seen[:, None, None], np.bool_), pooled, _LOWEST)
    else:
        pooled = total(g, g.mul(_windows(g, x, sweeps), g.constant(1 / counts[:, None, None])), 1)
    return g.permute(pooled, (2, 1, 0))


@lowers("POOL_1D", params="iiii", axes=rules.by_row)
def pool_1d(g: Dataflow, node: Node, kind: int, kernel: int, stride: int, padding: int) -> Value:
    x = g.read(node.src(0))
    sweeps = [_Sweep(x.shape[3], node.shape[3], kernel, stride, padding)]
    return _pool(g, x, sweeps, kind, np.maximum((_taps(sweeps) < x.shape[3]).sum(1), 1))


@lowers("POOL_2D", params="iiiiiii", axes=rules.pooled_rows)
def pool_2d(g: Dataflow, node: Node, kind: int, width: int, height: int, *params: int) -> Value:
    x = g.read(node.src(0))
    sweeps = _sweeps(x.shape[2:], node.shape[2:], (height, width), params)
    return _pool(g, x, sweeps, kind, np.array([width * height]))


@lowers("SSM_CONV", sources=2, axes=rules.convolved)
def ssm_conv(g: Dataflow, node: Node) -> Value:
    x, tokens = g.permute(g.read(node.src(0)), (0, 1, 3, 2)), node.shape[2]
    taps = _filters(g, g.read(node.src(1)), (0, 1, 3, 2))
    y = g.mul(g.slice(x, 2, 0, tokens), g.slice(taps, 2, 0, 1))
    for i in range(1, taps.shape[2]):
        y = g.add(y, g.mul(g.slice(x, 2, i, i + tokens), g.slice(taps, 2, i, i + 1)))
    return y
