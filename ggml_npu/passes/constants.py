"""Reads views of the constants that are baked into a graph."""

import numpy as np
from gguf import quants

from ggml_npu.errors import Unsupported
from ggml_npu.ir import Tensor, Type, block_of
from ggml_npu.qnn.graph import Array

_PLAIN = {Type.F32: np.float32, Type.F16: np.float16, Type.I32: np.int32}


def check_decodable(type: Type) -> None:
    try:
        _decode(np.zeros((1, block_of(type)[1]), np.uint8), type)
    except NotImplementedError:
        raise Unsupported.not_written(f"{type.name} weights") from None


def blocks(tensor: Tensor) -> Array:
    """The tensor's bytes, one block of its type in each row."""
    length, size = block_of(tensor.type)
    shape = (*tensor.shape[:3], tensor.shape[3] // length, size)
    data = tensor.root.data
    if data is None:  # a dry run
        return np.zeros(shape, np.uint8).reshape(-1, size)
    view = np.ndarray(shape, np.uint8, data, tensor.offset, (*tensor.strides, 1))
    return np.ascontiguousarray(view).reshape(-1, size)


def values(tensor: Tensor) -> Array:
    return _decode(blocks(tensor), tensor.type).reshape(tensor.shape)


def _decode(data: Array, type: Type) -> Array:
    if type in _PLAIN:
        return data.view(_PLAIN[type])
    # The decoder loops over rows in Python, so it gets few and long ones.
    rows = np.gcd(len(data), 64)
    return quants.dequantize(data.reshape(rows, -1), type)
