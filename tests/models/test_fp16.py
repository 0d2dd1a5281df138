"""Models with the traits of real ones that fp16 would get wrong. They need no setting."""

import json
import subprocess

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import llama
from support.defences import without
from support.models import LOUD
from support.numbers import kl_divergence
from support.places import COMMAND, environment, llama_cpp, target_settings

SMALL = {"layers": 2, "heads": 2, "kv_heads": 1, "head_size": 32, "width": 64, "hidden": 64}
CHAT = [list(range(10, 30)), [50], [60]]


def in_each_layer(**gains):
    return tuple((f"blk.{i}.{name}", gain) for i in range(2) for name, gain in gains.items())


MODELS = {
    "residual stream": {  # as Gemma 3
        "architecture": "gemma3",
        "window": 16,
        "gains": (("token_embd", 100), *in_each_layer(post_attention_norm=5e4, post_ffw_norm=2e5)),
    },
    "product": {  # as T5
        "types": ("Q8_0",),
        "gains": in_each_layer(ffn_gate=100, ffn_up=3000, ffn_down=1e-4),
    },
    "experts": {
        "experts": (4, 4),
        "gains": in_each_layer(ffn_gate_exps=100, ffn_up_exps=3000, ffn_down_exps=1e-5),
    },
    "offset scores": {"offsets": (64, 256)},  # as Qwen2.5
}


def chat(paths, turns=CHAT, **options):
    return llama.compare(paths, turns, stands_in=True, n_ctx=256, **options)


def divergence(result):
    """Of the worst step."""
    pairs = zip(result.actual, result.expected, strict=True)
    return np.max([kl_divergence(*pair) for pair in pairs])


@pytest.mark.parametrize(
    ("target", "name", "flash"),
    [
        *(("htp", name, True) for name in MODELS),
        ("htp-newest", "residual stream", False),
        ("htp-newest", "offset scores", False),
    ],
)
def test_it_is_right_at_once_and_all_on_the_npu_next_time(start, tiny, target, name, flash):
    paths = tiny(**SMALL | MODELS[name])
    host = start(target)
    first = host(chat, paths, flash_attn=flash)
    assert first.counts["cpu_splits"] >= 1 and divergence(first) <= 0.002
    assert host.stderr.count("warning") == 1 and host.close() == 0

    host = start(target)
    second = host(chat, paths, flash_attn=flash)
    assert [second.counts[n] for n in ("splits", "dispatches", "cpu_splits")] == [3, 3, 0]
    assert divergence(second) <= 0.002 and "warning" not in host.stderr


def test_without_the_watch_each_is_wrong(start, tiny, tmp_path):
    host = without(start("emulator"), tmp_path / "site", "watch")
    for name, model in MODELS.items():
        assert not divergence(host(chat, tiny(**SMALL | model))) <= 0.002, name


@pytest.mark.parametrize("target", ["htp"])
def test_a_rare_token_is_caught_on_a_graph_that_has_run_before(llama_host, target, tiny):
    paths = tiny(**SMALL | {"layers": 1}, loud=("blk.0.ffn_up", 2e4), seed=7)
    quiet = llama_host(chat, paths, [[50], [60]])
    assert (quiet.counts["dispatches"], quiet.counts["cpu_splits"]) == (2, 0)
    for cpu_splits in 1, 0:
        result = llama_host(chat, paths, [[50], [60], [LOUD], [70]])
        assert result.counts["cpu_splits"] == cpu_splits and divergence(result) <= 0.002


@pytest.mark.parametrize("target", ["htp"])
def test_a_token_may_attend_a_cell_that_fp16_cannot_hold(llama_host, target, tiny):
    paths = tiny(**SMALL | {"layers": 1}, loud=("blk.0.attn_v", 2e4))
    options = {"type_k": Type.F32, "type_v": Type.F32, "flash_attn": False}
    result = llama_host(chat, paths, [[50], [LOUD], [60], [70]], **options)
    assert (result.counts["splits"], result.counts["cpu_splits"]) == (4, 3)
    assert divergence(result) <= 0.002


def test_backend_sampling_draws_what_the_cpu_would(tiny, tmp_path):
    """Beyond 2,048 words, fp16 cannot count them. Min-p leaves few, so a neighbour is wrong."""
    path = tiny(**SMALL | {"layers": 1}, words=6000, gains=(("output", 3),))[0]
    command = [llama_cpp("bin/llama-completion"), "-m", path, "-p", "abc", "-n", "6", "-s", "1"]
    command += ["-no-cnv", "-t", "1", "--top-k", "0", "--top-p", "1", "--min-p", "0.1"]
    stats = tmp_path / "stats.json"
    settings = environment(cache=tmp_path / "cache", stats=stats, **target_settings("htp"))

    def text(*arguments):
        return subprocess.run(arguments, env=settings, capture_output=True, check=True).stdout

    assert text(COMMAND, "exec", "--", *command, "--backend-sampling") == text(*command)
    counts = json.loads(stats.read_text())
    assert counts["dispatches"] >= 6 and counts["cpu_splits"] == 0
