"""What ggml's CPU does of one step of a model, and how its experts are multiplied."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_npu import runtime
from ggml_npu.ir.snapshot import Type
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.quant.expert_forms import Form, Stack
from ggml_npu.tools.survey import Node


@dataclass(frozen=True)
class CpuWork:
    """The nodes of one op."""

    op: str
    count: int
    weight_bytes: int  # that the step reads
    layers: list[int]


def cpu_work(nodes: Sequence[Node]) -> list[CpuWork]:
    """With the experts that the plugin leaves to the CPU inside a split. The largest is first."""
    by_op: defaultdict[str, list[Node]] = defaultdict(list)
    for node in filter(is_on_cpu, nodes):
        by_op[node.op].append(node)
    found = [
        CpuWork(op, len(some), sum(map(bytes_read, some)), layers_of(some))
        for op, some in by_op.items()
    ]
    return sorted(found, key=lambda work: -work.weight_bytes)


def is_on_cpu(node: Node) -> bool:
    if not node.on_device:
        return True
    return share_read(node) < 1 and decode_form(node) == Form.CPU


def bytes_read(node: Node) -> int:
    """Of its weights. A lookup reads only some rows, and a few tokens only their experts."""
    return round(sum(weight.size for weight in node.weights) * share_read(node))


def share_read(node: Node) -> float:
    if node.op == "GET_ROWS" and node.weights:
        return min(1, node.shape[1] / node.weights[0].shape[1])
    if stack := stack_of(node):
        return min(1, stack.used * node.shape[2] / stack.count)
    return 1


def layers_of(nodes: Sequence[Node]) -> list[int]:
    return sorted({node.layer for node in nodes if node.layer is not None})


def stack_of(node: Node) -> Stack | None:
    if node.op != "MUL_MAT_ID" or not node.weights:
        return None
    length, width, count, _ = node.weights[0].shape
    return Stack(Type(node.weights[0].type), count, node.shape[1], length * width)


def decode_form(node: Node) -> Form | None:
    """None unless the node multiplies by experts."""
    if not (stack := stack_of(node)):
        return None
    if not node.on_device:
        return Form.CPU
    if os.environ.get("GGML_NPU_CPU_OPS", "").strip().lower() == "none":
        return stack.form_on_device(device_target(), Numerics.chosen())
    return stack.best_form(device_target(), Numerics.chosen())


def device_target() -> Target:
    """Of the device that the settings choose."""
    target = Target.of(runtime.start().name)
    if not target.is_htp:
        return target
    chip = runtime.chip()
    return Target.of(target.name, chip.soc, chip.vtcm_mb)
