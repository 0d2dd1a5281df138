"""The measurements. Each function here runs in a new process, whose settings `isolated` makes."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import ggml_npu
from ggml_npu import runtime
from ggml_npu.hosts.estimate import estimate_step
from ggml_npu.hosts.llama import Chat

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


def compile_window(model: Path) -> None:
    with contextlib.closing(Chat(model, 512)) as chat, runtime.in_mode(runtime.Mode.COMPILE_ONLY):
        chat.feed(0, 1)


def compile_cost(model: Path) -> dict[str, float]:
    """Of one window's graphs: the host's and the compiler's time, and the larger's memory."""
    isolated({}, compile_window, model)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"seconds": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1024}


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


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def chat(model: Path, prompts: Sequence[int], answer: int) -> dict[str, float]:
    """The KV cache is resident in full from the start, so it is no part of any growth."""
    resident = []
    with contextlib.closing(_load(model, True, 4096)) as llama:
        for length in prompts:
            llama.eval(list(range(100, 100 + length)))
            for token in range(answer):
                llama.eval([1000 + token])
            resident.append(_resident_mb())
        tokens = llama.n_tokens
    compiles = runtime.stats()["compiles"]
    return {
        "tokens": tokens,
        "compiles": compiles,
        "first_mb": resident[0],
        "last_mb": resident[-1],
    }


def wall_clock(model: Path, on_qnn: bool) -> dict[str, float]:
    import llama_cpp  # noqa: F401  (both sides pay for this alike)

    def seconds(position: int, count: int) -> float:
        llama.n_tokens = position
        start = time.perf_counter()
        llama.eval(list(range(100, 100 + count)))
        return time.perf_counter() - start

    start = time.perf_counter()
    with contextlib.closing(_load(model, on_qnn, 512)) as llama:
        seconds(0, 16)
        first_token = time.perf_counter() - start
        prefill = min(seconds(0, 128) for _ in range(5))
        decode = statistics.median(seconds(128 + i, 1) for i in range(64))
    assert bool(runtime.stats()["dispatches"]) == on_qnn
    load = runtime.stats()["load_us"] / 1e6
    return {"first_token_s": first_token, "load_s": load, "prefill_s": prefill, "decode_s": decode}
