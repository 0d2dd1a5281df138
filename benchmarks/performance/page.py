"""Writes docs/performance.md and its chart from the measurements."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.performance.sections import POINTS, SHARD_MB, SOCS
from benchmarks.performance.shape import LAYERS

DOCS = Path(__file__).parents[2] / "docs"
_TEMPLATE = Path(__file__).with_name("page.md")
_FORMS = {"peer": "ONNX Runtime", "packed": "Packed", "f16": "f16", "per op": "Per op"}
_COPIES = ("Cast", "Concat", "Gather", "Reshape", "StridedSlice", "Transpose")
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
        chats=results["chats"],
        scaling=_scaling(results["scaling"]),
        shard_mb=SHARD_MB,
        wall_clock=_wall_clock(results["wall_clock"]),
        op_times=_op_times(results["op_times"]),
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
    few, many, _ = results["scaling"]
    for key, name in (("seconds", "time"), ("megabytes", "memory")):
        yield most(f"Compile {name} for ten times the layers", "measured", many[key] / few[key], 12)
    first, second = results["chats"]
    growth = max(chat["last_mb"] / chat["first_mb"] for chat in (first, second))
    yield most("Graphs compiled in a chat", "measured", first["compiles"], 12)
    yield most("Graphs compiled in a second chat", "measured", second["compiles"], 0)
    yield most("Memory after a chat over after its first answer", "measured", growth, 1.25)
    qnn, ggml = results["wall_clock"]["qnn"], results["wall_clock"]["ggml"]
    speed = {key: ggml[key] / qnn[key] for key in ("first_token_s", "decode_s", "prefill_s")}
    yield most("QNN-CPU's warm start over ggml's", "measured", 1 / speed["first_token_s"], 3)
    yield least("QNN-CPU's decode speed over ggml's", "measured", speed["decode_s"], 0.7)
    yield least("QNN-CPU's prefill speed over ggml's", "measured", speed["prefill_s"], 1)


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


def _scaling(rows: Sequence[Mapping[str, float]]) -> str:
    columns = {
        "layers": "Layers",
        "graphs": "Graphs",
        "seconds": "Processor time, s",
        "in_qnn": "Of that, in QNN's `graphFinalize`",
        "megabytes": "Memory, MB",
    }
    return _table([*columns.values()], ([f"{row[key]:,.0f}" for key in columns] for row in rows))


def _wall_clock(sides: Mapping[str, Mapping[str, float]]) -> str:
    names = {
        "first_token_s": "Load and first token",
        "load_s": "Of that, checking and loading the cached graphs",
        "decode_s": "One more token",
        "prefill_s": "128 tokens",
    }
    rows = [
        (name, *(f"{1000 * sides[side][key]:,.0f}" for side in ("ggml", "qnn")))
        for key, name in names.items()
    ]
    return _table(("Milliseconds", "ggml's CPU", "QNN-CPU"), rows)


def _op_times(graphs: Sequence[Mapping[str, Sequence[float]]]) -> str:
    groups = {"FullyConnected": "Products", "Softmax": "Softmax"} | dict.fromkeys(_COPIES, "Copies")
    rows = []
    for name in ("Products", "Copies", "Softmax", "Other arithmetic"):
        cells = []
        for graph in graphs:
            ops = [each for op, each in graph.items() if groups.get(op, "Other arithmetic") == name]
            cells.append(f"{sum(ms for _, ms in ops):,.0f} ({sum(count for count, _ in ops):,})")
        rows.append((name, *cells))
    return _table(("Milliseconds (ops)", "1 token", "32 tokens", "128 tokens"), rows)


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
