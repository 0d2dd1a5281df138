"""docs/usage.md is true."""

import os
import re
import subprocess
import sys

import pytest
from support.places import COMMAND, ROOT, environment

import ggml_npu

TEXT = (ROOT / "docs" / "usage.md").read_text()


@pytest.mark.parametrize("package", ["llama_cpp", "ggml"])
def test_example_runs(tiny, tmp_path, package):
    (example,) = re.findall(rf"```python\n(import {package}\n.*?)```", TEXT, re.DOTALL)
    (tmp_path / "model.gguf").symlink_to(tiny()[0])
    subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, env=environment(cache=tmp_path), check=True
    )


def test_its_own_commands_run(tiny, tmp_path):
    """tests/runtime/test_starting.py starts the two programs, which wait for a user."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)).splitlines()
    script = "\n".join(line for line in lines if not re.search("llama-(cli|server)", line))
    (tmp_path / "model.gguf").symlink_to(tiny(layers=1)[0])
    (tmp_path / "prompts.txt").write_text("a\n")
    short = script.replace("4096", "256").replace("run model.gguf", "run model.gguf -c 256")
    variables = environment(cache=tmp_path / "cache", PATH=f"{COMMAND.parent}:{os.defpath}")
    options = {"cwd": tmp_path, "env": variables, "stdin": subprocess.DEVNULL}
    assert b"Removed 1 graphs" in subprocess.check_output(["sh", "-ec", short], **options)


def test_every_setting_and_counter_is_described():
    source = (ROOT / "native" / "base" / "settings.c").read_text()
    names = {*re.findall(r'"(GGML_NPU_\w+)"', source), *ggml_npu.stats()}
    assert {name for name in names if f"`{name}`" not in TEXT} == set()
