"""Tiny random models in llama-cpp-python match ggml's CPU on the same weights expanded to F32."""

import pytest
from support import llama
from support.graphs import counted
from support.llama import TOLERANCE
from support.numbers import nmse

MIXED = {
    "width": 256,
    "hidden": 256,
    "head_size": 64,
    "layers": 1,
    "types": ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K", "Q6_K", "F16", "BF16", "F32"),
}


@pytest.mark.parametrize("flash", [True, False], ids=["flash", "plain"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.quick
def test_two_turns_match_cpu_in_one_dispatch_a_step(llama_host, target, tiny, architecture, flash):
    result = llama_host(llama.compare, tiny(architecture=architecture), flash_attn=flash)
    assert result.counts["splits"] == result.counts["dispatches"] == len(llama.CHAT)
    assert result.error <= TOLERANCE[target]


def test_mixed_weight_types(llama_host, target, tiny):
    result = llama_host(llama.compare, tiny(**MIXED), llama.CHAT[:3])
    assert result.counts["dispatches"] == 3
    assert result.error <= TOLERANCE[target]


def test_prefill_chunks_without_outputs_have_empty_tensors(llama_host, target, tiny):
    result = llama_host(llama.compare, tiny(), [list(range(10, 22)), [30]], n_ubatch=4)
    assert result.counts["dispatches"] == 4
    assert result.error <= TOLERANCE[target]


def interleave(paths):
    with llama.load(paths[0]) as first, llama.load(paths[1]) as second:
        steps = [[llama.step(model, turn) for model in (first, second)] for turn in llama.CHAT[:3]]
    return list(zip(*steps, strict=True))


def test_two_models_of_one_shape_keep_their_own_weights(llama_host, target, tiny):
    paths = [tiny(seed=seed)[0] for seed in (0, 1)]
    actual, counts = llama_host(counted, lambda: interleave(paths))
    expected = [llama_host(llama.chat, path, llama.CHAT[:3], on_qnn=False) for path in paths]
    assert counts["dispatches"] == 6
    assert nmse(expected[0], expected[1]) > 0.5
    assert nmse(actual, expected) <= TOLERANCE[target]


@pytest.mark.parametrize("target", ["cpu", "htp"])
def test_each_op_as_its_own_graph(start, target, tiny):
    paths, turns = tiny(layers=1), llama.CHAT[:3]
    first, second = (start(target, max_nodes=1)(llama.compare, paths, turns) for _ in range(2))
    assert first.counts["splits"] == 3
    assert first.counts["dispatches"] >= 3 * 23  # a layer has 19 ops, and the head 4 or more
    assert 23 <= first.counts["compiles"] < first.counts["dispatches"]
    assert second.counts["compiles"] == 0
    assert max(first.error, second.error) <= TOLERANCE[target]


def test_a_second_process_needs_no_compiler(start, target, tiny):
    turns = llama.CHAT[:3]
    first = start(target)(llama.compare, tiny(), turns)
    second = start(target, python="/nonexistent/python")(llama.compare, tiny(), turns)
    assert first.counts["compiles"] > 0
    assert (second.counts["compiles"], second.counts["compiler_starts"]) == (0, 0)
    assert second.counts["dispatches"] == 3
    assert nmse(second.actual, first.actual) == 0


def test_an_op_can_stay_on_the_cpu(start, tiny):
    result = start(cpu_ops="swiglu")(llama.compare, tiny(), llama.CHAT[:2])
    assert result.counts["dispatches"] == 2 * 3  # each layer's SwiGLU cuts the graph
    assert result.error <= TOLERANCE["cpu"]


def test_the_kv_cache_cannot_be_refused_into_an_abort(start, tiny):
    result = start(cpu_ops="SET_ROWS")(llama.compare, tiny(), llama.CHAT[:2])
    assert result.counts["dispatches"] == 2
    assert result.error <= TOLERANCE["cpu"]
