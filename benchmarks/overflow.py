"""Runs real models whose values overflow fp16, with no setting, beside ggml's CPU.

    GGML_NPU_DEVICE=htp python -m benchmarks.overflow t5
    GGML_NPU_DEVICE=htp python -m benchmarks.overflow smollm2

Each prompt is a new process of stock llama-completion. They share a cache that is empty at first.
"""

import json
import tempfile
from pathlib import Path

import click
import numpy as np
from safetensors.numpy import load_file

from benchmarks import flan_t5, smollm2
from benchmarks.accuracy import log_probabilities
from benchmarks.families.running import Process, llama_cpp
from benchmarks.performance.measure import isolated
from ggml_npu import register, runtime
from ggml_npu.host.llama import Offload
from ggml_npu.host.session import Encoder, Session

GAIN = 32
# In their answers, no two best logits are so near that rounding could swap them.
T5_PROMPTS = [
    "summarize: The town council voted on Monday to close the old bridge for repairs. Engineers "
    "had found cracks in two of its pillars, and buses will use the ferry until June.",
    "translate English to German: The house is small.",
]


def louder_smollm2(expanded: bool = False) -> Path:
    """Its residual stream is GAIN times that of SmolLM2-135M as Q4_0, and its logits the same."""

    def write(path: Path) -> None:
        source = smollm2.download("HuggingFaceTB/SmolLM2-135M-Instruct", *smollm2.LLAMA_FILES)
        config = json.loads((source / "config.json").read_bytes())
        config["rms_norm_eps"] *= GAIN**2
        weights = load_file(source / "model.safetensors")
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        for name, data in weights.items():
            if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
                weights[name] = data.astype(np.float32) * GAIN
        smollm2.write_llama(source, path, "SmolLM2-135M, louder", config, weights, expanded)

    return smollm2.kept(f"SmolLM2-135M-louder{'-as-F32' if expanded else ''}.gguf", write)


def texts(model: Path, reference: Path, prompt: str, tokens: int, cache: Path) -> dict[str, object]:
    command = [llama_cpp("llama-completion"), "-p", prompt, "-n", tokens, "--temp", 0, "-t", 1]
    command += ["-no-cnv", "--no-warmup", "-c", 256, "-m"]
    text = (process := Process(cache)).output(*command, model)
    return {
        "text": text.strip(),
        "same_as_cpu": text == Process(None).output(*command, reference),
        **{name: process.counters[name] for name in ("device", "dispatches", "cpu_splits")},
    }


def encoder_error() -> dict[str, object]:
    def encoded(offload: Offload | None) -> np.ndarray:
        with Session(flan_t5.model_path(), offload, 256, "auto") as session:
            return Encoder(session).run([session.tokenize(T5_PROMPTS[0], 256)])

    actual, expected = encoded(Offload()), encoded(None)
    error = runtime.measure_error(actual, expected, len(expected), is_fp16=True)
    return {"encoder_error": error, "tokens": len(expected), **_counts()}


def divergence(tokens: int) -> dict[str, object]:
    """From the unedited model, expanded to F32."""
    import llama_cpp as _  # noqa: F401  (the host to register with)

    expected = log_probabilities(smollm2.model_path(expanded=True), 0, [0, tokens], True)[0]
    register()
    actual = log_probabilities(louder_smollm2(), -1, [0, tokens], True)[0]
    mean = (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
    return {"mean_kld": mean, "tokens": tokens, **_counts()}


def _counts() -> dict[str, int]:
    return {name: runtime.stats()[name] for name in ("dispatches", "cpu_splits")}


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(["t5", "smollm2"]))
@click.option("--tokens", default=24, help="The most that a prompt generates.")
def main(name: str, tokens: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        if name == "t5":
            for prompt in T5_PROMPTS:
                path = flan_t5.model_path()
                click.echo(json.dumps(texts(path, path, prompt, tokens, cache)))
            click.echo(json.dumps(isolated({"cache": cache}, encoder_error)))
        else:
            paths = louder_smollm2(), smollm2.model_path(expanded=True)
            click.echo(json.dumps(texts(*paths, "The capital of France is", tokens, cache)))
            for _ in range(2):  # with every token an output, the last layer has more to learn
                click.echo(json.dumps(isolated({"cache": cache}, divergence, 64)))


if __name__ == "__main__":
    main()
