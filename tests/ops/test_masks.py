"""A masked cell has no influence in a graph of static shapes, whatever it holds."""

from functools import partial

import numpy as np
import pytest
from support import graphs
from support.defences import without
from support.numbers import TOLERANCE

LOUD = [6e4, -6e4, np.inf, -np.inf, np.nan, -np.nan]


def flash_attention(g, tokens=5):
    keys, values = g.random.standard_normal((2, 2, 40, 32))
    mask = np.zeros((tokens, 40))
    for cell, loud in enumerate(LOUD):
        keys[:, 2 * cell], values[:, 2 * cell + 20] = loud, loud
        mask[:, [2 * cell, 2 * cell + 20]] = -np.inf
    # With fp16 values, ggml's CPU would add them up in fp16.
    operands = g.x(32, tokens, 4), g.array(keys, "F16"), g.array(values), g.array(mask, "F16")
    return g.flash_attn_ext(*operands, 0.2, 0.0, 0.0)


def three_ops(g, tokens=5):
    """ggml's CPU multiplies such values by 0, so it gets quiet cells in their place."""
    keys, values = g.random.standard_normal((2, 2, 40, 32)).astype(np.float16)
    mask = np.zeros((tokens, 40))
    for cell, loud in enumerate(LOUD):
        if g.on_qnn:
            keys[:, 2 * cell], values[:, 2 * cell + 20] = loud, loud
        mask[:, [2 * cell, 2 * cell + 20]] = -np.inf
    type = "F16" if g.on_qnn else "F32"
    scores = g.mul_mat(g.view_tensor(g.array(keys, type)), g.x(32, tokens, 4))
    weights = g.soft_max_ext(scores, g.array(mask), 0.2, 0.0)
    return g.mul_mat(g.view_tensor(g.array(values.swapaxes(1, 2), type)), weights)


def softmax(g, loud=(4e4, -6e4, 1e9, -1e9)):
    scores = g.random.standard_normal((5, 40))
    scores[:, 36:] = np.triu(np.ones((5, 4))) * loud
    return g.soft_max_ext(g.array(scores), g.causal(40, 5), 1.0, 0.0)


def order(g):
    return g.argsort(g.array([1, -np.inf, 3, np.inf, 2]), 1)


def settled(build):
    """The watch takes large numbers for the model's own, so ggml's CPU may stand in at first."""
    for _ in "the inputs", "the scores":
        result = graphs.compare(build, stands_in=True)
        assert result.error <= 2e-6 or not result.counts["cpu_splits"]
    result = graphs.compare(build)
    assert result.counts["dispatches"] == 1
    return result.error


@pytest.mark.parametrize("tokens", [1, 5])
def test_flash_attention_ignores_what_masked_cells_hold(ggml_host, target, tokens):
    error = ggml_host(settled, partial(flash_attention, tokens=tokens))
    assert error <= max(TOLERANCE[target], 2e-6)  # ggml's CPU rounds the queries to fp16


@pytest.mark.parametrize("tokens", [1, 5])
def test_so_does_attention_in_three_ops(ggml_host, target, tokens):
    assert ggml_host(settled, partial(three_ops, tokens=tokens)) <= TOLERANCE[target]


def test_softmax_ignores_masked_scores(ggml_host, target):
    """Beyond 4,096 a score might be clamped, so on HTP the CPU stands in."""
    graphs.compiles(ggml_host, partial(softmax, loud=(4e3, -4e3, 900, -900)), target)
    result = ggml_host(graphs.compare, softmax, stands_in=True)
    assert (result.counts["cpu_splits"], result.error <= 1e-7) == (target != "cpu", True)


@pytest.mark.parametrize("target", ["htp", "htp-newest"])
@pytest.mark.parametrize(
    ("repair", "builds"),
    [
        ("bound_infinities_as_halves", [three_ops, order]),
        ("bound_scores_as_halves", [flash_attention]),
        ("keep_hidden_scores_in_range", [flash_attention, three_ops]),
    ],
)
def test_on_a_chip_that_keeps_nans(start, tmp_path, target, repair, builds):
    def errors(*repairs):
        """With no watch, as nothing else may then make up for the repair."""
        host = start(target, soc="SM8850")
        without(host, tmp_path / f"site{len(repairs)}", "watch", *repairs)
        results = [host(graphs.compare, build) for build in builds]
        assert {result.counts["dispatches"] for result in results} == {1}
        return np.array([result.error for result in results])

    assert (errors() <= TOLERANCE["htp"]).all()
    assert not (errors(repair) <= TOLERANCE["htp"]).any()
