"""What HTP's compiler gets wrong, and the ways around it. Importing a module registers them."""

from ggml_npu.htp import (
    arithmetic,
    copies,
    infinities,
    layouts,
    lowering,
    movement,
    products,
)

__all__ = ["arithmetic", "copies", "infinities", "layouts", "lowering", "movement", "products"]
