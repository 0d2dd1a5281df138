"""Starts a dynamically linked ggml program with the plugin in use."""

import contextlib
import ctypes as c
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ggml_npu import runtime
from ggml_npu.errors import NpuError


def _preload() -> Path | None:
    """Windows and Android have no such library."""
    with contextlib.suppress(NpuError):
        return runtime.native_file("libggml-npu-preload.so")
    return None


def environment(command: Sequence[str] = ()) -> dict[str, str]:
    """This process's environment, with what makes a program load the plugin and choose it.

    llama.cpp would share the layers among all that it takes for GPUs. And once it is told of a
    device, it fails if that is not there, where it would otherwise use the CPU in silence.
    """
    variables = loading_environment()
    names_devices = {"-dev", "--device", "--rpc"} & {word.partition("=")[0] for word in command}
    if not (names_devices or variables.keys() & {"LLAMA_ARG_DEVICE", "LLAMA_ARG_RPC"}):
        variables["LLAMA_ARG_DEVICE"] = runtime.start().name
        variables.setdefault("MTMD_BACKEND_DEVICE", variables["LLAMA_ARG_DEVICE"])
    return variables


def loading_environment() -> dict[str, str]:
    """This process's environment, with what makes a program load the plugin."""
    runtime.configure()
    variables, plugin, preload = dict(os.environ), runtime.plugin_path(), _preload()

    def prepend(name: str, item: object) -> None:
        variables[name] = os.pathsep.join(filter(None, [str(item), variables.get(name)]))

    if not preload:
        variables["GGML_BACKEND_PATH"] = str(plugin)
        if sys.platform == "win32" and not str(plugin).isascii():  # ggml reads it as ANSI text
            variables["GGML_BACKEND_PATH"] = plugin.name
            prepend("PATH", plugin.parent)
        return variables
    if " " in str(preload):  # LD_PRELOAD splits at spaces, and the search path does not
        prepend("LD_LIBRARY_PATH", preload.parent)
        prepend("LD_PRELOAD", preload.name)
    else:
        prepend("LD_PRELOAD", preload)
    if os.path.basename(variables.get("GGML_BACKEND_PATH", "")) == plugin.name:
        del variables["GGML_BACKEND_PATH"]  # older hosts would list the device twice
    return variables


def become(command: Sequence[str]) -> NoReturn:
    """Runs the program, and ends with its exit status."""
    path = os.path.expanduser(command[0])
    variables = environment(command) | {"GGML_NPU_SUMMARY": "1"}
    try:
        if sys.platform != "win32" and _preload():
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvpe(path, list(command), variables)
        status = _supervise([path, *command[1:]], variables)
    except OSError as error:
        raise NpuError(
            f"cannot run {command[0]}: {error.strerror}. Give its full path, or put it on PATH."
        ) from None
    sys.exit(128 - status if status < 0 else c.c_int32(status).value)


def _supervise(command: Sequence[str], variables: dict[str, str]) -> int:
    """With nothing preloaded, only the plugin's counters can tell that it went unused."""
    with tempfile.TemporaryDirectory() as scratch:
        stats = Path(scratch, "stats.json")
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal tells the program too
        process = subprocess.Popen(command, env=variables | {"GGML_NPU_STATS": str(stats)})
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        status = process.wait()
        counters = stats.read_bytes() if stats.exists() else b""
    if counters and (wanted := os.environ.get("GGML_NPU_STATS")):
        try:
            Path(wanted).expanduser().write_bytes(counters)
        except OSError as error:
            _note(f"cannot write {wanted}: {error.strerror}. Check GGML_NPU_STATS.")
    if not status and not counters:
        _note(
            "nothing was offloaded to QNN: the program did not load the plugin. Do not restrict "
            "its devices. It must link ggml as a shared library, and call ggml_backend_load_all."
        )
    elif not status and not json.loads(counters)["splits"]:
        _note(
            "nothing was offloaded to QNN. If the program computed, give it layers to offload "
            "(-ngl 99), and do not restrict its devices."
        )
    return status


def _note(text: str) -> None:
    print(f"ggml-npu: {text}", file=sys.stderr)
