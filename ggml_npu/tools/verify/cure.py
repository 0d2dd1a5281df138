"""Tries what may cure a failure, each in a verify of its own, and keeps what passes there."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggml_npu.host.llama import Offload

_MOST_OPS = 3
_OUR_COMMAND = (sys.executable, "-P", "-c", "from ggml_npu.cli import main; main()")
_FOR_ONE_PROCESS = ("GGML_NPU_STATS", "GGML_NPU_TRACE")


@dataclass(frozen=True)
class Cure:
    """The whole of each setting, with what was set already."""

    environment: dict[str, str]
    arguments: list[str]  # for llama.cpp's programs and for ours
    first: list[str] = field(default_factory=list)  # a command that makes a file for it

    def command(self, program: Sequence[str]) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join([*program, *self.arguments])])


def keep_on_cpu(op: str, again: Sequence[str], offload: Offload) -> Cure | None:
    """`again` is this verify's command. Where another op turns out wrong too, that goes as well."""
    named = os.environ.get("GGML_NPU_CPU_OPS", "").split(",")
    ops = {op, *(each.strip().upper() for each in named)} - {""}
    for _ in range(_MOST_OPS):
        cure = Cure({"GGML_NPU_CPU_OPS": ",".join(sorted(ops))}, _arguments(offload))
        found = _verify([*again, *cure.arguments], cure.environment)
        if found.get("passed"):
            return cure
        parts = found, found.get("encoder") or {}
        wrong = {part["first_bad_node"]["op"] for part in parts if part.get("first_bad_node")}
        if wrong <= ops:
            break
        ops |= wrong
    return None


def calibrate(
    calibration: Sequence[str], ranges: Path, again: Sequence[str], offload: Offload
) -> Cure | None:
    """`calibration` is a command that lacks its output. The user will make `ranges` with it."""
    with tempfile.TemporaryDirectory() as folder:
        trial = os.path.join(folder, ranges.name)
        if _run([*calibration, "-o", trial], {"GGML_NPU_WEIGHTS": ""}).returncode:
            return None
        if not _verify([*again, *_arguments(offload)], {"GGML_NPU_RANGES": trial}).get("passed"):
            return None
    first = [*calibration, "-o", str(ranges)]
    return Cure({"GGML_NPU_RANGES": str(ranges)}, _arguments(offload), first)


def _arguments(offload: Offload) -> list[str]:
    arguments = ["-ngl", str(offload.layers)] if offload.layers >= 0 else []
    if offload.cpu_tensors:
        arguments += ["-ot", ",".join(f"{pattern}=CPU" for pattern in offload.cpu_tensors)]
    return arguments


def _verify(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """Its report, which is empty if it could make none."""
    with tempfile.TemporaryDirectory() as folder:
        options = "--json", "--no-cure", "--case", os.path.join(folder, "case.npz")
        return dict(json.loads(_run([*command, *options], environment).stdout or "{}"))


def _run(
    command: Sequence[str], environment: Mapping[str, str]
) -> "subprocess.CompletedProcess[bytes]":
    """In another process, since the plugin has read this one's settings for good."""
    variables = {**os.environ, **dict.fromkeys(_FOR_ONE_PROCESS, ""), **environment}
    return subprocess.run(
        [*_OUR_COMMAND, *command[1:]], env=variables, stdin=subprocess.DEVNULL, capture_output=True
    )
