"""A decoder's graphs run in chunks on a few compiled ones, with the cache in QNN's layout."""

import ctypes as c
import json

import numpy as np
import pytest
from support import llama
from support.graphs import counted
from support.llama import TOLERANCE, lengths
from support.places import qnn_folder

import ggml_npu

both_attentions = pytest.mark.parametrize("flash", [True, False], ids=["flash", "plain"])
on_cpu = pytest.mark.parametrize("target", ["cpu"])
GRAPHS_OF_A_WINDOW = 3
ONE_LAYER = {"layers": 1}  # for the simulator, which takes seconds for each large chunk


@both_attentions
@on_cpu
def test_any_prompt_length_runs_in_chunks(llama_host, target, tiny, flash):
    chunks = {1: 1, 2: 1, 32: 1, 33: 1, 128: 1, 129: 2, 161: 2}
    result = llama_host(llama.compare_script, tiny(), lengths(*chunks), flash=flash)
    assert result.counts["dispatches"] == sum(chunks.values())
    assert result.counts["compiles"] <= GRAPHS_OF_A_WINDOW
    assert result.error <= TOLERANCE[target]


def test_each_size_of_chunk_on_each_device(llama_host, target, tiny):
    paths = tiny(architecture="qwen3")
    result = llama_host(llama.compare_script, paths, lengths(140, 1), n_ctx=512)
    assert result.counts["dispatches"] == 3
    assert result.error <= TOLERANCE[target]


@both_attentions
@on_cpu
def test_the_context_grows_through_its_windows(start, target, tiny, flash):
    script = lengths(500, 11, 1, 1, 510, 1, 1)
    result = start()(llama.compare_script, tiny(), script, flash=flash, n_ctx=1280)
    assert result.counts["compiles"] == 3 * GRAPHS_OF_A_WINDOW  # 512, 1024 and all 1280
    assert result.error <= TOLERANCE[target]


@pytest.mark.parametrize("outputs", [slice(None), slice(3, None, 50)], ids=["all", "some"])
@on_cpu
def test_several_outputs_from_several_chunks(llama_host, target, tiny, outputs):
    result = llama_host(llama.compare_script, tiny(), lengths(150, 5, outputs=outputs))
    assert result.counts["dispatches"] == 3
    assert result.error <= TOLERANCE[target]


@pytest.mark.parametrize("unified", [True, False], ids=["one stream", "a stream each"])
@both_attentions
@on_cpu
def test_several_sequences(start, target, tiny, flash, unified):
    script = lengths([5, 5, 5], [1, 1, 1], [0, 40, 0], [0, 1, 1], [70, 3, 0], [0, 0, 1])
    options = {"flash": flash, "n_seq_max": 3, "kv_unified": unified, "n_ctx": 1536}
    result = start()(llama.compare_script, tiny(), script, **options)
    assert result.counts["compiles"] <= GRAPHS_OF_A_WINDOW + 2 + (not unified)  # one has lanes
    assert result.counts["dispatches"] >= 6
    assert result.error <= TOLERANCE[target]


def test_a_short_message_late_in_a_chat(start, tiny):
    """Four query heads share a chain, whose repeated mask passes an eighth of VTCM."""
    paths = tiny(layers=1, heads=4, kv_heads=1, head_size=32)
    result = start("htp")(llama.compare_after, paths, 3500, lengths(20), n_ctx=4096)
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE["htp"]


def save_and_restore(s):
    s.decode([9])
    state = (c.c_uint8 * s.api.llama_state_seq_get_size(s.context, 0))()
    assert s.api.llama_state_seq_get_data(s.context, state, len(state), 0) == len(state)
    straight_on = s.decode([1])
    s.api.llama_memory_clear(s.memory, True)
    s.decode([3])
    assert s.api.llama_state_seq_set_data(s.context, state, len(state), 0) == len(state)
    # The state ends with the last layer's values, which must read as they do on the CPU.
    return [
        straight_on,
        s.decode([1]),
        np.frombuffer(state, np.float16, 9 * 48, len(state) - 9 * 96),
    ]


def shift(s):
    s.decode([12])
    assert s.api.llama_memory_seq_rm(s.memory, 0, 2, 7)
    s.api.llama_memory_seq_add(s.memory, 0, 7, -1, -5)
    return [s.decode([1]), s.decode([7])]


def fork(s):
    s.decode([6])
    s.api.llama_memory_seq_cp(s.memory, 0, 1, -1, -1)
    return [s.decode([1, 2]), s.decode([0, 1])]


@pytest.mark.parametrize("script", [save_and_restore, shift, fork])
@both_attentions
@pytest.mark.parametrize("target", ["cpu", "htp"])
def test_llama_cpp_still_sees_its_own_layout(llama_host, target, tiny, flash, script):
    options = {"flash": flash, "n_seq_max": 2, "kv_unified": False}
    result = llama_host(llama.compare_script, tiny(), script, **options)
    assert result.counts["dispatches"] >= 3
    assert result.error <= TOLERANCE[target]


@on_cpu
def test_tokens_that_see_later_ones_are_not_cut_into_chunks(llama_host, target, tiny):
    def script(s):
        s.api.llama_set_causal_attn(s.context, False)
        return [s.decode([length], slice(None)) for length in (20, 40)]

    result = llama_host(llama.compare_script, tiny(), script)
    assert result.counts["dispatches"] == 2
    assert result.error <= TOLERANCE[target]


@on_cpu
def test_sliding_windows_make_a_second_group(start, target, tiny):
    paths = tiny(architecture="gemma3", layers=6, window=16)
    options = {"swa_full": False, "n_ubatch": 64, "n_ctx": 512}
    result = start()(llama.compare_script, paths, lengths(1, 40, 1, 300, 9, 1), **options)
    assert result.counts["compiles"] == GRAPHS_OF_A_WINDOW
    assert result.error <= 1e-5  # ggml's CPU takes GELU from a table of fp16 values


@on_cpu
def test_one_kv_head(start, target, tiny):
    result = start()(llama.compare_script, tiny(kv_heads=1), lengths(7, 1, 40, 1))
    assert result.counts["compiles"] == GRAPHS_OF_A_WINDOW
    assert result.error <= TOLERANCE[target]


def test_a_chat_compiles_little_and_a_second_one_nothing(start, tiny):
    def chat(path, prompts):
        with llama.load(path, n_ctx=4096) as model:
            for length in prompts:
                for tokens in ([5] * length, *[[6]] * 3, [7] * (228 - length - 3)):
                    llama.step(model, tokens)

    path = tiny(**ONE_LAYER)[0]
    _, first = start()(counted, lambda: chat(path, [31, 150, 77, 9, 200, 64, 120, 45, 180]))
    (second_host := start())(chat, path, [2, 33, 129, 65, 17, 211, 99, 140, 58])
    second = second_host(ggml_npu.stats)
    assert (first["compiles"] <= 12, first["compiler_starts"] > 0) == (True, True)
    assert (second["compiles"], second["compiler_starts"], second["cpu_splits"]) == (0, 0, 0)


@pytest.mark.quick
@pytest.mark.parametrize("cpu_ops", ["", "SWIGLU"])
def test_twenty_new_lengths_start_no_compiler(start, tiny, cpu_ops):
    def prompts(path, counts):
        s = llama.Sequences(path, n_ctx=256)
        for count in counts:
            s.decode([count])
            s.remove(0)
        return ggml_npu.stats()

    path = tiny(**ONE_LAYER)[0]
    cold = start(cpu_ops=cpu_ops)(prompts, path, [1])
    warm = start(cpu_ops=cpu_ops)(prompts, path, [*range(2, 21), 131])
    assert cold["compiler_starts"] > 0
    assert (warm["compiler_starts"], warm["cpu_splits"], warm["dispatches"] > 20) == (0, 0, True)


def test_smaller_windows_leave_memory_unless_they_are_still_wanted(start, tiny):
    def take_turns(s):
        s.decode([3, 0])
        s.decode([0, 600])
        return [
            counted(lambda step=step: s.decode(step))[1]["loads"] for step in [[1, 0], [0, 1]] * 3
        ]

    def play(path):
        return take_turns(llama.Sequences(path, n_seq_max=2, kv_unified=False, n_ctx=2048))

    assert start()(play, tiny(**ONE_LAYER)[0]) == [GRAPHS_OF_A_WINDOW + 1, 0, 0, 0, 0, 0]


def test_graphs_share_one_copy_of_the_weights(start, tiny, tmp_path):
    path = tiny(width=256, hidden=1024)[0]
    start()(llama.chat, path, [[1]])
    (entry,) = (tmp_path / "cache").glob("*.graph")
    assert entry.stat().st_size < 1.2 * path.stat().st_size


def test_the_byte_budget_evicts(start, tiny):
    def alternate(paths):
        with llama.load(paths[0]) as first, llama.load(paths[1]) as second:
            return counted(lambda: [llama.step(model, [1]) for model in (first, second) * 2])[1]

    paths = [tiny(width=256, hidden=1024, seed=seed)[0] for seed in (0, 1)]
    assert start(resident_mb=24)(alternate, paths)["loads"] == 0
    assert start(resident_mb=12)(alternate, paths)["loads"] == 4 * GRAPHS_OF_A_WINDOW


@pytest.mark.parametrize("release", ["htp", "htp-newest"])
def test_estimate(cli, tiny, release):
    def estimate(*arguments):
        path = tiny(**ONE_LAYER, types=("Q4_0",))[0]
        result = cli("estimate", path, "--json", *arguments, qnn_dir=qnn_folder(release))
        return json.loads(result.stdout)

    decode, prefill = estimate("--context", 512), estimate("--context", 512, "--tokens", 256)
    assert (decode["dispatches"], prefill["dispatches"]) == (1, 2)
    assert 0 < decode["floor_us"] < decode["estimated_us"] < prefill["estimated_us"]
    assert decode["kv_bytes"] == 2 * 512 * 48 * 2
    assert decode["bytes_read"] > decode["kv_bytes"] + decode["weight_bytes"] * 0.9
    assert decode["host_bytes_copied"] < decode["kv_bytes"] / 10
    assert decode["uncosted_ops"] > 0


def test_estimate_refuses_what_it_cannot_do(cli, tiny):
    assert cli("estimate", tiny()[0], "--soc", "SM9").returncode == 2
    assert cli("estimate", tiny()[0], "--tokens", 9, "--context", 8).returncode == 2


def test_a_graph_of_static_shapes_says_so_and_why(cli, tiny, saved_model, tmp_path):
    path, why = saved_model("minimax-01-moe"), "at a MUL_MAT, it computes with a recurrent state"
    for model, reason in ((tiny()[0], None), (path, why)):
        explained = json.loads(cli("explain", model, "--json", device="cpu").stdout)
        assert explained["compiling"]["again_for_each_length"] == reason
    made = cli("compile", path, "-c", 2, "-o", tmp_path / "bundle", device="cpu")
    assert "only the lengths of prompt that it has met" in made.stdout
    assert why in made.stdout
    cut = cli("compile", path, "-c", 8, "-o", tmp_path / "small", device="cpu", max_nodes=11)
    assert "only the lengths of prompt that it has met" in cut.stdout


@pytest.mark.parametrize(("target", "flash"), [("cpu", True), ("cpu", False), ("htp-newest", True)])
def test_four_sequences_decode_in_one_dispatch(start, target, tiny, flash):
    def script(s):
        s.decode([9, 2, 5, 3, 4])
        steps = [1, 1, 1, 1], [0, 1, 1], [1, 1, 1, 1, 1], [1, 1]
        results = [counted(lambda step=step: s.decode(step)) for step in steps]
        assert [counts["dispatches"] for _, counts in results] in ([0] * 4, [1, 1, 2, 1])
        return [logits for logits, _ in results]

    options = {"flash": flash, "n_seq_max": 5, "kv_unified": False, "n_ctx": 1280}
    result = start(target)(llama.compare_script, tiny(architecture="qwen3"), script, **options)
    assert result.counts["dispatches"] > 5
    assert result.error <= TOLERANCE[target]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"offload_kqv": False}),
        ({}, {"offload_kqv": False, "flash": False}),
        ({"cpu_ops": "FLASH_ATTN_EXT,SOFT_MAX"}, {}),
        ({"cpu_ops": "SWIGLU"}, {}),
    ],
    ids=["-nkvo", "-nkvo -fa off", "no attention", "cut in each layer"],
)
def test_splits_of_a_model_are_compiled_once_too(start, tiny, settings, options):
    first = start(**settings)(llama.compare_script, tiny(), lengths(5, 1, 140), **options)
    second = start(**settings)(llama.compare_script, tiny(), lengths(9, 1, 2, 300, 1), **options)
    assert (first.counts["splits"] > 3, second.counts["dispatches"] > 5) == (True, True)
    assert (second.counts["compiles"], max(first.error, second.error) <= TOLERANCE["cpu"]) == (
        0,
        True,
    )


@on_cpu
def test_a_first_graph_of_one_token_and_one_kv_head(start, target, tiny):
    result = start()(llama.compare_script, tiny(kv_heads=1), lengths(1, 7, 1, 40))
    assert result.counts["compiles"] == GRAPHS_OF_A_WINDOW
    assert result.error <= TOLERANCE[target]


@on_cpu
def test_an_f32_cache_with_flash_attention(start, target, tiny):
    result = start()(llama.compare_script, tiny(), lengths(7, 1, 140), type_k=0, type_v=0)
    assert result.counts["compiles"] == GRAPHS_OF_A_WINDOW
    assert result.error <= TOLERANCE[target]
