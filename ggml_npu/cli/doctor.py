from dataclasses import asdict
from itertools import product
from typing import Any

import click

from ggml_npu import runtime
from ggml_npu.cli.shared.options import json_flag, print_json, settings
from ggml_npu.errors import NpuError
from ggml_npu.qnn import chips
from ggml_npu.tools import doctor as checks

_WIDTH = 1024
_PROMPT = 128
# The width and the count of products: enough to outweigh a dispatch, unless they are simulated.
_CHAINS = {False: (2048, 8), True: (64, 2)}
_SLOWEST_NPU_US = 20_000


@click.command()
@click.argument("program", nargs=-1, type=click.UNPROCESSED)
@click.option("--report", is_flag=True, help="Also measure accuracy and speed, to send to us.")
@json_flag
@settings()
def doctor(program: tuple[str, ...], report: bool, as_json: bool) -> None:
    """Check this machine, and print the fix for each failure.

    \b
    To check your own llama.cpp too:
      ggml-npu doctor -- bin/llama-cli
    """
    found, runs, encodings = [], [], []
    for check in checks.everything(program):
        found.append(check)
        if not as_json:
            click.echo(f"{check.state:<8}{check.name:<12}{check.detail}")
            if check.fix:
                click.echo(f"{'':<8}{'fix':<12}{check.fix}")
    dispatches = [_dispatch(memory) for memory in ("shared", "client") if report]
    if not as_json:
        for run in dispatches:
            click.echo(_describe_dispatch(run))
        if report and not checks.hosts():
            click.echo('To measure matmuls too, install the "llama" or "ggml" extra.')
    if report and checks.hosts():
        for weights, memory in product(("packed", "f16"), ("shared", "client")):
            runs.append(run := _measure(weights, memory))
            if not as_json:
                click.echo(_describe(run))
        is_simulated = any(run.get("execute_us", 0) > _SLOWEST_NPU_US for run in runs)
        for weights in _modes(found):
            encodings.append(run := _time(weights, *_CHAINS[is_simulated]))
            if not as_json:
                click.echo(_describe_encoding(run))
    if as_json:
        listed = [asdict(check) for check in found]
        print_json(checks=listed, dispatches=dispatches, runs=runs, encodings=encodings)
    failures = sum(check.state == "failed" for check in found)
    if failures := failures + sum("error" in run for run in dispatches + runs + encodings):
        raise NpuError(f"{failures} of the checks failed.")


def _dispatch(memory: str) -> dict[str, Any]:
    try:
        return {"memory": memory} | checks.empty_dispatch(memory=memory)
    except NpuError as error:
        return {"memory": memory, "error": str(error)}


def _describe_dispatch(run: dict[str, Any]) -> str:
    what = f"An empty dispatch, {run['memory']} memory"
    if "error" in run:
        return f"{what}: {run['error']}"
    return f"{what}: {run['execute_us']:,.0f} us (median of {run['runs']})"


def _measure(weights: str, memory: str) -> dict[str, Any]:
    chosen = {"weights": weights, "memory": memory}
    try:
        return chosen | checks.probe(checks.hosts()[0], _WIDTH, 1, 1, **chosen)
    except NpuError as error:
        return chosen | {"error": str(error)}


def _modes(found: list[checks.Check]) -> list[str]:
    """Those that this NPU has."""
    if not any(check.name == "QNN" and check.detail.startswith("QNN-HTP") for check in found):
        return []
    chip = chips.find(runtime.chip().soc)
    has = (
        {"packed": chip.packs_weights, "f16": chip.has_fp16, "int4": chip.has_four_bits}
        if chip
        else {}
    )
    return [mode for mode in ("packed", "f16", "int8", "int4") if has.get(mode, True)]


def _time(weights: str, width: int, depth: int) -> dict[str, Any]:
    chosen = {"weights": weights, "width": width, "products": depth}
    try:
        token, prompt = (
            checks.probe(checks.hosts()[0], width, depth, tokens, weights=weights)
            for tokens in (1, _PROMPT)
        )
    except NpuError as error:
        return chosen | {"error": str(error)}
    times = {"token_us": token["execute_us"], "prompt_us": prompt["execute_us"]}
    return chosen | times | {"nmse": max(token["nmse"], prompt["nmse"])}


def _describe_encoding(run: dict[str, Any]) -> str:
    what = "{products} Q4_0 products of {width} x {width}, {weights} weights".format(**run)
    if "error" in run:
        return f"{what}: {run['error']}"
    return (
        f"{what}: NMSE {run['nmse']:.1g}, {run['token_us']:,.0f} us for a token, "
        f"{run['prompt_us']:,.0f} us for {_PROMPT}"
    )


def _describe(run: dict[str, Any]) -> str:
    what = f"{_WIDTH} x {_WIDTH} Q4_0 product, {run['weights']} weights, {run['memory']} memory"
    if "error" in run:
        return f"{what}: {run['error']}"
    return (
        f"{what}: NMSE {run['nmse']:.1g}, {run['execute_us']:,.0f} us (median of {run['runs']}), "
        f"{run['mem_handles']} mem handles"
    )
