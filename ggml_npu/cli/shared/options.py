"""What the commands share: the plugin's settings as flags, and --json."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import click

from ggml_npu import cache, runtime
from ggml_npu.cli.shared.terminal import FLAGS
from ggml_npu.errors import NpuError
from ggml_npu.host.bindings import check_settings

Command = Callable[..., None]

# Each flag sets the variable GGML_NPU_<NAME>, which the plugin alone interprets.
_SETTINGS = {
    "device": ("auto|htp|cpu|gpu|emulator", "The QNN device, or the NPU's arithmetic in NumPy."),
    "soc": ("NAME", 'The SoC to compile for, such as SM8750 or "X Elite".'),
    "vtcm-mb": ("N", "The NPU's own memory to compile for."),
    "power": ("burst|balanced|saver", "The vote for the NPU's clocks."),
    "memory": ("shared|client", "Whether tensors reach the NPU by mem handle."),
    "weights": ("packed|f16|int8|int4", "How weights reach the NPU. The int modes are lossy."),
    "ranges": ("FILE", 'What "calibrate" wrote, for int8 and int4.'),
    "scales": ("auto|positive", "Whether an NPU that passes a trial gets negative scales."),
    "cpu-ops": ("OP,OP", "ggml ops to leave on the CPU."),
    "max-nodes": ("N", "The most ggml nodes in one QNN graph."),
    "context-mb": ("N", "The most in one QNN context. Larger models are sharded."),
    "jobs": ("N", "The most compilers that run at once."),
    "job-mb": ("N", "The memory that one compiler may take. More gives fewer dispatches."),
    "compile": ("auto|wait|background", "Whether ggml's CPU answers while graphs compile."),
    "check": ("off|warn|fail", "Compare each new graph's first run with ggml's CPU."),
    "dump": ("DIR", "Write the snapshot there, and the graph after each pass."),
    "qnn-dir": ("DIR", "The folder of QNN's libraries."),
    "cache": ("DIR", "The folder for compiled graphs."),
    "cache-mb": ("N", "The most that the cache folder may hold."),
    "resident-mb": ("N", "The most that compiled graphs may take in memory."),
    "python": ("FILE", "The interpreter that runs the compiler."),
    "timeout": ("SECONDS", "The longest that one compilation may take."),
    "stats": ("FILE", "Write counts and times there as JSON, at exit."),
    "trace": ("FILE", "Write a trace there, for Perfetto."),
}


class WrongSetting(click.ClickException):
    exit_code = 2

    def show(self, file: Any = None) -> None:
        click.echo(f"ggml-npu: {self.message}", err=True)


def settings(*names: str, emulates: bool = False) -> Callable[[Command], Command]:
    """Adds these settings, or all of them, to a command as flags.

    One that has them all runs a model here. With no NPU, it gets the emulator for an integer mode,
    which QNN's CPU backend lacks, and for every mode if it `emulates`.
    """

    names += ("ranges",) * ("weights" in names)

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def apply(**arguments: Any) -> None:
            for name in names or _SETTINGS:
                if (value := arguments.pop(name.replace("-", "_"))) is not None:
                    os.environ[_variable(name)] = value
                    os.environ[FLAGS] = f"{os.environ.get(FLAGS, '')} {name}".strip()
            try:
                check_settings()
            except NpuError as error:
                raise WrongSetting(str(error)) from None
            is_integer = os.environ.get("GGML_NPU_WEIGHTS", "").lower().startswith("int")
            if emulates or (is_integer and not names):
                prefer_emulator()
            if "weights" in (names or _SETTINGS) and os.environ.get("GGML_NPU_WEIGHTS"):
                from ggml_npu.cli.shared.ranges import prepare_ranges  # slow to import

                prepare_ranges(arguments.get("model"), runs_here=not names)
            function(**arguments)

        command: Command = apply
        for name in reversed(names or _SETTINGS):
            metavar, text = _SETTINGS[name]
            option = click.option(f"--{name}", metavar=metavar, help=f"{text} [{_variable(name)}]")
            command = option(command)
        return command

    return decorate


def prefer_emulator() -> None:
    """Chooses it unless there is an NPU, or the user has named a device or a bundle."""
    if os.environ.get("GGML_NPU_DEVICE", "").lower() not in ("", "auto") or runtime.has_npu():
        return
    if not cache.is_bundle(runtime.cache_folder()):
        os.environ["GGML_NPU_DEVICE"] = "emulator"


def _variable(name: str) -> str:
    return "GGML_NPU_" + name.upper().replace("-", "_")


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(**fields: object) -> None:
    click.echo(json.dumps(fields))
