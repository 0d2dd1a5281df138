from collections import defaultdict
from datetime import datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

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
@click.option("--detail", is_flag=True, help="A row for each compiled graph, with its shapes.")
@json_flag
@settings("cache")
def list_(detail: bool, as_json: bool) -> None:
    """List the models that have compiled graphs, from the longest unused."""
    folder = runtime.cache_folder()
    graphs = [_describe(entry) for entry in store.entries(folder) if entry.is_graph]
    models, total = _by_model(graphs), sum(graph["bytes"] for graph in graphs)
    if as_json:
        print_json(folder=str(folder), bytes=total, models=models, graphs=graphs)
        return
    for row in graphs if detail else models:
        model = click.format_filename(row["model"] or "(no model file)")
        if detail:
            words = [row["key"][:12], Path(model).name, row["shapes"], row["description"]]
        else:
            words = [_graphs(row["graphs"]), ", ".join(row["devices"]), model]
        click.echo("  ".join([f"{decimal(row['bytes']):>10}", row["used"], *filter(None, words)]))
    click.echo(f"{len(graphs)} graphs, {decimal(total)}, in {click.format_filename(folder)}")


def _graphs(count: int) -> str:
    return f"{count:>3} graph{'s' if count != 1 else ' '}"


def _describe(entry: store.Entry) -> dict[str, Any]:
    about = entry.about()
    return {
        "key": entry.path.stem,
        "device": about.device,
        "description": about.description,
        "bytes": entry.size,
        "used": datetime.fromtimestamp(entry.last_used).isoformat(" ", "seconds"),
        "model": about.model or None,
        "shapes": about.shapes or None,
    }


def _by_model(graphs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for graph in graphs:
        groups[graph["model"]].append(graph)
    rows = [
        {
            "model": model,
            "devices": sorted({graph["device"] for graph in group}),
            "graphs": len(group),
            "bytes": sum(graph["bytes"] for graph in group),
            "used": group[-1]["used"],
        }
        for model, group in groups.items()
    ]
    return sorted(rows, key=itemgetter("used"))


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
