"""The emulator's process. native/qnn/emulator.c starts it, and talks over its standard input."""

import io
import struct
import sys
from collections.abc import Sequence
from enum import IntEnum
from weakref import WeakValueDictionary

import numpy as np

from ggml_npu.emulator import binary
from ggml_npu.emulator.program import Program
from ggml_npu.errors import NpuError
from ggml_npu.ir.graph import Array

_REQUEST = struct.Struct("<QQ32sQ")  # its kind, the context, the graph's name, the body's size
_REPLY = struct.Struct("<QQ")  # whether it failed, and the size of the outputs or the message


class _Kind(IntEnum):
    LOAD = 1
    RUN = 2
    FREE = 3


class Server:
    def __init__(self, plugin: io.FileIO) -> None:
        self._plugin = plugin
        self._contexts: dict[int, dict[str, Program]] = {}
        # Each KV bucket has contexts of its own, and all of them hold the same weights.
        self._constants: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._inputs: Array = np.empty(0, np.uint8)  # kept, since new memory is slow to touch

    def serve(self) -> None:
        header = np.empty(_REQUEST.size, np.uint8)
        while True:
            kind, context, name, size = _REQUEST.unpack(self._read(header).data)
            if kind == _Kind.RUN and size > self._inputs.size:
                self._inputs = np.empty(size, np.uint8)
            body = self._read(
                self._inputs[:size] if kind == _Kind.RUN else np.empty(size, np.uint8)
            )
            try:
                self._reply(self._answer(kind, context, name.split(b"\0")[0].decode(), body))
            except Exception as error:
                message = str(error) if isinstance(error, NpuError) else repr(error)
                self._reply([np.frombuffer(message.encode(), np.uint8)], failed=True)

    def _answer(self, kind: int, context: int, name: str, body: Array) -> list[Array]:
        if kind == _Kind.LOAD:
            graphs = binary.read(body.data, self._constants)
            self._contexts[context] = {name: Program(graph) for name, graph in graphs.items()}
            return []
        if kind == _Kind.FREE:
            del self._contexts[context]
            return []
        program, inputs, start = self._contexts[context][name], [], 0
        for value in program.graph.inputs:
            inputs.append(body[start : start + value.nbytes].view(value.dtype))
            start += value.nbytes
        return program.run(inputs)

    def _read(self, data: Array) -> Array:
        done = 0
        while done < data.size:
            received = self._plugin.readinto(data[done:].data)
            if not received:
                sys.exit()
            done += received
        return data

    def _reply(self, parts: Sequence[Array], failed: bool = False) -> None:
        header = np.frombuffer(_REPLY.pack(failed, sum(part.nbytes for part in parts)), np.uint8)
        for part in (header, *parts):
            rest = part.data.cast("B")
            while rest:
                rest = rest[self._plugin.write(rest) :]
