"""Downloads flan-t5-small, whose values overflow fp16, and writes it as an F32 GGUF file.

`python -m benchmarks.flan_t5` prints the file's path.
"""

import base64
import json
from pathlib import Path

import gguf
from safetensors.numpy import load_file

from benchmarks.smollm2 import download, finish, kept

REPOSITORY = "google/flan-t5-small"
_FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def model_path() -> Path:
    def write(path: Path) -> None:
        _convert(download(REPOSITORY, *_FILES), path)

    return kept("flan-t5-small-F32.gguf", write)


def _convert(source: Path, path: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "t5")
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["d_model"])
    writer.add_feed_forward_length(config["d_ff"])
    writer.add_block_count(config["num_layers"])
    writer.add_head_count(config["num_heads"])
    writer.add_key_length(config["d_kv"])
    writer.add_value_length(config["d_kv"])
    writer.add_layer_norm_rms_eps(config["layer_norm_epsilon"])
    writer.add_relative_attn_buckets_count(config["relative_attention_num_buckets"])
    writer.add_decoder_start_token_id(config["decoder_start_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    _add_tokenizer(writer, source, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, config["num_layers"])
    for original, data in sorted(load_file(source / "model.safetensors").items()):
        name = names.get_name(original, try_suffixes=[".weight"])
        assert name, f"{original} has no name in GGUF"
        writer.add_tensor(name, data)
    finish(writer)


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, words: int) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    pieces, kinds = tokenizer["model"]["vocab"], gguf.TokenType
    types = [kinds.NORMAL] * len(pieces) + [kinds.UNUSED] * (words - len(pieces))
    for token in tokenizer["added_tokens"]:
        types[token["id"]] = kinds.CONTROL
    types[tokenizer["model"]["unk_id"]] = kinds.UNKNOWN
    pieces += [(f"<unused{n}>", -1e4) for n in range(len(pieces), words)]
    writer.add_tokenizer_model("t5")
    writer.add_token_list([text for text, _ in pieces])
    writer.add_token_scores([score for _, score in pieces])
    writer.add_token_types(types)
    writer.add_add_space_prefix(True)
    writer.add_add_eos_token(True)
    normalizer = tokenizer["normalizer"]["normalizers"][0]
    writer.add_precompiled_charsmap(base64.b64decode(normalizer["precompiled_charsmap"]))


if __name__ == "__main__":
    print(model_path())
