"""The library's half of native/base/npu.h."""

import ctypes as c
import os
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.errors import NpuError, Unsupported
from ggml_npu.ir.graph import Graph, Op
from ggml_npu.qnn.target import EMULATOR, Target
from ggml_npu.wire.recipe import Recipe, write_recipe
from ggml_npu.wire.records import read_sections
from ggml_npu.wire.schema import Frame, Section

LAYOUT = struct.Struct("<4q4q")  # lengths, then strides
BINDING = struct.Struct(f"<Q{LAYOUT.size}sq")  # npu_binding
_Take = c.CFUNCTYPE(None, c.c_int, c.POINTER(c.c_char), c.c_size_t)
_OUT = c.POINTER(c.c_void_p)


# Name: the result's type, then the arguments'.
_FUNCTIONS = {
    "npu_describe_device": (c.c_char_p, (c.c_char_p, c.c_void_p, c.c_void_p)),
    "npu_ask_compiler": (
        c.c_char_p,
        (c.c_char_p, c.c_int, c.c_char_p, c.c_size_t, c.POINTER(c.c_bool), _Take),
    ),
    "npu_qnn_folder": (c.c_char_p, ()),
    "npu_alloc": (c.c_char_p, (c.c_char_p, c.c_size_t, _OUT, c.POINTER(c.c_int))),
    "npu_free": (None, (c.c_void_p, c.c_size_t, c.c_int)),
    "npu_model_open": (c.c_char_p, (c.c_char_p, c.c_char_p, c.c_size_t, _OUT)),
    "npu_model_graph": (
        c.c_char_p,
        (c.c_void_p, c.c_char_p, c.c_void_p, c.c_char_p, c.c_size_t, _OUT),
    ),
    "npu_graph_run": (c.c_char_p, (c.c_void_p, c.c_char_p)),
    "npu_model_close": (None, (c.c_void_p,)),
}


@cache
def library() -> c.CDLL:
    loaded = runtime.library()
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


@dataclass(frozen=True)
class Started:
    kind: bytes  # as npu.h takes it
    target: Target
    description: str

    def validate(self, op: Op) -> None:
        self._ask(Frame.VALIDATE, op)

    def compile(self, graphs: Mapping[str, Graph]) -> bytes:
        return bytes(dict(read_sections(self._ask(Frame.COMPILE, Recipe(graphs))))[Section.BINARY])

    def _ask(self, question: Frame, subject: Op | Recipe) -> bytes:
        """Qualcomm's validator and compiler run in the plugin's child, where they may crash."""
        request, replies = write_recipe(subject), []
        take = _Take(lambda kind, data, size: replies.append((kind, data[:size])))
        cancelled = c.c_bool()
        arguments = (self.kind, question, request, len(request), cancelled, take)
        with ThreadPoolExecutor(1) as pool:  # so that Ctrl-C reaches this thread
            try:
                runtime.check(pool.submit(library().npu_ask_compiler, *arguments).result())
            finally:
                cancelled.value = True
        ((kind, reply),) = replies
        if kind == Frame.REFUSAL:
            raise Unsupported(os.fsdecode(reply))
        return bytes(reply)


@cache
def start(device: str | None) -> Started:
    """Starts "htp", "cpu", "gpu", a device by its full name, or the one that settings choose."""
    word = None if device is None else device.lower().removeprefix("qnn-")
    if word not in (None, "auto", *runtime.DEVICES):
        raise ValueError(
            f"there is no device {device!r}. Choose from {', '.join(runtime.DEVICES)}."
        )
    started = runtime.start(word)
    name = started.name
    if name == EMULATOR:
        raise NpuError("the emulator runs only ggml's graphs. Choose the device htp, cpu or gpu.")
    kind, soc, vtcm_mb = name.removeprefix("QNN-").encode(), c.c_uint32(), c.c_uint32()
    runtime.check(library().npu_describe_device(kind, c.byref(soc), c.byref(vtcm_mb)))
    return Started(kind, Target.of(name, soc.value, vtcm_mb.value), started.description)


def qnn_folder() -> Path:
    runtime.configure()
    return Path(os.fsdecode(library().npu_qnn_folder()))
