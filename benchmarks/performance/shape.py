"""Published models' shapes with random weights: two of their layers, or all."""

from dataclasses import replace
from pathlib import Path

from benchmarks.performance.real_size import QWEN_4B, QWEN_600M, Model

LAYERS = 2
_WORDS = 256  # few, so that the layers are what is measured
WHOLE = {"Qwen3-0.6B": QWEN_600M, "Qwen3-4B": QWEN_4B}
SHAPES = {
    name: replace(whole, layers=LAYERS, words=_WORDS, mixed=False, is_loud=True)
    for name, whole in WHOLE.items()
}
MIXTURE = Model("qwen3moe", LAYERS, 1024, 16, 64, 512, _WORDS, mixed=False, experts_used=4)


def as_published(name: str, type: str = "Q4_0") -> Model:
    """As Q4_0 or Q4_K_M. llama.cpp's quantiser gives either's output matrix Q6_K."""
    return replace(WHOLE[name], mixed=type == "Q4_K_M", is_loud=True, has_output=True)


def write_model(path: Path, name: str = "Qwen3-0.6B") -> Path:
    """With no huge values, for which the default mode would have to learn scales."""
    return replace(SHAPES[name], is_loud=False).write(path)
