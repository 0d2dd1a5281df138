"""The library's half of native/npu.h."""

import ctypes as c
import os
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.qnn.target import Target

LAYOUT = struct.Struct("<4q4q")  # lengths, then strides
BINDING = struct.Struct(f"<Q{LAYOUT.size}sq")  # npu_binding
_OUT = c.POINTER(c.c_void_p)


class _Facts(c.Structure):
    _fields_ = (
        ("library", c.c_char_p),
        ("soc", c.c_uint64),
        ("packed", c.c_uint64),
        ("timeout_seconds", c.c_uint64),
    )


# Name: the result's type, then the arguments'.
_FUNCTIONS = {
    "npu_describe_device": (c.c_char_p, (c.c_char_p, c.POINTER(_Facts))),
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
    library: Path
    target: Target
    timeout_seconds: int


def start(device: str | None) -> Started:
    """Starts "htp", "cpu", "gpu", a device by its full name, or the one that settings choose."""
    word = None if device is None else device.lower().removeprefix("qnn-")
    if word not in (None, "auto", *runtime.DEVICES):
        raise ValueError(
            f"there is no device {device!r}. Choose from {', '.join(runtime.DEVICES)}."
        )
    name = runtime.start(word).name
    kind, facts = name.removeprefix("QNN-").encode(), _Facts()
    runtime.check(library().npu_describe_device(kind, facts))
    target = Target.of(name, facts.soc, bool(facts.packed))
    return Started(kind, Path(os.fsdecode(facts.library)), target, facts.timeout_seconds)


def qnn_folder() -> Path:
    runtime.configure()
    return Path(os.fsdecode(library().npu_qnn_folder()))
