"""One row for each op and variant: QNN's result equals that of ggml's CPU."""

import ctypes as c

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import graphs
from support.numbers import TOLERANCE, nmse

UNARY = "abs sgn neg step tanh elu relu sigmoid gelu gelu_quick gelu_erf hardswish hardsigmoid "
UNARY += "exp expm1 softplus sqr sin cos sum sum_rows mean cumsum argmax"
GLU = "reglu geglu geglu_erf geglu_quick"
LARGE = [30000, -30000, 5, 100] * 16


def rope(g, mode, dims=32, factors=None, scale=1.0, yarn=0.0, start=0):
    x, positions = g.x(32, 3, 5), g.ints(start + np.array([0, 1, 7, 100, 499]))
    return g.rope_ext(x, positions, factors, dims, mode, 256, 10000.0, scale, yarn, 1.0, 32.0, 1.0)


def rope_multi(g, mode, dims, sections):
    x, positions = g.x(32, 3, 5), g.ints(g.random.integers(0, 500, 20))
    lengths = (c.c_int * 4)(*sections)
    return g.rope_multi(x, positions, None, dims, lengths, mode, 256, 1e4, 1.0, 0.0, 1.0, 32.0, 1.0)


def experts(g, tokens, slots, type="F32"):
    chosen = g.ints(g.random.integers(0, 6, (tokens, 2)))
    return g.mul_mat_id(g.weight(64, 7, 6, type=type), g.x(64, slots, tokens), chosen)


def between(g, low, high, *lengths):
    return g.array(g.random.uniform(low, high, lengths[::-1]))


def ssm_scan(g, width, decays, tokens=5):
    x, dt, a = g.x(width, 4, tokens, 2), g.x(4, tokens, 2), between(g, -0.2, -0.01, decays, 4)
    b, c = g.x(16, 2, tokens, 2), g.x(16, 2, tokens, 2)
    return g.ssm_scan(g.x(16, width, 4, 3), x, dt, a, b, c, g.ints([2, 0]))


def rwkv(g, count, tokens=3):
    """Sources for two sequences, the last a decay that lets the state last, and then the state."""
    sources = [g.x(64, 2, 2 * tokens, scale=0.1) for _ in range(count)]
    return *sources, between(g, 1 - 1.5 / tokens, 1, 64, 2, 2 * tokens), g.x(64 * 64 * 2, 2)


def wkv6(g, tokens=3):
    k, v, r, decay, state = rwkv(g, 3, tokens)
    return g.rwkv_wkv6(k, v, r, g.x(64, 2), decay, state)


def wkv7(g, tokens=3):
    r, k, v, a, b, decay, state = rwkv(g, 5, tokens)
    return g.rwkv_wkv7(r, decay, k, v, a, b, state)


def fading(g):
    """Nothing is learnt, and the state decays by less than fp16 can show in one step."""
    q, k, v = (g.x(16, 1, 40, 1) for _ in range(3))
    gate, beta = g.array(np.full((1, 40, 1, 16), -2e-4)), g.array(np.zeros((1, 40, 1, 1)))
    return g.gated_delta_net(q, k, v, gate, beta, g.x(16, 16, 1, 1), 1)


def one_key(g):
    """Every token rewrites the same entries, while the others fade by little."""
    k, v = g.array(np.eye(128)[np.zeros((1, 257, 1), int)]), between(g, -0.3, 5, 128, 1, 257, 1)
    gate, beta = g.array(np.full((1, 257, 1, 128), -1e-4)), g.array(np.full((1, 257, 1, 1), 0.9))
    return g.gated_delta_net(g.x(128, 1, 257, 1), k, v, gate, beta, g.x(128, 128, 1, 1), 1)


def delta_net(g, tokens=5, gates=1):
    q, k, v = g.x(16, 2, tokens, 2), g.x(16, 2, tokens, 2, scale=0.25), g.x(16, 4, tokens, 2)
    gate, beta = between(g, -0.1, 0, gates, 4, tokens, 2), between(g, 0, 1, 1, 4, tokens, 2)
    return g.gated_delta_net(q, k, v, gate, beta, g.x(16, 16, 4, 2), 2)


def shuffled(g, length, rows):
    return g.array([g.random.permutation(length) for _ in range(rows)])


def sum_of_top_k(g):
    """ggml does not say in which order they come."""
    chosen = g.reshape_1d(g.top_k(shuffled(g, 50, 3), 4), 12)
    return g.sum_rows(g.reshape_2d(g.get_rows(g.x(1, 50), chosen), 4, 3))


def attention(g, tokens=5, mask=None, bias=0.0, cap=0.0, streams=1):
    q = g.permute(g.x(24, 6, tokens, streams), 0, 2, 1, 3)
    # F32 keys, since ggml's CPU would round the queries to the keys' type.
    k, v = (g.permute(g.x(24, 2, 40, streams), 0, 2, 1, 3) for _ in "kv")
    return g.flash_attn_ext(q, k, v, mask, 0.2, bias, cap)


def with_sinks(g, node, add):
    getattr(g.ggml, add)(node, g.x(6))
    return node


CASES = {
    "add": lambda g: g.add(g.x(33, 5, 2), g.x(33, 5, 2)),
    "add a row": lambda g: g.add(g.x(33, 5), g.weight(33)),
    "add repeated": lambda g: g.add(g.x(12, 6, 2), g.x(4, 3)),
    "add f16": lambda g: g.add(g.x(33, 5, type="F16"), g.x(33, 5, type="F16")),
    "add lone channels": lambda g: g.add(g.x(1, 1, 260, 260), g.x(1, 1, 260)),
    "add of many short rows": lambda g: g.add(g.x(2, 140000), g.x(2, 140000)),
    "add to a stack of lone rows": lambda g: g.add(g.x(2, 1, 65536), g.x(1, 1, 65536)),
    "add weights alone": lambda g: g.add(g.weight(33), g.weight(33)),
    "sub": lambda g: g.sub(g.x(33, 5), g.x(1, 5)),
    "mul": lambda g: g.mul(g.x(33, 5, 3), g.weight(33)),
    "div by large numbers": lambda g: g.div(
        g.x(5, 3, scale=9000), g.array([16384, 17000, -22000, 32000, 9000])
    ),
    "div by tiny numbers": lambda g: g.div(
        g.x(4, 3, scale=0.001), g.array(np.array([3, -5, 100, 1023]) * 2.0**-24)
    ),
    "div": lambda g: g.div(g.x(4, 5), g.array([1.5, -2, 3, 0.25])),
    "scale": lambda g: g.scale_bias(g.x(33, 5), 0.3, 2.0),
    "silu": lambda g: g.silu(g.x(33, 5, scale=3)),
    "swiglu": lambda g: g.swiglu_split(g.x(33, 5), g.x(33, 5)),
    "swiglu fused": lambda g: g.swiglu(g.x(66, 5)),
    "swiglu swapped": lambda g: g.swiglu_swapped(g.x(66, 5)),
    "swiglu of 150": lambda g: g.swiglu_split(g.array([-150, 150, -20, 20]), g.x(4)),
    "rms_norm": lambda g: g.rms_norm(g.x(100, 5, 2), 1e-5),
    "rms_norm of many heads": lambda g: g.rms_norm(g.silu(g.x(128, 15, 12)), 1e-5),
    "add to streams of long rows": lambda g: g.add(g.x(4096, 32, 1, 2), g.x(4096, 32, 1, 2)),
    "exp of streams of long rows": lambda g: g.exp(g.x(4096, 32, 1, 2)),
    "out_prod of rows": lambda g: g.out_prod(g.x(256, 1), g.x(16, 1, 2)),
    "out_prod of columns": lambda g: g.out_prod(g.x(256, 16), g.x(1, 16, 2)),
    "rms_norm with epsilon dominant": lambda g: g.rms_norm(g.x(100, 5, scale=0.01), 1e-3),
    "rms_norm of 30,000": lambda g: g.rms_norm(g.array(LARGE), 1e-5),
    "rope": lambda g: rope(g, 0),
    "rope neox": lambda g: rope(g, 2),
    "rope partial": lambda g: rope(g, 2, dims=16),
    "rope factors": lambda g: rope(g, 0, factors=g.array(np.linspace(1, 8, 16))),
    "rope yarn": lambda g: rope(g, 2, scale=0.25, yarn=1.0),
    "rope at 3,000": lambda g: rope(g, 0, start=3000),
    "soft_max": lambda g: g.soft_max(g.x(50, 7)),
    "soft_max of long rows": lambda g: g.soft_max(g.x(131_101, 2, scale=3)),
    "soft_max of a long, even row": lambda g: g.soft_max(g.x(200_001, scale=0.02)),
    "soft_max masked": lambda g: g.soft_max_ext(g.x(40, 5, 6), g.causal(40, 5, "F32"), 0.5, 0.0),
    "soft_max alibi": lambda g: g.soft_max_ext(g.x(40, 5, 6), g.x(40, 5, type="F16"), 0.5, 8.0),
    "soft_max sinks": lambda g: with_sinks(g, g.soft_max(g.x(9, 5, 6)), "ggml_soft_max_add_sinks"),
    "attention": lambda g: attention(g, mask=g.causal(40, 5)),
    "attention unmasked": attention,
    "attention of one token": lambda g: attention(g, 1, g.causal(40, 1)),
    "attention in streams": lambda g: attention(g, mask=g.causal(40, 5), streams=2),
    "attention alibi": lambda g: attention(g, mask=g.x(40, 5, type="F16"), bias=8.0),
    "attention capped": lambda g: attention(g, cap=1.5),
    "attention sinks": lambda g: with_sinks(g, attention(g), "ggml_flash_attn_ext_add_sinks"),
    "attention with a row all masked": lambda g: attention(
        g, 2, g.array([[0] * 40, [-np.inf] * 40], "F16")
    ),
    "attention alibi with a row all masked": lambda g: attention(
        g, 2, g.array([[-1] * 40, [-np.inf] * 40], "F16"), bias=8.0
    ),
    "attention in a sliding window": lambda g: attention(
        g, mask=g.array(np.where(np.tri(5, 40, 35) > np.tri(5, 40, 27), 0, -np.inf), "F16")
    ),
    "cont": lambda g: g.cont(g.permute(g.x(5, 6, 7, 2), 2, 0, 3, 1)),
    "dup": lambda g: g.dup(g.x(33, 5)),
    "cast": lambda g: g.cast(g.x(33, 5), Type.F16),
    "cpy to another shape": lambda g: g.cpy(g.x(6, 10, type="F16"), g.x(4, 15)),
    "get_rows": lambda g: g.get_rows(g.x(33, 9), g.ints([8, 0, 0, 3])),
    "get_rows batched": lambda g: g.get_rows(g.x(33, 9, 2), g.ints([[8, 0, 1], [2, 2, 7]])),
    "get_rows of a weight": lambda g: g.get_rows(g.weight(64, 9, type="Q4_0"), g.ints([8, 0])),
    "set_rows": lambda g: g.set_rows(g.x(33, 9, type="F16"), g.x(33, 2), g.ints([7, 2], "I64")),
    "set_rows batched": lambda g: g.set_rows(g.x(8, 9, 2), g.x(8, 2, 2), g.ints([[7, 2], [0, 1]])),
    "mul_mat": lambda g: g.mul_mat(g.x(33, 7), g.x(33, 5)),
    "mul_mat grouped": lambda g: g.mul_mat(g.x(33, 7, 2, 2), g.x(33, 5, 6, 4)),
    "mul_mat by batched weights": lambda g: g.mul_mat(
        g.weight(64, 7, 2, type="Q4_0"), g.x(64, 5, 4)
    ),
    "mul_mat_id": lambda g: experts(g, 5, 1),
    "mul_mat_id by slot": lambda g: experts(g, 5, 2, "Q4_0"),
    "mul_mat_id of one token": lambda g: experts(g, 1, 2),
    "add_id": lambda g: g.add_id(g.x(9, 2, 3), g.weight(9, 4), g.ints([[3, 0], [1, 1], [2, 0]])),
    "out_prod": lambda g: g.out_prod(g.x(9, 5, 2), g.x(7, 5, 4)),
    **{op: lambda g, op=op: getattr(g, op)(g.x(150, 3, scale=2)) for op in UNARY.split()},
    **{op: lambda g, op=op: getattr(g, op)(g.x(66, 5, scale=2)) for op in GLU.split()},
    "floor": lambda g: g.floor(g.array([-2.5, -2, 0.25, 7.75])),
    "ceil": lambda g: g.ceil(g.array([-2.5, -2, 0.25, 7.75])),
    "trunc": lambda g: g.trunc(g.array([-2.5, -2, 0.25, 7.75])),
    "round": lambda g: g.round(g.array([-2.5, -0.5, 0.25, 0.5, 2.5, 7.75, 1025])),
    "sqrt": lambda g: g.sqrt(between(g, 0, 100, 33, 5)),
    "log": lambda g: g.log(between(g, 0.01, 100, 33, 5)),
    "softplus near zero": lambda g: g.softplus(g.array([-7, -7.5, -8])),
    "elu of -150": lambda g: g.elu(g.array([-150, -100, 1])),
    "gelu of 150": lambda g: g.gelu(g.array([-150, 150, -20, 20])),
    "clamp": lambda g: g.clamp(g.x(33, 5), -0.5, 0.25),
    "leaky_relu": lambda g: g.leaky_relu(g.x(33, 5), 0.1, False),
    "xielu": lambda g: g.xielu(g.x(33, 5), 0.8, 0.8, 0.5, -1e-6),
    "swiglu_oai": lambda g: g.swiglu_oai(g.x(33, 5, scale=4), g.x(33, 5, scale=4), 1.702, 7.0),
    "add1": lambda g: g.add1(g.x(33, 5), g.x(1)),
    "fill": lambda g: g.fill(g.x(33, 5), 2.5),
    "arange": lambda g: g.arange(1.0, 9.0, 0.5),
    "norm": lambda g: g.norm(g.x(100, 5, 2), 1e-5),
    "norm of 30,000": lambda g: g.norm(g.array(LARGE), 1e-5),
    "group_norm": lambda g: g.group_norm(g.x(5, 4, 7, 2), 3, 1e-5),
    "group_norm of 30,000": lambda g: g.group_norm(g.array(np.reshape(LARGE, (4, 2, 8))), 2, 1e-5),
    "l2_norm": lambda g: g.l2_norm(g.x(100, 5), 1e-6),
    "l2_norm with epsilon dominant": lambda g: g.l2_norm(g.x(100, 5, scale=0.01), 0.5),
    "l2_norm of zeros": lambda g: g.l2_norm(g.array([[0] * 8, [1] * 8]), 1e-12),
    "l2_norm of 30,000": lambda g: g.l2_norm(g.array(LARGE), 1e-6),
    "rope sections": lambda g: rope_multi(g, 8, 32, [4, 6, 6, 0]),
    "rope interleaved": lambda g: rope_multi(g, 40, 24, [5, 4, 3, 0]),
    "rope vision": lambda g: rope_multi(g, 24, 16, [8, 8, 0, 0]),
    "concat": lambda g: g.concat(g.x(5, 3, 2), g.transpose(g.x(4, 5, 2)), 1),
    "repeat": lambda g: g.repeat_4d(g.x(5, 1, 2), 10, 3, 4, 2),
    "set": lambda g: g.set_2d(g.x(9, 6), g.x(4, 3), 36, 44),
    "acc": lambda g: g.acc(g.x(9, 6), g.x(4, 3), 36, 216, 216, 44),
    "conv_transpose_1d of one channel": lambda g: g.conv_transpose_1d(g.x(3), g.x(13), 3, 0, 1),
    "pad": lambda g: g.pad_ext(g.x(5, 3, 2), 1, 2, 0, 3, 1, 0, 0, 1),
    "pad at the ends": lambda g: g.pad_ext(g.x(6, 11, 17, 22), 0, 2, 0, 4, 0, 6, 0, 8),
    "pad circular": lambda g: g.pad_ext_circular(g.x(5, 3, 2), 1, 2, 0, 3, 1, 0, 0, 0),
    "pad_reflect_1d": lambda g: g.pad_reflect_1d(g.x(9, 3), 2, 4),
    "roll": lambda g: g.roll(g.x(9, 4, 3), 2, -1, 1, 0),
    "tri": lambda g: g.tri(g.x(6, 6, 2), 3),
    "diag": lambda g: g.diag(g.x(6, 1, 2)),
    "diag_mask_inf": lambda g: g.soft_max(g.diag_mask_inf(g.x(9, 4, 2), 3)),
    "argsort": lambda g: g.argsort(shuffled(g, 50, 3), 0),
    "argsort of many rows": lambda g: g.argsort(shuffled(g, 70, 9000), 1),
    "top_k": sum_of_top_k,
    "top_k among masked scores": lambda g: g.top_k(g.array([-np.inf, -2, -1, -np.inf]), 1),
    "argsort with infinities": lambda g: g.argsort(g.array([1, -np.inf, 3, np.inf, 2]), 1),
    "im2col": lambda g: g.im2col(g.x(3, 2, 4), g.x(9, 8, 4, 2), 2, 1, 1, 0, 1, 2, True, Type.F32),
    "im2col_3d": lambda g: g.im2col_3d(
        g.x(3, 2, 2, 2), g.x(6, 5, 4, 4), 2, 2, 1, 1, 1, 0, 1, 1, 2, 1, Type.F32
    ),
    "conv_2d": lambda g: g.conv_2d_direct(g.weight(3, 2, 4, 5), g.x(9, 8, 4, 2), 2, 1, 1, 0, 1, 2),
    "conv_2d_dw": lambda g: g.conv_2d_dw_direct(g.x(3, 2, 1, 4), g.x(9, 8, 4), 2, 1, 1, 0, 1, 1),
    "conv_3d": lambda g: g.conv_3d_direct(
        g.x(3, 2, 2, 6), g.x(6, 5, 4, 4), 2, 1, 1, 1, 0, 1, 1, 2, 1, 2, 2, 3
    ),
    "conv_transpose_1d": lambda g: g.conv_transpose_1d(g.weight(5, 3, 4), g.x(9, 4), 2, 0, 1),
    "conv_transpose_2d": lambda g: g.conv_transpose_2d_p0(g.x(3, 2, 5, 4), g.x(6, 5, 4), 2),
    "pool_1d": lambda g: g.pool_1d(g.x(11, 3), 1, 3, 2, 1),
    "pool_2d": lambda g: g.pool_2d(g.x(9, 8, 3), 0, 3, 2, 2, 1, 1.0, 0.0),
    **{
        f"upscale {name}": lambda g, mode=mode: g.interpolate(g.x(5, 9, 2), 12, 4, 2, 1, mode)
        for name, mode in {"nearest": 0, "aligned": 257, "bicubic": 2, "antialiased": 513}.items()
    },
    "ssm_conv": lambda g: g.ssm_conv(g.x(8, 12, 2), g.weight(4, 12)),
    "ssm_scan": lambda g: ssm_scan(g, 2, 16),
    "ssm_scan by heads": lambda g: ssm_scan(g, 8, 1),
    "ssm_scan in chunks": lambda g: ssm_scan(g, 8, 1, tokens=75),
    "gated_delta_net": delta_net,
    "gated_delta_net by channel": lambda g: delta_net(g, gates=16),
    "gated_delta_net with a weak decay": fading,
    "gated_delta_net in chunks": lambda g: delta_net(g, tokens=75),
    "gated_delta_net by channel in chunks": lambda g: delta_net(g, tokens=76, gates=16),
    "gated_delta_net by channel with one key": one_key,
    "gated_linear_attn": lambda g: g.gated_linear_attn(*rwkv(g, 3), 0.5),
    "gated_linear_attn in chunks": lambda g: g.gated_linear_attn(*rwkv(g, 3, 75), 0.5),
    "rwkv_wkv6": wkv6,
    "rwkv_wkv6 in chunks": lambda g: wkv6(g, 75),
    "rwkv_wkv7": wkv7,
    "rwkv_wkv7 in chunks": lambda g: wkv7(g, 75),
    "rwkv_wkv7 in a chunk and a token": lambda g: wkv7(g, 65),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick
def test_op_matches_cpu(ggml_host, target, name):
    result = ggml_host(graphs.compare, CASES[name])
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE[target]


@pytest.mark.parametrize("mode", [0, 2])
def test_rope_far_into_a_long_context(ggml_host, mode):
    """ggml's CPU works out angles in float32, so here it is no reference at 1e-7 for any device."""
    result = ggml_host(graphs.compare, lambda g: rope(g, mode, start=32000))
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE["htp"]


@pytest.mark.parametrize("bias", [0.0, 8.0])
def test_a_softmax_row_that_is_all_masked_harms_no_other(ggml_host, target, bias):
    def run():
        mask = [[0, -1, -np.inf, -2], [-np.inf] * 4]
        with graphs.Graph(lambda g: g.soft_max_ext(g.x(4, 2), g.array(mask), 1.0, bias)) as g:
            return g.contents[0], *graphs.counted(g.run)

    scores, (result,), counts = ggml_host(run)
    weights = np.exp(scores[0] + np.array([0, -1, -np.inf, -2]) * 2**-bias)
    assert counts["dispatches"] == 1
    assert np.isfinite(result).all()  # ggml's CPU gives NaN there
    assert nmse(result[0, 0, 0], weights / weights.sum()) <= TOLERANCE[target]


def test_values_that_are_a_view_of_more_keys_than_vtcm_holds(ggml_host, target):
    def build(g):
        cache, strides = g.x(576, 2048, 4, type="F16"), (576 * 2, 576 * 2 * 2048)
        k, v = (g.view_3d(cache, n, 1024, 4, *strides, 0) for n in (576, 512))
        return g.flash_attn_ext(g.x(576, 32, 4), k, v, None, 576**-0.5, 0.0, 0.0)

    def run():
        with graphs.Graph(build) as g:
            return g.contents, *graphs.counted(g.run)

    (cache, queries), (result,), counts = ggml_host(run)
    keys = cache.reshape(4, 2048, 576)[:, :1024].astype(float)  # ggml's CPU would add up in fp16
    weights = np.exp(queries.reshape(4, 32, 576) @ keys.transpose(0, 2, 1) * 576**-0.5)
    expected = weights @ keys[..., :512] / weights.sum(2, keepdims=True)
    assert counts["dispatches"] == 1
    assert nmse(result[0].transpose(1, 0, 2), expected) <= TOLERANCE[target]


def test_a_drafts_snapshot_is_the_state_that_a_shorter_draft_leaves(ggml_host):
    def build(g):
        sources = [g.random.normal(0, 0.25, (1, 8, 1, 16)) for _ in "qkv"]
        sources += [g.random.uniform(*ends, (1, 8, 1, 1)) for ends in ((-0.1, 0), (0, 1))]
        first = g.x(16, 16, 1, 1)

        def state(tokens, age):
            result = g.gated_delta_net(*(g.array(x[:, :tokens]) for x in sources), first, age + 1)
            return g.cont(g.view_1d(result, 256, 4 * (16 * tokens + 256 * age)))

        return state(8, 3), state(5, 0)

    result = ggml_host(graphs.compare, build)
    assert result.counts["dispatches"] == 1 and result.error <= TOLERANCE["htp"]
    assert nmse(*result.actual) <= 1e-12


def test_a_draft_leaves_the_same_state_whole_as_in_parts(ggml_host, target):
    """In fp16, the parts round the state once more."""

    def build(g):
        shapes = (8, 4), (4,), (16, 2), (16, 2)
        parts = [[g.x(*shape, tokens) for shape in shapes] for tokens in (5, 3)]
        whole = [g.concat(a, b, len(shape)) for a, b, shape in zip(*parts, shapes, strict=True)]
        first, a, ids = g.x(16, 8, 4), between(g, -0.2, -0.01, 1, 4), g.ints([0])

        def after(state, tokens, x, dt, b, c):
            result = g.ssm_scan(state, x, dt, a, b, c, ids)
            return g.cont(g.view_3d(result, 16, 8, 4, 64, 512, 128 * tokens))

        return after(first, 8, *whole), after(after(first, 5, *parts[0]), 3, *parts[1])

    result = ggml_host(graphs.compare, build)
    assert result.counts["dispatches"] == 1
    assert nmse(*result.actual) <= (1e-12 if target == "cpu" else 1e-6)


def test_a_ragged_number_of_long_rows(start):
    """QAIRT 2.51 misplaces half of them, beyond the result's end."""
    result = start("htp-newest")(graphs.compare, lambda g: g.add(g.x(3072, 1070), g.x(3072)))
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE["htp"]


@pytest.mark.parametrize("leaf", ["x", "weight"])
def test_chosen_experts_that_vtcm_cannot_hold(start, leaf):
    def build(g):
        stack = getattr(g, leaf)(2048, 768, 16, type="F16")
        return g.mul_mat_id(stack, g.x(2048), g.ints([[15, 0, 2, 1]]))

    result = start("htp-newest", cpu_ops="none")(graphs.compare, build)
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE["htp"]


@pytest.mark.parametrize(("slots", "type"), [(1, "F16"), (3, "Q4_0")])
def test_experts_with_large_products(ggml_host, target, slots, type):
    """Some tokens choose one expert twice."""
    tokens = 300 // slots

    def build(g):
        chosen = g.ints(g.random.integers(0, 4, (tokens, 3)))
        return g.mul_mat_id(g.weight(32, 3000, 4, type=type), g.x(32, slots, tokens), chosen)

    result = ggml_host(graphs.compare, build)
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE[target]


@pytest.mark.parametrize("tokens", [1, 5, 150])  # one for each way to multiply
def test_a_slot_without_an_expert_gives_zeros(ggml_host, target, tokens):
    def build(g):
        return g.mul_mat_id(g.weight(32, 3000, 3), g.x(32, 2, tokens), g.ints([[-1, 2]] * tokens))

    def run():
        with graphs.Graph(build) as g:
            return *g.contents[:2], *graphs.counted(g.run)

    weights, x, (result,), counts = ggml_host(run)
    assert counts["dispatches"] == 1
    assert not result[0, :, 0].any()
    assert nmse(result[0, :, 1], x[:, 1] @ weights[2].T) <= TOLERANCE[target]


@pytest.mark.parametrize("count", [1, 40, 64, 65])
def test_top_k_of_a_vocabulary(ggml_host, count):
    scores = np.full((3, 140_001), -np.inf)
    scores[0, np.random.default_rng(0).choice(140_001, 1000, replace=False)] = np.arange(1000)
    scores[1, -1000:] = np.arange(1000)  # all in the last few groups
    scores[2, -1] = 0  # fewer scores than are asked for
    result = ggml_host(graphs.compare, lambda g: g.top_k(g.array(scores), count))
    places = result.actual[0].reshape(3, count).astype(int)
    assert result.counts["dispatches"] == 1
    assert [len(set(row)) for row in places] == [count] * 3
    found = np.take_along_axis(scores, places, 1)
    np.testing.assert_array_equal(np.sort(found), np.sort(scores)[:, -count:])


def solve_tri(g):
    lower = np.eye(11) + np.tri(11) * g.random.random((2, 11, 11)) / 4
    return g.solve_tri(g.array(lower), g.x(5, 11, 2), True, True, False)


@pytest.mark.parametrize(
    "build", [solve_tri, lambda g: g.timestep_embedding(g.array([3, 999]), 33, 10000)]
)
def test_ops_that_need_float32_stay_off_htp(ggml_host, target, build):
    result = ggml_host(graphs.compare, build, partly=True)
    assert result.counts["dispatches"] == (target == "cpu")
    assert result.error <= TOLERANCE["cpu"]
