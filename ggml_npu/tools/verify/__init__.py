"""Compares a model on a device with ggml's CPU, and finds the cause of a difference."""
