"""Writes a sweep's results into docs/ops.md, between that device's markers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import starmap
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

_Row = Counter[str]  # cases by column


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _published_rows(text: str) -> dict[str, _Row]:
    lines = [line[1:-1].split("|") for line in text.splitlines() if line.startswith("|")]
    return {
        op.strip(): Counter(
            {
                name: int(n.replace(",", "").strip() or 0)
                for name, n in zip(_COLUMNS, ns, strict=True)
            }
        )
        for op, _, *ns in lines[3:]  # after the header, its rule and the totals
    }


def _says_more(old: _Row, new: _Row) -> bool:
    return old.total() == new.total() and old["Not run"] < new["Not run"] and not new["Failed"]


def _support(sweep: ops.Sweep) -> tuple[set[str], str]:
    """The ops that `support` mode lists, and its summary."""
    listed, claimed = Counter[str](), Counter[str]()
    for case in sweep.cases:
        if answer := sweep.claims.get(case.name):
            listed[case.op] += case.copies
            claimed[case.op] += case.copies * answer["claimed"]
    taken = [op for op in listed if claimed[op]]
    return set(listed), (
        f"`support` mode: {claimed.total():,} of {listed.total():,} cases, in {len(taken)} of "
        f"{len(listed)} ops. For {sum(2 * claimed[op] >= listed[op] for op in taken)} of them it "
        "takes half of the cases or more."
    )


def op_table(sweep: ops.Sweep, published: str = "") -> str:
    """A published row stays until the sweep has run as many of its cases, or one of them fails."""
    old = _published_rows(published)
    listed, support = _support(sweep)
    if not listed:
        support = published.partition("\n")[0] or "`support` mode has not been run."
    named = listed | old.keys() or LOWERINGS.keys()
    rows: defaultdict[str, _Row] = defaultdict(Counter)
    for case in sweep.cases:
        column = next(name for name, each in _COLUMNS.items() if sweep.outcome(case) in each)
        rows[case.op if case.op in named else _OTHERS][column] += case.copies
    kept = {op: row for op, row in old.items() if op in rows and _says_more(row, rows[op])}
    releases = {result["qairt"] for result in sweep.results.values() if result.get("qairt")}
    releases.update(re.findall(r"QAIRT (\d+\.\d+)", published) if kept else ())

    def cells(op: str, row: _Row) -> list[str]:
        return [op, *(f"{n:,}" if n else "" for n in [row.total(), *(row[c] for c in _COLUMNS)])]

    merged = sorted((rows | kept).items())
    merged.insert(0, ("**all**", sum((row for _, row in merged), Counter())))
    compared = " or ".join(f"QAIRT {name}" for name in sorted(releases))
    table = _table(["Op", "Cases", *_COLUMNS], starmap(cells, merged))
    return f"{support}\n\nEach case was compared in {compared}.\n\n{table}"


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


def _parts(page: Path, marker: str) -> tuple[str, str, str]:
    """The page before, between and after the markers."""
    start, end = f"<!-- {marker} -->\n", f"<!-- end of {marker} -->"
    before, _, rest = page.read_text().partition(start)
    between, found, after = rest.partition(end)
    if not found:
        raise RuntimeError(f"{page} has no place for these results. Add {start.strip()} and {end}.")
    return before + start, between, end + after


def publish_ops(page: Path, sweep: ops.Sweep) -> None:
    before, published, after = _parts(page, f"ops on {sweep.device}")
    page.write_text(f"{before}{op_table(sweep, published)}\n{after}")


def publish_architectures(page: Path, sweep: archs.Sweep) -> None:
    before, _, after = _parts(page, f"models on {sweep.device}")
    page.write_text(f"{before}{architecture_table(sweep)}\n{after}")
