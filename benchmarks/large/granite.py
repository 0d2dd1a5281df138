"""Downloads IBM's Granite 3.1 1B-A400M, a mixture of experts, and writes it as a Q4_0 GGUF file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import safe_open

from benchmarks import smollm2

NAME = "granite-3.1-1b-a400m-instruct"


def granite_path() -> Path:
    return smollm2.kept(f"{NAME}-Q4_0.gguf", _write)


def _write(path: Path) -> None:
    source = smollm2.download(f"ibm-granite/{NAME}", *smollm2.LLAMA_FILES)
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "granitemoe")
    writer.add_name(NAME)
    smollm2.describe_llama(writer, config)
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    smollm2.add_tokenizer(writer, source, config, "refact")
    for name, data in _tensors(source / "model.safetensors", config):
        type = Type.Q4_0 if name.startswith("blk.") else Type.Q8_0
        if data.ndim == 1 or "ffn_gate_inp" in name:  # as llama.cpp's quantiser leaves a router
            type = Type.F32
        writer.add_tensor(name, gguf.quantize(data, type), raw_dtype=type)
    smollm2.finish(writer)


def _tensors(file: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(file, "numpy") as weights:
        for original in sorted(weights.keys()):
            data = weights.get_tensor(original).astype(np.float32)
            if "input_linear" in original:  # each expert's gate, and then its up projection
                layer = original.split(".")[2]
                for kind, half in zip(("gate", "up"), np.split(data, 2, 1), strict=True):
                    yield f"blk.{layer}.ffn_{kind}_exps.weight", np.ascontiguousarray(half)
                continue
            name = names.get_name(original, try_suffixes=[".weight"])
            assert name, f"{original} has no name in GGUF"
            is_turned = name.endswith(("attn_q.weight", "attn_k.weight"))
            yield name, smollm2.pair_neighbours(data, head_size) if is_turned else data
