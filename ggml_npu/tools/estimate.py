"""What Qualcomm's compiler expects a model's steps to cost. Nothing is executed."""

import ctypes as c
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.chat import Chat
from ggml_npu.host.llama import Offload
from ggml_npu.host.session import BATCH, Session
from ggml_npu.host.tensors import F32, Ggml, InitParams, Usage
from ggml_npu.qnn import chips
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.quant.expert_forms import Form
from ggml_npu.runtime import Mode
from ggml_npu.tools.cpu_work import CpuWork, bytes_read, cpu_work, decode_form, is_on_cpu
from ggml_npu.tools.survey import Node, Survey, Surveyor

_F16 = 1


@dataclass(frozen=True)
class StepEstimate:
    tokens: int
    context: int
    dispatches: int
    estimated_us: int
    cycles: int
    bytes_read: int
    bytes_spilled: int
    bytes_written: int
    uncosted_ops: int  # these add nothing to the time, which is therefore a lower bound
    host_bytes_copied: int
    weight_bytes: int
    kv_bytes: int
    bandwidth_gb_s: float
    floor_us: int  # the time to read the weights and the attended cache once
    cpu_work: Sequence[CpuWork] = ()  # which the time leaves out. See `with_cpu_work`.
    cpu_share: float = 0  # of the bytes of ggml's weights that the step reads

    @property
    def tokens_per_second(self) -> float:
        """A ceiling."""
        return self.tokens * 1e6 / max(self.estimated_us, 1)


def compile_for(chip: chips.Chip) -> None:
    """Compiles for the costed chip, within what this one lacks."""
    numerics = Numerics.chosen()
    numerics.check(Target.of("QNN-HTP", chip.id))
    if not chip.has_fp16 and not numerics.bits:
        raise NpuError(
            f"{chip.name} has no fp16, so a model would stay on ggml's CPU. Use --weights int8."
        )
    os.environ |= {"GGML_NPU_DEVICE": "htp", "GGML_NPU_SOC": chip.costed.name}
    if chip.vtcm_mb < chip.costed.vtcm_mb and not os.environ.get("GGML_NPU_VTCM_MB"):
        os.environ["GGML_NPU_VTCM_MB"] = str(chip.vtcm_mb)
    if not chip.packs_weights and not numerics.bits:
        os.environ["GGML_NPU_WEIGHTS"] = "f16"
    if runtime.chip().architecture:
        raise NpuError(
            "on a real NPU, QNN compiles only for that chip. Run estimate on an x86-64 machine."
        )


def estimate_step(chat: Chat, tokens: int, context: int, all_outputs: bool = False) -> StepEstimate:
    """The step whose last token is the `context`th. The chat must have room for that many."""
    for _ in range(2):  # the first time also arranges the cache
        with runtime.in_mode(Mode.SKIP):
            chat.feed(0, context - tokens)
        with runtime.in_mode(Mode.COMPILE_ONLY):
            cost = cost_of(lambda: chat.feed(context - tokens, tokens, all_outputs))
    with runtime.in_mode(Mode.COMPILE_ONLY):
        bandwidth = _bytes_per_us(chat.library)
    if not cost["dispatches"]:
        raise NpuError("nothing of this model is offloaded. Check GGML_NPU_CPU_OPS.")
    counts: dict[str, Any] = {name: cost[name] for name in ("dispatches", *runtime.estimates())}
    return StepEstimate(
        tokens=tokens,
        context=context,
        host_bytes_copied=cost["bytes_copied"],
        bandwidth_gb_s=round(bandwidth / 1000, 1),
        floor_us=round((cost["weight_bytes"] + cost["kv_bytes"]) / bandwidth),
        **counts,
    )


def survey_step(path: Path, offload: Offload, tokens: int, room: int) -> Survey:
    surveyor = Surveyor()
    with surveyor.listening(), Session(path, offload, room, "on") as session:
        return surveyor.survey(session, [0] * min(tokens, BATCH))


def with_cpu_work(step: StepEstimate, nodes: Sequence[Node]) -> StepEstimate:
    """Its floor then counts only the experts that the NPU reads."""

    def size(node: Node) -> int:
        return sum(weight.size for weight in node.weights)

    offloaded = [node for node in nodes if node.on_device]
    read = sum(
        size(node) if decode_form(node) == Form.ALL else bytes_read(node)
        for node in offloaded
        if not is_on_cpu(node)
    )
    work, weights = cpu_work(nodes), step.weight_bytes
    if any(map(decode_form, offloaded)):
        weights = round(weights * read / sum(map(size, offloaded)))
    on_cpu = sum(each.weight_bytes for each in work)
    return replace(
        step,
        weight_bytes=weights,
        floor_us=round(
            step.floor_us * (weights + step.kv_bytes) / max(step.weight_bytes + step.kv_bytes, 1)
        ),
        cpu_work=work,
        cpu_share=on_cpu / max(on_cpu + read, 1),
    )


def cost_of(work: Callable[[], object]) -> dict[str, int]:
    before = runtime.stats() | runtime.estimates()
    work()
    return {name: n - before[name] for name, n in (runtime.stats() | runtime.estimates()).items()}


@cache
def _bytes_per_us(ggml: c.CDLL) -> float:
    """The speed at which the compiler expects a large fp16 matrix-vector product to read."""
    call = Ggml(ggml).call
    data = np.random.default_rng(0).standard_normal((8192, 2048), np.float32).astype(np.float16)
    backend = call("backend_init_by_name", runtime.start().name, 0)
    contexts = [call("init", InitParams(1 << 20, None, True)) for _ in range(2)]
    weight = call("new_tensor_2d", contexts[0], _F16, *data.shape[::-1])
    x = call("new_tensor_1d", contexts[1], F32, data.shape[1])
    graph = call("new_graph", contexts[1])
    call("build_forward_expand", graph, call("mul_mat", contexts[1], weight, x))
    buffers = [call("backend_alloc_ctx_tensors", context, backend) for context in contexts]
    call("backend_buffer_set_usage", buffers[0], Usage.WEIGHTS)
    call("backend_tensor_set", weight, data.ctypes.data, 0, data.nbytes)
    with runtime.collect_errors() as errors:
        cost = cost_of(lambda: call("backend_graph_compute", backend, graph))
    for buffer, context in zip(buffers, contexts, strict=True):
        call("backend_buffer_free", buffer)
        call("free", context)
    call("backend_free", backend)
    if not cost["estimated_us"]:
        advice = "Its Windows builds have none, so use Linux or WSL on x86-64."
        advice = advice if sys.platform == "win32" else "Try a newer release."
        raise NpuError(errors[0] if errors else f"QNN gave no estimate. {advice}")
    return data.nbytes / cost["estimated_us"]
