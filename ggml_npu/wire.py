"""What the plugin and the compiler exchange. native/wire.h is the other side."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.ir import Tensor, Type
from ggml_npu.qnn import abi
from ggml_npu.qnn.graph import Array, Shape, Value

VERSION = 1
FRAME = struct.Struct("<IIQ")  # kind, tensor count, size
TENSOR = struct.Struct("<24sIIi10i64s4xq4q4q")
PORT = struct.Struct("<4I8IIiiIII4q4q5q")
MANIFEST = struct.Struct("<IIQQ")
ROTATION = np.dtype(
    [("frequency", "<f4"), ("magnitude", "<f4"), ("section", "<i4"), ("factor", "<i4")]
)
_CONSTANT, _KEPT, _PERSISTENT = 1, 2, 4
_BINARY_ALIGNMENT = 64


class Frame(IntEnum):
    SUPPORTS = 1
    COMPILE = 2
    RESULT = 3
    REFUSAL = 4
    ERROR = 5
    PROGRESS = 6


class PortKind(IntEnum):
    VIEW = 0
    RANGE = 1
    INDEX = 2
    ROWS = 3
    ROTARY = 4
    BLANK = 5


@dataclass(frozen=True)
class Port:
    """An input or output of a QNN graph, and how C fills it or where C puts it."""

    value: Value
    kind: PortKind
    span: Tensor | None
    shape: Shape  # the port's elements along the span's four axes
    order: Sequence[int] = (0, 1, 2, 3)  # those axes, from the outermost in the port's memory
    other: Tensor | None = None
    converts: bool = False
    fill: int = 0
    args: Sequence[int] = ()
    table: bytes = b""


def read_snapshot(body: Array, count: int) -> list[Tensor]:
    """Parses `count` records. The bytes of the constants follow them, except in a dry run."""
    position = count * TENSOR.size
    has_data = len(body) > position
    tensors: list[Tensor] = []
    for index, record in enumerate(TENSOR.iter_unpack(body[:position].tobytes())):
        op, type_id, flags, root = record[:4]
        try:
            type = Type(type_id)
        except ValueError:
            raise Unsupported.not_written(f"ggml's type {type_id}") from None
        tensor = Tensor(
            index=index,
            type=type,
            shape=record[19:15:-1],
            strides=record[23:19:-1],
            offset=record[15],
            view_of=tensors[root] if root != index else None,
            op=op.rstrip(b"\0").decode(),
            sources=tuple(tensors[i] if i >= 0 else None for i in record[4:14]),
            params=record[14],
            constant=bool(flags & _CONSTANT),
            kept=bool(flags & _KEPT),
            persistent=bool(flags & _PERSISTENT),
        )
        if tensor.constant and has_data:
            tensor = replace(tensor, data=body[position : position + tensor.extent])
            position += tensor.extent
        tensors.append(tensor)
    return tensors


def write_cut(nodes: int) -> bytes:
    """The result that asks for the first `nodes` nodes as a graph of their own."""
    return MANIFEST.pack(nodes, 0, 0, 0)


def write_manifest(
    inputs: Sequence[Port], outputs: Sequence[Port], ids: Mapping[Value, int], binary_size: int
) -> bytes:
    """All of a result that comes before its context binary."""
    ports, tables = b"", b""
    for position, port in enumerate([*inputs, *outputs]):
        if port.table:
            port = replace(port, args=(len(tables), len(port.table)))
            tables += port.table
        ports += _write_port(port, ids[port.value], is_output=position >= len(inputs))
    tables += bytes(-(MANIFEST.size + len(ports) + len(tables)) % _BINARY_ALIGNMENT)
    return MANIFEST.pack(0, len(inputs) + len(outputs), len(tables), binary_size) + ports + tables


def _write_port(port: Port, tensor_id: int, is_output: bool) -> bytes:
    value = port.value
    strides, step = [0] * 4, value.dtype.itemsize
    for axis in reversed(port.order):
        strides[axis] = step
        step *= port.shape[axis]
    return PORT.pack(
        tensor_id,
        abi.DATA_TYPES[value.dtype.name],
        is_output,
        len(value.shape),
        *_padded(value.shape, 8),
        port.kind,
        port.span.index if port.span else -1,
        port.other.index if port.other else -1,
        value.dtype.itemsize,
        port.converts,
        port.fill,
        *reversed(port.shape),
        *reversed(strides),
        *_padded(port.args, 5),
    )


def _padded(items: Sequence[int], length: int) -> list[int]:
    return [*items, *[0] * (length - len(items))]
