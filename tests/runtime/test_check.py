"""GGML_NPU_CHECK."""

import contextlib
import json
import os

import numpy as np
import pytest
from support import llama
from support.defences import without
from support.extensions import install, switch_off
from support.faults import PADDED, WRONG_ROWS, WRONG_SCALE
from support.graphs import Failed, Graph, compare, compiles

from ggml_npu.runtime import measure_error


def extend_path(site):
    os.environ["PYTHONPATH"] += f":{site}"


@pytest.fixture
def checked(start, tmp_path):
    """Starts a host, with a faulty package if its source is given. It can count its checks."""

    def checked(check, source=None, target="cpu", **settings):
        if source:
            install(tmp_path / "site", source)
        trace = tmp_path / "trace.json"
        host = start(target, check=check, trace=trace, **settings)
        host(extend_path, tmp_path / "site")
        events = lambda: json.loads(trace.read_text() + "]")  # noqa: E731
        host.checks = lambda: sum(event["name"] == "reference" for event in events())
        return host

    return checked


def decodes(path, filled, steps, outputs=slice(-1, None), **options):
    """Whether each step succeeds, from a cache that ggml's CPU filled."""
    with contextlib.closing(llama.Sequences(path, on_qnn=False, **options)) as sequences:
        sequences.decode([filled])
        state = sequences.save()

    def succeeds(tokens):
        sequences.restore(state)
        with contextlib.suppress(AssertionError):
            return sequences.decode([tokens], outputs) is not None
        return False

    with contextlib.closing(llama.Sequences(path, **options)) as sequences:
        return list(map(succeeds, steps))


def test_each_graph_is_checked_once_and_stays_right(checked, tiny):
    paths = tiny(layers=1, types=("Q4_0", "F16"))
    turns = [[5] * 3, [6], [7], [8] * 9, [9] * 32, [10] * 32]  # padded, one token, full
    for checks in 3, 0:
        host = checked("fail")
        result = host(llama.compare, paths, turns, flash_attn=False)  # values lie transposed
        assert result.counts["dispatches"] == 6 and result.error < llama.TOLERANCE["cpu"]
        assert host.checks() == checks and host.close() == 0


def test_a_fault_that_needs_padding_is_found(checked, tiny):
    host = checked("fail", PADDED)
    assert host(decodes, tiny(layers=1)[0], 520, [32, 20, 20, 1]) == [True, False, False, True]
    assert "the graph for 32 tokens and 1024 cells gives wrong results" in host.stderr
    assert '"result_' in host.stderr and "verify MODEL.gguf -c 1024 --device cpu" in host.stderr


def steps_after(paths, steps):
    """Each from the same cache."""
    state = llama.filled_state(paths[1], 520)

    def script(sequences):
        return [sequences.restore(state) or sequences.decode([n], slice(None)) for n in steps]

    return llama.compare_script(paths, script, stands_in=True)


def test_a_wrong_graphs_results_are_never_used(checked, tiny):
    paths = tiny(layers=1)
    for _ in range(2):  # each process tries it three times
        host = checked("warn", PADDED)
        result = host(steps_after, paths, [20] * 5)
        assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (3, 5)
        assert result.error <= llama.TOLERANCE["cpu"]
        assert host.stderr.count("warning: the graph for 32 tokens") == 1 and host.close() == 0
    assert checked("off", PADDED)(steps_after, paths, [20]).error > 1e-3


def test_one_bad_prompt_does_not_ban_a_graph(checked, tiny):
    paths, host = tiny(layers=1), checked("warn", PADDED)
    assert host(steps_after, paths, [20]).counts["cpu_splits"] == 1 and host.close() == 0
    later = checked("warn", PADDED)
    result = later(steps_after, paths, [32] * 6)
    assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (6, 0)
    assert later.checks() == 4  # it was a suspect for so long


def test_a_batch_with_no_output_is_judged_by_its_cache_rows(checked, tiny):
    host = checked("warn", WRONG_ROWS)
    assert host(decodes, tiny(layers=1)[0], 4, [140, 140, 12], slice(0)) == [True] * 3
    (warning,) = [line for line in host.stderr.splitlines() if "ggml-npu: warning" in line]
    assert "for 128 or 32 tokens" in warning and '"cache_' in warning and "of 0.25" in warning


@pytest.mark.quick
def test_one_tokens_other_expert_is_forgiven_and_nothing_gross():
    expected = np.random.default_rng(0).standard_normal((32, 64))

    def error(tokens, factor):
        actual = expected.copy()
        actual[tokens] *= factor
        return measure_error(actual, expected, 32, is_fp16=True, forgives=True)

    assert error([5], 1.4) == 0
    assert error([5], 2) == pytest.approx(1, 0.01)
    assert error(slice(0, 32, 4), 1.4) > 0.02
    assert error(slice(None), 1.2) == pytest.approx(0.04, 0.01)


def test_an_overflow_in_experts_that_no_watch_saw_fails_the_check(start, tiny, tmp_path):
    gains = ("blk.0.ffn_gate_exps", 100), ("blk.0.ffn_up_exps", 1000), ("blk.0.ffn_down_exps", 1e-5)
    host = without(start("emulator", check="warn"), tmp_path / "site", "watch")
    paths = tiny(layers=1, experts=(4, 2), gains=gains)
    script = llama.lengths(20, outputs=slice(None))
    result = host(llama.compare_script, paths, script, stands_in=True)
    assert result.counts["cpu_splits"] == 1 and result.error <= llama.TOLERANCE["cpu"]
    assert "gives wrong results" in host.stderr


def test_htps_mask_fault_is_caught_without_its_repair(checked, tiny, tmp_path):
    path = tiny(layers=1, kv_heads=1, head_size=32)[0]
    switch_off(tmp_path / "site", "stack_rows_in_blocks")
    host = checked("fail", target="htp")
    assert host(decodes, path, 3500, [20, 1], n_ctx=4096, n_batch=4096) == [False, True]
    assert "32 tokens and 4096 cells gives wrong results on QNN-HTP" in host.stderr


def test_state_that_changes_in_place_changes_once_and_is_compared(checked):
    def doubles():
        with Graph(lambda g: g.scale_inplace(g.array(np.ones(16)), 2.0)) as g:
            return g.run()[0].ravel().tolist()

    assert checked("fail")(doubles) == [2.0] * 16
    with pytest.raises(Failed):
        checked("fail", WRONG_SCALE)(doubles)


def test_weights_in_many_slabs_raise_no_alarm(checked):
    def products(g):
        experts, ids = g.weight(64, 40, 3, type="Q4_0"), g.ints([[2, 0], [1, 2]])
        wide = g.mul_mat(g.weight(4096, 1100, type="Q4_0"), g.x(4096, 3))
        return wide, g.mul_mat_id(experts, g.x(64, 2, 2), ids)

    host = checked("fail")
    assert host(compare, products).counts["dispatches"] == host.checks() == 1
    assert "warning" not in host.stderr


def test_a_row_out_of_range_is_still_an_error_and_no_crash(checked):
    host = checked("fail")
    with pytest.raises(Failed):
        host(lambda: Graph(lambda g: g.get_rows(g.x(8, 9), g.ints([0, 9]))).run())
    assert "row 9 of a tensor with 9 rows" in host.stderr


def test_a_bundle_is_checked_in_each_process_and_never_written(checked, cli, tiny, tmp_path):
    path, bundle = tiny(layers=1)[0], tmp_path / "bundle"
    assert cli("compile", path, "-c", 256, "-o", bundle, device="cpu", check="fail").returncode == 0
    before = {file: file.read_bytes() for file in bundle.iterdir()}
    host = checked("fail", cache=bundle, python="/nonexistent")
    host(llama.chat, path, n_ctx=256)
    assert host.checks() == 2 and host.close() == 0
    assert {file: file.read_bytes() for file in bundle.iterdir()} == before


def test_only_an_npu_is_checked_by_default(checked, shared_memory):
    # The stand-ins make it an NPU. The simulator's verdict does not count for that.
    npu = {name: value for name, value in shared_memory.items() if name != "check"}
    for check, settings, checks in ("", {}, 0), ("warn", {}, 1), ("", npu, 1):
        host = checked(check, target="htp", **settings)
        compiles(host, target="htp")
        assert host.checks() == checks and host.close() == 0
