"""Axis rules. Each lowering declares one, which says how tokens and cells pass through its op.

A rule returns its result's label, or raises `NoSignature` if padding could reach a real token, or
if a token could depend on one in another chunk.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from ggml_npu.ir.snapshot import Node, Tensor
from ggml_npu.shapes.axes import (
    Axes,
    Axis,
    Label,
    Padding,
    Segment,
    State,
    axis,
    dense_geometry,
    dense_runs,
    length,
    past_of,
    readings,
    require,
    variables,
)
from ggml_npu.wire.signature import CELLS, SAVES, TOKENS, Number, Size

_T = TypeVar("_T")
_ROPE_SECTIONS = 8  # a token has four positions


class Proof(Protocol):
    """What is known so far of the graph that a rule is applied in."""

    streams: Axis
    tokens: Axis  # of all streams
    picks: Axis  # the tokens that a model's last layers are computed for, if it has such
    values: dict[Number, int]
    is_undivided: bool  # a batch is only padded, so its tokens may meet

    def of(self, tensor: Tensor) -> Label:
        """Of an operand that holds plain values."""

    def carried(self, tensor: Tensor) -> Label:
        """Of an operand that may also hold a state, or numbers of cells."""

    def declare(self, tensor: Tensor, axes: Axes, by_host: bool = False) -> None:
        """Says what an input holds. `by_host` if C narrows it in a way of its own."""

    def list_length(self, tensor: Tensor, count: int, among: Axis) -> Axis:
        """The variable for an input that lists so many of the batch's tokens."""

    def guesses(self, shape: Sequence[int]) -> Iterator[Axes]:
        """For a tensor whose shape alone tells what it holds."""

    def choose(self, tensor: Tensor, options: Sequence[_T]) -> _T:
        """The first, or another if that has led to a contradiction."""

    def advance(self, node: Node, state: State) -> State:
        """The new state that this node makes of an old one. The graph must store it."""

    def supply_mask(self, node: Node, scores: Axes) -> bool:
        """Whether an attention that has no mask will get one, which hides padded cells."""

    def vary(self, node: Node, param: int, size: Size) -> None:
        """Says that a parameter follows the variables."""


Rule = Callable[[Proof, Node], Label]


def _operands(node: Node) -> list[Tensor]:
    return [source for source in node.sources if source]


def _is_input(tensor: Tensor) -> bool:
    return not (tensor.root.op or tensor.root.constant or tensor.root.persistent)


def _fixed(s: Proof, *tensors: Tensor | None) -> None:
    require(not any(s.of(tensor).varies for tensor in tensors if tensor), "a weight varies")


def _broadcasts(small: Axes, large: Axes) -> None:
    for part, whole in zip(small, large, strict=True):
        require(part in ((), whole) or not variables(part, whole), "it mixes tokens")


def _row(node: Node) -> Axis:
    return axis(node.shape[3])


# Arithmetic


def by_element(s: Proof, node: Node) -> Label:
    first, *rest = map(s.of, _operands(node))
    for other in rest:
        _broadcasts(other.axes, first.axes)
    hides = node.op == "ADD" and any(
        each.padding == Padding.HIDDEN and each.axes[3] == first.axes[3] for each in (first, *rest)
    )
    return Label(first.axes, Padding.HIDDEN if hides else Padding.UNKNOWN)


def by_row(s: Proof, node: Node) -> Label:
    """Each row of the result comes from the same row of each source."""
    *rows, last = by_element(s, node).axes
    require(not variables(last), "it runs along the tokens")
    return Label((*rows, _row(node)))


def one_for_each_row(s: Proof, node: Node) -> Label:
    return Label(((), *by_row(s, node).axes[:3]))


def by_scalars(s: Proof, node: Node) -> Label:
    for scalar in _operands(node)[1:]:
        s.declare(scalar, Label.fixed(scalar).axes)
    return Label(s.of(node.src(0)).axes)


def pooled_rows(s: Proof, node: Node) -> Label:
    _, _, height, _, stride, _, padding = struct.unpack_from("<7i", node.params)
    *outer, rows, _ = by_row(s, node).axes
    require((height, stride, padding) == (1, 1, 0) or not variables(rows), "it mixes tokens")
    return Label((*outer, rows if variables(rows) else axis(node.shape[2]), _row(node)))


def product(s: Proof, node: Node) -> Label:
    a, weights = s.of(node.src(0)), node.src(1)
    if (
        s.is_undivided
        and variables(a.axes[3])
        and _is_input(weights)
        and weights.shape[:2] == (1, 1)
    ):
        s.declare(
            weights, ((), (), s.list_length(weights, weights.shape[2], a.axes[3]), a.axes[3])
        )  # pooling
    b = s.of(weights)
    require(a.axes[3] == b.axes[3], "it mixes tokens")
    if summed := variables(a.axes[3]):
        may_meet = s.is_undivided or summed[0] in CELLS
        require(may_meet and len(a.axes[3]) == 1, "it sums over the tokens")
        require(Padding.ZEROS in (a.padding, b.padding), "it sums over padding")
    _broadcasts(a.axes[:2], b.axes[:2])
    return Label((*b.axes[:3], a.axes[2]))


def by_expert(s: Proof, node: Node) -> Label:
    is_product = node.op == "MUL_MAT_ID"
    _fixed(s, node.src(0 if is_product else 1))
    x, choices = s.of(node.src(1 if is_product else 0)).axes, s.of(node.src(2)).axes
    require(x[1] == choices[2], "the tokens lie unusually")
    require(not variables(x[0], *x[2:], *choices[:2], choices[3]), "the tokens lie unusually")
    return Label(((), x[1], choices[3], _row(node)))


def _by_token(*places: int | None) -> Rule:
    """For each source, the one axis that may vary; then that of the result."""

    def rule(s: Proof, node: Node) -> Label:
        found = set()
        for source, place in zip(node.sources, places[:-1], strict=False):
            if not source:
                continue
            axes = s.of(source).axes
            if place is not None:  # weights for each stream lie one axis further in than gates
                place -= (
                    node.op == "DSV4_HC_PRE" and source.shape == node.src(0).shape and place == 2
                )
                found.add(axes[place])
            others = [each for i, each in enumerate(axes) if i != place]
            require(not variables(*others), "the tokens lie unusually")
        require(len(found) == 1, "it mixes tokens")
        return Label(
            tuple(found.pop() if i == places[-1] else axis(n) for i, n in enumerate(node.shape))
        )

    return rule


stream_mixing = _by_token(2, None, None, 1)
merged_streams = _by_token(1, 2, 2)
updated_streams = _by_token(2, 1, 2, 1, 1)


# Movement


def copied(s: Proof, node: Node) -> Label:
    source = s.carried(node.src(0))
    if node.view_of:  # the caller checks that this is what the destination holds
        return source
    segment = Segment(0, dense_runs(node, source.flat))
    options = [source.axes] * (node.shape == node.src(0).shape)
    options += [each.axes for each in readings(node, segment, s.values) if each.axes not in options]
    require(options, "a copy mixes tokens")
    axes = s.choose(node, options)
    padding = source.padding if axes[3] == source.axes[3] else Padding.UNKNOWN
    require(not source.cells or node.type == node.src(0).type, "it computes with cell numbers")
    return Label(axes, padding, source.state, source.cells)


def repeated(s: Proof, node: Node) -> Label:
    source = s.of(node.src(0))
    sides = list(zip(source.axes, node.src(0).shape, node.shape, strict=True))
    plain = tuple(axis(new // old, *each) if old else each for each, old, new in sides)
    if source.varies:
        return Label(plain, source.padding if plain[3] == source.axes[3] else Padding.UNKNOWN)
    options = [
        axes
        for axes in s.guesses(node.shape)
        if all(old == 1 or not variables(new) for new, (_, old, _) in zip(axes, sides, strict=True))
    ]
    return Label(s.choose(node, options))


def concatenated(s: Proof, node: Node) -> Label:
    along = 3 - struct.unpack_from("<i", node.params)[0]
    first, second = s.carried(node.src(0)), s.of(node.src(1))
    sides = zip(first.axes, second.axes, strict=True)
    require(all(a == b for i, (a, b) in enumerate(sides) if i != along), "it mixes tokens")
    require(not first.cells and not variables(first.axes[along]), "it runs along the tokens")
    digit = length(first.axes[along]) + length(second.axes[along])
    axes = (*first.axes[:along], axis(digit), *first.axes[along + 1 :])
    if not first.state:
        joins_tokens = s.is_undivided and second.axes[along] == (TOKENS,)
        require(joins_tokens or not variables(second.axes[along]), "it runs along the tokens")
        return Label(axes)
    require(second.axes[along] == (TOKENS,), "a state is joined to something other than tokens")
    runs = dense_runs(node, Label(axes).flat)
    return Label(axes, segments=[Segment(0, runs, s.advance(node, first.state))])


def padded(s: Proof, node: Node) -> Label:
    *amounts, is_circular = struct.unpack_from("<9i", node.params)
    axes = list(s.of(node.src(0)).axes)
    for i in range(4):
        before, after = amounts[6 - 2 * i : 8 - 2 * i]
        if not variables(axes[i]):
            axes[i] = axis(node.shape[i])
        elif axes[i] == (TOKENS,) and s.values.get(CELLS[0]) == node.shape[i] and s.is_undivided:
            require(not before and not is_circular, "it runs along the tokens")
            axes[i] = (CELLS[0],)  # an encoder's keys, which its mask is as wide as
            s.vary(node, 7 - 2 * i, CELLS[0] - TOKENS)
        else:
            require(not before and not after, "it runs along the tokens")
    return Label(tuple(axes))


def gathered(s: Proof, node: Node) -> Label:
    table, ids = s.of(node.src(0)).axes, node.src(1)
    if variables(table[2]):
        is_list = _is_input(ids) and ids.shape[:3] == (1, 1, 1) and not variables(table[3])
        are_tokens = table[2] in (s.tokens, s.picks) or (s.is_undivided and len(table[2]) == 1)
        require(
            is_list and are_tokens and table[2][0] not in CELLS, "it chooses among tokens or cells"
        )
        s.declare(ids, ((), (), (), s.list_length(ids, ids.shape[3], table[2])))
    places = s.of(ids).axes
    require(places[:3] == ((), *table[:2]), "the tokens lie unusually")
    return Label((*places[1:], table[3]))


def scattered(s: Proof, node: Node) -> Label:
    rows, target = s.of(node.src(0)).axes, Label.fixed(node)
    if node.root.persistent:
        require(rows[2][: len(s.tokens)] == s.tokens, "a cache gets no tokens")
        require(not variables(*rows[:2], rows[3]), "the tokens lie unusually")
        s.declare(node.src(1), ((), (), (), rows[2]))
        return target
    target = s.of(node.src(2))
    require(s.of(node.src(1)).axes == ((), *rows[:3]), "the tokens lie unusually")
    require(target.axes[:2] == rows[:2] and target.axes[3] == rows[3], "it mixes tokens")
    require(not variables(target.axes[2], rows[2]), "it runs along the tokens")
    return Label(target.axes)


# Attention


def rotated(s: Proof, node: Node) -> Label:
    x = s.of(node.src(0)).axes
    require(not variables(x[0], *x[2:]), "the tokens lie unusually")
    if s.picks and x[1] == s.picks:
        require(s.of(node.src(1)).axes == ((), (), (), s.picks), "the tokens lie unusually")
    else:
        (mode,) = struct.unpack_from("<8xi", node.params)
        require(x[1] == s.tokens and _is_input(node.src(1)), "its positions are unusual")
        positions = axis(4 if mode & _ROPE_SECTIONS else 1, *s.tokens)
        s.declare(node.src(1), ((), (), (), positions), by_host=True)
    _fixed(s, node.sources[2])
    return Label(x)


def _masked(s: Proof, scores: Label, mask: Tensor | None) -> None:
    hides = scores.padding == Padding.HIDDEN
    if mask:
        _broadcasts(s.of(mask).axes, scores.axes)
        hides |= s.of(mask).padding == Padding.HIDDEN and s.of(mask).axes[3] == scores.axes[3]
    if cells := variables(scores.axes[3]):
        require(s.is_undivided or cells[0] in CELLS, "its tokens attend one another with no cache")
        require(hides and len(scores.axes[3]) == 1, "it would attend padding")


def _attends(s: Proof, node: Node, scores: Label, mask: Tensor | None) -> None:
    if mask or not s.supply_mask(node, scores.axes):
        _masked(s, scores, mask)


def softmax(s: Proof, node: Node) -> Label:
    scores = s.of(node.src(0))
    _attends(s, node, scores, node.sources[1])
    _fixed(s, node.sources[2])
    is_by_head = node.sources[2] or any(node.params[4:8])  # sinks or ALiBi
    require(not (is_by_head and variables(scores.axes[1])), "the heads vary")
    return Label(scores.axes, Padding.ZEROS)


def attention(s: Proof, node: Node) -> Label:
    q, k, v = (s.of(node.src(i)).axes for i in range(3))
    require(k[:3] == v[:3], "keys and values differ in their cells")
    require(not variables(q[1], q[3], k[1], k[3], v[3]), "the heads vary")
    _broadcasts(k[:1], q[:1])
    _attends(s, node, Label((*q[:3], k[2])), node.sources[3])
    _fixed(s, node.sources[4])
    require(not node.sources[5], "it attends chosen cells")
    return Label((q[0], q[2], q[1], v[3]))


def indexer(s: Proof, node: Node) -> Label:
    q, k, weights = (s.of(node.src(i)).axes for i in range(3))
    require(weights == (q[0], (), *q[1:3]), "the tokens lie unusually")
    require(k[0] == q[0] and not variables(*q[2:], *k[2:]), "the tokens lie unusually")
    scores = Label((q[0], (), q[1], k[1]))
    _masked(s, scores, node.src(3))
    return replace(scores, padding=Padding.HIDDEN)


def largest(s: Proof, node: Node) -> Label:
    scores = s.of(node.src(0))
    if not variables(cells := scores.axes[3]):
        return by_row(s, node)
    _masked(s, scores, None)
    takes_all = node.shape[3] == node.src(0).shape[3]
    return Label((*scores.axes[:3], cells if takes_all else _row(node)), cells=cells[0])


def chosen_cells(s: Proof, node: Node) -> Label:
    mask, chosen = s.of(node.src(0)), s.carried(node.src(1))
    require(not any(node.sources[2:]), "it chooses blocks of cells")
    require(chosen.axes[:3] == mask.axes[:3], "the tokens lie unusually")
    require(chosen.cells == next(iter(variables(mask.axes[3])), None), "it numbers other cells")
    return Label(mask.axes, mask.padding)


# Recurrences


def convolved(s: Proof, node: Node) -> Label:
    x, past = node.src(0), node.src(1).shape[3] - 1
    if s.is_undivided and _is_input(x) and not x.view_of:  # the state is on the CPU
        s.declare(x, (*Label.fixed(x).axes[:3], (TOKENS + past,)))
    _, streams, channels, history = s.of(x).axes
    _fixed(s, node.src(1))
    require(not variables(channels), "the tokens lie unusually")
    require(len(history) == 1 and past_of(history[0]) >= past, "it runs along the tokens")
    return Label(((), streams, (history[0] - past,), channels))


def _scan(s: Proof, node: Node, state: Label, output: Tensor, *by_token: Axes) -> Label:
    """Its result is each token's output, and then each stream's last state."""
    for axes in by_token:
        is_usual = axes[:2] == (s.streams, (TOKENS,)) and not variables(*axes[2:])
        require(is_usual, "the tokens lie unusually")
    planes: Size = max(struct.unpack_from("<i", node.params)[0], 1)
    require(planes in (1, s.values.get(SAVES)), "it keeps the states of several tokens")
    if planes != 1:
        planes = SAVES
        s.vary(node, 0, planes)
    is_given = s.is_undivided and not state.varies and node.op != "SSM_SCAN"
    require(state.state or is_given, "it starts from no stored state")
    count = state.state.size if state.state else node.src(5).size
    outputs = axis(*s.tokens, *output.shape[2:])
    row = 1 if node.op == "SSM_SCAN" else node.shape[3]
    rows = length(s.tokens) * (output.shape[2] * output.shape[3] // row)
    rows += length(s.streams) * (count // row) * planes
    axes = ((), (), (), (rows,)) if row == 1 else ((), (), (rows,), (row,))
    last = Segment(dense_geometry(node, axes).strides[3] * length(outputs), ())
    if state.state:
        runs = dense_runs(node, axis(*s.streams, count))
        last = replace(last, runs=runs, state=s.advance(node, state.state))
    return Label(axes, segments=[Segment(0, dense_runs(node, outputs)), last])


def delta_scan(s: Proof, node: Node) -> Label:
    sources = [s.of(node.src(i)).axes for i in range(5)]
    return _scan(s, node, s.carried(node.src(5)), node.src(2), *sources)


def state_space_scan(s: Proof, node: Node) -> Label:
    x, steps, b, c = (s.of(node.src(i)).axes for i in (1, 2, 4, 5))
    _fixed(s, node.src(3))
    return _scan(s, node, s.carried(node.src(0)), node.src(1), x, steps[1:], b, c)
