"""Runs one step on each graph that a context needs, beside ggml's CPU.

The CPU fills the cache, once. Both sides restore that state before each step, so a step inherits
no error, and the device computes nothing but the steps.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from math import nan

import numpy as np
from numpy.typing import NDArray

from ggml_npu import runtime
from ggml_npu.host.session import Context, Session, State
from ggml_npu.host.tensors import Floats, Ggml, Tensor, Usage
from ggml_npu.qnn.target import Numerics
from ggml_npu.tools.verify import judge
from ggml_npu.tools.verify.standing_in import Attempts

# Tokens, and whether each is an output. Every chunk but the first is padded, since a full one
# hides some faults. The small chunk has 32 tokens, but 16 in an integer mode.
_STEPS = ((1, False), (20, False), (100, False), (20, True), (100, True))
_INTEGER_STEPS = ((1, False), (12, False), (100, False), (12, True), (100, True))
_STATIC_STEPS = 2  # the first so many, since each costs a compilation
_LONGEST = max(tokens for tokens, _ in _STEPS)

Phase = Callable[[str], AbstractContextManager[None]]
_Bucket = tuple[int, bool, tuple[int, ...]]


@dataclass(frozen=True)
class Step:
    state: State
    tokens: list[int]
    all_outputs: bool


@dataclass(frozen=True)
class Graph:
    """A compiled graph, and how it did on `step_tokens` tokens after `position` others."""

    tokens: int
    many_outputs: bool
    windows: tuple[int, ...]  # one for each kind of cache, and none if its shape is static
    step_tokens: int
    position: int
    kld: float
    kld_limit: float
    error: float  # of the logits or of a cache's new rows, whichever is worst
    error_limit: float
    on_cpu: bool  # ggml's CPU stood in at every try, so it has no figures

    @property
    def excess(self) -> float:
        return max(self.kld / self.kld_limit, self.error / self.error_limit)

    @property
    def is_wrong(self) -> bool:
        return self.excess > 1

    @property
    def passed(self) -> bool:
        return not (self.is_wrong or self.on_cpu)


def check_graphs(
    on_device: Session, on_cpu: Session, words: Sequence[int], measure: judge.Measure, phase: Phase
) -> tuple[list[Graph], Step | None]:
    """Also returns the step on the first wrong graph. `words` are the tokens of some text."""
    graphs, first_bad, start = [], None, 0
    flash = on_device.flash  # "auto" shapes the cache as "on" does, whatever it then chooses
    with (
        _Side.of(on_device, flash) as device,
        _Side.of(on_cpu, flash) as cpu,
        on_cpu.start(flash=flash) as filler,
    ):
        walk = _Walk(device, cpu, filler, words, measure)
        while start < (cells := device.context.cells):
            with phase(f"checking the graphs from cell {start + 1:,} of {cells:,}"):
                checked, start = walk.check_window(start)
            graphs += [graph for graph, _ in checked]
            first_bad = first_bad or next((step for g, step in checked if g.is_wrong), None)
    return graphs, first_bad


@dataclass(frozen=True)
class _Result:
    logits: Floats
    rows: list[Floats]  # that the step added to each cache, by token
    bucket: _Bucket | None


class _Side:
    """A context that notes what each step writes and runs. That cuts no graph."""

    context: Context

    def __init__(self, ggml: Ggml) -> None:
        self._ggml = ggml
        self._writes: list[tuple[Tensor, NDArray[np.integer]]] = []
        self._bucket: _Bucket | None = None
        self._splits = 0

    @staticmethod
    @contextmanager
    def of(session: Session, flash: str) -> Iterator["_Side"]:
        side = _Side(session.ggml)
        with session.start(side._visit, flash) as side.context:
            yield side

    def run(self, step: Step) -> _Result:
        self.context.restore(step.state)
        self._bucket, self._splits = None, runtime.stats()["splits"]
        logits = self.context.decode(step.tokens, step.all_outputs)
        self._note_bucket()
        rows = [self._rows(*write, len(step.tokens)) for write in self._writes]
        return _Result(logits, rows, self._bucket)

    def _visit(self, number: int, node: Tensor) -> None:
        if not number:
            self._writes = []
        self._note_bucket()
        ggml = self._ggml
        if ggml.op(node) == "SET_ROWS" and ggml.usage(node) == Usage.STATE:
            indices = node.sources[1]
            if ggml.op(indices) == "NONE" and node.ne[2] == node.ne[3] == 1:
                self._writes.append((node, ggml.read(indices).view(f"i{indices.nb[0]}")))

    def _note_bucket(self) -> None:
        """Of a step's splits, one with attention says the most."""
        if (splits := runtime.stats()["splits"]) != self._splits:
            found = filter(None, (runtime.last_bucket(), self._bucket))
            self._splits, self._bucket = splits, max(found, key=lambda it: any(it[2]), default=None)

    def _rows(self, cache: Tensor, indices: NDArray[np.integer], tokens: int) -> Floats:
        ggml, ne = self._ggml, (cache.ne[0], len(indices), 1, 1)
        nb = ggml.strides(cache.type, ne)
        shape, strides = (cache.ne[1], nb[1]), (cache.nb[1], 1)
        rows = np.ndarray(shape, np.uint8, ggml.read(cache.root), cache.offset, strides)[indices]
        values = ggml.decode(rows.ravel(), cache.type, ne, nb, 0)
        return values.reshape(tokens if len(indices) % tokens == 0 else len(indices), -1)


class _Walk:
    """Goes up through the context. Its tokens are drawn from a text's: were the text repeated, a
    model would be so sure of each token that no fault could move it.

    `filler` is never restored. After a restore, llama.cpp puts new tokens in the cells that have
    slid out of sight, so a sliding cache would not grow as it does in a chat.
    """

    def __init__(
        self,
        device: _Side,
        cpu: _Side,
        filler: Context,
        words: Sequence[int],
        measure: judge.Measure,
    ) -> None:
        self._device, self._cpu, self._filler, self._words = device, cpu, filler, words
        self._measure, self._attempts = measure, Attempts()
        self._random = np.random.default_rng(0)

    def check_window(self, start: int) -> tuple[list[tuple[Graph, Step]], int]:
        """Of the window that follows `start` cells. Also returns where that ends."""
        context = self._device.context
        bucket = self._on_device(Step(self._fill(start + 1), self._draw(1), False))[0].bucket
        window = max(bucket[2], default=0) if bucket else 0
        end = window if start < window < context.cells else context.cells
        # Half way, the cells that this window adds are partly seen and partly masked.
        state = self._fill(max(start, (start + end - _LONGEST) // 2))
        room = min(end - state.position, context.batch)
        wanted = _INTEGER_STEPS if Numerics.chosen().bits else _STEPS
        steps = [(min(n, room), many) for n, many in (wanted if bucket else wanted[:_STATIC_STEPS])]
        return [self._check(state, *step) for step in dict.fromkeys(steps)], end

    def _check(self, state: State, tokens: int, all_outputs: bool) -> tuple[Graph, Step]:
        """Rounding can tip one token's choice of an expert, so a failure is the median of three."""

        def attempt() -> tuple[Graph, Step]:
            step = Step(state, self._draw(tokens), all_outputs)
            return self._compare(step), step

        if not (first := attempt())[0].is_wrong:
            return first
        return sorted([first, attempt(), attempt()], key=lambda each: each[0].excess)[1]

    def _on_device(self, step: Step) -> tuple[_Result, bool]:
        return self._attempts.on_device(partial(self._device.run, step))

    def _compare(self, step: Step) -> Graph:
        expected, (actual, is_own) = self._cpu.run(step), self._on_device(step)
        device, count = runtime.start().name, len(step.tokens)
        tokens, many_outputs, windows = actual.bucket or (count, step.all_outputs, ())
        pairs = [(actual.logits, expected.logits), *zip(actual.rows, expected.rows, strict=True)]
        return Graph(
            tokens=tokens,
            many_outputs=many_outputs,
            windows=tuple(filter(None, windows)),
            step_tokens=count,
            position=step.state.position,
            kld=float(judge.divergences(actual.logits, expected.logits).mean()) if is_own else nan,
            kld_limit=judge.kld_limit(device),
            error=max(self._measure.error(*pair) for pair in pairs) if is_own else nan,
            error_limit=judge.error_limit(device),
            on_cpu=not is_own,
        )

    def _fill(self, position: int) -> State:
        context = self._filler
        if not context.position:
            context.decode(self._words[:1], all_outputs=False)  # it may mark the start of a text
        while (missing := position - context.position) > 0:
            context.decode(self._draw(min(missing, context.batch)), all_outputs=False)
        return context.save()

    def _draw(self, count: int) -> list[int]:
        return [int(word) for word in self._random.choice(self._words[1:], count)]
