"""The rewrite driver and its rules, on graphs that are never compiled."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support.places import ROOT

from ggml_npu.compiler.passes import PASSES, run_passes
from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.htp.registry import REPAIRS, repairs
from ggml_npu.ir.graph import Deferred, Op
from ggml_npu.ir.quantization import Quantization
from ggml_npu.ir.snapshot import Tensor, Type
from ggml_npu.ir.text import graph_text
from ggml_npu.lower import lower
from ggml_npu.passes.rewrite import rewrite
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target

pytestmark = pytest.mark.quick


def built(build, *shapes, device="QNN-HTP"):
    """A builder and its graph. `build` returns a list of results."""
    g = Builder(Target.of(device))
    inputs = [g.input(shape, g.target.compute_type) for shape in shapes]
    return g, g.finish([g.output(value) for value in build(g, *inputs)])


def work(graph):
    return [op for op in graph.ops if op.type != "Reshape"]


def types(graph):
    return [op.type for op in work(graph)]


def replacing(old, *new):
    def rule(g, op):
        x = op.inputs[0]
        for type in new:
            x = g.op(type, [x]) if op.type == old else None
        return x

    return rule


# The driver


def test_new_ops_are_offered_to_later_rules_only():
    g, graph = built(lambda g, x: [g.op("A", [x])], [4])
    rules = [replacing("B", "Early"), replacing("A", "A", "B", "C"), replacing("C", "D")]
    result = rewrite(g, graph, rules)
    assert types(result) == ["A", "B", "D"]
    assert (result.inputs, result.outputs) == (graph.inputs, graph.outputs)
    assert types(graph) == ["A"]


def test_a_result_takes_the_ops_shape_and_what_is_left_unused_goes():
    def skip_first(g, op):
        g.op("Unused", [op.inputs[0]])
        return op.type == "B" and g.reshape(g.producers[op.inputs[0]].inputs[0], [8])

    g, graph = built(lambda g, x: [g.op("C", [g.op("B", [g.op("A", [x])])])], [2, 4])
    (op,) = work(rewrite(g, graph, [skip_first]))
    assert (op.type, op.inputs[0].shape) == ("C", (2, 4))


def test_a_rule_can_replace_later_ops_too():
    def together(g, op):
        outputs = tuple(each.outputs[0] for each in g.readers[op.inputs[0]])
        return [Op("Both", op.inputs, outputs, {})] if op.type == "A" else None

    g, graph = built(lambda g, x: [g.op("A", [x]), g.op("B", [x])], [4])
    assert types(rewrite(g, graph, [together])) == ["Both"]


def test_each_pass_is_reported_in_order():
    seen = {}
    result = run_passes(*built(lambda g, x: [g.div(x, x)], [4]), seen.__setitem__)
    assert list(seen) == [each.__name__ for each in PASSES]
    assert types(seen["fuse"]) == ["ElementWiseDivide"] != types(result)
    assert seen[PASSES[-1].__name__] is result


# The registry


@mock.patch.dict(REPAIRS)
def test_a_registered_rule_applies_to_plain_tensors_on_htp_until_it_is_removed():
    @repairs("A", releases=("2.47",))
    def mend(g, op):
        return g.op("B", op.inputs)

    def after(device="QNN-HTP", **result):
        pair = built(lambda g, x: [g.op("C", [g.op("A", [x], **result)])], [4], device=device)
        return types(run_passes(*pair))

    assert after() == ["B", "C"]
    assert after("QNN-CPU") == after(dtype="u1", quantization=Quantization(1)) == ["A", "C"]
    del REPAIRS["mend"]
    assert after() == ["A", "C"]


def test_each_repair_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert not [name for name in REPAIRS if f'"{name}' not in tests]


class Unread(Deferred):
    def __call__(self):
        raise AssertionError("a pass read a weight")


@pytest.mark.parametrize("device", ["QNN-HTP", "QNN-CPU"])
def test_no_rule_reads_a_weight(device):
    def build(g, x):
        def weight(*shape):
            return g.static(shape, x.dtype, Unread())

        plain = [g.constant(np.ones(8)), g.constant(np.zeros(8))]
        x = g.mul(g.op("RmsNorm", [x, *plain], epsilon=1e-5, axes=[1]), weight(1, 8))
        lone = g.linear(g.slice(x, 1, 0, 1), weight(3, 1))
        return [g.linear(x, weight(4, 8)), g.div(g.linear(x, weight(5, 8)), weight(5)), lone]

    g, graph = built(build, [2, 8], device=device)
    result = run_passes(g, graph)
    assert types(result) != types(graph)
    for value in (x for op in result.ops for x in op.inputs if x.is_static):
        assert isinstance(value.load, Deferred) or value.load().size == value.size


def test_a_border_does_not_hide_stacked_rows_from_their_rule():
    def build(g, x):
        rows = g.slice(x, 2, 0, 64)
        return [g.concat([rows, g.constant(np.zeros(rows.shape))], 2)]

    joined = work(run_passes(*built(build, [1, 1, 72, 4224])))[-1]
    assert (joined.type, joined.outputs[0].shape) == ("Concat", (1, 2, 64, 4224))
    assert not any(x.is_static for x in joined.inputs)


def test_ordinary_work_is_left_alone():
    g, graph = built(lambda g, a, b: [g.softmax(g.add(g.matmul(a, b), a))], *[[1, 4, 32, 32]] * 2)
    assert graph_text(run_passes(g, graph)) == graph_text(graph)


# Repairs that save time, which no test measures. They are checked by structure, and
# tests/ops checks their results.


def top_k(g, x):
    likes = [replace(x, dtype=np.dtype(dtype)) for dtype in ("f2", "i4")]
    return g.multi_op("TopK", [x], likes, k=x.shape[-1])[1]


def add(g, x):
    return g.add(x, 1)


@pytest.mark.parametrize(
    ("name", "build", "shape", "type", "repaired"),
    [
        ("fold_many_rows", add, (1, 1, 140_000, 2), "ElementWiseAdd", (1, 1, 140, 2000)),
        ("work_in_safe_shapes", add, (1, 1, 140_000, 2), "ElementWiseAdd", (1, 1, 140, 2000)),
        ("lay_columns_flat", add, (260, 260, 1, 1), "ElementWiseAdd", (1, 1, 260, 260)),
        ("lay_columns_flat", add, (1, 65_536, 1, 2), "ElementWiseAdd", (1, 1, 65_536, 2)),
        ("order_rows_in_sheets", top_k, (9000, 70), "TopK", (1, 36, 256, 70)),
        (
            "transpose_small_blocks_by_gather",
            lambda g, x: g.permute(x, (0, 2, 1)),
            (70_000, 2, 3),
            "Gather",
            (70_000, 6),
        ),
    ],
)
def test_a_slow_shape_does_not_reach_htp(name, build, shape, type, repaired):
    def shapes():
        graph = run_passes(*built(lambda g, x: [build(g, x)], shape))
        return {op.type: op.inputs[0].shape for op in work(graph)}

    assert shapes()[type] == repaired
    with mock.patch.dict(REPAIRS):
        del REPAIRS[name]
        assert shape in shapes().values()
        assert shapes().get(type) != repaired


def tensor(*shape, type=Type.F32, **facts):
    strides = 4 * np.cumprod([1, *shape[:0:-1]])[::-1]
    return Tensor(0, type, shape, tuple(strides.tolist()), **facts)


def on_and_off(name, node):
    """The types of the ops that a node is lowered to."""

    def lowered():
        g = Dataflow(Target.of("QNN-HTP"))
        lower(g, replace(node, kept=True, params=bytes(64)))
        return types(g.close())

    with mock.patch.dict(REPAIRS):
        on = lowered()
        del REPAIRS[name]
        return on, lowered()


def test_large_products_of_experts_are_not_gathered():
    sources = tensor(1, 4, 3000, 32), tensor(1, 300, 1, 32), tensor(1, 1, 300, 1, type=Type.I32)
    node = tensor(1, 300, 1, 3000, op="MUL_MAT_ID", sources=sources)
    on, off = on_and_off("sum_large_experts", node)
    assert "Gather" not in on
    assert "Gather" in off


def test_the_host_gathers_a_view_that_cuts_a_large_cache_along_two_axes():
    """No graph is known that crashes each time without this."""
    cache = tensor(1, 4, 2048, 576, persistent=True)
    view = replace(cache, shape=(1, 4, 1024, 512), view_of=cache)
    node = tensor(*view.shape, op="NEG", sources=(view,))
    on, off = on_and_off("gather_large_views_on_host", node)
    assert "StridedSlice" not in on
    assert "StridedSlice" in off
