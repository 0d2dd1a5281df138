"""Runs a graph op by op, and rounds each result as HTP would."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggml_npu.emulator import arithmetic, numbers
from ggml_npu.emulator.fusions import fuse
from ggml_npu.emulator.ops import Function
from ggml_npu.ir.graph import Array, Graph, Op, Value


class _Step(NamedTuple):
    op: Op
    compute: Function
    first_reads: Sequence[Value]  # inputs of the graph, decoded only now since a KV cache is large
    last_reads: Sequence[Value]  # what no later step needs


class Program:
    """The graph's constants must load as `numbers` holds them: see `binary.read`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._steps: list[_Step] = []  # made by the first run, since most graphs never have one
        self._constants: dict[Value, Array] = {}

    def _prepare(self) -> None:
        graph = fuse(self.graph)
        self._constants = {x: x.load() for op in graph.ops for x in op.inputs if x.load}
        inputs, outputs = set(graph.inputs), set(graph.outputs)
        first = {x: op for op in reversed(graph.ops) for x in op.inputs if x in inputs}
        last = {x: op for op in graph.ops for x in op.inputs if x not in outputs}
        self._steps = [
            _Step(
                op,
                arithmetic.function_of(op),
                [x for x in set(op.inputs) if first.get(x) is op],
                [x for x in set(op.inputs) if last.get(x) is op],
            )
            for op in graph.ops
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Inputs and outputs are as they lie in the device's memory."""
        with np.errstate(all="ignore"):
            if not self._steps:
                self._prepare()
            stored = dict(zip(self.graph.inputs, inputs, strict=True))
            known = dict(self._constants)
            for op, compute, first_reads, last_reads in self._steps:
                for x in first_reads:
                    known[x] = numbers.decode(stored[x].reshape(x.shape), x)
                results = compute(*[known[x] for x in op.inputs])
                if len(op.outputs) == 1:
                    results = [results]
                for value, result in zip(op.outputs, results, strict=True):
                    known[value] = result.reshape(value.shape)
                for x in last_reads:
                    del known[x]
            return [numbers.encode(known[value], value) for value in self.graph.outputs]
