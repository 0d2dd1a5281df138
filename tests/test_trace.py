"""GGML_NPU_TRACE."""

import json
from collections import Counter

from support import llama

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


def test_a_trace_that_cannot_be_written_costs_one_warning(start, tiny, tmp_path):
    host = start(trace=tmp_path / "missing" / "trace.json")
    assert host(chat, tiny(layers=1)[0])["dispatches"]
    assert host.stderr.count("cannot write GGML_NPU_TRACE") == 1
