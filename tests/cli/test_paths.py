"""Every command, with `~`, spaces and non-ASCII letters in each path, and a split GGUF file."""

import json
import sys

import numpy as np
import pytest
from support.commands import SHORT
from support.extensions import WRONG, install
from support.models import Tiny
from support.places import llama_cpp, qnn_folder

from ggml_npu import Builder

MODEL = Tiny(layers=1, types=("Q4_0",))
SPLIT = "~/mödel 一-00001-of-00003.gguf"
QNN, CACHE = ("--qnn-dir", "~/q nñ"), ("--cache", "~/cäche one")
OTHERS = ("--python", "~/pÿ thon", "--stats", "~/stäts one", "--trace", "~/träce one")


@pytest.fixture
def home(tmp_path):
    (home := tmp_path / "hôme of 我").mkdir()
    MODEL.write(home / "mödel 一.gguf", tensors_per_file=5)
    (home / "q nñ").symlink_to(qnn_folder())
    (home / "pÿ thon").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (home / "pÿ thon").chmod(0o755)
    return home


@pytest.fixture
def command(cli, home):
    """No shell is involved, so `~` arrives as it is."""

    def command(name, *arguments, status=0, **settings):
        result = cli(*name.split(), "--json", *arguments, HOME=home, **settings)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)

    return command


def assert_ran(home):
    assert json.loads((home / "stäts one").read_text())["dispatches"] > 0
    assert (home / "träce one").stat().st_size
    assert list((home / "cäche one").glob("*.graph"))


@pytest.mark.quick
def test_run_and_cache(command, home):
    assert command("run", SPLIT, "-p", "a", "-n", 2, *QNN, *CACHE, *OTHERS)["tokens"] == 2
    assert_ran(home)
    assert len(command("cache list", *CACHE)["graphs"]) == 1
    assert command("cache clear", *CACHE)["removed"] == 1


def test_exec(cli, home):
    (home / "llämä one").symlink_to(llama_cpp("bin/llama-completion"))
    program = ["~/llämä one", "-m", home / SPLIT[2:], "-c", 256, "-p", "a", "-n", 2, "-t", 1]
    result = cli("exec", *QNN, *CACHE, *OTHERS, "--", *program, HOME=home)
    assert result.returncode == 0, result.stderr
    assert_ran(home)


def test_devices_and_doctor(command, home):
    assert command("devices", *QNN)["selected"] == "QNN-CPU"
    (home / "llämä one").symlink_to(llama_cpp("bin/llama-completion"))
    checks = command("doctor", *QNN, *CACHE, *OTHERS, "--", "~/llämä one")["checks"]
    assert any(str(home / "cäche one") in check["detail"] for check in checks)


@pytest.mark.quick
def test_explain_counts_every_file(command, home):
    whole = command("explain", MODEL.write(home / "whole.gguf"))
    split = command("explain", SPLIT, "--html", "~/pagé one.html", *QNN, *CACHE)
    assert split | {"model": ""} == whole | {"model": ""}
    assert "mödel 一" in (home / "pagé one.html").read_text("utf-8")


def test_estimate(command, home):
    (home / "newest qnñ").symlink_to(qnn_folder("htp-newest"))
    options = ("--soc", "SA8797", "--tokens", 1, "--context", 256, "--html", "~/pagé one.html")
    report = command("estimate", SPLIT, *options, "--qnn-dir", "~/newest qnñ", *CACHE)
    assert report["estimated_us"] > 0
    assert "mödel 一" in (home / "pagé one.html").read_text("utf-8")


def test_verify_and_replay(command, home):
    (home / "téxt one").write_text("a cat sat")
    files = ("--text", "~/téxt one", "--case", "~/cäse one.npz", "--html", "~/pagé one.html")
    arguments = (SPLIT, *SHORT, *files, "--device", "cpu")
    assert command("verify", *arguments, *QNN, *CACHE, *OTHERS)["mean_kld"] < 1e-6
    assert_ran(home)
    install(site := home / "sïte one", WRONG.format(when="True"))
    failed = command("verify", *arguments, "--no-cure", status=1, PYTHONPATH=site)
    assert failed["case"] == str(home / "cäse one.npz")
    assert command("verify", "--replay", "~/cäse one.npz")["passed"]


def test_compile(command, home):
    bundle = "~/bündle one"
    made = command("compile", SPLIT, "-c", 256, "-o", bundle, "--device", "cpu", *QNN)
    assert made["folder"] == str(home / bundle[2:])
    options = ("-p", "a", "-n", 2, "-c", 256, "--cache", bundle, "--python", "/nonexistent")
    assert command("run", SPLIT, *options)["tokens"] == 2


def test_inspect_and_infer(command, start, home):
    def save():
        g = Builder()
        g.save("~/nét one.bin", g.op("Relu", [g.input([2], "f4", "x")]))

    start(HOME=home)(save)
    np.save(home / "ïn one.npy", np.float32([-1, 2]))
    assert len(command("inspect", "~/nét one.bin", *QNN)["graphs"]) == 1
    command("infer", "~/nét one.bin", "-i", "x=~/ïn one.npy", "-o", "~/oüt one", *QNN)
    assert np.load(home / "oüt one" / "output.npy").tolist() == [0, 2]
