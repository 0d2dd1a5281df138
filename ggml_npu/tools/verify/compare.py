"""Compares a model on the device with ggml's CPU on the same weights expanded to F32.

Pass or fail comes from an ordinary run, and from one step on each graph of the context. The errors
by layer and the search for a node come from further runs.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.errors import NpuError
from ggml_npu.host.llama import Offload
from ggml_npu.host.projector import Projector, Sample
from ggml_npu.host.session import BATCH, Encoder, Model, Session, State
from ggml_npu.host.tensors import PRODUCTS
from ggml_npu.qnn.target import Numerics
from ggml_npu.tools.survey import Survey, Surveyor
from ggml_npu.tools.verify import judge
from ggml_npu.tools.verify.graphs import Phase, check_graphs
from ggml_npu.tools.verify.integers import find_strays
from ggml_npu.tools.verify.nodes import Reference, compare_layers, first_bad_node
from ggml_npu.tools.verify.report import Embeddings, Report
from ggml_npu.tools.verify.standing_in import Attempts, cpu_splits
from ggml_npu.tools.verify.text import Logits, batches_of, compare_text

TEXT = (
    "The ferry left at dawn with forty sheep, a piano and the new doctor on board. Halfway across "
    "the sound the engine stopped, and for three hours the boat drifted towards the rocks while "
    "the mate searched for a spare belt. In the end they cut one from the doctor's leather bag. "
    "She stayed on the island for 31 years, and nobody there ever let her pay a fare again."
)
_EMBEDDED = (20, 100, 200, 400)  # tokens
_BY_LAYER = 128  # the text's first tokens, whose error is found after each layer


@dataclass(frozen=True)
class Job:
    path: Path
    mmproj: Path | None
    text: str
    tokens: int  # the most of the text
    decode: int  # the most to decode after it
    context: int
    flash: str
    offload: Offload
    poll: Callable[[], None]


def verify(job: Job, phase: Phase) -> list[Report]:
    """Of the model, then of its encoder if it has one, and then of its projector for each medium.

    `phase(text)` surrounds each part that takes long or compiles many graphs.
    """
    with ExitStack() as stack:
        session = Session(job.path, job.offload, job.context, job.flash, job.poll)
        stack.enter_context(session)
        projector = job.mmproj and Projector(job.mmproj, session.handle, True, job.flash, job.poll)
        if projector:
            stack.enter_context(projector)
        reports = _verify_model(job, session, phase)
        if projector:
            for sample in projector.samples:
                reports.append(_verify_projector(job, session, projector, sample, phase))
        return reports


def _verify_model(job: Job, session: Session, phase: Phase) -> list[Report]:
    text = _tokens(session, job)
    if session.has_encoder:
        session.source, text = text, [session.decoder_start, *text[:-1]]
    first = text if session.embeds else batches_of(text)[0]
    survey = _offloaded_survey(session, first)
    with _on_cpu(job, session, survey) as on_cpu:
        encoders = [_verify_encoder(session, on_cpu, phase)] if session.has_encoder else []
        _expand_cpu_weights(session, survey)
        _expand_cpu_weights(on_cpu, _survey(on_cpu, first))
        if session.embeds:
            report = _compare_embeddings(session, on_cpu, _texts(session, text), survey, phase)
        else:
            report = _compare_logits(job, session, on_cpu, text, survey, phase)
    report.model, report.tokens = session.name, len(text)
    return [report, *encoders]


def _verify_encoder(session: Session, on_cpu: Session, phase: Phase) -> Report:
    encoder, reference = Encoder(session), Encoder(on_cpu)
    survey = _survey(encoder, session.source)
    _expand_cpu_weights(encoder, survey)
    _expand_cpu_weights(reference, _survey(reference, session.source))
    inputs = {f"{len(session.source)} tokens": session.source}
    report = _compare_embeddings(encoder, reference, inputs, survey, phase)
    report.is_encoder = True
    return report


def _verify_projector(
    job: Job, session: Session, projector: Projector, sample: Sample, phase: Phase
) -> Report:
    survey = _offloaded_survey(projector, sample)
    with Projector(projector.path, session.handle, False, _flash_of(survey), job.poll) as on_cpu:
        _expand_cpu_weights(projector, survey)
        _expand_cpu_weights(on_cpu, _survey(on_cpu, sample))
        report = _compare_embeddings(projector, on_cpu, {str(sample): sample}, survey, phase)
    report.sample = sample
    return report


# Logits


def _compare_logits(
    job: Job, session: Session, on_cpu: Session, text: list[int], survey: Survey, phase: Phase
) -> Report:
    decode = max(min(job.decode, job.context - len(text), session.cells - len(text)), 0)
    before = runtime.stats()
    results = compare_text(session, on_cpu, text, decode, phase)
    report = _report(session, survey, results, len(text), before)
    _add_layers(report, session, on_cpu, batches_of(text)[0][:_BY_LAYER], phase)
    if Numerics.chosen().bits:
        with phase("comparing values with their ranges"), _on_cpu(job, session, survey) as fresh:
            report.strays = find_strays(fresh, text[:BATCH] if report.passed else text)
    # A wrong range or node makes every graph wrong, and those take long to compile.
    if wrong := results.first_wrong:
        if report.strays:
            return report
        state = _state_after(on_cpu, (text + results.decoded)[: wrong.position], session.flash)
        _add_bad_node(report, session, phase, results.batches_from(wrong.position), True, state)
    if not (report.first_bad_node or results.unchecked):
        words, stood_in = session.tokenize(job.text, job.context), cpu_splits()
        report.graphs, step = check_graphs(session, on_cpu, words, judge.Measure.of(survey), phase)
        report.cpu_splits += cpu_splits() - stood_in
        if step and not wrong:
            _add_bad_node(report, session, phase, [step.tokens], step.all_outputs, step.state)
    return report


def _state_after(on_cpu: Session, tokens: Sequence[int], flash: str) -> State | None:
    if not tokens:
        return None
    with on_cpu.start(flash=flash) as context:
        context.decode(tokens, all_outputs=False)
        return context.save()


def _tokens(session: Session, job: Job) -> list[int]:
    at_once = session.embeds or session.has_encoder
    room = session.longest_text if at_once else session.cells or BATCH
    tokens = session.tokenize(job.text, min(job.tokens, room))
    if len(tokens) < 2:
        raise NpuError("the text has fewer than two tokens. Give a longer one.")
    return tokens


# Embeddings


def _texts(session: Session, text: Sequence[int]) -> dict[str, list[int]]:
    """The text, and then the same cut or repeated to lengths that need other graphs."""
    lengths = [min(length, session.longest_text) for length in (len(text), *_EMBEDDED)]
    return {f"{n} tokens": list(islice(cycle(text), n)) for n in lengths}


def _compare_embeddings(
    model: Model, on_cpu: Model, inputs: Mapping[str, object], survey: Survey, phase: Phase
) -> Report:
    measure, attempts, before = judge.Measure.of(survey), Attempts(), runtime.stats()
    errors, rows = {}, []
    for name, batch in inputs.items():
        expected = on_cpu.run([batch])
        judge.check_reference(expected, on_cpu.path, "embeddings")
        actual, is_own = attempts.on_device(partial(model.run, [batch]))
        rows.append(len(actual))
        if is_own:
            errors[name] = measure.error(actual, expected)
    results = Embeddings(errors, judge.error_limit(runtime.start().name), len(inputs) - len(errors))
    report = _report(model, survey, results, rows[0], before)
    _add_layers(report, model, on_cpu, next(iter(inputs.values())), phase)
    if results.is_wrong:
        _add_bad_node(report, model, phase, [inputs[max(errors, key=errors.__getitem__)]])
    return report


# What both share


def _report(
    model: Model, survey: Survey, results: Logits | Embeddings, tokens: int, before: dict[str, int]
) -> Report:
    counts = [runtime.stats()[name] - before[name] for name in ("dispatches", "cpu_splits")]
    return Report(model.path.name, runtime.start(), survey, results, tokens, counts[0], counts[1])


def _add_layers(report: Report, model: Model, on_cpu: Model, batch: object, phase: Phase) -> None:
    with phase(f"comparing each layer on {report.device.name}"):
        reference = Reference(on_cpu, batch, report.survey)
        report.peak = reference.peak(node for node in report.survey.nodes if node.on_device)
        report.layers = compare_layers(model, batch, report.survey, reference)


def _add_bad_node(
    report: Report,
    model: Model,
    phase: Phase,
    batches: Sequence[object],
    all_outputs: bool = True,
    state: State | None = None,
) -> None:
    with phase(f"checking each node on {report.device.name}"):
        found = first_bad_node(model, report.survey, batches, all_outputs, state)
    report.first_bad_node, report.case = found


def _on_cpu(job: Job, session: Session, survey: Survey) -> Session:
    on_cpu = Session(job.path, None, job.context, _flash_of(survey), job.poll)
    on_cpu.source = session.source
    return on_cpu


def _flash_of(survey: Survey) -> str:
    return "on" if any(node.op == "FLASH_ATTN_EXT" for node in survey.nodes) else "off"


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
