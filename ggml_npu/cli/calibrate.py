from pathlib import Path

import click

from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.errors import NpuError

_TOKENS = 2560


@click.command()
@click.argument("model", type=models.ModelName())
@click.option(
    "-o",
    "--output",
    type=models.NewFile(),
    metavar="FILE",
    help="The ranges. By default the cache folder keeps them, where the plugin finds them.",
)
@click.option(
    "--text",
    type=models.UserPath(),
    metavar="FILE",
    help="Text like that of your prompts. By default, samples of chat, code and several scripts.",
)
@models.number_option("--tokens", default=_TOKENS, least=2, most=2**20, help="The most to use.")
@click.option(
    "--mmproj",
    type=models.UserPath(),
    metavar="FILE",
    help="Calibrate this projector of the model instead.",
)
@json_flag
@settings("qnn-dir", "cache")
def calibrate(
    model: Path,
    output: Path | None,
    text: Path | None,
    tokens: int,
    mmproj: Path | None,
    as_json: bool,
) -> None:
    """Record how large a model's values get, for --weights int8 and int4.

    ggml's CPU runs the model. The ranges suit these weights on any chip, at any context size. If it
    is interrupted, the same command goes on where it stopped.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.cli.shared.ranges import make_folder_for
    from ggml_npu.tools import calibrate as calibration

    if mmproj and (text or tokens != _TOKENS):
        raise click.UsageError(
            "a projector reads no text, so --mmproj takes no --text or --tokens."
        )
    if not output and (text or tokens != _TOKENS):
        raise click.UsageError("--text and --tokens need -o FILE, to give to --ranges later.")
    if text and output and output.exists() and text.exists() and output.samefile(text):
        raise click.UsageError(f"{output} is the text, which this would overwrite.")
    if not output:
        make_folder_for(output := calibration.kept_path(calibration.digests_of(mmproj or model)))
    words = models.read_text(text) if text else None
    with compile_progress(is_polled=True) as display:
        if mmproj:
            display.tell(f"calibrating {mmproj.name}")
            ranges = calibration.calibrate_projector(mmproj, model, display.poll)
        else:
            ranges = calibration.calibrate(
                model, tokens, words, display.tell, display.poll, resumes=True
            )
        display.tell(None)
    try:
        ranges.write(output)
    except OSError as error:
        raise NpuError(f"cannot write {output}: {error.strerror}. Name another file.") from None
    if as_json:
        print_json(file=str(output), tokens=ranges.tokens, values=len(ranges.values))
    else:
        source = "a made-up input" if mmproj else f"{ranges.tokens:,} tokens"
        click.echo(f"{output}: the ranges of {ranges.model}, from {source}")
