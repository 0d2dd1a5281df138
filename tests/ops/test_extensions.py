"""Another package adds or replaces a lowering through an entry point."""

import os
import shutil

import numpy as np
import pytest
from support.extensions import install
from support.graphs import Failed, Graph

import ggml_npu

SOURCE = """
from ggml_npu import lowers

@lowers("ADD", sources=2)
def add(g, node):
    return g.add(g.add(g.read(node.src(0)), g.read(node.src(1))), {extra})
"""


def one_plus_two(site):
    os.environ["PYTHONPATH"] += f":{site}"
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # Python misses an edit within one second
    with Graph(lambda g: g.add(g.array(np.ones(4)), g.array(np.full(4, 2)))) as graph:
        (result,) = graph.run()
    stats = ggml_npu.stats()
    assert stats["dispatches"] == 1
    return result.flat[0], stats["compiler_starts"]


@pytest.mark.parametrize("editable", [False, True])
def test_a_replacement_changes_the_key_and_a_warm_run_needs_no_python(start, tmp_path, editable):
    site, project = tmp_path / "site", tmp_path / "my projé" if editable else None
    assert start()(one_plus_two, site) == (3, 1)
    install(site, SOURCE.format(extra=10), project)
    assert start()(one_plus_two, site) == (13, 1)
    assert start()(one_plus_two, site) == (13, 0)
    install(site, SOURCE.format(extra=20), project)
    assert start()(one_plus_two, site) == (23, 1)
    assert start()(one_plus_two, tmp_path / "nowhere") == (3, 0)


ADDS = """
from ggml_npu import lowers
from ggml_npu.lower import LOWERINGS

assert "OPT_STEP_SGD" not in LOWERINGS

@lowers("OPT_STEP_SGD", sources=3)
def descend(g, node):
    weights, gradient, settings = (g.read(node.src(i)) for i in range(3))
    return g.sub(weights, g.mul(gradient, g.slice(settings, 3, 0, 1)))
"""


def test_a_package_adds_an_op(start, tmp_path):
    def build(g):
        weights = g.array([1, 2])
        g.ggml.ggml_set_param(weights)
        return g.opt_step_sgd(weights, g.array([4, 8]), g.array([0.5, 0]))

    def run(site):
        os.environ["PYTHONPATH"] += f":{site}"
        with Graph(build) as graph:
            return graph.run()[0].ravel().tolist(), ggml_npu.stats()["dispatches"]

    host = start()
    assert host(run, tmp_path / "site") == ([-1, -2], 0)
    assert "not written: OPT_STEP_SGD" in host.stderr and "CPU stands in" in host.stderr
    install(tmp_path / "site", ADDS)
    assert start()(run, tmp_path / "site") == ([-1, -2], 1)


def test_a_package_that_is_broken_is_an_error(start, tmp_path):
    install(tmp_path, "1 / 0")
    host = start()
    with pytest.raises(Failed):
        host(one_plus_two, tmp_path)
    assert "plus.ops: ZeroDivisionError" in host.stderr


def test_a_package_that_comes_or_goes_changes_the_key(start, tmp_path):
    (site := tmp_path / "site").mkdir()
    assert start()(one_plus_two, site) == (3, 1)
    install(site, SOURCE.format(extra=10))
    assert start()(one_plus_two, site) == (13, 1)
    shutil.rmtree(site / "plus-1.0.dist-info")
    assert start()(one_plus_two, site) == (3, 0)
