"""Chooses the power of two by which each of ggml's tensors is divided, so that fp16 holds it."""

import math
import struct
from collections.abc import Sequence

from ggml_npu.ir.snapshot import Node, Seen, Tensor
from ggml_npu.wire.schema import WATCH_LIMIT

_ROOMY = WATCH_LIMIT / 8  # the most that a scaled peak is, to leave room for other texts
QUIETEST = 2.0**-14  # the least that a scaled row is. Below it, fp16 has fewer digits.
_FLAGGED = 4  # for a matmul that llama.cpp says needs more than fp16, before anything is learned
_PRECISION_F16 = 20  # in ggml's ranking, where wider types have lower numbers


def find_exponents(tensors: Sequence[Tensor]) -> dict[int, int]:
    """By a tensor's index. One that is left out takes whatever its operands give it."""
    found = {each.index: _learned(each.seen) for each in tensors if each.seen.peak}
    for node in tensors:
        for each in _flagged(node):
            found.setdefault(each.root.index, _FLAGGED)
    return found


def _learned(seen: Seen) -> int:
    """Where a rare loud token and the quiet ones cannot both be held, the quiet ones are."""
    if seen.peak <= WATCH_LIMIT / 2:
        return 0
    needed = math.ceil(math.log2(seen.peak / _ROOMY))
    return max(0, min(needed, math.floor(math.log2(seen.quiet / QUIETEST))))


def _flagged(node: Node) -> list[Tensor]:
    """One flag is for a matmul's sums, and the other for its activations."""
    if node.op not in ("MUL_MAT", "MUL_MAT_ID") or not node.src(0).root.constant:
        return []  # attention's scores have the first flag too, and are centred instead
    sums, activations = (
        0 < each < _PRECISION_F16 for each in struct.unpack_from("<i8xi", node.params)
    )
    if activations:
        return [node.src(1), node]
    return [node] if sums else []
