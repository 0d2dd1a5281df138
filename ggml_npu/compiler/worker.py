"""The compiler's process. C starts it, and talks to it over its standard input."""

import argparse
import contextlib
import ctypes
import gc
import io
import os
import pickle
import select
import sys
import threading
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ggml_npu import cache
from ggml_npu.compiler import extensions, lowering
from ggml_npu.compiler.integers import with_own_ranges
from ggml_npu.compiler.job import compile_shard
from ggml_npu.compiler.numerics import with_scales
from ggml_npu.compiler.plan import plan
from ggml_npu.errors import NpuError, Unsupported
from ggml_npu.ir.graph import Array
from ggml_npu.ir.snapshot import Stored
from ggml_npu.partition.shards import Budget
from ggml_npu.qnn.backend import Backend
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.wire import schema
from ggml_npu.wire.records import Bytes
from ggml_npu.wire.request import read_scope, read_snapshot
from ggml_npu.wire.schema import Frame

_OPTIONS = {
    **dict.fromkeys(("plugin", "device", "library", "weights", "ranges", "cpu-ops", "cache"), str),
    **dict.fromkeys(("soc", "vtcm-mb", "context-mb", "cache-mb", "yields"), int),
    "scales": str,
    "job-mb": int,
}


def _reply_for(kind: int, error: NpuError) -> Frame:
    """An op or a graph is refused for what it is. Any other request only for wrong settings."""
    is_about_ops = kind in (Frame.SUPPORTS, Frame.VALIDATE, Frame.COMPILE)
    return Frame.REFUSAL if is_about_ops == isinstance(error, Unsupported) else Frame.ERROR


class Worker:
    def __init__(self, plugin: io.FileIO, options: argparse.Namespace) -> None:
        self._plugin, self._options = plugin, options
        Stored.fetch = self._fetch

    @cached_property
    def _target(self) -> Target:
        return Target.of(self._options.device, self._options.soc, self._options.vtcm_mb)

    @cached_property
    def _backend(self) -> Backend:
        return Backend(Path(self._options.library), self._target)

    @cached_property
    def _calibrated(self) -> Numerics:
        return Numerics.read(self._options.weights, self._options.ranges, self._target)

    def serve(self) -> None:
        while True:
            kind, request = self._receive()
            try:
                self._send(Frame.RESULT, *self._answer(kind, request.data))
            except NpuError as error:
                self._send(_reply_for(kind, error), os.fsencode(str(error)))
            except MemoryError:
                self._send(Frame.ERROR, b"")  # C has the advice for this
            except Exception as error:
                advice = "Please report it. GGML_NPU_CPU_OPS can leave an op on the CPU meanwhile."
                self._send(Frame.ERROR, os.fsencode(f"a bug in the compiler: {error!r}. {advice}"))

    def _answer(self, kind: int, request: Bytes) -> list[Bytes]:
        options, ours = self._options, f"{version('ggml-npu')}/{schema.VERSION}"
        if options.plugin != ours:
            raise NpuError(
                f"the plugin is version {options.plugin}, but {sys.executable} has ggml-npu "
                f"{ours}. Set GGML_NPU_PYTHON to the Python that the plugin came with."
            )
        if kind == Frame.FIND_PACKAGES:
            return extensions.describe_packages()
        if kind == Frame.VALIDATE:
            self._backend.validate(pickle.loads(request))
            return []
        if kind == Frame.COMPILE:
            parts = compile_shard(self._backend, recipe := pickle.loads(request))
            if recipe.title:  # the library's graphs are not cached
                self._make_room(sum(map(len, parts)))
            return parts

        extensions.load_lowerings()
        snapshot, numerics = read_snapshot(request), Numerics(options.weights)
        ops = lowering.parse_cpu_ops(options.cpu_ops)  # a query of support cannot fail a run
        if kind == Frame.SUPPORTS:
            lowering.check_support(snapshot, self._target, numerics, self._backend.validate, ops)
            return []
        if kind == Frame.FIND_SIGNATURE:
            signature = lowering.find_signature(snapshot, self._target)
            return [] if isinstance(signature, str) else signature.write()
        budget = Budget(self._target, options.context_mb << 20, options.job_mb)
        numerics = with_own_ranges(self._calibrated, snapshot, options.cache)
        numerics = with_scales(numerics, snapshot, self._backend, options.scales)
        return plan(snapshot, read_scope(request), budget, numerics).write()

    def _make_room(self, size: int) -> None:
        room = (self._options.cache_mb << 20) - size
        if self._options.cache and room >= 0:  # the plugin does not store what cannot fit
            with contextlib.suppress(OSError):  # the plugin warns when it cannot write there
                cache.trim(Path(self._options.cache), room)

    def _fetch(self, part: Stored) -> Array:
        self._send(Frame.WEIGHT, schema.CONSTANT.pack(**vars(part)))
        return self._receive()[1]

    def _receive(self) -> tuple[int, Array]:
        frame = schema.FRAME.unpack(self._read(schema.FRAME.size).data)
        return frame.kind, self._read(frame.size)

    def _read(self, size: int) -> Array:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            received = self._plugin.readinto(data[done:].data)
            if not received:
                os._exit(0)
            done += received
        return data

    def _send(self, kind: Frame, *parts: Bytes) -> None:
        for part in (schema.FRAME.pack(kind=kind, size=sum(map(len, parts))), *parts):
            rest = memoryview(part).cast("B") if len(part) else b""
            while rest:
                rest = rest[self._plugin.write(rest) :]


def _exit_with(plugin: io.FileIO) -> None:
    """Ends this process when the host goes, even in the middle of a long call into QNN."""
    watcher = select.poll()
    watcher.register(plugin, select.POLLHUP)
    watcher.poll()
    os._exit(0)


def _yield_to_the_host() -> None:
    """Not to the lowest priority, at which a server that is never idle would never get its NPU."""
    if sys.platform == "win32":
        this_process, below_normal = ctypes.c_void_p(-1), 0x4000
        ctypes.windll.kernel32.SetPriorityClass(this_process, below_normal)
    else:
        os.nice(10)


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, type in _OPTIONS.items():
        parser.add_argument(f"--{name}", type=type)
    options = parser.parse_known_args()[0]  # a newer plugin's get their answer
    if options.yields:
        _yield_to_the_host()
    gc.set_threshold(200_000)  # a plan makes millions of small objects, and few of them are garbage
    plugin = io.FileIO(sys.stdin.fileno(), "r+", closefd=False)
    if sys.platform != "win32":  # where the host's job object ends this process
        threading.Thread(target=_exit_with, args=[plugin], daemon=True).start()
    with np.errstate(over="ignore"):  # a weight beyond fp16 becomes infinite, as it would on HTP
        Worker(plugin, options).serve()


if __name__ == "__main__":
    main()
