"""Follows reads and writes of ggml's memory through a split, and turns them into QNN values."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ggml_npu.errors import Unsupported
from ggml_npu.frontend import constants
from ggml_npu.frontend.changes import write_as_change
from ggml_npu.frontend.forms import Forms
from ggml_npu.frontend.layout import Layout, extract, from_memory_order, overlay, to_memory_order
from ggml_npu.frontend.marks import Limit, Marks
from ggml_npu.frontend.ports import Ports, Window, working_type
from ggml_npu.frontend.rounding import can_round, rounded
from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.ir.snapshot import Node, Tensor, Type
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.target import Target
from ggml_npu.wire.ranges import Range


class Cut(Exception):
    """The host must see a value that this graph computes, so a new graph starts at this node."""


class Place(NamedTuple):
    """The position of the node for which an op was made."""

    node: int
    is_apart: bool = False


@dataclass(frozen=True)
class _Write:
    node: Node
    layout: Layout
    value: Value
    indices: Tensor | None = None  # if only these rows of the node were written


class Dataflow(Builder):
    """The builder that lowerings get. It adds reading and writing ggml's tensors.

    A value that is read has the tensor's shape, and the target's compute type or int32.
    """

    def __init__(
        self,
        target: Target,
        validate: Callable[[Op], None] | None = None,
        sibling: "Dataflow | None" = None,
        forms: Forms | None = None,
    ) -> None:
        """With a `sibling`, the two graphs share their constants."""
        super().__init__(target, validate)
        if sibling:
            self._constants = sibling._constants
        self.forms = forms or Forms()
        self.ports = Ports(self)
        self.baked: set[Tensor] = set()  # the constants that are stored in the compute type
        self.place = Place(0)  # where the next ops belong
        self.places: dict[Op, Place] = {}
        self.sets_attention_apart = False
        self.largest_weight = sys.maxsize  # a matrix of more elements is multiplied in parts
        self.expected: dict[Value, Range] = {}  # for the integer pass
        self.marks = Marks()
        self.has_one_slot = False  # C gives it the one slot of each recurrent state that it needs
        self._padding: tuple[Tensor, int] | None = None
        self._substitutes: dict[int, Value | Callable[[], Value]] = {}
        self._writes: defaultdict[Tensor, list[_Write]] = defaultdict(list)

    def producer(self, value: Value) -> Op | None:
        return self._producers.get(value)

    def unreshaped(self, value: Value) -> Value:
        op = self.producer(value)
        return op.inputs[0] if op and op.type == "Reshape" else value

    def range_of(self, tensor: Tensor) -> Range | None:
        return self.forms.range_of(tensor)

    def expect(self, value: Value, within: Range | None) -> Value:
        """Says how large a value gets, if calibration knows."""
        x: Value | None = value
        while x and within:
            self.expected[x] = within
            op = self.producer(x)
            x = op.inputs[0] if op and op.type in ("Reshape", "Cast") else None
        return value

    def mark(self, value: Value, tensor: Tensor | None) -> Value:
        """Says whose elements these are, so that they are watched, and scaled if need be."""
        for each in self._forms_of(value) if tensor else ():
            assert tensor
            self.marks.tensors.setdefault(each, tensor)
        return value

    def unmark(self, value: Value) -> Value:
        """For a mask, or for values whose only reader bounds and watches them itself."""
        for each in self._forms_of(value):
            self.marks.tensors.pop(each, None)
        return value

    def watch_inside(self, value: Value, node: Node, most: float, factor: float = 1) -> Value:
        """If it passes `most`, its peak times `factor` is learned as `node.seen.inner`."""
        limit = Limit(most=most, tensor=node.index, factor=factor)
        self.marks.inner |= dict.fromkeys(self._forms_of(value), limit)
        return value

    def _forms_of(self, value: Value) -> Iterator[Value]:
        """A later reshape or transpose may be made from any of these."""
        yield value
        while (op := self.producer(value)) and op.type in ("Reshape", "Transpose", "Cast"):
            value = op.inputs[0]
            yield value

    def set_apart(self, *groups: Sequence[Value]) -> list[Sequence[Value]]:
        """Lets the rest of this node's ops be a graph of their own, which all layers can share.

        They must read no weights, and of what was computed only the values that this returns.
        Each group holds values of one shape [1, 1, rows, columns], and crosses as one tensor,
        unless they are codes with steps of their own.
        """
        if not self.sets_attention_apart:
            return list(groups)
        stacks = [None if group[0].quantization else self.concat(group, 1) for group in groups]
        self.place = Place(self.place.node, is_apart=True)
        return [
            [self.slice(x, 1, i, i + 1) for i in range(len(group))] if x else group
            for x, group in zip(stacks, groups, strict=True)
        ]

    def _add(self, key: Hashable, op: Op) -> None:
        super()._add(key, op)
        self.places[op] = self.place

    # Chunks

    def pad_tokens(self, count: Tensor, room: int) -> None:
        """Says that of `room` tokens only the first are real, and where C puts their count."""
        self._padding = count, room

    def real_tokens(self) -> Value:
        assert self._padding
        count, room = self._padding
        return self.reshape(self.ports.indices(count, Window.whole(room + 1)), [1])

    def without_padding(self, x: Value) -> Value:
        """[sequences, tokens, heads, n], with zeros for the tokens that are not real."""
        if not self._padding:
            return x
        count = self.reshape(self.cast(self.real_tokens(), x.dtype), (1, 1, 1, 1))
        left = self.sub(count, self.constant(np.arange(x.shape[1]).reshape(1, -1, 1, 1)))
        return self.mul(x, self.op("ReluMinMax", [left], min_value=0.0, max_value=1.0))

    def substitute(self, tensor: Tensor, value: Value | Callable[[], Value]) -> None:
        """What reading this tensor gives from now on."""
        self._substitutes[tensor.index] = value

    def rows(self, table: Value, indices: Tensor) -> Value:
        """Along its first axis."""
        if self.has_one_slot and table.shape[0] == indices.size == 1:
            return table
        return self.gather(table, self.reshape(self.read_indices(indices, table.shape[0]), [-1]))

    # Reading

    def read(self, tensor: Tensor) -> Value:
        if not tensor.size:
            raise Unsupported.hardware("an empty operand")
        if value := self._substitutes.get(tensor.index):
            return value() if callable(value) else value
        return self._read(tensor, self._writes[tensor.root])

    def read_indices(self, tensor: Tensor, limit: int) -> Value:
        """Row numbers below `limit`, as int32. Those that come from memory are checked."""
        if self._in_memory(tensor):
            return self.ports.indices(tensor, Window.whole(limit))
        return self.read(tensor)

    def read_choices(self, tensor: Tensor, limit: int) -> Value:
        """Like `read_indices` where -1 means none, and with 1 added to each."""
        if self._in_memory(tensor):
            return self.ports.indices(tensor, Window.skipping(limit))
        return self.add(self.read(tensor), 1)

    def on_host(self, tensor: Tensor) -> Tensor:
        """Declares that C will read this tensor before the graph runs."""
        if not self._in_memory(tensor):
            raise Cut
        return tensor

    def _in_memory(self, tensor: Tensor) -> bool:
        layout = Layout.of(tensor)
        return not any(write.layout.overlaps(layout) for write in self._writes[tensor.root])

    def _read(self, tensor: Tensor, writes: list[_Write]) -> Value:
        layout = Layout.of(tensor)
        writes = [write for write in writes if write.layout.overlaps(layout)]
        if not writes:
            if tensor.root.constant:
                return self._bake(tensor, layout)
            value = self.mark(self.ports.read(tensor), tensor.root)
            return self.expect(value, self.range_of(tensor.root))
        *earlier, last = writes
        if not can_round(last.node.type, last.node.as_bits):
            raise Cut
        new = rounded(self, last.value, last.node.type)
        if last.indices:
            if window := _window(layout, last):
                return self._patch(
                    self._read(tensor, earlier), layout, replace(last, value=new), window
                )
            earlier = self._writes[tensor.root][: self._writes[tensor.root].index(last)]
            new = self._with_rows(self._read(last.node, earlier), last.indices, new)
        if last.layout == layout:
            return new
        if last.layout.covers(layout):
            return extract(
                self, to_memory_order(self, new, last.layout), last.layout.offset, layout
            )
        return overlay(self, self._read(tensor, earlier), layout, new, last.layout)

    def _bake(self, tensor: Tensor, layout: Layout) -> Value:
        constants.check_decodable(tensor.type)
        value = self.static(tensor.shape, working_type(self, tensor), constants.values(tensor))
        self.baked.add(tensor.root)
        return self.shared((tensor.root, value.dtype, layout), value)

    def _patch(self, old: Value, layout: Layout, write: _Write, window: Window) -> Value:
        """Puts new rows into the part of a cache that a view sees, and leaves the rest unread."""
        assert write.indices
        rows = self.reshape(write.value, (-1, write.node.shape[3]))
        seen = self.reshape(to_memory_order(self, old, layout), (window.rows, -1))
        # One more row takes what falls outside the view, and what padded tokens write.
        if window.rows < window.limit or self._padding:
            seen = self.concat([seen, self.constant(np.zeros((1, rows.shape[1])), rows.dtype)], 0)
        seen = self.scatter(seen, self.ports.indices(write.indices, window, window.rows), rows)
        return from_memory_order(self, self.slice(seen, 0, 0, window.rows), layout)

    def _with_rows(self, old: Value, indices: Tensor, rows: Value) -> Value:
        limit = old.shape[2]
        if self._padding:
            old = self.concat([old, self.slice(old, 2, 0, 1)], 2)
        places = self.ports.indices(indices, Window.whole(limit), limit)
        return self.slice(self._scatter_rows(old, places, rows), 2, 0, limit)

    # Writing

    def write(self, node: Node, value: Value) -> None:
        value = self.as_stored(node, self.reshape(value, node.shape))
        self.expect(self.mark(value, node), self.range_of(node))
        self._writes[node.root].append(_Write(node, Layout.of(node), value))

    def write_rows(self, node: Node, indices: Tensor, rows: Value) -> None:
        """Writes only the rows of `node` that `indices` name, as SET_ROWS does."""
        rows = self.as_stored(node, rows)
        if node.root.op:
            positions = self.read_indices(indices, node.shape[2])
            self.write(node, self._scatter_rows(self.read(node), positions, rows))
        else:  # only the new rows leave the device
            write = _Write(node, Layout.of(node), rows, self.on_host(indices))
            self._writes[node.root].append(write)

    def as_stored(self, node: Node, value: Value) -> Value:
        if node.type == Type.F16:
            value = self.cast(value, np.float16)
        return self.cast(value, working_type(self, node))

    def _scatter_rows(self, old: Value, indices: Value, rows: Value) -> Value:
        batch, count = rows.shape[:2], rows.shape[2]
        places = self.tile(self.reshape(indices, indices.shape[1:]), (*batch, count))
        if batch != (1, 1):
            starts = np.arange(np.prod(batch)).reshape(*batch, 1) * old.shape[2]
            places = self.add(places, self.constant(starts, np.int32))
        flat = (-1, old.shape[3])
        patched = self.scatter(self.reshape(old, flat), places, self.reshape(rows, flat))
        return self.reshape(patched, old.shape)

    def close(self) -> Graph:
        """Makes outputs of the writes that must reach memory, and returns what they depend on."""
        kept = [
            write
            for root, writes in self._writes.items()
            for position, write in enumerate(writes)
            if root.kept and not any(_replaces(later, write) for later in writes[position + 1 :])
        ]
        # In graph order, so that tensors which share memory end as they would on ggml's CPU.
        kept.sort(key=lambda write: write.node.index)
        values = [write.value for write in kept]
        if values and not self.finish(values).inputs:  # QNN refuses a graph with no input
            values[0] = self.add(values[0], self.ports.zero(values[0].dtype))
        for write, value in zip(kept, values, strict=True):
            self.place = self.places[op] if (op := self.producer(value)) else self.place
            if write.indices or not write_as_change(self, write.node, value):
                self.ports.write(write.node, value, write.indices)
        return self.finish([port.value for port in self.ports.outputs])


def _replaces(later: _Write, write: _Write) -> bool:
    return not later.indices and later.layout.covers(write.layout)


def _window(view: Layout, write: _Write) -> Window | None:
    """The rows of a written matrix that a view sees, if it sees whole rows at even intervals."""
    *batch, limit, length = write.node.shape
    *outer, (width, _) = view.runs
    count, period = outer[0] if outer else (1, width)
    first = view.offset - write.layout.offset
    is_matrix = batch == [1, 1] and write.layout.order == [0, 1, 2, 3]
    if not is_matrix or not write.layout.covers(view) or len(outer) > 1 or period < width:
        return None
    if first % length or period % length or width % length:
        return None
    return Window(limit, first // length, period // length, width // length, count)
