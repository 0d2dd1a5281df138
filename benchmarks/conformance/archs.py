"""Runs `test-llama-archs`, and reads from the scheduler's log what splits each model's layers."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.conformance.programs import Host
from benchmarks.conformance.running import Journal, Run, backend

PROGRAM = "test-llama-archs"
_DEBUG = ["-v", "5"]
_CHECKS = ("against the CPU", "round trip", "mixed batch")
_ROW_START = re.compile(r"\| *([\w.-]+)\| *([^|]+)\| *(Dense|MoE)\|")
_ROW_END = re.compile(r" *(OK|FAIL|SKIP)[^|(]*(?:\(\w+\))? *(?:\(([^)]*)\))? *\|.*\|.*\|$")
_SPLIT = re.compile(r"## SPLIT #(\d+): (\S+)")
_NODE = re.compile(r"node # *\d+ \( *(\w+)\)")


def list_architectures(host: Host) -> list[str]:
    """The program has no way to list them."""
    source = (host.tree() / "src" / "llama-arch.cpp").read_text()
    names = re.findall(r'\{ LLM_ARCH_\w+, +"([\w.-]+)" +\}', source)
    return sorted(set(names) - {"clip"})


def _rows(lines: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A row starts before its model runs and ends after, so the log in between is its own."""
    name, splits, on_cpu, waiting, device = "", 0, set[str](), set[str](), ""
    count = 0
    for line in lines:
        if start := _ROW_START.search(line):
            label = start[2].strip()
            placement = f", {label}" if label.startswith(("Host experts", "MoE cache")) else ""
            name, splits, on_cpu = f"{start[1]} ({start[3]}{placement})", 0, set()
        if split := _SPLIT.search(line):
            if split[1] == "0":
                count, waiting = 0, set()
            device = split[2]
            if device.startswith("QNN"):  # what the CPU did since the last such split is a gap
                count, on_cpu, waiting = count + 1, on_cpu | waiting, set()
                splits = max(splits, count)
        elif (node := _NODE.search(line)) and count and device == "CPU":
            waiting.add(node[1])
        elif name and (end := _ROW_END.search(line)):
            checks = zip(_CHECKS, end[0].split("|"), strict=False)
            missed = [check for check, cell in checks if "FAIL" in cell]
            row = {"verdict": "FAIL" if missed else end[1], "nmse": end[2], "missed": missed}
            yield name, row | {"splits": splits, "on_cpu": sorted(on_cpu), "text": end[0]}
            name = ""


class Sweep:
    def __init__(self, host: Host, device: str, folder: Path, patience: float = 600) -> None:
        self.host, self.device, self.patience = host, device, patience
        self.results = Journal(folder / f"{host.package}-{host.version}-{device}-archs.jsonl")

    def run(self, architecture: str) -> None:
        arguments = ["-b", backend(self.device), "-s", "1", "-a", architecture, *_DEBUG]
        variables = {"GGML_SCHED_DEBUG": "2"}
        run = Run(self.host, self.device, PROGRAM, arguments, self.patience, variables=variables)
        rows = dict(_rows(run))
        ran = any(row["verdict"] != "SKIP" for row in rows.values())
        failed = any(row["verdict"] == "FAIL" for row in rows.values())
        trouble = ""
        if run.status and not failed:
            trouble = f"ended with status {run.status}"
        elif ran and not run.counters.get("dispatches"):
            trouble = "nothing ran on QNN"
        elif count := run.counters.get("cpu_splits"):
            trouble = f"had ggml's CPU stand in for {count} splits"
        self.results.add(architecture, rows=rows, trouble=trouble)
        verdicts = [f"{name} {row['verdict']} {row['nmse']}" for name, row in rows.items()]
        print("; ".join([*verdicts, trouble]) or architecture, file=sys.stderr)

    def rows(self, architectures: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Their configurations that upstream does not skip."""
        rows = (row for name in sorted(architectures) for row in self.results[name]["rows"].items())
        return {name: row for name, row in rows if row["verdict"] != "SKIP"}

    def has_failed(self, architecture: str) -> bool:
        verdicts = [row["verdict"] for row in self.rows([architecture]).values()]
        return "FAIL" in verdicts or bool(self.results[architecture]["trouble"])
