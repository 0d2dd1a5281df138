"""Tiny random models that embed text, pictures or sound, each with one layer."""

import gguf
import numpy as np

from benchmarks.smollm2 import finish
from support.models import WORDS, Tiny

WIDTH, HIDDEN, HEADS, PATCH, MELS = 32, 48, 2, 16, 128


def _write(writer, shapes, gains=None):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        if len(shape) == 1 or name.endswith("bias"):
            values = name.endswith("weight") + 0.1 * values
        values *= (gains or {}).get(name, 1)
        writer.add_tensor(name, values.astype(np.float16 if len(shape) == 3 else np.float32))
    finish(writer)


def _layer(prefix, output, norms):
    matrices = dict.fromkeys(["attn_q", "attn_k", "attn_v", output], (WIDTH, WIDTH))
    matrices |= {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    weights = matrices | dict.fromkeys(norms, (WIDTH,))
    shapes = {f"{prefix}{name}.weight": shape for name, shape in weights.items()}
    biases = {f"{prefix}{name}.bias": shape[:1] for name, shape in weights.items()}
    del biases[f"{prefix}attn_k.bias"]
    return shapes | biases


def write_t5(path, layers=2, gains=None):
    writer = gguf.GGUFWriter(path, "t5")
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(layers)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_relative_attn_buckets_count(32)
    writer.add_decoder_start_token_id(0)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    writer.add_token_scores([0.0] * len(WORDS))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 3]
    )
    shapes = dict.fromkeys(["token_embd", "output"], (len(WORDS), WIDTH))
    for half, attentions in ("enc", ["attn"]), ("dec", ["attn", "cross_attn"]):
        layer = {f"{kind}_{part}": (WIDTH, WIDTH) for kind in attentions for part in "qkvo"}
        layer |= {f"{kind}_norm": (WIDTH,) for kind in [*attentions, "ffn"]}
        layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH))
        layer |= {"ffn_down": (WIDTH, HIDDEN)}
        shapes |= {f"{half}.blk.{i}.{name}": layer[name] for i in range(layers) for name in layer}
        shapes |= {f"{half}.blk.0.attn_rel_b": (32, HEADS), f"{half}.output_norm": (WIDTH,)}
    _write(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, gains)
    return path


def write_bert(path, pooling="MEAN", positions=128):
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(positions)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType[pooling])
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    writer.add_token_scores([0.0] * len(WORDS))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 3]
    )
    rows = {"token_embd": len(WORDS), "token_types": 2, "position_embd": positions}
    shapes = {f"{name}.weight": (count, WIDTH) for name, count in rows.items()}
    shapes |= {"token_embd_norm.weight": (WIDTH,), "token_embd_norm.bias": (WIDTH,)}
    shapes |= _layer("blk.0.", "attn_output", ["attn_output_norm", "layer_output_norm"])
    if pooling == "RANK":
        shapes |= {"cls.weight": (WIDTH, WIDTH), "cls.bias": (WIDTH,)}
        shapes |= {"cls.output.weight": (1, WIDTH), "cls.output.bias": (1,)}
    _write(writer, shapes)
    return path


def write_projector(path, kind="gemma3", width=Tiny.width, gains=None):
    """gemma3 brings pictures to one size, pixtral keeps their shape, and qwen2a takes sound."""
    writer = gguf.GGUFWriter(path, "clip")
    medium = "audio" if kind == "qwen2a" else "vision"
    writer.add_bool(f"clip.has_{medium}_encoder", True)
    writer.add_clip_projector_type(kind)
    numbers = {"embedding_length": WIDTH, "feed_forward_length": HIDDEN, "block_count": 1}
    numbers |= {"attention.head_count": HEADS, "projection_dim": width}
    if medium == "audio":
        numbers |= {"num_mel_bins": MELS}
        shapes = {"a.position_embd.weight": (1500, WIDTH)}
        for i, inputs in (1, MELS), (2, WIDTH):
            shapes |= {f"a.conv1d.{i}.weight": (WIDTH, inputs, 3), f"a.conv1d.{i}.bias": (WIDTH, 1)}
        shapes |= {"mm.a.fc.weight": (width, WIDTH), "mm.a.fc.bias": (width,)}
    else:
        numbers |= {"image_size": 8 * PATCH, "patch_size": PATCH}
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)
        writer.add_vision_use_gelu(True)
        shapes = {"v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH)}
    if kind == "gemma3":
        shapes |= {"v.position_embd.weight": (64, WIDTH), "mm.soft_emb_norm.weight": (WIDTH,)}
        shapes |= {"mm.input_projection.weight": (WIDTH, width)}
    elif kind == "pixtral":
        shapes |= {"mm.1.weight": (width, WIDTH), "mm.2.weight": (width, width)}
        shapes |= {"v.token_embd.img_break": (width,)}
    for name, number in numbers.items():
        writer.add_uint32(f"clip.{medium}.{name}", number)
    writer.add_float32(f"clip.{medium}.attention.layer_norm_epsilon", 1e-5)
    _write(writer, shapes | _layer(f"{medium[0]}.blk.0.", "attn_out", ["ln1", "ln2"]), gains)
    return path
