"""`ggml-npu explain`."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import gguf
import pytest
from support.encoders import write_t5
from support.places import COMMAND, environment

from benchmarks.smollm2 import model_path

# llama.cpp with nothing of ours but the plugin. Its log has the count for one token last.
LLAMA = """
import sys, llama_cpp, ggml_npu
ggml_npu.register()
llama_cpp.Llama(sys.argv[1], n_gpu_layers=int(sys.argv[2]), n_ctx=2048, flash_attn=True)
"""


@pytest.fixture
def explain(cli):
    def explain(*arguments, **settings):
        result = cli("explain", *arguments, "--json", **settings)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return explain


def llama_splits(path, cache, layers=-1, **settings):
    command = [sys.executable, "-c", LLAMA, path, str(layers)]
    variables = environment(device="htp", cache=cache, **settings)
    log = subprocess.run(command, env=variables, capture_output=True, check=True).stderr
    return int(re.findall(rb"splits = (?:\d+ / )?(\d+)", log)[-1])


def reasons(report):
    return {each["op"]: (each["count"], each["reason"]) for each in report["refusals"]}


def test_smollm2_is_one_split_and_nothing_is_compiled_or_run(explain, tmp_path):
    stats = tmp_path / "stats.json"
    report = explain(model_path(), "--soc", "SM8650", stats=stats)
    assert "SM8650" in report["description"] and report["fits"]
    assert [split["device"] for split in report["splits"]] == ["CPU", "QNN-HTP"]
    assert report["split_count"] == llama_splits(model_path(), tmp_path / "cache", soc="SM8650")
    assert report["nodes"]["total"] - report["nodes"]["on_device"] == 1
    assert report["weight_bytes"]["share"] == 1  # its embedding is its output matrix too
    assert report["memory"]["kv_cache"] == 30 * 2 * 2048 * 192 * 2
    counts = json.loads(stats.read_text())
    assert counts["compiles"] == counts["dispatches"] == 0


def test_refusals_have_their_reasons_even_when_the_answers_are_cached(explain, tiny, tmp_path):
    path = tiny(layers=3)[0]
    cold, warm = (explain(path, "--cpu-ops", "ROPE,MUL") for _ in range(2))
    assert cold == warm
    assert reasons(warm)["ROPE"] == (6, "GGML_NPU_CPU_OPS names ROPE")
    assert reasons(warm)["MUL"] == (7, "GGML_NPU_CPU_OPS names MUL")
    assert "Take it out of GGML_NPU_CPU_OPS" in warm["refusals"][0]["advice"]
    left = warm["nodes"]["total"] - warm["nodes"]["on_device"]
    assert sum(each["count"] for each in warm["refusals"]) == left
    assert warm["split_count"] == llama_splits(path, tmp_path / "cache", cpu_ops="ROPE,MUL") > 12


def test_refused_flash_attention_is_listed_though_llama_cpp_replaces_it(explain, tiny):
    report = explain(tiny()[0], cpu_ops="FLASH_ATTN_EXT")
    assert reasons(report)["FLASH_ATTN_EXT"] == (0, "GGML_NPU_CPU_OPS names FLASH_ATTN_EXT")


def test_weight_bytes_follow_ngl_and_ot(explain, tiny, tmp_path):
    path = tiny(layers=3, types=("Q4_0",))[0]
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}

    def without(pattern):
        return sum(size for name, size in sizes.items() if not re.search(pattern, name))

    report = explain(path, "-ngl", 2)
    assert report["weight_bytes"]["total"] == sum(sizes.values())
    assert report["weight_bytes"]["on_device"] == without(r"token_embd|blk\.[01]")
    assert report["split_count"] == llama_splits(path, tmp_path / "cache", layers=2)
    report = explain(path, "-ot", "ffn_down=CPU", "--weights", "f16")
    assert report["weight_bytes"]["on_device"] == without("token_embd|ffn_down")
    assert reasons(report)["MUL_MAT"][0] == 3 and "-ot" in reasons(report)["MUL_MAT"][1]
    assert report["memory"]["compiled_weights"] > 3 * report["weight_bytes"]["on_device"]


def test_the_verdict_comes_first_and_gives_the_flags(cli, explain, tiny):
    path = tiny(types=("Q4_0",))[0]
    lines = cli("explain", path, "--soc", "X Elite").stdout.splitlines()
    assert [line[2:14].strip() for line in lines[1:5]] == ["Fits", "RAM", "Worth using", "Flags"]
    assert re.search(r"yes: .* in 1 of the NPU's 4 protection domains of 3,000 MB", lines[1])
    assert "yes: the NPU does 100% of a prefill's" in lines[3] and "--weights int4" in lines[4]
    verdict = explain(path, "--soc", "X Elite", "-ot", "ffn=CPU", "-fa", "off")["verdict"]
    assert verdict["prefill_share"] == pytest.approx(80_448 / 172_608)
    assert not verdict["is_worthwhile"]
    assert [each["flag"] for each in verdict["flags"]] == ["--weights int4", "-fa on"]


@pytest.mark.quick
def test_like_splits_are_one_line_and_a_models_text_stays_text(cli, tiny):
    path = tiny(layers=6, name="a\x1b[2J[red]b")[0]
    text = cli("explain", path, "--cpu-ops", "SWIGLU").stdout
    assert text.startswith("a?[2J[red]b: ")
    assert re.search(r"SWIGLU +6 nodes in layers 0-5: ", text)
    assert re.search(r"CPU +6 times 1 node in layers 0-5: ffn_swiglu-N\n", text)
    assert re.search(r"QNN-HTP +4 times \d+ nodes in layers 0-3: ", text)


def test_both_halves_of_a_model_with_an_encoder_are_explained(explain, tmp_path):
    write_t5(path := tmp_path / "t5.gguf")
    found = explain(path)
    halves = found, found["encoder"]
    assert all(half["nodes"]["share"] > 0.9 for half in halves)
    on_device = sum(half["weight_bytes"]["on_device"] for half in halves)
    assert found["compiling"]["shards"] >= 2
    assert found["memory"]["compiled_weights"] > 0.45 * on_device  # F32 becomes fp16


def test_a_terminal_is_shown_each_stage(tiny, tmp_path):
    ours, theirs = pty.openpty()
    variables = environment(cache=tmp_path, TERM="xterm", COLUMNS=100)
    with subprocess.Popen([COMMAND, "explain", tiny()[0]], env=variables, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                shown += more
    assert re.search(rb"(?s)loading the model.*placing its nodes.*planning its graphs", shown)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["-ot", "ffn"], 2, "PATTERN=CPU"),
        (["-ot", "(=CPU"], 2, "regular expression"),
        (["--html", "/no/such/folder/a.html"], 2, "does not exist"),
        (["--html", "MODEL"], 2, "would overwrite"),
        (["--soc", "SM1"], 2, "SM8750"),
    ],
)
def test_wrong_usage(cli, tiny, arguments, status, words):
    path = tiny()[0]
    result = cli("explain", path, *(path if each == "MODEL" else each for each in arguments))
    assert (result.returncode, result.stdout) == (status, "") and words in result.stderr


def test_a_damaged_model_is_named(cli, tiny, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(tiny()[0].read_bytes()[:20000])
    result = cli("explain", path)
    assert result.returncode == 1 and "Download it again" in result.stderr
