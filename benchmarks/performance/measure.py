"""The measurements. Each function here runs in a new process, whose settings `isolated` makes."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import ggml_npu
from benchmarks.performance.real_size import memory_of
from ggml_npu import runtime
from ggml_npu.host.chat import Chat
from ggml_npu.host.llama import bindings
from ggml_npu.tools.calibrate import calibrate
from ggml_npu.tools.estimate import estimate_step

Point = tuple[int, int]  # tokens, context
THREADS = 2
_T = TypeVar("_T")


def isolated(settings: Mapping[str, object], function: Callable[..., _T], *arguments: Any) -> _T:
    """`settings` are GGML_NPU_* variables, by the rest of their names."""
    variables = {f"GGML_NPU_{name.upper()}": str(value) for name, value in settings.items()}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (variables,)) as pool:
        return pool.submit(function, *arguments).result()


def _enter(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Qualcomm's compiler prints its progress


def estimates(model: Path, points: Sequence[Point], room: int) -> list[dict[str, Any]]:
    with contextlib.closing(Chat(model, room)) as chat:
        return [asdict(estimate_step(chat, *point)) for point in points]


def ranges_of(model: Path) -> Path:
    """For random weights any tokens will do."""
    calibrate(model, 32).write(path := model.with_suffix(".ranges"))
    return path


def host_time(model: Path, context: int) -> dict[str, Any]:
    """The plugin does all its own work for each token, and only QNN's execution is left out."""
    with contextlib.closing(Chat(model, 2 * context)) as chat:
        step = asdict(estimate_step(chat, 1, context))
        times = []
        with runtime.in_mode(runtime.Mode.COMPILE_ONLY):
            for _ in range(200):
                before = runtime.stats()["host_us"]
                chat.feed(context - 1, 1)
                times.append(runtime.stats()["host_us"] - before)
    return step | {"host_us": statistics.median(times)}


def _load(model: Path, on_qnn: bool, context: int) -> Any:
    import llama_cpp

    if on_qnn:
        ggml_npu.register()
    return llama_cpp.Llama(
        str(model),
        n_gpu_layers=-1 if on_qnn else 0,
        n_ctx=context,
        n_threads=THREADS,
        n_threads_batch=THREADS,
        flash_attn=True,
        verbose=False,
    )


def wall_clock(model: Path, on_qnn: bool) -> dict[str, float]:
    def seconds(position: int, count: int) -> float:
        llama.n_tokens = position
        start = time.perf_counter()
        llama.eval(list(range(100, 100 + count)))
        return time.perf_counter() - start

    with contextlib.closing(_load(model, on_qnn, 512)) as llama:
        prefill = min(seconds(0, 128) for _ in range(3))
        decode = statistics.median(seconds(128 + i, 1) for i in range(32))
    assert bool(runtime.stats()["dispatches"]) == on_qnn
    return {"prefill_s": prefill, "decode_s": decode}


def private_memory_of_weights(model: Path) -> int:
    api = bindings()
    about, before = api.llama_model_default_params(), memory_of(os.getpid())
    about.n_gpu_layers = 999
    assert api.llama_model_load_from_file(os.fsencode(model), about)
    return memory_of(os.getpid()) - before
