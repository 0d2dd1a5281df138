import itertools
import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ggml_npu import runtime
from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, settings
from ggml_npu.tools.pages.document import Document, Section, counted

if TYPE_CHECKING:
    from ggml_npu.host.llama import Offload
    from ggml_npu.tools.pages.plots import Plot
    from ggml_npu.tools.verify.case import Case
    from ggml_npu.tools.verify.compare import Report
    from ggml_npu.tools.verify.graphs import Graph
    from ggml_npu.tools.verify.judge import Range, Verdict

_REPEATED = (
    *("text", "tokens", "context", "mmproj", "flash"),
    *("soc", "weights", "ranges", "max_nodes", "qnn_dir"),
)
_OF_LOGITS = ("mean_kld", "max_kld", "kld_limit", "top_token_agreement")
_MTMD = "ggml-npu exec -- llama-mtmd-cli"


@click.command()
@click.argument("model", type=models.ModelName(), required=False)
@click.option("--text", type=models.UserPath(), metavar="FILE", help="Your own text to compare on.")
@models.number_option("--tokens", default=64, least=2, most=512, help="The most of it to use.")
@models.context_option
@models.mmproj_option
@models.offload_options
@models.flash_option
@click.option(
    "--case",
    type=models.NewFile(),
    metavar="FILE",
    help="Where to save a bad node. By default, a new file in this folder.",
)
@click.option(
    "--replay", type=models.UserPath(), metavar="FILE", help="Rerun a saved node, with no model."
)
@models.html_option
@json_flag
@settings()
def verify(
    model: Path | None,
    text: Path | None,
    tokens: int,
    context: int,
    mmproj: Path | None,
    offload: "Offload",
    flash: str,
    case: Path | None,
    replay: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Check a GGUF model's results, and find the bad node.

    Compares the device with ggml's CPU on the same weights expanded to F32: on a text, and on each
    graph that the context needs. On a failure it names the wrong graphs and the first node that
    went wrong, saves that with its inputs, and exits with 1.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools.verify import compare as diagnosis

    os.environ["GGML_NPU_CHECK"] = "off"  # it would end the very run that is to be looked into
    if replay:
        if model or mmproj or text or case:
            raise click.UsageError(
                "--replay takes no MODEL, --mmproj, --text or --case: the file has it all."
            )
        sys.exit(not _replay(replay, html, as_json))
    if not model:
        raise click.UsageError("Give a MODEL, or a saved case with --replay.")
    if tokens > context:
        raise click.UsageError("--context must hold the --tokens, so it cannot be smaller.")
    words = models.read_text(text) if text else diagnosis.TEXT
    with compile_progress(is_polled=True) as display:
        job = diagnosis.Job(model, mmproj, words, tokens, context, flash, offload, display.poll)
        reports = diagnosis.verify(job, display.phase)
    with_case = next((report for report in reports if report.case), None)
    saved = (
        _save(with_case.case, case or _new_name(model)) if with_case and with_case.case else None
    )

    def plots() -> list["Plot"]:
        from ggml_npu.tools.pages.plots import errors, placement

        return [
            replace(plot, heading=_heading(report, plot.heading))
            for report in reports
            for plot in (
                errors(report.layers),
                placement(report.survey, report.device.name, report.first_bad_node),
            )
        ]

    again, passed = _same_command(model), all(report.passed for report in reports)
    parts = [(report, saved if report is with_case else None, again) for report in reports]
    fields, *projectors = (_fields(*part) for part in parts)
    fields |= {"passed": passed, "projectors": projectors}
    models.show(
        _document(parts, passed, _calibration(model, text)),
        fields if as_json else None,
        html,
        plots,
    )
    sys.exit(not passed)


def _new_name(model: Path) -> Path:
    names = (Path(f"{model.stem}-case-{number}.npz") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _save(case: "Case", path: Path) -> Path | None:
    try:
        case.save(path)
    except OSError as error:
        click.echo(f"ggml-npu: cannot write {path}: {error.strerror}. Use --case FILE.", err=True)
        return None
    return path


def _same_command(model: Path) -> str:
    """This run again, with what shaped its result besides the settings that a cure replaces."""
    context, words = click.get_current_context(), ["ggml-npu", "verify", str(model)]
    for option in context.command.params:
        name = option.name or ""
        if name in _REPEATED and context.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            words += [option.opts[-1], str(context.params[name])]
    return shlex.join([*words, "--device", _device_word()])


def _calibration(model: Path, text: Path | None) -> str:
    words = ["--text", str(text or "TEXT"), "-o", "RANGES"]
    return shlex.join(["ggml-npu", "calibrate", str(model), *words])


def _device_word() -> str:
    return runtime.start().name.removeprefix("QNN-").lower()


def _replay(path: Path, html: Path | None, as_json: bool) -> bool:
    from ggml_npu.cli.shared.progress import compile_progress
    from ggml_npu.host import llama
    from ggml_npu.tools.verify.case import Case
    from ggml_npu.tools.verify.judge import judge

    with compile_progress():
        ggml, device = llama.ggml(), runtime.start()
        case = Case.load(ggml, path)
        verdict = judge(ggml, case, case.run(ggml, device.name), device.name)
    result = ("Result", "passed" if verdict.passed else "FAILED")
    section = Section("", [result, *_node_rows(verdict, device.name)])
    document = Document(
        path.name, f"on {device.name} ({device.description})", [section], verdict.passed
    )
    fields = {
        "device": device.name,
        "passed": verdict.passed,
        "dispatches": runtime.stats()["dispatches"],
        "node": asdict(verdict),
    }
    models.show(document, fields if as_json else None, html)
    return verdict.passed


def _fields(report: "Report", saved: Path | None, again: str) -> dict[str, Any]:
    plain = ("model", "passed", "tokens", "dispatches")
    node, cure = report.first_bad_node, report.cure
    return {name: getattr(report, name) for name in plain} | {
        **({"medium": report.sample.medium} if report.sample else {}),
        **dict.fromkeys([*_OF_LOGITS, "errors", "error_limit"]),
        **asdict(report.results),
        "device": report.device.name,
        "nodes": asdict(report.nodes) | {"share": report.nodes.share},
        "graphs": [asdict(graph) | {"passed": graph.passed} for graph in report.graphs],
        "layers": list(map(asdict, report.layers)),
        "out_of_range": list(map(asdict, report.strays)),
        "peak": report.peak,
        "exceeds_fp16": report.exceeds_fp16,
        "first_bad_node": node and asdict(node),
        "case": saved and str(saved),
        "cure": cure
        and asdict(cure) | {"command": cure.command(_MTMD if report.sample else again)},
    }


def _document(
    parts: Sequence[tuple["Report", Path | None, str]], passed: bool, calibration: str
) -> Document:
    sections = [
        replace(section, heading=_heading(part[0], section.heading))
        for part in parts
        for section in _sections(*part, calibration)
    ]
    report = parts[0][0]
    if report.passed and not passed:
        result = ("Result", "FAILED in the projector. The language model passed.")
        sections[0] = replace(sections[0], rows=[result, *sections[0].rows[1:]])
    device = f"{report.device.name} ({report.device.description})"
    return Document(
        report.model, f"{counted(report.tokens, 'token')} on {device}", sections, passed
    )


def _heading(report: "Report", text: str) -> str:
    if not report.sample:
        return text
    return (
        f"{text}, in the {report.sample.medium} projector" if text else f"Projector {report.model}"
    )


def _agreement(report: "Report") -> list[tuple[str, str]]:
    from ggml_npu.tools.verify.compare import Logits

    if isinstance(it := report.results, Logits):
        return [
            ("Mean KLD", f"{_error(it.mean_kld)}; the limit is {it.kld_limit:g}"),
            ("Top token", f"the same for {it.top_token_agreement:.1%} of the tokens"),
        ]
    return [
        ("Embeddings", f"an error of {_error(it.error)} at most; the limit is {it.error_limit:g}"),
        *(("", f"{_error(error)} for {name}") for name, error in it.errors.items()),
    ]


def _sections(report: "Report", saved: Path | None, again: str, calibration: str) -> list[Section]:
    device, nodes = report.device.name, report.nodes
    summary = [
        ("Result", "passed" if report.passed else "FAILED"),
        *_agreement(report),
        ("Nodes", f"{nodes.on_device:,} of {nodes.total:,} on {device} ({nodes.share:.1%})"),
    ]
    if graphs := report.graphs:
        right = len(graphs) - len(report.bad_graphs)
        summary.append(("Graphs", f"{right} of {len(graphs)} right"))
    if bad := report.bad_graphs:
        others = f", and {len(bad) - 1} more" * (len(bad) > 1)
        summary.insert(1, ("Wrong graph", f"{_graph_name(bad[0])}{others}"))
    if node := report.first_bad_node:
        overflow = ", by fp16 overflow" * node.overflow
        summary.insert(1, ("Went wrong", f"first at {node.name} ({node.op}){overflow}"))
    layers = [
        (f"Layer {each.layer}", f"{_error(each.error)}, with values up to {each.peak:,.0f}")
        for each in report.layers
    ]
    sections = [Section("", summary), Section("Normalised squared error", layers)]
    if graphs:
        sections.append(_graphs(graphs))
    if report.strays:
        sections.append(_out_of_range(report, calibration))
    if node:
        replay = ["ggml-npu", "verify", "--replay", str(saved), "--device", _device_word()]
        commands = [("To rerun it alone", shlex.join(replay))] if saved else []
        sections.append(Section("First bad node", _node_rows(node, device), commands))
    elif not report.passed and (graphs or not report.strays):
        sections.append(_not_reproduced(report, again))
    if report.cure:
        sections.append(_cure(report, again))
    return sections


def _out_of_range(report: "Report", calibration: str) -> Section:
    rows = [
        (
            "Outside the layers" if each.layer is None else f"Layer {each.layer}",
            f"{each.name} reaches {each.peak:,.4g}, beyond {each.limit:,.4g}"
            + f"; {each.count - 1} more left theirs" * (each.count > 1),
        )
        for each in report.strays
    ]
    rows.append(("Advice", "Integers stop at the end of their range. Calibrate on this text."))
    return Section("Values that left their calibrated range", rows, [("To do so", calibration)])


def _graph_name(graph: "Graph") -> str:
    outputs = ", many outputs" * graph.many_outputs
    windows = " and ".join(f"{window:,}" for window in dict.fromkeys(graph.windows))
    where = f"window {windows}" if windows else f"after {graph.position:,}"
    return f"{counted(graph.tokens, 'token')}{outputs}, {where}"


def _graphs(graphs: Sequence["Graph"]) -> Section:
    def finding(graph: "Graph") -> str:
        errors = f"KLD {_error(graph.kld)}, error {_error(graph.error)}"
        step = f"{counted(graph.step_tokens, 'token')} after {graph.position:,}"
        return errors if graph.passed else f"WRONG for {step}: {errors}"

    rows = [(_graph_name(graph), finding(graph)) for graph in graphs]
    rows.append(("Limits", f"KLD {graphs[0].kld_limit:g}, error {graphs[0].error_limit:g}"))
    if not any(graph.windows for graph in graphs):
        rows.append(("Note", "This model has a graph for each length. These are samples."))
    return Section("One step on each graph", rows)


def _node_rows(node: "Verdict", device: str) -> list[tuple[str, str]]:
    layer = "" if node.layer is None else f", in layer {node.layer}"
    rows = [
        ("Node", f"{node.name}{layer}"),
        ("Op", f"{node.op}, of shape {node.shape}"),
        ("Error", f"{_error(node.error)}; the limit is {node.limit:g}"),
        ("Inputs", _range(node.inputs)),
        ("ggml's CPU", _range(node.expected)),
        (device, _range(node.actual)),
    ]
    return rows + [("Cause", "fp16 overflow: the NPU holds nothing beyond 65,504")] * node.overflow


def _not_reproduced(report: "Report", again: str) -> Section:
    rows = [("Finding", "Run one at a time, every node is within its limit.")]
    if 0 < len(report.bad_graphs) < len(report.graphs):
        rows.append(("", "Other graphs of the same model are right, so please report this one."))
    else:
        rows.append(("", "So either the fused graph is at fault, or small errors add up."))
    commands = [
        ("If this passes, it is the fused graph; please report it", f"{again} --max-nodes 1")
    ]
    return Section("No single node is wrong", rows, commands)


def _cure(report: "Report", again: str) -> Section:
    assert report.cure
    node = report.first_bad_node
    if report.sample:
        why = "" if node else f"Values reach {report.peak:,.0f}, which the NPU's fp16 cannot hold. "
        rows = [("Advice", f"{why}Keep the projector on the CPU.")]
        command = "To use it", f"{report.cure.command(_MTMD)} ..."
        return Section("Cure" if node else "Warning", rows, [command])
    if node and not node.overflow:
        heading, why = (
            "Workaround",
            f"Leave {node.op} on the CPU, and please report the saved node.",
        )
    else:
        heading = "Cure" if node else "Warning"
        peak = max(report.peak, node.inputs.peak if node else 0)
        why = f"Values reach {peak:,.0f}, which the NPU's fp16 cannot hold. Keep them on the CPU."
    commands = [
        ("To check it", report.cure.command(again)),
        ("To use it", report.cure.command("ggml-npu exec -- llama-cli") + " ..."),
    ]
    return Section(heading, [("Advice", why)], commands)


def _range(values: "Range") -> str:
    others = f", and {values.not_finite:,} not finite" if values.not_finite else ""
    return f"{values.least:,.6g} to {values.most:,.6g}{others}"


def _error(value: float) -> str:
    return f"{value:.2g}" if math.isfinite(value) else "not finite"
