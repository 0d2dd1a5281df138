"""What of a model runs on the device, why the rest does not, and how much memory it takes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.host import session as sessions
from ggml_npu.host.llama import Offload
from ggml_npu.host.projector import Projector, Sample
from ggml_npu.host.session import Model, Session
from ggml_npu.qnn.target import Numerics
from ggml_npu.quant.expert_forms import TOO_LARGE, Form
from ggml_npu.tools.cpu_work import (
    CpuWork,
    cpu_work,
    decode_form,
    device_target,
    layers_of,
    stack_of,
)
from ggml_npu.tools.explain.verdict import Verdict, judge
from ggml_npu.tools.survey import Node, Refusal, Survey, Surveyor, Weight
from ggml_npu.tools.verify.integers import Wider, Widths

_SENTENCE = 32  # tokens, for a model that embeds and so never decodes one

_LOOKUP = "llama.cpp looks tokens up on the CPU"
_PLACED = "-ngl or -ot keeps its weights or its layer on the CPU"
_NEIGHBOURS = "it could be offloaded, but ggml keeps it with its neighbours on the CPU"
# By a phrase of the reason. The first that matches counts.
_ADVICE = {
    _LOOKUP: "Nothing: it reads one row for each token.",
    _PLACED: "Raise -ngl, or narrow -ot.",
    _NEIGHBOURS: "Offload those, and it follows.",
    TOO_LARGE: '--cpu-ops none offloads them. "ggml-npu tune" times both.',
    "GGML_NPU_CPU_OPS": "Take it out of GGML_NPU_CPU_OPS, unless it is there to avoid overflow.",
    " weights": "Quantise the model to another type, such as Q4_0 or Q8_0, with llama-quantize.",
    "4 GB": "Use a smaller context, batch or quantisation type.",
    "range of BF16": "Nothing: the model declares that fp16 would overflow here.",
    "not written": "Ask for it in a report, or add a lowering as docs/python.md shows.",
    "": "No setting offloads it. A newer QNN or another SoC may.",
}


@dataclass(frozen=True)
class Share:
    on_device: int
    total: int

    @property
    def share(self) -> float:
        return self.on_device / self.total if self.total else 0.0


@dataclass(frozen=True)
class Split:
    device: str
    nodes: int
    first: str
    last: str
    layer: int | None  # of its first node


@dataclass(frozen=True)
class Cause:
    op: str
    count: int  # 0 if llama.cpp builds other ops in its place
    reason: str
    advice: str
    layers: list[int]


@dataclass(frozen=True)
class Memory:
    """Estimates, in bytes."""

    compiled_weights: int  # with their graphs
    kv_cache: int  # the part of it on the device
    activations: int  # with what the NPU spills
    on_device: int  # the sum of those
    in_all: int  # with ggml's own copy of the weights, and the caches on the CPU
    limit: int | None  # all of the NPU's protection domains


@dataclass(frozen=True)
class Compiling:
    """What the first run is expected to take, for its first window."""

    shards: int
    processor_seconds: float
    job_memory: int
    again_for_each_length: str | None  # the reason, if it is so


@dataclass(frozen=True)
class Experts:
    """Stacks of experts that are multiplied alike."""

    form: str  # of a decode
    prefills_on_device: bool
    stacks: int
    count: int
    used: int


@dataclass(frozen=True)
class Placement:
    """Of one graph."""

    nodes: Share
    weight_bytes: Share
    splits: list[Split]
    refusals: list[Cause]
    survey: Survey


@dataclass(frozen=True)
class Encoder:
    """A projector's, for one medium."""

    sample: Sample
    placement: Placement
    has_one_size: bool


@dataclass(frozen=True)
class Explanation:
    model: str
    device: runtime.Device
    tokens: int
    context: int
    embeds: bool
    verdict: Verdict
    placement: Placement
    text_encoder: Placement | None  # of a model such as T5, whose decoder is the `placement`
    encoders: list[Encoder]
    cpu_work: list[CpuWork]
    experts: list[Experts]
    memory: Memory
    compiling: Compiling
    fits: bool | None  # None if the device is no NPU
    wider: list[Wider]  # than integer arithmetic was asked for

    @property
    def survey(self) -> Survey:
        return self.placement.survey


def explain(
    path: Path,
    offload: Offload,
    tokens: int,
    context: int,
    flash: str,
    poll: Callable[[], None],
    mmproj: Path | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> Explanation:
    """`tell` gets each stage of the work."""
    surveyor, text_encoder, encoders = Surveyor(), None, []
    tell("loading the model")
    with surveyor.listening(), Session(path, offload, context, flash, poll) as session:
        if embeds := session.embeds:
            tokens = min(tokens if tokens > 1 else _SENTENCE, session.longest_text)
        name, widths = session.name, Widths(session.ggml, Numerics.chosen().bits)
        tell("placing its nodes")
        if session.has_encoder:
            session.source = [0] * min(_SENTENCE, session.longest_text)
            text_encoder = _place(surveyor, sessions.Encoder(session), session.source, offload)
        placement = _place(surveyor, session, [0] * tokens, offload)
        tell("planning its graphs")
        # Only a prefill shows which graphs a block of experts needs.
        has_experts = any(map(stack_of, placement.survey.nodes))
        with widths.listening():
            _plan(session, [0] * max(tokens, min(_SENTENCE, context) if has_experts else 1))
        why_static, fit = runtime.why_static() or None, runtime.fit()
        if mmproj:
            tell("planning its projector")
            surveyor.refusals.clear()
            with Projector(mmproj, session.handle, True, flash, poll) as projector:
                for sample in projector.samples:
                    where = _place(surveyor, projector, sample, Offload())
                    _plan(projector, sample)
                    encoders.append(Encoder(sample, where, projector.has_one_size(sample)))
                fit = runtime.fit()
    others = [each.placement for each in encoders] + ([text_encoder] if text_encoder else [])
    surveys = [each.survey for each in (placement, *others)]
    nodes = [node for survey in surveys for node in survey.nodes]
    cost, memory = runtime.compile_cost(), _memory(surveys, fit)
    return Explanation(
        model=name,
        device=runtime.start(),
        tokens=tokens,
        context=context,
        embeds=embeds,
        verdict=judge(nodes, fit, memory.in_all - _unread_size(nodes), device_target(), flash),
        placement=placement,
        text_encoder=text_encoder,
        encoders=encoders,
        cpu_work=cpu_work(placement.survey.nodes),
        experts=_experts(placement.survey.nodes),
        memory=memory,
        compiling=Compiling(cost["shards"], cost["job_ms"] / 1000, cost["job_memory"], why_static),
        fits=bool(fit["fits"]) if fit["domain_count"] else None,
        wider=widths.wider,
    )


def _plan(model: Model, batch: object) -> None:
    """It adds to the runtime's cost, and to what must fit."""
    with runtime.in_mode(runtime.Mode.PLAN_ONLY):
        model.run([batch], all_outputs=False)


def _place(surveyor: Surveyor, model: Model, batch: object, offload: Offload) -> Placement:
    survey, device = surveyor.survey(model, batch), runtime.start().name
    nodes = survey.nodes
    offloaded = [node for node in nodes if node.on_device]

    def split(some: Sequence[Node]) -> Split:
        first, last = some[0], some[-1]
        where = device if first.on_device else "CPU"
        return Split(where, len(some), first.name, last.name, first.layer)

    return Placement(
        nodes=Share(len(offloaded), len(nodes)),
        weight_bytes=Share(_file_size(offloaded), _file_size(nodes)),
        splits=list(map(split, survey.splits)),
        refusals=_causes(nodes, list(surveyor.refusals), offload),
        survey=survey,
    )


def _weights(nodes: Iterable[Node]) -> set[Weight]:
    return {weight for node in nodes for weight in node.weights}


def _file_size(nodes: Iterable[Node]) -> int:
    """A tied embedding counts once, though llama.cpp loads it twice."""
    return sum({weight.name: weight.size for weight in _weights(nodes)}.values())


def _causes(nodes: Sequence[Node], refusals: Sequence[Refusal], offload: Offload) -> list[Cause]:
    # As it loads a weight, llama.cpp tries it in a made-up node. A refusal keeps it on the CPU.
    by_name = {name: refusal.reason for refusal in refusals for name in refusal.names}

    def reason(node: Node) -> str:
        if node.op == "GET_ROWS" and node.weights and node.layer is None:
            return _LOOKUP
        if node.refusal:
            return node.refusal
        for weight in node.weights:
            if weight.name in by_name:
                return by_name[weight.name]
        is_placed = offload != Offload() and (node.weights or node.states)
        return _PLACED if is_placed else _NEIGHBOURS

    groups: defaultdict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in (node for node in nodes if not node.on_device):
        groups[node.op, reason(node)].append(node)
    ops, reasons = {node.op for node in nodes}, {reason for _, reason in groups}
    for refusal in refusals:
        if refusal.op not in ops and refusal.reason not in reasons:
            groups[refusal.op, refusal.reason] = []
    return [
        Cause(op, len(some), why, _advice(why), layers_of(some))
        for (op, why), some in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _advice(reason: str) -> str:
    return next(advice for phrase, advice in _ADVICE.items() if phrase in reason)


def _experts(nodes: Iterable[Node]) -> list[Experts]:
    kinds = Counter(
        (form.value, node.on_device, stack.count, stack.used)
        for node in nodes
        if (stack := stack_of(node)) and (form := decode_form(node))
    )
    return [
        Experts(form, on_device, stacks, count, used)
        for (form, on_device, count, used), stacks in kinds.most_common()
    ]


def _unread_size(nodes: Sequence[Node]) -> int:
    """Of the weights that only the device reads, so that their pages of the file can go."""
    on_cpu = [node for node in nodes if not node.on_device or decode_form(node) == Form.CPU]
    return sum(weight.size for weight in _weights(nodes) - _weights(on_cpu))


def _memory(surveys: Sequence[Survey], fit: dict[str, int]) -> Memory:
    nodes = [node for survey in surveys for node in survey.nodes]

    def cache_size(nodes: Iterable[Node]) -> int:
        return sum({at: size for node in nodes for at, size in node.states.items()}.values())

    compiled, cache = fit["graphs"], cache_size(node for node in nodes if node.on_device)
    scratch = sum(survey.scratch for survey in surveys) + fit["spill"]
    stored = sum(weight.size for weight in _weights(nodes))
    return Memory(
        compiled_weights=compiled,
        kv_cache=cache,
        activations=scratch,
        on_device=compiled + cache + scratch,
        in_all=compiled + stored + cache_size(nodes) + scratch,
        limit=fit["domain_count"] * fit["domain_size"] or None,
    )
