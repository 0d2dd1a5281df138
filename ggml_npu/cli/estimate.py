import contextlib
import os
from dataclasses import asdict
from pathlib import Path

import click

from ggml_npu import runtime
from ggml_npu.cli.options import json_flag, print_json, settings
from ggml_npu.hosts.llama import Chat


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--soc",
    "target",
    type=click.Choice(["SA8797", "SA8650"], case_sensitive=False),
    default="SA8797",
    help="Qualcomm's compiler has estimates for these alone.",
)
@click.option("--tokens", default=1, type=click.IntRange(1), help="Tokens in the step; 1 decodes.")
@click.option("--context", default=1024, type=click.IntRange(1), help="Cache cells attended.")
@json_flag
@settings("weights", "cpu-ops", "max-nodes", "qnn-dir", "cache", "timeout")
def estimate(model: Path, target: str, tokens: int, context: int, as_json: bool) -> None:
    """Estimate one step of a model on an NPU, without one.

    Qualcomm's compiler costs the graphs that llama.cpp builds. Nothing is executed.
    """
    from ggml_npu.cli.progress import compile_progress  # slow to import
    from ggml_npu.hosts.estimate import estimate_step

    if tokens > context:
        raise click.UsageError("--context counts the step's own tokens, so it cannot be smaller.")
    os.environ |= {"GGML_NPU_DEVICE": "htp", "GGML_NPU_SOC": target}
    # With room to spare in the cache, the step is padded as it would be in a longer chat.
    with (
        compile_progress(),
        contextlib.closing(Chat(model.expanduser(), 2 * context + 256)) as chat,
    ):
        step = estimate_step(chat, tokens, context)
    build = runtime.start().description.rpartition(" ")[2]
    if as_json:
        print_json(soc=target, qnn=build, **asdict(step))
        return
    rows = {
        "Time": f"{step.estimated_us:,} us ({step.cycles:,} cycles)",
        "Dispatches": f"{step.dispatches}",
        "Uncosted ops": f"{step.uncosted_ops:,}, which the time leaves out",
        "Memory floor": f"{step.floor_us:,} us: {_size(step.weight_bytes)} of weights and "
        f"{_size(step.kv_bytes)} of cache at {step.bandwidth_gb_s} GB/s",
        "NPU traffic": f"{_size(step.bytes_read)} read, {_size(step.bytes_spilled)} spilled, "
        f"{_size(step.bytes_written)} written",
        "Host copies": _size(step.host_bytes_copied),
    }
    click.echo(f"{tokens} tokens at context {context} on {target}, as estimated by QNN {build}")
    for name, text in rows.items():
        click.echo(f"  {name:<14}{text}")


def _size(count: int) -> str:
    return f"{count / 1e6:,.2f} MB"
