"""Whole models on the emulator: beside the simulator, and in llama.cpp's own programs."""

import contextlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support import integers, llama
from support.numbers import kl_divergence
from support.places import COMMAND, environment, llama_cpp, qnn_folder
from support.process import Host, children, wait_for
from support.servers import is_healthy, post, serving

pytestmark = pytest.mark.xdist_group("emulated models")
EMULATOR = "NPU-Emulator"


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A model whose first token has a huge value, its F32 expansion, and its ranges."""
    paths = integers.with_huge_first_token(tmp_path_factory.mktemp("model"), 2000)
    with contextlib.closing(Host()) as host:
        return *paths, host(integers.calibrate, paths[0])


def two_batches(sequences):
    """The second reads the cache that the first wrote."""
    tokens = [1, *(3 + byte for byte in integers.TEXT.encode()[:63])]
    return [sequences.feed([part], slice(None)) for part in (tokens[:32], tokens[32:])]


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_it_reports_the_simulators_divergence(start, calibrated, mode):
    def divergence(device):
        settings = {"device": device, "weights": mode, "ranges": calibrated[2]}
        result = start("htp-newest", **settings)(
            llama.compare_script, calibrated[:2], two_batches, n_ctx=256
        )
        assert result.counts["dispatches"] >= 2 and not result.counts["cpu_splits"]
        return kl_divergence(np.concatenate(result.actual), np.concatenate(result.expected))

    assert divergence("emulator") == pytest.approx(divergence("htp"), rel=0.3)


@pytest.mark.quick
def test_a_chat_outlives_the_emulators_process(start, tiny):
    killed = []

    def script(sequences):
        first = sequences.decode([9])
        for child in children(os.getpid()):
            if b"ggml_npu.emulator" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(child, signal.SIGKILL)
                killed.append(child)
        return [first, sequences.decode([1]), sequences.decode([4])]

    def play(paths):
        return llama.compare_script(paths, script, n_ctx=256), len(killed)

    result, kills = start(device="emulator")(play, tiny(types=("Q4_0", "F16")))
    assert kills == 1
    assert result.counts["dispatches"] >= 3 and not result.counts["cpu_splits"]
    assert 1e-8 < result.error < llama.TOLERANCE["htp"]  # so it did round to fp16


def test_llama_perplexity_runs_on_it_in_an_integer_mode_with_no_device_named(
    cli, calibrated, tmp_path
):
    (text := tmp_path / "text").write_text(integers.TEXT)
    program = [llama_cpp("bin/llama-perplexity"), "-f", text, "-c", 64, "-b", 64, "-t", 1]

    def log_probabilities(*arguments):
        """From its file, since llama.cpp's logger can lose its last lines at exit."""
        result = cli("exec", *arguments, "--save-all-logits", saved := tmp_path / "logits")
        assert result.returncode == 0, result.stderr
        cells, words, chunks = map(int, np.fromfile(saved, np.int32, 3, offset=8))
        row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", words + words % 2)])
        rows = np.fromfile(saved, row, offset=20 + 4 * cells * chunks)
        assert len(rows) == chunks * (cells // 2 - 1)
        return rows["steps"][:, :words] * rows["scale"][:, None] + rows["least"][:, None]

    mode = "--weights", "int8", "--ranges", calibrated[2], "--stats", tmp_path / "stats"
    emulated = log_probabilities(*mode, "--", *program, "-m", calibrated[0])
    on_cpu = log_probabilities("--", *program, "-m", calibrated[1], "-dev", "none")
    stats = json.loads((tmp_path / "stats").read_text().splitlines()[-1])
    assert stats["device"] == EMULATOR and stats["dispatches"] >= 3 and not stats["cpu_splits"]
    assert 1e-5 < kl_divergence(emulated, on_cpu) < 0.01


def test_llama_server_runs_on_it(tiny, tmp_path):
    server = [llama_cpp("bin/llama-server"), "-m", tiny(layers=1)[0], "-c", 256, "-np", 1, "-t", 1]
    variables = environment(device="emulator", cache=tmp_path, stats=tmp_path / "stats")

    def answer(command):
        with serving(command, variables, tmp_path / "log") as (_, address):
            wait_for(lambda: is_healthy(address))
            request = {"prompt": [1, 70, 71, 72], "n_predict": 2, "n_probs": 1, "temperature": 0}
            request |= {"logit_bias": [[261, 100]]}  # so that both take the same path
            steps = post(address, "completion", **request)["completion_probabilities"]
            return [step["top_logprobs"][0]["logprob"] for step in steps]

    expected = answer(server)
    emulated = answer([COMMAND, "exec", "--compile", "wait", "--", *server])
    stats = json.loads((tmp_path / "stats").read_text().splitlines()[-1])
    assert stats["device"] == EMULATOR and stats["dispatches"] >= 2 and not stats["cpu_splits"]
    assert len(emulated) == 2 and emulated == pytest.approx(expected, abs=0.01)


def test_only_a_command_with_no_npu_and_no_named_device_prefers_it(start, shared_memory):
    def chosen(prefers):
        from ggml_npu import runtime
        from ggml_npu.cli.shared.options import prefer_emulator

        if prefers:
            prefer_emulator()
        return runtime.start().name

    auto = {"device": "auto", "qnn_dir": qnn_folder()}
    assert start(**auto)(chosen, False) == "QNN-CPU"
    assert start(**auto)(chosen, True) == EMULATOR
    assert start("cpu")(chosen, True) == "QNN-CPU"
    assert start(**shared_memory | {"device": "auto"})(chosen, True) == "QNN-HTP"
