"""`ggml-npu ollama`, with the stand-in for Ollama. test_install.py has it outside the checkout."""

import json
import os
import re

import pytest
from support.commands import assert_one_message
from support.ollama import Ollama

import ggml_npu
from ggml_npu.host import ollama as placing


@pytest.fixture
def ollama(tmp_path):
    return Ollama(tmp_path / "our ollamä")


def test_a_model_runs_after_install_and_remove_undoes_it(cli, ollama, tiny, tmp_path):
    before, model = set(ollama.libraries.rglob("*")), tiny(layers=1)[0]
    expected, path = ollama.generate(model), f"{ollama.program.parent}:{os.defpath}"
    assert "Restart Ollama" in cli("ollama", "install", PATH=path).stdout
    settings = ollama.libraries / "npu/installed.txt"
    settings.write_text(edited := settings.read_text() + "GGML_NPU_POWER=saver\n")
    assert cli("ollama", "install", PATH=path).returncode == 0
    assert settings.read_text() == edited
    ((name, description, total),), _ = ollama.discover()
    assert name == "QNN-CPU"
    assert total < 23 << 10  # from which Ollama would ask for 32,768 cells
    assert not re.search("cuda|rocm|hip|metal|apple|vulkan", description.lower())  # nor mistake it

    actual = ollama.generate(model, stats=tmp_path / "stats")
    assert actual == [pytest.approx(step, abs=0.01) for step in expected]
    stats = json.loads((tmp_path / "stats").read_text())
    assert (stats["dispatches"] >= 4, stats["cpu_splits"]) == (True, 0)
    assert list(ollama.home.glob(".cache/ggml-npu/*.graph"))

    assert "Removed" in cli("ollama", "remove", PATH=path).stdout
    assert set(ollama.libraries.rglob("*")) == before
    assert "is not in" in cli("ollama", "remove", PATH=path).stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ggml-npu installed 1\n{plugin}\nGGML_NPU_DEVICE=htp\n", "QNN-HTP: "),  # version 1
        ("\ufeffggml-npu installed 1\r\n{plugin}\r\n\r\nGGML_NPU_DEVICE=htp", "QNN-HTP: "),
        ("ggml-npu installed 1\n/gone/libggml-npu.so\n", "the installed plugin does not load"),
        ("ggml-npu installed 1\nlibm.so.6\n", "from an older ggml-npu"),
        ("ggml-npu installed 1\n", "installed.txt is damaged"),
        ("", "installed.txt is empty"),
    ],
)
def test_the_copy_follows_its_file_or_says_why_not(ollama, text, words):
    (folder := ollama.libraries / "npu").mkdir()
    (folder / "libggml-npu.so").write_bytes(ggml_npu.plugin_path().read_bytes())
    (folder / "installed.txt").write_text(text.format(plugin=ggml_npu.plugin_path()))
    devices, output = ollama.discover()
    assert words in output
    assert len(devices) == words.count("QNN-HTP")


def test_what_cannot_be_done_is_named(cli, ollama, tmp_path):
    assert_one_message(cli("ollama", "install", PATH=tmp_path), 1, "--folder")
    assert_one_message(cli("ollama", "install", "--folder", tmp_path), 1, "Update Ollama")
    (ollama.libraries / "npu").write_text("not a folder")
    assert_one_message(cli("ollama", "install", "--folder", ollama.libraries), 1, "cannot change")


@pytest.mark.quick
def test_others_files_stay(ollama):
    (ollama.libraries / "npu").mkdir()
    for name in ("libggml-npu.so", "notes"):
        (ollama.libraries / "npu" / name).touch()
    assert [path.name for path in placing.remove(ollama.libraries).iterdir()] == ["notes"]


def test_an_install_that_a_service_cannot_read_gets_a_warning(cli, ollama, tmp_path):
    (qnn := tmp_path / "private" / "qnn").mkdir(parents=True)
    qnn.parent.chmod(0o700)
    result = cli("ollama", "install", "--folder", ollama.libraries, qnn_dir=qnn)
    assert (result.returncode, "other users cannot enter" in result.stderr) == (0, True)
