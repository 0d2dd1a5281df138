from pathlib import Path

import click

from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.errors import NpuError


@click.command()
@click.argument("model", type=models.ModelName())
@click.option(
    "-o", "--output", required=True, type=models.NewFile(), metavar="FILE", help="The ranges."
)
@click.option(
    "--text",
    type=models.UserPath(),
    metavar="FILE",
    help="Text like that of your prompts. By default, the model's own samples.",
)
@models.number_option("--tokens", default=768, least=2, most=2**20, help="The most to use.")
@json_flag
@settings("qnn-dir")
def calibrate(model: Path, output: Path, text: Path | None, tokens: int, as_json: bool) -> None:
    """Record how large a model's values get, for --weights int8 and int4.

    ggml's CPU runs the model. The file suits these weights on any chip, at any context size.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools import calibrate as calibration

    if text and output.exists() and text.exists() and output.samefile(text):
        raise click.UsageError(f"{output} is the text, which this would overwrite.")
    words = models.read_text(text) if text else None
    with compile_progress(is_polled=True) as display:
        ranges = calibration.calibrate(model, tokens, words, display.tell, display.poll)
        display.tell(None)
    try:
        ranges.write(output)
    except OSError as error:
        raise NpuError(f"cannot write {output}: {error.strerror}. Name another file.") from None
    if as_json:
        print_json(file=str(output), tokens=ranges.tokens, values=len(ranges.values))
    else:
        click.echo(f"{output}: the ranges of {ranges.model}, from {ranges.tokens:,} tokens")
