"""Switches off the compiler's defences against fp16."""

import os

from support.extensions import install

_IMPORTS = """
from ggml_npu.compiler import lowering
from ggml_npu.frontend import dataflow
from ggml_npu.htp.registry import REPAIRS
from ggml_npu.lower.attention import kv_attention, softmax
from ggml_npu.passes import exponents, scales
"""
_WITHOUT = {
    "watch": "lowering.find_watched = lowering.watch_inputs = lambda *_: {}",
    "watch of indices": "lowering.watch_indices = lambda *_: None",
    "scales": "lowering.find_exponents = lambda _: {}",
    "scaled epsilon": "scales._LEAST_EPSILON = 1e7",
    "precision flags": "exponents._flagged = lambda _: []",
    "lifts": "scales.lift_of = lambda _: 0",
    "centred scores": "kv_attention.needs_centring = softmax.needs_centring = lambda *_: False",
    "centred biases": "lowering.centre_biases = lambda *_: None",
    "changes of state": "dataflow.write_as_change = lambda *_: False",
}


def without(host, site, *defences):
    """For a host whose compiler has not started. One of HTP's repairs may be named too."""

    def extend_path():
        os.environ["PYTHONPATH"] += f":{site}"

    lines = (_WITHOUT.get(name, f"del REPAIRS[{name!r}]") for name in defences)
    install(site, _IMPORTS + "\n".join(lines))
    host(extend_path)
    return host
