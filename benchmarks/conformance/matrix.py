"""A llama.cpp for each layout of ggml's tables, in which a model runs on QNN and on the CPU."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.conformance.programs import HOSTS, WORK
from benchmarks.conformance.releases import SHORT_BUFFER_TABLE, Release
from ggml_npu import runtime

_MOST_NMSE = 1e-4  # as in upstream's test-llama-archs


@dataclass(frozen=True)
class Installed:
    includes: Sequence[Path]
    libraries: Path

    @staticmethod
    def under(prefix: Path) -> "Installed":
        return Installed([prefix / "include"], prefix / "lib")


@dataclass(frozen=True)
class Outcome:
    nmse: float
    dispatches: int
    cpu_splits: int

    @property
    def is_good(self) -> bool:
        return self.nmse <= _MOST_NMSE and self.dispatches > 0 and not self.cpu_splits


def _conda_forge() -> Installed:
    return Installed.under(Path(os.environ.get("LLAMA_CPP_PREFIX", WORK / "llama.cpp")))


def _llama_cpp_python() -> Installed:
    HOSTS[3].folder.mkdir(parents=True, exist_ok=True)
    tree = HOSTS[3].tree()
    return Installed([tree / "include", tree / "ggml/include"], Path(HOSTS[3].libraries[0]))


# A host for each layout. The tests run these.
LAYOUTS: dict[str, Callable[[], Installed]] = {
    "API 2": _conda_forge,
    "API 3, short buffer table": lambda: Installed.under(SHORT_BUFFER_TABLE.build()),
    "API 3, long buffer table": _llama_cpp_python,
}
ALL = LAYOUTS | {"the newest on PyPI": lambda: Installed.under(Release.newest().build())}


def compare(host: Installed, model: Path, device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        command = [_build(host, scratch / "logits"), model]
        variables = os.environ | {
            "GGML_NPU_DEVICE": device,
            "GGML_NPU_CACHE": str(scratch / "cache"),
            "GGML_NPU_STATS": str(scratch / "stats"),
        }
        expected = _logits(command, variables)
        actual = _logits([*command, runtime.plugin_path()], variables)
        counters = json.loads((scratch / "stats").read_text())
    nmse = float(((actual - expected) ** 2).sum() / (expected**2).sum())
    return Outcome(nmse, counters["dispatches"], counters["cpu_splits"])


def _build(host: Installed, program: Path) -> Path:
    command = ["cc", str(Path(__file__).with_name("logits.c")), "-o", str(program)]
    command += [f"-I{folder}" for folder in host.includes]
    command += [f"-DLIBRARIES={json.dumps(str(host.libraries))}", f"-L{host.libraries}"]
    subprocess.run([*command, f"-Wl,-rpath,{host.libraries}", "-lllama", "-lggml"], check=True)
    return program


def _logits(command: Sequence[Path], variables: dict[str, str]) -> np.typing.NDArray[np.float32]:
    result = subprocess.run(command, env=variables, capture_output=True)
    if result.returncode:
        log = result.stderr.decode(errors="replace")[-2000:]
        raise RuntimeError(f"the host ended with status {result.returncode}:\n{log}")
    return np.frombuffer(result.stdout, np.float32)
