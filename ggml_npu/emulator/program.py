"""Runs a graph op by op, and rounds each result as HTP would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_npu.emulator import arithmetic, numbers
from ggml_npu.ir.graph import Array, Graph, Op, Value


@dataclass(frozen=True)
class _Step:
    op: Op
    compute: Callable[..., Any]
    roundings: Sequence[arithmetic.Rounding]  # one for each output
    last_reads: Sequence[Value]  # what no later step needs


class Program:
    """The graph's constants must load as the numbers that they stand for: see `binary.read`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = {x: x.load() for op in graph.ops for x in op.inputs if x.load}
        last_reader = {x: op for op in graph.ops for x in op.inputs}
        for value in graph.outputs:
            last_reader.pop(value, None)
        self._steps = [
            _Step(
                op,
                arithmetic.function_of(op),
                [arithmetic.rounding_of(op, result) for result in op.outputs],
                [x for x in set(op.inputs) if last_reader.get(x) is op],
            )
            for op in graph.ops
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Inputs and outputs are as they lie in the device's memory."""
        stored = dict(zip(self.graph.inputs, inputs, strict=True))
        known = dict(self._constants)
        with np.errstate(all="ignore"):
            for step in self._steps:
                for x in step.op.inputs:
                    if x not in known:  # only now, since a KV cache is large
                        known[x] = numbers.decode(stored[x].reshape(x.shape), x)
                results = step.compute(*(known[x] for x in step.op.inputs))
                if len(step.op.outputs) == 1:
                    results = [results]
                for value, result, round in zip(
                    step.op.outputs, results, step.roundings, strict=True
                ):
                    known[value] = round(result.reshape(value.shape))
                for x in step.last_reads:
                    del known[x]
            return [numbers.encode(known[value], value) for value in self.graph.outputs]
