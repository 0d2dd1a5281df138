"""What the speed rests on, by counts that do not vary. Times are in benchmarks/performance."""

import ctypes as c
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import llama
from support.graphs import counted
from support.places import ROOT, qnn_folder
from support.standin import compile_c

from benchmarks.performance import alternatives, measure, peer, sections, shape
from ggml_npu.compiler.passes import fuse
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target


@pytest.mark.parametrize("check", ["off", "fail"])
def test_a_warm_token_allocates_nothing_and_starts_no_python(start, tiny, tmp_path, check):
    def watch(path, library):
        watching, count = (
            c.c_long.in_dll(c.CDLL(library), n) for n in ("watching", "plugin_allocations")
        )
        with llama.load(path) as model:
            watching.value = 1
            llama.step(model, [1])
            cold, count.value = count.value, 0
            counts = counted(lambda: [llama.step(model, [token]) for token in range(5, 25)])[1]
            return cold, count.value, counts

    library = compile_c(
        ROOT / "tests/standin/allocations.c", tmp_path / "count.so", "-shared", "-fPIC"
    )
    cold, warm, counts = start(LD_PRELOAD=library, check=check)(watch, tiny()[0], str(library))
    assert cold > 0
    assert (warm, counts["compile_us"], counts["dispatches"]) == (0, 0, 20)


def ops_of(target, build):
    g = Builder(Target.of(target))
    graph = g.finish(
        [g.output(value) for value in build(g, g.input((4, 64), g.target.compute_type))]
    )
    return Counter(op.type for op in fuse(g, graph).ops if op.type != "Reshape")


def normed(g, x):
    plain = [g.constant(np.ones(64)), g.constant(np.zeros(64))]
    return g.op("RmsNorm", [x, *plain], epsilon=1e-5, axes=[1])


def test_a_norm_takes_its_weight_unless_its_own_result_is_needed():
    def weighted(g, x):
        return [g.mul(normed(g, x), g.constant(np.arange(64)))]

    assert ops_of("QNN-HTP", weighted) == {"RmsNorm": 1}
    both = ops_of("QNN-HTP", lambda g, x: [*weighted(g, x), normed(g, x)])
    assert both == {"RmsNorm": 1, "ElementWiseMultiply": 1}


@pytest.mark.parametrize(("target", "products"), [("QNN-CPU", 1), ("QNN-HTP", 3)])
def test_projections_of_one_input_merge_where_that_is_faster(target, products):
    ops = ops_of(
        target, lambda g, x: [g.linear(x, g.constant(np.ones((n, 64)))) for n in (8, 9, 10)]
    )
    assert ops["FullyConnected"] == products


def test_layers_share_rope_tables_and_stay_in_fp16(cli, tiny, tmp_path):
    """More layers add no cast and no input but their caches."""
    for layers in (1, 3):
        dump = tmp_path / str(layers)
        cli("explain", tiny(architecture="qwen3", layers=layers)[0], dump=dump)
        texts = [path.read_text() for path in dump.glob("*copy_in_tiles.txt")]
        assert len(texts) == 3
        # Embeddings, angles, mask and output ids go in. The first two and both results are cast.
        assert {text.count("= input") for text in texts} == {4 + 2 * layers}
        assert {text.count("= Cast") for text in texts} == {4}


def test_the_benchmark_compares_like_with_like(tmp_path):
    """Both sides get an estimate for the same model, and ours reads each byte about once."""
    model, qnn = shape.write_model(tmp_path / "model.gguf"), qnn_folder("htp-newest")
    settings = {"device": "htp", "soc": "SA8797", "qnn_dir": qnn, "cache": tmp_path}
    (ours,) = measure.isolated(settings, measure.estimates, model, [(1, 512)], 512)
    (theirs,) = measure.isolated({}, peer.estimate, model, qnn, "SA8797", [(1, 512)])
    least = ours["weight_bytes"] + ours["kv_bytes"]
    assert (ours["dispatches"], ours["bytes_spilled"]) == (1, 0)
    assert least <= ours["bytes_read"] <= 1.05 * least
    assert theirs["estimated_us"] > ours["floor_us"]


def test_the_layout_in_use_is_estimated_no_slower_than_tiles():
    """If this fails in a new release of QNN, "What else was tried" needs another look."""
    rows, *tiles = (
        measure.isolated({}, alternatives.estimate, qnn_folder("htp-newest"), name)["us"]
        for name in ("rows", "tiles", "tiles_convolved")
    )
    assert 0 < rows <= 1.02 * min(tiles)


def test_each_untried_option_reaches_the_compiler():
    def estimate(name):
        found = measure.isolated({}, alternatives.estimate, qnn_folder("htp-newest"), name)
        return found.get("us")

    assert estimate("two_cores") < estimate("more_memory") == estimate("rows")
    assert estimate("token_hmx") < estimate("token")
    assert estimate("one_op") is None


def test_the_benchmark_runs_a_prompt_in_longer_chunks(tmp_path, monkeypatch):
    small = replace(
        shape.SHAPES["Qwen3-0.6B"], layers=1, width=128, hidden=128, heads=2, kv_heads=1
    )
    monkeypatch.setattr(sections, "write_model", small.write)
    dispatches = {size: step["dispatches"] for size, step in sections.chunks(tmp_path).items()}
    assert dispatches == {128: 4, 256: 2, 512: 1}
