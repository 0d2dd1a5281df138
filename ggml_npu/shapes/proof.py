"""Labels every tensor of a snapshot by applying each op's axis rule.

A snapshot shows values, not variables, so some labels are guesses. When a rule fails, the guesses
that led to it are tried in their other ways. A wrong guess that leads to no contradiction is
harmless: the proof holds for the geometry that it gives, and C runs only graphs that have that
geometry.
"""

import itertools
import math
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ggml_npu.ir.snapshot import Node, Tensor, block_of
from ggml_npu.shapes.axes import (
    Axes,
    Axis,
    Label,
    NoSignature,
    Padding,
    Reading,
    Segment,
    State,
    axis,
    dense_geometry,
    dense_runs,
    is_in_order,
    past_of,
    readings,
    require,
    variables,
)
from ggml_npu.shapes.rules import Rule
from ggml_npu.wire.signature import (
    OUTPUTS,
    PICKS,
    STREAMS,
    TOKENS,
    Geometry,
    Number,
    Size,
    value_of,
)

_T = TypeVar("_T")
_MOST_SUSPECTS, _FARTHEST_SUSPECT = 8, 12  # guesses, and ops back from the failure


class Contradiction(NoSignature):
    def __init__(self, position: int, node: Node, reason: NoSignature) -> None:
        super().__init__(f"at a {node.op}, {reason}")
        self.position = position


class Labelling:
    """The `Proof` that rules see."""

    def __init__(
        self, tensors: Sequence[Tensor], values: dict[Number, int], is_undivided: bool
    ) -> None:
        self.values, self.is_undivided = values, is_undivided
        self.streams: Axis = (STREAMS,) if STREAMS in values else ()
        self.tokens: Axis = (*self.streams, TOKENS)
        self.picks: Axis = ()
        self.pick_list: Tensor | None = None
        self.cells: list[Number] = []  # those that an input may have
        self.loose_cells: list[Number] = []  # of those, the ones with no cache in this graph
        self.unmasked_cells: list[Number] = []  # of those, the ones that come with no mask
        self.segments: dict[Tensor, Segment] = {}  # of views of a cache
        self.settled: set[Node] = set()  # nodes that need no rule
        self.run_writes: dict[Node, Axis] = {}  # what each write to a run of cells must be given
        self._viewed = {tensor.view_of for tensor in tensors}
        # All that is found, in order, so that it can be taken back. No entry is ever changed.
        self._known: dict[tuple[str, Hashable], Any] = {}
        self._marks: list[int] = []  # how much was known before each node
        self._choices: dict[Tensor, int] = {}

    def found(self, kind: str) -> dict[Any, Any]:
        return {key: value for (each, key), value in self._known.items() if each == kind}

    def record(self, tensor: Tensor, label: Label | None, geometry: Geometry | None) -> None:
        if geometry:
            params: dict[int, Size] = {}
            if tensor.op == "PAD":  # a topology leaves out its amounts
                params |= enumerate(struct.unpack("<16i", tensor.params))
            params |= self._known.get(("params", tensor), {})
            actual = (tensor.offset, *tensor.shape[::-1], *tensor.strides[::-1])
            for (_, size, is_ignored), number in zip(geometry.slots(), actual, strict=False):
                require(
                    is_ignored or value_of(size, self.values) == number, "a shape is unexpected"
                )
            self._known["geometry", tensor] = replace(geometry, params=params)
        if label:
            self._known["label", tensor] = label

    # Following the nodes

    def follow(self, nodes: Sequence[Node], rules: Mapping[str, Rule | None]) -> None:
        for position, node in enumerate(nodes):
            try:
                self._follow_up_to(position, nodes, rules)
            except NoSignature as reason:
                if not (rules.get(node.op) and self._guess_again(position, nodes, rules)):
                    raise Contradiction(position, node, reason) from None

    def _follow_up_to(
        self, last: int, nodes: Sequence[Node], rules: Mapping[str, Rule | None]
    ) -> None:
        for node in nodes[len(self._marks) : last + 1]:
            self._marks.append(len(self._known))
            if node in self.settled:
                continue
            rule = rules.get(node.op)
            require(rule, "it may mix tokens")
            assert rule
            try:
                self._store(node, rule(self, node))
            except OverflowError as error:
                raise NoSignature(str(error)) from None

    def _guess_again(
        self, position: int, nodes: Sequence[Node], rules: Mapping[str, Rule | None]
    ) -> bool:
        suspects = list(itertools.islice(self._guessed_before(nodes[position]), _MOST_SUSPECTS))
        changes = [
            (tensor, option, made)
            for tensor, count, made in suspects
            for option in range(count)
            if option != self._choices.get(tensor, 0)
        ]
        near = [change for change in changes if change[2] >= position - _FARTHEST_SUSPECT]
        pairs = (pair for pair in itertools.combinations(near, 2) if pair[0][0] is not pair[1][0])
        before, first = self._choices, position
        for trial in itertools.chain(zip(changes, strict=True), pairs):
            start = min(made for _, _, made in trial)
            self._take_back(min(first, start))
            self._choices, first = before | {tensor: option for tensor, option, _ in trial}, start
            try:
                self._follow_up_to(position, nodes, rules)
                return True
            except NoSignature:
                continue
        return False

    def _guessed_before(self, node: Node) -> Iterator[tuple[Tensor, int, int]]:
        """From the nearest on: each guess, its count of options, and the node that made it."""
        layer, seen = [node], {node}
        for _ in range(2 * _FARTHEST_SUSPECT):
            for tensor in layer:
                if guess := self._known.get(("guess", tensor)):
                    yield tensor, guess[0], guess[1]
            earlier = (each for t in layer for each in (*t.sources, t.view_of) if each)
            layer = [each for each in dict.fromkeys(earlier) if each not in seen]
            seen.update(layer)

    def _take_back(self, position: int) -> None:
        while len(self._known) > self._marks[position]:
            self._known.popitem()
        del self._marks[position:]

    def _store(self, node: Node, label: Label) -> None:
        if not self.is_undivided:
            counted = [
                d for d in variables(*label.axes) if d in (TOKENS, OUTPUTS, PICKS) or past_of(d)
            ]
            require(len(counted) < 2, "its tokens meet one another with no cache")
        if not node.view_of:
            return self.record(node, label, dense_geometry(node, label.axes))
        if node in self.run_writes:
            return require(label.flat == self.run_writes[node], "a cache gets no tokens")
        if node.op == "SET_ROWS" and node.root.persistent:
            return self.record(node, label, Geometry(node.offset, node.shape, node.strides))
        if node.op == "CPY":
            target = self.carried(node.src(1))
            require(target.flat == label.flat, "it writes to other tokens")
            label = replace(label, axes=target.axes)
        else:
            target = self.of(node.src(2 if node.op == "SET_ROWS" else 0))
            require(target.axes == label.axes, "it writes to other tokens")
        require(
            target.state == label.state and not label.cells, "it stores something else as a state"
        )
        if label.state:
            require(node.root is label.state.root, "it overwrites a state")
            self._known["stored", node] = label.state
        else:
            require(not node.root.persistent, "it writes to memory in place")
        self._known.setdefault(("written", node.root), True)
        same = node.src({"CPY": 1, "SET_ROWS": 2}.get(node.op, 0))
        self.record(node, label, replace(self._known["geometry", same], is_opaque=False))

    # What rules ask

    def of(self, tensor: Tensor) -> Label:
        label = self.carried(tensor)
        require(not label.state and len(label.segments) < 2, "it computes with a recurrent state")
        require(not label.cells, "it computes with cell numbers")
        return label

    def carried(self, tensor: Tensor) -> Label:
        if ("label", tensor) not in self._known:
            if tensor.view_of:
                self._label_view(tensor)
            elif tensor.constant or tensor.persistent:
                self.record(tensor, Label.fixed(tensor), None)
            else:
                self.declare(tensor, self.choose(tensor, list(self.guesses(tensor.shape))))
        label: Label = self._known["label", tensor]
        is_stale = ("written", tensor.root) in self._known and not (tensor.op and tensor.view_of)
        return replace(label, padding=Padding.UNKNOWN) if is_stale else label

    def declare(
        self, tensor: Tensor, axes: Axes, by_host: bool = False, padding: Padding = Padding.ZEROS
    ) -> None:
        if by_host:
            self._known.setdefault(("by host", tensor), True)
        if ("label", tensor) in self._known or tensor.op or tensor.view_of or tensor.constant:
            require(self.carried(tensor).axes == axes, "an input has two roles")
            return
        geometry = replace(dense_geometry(tensor, axes), is_opaque=tensor not in self._viewed)
        self.record(tensor, Label(axes, padding), geometry)

    def list_length(self, tensor: Tensor, count: int, among: Axis) -> Axis:
        is_picks = tensor is self.pick_list
        listed = self.tokens if is_picks else self.picks or self.tokens
        require(self.is_undivided or among == listed, "it has several lists of outputs")
        if is_picks:
            return self.picks
        if ("list", tensor) not in self._known:
            free = [OUTPUTS, PICKS][len(self.found("list")) : 1 + self.is_undivided]
            require(free, "it has several lists of outputs")
            self._known["list", tensor], self.values[free[0]] = free[0], count
        return (self._known["list", tensor],)

    def guesses(self, shape: Sequence[int]) -> Iterator[Axes]:
        # Tokens mostly lie on the outermost axis that is in use, or with one token just outside it.
        outermost = next((i for i in range(4) if shape[i] > 1), 4)
        order = sorted(
            range(4), key=lambda i: (i != outermost or i == 3, i == 3 and outermost < 4, -i)
        )
        lists: list[Axis] = [(variable,) for variable in self.found("list").values()]
        lists += [self.picks] * bool(self.picks)

        def places(digits: Axis) -> list[dict[int, Axis]]:
            count = math.prod(value_of(digit, self.values) for digit in digits)
            return [{i: digits} for i in order if shape[i] == count]

        apart = [a | b for b in places((TOKENS,)) for a in places(self.streams) if min(a) < min(b)]
        by_token = [*places(self.tokens), *apart[: 4 * len(self.streams)]]
        by_token += [place for each in lists for place in places(each)]
        cells = [place for each in self.cells for place in places((each,))]
        loose = [place for each in self.loose_cells for place in places((each,))]
        streams = [place for place in places(self.streams) if 0 in place] if self.streams else [{}]
        options = [a | b for a in streams for b in loose if not a.keys() & b.keys()]
        options += [*by_token, *(a | b for a in by_token for b in cells if min(b) > max(a)), {}]
        pairs = [(TOKENS, each) for each in ([TOKENS] if self.is_undivided else self.cells)]
        if outermost == 3 and not self.streams:  # as T5's relative positions are
            options += [place for each in pairs for place in places(each) if 3 in place]
        for option in options:
            yield tuple(option.get(i) or axis(n) for i, n in enumerate(shape))

    def choose(self, tensor: Tensor, options: Sequence[_T]) -> _T:
        if len(options) > 1:
            self._known["guess", tensor] = len(options), len(self._marks) - 1
        return options[min(self._choices.get(tensor, 0), len(options) - 1)]

    def advance(self, node: Node, state: State) -> State:
        require(not state.is_new, "a state is advanced twice")
        self._known["advanced", node] = new = replace(state, is_new=True)
        return new

    def supply_mask(self, node: Node, scores: Axes) -> bool:
        cells = next((each for each in self.unmasked_cells if scores[3] == (each,)), None)
        if not cells or scores[2] != (TOKENS,) or node.kept:
            return False
        self._known["unmasked", node] = cells
        return True

    def vary(self, node: Node, param: int, size: Size) -> None:
        self._known["params", node] = {param: size}

    # Views

    def _label_view(self, view: Tensor) -> None:
        segment = self.segments.get(view)
        if self._is_part_of_an_input(view):
            axes = self.choose(view, list(self.guesses(view.shape)))
            self._known.setdefault(("any shape", view.root), True)
            return self.record(
                view, Label(axes), replace(dense_geometry(view, axes), is_opaque=True)
            )
        root = Label.fixed(view.root) if segment else self.carried(view.root)
        if not (segment or root.varies or root.segments or root.state):
            return self._label_fixed_view(view)
        if not segment:
            segments = root.segments or [Segment(0, dense_runs(view.root, root.flat), root.state)]
            begun = [each for each in segments if value_of(each.start, self.values) <= view.offset]
            segment = (begun or segments)[-1]
        options = list(readings(view, segment, self.values))
        require(options, "a view mixes tokens")
        reading = self.choose(view, options)
        keeps_rows = reading.axes[3] == root.axes[3] and view.strides[3] == view.root.strides[3]
        padding = root.padding if keeps_rows else Padding.UNKNOWN
        state = self._state_in(view, reading, segment, root)
        self.record(view, Label(reading.axes, padding, state, root.cells), reading.geometry)

    def _is_part_of_an_input(self, view: Tensor) -> bool:
        """Of one whose own shape shows no tokens, such as a scan's result. C reads just the
        part."""
        root = view.root
        if (
            root.op
            or root.constant
            or root.persistent
            or root.kept
            or ("label", root) in self._known
        ):
            return False
        return not variables(*next(self.guesses(root.shape)))

    def _label_fixed_view(self, view: Tensor) -> None:
        """Or of a cache that an earlier split has written, which C reads as it does an input."""
        options = [Label.fixed(view).axes]
        if view.root.persistent and not view.root.kept:
            guesses = self.guesses(view.shape)
            loose = [{*self.streams, cells} for cells in self.loose_cells]
            options[:0] = [axes for axes in guesses if set(variables(*axes)) in loose]
        axes = self.choose(view, options)
        geometry = Geometry(view.offset, view.shape, view.strides)
        if variables(*axes):
            geometry = replace(dense_geometry(view, axes), is_opaque=True)
        self.record(view, Label(axes), geometry)

    def _state_in(
        self, view: Tensor, reading: Reading, segment: Segment, root: Label
    ) -> State | None:
        if any(past_of(run.digit) for run in segment.runs):
            if not reading.is_tail:
                return None
            along = next(i for i, each in enumerate(root.axes) if any(map(past_of, each)))
            whole = [axis(past_of(a[0])) if i == along else a for i, a in enumerate(root.axes)]
            wanted = zip(whole, self._known["geometry", view.root].strides, strict=True)
            actual = zip(reading.axes, reading.geometry.strides, strict=True)
            is_whole = [each for each in wanted if each[0]] == [each for each in actual if each[0]]
            require(segment.state and is_whole, "it takes a part of the last tokens")
            self._known["tail", view] = along
            return segment.state
        if not segment.state:
            return None
        require(is_in_order(view, reading.axes), "a state is rearranged")
        start = (view.offset - value_of(segment.start, self.values)) // block_of(view.type)[1]
        size = view.size // self.values.get(STREAMS, 1)
        return replace(segment.state, start=segment.state.start + start, size=size)
