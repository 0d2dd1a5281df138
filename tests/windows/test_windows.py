"""The installed Windows wheel. `make test-wine` runs these under Wine."""

import contextlib
import ctypes as c
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import winreg
from pathlib import Path

import pytest

import ggml_npu

HERE = Path(__file__).parent
HOST = [sys.executable, "-P", HERE / "host.py"]
COMMAND = Path(sysconfig.get_path("scripts"), "ggml-npu.exe")
MOST_NMSE = {"cpu": 1e-10, "htp": 2e-6}
PATIENCE = 300


@pytest.fixture
def start(tmp_path):
    """Starts a program: `device="cpu"` is GGML_NPU_DEVICE, and capitals stay as given."""
    started = []

    def start(*command, **settings):
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("GGML_", "LLAMA_"))}
        for name, value in ({"cache": tmp_path / "cache", "device": "cpu"} | settings).items():
            variables[name if name.isupper() else f"GGML_NPU_{name.upper()}"] = str(value)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        text = {"encoding": "utf-8", "errors": "replace"}
        started.append(subprocess.Popen(command, env=variables, **pipes, **text))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, stderr
    return stdout, stderr


def counters(process):
    """Of a host that computed right on QNN, and exited with 0."""
    stdout, stderr = finish(process)
    report = json.loads(stdout)
    assert report["dispatches"] == 1
    assert report["nmse"] < MOST_NMSE[report["device"][4:].lower()]
    return report | {"stderr": stderr}


@pytest.mark.parametrize("device", ["cpu", "htp"])
def test_a_graph_is_right_and_a_second_run_starts_no_python(start, device):
    """Its weights take many transfers through the pipe."""
    first, second = (counters(start(*HOST, "register", "384", device=device)) for _ in range(2))
    assert (first["device"], first["compiles"]) == (f"QNN-{device.upper()}", 1)
    assert (second["compiler_starts"], second["loads"], second["nmse"]) == (0, 1, first["nmse"])


@pytest.mark.parametrize("device", ["cpu", "htp"])
def test_a_bundle_made_on_linux_runs(start, device):
    if not (bundles := os.environ.get("LINUX_BUNDLES")):
        pytest.skip("`make test-wine` makes the bundles")
    report = counters(start(*HOST, device=device, cache=Path(bundles, device)))
    assert (report["compiler_starts"], report["loads"]) == (0, 1)


def test_the_python_library_runs_a_graph(start):
    script = """
import numpy as np, ggml_npu
g = ggml_npu.Builder()
with g.build(g.op("Relu", [g.input([2], "f4", "x")])) as model:
    print(*(each.tolist() for each in model.infer({"x": np.float32([-1, 2])}).values()))
"""
    assert finish(start(sys.executable, "-P", "-c", script))[0] == "[0.0, 2.0]\n"


@pytest.mark.parametrize("service", ["qcnspmcdm", "qcadsprpc", "another"])
def test_fastrpc_is_found_beside_either_driver(start, service):
    if not (folder := os.environ.get("STANDIN_DRIVER")):
        pytest.skip("it changes the registry, so it runs only under `make test-wine`")
    path = rf"SYSTEM\CurrentControlSet\Services\{service}"
    with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
        winreg.SetValueEx(key, "ImagePath", 0, winreg.REG_SZ, f"{folder}/driver.sys")
    script = "from ggml_npu import runtime; print(runtime.chip().has_fastrpc)"
    try:
        found = finish(start(sys.executable, "-P", "-c", script))[0]
    finally:
        winreg.DeleteKey(winreg.HKEY_LOCAL_MACHINE, path)
    assert found == f"{service != 'another'}\n"


# Commands


def test_devices_doctor_and_cache(start):
    def report(*arguments):
        return json.loads(
            finish(start(COMMAND, *arguments, "--json", PYTHONPATH=HERE / "standin"))[0]
        )

    assert "SC8380XP" in report("devices", "--soc", "X Elite")["devices"][0]["description"]
    states = {check["name"]: check["state"] for check in report("doctor")["checks"]}
    assert (states["ggml"], states["cache"]) == ("ok", "ok")
    counters(start(*HOST))
    assert [graph["device"] for graph in report("cache", "list")["graphs"]] == ["QNN-CPU"]
    assert report("cache", "clear")["removed"] == 1


def test_exec_offloads_or_says_that_it_did_not(start, tmp_path):
    stats = tmp_path / "stats.json"
    report = counters(start(COMMAND, "exec", "--", *HOST, "variable", stats=stats))
    assert report["stderr"].endswith("QNN-CPU computed every graph that it was given (1).\n")
    assert json.loads(stats.read_text())["dispatches"] == 1
    assert "nothing was offloaded" in finish(start(COMMAND, "exec", "--", *HOST, "idle"))[1]
    assert "did not load" in finish(start(COMMAND, "exec", "--", sys.executable, "-c", ""))[1]


@pytest.mark.parametrize("status", [7, 0xC0000005])
def test_exec_passes_on_the_exit_status(start, status):
    script = f"import os; os._exit({c.c_int32(status).value})"
    assert finish(start(COMMAND, "exec", "--", sys.executable, "-c", script), status) == ("", "")


# llama.cpp


@pytest.fixture
def on_model(start):
    """Runs a command on a tiny model, in llama-cpp-python. Returns its report."""
    if not (folder := os.environ.get("WINDOWS_LLAMA")):
        pytest.skip("`make test-wine-llama` builds llama.cpp")

    def on_model(name, *arguments, **settings):
        command = [COMMAND, name, os.environ["TINY_MODEL"], *arguments, "-c", "32", "--json"]
        return json.loads(finish(start(*command, PYTHONPATH=folder, **settings))[0])

    return on_model


def test_llama_cpp_generates_the_text_that_its_cpu_does(on_model):
    chat = ("run", "-p", "a a", "-n", "8")
    expected = on_model(*chat, "-ngl", "0")
    assert len(set(expected["text"])) > 3 and not expected["dispatches_per_token"]
    for device in ("cpu", "htp"):
        ran = on_model(*chat, device=device)
        assert (ran["text"], ran["device"]) == (expected["text"], f"QNN-{device.upper()}")
        assert ran["dispatches_per_token"] == 1


def test_the_other_commands_that_take_a_model(on_model, tmp_path):
    assert on_model("explain")["nodes"]["share"] > 0.9
    verified = on_model("verify", "--tokens", "6")
    assert verified["passed"] and verified["dispatches"] and verified["graphs"]
    on_model("compile", "-o", bundle := tmp_path / "bundle")
    ran = on_model("run", "-p", "a a", "-n", "4", cache=bundle, python="nowhere")
    assert (ran["tokens"], ran["dispatches_per_token"], ran["compiles"]) == (4, 1, 0)


def test_estimate_says_where_it_works(on_model):
    with pytest.raises(AssertionError, match="use Linux"):
        on_model("estimate", device="htp")


# Paths


def test_long_paths_with_spaces_and_other_letters(start, tmp_path):
    folder = tmp_path.joinpath(*["földer 我 " + "x" * 60] * 4)
    readable = Path(f"\\\\?\\{folder}")
    readable.mkdir(parents=True)
    files = {name: folder / f"{name} ü" for name in ("cache", "stats", "trace")}
    reports = [counters(start(*HOST, **files)) for _ in range(2)]
    assert [report["compiles"] for report in reports] == [1, 0]
    assert json.loads((readable / "stats ü").read_text())["dispatches"] == 1
    assert json.loads((readable / "trace ü").read_text("utf-8"))
    listed = finish(start(COMMAND, "cache", "list", "--json", cache=files["cache"]))[0]
    assert len(json.loads(listed)["graphs"]) == 1
    shutil.rmtree(readable)


def test_an_environment_with_spaces_and_other_letters(start, tmp_path):
    prefix = tmp_path / "énv of 我"
    finish(start(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", prefix))
    package = ggml_npu.plugin_path().parent
    shutil.copytree(package, prefix / "Lib/site-packages/ggml_npu", copy_function=shutil.copyfile)
    python = [prefix / "Scripts" / "python.exe", "-P"]
    assert counters(start(*python, HOST[-1]))["compiles"] == 1
    command = [*python, "-c", "from ggml_npu.cli import main; main()", "exec", "--"]
    counters(start(*command, *python, HOST[-1], "variable"))


def test_the_cache_is_in_the_users_own_folder(start, tmp_path):
    counters(start(*HOST, cache="", LOCALAPPDATA=tmp_path))
    assert len(list(tmp_path.glob("ggml-npu/*.graph"))) == 1


# Faults


def compiler_that(action, folder):
    """Settings under which the compiler's process writes its id, and then does this."""
    (folder / "sitecustomize.py").write_text(
        "import os, signal, sys, time\n"
        "if 'ggml_npu.compiler.worker' in sys.orig_argv:\n"
        "    open(os.path.join(os.path.dirname(__file__), f'{os.getpid()}.id'), 'w').close()\n"
        f"    {action}\n"
    )
    return {"PYTHONPATH": folder}


def compiler_handle(folder):
    deadline = time.monotonic() + PATIENCE
    while not (files := list(folder.glob("*.id"))):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return c.windll.kernel32.OpenProcess(0x100001, False, int(files[0].stem))  # to wait and to end


def has_ended(handle):
    return c.windll.kernel32.WaitForSingleObject(handle, PATIENCE * 1000) == 0


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("os.kill(os.getpid(), 9)", "the compiler died (exit status 9"),
        ("os.write(2, b'last words\\r\\n'); os._exit(1)", "(exit status 1: last words)"),
        ("os._exit(-0x3FFFFFFB)", "0xC0000005"),
    ],
)
def test_a_compiler_that_dies_fails_the_compute_if_asked(start, tmp_path, action, words):
    assert words in finish(start(*HOST, check="fail", **compiler_that(action, tmp_path)), 3)[1]


def test_with_no_python_ggmls_cpu_stands_in_and_the_cause_is_named(start):
    stdout, stderr = finish(start(*HOST, python="nowhere"))
    report = json.loads(stdout)
    assert (report["nmse"], report["dispatches"], report["cpu_splits"]) == (0, 0, 1)
    assert "cannot start the compiler with nowhere" in stderr


def test_a_hung_compiler_is_given_up(start, tmp_path):
    host = start(*HOST, check="fail", timeout=1, **compiler_that("time.sleep(9999)", tmp_path))
    assert "GGML_NPU_TIMEOUT" in finish(host, 3)[1]


def test_the_compiler_dies_with_its_host(start, tmp_path):
    host = start(*HOST, **compiler_that("time.sleep(9999)", tmp_path))
    compiler = compiler_handle(tmp_path)
    assert compiler
    host.kill()
    with contextlib.ExitStack() as stack:
        stack.callback(c.windll.kernel32.TerminateProcess, compiler, 1)
        assert has_ended(compiler)


def test_damaged_entries_are_compiled_again(start, tmp_path):
    counters(start(*HOST))
    (graph,) = tmp_path.glob("cache/*.graph")
    whole = graph.read_bytes()
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), b""):
        graph.write_bytes(damaged)
        assert counters(start(*HOST))["compiles"] == 1
        assert graph.stat().st_size == len(whole)


def test_processes_that_share_a_cache_compile_once(start, tmp_path):
    hosts = [start(*HOST) for _ in range(3)]
    assert sum(counters(host)["compiles"] for host in hosts) == 1
    assert not list(tmp_path.glob("cache/*.partial"))
