"""Puts a section's table between its two marks in docs/performance.md. The rest is hand-written."""

from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
Row = Sequence[object]
Table = Sequence[Row]  # the first row is its header
_END = "<!-- end -->"


def mark(name: str) -> str:
    return f"<!-- python -m benchmarks.performance {name} -->"


def write_table(name: str, table: Table) -> str:
    """Returns it as text."""
    header, *rows = table
    lines = [header, ["---"] * len(header), *rows]
    text = "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines)
    before, start, rest = PAGE.read_text().partition(mark(name))
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{PAGE} lacks {mark(name)} and {_END}, for this table:\n{text}")
    PAGE.write_text(f"{before}{start}\n\n{text}\n{end}{after}")
    return text


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
