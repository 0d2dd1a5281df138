"""Writes docs/performance.md and its chart from the measurements."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.performance.sections import POINTS, SOCS
from benchmarks.performance.shape import LAYERS

DOCS = Path(__file__).parents[2] / "docs"
_TEMPLATE = Path(__file__).with_name("page.md")
_FORMS = {"peer": "ONNX Runtime", "packed": "Packed", "f16": "f16", "per op": "Per op"}
_MISSING = "These figures have not been measured."
Row = Sequence[object]


def write_page(results: Mapping[str, Any]) -> None:
    _chart(results["estimates"][SOCS[0]]).savefig(DOCS / "performance.png", dpi=110)
    text = _TEMPLATE.read_text().format(
        layers=LAYERS,
        machine=f"{os.cpu_count()} cores of an {platform.machine()} machine",
        targets=_table(("Measure", "Kind", "Result", "Target", "Met"), _targets(results)),
        padding=_padding(results["padding"]),
        **{soc: _estimates(results["estimates"][soc]) for soc in SOCS},
        bandwidth=results["host"]["bandwidth_gb_s"],
        host=results["host"],
        chats=_chats(results["chats"][0]) if "chats" in results else _MISSING,
        scaling=results["scaling"],
        wall_clock=_wall_clock(results["wall_clock"]) if "wall_clock" in results else _MISSING,
    )
    (DOCS / "performance.md").write_text(text)


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _targets(results: Mapping[str, Any]) -> Iterable[Row]:
    def most(name: str, kind: str, value: float, limit: float) -> Row:
        return name, kind, f"{value:.3g}", f"at most {limit}", "yes" if value <= limit else "**no**"

    def least(name: str, kind: str, value: float, limit: float) -> Row:
        return (
            name,
            kind,
            f"{value:.3g}",
            f"at least {limit}",
            "yes" if value >= limit else "**no**",
        )

    forms = results["estimates"][SOCS[0]]
    for (tokens, context), ours, peer in zip(POINTS, forms["packed"], forms["peer"], strict=True):
        name, lead = f"{tokens} / {context}", peer["estimated_us"] / ours["estimated_us"]
        yield least(
            f"Times faster than ONNX Runtime, {name}",
            "estimated",
            lead,
            1.3 if context > 1024 else 1,
        )
    for ours, limit in zip(forms["packed"][:2], (1.35, 1.5), strict=True):
        name = f"Decode over the memory floor, context {ours['context']}"
        yield most(name, "estimated", ours["estimated_us"] / ours["floor_us"], limit)
    worst = max(row["estimated_us"] / row["exact_us"] for row in results["padding"])
    yield most("Worst cost of padding", "estimated", worst, 2.5)
    share = results["host"]["host_us"] / results["host"]["estimated_us"]
    yield most("Host time over device time, a SmolLM2 token", "measured / estimated", share, 0.1)
    few, many = results["scaling"]
    for key, name in (("seconds", "time"), ("megabytes", "memory")):
        yield most(f"Compile {name} for ten times the layers", "measured", many[key] / few[key], 12)
    if "chats" in results:
        first, second = results["chats"]
        growth = first["last_mb"] / first["first_mb"]
        yield most("Graphs compiled in a chat", "measured", first["compiles"], 12)
        yield most("Graphs compiled in a second chat", "measured", second["compiles"], 0)
        yield most("Memory after a chat over after its first answer", "measured", growth, 1.25)
    if "wall_clock" in results:
        qnn, ggml = results["wall_clock"]["qnn"], results["wall_clock"]["ggml"]
        speed = {key: ggml[key] / qnn[key] for key in qnn}
        yield most("QNN-CPU's warm start over ggml's", "measured", 1 / speed["first_token_s"], 3)
        yield least("QNN-CPU's decode speed over ggml's", "measured", speed["decode_s"], 0.7)
        yield least("QNN-CPU's prefill speed over ggml's", "measured", speed["prefill_s"], 1)


def _chats(chat: Mapping[str, float]) -> str:
    return (
        f"Resident memory, KV cache included, was {chat['first_mb']:,.0f} MB after the first "
        f"answer and {chat['last_mb']:,.0f} MB after all {chat['tokens']:,} tokens."
    )


def _estimates(forms: Mapping[str, Any]) -> str:
    def cell(step: Mapping[str, int]) -> str:
        return f"{step['estimated_us']:,} ({step['uncosted_ops']:,})"

    rows = [
        (
            f"{tokens} / {context}",
            *(cell(forms[form][i]) for form in _FORMS),
            f"{forms['packed'][i]['floor_us']:,}",
        )
        for i, (tokens, context) in enumerate(POINTS)
    ]
    return _table(("Tokens / context", *_FORMS.values(), "Memory floor"), rows)


def _padding(steps: Sequence[Mapping[str, int]]) -> str:
    rows = [
        (f"{s['tokens']} / {s['context']}", f"{s['estimated_us']:,}", f"{s['exact_us']:,}")
        for s in steps
    ]
    return _table(("Tokens / context", "Padded", "Exact shape"), rows)


def _wall_clock(sides: Mapping[str, Mapping[str, float]]) -> str:
    names = {
        "first_token_s": "Load and first token",
        "decode_s": "One more token",
        "prefill_s": "128 tokens",
    }
    rows = [
        (name, *(f"{1000 * sides[side][key]:,.0f}" for side in ("ggml", "qnn")))
        for key, name in names.items()
    ]
    return _table(("Milliseconds", "ggml's CPU", "QNN-CPU"), rows)


def _chart(forms: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    figure.suptitle(
        f"Microseconds for {LAYERS} layers on {SOCS[0]}, estimated by Qualcomm's compiler"
    )
    labels = ["ONNX Runtime", "ggml-npu", "ggml-npu, f16", "Memory floor"]
    for i, axes in enumerate(figure.subplots(1, len(POINTS), sharey=True)):
        times = [forms[form][i]["estimated_us"] for form in ("peer", "packed", "f16")]
        times.append(forms["packed"][i]["floor_us"])
        bars = axes.barh(labels, times, color=["#9aa0a6", "#1a73e8", "#a8c7fa", "#dadce0"])
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        tokens, context = POINTS[i]
        axes.set_title(f"{tokens} token{'s' * (tokens > 1)}, context {context}", fontsize=10)
        axes.set(xlim=(0, 1.4 * max(times)), xticks=[], ylim=(3.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
