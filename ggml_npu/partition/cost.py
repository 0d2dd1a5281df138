"""What compiling is expected to take. docs/performance.md has the measurements behind this."""

from collections.abc import Iterable
from dataclasses import dataclass

from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.qnn.target import Target

BASE_MEMORY = 150 << 20  # of a compiler that has nothing to do
_BYTES_AN_OP = 200  # what an op adds to a context in each graph


@dataclass(frozen=True)
class Pace:
    """By the bytes that QNN is handed: for a packed weight, one a code and eight a block."""

    memory: float  # for each byte
    memory_a_graph: float  # and for each graph that has it
    memory_an_op: float
    ns: float  # for each byte in each graph
    ms_an_op: float

    @staticmethod
    def of(target: Target) -> "Pace":
        if target.is_emulated:  # with HTP's memory, so that a model is cut as for the NPU
            return Pace(1.8, 2.45, 40_000, 6, 0.05)
        return Pace(1.8, 2.45, 40_000, 50, 4) if target.is_htp else Pace(3, 0, 4_000, 2, 0.2)

    def memory_for(self, weights: Iterable[Value], ops: int, graphs: int) -> float:
        """For so many graphs, each of which has these ops and all of these weights."""
        handed = sum(map(_handed, weights))
        return handed * self.memory + graphs * (
            handed * self.memory_a_graph + ops * self.memory_an_op
        )


@dataclass(frozen=True)
class Cost:
    size: int
    job_memory: int
    job_ms: int

    @staticmethod
    def of(target: Target, graphs: Iterable[Graph]) -> "Cost":
        """Of one context, whose graphs share their weights."""
        pace, each = Pace.of(target), [(weights_of(g.ops), len(g.ops)) for g in graphs]
        weights = {weight for used, _ in each for weight in used}
        uses, ops = sum(_handed(w) for used, _ in each for w in used), sum(n for _, n in each)
        memory = sum(map(_handed, weights)) * pace.memory + uses * pace.memory_a_graph
        time = uses * pace.ns / 1e6 + ops * pace.ms_an_op
        job_memory = BASE_MEMORY + int(memory + ops * pace.memory_an_op)
        return Cost(context_size(weights, ops), job_memory, int(time) + 1)


def _handed(weight: Value) -> int:
    return weight.nbytes + (weight.size // weight.blocks.size * 8 if weight.blocks else 0)


def weights_of(ops: Iterable[Op]) -> list[Value]:
    return list({value: None for op in ops for value in op.inputs if value.is_weight})


def context_size(weights: Iterable[Value], ops: int) -> int:
    """`ops` counts those of all its graphs."""
    return sum(map(compiled_size, weights)) + ops * _BYTES_AN_OP


def compiled_size(weight: Value) -> int:
    """Every size of compiled weights that the project shows or checks comes from here."""
    if weight.channels and weight.channels.block:
        return weight.size // 2 + weight.size // weight.channels.block
    if not (blocks := weight.blocks):
        return weight.nbytes
    halves = weight.size // blocks.size * (1 + blocks.has_offsets)
    return weight.size * blocks.bits // 8 + 2 * halves
