"""A ggml program: host.py [register | variable | idle] [WIDTH]

It computes a feed-forward block on QNN and on ggml's CPU, and prints the error and the counters.
"""

import ctypes as c
import json
import os
import sys
from pathlib import Path

import numpy as np

import ggml_npu
from ggml_npu.host.tensors import F32, Ggml, InitParams, Usage

sys.path.insert(0, str(Path(__file__).with_name("standin")))
from ggml.ggml import lib

call = Ggml(lib).call


def compute(device, width):
    backend, random = call("backend_init_by_name", device, 0), np.random.default_rng(0)
    weights, rest = (call("init", InitParams(1 << 20, None, True)) for _ in range(2))
    up, down = (call("new_tensor_2d", weights, F32, width, width) for _ in range(2))
    x = call("new_tensor_2d", rest, F32, width, 3)
    hidden = call("silu", rest, call("mul_mat", rest, up, x))
    y = call("add", rest, call("mul_mat", rest, down, hidden), x)
    call("build_forward_expand", graph := call("new_graph", rest), y)
    call(
        "backend_buffer_set_usage",
        call("backend_alloc_ctx_tensors", weights, backend),
        Usage.WEIGHTS,
    )
    if not call("backend_supports_op", backend, y, result=c.c_bool):
        sys.exit(f"{device} refuses the graph")
    call("backend_alloc_ctx_tensors", rest, backend)
    for tensor, rows, scale in ((up, width, width**-0.5), (down, width, width**-0.5), (x, 3, 1)):
        data = random.standard_normal((rows, width), np.float32) * np.float32(scale)
        call("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)
    if call("backend_graph_compute", backend, graph, result=c.c_int):
        sys.exit(3)
    result = np.empty((3, width), np.float32)
    call("backend_tensor_get", y, result.ctypes.data, 0, result.nbytes)
    return result


def main(way="register", width="64"):
    if way == "register":
        device = ggml_npu.register()
    else:  # as llama.cpp does
        call("backend_load_all")
        device = os.environ["LLAMA_ARG_DEVICE"]
    if way != "idle":
        ours, theirs = compute(device, int(width)), compute("CPU", int(width))
        nmse = float(((ours - theirs) ** 2).sum() / (theirs**2).sum())
        print(json.dumps({"device": device, "nmse": nmse} | ggml_npu.stats()))


if __name__ == "__main__":
    main(*sys.argv[1:])
