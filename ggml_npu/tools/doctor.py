"""What `doctor` checks. Each failure comes with its fix."""

import json
import os
import platform
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from ggml_npu import cache, runtime
from ggml_npu.errors import NpuError
from ggml_npu.host import program
from ggml_npu.qnn import chips
from ggml_npu.tools import manifest, rehearsal

MOST_NMSE = 2e-5  # fp16 arithmetic gives about 1e-7
_MOST_INTEGER_NMSE = {"int8": 5e-4, "int4": 5e-3}  # for each product, well above their rounding
_NODES = ("fastrpc-cdsp", "fastrpc-cdsp-secure", "adsprpc-smd")
_HEAP = "dma_heap/system"
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "skipped", "failed"]
    detail: str
    fix: str = ""


def _failed(name: str, message: object, fix: str = "") -> Check:
    """Our errors are a cause, then the next step."""
    cause, _, advice = str(message).partition(". ")
    return Check(name, "failed", cause, advice or fix)


def everything(command: Sequence[str]) -> Iterator[Check]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Check("plugin", "ok", f"ggml-npu {version('ggml-npu')}, {system}")
    chip = runtime.chip()
    if chip.has_fastrpc or platform.machine() not in ("x86_64", "AMD64"):
        yield from npu(chip)
        if sys.platform == "linux":
            yield from device_nodes(Path("/dev"))
    else:
        yield Check("NPU", "skipped", "an x86 machine has only the simulator")
    try:
        device = runtime.start()
    except NpuError as error:
        yield _failed("QNN", error)
        return
    yield Check("QNN", "ok", f"{device.name} ({device.description})")
    if device.name == "QNN-HTP" and (known := chips.find(chip.soc)):
        yield arithmetic(known)
    yield cache_folder(runtime.cache_folder())
    yield from map(_host, hosts())
    if not hosts():
        yield _graph()
    if command:
        yield _program(command, device.name, "program", program.environment(command))
        yield _without_exec(command, device.name)


def npu(chip: runtime.Chip) -> Iterator[Check]:
    if not chip.has_fastrpc:
        yield _failed("FastRPC", chip.failure.partition("No NPU was found: ")[2] or "it is missing")
    if not chip.has_skeleton:
        missing = f"libQnnHtpV{chip.architecture or '*'}Skel.so is missing, or does not load"
        fix = "Put it beside QNN's libraries, on Windows with its .cat file."
        yield Check("skeleton", "failed", missing, fix)
    if chip.failure:
        yield _failed("NPU", chip.failure)
    else:
        yield Check("NPU", "ok", f"SoC {chip.soc}, V{chip.architecture}, {chip.vtcm_mb} MB of VTCM")


def arithmetic(chip: chips.Chip) -> Check:
    if chip.has_fp16:
        return Check("chip", "ok", f"{chip.name} takes {', '.join(chip.encodings)} weights")
    fix = "Models run on it only with --weights int8."
    return Check("chip", "failed", f"{chip.name} has no fp16", fix)


def device_nodes(folder: Path) -> Iterator[Check]:
    for name, candidates, fix in (
        ("device node", _NODES, "Load the fastrpc module, and install the board's cDSP firmware."),
        ("DMA heap", (_HEAP,), "Use a kernel with CONFIG_DMABUF_HEAPS_SYSTEM."),
    ):
        present = [folder / each for each in candidates if (folder / each).exists()]
        usable = [path for path in present if os.access(path, os.R_OK)]
        if usable:
            yield Check(name, "ok", str(usable[0]))
        elif present:
            grant = (
                f"Join its group (see ls -l {present[0]}) or add a udev rule, then log in again."
            )
            yield Check(name, "failed", f"you may not open {present[0]}", grant)
        else:
            yield Check(name, "failed", f"{folder / candidates[0]} does not exist", fix)


def cache_folder(folder: Path) -> Check:
    if cache.is_bundle(folder):
        try:
            manifest.check(folder)
            return Check("bundle", "ok", f"{folder}: {runtime.open_bundle()}")
        except NpuError as error:
            return Check("bundle", "failed", str(error), "Compile or copy it again.")
    try:
        manifest.check_checksums(folder)
    except NpuError as error:
        return Check("cache", "failed", str(error), 'Run "ggml-npu cache clear".')
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        fix = "Set GGML_NPU_CACHE to a folder that you can write."
        return Check("cache", "failed", f"{folder}: {error.strerror}", fix)
    if sys.platform != "win32" and folder.stat().st_mode & stat.S_IWOTH:
        return Check("cache", "failed", f"anyone can write to {folder}", "Run chmod o-w on it.")
    graphs = sum(each.is_graph for each in cache.entries(folder))
    return Check("cache", "ok", f"{folder}: {graphs} graphs")


def hosts() -> list[str]:
    return [package for package in ("llama_cpp", "ggml") if find_spec(package)]


def output_of(
    command: Sequence[str], variables: dict[str, str], seconds: int | None = _PATIENCE_SECONDS
) -> str:
    try:
        result = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NpuError(str(error)) from None
    if result.returncode:
        last = result.stderr.strip().rpartition("\n")[2]
        raise NpuError(
            last if result.returncode == 1 else f"exit status {result.returncode}: {last}"
        )
    return result.stdout


def probe(
    package: str, width: int, depth: int = 1, tokens: int = 1, **settings: str
) -> dict[str, Any]:
    """Runs tools/probe.py, with a cache of its own so that the compiler is tried too."""
    sizes = map(str, (width, depth, tokens))
    variables = {f"GGML_NPU_{name.upper()}": value for name, value in settings.items()}
    variables |= rehearsal.ONLY_THE_DEVICE
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", "-m", "ggml_npu.tools.probe", package, *sizes]
        output = output_of(command, os.environ | variables | {"GGML_NPU_CACHE": scratch})
    result: dict[str, Any] = json.loads(output.splitlines()[-1])
    if not result["nmse"] <= depth * _MOST_INTEGER_NMSE.get(settings.get("weights", ""), MOST_NMSE):
        raise NpuError(f"a product is wrong, by NMSE {result['nmse']:.2g}")
    return result


def _host(package: str) -> Check:
    try:
        result = probe(package, 64)
    except NpuError as error:
        return _failed(package, error, 'Try --weights f16, and send us "doctor --report".')
    return Check(package, "ok", f"ggml {result['ggml']} ran a graph, NMSE {result['nmse']:.1g}")


def empty_dispatch(**settings: str) -> dict[str, Any]:
    """The time of a graph that does next to nothing. It needs no ggml."""
    return probe("library", 32, 1, 1, **settings)


def _graph() -> Check:
    try:
        result = empty_dispatch()
    except NpuError as error:
        return _failed("graph", error, 'Send us "doctor --report".')
    return Check("graph", "ok", f"the device ran one, NMSE {result['nmse']:.1g}")


def _program(command: Sequence[str], device: str, name: str, variables: dict[str, str]) -> Check:
    fix = "Name a llama.cpp program that is built with shared libraries and ggml 0.10 or later."
    arguments = [os.path.expanduser(command[0]), *command[1:], "--list-devices"]
    try:
        if device not in output_of(arguments, variables):
            return Check(name, "failed", f"{command[0]} does not list {device}", fix)
        if not rehearsal.knows(command[0]):
            return Check(name, "ok", f"{command[0]} lists {device}; name llama-cli to try a model")
        if rehearsal.uses_device(command, variables):
            return Check(name, "ok", f"{command[0]} ran a model on {device}")
    except NpuError as error:
        return Check(name, "failed", str(error), fix)
    fix = f'Give it -dev {device} and layers to offload, or start it with "ggml-npu exec".'
    return Check(name, "failed", f"{command[0]} lists {device}, but ran a model without it", fix)


def _without_exec(command: Sequence[str], device: str) -> Check:
    """The program as the user's own environment starts it."""
    if Path(os.environ.get("GGML_BACKEND_PATH", "")).name == runtime.plugin_path().name:
        return _program(command, device, "no exec", dict(os.environ))
    detail = f'GGML_BACKEND_PATH does not name the plugin, so {command[0]} needs "ggml-npu exec"'
    return Check("no exec", "skipped", detail)
