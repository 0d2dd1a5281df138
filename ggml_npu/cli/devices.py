from dataclasses import asdict

import click

from ggml_npu import runtime
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.errors import NpuError
from ggml_npu.qnn import chips


@click.command()
@json_flag
@settings("device", "soc", "qnn-dir")
def devices(as_json: bool) -> None:
    """List QNN's devices, the emulator and the known chips.

    A star marks the device that would be used.
    """
    from ggml_npu.qnn.target import EMULATOR  # slow to import

    rows = [_probe(kind, f"QNN-{kind.upper()}") for kind in runtime.DEVICES]
    rows.append(_probe("emulator", EMULATOR))
    failure, selected = None, None
    try:
        selected = runtime.start().name
    except NpuError as error:
        failure = error
    if as_json:
        known = [asdict(chip) | {"encodings": chip.encodings} for chip in chips.CHIPS]
        print_json(devices=rows, selected=selected, chips=known)
    else:
        for row in rows:
            mark = "*" if row["name"] == selected else " "
            state = "" if row["available"] else "unavailable: "
            click.echo(f"{mark} {row['name']}  {state}{row['description']}")
        _print_chips()
    if failure:
        raise failure


def _print_chips() -> None:
    table = chips.table()
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    click.echo("\nChips for --soc. A model needs fp16.")
    for row in table:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _probe(kind: str, name: str) -> dict[str, object]:
    try:
        return {"name": name, "available": True, "description": runtime.start(kind).description}
    except NpuError as error:
        reason = str(error).removeprefix(f"{name} cannot start: ")
        return {"name": name, "available": False, "description": reason}
