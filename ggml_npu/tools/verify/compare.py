"""Compares a model on the device with ggml's CPU on the same weights expanded to F32.

Pass or fail comes from an ordinary run, and from one step on each graph of the context. Looking
inside a graph cuts it into others, so the errors by layer and the search for a node come from
further runs.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.llama import Offload
from ggml_npu.host.projector import Projector, Sample
from ggml_npu.host.session import Model, Session, State
from ggml_npu.host.tensors import PRODUCTS, Floats, Tensor, Usage
from ggml_npu.qnn.target import Numerics
from ggml_npu.tools.explain import Share
from ggml_npu.tools.survey import Node, Survey, Surveyor
from ggml_npu.tools.verify import judge
from ggml_npu.tools.verify.case import Case
from ggml_npu.tools.verify.cure import Cure, keep_on_cpu
from ggml_npu.tools.verify.graphs import Graph, Phase, check_graphs
from ggml_npu.tools.verify.integers import Stray, find_strays
from ggml_npu.tools.verify.judge import FP16_MAX, Range, Verdict
from ggml_npu.wire.ranges import Ranges

TEXT = (
    "The ferry left at dawn with forty sheep, a piano and the new doctor on board. Halfway across "
    "the sound the engine stopped, and for three hours the boat drifted towards the rocks while "
    "the mate searched for a spare belt. In the end they cut one from the doctor's leather bag. "
    "She stayed on the island for 31 years, and nobody there ever let her pay a fare again."
)
_DECODED = 4  # the last tokens go one at a time, as in generation
_HEADROOM = 2  # another text may give larger values than this one
_EMBEDDED = (20, 100, 200, 400)  # tokens

_Runs = Mapping[str, Sequence[Any]]  # the batches of each, by its description


@dataclass(frozen=True)
class Job:
    path: Path
    mmproj: Path | None
    text: str
    tokens: int
    context: int
    flash: str
    offload: Offload
    poll: Callable[[], None]


@dataclass(frozen=True)
class Layer:
    layer: int
    error: float  # of its result, with what it inherits from earlier layers
    peak: float  # the largest magnitude that its nodes read or write, on the CPU


@dataclass(frozen=True)
class Logits:
    mean_kld: float
    max_kld: float
    kld_limit: float
    top_token_agreement: float

    @property
    def passed(self) -> bool:
        return self.mean_kld <= self.kld_limit


@dataclass(frozen=True)
class Embeddings:
    errors: dict[str, float]  # by a description of the input
    error_limit: float

    @property
    def error(self) -> float:
        return max(self.errors.values())

    @property
    def passed(self) -> bool:
        return self.error <= self.error_limit


@dataclass(frozen=True)
class Report:
    model: str
    sample: Sample | None  # of a projector
    device: runtime.Device
    tokens: int
    dispatches: int
    nodes: Share
    results: Logits | Embeddings
    graphs: list[Graph]
    layers: list[Layer]
    peak: float  # over the nodes on the device
    first_bad_node: Verdict | None
    case: Case | None
    cure: Cure | None
    survey: Survey
    strays: list[Stray]

    @property
    def passed(self) -> bool:
        return self.results.passed and not self.bad_graphs

    @property
    def bad_graphs(self) -> list[Graph]:
        return [graph for graph in self.graphs if not graph.passed]

    @property
    def exceeds_fp16(self) -> bool:
        return self.peak > FP16_MAX


@dataclass
class _Reference:
    outputs: dict[str, Floats]  # of each run
    results: dict[str, Floats]  # of each layer for the first batch, by its last node's name
    peaks: dict[tuple[str, str], float]  # by name and op

    def peak(self, nodes: Sequence[Node]) -> float:
        return max((self.peaks.get((node.name, node.op), 0.0) for node in nodes), default=0.0)


def verify(job: Job, phase: Phase) -> list[Report]:
    """Of the model, and then of its projector for each medium.

    `phase(text)` surrounds each part that compiles many graphs.
    """
    with ExitStack() as stack:
        session = Session(job.path, job.offload, job.context, job.flash, job.poll)
        stack.enter_context(session)
        projector = job.mmproj and Projector(job.mmproj, session.handle, True, job.flash, job.poll)
        if projector:
            stack.enter_context(projector)
        reports = [_verify_model(job, session, phase)]
        if projector:
            for sample in projector.samples:
                reports.append(_verify_projector(job, session, projector, sample, phase))
        return reports


def _verify_model(job: Job, session: Session, phase: Phase) -> Report:
    runs = _texts(session, job) if session.embeds else {"the text": _batches(session, job)}
    batches = next(iter(runs.values()))
    survey = _offloaded_survey(session, batches[0])
    with Session(job.path, None, job.context, _flash_of(survey), job.poll) as on_cpu:
        strays = _strays(on_cpu, batches)
        report, reference = _compare(session, on_cpu, runs, survey, phase, strays)
        # A wrong node or range makes every graph wrong, and those take long to compile.
        if not (session.embeds or report.first_bad_node or (strays and not report.passed)):
            words = session.tokenize(job.text, job.context)
            graphs, step = check_graphs(session, on_cpu, words, phase)
            report = replace(report, graphs=graphs)
            if step and report.results.passed:
                with phase(f"checking each node of the wrong graph on {report.device.name}"):
                    verdict, case = _first_bad_node(
                        session, survey, [step.tokens], step.all_outputs, step.state
                    )
                report = replace(report, first_bad_node=verdict, case=case)
    offloaded = [node for node in survey.nodes if node.on_device]
    cure = _cure(offloaded, reference, report.first_bad_node, job.offload)
    return replace(report, model=session.name, tokens=sum(map(len, batches)), cure=cure)


def _verify_projector(
    job: Job, session: Session, projector: Projector, sample: Sample, phase: Phase
) -> Report:
    survey = _offloaded_survey(projector, sample)
    with Projector(projector.path, session.handle, False, _flash_of(survey), job.poll) as on_cpu:
        report, _ = _compare(projector, on_cpu, {str(sample): [sample]}, survey, phase, [])
    # llama.cpp's -ot does not reach a projector.
    needs_cure = report.first_bad_node or report.exceeds_fp16
    cure = Cure({}, ["--no-mmproj-offload"]) if needs_cure else None
    return replace(report, sample=sample, cure=cure)


def _compare(
    model: Model, on_cpu: Model, runs: _Runs, survey: Survey, phase: Phase, strays: list[Stray]
) -> tuple[Report, _Reference]:
    device, offloaded = runtime.start(), [node for node in survey.nodes if node.on_device]
    suspect = first = next(iter(runs))
    embeds = model.embeds
    with phase(f"computing the reference for {model.path.name} on ggml's CPU"):
        reference = _reference(on_cpu, runs, survey, "embeddings" if embeds else "logits")
    _expand_cpu_weights(model, survey)
    before = runtime.stats()["dispatches"]
    outputs = {name: model.run(batches) for name, batches in runs.items()}
    dispatches = runtime.stats()["dispatches"] - before

    results: Logits | Embeddings
    if embeds:
        errors = {name: judge.row_error(outputs[name], reference.outputs[name]) for name in runs}
        results = Embeddings(errors, judge.error_limit(device.name))
        suspect = max(errors, key=errors.__getitem__)
    else:
        actual, expected = outputs[first], reference.outputs[first]
        kld = judge.divergences(actual, expected)
        agreement = float(np.mean(actual.argmax(1) == expected.argmax(1)))
        results = Logits(
            float(kld.mean()), float(kld.max()), judge.kld_limit(device.name), agreement
        )
    with phase(f"comparing each layer on {device.name}"):
        layers = _layers(model, runs[first][0], survey, reference)
    verdict, case = None, None
    if not (results.passed or strays):
        with phase(f"checking each node on {device.name}"):
            verdict, case = _first_bad_node(model, survey, runs[suspect][:2])
    report = Report(
        model=model.path.name,
        sample=None,
        device=device,
        tokens=len(outputs[first]),
        dispatches=dispatches,
        nodes=Share(len(offloaded), len(survey.nodes)),
        results=results,
        graphs=[],
        layers=layers,
        peak=reference.peak(offloaded),
        first_bad_node=verdict,
        case=case,
        cure=None,
        survey=survey,
        strays=strays,
    )
    return report, reference


def _flash_of(survey: Survey) -> str:
    return "on" if any(node.op == "FLASH_ATTN_EXT" for node in survey.nodes) else "off"


def _strays(on_cpu: Session, batches: Sequence[Sequence[int]]) -> list[Stray]:
    if not (Numerics.chosen().bits and (path := os.environ.get("GGML_NPU_RANGES"))):
        return []
    tokens = [token for batch in batches for token in batch]
    return find_strays(on_cpu, tokens, Ranges.read(Path(path)))


def _cure(
    nodes: Sequence[Node], reference: _Reference, verdict: Verdict | None, offload: Offload
) -> Cure | None:
    if verdict and not verdict.overflow:  # an op that is wrong here may be wrong anywhere
        return keep_on_cpu([], {verdict.op}, offload)
    if not verdict and reference.peak(nodes) <= FP16_MAX:
        return None
    large = [node for node in nodes if reference.peak([node]) > FP16_MAX / _HEADROOM]
    named = [node for node in nodes if verdict and node.name == verdict.name]
    return keep_on_cpu(large + named, set(), offload)


def _tokens(session: Session, job: Job) -> list[int]:
    tokens = session.tokenize(job.text, job.tokens)
    if len(tokens) < 2:
        raise NpuError("the text has fewer than two tokens. Give a longer one.")
    return tokens


def _batches(session: Session, job: Job) -> list[list[int]]:
    tokens = _tokens(session, job)
    prompt = len(tokens) - min(_DECODED, len(tokens) // 2)
    return [tokens[:prompt], *([token] for token in tokens[prompt:])]


def _texts(session: Session, job: Job) -> _Runs:
    """The text, and then the same cut or repeated to lengths that need other graphs."""
    tokens = _tokens(session, job)
    lengths = [min(length, session.longest_text) for length in (len(tokens), *_EMBEDDED)]
    return {f"{n} tokens": [list(islice(cycle(tokens), n))] for n in lengths}


def _survey(model: Model, batch: object) -> Survey:
    surveyor = Surveyor()
    with surveyor.listening():
        return surveyor.survey(model, batch, all_outputs=True)


def _offloaded_survey(model: Model, batch: object) -> Survey:
    survey = _survey(model, batch)
    if not any(node.on_device for node in survey.nodes):
        what = "model" if isinstance(model, Session) else "projector"
        raise NpuError(f'nothing of this {what} is offloaded. "ggml-npu explain" says why.')
    return survey


def _expand_cpu_weights(model: Model, survey: Survey) -> None:
    """Otherwise ggml's CPU would quantise activations, and the device would get the blame."""
    products = [node for node in survey.nodes if node.op in PRODUCTS and not node.on_device]
    weights = {weight for node in products for weight in node.weights if not weight.is_copy}
    model.expand(weight.address for weight in weights)


def _reference(model: Model, runs: _Runs, on_device: Survey, what: str) -> _Reference:
    wanted = {on_device.nodes[number].name for number in on_device.layer_ends.values()}
    results: dict[str, Floats] = {}
    peaks: dict[tuple[str, str], float] = defaultdict(float)
    ggml, batch = model.ggml, -1
    _expand_cpu_weights(model, _survey(model, next(iter(runs.values()))[0]))

    def visit(number: int, node: Tensor) -> Callable[[], None]:
        nonlocal batch
        batch += number == 0
        key = node.name, ggml.op(node)
        inputs = [
            ggml.values(source)
            for source in node.sources
            if ggml.usage(source) == Usage.COMPUTE and not ggml.is_integer(source.type)
        ]

        def after() -> None:
            if ggml.usage(node) == Usage.COMPUTE and not ggml.is_integer(node.type):
                inputs.append(ggml.values(node))
                if not batch and node.name in wanted:
                    results[node.name] = inputs[-1]
            peaks[key] = max(peaks[key], Range.of(inputs).peak)

        return after

    outputs = {name: model.run(batches, visit) for name, batches in runs.items()}
    if not all(np.isfinite(rows.max(axis=1)).all() for rows in outputs.values()):
        raise NpuError(
            f"{model.path} gives {what} that are not finite on ggml's CPU too, so the device is "
            "not the cause. Download or convert the model again."
        )
    return _Reference(outputs, results, peaks)


def _layers(model: Model, batch: object, survey: Survey, reference: _Reference) -> list[Layer]:
    ends = {number: layer for layer, number in survey.layer_ends.items()}
    layers = []

    def visit(number: int, node: Tensor) -> Callable[[], None] | None:
        def after() -> None:
            error = judge.row_error(model.ggml.values(node), reference.results[node.name])
            inside = [each for each in survey.nodes if each.layer == ends[number]]
            layers.append(Layer(ends[number], error, reference.peak(inside)))

        if number > max(ends, default=-1):
            node.skip()
        return after if number in ends and node.name in reference.results else None

    model.run([batch], visit)
    return layers


class _Found(Exception):
    pass


def _first_bad_node(
    model: Model,
    survey: Survey,
    batches: Sequence[object],
    all_outputs: bool = True,
    state: State | None = None,
) -> tuple[Verdict | None, Case | None]:
    """Each node is judged on the inputs that the device gave it, so no error is inherited."""
    ggml, device = model.ggml, runtime.start().name
    layers = {node.name: node.layer for node in survey.nodes}

    def visit(_number: int, node: Tensor) -> Callable[[], None]:
        case, before = Case.capture(ggml, node, layers.get(node.name)), runtime.stats()

        def after() -> None:
            if runtime.stats()["splits"] > before["splits"]:
                verdict = judge.judge(ggml, case, ggml.values(node), device)
                if not verdict.passed:
                    raise _Found(verdict, case)

        return after

    try:
        model.run(batches, visit, all_outputs, state)
    except _Found as found:
        return found.args[0], found.args[1]
    return None, None
