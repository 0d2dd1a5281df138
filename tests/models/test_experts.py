"""Mixtures of experts: which forms they take, that those are right, and what a bundle holds."""

import functools
import json
import re
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import graphs, llama
from support.models import WORDS, Tiny
from support.numbers import TOLERANCE
from support.places import COMMAND, environment, qnn_folder

from benchmarks.performance.real_size import Model
from benchmarks.smollm2 import finish
from ggml_npu.errors import Unsupported
from ggml_npu.ir.snapshot import Type
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.quant.expert_forms import Stack

SMALL = Model("qwen3moe", 1, 128, 2, 64, 256, 256, mixed=False, kv_heads=1)
FEW = replace(SMALL, experts=8, experts_used=4)
MANY = replace(SMALL, experts=40, experts_used=2)
LARGE = replace(SMALL, width=1024, hidden=512, experts=36, experts_used=8)
# With so little, a small stack is large enough for HTP to pick from it in fp16.
LITTLE_VTCM = {"vtcm_mb": 1}
# The smallest whose experts ggml's CPU is expected to read sooner in a decode.
DECODED_ON_CPU = {"width": 256, "hidden": 320, "experts": (32, 2), "types": ("F16",)}


@pytest.fixture
def report(cli, tmp_path):
    def report(command, model, *flags, **settings):
        result = cli(command, model.write(tmp_path / "model.gguf"), "--json", *flags, **settings)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return report


@pytest.mark.parametrize(
    ("model", "settings", "form", "bytes_a_weight"),
    [
        (MANY, {}, "all", 18 / 32),
        (MANY, LITTLE_VTCM, "chosen", 2),
        (LARGE, {}, "cpu", 18 / 32),
        (LARGE, {"cpu_ops": "none"}, "all", 18 / 32),
    ],
)
def test_explain_names_the_form(report, model, settings, form, bytes_a_weight):
    found = report("explain", model, **settings)
    kind = {"form": form, "stacks": 3, "count": model.experts, "used": model.experts_used}
    assert found["experts"] == [kind | {"prefills_on_device": True}]
    assert (found["split_count"], found["compiling"]["again_for_each_length"]) == (2, None)
    read_on_cpu = sum(w["weight_bytes"] for w in found["cpu_work"] if w["op"] == "MUL_MAT_ID")
    chosen = 3 * model.experts_used * model.width * model.hidden * 18 // 32
    assert read_on_cpu == (chosen if form == "cpu" else 0)
    assert 0.9 < found["memory"]["compiled_weights"] / (model.weights * bytes_a_weight) < 1.4


def test_experts_that_would_fill_the_npu_stay_on_the_cpu():
    def check(type, count, size, weights="packed"):
        Stack(type, count, 4, size).check_size(Target.of("QNN-HTP"), Numerics(weights))

    check(Type.Q4_0, 32, 2048 * 1792)  # LFM2-8B-A1B
    check(Type.MXFP4, 32, 2880 * 2880, "int8")
    with pytest.raises(Unsupported, match="would fill the NPU: one stack of 32 takes 269 MB"):
        check(Type.MXFP4, 32, 2880 * 2880)  # gpt-oss-20b


def write_gpt_oss(path, layers):
    writer, width, count = gguf.GGUFWriter(path, "gpt-oss"), 64, 4
    Tiny(width=width, hidden=width, head_size=16, kv_heads=4, layers=layers, window=128,
         experts=(count, 2))._describe(writer)  # fmt: skip
    writer.add_expert_feed_forward_length(width)
    plain = {"attn_norm": [width], "post_attention_norm": [width], "attn_sinks": [4]}
    biased = {f"attn_{name}": [width, width] for name in ("q", "k", "v", "output")}
    biased |= {f"ffn_{name}_exps": [count, width, width] for name in ("gate", "up", "down")}
    biased["ffn_gate_inp"] = [count, width]
    layer = {f"{name}.weight": shape for name, shape in (plain | biased).items()}
    layer |= {f"{name}.bias": shape[:-1] for name, shape in biased.items()}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {f"{name}.weight": [len(WORDS), width] for name in ("token_embd", "output")}
    for name, shape in (shapes | {"output_norm.weight": [width]}).items():
        writer.add_tensor(name, np.ones(shape, np.float32))
    finish(writer)
    return path


def test_biases_follow_their_experts_to_the_cpu(cli, tmp_path):
    """On the NPU, each would be a split that holds one addition."""
    path = write_gpt_oss(tmp_path / "model.gguf", layers=3)
    found = json.loads(cli("explain", path, "--json", cpu_ops="MUL_MAT_ID").stdout)
    assert [split["device"] for split in found["splits"]] == ["CPU", "QNN-HTP"] * 4
    assert {work["op"]: work["count"] for work in found["cpu_work"]}["ADD_ID"] == 9


def test_a_prefill_runs_on_the_npu_and_a_decode_reads_its_experts_on_the_cpu(start, tiny):
    """The last layer has one token in a prefill too. The third decode follows a known route."""
    host, paths = start("emulator"), tiny(**DECODED_ON_CPU)
    result = host(llama.compare_script, paths, llama.lengths(20, 1, 1, 1, 40))
    assert result.error <= llama.TOLERANCE["htp"]
    assert result.counts["cpu_expert_blocks"] == 1 + 3 * 2 + 1
    assert result.counts["dispatches"] == 4 + 3 * 3 + 4
    assert host.stderr.count("ggml's CPU multiplies the chosen experts") == 1
    again = host(llama.compare_script, paths, llama.lengths(17, 1, 70))
    assert (again.error <= llama.TOLERANCE["htp"], again.counts["compiles"]) == (True, 0)


def test_a_bundle_of_experts_that_the_cpu_decodes_serves_any_length(cli, start, tiny, tmp_path):
    paths, bundle = tiny(**DECODED_ON_CPU), tmp_path / "bundle"
    made = cli("compile", paths[0], "-c", 256, "-o", bundle, "--simulator", device="emulator")
    assert made.returncode == 0, made.stderr
    host, script = start("emulator", cache=bundle), llama.lengths(20, 1)
    result = host(llama.compare_script, paths, script, n_ctx=256)
    assert result.error <= llama.TOLERANCE["htp"]
    assert (result.counts["compiles"], result.counts["cpu_expert_blocks"]) == (0, 1 + 2)


def block(g, kind, width=64, hidden=96, count=6, used=2, tokens=5):
    """As llama.cpp builds it. No token chooses the last expert, whose results overflow fp16."""
    picks = np.array([g.random.permutation(count - 1)[:used] for _ in range(tokens)])
    chosen, x = g.ints(picks), g.x(width, 1, tokens, scale=20)

    def project(x, length, rows):
        values = g.random.standard_normal((count, rows, length)) / np.sqrt(length) / 10
        values[-1] *= 1e5
        result = g.mul_mat_id(g.array(values, "Q4_0", weight=True), x, chosen)
        return g.add_id(result, g.weight(rows, count), chosen) if kind == "biased" else result

    if kind == "merged":
        both = project(x, width, 2 * hidden)
        shape = hidden, used, tokens, *both.contents.nb[1:3]
        active = g.geglu_split(g.view_3d(both, *shape, 0), g.view_3d(both, *shape, 4 * hidden))
    elif kind == "biased":
        active = g.swiglu_oai(project(x, width, hidden), project(x, width, hidden), 1.702, 7.0)
    else:
        active = g.relu(project(x, width, hidden))
    rows = g.mul(project(active, hidden, width), g.array(g.random.random((tokens, used, 1))))
    slots = (g.view_2d(rows, width, tokens, 4 * width * used, 4 * width * i) for i in range(used))
    return functools.reduce(g.add, slots)


@pytest.mark.parametrize(
    ("target", "kind"), [("emulator", "ungated"), ("emulator", "merged"), ("htp-newest", "biased")]
)
def test_a_prefill_is_wide_static_matmuls(start, tmp_path, target, kind):
    host = start(target, dump=tmp_path / "dump")
    result = host(graphs.compare, lambda g: block(g, kind, hidden=1024))
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE["htp"]
    texts = "".join(path.read_text() for path in (tmp_path / "dump").glob("*lowered.txt"))
    assert "Gather" not in texts and re.search(r"weight \S+ -> i8\[64,4096\]", texts)


@pytest.mark.quick
def test_hot_experts_return_to_the_npu_with_scales(start, tiny):
    """Their hidden values and their sum are far beyond fp16."""
    gains = (("blk.0.ffn_up_exps", 3000), ("blk.0.ffn_gate_exps", 300))
    host, paths = start("emulator"), tiny(width=64, hidden=64, experts=(8, 2), gains=gains)
    script = llama.lengths(20, 1, 20)
    first = host(llama.compare_script, paths, script, stands_in=True)
    assert first.counts["cpu_splits"] >= 1
    again = host(llama.compare_script, paths, script)
    assert again.counts["dispatches"] == 3
    assert max(first.error, again.error) <= llama.TOLERANCE["htp"]


def test_estimate_gives_the_cpu_experts_that_exist(report):
    """Nothing is executed, so their choice is whatever lay in memory."""
    assert report("estimate", replace(LARGE, layers=2), "-c", 256, "--tokens", 1)["dispatches"] == 3


def test_unchosen_experts_take_no_time_in_integers(report):
    newest = {"qnn_dir": qnn_folder("htp-newest"), "weights": "int8"}
    models = FEW, replace(FEW, experts=64)
    few, many = (report("estimate", each, "-c", 256, "--tokens", 1, **newest) for each in models)
    assert (few["dispatches"], many["dispatches"]) == (1, 1)
    assert many["estimated_us"] <= 1.5 * few["estimated_us"]


@pytest.mark.parametrize("target", ["cpu", "htp-newest"])
@pytest.mark.parametrize(("tokens", "slots"), [(1, 1), (3, 2), (15, 1), (15, 2)])
def test_chosen_experts_are_right(start, target, tokens, slots):
    """The outputs do not fill the last part of the table."""

    def build(g):
        chosen = g.random.integers(0, 30, (tokens, 2))
        return g.mul_mat_id(
            g.weight(64, 600, 30, type="Q4_0"), g.x(64, slots, tokens), g.ints(chosen)
        )

    result = start(target, vtcm_mb=1)(graphs.compare, build)
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE[target]


@pytest.mark.parametrize(("mode", "most"), [("int8", 1e-3), ("int4", 5e-3)])
def test_experts_in_integers_are_right_for_a_token_and_a_prompt(
    start, calibrated, tmp_path, mode, most
):
    """A prefill has static matmuls, and a decode a table."""
    (paths, ranges), dump = calibrated, tmp_path / "dump"
    host = start("htp-newest", weights=mode, ranges=ranges, dump=dump)
    result = host(llama.compare_script, paths, llama.lengths(6, 1))
    assert result.counts["dispatches"] == 2
    assert result.error <= most
    texts = [path.read_text() for path in dump.glob("*copy_in_tiles.txt")]
    assert {len(re.findall(r"weight \S+ -> i8\[96,", text)) for text in texts} == {3, 6}
    assert any(re.search(r"weight \S+ -> i8\[1,1,64,4096\]", text) for text in texts)


@pytest.fixture(scope="module")
def calibrated(tiny, tmp_path_factory):
    paths = tiny(width=64, hidden=64, experts=(96, 2), types=("Q4_0",), layers=2)
    ranges = tmp_path_factory.mktemp("ranges") / "ranges"
    command = [COMMAND, "calibrate", paths[0], "-o", ranges, "--tokens", "256"]
    subprocess.run(command, env=environment(), check=True)
    return paths, ranges


@pytest.mark.parametrize(
    ("model", "flags", "bytes_a_weight"),
    [
        (replace(FEW, hidden=2304, experts_used=2), [], 18 / 32),
        (replace(FEW, width=512, hidden=512, experts=5), ["--vtcm-mb", 1, "--weights", "f16"], 4),
        (replace(FEW, width=512, hidden=512, experts=6), ["--weights", "int8"], 2),
        (replace(FEW, hidden=2304), ["--device", "cpu"], 4),
    ],
)
def test_a_bundle_holds_each_form_of_the_experts_once(cli, tmp_path, model, flags, bytes_a_weight):
    """In f16 and int8 these have two: static matmuls for a prefill, and a table for a decode."""
    path, bundle = model.write(tmp_path / "model.gguf"), tmp_path / "bundle"
    chip = [] if "--device" in flags else ["--soc", "SM8750"]
    result = cli("compile", path, "-c", 256, "-o", bundle, *chip, *flags)
    assert result.returncode == 0, result.stderr
    size = sum(file.stat().st_size for file in bundle.iterdir())
    assert 0.9 <= size / (model.weights * bytes_a_weight) < 1.6  # the graphs take the rest
