"""One function for each ggml op. The table that they fill is the set of supported ops."""

from ggml_npu.lower import attention, elementwise, movement, norm, product, rope
from ggml_npu.lower.table import LOWERINGS, lower

__all__ = ["LOWERINGS", "attention", "elementwise", "lower", "movement", "norm", "product", "rope"]
