import contextlib
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, settings

if TYPE_CHECKING:
    from ggml_npu.host.llama import Offload
    from ggml_npu.tools.explain import Explanation, Placement
    from ggml_npu.tools.pages.plots import Plot

_SLOW_BYTES = 1 << 30  # for a model of this size, a log gets the stages too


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
    """Show whether a GGUF model suits the NPU, what of it runs there, and why.

    Nothing is compiled or executed, so it needs no NPU. The device is htp unless you name another.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools import explain as diagnosis
    from ggml_npu.tools.explain.report import describe

    if tokens > context:
        raise click.UsageError("--context counts the step's own tokens, so it cannot be smaller.")
    if os.environ.get("GGML_NPU_DEVICE", "").lower() in ("", "auto"):
        os.environ["GGML_NPU_DEVICE"] = "htp"
    with compile_progress(is_polled=True) as display, contextlib.ExitStack() as stage:

        def tell(text: str) -> None:
            stage.close()
            if sys.stderr.isatty() or (model.is_file() and model.stat().st_size > _SLOW_BYTES):
                stage.enter_context(display.phase(text))

        arguments = model, offload, tokens, context, flash, display.poll, mmproj, tell
        found = diagnosis.explain(*arguments)

    def plots() -> list["Plot"]:
        from ggml_npu.tools.pages.plots import placement

        return [placement(found.survey, found.device.name)]

    models.show(describe(found), _fields(found) if as_json else None, html, plots)


def _fields(found: "Explanation") -> dict[str, Any]:
    return {
        "model": found.model,
        "device": found.device.name,
        "description": found.device.description,
        "tokens": found.tokens,
        "context": found.context,
        "embeds": found.embeds,
        "verdict": asdict(found.verdict) | {"fits_ram": found.verdict.fits_ram},
        **_placement_fields(found.placement),
        "encoder": found.text_encoder and _placement_fields(found.text_encoder),
        "cpu_work": list(map(asdict, found.cpu_work)),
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
