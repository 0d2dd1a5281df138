"""Sources for `extensions.install` that break single graphs on QNN's CPU backend."""

# In one window, each of 32 tokens sees the old cells that the last does. Only padding shows that.
PADDED = """
from ggml_npu.lower.attention import kv_attention

right = kv_attention._as_layers

def attend(g, attention, queries, mask):
    if attention.masks[0].shape[2:] == (32, 1024):
        last = g.slice(g.slice(mask, 3, 0, 1024), 2, 31, 32)
        mask = g.concat([g.concat([last] * 32, 2), g.slice(mask, 3, 1024, 1056)], 3)
    return right(g, attention, queries, mask)

kv_attention._as_layers = attend
"""

# A chunk of 128 tokens attends rightly, but leaves rows in the cache that are half too large.
WRONG_ROWS = """
from ggml_npu.frontend.ports import Ports
from ggml_npu.lower.attention import kv_attention

right = kv_attention._as_layers

def attend(g, attention, queries, mask):
    def cache_rows(view, indices, rows, order):
        Ports.cache_rows(g.ports, view, indices, g.mul(rows, 1.5), order)

    if queries.shape[1] == 128:
        g.ports.cache_rows = cache_rows
    return right(g, attention, queries, mask)

kv_attention._as_layers = attend
"""

WRONG_SCALE = """
from ggml_npu import lowers

@lowers("SCALE", params="ff")
def scale(g, node, factor, bias):
    return g.mul(g.read(node.src(0)), factor + 1)
"""

# Beyond 512 cells, a decode attends with queries that are half too large.
LATE = """
from ggml_npu.lower.attention import kv_attention

right = kv_attention._as_layers

def attend(g, attention, queries, mask):
    is_wrong = attention.masks[0].shape[2:] == (1, 1024)
    return right(g, attention, g.mul(queries, 1.5) if is_wrong else queries, mask)

kv_attention._as_layers = attend
"""

# The emulator accepts every graph, and compiles none.
UNCOMPILABLE = """
from ggml_npu.emulator import binary
from ggml_npu.errors import NpuError

def write(graphs):
    raise NpuError("this compiler is broken")

binary.write = write
"""
