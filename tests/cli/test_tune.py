import contextlib
import json
from dataclasses import asdict, replace

import pytest

from ggml_npu.tools import tune as diagnosis
from ggml_npu.tools.trial import Baseline, Result
from ggml_npu.tools.tune import Trial, Tuning


@pytest.fixture
def model(tiny):
    return tiny(types=("Q4_0",), width=32, hidden=32, heads=1, kv_heads=1, head_size=32)[0]


@pytest.fixture
def tune(cli, model, tmp_path):
    def tune(*flags, **settings):
        ranges = tmp_path / "ranges"
        assert cli("calibrate", model, "-o", ranges, "--tokens", 128).returncode == 0
        return cli("tune", model, "--layers", 1, "-c", 512, "--ranges", ranges, *flags, **settings)

    return tune


def test_without_an_npu_it_estimates_and_says_so(tune):
    result = tune()
    assert result.returncode == 0, result.stderr
    assert "estimated by Qualcomm's compiler for SA8797, since there is no NPU" in result.stdout
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    assert "measured on this machine" in rows["ggml's"]
    assert "a lower bound" in rows["packed"]
    assert rows["Fastest"].split()[1].rstrip(":") in ("packed", "f16", "int8", "int4")
    assert "failed" not in result.stdout


def test_on_an_npu_it_measures_each_mode(tune, shared_memory):
    """The stand-in's NPU is the simulator."""
    result = tune("--json", **shared_memory)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    modes = {each["mode"]: each for each in found["modes"]}
    assert (found["estimated_for"], list(modes)) == (None, ["packed", "f16", "int8", "int4"])
    assert all(it["token_us"] > 0 < it["prompt_us"] for it in (found["cpu"], *modes.values()))
    assert all(it["splits"] == 1 for it in modes.values())
    assert 0 < modes["packed"]["kld"] < min(modes["int8"]["kld"], modes["int4"]["kld"]) < 0.04
    assert modes["int4"]["flags"][:3] == ["--weights", "int4", "--ranges"]


@pytest.mark.parametrize(("has_experts", "splits"), [(True, 2), (True, 1), (False, 2)])
def test_experts_that_stay_on_the_cpu_are_also_tried_on_the_npu(monkeypatch, has_experts, splits):
    """The trials are made up, since experts of that size take the simulator minutes."""

    def child(command, variables, _timeout):
        if "baseline" in command:
            return json.dumps(asdict(Baseline("model", 4, has_experts, 0.0)))
        is_whole = "device" in command and variables.get("GGML_NPU_CPU_OPS") == "none"
        return json.dumps(
            asdict(Result(50, 50, 0.0, 0, 1) if is_whole else Result(90, 90, 0, 0, splits))
        )

    monkeypatch.setattr(diagnosis, "output_of", child)
    found = diagnosis.tune("model.gguf", 2, 512, 72, "ranges", contextlib.nullcontext)
    is_tried = has_experts and splits > 1
    assert len(found.modes) == 4 + is_tried
    assert found.best(lossless=True).flags == ["--cpu-ops", "none"] * is_tried


def test_the_choice_weighs_speed_and_error():
    def trial(name, token_us, prompt_us, kld=0.0):
        return Trial(name, [], not kld, Result(token_us, prompt_us, kld))

    modes = [trial("packed", 100, 900), trial("f16", 300, 500), trial("int8", 90, 400, 0.01)]
    modes += [trial("int4", 10, 10, 0.5), trial("nan", 1, 1, float("nan")), Trial("failed", [])]
    estimated = Tuning("model", 2, 4, True, trial("cpu", 5, 50), modes)
    assert [estimated.best(lossless).name for lossless in (False, True)] == ["int8", "packed"]
    assert replace(estimated, is_estimated=False).best(lossless=False).name == "cpu"


def test_wrong_ranges_are_refused_before_any_trial(cli, model):
    result = cli("tune", model, "--ranges", model)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "is not a file of ranges" in result.stderr
