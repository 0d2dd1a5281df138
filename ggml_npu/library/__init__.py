"""The public library: tensors, a graph builder, and compiled models."""
