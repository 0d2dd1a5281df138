"""Building, validating and compiling QNN graphs. Nothing here knows ggml."""
