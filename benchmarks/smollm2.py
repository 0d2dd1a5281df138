"""Downloads a SmolLM2 and writes it as a GGUF file, without PyTorch.

`python -m benchmarks.smollm2` prints the path of SmolLM2-135M-Instruct as Q4_0.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

LLAMA_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def work_folder() -> Path:
    """Where downloads and host builds are kept. The Makefile uses the same."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ggml-npu-dev")


def download(repository: str, *files: str) -> Path:
    """Returns their folder. Naming each file suits mirrors that cannot list a repository."""
    (folder,) = {Path(hf_hub_download(repository, name)).parent for name in files}
    return folder


def kept(name: str, write: Callable[[Path], None]) -> Path:
    """A file of the work folder, which `write` makes if it is missing."""
    path = work_folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        write(partial)
        partial.replace(path)
    return path


def model_path(expanded: bool = False, size: str = "135M", type: str = "Q4_0") -> Path:
    """The file, or with `expanded` the very same weights stored as F32."""
    name = f"SmolLM2-{size}-Instruct"

    def write(path: Path) -> None:
        if type not in ("Q4_0", "F32"):
            original = model_path(False, size, type if expanded else "F32")
            return _convert(original, path, "ALL_F32" if expanded else f"MOSTLY_{type}")
        source = download(f"HuggingFaceTB/{name}", *LLAMA_FILES)
        config = json.loads((source / "config.json").read_bytes())
        weights = load_file(source / "model.safetensors")
        return write_llama(source, path, name, config, weights, expanded, type == "Q4_0")

    return kept(f"{name}-{type}{'-as-F32' if expanded else ''}.gguf", write)


def _convert(source: Path, path: Path, file_type: str) -> None:
    """With llama.cpp's own quantiser."""
    import llama_cpp

    about = llama_cpp.llama_model_quantize_default_params()
    about.ftype, about.allow_requantize = gguf.LlamaFileType[file_type], True
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(path), about):
        raise RuntimeError(f"llama.cpp cannot convert {source}")


def write_llama(
    source: Path,
    path: Path,
    title: str,
    config: dict[str, Any],
    weights: dict[str, NDArray[Any]],
    expanded: bool,
    is_quantized: bool = True,
) -> None:
    """`source` is the folder of its tokenizer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(title)
    kinds = gguf.LlamaFileType
    writer.add_file_type(kinds.MOSTLY_Q4_0 if is_quantized and not expanded else kinds.ALL_F32)
    describe_llama(writer, config)
    add_tokenizer(writer, source, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for original, stored in sorted(weights.items()):
        name = names.get_name(original, try_suffixes=[".weight"])
        assert name, f"{original} has no name in GGUF"
        data = stored.astype(np.float32)
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            data = pair_neighbours(data, head_size)
        # 4 bits would harm the output matrix most, which may also be the embedding.
        type = Type.F32 if data.ndim == 1 else Type.Q4_0 if name.startswith("blk.") else Type.Q8_0
        data = gguf.quantize(data, type := type if is_quantized else Type.F32)
        if expanded:
            data, type = gguf.dequantize(data, type), Type.F32
        writer.add_tensor(name, data, raw_dtype=type)
    finish(writer)


def describe_llama(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def pair_neighbours(weight: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """The checkpoint turns channel i with i + half a head; llama.cpp turns neighbours."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_tokenizer(
    writer: gguf.GGUFWriter, source: Path, config: dict[str, Any], splitter: str = "smollm"
) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | added
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(vocabulary[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


if __name__ == "__main__":
    print(model_path())
