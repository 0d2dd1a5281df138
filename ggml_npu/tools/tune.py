"""Tries each numeric mode on a few of a model's layers, and says which to use."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ggml_npu.errors import NpuError
from ggml_npu.tools.doctor import output_of
from ggml_npu.tools.trial import PROMPT, Baseline, Job, Result

MOST_KLD = 0.04  # what the whole model may lose in the coarsest mode
TURN = 512, 128  # modes are ranked by a prompt and an answer of these lengths


@dataclass(frozen=True)
class Trial:
    name: str
    flags: list[str]
    is_lossless: bool = True
    result: Result | None = None
    error: str | None = None


@dataclass(frozen=True)
class Tuning:
    model: str
    layers: int
    model_layers: int
    is_estimated: bool
    cpu: Trial
    modes: list[Trial]

    def best(self, lossless: bool) -> Trial | None:
        """This machine's CPU competes only with times that were measured on it."""
        rivals = self.modes + [self.cpu] * (not self.is_estimated)
        return _fastest(each for each in rivals if each.is_lossless or not lossless)


def _fastest(trials: Iterable[Trial]) -> Trial | None:
    timed = [
        (TURN[0] / PROMPT * it.prompt_us + TURN[1] * it.token_us, trial)
        for trial in trials
        if (it := trial.result) and it.kld <= MOST_KLD
    ]
    return min(timed, key=lambda each: each[0])[1] if timed else None


def tune(
    model: Path,
    layers: int,
    context: int,
    chip: int,
    ranges: str,
    phase: Callable[[str], AbstractContextManager[None]],
) -> Tuning:
    """With a `chip` it estimates for that. `ranges` is the file that the integer modes need."""
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(os.fspath(model), layers, context, os.path.join(scratch, "logits.npy"), chip)

        def run(kind: str, settings: Mapping[str, str]) -> Any:
            usual = {"device": "htp", "cache": scratch, "check": "off", "compile": "wait"}
            chosen = usual | {"weights": "packed"} | dict(settings)
            variables = {"GGML_NPU_" + k.upper().replace("-", "_"): v for k, v in chosen.items()}
            arguments = ["-m", "ggml_npu.tools.trial", kind, json.dumps(asdict(job))]
            output = output_of([sys.executable, "-P", *arguments], os.environ | variables, None)
            return json.loads(output.splitlines()[-1])

        def attempt(trial: Trial, kind: str, settings: Mapping[str, str]) -> Trial:
            try:
                with phase(f"trying {trial.name}"):
                    return replace(trial, result=Result(**run(kind, settings)))
            except NpuError as error:
                return replace(trial, error=str(error))

        def on_device(name: str, settings: Mapping[str, str]) -> Trial:
            flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
            return attempt(Trial(name, flags, "ranges" not in settings), "device", settings)

        with phase("computing the reference"):
            base = Baseline(**run("baseline", {}))
        layers = min(layers, base.layers)
        job = replace(job, layers=layers, other_layers=base.layers - layers)

        skipping = {"cpu-ops": "none"}  # so that the CPU does nothing of the other layers
        cpu = attempt(Trial("ggml's CPU", ["-ngl", "0"]), "cpu", skipping)
        if cpu.error:  # some builds of ggml crash in their kernels for repacked weights
            plain = Trial("ggml's CPU, not repacked", ["-ngl", "0", "--no-repack"])
            cpu = attempt(plain, "plain cpu", skipping)
        cpu = replace(cpu, result=cpu.result and replace(cpu.result, kld=base.cpu_kld))

        modes = [on_device("packed", {})]
        if base.has_experts and not (modes[0].result and modes[0].result.splits == 1):
            modes.append(on_device("packed, all on the NPU", {"cpu-ops": "none"}))
        modes.append(on_device("f16", {"weights": "f16"}))
        modes += [on_device(name, {"weights": name, "ranges": ranges}) for name in ("int8", "int4")]
    return Tuning(base.name, layers, base.layers, bool(chip), cpu, modes)
