"""What each QNN op computes, before its result is rounded. Parameters have QNN's names."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ggml_npu.ir.graph import Array, Shape

# A function gets the op's inputs, then its parameters, then `shape`, that of its first result.
Function = Callable[..., Any]
OPS: dict[str, Function] = {}
MOVES: set[str] = set()  # their results are elements of their inputs, which need no rounding

_erf = np.vectorize(math.erf, otypes=[np.float32])


def computes(*types: str, moves: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPS.update(dict.fromkeys(types, function))
        if moves:
            MOVES.update(types)
        return function

    return register


def _by_element(function: Function) -> Function:
    return lambda *inputs, shape: function(*inputs)


def _reduction(function: Function) -> Function:
    return lambda x, axes, shape, keep_dims=False: function(x, tuple(axes), keepdims=True)


# Movement


@computes("Reshape", "Convert", "Quantize", "Dequantize", "Cast", moves=True)
def same_elements(x: Array, shape: Shape) -> Array:
    return x


@computes("Transpose", moves=True)
def transpose(x: Array, perm: Sequence[int], shape: Shape) -> Array:
    return x.transpose(perm)


@computes("StridedSlice", moves=True)
def strided_slice(x: Array, ranges: Sequence[Sequence[int]], shape: Shape) -> Array:
    return x[tuple(slice(*bounds) for bounds in ranges)]


@computes("Concat", moves=True)
def concat(*parts: Array, axis: int, shape: Shape) -> Array:
    return np.concatenate(parts, axis)


@computes("Tile", moves=True)
def tile(x: Array, multiples: Sequence[int], shape: Shape) -> Array:
    return np.tile(x, multiples)


@computes("Gather", moves=True)
def gather(x: Array, indices: Array, shape: Shape, axis: int = 0) -> Array:
    return np.take(x, indices, axis, mode="clip")


@computes("ScatterNd", moves=True)
def scatter(x: Array, indices: Array, rows: Array, shape: Shape) -> Array:
    result = x.copy()
    places = tuple(np.moveaxis(indices, -1, 0))
    result[places] = rows.reshape(indices.shape[:-1] + x.shape[indices.shape[-1] :])
    return result


@computes("ElementWiseSelect", moves=True)
def select(condition: Array, yes: Array, no: Array, shape: Shape) -> Array:
    return np.where(condition, yes, no)


# By element

_BY_ELEMENT: dict[str, Function] = {
    "ElementWiseAbs": np.abs,
    "ElementWiseAdd": np.add,
    "ElementWiseCeil": np.ceil,
    "ElementWiseCos": np.cos,
    "ElementWiseEqual": np.equal,
    "ElementWiseExp": np.exp,
    "ElementWiseFloor": np.floor,
    "ElementWiseGreater": np.greater,
    "ElementWiseGreaterEqual": np.greater_equal,
    "ElementWiseLess": np.less,
    "ElementWiseLessEqual": np.less_equal,
    "ElementWiseLog": np.log,
    "ElementWiseMaximum": np.maximum,
    "ElementWiseMinimum": np.minimum,
    "ElementWiseMultiply": np.multiply,
    "ElementWiseNeg": np.negative,
    "ElementWiseNotEqual": np.not_equal,
    "ElementWiseRound": np.rint,
    "ElementWiseRsqrt": lambda x: 1 / np.sqrt(x),
    "ElementWiseSign": np.sign,
    "ElementWiseSin": np.sin,
    "ElementWiseSquareRoot": np.sqrt,
    "ElementWiseSubtract": np.subtract,
    "Gelu": lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
}
OPS.update({type: _by_element(function) for type, function in _BY_ELEMENT.items()})


@computes("ElementWiseDivide")
def divide(a: Array, b: Array, shape: Shape) -> Array:
    return np.where(a == 0, a, a / b)  # on HTP, even if the divisor is 0 too


@computes("ReluMinMax")
def clamp(x: Array, min_value: float, max_value: float, shape: Shape) -> Array:
    return np.asarray(x.clip(min_value, max_value))


# Along an axis

_REDUCTIONS: dict[str, Function] = {
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceMin": np.min,
    "ReduceSum": np.sum,
}
OPS.update({type: _reduction(function) for type, function in _REDUCTIONS.items()})


@computes("Argmax")
def argmax(x: Array, axis: int, shape: Shape, keep_dims: bool = False) -> Array:
    return np.asarray(np.argmax(x, axis, keepdims=True))


@computes("TopK")
def top_k(x: Array, k: int, shape: Shape) -> tuple[Array, Array]:
    places = np.argsort(-x, -1, kind="stable")[..., :k]
    return np.take_along_axis(x, places, -1), places


@computes("Softmax")
def softmax(x: Array, shape: Shape, axis: int = -1) -> Array:
    terms: Array = x - x.max(axis, keepdims=True)
    np.exp(terms, out=terms)
    terms *= 1 / terms.sum(axis, keepdims=True)
    return terms


@computes("MaskedSoftmax")
def masked_softmax(x: Array, mask: Array, shape: Shape, axis: int = -1) -> Array:
    """It is no op of QNN's, but what HTP makes of several: see fusions.py."""
    return np.asarray(softmax(x + mask, shape, axis))


@computes("RmsNorm")
def rms_norm(
    x: Array, gain: Array, *bias: Array, epsilon: float, axes: Sequence[int], shape: Shape
) -> Array:
    """HTP's fp16 op ignores the bias, so the compiler only ever gives it zeros."""
    mean_square = np.mean(x * x, tuple(axes), keepdims=True)
    return np.asarray(x / np.sqrt(mean_square + epsilon) * gain)


@computes("LayerNorm")
def layer_norm(
    x: Array, gain: Array, *bias: Array, epsilon: float, axes: Sequence[int], shape: Shape
) -> Array:
    centred = x - np.mean(x, tuple(axes), keepdims=True)
    return _plus(rms_norm(centred, gain, epsilon=epsilon, axes=axes, shape=shape), bias)


@computes("L2Norm")
def l2_norm(x: Array, epsilon: float, axis: int, shape: Shape) -> Array:
    return np.asarray(x / np.sqrt(np.maximum(np.sum(x * x, axis, keepdims=True), epsilon)))


# Matmuls and convolutions

MATMULS = ("FullyConnected", "MatMul", "Conv2d", "DepthWiseConv2d", "TransposeConv2d")
_PIECE = 1 << 20  # weights


def _plus(x: Array, bias: Sequence[Array]) -> Array:
    return x + bias[0] if bias else x


def _product(a: Array, b: Array) -> Array:
    """A weight in bytes becomes float32 in pieces that fit the processor's cache."""
    if b.dtype != np.int8:
        return np.asarray(a @ b)
    width = max(_PIECE // b.shape[-2], 256)
    pieces = (b[..., at : at + width].astype(np.float32) for at in range(0, b.shape[-1], width))
    return np.concatenate([a @ piece for piece in pieces], -1)


@computes("FullyConnected")
def fully_connected(x: Array, weight: Array, *bias: Array, shape: Shape) -> Array:
    return _plus(_product(x.reshape(-1, weight.shape[1]), weight.T), bias)


@computes("MatMul")
def matmul(
    a: Array, b: Array, shape: Shape, transpose_in0: bool = False, transpose_in1: bool = False
) -> Array:
    a = a.swapaxes(-1, -2) if transpose_in0 else a
    b = b.swapaxes(-1, -2) if transpose_in1 else b
    return _product(a, b)


def _taps(
    image: Array, filters: Array, counts: Shape, stride: Sequence[int], dilation: Sequence[int]
) -> Iterator[tuple[Array, Array]]:
    """For each tap of the filters, the pixels that it meets, and its weights."""
    for y, x in np.ndindex(filters.shape[:2]):
        pixels = image[:, y * dilation[0] :: stride[0], x * dilation[1] :: stride[1]]
        yield pixels[:, : counts[1], : counts[2]], filters[y, x]


def _convolution(product: Function) -> Function:
    def convolve(
        x: Array,
        filters: Array,
        *bias: Array,
        stride: Sequence[int],
        pad_amount: Sequence[Sequence[int]],
        shape: Shape,
        dilation: Sequence[int] = (1, 1),
    ) -> Array:
        if any(map(any, pad_amount)):
            x = np.pad(x, np.array([(0, 0), *pad_amount, (0, 0)]))
        terms = (product(*tap) for tap in _taps(x, filters, shape, stride, dilation))
        return _plus(sum(terms, next(terms)), bias)

    return convolve


OPS["Conv2d"] = _convolution(_product)
OPS["DepthWiseConv2d"] = _convolution(np.multiply)


@computes("TransposeConv2d")
def transposed_convolution(
    x: Array,
    filters: Array,
    stride: Sequence[int],
    pad_amount: Sequence[Sequence[int]],
    shape: Shape,
) -> Array:
    (top, bottom), (left, right) = pad_amount
    batch, height, width, channels = shape
    result = np.zeros((batch, top + height + bottom, left + width + right, channels), np.float32)
    for pixels, weights in _taps(result, filters, x.shape, stride, (1, 1)):
        pixels += x @ weights
    return result[:, top : top + height, left : left + width]
