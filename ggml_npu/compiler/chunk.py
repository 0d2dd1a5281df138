"""Lowers what a chunk's graph does otherwise than ggml's: its caches, masks and padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ggml_npu.frontend.dataflow import Dataflow
from ggml_npu.ir.graph import Value
from ggml_npu.ir.snapshot import Node, Tensor, Type
from ggml_npu.lower import lower
from ggml_npu.lower.attention.kv_attention import lower_attention
from ggml_npu.lower.attention.kv_windows import lower_cache
from ggml_npu.lower.attention.masking import MASKED, widened
from ggml_npu.shapes import rollback
from ggml_npu.shapes.buckets import attention_of, window_of
from ggml_npu.wire.plan import Bucket
from ggml_npu.wire.schema import SAVING, RoleKind
from ggml_npu.wire.signature import Signature

Lowerings = dict[int, Callable[[], None]]  # by a node's place in the snapshot


def prepare_chunk(
    g: Dataflow, tensors: Sequence[Tensor], signature: Signature, bucket: Bucket
) -> Lowerings:
    """Returns what is to be done in place of some nodes' own lowerings."""
    # C has one more span after the snapshot's, and then the same again for each further lane.
    count = Tensor(len(tensors), Type.I32, (1, 1, 1, 1), (4, 4, 4, 4))
    found: Lowerings = {}
    if bucket.tokens > 1:
        g.pad_tokens(count, bucket.tokens)
        for role in () if bucket.least == SAVING else signature.having(RoleKind.TAIL):
            g.substitute(tensors[role.tensor], partial(_tail, g, tensors[role.tensor], role.start))
        for role in signature.having(RoleKind.SCANNED):
            found[role.tensor] = partial(_scan, g, tensors[role.tensor], bucket.tokens)
    g.has_one_slot = bool(signature.having(RoleKind.STATE))
    for role in signature.having(RoleKind.SAVES):
        found[role.tensor] = partial(_save, g, tensors[role.tensor], len(tensors) + 1)
        if tensors[role.tensor].op == "SET_ROWS":
            cast = tensors[role.tensor].src(1).root
            found |= {node.index: _nothing for node in (cast, cast.src(0), cast.src(0).src(0))}

    caches, attention = attention_of(tensors) if signature.having(RoleKind.CACHE) else ([], [])
    for each in attention if signature.fuses else ():
        found |= {node.index: _nothing for node in each.absorbed}
        found[each.result.index] = partial(lower_attention, g, each, len(tensors) + 1)
    found |= {
        tensors[role.tensor].root.index: _nothing for role in signature.having(RoleKind.PICKED)
    }
    groups = {role.tensor: role.group for role in signature.having(RoleKind.CACHE)}
    for cache in () if signature.fuses else caches:
        window = window_of(signature, bucket, groups[cache.view.index])
        found[cache.write.index] = partial(lower_cache, g, cache, window)
    for role in signature.having(RoleKind.MASK, RoleKind.PICKED_MASK):
        g.substitute(tensors[role.tensor], partial(_mask, g, tensors[role.tensor]))
    masks: dict[int, Tensor] = {}
    for role in signature.having(RoleKind.UNMASKED):
        rows, width = bucket.tokens, window_of(signature, bucket, role.group)
        mask = masks.setdefault(role.group, _floats(role.tensor, rows, width))
        found[role.tensor] = partial(_attend_with, g, tensors[role.tensor], mask)
    return found


def _nothing() -> None:
    pass


def _mask(g: Dataflow, mask: Tensor) -> Value:
    return widened(g, g.ports.step_mask(mask, mask.shape[3], MASKED))


def _floats(index: int, rows: int, width: int) -> Tensor:
    size = 4 * rows * width
    return Tensor(index, Type.F32, (1, 1, rows, width), (size, size, 4 * width, 4))


def _attend_with(g: Dataflow, node: Node, mask: Tensor) -> None:
    """The mask has an attention's index, since C puts it in that span."""
    operand, place = replace(mask, index=-1), 3 if node.op == "FLASH_ATTN_EXT" else 1
    g.substitute(operand, _mask(g, mask))
    masked = replace(node, sources=(*node.sources[:place], operand, *node.sources[place + 1 :]))
    lower(g, masked)
    g.write(node, g.read(masked))


def _save(g: Dataflow, store: Node, spans_of_a_lane: int) -> None:
    """Gives out each token's state in a lane of its own, after the first."""
    for lane, state in enumerate(rollback.saved_states(store), 1):
        flat = _floats(store.index + lane * spans_of_a_lane, 1, state.size)
        offset = store.offset + (lane - 1) * store.root.strides[2]
        target = replace(store, index=flat.index, shape=flat.shape, strides=flat.strides)
        g.write(replace(target, offset=offset), g.read(state))


def _tail(g: Dataflow, view: Tensor, along: int) -> Value:
    """The last elements of a history, before its padding."""
    history, count = g.read(view.root), view.size * view.root.shape[along] // view.root.size
    places = g.add(g.constant(np.arange(count), np.int32), g.real_tokens())
    order = (0, 1, 3, 2) if along == 3 else (0, 1, 2, 3)  # HTP gathers whole rows fastest
    tail = g.gather(g.permute(history, order), places, min(along, 2))
    return g.reshape(g.permute(tail, order), view.shape)


def _scan(g: Dataflow, node: Tensor, room: int) -> None:
    """Moves the state up, over the outputs of padding."""
    lower(g, node)
    rows, count = g.constant(np.arange(node.shape[2]), np.int32), g.real_tokens()
    is_state = g.minimum(g.maximum(g.add(g.sub(rows, count), 1), 0), 1)
    places = g.minimum(g.add(rows, g.mul(is_state, g.sub(room, count))), node.shape[2] - 1)
    g.write(node, g.gather(g.read(node), places, 2))
