"""Writes a sweep's results into docs/ops.md, between that device's markers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.conformance import archs, ops
from benchmarks.conformance.ops import Outcome
from ggml_npu.lower import LOWERINGS

_COLUMNS: dict[str, list[Outcome | None]] = {
    "Passed": [Outcome.PASSED],
    "Near": [Outcome.NEAR],
    "Rounded": [Outcome.ROUNDED],
    "Failed": [Outcome.FAILED],
    "Refused": [Outcome.REFUSED],
    "No reference": [Outcome.UNCHECKED],
    "Not run": [Outcome.UNFINISHED, None],
}
_OTHERS = "other cases, mostly graphs of several ops"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def op_table(sweep: ops.Sweep) -> str:
    listed, claimed = Counter[str](), Counter[str]()
    for case in sweep.cases:
        if answer := sweep.claims.get(case.name):
            listed[case.op] += case.copies
            claimed[case.op] += case.copies * answer["claimed"]
    named = sorted(listed or LOWERINGS.keys() & {case.op for case in sweep.cases})
    counts: defaultdict[str, Counter[Outcome | None]] = defaultdict(Counter)
    for case in sweep.cases:
        counts[case.op if case.op in named else _OTHERS][sweep.outcome(case)] += case.copies
    counts["**all**"] = sum(counts.values(), Counter())

    def row(op: str) -> list[object]:
        numbers = [sum(counts[op][each] for each in column) for column in _COLUMNS.values()]
        return [op, *(f"{n:,}" if n else "" for n in [counts[op].total(), *numbers])]

    taken = [op for op in listed if claimed[op]]
    table = _table(["Op", "Cases", *_COLUMNS], map(row, ["**all**", *named, _OTHERS]))
    releases = Counter[str]()
    for case in sweep.cases:
        if sweep.outcome(case) in (*ops.GOOD, Outcome.FAILED):
            releases[sweep.results[case.name].get("qairt", "unknown")] += case.copies
    shares = " and ".join(f"{n:,} in QAIRT {name}" for name, n in sorted(releases.items()))
    table = f"Cases compared: {shares}.\n\n{table}"
    if not listed:
        return f"`support` mode has not been run.\n\n{table}"
    return (
        f"`support` mode: {claimed.total():,} of {listed.total():,} cases, in {len(taken)} of "
        f"{len(listed)} ops. For {sum(2 * claimed[op] >= listed[op] for op in taken)} of them it "
        "takes half of the cases or more.\n\n"
    ) + table


def architecture_table(sweep: archs.Sweep) -> str:
    """All rows if they are few. Otherwise those that fail or are split."""
    rows = sweep.rows(sweep.results)
    notable = {name for name, row in rows.items() if row["verdict"] != "OK" or row["splits"] != 1}
    passed = [float(row["nmse"]) for row in rows.values() if row["verdict"] == "OK"]
    table = [
        [
            name,
            " ".join([row["verdict"], *row.get("missed", ())]),
            row["nmse"],
            row["splits"],
            ", ".join(row["on_cpu"]),
        ]
        for name, row in rows.items()
        if name in notable or len(rows) < 50
    ]
    troubles = [f" {name} {r['trouble']}." for name, r in sweep.results.items() if r["trouble"]]
    return (
        f"{len(passed)} of the {len(rows)} configurations that ran pass, the worst with NMSE "
        f"{max(passed, default=0):.1e}. {sum(row['splits'] == 1 for row in rows.values())} have "
        f"their layers in one split.{''.join(troubles)}\n\n"
    ) + _table(["Model", "Result", "NMSE", "Splits on QNN", "On the CPU between them"], table)


def publish(page: Path, marker: str, text: str) -> None:
    start, end = f"<!-- {marker} -->\n", f"<!-- end of {marker} -->"
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    written, found = pattern.subn(lambda _: f"{start}{text}\n{end}", page.read_text())
    if not found:
        raise RuntimeError(f"{page} has no place for these results. Add {start.strip()} and {end}.")
    page.write_text(written)
