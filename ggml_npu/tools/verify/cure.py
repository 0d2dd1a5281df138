"""The settings that keep some nodes on the CPU."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ggml_npu.host.llama import Offload
from ggml_npu.tools.survey import Node


@dataclass(frozen=True)
class Cure:
    """The whole of each setting, with what was set already."""

    environment: dict[str, str]
    arguments: list[str]  # for llama.cpp's programs and for ours

    def command(self, program: str) -> str:
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return " ".join([*variables, program, *map(shlex.quote, self.arguments)])


def keep_on_cpu(nodes: Collection[Node], ops: set[str], offload: Offload) -> Cure:
    """A node goes where its weight is, so -ot moves just that one. Others move with their op."""
    ops = ops | {node.op for node in nodes if not node.weights}
    weights = {weight.name for node in nodes if node.op not in ops for weight in node.weights}
    ops |= {op.strip().upper() for op in os.environ.get("GGML_NPU_CPU_OPS", "").split(",")} - {""}
    arguments = ["-ngl", str(offload.layers)] if offload.layers >= 0 else []
    if patterns := [*offload.cpu_tensors, *_patterns(weights)]:
        arguments += ["-ot", ",".join(f"{pattern}=CPU" for pattern in patterns)]
    return Cure({"GGML_NPU_CPU_OPS": ",".join(sorted(ops))} if ops else {}, arguments)


def _patterns(names: Iterable[str]) -> list[str]:
    layers, patterns = defaultdict(list), []
    for name in sorted(names):
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            layers[match[2]].append(int(match[1]))
        else:
            patterns.append(f"^{re.escape(name)}$")
    return patterns + [
        rf"^blk\.({'|'.join(map(str, sorted(numbers)))})\.{re.escape(rest)}$"
        for rest, numbers in layers.items()
    ]
