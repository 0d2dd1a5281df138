"""GGML_NPU_TRACE."""

import ctypes as c
import json
from collections import Counter

import pytest
from support import llama
from support.graphs import Graph
from support.places import qnn_folder

import ggml_npu


def chat(path):
    llama.chat(path, [[1, 70, 71], [80]])
    return ggml_npu.stats()


def test_trace_has_every_stage_of_every_dispatch(start, tiny, tmp_path, target):
    path = tmp_path / "a träce.json"
    host = start(target, trace=path)
    counts = host(chat, tiny(layers=1)[0])
    unfinished = path.read_text()
    assert host.close() == 0
    events = json.loads(path.read_text())
    assert json.loads(unfinished + "]") == events  # what a crash leaves is all but the bracket

    spans = [event for event in events if event["ph"] == "X"]
    seen = Counter(span["name"] for span in spans)
    assert seen["bind"] == seen["execute"] == seen["commit"] == counts["dispatches"] > 0
    assert seen["compile"] == seen["load"] > 0 and seen["split"] == counts["splits"]
    executions = [span for span in spans if span["name"] == "execute"]
    assert sum(span["dur"] for span in executions) >= counts["execute_us"]
    splits = [(span["ts"], span["ts"] + span["dur"]) for span in spans if span["name"] == "split"]
    for span in executions:
        assert any(start <= span["ts"] <= span["ts"] + span["dur"] <= end for start, end in splits)

    profiled = {event["ts"] for event in events if event.get("cat") == "qnn"}
    if target != "cpu":  # QNN's CPU backend gives no events
        assert {span["ts"] for span in executions} <= profiled


@pytest.mark.quick
def test_a_trace_that_cannot_be_written_costs_one_warning(start, tiny, tmp_path):
    host = start(trace=tmp_path / "missing" / "trace.json")
    assert host(chat, tiny(layers=1)[0])["dispatches"]
    assert host.stderr.count("cannot write GGML_NPU_TRACE") == 1


def profiles_made(library):
    """Counts through QNN's own table of functions, while one node runs."""
    providers, made = c.POINTER(c.c_void_p)(), []
    c.CDLL(library).QnnInterface_getProviders(c.byref(providers), c.byref(c.c_uint32()))
    slot = c.c_void_p.from_address(providers[0] + 40 + 28 * 8)
    signature = c.CFUNCTYPE(c.c_uint64, c.c_void_p, c.c_uint32, c.c_void_p)
    create = signature(slot.value)
    counting = signature(lambda *arguments: made.append(1) or create(*arguments))
    with Graph(lambda g: g.add(g.array([1]), g.array([2]))) as graph:
        slot.value = c.cast(counting, c.c_void_p).value
        graph.run()
    return len(made), ggml_npu.stats()["dispatches"]


def test_qnn_profiles_only_for_a_trace(start, tmp_path):
    library = str(qnn_folder() / "libQnnHtp.so")
    assert start("htp")(profiles_made, library) == (0, 1)
    assert start("htp", trace=tmp_path / "trace.json")(profiles_made, library) == (2, 1)
