"""`ggml-npu verify` on each graph of a context."""

import json

import pytest
from support.extensions import WRONG, install
from support.faults import PADDED, WRONG_ROWS

ARGUMENTS = ("--tokens", 6, "--context", 1024)
CHUNKS = [(1, False), (32, False), (128, False), (32, True), (128, True)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cli(cli, cache):
    """The faults are those of QNN's CPU backend."""
    return lambda *arguments, **settings: cli(
        *arguments, "--decode", 0, "--no-cure", device="cpu", cache=cache, **settings
    )


def name(graph):
    return graph["tokens"], graph["many_outputs"], *graph["windows"]


def test_the_one_wrong_graph_is_named_though_no_node_is(cli, tiny, tmp_path):
    install(site := tmp_path / "site", PADDED)
    arguments = ("verify", tiny(layers=1)[0], *ARGUMENTS, "--case", tmp_path / "case.npz")
    result = cli(*arguments, "--json", "--html", page := tmp_path / "page.html", PYTHONPATH=site)
    report = json.loads(result.stdout)
    graphs = report["graphs"]
    assert result.returncode == 1 and not report["passed"]
    assert report["mean_kld"] < 1e-6 and report["first_bad_node"] is report["case"] is None
    assert list(map(name, graphs)) == [(*chunk, w) for w in (512, 1024) for chunk in CHUNKS]
    assert all(g["step_tokens"] < g["tokens"] for g in graphs if g["tokens"] > 1)
    wrong = [name(graph) for graph in graphs if not graph["passed"]]
    assert wrong == [(32, False, 1024), (32, True, 1024)]
    for text in cli(*arguments, PYTHONPATH=site).stdout, page.read_text():
        assert "32 tokens, 1,024 cells, and 1 more" in text and "8 of 10 right" in text
        assert "No single node is wrong" in text


def test_wrong_rows_in_the_cache_are_found_where_the_logits_are_right(cli, tiny, tmp_path):
    install(site := tmp_path / "site", WRONG_ROWS)
    result = cli("verify", tiny(layers=1)[0], "--tokens", 6, "-c", 256, "--json", PYTHONPATH=site)
    wrong = [graph for graph in json.loads(result.stdout)["graphs"] if not graph["passed"]]
    assert list(map(name, wrong)) == [(128, False, 256), (128, True, 256)]
    assert all(graph["kld"] < 1e-6 and 0.24 < graph["error"] < 0.26 for graph in wrong)


def test_a_node_that_is_wrong_only_in_a_long_chunk_is_found(cli, tiny, tmp_path):
    install(site := tmp_path / "site", WRONG.format(when="node.shape[2] > 32"))
    arguments = ("--tokens", 6, "-c", 256, "--case", tmp_path / "case.npz", "--json")
    report = json.loads(cli("verify", tiny(layers=1)[0], *arguments, PYTHONPATH=site).stdout)
    node = report["first_bad_node"]
    assert report["mean_kld"] < 1e-6 and (node["op"], node["shape"][1]) == ("SWIGLU", 100)


def test_every_window_of_a_model_in_several_splits_is_checked(cli, tiny):
    result = cli("verify", tiny(layers=1)[0], *ARGUMENTS, "--cpu-ops", "SWIGLU", "--json")
    graphs = json.loads(result.stdout)["graphs"]
    assert result.returncode == 0
    assert [graph["windows"] for graph in graphs] == [[512]] * 5 + [[1024]] * 5


def test_a_model_of_static_shapes_is_sampled_deep_in_its_context(cli, saved_model):
    result = cli("verify", saved_model("minimax-01-moe"), *ARGUMENTS, "--json")
    graphs = json.loads(result.stdout)["graphs"]
    assert result.returncode == 0 and list(map(name, graphs)) == [(1, False), (20, False)]
    assert all(graph["position"] > 400 for graph in graphs)


@pytest.mark.parametrize(("layers", "caches"), [(1, 1), (2, 2)])
def test_a_sliding_cache_grows_as_in_a_chat(cli, tiny, layers, caches):
    """After a restore, llama.cpp puts new tokens in cells that have slid out of sight."""
    path = tiny(architecture="mimo2", layers=layers, window=16)[0]
    result = cli("verify", path, "--tokens", 6, "--context", 2048, "--json")
    windows = [graph["windows"] for graph in json.loads(result.stdout)["graphs"]]
    assert result.returncode == 0
    assert windows == [[w] * caches for w in (512, 1024, 2048) for _ in CHUNKS]
