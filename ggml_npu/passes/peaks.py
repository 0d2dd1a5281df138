"""Makes a graph give out the peaks of its watched values, for C to read.

HTP finds the peak of each column cheaply, and that of a row slowly. So the host does the latter.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ggml_npu.frontend.marks import Limit
from ggml_npu.ir.graph import Graph, Op, Shape, Value
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target
from ggml_npu.wire import schema
from ggml_npu.wire.plan import Port, PortKind

_Groups = defaultdict[tuple[Limit, int], list[Value]]  # a lower limit holds for each value apart
_NARROW = 256  # columns. Such values are reduced side by side, in one op.


def with_peaks(
    target: Target, graph: Graph, watched: Mapping[Value, Limit]
) -> tuple[Graph, list[Port]]:
    """More outputs, if the graph makes any watched value."""
    # In one output, values from inside ops and the others would cost a third of a step's time.
    outputs: defaultdict[bool, _Groups] = defaultdict(lambda: defaultdict(list))
    for place, op in enumerate(graph.ops):
        if limit := watched.get(x := op.outputs[0]):
            outputs[limit.tensor == schema.NONE][limit, place if limit.least else -1].append(x)
    g = Builder(target)
    ports = [_port(g, groups) for groups in outputs.values()]
    values = [port.value for port in ports]
    ops = interleaved(graph.ops, g.finish(values).ops)
    return Graph(graph.inputs, (*graph.outputs, *values), ops), ports


def _port(g: Builder, groups: _Groups) -> Port:
    rows, limits = [], b""
    for (limit, _), values in groups.items():
        rows += (found := _rows_of(g, values))
        limits += schema.LIMIT.pack(**limit._replace(length=sum(x.size for x in found))._asdict())
    return peaks_port(g.output(g.concat(rows, 3)), limits)


def peaks_port(value: Value, limits: bytes) -> Port:
    return Port(value, PortKind.PEAKS, None, (1, 1, 1, value.size), table=limits)


def _rows_of(g: Builder, values: Sequence[Value]) -> list[Value]:
    """Rows in which the largest magnitude is that of the values."""
    by_shape: defaultdict[Shape, list[Value]] = defaultdict(list)
    for x in values:
        by_shape[x.shape].append(x)
    rows = []
    for shape, alike in by_shape.items():
        is_narrow = math.prod(shape[:-1]) > 1 and shape[-1] <= _NARROW
        for x in [g.concat(alike, len(shape) - 1)] if is_narrow else alike:
            rows.append(g.reshape(_by_column(g, x), (1, 1, 1, -1)))
    return rows


def _by_column(g: Builder, x: Value) -> Value:
    if x.size > x.shape[-1]:
        x = g.op("ElementWiseAbs", [x])
    for axis, length in enumerate(x.shape[:-1]):
        if length > 1:
            x = g.reduce("ReduceMax", x, axis)
    return x


def interleaved(ops: Sequence[Op], added: Sequence[Op]) -> tuple[Op, ...]:
    """Each added op comes as soon as its inputs are there, so that no value is kept for it."""
    places = {x: place for place, op in enumerate(ops) for x in op.outputs}
    for op in added:
        places[op.outputs[0]] = max(places.get(x, 0) for x in op.inputs)
    return tuple(sorted([*ops, *added], key=lambda op: places[op.outputs[0]]))
