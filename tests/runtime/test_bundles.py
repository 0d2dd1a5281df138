"""`ggml-npu compile`, and runs of its bundles with no Python."""

import json
import re
import shutil
import stat
import subprocess

import pytest
from support import llama, standin
from support.commands import assert_one_message
from support.graphs import counted
from support.llama import TOLERANCE, lengths
from support.places import COMMAND, ROOT, environment, llama_cpp, qnn_folder

from ggml_npu import cache, runtime

pytestmark = pytest.mark.xdist_group("bundles")
NO_PYTHON = {"python": "/nonexistent", "device": "cpu"}
ONE_LAYER = {"layers": 1}
HOT = ("blk.0.ffn_up", 300), ("blk.0.ffn_down", 1000)  # a residual stream far beyond fp16


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "bündle one"
    command = [COMMAND, "compile", tiny()[0], "-c", "1024", "-o", folder, "--json"]
    return folder, json.loads(subprocess.check_output(command, env=environment(device="cpu")))


@pytest.fixture
def bundle(made, tmp_path):
    """A copy, as on a device."""
    return shutil.copytree(made[0], tmp_path / "copy")


@pytest.fixture
def run(cli, tmp_path):
    def run(model, bundle, context=1024, **settings):
        settings = NO_PYTHON | {"cache": bundle, "XDG_CACHE_HOME": tmp_path / "own"} | settings
        return cli("run", model, "-p", "a a", "-n", 3, "-c", context, "--json", **settings)

    return run


def test_a_bundle_is_one_context_that_anyone_may_read(made, tiny):
    folder, summary = made
    assert len(list(folder.glob("*.graph"))) == 1
    assert summary["bytes"] == sum(map(len, contents(folder).values()))
    assert summary["bytes"] < 2 * tiny()[0].stat().st_size  # ten graphs, with the weights once
    assert summary["holds"] == ["ggml 1.0.0 with 1 x 1024 cache cells"]
    assert not any(bytes(tiny()[0].parent) in data for data in contents(folder).values())
    assert all(path.stat().st_mode & stat.S_IROTH for path in folder.iterdir())


def test_unseen_lengths_need_no_python(start, tiny, bundle):
    def script(s):
        return [*lengths(23, 1, 150, 1, 400, 1, 67)(s), *lengths(9, outputs=slice(None))(s)]

    before, host = contents(bundle), start(cache=bundle, **NO_PYTHON)
    result = host(llama.compare_script, tiny(), script)
    assert result.error <= TOLERANCE["cpu"]
    assert result.counts["dispatches"] >= result.counts["splits"] == 8
    assert (result.counts["loads"], result.counts["compiler_starts"]) == (10, 0)
    assert contents(bundle) == before


def test_a_bundle_of_an_earlier_build_still_runs(cli, start, tmp_path):
    """Another compiler made this one, with `compile model.gguf --device cpu -c 256 -o bundle`."""
    shutil.unpack_archive(ROOT / "tests" / "samples" / "bundle-format-2.tar.xz", tmp_path)
    model, bundle = tmp_path / "model.gguf", tmp_path / "bundle"
    host = start(cache=bundle, **NO_PYTHON)
    result = host(llama.compare_script, (model, model), lengths(23, 1, 150), n_ctx=256)
    assert (result.error <= TOLERANCE["cpu"], result.counts["splits"]) == (True, 3)
    added = cli("compile", model, "--device", "cpu", "-o", bundle)
    assert_one_message(added, 1, "compiled by ggml-npu 0.1.0", "empty folder")


@pytest.mark.quick
def test_a_bundle_of_format_3_still_runs(start, tmp_path):
    """Made from the model in the other sample, with `--device cpu -c 256 -o bundle`."""
    for format in (2, 3):
        sample = ROOT / "tests" / "samples" / f"bundle-format-{format}.tar.xz"
        shutil.unpack_archive(sample, tmp_path / str(format))
    model, host = tmp_path / "2/model.gguf", start(cache=tmp_path / "3/bundle", **NO_PYTHON)
    result = host(llama.compare_script, (model, model), lengths(23, 1, 150), n_ctx=256)
    assert (result.error <= TOLERANCE["cpu"], result.counts["dispatches"]) == (True, 4)


@pytest.mark.quick
def test_a_bundle_of_format_4_still_runs(start, tmp_path):
    """Made with `--simulator -c 256`. Its model needs scales, so it has those, and the watch."""
    shutil.unpack_archive(ROOT / "tests" / "samples" / "bundle-format-4.tar.xz", tmp_path)
    paths = tmp_path / "model.gguf", tmp_path / "f32.gguf"
    host = start("htp", cache=tmp_path / "bundle", python="/nonexistent")
    result = host(llama.compare_script, paths, lengths(23, 1), n_ctx=256)
    assert (result.error <= TOLERANCE["htp"], result.counts["dispatches"]) == (True, 2)


def test_a_refusal_holds_at_unseen_lengths(cli, start, tiny, tmp_path):
    paths, folder = tiny(**ONE_LAYER), tmp_path / "bundle"
    cli("compile", paths[0], "-c", 256, "-o", folder, "--cpu-ops", "ROPE,SWIGLU", device="cpu")

    def splits(path):
        sequences, seen = llama.Sequences(path, n_ctx=256), []
        with runtime.in_mode(runtime.Mode.SKIP), runtime.watch_placement(print, seen.append):
            sequences.decode([23])
        return len(seen)

    host = start(cache=folder, **NO_PYTHON)
    assert host(splits, paths[0]) > 1
    draft = host(llama.compare_script, paths, lengths(5, outputs=slice(None)), n_ctx=256)
    assert draft.error <= TOLERANCE["cpu"]


def test_a_miss_names_its_cause_and_can_be_added(cli, run, tiny, bundle):
    missed = run(tiny()[0], bundle, context=256)
    assert_one_message(missed, 1, "another context size", "1 x 1024", "1 x 256")
    request = re.search(r"--add (.*)", missed.stderr)[1]
    add = ["-o", bundle, "--add", request, "--device", "cpu"]
    assert_one_message(cli("compile", tiny(seed=1)[0], *add), 1, "weights that this model")
    assert cli("compile", tiny()[0], *add).returncode == 0
    for context in (256, 1024):
        assert json.loads(run(tiny()[0], bundle, context).stdout)["tokens"] == 3


def test_other_causes_of_a_miss(run, tiny, bundle):
    assert_one_message(run(tiny(seed=1)[0], bundle), 1, "other weights")
    assert_one_message(run(tiny(**ONE_LAYER)[0], bundle), 1, "another model")
    assert_one_message(run(tiny()[0], bundle, device="htp"), 1, "for QNN-CPU", "is QNN-HTP")
    (graph,) = bundle.glob("*.graph")
    graph.write_bytes(graph.read_bytes()[:-1])
    assert_one_message(run(tiny()[0], bundle), 1, f"{graph.name} is damaged", "--add")
    (bundle / "ggml-npu.bundle").write_bytes(b"")
    assert_one_message(run(tiny()[0], bundle), 1, "ggml-npu.bundle is empty")


def test_the_users_own_llama_cpp_with_split_files(cli, tiny, bundle, tmp_path):
    program, stats = llama_cpp("bin/llama-completion"), tmp_path / "stats"
    split = [llama_cpp("bin/llama-gguf-split"), "--split-max-tensors", "8", tiny()[0]]
    subprocess.run([*split, tmp_path / "mödel one"], check=True, capture_output=True)
    first = min(tmp_path.glob("mödel one-*"))
    home = {"HOME": tmp_path, "XDG_CACHE_HOME": tmp_path / "own", "device": "cpu"}

    def complete(context):
        arguments = ["-m", first, "-c", context, "-p", "a " * 77, "-n", 3, "--ignore-eos"]
        settings = home | NO_PYTHON | {"cache": "~/copy", "stats": stats}
        return cli("exec", "--", program, *arguments, **settings)

    def compile_(*arguments):
        result = cli("compile", f"~/{first.name}", "-o", "~/copy", *arguments, **home)
        assert result.returncode == 0, result.stderr

    missed = complete(512)
    assert missed.returncode == 1
    assert "it fits another llama.cpp (ggml 1.0.0" in missed.stderr
    compile_("-c", 256, "--", program)
    compile_("--add", re.search(r"--add (.*)", missed.stderr)[1])
    for context in (256, 512):
        assert complete(context).returncode == 0
        counts = json.loads(stats.read_text())
        assert (counts["dispatches"] >= 3, counts["compiler_starts"]) == (True, 0)


def test_a_bundle_is_checked_against_the_npu(cli, run, tiny, tmp_path):
    """QNN's simulator would run a binary for any SoC."""
    path, folder = tiny(**ONE_LAYER, types=("Q4_0",))[0], tmp_path / "bundle"
    assert cli("compile", path, "--soc", "SM8650", "-c", 256, "-o", folder).returncode == 0
    for settings, words in (
        ({"soc": "SM8750"}, "compiled for SM8650, and this is SM8750"),
        ({"qnn_dir": qnn_folder("htp-newest")}, "compiled with QNN v2.47"),
        ({"vtcm_mb": 4}, "needs 8 MB of VTCM"),
        ({}, "the simulator cannot load"),
    ):
        settings = {"device": "htp", "soc": "SM8650"} | settings
        assert_one_message(run(path, folder, 256, **settings), 1, words)
    again = cli("compile", path, "--soc", "SM8650", "--weights", "f16", "-o", folder)
    assert_one_message(again, 1, "other settings")


def test_each_window_of_an_htp_bundle_binds_by_handle(cli, start, tiny, shared_memory, tmp_path):
    paths, folder = tiny(**ONE_LAYER), tmp_path / "bundle"
    assert cli("compile", paths[0], "--simulator", "-c", 768, "-o", folder).returncode == 0

    def two_windows(path):
        sequences = llama.Sequences(path, n_ctx=768)
        sequences.decode([1])
        with runtime.in_mode(runtime.Mode.SKIP):
            sequences.decode([512])
        return counted(lambda: sequences.decode([1]))[1]

    host = start(**shared_memory, cache=folder, python="/nonexistent")
    result = host(llama.compare_script, paths, lengths(3, 1), n_ctx=768)
    assert (result.error <= TOLERANCE["htp"], result.counts["dispatches"]) == (True, 2)
    assert host(two_windows, paths[0])["dispatches"] == 1
    counts = host(standin.counts)
    assert (counts["bytes by client buffer"], counts["violations"]) == (0, 0)


@pytest.mark.parametrize("how", ["bundle", "cache", "program"])
def test_compile_finds_the_scales_first(cli, start, tiny, tmp_path, how):
    paths = tiny(layers=1, gains=HOT)
    folder, settings = tmp_path / "cache", {"device": "emulator"}
    program = [llama_cpp("bin/llama-completion"), "-t", 1] if how == "program" else []
    output = [] if how == "cache" else ["-o", folder]
    made = cli("compile", paths[0], "-c", 256, *output, "--", *program, **settings)
    assert made.returncode == 0, made.stderr
    if program:
        arguments = ["-m", paths[0], "-c", 256, "-p", "Some other words", "-n", 2, "--ignore-eos"]
        cli("exec", *program, *arguments, stats=tmp_path / "stats", **settings)
        counts = json.loads((tmp_path / "stats").read_text())
    else:
        result = start("emulator")(llama.compare_script, paths, lengths(20, 1), n_ctx=256)
        assert result.error <= TOLERANCE["htp"]
        counts = result.counts
    assert (counts["compiles"], counts["cpu_splits"], counts["dispatches"] >= 2) == (0, 0, True)
    learned = [entry for entry in cache.entries(folder) if entry.holds("LEARNED")]
    if how == "cache":  # with no scales, it does overflow
        learned[0].path.unlink()
        script = lengths(1)
        again = start("emulator")(llama.compare_script, paths, script, n_ctx=256, stands_in=True)
        assert again.counts["cpu_splits"] == 1


def test_compile_with_no_bundle_fills_the_cache(cli, start, tiny, bundle, tmp_path):
    paths, arguments = tiny(**ONE_LAYER), ("-c", 1024, "--device", "cpu")
    assert "added" in cli("compile", paths[0], *arguments).stdout
    assert "already compiled" in cli("compile", paths[0], *arguments).stdout
    (host := start())(lambda: lengths(23, 1, 500, 1)(llama.Sequences(paths[0])))
    counts = host(runtime.stats)
    assert (counts["compiler_starts"], counts["cpu_splits"], counts["dispatches"]) == (0, 0, 7)
    assert_one_message(cli("compile", paths[0], cache=bundle), 1, "is a bundle", "-o")
    unwritable = cli("compile", paths[0], *arguments, cache=paths[0] / "below")
    assert (unwritable.returncode, "cannot write" in unwritable.stderr) == (1, True)


def test_what_compile_refuses(cli, tiny, bundle, tmp_path):
    def compile_(*arguments, model=None):
        return cli("compile", model or tiny()[0], "--device", "cpu", "-o", *arguments)

    (tmp_path / "cache").mkdir()
    shutil.copy(next(bundle.glob("*.step")), tmp_path / "cache")
    assert_one_message(compile_(tmp_path / "cache"), 1, "is a cache")
    assert_one_message(compile_(tiny()[0] / "below"), 1, "cannot write", "Not a directory")
    assert_one_message(compile_(bundle, model=tmp_path / "absent"), 1, "No such file")
    assert_one_message(compile_(bundle, "--add", tiny()[0]), 1, "cannot add")
    assert_one_message(compile_(bundle, "--", "true"), 1, "offloaded nothing")
    assert_one_message(compile_(bundle, "--", "no-such-program"), 1, "PATH")
    assert_one_message(cli("cache", "clear", cache=bundle), 1, "is a bundle")
