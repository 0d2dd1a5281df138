"""Makes a graph in integers give out the peaks of the values that could be clipped.

A clipped value stops at the end of its range, and so shows as a peak near that end. Most need no
watch: they are bounded by construction, or their clipping shows in a later sum. What is left is the
hidden layer of each feed-forward block, the new rows of the KV cache, and a few sums.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ggml_npu.frontend.marks import Limit, Marks
from ggml_npu.ir.graph import Graph, Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.ir.snapshot import Tensor
from ggml_npu.passes.peaks import interleaved, peaks_port, with_peaks
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target
from ggml_npu.quant.bounds import MOVES, reach_of
from ggml_npu.quant.calibration import Calibration
from ggml_npu.quant.converter import U16, Converter, convolve, number
from ggml_npu.wire import schema
from ggml_npu.wire.plan import Port
from ggml_npu.wire.ranges import Range

# Of a range. A sum passes this if one of its terms was clipped, whatever usual value the other has.
ALARM = 0.7
_LARGEST_HALF = 65504
_FIXED = ("Sigmoid", "Softmax", "Tanh")
_MOST_SHOWN = 4  # times a limit
_SHARES = Quantization(_MOST_SHOWN**2 / 2**16, 0)
# A row at least this long is first summed in so many parts, which the matrix unit does cheaply.
_LONG_ROW, _PARTS = 2048, 32


class _OnSums(Limit):
    """For a value whose usual elements are so far below it that their sums are too."""


def make_room_for_sums(bounds: dict[Value, Range], marks: Marks, calibration: Calibration) -> None:
    """Widens a long row's range, until a clipped element stands out in the sum of its part."""
    for x, within in bounds.items():
        if (tensor := marks.tensors.get(x)) and _is_summed(tensor) and calibration.may_clip(tensor):
            peak = min(12 * tensor.shape[3] ** 0.5, 1000) * within.typical
            bounds[x] = within | Range(-peak, peak)


def _is_summed(tensor: Tensor) -> bool:
    """A feed-forward block's hidden layer has few large elements, and is rounded only once."""
    return tensor.shape[3] >= _LONG_ROW and ("GLU" in tensor.op or tensor.op == "SQR")


def find_clipped(g: Converter, marks: Marks, calibration: Calibration) -> dict[Value, Limit]:
    """What to watch after a conversion. Some of these values may have no use, and be dropped."""
    watched: dict[Value, Limit] = {}
    for op in g.sources.values():
        x = op.inputs[0]
        if op.type == "Quantize" and x in marks.inner:  # one head's new rows
            watched[g.forms.get(x, x)] = marks.inner[x]
    for x, form in g.forms.items():
        if x in g.sources and x not in g.floats and reach_of(form).peak > _LARGEST_HALF:
            watched[x] = Limit()  # in case it returns to fp16
        tensor = marks.tensors.get(x)
        if not (tensor and calibration.may_clip(tensor) and (rows := _first_clipped(g, x))):
            continue
        if x in g.floats or not calibration.is_attended(tensor):
            most = ALARM * reach_of(rows).peak
            # A row that was once seen to be loud throughout could have sums beyond the limit.
            has_room = tensor.seen.peak * (tensor.shape[3] / _PARTS) ** 0.5 / 2 < most
            is_summed = _is_summed(tensor) and has_room and g.bounds[x].typical
            watched.setdefault(rows, (_OnSums if is_summed else Limit)(most=most))
    return watched


def _first_clipped(g: Converter, x: Value) -> Value | None:
    """The form of an old value to watch, unless any clipping in it would show elsewhere."""
    made_by = g.sources[x].type if x in g.sources and x not in g.floats else ""
    if made_by in (*MOVES, "Cast", *_FIXED):
        return None
    if x in g.scaled and made_by == "FullyConnected":
        return g.scaled[x].rows
    if x in g.streams.seen_later:
        return None
    return g.scaled[x].rows if x in g.scaled and made_by == "ElementWiseAdd" else g.forms[x]


def with_all_peaks(
    target: Target, graph: Graph, watched: Mapping[Value, Limit]
) -> tuple[Graph, list[Port]]:
    """More outputs: for the watched values that it makes in fp16, and one for those in integers."""
    made = [op.outputs[0] for op in graph.ops if op.outputs[0] in watched]
    graph, ports = with_peaks(target, graph, {x: watched[x] for x in made if not x.quantization})

    groups: defaultdict[Hashable, list[Value]] = defaultdict(list)  # a cache's heads go together
    for x in filter(lambda x: x.quantization, made):
        of = watched[x].tensor
        groups[x if of == schema.NONE else (of, x.shape, x.quantization)].append(x)
    if not groups:
        return graph, ports
    g = Builder(target)
    shares = [_shares(g, values, [watched[x] for x in values]) for values in groups.values()]
    roots = g.op("ElementWiseSquareRoot", [g.concat(shares, 3)])
    output = g.op("Dequantize", [roots], None, np.float32)
    limits = b"".join(
        schema.LIMIT.pack(**each._replace(most=1, factor=each.factor * each.most)._asdict())
        for values in groups.values()
        for each in map(watched.__getitem__, values)
    )
    ops = interleaved(graph.ops, g.finish([output]).ops)
    return Graph(graph.inputs, (*graph.outputs, output), ops), [*ports, peaks_port(output, limits)]


def _shares(g: Builder, values: Sequence[Value], limits: Sequence[Limit]) -> Value:
    """[1, 1, 1, values]: the square of each one's peak over its limit."""
    width = values[0].shape[-1]
    x = g.concat([g.reshape(each, (1, 1, -1, width)) for each in values], 3)
    if isinstance(limits[0], _OnSums) and x.shape[2] > 1:
        signs = np.random.default_rng(0).choice([-127, 127], (width, 1))
        parts = signs * np.eye(_PARTS, dtype=int)[np.arange(width) * _PARTS // width]
        x = convolve(g, x, number(g, parts[None, None], Quantization(1 / 127), np.int8))
    # Squares, since HTP can take thirty times as long over Abs.
    most = _MOST_SHOWN * max(1e-6, *(each.most for each in limits))
    x = g.op("ElementWiseMultiply", [x, x], None, U16, Quantization(most**2 / (2**16 - 1), 0))
    x = g.reduce("ReduceMax", x, 2) if x.shape[2] > 1 else x  # across rows, which is quick
    x = g.reshape(x, (1, 1, len(values), -1))
    x = g.reshape(g.reduce("ReduceMax", x, 3) if x.shape[3] > 1 else x, (1, 1, 1, -1))
    factors = 1 / np.array([max(each.most, most / 256) ** 2 for each in limits]).reshape(x.shape)
    codes = Quantization(factors.max() / (2**16 - 1), 0)
    inverses = number(g, codes.quantize(factors, U16), codes)
    return g.op("ElementWiseMultiply", [x, inverses], None, U16, _SHARES)
