"""One function for each ggml op. The table that they fill is the set of supported ops."""

from ggml_npu.lower import (  # noqa: F401  (importing a family registers its ops)
    activation,
    attention,
    convolution,
    elementwise,
    experts,
    movement,
    norm,
    product,
    recurrence,
    reduction,
    resize,
    rope,
    sparse,
    streams,
    triangle,
)
from ggml_npu.lower.table import LOWERINGS, MOVES, lower

__all__ = ["LOWERINGS", "MOVES", "lower"]
