import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggml_npu import runtime
from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, settings
from ggml_npu.errors import NpuError
from ggml_npu.qnn import chips
from ggml_npu.tools.pages.document import Document, Section, counted

if TYPE_CHECKING:
    from ggml_npu.tools.tune import Trial, Tuning


@click.command()
@click.argument("model", type=models.ModelName())
@models.number_option("--layers", default=2, least=1, help="How many of the last layers to try.")
@models.number_option(
    "-c", "--context", default=1024, least=512, most=2**20, help="Cache cells attended."
)
@json_flag
@settings("soc", "ranges", "power", "memory", "vtcm-mb", "jobs", "qnn-dir", "cache", "timeout")
def tune(model: Path, layers: int, context: int, as_json: bool) -> None:
    """Time a few of a model's layers in each mode, and print the flags to use.

    Without an NPU the times are estimates, for --soc or else the SA8797.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.cli.shared.ranges import prepare_ranges
    from ggml_npu.host.llama import check_gguf
    from ggml_npu.tools import tune as diagnosis

    check_gguf(model)
    os.environ |= {"GGML_NPU_DEVICE": "htp", "GGML_NPU_WEIGHTS": "int8"}
    prepare_ranges(model, runs_here=False)
    ranges = os.path.abspath(os.environ["GGML_NPU_RANGES"])
    if failure := runtime.chip().failure:
        raise NpuError(failure)
    chip = None if runtime.chip().architecture else _chip_to_estimate_for()
    with compile_progress() as display:
        found = diagnosis.tune(
            model, layers, context, chip.id if chip else 0, ranges, display.phase
        )
    models.show(_document(found, context, chip), _fields(found, context, chip) if as_json else None)
    if not any(mode.result for mode in found.modes):
        raise NpuError('no mode ran. "ggml-npu doctor" checks the machine.')


def _chip_to_estimate_for() -> chips.Chip:
    name = os.environ.get("GGML_NPU_SOC") or "SA8797"
    if not (chip := chips.find(name)):
        raise click.UsageError(f'"{name}" is no chip that "ggml-npu devices" lists.')
    return chip


def _fields(found: "Tuning", context: int, chip: chips.Chip | None) -> dict[str, Any]:
    def fields(trial: "Trial") -> dict[str, Any]:
        about = {"mode": trial.name, "flags": trial.flags, "lossless": trial.is_lossless}
        return about | (asdict(trial.result) if trial.result else {"error": trial.error})

    fastest, lossless = found.best(lossless=False), found.best(lossless=True)
    return {
        "model": found.model,
        "layers": found.layers,
        "context": context,
        "estimated_for": chip and chip.costed.name,
        "cpu": fields(found.cpu),
        "modes": list(map(fields, found.modes)),
        "fastest": fastest and fastest.name,
        "fastest_lossless": lossless and lossless.name,
    }


def _document(found: "Tuning", context: int, chip: chips.Chip | None) -> Document:
    from ggml_npu.tools.tune import MOST_KLD, TURN

    def describe(trial: "Trial") -> str:
        if not (it := trial.result):
            return f"failed: {trial.error}"
        notes = {
            "measured on this machine, which is not that chip": chip and trial is found.cpu,
            f"a lower bound, with {counted(it.uncosted_ops, 'uncosted op')}": it.uncosted_ops,
            "without what it leaves to the CPU": chip and it.splits > 1,
            "too inexact": not it.kld <= MOST_KLD,
        }
        said = "; ".join(note for note, applies in notes.items() if applies)
        return f"{it.token_us:>10,} {it.prompt_us:>15,}  {it.kld:<8.1g} {said}".rstrip()

    def advice(trial: "Trial | None") -> str:
        if not trial:
            return "none ran well enough"
        return f"{trial.name}: {shlex.join(trial.flags) or 'no flags'}"

    rows = [(trial.name, describe(trial)) for trial in (found.cpu, *found.modes)]
    fastest = found.best(lossless=False)
    choices = [("Fastest", advice(fastest))]
    if fastest and not fastest.is_lossless:
        choices += [
            ("", 'The error grows with more layers. "ggml-npu verify" gives it for all of them.'),
            ("Lossless", advice(found.best(lossless=True))),
        ]
    if chip and any(it.uncosted_ops or it.splits > 1 for m in found.modes if (it := m.result)):
        choices.append(("", "Some estimates leave out work, so only a device can settle this."))
    how = "measured on this device"
    if chip:
        how = (
            f"estimated by Qualcomm's compiler for {chip.costed.name}, since there is no NPU here. "
            "The errors are from its simulator."
        )
    return Document(
        found.model,
        f"{found.layers} of {counted(found.model_layers, 'layer')} at context {context:,}, {how}",
        [
            Section("", [("", f"{'Token, us':>10} {'128 tokens, us':>15}  KLD"), *rows]),
            Section(f"For a prompt of {TURN[0]} tokens and an answer of {TURN[1]}", choices),
        ],
    )
