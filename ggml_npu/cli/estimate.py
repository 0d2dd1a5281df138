import contextlib
from collections.abc import Sequence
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
    from ggml_npu.tools.estimate import StepEstimate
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
@click.option(
    "--tokens",
    type=click.IntRange(min=1),
    metavar="N",
    help="Estimate one step of so many tokens, in place of both prefill and decode.",
)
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
    tokens: int | None,
    context: int,
    offload: "Offload",
    html: Path | None,
    as_json: bool,
) -> None:
    """Estimate a model's top speed on an NPU, without one.

    Qualcomm's compiler costs the graphs that llama.cpp builds. Nothing is executed.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.host.chat import Chat
    from ggml_npu.tools.estimate import compile_for, estimate_step, survey_step, with_cpu_work
    from ggml_npu.wire.schema import LARGE_CHUNK

    if tokens and tokens > context:
        raise click.UsageError("--context counts the step's own tokens, so it cannot be smaller.")
    compile_for(chip)
    counts = [tokens] if tokens else sorted({1, min(LARGE_CHUNK, context)})
    # With room to spare in the cache, a step is padded as it would be in a longer chat.
    room = 2 * context + 256
    with compile_progress():
        with contextlib.closing(Chat(model, room, offload=offload)) as chat:
            steps, name = [estimate_step(chat, count, context) for count in counts], chat.name
        surveys = [survey_step(model, offload, count, room) for count in counts]
    steps = [with_cpu_work(step, each.nodes) for step, each in zip(steps, surveys, strict=True)]
    device = runtime.start()
    build = device.description.rpartition(" ")[2]

    def plots() -> list["Plot"]:
        from ggml_npu.tools.pages.plots import placement, time

        return [time(steps[0]), placement(surveys[0], device.name)]

    where = chip.name if chip.costed == chip else f"{chip.costed.name} in place of {chip.name}"
    what = f"at context {context} on {where}, as estimated by QNN {build} and not run on hardware"
    fields = {"soc": chip.name, "costed_soc": chip.costed.name, "qnn": build} | _fields(steps[0])
    if steps[1:]:
        fields["prefill"] = _fields(steps[1])
    document = Document(name, what, [_ceilings(steps, chip), *map(_details, steps)])
    models.show(document, fields if as_json else None, html, plots)


def _fields(step: "StepEstimate") -> dict[str, object]:
    return asdict(step) | {"tokens_per_second": round(step.tokens_per_second, 1)}


def _name(step: "StepEstimate") -> str:
    return "Decode" if step.tokens == 1 else "Prefill"


def _ceilings(steps: Sequence["StepEstimate"], chip: chips.Chip) -> Section:
    rows = [
        (_name(step), f"at most {step.tokens_per_second:,.0f} tokens a second") for step in steps
    ]
    if chip.costed != chip:
        reason = (
            f"Qualcomm's compiler has no costs for {chip.name} (V{chip.architecture}), so these "
            f"are for {chip.costed.name} (V{chip.costed.architecture}). Clocks and memory differ."
        )
        rows.append(("Stand-in", reason))
    return Section("", rows)


def _details(step: "StepEstimate") -> Section:
    weights, cache = size(step.weight_bytes), size(step.kv_bytes)
    read, spilled, written = map(size, (step.bytes_read, step.bytes_spilled, step.bytes_written))
    floor = f"{weights} of weights and {cache} of cache at {step.bandwidth_gb_s} GB/s"
    ops = ", ".join(f"{each.count:,} {each.op}" for each in step.cpu_work) or "none"
    dispatches = f"{step.dispatches:,} dispatch{'' if step.dispatches == 1 else 'es'}"
    rows = [
        ("Time", f"{step.estimated_us:,} us ({step.cycles:,} cycles)"),
        ("Memory floor", f"{step.floor_us:,} us: {floor}"),
        ("NPU traffic", f"{read} read, {spilled} spilled, {written} written"),
        ("Left out", f'the cost of {dispatches}. "ggml-npu doctor --report" times one on an NPU.'),
        ("", f"{counted(step.uncosted_ops, 'op')} for which the compiler has no cost"),
        ("", f"ops on ggml's CPU: {ops}, with {step.cpu_share:.0%} of the weights that are read"),
        ("", f"sampling, and the plugin's own work, which copies {size(step.host_bytes_copied)}"),
    ]
    return Section(f"{_name(step)} of {counted(step.tokens, 'token')}", rows)
