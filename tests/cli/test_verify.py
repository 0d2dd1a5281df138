"""`ggml-npu verify`."""

import json
import shlex

import numpy as np
import pytest
from support import llama
from support.commands import SHORT
from support.extensions import WRONG, install
from support.places import ROOT

from ggml_npu.cli.shared.models import read_text
from ggml_npu.errors import NpuError
from ggml_npu.tools.verify.judge import divergences, row_error

SAMPLE = ROOT / "tests" / "samples" / "case-v1.npz"  # the product that overflows below
OVERFLOWING = {
    "layers": 4,
    "types": ("Q8_0",),
    "gains": (("blk.2.ffn_up", 200), ("blk.2.ffn_down", 1000)),
}


@pytest.fixture
def verify(cli):
    def verify(*arguments, **settings):
        result = cli("verify", *arguments, "--json", **settings)
        assert result.stdout, result.stderr
        report = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.returncode == (0 if report["passed"] else 1) and report["dispatches"]
        return report

    return verify


def rerun(verify, cure, **settings):
    """Follows the printed command to the letter."""
    words = shlex.split(cure["command"])
    start = words.index("ggml-npu")
    return verify(*words[start + 2 :], **dict(w.split("=") for w in words[:start]), **settings)


def test_a_quantised_model_passes_on_a_users_text(verify, tiny, tmp_path):
    (text := tmp_path / "my téxt.txt").write_text("a cat sat")
    report = verify(tiny(types=("Q4_0", "F16"))[0], "--text", text, "--tokens", 16, "-c", 16)
    assert report["passed"] and report["first_bad_node"] is report["cure"] is None
    assert report["tokens"] == 10  # the start, " a", and a space and three bytes for each word
    # ggml's CPU on the quantised file itself would be 1e-5 or more away.
    assert report["mean_kld"] < 1e-6 and report["top_token_agreement"] == 1
    assert [layer["layer"] for layer in report["layers"]] == [0, 1]
    assert all(0 < layer["error"] < 1e-5 for layer in report["layers"])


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
    report = verify(tiny(layers=1)[0], *SHORT, "--case", case, PYTHONPATH=site)
    node = report["first_bad_node"]
    assert report["mean_kld"] > report["kld_limit"] and report["case"] == str(case)
    assert (node["name"], node["op"], node["layer"]) == ("ffn_swiglu-0", "SWIGLU", 0)
    assert node["shape"] == [160, tokens, 1, 1] and not node["overflow"]
    assert node["actual"]["most"] == pytest.approx(1.5 * node["expected"]["most"], rel=1e-4)
    assert report["cure"]["environment"] == {"GGML_NPU_CPU_OPS": "SWIGLU"}
    if tokens > 1:
        assert verify("--replay", case, PYTHONPATH=site)["node"] == node
        assert verify("--replay", case)["passed"]
        assert rerun(verify, report["cure"], PYTHONPATH=site)["passed"]


def test_a_fault_that_only_the_whole_graph_has_blames_no_node(cli, tiny, tmp_path):
    install(site := tmp_path / "site", WRONG.format(when="node.src(0).op"))
    case = tmp_path / "case.npz"
    result = cli("verify", tiny(layers=1)[0], *SHORT, "--case", case, PYTHONPATH=site)
    assert result.returncode == 1 and "FAILED" in result.stdout and not case.exists()
    assert "No single node is wrong" in result.stdout and "--max-nodes 1" in result.stdout


def test_overflow_is_found_and_the_printed_setting_cures_it(verify, tiny, tmp_path):
    arguments = (*SHORT, "--device", "htp", "--weights", "f16", "--case", tmp_path / "case.npz")
    report = verify(tiny(**OVERFLOWING)[0], *arguments)
    node = report["first_bad_node"]
    assert not report["passed"] and node["overflow"]
    assert (node["name"], node["op"], node["layer"]) == ("ffn_out-2", "MUL_MAT", 2)
    assert node["expected"]["most"] > 4 * 65504 > 2 * node["actual"]["most"]
    assert [layer["error"] > 0.01 for layer in report["layers"]] == [False, False, True, True]

    cured = rerun(verify, report["cure"])
    assert cured["passed"] and cured["device"] == "QNN-HTP"
    assert cured["nodes"]["share"] >= 0.5 and cured["cure"] is None


def test_qnns_cpu_backend_warns_of_what_would_overflow_on_the_npu(cli, tiny):
    path = tiny(layers=1, gains=(("blk.0.ffn_up", 200), ("blk.0.ffn_down", 1000)))[0]
    result = cli("verify", path, *SHORT)
    assert result.returncode == 0 and "\nWarning\n" in result.stdout
    assert "GGML_NPU_CPU_OPS=ADD," in result.stdout and "ffn_down" in result.stdout


def test_run_takes_the_cures_arguments(cli, tiny):
    result = cli("run", tiny(layers=1)[0], "-p", "a", "-n", 3, "-ot", "ffn_down=CPU", "--json")
    assert json.loads(result.stdout)["dispatches_per_token"] == 2


def test_a_case_of_version_1_replays(verify):
    node = verify("--replay", SAMPLE, device="htp")["node"]
    assert (node["name"], node["shape"], node["overflow"]) == ("ffn_out-2", [96, 3, 1, 1], True)
    assert node["expected"]["most"] == pytest.approx(409618, rel=1e-4)
    assert verify("--replay", SAMPLE, device="cpu")["passed"]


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


@pytest.mark.parametrize("arguments", [[], ["model.gguf", "--replay", SAMPLE]])
def test_wrong_usage(cli, arguments):
    assert cli("verify", *arguments).returncode == 2


def test_the_measures():
    logits = np.log(np.array([[0.5, 0.5], [0.9, 0.1]], np.float32))
    assert divergences(logits[::-1] + 3, logits) == pytest.approx([0.5108, 0.3681], abs=1e-4)
    assert divergences(logits * np.nan, logits).tolist() == [np.inf] * 2
    rows = np.array([[3e4, 0], [1, 0], [0, 1], [0, 0]], np.float32)
    assert row_error(rows * [[1], [2], [1], [1]], rows) == pytest.approx(1 / 3, rel=0.01)
    assert row_error(rows + np.inf, rows) == np.inf and row_error(rows - np.inf, rows - np.inf) == 0
