"""Runs models in llama-cpp-python, on QNN and on ggml's CPU."""

import contextlib
import functools

import numpy as np

import ggml_npu
from support.graphs import Comparison, counted

# A prompt, some decode steps, then a second turn on the same cache.
CHAT = [[1, 70, 71, 72, 73], [80], [81], [82], [90, 91, 92], [100]]


@functools.cache
def bindings():
    import llama_cpp

    ggml_npu.register()
    return llama_cpp


def load(path, on_qnn=True, **options):
    options = {"n_ctx": 512, "flash_attn": True, "n_threads": 1, "n_threads_batch": 1} | options
    layers = -1 if on_qnn else 0
    return contextlib.closing(
        bindings().Llama(str(path), n_gpu_layers=layers, verbose=False, **options)
    )


def step(model, tokens):
    """Appends the tokens, and returns the logits after the last."""
    model.eval(tokens)
    logits = bindings().llama_get_logits_ith(model.ctx, -1)
    return np.ctypeslib.as_array(logits, [model.n_vocab()]).copy()


def chat(path, turns=CHAT, on_qnn=True, **options):
    with load(path, on_qnn, **options) as model:
        return [step(model, tokens) for tokens in turns]


def compare(paths, turns=CHAT, **options):
    """`paths` are a model, and its weights expanded to F32 for the CPU."""
    expected, counts = counted(lambda: chat(paths[1], turns, on_qnn=False, **options))
    assert not counts["dispatches"]
    actual, counts = counted(lambda: chat(paths[0], turns, **options))
    return Comparison(actual, expected, counts)
