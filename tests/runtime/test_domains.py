"""Models that need several of the NPU's protection domains, or more than there are.

The domains are the stand-in's, scaled down so that each holds one shard of a tiny model.
"""

import re

import pytest
from support import llama, standin
from support.board import spilling
from support.graphs import Failed, Graph
from support.llama import TOLERANCE, lengths
from support.places import ROOT

from ggml_npu.partition import weight_bits

THREE_SHARDS = {"layers": 6, "hidden": 640}  # of about 1 MB each, and a small one for the head
SMALL_CONTEXT = {"n_ctx": 256, "n_batch": 8, "n_ubatch": 8}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def board(start, shared_memory, cache):
    return lambda **more: start(**shared_memory, cache=cache, context_mb=1, **more)


def test_a_model_over_three_domains_gives_ggmls_logits(board, tiny):
    """Two shards fit a domain, but then its KV cache would not."""
    host = board(STANDIN_DOMAIN_KB=1500)
    result = host(llama.compare_script, tiny(**THREE_SHARDS), lengths(1, 1), **SMALL_CONTEXT)
    counts = host(standin.counts)
    assert result.error <= TOLERANCE["htp"]
    assert (counts["domains"], counts["violations"], counts["bytes by client buffer"]) == (3, 0, 0)
    assert (result.counts["dispatches"] >= 6, result.counts["cpu_splits"]) == (True, 0)


@pytest.mark.parametrize("error", [1002, 8002])
def test_what_fits_stays_when_the_second_domain_fails(board, tiny, error):
    host, paths = board(STANDIN_DOMAIN_KB=1500, STANDIN_FAIL_DOMAIN=error), tiny(**THREE_SHARDS)
    result = host(llama.compare_script, paths, lengths(1, 1), stands_in=True, **SMALL_CONTEXT)
    counts = host(standin.counts)
    assert result.error <= TOLERANCE["htp"]
    assert (result.counts["dispatches"], result.counts["cpu_splits"]) == (2, 2)
    assert (counts["domains"], counts["violations"]) == (1, 0)
    assert len(re.findall(rf"error {error}.*It would fit with -ngl \d\.", host.stderr)) == 1
    assert "Compiling it again" not in host.stderr


def test_a_context_that_cannot_join_a_full_domains_group_leads_its_own(start, shared_memory):
    def load_two():
        graphs = [Graph(lambda g, n=n: g.scale(spilling(g), float(n))) for n in (2, 3)]
        for g in graphs:
            if g is graphs[1]:
                standin.fail_once("contextCreateFromBinary", 1002)
            with pytest.raises(Failed):  # the simulator would take long to multiply
                g.run()
        return standin.counts()

    host = start(**shared_memory | {"check": "fail"}, vtcm_mb=2, STANDIN_FAIL_BEFORE=6001)
    counts = host(load_two)
    assert (counts["groups"], counts["groups joined"], counts["violations"]) == (2, 0, 0)


@pytest.mark.parametrize(("soc", "is_far"), [("X Elite", False), ("X2 Elite", True)])
def test_weights_are_mapped_far_from_v81(start, shared_memory, tmp_path, soc, is_far):
    def compile_for(library):
        from ggml_npu.qnn import chips
        from ggml_npu.qnn.backend import Backend
        from ggml_npu.qnn.builder import Builder
        from ggml_npu.qnn.target import Target

        g = Builder(target := Target.of("QNN-HTP", chips.find(soc).id))
        graph = g.finish([g.sigmoid(g.input([1, 32], "f2"))])
        Backend(library, target).compile_together({"g0": graph}, for_hardware=True)

    host = start(**shared_memory, STANDIN_LOG=tmp_path / "log")
    host(compile_for, shared_memory["qnn_dir"] / "libQnnHtp.so")
    assert ("context option 11" in (tmp_path / "log").read_text()) == is_far


@pytest.mark.quick
def test_the_plugin_has_the_compilers_sizes_of_weights():
    assert (ROOT / "native/base/weight_bits.h").read_text() == weight_bits.c_table()
