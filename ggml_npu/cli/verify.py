import itertools
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from ggml_npu import runtime
from ggml_npu.cli.shared import models
from ggml_npu.cli.shared.options import json_flag, settings
from ggml_npu.tools.pages.document import Document, Section

if TYPE_CHECKING:
    from ggml_npu.host.llama import Offload
    from ggml_npu.tools.pages.plots import Plot
    from ggml_npu.tools.verify.case import Case
    from ggml_npu.tools.verify.graphs import Phase
    from ggml_npu.tools.verify.report import Report
    from ggml_npu.tools.verify.sections import Finding

_SHORT_TEXT, _DECODED = 64, 64  # tokens
# What shapes a result, besides the device and the settings that a cure replaces.
_REPEATED = ["text", "tokens", "decode", "context", "flash"]
_REPEATED += ["soc", "vtcm_mb", "weights", "ranges", "max_nodes", "qnn_dir"]


@click.command()
@click.argument("model", type=models.ModelName(), required=False)
@click.option("--text", type=models.UserPath(), metavar="FILE", help="Your own text to compare on.")
@click.option(
    "--tokens",
    cls=models.NumberOption,
    type=click.IntRange(2, 2**23),
    metavar="N",
    help="The most of it to use.  [default: what the context holds]",
)
@click.option(
    "--decode",
    cls=models.NumberOption,
    type=click.IntRange(0, 2**23),
    metavar="N",
    help=f"Tokens to decode after the text, so that drift shows.  [default: {_DECODED}]",
)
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
@click.option("--no-cure", is_flag=True, help="After a failure, do not try what may cure it.")
@click.option(
    "--replay", type=models.UserPath(), metavar="FILE", help="Rerun a saved node, with no model."
)
@models.html_option
@json_flag
@settings(emulates=True)
def verify(
    model: Path | None,
    text: Path | None,
    tokens: int | None,
    decode: int | None,
    context: int,
    mmproj: Path | None,
    offload: "Offload",
    flash: str,
    case: Path | None,
    no_cure: bool,
    replay: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Check a GGUF model's results, and find the bad node.

    Compares the device with ggml's CPU on the same weights expanded to F32: on a text of any
    length, while decoding on after it, and on each graph that the context needs. With no NPU, the
    device is the emulator. On a failure it names the wrong graphs and the first node that went
    wrong, saves that with its inputs, and exits with 1.
    """
    from ggml_npu.cli.shared.progress import compile_progress  # slow to import
    from ggml_npu.tools.verify import compare, sections

    # With either, ggml's CPU would answer in place of the graph that is to be looked into.
    os.environ |= {"GGML_NPU_CHECK": "off", "GGML_NPU_COMPILE": "wait"}
    if replay:
        if model or mmproj or text or case:
            raise click.UsageError(
                "--replay takes no MODEL, --mmproj, --text or --case: the file has it all."
            )
        sys.exit(not _replay(replay, html, as_json))
    if not model:
        raise click.UsageError("Give a MODEL, or a saved case with --replay.")
    lengths = _lengths(bool(text), tokens, decode, context)
    words = models.read_text(text) if text else compare.TEXT
    with compile_progress(is_polled=True) as display:
        job = compare.Job(model, mmproj, words, *lengths, flash, offload, display.poll)
        reports = compare.verify(job, display.phase)
        # An encoder's fault reaches its decoder too, so it is the one to start from.
        failed = sorted(
            (each for each in reports if each.is_wrong), key=lambda it: not it.is_encoder
        )
        findings = [
            sections.Finding(each, _same_command(model), None, "", None) for each in reports
        ]
        findings = _with_case(findings, failed, case or _new_name(model, "case", ".npz"))
        if not no_cure:
            curable = next((each for each in failed if not each.sample), None)
            findings = [
                _with_cure(each, model, text, offload, display.phase)
                if each.report is curable or each.report.sample
                else each
                for each in findings
            ]
    fields = sections.fields(findings) if as_json else None
    models.show(sections.document(findings), fields, html, lambda: _plots(reports))
    sys.exit(not all(report.passed for report in reports))


def _lengths(
    has_text: bool, tokens: int | None, decode: int | None, context: int
) -> tuple[int, int, int]:
    """Of the text, of what is decoded after it, and of the context. A default one grows."""
    is_slow = os.environ.get("GGML_NPU_DEVICE", "").lower() == "htp" and not runtime.has_npu()
    asked = (tokens or 2) + (decode or 0)
    if decode is None:
        decode = 0 if is_slow else _DECODED
    if not _is_given("context"):
        context = max(context, (tokens or _SHORT_TEXT) + decode)
    if asked > context:
        raise click.UsageError(
            "--context must hold --tokens and --decode, so it cannot be smaller."
        )
    room = (
        context - decode if decode <= context // 2 or _is_given("decode") else max(context // 2, 2)
    )
    return tokens or (room if has_text and not is_slow else min(room, _SHORT_TEXT)), decode, context


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE


def _same_command(model: Path, without: str = "") -> list[str]:
    from ggml_npu.tools.verify.sections import device_word

    context, words = click.get_current_context(), ["ggml-npu", "verify", str(model)]
    for option in context.command.params:
        if (name := option.name or "") in _REPEATED and name != without and _is_given(name):
            words += [option.opts[-1], str(context.params[name])]
    return [*words, "--device", device_word(runtime.start().name)]


def _new_name(model: Path, kind: str, suffix: str) -> Path:
    names = (Path(f"{model.stem}-{kind}-{number}{suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _with_case(findings: list["Finding"], failed: list["Report"], path: Path) -> list["Finding"]:
    first = next((report for report in failed if report.case), None)
    saved = _save(first.case, path) if first and first.case else None
    return [replace(each, saved=saved) if each.report is first else each for each in findings]


def _save(case: "Case", path: Path) -> Path | None:
    try:
        case.save(path)
    except OSError as error:
        click.echo(f"ggml-npu: cannot write {path}: {error.strerror}. Use --case FILE.", err=True)
        return None
    return path


def _with_cure(
    finding: "Finding", model: Path, text: Path | None, offload: "Offload", phase: "Phase"
) -> "Finding":
    from ggml_npu.tools.verify import cure

    report = finding.report
    if report.sample and report.is_wrong:  # that is how its reference was computed
        found = cure.Cure({}, ["--no-mmproj-offload"])
        return replace(finding, tried="Keeping the projector on the CPU", cure=found)
    if node := report.first_bad_node:
        tried = f"Leaving {node.op} on the CPU"
        with phase(f"trying a cure: leaving {node.op} on the CPU"):
            return replace(
                finding, tried=tried, cure=cure.keep_on_cpu(node.op, finding.again, offload)
            )
    if report.strays and text:
        calibration = ["ggml-npu", "calibrate", str(model), "--text", str(text)]
        calibration += ["--tokens", str(report.tokens)]
        again, ranges = _same_command(model, without="ranges"), _new_name(model, "ranges", ".json")
        with phase("trying a cure: calibrating on this text"):
            found_ranges = cure.calibrate(calibration, ranges, again, offload)
        return replace(finding, again=again, tried="Calibrating on this text", cure=found_ranges)
    return finding


def _plots(reports: list["Report"]) -> list["Plot"]:
    from ggml_npu.tools.pages import plots
    from ggml_npu.tools.verify.sections import heading
    from ggml_npu.tools.verify.text import Logits

    def of(report: "Report") -> list["Plot"]:
        drawn = [plots.by_position(report.results)] if isinstance(report.results, Logits) else []
        drawn += [plots.errors(report.layers)] if report.layers else []
        return [*drawn, plots.placement(report.survey, report.device.name, report.first_bad_node)]

    return [replace(plot, heading=heading(it, plot.heading)) for it in reports for plot in of(it)]


def _replay(path: Path, html: Path | None, as_json: bool) -> bool:
    from ggml_npu.cli.shared.progress import compile_progress
    from ggml_npu.host import llama
    from ggml_npu.tools.verify.case import Case
    from ggml_npu.tools.verify.judge import judge
    from ggml_npu.tools.verify.sections import node_rows
    from ggml_npu.tools.verify.standing_in import Attempts

    with compile_progress():
        ggml, device = llama.ggml(), runtime.start()
        case = Case.load(ggml, path)
        actual, is_own = Attempts().on_device(lambda: case.run(ggml, device.name))
        verdict = judge(ggml, case, actual, device.name) if is_own else None
    passed, stats = bool(verdict and verdict.passed), runtime.stats()
    rows = [("Result", f"FAILED, because {device.name} did not compute it. The warning says why.")]
    if verdict:
        rows = [("Result", "passed" if passed else "FAILED"), *node_rows(verdict, device.name)]
    if verdict and stats["cpu_splits"]:
        rows.append(("CPU stood in", f"at first. {device.name} then computed it again alone."))
    fields = {"device": device.name, "passed": passed, "node": verdict and asdict(verdict)}
    fields |= {name: stats[name] for name in ("dispatches", "cpu_splits")}
    subtitle = f"on {device.name} ({device.description})"
    document = Document(path.name, subtitle, [Section("", rows)], passed)
    models.show(document, fields if as_json else None, html)
    return passed
