"""Runs `test-backend-ops` in batches, and puts each case's result in a class."""

import json
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from enum import StrEnum
from pathlib import Path

from benchmarks.conformance.programs import Host
from benchmarks.conformance.running import Journal, Run, backend, shuffled

PROGRAM = "test-backend-ops"
NEAR = 2e-5  # an NMSE that fp16 arithmetic explains
SMALL = 300_000  # the work of a case that the HTP simulator finishes in about a second
_BATCH_CASES, _BATCH_WORK = 250, 5_000_000_000
_SLOW_TO_START = re.compile(r"=iq[123]_")  # each process first builds these encoders' tables

_RESULT = re.compile(r"(.*)  (\w+\(.*\)): (OK|FAIL|SUPPORTED|NOT SUPPORTED|not supported.*)$")
_RELEASE = re.compile(r"Device description: Qualcomm.*QNN v?(\d+\.\d+)")
_TROUBLE = re.compile(
    r"ggml-npu: (?!compiling |using |warning: (?!.*CPU stands in, so)|.* weights expand )"
)
_STOOD_IN = "[the CPU stood in]"
_ERROR = re.compile(r"\[\w+\] ERR = ([\d.]+) > ([\d.]+) ")


class Outcome(StrEnum):
    PASSED = "passed"  # at upstream's threshold
    NEAR = "near"
    ROUNDED = "rounded"  # passed or near once inputs and results are rounded to fp16
    FAILED = "failed"
    REFUSED = "refused"
    UNCHECKED = "unchecked"  # ggml's CPU, the reference, refuses it
    UNFINISHED = "unfinished"


GOOD = (Outcome.PASSED, Outcome.NEAR, Outcome.ROUNDED)
_BY_GRAVITY = (Outcome.REFUSED, Outcome.UNCHECKED, *GOOD, Outcome.FAILED)


@dataclass(frozen=True)
class Case:
    name: str
    work: int
    copies: int  # cases that upstream gives this name; the worst result counts for all

    @property
    def op(self) -> str:
        return self.name.partition("(")[0]


def list_cases(host: Host) -> list[Case]:
    """In the order in which the program runs them."""
    path = host.preload(Path(__file__).with_name("list_cases.c")).with_suffix(".json")
    if not path.exists():
        run = Run(host, "cpu", PROGRAM, ["test", "-b", "CPU"], preload="list_cases.c")
        found = [match for line in run if (match := _RESULT.match(line))]
        if not found:
            raise RuntimeError(f"{PROGRAM} listed no case, and ended with status {run.status}")
        work = {m[2]: sum(map(int, re.findall(r"work=(\d+)", m[1]))) // 2 for m in found}
        copies = Counter(match[2] for match in found)
        path.write_text(json.dumps([astuple(Case(n, work[n], copies[n])) for n in work]))
    return [Case(*fields) for fields in json.loads(path.read_text())]


def sample(cases: Iterable[Case], count: int) -> list[Case]:
    """A fixed choice among each op's small cases, filled up with its next smallest."""
    by_op = defaultdict(list)
    for case in sorted(cases, key=lambda case: (max(case.work, SMALL), shuffled(case.name))):
        by_op[case.op].append(case)
    return [case for group in by_op.values() for case in group[:count]]


class Sweep:
    def __init__(self, host: Host, device: str, folder: Path, patience: float = 600) -> None:
        self.host, self.device, self.patience = host, device, patience
        self.cases = list_cases(host)
        stem = f"{host.package}-{host.version}-{device}"
        self.claims = Journal(folder / f"{stem}-support.jsonl")
        self.results = Journal(folder / f"{stem}-ops.jsonl")
        self.dispatches, self._clock, self._release = 0, time.monotonic(), ""

    def ask_support(self, ops: Sequence[str] = ()) -> None:
        arguments = ["support", "-b", backend(self.device), *(["-o", ",".join(ops)] if ops else [])]
        run = Run(self.host, self.device, PROGRAM, arguments)
        answers = [match for line in run if (match := _RESULT.match(line))]
        if run.status or not run.counters.get("compiler_starts"):
            raise RuntimeError(f"{PROGRAM} could not ask {backend(self.device)} what it supports")
        for match in answers:
            self.claims.add(match[2], claimed=match[3] == "SUPPORTED")

    def is_refused(self, case: Case) -> bool:
        return not self.claims.get(case.name, {"claimed": True})["claimed"]

    def outcome(self, case: Case) -> Outcome | None:
        if self.is_refused(case):
            return Outcome.REFUSED
        return Outcome(self.results[case.name]["outcome"]) if case.name in self.results else None

    def run(self, cases: Sequence[Case]) -> None:
        """The smallest first, so that a sweep that is cut short has covered the most."""
        done = 0
        for batch in _batches(cases):
            misses = {}
            for case, outcome, detail in self._results(batch):
                if outcome == Outcome.FAILED and self.device == "htp" and _may_not_fit(detail):
                    misses[case] = detail
                else:
                    self._record(case, outcome, detail)
            for case, outcome, detail in self._results(list(misses), "round_fp16.c"):
                if outcome in (Outcome.PASSED, Outcome.NEAR):
                    self._record(case, Outcome.ROUNDED, misses[case])
                else:
                    self._record(case, outcome, f"{misses[case]} Rounded: {detail}")
            done += len(batch)
            print(f"{done} of {len(cases)} cases", file=sys.stderr)

    def _record(self, case: Case, outcome: Outcome, detail: str) -> None:
        seconds, self._clock = round(time.monotonic() - self._clock, 2), time.monotonic()
        self.results.add(
            case.name, outcome=outcome, detail=detail, seconds=seconds, qairt=self._release
        )
        if outcome in (Outcome.FAILED, Outcome.UNFINISHED):
            print(f"{outcome}: {case.name} {detail}", file=sys.stderr)

    def _results(
        self, batch: Sequence[Case], preload: str = ""
    ) -> Iterator[tuple[Case, Outcome, str]]:
        """Starts the program again after a case that crashes or stalls it."""
        names = {case.name for case in batch}
        waiting = {case.name: case for case in self.cases if case.name in names}
        while waiting:
            arguments = ["test", "-b", backend(self.device), "-o", ",".join(waiting)]
            run = Run(
                self.host, self.device, PROGRAM, arguments, self.patience, preload, marks_cpu=True
            )
            log, trouble = "", ""  # the plugin does not repeat an error, so it stands for the run
            seen = defaultdict[str, list[tuple[Outcome, str]]](list)
            for line in run:
                if release := _RELEASE.search(line):
                    self._release = release[1]
                trouble = line if _TROUBLE.match(line) else trouble
                if not (match := _RESULT.match(line)):
                    log = line if line.startswith("ggml-npu: ") or not log else log
                    continue
                if case := waiting.get(match[2]):
                    outcome = self._classify(match[3], match[1], trouble)
                    detail = f"{match[1]} {trouble or log if outcome == Outcome.FAILED else ''}"
                    seen[case.name].append((outcome, detail.strip()[:500]))
                    if len(seen[case.name]) == case.copies:
                        worst = max(seen[case.name], key=lambda each: _BY_GRAVITY.index(each[0]))
                        yield waiting.pop(case.name), *worst
                log = ""
            self.dispatches += run.counters.get("dispatches", 0)
            if waiting:
                if run.status >= 0:
                    raise RuntimeError(f"{PROGRAM} did not run {next(iter(waiting))}: {log}")
                outcome = Outcome.UNFINISHED if run.stalled else Outcome.FAILED
                running = min(waiting, key=seen.__contains__)
                yield waiting.pop(running), outcome, f"signal {-run.status} {log}"

    def _classify(self, verdict: str, complaints: str, trouble: str) -> Outcome:
        if verdict.startswith("not supported"):
            return Outcome.REFUSED if "QNN" in verdict else Outcome.UNCHECKED
        if verdict == "OK" and _STOOD_IN in complaints:
            # With no trouble, its values left the device's range, and the plugin declined them.
            return Outcome.FAILED if trouble else Outcome.REFUSED
        if verdict == "OK":
            return Outcome.PASSED
        return Outcome.NEAR if self.device == "htp" and is_near(complaints) else Outcome.FAILED


def is_near(complaints: str) -> bool:
    """Upstream only found errors below `NEAR`, and none of them where it wants an exact result."""
    errors = _ERROR.findall(complaints)
    small = all(float(error) < NEAR and float(limit) > 0 for error, limit in errors)
    return bool(errors) and small and not _ERROR.sub("", complaints + " ").strip()


def _may_not_fit(detail: str) -> bool:
    is_copy = re.search(r"\[CPY\] ERR = [\d.]+ > 0\.0+\b", detail)
    return not is_copy and not detail.startswith("signal") and not _TROUBLE.search(detail)


def _batches(cases: Sequence[Case]) -> list[list[Case]]:
    batches: list[list[Case]] = []
    filling: dict[bool, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.work):
        kind = bool(_SLOW_TO_START.search(case.name))
        batch = filling.setdefault(kind, [])
        if not batch:
            batches.append(batch)
        batch.append(case)
        if len(batch) == _BATCH_CASES or sum(each.work for each in batch) > _BATCH_WORK:
            del filling[kind]
    return batches
