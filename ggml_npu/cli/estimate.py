import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ggml_npu import runtime
from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, settings
from ggml_npu.qnn import chips
from ggml_npu.tools.pages.document import Document, Section, counted, size

if TYPE_CHECKING:
    from ggml_npu.host.llama import Offload
    from ggml_npu.tools.pages.plots import Plot


def _find_chip(_context: object, _option: object, name: str) -> chips.Chip:
    if chip := chips.find(name):
        return chip
    raise click.BadParameter(f'"{name}" is no chip that "ggml-npu devices" lists.')


@click.command()
@click.argument("model", type=models.ModelName())
@click.option(
    "--soc",
    "chip",
    callback=_find_chip,
    default="SA8797",
    metavar="NAME",
    help='A chip that "devices" lists. A costed one may stand in for it.  [default: SA8797]',
)
@models.number_option("--tokens", default=1, least=1, help="Tokens in the step; 1 decodes.")
@models.number_option(
    "-c", "--context", default=1024, least=1, most=2**22, help="Cache cells attended."
)
@models.offload_options
@models.html_option
@json_flag
@settings("weights", "cpu-ops", "max-nodes", "qnn-dir", "cache", "timeout", "trace")
def estimate(
    model: Path,
    chip: chips.Chip,
    tokens: int,
    context: int,
    offload: "Offload",
    html: Path | None,
    as_json: bool,
) -> None:
    """Estimate one step of a model on an NPU, without one.

    Qualcomm's compiler costs the graphs that llama.cpp builds. Nothing is executed.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.host.chat import Chat
    from ggml_npu.host.session import BATCH
    from ggml_npu.tools.estimate import compile_for, estimate_step

    if tokens > context:
        raise click.UsageError("--context counts the step's own tokens, so it cannot be smaller.")
    compile_for(chip)
    # With room to spare in the cache, the step is padded as it would be in a longer chat.
    room = 2 * context + 256
    with compile_progress(), contextlib.closing(Chat(model, room, offload=offload)) as chat:
        step, name = estimate_step(chat, tokens, context), chat.name
    device = runtime.start()
    build = device.description.rpartition(" ")[2]
    rows = {
        "Time": f"{step.estimated_us:,} us ({step.cycles:,} cycles)",
        "Dispatches": f"{step.dispatches}",
        "Uncosted ops": f"{step.uncosted_ops:,}, which the time leaves out",
        "Memory floor": f"{step.floor_us:,} us: {size(step.weight_bytes)} of weights and "
        f"{size(step.kv_bytes)} of cache at {step.bandwidth_gb_s} GB/s",
        "NPU traffic": f"{size(step.bytes_read)} read, {size(step.bytes_spilled)} spilled, "
        f"{size(step.bytes_written)} written",
        "Host copies": size(step.host_bytes_copied),
    }

    if chip.costed != chip:
        rows["Stand-in"] = (
            f"Qualcomm's compiler has no costs for {chip.name} (V{chip.architecture}), so these "
            f"are for {chip.costed.name} (V{chip.costed.architecture}). Clocks and memory differ."
        )

    def plots() -> list["Plot"]:
        from ggml_npu.tools.explain import explain
        from ggml_npu.tools.pages.plots import placement, time

        with compile_progress(is_polled=True) as display:
            found = explain(model, offload, min(tokens, BATCH), room, "on", display.poll)
        return [time(step), placement(found.survey, device.name)]

    where = chip.name if chip.costed == chip else f"{chip.costed.name} in place of {chip.name}"
    what = (
        f"{counted(tokens, 'token')} at context {context} on {where}, as estimated by QNN {build}"
    )
    about = {"soc": chip.name, "costed_soc": chip.costed.name, "qnn": build}
    fields = about | asdict(step) if as_json else None
    models.show(Document(name, what, [Section("", list(rows.items()))]), fields, html, plots)
