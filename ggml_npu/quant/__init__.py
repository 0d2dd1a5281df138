"""Integer arithmetic: 16-bit activations, 8-bit or 4-bit weights, and an 8-bit KV cache."""
