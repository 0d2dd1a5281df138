"""The processor time and the memory that SmolLM2 takes on the emulator. It needs Linux.

    GGML_NPU_WEIGHTS=int4 GGML_NPU_RANGES=smol.ranges python -m benchmarks.emulator

The cache starts empty, so the time includes compiling. Every token is an output.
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
from ggml_npu.tools.verify.compare import TEXT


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


@click.command(help=__doc__)
@click.option("--tokens", default=4096)
@click.option("--size", default="135M", type=click.Choice(["135M", "360M", "1.7B"]))
def main(tokens: int, size: str) -> None:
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
