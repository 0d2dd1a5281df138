"""The integer form of each op that has one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.ir.quantization import Quantization
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Numerics
from ggml_npu.quant.bounds import MOVES, find_bounds, reach_of
from ggml_npu.quant.calibration import COARSE, TOO_COARSE_FOR_SUMS, coarseness, codes_for
from ggml_npu.quant.converter import U16, Converter, in_integers
from ggml_npu.quant.experts import by_expert
from ggml_npu.quant.softmax import masked_scores
from ggml_npu.quant.weights import BLOCK, RUN, filter_of, has_four_bits
from ggml_npu.wire.ranges import Range

_UNIT = Quantization(2.0**-16, 0)  # HTP fixes these for its results from 0 to 1, and from -1 to 1
_SIGNED_UNIT = Quantization(2.0**-15, -(2**15))
_FINE = 1 / 8  # the largest term of a sum's fine part, as a share of the sum


def to_integers(
    common: Builder, graph: Graph, expected: Mapping[Value, Range], numerics: Numerics
) -> tuple[Graph, dict[Op, Op]]:
    """The new graph, with the same ports, and for each of its ops the old one behind it."""
    bounds = find_bounds(graph, expected, numerics.ranges.vectors if numerics.ranges else {})
    g = Converter(common, graph, bounds, numerics.bits)
    for op in graph.ops:
        g.convert(op)
    for value in graph.outputs:
        g.restore(value)
    return g.finish(graph.outputs), g.origins


# Edges


@in_integers("Dequantize")
def take_codes(g: Converter, op: Op) -> Value:
    return op.inputs[0]


@in_integers("Quantize")
def narrow(g: Converter, op: Op) -> None:
    if op.inputs[0] in g.forms:
        g.emit(replace(op, type="Convert", inputs=(g.forms[op.inputs[0]],)))


@in_integers("Cast")
def cast(g: Converter, op: Op) -> Value | None:
    (x,), (result,) = op.inputs, op.outputs
    if result.dtype.kind != "f":
        return None
    is_arriving = (
        x not in g.sources and g.knows(x) and not g.keeps_wide(x, beyond=TOO_COARSE_FOR_SUMS)
    )
    return g.codes(x) if is_arriving else g.forms.get(x)


# Movement


@in_integers(*MOVES)
def move(g: Converter, op: Op) -> Value | None:
    x, *indices = op.inputs
    if not (form := g.forms.get(x)):
        return None
    if op.type == "Reshape":
        return g.reshape(form, op.outputs[0].shape)
    return g.op(op.type, [form, *indices], op.outputs[0].shape, None, None, **op.params)


@in_integers("Concat")
def concat(g: Converter, op: Op) -> Value | None:
    if not _is_worthwhile(g, op):
        return None
    parts = list(map(g.codes, op.inputs))
    is_alike = len({part.quantization for part in parts}) == 1
    return g.result(op, *parts, codes=parts[0].quantization if is_alike else None)


# Arithmetic


def _is_worthwhile(g: Converter, op: Op) -> bool:
    """Converting is dear, so an op whose operands are all in floating point stays there."""
    has_codes = any(x in g.forms for x in op.inputs) or not g.target.has_fp16
    return has_codes and g.knows(*op.inputs, *op.outputs) and not g.keeps_wide(*op.outputs)


@in_integers("ElementWiseMultiply", "ElementWiseMaximum", "ElementWiseMinimum", "Relu")
def by_element(g: Converter, op: Op) -> Value | None:
    return g.result(op, *map(g.codes, op.inputs)) if _is_worthwhile(g, op) else None


@in_integers("ElementWiseSubtract", "RmsNorm", "LayerNorm")
def on_the_residual_stream(g: Converter, op: Op) -> Value | None:
    """Every later layer would read its rounding again, so a very coarse one stays in fp16."""
    stream = op.inputs[0] if op.type.endswith("Norm") else op.outputs[0]
    return None if g.keeps_wide(stream, beyond=TOO_COARSE_FOR_SUMS) else by_element(g, op)


@in_integers("ElementWiseAdd")
def add(g: Converter, op: Op) -> Value | None:
    """A residual stream gets its huge values from a few terms. The others are summed apart in finer
    codes, so each layer reads one coarse rounding, and not those of all the layers before it."""
    (result,) = op.outputs
    if not (form := on_the_residual_stream(g, op)) or coarseness(g.bounds[result]) <= COARSE:
        return form
    within = g.bounds[result]
    terms = [term for x in op.inputs for term in g.terms.get(x, [g.codes(x)])]
    small = [term for term in terms if reach_of(term).peak <= within.peak * _FINE]
    large = [term for term in terms if term not in small]
    if not (small and large):
        return form
    fine = _reach_of_sum(small)
    rest = Range(within.low - fine.high, within.high - fine.low, within.typical)
    g.terms[result] = [_total(g, large, rest), _total(g, small, fine)]
    return g.result(op, *g.terms[result])


def _total(g: Converter, terms: Sequence[Value], within: Range) -> Value:
    *others, last = terms
    if not others:
        return last
    rest = _total(g, others, _reach_of_sum(others))
    shape = np.broadcast_shapes(rest.shape, last.shape)
    return g.op("ElementWiseAdd", [rest, last], shape, U16, codes_for(within))


def _reach_of_sum(terms: Sequence[Value]) -> Range:
    peak = sum(reach_of(term).peak for term in terms)
    return Range(-peak, peak)


@in_integers("Sigmoid", "Softmax", "Tanh")
def squash(g: Converter, op: Op) -> Value | None:
    if not _is_worthwhile(g, op):
        return None
    if op.type == "Softmax" and (scores := masked_scores(g, op)):
        return g.result(op, scores, codes=_UNIT)
    return g.result(op, g.codes(op.inputs[0]), codes=_SIGNED_UNIT if op.type == "Tanh" else _UNIT)


@in_integers("ReluMinMax")
def bound(g: Converter, op: Op) -> Value | None:
    (x,) = op.inputs
    if x not in g.forms or x not in g.bounds:
        return None
    is_within = g.bounds[x].peak <= min(
        -op.params["min_value"].item(), op.params["max_value"].item()
    )
    return g.forms[x] if is_within else by_element(g, op)


# Products


@in_integers("FullyConnected")
def linear(g: Converter, op: Op) -> Value | None:
    x, weight, *bias = op.inputs
    if bias or not weight.is_weight or not g.knows(x, *op.outputs):
        return None
    if g.keeps_wide(x, *op.outputs):
        return None
    in_four_bits = g.bits == 4 and has_four_bits(weight)
    rows = g.reshape(g.codes(x), (1, 1, -1, weight.shape[1]))
    filter = g.common.shared((weight, "filter"), filter_of(weight, in_four_bits))
    if filter.shape[2] > rows.shape[3]:
        rows = _with_sums(g, rows)
    product = _convolve(g, rows, filter, codes_for(g.bounds[op.outputs[0]]))
    return g.reshape(product, op.outputs[0].shape)


def _convolve(g: Converter, x: Value, filter: Value, codes: Quantization | None) -> Value:
    shape = (*x.shape[:3], filter.shape[3])
    return g.op("Conv2d", [x, filter], shape, U16, codes, stride=[1, 1], pad_amount=[[0, 0]] * 2)


def _with_sums(g: Converter, x: Value) -> Value:
    """Each row, then twice the sums of its blocks. Calibration leaves room for those."""
    sums, length = [], x.shape[3]
    for start in range(0, length, RUN):
        run = g.slice(x, 3, start, min(start + RUN, length))
        ones = np.eye(BLOCK).repeat(BLOCK, 0)[None, None, : run.shape[3]]
        sums.append(_convolve(g, run, _small_matrix(g, ones), x.quantization))
    return g.concat([x, *sums, *sums], 3)


@in_integers("MatMul")
def matmul(g: Converter, op: Op) -> Value | None:
    """With a cache's eight-bit codes, with an expert, or with a constant of a lowering."""
    a, b = op.inputs[:2]
    if len(op.inputs) > 2 or not g.knows(a, *op.outputs):
        return None
    if (gather := g.sources.get(b)) and gather.type == "Gather" and gather.inputs[0].is_weight:
        return by_expert(g, op, *gather.inputs)
    if b.load and not b.is_weight and a in g.forms and np.isin(b.load(), (-1, 0, 1)).all():
        return g.result(op, g.forms[a], _small_matrix(g, b.load()))
    is_narrow = b in g.forms and g.forms[b].dtype == np.uint8
    return g.result(op, g.codes(a), g.forms[b]) if is_narrow else None


def _small_matrix(g: Converter, signs: np.ndarray) -> Value:
    codes = g.common.constant(signs * 127, np.int8)
    return g.common.shared((codes, "signs"), replace(codes, quantization=Quantization(1 / 127)))
