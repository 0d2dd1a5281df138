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
from ggml_npu.cli.tune import tune
from ggml_npu.cli.verify import verify
from ggml_npu.errors import NpuError


@click.group(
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
    try:
        command(prog_name="ggml-npu")
    except NpuError as error:
        click.echo(f"ggml-npu: {error}", err=True)
        sys.exit(1)
