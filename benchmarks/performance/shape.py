"""A model of Qwen3-0.6B's shape with random Q4_0 weights."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 1024, 3072, 16, 8, 128
VOCABULARY = 256  # small, so that the layers are what is measured
LAYERS = 2
EPSILON = 1e-6

_LAYER = {
    "attn_norm": (WIDTH,),
    "attn_q": (HEADS * HEAD_SIZE, WIDTH),
    "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_q_norm": (HEAD_SIZE,),
    "attn_k_norm": (HEAD_SIZE,),
    "attn_output": (WIDTH, HEADS * HEAD_SIZE),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}


def _shapes(layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd", (VOCABULARY, WIDTH)
    for index in range(layers):
        yield from ((f"blk.{index}.{name}", shape) for name, shape in _LAYER.items())
    yield "output_norm", (WIDTH,)
    yield "output", (VOCABULARY, WIDTH)


def write_model(path: Path, layers: int = LAYERS) -> Path:
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(layers)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    random = np.random.default_rng(0)
    for name, shape in _shapes(layers):
        values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        type = Type.Q4_0 if len(shape) == 2 else Type.F32
        data = gguf.quantize(values if len(shape) == 2 else 1 + values, type)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
