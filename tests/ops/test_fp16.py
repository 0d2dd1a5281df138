"""Small graphs that fp16 would get wrong. tests/models/test_fp16.py has whole models."""

from functools import partial

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import graphs
from support.defences import without
from support.graphs import Failed, Graph
from support.numbers import TOLERANCE, nmse, quantize

from ggml_npu.ir.snapshot import block_of
from ggml_npu.passes.row_lengths import _SCALES, longest_row

on_htp = pytest.mark.parametrize("target", ["htp", "htp-newest"])
LIMIT = TOLERANCE["htp"]
compare = partial(graphs.compare, stands_in=True)


def huge(g, size, *lengths, type="F32"):
    values = size * g.random.standard_normal(lengths[::-1]) / np.sqrt(lengths[0])
    return g.array(values, type, weight=True)


def squares(g):
    """As in Gemma 3n, the sum overflows although the mean is 25."""
    x = g.x(8192, 3, scale=5)
    return g.div(x, g.sqrt(g.sum_rows(g.sqr(x))))


def residual(g):
    stream = g.add(g.x(64, 3, scale=2e5), g.mul_mat(huge(g, 1e5, 64, 64), g.x(64, 3)))
    return g.rms_norm(stream, 1e-6), stream


def product(g, type="Q8_0"):
    x = g.x(64, 3)
    gate, up = (g.mul_mat(huge(g, size, 64, 96, type=type), x) for size in (300, 3000))
    return g.mul_mat(huge(g, 1e-5, 96, 64, type="F32"), g.geglu_split(gate, up))


def layer_norm(g):
    return g.norm(g.scale(g.x(64, 3), 1e6), 1e-5)


def offset_scores(g, is_flash):
    q, k, v = (g.random.standard_normal((2, n, 32)).astype(np.float16) for n in (5, 40, 40))
    q[..., -1], k[..., -1] = 64, 128
    q, k, mask = g.array(q), g.array(k), g.causal(40, 5)
    if is_flash:
        return g.flash_attn_ext(q, k, g.array(v), mask, 0.25, 0.0, 0.0)
    return g.mul_mat(g.array(v.swapaxes(1, 2)), g.soft_max_ext(g.mul_mat(k, q), mask, 0.25, 0.0))


def attended_values(g):
    q, k, v = g.x(32, 5, 2), g.x(32, 40, 2), g.x(32, 40, 2, scale=1e6)
    return g.flash_attn_ext(q, k, v, g.causal(40, 5), 0.25, 0.0, 0.0)


def gated_unit(g, name):
    return getattr(g, name)(g.x(64, 3, scale=1e5), g.x(64, 3, scale=1e-3))


def loud_beside_quiet(g):
    """The first token's product is millions of times the others', and below -1e9."""
    sizes = np.array([[2e3], [1], [1]])
    gate, up = (g.array(sizes * g.random.normal(0, n, (3, 64))) for n in (50, 200))
    return g.rms_norm(g.swiglu_split(gate, up), 1e-6)


LEARNED = {
    "loud beside quiet": loud_beside_quiet,
    "softplus": lambda g: g.softplus(g.x(64, 3, scale=1e5)),
    "values": attended_values,
    "gate": partial(gated_unit, name="swiglu_split"),
    "squares": squares,
    "residual": residual,
    "product": product,
    "layer norm": layer_norm,
    "scores": partial(offset_scores, is_flash=False),
    "flash attention": partial(offset_scores, is_flash=True),
}


def twice(build):
    return compare(build), compare(build)


@on_htp
@pytest.mark.parametrize("name", LEARNED)
def test_the_cpu_stands_in_once_and_then_the_npu_is_right(ggml_host, target, name):
    first, second = ggml_host(twice, LEARNED[name])
    assert first.counts["cpu_splits"] == 1 and first.error <= TOLERANCE["cpu"]
    assert (second.counts["dispatches"], second.counts["cpu_splits"]) == (1, 0)
    assert second.error <= LIMIT


def test_without_the_watch_each_is_wrong(start, tmp_path):
    host = without(start("htp"), tmp_path / "site", "watch")
    for name, build in LEARNED.items():
        result = host(compare, build)
        assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (1, 0)
        assert not np.isfinite(result.actual[0]).all() or result.error > 100 * LIMIT, name


def test_without_its_cure_each_stays_on_the_cpu(start, tmp_path):
    host = without(start("htp"), tmp_path / "site", "scales", "centred scores")
    for name, build in LEARNED.items():
        for result in host(twice, build):
            assert result.counts["cpu_splits"] == 1 and result.error <= TOLERANCE["cpu"], name
    assert host.stderr.count("computes each step in which that happens") == 1


def tiny_weights(g, type="F32", size=3e-6):
    return g.mul_mat(huge(g, size, 256, 64, type=type), g.x(256, 3, scale=1000))


def router(g):
    """As in GLM, all experts share a large bias. Their probabilities are 0.002 apart."""
    chances = [0.4 + 0.002 * g.random.permutation(16) for _ in range(32)]
    biased = g.add(g.neg(g.array(np.negative(chances))), g.array(np.full(16, 34), weight=True))
    return g.argsort(biased, 1)


def flagged(g, which):
    """llama.cpp says that this matmul's sums (0), or its activations (3), need more than fp16."""
    x = g.scale(g.x(64, 3), 3e4 if which else 300)
    result = g.mul_mat(huge(g, 0.1 if which else 200, 64, 32), x)
    result.contents.op_params[which] = 10  # GGML_PREC_F32
    return g.rms_norm(result, 1e-6)


FORESEEN = {
    "lifts": [tiny_weights, partial(tiny_weights, type="Q4_1", size=3e-5)],
    "centred biases": [router],
    "precision flags": [partial(flagged, which=0), partial(flagged, which=3)],
}


@on_htp
@pytest.mark.parametrize("defence", FORESEEN)
def test_what_the_graph_shows_needs_no_learning(ggml_host, target, defence):
    for build in FORESEEN[defence]:
        graphs.compiles(ggml_host, build, target)


@pytest.mark.parametrize("defence", FORESEEN)
def test_without_its_defence_that_is_wrong_or_on_the_cpu(start, tmp_path, defence):
    host = without(start("htp"), tmp_path / "site", defence)
    for build in FORESEEN[defence]:
        result = host(compare, build)
        assert result.counts["cpu_splits"] or result.error > 100 * LIMIT


# Counts


def draw_a_token(g):
    """As llama.cpp's backend sampling does. Only every seventh token can be drawn."""
    logits = np.where(np.arange(6000) % 7 == 3, g.random.standard_normal(6000), -np.inf)
    after = g.step(g.sub(g.cumsum(g.soft_max(g.array(logits))), g.array([0.1234])))
    return g.cast(g.scale_bias(g.sum(after), -1.0, 6000.0), Type.I32)


def cells_of_blocks(g):
    blocks = g.scale(g.cast(g.argmax(g.x(600, 4)), Type.F32), 17.0)
    return g.cast(g.add(blocks, g.arange(3001.0, 3005.0, 1.0)), Type.I32)


def group_of_experts(g):
    """In fp16, 3 times a third is less than 1."""
    return g.cast(g.scale(g.cast(g.ints(range(0, 60, 3)), Type.F32), 1 / 3), Type.I32)


def positions(g):
    return g.cast(g.add(g.arange(0.0, 8.0, 1.0), g.array([5000.0])), Type.I32)


def inverse_permutation(g):
    return g.argsort(g.array(g.random.permutation(2500)), 0)


@on_htp
@pytest.mark.parametrize("build", [draw_a_token, cells_of_blocks, group_of_experts])
def test_counts_are_left_to_the_cpu(ggml_host, target, build):
    result = ggml_host(compare, build, partly=True)
    assert (result.error, result.counts["cpu_splits"]) == (0, 0)


@pytest.mark.parametrize("target", ["cpu"])
def test_but_not_by_a_device_that_has_fp32(ggml_host, target):
    graphs.compiles(ggml_host, draw_a_token)


@on_htp
def test_small_counts_stay_on_the_npu(ggml_host, target):
    def build(g):
        return g.cast(g.scale_bias(g.sum_rows(g.step(g.x(1500, 3))), -1.0, 1500.0), Type.I32)

    result = ggml_host(compare, build)
    assert (result.error, result.counts["dispatches"], result.counts["cpu_splits"]) == (0, 1, 0)


def test_an_input_that_turns_out_to_be_a_large_index_is_watched(start, tmp_path):
    watching = start("htp")
    blind = without(start("htp"), tmp_path / "site", "watch of indices")
    for build in positions, inverse_permutation:
        result = watching(compare, build)
        assert (result.error, result.counts["cpu_splits"]) == (0, 1)
        assert blind(compare, build).error > 0


@pytest.mark.parametrize("target", ["htp"])
@pytest.mark.parametrize(("op", "size"), [("sin", 500), ("exp", 7)])
def test_so_are_a_large_angle_and_a_large_power(ggml_host, target, op, size):
    for result in ggml_host(twice, lambda g: getattr(g, op)(g.x(64, scale=size))):
        assert (result.error, result.counts["cpu_splits"]) == (0, 1)


# States


def slow_scan(g):
    """Each token adds and takes away less than fp16 can show."""
    state = g.array(g.random.uniform(1, 2, (1, 2, 8, 16)))
    x, b, c = g.x(8, 2, 1, 1, scale=1e-4), g.x(16, 1, 1, 1), g.x(16, 1, 1, 1)
    a = g.array(np.full((2, 1), -1e-4))
    result = g.ssm_scan(state, x, g.array(np.ones((1, 1, 2))), a, b, c, g.ints([0]))
    return g.cpy(g.view_1d(result, 256, 64), state)


def slow_delta_net(g):
    state = g.array(g.random.uniform(1, 2, (1, 1, 16, 16)))
    q, k, v = (g.x(16, 1, 1, 1) for _ in range(3))
    gate, beta = (g.array(np.full((1, 1, 1, 1), n)) for n in (-1e-4, 1e-6))
    return g.cpy(g.view_1d(g.gated_delta_net(q, k, v, gate, beta, state, 1), 256, 64), state)


def slow_rwkv(g):
    state = g.array(g.random.uniform(1, 2, (1, 4096)))
    k, v, r = (g.x(64, 1, 1, scale=0.005) for _ in range(3))
    decay = g.exp(g.array(np.full((1, 1, 64), -1e-4)))
    return g.cpy(g.view_1d(g.rwkv_wkv6(k, v, r, g.x(64, 1), decay, state), 4096, 256), state)


def drift(build, steps):
    def last(on_qnn):
        with Graph(build, on_qnn) as g:
            return [g.run() for _ in range(steps)][-1][0]

    actual, counts = graphs.counted(lambda: last(True))
    assert (counts["dispatches"], counts["cpu_splits"]) == (steps, 0)
    return nmse(actual, last(False))


@on_htp
@pytest.mark.parametrize("build", [slow_scan, slow_delta_net, slow_rwkv])
def test_a_state_keeps_its_slow_changes(ggml_host, target, build):
    assert ggml_host(drift, build, 100) <= 1e-9


def test_but_not_if_the_npu_gives_out_the_state_itself(start, tmp_path):
    host = without(start("htp"), tmp_path / "site", "changes of state")
    assert host(drift, slow_scan, 100) > LIMIT


# Standing in


def grows(steps):
    """A state that overflows in the midst of its runs, and is written in place."""
    with Graph(lambda g: g.scale_inplace(g.array(np.full(64, 3.0)), 16.0)) as g:
        return graphs.counted(lambda: [g.run()[0].mean() for _ in range(steps)])


def test_a_run_that_overflows_leaves_the_state_unspoiled(start):
    host = start("htp")
    means, counts = host(grows, 9)
    np.testing.assert_allclose(means, 3 * 16.0 ** np.arange(1, 10), 1e-6)
    assert counts["dispatches"] >= 3 and counts["cpu_splits"] >= 1
    assert host.stderr.count("compiled again with scales") == 1


def test_a_graph_with_learned_scales_is_checked_on_the_simulator_too(start, tmp_path):
    host = without(start("emulator"), tmp_path / "site", "scaled epsilon")

    def build(g):
        return g.rms_norm(g.x(64, 3, scale=1e5), 1e7)

    assert all(result.error <= TOLERANCE["cpu"] for result in host(twice, build))
    assert "gives wrong results" in host.stderr


def test_an_overflow_fails_the_compute_if_the_user_asks_for_that(start):
    host = start("htp", check="fail")
    with pytest.raises(Failed):
        host(compare, residual)
    assert "left the range" in host.stderr and "has scales for them from now on" in host.stderr
    assert host(compare, residual).counts["cpu_splits"] == 0


# Bounds


@pytest.mark.parametrize("type", [*(type.name for type in _SCALES), "F16", "BF16", "MXFP4"])
def test_no_row_of_weights_is_longer_than_its_bound(type):
    rows = np.random.default_rng(0).standard_normal((2, 256)) - np.array([[0], [7]])
    for row in *rows, np.sign(rows[0]):
        stored, exact = quantize(row, type)
        blocks = stored.reshape(-1, block_of(Type[type])[1])
        bound = longest_row(blocks.copy, Type[type], 256)
        assert 1 - 1e-6 <= bound / np.linalg.norm(exact) <= 8


@pytest.mark.parametrize("target", ["htp"])
def test_a_projection_of_a_norm_is_watched_if_one_row_could_overflow(ggml_host, target):
    def build(g):
        weights, x = g.random.standard_normal((300, 64)) / 8, g.x(64, 1)
        weights[277] = 2000 * g.contents[0]
        product = g.mul_mat(g.array(weights, "Q8_0", weight=True), g.rms_norm(x, 1e-6))
        return g.scale(product, 0.01)

    first, second = ggml_host(twice, build)
    assert (first.counts["cpu_splits"], second.counts["cpu_splits"]) == (1, 0)
    assert max(first.error, second.error) <= LIMIT
