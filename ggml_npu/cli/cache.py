from datetime import datetime
from pathlib import Path

import click
from rich.filesize import decimal

from ggml_npu import cache as store
from ggml_npu import runtime
from ggml_npu.cli.shared.models import ModelName
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.errors import NpuError
from ggml_npu.host.weights import weight_finder


@click.group()
def cache() -> None:
    """List or clear the compiled graphs."""


@cache.command("list")
@json_flag
@settings("cache")
def list_(as_json: bool) -> None:
    """List the compiled graphs, from the longest unused."""
    folder = runtime.cache_folder()
    graphs = [entry for entry in store.entries(folder) if entry.is_graph]
    total = sum(entry.size for entry in graphs)
    rows = []
    for entry in graphs:
        about = entry.about()
        used = datetime.fromtimestamp(entry.last_used).isoformat(" ", "seconds")
        row = {"key": entry.path.stem, "device": about.device, "bytes": entry.size, "used": used}
        rows.append(row | {"model": about.model or None, "shapes": about.shapes or None})
        if not as_json:
            what = [Path(about.model).name, about.shapes, about.description]
            columns = [entry.path.stem[:12], f"{decimal(entry.size):>10}", used, *what]
            click.echo(click.format_filename("  ".join(filter(None, columns))))
    if as_json:
        print_json(folder=str(folder), bytes=total, graphs=rows)
    else:
        click.echo(f"{len(graphs)} graphs, {decimal(total)}, in {folder}")


@cache.command()
@click.argument("model", type=ModelName(), required=False)
@json_flag
@settings("cache")
def clear(model: Path | None, as_json: bool) -> None:
    """Remove the compiled graphs, or only those of MODEL. Other files in the folder stay."""
    has_weight = model and weight_finder(model)
    folder = runtime.cache_folder()
    try:
        removed = store.clear(folder, lambda it: not has_weight or has_weight(*it.about().weight))
    except OSError as error:
        raise NpuError(f"cannot clear {folder}: {error.strerror}. Check its permissions.") from None
    graphs, total = sum(entry.is_graph for entry in removed), sum(entry.size for entry in removed)
    if as_json:
        print_json(folder=str(folder), bytes=total, removed=graphs)
    else:
        click.echo(f"Removed {graphs} graphs, {decimal(total)}, from {folder}")
