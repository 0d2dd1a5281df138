"""Builds and runs small graphs with ggml-python, on QNN and on ggml's CPU."""

import ctypes as c
import functools
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

import ggml_npu
from support.numbers import TOLERANCE, nmse, quantize

PLAIN = {"F32": np.float32, "F16": np.float16, "I32": np.int32, "I64": np.int64}


class Refused(Exception):
    pass


class Failed(Exception):
    pass


@functools.cache
def bindings():
    import ggml

    ggml_npu.register()
    return ggml


class Graph:
    """`g.add(a, b)` is `ggml_add(context, a, b)`. Lengths are in ggml's order, innermost first.

    On the CPU, weights are expanded to F32: ggml would otherwise quantise the activations too.
    """

    def __init__(self, build, on_qnn=True, seed=0):
        ggml = self.ggml = bindings()
        self.on_qnn = on_qnn
        self.random = np.random.default_rng(seed)
        self.leaves = []
        self.contents = []
        self._buffers, self._batches = [], []
        self._contexts = [
            ggml.ggml_init(ggml.ggml_init_params(1 << 22, None, True)) for _ in range(3)
        ]
        self.context, self._inputs, self._weights = self._contexts
        name = ggml_npu.register() if on_qnn else "CPU"
        self.backend = ggml.ggml_backend_init_by_name(name.encode(), None)
        self._cpu = ggml.ggml_backend_init_by_name(b"CPU", None)

        results = build(self)
        self.outputs = list(results) if isinstance(results, tuple | list) else [results]
        self.graph = ggml.ggml_new_graph(self.context)
        for output in self.outputs:
            ggml.ggml_set_output(output)
            if output.contents.view_src:  # the allocator looks only at the root
                ggml.ggml_set_output(output.contents.view_src)
            ggml.ggml_build_forward_expand(self.graph, output)
        count = ggml.ggml_graph_n_nodes(self.graph)
        self.nodes = [ggml.ggml_graph_node(self.graph, i) for i in range(count)]
        self._allocate_leaves()
        self.refused = [
            ggml.ggml_op_desc(node).decode()
            for node in self.nodes
            if not ggml.ggml_backend_supports_op(self.backend, node)
        ]
        backends = [self.backend, self._cpu] if on_qnn else [self._cpu]
        array = (c.c_void_p * len(backends))(*backends)
        self.scheduler = ggml.ggml_backend_sched_new(array, None, len(backends), 4096, False, True)
        for node in self.nodes if on_qnn and not self.refused else []:
            ggml.ggml_backend_sched_set_tensor_backend(self.scheduler, node, self.backend)
        assert ggml.ggml_backend_sched_alloc_graph(self.scheduler, self.graph)
        for leaf, stored in self._batches:
            self.set(leaf, stored)

    def __getattr__(self, name):
        return functools.partial(getattr(self.ggml, f"ggml_{name}"), self.context)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ggml.ggml_backend_sched_free(self.scheduler)
        for buffer in self._buffers:
            self.ggml.ggml_backend_buffer_free(buffer)
        for context in self._contexts:
            self.ggml.ggml_free(context)
        self.ggml.ggml_backend_free(self.backend)
        self.ggml.ggml_backend_free(self._cpu)

    # Leaves

    def array(self, values, type="F32", weight=False):
        """A leaf with these values, whose shape is in NumPy's order."""
        values = np.asarray(values)
        if type in PLAIN:
            stored = values.astype(PLAIN[type])
        else:
            stored, exact = quantize(values, type)
        if weight and not self.on_qnn and type not in ("I32", "I64"):
            stored, type = stored.astype(np.float32) if type in PLAIN else exact, "F32"
        lengths = (c.c_int64 * values.ndim)(*reversed(values.shape))
        context = self._weights if weight else self._inputs
        leaf = self.ggml.ggml_new_tensor(context, Type[type], values.ndim, lengths)
        self.leaves.append(leaf)
        self.contents.append(stored)
        return leaf

    def batch(self, values, type="F32"):
        """A leaf that ggml allocates with the graph, as it does a model's inputs."""
        stored = np.asarray(values).astype(PLAIN[type])
        lengths = (c.c_int64 * stored.ndim)(*reversed(stored.shape))
        leaf = self.new_tensor(Type[type], stored.ndim, lengths)
        self.ggml.ggml_set_input(leaf)
        self._batches.append((leaf, stored))
        return leaf

    def x(self, *lengths, type="F32", scale=1.0):
        return self.array(scale * self.random.standard_normal(lengths[::-1]), type)

    def weight(self, *lengths, type="F32"):
        values = self.random.standard_normal(lengths[::-1]) / np.sqrt(lengths[0])
        return self.array(values, type, weight=True)

    def ints(self, values, type="I32"):
        return self.array(values, type)

    def causal(self, cells, tokens, type="F16"):
        visible = np.tri(tokens, cells, cells - tokens, dtype=bool)
        return self.array(np.where(visible, 0, -np.inf), type)

    def _allocate_leaves(self):
        for context in (self._inputs, self._weights):
            if buffer := self.ggml.ggml_backend_alloc_ctx_tensors(context, self.backend):
                self._buffers.append(buffer)
                if context == self._weights:
                    self.ggml.ggml_backend_buffer_set_usage(buffer, 1)
        for leaf, stored in zip(self.leaves, self.contents, strict=True):
            self.set(leaf, stored)

    # Running

    def set(self, tensor, stored, offset=0):
        stored = np.ascontiguousarray(stored)
        if stored.size:
            self.ggml.ggml_backend_tensor_set(tensor, stored.ctypes.data, offset, stored.nbytes)

    def bytes_of(self, tensor):
        data = np.zeros(self.ggml.ggml_nbytes(tensor), np.uint8)
        if data.size:
            self.ggml.ggml_backend_tensor_get(tensor, data.ctypes.data, 0, data.size)
        return data

    def get(self, tensor):
        data, about = self.bytes_of(tensor), tensor.contents
        type, shape = Type(about.type), about.ne[:][::-1]
        if not data.size:
            return np.zeros(shape, np.float32)
        if type.name in PLAIN:
            return np.ndarray(shape, PLAIN[type.name], data, 0, about.nb[:][::-1]).copy()
        return dequantize(data, type).reshape(shape)

    def run(self):
        status = self.ggml.ggml_backend_sched_graph_compute(self.scheduler, self.graph)
        if status:
            raise Failed(status)
        return [self.get(output) for output in self.outputs]


@dataclass
class Comparison:
    actual: list
    expected: list
    counts: dict  # how far each of the plugin's counters moved

    @property
    def error(self):
        return max(nmse(a, e) for a, e in zip(self.actual, self.expected, strict=True))


def counted(function):
    before = ggml_npu.stats()
    result = function()
    return result, {name: count - before[name] for name, count in ggml_npu.stats().items()}


def comparison(actual, expected, counts, stands_in):
    """ggml's CPU would agree with itself, so a test must say if that may stand in."""
    assert stands_in or not counts["cpu_splits"], f"ggml's CPU stood in: {counts}"
    return Comparison(actual, expected, counts)


def compare(build, seed=0, partly=False, stands_in=False):
    """Runs the graph on both. Unless `partly`, QNN must take every node."""
    with Graph(build, on_qnn=False, seed=seed) as reference:
        expected, counts = counted(reference.run)
        assert not counts["dispatches"]
    with Graph(build, seed=seed) as g:
        if g.refused and not partly:
            raise Refused(g.refused)
        actual, counts = counted(g.run)
    return comparison(actual, expected, counts, stands_in)


def product(g):
    return g.mul_mat(g.weight(64, 48), g.x(64, 3))


def compiles(host, build=product, target="cpu", **options):
    """How many graphs it takes to get the right result."""
    result = host(compare, build, **options)
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE[target]
    return result.counts["compiles"]
