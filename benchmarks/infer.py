"""What a warm `Model.infer` adds to QNN's own execution: `python -m benchmarks.infer`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import click
import numpy as np

import ggml_npu
from ggml_npu import Builder

LIMIT_US = 50


def measure(run: Callable[[], object], calls: int) -> tuple[float, float]:
    """The median microseconds of a call inside QNN's graphExecute, and outside it."""
    inside, outside = [], []
    for _ in range(calls):
        before = ggml_npu.stats()["execute_us"]
        start = time.perf_counter_ns()
        run()
        whole = (time.perf_counter_ns() - start) / 1000
        inside.append(ggml_npu.stats()["execute_us"] - before)
        outside.append(whole - inside[-1])
    return statistics.median(inside), statistics.median(outside)


@click.command(help=__doc__)
@click.option("--device", "devices", multiple=True, default=["cpu", "htp"], show_default=True)
@click.option("--calls", type=click.IntRange(1), default=2000, show_default=True)
def main(devices: list[str], calls: int) -> None:
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    x, bias, out = np.ones((1, 64), np.float32), np.ones(64, np.float32), np.ones((1, 64), "f4")
    worst = 0.0
    click.echo("| Device | Call | QNN, us | Added, us |\n|---|---|---|---|")
    for device in devices:
        g = Builder(device)
        product = g.linear(g.input(x.shape, x.dtype, "x"), g.weight(weight))
        with g.build(g.sigmoid(g.add(product, g.input(bias.shape, bias.dtype, "bias")))) as model:
            for name, run in {
                "by position": partial(model.infer, x, bias),
                "by name": partial(model.infer, x=x, bias=bias),
                "with `out=`": partial(model.infer, x, bias, out=out),
            }.items():
                inside, outside = measure(run, calls)
                worst = max(worst, outside)
                click.echo(f"| {model.device} | {name} | {inside:.0f} | {outside:.1f} |")
    if worst > LIMIT_US:
        raise click.ClickException(f"infer adds {worst:.1f} us, and the limit is {LIMIT_US}")


if __name__ == "__main__":
    main()
