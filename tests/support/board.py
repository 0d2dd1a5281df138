"""Stories of a device's life, which run in the ordinary build and under the sanitizers."""

import numpy as np
import pytest

import ggml_npu
from support import llama, standin
from support.graphs import Failed, Graph

RESTARTED = 1007


def vote():
    counts = standin.counts()
    return tuple(counts[name] for name in ("voters", "corner", "scaling", "polling"))


def spilling(g):
    """Its intermediate values outgrow 2 MB of VTCM."""
    x = g.x(1024, 1024, scale=0.1)
    return g.mul_mat(g.sigmoid(x), g.mul(x, x))


def share_a_spill_fill_buffer(board):
    def two_contexts():
        # The first spills more, so its buffer will do for the second.
        with Graph(lambda g: g.scale(spilling(g), 2.0)) as first, Graph(spilling) as second:
            for g in (first, second):
                with pytest.raises(Failed):
                    g.run()
        return standin.counts(), ggml_npu.stats()

    # Loading is what matters here, and the simulator would take long to multiply.
    settings = {"vtcm_mb": 2, "STANDIN_FAIL_BEFORE": 6001}
    counts, _ = board(**settings)(two_contexts)
    assert (counts["groups"], counts["groups joined"]) == (1, 1)
    assert counts["spill-fill bytes"] > 1 << 19
    assert counts["contexts freed"] == counts["contexts"] == 2
    # The real simulator refuses groups, as an older device may.
    counts, stats = board(**settings, STANDIN_REAL_GROUPS=1)(two_contexts)
    assert (counts["contexts"], stats["loads"]) == (2, 2)


def restart_in_a_chat(board, tiny):
    def chat(path, restart):
        sequences, logits = llama.Sequences(path, n_ctx=256), []
        # In a prompt's second chunk, in a graph that ggml reuses, and in none.
        for length, after in ((4, None), (33, 1), (1, None), (1, 0), (1, None)):
            if restart and after is not None:
                standin.fail_once("graphExecute", RESTARTED, after)
            logits.append(sequences.decode([length]))
        voted = vote()
        sequences.close()
        return logits, voted

    host, path = board(), tiny(layers=1)[0]
    calm, (restarted, voted) = host(chat, path, False)[0], host(chat, path, True)
    assert all(map(np.array_equal, calm, restarted))
    assert host.stderr.count("the NPU restarted") == 2
    assert voted[:2] == (1, 0xA0)
    assert host(ggml_npu.stats)["compiles"] == 3  # of 32 tokens, of 128 and of one
