"""A host's ggml tensors and functions, through ctypes."""

import ctypes as c
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_npu.host.bindings import address_of

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

F32 = 0
PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")  # ggml's CPU rounds their second operand to suit the first
_COMPUTE_FLAG = 16
_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_PLAIN = {"f32": "f4", "f64": "f8", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}


class Usage(IntEnum):
    STATE = 0  # it outlives a graph, as a KV cache does
    WEIGHTS = 1
    COMPUTE = 2


class Tensor(c.Structure):
    """The plugin refuses a ggml with another layout. Axes run from the innermost."""

    _fields_ = (
        ("type", c.c_int32),
        ("buffer", c.c_void_p),
        ("ne", c.c_int64 * 4),
        ("nb", c.c_size_t * 4),
        ("op", c.c_int32),
        ("params", c.c_int32 * 16),
        ("flags", c.c_int32),
        ("src", c.c_void_p * 10),
        ("view_src", c.c_void_p),
        ("view_offs", c.c_size_t),
        ("data", c.c_void_p),
        ("raw_name", c.c_char * 64),
    )

    @property
    def address(self) -> int:
        return c.addressof(self)

    @property
    def name(self) -> str:
        return str(self.raw_name.decode(errors="replace"))

    @property
    def root(self) -> "Tensor":
        return Tensor.from_address(self.view_src).root if self.view_src else self

    @property
    def offset(self) -> int:
        """In bytes, from the root."""
        return int(self.data - self.root.data)

    @property
    def sources(self) -> list["Tensor"]:
        """Without itself, which a cast lists."""
        return [Tensor.from_address(each) for each in self.src if each and each != self.address]

    def skip(self) -> None:
        """No backend will compute it."""
        self.flags &= ~_COMPUTE_FLAG


class InitParams(c.Structure):
    _fields_ = (("size", c.c_size_t), ("memory", c.c_void_p), ("no_alloc", c.c_bool))


class Traits(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("block_length", c.c_int64),
        ("interleave", c.c_int64),
        ("block_size", c.c_size_t),
        ("is_quantized", c.c_bool),
        ("to_float", c.CFUNCTYPE(None, c.c_void_p, c.c_void_p, c.c_int64)),
    )


class Ggml:
    """The ggml that a library is, or links against."""

    def __init__(self, library: c.CDLL) -> None:
        self._address = cache(partial(address_of, library=library))

    def call(self, name: str, *arguments: Any, result: Any = c.c_void_p) -> Any:
        """Calls `ggml_<name>`. An integer stands for a pointer as well."""
        words = [_word(each) for each in arguments]
        return c.CFUNCTYPE(result, *map(type, words))(self._address(f"ggml_{name}"))(*words) or 0

    def text(self, name: str, *arguments: Any) -> str:
        return str((self.call(name, *arguments, result=c.c_char_p) or b"").decode())

    def op(self, node: Tensor) -> str:
        return self.text("op_desc", node)

    def computes(self, node: Tensor) -> bool:
        return bool(node.flags & _COMPUTE_FLAG) and all(node.ne) and self.op(node) not in _VIEWS

    def usage(self, tensor: Tensor) -> Usage:
        buffer = tensor.root.buffer
        return Usage(self.call("backend_buffer_get_usage", buffer, result=c.c_int) if buffer else 2)

    def size(self, tensor: Tensor) -> int:
        return int(self.call("nbytes", tensor))

    def traits(self, type: int) -> Traits:
        return Traits.from_address(self.call("get_type_traits", type))

    def is_integer(self, type: int) -> bool:
        return _PLAIN.get(self.traits(type).name.decode(), "").startswith("i")

    def strides(self, type: int, ne: Sequence[int]) -> list[int]:
        """Those of a contiguous tensor."""
        traits = self.traits(type)
        row = ne[0] // traits.block_length * traits.block_size
        return [traits.block_size, row, row * ne[1], row * ne[1] * ne[2]]

    def read(self, root: Tensor) -> Bytes:
        data = np.empty(self.size(root), np.uint8)
        self.call("backend_tensor_get", root, data.ctypes.data, 0, data.nbytes)
        return data

    def values(self, tensor: Tensor) -> Floats:
        return self.decode(self.read(tensor.root), tensor.type, tensor.ne, tensor.nb, tensor.offset)

    def decode(
        self, data: Bytes, type: int, ne: Sequence[int], nb: Sequence[int], offset: int
    ) -> Floats:
        """A view of these bytes, expanded by ggml's own decoder, with axes in NumPy's order."""
        traits, shape = self.traits(type), tuple(ne)[::-1]
        if not all(shape):
            return np.zeros(shape, np.float32)
        counts = (*shape[:3], shape[3] // traits.block_length, traits.block_size)
        view = np.ndarray(counts, np.uint8, data, offset, (*tuple(nb)[::-1], 1))
        blocks = np.ascontiguousarray(view)
        if plain := _PLAIN.get(traits.name.decode()):
            return blocks.view(plain).reshape(shape).astype(np.float32, copy=False)
        values = np.empty(shape, np.float32)
        traits.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values


def _word(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return c.c_void_p(argument.address)
    if isinstance(argument, str):
        return c.c_char_p(argument.encode())
    return c.c_void_p(argument) if isinstance(argument, int) else argument
