"""How far results are from ggml's CPU, and how far they may be."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ggml_npu.host.tensors import Floats, Ggml
from ggml_npu.qnn.target import Numerics, Target
from ggml_npu.tools.verify.case import Case

FP16_MAX = 65504.0
_ATTENTION_LIMIT = 5e-4  # ggml's CPU itself sums these values in fp16
# By the bits of integer arithmetic: for the KLD, and for the error of a graph or a node.
_INTEGER_LIMITS = {8: 0.05, 4: 0.1}


def computes_in_fp16(device: str) -> bool:
    return Target.of(device).compute_type == np.float16


def _integer_limit() -> float | None:
    return _INTEGER_LIMITS.get(Numerics.chosen().bits)


def kld_limit(device: str) -> float:
    return _integer_limit() or (0.002 if computes_in_fp16(device) else 0.0001)


def error_limit(device: str) -> float:
    """On the results of a whole graph, with all the error that they inherit."""
    return _integer_limit() or (0.002 if computes_in_fp16(device) else 0.0001)


@dataclass(frozen=True)
class Range:
    """Of the finite values."""

    least: float
    most: float
    not_finite: int

    @staticmethod
    def of(arrays: Iterable[Floats]) -> "Range":
        ends, others = [], 0
        for array in arrays:
            finite = array[np.isfinite(array)]
            others += array.size - finite.size
            ends += [float(finite.min()), float(finite.max())] if finite.size else []
        return Range(min(ends, default=0.0), max(ends, default=0.0), others)

    @property
    def peak(self) -> float:
        return max(-self.least, self.most)


@dataclass(frozen=True)
class Verdict:
    """One node on the device, against ggml's CPU on the very same inputs."""

    name: str
    op: str
    layer: int | None
    shape: list[int]  # from the innermost axis, as ggml prints it
    error: float
    limit: float
    inputs: Range
    expected: Range
    actual: Range
    overflow: bool

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def judge(ggml: Ggml, case: Case, actual: Floats, device: str) -> Verdict:
    expected, fp16 = case.expected(ggml), computes_in_fp16(device)
    limit = _ATTENTION_LIMIT if case.op == "FLASH_ATTN_EXT" else 1e-4 if fp16 else 1e-5
    limit = _integer_limit() or limit
    ranges = Range.of(case.inputs(ggml)), Range.of([expected]), Range.of([actual])
    error = row_error(actual, expected)
    overflow = fp16 and error > limit and max(ranges[0].peak, ranges[1].peak) > FP16_MAX
    shape = case.tensors[case.node].ne
    return Verdict(case.name, case.op, case.layer, shape, error, limit, *ranges, overflow)


def row_error(actual: Floats, expected: Floats) -> float:
    """The mean of each row's normalised squared error. Infinite if a value is wrongly not finite.

    Over a whole tensor, the huge values of a model's first token would hide every other's error.
    """
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if not (same | (np.isfinite(actual) & np.isfinite(expected))).all():
        return float("inf")
    difference = np.subtract(actual, expected, out=np.zeros(actual.shape), where=~same, dtype=float)
    errors = np.square(difference).sum(-1).ravel()
    sizes = np.square(np.where(np.isfinite(expected), expected, 0), dtype=float).sum(-1).ravel()
    used = (errors > 0) | (sizes > 0)  # most of a cache is empty
    if not used.any():
        return 0.0
    floor = 1e-3 * np.median(sizes[used]) + 1e-30  # a row near zero matters little
    return float(np.mean(errors[used] / (sizes[used] + floor)))


def divergences(actual: Floats, expected: Floats) -> Floats:
    """The KL divergence of each token's logits. Infinite where the actual ones are broken."""

    def log_probabilities(logits: Floats) -> Floats:
        shifted = logits.astype(float) - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    def divergence(ours: Floats, theirs: Floats) -> float:
        p, q = log_probabilities(theirs), log_probabilities(ours)
        possible = np.isfinite(p)
        total = float((np.exp(p) * (p - q))[possible].sum())
        return float("inf") if np.isnan(total) else max(total, 0.0)

    with np.errstate(invalid="ignore"):
        return np.array([divergence(*pair) for pair in zip(actual, expected, strict=True)])
