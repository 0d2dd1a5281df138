"""The NPU's arithmetic in NumPy: what each op of a graph means, and how its result is rounded."""
