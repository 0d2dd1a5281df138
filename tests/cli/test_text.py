"""What the command reads and prints is text, and its messages speak as the user did."""

import codecs
import contextlib
import json
import os
import pty
import subprocess

import pytest
from click.testing import CliRunner
from support.commands import assert_one_message
from support.models import WORDS, Tiny
from support.places import COMMAND, environment, llama_cpp

from ggml_npu.cli import command

TURNS = "größe\n\n語 2\n"
CODES = "\x1b]0;title\x07\x1b[2J\x9b1m"
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}


class Unruly(Tiny):
    """Its template fails, and its name and every word that it says are a terminal's codes."""

    template = "{{ raise_exception('no \x1b[2J') }}"

    def _describe(self, writer):
        add_words = writer.add_token_list
        writer.add_token_list = lambda words: add_words([*words[:-2], CODES, f"{CODES}!"])
        super()._describe(writer)
        writer.add_chat_template(self.template)

    def _with_loud_token(self, name, values):
        if name == "output":
            values[: len(WORDS) - 2] = 0
            values[-1] = -values[-2]
        return values


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("text")


@pytest.fixture(scope="module")
def unruly(folder):
    return Unruly(layers=1, seed=2, name=f"name{CODES}").write(folder / f"file{CODES}.gguf")


@pytest.fixture
def run(folder):
    def run(*arguments, input=b"", **settings):
        variables = environment(**{"device": "cpu", "cache": folder / "cache"} | settings)
        words = [COMMAND, *map(str, arguments)]
        return subprocess.run(words, env=variables, input=input, capture_output=True)

    return run


def test_turns_are_the_same_however_the_file_was_saved(run, tiny):
    def turns(data, **settings):
        result = run("run", tiny(layers=1)[0], "-n", 2, "-c", 256, "--json", input=data, **settings)
        return json.loads(result.stdout)["turns"] if not result.returncode else result.stderr

    clean, windows = turns(TURNS.encode()), TURNS.replace("\n", "\r\n")
    assert [turn["prompt"] for turn in clean] == ["größe", "語 2"]
    assert turns(codecs.BOM_UTF8 + windows.encode(), **ASCII) == clean
    assert turns(windows.encode("utf-16")) == clean
    assert b"Save it as UTF-8" in turns("größe\n".encode("latin-1"))


@pytest.mark.parametrize("template", [Unruly.template, "{% for %}"], ids=["raises", "invalid"])
def test_a_template_that_fails_names_raw(run, tmp_path, template):
    model = type("Broken", (Unruly,), {"template": template})(layers=1)
    arguments = ["run", model.write(tmp_path / "model.gguf"), "-p", "x", "-n", 1, "-c", 256]
    failed, raw = run(*arguments), run(*arguments, "--raw")
    (message,) = failed.stderr.splitlines()
    assert (failed.returncode, b"--raw" in message, b"\x1b" in message) == (1, True, False)
    assert (raw.returncode, CODES.encode() in raw.stdout) == (0, True)  # a pipe gets it as it is


def on_a_terminal(*arguments, **settings):
    ours, theirs = pty.openpty()
    variables = environment(device="cpu", TERM="dumb", **settings)
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([COMMAND, *map(str, arguments)], env=variables, **streams):
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # which is how a terminal says that all have left it
            while more := os.read(ours, 1 << 16):
                screen += more
    os.close(ours)
    return screen


def test_codes_in_a_model_or_a_name_stay_text_on_a_terminal(unruly, folder):
    (blocked := folder / f"no folder{CODES}").touch()
    program = [llama_cpp("bin/llama-completion"), "--list-devices"]
    for arguments in (
        ("run", unruly, "-p", "x", "-n", 2, "-c", 256, "--raw"),
        ("cache", "list"),
        ("explain", unruly),
        ("run", unruly.with_suffix(".absent")),
        ("compile", unruly, "-o", blocked / "below"),
        ("exec", "--stats", blocked / "stats", *program),  # the plugin's own line
    ):
        screen = on_a_terminal(*arguments, cache=folder / "cache")
        assert b"]0;title" in screen, screen
        assert not any(code in screen for code in (b"\x1b", b"\x07", "\x9b".encode())), screen


def test_a_message_names_the_flag_or_the_variable_that_was_given(cli, tmp_path):
    assert_one_message(cli("exec", "--cache-mb", "x", "true"), 2, '--cache-mb is "x"')
    assert_one_message(cli("exec", "true", cache_mb="x"), 2, 'GGML_NPU_CACHE_MB is "x"')
    program, nowhere = [llama_cpp("bin/llama-completion"), "--list-devices"], tmp_path / "no/such"
    log = cli("exec", "--stats", nowhere, *program, trace=nowhere).stderr
    assert "cannot write --stats" in log and "cannot write GGML_NPU_TRACE" in log


@pytest.mark.quick
@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("chat", "ggml-npu run"),
        ("serve", "exec -- llama-server"),
        ("pull", "run owner/repo"),
        ("model.gguf", "ggml-npu run"),
        ("llama-cli", "ggml-npu exec"),
    ],
)
def test_an_unknown_command_points_to_the_right_one(word, advice):
    result = CliRunner().invoke(command, [word, "x"])
    assert (result.exit_code, advice in result.output) == (2, True)
