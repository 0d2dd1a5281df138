import os
from pathlib import Path

import click
from rich.filesize import decimal

from ggml_npu import runtime
from ggml_npu.cli.shared.models import ModelName, mmproj_option
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.host.llama import check_gguf

_PATH = click.Path(path_type=Path)


@click.command("compile")
@click.argument("model", type=ModelName())
@click.argument("program", nargs=-1, type=click.UNPROCESSED)
@click.option("-o", "--output", required=True, type=_PATH, metavar="DIR", help="The bundle.")
@click.option(
    "-c", "--context", default=2048, type=click.IntRange(2), help="The -c that runs will use."
)
@mmproj_option
@click.option(
    "--add",
    "requests",
    multiple=True,
    type=_PATH,
    metavar="REQUEST",
    help="Compile only this request, which a miss saved.",
)
@click.option("--simulator", is_flag=True, help="For the x86 simulator: no shared weights.")
@json_flag
@settings(
    *("device", "soc", "vtcm-mb", "weights", "cpu-ops", "max-nodes", "context-mb"),
    *("qnn-dir", "timeout", "jobs", "job-mb", "scales", "dump"),
)
def compile_(
    model: Path,
    program: tuple[str, ...],
    output: Path,
    context: int,
    mmproj: Path | None,
    requests: tuple[Path, ...],
    simulator: bool,
    as_json: bool,
) -> None:
    """Compile a model into a bundle that runs with no Python.

    \b
    A bundle fits one version of llama.cpp. To use your own, name its llama-completion:
      ggml-npu compile model.gguf --soc SM8750 -o DIR -- bin/llama-completion -fa on
    For embeddings name its llama-embedding, and with --mmproj its llama-mtmd-cli.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools import bundle

    if requests and program:
        raise click.UsageError("--add needs no program.")
    model, output = model.expanduser(), output.expanduser().absolute()
    check_gguf(model)
    # The device that a workstation would choose is not the one to ship for.
    for name, default in {"GGML_NPU_DEVICE": "htp", "GGML_NPU_TIMEOUT": "86400"}.items():
        os.environ[name] = os.environ.get(name) or default
    bundle.begin(output, simulator)
    with compile_progress():
        if requests:
            files = [model, mmproj] if mmproj else [model]
            bundle.add_requests(files, [request.expanduser() for request in requests])
        elif program:
            bundle.fill_from_program(model, context, mmproj, program)
        else:
            bundle.fill_from_bindings(model, context, mmproj)

    sized = mmproj and bundle.why_sized(model, mmproj)
    size, forms, target = bundle.finish(output), runtime.open_bundle(), runtime.start().description
    reason = bundle.why_static(output, mmproj)
    if as_json:
        fields = {"holds": forms.split("; "), "only_lengths_met": reason, "only_sizes_met": sized}
        print_json(folder=str(output), bytes=size, target=target, **fields)
        return
    click.echo(f"{output}: {decimal(size)} for {target}; {forms}")
    if reason:
        click.echo(
            "It serves only the lengths of prompt that it has met, and a run fails on any other. "
            f"This model's graph is compiled for static shapes: {reason}."
        )
    if sized:
        click.echo(
            "Count on it only for pictures and sounds of the sizes that it has met, since "
            f"{sized}. Add others with --add, or with llama-mtmd-cli's --image and --audio."
        )
