"""The cache, when its files are damaged or shared and when the disk or the host fails."""

import os
import signal
import stat
import struct

import pytest
from support import graphs, standin
from support.graphs import compiles, product
from support.numbers import TOLERANCE
from support.places import ROOT

from ggml_npu import cache, runtime

SAMPLE = ROOT / "tests" / "samples" / "format-2.step"


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


def test_a_damaged_entry_is_rebuilt(start, tmp_path):
    host = start()
    assert compiles(host) == 1
    (entry,) = (tmp_path / "cache").glob("*.graph")
    good = entry.read_bytes()
    for content, words in (
        (b"", "is empty"),
        (good[:50], "is damaged"),
        (good[:-1], "is damaged"),
        *((flipped(good, at), "is damaged") for at in (0, 13, 20, 40, 70, 200, len(good) - 99)),
        (good[:8] + struct.pack("<I", 3) + good[12:], "has format 3"),
    ):
        entry.write_bytes(content)
        before = len(host.steady_stderr)
        assert (compiles(host), compiles(host)) == (1, 0)
        (note,) = host.steady_stderr[before:].splitlines()
        assert words in note


def test_an_entry_for_another_soc_is_rebuilt(start, tmp_path):
    hosts = {soc: start("htp", soc=soc, cache=tmp_path / soc) for soc in ("SM8650", "SM8750")}
    for host in hosts.values():
        compiles(host, target="htp")
    theirs, ours = (next((tmp_path / soc).glob("*.graph")) for soc in hosts)
    assert theirs.name != ours.name
    ours.write_bytes(theirs.read_bytes())
    assert compiles(hosts["SM8750"], target="htp") == 1
    assert "another graph or device (Qualcomm's NPU simulator for SM8650" in hosts["SM8750"].stderr


@pytest.mark.quick
def test_damaged_answers_are_asked_again(start, tmp_path):
    compiles(start())
    (answers,) = (tmp_path / "cache").glob("*.ops")
    answers.write_bytes(bytes(byte ^ 4 for byte in answers.read_bytes()) + b"torn")
    for starts in (1, 0):
        assert compiles(host := start()) == 0
        assert host(runtime.stats)["compiler_starts"] == starts


def test_the_stored_format_is_still_read():
    assert runtime.library().npu_check_entry(os.fsencode(SAMPLE)) is None
    assert cache.Entry(SAMPLE, 0, 0).about().device == "QNN-CPU"


def test_eight_processes_compile_once_into_a_private_folder(start, tmp_path):
    hosts = [start() for _ in range(8)]
    for host in hosts:
        host.send(graphs.compare, product)
    results = [host.result() for host in hosts]
    assert max(result.error for result in results) <= TOLERANCE["cpu"]
    assert [result.counts["dispatches"] for result in results] == [1] * 8
    assert sum(result.counts["compiles"] for result in results) == 1
    paths = [tmp_path / "cache", *(tmp_path / "cache").iterdir()]
    assert sorted(path.suffix for path in paths[1:]) == [
        ".graph",
        ".lock",
        ".ops",
        ".packages",
        ".plan",
    ]
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in paths)


def test_the_folder_is_bounded_and_the_longest_unused_goes(start, tmp_path):
    def third(g):  # of the folder's megabyte, and a little more
        return g.mul_mat(g.weight(512, 180), g.x(512))

    host = start(cache_mb=1)
    assert [compiles(host, third, seed=seed) for seed in (0, 1, 0, 2, 0, 1)] == [1, 1, 0, 1, 0, 1]
    assert compiles(host, lambda g: g.mul_mat(g.weight(512, 600), g.x(512))) == 1
    assert "larger than GGML_NPU_CACHE_MB" in host.stderr
    assert compiles(host, third, seed=1) == 0
    assert sum(entry.size for entry in cache.entries(tmp_path / "cache")) <= 1 << 20


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("disk") / "disk.so"
    return standin.compile_c(ROOT / "tests/standin/disk.c", library, "-shared", "-fPIC")


def test_a_full_disk(start, cli, tiny, disk, tmp_path):
    full = {"LD_PRELOAD": disk, "STANDIN_DISK": ".graph"}
    host = start(**full)
    assert (compiles(host), compiles(host)) == (1, 1)
    assert host.stderr.count("No space left on device") == 1
    assert not list((tmp_path / "cache").glob("*.graph*"))
    failed = cli(
        "compile", tiny(layers=1)[0], "-c", 256, "-o", tmp_path / "b", device="cpu", **full
    )
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "No space left on device" in failed.stderr


def test_a_host_killed_while_it_writes(start, disk, tmp_path):
    victim = start(LD_PRELOAD=disk, STANDIN_DISK=".graph", STANDIN_DISK_KILLS=1)
    with pytest.raises(AssertionError, match=f"host died, -{signal.SIGKILL}"):
        compiles(victim)
    (partial,) = (tmp_path / "cache").glob("*.graph*")
    assert partial.suffix == ".partial"
    os.utime(partial, (0, 0))
    host = start()
    assert (compiles(host), compiles(host)) == (1, 0)
    assert "ggml-npu: " not in host.steady_stderr
    assert not partial.exists()
