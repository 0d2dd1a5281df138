"""One row for each op and variant: QNN's result equals that of ggml's CPU."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import graphs
from support.numbers import TOLERANCE

WEIGHT_TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K", "Q6_K"]


def rope(g, mode, dims=32, factors=None, scale=1.0, yarn=0.0, start=0):
    x, positions = g.x(32, 3, 5), g.ints(start + np.array([0, 1, 7, 100, 499]))
    return g.rope_ext(x, positions, factors, dims, mode, 256, 10000.0, scale, yarn, 1.0, 32.0, 1.0)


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
    "add weights alone": lambda g: g.add(g.weight(33), g.weight(33)),
    "sub": lambda g: g.sub(g.x(33, 5), g.x(1, 5)),
    "mul": lambda g: g.mul(g.x(33, 5, 3), g.weight(33)),
    "div": lambda g: g.div(g.x(4, 5), g.array([1.5, -2, 3, 0.25])),
    "scale": lambda g: g.scale_bias(g.x(33, 5), 0.3, 2.0),
    "silu": lambda g: g.silu(g.x(33, 5, scale=3)),
    "swiglu": lambda g: g.swiglu_split(g.x(33, 5), g.x(33, 5)),
    "swiglu fused": lambda g: g.swiglu(g.x(66, 5)),
    "swiglu swapped": lambda g: g.swiglu_swapped(g.x(66, 5)),
    "swiglu of 150": lambda g: g.swiglu_split(g.array([-150, 150, -20, 20]), g.x(4)),
    "rms_norm": lambda g: g.rms_norm(g.x(100, 5, 2), 1e-5),
    "rms_norm with epsilon dominant": lambda g: g.rms_norm(g.x(100, 5, scale=0.01), 1e-3),
    "rms_norm of 30,000": lambda g: g.rms_norm(g.array([30000, -30000, 5, 100] * 16), 1e-5),
    "rope": lambda g: rope(g, 0),
    "rope neox": lambda g: rope(g, 2),
    "rope partial": lambda g: rope(g, 2, dims=16),
    "rope factors": lambda g: rope(g, 0, factors=g.array(np.linspace(1, 8, 16))),
    "rope yarn": lambda g: rope(g, 2, scale=0.25, yarn=1.0),
    "rope at 3,000": lambda g: rope(g, 0, start=3000),
    "soft_max": lambda g: g.soft_max(g.x(50, 7)),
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
    **{
        f"mul_mat {type}": lambda g, type=type: g.mul_mat(g.weight(512, 37, type=type), g.x(512, 3))
        for type in WEIGHT_TYPES
    },
}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_cpu(ggml_host, target, name):
    result = ggml_host(graphs.compare, CASES[name])
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE[target]
