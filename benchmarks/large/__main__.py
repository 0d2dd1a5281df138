"""Large models and mixtures of experts. Each command prints its figures as JSON."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.large import mixture
from benchmarks.large.shapes import SHAPES, shape_path
from benchmarks.large.start import warm_start
from benchmarks.performance import measure
from benchmarks.performance.real_size import watch
from benchmarks.performance.sections import NEWEST_QNN
from benchmarks.performance.shape import MIXTURE

COMMAND = Path(sys.executable).with_name("ggml-npu")
size_argument = click.argument("size", type=click.Choice(list(SHAPES)))


@click.group(help=__doc__)
def main() -> None:
    pass


def _show(figures: object) -> None:
    click.echo(json.dumps(figures))


@main.command()
@size_argument
@click.argument("output", type=click.Path(path_type=Path))
def bundle(size: str, output: Path) -> None:
    """Compile a Qwen3 shape for X Elite at 4,096 cells, with one job."""
    flags = "--soc", "X Elite", "-c", 4096, "--jobs", 1, "-o", output
    cost = watch([COMMAND, "compile", shape_path(size), *flags], {})
    _show(cost | {"bundle": sum(file.stat().st_size for file in output.iterdir())})


@main.command()
@size_argument
def explain(size: str) -> None:
    """What `ggml-npu explain` takes, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [COMMAND, "explain", shape_path(size), "--soc", "X Elite", "-c", 4096]
        _show(watch(command, {"GGML_NPU_CACHE": cache}))


@main.command()
@size_argument
def start(size: str) -> None:
    """What a warm start takes before QNN loads the shards."""
    with tempfile.TemporaryDirectory() as folder:
        _show(warm_start(shape_path(size), Path(folder)))


@main.command()
@click.argument("modes", nargs=-1, type=click.Choice(["packed", "int8", "int4"]))
def experts(modes: tuple[str, ...]) -> None:
    """Estimate two layers of 8 and of 64 experts: a decode, and a prefill with 64."""
    with tempfile.TemporaryDirectory() as folder:
        for count, points in {8: [(1, 1024)], 64: [(1, 1024), (128, 1024)]}.items():
            model = replace(MIXTURE, experts=count).write(Path(folder, f"{count}.gguf"))
            settings = {"device": "htp", "soc": "SA8797", "qnn_dir": NEWEST_QNN, "cache": folder}
            settings["ranges"] = measure.isolated({}, measure.ranges_of, model)
            for mode in modes:
                chosen = settings | {"weights": mode}
                for step in measure.isolated(chosen, measure.estimates, model, points, 1024):
                    _show({"experts": count, "mode": mode} | step)


@main.command()
@click.argument("modes", nargs=-1, type=click.Choice(["cpu", "packed", "int8", "int4"]))
def granite(modes: tuple[str, ...]) -> None:
    """The KL divergence of Granite 1B-A400M on the emulator, and of ggml's CPU."""
    measure.isolated({}, mixture.reference)
    for mode in modes:
        _show(measure.isolated(mixture.settings_for(mode), mixture.divergence, mode))


if __name__ == "__main__":
    main()
