"""`ggml-npu calibrate`, its file, and what the other commands make of that."""

import contextlib
import json
import re
import shutil

import numpy as np
import pytest
from support import integers, llama
from support.commands import SHORT, assert_one_message
from support.encoders import write_projector
from support.integers import SMALL, TEXT
from support.models import Tiny
from support.places import ROOT, package_folder

from benchmarks.performance.real_size import Model
from ggml_npu.errors import NpuError
from ggml_npu.wire.ranges import Ranges

SAMPLE = ROOT / "tests" / "samples" / "ranges-v1.json"
SECOND_SAMPLE = SAMPLE.with_name("ranges-v2.json")


@pytest.fixture
def model(tmp_path):
    """The one that the sample is for."""
    shutil.unpack_archive(SAMPLE.with_name("bundle-format-2.tar.xz"), tmp_path)
    return tmp_path / "model.gguf"


def test_a_text_gives_what_the_samples_of_each_version_hold(cli, model, tmp_path):
    (text := tmp_path / "tëxt").write_text(TEXT, "utf-16")
    result = cli("calibrate", model, "--text", text, "-o", tmp_path / "r", "--json")
    ours, first, second = map(Ranges.read, (tmp_path / "r", SAMPLE, SECOND_SAMPLE))
    assert json.loads(result.stdout)["tokens"] == ours.tokens == second.tokens
    assert ours.matrices == first.matrices
    assert ours.weights == second.weights
    assert (ours.values.keys(), ours.caches.keys()) == (first.values.keys(), first.caches.keys())
    for part in ("values", "caches", "vectors", "bounds", "queries"):
        assert getattr(second, part)
        for key, numbers in getattr(second, part).items():
            assert np.allclose(getattr(ours, part)[key], numbers, rtol=0.02)


@pytest.mark.quick
def test_version_1_still_runs(start, model):
    host = start("emulator", weights="int8", ranges=SAMPLE)
    divergence, counts = host(integers.divergence, model, [[1, 70, 71, 72], [80]])
    assert (divergence < 0.002, counts["dispatches"], counts["cpu_splits"]) == (True, 2, 0)


def test_it_goes_on_where_it_was_interrupted(start, tiny, tmp_path):
    def calibrate(path, stop=None):
        from ggml_npu.tools.calibrate import calibrate

        def tell(line):
            lines.append(line)
            if stop and stop in line:
                raise InterruptedError

        lines = []
        with contextlib.suppress(InterruptedError):
            return calibrate(path, 700, None, tell, resumes=True), lines

    host, path = start(), tiny(**SMALL)[0]
    whole, lines = host(calibrate, path)
    assert re.fullmatch(r"calibrating: 319 tokens done, about \d+ s left", lines[3])
    assert host(calibrate, path, "319 tokens done") is None
    resumed, lines = host(calibrate, path)
    assert (len(lines), lines[0]) == (3, "calibrating on 700 tokens, from token 319 on")
    assert resumed == whole
    assert not list((tmp_path / "cache" / "ranges").iterdir())


def test_the_samples_hold_chat_code_several_scripts_and_a_long_context(start, tmp_path):
    def texts(path):
        from ggml_npu.host.session import Session
        from ggml_npu.tools.calibrate.passages import of_samples

        with Session(path, None, 4096, "off") as session:
            session.opening = lambda text, as_chat: session.tokenize(f"<turn>{text}", 999)
            parts = of_samples(session, 2560, 4096)
            return list(map(len, parts)), b"".join(map(session.piece, parts[-1]))

    lengths, text = start()(texts, Tiny(**SMALL, layers=1).write(tmp_path / "m.gguf"))
    assert lengths == [64] * 8 + [2048]
    assert all(each.encode() in text for each in ("<turn>Why", "def", "茶", "Вчера", "وصل"))


def test_a_model_with_no_tokenizer_gets_random_tokens_and_needs_no_qnn(cli, tmp_path):
    path = Model("qwen3", 1, 64, 2, 32, 64, 50, mixed=False, kv_heads=1).write(tmp_path / "m.gguf")
    result = cli("calibrate", path, "--tokens", 20, "-o", tmp_path / "r", qnn_dir=tmp_path)
    assert (result.returncode, "QNN" in result.stderr) == (0, False)
    ranges = Ranges.read(tmp_path / "r")
    assert (ranges.tokens, len(ranges.matrices), len(ranges.energies)) == (20, 8, 8)


@pytest.mark.quick
def test_exec_calibrates_each_model_once_and_each_finds_its_own(cli, start, tiny, tmp_path):
    paths = [tiny(**SMALL, layers=1, seed=seed)[0] for seed in (0, 1)]
    command = "exec", "--weights", "int4", "--", "true", "-m", paths[0], "--model-draft", paths[1]
    first, second = cli(*command), cli(*command)
    assert first.stderr.count("calibrating on 2,560 tokens") == 2
    assert (second.returncode, "calibrating" in second.stderr) == (0, False)

    host = start("emulator", weights="int4", dump=tmp_path / "dump")
    for path in paths:
        divergence, counts = host(integers.divergence, path, [[1, 70, 71]])
        assert (divergence < 0.01, counts["dispatches"], counts["cpu_splits"]) == (True, 1, 0)
    assert not integers.ops_in_fp16(tmp_path / "dump")


def test_a_projector_gets_ranges_of_its_own(cli, tiny, tmp_path):
    if not any(package_folder("llama_cpp").glob("lib/libmtmd*")):
        pytest.skip("this llama-cpp-python has no libmtmd; `make clean setup` builds it")
    arguments = tiny(layers=1)[0], "--mmproj", write_projector(tmp_path / "eyes.gguf")
    result = cli("verify", *arguments, "--weights", "int8", *SHORT, "--json")
    assert (result.returncode, "stays in fp16" in result.stderr) == (0, False)
    kept = map(Ranges.read, (tmp_path / "cache" / "ranges").iterdir())
    assert sorted(each.model for each in kept) == ["eyes.gguf", "tiny.gguf"]


def test_explain_takes_only_a_brief_look(cli, tiny, tmp_path):
    result = cli("explain", tiny(**SMALL, layers=1)[0], "--weights", "int4", "-c", 256)
    assert (result.returncode, re.findall(r"calibrating on (\S+)", result.stderr)) == (0, ["32"])
    assert not list((tmp_path / "cache").glob("ranges/*"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[: len(text) // 2], "are damaged"),
        (lambda text: text.replace('"tokens":', '"tokens":1'), "are damaged"),
        (lambda text: text.replace('"version":1', '"version":3'), "have version 3"),
        (lambda _: "", "is not a file of ranges"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, change, words):
    (path := tmp_path / "r").write_text(change(SAMPLE.read_text()))
    with pytest.raises(NpuError, match=words):
        Ranges.read(path)


@pytest.mark.parametrize("sample", [SAMPLE, SECOND_SAMPLE])
def test_a_json_tool_may_save_the_file_again(tmp_path, sample):
    """As jq and JavaScript do, this writes 1.0 as 1."""
    text = json.dumps(json.loads(sample.read_text()), indent=4, sort_keys=True)
    text, count = re.subn(r"(\d)\.0\b", r"\1", text)
    (tmp_path / "r").write_text(text, "utf-8-sig", newline="\r\n")
    assert count and Ranges.read(tmp_path / "r") == Ranges.read(sample)


@pytest.mark.parametrize("name", ["token_embd", "blk.0.ffn_norm"])
def test_ranges_for_a_model_that_differs_in_one_weight(cli, start, tiny, name):
    host, other = start(), tiny(**SMALL, layers=1, gains=((name, 2),))[0]
    ranges = host(integers.calibrate, tiny(**SMALL, layers=1)[0])
    flags = "--weights", "int8", "--ranges", ranges
    assert_one_message(cli("exec", *flags, "--", "true", "-m", other), 1, "other weights")
    if name != "token_embd":  # which the plugin never sees
        host = start("emulator", weights="int8", ranges=ranges)
        with pytest.raises(RuntimeError, match="llama_decode"):
            host(llama.chat, other, [[1]])
        assert host.stderr.count("for other weights") == 1


def test_each_mistake_gets_one_message(cli, model, tiny, tmp_path):
    def explain(path, mode, *flags, ranges=SAMPLE):
        return cli("explain", path, "--weights", mode, "--ranges", ranges, *flags)

    assert_one_message(explain(tiny()[0], "int8"), 1, "other weights", "ggml-npu calibrate")
    assert_one_message(explain(model, "int8", ranges=tmp_path / "r"), 1, "No such file")
    assert_one_message(explain(model, "int8", "--device", "cpu"), 1, "QNN-CPU has no int8")
    assert_one_message(explain(model, "int4", "--soc", "QCS6490"), 1, "QCS6490", "Use int8")
    assert "need -o FILE" in cli("calibrate", model, "--tokens", 9).stderr


@pytest.mark.parametrize(
    ("target", "ranges", "words"),
    [
        ("htp", SAMPLE, "for other weights"),
        ("htp", "", "has no ranges"),
        ("cpu", SAMPLE, "no int8"),
    ],
)
def test_and_so_it_does_through_the_variables(start, tiny, target, ranges, words):
    host = start(target, weights="int8", ranges=ranges)
    with pytest.raises(RuntimeError, match="llama_decode"):
        host(llama.chat, tiny(**SMALL, layers=1)[0], [[1]])
    assert host.stderr.count(words) == 1


def test_verify_names_the_layers_whose_values_left_their_ranges(cli, tiny, tmp_path):
    path, ranges, text = tiny(**SMALL)[0], tmp_path / "r", tmp_path / "text"
    text.write_text(TEXT)
    cli("calibrate", path, "--text", text, "-o", ranges)
    found = Ranges.read(ranges)
    last = list(found.caches)[-1]  # the second layer's values
    found.caches[last] = [peak / 100 for peak in found.caches[last]]
    found.write(ranges)

    flags = "--weights", "int8", "--ranges", ranges, "--text", text, *SHORT
    result = cli("verify", path, *flags)
    assert "Layer 1       values of kqv-1 reaches" in result.stdout
    assert result.stdout.count(" reaches ") == 1
