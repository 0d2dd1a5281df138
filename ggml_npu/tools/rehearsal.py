"""Has the user's own llama.cpp program run a tiny model, to see whether it uses the device.

A program can list the device and still compute on the CPU.
"""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from ggml_npu.errors import NpuError

# ggml's CPU would give the right result too, so it may not stand in.
ONLY_THE_DEVICE = {"GGML_NPU_COMPILE": "wait", "GGML_NPU_CHECK": "fail"}

_LOOPBACK, _PATIENCE_SECONDS = "127.0.0.1", 600
_WIDTH = 64
_GENERATE = ("-c", "256", "-p", "a", "-n", "1")
_ARGUMENTS = {
    "llama-cli": (*_GENERATE, "--single-turn"),
    "llama-completion": (*_GENERATE, "-no-cnv"),
    "llama-bench": ("-p", "0", "-n", "1", "-r", "1"),
    "llama-server": ("-c", "256", "-np", "1", "--host", _LOOPBACK),
}


def knows(program: str) -> bool:
    return Path(program).stem in _ARGUMENTS


def uses_device(command: Sequence[str], variables: Mapping[str, str]) -> bool:
    """Raises `NpuError`, with the program's last words, if it fails."""
    with tempfile.TemporaryDirectory() as name:
        scratch, kind = Path(name), Path(command[0]).stem
        write_model(model := scratch / "tiny.gguf")
        # The last of two options counts, so ours follow the user's.
        arguments = [os.path.expanduser(command[0]), *command[1:], "-m", str(model)]
        arguments += _ARGUMENTS[kind]
        ours = {"GGML_NPU_CACHE": str(scratch / "cache"), "GGML_NPU_WEIGHTS": ""}
        variables = {**variables, **ours, **ONLY_THE_DEVICE, "GGML_NPU_STATS": ""}
        _run(arguments, variables, scratch / "log", is_server=kind == "llama-server")
        # A server that is stopped on Windows writes no counters, but it leaves its graphs.
        return any(scratch.glob("cache/*.graph"))


def _run(arguments: list[str], variables: Mapping[str, str], log: Path, is_server: bool) -> None:
    port = _free_port() if is_server else 0
    if is_server:
        arguments = [*arguments, "--port", str(port)]
    try:
        with log.open("wb") as output:
            process = subprocess.Popen(
                arguments, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            worked = (
                _ask_server(process, port) if is_server else not process.wait(_PATIENCE_SECONDS)
            )
        finally:
            process.kill()
            process.wait()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NpuError(str(error)) from None
    if not worked:
        lines = log.read_text(errors="replace").strip().splitlines() or ["it printed nothing"]
        causes = [line for line in lines if "error" in line.lower()] or lines[-1:]
        raise NpuError(f"it cannot run a tiny model: {causes[0].strip()}")


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as spare:
        return int(spare.getsockname()[1])


def _ask_server(process: "subprocess.Popen[bytes]", port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url, deadline = f"http://{_LOOPBACK}:{port}", time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=10):
            break
        time.sleep(0.1)
    request = json.dumps({"prompt": "a", "n_predict": 1}).encode()
    with contextlib.suppress(OSError), direct.open(f"{url}/completion", request, _PATIENCE_SECONDS):
        return True
    return False


def write_model(path: Path) -> None:
    """One layer of a Llama. It answers "a" to anything, since a server fails on stray bytes."""
    import gguf  # slow to import
    import numpy as np

    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "a"]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, kinds.NORMAL])
    random = np.random.default_rng(0)
    embedding = 1 + random.standard_normal((len(words), _WIDTH), np.float32)
    embedding[-1] = 8  # it is the output matrix too
    writer.add_tensor("token_embd.weight", embedding)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        matrix = random.standard_normal((_WIDTH, _WIDTH), np.float32) / 16
        writer.add_tensor(f"blk.0.{name}.weight", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
