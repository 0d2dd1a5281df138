"""`ggml-npu verify`."""

import json
import re
import shlex

import numpy as np
import pytest
from support import integers, llama
from support.commands import SHORT
from support.extensions import WRONG, install
from support.faults import LATE, UNCOMPILABLE, WRONG_ROWS
from support.places import ROOT

from ggml_npu.cli.shared.models import read_text
from ggml_npu.errors import NpuError
from ggml_npu.tools.verify.judge import Measure, divergences

SAMPLE = ROOT / "tests" / "samples" / "case-v1.npz"  # the product that overflows below
OVERFLOWING = {
    "layers": 4,
    "types": ("Q8_0",),
    "gains": (("blk.2.ffn_up", 200), ("blk.2.ffn_down", 1000)),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def verify(cli, cache):
    def verify(*arguments, **settings):
        result = cli("verify", *arguments, "--json", **{"cache": cache} | settings)
        assert result.stdout, result.stderr
        report = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.returncode == (0 if report["passed"] else 1)
        assert report["dispatches"] or report["unchecked"]
        return report

    return verify


def rerun(verify, cure, **settings):
    """Follows the printed command to the letter."""
    words = shlex.split(cure["command"])
    start = words.index("ggml-npu")
    return verify(*words[start + 2 :], **dict(w.split("=") for w in words[:start]), **settings)


@pytest.mark.quick
def test_a_quantised_model_passes_on_a_users_text(verify, tiny, tmp_path):
    (text := tmp_path / "my téxt.txt").write_text("a cat sat")
    report = verify(tiny(types=("Q4_0", "F16"))[0], "--text", text, "-c", 20, device="cpu")
    assert report["passed"] and report["first_bad_node"] is report["cure"] is None
    assert report["tokens"] == 10  # the start, " a", and a space and three bytes for each word
    # ggml's CPU on the quantised file itself would be 1e-5 or more away.
    assert report["mean_kld"] < 1e-6 and report["top_token_agreement"] == 1
    assert [layer["layer"] for layer in report["layers"]] == [0, 1]
    assert all(0 < layer["error"] < 1e-5 for layer in report["layers"])


def test_a_long_text_is_measured_by_position_on_the_emulator(verify, start, tiny, tmp_path):
    def perplexity(path, words):
        from ggml_npu.host.session import Session

        with Session(path, None, 1024, "on") as session:
            tokens = session.tokenize(words, 960)
            logits = session.run([tokens])[:-1].astype(float)
        chances = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        return np.exp(-chances[np.arange(len(logits)), tokens[1:]].mean())

    (path, f32), words = tiny(layers=1, types=("Q4_0",)), "".join(map(str, range(500)))
    (text := tmp_path / "text").write_text(words)
    report = verify(path, "--text", text, "-c", 1024)
    assert (report["device"], report["tokens"], report["cpu_splits"]) == ("NPU-Emulator", 960, 0)
    places = [(it["position"], it["tokens"], it["decoded"]) for it in report["positions"]]
    assert places == [(0, 320, False), (320, 320, False), (640, 320, False), (960, 64, True)]
    assert report["passed"] and all(1e-8 < it["mean_kld"] < 1e-4 for it in report["positions"])
    assert report["cpu_perplexity"] == pytest.approx(start()(perplexity, f32, words), rel=1e-4)
    assert 0 < abs(report["perplexity"] / report["cpu_perplexity"] - 1) < 1e-3


def test_a_fault_that_only_decoding_on_meets_fails_it(cli, tiny, tmp_path):
    install(site := tmp_path / "site", LATE)
    (text := tmp_path / "text").write_text("".join(map(str, range(500))))
    arguments = "--text", text, "--tokens", 500, "--decode", 30, "-c", 1024, "--device", "cpu"
    result = cli("verify", tiny(layers=1)[0], *arguments, PYTHONPATH=site)
    rows = dict(re.findall(r"^  (\S.*?)  +(.*)$", result.stdout, re.MULTILINE))
    assert result.returncode == 1 and rows["Over the limit"] == "first in decoded tokens 501 to 530"
    assert float(rows["Mean KLD"].split(";")[0]) < 1e-6 < 1e-3 < float(rows["Drift"].split()[1])


def test_the_reference_is_that_of_the_file_expanded_to_f32(start, tiny):
    def logits(path, expand):
        from ggml_npu.host.session import Session
        from ggml_npu.tools.verify.compare import _expand_cpu_weights, _survey

        with Session(path, None, 256, "on", lambda: None) as session:
            if expand:
                _expand_cpu_weights(session, _survey(session, [0] * 5))
            return session.run(llama.CHAT)

    host, (quantised, f32) = start(), tiny(types=("Q4_0", "F16"))
    expected = host(logits, f32, False)
    assert np.array_equal(host(logits, quantised, True), expected)
    assert not np.allclose(host(logits, quantised, False), expected, atol=1e-3)


@pytest.mark.parametrize(("when", "tokens"), [("True", 3), ("node.shape[2] == 1", 1)])
def test_a_wrong_lowering_is_named_saved_and_worked_around(verify, tiny, tmp_path, when, tokens):
    install(site := tmp_path / "site", WRONG.format(when=when))
    case = tmp_path / "bad node.npz"
    report = verify(tiny(layers=1)[0], *SHORT, "--case", case, PYTHONPATH=site, device="cpu")
    node = report["first_bad_node"]
    assert report["mean_kld"] > report["kld_limit"] and report["case"] == str(case)
    assert (node["name"], node["op"], node["layer"]) == ("ffn_swiglu-0", "SWIGLU", 0)
    assert node["shape"] == [160, tokens, 1, 1] and not node["overflow"]
    assert node["actual"]["most"] == pytest.approx(1.5 * node["expected"]["most"], rel=1e-4)
    assert report["cure"]["environment"] == {"GGML_NPU_CPU_OPS": "SWIGLU"}
    if tokens > 1:
        assert verify("--replay", case, PYTHONPATH=site, device="cpu")["node"] == node
        assert verify("--replay", case)["passed"]
        assert rerun(verify, report["cure"], PYTHONPATH=site)["passed"]


def test_a_fault_that_only_the_whole_graph_has_blames_no_node(cli, tiny, tmp_path):
    install(site := tmp_path / "site", WRONG.format(when="node.src(0).op"))
    case = tmp_path / "case.npz"
    arguments = *SHORT, "--case", case, "--device", "cpu"
    result = cli("verify", tiny(layers=1)[0], *arguments, PYTHONPATH=site)
    assert result.returncode == 1 and "FAILED" in result.stdout and not case.exists()
    assert "No single node is wrong" in result.stdout and "--max-nodes 1" in result.stdout


def test_a_cure_that_does_not_pass_is_not_printed(cli, tiny, tmp_path):
    """Beside the wrong node there is a fault in a whole graph, which no setting avoids."""
    install(
        site := tmp_path / "site", WRONG.format(when="True").replace("right", "usual") + WRONG_ROWS
    )
    arguments = "--tokens", 6, "-c", 256, "--case", tmp_path / "case.npz", "--device", "cpu"
    result = cli("verify", tiny(layers=1)[0], *arguments, PYTHONPATH=site)
    assert result.returncode == 1 and "first at ffn_swiglu-0" in result.stdout
    assert "No cure found" in result.stdout and "GGML_NPU_CPU_OPS" not in result.stdout


def test_after_an_overflow_the_figures_are_the_devices_own(verify, tiny, tmp_path):
    arguments = tiny(**OVERFLOWING)[0], *SHORT, "--cache", tmp_path / "cache"
    report = verify(*arguments)
    assert report["passed"] and report["cpu_splits"] and not report["unchecked"]
    assert report["exceeds_fp16"] and report["cure"] is None
    assert [layer["peak"] > 65504 for layer in report["layers"]] == [False, False, True, True]
    # ggml's CPU would agree with itself far better than fp16 can.
    assert all(layer["error"] > 1e-8 for layer in report["layers"])
    again = verify(*arguments)
    assert not again["cpu_splits"] and report["mean_kld"] > 1e-8
    assert again["mean_kld"] == pytest.approx(report["mean_kld"], rel=0.5)


def test_what_the_cpu_computed_never_passes_as_the_devices(verify, tiny, tmp_path):
    install(site := tmp_path / "site", UNCOMPILABLE)
    report = verify(tiny(layers=1)[0], *SHORT, PYTHONPATH=site)
    assert not report["passed"] and report["unchecked"] == 6 and report["cpu_splits"] >= 4
    assert report["mean_kld"] is report["perplexity"] is report["first_bad_node"] is None


def test_run_takes_llama_cpps_placement(cli, tiny):
    result = cli("run", tiny(layers=1)[0], "-p", "a", "-n", 3, "-ot", "ffn_down=CPU", "--json")
    assert json.loads(result.stdout)["dispatches_per_token"] == 2


def test_a_case_of_version_1_replays(verify, tmp_path):
    """It overflowed when it was saved. Now the plugin finds the scale that it needs."""
    report = verify("--replay", SAMPLE, device="htp", cache=tmp_path / "cache")
    node = report["node"]
    assert (node["name"], node["shape"]) == ("ffn_out-2", [96, 3, 1, 1])
    assert node["expected"]["most"] == pytest.approx(409618, rel=1e-4)
    assert report["passed"] and report["cpu_splits"] == 1 and node["error"] > 1e-9


def test_a_case_that_cannot_be_trusted_is_refused(start, tmp_path):
    def load(path):
        from ggml_npu.host.llama import ggml
        from ggml_npu.tools.verify.case import Case

        Case.load(ggml(), path)

    def edited(old, new):
        arrays = dict(np.load(SAMPLE))
        assert old in str(arrays["case"])
        np.savez(path, **arrays | {"case": str(arrays["case"]).replace(old, new, 1)})
        return path.read_bytes()

    host, path, whole = start(), tmp_path / "case.npz", SAMPLE.read_bytes()
    for content, words in [
        (edited('"version": 1', '"version": 2'), "version 2"),
        (edited('"ne": [160, 96', '"ne": [160, 97'), "damaged"),
        (whole[:5000], "damaged"),
        (whole[:5000] + b"\0\1" + whole[5002:], "damaged"),
        (b"", "not a case"),
    ]:
        path.write_bytes(content)
        with pytest.raises(NpuError, match=words):
            host(load, path)
    with pytest.raises(NpuError, match="cannot read"):
        host(load, tmp_path / "missing")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding):
    text = "Le phare était déjà là, près de l'île.\nLe gardien a écrit la météo très tôt."
    (path := tmp_path / "text").write_text(text + "\n", encoding, newline="\r\n")
    assert read_text(path) == text


def test_what_is_no_text_is_refused(tmp_path):
    (empty := tmp_path / "empty").write_text(" \n")
    (old := tmp_path / "old").write_text("déjà vu", "cp1252")
    for path, words in (empty, "empty"), (old, "as UTF-8"), (SAMPLE, "not plain"), (ROOT, "cannot"):
        with pytest.raises(NpuError, match=words):
            read_text(path)


@pytest.mark.parametrize(
    "arguments",
    [[], ["model.gguf", "--replay", SAMPLE], ["model.gguf", "-c", 8, "--tokens", 6, "--decode", 3]],
)
def test_wrong_usage(cli, arguments):
    assert cli("verify", *arguments).returncode == 2


@pytest.mark.quick
def test_the_measures():
    logits = np.log(np.array([[0.5, 0.5], [0.9, 0.1]], np.float32))
    assert divergences(logits[::-1] + 3, logits) == pytest.approx([0.5108, 0.3681], abs=1e-4)
    assert divergences(logits * np.nan, logits).tolist() == [np.inf] * 2
    rows, error = np.tile(np.float32([[3e4], [1], [1], [1]]), 64), Measure(False).error
    assert error(rows * np.float32([[1], [2], [1], [1]]), rows) == pytest.approx(1 / 4, rel=0.2)
    assert error(rows + np.inf, rows) == np.inf and error(rows - np.inf, rows - np.inf) == 0


def test_each_graph_of_an_integer_mode_is_checked(verify, start, tiny):
    path = tiny(**integers.SMALL, layers=1)[0]
    ranges = start()(integers.calibrate, path)
    report = verify(path, "--weights", "int4", "--ranges", ranges, "-c", 256, "--decode", 0)
    assert report["passed"] and report["device"] == "NPU-Emulator"
    assert [graph["tokens"] for graph in report["graphs"]] == [1, 16, 128, 16, 128]


def test_calibrating_is_a_cure_only_if_verify_then_passes(start, tiny, tmp_path):
    def tried(path, text, device):
        from pathlib import Path

        from ggml_npu.host.llama import Offload
        from ggml_npu.tools.verify import cure

        given = [str(path), "--text", str(text)]
        again = ["ggml-npu", "verify", *given, *map(str, SHORT), "--weights", "int8", *device]
        return cure.calibrate(
            ["ggml-npu", "calibrate", *given], Path("my ranges"), again, Offload()
        )

    (text := tmp_path / "text").write_text(integers.TEXT)
    host, path = start("emulator"), tiny(**integers.SMALL, layers=1)[0]
    found = host(tried, path, text, [])
    assert found.first[-2:] == ["-o", "my ranges"]
    assert found.command(["llama-cli"]) == "GGML_NPU_RANGES='my ranges' llama-cli"
    assert host(tried, path, text, ["--device", "cpu"]) is None  # which has no integer mode
