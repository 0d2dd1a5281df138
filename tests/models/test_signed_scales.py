"""Negative scales, which QNN does not promise, are used only on a device that reads them."""

import contextlib

import pytest
from support import integers, llama
from support.compilers import Watched
from support.integers import SMALL
from support.llama import lengths
from support.places import qnn_folder
from support.process import Host

CELLS = 256
TOLERANCE = {"packed": 1e-4, "int4": 2e-3}
# A stand-in for a device that ignores the sign of a block's scale, in whatever is then compiled.
MISREAD = """
from ggml_npu.qnn.marshal import Marshal

def misread(load=Marshal._load):
    def without_signs(self, value):
        data, pairs, multiples = load(self, value)
        if value.blocks:
            pairs[..., 0] = abs(pairs[..., 0])
        if value.channels:
            multiples[:] = abs(multiples.view("i1"))
        return data, pairs, multiples
    Marshal._load = without_signs
"""


@pytest.fixture(scope="module")
def model(tiny):
    paths = tiny(**SMALL, layers=1)
    with contextlib.closing(Host()) as host:
        return paths, host(integers.calibrate, paths[0])


@pytest.mark.parametrize("mode", ["packed", "int4"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_device_gets_the_form_that_it_reads(start, model, tmp_path, mode, is_faulty):
    compiler = Watched(tmp_path, at_start=MISREAD + "misread()" * is_faulty)
    paths, ranges = model
    settings = {"weights": mode, "ranges": ranges, "dump": tmp_path / "dump"}
    host = start("htp-newest", python=compiler.python, **settings)
    result = host(llama.compare_script, paths, lengths(1), n_ctx=CELLS)
    assert (result.counts["dispatches"], result.error <= TOLERANCE[mode]) == (1, True)
    if mode == "int4":  # the documented form has 64 more columns
        graphs = "".join(path.read_text() for path in (tmp_path / "dump").glob("*lowered.txt"))
        assert ("i8[1,1,128,64] in 4-bit" in graphs) == is_faulty
        assert ("i8[1,1,64,64] in 4-bit" in graphs) != is_faulty


@pytest.mark.parametrize("mode", ["packed", "int4"])
def test_a_bundle_tries_the_device_that_runs_it(cli, start, model, tmp_path, mode):
    """Its maker passes the trial, and only what it compiles is misread."""
    paths, ranges = model
    compiler = Watched(tmp_path, in_each_job="misread()", at_start=MISREAD)
    flags = "--weights", mode, "--ranges", ranges, "--simulator", "-c", CELLS, "--jobs", 1
    flags += "--qnn-dir", qnn_folder("htp-newest")

    def run(scales):
        folder = tmp_path / scales
        arguments = *flags, "--scales", scales, "-o", folder
        assert cli("compile", paths[0], *arguments, python=compiler.python).returncode == 0
        return start("htp-newest", cache=folder, python="/nonexistent")

    host = run("auto")
    with pytest.raises(RuntimeError):
        host(llama.chat, paths[0], [[1]], n_ctx=CELLS)
    assert "this NPU misreads negative scales, so it needs --scales positive" in host.stderr
    if mode == "int4":
        result = run("positive")(llama.compare, paths, [[1]], n_ctx=CELLS)
        assert (result.counts["dispatches"], result.error <= TOLERANCE[mode]) == (1, True)
