"""What of a model runs on the device, why the rest does not, and how much memory it takes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_npu import runtime
from ggml_npu.host.llama import Offload
from ggml_npu.host.projector import Projector, Sample
from ggml_npu.host.session import Model, Session
from ggml_npu.ir.snapshot import Type
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.quant.expert_forms import BETTER_ON_CPU, Form, Stack
from ggml_npu.quant.packing import PACKINGS
from ggml_npu.tools.survey import Node, Refusal, Survey, Surveyor, Weight
from ggml_npu.tools.verify.integers import Wider, Widths
from ggml_npu.wire.schema import NPU_MB, Width

# What one process can map into the NPU's 32-bit address space, as reported from devices.
NPU_LIMIT = NPU_MB << 20
_SCALE_BYTES = 2  # for each group of a packed weight
_SENTENCE = 32  # tokens, for a model that embeds and so never decodes one

_LOOKUP = "llama.cpp looks tokens up on the CPU"
_PLACED = "-ngl or -ot keeps its weights or its layer on the CPU"
_NEIGHBOURS = "it could be offloaded, but ggml keeps it with its neighbours on the CPU"
# By a phrase of the reason. The first that matches counts.
_ADVICE = {
    _LOOKUP: "Nothing: it reads one row for each token.",
    _PLACED: "Raise -ngl, or narrow -ot.",
    _NEIGHBOURS: "Offload those, and it follows.",
    BETTER_ON_CPU: '--cpu-ops none offloads them. "ggml-npu tune" times both.',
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


@dataclass(frozen=True)
class Cause:
    op: str
    count: int  # 0 if llama.cpp builds other ops in its place
    reason: str
    advice: str


@dataclass(frozen=True)
class Memory:
    """Estimates, in bytes."""

    compiled_weights: int
    kv_cache: int  # the part of it on the device
    activations: int
    on_device: int  # the sum of those
    in_all: int  # with ggml's own copy of the weights, and the caches on the CPU
    limit: int | None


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

    form: str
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
    placement: Placement
    encoders: list[Encoder]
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
) -> Explanation:
    surveyor = Surveyor()
    with surveyor.listening(), Session(path, offload, context, flash, poll) as session:
        if embeds := session.embeds:
            tokens = min(tokens if tokens > 1 else _SENTENCE, session.longest_text)
        name, widths = session.name, Widths(session.ggml, Numerics.chosen().bits)
        with widths.listening():
            placement = _place(surveyor, session, [0] * tokens, offload)
        why_static, encoders = runtime.why_static() or None, []
        if mmproj:
            surveyor.refusals.clear()
            with Projector(mmproj, session.handle, True, flash, poll) as projector:
                for sample in projector.samples:
                    where = _place(surveyor, projector, sample, Offload())
                    encoders.append(Encoder(sample, where, projector.has_one_size(sample)))
    cost, device = runtime.compile_cost(), runtime.start()
    surveys = [placement.survey, *(each.placement.survey for each in encoders)]
    memory = _memory(surveys, device.name, widths)
    return Explanation(
        model=name,
        device=device,
        tokens=tokens,
        context=context,
        embeds=embeds,
        placement=placement,
        encoders=encoders,
        experts=_experts(placement.survey.nodes, device.name),
        memory=memory,
        compiling=Compiling(cost["shards"], cost["job_ms"] / 1000, cost["job_memory"], why_static),
        fits=None if memory.limit is None else memory.on_device <= memory.limit,
        wider=widths.wider,
    )


def _place(surveyor: Surveyor, model: Model, batch: object, offload: Offload) -> Placement:
    """Also plans the graph, which adds to the runtime's cost."""
    survey, device = surveyor.survey(model, batch), runtime.start().name
    with runtime.in_mode(runtime.Mode.PLAN_ONLY):
        model.run([batch], all_outputs=False)
    nodes = survey.nodes
    offloaded = [node for node in nodes if node.on_device]
    return Placement(
        nodes=Share(len(offloaded), len(nodes)),
        weight_bytes=Share(_file_size(offloaded), _file_size(nodes)),
        splits=[
            Split(device if some[0].on_device else "CPU", len(some), some[0].name, some[-1].name)
            for some in survey.splits
        ],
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

    counts = Counter((node.op, reason(node)) for node in nodes if not node.on_device)
    ops, reasons = {node.op for node in nodes}, {reason for _, reason in counts}
    for refusal in refusals:
        if refusal.op not in ops and refusal.reason not in reasons:
            counts[refusal.op, refusal.reason] = 0
    return [
        Cause(op, count, why, next(advice for phrase, advice in _ADVICE.items() if phrase in why))
        for (op, why), count in counts.most_common()
    ]


def _settings(device: str) -> tuple[Target, Numerics]:
    target = Target.of(device)
    if target.is_htp:
        target = Target.of(device, runtime.chip().soc, runtime.chip().vtcm_mb)
    return target, Numerics.chosen()


def _stacks(nodes: Iterable[Node], device: str) -> Iterator[tuple[Weight, Stack, Form]]:
    settings = _settings(device)
    for node in nodes:
        for weight in node.weights[: node.op == "MUL_MAT_ID"]:
            length, width, count, _ = weight.shape
            stack = Stack(Type(weight.type), count, node.shape[1], length * width)
            yield weight, stack, stack.form_on_device(*settings) if node.on_device else Form.CPU


def _experts(nodes: Iterable[Node], device: str) -> list[Experts]:
    kinds = Counter((form, stack.count, stack.used) for _, stack, form in _stacks(nodes, device))
    return [Experts(form.value, n, count, used) for (form, count, used), n in kinds.most_common()]


def _memory(surveys: Sequence[Survey], device: str, widths: Widths) -> Memory:
    nodes = [node for survey in surveys for node in survey.nodes]
    offloaded = [node for node in nodes if node.on_device]
    scratch = sum(survey.scratch for survey in surveys)
    target, numerics = _settings(device)
    expanded = {weight for weight, _, form in _stacks(offloaded, device) if form == Form.CHOSEN}

    def compiled_size(weight: Weight) -> int:
        if widths.of_weights.get(weight.address) == Width.EIGHT_BITS:
            return weight.elements
        is_packed = numerics.packs_on(target) and weight not in expanded
        if is_packed and (packing := PACKINGS.get(Type(weight.type))):
            return (
                weight.elements * packing.bits // 8
                + weight.elements // packing.group * _SCALE_BYTES
            )
        return weight.elements * target.compute_type.itemsize

    def cache_size(nodes: Iterable[Node]) -> int:
        return sum({at: size for node in nodes for at, size in node.states.items()}.values())

    compiled, cache = sum(map(compiled_size, _weights(offloaded))), cache_size(offloaded)
    stored = sum(weight.size for weight in _weights(nodes))
    return Memory(
        compiled_weights=compiled,
        kv_cache=cache,
        activations=scratch,
        on_device=compiled + cache + scratch,
        in_all=compiled + stored + cache_size(nodes) + scratch,
        limit=NPU_LIMIT if target.is_htp else None,
    )
