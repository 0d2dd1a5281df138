"""docs/python.md is true."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support import ascend
from support.places import COMMAND, ROOT, environment

import ggml_npu

TEXT = (ROOT / "docs" / "python.md").read_text()


def blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL))


def test_the_examples_run_in_order(tmp_path, acl_settings):
    (tmp_path / "model.om").write_bytes(ascend.om(gears=(1, 2, 4)))
    np.save(tmp_path / "x.npy", np.ones((2, 6), np.float32))
    place = {"cwd": tmp_path, "env": environment(**acl_settings), "check": True}
    done = subprocess.run([sys.executable, "-c", blocks("python")], stdout=subprocess.PIPE, **place)
    assert done.stdout == b""
    for line in blocks("sh").splitlines():
        subprocess.run([COMMAND, *shlex.split(line)[1:]], **place)
    assert np.allclose(np.load(tmp_path / "results" / "y.npy"), 6, rtol=1e-3)


@pytest.mark.quick
def test_the_table_of_names_is_the_public_surface():
    table = TEXT[: TEXT.index("A wrong argument")]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert sorted(names) == sorted(ggml_npu.__all__) == dir(ggml_npu)
    assert all(callable(getattr(ggml_npu, name)) for name in names)


def test_the_package_and_its_commands_start_without_numpy():
    program = "import sys, ggml_npu.cli; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
