"""Layouts and options that the compiler does not use, tried on bare graphs."""

import ctypes as c
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.performance.real_size import QWEN_600M, packed
from ggml_npu.errors import NpuError
from ggml_npu.ir.graph import Graph, Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.qnn import abi, backend
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.marshal import Marshal
from ggml_npu.qnn.target import Target

_TARGET = Target.of("QNN-HTP", 72)
_TOKENS, _CELLS = 128, 4096
_CORES, _SPLITTING = 8, 22  # a graph's option, and a context's
_HMX_WEIGHT_LAYOUT = 8


def _feed_forward(rows: tuple[int, int] = (1, _TOKENS), convolves: bool = False) -> Graph:
    """Two blocks of Qwen3-0.6B, with their norms and the residual stream."""
    g, width, hidden = Builder(_TARGET), QWEN_600M.width, QWEN_600M.hidden

    def product(x: Value, outputs: int) -> Value:
        if not convolves:
            return g.linear(x, packed(outputs, x.shape[3]))
        inputs, shape = [x, packed(1, 1, x.shape[3], outputs)], (1, *rows, outputs)
        return g.op("Conv2d", inputs, shape, stride=[1, 1], pad_amount=[[0, 0]] * 2)

    x = g.reshape(g.input((1, 1, _TOKENS, width), np.float16), (1, *rows, width))
    plain = g.constant(np.ones(width)), g.constant(np.zeros(width))
    for _ in range(2):
        h = g.op("RmsNorm", [x, *plain], epsilon=1e-6, axes=[3])
        gate, up = product(h, hidden), product(h, hidden)
        x = g.add(x, product(g.mul(g.mul(gate, g.sigmoid(gate)), up), width))
    return g.finish([g.output(g.reshape(x, (1, 1, _TOKENS, width)))])


def _attention(tokens: int, cache_name: str = "") -> Graph:
    """Four heads over an 8-bit cache."""
    g, results = Builder(_TARGET), []
    codes = Value((), np.dtype(np.uint8), quantization=Quantization(2**-4, -128))
    for head in range(4):
        q = Value((1, 1, tokens, 128), np.dtype(np.uint16), quantization=Quantization(1, -(2**15)))
        keys, values = (
            replace(
                codes, shape=(1, 1, *shape), name=cache_name and f"{cache_name}{head}{shape[0]}"
            )
            for shape in ((128, _CELLS), (_CELLS, 128))
        )
        weights = g.op("Softmax", [g.matmul(q, keys)], quantization=Quantization(2**-16), axis=3)
        results.append(g.op("MatMul", [weights, values], q.shape, None, q.quantization))
    return g.finish([g.output(g.concat(results, 3))])


def _as_one_op() -> Graph:
    g = Builder(_TARGET)
    q, k, v = (g.input((1, _TOKENS, heads * 128), np.float16) for heads in (16, 8, 8))
    caches = [g.input((1, 8, _CELLS, 128), np.float16) for _ in range(4)]
    inputs = [q, g.input((1,), np.int32), g.input((), np.int32), k, v, *caches[:2]]
    outputs = [replace(q), *caches[2:]]
    return g.finish(
        g.multi_op("GroupQueryAttention", inputs, outputs, num_heads=16, kv_num_heads=8)
    )


class _Marshal(Marshal):
    def _describe(self, value: Value, name: str) -> abi.Tensor:
        tensor = super()._describe(value, name)
        if value.blocks and len(value.shape) == 4:  # a filter's blocks lie along its inputs
            shape = self._array(c.c_uint32, [1, 1, value.blocks.size, 1])
            tensor.quantization.value.float_block.block_shape = shape
        if name.startswith("hmx"):
            tensor.data_format = _HMX_WEIGHT_LAYOUT
        return tensor


class _Backend(backend.Backend):
    cores = 1
    context_option = 0

    def _options(self) -> backend._Options:
        more = [abi.HtpGraphOption(_CORES, self.cores)] * (self.cores > 1)
        return backend._Options([*super()._options()._options, *more])

    def _context(self, for_npu: bool, share: bool) -> tuple[c.c_void_p, bool]:
        wanted = [abi.HtpContextOption(self.context_option, True)] * bool(self.context_option)
        return self._create(
            "contextCreate", self._backend, self._device, backend._Options(wanted)
        ), False


TRIED: dict[str, tuple[Callable[[], Graph], dict[str, int]]] = {
    "rows": (_feed_forward, {}),
    "tiles": (partial(_feed_forward, (16, 8)), {}),
    "tiles_convolved": (partial(_feed_forward, (16, 8), True), {}),
    "two_cores": (_feed_forward, {"cores": 2}),
    "splitting": (_feed_forward, {"context_option": _SPLITTING}),
    "one_op": (_as_one_op, {}),
    "token": (partial(_attention, 1), {}),
    "token_hmx": (partial(_attention, 1, "hmx"), {}),
    "prompt": (partial(_attention, _TOKENS), {}),
    "prompt_hmx": (partial(_attention, _TOKENS, "hmx"), {}),
}
# The names of a graph without a change and with it.
COMPARED = {
    "Rows laid out as tiles, `[1, 16, 8, N]`": ("rows", "tiles"),
    "The same with Conv2d": ("rows", "tiles_convolved"),
    "Two NPU cores (graph option 8)": ("rows", "two_cores"),
    "Graph splitting (context option 22)": ("rows", "splitting"),
    "`GroupQueryAttention`": ("", "one_op"),
    "A cache in `HMX_WEIGHT_LAYOUT`, decode": ("token", "token_hmx"),
    "The same, prefill": ("prompt", "prompt_hmx"),
}


def estimate(qnn: Path, name: str) -> dict[str, Any]:
    """Empty if QNN refuses it."""
    build, options = TRIED[name]
    compiler = _Backend(qnn / "libQnnHtp.so", _TARGET)
    vars(compiler).update(options)
    try:
        with patch.object(backend, "Marshal", _Marshal):
            return asdict(compiler.compile_together({"graph": build()}).estimates[0])
    except NpuError:
        return {}
