"""Puts what verify found into words, and into the fields of --json."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ggml_npu.tools.pages.document import Document, Section, counted
from ggml_npu.tools.verify.cure import Cure
from ggml_npu.tools.verify.graphs import Graph
from ggml_npu.tools.verify.judge import Range, Verdict
from ggml_npu.tools.verify.report import Embeddings, Report
from ggml_npu.tools.verify.text import Logits, Stretch

_OF_LOGITS = ["mean_kld", "max_kld", "kld_limit", "top_token_agreement"]
_OF_LOGITS += ["perplexity", "cpu_perplexity"]
_OF_EMBEDDINGS = ("errors", "error_limit")
_EXEC = ("ggml-npu", "exec", "--")

Rows = list[tuple[str, str]]


@dataclass(frozen=True)
class Finding:
    """A report, and what came of it."""

    report: Report
    again: list[str]  # the command for the same run
    saved: Path | None  # its bad node
    tried: str  # as a cure, if anything was
    cure: Cure | None

    @property
    def program(self) -> list[str]:
        return [*_EXEC, "llama-mtmd-cli" if self.report.sample else "llama-cli"]


def device_word(name: str) -> str:
    return name.partition("-")[2].lower()


def heading(report: Report, text: str) -> str:
    """Says which part it is about, unless that is the model itself."""
    if report.is_encoder:
        return f"{text}, in the encoder" if text else "Encoder"
    if not report.sample:
        return text
    return (
        f"{text}, in the {report.sample.medium} projector" if text else f"Projector {report.model}"
    )


# JSON


def fields(findings: Sequence[Finding]) -> dict[str, Any]:
    encoders = (_fields(each) for each in findings if each.report.is_encoder)
    return _fields(findings[0]) | {
        "passed": all(each.report.passed for each in findings),
        "encoder": next(encoders, None),
        "projectors": [_fields(each) for each in findings if each.report.sample],
    }


def _fields(finding: Finding) -> dict[str, Any]:
    report, cure, node = finding.report, finding.cure, finding.report.first_bad_node
    plain = ("model", "passed", "tokens", "dispatches", "cpu_splits", "peak", "exceeds_fp16")
    of_results = (*_OF_LOGITS, *_OF_EMBEDDINGS, "unchecked")
    command = cure and cure.command(finding.program if report.sample else finding.again)
    return {
        **{name: getattr(report, name) for name in plain},
        **({"medium": report.sample.medium} if report.sample else {}),
        **{name: getattr(report.results, name, None) for name in of_results},
        "positions": list(map(asdict, getattr(report.results, "positions", []))),
        "device": report.device.name,
        "nodes": asdict(report.nodes) | {"share": report.nodes.share},
        "graphs": [asdict(graph) | {"passed": graph.passed} for graph in report.graphs],
        "layers": list(map(asdict, report.layers)),
        "out_of_range": list(map(asdict, report.strays)),
        "first_bad_node": node and asdict(node),
        "case": finding.saved and str(finding.saved),
        "cure": cure and asdict(cure) | {"first": shlex.join(cure.first), "command": command},
    }


# Words


def document(findings: Sequence[Finding]) -> Document:
    sections = [
        replace(section, heading=heading(each.report, section.heading))
        for each in findings
        for section in _sections(each)
    ]
    report, failed = findings[0].report, [it.report for it in findings if not it.report.passed]
    if report.passed and failed:
        part = "projector. The language model" if failed[0].sample else "encoder. The decoder"
        result = "Result", f"FAILED in the {part} passed."
        sections[0] = replace(sections[0], rows=[result, *sections[0].rows[1:]])
    device = f"{report.device.name} ({report.device.description})"
    subtitle = f"{counted(report.tokens, 'token')} on {device}"
    return Document(report.model, subtitle, sections, not failed)


def _sections(finding: Finding) -> list[Section]:
    report, sections = finding.report, [Section("", _summary(finding.report))]
    if isinstance(report.results, Logits) and len(report.results.positions) > 1:
        rows = [(_place(each), _kld(each)) for each in report.results.positions]
        sections.append(Section("KL divergence by position", rows))
    if report.layers:
        rows = [
            (f"Layer {each.layer}", f"{_error(each.error)}, with values up to {each.peak:,.0f}")
            for each in report.layers
        ]
        sections.append(Section("Normalised squared error", rows))
    if report.graphs:
        sections.append(_graphs(report.graphs))
    if report.strays:
        sections.append(_out_of_range(report))
    if node := report.first_bad_node:
        replay = ["ggml-npu", "verify", "--replay", str(finding.saved)]
        replay += ["--device", device_word(report.device.name)]
        commands = [("To rerun it alone", shlex.join(replay))] if finding.saved else []
        sections.append(Section("First bad node", node_rows(node, report.device.name), commands))
    elif report.is_wrong and (report.graphs or not report.strays):
        sections.append(_not_reproduced(finding))
    if finding.tried:
        sections.append(_cure(finding))
    return sections


def _summary(report: Report) -> Rows:
    results, nodes, name = report.results, report.nodes, report.device.name
    verdict = "passed" if report.passed else "FAILED"
    if not (report.passed or report.is_wrong):
        verdict += f", because {name} did not compute it all"
    rows = [("Result", verdict)]
    if node := report.first_bad_node:
        overflow = ", by fp16 overflow" if node.overflow else ""
        rows.append(("Went wrong", f"first at {node.name} ({node.op}){overflow}"))
    if wrong := report.wrong_graphs:
        others = f", and {len(wrong) - 1} more" if len(wrong) > 1 else ""
        rows.append(("Wrong graph", f"{_graph_name(wrong[0])}{others}"))
    rows += _logits(results) if isinstance(results, Logits) else _embeddings(results)
    rows.append(("Nodes", f"{nodes.on_device:,} of {nodes.total:,} on {name} ({nodes.share:.1%})"))
    if report.graphs:
        right = sum(graph.passed for graph in report.graphs)
        rows.append(("Graphs", f"{right} of {len(report.graphs)} right"))
    return [*rows, ("CPU stood in", _standing_in(report))]


def _logits(it: Logits) -> Rows:
    if math.isnan(it.mean_kld):
        return []
    rows = [("Mean KLD", f"{_error(it.mean_kld)}; the limit is {it.kld_limit:g}")]
    if it.first_wrong and len(it.positions) > 1:
        rows.append(("Over the limit", f"first in {_place(it.first_wrong).lower()}"))
    rows.append(("Top token", f"the same for {it.top_token_agreement:.1%} of the tokens"))
    if not math.isnan(it.perplexity):
        rows.append(
            ("Perplexity", f"{it.perplexity:,.5g}; ggml's CPU has {it.cpu_perplexity:,.5g}")
        )
    if it.decoded:
        last = it.positions[-1]
        where = f"in the last {last.tokens:,} of" if last.tokens < len(it.decoded) else "in"
        decoded = counted(len(it.decoded), "token")
        rows.append(
            ("Drift", f"KLD {_error(last.mean_kld)} {where} {decoded} decoded after the text")
        )
    return rows


def _embeddings(it: Embeddings) -> Rows:
    if not it.errors:
        return []
    worst = _error(max(it.errors.values()))
    return [
        ("Embeddings", f"an error of {worst} at most; the limit is {it.error_limit:g}"),
        *(("", f"{_error(error)} for {name}") for name, error in it.errors.items()),
    ]


def _standing_in(report: Report) -> str:
    if not report.cpu_splits:
        return "never"
    count, name = f"for {counted(report.cpu_splits, 'split')}", report.device.name
    if report.is_complete:
        return f"{count}. {name} then repeated that work alone, and the figures are its own."
    left = counted(
        report.results.unchecked, "token" if isinstance(report.results, Logits) else "input"
    )
    if not report.results.unchecked:
        left = counted(sum(graph.on_cpu for graph in report.graphs), "graph")
    return (
        f"{count}, and at every try for {left}, which the figures leave out. The warning says why."
    )


def _place(stretch: Stretch) -> str:
    kind = "Decoded tokens" if stretch.decoded else "Tokens"
    return f"{kind} {stretch.position + 1:,} to {stretch.position + stretch.tokens:,}"


def _kld(stretch: Stretch) -> str:
    if math.isnan(stretch.mean_kld):
        return "not checked: ggml's CPU stood in"
    return f"{_error(stretch.mean_kld)}, and {_error(stretch.max_kld)} at most"


def _out_of_range(report: Report) -> Section:
    rows = [
        (
            "Outside the layers" if each.layer is None else f"Layer {each.layer}",
            f"{each.name} reaches {each.peak:,.4g}, beyond {each.limit:,.4g}"
            + (f"; {each.count - 1} more left theirs" if each.count > 1 else ""),
        )
        for each in report.strays
    ]
    return Section("Values that left their calibrated range", rows)


def _graph_name(graph: Graph) -> str:
    outputs = ", many outputs" if graph.many_outputs else ""
    windows = " and ".join(f"{window:,}" for window in dict.fromkeys(graph.windows))
    where = f"{windows} cells" if windows else f"after {graph.position:,}"
    return f"{counted(graph.tokens, 'token')}{outputs}, {where}"


def _graphs(graphs: Sequence[Graph]) -> Section:
    def finding(graph: Graph) -> str:
        if graph.on_cpu:
            return "not checked: ggml's CPU stood in"
        errors = f"KLD {_error(graph.kld)}, error {_error(graph.error)}"
        step = f"{counted(graph.step_tokens, 'token')} after {graph.position:,}"
        return f"WRONG for {step}: {errors}" if graph.is_wrong else errors

    rows = [(_graph_name(graph), finding(graph)) for graph in graphs]
    rows.append(("Limits", f"KLD {graphs[0].kld_limit:g}, error {graphs[0].error_limit:g}"))
    if all(not graph.windows and graph.tokens == graph.step_tokens for graph in graphs):
        rows.append(("Note", "This model has a graph for each length. These are samples."))
    return Section("One step on each graph", rows)


def node_rows(node: Verdict, device: str) -> Rows:
    layer = "" if node.layer is None else f", in layer {node.layer}"
    rows = [
        ("Node", f"{node.name}{layer}"),
        ("Op", f"{node.op}, of shape {node.shape}"),
        ("Error", f"{_error(node.error)}; the limit is {node.limit:g}"),
        ("Inputs", _range(node.inputs)),
        ("ggml's CPU", _range(node.expected)),
        (device, _range(node.actual)),
    ]
    if node.overflow:
        rows.append(("Cause", "fp16 overflow: the NPU holds nothing beyond 65,504"))
    return rows


def _not_reproduced(finding: Finding) -> Section:
    rows = [("Finding", "Run one at a time, every node is within its limit.")]
    if 0 < len(finding.report.wrong_graphs) < len(finding.report.graphs):
        rows.append(("", "Other graphs of the same model are right, so please report this one."))
    else:
        rows.append(("", "So either the fused graph is at fault, or small errors add up."))
    command = shlex.join([*finding.again, "--max-nodes", "1"])
    purpose = "To tell which, for a report (it passes if the fused graph is at fault)"
    return Section("No single node is wrong", rows, [(purpose, command)])


def _cure(finding: Finding) -> Section:
    if not (cure := finding.cure):
        return Section(
            "No cure found", [("Tried", f"{finding.tried}, but that does not pass either.")]
        )
    rows = [("Checked", f"{finding.tried} passes.")]
    if finding.saved:
        rows.append(("", "Please also report the saved node."))
    commands = [("First", shlex.join(cure.first))] if cure.first else []
    commands.append(("To use it", f"{cure.command(finding.program)} ..."))
    if not finding.report.sample:
        commands.append(("To check it again", cure.command(finding.again)))
    return Section("Cure", rows, commands)


def _range(values: Range) -> str:
    others = f", and {values.not_finite:,} not finite" if values.not_finite else ""
    return f"{values.least:,.6g} to {values.most:,.6g}{others}"


def _error(value: float) -> str:
    if math.isnan(value):
        return "not checked"
    return f"{value:.2g}" if math.isfinite(value) else "not finite"
