"""What HTP's compiler gets wrong, and the ways around it. Importing a module registers them."""

from ggml_npu.passes.htp import (
    arithmetic,
    copies,
    infinities,
    lowering,
    movement,
    products,
    repairs,
)

__all__ = ["arithmetic", "copies", "infinities", "lowering", "movement", "products", "repairs"]
