"""Cuts a lowered graph into the pieces that run one after another, one for each dispatch."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ggml_npu.frontend.dataflow import Place
from ggml_npu.htp.layouts import safe_shape
from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.partition.shards import Sharding
from ggml_npu.qnn.target import Target

_Stage = tuple[int, int]  # a shard, and a count that is odd while attention stands apart


@dataclass(frozen=True)
class Piece:
    """Its inputs are the whole graph's, or outputs of earlier pieces."""

    graph: Graph
    shard: int
    is_apart: bool = False


def cut(
    target: Target, graph: Graph, places: Mapping[Op, Place], sharding: Sharding
) -> list[Piece]:
    producers = {value: op for op in graph.ops for value in op.outputs}
    stages = _stages(graph, places, sharding, producers)
    if len(order := sorted(set(stages.values()))) < 2:
        return [Piece(graph, order[0][0] if order else 0)]

    wanted: defaultdict[_Stage, dict[Value, None]] = defaultdict(dict)
    for value in graph.outputs:
        wanted[stages.get(producers[value], order[0])][value] = None
    edges: dict[Value, Value] = {}  # a value that crosses, and its form on the way
    for op, stage in stages.items():
        for value in op.inputs:
            if (source := producers.get(value)) in stages and stages[source] != stage:
                edges[value] = replace(value, shape=safe_shape(target, value.shape))
                wanted[stages[source]][value] = None

    def add(op: Op, ops: dict[Op, None]) -> None:
        """What is repeated comes just before its first reader, so that like pieces are equal."""
        stack = [op]
        while stack:
            sources = (producers.get(value) for value in stack[-1].inputs)
            if source := next((s for s in sources if s and s not in stages and s not in ops), None):
                stack.append(source)
            else:
                ops[stack.pop()] = None

    members: defaultdict[_Stage, list[Op]] = defaultdict(list)
    for op, stage in stages.items():
        members[stage].append(op)
    pieces = []
    for stage in order:
        own = members[stage]
        read = {value: None for op in own for value in op.inputs if value in edges}
        arriving = [_copy(edges[v], v) for v in read if stages[producers[v]] != stage]
        leaving = [_copy(value, edges[value]) for value in wanted[stage] if value in edges]
        outputs = [edges.get(value, value) for value in wanted[stage]]
        ops = dict.fromkeys(arriving)
        for op in (*own, *(producers[value] for value in wanted[stage]), *leaving):
            add(op, ops)
        piece = Graph.reaching(outputs, list(ops))
        pieces.append(Piece(piece, stage[0], bool(stage[1] % 2)))
    return pieces


def _stages(
    graph: Graph, places: Mapping[Op, Place], sharding: Sharding, producers: Mapping[Value, Op]
) -> dict[Op, _Stage]:
    """Of each op that depends on both a weight and an input. The others, such as those on RoPE's
    tables and the mask, are repeated in each piece that needs them."""
    apart = sorted({places[op].node for op in graph.ops if places[op].is_apart})
    weighted: set[Value] = set()
    varying = set(graph.inputs)
    stages: dict[Op, _Stage] = {}
    for op in graph.ops:
        has_weight = any(value.is_weight or value in weighted for value in op.inputs)
        has_input = not varying.isdisjoint(op.inputs)
        weighted.update(op.outputs * has_weight)
        varying.update(op.outputs * has_input)
        if has_weight and has_input:
            node, is_apart = places[op]
            earlier = [stages[each] for v in op.inputs if (each := producers.get(v)) in stages]
            shards = [sharding.of_weight.get(value, 0) for value in op.inputs]
            shard = max([sharding.of_node(node), *shards, *(stage[0] for stage in earlier)])
            stages[op] = shard, 2 * bisect_left(apart, node) + is_apart
    return stages


def _copy(source: Value, result: Value) -> Op:
    return Op("Reshape", (source,), (result,), {})
