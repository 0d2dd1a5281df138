"""The emulator on SmolLM2: what it costs, and whether it loses as much as the simulator does.

export GGML_NPU_WEIGHTS=int4 GGML_NPU_RANGES=smol.ranges
python -m benchmarks.emulator cost
python -m benchmarks.emulator divergence emulator
python -m benchmarks.emulator divergence htp
"""

import json
import os
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import click

from benchmarks.smollm2 import model_path
from ggml_npu import runtime
from ggml_npu.host.llama import Offload
from ggml_npu.host.session import BATCH, Session
from ggml_npu.host.tensors import Floats
from ggml_npu.tools.verify.compare import TEXT
from ggml_npu.tools.verify.judge import divergences


def family(process: int) -> Iterator[Path]:
    """Its folder in /proc, and those of its living descendants."""
    yield (folder := Path(f"/proc/{process}"))
    for children in folder.glob("task/*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def seconds_of(folder: Path) -> float:
    """With those of its children that have ended."""
    ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def peak_mb_of(folder: Path) -> int:
    return int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("device", type=click.Choice(["emulator", "htp"]))
def divergence(device: str) -> None:
    """From the F32 expansion, over 64 tokens. The second 32 read the KV cache."""
    os.environ["GGML_NPU_DEVICE"] = device

    def logits(path: Path, offload: Offload | None) -> Floats:
        with Session(path, offload, 256, "on") as session:
            tokens = session.tokenize(TEXT, 64)
            return session.run([tokens[:32], tokens[32:]])

    kld = divergences(logits(model_path(), Offload()), logits(model_path(expanded=True), None))
    counts = {name: runtime.stats()[name] for name in ("dispatches", "cpu_splits")}
    click.echo(json.dumps({"device": runtime.start().name, "mean_kld": kld.mean(), **counts}))


@main.command()
@click.option("--tokens", default=4096)
@click.option("--size", default="135M", type=click.Choice(["135M", "360M", "1.7B"]))
def cost(tokens: int, size: str) -> None:
    """Processor time and memory on Linux, with compiling. Every token is an output."""
    path = model_path(size=size)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"GGML_NPU_DEVICE": "emulator", "GGML_NPU_CACHE": cache}
        with Session(path, Offload(), tokens, "on") as session, session.start() as context:
            text = list(islice(cycle(session.tokenize(TEXT, tokens)), tokens))
            for start in range(0, tokens, BATCH):
                context.decode(text[start : start + BATCH], all_outputs=True)
            folders = list(family(os.getpid()))
            (emulator,) = (
                f for f in folders if b"ggml_npu.emulator" in (f / "cmdline").read_bytes()
            )
            result = {
                "processor_seconds": round(sum(map(seconds_of, folders)), 1),
                "of_the_emulator": seconds_of(emulator),
                "peak_mb": sum(map(peak_mb_of, folders)),
                "peak_mb_of_the_emulator": peak_mb_of(emulator),
                **{
                    name: runtime.stats()[name] for name in ("dispatches", "compiles", "cpu_splits")
                },
            }
    click.echo(json.dumps(result))


if __name__ == "__main__":
    main()
