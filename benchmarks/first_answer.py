"""How soon stock llama-server answers with a cold cache, and whether it ever stalls.

python -m benchmarks.first_answer [first-token] [stalls]
"""

import json
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import gguf

from benchmarks import smollm2
from benchmarks.families.running import Process, Server
from benchmarks.performance.real_size import LLAMA_1B

_WAITS = ("compile", "check", "find signature")  # the spans of a trace that wait for the compiler
_QUESTION = "What is the capital of France, and which river runs through it?"
_VERSE = "Row, row, row your boat, gently down the stream, and count the sheep along the bank. "


def _write_1b(path: Path) -> None:
    """With a tokenizer, which a server needs."""
    reader = gguf.GGUFReader(LLAMA_1B.write(plain := path.with_suffix(".plain")))
    writer = gguf.GGUFWriter(path, LLAMA_1B.architecture)
    for key, field in reader.fields.items():
        if key.startswith(LLAMA_1B.architecture):
            writer.add_key_value(key, field.contents(), field.types[0])
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*words, *(f"w{n}" for n in range(len(words), LLAMA_1B.words))])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    smollm2.finish(writer)
    plain.unlink()


def first_token(model: Path, cache: Path | None) -> dict[str, float]:
    """Seconds from the server's start to its first token, for a prompt of 16.

    Processor time also counts the compiler's, and that of ending the server.
    """
    process, start = Process(cache, compiles="auto"), time.perf_counter()
    with process.server("-m", model, "-c", 4096) as server:
        server.post("completion", prompt=list(range(300, 316)), n_predict=1)
        wall = time.perf_counter() - start
    return {"wall": wall, "processor": process.seconds}


def compare_first_tokens() -> None:
    model = smollm2.kept("llama-1b-shape-with-words.gguf", _write_1b)
    with model.open("rb") as file:  # so that both find it in memory
        while file.read(1 << 24):
            pass
    with tempfile.TemporaryDirectory() as cache:
        alone, cold = first_token(model, None), first_token(model, Path(cache))
    for kind in alone:
        print(
            f"First token of the 1B shape, in {kind} time: {alone[kind]:.1f} s with no plugin, and "
            f"{cold[kind]:.1f} s with a cold cache. The limit is {1.5 * alone[kind] + 5:.1f} s."
        )


def _longest_gap(server: Server, prompt: str, tokens: int) -> float:
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    events = server.stream("completion", **request)
    times = [time.perf_counter() for _ in events]
    return max(later - earlier for earlier, later in pairwise(times))


def _spans(trace: Path) -> list[str]:
    text = trace.read_text().rstrip().removesuffix("]")
    spans = (event for event in json.loads(text + "]") if event["ph"] == "X")
    return [span["name"] for span in sorted(spans, key=lambda span: span["ts"])]


def _chat(server: Server, trace: Path | None) -> dict[str, float]:
    gaps = {"the first answer": _longest_gap(server, _QUESTION, 16)}
    while trace and "execute" not in _spans(trace):
        time.sleep(5)
        server.post("completion", prompt=_QUESTION, n_predict=1)
    gaps["as drafting begins"] = _longest_gap(server, _VERSE * 6, 48)
    gaps["past 512 tokens"] = _longest_gap(server, _VERSE * 23, 64)
    return gaps


def find_stalls() -> None:
    options = ["-m", smollm2.model_path(), "-c", 2048, "--spec-type", "ngram-simple"]
    options += ["--spec-ngram-simple-size-n", 4, "--spec-ngram-simple-size-m", 8]
    with Process(None).server(*options) as server:
        alone = _chat(server, None)
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.json")
        process = Process(Path(scratch, "cache"), compiles="auto")
        process.variables = {**process.variables, "GGML_NPU_TRACE": str(trace)}
        with process.server(*options) as server:
            cold = _chat(server, trace)
        spans = _spans(trace)
    for stage in alone:
        print(
            f"Longest gap, {stage}: {cold[stage]:.2f} s, and {alone[stage]:.2f} s with no plugin."
        )
    later = Counter(spans[spans.index("split") :])
    print(f"Waits for the compiler after the first split: {sum(later[name] for name in _WAITS)}.")
    print(process.counters)
    print(
        *(line for line in process.log.splitlines() if "ggml-npu" in line or "accept" in line),
        sep="\n",
    )


if __name__ == "__main__":
    parts = {"first-token": compare_first_tokens, "stalls": find_stalls}
    for name in sys.argv[1:] or parts:
        parts[name]()
