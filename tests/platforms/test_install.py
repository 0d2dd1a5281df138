"""The package works from outside the checkout, installed as a user would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.ollama import Ollama
from support.places import ROOT, environment

pytestmark = pytest.mark.xdist_group("install")

# It loads the plugin as any C program does, so the plugin must find Python and QNN by itself.
BARE_HOST = """
import ctypes, sys, llama_cpp
assert ctypes.CDLL(llama_cpp.llama_cpp._lib._name).ggml_backend_load(sys.argv[1].encode())
llama_cpp.Llama(sys.argv[2], n_gpu_layers=-1, verbose=False).eval([1])
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the files that git would see, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_a_model(repository, tiny, tmp_path, monkeypatch, source):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # optimising would take most of the time
    # Older pips take no extra with a local git URL, so that one names the extra's pin.
    requirements = [f"git+file://{repository}", "onnxruntime-qnn==2.3.0"]
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository)
        requirements = [f"{next(tmp_path.glob('ggml_npu-*.whl'))}[cpu]"]
    prefix = tmp_path / "new environment"
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    python, command = prefix / "bin" / "python", prefix / "bin" / "ggml-npu"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    run(*pip, *requirements)

    # The host is this environment's llama-cpp-python, which takes minutes to build.
    host = [sys.executable, "-c", BARE_HOST, run(command, "plugin-path").strip(), tiny()[0]]
    assert Path(host[3]).is_relative_to(prefix)
    env = environment(
        cache=tmp_path / "cache", stats=tmp_path / "stats", PATH=os.defpath, python=""
    )
    run(*host, env=env, cwd=tmp_path)
    stats = json.loads((tmp_path / "stats").read_text())
    assert (stats["device"], stats["dispatches"], stats["compiles"]) == ("QNN-CPU", 1, 3)

    # Through `exec`, whose library now has a space in its path.
    script = f"import llama_cpp; llama_cpp.Llama({str(tiny()[0])!r}, n_gpu_layers=-1).eval([1, 3])"
    (tmp_path / "stats").unlink()
    run(command, "exec", "--", sys.executable, "-c", script, env=env, cwd=tmp_path)
    assert json.loads((tmp_path / "stats").read_text())["dispatches"] == 1

    ollama = Ollama(tmp_path / "ollama")
    run(command, "ollama", "install", "--folder", ollama.libraries, env=env, cwd=tmp_path)
    assert str(prefix) in (ollama.libraries / "npu" / "installed.txt").read_text()
    assert len(ollama.generate(tiny(layers=1)[0], stats=tmp_path / "stats")) == 4
    stats = json.loads((tmp_path / "stats").read_text())
    assert (stats["dispatches"] >= 4, stats["cpu_splits"]) == (True, 0)

    assert "failed" not in run(command, "doctor", env=env, cwd=tmp_path)  # it has no ggml
    missing = subprocess.run([command, "run", tiny()[0], "-p", "a"], capture_output=True, text=True)
    assert missing.returncode == 1
    assert '"llama" extra' in missing.stderr
    shutil.rmtree(prefix)
