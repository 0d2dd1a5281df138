import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, settings
from ggml_npu.tools.pages.document import Document, Section, counted, size

if TYPE_CHECKING:
    from ggml_npu.host.llama import Offload
    from ggml_npu.tools.explain import Encoder, Explanation, Placement
    from ggml_npu.tools.pages.plots import Plot

_SPLITS_SHOWN = 8
_EXPERTS = {
    "all": "on {device}: a token reads all {count} and uses {used}",
    "chosen": "on {device}: a token reads only its {used} of {count}",
    "cpu": "on the CPU: a token reads only its {used} of {count}",
}


@click.command()
@click.argument("model", type=models.ModelName())
@models.number_option(
    "--tokens", default=1, least=1, most=512, help="Tokens in the step; 1 decodes."
)
@models.context_option
@models.mmproj_option
@models.offload_options
@models.flash_option
@models.html_option
@json_flag
@settings("device", "soc", "weights", "cpu-ops", "qnn-dir", "cache")
def explain(
    model: Path,
    tokens: int,
    context: int,
    mmproj: Path | None,
    offload: "Offload",
    flash: str,
    html: Path | None,
    as_json: bool,
) -> None:
    """Show what of a GGUF model runs on the NPU, and why.

    Nothing is compiled or executed, so it needs no NPU. The device is htp unless you name another.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools import explain as diagnosis

    if tokens > context:
        raise click.UsageError("--context counts the step's own tokens, so it cannot be smaller.")
    if os.environ.get("GGML_NPU_DEVICE", "").lower() in ("", "auto"):
        os.environ["GGML_NPU_DEVICE"] = "htp"
    with compile_progress(is_polled=True) as display:
        found = diagnosis.explain(model, offload, tokens, context, flash, display.poll, mmproj)

    def plots() -> list["Plot"]:
        from ggml_npu.tools.pages.plots import placement

        return [placement(found.survey, found.device.name)]

    models.show(_document(found), _fields(found) if as_json else None, html, plots)


def _fields(found: "Explanation") -> dict[str, Any]:
    return {
        "model": found.model,
        "device": found.device.name,
        "description": found.device.description,
        "tokens": found.tokens,
        "context": found.context,
        "embeds": found.embeds,
        **_placement_fields(found.placement),
        "projectors": [
            {"medium": each.sample.medium, "has_one_size": each.has_one_size}
            | _placement_fields(each.placement)
            for each in found.encoders
        ],
        "experts": list(map(asdict, found.experts)),
        "memory": asdict(found.memory),
        "compiling": asdict(found.compiling),
        "fits": found.fits,
        "wider": list(map(asdict, found.wider)),
    }


def _placement_fields(where: "Placement") -> dict[str, Any]:
    return {
        "nodes": asdict(where.nodes) | {"share": where.nodes.share},
        "weight_bytes": asdict(where.weight_bytes) | {"share": where.weight_bytes.share},
        "split_count": len(where.splits),
        "splits": list(map(asdict, where.splits)),
        "refusals": list(map(asdict, where.refusals)),
    }


def _shares(where: "Placement", device: str) -> list[tuple[str, str]]:
    nodes, weights = where.nodes, where.weight_bytes
    ours = sum(split.device == device for split in where.splits)
    return [
        ("Nodes", f"{nodes.on_device:,} of {nodes.total:,} on {device} ({nodes.share:.1%})"),
        ("Weights", f"{size(weights.on_device)} of {size(weights.total)} ({weights.share:.1%})"),
        ("Splits", f"{len(where.splits):,}, with {ours:,} on {device}"),
    ]


def _refusals(where: "Placement") -> list[tuple[str, str]]:
    rows = []
    for cause in where.refusals:
        count = counted(cause.count, "node") if cause.count else "replaced by other ops"
        rows += [(cause.op, f"{count}: {cause.reason}"), ("", f"To change: {cause.advice}")]
    return rows


def _encoder(encoder: "Encoder", device: str) -> Section:
    rows = _shares(encoder.placement, device)
    if not encoder.has_one_size:
        rows.append(("Later runs", f"compile again for each new size of {encoder.sample.medium}"))
    return Section(f"Projector, for {encoder.sample}", rows + _refusals(encoder.placement))


def _document(found: "Explanation") -> Document:
    device, where = found.device.name, found.placement
    summary = [*_shares(where, device), ("Fits", _fit(found)), ("First run", _compiling(found))]
    for kind in found.experts:
        how = _EXPERTS[kind.form].format(device=device, **asdict(kind))
        summary.append(("Experts", f"{counted(kind.stacks, 'stack')} {how}"))
    if reason := found.compiling.again_for_each_length:
        summary.append(("Later runs", f"compile again for each new length of prompt: {reason}"))
    splits = [
        (
            split.device,
            f"{counted(split.nodes, 'node')}: {split.first}"
            + f" to {split.last}" * (split.nodes > 1),
        )
        for split in where.splits[:_SPLITS_SHOWN]
    ]
    if (more := len(where.splits) - _SPLITS_SHOWN) > 0:
        splits.append(("", f"and {more:,} more, which --json lists"))
    memory = [
        ("Weights", f"{size(found.memory.compiled_weights)}, once compiled"),
        ("KV cache", f"{size(found.memory.kv_cache)} for {found.context:,} tokens"),
        ("Activations", size(found.memory.activations)),
        ("In all", f"{size(found.memory.in_all)} of RAM, with ggml's own copy of the weights"),
    ]
    sections = [
        Section("", summary),
        *([Section("Left on the CPU", _refusals(where))] if where.refusals else []),
        *([Section("Kept wider", _wider(found))] if found.wider else []),
        Section("Splits", splits),
        *(_encoder(each, device) for each in found.encoders),
        Section(f"Memory on {device}, estimated", memory),
    ]
    what = "embedding a text" if found.embeds else "a step"
    step = f"{what} of {counted(found.tokens, 'token')} on {device} ({found.device.description})"
    return Document(found.model, step, sections)


def _wider(found: "Explanation") -> list[tuple[str, str]]:
    rows = []
    for each in found.wider:
        first, *others = each.names
        names = f"{first} and {len(others):,} more" if others else first
        rows += [(each.kind, f"in {each.width}: {names}"), ("", f"Because {each.reason}.")]
    return rows


def _compiling(found: "Explanation") -> str:
    seconds = found.compiling.processor_seconds
    time = f"{seconds / 60:.0f} minutes" if seconds >= 90 else counted(math.ceil(seconds), "second")
    return (
        f"compiles {counted(found.compiling.shards, 'shard')} in about {time} of processor time, "
        f"with {size(found.compiling.job_memory)} of memory for each job"
    )


def _fit(found: "Explanation") -> str:
    memory = found.memory
    if memory.limit is None:
        return f"it needs about {size(memory.in_all)} of RAM"
    amounts = f"about {size(memory.on_device)} of the {size(memory.limit)} that a process can map"
    if found.fits:
        return f"yes: {amounts}"
    return f"no: {amounts}. Lower --context or -ngl, or quantise the model further."
