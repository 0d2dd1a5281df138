"""Finds recurrent states from dataflow.

A state is a persistent tensor with a slot for each sequence. llama.cpp's graph may clear one slot,
then reads the batch's slots by a list, moves some others aside, and at last writes the batch's
slots in a run. C does the clearing and the moving, so a compiled graph sees only the slots that it
advances.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggml_npu.ir.snapshot import Node, Tensor, block_of
from ggml_npu.shapes.axes import (
    Axis,
    Label,
    Segment,
    State,
    axis,
    dense_geometry,
    dense_runs,
    length,
    require,
)
from ggml_npu.wire.schema import NONE
from ggml_npu.wire.signature import (
    CLEARED,
    CLEARED_SLOT,
    FIRST_SLOT,
    MOVED,
    SLOTS,
    Geometry,
    Number,
    Size,
)

_LIST_SOURCE = {"GET_ROWS": 1, "SSM_SCAN": 6}


@dataclass
class States:
    roots: list[Tensor] = field(default_factory=list)
    values: dict[Number, int] = field(default_factory=dict)
    labels: dict[Tensor, Label] = field(default_factory=dict)
    geometry: dict[Tensor, Geometry] = field(default_factory=dict)
    settled: set[Node] = field(default_factory=set)  # nodes that need no rule
    sources: dict[Tensor, int] = field(default_factory=dict)  # as a role's `start` has it
    stores: list[Node] = field(default_factory=list)


def find_roots(nodes: Sequence[Node]) -> dict[Tensor, list[Node]]:
    """Each state, and the nodes that touch it."""
    users: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for root in {source.root for source in node.sources if source}:
            if root.persistent and root.kept and not root.op:
                users[root].append(node)
    return {
        root: nodes for root, nodes in users.items() if any(_moves(node, root) for node in nodes)
    }


def _moves(node: Node, root: Tensor) -> bool:
    read = node.src(0).root if node.op == "CPY" else node
    return node.root is root and read.op == "GET_ROWS" and read.src(0).root is root


def count_streams(roots: dict[Tensor, list[Node]]) -> int | None:
    for root, users in roots.items():
        move = next(node for node in users if _moves(node, root))
        *first, last = (n for n in users if n.op in _LIST_SOURCE and n.src(0).root is root)
        if first:
            return first[0].src(_LIST_SOURCE[first[0].op]).size
        return last.src(1).size - move.shape[2]
    return None


def find_states(roots: dict[Tensor, list[Node]], streams: Axis, count: int) -> States:
    found = States(list(roots))
    for root, users in roots.items():
        _Finder(found, root, streams, count).follow(users)
    return found


class _Finder:
    def __init__(self, found: States, root: Tensor, streams: Axis, count: int) -> None:
        self._found, self._root, self._streams, self._count = found, root, streams, count
        self._row, self._size = root.shape[3], root.shape[3] * block_of(root.type)[1]
        require(root.shape[:2] == (1, 1) and not root.is_quantized, "a state is laid out otherwise")

    def follow(self, users: Sequence[Node]) -> None:
        root, found = self._root, self._found
        reads = [node for node in users if node.op in _LIST_SOURCE and node.root is not root]
        clear, *later = users
        move, *stores = (node for node in later if node not in reads)
        is_clear = clear.op in ("FILL", "SCALE") and clear.root is root and not any(clear.params)
        are_stores = all(node.op in ("CPY", "SET_ROWS") and node.root is root for node in stores)
        is_usual = is_clear and _moves(move, root) and are_stores
        require(is_usual and list(later[: len(reads)]) == reads, "a state has other users")

        self._rows(root, SLOTS, root.shape[2])
        for tensor in (clear, clear.src(0)):
            self._know(CLEARED, tensor.size // self._row if self._row else None)
            self._know(CLEARED_SLOT, self._slot(tensor))
            self._place(tensor, (1, 1, 1, CLEARED * self._row), CLEARED_SLOT)
        self._follow_move(move)
        for node in reads:
            self._follow_read(node, move)
        found.settled |= {clear, move}
        found.stores += stores
        slots = dense_runs(root, axis(*self._streams, self._row))
        found.labels[root] = Label(
            Label.fixed(root).axes,
            segments=[Segment(FIRST_SLOT * self._size, slots, State(root, 0, self._row, True))],
        )

    def _follow_move(self, move: Node) -> None:
        is_flat = move.shape[3] != self._row  # older versions of llama.cpp write one long row
        moved = move.size // self._row if is_flat else move.shape[2]
        self._know(MOVED, moved)
        if (slot := self._slot(move)) is not None:
            self._know(FIRST_SLOT, slot - self._count)
        shape = (1, 1, 1, MOVED * self._row) if is_flat else (1, 1, MOVED, self._row)
        for tensor in (move, move.src(1)):
            self._place(tensor, shape, FIRST_SLOT + length(self._streams))

    def _follow_read(self, node: Node, move: Node) -> None:
        table, ids, streams = node.src(0), node.src(_LIST_SOURCE[node.op]), length(self._streams)
        require(not (ids.root.op or ids.view_of or table.offset), "a state's slots are computed")
        moves = node is move.src(0).root
        skipped = self._count + self._found.values[MOVED] - ids.size if moves else 0
        first = streams if skipped == self._count else skipped
        rows = streams + MOVED * moves - first
        self._place(ids, (1, 1, 1, rows))
        self._found.sources[ids] = NONE if skipped == self._count else skipped
        state = State(self._root, 0, self._row)
        if node.op == "SSM_SCAN":
            self._place(table, (SLOTS, *table.shape[1:]))
            self._found.labels[table] = Label(
                (self._streams, *map(axis, table.shape[1:])), state=state
            )
            return
        self._place(table, (1, 1, SLOTS, self._row))
        self._place(node, (1, 1, rows, self._row))
        if moves and move.src(0) is not node:
            self._place(move.src(0), (1, 1, MOVED, self._row), streams - first)
        require(not node.kept or not self._row, "a state is a result")
        self._found.settled.add(node)
        if not skipped:
            self._found.labels[node] = Label(((), (), self._streams, axis(self._row)), state=state)

    def _slot(self, tensor: Tensor) -> int | None:
        return tensor.offset // self._size if self._size else None

    def _know(self, variable: Number, value: int | None) -> None:
        if value is not None:
            require(
                self._found.values.setdefault(variable, value) == value,
                "states differ in their slots",
            )

    def _rows(self, tensor: Tensor, rows: Number, count: int) -> None:
        self._know(rows, count)
        self._place(tensor, (1, 1, rows, self._row))

    def _place(self, tensor: Tensor, shape: Sequence[Size], slot: Size = 0) -> None:
        dense = dense_geometry(tensor, tuple(map(axis, shape)))
        self._found.geometry[tensor] = Geometry(slot * self._size, dense.shape, dense.strides)
