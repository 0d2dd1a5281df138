"""Finds the ranges that an integer mode needs, and calibrates each model that has none."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import click

from ggml_npu import cache, runtime
from ggml_npu.errors import NpuError
from ggml_npu.qnn import chips
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.wire.ranges import Ranges

# How llama.cpp's programs are given each file, as flags and as variables.
_MODEL = ("-m", "--model", "LLAMA_ARG_MODEL")
_DRAFT = ("-md", "--model-draft", "--spec-draft-model", "LLAMA_ARG_SPEC_DRAFT_MODEL")
_PROJECTOR = ("-mm", "--mmproj", "LLAMA_ARG_MMPROJ")
_BRIEF = 32  # tokens


def prepare_ranges(model: Path | None, runs_here: bool) -> None:
    """Call it before any device starts. One that `runs_here` is started, to check the mode."""
    numerics, context = Numerics.chosen(), click.get_current_context()
    if not numerics.bits or (runs_here and cache.is_bundle(runtime.cache_folder())):
        return
    from ggml_npu.tools.calibrate import digests_of, kept_path  # slow to import

    command = context.params.get("command", ())
    starts, is_brief = runs_here and bool(model), context.command.name == "explain"
    model = model or _named_in(command, _MODEL)
    projector = context.params.get("mmproj") or _named_in(command, _PROJECTOR)
    files = [model, _named_in(command, _DRAFT), None if is_brief or not model else projector]
    weights = {each: digests_of(each) for each in files if each}

    path = os.path.expanduser(os.environ.get("GGML_NPU_RANGES", ""))
    named = Ranges.read(Path(path)) if path else None
    missing = {file: kept_path(each) for file, each in weights.items() if not _fits(named, each)}
    if named and model in missing:
        raise named.misfit()
    if model in missing and is_brief and not _is_sound(missing[model]):
        missing[model] = Path(context.with_resource(tempfile.TemporaryDirectory()), "ranges")
    os.environ["GGML_NPU_RANGES"] = os.fspath(missing[model]) if model in missing else path

    numerics.check(_target(starts))
    for file, kept in missing.items():
        if not _is_sound(kept):
            options = ["--mmproj", str(file)] if file == projector else []
            _calibrate(model if options and model else file, kept, options, is_brief)


def make_folder_for(kept: Path) -> None:
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NpuError(
            f"cannot keep ranges in {kept.parent}: {error.strerror}. Give --ranges a file from "
            '"ggml-npu calibrate MODEL.gguf -o FILE".'
        ) from None


def _is_sound(kept: Path) -> bool:
    try:
        return bool(Ranges.read(kept))
    except NpuError:
        return False


def _named_in(command: Sequence[str], names: Sequence[str]) -> Path | None:
    """The program itself reports a file that is missing, and may take one that is no GGUF."""
    settings = [*os.environ.items(), *pairwise(command)] if command else []
    values = [Path(value) for name, value in settings if name in names]
    if not (values and values[-1].is_file() and os.access(values[-1], os.R_OK)):
        return None
    with values[-1].open("rb") as file:
        return values[-1] if file.read(4) == b"GGUF" else None


def _fits(ranges: Ranges | None, weights: list[str]) -> bool:
    """Version 1 does not list the embeddings."""
    if not ranges or ranges.weights:
        return bool(ranges and ranges.weights == weights)
    return {*ranges.matrices, *ranges.vectors} <= set(weights)


def _target(starts: bool) -> Target:
    device, chip = (
        os.environ.get("GGML_NPU_DEVICE", ""),
        chips.find(os.environ.get("GGML_NPU_SOC", "")),
    )
    name = f"QNN-{device.upper()}" if device.lower() in ("cpu", "gpu") else "QNN-HTP"
    return Target.of(runtime.start().name if starts else name, chip.id if chip else 0)


def _calibrate(model: Path, path: Path, options: list[str], is_brief: bool) -> None:
    """In another process, since this one's plugin must not start before the file is there."""
    make_folder_for(path)
    if is_brief:
        click.echo(
            f"ggml-npu: this model has no ranges yet, so this rests on a look at {_BRIEF} tokens. "
            '"ggml-npu calibrate" makes them.',
            err=True,
        )
        options = [*options, f"--tokens={_BRIEF}"]
    main = "from ggml_npu.cli import main; main()"
    command = [sys.executable, "-P", "-c", main, "calibrate", f"-o{path}", *options]
    unwanted = ("WEIGHTS", "STATS", "TRACE", "BUNDLING", "SOC")
    variables = os.environ | {f"GGML_NPU_{name}": "" for name in unwanted}
    if status := subprocess.call(
        [*command, "--", str(model)], env=variables, stdout=subprocess.DEVNULL
    ):
        if status != 1:  # it has not said why
            raise NpuError(f"calibration ended with status {status}. Memory may have run out.")
        sys.exit(status)
