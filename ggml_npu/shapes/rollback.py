"""Finds the recurrent states that a graph saves for each of its last tokens, as drafting needs.

The slots of such a state lie in SAVES planes. Plane `i` gets the state from before the batch's
last `i` tokens, so that llama.cpp can take rejected tokens back. C runs those last tokens on a
program of their own, which gives out a state for each, and puts the states in their planes.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace

from ggml_npu.ir.snapshot import Node, Tensor, Type
from ggml_npu.shapes.axes import Axis, Label, State, axis, length, require
from ggml_npu.wire.schema import SMALL_CHUNK
from ggml_npu.wire.signature import FIRST_SLOT, SAVED, SAVES, TOKENS, Geometry

_SCANS = ("GATED_DELTA_NET", "SSM_SCAN")
_SIZE = 4  # of an element


def planes_of(store: Node) -> int:
    """How many planes this write to a state has, or 0 if it stores only the last state."""
    if store.op == "SET_ROWS":
        return store.shape[2]
    scan = store.src(0).root
    planes: int = struct.unpack_from("<i", scan.params)[0] if scan.op in _SCANS else 0
    return planes if planes > 1 else 0


def count_planes(stores: Sequence[Node]) -> int:
    planes, *others = set(map(planes_of, stores)) or {0}
    require(not others and planes <= SMALL_CHUNK, "its states are saved in unusual ways")
    require(not planes or all(store.type == Type.F32 for store in stores), "a state is rounded")
    return planes


def plane_order(store: Node) -> list[Node]:
    """The nodes that count down through the planes, for a convolution's SET_ROWS."""
    if store.op != "SET_ROWS":
        return []
    cast, planes = store.src(1).root, planes_of(store)
    scale = cast.src(0) if cast.op == "CPY" else cast
    count = scale.src(0) if scale.op == "SCALE" else scale
    counts_down = (
        (count.op, scale.op, cast.op) == ("ARANGE", "SCALE", "CPY")
        and struct.unpack_from("<3f", count.params) == (0, planes, 1)
        and struct.unpack_from("<2f", scale.params) == (-1, planes - 1)
    )
    nodes = [count, scale, cast]
    require(counts_down and not any(node.kept for node in nodes), "its planes are in another order")
    return nodes


def follow_store(
    store: Node, label: Label, source: Geometry, streams: Axis, planes: int
) -> tuple[State, dict[Tensor, Geometry]]:
    """What it stores, and the geometry of its tensors. The rest describes its source's root."""
    state = label.segments[-1].state if label.segments else None
    require(state and state.root is store.root, "it stores something else as a state")
    assert state
    slots, slot = store.root.shape[2], store.root.shape[3] * _SIZE
    require(slots % planes == 0, "a state is laid out otherwise")
    start, plane, count = (
        FIRST_SLOT * slot + state.start * _SIZE,
        slots // planes * slot,
        length(streams),
    )
    if store.op == "CPY":
        shape, size = (1, SAVED, count, state.size), state.size * _SIZE
        newest_first = Geometry(label.segments[-1].start, shape, (0, size * count, size, _SIZE))
        target = Geometry(start, shape, (0, plane, slot, _SIZE))
        return state, {store.src(0): newest_first, store.src(1): target, store: target}

    _, channels, _, past = store.shape
    is_history = label.axes == ((), streams, axis(channels), (TOKENS + past,))
    require(is_history and state.size == channels * past, "it takes a part of the last tokens")
    strides = (*source.strides[1:3], _SIZE, _SIZE)
    oldest_first = Geometry(_SIZE * (TOKENS - SAVED + 1), (count, channels, SAVED, past), strides)
    order = Geometry(_SIZE * (SAVES - SAVED), (1, 1, 1, SAVED), (0, 0, 0, _SIZE))
    target = Geometry(start, (count, channels, SAVES, past), (slot, past * _SIZE, plane, _SIZE))
    found = {store.src(0): oldest_first, store.src(1): order, store.src(2): target, store: target}
    return state, found


def saved_states(store: Node) -> list[Tensor]:
    """A view for each token whose state it stores, from the oldest."""
    source, along = store.src(0), 2 if store.op == "SET_ROWS" else 1
    shape = (*source.shape[:along], 1, *source.shape[along + 1 :])
    views = [
        replace(source, shape=shape, offset=source.offset + place * source.strides[along])
        for place in range(source.shape[along])
    ]
    return views if store.op == "SET_ROWS" else views[::-1]
