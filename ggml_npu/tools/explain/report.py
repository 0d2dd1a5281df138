"""What `explain` says. Its megabytes are those of the plugin's messages, of 2^20 bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby

from ggml_npu.tools.explain import Encoder, Experts, Explanation, Placement, Split
from ggml_npu.tools.pages.document import Document, Section, counted

Rows = list[tuple[str, str]]

_SPLITS_SHOWN = 8
_DECODES = {
    "all": "a decode reads all {count} on {device}, and uses {used}",
    "chosen": "a decode reads only its {used} of {count}, on {device}",
    "cpu": "a decode reads only its {used} of {count}, on the CPU",
}


def describe(found: Explanation) -> Document:
    device, where = found.device.name, found.placement
    summary = [*_shares(where, device), ("First run", _compiling(found))]
    summary += [("Experts", _experts(kind, device)) for kind in found.experts]
    if reason := found.compiling.again_for_each_length:
        summary.append(("Later runs", f"compile again for each new length of prompt: {reason}"))
    sections = [Section("", list(_verdict(found))), Section("Placement", summary)]
    if where.refusals:
        sections.append(Section("Left on the CPU", _refusals(where)))
    if found.wider:
        sections.append(Section("Kept wider", _wider(found)))
    sections.append(Section("Splits", _splits(where.splits)))
    if encoder := found.text_encoder:
        sections.append(Section("Encoder", _shares(encoder, device) + _refusals(encoder)))
    sections += [_projector(each, device) for each in found.encoders]
    sections.append(Section(f"Memory on {device}, estimated", _memory(found)))
    what = "embedding a text" if found.embeds else "a step"
    step = f"{what} of {counted(found.tokens, 'token')} on {device} ({found.device.description})"
    return Document(found.model, step, sections)


def _size(count: int) -> str:
    return f"{math.ceil(count / 2**20):,} MB" if count >= 10 << 20 else f"{count / 2**20:.2f} MB"


def _in_layers(layers: Iterable[int]) -> str:
    """Such as " in layers 0-3, 7"."""
    numbered = list(enumerate(sorted(set(layers))))
    runs = [[n for _, n in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f" in layer{'s' if len(numbered) > 1 else ''} {spans}" if spans else ""


# The verdict


def _verdict(found: Explanation) -> Iterator[tuple[str, str]]:
    verdict = found.verdict
    yield "Fits", _fit(found)
    ram = f"about {_size(verdict.ram_needed)} of this machine's {_size(verdict.ram)}"
    yield "RAM", f"yes: {ram}" if verdict.fits_ram else f"no: {ram}. Choose a smaller model."
    yield "Worth using", _worth(found)
    flags = [f"{each.flag} {each.reason}." for each in verdict.flags] or ["none is needed"]
    yield from (("" if index else "Flags", text) for index, text in enumerate(flags))


def _fit(found: Explanation) -> str:
    verdict, memory = found.verdict, found.memory
    graphs, cache = _size(memory.compiled_weights), _size(memory.kv_cache)
    needs = f"{graphs} for its graphs and {cache} for its cache"
    domains = f"the NPU's {verdict.domain_count} protection domains of {_size(verdict.domain_size)}"
    if verdict.fits_device:
        where = f", in {verdict.domains_needed} of {domains}" if verdict.domain_count else ""
        return f"yes: {needs}{where}"
    is_beyond_domains = verdict.domains_needed > verdict.domain_count
    limit = domains if is_beyond_domains else "this machine's memory"
    context = f"-c {verdict.most_cells} or " if verdict.most_cells else ""
    return f"no: {needs} exceed {limit}. It would fit with {context}-ngl {verdict.most_layers}."


def _worth(found: Explanation) -> str:
    verdict = found.verdict
    if not verdict.domain_count:
        return f"only for trying the plugin: {found.device.name} is no NPU"
    if not verdict.is_worthwhile:
        return f"no: the CPU would do {1 - verdict.prefill_share:.0%} of a prefill's multiplying"
    return (
        f"yes: the NPU does {verdict.prefill_share:.0%} of a prefill's multiplying, and reads "
        f"{verdict.step_share:.0%} of this step's weights. A decode is bound by memory, so it "
        "gains less."
    )


# The details


def _shares(where: Placement, device: str) -> Rows:
    nodes, weights = where.nodes, where.weight_bytes
    ours = sum(split.device == device for split in where.splits)
    return [
        ("Nodes", f"{nodes.on_device:,} of {nodes.total:,} on {device} ({nodes.share:.1%})"),
        ("Weights", f"{_size(weights.on_device)} of {_size(weights.total)} ({weights.share:.1%})"),
        ("Splits", f"{len(where.splits):,}, with {ours:,} on {device}"),
    ]


def _compiling(found: Explanation) -> str:
    seconds = found.compiling.processor_seconds
    time = f"{seconds / 60:.0f} minutes" if seconds >= 90 else counted(math.ceil(seconds), "second")
    return (
        f"compiles {counted(found.compiling.shards, 'shard')} in about {time} of processor time, "
        f"with {_size(found.compiling.job_memory)} of memory for each job"
    )


def _experts(kind: Experts, device: str) -> str:
    prefill = f"a prefill runs on {device if kind.prefills_on_device else 'the CPU'}"
    decode = _DECODES[kind.form].format(device=device, **asdict(kind))
    return f"{counted(kind.stacks, 'stack')}: {prefill}; {decode}"


def _refusals(where: Placement) -> Rows:
    rows = []
    for cause in where.refusals:
        count = counted(cause.count, "node") if cause.count else "replaced by other ops"
        rows.append((cause.op, f"{count}{_in_layers(cause.layers)}: {cause.reason}"))
        rows.append(("", f"To change: {cause.advice}"))
    return rows


def _wider(found: Explanation) -> Rows:
    rows = []
    for each in found.wider:
        first, *others = each.names
        names = f"{first} and {len(others):,} more" if others else first
        rows += [(each.kind, f"in {each.width}: {names}"), ("", f"Because {each.reason}.")]
    return rows


def _splits(splits: Iterable[Split]) -> Rows:
    """Those that differ only in their layer are one row."""
    alike: defaultdict[tuple[str, int, str], list[Split]] = defaultdict(list)
    for split in splits:
        alike[split.device, split.nodes, re.sub(r"\d+", "N", _ends(split))].append(split)
    rows = []
    for (device, nodes, ends), some in list(alike.items())[:_SPLITS_SHOWN]:
        if len(some) == 1:
            rows.append((device, f"{counted(nodes, 'node')}: {_ends(some[0])}"))
        else:
            layers = _in_layers(split.layer for split in some if split.layer is not None)
            rows.append((device, f"{len(some):,} times {counted(nodes, 'node')}{layers}: {ends}"))
    if more := sum(map(len, list(alike.values())[_SPLITS_SHOWN:])):
        rows.append(("", f"and {more:,} more, which --json lists"))
    return rows


def _ends(split: Split) -> str:
    return f"{split.first} to {split.last}" if split.nodes > 1 else split.first


def _projector(encoder: Encoder, device: str) -> Section:
    rows = _shares(encoder.placement, device)
    if not encoder.has_one_size:
        rows.append(("Later runs", f"compile again for each new size of {encoder.sample.medium}"))
    return Section(f"Projector, for {encoder.sample}", rows + _refusals(encoder.placement))


def _memory(found: Explanation) -> Rows:
    memory = found.memory
    return [
        ("Weights", f"{_size(memory.compiled_weights)}, once compiled"),
        ("KV cache", f"{_size(memory.kv_cache)} for {found.context:,} tokens"),
        ("Activations", _size(memory.activations)),
        ("In all", f"{_size(memory.in_all)} of RAM while all of the model's file is in memory too"),
    ]
