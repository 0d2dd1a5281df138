"""A large model's paths, with a small budget: shards, their jobs, and keeping them loaded."""

import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
from support import graphs, llama, standin
from support.board import spilling
from support.compilers import Watched
from support.graphs import Failed, Graph, counted
from support.llama import TOLERANCE, lengths
from support.numbers import TOLERANCE as OP_TOLERANCE
from support.process import wait_for

import ggml_npu
from ggml_npu import cache, runtime

FOUR = {"layers": 4, "hidden": 320}  # 1.9 MB of layers


def sizes(folder):
    return [path.stat().st_size for path in folder.rglob("*.graph")]


@pytest.mark.parametrize("flash", [True, False], ids=["flash", "plain"])
def test_shards_serve_every_length(start, tiny, tmp_path, flash):
    host = start(context_mb=1)
    result = host(llama.compare_script, tiny(**FOUR), lengths(5, 1, 140, 1, 33), flash=flash)
    shards = sizes(tmp_path)
    assert result.error <= TOLERANCE["cpu"]
    assert (len(shards) > 2, max(shards) <= 1 << 20) == (True, True)
    assert result.counts["dispatches"] == 6 * len(shards)
    assert result.counts["compiles"] == 3 * len(shards)  # whatever the lengths

    many = host(llama.compare_script, tiny(**FOUR), lengths(9, outputs=slice(None)), flash=flash)
    assert many.error <= TOLERANCE["cpu"]
    assert len(sizes(tmp_path)) == len(shards) + 1  # only the head is compiled again


@pytest.mark.parametrize("release", ["htp", "htp-newest"])
def test_all_layers_share_one_graph_for_a_prompts_attention(start, tiny, tmp_path, release):
    paths = tiny(architecture="qwen3", layers=3, hidden=640)
    host = start(release, context_mb=1, dump=tmp_path / "dump")
    result = host(llama.compare_after, paths, 1030, lengths(9, 1), n_ctx=1280)
    assert result.error <= TOLERANCE[release]
    assert result.counts["dispatches"] > result.counts["compiles"]
    graphs = [path.read_text() for path in (tmp_path / "dump").glob("*lowered.txt")]
    bare = [text for text in graphs if "Softmax" in text and "FullyConnected" not in text]
    assert len(bare) == len(set(bare)) <= 2  # one for each size of chunk


def test_what_passes_between_shards_binds_by_handle(start, tiny, shared_memory):
    host, paths = start(**shared_memory, context_mb=1), tiny(layers=3, hidden=640)
    result = host(llama.compare_after, paths, 1030, lengths(3, 1, 1), n_ctx=1280)
    counts = host(standin.counts)
    assert (result.error <= TOLERANCE["htp"], result.counts["dispatches"] > 9) == (True, True)
    assert (counts["bytes by client buffer"], counts["violations"]) == (0, 0)


def test_a_bundle_compiles_a_prompts_products_once_for_all_windows(cli, tiny, tmp_path):
    path, folder = tiny(layers=2, hidden=1280)[0], tmp_path / "bundle"
    made = cli("compile", path, "-c", 2048, "-o", folder, "--context-mb", 1, dump=tmp_path / "dump")
    assert made.returncode == 0, made.stderr
    texts = [path.read_text() for path in (tmp_path / "dump").glob("*lowered.txt")]
    uses = Counter(
        w for text in texts for w in set(re.findall(r"weight #(\w+) -> f16\[\d+,\d+\]", text))
    )
    shapes = {entry.about().shapes for entry in cache.entries(folder) if entry.is_graph}
    assert any(each.endswith("tokens; 1024, 2048 cells") for each in shapes)
    assert max(uses.values()) <= 2 + 4  # a token's in two windows, and a prompt's
    assert sorted(uses.values())[len(uses) // 2] <= 2 + 2


def test_a_large_matrix_is_cut_and_what_cannot_be_is_reported(start, tmp_path):
    host = start(context_mb=1)
    result = host(graphs.compare, lambda g: g.mul_mat(g.weight(384, 1500), g.x(384, 2)))
    assert (result.counts["dispatches"], result.error <= OP_TOLERANCE["cpu"]) == (3, True)
    assert (max(sizes(tmp_path)) <= 1 << 20, "cannot be cut" in host.stderr) == (True, False)
    result = host(graphs.compare, lambda g: g.get_rows(g.weight(384, 1024), g.ints([5, 900])))
    assert (result.counts["dispatches"], result.error) == (1, 0)
    assert host.stderr.count("cannot be cut further") == 1


def test_a_job_reads_its_own_weights_once_and_the_plan_none(start, tiny, tmp_path):
    watched, path = Watched(tmp_path), tiny(**FOUR)[0]
    start(context_mb=1, python=watched.python)(llama.chat, path, [[1]])
    fetches = watched.weights()
    jobs = {job for job, *_ in fetches}
    assert ("plan" in jobs, len(jobs)) == (False, len(sizes(tmp_path)))
    assert len({fetch[1:] for fetch in fetches}) == len(fetches)
    assert 0.9 < sum(size for *_, size in fetches) / path.stat().st_size < 1  # less the embedding


@pytest.mark.parametrize("jobs", [1, 3])
def test_jobs_run_side_by_side_and_one_that_dies_loses_only_its_shard(start, tiny, tmp_path, jobs):
    (watched := Watched(tmp_path)).hold()
    host = start(context_mb=1, python=watched.python, jobs=jobs, check="fail")
    host.send(llama.chat, tiny(**FOUR)[0], [[1]])
    wait_for(lambda: "0 of" in host.stderr and len(watched.jobs()) >= jobs)
    assert len({process for process, _ in watched.jobs()}) == len(watched.jobs()) == jobs
    os.kill(watched.jobs()[0][0], signal.SIGKILL)
    watched.release()
    with pytest.raises(RuntimeError):
        host.result()
    assert ("Memory may have run out" in host.stderr, "PYTHON" in host.stderr) == (True, False)

    done, begun = len(sizes(tmp_path)), len(watched.jobs())
    again = start(context_mb=1, python=watched.python)
    assert again(llama.compare, tiny(**FOUR), [[1]]).error <= TOLERANCE["cpu"]
    assert (done, len(watched.jobs()), len(sizes(tmp_path))) == (begun - 1, begun + 1, begun)


def test_a_model_that_is_larger_than_the_cache_runs_from_memory(start, tiny):
    host = start(context_mb=1, cache_mb=1)
    assert host(llama.compare, tiny(**FOUR), llama.CHAT[:2]).error <= TOLERANCE["cpu"]
    assert host.stderr.count("larger than GGML_NPU_CACHE_MB") == 1


@pytest.mark.parametrize("cut", [{"context_mb": 1}, {"max_nodes": 30}], ids=["shards", "parts"])
def test_the_running_model_stays_loaded_above_the_budget(start, tiny, cut):
    def tokens(path):
        with llama.load(path) as model:
            llama.step(model, [1])
            return counted(lambda: [llama.step(model, [token]) for token in (5, 6, 7)])[1]

    host = start(resident_mb=1, **cut)
    counts = host(tokens, tiny(**FOUR)[0])
    assert (counts["loads"], counts["compiles"], counts["dispatches"] >= 9) == (0, 0, True)
    assert host.stderr.count("GGML_NPU_RESIDENT_MB") == 1


def square(rows):
    return lambda g: g.sqr(g.x(32, rows))


def test_a_graph_that_cannot_load_does_not_evict_all_others(start, shared_memory):
    def play():
        others = [Graph(square(rows)) for rows in range(1, 8)]
        for g in others:
            g.run()
        os.putenv("STANDIN_FAIL_CONTEXTCREATEFROMBINARY", "1002")
        with pytest.raises(Failed):
            Graph(square(8)).run()
        counts = standin.counts()
        return counts["contexts"] - counts["contexts freed"]

    assert 4 <= start(**shared_memory | {"check": "fail"})(play) < 7


def test_an_evicted_leader_leaves_and_its_group_loads_again(start, shared_memory):
    def weighted(seed):
        return Graph(lambda g: g.mul(spilling(g), g.weight(1024)), seed=seed)

    def play():
        def load(g):  # the simulator would take long to multiply
            with pytest.raises(Failed):
                g.run()
            counts = standin.counts()
            return counts["contexts"] - counts["contexts freed"], counts["groups"]

        with weighted(1) as member:
            with weighted(0) as leader:
                seen = [load(leader), load(member)]
            counts = standin.counts()
            return [*seen, counts["contexts"] - counts["contexts freed"], load(member)]

    host = start(**shared_memory, vtcm_mb=2, STANDIN_FAIL_BEFORE=6001)
    assert host(play) == [(1, 1), (2, 1), 0, (1, 2)]
    assert host(standin.counts)["violations"] == 0


def test_the_cache_names_models_and_clears_one(cli, start, tiny, tmp_path):
    first, second = (tiny(seed=seed)[0] for seed in (0, 1))
    host = start()
    for path in (first, second):
        host(llama.chat, path, [[1]])

    def listed():
        rows = json.loads(cli("cache", "list", "--json").stdout)["graphs"]
        return [(row["model"], row["shapes"]) for row in rows]

    shapes = "1, 32, 128 tokens; 512 cells"
    assert listed() == [(str(first), shapes), (str(second), shapes)]
    assert f"tiny.gguf  {shapes}" in cli("cache", "list", "--detail").stdout
    rows = cli("cache", "list").stdout.splitlines()[:-1]
    assert [row.partition("1 graph   QNN-CPU  ")[2] for row in rows] == [str(first), str(second)]
    moved = Path(tmp_path, "another name.gguf")
    moved.write_bytes(first.read_bytes())
    assert json.loads(cli("cache", "clear", moved, "--json").stdout)["removed"] == 1
    assert listed() == [(str(second), shapes)]
    assert len(list((tmp_path / "cache").glob("*.plan"))) == 1


def test_explain_expects_the_cost_of_compiling(cli, tiny, tmp_path):
    def expected(layers):
        path = tiny(layers=layers, hidden=1280)[0]
        return json.loads(cli("explain", path, "--json", context_mb=1).stdout)["compiling"]

    few, many = expected(1), expected(4)
    assert few["shards"] == 1 < many["shards"]
    assert 2 * few["processor_seconds"] < many["processor_seconds"]
    assert 1e8 < many["job_memory"] < 1.5 * few["job_memory"]
    assert not sizes(tmp_path)


def test_a_wide_model_has_fewer_windows(start, tiny):
    def windows(path):
        sequences, seen = llama.Sequences(path, n_ctx=4096), []
        for length in (1, 512, 512, 512, 512, 512, 512):
            with runtime.in_mode(runtime.Mode.SKIP):
                sequences.decode([length])
            sequences.decode([1])
            seen.append(runtime.last_bucket()[2][0])
        assert ggml_npu.stats()["dispatches"]
        return sorted(set(seen))

    assert start()(windows, tiny(layers=1)[0]) == [512, 1024, 2048, 3072, 4096]
    assert start()(windows, tiny(layers=1, hidden=2560)[0]) == [1024, 2048, 4096]
