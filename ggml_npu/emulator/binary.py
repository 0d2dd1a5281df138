"""The emulator's counterpart of a QNN context binary: graphs as JSON, and then their arrays.

It holds only data, so reading one from a cache or a bundle runs none of it as code.
"""

import hashlib
import json
import struct
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ggml_npu.emulator import numbers
from ggml_npu.emulator.ops import OPS
from ggml_npu.errors import NpuError
from ggml_npu.ir.graph import Array, Channels, Graph, Op, Value
from ggml_npu.ir.quantization import Quantization

_VERSION = 2
_HEADER = struct.Struct("<QQ")  # the version, and the size of the JSON


def write(graphs: Mapping[str, Graph]) -> bytes:
    arrays: list[Array] = []
    size = 0

    def place(array: Array) -> list[Any]:
        nonlocal size
        arrays.append(np.ascontiguousarray(array))
        size += array.nbytes
        return [array.dtype.name, array.shape, size - array.nbytes]

    def describe(value: Value) -> dict[str, Any]:
        about: dict[str, Any] = {"shape": value.shape, "dtype": value.dtype.name}
        about["quantization"] = value.quantization and vars(value.quantization)
        if not value.load:
            return about
        parts = _parts(value)
        digest = hashlib.sha256(repr((about, [part.shape for part in parts])).encode())
        for part in parts:
            digest.update(np.ascontiguousarray(part).view(np.uint8).data)
        if value.blocks:  # HTP expands packed weights to fp16
            about["dtype"] = "float16"
        if value.channels:
            about["scales"] = place(np.asarray(value.channels.load_scales(), np.float32))
        return about | {"parts": list(map(place, parts)), "digest": digest.hexdigest()}

    values: dict[Value, int] = {}

    def numbered(some: tuple[Value, ...]) -> list[int]:
        return [values.setdefault(value, len(values)) for value in some]

    def describe_op(op: Op) -> list[Any]:
        if op.type not in OPS:
            raise NpuError(f"the emulator does not know QNN's op {op.type}. Choose the device htp.")
        params = {name: value.tolist() for name, value in op.params.items()}
        return [op.type, numbered(op.inputs), numbered(op.outputs), params]

    described = {
        name: [numbered(graph.inputs), numbered(graph.outputs), list(map(describe_op, graph.ops))]
        for name, graph in graphs.items()
    }
    text = json.dumps({"graphs": described, "values": list(map(describe, values))}).encode()
    return b"".join([_HEADER.pack(_VERSION, len(text)), text, *(array.data for array in arrays)])


def _parts(value: Value) -> tuple[Array, ...]:
    """A constant's data. For a packed weight, `(data + offsets) * scales` is what it stands for."""
    assert value.load
    data = np.asarray(value.load(), value.dtype).reshape(value.shape)
    if blocks := value.blocks:
        pairs = np.asarray(blocks.load_pairs(), np.float32).reshape(-1, 2)
        return data.reshape(-1, blocks.size), pairs[:, 1:], pairs[:, :1]
    if (channels := value.channels) and channels.load_multiples:
        count = value.shape[-1]
        multiples = channels.load_multiples().astype(np.int8).reshape(count, -1).T.copy()
        steps = data.reshape(-1, channels.block, count) * multiples[:, None]  # from -128 to 120
        return (steps.reshape(value.shape),)
    return (data,)


def read(binary: memoryview, constants: MutableMapping[str, Array]) -> dict[str, Graph]:
    """Constants load as `numbers` holds them, once for all who share `constants`."""
    version, length = _HEADER.unpack_from(binary)
    if version != _VERSION:
        raise NpuError("it was compiled for another version of the emulator. Compile it again.")
    start = _HEADER.size + length
    described = json.loads(bytes(binary[_HEADER.size : start]))

    def array_at(dtype: str, shape: list[int], offset: int) -> Array:
        return np.ndarray(shape, dtype, binary, start + offset)

    def expand(about: dict[str, Any], like: Value) -> Array:
        data, *encoding = (array_at(*place) for place in about["parts"])
        if encoding:
            real: Array = data + encoding[0]
            real *= encoding[1]
            return numbers.round_to_half(real).reshape(like.shape)
        if like.dtype == np.int8 and not numbers.offset_of(like).any():
            return data.copy()  # a weight's steps take a quarter of the memory like this
        return numbers.decode(data, like)

    def value_of(about: dict[str, Any]) -> Value:
        shape, dtype = tuple(about["shape"]), np.dtype(about["dtype"])
        quantization = Quantization(**about["quantization"]) if about["quantization"] else None
        value = Value(shape, dtype, quantization=quantization)
        if "parts" not in about:
            return value
        real = constants.get(about["digest"])
        if real is None:
            real = constants[about["digest"]] = expand(about, value)
        if "scales" in about:
            scales = array_at(*about["scales"]).copy()
            value = replace(value, channels=Channels(partial(np.asarray, scales)))
        return replace(value, load=partial(np.asarray, real))

    values = list(map(value_of, described["values"]))

    def chosen(indices: list[int]) -> tuple[Value, ...]:
        return tuple(values[index] for index in indices)

    def op_of(type: str, inputs: list[int], outputs: list[int], params: dict[str, Any]) -> Op:
        return Op(type, chosen(inputs), chosen(outputs), {k: np.array(params[k]) for k in params})

    return {
        name: Graph(chosen(inputs), chosen(outputs), tuple(op_of(*op) for op in ops))
        for name, (inputs, outputs, ops) in described["graphs"].items()
    }
