"""One library serves each layout of ggml, and refuses others."""

import ctypes as c
import json
import os
import re
import subprocess
import sys

import pytest
from support.llama import TOLERANCE
from support.places import ROOT, environment, llama_cpp, package_folder
from support.standin import compile_c

import ggml_npu
from benchmarks.conformance import matrix

HOSTS = {
    "conda-forge": (lambda: llama_cpp("lib/libggml.so"), "0.12.0", 2),
    "ggml-python": (lambda: package_folder("ggml") / "lib/libggml.so", "0.15.3", 2),
    "libggml-python": (lambda: package_folder("libggml") / "lib64/libggml.so", "0.20.2", 2),
    "llama-cpp-python": (lambda: package_folder("llama_cpp") / "lib/libggml.so", "1.0.0", 3),
}


class InitParams(c.Structure):
    _fields_ = (("size", c.c_size_t), ("memory", c.c_void_p), ("no_alloc", c.c_bool))


def multiply_in(path):
    """Loads the plugin as a C program would, and multiplies two matrices with it."""
    library = c.CDLL(str(path))

    def call(name, *arguments, result=c.c_void_p):
        function = getattr(library, f"ggml_{name}")
        function.restype = result
        return function(*(c.c_void_p(a) if isinstance(a, int) else a for a in arguments))

    registry = call("backend_load", os.fsencode(ggml_npu.plugin_path()))
    device = call("backend_reg_dev_get", registry, 0)
    backend = call("backend_dev_init", device, None)
    context = call("init", InitParams(1 << 20, None, True))
    a, b = (call("new_tensor_2d", context, 0, 2, 2) for _ in range(2))
    product = call("mul_mat", context, a, b)
    supported = call("backend_dev_supports_op", device, product, result=c.c_bool)
    graph = call("new_graph", context)
    call("build_forward_expand", graph, product)
    buffer = call("backend_alloc_ctx_tensors", context, backend)
    call("backend_tensor_set", a, (c.c_float * 4)(1, 2, 3, 4), 0, 16)
    call("backend_tensor_set", b, (c.c_float * 4)(5, 6, 7, 8), 0, 16)
    status = call("backend_graph_compute", backend, graph, result=c.c_int)
    call("backend_tensor_get", product, values := (c.c_float * 4)(), 0, 16)
    seen = {
        "version": call("version", result=c.c_char_p).decode(),
        "api": c.c_int.from_address(registry).value,
        "names": {
            call(f"backend_{kind}name", handle, result=c.c_char_p).decode()
            for kind, handle in (("", backend), ("dev_", device), ("buffer_", buffer))
        },
        "ran": (supported, status, list(values), ggml_npu.stats()["dispatches"]),
    }
    call("backend_buffer_free", buffer)
    call("backend_free", backend)
    call("backend_unload", registry)
    return seen


@pytest.mark.parametrize("target", ["cpu", "htp-newest"])
@pytest.mark.parametrize("name", HOSTS)
def test_registers_and_computes(start, name, target):
    path, version, api = HOSTS[name]
    host = start(target)
    assert host(multiply_in, path()) == {
        "version": version,
        "api": api,
        "names": {f"QNN-{target[:3].upper()}"},
        "ran": (True, 0, pytest.approx([17, 39, 23, 53]), 1),
    }
    assert host.close() == 0
    assert host.stdout == ""


@pytest.mark.parametrize("name", matrix.LAYOUTS)
@pytest.mark.xdist_group("upstream")
def test_a_model_gives_the_cpus_logits_in_each_layout(name, tiny, tmp_path):
    if name == "API 2":
        llama_cpp("lib")  # or the test is skipped
    outcome = matrix.compare(matrix.LAYOUTS[name](), tiny(layers=1)[0], "cpu")
    assert (outcome.dispatches, outcome.cpu_splits) == (4, 0)
    assert 0 < outcome.nmse <= TOLERANCE["cpu"]


def moved(accessor, slot):
    return {"MOVED": f"ggml_backend_{accessor}", "SLOT": slot}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"API": 3}, None),  # its tables are measured, whatever this says
        (moved("dev_supports_op", 9), None),  # where it really is
        (moved("dev_supports_op", 10), "a device layout"),
        (moved("reg_get_proc_address", 5), "a registry layout"),
        (moved("graph_compute_async", 9), "a backend layout"),
        (moved("buft_get_max_size", 5), "a buffer type layout"),
        (moved("buffer_clear", 7), "a buffer layout"),
        ({"BUFFER_SLOTS": 9}, "a buffer layout"),
        ({"BUFFER_SLOTS": 20}, "a buffer layout"),
        ({"PROPERTIES": 64}, "a device properties layout"),
        ({"TRAITS": 64}, "a type traits layout"),
        ({"SWAPPED": "graph", "SLOT": 5}, "a graph layout"),
        ({"SWAPPED": "tensor", "SLOT": 18}, "a tensor layout"),
        ({"OVERHEAD": 432}, "a tensor layout"),
        ({"VERSION": '"0.9.11"'}, "has ggml 0.9.11"),
        ({"VERSION": '"unknown"'}, "has ggml unknown"),
        ({"API": 1}, "backend API 1"),
        ({"API": 4}, "backend API 4"),
        ({"BACKENDS": 0}, "ggml_backend_load_all"),
        (None, "does not export ggml_version"),
    ],
    ids=str,
)
@pytest.mark.quick
def test_other_hosts_get_a_clear_refusal(tmp_path, changes, words):
    flags = [f"-D{name}={value}" for name, value in (changes or {}).items()]
    if changes is not None:
        ggml = HOSTS["libggml-python"][0]().parent
        flags += ["-Wl,--no-as-needed", f"-L{ggml}", f"-Wl,-rpath,{ggml}", "-lggml", "-lggml-base"]
    source = ROOT / "tests/standin/host.c"
    program = compile_c(source, tmp_path / "host", *flags, "-rdynamic", "-ldl")
    result = subprocess.run(
        [program, ggml_npu.plugin_path()],
        env=environment(device="cpu"),
        capture_output=True,
        text=True,
    )
    if words is None:
        assert (result.returncode, result.stderr) == (0, "")
    else:
        assert result.returncode == 3
        assert words in result.stderr
        assert len(result.stderr.splitlines()) == 1


@pytest.mark.quick
def test_the_library_needs_only_the_c_library():
    lines = subprocess.check_output(["ldd", ggml_npu.plugin_path()], text=True).splitlines()
    names = {os.path.basename(line.split()[0]).split(".so")[0] for line in lines}
    assert {name for name in names if "linux" not in name} <= {
        "libc",
        "libm",
        "libdl",
        "libpthread",
    }


def test_register_is_repeatable(start):
    def register_twice():
        import ggml

        return ggml_npu.register(), ggml_npu.register(), ggml.ggml_backend_dev_count()

    assert start()(register_twice) == ("QNN-CPU", "QNN-CPU", 2)


def test_register_explains_itself(start):
    host = start(qnn_dir="/nonexistent")
    with pytest.raises(ggml_npu.NpuError, match="import llama_cpp or ggml before"):
        host(ggml_npu.register)
    with pytest.raises(ggml_npu.NpuError, match=r"/nonexistent/libQnnCpu\.so does not exist"):
        host(lambda: __import__("ggml") and ggml_npu.register())


@pytest.mark.parametrize("layers", [99, 0])
def test_exec_needs_no_preloading_for_llama_cpp(tiny, tmp_path, layers):
    """As on Windows and Android, where only llama.cpp's own variables load the plugin."""
    script = "from ggml_npu import cli, host; host.program._preload = lambda: None; cli.main()"
    program = [llama_cpp("bin/llama-completion"), "-m", tiny(layers=1)[0], "-p", "a", "-n", "2"]
    program += ["-c", "256", "-t", "1", "-ngl", str(layers), "--no-op-offload"]
    result = subprocess.run(
        [sys.executable, "-c", script, "exec", "--", *program],
        env=environment(cache=tmp_path, stats=tmp_path / "stats"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stderr
    assert bool(json.loads((tmp_path / "stats").read_text())["dispatches"]) == bool(layers)
    assert ("nothing was offloaded" in result.stderr) == (not layers)
    assert ("QNN-CPU computed " in result.stderr) == bool(layers)


@pytest.mark.quick
def test_exec_keeps_the_layers_from_other_gpus_and_sums_up(cli, tiny, tmp_path):
    flags = ["-shared", "-fPIC", f"-I{ROOT / 'native'}", "-w"]
    gpu = compile_c(ROOT / "tests/standin/gpu.c", tmp_path / "gpu.so", *flags)
    program = [llama_cpp("bin/llama-completion"), "-m", tiny(layers=1)[0], "-p", "a", "-n", "2"]
    program += ["-c", "256", "-t", "1", "--ignore-eos"]
    ours = cli("exec", "--", *program, GGML_BACKEND_PATH=gpu, stats=tmp_path / "stats")
    count = json.loads((tmp_path / "stats").read_text())["splits"]
    assert (ours.returncode, count >= 2) == (0, True)
    last = ours.stderr.splitlines()[-1]
    assert last == f"ggml-npu: QNN-CPU computed every graph that it was given ({count})."
    both = cli("exec", "--", *program, "-dev", "QNN-CPU,OtherGPU", GGML_BACKEND_PATH=gpu)
    assert (both.returncode, "the other GPU was given a share" in both.stderr) == (9, True)


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"cpu_ops": "ROPE,SWIGLU"}, r"It left some ops to the CPU: ROPE, SWIGLU"),
        ({"python": "false"}, r"computed 0 of (\d+) graphs, and ggml's CPU stood in for \1"),
    ],
)
def test_execs_last_line_says_what_the_cpu_did(cli, tiny, settings, ending):
    program = [llama_cpp("bin/llama-completion"), "-m", tiny(layers=1)[0], "-p", "a", "-n", "2"]
    result = cli("exec", "--", *program, "-c", "256", "-t", "1", **settings)
    assert re.fullmatch(rf"ggml-npu: QNN-CPU .*{ending}\.", result.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "settings", "device"),
    [
        ([], {}, "QNN-CPU"),
        ([], {"LLAMA_ARG_DEVICE": "mine"}, "mine"),
        (["--rpc", "127.0.0.1:1"], {}, ""),
        (["-dev", "none"], {}, ""),
    ],
)
def test_exec_leaves_the_users_own_choice_of_devices(cli, arguments, settings, device):
    result = cli("exec", "sh", "-c", "printf %s $LLAMA_ARG_DEVICE''", "sh", *arguments, **settings)
    assert result.stdout == device


@pytest.mark.quick
def test_no_documented_command_loads_the_plugin_without_naming_its_device():
    """llama.cpp then fails if the device is not there, and never uses the CPU in silence."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    pieces = [each for page in pages for each in re.split(r"\n\s*\n", page.read_text())]
    starts = [each for each in pieces if "GGML_BACKEND_PATH=" in each]
    assert starts
    assert [each for each in starts if not re.search("-dev |LLAMA_ARG_DEVICE=", each)] == []
