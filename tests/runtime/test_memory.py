"""The weights are held once, and what cannot fit is known before it is compiled."""

import ctypes as c
import json
import os
import re

import pytest
from support import llama, standin
from support.commands import assert_one_message
from support.graphs import Graph
from support.places import ROOT, llama_cpp

from benchmarks.performance.real_size import memory_of

WIDE = {"width": 512, "hidden": 2048, "layers": 4, "types": ("Q8_0",)}
LONG = {"layers": 2, "heads": 4, "kv_heads": 4, "head_size": 1024}  # 32 kB a cell, as Llama-3.2-1B


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    library = tmp_path_factory.mktemp("machine") / "machine.so"
    return standin.compile_c(ROOT / "tests/standin/machine.c", library, "-shared", "-fPIC", "-ldl")


def test_weights_stay_in_the_files_mapping(start, tiny):
    def growth(path):
        api = llama.bindings()
        about = api.llama_model_default_params()
        about.n_gpu_layers, sizes = 99, []
        for _ in range(2):  # the first also starts much else
            before = memory_of(os.getpid())
            assert api.llama_model_load_from_file(str(path).encode(), about)
            sizes.append(memory_of(os.getpid()) - before)
        return sizes[-1]

    path, host = tiny(**WIDE)[0], start()
    assert host(growth, path) < 0.15 * path.stat().st_size
    assert "QNN-CPU_Mapped" in host.stderr or "QNN-CPU model buffer" in host.stderr


def test_weights_take_no_pinned_memory(start, shared_memory):
    def allocations(build):
        before = standin.counts()["allocations"]
        with Graph(build):
            return standin.counts()["allocations"] - before

    host = start(**shared_memory)
    assert host(allocations, lambda g: g.add(g.x(64), g.x(64))) == 1
    assert host(allocations, lambda g: g.add(g.weight(64), g.weight(64))) == 0


def test_buffers_have_a_largest_size(start):
    def largest():
        with Graph(lambda g: g.sqr(g.x(4))) as g:
            function = g.ggml.ggml.lib.ggml_backend_get_max_size
            function.restype, function.argtypes = c.c_size_t, [c.c_void_p]
            return function(g.backend)

    assert start()(largest) == 1 << 30


@pytest.mark.parametrize("free_mb", [6000, 20000])
def test_the_default_context_fits(cli, tiny, machine, tmp_path, free_mb):
    program, stats = llama_cpp("bin/llama-completion"), tmp_path / "stats"
    arguments = ["-m", tiny(**LONG)[0], "--override-kv", "llama.context_length=int:131072"]
    arguments += ["-p", "a", "-n", 2, "--ignore-eos"]
    small = {"LD_PRELOAD": machine, "STANDIN_MEMORY_MB": free_mb}
    result = cli("exec", program, *arguments, device="cpu", stats=stats, **small)
    assert result.returncode == 0, result.stderr
    cells = int(re.search(r"generate: n_ctx = (\d+)", result.stderr)[1])
    assert cells == 131072 if free_mb > 10000 else 32768 < cells < (free_mb - 2400 - 1024) * 32
    assert json.loads(stats.read_text())["dispatches"] >= 2


def test_fit_counts_weights_as_they_are_compiled(cli, tiny, machine, tmp_path):
    """QNN-CPU holds these 17 MB as 62. Beside a job's half and --fit's margin, 40 MB are free."""
    program, stats = llama_cpp("bin/llama-completion"), tmp_path / "stats"
    arguments = ["-m", tiny(**WIDE)[0], "-p", "a", "-n", 2, "--ignore-eos", "-c", 256, "-ub", 8]
    small = {"LD_PRELOAD": machine, "STANDIN_MEMORY_MB": 2 * (1024 + 40)}
    result = cli("exec", program, *arguments, "-v", device="cpu", stats=stats, **small)
    assert result.returncode == 0, result.stderr
    assert 1 < int(re.findall(r"offloaded (\d+)/5 layers", result.stderr)[-1]) < 5
    counts = json.loads(stats.read_text())
    assert (counts["dispatches"] >= 2, counts["cpu_splits"]) == (True, 0)


@pytest.mark.parametrize("flash", [True, False], ids=["flash", "plain"])
def test_the_layers_that_fit_stay_on_the_device(start, tiny, machine, flash):
    """The machine has room for 3 MB of the model's 6.6."""
    host, paths = start(LD_PRELOAD=machine, STANDIN_TOTAL_MB=4), tiny(layers=8, hidden=640)
    result = host(llama.compare_script, paths, llama.lengths(5, 1, 40, 1), True, flash=flash)
    assert result.error <= llama.TOLERANCE["cpu"]
    assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (4, 4)
    assert result.counts["compiles"] == 3  # for the layers that fit, and for every length
    assert re.findall(r"room for 3 MB of graphs. It would fit with (.*?)\.", host.stderr) == [
        "-ngl 4"
    ]


def test_a_model_in_several_splits_gets_one_message_with_layers_that_fit(start, tiny, machine):
    host = start(LD_PRELOAD=machine, STANDIN_TOTAL_MB=4, cpu_ops="SWIGLU")
    paths = tiny(layers=8, hidden=640)
    result = host(llama.compare_script, paths, llama.lengths(5, 1), stands_in=True)
    assert result.error <= llama.TOLERANCE["cpu"]
    assert min(result.counts["dispatches"], result.counts["cpu_splits"]) >= 2 * 3
    assert re.findall(r"It would fit with (.*?)\.", host.stderr) == ["-ngl 3"]


@pytest.mark.quick
def test_a_cached_plan_counts_together_with_those_that_are_loaded(start, tiny, machine):
    def beside(first, second):
        with llama.load(first) as model:
            llama.step(model, [1])
            return llama.compare(second, [[1]], stands_in=True)

    first, second = (tiny(layers=4, hidden=640, seed=seed) for seed in (0, 1))
    host = start(LD_PRELOAD=machine, STANDIN_TOTAL_MB=7)
    assert host(llama.compare, second, [[1]]).counts["cpu_splits"] == 0
    result = host(beside, first[0], second)
    assert result.error <= llama.TOLERANCE["cpu"]
    assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (1, 1)
    assert host.stderr.count("beside the 4 MB that are loaded") == 1


def test_what_cannot_be_compiled_is_told_before_compiling(cli, tiny, machine, tmp_path):
    def run(*arguments, **settings):
        model = tiny(layers=8, hidden=640)[0]
        settings |= {"LD_PRELOAD": machine, "device": "cpu", "context_mb": 1, "check": "fail"}
        return cli("run", model, "-p", "a", "-n", 1, "-c", 256, *arguments, **settings)

    assert_one_message(run(STANDIN_MEMORY_MB=100), 1, "MB of memory", "100 MB are free")
    refused = run(STANDIN_DISK_MB=4)
    assert_one_message(refused, 1, "need 8 MB", "4 MB are free")
    assert not list(tmp_path.rglob("*.graph"))
    assert (
        run(*re.search(r"(-ngl) (\d+)", refused.stderr).groups(), STANDIN_DISK_MB=4).returncode == 0
    )


def test_what_the_npu_cannot_map_is_refused_with_a_context_that_fits(cli, tiny, tmp_path):
    refused = cli("compile", tiny(**LONG)[0], "-c", 131072, "-o", tmp_path / "bundle")
    assert (refused.returncode, "4096 MB for its cache" in refused.stderr) == (1, True)
    cells = int(re.search(r"fit with -c (\d+) or -ngl 2\.", refused.stderr)[1])
    assert 3000 < cells / 32 < 3200
    explained = cli("explain", tiny(**LONG)[0], "-c", 131072).stdout
    assert re.search(r"no: .* 4,096 MB for its cache .* fit with -c \d+ or -ngl 2\.", explained)
    assert int(re.search(r"Flags +-c (\d+)", explained)[1]) == pytest.approx(cells, rel=0.01)
    assert not list(tmp_path.rglob("*.graph"))
