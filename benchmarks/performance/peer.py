"""The same layers in ONNX Runtime's QNN provider, in the best form that an exporter gives them.

Products are MatMulNBits, the cache is head-major, and query heads are grouped by KV head. As in
llama.cpp, the last layer's feed-forward and the head see only the last token.
"""

import csv
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from benchmarks.performance.shape import EPSILON, HEAD_SIZE, HEADS, KV_HEADS, LAYERS, WIDTH

_SOC_IDS = {"SA8797": "72", "SA8650": "52"}


class _Graph:
    def __init__(self, model: Path, tokens: int, context: int) -> None:
        self._weights = {t.name.removesuffix(".weight"): t for t in gguf.GGUFReader(model).tensors}
        self._tokens, self._context = tokens, context
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[str] = []

    def build(self) -> onnx.ModelProto:
        tokens = self._tokens
        x = self._input("x", 1, tokens, WIDTH)
        angles = [self._input(name, 1, 1, tokens, HEAD_SIZE) for name in ("cos", "sin")]
        mask = self._input("mask", 1, 1, HEADS // KV_HEADS * tokens, self._context)
        for layer in range(LAYERS):
            name = f"blk.{layer}."
            x = self._op(
                "Add", x, self._attention(self._norm(x, name + "attn_norm"), name, angles, mask)
            )
            if layer == LAYERS - 1 and tokens > 1:
                x = self._slice(x, 1, tokens - 1, tokens)
            h = self._norm(x, name + "ffn_norm")
            gate, up = self._linear(h, name + "ffn_gate"), self._linear(h, name + "ffn_up")
            h = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
            x = self._op("Add", x, self._linear(h, name + "ffn_down"))
        self._outputs.append(self._linear(self._norm(x, "output_norm"), "output"))
        outputs = [
            helper.make_tensor_value_info(n, TensorProto.FLOAT16, None) for n in self._outputs
        ]
        graph = helper.make_graph(self._nodes, "layers", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def _attention(self, h: str, name: str, angles: Sequence[str], mask: str) -> str:
        tokens = self._tokens
        q, k, v = (self._heads(self._linear(h, f"{name}attn_{part}")) for part in "qkv")
        q = self._rope(self._norm(q, name + "attn_q_norm"), *angles)
        k = self._rope(self._norm(k, name + "attn_k_norm"), *angles)
        self._outputs += [k, v]
        old = (1, KV_HEADS, self._context - tokens, HEAD_SIZE)
        keys = self._op("Concat", self._input(name + "keys", *old), k, axis=2)
        values = self._op("Concat", self._input(name + "values", *old), v, axis=2)
        q = self._op("Mul", q, self._constant(HEAD_SIZE**-0.5, np.float16))
        q = self._reshape(q, 1, KV_HEADS, -1, HEAD_SIZE)
        scores = self._op("MatMul", q, self._op("Transpose", keys, perm=[0, 1, 3, 2]))
        weights = self._op("Softmax", self._op("Add", scores, mask), axis=-1)
        out = self._reshape(self._op("MatMul", weights, values), 1, HEADS, tokens, HEAD_SIZE)
        out = self._reshape(self._op("Transpose", out, perm=[0, 2, 1, 3]), 1, tokens, -1)
        return self._linear(out, name + "attn_output")

    def _heads(self, x: str) -> str:
        return self._op(
            "Transpose", self._reshape(x, 1, self._tokens, -1, HEAD_SIZE), perm=[0, 2, 1, 3]
        )

    def _rope(self, x: str, cos: str, sin: str) -> str:
        half = HEAD_SIZE // 2
        partners = self._op(
            "Concat", self._slice(x, 3, half, 2 * half), self._slice(x, 3, 0, half), axis=3
        )
        return self._op("Add", self._op("Mul", x, cos), self._op("Mul", partners, sin))

    def _norm(self, x: str, name: str) -> str:
        gain = self._constant(self._weights[name].data, np.float16)
        return self._op("RMSNormalization", x, gain, axis=-1, epsilon=EPSILON)

    def _linear(self, x: str, name: str) -> str:
        rows = len(self._weights[name].data)
        blocks = np.array(self._weights[name].data).reshape(rows, -1, 18)
        codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
        packed = self._constant(codes[..., ::2] | codes[..., 1::2] << 4, np.uint8)
        scales = self._constant(blocks[..., :2].copy().view(np.float16).ravel(), np.float16)
        sizes = {"K": 32 * blocks.shape[1], "N": rows, "bits": 4, "block_size": 32}
        return self._op("MatMulNBits", x, packed, scales, domain="com.microsoft", **sizes)

    def _slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self._op("Slice", x, *(self._constant([n], np.int64) for n in (start, stop, axis)))

    def _reshape(self, x: str, *shape: int) -> str:
        return self._op("Reshape", x, self._constant(shape, np.int64))

    def _input(self, name: str, *shape: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape))
        return name

    def _constant(self, data: ArrayLike, dtype: type) -> str:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.array(data, dtype), name))
        return name

    def _op(self, type: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(type, inputs, [name], f"{type}_{name}", **attributes))
        return name


def estimate(
    model: Path, qnn: Path, soc: str, points: Sequence[tuple[int, int]]
) -> list[dict[str, int]]:
    """The compiler's figures for each count of tokens and context, from the provider's profile."""
    import onnxruntime as ort

    ort.register_execution_provider_library("QNN", str(qnn / "libonnxruntime_providers_qnn.so"))
    devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNN"]
    results = []
    for tokens, context in points:
        with tempfile.TemporaryDirectory() as folder:
            profile = Path(folder, "profile.csv")
            options = ort.SessionOptions()
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            provider = {
                "backend_path": str(qnn / "libQnnHtp.so"),
                "soc_model": _SOC_IDS[soc],
                "htp_graph_finalization_optimization_mode": "3",
                "vtcm_mb": "8",
                "profiling_level": "basic",
                "profiling_file_path": str(profile),
            }
            options.add_provider_for_devices(devices, provider)
            ort.InferenceSession(
                _Graph(model, tokens, context).build().SerializeToString(), options
            )
            results.append(_read_profile(profile))
    return results


def _read_profile(path: Path) -> dict[str, int]:
    names = {"Simulated (Accelerator exec time us)": "estimated_us", "Missing Ops": "uncosted_ops"}
    found = dict.fromkeys(names.values(), 0)
    with path.open() as file:
        for row in csv.DictReader(file):
            for start, key in names.items():
                if row["Event Identifier"].startswith(start):
                    found[key] += int(row["Time"])
    assert found["estimated_us"], "the provider's profile has no estimate"
    return found
