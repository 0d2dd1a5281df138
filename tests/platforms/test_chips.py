"""The table of chips, and what follows from it."""

import contextlib
import json
import os
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import graphs
from support.commands import assert_one_message
from support.places import ROOT, qnn_folder

from ggml_npu.errors import Unsupported
from ggml_npu.ir.graph import Blocks
from ggml_npu.ir.quantization import Quantization
from ggml_npu.qnn import abi, chips
from ggml_npu.qnn.backend import Backend
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target


@pytest.mark.quick
def test_the_header_and_the_docs_have_the_table():
    assert (ROOT / "native/base/chip_table.h").read_text() == chips.c_table()
    docs = (ROOT / "docs/devices.md").read_text()
    assert [row for row in chips.table() if f"| {' | '.join(row)} |" not in docs] == []


@pytest.mark.quick
def test_each_name_finds_its_own_chip():
    for chip in chips.CHIPS:
        spellings = [*chip.names, chip.id, *(f"snapdragon {each}" for each in chip.products)]
        assert {chips.find(name) for name in spellings} == {chip}
    assert chips.find("x-elite").name == "SC8380XP"
    assert (chips.find(""), chips.find("Snapdragon"), chips.find("8 Gen")) == (None, None, None)


def what_qnn_says(library, soc):
    """The architecture, the VTCM and the encodings, from its log and its validator."""
    target, log, encodings = Target.of("QNN-HTP", soc, vtcm_mb=0), [], ["integer"]  # 0 is the most
    abi.LOG_ERROR = 4  # everything
    qnn = Backend(library, target)
    qnn._errors = SimpleNamespace(append=log.append, clear=list)
    g = Builder(target, qnn.validate)
    x = replace(g.input([1, 32], "u1"), quantization=Quantization(0.1, 0))
    qnn.compile_together({"graph": g.finish([g.op("Relu", [x])])})
    qnn._errors = []
    blocks = Blocks(4, 32, lambda: np.ones((32, 2, 2)))
    for name, dtype, packing in (("fp16", "f2", None), ("packed", "i1", blocks)):
        with contextlib.suppress(Unsupported):
            weight = g.static([32, 64], dtype, lambda: np.ones((32, 64)), packing)
            g.linear(g.input([1, 64], "f2"), weight)
            encodings.append(name)
    facts = [
        int(re.search(rf"{name} = (\d+)", " ".join(log))[1]) for name in ("min_arch", "vtcm_size")
    ]
    return *facts, tuple(encodings)


def test_the_table_is_what_qualcomms_compiler_says(start):
    """A chip of each kind. EVERY_CHIP=1 asks about all of them."""
    for chip in chips.CHIPS if os.environ.get("EVERY_CHIP") else map(chips.find, (60, 30, 93)):
        host = start()  # QNN keeps one SoC for a process
        said = host(what_qnn_says, qnn_folder() / "libQnnHtp.so", chip.id)
        assert said == (chip.architecture, chip.vtcm_mb << 20, chip.encodings), chip.name
        host.close()


def test_devices_lists_the_chips(cli):
    assert re.search(r"X1E80100 +X Elite, X Plus +60 +V73 +8 MB", cli("devices").stdout)
    listed = json.loads(cli("devices", "--json").stdout)["chips"]
    assert [chip["id"] for chip in listed] == [chip.id for chip in chips.CHIPS]


@pytest.mark.parametrize(
    ("name", "costed"),
    [("X Elite", "SA8650"), ("8 Gen 3", "SA8650"), ("8 Elite", "SA8797"), ("SA8797", "SA8797")],
)
def test_the_nearest_costed_chip_stands_in(name, costed):
    assert chips.find(name).costed.name == costed


def test_estimate_names_the_stand_in_and_keeps_to_the_chips_encodings(cli, tiny):
    model = tiny(layers=1, types=("Q4_0",))[0]
    result = cli("estimate", model, "--soc", "Snapdragon 888", "-c", 32)
    assert "on SA8650 in place of SM8350" in result.stdout
    assert "Q4_0 weights expand to" in result.stderr
    assert_one_message(cli("estimate", model, "--soc", "QCS6490"), 1, "QCS6490 has no fp16")


def test_the_plugin_takes_the_same_names(start):
    def socs(names):
        from ggml_npu import NpuError, runtime

        for name in names[1:]:
            os.environ["GGML_NPU_SOC"] = name
            with pytest.raises(NpuError, match="ggml-npu devices"):
                runtime.configure()
        os.environ["GGML_NPU_SOC"] = names[0]
        return runtime.chip().soc, runtime.chip().vtcm_mb

    wrong = ["Snapdragon", "8 Gen", "elite", "x" * 100]
    assert start("htp")(socs, ["Snapdragon 7+ GEN-3", *wrong]) == (70, 4)


def test_a_chip_without_packed_weights_gets_them_expanded(start):
    host = start("htp", soc="SA8295")
    result = host(graphs.compare, lambda g: g.mul_mat(g.weight(64, 48, type="Q4_0"), g.x(64, 3)))
    assert (result.counts["dispatches"], result.error < 1e-5) == (1, True)
    assert host.stderr.count("SA8295 takes no packed weights") == 1


def test_a_chip_without_fp16_says_so_at_start(cli):
    script = "import ggml, ggml_npu; ggml_npu.register()"
    result = cli("exec", "--", sys.executable, "-c", script, device="htp", soc="8s Gen 4")
    assert result.stderr.count("SM8735 has no fp16") == 1


def test_doctor_fails_a_chip_without_fp16(cli):
    result = cli("doctor", "--json", device="htp", soc=93)
    found = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert (result.returncode, found["chip"]["detail"]) == (1, "QCS6490 has no fp16")
    assert "refuses a Q4_0 product" in found["ggml"]["detail"]
