"""Finds the peaks that no input can exceed, from the weights alone.

A norm's rows have a fixed length. That bounds them, and by Cauchy and Schwarz each projection of
them too, within a few hundred times a typical value. Sixteen bits can afford that much.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggml_npu.host.tensors import Floats
from ggml_npu.ir.snapshot import Node, Tensor

_COPIES = ("CONT", "CPY", "DUP", "GET_ROWS")
_ROTATION = 2  # the root of 2, and as much again for YaRN's factor

Rows = Callable[[Tensor], Iterable[Floats]]  # of a weight, some at a time


class _Normed(NamedTuple):
    """Each row is `gain` times one of mean square 1 at most, plus `offset`."""

    gain: Floats
    offset: Floats

    @property
    def peak(self) -> float:
        return float((abs(self.gain) * len(self.gain) ** 0.5 + abs(self.offset)).max())

    def projected(self, rows: Floats) -> float:
        scaled = rows * self.gain
        lengths = np.sqrt(np.einsum("ij,ij->i", scaled, scaled) * len(self.gain))
        return float((lengths + abs(rows @ self.offset)).max())


def find_limits(nodes: Sequence[Node], rows_of: Rows) -> Iterator[tuple[Node, float]]:
    """For each node in turn. It is infinity where nothing is known."""
    peaks: dict[Tensor, float] = {}  # by root, as are the next
    normed: dict[Tensor, _Normed] = {}
    for node in nodes:
        sources = [each for each in node.sources if each]
        weight = next((each for each in sources if each.root.constant), None)
        x = next((each for each in sources if not each.root.constant), node)
        peak, rows = peaks.get(x.root, np.inf), normed.get(x.root)
        rows = rows if rows and len(rows.gain) == x.shape[3] else None
        row_shape = (1, 1, 1, x.shape[3])
        result: _Normed | float = np.inf
        if node.op in ("RMS_NORM", "NORM"):
            result = _Normed(
                np.ones(node.shape[3], np.float32), np.zeros(node.shape[3], np.float32)
            )
        elif node.op in _COPIES and not weight:
            result = rows or peak
        elif node.op == "ROPE":
            result = peak * _ROTATION * abs(_parameter(node, 8))
        elif node.op == "SCALE":
            result = peak * abs(_parameter(node, 0)) + abs(_parameter(node, 1))
        elif node.op in ("MUL_MAT", "MUL_MAT_ID") and rows and node.src(0).constant:
            result = max(map(rows.projected, rows_of(node.src(0))))
        elif node.op in ("MUL", "ADD") and weight and weight.constant and weight.shape == row_shape:
            result = _with_row(node.op, rows or peak, next(iter(rows_of(weight)))[0])
        normed.pop(node.root, None)
        if isinstance(result, _Normed):
            normed[node.root], result = result, result.peak
        peaks[node.root] = result if result == result else np.inf  # 0 times infinity is no number
        yield node, peaks[node.root]


def _with_row(op: str, x: _Normed | float, row: Floats) -> _Normed | float:
    if isinstance(x, _Normed):
        gain, offset = (x.gain * row, x.offset * row) if op == "MUL" else (x.gain, x.offset + row)
        return _Normed(gain, offset)
    peak = float(abs(row).max())
    return x * peak if op == "MUL" else x + peak


def _parameter(node: Node, place: int) -> float:
    return float(struct.unpack_from("<f", node.params, 4 * place)[0])
