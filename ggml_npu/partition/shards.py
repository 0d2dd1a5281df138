"""Deals a model's weights out to shards, each small enough to compile in a laptop's memory."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from ggml_npu.frontend.dataflow import Place
from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.ir.snapshot import Node
from ggml_npu.partition.cost import BASE_MEMORY, Pace, compiled_size, context_size, weights_of
from ggml_npu.qnn.target import Target
from ggml_npu.shapes.attention import attends
from ggml_npu.wire.schema import JOB_MB

# Small shards compile sooner and in less memory, but each is a dispatch for every token. So a token
# gets two, and one for so many bytes of weights, unless a job would then take too much memory.
_BYTES_A_DISPATCH = 100_000_000
_SMALL_JOB_MB, _LARGEST_JOB_MB = 1600, 3400
_LARGEST_PRODUCT = 32_000_000


@dataclass(frozen=True)
class Budget:
    target: Target
    context_bytes: int
    job_mb: int = 0  # if the user names what a job may take, shards are as few as that allows

    @property
    def largest_weight(self) -> int:
        """The most elements in one product, so that several fill a shard evenly."""
        return min(
            _LARGEST_PRODUCT, self.context_bytes * 3 // 4 // self.target.compute_type.itemsize
        )

    def needs(self, weights: Sequence[Value], ops: int, graphs: int) -> tuple[float, int]:
        """What these add to a job's memory, and to a context."""
        size = context_size(weights, ops * graphs)
        return Pace.of(self.target).memory_for(weights, ops, graphs), size

    def holds(self, weights: Sequence[Value], ops: int, graphs: int) -> bool:
        memory, size = self.needs(weights, ops, graphs)
        return BASE_MEMORY + memory <= (self.job_mb or JOB_MB) << 20 and size <= self.context_bytes


@dataclass(frozen=True)
class Sharding:
    starts: Sequence[int] = ()  # the node at which each shard but the first takes over
    of_weight: Mapping[Value, int] = field(default_factory=dict)  # a node's may lie in several
    first_of_head: int | None = None  # from this shard on, only a chunk's outputs are computed

    def is_head(self, shard: int) -> bool:
        return self.first_of_head is not None and shard >= self.first_of_head

    def of_node(self, position: int) -> int:
        return bisect_right(self.starts, position)


@dataclass(frozen=True)
class _Block:
    """What stays together."""

    start: int
    weights: Sequence[Value]
    ops: int


def shard(
    budget: Budget,
    nodes: Sequence[Node],
    forms: Sequence[tuple[Graph, Mapping[Op, Place]]],
    head: int | None,
    graphs: int,
) -> Sharding:
    """`head` is the node at which a signature's outputs are chosen, or else the count of nodes.

    It is None for a graph of static shapes. Each weight will be in so many `graphs`. `forms` are
    the nodes as they are lowered for each size of chunk that has weights of its own.
    """
    ops = _ops_by_node(forms)
    edges = range(len(nodes)) if head is None else [0, *_between_layers(nodes), head]
    blocks, seen = [], set[Value]()
    for start, stop in pairwise(sorted({*edges, len(nodes)})):
        parts = []
        for position in range(start, stop):
            new = [weight for weight in weights_of(ops[position]) if weight not in seen]
            seen.update(new)
            parts.append(_Block(position, new[:1], len(ops[position])))
            parts += [_Block(position + 1, [weight], 0) for weight in new[1:]]
        whole = _Block(start, [w for p in parts for w in p.weights], sum(p.ops for p in parts))
        is_large = start == head or not budget.holds(whole.weights, whole.ops, graphs)
        blocks += parts if is_large else [whole]

    first = next((i for i, block in enumerate(blocks) if block.start == head), len(blocks))
    needs = [budget.needs(block.weights, block.ops, graphs) for block in blocks]

    def starts(job_mb: int) -> list[int]:
        """The blocks at which shards start."""
        found, memory, size, has_weights = [0], float(BASE_MEMORY), 0, False
        for index, (block, (more_memory, more_size)) in enumerate(zip(blocks, needs, strict=True)):
            is_full = memory + more_memory > job_mb << 20 or size + more_size > budget.context_bytes
            if index == first > 0 or (is_full and has_weights and block.weights):
                found.append(index)
                memory, size, has_weights = BASE_MEMORY, 0, False
            memory, size = memory + more_memory, size + more_size
            has_weights |= bool(block.weights)
        return found

    streamed = weights_of(op for op in forms[0][0].ops if op.type != "Gather")  # by a decode
    affordable = 2 + sum(map(compiled_size, streamed)) // _BYTES_A_DISPATCH
    small, largest = budget.job_mb or _SMALL_JOB_MB, budget.job_mb or _LARGEST_JOB_MB
    count = min(max(affordable, len(starts(largest))), len(starts(small)))
    sizes = range(largest % 20, largest + 1, 20)
    chosen = starts(sizes[bisect_left(sizes, True, key=lambda mb: len(starts(mb)) <= count)])
    of_weight = {
        weight: bisect_right(chosen, index) - 1
        for index, block in enumerate(blocks)
        for weight in block.weights
    }
    later = [blocks[index].start for index in chosen[1:]]
    return Sharding(later, of_weight, bisect_left(chosen, first))


def _ops_by_node(forms: Sequence[tuple[Graph, Mapping[Op, Place]]]) -> defaultdict[int, list[Op]]:
    """Those of the first form, and another's for a node that has other weights there."""
    ops: defaultdict[int, list[Op]] = defaultdict(list)
    for graph, places in forms:
        own: defaultdict[int, list[Op]] = defaultdict(list)
        for op in graph.ops:
            own[places[op].node].append(op)
        for node, some in own.items():
            if node not in ops or set(weights_of(some)) - set(weights_of(ops[node])):
                ops[node] += some
    return ops


def layer_places(nodes: Sequence[Node]) -> list[int]:
    """Of the nodes in which tokens meet."""
    return [i for i, node in enumerate(nodes) if attends(node) or node.op == "SSM_CONV"]


def _between_layers(nodes: Sequence[Node]) -> list[int]:
    """Where the fewest values pass from one of those to the next."""
    position = {node: index for index, node in enumerate(nodes)}
    last_use = {s.root: position[node] for node in nodes for s in node.sources if s}
    changes = [0] * (len(nodes) + 1)
    for root, last in last_use.items():
        if root in position:
            changes[position[root] + 1] += 1
            changes[last + 1] -= 1
    passing = list(accumulate(changes))

    places = []
    for earlier, later in pairwise(layer_places(nodes)):
        if between := range(earlier + 1, later):
            fewest = min(passing[place] for place in between)
            places += [place for place in between if passing[place] == fewest]
    return places
