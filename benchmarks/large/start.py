"""What the plugin spends on a warm start before QNN gets the shards.

Compiling them would take many minutes, and the plugin never looks inside one. So a stand-in for
Qualcomm's compiler writes each as filler of the size that the plan expects.
"""

import contextlib
import mmap
import shlex
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.performance.measure import isolated
from ggml_npu import runtime
from ggml_npu.host.chat import Chat

_FILLER = """
import numpy as np
from ggml_npu.compiler import job, worker
from ggml_npu.partition.cost import Cost

def compile_together(backend, graphs, for_hardware):
    ids = [list(range(len(g.inputs + g.outputs))) for g in graphs.values()]
    binary = np.ones(Cost.of(backend.target, graphs.values()).size, np.uint8)
    return job.Compiled(binary, tensor_ids=ids, estimates=[job.Estimate() for _ in graphs])

job.Backend.compile_together = compile_together
worker.main()
"""


def warm_start(model: Path, folder: Path) -> dict[str, float]:
    python, cache = folder / "python", folder / "cache"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", _FILLER])} "$@"\n')
    python.chmod(0o755)
    settings = {"device": "htp", "soc": "X Elite", "python": python, "cache": cache, "jobs": 1}
    isolated(settings, _first_token, model)
    warm = isolated(settings, _first_token, model)
    assert warm["loads"] and not warm["compiler_starts"]
    files = [model, *cache.glob("*.graph")]
    size = sum(file.stat().st_size for file in files)
    return warm | {"bytes": size, "seconds_to_read": _seconds_to_read(files)}


def _first_token(model: Path) -> dict[str, float]:
    """Processor seconds, with llama.cpp's own work. Only QNN's loading and running are left out."""
    start = time.process_time()
    with contextlib.closing(Chat(model, 4096)) as chat, runtime.in_mode(runtime.Mode.COMPILE_ONLY):
        loaded = time.process_time()
        chat.feed(0, 1)
        times = {
            "seconds_to_open": loaded - start,
            "seconds_to_token": time.process_time() - loaded,
        }
    return times | {name: runtime.stats()[name] for name in ("loads", "compiler_starts")}


def _seconds_to_read(files: list[Path]) -> float:
    """To map them, and to touch each byte once."""
    start = time.process_time()
    for path in files:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            np.frombuffer(data, np.uint64, len(data) // 8).max()
    return time.process_time() - start
