"""What the commands that take a GGUF model share: llama.cpp's flags, and showing a report."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggml_npu.cli.shared import terminal
from ggml_npu.cli.shared.options import Command, print_json
from ggml_npu.errors import NpuError
from ggml_npu.host import hub

if TYPE_CHECKING:
    from ggml_npu.tools.pages.document import Document
    from ggml_npu.tools.pages.plots import Plot

Decorator = Callable[[Command], Command]


class UserPath(click.Path):
    """With `~` expanded."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return Path(os.path.expanduser(value))


class ModelName(UserPath):
    """A GGUF file, or a name on Hugging Face, which is downloaded."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if isinstance(value, str) and hub.is_name(value) and not ctx.resilient_parsing:
            with terminal.redrawing():
                return hub.download(value)
        return super().convert(value, param, ctx)


class NewFile(UserPath):
    """A file to write. It is checked first, so that no long job is lost for want of it."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        path = super().convert(value, param, ctx)
        if path.is_dir():
            self.fail(f"{path} is a folder. Name a file in it.")
        if not path.parent.is_dir():
            self.fail(f"the folder {path.parent} does not exist.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            self.fail(f"{path} cannot be written.")
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                if file.read(4) == b"GGUF":
                    self.fail(f"{path} is a model, which this would overwrite.")
        return path


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        decoded = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32
    except OSError as error:
        raise NpuError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    except UnicodeDecodeError:  # a guess among the older encodings would change letters in silence
        raise NpuError(f"{path} is not plain text in Unicode. Save it as UTF-8.") from None
    if not (text := "\n".join(decoded.splitlines()).strip()):
        raise NpuError(f"{path} is empty. Give --text a few sentences.")
    return text


def _cpu_patterns(_context: Any, _option: Any, values: Sequence[str]) -> tuple[str, ...]:
    patterns = []
    for item in (item for value in values for item in value.split(",")):
        pattern, _, place = item.partition("=")
        if place != "CPU":
            raise click.BadParameter(f'"{item}" is not of the form PATTERN=CPU.')
        try:
            re.compile(pattern)
        except re.error as error:
            raise click.BadParameter(f'"{pattern}" is no regular expression: {error}.') from None
        patterns.append(pattern)
    return tuple(patterns)


def offload_options(function: Command) -> Command:
    """Adds llama.cpp's -ngl and -ot, which the command gets as `offload`."""

    @click.option(
        "-ngl",
        "--gpu-layers",
        cls=NumberOption,
        type=click.IntRange(-1),
        default=-1,
        metavar="N",
        help="Offload only the last N layers, as in llama.cpp.",
    )
    @click.option(
        "-ot",
        "--override-tensor",
        multiple=True,
        callback=_cpu_patterns,
        metavar="PATTERN=CPU",
        help="Keep these weights on the CPU, as in llama.cpp.",
    )
    @functools.wraps(function)
    def apply(gpu_layers: int, override_tensor: tuple[str, ...], **arguments: Any) -> None:
        from ggml_npu.host.llama import Offload  # slow to import

        function(offload=Offload(gpu_layers, override_tensor), **arguments)

    return apply


class NumberOption(click.Option):
    """Its help leaves out the range, which the error for a wrong value gives."""

    def get_help_extra(self, ctx: click.Context) -> Any:
        return {key: text for key, text in super().get_help_extra(ctx).items() if key != "range"}


def number_option(
    *names: str, default: int, least: int, most: int | None = None, help: str
) -> Decorator:
    type = click.IntRange(least, most)
    return click.option(
        *names,
        cls=NumberOption,
        type=type,
        default=default,
        show_default=True,
        metavar="N",
        help=help,
    )


context_option = number_option(
    "-c", "--context", default=2048, least=2, most=2**24, help="The KV cache's size, in tokens."
)


flash_option = click.option(
    "-fa",
    "--flash-attn",
    "flash",
    type=click.Choice(["auto", "on", "off"]),
    default="auto",
    help="Flash attention, as in llama.cpp.",
)


def _need_gguf(_context: Any, _option: Any, path: Path | None) -> Path | None:
    from ggml_npu.host.llama import check_gguf

    if path:
        check_gguf(path)
    return path


mmproj_option = click.option(
    "--mmproj",
    type=UserPath(),
    metavar="FILE",
    callback=_need_gguf,
    help="The model's projector of pictures or sound, as in llama.cpp.",
)


def _need_page_libraries(_context: Any, _option: Any, path: Path | None) -> Path | None:
    if path and not (find_spec("jinja2") and find_spec("matplotlib")):
        raise NpuError('--html needs jinja2 and matplotlib. Install the "llama" extra.')
    return path


html_option = click.option(
    "--html",
    type=NewFile(),
    metavar="FILE",
    callback=_need_page_libraries,
    help="Also write the report as one page, with plots.",
)


def show(
    document: "Document",
    fields: dict[str, Any] | None,
    html: Path | None = None,
    plots: Callable[[], Sequence["Plot"]] = list,
) -> None:
    """Prints the fields as JSON, or else the document."""
    if fields is None:
        click.echo(document.text())
    else:
        print_json(**_finite(fields))
    if not html:
        return
    from ggml_npu.tools.pages.html import render  # slow to import

    try:
        html.write_text(render(document, plots()), encoding="utf-8", errors="replace")
    except OSError as error:
        raise NpuError(f"cannot write {html}: {error.strerror}. Name another file.") from None
    click.echo(f"ggml-npu: wrote {html}", err=True)


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
