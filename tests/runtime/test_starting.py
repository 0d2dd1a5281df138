"""A chat or a server answers at once and never waits for the compiler. Nothing else does so."""

import json
import os
import re
import subprocess
import threading

import pytest
from support import llama
from support.compilers import Watched
from support.graphs import counted
from support.llama import TOLERANCE, lengths
from support.models import Tiny
from support.places import COMMAND, environment, llama_cpp
from support.process import wait_for

import ggml_npu
from benchmarks.families.running import Process

SHARDED = {"layers": 4, "hidden": 320}  # with GGML_NPU_CONTEXT_MB=1


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model that is too large for a chat to wait for on an NPU, and a cache for it."""
    folder = tmp_path_factory.mktemp("large")
    model = Tiny(layers=1, width=256, hidden=6144).write(folder / "large.gguf")
    return model, {"device": "emulator", "cache": folder / "cache"}


@pytest.fixture
def held(tmp_path):
    """A compiler whose jobs never end, and that expects them to be long enough for a line."""
    slow = "from ggml_npu.partition.cost import Pace; Pace.of = lambda _: Pace(0, 0, 0, 0, 1000)"
    (watched := Watched(tmp_path, at_start=slow)).hold()
    return watched


def test_a_stock_server_answers_before_anything_is_compiled(large, held):
    llama_cpp("bin/llama-server")
    model, settings = large
    variables = environment(device=settings["device"], python=held.python)
    process = Process(settings["cache"], variables, compiles="")
    with process.server("-m", model, "-c", 256) as server:
        request = {"prompt": [5, 6], "n_predict": 3, "logit_bias": [[261, 100]]}
        assert server.post("completion", **request)["content"] == "aaa"
        ((compiler, _), *_) = wait_for(held.jobs)
        assert os.getpriority(os.PRIO_PROCESS, compiler) > os.getpriority(os.PRIO_PROCESS, 0)
    assert process.counters["cpu_splits"] == process.counters["splits"] >= 3
    assert re.search(r"compiling .* about \d+:\d\d left", process.log)
    assert re.findall(r"left to compile.* (ggml-npu compile .*)", process.log) == [
        f"ggml-npu compile {model}"
    ]


def test_so_do_llama_cli_with_no_exec_and_run_as_a_chat(large, held, tmp_path):
    model, settings = large
    variables = environment(**settings, python=held.python, stats=tmp_path / "stats")
    plugin = {"GGML_BACKEND_PATH": str(ggml_npu.plugin_path())}
    cli = [llama_cpp("bin/llama-cli"), "-dev", "NPU-Emulator", "-t", "1", "-st", "-p", "a"]
    for command in ([*cli, "--logit-bias", "261+100", "-m"], [COMMAND, "run"]):
        result = subprocess.run(
            [*command, model, "-c", "256", "-n", "2"],
            env=variables | plugin if command[0] != COMMAND else variables,
            input=b"a\n",
            capture_output=True,
            timeout=120,
        )
        stats = json.loads((tmp_path / "stats").read_text())
        assert (result.returncode, stats["dispatches"], stats["cpu_splits"] >= 2) == (0, 0, True)
    assert b"ggml's CPU stood in for 2 of 2 splits" in result.stderr


@pytest.mark.parametrize("who", ["llama-bench", "run -p"])
def test_whatever_may_be_a_measurement_waits(large, held, who):
    model, settings = large
    bench = ["exec", llama_cpp("bin/llama-bench"), "-p", "0", "-n", "1", "-t", "1", "-m", model]
    command = bench if who == "llama-bench" else ["run", model, "-p", "a", "-c", "256"]
    variables = environment(**settings, python=held.python)
    with subprocess.Popen(
        [COMMAND, *command], env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            line = next(line for line in process.stderr if b"compil" in line)
        finally:
            process.kill()
    assert line.startswith(b"ggml-npu: compiling") and b"background" not in line


@pytest.mark.quick
def test_new_kv_buckets_and_drafts_do_not_wait_for_the_compiler(start, tiny, tmp_path):
    def script(s):
        prompt = lengths(20, 1)(s)
        draft = lengths(5, outputs=slice(None))(s)
        return [*prompt, *draft, *lengths(1, 500, 1)(s), *lengths(3, outputs=slice(None))(s)]

    paths, watched = tiny(layers=1), Watched(tmp_path)
    start(python=watched.python)(llama.compare_script, paths, lengths(1))
    watched.python.write_text("#!/bin/sh\nexec sleep 600\n")
    host = start(compile="background", python=watched.python, timeout=60)
    result = host(llama.compare_script, paths, script, stands_in=True)
    assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (3, 4)
    assert (host.stderr.count("in the background"), "takes over" in host.stderr) == (1, False)
    assert result.error <= TOLERANCE["cpu"]
    assert host(ggml_npu.stats)["compile_us"] < 60e6  # any wait would have run out of time


def test_the_cpu_stands_in_without_the_lock(start, tiny, held):
    def play(path):
        def is_free(_):
            other = threading.Thread(target=ggml_npu.stats)
            other.start()
            other.join(5 if all(seen) else 0)
            seen.append(not other.is_alive())

        s, seen = llama.Sequences(path, n_ctx=256), []
        asks = s.api.ggml_abort_callback(is_free)
        s.api.llama_set_abort_callback(s.context, asks, None)
        return counted(lambda: s.decode([2]))[1]["cpu_splits"], len(seen) > 10, all(seen)

    host = start(compile="background", python=held.python)
    assert host(play, tiny(layers=1)[0]) == (1, True, True)


def test_the_kv_bucket_that_is_in_use_is_compiled_first(start, tiny, held):
    def chat(path):
        s = llama.Sequences(path, n_ctx=1024)
        s.decode([100])
        wait_for(held.jobs)
        s.decode([500])
        held.release()
        wait_for(lambda: len(held.jobs()) >= 3)

    host = start(compile="background", python=held.python, context_mb=1, jobs=1)
    host(chat, tiny(**SHARDED)[0])
    assert [shapes.split()[-2] for _, shapes in held.jobs()[:3]] == ["512", "1024", "1024"]


def test_short_runs_add_up(start, cli, tiny, tmp_path):
    def briefly(path):
        with llama.load(path, n_ctx=256) as model:
            llama.step(model, [1])
            wait_for(lambda: len(watched.jobs()) == 3)

    third_hangs = "while len((folder / 'jobs').read_text().splitlines()) == 3: time.sleep(1)"
    watched, path = Watched(tmp_path, in_each_job=third_hangs), tiny(**SHARDED)[0]
    settings = {"device": "cpu", "context_mb": 1, "jobs": 1, "python": watched.python}
    host = start(**settings, compile="background")
    host(briefly, path)
    assert host.close() == 0
    (left,) = re.findall(r"(\d+) shards? (?:is|are) left .* ggml-npu compile ", host.stderr)
    assert len(list((tmp_path / "cache").glob("*.graph"))) == 2

    made = cli("compile", path, "-c", 256, "--json", **settings)
    assert json.loads(made.stdout)["graphs"] == int(left) == len(watched.jobs()) - 3
    assert not list((tmp_path / "cache").glob("*.unfinished"))


def test_compile_finishes_what_the_users_own_llama_cpp_left(cli, tiny, held, tmp_path):
    """That program has another ggml and another context, so only its own request will do."""
    path, stats = tiny(layers=1)[0], tmp_path / "stats"
    program = [
        llama_cpp("bin/llama-completion"),
        "-m",
        path,
        "-p",
        "a",
        "-n",
        2,
        "-c",
        768,
        "-t",
        1,
    ]

    def complete(**settings):
        result = cli("exec", *program, device="cpu", compile="background", stats=stats, **settings)
        return result.stderr, json.loads(stats.read_text())

    log, counts = complete(python=held.python)
    assert (log.count(f"ggml-npu compile {path}"), counts["dispatches"]) == (1, 0)
    assert cli("compile", path, "-c", 256, device="cpu").returncode == 0
    log, counts = complete()
    assert (counts["cpu_splits"], counts["compiler_starts"], "compile" in log) == (0, 0, False)
    assert counts["dispatches"] >= 2
