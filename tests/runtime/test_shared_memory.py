"""Mem handles. x86 QNN cannot register memory, so that part runs on the stand-ins."""

import ctypes as c
import struct

import numpy as np
import pytest
from support import graphs, llama, standin
from support.graphs import Failed, Graph, counted
from support.numbers import TOLERANCE, nmse


@pytest.fixture
def host(start, shared_memory):
    host = start(**shared_memory)
    yield host
    assert host(standin.counts)["violations"] == 0, host.stderr


def layer(g):
    return g.add(g.mul_mat(g.weight(64, 48, type="Q4_0"), g.x(64, 3)), g.x(48, 3))


def assert_nothing_left(counts):
    assert counts["frees"] == counts["allocations"] > 0
    assert counts["deregistrations"] == counts["registrations"] > 0
    assert counts["contexts freed"] == counts["contexts"] > 0


@pytest.mark.quick
def test_inputs_bind_by_handle_once_with_no_copy(host):
    def run_three_times():
        with Graph(layer) as g:
            return [counted(g.run)[1] for _ in range(3)]

    runs = host(run_three_times)
    assert [run["registrations"] for run in runs] == [4, 0, 0]  # the result's peak is one
    assert [run["bytes_copied"] for run in runs] == [48 * 3 * 4] * 3  # the output's commit alone
    assert host(standin.counts)["bytes by client buffer"] == 0
    assert host(graphs.compare, layer).error <= TOLERANCE["htp"]


@pytest.mark.parametrize("flash", [True, False], ids=["flash", "plain"])
def test_a_decode_step_copies_no_kv_tensor(host, tiny, flash):
    def last_step(path):
        with llama.load(path, flash_attn=flash, n_ctx=1024) as model:
            for turn in llama.CHAT[:2]:
                llama.step(model, turn)
            return counted(lambda: llama.step(model, llama.CHAT[2]))

    path = tiny()[0]
    logits, counts = host(last_step, path)
    smallest_kv_window = 256 * 48 * 2
    assert (counts["dispatches"], counts["registrations"]) == (1, 0)
    assert counts["bytes_copied"] < smallest_kv_window / 4
    assert host(standin.counts)["bytes by client buffer"] == 0
    expected = host(llama.chat, path, llama.CHAT[:3], on_qnn=False, flash_attn=flash)[-1]
    assert nmse(logits, expected) <= 1e-4


def test_fifty_load_and_free_cycles_leave_nothing_behind(host, tiny):
    path = tiny(layers=1)[0]
    _, counts = host(counted, lambda: [llama.chat(path, [[1]], n_ctx=256) for _ in range(50)])
    assert (counts["dispatches"], counts["compiles"]) == (50, 1)
    assert_nothing_left(host(standin.counts))


def test_handles_go_with_their_buffer_while_the_graph_stays(host):
    def no_weights(g):
        return g.add(g.x(64, 3), g.x(64, 3))

    def overlap():
        with Graph(no_weights) as kept:
            kept.run()
            for _ in range(3):
                assert graphs.compare(no_weights).counts["compiles"] == 0
            return standin.counts()

    counts = host(overlap)
    assert counts["registrations"] - counts["deregistrations"] == 4
    assert_nothing_left(host(standin.counts))


def test_two_views_at_one_offset(host):
    def build(g):
        x = g.x(64, 4)
        return g.add(x, g.view_1d(x, 64, 0))

    assert host(graphs.compare, build).error <= TOLERANCE["htp"]


def test_a_failed_run_changes_no_tensor(host):
    def build(g):
        cache = g.x(32, 8, type="F16")
        return g.set_rows(cache, g.x(32, 2), g.ints([1, 5], "I64")), g.scale_inplace(g.x(32), 2.0)

    def fail_then_run():
        with Graph(build) as g:
            states = [[g.get(output) for output in g.outputs]]
            standin.fail_once("graphExecute", 6001)
            with pytest.raises(Failed):
                g.run()
            return [*states, [g.get(output) for output in g.outputs], g.run()]

    before, after_failure, after_success = host(fail_then_run)
    assert all(map(np.array_equal, before, after_failure))
    assert not any(map(np.array_equal, before, after_success))
    assert "error 6001" in host.stderr


@pytest.mark.parametrize(("call", "words"), [("rpcmem_alloc", "no shared"), ("memRegister", "map")])
def test_client_buffers_take_over_when_sharing_fails(start, shared_memory, call, words):
    host = start(**shared_memory, **{f"STANDIN_FAIL_{call}".upper(): 8003})
    result = host(graphs.compare, layer)
    assert result.counts["dispatches"] == 1
    assert result.error <= TOLERANCE["htp"]
    assert host(standin.counts)["bytes by handle"] == 0
    assert host.stderr.count(words) == 1


def register_directly(changes):
    """The stand-in's answer to a right descriptor with these fields changed."""
    provider, rpcmem = c.CDLL("libQnnHtp.so"), c.CDLL("libcdsprpc.so")
    rpcmem.rpcmem_alloc.restype = c.c_void_p
    providers = c.POINTER(c.POINTER(c.c_void_p))()
    provider.QnnInterface_getProviders(c.byref(providers), c.byref(c.c_uint32()))
    register = c.CFUNCTYPE(c.c_uint64, *[c.c_void_p] * 4)(providers[0][5 + 35])
    provider.standin_any_context.restype = c.c_void_p
    with Graph(layer) as g:
        g.run()
        file = rpcmem.rpcmem_to_fd(c.c_void_p(rpcmem.rpcmem_alloc(25, 1, 4096)))
        f = {"kind": 1, "size": 4096, "file": file, "offset": 128, "type": 2, "times": 1} | changes
        custom = c.create_string_buffer(
            struct.pack("IQiQ", f["kind"], f["size"], f["file"], f["offset"])
        )
        shape = (c.c_uint32 * 1)(256)
        descriptor = struct.pack(
            "IPPIIPQ", 1, c.addressof(shape), 0, 0x232, f["type"], c.addressof(custom), 0
        )
        context = f.get("context", provider.standin_any_context())
        return [register(context, descriptor, 1, c.byref(c.c_void_p())) for _ in range(f["times"])][
            -1
        ]


def test_the_stand_in_rejects_wrong_descriptors(start, shared_memory):
    host = start(**shared_memory)
    assert host(register_directly, {}) == 0
    for changes in (
        {"kind": 0},
        {"size": 1024},
        {"file": 0},
        {"offset": 3200},
        {"type": 1},
        {"context": 8},
        {"times": 2},
    ):
        assert host(register_directly, changes) != 0, changes
