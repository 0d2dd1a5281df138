"""A snapshot of part of a ggml graph. Shapes and strides are in NumPy's order, ggml's reversed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, NamedTuple

from gguf import GGML_QUANT_SIZES

from ggml_npu.ir.graph import Array, Deferred, Shape

__all__ = ["Node", "Seen", "Stored", "Tensor", "Type", "block_of"]


class Type(IntEnum):
    """ggml's types. The `gguf` package lacks the newest."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q8_1 = 9
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    Q8_K = 15
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I8 = 24
    I16 = 25
    I32 = 26
    I64 = 27
    F64 = 28
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43


_BLOCKS = {int(type): block for type, block in GGML_QUANT_SIZES.items()} | {
    Type.Q2_0: (64, 18),
    Type.F8_E4M3: (1, 1),
}


def block_of(type: Type) -> tuple[int, int]:
    """The elements and the bytes in a type's smallest unit."""
    return _BLOCKS[type]


@dataclass(frozen=True)
class Stored(Deferred):
    """Bytes of a constant that lies in the host's memory, and is known by its digest."""

    digest: bytes
    offset: int
    size: int
    fetch: ClassVar[Callable[["Stored"], Array]]  # the compiler's process supplies this

    def __call__(self) -> Array:
        return Stored.fetch(self)

    def __str__(self) -> str:
        return f"#{self.digest.hex()}[{self.offset}:{self.offset + self.size}]"


class Seen(NamedTuple):
    """What ggml's CPU has met in a tensor. `wire.schema.SEEN` describes each field."""

    peak: float = 0
    quiet: float = 0
    inner: float = 0
    has_infinities: bool = False


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view is a root, an offset and strides. It sees what was last written to that root."""

    index: int
    type: Type
    shape: Shape  # always four axes
    strides: Shape  # in bytes
    offset: int = 0  # in bytes, from the root
    view_of: "Tensor | None" = None
    op: str = ""  # empty unless this graph computes it
    sources: tuple["Tensor | None", ...] = field(default=(), repr=False)
    params: bytes = field(default=b"", repr=False)
    as_bits: bool = False  # its float32 values travel as int32, which no device rounds
    seen: Seen = Seen()  # noqa: RUF009  (it is a tuple). Zeros until the CPU has stood in.
    # These describe roots.
    constant: bool = False
    kept: bool = False  # what the graph writes to it must reach memory
    persistent: bool = False  # it outlives the graph, as a KV cache does
    stored: Stored | None = None  # a constant has this, except in a dry run

    @property
    def data(self) -> Array | None:
        """A constant's bytes, fetched from the host now."""
        return self.stored() if self.stored else None

    @property
    def root(self) -> "Tensor":
        return self.view_of or self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return block_of(self.type)[0] > 1

    @property
    def extent(self) -> int:
        """The bytes from its first to its last."""
        if not self.size:
            return 0
        length, size = block_of(self.type)
        counts = (*self.shape[:3], self.shape[3] // length)
        return size + sum((n - 1) * step for n, step in zip(counts, self.strides, strict=True))

    def src(self, position: int) -> "Tensor":
        """A source that this op always has."""
        source = self.sources[position]
        assert source is not None, f"{self.op} lacks source {position}"
        return source


Node = Tensor  # one with an op
