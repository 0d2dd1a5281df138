"""A snapshot of part of a ggml graph. Shapes and strides are in NumPy's order, ggml's reversed."""

import math
from dataclasses import dataclass, field

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ggml_npu.qnn.graph import Array, Shape

__all__ = ["Node", "Tensor", "Type", "block_of"]


def block_of(type: Type) -> tuple[int, int]:
    """The elements and the bytes in a type's smallest unit."""
    return GGML_QUANT_SIZES[type]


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
    # These describe roots.
    constant: bool = False
    kept: bool = False  # what the graph writes to it must reach memory
    persistent: bool = False  # it outlives the graph, as a KV cache does
    data: Array | None = field(default=None, repr=False)  # a constant's bytes, except in a dry run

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
