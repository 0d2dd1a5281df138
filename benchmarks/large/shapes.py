"""Published shapes with random weights."""

from collections.abc import Iterator
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from benchmarks.performance.real_size import QWEN_4B, Model
from benchmarks.smollm2 import kept


class Untied(Model):
    """Its output matrix is apart from its embedding."""

    def _tensors(self) -> Iterator[tuple[str, tuple[int, ...], Type]]:
        (_, shape, wide), *others = super()._tensors()
        yield "token_embd", shape, Type.Q4_K
        yield from others
        yield "output", shape, wide


SHAPES = {"4b": QWEN_4B, "8b": Untied("qwen3", 36, 4096, 32, 128, 12288, 151_936)}


def shape_path(size: str) -> Path:
    def write(path: Path) -> None:
        SHAPES[size].write(path)

    return kept(f"qwen3-{size}-shape-Q4_K_M.gguf", write)
