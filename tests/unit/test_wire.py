"""The formats' one definition, the digests in every key, and graphs as text."""

import numpy as np
import pytest
from support import graphs
from support.places import ROOT

from ggml_npu import runtime
from ggml_npu.compiler.passes import PASSES
from ggml_npu.wire import schema
from ggml_npu.wire.header import header
from ggml_npu.wire.records import read_sections, write_sections

pytestmark = pytest.mark.quick


def test_the_c_header_is_written_from_the_schema():
    assert (ROOT / "native/base/wire.h").read_text() == header() + "\n"


def test_released_records_keep_their_sizes():
    records = (schema.FILE, schema.TENSOR, schema.PORT, schema.SCOPE, schema.BUCKET)
    assert [record.size for record in records] == [192, 216, 176, 24, 24]


def test_sections_are_aligned_and_unknown_ones_are_passed_over():
    data = b"".join(write_sections((999, b"new"), (schema.Section.TITLE, [b"a", b"b"])))
    assert (len(data) % 64, dict(read_sections(data))[schema.Section.TITLE]) == (0, b"ab")


def test_a_plan_with_a_new_section_still_runs(start, tmp_path):
    graphs.compiles(start())
    for path in (*tmp_path.rglob("*.plan"), *tmp_path.rglob("*.graph")):
        data = path.read_bytes()
        content = b"".join(write_sections((999, b"from a later release"))) + data[192:]
        unsigned = data[:16] + bytes(16) + data[32:192]
        path.write_bytes(data[:16] + digest(content, digest(unsigned)) + data[32:192] + content)
    assert graphs.compiles(start(python="/nonexistent")) == 0


def digest(data, seed=bytes(16)):
    array = np.frombuffer(data, np.uint8)
    return runtime.digest(array.ctypes.data, array.size, seed)


def test_the_digest_has_fixed_values():
    """Bundles are found by these."""
    values = [digest(data).hex() for data in (b"", b"ggml-npu", bytes(range(256)) * 5)]
    assert values == [
        "4ba946c308268a44eb4c5375dc874f92",
        "ad721cf95757c79711938bdd75c3a74a",
        "39391e7784de34e25f55155880eceb89",
    ]


def test_sparse_weights_do_not_collide():
    def zeros_but(*bits):
        data = bytearray(320)
        for bit in bits:
            data[bit // 8] ^= 1 << bit % 8
        return bytes(data)

    pairs = np.random.default_rng(0).integers(2560, size=(30000, 2)).tolist()
    aligned = [(bit, bit + step) for step in (64, 128, 512) for bit in range(2048)]
    inputs = {zeros_but(*bits) for bits in [*([bit] for bit in range(2560)), *pairs, *aligned]}
    inputs |= {bytes(size) for size in range(700)}
    digests = list(map(digest, inputs))
    assert len({each[:8] for each in digests}) == len({each[8:] for each in digests}) == len(inputs)


def test_a_dump_has_the_snapshot_and_the_graph_after_each_pass(start, tmp_path):
    def normed(g):
        return g.mul(g.rms_norm(g.x(64, 3), 1e-5), g.weight(64))

    graphs.compiles(start("htp", dump=tmp_path / "dümp"), normed, "htp")
    files = sorted((tmp_path / "dümp").iterdir())
    texts = {path.stem.partition("-")[2]: path.read_text() for path in files}
    assert list(texts) == ["snapshot", "lowered", *(each.__name__ for each in PASSES)]
    assert ("ElementWiseMultiply" in texts["lowered"], "Multiply" in texts["fuse"]) == (True, False)
    manual = (ROOT / "docs/architecture.md").read_text()
    for name in ("snapshot", "lowered", "fuse"):
        assert texts[name] in manual
