import json
import os

from support.places import llama_cpp

from ggml_npu.tools import doctor as checks


def by_name(result):
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_a_healthy_machine(cli):
    result = cli("doctor", "--json", "--", llama_cpp("bin/llama-completion"))
    states = {name: check["state"] for name, check in by_name(result).items()}
    assert (result.returncode, states.pop("NPU")) == (0, "skipped")
    assert states == dict.fromkeys(["plugin", "QNN", "cache", "llama_cpp", "ggml", "program"], "ok")


def test_each_failure_has_a_fix(cli, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"{0:032}.graph").write_text("damaged")
    result = cli("doctor", "--json", "--", "true", python="/nonexistent")
    fixes = {name: check["fix"] for name, check in by_name(result).items() if check["fix"]}
    assert (result.returncode, fixes.keys()) == (1, {"cache", "llama_cpp", "ggml", "program"})
    assert "GGML_NPU_PYTHON" in fixes["ggml"]
    no_qnn = cli("doctor", qnn_dir=tmp_path)
    assert (no_qnn.returncode, "Point GGML_NPU_QNN_DIR" in no_qnn.stdout) == (1, True)


def test_device_nodes(tmp_path, monkeypatch):
    assert all("does not exist" in check.detail for check in checks.device_nodes(tmp_path))
    (tmp_path / "dma_heap").mkdir()
    for node in ("fastrpc-cdsp", "dma_heap/system"):
        (tmp_path / node).touch()
    assert [check.state for check in checks.device_nodes(tmp_path)] == ["ok", "ok"]
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    assert ["group" in check.fix for check in checks.device_nodes(tmp_path)] == [True, True]


def test_the_report_covers_weights_and_memory(cli, shared_memory):
    result = cli("doctor", "--report", "--json", **shared_memory)
    runs, found = json.loads(result.stdout)["runs"], by_name(result)
    assert [(run["weights"], run["memory"], run["mem_handles"] > 0) for run in runs] == [
        (weights, memory, memory == "shared")
        for weights in ("packed", "f16")
        for memory in ("shared", "client")
    ]
    assert all(0 < run["nmse"] < checks.MOST_NMSE and run["execute_us"] > 0 for run in runs)
    modes = {run["weights"]: run for run in json.loads(result.stdout)["encodings"]}
    assert list(modes) == ["packed", "f16", "int8", "int4"]
    assert all(run["token_us"] > 0 < run["prompt_us"] for run in modes.values())
    # Had they stayed in fp16, they would be as exact.
    assert min(modes["int8"]["nmse"], modes["int4"]["nmse"]) > 20 * modes["f16"]["nmse"]
    assert found["NPU"]["detail"] == "SoC 69, V79, 8 MB of VTCM"
    assert "libQnnHtpV79Skel.so" in found["skeleton"]["detail"]
