"""One library serves four builds of ggml, and refuses others."""

import ctypes as c
import json
import os
import subprocess
import sys

import pytest
from support.places import ROOT, environment, llama_cpp, package_folder
from support.standin import compile_c

import ggml_npu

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


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"API": 3}, None),
        ({"API": 3, "SLOTS": 14}, None),
        ({"API": 3, "SLOTS": 9}, "buffer layout"),
        ({"API": 3, "SLOTS": 20}, "buffer layout"),
        ({"VERSION": '"0.9.11"'}, "has ggml 0.9.11"),
        ({"VERSION": '"unknown"'}, "has ggml unknown"),
        ({"API": 1}, "backend API 1"),
        ({"API": 4}, "backend API 4"),
        ({"OVERHEAD": 432}, "tensor layout"),
        ({"BACKENDS": 0}, "ggml_backend_load_all"),
        ({"ggml_version": "older_than_that"}, "does not export ggml_version"),
    ],
)
def test_other_hosts_get_a_clear_refusal(tmp_path, changes, words):
    defines = {"VERSION": '"0.12.0"', "API": 2, "OVERHEAD": 368, "BACKENDS": 1, "SLOTS": 11}
    flags = [f"-D{name}={value}" for name, value in (defines | changes).items()]
    program = compile_c(
        ROOT / "tests/standin/host.c", tmp_path / "host", *flags, "-rdynamic", "-ldl"
    )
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
    program += ["-c", "256", "-t", "1", *(["-ngl", "99"] if layers else ["-dev", "none"])]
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
