"""The `ggml-npu` command."""

import sys

import click

from ggml_npu.cli.cache import cache
from ggml_npu.cli.calibrate import calibrate
from ggml_npu.cli.compile import compile_
from ggml_npu.cli.devices import devices
from ggml_npu.cli.doctor import doctor
from ggml_npu.cli.estimate import estimate
from ggml_npu.cli.exec import exec_
from ggml_npu.cli.explain import explain
from ggml_npu.cli.infer import infer
from ggml_npu.cli.inspect import inspect
from ggml_npu.cli.ollama import ollama
from ggml_npu.cli.plugin_path import plugin_path
from ggml_npu.cli.run import run
from ggml_npu.cli.shared import terminal
from ggml_npu.cli.tune import tune
from ggml_npu.cli.verify import verify
from ggml_npu.errors import NpuError

# What other tools call the same jobs.
_MEANT = {
    ("chat", "generate", "complete"): 'To chat, use "ggml-npu run MODEL".',
    ("serve", "server"): 'To serve a model, use "ggml-npu exec -- llama-server -m MODEL".',
    ("pull", "download", "get"): (
        'A model is downloaded when it is first used, as in "ggml-npu run owner/repo:Q4_0".'
    ),
    ("list", "ls", "models"): 'To see what has been compiled, use "ggml-npu cache list".',
    ("rm", "remove", "clean", "clear"): 'To remove compiled graphs, use "ggml-npu cache clear".',
    ("bench", "benchmark"): 'To time a model, use "ggml-npu exec -- llama-bench -m MODEL".',
    ("show", "info"): 'To see how a model would run, use "ggml-npu explain MODEL".',
    ("build", "export", "convert"): 'To compile ahead of use, use "ggml-npu compile MODEL".',
    ("help",): 'For the commands, use "ggml-npu --help".',
    ("version",): 'For the version, use "ggml-npu --version".',
}


def _advice_for(word: str) -> str | None:
    if word.lower().endswith(".gguf"):
        return 'To chat with a model, use "ggml-npu run MODEL".'
    if word.startswith(("llama-", "whisper-")):
        return 'To run a program on the NPU, use "ggml-npu exec -- PROGRAM".'
    return next((advice for words, advice in _MEANT.items() if word.lower() in words), None)


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        is_unknown = args[0] not in self.commands and not ctx.resilient_parsing
        if is_unknown and (advice := _advice_for(args[0])):
            ctx.fail(f"No such command {args[0]!r}. {advice}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    commands=[
        *(run, exec_, compile_, calibrate, explain, verify, estimate, tune, inspect, infer),
        *(devices, doctor, plugin_path, cache, ollama),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ggml-npu")
def command() -> None:
    """Run GGUF models on Qualcomm's NPU through QNN, in an unmodified llama.cpp."""


def main() -> None:
    terminal.guard_output()
    try:
        command(prog_name="ggml-npu")
    except NpuError as error:
        click.echo(f"ggml-npu: {error}", err=True)
        sys.exit(1)
