"""Views, in-place writes, outputs and constants: what a split means beyond its single ops."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import graphs
from support.graphs import Failed, Graph, counted
from support.numbers import TOLERANCE, nmse, quantize


def computed(g, *lengths):
    return g.scale(g.x(*lengths), 2.0)


def write_then_read_all(g):
    state = g.x(8, 6)
    written = g.cpy(g.x(8, 2), g.view_2d(state, 8, 2, 32, 64))
    return written, g.scale(state, 1.5), state


def read_before_and_after(g):
    x = g.x(16, 2)
    return g.scale(x, 3.0), g.scale_inplace(x, 2.0), g.scale(x, 5.0)


def rows_outside_the_view(g):
    cache = g.x(8, 12, type="F16")
    written = g.set_rows(cache, g.x(8, 3), g.ints([2, 11, 0], "I64"))
    return written, g.cast(g.view_2d(cache, 8, 4, 16, 0), Type.F32)


def rows_seen_through_a_column(g):
    cache = g.x(8, 12)
    return g.set_rows(cache, g.x(8, 2), g.ints([2, 9])), g.cont(g.view_2d(cache, 3, 12, 32, 8))


def computed_positions(g):
    positions = g.cast(g.scale(g.array([1.0, 4.0, 9.0]), 2.0), Type.I32)
    return g.rope(g.x(16, 2, 3), positions, 16, 0)


CASES = {
    "strided input": lambda g: g.scale(g.cont(g.view_2d(g.x(16, 6), 5, 3, 128, 8)), 2.0),
    "permuted input": lambda g: g.cont(g.permute(g.x(3, 4, 5), 1, 2, 0, 3)),
    "slice of a result": lambda g: g.cont(g.view_2d(computed(g, 16, 6), 5, 3, 128, 8)),
    "overlapping view of a result": lambda g: g.cont(g.view_2d(computed(g, 40), 7, 5, 12, 4)),
    "view of a weight": lambda g: g.mul_mat(g.view_2d(g.weight(16, 8), 8, 4, 64, 96), g.x(8, 2)),
    "result that is a view": lambda g: g.transpose(computed(g, 5, 3)),
    "output over its input": lambda g: g.add_inplace(g.x(16, 3), g.x(16, 3)),
    "strided output": lambda g: g.cpy(g.x(4, 3), g.view_2d(g.x(16, 3), 4, 3, 64, 8)),
    "input of another type": lambda g: g.cast(g.x(16, 3, type="BF16"), Type.F32),
    "one result twice": lambda g: (x := computed(g, 9), g.cont(x), g.dup(x)),
    "write, then read all": write_then_read_all,
    "read before and after": read_before_and_after,
    "rows outside the view": rows_outside_the_view,
    "rows seen through a column": rows_seen_through_a_column,
    "rows into a result": lambda g: g.set_rows(computed(g, 8, 5), g.x(8, 2), g.ints([4, 1])),
    "an empty branch": lambda g: (computed(g, 8), g.scale(g.view_2d(g.x(8, 2), 8, 0, 32, 0), 2.0)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick
def test_graph_matches_cpu(ggml_host, target, name):
    result = ggml_host(graphs.compare, CASES[name])
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE[target]


def test_a_value_that_the_host_needs_cuts_the_graph(ggml_host, target):
    result = ggml_host(graphs.compare, computed_positions)
    assert (result.counts["splits"], result.counts["dispatches"]) == (1, 2)
    assert result.error <= TOLERANCE[target]


def test_dense_inputs_and_dead_intermediates_are_not_copied(ggml_host):
    result = ggml_host(graphs.compare, lambda g: g.silu(g.add(computed(g, 64), g.x(64))))
    assert result.counts["bytes_copied"] == 64 * 4


def test_a_value_that_a_later_split_reads_is_written_back(start):
    def build(g):
        early = g.mul(g.x(16, 2), g.weight(16))
        return g.add(g.mul(g.silu(g.scale(early, 3.0)), g.weight(16)), g.reshape_2d(early, 16, 2))

    result = start(cpu_ops="SILU")(graphs.compare, build, partly=True)
    assert result.counts["dispatches"] == 2
    assert result.error <= TOLERANCE["cpu"]


def product(type):
    return lambda g: g.mul_mat(g.weight(64, 8, type=type), g.x(64, 2))


def change_weight(type, how, times=1):
    """For each change, the result, what it should be, and how many graphs were compiled."""
    steps = []
    with Graph(product(type)) as g, Graph(product(type), seed=1) as other:
        weight, x = g.leaves
        g.run()
        for _ in range(times):
            stored = quantize(g.random.standard_normal((8, 64)), type)[0]
            if how == "set":
                g.set(weight, stored)
            elif how == "set a row":
                g.set(weight, stored[3], 3 * stored[3].nbytes)
            elif how == "memset":
                g.ggml.ggml_backend_tensor_memset(weight, 0, 0, stored[0].nbytes)
            elif how == "copy":
                g.ggml.ggml_backend_tensor_copy(other.leaves[0], weight)
            elif how == "clear":
                g.ggml.ggml_backend_buffer_clear(weight.contents.buffer, 0)
            (actual,), counts = counted(g.run)
            steps.append((actual, g.get(x) @ g.get(weight)[0, 0].T, counts["compiles"]))
    return steps


@pytest.mark.parametrize("how", ["set", "set a row", "memset", "copy", "clear"])
@pytest.mark.parametrize("type", ["F32", "Q4_0"])
def test_a_weight_changed_after_compiling(ggml_host, target, type, how):
    ((actual, expected, compiles),) = ggml_host(change_weight, type, how)
    assert compiles == 1
    assert nmse(actual, expected) <= TOLERANCE[target]


@pytest.mark.parametrize("type", ["F32", "Q4_0"])
def test_a_weight_that_keeps_changing_becomes_an_input(start, type):
    steps = start()(change_weight, type, "set", times=6)
    assert [compiles for *_, compiles in steps] == [1, 1, 1, 0, 0, 0]
    assert max(nmse(actual, expected) for actual, expected, _ in steps) <= TOLERANCE["cpu"]


def test_a_weight_that_a_graph_writes_is_not_baked(ggml_host, target):
    def run_twice():
        with Graph(lambda g: g.scale_inplace(g.weight(16), 2.0)) as g:
            return g.get(g.leaves[0]), g.run()[0], g.run()[0]

    before, once, twice = ggml_host(run_twice)
    assert nmse([once, twice], [2 * before, 4 * before]) <= TOLERANCE[target]


def test_packed_weights_take_a_fraction_of_the_room(start, tmp_path):
    def size(weights):
        host = start("htp", weights=weights, cache=tmp_path / weights)
        result = host(
            graphs.compare, lambda g: g.mul_mat(g.weight(1024, 512, type="Q4_0"), g.x(1024))
        )
        assert result.error <= TOLERANCE["htp"]
        return sum(path.stat().st_size for path in (tmp_path / weights).glob("*.graph"))

    assert size("f16") > 1024 * 512 * 2
    assert size("packed") < 1024 * 512


@pytest.mark.parametrize("row", [-1, 9, 2**32])
def test_a_row_out_of_range_fails_and_changes_nothing(start, row):
    def run():
        with Graph(lambda g: g.set_rows(g.x(8, 9), g.x(8, 2), g.ints([0, row], "I64"))) as g:
            before = g.get(g.leaves[0])
            with pytest.raises(Failed):
                g.run()
            return np.array_equal(before, g.get(g.leaves[0]))

    host = start()
    assert host(run)
    assert f"row {row} of a tensor with 9 rows" in host.stderr


@pytest.mark.parametrize("target", ["cpu"])
def test_an_unknown_parameter_or_source_is_refused(ggml_host):
    def parameter(g):
        node = g.rms_norm(g.x(8), 1e-5)
        node.contents.op_params[5] = 1
        return node

    def source(g):
        node = g.rms_norm(g.x(8), 1e-5)
        node.contents.src[3] = g.x(8)
        return node

    for build in (parameter, source):
        with pytest.raises(graphs.Refused):
            ggml_host(graphs.compare, build)
