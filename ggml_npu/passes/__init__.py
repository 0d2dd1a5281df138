"""From ggml's memory, views and in-place writes to the pure dataflow that QNN wants."""
