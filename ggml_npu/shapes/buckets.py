"""The few sizes for which a signature's graphs are compiled, and its snapshot at each."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ggml_npu.ir.snapshot import Tensor
from ggml_npu.shapes import states
from ggml_npu.shapes.attention import Attention, find_attention
from ggml_npu.shapes.caches import Cache, find_caches
from ggml_npu.wire.plan import Bucket
from ggml_npu.wire.request import Scope
from ggml_npu.wire.schema import LARGE_CHUNK, SAVING, SMALL_CHUNK, WINDOWS, RoleKind
from ggml_npu.wire.signature import (
    CELLS,
    CLEARED,
    CLEARED_SLOT,
    FIRST_CELL,
    FIRST_SLOT,
    FIRST_STREAM,
    MOVED,
    OUTPUTS,
    PICKS,
    SAVED,
    SAVES,
    SLOTS,
    STREAMS,
    TOKENS,
    Geometry,
    Number,
    Signature,
    value_of,
)

# With few outputs and with many: the tokens of each graph, and the fewest that are worth running
# on it.
_LARGE = (LARGE_CHUNK, SMALL_CHUNK + 1)
CHUNKS = {False: ((1, 1), (SMALL_CHUNK, 2), _LARGE), True: ((SMALL_CHUNK, 1), _LARGE)}
PADDED_LENGTHS = (32, 128, 512)  # of a batch that is not divided; beyond them, powers of two


def windows_for(cells: int, weights_in_cells: float) -> tuple[int, ...]:
    """Powers of two, and some between. Each costs a compilation of every weight, so one of those
    must save a token a tenth of what it reads: the weights, counted here in cells, and its window.
    """
    ladder = []
    for power in (1024 << shift for shift in range(WINDOWS)):
        below = {1024: 512, 2048: None}.get(power, power * 3 // 4)
        if below and weights_in_cells + power > 1.1 * (weights_in_cells + below):
            ladder.append(below)
        ladder.append(power)
    return (*(min(window, cells) for window in ladder[: WINDOWS - 1]), cells)


def buckets(scope: Scope, both_kinds: bool = False) -> list[Bucket]:
    """With `both_kinds`, those for few outputs and for many, whichever the scope asks for."""
    if not (signature := scope.signature):
        return [Bucket()]
    if lengths := signature.lengths:
        return [Bucket(n, below + 1) for n, below in zip(lengths, (0, *lengths), strict=False)]
    encoded = {role.group for role in signature.having(RoleKind.ENCODED)}
    choices = (
        dict.fromkeys(signature.groups[group].windows) if group in encoded else [window]
        for group, window in enumerate(scope.windows)
    )
    rungs, kinds = list(itertools.product(*choices)), [scope.many_outputs]
    if scope.is_whole and (ladders := [group.windows for group in signature.groups[:2]]):
        unused = (0,) * (2 - len(ladders))
        rungs = list(dict.fromkeys((*rung, *unused) for rung in zip(*ladders, strict=True)))
    if scope.is_whole or both_kinds:
        kinds = [False, True] if signature.having(RoleKind.OUTPUTS) else [False]
    found, saves = [], {role.start for role in signature.having(RoleKind.SAVES)}
    for kind in kinds:
        for rung in rungs:
            found += [Bucket(*chunk, kind, rung) for chunk in CHUNKS[kind]]
            found += [Bucket(planes, SAVING, kind, rung) for planes in saves]
            found += [Bucket(1, 1, kind, rung, signature.lanes)] * bool(
                signature.lanes and not kind
            )
    return found


def window_of(signature: Signature, bucket: Bucket, group: int) -> int:
    return min(bucket.windows[group == 1], signature.groups[group].cells)


def snapshot_for(snapshot: Sequence[Tensor], scope: Scope, bucket: Bucket) -> Sequence[Tensor]:
    if not (signature := scope.signature):
        return snapshot
    values = dict.fromkeys((TOKENS, OUTPUTS, PICKS, CELLS[0]), bucket.tokens)
    values[STREAMS] = bucket.lanes or 1
    values[SAVES] = values[SAVED] = bucket.tokens if bucket.least == SAVING else 1
    if not (signature.lengths or bucket.many_outputs):
        values |= {OUTPUTS: values[STREAMS], PICKS: 1}
    cached = {role.group for role in signature.having(RoleKind.CACHE)}
    for group in range(len(signature.groups)):
        own = bucket.tokens * (group in cached and not signature.fuses)
        values[CELLS[group]] = window_of(signature, bucket, group) + own
    return instantiate(snapshot, signature, values)


def instantiate(
    tensors: Sequence[Tensor], signature: Signature, values: Mapping[Number, int]
) -> list[Tensor]:
    """The snapshot that llama.cpp would build for other values, in its first cells and slots."""
    unused = (FIRST_STREAM, FIRST_CELL, FIRST_SLOT, MOVED, CLEARED, CLEARED_SLOT)
    values = dict.fromkeys(unused, 0) | {SLOTS: 1} | dict(values)
    made: list[Tensor] = []
    for tensor in tensors:
        if not tensor.root.constant:  # constants stay the same objects, so that graphs share them
            sources = tuple(source and made[source.index] for source in tensor.sources)
            root = tensor.view_of and made[tensor.view_of.index]
            tensor = replace(tensor, view_of=root, sources=sources)
            if geometry := signature.geometry.get(tensor.index):
                tensor = _with_geometry(tensor, geometry, values)
        made.append(tensor)
    return made


def _with_geometry(tensor: Tensor, geometry: Geometry, values: Mapping[Number, int]) -> Tensor:
    params = bytearray(tensor.params)
    for index, size in geometry.params.items():
        struct.pack_into("<i", params, 4 * index, value_of(size, values))
    return replace(
        tensor,
        shape=tuple(value_of(size, values) for size in geometry.shape),
        strides=tuple(value_of(size, values) for size in geometry.strides),
        offset=value_of(geometry.offset, values),
        view_of=None if geometry.is_opaque else tensor.view_of,
        params=bytes(params),
    )


def attention_of(tensors: Sequence[Tensor]) -> tuple[list[Cache], list[Attention]]:
    """Of a snapshot that a signature of divided batches has made."""
    nodes = [tensor for tensor in tensors if tensor.op]
    caches = find_caches(nodes, set(states.find_roots(nodes)))
    return caches, find_attention(nodes, caches)
