import os
from importlib.util import find_spec
from pathlib import Path

import click
from rich.filesize import decimal

from ggml_npu import cache, runtime
from ggml_npu.cli.shared.models import ModelName, mmproj_option
from ggml_npu.cli.shared.options import json_flag, prefer_emulator, print_json, settings
from ggml_npu.host.llama import check_gguf

_PATH = click.Path(path_type=Path)


@click.command("compile")
@click.argument("model", type=ModelName())
@click.argument("program", nargs=-1, type=click.UNPROCESSED)
@click.option("-o", "--output", type=_PATH, metavar="DIR", help="Write a bundle there.")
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
    *("qnn-dir", "timeout", "jobs", "job-mb", "scales", "dump", "cache", "cache-mb"),
)
def compile_(
    model: Path,
    program: tuple[str, ...],
    output: Path | None,
    context: int,
    mmproj: Path | None,
    requests: tuple[Path, ...],
    simulator: bool,
    as_json: bool,
) -> None:
    """Compile a model ahead of its use.

    This fills the cache for this machine's device, and finishes what earlier runs left. With -o it
    writes a bundle instead, which runs with no Python.

    \b
    A bundle fits one version of llama.cpp. To use your own, name its llama-completion:
      ggml-npu compile model.gguf --soc SM8750 -o DIR -- bin/llama-completion -fa on
    For embeddings name its llama-embedding, and with --mmproj its llama-mtmd-cli.
    """
    if requests and program:
        raise click.UsageError("--add needs no program.")
    if (requests or simulator) and not output:
        raise click.UsageError(f"{'--add' if requests else '--simulator'} needs a bundle: give -o.")
    check_gguf(model)
    os.environ["GGML_NPU_TIMEOUT"] = os.environ.get("GGML_NPU_TIMEOUT") or "86400"
    if not output:
        _fill_cache(model, context, mmproj, program, as_json)
        return
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools import bundle

    output = output.expanduser().absolute()
    # The device that a workstation would choose is not the one to ship for.
    os.environ["GGML_NPU_DEVICE"] = os.environ.get("GGML_NPU_DEVICE") or "htp"
    bundle.begin(output, simulator)
    with compile_progress():
        if requests:
            files = [model, mmproj] if mmproj else [model]
            bundle.add_requests(files, [request.expanduser() for request in requests])
        else:
            bundle.fill(model, context, mmproj, program)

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


def _fill_cache(
    model: Path, context: int, mmproj: Path | None, program: tuple[str, ...], as_json: bool
) -> None:
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools import bundle

    if os.environ.get("GGML_NPU_WEIGHTS", "").lower().startswith("int"):
        prefer_emulator()  # as a run does
    folder = bundle.begin_cache()
    before = {entry.path for entry in cache.entries(folder)}
    unfinished = [entry.path for entry in cache.entries(folder) if entry.holds("UNFINISHED")]
    # What a run of the user's own llama.cpp has left can be finished without the "llama" extra.
    can_fill = bool(program or find_spec("llama_cpp"))
    with compile_progress():
        if can_fill:
            bundle.fill(model, context, mmproj, program)
        bundle.add_requests([model, mmproj] if mmproj else [model], unfinished)
        if not can_fill and all(path.exists() for path in unfinished):
            bundle.fill(model, context, mmproj, program)  # which says what it needs

    added = [
        entry for entry in cache.entries(folder) if entry.is_graph and entry.path not in before
    ]
    size, target = sum(entry.size for entry in added), runtime.start().description
    if as_json:
        print_json(folder=str(folder), bytes=size, graphs=len(added), target=target)
    elif added:
        click.echo(f"{folder}: added {decimal(size)} for {target}")
    else:
        click.echo(f"{folder}: everything was already compiled for {target}")
